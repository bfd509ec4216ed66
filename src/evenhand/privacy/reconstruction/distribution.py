"""Estimation of the distribution of the true values from their randomized reports."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
lazy import narwhals.stable.v2 as nw
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from evenhand.dataset.arrays import FloatArray, IntArray, UserArray, UserFrame
from evenhand.dataset.randomized_columns import strip_randomized_suffix
from evenhand.dataset.scalars import Value
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter
from evenhand.privacy.mechanisms.mechanism import Mechanism, validate_positive
from evenhand.privacy.mechanisms.records import get_column_names, locate_report_columns
from evenhand.privacy.mechanisms.scheme import Scheme
from evenhand.privacy.reconstruction.counts import ReportCounts, count_reports, validate_domain_size
from evenhand.privacy.reconstruction.goodness_of_fit import validate_report_counts
from evenhand.privacy.reconstruction.intervals import make_interval_estimator
from evenhand.privacy.reconstruction.likelihood import maximize_to_statistical_precision, maximum_likelihood
from evenhand.privacy.reconstruction.reporting import DistributionView, build_reconstruction_document
from evenhand.privacy.reconstruction.smoothing import (
    estimate_regularized_joint,
    estimate_smoothed_distribution,
    has_large_ordinal_domain,
)
from evenhand.report.charts import Chart
from evenhand.report.document import Document
from evenhand.report.records import Record, Records
from evenhand.report.result import Result
lazy from evenhand.privacy.reconstruction.engines import count_distinct_reports
lazy from evenhand.report.renderers.figure import draw_chart, get_figure

_DEFAULT_COLUMN_NAME = "value"


class Share(NamedTuple):
    """An estimated proportion with its confidence interval."""

    value: float
    low: float
    high: float


class Reconstruction(Result):
    """The estimated distribution of the true values, which `reconstruct` returns.

    Parameters
    ----------
    scheme : Scheme
        The columns to reconstruct jointly.
    indices : sequence of ndarray
        For each column, `Mechanism.encode_reports` of its reports, with -1 for a missing report.
    row_counts : ndarray, optional
        The number of rows that each entry represents. The default is 1.
    smooth, confidence, tolerance
        As in `reconstruct`.

    Attributes
    ----------
    scheme : Scheme
        The columns, one for each axis of the arrays.
    probabilities : ndarray
        The estimated share of each value, or of each combination, in the order of the declared values.
    low, high : ndarray
        Each share's confidence interval, which does not rely on smoothing.
    rows, skipped_rows : int
        The number of rows analyzed, and of rows excluded because a report is missing.
    smoothed : bool
        Whether `probabilities` is smoothed. Otherwise it is the maximum-likelihood estimate.
    gap : float or None
        An upper bound on the optimality gap of the mean log-likelihood; None if smoothed.
    converged : bool
        False if the iteration limit was reached before `tolerance`.
    report_counts : ReportCounts
        The counts of the reports, and their tables.

    See Also
    --------
    evenhand.report.reconstruction.plot_reconstruction : Plot it beside the reports.
    """

    scheme: Scheme
    probabilities: FloatArray
    rows: int
    skipped_rows: int
    confidence: float
    smoothed: bool
    converged: bool

    def __init__(
        self,
        scheme: Scheme,
        indices: Sequence[IntArray],
        row_counts: FloatArray | None = None,
        *,
        smooth: bool | None = None,
        confidence: float = 0.95,
        tolerance: float | None = None,
    ) -> None:
        if not isinstance(confidence, int | float) or not 0 < confidence < 1:
            raise InputError(
                t"{Parameter('confidence')} must be between 0 and 1, such as 0.95; got {confidence!r}."
            )
        self.scheme, self.confidence, self.skipped_rows = scheme, confidence, 0
        mechanisms = list(scheme.values())
        if any(index.min(initial=0) < 0 for index in indices):
            complete_mask = np.min(indices, axis=0) >= 0
            row_counts = np.ones(len(complete_mask)) if row_counts is None else row_counts
            self.skipped_rows = int(row_counts[~complete_mask].sum())
            indices, row_counts = [index[complete_mask] for index in indices], row_counts[complete_mask]
        self.report_counts: ReportCounts = count_reports(mechanisms, indices, row_counts)
        self.rows = int(self.report_counts.counts.sum())
        if not self.rows:
            raise InputError(t"No row has a report for {format_values(scheme)}.", parameter="reports")
        for axis, (name, mechanism) in enumerate(scheme.items()):
            validate_report_counts(
                name,
                mechanism,
                self.report_counts.to_marginal([axis]).counts,
                self.report_counts.tables[axis],
            )
        self.smoothed = any(map(has_large_ordinal_domain, mechanisms)) if smooth is None else bool(smooth)
        self.gap: float | None = None
        self.converged = True
        if self.smoothed and len(scheme) == 1:
            self.probabilities = estimate_smoothed_distribution(mechanisms[0], self.report_counts)
        elif self.smoothed:
            self.probabilities = estimate_regularized_joint(mechanisms, self.report_counts)
        elif tolerance is None:
            (self.probabilities, self.gap), self.converged = maximize_to_statistical_precision(
                *self.report_counts
            )
        else:
            self.probabilities, self.gap = maximum_likelihood(
                *self.report_counts, validate_positive("tolerance", tolerance)
            )
            self.converged = self.gap <= tolerance

    @property
    def kind(self) -> str:
        """The kind of result."""
        return "reconstruction"

    @cached_property
    def _interval_bounds(self) -> tuple[FloatArray, FloatArray]:
        intervals = make_interval_estimator(
            self.report_counts, self.probabilities, self.confidence, for_all_cells=True
        )
        low, high = intervals.compute_cell_intervals()
        return np.minimum(low, self.probabilities), np.maximum(high, self.probabilities)

    @property
    def low(self) -> FloatArray:
        """The lower confidence bound of each share."""
        return self._interval_bounds[0]

    @property
    def high(self) -> FloatArray:
        """The upper confidence bound of each share."""
        return self._interval_bounds[1]

    def share(self, values: UserArray) -> Share:
        """Estimate the total share of some values, which is more precise than the sum of their intervals.

        Parameters
        ----------
        values : list, or dict of lists by column
            The values to sum, such as `range(20, 25)` or `{"sex": ["Female"], "age": range(20, 25)}`.

        Returns
        -------
        Share
            The estimate as `value`, and its interval as `low` and `high`.
        """
        if not isinstance(values, Mapping):
            if len(self.scheme) > 1:
                raise InputError(
                    t"For a joint distribution, {Parameter('values')} must be a dict with any of the keys "
                    t"{format_values(self.scheme)}."
                )
            values = {next(iter(self.scheme)): values}
        if unknown_columns := values.keys() - self.scheme.keys():
            raise InputError(
                t"{Parameter('values')} names {format_values(unknown_columns)}, but the reconstructed "
                t"columns are {format_values(self.scheme)}."
            )
        axes = [axis for axis, name in enumerate(self.scheme) if name in values]
        if not axes:
            raise InputError(t"{Parameter('values')} must name at least one of {format_values(self.scheme)}.")
        value_indices = []
        for name in (name for name in self.scheme if name in values):
            is_scalar = values[name] is None or np.isscalar(values[name])
            requested_values = [values[name]] if is_scalar else list(values[name])
            value_indices.append(self.scheme[name].encode_values(requested_values, name=name))
        # Marginalize the other columns first, since their noise is irrelevant to this share.
        marginal = self.probabilities.sum(axis=tuple(set(range(len(self.scheme))) - set(axes)))
        cell_mask = np.zeros(marginal.shape, dtype=np.bool_)
        cell_mask[np.ix_(*value_indices)] = True
        intervals = make_interval_estimator(
            self.report_counts.to_marginal(axes), marginal, self.confidence, for_all_cells=False
        )
        value, (low, high) = float(marginal[cell_mask].sum()), intervals.compute_interval(cell_mask)
        return Share(value, min(low, value), max(high, value))

    def list_cells(self) -> list[tuple[tuple[Value, ...], Share]]:
        """List the combinations of values with their shares.

        Returns
        -------
        list of (tuple, Share)
            They are in the order of the declared values, with the last column changing fastest.
        """
        records = product(*(mechanism.values for mechanism in self.scheme.values()))
        shares = zip(self.probabilities.flat, self.low.flat, self.high.flat, strict=True)
        return [(record, Share(*map(float, share))) for record, share in zip(records, shares, strict=True)]

    @cached_property
    def _view(self) -> DistributionView:
        return DistributionView(self)

    def build_document(self, *, suppress: bool = True) -> Document:
        """Build the content of the report.

        Parameters
        ----------
        suppress : bool, default=True
            Ignored, because the report depends on randomized values only.

        Returns
        -------
        Document
        """
        return build_reconstruction_document([self._view])

    def build_chart(self, truth: ArrayLike | None = None) -> Chart:
        """Build the chart of the estimated and the reported shares.

        Parameters
        ----------
        truth : array-like, optional
            The true shares, if a simulation provides them, in the shape of `probabilities`.

        Returns
        -------
        Chart
        """
        true_shares = None if truth is None else np.asarray(truth, dtype=float).ravel()
        if true_shares is not None and true_shares.size != self.probabilities.size:
            raise InputError(
                t"{Parameter('truth')} must have {self.probabilities.size} shares; got {true_shares.size}."
            )
        return self._view.build_chart(true_shares)

    def plot(self, ax: Axes | None = None) -> Figure:
        """Plot the estimated distribution and its confidence intervals beside that of the reports.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            The axes to draw in. With None, a new pyplot figure is created.

        Returns
        -------
        matplotlib Figure
            The figure that contains the plot.
        """
        return get_figure(draw_chart(self.build_chart(), ax))

    def _serialize_fields(self) -> Mapping[str, object]:
        return {
            "columns": list(self.scheme),
            "rows": self.rows,
            "skipped_rows": self.skipped_rows,
            "confidence": self.confidence,
            "smoothed": self.smoothed,
            "converged": self.converged,
            "gap": self.gap,
            "cells": [
                {"values": list(record), "share": share._asdict()} for record, share in self.list_cells()
            ],
        }

    def _build_records(self) -> Records:
        return _build_share_records([self])


class ReconstructionSet(Result):
    """Several reconstructions from one file, which `evenhand reconstruct` reports together."""

    def __init__(self, reconstructions: Sequence[Reconstruction], title: str | None = None) -> None:
        self.reconstructions, self._title = reconstructions, title

    @property
    def kind(self) -> str:
        """The kind of result."""
        return "reconstructions"

    def build_document(self, *, suppress: bool = True) -> Document:
        """Build one report with a table and a section per distribution."""
        return build_reconstruction_document([item._view for item in self.reconstructions], self._title)

    def list_warnings(self) -> list[str]:
        """List the distributions that exclude rows or did not converge."""
        warnings = []
        for item in self.reconstructions:
            name = " x ".join(item.scheme)
            if item.skipped_rows:
                warnings.append(
                    f"Rows excluded because a report of {name} is missing: {item.skipped_rows:,}."
                )
            if not item.converged:
                warnings.append(f"The estimate of {name} did not converge.")
        return warnings

    def _serialize_fields(self) -> Mapping[str, object]:
        return {"format": 1, "distributions": [item.to_dict() for item in self.reconstructions]}

    def _build_records(self) -> Records:
        return _build_share_records(self.reconstructions)


def _build_share_records(reconstructions: Sequence[Reconstruction]) -> Records:
    """Return one record per share. A column is null in the records of distributions that omit it."""
    statistic_types: dict[str, type] = dict.fromkeys(["share", "low", "high"], float)
    value_types: dict[str, type] = {}
    records: list[Record] = []
    for reconstruction in reconstructions:
        types = {
            f"{name}_value" if name in statistic_types else name: _infer_column_type(mechanism.values)
            for name, mechanism in reconstruction.scheme.items()
        }
        value_types |= types
        columns = (types | statistic_types).items()
        records += (
            {
                name: None if value is None else column_type(value)
                for (name, column_type), value in zip(columns, (*values, *share), strict=True)
            }
            for values, share in reconstruction.list_cells()
        )
    categories = [name for name, column_type in value_types.items() if column_type is str]
    return Records(records, value_types | statistic_types, categories)


def _infer_column_type(values: Sequence[Value]) -> type:
    """Return the type of a data frame column that contains `values`."""
    value_types = {type(value) for value in values if value is not None}
    if value_types == {int, float}:
        return float
    return value_types.pop() if value_types in ({int}, {float}, {bool}) else str


def reconstruct(
    reports: UserArray = None,
    scheme: Mechanism | Mapping[str, Mechanism] | None = None,
    *,
    data: UserFrame = None,
    smooth: bool | None = None,
    confidence: float = 0.95,
    tolerance: float | None = None,
) -> Reconstruction:
    """Estimate the distribution of the true values from randomized reports.

    Parameters
    ----------
    reports : array-like, frame, or column names
        For a mechanism, one column. For a scheme, an (n, d) array in its order or a frame with its names.
        With `data`, the name of the column, or names of the scheme's columns (by default all of them).
    scheme : Mechanism or mapping of column names to mechanisms
        The mechanisms that randomized the reports. Several columns are reconstructed jointly.
    data : pandas, Polars, Arrow, DuckDB or Spark frame, optional
        The data frame that contains the reports. A lazy frame is aggregated by its own engine.
    smooth : bool, optional
        Whether to assume that adjacent values have similar shares. By default, additive noise on 16 or more
        values is smoothed, because its maximum-likelihood estimate is spiky.
    confidence : float, default=0.95
        The confidence level of each interval.
    tolerance : float, optional
        The maximum optimality gap of the mean log-likelihood. The default is 1e-9, but a joint distribution
        of more than 1,000 cells stops when further steps are statistically negligible.

    Returns
    -------
    Reconstruction
        The estimated shares as `probabilities`, with their intervals as `low` and `high`.

    See Also
    --------
    Scheme.randomize : Generate the reports.
    evenhand.audit : Compare decisions between groups that are known only by their reports.

    Examples
    --------
    >>> import math
    >>> from evenhand.privacy import RandomizedResponse
    >>> mechanism = RandomizedResponse(["a", "b", "c"], epsilon=math.log(2))
    >>> reconstruct(["a"] * 50 + ["b"] * 35 + ["c"] * 15, mechanism).probabilities.round(3).tolist()
    [0.765, 0.235, 0.0]
    """
    row_counts = None
    if data is not None:
        scheme, columns = _resolve_report_columns(reports, scheme, data)
        validate_joint_domain_size(scheme)
        indices, row_counts = _encode_frame_reports(data, columns)
    elif isinstance(scheme, Mechanism):
        name = getattr(reports, "name", None)
        indices = [scheme.encode_reports(reports, allow_missing=True)]
        scheme = Scheme(
            {
                strip_randomized_suffix(name)
                if name and isinstance(name, str)
                else _DEFAULT_COLUMN_NAME: scheme
            }
        )
    else:
        scheme = validate_joint_domain_size(Scheme.of(scheme))  # type: ignore[arg-type]
        indices = list(scheme.encode_reports(reports).values())
    return Reconstruction(
        scheme, indices, row_counts, smooth=smooth, confidence=confidence, tolerance=tolerance
    )


def validate_joint_domain_size(scheme: Scheme) -> Scheme:
    """Reject a scheme that is too large to reconstruct jointly, before any row is read."""
    validate_domain_size([len(m.values) for m in scheme.values()], "Reconstruct fewer columns at a time.")
    return scheme


def _resolve_report_columns(
    names: object, scheme: Mechanism | Mapping[str, Mechanism] | None, data: UserFrame
) -> tuple[Scheme, dict[str, Mechanism]]:
    names = [names] if isinstance(names, str) else names
    if names is not None and not (isinstance(names, list | tuple) and all(isinstance(n, str) for n in names)):
        raise InputError(
            t"With {Parameter('data')}, {Parameter('reports')} must be a column name or a list of names; "
            t"got {type(names).__name__}.",
            parameter="reports",
        )
    if isinstance(scheme, Mechanism):
        if names is None or len(names) != 1:
            raise InputError(
                t"With a single mechanism, {Parameter('reports')} must name exactly one column; got "
                t"{names!r}. For several columns, pass a scheme."
            )
        scheme = {strip_randomized_suffix(names[0]): scheme}
    scheme = Scheme.of(scheme or {})
    scheme = scheme if names is None else scheme.select_columns(names)
    if (available_columns := get_column_names(data)) is None:
        raise InputError(
            t"{Parameter('data')} must be a data frame with named columns; got {type(data).__name__}."
        )
    headers = locate_report_columns(list(scheme), available_columns)
    return scheme, {header: scheme[name] for name, header in headers.items()}


def _encode_frame_reports(
    data: UserFrame, columns: dict[str, Mechanism]
) -> tuple[list[IntArray], FloatArray | None]:
    if isinstance(nw.from_native(data, pass_through=True), nw.LazyFrame):
        return count_distinct_reports(data, columns)
    return [m.encode_reports(data[name], allow_missing=True, name=name) for name, m in columns.items()], None
