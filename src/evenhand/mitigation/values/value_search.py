"""The search that offsets and quantile maps share: solve a relaxation, then repair its rounding errors.

These policies have several rates in each group, one for each class or threshold. All the groups' values of
each rate must lie in one window.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray

from evenhand.dataset.arrays import BoolArray, FloatArray, compact_codes
from evenhand.errors import InfeasibleError
from evenhand.messages import Parameter, join_text
from evenhand.mitigation.certification import Certifier
from evenhand.mitigation.constraint_specs import RateConstraintSpec
from evenhand.mitigation.options import MitigationOptions
from evenhand.mitigation.policy_search import PolicySearch, Solution
from evenhand.mitigation.problem_definition import MitigationProblem, resolve_fit_memberships
from evenhand.mitigation.rate_constraint import TOLERANCE, RateConstraint
from evenhand.mitigation.small_group_relaxation import SmallGroupRelaxation
from evenhand.mitigation.thresholds.cell_pooling import pool_tiny_cells
from evenhand.mitigation.values.fitting_rows import FittingRows
from evenhand.policy.rules.offsets import OffsetRule
from evenhand.policy.rules.quantiles import QuantileRule

# After a violation, the window is narrowed by the violation times a factor that grows with each iteration.
# Faster growth needs fewer iterations, and overshoots more.
_MAX_ITERATIONS, _TIGHTENING_GROWTH = 16, 1.3
_MIN_STEP_FRACTION = 0.002  # of the limit, or else a quarter of a person; a smaller step changes no row
_SMALL_GROUP_SIZE_RATIO = 4  # a group this many times smaller than another absorbs their whole violation
_MIN_REPORTED_TIE_FRACTION = 0.25  # of the limit


@dataclass(frozen=True, eq=False)
class ValueFit:
    """A rule, the class indices or scores that it gives the rows, and each cell's loss against the model."""

    build_rule: Callable[[], OffsetRule | QuantileRule]
    values: NDArray[np.intp] | FloatArray
    loss: FloatArray

    @cached_property
    def rule(self) -> OffsetRule | QuantileRule:
        """The rule. It is built on demand, since the search needs only `values`."""
        return self.build_rule()


type ValueSolution = Solution[
    ValueFit
]  # whose `selected` has each cell's total of each class, or of the score


class ValueSearch(PolicySearch[ValueFit]):
    """A family of policies with one parameter vector for each pool of cells.

    `ranking_scores` orders the rows, so that an undersized cell is pooled with a similar neighbor.

    Attributes
    ----------
    row_objective_weight : float array
        Each row's weight in the objective. It is 0 in undersized groups, which so affect no other group.
    fitted_cells : bool array
        The cells that are in a pool. The others get their stratum's mean parameters.
    """

    has_iterative_solver = True

    def __init__(self, rows: FittingRows, options: MitigationOptions, ranking_scores: FloatArray) -> None:
        tally, memberships = rows.tally, resolve_fit_memberships(rows.tally, options)
        weight, squared_weight = tally.sums.weight[:, 0], tally.sums.squared_weight[:, 0]
        super().__init__(
            MitigationProblem(
                tally,
                options,
                memberships,
                tally.outcomes,
                weight,
                squared_weight,
                has_binary_objective=False,
            )
        )
        self.rows = rows
        mean_scores = rows.sum_by_cell(ranking_scores * rows.sample_size) / tally.cell_sample_sizes
        pools = pool_tiny_cells(self.problem, mean_scores)
        self.pool_of_cell = self.cell_pool = pools.pool_of_cell
        self.row_objective_weight = rows.weight * self.problem.objective_weight[rows.cell]
        has_objective_weight = np.bincount(self.cell_pool, rows.sum_by_cell(self.row_objective_weight)) > 0
        self.fitted_cells: BoolArray = ~pools.unconstrained_cells & has_objective_weight[self.cell_pool]
        self.get_rate_differences = cache(self.compute_rate_differences)
        self._min_excess = np.inf  # of the latest `find_certifiable`, over its required windows

    @abstractmethod
    def solve_relaxation(self, constraints: list[RateConstraint]) -> ValueSolution:
        """Return the optimum for divisible rows. On whole rows it may violate a window slightly."""

    @abstractmethod
    def compute_rate_differences(self, spec: RateConstraintSpec, solution: ValueSolution) -> FloatArray:
        """Return, components x groups x groups, the first group's in-sample rate minus the second's."""

    @abstractmethod
    def compute_tie_keys(self) -> FloatArray:
        """Return a number for each row, which is equal for rows that no policy can separate."""

    @cached_property
    def unconstrained(self) -> ValueSolution:
        """The model's own predictions."""
        return self.solve_relaxation([])

    def is_exact(self, constraints: list[RateConstraint]) -> bool:
        return False

    def compute_cell_utilities(self, solution: ValueSolution) -> FloatArray:
        return -solution.parameters.loss

    def find_best(self, constraints: list[RateConstraint]) -> ValueSolution | None:
        return self.find_certifiable(constraints, lambda _: False)

    def find_certifiable(
        self, constraints: list[RateConstraint], is_certifiable: Callable[[ValueSolution], bool]
    ) -> ValueSolution | None:
        """Narrow each window by its violation until there is none. Only required limits must be met."""
        solution, feasible_solution, self._min_excess = self.unconstrained, None, np.inf
        tightened = constraints
        half_widths: list[FloatArray] = []
        for iteration in range(_MAX_ITERATIONS):
            active = (
                list(map(_remove_positive_margins, constraints)) if is_certifiable(solution) else constraints
            )
            excesses = [self._compute_excesses(constraint, solution) for constraint in active]
            required_excess = max(
                (
                    excess.max()
                    for item, excess in zip(active, excesses, strict=True)
                    if item.spec.limit.required
                ),
                default=0,
            )
            self._min_excess = min(self._min_excess, required_excess)
            if not required_excess:
                feasible_solution = solution
                if not any(excess.any() for excess in excesses):
                    break
            if iteration:
                factor = _TIGHTENING_GROWTH ** (iteration - 1)
                tightened = [
                    _tighten_constraint(item, excess, factor)
                    for item, excess in zip(tightened, excesses, strict=True)
                ]
            previous_widths, half_widths = half_widths, list(map(compute_window_half_widths, tightened))
            if previous_widths and all(map(np.array_equal, previous_widths, half_widths, strict=True)):
                break  # no window can be any narrower
            solution = self.solve_relaxation(tightened)
        return feasible_solution

    def _compute_excesses(self, constraint: RateConstraint, solution: ValueSolution) -> FloatArray:
        """Return, components x groups x groups, how far each pair violates `constraint` in either order."""
        upper, lower = np.atleast_2d(constraint.upper_margin), np.atleast_2d(constraint.lower_margin)
        differences = self.get_rate_differences(constraint.spec, solution)
        excesses = differences + upper[:, :, None] + lower[:, None, :] - constraint.allowance
        excesses = np.maximum(excesses, excesses.swapaxes(1, 2)) * (1 - np.eye(upper.shape[1]))
        return np.where(excesses > TOLERANCE, excesses, 0)

    def explain_infeasibility(self) -> InfeasibleError:
        if not self._min_excess:
            return InfeasibleError(
                t"No policy within the limit keeps a tenth of the model's gain over a constant prediction, "
                t"because the model mostly separates the groups. Raise {Parameter('max_gap')}, or improve "
                t"the model."
            )
        causes = self.build_tie_notes() or ["The groups have too few rows to be matched so closely."]
        return InfeasibleError(
            t"No policy was found that meets the limit on the fitting rows; the closest exceeds it by "
            t"{self._min_excess:.4f}. {join_text(causes)} Raise {Parameter('max_gap')}, or use more rows or "
            t"a model with finer scores."
        )

    def build_tie_notes(self) -> list[str]:
        """Describe each limit's largest tie in one group, if it is a large fraction of the limit."""
        ties, notes = self._compute_largest_ties(), {}
        if not ties.any():
            return []
        relaxation = SmallGroupRelaxation(Certifier(self), self.unconstrained)
        for constraint in self.problem.build_nominal_constraints():
            spec, limit = constraint.spec, constraint.spec.limit
            tie_fractions = (ties[spec.cells, None] * spec.membership_matrix).max(axis=0) / spec.weight[:, 0]
            tie_fractions *= ~spec.excluded & ~relaxation.mask_small_groups(constraint) & limit.required
            if tie_fractions[group := int(tie_fractions.argmax())] > _MIN_REPORTED_TIE_FRACTION * limit.value:
                notes[limit.name] = (
                    f"In {limit.name} {spec.qualified_names[group]}, {tie_fractions[group]:.1%} of the "
                    f"people have identical scores. A tie cannot be split, so the gap changes in steps of "
                    f"that size, against a limit of {limit.value:g}."
                )
        return list(notes.values())

    def _compute_largest_ties(self) -> FloatArray:
        """Return the weight of each cell's largest tie among two or more people."""
        rows, largest_ties = self.rows, np.zeros(self.rows.cell_count)
        distinct_keys, key_indices = np.unique(self.compute_tie_keys(), return_inverse=True)
        ties, tie_indices = compact_codes(rows.cell * len(distinct_keys) + key_indices)
        is_shared = np.bincount(tie_indices, rows.sample_size) > 1 + 1e-9
        np.maximum.at(
            largest_ties, ties // len(distinct_keys), np.bincount(tie_indices, rows.weight) * is_shared
        )
        return largest_ties

    def map_cells_to_parameters[T](self, cell_parameters: list[T]) -> dict[tuple[int, ...], T]:
        """Key each cell's parameters by its group codes, as in a rule's `cells`."""
        return dict(zip(map(tuple, self.rows.tally.cells.tolist()), cell_parameters, strict=True))


def compute_window_half_widths(constraint: RateConstraint) -> FloatArray:
    """Return how far each rate may lie from the center of its window, (1 or components) x groups."""
    margins = np.atleast_2d(np.maximum(constraint.upper_margin, constraint.lower_margin))
    return np.asarray(np.maximum(constraint.allowance / 2 - margins, 0))


def _remove_positive_margins(constraint: RateConstraint) -> RateConstraint:
    upper, lower = np.minimum(constraint.upper_margin, 0), np.minimum(constraint.lower_margin, 0)
    return replace(constraint, upper_margin=upper, lower_margin=lower)


def _tighten_constraint(constraint: RateConstraint, excesses: FloatArray, factor: float) -> RateConstraint:
    """Add to each margin `factor` times the group's part of its largest pairwise excess."""
    sizes = constraint.spec.sample_size
    is_much_smaller = _SMALL_GROUP_SIZE_RATIO * sizes[:, None] < sizes
    allocation = 0.5 + 0.5 * is_much_smaller - 0.5 * is_much_smaller.T
    # A group whose window is already closed cannot move, so the other group absorbs the excess.
    is_closed = compute_window_half_widths(constraint) == 0
    violations = (excesses * np.where(is_closed[:, None, :], 1, allocation)).max(axis=2)
    min_step = np.maximum(0.25 / sizes, _MIN_STEP_FRACTION * constraint.spec.limit.value)
    steps = factor * np.where(violations > 0, np.maximum(violations, min_step), 0)
    return constraint.with_margins(constraint.upper_margin + steps, constraint.lower_margin + steps)
