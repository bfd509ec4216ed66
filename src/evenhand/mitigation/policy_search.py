"""The interface between a method and the certifier: find the best policy under given constraints."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray
from evenhand.errors import InfeasibleError
from evenhand.messages import Text
from evenhand.mitigation.confidence_margins import ErrorBudget, PolicyRates
from evenhand.mitigation.constraint_specs import CellCounts, RateConstraintSpec
from evenhand.mitigation.problem_definition import MitigationProblem
from evenhand.mitigation.rate_constraint import TOLERANCE, RateConstraint
from evenhand.mitigation.selection_sums import BinnedSums, SelectionSums
from evenhand.stats.bias_bounds import BiasBounds


@dataclass(frozen=True, eq=False)
class Solution[P = object]:
    """One policy and its effect on the fitting rows.

    Attributes
    ----------
    selected, squared_weight : float array of shape (cells, outcomes)
        The weight and the squared weight that the policy selects.
    utility : float
        Its objective, minus that of selecting nobody.
    parameters
        The method's own representation of the policy.
    """

    selected: FloatArray
    squared_weight: FloatArray
    utility: float
    parameters: P


class PolicySearch[P = object](ABC):
    """A family of policies for one problem, each represented by parameters of type `P`."""

    #: The number of unrelated policies or rates among which the error budget is divided.
    hypothesis_count = 1
    #: The remedy to suggest if no policy of this family is feasible.
    infeasibility_hint: Text = ""
    #: Whether one cell's decisions can change independently of the other cells'.
    has_independent_cells = False
    #: Whether `find_best` is slow enough that the solution without margins should be skipped.
    has_iterative_solver = False
    #: For each cell, the index of the pool with which it shares a threshold. None if each has its own.
    pool_of_cell: IntArray | None = None
    #: The certificate's names for the limited rates, where they are not the limit's metrics.
    measure_names: tuple[str, ...] = ()
    #: The largest proportion of all rows by which a policy may fall short of a fixed selection rate.
    max_selection_shortfall: float = np.inf

    def __init__(self, problem: MitigationProblem) -> None:
        self.problem = problem

    @abstractmethod
    def find_best(self, constraints: list[RateConstraint]) -> Solution[P] | None:
        """Return the policy of highest utility that satisfies `constraints` and the budget, if any does."""

    @abstractmethod
    def sum_selection(self, solution: Solution[P], *, per_person: bool) -> list[SelectionSums]:
        """Sum the decisions by cell, band and outcome, for each rate that the policy has in a group."""

    def find_certifiable(
        self, constraints: list[RateConstraint], is_certifiable: Callable[[Solution[P]], bool]
    ) -> Solution[P] | None:
        """Run `find_best`. An iterative solver may stop early at a solution that `is_certifiable`."""
        return self.find_best(constraints)

    def compute_rates(
        self, spec: RateConstraintSpec, solution: Solution[P], error_budget: ErrorBudget, *, per_person: bool
    ) -> list[PolicyRates]:
        """Estimate each rate that the policy has in the groups of `spec`."""
        counts, selected, squared_weight = self.problem.counts, solution.selected, solution.squared_weight
        if per_person:
            (sums,) = self.sum_selection(solution, per_person=True)
            counts = CellCounts(
                counts.outcomes, counts.sample_size, sums.weight.sum(axis=1), sums.squared_weight.sum(axis=1)
            )
            selected, squared_weight = sums.selected.sum(axis=1), sums.selected_squared_weight.sum(axis=1)
        return [
            PolicyRates.from_selection(
                spec, counts, selected, squared_weight, error_budget, self.pool_of_cell
            )
        ]

    def reduce_bias(self, bias: BiasBounds) -> BiasBounds:
        """Convert bounds with a column for each of `sum_selection` to one for each of `compute_rates`."""
        return bias

    def compute_cell_utilities(self, solution: Solution[P]) -> FloatArray:
        """Return each cell's contribution to the objective, up to a constant."""
        return np.asarray(solution.selected @ self.problem.unit_utilities)

    def explain_infeasibility(self) -> InfeasibleError | None:
        """Return the method's own error for infeasible limits, or None to report the closest feasible one."""
        return None

    def is_exact(self, constraints: list[RateConstraint]) -> bool:
        """Return whether `find_best` finds any equally good policy that exists under tighter constraints."""
        return True

    def relax_selection_rate_range(
        self, build_constraints: Callable[[PolicySearch[P]], list[RateConstraint]] | None = None
    ) -> None:
        """Allow the smallest shortfall from a fixed selection rate at which the constraints are feasible.

        Ties can make the exact rate unattainable. The constraints default to the limits without margins.
        """
        problem, narrowest_range = self.problem, None
        if problem.fixed_selection_rate is None:
            return
        for rate_range in problem.iter_selection_rate_ranges(self.max_selection_shortfall):
            problem.selection_rate_range = rate_range
            if self.find_best([]):
                narrowest_range = narrowest_range or rate_range
                if self.find_best(
                    build_constraints(self) if build_constraints else problem.build_nominal_constraints()
                ):
                    return
        problem.selection_rate_range = narrowest_range or problem.selection_rate_range


class CandidateTable:
    """The utilities and rates of listed policies. `selected` is candidates x cells x outcomes."""

    def __init__(self, problem: MitigationProblem, selected: FloatArray, squared_weight: FloatArray) -> None:
        self.problem, self.selected, self._squared_weight = problem, selected, squared_weight
        unit_utilities = np.outer(problem.objective_weight, problem.unit_utilities).ravel()
        self._utilities = selected.reshape(len(selected), -1) @ unit_utilities
        # In column-major order, the extremes over a few groups are taken along contiguous columns.
        self._rates = {
            spec: np.asfortranarray(spec.compute_rates(selected)) for spec in problem.constraint_specs
        }

    def find_best(self, constraints: list[RateConstraint]) -> Solution[int] | None:
        """Return the feasible candidate of highest utility, with its index as its parameters."""
        utilities = self._utilities
        if self.problem.has_budget:
            utilities = np.where(is_within_budget(self.problem, self.selected), utilities, -np.inf)
        for constraint in constraints:
            utilities = np.where(constraint.is_satisfied(self._rates[constraint.spec]), utilities, -np.inf)
        if utilities[index := int(utilities.argmax())] == -np.inf:
            return None
        return make_solution(self.problem, self.selected[index], self._squared_weight[index], index)


class EnumeratedSearch(PolicySearch[int]):
    """A family of listed policies. `compute_decisions` gives one candidate's decisions, cells x bins."""

    def __init__(
        self, table: CandidateTable, sums: BinnedSums, compute_decisions: Callable[[int], BoolArray]
    ) -> None:
        super().__init__(table.problem)
        self.table, self._sums, self._compute_decisions = table, sums, compute_decisions

    def find_best(self, constraints: list[RateConstraint]) -> Solution[int] | None:
        return self.table.find_best(constraints)

    def sum_selection(self, solution: Solution[int], *, per_person: bool) -> list[SelectionSums]:
        decisions = self._compute_decisions(solution.parameters).astype(float)
        return [self._sums.sum_selection(decisions, per_person=per_person)]


def make_solution[P](
    problem: MitigationProblem, selected: FloatArray, squared_weight: FloatArray, parameters: P
) -> Solution[P]:
    """Create a solution, computing its utility from `selected`."""
    return Solution(selected, squared_weight, float(problem.compute_utility(selected)), parameters)


def is_within_budget(problem: MitigationProblem, selected: FloatArray) -> BoolArray:
    """Return whether each selection, (..., cells, outcomes), is in `problem.selection_rate_range`."""
    low, high = problem.selection_rate_range
    selection_rate = selected.sum(axis=(-2, -1)) / problem.counts.weight.sum()
    return np.asarray((selection_rate >= low - TOLERANCE) & (selection_rate <= high + TOLERANCE))


def is_feasible(problem: MitigationProblem, selected: FloatArray, constraints: list[RateConstraint]) -> bool:
    """Return whether `selected` satisfies the budget and every constraint."""
    return bool(is_within_budget(problem, selected)) and all(
        constraint.is_satisfied(constraint.spec.compute_rates(selected)) for constraint in constraints
    )
