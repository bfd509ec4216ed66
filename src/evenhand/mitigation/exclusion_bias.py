"""The row accounting that an audit of a policy's decisions would have, for the groups of a constraint.

Every bias is an array of shape (groups, components), with a component for each of the `SelectionSums`.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from evenhand.aggregation.missing_predictions import MISSING_OUTCOME_CLASSES
from evenhand.aggregation.tallies import Tally
from evenhand.dataset.arrays import FloatArray
from evenhand.dataset.columns import Factor
from evenhand.dataset.nonresponse import DEFAULT_NONRESPONSE_VALUES, normalize_response
from evenhand.mitigation.constraint_specs import RateConstraintSpec
from evenhand.mitigation.problem_definition import MitigationProblem
from evenhand.mitigation.selection_sums import SelectionSums, compute_binomial_sums, sum_by_cutoff
from evenhand.stats.bias_bounds import BiasBounds, ValueSums
from evenhand.stats.group_set import GroupSet
from evenhand.stats.grouping import find_group_indices
from evenhand.stats.row_accounting import RowAccounting, compute_row_accounting
from evenhand.stats.unknown_groups import compute_unknown_weights, find_underreported_groups


def compute_missing_prediction_accounting(
    problem: MitigationProblem,
    spec: RateConstraintSpec,
    components: Sequence[SelectionSums],
    *,
    per_person: bool,
) -> RowAccounting:
    """Bound the rates whatever the decisions are for the rows without a score, as an audit does."""
    tally = problem.tally.weight_by_person() if per_person else problem.tally
    values = _sum_decisions(spec, spec.rate_coefficients, components, tally)
    cells = problem.strata.cells[spec.stratum] if tally.controls else None
    if cells is not None:
        tally = _impute_missing_controls(tally, int(cells[0]))
    accounting = compute_row_accounting(tally, spec.groups, values, problem.options, cells=cells)

    # `exclude_small` is decided on all strata together, so one stratum's sizes cannot revoke it.
    names = [name for name in accounting.unobserved_groups if cells is None or name not in spec.groups.names]
    if bias := accounting.missing_predictions:
        # A row without a score or a group counts in every true group, and so not among the unknown ones.
        is_known = ~spec.unknown[:, None]
        bias = BiasBounds(bias.below[spec.is_included] * is_known, bias.above[spec.is_included] * is_known)
    return RowAccounting(bias, unobserved_groups=[name + spec.stratum_suffix for name in names])


def _impute_missing_controls(tally: Tally, cell: int) -> Tally:
    """Give the rows without a score the controls of `cell` where theirs are unknown, as they may have."""
    if (missing := tally.missing_predictions) is None:
        return tally
    columns = list(missing.columns)
    for index, control in enumerate(tally.controls, start=len(tally.attributes)):
        keys = {None, *(control.unknown or DEFAULT_NONRESPONSE_VALUES)}
        cell_value, factor = control.groups[tally.cells[cell, index]], columns[index]
        values = [cell_value if normalize_response(value) in keys else value for value in factor.values]
        columns[index] = Factor(values, factor.codes)
    return replace(tally, missing_predictions=replace(missing, columns=tuple(columns)))


def compute_unknown_group_accounting(
    problem: MitigationProblem,
    spec: RateConstraintSpec,
    audit_groups: GroupSet,
    components: Sequence[SelectionSums],
    *,
    per_person: bool,
) -> RowAccounting:
    """Return the unknown-group bounds of an audit of the decisions, whose groups are `audit_groups`."""
    tally = problem.tally.weight_by_person() if per_person else problem.tally
    strata = problem.strata if tally.controls else None
    accountings = (
        compute_row_accounting(
            tally, audit_groups, _sum_decisions(spec, item, components, tally), problem.options, strata=strata
        )
        for item in spec.extreme_coefficients or [spec.rate_coefficients]
    )
    accounting = reduce(RowAccounting.widen_to_cover, accountings)
    if (bias := accounting.unknown_groups) is None or accounting.worst_case_unknown_groups is None:
        return RowAccounting()
    indices = find_group_indices(spec.groups.grouping, audit_groups.grouping)[spec.is_included]
    is_known = (indices >= 0)[:, None]

    def select_groups(bounds: BiasBounds) -> BiasBounds:
        return BiasBounds(bounds.below[indices] * is_known, bounds.above[indices] * is_known)

    # The search adds margins only for `unknown_groups`, so that bound covers `unreported_group` too.
    return RowAccounting(
        unknown_groups=select_groups(bias.widen_to_cover(accounting.unreported_group or bias)),
        worst_case_unknown_groups=select_groups(accounting.worst_case_unknown_groups),
        underreported_groups=accounting.underreported_groups,
    )


def list_underreported_groups(tally: Tally, audit_groups: GroupSet, sums: SelectionSums) -> list[str]:
    """List the underreported groups that an audit of the scores would find.

    An audit of the decisions can miss them, since a policy equalizes the rate of the rows of unknown group.
    """
    scale = tally.sums.weight.sum() / sums.weight.sum()
    values = ValueSums(
        scale * sums.weight.sum(axis=(1, 2)),
        scale**2 * sums.squared_weight.sum(axis=(1, 2)),
        scale * sum_by_cutoff(sums.weight),
    )
    unknown_weights = compute_unknown_weights(audit_groups.grouping, tally, np.arange(len(tally.cells)))
    return find_underreported_groups(tally, audit_groups, values, unknown_weights)


def list_unstratified_groups(problem: MitigationProblem, spec: RateConstraintSpec) -> list[str]:
    """List the groups of an unknown stratum's `spec` that no known stratum has a rate for."""
    is_unknown = problem.has_unknown_control
    if is_unknown.all() or not is_unknown[spec.cells].any():
        return []
    stratified_names = {
        name
        for other in problem.constraint_specs
        if other.limit is spec.limit and not is_unknown[other.cells].any()
        for name in other.group_names
    }
    names = (spec.group_names[group] for group in np.flatnonzero(~spec.excluded & ~spec.unknown))
    return [name for name in names if name not in stratified_names]


def _sum_decisions(
    spec: RateConstraintSpec, coefficients: FloatArray, components: Sequence[SelectionSums], tally: Tally
) -> ValueSums:
    """Sum by cell the rate that `coefficients` define, with a statistic for each of `components`."""
    first = components[0]
    # A scorecard is certified on a random part of the rows, whose sums are scaled to those of the tally.
    scale = tally.sums.weight.sum() / first.weight.sum()
    counts = [
        scale * compute_binomial_sums(coefficients, item.weight, item.selected).sum(axis=1)
        for item in components
    ]
    squares = compute_binomial_sums(coefficients, first.squared_weight, first.selected_squared_weight)
    can_fail = spec.metric.get_binomial_indicators(MISSING_OUTCOME_CLASSES, "lowest")[..., 0]
    can_succeed = spec.metric.get_binomial_indicators(MISSING_OUTCOME_CLASSES, "highest")[..., 1]
    return ValueSums(
        counts[0].sum(axis=1),
        scale**2 * squares.sum(axis=(1, 2)),
        np.column_stack([binomial_counts[:, 1] for binomial_counts in counts]),
        missing_multipliers=(can_fail.max(axis=0), can_succeed.max(axis=0)),
    )
