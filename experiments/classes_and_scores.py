"""Evaluate the repair of classes and of a score, with the General Social Survey as the population.

Each fit uses a sample drawn with replacement, and its true gap is computed on the whole population. Run with
`python -m experiments.classes_and_scores [FITS]`.
"""

import sys
from functools import cache
from typing import NamedTuple

import numpy as np
import polars as pl
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.model_selection import KFold, cross_val_predict

import evenhand as eh
from experiments.datasets import DATA

GSS = DATA / "gss" / "gss_wages.csv.gz"
LIMIT = 0.05


class Population(NamedTuple):
    groups: dict
    quintile: np.ndarray
    probabilities: np.ndarray
    log_income: np.ndarray
    score: np.ndarray


@cache
def load_population():
    """Load the rows that have an income, with out-of-fold predictions of boosted trees that use sex."""
    frame = pl.read_csv(GSS).drop_nulls("realrinc")
    categorical_columns = ["occrecode", "wrkstat", "gender", "educcat", "maritalcat"]
    X = (
        frame.select("year", "age", "prestg10", "childs", pl.col(categorical_columns).rank("dense"))
        .cast(float)
        .to_numpy()
    )
    log_income = np.log(frame["realrinc"].to_numpy())
    quintile = np.searchsorted(np.quantile(log_income, [0.2, 0.4, 0.6, 0.8]), log_income)
    folds, settings = KFold(3, shuffle=True, random_state=0), {"max_iter": 60, "random_state": 0}
    classifier = HistGradientBoostingClassifier(**settings)
    probabilities = cross_val_predict(classifier, X, quintile, cv=folds, method="predict_proba")
    score = cross_val_predict(HistGradientBoostingRegressor(**settings), X, log_income, cv=folds)
    groups = {
        "sex": frame["gender"].to_numpy().astype(str),
        "marital": frame["maritalcat"].fill_null("Unknown").to_numpy().astype(str),
    }
    return Population(groups, quintile, probabilities, log_income, score)


def compute_max_gap(values, group):
    """Return the largest gap in a class's proportion for integer `values`, or else at any threshold."""
    distinct, index = np.unique(values, return_inverse=True)
    proportions = np.array(
        [np.bincount(index[group == g], None, len(distinct)) / (group == g).sum() for g in np.unique(group)]
    )
    return np.ptp(proportions if values.dtype.kind == "i" else proportions.cumsum(axis=1), axis=0).max()


def compute_performance(values):
    """Return the population accuracy of classes, or the mean squared error of scores."""
    population = load_population()
    is_class = values.dtype.kind == "i"
    return np.mean(values == population.quintile if is_class else (values - population.log_income) ** 2)


def draw_simple_sample(rng, row_count):
    return rng.integers(len(load_population().score), size=row_count), {}


def draw_repeated_sample(rng, row_count):
    """Draw a sample with three identical rows per person."""
    return np.repeat(draw_simple_sample(rng, row_count)[0], 3), {"person": np.repeat(np.arange(row_count), 3)}


def draw_weighted_sample(rng, row_count):
    """Sample the lowest score quintile at a quarter of the rate, with inverse probability weights."""
    score = load_population().score
    sampling_weight = np.where(score < np.quantile(score, 0.2), 0.25, 1.0)
    indices = rng.choice(len(score), row_count, p=sampling_weight / sampling_weight.sum())
    return indices, {"sample_weight": 1 / sampling_weight[indices]}


def simulate_fits(
    method, row_count, fit_count, attributes=("sex",), limit=LIMIT, draw_sample=draw_simple_sample
):
    """Return the rates of certification and of violation, and the mean performance.

    The last two are each computed with the confidence margin and without it.
    """
    population, rng, results = load_population(), np.random.default_rng(0), []
    scores = population.probabilities if method == "offsets" else population.score
    groups = {name: population.groups[name] for name in attributes}
    for _ in range(fit_count):
        indices, design = draw_sample(rng, row_count)
        sample = {name: column[indices] for name, column in groups.items()}
        options = {"method": method, "sensitive_features": sample, "max_gap": limit, **design}
        policy, no_margin_result = (
            eh.fit_policy(scores[indices], confidence=level, **options) for level in (0.95, None)
        )
        values, no_margin_values = (
            fitted_policy.predict(scores, sensitive_features=groups)
            for fitted_policy in (policy, no_margin_result)
        )
        covered = {name: np.isin(groups[name], policy.certificate[name].covered) for name in groups}
        gaps = [
            compute_max_gap(values[mask], groups[name][mask]) for name, mask in covered.items() if mask.any()
        ]
        no_margin_gap = compute_max_gap(no_margin_values, groups["sex"])
        is_violated = max(gaps, default=0) > limit
        results.append(
            (
                policy.certified,
                is_violated,
                no_margin_gap > limit,
                compute_performance(values),
                compute_performance(no_margin_values),
            )
        )
    return np.mean(results, axis=0)


def main(fit_count):
    population = load_population()
    for name, values in (("classes", population.probabilities.argmax(axis=1)), ("score", population.score)):
        gap = compute_max_gap(values, population.groups["sex"])
        print(f"Unrepaired {name}: {compute_performance(values):.4f} at a gap of {gap:.3f}")
    print(
        "\n| Method | Sample | Certified | False certificate | Violation, no margin "
        "| Accuracy or MSE | No margin |"
    )
    print("|---|---|--:|--:|--:|--:|--:|")
    cases = {
        "10,000 rows": (10_000, fit_count, {}),
        "4,000 rows": (4_000, fit_count // 2, {}),
        "10,000 people, three rows each": (10_000, fit_count // 2, {"draw_sample": draw_repeated_sample}),
        "10,000 weighted rows": (10_000, fit_count // 2, {"draw_sample": draw_weighted_sample}),
        "10,000 rows, sex and marital status, limit 0.1": (
            10_000,
            fit_count // 4,
            {"attributes": ("sex", "marital"), "limit": 0.1},
        ),
    }
    for method in ("offsets", "quantiles"):
        for name, (row_count, count, settings) in cases.items():
            *rates, performance, no_margin_result = simulate_fits(method, row_count, count, **settings)
            cells = [
                method,
                f"{name} ({count} fits)",
                *(f"{rate:.1%}" for rate in rates),
                f"{performance:.4f}",
                f"{no_margin_result:.4f}",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 200)
