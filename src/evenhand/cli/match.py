"""`evenhand match`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from evenhand.cli.command import GROUPS_HELP, OUTPUT_HELP, define_command
from evenhand.cli.console import print_message, print_text
from evenhand.cli.option_types import RepeatedOption, parse_threshold
from evenhand.cli.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from evenhand.cli.shared_flags import (
    DEFAULT_GROUP_FLAGS,
    DEFAULT_ROW_FLAGS,
    CommandInput,
    GroupFlags,
    RowFlags,
)
from evenhand.errors import InputError
from evenhand.progress import progress
lazy from evenhand.auditing.file_review.api import match_pairs
lazy from evenhand.io.writers import validate_output_path

# A case is one row of known group, and no limit is checked.
_UNSUPPORTED_FLAGS = (
    "--probability",
    "--geography",
    "--accept-proxy-assumptions",
    "--scheme",
    "--allow-absent-people",
    "--label",
    "--count",
    "--weight",
    "--missing-outcomes",
    "--missing-predictions",
    "--missing-groups",
)
_UNUSED_ARGUMENTS = ("missing_outcomes", "counts", "sample_weight")


@define_command(
    examples=[
        "evenhand match loans.csv --group race --decision approved --factor fico --factor ltv -o review.xlsx",
        "evenhand match loans.csv --group race --reference White --decision action --positive 3 \\\n"
        "    --adverse --where action=1,2,3 --factor fico --control product --id loan_id -o review.csv",
    ],
    unsupported_flags=_UNSUPPORTED_FLAGS,
)
def match(
    file: Path,
    /,
    *,
    output: Annotated[Path, Parameter(name=["--output", "-o"], group=OUTPUT_HELP)],
    decision: str | None = None,
    score: str | None = None,
    threshold: str | None = None,
    factor: RepeatedOption = None,
    id_column: Annotated[str | None, Parameter(name="--id")] = None,
    groups: GroupFlags = DEFAULT_GROUP_FLAGS,
    reference: Annotated[RepeatedOption, Parameter(group=GROUPS_HELP)] = None,
    cases: Annotated[int, Parameter(group=OUTPUT_HELP)] = 50,
    comparators: Annotated[int, Parameter(group=OUTPUT_HELP)] = 3,
    rows: RowFlags = DEFAULT_ROW_FLAGS,
    reading: ReadOptions = DEFAULT_READ_OPTIONS,
) -> int:
    """List each group's most surprising denials, beside similar approved applicants of the reference group.

    The output file identifies individuals. The terminal shows only counts.

    Parameters
    ----------
    file
        A CSV, TSV or xlsx file, or a file, directory or glob of Parquet.
    output
        The file of pairs to write: .xlsx, .csv, .tsv or .parquet.
    decision
        The column of decisions.
    score
        The column of scores, from which --threshold derives the decisions.
    threshold
        The scores at or above this number, or strictly above the `median`, are positive.
    factor
        A legitimate factor of the decisions, such as the credit score. Repeat it for each.
    id_column
        The column of application ids, which is copied to the output.
    reference
        The group of the comparators, instead of the largest: `White`, or `race=White`. It can be repeated.
    cases
        The number of denials to list for each other group.
    comparators
        The number of approved applicants to list for each denial.
    """
    column = decision or score
    if column is None or (decision and score) or (score is None) != (threshold is None):
        raise InputError("Specify either --decision, or both --score and --threshold.", parameter="y_pred")
    with progress(f"Matching the applicants of {file.name}"):
        columns = [column, *(factor or ()), *([id_column] if id_column else ())]
        command_input = CommandInput(file, columns, groups, rows, reading)
        validate_output_path(output, command_input.paths, kind="worksheet")
        arguments = command_input.to_kwargs()
        pairs = match_pairs(
            column,
            factors=factor,
            reference=reference,
            cases=cases,
            comparators=comparators,
            ids=id_column,
            threshold=None if threshold is None else parse_threshold(threshold),
            **{name: value for name, value in arguments.items() if name not in _UNUSED_ARGUMENTS},
        )
        pairs.save(output, inputs=command_input.paths)
    print_text(str(pairs))
    command_input.print_warnings()
    print_message(f"Wrote {output}. It identifies individuals, so restrict access to it.")
    return 0
