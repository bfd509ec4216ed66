"""The threefold Oaxaca-Blinder decomposition, from a separate regression in each group (Jann 2008).

With x the means of the factors and b their coefficients, in a group g and in the reference r:

    endowments    (x_g - x_r) b_r            the factors differ
    coefficients  x_r (b_g - b_r)            the returns to the same factors differ
    interaction   (x_g - x_r) (b_g - b_r)    both differ

Unlike a pooled fit, it shows whether a year of service has a lower return in one group than in another.
"""

from dataclasses import dataclass, replace

import numpy as np

from evenhand.dataset.arrays import FloatArray, divide_or_nan
from evenhand.stats.estimates import EstimateArray
from evenhand.stats.group_sizes import MIN_SAMPLE_SIZE
from evenhand.stats.intervals import compute_kish_size
from evenhand.stats.means import MeanEstimates
from evenhand.stats.regression.adjustment import AmountAdjustment
from evenhand.stats.regression.sample import Block
from evenhand.stats.regression.solver import LeastSquaresSolver

COMPONENTS = ("endowments", "coefficients", "interaction")
# A group's fit is cubic in its columns, and few groups have people in more levels than this.
MAX_COLUMNS = 100
# With fewer people for each coefficient, the sandwich variance is much too small.
_MIN_SAMPLES_PER_COEFFICIENT = 10


@dataclass(frozen=True)
class GroupFit:
    """One group's regression coefficients and column means, each with its covariance."""

    solver: LeastSquaresSolver
    coefficients: FloatArray
    covariance: FloatArray
    means: FloatArray
    covariance_of_means: FloatArray

    @classmethod
    def from_sums(
        cls,
        gram_matrix: FloatArray,
        squared_weight_gram_matrix: FloatArray,
        target: FloatArray,
        meat: FloatArray,
    ) -> GroupFit | None:
        """Fit the regression from a group's sums, or return None if its sample is too small.

        `meat` has the pooled fit's residuals, which avoids a pass over the rows for each group. Their sum of
        squares is at least that of the group's own residuals.
        """
        # The first column is the intercept, so the first row contains the sums of the columns.
        weight = float(gram_matrix[0, 0])
        effective_sample_size = float(
            compute_kish_size(gram_matrix[0, :1], squared_weight_gram_matrix[0, :1])[0]
        )
        if not effective_sample_size >= MIN_SAMPLE_SIZE:
            return None
        solver = LeastSquaresSolver.from_gram_matrix(gram_matrix, np.arange(len(gram_matrix)))
        if effective_sample_size < _MIN_SAMPLES_PER_COEFFICIENT * (rank := int(solver.is_independent.sum())):
            return None
        sandwich: FloatArray = solver.inverse @ meat @ solver.inverse
        means: FloatArray = gram_matrix[0] / weight
        centering_matrix = np.eye(len(means))
        centering_matrix[:, 0] -= means
        centered_products: FloatArray = centering_matrix @ squared_weight_gram_matrix @ centering_matrix.T
        correction = effective_sample_size / (effective_sample_size - rank)
        return cls(
            solver, solver.inverse @ target, sandwich * correction, means, centered_products / weight**2
        )

    def can_predict(self, other: GroupFit) -> bool:
        """Return whether the prediction at the means of `other` is estimable from this fit."""
        scale = np.abs(other.means) @ np.abs(self.solver.null_space) + 1
        return bool((np.abs(other.means @ self.solver.null_space) <= 1e-8 * scale).all())


def fit_group_models(adjustment: AmountAdjustment) -> list[GroupFit | None]:
    """Fit each group separately, unless the groups are inferred or the terms exceed `MAX_COLUMNS`."""
    model, sample = adjustment.model, adjustment.model.sample
    is_feasible = len(sample.design.terms) <= MAX_COLUMNS and all(
        block.groups.shape[1] == 1 for block in sample
    )
    if not is_feasible or (gram_matrices := adjustment.group_gram_matrices) is None:
        return [None] * sample.group_count

    def get_squared_weights(block: Block) -> FloatArray:
        return block.sums.squared_weight[:, None]

    targets = np.zeros(gram_matrices.shape[:2])
    for block in sample:
        responses: FloatArray = (block.sums.weight * block.response)[:, None]
        targets += block.features.sum_by_index(block.to_sparse_by_group(responses))
    is_unweighted = all(block.sums.are_binomial_counts for block in sample)
    squared_weight_matrices = (
        gram_matrices if is_unweighted else sample.compute_group_gram_matrices(get_squared_weights)
    )
    meats = sample.compute_group_gram_matrices(
        lambda block: get_squared_weights(block) * model.compute_residuals(block)[0] ** 2
    )
    return list(map(GroupFit.from_sums, gram_matrices, squared_weight_matrices, targets, meats, strict=True))


def decompose_threefold(
    fits: list[GroupFit | None], reference: int, adjusted: MeanEstimates, tail: float
) -> dict[str, EstimateArray]:
    """Estimate each component for each group, with the degrees of freedom of the `adjusted` differences."""
    # Components x (value, variance from the coefficients, variance from the means) x groups.
    component_moments, reference_fit = np.full((len(COMPONENTS), 3, len(fits)), np.nan), fits[reference]
    for group, fit in enumerate(fits):
        if (
            fit is None
            or reference_fit is None
            or not (fit.can_predict(reference_fit) and reference_fit.can_predict(fit))
        ):
            continue
        mean_difference = (
            fit.means - reference_fit.means,
            fit.covariance_of_means + reference_fit.covariance_of_means,
        )
        coefficient_difference = (
            fit.coefficients - reference_fit.coefficients,
            fit.covariance + reference_fit.covariance,
        )
        component_moments[:, :, group] = [
            _compute_inner_product(*mean_difference, reference_fit.coefficients, reference_fit.covariance),
            _compute_inner_product(
                reference_fit.means, reference_fit.covariance_of_means, *coefficient_difference
            ),
            _compute_inner_product(*mean_difference, *coefficient_difference),
        ]
    components = {
        name: build_product_estimate(fit[0], fit[1], fit[2], adjusted.degrees_of_freedom)
        for name, fit in zip(COMPONENTS, component_moments, strict=True)
    }
    # This component's error resembles that of the adjusted difference, whose variance is its minimum.
    coefficient_component = components["coefficients"]
    variance = np.maximum(coefficient_component.variance, adjusted.variance)
    components["coefficients"] = replace(adjusted, value=coefficient_component.value, variance=variance)
    estimates = {name: component.compute_estimates(tail) for name, component in components.items()}
    for estimate in estimates.values():
        estimate.low[reference] = estimate.high[reference] = estimate.value[reference]
    return estimates


def _compute_inner_product(
    means: FloatArray,
    mean_covariance: FloatArray,
    coefficients: FloatArray,
    coefficient_covariance: FloatArray,
) -> list[float]:
    """Return the inner product of two independent estimates, and each one's part of its variance."""
    variances = means @ coefficient_covariance @ means, coefficients @ mean_covariance @ coefficients
    return [float(means @ coefficients), *(max(float(variance), 0) for variance in variances)]


def build_product_estimate(
    value: FloatArray,
    variance_from_coefficients: FloatArray,
    variance_from_means: FloatArray,
    degrees_of_freedom: FloatArray,
) -> MeanEstimates:
    """Build the estimate of coefficients times means from the two parts A and B of its variance.

    It is skewed away from 0, with the third cumulant 6 A B / value. That can overstate the skewness of a sum
    of such products, so it is capped.
    """
    variance = variance_from_coefficients + variance_from_means
    skewness = divide_or_nan(
        6 * variance_from_coefficients * variance_from_means, np.abs(value) * variance**1.5
    )
    return MeanEstimates.from_skewness(
        value, variance, degrees_of_freedom, np.sign(value) * np.minimum(skewness, 0.5)
    )
