"""The tables and charts of groups, built from any topic's columns."""

from collections.abc import Iterator, Sequence
from itertools import product

from evenhand.auditing.reporting.columns import Column, Gap, TableSpec, format_header
from evenhand.auditing.reporting.group_tables import AttributeView, GroupRow, GroupTable
from evenhand.auditing.reporting.topics.base import Topic
from evenhand.messages import Text, format_count, join_text
from evenhand.report.charts import IntervalChart, IntervalRow
from evenhand.report.document import Block, Cell, Table
from evenhand.report.quantities import COUNT, PERCENT, Quantity

_MAX_CHART_ROW_COUNT = 20
_MAX_UNSORTED_ROW_COUNT = 8  # so few keep their own order, as age bands should
_MAX_RATIO_AXIS_VALUE = 3


def make_size_columns(view: AttributeView) -> list[Column]:
    """Create the columns of each group's people, and of its rows if people repeat."""
    name = "estimated people" if view.attribute.reconstructed else "people"
    if not view.result.has_repeated_persons:
        return [Column(name, COUNT, lambda group: group.n)]
    return [
        Column("rows", COUNT, lambda group: group.n),
        Column(name, COUNT, lambda group: group.person_count),
    ]


def format_row_label(table: GroupTable, row: GroupRow, columns: Sequence[Column]) -> Text:
    """Return the group's name with its role in the comparison."""
    if row is table.reference and any(column.scope == "reference" for column in columns):
        return t"{row.name} (reference)"
    if row.group is None or row.is_eligible:
        return row.name
    return t"{row.name} ({'excluded' if row.is_excluded else 'small group'})"


def iter_table_specs(view: AttributeView, topics: Sequence[Topic]) -> Iterator[tuple[GroupTable, TableSpec]]:
    """Yield each table of `view` that has a column which the audit computes."""
    for topic in topics:
        specs = [(view.unadjusted, spec) for spec in topic.get_tables(view)]
        if view.stratified:
            specs += [(view.stratified, spec) for spec in topic.get_stratified_tables(view)]
        yield from ((table, spec) for table, spec in specs if table.select_columns(spec.columns))


def build_attribute_blocks(view: AttributeView, topics: Sequence[Topic]) -> Iterator[Block]:
    """Yield the charts and tables of one attribute. A funnel's stages and intersections get no charts."""
    for table, spec in iter_table_specs(view, topics):
        if spec.is_supplementary and (view.is_intersection or view.result.stages or view.stage is not None):
            continue
        yield _build_group_table(view, table, spec)
        if not view.is_intersection and (view.stage is None or table is view.primary):
            yield from build_charts(view, table, spec.charted[-1:] if view.stage else spec.charted)
    for topic in topics:
        yield from topic.build_blocks(view)


def build_charts(
    view: AttributeView, table: GroupTable, columns: Sequence[Column]
) -> Iterator[IntervalChart]:
    """Yield a chart of each of `columns` in which at least two groups have a value."""
    for column in table.select_columns(columns):
        values = table.get_values(column, table.shown_rows)
        if len(values) < 2:
            continue
        cells = {row: table.get_cell(row, column) for row in table.shown_rows if row in values}
        rows, note = list(cells), ""
        if len(rows) > _MAX_UNSORTED_ROW_COUNT:
            # Flagged groups are kept before larger ones, so that the chart agrees with the findings.
            rows.sort(key=lambda row: (row is not table.reference, not cells[row].remark, -row.sample_size))
            omitted_count = len(rows[_MAX_CHART_ROW_COUNT:])
            rows = sorted(rows[:_MAX_CHART_ROW_COUNT], key=values.__getitem__)
            note = "Groups are sorted by the value shown."
            note += f" The table has {format_count(omitted_count, 'more group')}." if omitted_count else ""
        is_ratio = column.reference_line is not None and column.reference_line.value > 0
        yield IntervalChart(
            _format_title(view, table, column.header),
            [IntervalRow(row.name, cells[row]) for row in rows],
            column.reference_line,
            join_text([_describe_reference(table) if column.scope == "reference" else "", note]),
            includes_zero=column.reference_line is not None or column.unit is PERCENT,
            max_bound=_MAX_RATIO_AXIS_VALUE if is_ratio else float("inf"),
        )


def build_strata_table(view: AttributeView, topic: Topic) -> Table:
    """Build the table of each stratum's groups, with their main gap."""
    first_table = next(iter(view.strata.values()))
    columns = [*make_size_columns(view), *first_table.select_columns(topic.get_summary_columns(view))]
    gap = topic.get_gaps()[0]
    rows: list[list[Cell]] = [
        [
            view.format_stratum_name(stratum),
            format_row_label(table, row, columns),
            *(table.get_cell(row, column) for column in columns),
            table.get_gap(gap) if row is table.rows[0] else None,
        ]
        for stratum, table in view.strata.items()
        for row in table.rows
    ]
    headers = [
        "Stratum",
        "Group",
        *(column.header for column in columns),
        format_header("gap in the stratum", gap.unit),
    ]
    note = t"Comparisons are within each stratum, and unadjusted. The last column is the {gap.name}."
    return Table(t"Each {view.controls} by {view.subject}", headers, rows, note, label_column_count=2)


def build_gap_table(views: Sequence[AttributeView], gaps: Sequence[Gap]) -> Table:
    """Build the table of every gap of `views`."""
    has_strata = any(view.result.controls for view in views)
    rows: list[list[Cell]] = []
    for view, gap in product(views, gaps):
        if (value := view.unadjusted.get_gap(gap)) is not None:
            rows.append([view.subject, format_header(gap.name, gap.unit), value])
            if has_strata:
                rows[-1].append(view.stratified.get_gap(gap) if view.stratified else None)
    headers = ["Attribute", "Statistic", "Whole sample"] + ["Stratified"] * has_strata
    note = "A gap is the highest group's value minus the lowest's, without small and excluded groups."
    return Table("Gaps between groups", headers, rows, note, label_column_count=2)


def _format_title(view: AttributeView, table: GroupTable, title: Text) -> Text:
    qualifier = t", stratified by {view.controls}" if table.is_stratified else ""
    return t"{title} by {view.subject}{qualifier}"


def _describe_reference(table: GroupTable) -> Text:
    if table.reference:
        return t"The reference group is {table.reference.name}."
    return "Comparisons with the reference group are suppressed." if table.is_reference_suppressed else ""


def _build_group_table(view: AttributeView, table: GroupTable, spec: TableSpec) -> Table:
    columns = [*make_size_columns(view), *table.select_columns(spec.columns)]

    def get_cell(row: GroupRow, column: Column) -> Quantity | None:
        cell = table.get_cell(row, column)
        return None if row is table.reference and column.scope == "reference" and cell.value is None else cell

    rows = [
        [format_row_label(table, row, columns), *(get_cell(row, column) for column in columns)]
        for row in table.rows
    ]
    headers = ["Group", *(column.header for column in columns)]
    return Table(_format_title(view, table, spec.title), headers, rows, spec.note)
