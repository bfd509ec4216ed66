"""The result of `plan`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from evenhand.messages import format_percentage_points
from evenhand.report.document import Cell, Document, Finding, Section, Table
from evenhand.report.quantities import COUNT, PERCENT, Quantity
from evenhand.report.records import Record, Records
from evenhand.report.result import Result

_MAX_SUMMARY_GROUP_COUNT = 10
_DESIGN_LABELS = {
    "randomized_response": "Randomized response: each report is one value",
    "subset_response": "Subset response: each report is a set of values",
    "apart": "Apart: each attribute is randomized with an equal part of epsilon",
}


@dataclass(frozen=True, repr=False)
class Plan(Result):
    """A sample size and a privacy parameter that together meet a goal.

    Attributes
    ----------
    rows : int
        The rows that are needed, or that were given.
    epsilon : float or None
        The privacy parameter of the reports, or None if the true groups are known.
    randomized : bool
        Whether the groups are known only by randomized reports.
    precision, max_gap : float or None
        The goal: to measure a gap to within `precision`, or to certify the limit `max_gap`.
    confidence : float
        The level of the interval or of the certificate.
    shares, selection_rates : list of float
        Each group's assumed proportion of the population, and its assumed selection rate.
    designs : dict of int
        Where an epsilon was given, the rows that each design requires: "randomized_response" (which
        `rows` is for), "subset_response", and for several attributes "apart". One that would take over a
        trillion rows is omitted.
    """

    rows: int
    epsilon: float | None
    randomized: bool
    precision: float | None
    max_gap: float | None
    confidence: float
    shares: list[float]
    selection_rates: list[float]
    designs: dict[str, int] = field(default_factory=dict)

    @property
    def cheapest(self) -> str | None:
        """The design that needs the fewest rows, or the simplest in a tie. None if none were compared."""
        return min(self.designs, key=self.designs.__getitem__, default=None)

    @property
    def kind(self) -> str:
        """The kind of result, which is "plan"."""
        return "plan"

    def build_document(self, *, suppress: bool = True) -> Document:
        """Build the content of the report.

        Parameters
        ----------
        suppress : bool, default=True
            Unused, as a plan is computed from no individual's data.

        Returns
        -------
        Document
        """
        goal = f"certify a gap of at most {format_percentage_points(self.max_gap or 0)}"
        if self.precision is not None:
            goal = f"measure the gap to within {format_percentage_points(self.precision)}"
        privacy = "each person's true group is known"
        if self.randomized:
            privacy = "groups are collected as randomized reports"
            privacy += "" if self.epsilon is None else f" at epsilon {self.epsilon:g}"
        row_count = Quantity(self.rows, COUNT)
        headline = t"About {row_count} rows are enough to {goal}, with {self.confidence * 100:g}% confidence."
        findings = [Finding("info", headline, f"This assumes that {privacy}.")]
        sizes: list[list[Cell]] = [["This plan", row_count]]
        if len(set(self.designs.values())) > 1 and self.cheapest:
            sizes += [[_DESIGN_LABELS[name], Quantity(rows, COUNT)] for name, rows in self.designs.items()]
            name, min_rows = self.cheapest.replace("_", " "), Quantity(self.designs[self.cheapest], COUNT)
            comparison = t'The cheapest design is "{name}", which needs {min_rows} rows.'
            findings.append(Finding("info", "This plan uses randomized response.", comparison))
        groups: list[list[Cell]] = [
            [f"Group {index}", Quantity(share, PERCENT), Quantity(rate, PERCENT)]
            for index, (share, rate) in enumerate(zip(self.shares, self.selection_rates, strict=True), 1)
        ]
        size_table = Table("Sample size", ["Design", "Rows"], sizes)
        group_table = Table("Assumed population", ["Group", "Share of people", "Selection rate"], groups)
        is_abridged = len(groups) > _MAX_SUMMARY_GROUP_COUNT
        return Document(
            title="Sample size plan",
            findings=findings,
            summary=[size_table] if is_abridged else [size_table, group_table],
            terminal_summary=[size_table, group_table],
            sections=[Section("Assumptions", [group_table] if is_abridged else [])],
        )

    def _serialize_fields(self) -> Mapping[str, object]:
        return {"format": 1, **asdict(self), "cheapest": self.cheapest}

    def _build_records(self) -> Records:
        planned_design = "randomized" if self.randomized else "true_groups"
        rows: list[Record] = [
            {"design": name, "rows": row_count, "epsilon": self.epsilon}
            for name, row_count in (self.designs or {planned_design: self.rows}).items()
        ]
        return Records(rows, {"design": str, "rows": int, "epsilon": float})
