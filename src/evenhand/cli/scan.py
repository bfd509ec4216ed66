"""`evenhand scan`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, override

from cyclopts import Parameter

from evenhand.cli.command import create_help_group, define_command
from evenhand.cli.option_types import RepeatedOption, RequiredRepeatedOption, parse_number
from evenhand.cli.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from evenhand.cli.report_flags import DEFAULT_REPORT_FLAGS, ReportFlags
from evenhand.cli.shared_flags import DEFAULT_ROW_FLAGS, CommandInput, GroupFlags, RowFlags
from evenhand.errors import InputError
from evenhand.progress import progress
lazy from evenhand.subgroups.api import scan_subgroups

_SEARCH = Parameter(group=create_help_group("Search"))


@dataclass(frozen=True, kw_only=True)
class _OptionalGroupFlags(GroupFlags):
    __doc__ = GroupFlags.__doc__

    @property
    @override
    def columns(self) -> list[str]:
        return super().columns if self.group or self.indicators or self.merge or self.band else []


_DEFAULT_GROUP_FLAGS = _OptionalGroupFlags()


@define_command(
    examples=[
        "evenhand scan test.csv --score score --threshold 0.5 --label repaid --feature age --feature region",
        "evenhand scan loans.csv --decision approved --group sex --feature age --report scan.html",
    ],
    unsupported_flags=[
        "--control",
        "--probability",
        "--geography",
        "--accept-proxy-assumptions",
        "--scheme",
        "--missing-predictions",
        "--missing-groups",
        "--allow-absent-people",
    ],
)
def scan(
    file: Path,
    /,
    *,
    feature: RequiredRepeatedOption,
    decision: str | None = None,
    score: str | None = None,
    threshold: str | None = None,
    groups: _OptionalGroupFlags = _DEFAULT_GROUP_FLAGS,
    reporting: ReportFlags = DEFAULT_REPORT_FLAGS,
    rows: RowFlags = DEFAULT_ROW_FLAGS,
    metric: Annotated[str | None, _SEARCH] = None,
    max_conditions: Annotated[int, _SEARCH] = 3,
    max_subgroups: Annotated[int, _SEARCH] = 8,
    reference: Annotated[RepeatedOption, _SEARCH] = None,
    confidence: Annotated[float, _SEARCH] = 0.95,
    reading: ReadOptions = DEFAULT_READ_OPTIONS,
) -> int:
    """Find the subgroups in which errors concentrate or, with --group, in which the gap is largest.

    Subgroups are found on two thirds of the people and confirmed on the others. The exit code is 0 whether
    or not one is found.

    Parameters
    ----------
    file
        Up to ten million rows: CSV, TSV, xlsx, or a file, directory or glob of Parquet.
    feature
        A column of numbers, dates or categories by which to describe subgroups. Repeat it for each.
    decision
        The column of decisions.
    score
        A column of scores, instead of --decision. Errors are then compared at equal scores.
    threshold
        Scores at or above this number are selected.
    metric
        The rate to scan: error-rate, false-positive-rate, false-negative-rate or selection-rate. The default
        is the error rate, or without --label the selection rate.
    max_conditions
        The largest number of conditions that describe a subgroup, from 1 to 3.
    max_subgroups
        The largest number of subgroups to list, from 1 to 20.
    reference
        The group with which each other one is compared: `White` or `race=White`. It can be repeated.
    confidence
        The minimum probability that no subgroup is wrongly listed.
    """
    prediction = decision or score
    if prediction is None or (decision and score):
        raise InputError("Specify either --decision, or --score and --threshold.", parameter="y_pred")
    if (score is None) != (threshold is None):
        raise InputError(
            "--score and --threshold require each other. For probabilities, add --threshold 0.5.",
            parameter="threshold",
        )
    with progress(f"Scanning {file.name}"):
        command_input = CommandInput(file, [prediction, *feature], groups, rows, reading)
        reporting.validate(command_input.paths)
        result = scan_subgroups(
            prediction,
            rows.label,
            features=feature,
            threshold=None
            if threshold is None
            else parse_number("--threshold", threshold, "a number such as 0.5"),
            metric=metric,
            max_conditions=max_conditions,
            max_subgroups=max_subgroups,
            reference=reference,
            confidence=confidence,
            title=reporting.title,
            min_cell=reporting.min_cell,
            **command_input.to_kwargs(),
        )
    command_input.emit_result(result, reporting, {"Decision": decision, "Score": score})
    return 0
