"""Differences after controlling for factors in a regression, and their decompositions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from evenhand.auditing.reporting.coefficients import (
    build_coefficient_table,
    build_fit_table,
    list_factors_with_rare_values,
)
from evenhand.auditing.reporting.columns import (
    Column,
    Gap,
    TableSpec,
    excludes_value,
    make_difference_column,
    make_item_getter,
)
from evenhand.auditing.reporting.findings import (
    Priority,
    RankedFinding,
    describe_small_group,
    get_distance,
    is_above,
    is_below,
    list_groups,
)
from evenhand.auditing.reporting.group_tables import AttributeView, GroupRow
from evenhand.auditing.reporting.topics.base import Topic
from evenhand.auditing.results import AuditResult, FactorSummary, GroupResult
from evenhand.messages import Parameter, Text, format_count, join_series, join_text
from evenhand.report.document import Block, Finding
from evenhand.report.quantities import P_VALUE, Quantity, Unit

CHECK_FACTORS_STEP = (
    "Check the factors: an adjusted difference is only as legitimate as they are. A factor that "
    "discrimination shaped, such as rank, hides part of the difference."
)
_REVIEW_STEP = "Review the files of similarly qualified people who received different decisions."
_THREEFOLD_PARTS = ("endowments", "coefficients", "interaction")
# The difference at the overall mix is reported if the adjusted one is further from it than this fraction.
_MATERIAL_MIX_FRACTION = 0.25
# An adjusted difference in a rate that is not significant is inconclusive if it could be this unfavorable.
_MATERIAL_DISADVANTAGE = 0.02
_MAX_PLAUSIBLE_R_SQUARED = 0.99

_ODDS_RATIO = Column(
    "adjusted odds ratio",
    Unit(digits=2, boundary=1),
    lambda group: group.adjusted_odds_ratio,
    scope="reference",
)
_P_VALUE = Column("p-value, adjusted", P_VALUE, lambda group: group.adjusted_p_value, scope="reference")


class AdjustmentTopic(Topic):
    """The regression adjustment of amounts or decisions, whose differences are in `unit`."""

    def __init__(self, result: AuditResult, unit: Unit) -> None:
        super().__init__(result)
        self.factors = join_series(result.factors, 4)
        self.gap = Gap("adjusted", "adjusted gap", replace(unit, is_signed=False))
        self._overall_mix_gap = Gap("overall_mix", "gap at the overall mix of factors", self.gap.unit)
        self.unadjusted = make_difference_column(
            "unadjusted difference", unit, lambda group: group.unadjusted_difference
        )
        self.adjusted = replace(
            make_difference_column("adjusted difference", unit, lambda group: group.adjusted_difference),
            get_remark=lambda group: "significant" if self._is_significant(group) else "",
        )
        self._overall_mix = make_difference_column(
            "difference at the overall mix", unit, lambda group: group.overall_mix_difference
        )
        self._explained = {
            name: Column(
                t"explained by {name}",
                unit,
                make_item_getter(lambda group: group.explained, name),
                scope="reference",
            )
            for name in result.factors
        }
        self._threefold = [
            Column(name, unit, make_item_getter(lambda group: group.threefold, name), scope="reference")
            for name in _THREEFOLD_PARTS
        ]

    def get_tables(self, view: AttributeView) -> Sequence[TableSpec]:
        tables = [
            TableSpec(
                "Adjusted differences",
                [self.unadjusted, self.adjusted, _ODDS_RATIO, _P_VALUE, self._overall_mix],
                charted=[self.adjusted],
                note=t"Adjusted differences control for {self.factors}.",
            ),
            TableSpec(
                "Explained portions",
                list(self._get_explained_columns(view).values()),
                note="A group's explained portions and its adjusted difference add up to its unadjusted "
                "difference.",
            ),
        ]
        if len(view.unadjusted.get_values(self._threefold[0])) > 1:
            note = (
                "From a separate regression in each group that is large enough. Endowments are the portion "
                "due to different values of the factors, coefficients the portion due to different returns "
                "to the same values, and the interaction is due to both."
            )
            tables.append(TableSpec("Threefold decomposition", self._threefold, note=note))
        return tables

    def get_summary_columns(self, view: AttributeView) -> Sequence[Column]:
        return [self.adjusted]

    def get_gaps(self) -> Sequence[Gap]:
        return [self.gap, self._overall_mix_gap]

    def build_blocks(self, view: AttributeView) -> Iterator[Block]:
        if not view.is_intersection and (regression := view.attribute.regression):
            yield build_fit_table(view, regression)
            yield build_coefficient_table(view, regression)

    def build_findings(self, view: AttributeView) -> Iterator[RankedFinding]:
        table = view.unadjusted
        rows = [row for row in table.shown_rows if table.get_cell(row, self.adjusted).value is None]
        if rows and table.reference:
            headline = (
                t"By {view.subject}, there is no adjusted difference for "
                t"{join_series(row.name for row in rows)}."
            )
            body = t"The factors separate them completely from {table.reference.name}. Use coarser factors."
            yield RankedFinding(Finding("inconclusive", headline, body), Priority.MODEL_ERROR)
        if not view.is_intersection:
            yield from self._find_untestable_differences(view)
            yield from self._find_overall_mix_difference(view)

    def describe_method(self) -> Mapping[str, Text]:
        result, is_amount = self.result, self.result.kind == "amount"
        regression = next((item.regression for item in result.attributes.values() if item.regression), None)
        factors = [t"{name} ({_describe_factor(factor)})" for name, factor in result.factors.items()]
        sentences: list[Text] = [
            t"A {'least squares' if is_amount else 'logistic'} regression on the groups and on "
            t"{join_series(factors, len(factors))}."
        ]
        if not is_amount:
            sentences.append(
                "The adjusted difference is the average marginal effect. The p-value tests the odds ratio, "
                "and decides whether a difference is called significant."
            )
        if regression and regression.functional_form == "linear":
            sentences.append(
                "Each numeric factor enters as a straight line, as the user specified. If its true effect is "
                "curved or has a cutoff, that can create or conceal an adjusted difference."
            )
        elif any(factor.segments for factor in result.factors.values()):
            sentences.append(
                "A numeric factor has its own slope in each segment, so its effect may be curved."
            )
        if regression and regression.is_penalized:
            sentences.append(
                "A weak penalty keeps the coefficients finite if the factors determine a decision."
            )
        sentences.append(
            f"Standard errors allow for correlation within each of the {regression.clusters:,} clusters."
            if regression and regression.clusters
            else "Standard errors are robust to unequal variances, and assume that people are independent."
        )
        limited = (
            "the adjusted gap and to the gap at the overall mix" if is_amount else "the unadjusted rates"
        )
        return {
            "Adjustment": join_text(sentences),
            "Scope of the adjustment": f"Limits on the {result.kind}s apply to {limited}. An adjusted "
            "difference is only as legitimate as its factors, and a legitimate factor that is omitted "
            "remains in it. It is an average, in which opposite differences at different factors cancel.",
        }

    def find_adjusted_row(self, view: AttributeView, row: GroupRow) -> GroupRow | None:
        """Return `row` in `view.unadjusted`, if it has an adjusted difference from the same reference."""
        table, reference = view.unadjusted, view.primary.reference
        adjusted_row = table.find_row(row.key_name)
        if not (adjusted_row and reference and table.reference) or reference.key != table.reference.key:
            return None
        return adjusted_row if table.get_cell(adjusted_row, self.adjusted).has_interval else None

    def describe_p_value(self, view: AttributeView, row: GroupRow) -> Text:
        """Return the p-value of the adjusted difference in parentheses, after a space, if there is one."""
        p_value = view.unadjusted.get_cell(row, _P_VALUE)
        return "" if p_value.value is None else t" (p-value {p_value})"

    def describe_main_factor(self, view: AttributeView, row: GroupRow) -> Text:
        """Return a sentence on the factor that explains most of a significant unadjusted difference."""
        table = view.unadjusted
        total = get_distance(table.get_cell(row, self.unadjusted))
        portions = {
            name: table.get_cell(row, column) for name, column in self._get_explained_columns(view).items()
        }
        name = max(portions, key=lambda name: total * get_distance(portions[name]))
        is_incomplete = any(portion.is_suppressed for portion in portions.values())
        if len(portions) < 2 or is_incomplete or total * get_distance(portions[name]) <= 0:
            return ""
        return t"The factor that explains most is {name}, at {portions[name]}."

    def has_disadvantage(self, view: AttributeView, row: GroupRow) -> bool:
        """Return whether the adjusted rate of favorable decisions is significantly lower for `row`."""
        table = view.unadjusted
        # An intersection has many groups, so it must show a gap after allowing for their number.
        if view.is_intersection and not is_above(table.get_gap(self.gap), 0):
            return False
        return bool(table.get_cell(row, self.adjusted).remark) and self._is_unfavorable(view, row)

    def report_decision_difference(
        self, view: AttributeView, row: GroupRow, rate: Column, context: Text
    ) -> RankedFinding:
        """Report the adjusted difference in `rate`. `context` follows the estimates."""
        table = view.unadjusted
        assert table.reference is not None
        difference, odds_ratio = table.get_cell(row, self.adjusted), table.get_cell(row, _ODDS_RATIO)
        odds = t", and the adjusted odds ratio is {odds_ratio:ci}" if odds_ratio.value is not None else ""
        is_significant, p_value = bool(difference.remark), self.describe_p_value(view, row)
        is_higher = (odds_ratio.value or 0) > 1
        conclusion = t"{'' if is_significant else 'not '}statistically significant{p_value}"
        # The difference needs fewer assumptions than the odds ratio, so the two can disagree.
        if has_conflicting_tests := is_significant != (
            is_above(difference, 0) if is_higher else is_below(difference, 0)
        ):
            relation = "does not show it" if is_significant else "excludes 0"
            conclusion = t"{conclusion}, although the confidence interval of the difference {relation}"
        body = join_text(
            [
                describe_small_group(row),
                t"The adjusted difference (the average marginal effect) is {difference:ci}{odds}.",
                t"The odds ratio is {conclusion}.",
                context,
            ]
        )
        magnitude, detail = abs(difference.value or 0), self.describe_main_factor(view, row)
        # The default reference group has the best rate before adjustment, and can have the worst after it.
        is_reversed = is_significant and not table.is_reference_named and not view.is_intersection
        if self.has_disadvantage(view, row) or is_reversed:
            size = "" if has_conflicting_tests else t"{difference:abs} "
            headline = (
                t"By {view.subject}, controlling for {self.factors}, the {rate.name} is {size}"
                t"{'higher' if is_higher else 'lower'} for {row.name} than for {table.reference.name}."
            )
            finding = Finding("adverse", headline, body, detail)
            return RankedFinding(finding, magnitude=magnitude, next_steps=[_REVIEW_STEP, CHECK_FACTORS_STEP])
        # The conclusion covers every group only if each has an estimate and none has a disadvantage.
        rows = [item for item in table.rows if item is not table.reference]
        is_general = row.is_eligible and len(table.get_values(self.adjusted, rows)) == len(rows) > 1
        is_general &= not any(self.has_disadvantage(view, item) for item in rows)
        subject = t"any group" if is_general else row.name
        headline = (
            t"By {view.subject}, controlling for {self.factors} leaves no significant disadvantage for "
            t"{subject} against {table.reference.name}."
        )
        covered_rows = [item for item in rows if item.is_eligible] if is_general else [row]
        is_precise = all(
            self._is_disadvantage_excluded(table.get_cell(item, self.adjusted)) for item in covered_rows
        )
        finding = Finding("info" if is_precise else "inconclusive", headline, body, detail)
        return RankedFinding(finding, magnitude=magnitude, next_steps=[CHECK_FACTORS_STEP])

    def find_decision_differences(
        self, view: AttributeView, rate: Column, reported_rows: Sequence[GroupRow]
    ) -> Iterator[RankedFinding]:
        """Report the significant adjusted differences that the findings on `reported_rows` do not quote."""
        table = view.unadjusted
        if view.is_intersection or not table.reference:
            return
        quoted_rows = {self.find_adjusted_row(view, row) for row in reported_rows}
        differences = {row: table.get_cell(row, self.adjusted) for row in table.shown_rows}
        rows = [row for row in table.shown_rows if row not in quoted_rows and differences[row].remark]
        rows.sort(key=lambda row: -abs(get_distance(differences[row])))
        for is_unfavorable in [True] if table.is_reference_named else [True, False]:
            if selected := [row for row in rows if self._is_unfavorable(view, row) == is_unfavorable]:
                groups = list_groups(table, selected[1:], self.adjusted)
                context = t"Other groups with a significant difference: {groups}." if selected[1:] else ""
                yield self.report_decision_difference(view, selected[0], rate, context)

    def _get_explained_columns(self, view: AttributeView) -> dict[str, Column]:
        """Return the portions by factor, suppressing those that contain a suppressed coefficient."""
        names = list_factors_with_rare_values(view)
        if len(names) == 1:  # a single portion would follow from the total, so another is suppressed too
            names += [name for name in self._explained if name not in names][-1:]
        return {
            name: replace(column, get_denominator=lambda _: 0) if name in names else column
            for name, column in self._explained.items()
        }

    def _is_significant(self, group: GroupResult) -> bool:
        """Return whether the group's coefficient differs significantly from the reference group's."""
        if isinstance(p_value := group.adjusted_p_value, float):
            return p_value < 1 - self.result.confidence
        return excludes_value(group.adjusted_difference, 0)

    def _is_unfavorable(self, view: AttributeView, row: GroupRow) -> bool:
        odds_ratio = view.unadjusted.get_cell(row, _ODDS_RATIO).value
        return odds_ratio is not None and (odds_ratio > 1) == self.result.adverse

    def _is_disadvantage_excluded(self, difference: Quantity) -> bool:
        if self.result.adverse:
            return is_below(difference, _MATERIAL_DISADVANTAGE)
        return is_above(difference, -_MATERIAL_DISADVANTAGE)

    def _find_untestable_differences(self, view: AttributeView) -> Iterator[RankedFinding]:
        """Report the adjusted differences that have no confidence interval because of the clusters."""
        table, regression = view.unadjusted, view.attribute.regression
        rows = [
            row
            for row in table.get_values(self.adjusted)
            if row is not table.reference and not table.get_cell(row, self.adjusted).has_interval
        ]
        if rows and table.reference and regression and regression.clusters:
            headline = (
                t"By {view.subject}, the adjusted difference from {table.reference.name} cannot be tested "
                t"for {join_series(row.name for row in rows)}."
            )
            body = (
                t"The effect of a group's only cluster cannot be told from that of the group. Use smaller "
                t"clusters, or omit {Parameter('cluster')}."
            )
            yield RankedFinding(Finding("inconclusive", headline, body), Priority.MODEL_ERROR)

    def _find_overall_mix_difference(self, view: AttributeView) -> Iterator[RankedFinding]:
        """Report the group whose difference at the overall mix of factors is furthest from the pooled one."""
        table, discrepancies = view.unadjusted, dict[GroupRow, float]()
        for row, value in table.get_values(self._overall_mix).items():
            if (pooled := table.get_cell(row, self.adjusted).value) is not None:
                is_material = abs(value - pooled) > _MATERIAL_MIX_FRACTION * max(abs(value), abs(pooled))
                if is_material and get_distance(table.get_cell(row, self._overall_mix), pooled):
                    discrepancies[row] = abs(value - pooled)
        if not discrepancies or not table.reference:
            return
        row = max(discrepancies, key=discrepancies.__getitem__)
        difference, pooled_difference = (
            table.get_cell(row, item) for item in (self._overall_mix, self.adjusted)
        )
        headline = (
            t"By {view.subject}, the difference between {row.name} and {table.reference.name} is "
            t"{difference} at the overall mix of {self.factors}, against an adjusted difference of "
            t"{pooled_difference}."
        )
        body = (
            t"The first is {difference:ci}. They disagree because the difference varies with the factors, "
            t"and the adjusted difference gives most weight to the values at which both groups are common."
        )
        magnitude = abs(difference.value or 0)
        is_concealed = bool(difference.remark) and magnitude > abs(pooled_difference.value or 0)
        step = (
            t"Compare the groups within each category of the factors, with {Parameter('control_features')}."
        )
        finding = Finding("adverse" if is_concealed else "info", headline, body)
        yield RankedFinding(finding, magnitude=magnitude, next_steps=[step])


def build_factor_caveats(result: AuditResult) -> Iterator[Finding]:
    """Report factors that reproduce the amount, or have missing values, pooled levels or collinear terms."""
    regressions = (item.regression for item in result.attributes.values() if item.regression)
    if any((regression.r_squared or 0) > _MAX_PLAUSIBLE_R_SQUARED for regression in regressions):
        body = "A factor that is derived from the amount, such as last year's pay, conceals any gap."
        yield Finding("inconclusive", t"The factors reproduce {result.column} almost exactly.", body)
    for name, factor in result.factors.items():
        if factor.missing:
            headline = t"The factor {name} is missing in {format_count(factor.missing, 'row')}."
            yield Finding("info", headline, "Those rows are kept, with a coefficient of their own.")
        if factor.pooled_levels:
            body = (
                f"The {factor.pooled_levels:,} rarest share one coefficient. Coarser values would be safer."
            )
            yield Finding("inconclusive", t"The factor {name} has {factor.levels:,} different values.", body)
        if factor.redundant:
            headline = t"The factor {name} is constant, or collinear with other factors."
            body = (
                "Adjusted differences hardly change. The shared explained portion goes to the categorical "
                "factors, and then to the factor that is named first."
            )
            yield Finding("info", headline, body)


def _describe_factor(factor: FactorSummary) -> str:
    if factor.levels:
        return format_count(factor.levels, "category", "categories")
    return f"numeric, in {factor.segments} segments" if (factor.segments or 0) > 1 else factor.kind
