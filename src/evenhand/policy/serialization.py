"""The JSON schema of a policy, and the digest that binds its certificate to its rule."""

import math
from collections.abc import Collection
from hashlib import sha256
from typing import Literal, Self

import msgspec

from evenhand.policy.certificate import StoredCertificate
from evenhand.policy.rules.base import require_condition
from evenhand.policy.rules.offsets import StoredOffsetRule
from evenhand.policy.rules.quantiles import StoredQuantileRule
from evenhand.policy.rules.scorecard import StoredScorecardRule
from evenhand.policy.rules.thresholds import StoredThresholdRule
from evenhand.policy.score import SCORE_DOMAINS
from evenhand.policy.summary import FitSettings, GroupChange, Performance, PolicySummary

# Format 2 adds bands, nonresponse values and the digest, which release 0.1.0 would silently ignore.
# Format 3 adds a scorecard's `reasons`, which release 0.2.0 would ignore.
FORMATS = (1, 2, 3)

type StoredRule = StoredThresholdRule | StoredScorecardRule | StoredOffsetRule | StoredQuantileRule


class StoredScore(msgspec.Struct):
    columns: list[str]
    weights: list[float]
    probabilities: bool = False

    def __post_init__(self) -> None:
        has_valid_weights = all(map(math.isfinite, self.weights)) and any(self.weights)
        require_condition(
            has_valid_weights and len(self.weights) == len(self.columns), "each score column needs a weight"
        )
        require_condition(len(set(self.columns)) == len(self.columns), "a score column is listed twice")


class StoredLottery(msgspec.Struct):
    id_column: str
    salt: str


class StoredValueSummary(msgspec.Struct, kw_only=True):
    """The stored layout of the `PolicySummary` of a policy that outputs classes or scores."""

    measure: Literal["accuracy", "mean_squared_error"]
    before: float | None
    after: float | None
    changed: float
    gaps_before: dict[str, float]
    attributes: dict[str, list[GroupChange]]
    rows: int
    skipped_rows: int
    missing_outcomes: int
    nonresponse_counts: dict[str, dict[str, int]] = msgspec.field(name="unknown_answers")
    settings: FitSettings = msgspec.field(name="terms")

    @classmethod
    def from_summary(cls, summary: PolicySummary) -> Self:
        """Convert `summary` to the stored layout."""
        return cls(
            measure="accuracy" if summary.output == "class" else "mean_squared_error",
            before=summary.before.get_objective_value(summary.objective) if summary.before else None,
            after=summary.after.get_objective_value(summary.objective),
            changed=summary.changed or 0.0,
            gaps_before=summary.gaps_before or {},
            attributes=summary.attributes,
            rows=summary.rows,
            skipped_rows=summary.skipped_rows,
            missing_outcomes=summary.missing_outcomes,
            nonresponse_counts=summary.nonresponse_counts,
            settings=summary.settings or FitSettings(),
        )

    def to_summary(self) -> PolicySummary:
        """Invert `from_summary`."""
        is_multiclass = self.measure == "accuracy"
        before, after = (
            Performance(accuracy=value) if is_multiclass else Performance(mean_squared_error=value)
            for value in (self.before, self.after)
        )
        return PolicySummary(
            output="class" if is_multiclass else "score",
            before=before,
            after=after,
            changed=self.changed,
            objective=self.measure,
            attributes=self.attributes,
            gaps_before=self.gaps_before,
            rows=self.rows,
            skipped_rows=self.skipped_rows,
            has_outcomes=self.after is not None,
            missing_outcomes=self.missing_outcomes,
            nonresponse_counts=self.nonresponse_counts,
            settings=self.settings,
        )


class StoredPolicy(msgspec.Struct, kw_only=True):
    """A policy file of any format. `reads_attributes` is informational, and recomputed on loading."""

    format: int
    kind: Literal["policy"]
    method: str
    score: StoredScore
    rule: StoredRule
    controls: int
    theta: float | None
    adverse: bool
    reads_attributes: bool = True
    lottery: StoredLottery
    digest: str | None = None
    notes: list[str]
    certificate: StoredCertificate
    summary: PolicySummary | None
    value_summary: StoredValueSummary | msgspec.UnsetType = msgspec.UNSET
    # These two only invalidate scores. They are outside the digest, which release 0.2.0 must reproduce.
    score_range: tuple[float, float] | msgspec.UnsetType = msgspec.UNSET
    missing_scores: tuple[float, ...] | msgspec.UnsetType = msgspec.UNSET

    def __post_init__(self) -> None:
        require_condition(
            self.method in SCORE_DOMAINS, f"`$.method` must be one of {', '.join(SCORE_DOMAINS)}"
        )
        for method, rule_type in (("offsets", StoredOffsetRule), ("quantiles", StoredQuantileRule)):
            require_condition(
                (self.method == method) == isinstance(self.rule, rule_type), "`$.method` must match `$.rule`"
            )
        if isinstance(self.rule, StoredOffsetRule):
            has_unit_weights = self.score.weights == [1] * len(self.rule.classes)
            require_condition(has_unit_weights, "`$.score` must have one column of weight 1 for each class")


def select_format(rule: StoredRule) -> int:
    """Return the oldest format with a digest that represents `rule`, so that earlier releases can read it."""
    return 3 if isinstance(rule, StoredScorecardRule) and rule.reasons is not msgspec.UNSET else 2


def add_missing_components(
    certificate: StoredCertificate, attribute_names: Collection[str]
) -> StoredCertificate:
    """Migrate the findings of releases 0.1.0 and 0.2.0, in which only its name identifies an intersection."""
    findings = {}
    for key, finding in certificate.attributes.items():
        name = finding.attribute
        components = finding.components or ([name] if name in attribute_names else name.split(" x "))
        findings[key] = msgspec.structs.replace(finding, components=tuple(components))
    return msgspec.structs.replace(certificate, attributes=findings)


def compute_digest(*components: object) -> str:
    """Return the SHA-256 of `components`, independent of key order and of 1 versus 1.0."""
    return sha256(ascii(_normalize_for_digest(msgspec.to_builtins(components))).encode()).hexdigest()


def _normalize_for_digest(value: object) -> object:
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    if isinstance(value, dict):
        # Empty fields are omitted, so that adding a field does not invalidate existing certificates.
        fields = [(key, _normalize_for_digest(value[key])) for key in sorted(value)]
        return [(key, field) for key, field in fields if not (field is None or field is False or field == [])]
    if isinstance(value, list | tuple):
        # Most items are the fractional knots of a quantile map, which need no call.
        return [item if type(item) is float and item % 1 else _normalize_for_digest(item) for item in value]
    return value
