"""The search for a certifiable policy: constraints are tightened by margins that cover the bounds' error."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from evenhand.errors import InfeasibleError
from evenhand.messages import Parameter, Text, join_text
from evenhand.mitigation.certification import Certifier, GroupMasks
from evenhand.mitigation.constraint_specs import RateConstraintSpec
from evenhand.mitigation.policy_search import PolicySearch, Solution
from evenhand.mitigation.rate_constraint import TOLERANCE, RateConstraint
from evenhand.mitigation.rate_vector import RateScenarios
from evenhand.mitigation.small_group_relaxation import (
    SmallGroupRelaxation,
    build_relaxed_constraints,
    compute_max_cost_fraction,
)
from evenhand.mitigation.utility_benchmark import UtilityBenchmark
from evenhand.policy.certificate import Certificate

# Margins are computed at one policy's rates and verified at the next one's, so each iteration inflates them.
# Smaller factors need more iterations, and larger ones cost accuracy. The last two iterations are two-sided.
_SAFETY_FACTORS = (1.03, 1.03, 1.1, 1.25)
# Biases and alternative estimates vary more with the policy, so they get more iterations.
_ADJUSTED_SAFETY_FACTORS = (1.03, 1.03, 1.03, 1.05, 1.05, 1.1, 1.25)
# Fractions of the net utility that a limit may cost if it cannot be certified in full: for its two largest
# groups, and for all further ones.
_MAX_UNCERTIFIED_COST_FRACTION, _MIN_EXTRA_GROUP_COST_FRACTION = 0.1, 0.02
_MIN_ALLOWANCE_STEP = 1e-4


@dataclass(frozen=True)
class FitResult[P = object]:
    """A policy with its certificate.

    Attributes
    ----------
    constraints, constraints_with_margins : list of RateConstraint
        The constraints before and after the confidence margins were added.
    unconstrained : Solution or None
        The best policy without limits, unless the policy was specified by the caller.
    """

    solution: Solution[P]
    certificate: Certificate
    constraints: list[RateConstraint]
    constraints_with_margins: list[RateConstraint]
    unconstrained: Solution[P] | None


class _Candidate[P](NamedTuple):
    """A policy, the constraints that it was found under, and the groups that it certifies."""

    solution: Solution[P]
    constraints: list[RateConstraint]
    targets: GroupMasks


def fit_and_certify[P](search: PolicySearch[P]) -> FitResult[P]:
    """Return the best certifiable policy, or else the one with the widest affordable margins."""
    search.relax_selection_rate_range(build_relaxed_constraints)
    certifier, benchmark = Certifier(search), UtilityBenchmark(search)
    constraints, candidate = search.problem.build_nominal_constraints(), None
    if search.has_iterative_solver:
        candidate = _MarginSearch(certifier, benchmark, benchmark.unconstrained, constraints).certify_all()
    if candidate is None:
        relaxation = SmallGroupRelaxation(certifier, benchmark.unconstrained)
        baseline, constraints = relaxation.solve_without_margins(benchmark)
        candidate = _MarginSearch(certifier, benchmark, baseline, constraints).run_strategies()
    solution = _minimize_gap(certifier, candidate.solution, candidate.constraints)
    certificate = certifier.build_certificate(solution, candidate.constraints)
    return FitResult(solution, certificate, constraints, candidate.constraints, benchmark.unconstrained)


def certify_fixed_policy[P](search: PolicySearch[P], setting: Parameter) -> FitResult[P]:
    """Certify the only policy of `search`, which `setting` specifies, if it meets the limits."""
    certifier, constraints = Certifier(search), search.problem.build_nominal_constraints()
    if solution := search.find_best(constraints):
        return FitResult(solution, certifier.build_certificate(solution), constraints, constraints, None)
    cause: Text = t"The policy exceeds {Parameter('max_selection_rate')}."
    if unconstrained := search.find_best([]):
        cause = join_text(map(str, certifier.build_certificate(unconstrained).findings))
    raise InfeasibleError(
        t"With {setting}, the limits are not met on the fitting rows. {cause} Omit "
        t"{Parameter(setting.name)} to have it fitted, or omit the limit."
    )


class _MarginSearch[P]:
    """The strategies for adding margins to `constraints`, under which `baseline` is the best policy."""

    def __init__(
        self,
        certifier: Certifier[P],
        benchmark: UtilityBenchmark[P],
        baseline: Solution[P],
        constraints: list[RateConstraint],
    ) -> None:
        self._certifier, self._benchmark = certifier, benchmark
        self._baseline = _Candidate(baseline, constraints, {})
        has_confidence = certifier.error_budget.confidence is not None
        self._relaxed_masks = {
            constraint.spec: certifier.find_relaxed_groups(constraint, baseline)
            for constraint in constraints
            if constraint.spec.limit.required and (has_confidence or constraint.spec.extreme_coefficients)
        }
        self._has_relaxed_groups = any(mask.any() for mask in self._relaxed_masks.values())
        self._all_targets = {spec: ~spec.excluded for spec in self._relaxed_masks}
        self._get_partial_solution = cache(self._solve_partial_configuration)
        self._get_group_counts = cache(self._count_certifiable_groups)
        self._current = self._baseline

    def run_strategies(self) -> _Candidate[P]:
        """Certify as many whole limits as possible, then apply the first fallback that succeeds."""
        if all(
            self._certifier.get_scenarios(spec, self._baseline.solution).is_within_limit(group_mask)
            for spec, group_mask in self._all_targets.items()
        ):
            return self._baseline
        self._current = self._certify_easiest_limits() or self._baseline
        fallbacks: Sequence[Callable[[], _Candidate[P] | None]] = [
            self._certify_largest_groups,
            self._certify_two_largest_groups,
            self._apply_sampling_margins,
            self._apply_partial_margins,
        ]
        for fallback in fallbacks if self._uncertified_specs else ():
            if candidate := fallback():
                return candidate
        return self._current

    def certify_all(self) -> _Candidate[P] | None:
        """Certify every limit among all its groups, if every margin ratio is below 1."""
        if not self._all_targets or max(map(self._compute_margin_ratio, self._all_targets)) >= 1:
            return None
        return self._search_with_margins(self._all_targets, self._baseline.constraints)

    def _certify_easiest_limits(self) -> _Candidate[P] | None:
        """Certify the limits whose margin ratio is below 1, dropping the highest until that succeeds."""
        margin_ratios = dict.fromkeys((spec.limit for spec in self._all_targets), 0.0)
        for spec in self._all_targets:
            margin_ratios[spec.limit] = max(margin_ratios[spec.limit], self._compute_margin_ratio(spec))
        limits = [limit for limit in margin_ratios if margin_ratios[limit] < 1]
        limits.sort(key=margin_ratios.__getitem__)
        for limit_count in range(len(limits), 0, -1):
            targets = {
                spec: mask for spec, mask in self._all_targets.items() if spec.limit in limits[:limit_count]
            }
            if candidate := self._search_with_margins(targets, self._baseline.constraints):
                return candidate
        return None

    def _certify_largest_groups(self) -> _Candidate[P] | None:
        """Certify each remaining limit among its largest groups, as a fixed-sequence test.

        With s the undersized groups' fraction of the people, it may cost min(max(2 s, 0.02), 0.1) of the
        net utility.
        """
        if not self._has_certifiable_pair:
            return None
        undersized_fraction = max(map(self._compute_undersized_fraction, self._uncertified_specs))
        max_cost_fraction = max(
            _MIN_EXTRA_GROUP_COST_FRACTION, compute_max_cost_fraction(undersized_fraction)
        )
        return self._find_affordable(self._list_configurations(), max_cost_fraction, self._current)

    def _certify_two_largest_groups(self) -> _Candidate[P] | None:
        """Certify the two largest groups for up to 0.1 of the net utility, and more for a further 0.02."""
        if not self._has_certifiable_pair:
            return None
        pair_counts = tuple(min(self._get_group_counts(spec)[0], 2) for spec in self._uncertified_specs)
        candidate = self._find_affordable([(pair_counts, 0.0)], _MAX_UNCERTIFIED_COST_FRACTION, self._current)
        return candidate and (
            self._find_affordable(self._list_configurations(), _MIN_EXTRA_GROUP_COST_FRACTION, candidate)
            or candidate
        )

    def _apply_sampling_margins(self) -> _Candidate[P] | None:
        """Apply the margins of the complete rows, where only the biases or alternatives prevent certifying.

        This certifies nothing. It gives the policy that the corresponding stated assumption would certify.
        """
        scenarios = {
            spec: self._certifier.get_scenarios(spec, self._baseline.solution)
            for spec in self._uncertified_specs
        }
        if self._has_relaxed_groups or not any(item.has_adjustments for item in scenarios.values()):
            return None
        if any(
            item.remove_adjustments().compute_margin_ratio(~spec.excluded) >= 1
            for spec, item in scenarios.items()
        ):
            return None
        return self._search_with_margins(
            self._all_targets, self._current.constraints, unadjusted_specs=scenarios
        )

    def _apply_partial_margins(self) -> _Candidate[P] | None:
        """Apply 1, 1/2 or 1/4 of the capped margins, for up to 0.1 of the net utility.

        This certifies nothing, but lowers the probability that the limit is violated in the population.
        """
        zero_counts = (0,) * len(self._uncertified_specs)
        fractions = () if self._has_relaxed_groups else (1.0, 0.5, 0.25)
        configurations = [(zero_counts, fraction) for fraction in fractions]
        return self._find_affordable(configurations, _MAX_UNCERTIFIED_COST_FRACTION, self._current)

    @property
    def _uncertified_specs(self) -> list[RateConstraintSpec]:
        return [spec for spec in self._all_targets if spec not in self._current.targets]

    @property
    def _has_certifiable_pair(self) -> bool:
        return any(self._get_group_counts(spec)[0] > 1 for spec in self._uncertified_specs)

    def _list_configurations(self) -> list[tuple[tuple[int, ...], float]]:
        """List group counts to certify with the margin fraction of the other groups, strictest first."""
        max_counts, large_counts = zip(*map(self._get_group_counts, self._uncertified_specs), strict=True)
        if self._has_relaxed_groups:
            return [(max_counts, 0.0), (large_counts, 0.0)]
        return [(max_counts, 1.0), (large_counts, 1.0), (large_counts, 0.5), (large_counts, 0.0)]

    def _find_affordable(
        self,
        configurations: list[tuple[tuple[int, ...], float]],
        max_cost_fraction: float,
        reference: _Candidate[P],
    ) -> _Candidate[P] | None:
        """Solve `configurations` in order, until one loses at most `max_cost_fraction` of `reference`."""
        min_utility = (1 - max_cost_fraction) * self._benchmark.compute_net_utility(reference.solution)
        for configuration in configurations:
            candidate = self._get_partial_solution(*configuration)
            if candidate and self._benchmark.compute_net_utility(candidate.solution) >= min_utility:
                return candidate
        return None

    def _solve_partial_configuration(
        self, group_counts: tuple[int, ...], margin_fraction: float
    ) -> _Candidate[P] | None:
        targets = dict(self._current.targets)
        constraints = [
            constraint
            if constraint.spec in targets
            else self._add_partial_margins(constraint, margin_fraction)
            for constraint in self._current.constraints
        ]
        for spec, group_count in zip(self._uncertified_specs, group_counts, strict=True):
            if group_count > 1:
                targets[spec] = spec.mask_largest_groups(group_count)
        return self._search_with_margins(targets, constraints)

    def _compute_margin_ratio(self, spec: RateConstraintSpec) -> float:
        if self._relaxed_masks[spec].any():
            return np.inf
        scenarios = self._certifier.get_scenarios(spec, self._baseline.solution)
        return scenarios.compute_margin_ratio(~spec.excluded)

    def _compute_undersized_fraction(self, spec: RateConstraintSpec) -> float:
        is_undersized = self._certifier.get_rates(spec, self._baseline.solution).mask_undersized_groups()
        return float(spec.sample_size[is_undersized].sum() / self._certifier.problem.counts.sample_size.sum())

    def _count_certifiable_groups(self, spec: RateConstraintSpec) -> tuple[int, int]:
        """Count the largest groups whose margin ratio is below 1, and those that are also not undersized."""
        scenarios = self._certifier.get_scenarios(spec, self._baseline.solution)
        low, high = 1, int(np.append(self._relaxed_masks[spec][spec.size_order], True).argmax())
        while low < high:
            middle = (low + high + 1) // 2
            is_feasible = scenarios.compute_margin_ratio(spec.mask_largest_groups(middle)) < 1
            low, high = (middle, high) if is_feasible else (low, middle - 1)
        is_undersized = scenarios.rates.mask_undersized_groups()[spec.size_order]
        return low, min(low, int(np.append(is_undersized, True).argmax()))

    def _add_partial_margins(self, constraint: RateConstraint, margin_fraction: float) -> RateConstraint:
        if not margin_fraction or constraint.spec not in self._all_targets:
            return constraint
        rates = self._certifier.get_rates(constraint.spec, self._baseline.solution)
        margins = margin_fraction * rates.compute_partial_margins()
        return constraint.with_margins(margins, margins, ~constraint.relaxed_mask)

    def _search_with_margins(
        self,
        targets: GroupMasks,
        constraints: list[RateConstraint],
        unadjusted_specs: Collection[RateConstraintSpec] = (),
    ) -> _Candidate[P] | None:
        """Alternately compute the margins and optimize with them, until `targets` are certifiable."""
        certifier, solution = self._certifier, self._baseline.solution

        def get_scenarios(spec: RateConstraintSpec, solution: Solution[P]) -> RateScenarios:
            scenarios = certifier.get_scenarios(spec, solution)
            return scenarios.remove_adjustments() if spec in unadjusted_specs else scenarios

        def is_certifiable(solution: Solution[P]) -> bool:
            return all(get_scenarios(spec, solution).is_within_limit(mask) for spec, mask in targets.items())

        is_adjusted = any(get_scenarios(spec, solution).has_adjustments for spec in targets)
        safety_factors = _ADJUSTED_SAFETY_FACTORS if is_adjusted else _SAFETY_FACTORS

        def update_margins(constraint: RateConstraint, factor: float, *, two_sided: bool) -> RateConstraint:
            if (group_mask := targets.get(constraint.spec)) is None:
                return constraint
            scenarios = get_scenarios(constraint.spec, solution)
            above, below = scenarios.compute_margins(group_mask, two_sided=two_sided)
            above, below = factor * above, factor * below
            if two_sided:  # margins that never shrink cannot oscillate
                above = np.maximum(above, constraint.upper_margin)
                below = np.maximum(below, constraint.lower_margin)
            return constraint.with_margins(above, below, group_mask)

        for iteration, factor in enumerate(safety_factors):
            two_sided = iteration >= len(safety_factors) - 2
            constraints = [update_margins(item, factor, two_sided=two_sided) for item in constraints]
            next_solution = (
                certifier.search.find_certifiable(constraints, is_certifiable)
                if targets
                else certifier.search.find_best(constraints)
            )
            if not next_solution or not self._benchmark.is_margin_cost_acceptable(
                next_solution, self._baseline.solution
            ):
                return None
            if is_certifiable(solution := next_solution):
                return _Candidate(solution, constraints, targets)
        return None


def _minimize_gap[P](
    certifier: Certifier[P], solution: Solution[P], constraints: list[RateConstraint]
) -> Solution[P]:
    """Shrink all allowances in proportion, for as long as neither utility nor coverage decreases."""
    search = certifier.search
    specs = [constraint.spec for constraint in constraints if constraint.spec.limit.required]
    if certifier.error_budget.confidence is None and not any(spec.extreme_coefficients for spec in specs):
        specs = []

    def loses_coverage(spec: RateConstraintSpec, old: Solution[P], new: Solution[P]) -> bool:
        old_count = int(certifier.get_covered_groups(spec, old).sum())
        return old_count > 0 and int(certifier.get_covered_groups(spec, new).sum()) < old_count

    while search.is_exact(constraints):
        used_fractions = [
            item.compute_required_allowance(item.spec.compute_rates(solution.selected)) / item.allowance
            for item in constraints
            if item.allowance
        ]
        if (factor := float(max(used_fractions, default=0)) - _MIN_ALLOWANCE_STEP) < 0:
            break
        constraints = [replace(item, allowance=item.allowance * factor) for item in constraints]
        tighter_solution = search.find_best(constraints)
        if not tighter_solution or tighter_solution.utility < solution.utility - TOLERANCE:
            break
        if any(loses_coverage(spec, solution, tighter_solution) for spec in specs):
            break
        solution = tighter_solution
    return solution
