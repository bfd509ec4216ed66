"""Monotone transforms of the score, which make a point equally significant at every score."""

import numpy as np
from scipy.optimize import isotonic_regression

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray
from evenhand.mitigation.scorecard.sampling import ScorecardSample
from evenhand.mitigation.threshold_rounding import choose_threshold_between
from evenhand.policy.rules.scorecard import NumericFeature, ScorecardRule

# Between the score and its calibrated probability. Binning loses some of the score's ordering, so it is used
# only for a score that is clearly nonlinear in the probability, such as odds.
_MIN_CORRELATION = 0.92
_MIN_RELATIVE_STD = 1e-3  # of the largest score; below it, points would be lost in rounding
_BIN_COUNT = 60
_RANK_WEIGHT = 0.05  # keeps the model's order where the outcomes show no difference
# The log transforms are 11 times as steep at one end as at the other. If steeper, the features alone would
# order the flat end. This value was the best of a few that were tried on UCI Adult.
_LOG_OFFSET = 0.1


def fit_score_calibration(sample: ScorecardSample, is_positive: BoolArray) -> NumericFeature | None:
    """Return an isotonic calibration in bins if the score is skewed, concentrated or has outliers."""
    scores, index, weight = _group_by_score(sample)
    positives = np.bincount(index, sample.weight * (sample.outcome @ is_positive))
    probability = isotonic_regression(positives / weight, weights=weight).x
    (score_variance, covariance), (_, probability_variance) = np.cov(
        scores / (np.abs(scores).max() or 1), probability, aweights=weight, ddof=0
    )
    is_linear = covariance >= _MIN_CORRELATION * np.sqrt(score_variance * probability_variance)
    if np.ptp(probability) == 0 or (is_linear and score_variance >= _MIN_RELATIVE_STD**2):
        return None
    rank = _compute_weighted_ranks(weight)
    return _bin_score_transform(
        scores, weight, (rank + probability) / 2, probability + _RANK_WEIGHT * (rank - probability)
    )


def build_log_transforms(sample: ScorecardSample, base_rule: ScorecardRule) -> list[NumericFeature]:
    """Return two transforms: one that expands the top of the score's range, and one the bottom.

    If the features predict the groups weakly, a tight limit needs points that dominate the score. After a
    transform, they dominate it only where the model is less certain.
    """
    scores, _, weight = _group_by_score(sample)
    base_scores = base_rule.compute_base_points(scores)
    if np.ptp(base_scores) == 0:
        return []
    normalized_scores = (base_scores - base_scores[0]) / np.ptp(base_scores)
    curves = [-np.log(1 + _LOG_OFFSET - normalized_scores), np.log(_LOG_OFFSET + normalized_scores)]
    transforms = [(curve - curve[0]) / np.ptp(curve) for curve in curves]
    return [
        _bin_score_transform(
            scores, weight, (_compute_weighted_ranks(weight) + transformed_scores) / 2, transformed_scores
        )
        for transformed_scores in transforms
    ]


def _group_by_score(sample: ScorecardSample) -> tuple[FloatArray, IntArray, FloatArray]:
    """Return the distinct scores, each row's index among them, and the weight of each."""
    scores, index = np.unique(sample.score, return_inverse=True)
    return scores, index, np.bincount(index, sample.weight).astype(float) + 1e-300


def _compute_weighted_ranks(weight: FloatArray) -> FloatArray:
    return np.asarray((np.cumsum(weight) - weight / 2) / weight.sum())


def _bin_score_transform(
    scores: FloatArray, weight: FloatArray, binning_coordinate: FloatArray, transformed_scores: FloatArray
) -> NumericFeature:
    """Create bins of equal width in `binning_coordinate`, each with the mean of its `transformed_scores`.

    The coordinate increases from 0 to 1. It is the mean of the rank and the transformed score, so that no bin
    is wide in either.
    """
    starts = np.append(0, 1 + np.flatnonzero(np.diff(np.floor(binning_coordinate * _BIN_COUNT))))
    points = np.add.reduceat(weight * transformed_scores, starts) / np.add.reduceat(weight, starts)
    edges = tuple(
        choose_threshold_between(float(scores[start - 1]), float(scores[start])) for start in starts[1:]
    )
    return NumericFeature("the score", edges, (*np.maximum.accumulate(points.round(5)).tolist(), 0.0))
