"""`evenhand classify`."""

from dataclasses import asdict
from pathlib import Path
from typing import Literal

from evenhand.cli.command import define_command
from evenhand.cli.console import print_message
from evenhand.cli.option_types import Flag, OutputOption
from evenhand.cli.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from evenhand.progress import progress
lazy from evenhand.privacy.classifiers.classify_file import classify_file
lazy from evenhand.privacy.classifiers.rules import tabulate_rule
lazy from evenhand.privacy.mechanisms.scheme import Scheme
lazy from evenhand.privacy.reconstruction.report_file import ReportFile


@define_command(
    examples=[
        "evenhand classify reports.csv --scheme scheme.toml --rules rules.toml -o classes.csv",
        "evenhand classify reports.csv --scheme scheme.toml --rules rules.toml --probabilities -o out.csv",
    ]
)
def classify(
    file: Path,
    /,
    *,
    scheme: Path,
    rules: Path,
    output: OutputOption,
    method: Literal["global-decision", "step-class", "nearest-record"] = "global-decision",
    probabilities: Flag = False,
    reading: ReadOptions = DEFAULT_READ_OPTIONS,
) -> int:
    """Assign randomized records to classes that are defined on the true values.

    Parameters
    ----------
    file
        The reports: CSV, TSV, xlsx, or a file, directory or glob of Parquet.
    scheme
        The TOML file with which the reports were randomized.
    rules
        The TOML file that defines the classes.
    output
        The CSV or Parquet file to write: every row and cell, with its `class` and that class's `probability`.
    method
        The most probable class; the class of each column's most probable value; or of the nearest record.
    probabilities
        Also write a column for each class, such as `probability_C1`.
    """
    loaded_scheme = Scheme.load(scheme)
    rule = tabulate_rule(rules, loaded_scheme)
    with progress(f"Classifying {file.name}"):
        source = ReportFile(file, loaded_scheme, **asdict(reading))
        result = classify_file(
            source,
            rule,
            output,
            method=method,
            include_all_probabilities=probabilities,
            other_inputs=[scheme, rules],
        )

    for warning in source.warnings:
        print_message(warning)
    print_message(f"Wrote the classes of {result.row_count:,} rows to {output}.")
    if incomplete_count := result.incomplete_row_count:
        print_message(
            f"Rows that lack a report which the rules read, "
            f"classified from what they have: {incomplete_count:,}."
        )
    return 0
