"""Randomization of a file, such that neither the output nor an error discloses a true value."""

import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from string.templatelib import Template

import polars as pl

from evenhand.dataset.columns import factorize_cells
from evenhand.dataset.leakage import LeakageDetector
from evenhand.dataset.randomized_names import add_randomized_suffix, find_matching_name
from evenhand.errors import InputError
from evenhand.io.file_table import FileTable
from evenhand.io.writers import validate_output_path, write_table
from evenhand.messages import Parameter, format_text, join_series
from evenhand.privacy.mechanisms.disclosure import Disclosure, KeptColumnSample
from evenhand.privacy.mechanisms.noise import AdditiveNoise
from evenhand.privacy.mechanisms.row_order import RunsTest, describe_sorted_rows
from evenhand.privacy.mechanisms.sampling import sample_report_indices
from evenhand.privacy.mechanisms.scheme import Scheme
from evenhand.privacy.mechanisms.shuffling import shuffle_batches

_MAX_ALL_NULL_ROWS = 20  # a longer column with no values indicates a faulty export

_QUOTED_TEXT_PATTERN = re.compile(
    r"""(sheet |column |encoding )?(?<!\w)(['"`])((?:\\.|(?!\2).)*)(?:\2(?!\w)|$)"""
)
_PARTITION_VALUE_PATTERN = re.compile(r"(?<==)[^/\\=]*(?=[/\\])")  # as in people/sex=Female/0.parquet


@dataclass(frozen=True)
class RandomizedFile:
    """The result of `randomize_file`.

    Attributes
    ----------
    row_count : int
        The number of rows read and written.
    kept_columns : list of str
        The columns that were copied, as the header spells them.
    warnings : list of str
        Warnings about the input, and about what the output discloses.
    """

    row_count: int
    kept_columns: list[str]
    warnings: list[str]


def randomize_file(
    path: Path,
    scheme: Scheme,
    output: Path,
    *,
    keep: Sequence[str] = (),
    shuffle: bool = False,
    accept_disclosure: bool = False,
    other_inputs: Sequence[Path] = (),
    encoding: str | None = None,
    totals_check: bool = True,
) -> RandomizedFile:
    """Write the randomized reports of a file's rows.

    Parameters
    ----------
    path : Path
        The table of true values.
    scheme : Scheme
        The mechanism of each column.
    output : Path
        The output file, which is written atomically.
    keep : sequence of str, default=()
        The columns to copy unchanged. A column of the scheme, or a near copy of one, is an error.
    shuffle : bool, default=False
        Whether to write the rows in random order. Otherwise an order that discloses a value is an error.
    accept_disclosure : bool, default=False
        Whether a disclosure by the row order, by an id's order, by some levels of a kept column or by a
        combination of kept columns is a warning instead of an error.
    other_inputs : sequence of Path, default=()
        Additional input files that the output must not overwrite.
    encoding, totals_check
        As in `FileTable.open`.

    Returns
    -------
    RandomizedFile
        The number of rows, and the warnings.
    """
    for name in keep:
        if (sensitive_column := find_matching_name(name, scheme.input_mechanisms)) is not None:
            raise _make_disclosure_error(name, sensitive_column)
    requested_columns = [*scheme.input_mechanisms, *keep]
    with _sanitize_errors(requested_columns):
        table = FileTable.open(path, requested_columns, encoding=encoding, totals_check=totals_check)
    _validate_no_ambiguous_blank_rows(table, scheme)
    inputs = [*table.paths, *other_inputs]
    validate_output_path(output, inputs, kind="table")

    kept_columns = list(dict.fromkeys(map(table.resolve_column_name, keep)))
    randomizer = _TableRandomizer(
        table, scheme, kept_columns, preserves_order=not shuffle, accept_disclosure=accept_disclosure
    )
    batches = randomizer.iter_batches()
    if shuffle:
        batches = shuffle_batches(batches, table.height * (len(kept_columns) + len(scheme)))
    write_table(batches, output, inputs=inputs)
    input_warnings = [_sanitize_message(warning, requested_columns) for warning in table.warnings]
    return RandomizedFile(randomizer.row_count, kept_columns, [*input_warnings, *randomizer.warnings])


def _validate_no_ambiguous_blank_rows(table: FileTable, scheme: Scheme) -> None:
    """Reject a blank row if every column is nullable, because that row could be a person."""
    nullable_columns = [
        table.resolve_column_name(name)
        for name, m in scheme.input_mechanisms.items()
        if m.missing_value_index is not None
    ]
    if table.first_blank_row_location and all(
        name in nullable_columns for name in table.columns if name.strip()
    ):
        raise InputError(
            t"{table.first_blank_row_location} is blank, and could be a person who did not answer. Write NA "
            t"in such rows or add an id column, and delete the rows that are not people.",
            parameter="file",
        )


class _TableRandomizer:
    """One pass over a table that samples the reports and tests what the output discloses."""

    def __init__(
        self,
        table: FileTable,
        scheme: Scheme,
        kept_columns: list[str],
        *,
        preserves_order: bool,
        accept_disclosure: bool,
    ) -> None:
        self._table, self._scheme, self._kept_columns, self.row_count = table, scheme, kept_columns, 0
        self._preserves_order, self._accept_disclosure = preserves_order, accept_disclosure
        self._input_mechanisms = scheme.input_mechanisms
        self._sample = KeptColumnSample(self._input_mechanisms, table.height)
        self.warnings: list[str] = []
        self._runs_tests = {
            name: RunsTest(len(mechanism.values)) for name, mechanism in self._input_mechanisms.items()
        }
        self._detectors = {
            (column, name): LeakageDetector(mechanism.values, mechanism.missing_value_index)
            for column in kept_columns
            for name, mechanism in self._input_mechanisms.items()
        }

    def iter_batches(self) -> Iterator[pl.DataFrame]:
        """Yield the output rows. A disclosure raises after the last batch, which discards the output."""
        possible_reports = {
            name: pl.Series(add_randomized_suffix(name), mechanism.reports.tolist(), strict=False)
            for name, mechanism in self._scheme.items()
        }
        for rows, true_values in self._read_batches():
            value_indices = {}
            for name, mechanism in self._input_mechanisms.items():
                value_indices[name] = mechanism.encode_values(
                    factorize_cells(true_values[name], name),
                    name=f"Column {name!r}",
                    format_location=self._format_location,
                )
                self._runs_tests[name].add_batch(value_indices[name])
                for column in self._kept_columns:
                    self._detectors[column, name].add_batch(rows[column], value_indices[name])
            columns = [rows[column] for column in self._kept_columns]
            if columns:
                self._sample.add_batch(pl.DataFrame(columns), value_indices)
            for name, combined_indices in self._scheme.combine_value_indices(value_indices).items():
                columns.append(
                    possible_reports[name].gather(
                        sample_report_indices(self._scheme[name].weights, combined_indices, None)
                    )
                )
            self.row_count += rows.height
            yield pl.DataFrame(columns)
        self._validate_input_not_empty()
        self._validate_kept_columns()
        if self._preserves_order:
            self._validate_row_order()

    def _validate_kept_columns(self) -> None:
        disclosures = []
        for (column, name), detector in self._detectors.items():
            if detector.is_copy():
                raise _make_disclosure_error(column, name)
            if detector.is_strong_proxy(ordered=isinstance(self._input_mechanisms[name], AdditiveNoise)):
                disclosures.append(Disclosure((column,), name, is_copy=False))
        proxied_columns = {disclosure.sensitive_column for disclosure in disclosures}
        if self._kept_columns:
            disclosures += (
                disclosure
                for disclosure in self._sample.find_disclosures()
                if disclosure.is_copy or disclosure.sensitive_column not in proxied_columns
            )
        for disclosure in disclosures:
            names = join_series(map(repr, disclosure.kept_columns), len(disclosure.kept_columns))
            subject = t"The combination of {names}" if len(disclosure.kept_columns) > 1 else t"Column {names}"
            if disclosure.is_copy:
                self._report_disclosure(
                    t"{subject} discloses true values of {disclosure.sensitive_column!r}.",
                    t"Omit a column from {Parameter('keep')}, or use random ids or coarser values",
                )
            else:
                self.warnings.append(
                    format_text(t"Warning: {subject} is a strong proxy of {disclosure.sensitive_column!r}.")
                )

    def _validate_row_order(self) -> None:
        for name, runs_test in self._runs_tests.items():
            if runs_test.is_sorted():
                self._report_disclosure(
                    describe_sorted_rows(name),
                    t"Set {Parameter('shuffle', True)} to write the rows in random order",
                )

    def _report_disclosure(self, cause: Template, remedy: Template) -> None:
        """Raise an error, or record a warning if the user accepts disclosures."""
        if not self._accept_disclosure:
            raise InputError(t"{cause} {remedy}, or accept this with {Parameter('accept_disclosure', True)}.")
        self.warnings.append(format_text(t"Warning: {cause}"))

    def _validate_input_not_empty(self) -> None:
        """Reject an export that lost its rows or a column, since the original may be deleted next."""
        if not self.row_count:
            raise InputError(
                "The file has no rows to randomize. Check how it was exported.", parameter="file"
            )
        for name, mechanism in self._input_mechanisms.items():
            null_count = (
                0
                if mechanism.missing_value_index is None
                else self._runs_tests[name].counts[mechanism.missing_value_index]
            )
            if null_count == self.row_count > _MAX_ALL_NULL_ROWS:
                raise InputError(
                    t"Column {name!r} has no answer in any of its {self.row_count:,} rows. Check how the "
                    t"file was exported, or remove the column from the scheme.",
                    parameter="file",
                )

    def _read_batches(self) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
        numeric_columns = [
            name
            for name, m in self._input_mechanisms.items()
            if all(type(v) in (int, float) for v in m.values)
        ]
        text_columns = [name for name in self._input_mechanisms if name not in numeric_columns]
        with _sanitize_errors([*self._input_mechanisms, *self._kept_columns]):
            yield from self._table.iter_batches(numbers=numeric_columns, texts=text_columns)

    def _format_location(self, row_in_batch: int) -> str:
        return _PARTITION_VALUE_PATTERN.sub("[hidden]", self._table.locate_row(self.row_count + row_in_batch))


def _make_disclosure_error(column: str, sensitive_column: str) -> InputError:
    return InputError(
        t"{Parameter('keep', column)} would disclose the true values of {sensitive_column!r}. Omit that "
        t"column."
    )


@contextmanager
def _sanitize_errors(column_names: list[str]) -> Generator[None]:
    """Mask the cell values that reader errors quote, for example if a row is taken as the header."""
    try:
        yield
    except InputError as error:
        parts = [
            _sanitize_message(part, column_names) if isinstance(part, str) else part for part in error.message
        ]
        raise InputError(Template(*parts), parameter=error.parameter) from None


def _sanitize_message(message: str, column_names: list[str]) -> str:
    """Mask all quoted text except `column_names`, and the values in partition directory names."""

    def mask_quoted_value(match: re.Match[str]) -> str:
        has_name_prefix, text = match[1], match[3]
        return match[0] if has_name_prefix or text in column_names else "[hidden]"

    hint = "Check its header row; cells are not shown here."
    message = re.sub(r"(Did you mean|Its columns are) .*", hint, message)
    message = re.sub(r" \(it starts with .*\)", "", message)
    return _PARTITION_VALUE_PATTERN.sub("[hidden]", _QUOTED_TEXT_PATTERN.sub(mask_quoted_value, message))
