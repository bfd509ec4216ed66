"""The Discrimination-Aware Ensemble of Kamiran, Karim and Zhang (2012), as a scikit-learn estimator."""

import numpy as np
from numpy.typing import NDArray

from evenhand.dataset.arrays import BoolArray, IntArray, UserArray
from evenhand.errors import InputError
from evenhand.estimators.deprived_group import DeprivedGroupClassifier
from evenhand.estimators.fit_data import FitData
from evenhand.estimators.models import predict_votes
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
from evenhand.policy.rules.decision_theory import disagreement, ensemble_vote


class DiscriminationAwareEnsemble(DeprivedGroupClassifier):
    """Ensemble that predicts its members' unanimous label, and otherwise favors the deprived group.

    Parameters
    ----------
    estimators : list of two or more classifiers, or of (name, classifier) pairs
        They need only `predict`. Wrap trained ones in `FrozenEstimator`.
    sensitive_features : column name or index, or a list of them, default=None
        The columns of X that contain the groups. They are hidden from the wrapped estimator, and `predict`
        then needs only X. By default the groups are passed to `fit` and `predict`.
    control_features : column name or index, or a list of them, default=None
        The columns of X that define strata, within each of which the limits apply. The wrapped estimator
        also receives them. By default any strata are passed to `fit` and `predict`.
    deprived : value, list of values or dict by attribute, default=None
        The group that is favored. It can be changed in `predict` or with `set_params`, without fitting
        again. A boolean mask goes to `fit` and `predict` instead.
    constraints : str, default="demographic_parity"
        The rates that the limit compares: "demographic_parity", "true_positive_rate_parity",
        "equal_opportunity", "false_positive_rate_parity", "equalized_odds" or "predictive_parity".
    max_gap : float or dict by attribute, default=None
        The maximum difference between the rates of the deprived group and of all others. With a limit, the
        members are the most accurate subset that satisfies it. With neither this nor `min_ratio`, every
        classifier is a member and is trained on all rows.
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
    members_ : list of str
        The names of the classifiers that vote.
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
    ensemble_vote : The same rule on arrays of votes.
    RejectOptionClassifier : The counterpart for classifiers with probabilities.
    FairClassifier : Constrains every group, instead of one against the rest.

    References
    ----------
    Kamiran, Karim and Zhang, "Decision Theory for Discrimination-Aware Classification", ICDM 2012.

    Examples
    --------
    >>> from sklearn.dummy import DummyClassifier
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> X, y, sex = [[0], [1], [2], [3]], [0, 0, 1, 1], ["F", "M", "F", "M"]
    >>> model = DiscriminationAwareEnsemble([DecisionTreeClassifier(), DummyClassifier()], deprived="F")
    >>> model.fit(X, y, sensitive_features=sex).predict(X, sensitive_features=sex)
    array([0, 0, 1, 0])
    >>> model.disagreement(X)
    0.5
    """

    _models_parameter = "estimators"

    def __init__(
        self,
        estimators: ModelList,
        *,
        sensitive_features: ColumnSelector | None = None,
        control_features: ColumnSelector | None = None,
        deprived: object = None,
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
        self.estimators = estimators
        self.sensitive_features = sensitive_features
        self.control_features = control_features
        self.deprived = deprived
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

    def votes(self, X: UserArray) -> IntArray:
        """Return every classifier's vote, as input for `policy_.predict` or `policy_.explain`.

        Parameters
        ----------
        X : array-like, sparse matrix or frame of shape (n_rows, n_features)
            The features, in any format that the wrapped estimator accepts.

        Returns
        -------
        ndarray of shape (n_rows, n_classifiers)
            1 for the positive class and 0 for the other, in the order of `estimators_`.
        """
        return self._build_vote_matrix(self._select_model_features(X))

    def disagreement(self, X: UserArray) -> float:
        """Compute the proportion of decisions that group membership determines.

        Parameters
        ----------
        X : array-like, sparse matrix or frame of shape (n_rows, n_features)
            The features, in any format that the wrapped estimator accepts.

        Returns
        -------
        float
            The share of the rows on which the members do not all agree.
        """
        return disagreement(self._predict_model_outputs(self._select_model_features(X)))

    @property
    def _is_constrained(self) -> bool:  # type: ignore[override]
        return self.max_gap is not None or self.min_ratio is not None

    def _validate_configuration(self, data: FitData) -> None:
        if len(self._get_named_models()) < 2:
            raise InputError(
                t"{Parameter('estimators')} must list two or more classifiers; got "
                t"{len(self._get_named_models())}."
            )

    def _build_policy(self, data: FitData, deprived: UserArray) -> Policy | None:
        names = list(self.named_estimators_)
        policy = self._fit_binary_policy(
            self._collect_votes(data.X, names) if data.groups else None,
            data,
            method="ensemble",
            deprived=deprived,
            members=None if self._is_constrained else names,
        )
        self.members_ = names if policy is None else list(policy.members)
        return policy

    def _collect_votes(self, X: UserArray, names: list[str]) -> dict[str, UserArray]:
        return {
            name: predict_votes(self.named_estimators_[name], X, self.pos_label_, self.classes_)
            for name in names
        }

    def _build_vote_matrix(self, X: UserArray) -> IntArray:
        return np.column_stack(list(self._collect_votes(X, list(self.named_estimators_)).values()))

    def _predict_model_outputs(self, X: UserArray) -> dict[str, UserArray]:
        return self._collect_votes(X, self.members_)

    def _apply_rule(self, outputs: dict[str, UserArray], promoted_mask: BoolArray) -> NDArray[np.generic]:
        return ensemble_vote(outputs, promoted_mask)

    def _predict_baseline(self, X: UserArray) -> NDArray[np.generic]:
        return np.asarray(self._build_vote_matrix(X).mean(axis=1) > 0.5)
