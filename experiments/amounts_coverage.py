"""Measure the coverage of the 95% confidence intervals of amounts, scores, classes and custom metrics.

Run `python -m experiments.amounts_coverage [TRIALS]`. Each statistic is that of the smaller of two groups,
which is 20% of the sample. Trials that report no interval are excluded.
"""

import sys
from collections import defaultdict

import numpy as np
from scipy.special import expit
from scipy.stats import lognorm, norm

import evenhand as eh
from evenhand.privacy import RandomizedResponse

SIZES = (150, 1_000)
SHIFT = 0.2  # the smaller group's deficit in log amount, or in score


def make_groups(rng, size):
    is_minority = np.arange(size) < size // 5
    return is_minority, {"sensitive_features": {"g": np.where(is_minority, "a", "b")}}


def extract_statistics(report):
    section = report.to_dict()["attributes"]["g"]
    return section["groups"]["a"], section["gaps"], section


def simulate_amounts(rng, size, sigma=1.0, design="simple"):
    """Simulate lognormal amounts. At `sigma=1` their skewness is 6.2, about that of incomes."""
    is_minority, options = make_groups(rng, size)
    amount = np.exp(rng.normal(-SHIFT * is_minority, sigma))
    if design == "weights":
        options["sample_weight"] = rng.lognormal(0, 0.7, size)
    if design == "repeats":
        person = np.repeat(np.arange(size), rng.integers(1, 4, size))
        amount = amount[person]
        options = {"sensitive_features": {"g": options["sensitive_features"]["g"][person]}, "person": person}
    if design == "strata":
        options["control_features"] = rng.integers(0, 4, size)
    group, gaps, section = extract_statistics(eh.audit(amount, kind="amount", **options))
    if design == "strata":
        group, gaps = section["within_strata"]["groups"]["a"], section["within_strata"]["gaps"]
    else:
        yield "median", group["median"], np.exp(-SHIFT)
    majority_mean = lognorm(sigma).mean()
    yield "mean", group["mean"], majority_mean * np.exp(-SHIFT)
    yield "difference", group["difference"], majority_mean * np.expm1(-SHIFT)
    yield "gap", gaps["mean"], -majority_mean * np.expm1(-SHIFT)


def simulate_randomized_groups(rng, size):
    is_minority, _ = make_groups(rng, 5 * size)
    amount, mechanism = np.exp(rng.normal(-SHIFT * is_minority, 1)), RandomizedResponse(["a", "b"], 2)
    is_truthful = rng.random(len(amount)) < expit(2)
    reports = {"g": np.where(is_minority == is_truthful, "a", "b")}
    group, _, _ = extract_statistics(
        eh.audit(amount, kind="amount", sensitive_features=reports, scheme={"g": mechanism})
    )
    yield "mean", group["mean"], np.exp(0.5 - SHIFT)
    yield "difference", group["difference"], np.exp(0.5) * np.expm1(-SHIFT)


def simulate_errors(rng, size):
    _, options = make_groups(rng, size)
    truth, error = rng.normal(size=size), rng.lognormal(0, 0.8, size)
    group, _, _ = extract_statistics(eh.audit(truth - error, y_true=truth, kind="amount", **options))
    yield "mean error", group["mean_error"], -np.exp(0.32)
    yield "mean absolute error", group["mean_absolute_error"], np.exp(0.32)


def simulate_adjusted_amounts(rng, size, log=False):
    """Simulate a factor that is lower in the smaller group, with skewed, heteroskedastic noise."""
    is_minority, options = make_groups(rng, size)
    years, grade = rng.normal(-0.5 * is_minority, 1), rng.integers(0, 3, size)
    noise = (rng.lognormal(0, 1, size) - np.exp(0.5)) * (1 + grade) / 10
    amount = 0.3 * years + 0.2 * grade - SHIFT * is_minority + noise
    factors = {"years": years, "grade": grade.astype(str)}
    group, gaps, _ = extract_statistics(
        eh.audit(np.exp(amount) if log else amount, kind="amount", adjust=factors, log=log, **options)
    )
    relative_scale = np.expm1(-0.15 - SHIFT) / (-0.15 - SHIFT) if log else 1
    yield "adjusted difference", group["adjusted_difference"], np.expm1(-SHIFT) if log else -SHIFT
    yield "adjusted gap", gaps["adjusted"], -np.expm1(-SHIFT) if log else SHIFT
    yield "explained", group["explained"]["years"], np.exp(-SHIFT) * np.expm1(-0.15) if log else -0.15
    yield "endowments", group["threefold"]["endowments"], -0.15 * relative_scale
    yield "coefficients", group["threefold"]["coefficients"], -SHIFT * relative_scale
    yield "interaction", group["threefold"]["interaction"], 0


def simulate_unequal_slopes(rng, size):
    """Simulate a smaller group with a lower mean of `years` and half the slope on it."""
    is_minority, options = make_groups(rng, size)
    years = rng.normal(2 - 0.5 * is_minority, 1)
    amount = (0.4 - 0.2 * is_minority) * years + rng.lognormal(0, 1, size) / 5
    decomposition = extract_statistics(eh.audit(amount, kind="amount", adjust={"years": years}, **options))[
        0
    ]["threefold"]
    for name, truth in {"endowments": -0.2, "coefficients": -0.4, "interaction": 0.1}.items():
        yield name, decomposition[name], truth


def simulate_adjusted_decisions(rng, size):
    is_minority, options = make_groups(rng, size)
    credit = rng.random(size) * np.where(is_minority, 0.8, 1)
    decision = rng.random(size) < 0.06 + 0.2 * credit - 0.05 * is_minority
    group, _, _ = extract_statistics(eh.audit(decision, adjust={"credit": credit}, reference="b", **options))
    yield "adjusted difference", group["adjusted_difference"], -0.05
    yield "explained", group["explained"]["credit"], -0.02


def simulate_scores(rng, size):
    """Simulate log-odds that are normal given the outcome, and calibrated in the larger group."""
    is_minority, options = make_groups(rng, size)
    outcome = rng.random(size) < 0.5
    score = expit(rng.normal(np.where(outcome, 2, -2) - 5 * SHIFT * is_minority, 2))
    group, gaps, section = extract_statistics(eh.audit(score, y_true=outcome, kind="score", **options))
    grid = np.linspace(-14, 14, 2801)
    cdfs = [(norm.cdf(grid + shift, 2, 2) + norm.cdf(grid + shift, -2, 2)) / 2 for shift in (0, 5 * SHIFT)]
    yield "AUC", group["auc"], norm.cdf(2**0.5)
    yield "calibration", group["calibration"], expit(grid) @ np.gradient(cdfs[1]) - 0.5
    yield "gap at any threshold", gaps["any_cutoff"], (cdfs[1] - cdfs[0]).max()
    point = section["groups"]["b"]["calibration_curve"][6]
    yield "point of a calibration curve", point["outcome_rate"], point["mean_score"]
    yield "gap in AUC, true gap of 0", gaps["auc"], 0
    yield (
        "simultaneous confidence band",
        *reduce_confidence_band(section["cutoffs"], expit(grid), cdfs[1] - cdfs[0]),
    )


def reduce_confidence_band(cutoffs, scores, true_gaps):
    """Return an interval that contains 0 only if the band covers `true_gaps` at every cutoff, and 0."""
    truth = np.interp([cutoff["cutoff"] for cutoff in cutoffs], scores, true_gaps)
    low, high = (np.array([cutoff["gap"][bound] for cutoff in cutoffs]) - truth for bound in ("low", "high"))
    return {"low": low.max(), "high": high.min()}, 0


def simulate_unequal_auc(rng, size, groups=2):
    """Simulate scores with a lower AUC in the smaller group, and the same AUC in all others."""
    is_minority, _ = make_groups(rng, size)
    label = np.where(is_minority, "a", rng.choice(list("bcdef"[: groups - 1]), size))
    outcome = rng.random(size) < 0.3
    score = rng.normal(outcome * np.where(is_minority, 1, 2), 1)
    _, gaps, section = extract_statistics(
        eh.audit(score, y_true=outcome, kind="score", sensitive_features={"g": label})
    )
    grid = np.linspace(-8, 10, 1801)
    yield "gap in AUC", gaps["auc"], norm.cdf(2 / 2**0.5) - norm.cdf(1 / 2**0.5)
    true_gaps = 0.3 * (norm.cdf(grid - 1) - norm.cdf(grid - 2))
    yield "simultaneous confidence band", *reduce_confidence_band(section["cutoffs"], grid, true_gaps)


def simulate_classes(rng, size):
    is_minority, options = make_groups(rng, size)
    true_class = (rng.random((size, 1)) > np.where(is_minority[:, None], [0.5, 0.8], [0.4, 0.8])).sum(axis=1)
    predicted = np.where(rng.random(size) < 0.7, true_class, rng.integers(0, 3, size))
    group, gaps, _ = extract_statistics(eh.audit(predicted, y_true=true_class, kind="class", **options))
    yield "share", group["classes"]["0"], 0.45
    yield "recall", group["recall"]["0"], 0.8
    yield "gap", gaps["class_share"], 0.07


def compute_f1(y_true, y_pred, sample_weight):
    return 2 * (sample_weight @ (y_true * y_pred)) / max(sample_weight @ (y_true + y_pred), 1)


def simulate_custom_metric(rng, size):
    _, options = make_groups(rng, size)
    outcome = rng.random(size) < 0.4
    decision = outcome ^ (rng.random(size) < 0.2)
    report = eh.audit(
        decision, y_true=outcome, metrics={"f1": compute_f1}, random_state=int(rng.integers(2**31)), **options
    )
    yield "F1", extract_statistics(report)[0]["metrics"]["f1"], 0.64 / 0.84


CASES = {
    "Mildly skewed amounts": lambda rng, size: simulate_amounts(rng, size, sigma=0.4),
    "Skewed amounts": simulate_amounts,
    "Very skewed amounts": lambda rng, size: simulate_amounts(rng, size, sigma=1.5),
    "Skewed, with weights": lambda rng, size: simulate_amounts(rng, size, design="weights"),
    "Skewed, with repeats": lambda rng, size: simulate_amounts(rng, size, design="repeats"),
    "Skewed, within strata": lambda rng, size: simulate_amounts(rng, size, design="strata"),
    "Skewed, randomized (5 times the sample size)": simulate_randomized_groups,
    "Skewed errors": simulate_errors,
    "Adjusted amounts": simulate_adjusted_amounts,
    "Adjusted, in percent": lambda rng, size: simulate_adjusted_amounts(rng, size, log=True),
    "Adjusted, with unequal slopes": simulate_unequal_slopes,
    "Adjusted decisions": simulate_adjusted_decisions,
    "Scores": simulate_scores,
    "Scores of unequal AUC": simulate_unequal_auc,
    "Scores of unequal AUC, five groups": lambda rng, size: simulate_unequal_auc(rng, size, groups=5),
    "Classes": simulate_classes,
    "Custom metric": simulate_custom_metric,
}


def measure_coverage(case, size, trials):
    """Return the fraction of intervals that contain the true value, by statistic."""
    rng, is_covered = np.random.default_rng(0), defaultdict(list)
    for _ in range(trials):
        for name, estimate, truth in case(rng, size):
            if estimate["low"] is not None and estimate["high"] is not None:
                is_covered[name].append(estimate["low"] <= truth <= estimate["high"])
    return {name: float(np.mean(indicators)) for name, indicators in is_covered.items()}


def main(trials=1_000):
    print(f"| Case | Statistic | {' | '.join(f'{size // 5} of {size:,} people' for size in SIZES)} |")
    print("|---|---|--:|--:|")
    for title, case in CASES.items():
        coverages = [measure_coverage(case, size, trials) for size in SIZES]
        for name in coverages[-1]:
            cells = [f"{coverage[name]:.1%}" if name in coverage else "no interval" for coverage in coverages]
            print(f"| {title} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
