"""`evenhand pay-gap`."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from evenhand.cli.command import GROUPS_HELP, create_help_group, define_command
from evenhand.cli.option_types import RepeatedOption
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
from evenhand.progress import progress
lazy from evenhand.pay.api import report_pay_gap

_ADJUSTMENT_FLAG = Parameter(group=create_help_group("Adjustment"))


@define_command(
    examples=[
        "evenhand pay-gap april.csv --standard uk --group sex --pay pay --hours hours --variable-pay bonus",
        "evenhand pay-gap year.csv --standard eu --group sex --pay pay --variable-pay bonus --category job",
    ],
    unsupported_flags=(*NON_PAYROLL_FLAGS, "--band"),
)
def pay_gap(
    file: Path,
    /,
    *,
    standard: Literal["uk", "eu"],
    pay: str,
    variable_pay: str | None = None,
    hours: str | None = None,
    full_pay: str | None = None,
    category: str | None = None,
    groups: GroupFlags = DEFAULT_GROUP_FLAGS,
    reference: Annotated[str | None, Parameter(group=GROUPS_HELP)] = None,
    comparison: Annotated[str | None, Parameter(group=GROUPS_HELP)] = None,
    reporting: ReportFlags = DEFAULT_REPORT_FLAGS,
    rows: RowFlags = DEFAULT_ROW_FLAGS,
    adjust: Annotated[RepeatedOption, _ADJUSTMENT_FLAG] = None,
    functional_form: Annotated[Literal["flexible", "linear"], _ADJUSTMENT_FLAG] = "flexible",
    confidence: Annotated[float, _ADJUSTMENT_FLAG] = 0.95,
    reading: ReadOptions = DEFAULT_READ_OPTIONS,
) -> int:
    """Compute the gender pay gap figures that employers report in the UK or the EU.

    Parameters
    ----------
    file
        A CSV, TSV, xlsx or Parquet file with one row for each employee. With --person, a repeated id is an
        error.
    standard
        The definitions to apply: those of SI 2017/172, or of Directive (EU) 2023/970.
    pay
        The column of gross pay. UK: the pay period's ordinary pay plus its prorated bonus pay. EU: basic pay,
        which is also reported with --variable-pay added.
    variable_pay
        The column of the year's bonus pay (UK), or complementary and variable components (EU).
    hours
        The column of hours, or of fractions of full time, by which pay is divided.
    full_pay
        UK: a yes/no column. An employee whose pay was reduced by leave has no, and counts only for bonuses.
    category
        The column of categories of workers. EU: a mean gap of 5% or more in one is flagged.
    reference
        The men, if their label is not an English one such as M.
    comparison
        The women, if there are more than two groups and their label is not an English one such as F.
    adjust
        A legitimate factor for an adjusted gap, overall and in each category. It can be repeated.
    functional_form
        Whether a numeric factor may have a curved effect.
    confidence
        The level of the adjusted gaps' confidence intervals.
    """
    columns = {
        "Pay": pay,
        "Variable pay": variable_pay,
        "Hours": hours,
        "Full pay": full_pay,
        "Category": category,
    }
    with progress(f"Reading {file.name}"):
        names = [name for name in [*columns.values(), *(adjust or ())] if name is not None]
        command_input = CommandInput(file, names, groups, rows, reading)
        reporting.validate(command_input.paths)
        report = report_pay_gap(
            pay,
            standard=standard,
            reference=reference,
            comparison=comparison,
            variable_pay=variable_pay,
            hours=hours,
            full_pay=full_pay,
            category=category,
            adjust=adjust,
            functional_form=functional_form,
            confidence=confidence,
            title=reporting.title,
            min_cell=reporting.min_cell,
            **select_payroll_kwargs(command_input),
        )
    command_input.emit_result(report, reporting, columns)
    return 0
