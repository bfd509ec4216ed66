"""Atomic writers that match the format to the suffix and never overwrite an input."""

import csv
import gzip
import io
import os
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import IO, BinaryIO, Literal, cast

lazy import polars as pl
lazy from polars.io.plugins import register_io_source

from evenhand.errors import InputError
from evenhand.io.atomic_write import open_atomically
from evenhand.io.value_normalization import FORMATTED_NUMBER_REGEX
lazy from evenhand.io.excel_writer import write_worksheet

type FilePath = str | PathLike[str]
type OutputKind = Literal["table", "worksheet", "page", "report", "json", "sql", "javascript"]

_PARQUET_SUFFIXES = (".parquet", ".pq")
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".gz", ".csv.gz", ".tsv.gz", ".txt.gz", *_PARQUET_SUFFIXES)
# The valid suffixes of each kind of output, and the hint for an invalid one.
_SUFFIXES_BY_KIND: dict[OutputKind, tuple[tuple[str, ...], str]] = {
    "table": (_TABLE_SUFFIXES, "tables are written as .csv, .tsv, .csv.gz, .tsv.gz or .parquet"),
    "worksheet": ((*_TABLE_SUFFIXES, ".xlsx"), "these rows are written as .csv, .tsv, .xlsx or .parquet"),
    "page": ((".html", ".htm"), "pages are written as .html, which a browser can print to PDF"),
    "report": (
        (".html", ".htm", ".xlsx"),
        "reports are written as .html, which a browser can print to PDF, or as .xlsx",
    ),
    "json": ((".json", ".txt"), "this is written as .json"),
    "sql": ((".sql", ".txt"), "this is written as .sql"),
    "javascript": ((".js", ".mjs", ".txt"), "this is written as .js"),
}


def validate_output_path(
    path: FilePath, inputs: Iterable[FilePath] = (), *, kind: OutputKind | None = None
) -> None:
    """Validate an output path. Commands call this before any work.

    Parameters
    ----------
    path : str or path
        The output file, which must be writable.
    inputs : iterable of str or path, default=()
        The files that are read. The output may not be one of them.
    kind : {"table", "worksheet", "page", "report", "json", "sql", "javascript"}, default=None
        The kind of output. The suffix of another format is rejected; a name without a suffix is accepted.
        With None, the suffix is not checked.

    Examples
    --------
    >>> validate_output_path("audit.pdf", kind="page")  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    evenhand.errors.InputError: Cannot write audit.pdf: pages are written as .html, ...
    """
    path = Path(path)
    if kind is not None:
        suffixes, hint = _SUFFIXES_BY_KIND[kind]
        if _get_format_suffix(path) not in ("", *suffixes):
            raise InputError(t"Cannot write {path}: {hint}. Change the suffix.")
    try:
        if path.exists():
            if not path.is_file():
                raise InputError(t"Cannot write {path}: it is a directory or a device. Specify a file.")
            if any(Path(source).exists() and path.samefile(source) for source in inputs):
                raise InputError(t"{path} is an input, and would be overwritten. Write to another file.")
        directory = Path(os.path.realpath(path)).parent
        if not directory.is_dir():
            raise InputError(t"Cannot write {path}: there is no directory {path.parent}. Create it first.")
        if not os.access(directory, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
            raise InputError(t"Cannot write {path}: permission denied. Write to another path.")
    except OSError as error:
        raise _make_write_error(path, error) from None


def write_text(
    text: str, path: FilePath, *, inputs: Iterable[FilePath] = (), kind: OutputKind | None = None
) -> None:
    """Write UTF-8 text atomically.

    Parameters
    ----------
    text : str
        The file's content.
    path : str or path
        The file to write.
    inputs : iterable of str or path, default=()
        The input files. The output overwrites none of them, and gets no wider permissions.
    kind : {"table", "worksheet", "page", "report", "json", "sql", "javascript"}, default=None
        The kind of output, which the suffix must match. With None, the suffix is not checked.
    """
    with _open_output(Path(path), inputs, kind) as file:
        file.write(text.encode())


def write_bytes(content: bytes, path: FilePath, *, inputs: Iterable[FilePath] = ()) -> None:
    """Write binary content as `write_text` writes text. The caller validates the suffix."""
    with _open_output(Path(path), inputs, None) as file:
        file.write(content)


def write_table(
    batches: Iterable[pl.DataFrame],
    path: FilePath,
    *,
    inputs: Iterable[FilePath],
    kind: Literal["table", "worksheet"] = "table",
) -> None:
    """Stream batches of rows to a file atomically.

    Parameters
    ----------
    batches : iterable of polars.DataFrame
        The rows, with the same columns in each batch.
    path : str or path
        The file to write: Parquet for `.parquet` or `.pq`, else CSV. `.tsv` has tabs, and `.gz` is gzipped.
    inputs : iterable of str or path
        The input files. The output overwrites none of them, and gets no wider permissions.
    kind : {"table", "worksheet"}, default="table"
        A worksheet is meant for a spreadsheet. It may also be `.xlsx`, and its text cannot run as a formula.
    """
    path = Path(path)
    suffix = _get_format_suffix(path)
    with _open_output(path, inputs, kind) as file:
        try:
            if suffix in _PARQUET_SUFFIXES:
                _write_parquet(iter(batches), file)
            elif suffix == ".xlsx":
                write_worksheet(batches, file)
            else:
                _write_csv(batches if kind == "table" else map(_escape_formulas, batches), file, suffix)
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
            hint = "" if suffix in _PARQUET_SUFFIXES else " A .parquet file can store any column."
            raise InputError(t"Cannot write {path}: {str(error).splitlines()[0]}.{hint}") from error


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    r"""Format rows as CSV in which no string can run as a formula or start a new row.

    Parameters
    ----------
    rows : iterable of iterables
        The header and then the rows. Numbers are written as they are, and None as a blank.

    Returns
    -------
    str
        The rows, each ended by a newline.

    Examples
    --------
    >>> format_csv([["group", "gap"], ["=1+1", -0.5], ["a\rb", None]])
    'group,gap\n\'=1+1,-0.5\n"a\rb",\n'
    """
    lines = []
    for row in rows:
        line = io.StringIO()
        # The writer quotes only the line breaks that are in its own terminator, so it is given both.
        writer = csv.writer(line, lineterminator="\r\n")
        writer.writerow(escape_formula(cell) if isinstance(cell, str) else cell for cell in row)
        lines.append(line.getvalue().removesuffix("\r\n") + "\n")
    return "".join(lines)


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text[:1] in ("\t", "\r") else text


def _escape_formulas(batch: pl.DataFrame) -> pl.DataFrame:
    """Apply `escape_formula` to the column names, and to the text that is not a number such as -5."""
    columns = {}
    for column in batch:
        values = column
        if column.dtype in (pl.String, pl.Categorical, pl.Enum):
            values = column.alias("text").cast(pl.String)
            formulas = values.filter(values.str.contains(r"^\s*[=+@-]|^[\t\r]")).unique()
            values = values.replace(
                {
                    text: escape_formula(text)
                    for text in formulas
                    if not FORMATTED_NUMBER_REGEX.fullmatch(text)
                }
            )
        columns[escape_formula(column.name)] = values
    return pl.DataFrame(columns)


def _get_format_suffix(path: Path) -> str:
    """Return the suffix that implies a format, such as `.csv.gz`. A name such as `gap-0.05` has none."""
    suffix_match = re.search(
        r"(\.[a-z][a-z0-9]*)?\.gz$|\.(7z|[a-z][a-z0-9]*)$", path.name.lower().lstrip(".")
    )
    return suffix_match[0] if suffix_match else ""


def _write_csv(batches: Iterable[pl.DataFrame], file: BinaryIO, suffix: str) -> None:
    separator = "\t" if suffix.startswith(".tsv") else ","
    with ExitStack() as stack:
        stream: IO[bytes] = file
        if suffix.endswith(".gz"):
            gzip_file = gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0)
            stream = cast(IO[bytes], stack.enter_context(gzip_file))
        for index, batch in enumerate(batches):
            # A single empty cell would produce a blank line, which readers drop.
            null_value = "NA" if batch.width == 1 else ""
            batch.write_csv(stream, include_header=index == 0, separator=separator, null_value=null_value)


def _write_parquet(batches: Iterator[pl.DataFrame], file: BinaryIO) -> None:
    first_batch = next(batches, pl.DataFrame())
    source_errors: list[BaseException] = []
    input_row_count = 0

    def iter_batches(*_: object) -> Iterator[pl.DataFrame]:
        nonlocal input_row_count
        try:
            for batch in chain([first_batch], batches):
                input_row_count += batch.height
                yield batch
        except BaseException as error:  # Polars would wrap it in another exception type
            source_errors.append(error)

    # register_io_source is unstable, so the written row count is verified.
    register_io_source(iter_batches, schema=first_batch.schema).sink_parquet(file, engine="streaming")
    if source_errors:
        raise source_errors[0]
    file.seek(0)
    written_row_count = pl.scan_parquet(file).select(pl.len()).collect().item()
    if written_row_count != input_row_count or next(batches, None) is not None:
        raise OSError(f"only the first {written_row_count:,} rows were written")


@contextmanager
def _open_output(path: Path, inputs: Iterable[FilePath], kind: OutputKind | None) -> Generator[BinaryIO]:
    sources = [Path(source) for source in inputs]
    validate_output_path(path, sources, kind=kind)
    try:
        with open_atomically(Path(os.path.realpath(path)), sources) as file:
            yield file
    except OSError as error:
        raise _make_write_error(path, error) from None


def _make_write_error(path: Path, error: OSError) -> InputError:
    return InputError(t"Cannot write {path}: {error.strerror or error}. Write to another path.")
