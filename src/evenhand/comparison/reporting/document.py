"""The comparison report: its findings, next steps and method."""

from collections.abc import Mapping

from evenhand.comparison.reporting.tables import VERDICT_LABELS, ComparisonTables
from evenhand.comparison.results import AttributeChange, ComparisonResult
from evenhand.errors import format_values
from evenhand.messages import Parameter, Text, format_count, format_percentage_points, join_series, join_text
from evenhand.report.document import Block, Document, Finding, Section
from evenhand.report.quantities import Quantity
from evenhand.stats.assumptions import (
    LINEAR_ASSUMPTION,
    UNKNOWN_GROUP_CLAUSE,
    WEIGHTED_ASSUMPTION,
    list_stated_assumptions,
)
from evenhand.stats.blocker_messages import describe_blocker, get_remedy
from evenhand.stats.verdict import Blocker, BlockerCause

DEFAULT_TITLE = "Search for a less discriminatory alternative"
_SIGN_OFF_ROLES = ("Analyst", "Model owner", "Compliance reviewer")
_MAX_LISTED_NAMES = 12
_MAX_LISTED_CANDIDATES = 4
_MAX_LISTED_GAPS = 3
# The shared explanations refer to a limit, which a comparison does not have.
_EXPLANATIONS: Mapping[BlockerCause, str] = {
    "missing_predictions": "The rows without a score could change the conclusion.",
    "unknown_groups": "The people of unknown group could change the conclusion.",
    "per_person": "The gap is not shown to narrow when each person counts once, however many rows they have.",
    "within_area": "The gap is not shown to narrow when groups are compared within each area.",
}


def build_comparison_document(tables: ComparisonTables, title: str | None, suppression_note: str) -> Document:
    """Build the report of `tables.result`."""
    result = tables.result
    candidate_count = len(result.candidates.keys() | result.scorecards.keys())
    overview: list[Block] = [
        tables.build_rules_table(),
        *(tables.build_chart(*gap) for gap in tables.constrained_gaps),
    ]
    candidate_sections = [
        Section(
            t"{tables.format_name(name)}: {VERDICT_LABELS[item.verdict].lower()}",
            tables.build_candidate_blocks(name),
        )
        for name, item in result.candidates.items()
    ]
    return Document(
        title=title or DEFAULT_TITLE,
        subtitle=t"{format_count(candidate_count, 'candidate')} compared with the current model "
        t"({result.baseline_name}), using data on {format_count(result.sample_size, 'person', 'people')}.",
        verdicts=[_build_verdict(tables)],
        findings=_list_findings(tables),
        summary=[tables.build_overview_table()] if result.candidates else [],
        next_steps=_list_next_steps(result),
        suppression_note=suppression_note,
        sections=[Section("All candidates", overview), *candidate_sections],
        method=_describe_method(tables),
        inputs=_describe_inputs(result),
        sign_off_roles=_SIGN_OFF_ROLES,
    )


def build_suppressed_document(title: str | None, suppression_note: str) -> Document:
    """Build the report of a comparison in which too few groups are large enough to publish."""
    finding = Finding("inconclusive", "The groups are too small for any result to be published.")
    return Document(title=title or DEFAULT_TITLE, verdicts=[finding], suppression_note=suppression_note)


def _build_verdict(tables: ComparisonTables) -> Finding:
    result = tables.result
    tolerance = format_percentage_points(result.tolerance)
    if not result.alternatives:
        return Finding(
            "inconclusive",
            "No less discriminatory alternative was found.",
            f"An alternative must be shown to narrow a gap and to lose at most {tolerance} of accuracy, "
            "without widening another tested gap. A model outside this search might still qualify.",
        )
    count, names = len(result.alternatives), _join_names(tables, result.alternatives)
    sentences: list[Text] = [
        f"{'It' if count == 1 else 'Each'} is shown to narrow a gap and to lose at most {tolerance} of "
        "accuracy."
    ]
    if reliant := [name for name, item in result.candidates.items() if item.relies_on_unknown_group_rule]:
        subject = "This result" if len(reliant) == count else t"The result for {_join_names(tables, reliant)}"
        sentences.append(t"{subject} assumes that {UNKNOWN_GROUP_CLAUSE}.")
    headline = t"The search found {format_count(count, 'less discriminatory alternative')}: {names}."
    return Finding("adverse", headline, join_text(sentences))


def _list_findings(tables: ComparisonTables) -> list[Finding]:
    result = tables.result
    findings = (
        _describe_alternative(tables, result.alternatives[0])
        if result.alternatives
        else _describe_baseline(tables)
    )
    if blocked := [name for name, candidate in result.candidates.items() if candidate.blockers]:
        findings.append(
            Finding(
                "inconclusive",
                t"A gap appears to narrow with {_join_names(tables, blocked)}, but the evidence is "
                t"incomplete.",
                join_text(
                    _EXPLANATIONS.get(item.cause) or describe_blocker(item) for item in _list_blockers(result)
                ),
            )
        )
    undecided = [
        name
        for name, item in result.candidates.items()
        if item.verdict == "cost_undecided" and not item.blockers
    ]
    if undecided:
        is_bounded = result.missing_outcome_count and not result.outcomes_missing_at_random
        findings.append(
            Finding(
                "inconclusive",
                t"A gap narrows with {_join_names(tables, undecided)}, but the loss of accuracy may exceed "
                t"{format_percentage_points(result.tolerance)}.",
                f"More rows{', or the missing outcomes,' if is_bounded else ''} could settle this.",
            )
        )
    return findings + [
        Finding("info", t"{tables.format_name(name)} could not be fitted.", trial.failure)
        for name, trial in result.scorecards.items()
        if trial.failure
    ]


def _describe_baseline(tables: ComparisonTables) -> list[Finding]:
    """State the current model's constrained gaps, on the rows of the first candidate."""
    gaps = [
        t"{tables.format_metric(metric_name)} gap by {attribute} is {gap}"
        for candidate in list(tables.result.candidates.values())[:1]
        for attribute, metric_name in tables.constrained_gaps
        if (gap := tables.build_gap_cells(candidate, attribute, metric_name).baseline).value is not None
    ]
    if not gaps:
        return []
    attributes = next(iter(tables.result.candidates.values())).attributes
    rates = [
        t"{cells[0]} for {label}"
        for label, cells in _select_extreme_groups(tables, next(iter(attributes.values())))
    ]
    body = t"Its rate of favorable decisions is {join_series(rates)}." if rates else ""
    return [Finding("info", t"The current model's {join_series(gaps, _MAX_LISTED_GAPS)}.", body)]


def _describe_alternative(tables: ComparisonTables, name: str) -> list[Finding]:
    result, candidate_label = tables.result, tables.format_name(name)
    candidate, sentences, widened = result.candidates[name], list[Text](), list[Text]()
    for attribute, changes in candidate.attributes.items():
        for metric_name, gap in changes.gaps.items():
            cells = tables.build_gap_cells(candidate, attribute, metric_name)
            label = t"{tables.format_metric(metric_name)} gap by {attribute}"
            is_narrowed = attribute in candidate.narrowed_attributes and gap.is_significant_decrease
            if cells.change.is_suppressed:
                continue
            if gap.is_significant_increase:
                amount = "" if cells.change.value is None else t", by {cells.change:abs}"
                widened.append(t"the {label}{amount}")
            elif is_narrowed and metric_name in result.metric_names and cells.change.value is None:
                sentences.append(t"The change in the {label} is {cells.change:ci}.")
            elif is_narrowed and metric_name in result.metric_names:
                sentences.append(
                    t"The {label} would fall by {cells.change:abs ci} from the current {cells.baseline}."
                )
    if "selection_rate" in result.metric_names:
        sentences += [
            _describe_extreme_groups(tables, candidate.attributes[key])
            for key in candidate.narrowed_attributes[:1]
        ]
    accuracy = tables.build_accuracy_cells(candidate)
    sentences.append(
        t"The change in accuracy is {accuracy.change:ci}."
        if accuracy.baseline.value is None
        else t"Accuracy would go from {accuracy.baseline} to {accuracy.candidate}."
    )
    headline = (
        t"Of the alternatives, {candidate_label} narrows a gap most."
        if result.alternatives[1:]
        else t"{candidate_label} narrows a gap."
    )
    trial = result.scorecards.get(name)
    findings = [
        Finding(
            "info", headline, join_text(sentences), join_text(trial.notes) if trial and trial.notes else ""
        )
    ]
    if widened:
        rates = join_series(map(tables.format_metric, result.metric_names))
        body = (
            t"The verdicts consider only the {rates}. To test other rates, change {Parameter('constraints')}."
        )
        findings.append(
            Finding("adverse", t"{candidate_label} also widens {join_text(widened, '; and ')}.", body)
        )
    return findings


def _select_extreme_groups(
    tables: ComparisonTables, changes: AttributeChange
) -> list[tuple[str, list[Quantity]]]:
    """Return the groups that the current model favors least and most, with their rates under both models."""
    cells = {
        label: tables.build_rate_cells(group) for label, group in changes.groups.items() if group.is_compared
    }
    labels = [label for label, (old, new) in cells.items() if None not in (old.value, new.value)]
    labels.sort(key=lambda label: cells[label][0].value or 0)
    return [(label, cells[label]) for label in (labels[0], labels[-1])] if len(labels) > 1 else []


def _describe_extreme_groups(tables: ComparisonTables, changes: AttributeChange) -> Text:
    clauses = [
        t"from {old} to {new} for {label}" for label, (old, new) in _select_extreme_groups(tables, changes)
    ]
    return t"The rate of favorable decisions would go {join_text(clauses, ', and ')}." if clauses else ""


def _list_next_steps(result: ComparisonResult) -> list[Text]:
    steps: list[Text] = [get_remedy(blocker) for blocker in _list_blockers(result)]
    if result.scorecards.keys() & set(result.alternatives):
        steps.append("Before adopting a scorecard, check whether its features are proxies for the groups.")
    if result.alternatives:
        return ["Review the alternatives, and record the reasons for adopting or rejecting each.", *steps]
    return [*steps, "File this record of the search, and repeat it when there are new candidates or data."]


def _describe_method(tables: ComparisonTables) -> dict[str, Text]:
    result = tables.result
    method: dict[str, Text] = {
        "Verdicts": t"They depend on the gaps in the "
        t"{join_series(map(tables.format_metric, result.metric_names))}. A gap is the highest group's rate "
        t"minus the lowest group's. Selection is the {'adverse' if result.adverse else 'favorable'} "
        t"decision.",
        "Confidence intervals": "They are paired, and widened for the number of candidates: the probability "
        f"of wrongly naming any alternative is at most {100 - 100 * result.confidence:g}%. This is a "
        "large-sample bound, for rows on which no model was trained or chosen.",
        "AUC": "It is a point estimate from the rows that have an outcome, and does not affect the verdicts.",
    }
    if result.scorecards:
        method["Scorecards"] = (
            "Each adds points to the current score, and is fitted on a development sample. It is evaluated "
            "on the other people, selecting as many of them as the current model does."
        )
    if result.missing_outcome_count and not result.outcomes_missing_at_random:
        method["Missing outcomes"] = "The confidence intervals cover whatever the missing outcomes may be."
    if result.assumptions:
        method["Stated assumptions"] = t"It is assumed that {list_stated_assumptions(result.assumptions)}."
    if result.randomized_attributes:
        method["Randomized attributes"] = (
            t"The results by {join_series(result.randomized_attributes)} are estimates for the true groups."
        )
    if result.proxy_estimators:
        method["Group probabilities"] = join_text(
            t"The results by {name} are corrected with a random sample of self-reported groups."
            if estimator == "corrected"
            else t"The results by {name} are regression estimates, which assume that {LINEAR_ASSUMPTION}. "
            t"Each interval also covers the weighted estimate, which assumes that {WEIGHTED_ASSUMPTION}."
            for name, estimator in result.proxy_estimators.items()
        )
    small_groups = {
        (attribute, label): t"{label} ({attribute})"
        for candidate in result.candidates.values()
        for attribute, changes in candidate.attributes.items()
        for label, group in changes.groups.items()
        if not group.is_compared
    }
    if small_groups:
        method["Small groups"] = (
            t"These are too small to determine a gap or a ratio: "
            t"{join_series(small_groups.values(), _MAX_LISTED_NAMES)}."
        )
    return method | {
        "Scope": "This report is not a finding on whether any of these models may lawfully be used."
    }


def _describe_inputs(result: ComparisonResult) -> dict[str, Text]:
    inputs: dict[str, Text] = {"Rows analyzed": f"{result.row_count:,}"}
    if result.missing_prediction_count:
        inputs["Rows without a score"] = f"{result.missing_prediction_count:,}, which are excluded."
    if result.missing_outcome_count:
        inputs["People without an outcome"] = f"{result.missing_outcome_count:,}"
    unknown_counts: dict[str, int] = {}
    for candidate in result.candidates.values():
        for name, changes in candidate.attributes.items():
            unknown_counts[name] = max(unknown_counts.get(name, 0), changes.unknown_count)
    if counts := [t"{count:,} for {name}" for name, count in unknown_counts.items() if count]:
        inputs["People of unknown group"] = (
            t"{join_series(counts)}. They count in accuracy and in the selection rate."
        )
    if answers := [
        t"{answer} ({name}, {count:,})"
        for name, counts_by_answer in result.nonresponse_counts.items()
        for answer, count in counts_by_answer.items()
    ]:
        inputs["Answers counted as unknown"] = t"{join_series(answers, _MAX_LISTED_NAMES)}."
    negatives = [
        t"In {name}, these values count as negative: {format_values(values)}."
        for name, values in result.negative_values.items()
    ]
    if notes := [*result.notes, *negatives]:
        inputs["Notes"] = join_text(notes)
    return inputs


def _list_blockers(result: ComparisonResult) -> list[Blocker]:
    return list(
        {item.cause: item for candidate in result.candidates.values() for item in candidate.blockers}.values()
    )


def _join_names(tables: ComparisonTables, names: list[str]) -> Text:
    return join_series(map(tables.format_name, names), _MAX_LISTED_CANDIDATES)
