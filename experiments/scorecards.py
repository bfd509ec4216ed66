"""Fit scorecards and two peers on half of Adult, and evaluate on the other half, for docs/benchmarks.md.

Usage: python -m experiments.scorecards [SPLITS] [SPLITS FOR THE SLOWER PEERS]
"""

import sys
import time

import numpy as np
import polars as pl

import evenhand as eh
from experiments.populations import ADULT_FEATURES, load_adult

WEAK_FEATURES = [name for name in ADULT_FEATURES if name not in ("relationship", "marital_status")]
SETTINGS = {
    "All seven": (ADULT_FEATURES, 0.05),
    "Without relationship and marital status": (WEAK_FEATURES, 0.02),
}
TARGET_GAPS = (0.055, 0.02)


def predict_with_scorecard(train, test, features, limit):
    policy = eh.fit_policy(
        "score",
        "label",
        sensitive_features="sex",
        features=features,
        data=train,
        max_gap=limit,
        confidence=None,
    )
    return policy.predict(test["score"], features=test)


def encode_one_hot(train, test, features):
    """Return the score and the one-hot encoded `features` as a train matrix and a test matrix."""
    combined = pl.concat([train, test]).select("score", *features)
    matrix = combined.to_dummies([name for name in features if combined[name].dtype == pl.String]).to_numpy()
    return matrix[: len(train)], matrix[len(train) :]


def predict_with_linear_post(train, test, features, limit):
    """Apply a reimplementation of LinearPost's rule for two groups.

    It subtracts a multiple of the centered probability of being male from the score. Boosted trees estimate
    that probability from the features and the score.
    """
    from sklearn.ensemble import HistGradientBoostingClassifier

    X_train, X_test = encode_one_hot(train, test, features)
    is_male = (train["sex"] == "Male").to_numpy()
    model = HistGradientBoostingClassifier(random_state=0).fit(X_train, is_male)
    group_residual, test_group_residual = (
        model.predict_proba(X)[:, 1] - is_male.mean() for X in (X_train, X_test)
    )
    multiplier = find_min_multiplier(
        lambda candidate: X_train[:, 0] - candidate * group_residual > 0.5, train, limit
    )
    return X_test[:, 0] - multiplier * test_group_residual > 0.5


def predict_with_monotone_thresholds(train, test, features, limit):
    """Apply LinearPost's group model under the constraint that decisions are monotone in the score.

    Each combination of features gets the threshold that maximizes the expected gain minus a multiple of its
    contribution to the gap. The scores' log-odds are assumed normal, with a mean linear in the features.
    """
    from scipy.special import logit
    from scipy.stats import norm
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.linear_model import Ridge

    X_train, X_test = encode_one_hot(train, test, features)
    is_male = (train["sex"] == "Male").to_numpy()
    group_model = HistGradientBoostingClassifier(random_state=0).fit(X_train, is_male)
    log_odds = logit(X_train[:, 0].clip(0.002, 0.998))
    score_model = Ridge().fit(X_train[:, 1:], log_odds)
    residual_std = np.std(log_odds - score_model.predict(X_train[:, 1:]))

    combined, cutoffs = np.vstack([X_train, X_test]), np.linspace(0, 1, 41)
    combinations, combination_index = np.unique(combined[:, 1:], axis=0, return_inverse=True)
    midpoints = (cutoffs[1:] + cutoffs[:-1]) / 2
    bin_probabilities = np.diff(
        norm.cdf(logit(cutoffs), score_model.predict(combinations)[:, None], residual_std)
    )
    male_probabilities = [
        group_model.predict_proba(np.insert(combinations, 0, score, axis=1))[:, 1] for score in midpoints
    ]
    group_residual = np.column_stack(male_probabilities) - is_male.mean()

    def compute_decisions(multiplier):
        cumulative_gain = np.cumsum(
            (bin_probabilities * (midpoints - 0.5 - multiplier * group_residual))[:, ::-1], axis=1
        )
        best_cutoffs = cutoffs[::-1][np.insert(cumulative_gain, 0, 0, axis=1).argmax(axis=1)]
        return combined[:, 0] > best_cutoffs[combination_index.ravel()]

    multiplier = find_min_multiplier(
        lambda candidate: compute_decisions(candidate)[: len(train)], train, limit
    )
    return compute_decisions(multiplier)[len(train) :]


def find_min_multiplier(compute_decisions, rows, limit):
    """Bisect for the smallest multiplier at which the gap on `rows` is at most `limit`."""
    low, high = 0.0, 10.0
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if compute_gap(compute_decisions(middle), rows) > limit else (low, middle)
    return high


def predict_with_exponentiated_gradient(train, test, features, limit):
    """Return selection probabilities. Fairlearn bounds each group's distance from the overall rate."""
    from fairlearn.reductions import DemographicParity, ExponentiatedGradient
    from sklearn.ensemble import HistGradientBoostingClassifier

    X_train, X_test = encode_one_hot(train, test, features)
    bound = DemographicParity(difference_bound=limit * (train["sex"] == "Male").mean())
    model = ExponentiatedGradient(HistGradientBoostingClassifier(random_state=0), bound)
    model.fit(X_train, train["label"].to_numpy(), sensitive_features=train["sex"].to_numpy())
    return model._pmf_predict(X_test)[:, 1]


def compute_gap(decisions, rows):
    is_male = (rows["sex"] == "Male").to_numpy()
    return decisions[is_male].mean() - decisions[~is_male].mean()


def evaluate_on_splits(population, features, limit, split_count, method=predict_with_scorecard):
    """Return the test accuracy, the test gap and the CPU seconds of each 50/50 split."""
    results = []
    for seed in range(split_count):
        order = np.random.default_rng(seed).permutation(len(population))
        train, test, start = population[order[::2]], population[order[1::2]], time.process_time()
        decisions = method(train, test, features, limit).astype(float)
        seconds = time.process_time() - start
        results.append(
            (1 - np.abs(decisions - test["label"].to_numpy()).mean(), compute_gap(decisions, test), seconds)
        )
    return results


def interpolate_accuracy(features, limit, split_count, target_gap):
    """Return the scorecard's mean test accuracy, interpolated at a mean test gap of `target_gap`."""
    limits = limit + np.linspace(-0.02, 0.02, 5).clip(-limit + 0.002)
    curve = np.array(
        [
            np.mean(evaluate_on_splits(load_adult(), features, max_gap, split_count), axis=0)
            for max_gap in limits
        ]
    )
    return np.interp(target_gap, curve[:, 1], curve[:, 0], left=np.nan, right=np.nan)


def main(split_count="20", slow_split_count="3"):
    print("| Features | Method | Splits | Accuracy | Gap | CPU seconds | Scorecard at that gap |")
    print("|---|---|--:|--:|--:|--:|--:|")
    methods = {
        predict_with_scorecard: split_count,
        predict_with_linear_post: split_count,
        predict_with_monotone_thresholds: slow_split_count,
        predict_with_exponentiated_gradient: slow_split_count,
    }
    for (name, (features, limit)), target in zip(SETTINGS.items(), TARGET_GAPS, strict=True):
        for method, count in methods.items():
            accuracy, gap, seconds = np.mean(
                evaluate_on_splits(load_adult(), features, limit, int(count), method), axis=0
            )
            scorecard_accuracy = interpolate_accuracy(features, limit, int(count), gap)
            cells = f"{count} | {accuracy:.4f} | {gap:.4f} | {seconds:.2f} | {scorecard_accuracy:.4f}"
            print(f"| {name} | {method.__name__.removeprefix('predict_with_')} | {cells} |", flush=True)
        target_accuracy = interpolate_accuracy(features, limit, int(split_count), target)
        print(f"  At a gap of {target}, the scorecard's accuracy is {target_accuracy:.4f}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
