"""Render charts with matplotlib, for the `plot` methods."""

import math
import textwrap
from collections.abc import Sequence
from typing import cast

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
lazy from matplotlib import pyplot

from evenhand.messages import Text, format_text
from evenhand.report.charts import SERIES_COLORS, Chart, IntervalChart, Scale, XYChart

_MARKERS = "oDs^vP<>"
_LINE_STYLES = ("-", "--", ":", "-.")
_LABEL_WIDTH = 30


def render_figure(charts: Sequence[Chart], title: Text = "") -> Figure:
    """Draw `charts` in two columns of a new figure that pyplot does not manage."""
    column_count = min(2, max(1, len(charts)))
    row_count = max(1, math.ceil(len(charts) / column_count))
    height = max(
        (1.4 + 0.3 * len(item.rows) if isinstance(item, IntervalChart) else 3.6 for item in charts), default=1
    )
    figure = Figure(figsize=(5.6 * column_count, height * row_count), layout="constrained")
    figure.suptitle(format_text(title), parse_math=False)
    for index, chart in enumerate(charts, start=1):
        draw_chart(chart, figure.add_subplot(row_count, column_count, index))
    return figure


def draw_chart(chart: Chart, axes: Axes | None = None) -> Axes:
    """Draw `chart` in `axes`, or in a new pyplot figure, and return the axes."""
    if axes is None:
        axes = pyplot.subplots(layout="constrained")[1]
    # Without this setting, a label such as "$10k-$20k" is typeset as a formula.
    with matplotlib.rc_context({"text.parse_math": False}):
        axes.set_title(format_text(chart.title), loc="left", parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
        if isinstance(chart, IntervalChart):
            _draw_interval_chart(chart, axes)
        else:
            _draw_xy_chart(chart, axes)
    return axes


def get_figure(axes: Axes) -> Figure:
    """Return the top-level figure that contains `axes`."""
    return cast(Figure, axes.get_figure(root=True))


def _draw_interval_chart(chart: IntervalChart, axes: Axes) -> None:
    scale = chart.scale
    for index, quantity in enumerate(chart.quantities):
        style_index = int(bool(quantity.remark))
        if quantity.has_interval:
            axes.hlines(index, *scale.clip_interval(quantity), color=SERIES_COLORS[style_index])
        if quantity.value is not None:
            axes.plot(
                quantity.value, index, _MARKERS[style_index], color=SERIES_COLORS[style_index], clip_on=False
            )
    if chart.reference_line:
        axes.axvline(chart.reference_line.value, color="black", linestyle="--", linewidth=1)
    labels = [textwrap.fill(format_text(row.label), _LABEL_WIDTH) for row in chart.rows]
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    axes.set_ylim(max(len(labels), 1) - 0.5, -0.5)
    _set_x_scale(axes, scale)


def _draw_xy_chart(chart: XYChart, axes: Axes) -> None:
    y_scale, lines = chart.y_scale, []
    for index, series in enumerate(chart.series):
        color = SERIES_COLORS[index % len(SERIES_COLORS)]
        lines += axes.plot(
            [point.x for point in series.points],
            [math.nan if point.y.value is None else point.y.value for point in series.points],
            color=color,
            label=format_text(series.label),
            marker=_MARKERS[index % len(_MARKERS)],
            markersize=7 if series.style == "markers" else 3,
            linestyle=_LINE_STYLES[index % len(_LINE_STYLES)] if series.style == "line" else "none",
        )
        if bars := [(x, *y_scale.clip_interval(y)) for x, y in series.points if y.has_interval]:
            positions, lows, highs = zip(*bars, strict=True)
            axes.vlines(positions, lows, highs, color=color, linewidth=1, alpha=0.6)
    if chart.reference_line:
        axes.axhline(chart.reference_line.value, color="black", linestyle="--", linewidth=1)
    if chart.x_reference_line:
        axes.axvline(chart.x_reference_line.value, color="black", linestyle="--", linewidth=1)
    # Explicit labels, since matplotlib would otherwise omit those that start with an underscore.
    axes.legend(lines, [format_text(series.label) for series in chart.series], frameon=False)
    axes.set_xlabel(format_text(chart.x_axis.label), parse_math=False)
    axes.set_ylabel(format_text(chart.y_axis.label), parse_math=False)
    axes.set_yticks([value for value, _ in y_scale.ticks], [label for _, label in y_scale.ticks])
    axes.set_ylim(y_scale.low, y_scale.high)
    _set_x_scale(axes, chart.x_scale)


def _set_x_scale(axes: Axes, scale: Scale) -> None:
    axes.set_xticks(
        [value for value, _ in scale.ticks], [label for _, label in scale.ticks], parse_math=False
    )
    axes.set_xlim(scale.low, scale.high)
