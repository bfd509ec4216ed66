"""The one table of a summary: the main groups of each single attribute."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from evenhand.auditing.reporting.blocks import format_row_label, make_size_columns
from evenhand.auditing.reporting.columns import Column
from evenhand.auditing.reporting.findings import get_distance
from evenhand.auditing.reporting.group_tables import AttributeView, GroupRow, GroupTable
from evenhand.auditing.reporting.topics.base import Topic
from evenhand.auditing.reporting.topics.decisions import IMPACT_RATIO
from evenhand.messages import Text, format_count, join_series
from evenhand.report.document import Cell, Table
from evenhand.report.quantities import Quantity

# What accompanies each ratio or difference.
type Detail = Literal["intervals", "remarks"] | None


def build_overview(
    views: Sequence[AttributeView], topics: Sequence[Topic], max_row_count: int, *, detail: Detail
) -> Table:
    """Build the summary table of at most `max_row_count` groups. `views` has every stage of a funnel."""
    overall_views = [view for view in views if view.stage is None and not view.is_intersection]
    first_view = overall_views[0]
    # Columns can depend on an attribute's published groups, and all rows must have the same.
    columns = [column for topic in topics for column in topic.get_summary_columns(first_view)]
    columns = [make_size_columns(first_view)[-1], *first_view.unadjusted.select_columns(columns)]
    columns = columns[:1] if first_view.result.stages else columns
    flag_column = next((column for column in reversed(columns) if column.get_remark), IMPACT_RATIO)

    def get_table(view: AttributeView, column: Column) -> GroupTable:
        return view.primary if view.primary.select_columns([column]) else view.unadjusted

    def get_cell(view: AttributeView, key_name: str, column: Column) -> Cell:
        table = get_table(view, column)
        if (row := table.find_row(key_name)) is None:
            return None
        cell = table.get_cell(row, column)
        if detail == "intervals" and column.get_remark:
            return replace(cell, remark="")
        return replace(cell, low=None, high=None, remark=cell.remark if detail == "remarks" else "")

    # The attributes take turns, so that one with many groups leaves space for the others.
    ranks = {
        (view, row.key_name): rank
        for view in overall_views
        for rank, row in enumerate(_rank_rows(get_table(view, flag_column), flag_column))
    }
    selected = set(sorted(ranks, key=ranks.__getitem__)[:max_row_count])
    rows: list[list[Cell]] = []
    for view in overall_views:
        stage_views = [item for item in views if item.name == view.name] if view.result.stages else []
        for row in view.primary.rows:
            if (view, row.key_name) in selected:
                label = row.name if stage_views else format_row_label(view.primary, row, columns)
                cells = [get_cell(view, row.key_name, column) for column in columns]
                cells += [get_cell(stage_view, row.key_name, IMPACT_RATIO) for stage_view in stage_views]
                rows.append([view.label, label, *cells])

    headers: list[Text] = ["Attribute", "Group", *(column.header for column in columns)]
    title: Text = "Main results"
    if stages := first_view.result.stages:
        headers += [*(t"{stage}" for stage in stages), "Start to end"]
        title = "Impact ratio at each stage"
    if any(view.stratified for view in overall_views):
        title = t"{title}, stratified by {first_view.controls}"
        if labels := [view.label for view in overall_views if not view.stratified]:
            title = t"{title} except for {join_series(labels)}"
    if omitted_count := len(ranks) - len(selected):
        title = t"{title} (the full report has {format_count(omitted_count, 'more group')})"
    indices = [
        index
        for index in range(len(headers))
        if not rows or not all(_is_undefined(row[index]) for row in rows)
    ]
    rows = [[row[index] for index in indices] for row in rows]
    return Table(title, [headers[index] for index in indices], rows, label_column_count=2)


def _is_undefined(cell: Cell) -> bool:
    """Return whether `cell` has neither a value nor an interval, although it is not suppressed."""
    return isinstance(cell, Quantity) and not cell.is_suppressed and (cell.value, cell.low) == (None, None)


def _rank_rows(table: GroupTable, column: Column) -> list[GroupRow]:
    """Order the reference group first, then significant disadvantages by size, then the largest groups."""
    neutral_value = 1 if column.reference_line and column.reference_line.value else 0

    def get_sort_key(row: GroupRow) -> tuple[bool, float, float]:
        cell = table.get_cell(row, column)
        distance = get_distance(cell, neutral_value)
        # Low impact ratios and high relative risks are disadvantages. A difference in amounts can be either.
        disadvantage = -distance if column is IMPACT_RATIO else distance if neutral_value else abs(distance)
        return row is not table.reference, -max(disadvantage, 0), -row.sample_size

    return sorted(table.rows, key=get_sort_key)
