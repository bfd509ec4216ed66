"""Ambiguous input to an audit is rejected, or its interpretation is reported."""

import numpy as np
import pandas as pd
import pytest

import evenhand as eh
from evenhand.privacy import RandomizedResponse
from tests.assertions import raises_input_error

SEX = ["F", "F", "M", "M"]
SCHEME = {"sex": RandomizedResponse(["F", "M"], 1), "hired": RandomizedResponse([0, 1], 1)}


@pytest.mark.parametrize(
    "limit", [{"max_gap": {"sex": 0.05, "race": 0.1}}, {"min_ratio": {"sex": 0.8, "race": 0.7}}]
)
def test_intersections_take_the_loosest_of_the_named_limits(limit):
    groups = {"sex": list("FFFFMMMM"), "race": list("AABBAABB")}
    counts = [2000, 8000, 8000, 2000, 8000, 2000, 2000, 8000]
    assert eh.audit([1, 0] * 4, sensitive_features=groups, counts=counts, **limit).passed
    crossed = eh.audit([1, 0] * 4, sensitive_features=groups, counts=counts, intersections=True, **limit)
    last = crossed.to_dict()["limits"][-1]
    assert (last["attribute"], last["verdict"], last["limit"]) == (
        "sex x race",
        "over",
        next(iter(limit.values()))["race"],
    )


@pytest.mark.parametrize(
    "arguments",
    [
        {"y_pred": pd.Series([1, 0, 1, 0], name="hired_randomized")},
        {"y_true": pd.Series([1, 0, 1, 0], name="hired_randomized")},
        {"y_true": pd.Series([1, 0, 1, 0], name="hired"), "scheme": SCHEME},
        {"sensitive_features": {"sex": pd.DataFrame({"sex_randomized": SEX})}},
        {"control_features": {"town": pd.Series(SEX, name="town_randomized")}},
    ],
)
def test_randomized_columns_are_not_read_as_true_values(arguments):
    with raises_input_error(None, "randomized"):
        eh.audit(**{"y_pred": [1, 0, 1, 0], "sensitive_features": {"sex": SEX}, **arguments})


def test_every_negative_value_is_listed():
    report = eh.audit(["hired", "rejected", "withdrawn", "hierd"], sensitive_features=SEX, pos_label="hired")
    assert report.to_dict()["negative_values"] == {"y_pred": ["hierd", "rejected", "withdrawn"]}
    assert "hierd" in report.to_text()
    with raises_input_error("pos_label", "'Y'"):
        eh.audit(["yes", "Y", "no", "no"], sensitive_features=SEX, pos_label="yes")


def test_a_threshold_is_on_the_scale_of_percent_scores(cli, tmp_path):
    (tmp_path / "rows.csv").write_text("sex,score\nF,40%\nF,57%\nM,60%\nM,80%\n")
    audit = ("audit", tmp_path / "rows.csv", "--group", "sex", "--score", "score", "--threshold")
    assert cli(*audit, "57")[0] == 2
    assert cli(*audit, "57%") == cli(*audit, "0,57") == cli(*audit, "0.57")
    assert "75.0%" in cli(*audit, "57%")[1]


@pytest.mark.parametrize(
    ("row", "column"), [("inf,1,1", "score"), ("1,1.5,1", "n"), ("1,,1", "n"), ("1,1,-2", "w")]
)
def test_an_invalid_number_is_reported_with_its_line_and_column(cli, tmp_path, row, column):
    (tmp_path / "rows.csv").write_text(f"sex,score,n,w\nF,1,1,1\nM,{row}\nM,0,1,1\n")
    options = ("--group", "sex", "--score", "score", "--threshold", 1, "--count", "n", "--weight", "w")
    exit_code, _, stderr = cli("audit", tmp_path / "rows.csv", *options)
    assert exit_code == 2
    assert f"line 3, column '{column}'" in stderr


@pytest.mark.slow
def test_strata_that_are_too_small_for_randomization_give_no_estimate():
    rng = np.random.default_rng(0)
    stratum, sex = rng.integers(2000, size=20_000), rng.choice(["F", "M"], 20_000)
    reports, scheme = SCHEME["sex"].randomize(sex, rng=rng), {"sex": SCHEME["sex"]}
    report = eh.audit(
        rng.random(20_000) < 0.4,
        sensitive_features={"sex": reports},
        scheme=scheme,
        control_features=stratum,
        max_gap=0.05,
    )
    assert report.to_dict()["attributes"]["sex"]["within_strata"]["gaps"]["selection_rate"] == {
        "value": None,
        "low": 0,
        "high": 1,
    }
    assert report.to_dict()["limits"][0]["verdict"] == "undecided"
