"""The implementations of `NumericColumn`, in memory and in a query engine."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
lazy import narwhals.stable.v2 as nw

from evenhand.dataset.arrays import FloatArray


def round_to_precision(numbers: Sequence[float], *, is_float32: bool) -> list[float]:
    """Round `numbers` to float32 if `is_float32` is set."""
    return [float(np.float32(number)) if is_float32 else number for number in numbers]


@dataclass(frozen=True)
class ArrayNumericColumn:
    """In-memory values, which were float32 if `is_float32` is set. `counts` is each one's number of rows."""

    values: FloatArray
    is_float32: bool
    counts: FloatArray | None = None

    def compute_min_max(self, exclude: Sequence[float] = ()) -> tuple[float, float]:
        included_values = (
            self.values[~np.isin(self.values, round_to_precision(exclude, is_float32=self.is_float32))]
            if exclude
            else self.values
        )
        return float(np.fmin.reduce(included_values, initial=np.nan)), float(
            np.fmax.reduce(included_values, initial=np.nan)
        )

    def count_in_ranges(self, ranges: Sequence[tuple[float, float]]) -> list[int]:
        rounded_ranges = (round_to_precision(bounds, is_float32=self.is_float32) for bounds in ranges)
        values = self.values
        range_masks = (
            values == low if low == high else (values >= low) & (values <= high)
            for low, high in rounded_ranges
        )
        return [
            int(np.count_nonzero(mask) if self.counts is None else self.counts @ mask) for mask in range_masks
        ]


@dataclass(frozen=True)
class ChunkedNumericColumn:
    """Values that `iter_chunks()` yields as one or more arrays."""

    iter_chunks: Callable[[], Iterable[FloatArray]]
    is_float32: bool

    def compute_min_max(self, exclude: Sequence[float] = ()) -> tuple[float, float]:
        lows, highs = zip(*(chunk.compute_min_max(exclude) for chunk in self._iter_columns()), strict=True)
        return float(np.fmin.reduce(lows)), float(np.fmax.reduce(highs))

    def count_in_ranges(self, ranges: Sequence[tuple[float, float]]) -> list[int]:
        chunk_counts = [chunk.count_in_ranges(ranges) for chunk in self._iter_columns()]
        return list(map(sum, zip(*chunk_counts, strict=True)))

    def _iter_columns(self) -> Iterator[ArrayNumericColumn]:
        return (ArrayNumericColumn(values, self.is_float32) for values in self.iter_chunks())


@dataclass(frozen=True)
class LazyNumericColumn:
    """A narwhals `expression`. `reduce_terms(terms, reductions)` returns each term's min, max or sum."""

    expression: nw.Expr
    is_float32: bool
    reduce_terms: Callable[[list[nw.Expr], list[str]], Sequence[float | None]]

    def compute_min_max(self, exclude: Sequence[float] = ()) -> tuple[float, float]:
        included_values = replace_with_null(
            self.expression, round_to_precision(exclude, is_float32=self.is_float32)
        )
        low, high = (
            math.nan if bound is None else bound
            for bound in self.reduce_terms([included_values, included_values], ["min", "max"])
        )
        return low, high

    def count_in_ranges(self, ranges: Sequence[tuple[float, float]]) -> list[int]:
        rounded_ranges = (round_to_precision(bounds, is_float32=self.is_float32) for bounds in ranges)
        indicators = [self.expression.is_between(low, high).cast(nw.Int64) for low, high in rounded_ranges]
        return [int(row_count or 0) for row_count in self.reduce_terms(indicators, ["sum"] * len(indicators))]


def replace_with_null(expression: nw.Expr, sentinel_values: Sequence[float]) -> nw.Expr:
    """Replace `sentinel_values` with null in a float64 narwhals expression."""
    return nw.when(~expression.is_in(sentinel_values)).then(expression) if sentinel_values else expression
