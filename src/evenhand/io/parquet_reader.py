"""The reader for a Parquet file or a partitioned dataset."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from evenhand.errors import InputError
from evenhand.io.file_discovery import PARQUET_MAGIC, FileSet
from evenhand.io.header_detection import ColumnSelector, find_header
from evenhand.io.raw_table import RawTable, get_column_key, make_row_count_error

_FILE_PATH_COLUMN = "\x1ffile"  # the control character avoids a collision with a user's column
_SIGNATURE_LENGTH = 16
_BINARY_BYTE_REGEX = re.compile(rb"[\x00-\x08\x0e-\x1f]")


def is_parquet(path: Path) -> bool:
    """Check for the leading magic number, followed by binary data or matched by the trailing one.

    The leading one is insufficient, since a CSV header can start with `PAR1`.
    """
    with path.open("rb") as file:
        leading_bytes = file.read(_SIGNATURE_LENGTH)
        if not leading_bytes.startswith(PARQUET_MAGIC):
            return False
        file.seek(-len(PARQUET_MAGIC), os.SEEK_END)
        return file.read() == PARQUET_MAGIC or bool(_BINARY_BYTE_REGEX.search(leading_bytes))


def read_parquet(source_name: str, file_set: FileSet, columns: Sequence[ColumnSelector]) -> RawTable:
    """Read the files as one table, with the columns of their partition directories."""
    if invalid_file := next((file for file in file_set.paths if not is_parquet(file)), None):
        raise InputError(
            t"{invalid_file} is corrupt or is not Parquet, "
            t"and only Parquet files are read together. Export it "
            t"again, or specify one file."
        )
    base_frame = _scan_files(file_set.paths)
    stored_schema = base_frame.collect_schema()
    partitions = _build_partition_frame(file_set, stored_schema.names())
    _, names = find_header([(None, [*stored_schema, *partitions.columns])], columns, source_name)
    frame = _scan_with_partitions(file_set.paths, partitions) if partitions.width else base_frame
    frame = frame.rename({name: get_column_key(index) for index, name in enumerate(names)})

    height = _get_metadata_row_count(base_frame)
    frame = _enforce_row_count(frame, height, source_name)

    def locate_row(row_index: int) -> str:
        for file in file_set.paths:
            file_row_count = _get_metadata_row_count(_scan_files([file]))
            if row_index < file_row_count:
                break
            row_index -= file_row_count
        return f"{file}, row {row_index + 1}"

    warnings = []
    if skipped_paths := file_set.skipped_paths:
        warnings.append(
            f"Files in {source_name} that are not Parquet, and were not read: "
            f"{len(skipped_paths):,}, as {skipped_paths[0]}."
        )
    return RawTable(names, lambda numeric_keys: frame, locate_row, height, warnings=warnings)


def _scan_files(paths: Sequence[Path], file_column: str | None = None) -> pl.LazyFrame:
    # Hive partitioning would also read directories above the root, and convert 02134 to 2134.
    return pl.scan_parquet(
        _to_posix_paths(paths), glob=False, hive_partitioning=False, include_file_paths=file_column
    )


def _to_posix_paths(paths: Sequence[Path]) -> list[str]:
    """Convert `paths` to the format that Polars returns on every platform."""
    return [path.absolute().as_posix() for path in paths]


def _get_metadata_row_count(frame: pl.LazyFrame) -> int:
    """Return the row count from the files' footers, without reading data pages."""
    return int(frame.select(pl.len()).collect().item())


def _enforce_row_count(frame: pl.LazyFrame, expected_count: int, source_name: str) -> pl.LazyFrame:
    """Wrap `frame` so that a complete scan fails unless it returns `expected_count` rows.

    With a corrupt footer, Polars can return fewer rows without an error. A query's input rows are not
    observable, so a marker row is appended, and its index is validated when it is filtered out.
    """

    def validate_marker_position(marker_position: pl.Series) -> pl.Series:
        for actual_count in marker_position.drop_nulls():
            if actual_count != expected_count:
                raise make_row_count_error(source_name, expected_count, actual_count)
        return marker_position.is_null()

    marker = pl.DataFrame(schema=frame.collect_schema()).clear(1).lazy().with_columns(is_marker=True)
    marked_frame = pl.concat([frame.with_columns(is_marker=False), marker]).with_row_index("position")
    marker_position = pl.when("is_marker").then("position")
    validated_mask = marker_position.map_batches(validate_marker_position, pl.Boolean, is_elementwise=True)
    # Polars skips a branch that no row of a batch takes, so most batches avoid the Python call.
    return marked_frame.filter(pl.when("is_marker").then(validated_mask).otherwise(True)).drop(
        "position", "is_marker"
    )


def _build_partition_frame(file_set: FileSet, stored_columns: list[str]) -> pl.DataFrame:
    """Build a frame of partition values with one row per file, omitting `stored_columns`."""
    rows = [file_set.parse_partition_values(path) for path in file_set.paths]
    names = [
        name for name in dict.fromkeys(name for row in rows for name in row) if name not in stored_columns
    ]
    for path, row in zip(file_set.paths, rows, strict=True):
        if missing_names := [name for name in names if name not in row]:
            raise InputError(
                t"{path} is in no directory named {missing_names[0]}=..., "
                t"unlike the other files. Move it into one, "
                t"or out of the table."
            )
    return pl.DataFrame(
        [_infer_partition_dtype(pl.Series(name, [row[name] for row in rows], pl.String)) for name in names]
    )


def _infer_partition_dtype(strings: pl.Series) -> pl.Series:
    """Cast `strings` to numbers or dates if every value survives a round trip."""
    candidates = (
        strings.cast(pl.Int64, strict=False),
        strings.cast(pl.Float64, strict=False),
        strings.str.to_date("%Y-%m-%d", strict=False),
    )
    return next((candidate for candidate in candidates if candidate.cast(pl.String).equals(strings)), strings)


def _scan_with_partitions(paths: list[Path], partitions: pl.DataFrame) -> pl.LazyFrame:
    """Scan all files at once and look up partition values by path, which is faster than separate scans."""
    posix_paths = _to_posix_paths(paths)
    partition_columns = [
        pl.col(_FILE_PATH_COLUMN).replace_strict(posix_paths, values).alias(values.name)
        for values in partitions
    ]
    return (
        _scan_files(paths, file_column=_FILE_PATH_COLUMN)
        .with_columns(partition_columns)
        .drop(_FILE_PATH_COLUMN)
    )
