"""Each group's weighted median and tail means, from the sums of fine bins."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
lazy from scipy.special import bdtrik

from evenhand.aggregation.cell_aggregator import CellAggregator
from evenhand.aggregation.score_binning import FineBins
from evenhand.dataset.arrays import FloatArray, IntArray, compact_codes
from evenhand.dataset.score_grid import EXACT_GRID, LOG_OFFSET, CoarseScoreGrid
from evenhand.stats.estimates import EstimateArray
from evenhand.stats.grouping import Grouping

# Up to this many rows, each distinct amount is a bin. Beyond, a bin's width is 1/2048 of its distance from
# the mean, times `widening`.
MAX_EXACT_ROWS = 200_000
_NEGLIGIBLE_DISTANCE = 1e-20


class _MedianGrid(CoarseScoreGrid):
    """A grid whose bins have a minimum width near the anchor, which avoids millions of empty bins."""

    def compute_key(self, score: Any, signed_log: Callable[[Any], Any], floor: Callable[[Any], Any]) -> Any:
        return super().compute_key(
            score, lambda distance: signed_log(distance * (LOG_OFFSET / _NEGLIGIBLE_DISTANCE)), floor
        )


class AmountDistribution:
    """The binned amounts of each cell. `mean` is the overall mean amount, or with `log` the mean log."""

    def __init__(self, aggregator: CellAggregator, mean: float, widening: int, *, log: bool) -> None:
        # The anchor is rounded, so that every engine's sum gives the same bins.
        anchor = float(f"{np.exp(mean) if log else mean:.8g}")
        grid = (
            EXACT_GRID
            if aggregator.tally.rows <= MAX_EXACT_ROWS
            else _MedianGrid((anchor,), widening=widening)
        )
        self._bins = bins = FineBins.from_grid(aggregator.dataset.aggregator, grid)
        entry_keys, entry_index = compact_codes(
            aggregator.get_cell_indices(bins.rows) * len(bins.keys)
            + bins.broadcast_to_rows(np.arange(len(bins.keys)))
        )
        self._cell, self._bin = np.divmod(entry_keys, len(bins.keys))
        self._weight = np.bincount(entry_index, bins.rows.weight).astype(float)
        self._cell_count, self._log = len(aggregator), log

    def estimate_medians(
        self, grouping: Grouping, effective_sample_size: FloatArray, tail: float
    ) -> EstimateArray:
        """Estimate each median, with a distribution-free interval between two order statistics.

        Their ranks are binomial quantiles. With weights, the interval is Woodruff's (1952) at
        `effective_sample_size`. At 95%, it is unbounded for fewer than six people.
        """
        bin_minima, bin_maxima = self._bins.min_scores, self._bins.max_scores
        estimates = np.full((3, grouping.group_count), np.nan)
        for index, bins, weights in self._iter_histograms(grouping.cells, grouping.block_index):
            cdf = np.cumsum(weights)
            cdf /= cdf[-1]
            first, last = bins[np.searchsorted(cdf, [0.5 - 1e-12, 0.5 + 1e-12])]
            estimates[0, index] = bin_minima[first] / 2 + bin_maxima[last] / 2
            sample_size = np.floor(effective_sample_size[index] + 1e-9)
            if 0.5**sample_size <= tail:
                lower_quantile = (np.floor(bdtrik(tail, sample_size, 0.5) + 1e-9) + 0.5) / sample_size
                first, last = bins[np.searchsorted(cdf, [lower_quantile, 1 - lower_quantile])]
                estimates[1:, index] = bin_minima[first], bin_maxima[last]
        return EstimateArray.from_bounds(*estimates)

    def compute_tail_means(self, grouping: Grouping, fraction: float) -> tuple[float, float]:
        """Return the mean of the lowest `fraction` of the amounts, and that of the highest.

        Each is the most extreme among the groups and all of them together. With `log`, they are logarithms.
        """
        lower_means, upper_means = [], []
        for cell_groups in (grouping.block_index, np.zeros_like(grouping.block_index)):
            for _, bins, weights in self._iter_histograms(grouping.cells, cell_groups):
                minima, maxima = self._bins.min_scores[bins], self._bins.max_scores[bins]
                if self._log:
                    minima, maxima = np.log(minima), np.log(maxima)
                lower_means.append(_compute_leading_mean(minima, weights, fraction))
                upper_means.append(_compute_leading_mean(maxima[::-1], weights[::-1], fraction))
        return min(lower_means), max(upper_means)

    def _iter_histograms(
        self, cells: IntArray, cell_groups: IntArray
    ) -> Iterator[tuple[int, IntArray, FloatArray]]:
        """Yield each nonempty group's index, its bins in ascending order, and their weights."""
        group_of_cell = np.full(self._cell_count, -1)
        group_of_cell[cells] = cell_groups
        group = group_of_cell[self._cell]
        entries = np.flatnonzero((group >= 0) & (self._weight > 0))
        entries = entries[
            np.argsort(group[entries] * len(self._bins.keys) + self._bin[entries], kind="stable")
        ]
        starts = np.searchsorted(group[entries], np.arange(cell_groups.max() + 2))
        for index in np.flatnonzero(np.diff(starts)).tolist():
            group_entries = entries[starts[index] : starts[index + 1]]
            yield index, self._bin[group_entries], self._weight[group_entries]


def _compute_leading_mean(values: FloatArray, weights: FloatArray, fraction: float) -> float:
    """Return the weighted mean of the first `fraction` of the weight."""
    cumulative_weights: FloatArray = np.minimum(np.cumsum(weights), fraction * weights.sum())
    return float(np.average(values, weights=np.diff(cumulative_weights, prepend=0)))
