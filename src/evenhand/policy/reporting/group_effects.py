"""A policy's effect on each group and on each metric's gap."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from evenhand.messages import Text, capitalize_first, join_series, join_text
from evenhand.policy.reporting.redaction import GroupRow, RedactedSummary, Stage
from evenhand.report.charts import IntervalChart, IntervalRow
from evenhand.report.document import Block, Cell, Finding, Section, Table
from evenhand.report.quantities import Quantity

STAGE_LABELS: dict[Stage, str] = {"before": "current model", "after": "this policy"}
_STAGE_NAMES: dict[Stage, str] = {"before": "the current model", "after": "this policy"}
_CHANGE_LABELS = {
    "gained": "Gain a favorable decision",
    "lost": "Lose a favorable decision",
    "changed": "Class changed",
    "raised": "Score raised",
    "lowered": "Score lowered",
}
_MIN_REPORTED_WIDENING = 0.02
_MAX_PLOTTED_GROUPS = 15
_MAX_NAMED_GROUPS = 3
_MAX_SUMMARY_ROWS = 12
_MAX_SIDE_BY_SIDE_ATTRIBUTES = 3


def describe_transition(before: Quantity, after: Quantity) -> Text:
    """Return a predicate such as "falls from 9.0% to 4.0%". Values that print alike are named once."""
    if before.value is None or after.value is None:
        return t"is {after}"
    if before.format_value() == after.format_value():
        return t"stays at {after}"
    start = replace(before, unit=replace(before.unit, name=""))  # the unit is named once, at the end
    return t"{'rises' if after.value > before.value else 'falls'} from {start} to {after}"


def select_summary_statistics(cells: RedactedSummary, limited_metrics: Sequence[str]) -> list[str]:
    """Select as many statistics as fit in the summary's table of gaps, starting with the limited ones."""
    attribute_count = len(cells.summary.attributes)
    rows_per_statistic = attribute_count if attribute_count > _MAX_SIDE_BY_SIDE_ATTRIBUTES else 1
    names = sorted(cells.statistic_names, key=lambda name: name not in limited_metrics)
    return names[: max(1, _MAX_SUMMARY_ROWS // rows_per_statistic)]


def build_gap_table(cells: RedactedSummary, statistic_names: Sequence[str]) -> Table:
    """Tabulate the gap in each of `statistic_names`, before and after, for every attribute."""
    attributes, stages = list(cells.summary.attributes), cells.stages
    unit = "" if cells.summary.output == "score" else ", in percentage points"
    title = f"Gap between the highest and the lowest group{unit}"
    notes: list[Text] = []
    if not all(row.is_comparable for name in attributes for row in cells.groups[name]):
        notes.append("Groups with fewer than 50 people and under 5% of the total are omitted.")
    notes += _iter_strata_notes(cells)
    labels = {name: _get_label(cells, name, capitalize=True) for name in statistic_names}
    rows: list[list[Cell]]
    if len(attributes) > _MAX_SIDE_BY_SIDE_ATTRIBUTES:
        rows = [
            [attribute, label, *(cells.get_gap(attribute, name, stage) for stage in stages)]
            for attribute in attributes
            for name, label in labels.items()
        ]
        headers = ["Attribute", "Metric", *(capitalize_first(STAGE_LABELS[stage]) for stage in stages)]
        return Table(title, headers, rows, join_text(notes), label_column_count=2)
    columns = [(attribute, stage) for attribute in attributes for stage in stages]
    rows = [
        [label, *(cells.get_gap(attribute, name, stage) for attribute, stage in columns)]
        for name, label in labels.items()
    ]
    stage_headers = (t"By {attribute}, {STAGE_LABELS[stage]}" for attribute, stage in columns)
    return Table(title, ["Metric", *stage_headers], rows, join_text(notes))


def build_widening_findings(cells: RedactedSummary) -> list[Finding]:
    """Name the metrics whose gap the policy widens, largest increase first, in at most one finding."""
    if cells.summary.output == "score":
        return []
    # The two rates are complements, so they have the same gap.
    has_duplicate = "false_negative_rate" in cells.statistic_names
    names = [name for name in cells.statistic_names if not (has_duplicate and name == "true_positive_rate")]
    increases: list[tuple[float, Text]] = []
    for attribute in cells.summary.attributes:
        for name in names:
            before, after = (cells.get_gap(attribute, name, stage) for stage in STAGE_LABELS)
            if before.value is None or after.value is None:
                continue
            if (increase := after.value - before.value) >= _MIN_REPORTED_WIDENING:
                subject = t"The {_get_label(cells, name)} gap by {attribute}"
                extremes = _describe_extreme_groups(cells, attribute, name)
                increases.append((increase, t"{subject} {describe_transition(before, after)}: {extremes}."))
    if not increases:
        return []
    sentences = [sentence for _, sentence in sorted(increases, key=lambda item: -item[0])]
    headline = f"The policy widens {'a gap' if len(sentences) == 1 else 'some gaps'}."
    return [Finding("adverse", headline, join_text(sentences[:2]), join_text(sentences[2:]))]


def _sort_groups(cells: RedactedSummary, attribute: str, name: str, stage: Stage) -> list[GroupRow]:
    """Return the comparable groups that are published, by increasing value of the statistic `name`."""
    values = [
        (value, row)
        for row in cells.groups[attribute]
        if row.is_comparable and (value := cells.get_statistic(row, name, stage).value) is not None
    ]
    return [row for _, row in sorted(values, key=lambda item: item[0])]


def _describe_extreme_groups(cells: RedactedSummary, attribute: str, name: str) -> Text:
    lowest, *_, highest = _sort_groups(cells, attribute, name, "after")
    low, high = (cells.get_statistic(row, name, "after") for row in (lowest, highest))
    return t"the rate is now {high} for {highest.label} and {low} for {lowest.label}"


def iter_gap_findings(cells: RedactedSummary, limited_metrics: Sequence[str]) -> Iterator[Finding]:
    """State, for each attribute, how the main gap changes, and which groups were furthest apart."""
    names = [name for name in limited_metrics if name in cells.statistic_names] or cells.statistic_names
    first_stage = cells.stages[0]
    for attribute in cells.summary.attributes:
        gaps = {name: cells.get_gap(attribute, name, first_stage).value for name in names}
        if not (defined_gaps := {name: gap for name, gap in gaps.items() if gap is not None}):
            continue
        name = max(defined_gaps, key=defined_gaps.__getitem__)
        before, after = (cells.get_gap(attribute, name, stage) for stage in STAGE_LABELS)
        if after.value is None:
            continue
        sorted_groups = _sort_groups(cells, attribute, name, first_stage)
        label = _get_label(cells, name)
        lowest, highest = sorted_groups[0], sorted_groups[-1]
        lowest_change, highest_change = (
            describe_transition(*(cells.get_statistic(row, name, stage) for stage in STAGE_LABELS))
            for row in (lowest, highest)
        )
        yield Finding(
            "info",
            t"By {attribute}, the {label} gap {describe_transition(before, after)}.",
            t"For {lowest.label}, the {label} {lowest_change}. For {highest.label}, it {highest_change}.",
            f"These groups are furthest apart under {_STAGE_NAMES[first_stage]}."
            if len(sorted_groups) > 2
            else "",
        )


def describe_largest_changes(cells: RedactedSummary) -> Text:
    """Name the groups of the most detailed table in which the most people lose and gain."""
    if not cells.groups:
        return ""
    rows = list(cells.groups.values())[-1]
    sentences = []
    for change, verb in (("lost", "lose"), ("gained", "gain")):
        proportions = [(cells.get_change(row, change), row) for row in rows]
        proportions.sort(key=lambda item: -(item[0].value or 0) * item[1].change.rows)
        groups = [
            t"{row.label} ({proportion} of the group)"
            for proportion, row in proportions[:_MAX_NAMED_GROUPS]
            if (proportion.value or 0) * row.change.rows >= 0.5
        ]
        if groups:
            sentences.append(t"The most people who {verb} one are in {join_series(groups)}.")
    return join_text(sentences)


def iter_group_sections(cells: RedactedSummary) -> Iterator[Section]:
    """Yield a section for each attribute and each intersection."""
    for name, rows in cells.groups.items():
        if rows:
            yield Section(t"Results by {cells.get_title(name)}", list(_iter_group_blocks(cells, name, rows)))


def _iter_group_blocks(cells: RedactedSummary, name: str, rows: list[GroupRow]) -> Iterator[Block]:
    is_inferred, title = name in cells.settings.inferred, cells.get_title(name)
    first_statistic, *other_statistics = rows[0].change.after
    changes = list(rows[0].change.changed or ())
    notes = list(_iter_strata_notes(cells))
    if is_inferred:
        notes.append("The true groups are unknown, so every value is an estimate.")

    def build_table(statistic: str, change_names: Sequence[str], note: Text) -> Table:
        table_rows: list[list[Cell]] = [
            [
                row.label,
                cells.get_size(row),
                *(cells.get_statistic(row, statistic, stage) for stage in cells.stages),
                *(cells.get_change(row, change) for change in change_names),
            ]
            for row in rows
        ]
        headers = [title, "Estimated people" if is_inferred else "People"]
        headers += [capitalize_first(STAGE_LABELS[stage]) for stage in cells.stages]
        headers += [_CHANGE_LABELS.get(change, change) for change in change_names]
        return Table(t"{_get_label(cells, statistic, capitalize=True)} by {title}", headers, table_rows, note)

    yield build_table(first_statistic, changes, join_text(notes))
    if name in cells.summary.attributes:
        yield from _iter_group_charts(cells, name, rows, first_statistic)
    for statistic in other_statistics:
        note = ""
        if cells.get_imputed_fraction(statistic):
            note = "Estimated outcomes are counted as if known. The true rates may be very different."
        elif cells.needs_outcomes(statistic) and cells.summary.missing_outcomes:
            note = "These rates are among the people who have an outcome."
        yield build_table(statistic, (), note)


def _iter_group_charts(
    cells: RedactedSummary, name: str, rows: list[GroupRow], statistic: str
) -> Iterator[IntervalChart]:
    visible_rows = [row for row in rows if cells.get_statistic(row, statistic, "after").value is not None]
    largest_rows = sorted(visible_rows, key=lambda row: -row.change.rows)[:_MAX_PLOTTED_GROUPS]
    chart_rows = [
        IntervalRow(t"{row.label}, {STAGE_LABELS[stage]}", cells.get_statistic(row, statistic, stage))
        for row in largest_rows
        for stage in cells.stages
    ]
    if chart_rows:
        note = f"The {len(largest_rows)} largest groups." if len(largest_rows) < len(visible_rows) else ""
        title = t"{_get_label(cells, statistic, capitalize=True)} by {name}"
        yield IntervalChart(title, chart_rows, note=note, includes_zero=cells.summary.output != "score")


def _iter_strata_notes(cells: RedactedSummary) -> Iterator[Text]:
    if controls := cells.settings.controls:
        yield t"These values pool all strata of {join_series(controls)}; the limits apply within each."


def _get_label(cells: RedactedSummary, name: str, *, capitalize: bool = False) -> Text:
    if cells.summary.output == "class":
        return t'"{name}" class rate'
    label = "mean score" if cells.summary.output == "score" else name.replace("_", " ")
    label = f"estimated {label}" if cells.get_imputed_fraction(name) else label
    return capitalize_first(label) if capitalize else label
