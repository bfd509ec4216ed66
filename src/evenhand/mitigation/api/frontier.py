"""`frontier`: the accuracy at each limit, from one tally."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from evenhand.aggregation.tallies import Tally
from evenhand.dataset.arrays import UserArray, UserFrame
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.options import DatasetOptions
from evenhand.dataset.roles import Role
from evenhand.mitigation.deprived_group import convert_mask_to_attribute
from evenhand.mitigation.fit_summary import compute_imputed_fraction
from evenhand.mitigation.options import MitigationOptions
from evenhand.mitigation.reporting.frontier import Frontier
from evenhand.mitigation.score_tally import ScoredTally
from evenhand.mitigation.thresholds.threshold_search import ThresholdSearch
from evenhand.mitigation.tradeoff_curve import compute_reject_option_curve, compute_tradeoff_curve
from evenhand.options import build_options
from evenhand.policy.rules.decision_theory import check_probabilities


def frontier(
    scores: UserArray,
    y: UserArray = None,
    *,
    sensitive_features: UserArray = None,
    limits: Sequence[float] | None = None,
    constraints: str = "demographic_parity",
    intersections: bool | None = None,
    exclude_small: bool = False,
    objective: str = "accuracy",
    false_positive_cost: float = 1.0,
    false_negative_cost: float = 1.0,
    max_selection_rate: float | None = None,
    selection_rate: float | Literal["today"] | None = None,
    level_up: bool = False,
    lottery: bool = False,
    adverse: bool = False,
    missing_outcomes: Literal["unknown", "random"] = "unknown",
    deprived: object = None,
    threshold: float | None = None,
    pos_label: object = None,
    counts: UserArray = None,
    sample_weight: UserArray = None,
    person: UserArray = None,
    control_features: UserArray = None,
    unknown: object = None,
    keep_groups: object = None,
    bands: Mapping[str, Sequence[float]] | None = None,
    merge: Mapping[str, Mapping[Any, object]] | None = None,
    missing_values: Mapping[str, Sequence[float]] | None = None,
    keep_values: Mapping[str, Sequence[float]] | None = None,
    indicators: Mapping[str, Sequence[str]] | None = None,
    data: UserFrame = None,
) -> Frontier:
    """Compute the best accuracy at each limit on the gap, and the reject option's curve.

    The statistics are those of `fit_policy(..., confidence=None)`, on the fitting rows.

    Parameters
    ----------
    scores : array-like, column name or Tally
        A model's scores for rows that it was not trained on; higher means more likely positive.
    y : array-like or column name, optional
        The true outcomes, of which some may be missing. With none, the scores are read as probabilities.
    sensitive_features : array-like, column names, or a dict or frame of several
        Each row's group under each sensitive attribute.
    control_features : array-like, column names, or a dict or frame of several, optional
        Legitimate strata, such as the department applied to, within which groups are compared.
    counts : array-like or column name, optional
        The number of people that each row represents. The default is 1.
    sample_weight : array-like or column name, optional
        Each person's survey weight. By default all weights are equal.
    person : array-like or column name, optional
        A person id. Rows that share it count as one person in group sizes.
    pos_label : value or list of values, optional
        The positive values of the decisions and outcomes. 0/1, true/false and yes/no need none.
    unknown : list, optional
        Nonresponse values of an attribute, in addition to the defaults such as "Unknown".
    keep_groups : list, optional
        Default nonresponse values that are to be treated as groups.
    bands : dict, optional
        By attribute or control, the edges at which to cut its numbers, as in `{"age": [40, 62]}`.
    merge : dict, optional
        By attribute or control, groups to combine under a new name, as in `{"race": {"Other": ["A", "B"]}}`.
    data : pandas, Polars, Arrow, DuckDB or Spark frame, optional
        The frame that holds the columns, which are then given by name.
    limits : list of float, optional
        The values of `max_gap` to try. By default 21, from 0 to the gap of the best policy without limits.
    constraints : str, default="demographic_parity"
        The rates that the limits apply to: "demographic_parity" (the selection rate),
        "true_positive_rate_parity", "equal_opportunity", "false_positive_rate_parity", "equalized_odds",
        "predictive_parity" (equal precision).
    missing_outcomes : {"unknown", "random"}, default="unknown"
        By default, a limit on an error rate must hold whatever the missing outcomes are. "random" states
        that the rows with outcomes are a random sample.
    missing_values, keep_values : dict, optional
        By score column, the sentinel values such as 9999 that mean "missing", and the suspicious values that
        are real. By default, a value that is evidently a sentinel is an error.
    adverse : bool, default=False
        Whether the positive value is unfavorable, such as high risk. Ratios then compare the negative rates.
    indicators : dict, optional
        Attributes that are columns of 0 and 1 for one attribute's groups, as in
        `{"race": ["black", "asian"]}`. By default such sets are recognized; `{}` keeps the columns apart.
    intersections : bool, optional
        Intersections of 50 or more people have the same limit, unless this is False.
    exclude_small : bool, default=False
        Whether to leave groups under 2% of the people out of the gap.
    objective : {"accuracy", "balanced_accuracy"}, default="accuracy"
        The statistic to maximize.
    false_positive_cost, false_negative_cost : float, default=1
        The cost of each kind of error in the objective.
    threshold : float, optional
        The current threshold, for `level_up` and the "before" statistics. For probabilities, it is 0.5.
    max_selection_rate : float, optional
        The maximum fraction of the fitting rows that get the favorable decision. By default there is none.
    selection_rate : float or "today", optional
        The fraction of the fitting rows to select. "today" is that of the current threshold.
    level_up : bool, default=False
        Whether to keep every favorable decision of the current threshold.
    lottery : bool, default=False
        Whether to allow randomized decisions where they improve the objective. `predict` then needs `ids`.
    deprived : value, list of values, dict by attribute, or boolean mask, optional
        For the reject option's curve. By default, the first attribute's groups whose favorable rate
        at 0.5 is below average. There is no such curve unless the scores are probabilities.

    Returns
    -------
    Frontier
        Print it, plot it, or take its `points`.

    See Also
    --------
    fit_policy : Fit and certify a policy at the limit that you choose.

    Examples
    --------
    >>> curve = frontier([0.4, 0.1, 0.9, 0.6], [1, 0, 1, 0], sensitive_features=["F", "F", "M", "M"])
    >>> curve.points[0]["gap"], curve.points[0]["accuracy"]
    (0.0, 1.0)
    """
    deprived, columns = convert_mask_to_attribute(deprived, build_options(DatasetOptions, locals()))
    options = replace(build_options(MitigationOptions, locals()), confidence=None)
    gaps = None if limits is None else np.ravel(limits).tolist()
    for gap in gaps or ():
        replace(options, max_gap=gap)  # validates the gap

    rows: Dataset | Tally
    if isinstance(scores, Tally):
        rows = scores.validate_options(columns, "Tally.of", y=y, threshold=threshold)
    else:
        rows = Dataset.from_options(scores, Role.SCORE, y, columns)
        rows.require_one_score()
    scored_tally = ScoredTally.from_data(rows, options)
    if not scored_tally.tally.labelled:
        check_probabilities(*scored_tally.steps.score_range, "A frontier without outcomes")
    search = ThresholdSearch(scored_tally)
    search.relax_selection_rate_range()
    deprived_label, reject_option_points = compute_reject_option_curve(search.problem, scored_tally, deprived)
    points = compute_tradeoff_curve(search, search.problem.build_nominal_constraints(), gaps)
    imputed_fraction = compute_imputed_fraction(search.problem)
    gap_is_estimated = (
        imputed_fraction > 0 and options.needs_outcomes and not options.assumes_missing_at_random
    )
    measures = tuple(metric.name for metric in options.metrics)
    return Frontier(
        measures, objective, points, deprived_label, reject_option_points, imputed_fraction, gap_is_estimated
    )
