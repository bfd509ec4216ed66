"""Net utility: a policy's utility minus a constant decision's, which satisfies any limit trivially."""

import math
from collections.abc import Callable

from evenhand.errors import InfeasibleError
from evenhand.messages import Parameter, Text, join_text
from evenhand.mitigation.policy_search import PolicySearch, Solution
from evenhand.mitigation.problem_definition import MitigationProblem
from evenhand.mitigation.rate_constraint import TOLERANCE, RateConstraint
from evenhand.stats.group_sizes import MIN_SAMPLE_SIZE
from evenhand.stats.limits import ARGUMENT_BY_LIMIT_KIND

# Both fractions of the net utility are design choices, not measurements.
MIN_UTILITY_FRACTION = 0.1
MAX_MARGIN_COST_FRACTION = 0.5

type ConstraintBuilder = Callable[[float], list[RateConstraint]]  # from a minimum allowance


class UtilityBenchmark[P = object]:
    """The scale of one search's utilities, from a constant decision to its `unconstrained` best policy."""

    def __init__(self, search: PolicySearch[P]) -> None:
        self._search = search
        if not (unconstrained := search.find_best([])):
            raise _make_budget_error(search.problem)
        self.unconstrained = unconstrained
        self._constant_utility = _compute_constant_policy_utility(search.problem)
        self._max_net_utility = self.compute_net_utility(unconstrained)
        if self._max_net_utility <= TOLERANCE and search.problem.has_binary_objective:
            raise InfeasibleError(
                t"Even without limits, no policy on these scores is better than a constant decision. If one "
                t"outcome is rare, set {Parameter('objective', 'balanced_accuracy')} or unequal costs. Also "
                t"check that a high score means the positive outcome."
            )

    def compute_net_utility(self, solution: Solution[P]) -> float:
        """Return the utility of `solution`, minus that of the best constant or random decision."""
        problem, constant_utility = self._search.problem, self._constant_utility
        if problem.fixed_selection_rate:
            selection_rate = float(solution.selected.sum() / problem.counts.weight.sum())
            if (filled_fraction := selection_rate / problem.fixed_selection_rate) < MIN_UTILITY_FRACTION:
                return 0.0  # selecting almost nobody is a constant decision too
            # Ties can cause a shortfall, so the baseline selects equally many at random.
            constant_utility *= filled_fraction if constant_utility > 0 else 1
        return solution.utility - constant_utility

    def has_min_utility(self, solution: Solution[P] | None) -> bool:
        """Return whether `solution` keeps `MIN_UTILITY_FRACTION` of the maximum net utility."""
        min_utility = MIN_UTILITY_FRACTION * self._max_net_utility - TOLERANCE
        return solution is not None and self.compute_net_utility(solution) >= min_utility

    def is_margin_cost_acceptable(self, solution: Solution[P], baseline: Solution[P]) -> bool:
        """Return whether `solution` loses at most `MAX_MARGIN_COST_FRACTION` of `baseline`'s net utility."""
        min_utility = (1 - MAX_MARGIN_COST_FRACTION) * self.compute_net_utility(baseline)
        return self.has_min_utility(solution) and self.compute_net_utility(solution) >= min_utility

    def solve_with_min_utility(self, build_constraints: ConstraintBuilder) -> Solution[P]:
        """Return the best policy under `build_constraints(0)`, or raise an error with the closest limit."""
        solution = self._search.find_best(build_constraints(0))
        if solution and self.has_min_utility(solution):
            return solution
        raise self._search.explain_infeasibility() or self._make_limit_error(solution, build_constraints)

    def _make_limit_error(
        self, solution: Solution[P] | None, build_constraints: ConstraintBuilder
    ) -> InfeasibleError:
        problem = self._search.problem
        sentences: list[Text] = ["No policy of this method was found that meets the limits."]
        if solution:
            utility_fraction = max(0.0, self.compute_net_utility(solution)) / self._max_net_utility
            sentences = [
                f"The best policy within the limits keeps {utility_fraction:.0%} of the model's gain over a "
                f"constant decision, and at least {MIN_UTILITY_FRACTION:.0%} is required."
            ]
        allowance = self._find_min_feasible_allowance(build_constraints)
        closest_limits = {"gap": allowance, "ratio": round(1 - allowance, 3)}
        kinds = sorted({limit.kind for limit in problem.limits})
        settings = [Parameter(ARGUMENT_BY_LIMIT_KIND[kind], closest_limits[kind]) for kind in kinds]
        sentences.append(t"The closest limit that can be met is {join_text(settings, ' with ')}.")
        sentences.append(self._search.infeasibility_hint)
        size, name = min(
            pair
            for spec in problem.constraint_specs
            for pair in zip(spec.sample_size.tolist(), spec.qualified_names, strict=True)
        )
        if size < MIN_SAMPLE_SIZE:
            sentences.append(t"{name} has only {size:.0f} people, so {Parameter('merge')} may help.")
        return InfeasibleError(join_text(sentences), closest_limits[kinds[0]])

    def _find_min_feasible_allowance(self, build_constraints: ConstraintBuilder) -> float:
        """Bisect for the smallest allowance that leaves enough utility, in thousandths."""
        infeasible_bound = math.floor(1000 * min(limit.tolerance for limit in self._search.problem.limits))
        feasible_bound = 1000
        while feasible_bound - infeasible_bound > 1:
            middle = (feasible_bound + infeasible_bound) // 2
            if self.has_min_utility(self._search.find_best(build_constraints(middle / 1000))):
                feasible_bound = middle
            else:
                infeasible_bound = middle
        return feasible_bound / 1000


def _compute_constant_policy_utility(problem: MitigationProblem) -> float:
    """Return the utility of the best permitted constant decision, or of a fixed rate selected at random."""
    options = problem.options
    select_all_utility = float(problem.compute_utility(problem.counts.weight))
    if problem.fixed_selection_rate is not None:
        return problem.fixed_selection_rate * select_all_utility
    all_favorable_utility, none_favorable_utility = (
        (0.0, select_all_utility) if options.adverse else (select_all_utility, 0.0)
    )
    allowed_utilities = []
    if not problem.has_budget:
        allowed_utilities.append(all_favorable_utility)
    if not options.level_up:
        allowed_utilities.append(none_favorable_utility)
    return max(allowed_utilities, default=min(all_favorable_utility, none_favorable_utility))


def _make_budget_error(problem: MitigationProblem) -> InfeasibleError:
    options = problem.options
    cause: Text = "no policy of this method gives so few favorable decisions"
    if options.level_up:
        cause = (
            t"the current threshold gives more favorable decisions, and {Parameter('level_up')} keeps them"
        )
    elif problem.fixed_selection_rate is not None:
        cause = "too many scores are tied at that rate for a threshold to come close to it"
    name = "selection_rate" if options.max_selection_rate is None else "max_selection_rate"
    return InfeasibleError(t"{Parameter(name, getattr(options, name))} cannot be met: {cause}. Change it.")
