"""Grouped sums of a Polars frame, in bounded memory or in a reproducible order.

Polars' streaming engine keeps a hash table of a few thousand groups, and buffers every row that misses it.
For 100M rows in 400,000 groups that takes gigabytes, so such frames are aggregated batch by batch.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from evenhand.dataset.arrays import FloatArray, IntArray
from evenhand.dataset.frames import to_float64_array
from evenhand.errors import InputError
from evenhand.messages import Parameter

# Up to this many rows, the buffered rows take under half a gigabyte.
MAX_UNBATCHED_ROWS = 10_000_000
# Counting each person's rows takes about 100 bytes per row, so longer frames are read in several passes.
MAX_ROWS_PER_ID_PARTITION = 6_000_000
# Larger batches are merged less often, and take more memory.
_BATCH_SIZE = 1_000_000
# The batch size determines the last digits of each sum. The number of workers does not.
_ORDERED_BATCH_SIZE, _ORDERED_WORKER_COUNT = 1 << 17, 4
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class BatchTerms(NamedTuple):
    """Terms that NumPy computes from the columns `column_names` of each batch, faster than Polars does."""

    column_names: Sequence[str]
    build_terms: Callable[[pl.DataFrame], Iterable[tuple[str, FloatArray]]]


def select_person_partition(frame: pl.LazyFrame, partition_index: int, partition_count: int) -> pl.LazyFrame:
    """Select one hash partition by the column `person`. Rows without an id are partitioned by index."""
    row_index = pl.col("row_index").cast(pl.UInt64)
    key = pl.when(pl.col("person").is_null()).then(row_index).otherwise(pl.col("person").hash(0))
    return (
        frame.with_row_index("row_index").filter(key % partition_count == partition_index).drop("row_index")
    )


def aggregate_in_batches(
    frame: pl.LazyFrame, row_count: int, keys: Sequence[str], reductions: Mapping[str, str]
) -> pl.DataFrame:
    """Compute each column's "sum", "min" or "max" by `keys`. `frame` has a column `size` of ones."""
    aggregations = [getattr(pl.col(name), reduction)() for name, reduction in reductions.items()]

    def merge_partials(partials: list[pl.DataFrame]) -> pl.DataFrame:
        return pl.concat(partials).lazy().group_by(keys).agg(aggregations).collect(engine="streaming")

    selected_columns = frame.select(*keys, *reductions)
    partials = [selected_columns.clear().collect()]
    for batch in selected_columns.collect_batches(chunk_size=_BATCH_SIZE, engine="streaming"):
        partials.append(merge_partials([batch]))
        if sum(map(len, partials[1:])) > len(partials[0]):
            partials = [merge_partials(partials)]
    aggregated = merge_partials(partials)
    if aggregated["size"].sum() != row_count:  # The iterator ends silently if a reader fails.
        raise InputError(
            t"{Parameter('data')} changed while it was being read, or is damaged. Use an intact copy."
        )
    return aggregated


def aggregate_in_row_order(
    frame: pl.LazyFrame,
    keys: Sequence[str],
    reductions: Mapping[str, str],
    batch_terms: BatchTerms | None = None,
) -> pl.DataFrame:
    """Compute each column's "sum", "min" or "max" by `keys`, the sums of `batch_terms`, and the `size`.

    Polars adds floats in an order that depends on thread scheduling, which changes the last digits of a sum.
    Here fixed batches of rows are summed and merged in order, so the result depends only on the rows.
    """
    frame = frame.select(*keys, *reductions, *(batch_terms.column_names if batch_terms else ()))
    partials: list[pl.DataFrame] = []
    futures: deque[Future[pl.DataFrame]] = deque()

    def merge_partials() -> pl.DataFrame:
        if len(partials) == 1:
            return partials[0]
        sum_names = [name for name in partials[0].columns if name not in keys]
        return _aggregate_batch(pl.concat(partials), keys, dict.fromkeys(sum_names, "sum") | dict(reductions))

    def collect_partials(max_pending_count: int) -> None:
        while len(futures) > max_pending_count:
            partials.append(futures.popleft().result())
            if sum(map(len, partials[1:])) > max(len(partials[0]), _ORDERED_BATCH_SIZE):
                partials[:] = [merge_partials()]

    with ThreadPoolExecutor(_ORDERED_WORKER_COUNT) as executor:

        def submit_batch(batch: pl.DataFrame) -> None:
            futures.append(executor.submit(_aggregate_batch, batch, keys, reductions, batch_terms))
            collect_partials(_ORDERED_WORKER_COUNT)

        frame.sink_batches(submit_batch, chunk_size=_ORDERED_BATCH_SIZE, engine="streaming")
        if not futures:
            submit_batch(pl.DataFrame(schema=frame.collect_schema()))
        collect_partials(0)
    return merge_partials()


def sort_by_key_hash(aggregated: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    """Put an engine's groups in a reproducible order, which is faster than sorting by `keys`."""
    return aggregated[_hash_keys(aggregated, keys).argsort()]


def _aggregate_batch(
    batch: pl.DataFrame,
    keys: Sequence[str],
    reductions: Mapping[str, str],
    batch_terms: BatchTerms | None = None,
) -> pl.DataFrame:
    group_rows, group_indices = _factorize_hashes(_hash_keys(batch, keys))
    group_count, results = len(group_rows), dict[str, FloatArray]()
    for name, reduction in reductions.items():
        if reduction == "sum":
            results[name] = _sum_by_group(
                group_indices, to_float64_array(batch[name].fill_null(0)), group_count
            )
        else:
            results[name] = np.full(group_count, np.nan)
            (np.fmin if reduction == "min" else np.fmax).at(
                results[name], group_indices, to_float64_array(batch[name])
            )
    if "size" not in results:
        results["size"] = _sum_by_group(group_indices, None, group_count)
    with np.errstate(all="ignore"):  # Rows without a score give NaN. The caller rejects infinite sums.
        for name, term in batch_terms.build_terms(batch) if batch_terms else ():
            results[name] = _sum_by_group(group_indices, term, group_count)
    return batch.select(keys)[group_rows].hstack([pl.Series(name, array) for name, array in results.items()])


def _sum_by_group(group_indices: IntArray, values: FloatArray | None, group_count: int) -> FloatArray:
    return np.bincount(group_indices, values, group_count).astype(np.float64, copy=False)


def _hash_keys(frame: pl.DataFrame, keys: Sequence[str]) -> NDArray[np.uint64]:
    """Hash each row's keys. Among a million distinct keys, a collision has a probability below 1e-7."""
    hashes = np.zeros(len(frame), dtype=np.uint64)
    for name in keys:
        hashes ^= hashes >> np.uint64(32)
        hashes ^= frame[name].hash(0).to_numpy()
        hashes *= _HASH_MULTIPLIER
    return hashes


def _factorize_hashes(hashes: NDArray[np.uint64]) -> tuple[IntArray, IntArray]:
    """Return one row for each distinct hash, and each row's index among those rows.

    Each round resolves one hash for each slot of a table, which is several times faster than sorting.
    """
    bit_count = len(hashes).bit_length() + 1
    slots = (hashes >> np.uint64(64 - bit_count)).view(np.intp)
    row_by_slot, row_indices = np.empty(1 << bit_count, dtype=np.intp), np.arange(len(hashes))
    row_by_slot[slots] = row_indices
    representatives = row_by_slot.take(slots)
    unresolved_rows = np.flatnonzero(hashes.take(representatives) != hashes)
    while len(unresolved_rows):
        row_by_slot[slots[unresolved_rows]] = unresolved_rows
        representatives[unresolved_rows] = row_by_slot[slots[unresolved_rows]]
        unresolved_rows = unresolved_rows[hashes[representatives[unresolved_rows]] != hashes[unresolved_rows]]
    group_rows = np.flatnonzero(representatives == row_indices)
    row_indices[group_rows] = np.arange(len(group_rows))
    return group_rows, row_indices.take(representatives)
