"""`fit_policy(method="quantiles")` as a scikit-learn regressor."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Self

import numpy as np
import polars as pl
from sklearn.base import BaseEstimator, RegressorMixin, is_classifier
from sklearn.metrics import r2_score
from sklearn.utils import check_random_state, column_or_1d
from sklearn.utils.validation import check_is_fitted

from evenhand.dataset.arrays import FloatArray, UserArray
from evenhand.dataset.columns import to_float_array
from evenhand.dataset.sentinels import COMMON_SENTINELS, SentinelValues
from evenhand.errors import InputError
from evenhand.estimators.fit_data import combine_row_weights, validate_index_alignment
from evenhand.estimators.parameter_types import (
    ColumnSelector,
    GroupMerges,
    Limit,
    MissingDataAssumption,
    NumbersByColumn,
    RandomSeed,
)
from evenhand.estimators.policy_estimator import WEIGHT_METADATA, PolicyEstimator
from evenhand.messages import Parameter
from evenhand.policy.policy import Policy

_GROUP_METADATA = ("sensitive_features", "control_features")


class FairRegressor(RegressorMixin, PolicyEstimator):  # type: ignore[misc]
    """Regressor whose predictions are minimally adjusted to satisfy a limit at every threshold.

    Parameters
    ----------
    estimator : regressor
        It predicts one amount. Wrap a trained one in `FrozenEstimator`, and all the rows then go to the
        policy.
    sensitive_features : column name or index, or a list of them, default=None
        The columns of X that contain the groups. They are hidden from the wrapped estimator, and `predict`
        then needs only X. By default the groups are passed to `fit` and `predict`.
    control_features : column name or index, or a list of them, default=None
        The columns of X that define strata, within each of which the limits apply. The wrapped estimator
        also receives them. By default any strata are passed to `fit` and `predict`.
    max_gap : float or dict by attribute, default=None
        The maximum difference between two groups in the proportion whose prediction reaches any threshold.
        The default is 0.05.
    confidence : float or None, default=0.95
        The confidence level at which the limits are certified on new data. None optimizes on the validation
        rows without a margin.
    intersections : True or None, default=None
        Intersections, such as sex by race, are constrained on the validation rows. True also certifies them.
    exclude_small : bool, default=False
        Whether to constrain only the groups with at least 2% of the people. The certificate lists the others.
    missing_predictions : {"unknown", "random"}, default="unknown"
        The assumption about validation rows whose score is missing. With "unknown", a certificate must hold
        for any decisions of those rows. "random" states that they are a random sample of their group.
    missing_groups : {"unknown", "random"}, default="unknown"
        The assumption about rows of unknown group. With "unknown", a certificate allows for nonresponse that
        depends on the decision. "random" states that those rows are a random sample.
    missing_values, keep_values : dict, default=None
        By numeric column ("y", or an attribute with `bands`), the sentinel values that mean "missing" and
        the suspicious values that are real. By default an evident sentinel, such as 9999, is an error.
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
    validation_fraction : float, default=0.3
        The proportion of people excluded from training, on whom the policy is fitted and certified.
    random_state : int, RandomState or None, default=0
        Seeds the validation split, and any wrapped estimator whose `random_state` is None.

    Attributes
    ----------
    policy_ : Policy or None
        The map of each group's predictions, and its certificate. It is None if `fit` had no groups.
    estimator_ : regressor
        The model, trained without the validation rows. The certificate holds for this model and no other.

    See Also
    --------
    fit_policy : The same policy, with `method="quantiles"`, from scores that are already computed.
    FairClassifier : For two or more classes.

    Examples
    --------
    >>> import polars as pl
    >>> from sklearn.linear_model import LinearRegression
    >>> rng = np.random.default_rng(0)
    >>> sex = rng.choice(["F", "M"], 30_000)
    >>> X = pl.DataFrame({"skill": rng.normal(sex == "M", 1.0), "sex": sex})
    >>> model = FairRegressor(LinearRegression(), sensitive_features="sex").fit(X, rng.normal(X["skill"]))
    >>> model.policy_.certified
    True
    """

    __metadata_request__fit: ClassVar = dict.fromkeys([*_GROUP_METADATA, *WEIGHT_METADATA, "person"], True)
    __metadata_request__predict: ClassVar = dict.fromkeys(_GROUP_METADATA, True)
    __metadata_request__score: ClassVar = dict.fromkeys([*_GROUP_METADATA, *WEIGHT_METADATA], True)

    def __init__(
        self,
        estimator: BaseEstimator,
        *,
        sensitive_features: ColumnSelector | None = None,
        control_features: ColumnSelector | None = None,
        max_gap: Limit | None = None,
        confidence: float | None = 0.95,
        intersections: bool | None = None,
        exclude_small: bool = False,
        missing_predictions: MissingDataAssumption = "unknown",
        missing_groups: MissingDataAssumption = "unknown",
        missing_values: NumbersByColumn | None = None,
        keep_values: NumbersByColumn | None = None,
        unknown: object = None,
        keep_groups: object = None,
        bands: NumbersByColumn | None = None,
        merge: GroupMerges | None = None,
        indicators: Mapping[str, Sequence[str]] | None = None,
        validation_fraction: float = 0.3,
        random_state: RandomSeed = 0,
    ) -> None:
        self.estimator = estimator
        self.sensitive_features = sensitive_features
        self.control_features = control_features
        self.max_gap = max_gap
        self.confidence = confidence
        self.intersections = intersections
        self.exclude_small = exclude_small
        self.missing_predictions = missing_predictions
        self.missing_groups = missing_groups
        self.missing_values = missing_values
        self.keep_values = keep_values
        self.unknown = unknown
        self.keep_groups = keep_groups
        self.bands = bands
        self.merge = merge
        self.indicators = indicators
        self.validation_fraction = validation_fraction
        self.random_state = random_state

    @property
    def estimator_(self) -> BaseEstimator:
        return self.estimators_[0]

    def fit(
        self,
        X: UserArray,
        y: UserArray,
        *,
        sensitive_features: UserArray = None,
        control_features: UserArray = None,
        person: UserArray = None,
        counts: UserArray = None,
        sample_weight: UserArray = None,
        **fit_params: object,
    ) -> Self:
        """Train the model on part of the rows, and fit the policy on the rest.

        Parameters
        ----------
        X : array-like, sparse matrix or frame of shape (n_rows, n_features)
            The features, in any format that the wrapped estimator accepts.
        y : array-like of shape (n_rows,)
            The targets. A row with a missing target is excluded from training, but counts in the limits.
        sensitive_features : array-like, or a dict or frame of several, default=None
            Each row's group, unless the constructor names them as columns of X. With neither, no policy is
            fitted, and `policy_` is None.
        control_features : array-like, or a dict or frame of several, default=None
            Legitimate strata, such as the job. The limits then hold within each.
        person : array-like of shape (n_rows,), default=None
            Each row's person id, if people have several rows. A person's rows stay on one side of the split,
            and the certificate counts people. By default every row is a different person.
        counts : array-like of shape (n_rows,), default=None
            The number of people that each row represents. The default is 1.
        sample_weight : array-like of shape (n_rows,), default=None
            Each row's survey weight, in training and in the policy. By default they are equal.
        **fit_params : dict
            Passed to the wrapped estimators' `fit`, such as `eval_set`. An argument with one entry per row is
            restricted to the training rows.

        Returns
        -------
        self : object
            The fitted regressor.
        """
        # A failed fit must not leave the previous policy attached to a new model.
        self.__dict__.pop("policy_", None)
        if isinstance(self.estimator, list | tuple) or not hasattr(self.estimator, "fit"):
            raise InputError(
                t"{Parameter('estimator')} must be a single regressor. For precomputed scores, use "
                t"fit_policy."
            )
        if hasattr(self.estimator, "__sklearn_tags__") and is_classifier(self.estimator):
            raise InputError(
                t"{Parameter('estimator')} must be a regressor. For a classifier, use FairClassifier."
            )
        row_arguments = {
            "sensitive_features": sensitive_features,
            "control_features": control_features,
            "person": person,
            "counts": counts,
            "sample_weight": sample_weight,
        }
        validate_index_alignment(X, y=y, **row_arguments)
        sentinels = SentinelValues.from_arguments(self.missing_values, self.keep_values)
        targets = _validate_targets(y, sentinels)
        data = self._prepare_fit_data(X, targets, ~np.isnan(targets), fit_params, **row_arguments)
        validation = self._split_and_train(
            self._validate_models(), data, check_random_state(self.random_state)
        )
        policy = None
        if data.groups:
            # A model's predictions are never sentinel values.
            keep_values = sentinels.keep_values | {"score": tuple(COMMON_SENTINELS)}
            scores = pl.Series("score", self._predict_scores(validation.X))
            policy = self._fit_policy(
                scores, validation.y, validation, method="quantiles", keep_values=keep_values
            )
        self.policy_: Policy | None = policy
        return self

    def predict(
        self, X: UserArray, *, sensitive_features: UserArray = None, control_features: UserArray = None
    ) -> FloatArray:
        """Predict each row's target, adjusted by the policy.

        Parameters
        ----------
        X : array-like, sparse matrix or frame of shape (n_rows, n_features)
            The features, in any format that the wrapped estimator accepts.
        sensitive_features : array-like, or a dict or frame of several, default=None
            Each row's group. They are needed unless they are columns of X.
        control_features : array-like, or a dict or frame of several, default=None
            Each row's stratum, if the policy was fitted with strata.

        Returns
        -------
        ndarray of shape (n_rows,)
            The repaired predictions.
        """
        check_is_fitted(self)
        columns = {"sensitive_features": sensitive_features, "control_features": control_features}
        validate_index_alignment(X, **columns)
        columns = self._resolve_arguments(X, columns)
        self._validate_predict_groups(columns["sensitive_features"] is not None)
        scores = self.model_scores(X)
        return scores if self.policy_ is None else self.policy_.predict(scores, **columns)

    def score(
        self,
        X: UserArray,
        y: UserArray,
        sample_weight: UserArray = None,
        *,
        sensitive_features: UserArray = None,
        control_features: UserArray = None,
        counts: UserArray = None,
    ) -> float:
        """Compute the coefficient of determination of the adjusted predictions.

        Parameters
        ----------
        X : array-like, sparse matrix or frame of shape (n_rows, n_features)
            The features, in any format that the wrapped estimator accepts.
        y : array-like of shape (n_rows,)
            The true amounts. Rows with a missing target are excluded.
        sample_weight : array-like of shape (n_rows,), default=None
            Each row's survey weight. By default they are equal.
        sensitive_features : array-like, or a dict or frame of several, default=None
            Each row's group. They are needed unless they are columns of X.
        control_features : array-like, or a dict or frame of several, default=None
            Each row's stratum, if the policy was fitted with strata.
        counts : array-like of shape (n_rows,), default=None
            The number of people that each row represents. The default is 1.

        Returns
        -------
        float
            R squared.
        """
        predicted = self.predict(X, sensitive_features=sensitive_features, control_features=control_features)
        targets = _validate_targets(y, SentinelValues.from_arguments(self.missing_values, self.keep_values))
        weights = combine_row_weights(sample_weight, counts)
        labeled_mask = ~np.isnan(targets)
        scoring_weights = None if weights is None else np.asarray(weights)[labeled_mask]
        return float(r2_score(targets[labeled_mask], predicted[labeled_mask], sample_weight=scoring_weights))

    def model_scores(self, X: UserArray) -> FloatArray:
        """Compute the model's predictions, as input for `policy_.predict`, `policy_.explain` or SQL.

        Parameters
        ----------
        X : array-like, sparse matrix or frame of shape (n_rows, n_features)
            The features, in any format that the wrapped estimator accepts.

        Returns
        -------
        ndarray of shape (n_rows,)
            The model's own predictions.
        """
        return self._predict_scores(self._select_model_features(X))

    def _predict_scores(self, X: UserArray) -> FloatArray:
        return np.asarray(column_or_1d(self.estimator_.predict(X)), dtype=float)


def _validate_targets(y: UserArray, sentinels: SentinelValues) -> FloatArray:
    """Return the targets as floats, with NaN for nulls and for the declared missing values."""
    if y is None:
        raise InputError("FairRegressor requires y to be passed, but the target y is None.", parameter="y")
    targets = to_float_array(column_or_1d(y, warn=True), "y").astype(float)
    targets[np.isin(targets, sentinels.missing_values.get("y", ()))] = np.nan
    if np.isinf(targets).any():
        raise InputError(t"{Parameter('y')} contains infinity. Replace it with a finite number or NaN.")
    if np.isnan(targets).all():
        raise InputError(
            t"Every value of {Parameter('y')} is missing (NaN); a regressor requires labeled rows."
        )
    return targets
