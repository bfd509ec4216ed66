"""The results of a monitor. Every list of statistics has one entry for each period."""

from typing import Literal

import msgspec

from evenhand.monitoring.updates import PeriodLabel
from evenhand.stats.estimates import Estimate
from evenhand.stats.verdict import Blocker, BlockerCause

type UnmonitoredCause = BlockerCause | Literal["missing_outcomes", "constant_decisions"]


class UnmonitoredPeriod(msgspec.Struct, frozen=True):
    """A period in which an exceeded limit could go undetected, and the cause."""

    period: PeriodLabel
    cause: UnmonitoredCause
    groups: tuple[str, ...] = ()

    @property
    def blocker(self) -> Blocker | None:
        """The equivalent blocker, or None for a cause that an audit does not have."""
        if self.cause == "missing_outcomes" or self.cause == "constant_decisions":
            return None
        return Blocker(self.cause, groups=self.groups)


class MonitoredLimit(msgspec.Struct, frozen=True, kw_only=True):
    """The sequential test of one limit on one rate.

    Attributes
    ----------
    uses_complement : bool
        Whether the ratio is of one minus the rate, because the positive decision is adverse.
    alarm : label or None
        The first period by which the limit was shown to be exceeded.
    high_group, low_group : str or None
        The pair of groups that contributed most to the alarm.
    evidence : list of float
        The e-value after each period, divided by the alarm threshold and capped at 1.
    is_compared : bool
        Whether two groups have had a rate in the same period.
    missing_outcome_count : int
        The rows whose missing outcome could change this rate.
    undersized_groups, excluded_groups : list of str
        The groups that are undersized over all periods together, and those that `exclude_small` removes.
    """

    attribute: str
    kind: Literal["max_gap", "min_ratio"]
    measure: str
    limit: float
    uses_complement: bool = msgspec.field(name="flipped")
    reference: str | None
    alarm: PeriodLabel | None
    high_group: str | None
    low_group: str | None
    evidence: list[float]
    is_compared: bool = msgspec.field(name="compared")
    missing_outcome_count: int = msgspec.field(name="unknown_outcomes")
    undersized_groups: list[str] = msgspec.field(name="tiny")
    excluded_groups: list[str] = msgspec.field(name="excluded")


class GroupHistory(msgspec.Struct, frozen=True):
    """One group in each period. `proportions` are of the weight of all the rows that have a decision."""

    row_counts: list[int] = msgspec.field(name="n")
    sample_sizes: list[int] = msgspec.field(name="people")
    proportions: list[float | None] = msgspec.field(name="share")
    mean_scores: list[float | None] = msgspec.field(name="mean_score")
    missing_prediction_counts: list[int] = msgspec.field(name="skipped_rows")
    rates: dict[str, list[float | None]]


class History(msgspec.Struct, frozen=True):
    """The statistics of each period alone.

    Attributes
    ----------
    estimates, min_denominators : list of list
        For each limit, its gap or ratio, and the fewest people in the denominator of a rate in it.
    attributes : dict
        By attribute and group.
    """

    row_counts: list[int]
    estimates: list[list[Estimate]]
    min_denominators: list[list[float]]
    attributes: dict[str, dict[str, GroupHistory]]
