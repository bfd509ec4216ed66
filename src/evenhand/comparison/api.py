"""`compare`: evaluate candidate models, and scorecards on the current one, against the current model."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from evenhand.comparison.evaluator import CompareOptions
from evenhand.comparison.reporting.report import ComparisonReport
from evenhand.comparison.search import CandidateSearch
from evenhand.dataset.arrays import UserArray, UserFrame
from evenhand.dataset.bands import to_float32_threshold
from evenhand.dataset.model_scores import ModelScores, MultiModelDataset
from evenhand.dataset.options import DatasetOptions
from evenhand.dataset.roles import Role
from evenhand.dataset.score_grid import make_constant_decision_error, validate_threshold
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter
from evenhand.mitigation.options import MonotoneDirections, validate_monotone
from evenhand.mitigation.scorecard.training_records import ScorecardRecords
from evenhand.options import build_options
from evenhand.privacy.mechanisms.mechanism import Mechanism
from evenhand.privacy.mechanisms.scheme import Scheme
from evenhand.report.result import ReportOptions


def compare(
    scores: UserArray,
    y: UserArray,
    *,
    sensitive_features: UserArray = None,
    group_probabilities: Mapping[str, UserArray] | None = None,
    geography: UserArray = None,
    threshold: float | Mapping[str, float] | None = None,
    features: UserArray = None,
    monotone: MonotoneDirections | None = None,
    tolerance: float = 0.01,
    constraints: str = "demographic_parity",
    intersections: bool = False,
    reference: object = None,
    exclude_small: bool = False,
    confidence: float = 0.95,
    scheme: Mapping[str, Mechanism] | None = None,
    adverse: bool = False,
    missing_outcomes: Literal["unknown", "random"] = "unknown",
    missing_predictions: Literal["unknown", "random"] = "unknown",
    missing_groups: Literal["unknown", "random"] = "unknown",
    accept_proxy_assumptions: bool = False,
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
    title: str | None = None,
    min_cell: int = 5,
    data: UserFrame = None,
) -> ComparisonReport:
    """Search for a less discriminatory alternative to the current model.

    A candidate is an alternative if it is shown to narrow a gap, is not shown to widen another, and is shown
    to lose no more accuracy than `tolerance`.

    Parameters
    ----------
    scores : dict, frame or column names
        Each model's scores for the same people, on whom none was trained. The first is the current model.
        Higher means more likely positive, on any scale. A model whose values are all 0 or 1 is compared by
        those decisions.
    y : array-like or column name
        The true outcomes, of which some may be missing.
    sensitive_features : array-like, column names, or a dict or frame of several
        Each row's group under each sensitive attribute.
    group_probabilities : dict, optional
        By attribute and group, each row's membership probability, as in
        `{"race": {"White": p_white, "Black": p_black}}`. If the attribute is also in `sensitive_features`,
        that column has the true groups of a random sample.
    geography : array-like or column name, optional
        The area behind `group_probabilities`. A gap must then also narrow under the within-area estimate.
    threshold : float or dict by model, optional
        The current model selects the scores at or above this number, which is 0.5 for probabilities. A dict
        can also set candidates' own thresholds. A candidate without one selects as many people as the
        current model.
    features : frame, dict, matrix or column names, optional
        Non-sensitive columns from which to fit scorecards on the current model, at five limits. They are
        added to the candidates, and evaluated on held-out rows.
    monotone : dict, optional
        By numeric feature, whether its points must be "increasing" or "decreasing", or None to leave them
        free. By default they are monotone in the direction that fits better, except for category codes.
    tolerance : float, default=0.01
        The largest loss of accuracy that an alternative may have.
    constraints : str, default="demographic_parity"
        The rates whose gaps determine the verdicts: "demographic_parity" (the selection rate),
        "true_positive_rate_parity", "equal_opportunity", "false_positive_rate_parity", "equalized_odds" or
        "predictive_parity". The other rates' gaps are only reported.
    intersections : bool, default=False
        Whether to also compare the intersections of the attributes.
    reference : a group, a list of groups or a dict by attribute, optional
        The denominator of ratios. The default is the group with the highest rate that is not undersized.
    exclude_small : bool, default=False
        Whether to exclude groups with under 2% of the people from the gaps and ratios.
    confidence : float, default=0.95
        The minimum probability that no candidate is wrongly named, for any number of candidates.
    scheme : mapping of attribute names to mechanisms, optional
        How those attributes were randomized. The gaps are then estimated for the true groups.
    adverse : bool, default=False
        Whether selection is unfavorable. Ratios, gains and losses are then of avoiding it.
    missing_outcomes : {"unknown", "random"}, default="unknown"
        By default the intervals cover whatever the missing outcomes are. "random" states that the rows with
        outcomes are a random sample.
    missing_predictions : {"unknown", "random"}, default="unknown"
        By default an alternative must remain one whatever the decisions of the rows without a score are.
        "random" states that those rows are a random sample of their group.
    missing_groups : {"unknown", "random"}, default="unknown"
        By default a gap must still narrow after allowing for the rows of unknown group. "random" states that
        they are a random sample.
    accept_proxy_assumptions : bool, default=False
        Whether a gap may be shown to narrow from `group_probabilities` without any true groups.
    pos_label : value or list of values, optional
        The positive values of the outcomes. 0/1, true/false and yes/no need none.
    counts : array-like or column name, optional
        The number of people that each row represents. The default is 1.
    sample_weight : array-like or column name, optional
        Each person's survey weight. By default all are equal.
    person : array-like or column name, optional
        An id. Rows that share it count as one person, and a gap must narrow per person as well as per row.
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
    title : str, optional
        The heading of the report.
    min_cell : int, default=5
        Reports are computed without the groups that have fewer people than this.
    data : pandas, Polars, Arrow, DuckDB or Spark frame, optional
        The frame that contains the columns, which are then given by name.

    Returns
    -------
    ComparisonReport
        Its `alternatives` are the names of the candidates that qualify.

    See Also
    --------
    audit : Measure one model's gaps.
    fit_policy : Fit a scorecard to one limit, and certify it.

    Examples
    --------
    >>> sex, y = ["F", "F", "M", "M"] * 100, [1, 0, 1, 0] * 100
    >>> models = {"today": [0.4, 0.1, 0.9, 0.6] * 100, "new": [0.8, 0.1, 0.9, 0.3] * 100}
    >>> compare(models, y, sensitive_features={"sex": sex}).alternatives
    ['new']
    """
    scheme = None if scheme is None else Scheme.of(scheme)
    options, report_options = build_options(CompareOptions, locals()), build_options(ReportOptions, locals())
    if y is None:
        raise InputError(t"Comparing accuracy needs the true outcomes. Set {Parameter('y')}.")
    dataset = MultiModelDataset.from_options(scores, Role.SCORE, y, build_options(DatasetOptions, locals()))
    if len(dataset.get_columns(Role.SCORE)) < (1 if dataset.get_columns(Role.FEATURE) else 2):
        raise InputError(
            t"There is nothing to compare. Add another model to {Parameter('scores')}, or set "
            t"{Parameter('features')} to fit scorecards."
        )
    validate_monotone(monotone)
    if monotone and not dataset.get_columns(Role.FEATURE):
        raise InputError(
            t"{Parameter('monotone')} applies only to scorecards. Set {Parameter('features')}, or omit it."
        )
    models = dataset.load_model_scores()
    search = CandidateSearch(
        dataset, models, options, *_resolve_thresholds(models, threshold), scheme, indicators, monotone
    )
    records = ScorecardRecords.from_dataset(dataset, search.rows)
    search.validate_outcomes(records)
    scorecards = search.fit_scorecards()
    result = search.evaluate_candidates(search.rows, records, scorecards)
    return ComparisonReport(result, search, scorecards, report_options)


def _resolve_thresholds(
    models: ModelScores, threshold: float | Mapping[str, float] | None
) -> tuple[float, dict[str, float]]:
    """Return the baseline's threshold, and those that the user set for candidates."""
    baseline_name, baseline_scores = next(iter(models.scores.items()))
    requested = dict(threshold) if isinstance(threshold, Mapping) else {baseline_name: threshold}
    if unexpected_names := [name for name in requested if name not in models.scores]:
        raise InputError(
            t"{Parameter('threshold')} refers to {format_values(unexpected_names)}, but the models are "
            t"{format_values(models.scores)}."
        )
    thresholds = {name: validate_threshold(value) for name, value in requested.items() if value is not None}
    if baseline_name not in thresholds and not 0 <= baseline_scores.min() <= baseline_scores.max() <= 1:
        raise InputError(
            t"The scores of {baseline_name} range from {baseline_scores.min():g} to "
            t"{baseline_scores.max():g}, so they are not probabilities. Set the current "
            t"{Parameter('threshold')}."
        )
    baseline_threshold = thresholds.pop(baseline_name, 0.5)
    for name, value in thresholds.items():
        # Scores that were widened from single precision are compared with the threshold in that precision.
        if np.array_equal(models.scores[name].astype(np.float32), models.scores[name]):
            thresholds[name] = min(value, to_float32_threshold(value))
    for name, value in {baseline_name: models.resolve_threshold(baseline_threshold), **thresholds}.items():
        if not (low := models.scores[name].min()) < value <= (high := models.scores[name].max()):
            raise make_constant_decision_error(name, value, (low, high))
    return float(baseline_threshold), thresholds
