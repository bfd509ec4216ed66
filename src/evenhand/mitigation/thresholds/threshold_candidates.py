"""The distinct thresholds of each pool, which is one cell or several that share a threshold."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray, sum_by_index


@dataclass(frozen=True)
class ThresholdCandidates:
    """Candidate thresholds in flat arrays, ordered by pool and then by increasing selection rate.

    Attributes
    ----------
    pool_of_cell : int array of shape (cells,)
    pool_starts : int array of shape (pools + 1,)
        The index of each pool's first candidate.
    pool, depth : int array of shape (candidates,)
        Each candidate's pool, and the number of steps that it selects from the top.
    cumulative_weight, cumulative_squared_weight : float array of shape (cells, steps + 1, outcomes)
        The sums that each depth selects in each cell.
    """

    pool_of_cell: IntArray
    pool_starts: IntArray
    pool: IntArray
    depth: IntArray
    cumulative_weight: FloatArray
    cumulative_squared_weight: FloatArray

    @classmethod
    def from_histograms(
        cls, occupied: BoolArray, weight: FloatArray, squared_weight: FloatArray, pool_of_cell: IntArray
    ) -> ThresholdCandidates:
        """List the candidates. `occupied` is cells x steps, and the sums are cells x steps x outcomes."""
        cell_count, step_count, outcome_count = weight.shape
        if (pool_count := int(pool_of_cell.max()) + 1) < cell_count:
            occupied = np.array([occupied[pool_of_cell == pool].any(axis=0) for pool in range(pool_count)])
        pool, depth = np.nonzero(np.column_stack([np.ones(pool_count, dtype=bool), occupied[:, ::-1]]))

        def accumulate_descending(weight_sums: FloatArray) -> FloatArray:
            cumulative = np.zeros((cell_count, step_count + 1, outcome_count))
            np.cumsum(weight_sums[:, ::-1], axis=1, out=cumulative[:, 1:])
            return cumulative

        cumulative, starts = accumulate_descending(weight), np.searchsorted(pool, np.arange(pool_count + 1))
        return cls(
            pool_of_cell,
            starts,
            pool,
            depth,
            cumulative,
            cumulative if squared_weight is weight else accumulate_descending(squared_weight),
        )

    @cached_property
    def step(self) -> IntArray:
        """Each candidate's lowest selected step; the number of steps where nobody is selected."""
        return np.asarray(self.cumulative_weight.shape[1] - 1 - self.depth)

    @cached_property
    def selected(self) -> FloatArray:
        """The weight that each candidate selects in its pool, candidates x outcomes."""
        return self.sum_selected(None)

    def sum_selected(self, cell_multipliers: FloatArray | None) -> FloatArray:
        """Compute `selected`, with each cell's weight multiplied by `cell_multipliers`."""
        selected = np.zeros((len(self.pool), self.cumulative_weight.shape[2]))
        for cell, pool in enumerate(self.pool_of_cell.tolist()):
            pool_slice = slice(self.pool_starts[pool], self.pool_starts[pool + 1])
            multiplier = 1.0 if cell_multipliers is None else cell_multipliers[cell]
            selected[pool_slice] += multiplier * self.cumulative_weight[cell].take(
                self.depth[pool_slice], axis=0
            )
        return selected

    def find_at_step(self, step: int) -> IntArray:
        """Return each pool's candidate that selects `step` and all higher steps."""
        counts: IntArray = np.add.reduceat((self.step >= step).astype(np.intp), self.pool_starts[:-1])
        return self.pool_starts[:-1] + counts - 1

    def expand_to_cells(self, candidates: IntArray) -> tuple[IntArray, IntArray]:
        """Return every pair of a position in `candidates` and a cell of that candidate's pool."""
        if len(self.pool_starts) - 1 == len(self.pool_of_cell):
            return np.arange(len(candidates)), self.pool[candidates]
        candidate_positions, cell = np.nonzero(self.pool[candidates, None] == self.pool_of_cell)
        return candidate_positions, cell

    def sum_by_cell(
        self, candidate_indices: IntArray, mixture_weights: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the weight and the squared weight that a mixture of candidates selects, cells x outcomes."""
        candidate_positions, cell = self.expand_to_cells(candidate_indices)

        def sum_mixture(cumulative: FloatArray) -> FloatArray:
            return sum_by_index(
                cell,
                cumulative[cell, self.depth[candidate_indices[candidate_positions]]]
                * mixture_weights[candidate_positions, None],
                len(cumulative),
            )

        selected = sum_mixture(self.cumulative_weight)
        return (
            selected,
            selected
            if self.cumulative_squared_weight is self.cumulative_weight
            else sum_mixture(self.cumulative_squared_weight),
        )


@dataclass(frozen=True)
class CandidateRanges:
    """Each pool's permitted candidates, from `first` to `last` inclusive."""

    first: IntArray
    last: IntArray

    def to_slices(self) -> list[slice]:
        """Return each pool's range as a slice."""
        return list(map(slice, self.first.tolist(), (self.last + 1).tolist(), strict=False))

    def find_best(self, utilities: FloatArray) -> IntArray:
        """Return each pool's candidate of highest utility."""
        return np.array(
            [pool_slice.start + utilities[pool_slice].argmax() for pool_slice in self.to_slices()],
            dtype=np.intp,
        )

    def count_candidates(self) -> int:
        """Count the candidates in all ranges."""
        return int((self.last - self.first + 1).sum())

    def to_indices(self) -> IntArray:
        """Return the indices of all permitted candidates."""
        return np.concatenate(
            [np.arange(pool_slice.start, pool_slice.stop) for pool_slice in self.to_slices()]
        )

    def restrict_to_neighborhood(self, center: FloatArray, radius: FloatArray | int) -> CandidateRanges:
        """Return the ranges within `radius` of each pool's position in `center`."""
        first, last = np.floor(center - radius).astype(np.intp), np.ceil(center + radius).astype(np.intp)
        return CandidateRanges(np.maximum(first, self.first), np.minimum(last, self.last))
