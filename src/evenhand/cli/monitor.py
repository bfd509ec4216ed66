"""`evenhand monitor`."""

import dataclasses
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from evenhand.cli.command import LIMITS_HELP, create_help_group, define_command
from evenhand.cli.console import print_message
from evenhand.cli.option_types import Flag, parse_number
from evenhand.cli.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from evenhand.cli.report_flags import DEFAULT_REPORT_FLAGS, ReportFlags
from evenhand.cli.shared_flags import (
    DEFAULT_GROUP_FLAGS,
    DEFAULT_LIMIT_FLAGS,
    DEFAULT_ROW_FLAGS,
    CommandInput,
    GroupFlags,
    LimitFlags,
    RowFlags,
)
from evenhand.errors import InputError
from evenhand.progress import progress
lazy from evenhand.dataset.encoded_rows import NoRowsError
lazy from evenhand.monitoring.api import EMPTY_RUN_NOTE, list_monitored_attributes
lazy from evenhand.monitoring.api import monitor as run_monitor
lazy from evenhand.monitoring.locking import lock_state_file
lazy from evenhand.monitoring.reporting.watch import Watch
lazy from evenhand.policy.policy import Policy


@Parameter(name="*", group=create_help_group("Dates, and rows that are sent again"))
@dataclasses.dataclass(frozen=True, kw_only=True)
class UpdateFlags:
    """How a run's rows are dated and merged into the state.

    Parameters
    ----------
    append
        Add all of these rows to those already counted, even on the same dates.
    on_duplicate
        If rows with the same dates and counts were already appended: skip counts a retry once, and add counts
        them as other rows.
    replace
        Let these rows supersede the counted batches whose dates they overlap.
    new_people
        Nobody in the new rows was in an earlier run. With --person or --on, the earlier rows may be omitted
        only then.
    date_order
        How to parse a date such as 01/02/2024, if the other dates do not determine it.
    keep_dates
        Accept dates that are implausibly far from the others.
    """

    append: Flag = False
    on_duplicate: Literal["error", "skip", "add"] = "error"
    replace: Flag = False
    new_people: Flag = False
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    keep_dates: Flag = False


_DEFAULT_UPDATE_FLAGS = UpdateFlags()


@define_command(
    examples=[
        "evenhand monitor 2025.csv --decision approved --time date --every month --group sex --max-gap 0.05",
        "evenhand monitor july.csv --decision approved --time date --every month --policy policy.json "
        "--state state.json",
        "evenhand monitor late.csv --decision approved --time date --state state.json --append",
    ],
    unsupported_flags=["--control", "--probability", "--geography", "--scheme"],
)
def monitor(
    file: Path,
    /,
    *,
    time: str,
    every: Literal["day", "week", "month", "quarter", "year"] | None = None,
    decision: str | None = None,
    score: str | None = None,
    threshold: str | None = None,
    policy: Path | None = None,
    state: Path | None = None,
    groups: GroupFlags = DEFAULT_GROUP_FLAGS,
    limits: LimitFlags = DEFAULT_LIMIT_FLAGS,
    intersections: Annotated[Flag, Parameter(group=LIMITS_HELP)] = False,
    confidence: Annotated[float, Parameter(group=LIMITS_HELP)] = 0.95,
    reporting: ReportFlags = DEFAULT_REPORT_FLAGS,
    rows: RowFlags = DEFAULT_ROW_FLAGS,
    updates: UpdateFlags = _DEFAULT_UPDATE_FLAGS,
    reading: ReadOptions = DEFAULT_READ_OPTIONS,
) -> int:
    """Monitor decisions over time, and raise an alarm once a limit is shown to be exceeded.

    The exit code is 1 if there is an alarm, if a limit is exceeded per person, or if the latest period
    could not be monitored.

    Parameters
    ----------
    file
        CSV, TSV, xlsx, or a file, directory or glob of Parquet.
    time
        The column of dates, or of periods such as 7 or 2024-03.
    every
        The length of a period. By default each distinct value is a period.
    decision
        The column of decisions.
    score
        A column of scores. With --decision, it adds each group's mean score to the report.
    threshold
        Instead of --decision, select the scores at or above this number.
    policy
        Monitor this saved policy's limits and groups, instead of --max-gap and --min-ratio.
    state
        The JSON file that stores the settings and sums between runs. The first run creates it.
    intersections
        Apply the limits to intersections of the attributes too.
    confidence
        The minimum probability of never raising a false alarm.
    """
    parsed_threshold = (
        None if threshold is None else parse_number("--threshold", threshold, "a number such as 0.5")
    )
    with nullcontext() if state is None else lock_state_file(state):
        previous = Watch.load(state) if state is not None and state.exists() else None
        previous_state = None if previous is None else previous.state
        loaded_policy = None if policy is None else Policy.load(policy)
        has_threshold = threshold is not None or (previous and previous.state.settings.threshold) is not None
        prediction_column = score if has_threshold else decision
        if prediction_column is None or (has_threshold and decision is not None):
            raise InputError(
                "Specify either --decision, or --score with --threshold, in the same way in every run.",
                parameter="decision",
            )
        if not groups.group and not groups.indicators:
            groups = dataclasses.replace(
                groups, group=list_monitored_attributes(previous_state, loaded_policy)
            )
        if previous_state is not None:
            rows = dataclasses.replace(rows, where=rows.where or previous_state.settings.filtered_by or None)
            previous_state.settings.validate_filter(rows.where or [], "where")
        columns = [column for column in (time, decision, score) if column is not None]
        try:
            with progress(f"Monitoring {file.name}"):
                command_input = CommandInput(file, columns, groups, rows, reading)
                command_input.paths += [policy] if policy else []
                reporting.validate(command_input.paths, json_output=state)
                result = run_monitor(
                    prediction_column,
                    period=time,
                    y_true=rows.label,
                    every=every,
                    policy=loaded_policy,
                    resume=previous,
                    filtered_by=rows.where,
                    scores=None if has_threshold else score,
                    threshold=parsed_threshold,
                    intersections=intersections,
                    confidence=confidence,
                    title=reporting.title,
                    min_cell=reporting.min_cell,
                    **dataclasses.asdict(updates),
                    **command_input.to_kwargs(),
                    **limits.to_kwargs(groups, command_input),
                )
        except NoRowsError:
            if state is None:
                raise
            print_message(f"{EMPTY_RUN_NOTE} The first run that has rows will create {state}.")
            return 0
        is_changed = result.state is not previous_state
        json_output = (state, result.state.to_json()) if state is not None and is_changed else None
        columns_by_role = {"Time": time, "Decision": decision, "Score": score}
        command_input.emit_result(result, reporting, columns_by_role, json_output)
    if reporting.format != "table":
        for remark in result.remarks():
            print_message(remark)
    if json_output is not None:
        print_message(f"{'Created' if previous is None else 'Updated'} {state}.")
    return int(result.alarm is not None or result.unmonitored)
