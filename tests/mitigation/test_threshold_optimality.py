"""The optimizers against an enumeration of all combinations of thresholds."""

from itertools import product

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog

import evenhand as eh

OUTCOMES_BY_CONSTRAINT = {
    "demographic_parity": [(0, 1)],
    "true_positive_rate_parity": [(1,)],
    "false_positive_rate_parity": [(0,)],
    "equalized_odds": [(0,), (1,)],
}


def enumerate_policies(scores, cell):
    cuts = [
        [*np.unique(scores[cell == c]), np.inf] if (cell == c).any() else [0] for c in range(cell.max() + 1)
    ]
    return scores >= np.array(list(product(*cuts)))[:, cell]


def compute_max_gaps(decisions, y, weight, groups, stratum, options):
    """Return each policy's largest gap, or one minus its lowest ratio."""
    worst = np.zeros(len(decisions))
    for group, outcomes, level in product(
        groups.values(), OUTCOMES_BY_CONSTRAINT[options["constraints"]], np.unique(stratum)
    ):
        members = [
            weight * (group == g) * np.isin(y, outcomes) * (stratum == level) for g in np.unique(group)
        ]
        if len(members := [member / member.sum() for member in members if member.any()]) > 1:
            rates = decisions @ np.array(members).T
            if "min_ratio" in options:
                rates = (1 - rates if options["adverse"] else rates).round(13)
                rates = rates / np.maximum(rates.max(axis=1, keepdims=True), 1e-300)
            worst = np.maximum(worst, np.ptp(rates, axis=1))
    return worst


@pytest.mark.slow
@settings(max_examples=300)
@given(
    seed=st.integers(0, 10**6),
    layout=st.sampled_from(["two groups", "four groups", "two attributes", "strata"]),
    constraints=st.sampled_from(list(OUTCOMES_BY_CONSTRAINT)),
    limit=st.sampled_from(
        [("max_gap", 0), ("max_gap", 0.1), ("max_gap", 0.25), ("min_ratio", 0.8), ("min_ratio", 0.5)]
    ),
    adverse=st.booleans(),
    weighted=st.booleans(),
    term=st.sampled_from(
        [{}, {}, {"level_up": True}, {"max_selection_rate": 0.4}, {"false_negative_cost": 3}]
    ),
)
def test_the_policy_is_the_global_optimum(seed, layout, constraints, limit, adverse, weighted, term):
    rng, rows = np.random.default_rng(seed), 32
    cell = np.arange(rows) % (2 if layout == "two groups" else 4)
    scores = np.clip(rng.integers(1, 8, rows) + cell % 3 - 1, 1, 8) / 9
    y = np.append([0, 1], rng.random(rows - 2) < scores[2:] ** 1.3).astype(int)
    weight = rng.integers(1, 4, rows) if weighted else np.ones(rows)
    groups = {"two attributes": {"a": cell % 2, "b": cell // 2}, "strata": {"a": cell % 2}}.get(
        layout, {"a": cell}
    )
    stratum = cell // 2 if layout == "strata" else np.zeros(rows)
    columns = {"sensitive_features": groups, "control_features": stratum if layout == "strata" else None}
    options = {"constraints": constraints, limit[0]: limit[1], "adverse": adverse, **term}

    utilities = weight * np.where(y, term.get("false_negative_cost", 1), -1)
    decisions = enumerate_policies(scores, cell)
    favorable = decisions != adverse
    allowed = favorable @ weight <= term.get("max_selection_rate", 1) * weight.sum() + 1e-9
    if "level_up" in term:
        allowed &= (favorable >= ((scores >= 0.5) != adverse)).all(axis=1)
    gaps, values = compute_max_gaps(decisions, y, weight, groups, stratum, options), decisions @ utilities
    within = allowed & (gaps <= (limit[1] if limit[0] == "max_gap" else 1 - limit[1]) + 1e-9)
    constant = values[allowed & (decisions.all(axis=1) | ~decisions.any(axis=1))].max()
    best, attainable = values[within].max(), values[allowed].max() - constant

    def run_fit():
        weights = weight if weighted else None
        return eh.fit_policy(
            scores, y, confidence=None, intersections=False, sample_weight=weights, **columns, **options
        )

    if attainable <= 0 or best - constant < attainable / 10 - 1e-9:
        with pytest.raises(eh.InfeasibleError):
            run_fit()
    else:
        result = run_fit().predict(scores, **columns)
        (index, *_) = np.flatnonzero((decisions == result).all(axis=1))
        assert within[index]
        assert values[index] == best
        assert gaps[index] == pytest.approx(gaps[within & (values == best)].min(), abs=1e-4)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("constraints", list(OUTCOMES_BY_CONSTRAINT))
def test_many_distinct_scores_give_the_optimal_pair_of_thresholds(seed, constraints):
    rng = np.random.default_rng(seed)
    group = np.arange(1200) % 2
    scores = 1 / (1 + np.exp(-rng.normal(group - 0.5, 1.2 + 0.5 * group)))
    y = (rng.random(1200) < scores).astype(int)
    ranked = [y[group == g][np.argsort(-scores[group == g])] for g in (0, 1)]
    counts = [np.cumsum(np.vstack([[0, 0], np.eye(2)[labels]]), axis=0) for labels in ranked]
    gain = (counts[0] @ [-1, 1])[:, None] + counts[1] @ [-1, 1]
    for outcomes in OUTCOMES_BY_CONSTRAINT[constraints]:
        first, second = (c[:, outcomes].sum(axis=1) / c[-1, outcomes].sum() for c in counts)
        gain[np.abs(first[:, None] - second) > 0.05 + 1e-12] = -np.inf
    policy = eh.fit_policy(scores, y, sensitive_features=group, constraints=constraints, confidence=None)
    assert policy.predict(scores, sensitive_features=group) @ (2 * y - 1) == gain.max()


@pytest.mark.slow
@settings(max_examples=150)
@given(
    seed=st.integers(0, 10**6),
    groups=st.integers(2, 4),
    limit=st.sampled_from([("max_gap", 0.05), ("max_gap", 0.15), ("min_ratio", 0.9)]),
    term=st.sampled_from([{}, {}, {"adverse": True}, {"max_selection_rate": 0.4}]),
)
@example(seed=619, groups=2, limit=("max_gap", 0.05), term={"max_selection_rate": 0.4})
def test_predictive_parity_finds_the_best_policy_that_selects_from_every_group(seed, groups, limit, term):
    rng, rows = np.random.default_rng(seed), 24 * groups
    group = np.arange(rows) % groups
    scores = np.clip(rng.integers(1, 8, rows) + group % 3 - 1, 1, 8) / 9
    y = (rng.random(rows) < scores ** (1 + group / 2)).astype(int)
    decisions, member = enumerate_policies(scores, group), np.eye(groups)[group]
    values = decisions @ (2 * y - 1)
    with np.errstate(invalid="ignore"):
        precision = (decisions * y) @ member / (decisions @ member)
        lowest, highest = precision.min(axis=1), precision.max(axis=1)
    within = (
        highest - lowest <= limit[1] + 1e-9 if limit[0] == "max_gap" else lowest >= limit[1] * highest - 1e-9
    )
    affordable = decisions.mean(axis=1) <= term.get("max_selection_rate", 1) + 1e-9
    constant = values[affordable & (decisions.all(axis=1) | ~decisions.any(axis=1))].max()
    best, attainable = values[within & affordable].max(initial=-rows), values[affordable].max() - constant

    def run_fit():
        options = {"constraints": "predictive_parity", limit[0]: limit[1], **term}
        return eh.fit_policy(scores, y, sensitive_features=group, confidence=None, **options)

    if attainable <= 0 or best - constant < attainable / 10 - 1e-9:
        with pytest.raises(eh.InfeasibleError):
            run_fit()
    else:
        (index, *_) = np.flatnonzero(
            (decisions == run_fit().predict(scores, sensitive_features=group)).all(axis=1)
        )
        assert within[index]
        assert values[index] == best


@pytest.mark.parametrize("constraints", list(OUTCOMES_BY_CONSTRAINT))
def test_the_lottery_reaches_the_best_mixture_of_policies(constraints):
    rng = np.random.default_rng(1)
    group = np.arange(300) % 3
    scores = np.clip(rng.integers(1, 6, 300) + group - 1, 1, 5) / 6
    y = (rng.random(300) < scores).astype(int)
    decisions = enumerate_policies(scores, group)
    rows = []
    for outcomes in OUTCOMES_BY_CONSTRAINT[constraints]:
        rates = [decisions[:, (group == g) & np.isin(y, outcomes)].mean(axis=1) for g in range(3)]
        rows += [first - second for first, second in product(rates, rates)]
    accuracy = (decisions == y).mean(axis=1)
    best = -linprog(-accuracy, rows, np.full(len(rows), 0.02), [np.ones(len(accuracy))], [1]).fun
    policy = eh.fit_policy(
        scores,
        y,
        sensitive_features=group,
        constraints=constraints,
        max_gap=0.02,
        confidence=None,
        lottery=True,
    )
    sampled = policy.predict(
        np.tile(scores, 300), sensitive_features=np.tile(group, 300), ids=np.arange(90_000)
    )
    assert policy.summary["after"]["accuracy"] == pytest.approx(best, abs=1e-8)
    assert np.mean(sampled == np.tile(y, 300)) == pytest.approx(best, abs=0.004)
    assert (
        compute_max_gaps(
            sampled.reshape(300, -1).mean(axis=0)[None],
            y,
            np.ones(300),
            {"a": group},
            np.zeros(300),
            {"constraints": constraints},
        )
        < 0.03
    )
