"""The multiclass rule: the class that maximizes probability plus a group-specific offset."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import msgspec
import numpy as np

from evenhand.dataset.arrays import FloatArray
from evenhand.dataset.attribute import Attribute
from evenhand.dataset.scalars import Value
from evenhand.policy.rules.base import OutputKind, RuleOutput, require_condition
from evenhand.policy.rules.cells import deserialize_cells
from evenhand.policy.rules.reasons import LazyPhrases, Phrase
from evenhand.policy.rules.values import ValueRule
from evenhand.policy.sql.context import RuleSql, SqlContext
from evenhand.policy.sql.dialects import Dialect, build_case

type Offsets = tuple[float, ...]  # one for each class
type ClassName = bool | int | float | str


@dataclass(frozen=True)
class OffsetRule(ValueRule[Offsets]):
    """Class offsets for each cell of groups. Ties go to the first class.

    Attributes
    ----------
    classes : tuple
        The classes, all of one type, in the order of the policy's score columns.
    """

    classes: tuple[ClassName, ...]
    output_kind: ClassVar[OutputKind] = "class"

    @property
    def value_type(self) -> type:
        return type(self.classes[0])

    def describe_output(self, *, adverse: bool) -> str:
        return "The output is the class with the highest probability plus offset; in a tie, the first."

    def evaluate_rows(
        self, score: FloatArray, columns: Mapping[str, object]
    ) -> tuple[RuleOutput, LazyPhrases]:
        cells, row_cell = self.locate_cells(columns)
        offsets = np.array([self.cells.get(cell, self.default) for cell in cells])
        class_indices = (score + offsets.reshape(-1, len(self.classes))[row_cell]).argmax(axis=1)
        return np.array(self.classes)[class_indices], lambda: [([*map(self._describe_cell, cells)], row_cell)]

    def build_verdict_phrase(
        self, score: FloatArray, decisions: RuleOutput, *, conceal_groups: bool = False
    ) -> Phrase:
        class_indices = (decisions[:, None] == np.array(self.classes)).argmax(axis=1)
        return [_format_verdict(name) for name in self.classes], class_indices

    def describe_setting(self, setting: Offsets) -> str:
        pairs = zip(self.classes, setting, strict=True)
        nonzero_offsets = [f"{offset:+g} for {name}" for name, offset in pairs if offset]
        return f"offsets of {', '.join(nonzero_offsets)}" if nonzero_offsets else "no offsets"

    def to_sql(self, context: SqlContext) -> RuleSql:
        dialect = context.dialect
        names = [_format_sql_literal(dialect, name) for name in self.classes]

        def build_argmax_case(offsets: Offsets) -> str:
            adjusted_scores = [
                f"{probability} + {dialect.format_number(offset)}"
                for probability, offset in zip(context.members, offsets, strict=True)
            ]
            # A class whose branch failed is not the maximum, so each is compared only with later ones.
            conditions = [
                " AND ".join(
                    f"{class_score} >= {later_score}" for later_score in adjusted_scores[index + 1 :]
                )
                for index, class_score in enumerate(adjusted_scores)
            ]
            return build_case(zip(conditions[:-1], names, strict=False), names[-1])

        return self._build_rule_sql(context, build_argmax_case)

    def build_verdict_sql(self, context: SqlContext, decision: str) -> str:
        dialect = context.dialect
        return build_case(
            (f"{decision} = {_format_sql_literal(dialect, c)}", dialect.quote_string(_format_verdict(c)))
            for c in self.classes
        )

    def to_stored(self) -> StoredOffsetRule:
        cells = [
            StoredOffsets(self.get_cell_groups(cell), list(offsets)) for cell, offsets in self.cells.items()
        ]
        return StoredOffsetRule(list(self.classes), list(self.attributes), cells, list(self.default))


def are_valid_classes(names: Sequence[object]) -> bool:
    """Return whether `names` has at least two distinct values of one JSON and SQL scalar type."""
    if len({type(name) for name in names}) != 1 or not isinstance(names[0], ClassName.__value__):
        return False
    are_finite = all(math.isfinite(name) for name in names if isinstance(name, float))
    return are_finite and len(set(names)) == len(names) > 1


def _format_verdict(name: ClassName) -> str:
    return f"Class {name}. "


def _format_sql_literal(dialect: Dialect, name: ClassName) -> str:
    if isinstance(name, str):
        return dialect.quote_string(name)
    # PostgreSQL would return an uncast literal as a decimal.
    return dialect.as_float(dialect.format_number(name)) if isinstance(name, float) else str(name).upper()


class StoredOffsets(msgspec.Struct):
    groups: list[Value]
    offsets: list[float]


class StoredOffsetRule(msgspec.Struct, tag="offsets", tag_field="kind"):
    classes: list[ClassName]
    attributes: list[Attribute]
    cells: list[StoredOffsets]
    default: list[float]

    def to_rule(self) -> OffsetRule:
        require_condition(
            are_valid_classes(self.classes), "`$.rule.classes` must be different values of one type"
        )
        offsets_by_path = {f"cells[{index}].offsets": cell.offsets for index, cell in enumerate(self.cells)}
        for json_path, offsets in (offsets_by_path | {"default": self.default}).items():
            is_valid = len(offsets) == len(self.classes) and all(map(math.isfinite, offsets))
            require_condition(is_valid, f"`$.rule.{json_path}` must be one finite number for each class")
        cells = deserialize_cells(
            self.attributes, ((cell.groups, tuple(cell.offsets)) for cell in self.cells)
        )
        return OffsetRule(tuple(self.attributes), cells, tuple(self.default), tuple(self.classes))
