"""The assumptions, the sensitivity and the calibration of groups that are estimated from probabilities."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from evenhand.auditing.reporting.columns import Column, Scope, Statistic
from evenhand.auditing.reporting.findings import Priority, RankedFinding
from evenhand.auditing.reporting.group_tables import AttributeView, GroupTable
from evenhand.auditing.reporting.topics.base import Topic
from evenhand.auditing.results import AuditResult, GroupResult, ProxyCalibrationBin, ProxySummary
from evenhand.messages import Text, format_count, join_series
from evenhand.report.document import Block, Cell, Finding, Table
from evenhand.report.quantities import COUNT, PERCENT, SUPPRESSED, Quantity
from evenhand.stats.assumptions import LINEAR_ASSUMPTION, WEIGHTED_ASSUMPTION
from evenhand.stats.estimates import Estimate

# A smaller calibration error moves an estimate little, however significant it is.
_CALIBRATION_TOLERANCE = 0.02
_SAMPLE_STEP = "Collect self-reported groups for a random sample, to verify the estimates from probabilities."


class ProbabilityTopic(Topic):
    """Diagnostics of group probabilities. The sensitivity of `main_topic` and of `columns` is shown."""

    def __init__(self, result: AuditResult, main_topic: Topic, columns: Sequence[Column]) -> None:
        super().__init__(result)
        self._main_topic, self._columns = main_topic, columns
        self._summaries: Mapping[str, ProxySummary] = result.probabilities or {}

    def build_findings(self, view: AttributeView) -> Iterator[RankedFinding]:
        if (summary := self._summaries.get(view.name)) is None or view.stage is not None:
            return
        if summary.estimator != "corrected":
            headline = t"Results by {view.label} are estimated from group probabilities."
            body = (
                "They rest on assumptions that these data cannot verify, and can be wrong if the "
                "probabilities are miscalibrated for these people. Quote each estimate with its confidence "
                "interval."
            )
            causes = {blocker.cause for limit in self.result.limits for blocker in limit.blockers}
            next_steps = [] if "proxy_assumptions" in causes else [_SAMPLE_STEP]  # its remedy says the same
            yield RankedFinding(
                Finding("inconclusive", headline, body), Priority.WARNING, next_steps=next_steps
            )
            return
        known_count = format_count(summary.known, "person", "people")
        headline = t"Results by {view.label} are corrected with the self-reported groups of {known_count}."
        shown_names = {row.key_name for row in view.unadjusted.shown_rows}
        names = [
            name
            for name, group in summary.groups.items()
            if name in shown_names and group.calibration and _is_miscalibrated(group.calibration)
        ]
        detail = t"The probabilities are miscalibrated for {join_series(names)}." if names else ""
        yield RankedFinding(
            Finding("info", headline, "Those people must be a random sample.", detail), Priority.MODEL_ERROR
        )

    def build_blocks(self, view: AttributeView) -> Iterator[Block]:
        if (summary := self._summaries.get(view.name)) is None or view.stage is not None:
            return
        yield self._build_sensitivity_table(view, summary)
        if rows := list(_iter_calibration_rows(view, summary)):
            yield Table(
                t"Calibration of the probabilities of {view.label}",
                ["Group", "Probability", "Self-reported people", "Mean probability", "Share in the group"],
                rows,
                "If the probabilities are calibrated, the last two columns agree in every row.",
                label_column_count=2,
            )

    def describe_method(self) -> Mapping[str, Text]:
        method: dict[str, Text] = {}
        if names := [name for name, summary in self._summaries.items() if summary.estimator != "corrected"]:
            method["Group probabilities"] = (
                t"Results by {join_series(names)} are linear estimates from probabilities such as BISG's. "
                t"They are correct if, {LINEAR_ASSUMPTION}. The weighted estimates, shown only as a "
                t"sensitivity check, are correct if, {WEIGHTED_ASSUMPTION}. Each confidence interval covers "
                t"both. Tests of rates and shortfalls need observed groups, and are omitted."
            )
        if names := [name for name, summary in self._summaries.items() if summary.estimator == "corrected"]:
            method["Corrected probabilities"] = (
                t"Results by {join_series(names)} are corrected with self-reported groups for a random "
                t"sample, and need no assumption about the probabilities."
            )
        if self.result.geography:
            method["Geography"] = (
                t"The within-area estimates compare groups among similar values of {self.result.geography}. "
                t"A limit must hold for them too."
            )
        return method

    def _build_sensitivity_table(self, view: AttributeView, summary: ProxySummary) -> Table:
        table = view.unadjusted
        columns = [*self._main_topic.get_summary_columns(view)[:2], *self._columns]
        sources: list[tuple[Text, GroupTable, Column]] = []
        for column in () if summary.estimator == "corrected" else columns:
            sources.append((t"{column.header}, weighted", table, _make_weighted_column(column)))
        if view.within_area:
            columns = view.within_area.select_columns(columns)
            sources += [(t"{column.header}, within area", view.within_area, column) for column in columns]
        rows: list[Sequence[Cell]] = []
        for row in table.rows:
            group = summary.groups.get(row.key_name)
            cells: list[Cell] = [
                row.name,
                Quantity(group.effective_sample_size, COUNT) if group and row.group else SUPPRESSED,
            ]
            for _, source, column in sources:
                source_row = source.find_row(row.key_name)
                cells.append(source.get_cell(source_row, column) if source_row else None)
            rows.append(cells)
        return Table(
            t"Precision and sensitivity of the estimates by {view.label}",
            ["Group", "Effective sample size", *(header for header, _, _ in sources)],
            rows,
            "These alternative estimates test the assumptions. They are not the figures to quote."
            if sources
            else "",
        )


def _make_weighted_column(column: Column) -> Column:
    def get_weighted_value(group: GroupResult) -> Statistic:
        estimate = column.get_value(group)
        return estimate.weighted if isinstance(estimate, Estimate) else None

    # The weighted ratios of a default reference are against the highest weighted rate of any group.
    scope: Scope = "table" if column.scope == "reference" else column.scope
    return replace(
        column, get_value=get_weighted_value, get_pairwise_value=None, get_remark=None, scope=scope
    )


def _is_miscalibrated(item: ProxyCalibrationBin) -> bool:
    low, high = item.observed_proportion.low or 0, item.observed_proportion.high or 0
    return not low - _CALIBRATION_TOLERANCE <= item.mean_probability <= high + _CALIBRATION_TOLERANCE


def _iter_calibration_rows(view: AttributeView, summary: ProxySummary) -> Iterator[list[Cell]]:
    table = view.unadjusted
    for row in table.shown_rows:
        if (group := summary.groups.get(row.key_name)) is None or not group.calibration:
            continue
        for item in [group.calibration, *(group.calibration_curve or ())]:
            share = replace(
                table.to_quantity(item.observed_proportion, PERCENT),
                remark="miscalibrated" * _is_miscalibrated(item),
            )
            yield [
                row.name,
                "any" if item is group.calibration else "{:g} to {:g}".format(*item.between),
                Quantity(item.person_count, COUNT),
                Quantity(item.mean_probability, PERCENT),
                view.redaction.results.redact(share, sample_size=item.person_count),
            ]
