"""Assembling a `Policy` from a fitted rule and its certificate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from evenhand.dataset.arrays import FloatArray
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.roles import Role
from evenhand.messages import Parameter, format_note
from evenhand.mitigation.margin_search import FitResult
from evenhand.mitigation.policy_search import PolicySearch
from evenhand.mitigation.problem_definition import MitigationProblem
from evenhand.mitigation.tradeoff_curve import compute_curve_position, compute_tradeoff_curve
from evenhand.policy.policy import Policy
from evenhand.policy.procedure import AnyRule
from evenhand.policy.summary import PolicySummary
from evenhand.stats.grouping_notes import build_grouping_notes

_MAX_UNREPORTED_SHORTFALL = 0.001  # from a fixed selection rate


@dataclass(frozen=True)
class ScoreDomain:
    """The range of the fitting scores, which a policy records so that it makes no decision on a sentinel."""

    value_range: tuple[float, float]
    is_probability: bool


def build_policy[P](
    method: str,
    rule: AnyRule,
    search: PolicySearch[P],
    fit_result: FitResult[P],
    summary: PolicySummary,
    *,
    score_columns: tuple[str, ...],
    score_weights: tuple[float, ...] = (1.0,),
    control_count: int = 0,
    theta: float | None = None,
    notes: Sequence[str] = (),
    score_domain: ScoreDomain | None = None,
) -> Policy:
    """Create the policy, with its trade-off curve if the options request one."""
    problem, options, constraints = search.problem, search.problem.options, fit_result.constraints
    if options.curve and fit_result.unconstrained and problem.has_accuracy and constraints:
        summary = msgspec.structs.replace(
            summary,
            curve=compute_tradeoff_curve(search, constraints),
            curve_position=compute_curve_position(problem, constraints, fit_result.solution.selected),
        )
    return Policy(
        method,
        rule,
        fit_result.certificate,
        score_columns=score_columns,
        score_weights=score_weights,
        controls=control_count,
        theta=theta,
        adverse=bool(options.adverse),
        id_column=options.id_column,
        # The salt depends only on the rule, so refitting cannot be used to redraw the lottery.
        salt=rule.digest if rule.has_lottery else "",
        notes=(*notes, *_build_general_notes(problem, summary, has_lottery=rule.has_lottery)),
        fit_summary=summary,
        score_is_probability=score_domain is not None and score_domain.is_probability,
        score_range=None if score_domain is None else score_domain.value_range,
    )


def infer_score_domain(scores: FloatArray, *, infers_probability: bool = True) -> ScoreDomain:
    """Return the range of `scores`, and whether they are probabilities.

    Infinite entries of `scores` stand for empty bins. Scores of only 0 and 1 are not taken for probabilities,
    since they may be the low end of any scale.
    """
    finite_scores = scores[np.isfinite(scores)]
    low, high = float(finite_scores.min()), float(finite_scores.max())
    is_probability = infers_probability and low >= 0 and high <= 1 and bool((finite_scores % 1).any())
    return ScoreDomain((low, high), is_probability)


def add_missing_scores(policy: Policy, dataset: Dataset) -> Policy:
    """Record in `policy` the values that `missing_values` declares for its score columns."""
    values = [value for column in dataset.get_columns(Role.SCORE) for value in column.sentinel_values]
    return replace(policy, missing_scores=tuple(dict.fromkeys(values)), digest=None) if values else policy


def _build_general_notes(
    problem: MitigationProblem, summary: PolicySummary, *, has_lottery: bool
) -> list[str]:
    notes = build_grouping_notes(problem.tally, problem.memberships)
    selection_rate, requested_rate = summary.after.selection_rate, problem.fixed_selection_rate
    if requested_rate is not None and selection_rate < requested_rate - _MAX_UNREPORTED_SHORTFALL:
        notes.append(
            format_note(
                t"The policy selects {selection_rate:.1%} instead of {requested_rate:.1%}, because of tied "
                t"scores or the limits. Using {Parameter('lottery')} can split ties."
            )
        )
    if problem.has_budget and has_lottery:
        notes.append(
            "With the lottery, the selection rate is met on average, and a draw can exceed it slightly."
        )
    return notes
