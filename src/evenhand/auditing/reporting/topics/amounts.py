"""Means, medians and prediction errors of amounts such as pay or prices."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from evenhand.auditing.reporting.columns import Column, Gap, TableSpec, make_difference_column
from evenhand.auditing.reporting.findings import (
    MISSING_ERRORS_EXPLANATION,
    MISSING_OUTCOMES_STEP,
    MORE_DATA_STEP,
    Priority,
    RankedFinding,
    describe_imprecision,
    describe_range,
    describe_small_group,
    find_biased_predictions,
    find_unequal_strata,
    find_unequal_values,
    get_distance,
    is_above,
    list_groups,
    report_missing_comparison,
)
from evenhand.auditing.reporting.group_tables import AttributeView, GroupRow, GroupTable
from evenhand.auditing.reporting.topics.adjustment import CHECK_FACTORS_STEP, AdjustmentTopic
from evenhand.auditing.reporting.topics.base import Topic
from evenhand.auditing.reporting.topics.error_rates import REVIEW_ERRORS_STEP
from evenhand.auditing.results import AuditResult
from evenhand.messages import Parameter, Text, join_series, join_text
from evenhand.report.document import Finding
from evenhand.report.quantities import PERCENT, Unit
from evenhand.report.suppression import MIN_MEDIAN_MULTIPLE

_REVIEW_STEP = "Review the individual records behind each significant difference, and document the reasons."
_CONTROL_STEP = (
    t"If legitimate factors differ between the groups, control for them with {Parameter('adjust')}."
)


class AmountTopic(Topic):
    """The amounts of each group. `unit` is that of the audited column."""

    def __init__(self, result: AuditResult, unit: Unit) -> None:
        super().__init__(result)
        gap_unit = replace(PERCENT, boundary=None) if result.log else unit
        difference_unit = replace(gap_unit, is_signed=True)
        mean_name = "geometric mean" if result.log else "mean"
        self._gap = Gap("mean", t"gap in {mean_name} {result.column}", gap_unit)
        self._mean = Column(mean_name, unit, lambda group: group.mean, gap=self._gap)
        self._median = Column(
            "median",
            unit,
            lambda group: group.median,
            get_denominator=lambda group: group.sample_size / MIN_MEDIAN_MULTIPLE,
        )
        self._difference = make_difference_column(
            "difference", difference_unit, lambda group: group.difference
        )
        self._mean_error_gap = Gap("mean_error", "gap in mean error", unit, uses_outcomes=True)
        self._mean_error = Column(
            "mean error",
            replace(unit, is_signed=True),
            lambda group: group.mean_error,
            uses_outcomes=True,
            gap=self._mean_error_gap,
        )
        self._error_gap = Gap("mean_absolute_error", "gap in mean absolute error", unit, uses_outcomes=True)
        self._absolute_error = Column(
            "mean absolute error",
            unit,
            lambda group: group.mean_absolute_error,
            uses_outcomes=True,
            gap=self._error_gap,
        )
        self.adjustment = AdjustmentTopic(result, difference_unit) if result.factors else None

    def get_tables(self, view: AttributeView) -> Sequence[TableSpec]:
        columns = [self._mean, self._median, self._difference]
        return [
            TableSpec(t"{self.result.column}", columns, charted=[self._mean, self._difference]),
            TableSpec(
                "Prediction errors", [self._mean_error, self._absolute_error], charted=[self._absolute_error]
            ),
        ]

    def get_stratified_tables(self, view: AttributeView) -> Sequence[TableSpec]:
        return [
            TableSpec(t"{self.result.column}", [self._mean, self._difference], charted=[self._difference]),
            TableSpec("Prediction errors", [self._mean_error, self._absolute_error]),
        ]

    def get_summary_columns(self, view: AttributeView) -> Sequence[Column]:
        is_bias_limited = any(limit.measure == "mean_error" for limit in self.result.limits)
        return [self._mean, self._difference, self._mean_error if is_bias_limited else self._absolute_error]

    def get_gaps(self) -> Sequence[Gap]:
        return [self._gap, self._mean_error_gap, self._error_gap]

    def build_findings(self, view: AttributeView) -> Iterator[RankedFinding]:
        yield from self._find_differences(view)
        yield from find_unequal_strata(view, self._gap, self._mean)
        if not view.is_intersection:
            yield from self._find_errors(view)

    def describe_method(self) -> Mapping[str, Text]:
        definition = (
            "Means are geometric. A difference is a percentage of the reference group's mean, and a gap is "
            "a percentage of the highest mean."
            if self.result.log
            else "A difference is a group's mean minus the reference group's mean."
        )
        return {
            "Differences": f"{definition} An error is the amount minus its true value.",
            "Reference group": "Unless one is named, it is the largest group.",
            "Confidence intervals": "Means and differences have Welch intervals, lengthened on the side of "
            "a long tail. A difference is statistically significant if its interval excludes 0. This is not "
            "corrected for the number of groups.",
        }

    def _find_errors(self, view: AttributeView) -> Iterator[RankedFinding]:
        """Report unequal absolute errors and biased predictions, or that missing outcomes conceal both."""
        table = view.unadjusted

        def find_unequal_errors(column: Column) -> Iterator[RankedFinding]:
            return find_unequal_values(view, table, column, Priority.MODEL_ERROR, REVIEW_ERRORS_STEP)

        yield from find_unequal_errors(self._absolute_error)
        biases = list(find_biased_predictions(view, self._mean_error, "predictions", REVIEW_ERRORS_STEP))
        yield from biases or find_unequal_errors(self._mean_error)
        gap = table.get_gap(self._error_gap)
        has_missing_outcomes = any(row.group and row.group.missing_outcomes for row in table.shown_rows)
        if gap and not gap.is_suppressed and not gap.has_interval and has_missing_outcomes:
            headline = t"By {view.subject}, missing outcomes prevent a test of the {self._error_gap.name}."
            body = join_text([MISSING_ERRORS_EXPLANATION, describe_range(table, self._absolute_error)])
            finding = Finding("inconclusive", headline, body)
            yield RankedFinding(finding, Priority.MODEL_ERROR, next_steps=[MISSING_OUTCOMES_STEP])

    def _find_differences(self, view: AttributeView) -> Iterator[RankedFinding]:
        """Report the clearest difference in each direction, after any adjustment or stratification."""
        table, column, gap = view.primary, self._difference, self._gap
        if self.adjustment:
            table, column, gap = view.unadjusted, self.adjustment.adjusted, self.adjustment.gap
        # An intersection has many groups, so it must show a gap after allowing for their number.
        if view.is_intersection and not is_above(table.get_gap(gap), 0):
            return
        rows = [
            row
            for row in table.shown_rows
            if row is not table.reference
            and not row.is_excluded
            and (row.is_eligible or not view.is_intersection)
        ]
        values = table.get_values(column, rows)
        if not values:
            yield report_missing_comparison(view, table, self._mean)
            return
        distances = {row: get_distance(table.get_cell(row, column)) for row in values}
        significant_rows = sorted(filter(distances.get, distances), key=lambda row: -abs(distances[row]))
        for sign in (-1, 1):
            if signed_rows := [row for row in significant_rows if sign * distances[row] > 0]:
                yield self._report_difference(view, table, column, signed_rows)
        if self.adjustment:  # it reports the differences that cannot be tested
            values = {row: value for row, value in values.items() if table.get_cell(row, column).has_interval}
        if values and not significant_rows:
            yield self._report_no_difference(view, table, column, values)

    def _describe_controls(self, view: AttributeView) -> Text:
        if self.adjustment:
            return t"controlling for {self.adjustment.factors}"
        return t"stratifying by {view.controls}" if view.stratified else ""

    def _compare_with_reference(self, table: GroupTable, row: GroupRow, column: Column) -> Text:
        assert table.reference is not None
        difference = table.get_cell(row, column)
        direction = "higher" if (difference.value or 0) > 0 else "lower"
        return (
            t"{self._mean.name} {self.result.column} is {difference:abs} {direction} for {row.name} than "
            t"for {table.reference.name}"
        )

    def _describe_difference(
        self, view: AttributeView, table: GroupTable, row: GroupRow, column: Column, conclusion: str
    ) -> Text:
        """Return the difference of `row` with its interval, and the unadjusted difference or the means."""
        name = "stratified difference" if table.is_stratified else column.name
        p_value = self.adjustment.describe_p_value(view, row) if self.adjustment else ""
        sentences = [
            describe_small_group(row),
            t"The {name} is {table.get_cell(row, column):ci}, which is {conclusion}{p_value}.",
        ]
        unadjusted, unadjusted_row = view.unadjusted, view.unadjusted.find_row(row.key_name)
        if unadjusted_row and unadjusted.reference and self._describe_controls(view):
            sentences.append(
                t"The unadjusted difference is {unadjusted.get_cell(unadjusted_row, self._difference):ci}."
            )
            sentences.append(self.adjustment.describe_main_factor(view, row) if self.adjustment else "")
        elif table.reference:
            means = join_series(table.get_cell(item, self._mean) for item in (row, table.reference))
            sentences.append(t"The {self._mean.name}s are {means}.")
        return join_text(sentences)

    def _report_difference(
        self, view: AttributeView, table: GroupTable, column: Column, rows: Sequence[GroupRow]
    ) -> RankedFinding:
        row, *others = rows
        controls = self._describe_controls(view)
        headline = (
            t"By {view.subject}, "
            t"{self._compare_with_reference(table, row, column)}{controls and t', after {controls}'}."
        )
        body = [
            self._describe_difference(view, table, row, column, "statistically significant"),
            t"Other groups with a significant difference: {list_groups(table, others, column)}."
            if others
            else "",
        ]
        next_steps: list[Text] = [_REVIEW_STEP]
        if controls or not self.result.randomized:
            next_steps.append(CHECK_FACTORS_STEP if controls else _CONTROL_STEP)
        magnitude = abs(table.get_cell(row, column).value or 0)
        return RankedFinding(
            Finding("adverse", headline, join_text(body)), magnitude=magnitude, next_steps=next_steps
        )

    def _report_no_difference(
        self, view: AttributeView, table: GroupTable, column: Column, values: Mapping[GroupRow, float]
    ) -> RankedFinding:
        """Report a significant difference that controlling removes, or else the largest difference."""
        unadjusted, controls = view.unadjusted, self._describe_controls(view)
        unadjusted_rows = {row: match for row in values if (match := unadjusted.find_row(row.key_name))}
        distances = {
            row: abs(get_distance(unadjusted.get_cell(match, self._difference)))
            for row, match in unadjusted_rows.items()
        }
        row = max(values, key=lambda row: (distances.get(row, 0), row.is_eligible, abs(values[row])))
        body = self._describe_difference(view, table, row, column, "not statistically significant")
        if distances.get(row):
            comparison = self._compare_with_reference(unadjusted, unadjusted_rows[row], self._difference)
            headline = (
                t"By {view.subject}, {controls} leaves no significant difference in {self._mean.name} "
                t"{self.result.column}."
            )
            body = t"Before that, {comparison}. {body}"
            next_steps = [CHECK_FACTORS_STEP]
        else:
            assert table.reference is not None
            headline = (
                t"By {view.subject}, no group differs significantly from {table.reference.name} in "
                t"{self._mean.name} {self.result.column}{controls and t', after {controls}'}."
            )
            body = join_text(
                [
                    t"The largest difference is for {row.name}." if len(values) > 1 else "",
                    body,
                    describe_imprecision(view),
                ]
            )
            next_steps = [MORE_DATA_STEP] if view.attribute.reconstructed else []
        finding = Finding("inconclusive" if next_steps else "info", headline, body)
        priority = Priority.DISPARITY if distances.get(row) else Priority.NOT_SIGNIFICANT
        return RankedFinding(finding, priority, abs(values[row]), next_steps)
