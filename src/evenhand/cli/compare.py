"""`evenhand compare`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from evenhand.cli.command import create_help_group, define_command
from evenhand.cli.monotone_flag import parse_monotone
from evenhand.cli.option_types import Flag, RepeatedOption, RequiredRepeatedOption, parse_number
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
lazy from evenhand.comparison.api import compare as run_comparison

_CRITERIA = Parameter(group=create_help_group("Criteria for an alternative"))


@define_command(
    examples=[
        "evenhand compare test.csv --score current --score retrained --label repaid --group sex",
        "evenhand compare test.csv --score current --feature income --label repaid --group sex --report "
        "search.html",
        "evenhand compare test.csv --score fico --score new --threshold 680 --threshold new=0.6 --label "
        "repaid --group sex",
    ],
    unsupported_flags=["--control"],
)
def compare(
    file: Path,
    /,
    *,
    score: RequiredRepeatedOption,
    threshold: RepeatedOption = None,
    feature: RepeatedOption = None,
    monotone: RepeatedOption = None,
    groups: GroupFlags = DEFAULT_GROUP_FLAGS,
    reporting: ReportFlags = DEFAULT_REPORT_FLAGS,
    rows: RowFlags = DEFAULT_ROW_FLAGS,
    tolerance: Annotated[str, _CRITERIA] = "0.01",
    constraints: Annotated[str, _CRITERIA] = "demographic-parity",
    intersections: Annotated[Flag, _CRITERIA] = False,
    reference: Annotated[RepeatedOption, _CRITERIA] = None,
    exclude_small: Annotated[Flag, _CRITERIA] = False,
    confidence: Annotated[float, _CRITERIA] = 0.95,
    reading: ReadOptions = DEFAULT_READ_OPTIONS,
) -> int:
    """Search for a model with a smaller gap than the current one, at about the same accuracy.

    The exit code is 0 whether or not an alternative is found.

    Parameters
    ----------
    file
        Rows on which no model was trained: CSV, TSV, xlsx, or a file, directory or glob of Parquet.
    score
        A column of scores or of 0/1 decisions, repeated for each model. The first is the current model.
    threshold
        The current model's threshold, which is 0.5 for probabilities. Repeat it as `MODEL=0.6` to set a
        candidate's; by default a candidate selects as many people as the current model.
    feature
        A non-sensitive column from which to fit scorecards as further candidates. It can be repeated.
    monotone
        The direction of a numeric feature's points, repeated: `income=increasing`, or `age=none` for any.
    tolerance
        The largest loss of accuracy that an alternative may have.
    constraints
        The rates whose gaps determine the verdicts: demographic-parity, equal-opportunity,
        true-positive-rate-parity, false-positive-rate-parity, equalized-odds or predictive-parity.
    intersections
        Compare the intersections of the attributes too.
    reference
        The denominator of ratios, instead of the highest group: `White` or `race=White`. It can be repeated.
    exclude_small
        Exclude groups with under 2% of the people from the gaps and ratios.
    confidence
        The minimum probability that no candidate is wrongly named.
    """
    thresholds = _parse_thresholds(threshold or [], score[0])
    max_accuracy_loss = parse_number("--tolerance", tolerance, "a fraction such as 0.01")
    with progress(f"Comparing models on {file.name}"):
        command_input = CommandInput(file, [*score, *(feature or ())], groups, rows, reading)
        reporting.validate(command_input.paths)
        result = run_comparison(
            score,
            rows.label,
            threshold=thresholds,
            features=feature,
            monotone=parse_monotone(monotone),
            tolerance=max_accuracy_loss,
            constraints=constraints,
            intersections=intersections,
            reference=reference,
            exclude_small=exclude_small,
            confidence=confidence,
            title=reporting.title,
            min_cell=reporting.min_cell,
            **command_input.to_kwargs(),
        )
    command_input.emit_result(
        result, reporting, {"Scores": ", ".join(score), "Features": ", ".join(feature or ())}
    )
    return 0


def _parse_thresholds(option_values: list[str], baseline_name: str) -> dict[str, float]:
    """Parse `0.5`, which is the threshold of `baseline_name`, and `MODEL=0.6`."""
    thresholds = {}
    for text in option_values:
        name, _, number = text.rpartition("=")
        if (name := name.strip() or baseline_name) in thresholds:
            raise InputError(
                t"--threshold is set twice for {name}. Name each model, as in MODEL=0.6.",
                parameter="threshold",
            )
        thresholds[name] = parse_number("--threshold", number, "a number such as 0.5")
    return thresholds
