"""A fixed selection rate is either met or infeasible."""

import numpy as np
import polars as pl
import pytest

import evenhand as eh


def test_selecting_nobody_does_not_satisfy_a_fixed_rate(data_dir):
    people = pl.read_csv(data_dir / "compas" / "compas.csv")
    options = {"data": people, "sensitive_features": "sex", "min_ratio": 0.8, "selection_rate": 0.1}
    with pytest.raises(eh.InfeasibleError, match="lottery"):
        eh.fit_policy("decile_score", "two_year_recid", **options)
    policy = eh.fit_policy("decile_score", "two_year_recid", lottery=True, **options)
    assert policy.summary["after"]["selection_rate"] == pytest.approx(0.1, abs=0.002)


@pytest.mark.slow
def test_small_cells_cause_no_shortfall_from_a_fixed_rate(adult):
    policy = eh.fit_policy(
        "score",
        "label",
        data=adult,
        sensitive_features=["sex", "race", "age", "marital_status"],
        bands={"age": [25, 40, 62]},
        merge={"marital_status": {"Married": ["Married-AF-spouse", "Married-civ-spouse"]}},
        max_gap=0.1,
        selection_rate=0.2,
    )
    assert policy.summary["after"]["selection_rate"] == pytest.approx(0.2, abs=0.002)


@pytest.fixture(scope="module")
def applicants():
    rng = np.random.default_rng(1)
    is_male = rng.random(6000) < 0.5
    scores = 1 / (1 + np.exp(-rng.normal(1.2 * is_male - 0.6, 1.5)))
    labels, hours = rng.random(6000) < scores, rng.normal(32 + 10 * is_male, 6).round()
    return pl.DataFrame({"score": scores, "label": labels, "is_male": is_male, "hours": hours})


def fit_scorecard(rows, **options):
    return eh.fit_policy(
        "score", "label", sensitive_features="is_male", features=["hours"], data=rows, **options
    )


@pytest.mark.parametrize("selection_rate", ["today", 0.5])
def test_a_scorecard_far_below_a_fixed_rate_is_infeasible(applicants, selection_rate):
    # Increasing points widen the gap, so only a selection rate of about 6% is within max_gap=0.1.
    options = {"selection_rate": selection_rate, "monotone": {"hours": "increasing"}}
    with pytest.raises(eh.InfeasibleError, match=r"cannot close the gap.*change selection_rate") as raised:
        fit_scorecard(applicants, max_gap=0.1, **options)
    assert raised.value.closest == pytest.approx(0.31, abs=0.04)  # the score's own gap at this rate
    policy = fit_scorecard(applicants, max_gap=raised.value.closest, **options)
    assert policy.summary["after"]["selection_rate"] == pytest.approx(0.5, abs=0.02)


def test_ties_may_reduce_a_scorecard_selection_rate_by_a_tenth_at_most(applicants):
    rows = applicants.with_columns(pl.col("score").rank().sub(1).floordiv(1500) / 4)  # four equal ties
    policy = fit_scorecard(rows, max_gap=0.5, selection_rate=0.54)
    assert policy.summary["after"]["selection_rate"] == pytest.approx(0.5, abs=0.015)
    assert any("instead of 54.0%" in note for note in policy.notes)
    with pytest.raises(eh.InfeasibleError, match=r"selection_rate=0\.7 cannot be met.*tied"):
        fit_scorecard(rows, max_gap=0.5, selection_rate=0.7)
