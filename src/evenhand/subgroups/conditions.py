"""Conditions on raw columns, and their evaluation on any frame."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date, timedelta

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray, UserArray, UserFrame
from evenhand.dataset.bands import find_band_indices
from evenhand.dataset.columns import Factor, factorize_column, to_named_columns
from evenhand.dataset.engines.numeric_columns import round_to_precision
from evenhand.dataset.factor_values import FactorChunk, FactorKind, FactorSource, read_factor_values
from evenhand.dataset.roles import Column, Role
from evenhand.errors import InputError, format_values
from evenhand.messages import format_text, join_series
lazy from evenhand.dataset.factor_text import infer_text_parser
lazy from evenhand.dataset.frames import collect_to_polars, select_aliased_columns, to_narwhals_frame

EPOCH = date(1970, 1, 1)

type Number = float | date


@dataclass(frozen=True)
class FeatureFormat:
    """How a feature was read, so that another copy of it is read in the same way.

    `unit` follows its numbers in a description.
    """

    kind: FactorKind = "category"
    sentinel_values: tuple[float, ...] = ()
    from_file: bool = False
    uses_decimal_comma: bool = False
    unit: str = ""

    def parse_numbers(self, column: UserArray, name: str) -> FloatArray:
        """Return the numbers or days in `column`, with NaN for every other value."""
        kind, values = read_factor_values(column, name)
        numbers: FloatArray | None
        if isinstance(values, np.ndarray):
            numbers = values.astype(np.float64)
        else:
            chunk = FactorChunk(values, None, np.arange(len(values)))
            source = FactorSource(self.from_file, self.uses_decimal_comma)
            parser = infer_text_parser(Column(Role.FACTOR, name, None), [chunk], source, self.kind)
            numbers = parser.parse_chunk(chunk)[0]
        assert numbers is not None
        sentinel_values = round_to_precision(self.sentinel_values, is_float32=kind == "float32")
        return np.where(np.isin(numbers, sentinel_values), np.nan, numbers)

    def match_levels(self, column: UserArray, name: str, levels: list[str | None]) -> BoolArray:
        """Return the rows of `column` whose value is one of `levels`. None matches a missing value."""
        factor = factorize_column(column, name)
        texts = [None if value is None else str(value) for value in factor.values]
        keys = Factor([*texts], factor.codes, from_file=True).keys
        level_keys = Factor([*levels], factor.codes, from_file=True).keys if self.from_file else []
        has_null_strings = self.from_file or self.kind != "category"

        def is_match(text: str | None, key: object) -> bool:
            if text is None or key in self.sentinel_values or (key is None and has_null_strings):
                return None in levels
            # 1.1 and 1.10 are one number, but may be two grades.
            return text in levels or (key in level_keys and not isinstance(key, float))

        matches: BoolArray = np.array(list(map(is_match, texts, keys, strict=True)), dtype=bool)[factor.codes]
        return matches


@dataclass(frozen=True)
class Condition:
    """A condition on one feature: a range of numbers or dates, or a set of values. Print it to read it.

    Attributes
    ----------
    feature : str
        The name of the column.
    low, high : float, date or None
        A range includes `low` and excludes `high`. None is unbounded. No missing value is in a range.
    values : tuple
        The values that meet the condition, if it is not a range. None is the missing value.
    is_negated : bool
        Whether the condition is met by every value except `values`.
    """

    feature: str
    low: Number | None = None
    high: Number | None = None
    values: tuple[str | Number | None, ...] = ()
    is_negated: bool = False
    feature_format: FeatureFormat = field(default=FeatureFormat(), repr=False, compare=False)

    def __str__(self) -> str:
        def format_value(value: str | Number | None) -> str:
            return _format_value(value) + ("" if isinstance(value, str | None) else self.feature_format.unit)

        if self.values:
            labels = format_text(join_series(map(format_value, self.values), conjunction="or"))
            return f"{self.feature} is {'not ' if self.is_negated else ''}{labels}"
        low, high, is_date = (
            *map(format_value, (self.low, self.high)),
            isinstance(self.low or self.high, date),
        )
        if self.high is None:
            return f"{self.feature} is {low} or {'later' if is_date else 'more'}"
        start = "" if self.low is None else f"{low} to "
        return f"{self.feature} is {start}{'before' if is_date else 'under'} {high}"

    def to_dict(self) -> dict[str, object]:
        """Return the condition as JSON values, with dates in ISO format."""
        low, high, *values = (
            value.isoformat() if isinstance(value, date) else value
            for value in (self.low, self.high, *self.values)
        )
        return {
            "feature": self.feature,
            "low": low,
            "high": high,
            "values": values,
            "negated": self.is_negated,
        }

    def evaluate_column(self, column: UserArray) -> BoolArray:
        """Return whether each value of `column` meets the condition."""
        levels = [value for value in self.values if isinstance(value, str | None)]
        if levels:
            return self.feature_format.match_levels(column, self.feature, levels) != self.is_negated
        numbers = self.feature_format.parse_numbers(column, self.feature)
        if self.values:
            targets = [_to_float(value) for value in self.values if not isinstance(value, str | None)]
            return np.isin(numbers, [*targets, *round_to_precision(targets, is_float32=True)])
        edges = [_to_float(edge) for edge in (self.low, self.high) if edge is not None]
        is_in_band: BoolArray = find_band_indices(numbers, edges) == (self.low is not None)
        return is_in_band & ~np.isnan(numbers)


def to_date(days: float) -> date:
    """Convert a whole number of days since 1970 to a date."""
    return EPOCH + timedelta(days=days)


def get_feature_columns(features: UserFrame, names: list[str]) -> Mapping[str, UserArray]:
    """Return the columns `names` of a dict, a matrix or a frame. A lazy frame is collected."""
    is_lazy = any(hasattr(features, method) for method in ("collect", "fetchall"))
    if is_lazy:
        name_by_alias = {f"c{index}": name for index, name in enumerate(names)}
        frame = collect_to_polars(select_aliased_columns(to_narwhals_frame(features, names), name_by_alias))
        return {name: frame[alias] for alias, name in name_by_alias.items()}
    columns = to_named_columns(features, "feature")
    if absent_names := [name for name in names if name not in columns]:
        raise InputError(
            t"The subgroup is defined by {format_values(absent_names)}, but the columns are "
            t"{format_values(columns)}. Pass a frame or a dict with the features that were scanned.",
            parameter="features",
        )
    return {name: columns[name] for name in names}


def _to_float(value: Number) -> float:
    return (value - EPOCH).days if isinstance(value, date) else value


def _format_value(value: str | Number | None) -> str:
    if isinstance(value, float | int):
        return np.format_float_positional(value, trim="-")
    return "missing" if value is None else str(value) or '""'
