"""A binary policy's effect on the fitting rows."""

from collections.abc import Sequence

import msgspec
import numpy as np
from msgspec import UNSET

from evenhand.aggregation.cell_statistics import UNKNOWN
from evenhand.dataset.arrays import FloatArray, divide_or_nan
from evenhand.mitigation.margin_search import FitResult
from evenhand.mitigation.problem_definition import MitigationProblem
from evenhand.policy.summary import FitSettings, GroupChange, Performance, PolicySummary, Statistics
from evenhand.stats.group_sizes import MIN_SAMPLE_SIZE
from evenhand.stats.grouping import Grouping, format_group_labels
from evenhand.stats.limits import enumerate_attribute_combinations
from evenhand.stats.membership.base import Membership
from evenhand.stats.metrics import METRICS, SELECTION_RATE, MissingOutcomeAssumption

# A policy file is deployed, so it omits unconstrained rates that would disclose a few people's outcomes.
_MIN_DENOMINATOR_SIZE = 5
_DECISION_METRICS = [metric for name, metric in METRICS.items() if name != "base_rate"]


def compute_performance(problem: MitigationProblem, selected: FloatArray) -> Performance:
    """Compute the overall statistics from the weight selected, using imputed outcomes where needed."""
    negatives, positives = _sum_by_class(problem, problem.counts.weight).tolist()
    false_positives, true_positives = _sum_by_class(problem, selected).tolist()
    total_weight = negatives + positives
    accuracy = (true_positives + negatives - false_positives) / total_weight
    balanced_accuracy = (true_positives / positives + 1 - false_positives / negatives) / 2
    selection_rate = (true_positives + false_positives) / total_weight
    return (
        Performance(accuracy, balanced_accuracy, selection_rate)
        if problem.has_accuracy
        else Performance(None, None, selection_rate)
    )


def summarize_fit[P](
    problem: MitigationProblem,
    fit_result: FitResult[P],
    threshold: float | None,
    retained_weight: FloatArray | None,
) -> PolicySummary:
    """Summarize the fit. `retained_weight` is selected by both the current rule and the policy."""
    tally, before, after = problem.tally, problem.baseline_selected, fit_result.solution.selected
    changes: dict[str, FloatArray] = {}
    if before is not None and retained_weight is not None:
        added, dropped = after - retained_weight, before - retained_weight
        changes = (
            {"gained": dropped, "lost": added}
            if problem.options.adverse
            else {"gained": added, "lost": dropped}
        )
    change_fractions = {
        name: float(weight.sum() / problem.counts.weight.sum()) for name, weight in changes.items()
    }
    missing_outcome_count = (
        tally.sums.sample_size[..., -1].sum() if tally.labelled and UNKNOWN in tally.outcomes else 0
    )
    unconstrained = fit_result.unconstrained.selected if fit_result.unconstrained else None
    return PolicySummary(
        before=None if before is None else compute_performance(problem, before),
        without_limits=None if unconstrained is None else compute_performance(problem, unconstrained),
        after=compute_performance(problem, after),
        gained=change_fractions.get("gained", UNSET),
        lost=change_fractions.get("lost", UNSET),
        objective=problem.options.objective,
        attributes={
            membership.name: _compute_group_changes(problem, [membership], after, changes)
            for membership in problem.memberships
        },
        rows=tally.rows,
        skipped_rows=tally.skipped_rows,
        has_outcomes=tally.labelled,
        threshold=threshold,
        missing_outcomes=round(missing_outcome_count),
        negative_values=tally.negative_values,
        nonresponse_counts=tally.nonresponse_counts,
        settings=build_fit_settings(problem),
        intersections=_compute_intersection_changes(problem, after, changes),
        mean_cost=_compute_mean_costs(problem, before=before, without_limits=unconstrained, after=after),
        imputed_fraction=compute_imputed_fraction(problem) if tally.labelled else 0.0,
    )


def compute_imputed_fraction(problem: MitigationProblem) -> float:
    """Return the fraction of the weight whose outcome was imputed from its score."""
    weight_by_outcome = problem.counts.weight.sum(axis=0)
    is_imputed = [not outcome.is_known for outcome in problem.counts.outcomes]
    return float(weight_by_outcome[is_imputed].sum() / weight_by_outcome.sum())


def build_fit_settings(problem: MitigationProblem) -> FitSettings:
    """Record the options of `problem` other than its limits."""
    options, budget = problem.options, problem.options.max_selection_rate
    return FitSettings(
        false_positive_cost=float(options.false_positive_cost),
        false_negative_cost=float(options.false_negative_cost),
        max_selection_rate=None if budget is None else float(budget),
        selection_rate=problem.fixed_selection_rate,
        level_up=bool(options.level_up),
        lottery=bool(options.lottery),
        exclude_small=bool(options.exclude_small),
        missing_outcomes=options.missing_outcomes,
        controls=tuple(control.name for control in problem.tally.controls),
        inferred=tuple(item.name for item in problem.memberships if item.weights is not None),
        weighted=problem.tally.sums.is_weighted,
    )


def _compute_mean_costs(problem: MitigationProblem, **stages: FloatArray | None) -> dict[str, float]:
    """Return each stage's error costs, weighted by error frequencies or by half the error rates."""
    options = problem.options
    if options.false_positive_cost == options.false_negative_cost or not problem.has_accuracy:
        return {}
    totals = _sum_by_class(problem, problem.counts.weight)
    denominators = 2 * totals if options.objective == "balanced_accuracy" else totals.sum()
    costs = np.array([options.false_positive_cost, options.false_negative_cost], dtype=float)

    def compute_mean_cost(selected: FloatArray) -> float:
        false_positives, true_positives = _sum_by_class(problem, selected)
        return float(costs @ (np.array([false_positives, totals[1] - true_positives]) / denominators))

    return {stage: compute_mean_cost(selected) for stage, selected in stages.items() if selected is not None}


def _sum_by_class(problem: MitigationProblem, weight: FloatArray) -> FloatArray:
    """Sum `weight`, cells x outcomes, over the negative outcomes and over the positive ones."""
    return np.bincount(problem.is_positive, weight.sum(axis=0), 2).astype(float, copy=False)


def _compute_intersection_changes(
    problem: MitigationProblem, after: FloatArray, changes: dict[str, FloatArray]
) -> dict[str, list[GroupChange]]:
    observed = [membership for membership in problem.memberships if membership.weights is None]
    return {
        name: _compute_group_changes(
            problem, [observed[attribute_index] for attribute_index in attribute_indices], after, changes
        )
        for name, attribute_indices in (
            enumerate_attribute_combinations([m.name for m in observed]) if observed[1:] else {}
        ).items()
        if len(attribute_indices) > 1
    }


def _compute_group_changes(
    problem: MitigationProblem,
    memberships: Sequence[Membership],
    after: FloatArray,
    changes: dict[str, FloatArray],
) -> list[GroupChange]:
    """Compute the statistics of one attribute's groups, or of the intersections of several."""
    counts, options, is_intersection = problem.counts, problem.options, len(memberships) > 1
    memberships_with_unknown = [
        membership.with_unknown_group(counts.sample_size, 0.5) for membership in memberships
    ]
    grouping = Grouping.from_known_cells(memberships_with_unknown, np.arange(len(counts.sample_size)))
    assert grouping is not None
    # From probabilities alone, the rates are the linear estimates.
    weights = counts.compute_estimator_variants(grouping)[0]

    def sum_by_group(weight_sums: FloatArray) -> FloatArray:
        return grouping.sum_by_group(weight_sums[grouping.cells], weights)

    group_totals = sum_by_group(counts.weight)
    is_unreliable = (
        grouping.is_probabilistic
        and grouping.compute_effective_sample_sizes(counts.sample_size) < MIN_SAMPLE_SIZE
    )

    sample_sizes = np.maximum(grouping.sum_by_group(counts.sample_size[grouping.cells]), 0)
    size_per_weight = np.nan_to_num(divide_or_nan(sample_sizes, group_totals.sum(axis=1)))
    assumption: MissingOutcomeAssumption = "omit" if options.missing_outcomes == "random" else "estimate"

    # An intersection is often one person, whose outcome must not be in a deployed file.
    has_error_rates = problem.tally.labelled and not is_intersection
    metrics = {metric.name: metric for metric in (_DECISION_METRICS if has_error_rates else [SELECTION_RATE])}
    indicators = np.array(
        [metric.get_binomial_indicators(counts.outcomes, assumption) for metric in metrics.values()]
    )
    required_names = {metric.name for metric in (SELECTION_RATE, *options.metrics)}
    is_optional = np.array([name not in required_names for name in metrics])

    def compute_statistics(selected: FloatArray) -> tuple[list[Statistics], list[dict[str, float]]]:
        """Return each group's rates, and the sample sizes of their denominators."""
        group_selected = sum_by_group(selected)
        binomial_counts = (
            group_selected @ indicators[:, 1] + (group_totals - group_selected) @ indicators[:, 0]
        )
        denominators = binomial_counts.sum(axis=2)
        sizes = np.maximum(denominators * size_per_weight, 0).round(2)
        is_omitted = is_unreliable | is_optional[:, None] & (sizes < _MIN_DENOMINATOR_SIZE)
        rates = np.where(is_omitted, np.nan, divide_or_nan(binomial_counts[..., 1], denominators).clip(0, 1))
        return (
            [dict(zip(metrics, row, strict=True)) for row in _to_optional_rows(rates.T)],
            [dict(zip(metrics, row, strict=True)) for row in sizes.T.tolist()],
        )

    columns: dict[str, Sequence[object]] = {
        "group": grouping.format_labels(),
        "rows": [round(size) for size in sample_sizes.tolist()],
        "is_unknown": [
            any(item.groups[code] is None for item, code in zip(memberships_with_unknown, codes, strict=True))
            for codes in grouping.codes.tolist()
        ],
    }
    columns["after"], columns["after_sizes"] = compute_statistics(after)
    if problem.baseline_selected is not None and changes:
        columns["before"], columns["before_sizes"] = compute_statistics(problem.baseline_selected)
        changed_weights = np.column_stack([sum_by_group(weight).sum(axis=1) for weight in changes.values()])
        fractions: FloatArray = divide_or_nan(changed_weights, group_totals.sum(axis=1, keepdims=True)).clip(
            0, 1
        )
        fractions[is_unreliable] = np.nan
        columns["changed"] = [dict(zip(changes, row, strict=True)) for row in _to_optional_rows(fractions)]
    if is_intersection:
        names = [format_group_labels(membership.groups, "unknown") for membership in memberships_with_unknown]
        columns["parts"] = [
            tuple(map(list.__getitem__, names, codes, strict=True)) for codes in grouping.codes.tolist()
        ]
        columns = {name: column for name, column in columns.items() if not name.endswith("_sizes")}
    records = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return msgspec.convert(records, list[GroupChange])


def _to_optional_rows(values: FloatArray) -> list[list[float | None]]:
    rows: list[list[float | None]] = np.where(np.isnan(values), np.array(None), values).tolist()
    return rows
