"""Access to frames in their own engine (lazy Polars, DuckDB or Spark). Only small results are collected."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
lazy import polars as pl

from evenhand.dataset.arrays import FloatArray, UserFrame
from evenhand.dataset.columns import Factor, factorize_column, make_nested_values_error
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter

type Frame = nw.LazyFrame[UserFrame]


def to_narwhals_frame(data: UserFrame, names: Sequence[object]) -> Any:
    """Wrap `data` as a narwhals frame, and check that it has the columns `names`."""
    frame = nw.from_native(data, pass_through=True)
    if not isinstance(frame, nw.DataFrame | nw.LazyFrame):
        raise InputError(
            t"{Parameter('data')} must be a pandas, Polars, Arrow, DuckDB or Spark frame; got a "
            t"{type(data).__name__}."
        )
    schema = frame.collect_schema()
    column_names = schema.names()
    for name in names:
        if not isinstance(name, str | int):
            raise InputError(t"With {Parameter('data')}, give columns by name; got a {type(name).__name__}.")
        if name not in column_names:
            close_matches = get_close_matches(str(name), [str(column) for column in column_names], n=1)
            hint = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
            raise InputError(
                t"{Parameter('data')} has no column {name!r}.{hint} Its columns are "
                t"{format_values(column_names, 50)}."
            )
        if schema[name].is_nested():
            raise make_nested_values_error(name)
    return frame


def select_aliased_columns(frame: Any, columns: Mapping[str, str]) -> Frame:
    """Select `columns` under their aliases. Spark reads a dot in an unquoted name as a field access."""
    if frame.implementation.is_spark_like():
        native = frame.to_native()
        quoted = {alias: "`" + source_name.replace("`", "``") + "`" for alias, source_name in columns.items()}
        selected = native.select([native[source_name].alias(alias) for alias, source_name in quoted.items()])
        return nw.from_native(selected)  # type: ignore[no-any-return]
    if frame.implementation.is_polars():  # `pl.col` reads "*" and "^...$" as patterns.
        native = frame.to_native().lazy()
        names = native.collect_schema().names()
        selected = native.select(**{alias: pl.nth(names.index(name)) for alias, name in columns.items()})
        return nw.from_native(selected)  # type: ignore[no-any-return]
    if frame.implementation.is_duckdb():  # Its column expression "*" selects every column.
        names = frame.to_native().columns
        projection = ", ".join(f"#{names.index(name) + 1} AS {alias}" for alias, name in columns.items())
        return nw.from_native(frame.to_native().project(projection))  # type: ignore[no-any-return]
    return frame.lazy().select(**{alias: nw.col(source_name) for alias, source_name in columns.items()})  # type: ignore[no-any-return]


def collect_to_polars(frame: Frame) -> pl.DataFrame:
    """Collect a small result as a Polars frame."""
    if frame.implementation.is_polars():
        native_frame: pl.LazyFrame = frame.to_native()
        return native_frame.collect(engine="streaming")
    if frame.implementation.is_duckdb():
        return pl.DataFrame(frame.to_native())  # Arrow's C interface does not need pyarrow.
    try:
        return frame.collect(backend="polars").to_polars()
    except ModuleNotFoundError as error:
        raise InputError(
            t"Reading this type of frame requires a missing package ({error}). Install it.",
            parameter="data",
        ) from error


def count_rows_by_key(frame: UserFrame, keys: Sequence[str]) -> tuple[list[Factor], FloatArray]:
    """Return the combinations of `keys` that occur, as one factor per key, and the row count of each."""
    key_by_alias = {f"c{index}": key for index, key in enumerate(keys)}
    counts = collect_to_polars(
        select_aliased_columns(to_narwhals_frame(frame, keys), key_by_alias)
        .group_by(list(key_by_alias))
        .agg(size=nw.len())
    )
    return [
        factorize_column(counts[alias], source_name) for alias, source_name in key_by_alias.items()
    ], to_float64_array(counts["size"])


def to_float64_array(series: pl.Series) -> FloatArray:
    return np.asarray(series.cast(float).to_numpy(), dtype=np.float64)
