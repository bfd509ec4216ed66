"""The certifier: the rates, the row accounting and the verdicts of one search's policies."""

import operator
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial, reduce

import msgspec
import numpy as np

from evenhand.aggregation.cell_statistics import UNKNOWN
from evenhand.dataset.arrays import BoolArray
from evenhand.mitigation.confidence_margins import ErrorBudget
from evenhand.mitigation.constraint_specs import RateConstraintSpec, build_within_area_spec
from evenhand.mitigation.exclusion_bias import (
    compute_missing_prediction_accounting,
    compute_unknown_group_accounting,
    list_underreported_groups,
    list_unstratified_groups,
)
from evenhand.mitigation.policy_search import PolicySearch, Solution
from evenhand.mitigation.rate_constraint import RateConstraint
from evenhand.mitigation.rate_vector import RateScenarios, RateVector
from evenhand.mitigation.unassigned_rows import (
    bound_unassigned_row_bias,
    find_unknown_group_rows,
    find_unknown_stratum_rows,
)
from evenhand.policy.certificate import Certificate, Finding
from evenhand.policy.limit_findings import ShortGroup
from evenhand.stats.group_set import GroupSet
from evenhand.stats.limits import Limit
from evenhand.stats.membership.probabilistic import get_proxy_estimators
from evenhand.stats.row_accounting import RowAccounting
from evenhand.stats.verdict import AlternativeName, Blocker, BlockerCause, LimitStatus, evaluate_limit

type GroupMasks = Mapping[RateConstraintSpec, BoolArray]

_VIOLATION_TOLERANCE = 1e-9
# These also void a claim about a subset of the groups, whatever its bound is.
_UNCONDITIONAL_CAUSES: frozenset[BlockerCause] = frozenset({"proxy_assumptions", "overlapping_batches"})


class Certifier[P = object]:
    """The evaluator of the policies of `search`. Its `get_*` methods are cached."""

    def __init__(self, search: PolicySearch[P]) -> None:
        self.search, self.problem = search, search.problem
        required_count = sum(spec.limit.required for spec in self.problem.constraint_specs)
        self.error_budget = ErrorBudget(
            self.problem.options.confidence, max(1, required_count) * search.hypothesis_count
        )
        # `_compute_accounting` applies `missing_groups`: even a random sample gets a different threshold.
        self._verdict_options = replace(self.problem.options, missing_groups="unknown")
        self.get_rates = cache(self._compute_rates)
        self.get_scenarios = cache(self._compute_scenarios)
        self.get_covered_groups = cache(self._find_covered_groups)
        self._get_selection_sums = cache(search.sum_selection)
        self._get_accounting = cache(self._compute_accounting)
        self._get_unknown_stratum_rows = cache(partial(find_unknown_stratum_rows, self.problem))
        self._get_audit_groups = cache(self._build_audit_groups)
        self._get_within_area_spec = cache(lambda spec: build_within_area_spec(spec, self.problem.counts))

    def _compute_rates(
        self, spec: RateConstraintSpec, solution: Solution[P], per_person: bool = False
    ) -> RateVector:
        return RateVector(self.search.compute_rates(spec, solution, self.error_budget, per_person=per_person))

    def _compute_scenarios(self, spec: RateConstraintSpec, solution: Solution[P]) -> RateScenarios:
        rates = self.get_rates(spec, solution)
        if self.error_budget.confidence is None:
            return RateScenarios(rates, RowAccounting(), {}, self._verdict_options)
        accounting = self._get_accounting(spec, solution, per_person=False)
        alternatives: dict[AlternativeName, tuple[RateVector, RowAccounting]] = {}
        if self.problem.tally.sums.has_repeated_persons:
            alternatives["per_person"] = (
                self.get_rates(spec, solution, True),
                self._get_accounting(spec, solution, per_person=True),
            )
        if within_area_spec := self._get_within_area_spec(spec):
            alternatives["within_area"] = self.get_rates(within_area_spec, solution), accounting
        return RateScenarios(rates, accounting, alternatives, self._verdict_options)

    def _compute_accounting(
        self, spec: RateConstraintSpec, solution: Solution[P], *, per_person: bool
    ) -> RowAccounting:
        problem, accounting, reduce_bias = self.problem, RowAccounting(), self.search.reduce_bias
        is_random = problem.options.missing_groups == "random"
        if problem.tally.skipped_rows:
            sums = self._get_selection_sums(solution, per_person=per_person)
            accounting = compute_missing_prediction_accounting(problem, spec, sums, per_person=per_person)
            if (bias := accounting.missing_predictions) and spec.is_measurable:
                accounting = replace(accounting, missing_predictions=reduce_bias(bias))
        if not spec.is_measurable:
            return accounting
        if rows := find_unknown_group_rows(spec):
            sums = self._get_selection_sums(solution, per_person=per_person)
            accounting = replace(
                accounting, unknown_groups=bound_unassigned_row_bias(spec, sums, rows, is_random=is_random)
            )
        if audit_groups := self._get_audit_groups(spec.limit):
            sums = self._get_selection_sums(solution, per_person=per_person)
            accounting = accounting.widen_to_cover(
                compute_unknown_group_accounting(problem, spec, audit_groups, sums, per_person=per_person)
            )
        if bias := accounting.unknown_groups:
            worst_case = bias.widen_to_cover(accounting.worst_case_unknown_groups or bias)
            accounting = replace(
                accounting,
                unknown_groups=reduce_bias(bias),
                worst_case_unknown_groups=reduce_bias(worst_case),
            )
        # If controls are null at random, a true stratum is a mixture of strata that are each constrained.
        if not is_random and (row_sets := self._get_unknown_stratum_rows(spec)):
            sums = self._get_selection_sums(solution, per_person=per_person)
            biases = (bound_unassigned_row_bias(spec, sums, rows, is_random=False) for rows in row_sets)
            accounting = replace(accounting, unknown_strata=reduce_bias(reduce(operator.add, biases)))
        return accounting

    def _build_audit_groups(self, limit: Limit) -> GroupSet | None:
        """Return the groups of an audit of `limit`, or None if it would not bound any unknown groups."""
        problem = self.problem
        specs = [spec for spec in problem.constraint_specs if spec.limit is limit]
        # A stratum without a spec has only rows of unknown group.
        has_unknown_groups = len({spec.stratum for spec in specs}) < len(problem.strata) or any(
            spec.unknown_weights is not None for spec in specs
        )
        if problem.options.missing_groups == "random" or not has_unknown_groups:
            return None
        return problem.build_overall_groups(limit, includes_unknown=False)

    def build_certificate(
        self, solution: Solution[P], constraints: Sequence[RateConstraint] = ()
    ) -> Certificate:
        """Evaluate every limit for `solution`, which was found under `constraints`."""
        problem, options = self.problem, self.problem.options
        relaxed_masks = {
            constraint.spec: self.find_relaxed_groups(constraint, solution) for constraint in constraints
        }
        return Certificate(
            self.error_budget.confidence,
            tuple(self._build_finding(limit, solution, relaxed_masks) for limit in problem.limits),
            problem.tally.unit,
            outcomes_missing_at_random=options.assumes_missing_at_random
            and UNKNOWN in problem.tally.outcomes,
            probabilities=get_proxy_estimators(problem.memberships),
            assumptions=options.stated_assumptions,
        )

    def _find_covered_groups(self, spec: RateConstraintSpec, solution: Solution[P]) -> BoolArray:
        """Return the largest groups, as many as are within the limit together.

        The sets are nested and their order does not depend on the decisions. So each is tested at the full
        level, as a fixed-sequence test: a false claim requires the smallest violating set to pass.
        """
        rates, group_count = self.get_rates(spec, solution), len(spec.size_order)

        def is_outside_limit(size: int) -> bool:
            group_mask = spec.mask_largest_groups(size)
            # The complete rows' bound is checked first, since the other scenarios cost more to compute.
            return size > 1 and not (
                spec.limit.is_satisfied_by(rates.compute_bound(group_mask))
                and self.get_scenarios(spec, solution).is_within_limit(group_mask)
            )

        if is_outside_limit(group_count):
            group_count = bisect_left(range(group_count), True, key=is_outside_limit) - 1
        return spec.mask_largest_groups(group_count if group_count > 1 else 0)

    def find_relaxed_groups(self, constraint: RateConstraint, solution: Solution[P]) -> BoolArray:
        """Return the unconstrained groups that violate the limit against some other group."""
        spec = constraint.spec
        is_relaxed = constraint.relaxed_mask & ~spec.excluded
        # An iterative solver may also leave a limit that is not required unsatisfied.
        if not is_relaxed.any() and (spec.limit.required or not self.search.has_iterative_solver):
            return is_relaxed
        excesses = self.get_rates(spec, solution).compute_excesses(spec.limit.tolerance)
        exceeds = excesses.max(axis=0) > _VIOLATION_TOLERANCE
        if spec.reference is not None:
            return np.asarray(is_relaxed & exceeds[spec.reference])
        violations, is_enforced = exceeds | exceeds.T, ~spec.excluded & ~is_relaxed
        is_violating = is_relaxed & violations[:, is_enforced].any(axis=1)
        is_violating |= is_relaxed & violations[:, is_relaxed & ~is_violating].any(axis=1)
        violations_as_smaller = violations & (spec.sample_size[:, None] <= spec.sample_size)
        return np.asarray(is_violating | is_enforced & violations_as_smaller[:, is_enforced].any(axis=1))

    def _build_finding(self, limit: Limit, solution: Solution[P], relaxed_masks: GroupMasks) -> Finding:
        problem = self.problem
        specs = [spec for spec in problem.constraint_specs if spec.limit is limit]
        measurable_specs = [spec for spec in specs if spec.is_measurable]
        omitted_groups = [group for spec in specs for group in spec.omitted_groups]
        total_count = problem.counts.sample_size.sum()
        values = [self.get_rates(spec, solution).in_sample_value for spec in measurable_specs]
        memberships = [problem.constrained_memberships[index] for index in limit.attribute_indices]
        is_unknown = np.logical_or.reduce([~item.is_known | item.is_in_unknown_group for item in memberships])
        excluded_names = [
            *_collect_group_names((spec, spec.excluded) for spec in specs),
            *(group.name for group in omitted_groups if group.is_excluded),
        ]
        undersized_names = [
            group.name for group in omitted_groups if group.is_undersized and not group.is_excluded
        ]
        has_missing_outcomes = any(spec.extreme_coefficients for spec in specs)
        finding = Finding(
            attribute=limit.name,
            kind=limit.kind,
            measures=self.search.measure_names or tuple(metric.name for metric in limit.metrics),
            limit=limit.value,
            value=round(specs[0].select_worst(values), 12) if values else float(limit.kind == "ratio"),
            bound=None,
            certified=False,
            required=limit.required,
            short_groups=(),
            unknown_share=float(problem.counts.sample_size[is_unknown].sum() / total_count),
            unknown_limited=not is_unknown.any() or any(spec.unknown.any() for spec in measurable_specs),
            flipped=limit.uses_complement,
            covered_share=0.0,
            reference=next(
                (spec.group_names[spec.reference] for spec in specs if spec.reference is not None), None
            ),
            let_go=_collect_group_names(
                (spec, relaxed_masks[spec]) for spec in specs if spec in relaxed_masks
            ),
            tiny=tuple(dict.fromkeys(undersized_names)),
            excluded=tuple(dict.fromkeys(excluded_names)),
            missing_outcomes=self._count_missing_outcomes() if has_missing_outcomes else 0,
            measured=bool(measurable_specs),
            components=problem.get_attribute_names(limit),
        )
        if self.error_budget.confidence is None or not limit.required:
            return finding
        return self._add_verdict(finding, specs, solution)

    def _add_verdict(
        self, finding: Finding, specs: list[RateConstraintSpec], solution: Solution[P]
    ) -> Finding:
        """Complete `finding` with what is shown about the population."""
        measurable_specs = [spec for spec in specs if spec.is_measurable]
        required_groups = [group for spec in specs for group in spec.omitted_groups if group.is_required]
        accountings = [self._get_accounting(spec, solution, per_person=False) for spec in specs]
        unobserved_names = [name for accounting in accountings for name in accounting.unobserved_groups]
        unstratified_names = [name for spec in specs for name in list_unstratified_groups(self.problem, spec)]
        unmeasured_names = tuple(
            dict.fromkeys(
                [*(group.name for group in required_groups), *unobserved_names, *unstratified_names]
            )
        )
        statuses, blockers = self._evaluate_specs(
            measurable_specs, solution, unmeasured_names, self._list_underreported_groups(specs, solution)
        )
        is_within = bool(statuses) and all(status.verdict == "within" for status in statuses)
        relies_on_rule = self.problem.options.missing_groups != "random" and any(
            status.relies_on_unknown_group_rule for status in statuses
        )
        causes = {blocker.cause for blocker in blockers}

        bound = float(finding.kind == "gap")
        if measurable_specs and not unmeasured_names:
            bound = specs[0].select_worst(
                self.get_scenarios(spec, solution).compute_bound(~spec.excluded) for spec in measurable_specs
            )
        covered_masks = {spec: self.get_covered_groups(spec, solution) for spec in measurable_specs}
        covered_sizes = {} if causes & _UNCONDITIONAL_CAUSES else _intersect_groups(covered_masks)
        short_groups = [ShortGroup(group.name, group.sample_size, None) for group in required_groups]
        for spec, is_covered in covered_masks.items():
            if (is_uncovered := ~spec.excluded & ~is_covered).any():
                short_groups += self.get_rates(spec, solution).list_undersized_groups(is_uncovered)
        short_groups.sort(key=lambda group: group.rows_needed or np.inf)
        short_group_by_name = {group.group: group for group in short_groups}
        mostly_missing_names = [
            f"{name} {coverage.group}"
            for name in (finding.components if unobserved_names or "missing_predictions" in causes else ())
            for coverage in self.problem.tally.prediction_coverage.get(name, ())
            if coverage.missing_count > coverage.observed_count
        ]
        total_count = self.problem.counts.sample_size.sum()
        return msgspec.structs.replace(
            finding,
            bound=bound,
            certified=is_within,
            short_groups=tuple(sorted(short_group_by_name.values(), key=lambda group: group.rows)),
            covered=tuple(covered_sizes),
            covered_share=min(1.0, round(float(sum(covered_sizes.values()) / total_count), 12)),
            too_few_compared="low_coverage" in causes,
            mostly_absent=tuple(mostly_missing_names),
            blockers=blockers,
            relies_on_unknown_group_rule=is_within and relies_on_rule,
        )

    def _list_underreported_groups(self, specs: list[RateConstraintSpec], solution: Solution[P]) -> list[str]:
        audit_groups = self._get_audit_groups(specs[0].limit) if specs else None
        if audit_groups is None or not audit_groups.is_excluded.any():
            return []
        sums = self._get_selection_sums(solution, per_person=False)[0]
        names = list_underreported_groups(self.problem.tally, audit_groups, sums)
        for spec in specs:
            names += self._get_accounting(spec, solution, per_person=False).underreported_groups
        return list(dict.fromkeys(names))

    def _evaluate_specs(
        self,
        specs: list[RateConstraintSpec],
        solution: Solution[P],
        unmeasured_names: tuple[str, ...],
        underreported_names: list[str],
    ) -> tuple[list[LimitStatus], tuple[Blocker, ...]]:
        """Return one limit's status in each of `specs`, and the worst blocker of each cause."""
        if not specs:
            return [], (Blocker("unmeasured_groups", groups=unmeasured_names),)
        known_sizes = _intersect_groups({spec: ~spec.excluded & ~spec.unknown for spec in specs})
        compared_fraction = sum(known_sizes.values()) / self.problem.counts.sample_size.sum()
        statuses = []
        for spec in specs:
            scenarios = self.get_scenarios(spec, solution)
            statuses.append(
                evaluate_limit(
                    spec.limit,
                    scenarios.rates,
                    spec.select_compared_groups(),
                    replace(
                        scenarios.accounting,
                        unobserved_groups=unmeasured_names,
                        underreported_groups=underreported_names,
                        shared_strata_fraction=float(compared_fraction),
                        may_have_overlapping_batches=self.problem.tally.may_have_overlapping_batches,
                    ),
                    scenarios.options,
                    scenarios.rates.components[0].compute_tail_probability(~spec.excluded),
                    alternatives=scenarios.alternatives,
                )
            )
        sign = 1 if specs[0].limit.kind == "gap" else -1
        worst_blockers: dict[BlockerCause, Blocker] = {}
        blockers = [blocker for status in statuses for blocker in status.blockers]
        if any(blocker.cause == "sampling_error" for blocker in blockers):
            # More rows alone would not remove these, so they are reported too.
            causes = (
                cause for spec in specs for cause in self.get_scenarios(spec, solution).list_decisive_biases()
            )
            blockers += map(Blocker, causes)
        for blocker in blockers:
            bound = worst_blockers.setdefault(blocker.cause, blocker).bound
            if blocker.bound is not None and (bound is None or sign * blocker.bound > sign * bound):
                worst_blockers[blocker.cause] = blocker
        return statuses, tuple(worst_blockers.values())

    def _count_missing_outcomes(self) -> int:
        tally = self.problem.tally
        return max(1, round(float(tally.sums.sample_size[..., tally.outcomes.index(UNKNOWN)].sum())))


def _collect_group_names(group_masks: Iterable[tuple[RateConstraintSpec, BoolArray]]) -> tuple[str, ...]:
    names = (spec.qualified_names[group] for spec, mask in group_masks for group in np.flatnonzero(mask))
    return tuple(dict.fromkeys(names))


def _intersect_groups(group_masks: GroupMasks) -> dict[str, float]:
    """Return the sample size of each group that is in the mask of every constraint of its stratum."""
    sizes_by_group: dict[tuple[int, str], list[float]] = {}
    for spec, mask in group_masks.items():
        for group in np.flatnonzero(mask):
            key = spec.stratum, spec.qualified_names[group]
            sizes_by_group.setdefault(key, []).append(spec.sample_size[group])
    spec_counts = {
        spec.stratum: len(spec.limit.metrics) * spec.estimator_variant_count for spec in group_masks
    }
    return {
        name: sizes[0]
        for (stratum, name), sizes in sizes_by_group.items()
        if len(sizes) == spec_counts[stratum]
    }
