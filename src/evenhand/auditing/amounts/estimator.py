"""Each group's mean and median amount, its difference from the reference, and a model's errors."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Self

import numpy as np

from evenhand.aggregation.cell_aggregator import COARSEST_GRID, CellAggregator
from evenhand.aggregation.power_sums import PowerSums, iter_power_terms
from evenhand.auditing.amounts.disparities import MeanDisparity, RelativeDisparity
from evenhand.auditing.amounts.distribution import AmountDistribution
from evenhand.auditing.amounts.errors import (
    add_even_power_sums,
    apply_error_variance_floor,
    bound_max_absolute_error,
    iter_error_terms,
    remove_intervals,
)
from evenhand.auditing.metric_estimator import (
    Columns,
    LimitedStatistic,
    Measurements,
    MetricEstimator,
    mask_for_missing_outcomes,
    round_nonzero_counts,
    select_reference,
)
from evenhand.auditing.options import ERROR_NAMES, AuditOptions
from evenhand.auditing.resolution import compute_bin_width_factor
from evenhand.dataset.arrays import FloatArray, IntArray, divide_or_nan
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.operands import RowOperands, Term
from evenhand.dataset.roles import Role
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.stats.bias_bounds import BiasBounds, ValueSums
from evenhand.stats.estimates import EstimateArray
from evenhand.stats.group_set import GroupSet
from evenhand.stats.group_sizes import select_poolable
from evenhand.stats.grouping import Grouping, Strata
from evenhand.stats.intervals import compute_kish_size
from evenhand.stats.limits import Limit
from evenhand.stats.means import (
    MeanEstimates,
    compute_pooled_variance,
    estimate_inferred_group_means,
    estimate_max_difference,
)
from evenhand.stats.membership.probabilistic import MAX_Z_SCORE, ProbabilisticMembership
from evenhand.stats.missing_prediction_bias import estimate_common_missing_fraction, sum_missing_predictions
from evenhand.stats.row_accounting import RowAccounting, compute_row_accounting
from evenhand.stats.standardization import Stratification, standardize_variant_weights
from evenhand.stats.unknown_groups import compute_unknown_weights
from evenhand.stats.verdict import Disparity


@dataclass(frozen=True)
class _GroupMeans:
    """Each group's mean, and the groups x groups differences, under every estimator variant."""

    means: MeanEstimates
    differences: MeanEstimates
    shared_strata_fraction: float = 1.0

    @classmethod
    def from_independent(cls, means: MeanEstimates, shared_strata_fraction: float = 1.0) -> Self:
        return cls(means, means.compute_pairwise_differences(), shared_strata_fraction)

    @classmethod
    def from_inferred(
        cls,
        cell_moments: PowerSums,
        grouping: Grouping,
        variant_weights: list[FloatArray],
        shared_strata_fraction: float = 1.0,
    ) -> Self:
        variants = [estimate_inferred_group_means(cell_moments, grouping, w) for w in variant_weights]
        differences = [means.compute_pairwise_differences(covariance) for means, covariance in variants]
        return cls(
            MeanEstimates.from_variants([means for means, _ in variants]),
            MeanEstimates.from_variants(differences),
            shared_strata_fraction,
        )


class AmountEstimator(MetricEstimator):
    """The means and medians of an amount. With `log`, means are geometric and differences are relative.

    Attributes
    ----------
    center : float
        A typical amount or its logarithm. Powers are summed about it, to avoid catastrophic cancellation.
    """

    max_groups = 500  # every pair of groups is compared

    def __init__(self, dataset: Dataset, options: AuditOptions) -> None:
        rows = dataset.aggregator.aggregate_rows(COARSEST_GRID)
        assert rows.min_scores is not None and rows.max_scores is not None
        min_amount, max_amount = float(rows.min_scores.min()), float(rows.max_scores.max())
        if options.log and min_amount <= 0:
            name = dataset.get_columns(Role.SCORE)[0].name
            raise InputError(
                t"{Parameter('log')} requires positive amounts, but {name} contains {min_amount:g}. "
                t"If that stands for a missing amount, list it in {Parameter('missing_values')}."
            )
        self._aggregator = CellAggregator(dataset, rows)
        super().__init__(self._aggregator.tally, options, dataset)
        # An engine returns its sums in any order, and the center must not depend on that.
        sampled_amounts = rows.min_scores[:: len(rows) // 1000 + 1] if rows.size is None else rows.min_scores
        amounts = np.array([np.median(sampled_amounts), min_amount, max_amount])
        self.center, low, high = (np.log(amounts) if options.log else amounts).tolist()
        self._value_range = low - self.center, high - self.center
        self._bin_width_factor = compute_bin_width_factor(rows)
        self._has_outcomes = bool(dataset.get_columns(Role.QUANTITY))
        if options.limited_error and not self._has_outcomes:
            raise InputError(
                t"A limit on {options.limited_error} requires the true amounts. Set {Parameter('y_true')}."
            )
        subject = "errors" if options.limited_error else "amounts"
        self.missing_prediction_note = (
            f"A limit that is met assumes that the missing {subject} are no more extreme than the most "
            f"extreme observed {subject}."
        )
        self._tests_missing_outcomes = bool(options.limited_error) and options.are_outcomes_missing_at_random
        sums = add_even_power_sums(self._aggregator.sum_terms_by_cell(self._iter_moment_terms))
        self._moments_by_name = {
            name: PowerSums.from_named_sums(name, sums)
            for name in ("mean", *(ERROR_NAMES if self._has_outcomes else ()))
        }
        self._moments = self._moments_by_name["mean"]
        if self._tests_missing_outcomes:
            self._validate_missing_at_random(PowerSums.from_named_sums("unlabeled", sums))
        self._overall_mean = float(self._moments.sums[:, 0, 1].sum() / self._moments.weight_sum.sum())
        self._overall_mean += self.center
        if options.has_relative_gap and self._overall_mean <= 0:
            raise InputError(
                t"{Parameter('max_gap')} in percent requires a positive mean; got {self._overall_mean:g}. "
                t"Specify the limit in the units of the amount."
            )
        self._get_means = lru_cache(6)(self._estimate_means)
        self._has_medians = all(membership.weights is None for membership in self.memberships)
        if not self._has_medians:
            self.notes = ["Medians cannot be estimated from randomized attributes or probabilities."]
        for membership in self.memberships:
            if isinstance(membership, ProbabilisticMembership):
                self._validate_true_groups(membership)

    def weight_by_person(self) -> Self:
        return type(self)(self._aggregator.dataset.weight_by_person(), self.options)

    def measure_groups(self, groups: GroupSet) -> Measurements:
        measurements = self._compare_means(groups, None)
        if self._has_medians:
            moments = self._sum_by_group(self._moments, groups.grouping)
            sizes = compute_kish_size(moments.weight_sum, moments.squared_weight_sum)
            medians = self._distribution.estimate_medians(groups.grouping, sizes, self.options.tail)
            measurements.columns["median"] = medians.to_list()
        return self._add_errors(measurements, groups, None) if self._has_outcomes else measurements

    def measure_within_strata(self, groups: GroupSet, strata: Strata) -> Measurements:
        fraction = self._get_means("mean", groups, strata).shared_strata_fraction
        measurements = replace(self._compare_means(groups, strata), fields={"compared_fraction": fraction})
        return self._add_errors(measurements, groups, strata) if self._has_outcomes else measurements

    def build_statistics(
        self, groups: GroupSet, limit: Limit, strata: Strata | None
    ) -> dict[str, LimitedStatistic]:
        name = self.options.limited_error or "mean"
        means = self._get_means(name, groups, strata)
        if name == "mean":
            disparity = MeanDisparity(means.differences, self.options.log)
        else:
            is_unbounded = groups.grouping.compute_max_sample_sizes(self._unbounded_error_sizes) > 1e-9
            disparity = MeanDisparity(remove_intervals(means.differences, is_unbounded))
        return {name: LimitedStatistic(disparity, means.shared_strata_fraction)}

    def compute_accounting(
        self, groups: GroupSet, name: str, strata: Strata | None, cells: IntArray | None = None
    ) -> RowAccounting:
        moments = self._moments_by_name[name]
        # Squares are summed with squared weights only, which matters little in a test's variance.
        mean_squares = np.nan_to_num(divide_or_nan(moments.sums[:, 1, 2], moments.squared_weight_sum))
        values = ValueSums(
            moments.weight_sum,
            moments.squared_weight_sum,
            moments.sums[:, 0, 1],
            mean_squares * moments.weight_sum,
            self._value_range,
        )
        if name != "mean":
            return self._compute_error_accounting(groups, name, values, strata, cells)
        values = replace(values, missing_mean_range=self._bound_missing_mean(groups.grouping, cells))
        return compute_row_accounting(self.tally, groups, values, self.options, strata=strata, cells=cells)

    def convert_to_limit_units(self, disparity: Disparity, groups: GroupSet) -> Disparity:
        if not self.options.has_relative_gap:
            return disparity
        means = self._to_amounts(self._get_means("mean", groups, None).means)
        return RelativeDisparity(disparity, means, select_reference(groups))

    def _compute_error_accounting(
        self, groups: GroupSet, name: str, values: ValueSums, strata: Strata | None, cells: IntArray | None
    ) -> RowAccounting:
        """Bound the effect of the excluded rows, whose errors are taken to be within the observed range."""
        low = 0.0 if name == "mean_absolute_error" else -self._max_absolute_error
        values = replace(values, value_range=(low, self._max_absolute_error))
        if self.options.are_outcomes_missing_at_random:
            multipliers = np.full(3, values.weight.sum() / self._moments.weight_sum.sum())
            values = replace(values, missing_multipliers=(multipliers, multipliers))
        tally = self.tally
        accounting = compute_row_accounting(tally, groups, values, self.options, strata=strata, cells=cells)
        population = np.arange(len(tally.cells)) if cells is None else cells
        if compute_unknown_weights(groups.grouping, tally, population) @ self._unbounded_error_sizes > 1e-9:
            shifts = np.full(len(groups), np.inf)
            return replace(accounting, unknown_groups=BiasBounds(shifts, shifts))
        return accounting

    @cached_property
    def _max_absolute_error(self) -> float:
        moments = self._moments_by_name["mean_absolute_error"]
        mean = divide_or_nan(moments.sums[:, 0, 1].sum(), moments.weight_sum.sum())
        return bound_max_absolute_error(self._aggregator, float(np.nan_to_num(mean)))

    @cached_property
    def _missing_outcome_sizes(self) -> FloatArray:
        """Each cell's people without a true amount, taken to have the same mean weight as the others."""
        labeled_weight = self._moments_by_name["mean_error"].weight_sum
        fractions: FloatArray = np.nan_to_num(1 - divide_or_nan(labeled_weight, self._moments.weight_sum))
        sizes: FloatArray = self.tally.cell_sample_sizes * np.where(fractions > 1e-9, fractions, 0)
        return sizes

    @cached_property
    def _unbounded_error_sizes(self) -> FloatArray:
        """Each cell's people whose error could be of any size."""
        sizes = self._missing_outcome_sizes
        return np.zeros_like(sizes) if self.options.are_outcomes_missing_at_random else sizes

    def _bound_missing_mean(self, grouping: Grouping, cells: IntArray | None) -> tuple[float, float] | None:
        """Return the range of the mean of a group's missing amounts, or None for the whole observed range.

        If the same fraction of every group is missing, those amounts are taken to be no more extreme on
        average than that fraction of the most extreme observed ones, as in Lee's (2009) trimming bounds.
        Fractions that differ significantly show that missingness depends on the group, and get the range.
        """
        if not self.tally.skipped_rows or grouping.inferred_memberships:
            return None
        missing = sum_missing_predictions(self.tally, grouping, cells)
        fraction = estimate_common_missing_fraction(self.tally, grouping, missing)
        if fraction is None or not 0 < fraction < 1:
            return None
        low, high = self._distribution.compute_tail_means(grouping, fraction)
        return low - self.center, high - self.center

    @cached_property
    def _distribution(self) -> AmountDistribution:
        return AmountDistribution(
            self._aggregator, self._overall_mean, self._bin_width_factor, log=self.options.log
        )

    def _iter_moment_terms(self, row: RowOperands) -> Iterator[tuple[str, Term]]:
        amount = (row.log(row.score) if self.options.log else row.score) - self.center
        yield from iter_power_terms("mean", amount, row.weights, None)
        if self._has_outcomes:
            yield from iter_error_terms(row)
        if self._tests_missing_outcomes:
            yield from iter_power_terms("unlabeled", amount, row.weights, 1 - row.observed_indicators[0])

    def _to_amounts(self, centered_means: MeanEstimates) -> EstimateArray:
        estimates = centered_means.compute_estimates(self.options.tail)
        estimates = estimates.apply_transform(lambda value: value + self.center)
        return estimates.apply_transform(np.exp) if self.options.log else estimates

    def _compare_means(self, groups: GroupSet, strata: Strata | None) -> Measurements:
        means = self._get_means("mean", groups, strata)
        reference, tail = select_reference(groups), self.options.tail
        disparity = MeanDisparity(means.differences, self.options.log)
        columns: Columns = {
            "mean": self._to_amounts(means.means).to_list(),
            "difference": disparity.estimate_differences(reference, tail).to_list(),
        }
        return Measurements(
            columns, {"mean": disparity.estimate_disparity(groups.is_eligible, tail)}, reference
        )

    @staticmethod
    def _sum_by_group(cell_moments: PowerSums, grouping: Grouping) -> PowerSums:
        return cell_moments.select_entries(grouping.cells).aggregate_by(
            grouping.block_index, grouping.group_count
        )

    def _estimate_means(self, name: str, groups: GroupSet, strata: Strata | None) -> _GroupMeans:
        cell_moments, grouping = self._moments_by_name[name], groups.grouping

        def apply_floor(means: MeanEstimates) -> MeanEstimates:
            if name not in ERROR_NAMES:
                return means
            return apply_error_variance_floor(means, self._sum_by_group(cell_moments, grouping))

        if strata is None and not grouping.inferred_memberships:
            means = MeanEstimates.from_moments(self._sum_by_group(cell_moments, grouping))
            return _GroupMeans.from_independent(apply_floor(means))
        moments = cell_moments.select_entries(grouping.cells)
        if strata is None:
            amounts = self._moments.select_entries(grouping.cells)
            variant_weights = grouping.compute_variant_weights(amounts.weight_sum, amounts.squared_weight_sum)
            return _GroupMeans.from_inferred(moments, grouping, variant_weights)
        if grouping.inferred_memberships:
            return self._standardize_inferred_means(moments, groups, strata)
        pairs = Stratification.from_groups(groups, strata, cell_moments.weight_sum)
        means = MeanEstimates.from_moments(
            moments.aggregate_by(pairs.pair_index, len(pairs.group)),
            select_poolable(groups.sample_sizes)[pairs.group],
        ).combine_by_group(pairs.group, pairs.standard_weights, grouping.group_count)
        return _GroupMeans.from_independent(apply_floor(means), pairs.compared_proportion)

    @staticmethod
    def _standardize_inferred_means(moments: PowerSums, groups: GroupSet, strata: Strata) -> _GroupMeans:
        grouping = groups.grouping
        stratum = strata.index[grouping.cells]
        weight, squared_weight = moments.weight_sum, moments.squared_weight_sum
        variant_weights, shared_strata_fraction = standardize_variant_weights(
            grouping,
            grouping.compute_variant_weights(weight, squared_weight, strata),
            weight,
            squared_weight,
            strata,
            ~groups.is_eligible,
        )
        # Every group has the same distribution of strata, so differences between strata are not noise.
        # Shifting each stratum to the standardized mean removes them from the variances only.
        stratum_means = np.nan_to_num(moments.aggregate_by(stratum, len(strata)).mean)
        standard_weights = np.bincount(stratum, weight * variant_weights[-1].sum(axis=1), len(strata))
        standardized_mean = divide_or_nan(standard_weights @ stratum_means, standard_weights.sum())
        centered_moments = moments.shift_values(np.nan_to_num(standardized_mean) - stratum_means[stratum])
        return _GroupMeans.from_inferred(centered_moments, grouping, variant_weights, shared_strata_fraction)

    def _add_errors(
        self, measurements: Measurements, groups: GroupSet, strata: Strata | None
    ) -> Measurements:
        """Add the mean error, the mean absolute error and their gaps."""
        grouping, tail = groups.grouping, self.options.tail
        missing_counts = grouping.compute_max_sample_sizes(self._missing_outcome_sizes)
        sample_sizes = grouping.compute_max_sample_sizes(self.tally.cell_sample_sizes)
        unbounded_counts = grouping.compute_max_sample_sizes(self._unbounded_error_sizes)
        severities = (
            np.nan_to_num(divide_or_nan(unbounded_counts, np.sqrt(sample_sizes))) * groups.is_eligible
        )
        worst_group = [int(severities.argmax())]
        columns, gaps = dict(measurements.columns), dict(measurements.gaps)
        if not grouping.inferred_memberships:
            columns["missing_outcomes"] = round_nonzero_counts(missing_counts)
        for name in ERROR_NAMES:
            means = self._get_means(name, groups, strata)
            estimates = means.means.compute_estimates(tail)
            if name == "mean_absolute_error":
                estimates = estimates.apply_transform(lambda value: np.maximum(value, 0))
            columns[name] = mask_for_missing_outcomes(estimates, unbounded_counts, sample_sizes).to_list()
            gap = estimate_max_difference(means.differences, ~groups.is_eligible, tail)
            if severities.any():
                gap = mask_for_missing_outcomes(gap, unbounded_counts[worst_group], sample_sizes[worst_group])
            gaps[name] = gap.to_single_estimate()
        denominators = dict.fromkeys(ERROR_NAMES, sample_sizes - missing_counts)
        return replace(measurements, columns=columns, gaps=gaps, denominators=denominators)

    def _validate_missing_at_random(self, unlabeled_moments: PowerSums) -> None:
        """Raise an `InputError` if having a true amount is associated with the predicted one."""
        unlabeled_sums = unlabeled_moments.sums.sum(axis=0)
        sums = np.stack([self._moments.sums.sum(axis=0) - unlabeled_sums, unlabeled_sums])
        if direction := self._compare_subsamples(PowerSums(sums)):
            raise InputError(
                t"The rows with outcomes are not a random sample: the rows without one have {direction} "
                t"predictions. Omit {Parameter('missing_outcomes', 'random')}."
            )

    def _validate_true_groups(self, membership: ProbabilisticMembership) -> None:
        """Raise an `InputError` if having a true group is associated with the amount."""
        moments = self._moments
        if not membership.is_corrected:
            pooled_moments = moments.aggregate_by(np.zeros(len(self._aggregator), dtype=np.intp), 1)
            standard_deviation = float(np.sqrt(compute_pooled_variance(pooled_moments)))
            membership.validate_not_overwritten(
                moments.weight_sum, moments.sums[:, 0, 1], standard_deviation, "their amounts"
            )
            return
        subsample_moments = moments.aggregate_by(membership.has_true_group.astype(np.intp), 2)
        if direction := self._compare_subsamples(subsample_moments):
            raise membership.make_nonrandom_sample_error(f"their amounts are {direction} than the others")

    def _compare_subsamples(self, subsample_moments: PowerSums) -> str | None:
        """Return "higher" or "lower" if the second subsample's mean differs clearly from the first's."""
        # Use the larger of Welch's variance and the pooled one, as a heavy tail can make either too small.
        sizes = compute_kish_size(subsample_moments.weight_sum, subsample_moments.squared_weight_sum)
        variance = max(
            MeanEstimates.from_moments(subsample_moments).variance.sum(),
            float(compute_pooled_variance(subsample_moments) * divide_or_nan(1, sizes).sum()),
        )
        if np.ptp(subsample_moments.mean) > MAX_Z_SCORE * np.sqrt(variance) + 1e-9 * abs(self.center):
            return "higher" if subsample_moments.mean.argmax() else "lower"
        return None
