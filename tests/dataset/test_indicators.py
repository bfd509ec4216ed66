"""Attributes that are one-hot encoded as indicator columns."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest

import evenhand as eh
from tests.assertions import raises_input_error

RACE = np.repeat(["a", "b", "c", "d"], 2000)
HIRED = np.concatenate([np.arange(2000) % 100 < percent for percent in (41, 47, 47, 54)])
DUMMIES = pd.get_dummies(RACE, prefix="race")


def get_group_sizes(columns, **arguments):
    """Return each group's row count by attribute, with the unknown group under None."""
    audit = eh.audit(np.arange(len(columns)) % 2, sensitive_features=columns, **arguments).to_dict()
    return {
        name: {group: row["n"] for group, row in attribute["groups"].items()} | {None: attribute["unknown"]}
        for name, attribute in audit["attributes"].items()
        if len(attribute["of"]) == 1
    }


def make_indicators(selection_counts):
    """Create indicator columns from the number of people with each combination of selections."""
    rows = [selections.split() for selections, count in selection_counts.items() for _ in range(count)]
    names = dict.fromkeys(name for row in rows for name in row)
    return pd.DataFrame({name: [int(name in row) for row in rows] for name in names})


@pytest.mark.parametrize(
    "columns",
    [
        pd.get_dummies(RACE),
        DUMMIES.to_numpy(),
        pd.get_dummies(RACE, drop_first=True),
        DUMMIES.map({True: "t", False: "f"}.get),
        DUMMIES.map({True: 1.0, False: np.nan}.get),
    ],
    ids=["dummies", "matrix", "drop_first", "t and f", "1 or null"],
)
def test_indicator_columns_are_compared_with_each_other(columns):
    (limit,) = eh.audit(HIRED, sensitive_features=columns, min_ratio=0.8).to_dict()["limits"]
    assert limit["value"] == pytest.approx(41 / 54)


def test_indicator_columns_exceed_the_limit_unless_kept_separate():
    columns, hired = pd.concat([DUMMIES] * 5, ignore_index=True), np.tile(HIRED, 5)
    combined = eh.audit(hired, sensitive_features=columns, min_ratio=0.8).to_dict()
    assert [limit["verdict"] for limit in combined["limits"]] == ["over"]
    separate = eh.audit(hired, sensitive_features=columns, min_ratio=0.8, indicators={}).to_dict()
    assert min(limit["value"] for limit in separate["limits"]) == pytest.approx(0.831, abs=5e-4)


def test_small_group_with_frequent_second_selections_is_in_the_set():
    selections = {
        "race_white": 750,
        "race_black": 180,
        "race_native": 20,
        "race_white race_native": 30,
        "": 20,
    }
    expected = {
        "white": 750,
        "black": 180,
        "native": 20,
        "several of these": 30,
        "none of these": 20,
        None: 0,
    }
    assert get_group_sizes(make_indicators(selections)) == {"race": expected}


def test_independent_flag_with_the_same_prefix_stays_separate():
    selections = {"flag_f": 450, "flag_m": 450, "flag_f flag_veteran": 50, "flag_m flag_veteran": 50}
    assert get_group_sizes(make_indicators(selections)) == {
        "flag": {"f": 500, "m": 500, None: 0},
        "flag_veteran": {"0": 900, "1": 100, None: 0},
    }


def test_nonresponse_indicator_is_not_a_group():
    race = {"race": ["Asian Indian", "Asian Other", "Declined", None] * 30}
    known = {"Asian Indian": 30, "Asian Other": 30}
    for columns in (pd.get_dummies(pd.DataFrame(race), dummy_na=True), pl.DataFrame(race).to_dummies()):
        assert get_group_sizes(columns) == {"race": known | {None: 60}}
        assert get_group_sizes(columns, keep_groups=["Declined"]) == {
            "race": known | {"Declined": 30, None: 30}
        }
    assert get_group_sizes(pd.get_dummies(pd.DataFrame(race).iloc[np.arange(120) % 4 < 2])) == {
        "race": known | {None: 0}
    }


@pytest.mark.parametrize("indicator_flags", [[], ["--indicators", "race=RACE_A,race_b,race_c,race_d"]])
def test_limit_for_another_attribute_does_not_split_the_set(cli, tmp_path, indicator_flags):
    path = tmp_path / "people.csv"
    DUMMIES.assign(hired=HIRED, sex=["F", "M"] * 4000).to_csv(path, index=False)
    flags = [flag for name in [*DUMMIES, "sex"] for flag in ("--group", name)]
    limits = ["--min-ratio", "0.8", "--min-ratio", "sex=0.9"]
    code, out, _ = cli(
        "audit", path, "--decision", "hired", *flags, *indicator_flags, *limits, "--format", "json"
    )
    race, sex = json.loads(out)["limits"]
    assert (code, race["attribute"], race["limit"], sex["limit"]) == (1, "race", 0.8, 0.9)
    assert race["value"] == pytest.approx(41 / 54)


def test_policy_constrains_each_pair_of_indicator_groups():
    rng = np.random.default_rng(0)
    scores = 0.7 * rng.random(len(RACE)) + np.repeat([0, 0.1, 0.2, 0.3], 2000)
    columns = DUMMIES.iloc[:, 1:]
    policy = eh.fit_policy(scores, sensitive_features=columns, max_gap=0.05, confidence=None)
    rates = policy.predict(scores, sensitive_features=columns).reshape(4, -1).mean(axis=1)
    assert np.ptp(rates) <= 0.05 + 1e-9


def test_exclusive_columns_without_a_common_prefix_are_ambiguous():
    columns = make_indicators({"pregnant": 100, "over_62": 200, "": 700})
    with raises_input_error("indicators", "pregnant", "over_62"):
        get_group_sizes(columns)
    assert list(get_group_sizes(columns, indicators={})) == ["pregnant", "over_62"]
    assert list(get_group_sizes(columns, indicators={"status": ["pregnant", "over_62"]})) == ["status"]
