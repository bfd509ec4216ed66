"""`evenhand audit`."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from evenhand.cli.command import LIMITS_HELP, create_help_group, define_command
from evenhand.cli.console import print_message
from evenhand.cli.option_types import Flag, RepeatedOption, parse_threshold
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
lazy from evenhand.auditing.api import audit as run_audit
lazy from evenhand.auditing.policy_limits import list_attribute_columns, list_control_columns, load_policy
lazy from evenhand.auditing.reporting.report import AuditReport
lazy from evenhand.auditing.results import AuditKind

_ADJUSTMENT_HELP = create_help_group("Adjustment")
_LOCAL_LAW_HELP = create_help_group("Local Law 144")


@Parameter(name="*", group=_LOCAL_LAW_HELP)
@dataclass(frozen=True, kw_only=True)
class DisclosureFlags:
    """The disclosure fields that must be published with the tables.

    Parameters
    ----------
    audit_date
        The date of the bias audit, such as 2026-03-31.
    tool
        The name and version of the audited tool.
    distribution_date
        The date on which the employer began to use the tool.
    auditor
        The independent auditor.
    data_source
        The source of the data.
    data_explanation
        The data's period, and whether it is historical. For test data, why and how it was generated.
    exclusion_reason
        The auditor's reason for --exclude-small.
    """

    audit_date: str | None = None
    tool: str | None = None
    distribution_date: str | None = None
    auditor: str | None = None
    data_source: str | None = None
    data_explanation: str | None = None
    exclusion_reason: str | None = None


_DEFAULT_DISCLOSURE_FLAGS = DisclosureFlags()


@define_command(
    examples=[
        "evenhand audit loans.csv --group sex --group race --decision approved --report audit.html",
        "evenhand audit loans.csv --group race --score score --threshold 0.5 --min-ratio 0.8",
        "evenhand audit decisions.csv --decision decision --policy policy.json",
        "evenhand audit staff.csv --group sex --amount pay --log --adjust job --adjust years",
        "evenhand audit hiring.csv --group sex --stage screen --stage interview --stage offer",
        "evenhand audit hiring.csv --group sex --group race --score score --standard ll144",
    ]
)
def audit(
    file: Path,
    /,
    *,
    decision: str | None = None,
    score: str | None = None,
    threshold: str | None = None,
    amount: str | None = None,
    class_: Annotated[str | None, Parameter(name="--class")] = None,
    stage: RepeatedOption = None,
    groups: GroupFlags = DEFAULT_GROUP_FLAGS,
    limits: LimitFlags = DEFAULT_LIMIT_FLAGS,
    policy: Annotated[Path | None, Parameter(group=LIMITS_HELP)] = None,
    intersections: Annotated[Flag, Parameter(group=LIMITS_HELP)] = False,
    confidence: Annotated[float, Parameter(group=LIMITS_HELP)] = 0.95,
    reporting: ReportFlags = DEFAULT_REPORT_FLAGS,
    rows: RowFlags = DEFAULT_ROW_FLAGS,
    adjust: Annotated[RepeatedOption, Parameter(group=_ADJUSTMENT_HELP)] = None,
    functional_form: Annotated[Literal["flexible", "linear"], Parameter(group=_ADJUSTMENT_HELP)] = "flexible",
    cluster: Annotated[str | None, Parameter(group=_ADJUSTMENT_HELP)] = None,
    log: Annotated[Flag, Parameter(group=_ADJUSTMENT_HELP)] = False,
    standard: Annotated[Literal["ll144"] | None, Parameter(group=_LOCAL_LAW_HELP)] = None,
    disclosure: DisclosureFlags = _DEFAULT_DISCLOSURE_FLAGS,
    reading: ReadOptions = DEFAULT_READ_OPTIONS,
) -> int:
    """Measure the differences between groups in a file of decisions, scores, amounts or classes.

    With a limit, the exit code is 1 unless the limit is shown to hold.

    Parameters
    ----------
    file
        A CSV, TSV or xlsx file, or a file, directory or glob of Parquet.
    decision
        The column of decisions.
    score
        The column of scores. Without a threshold, groups are compared at every cutoff.
    threshold
        Select the scores at or above this number, or strictly above the `median`.
    amount
        The column of amounts, such as pay or prices.
    class_
        The column of classes, such as low, medium and high.
    stage
        A stage of a funnel, repeated in order: a column that shows who passed it, as a decision or a date.
        With --decision, it is a value of that column, which contains the furthest stage reached.
    policy
        Check this saved policy's limits and groups, instead of --max-gap and --min-ratio.
    intersections
        Apply the limits to intersections of attributes too. They are always measured.
    confidence
        The level of every confidence interval.
    adjust
        A legitimate factor to control for, such as years of service. It can be repeated. Decisions get a
        logistic regression, and amounts least squares.
    functional_form
        How numeric factors enter: `flexible` fits curves and recognizes codes, and `linear` is the textbook
        model, with one slope for each.
    cluster
        The column of units, such as branches, within which the regression's errors may be correlated.
    log
        Compare amounts in percent.
    standard
        Produce the tables of New York City's Local Law 144. The default threshold is then `median`.
    """
    if stage and (score or threshold):
        raise InputError("--stage requires decisions. Omit --score and --threshold.", parameter="stages")
    columns: dict[AuditKind, str | None] = {
        "decision": decision,
        "score": score,
        "amount": amount,
        "class": class_,
    }
    kind, column = _select_column(columns, is_funnel=bool(stage))
    parsed_threshold = _resolve_threshold(threshold, kind, has_standard=standard is not None)
    loaded_policy = None if policy is None else load_policy(policy)
    if loaded_policy is not None:
        groups = replace(groups, control=groups.control or list_control_columns(loaded_policy) or None)
        if not (groups.group or groups.indicators or groups.probability):
            groups = replace(groups, group=list_attribute_columns(loaded_policy))
    with progress(f"Auditing {file.name}"):
        audited_columns = list(stage or ()) if column is None else [column]
        regression_columns = [*(adjust or ()), *([cluster] if cluster else [])]
        command_input = CommandInput(file, [*audited_columns, *regression_columns], groups, rows, reading)
        command_input.paths += [policy] if policy else []
        reporting.validate(command_input.paths)
        report = run_audit(
            column,
            y_true=rows.label,
            threshold=parsed_threshold,
            kind=kind if parsed_threshold is None else "decision",
            stages=stage,
            adjust=adjust,
            functional_form=functional_form,
            cluster=cluster,
            log=log,
            policy=loaded_policy,
            intersections=intersections,
            confidence=confidence,
            standard=standard,
            disclosure=asdict(disclosure),
            title=reporting.title,
            min_cell=reporting.min_cell,
            **command_input.to_kwargs(),
            **limits.to_kwargs(groups, command_input),
        )
    provenance: dict[str, str | None] = {role.capitalize(): name for role, name in columns.items()}
    provenance["Limits from"] = None if policy is None else policy.name
    command_input.emit_result(report, reporting, provenance)
    if reporting.report is not None:
        _print_publication_warnings(report, reporting.min_cell)
    return 1 if report.passed is False else 0


def _select_column(columns: dict[AuditKind, str | None], *, is_funnel: bool) -> tuple[AuditKind, str | None]:
    """Return the one of `columns` that is specified, with its kind."""
    match [(kind, column) for kind, column in columns.items() if column is not None]:
        case [selected]:
            return selected
        case [(first_kind, _), (second_kind, _), *_]:
            raise InputError(
                f"Specify either --{first_kind} or --{second_kind}: an audit has one column.",
                parameter="y_pred",
            )
    if is_funnel:
        return "decision", None
    raise InputError(
        "Specify the column to audit with --decision, --score, --amount, --class or --stage.",
        parameter="y_pred",
    )


def _resolve_threshold(
    text: str | None, kind: AuditKind, *, has_standard: bool
) -> float | Literal["median"] | None:
    if text is None:
        return "median" if kind == "score" and has_standard else None
    if kind != "score":
        raise InputError(
            f"--threshold applies to --score, not to --{kind}; got {text!r}.", parameter="threshold"
        )
    return parse_threshold(text)


def _print_publication_warnings(report: AuditReport, min_cell: int) -> None:
    if missing_fields := report.blanks():
        flags = ", ".join(f"--{key.replace('_', '-')}" for key in missing_fields)
        print_message(f"The report has placeholders. Before publishing it, specify {flags}.")
    if report.discloses_small_groups:
        print_message(
            f"The tables that Local Law 144 requires show a category of fewer than {min_cell} people, whose "
            "decisions can be read from them. Consider --merge before publishing."
        )
