"""The common representation that every file reader returns."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from evenhand.errors import InputError

TAIL_ROW_COUNT = 50  # an upper bound on the number of trailing rows of totals
UNMATCHED_COLUMN = "unmatched"  # in a scan of two joined files: whether the row is missing from the second


@dataclass(frozen=True)
class RawTable:
    """The rows under a header, before column selection and number parsing.

    Attributes
    ----------
    column_names : list of str
        The header, which may repeat a name.
    scan_rows : callable
        Returns the rows, with columns named by `get_column_key`. It may parse the columns whose keys it is
        given as plain numbers, and then fails on collection where a cell is anything else.
    locate_row : callable
        Formats a row's location for a message: "data.csv, line 12".
    height : int
        The row count, from metadata or from validation. Every scan must return this many rows.
    uses_decimal_comma : bool
        Whether the file appears to use a locale in which the point is a thousands separator.
    last_rows : sequence of rows
        The last `TAIL_ROW_COUNT` rows, for manually edited formats (CSV and xlsx).
    first_blank_row_location : str or None
        The location of the first row that was dropped because each of its cells is blank.
    warnings : sequence of str
        Messages for the user about how the file was read.
    column_errors : mapping of int to str
        By column index, the error to raise if a column with invalid cells is read.
    find_unfiltered_rows : callable
        Converts increasing row indices to those that the rows had before any filter.
    """

    column_names: list[str]
    scan_rows: Callable[[Collection[str]], pl.LazyFrame]
    locate_row: Callable[[int], str]
    height: int
    uses_decimal_comma: bool = False
    last_rows: Sequence[Sequence[str | None]] = ()
    first_blank_row_location: str | None = None
    warnings: Sequence[str] = ()
    column_errors: Mapping[int, str] = field(default_factory=dict)
    find_unfiltered_rows: Callable[[list[int]], list[int]] = list


def make_row_count_error(source_name: str, expected_count: int, actual_count: int) -> InputError:
    """Create the error for a scan whose row count differs from the file's."""
    return InputError(
        t"Cannot read {source_name}: it should have {expected_count:,} rows, "
        t"but the reader returned {actual_count:,}. It is corrupt, or "
        t"changed while it was read. Copy or export it again."
    )


def get_column_key(column_index: int) -> str:
    """Return a column's internal name. Users' names can repeat, or be regular expressions to Polars."""
    return f"c{column_index}"


def is_string_dtype(dtype: pl.DataType) -> bool:
    """Check whether a column of `dtype` contains text."""
    return isinstance(dtype, pl.String | pl.Categorical | pl.Enum)


def is_blank(cell: pl.Expr) -> pl.Expr:
    """Build the predicate for a null, empty or whitespace-only cell."""
    return cell.str.strip_chars().fill_null("") == ""
