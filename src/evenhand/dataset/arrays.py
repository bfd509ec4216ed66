"""Array type aliases, and sums and combinations of integer codes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.float64]
type IntArray = NDArray[np.intp]
type BoolArray = NDArray[np.bool_]
type ValueArray = NDArray[np.generic]  # a user's values, in the dtype that preserves them
# The types of a user's data before validation. They come from optional libraries that share no protocol.
type UserArray = Any  # a list, a NumPy array, a series of any library, a table of these, or a column name
type UserFrame = Any  # a pandas, Polars, Arrow, DuckDB or Spark frame
_MAX_LOOKUP_TABLE_SIZE = 1 << 24
# A linear scan is faster than a binary search for at most this many edges and at least this many values.
_MAX_LINEAR_SCAN_EDGES, _MIN_LINEAR_SCAN_VALUES = 32, 4096


def compact_codes(codes: NDArray[Any]) -> tuple[NDArray[Any], IntArray]:
    """Return `np.unique(codes, return_inverse=True)`, without sorting for integers in a moderate range."""
    if codes.dtype.kind in "iu" and len(codes):
        low, high = int(codes.min()), int(codes.max())
        if high - low < min(_MAX_LOOKUP_TABLE_SIZE, 1024 * len(codes)) and high < 1 << 62:
            offsets = codes.astype(np.intp, copy=False)
            offsets = offsets - low if low else offsets
            if high - low < 2:
                return np.arange(low, high + 1), offsets
            is_present = np.zeros(high - low + 1, dtype=bool)
            is_present[offsets] = True
            present_offsets = np.flatnonzero(is_present)
            if len(present_offsets) == len(is_present):
                return present_offsets + low, offsets
            rank = np.empty(len(is_present), dtype=np.intp)
            rank[present_offsets] = np.arange(len(present_offsets))
            return present_offsets + low, rank[offsets]
    return np.unique(codes, return_inverse=True)


def cross_codes(columns: list[IntArray], sizes: list[int]) -> tuple[IntArray, IntArray]:
    """Return the sorted combinations of codes that occur, and each row's index among them."""
    combinations, combination_index = np.arange(sizes[0])[:, None], columns[0]
    for codes, size in zip(columns[1:], sizes[1:], strict=True):
        unique_codes, combination_index = compact_codes(combination_index * size + codes)
        combinations = np.column_stack([combinations[unique_codes // size], unique_codes % size])
    return combinations, combination_index


def sum_by_index(index: IntArray, values: FloatArray, size: int) -> FloatArray:
    """Sum the entries of the first axis of `values` that have the same `index`."""
    width = math.prod(values.shape[1:])
    flat_indices = (index[:, None] * width + np.arange(width)).ravel()
    return (
        np.bincount(flat_indices, values.ravel(), size * width).reshape(size, *values.shape[1:]).astype(float)
    )


def split_indices_by_code(codes: IntArray) -> list[IntArray]:
    """Return, for each code from 0 to the maximum, the indices at which it occurs."""
    downcast_codes = codes.astype(
        np.min_scalar_type(codes.max(initial=0))
    )  # NumPy uses radix sort for short integers.
    return np.split(np.argsort(downcast_codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])


def find_bin_indices(values: NDArray[Any], edges: Any) -> IntArray:
    """Return the number of increasing `edges` that each value reaches. It is unspecified for NaN."""
    edges = np.asarray(edges, dtype=float)
    if len(edges) > _MAX_LINEAR_SCAN_EDGES or len(values) < _MIN_LINEAR_SCAN_VALUES:
        return np.searchsorted(edges, values, side="right")
    bin_indices, values = np.zeros(len(values), dtype=np.uint8), np.ascontiguousarray(values, dtype=float)
    for edge in edges:
        bin_indices += (values >= edge).view(np.uint8)
    return bin_indices.astype(np.intp)


def divide_or_nan(numerator: Any, denominator: Any) -> FloatArray:
    """Divide, with NaN where `denominator` is not positive."""
    return np.asarray(numerator / np.where(denominator > 0, denominator, np.nan))


def factorize_combinations(columns: list[IntArray], row_count: int) -> tuple[IntArray, IntArray]:
    """Return the combinations of codes that occur, and each row's index. No columns give one combination."""
    if len(columns) == 1:
        unique_codes, index = compact_codes(columns[0])
        return unique_codes[:, None], index
    columns = [np.zeros(row_count, dtype=np.intp), *columns]
    unique_codes, index = cross_codes(columns, [int(column.max()) + 1 for column in columns])
    return unique_codes[:, 1:], index


def compute_rowwise_kronecker(matrices: Sequence[FloatArray], row_count: int) -> FloatArray:
    """Compute the Kronecker product of `matrices` row by row. No matrices give a column of ones."""
    products = np.ones((row_count, 1))
    for matrix in matrices:
        products = (products[:, :, None] * matrix.reshape(row_count, 1, -1)).reshape(row_count, -1)
    return products
