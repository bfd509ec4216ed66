"""The reject option of Kamiran, Karim and Zhang (2012), as a scikit-learn estimator."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from evenhand.dataset.arrays import BoolArray, FloatArray, UserArray
from evenhand.dataset.encoded_rows import compute_weighted_sum
from evenhand.errors import InputError
from evenhand.estimators.deprived_group import DeprivedGroupClassifier
from evenhand.estimators.fit_data import FitData
from evenhand.estimators.models import get_response_values
from evenhand.estimators.parameter_types import (
    ColumnSelector,
    GroupMerges,
    Limit,
    MissingDataAssumption,
    ModelList,
    NumbersByColumn,
    RandomSeed,
)
from evenhand.messages import Parameter
from evenhand.policy.policy import Policy
from evenhand.policy.rules.decision_theory import (
    critical_region,
    normalize_classifier_weights,
    reject_option,
    validate_theta,
)


class RejectOptionClassifier(DeprivedGroupClassifier):
    """Classifier that favors the deprived group in the critical region `max(p, 1 - p) <= theta`.

    Parameters
    ----------
    estimator : classifier, or list of classifiers or of (name, classifier) pairs
        Each needs `predict_proba`. Wrap trained ones in `FrozenEstimator`, and all the rows then go to the
        policy.
    sensitive_features : column name or index, or a list of them, default=None
        The columns of X that contain the groups. They are hidden from the wrapped estimator, and `predict`
        then needs only X. By default the groups are passed to `fit` and `predict`.
    control_features : column name or index, or a list of them, default=None
        The columns of X that define strata, within each of which the limits apply. The wrapped estimator
        also receives them. By default any strata are passed to `fit` and `predict`.
    theta : float from 0.5 to 1, default=None
        The bound of the critical region. The default is the most accurate one within the limit. If it is
        given, a limit applies only if one is given too. `set_params` changes it without refitting.
    deprived : value, list of values or dict by attribute, default=None
        The group that is favored. It can be changed in `predict` or with `set_params`, without fitting
        again. A boolean mask goes to `fit` and `predict` instead.
    weights : "accuracy" or array-like of shape (n_classifiers,), default=None
        Each classifier's weight in the mean probability. By default they are equal.
    constraints : str, default="demographic_parity"
        The rates that the limit compares: "demographic_parity", "true_positive_rate_parity",
        "equal_opportunity", "false_positive_rate_parity", "equalized_odds" or "predictive_parity".
    max_gap : float or dict by attribute, default=None
        The maximum difference between the rates of the deprived group and of all others. If this, `min_ratio`
        and `theta` are all None, it is 0.05.
    min_ratio : float or dict by attribute, default=None
        The minimum ratio of the lower of the two rates to the higher, such as 0.8.
    confidence : float or None, default=0.95
        The confidence level at which the limits are certified on new data. None optimizes on the validation
        rows without a margin.
    objective : {"accuracy", "balanced_accuracy"}, default="accuracy"
        What the policy maximizes within the limits.
    false_positive_cost : float, default=1.0
        The cost of selecting a person whose outcome is negative.
    false_negative_cost : float, default=1.0
        The cost of rejecting a person whose outcome is positive.
    max_selection_rate : float, default=None
        The maximum proportion of validation rows that get the favorable decision. By default there is none.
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
    theta_ : float or None
        The theta that was fitted or given.
    weights_ : ndarray of shape (n_classifiers,)
        Each classifier's share of the mean probability.
    estimators_ : list of classifiers
        The trained classifiers. The certificate holds for these and no others.
    named_estimators_ : dict
        The same, by name.
    classes_ : ndarray of shape (2,)
        The two classes.
    pos_label_ : value
        The class that counts as positive.

    See Also
    --------
    reject_option : The same rule on arrays of probabilities.
    DiscriminationAwareEnsemble : The counterpart for classifiers without probabilities.
    FairClassifier : Constrains every group, instead of one against the rest.

    References
    ----------
    Kamiran, Karim and Zhang, "Decision Theory for Discrimination-Aware Classification", ICDM 2012.

    Examples
    --------
    >>> from sklearn.linear_model import LogisticRegression
    >>> X, y, sex = [[0], [1], [2], [3]], [0, 0, 1, 1], ["F", "F", "M", "M"]
    >>> model = RejectOptionClassifier(LogisticRegression(), theta=0.7, deprived="F")
    >>> model.fit(X, y, sensitive_features=sex).predict(X, sensitive_features=sex)
    array([0, 1, 0, 1])
    """

    def __init__(
        self,
        estimator: BaseEstimator | ModelList,
        *,
        sensitive_features: ColumnSelector | None = None,
        control_features: ColumnSelector | None = None,
        theta: float | None = None,
        deprived: object = None,
        weights: Literal["accuracy"] | ArrayLike | None = None,
        constraints: str = "demographic_parity",
        max_gap: Limit | None = None,
        min_ratio: Limit | None = None,
        confidence: float | None = 0.95,
        objective: str = "accuracy",
        false_positive_cost: float = 1.0,
        false_negative_cost: float = 1.0,
        max_selection_rate: float | None = None,
        missing_outcomes: MissingDataAssumption = "unknown",
        missing_predictions: MissingDataAssumption = "unknown",
        missing_groups: MissingDataAssumption = "unknown",
        missing_values: NumbersByColumn | None = None,
        keep_values: NumbersByColumn | None = None,
        unknown: object = None,
        keep_groups: object = None,
        bands: NumbersByColumn | None = None,
        merge: GroupMerges | None = None,
        pos_label: object = None,
        adverse: bool = False,
        validation_fraction: float = 0.3,
        random_state: RandomSeed = 0,
    ) -> None:
        self.estimator = estimator
        self.sensitive_features = sensitive_features
        self.control_features = control_features
        self.theta = theta
        self.deprived = deprived
        self.weights = weights
        self.constraints = constraints
        self.max_gap = max_gap
        self.min_ratio = min_ratio
        self.confidence = confidence
        self.objective = objective
        self.false_positive_cost = false_positive_cost
        self.false_negative_cost = false_negative_cost
        self.max_selection_rate = max_selection_rate
        self.missing_outcomes = missing_outcomes
        self.missing_predictions = missing_predictions
        self.missing_groups = missing_groups
        self.missing_values = missing_values
        self.keep_values = keep_values
        self.unknown = unknown
        self.keep_groups = keep_groups
        self.bands = bands
        self.merge = merge
        self.pos_label = pos_label
        self.adverse = adverse
        self.validation_fraction = validation_fraction
        self.random_state = random_state

    def model_scores(self, X: UserArray) -> FloatArray:
        """Compute each row's scores, as input for `policy_.predict`, `policy_.explain` or SQL.

        Parameters
        ----------
        X : array-like, sparse matrix or frame of shape (n_rows, n_features)
            The features, in any format that the wrapped estimator accepts.

        Returns
        -------
        ndarray of shape (n_rows,), or (n_rows, n_classifiers) from several
            Each classifier's probability of the positive class.
        """
        columns = list(self._predict_model_outputs(self._select_model_features(X)).values())
        return np.column_stack(columns) if len(columns) > 1 else columns[0]

    def critical_region(self, X: UserArray) -> BoolArray:
        """Find the rows on which the model is uncertain, for example to refer them for manual review.

        Parameters
        ----------
        X : array-like, sparse matrix or frame of shape (n_rows, n_features)
            The features, in any format that the wrapped estimator accepts.

        Returns
        -------
        ndarray of bool, of shape (n_rows,)
            True where the mean probability p has `max(p, 1 - p) <= theta`.
        """
        check_is_fitted(self)
        if self.theta is None and self.theta_ is None:
            raise InputError(
                t"{Parameter('theta')} is neither given nor fitted. Set it, or pass "
                t"{Parameter('sensitive_features')} to fit."
            )
        scores, theta = self._resolve_scores_and_theta(
            self._predict_model_outputs(self._select_model_features(X))
        )
        return critical_region(scores, theta, weights=self.weights_)

    @property
    def _is_constrained(self) -> bool:  # type: ignore[override]
        return self.theta is None or self.max_gap is not None or self.min_ratio is not None

    def _validate_configuration(self, data: FitData) -> None:
        models = self._get_named_models()
        if self.theta is not None:
            validate_theta(self.theta)
        if not isinstance(self.weights, str):
            normalize_classifier_weights(self.weights, len(models))
        elif self.weights != "accuracy":
            raise InputError(
                t"{Parameter('weights')} must be 'accuracy' or one number per classifier; got "
                t"{self.weights!r}."
            )

    def _validate_fitted_models(self) -> None:
        if unsupported_models := [model for model in self.estimators_ if not hasattr(model, "predict_proba")]:
            raise InputError(
                t"{Parameter('estimator')} must have predict_proba, which {unsupported_models[0]!r} lacks. "
                t"Wrap it in CalibratedClassifierCV, or use DiscriminationAwareEnsemble or FairClassifier."
            )

    def _needs_validation_split(self, data: FitData) -> bool:
        # Accuracy on the training rows would favor the model that overfits most.
        return bool(data.groups) if self._is_constrained else isinstance(self.weights, str)

    def _build_policy(self, data: FitData, deprived: UserArray) -> Policy | None:
        if data.groups and len(self.estimators_) == 1:
            baseline = self._infer_baseline_threshold(data.X, ["predict_proba"], require_exact=False)
            scores, threshold = dict.fromkeys(self.named_estimators_, baseline.scores), baseline.threshold
        else:
            scores, threshold = self._predict_model_outputs(data.X), None
        weights = self.weights
        if isinstance(weights, str):
            positive_mask = data.y == self.pos_label_
            scoring_weights = data.labeled_mask if data.weights is None else data.labeled_mask * data.weights
            weights = [
                np.average((p > 0.5) == positive_mask, weights=scoring_weights) for p in scores.values()
            ]
        self.weights_ = np.array(normalize_classifier_weights(weights, len(scores)))
        policy = self._fit_binary_policy(
            scores,
            data,
            method="reject_option",
            deprived=deprived,
            theta=self.theta,
            weights=self.weights_,
            threshold=threshold,
        )
        self.theta_ = self.theta if policy is None else policy.theta
        return policy

    def _matches_fitted_policy(self) -> bool:
        return super()._matches_fitted_policy() and self.theta in (None, self.theta_)

    def _predict_model_outputs(self, X: UserArray) -> dict[str, UserArray]:
        return {
            name: get_response_values(model, X, self.pos_label_, "predict_proba")
            for name, model in self.named_estimators_.items()
        }

    def _resolve_scores_and_theta(
        self, outputs: dict[str, UserArray]
    ) -> tuple[dict[str, UserArray], UserArray]:
        if self.theta is not None:
            return outputs, self.theta
        # A fitted theta lies between scores, so the tolerance for float32 scores would only add rows.
        return {name: scores.astype(float) for name, scores in outputs.items()}, self.theta_

    def _apply_rule(self, outputs: dict[str, UserArray], promoted_mask: BoolArray) -> NDArray[np.generic]:
        scores, theta = self._resolve_scores_and_theta(outputs)
        return reject_option(scores, promoted_mask, theta, weights=self.weights_)

    def _predict_baseline(self, X: UserArray) -> NDArray[np.generic]:
        if len(self.estimators_) == 1:
            return np.asarray(self.estimators_[0].predict(X) == self.pos_label_)
        return np.asarray(
            compute_weighted_sum(list(self._predict_model_outputs(X).values()), tuple(self.weights_)) > 0.5
        )
