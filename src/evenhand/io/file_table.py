"""An input table, opened for the columns that a command requires."""

import hashlib
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from os import PathLike
from pathlib import Path

import polars as pl

from evenhand.errors import InputError
from evenhand.io.absent_people import AbsentPeople
from evenhand.io.column_reader import ColumnReader, translate_read_errors
from evenhand.io.csv_reader import read_delimited
from evenhand.io.file_discovery import FileSet, find_files
from evenhand.io.header_detection import (
    ColumnSelector,
    find_column_indices,
)
from evenhand.io.id_join import count_absent_people, join_by_id
from evenhand.io.non_data_rows import validate_no_total_rows, validate_no_units_row
from evenhand.io.parquet_reader import is_parquet, read_parquet
from evenhand.io.raw_table import (
    RawTable,
)
from evenhand.io.row_filters import (
    Condition,
    filter_table,
    parse_condition,
)
from evenhand.io.text_decoding import BLOCK_SIZE
from evenhand.messages import Parameter
from evenhand.progress import progress
lazy from evenhand.io.excel_reader import read_workbook

type FilePath = str | PathLike[str]

_EXCEL_MAGIC_BYTES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # xlsx and xls


class FileTable(ColumnReader):
    """A streamed CSV or TSV file (optionally gzipped), workbook, or Parquet file, directory or glob.

    Attributes
    ----------
    columns : list of str
        The header's names. A repeated name is followed by `_2`, `_3`.
    paths : list of Path
        The input files.
    unmatched_row_count : int
        After `open_with_groups`, the number of rows whose id is not in `groups_file`.
    excluded_row_count : int
        After `filter_rows`, the number of excluded rows.
    warnings : list of str
        Messages about the input that a command must print.
    first_blank_row_location : str or None
        The location of the first row that was dropped because each of its cells is blank.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = Path(directory, "scores.csv")
    ...     _ = path.write_text("Year;Sex;Score\\n2023;F;0,5\\n2024;M;85%\\n")
    ...     table = FileTable.open(path, ["sex", "score"]).filter_rows(["year=2024"])
    ...     frame = table.run_query(pl.LazyFrame.collect, numbers=["score"], texts=["sex"])
    ...     frame.rows(), table.excluded_row_count
    ([(0.85, 'M')], 1)
    """

    def __init__(
        self, source_name: str, paths: list[Path], raw_table: RawTable, unmatched_row_count: int = 0
    ) -> None:
        super().__init__(source_name, raw_table)
        self.paths = paths
        self.unmatched_row_count, self.excluded_row_count = unmatched_row_count, 0
        self._unfiltered: FileTable | None = None
        self._join_inputs: tuple[FileTable, FileTable, str] | None = None  # the two tables and the id column
        self.warnings = list(raw_table.warnings)
        self.first_blank_row_location = raw_table.first_blank_row_location

    @property
    def unfiltered(self) -> FileTable:
        """The table before any `filter_rows`."""
        return self._unfiltered or self

    @classmethod
    def open(
        cls,
        path: FilePath,
        columns: Sequence[ColumnSelector],
        *,
        encoding: str | None = None,
        totals_check: bool = True,
    ) -> FileTable:
        """Open a file, using the first row that contains `columns` as its header.

        Parameters
        ----------
        path : str or path
            A CSV, TSV, xlsx or Parquet file, or a directory or glob of Parquet. The suffix is ignored.
        columns : sequence of str or tuple of str
            The columns that the header must have, in any letter case. A tuple lists alternatives, of which
            the first match is used.
        encoding : str, default=None
            The encoding of a CSV file. The default is UTF-8.
        totals_check : bool, default=True
            Whether to reject a row that appears to contain totals, averages or units.

        Returns
        -------
        FileTable
            The table. Its rows are counted and validated, but not loaded.
        """
        path = Path(path)
        with translate_read_errors(str(path)), progress("opening the file"):
            file_set = find_files(path)
            raw_table = _read_raw_table(str(path), file_set, columns, encoding)
            if totals_check:
                validate_no_units_row(raw_table)
                indices = {
                    index for item in columns for index in find_column_indices(raw_table.column_names, item)
                }
                validate_no_total_rows(raw_table, sorted(indices))
        table = cls(str(path), file_set.paths, raw_table)
        for selector in columns:
            table.resolve_column_name(selector)
        return table

    @classmethod
    def open_with_groups(
        cls,
        path: FilePath,
        columns: Sequence[ColumnSelector],
        groups: Sequence[ColumnSelector],
        *,
        groups_file: FilePath | None = None,
        on: str | None = None,
        encoding: str | None = None,
        totals_check: bool = True,
    ) -> FileTable:
        """Open a file whose sensitive attributes may be in a second file.

        Parameters
        ----------
        path : str or path
            The file of rows, in any format that `open` reads.
        columns : sequence of str or tuple of str
            The columns needed. One that the file lacks is taken from `groups_file`.
        groups : sequence of str or tuple of str
            The columns of groups. One that both files have is taken from `groups_file`.
        groups_file : str or path, default=None
            A file with one row for each person. With None, everything is read from `path`.
        on : str, default=None
            The column of ids that both files have. It is required with `groups_file`.
        encoding : str, default=None
            The encoding of both files, where they are CSV. The default is UTF-8.
        totals_check : bool, default=True
            Whether to reject a row that appears to contain totals, averages or units.

        Returns
        -------
        FileTable
            The rows of `path` in their order. Its `unmatched_row_count` counts those that `groups_file`
            lacks.
        """
        if groups_file is None and on is None:
            return cls.open(path, [*columns, *groups], encoding=encoding, totals_check=totals_check)
        if groups_file is None or on is None:
            raise InputError(
                t"{Parameter('groups_file')} and {Parameter('on')} must be specified together: the second "
                t"file, and the id column that both files contain."
            )
        group_table = cls.open(groups_file, [on], encoding=encoding, totals_check=totals_check)
        joined_columns = [selector for selector in groups if group_table.has_column(selector)] or list(groups)
        primary_columns = [
            selector
            for selector in columns
            if selector not in groups and not group_table.has_column(selector)
        ]
        table = cls.open(path, [on, *primary_columns], encoding=encoding, totals_check=totals_check)
        joined_columns += [
            selector
            for selector in (*groups, *columns)
            if selector not in joined_columns and not table.has_column(selector)
        ]
        return table._join_groups(group_table, on, joined_columns)

    def filter_rows(self, conditions: Sequence[str]) -> FileTable:
        """Select the rows that satisfy `conditions`.

        Parameters
        ----------
        conditions : sequence of str
            Each is `COL=VALUES`, `COL!=VALUES`, or a comparison with a number or an ISO 8601 date, such as
            `COL>=2010`. The `=` conditions on one column are combined with OR, and all others with AND.
            `VALUES` is a comma-separated list. Values are normalized, and an empty one matches nulls.

        Returns
        -------
        FileTable
            The selected rows. Its `excluded_row_count` counts the others, and its `locate_row` still
            returns the file's line numbers.

        Raises
        ------
        InputError
            If a value after `=` does not occur, or if no row is selected. Neither applies to an empty
            table, and `!=` conditions alone may exclude every row. Also if `=` or a comparison would exclude
            a row only because its cell is blank, unless `COL!=` is among the conditions.
        """
        parsed_conditions = [parse_condition(text) for text in conditions]
        if not conditions or not self.height:
            return self
        conditions_by_column: dict[str, list[Condition]] = {}
        for condition in parsed_conditions:
            conditions_by_column.setdefault(self._resolve_column_key(condition.column), []).append(condition)

        def parse_numbers(name: str) -> pl.Expr:
            self._infer_number_parsers([name])
            return self._build_column_expressions(self._raw_table.scan_rows(()), [name], [])[0]

        with translate_read_errors(self._source_name), progress("filtering the rows"):
            raw_table, unmatched_count = filter_table(
                self._raw_table,
                conditions_by_column,
                parse_numbers,
                has_unmatched_rows=bool(self.unmatched_row_count),
            )
        if not raw_table.height and any(condition.operator != "!=" for condition in parsed_conditions):
            raise InputError(
                t"No row of {self._source_name} satisfies all of {', '.join(conditions)}. "
                t"Remove a {Parameter('where')} condition."
            )
        table = copy(self)
        table._unfiltered = self.unfiltered
        table.warnings = [*self.warnings, *raw_table.warnings]
        table._raw_table, table._number_parsers = raw_table, {}
        table.excluded_row_count = self.excluded_row_count + self.height - raw_table.height
        table.unmatched_row_count = unmatched_count
        return table

    def find_unfiltered_rows(self, row_indices: list[int]) -> list[int]:
        """Convert increasing `row_indices` to those that the rows had before any `filter_rows`."""
        with translate_read_errors(self._source_name):
            return self._raw_table.find_unfiltered_rows(row_indices)

    def count_absent_people(self, groups: Sequence[ColumnSelector]) -> AbsentPeople:
        """Count the people who are only in `groups_file`, by those of `groups` that it contains.

        Rows that `filter_rows` excludes are not absent. Without a groups file, the count is 0.
        """
        if self._join_inputs is None:
            return AbsentPeople()
        table, group_table, on = self._join_inputs
        columns = {
            group_table.resolve_column_name(selector): group_table._resolve_column_index(selector)
            for selector in groups
            if group_table.has_column(selector)
        }
        with translate_read_errors(group_table._source_name), progress("comparing the ids"):
            return count_absent_people(
                table._raw_table,
                table._resolve_column_index(on),
                group_table._raw_table,
                group_table._resolve_column_index(on),
                columns,
            )

    def compute_checksum(self) -> str:
        """Compute the hexadecimal SHA-256 digest of the concatenated input files."""
        digest = hashlib.sha256()
        with translate_read_errors(self._source_name), progress("computing the checksum"):
            for path in self.paths:
                with path.open("rb") as file:
                    while block := file.read(BLOCK_SIZE):
                        digest.update(block)
        return digest.hexdigest()

    def _join_groups(self, group_table: FileTable, on: str, columns: Sequence[ColumnSelector]) -> FileTable:
        joined_indices = list(
            dict.fromkeys(group_table._resolve_column_index(selector) for selector in columns)
        )
        shadowed_indices = {
            index
            for selector in columns
            for index in find_column_indices(self._raw_table.column_names, selector)
        }
        with (
            translate_read_errors(f"{self._source_name} with {group_table._source_name}"),
            progress("joining on the ids"),
        ):
            raw_table, unmatched_count = join_by_id(
                self._raw_table,
                self._resolve_column_index(on),
                shadowed_indices,
                group_table._raw_table,
                group_table._resolve_column_index(on),
                joined_indices,
            )
        raw_table = replace(
            raw_table,
            column_errors=self._raw_table.column_errors,
            first_blank_row_location=self.first_blank_row_location,
        )
        table = FileTable(self._source_name, [*self.paths, *group_table.paths], raw_table, unmatched_count)
        table._primary_columns, table._join_inputs = self._primary_columns, (self, group_table, on)
        table.warnings = [*self.warnings, *group_table.warnings]
        return table


def _read_raw_table(
    source_name: str, file_set: FileSet, columns: Sequence[ColumnSelector], encoding: str | None
) -> RawTable:
    first_path = file_set.paths[0]
    if len(file_set.paths) > 1 or Path(source_name).is_dir() or is_parquet(first_path):
        return read_parquet(source_name, file_set, columns)
    with first_path.open("rb") as file:
        is_workbook = file.read(4) in _EXCEL_MAGIC_BYTES
    if is_workbook:
        return read_workbook(first_path, columns)
    return read_delimited(first_path, columns, encoding)
