"""The document of a plan of raises. It contains no individual's figures."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from evenhand.messages import Text, format_count, join_series
from evenhand.pay.gaps import GLOSSARY
from evenhand.pay.raise_result import CurvePoint, RaiseSummary
from evenhand.report.charts import Axis, Point, Series, XYChart
from evenhand.report.document import Block, Cell, Document, Finding, Section, Table
from evenhand.report.quantities import COUNT, PERCENT, SUPPRESSED, Quantity, Unit
from evenhand.report.suppression import MIN_MEDIAN_MULTIPLE, TOTAL, Subpopulation, Suppression

_GAP_UNIT = replace(PERCENT, digits=2, boundary=None)
_STRATEGY_DESCRIPTIONS = {
    "furthest_below": "In each group, those furthest below their expected pay are raised first, to a common "
    "distance below it.",
    "least_cost": "Raises go where they reduce the gap most for their cost. Employees who are equally far "
    "below their expected pay can get different raises.",
}


class RaiseDocumentBuilder:
    """Builds the tables, and the findings from their cells. With `min_cell` 0, nothing is suppressed."""

    def __init__(
        self, plan: RaiseSummary, curve: Sequence[CurvePoint], title: str | None, min_cell: int
    ) -> None:
        self._plan, self._curve, self._title, self._min_cell = plan, curve, title, min_cell
        self._gap_unit = _GAP_UNIT if plan.log else Unit.from_magnitude(plan.gap_before)
        self._cost_unit = Unit.from_magnitude(plan.total_pay / plan.employees.rows)
        recipient_counts = {_make_key(label): group.raise_count for label, group in plan.groups.items()}
        self._suppression = Suppression.from_sizes(
            {TOTAL: plan.raise_count, **recipient_counts}, min_cell, get_priority=lambda key: -len(key)
        )
        employees = plan.employees
        self._reference_count = employees.groups[plan.reference] - employees.missing_pay.get(
            plan.reference, 0
        )
        self._cost = self._suppression.redact(Quantity(plan.cost, self._cost_unit), TOTAL)
        self._gap_cells = {label: self._build_gap_cells(label) for label in plan.groups}

    def build_document(self) -> Document:
        """Build the whole report."""
        plan = self._plan
        gap_table, cost_blocks = (
            self._build_gap_table(),
            [self._build_cost_table(), *self._iter_curve_blocks()],
        )
        tables = [block for block in [gap_table, *cost_blocks] if isinstance(block, Table)]
        return Document(
            title=self._title or "Proposed raises",
            subtitle=t"{format_count(plan.employees.rows, 'employee')}, compared with {plan.reference} and "
            t"controlling for {join_series(plan.factors)}. A positive gap means lower pay.",
            findings=list(self._iter_findings()),
            summary=[gap_table],
            next_steps=[
                "Review each raise. A regression omits whatever the factors do not record.",
                "Audit the new pay. A gap can remain within a job while the overall gap meets the target.",
                "Obtain legal advice before you pay raises that depend on a protected attribute.",
            ],
            suppression_note=f"Results for fewer than {self._min_cell} people are suppressed, as are "
            "medians of small groups and results from which they could be calculated."
            if any(item.is_suppressed for table in tables for item in table.quantities)
            else "",
            sections=[Section("Cost", cost_blocks)],
            method=self._describe_method(),
            inputs=plan.employees.describe_rows(),
            glossary=GLOSSARY,
            suppressed_settings=["budget"] if self._cost.is_suppressed else [],
        )

    def _build_gap_cells(self, label: str) -> list[list[Quantity]]:
        """Return the adjusted, mean and median gaps, before and after."""
        group, redact = self._plan.groups[label], self._suppression.redact
        size = min(group.n, self._reference_count)
        # The change in a gap would give the sum of the group's raises, and the settings give the target.
        return [
            [
                redact(Quantity(gaps.adjusted_gap, self._gap_unit), _make_key(label), sample_size=size),
                redact(Quantity(gaps.mean_gap, _GAP_UNIT), *keys, sample_size=size),
                redact(Quantity(gaps.median_gap, _GAP_UNIT), *keys, sample_size=size / MIN_MEDIAN_MULTIPLE),
            ]
            for gaps, keys in ((group.before, []), (group.after, [_make_key(label)]))
        ]

    def _build_gap_table(self) -> Table:
        rows: list[list[Cell]] = [
            [label, stage, *cells]
            for label, stages in self._gap_cells.items()
            for stage, cells in zip(("Before", "After"), stages, strict=True)
        ]
        headers = ["Group", "Raises", "Adjusted gap", "Unadjusted mean gap", "Unadjusted median gap"]
        return Table("Gaps before and after the raises", headers, rows, label_column_count=2)

    def _build_cost_table(self) -> Table:
        plan, redact = self._plan, self._suppression.redact
        rows: list[list[Cell]] = [
            [
                label,
                redact(Quantity(group.raise_count, COUNT), _make_key(label)),
                redact(Quantity(group.cost, self._cost_unit), _make_key(label)),
            ]
            for label, group in plan.groups.items()
            if group.targeted
        ]
        rows.append(["Total", redact(Quantity(plan.raise_count, COUNT), TOTAL), self._cost])
        note: Text = (
            "Costs are in the units and for the period of the pay column, without employer's charges."
        )
        if plan.raise_count and not self._cost.is_suppressed:
            uniform_cost = Quantity(plan.uniform_cost, self._cost_unit)
            note = t"{note} A uniform raise for each whole group would cost {uniform_cost} for the same gaps."
        return Table("Cost by group", ["Group", "Employees with a raise", "Cost"], rows, note)

    def _iter_curve_blocks(self) -> Iterator[Block]:
        if len(self._curve) < 2 or self._cost.is_suppressed or self._has_suppressed_target:
            return
        costs = [
            SUPPRESSED if 0 < point.raise_count < self._min_cell else Quantity(point.cost, self._cost_unit)
            for point in self._curve
        ]
        series = [
            Series(
                "Other targets",
                [Point(point.gap, cost) for point, cost in zip(self._curve, costs, strict=True)],
            ),
            Series("This plan", [Point(self._plan.gap_after, self._cost)], "markers"),
        ]
        x_axis = Axis("Remaining adjusted gap", self._gap_unit, includes_zero=True)
        yield XYChart("Cost against the remaining gap", x_axis, Axis("Cost", self._cost_unit), series)
        rows: list[list[Cell]] = [
            [
                f"{Quantity(point.gap, self._gap_unit)}",
                cost if cost.is_suppressed else Quantity(point.raise_count, COUNT),
                cost,
            ]
            for point, cost in zip(self._curve, costs, strict=True)
        ]
        yield Table(
            "Cost of other targets", ["Remaining adjusted gap", "Employees with a raise", "Cost"], rows
        )

    @property
    def _has_suppressed_target(self) -> bool:
        groups = self._plan.groups
        return any(
            groups[label].targeted and cells[0][0].is_suppressed for label, cells in self._gap_cells.items()
        )

    def _iter_findings(self) -> Iterator[Finding]:
        plan = self._plan
        visible_gaps = {
            label: (before[0], after[0])
            for label, (before, after) in self._gap_cells.items()
            if before[0].value is not None
        }
        changes = [
            t"from {before} to {after} for {label}"
            for label, (before, after) in visible_gaps.items()
            if plan.groups[label].raise_count
        ]
        if plan.raise_count:
            recipients: Text = t"{format_count(plan.raise_count, 'employee')}, at a cost of {self._cost}"
            if self._cost.is_suppressed:
                recipients = f"fewer than {self._min_cell} employees"
            body = t"The adjusted gap goes {join_series(changes)}." if changes else ""
            yield Finding("info", t"The plan raises the pay of {recipients}.", body)
        elif plan.target_gap is not None or plan.gap_before <= 0:
            yield Finding("info", "No raise is proposed, because no targeted group's gap exceeds the target.")
        else:
            yield Finding("adverse", "No raise is possible within the budget and the cap.")
        yield from plan.employees.build_findings()
        if small_groups := [label for label, group in plan.groups.items() if not group.targeted]:
            yield Finding(
                "inconclusive",
                t"Some groups are too small to have a target: {join_series(small_groups)}.",
                "Review those employees individually, or merge the groups.",
            )
        if higher_paid := [
            t"{label} (by {after:abs})"
            for label, (before, after) in visible_gaps.items()
            if plan.groups[label].targeted and max(before.value or 0, after.value or 0) < 0
        ]:
            yield Finding(
                "adverse",
                t"After adjustment, {plan.reference} is paid less than {join_series(higher_paid)}.",
                "To reduce that difference too, make the highest paid group the reference.",
            )

    def _describe_method(self) -> dict[str, Text]:
        plan = self._plan
        response = "pay per hour" if plan.employees.has_hours else "pay"
        response = f"the logarithm of {response}" if plan.log else response
        cap = "" if plan.max_raise is None else f" No raise exceeds {100 * plan.max_raise:g}% of pay."
        return {
            "Expected pay": t"What a regression of {response} on the group and "
            t"{join_series(plan.factors, 50)} predicts for the employee as a member of {plan.reference}.",
            "Eligibility": t"Employees outside {plan.reference} who are below their expected pay, and "
            t"whose raise reduces their group's gap. No raise passes the expected pay.{cap}",
            "Allocation": _STRATEGY_DESCRIPTIONS[plan.strategy],
        }


def _make_key(label: str) -> Subpopulation:
    return frozenset([("group", label)])
