"""A rule's input score: a weighted sum of columns, validated for the policy's method."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray
from evenhand.dataset.columns import to_float_array, to_named_columns
from evenhand.dataset.encoded_rows import compute_weighted_sum
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.policy.arguments import select_columns
from evenhand.policy.rules.decision_theory import PROBABILITY_TOLERANCE, check_probabilities, check_votes
from evenhand.policy.sql.dialects import Dialect
lazy from evenhand.dataset.engines.numeric_columns import ArrayNumericColumn
lazy from evenhand.dataset.sentinels import (
    detect_sentinel_values,
    format_sentinel_message,
    list_out_of_range_sentinels,
)


@dataclass(frozen=True)
class ScoreDomain:
    """The valid values of a score column, as a Python check and as an equivalent SQL condition.

    Databases sort NaN above every number, so each condition also has an upper bound.
    """

    validate_scores: Callable[[FloatArray], None]
    build_sql_condition: Callable[[str, Dialect], str]


_FINITE_DOMAIN = ScoreDomain(
    lambda scores: None, lambda score, sql: f"ABS({score}) < {sql.format_number(math.inf)}"
)
_VOTE_DOMAIN = ScoreDomain(check_votes, lambda score, sql: f"{score} IN (0, 1)")


def _make_probability_domain(method_name: str) -> ScoreDomain:
    return ScoreDomain(
        lambda scores: check_probabilities(scores.min(initial=0), scores.max(initial=0), method_name),
        lambda score, dialect: (
            f"{score} BETWEEN {dialect.format_number(-PROBABILITY_TOLERANCE)} "
            f"AND {dialect.format_number(1 + PROBABILITY_TOLERANCE)}"
        ),
    )


def _validate_approximate_probabilities(scores: FloatArray) -> None:
    if outlier := next(
        (
            extreme
            for extreme in (scores.min(initial=0), scores.max(initial=0))
            if not _MIN_APPROXIMATE_PROBABILITY <= extreme <= _MAX_APPROXIMATE_PROBABILITY
        ),
        0,
    ):
        raise InputError(
            t"The policy was fitted on scores from 0 to 1; got {outlier:g}. Use the same model's scores on "
            t"the same scale, and replace any missing-value code with a null.",
            parameter="scores",
        )


# A linear model may slightly exceed [0, 1]. Percentages, points and sentinel values far exceed it.
_MIN_APPROXIMATE_PROBABILITY, _MAX_APPROXIMATE_PROBABILITY = -0.99, 2.0
_APPROXIMATE_PROBABILITY_DOMAIN = ScoreDomain(
    _validate_approximate_probabilities,
    lambda score, sql: (
        f"{score} BETWEEN {sql.format_number(_MIN_APPROXIMATE_PROBABILITY)} "
        f"AND {sql.format_number(_MAX_APPROXIMATE_PROBABILITY)}"
    ),
)

# Without a fitted range, scores are assumed to reach this multiple of the largest cutoff, and at least 100.
_MAX_SCORE_TO_CUTOFF_RATIO, _MIN_ASSUMED_MAGNITUDE = 5, 100
# The range of a smaller batch says too little about the scale.
_MIN_CHECKED_BATCH_SIZE = 100
_MIN_PROBABILITY_SUM, _MAX_PROBABILITY_SUM = 0.9, 1.1

SCORE_DOMAINS = {
    "thresholds": _FINITE_DOMAIN,
    "reject_option": _make_probability_domain("The reject option"),
    "ensemble": _VOTE_DOMAIN,
    "scorecard": _FINITE_DOMAIN,
    "offsets": _make_probability_domain("The method 'offsets'"),
    "quantiles": _FINITE_DOMAIN,
}


@dataclass(frozen=True)
class Score:
    """The weighted sum of `columns`, accumulated in order.

    `method` selects the domain in `SCORE_DOMAINS`, unless `is_probability` is true. `fitted_range` and
    `missing_values` determine the `sentinel_values`, which count as missing. Without a `fitted_range`, the
    rule's `cutoffs` or `knot_range` indicate the scale, and each batch is also checked for sentinel values.
    """

    columns: tuple[str, ...]
    weights: tuple[float, ...]
    method: str
    is_probability: bool = False
    fitted_range: tuple[float, float] | None = None
    missing_values: tuple[float, ...] = ()
    cutoffs: tuple[float, ...] = ()
    knot_range: tuple[float, float] | None = None

    @property
    def domain(self) -> ScoreDomain:
        return _APPROXIMATE_PROBABILITY_DOMAIN if self.is_probability else SCORE_DOMAINS[self.method]

    @property
    def is_multiclass(self) -> bool:
        """Whether the columns are class probabilities, which are compared instead of summed."""
        return self.method == "offsets"

    @property
    def requirement(self) -> str:
        """One sentence on what a valid score is."""
        if self.is_multiclass:
            return "Class probabilities must be finite and sum to 1."
        return "A score must be finite, and not a missing-value code."

    @cached_property
    def sentinel_values(self) -> FloatArray:
        """The declared missing-value codes, and the common ones that lie far outside `fitted_range`."""
        values = set(self.missing_values)
        if (score_range := self.fitted_range or self._assumed_range) and self.domain is _FINITE_DOMAIN:
            values.update(list_out_of_range_sentinels(*score_range))
        return np.array(sorted(values), dtype=np.float64)

    @property
    def _assumed_range(self) -> tuple[float, float] | None:
        if not (magnitudes := [abs(cutoff) for cutoff in self.cutoffs if math.isfinite(cutoff)]):
            return self.knot_range
        magnitude = max(_MAX_SCORE_TO_CUTOFF_RATIO * max(magnitudes), _MIN_ASSUMED_MAGNITUDE)
        return -magnitude, magnitude

    @cached_property
    def members(self) -> dict[str, float]:
        """The columns with a nonzero weight, and their weights."""
        return {name: weight for name, weight in zip(self.columns, self.weights, strict=True) if weight}

    def select_members(self, scores: object) -> dict[str, object]:
        """Select the members from the caller's `scores`. Columns of zero weight are optional."""
        if len(self.columns) == 1 and getattr(scores, "ndim", 1) == 1 and not hasattr(scores, "keys"):
            return {self.columns[0]: scores}
        columns = to_named_columns(scores, "score")
        if not all(name in columns for name in self.members):
            columns = select_columns(scores, self.columns, "scores")
        return {name: columns[name] for name in self.members}

    def combine_columns(self, columns: Mapping[str, object], *, allow_missing: bool = False) -> FloatArray:
        """Compute each row's score, or a rows x classes matrix if `is_multiclass`.

        A row without a valid score is NaN if `allow_missing` is true, and otherwise raises an error.
        """
        member_scores = []
        for name in self.members:
            values = valid_values = to_float_array(columns[name], name).astype(float, copy=False)
            if (is_invalid := self._find_invalid_rows(values)) is not None:
                if not allow_missing:
                    raise self._make_invalid_row_error(is_invalid, values)
                values, valid_values = np.where(is_invalid, np.nan, values), values[~is_invalid]
            self.domain.validate_scores(valid_values)
            if self.domain is _FINITE_DOMAIN:
                self._validate_scale(name, valid_values)
                self._validate_no_sentinels(name, valid_values)
            member_scores.append(values)
        total: FloatArray = compute_weighted_sum(member_scores, list(self.members.values()))
        if not self.is_multiclass:
            return total
        probabilities = np.column_stack(member_scores)
        is_invalid = (total < _MIN_PROBABILITY_SUM) | (total > _MAX_PROBABILITY_SUM)
        if is_invalid.any() and not allow_missing:
            raise self._make_invalid_row_error(is_invalid, probabilities)
        probabilities[is_invalid] = np.nan
        return probabilities

    @cached_property
    def _rejects_probabilities(self) -> bool:
        """Whether a score from 0 to 1 lies below `fitted_range` by more than half of its width."""
        low, high = self.fitted_range or (0, 1)
        return self.domain is _FINITE_DOMAIN and low - (high - low) / 2 > 1

    def _validate_scale(self, name: str, values: FloatArray) -> None:
        """Raise an error for probabilities far below `fitted_range`, or for a whole batch outside it."""
        is_batch = len(values) >= _MIN_CHECKED_BATCH_SIZE
        if not len(values) or not (is_batch or self._rejects_probabilities):
            return
        low, high = float(values.min()), float(values.max())
        if self.fitted_range:
            min_score, max_score = self.fitted_range
            scale = f"was fitted on scores from {min_score:g} to {max_score:g}"
            is_invalid = is_batch and (high < min_score or low > max_score)
            if self._rejects_probabilities and low <= 1:
                is_invalid |= bool(((values >= 0) & (values <= 1)).any())
        else:
            cutoff = max(filter(math.isfinite, self.cutoffs), default=0)
            scale = f"has a threshold of {cutoff:g}"
            is_invalid = low >= 0 and high <= 1 and cutoff > _MAX_APPROXIMATE_PROBABILITY
        if is_invalid:
            raise InputError(
                t"The policy {scale}; got {name} from {low:g} to {high:g}. Use the same model's scores on "
                t"the same scale, and replace any missing-value code with a null. If these scores are valid, "
                t"set {Parameter('score_range')} to the lowest and the highest valid score.",
                parameter="scores",
            )

    def _validate_no_sentinels(self, name: str, values: FloatArray) -> None:
        """Check a batch as a fit does. It only raises an error, so no decision depends on the other rows."""
        if self.fitted_range or self.knot_range or len(values) < _MIN_CHECKED_BATCH_SIZE:
            return
        if sentinel_counts := detect_sentinel_values(ArrayNumericColumn(values, is_float32=False)):
            raise InputError(
                t"{format_sentinel_message(name, sentinel_counts)} The policy does not record the range of "
                t"its scores. Set {Parameter('score_range')} to the lowest and the highest valid score, so "
                t"that a code outside it gets no decision."
            )

    def _find_invalid_rows(self, values: FloatArray) -> BoolArray | None:
        """Return the mask of non-finite and sentinel values, or None if there are none."""
        low, high = values.min(initial=math.inf), values.max(initial=-math.inf)
        sentinels = self.sentinel_values
        if math.isfinite(low) and math.isfinite(high):
            sentinels = sentinels[(sentinels >= low) & (sentinels <= high)]
            if not len(sentinels):
                return None
        is_invalid = ~np.isfinite(values) | np.isin(values, sentinels)
        return is_invalid if is_invalid.any() else None

    def _make_invalid_row_error(self, is_invalid: BoolArray, values: FloatArray) -> InputError:
        index = int(np.argmax(is_invalid))
        return InputError(
            t"The score at position {index} is missing or invalid: {values[index].tolist()}. "
            t"{self.requirement} Omit such rows, or use apply, which gives them no decision.",
            parameter="scores",
        )

    def to_sql(self, dialect: Dialect, columns: Mapping[str, str]) -> tuple[str, list[str]]:
        """Build the score expression, and the conditions under which a row's score is valid."""
        terms, conditions = [], []
        for name, weight in self.members.items():
            member = dialect.as_float(columns[name])
            terms.append(member if weight == 1 else dialect.build_product(member, weight))
            if dialect.needs_nan_check:
                conditions.append(f"NOT ({dialect.build_nan_condition(member)})")
            conditions.append(self.domain.build_sql_condition(member, dialect))
            if self._rejects_probabilities:
                conditions.append(f"{member} NOT BETWEEN 0 AND 1")
            if len(self.sentinel_values):
                literals = ", ".join(map(dialect.format_number, self.sentinel_values.tolist()))
                conditions.append(f"{member} NOT IN ({literals})")
        total = " + ".join(terms)
        if self.is_multiclass:
            low, high = map(dialect.format_number, (_MIN_PROBABILITY_SUM, _MAX_PROBABILITY_SUM))
            conditions.append(f"{total} BETWEEN {low} AND {high}")
        return total, conditions
