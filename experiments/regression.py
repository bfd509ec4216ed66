"""Measure the false findings and the coverage of adjusted differences, against a known truth.

Run `python -m experiments.regression [TRIALS [TEXT]]`, where TEXT selects the cases whose names contain it.
Each sample has 3,000 people, of whom 30% are in the minority unless a case says otherwise. A false finding is
a p-value under 0.05 where the true difference is 0; the interval then excludes 0 whenever it does not cover.
A trial without an interval counts as not covering.
"""

import sys
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from scipy.special import expit

import evenhand as eh

ROW_COUNT, MINORITY_FRACTION = 3_000, 0.3
MAX_FALSE_FINDING_RATE, MIN_COVERAGE = 0.075, 0.92
LOG_PAY_GAP = np.log(0.93)


class Sample(NamedTuple):
    """The arguments of one audit, and the true adjusted difference of its minority."""

    y_pred: np.ndarray
    options: dict
    expected: float


class Summary(NamedTuple):
    """The true difference, the mean estimate, and the fractions of trials that cover it and reject 0."""

    expected: float
    mean_estimate: float
    coverage: float
    finding_rate: float

    @property
    def meets_targets(self):
        has_false_findings = self.expected == 0 and self.finding_rate > MAX_FALSE_FINDING_RATE
        return self.coverage >= MIN_COVERAGE and not has_false_findings


def make_group_options(is_minority):
    return {"sensitive_features": {"group": np.where(is_minority, "minority", "majority")}}


def draw_minority(rng, row_count):
    return rng.random(row_count) < MINORITY_FRACTION


def draw_credit_factors(rng, is_minority):
    """Draw credit scores that are 60 points lower in the minority, and debt ratios that are 4 higher."""
    return {
        "fico": rng.normal(720 - 60 * is_minority, 55).round(),
        "dti": rng.normal(34 + 4 * is_minority, 8),
    }


# An underwriting rule maps the factors, less a penalty in credit score points, to a probability of approval.
def apply_logistic_rule(fico, dti):
    return expit((fico - 650) / 25)


def apply_kinked_rule(fico, dti):
    return expit(np.minimum(fico - 680, 0) / 15 + 2 - np.maximum(dti - 40, 0) / 4)


def apply_one_cutoff_rule(fico, dti):
    return (fico >= 660).astype(float)


def apply_two_cutoffs_rule(fico, dti):
    return ((fico >= 660) & (dti <= 43)).astype(float)


def compute_approval_probabilities(rule, factors, penalty, override_rate):
    probabilities = rule(factors["fico"] - penalty, factors["dti"])
    return override_rate + (1 - 2 * override_rate) * probabilities


@cache
def compute_marginal_effect(rule, penalty, override_rate):
    """Compute the population's change in approval rate if everyone had the minority's penalty."""
    rng = np.random.default_rng(0)
    factors = draw_credit_factors(rng, draw_minority(rng, 1_000_000))
    penalized, unpenalized = (
        compute_approval_probabilities(rule, factors, points, override_rate) for points in (penalty, 0)
    )
    return float(np.mean(penalized - unpenalized))


def simulate_underwriting(rng, rule, penalty=0, override_rate=0.0, row_count=ROW_COUNT):
    """Simulate a lender that subtracts `penalty` from the minority's credit scores."""
    is_minority = draw_minority(rng, row_count)
    factors = draw_credit_factors(rng, is_minority)
    probabilities = compute_approval_probabilities(rule, factors, penalty * is_minority, override_rate)
    options = make_group_options(is_minority) | {"adjust": factors}
    expected = compute_marginal_effect(rule, penalty, override_rate) if penalty else 0
    return Sample(rng.random(row_count) < probabilities, options, expected)


def make_pay_sample(log_pay, is_minority, factors, gap, **options):
    options |= make_group_options(is_minority) | {"kind": "amount", "log": True, "adjust": factors}
    return Sample(np.exp(10.5 + log_pay + gap * is_minority), options, float(np.expm1(gap)))


def simulate_curved_pay(rng, curvature, gap=0.0, row_count=ROW_COUNT):
    """Simulate log pay that is quadratic in tenure, which varies more in the majority."""
    is_minority = draw_minority(rng, row_count)
    tenure = rng.normal(18, np.where(is_minority, 6, 10)).clip(0, 45)
    log_pay = (0.06 if curvature < 0 else 0) * tenure + curvature * tenure**2 + rng.normal(0, 0.2, row_count)
    return make_pay_sample(log_pay, is_minority, {"tenure": tenure}, gap)


def simulate_thin_overlap(rng, gap=0.0, row_count=ROW_COUNT):
    """Simulate jobs that are segregated, but for six people of the minority whose pay varies more."""
    is_minority = np.arange(row_count) < row_count * MINORITY_FRACTION
    is_overlapping = np.arange(row_count) < 6
    job = rng.integers(0, 5, row_count) + 5 * (is_minority & ~is_overlapping)
    log_pay = -0.05 * job + rng.normal(0, np.where(is_minority, 0.3, 0.15))
    return make_pay_sample(log_pay, is_minority, {"job": np.char.add("job ", job.astype(str))}, gap)


def simulate_clusters(rng, kind, gap=0.0, row_count=ROW_COUNT):
    """Simulate twenty sites, each with its own share of the minority and its own unexplained level."""
    site = rng.integers(0, 20, row_count)
    is_minority = rng.random(row_count) < rng.uniform(0.05, 0.55, 20)[site]
    years, site_levels = rng.normal(-0.5 * is_minority, 1), rng.normal(0, 0.1, 20)[site]
    log_pay = 0.1 * years + site_levels
    if kind == "amount":
        log_pay += rng.normal(0, 0.15, row_count)
        return make_pay_sample(log_pay, is_minority, {"years": years}, gap, cluster=site)
    options = make_group_options(is_minority) | {"adjust": {"years": years}, "cluster": site}
    return Sample(rng.random(row_count) < expit(8 * log_pay), options, 0)


def simulate_probabilities(rng, kind, penalty=0, row_count=ROW_COUNT):
    """Simulate calibrated probabilities, from a signal that is independent of the factors in each group."""
    is_minority = draw_minority(rng, row_count)
    signal = rng.normal(2.2 * is_minority, 1)
    minority_probability = expit(2.2 * (signal - 1.1) + np.log(MINORITY_FRACTION / (1 - MINORITY_FRACTION)))
    factors = draw_credit_factors(rng, is_minority)
    probabilities = {"minority": minority_probability, "majority": 1 - minority_probability}
    options = {"group_probabilities": {"group": probabilities}, "adjust": factors, "kind": kind}
    if kind == "amount":
        rates = 14 - (factors["fico"] - penalty * is_minority) / 100 + rng.normal(0, 0.4, row_count)
        return Sample(rates, options, penalty / 100)
    approved = rng.random(row_count) < apply_logistic_rule(factors["fico"] - penalty * is_minority, None)
    return Sample(
        approved, options, compute_marginal_effect(apply_logistic_rule, penalty, 0) if penalty else 0
    )


def build_cases():
    underwriting = {
        "Logistic": {"rule": apply_logistic_rule},
        "Kinked": {"rule": apply_kinked_rule},
        "One cutoff": {"rule": apply_one_cutoff_rule},
        "One cutoff, 5% overrides": {"rule": apply_one_cutoff_rule, "override_rate": 0.05},
        "Two cutoffs": {"rule": apply_two_cutoffs_rule},
        "Two cutoffs, 5% overrides": {"rule": apply_two_cutoffs_rule, "override_rate": 0.05},
    }
    penalty, gap = {"penalty": 15}, {"gap": LOG_PAY_GAP}
    simulations = {
        **{name: (partial(simulate_underwriting, **rule), penalty) for name, rule in underwriting.items()},
        "Concave pay": (partial(simulate_curved_pay, curvature=-0.0011), gap),
        "Convex pay": (partial(simulate_curved_pay, curvature=0.0008), gap),
        "Thin overlap": (simulate_thin_overlap, gap),
        "20 clusters, pay": (partial(simulate_clusters, kind="amount"), gap),
        "20 clusters, decisions": (partial(simulate_clusters, kind="decision"), None),
        "Probabilities, decisions": (partial(simulate_probabilities, kind="decision"), penalty),
        "Probabilities, prices": (partial(simulate_probabilities, kind="amount"), penalty),
    }
    cases = {}
    for name, (simulate, gap_options) in simulations.items():
        cases[f"{name}; no gap"] = simulate
        if gap_options:
            cases[f"{name}; true gap"] = partial(simulate, **gap_options)
    return cases


CASES = build_cases()


def audit_sample(sample, **options):
    return eh.audit(sample.y_pred, reference="majority", **sample.options | options)


def get_minority(report):
    return report.to_dict()["attributes"]["group"]["groups"]["minority"]


def summarize_trials(simulate, trial_count):
    estimates = []
    for seed in range(trial_count):
        sample = simulate(np.random.default_rng(seed))
        minority = get_minority(audit_sample(sample))
        difference = minority["adjusted_difference"]
        estimates.append(
            [*(difference[key] for key in ("value", "low", "high")), minority["adjusted_p_value"]]
        )
    value, low, high, p_value = np.array(estimates, dtype=float).T
    coverage = np.mean((low <= sample.expected) & (sample.expected <= high))
    return Summary(sample.expected, np.nanmean(value), coverage, np.mean(p_value < 0.05))


def main(trial_count="200", text=""):
    print("| Case | True difference | Mean estimate | Coverage | p < 0.05 | Targets |")
    print("|---|--:|--:|--:|--:|---|")
    for name, simulate in CASES.items():
        if text in name:
            summary = summarize_trials(simulate, int(trial_count))
            print(
                f"| {name} | {summary.expected:.3f} | {summary.mean_estimate:z.3f} | "
                f"{summary.coverage:.1%} | {summary.finding_rate:.1%} | "
                f"{'met' if summary.meets_targets else '**missed**'} |",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
