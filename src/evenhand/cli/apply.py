"""`evenhand apply`."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import cyclopts

from evenhand.cli.command import create_help_group, define_command
from evenhand.cli.console import print_message
from evenhand.cli.option_types import OutputOption, RepeatedOption, parse_number
from evenhand.cli.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.progress import progress
lazy from evenhand.io.file_table import FileTable
lazy from evenhand.io.writers import validate_output_path, write_table
lazy from evenhand.policy.batch_apply import BatchApplier
lazy from evenhand.policy.column_names import resolve_column_names
lazy from evenhand.policy.policy import Policy

_GROUPS_FILE_FLAG = cyclopts.Parameter(group=create_help_group("Groups in a second file"))


@define_command(
    examples=[
        "evenhand apply policy.json applicants.csv -o decisions.csv",
        "evenhand apply policy.json applicants.csv -o decisions.csv --column sex=gender --prefix fair_",
        "evenhand apply policy.json applicants.csv -o decisions.csv --groups-file people.csv --on id",
    ]
)
def apply(
    policy: Path,
    file: Path,
    /,
    *,
    output: OutputOption,
    column: RepeatedOption = None,
    id: str | None = None,
    prefix: str = "",
    score_range: str | None = None,
    groups_file: Annotated[Path | None, _GROUPS_FILE_FLAG] = None,
    on: Annotated[str | None, _GROUPS_FILE_FLAG] = None,
    reveal_groups: Annotated[bool, _GROUPS_FILE_FLAG] = False,
    reading: ReadOptions = DEFAULT_READ_OPTIONS,
) -> int:
    """Add a policy's decision and reason to every row of a file.

    Parameters
    ----------
    policy
        The JSON file that `evenhand fit` wrote.
    file
        CSV, TSV, xlsx, or a file, directory or glob of Parquet.
    output
        The CSV or Parquet file to write: every input row and cell, then `decision` and `reason`. The
        decision is 0 or 1, or the class or the new score that the policy gives.
    column
        Read one of the policy's columns under another name: `sex=gender`. It can be repeated.
    id
        The column of ids that a lottery draws from, if not the one named when fitting.
    prefix
        A prefix for the two output columns, if the file already has a `decision` or a `reason`.
    score_range
        The lowest and the highest valid score, such as `300,850`. A missing-value code far outside this range
        gets no decision. By default it is the range that the policy recorded, if any.
    groups_file
        A second file that contains the groups. To conceal them, the output omits its columns, the
        explanations, and any score that would reveal a group beside the decision.
    on
        The id column that both files have.
    reveal_groups
        With --groups-file, keep the scores and the full reasons, which name each person's groups.
    """
    validate_output_path(output, [policy, file], kind="table")
    if reveal_groups and groups_file is None:
        raise InputError(
            t"{Parameter('reveal_groups')} requires {Parameter('groups_file')}. Without a groups file, "
            t"reasons already name the groups."
        )
    loaded_policy = Policy.load(policy)
    if score_range is not None:
        loaded_policy = replace(loaded_policy, score_range=_parse_score_range(score_range))
    column_mapping = resolve_column_names(
        loaded_policy.procedure,
        parse_column_renames(column) | ({"ids": id} if id and loaded_policy.has_lottery else {}),
    )
    columns = [column_mapping[name] for name in (*loaded_policy.members, *loaded_policy.rule.columns)]
    group_columns = [
        column_mapping[name]
        for name in loaded_policy.rule.get_columns_by_argument(loaded_policy.controls).get(
            "sensitive_features", ()
        )
    ]
    conceal_groups = groups_file is not None and not reveal_groups
    with progress(f"Deciding {file.name}"):
        table = FileTable.open_with_groups(
            file, columns, group_columns, groups_file=groups_file, on=on, **asdict(reading)
        )
        applier = BatchApplier(loaded_policy.procedure, table, column_mapping, conceal_groups=conceal_groups)
        write_table(applier.iter_batches(prefix), output, inputs=[policy, *table.paths])

    counts = [f"{applier.row_count:,} rows"]
    if loaded_policy.rule.output_kind == "decision":
        unselected_count = applier.row_count - applier.selected_count - applier.undecided_count
        counts += [f"{applier.selected_count:,} selected", f"{unselected_count:,} not selected"]
    print_message(f"Wrote {output}: {', '.join(counts)}.")
    warning_counts = {
        "left without a decision, each with its reason": applier.undecided_count,
        f"with no match in {groups_file}": table.unmatched_row_count,
        **applier.warning_counts,
    }
    for warning, count in warning_counts.items():
        if count:
            print_message(f"Rows {warning}: {count:,}.")
    if table.first_blank_row_location:
        print_message(
            f"Rows with nothing in any cell were left out. The first is {table.first_blank_row_location}."
        )
    for warning in table.warnings:
        print_message(warning)
    if conceal_groups:
        omitted = ", ".join(["the explanations", *(f"the column {name}" for name in applier.omitted_columns)])
        print_message(f"Omitted, to conceal the groups in {groups_file}: {omitted}. See --reveal-groups.")
    if loaded_policy.certificate.lapsed:
        print_message(loaded_policy.certificate.format_headline())
    return 0


def _parse_score_range(text: str) -> tuple[float, float]:
    expected = "the lowest and the highest score, such as 300,850"
    bounds = [parse_number("--score-range", bound, expected) for bound in text.split(",")]
    if len(bounds) != 2 or not -math.inf < bounds[0] < bounds[1] < math.inf:
        raise InputError(t"{Parameter('score_range')} must be {expected}; got {text!r}.")
    return bounds[0], bounds[1]


def parse_column_renames(pairs: list[str] | None) -> dict[str, str]:
    """Parse the values of `--column` into a mapping from the policy's names to the file's."""
    for pair in pairs or ():
        if "=" not in pair:
            raise InputError(
                t"{Parameter('column')} must be POLICY_NAME=FILE_NAME, such as sex=gender; got {pair!r}."
            )
    return dict(pair.split("=", 1) for pair in pairs or ())
