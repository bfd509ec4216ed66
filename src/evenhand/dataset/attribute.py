"""A column that defines groups, and the matching of values to them."""

import math
from collections.abc import Hashable
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, cast

import msgspec
import numpy as np

from evenhand.dataset.arrays import IntArray, UserArray, compact_codes
from evenhand.dataset.bands import find_band_indices, format_band_names
from evenhand.dataset.columns import Factor, coerce_to_floats, factorize_column, select_column_rows
from evenhand.dataset.labels import FALSE_TOKENS, TRUE_TOKENS
from evenhand.dataset.nonresponse import normalize_response
from evenhand.dataset.scalars import Value
from evenhand.errors import InputError, format_values
from evenhand.io.timestamps import parse_timestamp, to_nanoseconds
from evenhand.io.value_normalization import normalize_value
from evenhand.messages import Parameter


class UnseenGroupError(InputError):
    """Some values are in none of an attribute's groups. `row` is the index of the first such row."""

    def __init__(self, message: str, row: int = 0) -> None:
        super().__init__(message)
        self.row = row


class GroupMatch(NamedTuple):
    """A column that is matched to an attribute's groups.

    Attributes
    ----------
    values : list
        The distinct values. Banded numbers are represented by the names of their bands.
    codes : int array
        Each row's index in `values`.
    group_indices : list
        Each value's group index: `Attribute.missing_index` for null or nonresponse, and None if it is unseen.
    from_file : bool
        Whether the values were read from a file, so that their types are not significant.
    """

    values: list[Value]
    codes: IntArray
    group_indices: list[int | None]
    from_file: bool = False

    @property
    def unseen_values(self) -> list[Value]:
        """The values that are in no group."""
        return [
            value
            for value, group_index in zip(self.values, self.group_indices, strict=True)
            if group_index is None
        ]

    def get_group_rows(self, group_index: int | None) -> IntArray:
        """Return the indices of the rows in one group or, for None, of those with an unseen value."""
        is_in_group = np.array(
            [matched_index == group_index for matched_index in self.group_indices], dtype=bool
        )
        return np.flatnonzero(is_in_group[self.codes]) if is_in_group.any() else np.empty(0, dtype=np.intp)


class Attribute(msgspec.Struct, frozen=True, dict=True):
    """A column that defines groups.

    Attributes
    ----------
    name : str
        The name of the column.
    groups : tuple
        The groups, sorted or in `order`. None is the unknown group, and is last.
    spellings : tuple of tuples
        Each group's aliases: its other spellings, and the values that were merged into it.
    folded : bool
        Whether values are compared after `normalize_value`, as they are for a file.
    bands : tuple of float
        The edges at which numbers are discretized, if any.
    unknown : tuple
        The nonresponse values, normalized by `normalize_response`.
    order : tuple
        For bands and ordered categories, every value in order, whether or not it occurs.
    randomized : bool
        Whether the column contains randomized reports.
    """

    name: str
    groups: tuple[Value, ...]
    spellings: tuple[tuple[Value, ...], ...]
    folded: bool = False
    bands: tuple[float, ...] = ()
    unknown: tuple[Value, ...] = ()
    order: tuple[Value, ...] = ()
    randomized: bool = False

    def __post_init__(self) -> None:
        if len(self.spellings) != len(self.groups):
            raise InputError(f"each group of {self.name} needs a list of spellings, which may be empty")
        if any(None in aliases for aliases in self.spellings):
            raise InputError(
                t"{Parameter('merge')} puts the blank cells of {self.name} into a group, because a file "
                t"reads NA and similar values as blank. Remove that value from the merge, or recode it in "
                t"the file."
            )
        if not all(low < high for low, high in pairwise([-math.inf, *self.bands, math.inf])):
            raise InputError(f"the bands of {self.name} must be increasing numbers")

    @cached_property
    def index_by_value(self) -> dict[Value, int]:
        """The group index of every known spelling."""
        return {
            value: index
            for index, (group, aliases) in enumerate(zip(self.groups, self.spellings, strict=True))
            for value in (group, *aliases)
        }

    @property
    def missing_index(self) -> int:
        """The index of the unknown group, or the number of groups if there is none."""
        return self.index_by_value.get(None, len(self.groups))

    @cached_property
    def index_by_normalized_value(self) -> dict[Hashable, int | None]:
        """The group index of each normalized spelling, or None if two groups share it."""
        indices_by_key: dict[Hashable, set[int]] = {}
        for value, group_index in self.index_by_value.items():
            if (key := normalize_value(value)) is not None:
                indices_by_key.setdefault(key, set()).add(group_index)
        response_keys = [
            key for key, group_indices in indices_by_key.items() if group_indices != {self.missing_index}
        ]
        if all(key in (*TRUE_TOKENS, *FALSE_TOKENS) for key in response_keys):
            is_numeric = not any(isinstance(key, str) for key in response_keys)
            for boolean_tokens in (TRUE_TOKENS, FALSE_TOKENS):
                if group_indices := set().union(
                    *(indices_by_key[token] for token in boolean_tokens if token in response_keys)
                ):
                    # If the groups are 0 and 1, "F" is as likely to mean female as false.
                    indices_by_key = {
                        token: group_indices for token in boolean_tokens if not (is_numeric and token == "f")
                    } | indices_by_key
        elif all(isinstance(key, str) for key in response_keys):
            # Some databases, and sometimes pandas, store booleans as 1 and 0.
            indices_by_key = {
                code: indices_by_key[token]
                for code, token in enumerate(("false", "true"))
                if token in response_keys
            } | indices_by_key
        return {
            key: min(group_indices) if len(group_indices) == 1 else None
            for key, group_indices in indices_by_key.items()
        }

    @cached_property
    def band_group_indices(self) -> list[int | None]:
        """Each band's group index, or None for a band without rows."""
        return [self.index_by_value.get(name) for name in format_band_names(self.bands)] if self.bands else []

    @property
    def is_continuous(self) -> bool:
        """Whether the attribute has bands, and no text other than their names is in a known group."""
        names = {*format_band_names(self.bands), *self.groups} if self.bands else set()
        known_values = [
            value for value, group_index in self.index_by_value.items() if group_index != self.missing_index
        ]
        return bool(self.bands) and all(value in names for value in known_values if isinstance(value, str))

    def is_nonresponse(self, value: Value) -> bool:
        """Return whether `value` is null or a nonresponse value."""
        return value is None or (bool(self.unknown) and normalize_response(value) in self.unknown)

    def find_group_index(self, value: Value, *, folded: bool = False) -> int | None:
        """Return the group index of `value`, or None. With `folded`, any spelling matches."""
        group_index = self.find_group_or_missing_index(value, folded=folded)
        return None if group_index == len(self.groups) else group_index

    def find_group_or_missing_index(self, value: Value, *, folded: bool = False) -> int | None:
        """Return the same as `find_group_index`, except `missing_index` for null or nonresponse."""
        if value in self.index_by_value:
            return self.index_by_value[value]
        key = normalize_value(value)
        if key in self.index_by_normalized_value:
            # Python values must match exactly, but timestamps and measurements have no canonical spelling.
            group_index = self.index_by_normalized_value[key]
            accepts_normalized = (
                folded or self.bands or parse_timestamp(value) or group_index == self.missing_index
            )
            return group_index if accepts_normalized else None
        if self.is_nonresponse(value) or (folded and key is None):
            return self.missing_index
        if self.bands and (number := _to_float_or_none(key)) is not None:
            return self.band_group_indices[find_band_indices(number, self.bands)]
        if timestamp := parse_timestamp(key):
            nanoseconds = to_nanoseconds(timestamp)  # Release 0.1.0 named some groups this way.
            return self.index_by_value.get(nanoseconds) if nanoseconds else None
        return None

    def match_column(self, column: UserArray, *, folded: bool = False) -> GroupMatch:
        """Match a whole column to the groups.

        Parameters
        ----------
        column : array-like
            The values, in a list or any library's column. A `GroupMatch` is returned unchanged.
        folded : bool, default=False
            Whether to match in any spelling, as an attribute that came from a file always does.

        Returns
        -------
        GroupMatch

        Examples
        --------
        >>> age = Attribute("age", ("under 40", "40 and over"), ((), ()), bands=(40,), unknown=(999,))
        >>> match = age.match_column([39.5, 40, 999])
        >>> [match.group_indices[code] for code in match.codes]
        [0, 1, 2]
        """
        if isinstance(column, GroupMatch):
            return column
        factor = self._factorize_into_bands(column) if self.bands else factorize_column(column, self.name)
        folded = folded or self.folded
        group_indices = [self.find_group_or_missing_index(value, folded=folded) for value in factor.values]
        return GroupMatch(factor.values, factor.codes, group_indices)

    def match_cells(self, cells: UserArray) -> GroupMatch:
        """Match a column that was read from a file, whose spellings and types are not significant."""
        return self.match_column(cells, folded=True)._replace(from_file=True)

    def find_mistyped_values(self, match: GroupMatch) -> list[Value]:
        """Return the unseen values that are text although no known value is, or the reverse."""
        string_flags = {isinstance(value, str) for value in self.index_by_value if value is not None}
        if match.from_file or not string_flags:
            return []
        return [value for value in match.unseen_values if isinstance(value, str) not in string_flags]

    def to_factor(self) -> Factor:
        """Return a column with one row for each group, whose values are compared as the groups are."""
        return Factor(list(self.groups), np.arange(len(self.groups)), self.folded)

    @cached_property
    def numeric_codes(self) -> list[float]:
        """The numbers that are codes and not measurements, such as 999 for nonresponse."""
        return [
            key
            for key in dict.fromkeys([*self.index_by_normalized_value, *self.unknown])
            if isinstance(key, int | float)
        ]

    def _factorize_into_bands(self, column: UserArray) -> Factor:
        """Factorize `column` with each number replaced by the name of its band, without a Python loop."""
        numbers = coerce_to_floats(column, self.name)
        is_code = np.isin(numbers, np.array(self.numeric_codes, dtype=numbers.dtype))
        unbanded_rows = np.flatnonzero(np.isnan(numbers) | is_code)
        unbanded_factor = factorize_column(select_column_rows(column, unbanded_rows), self.name)
        names = format_band_names(self.bands)
        codes = find_band_indices(numbers, self.bands)
        codes[unbanded_rows] = len(names) + unbanded_factor.codes
        used_codes, codes = compact_codes(codes)
        values = [*names, *unbanded_factor.values]
        return Factor([values[code] for code in used_codes], codes)

    def require_group_indices(self, match: GroupMatch) -> list[int]:
        """Return the group index of each value of `match`. Raise `UnseenGroupError` if one is unseen."""
        if None in match.group_indices:
            row = int(match.get_group_rows(None)[0])
            first_unseen = match.values[match.codes[row]]
            raise self.make_unseen_group_error(list(dict.fromkeys([first_unseen, *match.unseen_values])), row)
        return cast("list[int]", match.group_indices)

    def make_unseen_group_error(self, values: list[Value], row: int = 0) -> UnseenGroupError:
        """Create the error for `values` that are in no group."""
        known_groups = format_values(group for group in self.groups if group is not None)
        return UnseenGroupError(
            f"The policy has not seen {self.name} = {format_values(values)}; "
            f"it knows {known_groups}. Correct the "
            "value or its type, or fit a policy on rows that include it.",
            row,
        )


def _to_float_or_none(key: Hashable) -> float | None:
    try:
        number = float(key)  # type: ignore[arg-type]
    except TypeError, ValueError:
        return None
    return None if math.isnan(number) else number
