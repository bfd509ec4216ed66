"""Variances and degrees of freedom of the differences between groups, from one pass over the residuals."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from evenhand.dataset.arrays import FloatArray, IntArray, divide_or_nan, sum_by_index
from evenhand.stats.means import MeanEstimates, compute_variance_floor
from evenhand.stats.regression.matrix import ModelMatrix, build_sparse_rows
from evenhand.stats.regression.model import RegressionModel
from evenhand.stats.regression.sample import Block

_MAX_LEVERAGE = 0.999
_RELATIVE_PRECISION = 1e-9  # of a solution of the normal equations


@dataclass(frozen=True)
class Estimand:
    """One value for each group, and its first-order dependence on the rows.

    `gradients` (coefficients x groups) are the values' derivatives. If there are `group_directions`, a row of
    the group g with the factors x and the residual u also adds u x' `group_directions`[:, g] to g's value.
    """

    values: FloatArray
    gradients: FloatArray
    group_directions: FloatArray | None = None

    @classmethod
    def from_coefficients(cls, model: RegressionModel) -> Estimand:
        """Create the estimand of the groups' coefficients."""
        return cls(model.group_coefficients, np.eye(len(model.coefficients), model.sample.group_count))


class Inference(NamedTuple):
    """The sampling errors of a model.

    Attributes
    ----------
    differences : list of MeanEstimates
        For each estimand, each group's value minus each other's.
    covariance : float array
        The textbook covariance of the coefficients: HC1, CR1 with clusters, or the inverse information.
    degrees_of_freedom : float
        Those of `covariance`.
    """

    differences: list[MeanEstimates]
    covariance: FloatArray
    degrees_of_freedom: float
    residual_sum_of_squares: float


class _RowTerms(NamedTuple):
    """A block with its residuals and each row's leverage and variance function."""

    block: Block
    columns: ModelMatrix
    scores: ModelMatrix
    residuals: FloatArray
    leverages: FloatArray
    variances: FloatArray


def estimate_sampling_errors(model: RegressionModel, estimands: Sequence[Estimand]) -> Inference:
    """Estimate the errors of `estimands` and of the coefficients.

    The differences get the HC2 variance, with Satterthwaite's degrees of freedom as in Bell and McCaffrey
    (2002), so that they stay valid if few people of a group resemble the others. An unpenalized logistic fit
    of independent rows is the textbook model, and gets the inverse information instead.
    """
    sample, width = model.sample, len(model.coefficients)
    cluster_count = sample.data.cluster_count
    accumulators = [_DifferenceSums(model, estimand) for estimand in estimands]
    meat, cluster_scores = np.zeros((width, width)), np.zeros((cluster_count, width))
    residual_sums, row_count, is_binomial = np.zeros(4), sample.row_count, not cluster_count
    largest_response = 0.0
    for block in sample:
        terms, sums = _compute_row_terms(model, block), block.sums
        for accumulator in accumulators:
            accumulator.add_rows(terms)
        if block.clusters is None:
            meat += terms.scores.compute_gram_matrix(sums.squared_weight)
        else:
            weights = build_sparse_rows(block.clusters[:, None], sums.weight[:, None], cluster_count)
            cluster_scores += terms.scores.sum_by_index(weights)
        power_terms: FloatArray = block.memberships * sums.weight[:, None]
        for power in range(4):
            residual_sums[power] += power_terms.sum()
            power_terms *= terms.residuals
        largest_response = max(largest_response, float(np.abs(block.response).max()))
        is_binomial &= sums.are_binomial_counts and block.groups.shape[1] == 1

    residual_count = row_count - int(model.is_independent.sum())
    correction, degrees_of_freedom = row_count / max(residual_count, 1), residual_count
    if cluster_count:
        degrees_of_freedom = max(1, int(cluster_scores.any(axis=1).sum()) - 1)
        correction *= (1 - 1 / row_count) * (1 + 1 / degrees_of_freedom)
        meat = cluster_scores.T @ cluster_scores
    covariance: FloatArray = correction * (model.inverse @ meat @ model.inverse)
    differences = [accumulator.estimate_differences() for accumulator in accumulators]
    if model.is_logistic:
        is_textbook = is_binomial and not model.is_penalized
        model_covariance = model.inverse * model.row_weight
        differences = [
            accumulator.apply_information(estimates, model_covariance, is_textbook=is_textbook)
            for accumulator, estimates in zip(accumulators, differences, strict=True)
        ]
        # Under separation the residuals vanish, and the sandwich with them.
        shortfalls: FloatArray = np.maximum(np.diag(model_covariance) - np.diag(covariance), 0)
        covariance = model_covariance if is_textbook else covariance + np.diag(shortfalls)
        degrees_of_freedom = np.inf if is_textbook else degrees_of_freedom
    else:
        variance, third_moment = (residual_sums[2:] / residual_sums[0]).tolist()
        variance = max(variance, 0.0)
        skewness = float(np.nan_to_num(divide_or_nan(third_moment, variance**1.5)))
        differences = [
            accumulator.apply_pooled_moments(
                estimates, variance * row_count / max(residual_count, 1), skewness
            )
            for accumulator, estimates in zip(accumulators, differences, strict=True)
        ]
    # If the factors determine the response exactly, a difference is only rounding error.
    rounding_variance = (_RELATIVE_PRECISION * largest_response) ** 2
    differences = [replace(item, variance=item.variance + rounding_variance) for item in differences]
    is_estimable = model.is_estimable
    return Inference(
        [replace(item, value=np.where(is_estimable, item.value, np.nan)) for item in differences],
        covariance,
        degrees_of_freedom,
        float(residual_sums[2]),
    )


def compute_difference_variances(covariance: FloatArray) -> FloatArray:
    """Compute the variance of each entry minus each other entry."""
    diagonal: FloatArray = np.diag(covariance)
    return np.maximum(diagonal[:, None] + diagonal - 2 * covariance, 0)


def _compute_row_terms(model: RegressionModel, block: Block) -> _RowTerms:
    residuals, group_variances = model.compute_residuals(block)
    variances: FloatArray = np.abs((block.memberships * group_variances).sum(axis=1))
    columns = block.features.prepend_columns(block.groups, block.memberships, block.group_count)
    unit_weights: FloatArray = block.sums.weight / block.sums.count
    leverages: FloatArray = columns.compute_quadratic_forms(model.inverse) * unit_weights * variances
    scores = block.build_scores(residuals)
    return _RowTerms(block, columns, scores, residuals, np.clip(leverages, 0, _MAX_LEVERAGE), variances)


class _DifferenceSums:
    """The sums over the rows that give the variance of each difference of one estimand's values.

    With a and b a row's influences on two groups' values, each power of a - b expands into products of their
    powers, so matrices of groups x groups suffice.
    """

    def __init__(self, model: RegressionModel, estimand: Estimand) -> None:
        self._estimand, group_count = estimand, len(estimand.values)
        self._directions: FloatArray = model.inverse @ estimand.gradients
        shape = (group_count, group_count)
        self.unit_products, self._robust_products, self._leverage_products = np.zeros((3, *shape))
        self._cubic_products, self._quartic_products, self._square_products = np.zeros((3, *shape))
        # By cluster: the errors, the influences, and each group's squared weight.
        self._cluster_sums = np.zeros((3, model.sample.data.cluster_count, group_count))

    def add_rows(self, terms: _RowTerms) -> None:
        """Add the rows of one block."""
        block, sums, estimand = terms.block, terms.block.sums, self._estimand
        influences, errors = (matrix.multiply(self._directions) for matrix in (terms.columns, terms.scores))
        if estimand.group_directions is not None:
            group_influences = block.to_sparse_by_group(block.memberships).toarray()
            group_influences *= block.features.multiply(estimand.group_directions)
            influences += group_influences
            errors += group_influences * block.to_sparse_by_group(terms.residuals).toarray()
        influences *= np.sqrt(terms.variances)[:, None]
        self._robust_products += (errors.T * (sums.squared_weight / (1 - terms.leverages))) @ errors
        # Each independent person adds a variance of the scaled influence squared.
        scaled: FloatArray = influences * np.sqrt(sums.squared_weight / sums.sample_size)[:, None]
        weighted: FloatArray = scaled.T * sums.sample_size
        squares: FloatArray = scaled**2
        weighted_squares: FloatArray = squares.T * sums.sample_size
        self.unit_products += weighted @ scaled
        self._leverage_products += (weighted * terms.leverages) @ scaled
        self._cubic_products += weighted_squares @ scaled
        self._quartic_products += (weighted_squares * scaled.T) @ scaled
        self._square_products += weighted_squares @ squares
        if block.clusters is not None:
            self._add_clusters(block, block.clusters, errors, influences)

    def estimate_differences(self) -> MeanEstimates:
        """Estimate the differences, without skewness."""
        values, unit_variances = self._estimand.values, compute_difference_variances(self.unit_products)
        fourth_powers: FloatArray = np.diag(self._quartic_products)
        quartic_sums: FloatArray = fourth_powers[:, None] + fourth_powers + 6 * self._square_products
        quartic_sums -= 4 * (self._quartic_products + self._quartic_products.T)
        # This is the effective number of people, times one minus their mean leverage.
        residual_variances = unit_variances - compute_difference_variances(self._leverage_products)
        degrees_of_freedom = np.nan_to_num(divide_or_nan(unit_variances * residual_variances, quartic_sums))
        variances = compute_difference_variances(self._robust_products)
        if self._cluster_sums.size:
            cluster_variances, cluster_degrees = self._estimate_cluster_variances(unit_variances)
            variances = np.maximum(variances, cluster_variances)
            degrees_of_freedom = np.minimum(degrees_of_freedom, cluster_degrees)
        differences: FloatArray = values[:, None] - values
        return MeanEstimates.from_skewness(
            differences, variances, degrees_of_freedom, np.zeros_like(variances)
        )

    def apply_information(
        self, estimates: MeanEstimates, covariance: FloatArray, *, is_textbook: bool
    ) -> MeanEstimates:
        """Use the variance that a logistic model implies, if it is larger or `is_textbook`."""
        gradients = self._estimand.gradients
        variance = compute_difference_variances(gradients.T @ covariance @ gradients)
        if is_textbook:
            return replace(estimates, variance=variance, degrees_of_freedom=np.full_like(variance, np.inf))
        variance = np.maximum(variance, compute_difference_variances(self.unit_products))
        return replace(estimates, variance=np.maximum(estimates.variance, variance))

    def apply_pooled_moments(
        self, estimates: MeanEstimates, variance: float, skewness: float
    ) -> MeanEstimates:
        """Apply the safeguards of `MeanEstimates.from_moments`, given the moments of all the residuals."""
        unit_variances = compute_difference_variances(self.unit_products)
        cubes: FloatArray = np.diag(self._cubic_products)
        cubic_sums: FloatArray = cubes[:, None] - cubes
        cubic_sums += 3 * (self._cubic_products.T - self._cubic_products)
        skewnesses: FloatArray = skewness * divide_or_nan(cubic_sums, unit_variances**1.5)
        floor = compute_variance_floor(variance * unit_variances, estimates.degrees_of_freedom, skewnesses)
        return MeanEstimates.from_skewness(
            estimates.value,
            np.maximum(estimates.variance, floor),
            estimates.degrees_of_freedom,
            skewnesses,
        )

    def _add_clusters(
        self, block: Block, clusters: IntArray, errors: FloatArray, influences: FloatArray
    ) -> None:
        weights = block.sums.weight[:, None]
        squared_weights = block.to_sparse_by_group(block.memberships**2 * block.sums.squared_weight[:, None])
        row_terms = errors * weights, influences * weights, squared_weights.toarray()
        for sums, terms in zip(self._cluster_sums, row_terms, strict=True):
            sums += sum_by_index(clusters, terms, len(sums))

    def _estimate_cluster_variances(self, unit_variances: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the cluster-robust variances, and their degrees of freedom.

        A cluster's leverage is its proportion of the variance if cluster effects were as large as the rows'
        errors. The proportions give the effective number of clusters (Carter, Schnepel and Steigerwald 2017).
        """
        errors, influences, squared_weights = self._cluster_sums[:, self._cluster_sums[2].any(axis=1)]
        row_proportions = np.nan_to_num(divide_or_nan(squared_weights, squared_weights.sum(axis=0))) / 2
        variances, effective_counts = np.zeros((2, *unit_variances.shape))
        for group, group_variances in enumerate(unit_variances):
            proportions: FloatArray = (row_proportions + row_proportions[:, [group]]) * group_variances
            proportions += (influences - influences[:, [group]]) ** 2
            proportions = np.nan_to_num(divide_or_nan(proportions, proportions.sum(axis=0)))
            squared_errors: FloatArray = (errors - errors[:, [group]]) ** 2
            variances[group] = (squared_errors / (1 - np.minimum(proportions, _MAX_LEVERAGE))).sum(axis=0)
            effective_counts[group] = divide_or_nan(1, (proportions**2).sum(axis=0))
        correction = len(errors) / max(len(errors) - 1, 1)
        # The effect of a group's only cluster cannot be told from that of the group.
        group_counts: IntArray = np.count_nonzero(squared_weights, axis=0)
        max_counts = np.minimum(group_counts[:, None], group_counts)
        return variances * correction, np.minimum(np.fmax(effective_counts, 2), max_counts) - 1
