"""The tables, charts and findings of reconstructed distributions."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Protocol

import numpy as np

from evenhand.dataset.arrays import FloatArray, IntArray
from evenhand.messages import Text, format_count, join_series, join_text
from evenhand.privacy.mechanisms.mechanism import RandomizedResponse
from evenhand.privacy.mechanisms.noise import AdditiveNoise
from evenhand.privacy.mechanisms.scheme import Scheme
from evenhand.privacy.reconstruction.counts import ReportCounts
from evenhand.report.charts import Axis, Chart, IntervalChart, IntervalRow, Point, Series, XYChart
from evenhand.report.document import Block, Cell, Document, Finding, Paragraph, Section, Table
from evenhand.report.quantities import PERCENT, IntervalEstimate, Quantity, Unit

_MAX_BAND_COUNT = 20
_MAX_CHART_ROWS = 15
_MAX_UNABRIDGED_ROWS = 25
_ABRIDGED_ROW_COUNT = 10
_MAX_TABLE_ROWS = 500
_MAX_INFORMATIVE_WIDTH = 0.25  # a point estimate with a wider confidence interval is misleading


class EstimatedDistribution(Protocol):
    """The members of `Reconstruction` that a report reads."""

    scheme: Scheme
    probabilities: FloatArray
    report_counts: ReportCounts
    rows: int
    skipped_rows: int
    confidence: float
    smoothed: bool
    converged: bool

    @property
    def low(self) -> FloatArray: ...

    @property
    def high(self) -> FloatArray: ...

    def share(self, values: object) -> IntervalEstimate: ...


@dataclass(frozen=True)
class _Row:
    """One value, band or combination. `cell_indices` index the flattened distribution."""

    labels: tuple[str, ...]
    cell_indices: IntArray
    estimate: Quantity
    reported: Quantity | None = None

    @property
    def label(self) -> Text:
        return join_text(self.labels, " x ")


class DistributionView:
    """The rows of one distribution, from which its tables, chart and findings are all built."""

    def __init__(self, distribution: EstimatedDistribution) -> None:
        self._distribution = distribution
        self.name = join_text(distribution.scheme, " x ")
        mechanism, *other_mechanisms = distribution.scheme.values()
        self._mechanism = None if other_mechanisms else mechanism
        is_large = bool(other_mechanisms) and distribution.probabilities.size > _MAX_UNABRIDGED_ROWS
        self._unit = replace(PERCENT, digits=2 if is_large else 1, boundary=None)
        self._out_of_range: Quantity | None = None
        if isinstance(self._mechanism, AdditiveNoise):
            self._rows, self._out_of_range = self._build_numeric_rows(self._mechanism)
        else:
            self._rows = self._build_categorical_rows()

    @property
    def row_count(self) -> int:
        """The number of rows in the full table."""
        return len(self._rows)

    def build_summary_table(self) -> Table:
        """Build the table of shares, abridged to the largest if there are many."""
        is_abridged = len(self._rows) > _MAX_UNABRIDGED_ROWS
        return self._build_table(
            self._select_largest_rows(_ABRIDGED_ROW_COUNT) if is_abridged else self._rows
        )

    def list_largest_shares(self, max_count: int) -> list[list[Cell]]:
        """List the attribute, the value and the estimate of the largest shares, in descending order."""
        rows = sorted(self._select_largest_rows(max_count), key=lambda row: -(row.estimate.value or 0))
        return [[self.name, row.label, row.estimate] for row in rows]

    def build_section(self, *, include_table: bool) -> Section:
        """Build the chart, optionally the full table, and the privacy guarantee."""
        blocks: list[Block] = [self.build_chart()]
        if include_table:
            blocks.append(self._build_table(self._rows))
        guarantee = self._distribution.scheme.describe().splitlines()[-1]
        blocks.append(Section("Privacy guarantee", [Paragraph(guarantee)]))
        return Section(t"Distribution of {self.name}", blocks)

    def build_chart(self, truth: FloatArray | None = None) -> Chart:
        """Build the chart of estimated and reported shares. `truth` adds the flattened true shares."""
        if isinstance(self._mechanism, AdditiveNoise):
            return self._build_numeric_chart(self._mechanism, truth)
        rows, chart_rows = self._select_largest_rows(_MAX_CHART_ROWS), []
        for row in rows:
            chart_rows.append(IntervalRow(row.label, row.estimate))
            if row.reported is not None:
                reported = replace(row.reported, remark="with noise")
                chart_rows.append(IntervalRow(t"{row.label}, as reported", reported))
            if truth is not None:
                true_share = Quantity(float(truth[row.cell_indices].sum()), self._unit, remark="true")
                chart_rows.append(IntervalRow(t"{row.label}, true", true_share))
        return IntervalChart(
            t"Estimated shares of {self.name}", chart_rows, note=self._describe_omission(rows)
        )

    def build_findings(self) -> list[Finding]:
        """Build the warnings about precision, followed by the largest share."""
        distribution, findings = self._distribution, []
        if not distribution.converged:
            findings.append(
                Finding(
                    "inconclusive",
                    t"The estimate of {self.name} did not converge.",
                    "The iteration limit was reached. Rely on the confidence intervals, which remain valid.",
                )
            )
        widths = [(row.estimate.high or 0) - (row.estimate.low or 0) for row in self._rows]
        if max(widths) > _MAX_INFORMATIVE_WIDTH:
            widest = self._rows[widths.index(max(widths))]
            findings.append(
                Finding(
                    "inconclusive",
                    t"The estimated shares of {self.name} are imprecise.",
                    t"For example, the share of {widest.label} is {widest.estimate:ci}. The noise is too "
                    t"strong for this number of reports, so quote the confidence intervals.",
                )
            )
        else:
            [largest] = self._select_largest_rows(1)
            headline = (
                t"By {self.name}, {largest.label} has the largest estimated share: {largest.estimate:ci}."
            )
            findings.append(Finding("info", headline))
        return findings

    @property
    def estimator_name(self) -> str:
        """The name of this distribution's estimator."""
        return "Smoothed maximum likelihood" if self._distribution.smoothed else "Maximum likelihood"

    def describe_sample(self) -> Text:
        """State the number of reports, and of rows without one."""
        missing_count = self._distribution.skipped_rows
        missing_text = f" ({missing_count:,} missing)" if missing_count else ""
        return t"Shares of {self.name}, from {format_count(self._distribution.rows, 'report')}{missing_text}"

    def _get_cell_estimate(self, index: int) -> Quantity:
        distribution = self._distribution
        arrays = (distribution.probabilities, distribution.low, distribution.high)
        value, low, high = (float(array.flat[index]) for array in arrays)
        return Quantity(value, self._unit, low, high, distribution.confidence)

    def _to_reported_share(self, report_count: float) -> Quantity:
        return Quantity(float(report_count) / self._distribution.rows, self._unit)

    def _build_categorical_rows(self) -> list[_Row]:
        distribution, rows = self._distribution, []
        probabilities, mechanisms = distribution.probabilities, distribution.scheme.values()
        largest_indices = np.argsort(-probabilities.ravel(), kind="stable")[:_MAX_TABLE_ROWS]
        for index in sorted(largest_indices.tolist()):
            value_indices = zip(mechanisms, np.unravel_index(index, probabilities.shape), strict=True)
            labels = tuple(str(mechanism.values[value_index]) for mechanism, value_index in value_indices)
            # Only randomized response has one possible report per value.
            reported = None
            if isinstance(self._mechanism, RandomizedResponse):
                reported = self._to_reported_share(distribution.report_counts.counts[index])
            rows.append(_Row(labels, np.array([index]), self._get_cell_estimate(index), reported))
        return rows

    def _build_numeric_rows(self, mechanism: AdditiveNoise) -> tuple[list[_Row], Quantity]:
        """Return one row per band of values, and the share of reports that are outside every band."""
        distribution, values = self._distribution, np.array(mechanism.values, dtype=float)
        bands = _split_into_bands(values)
        # Each report counts toward the nearest band, up to half a spacing beyond the extreme values.
        half_spacings = np.diff(np.sort(values)) / 2
        inner_edges = [(values[left[-1]] + values[right[0]]) / 2 for left, right in pairwise(bands)]
        edges = [values.min() - half_spacings[0], *inner_edges, values.max() + half_spacings[-1]]
        bin_indices = np.searchsorted(edges, mechanism.reports, side="right")
        below_count, *band_counts, above_count = np.bincount(
            bin_indices, distribution.report_counts.counts, len(edges) + 1
        )
        rows = []
        for band, report_count in zip(bands, band_counts, strict=True):
            band_values = [mechanism.values[index] for index in band]
            label = f"{band_values[0]} to {band_values[-1]}" if len(band) > 1 else str(band_values[0])
            if len(bands) == len(values):
                estimate = self._get_cell_estimate(int(band[0]))
            else:
                estimate = Quantity.from_estimate(
                    distribution.share(band_values), self._unit, distribution.confidence
                )
            rows.append(_Row((label,), band, estimate, self._to_reported_share(report_count)))
        return rows, self._to_reported_share(below_count + above_count)

    def _select_largest_rows(self, max_count: int) -> list[_Row]:
        order = sorted(range(len(self._rows)), key=lambda index: -(self._rows[index].estimate.value or 0))
        return [self._rows[index] for index in sorted(order[:max_count])]

    def _describe_omission(self, rows: Sequence[_Row]) -> str:
        cell_count = self._distribution.probabilities.size
        if sum(len(row.cell_indices) for row in rows) < cell_count:
            return (
                f"These are the {len(rows)} largest of {cell_count:,} shares. The CSV output has all of them."
            )
        return "Values are grouped into bands. The CSV output has each one." if len(rows) < cell_count else ""

    def _build_table(self, rows: Sequence[_Row]) -> Table:
        column_names = list(self._distribution.scheme)
        headers = [*column_names, "Estimated share"]
        cells: list[list[Cell]] = [[*row.labels, row.estimate] for row in rows]
        if rows[0].reported is not None:
            headers.append("Share of randomized reports")
            for row_cells, row in zip(cells, rows, strict=True):
                row_cells.append(row.reported)
        if self._out_of_range is not None and self._out_of_range.value:
            cells.append(["Outside the range", None, self._out_of_range])
        return Table(self.describe_sample(), headers, cells, self._describe_omission(rows), len(column_names))

    def _build_numeric_chart(self, mechanism: AdditiveNoise, truth: FloatArray | None) -> XYChart:
        values = np.array(mechanism.values, dtype=float)
        midpoints = [float(values[row.cell_indices[[0, -1]]].mean()) for row in self._rows]
        quantities = {
            "Estimate": [row.estimate for row in self._rows],
            "Reports": [row.reported for row in self._rows if row.reported is not None],
        }
        if truth is not None:
            quantities["True"] = [
                Quantity(float(truth[row.cell_indices].sum()), self._unit) for row in self._rows
            ]
        series = [
            Series(
                label,
                list(map(Point, midpoints, shares, strict=True)),
                "markers" if label == "True" else "line",
            )
            for label, shares in quantities.items()
        ]
        notes: list[Text] = []
        if len(self._rows) < len(values):
            notes.append("Each point is the total of one band in the table. The end bands may be narrower.")
        if self._out_of_range is not None and self._out_of_range.value:
            notes.append(
                t"The added noise moved {self._out_of_range} of the reports outside the range of possible "
                t"values, {values.min():g} to {values.max():g}. They are used in the estimate, but not drawn."
            )
        return XYChart(
            t"Estimated and reported shares of {self.name}",
            Axis(self.name, Unit()),
            Axis("Share of people", self._unit, includes_zero=True),
            series,
            note=join_text(notes),
        )


def build_reconstruction_document(views: Sequence[DistributionView], title: str | None = None) -> Document:
    """Build the report of one or more distributions."""
    findings = [finding for view in views for finding in view.build_findings()]
    tables = [view.build_summary_table() for view in views]
    is_abridged = len(views) > 1 or views[0].row_count > _ABRIDGED_ROW_COUNT
    names_by_estimator: defaultdict[str, list[Text]] = defaultdict(list)
    for view in views:
        names_by_estimator[view.estimator_name].append(view.name)
    return Document(
        title=title or ("Reconstructed distributions" if len(views) > 1 else "Reconstructed distribution"),
        subtitle="The shares of the true values are estimated from randomized reports.",
        findings=sorted(findings, key=lambda finding: finding.severity == "info"),
        summary=[_build_largest_shares_table(views)] if is_abridged else tables,
        terminal_summary=tables,
        sections=[view.build_section(include_table=is_abridged) for view in views],
        method={
            "Estimates": join_text(
                t"{estimator} for {join_series(names, len(names))}."
                for estimator, names in names_by_estimator.items()
            ),
            "Confidence intervals": "Each interval is for one share. It is valid whatever the shape of the "
            "distribution.",
            "Missing reports": "Rows without a report are excluded, so the estimates describe the people who "
            "have one.",
        },
    )


def _build_largest_shares_table(views: Sequence[DistributionView]) -> Table:
    """Tabulate as many of each distribution's largest shares as fit on one screen."""
    max_count = max(1, _ABRIDGED_ROW_COUNT // len(views))
    rows = [row for view in views[:_ABRIDGED_ROW_COUNT] for row in view.list_largest_shares(max_count)]
    headers = ["Attribute", "Value", "Estimated share"]
    return Table("Largest shares", headers, rows, "The sections below have the full tables.", 2)


def _split_into_bands(values: FloatArray) -> list[IntArray]:
    """Split the indices of `values`, in ascending order of value, into about 20 round bands at most."""
    order = np.argsort(values)
    if len(values) <= _MAX_BAND_COUNT:
        return list(order[:, None])
    min_width = np.ptp(values) / _MAX_BAND_COUNT
    power = 10.0 ** np.floor(np.log10(min_width))
    width = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= min_width)
    band_numbers = np.floor(values[order] / width + 1e-9)
    return np.split(order, np.flatnonzero(np.diff(band_numbers)) + 1)
