"""Detection of the header row, and lookup of columns in it."""

import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches

from evenhand.errors import InputError, format_values
from evenhand.io.value_normalization import normalize_text, normalize_value, strip_and_casefold

type ColumnSelector = str | tuple[str, ...]  # a name, or alternatives of which the first match is used

MAX_TITLE_ROWS = 200
# A number, an amount or a date.
NUMERIC_CELL_REGEX = re.compile(r"\W*\d[\d\W]*(e[+-]?\d+)?", re.IGNORECASE)
_MAX_LISTED_COLUMNS = 100


class Header:
    """The row at `header_index` of `leading_rows`. Construction fails if it appears to be a data row."""

    def __init__(
        self,
        leading_rows: list[list[str]],
        header_index: int,
        columns: Sequence[ColumnSelector],
        location: str,
    ) -> None:
        self._names = leading_rows[header_index]
        self._normalized_header = _normalize_row(self._names)
        self._data_rows = [row for row in leading_rows[header_index + 1 :] if not self.matches_row(row)]
        has_numeric_cell = any(map(NUMERIC_CELL_REGEX.fullmatch, self._names))
        _validate_title_rows(leading_rows, header_index, columns, location, has_numeric_cell=has_numeric_cell)
        text_cells = {
            (column_index, name)
            for column_index, name in _collect_indexed_values([self._names])
            if not NUMERIC_CELL_REGEX.fullmatch(name)
        }
        if has_numeric_cell and text_cells & _collect_indexed_values(self._data_rows):
            raise InputError(
                t"{location} looks like a row of data. Put a header that names the columns above it."
            )

    def matches_row(self, cells: list[str]) -> bool:
        """Check whether `cells` repeats the header, as in concatenated files."""
        return _normalize_row(cells) == self._normalized_header

    def validate_repeated_header(self, location: str) -> None:
        """Reject a repeated header unless it has text in a numeric column, and so cannot be a data row."""
        for column_index, name in enumerate(self._names):
            cells = {row[column_index] for row in self._data_rows if column_index < len(row)}
            cells = {cell for cell in cells if normalize_value(cell) is not None}
            is_text_name = normalize_value(name) is not None and not NUMERIC_CELL_REGEX.fullmatch(name)
            if is_text_name and len(cells) > 1 and all(map(NUMERIC_CELL_REGEX.fullmatch, cells)):
                return
        raise InputError(
            t"{location}: this row equals the header, but could be a data row. If it is one, give a "
            t"column another name in the header. If it repeats the header, remove it."
        )


def _validate_title_rows(
    leading_rows: list[list[str]],
    header_index: int,
    columns: Sequence[ColumnSelector],
    location: str,
    *,
    has_numeric_cell: bool,
) -> None:
    """Require the rows above the header to be narrower than it, or one line with no value of the table."""
    full_width_indices = [
        row_index
        for row_index in range(header_index)
        if _get_row_width(leading_rows[row_index]) >= _get_row_width(leading_rows[header_index])
    ]
    if not full_width_indices:
        return
    shared_values = _collect_indexed_values(
        [leading_rows[row_index] for row_index in (*full_width_indices, header_index)]
    ) & _collect_indexed_values(leading_rows[header_index + 1 :])
    has_two_full_rows_above = full_width_indices[-2:] == [header_index - 2, header_index - 1]
    if has_numeric_cell or shared_values or has_two_full_rows_above:
        likely_header = leading_rows[full_width_indices[0]]
        missing_columns = [
            selector for selector in columns if not find_column_indices(likely_header, selector)
        ]
        raise InputError(
            f"{location} has the requested column names, but the rows above it look like part of the "
            "table. If they are a title, remove them."
            + (
                f" {make_missing_column_error(likely_header, missing_columns[0], 'The first of them')}"
                if missing_columns
                else ""
            )
        )


def _normalize_row(cells: list[str]) -> str:
    return strip_and_casefold("\t".join(cells)).rstrip("\t")


def _get_row_width(cells: list[str]) -> int:
    return max((column_index + 1 for column_index, cell in enumerate(cells) if cell.strip()), default=0)


def _collect_indexed_values(rows: list[list[str]]) -> set[tuple[int, str]]:
    return {
        (column_index, strip_and_casefold(cell))
        for row in rows
        for column_index, cell in enumerate(row)
        if cell.strip()
    }


def find_column_indices(names: Sequence[str], selector: ColumnSelector) -> list[int]:
    """Return the indices of the names that match `selector`. Exact matches take precedence."""
    for name in _get_candidate_names(selector):
        for normalize in (str, normalize_text):
            target_name = normalize(name)
            if indices := [index for index, cell in enumerate(names) if normalize(cell) == target_name]:
                return indices
    return []


def find_header[Location](
    rows: Iterable[tuple[Location, list[str]]], columns: Sequence[ColumnSelector], source_name: str
) -> tuple[Location, list[str]]:
    """Return the location and the cells of the first row that contains all `columns`."""
    rejected_rows = []
    for location, cells in rows:
        if any(cell.strip() for cell in cells):
            if all(find_column_indices(cells, selector) for selector in columns):
                return location, cells
            rejected_rows.append(cells)
    if not rejected_rows:
        raise InputError(t"{source_name} is empty. Provide a table with a header row.")

    def score_candidate(cells: list[str]) -> tuple[int, int]:
        return sum(bool(find_column_indices(cells, selector)) for selector in columns), sum(map(bool, cells))

    best_candidate = max(rejected_rows, key=score_candidate)
    raise make_missing_column_error(
        best_candidate,
        next(column for column in columns if not find_column_indices(best_candidate, column)),
        source_name,
    )


def make_missing_column_error(names: Sequence[str], selector: ColumnSelector, source_name: str) -> InputError:
    """Create the error for an unknown column, with the closest name and the file's columns."""
    original_spellings = {normalize_text(name): name.strip() for name in names if name.strip()}
    candidate_names = _get_candidate_names(selector)
    close_matches = [
        close_match
        for name in candidate_names[::-1]
        for close_match in get_close_matches(normalize_text(name), original_spellings, n=1)
    ]
    column_list = format_values((name[:60] for name in original_spellings.values()), _MAX_LISTED_COLUMNS)
    return InputError(
        f"{source_name} has no column {' or '.join(map(repr, candidate_names))}. "
        + (f"Did you mean {original_spellings[close_matches[0]]!r}? " if close_matches else "")
        + f"Its columns are {column_list}."
    )


def deduplicate_names(names: Sequence[str]) -> list[str]:
    """Append `_2`, `_3` and so on to repeated names, since a frame requires unique names."""
    original_names, unique_names = set(names), dict[str, None]()
    for name in names:
        candidate, suffix_number = name, 1
        while candidate in unique_names or (suffix_number > 1 and candidate in original_names):
            suffix_number += 1
            candidate = f"{name}_{suffix_number}"
        unique_names[candidate] = None
    return list(unique_names)


def _get_candidate_names(selector: ColumnSelector) -> tuple[str, ...]:
    return (selector,) if isinstance(selector, str) else selector
