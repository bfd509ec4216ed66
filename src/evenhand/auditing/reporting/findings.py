"""The order of an audit's findings, and the findings that several kinds of audit share."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

from evenhand.auditing.reporting.columns import Column, Gap
from evenhand.auditing.reporting.group_tables import AttributeView, GroupRow, GroupTable
from evenhand.messages import Parameter, Text, format_count, join_series, join_text
from evenhand.report.document import Finding
from evenhand.report.quantities import Quantity

MORE_DATA_STEP = "Where a result is inconclusive, collect more data or merge the smallest groups."
MISSING_OUTCOMES_STEP = (
    t"Collect the missing outcomes. If they are missing at random, set "
    t"{Parameter('missing_outcomes', 'random')}."
)
MISSING_ERRORS_EXPLANATION = "Some outcomes are missing, and the errors in those rows could be of any size."
FINDING_ORDER = (
    "Findings that need attention come first, and larger disparities before smaller ones. Each leads with "
    "the group whose disparity is shown most clearly. An intersection is listed only if it needs attention, "
    "and comes last if one of its attributes already does."
)
_MAX_LISTED_GROUPS = 3


class Priority(IntEnum):
    """The subject of a finding, from the most to the least important."""

    WARNING = 0
    DISPARITY = 1
    MODEL_ERROR = 2
    NOT_SIGNIFICANT = 3
    SINGLE_STRATUM = 4


@dataclass(frozen=True)
class RankedFinding:
    """A finding with its sort keys. `magnitude` is comparable among findings of one `priority`."""

    finding: Finding
    priority: Priority = Priority.DISPARITY
    magnitude: float = 0
    next_steps: Sequence[Text] = ()

    @property
    def is_adverse(self) -> bool:
        """Whether the finding needs attention."""
        return self.finding.severity == "adverse"


def sort_findings(findings: Sequence[tuple[AttributeView, RankedFinding]]) -> list[RankedFinding]:
    """Sort `findings` as `FINDING_ORDER` describes."""
    adverse_attributes = {
        view.name for view, ranked in findings if ranked.is_adverse and not view.is_intersection
    }

    def get_sort_key(item: tuple[AttributeView, RankedFinding]) -> tuple[float, ...]:
        view, ranked = item
        is_repetition = view.is_intersection and not adverse_attributes.isdisjoint(view.attribute.of)
        return is_repetition, not ranked.is_adverse, view.is_intersection, ranked.priority, -ranked.magnitude

    sorted_findings = sorted(findings, key=get_sort_key)
    return [ranked for view, ranked in sorted_findings if ranked.is_adverse or not view.is_intersection]


def is_above(quantity: Quantity | None, value: float) -> bool:
    """Return whether the whole confidence interval of `quantity` is above `value`."""
    return quantity is not None and quantity.low is not None and quantity.low > value


def is_below(quantity: Quantity | None, value: float) -> bool:
    """Return whether the whole confidence interval of `quantity` is below `value`."""
    return quantity is not None and quantity.high is not None and quantity.high < value


def get_distance(quantity: Quantity, value: float = 0) -> float:
    """Return the nearest confidence bound minus `value`, or 0 if the interval contains `value`."""
    bound = (
        quantity.low if is_above(quantity, value) else quantity.high if is_below(quantity, value) else None
    )
    return 0 if bound is None else bound - value


def list_groups(table: GroupTable, rows: Sequence[GroupRow], column: Column) -> Text:
    """List the first few `rows`, each with its value in `column`."""
    return join_series((t"{row.name} ({table.get_cell(row, column)})" for row in rows), _MAX_LISTED_GROUPS)


def describe_small_group(row: GroupRow) -> Text:
    """Return a sentence on the size of a group that is too small to take part in gaps."""
    if row.is_eligible:
        return ""
    return t"{row.name} is a small group of {format_count(round(row.sample_size), 'person', 'people')}."


def describe_imprecision(view: AttributeView) -> str:
    """Return the cause of wide intervals, if the groups are not observed."""
    if not set(view.attribute.of).isdisjoint(view.result.probabilities or ()):
        return "The probabilities distinguish the groups too weakly for this many rows."
    return "This much randomization needs more rows." if view.attribute.reconstructed else ""


def describe_range(table: GroupTable, column: Column) -> Text:
    """Return the lowest and the highest value of `column` with their groups, if two groups have one."""
    if len(rows := list(table.get_values(column))) < 2:
        return ""
    lowest, highest = (t"{table.get_cell(row, column)} for {row.name}" for row in (rows[0], rows[-1]))
    return t"The {column.name} ranges from {lowest} to {highest}."


def report_missing_comparison(view: AttributeView, table: GroupTable, column: Column) -> RankedFinding:
    """Explain why no group of `table` can be compared with a reference group."""
    next_steps: list[Text] = []
    if len(table.shown_rows) < len(table.rows):
        reason = "Comparisons with a reference group depend on suppressed results."
        next_steps = [t"To show suppressed comparisons, combine small groups with {Parameter('merge')}."]
    elif table.is_stratified:
        reason = "No two groups have an estimate in the same strata."
    elif sum(row.is_eligible for row in table.rows) < 2:
        reason = "There are fewer than two groups of sufficient size."
    elif len(table.get_values(column)) < 2:
        reason = "Fewer than two groups have an estimate."
    else:
        reason = "The comparison with the reference group is undefined."
    body = join_text([reason, describe_imprecision(view), describe_range(view.unadjusted, column)])
    finding = Finding("inconclusive", t"Groups cannot be compared by {view.subject}.", body)
    return RankedFinding(finding, Priority.NOT_SIGNIFICANT, next_steps=next_steps)


def find_unequal_values(
    view: AttributeView, table: GroupTable, column: Column, priority: Priority, next_step: Text
) -> Iterator[RankedFinding]:
    """Report the two groups whose values of `column` differ most clearly, if any differ significantly.

    Without a published gap, the difference counts as significant if the two intervals do not overlap.
    """
    cells = {row: table.get_cell(row, column) for row in table.get_values(column)}
    if len(cells) < 2:
        return
    # The extreme values may be those of small groups, whose difference is not the significant one.
    high_row = max(list(cells)[1:], key=lambda row: _get_bound(cells[row].low, -math.inf))
    lower_rows = list(cells)[: list(cells).index(high_row)]
    low_row = min(lower_rows, key=lambda row: _get_bound(cells[row].high, math.inf))
    lowest, highest = cells[low_row], cells[high_row]
    gap = table.get_gap(column.gap) if column.gap else None
    if gap is not None and gap.value is not None:
        subject = "The gap" if len(cells) == 2 else "Across all the groups, the gap"
        is_significant = is_above(gap, 0)
        body = t"{subject} is {gap:ci}, which is statistically significant."
    else:
        is_significant = lowest.high is not None and is_above(highest, lowest.high)
        body = t"Their confidence intervals do not overlap, so the difference is statistically significant."
    if is_significant:
        qualifier = t", stratified by {view.controls}" if table.is_stratified else ""
        headline = (
            t"By {view.subject}{qualifier}, the {column.name} is higher for {high_row.name} than for "
            t"{low_row.name}: {highest} against {lowest}."
        )
        magnitude = (highest.value or 0) - (lowest.value or 0)
        yield RankedFinding(Finding("adverse", headline, body), priority, magnitude, [next_step])


def _get_bound(bound: float | None, default: float) -> float:
    return default if bound is None else bound


def find_unequal_strata(
    view: AttributeView, gap: Gap, column: Column | None = None
) -> Iterator[RankedFinding]:
    """Report the strata that have a significant `gap` of their own, which averaging can cancel.

    `column` is the statistic behind the gap. If it is given, the group with its lowest value is named.
    """
    if view.is_intersection or view.stage is not None:
        return
    gaps = {
        name: value
        for name, table in view.strata.items()
        if (value := table.get_gap(gap)) and value.value is not None
    }
    names = sorted(
        (name for name in gaps if is_above(gaps[name], 0)), key=lambda name: -(gaps[name].value or 0)
    )

    def describe_stratum(name: str) -> Text:
        lowest_row = next(iter(view.strata[name].get_values(column)), None) if column else None
        lowest = t", lowest for {lowest_row.name}" if lowest_row else ""
        return t"{view.format_stratum_name(name)} ({gaps[name]}{lowest})"

    if names:
        strata = join_series(map(describe_stratum, names), _MAX_LISTED_GROUPS)
        headline = (
            t"By {view.subject}, the {gap.name} is statistically significant in {len(names)} of "
            t"the {format_count(len(gaps), 'stratum', 'strata')} that have enough people to compare."
        )
        false_positive_rate = f"{1 - view.result.confidence:.0%}"
        body = t"The largest unadjusted gaps are in {strata}." if names[1:] else t"That stratum is {strata}."
        detail = (
            f"Each stratum is tested separately, so up to {false_positive_rate} could be significant by "
            f"chance."
        )
        next_step = t"Review the results in {view.format_stratum_name(names[0])}."
        yield RankedFinding(
            Finding("info", headline, body, detail), Priority.SINGLE_STRATUM, next_steps=[next_step]
        )


def find_biased_predictions(
    view: AttributeView, column: Column, subject: str, next_step: Text, tolerance: float = 0
) -> Iterator[RankedFinding]:
    """Report the groups whose mean error in `column` differs significantly from 0.

    The finding needs attention only if an error is shown to exceed `tolerance`.
    """
    table = view.unadjusted
    errors = {row: table.get_cell(row, column) for row in table.get_values(column)}
    distances = {row: get_distance(error) for row, error in errors.items()}
    if rows := sorted(filter(distances.get, distances), key=lambda row: -abs(distances[row])):
        row, *others = rows
        headline = (
            t"By {view.subject}, the {subject} are too {'high' if distances[row] > 0 else 'low'} on average "
            t"for {row.name}."
        )
        body = [
            t"The {column.name} is {errors[row]:ci}, which is statistically significant.",
            t"Other groups with a significant error: {list_groups(table, others, column)}." if others else "",
        ]
        finding = Finding("adverse" if abs(distances[row]) > tolerance else "info", headline, join_text(body))
        yield RankedFinding(finding, Priority.MODEL_ERROR, next_steps=[next_step])
