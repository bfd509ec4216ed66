"""A person gets the same decision everywhere. Where an engine cannot give it, it gives NULL or an error."""

from hashlib import md5

import pandas as pd
import polars as pl
import pytest

from evenhand.errors import InputError
from tests.markers import mark_slow_except
from tests.policy.edge_values import GROUPS, IDS, sample_groups, sample_ids

SEEDS = range(8)


def group_by_value(rows, decisions):
    """Return the decisions for each value that got all of them."""
    actual = {}
    for value, decision in zip(rows["value"], decisions, strict=True):
        actual.setdefault(value, []).append(None if pd.isna(decision) else int(decision))
    return {value: row for value, row in actual.items() if None not in row}


def decide_by_bisection(sample, run_batch, values):
    """Run `group_by_value`, bisecting each batch that `run_batch` rejects."""
    rows = sample.select_rows(values)
    try:
        return group_by_value(rows, run_batch(rows))
    except InputError:
        half = len(values) // 2
        return (
            decide_by_bisection(sample, run_batch, values[:half])
            | decide_by_bisection(sample, run_batch, values[half:])
            if half
            else {}
        )


def decide_in_each_library(sample):
    """Return the decisions by data frame library."""
    apply, values = sample.policy.apply, sample.rows["value"].unique().sort().to_list()

    def to_nullable_pandas(rows):
        types = {pl.Int64: "Int64", pl.Float32: "Float32", pl.Boolean: "boolean"}
        columns = {c.name: pd.array(c.to_list(), types[c.dtype]) for c in rows if c.dtype in types}
        return rows.to_pandas().assign(**columns)

    runners = {
        "polars": lambda rows: apply(rows)["decision"],
        "arrow": lambda rows: apply(rows.to_arrow())["decision"].to_pylist(),
        "pandas": lambda rows: apply(to_nullable_pandas(rows))["decision"],
        "pandas on arrow": lambda rows: apply(rows.to_pandas(use_pyarrow_extension_array=True))["decision"],
    }
    return {name: decide_by_bisection(sample, run_batch, values) for name, run_batch in runners.items()}


def decide_in_polars(sample):
    return decide_by_bisection(
        sample, lambda rows: sample.policy.apply(rows)["decision"], sample.rows["value"].unique().to_list()
    )


@pytest.fixture
def decide_with_command(cli, tmp_path):
    def decide_file(sample, suffix):
        sample.policy.save(tmp_path / "policy.json")

        def run_batch(rows):
            getattr(rows, f"write_{suffix}")(path := tmp_path / f"in.{suffix}")
            exit_code, _, stderr = cli(
                "apply", tmp_path / "policy.json", path, "-o", tmp_path / "out.parquet"
            )
            if exit_code:
                assert exit_code == 2
                raise InputError(stderr)
            return pl.read_parquet(tmp_path / "out.parquet")["decision"]

        values = sample.rows["value"].unique().sort().to_list()
        unseen = [value for value in values if value not in sample.expected]
        return decide_by_bisection(sample, run_batch, list(sample.expected) or values) | (
            sample.expected and decide_by_bisection(sample, run_batch, unseen)
        )

    return decide_file


def assert_same_decisions(actual, reference, sample, name):
    for value in actual.keys() & reference.keys():
        assert actual[value] == reference[value], (
            name,
            sample.select_rows([value]).row(0),
            sample.policy.rule,
        )


@pytest.mark.slow
@pytest.mark.parametrize("kind", mark_slow_except(GROUPS, "nonresponse", "banded floats"))
def test_groups_match_in_every_library_and_file(kind, decide_with_command):
    for seed in SEEDS:
        sample = sample_groups(kind, seed)
        libraries = decide_in_each_library(sample)
        files = {
            suffix: decide_with_command(sample, suffix)
            for suffix in (("csv", "parquet") if seed < 4 else ("csv",))
        }
        for name, actual in libraries.items():
            assert actual == libraries["polars"], (name, seed)
        for name, actual in (libraries | files).items():
            assert {value: actual.get(value) for value in sample.expected} == sample.expected, (name, seed)
            assert_same_decisions(actual, libraries["polars"], sample, name)


@pytest.mark.slow
@pytest.mark.parametrize("kind", mark_slow_except(GROUPS, "nonresponse", "floats", "dates", "banded floats"))
def test_groups_match_in_sql_or_are_null(kind, database):
    decided_in_sql = seen = 0
    for seed in SEEDS[: 4 if database.name == "spark" else None]:
        sample = sample_groups(kind, seed)
        rows = sample.rows
        if database.name == "sqlite":  # it has no float32, so it gets the printed value
            rows = rows.with_columns(pl.col(pl.Float32).cast(pl.String).cast(pl.Float64))
        actual = group_by_value(rows, database.evaluate_sql(sample.policy.to_sql(database.name), rows))
        assert_same_decisions(actual, decide_in_polars(sample), sample, database.name)
        decided_in_sql += len(actual.keys() & sample.expected.keys())
        seen += len(sample.expected)
    # NULL is allowed for a minority of values. SQLite stores timestamps and decimals as Polars' text.
    as_text = database.name == "sqlite" and GROUPS[kind][0] in (pl.Datetime, pl.Decimal)
    assert as_text or decided_in_sql >= 0.7 * seen


@pytest.mark.parametrize("kind", mark_slow_except(IDS, "long decimals"))
def test_draws_match_in_every_library_and_file(kind, decide_with_command):
    sample = sample_ids(kind)
    libraries = decide_in_each_library(sample)
    assert len(libraries["polars"]) >= len(IDS[kind][1]) - 3
    for name, actual in (libraries | {"parquet": decide_with_command(sample, "parquet")}).items():
        assert actual == libraries["polars"], name
    from_csv = decide_with_command(sample, "csv")
    assert {value: from_csv[value] for value in libraries["polars"]} == libraries["polars"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", IDS)
def test_draws_match_in_sql(kind, database):
    sample = sample_ids(kind)
    if database.name == "sqlite":
        with pytest.raises(InputError, match="lottery"):
            sample.policy.to_sql("sqlite")
        return
    actual = group_by_value(
        sample.rows, database.evaluate_sql(sample.policy.to_sql(database.name), sample.rows)
    )
    assert actual == decide_in_polars(sample)


def test_draw_is_documented_hash_of_every_digit():
    sample = sample_ids("long decimals")
    for value, decisions in decide_in_polars(sample).items():
        hash_value = int(md5(f"long decimals{10**17 + value}".encode()).hexdigest()[:8], 16)
        assert decisions == [int(hash_value / 2**32 < step / 10) for step in range(1, 10)]
