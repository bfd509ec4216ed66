"""Accuracy as a function of the limit, on the fitting rows and without margins."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec
import numpy as np

from evenhand.dataset.arrays import FloatArray
from evenhand.dataset.scalars import Value
from evenhand.mitigation.deprived_group import DeprivedGroup
from evenhand.mitigation.fit_summary import compute_performance
from evenhand.mitigation.policy_search import PolicySearch
from evenhand.mitigation.problem_definition import MitigationProblem
from evenhand.mitigation.rate_constraint import RateConstraint
from evenhand.mitigation.score_tally import ScoredTally
from evenhand.mitigation.theta_path import ThetaPath, compute_discrimination
from evenhand.mitigation.utility_benchmark import UtilityBenchmark
from evenhand.policy.summary import CurvePoint

_DEFAULT_POINT_COUNT = 21


class ThetaPoint(msgspec.Struct, frozen=True):
    """The reject option at one theta. `discrimination` is signed, and against the deprived group."""

    theta: float
    gap: float
    discrimination: float
    accuracy: float | None
    balanced_accuracy: float | None
    selection_rate: float


def compute_tradeoff_curve[P](
    search: PolicySearch[P], constraints: list[RateConstraint], gaps: Sequence[float] | None = None
) -> list[CurvePoint]:
    """Find the best policy at each of `gaps`, by default from 0 to the gap of the unconstrained optimum.

    Gaps refer to the first limit. The other limits are scaled in proportion to it.
    """
    benchmark, is_gap = UtilityBenchmark(search), search.problem.limits[0].kind == "gap"
    if gaps is None:
        unconstrained_gap = _compute_max_gap(constraints, benchmark.unconstrained.selected)
        gaps = np.unique(
            np.ceil(np.linspace(0, unconstrained_gap, _DEFAULT_POINT_COUNT) * 1000) / 1000
        ).tolist()
    points, best_solution = [], None
    for gap in sorted(gaps):
        scaled_constraints = [
            replace(item, allowance=min(1, gap * _compute_allowance_ratio(item, constraints)))
            for item in constraints
        ]
        # A policy within a tighter limit is within this one too.
        best_solution = max(
            filter(None, [best_solution, search.find_best(scaled_constraints)]),
            key=lambda solution: solution.utility,
            default=None,
        )
        if best_solution:
            achieved_gap = _compute_max_gap(constraints, best_solution.selected)
            performance = compute_performance(search.problem, best_solution.selected)
            points.append(
                CurvePoint(
                    limit=gap if is_gap else 1 - gap,
                    gap=achieved_gap if is_gap else msgspec.UNSET,
                    ratio=msgspec.UNSET if is_gap else 1 - achieved_gap,
                    accuracy=performance.accuracy,
                    balanced_accuracy=performance.balanced_accuracy,
                    selection_rate=performance.selection_rate,
                    useful=benchmark.has_min_utility(best_solution),
                )
            )
    return points


def compute_curve_position(
    problem: MitigationProblem, constraints: list[RateConstraint], selected: FloatArray
) -> float:
    """Return the gap or ratio of `selected` on the curve's axis."""
    achieved_gap = _compute_max_gap(constraints, selected)
    return achieved_gap if problem.limits[0].kind == "gap" else 1 - achieved_gap


def compute_reject_option_curve(
    problem: MitigationProblem, scored_tally: ScoredTally, deprived: object
) -> tuple[str | None, list[ThetaPoint]]:
    """Return the deprived group's label, and the reject option's statistics as theta grows."""
    adverse = scored_tally.options.adverse
    if not scored_tally.are_probabilities or (
        deprived is None and not (deprived := _find_disadvantaged_groups(scored_tally))
    ):
        return None, []
    deprived_group = DeprivedGroup.from_argument(deprived, scored_tally.tally.attributes)
    is_deprived = deprived_group.mask_cells(scored_tally.tally.cells)
    path = ThetaPath(scored_tally, is_deprived != adverse)
    thetas = np.linspace(0.5, 1, 101)
    point_indices, first_indices = np.unique(
        np.searchsorted(path.theta_lower_bounds, thetas + 1e-12, side="right") - 1, return_index=True
    )
    selections = path.sum_selected(
        scored_tally.weight, np.isin(np.arange(len(path.theta_lower_bounds)), point_indices)
    )
    signed_gaps = compute_discrimination(
        selections, problem.counts.weight, is_deprived, adverse=adverse
    ).tolist()
    constraints = problem.build_nominal_constraints()
    return str(deprived_group), [
        ThetaPoint(
            round(theta, 3),
            _compute_max_gap(constraints, selected),
            signed_gap,
            (performance := compute_performance(problem, selected)).accuracy,
            performance.balanced_accuracy,
            performance.selection_rate,
        )
        for theta, selected, signed_gap in zip(
            thetas[first_indices].tolist(), selections, signed_gaps, strict=True
        )
    ]


def _find_disadvantaged_groups(scored_tally: ScoredTally) -> dict[str, list[Value]]:
    """Return the first attribute's groups whose favorable rate at 0.5 is below the overall rate."""
    attribute, group = scored_tally.tally.attributes[0], scored_tally.tally.cells[:, 0]
    selected = np.bincount(
        group, scored_tally.weight[:, scored_tally.steps.find_first_selected_bin(0.5) :].sum(axis=(1, 2))
    )
    group_totals = np.bincount(group, scored_tally.weight.sum(axis=(1, 2)))
    excess = selected - group_totals * selected.sum() / group_totals.sum()
    is_disadvantaged = excess > 1e-9 if scored_tally.options.adverse else excess < -1e-9
    return (
        {attribute.name: [attribute.groups[index] for index in np.flatnonzero(is_disadvantaged)]}
        if is_disadvantaged.any()
        else {}
    )


def _compute_max_gap(constraints: list[RateConstraint], selected: FloatArray) -> float:
    gaps = [
        float(item.compute_required_allowance(item.spec.compute_rates(selected)))
        / _compute_allowance_ratio(item, constraints)
        for item in constraints
    ]
    return max([0.0, *gaps])


def _compute_allowance_ratio(constraint: RateConstraint, constraints: list[RateConstraint]) -> float:
    first_allowance = constraints[0].allowance
    return constraint.allowance / first_allowance if constraint.allowance and first_allowance else 1.0
