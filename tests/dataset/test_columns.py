"""A column has the same meaning in every dtype, library and reader, or is rejected."""

import subprocess
import sys
import uuid
from datetime import date, datetime

import duckdb
import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import evenhand as eh
from evenhand.dataset.columns import validate_alignment
from evenhand.dataset.group_encoding import GroupOptions, encode_groups
from evenhand.dataset.ids import factorize_ids, normalize_id_column
from evenhand.io.id_normalization import mask_null_ids
from tests.assertions import raises_input_error
from tests.engine_fixtures import SPARK
from tests.policy.cases import BY_AGE, LOTTERY, make_attribute, make_threshold_policy
from tests.policy.edge_values import IDS

MONTHS = pl.Series("month", [date(2024, 1, 1), date(2024, 2, 1)] * 2)
MONTH_COLUMNS = {
    "dates": MONTHS,
    "polars ms": MONTHS.cast(pl.Datetime("ms")),
    "polars in a zone": MONTHS.cast(pl.Datetime("ns", "UTC")).dt.convert_time_zone("Asia/Tokyo"),
    "numpy ns": MONTHS.to_numpy().astype("datetime64[ns]"),
    "pandas ns": MONTHS.to_pandas().astype("datetime64[ns]"),
    "pandas in a zone": MONTHS.to_pandas().dt.tz_localize("UTC").dt.tz_convert("America/Lima"),
    "pandas categories": MONTHS.to_pandas().astype("datetime64[ns]").astype("category"),
    "arrow": MONTHS.cast(pl.Datetime("ns")).to_arrow(),
    "list": [datetime(2024, 1, 1), datetime(2024, 2, 1)] * 2,
}


@pytest.mark.parametrize("column_name", MONTH_COLUMNS)
def test_timestamp_is_one_group_in_every_unit_and_zone(column_name):
    months = {"month": MONTH_COLUMNS[column_name]}
    groups = eh.audit([1, 0, 1, 0], sensitive_features=months).to_dict()["attributes"]["month"]["groups"]
    assert list(groups) == ["2024-01-01", "2024-02-01"]
    released_names = [
        ("2024-01-01 00:00:00", "2024-02-01 00:00:00"),
        ("2024-01-01 09:00:00+09:00", "2024-02-01 09:00:00+09:00"),
        (1704067200000000000, 1706745600000000000),
    ]
    for names in [tuple(groups), *released_names]:
        policy = make_threshold_policy([make_attribute("month", *names)], {(0,): 0.2, (1,): 0.8})
        assert policy.predict([0.5] * 4, sensitive_features=months).tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize("tokens", [("true", "false"), ("True", "False"), ("Y", "N")])
def test_boolean_text_from_csv_matches_a_boolean_column(tokens, cli, tmp_path, database):
    lines = [f"{s},{y},{tokens[g]}" for s, y, g in [(0.4, 1, 0), (0.1, 0, 0), (0.9, 1, 1), (0.6, 0, 1)]]
    (tmp_path / "in.csv").write_text("\n".join(["score,y,g", *lines * 50]))
    options = "--score", "score", "--label", "y", "--group", "g", "--max-gap", "0.3"
    assert cli("fit", tmp_path / "in.csv", *options, "-o", tmp_path / "policy.json")[0] == 0
    policy, rows = eh.Policy.load(tmp_path / "policy.json"), pl.DataFrame({"score": 0.5, "g": [True, False]})
    assert policy.apply(rows)["decision"].to_list() == [1, 0]
    assert policy.apply(rows.to_pandas())["decision"].to_list() == [1, 0]
    assert database.evaluate_sql(policy.to_sql(database.name), rows) == [1, 0]


def test_integer_codes_do_not_match_text():
    policy = make_threshold_policy([make_attribute("g", 0, 1)], {})
    with raises_input_error(None, "g = '0', '1'"):
        policy.predict([0.5, 0.5], sensitive_features=["0", "1"])


def test_merge_of_null_spellings_is_rejected():
    options = GroupOptions(merge={"Other": ("NA", "B")})
    with raises_input_error("merge", "race"):
        encode_groups("race", ["A", "B", "NA", None], [1] * 4, folded=True, options=options)


def test_bands_accept_every_column_of_numbers_and_nonresponse():
    mixed = [39.9, 40, 999, "Prefer not to say", None]
    text = pl.Series([None if age is None else str(age) for age in mixed])
    numbers = pd.Series([39, 40, 999, None, None], dtype="Int64")
    for ages in (mixed, pd.Series(mixed), text, text.to_arrow(), text.cast(pl.Categorical), numbers):
        assert BY_AGE.predict([0.3, 0.3, 0.7, 0.7, 0.8], sensitive_features=ages).tolist() == [1, 0, 0, 0, 1]
    with raises_input_error(None, "age = True"):
        BY_AGE.predict([0.5], sensitive_features=[True])


@pytest.mark.parametrize("selections", [[["A"], ["A", "B"]], [["A", "B"], ["B", "C"]]])
def test_list_dtype_is_rejected_in_every_engine(selections, engine):
    rows = pl.DataFrame({"score": [0.1, 0.9], "hired": [0, 1], "race": selections})
    with raises_input_error(None, "race", "lists"):
        eh.audit("hired", sensitive_features=["race"], data=engine.load_frame(rows))
    with raises_input_error(None, "race", "lists"):
        make_threshold_policy([make_attribute("race", "A", "B")], {}).apply(engine.load_frame(rows))


def test_lists_in_an_array_are_rejected():
    selections = [["A"], ["A", "B"]]
    for column in (selections, pl.Series(selections), pd.Series(selections), pa.array(selections)):
        with raises_input_error(None, "race", "lists"):
            eh.audit([0, 1], sensitive_features={"race": column})


def test_uuid_gets_the_lottery_draw_of_its_text(cli, tmp_path):
    ids = [uuid.UUID(int=7**n) for n in range(5, 45)]
    rows = pl.DataFrame({"score": 0.6, "sex": "M", "id": list(map(str, ids))})
    expected = LOTTERY.apply(rows)["decision"].to_list()
    table = rows.to_arrow().set_column(2, "id", pa.array([identifier.bytes for identifier in ids], pa.uuid()))
    assert LOTTERY.apply(table)["decision"].to_pylist() == expected
    for frame in (table.to_pandas(), table.to_pandas(types_mapper=pd.ArrowDtype), pl.from_arrow(table)):
        assert LOTTERY.apply(frame)["decision"].to_list() == expected
    assert LOTTERY.apply(duckdb.from_arrow(table)).pl()["decision"].to_list() == expected
    assert LOTTERY.predict(rows["score"], sensitive_features=rows["sex"], ids=ids).tolist() == expected
    pq.write_table(table, tmp_path / "in.parquet")
    LOTTERY.save(tmp_path / "policy.json")
    assert (
        cli("apply", tmp_path / "policy.json", tmp_path / "in.parquet", "-o", tmp_path / "o.parquet")[0] == 0
    )
    assert pl.read_parquet(tmp_path / "o.parquet")["decision"].to_list() == expected


def test_inexact_float_id_is_rejected_in_a_lottery():
    with raises_input_error("ids"):
        LOTTERY.predict([0.6], sensitive_features=["M"], ids=np.array([10**17 + 1], dtype=float))


@pytest.mark.parametrize("engine", ["lazy", "duckdb", SPARK], indirect=True)
@pytest.mark.parametrize("kind", IDS)
def test_ids_are_normalized_alike_in_memory_and_in_an_engine(kind, engine):
    dtype, pool = IDS[kind]
    column = pl.Series("id", [*pool, None], dtype)
    factor = factorize_ids(column, "id")
    frame = nw.from_native(
        engine.load_frame(column.to_frame().with_columns(row_index=pl.int_range(pl.len())))
    ).lazy()
    normalized = frame.with_columns(id=normalize_id_column(nw.col("id"), frame.collect_schema()["id"]))
    actual = engine.collect_frame(normalized.to_native()).sort("row_index")["id"]
    for code, text in zip(factor.codes, actual, strict=True):
        assert isinstance(factor.values[code], float) or factor.values[code] == text
    assert actual.n_unique() == len(factor.values)


def test_vectorized_id_normalization_merges_spellings():
    ids = [template.format(n) for n in range(2000) for template in ("{}", "0{}", "{}.0 ", "a{}")] + [
        "NA",
        "",
        None,
    ]
    factor = factorize_ids(mask_null_ids(pl.Series(ids)), "id")
    assert len(factor.values) == 4001
    last = [factor.values[code] for code in factor.codes[-7:]]
    assert last == ["1999", "1999", "1999", "a1999", None, None, None]


@pytest.mark.slow
def test_duckdb_frame_needs_no_pyarrow():
    program = """
import sys; sys.modules["pyarrow"] = None
import duckdb, evenhand as eh
rows = duckdb.sql("SELECT (i % 97) / 97 AS p, i % 97 > 50 AS y, i % 2 AS g FROM range(2000) t(i)")
policy = eh.fit_policy("p", "y", sensitive_features=["g"], data=rows, max_gap=0.2)
print(*eh.audit("decision", sensitive_features=["g"], data=policy.apply(rows)).to_dict()["attributes"])
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.stdout, result.returncode) == ("g\n", 0), result.stderr


@pytest.mark.parametrize("dropped", [(3, 7), (99, 7)])
def test_series_with_different_indexes_are_rejected(dropped):
    decisions, sex = pd.Series([0, 1] * 50).drop(dropped[0]), pd.Series(["F", "M"] * 50).drop(dropped[1])
    with raises_input_error(None, "indexes", "y_pred"):
        eh.audit(decisions, sensitive_features=sex.sample(frac=1, random_state=0))


def test_default_index_aligns_with_a_subset():
    sex = pd.Series(["F", "M"] * 500)
    subsets = [sex.sample(frac=fraction, random_state=0) for fraction in (0.2, 0.9)]
    for subset in (*subsets, sex.drop(5), sex[100:], pd.concat([sex, sex]), sex.rename(index=str)):
        decisions = pd.Series((subset == "M").to_numpy())
        gaps = eh.audit(decisions, sensitive_features={"sex": subset}).to_dict()["attributes"]["sex"]["gaps"]
        assert gaps["selection_rate"]["value"] == 1
    with raises_input_error(None, "y and sex"):
        validate_alignment({"scores": pd.Series(range(500)), "y": sex[500:], "sex": sex[499:-1]})
