"""`Policy.to_sql` on real databases."""

import re

import duckdb
import polars as pl
import pytest

from evenhand.dataset.attribute import Attribute
from evenhand.io.value_normalization import normalize_text
from evenhand.policy.certificate import Certificate
from evenhand.policy.policy import Policy
from evenhand.policy.rules.scorecard import CategoricalFeature, ScorecardRule
from evenhand.policy.sql.groups import NORMALIZATION_INVARIANT_CHARACTERS
from tests.assertions import raises_input_error
from tests.policy.cases import (
    BY_AGE,
    BY_SEX,
    CASES,
    LOTTERY,
    SCORECARD,
    make_attribute,
    make_cross_product,
    make_threshold_policy,
)


@pytest.mark.parametrize("case", CASES)
def test_sql_matches_python(case, database):
    policy, rows = CASES[case]
    saved = Policy.from_dict(policy.to_dict())
    if policy.has_lottery and database.name == "sqlite":
        with raises_input_error("dialect", "sqlite"):
            saved.to_sql("sqlite")
        return
    expected = policy.apply(rows)["decision"].to_list()
    assert {0, 1} <= set(expected)
    assert database.evaluate_sql(saved.to_sql(database.name), rows) == expected


def test_invalid_row_is_null(database):
    rows = pl.DataFrame({"p": [0.3, 0.3, 0.9, 0.9, None], "gender": ["F", "M", "X", "f", "F"]})
    sql = BY_SEX.to_sql(database.name, score="p", sex="gender")
    assert database.evaluate_sql(sql, rows) == [1, 0, None, None, None]
    for case, invalid_values in [("ensemble", {"lr": 2}), ("reject option of two models", {"p": 1.5})]:
        policy, rows = CASES[case]
        assert database.evaluate_sql(
            policy.to_sql(database.name), rows[:1].with_columns(**invalid_values)
        ) == [None]


def test_float32_group_matches_its_printed_value(database):
    policy, rows = CASES["fractions and booleans as groups"]
    stored = rows.cast(
        {"g": pl.Float64 if database.name == "sqlite" else pl.Float32}
    )  # SQLite has no float32
    assert (
        database.evaluate_sql(policy.to_sql(database.name), stored)
        == policy.apply(rows)["decision"].to_list()
    )


def test_yes_and_no_match_a_boolean_column(database):
    policy = make_threshold_policy([Attribute("g", ("No", "Yes"), ((), ()), True)], {(0,): 0.2, (1,): 0.8})
    rows = make_cross_product(
        {"score": [0.5], "g": ["No", "Yes"] if database.name == "sqlite" else [False, True]}
    )
    assert database.evaluate_sql(policy.to_sql(database.name), rows) == [1, 0]


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_sqlite_rejects_blank_scores_and_unknown_columns(database):
    rows = pl.DataFrame({"score": ["0.3", "0.29", "", "NA"], "sex": "F"})
    assert database.evaluate_sql(BY_SEX.to_sql("sqlite"), rows) == [1, 0, None, None]
    with pytest.raises(Exception, match="no such column"):
        database.evaluate_sql(BY_SEX.to_sql("sqlite", sex="gender"), rows)


@pytest.mark.parametrize(
    ("arguments", "parameter", "value"),
    [
        ({"dialect": "oracle"}, "dialect", "oracle"),
        ({"race": "r"}, "race", "'score', 'sex', 'id'"),
        ({"sex": "sex_randomized"}, "sex", "sex_randomized"),
    ],
)
def test_invalid_arguments_are_named(arguments, parameter, value):
    with raises_input_error(parameter, value):
        LOTTERY.to_sql(**arguments)


def test_subnormal_score_in_weighted_mean_gets_a_decision(database):
    policy, _ = CASES["reject option of two models"]
    rows = make_cross_product({"p": [5e-324, 1e-323, 1.0], "q": [5e-324, 1.0], "sex": ["F"]})
    assert database.evaluate_sql(policy.to_sql(database.name), rows) == [0, 1, 0, 1, 1, 1]


def test_category_spelling_matches_or_is_null(database):
    feature = CategoricalFeature(make_attribute("job", "Prof", "Straßenbau", "Ärztin", None), (1, 1, 1, 1, 0))
    policy = Policy("scorecard", ScorecardRule((feature,), 1.0), Certificate(None))
    matched, unseen = ["PROF.", " prof", "Ärztin", "STRASSENBAU", "N/A"], ["Acme Inc.", "bäcker", "医生"]
    rows = make_cross_product({"score": [0.0], "job": [*matched, *unseen, "straßenbau", "ÄRZTIN"]})
    assert policy.apply(rows)["decision"].to_list() == [1] * 5 + [0] * 3 + [1] * 2
    actual = database.evaluate_sql(policy.to_sql(database.name), rows)
    assert actual[:8] == [1] * 5 + [0] * 3
    assert set(actual[8:]) <= {1, None}


def test_invariant_characters_are_unchanged_by_normalization():
    invariant_pattern = re.compile(f"[{NORMALIZATION_INVARIANT_CHARACTERS}]")
    for character in filter(invariant_pattern.match, map(chr, range(0x10000))):
        assert normalize_text(f"a{character}a") == f"a{character.lower()}a"


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_unparseable_number_is_not_scored_as_missing_in_sqlite(database):
    rows = make_cross_product(
        {"score": [0.35], "hours": ["41", "N/A", "", "85%"], "job": ["new"], "tenure": [1]}
    )
    assert database.evaluate_sql(SCORECARD.to_sql("sqlite"), rows) == [0, 1, 1, None]


def test_bands_are_readable_in_sql():
    sql = BY_AGE.to_sql("duckdb").replace('TRY_CAST(CAST("age" AS TEXT) AS DOUBLE)', "age")
    assert "(age >= 40.0e0 AND age < 62.0e0)" in sql
    assert sql.count("prefer not to say") == 1


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("scorecard", "bands"))])
@pytest.mark.parametrize("has_nulls", [False, True])
def test_duckdb_detects_nan_that_parquet_statistics_omit(name, has_nulls, tmp_path):
    policy, rows = CASES[name]
    rows = rows if has_nulls else rows.drop_nulls()
    rows = rows.filter(pl.all_horizontal(~pl.col(pl.Float64).is_infinite().fill_null(False)))
    rows.write_parquet(path := tmp_path / "rows.parquet")
    columns = ["decision", "reason"]
    assert policy.apply(duckdb.read_parquet(str(path))).pl()[columns].equals(policy.apply(rows)[columns])
