"""Each factor's portion of a difference, by the pooled Oaxaca-Blinder decomposition.

A portion is the factor's least squares coefficients times the groups' difference in its columns. Both add
variance (Jann 2008).
"""

import numpy as np

from evenhand.auditing.adjustment.oaxaca_blinder import build_product_estimate
from evenhand.dataset.arrays import FloatArray, divide_or_nan
from evenhand.stats.means import MeanEstimates
from evenhand.stats.regression.adjustment import AmountAdjustment


def estimate_explained_portions(
    adjustment: AmountAdjustment, reference: int, explained_totals: FloatArray
) -> list[MeanEstimates]:
    """Estimate for each factor its portion of each group's difference from `reference`.

    The portions are made to sum to `explained_totals`. For decisions, those come from the logistic fit, and
    the small discrepancy is shared in proportion to the portions' sizes.
    """
    model, group_count = adjustment.model, adjustment.model.sample.group_count
    indicators = model.sample.design.factor_indicators
    coefficients: FloatArray = indicators * model.factor_coefficients[:, None]
    group_products, column_sums = np.hsplit(model.gram_matrix[:group_count], [group_count])
    group_weights: FloatArray = column_sums[:, :1]
    column_means: FloatArray = np.linalg.pinv(group_products, hermitian=True) @ column_sums
    contribution_means: FloatArray = column_means @ coefficients

    power_sums = np.zeros((3, *contribution_means.shape))
    for block in model.sample:
        weights = block.to_sparse_by_group(block.memberships**2 * block.sums.squared_weight[:, None]).T
        contributions = block.features.multiply(coefficients)
        power_sums[0] += weights.sum(axis=1)[:, None]
        power_sums[1] += weights @ contributions
        power_sums[2] += weights @ contributions**2
    centered_squares: FloatArray = power_sums[2] - 2 * contribution_means * power_sums[1]
    centered_squares += contribution_means**2 * power_sums[0]
    mean_variances = divide_or_nan(np.maximum(centered_squares, 0), group_weights**2)

    mean_differences: FloatArray = column_means - column_means[reference]
    portions: FloatArray = mean_differences @ coefficients
    sizes: FloatArray = np.abs(portions) + 1e-300
    discrepancies: FloatArray = explained_totals - portions.sum(axis=1)
    portions += discrepancies[:, None] * (sizes / sizes.sum(axis=1, keepdims=True))
    covariance = adjustment.inference.covariance[group_count:, group_count:]
    degrees_of_freedom = adjustment.differences.degrees_of_freedom[:, reference]
    estimates = []
    for index, is_term in enumerate(indicators.T > 0):
        differences = mean_differences[:, is_term]
        products: FloatArray = differences @ covariance[np.ix_(is_term, is_term)]
        variance_from_coefficients: FloatArray = np.maximum((products * differences).sum(axis=1), 0)
        variance_from_means: FloatArray = mean_variances[:, index] + mean_variances[reference, index]
        estimates.append(
            build_product_estimate(
                portions[:, index], variance_from_coefficients, variance_from_means, degrees_of_freedom
            )
        )
    return estimates
