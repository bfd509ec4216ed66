"""The SQL equivalent of `Attribute.match_column`: spellings, bands and nonresponse values as conditions.

A database cannot normalize text as Python does, so the conditions list only certain matches. A value that the
database could misclassify fails the rule's guard, which makes the decision NULL.
"""

import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import cached_property

from evenhand.dataset.attribute import Attribute
from evenhand.dataset.bands import compute_band_thresholds, format_band_names
from evenhand.io.id_normalization import MAX_EXACT_FLOAT64
from evenhand.io.timestamps import format_timestamp, parse_timestamp
from evenhand.io.value_normalization import NULL_STRINGS, normalize_value
from evenhand.policy.sql.dialects import Dialect, build_case, join_with_or

# Characters that normalization leaves unchanged after lowercasing: ASCII, the most common letters of the
# Latin, Greek and Cyrillic alphabets, and Hebrew, Arabic, kana, Han and Hangul.
NORMALIZATION_INVARIANT_CHARACTERS = " -~à-öø-ÿąćčďęěğłńňőřśşšťůűźżžά-ία-ρσ-ώа-џא-תء-يぁ-ゖァ-ヺー一-鿿가-힣"  # noqa: RUF001

_NAN_TEXTS = ("NaN", "nan", "-nan")


class SqlGroupMatcher:
    """A builder of the conditions that match a column's values to groups.

    Parameters
    ----------
    attribute : Attribute
        The groups.
    dialect : Dialect
        The target dialect.
    column : str
        The column's quoted name.
    allow_unseen : bool, default False
        Whether an unseen value gets a decision, as in a scorecard. Values then match in any spelling, and
        `build_decidable_condition` distinguishes unseen values from spellings that the database cannot
        match.
    """

    def __init__(
        self, attribute: Attribute, dialect: Dialect, column: str, *, allow_unseen: bool = False
    ) -> None:
        self._attribute, self._dialect, self._column = attribute, dialect, column
        self._allow_unseen, self._folded = allow_unseen, allow_unseen or attribute.folded
        self._text, self._number = dialect.as_text(column), dialect.try_parse_number(column)
        self._lowercase_text = f"LOWER(TRIM({self._text}))"

    def build_known_condition(self) -> str:
        """Test whether the value is in a group, null, or a nonresponse value."""
        all_indices = range(len(self._attribute.groups) + 1)
        return join_with_or(
            self._build_exact_conditions(all_indices) + self._build_lowercase_conditions(all_indices)
        )

    def build_decidable_condition(self) -> str:
        """Test whether the value is known, or is certain to be unseen in Python too."""
        all_indices = range(len(self._attribute.groups) + 1)
        # Some databases lower a Turkish dotted I to a plain i, where Python keeps the dot.
        case_safe_condition = f"{self._text} NOT LIKE '%\u0130%'"
        inexact_condition = join_with_or(
            [
                f"NOT {join_with_or(self._build_ambiguity_conditions())}",
                *self._build_lowercase_conditions(all_indices),
            ]
        )
        return join_with_or(
            [*self._build_exact_conditions(all_indices), f"({case_safe_condition} AND {inexact_condition})"]
        )

    def build_group_case(self, results: Sequence[str], default: str) -> str:
        """Build the CASE that selects the item of `results` at the index of the value's group."""
        indices_by_result: dict[str, list[int]] = {}
        for index, result in enumerate(results):
            # With `allow_unseen`, a group must not fall through to another group's lowercase conditions.
            if result != default or self._allow_unseen:
                indices_by_result.setdefault(result, []).append(index)
        exact = [
            (self._build_exact_conditions(indices), result) for result, indices in indices_by_result.items()
        ]
        lowercase = [
            (self._build_lowercase_conditions(indices), result)
            for result, indices in indices_by_result.items()
        ]
        if self._allow_unseen:
            branches = exact + [(conditions, result) for conditions, result in lowercase if result != default]
        else:  # these results can be long, so each is written once
            branches = [
                (exact_conditions + lowercase_conditions, result)
                for (exact_conditions, result), (lowercase_conditions, _) in zip(
                    exact, lowercase, strict=True
                )
            ]
        return build_case(
            [(join_with_or(conditions), result) for conditions, result in branches if conditions], default
        )

    def _build_ambiguity_conditions(self) -> list[str]:
        """Match the values that Python might normalize into a group, but no condition here does."""
        dialect, lowercase_text = self._dialect, self._lowercase_text
        conditions = [
            dialect.has_characters_outside(lowercase_text, NORMALIZATION_INVARIANT_CHARACTERS),
            f"{lowercase_text} LIKE '%  %'",
        ]
        ambiguous_texts = [text for text, indices in self._groups_by_lowercase.items() if len(indices) > 1]
        ambiguous_texts += [
            str(key)
            for key in self._group_by_number
            if self._attribute.index_by_normalized_value.get(key, 0) is None
        ]
        if ambiguous_texts:  # these match two groups, so no condition lists them
            conditions.append(
                f"{lowercase_text} IN ({', '.join(map(dialect.quote_string, ambiguous_texts))})"
            )
        if self._has_numbers:
            looks_numeric = f"NOT ({dialect.has_characters_outside(lowercase_text, '0-9e+,.-')})"
            noncanonical_number = (
                f"({dialect.has_characters_outside(lowercase_text, '0-9')} OR {lowercase_text} LIKE '0_%')"
            )
            conditions.append(f"({looks_numeric} AND {noncanonical_number})")
        if any(map(parse_timestamp, self._attribute.index_by_normalized_value)):
            in_utc = dialect.as_utc_text(self._column)
            canonical_timestamp = f"({in_utc} LIKE '____-__-__' OR {in_utc} LIKE '____-__-__ __:__:__')"
            conditions.append(f"({lowercase_text} LIKE '____-__-__%' AND NOT {canonical_timestamp})")
        return conditions

    def _build_exact_conditions(self, indices: Collection[int]) -> list[str]:
        """Match the stored values and the bands of the groups at `indices`."""
        conditions = [f"{self._column} IS NULL"] if self._attribute.missing_index in indices else []
        expressions = [expression for expression in self._literals if expression != self._lowercase_text]
        return (
            conditions
            + self._build_band_conditions(indices)
            + self._build_in_conditions(expressions, indices)
        )

    def _build_lowercase_conditions(self, indices: Collection[int]) -> list[str]:
        """Match the other spellings of the groups at `indices`."""
        return self._build_in_conditions([self._lowercase_text], indices)

    def _build_in_conditions(self, expressions: list[str], indices: Collection[int]) -> list[str]:
        conditions = []
        for expression in expressions:
            literals = self._literals.get(expression, {})
            if group_literals := [literal for index in indices for literal in literals.get(index, ())]:
                conditions.append(f"{expression} IN ({', '.join(group_literals)})")
        return conditions

    @cached_property
    def _literals(self) -> dict[str, dict[int, list[str]]]:
        """By column expression and then by group index, the literals that match only that group."""
        matches: dict[tuple[str, str], set[int]] = {}
        for expression, literal, index in self._iter_literal_matches():
            matches.setdefault((expression, literal), set()).add(index)
        literals: dict[str, dict[int, list[str]]] = {}
        for (expression, literal), indices in matches.items():
            if len(indices) == 1:
                literals.setdefault(expression, {}).setdefault(min(indices), []).append(literal)
        return literals

    def _iter_literal_matches(self) -> Iterator[tuple[str, str, int]]:
        """Yield each (column expression, literal, group index) match."""
        attribute, quote_string = self._attribute, self._dialect.quote_string
        yield from self._iter_numeric_matches()
        band_labels = format_band_names(attribute.bands) if attribute.bands else []
        for value, index in attribute.index_by_value.items():
            if parse_timestamp(value):
                in_utc = self._dialect.as_utc_text(self._column)
                yield from (
                    (in_utc, quote_string(variant), index) for variant in _list_timestamp_variants(str(value))
                )
            elif isinstance(value, str) and value not in band_labels:
                yield self._text, quote_string(value), index
        if self._has_numbers:
            nans = [nan for nan in _NAN_TEXTS if nan not in attribute.index_by_value]
            yield from ((self._text, quote_string(nan), attribute.missing_index) for nan in nans)
        for variant, indices in self._groups_by_lowercase.items():
            if variant not in band_labels:
                yield from ((self._lowercase_text, quote_string(variant), index) for index in indices)

    def _iter_numeric_matches(self) -> Iterator[tuple[str, str, int]]:
        dialect = self._dialect
        for number, index in self._group_by_number.items():
            if self._is_integer_coded:
                yield self._column, str(int(number)), index
            elif self._can_match_by_cast(number):
                yield self._number, dialect.format_number(number), index
            else:
                variants = _list_text_variants(normalize_value(number))
                yield from ((self._text, dialect.quote_string(variant), index) for variant in variants)

    @cached_property
    def _groups_by_lowercase(self) -> dict[str, set[int]]:
        """The group indices that each trimmed, lowercase text can match."""
        attribute = self._attribute
        is_normalized = self._folded or any(isinstance(value, bool) for value in attribute.index_by_value)
        indices_by_text: dict[str, set[int]] = {}
        for key in self._list_lowercase_keys(is_normalized=is_normalized):
            texts = _list_text_variants(key)
            if self._allow_unseen and isinstance(key, str):
                texts.append(f"{key}.")
            for variant in texts:
                # The leading space makes this an unstored spelling, which represents all the others.
                if (
                    index := attribute.find_group_or_missing_index(f" {variant}", folded=is_normalized)
                ) is not None:
                    indices_by_text[variant] = {index}
        for value, index in attribute.index_by_value.items():
            if value is not None and (variant := str(value).strip(" ").lower()) in indices_by_text:
                indices_by_text[variant].add(index)
        return indices_by_text

    def _list_lowercase_keys(self, *, is_normalized: bool) -> list[Hashable]:
        """List the values that are matched as lowercase text. Timestamps have separate conditions."""
        attribute, normalized_values = self._attribute, self._attribute.index_by_normalized_value
        keys: list[Hashable] = [*normalized_values] if is_normalized else []
        # If strict, an unseen spelling of a string safely gives NULL, and numbers have separate conditions.
        is_strict = not (self._allow_unseen or "true" in normalized_values or "false" in normalized_values)
        if is_strict:
            keys = [key for key in keys if not isinstance(key, str)]
        keys += [] if self._is_integer_coded else attribute.unknown
        keys += sorted(NULL_STRINGS) if self._folded else []
        return [
            key for key in keys if not (parse_timestamp(key) or (is_strict and key in self._group_by_number))
        ]

    @cached_property
    def _group_by_number(self) -> dict[float, int]:
        """The group index of each numeric value, including nonresponse codes such as 999."""
        attribute = self._attribute
        return {
            value: index
            for value in (*attribute.index_by_value, *attribute.unknown)
            if isinstance(value, int | float) and not isinstance(value, bool)
            if (index := attribute.find_group_or_missing_index(value, folded=self._folded)) is not None
        }

    @cached_property
    def _has_numbers(self) -> bool:
        attribute = self._attribute
        return bool(attribute.bands or attribute.numeric_codes)

    @cached_property
    def _is_integer_coded(self) -> bool:
        """Whether the column is known to contain integers, which need no cast."""
        values = [value for value in self._attribute.index_by_value if value is not None]
        all_numbers = bool(values) and all(type(value) in (int, float) for value in values)
        return all_numbers and not self._folded and all(number % 1 == 0 for number in self._group_by_number)

    def _can_match_by_cast(self, number: float) -> bool:
        """Return whether a cast matches only `number`: not if it is rounded, or beside a code like 1E2."""
        return (
            abs(number) < MAX_EXACT_FLOAT64
            and not self._allow_unseen
            and not self._has_ambiguous_numeric_text
        )

    @cached_property
    def _has_ambiguous_numeric_text(self) -> bool:
        attribute = self._attribute
        texts = [
            value for value in attribute.index_by_value if isinstance(value, str) and " " not in value.strip()
        ]
        numbers: dict[Hashable, int] = dict(self._group_by_number.items())
        return any(
            numbers.get(normalize_value(text)) != attribute.index_by_value[text]
            for text in texts
            if any(map(str.isdigit, text))
        )

    def _build_band_conditions(self, indices: Collection[int]) -> list[str]:
        """Build one condition for each run of adjacent bands in the groups at `indices`."""
        attribute, format_number = self._attribute, self._dialect.format_number
        edges = [-math.inf, *compute_band_thresholds(attribute.bands), math.inf]
        intervals: list[list[float]] = []
        for band, index in enumerate(attribute.band_group_indices):
            if index in indices and intervals and intervals[-1][1] == edges[band]:
                intervals[-1][1] = edges[band + 1]
            elif index in indices:
                intervals.append([edges[band], edges[band + 1]])
        conditions = []
        for low, high in intervals:
            # Databases sort NaN above every number, so even the last band has an upper bound.
            clauses = [f"{self._number} >= {format_number(low)}"] if low > -math.inf else []
            clauses.append(f"{self._number} {'<' if high < math.inf else '<='} {format_number(high)}")
            if codes := [code for code in attribute.numeric_codes if low <= code < high]:
                clauses.append(f"{self._number} NOT IN ({', '.join(map(format_number, codes))})")
            conditions.append(" AND ".join(clauses))
        return conditions


def _list_text_variants(key: Hashable) -> list[str]:
    """List the texts of a normalized value. A float column prints an integer with `.0`."""
    return [str(key), f"{key}.0"] if isinstance(key, int) else [str(key)]


def _list_timestamp_variants(text: str) -> list[str]:
    """List the forms in which the policy, Python and the databases print a timestamp."""
    timestamp = parse_timestamp(text)
    assert timestamp is not None
    iso_text = timestamp.isoformat(" ")
    trimmed_text = iso_text.rstrip("0") if timestamp.microsecond else iso_text
    return [text, format_timestamp(timestamp), iso_text, trimmed_text, f"{iso_text}+00:00"]
