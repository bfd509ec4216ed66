"""Measure what monotone points cost, and how far an uncertified scorecard exceeds its limit on new rows.

Usage: python -m experiments.monotone_scorecards [SPLITS]
"""

import sys

import numpy as np
import polars as pl

import evenhand as eh
from experiments.populations import ADULT_FEATURES, load_acs, load_adult
from experiments.scorecards import WEAK_FEATURES

ACS_FEATURES = ["AGEP", "COW", "SCHL", "MAR", "OCCP", "POBP", "RELP", "WKHP"]


def evaluate_on_split(population, attribute, row_count, seed, **options):
    """Fit on `row_count` rows. Return the accuracy and the gap on the others, and whether it is certified."""
    order = np.random.default_rng(seed).permutation(len(population))
    train, test = population[order[:row_count]], population[order[row_count:]]
    policy = eh.fit_policy("score", "label", sensitive_features=attribute, data=train, **options)
    decided = test.with_columns(decision=policy.predict(test["score"], features=test))
    rates = decided.group_by(attribute).agg(pl.mean("decision"))["decision"].to_numpy()
    return (decided["decision"] == decided["label"]).mean(), np.ptp(rates), policy.certified


def main(split_count="10"):
    adult, acs = load_adult(), load_acs()
    settings = {
        "Adult": (adult, "sex", 24_000, ADULT_FEATURES, 0.05, 0.95),
        "Adult, weak features": (adult, "sex", 24_000, WEAK_FEATURES, 0.05, 0.95),
        "ACS": (acs, "SEX", 50_000, ACS_FEATURES, 0.05, 0.95),
        "ACS, no certificate": (acs, "SEX", 20_000, ACS_FEATURES, 0.02, None),
    }
    print("| Data | Limit | Points | Accuracy | Gap | Certified |\n|---|--:|---|--:|--:|--:|")
    for name, (population, attribute, row_count, features, limit, confidence) in settings.items():
        for label, monotone in (("Monotone", None), ("Free", dict.fromkeys(features))):
            options = {"features": features, "max_gap": limit, "confidence": confidence, "monotone": monotone}
            results = [
                evaluate_on_split(population, attribute, row_count, seed, **options)
                for seed in range(int(split_count))
            ]
            accuracy, gap, certified = np.mean(results, axis=0)
            print(
                f"| {name} | {limit} | {label} | {accuracy:.4f} | {gap:.4f} | {certified:.0%} |", flush=True
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
