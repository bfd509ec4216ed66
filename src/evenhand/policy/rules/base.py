"""The interface of a rule: evaluation, reasons, SQL generation and serialization."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from hashlib import sha256
from typing import ClassVar, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from evenhand.dataset.arrays import FloatArray, IntArray
from evenhand.dataset.attribute import Attribute
from evenhand.errors import InputError
from evenhand.policy.rules.reasons import VERDICTS, LazyPhrases, Phrase
from evenhand.policy.sql.context import RuleSql, SqlContext
from evenhand.policy.sql.dialects import build_case

type StoredThreshold = float | Literal["inf", "-inf"]  # JSON has no infinity

type OutputKind = Literal["decision", "class", "score"]
type RuleOutput = NDArray[np.generic]
type LotteryDraw = Callable[[IntArray], FloatArray]  # a uniform draw for each row index, or NaN

_ADDED_IN_FORMAT_2 = ("bands", "unknown", "order", "randomized")


class Rule(ABC):
    """A function from a score and other columns to an output, by default 0 or 1.

    A new subclass must be added to `procedure.AnyRule`, `serialization.StoredRule` and
    `reporting.rule_blocks`.
    """

    reads_attributes: ClassVar[bool]
    output_kind: ClassVar[OutputKind] = "decision"

    @property
    def value_type(self) -> type:
        """The Python type of the output."""
        return int

    @property
    def score_range(self) -> tuple[float, float] | None:
        """The range of the fitted scores, if the rule itself records it."""
        return None

    @property
    def score_cutoffs(self) -> tuple[float, ...]:
        """The values to which the rule compares a score, which indicate the score's scale."""
        return ()

    @property
    def has_lottery(self) -> bool:
        """Whether any selection probability is strictly between 0 and 1."""
        return False

    @property
    @abstractmethod
    def columns(self) -> tuple[str, ...]:
        """The names of the input columns other than the score."""

    @property
    @abstractmethod
    def categorical_attributes(self) -> tuple[Attribute, ...]:
        """The input columns whose values are matched to groups. The others are numeric."""

    @abstractmethod
    def get_columns_by_argument(self, controls: int) -> dict[str, tuple[str, ...]]:
        """Return the input columns by the parameter of `Policy.predict` that contains them."""

    @abstractmethod
    def evaluate_rows(
        self, score: FloatArray, columns: Mapping[str, object]
    ) -> tuple[RuleOutput, LazyPhrases]:
        """Return each row's output, by default a selection probability or a boolean, and its explanation."""

    @abstractmethod
    def format_sentences(self) -> list[str]:
        """Describe the whole rule in sentences."""

    @abstractmethod
    def to_sql(self, context: SqlContext) -> RuleSql:
        """Build the SQL equivalent of `evaluate_rows`."""

    @abstractmethod
    def to_stored(self) -> msgspec.Struct:
        """Return the serializable form, whose `to_rule` method is the inverse."""

    def describe_output(self, *, adverse: bool) -> str:
        """Return one sentence on what the output means."""
        return f"Being selected (decision 1) is the {'unfavorable' if adverse else 'favorable'} outcome."

    def resolve_decisions(self, output: RuleOutput, draw: LotteryDraw) -> tuple[RuleOutput, IntArray]:
        """Convert the `output` of `evaluate_rows` to decisions, and list the rows that lack a needed id."""
        if output.dtype == bool:
            return output.astype(np.int64), np.empty(0, dtype=np.intp)
        probabilities = np.asarray(output, dtype=np.float64)
        selected = (probabilities >= 1).astype(np.int64)
        lottery_rows = np.flatnonzero((probabilities > 0) & (probabilities < 1))
        uniform_draws = draw(lottery_rows)
        selected[lottery_rows] = uniform_draws < probabilities[lottery_rows]
        return selected, lottery_rows[np.isnan(uniform_draws)]

    def build_verdict_phrase(
        self, score: FloatArray, decisions: RuleOutput, *, conceal_groups: bool = False
    ) -> Phrase:
        """Return the start of each row's reason. With `conceal_groups`, it only restates the decision."""
        return VERDICTS, np.asarray(decisions, dtype=np.intp)

    def build_verdict_sql(self, context: SqlContext, decision: str) -> str:
        """Build the SQL equivalent of `build_verdict_phrase`. `decision` is the quoted output column."""
        not_selected, selected = map(context.dialect.quote_string, VERDICTS)
        return build_case([(f"{decision} = 1", selected)], not_selected)

    @cached_property
    def digest(self) -> str:
        """A 16-digit hexadecimal hash of the rule alone, which a fit uses as the lottery's salt."""
        # A rule that format 1 can represent keeps its format 1 digest, and therefore its lottery draws.
        serialized = json.loads(
            json.dumps(msgspec.to_builtins(self.to_stored())), object_hook=_drop_format_2_defaults
        )
        return sha256(repr(serialized).encode()).hexdigest()[:16]


def _drop_format_2_defaults(fields: dict[str, object]) -> dict[str, object]:
    return {key: value for key, value in fields.items() if value or key not in _ADDED_IN_FORMAT_2}


def serialize_threshold(threshold: float) -> StoredThreshold:
    if math.isinf(threshold):
        return "inf" if threshold > 0 else "-inf"
    return float(threshold)


def require_condition(condition: bool, message: str) -> None:
    """Raise `InputError` unless `condition` is true. In a struct, msgspec appends the JSON path."""
    if not condition:
        raise InputError(message)


def is_nondecreasing(numbers: list[float]) -> bool:
    return not any(map(math.isnan, numbers)) and numbers == sorted(numbers)
