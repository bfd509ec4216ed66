"""Checksums of the rows counted on each date, from which a later run is recognized as a repeat."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Self

import msgspec
import numpy as np

from evenhand.dataset.arrays import FloatArray, IntArray
from evenhand.dataset.attribute import Attribute
from evenhand.dataset.nonresponse import normalize_response
from evenhand.io.date_parsing import MICROSECONDS_PER_DAY

_MODULUS = 2**31 - 1
# For each cell: 2 decisions, 6 pairs of a decision and an outcome class, and the rows without a decision.
_COEFFICIENT_COUNT = 9


class DateRange(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A summary of one period's rows between two timestamps, which are usually on one day.

    The checksums are linear in the counts, so those of disjoint sets of rows add up.

    Attributes
    ----------
    start_timestamp, end_timestamp : int
        In microseconds since 1970.
    row_count : int
        The rows that have a decision.
    decision_checksum : int
        Of those rows' counts by cell and decision.
    outcome_checksum : int
        Of their counts by cell, decision and outcome, and of the other rows' counts by cell.
    """

    start_timestamp: int
    end_timestamp: int
    row_count: int
    decision_checksum: int
    outcome_checksum: int

    @property
    def interval(self) -> tuple[int, int]:
        """The first and the last microsecond that the range covers."""
        return to_interval(self.start_timestamp, self.end_timestamp)

    def has_same_decisions(self, other: Self) -> bool:
        """Return whether `other` has the same counts by cell and decision."""
        return (self.row_count, self.decision_checksum) == (other.row_count, other.decision_checksum)

    def has_same_rows(self, other: Self) -> bool:
        """Return whether `other` also has the same outcomes and the same rows without a decision."""
        return self.has_same_decisions(other) and self.outcome_checksum == other.outcome_checksum


def to_interval(start_timestamp: int, end_timestamp: int) -> tuple[int, int]:
    """Return the inclusive interval between two timestamps. Dates without a time cover the whole day."""
    if start_timestamp % MICROSECONDS_PER_DAY or end_timestamp % MICROSECONDS_PER_DAY:
        return start_timestamp, end_timestamp
    return start_timestamp, end_timestamp + MICROSECONDS_PER_DAY - 1


def has_overlap(first: tuple[int, int], second: tuple[int, int]) -> bool:
    """Return whether two inclusive intervals intersect."""
    return first[0] <= second[1] and second[0] <= first[1]


def sum_date_ranges(date_ranges: Sequence[DateRange]) -> DateRange:
    """Return the range that has the rows of all `date_ranges`."""
    if len(date_ranges) == 1:
        return date_ranges[0]
    start = min(item.start_timestamp for item in date_ranges)
    end = max(item.interval[1] for item in date_ranges)
    return DateRange(
        start,
        end,
        sum(item.row_count for item in date_ranges),
        sum(item.decision_checksum for item in date_ranges) % _MODULUS,
        sum(item.outcome_checksum for item in date_ranges) % _MODULUS,
    )


def merge_overlapping_ranges(date_ranges: Iterable[DateRange]) -> list[DateRange]:
    """Return disjoint ranges in chronological order."""
    merged: list[DateRange] = []
    for date_range in sorted(date_ranges, key=lambda item: item.start_timestamp):
        if merged and has_overlap(merged[-1].interval, date_range.interval):
            merged[-1] = sum_date_ranges([merged[-1], date_range])
        else:
            merged.append(date_range)
    return merged


def compute_checksum_terms(
    attributes: Sequence[Attribute],
    cells: IntArray,
    cell_indices: IntArray,
    counts: FloatArray,
    missing_counts: FloatArray,
) -> IntArray:
    """Return what each entry adds to a range's row count and to its two checksums.

    Entry i is in the cell `cell_indices[i]`. It has `counts[i]` rows by decision and outcome class, and
    `missing_counts[i]` rows without a decision.
    """
    decision_counts = counts.sum(axis=2)
    all_counts = np.column_stack([decision_counts, counts.reshape(len(counts), -1), missing_counts])
    residues = np.rint(all_counts).astype(np.int64) % _MODULUS
    terms = residues * _compute_coefficients(attributes, cells)[cell_indices] % _MODULUS
    row_counts = np.rint(decision_counts.sum(axis=1)).astype(np.int64)
    return np.column_stack([row_counts, terms[:, :2].sum(axis=1), terms[:, 2:].sum(axis=1)])


def build_date_range(start_timestamp: int, end_timestamp: int, term_sums: Sequence[int]) -> DateRange:
    """Create a range from the sums of its entries' `compute_checksum_terms`."""
    row_count, decision_sum, outcome_sum = term_sums
    return DateRange(
        start_timestamp, end_timestamp, row_count, decision_sum % _MODULUS, outcome_sum % _MODULUS
    )


def _compute_coefficients(attributes: Sequence[Attribute], cells: IntArray) -> IntArray:
    """Hash each cell's groups, independently of their spelling and of the order of attributes and cells."""
    labels = [
        [f"{attribute.name}={normalize_response(group)}" for group in attribute.groups]
        for attribute in attributes
    ]
    keys = ("\0".join(sorted(map(list.__getitem__, labels, codes, strict=True))) for codes in cells.tolist())
    digests = b"".join(
        hashlib.blake2b(key.encode(errors="replace"), digest_size=4 * _COEFFICIENT_COUNT).digest()
        for key in keys
    )
    return np.frombuffer(digests, "<u4").reshape(len(cells), _COEFFICIENT_COUNT).astype(np.int64) % _MODULUS
