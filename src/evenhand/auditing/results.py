"""The result of every kind of audit. Unset fields do not apply, and JSON omits them."""

from collections.abc import Mapping
from functools import cache
from typing import Literal, cast

import msgspec
from msgspec import UNSET, UnsetType

from evenhand.report.suppression import TOTAL, Subpopulation
from evenhand.stats.assumptions import ProxyEstimator
from evenhand.stats.estimates import Estimate
from evenhand.stats.limits import Limit
from evenhand.stats.verdict import Blocker, GroupSubset, Verdict

FORMAT = 1

type AuditKind = Literal["decision", "amount", "score", "class"]

# Fields that only reports and their suppression use.
_UNSERIALIZED_FIELDS = frozenset(
    {
        "sample_size",
        "subpopulation",
        "subpopulation_sizes",
        "denominators",
        "is_eligible",
        "pairwise_ratio",
        "definition",
        "is_exceeded_overall",
    }
)
_SCALAR_TYPES = frozenset({bool, int, float, str, type(None)})


class CalibrationPoint(msgspec.Struct, frozen=True):
    """One group's mean score and outcome rate in one bin of scores."""

    person_count: int = msgspec.field(name="people")
    mean_score: float
    outcome_rate: Estimate


class GroupResult(msgspec.Struct, frozen=True, kw_only=True):
    """The statistics of one group.

    Attributes
    ----------
    labels : tuple of str
        The group's value under each attribute of its table.
    subpopulation : Subpopulation
        The key for suppression: the stratum and the observed attributes. An inferred group has the key of
        the people from whom it is estimated.
    sample_size : float
        The number of people, unrounded.
    denominators : dict
        By metric, the number of people it is computed from. The recall of a class has the key
        "recall_<class>". A metric that is not listed uses `sample_size`.
    is_eligible : bool
        Whether the group takes part in gaps and in the choice of the default reference.
    missing_predictions : int
        The number of rows that have no prediction, and are not in `n`.
    rates : dict
        By metric, the rates of an audit of decisions. JSON has them beside the other keys.
    pairwise_ratio : Estimate
        The impact ratio with an interval that depends on this group and the reference only.
    relative_risk, odds_ratio : Estimate
        The ratios of the risk and of the odds of an adverse decision to those of the reference group.
    relative_risk_to_largest, odds_ratio_to_largest : Estimate
        The same ratios to `GroupComparison.largest_group`.
    shortfall : Estimate
        The favorable decisions expected at the rate of all known groups together, minus those received.
    adjusted_difference, adjusted_standard_error
        The difference from the reference group at the same factors. For decisions, it is the average marginal
        effect. The standard error is the textbook one of the group's coefficient, which is a log-odds ratio
        for decisions.
    overall_mix_difference : Estimate
        For amounts, the difference if both groups had the whole sample's distribution of the factors.
    class_counts, class_impact_ratios : dict
        By class, the number of rows, and the ratio of the group's rate to the highest or the reference's.
    """

    labels: tuple[str, ...]
    subpopulation: Subpopulation
    sample_size: float
    denominators: dict[str, float] = {}
    is_eligible: bool
    n: int
    person_count: int | UnsetType = msgspec.field(default=UNSET, name="people")
    is_undersized: bool = msgspec.field(name="tiny")
    excluded: bool | UnsetType = UNSET
    missing_predictions: int = 0
    missing_outcomes: int | UnsetType = UNSET

    # Decisions
    rates: dict[str, Estimate] = {}
    scoring_rate: Estimate | UnsetType = UNSET
    favourable_rate: Estimate | UnsetType = UNSET
    selection_rate_per_person: Estimate | UnsetType = UNSET
    impact_ratio: Estimate | UnsetType = UNSET
    pairwise_ratio: Estimate | UnsetType = UNSET
    below_four_fifths: bool | UnsetType | None = UNSET
    relative_risk: Estimate | UnsetType = UNSET
    odds_ratio: Estimate | UnsetType = UNSET
    relative_risk_to_largest: Estimate | UnsetType = UNSET
    odds_ratio_to_largest: Estimate | UnsetType = UNSET
    discrimination: Estimate | UnsetType = UNSET
    selected: int | UnsetType = UNSET
    shortfall: Estimate | UnsetType = UNSET
    z: float | UnsetType | None = UNSET
    z_p_value: float | UnsetType | None = UNSET
    fisher_p_value: float | UnsetType | None = UNSET
    standardized_mean_difference: Estimate | UnsetType = UNSET
    mantel_haenszel: float | UnsetType | None = UNSET
    mantel_haenszel_p_value: float | UnsetType | None = UNSET
    common_odds_ratio: Estimate | UnsetType = UNSET

    # Amounts
    mean: Estimate | UnsetType = UNSET
    median: Estimate | UnsetType = UNSET
    difference: Estimate | UnsetType = UNSET
    mean_error: Estimate | UnsetType = UNSET
    mean_absolute_error: Estimate | UnsetType = UNSET

    # Regression adjustment
    unadjusted_difference: Estimate | UnsetType = UNSET
    adjusted_difference: Estimate | UnsetType = UNSET
    adjusted_standard_error: float | UnsetType | None = UNSET
    adjusted_p_value: float | UnsetType | None = UNSET
    adjusted_odds_ratio: Estimate | UnsetType = UNSET
    overall_mix_difference: Estimate | UnsetType = UNSET
    explained: dict[str, Estimate] | UnsetType = UNSET
    threefold: dict[str, Estimate] | UnsetType = UNSET

    # Scores
    auc: Estimate | UnsetType = UNSET
    calibration: Estimate | UnsetType = UNSET
    calibration_curve: list[CalibrationPoint] | UnsetType = UNSET
    selection_rates: list[float | None] | UnsetType = UNSET

    # Classes
    classes: dict[str, Estimate] | UnsetType = UNSET
    class_counts: dict[str, int] | UnsetType = UNSET
    class_impact_ratios: dict[str, Estimate] | UnsetType = UNSET
    recall: dict[str, Estimate] | UnsetType = UNSET

    # Custom metrics
    metrics: dict[str, Estimate] | UnsetType = UNSET


class ThresholdGap(msgspec.Struct, frozen=True):
    """The highest selection rate minus the lowest, if the scores at or above `cutoff` are selected."""

    cutoff: float
    gap: Estimate


class Coefficient(msgspec.Struct, frozen=True):
    """One term of a regression. `value` is None if the term is collinear with earlier ones.

    Attributes
    ----------
    kind : {"intercept", "group", "category", "segment", "link"}
    factor : str or None
        The name of the factor, or of the groups' table.
    term : str
        The group, the category, or the segment of which `value` is the slope.
    people : int
        The number of fitted people in that group, category or segment.
    """

    kind: Literal["intercept", "group", "category", "segment", "link"]
    factor: str | None
    term: str
    people: int
    value: float | None
    standard_error: float | None
    p_value: float | None


class RegressionSummary(msgspec.Struct, frozen=True, kw_only=True):
    """One table's regression. Its coefficients are relative to the reference group and each baseline.

    Attributes
    ----------
    is_penalized : bool
        Whether weak priors keep the logistic coefficients finite.
    rows, clusters : int
        The rows of known group, and the number of clusters if there are any.
    """

    model: Literal["least squares", "logistic"]
    functional_form: str
    is_penalized: bool
    rows: int
    clusters: int | UnsetType = UNSET
    r_squared: float | UnsetType | None = UNSET
    auc: float | UnsetType | None = UNSET
    coefficients: list[Coefficient]


class GroupComparison(msgspec.Struct, frozen=True, kw_only=True):
    """One table of groups.

    Attributes
    ----------
    compared_fraction : float
        In a stratified comparison, the fraction of the people who are in strata that the groups share.
    gaps : dict
        By statistic, the highest value minus the lowest among the eligible groups.
    largest_group : str
        For adverse decisions without a named reference, the largest group, unless it is the reference.
    adjusted_reference : str
        The reference group of the adjusted differences. It differs from `reference` only if that is None.
    class_references : dict
        By class, the group to which `GroupResult.class_impact_ratios` refers.
    """

    compared_fraction: float | UnsetType = msgspec.field(default=UNSET, name="share_compared")
    reference: str | None = None
    reference_named: bool = False
    groups: dict[str, GroupResult] = {}
    gaps: dict[str, Estimate] = {}
    lowest_impact_ratio: Estimate | UnsetType = UNSET
    largest_group: str | UnsetType = UNSET
    adjusted_reference: str | UnsetType = UNSET
    regression: RegressionSummary | UnsetType = UNSET
    class_references: dict[str, str | None] | UnsetType = UNSET
    cutoffs: list[ThresholdGap] | UnsetType = UNSET


class AttributeResult(GroupComparison, frozen=True, kw_only=True):
    """The table of one attribute, or of the intersection of the attributes in `of`.

    Attributes
    ----------
    unknown : int
        The number of people who have a prediction and no known group.
    unknown_missing_predictions : int
        The number of rows that have neither.
    unobserved_groups : dict
        For each group that occurs only in rows without a prediction, the number of those rows.
    within_strata : GroupComparison
        The comparison at the same distribution of strata.
    within_area : GroupComparison
        With `geography`, the estimates from group probabilities within bands of similar areas.
    """

    of: list[str]
    reconstructed: bool
    unknown: int
    unknown_missing_predictions: int = 0
    unobserved_groups: dict[str, int] = {}
    within_strata: GroupComparison | UnsetType = UNSET
    within_area: GroupComparison | UnsetType = UNSET


class LimitResult(msgspec.Struct, frozen=True, kw_only=True):
    """The verdict on one limit and one statistic.

    Attributes
    ----------
    relative : bool
        Whether `limit` and the estimate are fractions of the reference group's mean amount.
    value, low, high, weighted : float or None
        The gap or the lowest ratio in the `subset` of the groups that determines the verdict.
    definition : Limit
        The limit itself, for testing another interval in the same units against it.
    is_exceeded_overall : bool
        Whether `low` and `high` show the limit exceeded. If not, "over" is due to `exceeding_strata`.
    relies_on_unknown_group_rule : bool
        Set if the verdict is "within", but not under the worst assignment of the rows of unknown group.
    blockers : list of Blocker
        Why the verdict is "undecided". Empty for the other verdicts.
    unmeasured, undersized_groups : list of str
        The groups that have no estimate, and the undersized groups that are not excluded.
    compared_fraction : float
        The fraction of all the people who are in the comparison.
    mostly_missing_groups : list of str
        The groups in which most rows have no prediction.
    exceeding_strata : list of str
        The strata in which the limit is shown to be exceeded.
    stage : str
        The stage of a funnel. It is unset for the funnel as a whole.
    """

    attribute: str
    within_strata: bool
    kind: Literal["max_gap", "min_ratio"]
    measure: str
    limit: float
    relative: bool = False
    value: float | None
    low: float | None
    high: float | None
    verdict: Verdict
    definition: Limit
    is_exceeded_overall: bool
    relies_on_unknown_group_rule: bool | UnsetType = UNSET
    blockers: list[Blocker]
    subset: GroupSubset = msgspec.field(name="among")
    unmeasured: list[str]
    undersized_groups: list[str] = msgspec.field(name="tiny")
    compared_fraction: float = msgspec.field(name="share_compared")
    weighted: float | UnsetType | None = UNSET
    mostly_missing_groups: list[str] | UnsetType = msgspec.field(default=UNSET, name="mostly_absent")
    exceeding_strata: list[str] | UnsetType = msgspec.field(default=UNSET, name="strata_over")
    stage: str | UnsetType = UNSET


class PrivacySummary(msgspec.Struct, frozen=True):
    """The mechanism that randomized an attribute, and its differential privacy parameters."""

    mechanism: str
    epsilon: float | None
    delta: float


class ProxyCalibrationBin(msgspec.Struct, frozen=True):
    """The people of known group whose probability of a group lies `between` two values."""

    between: tuple[float, float]
    person_count: int = msgspec.field(name="people")
    mean_probability: float
    observed_proportion: Estimate = msgspec.field(name="share")


class ProxyGroupSummary(msgspec.Struct, frozen=True):
    """One group's expected size, and its effective sample size."""

    person_count: int = msgspec.field(name="people")
    effective_sample_size: int = msgspec.field(name="worth")
    calibration: ProxyCalibrationBin | UnsetType = UNSET
    calibration_curve: list[ProxyCalibrationBin] | UnsetType = UNSET


class ProxySummary(msgspec.Struct, frozen=True):
    """An attribute that is given as probabilities. `known` counts the people who also have a true group."""

    estimator: ProxyEstimator
    known: int
    groups: dict[str, ProxyGroupSummary]


class FactorSummary(msgspec.Struct, frozen=True, kw_only=True):
    """How one factor enters the regression adjustment.

    Attributes
    ----------
    levels, pooled_levels : int
        The number of a categorical factor's levels, and of the rarest ones that share a coefficient.
    baseline : str
        The category from which a categorical factor's coefficients are differences.
    segments : int
        The number of a numeric factor's linear segments. `text_levels` each have a term too.
    missing : int
        The number of rows without a value, which have their own coefficient.
    redundant : dict
        By attribute, the number of the factor's terms that are collinear with earlier ones, if any are.
    """

    kind: Literal["numeric", "categorical"]
    segments: int | UnsetType = UNSET
    text_levels: list[str] | UnsetType = UNSET
    baseline: str | UnsetType = UNSET
    levels: int | UnsetType = UNSET
    pooled_levels: int = 0
    missing: int
    redundant: dict[str, int] = {}


class PopulationResult(msgspec.Struct, frozen=True, kw_only=True):
    """The whole sample or one stratum. `labels` has a stratum's value under each control."""

    labels: tuple[str, ...] | UnsetType = UNSET
    subpopulation: Subpopulation = TOTAL
    sample_size: float
    denominators: dict[str, float] = {}
    person_count: int = msgspec.field(name="people")
    missing_outcomes: int | UnsetType = UNSET
    rates: dict[str, Estimate] = {}
    attributes: dict[str, AttributeResult]


class AuditResult(PopulationResult, frozen=True, kw_only=True):
    """A whole audit. That of a funnel is from start to end, and contains one for each of its `stages`.

    Attributes
    ----------
    column : str
        The name of the audited column, or else `kind`. The JSON of decisions omits it.
    assumptions : dict
        The assumptions that the user stated, by parameter name.
    subpopulation_sizes : dict
        The number of people under every `subpopulation` key of this result, apart from its `stages`.
    """

    format: int = FORMAT
    kind: AuditKind
    column: str
    subpopulation_sizes: dict[Subpopulation, float]
    rows: int
    skipped_rows: int
    filtered_row_count: int = msgspec.field(default=0, name="left_out_rows")
    confidence: float
    adverse: bool
    log: bool
    weighted: bool
    unit: str
    has_repeated_persons: bool = msgspec.field(name="repeats")
    assumptions: dict[str, str | bool]
    outcomes_missing_at_random: bool
    outcomes_could_be_random: bool | UnsetType = UNSET
    threshold: float | None = None
    median: bool = False
    standard: str | None
    exclude_small: bool
    controls: list[str]
    geography: str | UnsetType = UNSET
    factors: dict[str, FactorSummary] = {}
    missing_values: dict[str, list[float]] = {}
    randomized: dict[str, PrivacySummary]
    probabilities: dict[str, ProxySummary] | UnsetType = UNSET
    passed: bool | None
    limits: list[LimitResult]
    strata: dict[str, PopulationResult]
    negative_values: dict[str, list[str]]
    nonresponse_counts: dict[str, dict[str, int]] = msgspec.field(name="unknown_answers")
    notes: list[str]
    omitted: list[str]
    stages: dict[str, AuditResult] | UnsetType = UNSET

    @property
    def has_outcomes(self) -> bool:
        """Whether an audit of decisions has true outcomes."""
        return self.missing_outcomes is not UNSET


def serialize_result(result: msgspec.Struct) -> dict[str, object]:
    """Convert `result` to built-in types for JSON, with each struct's `rates` beside its other keys."""
    serialized: dict[str, object] = {"format": FORMAT} if isinstance(result, AuditResult) else {}
    for key, value in zip(_list_json_keys(type(result)), msgspec.structs.astuple(result), strict=True):
        if value is UNSET or key is None:
            continue
        if key == "rates":
            serialized |= _serialize_mapping(value)
        else:
            serialized[key] = value if type(value) in _SCALAR_TYPES else _serialize_value(value)
    if isinstance(result, AuditResult) and result.kind == "decision":
        del serialized["column"]  # a tally has no column names, and its audit must equal that of its rows
    return serialized


@cache
def _list_json_keys(struct_type: type[msgspec.Struct]) -> list[str | None]:
    """Return the JSON key of each field, or None for a field that JSON omits."""
    return [None if key in _UNSERIALIZED_FIELDS else key for key in struct_type.__struct_encode_fields__]


def round_floats[T](value: T) -> T:
    """Round every float in `value`, which may be a struct or a container, to 10 significant digits."""
    rounded: object = value
    if isinstance(value, float):
        rounded = float(f"{value:.10g}")
    elif isinstance(value, msgspec.Struct):
        rounded = msgspec.structs.replace(value, **round_floats(msgspec.structs.asdict(value)))
    elif isinstance(value, dict):
        rounded = {key: round_floats(item) for key, item in value.items()}
    elif isinstance(value, list):
        rounded = [round_floats(item) for item in value]
    return cast("T", rounded)


def _serialize_mapping(mapping: Mapping[str, object]) -> dict[str, object]:
    return {key: _serialize_value(value) for key, value in mapping.items()}


def _serialize_value(value: object) -> object:
    if isinstance(value, Estimate) and value.weighted is UNSET:  # by far the most frequent struct
        return {"value": value.value, "low": value.low, "high": value.high}
    if isinstance(value, dict):
        return _serialize_mapping(value)
    if isinstance(value, list | tuple):
        return [_serialize_value(item) for item in value]
    return serialize_result(value) if isinstance(value, msgspec.Struct) else value
