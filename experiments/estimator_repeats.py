"""Measure FairClassifier's false certificate rate with repeated people, for docs/simulations.md.

Usage: python -m experiments.estimator_repeats [FITS]
"""

import sys
from functools import cache

import numpy as np
from sklearn.ensemble import RandomForestClassifier

import evenhand as eh

PERSON_COUNT, MAX_GAP = 4_000, 0.1


def simulate_applicants(count, rng):
    """Return features, outcomes and sex. Men have higher means, and a forest overfits the label noise."""
    is_male = rng.random(count) < 0.5
    X = rng.normal(size=(count, 3)) + np.outer(is_male - 0.5, [1.0, 0.5, 0.0])
    return X, rng.logistic(1.5 * X[:, 0] - 0.5) > 0, is_male


@cache
def get_population(size):
    return simulate_applicants(size, np.random.default_rng(2012))


def run_trials(fit_count, repeats, *, with_ids, trees=30, population_size=100_000):
    """Return the fractions of fits that are feasible, certified, and falsely certified.

    Each fit samples from one finite population, in which its true gap is computed exactly.
    """
    rng = np.random.default_rng(0)
    X, y, is_male = get_population(population_size)
    results = []
    for seed in range(fit_count):
        person = np.repeat(np.arange(PERSON_COUNT), repeats)
        rows = rng.integers(len(y), size=PERSON_COUNT)[person]
        model = eh.FairClassifier(RandomForestClassifier(trees), max_gap=MAX_GAP, random_state=seed)
        try:
            model.fit(X[rows], y[rows], sensitive_features=is_male[rows], person=person if with_ids else None)
        except eh.InfeasibleError:
            results.append((False, False, False))
            continue
        selected = model.predict(X, sensitive_features=is_male)
        gap = abs(selected[is_male].mean() - selected[~is_male].mean())
        certified = model.policy_.certified
        results.append((True, certified, certified and gap > MAX_GAP))
    return dict(zip(("feasible", "certified", "false certificate"), np.mean(results, axis=0), strict=True))


def main(fit_count=200):
    print("| Rows per person | `person=` | Feasible | Certified | False certificate |")
    print("|---|---|---|---|---|")
    for repeats in (3, 10):
        for with_ids in (True, False):
            cells = " | ".join(
                f"{rate:.1%}" for rate in run_trials(fit_count, repeats, with_ids=with_ids).values()
            )
            print(f"| {repeats} | {'passed' if with_ids else 'omitted'} | {cells} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
