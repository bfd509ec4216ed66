"""Score bins: one for each distinct score if those are few, otherwise approximate quantiles."""

import math
from dataclasses import dataclass, replace

import numpy as np

from evenhand.dataset.arrays import FloatArray, IntArray, compact_codes
from evenhand.dataset.encoded_rows import Aggregator, EncodedRows
from evenhand.dataset.roles import Role
from evenhand.dataset.score_grid import EXACT_GRID, CoarseScoreGrid, ScoreGrid

# More bins give slightly better thresholds and slow down every search. With 4,096, demographic parity is
# within 0.05 percentage points of the most accurate peer (benchmarks/accuracy.py).
DEFAULT_BIN_COUNT = 4096
_MAX_FINE_BINS = 1 << 16
_MAX_FINE_ENTRIES = 1 << 20  # The product of the numbers of cells and bins.
_MAX_REFINEMENTS = 3


@dataclass(frozen=True)
class FineBins:
    """The sorted keys that occur, the range of scores for each, and each row's slot.

    If the keys are dense, a row's slot is its key minus the smallest key, and only `occupied_slots` are bins.
    """

    rows: EncodedRows
    keys: FloatArray
    row_slots: IntArray
    occupied_slots: IntArray
    min_scores: FloatArray
    max_scores: FloatArray

    @classmethod
    def from_grid(cls, aggregator: Aggregator, grid: ScoreGrid) -> FineBins:
        rows = aggregator.aggregate_rows(grid)
        assert rows.key is not None and rows.min_scores is not None and rows.max_scores is not None
        min_key, max_key = rows.key.min(), rows.key.max()
        if not grid.window and max_key - min_key < 4 * len(rows):
            keys, row_slots = np.arange(min_key, max_key + 1), rows.key - min_key
        else:
            keys, row_slots = compact_codes(rows.key)
        min_scores, max_scores = compute_score_ranges(row_slots, len(keys), rows.min_scores, rows.max_scores)
        occupied_slots = np.flatnonzero(min_scores <= max_scores)
        return cls(
            rows,
            keys[occupied_slots].astype(float),
            row_slots,
            occupied_slots,
            min_scores[occupied_slots],
            max_scores[occupied_slots],
        )

    def sum_by_bin(self, weights: FloatArray | None) -> FloatArray:
        """Sum `weights` by bin, or count the rows if `weights` is None."""
        return np.bincount(self.row_slots, weights)[self.occupied_slots].astype(float)

    def broadcast_to_rows(self, bin_values: IntArray) -> IntArray:
        slot_values = np.zeros(self.occupied_slots[-1] + 1, dtype=np.intp)
        slot_values[self.occupied_slots] = bin_values
        return slot_values.take(self.row_slots)


def compute_score_ranges(
    index: IntArray, size: int, min_scores: FloatArray, max_scores: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the minimum and maximum score for each index, or (inf, -inf) for one without scores."""
    minima, maxima = np.full(size, np.inf), np.full(size, -np.inf)
    np.minimum.at(minima, index, min_scores)
    np.maximum.at(maxima, index, max_scores)
    return minima, maxima


def choose_bin_edges(
    aggregator: Aggregator,
    cuts: tuple[float, ...],
    *,
    high_resolution: bool = False,
    symmetric: bool = False,
    widening: int = 1,
) -> tuple[ScoreGrid, FloatArray, FineBins]:
    """Choose a grid, and bin edges on it that follow the distribution of the scores and include `cuts`.

    `high_resolution` gives as many bins as memory allows. `symmetric` also makes them symmetric about 0.5, as
    the reject option requires. `widening` is passed to `CoarseScoreGrid`.
    """
    grid = (
        ScoreGrid((0.0, 1.0), cuts) if widening == 1 else CoarseScoreGrid((0.0, 1.0), cuts, widening=widening)
    )
    bins = FineBins.from_grid(aggregator, grid)
    max_bins = DEFAULT_BIN_COUNT
    if high_resolution or symmetric:
        group_factors = [
            factor for column, factor in bins.rows.factors.items() if column.role is not Role.OUTCOME
        ]
        cell_count = math.prod(len(factor.values) for factor in group_factors)
        max_bins = max(DEFAULT_BIN_COUNT, min(_MAX_FINE_BINS, _MAX_FINE_ENTRIES // cell_count))
    if len(bins.keys) <= max_bins:
        if (bins.min_scores == bins.max_scores).all():
            return _bin_distinct_scores(bins, cuts)
        if not aggregator.exceeds_distinct_scores(max_bins):
            exact_bins = FineBins.from_grid(aggregator, EXACT_GRID)
            if len(exact_bins.keys) <= max_bins:
                return _bin_distinct_scores(exact_bins, cuts)

    grid, bins = _refine_grid(aggregator, grid, bins)
    bin_sizes = bins.sum_by_bin(bins.rows.count)
    is_bin_start = np.ones(len(bin_sizes) - 1, dtype=bool)
    if len(bin_sizes) > max_bins:
        # A fine bin joins the quantile that contains its midpoint, so a large tie gets its own bin.
        quantile = np.floor((np.cumsum(bin_sizes) - bin_sizes / 2) * (max_bins / bin_sizes.sum()))
        is_bin_start = np.diff(quantile) > 0
    edges = bins.keys[1:][is_bin_start] - 0.5
    if symmetric and len(bin_sizes) > max_bins:
        edges = np.append(edges, len(cuts) - 1 - edges)  # Each cut adds 1 to the keys above it.
    return grid, np.union1d(edges, grid.compute_array_keys(np.array(cuts, dtype=float)) - 0.5), bins


def _refine_grid(aggregator: Aggregator, grid: ScoreGrid, bins: FineBins) -> tuple[ScoreGrid, FineBins]:
    """Add anchors where the scores are concentrated, in addition to 0 and 1."""
    for _ in range(_MAX_REFINEMENTS):
        bin_sizes = bins.sum_by_bin(bins.rows.count)
        mixed_bin_sizes = np.where(bins.min_scores < bins.max_scores, bin_sizes, 0)
        if len(bin_sizes) >= DEFAULT_BIN_COUNT // 4 and mixed_bin_sizes.max() <= bin_sizes.sum() / 20:
            break
        # The reflected anchor keeps the bins symmetric about 0.5.
        densest_score = float(bins.min_scores[mixed_bin_sizes.argmax()])
        grid = replace(grid, anchors=(*grid.anchors, densest_score, 1 - densest_score))
        bins = FineBins.from_grid(aggregator, grid)
    return grid, bins


def compute_distinct_score_edges(scores: FloatArray, cuts: tuple[float, ...]) -> FloatArray:
    """Return the bin edges that separate the increasing `scores`, and include `cuts`."""
    lower_scores, upper_scores = scores[:-1], scores[1:]
    midpoints = lower_scores / 2 + upper_scores / 2
    return np.union1d(np.where(midpoints > lower_scores, midpoints, upper_scores), cuts)


def _bin_distinct_scores(bins: FineBins, cuts: tuple[float, ...]) -> tuple[ScoreGrid, FloatArray, FineBins]:
    edges = compute_distinct_score_edges(bins.min_scores, cuts)
    return replace(EXACT_GRID, cuts=cuts), edges, replace(bins, keys=bins.min_scores)


def compute_weighted_median(aggregator: Aggregator) -> float:
    """Compute the exact weighted median: locate it with fine bins, then read the scores in that range."""

    def find_median_bounds(bins: FineBins) -> tuple[float, float]:
        cumulative_weight = np.cumsum(bins.sum_by_bin(bins.rows.weight))
        first_bin, last_bin = np.searchsorted(
            cumulative_weight, cumulative_weight[-1] / 2 * np.array([1 - 1e-12, 1 + 1e-12])
        )
        return float(bins.min_scores[first_bin]), float(bins.max_scores[last_bin])

    lower_bound, upper_bound = find_median_bounds(FineBins.from_grid(aggregator, ScoreGrid((0.0, 1.0))))
    if lower_bound < upper_bound:
        window = (math.nextafter(lower_bound, -math.inf), math.nextafter(upper_bound, math.inf))
        lower_bound, upper_bound = find_median_bounds(
            FineBins.from_grid(aggregator, ScoreGrid(window=window))
        )
    return lower_bound / 2 + upper_bound / 2
