"""The monitoring report: its verdicts, findings, next steps and method."""

from collections.abc import Mapping, Sequence

from evenhand.messages import Parameter, Text, format_count, join_series, join_text
from evenhand.monitoring.analysis import MonitorAnalysis
from evenhand.monitoring.diagnosis import LikelyCause
from evenhand.monitoring.reporting.tables import AlarmCells, MonitorTables, describe_limit, get_disparity_name
from evenhand.monitoring.results import MonitoredLimit, UnmonitoredPeriod
from evenhand.report.document import Block, Document, Finding, Paragraph, Section, Severity
from evenhand.report.result import ReportOptions
from evenhand.stats.assumptions import UNKNOWN_GROUP_ASSUMPTION, list_stated_assumptions
from evenhand.stats.blocker_messages import describe_blocker, get_remedy
from evenhand.stats.grouping_notes import build_grouping_notes

_TITLE = "Monitoring report"
_STEPS_BY_CAUSE: Mapping[LikelyCause, str] = {
    "missing_predictions": "Find out why those decisions are missing, and send the periods again with them.",
    "no_baseline": "Audit the decisions, and check that the intended model and rule are in use.",
    "scores": "Check the model's inputs and version, and whether the applicants have changed.",
    "population": "Check for changes in marketing, channels or eligibility, and refit on recent rows.",
    "decision_rule": "Check the threshold, the decision rule and any manual overrides.",
    "unknown": "Check the model's inputs, the decision rule and any manual overrides.",
}


def build_monitor_document(
    analysis: MonitorAnalysis, run_notes: Sequence[Text], options: ReportOptions
) -> Document:
    """Build the report. `run_notes` describe the latest run."""
    tables, limits = MonitorTables(analysis, options.min_cell), analysis.limits
    indices = range(len(limits))
    leading = min(indices, key=lambda i: (limits[i].alarm is None, analysis.unresolved_periods[i] is None))
    sections = []
    for attribute in analysis.context.groupings:
        blocks: list[Block | None] = []
        for index in (index for index in indices if limits[index].attribute == attribute):
            chart = None if index == leading else tables.build_limit_chart(index)
            blocks += [chart, tables.build_alarm_table(index), tables.limit_tables[index]]
        blocks += tables.build_group_blocks(attribute)
        sections.append(Section(t"Results by {attribute}", [block for block in blocks if block is not None]))
    causes = [_describe_cause(tables, limits[i], alarm) for i in indices if (alarm := tables.alarms[i])]
    labels = tables.period_labels
    span = t"{labels[0]} to {labels[-1]}" if len(labels) > 1 else t"{labels[0]}"
    return Document(
        title=options.title or _TITLE,
        subtitle=t"{format_count(analysis.context.tally.rows, 'decision')} in "
        t"{format_count(len(labels), 'period')}, {span}.",
        verdicts=[_build_verdict(tables, index) for index in indices],
        findings=causes,
        summary=[
            tables.build_limit_chart(leading),
            *[Paragraph(join_text(run_notes))] * bool(run_notes),
        ],
        next_steps=_list_next_steps(tables),
        suppression_note=_describe_suppression(tables),
        sections=sections,
        method=_describe_method(analysis),
        inputs=_describe_inputs(analysis),
    )


def _build_verdict(tables: MonitorTables, index: int) -> Finding:
    analysis = tables.analysis
    result, unmonitored = analysis.limits[index], analysis.unmonitored_periods[index]
    statistic, coverage = tables.describe_statistic(result), _describe_unmonitored_periods(unmonitored)
    bound = f"{'above' if result.kind == 'max_gap' else 'below'} {describe_limit(result)}"
    if alarm := tables.alarms[index]:
        blockers = [_describe_blocker(item) for item in unmonitored[-1:]]
        is_current = result.alarm == analysis.context.period_labels[-1]
        update = "" if is_current else _describe_latest_period(tables, index)
        body = join_text([_describe_disparity(tables, result, alarm), update, coverage, *blockers])
        return Finding("adverse", t"Alarm in {result.alarm}: the {statistic} has been {bound}.", body)
    if (per_person_alarm := analysis.per_person_alarms[index]) is not None:
        return Finding(
            "adverse",
            t"Per person, the {statistic} was shown to be {bound} in {per_person_alarm}.",
            "The tables count every row, and repeated rows of the same people conceal this disparity.",
        )
    if (period := analysis.unresolved_periods[index]) is not None:
        is_latest = period.period == analysis.context.period_labels[-1]
        subject = t"The latest period, {period.period}," if is_latest else t"The period {period.period}"
        sentences = [
            _describe_blocker(period),
            "" if is_latest else "Too few rows have been monitored since then.",
            _describe_unmonitored_periods([item for item in unmonitored if item != period]),
        ]
        headline = t"{subject} could not be monitored for the {statistic}."
        return Finding("inconclusive", headline, join_text(sentences))
    if not result.is_compared:
        body = "It needs two groups that have this rate in the same period."
        return Finding("inconclusive", t"The {statistic} is not monitored yet.", body)
    caveats, latest = [coverage], tables.get_latest_disparity(index)
    if analysis.context.limits[index][0].is_exceeded_by(latest.low, latest.high):
        caveats.insert(0, "That is outside the limit, but an alarm needs more evidence than that period has.")
    if result.missing_outcome_count and analysis.context.options.missing_outcomes != "random":
        caveats.append(
            f"The outcome is missing for {format_count(result.missing_outcome_count, 'row')}. An alarm must "
            "hold whatever those outcomes are, so they can hide a gap."
        )
    severity: Severity = "inconclusive" if any(caveats) else "info"
    if tables.relies_on_unknown_group_rule(index):
        caveats += ["The latest period is within the limit.", UNKNOWN_GROUP_ASSUMPTION]
    headline = t"No alarm: the {statistic} has not been shown to be {bound}."
    sentences = [_describe_latest_period(tables, index), *caveats]
    return Finding(severity, headline, join_text(sentences) if any(sentences) else "")


def _describe_latest_period(tables: MonitorTables, index: int) -> Text:
    latest, name = tables.get_latest_disparity(index), get_disparity_name(tables.analysis.limits[index])
    if not latest.has_interval:
        return ""
    return t"In the latest period, {tables.period_labels[-1]}, the {name} was {latest:ci}."


def _describe_disparity(tables: MonitorTables, result: MonitoredLimit, alarm: AlarmCells) -> Text:
    (group, other), window = alarm.groups, alarm.after
    is_adverse_rate = alarm.is_higher and result.measure == "selection_rate"
    direction = "higher" if alarm.is_higher else "lower"
    comparison = t"{group} had a {direction} {tables.get_rate_name(result.measure)} than {other}"
    if is_adverse_rate:
        risk = window.relative_risk
        frequency = "more often than" if risk.value is None else t"{risk} times as often as"
        comparison = t"{group} received the adverse decision {frequency} {other}"
    if any(cell.value is None for cell in (*window.rates, window.disparity)):
        return t"{comparison}."
    preposition = "In" if len(alarm.diagnosis.after.periods) == 1 else "From"
    name = get_disparity_name(result)
    if is_adverse_rate and result.uses_complement:
        name += " for the favorable decision"
    return (
        t"{preposition} {window.label}, {comparison}: {window.rates[0]} against {window.rates[1]}. Their "
        t"{name} was {window.disparity:ci}."
    )


def _describe_cause(tables: MonitorTables, result: MonitoredLimit, alarm: AlarmCells) -> Finding:
    statistic, before, after = tables.describe_statistic(result), alarm.before, alarm.after
    if alarm.diagnosis.cause == "missing_predictions":
        counts = zip((result.high_group, result.low_group), alarm.diagnosis.after.missing_counts, strict=True)
        rows = join_series(
            t"{format_count(round(count), 'row')} of {group}" for group, count in counts if count
        )
        return Finding(
            "inconclusive",
            t"Missing decisions alone could explain the alarm on the {statistic}.",
            t"The decision is missing for {rows} in {after.label}. The rates exclude those rows.",
        )
    if before is None:
        return Finding(
            "info",
            t"The {statistic} appears to have been outside the limit from the first period.",
            "The likely cause is the model or the rule itself, not a later change.",
        )
    rate_name = tables.get_rate_name(result.measure)
    explanation, name, earlier, later = {
        "scores": ("a shift in the scores", "mean score", before.mean_scores, after.mean_scores),
        "population": ("a change in who applies", "share of rows", before.proportions, after.proportions),
        "decision_rule": (
            "a change in the decision rule or in overrides",
            rate_name,
            before.rates,
            after.rates,
        ),
    }.get(alarm.diagnosis.cause, ("", rate_name, before.rates, after.rates))
    changes = [
        t"from {old} to {new} for {group}"
        for group, old, new in zip(alarm.groups, earlier, later, strict=True)
        if old.value is not None and new.value is not None
    ]
    sentences: list[Text] = [t"The {name} went {join_text(changes, ', and ')}."] if changes else []
    if alarm.diagnosis.cause == "decision_rule":
        sentences.append("Neither group's mean score or share of rows changed significantly.")
    headline = (
        t"The likely cause of the alarm on the {statistic} is {explanation}."
        if explanation
        else t"These data do not identify the cause of the alarm on the {statistic}."
    )
    return Finding("info", headline, join_text(sentences))


def _describe_blocker(period: UnmonitoredPeriod) -> Text:
    if period.cause == "constant_decisions":
        return "All or nearly all of its decisions are the same, unlike those of the earlier periods."
    if (blocker := period.blocker) is None:
        return "The limit could be exceeded once the missing outcomes are known."
    if blocker.cause == "unmeasured_groups" and not blocker.groups:
        return "Fewer than two groups have this rate in it."
    return describe_blocker(blocker)


def _describe_unmonitored_periods(periods: Sequence[UnmonitoredPeriod]) -> Text:
    if not periods:
        return ""
    labels = join_series(str(item.period) for item in reversed(periods))
    return t"{'The period' if len(periods) == 1 else 'The periods'} {labels} could not be monitored."


def _list_next_steps(tables: MonitorTables) -> list[Text]:
    analysis = tables.analysis
    steps: list[Text] = list(dict.fromkeys(_STEPS_BY_CAUSE[a.diagnosis.cause] for a in tables.alarms if a))
    if steps:
        steps.append("Once the cause is fixed, start a new monitor. This one will keep reporting the alarm.")
    periods = {period.cause: period for period in analysis.unresolved_periods if period is not None}
    if "constant_decisions" in periods:
        steps.append(
            t"Check whether the scores were rescaled or the positive decision was renamed, and send the "
            t"period again with {Parameter('replace', True)}. If the change is intended, start a new monitor."
        )
    if periods.keys() - {"per_person", "missing_outcomes", "constant_decisions"}:
        steps.append(
            t"Check the unmonitored period for missing rows, groups and decisions, and for respelled groups. "
            t"To correct it, send it again with {Parameter('replace', True)}."
        )
    if "missing_outcomes" in periods:
        steps.append(
            t"Send each period once its outcomes are known. If the rows with outcomes are a random sample, "
            t"start a monitor with {Parameter('missing_outcomes', 'random')}."
        )
    steps += [
        get_remedy(period.blocker)
        for cause, period in periods.items()
        if period.blocker is not None and cause in ("missing_predictions", "unknown_groups", "per_person")
    ]
    return steps or [
        "Keep monitoring. To show that a limit holds, run an audit: the absence of an alarm is not proof."
    ]


def _describe_suppression(tables: MonitorTables) -> Text:
    if not tables.suppressed_count:
        return ""
    return (
        f"A group with fewer than {tables.suppression.min_cell} people in a period is suppressed in that "
        f"period. The rates and gaps shown exclude those {format_count(tables.suppressed_count, 'row')}, but "
        "the alarm uses all rows."
    )


def _describe_method(analysis: MonitorAnalysis) -> dict[str, Text]:
    context, settings = analysis.context, analysis.state.settings
    method: dict[str, Text] = {
        "Alarm": "A sequential test (an e-process) accumulates evidence over the periods. If every limit "
        "holds in every period, the probability of ever raising an alarm is at most "
        f"{100 * (1 - settings.confidence):.3g}%.",
        "Periods": "Each gap or ratio describes one period, and omits the groups that have fewer than 50 "
        "people and less than 5% of that period's people.",
        "Coverage": "A period is not monitored if it has fewer than two groups or lacks the reference group, "
        "if most of its rows lack a group or a decision, if its decisions suddenly become all the same, or "
        "if rows without a group, a decision or an outcome could hide a gap beyond the limit.",
        "People": "Rows that share an id count as one person."
        if settings.by_person
        else t"Each row counts as a different person. If people return, identify them with "
        t"{Parameter('person')}.",
    }
    if settings.adverse:
        method["Decision"] = "The positive decision is adverse. Ratios compare the rates of avoiding it."
    assumption_names = ("missing_predictions", "missing_groups", "missing_outcomes")
    if assumptions := [name for name in assumption_names if getattr(settings, name) == "random"]:
        method["Stated assumptions"] = t"It is assumed that {list_stated_assumptions(assumptions)}."
    small_groups = []
    for result in {result.attribute: result for result in analysis.limits}.values():
        if names := result.undersized_groups:
            small_groups.append(t"In {result.attribute}, an alarm is slower for {join_series(names, 12)}.")
        if names := result.excluded_groups:
            small_groups.append(
                t"In {result.attribute}, these are excluded as under 2%: {join_series(names, 12)}."
            )
    if small_groups:
        method["Small groups"] = join_text(small_groups)
    if notes := build_grouping_notes(context.tally, context.memberships):
        method["Groups"] = join_text(notes)
    return method


def _describe_inputs(analysis: MonitorAnalysis) -> dict[str, Text]:
    context, inputs = analysis.context, dict[str, Text]()
    if conditions := analysis.state.settings.filtered_by:
        inputs["Filter"] = join_text(conditions, "; ")
    if missing_count := round(context.statistics.missing_predictions[..., 0].sum()):
        inputs["Rows without a decision"] = f"{missing_count:,}, which are excluded from the rates."
    if counts := [t"{count:,} for {name}" for name, count in context.unknown_counts.items() if count]:
        inputs["Rows of unknown group"] = t"{join_series(counts, 12)}, which are in no comparison."
    if nonresponses := [
        t"{answer} ({name}, {count:,})"
        for name, answers in context.tally.nonresponse_counts.items()
        for answer, count in answers.items()
    ]:
        inputs["Answers counted as unknown"] = t"{join_series(nonresponses, 12)}."
    return inputs
