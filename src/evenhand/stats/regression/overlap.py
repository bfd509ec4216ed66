"""How far the groups resemble each other in their factors, from a least squares model's Gram matrix."""

import numpy as np

from evenhand.dataset.arrays import FloatArray, divide_or_nan
from evenhand.stats.regression.inference import compute_difference_variances
from evenhand.stats.regression.model import RegressionModel


def compute_variance_inflation(model: RegressionModel) -> FloatArray:
    """Compute by how much the factors multiply the variance of each group's difference from the largest.

    The largest group gets the value of the second largest.
    """
    group_count = model.sample.group_count
    second_largest, largest = np.argsort(model.gram_matrix[:group_count, group_count]).take(
        [-2, -1], mode="wrap"
    )
    adjusted, unadjusted = (
        compute_difference_variances(covariance)[largest]
        for covariance in (
            model.inverse[:group_count, :group_count],
            np.linalg.pinv(model.gram_matrix[:group_count, :group_count], hermitian=True),
        )
    )
    ratios: FloatArray = np.fmax(divide_or_nan(adjusted, unadjusted), 1)
    ratios[largest] = ratios[second_largest]
    return ratios


def compute_shared_fraction(model: RegressionModel) -> float:
    """Compute the smallest fraction, over the factors, of the people in categories with several groups."""
    group_count = model.sample.group_count
    weights = model.gram_matrix[:group_count, group_count:]
    totals, fractions, start = weights[:, :1], [1.0], 1
    for factor in model.sample.design.factors:
        category_weights = weights[:, start : start + factor.indicator_count]
        baseline_weights: FloatArray = totals - category_weights.sum(axis=1, keepdims=True)
        category_weights = np.hstack([category_weights, baseline_weights])
        is_shared = (category_weights > 1e-9 * totals).sum(axis=0) > 1
        fractions.append(float(category_weights[:, is_shared].sum() / totals.sum()))
        start += factor.indicator_count
    return min(fractions)
