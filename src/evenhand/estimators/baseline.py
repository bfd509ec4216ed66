"""Inference of the threshold on a model's scores that reproduces its `predict`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.svm import SVC, NuSVC

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray, UserArray
from evenhand.dataset.columns import select_column_rows
from evenhand.estimators.models import RESPONSE_METHODS, get_response_values, unwrap_estimator

# The number of rows on which a declared threshold is verified. More would detect rarer exceptions, but take
# longer.
_PROBE_ROW_COUNT = 1000
# Averaged probabilities that are mathematically tied can differ by rounding error.
_ROUNDING_TOLERANCE = 1e-9


@dataclass(frozen=True)
class BaselineThreshold:
    """The `threshold` on the `scores` of `method` from which `predict` returns the positive class.

    `mismatch_count` is the number of rows where `predict` differs, if no threshold reproduces it.
    """

    method: str
    scores: FloatArray
    threshold: float
    mismatch_count: int = 0


def list_response_methods(model: BaseEstimator) -> list[str]:
    """List the model's scoring methods, beginning with the one that its `predict` uses."""
    final_estimator = unwrap_estimator(model)
    # An SVM's probabilities are calibrated separately, and can contradict its decisions.
    preferred_method = (
        "decision_function"
        if isinstance(final_estimator, SVC | NuSVC)
        else getattr(final_estimator, "response_method", None)
    )
    return sorted(
        (name for name in RESPONSE_METHODS if hasattr(model, name)), key=lambda name: name != preferred_method
    )


def infer_baseline_threshold(
    model: BaseEstimator, X: UserArray, pos_label: object, methods: list[str], *, prefer_highest: bool
) -> BaselineThreshold:
    """Find the threshold that reproduces `predict` on X, for the first of `methods` that has one.

    If several do, the lowest is returned, or the highest with `prefer_highest`, so that an estimation error
    never removes a favorable decision.
    """
    candidates = []
    for method in methods:
        candidates.append(_infer_threshold_for_method(method, model, X, pos_label, prefer_highest))
        if not candidates[-1].mismatch_count:
            return candidates[-1]
    return candidates[0]


def _infer_threshold_for_method(
    method: str, model: BaseEstimator, X: UserArray, pos_label: object, prefer_highest: bool
) -> BaselineThreshold:
    scores = get_response_values(model, X, pos_label, method)
    float64_scores = scores.astype(float, copy=False)

    def predict_positive_mask(rows: UserArray) -> BoolArray:
        return np.asarray(np.ravel(model.predict(rows)) == pos_label)

    candidates = sorted(_iter_candidate_thresholds(unwrap_estimator(model), method), reverse=prefer_highest)
    rows = _select_probe_rows(float64_scores, candidates)
    positive_mask = predict_positive_mask(select_column_rows(X, rows) if len(rows) < len(scores) else X)
    for threshold in candidates:
        if np.array_equal(float64_scores[rows] >= threshold, positive_mask):
            return BaselineThreshold(method, scores, threshold)

    # The threshold is undeclared, or there is none. Search between the negative and the positive predictions.
    positive_mask = predict_positive_mask(X)
    max_negative_score = float64_scores[~positive_mask].max(initial=-np.inf)
    min_positive_score = float64_scores[positive_mask].min(initial=np.inf)
    if max_negative_score > min_positive_score + _ROUNDING_TOLERANCE:
        return BaselineThreshold(
            method,
            scores,
            candidates[0],
            int(np.count_nonzero((float64_scores >= candidates[0]) != positive_mask)),
        )
    # Use a float32 step, since a policy's threshold includes every float32 score that prints identically.
    min_threshold = float(np.nextafter(np.float32(max_negative_score), np.float32(np.inf)))
    bounds = [
        bound
        for bound, is_observed in (
            (min_threshold, not positive_mask.all()),
            (float(min_positive_score), positive_mask.any()),
        )
        if is_observed
    ]
    return BaselineThreshold(method, scores, max(bounds) if prefer_highest else min(bounds))


def _iter_candidate_thresholds(estimator: BaseEstimator, method: str) -> Iterator[float]:
    """Yield the declared threshold for either class as positive, and for either tie-breaking rule."""
    default_threshold = 0.5 if method == "predict_proba" else 0.0
    model_threshold = default_threshold
    if isinstance(estimator, TunedThresholdClassifierCV):
        model_threshold = float(estimator.best_threshold_)
    elif isinstance(estimator, FixedThresholdClassifier) and estimator.threshold != "auto":
        model_threshold = float(estimator.threshold)
    for threshold in {model_threshold, 2 * default_threshold - model_threshold}:
        yield from (threshold, math.nextafter(threshold, math.inf))


def _select_probe_rows(scores: FloatArray, thresholds: list[float]) -> IntArray:
    """Select the nearest row on each side of each threshold, and a systematic sample of the others."""
    sample_indices = np.arange(0, len(scores), max(1, len(scores) // _PROBE_ROW_COUNT))
    # The sample's nearest scores bound the true nearest scores, which leaves few rows to sort.
    sample = scores[sample_indices]
    low = sample[sample < min(thresholds)].max(initial=-np.inf)
    high = sample[sample >= max(thresholds)].min(initial=np.inf)
    nearby_indices = np.flatnonzero((scores >= low) & (scores <= high))
    nearby_indices = nearby_indices[scores[nearby_indices].argsort()]
    insertion_indices = np.searchsorted(scores[nearby_indices], thresholds)
    return np.union1d(
        sample_indices, nearby_indices.take([*insertion_indices - 1, *insertion_indices], mode="clip")
    )
