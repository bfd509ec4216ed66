"""The exact optimum for separable constraints, by branch and bound on the windows' positions."""

import heapq
from functools import cache
from itertools import count

import numpy as np

from evenhand.dataset.arrays import FloatArray, IntArray
from evenhand.mitigation.constraint_specs import RateConstraintSpec
from evenhand.mitigation.rate_constraint import TOLERANCE, RateConstraint
from evenhand.mitigation.thresholds.threshold_candidates import CandidateRanges, ThresholdCandidates
from evenhand.mitigation.thresholds.window_sweep import sweep_window


class BranchAndBound:
    """The solver for *separable* constraints: those in which each group lies in one pool of its own."""

    def __init__(self, candidates: ThresholdCandidates, utilities: FloatArray) -> None:
        self._candidates, self._utilities = candidates, utilities
        self._get_group_pools, self._get_candidate_rates = (
            cache(self._find_group_pools),
            cache(self._compute_candidate_rates),
        )

    def filter_solvable(self, constraints: list[RateConstraint]) -> list[RateConstraint]:
        """Return the separable `constraints`. Only a stratum's first may have a non-monotone rate."""
        solvable_constraints: list[RateConstraint] = []
        seen_strata = set()
        for constraint in constraints:
            spec = constraint.spec
            if self._get_group_pools(spec) is not None and (
                spec.direction or spec.stratum not in seen_strata
            ):
                solvable_constraints.append(constraint)
                seen_strata.add(spec.stratum)
        return solvable_constraints

    def find_best(self, constraints: list[RateConstraint], ranges: CandidateRanges) -> IntArray | None:
        """Return each pool's optimal candidate under solvable `constraints`. Strata are independent."""
        candidate_indices: IntArray | None = ranges.find_best(self._utilities)
        for stratum_constraints in group_by_stratum(constraints):
            assert candidate_indices is not None
            if (
                candidate_indices := self._solve_stratum(stratum_constraints, ranges, candidate_indices)
            ) is None:
                return None
        return candidate_indices

    def _find_group_pools(self, spec: RateConstraintSpec) -> IntArray | None:
        """Return each group's pool, or None if `spec` is not separable."""
        pool, group = self._candidates.pool_of_cell[spec.cells], spec.membership_matrix.argmax(axis=1)
        pools = np.zeros(len(spec.qualified_names), dtype=np.intp)
        pools[group] = pool
        return pools if (pools[group] == pool).all() and len(set(pools.tolist())) == len(pools) else None

    def _compute_candidate_rates(self, spec: RateConstraintSpec) -> list[FloatArray]:
        """Return each group's rate under every candidate of its pool."""
        candidates, pools, rates = self._candidates, self._get_group_pools(spec), []
        assert pools is not None
        for group, pool in enumerate(pools.tolist()):
            cells = spec.cells[spec.membership_matrix[:, group] > 0]
            cumulative_weight = (
                candidates.cumulative_weight[cells[0]]
                if len(cells) == 1
                else candidates.cumulative_weight[cells].sum(axis=0)
            )
            depths = candidates.depth[candidates.pool_starts[pool] : candidates.pool_starts[pool + 1]]
            rates.append(spec.compute_group_rates(group, cumulative_weight.take(depths, axis=0)))
        return rates

    def _get_rates_in_ranges(
        self, spec: RateConstraintSpec, ranges: CandidateRanges
    ) -> tuple[IntArray, list[FloatArray]]:
        """Return each group's pool, and its rates under the candidates in `ranges`."""
        pools = self._get_group_pools(spec)
        assert pools is not None
        starts = self._candidates.pool_starts[pools]
        slices = CandidateRanges(ranges.first[pools] - starts, ranges.last[pools] - starts).to_slices()
        return pools, [
            rates[pool_slice]
            for rates, pool_slice in zip(self._get_candidate_rates(spec), slices, strict=True)
        ]

    def _solve_stratum(
        self, constraints: list[RateConstraint], ranges: CandidateRanges, candidate_indices: IntArray
    ) -> IntArray | None:
        """Optimize the first constraint, and branch on the window position of any other that is violated."""
        queue: list[tuple[float, int, CandidateRanges, IntArray]] = []
        sequence_numbers = count()

        def push_node(ranges: CandidateRanges, initial_indices: IntArray) -> None:
            if (best_indices := self._sweep_constraint(constraints[0], ranges, initial_indices)) is not None:
                heapq.heappush(
                    queue,
                    (-self._utilities[best_indices].sum(), -next(sequence_numbers), ranges, best_indices),
                )

        push_node(ranges, candidate_indices)
        while queue:
            _, _, ranges, candidate_indices = heapq.heappop(queue)
            if len(constraints) == 1:
                return candidate_indices
            selected = self._candidates.sum_by_cell(candidate_indices, np.ones(len(candidate_indices)))[0]
            violated_constraint = next(
                (
                    item
                    for item in constraints[1:]
                    if not item.is_satisfied(item.spec.compute_rates(selected))
                ),
                None,
            )
            if violated_constraint is None:
                return candidate_indices
            for child_ranges in self._split_ranges(violated_constraint, ranges, selected):
                if (child_ranges.first <= child_ranges.last).all():
                    out_of_range_pools = np.flatnonzero(
                        (candidate_indices < child_ranges.first) | (candidate_indices > child_ranges.last)
                    )
                    child_indices = candidate_indices.copy()
                    child_indices[out_of_range_pools] = CandidateRanges(
                        child_ranges.first[out_of_range_pools], child_ranges.last[out_of_range_pools]
                    ).find_best(self._utilities)
                    push_node(child_ranges, child_indices)
        return None

    def _sweep_constraint(
        self, constraint: RateConstraint, ranges: CandidateRanges, candidate_indices: IntArray
    ) -> IntArray | None:
        pools, rates = self._get_rates_in_ranges(constraint.spec, ranges)
        direction = constraint.spec.direction
        # The sweep needs increasing rates. Sorting puts NaN, for a candidate that has no rate, last.
        orders = [
            np.arange(len(group_values))[::direction]
            if direction
            else group_values.argsort()[: np.count_nonzero(group_values == group_values)]
            for group_values in rates
        ]
        if not all(map(len, orders)):
            return None
        candidates = [
            first + order for first, order in zip(ranges.first[pools].tolist(), orders, strict=True)
        ]
        best_indices = sweep_window(
            constraint,
            [group_values[order] for group_values, order in zip(rates, orders, strict=True)],
            [self._utilities[group_values] for group_values in candidates],
        )
        if best_indices is None:
            return None
        candidate_indices = candidate_indices.copy()
        candidate_indices[pools] = [
            group_values[index] for group_values, index in zip(candidates, best_indices, strict=True)
        ]
        return candidate_indices

    def _split_ranges(
        self, constraint: RateConstraint, ranges: CandidateRanges, selected: FloatArray
    ) -> list[CandidateRanges]:
        """Return the ranges for a window at or below the one around `selected`, and for one above it."""
        window_ranges = self._restrict_to_window(constraint, ranges, selected)
        children = [
            CandidateRanges(window_ranges.first, ranges.last),
            CandidateRanges(ranges.first, window_ranges.last),
        ]
        return [child for child in children if child.count_candidates() < ranges.count_candidates()]

    def restrict_to_windows(
        self, constraints: list[RateConstraint], ranges: CandidateRanges, selected: FloatArray
    ) -> CandidateRanges | None:
        """Return the candidates inside every window, each centered on the rates of `selected`.

        The constraints must be separable and monotone. The result is None if some pool has no candidate left.
        """
        for constraint in constraints:
            ranges = self._restrict_to_window(constraint, ranges, selected)
            if (ranges.first > ranges.last).any():
                return None
        return ranges

    def _restrict_to_window(
        self, constraint: RateConstraint, ranges: CandidateRanges, selected: FloatArray
    ) -> CandidateRanges:
        current_rates = constraint.spec.compute_rates(selected)
        min_lower_bound = constraint.compute_lower_bound((current_rates + constraint.upper_margin).max())
        max_lower_bound = (current_rates - constraint.lower_margin).min()
        lower_bound = (min_lower_bound + max_lower_bound) / 2
        pools, rates = self._get_rates_in_ranges(constraint.spec, ranges)
        above_counts = [
            np.count_nonzero(
                constraint.compute_lower_bound(group_rates + margin) > lower_bound + TOLERANCE / 100
            )
            for group_rates, margin in zip(rates, constraint.upper_margin, strict=True)
        ]
        below_counts = [
            np.count_nonzero(group_rates - margin < lower_bound - TOLERANCE / 100)
            for group_rates, margin in zip(rates, constraint.lower_margin, strict=True)
        ]
        leading, trailing = (
            (below_counts, above_counts) if constraint.spec.direction > 0 else (above_counts, below_counts)
        )
        first, last = ranges.first.copy(), ranges.last.copy()
        first[pools] += leading
        last[pools] -= trailing
        return CandidateRanges(first, last)


def group_by_stratum(constraints: list[RateConstraint]) -> list[list[RateConstraint]]:
    """Partition `constraints` by stratum."""
    strata: dict[int, list[RateConstraint]] = {}
    for constraint in constraints:
        strata.setdefault(constraint.spec.stratum, []).append(constraint)
    return list(strata.values())
