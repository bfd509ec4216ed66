"""Measure the error rates of `compare`, and its results on Adult, for docs/simulations.md.

Usage: python -m experiments.comparison [SEARCHES]
"""

import sys

import numpy as np
import polars as pl
from scipy.special import expit
from scipy.stats import norm

import evenhand as eh
from evenhand.privacy import RandomizedResponse
from experiments.populations import ADULT_FEATURES, load_adult

SETTINGS = {
    "2 groups": {},
    "2 groups, 500 rows": {"rows": 500},
    "2 groups, no baseline gap": {"distance": 0.0},
    "6 groups": {"groups": 6},
    "2 groups, tied scores": {"tied": True},
    "2 groups, equalized odds": {"constraints": "equalized_odds"},
    "2 groups, reports at epsilon 1": {"epsilon": 1},
    "2 groups, three rows per person": {"repeats": 3},
    "2 groups, one candidate": {"candidates": 1},
}


def simulate_equal_models(rng, rows=5_000, groups=2, candidates=30, distance=1.0, tied=False):
    """Simulate models that add i.i.d. noise to one latent variable, so their true metrics are equal."""
    group = rng.integers(groups, size=rows)
    latent = rng.normal(-distance * group / (groups - 1), 1)
    y = rng.random(rows) < expit(2 * latent)
    scores = expit(latent + rng.normal(0, 0.4, (candidates + 1, rows)))
    return {f"m{k}": score.round(1) if tied else score for k, score in enumerate(scores)}, y, group


def has_false_discovery(rng, constraints="demographic_parity", epsilon=None, repeats=1, **population):
    """Return whether `compare` reports one of the equal models as an alternative.

    `tolerance` is wide, so only the significance test of the gaps can reject a candidate.
    """
    scores, y, group = simulate_equal_models(rng, **population)
    scheme = epsilon and {"group": RandomizedResponse([0, 1], epsilon)}
    group = scheme["group"].randomize(group, rng=rng) if scheme else group
    person = np.repeat(np.arange(len(y)), repeats)
    result = eh.compare(
        {name: score[person] for name, score in scores.items()},
        y[person],
        sensitive_features=group[person],
        person=person,
        scheme=scheme,
        constraints=constraints,
        tolerance=0.5,
    )
    return bool(result.alternatives)


def is_change_covered(rng, rows=4_000, shift=0.5):
    """Return whether the interval covers the change in the gap when `shift` is added to one group."""
    proportions, means, standard_deviation = np.array([0.8, 0.2]), np.array([0.0, -1.0]), np.hypot(1, 0.4)
    thresholds = np.linspace(-2, 2, 40_001)
    baseline_rates = norm.sf(0.5, means, standard_deviation)
    candidate = norm.sf(thresholds[:, None], means + np.array([0, shift]), standard_deviation)
    candidate = candidate[np.abs((candidate - baseline_rates) @ proportions).argmin()]

    group = rng.choice(2, rows, p=proportions)
    latent = rng.normal(means[group])
    first, second = latent + rng.normal(0, 0.4, (2, rows))
    models = {"current": first, "b": second + shift * group}
    result = eh.compare(models, rng.random(rows) < expit(latent), sensitive_features=group, threshold=0.5)
    change = result.to_dict()["candidates"]["b"]["attributes"]["group"]["gaps"]["selection_rate"]["change"]
    return change["low"] <= np.ptp(candidate) - np.ptp(baseline_rates) <= change["high"]


def compare_on_adult():
    """Train boosted trees on half of Adult, and search for alternatives on the other half."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    frame = load_adult().sample(fraction=1, shuffle=True, seed=0)
    train, test = frame[::2], frame[1::2]
    codes = frame.select(ADULT_FEATURES).with_columns(pl.col(pl.String).rank("dense"))

    def predict_scores(features, seed):
        is_text = [frame[name].dtype == pl.String for name in features]
        model = HistGradientBoostingClassifier(categorical_features=is_text, random_state=seed)
        X = codes.select(features).to_numpy()
        return model.fit(X[::2], train["label"]).predict_proba(X[1::2])[:, 1]

    reseeded = {f"seed {seed}": predict_scores(ADULT_FEATURES, seed) for seed in range(1, 31)}
    dropped = [[name] for name in ADULT_FEATURES] + [["relationship", "marital_status"]]
    reduced_models = {
        f"without {' and '.join(names)}": predict_scores([f for f in ADULT_FEATURES if f not in names], 0)
        for names in dropped
    }
    result = eh.compare(
        {"current": predict_scores(ADULT_FEATURES, 0), **reseeded, **reduced_models},
        test["label"],
        sensitive_features=test.select("sex"),
        features=test.select(ADULT_FEATURES),
    )
    table = result.to_frame()
    accuracy_change = dict(table.filter(measure="accuracy").select("model", "change").iter_rows())
    gap_change = dict(table.filter(measure="selection_rate_gap").select("model", "change").iter_rows())
    print("| Kind | Best within 1 point | Gap | Accuracy | Reported |\n|---|---|--:|--:|---|")
    kinds = {
        "30 reseeds": reseeded,
        "Dropping features": reduced_models,
        "Reported by `compare`": result.alternatives,
    }
    for kind, names in kinds.items():
        best = min((name for name in names if accuracy_change[name] >= -0.01), key=gap_change.get)
        is_reported = "yes" if best in result.alternatives else "no"
        print(f"| {kind} | {best} | {gap_change[best]:+.4f} | {accuracy_change[best]:+.4f} | {is_reported} |")


def main(search_count="400"):
    print("| Setting | False discovery rate |\n|---|--:|")
    for seed, (name, options) in enumerate(SETTINGS.items()):
        rng = np.random.default_rng(seed)
        rate = np.mean([has_false_discovery(rng, **options) for _ in range(int(search_count))])
        print(f"| {name} | {rate:.1%} |", flush=True)
    rng = np.random.default_rng(0)
    coverage = np.mean([is_change_covered(rng) for _ in range(int(search_count))])
    print(f"\nCoverage of the true change: {coverage:.1%}\n")
    compare_on_adult()


if __name__ == "__main__":
    main(*sys.argv[1:])
