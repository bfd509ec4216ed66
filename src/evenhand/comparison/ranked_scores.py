"""One model's scores with their order, which its threshold, its AUC and the input checks share."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from evenhand.auditing.scores.auc import estimate_auc
from evenhand.dataset.arrays import FloatArray, IntArray

# With more rows than this, adjacent scores share a bin, whose pairs count as ties in the AUC.
_MAX_BIN_EDGES = 20_480


@dataclass(frozen=True)
class RankedScores:
    """Each row's score. Their order is computed at most once."""

    values: FloatArray

    @cached_property
    def ascending_order(self) -> IntArray:
        """The indices of the rows, from the lowest score to the highest."""
        return np.argsort(self.values)

    @cached_property
    def is_binary(self) -> bool:
        """Whether the scores are decisions: all 0 or 1."""
        return bool(np.logical_or(self.values == 0, self.values == 1).all())

    def sum_by_bin(self, weights: FloatArray, outcomes: IntArray) -> FloatArray:
        """Sum `weights` by ascending bin of scores and by outcome: negative, positive and unknown."""
        bin_count = int(self._bin_indices.max()) + 1
        sums = np.bincount(3 * self._bin_indices + outcomes, weights, 3 * bin_count)
        return sums.astype(float).reshape(bin_count, 3)

    def compute_auc(self, weights: FloatArray, outcomes: IntArray) -> float | None:
        """Return the AUC among the rows that have an outcome. Decisions and a single outcome have none."""
        if self.is_binary:
            return None
        sums = self.sum_by_bin(weights, outcomes)[None, :, :2]
        return float(estimate_auc(sums, sums, np.zeros(1)).value[0]) if sums.any(axis=1).all() else None

    @cached_property
    def _bin_indices(self) -> IntArray:
        """Each row's bin. Equal scores share one, and a frequent score has its own."""
        sorted_scores = np.sort(self.values)  # faster than indexing by the order
        edges = np.unique(sorted_scores[:: len(sorted_scores) // _MAX_BIN_EDGES + 1])
        starts = np.union1d(*(np.searchsorted(sorted_scores, edges, side) for side in ("left", "right")))
        bin_indices = np.empty(len(sorted_scores), dtype=np.intp)
        bin_sizes = np.diff(starts, append=len(sorted_scores))
        bin_indices[self.ascending_order] = np.repeat(np.arange(len(starts)), bin_sizes)
        return bin_indices
