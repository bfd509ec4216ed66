"""A policy that was fitted on probabilities gives no decision for a score on another scale."""

import duckdb
import numpy as np
import polars as pl
import pytest

import evenhand as eh
from tests.assertions import raises_input_error


@pytest.mark.parametrize("features", [None, ["hours"]])
def test_score_far_outside_the_fitted_range_gets_no_decision(features):
    rng = np.random.default_rng(0)
    rows = pl.DataFrame(
        {"score": rng.random(2000), "sex": rng.choice(["F", "M"], 2000), "hours": rng.random(2000)}
    )
    rows = rows.with_columns(good=pl.col("score") > rng.random(2000))
    options = {"sensitive_features": "sex", "features": features, "max_gap": 0.3}
    policy = eh.Policy.from_dict(eh.fit_policy("score", "good", data=rows, **options).to_dict())
    new_rows = rows[:4].with_columns(score=pl.Series([-0.1, 1.1, 720, -1]))
    assert policy.apply(new_rows[:2])["decision"].to_list() == [0, 1]
    for row in new_rows[2:].iter_rows(named=True):
        with raises_input_error(None, "0 to 1"):
            policy.decide(row)
        with raises_input_error(None, "0 to 1"):
            policy.apply(pl.DataFrame([row]))
    assert duckdb.from_arrow(new_rows.to_arrow()).project(policy.to_sql()).fetchall() == [
        (0,),
        (1,),
        (None,),
        (None,),
    ]
    points_policy = eh.fit_policy("score", "good", data=rows.with_columns(pl.col("score") * 800), **options)
    # On that scale -1 is a sentinel, and another negative score is valid.
    points = new_rows[:3].with_columns(score=pl.Series([720.0, -1.5, -1.0]))
    assert points_policy.apply(points)["decision"].to_list() == [1, 0, None]


@pytest.mark.parametrize("threshold", [0.7, 20, 700])
def test_limit_with_a_threshold_outside_the_scores_is_rejected(threshold):
    scores, groups = np.arange(20, 96), {"sensitive_features": ["F", "M"] * 38}
    with raises_input_error("threshold", "20 to 95"):
        eh.audit(scores, threshold=threshold, max_gap=0.2, **groups)
    tally = eh.Tally.of_decisions(scores, threshold=threshold, **groups)
    with raises_input_error("threshold", threshold):
        eh.audit(tally, max_gap=0.2)
    assert eh.audit(scores >= threshold, max_gap=0.2, **groups).to_dict()["passed"]


def test_apply_command_takes_the_score_range(cli, tmp_path):
    rows = pl.DataFrame({"score": np.arange(300.0, 850), "sex": ["F", "M"] * 275})
    policy = eh.fit_policy("score", sensitive_features="sex", selection_rate=0.5, max_gap=0.3, data=rows)
    policy.save(tmp_path / "policy.json")
    rows[:2].with_columns(score=pl.Series([700, 999])).write_csv(tmp_path / "rows.csv")
    command = "apply", tmp_path / "policy.json", tmp_path / "rows.csv", "-o", tmp_path / "out.csv"
    for score_range, expected in [("300,850", [1, None]), ("0,1000", [1, 1])]:
        assert cli(*command, "--score-range", score_range)[0] == 0
        assert pl.read_csv(tmp_path / "out.csv")["decision"].to_list() == expected
    code, _, error = cli(*command, "--score-range", "850,300")
    assert code == 2
    assert "--score-range" in error


def test_limit_with_a_tied_median_that_selects_nobody_is_rejected():
    with raises_input_error("threshold", "3 to 5"):
        eh.audit([3, 5, 5, 5] * 20, threshold="median", sensitive_features=["F", "M"] * 40, max_gap=0.2)
