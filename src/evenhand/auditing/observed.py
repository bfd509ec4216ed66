"""Rates of observed groups."""

import numpy as np

from evenhand.aggregation.cell_statistics import CellStatistics
from evenhand.aggregation.tallies import Tally
from evenhand.auditing.mantel_haenszel import GroupStratumSums
from evenhand.auditing.rate_estimator import RateEstimator, compute_binomial_counts
from evenhand.dataset.arrays import BoolArray, FloatArray, compact_codes, divide_or_nan, sum_by_index
from evenhand.stats.bounds import RateBounds
from evenhand.stats.group_sizes import select_poolable
from evenhand.stats.grouping import Grouping, Strata
from evenhand.stats.intervals import compute_clopper_pearson_bounds, compute_effective_sample_size
from evenhand.stats.metrics import SELECTION_RATE
from evenhand.stats.standardization import compute_standard_weights


class ObservedRateEstimator(RateEstimator):
    """Rates from `group_sums` (by group, decision and outcome) and `selection_sums` (by the first two).

    Unless `pools_small_groups`, no group's interval depends on the results of a group that reports suppress.
    """

    def __init__(
        self, tally: Tally, grouping: Grouping, *, missing_at_random: bool, pools_small_groups: bool = True
    ) -> None:
        super().__init__(tally, grouping, missing_at_random=missing_at_random)
        self.group_sums = self.sums.sum_by_index(grouping.block_index, grouping.group_count)
        self.selection_sums = _to_binomial_sums(
            self.group_sums, SELECTION_RATE.get_binomial_indicators(self.outcomes, "omit")
        )
        self.row_counts, self.sample_sizes = (
            self.selection_sums.count.sum(axis=1),
            self.selection_sums.sample_size.sum(axis=1),
        )
        self.weight = self.selection_sums.weight.sum(axis=1)
        self._is_pooled = np.ones(grouping.group_count, dtype=bool)
        if not pools_small_groups:
            self._is_pooled = select_poolable(self.sample_sizes)
        self.missing_outcome_counts = self._sum_missing_outcomes(self.group_sums.sample_size)

    def compute_effective_sample_sizes(self) -> FloatArray:
        """Compute the effective sample size of each selection rate."""
        return (
            self.row_counts
            if self.sums.are_binomial_counts
            else _compute_effective_sample_size(self.selection_sums, self._is_pooled)
        )

    def estimate_rest_rates(self) -> tuple[RateBounds, list[FloatArray | float]]:
        return _compute_rate_bounds(
            self.selection_sums.map_arrays(lambda values: np.maximum(values.sum(axis=0) - values, 0))
        ), [0]

    def compute_per_person_rates(self) -> RateBounds:
        """Compute each group's mean over people of the fraction of their rows that is selected."""
        return compute_clopper_pearson_bounds(self.selection_sums.sample_size, self.sample_sizes)

    def aggregate_by_stratum(self, indicators: FloatArray, strata: Strata) -> GroupStratumSums:
        """Sum the failures and successes of each (group, stratum) pair."""
        pair_keys, pair_index = compact_codes(
            self.grouping.block_index * len(strata) + strata.index[self.grouping.cells]
        )
        group, stratum = np.divmod(pair_keys, len(strata))
        sums = _to_binomial_sums(self.sums, indicators).map_arrays(
            lambda values: sum_by_index(pair_index, values, len(pair_keys))
        )
        return GroupStratumSums(group, stratum, sums)

    def _compute_rates(self, indicators: FloatArray) -> RateBounds:
        return _compute_rate_bounds(_to_binomial_sums(self.group_sums, indicators), self._is_pooled)

    def _compute_standardized_rates(
        self, indicators: FloatArray, strata: Strata, is_undersized: BoolArray
    ) -> tuple[RateBounds, float]:
        grouping, stratum_sums = self.grouping, self.aggregate_by_stratum(indicators, strata)
        group, stratum, pair_sums = stratum_sums.group, stratum_sums.stratum, stratum_sums.sums
        weight = pair_sums.weight.sum(axis=1)
        standard_weights, compared_proportion = compute_standard_weights(
            group, stratum, weight, is_undersized
        )
        scale = np.nan_to_num(divide_or_nan(standard_weights, weight))[:, None]
        sample_sizes, standardized_counts, squared_weight = (
            sum_by_index(group, values, grouping.group_count)
            for values in (
                pair_sums.sample_size * (scale > 0),
                pair_sums.weight * scale,
                pair_sums.squared_weight * scale**2,
            )
        )

        # Two conservative effective sample sizes. The first counts differences between strata as noise. The
        # second sums the variances within strata, shrinking small strata's rates towards 0.5.
        pooled_size = compute_effective_sample_size(
            standardized_counts, squared_weight, sample_sizes, self._is_pooled
        )
        pair_size = _compute_effective_sample_size(pair_sums, self._is_pooled[group])
        smoothed_rate = (divide_or_nan(pair_sums.weight[:, 1], weight) * pair_size + 1) / (pair_size + 2)
        variance = np.bincount(
            group,
            np.nan_to_num(standard_weights**2 * smoothed_rate * (1 - smoothed_rate) / pair_size),
            grouping.group_count,
        )
        stratified_size = divide_or_nan(standardized_counts.prod(axis=1), variance)
        return compute_clopper_pearson_bounds(
            standardized_counts, np.fmax(pooled_size, stratified_size)
        ), compared_proportion


def _to_binomial_sums(sums: CellStatistics, indicators: FloatArray) -> CellStatistics:
    return sums.map_arrays(lambda values: compute_binomial_counts(values, indicators))


def _compute_effective_sample_size(binomial_sums: CellStatistics, is_pooled: BoolArray | bool) -> FloatArray:
    return compute_effective_sample_size(
        binomial_sums.weight, binomial_sums.squared_weight, binomial_sums.sample_size, is_pooled
    )


def _compute_rate_bounds(binomial_sums: CellStatistics, is_pooled: BoolArray | bool = True) -> RateBounds:
    return compute_clopper_pearson_bounds(
        binomial_sums.weight,
        None
        if binomial_sums.are_binomial_counts
        else _compute_effective_sample_size(binomial_sums, is_pooled),
    )
