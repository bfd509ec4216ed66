"""The share of each group in each class, and the recall of each class."""

from collections.abc import Iterator, Mapping, Sequence

from evenhand.auditing.reporting.columns import Column, Gap, TableSpec, make_item_getter
from evenhand.auditing.reporting.findings import (
    RankedFinding,
    describe_imprecision,
    find_unequal_strata,
    is_above,
    report_missing_comparison,
)
from evenhand.auditing.reporting.group_tables import AttributeView
from evenhand.auditing.reporting.topics.base import Topic
from evenhand.messages import Text, join_text
from evenhand.report.document import Finding
from evenhand.report.quantities import PERCENT, POINTS

_GAP = Gap("class_share", "largest gap in the share of any class", POINTS)
_MAX_TABLE_CLASS_COUNT = 6
_MAX_SUMMARY_CLASS_COUNT = 3
_REVIEW_STEP = "Review how people are assigned to the class in which the groups differ most."


class ClassTopic(Topic):
    """A decision with more than two possible values."""

    def get_tables(self, view: AttributeView) -> Sequence[TableSpec]:
        recalls = [_make_recall_column(name) for name in list_classes(view)]
        note = "Recall is the share of a class's true members who are assigned to it."
        return [
            *self.get_stratified_tables(view),
            *(TableSpec("Recall", columns, note=note) for columns in _split_columns(recalls)),
        ]

    def get_stratified_tables(self, view: AttributeView) -> Sequence[TableSpec]:
        shares = [make_share_column(name) for name in list_classes(view)]
        return [
            TableSpec("Class shares", columns, charted=columns if index == 0 else ())
            for index, columns in enumerate(_split_columns(shares))
        ]

    def get_summary_columns(self, view: AttributeView) -> Sequence[Column]:
        return [make_share_column(name) for name in list_classes(view)[:_MAX_SUMMARY_CLASS_COUNT]]

    def get_gaps(self) -> Sequence[Gap]:
        return [_GAP]

    def build_findings(self, view: AttributeView) -> Iterator[RankedFinding]:
        table = view.primary
        values = {column: table.get_values(column) for column in map(make_share_column, list_classes(view))}
        ranges = {
            column: max(shares.values()) - min(shares.values())
            for column, shares in values.items()
            if len(shares) > 1
        }
        if not ranges:
            yield report_missing_comparison(view, table, make_share_column(""))
            return
        column = max(ranges, key=ranges.__getitem__)
        lowest_row, *_, highest_row = values[column]
        lowest, highest = table.get_cell(lowest_row, column), table.get_cell(highest_row, column)
        qualifier = t", stratified by {view.controls}" if table.is_stratified else ""
        headline = (
            t"By {view.subject}{qualifier}, the {column.name} is {lowest} for {lowest_row.name} and "
            t"{highest} for {highest_row.name}."
        )
        gap = table.get_gap(_GAP)
        if gap is None or gap.value is None:
            yield RankedFinding(Finding("inconclusive", headline, "The gap among all groups is suppressed."))
        elif is_above(gap, 0):
            body = t"That is the {_GAP.name}: {gap:ci}, which is statistically significant."
            yield RankedFinding(
                Finding("adverse", headline, body), magnitude=gap.value, next_steps=[_REVIEW_STEP]
            )
        else:
            body = t"That is the {_GAP.name}: {gap:ci}, which is not statistically significant."
            yield RankedFinding(
                Finding("info", headline, join_text([body, describe_imprecision(view)])), magnitude=gap.value
            )
        yield from find_unequal_strata(view, _GAP)

    def describe_method(self) -> Mapping[str, Text]:
        return {
            "Class shares": "Each is the share of a group who are assigned to the class. The confidence "
            "interval of the largest gap allows for the number of groups and of classes."
        }


def list_classes(view: AttributeView, *, include_suppressed: bool = False) -> list[str]:
    """List the classes. One that only suppressed people have is omitted, since its name is their result."""
    table = view.unadjusted
    groups = (
        list(view.attribute.groups.values())
        if include_suppressed
        else [row.group for row in table.shown_rows]
    )
    shares = [group.classes for group in groups if group and group.classes]
    is_complete = include_suppressed or len(table.shown_rows) == len(table.rows)
    return [
        name for name in next(iter(shares), {}) if is_complete or any(item[name].value for item in shares)
    ]


def make_share_column(name: str) -> Column:
    """Create the column of the share of each group in the class `name`."""
    return Column(t"share classed as {name}", PERCENT, make_item_getter(lambda group: group.classes, name))


def _make_recall_column(name: str) -> Column:
    return Column(
        t"recall of {name}",
        PERCENT,
        make_item_getter(lambda group: group.recall, name),
        uses_outcomes=True,
        get_denominator=lambda group: group.denominators.get(f"recall_{name}", group.sample_size),
    )


def _split_columns(columns: Sequence[Column]) -> list[Sequence[Column]]:
    return [
        columns[start : start + _MAX_TABLE_CLASS_COUNT]
        for start in range(0, len(columns), _MAX_TABLE_CLASS_COUNT)
    ]
