"""Pooling undersized cells with a neighbor, since their own thresholds would be overfitted."""

from dataclasses import dataclass

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray, compact_codes
from evenhand.mitigation.problem_definition import MitigationProblem
from evenhand.stats.group_sizes import is_undersized


@dataclass(frozen=True)
class CellPools:
    """The sets of cells that share a threshold.

    Attributes
    ----------
    pool_of_cell : int array
        Each cell's pool. If no cells are merged, it is the cell's index.
    unconstrained_cells : bool array
        The undersized cells that are in no constraint. They get their thresholds after the search.
    """

    pool_of_cell: IntArray
    unconstrained_cells: BoolArray


def pool_tiny_cells(problem: MitigationProblem, mean_step: FloatArray) -> CellPools:
    """Assign every cell to a pool. `mean_step` measures the level of each cell's scores."""
    sample_size, in_objective = problem.counts.sample_size, problem.objective_weight > 0
    needs_pooling = is_undersized(sample_size, sample_size.sum()) | ~in_objective
    is_constrained = np.zeros(len(sample_size), dtype=bool)
    for constraint in problem.build_nominal_constraints():
        is_constrained[constraint.spec.cells] = True
    unconstrained_cells = needs_pooling & ~is_constrained
    if unconstrained_cells.all():
        return CellPools(np.zeros(len(sample_size), dtype=np.intp), ~unconstrained_cells)

    representative = np.arange(len(sample_size))
    if (needs_pooling & is_constrained).any():
        merger = _CellMerger(problem, mean_step)
        for cells in problem.strata.cells:
            merger.merge_cells(representative, cells[~unconstrained_cells[cells]])
    return CellPools(compact_codes(representative)[1], unconstrained_cells)


class _CellMerger:
    """A clustering that merges the smallest pool with its nearest neighbor until none is undersized.

    Sharing a threshold reduces the control over the groups in which two pools differ. So the distance sums,
    over the differing attributes, the fraction of the cell's group that would get another group's threshold.
    Asian women are thus merged with Asian men before other women. An undersized group has no limit, and adds
    no distance.
    """

    def __init__(self, problem: MitigationProblem, mean_step: FloatArray) -> None:
        self._sample_size = problem.counts.sample_size
        self._in_objective = problem.objective_weight > 0
        self._mean_step = mean_step
        self._codes = np.column_stack([membership.code + 1 for membership in problem.constrained_memberships])

    def merge_cells(self, representative: IntArray, cells: IntArray) -> None:
        """Set `representative`, for the `cells` of one stratum, to the cell whose threshold each shares."""
        codes = self._codes[cells]
        in_objective = self._in_objective[cells]
        total_count = self._sample_size.sum()
        pool_size, attribute_indices = self._sample_size[cells].copy(), np.arange(codes.shape[1])
        group_size = np.column_stack([np.bincount(column, pool_size)[column] for column in codes.T])
        has_limit = ~is_undersized(group_size, total_count) & (codes > 0)
        reassigned_size = np.zeros((int(codes.max(initial=0)) + 1, codes.shape[1]))
        is_representative = np.ones(len(cells), dtype=bool)
        while (
            pending := np.flatnonzero(
                is_representative & (is_undersized(pool_size, total_count) | ~in_objective)
            )
        ).size:
            # Cells outside the objective come last, so that they do not affect how the others are merged.
            source = pending[np.lexsort((pool_size[pending], ~in_objective[pending]))[0]]
            neighbors = np.flatnonzero(is_representative & (np.arange(len(cells)) != source))
            neighbors = (
                neighbors[in_objective[neighbors]]
                if in_objective[neighbors].any() or in_objective[source]
                else neighbors
            )
            if not len(neighbors):
                # The stratum's only remaining pool absorbs all pending cells.
                representative[np.isin(representative, cells[pending])] = cells[source]
                return
            differs = codes[neighbors] != codes[source]
            reassigned_fraction = (
                reassigned_size[codes[source], attribute_indices] + pool_size[source]
            ) / group_size[source]
            cost = differs @ np.where(has_limit[source], reassigned_fraction, 1e-9)
            target = self._select_central_neighbor(
                cells, neighbors[cost <= cost.min() * (1 + 1e-9)], pool_size
            )
            reassigned_size[codes[source], attribute_indices] += pool_size[source] * (
                codes[target] != codes[source]
            )
            representative[representative == cells[source]] = cells[target]
            pool_size[target] += pool_size[source]
            is_representative[source] = False

    def _select_central_neighbor(self, cells: IntArray, neighbors: IntArray, pool_size: FloatArray) -> int:
        """Return the one of the equidistant `neighbors` whose mean score is nearest to their overall mean."""
        mean_steps = self._mean_step[cells[neighbors]]
        return int(
            neighbors[np.abs(mean_steps - np.average(mean_steps, weights=pool_size[neighbors])).argmin()]
        )
