"""The rule that uses no sensitive attribute: points for ordinary features are added to the score."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray
from evenhand.dataset.attribute import Attribute
from evenhand.policy.rules.base import Rule, StoredThreshold, require_condition, serialize_threshold
from evenhand.policy.rules.features import CategoricalFeature, Feature, NumericFeature, StoredFeature
from evenhand.policy.rules.reason_codes import ReasonCodes
from evenhand.policy.rules.reasons import LazyPhrases, Phrase
from evenhand.policy.sql.context import RuleSql, SqlContext
from evenhand.policy.sql.dialects import LINE_BREAK, build_case

__all__ = ["CategoricalFeature", "Feature", "NumericFeature", "ScorecardRule", "StoredScorecardRule"]

# By whether the decision differs from that of the score without any points.
_CAUSES = (
    "The score alone gives this decision.",
    "The points changed the decision that the score alone gives.",
)


@dataclass(frozen=True)
class ScorecardRule(Rule):
    """A threshold on the score plus each feature's points, summed in order.

    The points do not depend on the score, so the rule is monotone in the score for fixed features.

    Attributes
    ----------
    features : tuple of NumericFeature or CategoricalFeature
        The features, in order of summation.
    threshold : float
        The minimum total for selection.
    protected_baseline : (float, int) or None
        With `level_up`, the current threshold and the favorable decision, which its recipients keep.
    score_points : NumericFeature or None
        The points that replace the score, if its scale is not additive.
    unfavorable_decision : int or None
        The decision whose reasons include reason codes. None disables reason codes.
    has_decisive_reasons : bool
        Whether a reason names only the features that changed the decision. Otherwise it lists every feature,
        as in release 0.2.0, and `unfavorable_decision` applies.
    """

    features: tuple[Feature, ...]
    threshold: float
    protected_baseline: tuple[float, int] | None = None
    score_points: NumericFeature | None = None
    unfavorable_decision: int | None = None
    has_decisive_reasons: bool = False

    reads_attributes: ClassVar[bool] = False

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(feature.name for feature in self.features)

    @property
    def categorical_attributes(self) -> tuple[Attribute, ...]:
        return tuple(attribute for feature in self.features for attribute in feature.categorical_attributes)

    @property
    def score_cutoffs(self) -> tuple[float, ...]:
        return self.score_points.edges if self.score_points else (self.threshold,)

    def get_columns_by_argument(self, controls: int) -> dict[str, tuple[str, ...]]:
        return {"features": self.columns}

    def evaluate_rows(
        self, score: FloatArray, columns: Mapping[str, object]
    ) -> tuple[BoolArray, LazyPhrases]:
        levels = self.assign_levels(columns)
        total = self.compute_total_points(score, levels)
        explain_rows = (
            self._explain_decisive_features if self.has_decisive_reasons else self._explain_all_features
        )
        return total >= self.threshold, partial(explain_rows, score, levels, total)

    def _explain_all_features(
        self, score: FloatArray, levels: list[IntArray], total: FloatArray
    ) -> list[Phrase]:
        is_declined = (total >= self.threshold) == self.unfavorable_decision
        return [
            (self._reason_prefixes, self._assign_score_levels(score)),
            *zip(self._level_phrases, levels, strict=True),
            ([self._reason_suffix], np.zeros(len(score), dtype=np.intp)),
            *(self._reason_codes.build_phrases(levels, is_declined) if self._reason_codes else []),
        ]

    def _explain_decisive_features(
        self, score: FloatArray, levels: list[IntArray], total: FloatArray
    ) -> list[Phrase]:
        selected = total >= self.threshold
        is_changed = selected != (self._compute_protected_points(score) >= self.threshold)
        phrases: list[Phrase] = [(_CAUSES, is_changed.astype(np.intp))]
        for codes in self._decisive_codes:
            row_mask = is_changed & (selected == codes.decision)
            phrases += codes.build_decisive_phrases(levels, row_mask, total, self.threshold)
        return [*phrases, (self._requirement_sentences, self._assign_score_levels(score))]

    def _assign_score_levels(self, score: FloatArray) -> IntArray:
        return (
            self.score_points.assign_levels(score)
            if self.score_points
            else np.zeros(len(score), dtype=np.intp)
        )

    def assign_levels(self, columns: Mapping[str, object]) -> list[IntArray]:
        """Return each row's level index for each feature."""
        return [feature.assign_levels(columns[feature.name]) for feature in self.features]

    def compute_base_points(self, score: FloatArray) -> FloatArray:
        """Return the score, or the `score_points` that replace it."""
        return (
            np.array(self.score_points.points)[self.score_points.assign_levels(score)]
            if self.score_points
            else score
        )

    def compute_total_points(self, score: FloatArray, levels: Sequence[NDArray[np.integer]]) -> FloatArray:
        """Compute the total to compare with the threshold. It is infinite for protected rows."""
        total = self._compute_protected_points(score)
        for feature, level in zip(self.features, levels, strict=True):
            total = total + np.take(feature.points, level)
        return total

    def _compute_protected_points(self, score: FloatArray) -> FloatArray:
        """Compute the total before any feature's points."""
        points = self.compute_base_points(score)
        if self.protected_baseline is None:
            return points
        baseline_threshold, decision = self.protected_baseline
        return np.where((score >= baseline_threshold) == decision, np.inf if decision else -np.inf, points)

    def describe_threshold(self) -> str:
        """Return the sentences on which total is selected."""
        total_text = "the sum of" if self.score_points else "the score plus"
        return (
            f"Selected when {total_text} these points is {self.threshold!r} or more.{self._baseline_clause}"
        )

    def list_level_points(self) -> list[tuple[str, list[tuple[str, float]]]]:
        """Return each feature's name and its (level name, points) pairs, starting with any `score_points`."""
        entries = []
        for feature in [self.score_points, *self.features] if self.score_points else self.features:
            levels = list(zip(feature.get_level_names(), feature.points, strict=True))
            # A missing score gets no decision, so its level is unreachable.
            entries.append((feature.name, levels[:-1] if feature is self.score_points else levels))
        return entries

    def format_sentences(self) -> list[str]:
        feature_lines = (
            f"{name}: " + "; ".join(f"{level} {points:+g}" for level, points in levels) + "."
            for name, levels in self.list_level_points()
        )
        return [self.describe_threshold(), *feature_lines]

    @cached_property
    def _reason_prefixes(self) -> list[str]:
        """The start of a reason, for each level of the score."""
        if self.score_points is None:
            return ["The score"]
        return [f"The score's worth of {points:g}" for points in self.score_points.points]

    @cached_property
    def _level_phrases(self) -> list[list[str]]:
        """The continuation of a reason, for each level of each feature."""
        return [
            [
                f"{', ' if index else ', with '}{points:+g} for {feature.name} {level}"
                for points, level in zip(feature.points, feature.get_level_names(), strict=True)
            ]
            for index, feature in enumerate(self.features)
        ]

    @cached_property
    def _reason_codes(self) -> ReasonCodes | None:
        return (
            None
            if self.unfavorable_decision is None
            else ReasonCodes.from_features(self.features, self.unfavorable_decision)
        )

    @cached_property
    def _decisive_codes(self) -> list[ReasonCodes]:
        """The ranked levels that count toward each decision."""
        return [codes for decision in (0, 1) if (codes := ReasonCodes.from_features(self.features, decision))]

    @cached_property
    def _requirement_sentences(self) -> list[str]:
        """The end of a reason that names only decisive features, for each level of the score."""
        requirement = f"plus the points must reach {self.threshold!r}.{self._baseline_clause}"
        return [f" {prefix} {requirement}" for prefix in self._reason_prefixes]

    @property
    def _reason_suffix(self) -> str:
        return f"{',' if self.features else ''} must reach {self.threshold!r}.{self._baseline_clause}"

    @property
    def _baseline_clause(self) -> str:
        if self.protected_baseline is None:
            return ""
        baseline_threshold, decision = self.protected_baseline
        if decision:
            return f" A score of {baseline_threshold:.7g} or more is always selected."
        return f" A score under {baseline_threshold:.7g} is never selected."

    def to_sql(self, context: SqlContext) -> RuleSql:
        dialect, base = context.dialect, context.score
        if self.score_points:
            base_points = [*map(dialect.format_number, self.score_points.points)]
            base = dialect.cast_literal_expression(
                self.score_points.build_bin_case(context.score, dialect, base_points)
            )
        points = [
            feature.build_level_case(context, [*map(dialect.format_number, feature.points)])
            for feature in self.features
        ]
        total = f"{LINE_BREAK}+ ".join([base, *points])
        selected = self._build_decision_sql(context, total)
        explanation = (
            self._build_decisive_reason_sql(context, base, total)
            if self.has_decisive_reasons
            else self._build_full_reason_sql(context, selected)
        )
        guards = [guard for feature in self.features for guard in feature.build_guards(context)]
        return RuleSql(selected, explanation, guards)

    def _build_decision_sql(self, context: SqlContext, total: str) -> str:
        selected = context.dialect.build_threshold_indicator(total, self.threshold)
        if self.protected_baseline is None:
            return selected
        baseline_threshold, decision = self.protected_baseline
        baseline = context.dialect.build_threshold_indicator(context.score, baseline_threshold)
        return build_case([(f"{baseline} = {decision}", str(decision))], selected)

    def _build_full_reason_sql(self, context: SqlContext, selected: str) -> list[str]:
        quote_string = context.dialect.quote_string
        phrases = [
            feature.build_level_case(context, [*map(quote_string, texts)])
            for feature, texts in zip(self.features, self._level_phrases, strict=True)
        ]
        prefix = self._build_score_text_sql(context, self._reason_prefixes)
        explanation = [prefix, *phrases, quote_string(self._reason_suffix)]
        if codes := self._reason_codes:
            sentences = codes.to_sql(self._build_rank_sql(context, codes), context.dialect)
            explanation.append(build_case([(f"({selected}) = {codes.decision}", sentences)], "''"))
        return explanation

    def _build_decisive_reason_sql(self, context: SqlContext, base: str, total: str) -> list[str]:
        dialect = context.dialect
        unchanged_cause, changed_cause = map(dialect.quote_string, _CAUSES)
        selected, score_decision = (self._build_decision_sql(context, points) for points in (total, base))
        branches = [(f"({selected}) = ({score_decision})", unchanged_cause)]
        for codes in self._decisive_codes:
            ranks = self._build_rank_sql(context, codes)
            sentences = codes.build_decisive_sql(ranks, total, self.threshold, dialect)
            branches.append((f"({score_decision}) <> {codes.decision}", f"{changed_cause} || {sentences}"))
        return [build_case(branches), self._build_score_text_sql(context, self._requirement_sentences)]

    def _build_rank_sql(self, context: SqlContext, codes: ReasonCodes) -> list[str]:
        return [
            feature.build_level_case(context, [*map(str, level_ranks.tolist())])
            for feature, level_ranks in zip(self.features, codes.ranks, strict=True)
        ]

    def _build_score_text_sql(self, context: SqlContext, texts: list[str]) -> str:
        """Build the expression that selects the item of `texts` at each row's level of the score."""
        literals = [*map(context.dialect.quote_string, texts)]
        if self.score_points is None:
            return literals[0]
        return self.score_points.build_bin_case(context.score, context.dialect, literals)

    def to_stored(self) -> StoredScorecardRule:
        return StoredScorecardRule(
            threshold=serialize_threshold(self.threshold),
            protected_baseline=StoredProtectedBaseline(
                float(self.protected_baseline[0]), 1 if self.protected_baseline[1] else 0
            )
            if self.protected_baseline
            else None,
            score_points=self.score_points.to_stored() if self.score_points else None,
            features=[feature.to_stored() for feature in self.features],
            unfavorable_decision=None
            if self.unfavorable_decision is None
            else (1 if self.unfavorable_decision else 0),
            reasons="decisive" if self.has_decisive_reasons else msgspec.UNSET,
        )


class StoredProtectedBaseline(msgspec.Struct):
    threshold: float
    decision: Literal[0, 1]

    def __post_init__(self) -> None:
        require_condition(math.isfinite(self.threshold), "the threshold must be a number")


class StoredScorecardRule(msgspec.Struct, tag="scorecard", tag_field="kind"):
    threshold: StoredThreshold
    protected_baseline: StoredProtectedBaseline | None = msgspec.field(name="kept")
    score_points: StoredFeature | None = msgspec.field(name="worth")
    features: list[StoredFeature]
    unfavorable_decision: Literal[0, 1] | None = msgspec.field(default=None, name="declined")
    reasons: Literal["decisive"] | msgspec.UnsetType = msgspec.UNSET

    def __post_init__(self) -> None:
        require_condition(not math.isnan(float(self.threshold)), "the threshold must be a number")
        require_condition(
            self.score_points is None or self.score_points.edges is not msgspec.UNSET, "worth needs edges"
        )

    def to_rule(self) -> ScorecardRule:
        score_points = self.score_points.to_feature() if self.score_points else None
        assert not isinstance(score_points, CategoricalFeature)
        return ScorecardRule(
            features=tuple(feature.to_feature() for feature in self.features),
            threshold=float(self.threshold),
            protected_baseline=(self.protected_baseline.threshold, self.protected_baseline.decision)
            if self.protected_baseline
            else None,
            score_points=score_points,
            unfavorable_decision=self.unfavorable_decision,
            has_decisive_reasons=self.reasons == "decisive",
        )
