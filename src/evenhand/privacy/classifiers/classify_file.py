"""Classification of a file of reports: one pass estimates the prior, and a second writes the classes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Literal

import numpy as np
import polars as pl

from evenhand.dataset.arrays import FloatArray
from evenhand.errors import InputError
from evenhand.io.writers import escape_formula, validate_output_path, write_table
from evenhand.privacy.classifiers.decisions import (
    FittedRule,
    ReportIndices,
    fit_global_decision,
    fit_nearest_record,
    fit_step_class,
)
from evenhand.privacy.classifiers.rules import RuleTable
from evenhand.privacy.reconstruction.report_file import ReportFile
from evenhand.progress import progress

_MAX_IN_MEMORY_BYTES = 1 << 26  # larger reports are spooled to a temporary file


@dataclass(frozen=True)
class ClassifiedFile:
    """The row counts of `classify_file`.

    Attributes
    ----------
    row_count : int
        The number of rows read and written.
    incomplete_row_count : int
        The number of rows that lack a report which the rule reads, and were classified from their other
        reports.
    """

    row_count: int
    incomplete_row_count: int


def classify_file(
    source: ReportFile,
    rule: RuleTable,
    output: Path,
    *,
    method: Literal["global-decision", "step-class", "nearest-record"] = "global-decision",
    include_all_probabilities: bool = False,
    other_inputs: Sequence[Path] = (),
) -> ClassifiedFile:
    """Write every row and cell of a file, with its `class` and that class's `probability`.

    Parameters
    ----------
    source : ReportFile
        The reports, with their scheme.
    rule : RuleTable
        The class of each true record.
    output : Path
        The output file, which is written atomically.
    method : {"global-decision", "step-class", "nearest-record"}, default="global-decision"
        Whether to assign the most probable class, the class of each column's most probable value, or the
        class of the nearest record.
    include_all_probabilities : bool, default=False
        Whether to add a column for each class too, such as `probability_C1`.
    other_inputs : sequence of Path, default=()
        Additional input files that the output must not overwrite.

    Returns
    -------
    ClassifiedFile
        The number of rows.
    """
    inputs = [*source.table.paths, *other_inputs]
    validate_output_path(output, inputs, kind="table")
    added_columns = [
        "class",
        "probability",
        *(f"probability_{name}" for name in rule.classes if include_all_probabilities),
    ]
    if conflicting_columns := [
        source.table.resolve_column_name(name) for name in added_columns if source.table.has_column(name)
    ]:
        raise InputError(
            t"{source.path} already has a column {conflicting_columns[0]!r}, which the output would "
            t"replace. Rename it.",
            parameter="file",
        )

    if not source.table.height:
        raise InputError(t"{source.path} has no rows to classify.", parameter="file")
    with SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES) as spool:
        reports = _SpooledReports(source, rule, spool)
        with progress("estimating the prior"):
            if method == "nearest-record":
                fitted_rule = fit_nearest_record(source.scheme, rule)
            elif method == "step-class":
                fitted_rule = fit_step_class(source.scheme, rule, reports)
            else:
                fitted_rule = fit_global_decision(source.scheme, rule, reports)

    class_names = rule.classes.tolist()
    if output.suffix.lower() not in (".parquet", ".pq"):
        class_names = [escape_formula(name) if isinstance(name, str) else name for name in class_names]
    write_table(
        _iter_classified_batches(source, fitted_rule, pl.Series(class_names), added_columns),
        output,
        inputs=inputs,
    )
    return ClassifiedFile(source.table.height, reports.incomplete_row_count)


class _SpooledReports:
    """A file's report indices at two bytes each, for repeated iteration without reparsing."""

    def __init__(self, source: ReportFile, rule: RuleTable, spool: IO[bytes]) -> None:
        self._column_names, self._spool, self._batch_byte_counts = list(source.scheme), spool, []
        self.incomplete_row_count = 0
        for _, reports in source.iter_batches():
            self.incomplete_row_count += int(
                (np.min([reports[name] for name in rule.columns], axis=0) < 0).sum()
            )
            self._batch_byte_counts.append(
                spool.write(np.array([reports[name] for name in self._column_names], np.int16).data)
            )

    def __iter__(self) -> Iterator[ReportIndices]:
        self._spool.seek(0)
        for byte_count in self._batch_byte_counts:
            columns = np.frombuffer(self._spool.read(byte_count), np.int16).reshape(
                len(self._column_names), -1
            )
            yield dict(zip(self._column_names, columns.astype(np.intp), strict=True))


def _iter_classified_batches(
    source: ReportFile, fitted_rule: FittedRule, class_names: pl.Series, added_columns: list[str]
) -> Iterator[pl.DataFrame]:
    for rows, reports in source.iter_batches():
        probabilities = fitted_rule.predict_probabilities(reports)
        class_indices = (
            probabilities.argmax(axis=1)
            if fitted_rule.value_estimates is None
            else fitted_rule.predict_class_indices(reports)
        )
        probabilities = probabilities.round(6)
        columns: list[pl.Series | FloatArray] = [
            class_names.gather(class_indices),
            probabilities[np.arange(len(class_indices)), class_indices],
            *probabilities.T,
        ]
        yield rows.with_columns(
            pl.Series(name, column) for name, column in zip(added_columns, columns, strict=False)
        )
