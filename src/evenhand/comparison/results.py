"""The results of a comparison of models, which are also its JSON."""

from typing import Literal

import msgspec

from evenhand.stats.assumptions import ProxyEstimator
from evenhand.stats.estimates import Estimate
from evenhand.stats.verdict import Blocker

type CandidateVerdict = Literal[
    "alternative", "widens_a_gap", "no_gap_narrowed", "too_costly", "cost_undecided"
]
# How a candidate's threshold is set: to the baseline's number of selections, by the user, or not at all.
type DecisionSource = Literal["matched_threshold", "own_threshold", "given_decisions"]


class Change(msgspec.Struct, frozen=True):
    """A statistic under the baseline and under a candidate on the same rows, and their difference."""

    baseline: float | None = msgspec.field(name="today")
    candidate: float | None
    change: Estimate

    @property
    def is_significant_decrease(self) -> bool:
        """Whether the confidence interval is below zero."""
        return self.change.high is not None and self.change.high < 0

    @property
    def is_significant_increase(self) -> bool:
        """Whether the confidence interval is above zero."""
        return self.change.low is not None and self.change.low > 0


class ModelValues(msgspec.Struct, frozen=True):
    """A descriptive statistic of the baseline and of a candidate, on the same rows."""

    baseline: float | None = msgspec.field(name="today")
    candidate: float | None


class GroupChange(msgspec.Struct, frozen=True):
    """One group's rate of favorable decisions under each model, and its people who gain or lose one."""

    sample_size: float = msgspec.field(name="people")
    is_compared: bool = msgspec.field(name="compared")
    baseline: float | None = msgspec.field(name="today")
    candidate: float | None
    gain_count: float = msgspec.field(name="gain")
    loss_count: float = msgspec.field(name="lose")


class AttributeChange(msgspec.Struct, frozen=True):
    """The changes for one attribute or intersection. The dicts of gaps are by metric.

    Attributes
    ----------
    unknown_count : int
        The people who are in none of the groups.
    within_area_gaps : dict
        The constrained gaps under the within-area estimate, if there is one.
    min_denominators : dict
        The minimum sample size in the denominator of a compared group's rate, under either model.
    """

    gaps: dict[str, Change]
    lowest_impact_ratio: Change
    groups: dict[str, GroupChange]
    unknown_count: int = msgspec.field(name="unknown")
    within_area_gaps: dict[str, Change]
    min_denominators: dict[str, float]


class CandidateResult(msgspec.Struct, frozen=True, kw_only=True):
    """One candidate against the baseline.

    Attributes
    ----------
    narrowed_attributes, widened_attributes : list of str
        The attributes for which a constrained gap is shown to narrow, and to widen.
    blockers : list of Blocker
        Why a change that is statistically significant in the complete rows is not accepted.
    relies_on_unknown_group_rule : bool
        Whether this alternative would not be one under the worst assignment of the rows of unknown group.
    threshold, tie_probability, tie_count : float
        The candidate selects the scores above `threshold`, and each of the `tie_count` people at it with
        `tie_probability`.
    auc : ModelValues
        Among the rows that have an outcome. None for a model that is given as decisions.
    """

    verdict: CandidateVerdict
    narrowed_attributes: list[str] = msgspec.field(name="narrows")
    widened_attributes: list[str] = msgspec.field(name="widens")
    blockers: list[Blocker]
    relies_on_unknown_group_rule: bool
    sample_size: int = msgspec.field(name="people")
    decision_source: DecisionSource
    threshold: float
    tie_probability: float = msgspec.field(name="share_at_threshold")
    tie_count: float = msgspec.field(name="people_at_threshold")
    gain_count: float = msgspec.field(name="gain")
    loss_count: float = msgspec.field(name="lose")
    selection_rate: ModelValues
    auc: ModelValues
    accuracy: Change
    attributes: dict[str, AttributeChange]


class ScorecardTrial(msgspec.Struct, frozen=True):
    """One attempted scorecard: its limits, and its rule in sentences or the reason why there is none."""

    max_gap: dict[str, float]
    gap_fraction: float
    rule: list[str] = []
    notes: list[str] = []
    failure: str | None = None


class ComparisonResult(msgspec.Struct, frozen=True, kw_only=True):
    """The whole comparison. `alternatives` starts with the one that is shown to narrow a gap most."""

    format: int = 1
    baseline_name: str = msgspec.field(name="today")
    threshold: float
    alternatives: list[str]
    tolerance: float
    confidence: float
    metric_names: list[str] = msgspec.field(name="judged")
    adverse: bool
    assumptions: dict[str, str | bool]
    sample_size: int = msgspec.field(name="people")
    row_count: int = msgspec.field(name="rows")
    missing_prediction_count: int = msgspec.field(name="skipped_rows")
    selection_rate: float
    auc: float | None
    missing_outcome_count: int = msgspec.field(name="missing_outcomes")
    outcomes_missing_at_random: bool
    candidates: dict[str, CandidateResult]
    scorecards: dict[str, ScorecardTrial]
    randomized_attributes: list[str] = msgspec.field(name="randomized")
    proxy_estimators: dict[str, ProxyEstimator] = msgspec.field(name="probabilities")
    negative_values: dict[str, list[str]]
    nonresponse_counts: dict[str, dict[str, int]] = msgspec.field(name="unknown_answers")
    notes: list[str]
