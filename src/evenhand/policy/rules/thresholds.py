"""The rule of the thresholds, reject option and ensemble methods: a threshold for each cell of groups."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

import msgspec
import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray
from evenhand.dataset.attribute import Attribute
from evenhand.dataset.scalars import Value
from evenhand.policy.rules.base import (
    StoredThreshold,
    is_nondecreasing,
    require_condition,
    serialize_threshold,
)
from evenhand.policy.rules.cells import Cell, CellRule, deserialize_cells
from evenhand.policy.rules.decision_theory import compute_critical_bounds
from evenhand.policy.rules.lottery import HASH_RANGE
from evenhand.policy.rules.reasons import LazyPhrases
from evenhand.policy.sql.context import RuleSql, SqlContext
from evenhand.policy.sql.dialects import build_case


@dataclass(frozen=True)
class Threshold:
    """A step function from the score to the selection probability.

    The probability is `probabilities[i]` from `thresholds[i]` up to the next threshold. Both are non-
    decreasing, and a threshold may be infinite. Without a lottery there is one step, to probability 1.
    """

    thresholds: tuple[float, ...]
    probabilities: tuple[float, ...] = (1.0,)

    @property
    def has_lottery(self) -> bool:
        return self.probabilities != (1.0,)

    @property
    def steps(self) -> list[tuple[float, float]]:
        """The (threshold, probability) pairs, in descending order."""
        return list(zip(self.thresholds, self.probabilities, strict=True))[::-1]

    def __str__(self) -> str:
        if self.thresholds[0] == math.inf:
            return "never selected"
        clauses = []
        for threshold, probability in self.steps:
            score_text = "any score" if threshold == -math.inf else _describe_threshold(threshold)
            lottery_text = "" if probability == 1 else f" by a draw with a {probability:.2%} chance"
            clauses.append(f"selected with {score_text}{lottery_text}")
        return "; else ".join(clauses)

    def to_sql(self, context: SqlContext) -> str:
        if not self.has_lottery:
            return context.dialect.build_threshold_indicator(context.score, self.thresholds[0])
        branches = []
        for threshold, probability in self.steps:
            lottery_sql = f"CAST({context.lottery_hash} < {math.ceil(probability * HASH_RANGE)} AS INTEGER)"
            condition = f"{context.score} >= {context.dialect.format_number(threshold)}"
            branches.append((condition, lottery_sql if 0 < probability < 1 else f"{probability:.0f}"))
        return build_case(branches, "0")

    def to_stored(self) -> StoredThresholdSteps:
        return StoredThresholdSteps(
            list(map(serialize_threshold, self.thresholds)), list(map(float, self.probabilities))
        )


@lru_cache(maxsize=4096)
def _describe_threshold(threshold: float) -> str:
    """Describe `threshold`, omitting the rounding tolerance from a bound of the critical region."""
    if -0.001 < threshold < 1.001:
        # The tolerance is about 1e-16 if theta was fitted, and 1e-7 if it was specified.
        for digits, single_precision in ((14, False), (6, True)):
            theta = round(max(threshold, 1 - threshold), digits)
            low, high = compute_critical_bounds(theta, single_precision=single_precision)
            if threshold == low:
                return f"a score of {round(1 - theta, digits)!r} or more"
            if threshold == high:
                return f"a score over {theta!r}"
    return f"a score of {threshold!r} or more"


@dataclass(frozen=True)
class ThresholdRule(CellRule[Threshold]):
    """A `Threshold` for each cell of groups."""

    @property
    def score_cutoffs(self) -> tuple[float, ...]:
        return tuple(value for item in (self.default, *self.cells.values()) for value in item.thresholds)

    @cached_property
    def has_lottery(self) -> bool:
        return any(threshold.has_lottery for threshold in (self.default, *self.cells.values()))

    def evaluate_rows(
        self, score: FloatArray, columns: Mapping[str, object]
    ) -> tuple[FloatArray | BoolArray, LazyPhrases]:
        cells, row_cell = self.locate_cells(columns)
        return self.compute_selection_probabilities(score, cells, row_cell), lambda: [
            ([*map(self._describe_cell, cells)], row_cell)
        ]

    def compute_selection_probabilities(
        self, score: FloatArray, cells: list[Cell], row_cell: IntArray
    ) -> FloatArray | BoolArray:
        """Return each row's selection probability, or booleans if no cell has a lottery."""
        cell_thresholds = [self.cells.get(cell, self.default) for cell in cells]
        if not any(threshold.has_lottery for threshold in cell_thresholds):
            selected: BoolArray = (
                score >= np.array([threshold.thresholds[0] for threshold in cell_thresholds])[row_cell]
            )
            return selected
        row_probabilities = np.zeros(len(score))
        for step in range(max(len(threshold.thresholds) for threshold in cell_thresholds)):
            # A threshold with fewer steps repeats its last one.
            thresholds = np.array(
                [setting.thresholds[min(step, len(setting.probabilities) - 1)] for setting in cell_thresholds]
            )
            cell_probabilities = np.array(
                [
                    setting.probabilities[min(step, len(setting.probabilities) - 1)]
                    for setting in cell_thresholds
                ]
            )
            row_probabilities = np.where(
                score >= thresholds[row_cell], cell_probabilities[row_cell], row_probabilities
            )
        return row_probabilities

    def to_sql(self, context: SqlContext) -> RuleSql:
        return self._build_rule_sql(context, lambda threshold: threshold.to_sql(context))

    def to_stored(self) -> StoredThresholdRule:
        cells = []
        for cell, threshold in self.cells.items():
            steps = threshold.to_stored()
            cells.append(StoredCell(self.get_cell_groups(cell), steps.thresholds, steps.probabilities))
        return StoredThresholdRule(list(self.attributes), cells, self.default.to_stored())


class StoredThresholdSteps(msgspec.Struct):
    thresholds: list[StoredThreshold]
    probabilities: list[float] = msgspec.field(name="chances")

    def __post_init__(self) -> None:
        require_condition(
            0 < len(self.thresholds) == len(self.probabilities),
            "thresholds and chances must have the same nonzero length",
        )
        require_condition(
            is_nondecreasing(list(map(float, self.thresholds))), "thresholds must be non-decreasing numbers"
        )
        require_condition(
            all(0 <= probability <= 1 + 1e-9 for probability in self.probabilities),
            "chances must be from 0 to 1",
        )

    def to_threshold(self) -> Threshold:
        return Threshold(tuple(map(float, self.thresholds)), tuple(self.probabilities))


class StoredCell(msgspec.Struct):
    groups: list[Value]
    thresholds: list[StoredThreshold]
    probabilities: list[float] = msgspec.field(name="chances")

    def __post_init__(self) -> None:
        self.to_threshold()

    def to_threshold(self) -> Threshold:
        return StoredThresholdSteps(self.thresholds, self.probabilities).to_threshold()


class StoredThresholdRule(msgspec.Struct, tag="cutoffs", tag_field="kind"):
    attributes: list[Attribute]
    cells: list[StoredCell]
    default: StoredThresholdSteps

    def to_rule(self) -> ThresholdRule:
        cells = deserialize_cells(
            self.attributes, ((cell.groups, cell.to_threshold()) for cell in self.cells)
        )
        return ThresholdRule(tuple(self.attributes), cells, self.default.to_threshold())
