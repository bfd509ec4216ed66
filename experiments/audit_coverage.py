"""Measure the coverage of the audit's 95% confidence intervals in populations with known rates.

Run with `python -m experiments.audit_coverage [TRIALS]`.
"""

import sys
from collections import defaultdict

import numpy as np

import evenhand as eh


def is_covered(estimate, truth):
    high = np.inf if estimate["high"] is None else estimate["high"]
    return estimate["low"] is not None and estimate["low"] - 1e-12 <= truth <= high + 1e-12


class CoverageCounter:
    """A record of which intervals of one attribute contain the true `rates`, over many samples."""

    def __init__(self, rates):
        self.rates, self.indicators = rates, defaultdict(list)

    def add_table(self, table):
        max_rate, min_rate = max(self.rates.values()), min(self.rates.values())
        self.indicators["gap"].append(is_covered(table["gaps"]["selection_rate"], max_rate - min_rate))
        self.indicators["lowest ratio"].append(is_covered(table["lowest_impact_ratio"], min_rate / max_rate))
        for name, group in table["groups"].items():
            self.indicators["rate", name].append(is_covered(group["selection_rate"], self.rates[name]))
            self.indicators["ratio", name].append(
                is_covered(group["impact_ratio"], self.rates[name] / max_rate)
            )

    def compute_coverage(self):
        """Return the coverage of each statistic; for rates and ratios, the minimum over the groups."""
        min_coverage = {}
        for key, indicators in self.indicators.items():
            kind = key if isinstance(key, str) else key[0]
            min_coverage[kind] = min(min_coverage.get(kind, 1), np.mean(indicators))
        return {kind: min_coverage[kind] for kind in ("rate", "gap", "ratio", "lowest ratio")}


def audit_attribute(decisions, groups, **options):
    return eh.audit(decisions, sensitive_features={"g": groups}, **options).to_dict()["attributes"]["g"]


def label_rates(rates):
    return {str(index): rate for index, rate in enumerate(rates)}


def simulate_unweighted(sizes, rates, trials, rng):
    coverage, sizes = CoverageCounter(label_rates(rates)), np.array(sizes)
    decisions, groups = np.repeat([1, 0], len(sizes)), np.tile(np.arange(len(sizes)), 2)
    for _ in range(trials):
        selected = rng.binomial(sizes, rates)
        coverage.add_table(
            audit_attribute(decisions, groups, counts=np.concatenate([selected, sizes - selected]))
        )
    return coverage.compute_coverage()


def simulate_weighted(size, rates, trials, rng):
    """Simulate selected rows sampled at a fifth of the others' rate, with lognormal noise in the weights."""
    coverage, rates = CoverageCounter(label_rates(rates)), np.array(rates)
    groups = np.repeat(np.arange(len(rates)), size)
    sample_rates = rates / (rates + 5 * (1 - rates))
    for _ in range(trials):
        decisions = rng.random(len(groups)) < sample_rates[groups]
        weights = np.where(decisions, 5, 1) * rng.lognormal(0, 0.7, len(groups))
        coverage.add_table(audit_attribute(decisions, groups, sample_weight=weights))
    return coverage.compute_coverage()


def simulate_stratified(strata, stratum_size, lift, trials, rng):
    """Simulate two groups confounded with strata of rates 5% to 75%; one group's rate is `lift` higher."""
    base_rates, first_group_fraction = np.linspace(0.05, 0.75, strata), np.linspace(0.15, 0.85, strata)
    stratum = np.repeat(np.arange(strata), stratum_size)
    is_first_group = (
        np.tile(np.arange(stratum_size), strata)
        < np.clip(np.rint(first_group_fraction * stratum_size), 1, stratum_size - 1)[stratum]
    )
    coverage = CoverageCounter(label_rates([base_rates.mean(), base_rates.mean() + lift]))
    for _ in range(trials):
        decisions = rng.random(len(stratum)) < base_rates[stratum] + lift * is_first_group
        coverage.add_table(
            audit_attribute(decisions, is_first_group.astype(int), control_features=stratum)["within_strata"]
        )
    return coverage.compute_coverage()


SCENARIOS = {
    "2 groups of 5,000, at 30% and 35%": (simulate_unweighted, [5000, 5000], [0.3, 0.35]),
    "2 groups of 100, at 30% and 50%": (simulate_unweighted, [100, 100], [0.3, 0.5]),
    "Groups of 20 and 1, both at 50%": (simulate_unweighted, [20, 1], [0.5, 0.5]),
    "2 groups of 500, at 0.5% and 2%": (simulate_unweighted, [500, 500], [0.005, 0.02]),
    "5 groups of 100, all at 30%": (simulate_unweighted, [100] * 5, [0.3] * 5),
    "5 groups of 100,000, all at 30%": (simulate_unweighted, [100_000] * 5, [0.3] * 5),
    "50 groups of 3 to 3,000, all at 30%": (
        simulate_unweighted,
        np.geomspace(3, 3000, 50).astype(int),
        [0.3] * 50,
    ),
    "10 groups of 1,000, half at 30% and half at 40%": (simulate_unweighted, [1000] * 10, [0.3, 0.4] * 5),
    "Survey weights, 2 groups of 2,000": (simulate_weighted, 2000, [0.2, 0.3]),
    "Survey weights, 2 groups of 40": (simulate_weighted, 40, [0.2, 0.3]),
    "Within 6 strata of 500": (simulate_stratified, 6, 500, 0.05),
    "Within 210 strata of 6": (simulate_stratified, 210, 6, 0.05),
}


def format_row(name, coverage):
    return f"| {name} | " + " | ".join(f"{fraction:.1%}" for fraction in coverage.values()) + " |"


def main(trials):
    print("| Population | Rate | Gap | Impact ratio | Lowest ratio |\n|---|---|---|---|---|")
    for name, (simulate, *settings) in SCENARIOS.items():
        print(format_row(name, simulate(*settings, trials, np.random.default_rng(0))), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2000)
