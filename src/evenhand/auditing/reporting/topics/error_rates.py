"""The error rates of decisions that have true outcomes."""

from collections.abc import Iterator, Mapping, Sequence

from evenhand.auditing.reporting.columns import Column, Gap, TableSpec, make_item_getter
from evenhand.auditing.reporting.findings import Priority, RankedFinding, find_unequal_values
from evenhand.auditing.reporting.group_tables import AttributeView
from evenhand.auditing.reporting.topics.base import Topic
from evenhand.messages import Text
from evenhand.report.document import Finding, Severity
from evenhand.report.quantities import PERCENT, POINTS
from evenhand.stats.metrics import METRICS

REVIEW_ERRORS_STEP = "Investigate why the model's errors differ between the groups."


def _make_rate_column(metric: str) -> Column:
    name = metric.replace("_", " ")
    gap = Gap(metric, f"gap in {name}", POINTS, uses_outcomes=True)
    return Column(
        name, PERCENT, make_item_getter(lambda group: group.rates, metric), uses_outcomes=True, gap=gap
    )


_COLUMNS = {name: _make_rate_column(name) for name, metric in METRICS.items() if metric.needs_outcomes}
_ERROR_COLUMNS = [_COLUMNS["false_positive_rate"], _COLUMNS["false_negative_rate"]]


class ErrorRateTopic(Topic):
    """The rates of the confusion matrix."""

    def get_tables(self, view: AttributeView) -> Sequence[TableSpec]:
        return [TableSpec("Error rates", list(_COLUMNS.values()), charted=_ERROR_COLUMNS)]

    def get_stratified_tables(self, view: AttributeView) -> Sequence[TableSpec]:
        return [TableSpec("Error rates", list(_COLUMNS.values()))]

    def get_summary_columns(self, view: AttributeView) -> Sequence[Column]:
        return () if self.result.controls or self.result.factors else _ERROR_COLUMNS

    def get_gaps(self) -> Sequence[Gap]:
        return [column.gap for column in _COLUMNS.values() if column.gap]

    def build_findings(self, view: AttributeView) -> Iterator[RankedFinding]:
        if view.is_intersection:
            return
        table = view.unadjusted
        for column in _ERROR_COLUMNS:
            gap = table.get_gap(column.gap) if column.gap else None
            if gap and gap.value is None and gap.has_interval and view.result.missing_outcomes:
                headline = (
                    t"By {view.subject}, too many outcomes are missing to estimate the gap in {column.name}."
                )
                severity: Severity = "adverse" if gap.low else "inconclusive"
                yield RankedFinding(Finding(severity, headline, t"It is {gap}."), Priority.MODEL_ERROR)
            else:
                yield from find_unequal_values(view, table, column, Priority.MODEL_ERROR, REVIEW_ERRORS_STEP)

    def describe_method(self) -> Mapping[str, Text]:
        return {
            "Error rates": "Accuracy is the share of decisions that match the outcome, and the base rate is "
            "the share of positive outcomes. People without an outcome still count in selection rates."
        }
