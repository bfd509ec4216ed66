"""Relaxing the constraints on groups that are too small to certify, where they cost the others much utility.

A small group's in-sample rate is mostly sampling error. Its own threshold usually suffices to bring it inside
a limit. Where every group's threshold would have to move, the others would lose utility to that error.
"""

from collections.abc import Callable

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray
from evenhand.mitigation.certification import Certifier
from evenhand.mitigation.policy_search import PolicySearch, Solution
from evenhand.mitigation.rate_constraint import UNCONSTRAINED_MARGIN, RateConstraint
from evenhand.mitigation.rate_vector import RateVector
from evenhand.mitigation.utility_benchmark import UtilityBenchmark

# The others lose at most this multiple of the small groups' population fraction, and at most this fraction,
# of the net utility. With the cap alone, the ACS's four smallest races (1%) cost the rest 1.5 points.
_COST_PER_POPULATION_FRACTION, _MAX_COST_FRACTION = 2.0, 0.1
# A larger group stays constrained, even in a table so small that no group can be certified.
_MAX_RELAXED_GROUP_PROPORTION = 0.1
_ERROR_MULTIPLIERS = (1.0, 2.0)  # the partial relaxations that are tried before a complete one
_MAX_BISECTION_STEPS = 2


def compute_max_cost_fraction(population_fraction: float) -> float:
    """Return the fraction of the net utility that small groups of this total size may cost."""
    return min(_MAX_COST_FRACTION, _COST_PER_POPULATION_FRACTION * population_fraction)


def build_relaxed_constraints[P](search: PolicySearch[P]) -> list[RateConstraint]:
    """Return the limits without margins, with every small group unconstrained."""
    if not (unconstrained := search.find_best([])):
        return []
    return SmallGroupRelaxation(Certifier(search), unconstrained).build_constraints(np.inf)


class SmallGroupRelaxation[P]:
    """The choice of which groups to relax, and by how much. Errors are computed at `unconstrained`."""

    def __init__(self, certifier: Certifier[P], unconstrained: Solution[P]) -> None:
        self._certifier, self._unconstrained = certifier, unconstrained
        self._search, self._problem = certifier.search, certifier.problem
        self._is_slack_capped = False

    def solve_without_margins(
        self, benchmark: UtilityBenchmark[P]
    ) -> tuple[Solution[P], list[RateConstraint]]:
        """Return the best policy without margins, and the constraints that it was found under."""
        search, problem = self._search, self._problem
        nominal_constraints = self.build_constraints(error_multiplier=0)
        small_masks = [self.mask_small_groups(constraint) for constraint in nominal_constraints]
        if not any(group_mask.any() for group_mask in small_masks):
            solution = benchmark.solve_with_min_utility(problem.build_nominal_constraints)
            return solution, problem.build_nominal_constraints()

        is_cost_acceptable = self._make_cost_predicate(benchmark, nominal_constraints, small_masks)
        enforced_solution = search.find_best(nominal_constraints)
        if enforced_solution and is_cost_acceptable(enforced_solution, benchmark.unconstrained):
            return enforced_solution, nominal_constraints
        relaxed_solution = self._solve_fully_relaxed(benchmark)
        if enforced_solution and is_cost_acceptable(enforced_solution, relaxed_solution):
            return enforced_solution, nominal_constraints

        def solve_if_acceptable(multiplier: float, min_size: float = np.inf) -> Solution[P] | None:
            trial = search.find_best(self.build_constraints(multiplier, min_enforced_size=min_size))
            return trial if trial and is_cost_acceptable(trial, relaxed_solution) else None

        solution, error_multiplier = relaxed_solution, np.inf
        for trial_multiplier in _ERROR_MULTIPLIERS:
            if trial_solution := solve_if_acceptable(trial_multiplier):
                solution, error_multiplier = trial_solution, trial_multiplier
                break

        # Often only the smallest groups are costly. Bisect for the size from which groups stay constrained.
        pairs = zip(nominal_constraints, small_masks, strict=True)
        sizes = np.unique(np.concatenate([constraint.spec.sample_size[mask] for constraint, mask in pairs]))
        infeasible_index, feasible_index, min_enforced_size = 0, len(sizes), np.inf
        for _ in range(_MAX_BISECTION_STEPS):
            if (middle := (infeasible_index + feasible_index) // 2) > infeasible_index:
                if trial_solution := solve_if_acceptable(error_multiplier, sizes[middle]):
                    solution, feasible_index, min_enforced_size = trial_solution, middle, sizes[middle]
                else:
                    infeasible_index = middle
        return solution, self.build_constraints(error_multiplier, min_enforced_size=min_enforced_size)

    def _solve_fully_relaxed(self, benchmark: UtilityBenchmark[P]) -> Solution[P]:
        """Return the best policy with every small group relaxed.

        With several attributes, the optimizer would select all or none of an unconstrained cell to balance
        another attribute. So each group's slack is capped, if that leaves a policy with enough utility.
        """
        self._is_slack_capped = (
            self._search.has_independent_cells and len(self._problem.constrained_memberships) > 1
        )
        if (
            self._is_slack_capped
            and (solution := self._search.find_best(self.build_constraints(np.inf)))
            and benchmark.has_min_utility(solution)
        ):
            return solution
        self._is_slack_capped = False
        return benchmark.solve_with_min_utility(
            lambda allowance: self.build_constraints(np.inf, allowance=allowance)
        )

    def build_constraints(
        self, error_multiplier: float, *, allowance: float = 0.0, min_enforced_size: float = np.inf
    ) -> list[RateConstraint]:
        """Relax each small group below `min_enforced_size` by `error_multiplier` times its total error."""
        constraints = []
        for constraint in self._problem.build_nominal_constraints(allowance):
            spec, is_small = constraint.spec, self.mask_small_groups(constraint)
            if is_small.any():
                rates = self._certifier.get_rates(spec, self._unconstrained)
                slack = self._compute_slack(rates, is_small, error_multiplier)
                upper_slack, lower_slack = slack * (spec.sample_size < min_enforced_size)
                constraint = constraint.with_margins(-upper_slack, -lower_slack, is_small)
            constraints.append(constraint)
        return constraints

    def _compute_slack(self, rates: RateVector, is_small: BoolArray, error_multiplier: float) -> FloatArray:
        """Return how far each group may lie above and below the window, 2 x groups."""
        multipliers = np.full(len(is_small), error_multiplier)
        if np.count_nonzero(~is_small) < 2:
            # For the limit to have any effect, the second largest group is relaxed by its error at most.
            multipliers[rates.spec.size_order[1]] = min(error_multiplier, 1)
        errors: FloatArray = np.maximum(rates.total_error, 1e-9)
        scaled_errors: FloatArray = multipliers * errors
        slack = np.minimum(scaled_errors, -UNCONSTRAINED_MARGIN)
        max_slack = np.full((2, len(is_small)), np.inf)
        if self._is_slack_capped:
            # The cap is the group's deviation under the unconstrained policy, plus a multiple of its error.
            (component,) = rates.components
            deviation = component.rates - np.average(component.rates, weights=rates.spec.sample_size)
            max_slack = np.maximum([deviation, -deviation], 0) + _ERROR_MULTIPLIERS[-1] * rates.total_error
        return np.asarray(np.minimum(slack, max_slack))

    def mask_small_groups(self, constraint: RateConstraint) -> BoolArray:
        """Return the groups that may be relaxed. There are none if `confidence` is None."""
        spec = constraint.spec
        if self._problem.options.confidence is None:
            return np.zeros(len(spec.group_names), dtype=bool)
        is_small = spec.sample_size < _MAX_RELAXED_GROUP_PROPORTION * self._problem.counts.sample_size.sum()
        if is_small.any():
            rates = self._certifier.get_rates(spec, self._unconstrained)
            is_small &= rates.mask_undersized_groups(constraint.allowance)
            is_small[spec.size_order[0]] = False
        return np.asarray(is_small | spec.excluded)

    def _make_cost_predicate(
        self, benchmark: UtilityBenchmark[P], constraints: list[RateConstraint], small_masks: list[BoolArray]
    ) -> Callable[[Solution[P], Solution[P]], bool]:
        """Return a test of whether a policy costs the other groups little, relative to a relaxed policy."""
        sample_size = self._problem.counts.sample_size
        other_cell_weight: FloatArray = np.ones(len(sample_size))
        inferred_sample_size = 0.0
        for constraint, group_mask in zip(constraints, small_masks, strict=True):
            # Inferred groups have no cells of their own, so every cell's utility counts.
            if (spec := constraint.spec).is_inferred:
                inferred_sample_size = max(inferred_sample_size, spec.sample_size[group_mask].sum())
            else:
                other_cell_weight[spec.cells[spec.membership_matrix[:, group_mask].any(axis=1)]] = 0
        small_sample_size = sample_size @ (1 - other_cell_weight) + inferred_sample_size
        max_cost_fraction = compute_max_cost_fraction(float(small_sample_size / sample_size.sum()))
        other_cell_weight *= self._problem.objective_weight

        def is_cost_acceptable(enforced: Solution[P], relaxed: Solution[P]) -> bool:
            costs = self._search.compute_cell_utilities(relaxed) - self._search.compute_cell_utilities(
                enforced
            )
            max_cost = max_cost_fraction * benchmark.compute_net_utility(relaxed)
            return benchmark.has_min_utility(enforced) and float(costs @ other_cell_weight) <= max_cost

        return is_cost_acceptable
