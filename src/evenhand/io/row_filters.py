"""Parsing of `--where` conditions, and their translation to Polars predicates."""

import csv
import operator
import re
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cache

import polars as pl

from evenhand.errors import InputError, format_values
from evenhand.io.raw_table import UNMATCHED_COLUMN, RawTable
from evenhand.io.value_normalization import find_ambiguous_decimals, normalize_text, normalize_value
from evenhand.messages import Parameter, format_count

_WHERE = Parameter("where")
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
# The first "=" takes precedence, so that a column can be named `age>40` and a value can be `>50K`.
_CONDITION_REGEXES = (
    re.compile(r"([^=]*?)([!<>]?=)(.*)", re.DOTALL),
    re.compile(r"([^<>]*)([<>])(.*)", re.DOTALL),
)
_ISO_DATE_REGEX = re.compile(r"\d{4}-\d\d(-\d\d( \d\d:[\d:.]+)?)?")
_DATE_LENGTH = len("2024-03-31")


@dataclass(frozen=True)
class Condition:
    """A column name, an operator (`=`, `!=`, `<`, `<=`, `>` or `>=`) and the unparsed value."""

    column: str
    operator: str
    value: str

    @property
    def is_comparison(self) -> bool:
        """Whether the operator is an inequality with a bound."""
        return self.operator in _COMPARISONS

    @property
    def has_date_bound(self) -> bool:
        """Whether the condition is a comparison with an ISO 8601 month, date or timestamp."""
        return self.is_comparison and bool(_ISO_DATE_REGEX.fullmatch(str(normalize_value(self.value))))


@dataclass(frozen=True)
class _ColumnFilter:
    """The conditions on one column. `is_ambiguous` marks the blank cells that they reject implicitly."""

    is_selected: pl.Expr
    is_ambiguous: pl.Expr
    warnings: list[str]


def filter_table(
    table: RawTable,
    conditions_by_column: Mapping[str, Sequence[Condition]],
    parse_numbers: Callable[[str], pl.Expr],
    *,
    has_unmatched_rows: bool,
) -> tuple[RawTable, int]:
    """Return the rows that satisfy the conditions on each column key, and how many are unmatched.

    `parse_numbers` returns the expression for the numbers of a named column. The result's warnings are those
    of the conditions, and it locates rows in the unfiltered file.
    """
    frame = table.scan_rows(())
    filters = {
        key: _build_filter(frame, key, conditions, parse_numbers)
        for key, conditions in conditions_by_column.items()
    }
    is_kept = pl.all_horizontal(item.is_selected for item in filters.values())
    is_candidate = pl.all_horizontal(item.is_selected | item.is_ambiguous for item in filters.values())
    is_unmatched = is_kept & pl.col(UNMATCHED_COLUMN) if has_unmatched_rows else pl.lit(False)
    counts = frame.select(
        kept=is_kept.sum(),
        unmatched=is_unmatched.sum(),
        **{key: (is_candidate & item.is_ambiguous).sum() for key, item in filters.items()},
    )
    kept_count, unmatched_count, *blank_counts = counts.collect(engine="streaming").row(0)
    for conditions, blank_count in zip(conditions_by_column.values(), blank_counts, strict=True):
        if blank_count:
            raise _make_blank_cell_error(conditions, blank_count)

    def scan_rows(numeric_keys: Collection[str]) -> pl.LazyFrame:
        return table.scan_rows(set(numeric_keys) - filters.keys()).filter(is_kept)

    def locate_row(row_index: int) -> str:
        source_row = frame.with_row_index("row").filter(is_kept).select("row").slice(row_index, 1)
        return table.locate_row(source_row.collect(engine="streaming").item())

    def find_unfiltered_rows(row_indices: list[int]) -> list[int]:
        kept_rows = frame.with_row_index("row").filter(is_kept).select("row").with_row_index("kept_row")
        source_rows = kept_rows.filter(pl.col("kept_row").is_in(row_indices)).collect(engine="streaming")
        return table.find_unfiltered_rows(source_rows["row"].to_list())

    warnings = [warning for item in filters.values() for warning in item.warnings]
    filtered_table = replace(
        table,
        scan_rows=scan_rows,
        locate_row=locate_row,
        height=kept_count,
        warnings=warnings,
        find_unfiltered_rows=find_unfiltered_rows,
    )
    return filtered_table, unmatched_count


def _build_filter(
    frame: pl.LazyFrame,
    column_key: str,
    conditions: Sequence[Condition],
    parse_numbers: Callable[[str], pl.Expr],
) -> _ColumnFilter:
    """Build the filter for the conditions on one column."""
    cell = pl.col(column_key).cast(pl.String)

    @cache
    def get_distinct_cells() -> list[str | None]:
        return frame.select(cell).unique().collect(engine="streaming").to_series().to_list()

    predicates: list[pl.Expr] = []
    warnings: list[str] = []
    is_blank = None
    if membership_conditions := [condition for condition in conditions if not condition.is_comparison]:
        predicate, warnings = _build_membership_filter(cell, get_distinct_cells(), membership_conditions)
        predicates.append(predicate)
    for condition in conditions:
        if condition.has_date_bound:
            predicates.append(_build_date_filter(cell, get_distinct_cells(), condition))
        elif condition.is_comparison:
            number = parse_numbers(condition.column)
            predicates.append(_build_number_filter(number, condition))
            is_blank = number.is_null()
    is_selected = pl.all_horizontal(predicates)
    if not _has_implicit_blank_exclusion(conditions):
        return _ColumnFilter(is_selected, pl.lit(False), warnings)
    if is_blank is None:
        is_blank = _build_blank_filter(cell, get_distinct_cells())
    return _ColumnFilter(is_selected, is_blank & ~is_selected, warnings)


def parse_condition(text: str) -> Condition:
    """Parse a condition such as `year>=2010`. The value may itself contain operators."""
    condition_match = _match_condition(text)
    if condition_match is None or not condition_match[1].strip():
        raise InputError(
            t"{_WHERE} requires COL=VALUE, COL!=VALUE or a comparison such as 'year>=2010'; got {text!r}. "
            t"In a shell, quote a condition that contains < or >."
        )
    return Condition(condition_match[1].strip(), condition_match[2], condition_match[3])


def get_condition_columns(conditions: Sequence[str]) -> list[str]:
    """Return the distinct columns that `conditions` read, in order.

    Examples
    --------
    >>> get_condition_columns(["year>=2023", "year<2025", "status!=withdrawn"])
    ['year', 'status']
    """
    return list(dict.fromkeys(parse_condition(text).column for text in conditions))


def _has_implicit_blank_exclusion(conditions: Sequence[Condition]) -> bool:
    """Return whether one column's `conditions` reject blank cells without any condition naming them."""
    excludes_blanks = any(
        condition.operator == "!=" and None in map(normalize_value, _parse_list(condition.value))
        for condition in conditions
    )
    return not excludes_blanks and any(condition.operator != "!=" for condition in conditions)


def remove_redundant_conditions(conditions: Sequence[str]) -> list[str]:
    """Remove each `COL!=` that only confirms what another condition on the column implies.

    Examples
    --------
    >>> remove_redundant_conditions(["year>=2023", "year!=", "site!="])
    ['year>=2023', 'site!=']
    """
    matches = {text: _match_condition(text) for text in conditions}
    restricted_columns = {
        normalize_text(match[1])
        for match in matches.values()
        if match and match[2] != "!=" and None not in map(normalize_value, _parse_list(match[3]))
    }
    return [
        text
        for text, match in matches.items()
        if not (match and match[2] == "!=" and not match[3].strip())
        or normalize_text(match[1]) not in restricted_columns
    ]


def _build_blank_filter(cell: pl.Expr, distinct_cells: Sequence[str | None]) -> pl.Expr:
    """Build the predicate for a missing value in any of its spellings."""
    return _build_is_in(cell, [text for text in distinct_cells if normalize_value(text) is None])


def _make_blank_cell_error(conditions: Sequence[Condition], row_count: int) -> InputError:
    """Create the error for `row_count` rows whose blank cell cannot be tested by `conditions`."""
    column, remedy = conditions[0].column, t"fill in those cells"
    if not any(condition.is_comparison for condition in conditions):
        remedy = t"add {Parameter('where', f'{column}=')}"
    return InputError(
        t"{_WHERE}: the column {column!r} is blank in {format_count(row_count, 'row')} that no other "
        t"condition excludes, so it is unknown whether to select them, and omitting them could conceal a "
        t"disparity. To exclude them, add {Parameter('where', f'{column}!=')}. To include them, {remedy}."
    )


def _build_membership_filter(
    cell: pl.Expr, distinct_cells: Sequence[str | None], conditions: Sequence[Condition]
) -> tuple[pl.Expr, list[str]]:
    """Build the predicate for one column's `=` and `!=` conditions.

    Also return a warning for each `!=` value that does not occur in `distinct_cells`. It is not an error,
    because a scheduled run must accept a file that has no such rows.
    """
    values_by_cell = {text: normalize_value(text) for text in distinct_cells}
    column_values = set(values_by_cell.values())
    included_values: set[Hashable] = set()
    excluded_values: set[Hashable] = set()
    warnings = []
    for condition in conditions:
        for text in _split_values(condition, column_values):
            value = normalize_value(text)
            if value in column_values:
                _validate_unambiguous_decimal(condition.column, value, values_by_cell)
            elif condition.operator == "=" and value is not None:
                raise InputError(
                    t"{_WHERE}: {_describe_absent_value(condition.column, text, values_by_cell)}"
                )
            elif value is not None:
                # Reports record warnings, so this one quotes no cell of the file.
                warnings.append(
                    f"No row has {text!r} in the column {condition.column!r}, so that condition excluded "
                    "nothing. Check its spelling."
                )
            (included_values if condition.operator == "=" else excluded_values).add(value)
    # Beside other values a blank need not occur, so that a scheduled run can always include blanks.
    if included_values == {None} and None not in column_values:
        raise InputError(t"{_WHERE}: {_describe_absent_value(conditions[0].column, '', values_by_cell)}")
    selected_values = (included_values or column_values) - excluded_values
    selected_cells = [text for text, value in values_by_cell.items() if value in selected_values]
    return _build_is_in(cell, selected_cells), warnings


def _build_number_filter(number: pl.Expr, condition: Condition) -> pl.Expr:
    """Build the predicate for a comparison with a number. It is false for nulls."""
    bound = normalize_value(condition.value)
    if not isinstance(bound, int | float):
        raise InputError(
            t"{_WHERE}: the bound on {condition.column!r} must be a number without thousands separators, or "
            t"a date such as 2024-03-31; got {condition.value!r}."
        )
    predicate: pl.Expr = _COMPARISONS[condition.operator](number, float(bound))
    return predicate.fill_null(False)


def _build_date_filter(cell: pl.Expr, distinct_cells: Sequence[str | None], condition: Condition) -> pl.Expr:
    """Build the predicate for a comparison with a date. It is false for nulls.

    Cells are truncated to the precision of the bound, so `<=2024-03-31` includes all of that day.
    """
    bound = str(normalize_value(condition.value))
    if len(condition.value.strip()) > _DATE_LENGTH:
        bound = _append_midnight(bound)
    selected_cells: list[str | None] = []
    for text in distinct_cells:
        if (value := normalize_value(text)) is None:
            continue
        timestamp = _append_midnight(str(value))
        if not _ISO_DATE_REGEX.fullmatch(timestamp) or len(timestamp) < min(len(bound), _DATE_LENGTH):
            raise InputError(
                t"{_WHERE}: cannot compare {text!r} in the column {condition.column!r} with {bound}. "
                t"Write the column's dates as YYYY-MM-DD, or list the values after =."
            )
        if _COMPARISONS[condition.operator](timestamp[: len(bound)], bound):
            selected_cells.append(text)
    return _build_is_in(cell, selected_cells)


def _match_condition(text: str) -> re.Match[str] | None:
    return next(filter(None, (regex.fullmatch(text) for regex in _CONDITION_REGEXES)), None)


def _parse_list(text: str) -> list[str]:
    """Parse `text` as one CSV row. Text that contains a line break is a single value."""
    if "\n" in text or "\r" in text:
        return [text]
    return next(csv.reader([text], skipinitialspace=True)) or [text]


def _append_midnight(timestamp: str) -> str:
    return f"{timestamp} 00:00:00" if len(timestamp) == _DATE_LENGTH else timestamp


def _build_is_in(cell: pl.Expr, cells: Sequence[str | None]) -> pl.Expr:
    return cell.is_in(pl.Series(cells, dtype=pl.String).implode(), nulls_equal=True)


def _split_values(condition: Condition, column_values: Collection[Hashable]) -> list[str]:
    """Split the condition's value as a CSV row, unless the column contains it as a single value."""
    text, items = condition.value, _parse_list(condition.value)
    if normalize_value(text) not in column_values:
        return items
    if len(items) > 1 and all(normalize_value(item) in column_values for item in items):
        raise InputError(
            t"{_WHERE}: {text!r} is both one value and a list of values of the column {condition.column!r}. "
            t"Put one value in double quotes, or repeat {_WHERE} for each value."
        )
    return [text]


def _validate_unambiguous_decimal(
    column: str, value: Hashable, values_by_cell: Mapping[str | None, Hashable]
) -> None:
    if ambiguous_pair := find_ambiguous_decimals(
        text for text in values_by_cell if values_by_cell[text] == value
    ):
        raise InputError(
            t"{_WHERE}: the column {column!r} contains both {ambiguous_pair[0]!r} and {ambiguous_pair[1]!r}, "
            t"which are one number but may be two codes. Write them identically if they are one value; "
            t"otherwise prefix such codes with a letter."
        )


def _describe_absent_value(column: str, text: str, values_by_cell: Mapping[str | None, Hashable]) -> str:
    cells = sorted(cell for cell, value in values_by_cell.items() if cell and value is not None)
    spellings = {normalize_text(cell): cell[:60] for cell in cells}
    close_matches = get_close_matches(normalize_text(text), spellings, n=1)
    suggestion = f" Did you mean {spellings[close_matches[0]]!r}?" if close_matches else ""
    return (
        f"no row has {repr(text) if text.strip() else 'a blank'} in the column {column!r}.{suggestion}"
        f" It contains {format_values(spellings.values()) or 'only blanks'}."
    )
