"""The false alarm rate and the detection delay. experiments/monitor.py has the long simulations."""

from itertools import product

import numpy as np
import pytest
from scipy.stats import binom

from evenhand.monitoring.e_process import BinomialCounts, compute_e_process, compute_mixture_weights
from evenhand.stats.limits import Limit
from experiments import monitor as simulated


@pytest.mark.parametrize(("kind", "value"), [("gap", 0.0), ("gap", 0.2), ("ratio", 0.8)])
@pytest.mark.parametrize("earlier_successes", [(0, 0), (90, 10), (5, 100)])
def test_expected_e_value_is_at_most_1_on_the_null_boundary(kind, value, earlier_successes):
    limit, sizes = Limit("group", (0,), kind, value, ()), np.array([[100, 100], [7, 4]])
    e_values = np.zeros((8, 5))
    for successes in product(range(8), range(5)):
        success_counts = np.array([earlier_successes, successes], dtype=float)
        counts = BinomialCounts(sizes - success_counts, success_counts)
        e_process = compute_e_process(limit, counts, counts, np.array([0.0, 1.0]), np.ones((2, 2)), 0)
        e_values[successes] = np.exp(e_process.log_e_value[-1])
    for high in np.linspace(0.2, 1, 9):
        low = high - value if kind == "gap" else high * value
        assert binom.pmf(range(8), 7, high) @ e_values @ binom.pmf(range(5), 4, low) <= 1 + 1e-12
    assert e_values[7, 0] > 1


def test_mixture_weights_sum_to_1():
    assert 0.999 < compute_mixture_weights(np.ones(100_000, dtype=bool)).sum() <= 1


@pytest.mark.slow
@pytest.mark.parametrize("proportions", [simulated.TWO_GROUPS, simulated.SIX_GROUPS])
def test_false_alarm_rate_over_200_periods_at_the_limit(proportions):
    rng, rates = np.random.default_rng(0), simulated.make_boundary_rates(len(proportions))
    results = [
        simulated.run_monitor(simulated.simulate_counts(rng, proportions, rates), max_gap=0.05)
        for _ in range(150)
    ]
    assert np.mean([result.alarm is not None for result in results]) <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize("proportions", [simulated.TWO_GROUPS, simulated.SIX_GROUPS])
def test_late_drift_is_detected_within_18_periods(proportions):
    rng = np.random.default_rng(0)
    assert 0 < np.median([simulated.measure_delay(rng, proportions) for _ in range(60)]) <= 18


def test_returning_people_raise_no_false_alarms():
    rng = np.random.default_rng(0)
    assert np.mean([simulated.simulate_repeated_people(rng) for _ in range(20)]) <= 0.05
