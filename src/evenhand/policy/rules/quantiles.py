"""The rule for continuous scores: a monotone piecewise linear map for each cell of groups."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import ClassVar

import msgspec
import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray
from evenhand.dataset.attribute import Attribute
from evenhand.dataset.scalars import Value
from evenhand.policy.rules.base import OutputKind, RuleOutput, is_nondecreasing, require_condition
from evenhand.policy.rules.cells import deserialize_cells
from evenhand.policy.rules.reasons import LazyPhrases, Phrase
from evenhand.policy.rules.values import ValueRule
from evenhand.policy.sql.context import RuleSql, SqlContext
from evenhand.policy.sql.dialects import LinearSegment, build_case

_LOWERED, _UNCHANGED, _RAISED = _VERDICTS = ("Lowered. ", "Unchanged. ", "Raised. ")
_CONCEALED_VERDICT = "Scored. "
_EXAMPLE_QUANTILES = (0.1, 0.25, 0.5, 0.75, 0.9)


@dataclass(frozen=True)
class ScoreMap:
    """The linear interpolation of `output_knots` over `input_knots`, extrapolated with a slope of 1."""

    input_knots: tuple[float, ...] = (0.0,)
    output_knots: tuple[float, ...] = (0.0,)

    @classmethod
    def from_knots(cls, input_knots: FloatArray, output_knots: FloatArray) -> ScoreMap:
        """Create a map without the redundant knots inside an identity segment."""
        is_changed = np.concatenate([[False], input_knots != output_knots, [False]])
        is_required = is_changed[:-2] | is_changed[1:-1] | is_changed[2:]
        return (
            cls(tuple(input_knots[is_required].tolist()), tuple(output_knots[is_required].tolist()))
            if is_required.any()
            else cls()
        )

    def with_fixed_endpoints(self, endpoints: Sequence[float]) -> ScoreMap:
        """Add each of `endpoints` as a fixed point, if it lies beyond an outer knot that moves."""
        below = tuple(
            endpoint for endpoint in endpoints if endpoint < self.input_knots[0] != self.output_knots[0]
        )
        above = tuple(
            endpoint for endpoint in endpoints if endpoint > self.input_knots[-1] != self.output_knots[-1]
        )
        return ScoreMap(below + self.input_knots + above, below + self.output_knots + above)

    @property
    def is_identity(self) -> bool:
        """Whether every score is unchanged."""
        return self.input_knots == self.output_knots

    @cached_property
    def _segments(self) -> tuple[FloatArray, FloatArray, FloatArray, BoolArray]:
        """Each segment's start, value, slope and identity flag. The first lies below all knots."""
        input_knots, output_knots = np.array(self.input_knots), np.array(self.output_knots)
        widths: FloatArray = np.diff(input_knots)
        slope = np.diff(output_knots) / widths
        # Rounding must not put a segment's end above the next one's start, which would break monotonicity.
        while (overshoots := output_knots[:-1] + widths * slope > output_knots[1:]).any():
            slope[overshoots] = np.nextafter(slope[overshoots], 0)
        is_identity = np.concatenate([[True], input_knots == output_knots, [True]])
        return (
            np.concatenate([input_knots[:1], input_knots]),
            np.concatenate([output_knots[:1], output_knots]),
            np.concatenate([[1.0], slope, [1.0]]),
            is_identity[:-1] & is_identity[1:],
        )

    def __call__(self, score: FloatArray) -> FloatArray:
        input_knots, output_knots, slope, is_identity = self._segments
        segment = np.searchsorted(input_knots[1:], score, side="right")
        return np.where(
            is_identity[segment],
            score,
            output_knots[segment] + (score - input_knots[segment]) * slope[segment],
        )

    def to_sql(self, context: SqlContext) -> str:
        """Build the map with the operations of `__call__` in the same order, so that rounding agrees."""
        segments = [
            LinearSegment(input_knot, output_knot, None if is_identity else slope)
            for input_knot, output_knot, slope, is_identity in zip(*self._segments, strict=True)
        ]
        return context.dialect.build_piecewise_linear(context.score, segments)

    def __str__(self) -> str:
        return self._description

    @cached_property
    def _description(self) -> str:
        if self.is_identity:
            return "scores are unchanged"
        scores = select_example_scores(self.input_knots)
        pairs = zip(scores.tolist(), self(scores).tolist(), strict=True)
        examples = ", ".join(f"{_format_score(old)} to {_format_score(new)}" for old, new in pairs)
        return f"scores move, for example from {examples}"


def select_example_scores(knots: Sequence[float]) -> FloatArray:
    """Return round scores within the range of `knots`, which are individuals' scores and are never shown."""
    scores = np.quantile(knots, _EXAMPLE_QUANTILES)
    width = float(np.ptp(scores) or np.ptp(knots) or abs(knots[0]) or 1)
    return np.unique(np.round(scores, -math.floor(math.log10(width / 10))))


def _format_score(score: float) -> str:
    """Format `score` with five significant digits, without an exponent for typical amounts."""
    return f"{score:.0f}" if 1e4 <= abs(score) < 1e15 else f"{score:.5g}"


@dataclass(frozen=True)
class QuantileRule(ValueRule[ScoreMap]):
    """A `ScoreMap` for each cell of groups."""

    output_kind: ClassVar[OutputKind] = "score"

    @property
    def modified_knots(self) -> list[float]:
        """The input knots of every map that changes some score."""
        maps = (*self.cells.values(), self.default)
        return [knot for score_map in maps if not score_map.is_identity for knot in score_map.input_knots]

    @property
    def score_range(self) -> tuple[float, float] | None:
        knots = self.modified_knots
        return (min(knots), max(knots)) if knots else None

    @property
    def value_type(self) -> type:
        return float

    def describe_output(self, *, adverse: bool) -> str:
        return "The output is a new score, which preserves the order of people in the same groups."

    def evaluate_rows(
        self, score: FloatArray, columns: Mapping[str, object]
    ) -> tuple[RuleOutput, LazyPhrases]:
        cells, row_cell = self.locate_cells(columns)
        values = np.empty(len(score))
        for index, cell in enumerate(cells):
            rows = np.flatnonzero(row_cell == index)
            values[rows] = self.cells.get(cell, self.default)(score[rows])
        return values, lambda: [([*map(self._describe_cell, cells)], row_cell)]

    def build_verdict_phrase(
        self, score: FloatArray, decisions: RuleOutput, *, conceal_groups: bool = False
    ) -> Phrase:
        if conceal_groups:  # the direction of the change identifies the group
            return [_CONCEALED_VERDICT], np.zeros(len(score), dtype=np.intp)
        new_scores = np.asarray(decisions, dtype=np.float64)
        return _VERDICTS, (new_scores >= score).astype(np.intp) + (new_scores > score)

    def to_sql(self, context: SqlContext) -> RuleSql:
        return self._build_rule_sql(context, lambda score_map: score_map.to_sql(context))

    def build_verdict_sql(self, context: SqlContext, decision: str) -> str:
        quote_string, score = context.dialect.quote_string, context.score
        branches = [
            (f"{decision} > {score}", quote_string(_RAISED)),
            (f"{decision} < {score}", quote_string(_LOWERED)),
        ]
        return build_case(branches, quote_string(_UNCHANGED))

    def to_stored(self) -> StoredQuantileRule:
        cells = [
            StoredCellMap(list(m.input_knots), list(m.output_knots), self.get_cell_groups(c))
            for c, m in self.cells.items()
        ]
        default = StoredMap(list(self.default.input_knots), list(self.default.output_knots))
        return StoredQuantileRule(list(self.attributes), cells, default)


class StoredMap(msgspec.Struct):
    input_knots: list[float] = msgspec.field(name="old")
    output_knots: list[float] = msgspec.field(name="new")

    def __post_init__(self) -> None:
        require_condition(
            0 < len(self.input_knots) == len(self.output_knots), "each old score needs a new one"
        )
        require_condition(
            all(map(math.isfinite, self.input_knots + self.output_knots)), "the knots must be finite numbers"
        )
        require_condition(
            all(low < high for low, high in pairwise(self.input_knots)), "`old` must be strictly increasing"
        )
        require_condition(is_nondecreasing(self.output_knots), "`new` must be non-decreasing")

    def to_score_map(self) -> ScoreMap:
        return ScoreMap(tuple(self.input_knots), tuple(self.output_knots))


class StoredCellMap(StoredMap):
    groups: list[Value]


class StoredQuantileRule(msgspec.Struct, tag="quantiles", tag_field="kind"):
    attributes: list[Attribute]
    cells: list[StoredCellMap]
    default: StoredMap

    def to_rule(self) -> QuantileRule:
        cells = deserialize_cells(
            self.attributes, ((cell.groups, cell.to_score_map()) for cell in self.cells)
        )
        return QuantileRule(tuple(self.attributes), cells, self.default.to_score_map())
