"""Conversion of a factor's raw column, from any library, to floats or to a Polars series of text."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy import polars as pl

from evenhand.dataset.arrays import FloatArray, IntArray, UserArray
from evenhand.dataset.columns import (
    Factor,
    FloatFactor,
    factorize_column,
    get_library_name,
    to_1d_array,
    to_float_array,
    to_named_columns,
)

# What a column's dtype shows. Whether "text" contains numbers, dates or categories depends on its values.
type FactorKind = Literal["number", "float32", "date", "category", "text"]
type RawValues = NDArray[np.floating] | pl.Series


class FactorChunk(NamedTuple):
    """Some rows of a factor: their raw `values`, their `counts` if any, and their indices in the input."""

    values: RawValues
    counts: FloatArray | None
    rows: IntArray


@dataclass(frozen=True)
class FactorSource:
    """The properties of the file that contains a factor. The defaults describe a frame or an array."""

    from_file: bool = False
    uses_decimal_comma: bool = False
    locate_row: Callable[[int], str] = "The row at index {}".format

    def locate_cell(self, name: str, row: int) -> str:
        """Format the location of a cell, as the prefix of an error."""
        return f"{self.locate_row(row)}, column {name!r}"


def read_factor_values(column: UserArray, name: str) -> tuple[FactorKind, RawValues]:
    """Return the kind of `column`, and its values as floats (days for dates and durations) or as text."""
    if isinstance(column, Factor):
        if isinstance(column, FloatFactor):
            return read_factor_values(column.numbers, name)
        return "text", _format_values(column, name)
    library = get_library_name(column)
    if library in ("pandas", "polars", "pyarrow") and len(columns := to_named_columns(column, name)) == 1:
        (column,) = columns.values()
    if library == "pyarrow" and hasattr(column, "type") and not hasattr(column.type, "extension_name"):
        if str(column.type).startswith("dictionary"):
            return "category", _format_values(column, name)
        column, library = pl.Series(column), "polars"
    if library == "polars" and isinstance(column, pl.Series):
        return _read_polars_values(column.alias("text"), name)
    if str(getattr(column, "dtype", "")).startswith(("category", "dictionary")):
        return "category", _format_values(column, name)
    if library != "pandas" or getattr(getattr(column, "dtype", None), "kind", "") not in "OU":
        array = to_1d_array(column, name)
        if array.dtype.kind in "iuf":
            numbers = to_float_array(array, name)
            return "float32" if numbers.itemsize == 4 else "number", numbers
        if array.dtype.kind == "M":
            return "date", (array.astype("M8[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "D")
        if array.dtype.kind == "m":
            return "number", array / np.timedelta64(1, "D")
    return "text", _format_values(column, name)


def to_polars_series(column: UserArray, name: str) -> pl.Series:
    """Convert a short column for output. It keeps its type, unless that is mixed, which gives text."""
    if isinstance(column, pl.Series):
        return column
    array = to_1d_array(column, name)
    if array.dtype.kind == "M":
        return pl.Series(array if array.dtype == "M8[D]" else array.astype("M8[us]"))
    return pl.Series(factorize_column(column, name).to_list(), strict=False)


def cast_numeric_text(values: pl.Series) -> pl.Series:
    """Convert a file's text to numbers if all of it is plain numbers. Codes such as 007 remain text."""
    if values.dtype != pl.String:
        return values
    texts = values.alias("text").replace("", None)
    if not texts.str.contains(r"^-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?$").all():
        return values
    return texts.cast(pl.Float64 if texts.str.contains(".", literal=True).any() else pl.Int64)


def _read_polars_values(column: pl.Series, name: str) -> tuple[FactorKind, RawValues]:
    if column.dtype in (pl.String, pl.Categorical, pl.Enum):
        return "text" if column.dtype == pl.String else "category", column.cast(pl.String)
    if column.dtype.is_numeric():
        return read_factor_values(np.asarray(column if column.dtype.is_float() else column.cast(float)), name)
    if column.dtype in (pl.Date, pl.Datetime, pl.Duration):
        return read_factor_values(column.to_numpy(), name)
    return "text", _format_values(column, name)


def _format_values(column: UserArray, name: str) -> pl.Series:
    factor = factorize_column(column, name)
    # One null makes pandas store integer codes as floats.
    values = [
        int(v) if isinstance(v, float) and v.is_integer() and abs(v) < 2**53 else v for v in factor.values
    ]
    texts = [None if value is None else str(value) for value in values]
    return pl.Series("text", texts, dtype=pl.String).gather(factor.codes)
