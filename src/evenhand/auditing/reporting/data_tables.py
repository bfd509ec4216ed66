"""The data sheets of a workbook: one row for each group, gap or limit, with the report's suppression."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import overload

from evenhand.auditing.reporting.blocks import iter_table_specs
from evenhand.auditing.reporting.coefficients import build_coefficient_table
from evenhand.auditing.reporting.columns import Column, format_header
from evenhand.auditing.reporting.group_tables import START_TO_END, AttributeView, GroupRow, GroupTable
from evenhand.auditing.reporting.topics.base import Topic
from evenhand.messages import format_text
from evenhand.report.document import Cell, Table
from evenhand.report.quantities import COUNT

type SheetRow = dict[str, Cell]

_LABEL_HEADERS = ("Stage", "Stratum", "Attribute", "Group", "Variable", "Term")
_COUNT = Column("count", COUNT, lambda group: group.n)
_PEOPLE = Column("people", COUNT, lambda group: group.person_count)


class LazyTables(Sequence[Table]):
    """Tables that are built on first use, since only a workbook needs them."""

    def __init__(self, build_tables: Callable[[], list[Table]]) -> None:
        self._build_tables = build_tables

    @cached_property
    def _tables(self) -> list[Table]:
        return self._build_tables()

    def __len__(self) -> int:
        return len(self._tables)

    @overload
    def __getitem__(self, index: int) -> Table: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Table]: ...
    def __getitem__(self, index: int | slice) -> Table | Sequence[Table]:
        return self._tables[index]


def build_data_tables(views: Sequence[AttributeView], topics: Sequence[Topic]) -> Iterator[Table]:
    """Yield the sheets of groups, gaps, strata and coefficients."""
    has_stages = any(view.stage is not None for view in views)
    groups, gaps, strata = list[SheetRow](), list[SheetRow](), list[SheetRow]()
    for view in views:
        labels: SheetRow = {"Stage": view.stage or START_TO_END} if has_stages else {}
        labels["Attribute"] = view.name
        unadjusted_columns = [_COUNT, *[_PEOPLE] * view.result.has_repeated_persons]
        stratified_columns: list[Column] = []
        for table, spec in iter_table_specs(view, topics):
            (stratified_columns if table.is_stratified else unadjusted_columns).extend(spec.columns)
        rows = _build_group_rows(view.unadjusted, unadjusted_columns)
        if view.stratified:
            for name, row in _build_group_rows(view.stratified, stratified_columns).items():
                rows[name] |= {
                    f"Stratified: {header}": cell for header, cell in row.items() if header != "Group"
                }
        groups += [labels | row for row in rows.values()]
        for stratum, table in view.strata.items():
            strata += [
                labels | {"Stratum": stratum} | row
                for row in _build_group_rows(table, unadjusted_columns).values()
            ]
        gaps += [
            labels
            | {
                "Statistic": format_header(gap.name, gap.unit),
                "Stratified": "yes" if table.is_stratified else "no",
                "Gap": value,
            }
            for table in filter(None, [view.unadjusted, view.stratified])
            for topic in topics
            for gap in topic.get_gaps()
            if (value := table.get_gap(gap)) is not None
        ]
    coefficients = [row for view in views for row in _iter_coefficient_rows(view)]
    rows_by_title = {"Groups": groups, "Gaps": gaps, "Strata": strata, "Coefficients": coefficients}
    for title, sheet_rows in rows_by_title.items():
        if sheet_rows:
            yield build_sheet(title, sheet_rows)


def build_sheet(title: str, rows: Iterable[SheetRow]) -> Table:
    """Build a table that has every column of `rows`, with the identifying columns first."""
    rows = list(rows)
    headers = dict.fromkeys(header for row in rows for header in row)
    labels = [header for header in _LABEL_HEADERS if header in headers]
    ordered_headers = [*labels, *(header for header in headers if header not in labels)]
    cells = [[row.get(header) for header in ordered_headers] for row in rows]
    return Table(title, ordered_headers, cells, label_column_count=len(labels))


def _iter_coefficient_rows(view: AttributeView) -> Iterator[SheetRow]:
    if regression := view.attribute.regression:
        table = build_coefficient_table(view, regression)
        for row in table.rows:
            yield {"Attribute": view.name, **dict(zip(map(format_text, table.headers), row, strict=True))}


def _build_group_rows(table: GroupTable, columns: Sequence[Column]) -> dict[str, SheetRow]:
    columns_by_header = {format_text(column.header): column for column in table.select_columns(columns)}
    reference = table.reference.key_name if table.reference else None

    def build_row(row: GroupRow) -> SheetRow:
        status = (
            "suppressed"
            if row.group is None
            else "excluded"
            if row.is_excluded
            else ""
            if row.is_eligible
            else "small group"
        )
        cells = {header: table.get_cell(row, column) for header, column in columns_by_header.items()}
        return {"Group": row.key_name, "Reference": reference, "Status": status, **cells}

    return {row.key_name: build_row(row) for row in table.rows}
