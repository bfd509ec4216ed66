"""`fit_policy`: validating the arguments, and dispatching to a method."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from evenhand.aggregation.tallies import Tally
from evenhand.dataset.arrays import UserArray, UserFrame
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.options import DatasetOptions
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.mitigation.deprived_group import convert_mask_to_attribute
from evenhand.mitigation.options import MitigationOptions, MonotoneDirections
from evenhand.mitigation.policy_builder import add_missing_scores
from evenhand.mitigation.registry import load_method
from evenhand.options import build_options
from evenhand.policy.policy import Policy
from evenhand.privacy.mechanisms.mechanism import Mechanism
from evenhand.privacy.mechanisms.scheme import Scheme

# The options about columns that only some methods support.
_METHOD_SPECIFIC_COLUMNS = ("features", "group_probabilities", "pos_label")


def fit_policy(
    scores: UserArray,
    y: UserArray = None,
    *,
    sensitive_features: UserArray = None,
    group_probabilities: Mapping[str, UserArray] | None = None,
    geography: UserArray = None,
    method: str | None = None,
    constraints: str = "demographic_parity",
    max_gap: float | Mapping[str, float] | None = None,
    min_ratio: float | Mapping[str, float] | None = None,
    reference: object = None,
    exclude_small: bool = False,
    confidence: float | None = 0.95,
    intersections: bool | None = None,
    objective: str = "accuracy",
    false_positive_cost: float = 1.0,
    false_negative_cost: float = 1.0,
    threshold: float | None = None,
    max_selection_rate: float | None = None,
    selection_rate: float | Literal["today"] | None = None,
    level_up: bool = False,
    lottery: bool = False,
    id_column: str = "id",
    deprived: object = None,
    theta: float | None = None,
    weights: object = None,
    members: Sequence[str] | None = None,
    classes: Sequence[object] | None = None,
    missing_values: Mapping[str, Sequence[float]] | None = None,
    keep_values: Mapping[str, Sequence[float]] | None = None,
    features: UserArray = None,
    monotone: MonotoneDirections | None = None,
    scheme: Mapping[str, Mechanism] | None = None,
    pos_label: object = None,
    adverse: bool = False,
    missing_outcomes: Literal["unknown", "random"] = "unknown",
    missing_predictions: Literal["unknown", "random"] = "unknown",
    missing_groups: Literal["unknown", "random"] = "unknown",
    accept_proxy_assumptions: bool = False,
    counts: UserArray = None,
    sample_weight: UserArray = None,
    person: UserArray = None,
    control_features: UserArray = None,
    unknown: object = None,
    keep_groups: object = None,
    bands: Mapping[str, Sequence[float]] | None = None,
    merge: Mapping[str, Mapping[Any, object]] | None = None,
    indicators: Mapping[str, Sequence[str]] | None = None,
    data: UserFrame = None,
    curve: bool = False,
) -> Policy:
    """Find the best policy whose gaps between groups stay within a limit, and certify it for new data.

    Parameters
    ----------
    scores : array-like, column name or Tally
        A model's scores for rows that it was not trained on; higher means more likely positive. The reject
        option also takes several models' probabilities (n, K), and the ensemble takes votes (n, K) of 0 or 1.
        "offsets" takes one model's probabilities of K classes (n, K).
    y : array-like or column name, optional
        The true outcomes. A row without one still counts in selection rates, and for the objective its
        outcome is estimated from its score. With no outcomes at all, the scores are read as probabilities.
        For "offsets" and "quantiles" they are classes or amounts, and serve only to report the cost.
    sensitive_features : array-like, column names, or a dict or frame of several
        Each row's group under each sensitive attribute.
    group_probabilities : dict, optional
        For an unobserved attribute, each person's probability of each group, as in
        `{"race": {"White": p_white, "Black": p_black}}`. The remainder is the group Other. If the
        attribute is also in `sensitive_features`, that column has the true groups of a random sample.
        It requires `features`, because probabilities must not enter a decision.
    control_features : array-like, column names, or a dict or frame of several, optional
        Legitimate strata, such as the department applied to, within which groups are compared.
    counts : array-like or column name, optional
        The number of people that each row represents. The default is 1.
    sample_weight : array-like or column name, optional
        Each person's survey weight. By default all weights are equal.
    person : array-like or column name, optional
        A person id. Rows that share it count as one person in confidence bounds, and a certified limit
        holds both per row and per person. By default, each row is a different person.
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
    method : {"thresholds", "reject_option", "ensemble", "scorecard", "offsets", "quantiles"}, optional
        The kind of rule. The default is "thresholds", or "scorecard" once `features` is given.
        "offsets" gives one of several classes, and limits the gap in each class's rate. "quantiles" gives
        a new score, and limits the gap at every threshold. Both reject the options for binary decisions.
    max_gap, min_ratio : float or dict by attribute, optional
        Limits on the highest rate minus the lowest, and on the lowest over the highest or the reference
        group's. Each attribute has its own. With neither, `max_gap` is 0.05.
    constraints : str, default="demographic_parity"
        The rates that the limits apply to: "demographic_parity" (the selection rate),
        "true_positive_rate_parity", "equal_opportunity", "false_positive_rate_parity", "equalized_odds",
        "predictive_parity" (equal precision).
    missing_outcomes : {"unknown", "random"}, default="unknown"
        By default, a limit on an error rate must hold whatever the missing outcomes are. "random" states
        that the rows with outcomes are a random sample.
    missing_predictions : {"unknown", "random"}, default="unknown"
        By default, a certificate must hold whatever the decisions are for the rows without a score. "random"
        states that those rows are a random sample of their group.
    missing_groups : {"unknown", "random"}, default="unknown"
        By default, a certificate allows for rows of unknown group that differ from the others. "random"
        states that they are a random sample. Either way, it covers their decisions under the policy.
    accept_proxy_assumptions : bool, default=False
        Whether a limit may be certified from `group_probabilities` without any true groups.
    geography : array-like or column name, optional
        The area behind `group_probabilities`. A certified limit then also holds within areas.
    adverse : bool, default=False
        Whether the positive value is unfavorable, such as high risk. Ratios then compare the negative rates.
    indicators : dict, optional
        Attributes that are columns of 0 and 1 for one attribute's groups, as in
        `{"race": ["black", "asian"]}`. By default such sets are recognized; `{}` keeps the columns apart.
    reference : a group, a list of groups or a dict by attribute, optional
        The group to which `min_ratio` compares each other group. By default it applies to every pair.
    exclude_small : bool, default=False
        Whether the limits cover only the groups of 2% of the people or more. The certificate names the rest.
    confidence : float or None, default=0.95
        The minimum probability that no limit is both certified and violated in the population. None gives the
        best policy on the fitting rows alone.
    intersections : bool, optional
        By default, intersections of 50 or more people meet the loosest limit on the fitting rows. True
        also certifies them, and False leaves them unconstrained.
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
    id_column : str, default="id"
        The column that `apply` and `to_sql` draw a lottery from.
    deprived : value, list of values, dict by attribute, or boolean mask, optional
        The deprived group of the reject option and the ensemble.
    theta : float, optional
        The width of the reject option's critical region, from 0.5 to 1. By default it is fitted; if it is
        given, no limit applies unless one is given too.
    weights : array-like or "accuracy", optional
        Each model's weight in the reject option's mean. By default all weights are equal.
    members : list of names, optional
        The classifiers that vote in the ensemble. By default they are chosen; if they are given, no limit
        applies unless one is given too.
    missing_values, keep_values : dict, optional
        By score or feature, the sentinel values such as 9999 that mean "missing", and the suspicious values
        that are real. By default, a value that is evidently a sentinel is an error.
    classes : list, optional
        For "offsets", the class of each column of `scores`. By default they are the columns' names, or for a
        matrix the sorted values of `y` if it has K of them, or else 0 to K - 1.
    features : frame, dict, matrix or column names, optional
        The columns that a scorecard may use in addition to the score.
    monotone : dict, optional
        By numeric feature, whether its points must be "increasing" or "decreasing", or None to leave them
        free. By default they are monotone in the direction that fits better, except for category codes.
    scheme : mapping of attribute names to mechanisms, optional
        How those attributes were randomized. It requires `features`, as for `group_probabilities`.
    curve : bool, default=False
        Whether to compute the trade-off between the limit and the objective, for `policy_report`.

    Returns
    -------
    Policy
        The rule and its certificate. `policy.certified` says whether every limit is shown to hold.

    Raises
    ------
    InfeasibleError
        If no policy within the limits keeps a tenth of the model's gain over a constant decision.

    See Also
    --------
    frontier : What each limit would cost.
    audit : Check decisions against the same limits.
    FairClassifier : The same inside a scikit-learn estimator.

    Examples
    --------
    >>> sex = ["F", "F", "M", "M"]
    >>> policy = fit_policy([0.4, 0.1, 0.9, 0.6], [1, 0, 1, 0], sensitive_features=sex, confidence=None)
    >>> policy.predict([0.45, 0.45], sensitive_features=["F", "M"])
    array([1, 0])
    """
    group_probabilities = group_probabilities or None
    for parameter, value in (("scheme", scheme), ("group_probabilities", group_probabilities)):
        if value is not None and (features is None or method not in (None, "scorecard")):
            raise InputError(
                t"Groups from {Parameter(parameter)} are estimates that must not enter a decision, so they "
                t"need the method 'scorecard' and its {Parameter('features')}."
            )
    scheme = None if scheme is None else Scheme.of(scheme)
    deprived, columns = convert_mask_to_attribute(deprived, build_options(DatasetOptions, locals()))
    options = build_options(MitigationOptions, locals())
    name = ("thresholds" if features is None else "scorecard") if method is None else method
    column_names = [key for key in _METHOD_SPECIFIC_COLUMNS if key in columns.list_provided_names()]
    method_spec = load_method(name, [*options.list_provided_names(), *column_names])

    if isinstance(scores, Tally):
        if method_spec.fit_tally is None:
            raise InputError(t"The method {name!r} needs single rows as {Parameter('scores')}, not a tally.")
        return method_spec.fit_tally(
            scores.validate_options(columns, "Tally.of", y=y, threshold=threshold), options
        )
    dataset = Dataset.from_options(scores, method_spec.prediction_role, y, columns)
    if not (method_spec.accepts_multiple_columns and dataset.get_columns(method_spec.prediction_role)):
        dataset.require_one_score()
    return add_missing_scores(method_spec.fit(dataset, options), dataset)
