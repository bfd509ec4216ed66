"""Charts as data. The HTML and matplotlib renderers draw the same points on the same axes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

from evenhand.messages import Text
from evenhand.report.quantities import COUNT, Quantity, Unit

# The palette of Okabe and Ito is distinguishable with color blindness. Markers and dashes vary as well.
SERIES_COLORS = ("#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#6b7280", "#1c2430")
_MAX_TICK_INTERVALS = 5


class ReferenceLine(NamedTuple):
    """A labeled value on a chart's value axis, such as a limit."""

    value: float
    label: str


@dataclass(frozen=True)
class Scale:
    """An axis range, with the position and the label of each tick."""

    low: float
    high: float
    ticks: Sequence[tuple[float, str]]

    @classmethod
    def from_values(cls, values: Iterable[float | None], unit: Unit) -> Self:
        """Create the smallest range with round ticks that contains the finite `values`."""
        finite_values = [value for value in values if value is not None and math.isfinite(value)]
        low, high = min(finite_values, default=0), max(finite_values, default=1)
        width = high - low if high - low > 1e-9 * abs(high) else abs(high) or 1
        power = 10.0 ** math.floor(math.log10(width / _MAX_TICK_INTERVALS))
        step = next(
            factor * power for factor in (1, 2, 5, 10, 20) if factor * power * _MAX_TICK_INTERVALS >= width
        )
        first = math.floor(low / step + 1e-9)
        last = max(first + 1, math.ceil(high / step - 1e-9))
        digits = max(0, -math.floor(math.log10(step * unit.scale) + 1e-9))
        tick_unit = replace(unit, digits=digits, boundary=None, minimum=None)
        ticks = [(index * step, tick_unit.format_number(index * step)) for index in range(first, last + 1)]
        return cls(first * step, last * step, ticks)

    @classmethod
    def from_categories(cls, categories: Sequence[str], max_tick_count: int) -> Self:
        """Create a range in which each category is at its index."""
        ticks = list(enumerate(categories))[:: math.ceil(len(categories) / max_tick_count)]
        return cls(-0.5, len(categories) - 0.5, ticks)

    @property
    def label_length(self) -> int:
        """The number of characters in the longest tick label."""
        return max(len(label) for _, label in self.ticks)

    def select_minor_ticks(self, max_length: int) -> set[int]:
        """Return the indices of the labels to omit from an axis of `max_length` characters. Zero is kept."""
        stride = max(1, math.ceil((len(self.ticks) - 1) * (self.label_length + 1) / max_length))
        zero_index = next((index for index, (value, _) in enumerate(self.ticks) if value == 0), 0)
        return {index for index in range(len(self.ticks)) if (index - zero_index) % stride}

    def to_percent(self, value: float) -> float:
        """Return the position of `value` along the axis, clipped to the range from 0 to 100."""
        return round(min(max(100 * (value - self.low) / (self.high - self.low), 0), 100), 2)

    def clip_interval(self, quantity: Quantity) -> tuple[float, float]:
        """Return the confidence bounds of `quantity`, with the axis limits in place of absent bounds."""
        return (
            self.low if quantity.low is None else max(quantity.low, self.low),
            self.high if quantity.high is None else min(quantity.high, self.high),
        )


class IntervalRow(NamedTuple):
    """One row of an `IntervalChart`. A quantity that has a `remark` gets a distinct marker."""

    label: Text
    quantity: Quantity


@dataclass(frozen=True)
class IntervalChart:
    """A forest plot: one estimate and its confidence interval in each row.

    `max_bound` keeps wide intervals from stretching the axis. Point estimates are always inside it.
    """

    title: Text
    rows: Sequence[IntervalRow]
    reference_line: ReferenceLine | None = None
    note: Text = ""
    includes_zero: bool = True
    max_bound: float = math.inf

    @property
    def quantities(self) -> list[Quantity]:
        """The plotted quantities."""
        return [row.quantity for row in self.rows]

    @property
    def scale(self) -> Scale:
        """The horizontal axis."""
        values = _collect_axis_values(self.quantities, self.reference_line, self.max_bound)
        unit = next((quantity.unit for quantity in self.quantities if not quantity.is_suppressed), COUNT)
        return Scale.from_values([*values, 0 if self.includes_zero else None], unit)


class Point(NamedTuple):
    """One point of a `Series`. On a categorical axis, `x` is the index of the category."""

    x: float
    y: Quantity


@dataclass(frozen=True)
class Series:
    """Points with one legend entry. A point without a value interrupts a line."""

    label: Text
    points: Sequence[Point]
    style: Literal["line", "markers"] = "line"


@dataclass(frozen=True)
class Axis:
    """An axis of an `XYChart`: numeric in `unit`, or categorical if it has `categories`."""

    label: Text
    unit: Unit = COUNT
    categories: Sequence[str] = ()
    includes_zero: bool = False


@dataclass(frozen=True)
class XYChart:
    """Lines or markers, with a vertical error bar on each point that has a confidence interval."""

    title: Text
    x_axis: Axis
    y_axis: Axis
    series: Sequence[Series]
    reference_line: ReferenceLine | None = None
    x_reference_line: ReferenceLine | None = None
    note: Text = ""

    @property
    def quantities(self) -> list[Quantity]:
        """The plotted quantities."""
        return [point.y for series in self.series for point in series.points]

    @property
    def x_scale(self) -> Scale:
        """The horizontal axis."""
        if categories := self.x_axis.categories:
            return Scale.from_categories(categories, max(2, 36 // (max(map(len, categories)) + 2)))
        values = [point.x for series in self.series for point in series.points]
        values += [self.x_reference_line.value] if self.x_reference_line else []
        return Scale.from_values([*values, 0 if self.x_axis.includes_zero else None], self.x_axis.unit)

    @property
    def y_scale(self) -> Scale:
        """The vertical axis."""
        values = _collect_axis_values(self.quantities, self.reference_line, math.inf)
        return Scale.from_values([*values, 0 if self.y_axis.includes_zero else None], self.y_axis.unit)


type Chart = IntervalChart | XYChart


def _collect_axis_values(
    quantities: Sequence[Quantity], reference_line: ReferenceLine | None, max_bound: float
) -> list[float | None]:
    bounds = [min(end, max_bound) for item in quantities for end in (item.low, item.high) if end is not None]
    return [*(item.value for item in quantities), *bounds, reference_line.value if reference_line else None]
