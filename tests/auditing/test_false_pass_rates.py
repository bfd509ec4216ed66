"""Simulated pass rates: at most 5% if a limit is exceeded, and at least 90% for a fair model."""

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from tests.auditing.populations import (
    MAJORITY_RATE,
    PROBABILITIES,
    compute_hiding_rate,
    make_population,
    make_proxy_population,
    sample_counts,
    sample_reapplications,
    target_rejected_minority,
)

pytestmark = pytest.mark.slow

TRIAL_COUNT = 200
MAX_FALSE_PASS_RATE = 0.05
MIN_POWER = 0.9
LIMITS = [{"max_gap": 0.05}, {"min_ratio": 0.8}]
# A minority rate well beyond each limit, and one just beyond it.
VIOLATIONS = [(LIMITS[0], 0.5), (LIMITS[0], 0.548), (LIMITS[1], 0.42), (LIMITS[1], 0.478)]


def simulate_pass_rate(population, **options):
    rng = np.random.default_rng(0)
    options = options if "group_probabilities" in options else options | {"sensitive_features": "race"}
    samples = (sample_counts(population, rng) for _ in range(TRIAL_COUNT))
    return np.mean([eh.audit("selected", counts="n", data=sample, **options).passed for sample in samples])


@pytest.mark.parametrize(("limit", "minority_rate"), VIOLATIONS, ids=str)
class TestExceededLimit:
    @pytest.mark.parametrize("hidden_fraction", [0.2, 1.0])
    def test_missing_decisions_of_the_rejected_minority(self, limit, minority_rate, hidden_fraction):
        missing_rate = hidden_fraction * compute_hiding_rate(minority_rate)
        population = make_population(minority_rate, get_missing_rate=target_rejected_minority(missing_rate))
        assert simulate_pass_rate(population, **limit) <= MAX_FALSE_PASS_RATE

    @pytest.mark.parametrize("other_rate", [0.0, 0.1])
    @pytest.mark.parametrize("hidden_fraction", [0.2, 1.0])
    def test_unknown_race_of_the_rejected_minority(self, limit, minority_rate, hidden_fraction, other_rate):
        unknown_rate = other_rate + (1 - other_rate) * hidden_fraction * compute_hiding_rate(minority_rate)
        population = make_population(
            minority_rate, get_unknown_rate=target_rejected_minority(unknown_rate, other_rate)
        )
        assert simulate_pass_rate(population, **limit) <= MAX_FALSE_PASS_RATE

    def test_reapplications_of_the_rejected_majority(self, limit, minority_rate):
        rng = np.random.default_rng(0)
        mean_repeats = (MAJORITY_RATE / minority_rate - 1) / (1 - MAJORITY_RATE)  # equalizes the rows' rates
        samples = (sample_reapplications(minority_rate, mean_repeats, rng) for _ in range(TRIAL_COUNT))
        reports = (
            eh.audit("selected", sensitive_features="race", person="id", data=sample, **limit)
            for sample in samples
        )
        assert np.mean([report.passed for report in reports]) <= MAX_FALSE_PASS_RATE


@pytest.mark.parametrize("true_gap", [0.083, 0.052])
@pytest.mark.parametrize("kind", ["max_gap", "min_ratio"])
def test_a_penalty_that_an_area_bonus_offsets_rarely_passes(kind, true_gap):
    population = make_proxy_population(true_gap)
    selection_rate = (pl.col("probability") * pl.col("selected")).sum() / pl.col("probability").sum()
    majority_rate = population.filter(is_minority=0).select(selection_rate).item()
    limit = {kind: 0.05 if kind == "max_gap" else 1 - 0.05 / majority_rate}
    options = {"group_probabilities": PROBABILITIES, "geography": "area", "accept_proxy_assumptions": True}
    assert simulate_pass_rate(population, **options, **limit) <= MAX_FALSE_PASS_RATE


@pytest.mark.parametrize("limit", LIMITS, ids=str)
class TestFairModel:
    def test_one_percent_of_predictions_missing_at_random(self, limit):
        population = make_population(MAJORITY_RATE, get_missing_rate=lambda *_: 0.01)
        assert simulate_pass_rate(population, **limit) >= MIN_POWER

    def test_ten_percent_of_groups_unknown_at_random(self, limit):
        population = make_population(MAJORITY_RATE, get_unknown_rate=lambda *_: 0.1)
        assert simulate_pass_rate(population, **limit) >= MIN_POWER

    def test_probabilities_with_a_geography(self, limit):
        options = {
            "group_probabilities": PROBABILITIES,
            "geography": "area",
            "accept_proxy_assumptions": True,
        }
        assert simulate_pass_rate(make_proxy_population(0), **options, **limit) >= MIN_POWER


def simulate_pay_pass_rate(sample_pay, true_gap, select_missing):
    """Audit samples of 20,000 people against a limit of 5%. Group 1 is paid `true_gap` less."""
    rng, passes = np.random.default_rng(0), []
    for _ in range(TRIAL_COUNT // 2):
        group = rng.integers(0, 2, 20_000)
        pay = sample_pay(rng, len(group)) * (1 - true_gap * group)
        pay[select_missing(rng, pay, group)] = np.nan
        passes.append(
            eh.audit(pay, sensitive_features=group, kind="amount", max_gap="5%", reference=0).passed
        )
    return np.mean(passes)


@pytest.mark.parametrize(
    "sample_pay",
    [lambda rng, size: rng.lognormal(0, 0.5, size), lambda rng, size: 1 + rng.pareto(1.8, size)],
    ids=["log-normal", "Pareto"],
)
@pytest.mark.parametrize("other_group", ["complete", "random", "lowest"])
@pytest.mark.parametrize("fraction", [0.005, 0.03])
def test_missing_amounts_of_the_highest_paid_do_not_hide_a_gap(sample_pay, other_group, fraction):
    def select_missing(rng, pay, group):
        is_missing = {
            "complete": False,
            "random": rng.random(len(pay)) < fraction,
            "lowest": pay < np.quantile(pay[group == 1], fraction),
        }[other_group]
        return np.where(group, is_missing, pay > np.quantile(pay[group == 0], 1 - fraction))

    assert simulate_pay_pass_rate(sample_pay, 0.1, select_missing) <= MAX_FALSE_PASS_RATE


def test_fair_pay_passes_with_amounts_missing_at_random():
    pass_rate = simulate_pay_pass_rate(
        lambda rng, size: rng.lognormal(0, 0.35, size), 0, lambda rng, pay, _: rng.random(len(pay)) < 0.01
    )
    assert pass_rate >= MIN_POWER
