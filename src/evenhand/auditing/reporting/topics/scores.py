"""Scores without a threshold: selection rates at every cutoff, AUC and calibration."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from evenhand.auditing.reporting.columns import SIGNED_POINTS, Column, Gap, TableSpec
from evenhand.auditing.reporting.findings import (
    Priority,
    RankedFinding,
    find_biased_predictions,
    find_unequal_strata,
    find_unequal_values,
    is_above,
    report_missing_comparison,
)
from evenhand.auditing.reporting.group_tables import AttributeView, GroupRow, GroupTable
from evenhand.auditing.reporting.topics.base import Topic
from evenhand.auditing.reporting.topics.error_rates import REVIEW_ERRORS_STEP
from evenhand.auditing.results import GroupComparison
from evenhand.messages import Text
from evenhand.report.charts import Axis, Point, Series, XYChart
from evenhand.report.document import Block, Cell, Finding, Table
from evenhand.report.quantities import COUNT, DECIMAL, PERCENT, POINTS, Quantity, Unit

_MAX_SERIES_COUNT = 6
_CUTOFF_ROW_COUNT = 10
_CALIBRATION_TOLERANCE = 0.02
_CUTOFF_GAP = Gap("any_cutoff", "largest gap in selection rate at any cutoff", POINTS)
_AUC_GAP = Gap("auc", "gap in AUC", DECIMAL, uses_outcomes=True)
_AUC = Column("AUC", DECIMAL, lambda group: group.auc, uses_outcomes=True, gap=_AUC_GAP)
_CALIBRATION = Column("calibration error", SIGNED_POINTS, lambda group: group.calibration, uses_outcomes=True)
_THRESHOLD_STEP = "Repeat the audit at the threshold that is used for decisions, to obtain impact ratios."


class Cutoff(NamedTuple):
    """One threshold, with the column of the groups' selection rates at it and their gap."""

    score: float
    rate: Column
    gap: Quantity


class ScoreTopic(Topic):
    """The distribution of scores in each group, and how well they predict outcomes."""

    def get_tables(self, view: AttributeView) -> Sequence[TableSpec]:
        return [TableSpec("Scores", [_AUC, _CALIBRATION], charted=[_AUC])]

    def get_summary_columns(self, view: AttributeView) -> Sequence[Column]:
        return [_AUC, _CALIBRATION]

    def get_gaps(self) -> Sequence[Gap]:
        return [_CUTOFF_GAP, _AUC_GAP]

    def build_findings(self, view: AttributeView) -> Iterator[RankedFinding]:
        table = view.primary
        cutoffs = _select_cutoffs(view)
        widest = max(cutoffs, key=lambda cutoff: _get_range(table, cutoff.rate), default=None)
        if widest is None or len(rows := list(table.get_values(widest.rate))) < 2:
            yield report_missing_comparison(view, table, _AUC)
            return
        lowest, highest = (table.get_cell(row, widest.rate) for row in (rows[0], rows[-1]))
        qualifier = t", stratified by {view.controls}" if table.is_stratified else ""
        headline = (
            t"By {view.subject}{qualifier}, a cutoff of {widest.score:.6g} selects {lowest} of "
            t"{rows[0].name} and {highest} of {rows[-1].name}."
        )
        gap = table.get_gap(_CUTOFF_GAP)
        if gap is None or gap.value is None:
            yield RankedFinding(Finding("inconclusive", headline, "The gap among all groups is suppressed."))
        else:
            conclusion = "statistically significant" if is_above(gap, 0) else "not statistically significant"
            body = t"The {_CUTOFF_GAP.name} is {gap:ci}, which is {conclusion}."
            finding = Finding("adverse" if is_above(gap, 0) else "info", headline, body)
            yield RankedFinding(finding, magnitude=gap.value, next_steps=[_THRESHOLD_STEP])
        yield from find_unequal_strata(view, _CUTOFF_GAP)
        if not view.is_intersection:
            yield from find_unequal_values(
                view, view.unadjusted, _AUC, Priority.MODEL_ERROR, REVIEW_ERRORS_STEP
            )
            yield from find_biased_predictions(
                view, _CALIBRATION, "scores", REVIEW_ERRORS_STEP, _CALIBRATION_TOLERANCE
            )

    def build_blocks(self, view: AttributeView) -> Iterator[Block]:
        yield from _build_cutoff_blocks(view)
        if not view.is_intersection:
            yield from _build_calibration_blocks(view)

    def describe_method(self) -> Mapping[str, Text]:
        return {
            "Calibration error": "A group's mean score minus its rate of positive outcomes.",
            "Cutoffs": "A cutoff selects the scores at or above it. The confidence intervals of the gaps "
            "hold at all cutoffs simultaneously.",
        }


def _get_range(table: GroupTable, column: Column) -> float:
    values = table.get_values(column).values()
    return max(values, default=0) - min(values, default=0)


def _select_cutoffs(view: AttributeView) -> list[Cutoff]:
    """Return evenly spaced cutoffs, and the one at which the published groups differ most."""
    table = view.primary
    comparison: GroupComparison = view.attribute.within_strata or view.attribute

    def make_rate_column(index: int) -> Column:
        return Column(
            "selection rate", PERCENT, lambda group: (group.selection_rates or [None] * (index + 1))[index]
        )

    candidates = [
        Cutoff(item.cutoff, make_rate_column(index), table.redact_gap(item.gap, POINTS))
        for index, item in enumerate(comparison.cutoffs or ())
    ]
    # If no published group's rate falls after a cutoff, that cutoff is the score of a suppressed person.
    rates = [[table.get_cell(row, item.rate).value or 0 for row in table.shown_rows] for item in candidates]
    next_rates = [*rates[1:], [0] * len(table.shown_rows)]
    cutoffs = [
        item
        for item, current, following in zip(candidates, rates, next_rates, strict=False)
        if current != following
    ][1:]
    if not cutoffs:
        return []
    widest_index = max(range(len(cutoffs)), key=lambda index: _get_range(table, cutoffs[index].rate))
    indices = {*range(0, len(cutoffs), max(len(cutoffs) // _CUTOFF_ROW_COUNT, 1)), widest_index}
    return [cutoffs[index] for index in sorted(indices)]


def _select_largest_rows(table: GroupTable) -> list[GroupRow]:
    rows = [row for row in table.shown_rows if row.is_eligible]
    return sorted(rows, key=lambda row: -row.sample_size)[:_MAX_SERIES_COUNT]


def _build_cutoff_blocks(view: AttributeView) -> Iterator[Block]:
    table = view.primary
    if not (cutoffs := _select_cutoffs(view)):
        return
    # The groups that a finding quotes are listed even if they are not among the largest.
    widest = max(cutoffs, key=lambda cutoff: _get_range(table, cutoff.rate))
    ordered_rows = list(table.get_values(widest.rate))
    rows = list(dict.fromkeys([*ordered_rows[:1], *ordered_rows[-1:], *_select_largest_rows(table)]))
    rows = sorted(rows[:_MAX_SERIES_COUNT], key=table.rows.index)
    qualifier = t", stratified by {view.controls}" if table.is_stratified else ""
    title = t"Selection rate at each cutoff by {view.subject}{qualifier}"
    if rows and not view.is_intersection:
        series = [
            Series(row.name, [Point(item.score, table.get_cell(row, item.rate)) for item in cutoffs])
            for row in rows
        ]
        score_unit = Unit.from_magnitude(cutoffs[-1].score)
        yield XYChart(
            title, Axis("Cutoff", score_unit), Axis("Selection rate", PERCENT, includes_zero=True), series
        )
    table_rows: list[list[Cell]] = [
        [row.name, *(table.get_cell(row, item.rate) for item in cutoffs)] for row in rows
    ]
    table_rows.append(["Gap (points)", *(item.gap for item in cutoffs)])
    headers = ["Group", *(f"{item.score:.6g}" for item in cutoffs)]
    yield Table(title, headers, table_rows, "Each column is a cutoff. Gaps include any unlisted groups.")


def _build_calibration_blocks(view: AttributeView) -> Iterator[Block]:
    table, series, table_rows = view.unadjusted, list[Series](), list[list[Cell]]()
    for row in _select_largest_rows(table):
        if row.group is None or not table.is_shown(row, uses_outcomes=True):
            continue
        bins = row.group.calibration_curve or []
        # A single omitted bin would follow from the others and the calibration, so at least two are omitted.
        small_count = sum(
            view.redaction.outcomes.is_suppressed(sample_size=item.person_count) for item in bins
        )
        omitted_bins = sorted(bins, key=lambda item: item.person_count)[
            : max(small_count, 2) if small_count else 0
        ]
        points = []
        for item in bins:
            if item not in omitted_bins and item.outcome_rate.value is not None:
                score = table.to_quantity(item.mean_score, DECIMAL)
                rate = table.to_quantity(item.outcome_rate, PERCENT)
                points.append(Point(score.value or 0, rate))
                table_rows.append([row.name, score, Quantity(item.person_count, COUNT), rate])
        series += [Series(row.name, points)] if points else []
    if series:
        title = t"Calibration by {view.subject}"
        yield XYChart(
            title, Axis("Mean score", DECIMAL), Axis("Outcome rate", PERCENT, includes_zero=True), series
        )
        yield Table(title, ["Group", "Mean score", "People", "Outcome rate"], table_rows)
