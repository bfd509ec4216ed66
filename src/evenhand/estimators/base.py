"""The base class of the fair classifiers: class labels, and fitting and predicting through a policy."""

import warnings
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import assert_all_finite, check_is_fitted

from evenhand.dataset.arrays import BoolArray, IntArray, UserArray
from evenhand.dataset.columns import select_column_rows
from evenhand.dataset.labels import compute_positive_masks
from evenhand.dataset.scalars import to_scalar
from evenhand.errors import InputError, format_values
from evenhand.estimators.baseline import BaselineThreshold, infer_baseline_threshold
from evenhand.estimators.fit_data import FitData, combine_row_weights, validate_index_alignment
from evenhand.estimators.outcomes import (
    is_label_list,
    parse_labels,
    to_class_labels,
    validate_positive_values,
)
from evenhand.estimators.overlap import validate_overlap
from evenhand.estimators.policy_estimator import PREDICT_METADATA, WEIGHT_METADATA, PolicyEstimator
from evenhand.messages import Parameter, Text
from evenhand.mitigation.deprived_group import is_row_mask
from evenhand.policy.policy import Policy
from evenhand.policy.rules.decision_theory import to_deprived_mask


class PolicyClassifier(ClassifierMixin, PolicyEstimator):  # type: ignore[misc]
    """Classifiers followed by a policy. There is no `predict_proba`, as decisions would not match it."""

    __metadata_request__fit: ClassVar = dict.fromkeys(
        [*PREDICT_METADATA[:3], *WEIGHT_METADATA, "person"], True
    )
    __metadata_request__predict: ClassVar = dict.fromkeys(PREDICT_METADATA, True)
    __metadata_request__score: ClassVar = dict.fromkeys([*PREDICT_METADATA, *WEIGHT_METADATA], True)

    def fit(
        self,
        X: UserArray,
        y: UserArray,
        *,
        sensitive_features: UserArray = None,
        deprived: UserArray = None,
        control_features: UserArray = None,
        person: UserArray = None,
        counts: UserArray = None,
        sample_weight: UserArray = None,
        **fit_params: object,
    ) -> Self:
        """Train the models on part of the rows, and fit the policy on the rest.

        Parameters
        ----------
        X : array-like, sparse matrix or frame of shape (n_rows, n_features)
            The features, in any format that the wrapped estimator accepts.
        y : array-like of shape (n_rows,)
            The outcomes: two class labels, or more if `pos_label` lists the positive ones. `FairClassifier`
            also supports three or more classes. A row with a missing outcome is excluded from training, but
            counts in the policy's selection rates.
        sensitive_features : array-like, or a dict or frame of several, default=None
            Each row's group, unless the constructor names them as columns of X. With neither, no policy is
            fitted, and `policy_` is None.
        deprived : value, list of values, dict by attribute or boolean mask, default=None
            The deprived group, which overrides the constructor's. A mask needs no `sensitive_features`.
        control_features : array-like, or a dict or frame of several, default=None
            Legitimate strata, such as the job applied for. The limits then hold within each.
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
            The fitted classifier.
        """
        # A failed fit must not leave the previous policy attached to new models.
        self.__dict__.pop("policy_", None)
        models = self._validate_models()
        row_arguments = {
            "sensitive_features": sensitive_features,
            "control_features": control_features,
            "person": person,
            "counts": counts,
            "sample_weight": sample_weight,
        }
        validate_index_alignment(
            X, y=y, deprived=deprived if is_row_mask(deprived) else None, **row_arguments
        )
        y, labeled_mask = self._prepare_labels(y)
        deprived = self.deprived if deprived is None else deprived
        if is_row_mask(deprived):
            if sensitive_features is not None or self.sensitive_features is not None:
                raise InputError(
                    t"Pass a mask as {Parameter('deprived')} or {Parameter('sensitive_features')}, not both."
                )
            row_arguments["sensitive_features"], deprived = {"deprived": to_deprived_mask(deprived)}, True
        data = self._prepare_fit_data(X, y, labeled_mask, fit_params, **row_arguments)
        if data.weights is not None and len(np.unique(y[labeled_mask & (data.weights > 0)])) < 2:
            raise InputError(
                t"{Parameter('sample_weight')} and {Parameter('counts')} give every row of one class the "
                t"weight 0. A classifier requires at least two classes."
            )
        self._validate_configuration(data)
        self.pos_label_ = (
            None if self._uses_offsets else self._resolve_positive_class(required=bool(data.groups))
        )
        rng = check_random_state(self.random_state)
        validation = self._split_and_train(models, data, rng)
        unfrozen_names = [name for name, model in models.items() if not isinstance(model, FrozenEstimator)]
        self._fitted_deprived_argument, self._resolved_deprived = self.deprived, deprived
        self.policy_: Policy | None = self._build_policy(validation, deprived)
        has_binary_policy = self.policy_ is not None and not self._uses_offsets
        if (
            unfrozen_names
            and has_binary_policy
            and not labeled_mask.all()
            and not self._has_explicit_selection_rate()
        ):
            model = self.named_estimators_[unfrozen_names[0]]
            try:
                validate_overlap(data, model, lambda rows: self._predict_favorable_mask(data, rows), rng)
            except BaseException:
                del self.policy_
                raise
        return self

    def predict(
        self,
        X: UserArray,
        *,
        sensitive_features: UserArray = None,
        deprived: UserArray = None,
        control_features: UserArray = None,
        ids: UserArray = None,
    ) -> NDArray[np.generic]:
        """Predict each row's class with the policy.

        Parameters
        ----------
        X : array-like, sparse matrix or frame of shape (n_rows, n_features)
            The features, in any format that the wrapped estimator accepts.
        sensitive_features : array-like, or a dict or frame of several, default=None
            Each row's group. They are needed unless they are columns of X, the classifier is blind, or
            `deprived` is a mask.
        deprived : value, list of values, dict by attribute or boolean mask, default=None
            For the reject option and the ensemble, the deprived group of this call. By default it is the
            one that was fitted, which is the only one that the certificate covers.
        control_features : array-like, or a dict or frame of several, default=None
            Each row's stratum, if the policy was fitted with strata.
        ids : array-like of shape (n_rows,), default=None
            Each person's id, which seeds the draw if the policy has a lottery.

        Returns
        -------
        ndarray of shape (n_rows,)
            Each row's class, which is one of `classes_`.
        """
        check_is_fitted(self)
        columns = {"sensitive_features": sensitive_features, "control_features": control_features, "ids": ids}
        validate_index_alignment(X, deprived=deprived if is_row_mask(deprived) else None, **columns)
        if self.policy_ is None or self.policy_.reads_attributes:
            columns = self._resolve_arguments(X, columns)
        X = self._select_model_features(X)
        has_groups = columns["sensitive_features"] is not None or deprived is not None
        self._validate_predict_groups(has_groups)
        if self._uses_offsets:
            values = (
                self._apply_policy(X, deprived=deprived, **columns)
                if has_groups
                else self.estimators_[0].predict(X)
            )
            return np.asarray(values).ravel().astype(self.classes_.dtype)
        if has_groups:
            self._resolve_positive_class(required=True)
            selected = self._apply_policy(X, deprived=deprived, **columns)
        elif self.policy_ is None:
            selected = self._predict_baseline(X)
        else:
            selected = self._apply_policy(X, deprived=None, **columns)
        positive_index = list(self.classes_).index(self.pos_label_)
        labels: NDArray[np.generic] = self.classes_[np.where(selected, positive_index, 1 - positive_index)]
        return labels

    def score(
        self,
        X: UserArray,
        y: UserArray,
        sample_weight: UserArray = None,
        *,
        sensitive_features: UserArray = None,
        deprived: UserArray = None,
        control_features: UserArray = None,
        ids: UserArray = None,
        counts: UserArray = None,
    ) -> float:
        """Measure the accuracy of the policy's decisions.

        Parameters
        ----------
        X : array-like, sparse matrix or frame of shape (n_rows, n_features)
            The features, in any format that the wrapped estimator accepts.
        y : array-like of shape (n_rows,)
            The true outcomes. Rows with a missing outcome are excluded.
        sample_weight : array-like of shape (n_rows,), default=None
            Each row's survey weight. By default they are equal.
        sensitive_features : array-like, or a dict or frame of several, default=None
            Each row's group. They are needed unless they are columns of X, the classifier is blind, or
            `deprived` is a mask.
        deprived : value, list of values, dict by attribute or boolean mask, default=None
            For the reject option and the ensemble, the deprived group of this call. By default it is the
            one that was fitted, which is the only one that the certificate covers.
        control_features : array-like, or a dict or frame of several, default=None
            Each row's stratum, if the policy was fitted with strata.
        ids : array-like of shape (n_rows,), default=None
            Each person's id, which seeds the draw if the policy has a lottery.
        counts : array-like of shape (n_rows,), default=None
            The number of people that each row represents. The default is 1.

        Returns
        -------
        float
            The share of the decisions that match `y`.
        """
        decisions = self.predict(
            X,
            sensitive_features=sensitive_features,
            deprived=deprived,
            control_features=control_features,
            ids=ids,
        )
        labels, labeled_mask = parse_labels(y, self.pos_label)
        weights = combine_row_weights(sample_weight, counts)
        scoring_weights = labeled_mask if weights is None else labeled_mask * np.asarray(weights)
        return float(
            accuracy_score(to_class_labels(labels, self.pos_label), decisions, sample_weight=scoring_weights)
        )

    def _explain_binary_restriction(self) -> Text | None:
        """Return the reason why multiclass targets are unsupported, or None if they are supported."""
        return "For three or more classes, use FairClassifier."

    @property
    def _uses_offsets(self) -> bool:
        """Whether the policy returns a class, instead of a binary decision for the positive class."""
        return len(self.classes_) > 2 or getattr(self, "method", None) == "offsets"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = self._explain_binary_restriction() is None
        return tags

    def _has_explicit_selection_rate(self) -> bool:
        """Return whether the user bounds the selection rate. "today" defers to the model, so it does not."""
        return self.max_selection_rate is not None or getattr(self, "selection_rate", None) not in (
            None,
            "today",
        )

    def _predict_favorable_mask(self, data: FitData, row_indices: IntArray) -> BoolArray:
        """Return which of `row_indices` get the favorable decision."""
        groups, controls = (
            {name: select_column_rows(column, row_indices) for name, column in columns.items()}
            for columns in (data.groups, data.controls)
        )
        X = select_column_rows(data.X, row_indices)
        selected = self._apply_policy(
            X, sensitive_features=groups, deprived=None, control_features=controls, ids=row_indices
        )
        return np.asarray(selected != self.adverse)

    def _validate_configuration(self, data: FitData) -> None:
        """Reject invalid parameters before any training."""

    def _build_policy(self, data: FitData, deprived: UserArray) -> Policy | None:
        raise NotImplementedError

    def _apply_policy(
        self, X: UserArray, *, sensitive_features: UserArray, deprived: UserArray, **predict_params: UserArray
    ) -> NDArray[np.generic]:
        raise NotImplementedError

    def _predict_baseline(self, X: UserArray) -> NDArray[np.generic]:
        raise NotImplementedError

    def _infer_baseline_threshold(
        self, X: UserArray, methods: list[str], *, require_exact: bool
    ) -> BaselineThreshold:
        """Infer the threshold of the model's `predict`. With `require_exact`, a mismatch is an error."""
        model = self.estimators_[0]
        baseline = infer_baseline_threshold(
            model, X, self.pos_label_, methods, prefer_highest=require_exact and self.adverse
        )
        if baseline.mismatch_count:
            message = (
                f"The predict of {type(model).__name__} is not a "
                f"threshold on its {baseline.method}: it differs "
                f"from one at {baseline.threshold:g} on {baseline.mismatch_count:,} "
                f"of {len(baseline.scores):,} rows."
            )
            if require_exact:
                raise InputError(
                    t"{message} The policy cannot build on the model's decisions. Set "
                    t"{Parameter('threshold')} to define the baseline."
                )
            warnings.warn(f"{message} The policy's baseline metrics use that threshold.", stacklevel=2)
        return baseline

    def _fit_binary_policy(self, scores: UserArray, data: FitData, **options: Any) -> Policy | None:
        if not data.groups:
            return None
        positive_mask = data.y == self.pos_label_
        outcomes = (
            positive_mask if data.labeled_mask.all() else np.where(data.labeled_mask, positive_mask, np.nan)
        )
        return self._fit_policy(scores, outcomes, data, **options)

    def _prepare_labels(self, y: UserArray) -> tuple[NDArray[np.generic], BoolArray]:
        """Return the labels and the mask of labeled rows, and set `classes_`."""
        if y is None:
            raise InputError(
                t"{type(self).__name__} requires y to be passed, but the target y is None.", parameter="y"
            )
        labels, labeled_mask = parse_labels(y, self.pos_label)
        assert_all_finite(labels, input_name="y")
        if is_label_list(self.pos_label):
            validate_positive_values(labels, self.pos_label)
            labels = to_class_labels(labels, self.pos_label)
        target_type = type_of_target(labels, input_name="y", raise_unknown=True)
        restriction = self._explain_binary_restriction()
        if target_type != "binary" and (restriction or target_type != "multiclass"):
            detail = t" {restriction}" if target_type == "multiclass" else ""
            raise InputError(
                t"Only binary classification is supported, but {Parameter('y')} is {target_type}.{detail}"
            )
        self.classes_ = np.unique(labels)
        if len(self.classes_) < 2:
            raise InputError(
                t"{Parameter('y')} contains {len(self.classes_)} class; a classifier requires at least two."
            )
        return labels, labeled_mask

    def _resolve_positive_class(self, *, required: bool) -> object:
        """Return the positive class. Unless `required`, ambiguous labels default to the second class."""
        if is_label_list(self.pos_label):
            return self.classes_[1]
        try:
            positive_mask = compute_positive_masks(
                {"y": [to_scalar(label) for label in self.classes_]}, self.pos_label
            )["y"]
        except InputError:
            if required or self.pos_label is not None:
                raise
            return self.classes_[1]
        if positive_mask.sum() != 1:
            raise InputError(
                t"{Parameter('pos_label')} must be one of {format_values(self.classes_.tolist())}; got "
                t"{self.pos_label!r}."
            )
        return self.classes_[positive_mask.argmax()]
