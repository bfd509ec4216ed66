"""The trade-off between accuracy and the gap, as a result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import msgspec
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from evenhand.messages import Text, capitalize_first
from evenhand.mitigation.tradeoff_curve import ThetaPoint
from evenhand.policy.limit_findings import format_rate_names
from evenhand.policy.reporting.group_effects import describe_transition
from evenhand.policy.reporting.units import (
    ACCURACY,
    build_objective_axis,
    describe_imputation,
    get_imputed_unit,
)
from evenhand.policy.summary import CurvePoint
from evenhand.report.charts import Axis, Point, Series, XYChart
from evenhand.report.document import Cell, Document, Finding, Section, Table
from evenhand.report.quantities import DECIMAL, PERCENT, POINTS, Quantity
from evenhand.report.records import Record, Records
from evenhand.report.result import Result
lazy from evenhand.report.renderers.figure import draw_chart, get_figure

_SAMPLE_NOTE = (
    "These values use a separate threshold for each group, and are from the development sample. A certified "
    "policy needs a margin for sampling error, and so usually costs more."
)
_FLOAT_COLUMNS = (
    "limit",
    "theta",
    "gap",
    "discrimination",
    "accuracy",
    "balanced_accuracy",
    "selection_rate",
)
_COLUMNS: dict[str, type] = {
    "method": str,
    **dict.fromkeys(_FLOAT_COLUMNS, float),
    "useful": bool,
    "estimated_share": float,
    "gap_is_estimated": bool,
}


class Frontier(Result):
    """The best performance at each limit, on the development sample. `evenhand.frontier` returns it.

    `to_frame` has one row per policy. Its `method` is "thresholds" or "reject_option", and the columns that
    only the other method has are null.

    Parameters
    ----------
    measures : tuple of str
        The rates whose gap is limited.
    objective : str
        The statistic that the policies maximize.
    curve, theta_curve : lists
        The best thresholds at each limit, and the reject option at each theta.
    deprived : str or None
        The reject option's deprived group.
    estimated_share : float, default=0.0
        The share of the people whose outcomes were estimated from their scores. If there are any, the
        accuracies are estimates.
    gap_is_estimated : bool, default=False
        Whether the gaps, too, count those estimated outcomes as if they were known.

    Attributes
    ----------
    points : list of dict
        By limit: `limit`, the `gap` reached, `accuracy`, `balanced_accuracy`, `selection_rate`, and `useful`,
        which is false where `fit_policy` would reject the policy as hardly better than a constant decision.
        A limit that no policy meets is omitted.
    reject_option : list of dict
        By `theta`: the same statistics, and the signed `discrimination` against the `deprived` group.
    """

    def __init__(
        self,
        measures: tuple[str, ...],
        objective: str,
        curve: list[CurvePoint],
        deprived: str | None,
        theta_curve: list[ThetaPoint],
        estimated_share: float = 0.0,
        gap_is_estimated: bool = False,
    ) -> None:
        self.estimated_share, self.gap_is_estimated = estimated_share, gap_is_estimated
        self.measures, self.objective, self.deprived = measures, objective, deprived
        self._curve, self._theta_curve = curve, theta_curve
        self.points: list[dict[str, float | None]] = msgspec.to_builtins(curve)
        self.reject_option: list[dict[str, float]] = msgspec.to_builtins(theta_curve)

    @property
    def kind(self) -> str:
        """The kind of result, which is "frontier"."""
        return "frontier"

    def build_document(self, *, suppress: bool = True) -> Document:
        """Build the content of the report.

        Parameters
        ----------
        suppress : bool, default=True
            Unused, as a frontier reports no group's results.

        Returns
        -------
        Document
        """
        theta_blocks = [self._build_theta_table()] if self._theta_curve else []
        limit_table = self._build_limit_table()
        return Document(
            title="Trade-off between accuracy and the gap",
            subtitle=f"What it costs to narrow the {format_rate_names(self.measures)} gap between groups.",
            findings=self._build_findings(),
            summary=[self._build_chart()],
            terminal_summary=[limit_table],
            next_steps=["Choose a limit, and fit a policy with it to obtain a certificate."],
            sections=[
                Section(limit_table.title, [replace(limit_table, title="")]),
                Section("Reject option", theta_blocks),
            ],
            method={
                "Statistics": "All values are from the development sample, without a margin for sampling "
                "error. Nothing is certified."
            },
        )

    def plot(self, ax: Axes | None = None) -> Figure:
        """Plot both curves.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            The axes to draw in. By default, those of a new pyplot figure.

        Returns
        -------
        matplotlib Figure
            The figure that contains the axes.
        """
        return get_figure(draw_chart(self._build_chart(), ax))

    @property
    def _objective_label(self) -> str:
        prefix = "estimated " if self.estimated_share else ""
        return capitalize_first(prefix + self.objective.replace("_", " "))

    @property
    def _gap_label(self) -> str:
        prefix = "estimated " if self.gap_is_estimated else ""
        return capitalize_first(f"{prefix}{format_rate_names(self.measures)} gap (points)")

    def _get_objective(self, point: CurvePoint | ThetaPoint) -> Quantity:
        return Quantity(getattr(point, self.objective), get_imputed_unit(ACCURACY, self.estimated_share))

    def _get_gap(self, point: CurvePoint | ThetaPoint) -> Quantity:
        imputed_fraction = self.estimated_share if self.gap_is_estimated else 0.0
        return Quantity(point.gap or 0.0, get_imputed_unit(POINTS, imputed_fraction))

    def _build_cells(self, point: CurvePoint | ThetaPoint) -> list[Cell]:
        return [self._get_gap(point), Quantity(point.selection_rate, PERCENT), self._get_objective(point)]

    def _build_findings(self) -> list[Finding]:
        findings = []
        useful_points = [point for point in self._curve if point.useful]
        if not useful_points:
            findings.append(
                Finding("adverse", "No policy at these limits is better than a constant decision.")
            )
        elif self._get_objective(useful_points[0]).value is not None:
            findings.append(
                Finding("info", self._describe_tradeoff(useful_points[-1], useful_points[0]), _SAMPLE_NOTE)
            )
        if self.estimated_share:
            gaps = f" and for the {format_rate_names(self.measures)} gap" if self.gap_is_estimated else ""
            warning = describe_imputation(self.objective.replace("_", " ") + gaps, self.estimated_share)
            findings.append(Finding("inconclusive", warning))
        return findings

    def _describe_tradeoff(self, start: CurvePoint, end: CurvePoint) -> Text:
        start_gap, end_gap = self._get_gap(start), self._get_gap(end)
        if start_gap.format_value() == end_gap.format_value():
            return t"{self._objective_label} is {self._get_objective(end)} at a gap of {end_gap}."
        objective_change = describe_transition(self._get_objective(start), self._get_objective(end))
        gap_change = describe_transition(start_gap, end_gap)
        return t"{self._objective_label} {objective_change} as the gap {gap_change}."

    def _build_limit_table(self) -> Table:
        headers = ["Limit on the gap (points)", self._gap_label, "Selection rate", self._objective_label]
        rows = [[Quantity(point.limit, POINTS), *self._build_cells(point)] for point in self._curve]
        if not all(point.useful for point in self._curve):
            headers.append("Remark")
            for row, point in zip(rows, self._curve, strict=True):
                row.append("" if point.useful else "hardly better than a constant decision")
        return Table("Best thresholds at each limit", headers, rows)

    def _build_theta_table(self) -> Table:
        headers = ["Theta", self._gap_label, "Selection rate", self._objective_label]
        rows = [
            [
                Quantity(point.theta, DECIMAL),
                *self._build_cells(point),
                Quantity(point.discrimination, POINTS),
            ]
            for point in self._theta_curve
        ]
        note = t"The difference is positive if the deprived group ({self.deprived}) is at a disadvantage."
        return Table("", [*headers, "Difference in selection rate (points)"], rows, note)

    def _build_chart(self) -> XYChart:
        curves: dict[str, list[CurvePoint | ThetaPoint]] = {
            "Thresholds by group": [point for point in self._curve if point.useful],
            # Once the rates are equal, a larger theta only reverses the difference.
            "Reject option": [point for point in self._theta_curve if point.discrimination >= 0],
        }
        series = [
            Series(label, [Point(point.gap or 0.0, self._get_objective(point)) for point in points])
            for label, points in curves.items()
            if points
        ]
        y_axis = build_objective_axis(self._objective_label, series, self.estimated_share)
        return XYChart(f"{self._objective_label} by gap", Axis(self._gap_label, POINTS), y_axis, series)

    def _serialize_fields(self) -> Mapping[str, object]:
        return {
            "format": 1,
            "measures": list(self.measures),
            "objective": self.objective,
            "points": msgspec.to_builtins(self._curve),
            "deprived": self.deprived,
            "reject_option": msgspec.to_builtins(self._theta_curve),
            "estimated_share": self.estimated_share,
            "gap_is_estimated": self.gap_is_estimated,
        }

    def _build_records(self) -> Records:
        common = {"estimated_share": self.estimated_share, "gap_is_estimated": self.gap_is_estimated}
        curves: dict[str, Sequence[Record]] = {"thresholds": self.points, "reject_option": self.reject_option}
        rows: list[Record] = [
            {"method": method, **point, **common} for method, curve in curves.items() for point in curve
        ]
        return Records(rows, _COLUMNS, ["method"])
