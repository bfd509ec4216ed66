"""Reading of reports from a file, with errors that locate an invalid report."""

from bisect import bisect_left
from collections.abc import Iterator
from os import PathLike

import polars as pl

from evenhand.dataset.arrays import FloatArray, IntArray
from evenhand.dataset.columns import factorize_cells
from evenhand.dataset.randomized_names import add_randomized_suffix
from evenhand.errors import InputError
from evenhand.io.file_table import FileTable
from evenhand.io.raw_table import make_row_count_error
from evenhand.privacy.mechanisms.noise import AdditiveNoise
from evenhand.privacy.mechanisms.scheme import Scheme
from evenhand.privacy.reconstruction.engines import count_distinct_reports


class ReportFile:
    """A file of reports, opened for the columns of a scheme.

    Parameters
    ----------
    path : str or path
        The input file. Each column of the scheme must be present with or without the suffix that `randomize`
        adds.
    scheme : Scheme
        The scheme that randomized the reports.
    encoding, totals_check
        As in `FileTable.open`.
    """

    def __init__(
        self,
        path: str | PathLike[str],
        scheme: Scheme,
        *,
        encoding: str | None = None,
        totals_check: bool = True,
    ) -> None:
        candidate_headers = {name: (add_randomized_suffix(name), name) for name in scheme}
        self.path, self.scheme = path, scheme
        self.table = FileTable.open(
            path, list(candidate_headers.values()), encoding=encoding, totals_check=totals_check
        )
        self._headers = {
            name: self.table.resolve_column_name(candidates) for name, candidates in candidate_headers.items()
        }

    @property
    def warnings(self) -> list[str]:
        """The warnings about the input that a command must print."""
        messages = list(self.table.warnings)
        has_only_reports = all(name in self._headers.values() for name in self.table.columns if name.strip())
        if self.table.first_blank_row_location and has_only_reports:
            messages.append(
                f"Blank rows, the first at {self.table.first_blank_row_location}, "
                f"were skipped. Write NA "
                "in those that are people without a report."
            )
        return messages

    def count_distinct_reports(self, names: list[str]) -> tuple[list[IntArray], FloatArray]:
        """Return the observed combinations of reports in `names` and the row count of each."""
        columns = {self._headers[name]: self.scheme[name] for name in names}
        try:
            indices, row_counts = self.table.run_query(
                lambda frame: count_distinct_reports(frame, columns, factorize_cells),
                **self._group_headers_by_type(names),
            )
        except InputError:
            # Counts have no line numbers, so scan the rows to raise the error with its location.
            for _ in self.iter_batches():
                pass
            raise
        if row_counts.sum() != self.table.height:
            raise make_row_count_error(str(self.path), self.table.height, int(row_counts.sum()))
        return indices, row_counts

    def iter_batches(self) -> Iterator[tuple[pl.DataFrame, dict[str, IntArray]]]:
        """Yield batches of rows, each with its report indices as in `Scheme.encode_reports`."""
        row_offset = 0
        for rows, parsed_columns in self.table.iter_batches(**self._group_headers_by_type(list(self.scheme))):
            indices = {
                name: self._encode_reports(name, parsed_columns[header], row_offset)
                for name, header in self._headers.items()
            }
            yield rows, indices
            row_offset += rows.height

    def _encode_reports(self, name: str, reports: pl.Series, row_offset: int) -> IntArray:
        def encode_slice(report_slice: pl.Series, location: str = name) -> IntArray:
            # The reader has already parsed numeric reports.
            column = report_slice if self._is_numeric(name) else factorize_cells(report_slice, name)
            return self.scheme[name].encode_reports(column, allow_missing=True, name=location)

        def has_invalid_prefix(row_index: int) -> bool:
            try:
                encode_slice(reports[: row_index + 1])
            except InputError:
                return True
            return False

        try:
            return encode_slice(reports)
        except InputError:
            row_index = bisect_left(range(len(reports)), True, key=has_invalid_prefix)
            encode_slice(
                reports[row_index : row_index + 1],
                f"{self.table.locate_row(row_offset + row_index)}, column {reports.name!r}",
            )
            raise

    def _is_numeric(self, name: str) -> bool:
        return isinstance(self.scheme[name], AdditiveNoise)

    def _group_headers_by_type(self, names: list[str]) -> dict[str, list[str]]:
        """Return the `numbers` and `texts` arguments of `FileTable` methods for `names`."""
        return {
            "numbers": [self._headers[name] for name in names if self._is_numeric(name)],
            "texts": [self._headers[name] for name in names if not self._is_numeric(name)],
        }
