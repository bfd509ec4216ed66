"""A higher score never loses a selection; and the approximations for large tables are accurate."""

import duckdb
import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evenhand as eh
from evenhand.mitigation.scorecard import ridge, scorecard_search
from evenhand.mitigation.scorecard.sampling import ScorecardSample
from experiments.populations import Trials, simulate_population
from experiments.scorecards import SETTINGS, WEAK_FEATURES, evaluate_on_splits

SCORES = np.linspace(0, 1, 201)


def make_nonmonotone_rows(rng, size, male_shares):
    """Return rows for which rejecting some high scorers would increase the constrained utility."""
    score, job = rng.random(size), rng.integers(2, size=size)
    male = rng.random(size) < np.reshape(male_shares, (2, 3))[job, (3 * score).astype(int)]
    return pl.DataFrame({"score": score, "job": job, "male": male, "y": rng.random(size) < score})


@pytest.mark.slow
@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 1000),
    male_shares=st.tuples(*(st.floats(low, low + 0.35) for low in (0.1, 0.2, 0.1, 0.3, 0.6, 0.45))),
    power=st.sampled_from([1, 12]),
    options=st.sampled_from(
        [{}, {"adverse": True}, {"level_up": True}, {"constraints": "equal_opportunity"}]
    ),
)
def test_with_the_same_features_a_higher_score_never_loses_a_selection(seed, male_shares, power, options):
    rows = make_nonmonotone_rows(np.random.default_rng(seed), 3000, male_shares)
    policy = eh.fit_policy(
        rows["score"] ** power,
        rows["y"],
        sensitive_features=rows["male"],
        features=rows.select("job"),
        max_gap=0.1,
        confidence=None,
        **options,
    )
    for job in (0, 1, None):
        decisions = policy.predict(SCORES**power, features={"job": [job] * len(SCORES)})
        assert (np.diff(decisions) >= 0).all()


def test_a_score_transform_is_monotone_and_the_same_in_sql(adult):
    fitted = eh.fit_policy(
        "score", "label", sensitive_features="sex", features=WEAK_FEATURES, data=adult, max_gap=0.03
    )
    policy, rows = eh.Policy.from_dict(fitted.to_dict()), adult[:500]
    assert policy.certified
    assert (np.diff(policy.rule.compute_base_points(SCORES)) >= 0).all()
    assert policy.rule.compute_base_points(np.array([0.5])) < 0.3
    applied = policy.apply(duckdb.from_arrow(rows.to_arrow())).pl()
    assert applied["decision"].to_list() == fitted.predict(rows["score"], features=rows).tolist()
    assert applied["reason"].to_list() == fitted.explain(rows["score"], features=rows)


@pytest.mark.slow
def test_weak_features_of_adult_come_near_a_booster_with_one_threshold_each(adult):
    results = evaluate_on_splits(adult, *SETTINGS["Without relationship and marital status"], 4)
    accuracy, gap, _ = np.mean(results, axis=0)
    assert accuracy > 0.827
    assert gap < 0.03


@pytest.mark.slow
def test_one_good_proxy_is_certified_every_time():
    result = Trials(
        simulate_population(size=50_000), ["a0"], 4_000, {"max_gap": 0.08, "features": ["proxy0"]}
    ).run_fits(40)
    assert result["certified"] == 1


def fit_three_groups(features, rows):
    rng = np.random.default_rng(0)
    group = rng.choice(3, rows, p=[0.6, 0.25, 0.15])
    X = {f"x{j}": rng.normal((group == j % 3) * 1.5 / (1 + j) ** 0.5, 1) for j in range(features)}
    score = 1 / (1 + np.exp(-rng.normal(0.5 - group / 2, 1.5)))
    policy = eh.fit_policy(score, rng.random(rows) < score, sensitive_features=group, features=X, max_gap=0.1)
    assert policy.certified
    return policy.predict(score, features=X), score


@pytest.mark.slow
def test_optimizing_on_a_subsample_is_as_accurate(monkeypatch):
    approximate, score = fit_three_groups(3, 200_000)
    monkeypatch.setattr(scorecard_search, "_SUBSAMPLE_SIZE", 10**9)
    exact_result, _ = fit_three_groups(3, 200_000)
    assert abs(np.mean((approximate - exact_result) * (2 * score - 1))) < 0.001


def test_a_wide_table_is_certified_and_gets_nearly_the_exact_regressions(monkeypatch):
    fit_three_groups(40, 20_000)
    rng, rows, sizes = np.random.default_rng(0), 5_000, [12] * 40
    shared = rng.normal(size=rows)  # the features are related, and their levels of very unequal size
    levels = [np.clip(np.exp(shared / 2 + rng.normal(size=rows) / 2) * 2, 0, 11).astype(int) for _ in sizes]
    ones = np.ones(rows)
    sample = ScorecardSample(1, np.zeros(rows, int), ones, ones[:, None], levels, ones, ones, None)
    target, weight, trend = shared + rng.normal(size=rows), rng.random(rows), rng.normal(size=rows)

    def compute_fitted_values():
        regression = ridge.LevelRegression(sample, sizes, weight, trend)
        moments, variation = regression.compute_moments(target)
        axes = regression.compute_principal_axes(moments[:, None])
        return (
            sample.build_design_matrix(sizes)
            @ axes.eigenvectors
            @ regression.solve_coefficients(axes, moments, variation)
        )

    def fit_both_solvers():
        monkeypatch.setattr(ridge, "_MAX_DENSE_FEATURES", 30)
        approximate = compute_fitted_values()
        monkeypatch.setattr(ridge, "_MAX_DENSE_FEATURES", 40)
        return approximate, compute_fitted_values()

    # Each picks its own penalty, and must come as near to the truth. At one penalty they must agree.
    approximate, exact = fit_both_solvers()
    assert np.std(approximate - shared) < 1.02 * np.std(exact - shared)
    monkeypatch.setattr(ridge, "_PENALTIES", np.array([100.0]))
    approximate, exact = fit_both_solvers()
    assert 0 < np.std(approximate - exact) < 0.01 * np.std(exact)


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_floats_get_the_levels_of_the_same_numbers_in_a_list(kind):
    rows = simulate_population(size=6_000)
    hours = np.where(rows["weight"] > 3, np.nan, rows["proxy0"] + rows["weight"].round(1)).astype(kind)
    result = [
        eh.fit_policy(
            rows["score"], rows["label"], sensitive_features=rows["a0"], features={"h": h}, max_gap=0.2
        )
        for h in (hours, [None if np.isnan(item) else float(item) for item in hours])
    ]
    assert result[0].rule == result[1].rule
