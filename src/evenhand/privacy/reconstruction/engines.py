"""Counting of reports inside lazy Polars, DuckDB or Spark. Only the counts are collected."""

import math
from collections.abc import Callable, Mapping

import narwhals.stable.v2 as nw
import numpy as np

from evenhand.dataset.arrays import FloatArray, IntArray, UserArray, UserFrame
from evenhand.dataset.columns import Factor, factorize_column
from evenhand.dataset.frames import count_rows_by_key, select_aliased_columns, to_narwhals_frame
from evenhand.errors import InputError
from evenhand.privacy.mechanisms.mechanism import Mechanism
from evenhand.privacy.mechanisms.noise import AdditiveNoise
from evenhand.privacy.reconstruction.counts import compute_bin_starts

# Above this number, reports are binned in the engine, which is slower.
_MAX_FETCHED_COMBINATIONS = 2_000_000
_MAX_GRID_COORDINATE = 1e15  # outside every grid, and an exact integer in every engine


def count_distinct_reports(
    data: UserFrame,
    columns: Mapping[str, Mechanism],
    factorize: Callable[[UserArray, str], Factor] = factorize_column,
) -> tuple[list[IntArray], FloatArray]:
    """Return the observed combinations of report indices and the row count of each.

    Real numbers are rounded to their grid, and binned if there are several columns, before counting.
    Otherwise there would be nearly as many combinations as rows. `factorize` encodes the other reports.
    """
    keys = [f"r{axis}" for axis in range(len(columns))]
    frame = select_aliased_columns(
        to_narwhals_frame(data, list(columns)), dict(zip(keys, columns, strict=True))
    )
    schema = frame.collect_schema()
    is_within_fetch_limit = (
        math.prod(len(mechanism.reports) for mechanism in columns.values()) <= _MAX_FETCHED_COMBINATIONS
    )
    bin_starts = [None] * len(keys) if is_within_fetch_limit else compute_bin_starts(list(columns.values()))
    for key, (name, mechanism), starts in zip(keys, columns.items(), bin_starts, strict=True):
        if not isinstance(mechanism, AdditiveNoise):
            continue
        if not schema[key].is_numeric():
            raise InputError(
                t"Column {name!r} must be numeric; got the type {schema[key]}. Cast it first.",
                parameter="data",
            )
        # Spark's floor returns an integer, so infinity is clipped here and rejected later.
        coordinate = mechanism.to_grid_coordinates(nw.col(key).cast(nw.Float64).fill_nan(None))
        column = nw.when(~coordinate.is_null()).then(
            coordinate.clip(-_MAX_GRID_COORDINATE, _MAX_GRID_COORDINATE).floor().cast(nw.Int64)
        )
        frame = frame.with_columns(column.alias(key))
        if starts is not None:
            frame = frame.with_columns(_build_binning_expression(nw.col(key), mechanism, starts).alias(key))
    factors, row_counts = count_rows_by_key(frame.to_native(), keys)
    indices = []
    for (name, mechanism), factor in zip(columns.items(), factors, strict=True):
        reports: Factor | FloatArray
        if isinstance(mechanism, AdditiveNoise):
            steps = np.array(factor.values, dtype=float)
            steps[np.abs(steps) == _MAX_GRID_COORDINATE] *= math.inf
            reports = mechanism.reports[0] + mechanism.step * steps
        else:
            reports = factorize(factor.values, name)
        index = mechanism.encode_reports(reports, allow_missing=True, name=name)
        indices.append(index[factor.codes])
    return indices, row_counts


def _build_binning_expression(column: nw.Expr, mechanism: Mechanism, starts: IntArray) -> nw.Expr:
    """Map each valid report to the first report of its bin. Invalid reports are unchanged."""
    support_mask = np.append(mechanism.table.any(axis=0), False)
    edges = np.union1d(starts, np.flatnonzero(np.diff(support_mask)) + 1).tolist()

    def build_binary_search(edges: list[int]) -> nw.Expr:
        # A binary search keeps the expression shallow. A lookup table is slow in DuckDB.
        if len(edges) == 1:
            return nw.lit(edges[0], nw.Int64) if support_mask[edges[0]] else column
        midpoint = len(edges) // 2
        return (
            nw.when(column >= edges[midpoint])
            .then(build_binary_search(edges[midpoint:]))
            .otherwise(build_binary_search(edges[:midpoint]))
        )

    return build_binary_search([-1, *edges])
