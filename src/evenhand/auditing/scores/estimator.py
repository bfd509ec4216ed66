"""Scores without a threshold: the gap at every cutoff and, with outcomes, AUC and calibration."""

from dataclasses import replace
from typing import Self

import numpy as np

from evenhand.aggregation.bin_types import ScoreBins
from evenhand.aggregation.binning import bin_by_score
from evenhand.aggregation.cell_aggregator import COARSEST_GRID, CellAggregator
from evenhand.aggregation.cell_statistics import CellStatistics
from evenhand.aggregation.score_binning import DEFAULT_BIN_COUNT
from evenhand.auditing.metric_estimator import (
    LimitedStatistic,
    Measurements,
    MetricEstimator,
    round_nonzero_counts,
    select_reference,
)
from evenhand.auditing.options import AuditOptions
from evenhand.auditing.resolution import compute_bin_width_factor
from evenhand.auditing.results import CalibrationPoint, ThresholdGap
from evenhand.auditing.scores.auc import estimate_auc
from evenhand.auditing.scores.selection_curves import SelectionCurves
from evenhand.dataset.arrays import FloatArray, IntArray, divide_or_nan, sum_by_index
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.encoded_rows import compute_score_terms
from evenhand.dataset.encoding import MISSING_OUTCOME_CODE, encode_labels
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.report.suppression import DEFAULT_MIN_CELL
from evenhand.stats import disparities
from evenhand.stats.bias_bounds import ValueSums
from evenhand.stats.bounds import RateBounds, compute_manski_bounds
from evenhand.stats.estimates import EstimateArray, to_optional_floats
from evenhand.stats.group_set import GroupSet
from evenhand.stats.group_sizes import select_poolable
from evenhand.stats.grouping import Strata
from evenhand.stats.intervals import (
    compute_clopper_pearson_bounds,
    compute_critical_z,
    compute_effective_sample_size,
    compute_kish_size,
)
from evenhand.stats.limits import Limit
from evenhand.stats.row_accounting import RowAccounting, compute_row_accounting
from evenhand.stats.standardization import Stratification

_MAX_CELL_STEPS = 1 << 23  # cells times steps, each of which takes up to 144 bytes
_CALIBRATION_BIN_COUNT = 10


class ScoreEstimator(MetricEstimator):
    """Statistics from sums by cell, score step (about 4,096) and outcome (negative, positive, unknown)."""

    max_groups = 200  # every pair of groups is compared at every step

    def __init__(self, dataset: Dataset, options: AuditOptions) -> None:
        binned = bin_by_score(dataset, None, widening=_choose_bin_width_factor(dataset))
        rows, steps = binned.rows, binned.bins
        assert isinstance(steps, ScoreBins) and binned.bin_indices is not None
        assert rows.min_scores is not None and rows.max_scores is not None
        self._aggregator, self._steps = CellAggregator(dataset, rows), steps
        super().__init__(self._aggregator.tally, options, dataset)
        _validate_grid_size(len(self._aggregator), len(steps))
        outcome = encode_labels(dataset, rows).outcome
        self._has_outcomes = outcome is not None
        self._are_probabilities = bool(steps.min_scores.min() >= 0 and steps.max_scores.max() <= 1)

        if self._has_outcomes and not self._are_probabilities:
            self.notes = ["The scores are not probabilities, so their calibration is shown as a curve only."]
        if self._has_outcomes:
            # An engine's entry spans a fine bin. Unless widened, its midpoint is within 0.02% of each score,
            # and the errors on the two sides nearly cancel.
            scores = rows.min_scores if rows.size is None else rows.min_scores / 2 + rows.max_scores / 2
            rows = replace(rows, terms=rows.terms | compute_score_terms(scores, rows.weight))
        self._sums = self._aggregator.compute_statistics(
            rows,
            binned.bin_indices * 3 + (MISSING_OUTCOME_CODE if outcome is None else outcome),
            (len(steps), 3),
        )
        self._cell_step_weights = self._sums.weight.sum(axis=2)

    def weight_by_person(self) -> Self:
        return type(self)(self._aggregator.dataset.weight_by_person(), self.options)

    def measure_groups(self, groups: GroupSet) -> Measurements:
        sums, tail = self._sum_by_group(groups), self.options.tail
        measurements = self._measure_threshold_gaps(_compute_selection_curves(sums), groups)
        if not self._has_outcomes:
            return measurements
        is_random, columns = self.options.are_outcomes_missing_at_random, measurements.columns
        missing_weight = sums.weight[..., MISSING_OUTCOME_CODE].sum(axis=1) * (not is_random)
        auc = estimate_auc(sums.weight[..., :2], sums.squared_weight[..., :2], missing_weight)
        auc_gap = disparities.estimate_gap(auc.exclude_groups(~groups.is_eligible), tail)
        measurements.gaps["auc"] = auc_gap.to_single_estimate()
        outcome_counts = sums.sample_size.sum(axis=1)
        measurements.denominators["auc"] = outcome_counts[:, :2].min(axis=1)
        measurements.denominators["calibration"] = outcome_counts[:, :2].sum(axis=1)
        columns["missing_outcomes"] = round_nonzero_counts(outcome_counts[:, MISSING_OUTCOME_CODE])
        columns["auc"] = auc.compute_estimates(tail).to_list()
        if is_random:
            sums = sums.map_arrays(lambda values: values * [1, 1, 0], sums.axes)
        if self._are_probabilities:
            columns["calibration"] = self._estimate_calibration_error(sums.sum_over("bin")).to_list()
        columns["calibration_curve"] = self._compute_calibration_curves(
            sums, _assign_calibration_bins(self._sum_step_weights(groups))
        )
        return measurements

    def measure_within_strata(self, groups: GroupSet, strata: Strata) -> Measurements:
        curves, shared_strata_fraction = self._standardize_curves(groups, strata)
        measurements = self._measure_threshold_gaps(curves, groups)
        measurements.fields["compared_fraction"] = shared_strata_fraction
        return measurements

    def build_statistics(
        self, groups: GroupSet, limit: Limit, strata: Strata | None
    ) -> dict[str, LimitedStatistic]:
        if strata is None:
            return {"any_cutoff": LimitedStatistic(_compute_selection_curves(self._sum_by_group(groups)))}
        return {"any_cutoff": LimitedStatistic(*self._standardize_curves(groups, strata))}

    def compute_accounting(
        self, groups: GroupSet, name: str, strata: Strata | None, cells: IntArray | None = None
    ) -> RowAccounting:
        selected_weight = _sum_at_or_above(self._cell_step_weights)
        values = ValueSums(selected_weight[:, 0], self._sums.squared_weight.sum(axis=(1, 2)), selected_weight)
        return compute_row_accounting(self.tally, groups, values, self.options, strata=strata, cells=cells)

    def _sum_step_weights(self, groups: GroupSet) -> FloatArray:
        """Sum the weight at each step, without the people whose scores may be suppressed."""
        is_included = np.ones(len(self.tally.cells))
        is_included[groups.grouping.cells] = groups.is_eligible[groups.grouping.block_index]
        is_unknown = np.logical_or.reduce([~item.is_known for item in groups.grouping.memberships])
        if round(self.tally.cell_sample_sizes[is_unknown].sum(), 6) < DEFAULT_MIN_CELL:
            is_included[is_unknown] = 0
        step_weights = is_included @ self._cell_step_weights
        return step_weights if step_weights.any() else self._cell_step_weights.sum(axis=0)

    def _sum_by_group(self, groups: GroupSet) -> CellStatistics:
        return self._sums.select(groups.grouping.cells).sum_by_index(groups.grouping.block_index, len(groups))

    def _standardize_curves(self, groups: GroupSet, strata: Strata) -> tuple[SelectionCurves, float]:
        """Return the standardized curves, and the fraction of the people in strata that the groups share."""
        pairs = Stratification.from_groups(groups, strata, self._sums.weight.sum(axis=(1, 2)))
        pair_sums = self._sums.select(groups.grouping.cells).sum_by_index(pairs.pair_index, len(pairs.group))
        pair_curves = _compute_selection_curves(pair_sums)
        weighted_rates = np.nan_to_num(pair_curves.rates) * pairs.standard_weights[:, None]
        inverse_sizes = np.nan_to_num(pairs.standard_weights**2 / pair_curves.effective_sample_size)
        rates = sum_by_index(pairs.group, weighted_rates, len(groups))
        sizes = divide_or_nan(1, sum_by_index(pairs.group, inverse_sizes, len(groups)))
        return SelectionCurves(
            np.where(np.isnan(sizes)[:, None], np.nan, rates), sizes
        ), pairs.compared_proportion

    def _measure_threshold_gaps(self, curves: SelectionCurves, groups: GroupSet) -> Measurements:
        tail = self.options.tail
        steps = curves.select_reported_steps(self._sum_step_weights(groups), groups.is_eligible)
        gaps = curves.estimate_gaps_at_steps(steps, groups.is_eligible, tail).to_list()
        return Measurements(
            {"selection_rates": [to_optional_floats(group_rates[steps]) for group_rates in curves.rates]},
            {"any_cutoff": curves.estimate_disparity(groups.is_eligible, tail)},
            select_reference(groups),
            fields={
                "cutoffs": list(map(ThresholdGap, self._steps.min_scores[steps].tolist(), gaps, strict=True))
            },
        )

    def _estimate_calibration_error(self, sums: CellStatistics) -> EstimateArray:
        """Estimate the mean score minus the outcome rate, from `sums` (groups x outcome class).

        var(score - outcome) = var(outcome) + var(score) - 2 cov. The first term has the rate's exact
        interval. The rest is negative for a calibrated score, and is added only if it is positive.
        """
        assert sums.score is not None and sums.score_squared is not None
        weight, rate, tail = sums.weight.sum(axis=1), _estimate_outcome_rate(sums), self.options.tail
        mean = divide_or_nan(sums.score.sum(axis=1), weight)
        variance = divide_or_nan(sums.score_squared.sum(axis=1), weight) - mean**2
        covariance = divide_or_nan(sums.score[:, 1] - mean * sums.weight[:, 1], weight)
        effective_sample_size = compute_kish_size(weight, sums.squared_weight.sum(axis=1))
        extra_squared_margin = (
            compute_critical_z(tail) ** 2 * np.maximum(variance - 2 * covariance, 0) / effective_sample_size
        )
        low, high = rate.compute_interval(tail)
        lower_margin = np.sqrt((high - rate.upper_bound) ** 2 + extra_squared_margin)
        upper_margin = np.sqrt((rate.lower_bound - low) ** 2 + extra_squared_margin)
        return EstimateArray.from_bounds(
            mean - rate.value, mean - rate.upper_bound - lower_margin, mean - rate.lower_bound + upper_margin
        )

    def _compute_calibration_curves(
        self, sums: CellStatistics, step_bins: IntArray
    ) -> list[list[CalibrationPoint]]:
        """Compute each group's mean score and outcome rate in each of `step_bins`."""
        group_count, bin_count = len(sums.count), int(step_bins.max()) + 1
        points = sums.map_arrays(
            lambda values: sum_by_index(step_bins, values.swapaxes(0, 1), bin_count).reshape(-1, 3)
        )
        assert points.score is not None
        weight, sample_sizes = points.weight.sum(axis=1), round_nonzero_counts(points.sample_size.sum(axis=1))
        means = divide_or_nan(points.score.sum(axis=1), weight).tolist()
        rates = _estimate_outcome_rate(points).compute_estimates(self.options.tail).to_list()
        return [
            [
                CalibrationPoint(sample_sizes[index], means[index], rates[index])
                for index in range(group, len(weight), group_count)
                if weight[index]
            ]
            for group in range(group_count)
        ]


def _choose_bin_width_factor(dataset: Dataset) -> int:
    """Choose the factor from a cheap first pass, which also rejects too many cells early."""
    if dataset.data is None:
        return 1
    rows = dataset.aggregator.aggregate_rows(COARSEST_GRID)
    if (width_factor := compute_bin_width_factor(rows)) > 1 and dataset.aggregator.exceeds_distinct_scores(
        DEFAULT_BIN_COUNT
    ):
        _validate_grid_size(len(CellAggregator(dataset, rows)), DEFAULT_BIN_COUNT)
    return width_factor


def _validate_grid_size(cell_count: int, step_count: int) -> None:
    if cell_count * step_count > _MAX_CELL_STEPS:
        raise InputError(
            t"The groups and strata have {cell_count:,} combinations, and at most "
            t"{_MAX_CELL_STEPS // step_count:,} can be compared at every cutoff. Use fewer attributes or "
            t"controls, or combine groups with {Parameter('merge')}."
        )


def _assign_calibration_bins(step_weights: FloatArray) -> IntArray:
    """Return each step's decile by its midrank, so that ties stay together. Few scores get a bin each."""
    if np.count_nonzero(step_weights) <= 2 * _CALIBRATION_BIN_COUNT:
        return np.cumsum(step_weights > 0)
    midrank_cdf = (np.cumsum(step_weights) - step_weights / 2) / step_weights.sum()
    return np.minimum(midrank_cdf * _CALIBRATION_BIN_COUNT, _CALIBRATION_BIN_COUNT - 1).astype(np.intp)


def _sum_at_or_above(step_weights: FloatArray) -> FloatArray:
    return np.cumsum(step_weights[:, ::-1], axis=1)[:, ::-1]


def _compute_selection_curves(sums: CellStatistics) -> SelectionCurves:
    weight = sums.weight.sum(axis=2)
    total = weight.sum(axis=1)
    at_or_above = _sum_at_or_above(weight)
    return SelectionCurves(
        divide_or_nan(at_or_above, total[:, None]),
        compute_kish_size(total, sums.squared_weight.sum(axis=(1, 2))),
    )


def _estimate_outcome_rate(sums: CellStatistics) -> RateBounds:
    """Bound the proportion of positives in `sums` (n x outcome class), for any missing outcomes."""

    is_pooled = select_poolable(sums.sample_size.sum(axis=1))

    def compute_rate(missing_indicators: list[int]) -> RateBounds:
        indicators: FloatArray = np.array([[1, 0], [0, 1], missing_indicators], dtype=float)
        binomial_sums = sums.map_arrays(lambda values: values @ indicators)
        effective_sample_size = (
            None
            if sums.are_binomial_counts
            else compute_effective_sample_size(
                binomial_sums.weight, binomial_sums.squared_weight, binomial_sums.sample_size, is_pooled
            )
        )
        return compute_clopper_pearson_bounds(binomial_sums.weight, effective_sample_size)

    if not sums.count[:, MISSING_OUTCOME_CODE].any():
        return compute_rate([0, 0])
    return compute_manski_bounds(compute_rate([0, 0]), compute_rate([1, 0]), compute_rate([0, 1]))
