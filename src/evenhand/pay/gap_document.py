"""The document of a pay gap report."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from evenhand.messages import Text, format_count, join_series, join_text
from evenhand.pay.compared_groups import FEMALE_LABELS
from evenhand.pay.gap_result import EU_THRESHOLD, CategoryGaps, FlaggedGaps, PayGapResult
from evenhand.pay.gaps import GLOSSARY, Gaps
from evenhand.pay.row_counts import format_counts
from evenhand.report.charts import IntervalChart, IntervalRow, ReferenceLine
from evenhand.report.document import Block, Cell, Document, Finding, Section, Table
from evenhand.report.quantities import COUNT, PERCENT, SUPPRESSED, Quantity, Unit
from evenhand.report.suppression import MIN_MEDIAN_MULTIPLE, Subpopulation, Suppression

_QUARTILE_NAMES = ("Lower", "Lower middle", "Upper middle", "Upper")
_MAX_CHART_ROWS = 20
_LEGAL_BASES = {
    "uk": "The Equality Act 2010 (Gender Pay Gap Information) Regulations 2017 (SI 2017/172).",
    "eu": "Directive (EU) 2023/970, Articles 3, 9 and 10. National rules may differ.",
}


class _Measure(NamedTuple):
    """One kind of pay, and the employer's gaps in it."""

    name: str
    gaps: Gaps
    is_mean_suppressed: bool
    is_median_suppressed: bool

    def make_cells(self, mean: float | None, median: float | None, unit: Unit) -> tuple[Quantity, Quantity]:
        """Return the cells of a mean and a median, or of the gaps in them."""
        return (
            _make_cell(mean, unit, is_suppressed=self.is_mean_suppressed),
            _make_cell(median, unit, is_suppressed=self.is_median_suppressed),
        )

    @property
    def gap_cells(self) -> tuple[Quantity, Quantity]:
        """The mean gap and the median gap."""
        return self.make_cells(self.gaps.mean_gap, self.gaps.median_gap, PERCENT)


class GapDocumentBuilder:
    """Builds the tables, and the findings from their cells. With `min_cell` 0, nothing is suppressed."""

    def __init__(self, result: PayGapResult, title: str | None, min_cell: int) -> None:
        self._result, self._title, self._min_cell = result, title, min_cell
        self._is_eu = result.standard == "eu"
        self._variable_name = "variable pay" if self._is_eu else "bonus pay"
        suffix = " per hour" if result.employees.has_hours else ""
        self._pay_name, self._total_name = f"pay{suffix}", f"total pay{suffix}"
        self._pay_suppression = self._build_suppression(is_variable=False)
        self._variable_suppression = self._build_suppression(is_variable=True)

    def build_document(self) -> Document:
        """Build the whole report."""
        result = self._result
        summary = [self._build_gap_table(), self._build_proportion_table()]
        sections = [Section("Average pay", [self._build_average_table()])]
        if result.categories:
            sections.insert(0, Section("Categories of workers", list(self._iter_category_blocks())))
        tables = [*summary, *(block for section in sections for block in section.blocks)]
        has_suppressed_cells = any(
            item.is_suppressed for table in tables if isinstance(table, Table) for item in table.quantities
        )
        return Document(
            title=self._title or f"Gender pay gap report ({result.standard.upper()})",
            subtitle=t"{format_count(result.employees.rows, 'employee')}. A positive gap means that "
            t"{result.comparison} is paid less than {result.reference}.",
            findings=list(self._iter_findings()),
            summary=summary,
            glossary=GLOSSARY,
            next_steps=list(self._iter_next_steps()),
            suppression_note=f"Results for fewer than {self._min_cell} people, and medians of fewer than "
            f"{MIN_MEDIAN_MULTIPLE * self._min_cell}, are suppressed, as are results from which they "
            "could be calculated. Those people still count in the totals."
            if has_suppressed_cells
            else "",
            sections=sections,
            method=self._describe_method(),
            inputs=result.employees.describe_rows(),
            sign_off_roles=["Confirmed as accurate by"],
        )

    def _get_keys(self, category: str | None) -> list[Subpopulation]:
        conditions = [] if category is None else [("category", category)]
        return [frozenset([("group", label), *conditions]) for label in self._result.averages]

    def _build_suppression(self, *, is_variable: bool) -> Suppression:
        sizes: dict[Subpopulation, float] = {}
        parts: list[tuple[str | None, PayGapResult | CategoryGaps]] = [(None, self._result)]
        parts += self._result.categories.items()
        for category, statistics in parts:
            if gaps := statistics.variable_pay if is_variable else statistics:
                sizes |= zip(
                    self._get_keys(category), [item.n for item in gaps.averages.values()], strict=True
                )
        # The employer's totals must be filed, so a category is suppressed in preference to them.
        return Suppression.from_sizes(sizes, self._min_cell, get_priority=lambda key: -len(key))

    def _is_suppressed(self, category: str | None, *, has_variable_pay: bool = False) -> bool:
        """Return whether a figure of `category` is hidden. Total pay minus pay would give variable pay."""
        keys = self._get_keys(category)
        is_variable_suppressed = has_variable_pay and self._variable_suppression.is_suppressed(*keys)
        return is_variable_suppressed or self._pay_suppression.is_suppressed(*keys)

    @cached_property
    def _measures(self) -> list[_Measure]:
        """The kinds of pay, beginning with the one that the standard calls pay."""
        result, measures = self._result, []
        for name, gaps in (
            (self._total_name, result.total_pay),
            (self._pay_name, result),
            (self._variable_name, result.variable_pay),
        ):
            if gaps is not None:
                is_suppressed = self._is_suppressed(None, has_variable_pay=gaps is not result)
                min_count = MIN_MEDIAN_MULTIPLE * self._min_cell
                is_small = any(0 < item.n < min_count for item in gaps.averages.values())
                measures.append(_Measure(name, gaps, is_suppressed, is_suppressed or is_small))
        return measures

    def _make_adjusted_cell(self, statistics: PayGapResult | CategoryGaps, category: str | None) -> Quantity:
        if self._is_suppressed(category):
            return SUPPRESSED
        if statistics.adjusted_gap is None:
            return Quantity(None, PERCENT)
        return Quantity.from_estimate(statistics.adjusted_gap, PERCENT, self._result.confidence)

    def _build_gap_table(self) -> Table:
        rows: list[list[Cell]] = [[item.name.capitalize(), *item.gap_cells] for item in self._measures]
        if self._result.factors:
            name = f"{self._pay_name.capitalize()}, adjusted (not for filing)"
            rows.append([name, self._make_adjusted_cell(self._result, None), None])
        note = "Total pay is pay plus variable pay. It is the figure to file, unless pay already includes it."
        return Table(
            "Pay gaps", ["Measure", "Mean gap", "Median gap"], rows, note if self._result.total_pay else ""
        )

    def _build_proportion_table(self) -> Table:
        result, ranked = self._result, self._result.total_pay or self._result
        rows: list[list[Cell]] = []
        for name, proportions, counts in zip(
            _QUARTILE_NAMES, ranked.quartiles, ranked.quartile_counts, strict=True
        ):
            is_suppressed = self._is_suppressed(None) or 0 < sum(counts.values()) < self._min_cell
            cells = [
                _make_cell(proportion, PERCENT, is_suppressed=is_suppressed)
                for proportion in proportions.values()
            ]
            rows.append([f"{name} quartile band of {self._measures[0].name}", *cells])
        if result.variable_pay:
            proportions, is_suppressed = result.variable_pay.share_receiving, self._is_suppressed(None)
            cells = [
                _make_cell(proportion, PERCENT, is_suppressed=is_suppressed)
                for proportion in proportions.values()
            ]
            rows.append([f"Share of the group receiving {self._variable_name}", *cells])
        return Table("Shares of employees", ["Measure", *result.averages], rows)

    def _build_average_table(self) -> Table:
        rows: list[list[Cell]] = []
        for measure in self._measures:
            for label, average in measure.gaps.averages.items():
                cells = measure.make_cells(
                    average.mean, average.median, Unit.from_magnitude(average.mean or 0)
                )
                rows.append([measure.name.capitalize(), label, Quantity(average.n, COUNT), *cells])
        headers = ["Measure", "Group", "Employees", "Mean", "Median"]
        return Table("Mean and median pay", headers, rows, label_column_count=2)

    @cached_property
    def _category_gaps(self) -> dict[str, dict[str, Quantity]]:
        """By category and kind of pay, the mean gaps that the threshold applies to. The largest are first."""

        def make_cells(name: str, category: CategoryGaps) -> dict[str, Quantity]:
            return {
                measure: SUPPRESSED
                if self._is_suppressed(name, has_variable_pay=gaps is not category)
                else _make_flagged_cell(gaps)
                for measure, gaps in ((self._total_name, category.total_pay), (self._pay_name, category))
                if gaps is not None
            }

        def get_magnitude(cells: dict[str, Quantity]) -> float:
            return max((abs(cell.value) for cell in cells.values() if cell.value is not None), default=-1)

        cells = {name: make_cells(name, category) for name, category in self._result.categories.items()}
        return dict(sorted(cells.items(), key=lambda item: -get_magnitude(item[1])))

    @cached_property
    def _flagged_categories(self) -> dict[str, list[str]]:
        """By kind of pay, the categories that are shown to reach the threshold, largest gap first."""
        flagged: dict[str, dict[str, float]] = {}
        for name, cells in self._category_gaps.items():
            for measure, cell in cells.items():
                if cell.remark:
                    flagged.setdefault(measure, {})[name] = -abs(cell.value or 0)
        return {measure: sorted(ranks, key=ranks.__getitem__) for measure, ranks in flagged.items()}

    def _iter_category_blocks(self) -> Iterator[Block]:
        result, leading_name = self._result, self._measures[0].name
        headers: list[Text] = ["Category", *(t"Employees, {label}" for label in result.averages)]
        headers += [f"Mean gap in {measure.name}" for measure in self._measures]
        rows = []
        for name, cells in self._category_gaps.items():
            category = result.categories[name]
            counts = [Quantity(item.n, COUNT) for item in category.averages.values()]
            row: list[Cell] = [name, *counts, *cells.values()]
            if category.variable_pay:
                is_suppressed = self._is_suppressed(name, has_variable_pay=True)
                row.append(_make_cell(category.variable_pay.mean_gap, PERCENT, is_suppressed=is_suppressed))
            rows.append([*row, self._make_adjusted_cell(category, name)] if result.factors else row)
        chart_rows = [IntervalRow(name, cells[leading_name]) for name, cells in self._category_gaps.items()]
        chart_rows = [row for row in chart_rows if row.quantity.value is not None]
        chart_rows.sort(key=lambda row: -abs(row.quantity.value or 0))
        if chart_rows:
            line = ReferenceLine(EU_THRESHOLD, "the 5% threshold") if self._is_eu else None
            yield IntervalChart(f"Largest mean gaps in {leading_name}", chart_rows[:_MAX_CHART_ROWS], line)
        yield Table(
            "Gaps by category, largest first",
            [*headers, f"Adjusted gap in {self._pay_name}"] if result.factors else headers,
            rows,
            note="A gap is n/a if a group has nobody with that kind of pay, or if it is not estimable.",
        )

    def _iter_findings(self) -> Iterator[Finding]:
        result, employees = self._result, self._result.employees
        if result.reference.strip().casefold() in FEMALE_LABELS:
            yield Finding(
                "adverse",
                "These are not the statutory figures.",
                t"The law expresses a gap as a share of men's pay, but the reference is {result.reference}.",
            )
        if self._is_eu and result.categories:
            yield self._build_threshold_finding()
        mean_gap, median_gap = self._measures[0].gap_cells
        if not mean_gap.is_suppressed:
            body = "" if median_gap.is_suppressed else t"The median gap is {median_gap}."
            yield Finding("info", t"The mean gap in {self._measures[0].name} is {mean_gap}.", body)
        yield from employees.build_findings()
        other_groups = {key: count for key, count in employees.groups.items() if key not in result.averages}
        if other_groups:
            counts = format_counts(other_groups)
            yield Finding("info", t"The figures exclude the employees of other groups: {counts}.")
        if employees.missing_variable_pay:
            counts = format_counts(employees.missing_variable_pay)
            yield Finding("info", t"Missing {self._variable_name} counts as none: {counts}.")
        if (adjusted_gap := self._make_adjusted_cell(result, None)).value is not None:
            factors = join_series(result.factors)
            yield Finding(
                "info",
                t"Controlling for {factors}, the gap in {self._pay_name} is {adjusted_gap:ci}.",
                "An adjusted gap does not replace the statutory figures, or by itself justify a difference.",
            )

    def _build_threshold_finding(self) -> Finding:
        result, gaps = self._result, self._category_gaps
        suppressed_count = sum(any(cell.is_suppressed for cell in cells.values()) for cells in gaps.values())
        undefined_count = sum(
            not category.min_count and not self._is_suppressed(name, has_variable_pay=True)
            for name, category in result.categories.items()
        )
        caveats = [
            f"{format_count(count, 'category', 'categories')} {reason}"
            for count, reason in (
                (suppressed_count, "with a suppressed gap, which may reach 5%"),
                (undefined_count, "with only one of the groups"),
            )
            if count
        ]

        def describe_category(name: str, measure: str) -> Text:
            return t"{result.category} {name} ({gaps[name][measure]})"

        caveat = t"Not covered: {join_text(caveats, '; ')}." if caveats else ""
        if flagged := self._flagged_categories:
            count = format_count(len(set().union(*flagged.values())), "category", "categories")
            lists = [
                t"In {measure}: {join_series([describe_category(name, measure) for name in names], 4)}."
                for measure, names in flagged.items()
            ]
            headline = f"The mean gap is 5% or more, in either direction, in {count} of workers."
            return Finding("adverse", headline, join_text([*lists, caveat]))
        if caveats or result.employees.build_findings() or result.variable_pay is None:
            assumption = (
                "" if result.variable_pay else "No variable pay was given, and the threshold covers it."
            )
            headline = "No mean gap that is shown for a category reaches 5%."
            return Finding("inconclusive", headline, join_text([caveat, assumption]))
        return Finding("favorable", "The mean gap is under 5% in every category of workers.")

    def _iter_next_steps(self) -> Iterator[str]:
        result = self._result
        if self._flagged_categories:
            yield (
                "Justify each gap of 5% or more by objective, gender-neutral criteria, or remedy it within "
                "six months of reporting. Otherwise Article 10 calls for a joint pay assessment."
            )
        if self._is_eu and not result.categories:
            yield "Add the categories of workers. The filing and the 5% threshold need their gaps."
        if result.variable_pay is None:
            yield f"Add {self._variable_name}, which the filing also covers, if any was paid."
        if not result.employees.has_hours:
            yield "No hours were given. Check that pay is on an hourly or full-time basis for everyone."
        yield "Check the definitions of pay and of employees against the rules that apply to you."

    def _describe_method(self) -> dict[str, Text]:
        result = self._result
        method: dict[str, Text] = {
            "Basis": _LEGAL_BASES[result.standard],
            "Gaps": t"The mean or median of {result.reference} minus that of {result.comparison}, as a share "
            t"of the former. The figures are exact for these employees.",
            "Quartile bands": "The two groups are ranked together and divided into four bands of "
            "equal size. Employees on the same pay at a band's edge are divided in the groups' proportions.",
        }
        if result.variable_pay:
            method[self._variable_name.capitalize()] = (
                "Its gaps are among the employees who received any, and are not adjusted for hours."
            )
        if result.factors:
            method["Adjusted gap"] = (
                t"A regression of the logarithm of {self._pay_name} on the group and "
                t"{join_series(result.factors, 50)}. Each category has its own regression."
            )
        return method


def _make_flagged_cell(gaps: FlaggedGaps) -> Quantity:
    """Return the mean gap, with enough decimals that it is never rounded onto the threshold."""
    boundary = min((0, EU_THRESHOLD, -EU_THRESHOLD), key=lambda value: abs(value - (gaps.mean_gap or 0)))
    remark = "5% or more" if gaps.exceeds_threshold else ""
    return Quantity(gaps.mean_gap, PERCENT.with_boundary(boundary), remark=remark)


def _make_cell(value: float | None, unit: Unit, *, is_suppressed: bool) -> Quantity:
    return SUPPRESSED if is_suppressed else Quantity(value, unit)
