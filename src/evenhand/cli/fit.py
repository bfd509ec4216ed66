"""`evenhand fit`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from evenhand.cli.command import LIMITS_HELP, create_help_group, define_command
from evenhand.cli.console import print_message
from evenhand.cli.monotone_flag import parse_monotone
from evenhand.cli.option_types import (
    Flag,
    OutputOption,
    RepeatedOption,
    RequiredRepeatedOption,
    parse_number,
)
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
lazy from evenhand.mitigation.api.fit_policy import fit_policy
lazy from evenhand.mitigation.registry import load_method
lazy from evenhand.policy.reporting.report import PolicyReport
lazy from evenhand.report.result import ReportOptions


@Parameter(name="*", group=create_help_group("Objective"))
@dataclass(frozen=True, kw_only=True)
class ObjectiveFlags:
    """The objective and the budget.

    Parameters
    ----------
    objective
        accuracy or balanced-accuracy.
    false_positive_cost
        The cost of selecting a negative.
    false_negative_cost
        The cost of rejecting a positive.
    threshold
        The current threshold. For probabilities, the default is 0.5.
    selection_rate
        The fraction of people to select, or `today` for that of the current threshold.
    max_selection_rate
        The maximum fraction of people who get the favorable decision.
    level_up
        Keep every favorable decision of the current threshold.
    """

    objective: str = "accuracy"
    false_positive_cost: float = 1.0
    false_negative_cost: float = 1.0
    threshold: str | None = None
    selection_rate: str | None = None
    max_selection_rate: str | None = None
    level_up: Flag = False

    def to_kwargs(self) -> dict[str, Any]:
        """Convert the flags to arguments of `fit_policy`."""

        def parse_optional_number(flag: str, text: str | None, expected: str) -> float | None:
            return None if text is None else parse_number(flag, text, expected)

        uses_baseline_rate = (self.selection_rate or "").lower() == "today"
        return {
            "objective": self.objective.replace("-", "_"),
            "false_positive_cost": self.false_positive_cost,
            "false_negative_cost": self.false_negative_cost,
            "threshold": parse_optional_number("--threshold", self.threshold, "a number such as 0.5"),
            "selection_rate": "today"
            if uses_baseline_rate
            else parse_optional_number("--selection-rate", self.selection_rate, "a fraction or `today`"),
            "max_selection_rate": parse_optional_number(
                "--max-selection-rate", self.max_selection_rate, "a fraction such as 0.2"
            ),
            "level_up": self.level_up,
        }


@Parameter(name="*", group=create_help_group("Method"))
@dataclass(frozen=True, kw_only=True)
class MethodFlags:
    """The kind of rule.

    Parameters
    ----------
    method
        thresholds (the default), reject-option, ensemble, or scorecard (the default with --feature); offsets
        for several classes, or quantiles for a score.
    classes
        For offsets, the class of each --score column in their order, such as `low,mid,high`. By default the
        classes are the columns' names.
    lottery
        Allow randomized decisions where they improve the objective.
    id
        The column of ids that `apply` will draw a lottery from; `id` by default. It implies --person.
    feature
        A column that a scorecard may use, repeated. A scorecard uses no sensitive attribute.
    monotone
        The direction of a numeric feature's points, repeated: `income=increasing`, `debt=decreasing`, or
        `age=none` to leave them free. By default each is monotone in the direction that fits better.
    deprived
        The deprived group of the reject option or the ensemble: `Female`, or `sex=Female`, repeated.
    theta
        The reject option's theta, instead of fitting it.
    model_weights
        The weight of each --score in the reject option: `accuracy`, or numbers such as `2,1,1`.
    member
        A --score column to put in the ensemble, repeated, instead of choosing the members.
    """

    method: str | None = None
    classes: str | None = None
    lottery: Flag = False
    id: str | None = None
    feature: RepeatedOption = None
    monotone: RepeatedOption = None
    deprived: RepeatedOption = None
    theta: float | None = None
    model_weights: str | None = None
    member: RepeatedOption = None

    def to_kwargs(self, groups: GroupFlags) -> dict[str, Any]:
        """Convert the flags to arguments of `fit_policy`."""
        weights: Any = self.model_weights
        if weights not in (None, "accuracy"):
            expected = "`accuracy`, or numbers such as 2,1,1"
            weights = [
                parse_number("--model-weights", weight_text, expected) for weight_text in weights.split(",")
            ]
        return {
            "method": self.method and self.method.replace("-", "_"),
            "classes": None if self.classes is None else [name.strip() for name in self.classes.split(",")],
            "lottery": self.lottery,
            "id_column": "id" if self.id is None else self.id,
            "features": self.feature,
            "monotone": parse_monotone(self.monotone),
            "deprived": self._parse_deprived_groups(groups),
            "theta": self.theta,
            "weights": weights,
            "members": self.member,
        }

    def _parse_deprived_groups(self, groups: GroupFlags) -> dict[str, list[str]] | None:
        deprived: dict[str, list[str]] = {}
        for text in self.deprived or ():
            name, equals, value = text.partition("=")
            if not equals or (name := groups.resolve_attribute_name(name)) not in groups.columns:
                if len(groups.columns) > 1:
                    raise InputError(
                        f"With several attributes, specify --deprived {groups.columns[0]}={text}.",
                        parameter="deprived",
                    )
                name, value = groups.columns[0], text
            deprived.setdefault(name, []).append(value)
        return deprived or None


_DEFAULT_OBJECTIVE_FLAGS, _DEFAULT_METHOD_FLAGS = ObjectiveFlags(), MethodFlags()


@define_command(
    examples=[
        "evenhand fit scored.csv --score score --label repaid --group sex --output policy.json",
        "evenhand fit scored.csv --score score --group race --min-ratio 0.8 -o policy.json --report fit.html",
        "evenhand fit scored.csv --score score --label repaid --group race --feature income -o blind.json",
    ]
)
def fit(
    file: Path,
    /,
    *,
    score: RequiredRepeatedOption,
    output: OutputOption,
    groups: GroupFlags = DEFAULT_GROUP_FLAGS,
    rows: RowFlags = DEFAULT_ROW_FLAGS,
    limits: LimitFlags = DEFAULT_LIMIT_FLAGS,
    intersections: Annotated[bool | None, Parameter(group=LIMITS_HELP)] = None,
    confidence: Annotated[str, Parameter(group=LIMITS_HELP)] = "0.95",
    goal: ObjectiveFlags = _DEFAULT_OBJECTIVE_FLAGS,
    rule: MethodFlags = _DEFAULT_METHOD_FLAGS,
    reading: ReadOptions = DEFAULT_READ_OPTIONS,
    reporting: ReportFlags = DEFAULT_REPORT_FLAGS,
) -> int:
    """Find a policy that keeps the gaps between groups under a limit, and certify it for new data.

    The default limit is a gap of 0.05. The exit code is 1 if the policy is not certified.

    Parameters
    ----------
    file
        Rows that the model was not trained on: CSV, TSV, xlsx, or a file, directory or glob of Parquet.
    score
        The column of scores. Repeat it for several models' probabilities (reject option) or votes (ensemble).
    output
        The JSON file to write the policy to.
    intersections
        Also certify the intersections of the groups, or leave them unconstrained. By default they meet the
        limit on these rows.
    confidence
        The certificate's confidence level. `none` gives the best policy on these rows, with no certificate.
    """
    confidence_level = None
    if confidence.lower() != "none":
        confidence_level = parse_number("--confidence", confidence, "a number such as 0.95, or `none`")
    kwargs = goal.to_kwargs() | rule.to_kwargs(groups)
    writes_html = reporting.report is not None and not reporting.writes_workbook
    with progress(f"Fitting on {file.name}"):
        command_input = CommandInput(
            file, [*score, *(rule.feature or ())], groups, rows, reading, id_column=rule.id
        )
        reporting.validate(command_input.paths, json_output=output)
        policy = fit_policy(
            score,
            rows.label,
            confidence=confidence_level,
            intersections=intersections,
            curve=writes_html and "curve" in load_method(kwargs["method"] or "thresholds").supported_options,
            **command_input.to_kwargs(),
            **limits.to_kwargs(groups, command_input),
            **kwargs,
        )
    report = PolicyReport(policy, ReportOptions(reporting.title, reporting.min_cell))
    command_input.emit_result(report, reporting, {"Score": ", ".join(score)}, (output, policy.to_json()))
    print_message(f"Wrote {output}.")
    return int(confidence_level is not None and bool(policy.certificate.findings) and not policy.certified)
