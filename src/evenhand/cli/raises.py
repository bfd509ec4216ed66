"""`evenhand raises`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter
lazy import polars as pl

from evenhand.cli.command import GROUPS_HELP, LIMITS_HELP, OUTPUT_HELP, create_help_group, define_command
from evenhand.cli.console import print_message
from evenhand.cli.option_types import RequiredRepeatedOption, parse_number
from evenhand.cli.payroll_input import NON_PAYROLL_FLAGS, select_payroll_kwargs
from evenhand.cli.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from evenhand.cli.report_flags import DEFAULT_REPORT_FLAGS, ReportFlags
from evenhand.cli.shared_flags import (
    DEFAULT_GROUP_FLAGS,
    DEFAULT_ROW_FLAGS,
    CommandInput,
    GroupFlags,
    RowFlags,
)
from evenhand.errors import InputError
from evenhand.progress import progress
lazy from evenhand.io.file_table import FileTable
lazy from evenhand.io.writers import validate_output_path, write_table
lazy from evenhand.pay.api import plan_raises
lazy from evenhand.pay.raise_plan import ADDED_COLUMNS

_REGRESSION_FLAG = Parameter(group=create_help_group("Regression"))
_LIMIT_FLAG = Parameter(group=LIMITS_HELP)


@define_command(
    examples=[
        "evenhand raises staff.csv --group sex --pay pay --adjust job --target-gap 2% -o raises.xlsx",
        "evenhand raises staff.csv --group sex --pay pay --adjust job --budget 250000 --max-raise 10%",
    ],
    # Raises would reveal the groups that a second file keeps apart.
    unsupported_flags=(*NON_PAYROLL_FLAGS, "--groups-file", "--on", "--allow-absent-people"),
)
def raises(
    file: Path,
    /,
    *,
    pay: str,
    adjust: RequiredRepeatedOption,
    hours: str | None = None,
    strategy: Literal["furthest-below", "least-cost"] = "furthest-below",
    groups: GroupFlags = DEFAULT_GROUP_FLAGS,
    reference: Annotated[str | None, Parameter(group=GROUPS_HELP)] = None,
    target_gap: Annotated[str | None, _LIMIT_FLAG] = None,
    budget: Annotated[float | None, _LIMIT_FLAG] = None,
    max_raise: Annotated[str | None, _LIMIT_FLAG] = None,
    output: Annotated[Path | None, Parameter(name=["--output", "-o"], group=OUTPUT_HELP)] = None,
    prefix: Annotated[str, Parameter(group=OUTPUT_HELP)] = "",
    reporting: ReportFlags = DEFAULT_REPORT_FLAGS,
    rows: RowFlags = DEFAULT_ROW_FLAGS,
    log: Annotated[bool, _REGRESSION_FLAG] = True,
    functional_form: Annotated[Literal["flexible", "linear"], _REGRESSION_FLAG] = "flexible",
    reading: ReadOptions = DEFAULT_READ_OPTIONS,
) -> int:
    """Propose raises that bring an adjusted pay gap to a target, or as far as a budget allows.

    Nobody's pay falls, and no raise passes the pay that is expected for a member of the reference group.

    Parameters
    ----------
    file
        A CSV, TSV, xlsx or Parquet file with one row for each employee. With --person, a repeated id is an
        error.
    pay
        The column of pay.
    adjust
        A legitimate factor that determines the expected pay, such as the job. It can be repeated.
    hours
        The column of hours, or of fractions of full time, by which pay is divided.
    strategy
        Raise first those who are furthest below their expected pay, or minimize the cost.
    reference
        The group whose pay the others are raised towards. The default is one labeled as men, such as M.
    target_gap
        The largest adjusted gap that may remain: `0.02` or `2%`. With --no-log, a number is an amount of pay.
    budget
        The largest sum of the raises.
    max_raise
        The largest raise, relative to the employee's pay: `0.1` or `10%`.
    output
        The CSV, xlsx or Parquet file to write: every input row and cell, then `expected_pay`, `raise_amount`,
        `new_pay` and `reason`.
    prefix
        A prefix for those four columns, if the file already has one of them.
    log
        Model the logarithm of pay, so that gaps are in percent.
    functional_form
        Whether a numeric factor may have a curved effect.
    """
    target = None if target_gap is None else parse_number("--target-gap", target_gap, "a number such as 0.02")
    with progress(f"Planning raises for {file.name}"):
        command_input = CommandInput(file, [pay, *adjust, *([hours] if hours else [])], groups, rows, reading)
        reporting.validate(command_input.paths)
        if output is not None:
            _validate_output(output, prefix, command_input, reporting.report)
        plan = plan_raises(
            pay,
            adjust=adjust,
            hours=hours,
            reference=reference,
            target_gap=target_gap if target_gap and target_gap.rstrip().endswith("%") else target,
            budget=budget,
            max_raise=max_raise
            if max_raise is None
            else parse_number("--max-raise", max_raise, "0.1 or 10%"),
            strategy="least_cost" if strategy == "least-cost" else "furthest_below",
            log=log,
            functional_form=functional_form,
            title=reporting.title,
            min_cell=reporting.min_cell,
            **select_payroll_kwargs(command_input),
        )
        if output is not None:
            added_columns = plan.to_frame().select(pl.col(list(ADDED_COLUMNS)).name.prefix(prefix))
            batches = _append_columns(command_input.table, added_columns)
            write_table(batches, output, inputs=command_input.paths, kind="worksheet")
    command_input.emit_result(plan, reporting, {"Pay": pay, "Hours": hours})
    print_message("To list each employee's raise, add --output." if output is None else f"Wrote {output}.")
    return 0


def _validate_output(output: Path, prefix: str, command_input: CommandInput, report: Path | None) -> None:
    validate_output_path(output, command_input.paths, kind="worksheet")
    if report is not None and report.resolve() == output.resolve():
        raise InputError(
            t"--report and --output are the same file, {output}. Use different paths.", parameter="output"
        )
    for name in ADDED_COLUMNS:
        if command_input.table.has_column(prefix + name):
            raise InputError(
                t"The file already has a column {prefix + name!r}. Set --prefix to rename the added columns.",
                parameter="prefix",
            )


def _append_columns(table: FileTable, columns: pl.DataFrame) -> Iterator[pl.DataFrame]:
    offset = 0
    for batch, _ in table.iter_batches():
        yield batch.hstack(columns.slice(offset, batch.height))
        offset += batch.height
