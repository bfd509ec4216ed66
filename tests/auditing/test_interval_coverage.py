"""The coverage and the width of the confidence intervals of decisions."""

import numpy as np
import pytest
from scipy import stats

import evenhand as eh
from experiments.audit_coverage import SCENARIOS, audit_attribute, is_covered
from tests.auditing.helpers import audit_counts

TRIAL_COUNT = 200
# An interval with 95% coverage falls below this with probability 1 in 10,000.
MIN_COVERAGE = stats.binom.ppf(1e-4, TRIAL_COUNT, 0.95) / TRIAL_COUNT


@pytest.mark.slow
@pytest.mark.parametrize("name", SCENARIOS)
def test_intervals_cover_the_truth(name):
    simulate, *settings = SCENARIOS[name]
    assert min(simulate(*settings, TRIAL_COUNT, np.random.default_rng(1)).values()) >= MIN_COVERAGE


def test_a_large_sample_gap_interval_has_the_normal_width():
    gap = audit_counts(a=(3000, 10_000), b=(4000, 10_000)).to_dict()["attributes"]["g"]["gaps"][
        "selection_rate"
    ]
    assert gap["high"] - gap["low"] == pytest.approx(2 * 1.96 * np.sqrt((0.21 + 0.24) / 10_000), rel=0.02)


def test_a_weighted_interval_has_the_linearized_width(adult):
    women = adult.filter(sex="Female")
    is_selected, weight = women["score"].to_numpy() >= 0.5, women["fnlwgt"].to_numpy()
    error = np.linalg.norm(weight * (is_selected - np.average(is_selected, weights=weight))) / weight.sum()
    report = eh.audit("score", threshold=0.5, sensitive_features="sex", sample_weight="fnlwgt", data=adult)
    rate = report.to_dict()["attributes"]["sex"]["groups"]["Female"]["selection_rate"]
    assert rate["high"] - rate["low"] == pytest.approx(2 * 1.96 * error, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("size", [3, 200])
def test_intervals_of_derived_measures_cover_the_truth(size):
    rng, groups, covered = np.random.default_rng(1), np.repeat(["a", "b"], [size, 400]), []
    proportion, scale = size / (size + 400), np.where(groups == "a", 2, 1)
    deviation = np.sqrt(4 * proportion + 1 - proportion + proportion * (1 - proportion) * 0.5**2)
    rate_difference = 0.5 - stats.norm.cdf(-0.25)
    truths = {
        "standardized_mean_difference": -0.5 / deviation,
        "discrimination": rate_difference,
        "shortfall": rate_difference * size * (1 - proportion),
    }
    for _ in range(TRIAL_COUNT):
        scores = rng.normal(-0.5 * (groups == "a"), scale)
        result = audit_attribute(scores, groups, threshold=0, reference="b")["groups"]["a"]
        covered.append([is_covered(result[measure], truth) for measure, truth in truths.items()])
    assert np.mean(covered, axis=0).min() >= MIN_COVERAGE
