"""The decisions that rows of unknown group or stratum would get as members of each true group.

An audit sees fixed decisions. A policy's decision depends on the recorded group, and a fit equalizes the rate
of these rows, which conceals their deviation from an audit. So this module applies the rule of
`stats.unknown_groups` to the decisions that one threshold would give to the known and the unknown rows alike.

Every bias is an array of shape (groups, components), with a component for each of the `SelectionSums`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray, divide_or_nan
from evenhand.mitigation.constraint_specs import RateConstraintSpec
from evenhand.mitigation.problem_definition import MitigationProblem
from evenhand.mitigation.selection_sums import SelectionSums, compute_binomial_sums, sum_by_cutoff
from evenhand.stats.bias_bounds import BiasBounds
from evenhand.stats.grouping import find_group_indices
from evenhand.stats.nonresponse import Nonresponse, SampleSummary
from evenhand.stats.unknown_groups import compute_unknown_group_shifts

# The expected number of unassigned rows that a stratum needs for its nonresponse rate to be estimated.
_MIN_BASELINE_COUNT = 20


@dataclass(frozen=True, eq=False)
class UnassignedRows:
    """Rows that may belong to a spec's groups, but whose group or stratum is unknown.

    Attributes
    ----------
    weights, peer_weights : float array of shape (cells, 1) or (cells, target groups)
        Each cell's weight among these rows, and among the assigned rows that they would resemble under
        random nonresponse. A single column is shared by all the target groups.
    target_groups : bool array
        The spec's groups to which the rows may belong.
    """

    weights: FloatArray
    peer_weights: FloatArray
    target_groups: BoolArray

    def sum_rows(self, array: FloatArray, power: int = 1) -> tuple[FloatArray, FloatArray]:
        """Sum `array` over the peers and over these rows. Each sum is columns x bands x outcomes."""
        peers, unassigned = (
            np.tensordot(weights.T**power, array, 1) for weights in (self.peer_weights, self.weights)
        )
        return np.maximum(peers, 0), np.maximum(unassigned, 0)


def find_unknown_group_rows(spec: RateConstraintSpec) -> UnassignedRows | None:
    """Return the rows of unknown group in the stratum of `spec`, if it has any and a known group."""
    if spec.unknown_weights is None or spec.unknown.all():
        return None
    known_weights = np.zeros(len(spec.unknown_weights))
    known_weights[spec.cells] = spec.membership_matrix[:, ~spec.unknown].sum(axis=1)
    return UnassignedRows(spec.unknown_weights[:, None], known_weights[:, None], ~spec.unknown)


def find_unknown_stratum_rows(problem: MitigationProblem, spec: RateConstraintSpec) -> list[UnassignedRows]:
    """Return the rows with an unknown control that may belong to `spec`: of known, and of unknown group."""
    is_unknown = problem.has_unknown_control
    if not is_unknown.any() or not spec.is_measurable or is_unknown[spec.cells].any():
        return []
    groups = problem.build_overall_groups(spec.limit, includes_unknown=True)
    assert groups is not None
    grouping = groups.grouping
    membership_matrix = np.zeros((len(is_unknown), grouping.group_count))
    membership_matrix[grouping.cells] = grouping.build_membership_matrix(
        problem.counts.compute_estimator_variants(grouping)[0]
    )
    indices = find_group_indices(spec.groups.grouping, grouping)[spec.is_included]
    group_weights: FloatArray = membership_matrix[:, indices]
    unknown_mask, known_mask = is_unknown[:, None], ~is_unknown[:, None]
    all_groups = np.ones(len(indices), dtype=bool)
    row_sets = [UnassignedRows(group_weights * unknown_mask, group_weights * known_mask, all_groups)]

    known_group_weights: FloatArray = membership_matrix[:, ~groups.is_unknown].sum(axis=1, keepdims=True)
    unknown_weights: FloatArray = np.ones_like(known_group_weights)
    unknown_weights[grouping.cells, 0] = membership_matrix[grouping.cells] @ groups.is_unknown
    unknown_weights *= unknown_mask
    if unknown_weights.any() and not spec.unknown.all():
        row_sets.append(UnassignedRows(unknown_weights, known_group_weights * known_mask, ~spec.unknown))
    return row_sets


def bound_unassigned_row_bias(
    spec: RateConstraintSpec, components: Sequence[SelectionSums], rows: UnassignedRows, *, is_random: bool
) -> BiasBounds:
    """Bound each true group's rate over all its members, including those among `rows`.

    In each stratum, which is a score band and an outcome class, the rows are attributed to the groups in the
    proportions of their peers. Unless `is_random`, a rate may then move by the larger of the shifts of
    `compute_unknown_group_shifts` and the effect of giving the group all of `_compute_excess_weights`.

    The bounds cover two deployments. In one, these rows still have no group, and get the rule's decision for
    unknown groups. In the other, their groups are supplied, and they get their own group's decision. With
    `is_random` the second has no bias.
    """
    is_target, membership_matrix = rows.target_groups, spec.membership_matrix[:, rows.target_groups]

    def sum_by_group(array: FloatArray) -> FloatArray:
        return np.tensordot(membership_matrix.T, array[spec.cells], 1)

    def count_decisions(weight: FloatArray, probabilities: FloatArray | BoolArray) -> FloatArray:
        return np.asarray(
            compute_binomial_sums(spec.rate_coefficients, weight, weight * probabilities).sum(axis=1)
        )

    known = np.maximum(sum_by_group(components[0].weight), 0)
    weights, squares = rows.sum_rows(components[0].weight), rows.sum_rows(components[0].squared_weight, 2)
    peers, unassigned = weights
    excess = np.zeros_like(unassigned) if is_random else _compute_excess_weights(weights, squares)
    group_proportions: FloatArray = np.nan_to_num(divide_or_nan(known, peers))
    attributed: FloatArray = group_proportions.clip(max=1) * (unassigned - excess)

    def compute_shifts(probabilities: FloatArray, group_weights: FloatArray) -> BiasBounds:
        def summarize_rows(weight: FloatArray, squared_weight: FloatArray) -> SampleSummary:
            counts = count_decisions(weight, probabilities)
            square_sums = count_decisions(squared_weight, probabilities).sum(axis=1, keepdims=True)
            return SampleSummary.from_sums(
                counts.sum(axis=1, keepdims=True), square_sums, counts[:, 1:], counts[:, 1:]
            )

        peer_summary, summary = map(summarize_rows, weights, squares, strict=True)
        significant, insignificant = compute_unknown_group_shifts(
            Nonresponse.from_summaries(peer_summary, summary),
            peer_summary.weight,
            group_weights,
            is_binary=True,
        )
        return (significant + BiasBounds.from_shifts(insignificant)).select_statistic(0)

    def bound_component(sums: SelectionSums) -> BiasBounds:
        known_selected = sum_by_group(sums.selected).clip(0, known)
        known_counts = compute_binomial_sums(spec.rate_coefficients, known, known_selected).sum(axis=1)
        rates = _compute_success_rates(known_counts)
        fallback_probabilities = _compute_probabilities(
            np.tensordot(rows.weights.T, sums.selected, 1),
            unassigned,
            _compute_probabilities(np.tensordot(rows.peer_weights.T, sums.selected, 1), peers, np.zeros(())),
        )
        deployments = [np.broadcast_to(fallback_probabilities, known.shape)]
        if not is_random:
            deployments.append(_compute_probabilities(known_selected, known, fallback_probabilities))

        below, above = np.zeros(len(is_target)), np.zeros(len(is_target))
        for probabilities in deployments:
            counts = known_counts + count_decisions(attributed, probabilities)
            min_rates = max_rates = _compute_success_rates(counts)
            if not is_random:
                # Where a band straddles a threshold, its excess rows may all be on either side.
                may_select, must_select = probabilities > 1e-9, probabilities > 1 - 1e-9
                worst_counts = np.maximum(*map(partial(count_decisions, excess), (may_select, must_select)))
                shifts = compute_shifts(probabilities, known_counts.sum(axis=1, keepdims=True))
                min_rates = np.minimum(
                    min_rates - shifts.below, _compute_success_rates(counts + worst_counts * [1, 0])
                )
                max_rates = np.maximum(
                    max_rates + shifts.above, _compute_success_rates(counts + worst_counts * [0, 1])
                )
            below[is_target] = np.maximum(below[is_target], rates - min_rates)
            above[is_target] = np.maximum(above[is_target], max_rates - rates)
        return BiasBounds(below, above)

    biases = list(map(bound_component, components))
    return BiasBounds(
        np.column_stack([bias.below for bias in biases]), np.column_stack([bias.above for bias in biases])
    )


def _compute_excess_weights(weights: Sequence[FloatArray], squares: Sequence[FloatArray]) -> FloatArray:
    """Return the unassigned weight that a constant nonresponse rate does not explain.

    `weights` and `squares` are the results of `sum_rows`. If the unassigned rows differ significantly from
    their peers at some cutoff, the excess is whatever exceeds the lowest stratum's nonresponse rate. Without
    it, one group's members could withhold their group unnoticed wherever their mean decision is the peers'.
    """

    def summarize_rows(weight: FloatArray, squared_weight: FloatArray) -> SampleSummary:
        totals = sum_by_cutoff(weight)
        weight_sums, square_sums = (array.sum(axis=(1, 2))[:, None] for array in (weight, squared_weight))
        return SampleSummary.from_sums(weight_sums, square_sums, totals, totals)

    (peers, unassigned), (peer_summary, summary) = weights, map(summarize_rows, weights, squares, strict=True)
    nonresponse = Nonresponse.from_summaries(peer_summary, summary)
    excess = np.where(peers > 0, 0, unassigned)
    for column in np.flatnonzero(nonresponse.is_significant.any(axis=1)):
        totals: FloatArray = peers[column] + unassigned[column]
        sample_sizes = totals**2 / np.maximum(squares[0][column] + squares[1][column], 1e-300)
        expected_counts: FloatArray = nonresponse.fraction[column] * sample_sizes
        is_precise = (expected_counts >= _MIN_BASELINE_COUNT) & (peers[column] > 0)
        ratios = unassigned[column][is_precise] / peers[column][is_precise]
        baseline_ratio = ratios.min() if len(ratios) > 1 else 0.0
        excess[column] = np.maximum(unassigned[column] - baseline_ratio * peers[column], 0)
    return excess


def _compute_success_rates(binomial_counts: FloatArray) -> FloatArray:
    return np.asarray(binomial_counts[:, 1] / np.maximum(binomial_counts.sum(axis=1), 1e-300))


def _compute_probabilities(selected: FloatArray, weight: FloatArray, default: FloatArray) -> FloatArray:
    """Return each stratum's selection probability. An empty stratum takes its band's, or else `default`."""
    by_stratum = divide_or_nan(selected, weight)
    by_band = divide_or_nan(selected.sum(axis=-1, keepdims=True), weight.sum(axis=-1, keepdims=True))
    probabilities = np.where(np.isnan(by_stratum), by_band, by_stratum)
    return np.where(np.isnan(probabilities), default, probabilities).clip(0, 1)
