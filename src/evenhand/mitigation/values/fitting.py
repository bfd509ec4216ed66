"""Fitting and summarizing a policy that outputs a class or a score."""

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray
from evenhand.mitigation.fit_summary import build_fit_settings
from evenhand.mitigation.margin_search import fit_and_certify
from evenhand.mitigation.policy_builder import ScoreDomain, build_policy
from evenhand.mitigation.values.value_search import ValueSearch, ValueSolution
from evenhand.policy.policy import Policy
from evenhand.policy.summary import GroupChange, Performance, PolicySummary, Statistics
from evenhand.stats.grouping import format_group_labels


def fit_value_policy(
    method: str,
    search: ValueSearch,
    true_values: FloatArray | None,
    statistic_names: list[str],
    score_domain: ScoreDomain | None = None,
) -> Policy:
    """Fit and certify a policy of `search`.

    `true_values` has each row's class index or amount, or NaN. `statistic_names` names the columns of a
    solution's `selected`.
    """
    rows, problem, tally = search.rows, search.problem, search.rows.tally
    fit_result = fit_and_certify(search)
    before, after = search.unconstrained, fit_result.solution
    old_values, new_values = before.parameters.values, after.parameters.values
    outputs_score = after.parameters.rule.output_kind == "score"
    is_labeled = np.zeros(len(rows.cell), dtype=bool) if true_values is None else ~np.isnan(true_values)

    def compute_performance(solution: ValueSolution) -> Performance:
        mean, weight = None, rows.weight[is_labeled]
        if true_values is not None and weight.any():
            errors = (solution.parameters.values - true_values)[is_labeled]
            mean = float((errors**2 if outputs_score else errors == 0) @ weight / weight.sum())
        return Performance(mean_squared_error=mean) if outputs_score else Performance(accuracy=mean)

    gaps_before: dict[str, float] = {}
    for spec in (spec for spec in problem.constraint_specs if spec.is_measurable):
        differences = search.get_rate_differences(spec, before)[:, ~spec.excluded][:, :, ~spec.excluded]
        gaps_before[spec.limit.name] = max(float(differences.max()), gaps_before.get(spec.limit.name, 0))
    change_masks = {"changed": old_values != new_values}
    if outputs_score:
        change_masks = {"raised": new_values > old_values, "lowered": new_values < old_values}
    summary = PolicySummary(
        output=after.parameters.rule.output_kind,
        objective="mean_squared_error" if outputs_score else "accuracy",
        before=compute_performance(before),
        after=compute_performance(after),
        changed=float(rows.weight @ (old_values != new_values) / rows.weight.sum()),
        gaps_before=gaps_before,
        attributes=_summarize_groups(search, after, statistic_names, change_masks),
        rows=tally.rows,
        skipped_rows=tally.skipped_rows,
        has_outcomes=true_values is not None,
        missing_outcomes=0 if true_values is None else round(rows.sample_size[~is_labeled].sum()),
        nonresponse_counts=tally.nonresponse_counts,
        settings=build_fit_settings(problem),
    )
    return build_policy(
        method,
        after.parameters.rule,
        search,
        fit_result,
        summary,
        score_columns=rows.score_names,
        score_weights=(1.0,) * len(rows.score_names),
        control_count=len(tally.controls),
        notes=search.build_tie_notes(),
        score_domain=score_domain,
    )


def _summarize_groups(
    search: ValueSearch,
    solution: ValueSolution,
    statistic_names: list[str],
    change_masks: dict[str, BoolArray],
) -> dict[str, list[GroupChange]]:
    counts, rows = search.problem.counts, search.rows
    changed_weights = np.column_stack(
        [rows.sum_by_cell(rows.weight * mask) for mask in change_masks.values()]
    )

    def summarize_group(label: str, cells: BoolArray, *, is_unknown: bool) -> GroupChange:
        def compute_means(names: list[str], totals: FloatArray) -> Statistics:
            means = totals[cells].sum(axis=0) / counts.weight[cells].sum()
            return dict(zip(names, means.tolist(), strict=True))

        return GroupChange(
            label,
            round(counts.sample_size[cells].sum()),
            after=compute_means(statistic_names, solution.selected),
            before=compute_means(statistic_names, search.unconstrained.selected),
            changed=compute_means(list(change_masks), changed_weights),
            is_unknown=is_unknown,
        )

    memberships = [item.with_unknown_group(counts.sample_size, 0.5) for item in search.problem.memberships]
    return {
        membership.name: [
            summarize_group(label, membership.code == code, is_unknown=membership.groups[code] is None)
            for code, label in enumerate(format_group_labels(membership.groups, "unknown"))
            if counts.weight[membership.code == code].any()
        ]
        for membership in memberships
    }
