"""The difference that remains after controlling for legitimate factors, and each factor's portion."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import compress
from typing import Self

import numpy as np

from evenhand.aggregation.factor_rows import FactorRows
from evenhand.aggregation.power_sums import PowerSums, iter_power_terms
from evenhand.auditing.adjustment.explained_portions import estimate_explained_portions
from evenhand.auditing.adjustment.oaxaca_blinder import decompose_threefold, fit_group_models
from evenhand.auditing.adjustment.summaries import (
    Adjustment,
    compute_group_standard_errors,
    summarize_factor,
    summarize_regression,
)
from evenhand.auditing.amounts.disparities import MeanDisparity
from evenhand.auditing.metric_estimator import (
    Columns,
    Measurements,
    ResultFields,
    SupplementaryEstimator,
    select_reference,
    transpose_estimates,
)
from evenhand.auditing.options import AuditOptions
from evenhand.dataset.arrays import FloatArray, divide_or_nan
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.score_grid import ScoreGrid
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.stats.bias_bounds import BiasBounds, ValueSums
from evenhand.stats.estimates import EstimateArray, to_optional_floats
from evenhand.stats.group_set import GroupSet
from evenhand.stats.grouping import Grouping
from evenhand.stats.means import MeanEstimates, estimate_inferred_group_means
from evenhand.stats.regression.adjustment import AmountAdjustment, DecisionAdjustment
from evenhand.stats.regression.controls import RowsWithControls, profile_controls
from evenhand.stats.regression.overlap import compute_shared_fraction, compute_variance_inflation
from evenhand.stats.regression.sample import GroupAssignment, RegressionData, RegressionSample
from evenhand.stats.regression.specification import (
    Specification,
    choose_specification,
    find_proportional_factor,
)
from evenhand.stats.row_accounting import RowAccounting, compute_row_accounting
from evenhand.stats.verdict import Evidence

ADJUSTED_GAP, OVERALL_MIX_GAP = "adjusted", "overall_mix"
_MAX_INFLATION_RATIO = 3


@dataclass(frozen=True)
class _VariantFit:
    """One table's regressions under one estimator variant. The decompositions use `least_squares`."""

    weights: FloatArray
    least_squares: AmountAdjustment
    logistic: DecisionAdjustment | None

    @property
    def primary(self) -> Adjustment:
        """The regression that gives the adjusted differences."""
        return self.logistic or self.least_squares


class AdjustmentEstimator(SupplementaryEstimator):
    """One regression for each table, on the rows of known group. The controls are factors too.

    `center` is that of the `AmountEstimator`, or None for decisions, which `grid` may derive from scores.
    """

    def __init__(
        self, dataset: Dataset, options: AuditOptions, grid: ScoreGrid | None, center: float | None
    ) -> None:
        rows = FactorRows(dataset, grid, is_decision=center is None)
        if rows.cluster_count == 1:
            raise InputError(
                t"{Parameter('cluster')} has only one value. Give a column with several, or omit it."
            )
        super().__init__(rows.aggregator.tally, options, dataset)
        self._data = RegressionData(
            RowsWithControls(rows, self.tally),
            [*profile_controls(self.tally), *rows.factors],
            is_binary=center is None,
            log=options.log,
            center=center or 0.0,
            cluster_count=rows.cluster_count,
        )
        if center is not None and (name := find_proportional_factor(self._data)):
            raise InputError(
                t"The factor {name!r} is proportional to the amount, so controlling for it would conceal any "
                t"gap. Remove it from {Parameter('adjust')}. If it is a quantity, such as hours, audit the "
                t"amount per unit."
            )
        self._specification = choose_specification(self._data, options.functional_form)
        self._collinear_counts: dict[str, dict[str, int]] = {item.name: {} for item in self._data.profiles}
        self._last_fits: tuple[object, list[_VariantFit]] = None, []

    def validate_disclosure(self, min_cell: int) -> None:
        """Reject factors that distinguish fewer than `min_cell` rows from all the others."""
        counts = [np.concatenate([item.value_counts, item.level_counts]) for item in self._data.profiles]
        row_count = round(sum(float(item.sum() - item.max()) for item in counts))
        if 0 < row_count < min_cell <= counts[0].sum() - row_count:
            raise InputError(
                t"The factors in {Parameter('adjust')} are the same in all rows but {row_count}, whose "
                t"results would follow from the adjusted and the unadjusted difference. Add a factor, or set "
                t"{Parameter('min_cell')} to 0."
            )

    def weight_by_person(self) -> Self:
        """Return the estimator in which each person has the same total weight."""
        estimator = copy(self)
        estimator.tally, estimator._last_fits = self.tally.weight_by_person(), (None, [])
        estimator._data = replace(self._data, is_weighted_by_person=True)
        return estimator

    def get_result_fields(self) -> ResultFields:
        factors = self._specification.design.factors
        summaries = map(summarize_factor, factors, self._collinear_counts.values(), strict=True)
        return {"factors": dict(zip(self._collinear_counts, summaries, strict=True))}

    def measure_groups(self, groups: GroupSet, reference: int) -> Measurements:
        fits, tail, log = self._get_fits(groups), self.options.tail, self.options.log
        self._record_collinear_terms(groups, fits[0].least_squares)
        adjusted = MeanEstimates.from_variants([fit.primary.differences for fit in fits])
        unadjusted = [self._estimate_unadjusted_differences(groups.grouping, fit.weights) for fit in fits]
        tested = adjusted
        columns: Columns = {}
        gaps = {ADJUSTED_GAP: self._build_disparity(adjusted, reference)}
        if logistic_fits := [fit.logistic for fit in fits if fit.logistic]:
            tested = MeanEstimates.from_variants([fit.log_odds_ratios for fit in logistic_fits])
            log_odds_ratios = MeanDisparity(tested).estimate_differences(reference, tail)
            columns["adjusted_odds_ratio"] = log_odds_ratios.apply_transform(np.exp).to_list()
        else:
            gaps[OVERALL_MIX_GAP] = disparity = self._build_overall_mix_disparity(fits, reference)
            columns["overall_mix_difference"] = disparity.estimate_differences(reference, tail).to_list()
        p_values = to_optional_floats(tested[:, reference].compute_p_values(tail))
        p_values[reference] = None
        for name, differences in (
            ("unadjusted", MeanEstimates.from_variants(unadjusted)),
            ("adjusted", adjusted),
        ):
            estimates = MeanDisparity(differences, log).estimate_differences(reference, tail)
            if self._data.is_binary:
                estimates = estimates.apply_transform(lambda values: values.clip(-1, 1))
            columns[f"{name}_difference"] = estimates.to_list()
        columns["adjusted_p_value"] = p_values
        standard_errors = compute_group_standard_errors(fits[0].primary, reference)
        columns["adjusted_standard_error"] = to_optional_floats(standard_errors)
        decompositions = [
            self._decompose_difference(*pair, reference) for pair in zip(fits, unadjusted, strict=True)
        ]
        for name, variants in zip(("explained", "threefold"), zip(*decompositions, strict=True), strict=True):
            parts = {key: _merge_intervals([variant[key] for variant in variants]) for key in variants[0]}
            columns[name] = transpose_estimates(parts, len(groups))
        regression = summarize_regression(
            fits[0].primary, groups, reference, p_values, self.options.functional_form
        )
        return Measurements(
            columns,
            {name: gap.estimate_disparity(groups.is_eligible, tail) for name, gap in gaps.items()},
            fields={"adjusted_reference": groups.names[reference], "regression": regression},
        )

    def adjust_evidence(
        self, groups: GroupSet, accounting: RowAccounting, *, at_overall_mix: bool
    ) -> Evidence:
        """Return the adjusted gap in amounts, with the row accounting that replaces the unadjusted one."""
        groups = self.match_groups(groups)
        fits, reference = self._get_fits(groups), select_reference(groups)
        fit = fits[0].least_squares
        if (bias := accounting.missing_predictions) is not None:
            # Where few people of two groups are alike, each of them has that much more influence.
            inflation = compute_variance_inflation(fits[-1].least_squares.model)
            accounting = replace(
                accounting, missing_predictions=BiasBounds(bias.below * inflation, bias.above * inflation)
            )
        if accounting.unknown_groups is not None:
            adjusted = compute_row_accounting(self.tally, groups, self._sum_residuals(fit), self.options)
            accounting = replace(
                accounting,
                unknown_groups=adjusted.unknown_groups,
                worst_case_unknown_groups=None,  # it bounds the unadjusted gap
                unreported_group=adjusted.unreported_group,
                is_nonresponse_informative=adjusted.is_nonresponse_informative,
            )
        accounting = replace(
            accounting, shared_strata_fraction=compute_shared_fraction(fits[-1].least_squares.model)
        )
        if at_overall_mix:
            return self._build_overall_mix_disparity(fits, reference), accounting
        differences = MeanEstimates.from_variants([item.least_squares.differences for item in fits])
        return self._build_disparity(differences, reference), accounting

    def _get_fits(self, groups: GroupSet) -> list[_VariantFit]:
        """Fit the regressions of `groups`, unless they were the last ones."""
        grouping = groups.grouping
        key = [(membership.name, membership.is_within_area) for membership in grouping.memberships]
        if self._last_fits[0] != key:
            self._last_fits = None, []  # releases their rows first
            self._last_fits = key, self._fit_variants(groups)
        return self._last_fits[1]

    def _fit_variants(self, groups: GroupSet) -> list[_VariantFit]:
        """Fit each estimator variant. The first gives the estimates, and the intervals cover all.

        From probabilities alone, the first is the usual regression on them. It is right if the factors say no
        more about the group than the probabilities do. The linear weights are right if the probabilities say
        no more about the factors than the group does. They are omitted if that would imply that the factors
        nearly determine the group, as when a factor describes the area.
        """
        grouping, cell_count = groups.grouping, len(self.tally.cells)
        sums = self.tally.cell_totals.select(grouping.cells)
        fits = [
            self._fit_variant(groups, GroupAssignment.from_grouping(grouping, cell_count, weights), weights)
            for weights in grouping.compute_variant_weights(sums.weight, sums.squared_weight)
        ]
        if len(fits) == 1 or len(grouping.inferred_memberships) > 1:
            return fits
        assignment = replace(GroupAssignment.from_grouping(grouping, cell_count), are_regressors=True)
        first = self._fit_variant(groups, assignment, fits[0].weights)
        max_inflation = _MAX_INFLATION_RATIO * compute_variance_inflation(first.least_squares.model)

        def is_plausible(fit: _VariantFit) -> bool:
            is_inflated = compute_variance_inflation(fit.least_squares.model) > max_inflation
            is_estimable = fit.primary.model.is_estimable[first.primary.model.is_estimable]
            return bool(is_estimable.all() and not is_inflated[groups.is_eligible].any())

        return [first, *filter(is_plausible, fits)]

    def _fit_variant(self, groups: GroupSet, assignment: GroupAssignment, weights: FloatArray) -> _VariantFit:
        unlinked = Specification(self._specification.design.without_link)
        least_squares = AmountAdjustment.from_data(self._data, unlinked, assignment)
        if least_squares.model.sample.row_count <= least_squares.model.is_independent.sum():
            raise InputError(
                t"The regression on the factors and {groups.table_name} has as many coefficients as rows. "
                t"Remove any factor that is an id, or nearly one, from {Parameter('adjust')}."
            )
        if not self._data.is_binary:
            return _VariantFit(weights, least_squares, None)
        logistic = DecisionAdjustment.from_data(self._data, self._specification, assignment)
        return _VariantFit(weights, least_squares, logistic)

    @cached_property
    def _cell_moments(self) -> PowerSums:
        sums: defaultdict[str, FloatArray] = defaultdict(partial(np.zeros, len(self.tally.cells)))
        for batch in self._data.batches:
            weight, squared_weight = batch.sums.weight, batch.sums.squared_weight
            weights: tuple[FloatArray, ...] = (weight,)
            if not batch.sums.are_binomial_counts:
                weights += (squared_weight, np.nan_to_num(divide_or_nan(squared_weight**2, weight)))
            for name, term in iter_power_terms(
                "response", self._data.scale_response(batch.response), weights, None
            ):
                sums[name] += np.bincount(batch.cells, np.asarray(term), len(self.tally.cells))
        return PowerSums.from_named_sums("response", sums)

    def _estimate_unadjusted_differences(self, grouping: Grouping, weights: FloatArray) -> MeanEstimates:
        moments = self._cell_moments.select_entries(grouping.cells)
        if grouping.inferred_memberships:
            means, covariance = estimate_inferred_group_means(moments, grouping, weights)
            return means.compute_pairwise_differences(covariance)
        group_moments = moments.aggregate_by(grouping.block_index, grouping.group_count)
        return MeanEstimates.from_moments(group_moments).compute_pairwise_differences()

    def _decompose_difference(
        self, fit: _VariantFit, unadjusted: MeanEstimates, reference: int
    ) -> tuple[dict[str, EstimateArray], dict[str, EstimateArray]]:
        """Return the explained portions by factor, and the threefold decomposition."""
        tail, least_squares = self.options.tail, fit.least_squares
        totals, adjusted = unadjusted.value[:, reference], fit.primary.differences.value[:, reference]
        portions = estimate_explained_portions(least_squares, reference, totals - adjusted)
        explained = {
            name: item.compute_estimates(tail)
            for name, item in zip(self._collinear_counts, portions, strict=True)
        }
        for estimates in explained.values():
            estimates.low[reference] = estimates.high[reference] = estimates.value[reference]
        threefold = decompose_threefold(
            fit_group_models(least_squares), reference, least_squares.differences[:, reference], tail
        )
        if not self.options.log:
            return explained, threefold
        # The portions are additive in logarithms. Rescaled, they sum to a difference of fractions.
        explained_scale: FloatArray = np.exp(adjusted) * _compute_log_to_relative_scale(totals - adjusted)
        total_scale = _compute_log_to_relative_scale(totals)
        return (
            {name: estimates.scale_values(explained_scale) for name, estimates in explained.items()},
            {name: estimates.scale_values(total_scale) for name, estimates in threefold.items()},
        )

    def _build_disparity(self, differences: MeanEstimates, reference: int) -> MeanDisparity:
        """Return the gap among the groups whose difference from `reference` is estimable."""
        nan_if_not_estimable: FloatArray = np.where(np.isnan(differences.value[:, reference]), np.nan, 0)
        shifts: FloatArray = nan_if_not_estimable + nan_if_not_estimable[:, None]
        return MeanDisparity(differences.shift_values(shifts), self.options.log)

    def _build_overall_mix_disparity(self, fits: Sequence[_VariantFit], reference: int) -> MeanDisparity:
        variants = [fit.least_squares.overall_mix_differences for fit in fits]
        return self._build_disparity(MeanEstimates.from_variants(variants), reference)

    def _record_collinear_terms(self, groups: GroupSet, fit: AmountAdjustment) -> None:
        terms = compress(fit.model.sample.design.terms, ~fit.model.is_independent[len(groups) :])
        for factor, count in Counter(term.factor for term in terms).items():
            if factor is not None:
                self._collinear_counts[factor][groups.table_name] = count

    def _sum_residuals(self, fit: AmountAdjustment) -> ValueSums:
        """Sum by cell, for all the rows, the amounts minus what the factors predict."""
        cell_count = len(self.tally.cells)
        totals, squares = np.zeros((2, cell_count))
        for block in RegressionSample(self._data, fit.model.sample.design):
            residuals: FloatArray = block.response - block.features.multiply(fit.model.factor_coefficients)
            totals += np.bincount(block.cells, block.sums.weight * residuals, cell_count)
            squares += np.bincount(block.cells, block.sums.weight * residuals**2, cell_count)
        sums = self.tally.cell_totals
        return ValueSums(sums.weight, sums.squared_weight, totals, squares, value_range=(0.0, 0.0))


def _merge_intervals(variants: Sequence[EstimateArray]) -> EstimateArray:
    return reduce(lambda others, first: first.widen_to_cover(others), reversed(variants))


def _compute_log_to_relative_scale(difference: FloatArray) -> FloatArray:
    """Compute the factor that converts a log difference, and its parts, to a relative difference."""
    return np.where(difference == 0, 1, np.expm1(difference) / np.where(difference == 0, 1, difference))
