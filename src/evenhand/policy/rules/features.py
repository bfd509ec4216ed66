"""Scorecard features, which bin a column's values into levels and assign points to each level."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType

from evenhand.dataset.arrays import IntArray, find_bin_indices
from evenhand.dataset.attribute import Attribute
from evenhand.dataset.columns import to_float_array
from evenhand.dataset.scalars import Value
from evenhand.errors import InputError, format_values
from evenhand.policy.rules.base import is_nondecreasing, require_condition
from evenhand.policy.sql.context import Guard, SqlContext
from evenhand.policy.sql.dialects import Dialect, build_case
from evenhand.policy.sql.groups import SqlGroupMatcher

MISSING_LEVEL = "missing"


@dataclass(frozen=True)
class NumericFeature:
    """A binned feature: `points[i]` is for a value at or above exactly i `edges`, the last for null.

    `missing_values` are the sentinel values that count as null.
    """

    name: str
    edges: tuple[float, ...]
    points: tuple[float, ...]
    missing_values: tuple[float, ...] = ()

    @property
    def categorical_attributes(self) -> tuple[Attribute, ...]:
        return ()

    @property
    def _sentinel_values(self) -> list[float]:
        """`missing_values` in both precisions, so that a float32 column is scored alike on every engine."""
        return sorted({*self.missing_values, *np.array(self.missing_values, dtype=np.float32).tolist()})

    def assign_levels(self, column: object) -> IntArray:
        """Return each row's index in `points`."""
        values = to_float_array(column, self.name)
        bin_indices = find_bin_indices(values, self.edges)
        is_missing = np.isnan(values)
        if self.missing_values:
            is_missing |= np.isin(values, self._sentinel_values)
        return np.where(is_missing, len(self.edges) + 1, bin_indices)

    def get_level_names(self) -> list[str]:
        if not self.edges:
            return ["given", MISSING_LEVEL]
        interior_names = [f"{low!r} to under {high!r}" for low, high in pairwise(self.edges)]
        return [f"under {self.edges[0]!r}", *interior_names, f"{self.edges[-1]!r} or more", MISSING_LEVEL]

    def build_level_case(self, context: SqlContext, results: Sequence[str]) -> str:
        """Build the SQL CASE that selects the item of `results` at each row's level."""
        return self.build_bin_case(
            context.dialect.as_float(context.columns[self.name]), context.dialect, results
        )

    def build_bin_case(self, expression: str, dialect: Dialect, results: Sequence[str]) -> str:
        conditions = [f"{expression} < {dialect.format_number(edge)}" for edge in self.edges]
        conditions.append(f"{expression} <= {dialect.format_number(math.inf)}")  # excludes NULL and NaN
        branches = list(zip(conditions, results[:-1], strict=True))
        if self.missing_values:
            literals = ", ".join(map(dialect.format_number, self._sentinel_values))
            branches.insert(0, (f"{expression} IN ({literals})", results[-1]))
        if dialect.needs_nan_check:
            branches.insert(0, (dialect.build_nan_condition(expression), results[-1]))
        return build_case(branches, results[-1])

    def build_guards(self, context: SqlContext) -> list[Guard]:
        """Build the guard that keeps unparseable text, such as 85%, from being scored as null."""
        dialect, column = context.dialect, context.columns[self.name]
        if not dialect.casts_text_to_null:
            return []
        missing_condition = SqlGroupMatcher(
            Attribute(self.name, (), (), folded=True), dialect, column
        ).build_known_condition()
        condition = f"({dialect.as_float(column)} IS NOT NULL OR {missing_condition})"
        return [
            Guard(
                condition,
                context.build_failure_reason(self.name, f"This is not a plain number: {self.name} = "),
            )
        ]

    def to_stored(self) -> StoredFeature:
        edges, points = list(map(float, self.edges)), list(map(float, self.points))
        return StoredFeature(
            name=self.name, edges=edges, missing_values=self.missing_values or UNSET, points=points
        )


@dataclass(frozen=True)
class CategoricalFeature:
    """A categorical feature: `points[i]` is for group i of `attribute`, the last for any other value."""

    attribute: Attribute
    points: tuple[float, ...]

    @property
    def name(self) -> str:
        return self.attribute.name

    @property
    def categorical_attributes(self) -> tuple[Attribute, ...]:
        return (self.attribute,)

    def assign_levels(self, column: object) -> IntArray:
        """Return each row's index in `points`."""
        # An unseen value scores as "other", so a known value of another type must raise an error.
        groups, match = self.attribute.groups, self.attribute.match_column(column, folded=True)
        if mistyped_values := self.attribute.find_mistyped_values(match):
            raise InputError(
                t"{self.name} contains {format_values(mistyped_values, 3)}, but the policy was fitted on "
                t"values such as {format_values(groups, 3)}. Convert the column to that type.",
                parameter="features",
            )
        levels = [len(groups) if index is None else index for index in match.group_indices]
        return np.array(levels, dtype=np.intp)[match.codes]

    def get_level_names(self) -> list[str]:
        return [*(MISSING_LEVEL if group is None else str(group) for group in self.attribute.groups), "other"]

    def build_level_case(self, context: SqlContext, results: Sequence[str]) -> str:
        """Build the SQL CASE that selects the item of `results` at each row's level."""
        return self._make_sql_matcher(context).build_group_case(results, results[-1])

    def build_guards(self, context: SqlContext) -> list[Guard]:
        """Build the guard that rejects a spelling that only Python can match to a category."""
        condition = self._make_sql_matcher(context).build_decidable_condition()
        return [
            Guard(
                condition,
                context.build_failure_reason(self.name, f"SQL cannot match the spelling of {self.name} = "),
            )
        ]

    def _make_sql_matcher(self, context: SqlContext) -> SqlGroupMatcher:
        return SqlGroupMatcher(self.attribute, context.dialect, context.columns[self.name], allow_unseen=True)

    def to_stored(self) -> StoredFeature:
        return StoredFeature(**msgspec.structs.asdict(self.attribute), points=list(map(float, self.points)))


type Feature = NumericFeature | CategoricalFeature


class StoredFeature(msgspec.Struct, kw_only=True):
    """A serialized feature: numeric with `edges`, or categorical with the fields of an `Attribute`."""

    name: str
    edges: list[float] | UnsetType = UNSET
    missing_values: tuple[float, ...] | UnsetType = UNSET
    groups: tuple[Value, ...] | UnsetType = UNSET
    spellings: tuple[tuple[Value, ...], ...] | UnsetType = UNSET
    folded: bool | UnsetType = UNSET
    bands: tuple[float, ...] | UnsetType = UNSET
    unknown: tuple[Value, ...] | UnsetType = UNSET
    order: tuple[Value, ...] | UnsetType = UNSET
    randomized: bool | UnsetType = UNSET
    points: list[float]

    def __post_init__(self) -> None:
        is_categorical = self.groups is not UNSET and self.spellings is not UNSET
        require_condition(
            is_categorical == (self.edges is UNSET), f"{self.name} needs edges, or groups and spellings"
        )
        require_condition(
            is_nondecreasing(self.edges or []), f"the edges of {self.name} must be non-decreasing numbers"
        )
        has_valid_points = len(self.points) == len(self.to_feature().get_level_names()) and all(
            map(math.isfinite, self.points)
        )
        require_condition(has_valid_points, f"each level of {self.name} needs a number as its points")

    def to_feature(self) -> Feature:
        if self.edges is not UNSET:
            return NumericFeature(self.name, tuple(self.edges), tuple(self.points), self.missing_values or ())
        fields = {name: getattr(self, name) for name in Attribute.__struct_fields__}
        attribute = Attribute(**{name: value for name, value in fields.items() if value is not UNSET})
        return CategoricalFeature(attribute, tuple(self.points))
