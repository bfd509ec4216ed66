"""Conversion of one in-memory column, from any library, to floats or to codes of its distinct values."""

import sys
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import polars as pl

from evenhand.dataset.arrays import BoolArray, IntArray, UserArray, UserFrame, compact_codes
from evenhand.dataset.scalars import Value, to_scalar
from evenhand.errors import InputError, format_values
from evenhand.io.value_normalization import normalize_value
from evenhand.messages import Parameter

# Comparison is faster than hashing for at most this many distinct values and at least this many rows.
_MAX_COMPARISON_VALUES = 4
_MIN_COMPARISON_LENGTH = 2048

# A cast to Enum is the fastest encoding of a column of groups, but is slow for a column of ids.
_MAX_ENUM_SIZE = 10_000

# In a shuffled subset with a fraction s of the rows, about 1 - s of the index labels exceed its length. A
# higher limit would detect more misaligned columns, and reject more training splits.
_MAX_OUT_OF_RANGE_LABEL_FRACTION = 0.05


@dataclass(frozen=True)
class Factor:
    """A column as its distinct values (None for null) and each row's index among them.

    If `from_file`, the values are a file's cells, which are equal if they share a normalized spelling. Only
    this package reads that field.
    """

    values: list[Value]
    codes: IntArray
    from_file: bool = False

    @cached_property
    def keys(self) -> list[Hashable]:
        """The key under which each value is compared, which is None for a missing value."""
        return list(map(normalize_value, self.values) if self.from_file else self.values)

    def with_values(self, values: list[Value]) -> Factor:
        """Return the factor with other `values`, which are compared in the same way."""
        return Factor(values, self.codes, self.from_file)

    def select_rows(self, rows: BoolArray | IntArray) -> Factor:
        """Return the selected rows, with only the values that occur in them."""
        used_codes, codes = compact_codes(self.codes[rows])
        return Factor([self.values[code] for code in used_codes], codes, self.from_file)

    def to_list(self) -> list[Value]:
        """Return each row's value."""
        return [self.values[code] for code in self.codes]

    def get_missing_mask(self) -> BoolArray | None:
        """Return a mask of the null rows, or None if there are none."""
        is_missing = np.array([value is None for value in self.values], dtype=bool)
        return is_missing[self.codes] if is_missing.any() else None


class FloatFactor(Factor):
    """A float column that is factorized only on demand, since most of its values are distinct."""

    numbers: NDArray[np.floating]

    def __init__(self, numbers: NDArray[np.floating]) -> None:
        object.__setattr__(self, "numbers", numbers)

    @cached_property
    def _factorized(self) -> Factor:
        return factorize_column(self.numbers, "a column")

    values = property(lambda self: self._factorized.values)
    codes = property(lambda self: self._factorized.codes)

    def select_rows(self, rows: BoolArray | IntArray) -> FloatFactor:
        return FloatFactor(self.numbers[rows])


def has_float_dtype(column: object) -> bool:
    """Return whether `column` has a float dtype in NumPy, pandas or Polars."""
    return str(getattr(column, "dtype", "")).lower() in ("float32", "float64")


def get_library_name(column: object) -> str:
    return type(column).__module__.partition(".")[0]


def make_nested_values_error(name: object) -> InputError:
    """Create the error for a column of lists, such as the answers to a multiple-choice question."""
    return InputError(
        t"{name} must contain single values such as text or numbers, but contains lists or other nested "
        t"values. Give each person one value, such as 'Two or more' for those who selected several."
    )


def _is_lossy_conversion(array: NDArray[Any]) -> bool:
    """Detect a lossy conversion: NumPy turns ["a", 1] into text, and rounds long integers beside NaN."""
    return array.dtype.kind in "US" or (array.dtype.kind == "f" and bool((np.abs(array) >= 2**53).any()))


def to_1d_array(column: UserArray, name: str) -> NDArray[Any]:
    if isinstance(column, str):
        raise InputError(
            t"{name} is the string {column!r}. Pass the column's values, or pass its frame as "
            t"{Parameter('data')}."
        )
    try:
        array = np.asarray(column)
    except ValueError:  # lists of different lengths
        raise make_nested_values_error(name) from None
    if isinstance(column, list | tuple) and _is_lossy_conversion(array):
        array = np.array(column, dtype=object)
    if isinstance(column, np.ma.MaskedArray):
        array = np.where(np.ma.getmaskarray(column), np.array(None), array)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        hint = " From predict_proba, pass the positive class's column: [:, 1]." if array.ndim == 2 else ""
        raise InputError(f"{name} must be one column of values, but has the shape {array.shape}.{hint}")
    return array


def to_float_array(column: UserArray, name: str) -> NDArray[np.floating]:
    """Convert `column` to floats, with NaN for null. float32 is kept, so that callers can allow for it."""
    array = to_1d_array(column, name)
    if array.dtype.kind == "f":
        return array if array.itemsize in (4, 8) else array.astype(np.float64)
    if array.dtype.kind in "iub":
        return array.astype(np.float64)
    values = [to_scalar(value) for value in array.tolist()]
    if string_values := [value for value in values[:100_000] if isinstance(value, str)]:
        raise InputError(
            t"{name} must contain numbers; got the text {string_values[0]!r}. Convert the column first."
        )
    try:
        return np.array(values, dtype=np.float64)
    except ValueError as error:
        raise InputError(f"{name} must contain numbers: {error}. Convert the column first.") from None


def coerce_to_floats(column: UserArray, name: str) -> NDArray[np.floating]:
    """Convert `column` to floats, parsing numeric text. Other text becomes NaN."""
    if isinstance(column, Factor):
        return np.asarray(coerce_to_floats(column.values, name)[column.codes])
    if (
        get_library_name(column) == "polars"
        and getattr(column, "dtype", None) == sys.modules["polars"].String
    ):
        return np.asarray(column.cast(float, strict=False))
    array = to_1d_array(column, name)
    if array.dtype.kind in "iuf":
        return to_float_array(array, name)
    return np.fromiter(map(_to_float_or_nan, array), dtype=np.float64, count=len(array))


def _to_float_or_nan(value: Any) -> float:
    try:
        return np.nan if isinstance(value, bool | np.bool_ | np.datetime64) else float(value)
    except TypeError, ValueError:
        return np.nan


def select_column_rows(column: UserArray, rows: IntArray) -> UserArray:
    """Select `rows` by position, and keep the column's library and dtype."""
    if isinstance(column, list | tuple | range):
        return [column[row] for row in rows]
    if isinstance(column, Factor):
        return column.select_rows(rows)
    return column.take(rows) if get_library_name(column) in ("pandas", "pyarrow") else column[rows]


def factorize_column(column: UserArray, name: str) -> Factor:
    """Encode `column` as distinct values and codes. None may be listed more than once."""
    if isinstance(column, Factor):
        return column
    values, codes = find_unique_values(column, name)
    if isinstance(values, np.ndarray) and (values.dtype == np.float64 or values.dtype.kind in "iu"):
        scalar_values = [None if value != value else value for value in values.tolist()]  # Fast for millions.
    else:
        scalar_values = [to_scalar(value) for value in values]
    return Factor(scalar_values, codes.astype(np.intp, copy=False))


def factorize_cells(cells: UserArray, name: str) -> Factor:
    """Encode a column that was read from a file, so that its values match in any spelling."""
    factor = factorize_column(cells, name)
    return factor if isinstance(factor, FloatFactor) else Factor(factor.values, factor.codes, from_file=True)


def find_unique_values(column: UserArray, name: str) -> tuple[Iterable[object], NDArray[np.integer]]:
    """Return the distinct values, in the types of the column's library, and each row's index."""
    if isinstance(column, Factor):
        return column.values, column.codes
    library = get_library_name(column)
    if library in ("pandas", "polars", "pyarrow") and len(columns := to_named_columns(column, name)) == 1:
        (column,) = columns.values()  # A one-column frame keeps that column's dtype.
    if library == "pandas" and getattr(column, "ndim", 0) == 1 and not _is_numpy_number(column.dtype):
        return _find_unique_pandas(column, name)
    if library == "pyarrow" and hasattr(column, "type"):
        is_extension = hasattr(column.type, "extension_name")  # For example, UUID.
        return find_unique_values(column.to_pylist() if is_extension else pl.Series(column), name)
    if library == "polars" and type(column).__name__ == "Series":
        return _find_unique_polars(column, name)
    return _find_unique_numpy(column, name)


def _find_unique_pandas(column: UserArray, name: str) -> tuple[Iterable[object], NDArray[np.integer]]:
    """Factorize with pandas, since NumPy converts nullable integers to floats and rounds long ids."""
    try:
        codes, uniques = column.factorize()
    except TypeError, NotImplementedError:  # Lists, or a type that Arrow cannot hash.
        return _find_unique_numpy(np.fromiter(column, dtype=object, count=len(column)), name)
    values, is_missing = to_1d_array(uniques, name), codes < 0
    if _is_arrow_dictionary(getattr(column.dtype, "pyarrow_dtype", None)):
        # Dictionary arrays list every category, whether or not it occurs.
        used_codes, codes = compact_codes(codes)
        return [values[code] if code >= 0 else None for code in used_codes], codes
    if is_missing.any():
        return [*values, None], np.where(is_missing, len(values), codes)
    return values, codes


def _is_arrow_dictionary(dtype: object) -> bool:
    return get_library_name(dtype) == "pyarrow" and hasattr(dtype, "index_type")


def get_ordered_categories(column: UserArray) -> list[object]:
    """Return the categories of an ordered categorical column, or an empty list for any other column."""
    dtype: Any = getattr(column, "dtype", None)
    if _is_arrow_dictionary(getattr(dtype, "pyarrow_dtype", None)):
        column = sys.modules["pyarrow"].array(column)
    if get_library_name(column) == "pyarrow" and _is_arrow_dictionary(getattr(column, "type", None)):
        chunks = getattr(column, "chunks", [column]) if column.type.ordered else []
        return list(dict.fromkeys(value for chunk in chunks for value in chunk.dictionary.to_pylist()))
    is_ordered = type(dtype).__name__ == "Enum" or getattr(dtype, "ordered", False)
    return list(dtype.categories) if is_ordered else []


def _find_unique_polars(column: UserArray, name: str) -> tuple[Iterable[object], NDArray[np.integer]]:
    column = column.alias("values")  # Series methods read a name such as "^sex$" as a pattern.
    if column.dtype.is_nested():
        raise make_nested_values_error(name)
    if column.dtype in (pl.String, pl.Categorical, pl.Enum):
        if len(column) < _MIN_COMPARISON_LENGTH:  # The fixed cost of Polars' queries would dominate.
            return _find_unique_numpy(np.array(column.to_list(), dtype=object), name)
        text = column.cast(pl.String)
        if not text.has_nulls() and (values_and_codes := _find_unique_by_comparison(text)):
            return values_and_codes
        values = text.drop_nulls().unique()
        if len(values) > _MAX_ENUM_SIZE:
            codes = text.replace_strict(values, np.arange(len(values)))
        else:
            codes = text.cast(pl.Enum(values)).to_physical().cast(pl.Int64)
        return values.to_list() + [None] * text.has_nulls(), codes.fill_null(len(values)).to_numpy()
    fits_numpy = column.dtype == pl.Boolean or (column.dtype.is_integer() and column.dtype != pl.Int128)
    if column.dtype.is_float() or (fits_numpy and not column.has_nulls()):
        return _find_unique_numpy(column, name)
    if (fits_numpy or column.dtype == pl.Date) and column.null_count() < len(column):
        # The sorted values are in the order of their physical integers.
        values = column.drop_nulls().unique().sort()
        _, codes = _find_unique_numpy(column.to_physical().fill_null(values.to_physical()[0]), name)
        codes = np.where(column.is_null().to_numpy(), len(values), codes)
        return values.to_list() + [None] * column.has_nulls(), codes
    return _find_unique_numpy(np.array(column.to_list(), dtype=object), name)


def _find_unique_numpy(column: UserArray, name: str) -> tuple[Iterable[object], NDArray[np.integer]]:
    array = to_1d_array(column, name)
    if array.dtype.kind == "b":
        used_codes, codes = compact_codes(array.view(np.uint8))
        return used_codes.astype(bool), codes
    if array.dtype.kind in "iu":
        return compact_codes(array)
    if array.dtype.kind in "fUO" and (values_and_codes := _find_unique_by_comparison(array)):
        return values_and_codes
    if array.dtype.kind in "fMm":
        return np.unique(array, return_inverse=True)
    items = array.tolist()
    try:
        index_by_value = {value: index for index, value in enumerate(dict.fromkeys(items))}
    except TypeError:
        raise make_nested_values_error(name) from None
    return index_by_value, np.fromiter(
        map(index_by_value.__getitem__, items), dtype=np.intp, count=len(items)
    )


def _is_numpy_number(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def _find_unique_by_comparison(column: UserArray) -> tuple[list[object], NDArray[np.int8]] | None:
    """Factorize a long column with few values by comparison, or return None if that is not possible."""
    if len(column) < _MIN_COMPARISON_LENGTH:
        return None
    sample = np.asarray(column[:: len(column) // 512])
    if sample.dtype == object and any(type(value) is not str for value in sample):
        return None
    if len(values := np.unique(sample)) > _MAX_COMPARISON_VALUES:
        return None
    codes, matched_count = np.zeros(len(column), dtype=np.int8), 0
    for code, value in enumerate(values):
        try:
            is_equal = np.asarray(np.isnan(column) if value != value else column == value, dtype=bool)
        except TypeError, ValueError:  # Comparison with pandas' NA has no boolean result.
            return None
        codes += is_equal.view(np.int8) * np.int8(code)
        matched_count += int(np.count_nonzero(is_equal))
    return (list(values), codes) if matched_count == len(column) else None


def to_named_columns(features: UserArray, default_name: str) -> dict[str, UserArray]:
    """Convert a dict, a frame, a matrix or one column to a dict of columns."""
    if features is None:
        return {}
    if isinstance(features, Mapping):
        return {str(name): column for name, column in features.items()}
    names = getattr(features, "column_names" if get_library_name(features) == "pyarrow" else "columns", None)
    if names is not None:
        if len({str(name) for name in names}) < len(names):
            raise InputError(f"Two columns share a name among {format_values(names)}. Rename one.")
        return {str(name): features[name] for name in names}
    is_nested = isinstance(features, list | tuple) and len(features) and isinstance(features[0], list | tuple)
    matrix = np.array(features, dtype=object) if is_nested else features
    if getattr(matrix, "ndim", 1) == 2 and matrix.shape[1] > 1:
        return {f"{default_name}_{index}": matrix[:, index] for index in range(matrix.shape[1])}
    name = getattr(features, "name", None)
    return {name if name and isinstance(name, str) else default_name: features}


def validate_alignment(columns: Mapping[str, UserArray]) -> None:
    """Raise an error if the rows of `columns` evidently cannot be matched by position."""
    array_columns = {name: column for name, column in columns.items() if not isinstance(column, str | None)}
    try:
        lengths = {name: len(c.codes if isinstance(c, Factor) else c) for name, c in array_columns.items()}
    except TypeError:
        raise InputError(
            t"{', '.join(array_columns)} must each be a column with one value per row. For one row, pass "
            t"lists of length 1."
        ) from None
    if len(set(lengths.values())) > 1:
        length_summary = ", ".join(f"{name} has {length:,}" for name, length in lengths.items())
        raise InputError(f"The columns differ in length: {length_summary}. Pass one value per row.")
    indexes = {
        name: c.index
        for name, c in array_columns.items()
        if get_library_name(c) == "pandas" and hasattr(c, "index")
    }
    for (first_name, first_index), (name, index) in combinations(indexes.items(), 2):
        if _are_indexes_misaligned(first_index, index):
            raise InputError(
                f"The pandas indexes of {first_name} and {name} have other rows, or the same in different "
                "orders, so it is unclear which rows belong together. To match by label, join them first "
                "with pd.concat([...], axis=1); to match by position, pass .to_numpy()."
            )


def _are_indexes_misaligned(first: UserArray, second: UserArray) -> bool:
    """Return whether two pandas indexes of equal length show that rows at one position differ.

    A default index may carry no information, since `pd.Series(model.predict(X))` gets one for any X. So it is
    compatible with a subset's labels, unless those are nearly a permutation of it.
    """
    if first.equals(second):
        return False
    default_index = np.arange(len(first))
    custom_indexes = [index for index in (first, second) if not np.array_equal(index, default_index)]
    if len(custom_indexes) != 1:
        return len(custom_indexes) == 2
    (labels,) = custom_indexes
    if labels.is_monotonic_increasing or not labels.is_unique or labels.dtype.kind not in "iuf":
        return False
    out_of_range_count = len(labels) - int(labels.isin(default_index).sum())
    return out_of_range_count <= max(1, _MAX_OUT_OF_RANGE_LABEL_FRACTION * len(labels))


def is_table(data: object) -> bool:
    """Return whether `data` is a `FileTable`, without importing the file readers."""
    module = sys.modules.get("evenhand.io.file_table")
    return module is not None and isinstance(data, module.FileTable)


def resolve_column_sources(features: UserArray, data: UserFrame, default_name: str) -> dict[str, UserArray]:
    """Return, by display name, each column's values or, if there is `data`, its name in `data`."""
    if data is None or features is None or isinstance(features, Mapping):
        return to_named_columns(features, default_name)
    names = list(features) if isinstance(features, list | tuple) else [features]
    if not all(isinstance(name, str | int) for name in names):
        raise InputError(
            t"With {Parameter('data')}, give each {default_name} column by name instead of by its values."
        )
    return {str(name): name for name in names}


def get_column_name(column: UserArray) -> str:
    """Return the name of a column reference, a Series or a one-column frame, or "" if it has none."""
    names = getattr(column, "column_names", None) or list(getattr(column, "columns", ()))
    name = column if isinstance(column, str) else names[0] if len(names) == 1 else getattr(column, "name", "")
    return name if isinstance(name, str) else ""
