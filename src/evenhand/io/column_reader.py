"""Lookup of a table's columns by name, and queries that read them as numbers or as stored."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager

import polars as pl

from evenhand.errors import InputError
from evenhand.io.header_detection import (
    ColumnSelector,
    deduplicate_names,
    find_column_indices,
    make_missing_column_error,
)
from evenhand.io.number_parsing import (
    AMBIGUOUS_SEPARATOR_PATTERN,
    MixedCurrencyError,
    cast_to_float,
    infer_number_parser,
)
from evenhand.io.raw_table import (
    RawTable,
    get_column_key,
    is_string_dtype,
    make_row_count_error,
)
from evenhand.progress import progress

CELLS_PER_BATCH = 2_000_000  # trades memory against the number of calls


class ColumnReader:
    """A reader of the columns of a `RawTable`. It infers each column's number format once."""

    def __init__(self, source_name: str, raw_table: RawTable) -> None:
        self.columns = deduplicate_names(raw_table.column_names)
        self._source_name, self._raw_table = source_name, raw_table
        self._primary_columns = self.columns  # excludes the columns joined from a second file
        self._column_indices: dict[ColumnSelector, int] = {}
        self._number_parsers: dict[str, pl.Expr] = {}  # by key, for columns of formatted numbers

    @property
    def height(self) -> int:
        """The number of rows."""
        return self._raw_table.height

    @property
    def uses_decimal_comma(self) -> bool:
        """Whether the file's locale may use a comma as the decimal mark."""
        return self._raw_table.uses_decimal_comma

    def has_column(self, selector: ColumnSelector) -> bool:
        """Check whether the header contains the column, ignoring case."""
        return bool(find_column_indices(self._raw_table.column_names, selector))

    def resolve_column_name(self, selector: ColumnSelector) -> str:
        """Return the header's spelling of a column name."""
        return self.columns[self._resolve_column_index(selector)]

    def is_numeric_column(self, name: str) -> bool:
        """Check whether every cell of a column parses as a number.

        Text such as "Prefer not to say" makes the column non-numeric. The decimal mark is then unknown, so a
        cell such as 45.000 is rejected if the file's locale allows a point as the thousands separator.
        """
        if self.run_query(pl.LazyFrame.collect_schema, texts=[name])[name] == pl.Boolean:
            return False
        try:
            self.run_query(lambda rows: rows.max().collect(engine="streaming"), numbers=[name])
        except MixedCurrencyError:
            raise
        except InputError:
            if not self._raw_table.uses_decimal_comma:
                return False
            is_ambiguous = (
                pl.col(name).cast(pl.String).str.strip_chars().str.contains(AMBIGUOUS_SEPARATOR_PATTERN)
            )
            ambiguous_rows = self.run_query(
                lambda rows: rows.with_row_index("\0row").filter(is_ambiguous).head(1).collect(), texts=[name]
            )
            if ambiguous_rows.height:
                row_index, cell = ambiguous_rows.row(0)
                raise InputError(
                    t"{self.locate_row(row_index)}, column {name!r}: "
                    t"{cell!r} may have a decimal mark or a thousands "
                    t"separator. Save the column without thousands separators."
                ) from None
            return False
        return True

    def locate_row(self, row_index: int) -> str:
        """Format the source location of a 0-based row index, such as "data.csv, line 12"."""
        return self._raw_table.locate_row(row_index)

    def run_query[T](
        self,
        query: Callable[[pl.LazyFrame], T],
        *,
        numbers: Sequence[str] = (),
        texts: Sequence[str] = (),
    ) -> T:
        """Run a Polars query on some columns.

        Parameters
        ----------
        query : callable
            Takes a lazy frame of the columns, with the requested names, and collects its result. It is
            called a second time if a numeric column contains formatted numbers.
        numbers : sequence of str, default=()
            The columns to read as Float64 (Float32 if stored so), null where missing.
        texts : sequence of str, default=()
            The columns to read with their stored type.

        Returns
        -------
        object
            What `query` returns.
        """
        with translate_read_errors(self._source_name), progress("reading the rows"):
            numeric_keys = {self._resolve_column_key(name) for name in numbers}
            if self._raw_table.uses_decimal_comma:
                self._infer_number_parsers(numbers)
            unformatted_keys = (
                numeric_keys
                - self._number_parsers.keys()
                - {self._resolve_column_key(name) for name in texts}
            )
            try:
                frame = self._raw_table.scan_rows(unformatted_keys)
                return query(frame.select(self._build_column_expressions(frame, numbers, texts)))
            except pl.exceptions.ComputeError, pl.exceptions.InvalidOperationError:
                if not self._infer_number_parsers(numbers):
                    raise
            frame = self._raw_table.scan_rows(())
            return query(frame.select(self._build_column_expressions(frame, numbers, texts)))

    def iter_batches(
        self, *, numbers: Sequence[str] = (), texts: Sequence[str] = ()
    ) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
        """Yield the rows in order, and raise `InputError` if the reader returns too few or too many.

        Parameters
        ----------
        numbers : sequence of str, default=()
            The columns to read as Float64 (Float32 if stored so), null where missing.
        texts : sequence of str, default=()
            The columns to read with their stored type.

        Yields
        ------
        all_columns : polars.DataFrame
            Every column of the primary file, unmodified. There is at least one batch.
        requested_columns : polars.DataFrame
            The same rows' `numbers` and `texts`, with the requested names.
        """
        self._validate_columns_readable(range(len(self._primary_columns)))
        with (
            translate_read_errors(self._source_name),
            progress("processing the rows", self.height) as task,
        ):
            frame = self._raw_table.scan_rows(())
            if columns_to_parse := [
                name
                for name in numbers
                if is_string_dtype(frame.collect_schema()[self._resolve_column_key(name)])
            ]:
                # A yielded batch cannot be retried, so number formats are inferred before the first one.
                self.run_query(
                    lambda rows: rows.select(pl.all().max()).collect(engine="streaming"),
                    numbers=columns_to_parse,
                )
            expressions = self._build_column_expressions(frame, numbers, texts, is_validated=True)
            batch_size = max(1000, CELLS_PER_BATCH // max(8, len(self.columns)))
            # collect_batches is unstable, and ends without an error when a reader panics.
            for batch in frame.collect_batches(chunk_size=batch_size, engine="streaming"):
                task.done += batch.height
                yield self._split_batch(batch, expressions)
            if task.done != self.height:
                raise make_row_count_error(self._source_name, self.height, task.done)
            if not task.done:
                yield self._split_batch(frame.clear().collect(), expressions)

    def _validate_columns_readable(self, column_indices: Iterable[int]) -> None:
        for column_index in column_indices:
            if column_index in self._raw_table.column_errors:
                raise InputError(self._raw_table.column_errors[column_index])

    def _split_batch(
        self, batch: pl.DataFrame, expressions: list[pl.Expr]
    ) -> tuple[pl.DataFrame, pl.DataFrame]:
        primary_frame = batch[:, : len(self._primary_columns)]
        primary_frame.columns = self._primary_columns
        return primary_frame, batch.select(expressions)

    def _resolve_column_key(self, selector: ColumnSelector) -> str:
        return get_column_key(self._resolve_column_index(selector))

    def _resolve_column_index(self, selector: ColumnSelector) -> int:
        if selector not in self._column_indices:
            indices = find_column_indices(self._raw_table.column_names, selector) or find_column_indices(
                self.columns, selector
            )
            if not indices:
                raise make_missing_column_error(self._raw_table.column_names, selector, self._source_name)
            self._validate_columns_readable(indices)
            for duplicate_index in indices[1:]:
                self._validate_duplicate_columns(indices[0], duplicate_index)
            self._column_indices[selector] = indices[0]
        return self._column_indices[selector]

    def _validate_duplicate_columns(self, first_index: int, second_index: int) -> None:
        is_different = (
            pl.col(get_column_key(first_index))
            .cast(pl.String)
            .ne_missing(pl.col(get_column_key(second_index)).cast(pl.String))
        )
        with translate_read_errors(self._source_name):
            differing_rows = (
                self._raw_table.scan_rows(())
                .with_row_index("row")
                .filter(is_different)
                .select("row")
                .head(1)
                .collect()
            )
        if differing_rows.height:
            raise InputError(
                t"{self.locate_row(differing_rows.item())}: "
                t"columns {first_index + 1} and {second_index + 1} are both named "
                t"{self._raw_table.column_names[first_index]!r}, "
                t"and differ here. Rename or remove one of them."
            )

    def _build_column_expressions(
        self,
        frame: pl.LazyFrame,
        numeric_columns: Sequence[str],
        text_columns: Sequence[str],
        is_validated: bool = False,
    ) -> list[pl.Expr]:
        schema = frame.collect_schema()
        expressions = {
            name: pl.col(self._resolve_column_key(name)) for name in (*numeric_columns, *text_columns)
        }
        for name in expressions:
            column, dtype = expressions[name], schema[self._resolve_column_key(name)]
            if name not in numeric_columns:
                if dtype.is_nested():
                    raise InputError(
                        t"{self._source_name}: {name!r} has type {dtype}. Specify a column of scalars."
                    )
                continue
            if self._resolve_column_key(name) in self._number_parsers:
                column = self._number_parsers[self._resolve_column_key(name)]
            elif is_string_dtype(dtype):
                # After validation, only surrounding whitespace remains to be removed.
                text = column.cast(pl.String)
                column = cast_to_float(text.str.strip_chars() if is_validated else text)
            elif not dtype.is_numeric() and dtype not in (pl.Boolean, pl.Null):
                raise InputError(t"{self._source_name}: {name!r} has type {dtype}. Specify a numeric column.")
            elif dtype != pl.Float32:
                column = column.cast(pl.Float64)
            expressions[name] = column.fill_nan(None)
        return [column.alias(name) for name, column in expressions.items()]

    def _infer_number_parsers(self, numeric_columns: Sequence[str]) -> bool:
        """Infer the number format of each text column that has no parser. Return whether there was any."""
        frame, initial_parser_count = self._raw_table.scan_rows(()), len(self._number_parsers)
        for name in numeric_columns:
            column = self._resolve_column_key(name)
            if column not in self._number_parsers and is_string_dtype(frame.collect_schema()[column]):

                def locate_cell(row_index: int, name: str = name) -> str:
                    return f"{self.locate_row(row_index)}, column {self.resolve_column_name(name)!r}"

                self._number_parsers[column] = infer_number_parser(
                    frame.select(column), locate_cell, self._raw_table.uses_decimal_comma
                )
        return len(self._number_parsers) > initial_parser_count


@contextmanager
def translate_read_errors(source_name: str) -> Generator[None]:
    """Convert the exceptions of the operating system and of Polars to `InputError`."""
    try:
        yield
    except OSError as error:
        raise InputError(t"Cannot read {source_name}: {error.strerror or error}.") from None
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise InputError(
            t"Cannot read {source_name}: {str(error).partition('\n')[0][:300]}. "
            t"If it is corrupt or truncated, "
            t"export it again; files read together must have the same columns and types."
        ) from error
