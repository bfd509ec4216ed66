"""Each group's mean response if it had the whole sample's distribution of the factors."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from evenhand.dataset.arrays import FloatArray, IntArray
from evenhand.stats.regression.inference import Estimand
from evenhand.stats.regression.model import RegressionModel

# The ridge penalties on a group's own coefficients, in rows. Where a group is absent, the pooled ones apply.
# That for amounts is small, since a limit depends on jobs with one member of a group.
_AMOUNT_PENALTY_ROWS, _DECISION_PENALTY_ROWS = 0.1, 2.0
_LOG_ODDS_EDGES: FloatArray = np.linspace(-16, 16, 4095)


class MarginalRates(NamedTuple):
    """The standardized rates of the groups.

    Attributes
    ----------
    sampling_covariance : float array
        Their covariance from sampling the rows that they average over, if the coefficients were known.
    histogram : float array
        The weights by fitted log-odds (4,096 bins) and decision.
    """

    estimand: Estimand
    sampling_covariance: FloatArray
    histogram: FloatArray


def compute_marginal_rates(model: RegressionModel) -> MarginalRates:
    """Average over all rows the probability that a logistic `model` gives them in each group.

    The difference of two groups' averages is the average marginal effect.
    """
    group_count = model.sample.group_count
    rates, gradients = np.zeros(group_count), np.zeros((group_count, len(model.coefficients)))
    histogram, total_weight = np.zeros(2 * len(_LOG_ODDS_EDGES) + 2), 0.0
    products = np.zeros((group_count + 1, group_count + 1))  # of the probabilities and the constant 1
    for block in model.sample:
        factor_parts = block.features.multiply(model.factor_coefficients)[:, None]
        probabilities: FloatArray = expit(factor_parts + model.group_coefficients)
        slopes: FloatArray = probabilities * (1 - probabilities) * block.sums.weight[:, None]
        rates += block.sums.weight @ probabilities
        gradients[:, :group_count] += np.diag(slopes.sum(axis=0))
        gradients[:, group_count:] += block.features.sum_columns(slopes)
        columns: FloatArray = np.column_stack([probabilities, np.ones(len(probabilities))])
        products += (columns.T * block.sums.squared_weight) @ columns
        total_weight += float(block.sums.weight.sum())
        bins: IntArray = np.searchsorted(_LOG_ODDS_EDGES, block.compute_predictors(model.coefficients))
        bins = 2 * bins + block.response.astype(np.intp)[:, None]
        weights: FloatArray = block.memberships * block.sums.weight[:, None]
        histogram += np.bincount(bins.ravel(), weights.ravel(), len(histogram))
    estimand = Estimand(rates / total_weight, gradients.T / total_weight)
    centering: FloatArray = np.column_stack([np.eye(group_count), -estimand.values]) / total_weight
    return MarginalRates(
        estimand, centering @ products @ centering.T, np.maximum(histogram, 0).reshape(-1, 2)
    )


def correct_by_group(model: RegressionModel, estimand: Estimand, gram_matrices: FloatArray) -> Estimand:
    """Add to each group's value its mean residual, as predicted at the overall mean of the factors.

    A pooled coefficient weights each category by how evenly it is mixed. So it hides a gap in a job that has
    few of a group, and extends a gap that exists only near a cutoff to everyone. Here the pooled residuals
    are regressed on the factors within each group, whose `gram_matrices` are given.
    """
    group_count, width = model.sample.group_count, len(model.factor_coefficients)
    totals: FloatArray = gram_matrices[:, 0].sum(axis=0)
    penalty_rows = _DECISION_PENALTY_ROWS if model.is_logistic else _AMOUNT_PENALTY_ROWS
    penalties = np.full(width, penalty_rows * model.row_weight)
    penalties[0] *= 1e-6  # the intercept is free, unless the group has no weight
    directions: FloatArray = np.column_stack(
        [
            np.linalg.solve(gram_matrix + np.diag(penalties), totals / totals[0])
            for gram_matrix in gram_matrices
        ]
    )
    values, gradients = estimand.values.copy(), estimand.gradients.copy()
    for block in model.sample:
        residuals, variances = model.compute_residuals(block)
        multipliers: FloatArray = np.take_along_axis(
            block.features.multiply(directions), block.groups, axis=1
        )
        influences: FloatArray = multipliers * block.memberships * block.sums.weight[:, None]
        values += block.sum_by_group(influences * residuals)
        # The residuals themselves depend on the pooled coefficients.
        slopes: FloatArray = influences * variances
        gradients[:group_count] -= block.compute_group_products(slopes).T
        gradients[group_count:] -= block.features.sum_by_index(block.to_sparse_by_group(slopes)).T
    return Estimand(values, gradients, directions)
