"""Resolution of a path to data files, and parsing of Hive partition directories."""

import glob
import os
import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from evenhand.errors import InputError

PARQUET_MAGIC = b"PAR1"  # the first and the last bytes of every Parquet file
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# Table formats whose directories contain obsolete or uncommitted files, which only the log identifies.
_TRANSACTION_LOG_FORMATS = {
    "_delta_log": ("a Delta table", "polars.scan_delta"),
    "metadata/*.metadata.json*": ("an Iceberg table", "polars.scan_iceberg"),
    ".hoodie": ("a Hudi table", "Spark"),
    "_spark_metadata": ("the output of a Spark stream", "Spark"),
}


class FileSet(NamedTuple):
    """The sorted data files, the root directory, and the files under it that are not data."""

    paths: list[Path]
    root: Path
    skipped_paths: list[Path]

    def parse_partition_values(self, file: Path) -> dict[str, str | None]:
        """Parse the partition directories of `file` below `root`, such as `sex=F`, into column values."""
        pairs = (
            segment.split("=", 1) for segment in file.relative_to(self.root).parts[:-1] if "=" in segment[1:]
        )
        return {unquote(name): None if value == _HIVE_NULL else unquote(value) for name, value in pairs}


def find_files(path: Path) -> FileSet:
    """Resolve `path` to one file, a directory's Parquet files, or a glob pattern's matches."""
    if path.is_file():
        return FileSet([path], path.parent, [])
    if path.is_dir():
        is_parquet_by_path = {file: _is_parquet_candidate(file) for file in sorted(_walk_directory(path))}
        skipped_paths = [file for file, is_data in is_parquet_by_path.items() if not is_data]
        file_set = FileSet(
            [file for file, is_data in is_parquet_by_path.items() if is_data], path, skipped_paths
        )
        if not file_set.paths:
            raise InputError(t"The directory {path} contains no Parquet files. Specify a file in it.")
    elif path.exists():
        raise InputError(
            t"{path} is a pipe or a device, but input is read more than once. Save it to a file first."
        )
    else:
        file_set = _expand_glob(path)
    _validate_no_transaction_log(file_set.paths)
    return file_set


def _expand_glob(pattern: Path) -> FileSet:
    root = Path(*takewhile(lambda segment: not re.search(r"[*?[]", segment), pattern.parent.parts))
    matches = map(Path, glob.glob(str(pattern), recursive=True))  # noqa: PTH207
    matched_files = sorted({file for file in matches if file.is_file()})
    if not matched_files:
        raise InputError(t"There is no file {pattern}. Check the path.")
    data_files = [
        file for file in matched_files if not any(map(_is_metadata_name, file.relative_to(root).parts[:-1]))
    ]
    return FileSet(data_files or matched_files, root, [])


def _walk_directory(directory: Path) -> Iterator[Path]:
    def raise_error(error: OSError) -> None:
        # By default os.walk treats an unreadable directory as empty.
        raise error

    visited_paths: set[str] = set()
    for parent, subdirectories, file_names in os.walk(directory, onerror=raise_error, followlinks=True):
        if (real_path := os.path.realpath(parent)) in visited_paths:
            raise InputError(
                t"{directory} reaches {real_path} twice, through a symlink. Remove it, or use a glob pattern."
            )
        visited_paths.add(real_path)
        subdirectories[:] = [name for name in subdirectories if not _is_metadata_name(name)]
        yield from (Path(parent, name) for name in file_names if not _is_metadata_name(name))


def _is_metadata_name(name: str) -> bool:
    """Check for the prefixes with which Spark and similar tools mark metadata files."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _is_parquet_candidate(path: Path) -> bool:
    """Check the suffix and both magic numbers. One suffices, so a corrupt file is rejected, not skipped."""
    if path.suffix.lower() in (".parquet", ".parq", ".pq"):
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        leading_bytes = file.read(4)
        file.seek(max(0, path.stat().st_size - 4))
        return PARQUET_MAGIC in (leading_bytes, file.read(4))


def _validate_no_transaction_log(files: list[Path]) -> None:
    data_directories = {Path(os.path.realpath(parent)) for parent in {file.parent for file in files}}
    ancestors = {
        directory
        for parent in {data_directory.parent for data_directory in data_directories}
        for directory in (parent, *parent.parents)
    }
    for directory in sorted(data_directories | ancestors, key=str):
        for log_pattern, (format_name, reader) in _TRANSACTION_LOG_FORMATS.items():
            # A table can have thousands of folders, and a Path for each try would take longer than the try.
            if os.access(f"{directory}/{log_pattern.partition('/')[0]}", os.F_OK) and any(
                directory.glob(log_pattern)
            ):
                raise InputError(
                    t"{directory} is {format_name}, "
                    t"whose files may contain rows that were since changed or removed. "
                    t"Read it with {reader}, and save the rows as Parquet or pass them to evenhand in Python."
                )
