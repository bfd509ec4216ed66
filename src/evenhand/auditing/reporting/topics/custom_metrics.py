"""The metrics that the user supplies as functions."""

from collections.abc import Iterator, Mapping, Sequence

from evenhand.auditing.reporting.columns import Column, TableSpec, make_item_getter
from evenhand.auditing.reporting.findings import Priority, RankedFinding, find_unequal_values
from evenhand.auditing.reporting.group_tables import AttributeView
from evenhand.auditing.reporting.topics.base import Topic
from evenhand.auditing.reporting.topics.error_rates import REVIEW_ERRORS_STEP
from evenhand.auditing.results import AuditResult
from evenhand.messages import Text
from evenhand.report.quantities import DECIMAL


class CustomMetricTopic(Topic):
    """Each group's value of the metrics in `names`."""

    def __init__(self, result: AuditResult, names: Sequence[str]) -> None:
        super().__init__(result)
        self._columns = [
            Column(
                t"{name}", DECIMAL, make_item_getter(lambda group: group.metrics, name), uses_outcomes=True
            )
            for name in names
        ]

    def get_tables(self, view: AttributeView) -> Sequence[TableSpec]:
        return [TableSpec("Custom metrics", self._columns)]

    def get_summary_columns(self, view: AttributeView) -> Sequence[Column]:
        return self._columns[:1]

    def build_findings(self, view: AttributeView) -> Iterator[RankedFinding]:
        for column in () if view.is_intersection else self._columns:
            yield from find_unequal_values(
                view, view.unadjusted, column, Priority.MODEL_ERROR, REVIEW_ERRORS_STEP
            )

    def describe_method(self) -> Mapping[str, Text]:
        return {
            "Custom metrics": "Their confidence intervals come from a seeded bootstrap. A group has none if "
            "it has fewer than 30 people, or if its resamples do not vary."
        }
