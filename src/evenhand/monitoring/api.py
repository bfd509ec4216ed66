"""`monitor`: aggregate a run's rows by period, merge them into the state, and test the limits."""

import dataclasses
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, Literal

from msgspec.structs import replace as replace_fields

from evenhand.aggregation.missing_predictions import compute_prediction_coverage
from evenhand.aggregation.tallies import Tally
from evenhand.auditing.policy_limits import (
    list_attribute_columns,
    list_control_columns,
    load_policy,
    merge_policy_arguments,
    resolve_columns,
    validate_same_groups,
)
from evenhand.dataset.arrays import UserArray, UserFrame
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.encoded_rows import NoRowsError
from evenhand.dataset.options import DatasetOptions
from evenhand.dataset.roles import Column, Role
from evenhand.dataset.scalars import as_list
from evenhand.errors import InputError, format_values
from evenhand.io.date_parsing import DateOrder, Frequency
from evenhand.messages import Parameter, Text, format_count
from evenhand.monitoring.aggregation import AggregatedRun, aggregate_run
from evenhand.monitoring.reporting.watch import Watch
from evenhand.monitoring.settings import MonitorSettings
from evenhand.monitoring.state import MonitorState
from evenhand.monitoring.updates import (
    DuplicateAction,
    MergeMode,
    create_state,
    merge_run,
    validate_all_rows_resent,
    validate_plausible_dates,
)
from evenhand.options import build_options
from evenhand.policy.policy import Policy
from evenhand.report.result import ReportOptions
from evenhand.stats.missing_predictions import build_missing_prediction_notes
from evenhand.stats.validation import validate_choice

EMPTY_RUN_NOTE = "This run had no rows, so nothing new was monitored."
_RANDOMIZED_MESSAGE = (
    "A monitor does not support randomized reports, because its false alarm rate is only guaranteed for true "
    "groups. Audit the reports instead."
)


def monitor(
    y_pred: UserArray,
    *,
    period: UserArray,
    sensitive_features: UserArray = None,
    y_true: UserArray = None,
    data: UserFrame = None,
    every: Frequency | None = None,
    date_order: DateOrder | None = None,
    policy: Policy | str | PathLike[str] | None = None,
    max_gap: float | Mapping[str, float] | None = None,
    min_ratio: float | Mapping[str, float] | None = None,
    resume: Watch | str | PathLike[str] | None = None,
    append: bool = False,
    on_duplicate: DuplicateAction = "error",
    replace: bool = False,
    new_people: bool = False,
    keep_dates: bool = False,
    filtered_by: str | Sequence[str] | None = None,
    scores: UserArray = None,
    threshold: float | None = None,
    constraints: str = "demographic_parity",
    intersections: bool = False,
    reference: object = None,
    exclude_small: bool = False,
    missing_outcomes: Literal["unknown", "random"] = "unknown",
    missing_predictions: Literal["unknown", "random"] = "unknown",
    missing_groups: Literal["unknown", "random"] = "unknown",
    accept_proxy_assumptions: bool = False,
    adverse: bool = False,
    pos_label: object = None,
    counts: UserArray = None,
    sample_weight: UserArray = None,
    person: UserArray = None,
    unknown: object = None,
    keep_groups: object = None,
    bands: Mapping[str, Sequence[float]] | None = None,
    merge: Mapping[str, Mapping[Any, object]] | None = None,
    indicators: Mapping[str, Sequence[str]] | None = None,
    missing_values: Mapping[str, Sequence[float]] | None = None,
    keep_values: Mapping[str, Sequence[float]] | None = None,
    confidence: float = 0.95,
    title: str | None = None,
    min_cell: int = 5,
    control_features: None = None,
    scheme: None = None,
) -> Watch:
    """Monitor decisions over time, and raise an alarm once a limit is shown to be exceeded.

    If every limit holds in every period, the probability of ever raising an alarm is at most
    1 - `confidence`, for any number of periods and runs.

    Parameters
    ----------
    y_pred : array-like or column name
        The decisions, or the scores if `threshold` is set.
    period : array-like or column name
        Each decision's date or time, or its period, such as 7, "week 7" or "2024-03".
    sensitive_features : array-like, column names, or a dict or frame of several
        Each row's group under each sensitive attribute. With `data`, the default is the attributes of
        `resume` or of `policy`.
    y_true : array-like or column name, optional
        The true outcomes, for limits on error rates. When more are known, send their periods again.
    data : pandas, Polars, Arrow, DuckDB or Spark frame, optional
        The frame that contains the columns, which are then given by name.
    every : {"day", "week", "month", "quarter", "year"}, optional
        The length of a period. By default each distinct value of `period` is one period.
    date_order : {"dmy", "mdy", "ymd"}, optional
        How to parse a date such as 01/02/2024. By default the other dates must determine the order.
    policy : Policy or path, optional
        The policy whose limits are monitored, with its references, bands, merges and nonresponse values.
    max_gap, min_ratio : float or dict by attribute, optional
        Instead of `policy`, limits on the highest rate minus the lowest, and on the lowest rate divided by
        the highest or by the reference group's.
    resume : Watch or path, optional
        The monitor to continue, or the file that its `save` wrote. Its settings apply without being repeated.
        Rows on new dates are added. Rows on counted dates must be shown to repeat or extend the counted
        ones, unless `append` or `replace` is set.
    append : bool, default=False
        Whether all of this run's rows are additional to those counted, even on the same dates.
    on_duplicate : {"error", "skip", "add"}, default="error"
        With `append`, what to do if a run with the same dates and counts was already appended: "skip" counts
        a retried run once, and "add" states that these are other rows.
    replace : bool, default=False
        Whether this run's rows supersede the counted batches whose dates they overlap.
    new_people : bool, default=False
        Whether nobody in this run's new rows was in an earlier run. With `person`, a run may omit the
        earlier rows only then.
    keep_dates : bool, default=False
        Whether to accept dates that are implausibly far from the others.
    filtered_by : str or list of str, optional
        The conditions with which the caller selected the rows, such as "site=North". They are stored, not
        applied, and every run must state the same.
    scores : array-like or column name, optional
        The scores behind the decisions. They only add each group's mean score to the report.
    threshold : float, optional
        Select the scores in `y_pred` that are at or above this number.
    constraints : str, default="demographic_parity"
        The rates that the limits apply to: "demographic_parity" (the selection rate),
        "true_positive_rate_parity", "equal_opportunity", "false_positive_rate_parity", "equalized_odds" or
        "predictive_parity".
    intersections : bool, default=False
        Whether the limits also apply to intersections of the attributes.
    reference : a group, a list of groups or a dict by attribute, optional
        The denominator of ratios. By default every pair of groups is compared.
    exclude_small : bool, default=False
        Whether to exclude a group while it has under 2% of the rows so far.
    missing_outcomes : {"unknown", "random"}, default="unknown"
        By default an alarm must hold whatever the missing outcomes are, and a period is unmonitored if they
        could hide an exceeded limit. "random" states that the rows with outcomes are a random sample.
    missing_predictions : {"unknown", "random"}, default="unknown"
        By default a period is unmonitored if its rows without a decision could hide an exceeded limit.
        "random" states that they are a random sample of their group.
    missing_groups : {"unknown", "random"}, default="unknown"
        By default a period is unmonitored if its rows of unknown group could hide an exceeded limit.
        "random" states that they are a random sample.
    accept_proxy_assumptions : bool, default=False
        Recorded among the assumptions. It has no other effect, as a monitor takes no group probabilities.
    adverse : bool, default=False
        Whether the positive value is unfavorable, such as high risk. Ratios are then of avoiding it.
    pos_label : value or list of values, optional
        The positive values of the decisions and outcomes. 0/1, true/false and yes/no need none.
    counts : array-like or column name, optional
        The number of people that each row represents. The default is 1.
    sample_weight : array-like or column name, optional
        Each person's survey weight. By default all are equal.
    person : array-like or column name, optional
        An id. Rows that share it count as one person, across periods too. The state stores no ids, so each
        run must then include all the rows so far, unless `new_people` is true.
    unknown : list, optional
        Nonresponse values of an attribute, in addition to the default ones such as "Unknown".
    keep_groups : list, optional
        Default nonresponse values to treat as groups.
    bands : dict, optional
        By attribute, the edges at which to bin its numbers, as in `{"age": [40, 62]}`.
    merge : dict, optional
        By attribute, groups to combine under a new name, as in `{"race": {"Other": ["A", "B"]}}`.
    indicators : dict, optional
        Columns of 0 and 1 that encode one attribute, as in `{"race": ["black", "asian"]}`. By default such
        sets are detected, which `{}` disables.
    missing_values : dict, optional
        By score column, the sentinel values that mean a missing score, as in `{"score": [9999]}`.
    keep_values : dict, optional
        By score column, the values that look like sentinels but are real.
    confidence : float, default=0.95
        The minimum probability of never raising a false alarm, and the level of each period's interval.
    title : str, optional
        The heading of the report.
    min_cell : int, default=5
        Reports suppress a group's results in a period in which it has fewer people than this.
    control_features, scheme : None
        Not supported. Any other value is an error.

    Returns
    -------
    Watch
        Its `alarm` is the first period by which a limit is shown to be exceeded, or None. Its `unmonitored`
        is true if missing groups, decisions or outcomes in the latest rows could hide that, or if a limit is
        shown to be exceeded only when each `person` counts once.

    See Also
    --------
    audit : Show that a limit holds on one set of rows.
    fit_policy : Find a rule that meets the limits.

    Examples
    --------
    >>> sex = {"sex": ["F", "F", "M", "M"] * 100}
    >>> watch = monitor([1, 0, 1, 0] * 100, period=["2024-01"] * 400, sensitive_features=sex, max_gap=0.05)
    >>> watch.alarm is None
    True
    >>> monitor([0, 0, 1, 0] * 100, period=["2024-02"] * 400, sensitive_features=sex, resume=watch).alarm
    '2024-02'
    """
    arguments = dict(locals())
    _validate_arguments(arguments)
    report_options = build_options(ReportOptions, arguments)
    previous, loaded_policy = _load_previous_result(resume), None if policy is None else load_policy(policy)
    previous_state = None if previous is None else previous.state
    attribute_names = list_monitored_attributes(previous_state, loaded_policy)
    arguments["sensitive_features"] = resolve_columns(sensitive_features, data, attribute_names)
    settings = _resolve_settings(arguments, previous_state, loaded_policy)
    dataset, score_column = _build_dataset(arguments, settings)
    try:
        run = aggregate_run(
            dataset, settings, score_column, previous_state.date_ranges if previous_state else {}
        )
    except NoRowsError:
        if previous is None:
            raise
        return Watch(previous.state, (), [EMPTY_RUN_NOTE], report_options, previous)
    settings = replace_fields(
        settings,
        # An inferred order also applies to later runs, whose dates may all be early in a month.
        date_order=run.date_order or settings.date_order,
        by_person=settings.by_person or person is not None,
        negative_labels=run.negative_labels,
    )
    mode: MergeMode = "append" if append else "replace" if replace else "verify"
    if previous_state is None:
        if loaded_policy is not None:
            validate_same_groups(loaded_policy, run.statistics.all_rows.attributes)
        state, updates = create_state(settings, run.statistics, mode)
    else:
        state, updates = merge_run(
            dataclasses.replace(previous_state, settings=settings), run.statistics, mode, on_duplicate
        )
        has_changes = any(update.status not in ("unchanged", "already counted") for update in updates)
        if settings.by_person and has_changes and not new_people:
            validate_all_rows_resent(previous_state, run.statistics, mode, has_ids=person is not None)
    if not keep_dates:
        validate_plausible_dates(
            state.batch_statistics, {item.period for item in updates if item.status == "new"}
        )
    result = Watch(state, updates, _describe_rows(run), report_options, previous)
    if result.alarm is not None or previous is None or previous.alarm is None:
        return result
    if not (append or replace):
        raise InputError(
            t"These rows would revise earlier ones and clear the alarm of {previous.alarm}. If they are a "
            t"correction, set {Parameter('replace', True)}."
        )
    notes = [f"These rows cleared the alarm of {previous.alarm}.", *_describe_rows(run)]
    return Watch(state, updates, notes, report_options, previous)


def list_monitored_attributes(state: MonitorState | None, policy: Policy | None) -> list[str] | None:
    """Return the attribute columns of `state`, or else those that `policy` constrains."""
    if state is not None:
        return [attribute.name for attribute in state.batch_statistics.attributes]
    return None if policy is None else list_attribute_columns(policy)


def _validate_arguments(arguments: Mapping[str, object]) -> None:
    for name in ("append", "replace", "new_people", "keep_dates"):
        validate_choice(name, arguments[name], [True, False])
    validate_choice("on_duplicate", arguments["on_duplicate"], ["error", "skip", "add"])
    if arguments["append"] and arguments["replace"]:
        raise InputError(t"{Parameter('append')} and {Parameter('replace')} conflict. Set only one of them.")
    if arguments["scheme"] is not None:
        raise InputError(_RANDOMIZED_MESSAGE, parameter="scheme")
    if arguments["control_features"] is not None:
        raise InputError(
            t"A monitor does not support {Parameter('control_features')}. Monitor each stratum separately."
        )
    if isinstance(arguments["y_pred"], Tally):
        raise InputError(
            t"{Parameter('y_pred')} is a tally, which has no dates. Pass rows, with {Parameter('counts')} if "
            t"they are aggregated."
        )
    if isinstance(threshold := arguments["threshold"], str) and threshold == "median":
        raise InputError(t"{Parameter('threshold')} must be a number, since the median changes in every run.")
    if arguments["period"] is None:
        raise InputError(t"{Parameter('period')} is required. Pass each decision's date or period.")


def _load_previous_result(resume: object) -> Watch | None:
    if isinstance(resume, str | PathLike):
        return Watch.load(resume)
    if isinstance(resume, Watch | None):
        return resume
    raise InputError(t"{Parameter('resume')} must be a Watch or a path; got a {type(resume).__name__}.")


def _validate_policy(policy: Policy) -> None:
    if policy.rule.output_kind != "decision":
        raise InputError(
            t"A monitor needs binary decisions, but {Parameter('policy')} has the method {policy.method!r}. "
            t"Monitor one class or one threshold, with {Parameter('max_gap')} instead."
        )
    if list_control_columns(policy):
        raise InputError(
            t"The limits of {Parameter('policy')} apply within strata, which a monitor does not support. "
            t"Monitor each stratum separately, with {Parameter('max_gap')} instead."
        )


def _resolve_settings(
    arguments: Mapping[str, object], state: MonitorState | None, policy: Policy | None
) -> MonitorSettings:
    """Combine the settings of the caller, of `policy` and of `state`."""
    if policy is not None:
        _validate_policy(policy)
        arguments = merge_policy_arguments(policy, arguments)
    settings = MonitorSettings.from_arguments(arguments)
    conditions = [str(condition) for condition in as_list(arguments["filtered_by"])]
    if state is not None:
        state.settings.validate_filter(conditions, "filtered_by")
        settings = state.settings.merge_settings(settings)
    if settings.to_audit_options().needs_outcomes and arguments["y_true"] is None:
        raise InputError(t"A limit on error rates needs the true outcomes. Set {Parameter('y_true')}.")
    if arguments["scores"] is not None and settings.threshold is not None:
        raise InputError(
            t"Omit {Parameter('scores')}: with a threshold, {Parameter('y_pred')} has the scores."
        )
    return replace_fields(settings, filtered_by=conditions)


def _build_dataset(
    arguments: Mapping[str, object], settings: MonitorSettings
) -> tuple[Dataset, Column | None]:
    """Return the dataset with its period column, and the scores that accompany its decisions."""

    def build_column(role: Role, parameter: str) -> Column:
        source = arguments[parameter]
        return Column(role, source if isinstance(source, str) else parameter, source)

    dataset = Dataset.from_predictions(
        arguments["y_pred"],
        arguments["y_true"],
        build_options(DatasetOptions, {**arguments, **settings.get_dataset_arguments()}),
        are_scores=settings.threshold is not None,
        requires_scheme=False,
    ).with_columns([build_column(Role.PERIOD, "period")])
    if names := [column.name for column in dataset.get_columns(Role.ATTRIBUTE) if column.randomized]:
        raise InputError(t"{names[0]} is randomized. {_RANDOMIZED_MESSAGE}", parameter="sensitive_features")
    score_column = None if arguments["scores"] is None else build_column(Role.SCORE, "scores")
    # Sentinel values may be declared for that column, or be stored for one that only earlier runs had.
    other_names = [] if score_column is None else [score_column.name]
    for parameter in ("missing_values", "keep_values"):
        if arguments[parameter] is None and isinstance(stored := getattr(settings, parameter), dict):
            other_names += stored
    numeric_names = tuple(dict.fromkeys([*dataset.numeric_names, *other_names]))
    return dataclasses.replace(dataset, numeric_names=numeric_names), score_column


def _describe_rows(run: AggregatedRun) -> list[Text]:
    statistics = run.statistics.all_rows
    notes: list[Text] = []
    if missing_count := round(statistics.missing_predictions[..., 0].sum()):
        totals = statistics.map_arrays(lambda values: values.sum(axis=0, keepdims=True))
        coverage = compute_prediction_coverage(
            totals.to_missing_predictions(0).count_by_group(statistics.attributes),
            statistics.attributes,
            statistics.cells,
            totals.sums.count.sum(axis=(0, 2, 3)),
        )
        notes += [f"This run had {format_count(missing_count, 'row')} without a decision."]
        notes += build_missing_prediction_notes(coverage)
    return notes + [
        t"In {name}, these values count as negative: {format_values(values, 12)}."
        for name, values in run.negative_values.items()
    ]
