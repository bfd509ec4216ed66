"""`fit_policy` as a scikit-learn estimator."""

from collections.abc import Mapping, Sequence
from inspect import signature
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import issparse
from sklearn.base import BaseEstimator

from evenhand.dataset.arrays import FloatArray, UserArray
from evenhand.dataset.bands import find_band_indices
from evenhand.dataset.columns import Factor, factorize_column, to_named_columns
from evenhand.dataset.proxies import build_contingency_table, is_near_copy
from evenhand.dataset.randomized_columns import is_same_attribute
from evenhand.dataset.scalars import as_list
from evenhand.errors import InputError, format_values
from evenhand.estimators.base import PolicyClassifier
from evenhand.estimators.baseline import list_response_methods
from evenhand.estimators.fit_data import FitData
from evenhand.estimators.groups import GROUP_OPTIONS, GroupedColumn
from evenhand.estimators.models import RESPONSE_METHODS, get_response_values
from evenhand.estimators.parameter_types import (
    ColumnSelector,
    GroupMerges,
    Limit,
    MissingDataAssumption,
    NumbersByColumn,
    RandomSeed,
)
from evenhand.messages import Parameter, Text
from evenhand.mitigation.options import validate_monotone
from evenhand.mitigation.scorecard.feature_binning import MAX_FEATURES
from evenhand.policy.policy import Policy
from evenhand.privacy.mechanisms.mechanism import Mechanism

# A column with more distinct values in its first rows is treated as continuous.
_MAX_CATEGORICAL_CARDINALITY = 100
# The parameters that apply to multiclass targets. Every other one must have its default value.
_MULTICLASS_PARAMETERS = (
    "estimator",
    "sensitive_features",
    "control_features",
    "max_gap",
    "confidence",
    "intersections",
    "exclude_small",
    "indicators",
    "missing_predictions",
    "missing_groups",
    "validation_fraction",
    "random_state",
    *GROUP_OPTIONS,
)


class FairClassifier(PolicyClassifier):
    """Classifier followed by the optimal policy that keeps the gaps between groups within a limit.

    Parameters
    ----------
    estimator : classifier
        It needs `predict_proba` or `decision_function`. Wrap a trained one in `FrozenEstimator`, and all
        the rows then go to the policy.
    sensitive_features : column name or index, or a list of them, default=None
        The columns of X that contain the groups. They are hidden from the wrapped estimator, and `predict`
        then needs only X. By default the groups are passed to `fit` and `predict`.
    control_features : column name or index, or a list of them, default=None
        The columns of X that define strata, within each of which the limits apply. The wrapped estimator
        also receives them. By default any strata are passed to `fit` and `predict`.
    method : {"thresholds", "reject_option", "scorecard", "offsets"}, default=None
        The type of policy. The default is a threshold per group, or a scorecard if the classifier is blind.
        For three or more classes it is an offset per group and class, which requires `predict_proba`, limits
        the gap in each class's rate, and rejects the parameters of binary decisions.
    constraints : str, default="demographic_parity"
        The rates that the limit compares: "demographic_parity", "true_positive_rate_parity",
        "equal_opportunity", "false_positive_rate_parity", "equalized_odds" or "predictive_parity".
    max_gap : float or dict by attribute, default=None
        The maximum difference between the highest and the lowest group rate. With neither this nor
        `min_ratio`, it is 0.05.
    min_ratio : float or dict by attribute, default=None
        The minimum ratio of the lowest group rate to the highest, such as 0.8.
    confidence : float or None, default=0.95
        The confidence level at which the limits are certified on new data. None optimizes on the validation
        rows without a margin.
    intersections : bool, default=None
        How intersections, such as sex by race, are constrained. By default those of at least 50 people must
        satisfy the loosest limit on the validation rows. True also certifies them, and False leaves them
        unconstrained.
    reference : value, list of values or dict by attribute, default=None
        The group with which `min_ratio` compares each other group. By default all pairs are compared.
    exclude_small : bool, default=False
        Whether to constrain only the groups with at least 2% of the people. The certificate lists the others.
    objective : {"accuracy", "balanced_accuracy"}, default="accuracy"
        What the policy maximizes within the limits.
    false_positive_cost : float, default=1.0
        The cost of selecting a person whose outcome is negative.
    false_negative_cost : float, default=1.0
        The cost of rejecting a person whose outcome is positive.
    threshold : float, default=None
        The baseline threshold, for `level_up` and the metrics before mitigation. It is a probability if the
        model has `predict_proba`. By default the baseline is the model's `predict`.
    max_selection_rate : float, default=None
        The maximum proportion of validation rows that get the favorable decision. By default there is none.
    selection_rate : float or "today", default=None
        The proportion of people to select, or "today" for the baseline's. By default the objective determines
        it. It applies to thresholds and scorecards.
    level_up : bool, default=False
        Whether every favorable baseline decision must be preserved.
    lottery : bool, default=False
        Whether the policy may randomize where that improves the objective. `predict` then requires `ids`.
    id_column : str, default="id"
        The column that seeds the lottery in `policy_.apply` and `policy_.to_sql`. If both it and the groups
        are columns of X, `predict` uses it too, and the model does not receive it.
    deprived : value, list of values or dict by attribute, default=None
        The group that `method="reject_option"` favors.
    theta : float from 0.5 to 1, default=None
        The bound of the critical region of `method="reject_option"`. By default it is fitted.
    blind : bool, default=False
        Whether to fit a scorecard, which decides from the score and ordinary features. `predict` then needs
        no groups, and X may contain them only in the columns that `sensitive_features` names.
    features : list of column names or indices in X, default=None
        The columns that the scorecard reads. The default is all of X.
    monotone : dict by column name or index in X, default=None
        Whether a numeric feature's points must be "increasing" or "decreasing", or None to leave them free.
        By default they are monotone in the direction that fits better, except for category codes.
    scheme : mapping of attribute names to mechanisms, default=None
        How `sensitive_features` were randomized, if they were. It needs `blind=True`.
    missing_outcomes : {"unknown", "random"}, default="unknown"
        The assumption about rows whose `y` is missing. With "unknown", a limit on error rates must hold for
        any outcomes of those rows. "random" states that the labeled rows are a random sample.
    missing_predictions : {"unknown", "random"}, default="unknown"
        The assumption about validation rows whose score is missing. With "unknown", a certificate must hold
        for any decisions of those rows. "random" states that they are a random sample of their group.
    missing_groups : {"unknown", "random"}, default="unknown"
        The assumption about rows of unknown group. With "unknown", a certificate allows for nonresponse that
        depends on the decision. "random" states that those rows are a random sample.
    missing_values, keep_values : dict, default=None
        By numeric column, such as an attribute with `bands`, the sentinel values that mean "missing" and the
        suspicious values that are real. By default an evident sentinel, such as 9999, is an error.
    unknown : list of values, default=None
        Additional nonresponse values, besides defaults such as "Prefer not to say".
    keep_groups : list of values, default=None
        Default nonresponse values to treat as groups.
    bands : dict, default=None
        The band edges of a numeric attribute or control, as in `{"age": [40, 62]}`. By default every value is
        a group.
    merge : dict, default=None
        Groups to combine under a new name, as in `{"race": {"Other": ["A", "B"]}}`.
    indicators : dict, default=None
        The 0/1 columns that together encode an attribute, as in `{"race": ["race_A", "race_B"]}`. By default
        they are detected, and `{}` treats each column as an attribute.
    pos_label : value or list of values, default=None
        The positive class, which is inferred for 0/1, true/false and yes/no. With a list, the classes become
        True for those values of `y` and False for the others.
    adverse : bool, default=False
        Whether the positive class is unfavorable, such as default on a loan.
    validation_fraction : float, default=0.3
        The proportion of people excluded from training, on whom the policy is fitted and certified.
    random_state : int, RandomState or None, default=0
        Seeds the validation split, and any wrapped estimator whose `random_state` is None.

    Attributes
    ----------
    policy_ : Policy or None
        The rule and its certificate. It is None if `fit` had no groups.
    estimator_ : classifier
        The model, trained without the validation rows. The certificate holds for this model and no other.
    response_method_ : {"predict_proba", "decision_function"}
        The model's method that gives the policy its scores.
    classes_ : ndarray of shape (n_classes,)
        The classes.
    pos_label_ : value
        The class that counts as positive; None under offsets.

    See Also
    --------
    fit_policy : The same policies, from scores that are already computed.
    RejectOptionClassifier : Favours one deprived group where the model is uncertain.
    make_scorer : Scores these classifiers in cross-validation.

    Examples
    --------
    >>> import polars as pl
    >>> from sklearn.linear_model import LogisticRegression
    >>> rng = np.random.default_rng(0)
    >>> sex = rng.choice(["F", "M"], 20_000)
    >>> X = pl.DataFrame({"skill": rng.normal(sex == "M", 1.0), "sex": sex})
    >>> y = rng.normal(X["skill"], 0.5) > 0.5
    >>> model = FairClassifier(LogisticRegression(), sensitive_features="sex", max_gap=0.05).fit(X, y)
    >>> model.predict(pl.DataFrame({"skill": [0.5, 0.5], "sex": ["F", "M"]}))
    array([ True, False])
    >>> model.policy_.certified
    True
    """

    def __init__(
        self,
        estimator: BaseEstimator,
        *,
        sensitive_features: ColumnSelector | None = None,
        control_features: ColumnSelector | None = None,
        method: str | None = None,
        constraints: str = "demographic_parity",
        max_gap: Limit | None = None,
        min_ratio: Limit | None = None,
        confidence: float | None = 0.95,
        intersections: bool | None = None,
        reference: object = None,
        exclude_small: bool = False,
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
        blind: bool = False,
        features: ColumnSelector | None = None,
        monotone: Mapping[str | int, Literal["increasing", "decreasing"] | None] | None = None,
        scheme: Mapping[str, Mechanism] | None = None,
        missing_outcomes: MissingDataAssumption = "unknown",
        missing_predictions: MissingDataAssumption = "unknown",
        missing_groups: MissingDataAssumption = "unknown",
        missing_values: NumbersByColumn | None = None,
        keep_values: NumbersByColumn | None = None,
        unknown: object = None,
        keep_groups: object = None,
        bands: NumbersByColumn | None = None,
        merge: GroupMerges | None = None,
        indicators: Mapping[str, Sequence[str]] | None = None,
        pos_label: object = None,
        adverse: bool = False,
        validation_fraction: float = 0.3,
        random_state: RandomSeed = 0,
    ) -> None:
        self.estimator = estimator
        self.sensitive_features = sensitive_features
        self.control_features = control_features
        self.method = method
        self.constraints = constraints
        self.max_gap = max_gap
        self.min_ratio = min_ratio
        self.confidence = confidence
        self.intersections = intersections
        self.reference = reference
        self.exclude_small = exclude_small
        self.objective = objective
        self.false_positive_cost = false_positive_cost
        self.false_negative_cost = false_negative_cost
        self.threshold = threshold
        self.max_selection_rate = max_selection_rate
        self.selection_rate = selection_rate
        self.level_up = level_up
        self.lottery = lottery
        self.id_column = id_column
        self.deprived = deprived
        self.theta = theta
        self.blind = blind
        self.features = features
        self.monotone = monotone
        self.scheme = scheme
        self.missing_outcomes = missing_outcomes
        self.missing_predictions = missing_predictions
        self.missing_groups = missing_groups
        self.missing_values = missing_values
        self.keep_values = keep_values
        self.unknown = unknown
        self.keep_groups = keep_groups
        self.bands = bands
        self.merge = merge
        self.indicators = indicators
        self.pos_label = pos_label
        self.adverse = adverse
        self.validation_fraction = validation_fraction
        self.random_state = random_state

    @property
    def estimator_(self) -> BaseEstimator:
        return self.estimators_[0]

    def model_scores(self, X: UserArray) -> FloatArray:
        """Compute each row's score, as input for `policy_.predict`, `policy_.explain` or SQL.

        Parameters
        ----------
        X : array-like, sparse matrix or frame of shape (n_rows, n_features)
            The features, in any format that the wrapped estimator accepts.

        Returns
        -------
        ndarray of shape (n_rows,)
            The model's `response_method_`, oriented so that higher means the positive class. Under offsets it
            is all of `predict_proba`, of shape (n_rows, n_classes).
        """
        return self._predict_scores(self._select_model_features(X))

    @property
    def _is_blind(self) -> bool:
        return self.blind or self.features is not None or self.method == "scorecard"

    def _find_binary_only_parameter(self) -> str | None:
        """Return the first non-default parameter that multiclass offsets do not support."""
        for name, parameter in signature(FairClassifier).parameters.items():
            value = getattr(self, name)
            allowed_values = (parameter.default, "offsets") if name == "method" else (parameter.default,)
            is_allowed = (value is None or np.isscalar(value)) and value in allowed_values
            if not is_allowed and name not in _MULTICLASS_PARAMETERS:
                return name
        return None

    def _explain_binary_restriction(self) -> Text | None:
        name = self._find_binary_only_parameter()
        return name and t"Multiclass offsets do not support {Parameter(name)}. Omit it."

    def _validate_configuration(self, data: FitData) -> None:
        if self._uses_offsets and (restriction := self._explain_binary_restriction()):
            raise InputError(restriction)
        if self.method == "quantiles":
            raise InputError(
                t"{Parameter('method', 'quantiles')} returns scores, not classes. Use FairRegressor."
            )
        if isinstance(self.estimator, list | tuple) or self.method == "ensemble":
            raise InputError(
                t"{Parameter('estimator')} must be a single classifier. For several, use "
                t"RejectOptionClassifier or DiscriminationAwareEnsemble."
            )
        validate_monotone(self.monotone)
        if self.monotone is not None and not self._is_blind:
            raise InputError(
                t"{Parameter('monotone')} applies only to a scorecard. Omit it, or set "
                t"{Parameter('blind', True)}."
            )
        if self.scheme is not None and not self._is_blind:
            raise InputError(
                t"{Parameter('scheme')} requires {Parameter('blind', True)}, because a randomized report "
                t"must never determine a decision."
            )
        if self._is_blind and data.groups and (sensitive_columns := self._find_sensitive_columns(data)):
            raise InputError(
                t"Column {sensitive_columns[0]!r} of {Parameter('X')} discloses a sensitive attribute, "
                t"which {Parameter('blind', True)} prohibits. Remove it from X, and pass it only as "
                t"{Parameter('sensitive_features')}."
            )

    def _validate_fitted_models(self) -> None:
        if not list_response_methods(self.estimator_):
            raise InputError(
                t"{Parameter('estimator')} must have predict_proba or decision_function; got "
                t"{self.estimator!r}. DiscriminationAwareEnsemble requires only predict."
            )

    def _find_sensitive_columns(self, data: FitData) -> list[str]:
        """Return the columns of X that have a sensitive attribute's name, or else are a near copy of one."""
        names = [str(name) for name in getattr(data.X, "columns", ())]
        if matching_names := [
            name for name in names if any(is_same_attribute(name, group) for group in data.groups)
        ]:
            return matching_names
        if getattr(data.X, "ndim", 2) != 2 or issparse(data.X):
            return []
        if self.scheme is None:
            grouped = self._encode_groups(data)[: len(data.groups)]
            groups = [
                (Factor(list(attribute.groups), group), attribute.bands) for attribute, group in grouped
            ]
        else:
            groups = [(factorize_column(column, name), ()) for name, column in data.groups.items()]
        return [
            name
            for name, column in to_named_columns(data.X, "feature").items()
            if np.ndim(column) == 1 and _is_group_proxy(name, column, groups, data.counts)
        ]

    def _encode_groups(self, data: FitData) -> list[GroupedColumn]:
        # Randomized reports can have very many distinct values, and the policy never reads them.
        return super()._encode_groups(data) if self.scheme is None else []

    def _build_policy(self, data: FitData, deprived: UserArray) -> Policy | None:
        if self._uses_offsets:
            return self._fit_offsets(data, deprived)
        methods = list_response_methods(self.estimator_)
        if self.threshold is not None or self.method == "reject_option":
            # `threshold`, like the reject option's `theta`, is a probability if the model has
            # `predict_proba`.
            methods = [min(methods, key=RESPONSE_METHODS.index)]
        self.response_method_ = methods[0]
        if not data.groups:
            return None
        if self.method == "reject_option" and methods != ["predict_proba"]:
            raise InputError(
                t"{Parameter('method', 'reject_option')} requires predict_proba. Wrap "
                t"{Parameter('estimator')} in CalibratedClassifierCV."
            )
        if self.threshold is None:
            require_exact = self.level_up or self.selection_rate == "today"
            baseline = self._infer_baseline_threshold(data.X, methods, require_exact=require_exact)
            self.response_method_, scores, threshold = baseline.method, baseline.scores, baseline.threshold
        else:
            scores, threshold = self._predict_scores(data.X), self.threshold
        return self._fit_binary_policy(
            scores,
            data,
            deprived=deprived,
            features=self._select_scorecard_features(data.X) if self._is_blind else None,
            monotone=self._resolve_monotone_names(data.X),
            threshold=threshold,
        )

    def _fit_offsets(self, data: FitData, deprived: UserArray) -> Policy | None:
        self.response_method_ = "predict_proba"
        if not data.groups:
            return None
        if not hasattr(self.estimator_, "predict_proba"):
            raise InputError(
                t"Multiclass offsets require predict_proba. Wrap {Parameter('estimator')} in "
                t"CalibratedClassifierCV."
            )
        outcomes = (
            data.y
            if data.labeled_mask.all()
            else np.where(data.labeled_mask, data.y.astype(object), np.array(None))
        )
        classes = list(getattr(self.estimator_, "classes_", self.classes_))
        return self._fit_policy(
            self._predict_scores(data.X), outcomes, data, method="offsets", classes=classes, deprived=deprived
        )

    def _predict_scores(self, X: UserArray) -> FloatArray:
        if self._uses_offsets:
            return np.asarray(self.estimator_.predict_proba(X))
        return get_response_values(self.estimator_, X, self.pos_label_, self.response_method_)

    def _index_feature_names(self, names: list[str]) -> dict[object, str]:
        """Map each index in the user's X to its name among `names`, which lack the policy-only columns."""
        column_indices = range(len(names)) if self._roles is None else self._roles.model_column_indices
        return dict(zip(column_indices, names, strict=False))

    def _resolve_monotone_names(self, X: UserArray) -> dict[object, str | None] | None:
        """Return `monotone` with each column index replaced by that feature's name."""
        if self.monotone is None:
            return None
        names_by_index = self._index_feature_names(list(_get_named_columns(X)))
        return {names_by_index.get(key, key): direction for key, direction in self.monotone.items()}

    def _select_scorecard_features(self, X: UserArray) -> dict[str, UserArray]:
        X = X.tocsc() if issparse(X) else X
        columns = _get_named_columns(X)
        names = list(columns)
        requested_features = None if self.features is None else as_list(self.features)
        names_by_index = self._index_feature_names(names)
        selected_names = (
            names
            if requested_features is None
            else [names_by_index.get(name, name) for name in requested_features]
        )
        if unknown_names := [name for name in selected_names if name not in columns]:
            raise InputError(
                t"{Parameter('features')} names {format_values(unknown_names)}, but the columns of X are "
                t"{format_values(names)}."
            )
        if len(selected_names) > MAX_FEATURES:
            raise InputError(
                t"A scorecard reads at most {MAX_FEATURES} columns; got {len(selected_names)}. Select some "
                t"with {Parameter('features')}."
            )
        return {n: X[:, [columns[n]]].toarray()[:, 0] if issparse(X) else columns[n] for n in selected_names}

    def _apply_policy(
        self, X: UserArray, *, sensitive_features: UserArray, deprived: UserArray, **predict_params: UserArray
    ) -> NDArray[np.generic]:
        assert self.policy_ is not None
        return self.policy_.predict(
            self._predict_scores(X),
            sensitive_features=sensitive_features,
            deprived=deprived,
            features=None if self.policy_.reads_attributes else self._select_scorecard_features(X),
            **predict_params,
        )

    def _predict_baseline(self, X: UserArray) -> NDArray[np.generic]:
        return np.asarray(self.estimator_.predict(X) == self.pos_label_)


def _get_named_columns(X: UserArray) -> dict[str, UserArray]:
    """Return each column of X by name, or for a sparse matrix its index."""
    if issparse(X):
        return {f"feature_{index}": index for index in range(X.shape[1])}
    return to_named_columns(X, "feature")


def _is_group_proxy(
    name: str,
    column: UserArray,
    groups: list[tuple[Factor, tuple[float, ...]]],
    row_counts: FloatArray | None,
) -> bool:
    """Return whether `column` nearly identifies a group of any attribute, given with its band edges."""
    sample = np.asarray(column[:1000])
    is_categorical = len({str(value) for value in sample}) <= _MAX_CATEGORICAL_CARDINALITY
    categorical_codes = [factorize_column(column, name).codes] if is_categorical else []
    for group, bands in groups:
        band_codes = (
            [find_band_indices(np.asarray(column), bands)] if bands and sample.dtype.kind in "fiu" else []
        )
        if any(
            is_near_copy(build_contingency_table(codes, group, row_counts))
            for codes in categorical_codes + band_codes
        ):
            return True
    return False
