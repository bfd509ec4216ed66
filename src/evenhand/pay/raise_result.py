"""The content of a plan of raises. Field names are JSON keys."""

from msgspec import Struct

from evenhand.pay.allocation import Strategy
from evenhand.pay.row_counts import RowCounts


class GroupGaps(Struct, frozen=True):
    """A group's gaps from the reference group. The adjusted gap is None if it is not estimable."""

    adjusted_gap: float | None
    mean_gap: float | None
    median_gap: float | None


class GroupRaises(Struct, frozen=True):
    """One group's raises. A group that is not `targeted` is too small to set a target for."""

    n: int
    targeted: bool
    raise_count: int
    cost: float
    before: GroupGaps
    after: GroupGaps


class CurvePoint(Struct, frozen=True):
    """The cost of bringing every targeted group's adjusted gap to `gap` or below."""

    gap: float
    cost: float
    raise_count: int


class RaiseSummary(Struct, frozen=True):
    """The settings and the totals of a plan.

    Attributes
    ----------
    gap_before, gap_after : float
        The largest adjusted gap of a targeted group.
    uniform_cost : float
        The cost of the same reductions, if everyone in a group got an equal raise, in percent if `log`.
    """

    reference: str
    factors: list[str]
    log: bool
    strategy: Strategy
    target_gap: float | None
    budget: float | None
    max_raise: float | None
    gap_before: float
    gap_after: float
    raise_count: int
    cost: float
    uniform_cost: float
    total_pay: float
    groups: dict[str, GroupRaises]
    employees: RowCounts
