"""The search for thresholds: exact for separable constraints, and otherwise by integer programming."""

import heapq
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

from evenhand.dataset.arrays import FloatArray, IntArray
from evenhand.messages import Parameter
from evenhand.mitigation.policy_search import PolicySearch, Solution, is_feasible, make_solution
from evenhand.mitigation.rate_constraint import TOLERANCE, RateConstraint
from evenhand.mitigation.score_tally import ScoredTally, require_baseline_threshold
from evenhand.mitigation.selection_sums import SelectionSums
from evenhand.mitigation.thresholds.branch_and_bound import BranchAndBound, group_by_stratum
from evenhand.mitigation.thresholds.cell_pooling import pool_tiny_cells
from evenhand.mitigation.thresholds.threshold_candidates import CandidateRanges, ThresholdCandidates
lazy from evenhand.mitigation.thresholds.linear_program import Mixture, ThresholdProgram

# Up to this many candidates the integer program is solved to optimality. Beyond that, a few nodes around the
# relaxation's solution come within 0.1 point of its bound: see benchmarks/accuracy.py.
_MAX_EXACT_CANDIDATES = 150
_EXACT_NODE_LIMIT, _HEURISTIC_NODE_LIMIT = 20_000, 50
_MAX_BUDGET_BRANCHING_POLICIES = 10_000  # bounds the number of nodes
# From this many pools, a local search is as accurate as the integer program and much faster. If it fails, the
# program is tried in a small neighborhood only, since a larger one can take minutes to prove infeasible.
_MIN_POOLS_FOR_LOCAL_SEARCH = 32
_SMALL_RADIUS, _LARGE_RADIUS = 2, 12  # in candidates, to either side
# Below this size a rate's sampling error is three points or more. With fewer distinct scores, a pool needs
# its constant decisions as candidates.
_MIN_SIZE_FOR_CONSTANT_DECISION, _MIN_DISTINCT_SCORES = 1000, 3
# A fraction of the total weight. Each split at such a tie doubles the number of programs.
_LARGE_TIE_FRACTION, _MAX_TIE_SPLITS = 0.01, 2
_ENDPOINT_RADIUS = 4
_MISSING_OUTCOME_ALLOWANCE_FRACTION = 0.1  # of a limit on precision; the rest is for sampling error


class CandidateSelection(NamedTuple):
    """One candidate for each pool, or for a lottery several with their probabilities."""

    candidates: IntArray
    weights: FloatArray


type ThresholdSolution = Solution[CandidateSelection]
# A dataclass evaluates its annotations, which would resolve the lazy import of SciPy. An alias defers that.
type _LazyProgram = ThresholdProgram
type _LazyMixture = Mixture


@dataclass(frozen=True)
class _Relaxation:
    """An integer program, with the optimum of its linear relaxation and that of its separable constraints."""

    program: _LazyProgram
    constraints: list[RateConstraint]
    ranges: CandidateRanges
    mixture: _LazyMixture
    initial_indices: IntArray
    remaining_splits: int


class ThresholdSearch(PolicySearch[CandidateSelection]):
    """The search over one threshold for each pool of cells."""

    has_independent_cells = True

    def __init__(self, scored_tally: ScoredTally) -> None:
        super().__init__(scored_tally.build_problem())
        problem, options = self.problem, scored_tally.options
        self._binned_sums = scored_tally.binned_sums
        if problem.fixed_selection_rate is not None and not options.lottery:
            problem.adjust_for_ties(scored_tally.weight.sum(axis=0))
        weight_by_step = scored_tally.weight @ np.ones(len(scored_tally.outcomes))
        mean_step = (
            weight_by_step
            @ np.arange(weight_by_step.shape[1])
            / np.maximum(weight_by_step.sum(axis=1), 1e-300)
        )
        self.pools = pool_tiny_cells(problem, mean_step)
        self.pool_of_cell = (
            self.pools.pool_of_cell
            if self.pools.pool_of_cell.max() + 1 < len(self.pools.pool_of_cell)
            else None
        )
        self.candidates = candidates = ThresholdCandidates.from_histograms(
            scored_tally.occupied, scored_tally.weight, scored_tally.squared_weight, self.pools.pool_of_cell
        )
        # Unconstrained cells get their thresholds afterwards, so they are not in the objective.
        problem.objective_weight[self.pools.unconstrained_cells] = 0
        objective_selected = (
            candidates.selected
            if problem.objective_weight.all()
            else candidates.sum_selected(problem.objective_weight)
        )
        self.utilities = objective_selected @ problem.unit_utilities
        self._separable_solver = BranchAndBound(candidates, self.utilities)
        self._solution_cache: dict[Hashable, ThresholdSolution | None] = {}

        self.ranges = CandidateRanges(candidates.pool_starts[:-1], candidates.pool_starts[1:] - 1)
        if options.level_up:
            baseline_indices = candidates.find_at_step(require_baseline_threshold(scored_tally.baseline_step))
            self.ranges = (
                CandidateRanges(self.ranges.first, baseline_indices)
                if options.adverse
                else CandidateRanges(baseline_indices, self.ranges.last)
            )
        if options.confidence is not None:
            self._exclude_constant_decisions(scored_tally)
        if partially_identified_specs := [
            item for item in problem.constraint_specs if item.extreme_coefficients and not item.is_linear
        ]:
            self._restrict_to_known_outcomes(min(item.limit.tolerance for item in partially_identified_specs))
        if not options.lottery:
            self.infeasibility_hint = (
                t"{Parameter('lottery', True)} can split ties and match two rates at once."
            )

    def _exclude_constant_decisions(self, scored_tally: ScoredTally) -> None:
        """Exclude infinite thresholds for small pools, whose few rows do not justify a constant decision."""
        sample_size = self.problem.counts.sample_size
        starts = self.candidates.pool_starts
        pool_of_cell = self.pools.pool_of_cell
        is_small = np.bincount(pool_of_cell, sample_size) < min(
            _MIN_SIZE_FOR_CONSTANT_DECISION, sample_size.sum() / 10
        )
        is_small &= np.diff(starts) > _MIN_DISTINCT_SCORES
        lowest_step, highest_step = np.flatnonzero(scored_tally.occupied.any(axis=0))[[0, -1]]
        # Only a pool that contains the highest score needs an infinite threshold to select none of its rows.
        has_lowest, has_highest = (
            np.bincount(pool_of_cell, scored_tally.occupied[:, step]) > 0
            for step in (lowest_step, highest_step)
        )
        # A budget may be infeasible without the constant decisions.
        min_rate, max_rate = self.problem.selection_rate_range
        needs_none, needs_all = max_rate < 1, min_rate > 0 and self.problem.fixed_selection_rate is None
        first = np.maximum(self.ranges.first, starts[:-1] + (is_small & has_highest & (not needs_none)))
        last = np.minimum(self.ranges.last, starts[1:] - 1 - (is_small & has_lowest & (not needs_all)))
        is_nonempty = first <= last  # level_up may leave nothing else
        self.ranges = CandidateRanges(
            np.where(is_nonempty, first, self.ranges.first), np.where(is_nonempty, last, self.ranges.last)
        )

    def _restrict_to_known_outcomes(self, allowance: float) -> None:
        """Limit the fraction of the selected who have no outcome, which is precision's identification width.

        A lender has outcomes only above the current threshold, so no threshold can be far below it.
        """
        selected, last = self.candidates.selected, self.ranges.last.copy()
        labeled_weight = selected @ np.array([outcome.is_known for outcome in self.problem.counts.outcomes])
        is_mostly_labeled = labeled_weight >= (
            1 - _MISSING_OUTCOME_ALLOWANCE_FRACTION * allowance
        ) * selected.sum(axis=1)
        for pool, pool_slice in enumerate(self.ranges.to_slices()):
            last_allowed = pool_slice.start + np.flatnonzero(is_mostly_labeled[pool_slice]).max(initial=0)
            if (
                labeled_weight[last_allowed] >= labeled_weight[last[pool]] / 2
            ):  # otherwise outcomes are missing at all scores
                last[pool] = last_allowed
        if self.problem.selection_rate_range[0] == 0:  # otherwise the budget may require more selections
            self.ranges = CandidateRanges(self.ranges.first, last)

    def freeze_thresholds(self, cells: IntArray, step: int) -> None:
        """Fix the thresholds of `cells` at `step`."""
        first, last, pools = self.ranges.first.copy(), self.ranges.last.copy(), self.pools.pool_of_cell[cells]
        first[pools] = last[pools] = self.candidates.find_at_step(step)[pools]
        self.ranges = CandidateRanges(first, last)

    def sum_selection(self, solution: ThresholdSolution, *, per_person: bool) -> list[SelectionSums]:
        candidates, (candidate_indices, mixture_weights) = self.candidates, solution.parameters
        positions, cells = candidates.expand_to_cells(candidate_indices)
        increments: FloatArray = np.zeros(candidates.cumulative_weight.shape[:2])
        np.add.at(
            increments, (cells, candidates.step[candidate_indices[positions]]), mixture_weights[positions]
        )
        is_pending = (
            self.pools.unconstrained_cells & (self.ranges.first < self.ranges.last)[self.pools.pool_of_cell]
        )
        if is_pending.any():
            # These cells will get the common threshold that selects as many of the others as the policy does.
            selected_by_depth = candidates.cumulative_weight[~is_pending].sum(axis=(0, 2))
            depth = np.abs(selected_by_depth - solution.selected[~is_pending].sum()).argmin()
            increments[is_pending] = np.arange(len(selected_by_depth))[::-1] == depth
        return [self._binned_sums.sum_selection(increments.cumsum(axis=1)[:, :-1], per_person=per_person)]

    def is_exact(self, constraints: list[RateConstraint]) -> bool:
        return self._is_deterministic_search_exact(constraints) and not self.problem.options.lottery

    def _is_deterministic_search_exact(self, constraints: list[RateConstraint]) -> bool:
        is_separable = (
            len(self._separable_solver.filter_solvable(constraints)) == len(constraints)
            and not self.problem.has_budget
        )
        return is_separable or self.ranges.count_candidates() <= _MAX_EXACT_CANDIDATES

    def find_best(self, constraints: list[RateConstraint]) -> ThresholdSolution | None:
        # Different certification targets often lead to the same margins.
        windows = [
            (item.spec, item.allowance, item.upper_margin.tobytes(), item.lower_margin.tobytes())
            for item in constraints
        ]
        cache_key = (
            self.problem.selection_rate_range,
            self.ranges.first.tobytes(),
            self.ranges.last.tobytes(),
            *windows,
        )
        if cache_key not in self._solution_cache:
            self._solution_cache[cache_key] = self._find_best_uncached(constraints)
        return self._solution_cache[cache_key]

    def _find_best_uncached(self, constraints: list[RateConstraint]) -> ThresholdSolution | None:
        if constraints and not self.problem.has_budget:
            solution = self.find_best([])  # which is cached
            if solution and is_feasible(self.problem, solution.selected, constraints):
                return solution
        elif solution := self.evaluate_candidates(self.ranges.find_best(self.utilities), constraints):
            return solution
        if self.problem.options.lottery:
            return self._find_best_randomized(constraints)
        return self._find_best_deterministic(constraints)

    def evaluate_candidates(
        self,
        candidate_indices: IntArray,
        constraints: list[RateConstraint],
        mixture_weights: FloatArray | None = None,
    ) -> ThresholdSolution | None:
        """Return the solution with these candidates, if it is feasible on the exact counts."""
        mixture_weights = np.ones(len(candidate_indices)) if mixture_weights is None else mixture_weights
        selected, squared_weight = self.candidates.sum_by_cell(candidate_indices, mixture_weights)
        return (
            make_solution(
                self.problem, selected, squared_weight, CandidateSelection(candidate_indices, mixture_weights)
            )
            if is_feasible(self.problem, selected, constraints)
            else None
        )

    def _find_best_deterministic(self, constraints: list[RateConstraint]) -> ThresholdSolution | None:
        # The separable constraints alone are solved exactly, and their solution often meets the others too.
        candidate_indices = self._separable_solver.find_best(
            self._separable_solver.filter_solvable(constraints), self.ranges
        )
        if candidate_indices is None:
            return None
        if solution := self.evaluate_candidates(candidate_indices, constraints):
            return solution
        if self.problem.has_budget:
            if self._should_branch_on_budget(constraints):
                return self._branch_on_budget(constraints, candidate_indices)
            return self._solve_with_milp(constraints, self.ranges, candidate_indices)
        # Without a budget the strata are independent, and each is a small problem.
        for stratum_constraints in group_by_stratum(constraints):
            if not (solution := self.evaluate_candidates(candidate_indices, stratum_constraints)):
                cells = np.concatenate([constraint.spec.cells for constraint in stratum_constraints])
                in_stratum = np.isin(np.arange(len(candidate_indices)), self.pools.pool_of_cell[cells])
                ranges = CandidateRanges(
                    np.where(in_stratum, self.ranges.first, candidate_indices),
                    np.where(in_stratum, self.ranges.last, candidate_indices),
                )
                if not (solution := self._solve_with_milp(stratum_constraints, ranges, candidate_indices)):
                    return None
            candidate_indices = solution.parameters.candidates
        return solution

    def _should_branch_on_budget(self, constraints: list[RateConstraint]) -> bool:
        """Return whether a small, separable problem has a nonlinear rate, which a linearization can miss."""
        policy_count = math.prod((self.ranges.last - self.ranges.first + 1).tolist())
        return (
            policy_count <= _MAX_BUDGET_BRANCHING_POLICIES
            and not all(constraint.spec.is_linear for constraint in constraints)
            and len(self._separable_solver.filter_solvable(constraints)) == len(constraints)
        )

    def _branch_on_budget(
        self, constraints: list[RateConstraint], initial_indices: IntArray
    ) -> ThresholdSolution | None:
        """Find the exact optimum by best-first branch and bound, bounded by the optimum without a budget.

        If that optimum selects too many, some pool must select fewer, and conversely. Each child fixes which
        pool is the first to do so.
        """
        max_weight = self.problem.selection_rate_range[1] * self.problem.counts.weight.sum()
        sequence_numbers = count(1)
        queue = [(0.0, 0, self.ranges, initial_indices)]
        while queue:
            _, _, ranges, indices = heapq.heappop(queue)
            if solution := self.evaluate_candidates(indices, constraints):
                return solution
            selects_too_many = self.candidates.selected[indices].sum() > max_weight
            for child in _split_ranges_beyond(ranges, indices, is_below=bool(selects_too_many)):
                if (child_indices := self._separable_solver.find_best(constraints, child)) is not None:
                    bound = -float(self.utilities[child_indices].sum())
                    heapq.heappush(queue, (bound, next(sequence_numbers), child, child_indices))
        return None

    def _solve_with_milp(
        self,
        constraints: list[RateConstraint],
        ranges: CandidateRanges,
        initial_indices: IntArray,
        remaining_splits: int = _MAX_TIE_SPLITS,
    ) -> ThresholdSolution | None:
        """Solve a small integer program exactly. Round a large one by the first strategy that succeeds."""
        program = self._build_program(constraints, initial_indices)
        if ranges.count_candidates() - len(initial_indices) <= _MAX_EXACT_CANDIDATES:
            return self._solve_and_verify(
                program, ranges.to_indices(), constraints, node_limit=_EXACT_NODE_LIMIT
            )
        if not (mixture := program.solve_mixture(program.find_hull_vertices(ranges))):
            return None
        relaxation = _Relaxation(program, constraints, ranges, mixture, initial_indices, remaining_splits)
        strategies: Sequence[Callable[[_Relaxation], ThresholdSolution | None]] = [
            self._fix_separable_windows,
            self._round_refined_mixture,
            self._repair_separable_solution,
            self._branch_on_extremes,
        ]
        return next(filter(None, (strategy(relaxation) for strategy in strategies)), None)

    def _round_refined_mixture(self, relaxation: _Relaxation) -> ThresholdSolution | None:
        """Search a small and then a large neighborhood of the relaxation's solution.

        This is the relaxation enforced neighborhood search (RENS) of mixed-integer programming.
        """
        program, ranges, constraints = relaxation.program, relaxation.ranges, relaxation.constraints
        center = self._refine_mixture(program, ranges, relaxation.mixture)
        for radius in (_SMALL_RADIUS, _LARGE_RADIUS):
            if solution := self._find_integer_solution_near(center, radius, program, ranges, constraints):
                return solution
        return None

    def _repair_separable_solution(self, relaxation: _Relaxation) -> ThresholdSolution | None:
        """Search a large neighborhood of the exact optimum under the separable constraints alone."""
        center = relaxation.initial_indices.astype(float)
        return self._find_integer_solution_near(
            center, _LARGE_RADIUS, relaxation.program, relaxation.ranges, relaxation.constraints
        )

    def _branch_on_extremes(self, relaxation: _Relaxation) -> ThresholdSolution | None:
        """Return the best solution on either side of the largest tie, or near a constant decision.

        Under a budget the relaxation may select part of a large tie, which a threshold cannot. With small
        groups, a nearly constant decision may be the only feasible one in a stratum.
        """
        program, ranges, constraints = relaxation.program, relaxation.ranges, relaxation.constraints
        may_split = self.problem.has_budget and relaxation.remaining_splits
        solutions = [
            self._solve_with_milp(
                constraints,
                branch,
                relaxation.initial_indices.clip(branch.first, branch.last),
                relaxation.remaining_splits - 1,
            )
            for branch in (self._split_at_largest_tie(ranges) if may_split else [])
        ]
        solutions += [
            self._find_integer_solution_near(
                endpoint.astype(float), _ENDPOINT_RADIUS, program, ranges, constraints
            )
            for endpoint in (ranges.first, ranges.last)
        ]
        return max(filter(None, solutions), key=lambda solution: solution.utility, default=None)

    def _fix_separable_windows(self, relaxation: _Relaxation) -> ThresholdSolution | None:
        """With many pools, fix each separable constraint's window, and solve for the others inside them.

        The remaining program is much smaller, and its relaxation is almost integral. The windows are centered
        on the relaxation's rates or, if some pool has no candidate there, on the separable optimum's.
        """
        program, ranges, constraints = relaxation.program, relaxation.ranges, relaxation.constraints
        mixture, initial_indices = relaxation.mixture, relaxation.initial_indices
        fixed_constraints = [
            item for item in self._separable_solver.filter_solvable(constraints) if item.spec.direction
        ]
        if not (fixed_constraints and self._should_use_local_search(program, ranges)):
            return None
        reduced_program = self._build_program(
            [
                item
                for item in constraints
                if not any(item is fixed_constraint for fixed_constraint in fixed_constraints)
            ],
            initial_indices,
        )
        for candidate_indices, mixture_weights in (
            (mixture.candidates, mixture.weights),
            (initial_indices, np.ones(len(initial_indices))),
        ):
            window_ranges = self._separable_solver.restrict_to_windows(
                fixed_constraints, ranges, self.candidates.sum_by_cell(candidate_indices, mixture_weights)[0]
            )
            if window_ranges and (
                reduced_mixture := reduced_program.solve_mixture(
                    reduced_program.find_hull_vertices(window_ranges)
                )
            ):
                center = self._refine_mixture(reduced_program, window_ranges, reduced_mixture)
                if solution := self._find_integer_solution_near(
                    center, _SMALL_RADIUS + 1, reduced_program, window_ranges, constraints
                ):
                    return solution
        return None

    def _refine_mixture(
        self, program: ThresholdProgram, ranges: CandidateRanges, mixture: Mixture
    ) -> FloatArray:
        return program.refine_mixture(
            ranges, mixture, shrink_factor=4 if len(self.problem.options.metrics) == 1 else 2
        )

    def _should_use_local_search(self, program: ThresholdProgram, ranges: CandidateRanges) -> bool:
        """Return whether there are many pools, and neither a fixed selection rate nor a nonlinear rate."""
        has_many_pools = np.count_nonzero(ranges.first < ranges.last) >= _MIN_POOLS_FOR_LOCAL_SEARCH
        return bool(has_many_pools) and program.is_linear and self.problem.fixed_selection_rate is None

    def _find_integer_solution_near(
        self,
        center: FloatArray,
        radius: int,
        program: ThresholdProgram,
        ranges: CandidateRanges,
        constraints: list[RateConstraint],
    ) -> ThresholdSolution | None:
        """Find one candidate for each pool, within `radius` of its position in `center`."""
        neighborhood = ranges.restrict_to_neighborhood(center, radius)
        if self._should_use_local_search(program, ranges):
            initial_indices = np.rint(center).astype(np.intp).clip(neighborhood.first, neighborhood.last)
            candidate_indices = program.run_local_search(initial_indices, neighborhood.to_indices())
            if candidate_indices is not None and (
                solution := self.evaluate_candidates(candidate_indices, constraints)
            ):
                return solution
            if radius > _SMALL_RADIUS:
                return None
        return self._solve_and_verify(
            program, neighborhood.to_indices(), constraints, node_limit=_HEURISTIC_NODE_LIMIT
        )

    def _split_at_largest_tie(self, ranges: CandidateRanges) -> list[CandidateRanges]:
        """Return the ranges that exclude and that include the largest tie, or none if no tie is large."""
        non_first_indices = np.setdiff1d(ranges.to_indices(), ranges.first)
        selected = self.candidates.selected.sum(axis=1)
        increments = selected[non_first_indices] - selected[non_first_indices - 1]
        if increments.max(initial=0) < _LARGE_TIE_FRACTION * self.problem.counts.weight.sum():
            return []
        tie_index = non_first_indices[increments.argmax()]
        is_tie_pool = np.arange(len(ranges.first)) == self.candidates.pool[tie_index]
        return [
            CandidateRanges(ranges.first, np.where(is_tie_pool, tie_index - 1, ranges.last)),
            CandidateRanges(np.where(is_tie_pool, tie_index, ranges.first), ranges.last),
        ]

    def _find_best_randomized(self, constraints: list[RateConstraint]) -> ThresholdSolution | None:
        program = self._build_program(constraints, self.ranges.find_best(self.utilities))
        vertices = program.find_hull_vertices(self.ranges, max_vertices=None)
        if not (randomized_solution := self._solve_and_verify(program, vertices, constraints)):
            return None if program.is_linear else self._find_best_deterministic(constraints)
        randomized_solution = (
            self._solve_and_verify(
                program, vertices, constraints, min_utility=randomized_solution.utility - TOLERANCE / 2
            )
            or randomized_solution
        )
        if len(randomized_solution.parameters.candidates) > len(
            self.ranges.first
        ) and self._is_deterministic_search_exact(constraints):
            deterministic_solution = self._find_best_deterministic(constraints)
            if (
                deterministic_solution
                and deterministic_solution.utility >= randomized_solution.utility - 1e-9
            ):
                return deterministic_solution
        return randomized_solution

    def _build_program(
        self, constraints: list[RateConstraint], initial_indices: IntArray
    ) -> ThresholdProgram:
        selected = self.candidates.sum_by_cell(initial_indices, np.ones(len(initial_indices)))[0]
        return ThresholdProgram(self.problem, self.candidates, self.utilities, constraints, selected)

    def _solve_and_verify(
        self,
        program: ThresholdProgram,
        columns: IntArray,
        constraints: list[RateConstraint],
        node_limit: int = 0,
        min_utility: float | None = None,
    ) -> ThresholdSolution | None:
        # The solver's tolerance or a linearization can violate a limit, so the exact counts verify the
        # result.
        for tightening in (0.0, 1e-9, 3e-6) if program.is_linear else (0.0, 1e-4, 2e-3):
            mixture = program.solve_mixture(
                columns, node_limit=node_limit, tightening=tightening, min_utility=min_utility
            )
            if mixture is None:
                return None
            if solution := self.evaluate_candidates(mixture.candidates, constraints, mixture.weights):
                return solution
        return None


def _split_ranges_beyond(
    ranges: CandidateRanges, indices: IntArray, *, is_below: bool
) -> Iterator[CandidateRanges]:
    """Partition the policies of `ranges` in which some pool is below its entry of `indices`, or above it."""
    first, last = ranges.first.copy(), ranges.last.copy()
    for pool, index in enumerate(indices.tolist()):
        child = CandidateRanges(first.copy(), last.copy())
        if is_below:
            child.last[pool], first[pool] = index - 1, index
        else:
            child.first[pool], last[pool] = index + 1, index
        if child.first[pool] <= child.last[pool]:
            yield child
