"""The output flags that commands share, and the function that prints a result and writes its files."""

import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from cyclopts import Parameter

from evenhand.cli.command import OUTPUT_HELP
from evenhand.cli.config import serialize_current_options
from evenhand.cli.console import print_message, print_text
from evenhand.cli.option_types import Flag
from evenhand.errors import InputError
lazy from evenhand.io.writers import validate_output_path, write_text
lazy from evenhand.report.result import ReportOptions, Result


@Parameter(name="*", group=OUTPUT_HELP)
@dataclass(frozen=True, kw_only=True)
class ReportFlags:
    """The presentation of a result.

    Parameters
    ----------
    report
        Also write this HTML report (.html) or workbook (.xlsx).
    format
        The format of standard output.
    all_tables
        Print every table and finding instead of the summary.
    title
        The report's heading.
    min_cell
        Reports suppress results that are based on fewer people than this.
    """

    report: Path | None = None
    format: Literal["table", "json", "csv"] = "table"
    all_tables: Flag = False
    title: str | None = None
    min_cell: int = 5

    @property
    def writes_workbook(self) -> bool:
        """Whether `--report` names a workbook."""
        return self.report is not None and self.report.suffix.lower() == ".xlsx"

    def validate(self, inputs: Collection[Path], json_output: Path | None = None) -> None:
        """Check the flags and the output paths. Call it before the analysis.

        `json_output` is the command's other output file, such as a policy or a monitor's state.
        """
        ReportOptions(self.title, self.min_cell)
        if json_output is not None:
            validate_output_path(json_output, inputs, kind="json")
        if self.report is None:
            return
        if json_output is not None and self.report.resolve() == json_output.resolve():
            raise InputError(
                t"--report and the JSON output are the same file, {self.report}. Use different paths.",
                parameter="report",
            )
        validate_output_path(self.report, inputs, kind="report")


DEFAULT_REPORT_FLAGS = ReportFlags()


def emit_result(
    result: Result,
    flags: ReportFlags,
    *,
    source: Mapping[str, str] | None = None,
    inputs: Collection[Path] = (),
    json_output: tuple[Path, str] | None = None,
) -> None:
    """Write the report, then `json_output`, then print `result`.

    Parameters
    ----------
    result : Result
        The result, which already has the title and `min_cell` of `flags`.
    flags : ReportFlags
        The output flags, on which `validate` has been called.
    source : mapping of str to str, optional
        The provenance of the input. Only reports use it.
    inputs : collection of Path, default=()
        The input files. No output overwrites one, or gets wider permissions.
    json_output : tuple of Path and str, optional
        The path and content of a policy or state. It is written last, so a failure leaves it unchanged.
    """
    format_table = result.to_text if flags.all_tables else result.summary
    text = {"table": format_table, "json": result.to_json, "csv": result.to_csv}[flags.format]()
    if flags.report is not None:
        write_report = result.to_excel if flags.writes_workbook else result.to_html
        write_report(flags.report, source=source, settings=serialize_current_options(), inputs=inputs)
    if json_output is not None:
        path, content = json_output
        write_text(content, path, inputs=inputs)

    if flags.format == "table":
        print_text(text.rstrip("\n"))
    else:
        sys.stdout.write(text)
        for verdict in result.verdicts():
            print_message(verdict)
    if flags.report is not None:
        print_message(f"Wrote {flags.report}.")
