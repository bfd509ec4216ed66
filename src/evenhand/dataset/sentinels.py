"""Detection of sentinel values, such as 9999999 or -1, in scores, amounts, factors and banded columns.

One sentinel can move a mean arbitrarily. No value is dropped automatically, since that would also drop a real
top earner. An evident sentinel is an error until the user declares it missing or real.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeGuard

from evenhand.dataset.columns import get_column_name
from evenhand.dataset.encoded_rows import NumericColumn
from evenhand.dataset.group_encoding import normalize_responses
from evenhand.dataset.roles import WEIGHT_ROLES, Column, Role
from evenhand.dataset.scalars import Value, as_list, to_scalar
from evenhand.errors import InputError, format_values
from evenhand.io.value_normalization import normalize_value
from evenhand.messages import Parameter

_ALL_NINES_VALUES = [10**digits - 1 for digits in range(2, 13)]
# 999, 998 and 997; 888 and 777; 999.9 and 999.99; and the largest 32-bit integer.
_POSITIVE_SENTINELS = sorted(
    {float(nines - less) for nines in _ALL_NINES_VALUES for less in (0, 1, 2)}
    | {float(nines // 9 * digit) for nines in _ALL_NINES_VALUES[1:] for digit in (7, 8)}
    | {float(f"{nines}.{decimals}") for nines in _ALL_NINES_VALUES for decimals in (9, 99)}
    | {2.0**31 - 1}
)
_NEGATIVE_SENTINELS = [-code for code in _POSITIVE_SENTINELS]
_SMALL_NEGATIVE_SENTINELS = [-float(digit) for digit in range(1, 10)]
COMMON_SENTINELS = [*_NEGATIVE_SENTINELS, *_SMALL_NEGATIVE_SENTINELS, *_POSITIVE_SENTINELS]
# Shorter runs of nines are common prices, so only these are tested inside the range of the other values.
_IN_RANGE_SENTINELS = [
    float(code) for code in (*_ALL_NINES_VALUES[3:], *(-nines for nines in _ALL_NINES_VALUES[1:]))
]

# An outlying sentinel is at least this multiple of the most extreme other value. Less would flag an age of
# 99.
_MIN_OUTLIER_RATIO = 1.5
_MIN_WEIGHT_OUTLIER_RATIO = 10
# A repeated sentinel of three or more digits needs only this fraction of the range as its distance.
_MIN_LONG_SENTINEL, _MIN_ISOLATION_FRACTION = 997, 0.2
# A repeated sentinel of two digits needs this distance. Real ages thin out gradually before 99.
_MIN_SHORT_SENTINEL_DISTANCE = 5
# An in-range sentinel has at least this many rows, and more than all values within this relative distance.
_MIN_SPIKE_COUNT, _SPIKE_RELATIVE_WINDOW = 5, 0.0005


@dataclass(frozen=True)
class SentinelValues:
    """By column name, the numbers that the user declares to be missing, and those declared to be real."""

    missing_values: dict[str, tuple[float, ...]] = field(default_factory=dict)
    keep_values: dict[str, tuple[float, ...]] = field(default_factory=dict)

    @classmethod
    def from_arguments(cls, missing_values: object, keep_values: object) -> SentinelValues:
        """Validate the public arguments with these names."""
        missing_by_column = _validate_values_by_column("missing_values", missing_values)
        keep_by_column = _validate_values_by_column("keep_values", keep_values)
        for name, sentinels in missing_by_column.items():
            if conflicts := set(sentinels) & set(keep_by_column.get(name, ())):
                raise InputError(
                    t"{min(conflicts):.15g} in {name} is in both {Parameter('missing_values')} and "
                    t"{Parameter('keep_values')}. Remove it from one."
                )
        return cls(missing_by_column, keep_by_column)

    def resolve_score_alias(self, columns: Collection[Column]) -> SentinelValues:
        """Rename "score", a policy's name for an unnamed array of scores, to its name in a dataset."""
        if "score" not in (*self.missing_values, *self.keep_values):
            return self
        names = [get_source_name(column) for column in columns if column.accepts_sentinel_values]
        if "score" in names or "y_pred" not in names:
            return self

        def rename_key(declared: dict[str, tuple[float, ...]]) -> dict[str, tuple[float, ...]]:
            renamed = {name: values for name, values in declared.items() if name != "score"}
            if "score" in declared:
                renamed["y_pred"] = (*declared.get("y_pred", ()), *declared["score"])
            return renamed

        return SentinelValues.from_arguments(rename_key(self.missing_values), rename_key(self.keep_values))

    def validate_column_names(self, names: Collection[str]) -> None:
        """Raise an error for a declaration that is about none of `names`, since it would have no effect."""
        for parameter in ("missing_values", "keep_values"):
            if unexpected_names := [name for name in getattr(self, parameter) if name not in names]:
                raise InputError(
                    t"{Parameter(parameter)} names {unexpected_names[0]!r}, but the numeric columns are "
                    t"{format_values(dict.fromkeys(names)) or 'none'}. For a sensitive attribute or a "
                    t"control, use {Parameter('unknown')}."
                )

    def apply_to_column(self, column: Column) -> Column:
        """Return `column` with the values that are declared for it."""
        name = get_source_name(column)
        missing_values, keep_values = self.missing_values.get(name, ()), self.keep_values.get(name, ())
        if not column.accepts_sentinel_values or not (missing_values or keep_values):
            return column
        if (missing_values, keep_values) == (column.sentinel_values, column.keep_values):
            return column
        if missing_values and column.role in WEIGHT_ROLES:
            raise InputError(
                t"{Parameter('missing_values')} names {name!r}, but {column.role.value} cannot be missing. "
                t"Correct those rows."
            )
        options = column.options
        if column.bands:  # A missing number means an unknown group, which policies and tallies must store.
            options = replace(options, unknown=(*options.unknown, *normalize_responses(missing_values)))
        return replace(column, options=options, sentinel_values=missing_values, keep_values=keep_values)


def list_out_of_range_sentinels(low: float, high: float) -> list[float]:
    """Return the common sentinels that lie far outside the valid range from `low` to `high`."""
    long_bound = _compute_long_sentinel_bound(low, high)
    low, high = min(_MIN_OUTLIER_RATIO * low, 0), max(_MIN_OUTLIER_RATIO * high, 0)
    return [value for value in COMMON_SENTINELS if not low <= value <= high or value >= long_bound]


def _compute_long_sentinel_bound(low: float, high: float) -> float:
    """Return the value from which a long sentinel is isolated from the range from `low` to `high`."""
    return max(_MIN_LONG_SENTINEL, high + _MIN_ISOLATION_FRACTION * (high - low))


def validate_no_sentinels(
    column: Column, values: NumericColumn, value_range: tuple[float, float] | None = None
) -> None:
    """Raise an error if `values` contains an evident sentinel that `column` does not declare."""
    if column.role in WEIGHT_ROLES:
        _validate_no_weight_sentinels(column, values, value_range)
        return
    group_codes = [*column.options.unknown, *column.options.keep_groups]
    declared_values = (*column.keep_values, *(code for code in group_codes if isinstance(code, int | float)))
    sentinel_counts = detect_sentinel_values(values, declared_values, value_range)
    if not sentinel_counts:
        return
    name = get_source_name(column)
    missing_values, keep_values = (
        {name: [normalize_value(value) for value in (*declared, *sentinel_counts)]}
        for declared in (column.sentinel_values, column.keep_values)
    )
    raise InputError(
        t"{format_sentinel_message(name, sentinel_counts)} If it is, set "
        t"{Parameter('missing_values', missing_values)}. If it is a real value, set "
        t"{Parameter('keep_values', keep_values)}."
    )


def _validate_no_weight_sentinels(
    column: Column, values: NumericColumn, value_range: tuple[float, float] | None
) -> None:
    """Reject a long sentinel that dwarfs every other weight or count. Those may be skewed, or all equal."""
    _, high = value_range or values.compute_min_max()
    sentinels = [value for value in _POSITIVE_SENTINELS if value >= _MIN_LONG_SENTINEL]
    if not any(math.isclose(high, sentinel, rel_tol=1e-7) for sentinel in sentinels):
        return
    lower_bound = _MIN_WEIGHT_OUTLIER_RATIO * values.compute_min_max(exclude=sentinels)[1]
    outliers = [
        value for value in sentinels if lower_bound < value <= 2 * high and value not in column.keep_values
    ]
    counts = values.count_in_ranges([(value, value) for value in outliers]) if outliers else []
    if sentinel_counts := {value: count for value, count in zip(outliers, counts, strict=True) if count}:
        name = get_source_name(column)
        keep_values = {name: [normalize_value(value) for value in (*column.keep_values, *sentinel_counts)]}
        raise InputError(
            t"{format_sentinel_message(name, sentinel_counts)} If it is, correct those rows, since "
            t"{column.role.value} cannot be missing. If it is a real value, set "
            t"{Parameter('keep_values', keep_values)}."
        )


def get_source_name(column: Column) -> str:
    """Return a column's name in the user's table or, for an unnamed array, its parameter or key."""
    if column.role is Role.SCORE:
        return get_column_name(column.source) or ("y_pred" if column.name == "score" else column.name)
    is_named_after_parameter = column.name.removesuffix(")").endswith(("y_true", "y_pred"))
    if is_named_after_parameter or column.role in WEIGHT_ROLES:
        return get_column_name(column.source) or column.name
    return column.name


def format_sentinel_message(name: str, sentinel_counts: Mapping[float, int]) -> str:
    count_summary = " and ".join(
        f"{sentinel:.15g} in {row_count:,} row{'s' * (row_count > 1)}"
        for sentinel, row_count in sentinel_counts.items()
    )
    return f"{name} contains {count_summary}, which looks like a code for a missing value."


def detect_sentinel_values(
    column: NumericColumn, keep_values: tuple[float, ...] = (), value_range: tuple[float, float] | None = None
) -> dict[float, int]:
    """Return the row count of each common sentinel that is inconsistent with the other values."""
    low, high = value_range or column.compute_min_max()
    if not low < high:
        return {}
    sentinels = _find_spike_sentinels(
        column, [sentinel for sentinel in _IN_RANGE_SENTINELS if low <= sentinel <= high]
    )
    # float32 represents 999.99 only approximately.
    if any(
        math.isclose(bound, sentinel, rel_tol=1e-7) for bound in (low, high) for sentinel in COMMON_SENTINELS
    ):
        # Excluding only the sentinels near the column's range is faster, and has the same result.
        nearby_values = [value for value in COMMON_SENTINELS if low - abs(low) <= value <= high + abs(high)]
        sentinels += _find_outlier_sentinels(column, nearby_values)
    sentinels = sorted(set(sentinels) - set(keep_values))
    counts = column.count_in_ranges([(sentinel, sentinel) for sentinel in sentinels]) if sentinels else []
    return {sentinel: row_count for sentinel, row_count in zip(sentinels, counts, strict=True) if row_count}


def _find_spike_sentinels(column: NumericColumn, sentinels: list[float]) -> list[float]:
    """Return the `sentinels` that are more frequent than all the values just closer to zero."""
    if not sentinels:
        return []
    counts = column.count_in_ranges([(sentinel, sentinel) for sentinel in sentinels])
    frequent_counts = {
        sentinel: row_count
        for sentinel, row_count in zip(sentinels, counts, strict=True)
        if row_count >= _MIN_SPIKE_COUNT
    }
    if not frequent_counts:
        return []
    # The side away from 0 is excluded, since real amounts cluster at the round number there.
    inner_bounds = [
        sentinel - math.copysign(max(_SPIKE_RELATIVE_WINDOW * abs(sentinel), 10), sentinel)
        for sentinel in frequent_counts
    ]
    window_counts = column.count_in_ranges(
        [(min(bounds), max(bounds)) for bounds in zip(frequent_counts, inner_bounds, strict=True)]
    )
    return [
        sentinel
        for (sentinel, sentinel_count), window_count in zip(
            frequent_counts.items(), window_counts, strict=True
        )
        if sentinel_count > window_count - sentinel_count
    ]


def _find_outlier_sentinels(column: NumericColumn, excluded_values: list[float]) -> list[float]:
    """Return the common sentinels that would be outliers among the values not in `excluded_values`."""
    low, high = column.compute_min_max(exclude=excluded_values)
    if not low < high:
        return []
    is_price_list = all(math.floor(bound) % 10 == 9 for bound in (low, high))  # For example, 19, 49 and 99.
    sentinels = [
        sentinel
        for sentinel in _POSITIVE_SENTINELS
        if sentinel > _MIN_OUTLIER_RATIO * high and not (is_price_list and sentinel < 10 * high)
    ]
    if not is_price_list:
        # 999 is less than 1.5 times the highest score of a scale from 300 to 850, but it is isolated.
        long_bound = _compute_long_sentinel_bound(low, high)
        candidates = [
            value
            for value in _POSITIVE_SENTINELS
            if value <= _MIN_OUTLIER_RATIO * high
            and (value >= long_bound or high + _MIN_SHORT_SENTINEL_DISTANCE < value < 100)
        ]
        counts = column.count_in_ranges([(value, value) for value in candidates]) if candidates else []
        sentinels += [
            value for value, count in zip(candidates, counts, strict=True) if count >= _MIN_SPIKE_COUNT
        ]
    sentinels += [sentinel for sentinel in _NEGATIVE_SENTINELS if sentinel < _MIN_OUTLIER_RATIO * low]
    if low < 0:
        return sentinels
    # A rating or a small count can really be negative, but then it is less frequent there than at 0.
    negative_count, zero_count = column.count_in_ranges([(-9.0, -1.0), (0.0, 0.0)])
    is_rating_scale = (
        low.is_integer()
        and high.is_integer()
        and (high < 10 or (high < 1000 and negative_count <= zero_count))
    )
    return sentinels if is_rating_scale else sentinels + _SMALL_NEGATIVE_SENTINELS


def _is_finite_number(value: Value) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _validate_values_by_column(parameter: str, argument_value: object) -> dict[str, tuple[float, ...]]:
    if argument_value is None:
        return {}
    if isinstance(argument_value, Mapping):
        values_by_column: dict[str, list[Value]] = {
            str(name): list(map(to_scalar, as_list(values))) for name, values in argument_value.items()
        }
        numbers_by_column = {
            name: tuple(float(value) for value in values if _is_finite_number(value))
            for name, values in values_by_column.items()
        }
        if all(len(numbers_by_column[name]) == len(values) for name, values in values_by_column.items()):
            return numbers_by_column
    example = {"pay": [-1, 9999999]}
    raise InputError(
        t"{Parameter(parameter)} must map column names to finite numbers, such as {example}; got "
        t"{argument_value!r}."
    )
