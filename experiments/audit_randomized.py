"""Simulate audits of randomized reports, with Adult or ACS as the population, at its full sample size.

Run with `python -m experiments.audit_randomized [TRIALS]`.
"""

import sys

import numpy as np
import polars as pl

import evenhand as eh
from evenhand.privacy import GaussianNoise, LaplaceNoise, RandomizedResponse
from experiments.audit_coverage import CoverageCounter, format_row
from experiments.datasets import DATA


def count_decisions(frame, column):
    """Return the values of `column`, and their counts of rejected and selected rows at threshold 0.5."""
    values, group = np.unique(frame[column].to_numpy(), return_inverse=True)
    selected = frame["score"].to_numpy() >= 0.5
    return values.tolist(), np.bincount(2 * group + selected).reshape(-1, 2)


def simulate_audits(population_counts, mechanism, trials, rng):
    """Return the coverage, the true gap, its mean estimate and its interval's mean relative width.

    The counts by report and decision are one multinomial draw, which is equivalent to sampling and
    randomizing each row. The width is relative to the range between the estimates' 2.5% and 97.5% quantiles.
    """
    rates = population_counts[:, 1] / population_counts.sum(axis=1)
    coverage = CoverageCounter(dict(zip(map(str, mechanism.values), rates, strict=True)))
    cell_probabilities = (mechanism.table.T @ population_counts).ravel() / population_counts.sum()
    reports, decisions = np.repeat(mechanism.reports, 2), np.tile([0, 1], len(mechanism.reports))
    gaps = []
    for _ in range(trials):
        counts = rng.multinomial(population_counts.sum(), cell_probabilities)
        report = eh.audit(
            decisions, sensitive_features={"g": reports}, counts=counts, scheme={"g": mechanism}
        )
        table = report.to_dict()["attributes"]["g"]
        coverage.add_table(table)
        gaps.append(list(table["gaps"]["selection_rate"].values()))
    value, low, high = np.array(gaps, dtype=float).T
    empirical_width = np.ptp(np.nanquantile(value, [0.025, 0.975]))
    return (
        coverage.compute_coverage(),
        np.ptp(rates),
        np.nanmean(value),
        np.mean(high - low) / empirical_width,
    )


def main(trials):
    adult = pl.read_csv(DATA / "adult" / "adult_scored.csv.gz")
    sexes, sex_counts = count_decisions(adult, "sex")
    races, race_counts = count_decisions(pl.read_parquet(DATA / "acs_income" / "acs_scored.parquet"), "RAC1P")
    cases = {
        "Adult, sex, randomized response, epsilon 1": (sex_counts, RandomizedResponse(sexes, 1)),
        "Adult, sex, Gaussian, sigma 1": (sex_counts, GaussianNoise([0, 1], sigma=1)),
        "Adult, sex, Gaussian, epsilon 1": (sex_counts, GaussianNoise([0, 1], epsilon=1)),
        "Adult, sex, Laplace, epsilon 1": (sex_counts, LaplaceNoise([0, 1], 1)),
        "ACS, race, randomized response, epsilon 1": (race_counts, RandomizedResponse(races, 1)),
        "ACS, race, randomized response, epsilon 4": (race_counts, RandomizedResponse(races, 4)),
        "ACS, race, Gaussian, sigma 0.5": (race_counts, GaussianNoise(range(len(races)), sigma=0.5)),
    }
    print(
        "| Reports | Rate | Gap | Impact ratio | Lowest ratio | True gap | Mean estimate | Relative width |"
    )
    print("|---" * 8 + "|")
    for name, (population_counts, mechanism) in cases.items():
        coverage, truth, mean, width = simulate_audits(
            population_counts, mechanism, trials, np.random.default_rng(0)
        )
        print(f"{format_row(name, coverage)} {truth:.4f} | {mean:.4f} | {width:.2f} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2000)
