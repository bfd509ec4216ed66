"""A policy's effect on the development sample. Decisions never depend on it."""

from collections.abc import Iterable
from typing import Literal

import msgspec
from msgspec import UNSET, UnsetType

from evenhand.policy.rules.base import OutputKind
from evenhand.stats.group_sizes import is_undersized

type Statistics = dict[str, float | None]
type PointShape = Literal["increasing", "decreasing", "free", "codes", "categories"]


class Performance(msgspec.Struct, frozen=True):
    """The overall statistics under one rule. Those that need outcomes are None without them."""

    accuracy: float | None = None
    balanced_accuracy: float | None = None
    selection_rate: float = 0.0
    mean_squared_error: float | UnsetType | None = UNSET

    def get_objective_value(self, name: str) -> float | None:
        """Return the statistic that the objective `name` optimizes."""
        value: float | UnsetType | None = getattr(self, name)
        return None if value is UNSET else value


class GroupChange(msgspec.Struct, frozen=True):
    """One group's statistics under the current model and under the policy.

    Attributes
    ----------
    after, before : dict
        The rates by metric, the proportions by class, or the `mean` score.
    changed : dict
        The proportions that `gained` and `lost` a favorable decision, whose class `changed`, or whose score
        was `raised` and `lowered`.
    parts : tuple of str
        For an intersection, its group under each attribute.
    before_sizes, after_sizes : dict
        By metric, the number of people in its denominator.
    is_unknown : bool
        Whether the group under any attribute is unknown. The label cannot show that, since a real group may
        be named "unknown".
    """

    group: str
    rows: int
    after: Statistics
    before: Statistics | UnsetType = UNSET
    changed: Statistics | UnsetType = UNSET
    parts: tuple[str, ...] | UnsetType = UNSET
    before_sizes: dict[str, float] | UnsetType = UNSET
    after_sizes: dict[str, float] | UnsetType = UNSET
    is_unknown: bool | UnsetType = UNSET


class LevelChange(msgspec.Struct, frozen=True):
    """The selection rates in one band or category of a feature, among `rows` people."""

    level: str
    rows: int
    effective_sample_size: float
    before: float | None
    after: float


class FeatureTrend(msgspec.Struct, frozen=True):
    """The constraint on one scorecard feature's points, and the selection rates along that feature."""

    name: str
    shape: PointShape
    levels: list[LevelChange]


class FitSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The arguments of `fit_policy` other than the limits.

    Attributes
    ----------
    selection_rate : float or None
        The fixed selection rate. If "today" was requested, that of the current model.
    controls : tuple of str
        The columns within whose strata the limits apply.
    inferred : tuple of str
        The attributes whose true groups were not observed, so that their statistics are estimates.
    weighted : bool
        Whether the rows had survey weights.
    """

    false_positive_cost: float = 1.0
    false_negative_cost: float = 1.0
    max_selection_rate: float | None = None
    selection_rate: float | None = None
    level_up: bool = False
    lottery: bool = False
    exclude_small: bool = False
    missing_outcomes: str = "unknown"
    controls: tuple[str, ...] = ()
    inferred: tuple[str, ...] = ()
    weighted: bool = False


class CurvePoint(msgspec.Struct, frozen=True, kw_only=True):
    """The best policy at one limit, with the `gap` or the `ratio` that it attains."""

    limit: float
    gap: float | UnsetType = UNSET
    ratio: float | UnsetType = UNSET
    accuracy: float | None
    balanced_accuracy: float | None
    selection_rate: float
    useful: bool


class MetricGap(msgspec.Struct, frozen=True):
    """The highest minus the lowest value of one statistic, among the groups that are not undersized."""

    before: float | None
    after: float | None


class PolicySummary(msgspec.Struct, frozen=True, kw_only=True):
    """The statistics of any policy on the development sample.

    Attributes
    ----------
    output : {"decision", "class", "score"}
        What the policy outputs.
    before, without_limits, after : Performance
        Under the current model (None if unknown), the method's unconstrained optimum, and this policy.
    gained, lost : float
        The proportions of people who gain and lose the favorable decision.
    changed : float
        The proportion of people whose class or score changes.
    objective : {"accuracy", "balanced_accuracy", "mean_squared_error"}
        The statistic by which performance is reported.
    attributes, intersections : dict
        Each group's statistics, by attribute and by intersection of observed attributes.
    metric_gaps : dict
        By attribute and then by statistic, its gap before and after. It is computed from `attributes`.
    gaps_before : dict
        For classes and scores, each limit's gap under the current model.
    missing_outcomes : int
        The number of people without an outcome, if outcomes were given.
    imputed_fraction : float
        The fraction of the weight whose outcome was imputed from its score.
    nonresponse_counts : dict
        By attribute, the values treated as nonresponse, and the number of people with each.
    sample_fraction : float
        The fraction of the rows behind these statistics. A scorecard is trained on the others.
    settings : FitSettings or None
        None in a policy saved by release 0.1.0.
    mean_cost : dict
        With unequal error costs, the mean cost under `before`, `without_limits` and `after`.
    features : list of FeatureTrend
        For a scorecard, the selection rates along each feature.
    curve_position : float
        The policy's worst gap or ratio, on the axis of `curve`.
    """

    output: OutputKind = "decision"
    before: Performance | None
    without_limits: Performance | None = None
    after: Performance
    gained: float | UnsetType = UNSET
    lost: float | UnsetType = UNSET
    changed: float | UnsetType = UNSET
    objective: str
    attributes: dict[str, list[GroupChange]]
    metric_gaps: dict[str, dict[str, MetricGap]] = {}
    gaps_before: dict[str, float] | UnsetType = UNSET
    rows: int
    skipped_rows: int
    has_outcomes: bool = msgspec.field(name="labelled")
    threshold: float | None = None
    missing_outcomes: int = 0
    negative_values: dict[str, list[str]] = {}
    nonresponse_counts: dict[str, dict[str, int]] = msgspec.field(default={}, name="unknown_answers")
    sample_fraction: float = msgspec.field(default=1.0, name="share_of_rows")
    settings: FitSettings | None = msgspec.field(default=None, name="terms")
    intersections: dict[str, list[GroupChange]] = msgspec.field(default={}, name="crossed")
    mean_cost: dict[str, float] = {}
    imputed_fraction: float = msgspec.field(default=0.0, name="estimated_share")
    features: list[FeatureTrend] | UnsetType = UNSET
    disagreement: float | UnsetType = UNSET
    curve: list[CurvePoint] | UnsetType = UNSET
    curve_position: float | UnsetType = msgspec.field(default=UNSET, name="place_on_curve")

    def __post_init__(self) -> None:
        metric_gaps = {name: _compute_metric_gaps(groups) for name, groups in self.attributes.items()}
        msgspec.structs.force_setattr(self, "metric_gaps", metric_gaps)

    @property
    def imputed_outcome_proportion(self) -> float:
        """The proportion of outcomes that are imputed: all of them for decisions fitted without any."""
        return self.imputed_fraction if self.has_outcomes or self.output != "decision" else 1.0


def select_comparable_groups(groups: list[GroupChange]) -> list[GroupChange]:
    """Return the groups that are large enough to define a gap."""
    total_count = sum(group.rows for group in groups)
    return [group for group in groups if not is_undersized(group.rows, total_count)]


def compute_gap(values: Iterable[float | None]) -> float | None:
    """Return the range of the `values` that are not None, or None if there are fewer than two."""
    defined_values = [value for value in values if value is not None]
    return max(defined_values) - min(defined_values) if len(defined_values) > 1 else None


def _compute_metric_gaps(groups: list[GroupChange]) -> dict[str, MetricGap]:
    comparable_groups = select_comparable_groups(groups)
    return {
        name: MetricGap(
            compute_gap((group.before or {}).get(name) for group in comparable_groups),
            compute_gap(group.after.get(name) for group in comparable_groups),
        )
        for name in (groups[0].after if groups else ())
    }
