"""Loading of single rows from a file or a lazy frame, either all of them or a bounded sample."""

import re
from collections.abc import Callable, Sequence

import narwhals.stable.v2 as nw
import numpy as np
import polars as pl

from evenhand.dataset.columns import factorize_column
from evenhand.dataset.frames import Frame, collect_to_polars, select_aliased_columns
from evenhand.errors import InputError
from evenhand.io.file_table import FileTable
from evenhand.io.value_normalization import FORMATTED_NUMBER_REGEX, normalize_value

MAX_SAMPLED_ROWS = 500_000
MAX_LOADED_ROWS = 10_000_000  # About 2 GB.
_TYPE_INFERENCE_ROWS = 10_000
# A typo must be an error instead of a new category, so a few text values do not make a column categorical.
_MIN_NUMERIC_FRACTION = 0.98
# Every number that `number_parsing` reads, including the infinities that a float column is written with.
_NUMBER_REGEX = re.compile(rf"{FORMATTED_NUMBER_REGEX.pattern}|\s*[+\u2212-]?(?i:inf|infinity)\s*")


def load_file(
    table: FileTable,
    load_frame: Callable[[Frame, list[str]], pl.DataFrame],
    numeric_columns: list[str],
    text_columns: list[str],
    features: Sequence[str],
) -> pl.DataFrame:
    """Load columns of a `FileTable` with `load_frame`. Mostly numeric `features` are read as numbers."""
    numeric_columns = numeric_columns + infer_numeric_columns(
        table, [name for name in features if name not in numeric_columns]
    )
    text_columns = [name for name in text_columns if name not in numeric_columns]
    sampled: pl.DataFrame = table.run_query(
        lambda frame: load_frame(nw.from_native(frame), text_columns + numeric_columns),
        numbers=numeric_columns,
        texts=text_columns,
    )
    return sampled


def infer_numeric_columns(table: FileTable, names: list[str]) -> list[str]:
    """Return the columns among `names` whose first rows are mostly numeric."""
    first_rows = table.run_query(lambda frame: frame.head(_TYPE_INFERENCE_ROWS).collect(), texts=names)
    return [name for name in names if _is_mostly_numeric(first_rows[name])]


def sample_frame(frame: Frame, names: list[str]) -> pl.DataFrame:
    """Collect these columns of a lazy frame, sampling about `MAX_SAMPLED_ROWS` rows if it has more."""
    name_by_alias = {f"c{index}": name for index, name in enumerate(names)}
    frame = select_aliased_columns(frame, name_by_alias)
    fraction = MAX_SAMPLED_ROWS / max(1, collect_to_polars(frame.select(nw.len())).item())
    native = frame.to_native()
    if fraction < 1 and frame.implementation.is_polars():
        native = native.with_row_index().filter(pl.col("index").hash(0) < int(fraction * 2**64)).drop("index")
    elif fraction < 1 and frame.implementation.is_duckdb():
        query = f"select * from sampled using sample {100 * fraction:.12f}% (bernoulli, 0)"
        native = native.query("sampled", query)
    elif fraction < 1:
        native = native.sample(fraction=fraction, seed=0)
    return collect_to_polars(nw.from_native(native)).rename(name_by_alias)


def collect_frame(frame: Frame, names: list[str]) -> pl.DataFrame:
    """Collect these columns of a lazy frame that has at most `MAX_LOADED_ROWS` rows."""
    name_by_alias = {f"c{index}": name for index, name in enumerate(names)}
    frame = select_aliased_columns(frame, name_by_alias)
    validate_loaded_row_count(collect_to_polars(frame.select(nw.len())).item())
    return collect_to_polars(frame).rename(name_by_alias)


def validate_loaded_row_count(row_count: int) -> None:
    """Raise an error if a file or lazy frame has too many rows to load into memory."""
    if row_count > MAX_LOADED_ROWS:
        raise InputError(
            f"This method loads its rows into memory, and accepts at most {MAX_LOADED_ROWS:,} from a file or "
            f"a lazy frame; got {row_count:,}. Use a random sample of about a million people.",
            parameter="data",
        )


def _is_mostly_numeric(column: pl.Series) -> bool:
    if column.dtype.is_numeric():
        return True
    factor = factorize_column(column, "a feature")
    is_numeric = np.array([bool(_NUMBER_REGEX.fullmatch(str(value))) for value in factor.values])
    is_non_null = np.array([normalize_value(value) is not None for value in factor.values])
    return bool(is_numeric[factor.codes].sum() > _MIN_NUMERIC_FRACTION * is_non_null[factor.codes].sum())
