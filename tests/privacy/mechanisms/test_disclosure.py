"""Disclosure of true values by kept columns, row order, indexes and error messages."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

from evenhand.privacy import Scheme
from tests.assertions import raises_input_error

SCHEME = """
[sex]
mechanism = "randomized_response"
values = ["F", "M", "X", "missing"]
epsilon = 1

[age]
mechanism = "laplace"
values = { min = 18, max = 90 }
epsilon = 3
"""
SEX, AGE, ROW = pl.col("sex"), pl.col("age"), pl.int_range(pl.len())
GENDER = SEX.replace({"F": "Female", "M": "Male"})
BORN = pl.date(2024, 6, 30) - pl.duration(days=((AGE + pl.col("uniform")) * 365.25).cast(int))
COPIES = {
    "gender": (GENDER, "sex"),
    "code": (SEX.replace_strict({"F": 2, "M": 1}), "sex"),
    "is_female": (SEX == "F", "sex"),
    "tick": (pl.when(SEX == "M").then(pl.lit("yes")), "sex"),
    "typos": (pl.when(ROW % 100 == 7).then(pl.lit("Male")).otherwise(GENDER), "sex"),
    "half_filled": (pl.when(ROW % 2 == 0).then(GENDER), "sex"),
    "birth_year": (BORN.dt.year(), "age"),
    "birth_date": (BORN, "age"),
    "day_first": (BORN.dt.strftime("%d/%m/%Y"), "age"),
    "short_date": (BORN.dt.strftime("%d-%b-%y"), "age"),
    "months": (((AGE + pl.col("uniform")) * 12).floor(), "age"),
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scheme.toml").write_text(SCHEME)


def sample_people(rows, seed=0):
    rng = np.random.default_rng(seed)
    sex = rng.permutation(np.resize(["F", "M"], rows))
    return pl.DataFrame({"sex": sex, "age": rng.integers(18, 91, rows), "uniform": rng.random(rows)})


@pytest.fixture
def run_randomize(cli):
    def write_and_randomize(frame, *keep, file="true.csv", flags=()):
        frame.write_csv(file) if file.endswith(".csv") else frame.write_parquet(file)
        Path("out.parquet").unlink(missing_ok=True)
        options = [word for name in keep for word in ("--keep", name)]
        exit_code, _, stderr = cli(
            "randomize", file, "--scheme", "scheme.toml", "-o", "out.parquet", *options, *flags
        )
        assert Path("out.parquet").exists() == (exit_code == 0)
        return exit_code, stderr

    return write_and_randomize


@pytest.mark.parametrize("rows", [16, 60, 3000])
@pytest.mark.parametrize("name", COPIES)
def test_near_copy_is_rejected(run_randomize, name, rows):
    copy, sensitive_column = COPIES[name]
    exit_code, stderr = run_randomize(sample_people(rows).with_columns(copy.alias(name)), name)
    assert exit_code == 2 and f"--keep {name}" in stderr and repr(sensitive_column) in stderr


@pytest.mark.parametrize("name", ["gender", "birth_year", "birth_date"])
def test_copy_is_detected_in_two_rows(run_randomize, name):
    frame = sample_people(2).with_columns(age=pl.Series([25, 60])).with_columns(COPIES[name][0].alias(name))
    assert run_randomize(frame, name, file="true.parquet")[0] == 2


@pytest.mark.parametrize(
    "copy",
    [
        BORN.cast(pl.Datetime) + pl.duration(seconds=ROW),
        pl.when(ROW % 100 < 98).then(GENDER).otherwise(pl.format("own words {}", ROW)),
        pl.when(ROW % 100 < 99).then(BORN.dt.year()).otherwise(9999),
        SEX == "X",
        pl.concat_list(GENDER),
    ],
    ids=["birth time", "free text", "sentinels", "dummy of a few", "list"],
)
def test_copy_is_detected_across_batches_of_sorted_file(run_randomize, monkeypatch, copy):
    monkeypatch.setattr("evenhand.io.column_reader.CELLS_PER_BATCH", 80_000)
    monkeypatch.setattr("evenhand.dataset.leakage._MAX_DISTINCT_VALUES", 500)
    frame = (
        sample_people(60_000).with_columns(sex=pl.when(ROW < 5).then(pl.lit("X")).otherwise(SEX)).sort("age")
    )
    assert run_randomize(frame.with_columns(kept=copy), "kept", file="true.parquet")[0] == 2


def test_copy_that_fills_in_nonresponse_is_rejected(run_randomize):
    frame = sample_people(1000).with_columns(code=COPIES["code"][0], sex=pl.when(ROW % 3 > 0).then(SEX))
    exit_code, stderr = run_randomize(frame, "code")
    assert exit_code == 2 and "--keep code" in stderr


@pytest.mark.parametrize("rows", [30, 300, 20_000])
def test_unrelated_columns_are_kept_without_warning(run_randomize, rows):
    rng = np.random.default_rng(rows)
    unrelated = {
        "id": np.arange(rows),
        "key": [f"E{number}" for number in rng.permutation(rows)],
        "hired": rng.random(rows) < 0.1,
        "office": rng.choice(list("abcdefgh"), rows),
        "score": rng.random(rows),
        "applied": np.datetime64("2020-01-01") + rng.integers(0, 1500, rows).astype("timedelta64[D]"),
        "year": np.full(rows, 2024),
        "blank": [None] * rows,
    }
    exit_code, stderr = run_randomize(sample_people(rows).with_columns(pl.DataFrame(unrelated)), *unrelated)
    assert exit_code == 0 and "Warning" not in stderr


def test_repeated_person_id_is_kept(run_randomize):
    frame = pl.concat([sample_people(500).with_columns(id=ROW)] * 3)
    assert run_randomize(frame, "id")[0] == 0


def test_strong_proxy_is_kept_with_warning(run_randomize):
    frame = sample_people(3000).with_columns(
        job=pl.when((SEX == "F") ^ (ROW % 7 == 0)).then(pl.lit("nurse")).otherwise(pl.lit("welder")),
        experience=AGE - 18 - 30 * pl.col("uniform"),
    )
    exit_code, stderr = run_randomize(frame, "job", "experience")
    assert exit_code == 0 and stderr.count("strong proxy") == 2
    assert (
        "'job' is a strong proxy of 'sex'" in stderr and "'experience' is a strong proxy of 'age'" in stderr
    )


def test_accepted_disclosures_are_warnings(run_randomize):
    exit_code, stderr = run_randomize(
        sample_people(500).sort("sex").with_columns(id=ROW), "id", flags=["--accept-disclosure"]
    )
    assert exit_code == 0 and "same 'sex'" in stderr and "same 'age'" not in stderr
    assert "'id' is a strong proxy of 'sex'" in stderr


@pytest.mark.parametrize("age", [7, "seven"])
def test_error_masks_partition_value(cli, age):
    Path("true/sex=F").mkdir(parents=True)
    pl.DataFrame({"age": [age]}).write_parquet("true/sex=F/0.parquet")
    exit_code, _, stderr = cli("randomize", "true", "--scheme", "scheme.toml", "-o", "out.csv")
    assert exit_code == 2 and "0.parquet, row 1" in stderr and "sex=F" not in stderr


@pytest.mark.parametrize(("name", "index_name"), [("code", None), ("birth_year", None), ("months", "m")])
def test_pandas_index_that_copies_a_column_is_rejected(name, index_name):
    frame = sample_people(200).with_columns(copy=COPIES[name][0].cast(int))
    frame = frame.unique("copy", maintain_order=True) if index_name else frame
    with raises_input_error("records", "index"):
        Scheme.load("scheme.toml").randomize(frame.to_pandas().set_index("copy").rename_axis(index_name))


@pytest.mark.parametrize(
    "records", [{"sex": "Secret", "age": [30]}, pd.DataFrame({"Secret": ["F"], "47": [30]})]
)
def test_python_errors_omit_true_values(records):
    with raises_input_error("records", "'sex'") as error:
        Scheme.load("scheme.toml").randomize(records)
    assert "Secret" not in str(error.value)


@pytest.mark.parametrize("sort_column", ["sex", "age"])
def test_sorted_file_is_rejected(run_randomize, sort_column):
    exit_code, stderr = run_randomize(sample_people(3000).sort(sort_column))
    assert exit_code == 2 and repr(sort_column) in stderr and "--shuffle" in stderr


@pytest.mark.parametrize("cells_per_bucket", [1000, 10**6])
def test_shuffle_hides_order_and_preserves_rows(run_randomize, monkeypatch, cells_per_bucket):
    monkeypatch.setattr("evenhand.io.column_reader.CELLS_PER_BATCH", 1)
    monkeypatch.setattr("evenhand.privacy.mechanisms.shuffling._MAX_CELLS_PER_BUCKET", cells_per_bucket)
    monkeypatch.setattr("evenhand.privacy.mechanisms.shuffling._MAX_IN_MEMORY_BYTES", 1)
    frame = sample_people(6000).with_columns(id=ROW).sort("sex")
    assert run_randomize(frame, "id", file="true.parquet", flags=["--shuffle"])[0] == 0
    output = pl.read_parquet("out.parquet").join(frame, on="id", maintain_order="left")
    assert sorted(output["id"]) == list(range(6000))
    # Both tolerances exceed six standard errors.
    assert (output["sex"][:3000] == "F").mean() == pytest.approx(0.5, abs=0.05)
    assert (output["sex"] == output["sex_randomized"]).mean() == pytest.approx(np.e / (np.e + 3), abs=0.04)


@pytest.mark.parametrize("id_column", [ROW, pl.format("E{}", ROW + 10_000)], ids=["integer", "string"])
def test_id_in_sorted_order_is_rejected_despite_shuffling(run_randomize, id_column):
    frame = sample_people(3000).sort("sex").with_columns(id=id_column).sort("uniform")
    exit_code, stderr = run_randomize(frame, "id", flags=["--shuffle"])
    assert exit_code == 2 and "'id'" in stderr and "'sex'" in stderr


COIN_FLIP = pl.col("uniform") > 0.5
TENURE = (pl.col("uniform") * 60).floor()
JOINT_COPIES = {
    "exclusive or": ({"first": COIN_FLIP, "second": COIN_FLIP ^ (SEX == "F")}, "sex"),
    "complementary nulls": (
        {
            "first": pl.when(COIN_FLIP & (SEX == "F")).then(1),
            "second": pl.when(~COIN_FLIP & (SEX == "F")).then(1),
        },
        "sex",
    ),
    "three columns": (
        {name: (SEX == "F") & (index == ROW % 3) for index, name in enumerate(["first", "second", "third"])},
        "sex",
    ),
    "sum": ({"first": AGE - TENURE, "second": TENURE}, "age"),
}


@pytest.mark.slow
@pytest.mark.parametrize("file", ["true.csv", "true.parquet"])
@pytest.mark.parametrize("case", JOINT_COPIES)
def test_columns_that_jointly_copy_a_value_are_rejected(run_randomize, case, file):
    columns, sensitive_column = JOINT_COPIES[case]
    is_partial_copy = case in ("complementary nulls", "three columns")  # Each column identifies some women.
    frame = sample_people(3000).with_columns(**columns, office=ROW % 7)
    for name in columns:
        assert run_randomize(frame, name, "office", file=file)[0] == (2 if is_partial_copy else 0)
    exit_code, stderr = run_randomize(frame, *columns, "office", file=file)
    assert exit_code == 2 and "--accept-disclosure" in stderr and "'office'" not in stderr
    assert all(repr(name) in stderr for name in [*columns, sensitive_column])
    assert run_randomize(frame, *columns, file=file, flags=["--accept-disclosure"])[0] == 0


def test_joint_proxy_is_kept_with_warning(run_randomize):
    frame = sample_people(3000).with_columns(
        first=COIN_FLIP, second=COIN_FLIP ^ (SEX == "F") ^ (ROW % 7 == 0)
    )
    exit_code, stderr = run_randomize(frame, "first", "second")
    assert exit_code == 0 and all(text in stderr for text in ("strong proxy", "'first'", "'second'"))


@pytest.mark.parametrize("sorted_count", [250, 3000])
def test_sorted_or_partly_sorted_rows_are_rejected_in_python_and_by_the_command(run_randomize, sorted_count):
    scheme, frame = Scheme.load("scheme.toml"), sample_people(3000)
    assert len(scheme.randomize(frame)) == 3000
    frame = pl.concat([frame[:sorted_count].sort("sex"), frame[sorted_count:]])
    with raises_input_error("accept_disclosure", "'sex'"):
        scheme.randomize(frame)
    assert len(scheme.randomize(frame, accept_disclosure=True)) == len(frame)
    assert run_randomize(frame)[0] == 2


@pytest.mark.parametrize("proportion", [0.5, 0.7, 0.9, 0.99, 1])
def test_random_order_is_not_rejected(proportion):
    mechanism, rng = Scheme.load("scheme.toml")["sex"], np.random.default_rng(0)
    for row_count in [10, 50, 300, 5000] * 25:
        mechanism.randomize(np.where(rng.random(row_count) < proportion, "F", "M"))


def test_column_that_determines_the_value_of_some_rows_is_rejected(run_randomize):
    is_wife = (SEX == "F") & (pl.col("uniform") < 0.1)
    frame = sample_people(3000).with_columns(
        relationship=pl.when(is_wife).then(pl.lit("Wife")).otherwise(pl.lit("Other"))
    )
    exit_code, stderr = run_randomize(frame, "relationship")
    assert exit_code == 2 and "'relationship'" in stderr and "'sex'" in stderr
    assert run_randomize(frame, "relationship", flags=["--accept-disclosure"])[0] == 0
