"""Selection rates, impact ratios and their significance tests."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from msgspec import UNSET, UnsetType

from evenhand.auditing.reporting.columns import SIGNED_POINTS, Column, Gap, TableSpec, excludes_value
from evenhand.auditing.reporting.findings import (
    MORE_DATA_STEP,
    Priority,
    RankedFinding,
    describe_imprecision,
    describe_small_group,
    find_unequal_strata,
    is_above,
    is_below,
    list_groups,
    report_missing_comparison,
)
from evenhand.auditing.reporting.group_tables import AttributeView, GroupRow, GroupTable
from evenhand.auditing.reporting.topics.adjustment import AdjustmentTopic
from evenhand.auditing.reporting.topics.base import Topic
from evenhand.auditing.results import AuditResult
from evenhand.messages import Parameter, Text, format_count, join_series, join_text
from evenhand.report.charts import ReferenceLine
from evenhand.report.document import Finding, Severity
from evenhand.report.quantities import COUNT, DECIMAL, P_VALUE, PERCENT, POINTS, RATIO, Unit
from evenhand.stats.estimates import Estimate
from evenhand.stats.limits import MIN_COMPARED_FRACTION

FOUR_FIFTHS = 0.8
_MIN_STABLE_REFERENCE_SIZE = 30
# Rates by row can mislead if one group has this many times another's rows per person, or if counting each
# person once changes a gap by this much. Lower values would warn about most tables with repeated people.
_MAX_ROWS_PER_PERSON_RATIO = 1.1
_MAX_PER_PERSON_SHIFT = 0.02
_MULTIPLE = Unit(digits=2, boundary=1)

IMPACT_RATIO = Column(
    "impact ratio",
    RATIO,
    lambda group: group.impact_ratio,
    scope="reference",
    reference_line=ReferenceLine(FOUR_FIFTHS, "the four-fifths threshold"),
    get_pairwise_value=lambda group: group.pairwise_ratio,
    get_remark=lambda group: "below 0.8" if group.below_four_fifths else "",
)
_RELATIVE_RISK = Column(
    "relative risk",
    _MULTIPLE,
    lambda group: group.relative_risk,
    scope="reference",
    reference_line=ReferenceLine(1, "equal risk"),
    get_remark=lambda group: "significant" if excludes_value(group.relative_risk, 1) else "",
)
_ODDS_RATIO = Column("odds ratio", _MULTIPLE, lambda group: group.odds_ratio, scope="reference")
_RISK_TO_LARGEST = Column(
    "relative risk to the largest group", _MULTIPLE, lambda group: group.relative_risk_to_largest
)
_ODDS_TO_LARGEST = Column(
    "odds ratio to the largest group", _MULTIPLE, lambda group: group.odds_ratio_to_largest
)
_FAVORABLE_RATE = Column("favorable rate", PERCENT, lambda group: group.favourable_rate)
_PER_PERSON_RATE = Column("rate per person", PERCENT, lambda group: group.selection_rate_per_person)
_SHORTFALL = Column("shortfall", Unit(digits=1), lambda group: group.shortfall, scope="table")
_DIFFERENCE = Column(
    "difference in favorable rate", SIGNED_POINTS, lambda group: _negate(group.discrimination), scope="table"
)
_Z = Column("z statistic", DECIMAL, lambda group: group.z, scope="reference")
_Z_P_VALUE = Column("p-value, z-test", P_VALUE, lambda group: group.z_p_value, scope="reference")
_FISHER_P_VALUE = Column("p-value, Fisher", P_VALUE, lambda group: group.fisher_p_value, scope="reference")
# Its denominator is the standard deviation of all scores.
_SCORE_DIFFERENCE = Column(
    "standardized mean difference",
    Unit(digits=2),
    lambda group: group.standardized_mean_difference,
    scope="table",
)
_COMMON_ODDS_RATIO = Column(
    "common odds ratio", DECIMAL, lambda group: group.common_odds_ratio, scope="reference"
)
_MANTEL_HAENSZEL = Column(
    "Mantel-Haenszel statistic", DECIMAL, lambda group: group.mantel_haenszel, scope="reference"
)
_STRATIFIED_P_VALUE = Column(
    "p-value, Mantel-Haenszel", P_VALUE, lambda group: group.mantel_haenszel_p_value, scope="reference"
)

_DIFFERENCE_NOTE = (
    "The difference is the group's rate of favorable decisions minus that of all other groups together."
)
_REVIEW_STEP = (
    "Review whether the criteria behind these decisions are justified, and look for a less discriminatory "
    "alternative."
)
_CONTROL_STEP = (
    t"If legitimate factors differ between the groups, control for them with {Parameter('adjust')}."
)


def _negate(estimate: Estimate | UnsetType) -> Estimate | UnsetType:
    if estimate is UNSET:
        return estimate
    return Estimate(*(value and -value for value in (estimate.value, estimate.high, estimate.low)))


class DecisionTopic(Topic):
    """The rates of a binary decision. If `adjustment` is given, findings also quote adjusted differences."""

    def __init__(self, result: AuditResult, adjustment: AdjustmentTopic | None) -> None:
        super().__init__(result)
        self._adjustment = adjustment
        name = "adverse decision rate" if result.adverse else "selection rate"
        name = "scoring rate" if result.median else "pass rate" if result.stages else name
        self._gap = Gap("selection_rate", f"gap in {name}", POINTS)
        self.rate = Column(name, PERCENT, lambda group: group.rates["selection_rate"], gap=self._gap)
        count_name = (
            "above the median" if result.median else "adverse decisions" if result.adverse else "selected"
        )
        self.count = Column(count_name, COUNT, lambda group: group.selected)
        self._ratio = _RELATIVE_RISK if result.adverse else IMPACT_RATIO

    def get_tables(self, view: AttributeView) -> Sequence[TableSpec]:
        result, is_observed = view.result, not view.attribute.reconstructed
        columns = [self.count] if is_observed and not result.weighted else []
        columns += [self.rate, _RELATIVE_RISK, _ODDS_RATIO] if result.adverse else [self.rate]
        columns += (
            [_PER_PERSON_RATE] if is_observed and result.has_repeated_persons and not result.weighted else []
        )
        columns += [IMPACT_RATIO, *self._get_p_value_columns(view, view.unadjusted)]
        details = [_FAVORABLE_RATE, _DIFFERENCE] if result.adverse else [_DIFFERENCE]
        if is_observed:
            details += [_SHORTFALL, _Z] + [_Z_P_VALUE] * (_Z_P_VALUE not in columns)
            details += [_SCORE_DIFFERENCE] * (result.threshold is not None)
        return [
            TableSpec(self.rate.header, columns, charted=[self.rate, self._ratio]),
            TableSpec(
                "Comparison with the largest group",
                [_RISK_TO_LARGEST, _ODDS_TO_LARGEST] if view.unadjusted.largest_row else [],
            ),
            TableSpec("Further statistics", details, note=_DIFFERENCE_NOTE, is_supplementary=True),
        ]

    def get_stratified_tables(self, view: AttributeView) -> Sequence[TableSpec]:
        columns = [self.rate, IMPACT_RATIO]
        if view.result.adverse:
            columns.insert(1, _RELATIVE_RISK)
        if not view.attribute.reconstructed:
            columns += [_SHORTFALL, _COMMON_ODDS_RATIO, _MANTEL_HAENSZEL, _STRATIFIED_P_VALUE]
        return [TableSpec(self.rate.header, columns, charted=[self.rate, self._ratio])]

    def get_summary_columns(self, view: AttributeView) -> Sequence[Column]:
        return [self.rate, self._ratio]

    def get_gaps(self) -> Sequence[Gap]:
        return [self._gap]

    def build_findings(self, view: AttributeView) -> Iterator[RankedFinding]:
        yield from self._find_uneven_repeats(view)
        table = view.primary
        ratios = table.get_values(
            IMPACT_RATIO, [row for row in table.shown_rows if row is not table.reference]
        )
        eligible_rows = self._sort_by_evidence(table, [row for row in ratios if row.is_eligible])
        if not eligible_rows:
            yield report_missing_comparison(view, table, self.rate)
        # An intersection has many groups, so it must show a gap after allowing for their number.
        elif (
            not view.is_intersection or is_above(table.get_gap(self._gap), 0) or not table.is_reference_named
        ):
            yield self._report_disparity(view, table, eligible_rows)
        small_rows = [
            row
            for row in ratios
            if not row.is_eligible and is_below(table.get_cell(row, IMPACT_RATIO), FOUR_FIFTHS)
        ]
        small_rows = self._sort_by_evidence(table, small_rows)
        if small_rows and not view.is_intersection:
            yield self._report_disparity(view, table, small_rows)
        if self._adjustment:
            reported_rows = [*eligible_rows[:1], *small_rows[:1]]
            yield from self._adjustment.find_decision_differences(view, self.rate, reported_rows)
        yield from find_unequal_strata(view, self._gap, self.rate)

    def describe_method(self) -> Mapping[str, Text]:
        result, method = self.result, dict[str, Text]()
        if result.threshold is not None:
            threshold = f"{result.threshold:.12g}"
            method["Threshold"] = (
                f"Scores strictly above {threshold}, the median of the whole sample, count as positive."
                if result.median
                else f"Scores of {threshold} or more count as positive decisions."
            )
        if result.stages:
            method["Stages"] = (
                t"The stages are {join_series(result.stages, len(result.stages))}. Each pass rate is among "
                t"those who reached the stage and have a decision there. From start to end, it is the share "
                t"who passed the last stage."
            )
        if result.adverse:
            method["Adverse decisions"] = (
                "The positive decision is adverse. Relative risks and odds ratios compare those who receive "
                "it. Impact ratios, shortfalls and common odds ratios compare those who avoid it."
            )
        method["Reference group"] = (
            "Unless one is named, it is the group of sufficient size with the highest rate of favorable "
            "decisions."
        )
        method["Confidence intervals"] = (
            "Rates have Clopper-Pearson intervals, or Fieller intervals if groups are estimated. Those of "
            "gaps and ratios are combined from them by the method of variance estimates recovery, and allow "
            "for the choice of the highest and lowest of several groups."
        )
        if any(not attribute.reconstructed for attribute in result.attributes.values()):
            method["Significance tests"] = (
                "Tests are two-sided, compare a group with the reference group, and are not corrected for "
                "the number of groups. Fisher's exact test is used for plain counts, the pooled z-test with "
                "weights or repeated people, and the Mantel-Haenszel test within strata. A difference is "
                "called statistically significant only if both the test and the confidence interval show it."
            )
        return method

    def _get_p_value_columns(self, view: AttributeView, table: GroupTable) -> list[Column]:
        """Return the one test that findings quote, or none if the groups are not observed."""
        if view.attribute.reconstructed:
            return []
        if table.is_stratified:
            return [_STRATIFIED_P_VALUE]
        return [_Z_P_VALUE if view.result.weighted or view.result.has_repeated_persons else _FISHER_P_VALUE]

    def _sort_by_evidence(self, table: GroupTable, rows: Sequence[GroupRow]) -> list[GroupRow]:
        """Sort `rows` by the upper bound of the impact ratio if that is below 1, and else by its value."""

        def get_sort_key(row: GroupRow) -> tuple[float, float]:
            ratio = table.get_cell(row, IMPACT_RATIO)
            return ratio.high or 0 if is_below(ratio, 1) else 1, ratio.value or 0

        return sorted(rows, key=get_sort_key)

    def _evaluate_significance(
        self, view: AttributeView, table: GroupTable, row: GroupRow
    ) -> tuple[bool, Text]:
        """Return whether `row` fares significantly worse than the reference group, and that as a sentence."""
        ratio = table.get_cell(row, IMPACT_RATIO)
        by_interval = is_below(ratio, 1) or is_above(ratio, 1)
        p_values = [table.get_cell(row, column) for column in self._get_p_value_columns(view, table)]
        p_value = next((item for item in p_values if item.value is not None), None)
        if p_value and by_interval != ((p_value.value or 0) < 1 - view.result.confidence):
            sources = "the confidence interval", t"the test (p-value {p_value})"
            positive, negative = sources if by_interval else sources[::-1]
            return False, t"The evidence is mixed: {positive} shows a difference, but {negative} does not."
        evidence = t" (p-value {p_value})" if p_value else ", judging by the confidence interval"
        conclusion = "statistically significant" if by_interval else "not statistically significant"
        return is_below(ratio, 1), t"The difference is {conclusion}{evidence}."

    def _compare_rates(self, table: GroupTable, row: GroupRow, other: GroupRow) -> Text:
        rate, other_rate = table.get_cell(row, self.rate), table.get_cell(other, self.rate)
        if rate.value == other_rate.value:
            return t"the {self.rate.name} is {rate} for both {row.name} and {other.name}"
        direction = "higher" if (rate.value or 0) > (other_rate.value or 0) else "lower"
        return (
            t"the {self.rate.name} is {direction} for {row.name} than for {other.name}: {rate} against "
            t"{other_rate}"
        )

    def _describe_ratios(
        self, table: GroupTable, row: GroupRow, other: GroupRow, *, is_significant: bool
    ) -> Text:
        """Describe `row` against `other`, and always give its impact ratio to the reference group."""
        ratio = table.get_cell(row, IMPACT_RATIO)
        conclusion = "is below four-fifths" if ratio.remark else "is not below four-fifths"
        if ratio.remark and is_significant:
            conclusion = "indicates adverse impact under the four-fifths rule"
        if not self.result.adverse:
            return t"The impact ratio is {ratio:ci}, which {conclusion}."
        columns, subject = (_RELATIVE_RISK, _ODDS_RATIO), t"The"
        if table.reference and other is not table.reference:
            columns = _RISK_TO_LARGEST, _ODDS_TO_LARGEST
            subject = t"Against {table.reference.name}, the group that fares best, the"
        risk, odds = (table.get_cell(row, column) for column in columns)
        has_odds = odds.value is not None and not table.is_stratified
        odds_text = t", and the odds ratio is {odds:ci}" if has_odds else ""
        risk_text = t"The relative risk is {risk:ci}{odds_text}. " if risk.value is not None else ""
        return t"{risk_text}{subject} impact ratio of favorable decisions is {ratio}, which {conclusion}."

    def _select_comparator(self, table: GroupTable, row: GroupRow) -> GroupRow:
        """Return the largest group if `row` has a significantly higher risk, and else the reference."""
        assert table.reference is not None
        if table.largest_row and is_above(table.get_cell(row, _RISK_TO_LARGEST), 1) and not self._adjustment:
            return table.largest_row
        return table.reference

    def _report_disparity(
        self, view: AttributeView, table: GroupTable, rows: Sequence[GroupRow]
    ) -> RankedFinding:
        """Compare the first of `rows` with the reference group, and mention the others."""
        row, comparator = rows[0], self._select_comparator(table, rows[0])
        is_significant, significance = self._evaluate_significance(view, table, row)
        if self._adjustment and (adjusted_row := self._adjustment.find_adjusted_row(view, row)):
            context = self._describe_rates_before_adjustment(view, table, rows)
            ranked = self._adjustment.report_decision_difference(view, adjusted_row, self.rate, context)
            detail = join_text([ranked.finding.detail, self._describe_weaknesses(view, table, rows)])
            priority = Priority.DISPARITY if is_significant or ranked.is_adverse else Priority.NOT_SIGNIFICANT
            return replace(ranked, finding=replace(ranked.finding, detail=detail), priority=priority)
        severity = self._classify_severity(table, rows, is_significant=is_significant)
        qualifier: Text = ", unadjusted" if view.result.controls or self._adjustment else ""
        qualifier = t", stratified by {view.controls}" if table.is_stratified else qualifier
        headline = t"By {view.subject}{qualifier}, {self._compare_rates(table, row, comparator)}."
        body = [
            describe_small_group(row),
            self._describe_ratios(table, row, comparator, is_significant=is_significant),
            significance,
            self._describe_unadjusted(view, row) if table.is_stratified else "",
        ]
        if others := [other for other in rows[1:] if self._evaluate_significance(view, table, other)[0]]:
            body.append(self._describe_other_groups(table, others, comparator))
        if severity == "inconclusive" and not is_significant:
            body.append(describe_imprecision(view))

        ratio = table.get_cell(row, self._ratio).value or 0
        return RankedFinding(
            Finding(severity, headline, join_text(body), self._describe_weaknesses(view, table, rows)),
            Priority.DISPARITY if is_significant else Priority.NOT_SIGNIFICANT,
            ratio if self.result.adverse else 1 - ratio,
            self._suggest_next_steps(view, severity),
        )

    def _describe_rates_before_adjustment(
        self, view: AttributeView, table: GroupTable, rows: Sequence[GroupRow]
    ) -> Text:
        """Give the first of `rows` against the reference, and the others that are below four-fifths."""
        assert table.reference is not None
        row, *others = rows
        qualifier: Text = t"Stratified by {view.controls} only" if table.is_stratified else "Unadjusted"
        flagged_rows = [item for item in others if table.get_cell(item, IMPACT_RATIO).remark]
        groups = list_groups(table, flagged_rows, IMPACT_RATIO)
        return join_text(
            [
                t"{qualifier}, {self._compare_rates(table, row, table.reference)}.",
                self._describe_ratios(table, row, table.reference, is_significant=False),
                t"It is below four-fifths for {groups}." if flagged_rows else "",
            ]
        )

    def _describe_other_groups(
        self, table: GroupTable, rows: Sequence[GroupRow], comparator: GroupRow
    ) -> Text:
        """Return a sentence on those of the significantly disadvantaged `rows` that matter most."""
        if self.result.adverse and comparator is table.reference:
            groups = list_groups(table, rows, _RELATIVE_RISK)
            return t"The relative risk is also significantly above 1 for {groups}."
        if flagged_rows := [row for row in rows if table.get_cell(row, IMPACT_RATIO).remark]:
            groups = list_groups(table, flagged_rows, IMPACT_RATIO)
            return t"The impact ratio also indicates adverse impact for {groups}."
        return t"The impact ratio is also significantly below 1 for {list_groups(table, rows, IMPACT_RATIO)}."

    def _suggest_next_steps(self, view: AttributeView, severity: Severity) -> list[Text]:
        result = self.result
        if severity != "adverse":
            return [MORE_DATA_STEP] if severity == "inconclusive" else []
        if result.controls or result.factors or result.stages or result.standard or result.randomized:
            return [_REVIEW_STEP]
        return [_REVIEW_STEP, _CONTROL_STEP]

    def _classify_severity(
        self, table: GroupTable, rows: Sequence[GroupRow], *, is_significant: bool
    ) -> Severity:
        is_risk_elevated = (
            self.result.adverse and (table.get_cell(rows[0], _RELATIVE_RISK).value or 0) > 1 / FOUR_FIFTHS
        )
        if is_significant and (table.get_cell(rows[0], IMPACT_RATIO).remark or is_risk_elevated):
            return "adverse"
        if not all((table.get_cell(row, IMPACT_RATIO).low or 0) >= FOUR_FIFTHS for row in rows):
            return "inconclusive"
        if is_significant:
            return "info"
        is_complete = len(rows) + 1 == sum(row.is_eligible for row in table.rows)
        is_complete &= (
            table.compared_fraction >= MIN_COMPARED_FRACTION and not table.has_suppressed_eligible_group()
        )
        if not is_complete:
            return "inconclusive"
        return "info" if is_below(table.get_cell(rows[0], IMPACT_RATIO), 1) else "favorable"

    def _describe_unadjusted(self, view: AttributeView, row: GroupRow) -> Text:
        """Return the unadjusted rates of the stratified comparison's two groups."""
        table, stratified = view.unadjusted, view.primary
        assert stratified.reference is not None
        rows = [table.find_row(item.key_name) for item in (row, stratified.reference)]
        values = table.get_values(self.rate, [item for item in rows if item])
        if len(values) < 2:
            return ""
        rates = join_series(t"{table.get_cell(item, self.rate)} for {item.name}" for item in rows if item)
        is_higher = next(iter(values)) is rows[1] and len(set(values.values())) > 1
        was_higher = (stratified.get_cell(row, self.rate).value or 0) > (
            stratified.get_cell(stratified.reference, self.rate).value or 0
        )
        suffix = ", so stratifying reverses the difference" if is_higher != was_higher else ""
        return t"The unadjusted rates are {rates}{suffix}."

    def _describe_weaknesses(self, view: AttributeView, table: GroupTable, rows: Sequence[GroupRow]) -> Text:
        sentences: list[Text] = []
        ratios = {row: table.get_cell(row, IMPACT_RATIO) for row in rows}
        if uncertain_rows := [
            row for row in rows if (ratios[row].low or 0) < FOUR_FIFTHS <= (ratios[row].high or 1)
        ]:
            groups = list_groups(table, uncertain_rows, IMPACT_RATIO)
            sentences.append(
                t"The confidence interval of the impact ratio includes four-fifths for {groups}."
            )
        if missing_rows := [
            row
            for row in table.shown_rows
            if row.is_eligible and table.get_cell(row, self.rate).value is None
        ]:
            sentences.append(t"There is no estimate for {join_series(row.name for row in missing_rows)}.")
        if (reference := table.reference) and reference.sample_size < _MIN_STABLE_REFERENCE_SIZE:
            size = format_count(round(reference.sample_size), "person", "people")
            sentences.append(t"The reference group, {reference.name}, has only {size}.")
        if reference and not table.is_reference_named and not self.result.standard and len(rows) > 1:
            sentences.append(
                t"{reference.name} is the reference group because it has the most favorable rate. To name "
                t"another, use {Parameter('reference')}."
            )
        if table.compared_fraction < 1 and not view.redaction.inherited:
            sentences.append(
                f"The strata that the groups share contain {table.compared_fraction:.0%} of the people."
            )
        return join_text(sentences)

    def _find_uneven_repeats(self, view: AttributeView) -> Iterator[RankedFinding]:
        """Warn if rates by row differ from rates by person, as when one group reapplies more often."""
        table = view.unadjusted
        if not view.result.has_repeated_persons or view.is_intersection or view.stage is not None:
            return
        rates = table.get_values(self.rate)
        rows_per_person = {
            row: row.group.n / row.sample_size for row in rates if row.group and row.sample_size
        }
        if len(rows_per_person) < 2:
            return
        min_row, *_, max_row = sorted(rows_per_person, key=rows_per_person.__getitem__)
        per_person_rates = table.get_values(_PER_PERSON_RATE, list(rates))
        shifts = [rate - rates[row] for row, rate in per_person_rates.items()] or [0]
        is_uneven = rows_per_person[max_row] >= _MAX_ROWS_PER_PERSON_RATIO * rows_per_person[min_row]
        if not is_uneven and max(shifts) - min(shifts) < _MAX_PER_PERSON_SHIFT:
            return
        body: Text = (
            t"{max_row.name} has {rows_per_person[max_row]:.2f} rows per person, and {min_row.name} has "
            t"{rows_per_person[min_row]:.2f}."
        )
        if len(per_person_rates) > 1:
            lowest, *_, highest = (
                t"{table.get_cell(row, _PER_PERSON_RATE)} for {row.name}" for row in per_person_rates
            )
            body = (
                t"{body} Counting each person once, the {self.rate.name} ranges from {lowest} to {highest}."
            )
        headline = t"By {view.subject}, rates by row may mislead, because groups repeat unevenly."
        yield RankedFinding(Finding("adverse", headline, body), Priority.WARNING)
