"""Linear and integer programs over the pools' candidate thresholds, for overlapping constraints."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, isotonic_regression, milp

from evenhand.dataset.arrays import FloatArray, IntArray
from evenhand.mitigation.problem_definition import MitigationProblem
from evenhand.mitigation.rate_constraint import RateConstraint
from evenhand.mitigation.thresholds.tabu_search import ViolationFunction, run_tabu_search
from evenhand.mitigation.thresholds.threshold_candidates import CandidateRanges, ThresholdCandidates

_SCALE = 1e4  # the solver's tolerances are absolute, and rates and utilities are small
_VIOLATION_PENALTY = 20.0  # per unit of violation; any utility is at most 1
_SMALL_RANGE_SIZE = 12
# Imputed outcomes are smooth in the score, so every candidate is a vertex. Refinement finds the omitted ones.
_MAX_HULL_VERTICES = 128
_MAX_REFINEMENTS = 30
_MAX_LINEARIZATIONS = 8


@dataclass(frozen=True)
class Mixture:
    """Weights of candidates that sum to 1 in each pool, and their total constraint violation."""

    candidates: IntArray
    weights: FloatArray
    violation: float = 0.0


class ThresholdProgram:
    """The program over the candidates' weights, and each window's lower bound L, upper bound U and violation.

    A rate whose denominator depends on the selection, such as precision, is linearized at the previous
    solution until the constraints hold exactly (sequential linear programming).
    """

    def __init__(
        self,
        problem: MitigationProblem,
        candidates: ThresholdCandidates,
        utilities: FloatArray,
        constraints: list[RateConstraint],
        linearization_point: FloatArray,
    ) -> None:
        """Linearize the constraints at `linearization_point`, a selection of shape (cells, outcomes)."""
        self._problem = problem
        self._candidates = candidates
        self._utilities = utilities
        self._constraints = constraints
        # Weights are fractions of their cell and outcome, which keeps the coefficients near 1.
        self._cell_scales = np.maximum(problem.counts.weight.ravel(), 1e-300)
        self.is_linear = all(constraint.spec.is_linear for constraint in constraints)
        self._linearize_constraints(
            np.zeros_like(linearization_point) if self.is_linear else linearization_point
        )

    def _linearize_constraints(self, selected: FloatArray) -> None:
        totals, (min_rate, max_rate) = self._problem.counts.weight, self._problem.selection_rate_range
        outcome_count = totals.shape[1]
        selected = selected if self.is_linear else selected + 1e-6 * totals  # so that every rate exists
        blocks, windows, upper_bounds = [], [], []
        for constraint in self._constraints:
            spec, group_count = constraint.spec, len(constraint.upper_margin)
            gradients = spec.compute_rate_gradients(selected)
            (cell, group) = np.nonzero(spec.membership_matrix)
            intercept = spec.compute_rates(selected) - (
                spec.membership_matrix.T @ selected[spec.cells] * gradients
            ).sum(axis=1)
            flat_indices = (outcome_count * spec.cells[cell, None] + np.arange(outcome_count)).ravel()
            entries = gradients[group].ravel() * self._cell_scales[flat_indices]
            rates = sparse.coo_array(
                (entries, (np.repeat(group, outcome_count), flat_indices)), (group_count, totals.size)
            )
            # Rows: rate + upper margin <= U; L <= rate - lower margin; lower_bound(U) - violation <= L.
            blocks += [rates, -rates, sparse.coo_array((1, totals.size))]
            windows.append(
                [[0, -1, 0]] * group_count + [[1, 0, 0]] * group_count + [[-1, constraint.slope, -1]]
            )
            upper_bounds += [
                -constraint.upper_margin - intercept,
                intercept - constraint.lower_margin,
                [-constraint.compute_lower_bound(0.0)],
            ]
        selection_rate_row = sparse.coo_array(self._cell_scales[None, :] / totals.sum())
        self._cell_coefficients = sparse.vstack(
            [*blocks, selection_rate_row, -selection_rate_row], format="csr"
        )
        self._window_coefficients = sparse.block_diag(
            [*map(sparse.coo_array, windows), sparse.coo_array((2, 0))], format="csr"
        )
        self._upper_bounds = np.concatenate([*upper_bounds, [max_rate, -min_rate]])
        is_capped = self._problem.fixed_selection_rate is None  # a fixed rate has half a row of slack
        self._tightening_mask = np.append(
            np.ones(len(self._upper_bounds) - 2), [is_capped and max_rate < 1, is_capped and min_rate > 0]
        )

    def solve_mixture(
        self,
        columns: IntArray,
        *,
        node_limit: int = 0,
        elastic: bool = False,
        tightening: float = 0.0,
        min_utility: float | None = None,
    ) -> Mixture | None:
        """Return the optimal mixture of the candidates `columns`, or None if there is none.

        With `node_limit`, the weights are integers, found by branch and bound. With `elastic`, violations are
        penalized instead of forbidden. With `min_utility`, the windows' widths are minimized subject to that
        utility. `tightening` narrows every window, to offset the solver's tolerance.
        """
        mixture = None
        for _ in range(1 if self.is_linear else _MAX_LINEARIZATIONS):
            mixture = self._solve_linearized(columns, node_limit, elastic, tightening, min_utility)
            if mixture is None or self.is_linear:
                break
            selected = self._candidates.sum_by_cell(mixture.candidates, mixture.weights)[0]
            self._linearize_constraints(selected)
            if all(item.is_satisfied(item.spec.compute_rates(selected)) for item in self._constraints):
                break
        return mixture

    def _solve_linearized(
        self, columns: IntArray, node_limit: int, elastic: bool, tightening: float, min_utility: float | None
    ) -> Mixture | None:
        candidates, candidate_count, window_count = self._candidates, len(columns), len(self._constraints)
        pool, pool_count = candidates.pool[columns], len(candidates.pool_starts) - 1
        constraint_matrix = sparse.hstack(
            [self._cell_coefficients @ self._build_selection_matrix(columns), self._window_coefficients],
            format="csc",
        )
        variable_count = constraint_matrix.shape[1]
        assignment_matrix = sparse.csr_array(
            (np.ones(candidate_count), (pool, np.arange(candidate_count))), (pool_count, variable_count)
        )
        upper_bounds = self._upper_bounds - tightening * self._tightening_mask
        scale = 1 if node_limit else _SCALE  # scaled rows make HiGHS repair its integer solutions, and print
        constraints = [
            LinearConstraint(constraint_matrix * scale, ub=upper_bounds * scale),
            LinearConstraint(assignment_matrix, 1, 1),
        ]
        cost = (
            np.concatenate([-self._utilities[columns], np.tile([0, 0, _VIOLATION_PENALTY], window_count)])
            * _SCALE
        )
        if min_utility is not None:
            constraints.append(LinearConstraint(cost[None, :], ub=-min_utility * _SCALE))
            cost = np.concatenate([np.zeros(candidate_count), np.tile([-1, 1, 0], window_count)]) * _SCALE
        bounds = Bounds(
            np.concatenate([np.zeros(candidate_count), np.tile([-1, -1, 0], window_count)]),
            np.concatenate([np.ones(candidate_count), np.tile([2, 2, 4 * elastic], window_count)]),
        )
        # A node limit, unlike a timeout, gives the same solution on every machine.
        solver_options = (
            {"node_limit": node_limit, "mip_rel_gap": 0 if node_limit > 1000 else 2e-3} if node_limit else {}
        )
        result = milp(
            cost,
            constraints=constraints,
            bounds=bounds,
            integrality=np.arange(variable_count) < (candidate_count if node_limit else 0),
            options=solver_options | {"presolve": bool(node_limit)},
        )
        if result.x is None:
            return None
        mixture_weights = np.round(result.x[:candidate_count]) if node_limit else result.x[:candidate_count]
        is_nonzero = mixture_weights > 1e-9
        mixture_weights = (
            mixture_weights[is_nonzero]
            / np.bincount(pool[is_nonzero], mixture_weights[is_nonzero])[pool[is_nonzero]]
        )
        return Mixture(columns[is_nonzero], mixture_weights, float(result.x[candidate_count + 2 :: 3].sum()))

    def run_local_search(self, initial_indices: IntArray, columns: IntArray) -> IntArray | None:
        """Choose one of `columns` for each pool by tabu search. The program must be linear."""
        coefficients = (self._cell_coefficients @ self._build_selection_matrix(columns)).toarray()
        offsets = -self._upper_bounds
        limits, first_row = [], 0
        for constraint in self._constraints:
            # Without the window: violation = lower_bound(max(rate + upper)) + max(lower - rate).
            group_count = len(constraint.upper_margin)
            rows = slice(first_row, first_row + 2 * group_count)
            scale = np.repeat([constraint.slope, 1.0], group_count)
            shift = np.repeat([constraint.compute_lower_bound(0.0), 0.0], group_count)
            limits.append(
                ViolationFunction(
                    coefficients[rows] * scale[:, None], offsets[rows] * scale + shift, group_count
                )
            )
            first_row = rows.stop + 1
        for row in (-2, -1):  # the maximum and the minimum selection rate, each paired with a zero row
            limits.append(
                ViolationFunction(np.outer([1, 0], coefficients[row]), np.array([offsets[row], 0]), 1)
            )
        pool = self._candidates.pool[columns]
        best_indices = run_tabu_search(
            limits, self._utilities[columns], pool, columns.searchsorted(initial_indices)
        )
        return None if best_indices is None else columns[best_indices]

    def _build_selection_matrix(self, columns: IntArray) -> sparse.csc_array:
        """Return the fraction of each (cell, outcome) pair that each of `columns` selects."""
        candidates = self._candidates
        (candidate_positions, cell) = candidates.expand_to_cells(columns)
        outcome_count = candidates.cumulative_weight.shape[2]
        flat_indices = (outcome_count * cell[:, None] + np.arange(outcome_count)).ravel()
        matrix_entries = (
            candidates.cumulative_weight[cell, candidates.depth[columns[candidate_positions]]].ravel()
            / self._cell_scales[flat_indices]
        )
        starts = outcome_count * np.searchsorted(candidate_positions, np.arange(len(columns) + 1))
        return sparse.csc_array(
            (matrix_entries, flat_indices, starts), (len(self._cell_scales), len(columns))
        )

    def find_hull_vertices(
        self, ranges: CandidateRanges, max_vertices: int | None = _MAX_HULL_VERTICES
    ) -> IntArray:
        """Return up to `max_vertices` candidates on each pool's convex hull.

        The vertices are the boundaries of the blocks that isotonic regression pools the slopes into.
        """
        vertices = []
        for pool_slice in ranges.to_slices():
            if pool_slice.stop - pool_slice.start <= _SMALL_RANGE_SIZE:
                vertices.append(np.arange(pool_slice.start, pool_slice.stop))
                continue
            increments = np.diff(self._candidates.selected[pool_slice], axis=0)
            weight = np.maximum(increments.sum(axis=1), 1e-300)
            slopes = increments @ self._problem.is_positive / weight
            upper, lower = (
                isotonic_regression(slopes, weights=weight, increasing=increasing).blocks
                for increasing in (False, True)
            )
            pool_vertices = np.union1d(upper, lower)
            if max_vertices is not None and len(pool_vertices) > max_vertices:
                pool_vertices = pool_vertices[
                    np.linspace(0, len(pool_vertices) - 1, max_vertices).astype(np.intp)
                ]
            vertices.append(pool_slice.start + pool_vertices)
        return np.concatenate(vertices)

    def refine_mixture(self, ranges: CandidateRanges, mixture: Mixture, shrink_factor: float) -> FloatArray:
        """Return, for each pool, a fractional candidate index near which to search for an integer solution.

        A mixture of distant candidates is far from any single threshold. Solving again in shrinking trust
        regions moves it onto the pool's own curve, while the other pools compensate.
        """
        radius = (ranges.last - ranges.first).astype(float)
        for _ in range(_MAX_REFINEMENTS):
            pool = self._candidates.pool[mixture.candidates]
            center = np.bincount(pool, mixture.candidates * mixture.weights).astype(float)
            if radius.max() <= _SMALL_RANGE_SIZE / 2:
                break
            is_feasible = mixture.violation < 1e-7
            if is_feasible:
                radius /= shrink_factor
            refined_mixture = self.solve_mixture(
                self.find_hull_vertices(ranges.restrict_to_neighborhood(center, np.maximum(radius, 2))),
                elastic=True,
            )
            if refined_mixture is None:
                break
            if not is_feasible and refined_mixture.violation > mixture.violation - 1e-6:
                radius /= shrink_factor  # no progress at this radius
            mixture = refined_mixture
        return center
