"""Normalization of ids. File readers convert 007 to 7 or 7.0, so those are the same id.

An id is a case-sensitive string. Surrounding whitespace is removed, and an integer has no padding.
"""

import re

lazy import narwhals.stable.v2 as nw
lazy import polars as pl

from evenhand.errors import InputError
from evenhand.io.value_normalization import NULL_STRINGS
lazy from evenhand.io.raw_table import is_string_dtype

# Explicit, because Python, Polars and each database define whitespace differently.
WHITESPACE = " \t\n\r\xa0\u2007\u2009\u202f\u3000"

# "7,000" is unchanged, since its comma may be a thousands separator.
_ZERO_FRACTION_PATTERN = "([.]0+|,00?)"
INTEGER_PATTERN = f"^(-?)0*([0-9]+){_ZERO_FRACTION_PATTERN}?$"
_INTEGER_REGEX = re.compile(INTEGER_PATTERN)

# At or above these values, consecutive integers round to the same float, so an id may have lost digits.
MAX_EXACT_FLOAT32, MAX_EXACT_FLOAT64 = 2**24, 2**53


def normalize_id(text: str) -> str | None:
    """Normalize one id, or return None if it is missing. `normalize_id_column` is the vectorized version.

    Examples
    --------
    >>> [normalize_id(text) for text in ["007", "7.0 ", "A07", " "]]
    ['7', '7', 'A07', None]
    """
    text = text.strip(WHITESPACE)
    if not text:
        return None
    normalized = (
        integer_match[1] + integer_match[2] if (integer_match := _INTEGER_REGEX.fullmatch(text)) else text
    )
    return "0" if normalized == "-0" else normalized


def mask_null_ids(cells: pl.Series) -> pl.Series:
    """Replace a file's spellings of a missing id, such as `NA`, with null."""
    if not is_string_dtype(cells.dtype):
        return cells
    text = pl.first().cast(pl.String)
    is_null = text.str.strip_chars(WHITESPACE).str.to_lowercase().is_in(NULL_STRINGS)
    return cells.to_frame("id").select(pl.when(~is_null).then(text)).to_series()


def normalize_id_column(column: nw.Expr, dtype: nw.dtypes.DType, *, from_file: bool = False) -> nw.Expr:
    """Normalize a column of ids to strings, on Polars, DuckDB or Spark.

    Parameters
    ----------
    column : narwhals expression
        The ids.
    dtype : narwhals data type
        The column's type, from the frame's schema.
    from_file : bool, default False
        Whether the column was read from a file, where `NA` and the like are missing ids.

    Returns
    -------
    narwhals expression
        Text, which is null where the id is missing.
    """
    if dtype.is_nested() or dtype == nw.Binary:
        raise InputError(t"The ids have type {dtype}. Convert them to strings or integers.")
    if dtype.is_integer():
        return column.cast(nw.String)
    if dtype.is_float():
        value = nw.when(~column.is_nan()).then(column)
        limit = MAX_EXACT_FLOAT32 if dtype == nw.Float32 else MAX_EXACT_FLOAT64
        is_integer = (value.abs() < limit) & (value % 1 == 0)
        # Other values are replaced, since casting them would fail.
        integer_value = nw.when(is_integer).then(value).otherwise(0).cast(nw.Int64)
        return nw.when(is_integer).then(integer_value.cast(nw.String)).otherwise(value.cast(nw.String))
    text = column.cast(nw.String).str.strip_chars(WHITESPACE)
    is_missing = text.str.to_lowercase().is_in(sorted(NULL_STRINGS)) if from_file else text == ""
    # Backreference syntax differs between engines, so each replacement is a literal.
    integer_text = text.str.replace_all(f"{_ZERO_FRACTION_PATTERN}$", "")
    unpadded = integer_text.str.replace_all("^0+", "").str.replace_all("^-0+", "-")
    normalized = unpadded.str.replace_all("^-?$", "0")
    return nw.when(~is_missing).then(
        nw.when(text.str.contains(INTEGER_PATTERN)).then(normalized).otherwise(text)
    )
