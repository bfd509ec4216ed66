"""Thresholds for many attributes, which a local search finds instead of the integer program."""

from itertools import combinations, product

import numpy as np
import pytest

import evenhand as eh
from evenhand.mitigation.thresholds import threshold_search
from evenhand.mitigation.thresholds.tabu_search import ViolationFunction, run_tabu_search
from tests.markers import mark_slow


def make_rows(attributes, rows, seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(2, size=(attributes, rows))
    scores = 1 / (1 + np.exp(-rng.normal(rng.uniform(-0.6, 0.6, attributes) @ (groups - 0.5), 1.5)))
    return scores, (rng.random(rows) < scores).astype(int), {f"a{i}": g for i, g in enumerate(groups)}


@pytest.mark.parametrize(
    "options",
    mark_slow(
        [{"max_gap": 0.05}, {"min_ratio": 0.85}, {"max_gap": 0.05, "max_selection_rate": 0.3}],
        {"max_gap": 0.05, "max_selection_rate": 0.3},
    ),
)
def test_every_limit_holds_at_the_integer_programs_accuracy(options, monkeypatch):
    scores, y, groups = make_rows(6, 8_000, seed=0)

    def predict_decisions():
        policy = eh.fit_policy(scores, y, sensitive_features=groups, confidence=None, **options)
        return policy.predict(scores, sensitive_features=groups)

    decisions = predict_decisions()
    assert decisions.mean() <= options.get("max_selection_rate", 1)
    for crossed in (*combinations(groups, 1), *combinations(groups, 2), tuple(groups)):
        cell = np.ravel_multi_index([groups[name] for name in crossed], [2] * len(crossed))
        rates = np.bincount(cell, decisions) / np.bincount(cell)
        assert np.ptp(rates) <= options.get("max_gap", 1) + 1e-9
        assert rates.min() / rates.max() >= options.get("min_ratio", 0) - 1e-9
    monkeypatch.setattr(threshold_search, "_MIN_POOLS_FOR_LOCAL_SEARCH", 1000)
    assert np.mean(decisions == y) >= np.mean(predict_decisions() == y) - 0.001


@pytest.mark.parametrize("seed", range(5))
def test_the_local_search_is_feasible_and_nearly_optimal(seed):
    rng = np.random.default_rng(seed)
    pool, gains = np.repeat(np.arange(5), 3), rng.random(15) / 1000
    rates = rng.random((2, 15)) / 10
    window = ViolationFunction(np.vstack([rates, -rates]), np.array([-0.02, -0.02, 0, 0]), split_index=2)
    solutions = np.array(list(product(range(3), repeat=5))) + 3 * np.arange(5)
    within = solutions[np.ptp(rates[:, solutions].sum(axis=2), axis=0) <= 0.02]
    result = run_tabu_search([window], gains, pool, solutions[0])
    assert result.tolist() in within.tolist()
    assert gains[result].sum() >= 0.95 * gains[within].sum(axis=1).max()


def test_the_local_search_returns_none_if_infeasible():
    always_violated = ViolationFunction(np.ones((2, 4)), np.zeros(2), split_index=1)
    assert run_tabu_search([always_violated], np.ones(4), np.array([0, 0, 1, 1]), np.array([0, 2])) is None
