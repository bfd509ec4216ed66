"""A uniform shuffle of more rows than fit in memory."""

import io
import math
import os
from collections.abc import Iterable, Iterator
from tempfile import SpooledTemporaryFile

import numpy as np
import polars as pl
from numpy.typing import NDArray

_MAX_CELLS_PER_BUCKET = 8_000_000
_MAX_IN_MEMORY_BYTES = 1 << 26


def shuffle_batches(batches: Iterable[pl.DataFrame], cell_count: int) -> Iterator[pl.DataFrame]:
    """Yield the rows of `batches`, which have `cell_count` cells in total, in a random order.

    Each row is assigned to a random bucket in a temporary file, and each bucket is then shuffled in memory.
    The operating system provides the random bytes, so the permutation cannot be reproduced.
    """
    bucket_count = max(1, math.ceil(cell_count / _MAX_CELLS_PER_BUCKET))
    byte_ranges: list[list[tuple[int, int]]] = [[] for _ in range(bucket_count)]
    with SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES) as spool:
        for batch in batches:
            bucket_indices = _draw_random_keys(batch.height) % bucket_count
            for bucket_index in np.unique(bucket_indices).tolist():
                chunk = io.BytesIO()
                batch.filter(bucket_indices == bucket_index).write_ipc_stream(chunk, compression="lz4")
                byte_ranges[bucket_index].append((spool.tell(), spool.write(chunk.getvalue())))
        for bucket_ranges in filter(None, byte_ranges):
            chunks = []
            for offset, byte_count in bucket_ranges:
                spool.seek(offset)
                chunks.append(pl.read_ipc_stream(spool.read(byte_count)))
            bucket = pl.concat(chunks)
            yield bucket[_draw_random_keys(bucket.height).argsort()]


def _draw_random_keys(row_count: int) -> NDArray[np.uint64]:
    return np.frombuffer(os.urandom(8 * row_count), dtype=np.uint64)
