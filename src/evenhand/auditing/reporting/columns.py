"""Declarations of the statistics that a report shows for each group, and of what each depends on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from string.templatelib import Template
from typing import Literal

from msgspec import UNSET, UnsetType

from evenhand.auditing.results import GroupResult
from evenhand.messages import Text, capitalize_first
from evenhand.report.charts import ReferenceLine
from evenhand.report.quantities import POINTS, Unit
from evenhand.stats.estimates import Estimate

type Statistic = Estimate | float | UnsetType | None
# Whose results a statistic is computed from: its own group, also the reference group, or every group.
type Scope = Literal["group", "reference", "table"]

SIGNED_POINTS = Unit(digits=1, scale=POINTS.scale, name=POINTS.name, is_signed=True)


@dataclass(frozen=True)
class Gap:
    """The highest value minus the lowest, stored under `key` in `GroupComparison.gaps`."""

    key: str
    name: Text
    unit: Unit
    uses_outcomes: bool = False


@dataclass(frozen=True, eq=False)
class Column:
    """One statistic of each group.

    Attributes
    ----------
    name : Text
        The statistic's name inside a sentence.
    scope, uses_outcomes
        The results that the statistic depends on. They determine when it is suppressed.
    get_denominator : callable or None
        Returns the number of people behind the statistic, which must reach `min_cell`.
    get_pairwise_value : callable or None
        Returns the statistic with an interval that depends on the group and the reference only. It replaces
        `get_value` if a suppressed group was a candidate for the default reference.
    get_remark : callable or None
        Returns the words that flag a value in tables and charts.
    """

    name: Text
    unit: Unit
    get_value: Callable[[GroupResult], Statistic]
    scope: Scope = "group"
    uses_outcomes: bool = False
    gap: Gap | None = None
    reference_line: ReferenceLine | None = None
    get_denominator: Callable[[GroupResult], float] | None = None
    get_pairwise_value: Callable[[GroupResult], Statistic] | None = None
    get_remark: Callable[[GroupResult], str] | None = None

    @property
    def header(self) -> Text:
        """The name and the unit, as a heading."""
        return format_header(self.name, self.unit)


@dataclass(frozen=True)
class TableSpec:
    """The columns of one table of groups.

    Attributes
    ----------
    charted : sequence of Column
        The columns that also get a chart.
    is_supplementary : bool
        Whether funnels and intersections omit the table. The data sheets still contain its columns.
    """

    title: Text
    columns: Sequence[Column]
    charted: Sequence[Column] = ()
    note: Text = ""
    is_supplementary: bool = False


def format_header(name: Text, unit: Unit) -> Text:
    """Return `name` as a heading that states the name of `unit`."""
    heading = capitalize_text(name)
    return t"{heading} (points)" if unit.name == POINTS.name else heading


def capitalize_text(text: Text) -> Text:
    """Capitalize `text`, unless it starts with an interpolated value such as a user's name."""
    if isinstance(text, str):
        return capitalize_first(text)
    first, *others = list(text) or [""]
    return Template(capitalize_first(first) if isinstance(first, str) else first, *others)


def excludes_value(estimate: Statistic, value: float) -> bool:
    """Return whether the confidence interval of `estimate` lies entirely on one side of `value`."""
    if not isinstance(estimate, Estimate):
        return False
    return (estimate.low is not None and estimate.low > value) or (
        estimate.high is not None and estimate.high < value
    )


def make_difference_column(name: Text, unit: Unit, get_value: Callable[[GroupResult], Statistic]) -> Column:
    """Create a column of differences from the reference group that flags the significant ones."""
    return Column(
        name,
        unit,
        get_value,
        scope="reference",
        reference_line=ReferenceLine(0, "no difference"),
        get_remark=lambda group: "significant" if excludes_value(get_value(group), 0) else "",
    )


def make_item_getter(
    get_mapping: Callable[[GroupResult], dict[str, Estimate] | dict[str, int] | UnsetType], key: str
) -> Callable[[GroupResult], Statistic]:
    """Create a function that returns the item `key` of a group's mapping, or UNSET if there is none."""
    return lambda group: (get_mapping(group) or {}).get(key, UNSET)
