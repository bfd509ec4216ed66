"""The allocation of raises among employees, when each group's adjusted difference is linear in them.

A *change* is an increase in the regression's response, which is the logarithm of pay or pay itself. A *gap*
is a group's difference from the reference group on that scale, positive if the group is paid less.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from scipy.optimize import brentq, linprog

from evenhand.dataset.arrays import FloatArray, IntArray

type Strategy = Literal["furthest_below", "least_cost"]

_RELATIVE_TOLERANCE = 1e-9
_MAX_SWEEPS = 50
_BISECTION_STEPS = 20


@dataclass(frozen=True, eq=False)
class AllocationProblem:
    """The employees who may get a raise, and the gaps that it would reduce.

    Attributes
    ----------
    gaps : float array of shape (groups,)
    influence : float array of shape (groups, employees)
        The reduction in each gap per unit of each employee's change. It is positive for their own group.
    groups : int array of shape (employees,)
    shortfalls, max_changes : float array of shape (employees,)
        The distance to the expected pay, and the largest allowed change. Both are positive.
    unit_costs : float array of shape (employees,)
        The marginal cost of a change, at zero: the pay if `log`, and otherwise the hours.
    """

    gaps: FloatArray
    influence: FloatArray
    groups: IntArray
    shortfalls: FloatArray
    max_changes: FloatArray
    unit_costs: FloatArray
    log: bool
    strategy: Strategy

    @cached_property
    def tolerance(self) -> float:
        """The amount by which a solution's gaps may exceed their target."""
        return _RELATIVE_TOLERANCE * max(float(np.abs(self.gaps).max()), 1e-3)

    def compute_costs(self, changes: FloatArray) -> FloatArray:
        """Convert `changes` to raises in the units of pay."""
        return np.asarray(self.unit_costs * (np.expm1(changes) if self.log else changes))

    def compute_gaps(self, changes: FloatArray) -> FloatArray:
        """Return each group's gap after `changes`."""
        return np.asarray(self.gaps - self.influence @ changes)

    def solve_for_target(self, target: float, *, is_relaxed: bool = False) -> FloatArray | None:
        """Return the changes that bring every gap to `target` or below, or None if there are none.

        If `is_relaxed`, a group that cannot attain `target` stops at its entry in `attainable_gaps`.
        """
        targets = np.maximum(target, self.attainable_gaps) if is_relaxed else np.full(len(self.gaps), target)
        if (self.gaps <= targets + self.tolerance).all():
            return np.zeros(len(self.groups))
        if (targets < self._gap_lower_bounds - self.tolerance).any():
            return None
        if self.strategy == "furthest_below":
            return self._solve_by_coordinates(
                targets, self._equalize_shortfalls, self._max_shortfall_reductions
            )
        if self.log:
            return self._solve_by_coordinates(targets, self._minimize_lagrangian, self._max_multipliers)
        return self._solve_linear_program(targets)

    def find_closest_target(self, budget: float, *, is_relaxed: bool = False) -> float:
        """Return the smallest non-negative target that has a solution within `budget`."""

        def compute_cost(target: float) -> float:
            changes = self.solve_for_target(target, is_relaxed=is_relaxed)
            return np.inf if changes is None else float(self.compute_costs(changes).sum())

        bound = self.attainable_gaps.min() if is_relaxed else self._gap_lower_bounds.max()
        low, high = max(float(bound), 0), max(float(self.gaps.max()), 0)
        if (cost := compute_cost(low)) == np.inf:  # The groups' raises offset each other.
            infeasible, low, cost = low, high, 0
            for _ in range(_BISECTION_STEPS):
                middle = (infeasible + low) / 2
                if (middle_cost := compute_cost(middle)) == np.inf:
                    infeasible = middle
                else:
                    low, cost = middle, middle_cost
        if cost <= budget:
            return low
        root = brentq(lambda gap: min(compute_cost(gap), cost) - budget, low, high, xtol=self.tolerance / 10)
        # The margin keeps the cost within the budget, despite the tolerance of each solution.
        return min(float(root) + 10 * self.tolerance, high)

    @cached_property
    def attainable_gaps(self) -> FloatArray:
        """Each group's gap after all its raises, whatever the others get, but at most the largest gap."""
        is_member = self.groups == np.arange(len(self.gaps))[:, None]
        worst_influence: FloatArray = np.where(is_member, self.influence, np.minimum(self.influence, 0))
        gaps: FloatArray = self.gaps - worst_influence @ self.max_changes
        return np.minimum(gaps, float(self.gaps.max()))

    @cached_property
    def _gap_lower_bounds(self) -> FloatArray:
        """Each group's gap after every raise that reduces it."""
        max_reductions: FloatArray = np.maximum(self.influence, 0) @ self.max_changes
        return self.gaps - max_reductions

    @cached_property
    def _max_shortfall_reductions(self) -> FloatArray:
        return np.full(len(self.gaps), self.shortfalls.max())

    def _equalize_shortfalls(self, shortfall_reductions: FloatArray) -> FloatArray:
        """Raise each group to a common shortfall: the largest one minus its `shortfall_reductions`."""
        remaining_shortfalls: FloatArray = self._max_shortfall_reductions - shortfall_reductions
        return np.clip(self.shortfalls - remaining_shortfalls[self.groups], 0, self.max_changes)

    @cached_property
    def _efficiencies(self) -> FloatArray:
        """The reduction in each gap per unit of cost, at zero change."""
        return np.asarray(self.influence / self.unit_costs)

    @cached_property
    def _max_multipliers(self) -> FloatArray:
        """A bound on the logarithms of the Lagrange multipliers, beyond which every change is saturated."""
        member_efficiencies = self._efficiencies[self.groups, np.arange(len(self.groups))]
        bound = np.log1p(np.exp(self.max_changes.max()) / member_efficiencies.min())
        return np.full(len(self.gaps), bound + np.log(1e6))

    def _minimize_lagrangian(self, log_multipliers: FloatArray) -> FloatArray:
        """Return the changes at which each employee's marginal cost equals their marginal benefit."""
        benefit_ratios: FloatArray = np.expm1(log_multipliers) @ self._efficiencies
        return np.minimum(np.log(np.maximum(benefit_ratios, 1)), self.max_changes)

    def _solve_by_coordinates(
        self,
        targets: FloatArray,
        compute_changes: Callable[[FloatArray], FloatArray],
        upper_bounds: FloatArray,
    ) -> FloatArray | None:
        """Find each group's parameter in turn (Gauss-Seidel). A group's gap decreases in its parameter."""
        parameters = np.zeros(len(self.gaps))

        def compute_excess(value: float, group: int) -> float:
            parameters[group] = value
            reduction = self.influence[group] @ compute_changes(parameters)
            return float(self.gaps[group] - reduction - targets[group])

        for _ in range(_MAX_SWEEPS):
            for group, upper_bound in enumerate(upper_bounds.tolist()):
                # If a test fails, it leaves the parameter at the bound that is its solution.
                if compute_excess(0, group) > 0 > compute_excess(upper_bound, group):
                    parameters[group] = brentq(
                        compute_excess, 0, upper_bound, (group,), xtol=1e-15 * upper_bound, maxiter=500
                    )
            changes = compute_changes(parameters)
            excesses = self.compute_gaps(changes) - targets
            is_over, is_under = excesses > self.tolerance, excesses < -self.tolerance
            if not (is_over & (parameters < upper_bounds) | is_under & (parameters > 0)).any():
                break
        return None if is_over.any() else changes

    def _solve_linear_program(self, targets: FloatArray) -> FloatArray | None:
        scale = 1 / np.abs(self.influence).max()  # The solver treats very small coefficients as zero.
        solution = linprog(
            self.unit_costs,
            -scale * self.influence,
            scale * (targets - self.gaps),
            bounds=np.column_stack([np.zeros(len(self.groups)), self.max_changes]),
            options={"presolve": False},
        )
        return np.clip(solution.x, 0, self.max_changes) if solution.success else None
