"""Typing and encoding of a regression's factors, as numbers, levels or both.

A column is processed in chunks, so the same code serves a column in memory and one that is streamed.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple, Protocol

import numpy as np

from evenhand.dataset.arrays import FloatArray, IntArray, UserArray
from evenhand.dataset.engines.numeric_columns import ChunkedNumericColumn, round_to_precision
from evenhand.dataset.factor_values import (
    FactorChunk,
    FactorKind,
    FactorSource,
    read_factor_values,
)
from evenhand.dataset.roles import Column, Role
from evenhand.dataset.sentinels import validate_no_sentinels
from evenhand.errors import InputError
from evenhand.io.date_parsing import MAX_YEAR, MIN_YEAR
lazy from evenhand.dataset.factor_text import infer_text_parser

MAX_PROFILE_VALUES = 4_096
_EPOCH = datetime(1970, 1, 1)
_MIN_DAY, _MAX_DAY = ((datetime(year, 1, 1) - _EPOCH).days for year in (MIN_YEAR, MAX_YEAR + 1))


@dataclass(frozen=True, eq=False)
class FactorProfile:
    """The type and the distribution of one factor. It has numbers, levels or both.

    Attributes
    ----------
    name : str
    values, value_counts : float array
        The sorted distinct numbers, or days since 1970, and their row counts times `counts`. Above
        `MAX_PROFILE_VALUES` numbers, mantissa bits are truncated until they fit.
    is_exact : bool
        Whether `values` are not truncated.
    is_date : bool
    levels : tuple
        The sorted labels of the values that are not numbers. None is the missing value, and is last.
    level_counts : float array
    """

    name: str
    values: FloatArray
    value_counts: FloatArray
    is_exact: bool
    is_date: bool
    levels: tuple[str | None, ...]
    level_counts: FloatArray

    @classmethod
    def from_levels(
        cls, name: str, levels: Iterable[str | None], counts: FloatArray | IntArray
    ) -> FactorProfile:
        """Create the profile of a categorical factor."""
        return cls(name, np.empty(0), np.empty(0), True, False, tuple(levels), counts.astype(np.float64))

    def format_number(self, value: float) -> str:
        """Format one of the factor's numbers for a label, as a date if it is one."""
        if self.is_date:
            return f"{_EPOCH + timedelta(days=float(value)):%Y-%m-%d}"
        return np.format_float_positional(value, precision=7, fractional=False, trim="-")


class FactorCodes(NamedTuple):
    """Some rows of a factor.

    Attributes
    ----------
    numbers : float array or None
        NaN where the row has a level. None if the factor has no numbers.
    levels : int array or None
        The index in the profile's `levels`, or -1 for a number. None if the factor has no levels.
    """

    numbers: FloatArray | None
    levels: IntArray | None


class ChunkList[T](Protocol):
    """Chunks that can be iterated any number of times."""

    def __iter__(self) -> Iterator[T]: ...

    def append(self, chunk: T, /) -> None: ...


class ChunkStore(Protocol):
    """A function that creates a `ChunkList`, as `list` does."""

    def __call__[T](self, chunks: Iterable[T], /) -> ChunkList[T]: ...


@dataclass(frozen=True)
class EncodedFactor:
    """A factor's profile and its rows. Iterating yields the `FactorCodes` of each chunk."""

    profile: FactorProfile
    stored_chunks: Iterable[FactorCodes]

    def __iter__(self) -> Iterator[FactorCodes]:
        for numbers, stored_levels in self.stored_chunks:
            levels = stored_levels
            if self.profile.levels and levels is None and numbers is not None:
                levels = np.where(np.isnan(numbers), len(self.profile.levels) - 1, -1)
            yield FactorCodes(
                numbers if len(self.profile.values) else None, levels if self.profile.levels else None
            )


def encode_factor_column(
    values: UserArray,
    column: Column | str,
    *,
    rows: IntArray | None = None,
    counts: FloatArray | None = None,
    source: FactorSource | None = None,
) -> tuple[FactorProfile, FactorCodes]:
    """Type and encode one in-memory column.

    Parameters
    ----------
    values : array-like
        A list, any library's column, or a `Factor`.
    column : Column or str
        The column with its declared sentinel values, or only its name.
    rows : int array, optional
        The indices of the rows to encode. The others have no effect.
    counts : float array, optional
        The number of people in each encoded row.
    source : FactorSource, optional
        The properties of the file that `values` were read from.

    Examples
    --------
    >>> profile, codes = encode_factor_column(["80%", "Exempt", None, "95%"], "ltv")
    >>> profile.values.tolist(), profile.levels, codes.levels.tolist()
    ([0.8, 0.95], ('Exempt', None), [-1, 0, 1, -1])
    """
    column = Column(Role.FACTOR, column, values) if isinstance(column, str) else column
    kind, raw_values = read_factor_values(values, column.name)
    chunk = (
        FactorChunk(raw_values, counts, np.arange(len(raw_values)))
        if rows is None
        else FactorChunk(raw_values[rows], counts, rows)
    )
    source = source or FactorSource(from_file=getattr(values, "from_file", False) is True)
    encoded = encode_factor_chunks(column, kind, [chunk], source, list)
    (codes,) = encoded
    return encoded.profile, codes


def encode_factor_chunks(
    column: Column,
    kind: FactorKind,
    chunks: Iterable[FactorChunk],
    source: FactorSource,
    store: ChunkStore,
) -> EncodedFactor:
    """Type and encode a column from its `chunks`, which are iterated several times."""
    labels: tuple[str, ...] = ()
    parse_chunk: Callable[[FactorChunk], tuple[FloatArray | None, IntArray | None]] = _get_chunk_numbers
    is_date, is_float32 = kind == "date", kind == "float32"
    if kind in ("text", "category"):
        parser = infer_text_parser(column, chunks, source, "category" if kind == "category" else None)
        labels, parse_chunk, is_date = parser.labels, parser.parse_chunk, parser.is_date
    histogram, level_counts = _TruncatedHistogram(), np.zeros(len(labels) + 1)
    sentinel_values = round_to_precision(column.sentinel_values, is_float32=is_float32)

    def encode_chunk(chunk: FactorChunk) -> FactorCodes:
        numbers, levels = parse_chunk(chunk)
        if numbers is not None:
            if sentinel_values:
                numbers = np.where(np.isin(numbers, sentinel_values), np.nan, numbers)
            _validate_number_range(column.name, numbers, chunk.rows, source, is_date=is_date)
            histogram.add_numbers(numbers, chunk.counts)
            is_level = np.isnan(numbers)
            if levels is None:
                level_counts[-1] += is_level.sum() if chunk.counts is None else chunk.counts @ is_level
            else:
                levels = np.where(is_level, levels, -1)
        if levels is not None:
            level_counts[:] += np.bincount(levels + 1, chunk.counts, len(labels) + 2)[1:]
        return FactorCodes(numbers, levels)

    stored_chunks = store(map(encode_chunk, chunks))
    if len(histogram.values) and not is_date:
        numeric_column = ChunkedNumericColumn(
            lambda: (chunk.numbers for chunk in stored_chunks if chunk.numbers is not None), is_float32
        )
        validate_no_sentinels(column, numeric_column)
    levels: tuple[str | None, ...] = (*labels, None) if level_counts[-1] else labels
    profile = FactorProfile(
        column.name,
        histogram.values,
        histogram.counts,
        is_exact=not histogram.truncated_bit_count,
        is_date=is_date,
        levels=levels,
        level_counts=level_counts[: len(levels)],
    )
    return EncodedFactor(profile, stored_chunks)


def _get_chunk_numbers(chunk: FactorChunk) -> tuple[FloatArray, None]:
    return np.asarray(chunk.values, dtype=np.float64), None


def _validate_number_range(
    name: str, numbers: FloatArray, rows: IntArray, source: FactorSource, *, is_date: bool
) -> None:
    is_invalid = (numbers < _MIN_DAY) | (numbers >= _MAX_DAY) if is_date else np.isinf(numbers)
    if is_invalid.any():
        location = source.locate_cell(name, int(rows[is_invalid].min()))
        problem = f"date is outside the years {MIN_YEAR} to {MAX_YEAR}" if is_date else "number is infinite"
        raise InputError(t"{location}: the {problem}. Correct it, or make it blank if it is unknown.")


class _TruncatedHistogram:
    """The counts of distinct numbers, with the fewest low bits cleared that bound their number.

    Clearing bits commutes with merging, so the result depends neither on the chunks nor on their order.
    """

    def __init__(self) -> None:
        self.values: FloatArray = np.empty(0)
        self.counts: FloatArray = np.empty(0)
        self.truncated_bit_count = 0

    def add_numbers(self, numbers: FloatArray, counts: FloatArray | None) -> None:
        """Count `numbers`, except for NaN."""
        if counts is None:
            sorted_numbers, sorted_counts = np.sort(numbers), np.ones(len(numbers))
        else:
            order = np.argsort(numbers)
            sorted_numbers, sorted_counts = numbers[order], counts[order]
        end = int(np.searchsorted(sorted_numbers, np.nan))
        if not end:
            return
        new_values, new_counts = self._merge_sorted(sorted_numbers[:end], sorted_counts[:end])
        values = np.concatenate([self.values, new_values])
        order = np.argsort(values)
        self.values, self.counts = self._merge_sorted(
            values[order], np.concatenate([self.counts, new_counts])[order]
        )

    def _merge_sorted(self, values: FloatArray, counts: FloatArray) -> tuple[FloatArray, FloatArray]:
        bits = (values + 0.0).view(np.uint64)  # The addition converts -0.0 to 0.0.
        differences = bits[1:] ^ bits[:-1]
        if np.count_nonzero(differences >> np.uint64(self.truncated_bit_count)) >= MAX_PROFILE_VALUES:
            largest_merged = np.partition(differences, -MAX_PROFILE_VALUES)[-MAX_PROFILE_VALUES]
            self.truncated_bit_count = int(largest_merged).bit_length()
        shift = np.uint64(self.truncated_bit_count)
        starts = np.append(0, np.flatnonzero(differences >> shift) + 1)
        return (bits[starts] >> shift << shift).view(np.float64), np.add.reduceat(counts, starts)
