"""Recognizing a numeric feature whose values are category codes, such as occupations."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import isotonic_regression
from scipy.special import chdtrc

from evenhand.dataset.arrays import FloatArray
from evenhand.mitigation.scorecard.training_records import ScorecardRecords

MIN_CATEGORY_SIZE = 20
_MIN_CODE_COUNT = 5
# Fractions of the rows. Codes repeat, and a column that is nearly always 0 is an amount.
_MIN_COVERAGE, _MAX_MODE_FRACTION = 0.5, 0.8
# The fraction of the variance between values that remains after a curve with one peak or trough is fitted.
_MIN_UNEXPLAINED_FRACTION = 0.2
_MAX_P_VALUE = 1e-6
_MAX_TURNING_POINTS = 40


def are_category_codes(
    values: NDArray[np.floating], counts: FloatArray, numbers: NDArray[np.floating], records: ScorecardRecords
) -> bool:
    """Return whether the sorted distinct `values` are integers along which the mean score is erratic.

    Along a quantity, the mean score has at most one peak or trough, apart from sampling error. `numbers` has
    each row's value.
    """
    is_frequent = counts >= MIN_CATEGORY_SIZE
    if (
        is_frequent.sum() < _MIN_CODE_COUNT
        or counts[is_frequent].sum() < _MIN_COVERAGE * counts.sum()
        or counts.max() > _MAX_MODE_FRACTION * counts.sum()
        or (values % 1).any()
        or not (values % 50).any()  # rounded amounts
    ):
        return False
    codes, weights = values[is_frequent], counts[is_frequent]
    code_index = np.searchsorted(codes, numbers).clip(max=len(codes) - 1)
    row_counts: FloatArray = records.count * (codes[code_index] == numbers)
    score = records.clipped_score
    means: FloatArray = np.bincount(code_index, row_counts * score) / weights
    # The floor keeps the ratio finite if the feature determines the score.
    score_variance = float(np.average((score - means[code_index]) ** 2, weights=row_counts)) + 1e-12
    between_squares = weights @ (means - np.average(means, weights=weights)) ** 2
    residual_squares = min(_compute_unimodal_error(sign * means, weights) for sign in (1, -1))
    noise_squares = len(means) * score_variance
    is_significant = chdtrc(len(means), residual_squares / score_variance) < _MAX_P_VALUE
    return bool(
        is_significant
        and residual_squares - noise_squares > _MIN_UNEXPLAINED_FRACTION * (between_squares - noise_squares)
    )


def _compute_unimodal_error(means: FloatArray, weights: FloatArray) -> float:
    """Return the weighted squared error of the best curve that rises and then falls."""

    def compute_error(span: slice, *, increasing: bool) -> float:
        fitted = isotonic_regression(means[span], weights=weights[span], increasing=increasing).x
        return float(weights[span] @ (fitted - means[span]) ** 2)

    return min(
        compute_error(slice(peak), increasing=True) + compute_error(slice(peak, None), increasing=False)
        for peak in range(1, len(means), 1 + len(means) // _MAX_TURNING_POINTS)
    )
