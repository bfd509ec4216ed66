"""Aggregation of reports into a dense array of counts, after which cost is independent of the row count."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from evenhand.dataset.arrays import FloatArray, IntArray
from evenhand.errors import InputError
from evenhand.privacy.mechanisms.mechanism import Mechanism
from evenhand.privacy.mechanisms.noise import AdditiveNoise

MAX_JOINT_DOMAIN_SIZE = 10_000_000  # a joint distribution of this size is an 80 MB array
MAX_COUNT_CELLS = 1 << 18  # fewer cells make EM steps faster, but binning loses more information
# Bins are always merged if that loses less than this fraction of the information.
_NEGLIGIBLE_INFORMATION_LOSS = 1e-9
_MERGE_BATCH_DIVISOR = 8  # merging fewer pairs per round is slower, and more loses information


class ReportCounts(NamedTuple):
    """The count of each combination of reports, with the likelihood table of each axis."""

    tables: list[FloatArray]
    counts: FloatArray

    def to_marginal(self, axes: Sequence[int]) -> ReportCounts:
        """Return the marginal counts of `axes`, which must be in ascending order."""
        summed_axes = tuple(axis for axis in range(len(self.tables)) if axis not in axes)
        return ReportCounts([self.tables[axis] for axis in axes], self.counts.sum(axis=summed_axes))


def validate_domain_size(sizes: Sequence[int], hint: str) -> None:
    """Reject columns whose joint domain exceeds `MAX_JOINT_DOMAIN_SIZE`."""
    if (domain_size := math.prod(sizes)) > MAX_JOINT_DOMAIN_SIZE:
        raise InputError(
            t"These {len(sizes)} columns have {domain_size:,} combinations of values; the maximum is "
            t"{MAX_JOINT_DOMAIN_SIZE:,}. {hint}",
            parameter="scheme",
        )


def count_reports(
    mechanisms: Sequence[Mechanism], indices: Sequence[IntArray], row_counts: FloatArray | None = None
) -> ReportCounts:
    """Count rows by report index. -1 is a missing report, and `row_counts` are frequency weights."""
    return count_report_batches(
        mechanisms, [(indices, row_counts)], [bool(index.min(initial=0) < 0) for index in indices]
    )


def count_report_batches(
    mechanisms: Sequence[Mechanism],
    batches: Iterable[tuple[Sequence[IntArray], FloatArray | None]],
    has_missing_reports: Sequence[bool],
    max_cells: int = MAX_COUNT_CELLS,
) -> ReportCounts:
    """Count batches of rows by report index. `has_missing_reports` has one flag per column.

    If there would be more than `max_cells` combinations, adjacent reports of additive noise are binned, the
    most similar first. The tables are binned identically, so the likelihood of the counts is exact.
    """
    tables, bin_lookups = [], []
    all_starts = compute_bin_starts(mechanisms, max_cells)
    for mechanism, starts, has_missing_report in zip(
        mechanisms, all_starts, has_missing_reports, strict=True
    ):
        # Missing reports form a final bin, which is omitted if the column has none.
        starts = np.append(starts, len(mechanism.reports))
        binned_likelihood = np.add.reduceat(mechanism.likelihood_with_missing, starts, axis=1)
        tables.append(binned_likelihood if has_missing_report else binned_likelihood[:, :-1])
        bin_lookups.append(starts.searchsorted(np.arange(starts[-1] + 1), side="right") - 1)
    shape = [table.shape[1] for table in tables]
    if math.prod(shape) > 4 * MAX_JOINT_DOMAIN_SIZE:
        raise InputError(
            t"Including missing reports, these columns have {math.prod(shape):,} combinations; the maximum "
            t"is {4 * MAX_JOINT_DOMAIN_SIZE:,}. Use fewer columns at a time.",
            parameter="scheme",
        )

    counts = np.zeros(math.prod(shape))
    for indices, row_counts in batches:
        cell = np.zeros(len(indices[0]), dtype=np.intp)
        for size, bin_lookup, index in zip(shape, bin_lookups, indices, strict=True):
            cell *= size
            cell += bin_lookup.take(index)
        counts += np.bincount(cell, row_counts, len(counts))
    return ReportCounts(tables, counts.reshape(shape))


def compute_bin_starts(mechanisms: Sequence[Mechanism], max_cells: int = MAX_COUNT_CELLS) -> list[IntArray]:
    """Return the index of the first report of each bin, for each mechanism."""
    starts = [np.arange(len(mechanism.reports)) for mechanism in mechanisms]
    if len(starts) == 1 or math.prod(map(len, starts)) <= max_cells:
        return starts
    bins_by_axis = {axis: _ReportBins(m) for axis, m in enumerate(mechanisms) if isinstance(m, AdditiveNoise)}
    while bins_by_axis:
        axis = min(bins_by_axis, key=lambda axis: bins_by_axis[axis].min_merge_cost)
        is_within_limit = math.prod(map(len, starts)) <= max_cells
        if not bins_by_axis[axis].merge_adjacent_bins(
            max_cost=_NEGLIGIBLE_INFORMATION_LOSS if is_within_limit else math.inf
        ):
            break
        starts[axis] = bins_by_axis[axis].starts
    return starts


class _ReportBins:
    """Bins of adjacent reports, with the cost of merging each adjacent pair.

    The cost is the fraction of mutual information lost per halving of the number of combinations.
    """

    def __init__(self, mechanism: Mechanism) -> None:
        self._table, self._min_bin_count = mechanism.table, len(mechanism.values)
        self._total_information = float(_compute_mutual_information_terms(mechanism.table).sum()) + 1e-300
        self._set_bin_starts(np.arange(len(mechanism.reports)))

    def _set_bin_starts(self, starts: IntArray) -> None:
        binned_table = np.add.reduceat(self._table, starts, axis=1)
        separate_information = _compute_mutual_information_terms(binned_table)
        merged_information = _compute_mutual_information_terms(binned_table[:, :-1] + binned_table[:, 1:])
        self._merge_costs = (
            (separate_information[:-1] + separate_information[1:] - merged_information)
            / self._total_information
            * len(starts)
        )
        self.starts = starts
        self.min_merge_cost = (
            float(self._merge_costs.min()) if len(starts) > self._min_bin_count else math.inf
        )

    def merge_adjacent_bins(self, max_cost: float) -> bool:
        """Merge the most similar adjacent bins that cost less than `max_cost`. Return whether any did."""
        if self.min_merge_cost >= max_cost:
            return False
        excess_bin_count = len(self.starts) - self._min_bin_count
        candidate_pairs = self._merge_costs.argsort(kind="stable")[
            : max(1, excess_bin_count // _MERGE_BATCH_DIVISOR)
        ]
        merged_pairs: set[int] = set()
        for pair in candidate_pairs[self._merge_costs[candidate_pairs] < max_cost].tolist():
            if merged_pairs.isdisjoint((pair - 1, pair + 1)):  # otherwise its cost is stale
                merged_pairs.add(pair)
        self._set_bin_starts(np.delete(self.starts, [pair + 1 for pair in merged_pairs]))
        return True


def _compute_mutual_information_terms(columns: FloatArray) -> FloatArray:
    """Return each column's term of the mutual information of a uniform value and its report.

    Up to a constant factor, it is the sum over values a of P(r | a) log(P(r | a) / P(r)).
    """
    ratio = (columns + 1e-300) / (columns.mean(axis=0) + 1e-300)
    terms: FloatArray = (columns * np.log(ratio)).sum(axis=0)
    return terms
