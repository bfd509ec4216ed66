"""Probabilities as integer weights, and exact sampling from them.

Floating-point noise leaks the true value through the low-order bits of the sum. Instead, random bytes select
a column of an integer table, so the table specifies the mechanism completely.
"""

import math
import os
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from evenhand.dataset.arrays import FloatArray, IntArray
from evenhand.errors import InputError
from evenhand.messages import Parameter

WEIGHT_BITS = 52  # every cumulative weight is then exact in a JavaScript number
TOTAL_WEIGHT = 1 << WEIGHT_BITS


def quantize_probabilities(probabilities: FloatArray, epsilon: float = math.inf) -> NDArray[np.int64]:
    """Convert rows to integers that sum to `TOTAL_WEIGHT`, with column ratios at most exp(epsilon).

    Entries are rounded up and the excess is subtracted from each row's maximum, so rounding never makes a
    report impossible.
    """
    weights = np.ceil(probabilities * TOTAL_WEIGHT)
    if epsilon < math.inf:
        # The margin absorbs the rounding of exp and of the product.
        min_weights = np.ceil(weights.max(axis=0) * (math.exp(-min(epsilon, 100)) * (1 + 1e-14)))
        weights = np.maximum(weights, min_weights)
    integer_weights: NDArray[np.int64] = weights.astype(np.int64)
    integer_weights[np.arange(len(integer_weights)), probabilities.argmax(axis=1)] -= (
        integer_weights.sum(axis=1) - TOTAL_WEIGHT
    )
    return integer_weights


def sample_report_indices(
    weights: NDArray[np.int64], value_indices: IntArray, rng: np.random.Generator | None
) -> IntArray:
    """Sample a column for each row in `value_indices`, with probability weight / `TOTAL_WEIGHT`.

    The leading bits almost always determine the column, so trailing bits are drawn only where needed.
    """
    random_bytes = _get_random_byte_source(rng)
    row_count, column_count = weights.shape
    # In the cumulative sum, row r covers the interval [r * TOTAL_WEIGHT, (r + 1) * TOTAL_WEIGHT).
    cumulative_weights = weights.ravel().cumsum()
    # The leading bits select one of a row's equal buckets. A lookup table is faster from 32 draws per bucket.
    leading_bits = min(16, (len(value_indices) // (32 * row_count)).bit_length())
    trailing_bits = WEIGHT_BITS - leading_bits

    bucket_starts = np.arange(row_count << leading_bits, dtype=np.int64) << trailing_bits
    first_entries = cumulative_weights.searchsorted(bucket_starts, side="right")
    within_one_column = cumulative_weights[first_entries] >= bucket_starts + (1 << trailing_bits)
    bucket_lookup = np.where(within_one_column, first_entries % column_count, -1)

    buckets = value_indices << leading_bits
    buckets |= np.frombuffer(random_bytes(2 * len(value_indices)), dtype="<u2") & ((1 << leading_bits) - 1)
    report_indices: IntArray = bucket_lookup.take(buckets)
    unresolved_indices = np.flatnonzero(report_indices < 0)
    bucket_offsets = np.frombuffer(random_bytes(8 * len(unresolved_indices)), dtype="<i8") & (
        (1 << trailing_bits) - 1
    )
    draws: NDArray[np.int64] = bucket_starts.take(buckets.take(unresolved_indices))
    draws += bucket_offsets
    entry_indices: IntArray = cumulative_weights.searchsorted(draws, side="right")
    report_indices[unresolved_indices] = entry_indices % column_count
    return report_indices


def _get_random_byte_source(rng: np.random.Generator | None) -> Callable[[int], bytes]:
    if rng is None:
        return os.urandom
    if not isinstance(rng, np.random.Generator):
        raise InputError(
            t"{Parameter('rng')} must be a numpy.random.Generator; got {type(rng).__name__}. Use it in "
            t"simulations only, because anyone who knows the seed can remove the noise."
        )
    return rng.bytes
