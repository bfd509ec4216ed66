"""Audits that take their limits and groups from a policy."""

import json

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from tests.assertions import raises_input_error

LIMITS = {
    "sensitive_features": ["race", "age"],
    "min_ratio": {"race": 0.8},
    "max_gap": {"age": 0.1},
    "reference": {"race": "A"},
    "bands": {"age": [40]},
    "merge": {"race": {"Other": ["B", "C"]}},
}


@pytest.fixture(scope="module")
def rows():
    rng, row_count = np.random.default_rng(0), 4000
    race = rng.choice(["A", "B", "C"], row_count)
    score = (1 / (1 + np.exp(-rng.normal(0.8 * (race == "A"), 1.5)))).round(2)
    columns = {
        "race": race,
        "age": rng.integers(20, 70, row_count),
        "site": rng.choice(["x", "y"], row_count),
    }
    columns |= {"income": rng.normal(size=row_count), "score": score, "decision": score >= 0.5}
    return pl.DataFrame(columns | {"label": rng.random(row_count) < score})


@pytest.fixture(scope="module")
def policy(rows):
    return eh.fit_policy("score", "label", data=rows, **LIMITS)


@pytest.mark.parametrize(
    "options",
    [
        LIMITS,
        {"sensitive_features": "race", "max_gap": 0.2, "constraints": "equal_opportunity", "adverse": True},
        {"sensitive_features": "race", "max_gap": 0.2, "control_features": "age", "bands": {"age": [40]}},
        {"sensitive_features": ["race", "site"], "max_gap": 0.2, "intersections": True},
    ],
)
def test_a_policy_gives_the_audit_of_its_arguments(rows, options):
    policy = eh.fit_policy("score", "label", data=rows, **options)
    report = eh.audit("decision", y_true="label", data=rows, policy=policy)
    assert report.to_dict() == eh.audit("decision", y_true="label", data=rows, **options).to_dict()


def test_matching_arguments_and_further_attributes_are_accepted(rows, policy):
    options = {"reference": "A", "bands": {"age": [40], "income": [0]}, "merge": LIMITS["merge"]}
    report = eh.audit(
        "decision", sensitive_features=["race", "age", "income"], data=rows, policy=policy, **options
    )
    assert [limit["attribute"] for limit in report.to_dict()["limits"]] == ["race", "age"]


def test_arrays_and_tallies_have_the_limits_of_the_policy(rows):
    policy = eh.fit_policy("score", "label", sensitive_features="race", data=rows, max_gap=0.1)
    expected = eh.audit("decision", data=rows, policy=policy).to_dict()["limits"]
    from_arrays = eh.audit(rows["decision"], sensitive_features=rows["race"].to_numpy(), policy=policy)
    from_tally = eh.audit(
        eh.Tally.of_decisions("decision", sensitive_features="race", data=rows), policy=policy
    )
    assert from_arrays.to_dict()["limits"] == from_tally.to_dict()["limits"] == expected


def test_a_policy_that_outputs_scores_limits_an_audit_of_scores(rows):
    policy = eh.fit_policy("score", method="quantiles", sensitive_features="race", data=rows, max_gap=0.1)
    (limit,) = eh.audit("score", kind="score", data=rows, policy=policy).to_dict()["limits"]
    assert (limit["measure"], limit["limit"], limit["verdict"]) == ("any_cutoff", 0.1, "over")


def test_a_scorecard_requires_the_groups_that_it_was_fitted_with(rows):
    groups = {"sensitive_features": "age", "bands": {"age": [40]}}
    policy = eh.fit_policy("score", "label", features=["income"], data=rows, max_gap=0.1, **groups)
    with raises_input_error("bands", "age"):
        eh.audit("decision", data=rows, policy=policy, bands={"age": [30]})
    assert eh.audit("decision", data=rows, policy=policy, **groups).passed


def test_a_weighted_policy_requires_weights(rows):
    options = {"sensitive_features": "race", "data": rows, "sample_weight": "age"}
    policy = eh.fit_policy("score", "label", max_gap=0.3, **options)
    assert eh.audit("decision", policy=policy, **options).passed
    with raises_input_error("sample_weight"):
        eh.audit("decision", policy=policy, data=rows)


def test_a_limit_does_not_pass_without_one_of_its_groups(rows):
    rows = rows.with_columns(race=pl.when(pl.col("age") > 22).then("race"))
    policy = eh.fit_policy("score", "label", sensitive_features="race", data=rows, max_gap=0.3)
    assert eh.audit("decision", policy=policy, data=rows).passed
    with raises_input_error("policy", "'A'"):
        eh.audit("decision", policy=policy, data=rows.filter(pl.col("race") != "A"))


def test_a_scorecard_supplies_its_controls(rows):
    options = {"sensitive_features": "race", "control_features": "site", "features": ["income"]}
    policy = eh.fit_policy("score", "label", data=rows, max_gap=0.4, **options)
    assert eh.audit("decision", data=rows, policy=policy).to_dict()["controls"] == ["site"]


@pytest.mark.parametrize(
    ("options", "parameter"),
    [
        ({"max_gap": 0.5}, "max_gap"),
        ({"constraints": "predictive_parity"}, "constraints"),
        ({"bands": {"age": [50]}}, "bands"),
        ({"reference": "Other"}, "reference"),
        ({"control_features": "site"}, "control_features"),
        ({"kind": "score"}, "kind"),
        ({"policy": 3}, "policy"),
    ],
)
def test_arguments_that_contradict_the_policy_are_rejected(rows, policy, options, parameter):
    with raises_input_error(parameter):
        eh.audit("decision", data=rows, **{"policy": policy} | options)


def test_the_command_gates_on_the_saved_limits(cli, rows, policy, tmp_path):
    policy.save(path := tmp_path / "policy.json")
    rows.write_csv(tmp_path / "rows.csv")
    arguments = "audit", tmp_path / "rows.csv", "--decision", "decision", "--policy", path
    exit_code, stdout, _ = cli(*arguments, "--format", "json", "--report", tmp_path / "audit.html")
    assert exit_code == 1 and "policy.json" in (tmp_path / "audit.html").read_text()
    assert json.loads(stdout)["limits"] == eh.audit("decision", data=rows, policy=path).to_dict()["limits"]
