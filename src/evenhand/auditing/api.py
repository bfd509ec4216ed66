"""`audit`: its arguments to estimators, and the auditor's result to a report."""

from collections.abc import Callable, Mapping, Sequence
from datetime import date
from functools import partial
from os import PathLike
from typing import Any, Literal

from evenhand.aggregation.bin_types import DecisionBins
from evenhand.aggregation.binning import bin_by_decision, build_decision_grid
from evenhand.aggregation.cell_aggregator import COARSEST_GRID
from evenhand.aggregation.tallies import Tally
from evenhand.auditing.auditor import Auditor
from evenhand.auditing.decisions import DecisionEstimator
from evenhand.auditing.funnel import build_stage_tallies, merge_stage_results
from evenhand.auditing.masking import run_with_masking
from evenhand.auditing.metric_estimator import MetricEstimator, SupplementaryEstimator
from evenhand.auditing.options import AuditOptions
from evenhand.auditing.reporting.disclosure import parse_disclosure
from evenhand.auditing.reporting.report import AuditReport
from evenhand.auditing.results import AuditResult, round_floats
from evenhand.dataset.arrays import UserArray, UserFrame
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.encoded_rows import EncodedRows
from evenhand.dataset.funnel_stages import build_funnel, build_funnel_dataset
from evenhand.dataset.options import DatasetOptions
from evenhand.dataset.roles import Role
from evenhand.dataset.score_grid import make_constant_decision_error, validate_threshold
from evenhand.dataset.sentinels import get_source_name
from evenhand.errors import InputError
from evenhand.messages import Parameter, Text
from evenhand.options import build_options
from evenhand.privacy.mechanisms.mechanism import Mechanism
from evenhand.privacy.mechanisms.scheme import Scheme
from evenhand.report.result import ReportOptions
lazy from evenhand.auditing.adjustment.estimator import AdjustmentEstimator
lazy from evenhand.auditing.amounts.estimator import AmountEstimator
lazy from evenhand.auditing.classes import ClassEstimator
lazy from evenhand.auditing.custom_metrics import CustomMetricEstimator
lazy from evenhand.auditing.policy_limits import load_policy, merge_audit_arguments, validate_audited_groups
lazy from evenhand.auditing.scores.estimator import ScoreEstimator
lazy from evenhand.policy.policy import Policy

_MAX_UNROUNDED_ROWS = 100_000
# Fewer people often fall on one side of a valid threshold, and are too few to show that a limit holds.
_MIN_THRESHOLD_CHECK_SAMPLE_SIZE = 10


def audit(
    y_pred: UserArray = None,
    *,
    sensitive_features: UserArray = None,
    group_probabilities: Mapping[str, UserArray] | None = None,
    geography: UserArray = None,
    y_true: UserArray = None,
    data: UserFrame = None,
    threshold: float | Literal["median"] | None = None,
    pos_label: object = None,
    adverse: bool = False,
    counts: UserArray = None,
    sample_weight: UserArray = None,
    person: UserArray = None,
    control_features: UserArray = None,
    unknown: object = None,
    keep_groups: object = None,
    bands: Mapping[str, Sequence[float]] | None = None,
    merge: Mapping[str, Mapping[Any, object]] | None = None,
    indicators: Mapping[str, Sequence[str]] | None = None,
    missing_outcomes: Literal["unknown", "random"] = "unknown",
    missing_predictions: Literal["unknown", "random"] = "unknown",
    missing_groups: Literal["unknown", "random"] = "unknown",
    accept_proxy_assumptions: bool = False,
    reference: object = None,
    scheme: Mapping[str, Mechanism] | None = None,
    standard: Literal["ll144"] | None = None,
    exclude_small: bool = False,
    max_gap: float | str | Mapping[str, float | str] | None = None,
    min_ratio: float | str | Mapping[str, float | str] | None = None,
    policy: Policy | str | PathLike[str] | None = None,
    constraints: str = "demographic_parity",
    intersections: bool = False,
    confidence: float = 0.95,
    stages: UserArray = None,
    title: str | None = None,
    min_cell: int = 5,
    disclosure: Mapping[str, str | date] | None = None,
    kind: Literal["decision", "amount", "score", "class"] = "decision",
    adjust: UserArray = None,
    functional_form: Literal["flexible", "linear"] = "flexible",
    cluster: UserArray = None,
    log: bool = False,
    missing_values: Mapping[str, Sequence[float]] | None = None,
    keep_values: Mapping[str, Sequence[float]] | None = None,
    metrics: Mapping[str, Callable[..., float]] | None = None,
    random_state: int = 0,
) -> AuditReport:
    """Measure how decisions differ between groups, with an interval on every estimate.

    Parameters
    ----------
    y_pred : array-like, column name or Tally
        The decisions, or with `threshold` the scores, or a tally of either. With `stages` it is omitted, or
        contains the furthest stage that each person attained.
    y_true : array-like or column name, optional
        The true outcomes, which add error rates, precision and accuracy. A row without one still counts in
        selection rates.
    sensitive_features : array-like, column names, or a dict or frame of several
        Each person's group under each sensitive attribute.
    group_probabilities : dict, optional
        For an unobserved attribute, each person's probability of each group, as in
        `{"race": {"White": p_white, "Black": p_black}}`. The remainder is the group Other. If the
        attribute is in `sensitive_features` too, that column has the true groups of a random sample.
    geography : array-like or column name, optional
        The area from which each row's `group_probabilities` were estimated. It adds the within-area
        estimate, under which a limit must also hold.
    control_features : array-like, column names, or a dict or frame of several, optional
        Legitimate strata, such as the department applied to, within which groups are compared.
    counts : array-like or column name, optional
        The number of people that each row represents. The default is one.
    sample_weight : array-like or column name, optional
        Each person's survey weight. The default is equal weights.
    person : array-like or column name, optional
        An id. Rows that share it count as one person in intervals and certificates. By default, each row
        is taken to be a different person.
    pos_label : value or list of values, optional
        The positive values of the decisions and outcomes. 0/1, true/false and yes/no need none.
    unknown : list, optional
        Nonresponse values of an attribute, in addition to the default ones such as "Unknown".
    keep_groups : list, optional
        Default nonresponse values to treat as groups.
    bands : dict, optional
        By attribute or control, the edges at which to cut its numbers, as in `{"age": [40, 62]}`.
    merge : dict, optional
        By attribute or control, groups to join under a new name, as in `{"race": {"Other": ["A", "B"]}}`.
    data : pandas, Polars, Arrow, DuckDB or Spark frame, optional
        The frame that contains the columns, which are then given by name.
    threshold : float or "median", optional
        Select the scores at or above this number, or those strictly above the median of all.
    max_gap, min_ratio : float, str or dict by attribute, optional
        Limits on the highest rate minus the lowest, and on the lowest over the highest or the reference
        group's. `report.passed` says whether every interval lies inside its limit. By default there are none.
        For amounts, a `max_gap` such as "5%" is relative to the mean of the reference group.
    policy : Policy or path, optional
        Instead of `max_gap` and `min_ratio`, the policy whose limits are checked, with its attributes,
        controls, references, bands, merges and nonresponse values. `y_pred` is then the policy's output.
    constraints : str, default "demographic_parity"
        The rates that the limits apply to: "demographic_parity" (the selection rate),
        "true_positive_rate_parity", "equal_opportunity", "false_positive_rate_parity", "equalized_odds",
        "predictive_parity" (equal precision). For amounts with `y_true`, "mean_error" or
        "mean_absolute_error" limits the gap in that error, in the units of the amount.
    missing_outcomes : {"unknown", "random"}, default "unknown"
        What is known of the outcomes that are missing. By default nothing is, and a limit on an error rate
        must hold whatever they are. "random" says that the rows with outcomes are a random sample.
    missing_predictions : {"unknown", "random"}, default "unknown"
        What is known of the rows without a decision, score, amount or class, including pending stages. By
        default, a limit must hold whatever they are. "random" states that they are a random sample of their
        group.
    missing_groups : {"unknown", "random"}, default "unknown"
        What is known of the rows of unknown group. By default, a limit must hold even if their deviation
        from the other rows is all one group's. "random" states that they are a random sample.
    accept_proxy_assumptions : bool, default False
        Whether a limit may pass from `group_probabilities` alone, whose estimates rest on assumptions that
        only true groups can verify.
    adverse : bool, default False
        Whether the positive value is unfavorable, such as high risk. Impact ratios then compare the rates
        of the other value, and relative risks and odds ratios are added.
    indicators : dict, optional
        Attributes that are columns of 0 and 1 for one attribute's groups, as in
        `{"race": ["black", "asian"]}`. By default such sets are recognized; `{}` keeps the columns apart.
    intersections : bool, default False
        Whether the limits apply to intersections too. They are measured either way.
    reference : a group, a list of groups or a dict by attribute, optional
        The group to take ratios against. The default is the one with the highest rate, apart from
        undersized groups. For amounts, scores and classes it is the largest.
    exclude_small : bool, default False
        Whether to exclude groups under 2% of the people from the impact ratios, gaps and limits.
    scheme : mapping of attribute names to mechanisms, optional
        How those attributes were randomized. The audit is then of the true groups behind the reports.
    standard : {"ll144"}, optional
        Produce the tables of New York City's Local Law 144, for decisions or classes.
    confidence : float, default 0.95
        The level of every interval.
    stages : column names, a dict or frame of several, or values of `y_pred`, optional
        The stages of a funnel, in order. Each column says who passed its stage, by a decision or a date.
        Each stage is audited among those who reached it, and overall from start to end.
    title : str, optional
        The report's heading. The default names the kind of audit.
    min_cell : int, default 5
        HTML reports, workbooks and plots suppress the results of groups with fewer people than this, and
        others from which those follow by subtraction. With 0, nothing is suppressed.
    disclosure : dict, optional
        The facts that Local Law 144's summary must give: "audit_date", "tool", "distribution_date",
        "auditor", "data_source", "data_explanation" and "exclusion_reason". Omitted ones are marked.
    kind : {"decision", "amount", "score", "class"}, default "decision"
        What `y_pred` contains. Amounts, such as pay, are compared by their means, and `max_gap` is in their
        units. Scores are compared at every cutoff, and classes by the rate of each.
    adjust : array-like, column names, or a dict or frame of several, optional
        Legitimate factors: numbers, dates or categories. They add a regression, which is logistic for
        decisions, with each group's adjusted difference and each factor's explained portion. Limits on
        amounts then apply to the adjusted gap, and to the gap at the overall mix of factors.
    functional_form : {"flexible", "linear"}, default "flexible"
        How numeric factors enter. "flexible" uses splines, and categories for codes. "linear" gives the
        textbook model, with one slope for each.
    cluster : array-like or column name, optional
        The unit, such as a branch, within which the regression's errors may be correlated.
    log : bool, default False
        Whether to compare the logarithms of amounts. Differences and `max_gap` are then fractions.
    missing_values : dict, optional
        By column of amounts, scores or factors, the numbers that mean "missing", as in `{"pay": [-1]}`. By
        default there are none, and a number that is evidently such a code is an error.
    keep_values : dict, optional
        By column, the numbers that look like such codes but are real, such as a top-coded 999999.
    metrics : dict of functions, optional
        By name, further functions of `(y_true, y_pred)` to give for each group, with bootstrap intervals.
    random_state : int, default 0
        The seed of that bootstrap.

    Returns
    -------
    AuditReport
        Print it, or write it as a page, a workbook, JSON or CSV.

    See Also
    --------
    fit_policy : Find a rule that meets the same limits.
    Tally.of_decisions : Count batches of rows to audit together.

    Examples
    --------
    >>> report = audit([1, 0, 1, 1, 0], sensitive_features={"sex": ["F", "F", "M", "M", None]})
    >>> sex = report.to_dict()["attributes"]["sex"]
    >>> sex["groups"]["F"]["impact_ratio"]["value"], sex["unknown"]
    (0.5, 1)
    """
    scheme, intersections = None if scheme is None else Scheme.of(scheme), bool(intersections)
    arguments = locals()
    if policy is not None:
        arguments = merge_audit_arguments(policy := load_policy(policy), arguments)
    options, columns = build_options(AuditOptions, arguments), build_options(DatasetOptions, arguments)
    report_options = build_options(ReportOptions, arguments)
    disclosure_fields = parse_disclosure(disclosure, standard)
    _validate_combination(arguments, options)
    # The tables of Local Law 144 count every individual, and the rest of that report must agree with them.
    masking_threshold = 0 if standard else report_options.min_cell
    if isinstance(y_pred, Tally):
        tally = _to_decisions(y_pred.validate_options(columns, "Tally.of_decisions", y_true=y_true), options)
        _validate_threshold_scale(tally, options, "the tally")
        results = run_with_masking(partial(_audit_tally, options=options), tally, masking_threshold)
    elif stages is not None:
        dataset = build_funnel_dataset(y_pred, stages, columns)
        audit_funnel = partial(_audit_funnel, stages=stages, options=options)
        results = run_with_masking(audit_funnel, dataset, masking_threshold)
    else:
        dataset = _build_dataset(y_pred, y_true, columns, options)
        audit_rows = partial(
            _audit_rows, metrics=metrics, columns=columns, options=options, min_cell=report_options.min_cell
        )
        results = run_with_masking(audit_rows, dataset, masking_threshold)
    if policy is not None:
        validate_audited_groups(policy, results.complete)
    return AuditReport(results.complete, report_options, disclosure_fields, results.masked)


def _build_dataset(
    y_pred: UserArray, y_true: UserArray, columns: DatasetOptions, options: AuditOptions
) -> Dataset:
    is_amount = options.kind == "amount"
    are_scores = is_amount or options.kind == "score" or options.threshold is not None
    dataset = Dataset.from_predictions(y_pred, None if is_amount else y_true, columns, are_scores=are_scores)
    return dataset.with_true_amounts(y_true) if is_amount and y_true is not None else dataset


def _audit_tally(tally: Tally, options: AuditOptions, dataset: Dataset | None = None) -> AuditResult:
    return Auditor(DecisionEstimator(tally, options, dataset)).compute_result()


def _audit_rows(
    dataset: Dataset, metrics: object, columns: DatasetOptions, options: AuditOptions, min_cell: int
) -> AuditResult:
    is_amount = options.kind == "amount"
    estimator = _make_estimator(dataset, options)
    supplements: list[SupplementaryEstimator] = []
    adjustment = None
    if columns.adjust is not None:
        adjustment = _make_adjustment(dataset.with_factors(columns.adjust, columns.cluster), estimator)
        adjustment.validate_disclosure(min_cell)
        supplements.append(adjustment)
    if metrics is not None:
        supplements.append(CustomMetricEstimator(dataset, options, metrics))
    result = Auditor(estimator, supplements, adjustment if is_amount else None).compute_result()
    # Engines sum long tables in parallel, in an order that changes the last digits from run to run.
    is_reproducible = dataset.data is None or not is_amount or result.rows <= _MAX_UNROUNDED_ROWS
    return result if is_reproducible else round_floats(result)


def _make_estimator(dataset: Dataset, options: AuditOptions) -> MetricEstimator:
    match options.kind:
        case "decision":
            binned = bin_by_decision(dataset, options.threshold)
            tally = Tally.from_binned_rows(dataset, binned)
            # Masking can remove all the rows on one side of a valid threshold.
            if options.threshold is not None and not any(column.masked_groups for column in dataset.columns):
                name = get_source_name(dataset.get_columns(Role.SCORE)[0])
                _validate_threshold_scale(tally, options, name, binned.rows)
            return DecisionEstimator(tally, options, dataset)
        case "amount":
            return AmountEstimator(dataset, options)
        case "score":
            return ScoreEstimator(dataset, options)
        case "class":
            return ClassEstimator(dataset, options)


def _validate_threshold_scale(
    tally: Tally, options: AuditOptions, name: str, rows: EncodedRows | None = None
) -> None:
    """Reject a limit on decisions that a threshold outside the scores' range makes all equal."""
    threshold = tally.bins.threshold if isinstance(tally.bins, DecisionBins) else None
    if threshold is None or not options.has_limit:
        return
    decision_counts = tally.sums.sum_over("cell", "outcome").count
    if decision_counts.all() or decision_counts.sum() < _MIN_THRESHOLD_CHECK_SAMPLE_SIZE:
        return
    score_range = None
    if rows is not None and rows.min_scores is not None and rows.max_scores is not None:
        score_range = float(rows.min_scores.min()), float(rows.max_scores.max())
    raise make_constant_decision_error(
        name, threshold, score_range, " or, if it is correct, pass the decisions instead of the scores"
    )


def _make_adjustment(dataset: Dataset, estimator: MetricEstimator) -> AdjustmentEstimator:
    if isinstance(estimator, AmountEstimator):
        return AdjustmentEstimator(dataset, estimator.options, COARSEST_GRID, estimator.center)
    bins, grid = estimator.tally.bins, None
    if isinstance(bins, DecisionBins) and bins.threshold is not None:
        grid = build_decision_grid(dataset, bins.threshold, at_median=bins.at_median)
    return AdjustmentEstimator(dataset, estimator.options, grid, None)


def _audit_funnel(dataset: Dataset, stages: object, options: AuditOptions) -> AuditResult:
    funnel = build_funnel(dataset, stages)
    overall_tally, stage_tallies = build_stage_tallies(dataset, funnel)
    overall_result = _audit_tally(overall_tally, options, dataset)
    stage_results = {name: _audit_tally(tally, options, dataset) for name, tally in stage_tallies.items()}
    return merge_stage_results(overall_result, stage_results, funnel.notes)


def _to_decisions(tally: Tally, options: AuditOptions) -> Tally:
    if options.threshold is not None:
        return tally.cut(validate_threshold(options.threshold))
    if not isinstance(tally.bins, DecisionBins):
        raise InputError(
            t"A tally of scores requires {Parameter('threshold')}. For decisions, use Tally.of_decisions."
        )
    return tally


def _validate_combination(arguments: Mapping[str, object], options: AuditOptions) -> None:
    """Raise an `InputError` for arguments of `audit` that cannot be used together."""

    def reject_provided(names: Sequence[str], context: Text, remedy: Text = "Omit one of them.") -> None:
        for name in names:
            if arguments[name] is not None and arguments[name] is not False:
                raise InputError(t"{Parameter(name)} cannot be used with {context}. {remedy}")

    y_pred, kind = arguments["y_pred"], Parameter("kind", options.kind)
    inferred_names = ["scheme", *(["group_probabilities"] if arguments["group_probabilities"] else [])]
    if options.standard:
        reason = "The tables of Local Law 144 count people of known group."
        reject_provided(["sample_weight", *inferred_names], t"{Parameter('standard')}", reason)
    if arguments["adjust"] is None:
        is_linear = options.functional_form == "linear"
        if name := "cluster" if arguments["cluster"] is not None else "functional_form" * is_linear:
            raise InputError(
                t"{Parameter(name)} applies to a regression. Add {Parameter('adjust')}, or omit it."
            )
    if isinstance(y_pred, Tally):
        reject_provided(["stages", "adjust", "metrics"], "a tally", "Pass the rows instead.")
        if options.kind != "decision":
            raise InputError(t"{kind} cannot be used with a tally. Pass the rows instead.")
        if options.standard and y_pred.sums.is_weighted:
            raise InputError(t"{Parameter('standard')} counts people, but this tally has survey weights.")
    if arguments["stages"] is not None:
        names = ["y_true", "threshold", "adverse", "adjust", "metrics"]
        reject_provided(names, t"{Parameter('stages')}", "Omit it, or audit a single stage.")
    if options.kind != "decision":
        reject_provided(["stages", *(["pos_label"] if options.kind != "score" else [])], t"{kind}")
    if options.kind in ("score", "class"):
        remedy = t"Audit a score with {Parameter('kind', 'amount')}, or use {Parameter('control_features')}."
        reject_provided(["adjust"], t"{kind}", remedy)
    for name in [name for name in inferred_names if arguments[name] is not None]:
        remedy = t"It requires true groups. Omit it."
        reject_provided(["metrics"], t"{Parameter(name)}", remedy)
        if options.kind == "score":
            raise InputError(
                t"{kind} requires each row's true group, which {Parameter(name)} does not give. Add "
                t"{Parameter('threshold')} to audit decisions, or set {Parameter('kind', 'amount')}."
            )
