"""A policy's overall performance, and the trade-off between performance and the limit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from msgspec import UNSET

from evenhand.messages import Text, capitalize_first, join_series, join_text
from evenhand.policy.limit_findings import LimitFinding, format_rate_names
from evenhand.policy.reporting.group_effects import describe_largest_changes, describe_transition
from evenhand.policy.reporting.limits import describe_attribute
from evenhand.policy.reporting.redaction import RedactedSummary
from evenhand.policy.reporting.units import (
    ACCURACY,
    build_objective_axis,
    describe_imputation,
    get_imputed_unit,
)
from evenhand.policy.summary import FitSettings, Performance
from evenhand.report.charts import Axis, Point, ReferenceLine, Series, XYChart
from evenhand.report.document import Block, Cell, Finding, Table
from evenhand.report.quantities import PERCENT, POINTS, RATIO, Quantity, Unit

_STAGE_LABELS = {"before": "Current model", "without_limits": "Best without limits", "after": "This policy"}
_CHANGE_LABELS = {
    "gained": "People who gain a favorable decision",
    "lost": "People who lose a favorable decision",
    "changed": "People whose result changes",
}
_ACCURACY_CHANGE = replace(POINTS, digits=2, is_signed=True)


class PerformanceView:
    """The overall statistics of `cells`, as findings and tables."""

    def __init__(self, cells: RedactedSummary) -> None:
        self._cells, self._summary = cells, cells.summary
        self._imputed_fraction = cells.summary.imputed_outcome_proportion
        self._objective_name = cells.summary.objective.replace("_", " ")
        self._stages: dict[str, Performance] = {
            stage: performance for stage in _STAGE_LABELS if (performance := getattr(cells.summary, stage))
        }

    def iter_findings(self) -> Iterator[Finding]:
        """State what the policy costs, how many people it affects, and which values are estimates."""
        before, after = self._get_objective("before"), self._get_objective("after")
        if after.value is not None:
            condition = "" if self._summary.has_outcomes else ", if the scores are true probabilities,"
            subject = capitalize_first(self._objective_name) + condition
            yield Finding("info", t"{subject} {describe_transition(before, after)}.", self._describe_cost())
        elif not self._summary.has_outcomes and not after.is_suppressed:
            yield Finding("info", f"No outcomes were given, so the {self._objective_name} is unknown.")
        yield from self._iter_change_findings()
        if self._summary.missing_outcomes and self._imputed_fraction:
            has_imputed_rates = any(map(self._cells.get_imputed_fraction, self._cells.statistic_names))
            statistics = self._objective_name + (" and error rates" if has_imputed_rates else "")
            warning = describe_imputation(statistics, self._imputed_fraction)
            yield Finding("inconclusive", warning, "The certificate does not depend on these estimates.")

    def iter_blocks(self) -> Iterator[Block]:
        """Tabulate the overall statistics under each rule, and the changes between the rules."""
        columns = {self._objective_label: self._get_objective}
        if self._summary.mean_cost:
            columns["Mean cost of errors"] = self._get_mean_cost
        if self._summary.output == "decision":
            columns["Selection rate"] = self._get_selection_rate
        rows: list[list[Cell]] = [
            [_STAGE_LABELS[stage], *(get_cell(stage) for get_cell in columns.values())]
            for stage in self._stages
        ]
        constraints = describe_other_constraints(self._cells.settings)
        has_note = constraints and "without_limits" in self._stages
        note = f"The best rule without limits still satisfies {constraints}." if has_note else ""
        table = Table("Performance on the development sample", ["Rule", *columns], rows, note)
        if any(cell.value is not None or cell.is_suppressed for cell in table.quantities):
            yield table
        changes = {label: self._get_change(name) for name, label in _CHANGE_LABELS.items()}
        changes |= self._get_objective_changes()
        rows = [
            [label, cell] for label, cell in changes.items() if cell.value is not None or cell.is_suppressed
        ]
        if rows:
            yield Table("Changes", ["Change", "Size"], rows)

    def iter_curve_blocks(self, findings: Sequence[LimitFinding]) -> Iterator[Block]:
        """Plot the best performance at each limit, beside this policy's performance and its limit."""
        achieved = self._get_objective("after")
        if not self._summary.curve or not findings or achieved.value is None:
            return
        first, *others = findings
        notes: list[Text] = [
            t"Each point is this method's best rule at one limit on {first.attribute}. Unlike a certified "
            t"policy, these rules have no margin for sampling error, so the curve says nothing about new "
            t"data. It omits groups that are not constrained."
        ]
        if others:
            names = join_series({item.attribute: describe_attribute(item) for item in others}.values(), 10)
            notes.append(t"The other limits, on {names}, change in proportion.")
        if constraints := describe_other_constraints(self._cells.settings):
            notes.append(f"Every point satisfies {constraints}.")
        if self._summary.mean_cost:
            notes.append(f"Each point minimizes the cost of errors, so {self._objective_name} need not rise.")
        if any(map(self._cells.get_imputed_fraction, first.measures)):
            notes.append(f"Both axes depend on estimated outcomes; the true {first.kind}s may be much worse.")
        points = [point for point in self._summary.curve if point.useful]
        limit_unit = POINTS if first.kind == "gap" else RATIO
        rates = format_rate_names(first.measures, flipped=first.flipped)
        limit_label = f"Limit on the {rates} {first.kind}" + (" (points)" if first.kind == "gap" else "")
        values = [Quantity(getattr(point, self._summary.objective), achieved.unit) for point in points]
        series = Series(
            "Best rule", [Point(point.limit, value) for point, value in zip(points, values, strict=True)]
        )
        yield XYChart(
            f"{self._objective_label} at each limit",
            Axis(limit_label, limit_unit),
            build_objective_axis(self._objective_label, [series], self._imputed_fraction),
            [series],
            ReferenceLine(achieved.value, "this policy"),
            ReferenceLine(first.limit, "the requested limit"),
            join_text(notes),
        )
        rows: list[list[Cell]] = [
            [Quantity(point.limit, limit_unit), value, Quantity(point.selection_rate, PERCENT)]
            for point, value in zip(points, values, strict=True)
        ]
        yield Table("", [limit_label, self._objective_label, "Selection rate"], rows)

    @property
    def _objective_label(self) -> str:
        return capitalize_first(("estimated " if self._imputed_fraction else "") + self._objective_name)

    def _get_objective(self, stage: str) -> Quantity:
        objective = self._summary.objective
        value = self._stages[stage].get_objective_value(objective) if stage in self._stages else None
        unit = get_imputed_unit(ACCURACY, self._imputed_fraction)
        if objective == "mean_squared_error":
            unit = Unit.from_magnitude(self._summary.after.get_objective_value(objective) or 1)
        if value is None:
            return Quantity(None, unit)
        return self._cells.redact_total(Quantity(value, unit), needs_outcomes=True)

    def _get_mean_cost(self, stage: str) -> Quantity:
        cost = self._summary.mean_cost.get(stage)
        unit = Unit.from_magnitude(cost or 1, 2 if self._imputed_fraction else 4)
        unit = replace(unit, prefix="about " if self._imputed_fraction else "")
        return self._cells.redact_total(Quantity(cost, unit), needs_outcomes=True)

    def _get_selection_rate(self, stage: str) -> Quantity:
        rate = self._stages[stage].selection_rate if stage in self._stages else None
        return self._cells.redact_total(Quantity(rate, PERCENT))

    def _get_change(self, name: str) -> Quantity:
        proportion = getattr(self._summary, name)
        if proportion is UNSET:
            return Quantity(None, PERCENT)
        return self._cells.redact_total(Quantity(proportion, PERCENT))

    def _get_objective_changes(self) -> dict[str, Quantity]:
        """Split the change in the objective into the effects of optimizing the rule and of the limits."""
        before, best, after = (self._get_objective(stage).value for stage in _STAGE_LABELS)
        if self._summary.mean_cost or best is None or after is None:
            return {}
        unit = get_imputed_unit(_ACCURACY_CHANGE, self._imputed_fraction)
        prefix = f"Change in {self._objective_name} (points) due to"
        changes = {f"{prefix} the limits": Quantity(after - best, unit)}
        if before is not None:
            constraints = describe_other_constraints(self._cells.settings)
            cause = f"optimizing the rule under {constraints}" if constraints else "optimizing the rule"
            changes[f"{prefix} {cause}"] = Quantity(best - before, unit)
        return changes

    def _describe_cost(self) -> Text:
        if "without_limits" not in self._stages:
            return ""
        if self._summary.mean_cost:
            transition = describe_transition(*map(self._get_mean_cost, ("without_limits", "after")))
            return (
                t"The fit minimized the cost of errors instead. With the limits added, the mean cost "
                t"{transition}."
            )
        cost = next(iter(self._get_objective_changes().values()), None)
        if cost is None or cost.value is None:
            return ""
        if round(100 * cost.value, cost.unit.digits) >= 0:
            return "At this precision, the limits cost nothing compared with the best rule without them."
        best = self._get_objective("without_limits")
        return t"The best rule without limits achieves {best}, so the limits cost {cost:abs}."

    def _iter_change_findings(self) -> Iterator[Finding]:
        gained, lost, changed = map(self._get_change, _CHANGE_LABELS)
        if changed.value is not None:
            yield Finding("info", t"The {self._summary.output} changes for {changed} of the people.")
        if gained.value is not None:
            rates = describe_transition(*map(self._get_selection_rate, ("before", "after")))
            yield Finding(
                "info",
                t"Compared with the current model, {gained} of the people gain a favorable decision and "
                t"{lost} lose one.",
                t"The overall selection rate {rates}.",
                describe_largest_changes(self._cells),
            )


def describe_other_constraints(settings: FitSettings) -> str:
    """Name the constraints other than the limits, or return an empty string if there are none."""
    names = []
    if settings.max_selection_rate is not None:
        names.append(f"the budget of {100 * settings.max_selection_rate:.4g}%")
    if settings.selection_rate is not None:
        names.append(f"the fixed selection rate of {100 * settings.selection_rate:.4g}%")
    if settings.level_up:
        names.append("the requirement that nobody loses")
    return " and ".join(names)
