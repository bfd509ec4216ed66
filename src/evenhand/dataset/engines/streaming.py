"""Reading of a lazy frame's rows in chunks of bounded size, on Polars, DuckDB or Spark."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC
from itertools import batched
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import polars as pl

from evenhand.dataset.arrays import FloatArray, IntArray
from evenhand.dataset.encoded_rows import EncodedRows, compute_weight_terms
from evenhand.dataset.frames import Frame, collect_to_polars, to_float64_array
from evenhand.dataset.roles import Column
from evenhand.errors import InputError
from evenhand.messages import Parameter

# Larger chunks take more memory. Smaller ones repeat the fixed costs of typing each column more often.
_CELLS_PER_CHUNK, MAX_CHUNK_SIZE = 1 << 22, 1 << 18
_SPARK_ROWS_PER_BATCH = 1 << 14


class StreamedRows(NamedTuple):
    """Single rows from an engine.

    Attributes
    ----------
    indices, entries : int array
        Each row's index in the input, and the index of the entry that it was summed into.
    weight_terms : dict
        The result of `compute_weight_terms`.
    values : dict
        The unchanged values of the requested columns.
    """

    indices: IntArray
    entries: IntArray
    scores: FloatArray | None
    weight_terms: dict[str, FloatArray]
    values: dict[Column, pl.Series]


def match_row_chunks(
    chunks: Iterable[pl.DataFrame],
    entries: EncodedRows,
    aliases: Mapping[Column, str],
    *,
    weight_by_person: bool,
) -> Iterator[StreamedRows]:
    """Join the rows to `entries` by their keys, which drops the rows without a prediction."""
    assert entries.engine_keys is not None
    keys, row_count = entries.engine_keys.columns, 0
    is_category = pl.selectors.categorical() | pl.selectors.enum()
    categories_as_text = (pl.selectors.by_name(keys) & is_category).cast(pl.String)
    entry_keys = entries.engine_keys[entries.source_indices].with_columns(categories_as_text)
    entry_keys = entry_keys.with_row_index("entry").unique(keys, keep="first")
    for chunk in chunks:
        rows = chunk.filter(pl.col("count") > 0) if "count" in chunk.columns else chunk
        rows = rows.with_columns(categories_as_text).cast({name: entry_keys.schema[name] for name in keys})
        rows = rows.join(entry_keys, keys, nulls_equal=True, maintain_order="left")
        if rows.is_empty():
            continue
        row_count += rows.height
        scores, count, unit_weight, repeats = (
            to_float64_array(rows[name]) if name in rows.columns else None
            for name in ("score", "count", "unit_weight", "repeats")
        )
        weighted_rows = EncodedRows({}, compute_weight_terms(count, unit_weight, repeats))
        yield StreamedRows(
            rows["row"].to_numpy().astype(np.intp),
            rows["entry"].to_numpy().astype(np.intp),
            scores,
            (weighted_rows.weight_by_person() if weight_by_person else weighted_rows).terms,
            {column: rows[name] for column, name in aliases.items()},
        )
    if row_count != entries.input_row_count:  # Polars' iterator ends silently if a reader fails.
        raise InputError(
            t"{Parameter('data')} changed while it was being read, or is damaged. Use an intact copy."
        )


def add_row_ids(frame: Frame) -> Frame:
    """Add the column `row`, which increases in input order. Except on Spark, it is the row's index."""
    native = frame.to_native()
    if frame.implementation.is_polars():
        native = native.with_row_index("row")
    elif frame.implementation.is_duckdb():
        native = native.project('*, row_number() OVER () - 1 AS "row"')
    elif frame.implementation.is_spark_like():
        native = native.selectExpr("*", "monotonically_increasing_id() AS row")
    else:
        native = collect_to_polars(frame).lazy().with_row_index("row")
    return nw.from_native(native)  # type: ignore[no-any-return]


def iter_row_chunks(frame: Frame, *, may_be_reordered: bool) -> Iterator[pl.DataFrame]:
    """Yield the rows of a frame from `add_row_ids`, with their indices in the input as `row`.

    `may_be_reordered` is whether the frame has a window function, after which only Polars keeps the order.
    """
    chunk_size = min(MAX_CHUNK_SIZE, _CELLS_PER_CHUNK // len(frame.collect_schema()))
    if frame.implementation.is_polars():
        yield from frame.to_native().collect_batches(chunk_size=chunk_size, engine="streaming")
        return
    native = (frame.sort("row") if may_be_reordered else frame).to_native()
    is_duckdb, start = frame.implementation.is_duckdb(), 0
    for chunk in _split_into_chunks(_iter_duckdb(native) if is_duckdb else _iter_spark(native), chunk_size):
        yield chunk.with_columns(row=pl.int_range(start, start := start + chunk.height))


def _iter_duckdb(relation: Any) -> Iterator[pl.DataFrame]:
    """Read through Arrow's C interface, which does not need pyarrow."""
    return iter(pl.scan_arrow_c_stream(relation).collect_batches(engine="streaming"))


def _iter_spark(frame: Any) -> Iterator[pl.DataFrame]:
    """Fetch one partition at a time. Unlike `mapInArrow`, this needs no Python on the executors."""
    schema = collect_to_polars(nw.from_native(frame.limit(0))).schema
    for rows in batched(frame.toLocalIterator(), _SPARK_ROWS_PER_BATCH, strict=False):
        columns = dict(zip(schema, zip(*rows, strict=True), strict=True))
        for name, dtype in schema.items():
            if isinstance(dtype, pl.Datetime) and dtype.time_zone:  # Spark returns naive local times.
                columns[name] = tuple(value and value.astimezone(UTC) for value in columns[name])
        yield pl.DataFrame(columns, schema)


def _split_into_chunks(chunks: Iterable[pl.DataFrame], chunk_size: int) -> Iterator[pl.DataFrame]:
    """Yield chunks of exactly `chunk_size` rows, except for the last."""
    pending: pl.DataFrame | None = None
    for chunk in chunks:
        pending = chunk if pending is None else pending.vstack(chunk)
        while pending.height >= chunk_size:
            yield pending.head(chunk_size)
            pending = pending.slice(chunk_size)
    if pending is not None and pending.height:
        yield pending
