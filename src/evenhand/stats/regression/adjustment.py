"""The differences between groups that remain at the same factors, from one regression."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from evenhand.dataset.arrays import FloatArray
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.stats.means import MeanEstimates
from evenhand.stats.regression.inference import (
    Estimand,
    Inference,
    compute_difference_variances,
    estimate_sampling_errors,
)
from evenhand.stats.regression.model import RegressionModel, fit_least_squares, fit_logistic
from evenhand.stats.regression.sample import GroupAssignment, RegressionData, RegressionSample
from evenhand.stats.regression.specification import Specification
from evenhand.stats.regression.standardization import compute_marginal_rates, correct_by_group

_MAX_STORED_VALUES = 50_000_000  # 400 MB


@dataclass(frozen=True)
class AmountAdjustment:
    """A least squares fit of the groups and the factors. Every difference is groups x groups."""

    model: RegressionModel

    @classmethod
    def from_data(
        cls, data: RegressionData, specification: Specification, assignment: GroupAssignment
    ) -> AmountAdjustment:
        """Fit the rows of known group."""
        return cls(fit_least_squares(_build_sample(data, specification, assignment)))

    @cached_property
    def group_gram_matrices(self) -> FloatArray | None:
        """Each group's Gram matrix of the factors, or None if they would take too much memory."""
        return _compute_group_gram_matrices(self.model.sample)

    @cached_property
    def inference(self) -> Inference:
        """The errors of the coefficients' differences and, for amounts, of those at the overall mix."""
        estimands = [Estimand.from_coefficients(self.model)]
        if not self.model.sample.data.is_binary and self.group_gram_matrices is not None:
            estimands.append(correct_by_group(self.model, estimands[0], self.group_gram_matrices))
        return estimate_sampling_errors(self.model, estimands)

    @property
    def differences(self) -> MeanEstimates:
        """The differences of the groups' coefficients."""
        return self.inference.differences[0]

    @property
    def overall_mix_differences(self) -> MeanEstimates:
        """The differences at the whole sample's distribution of the factors."""
        if len(self.inference.differences) > 1:
            return self.inference.differences[1]
        return self.differences.shift_values(np.full_like(self.differences.value, np.nan))


@dataclass(frozen=True)
class DecisionAdjustment:
    """A logistic fit of the groups and the factors. Every difference is groups x groups.

    Attributes
    ----------
    log_odds_ratios, differences : MeanEstimates
        The differences of the coefficients, and the average marginal effects.
    histogram : float array
        The weights by fitted log-odds and decision.
    """

    model: RegressionModel
    inference: Inference
    log_odds_ratios: MeanEstimates
    differences: MeanEstimates
    histogram: FloatArray

    @classmethod
    def from_data(
        cls, data: RegressionData, specification: Specification, assignment: GroupAssignment
    ) -> DecisionAdjustment:
        """Fit the rows of known group. The linear form gives the plain maximum likelihood estimates."""
        sample = _build_sample(data, specification, assignment)
        is_flexible = specification.initial is not None
        model = fit_logistic(sample, is_penalized=is_flexible, initial=specification.initial)
        estimand, sampling_covariance, histogram = compute_marginal_rates(model)
        is_observed = assignment.indices.shape[1] == 1
        if (
            is_flexible
            and is_observed
            and (gram_matrices := _compute_group_gram_matrices(sample)) is not None
        ):
            estimand = correct_by_group(model, estimand, gram_matrices)
        inference = estimate_sampling_errors(model, [Estimand.from_coefficients(model), estimand])
        log_odds_ratios, effects = inference.differences
        if model.is_penalized:  # the textbook effect is conditional on the sample's factors
            effects = replace(
                effects, variance=effects.variance + compute_difference_variances(sampling_covariance)
            )
        return cls(model, inference, log_odds_ratios, effects, histogram)


def _compute_group_gram_matrices(sample: RegressionSample) -> FloatArray | None:
    if sample.group_count * len(sample.design.terms) ** 2 > _MAX_STORED_VALUES:
        return None
    return sample.compute_group_gram_matrices(lambda block: block.memberships * block.sums.weight[:, None])


def _build_sample(
    data: RegressionData, specification: Specification, assignment: GroupAssignment
) -> RegressionSample:
    width = len(specification.design.terms) + assignment.group_count
    if data.cluster_count * (width + 6 * assignment.group_count) > _MAX_STORED_VALUES:
        raise InputError(
            t"{Parameter('cluster')} has {data.cluster_count:,} values, which is too many for {width:,} "
            t"coefficients. Use larger clusters or, for people with several rows, {Parameter('person')}."
        )
    return RegressionSample(data, specification.design, assignment)
