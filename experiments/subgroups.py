"""Measure the error rate, power and coverage of `scan_subgroups`, for docs/subgroups.md.

Usage: python -m experiments.subgroups [SCALE] [EXPERIMENT...]

SCALE multiplies every number of samples, and the experiments are "null", "power" and "detectable".
"""

import sys

import numpy as np
import polars as pl
from scipy.special import expit

import evenhand as eh
from experiments.datasets import DATA

NUMERIC_FEATURES = "AGEP", "WKHP", "SCHL"
CATEGORICAL_FEATURES = "COW", "MAR", "RELP", "SEX", "RAC1P"
MIN_JACCARD_INDEX = 0.5
NULL_SETTINGS = {
    "Decisions": {},
    "Decisions, 300 rows": {"row_count": 300},
    "Decisions, 1% errors": {"error_rate": 0.01},
    "Survey weights": {"is_weighted": True},
    "Four identical rows per person": {"repeats": 4},
    "Calibrated scores, with the score as a feature": {"has_scores": True},
    "Two groups, no gap": {"gap": 0.0},
    "Two groups, a 15-point gap everywhere": {"gap": 0.15},
}


def load_acs():
    """Return the ACS rows, with the categorical codes as categories."""
    frame = pl.read_parquet(DATA / "acs_income/acs_scored.parquet")
    return frame.with_columns(pl.col(CATEGORICAL_FEATURES).cast(int).cast(str).cast(pl.Categorical))


def simulate_features(rng, row_count):
    """Draw numeric and categorical features, of which one has missing values."""
    return {
        "age": rng.integers(18, 80, row_count),
        "income": np.where(rng.random(row_count) < 0.1, np.nan, rng.lognormal(10, 0.6, row_count)),
        "tenure": rng.random(row_count),
        "job": np.array(list("abcdefghij"))[rng.integers(0, 10, row_count)],
        "region": np.array(["north", "south", "east"])[rng.integers(0, 3, row_count)],
    }


def scan_null_sample(
    rng, row_count=4_000, error_rate=0.2, repeats=1, gap=None, *, is_weighted=False, has_scores=False
):
    """Scan a sample in which no subgroup differs from the rest."""
    features, options = simulate_features(rng, row_count), {}
    y_true = rng.integers(0, 2, row_count)
    y_pred = y_true ^ (rng.random(row_count) < error_rate)
    if is_weighted:
        options["sample_weight"] = rng.lognormal(0, 1, row_count)
    if has_scores:
        y_pred = features["score"] = expit((features["age"] - 50) / 10 + 2 * features["tenure"] - 1)
        y_true, options["threshold"] = rng.random(row_count) < y_pred, 0.5
    if gap is not None:
        groups = options["sensitive_features"] = rng.integers(0, 2, row_count)
        y_pred, y_true = rng.random(row_count) < 0.1 + 0.5 * features["tenure"] + gap * groups, None
    if repeats > 1:
        person = options["person"] = np.arange(row_count) // repeats
        y_pred, y_true = y_pred[person], y_true[person]
        features = {name: values[person] for name, values in features.items()}
    return eh.scan_subgroups(y_pred, y_true, features=features, **options)


def draw_subgroup(rng, frame, fraction, condition_count):
    """Draw random conditions until they select within a tenth of `fraction` of the rows."""
    columns = {name: frame[name].to_physical().to_numpy() for name in NUMERIC_FEATURES + CATEGORICAL_FEATURES}
    while True:
        mask = np.ones(len(frame), dtype=bool)
        for name in rng.choice(list(columns), condition_count, replace=False):
            values = columns[name]
            operators = [np.equal] if name in CATEGORICAL_FEATURES else [np.less, np.greater]
            mask &= operators[rng.integers(len(operators))](values, values[rng.integers(len(values))])
        if abs(mask.mean() / fraction - 1) < 0.1:
            return mask


def compute_best_jaccard(scan, features, mask):
    """Return the highest Jaccard index between `mask` and a listed subgroup."""
    masks = (subgroup.get_mask(features) for subgroup in scan.subgroups)
    return max(((other & mask).sum() / (other | mask).sum() for other in masks), default=0.0)


def scan_planted_errors(rng, acs, *, has_real_errors):
    """Add 10 points of errors to a 3% subgroup of 50,000 rows. Return the scan, its rows and the subgroup."""
    frame = acs[rng.choice(len(acs), 50_000, replace=False)]
    features = frame.select(NUMERIC_FEATURES + CATEGORICAL_FEATURES)
    mask = draw_subgroup(rng, frame, 0.03, rng.integers(2, 4))
    scores = frame["score"].to_numpy()
    decisions = scores >= 0.5
    is_error = decisions != frame["PINCP"].to_numpy()
    if not has_real_errors:
        is_error = rng.random(len(frame)) < is_error.mean()
    is_error |= mask & (rng.random(len(frame)) < 0.1 / (1 - is_error[mask].mean()))
    y_pred, threshold = (scores, 0.5) if has_real_errors else (decisions, None)
    scan = eh.scan_subgroups(y_pred, decisions ^ is_error, features=features, threshold=threshold)
    return scan, features, mask


def scan_detectable_effect(rng, row_count, fraction_index, *, has_groups=False, is_weighted=False):
    """Plant the effect that a scan without findings calls detectable. Return the scan, rows and subgroup."""
    features, noise = simulate_features(rng, row_count), rng.random(row_count)
    groups = rng.integers(0, 2, row_count)
    options = {
        "sensitive_features": groups if has_groups else None,
        "sample_weight": rng.lognormal(0, 0.7, row_count) if is_weighted else None,
    }

    def scan_errors(is_error):
        return eh.scan_subgroups(is_error, np.zeros(row_count, int), features=features, **options)

    (baseline,) = (item for item in scan_errors(rng.random(row_count) < 0.2).baselines if item.group != "0")
    detectable = baseline.detectable_effects[fraction_index]
    mask = (features["region"] == "east") & (features["tenure"] < 3 * detectable.fraction)
    is_affected = mask & (groups == 1) if has_groups else mask
    return scan_errors(noise < 0.2 + detectable.effect * is_affected), features, mask, detectable.effect


def print_null_rates(rng, scale):
    for index, (name, settings) in enumerate(NULL_SETTINGS.items()):
        sample_count = round(scale * (100 if index else 1_000))
        rate = np.mean([bool(scan_null_sample(rng, **settings).subgroups) for _ in range(sample_count)])
        print(f"| {name} | {sample_count:,} | {rate:.1%} |", flush=True)


def print_power(rng, scale):
    acs = load_acs()
    for name, has_real_errors in (("Simulated errors", False), ("Real errors, with scores", True)):
        indices = np.array(
            [
                compute_best_jaccard(*scan_planted_errors(rng, acs, has_real_errors=has_real_errors))
                for _ in range(round(scale * 100))
            ]
        )
        is_found = indices >= MIN_JACCARD_INDEX
        print(
            f"| {name} | {len(indices)} | {is_found.mean():.0%} | {indices[is_found].mean():.2f} |",
            flush=True,
        )


def print_detectable_power(rng, scale):
    for name, row_count, fraction_index, options in (
        ("1% of 20,000 rows", 20_000, 0, {}),
        ("3% of 10,000 rows", 10_000, 1, {}),
        ("30% of 2,000 rows", 2_000, 3, {}),
        ("10% of 10,000 weighted rows", 10_000, 2, {"is_weighted": True}),
        ("A gap in 10% of 10,000 rows", 10_000, 2, {"has_groups": True}),
    ):
        is_found, is_covered = [], []
        for _ in range(round(scale * 30)):
            scan, features, mask, effect = scan_detectable_effect(rng, row_count, fraction_index, **options)
            is_found.append(compute_best_jaccard(scan, features, mask) >= MIN_JACCARD_INDEX)
            for subgroup in scan.subgroups:
                found = subgroup.get_mask(features)
                truth = effect * (mask[found].mean() - ("has_groups" not in options) * mask[~found].mean())
                is_covered.append(subgroup.difference.low <= truth <= subgroup.difference.high)
        print(
            f"| {name} | {len(is_found)} | {np.mean(is_found):.0%} | {np.mean(is_covered):.0%} |", flush=True
        )


def main(scale="1", *names):
    experiments = {"null": print_null_rates, "power": print_power, "detectable": print_detectable_power}
    for name in names or experiments:
        print(f"\n{name}")
        experiments[name](np.random.default_rng(0), float(scale))


if __name__ == "__main__":
    main(*sys.argv[1:])
