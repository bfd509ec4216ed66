"""A classifier trained on randomized features and their labels."""

from collections.abc import Mapping
from typing import Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from evenhand.dataset.arrays import FloatArray, UserArray
from evenhand.dataset.columns import factorize_column
from evenhand.dataset.randomized_columns import has_randomized_suffix
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter
from evenhand.privacy.classifiers.naive_bayes import NaiveBayes
from evenhand.privacy.mechanisms.mechanism import (
    MAX_DOMAIN_SIZE,
    Mechanism,
    RandomizedResponse,
    to_value_array,
)
from evenhand.privacy.mechanisms.scheme import Scheme
from evenhand.privacy.reconstruction.goodness_of_fit import validate_scheme_reports

_NOISELESS_EPSILON = 100.0  # the table is then the identity, up to rounding


class RandomizedNaiveBayes(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Naive Bayes whose distributions are reconstructed from reports.

    Parameters
    ----------
    scheme : mapping of column names to mechanisms
        The mechanisms that randomized the features. `X` is an (n, d) array in this order, or a data frame
        with these columns; its other columns are ignored.
    label_mechanism : Mechanism, optional
        The mechanism that randomized `y`. By default the labels are true values.
    predict_from : {"reports", "true_values"}, default="reports"
        The content of `X` in `predict`. `fit` always takes reports, but a model that runs on a person's own
        device can use the true values.
    share_evidence : bool, default=True
        Whether to downweight redundant features, such as marital status and relationship. Independent
        features keep their full weight. False gives standard naive Bayes, which is overconfident.

    Attributes
    ----------
    classes_ : ndarray
        The classes, sorted.
    class_prior_ : ndarray
        The estimated share of each class.
    feature_probabilities_ : dict of ndarray of shape (classes, values)
        For each column, the distribution of its true value in each class.
    feature_weights_ : dict of float
        For each column, the weight from 0 to 1 that its evidence gets.

    See Also
    --------
    GlobalDecisionClassifier : For classes that a rule defines.

    Examples
    --------
    >>> from evenhand.privacy import RandomizedResponse
    >>> model = RandomizedNaiveBayes({"smokes": RandomizedResponse(["no", "yes"], epsilon=2)})
    >>> reports = {"smokes": ["no"] * 40 + ["yes"] * 10 + ["no"] * 15 + ["yes"] * 35}
    >>> model.fit(reports, [0] * 50 + [1] * 50).predict({"smokes": ["no", "yes"]}).tolist()
    [0, 1]
    """

    def __init__(
        self,
        scheme: Mapping[str, Mechanism],
        *,
        label_mechanism: Mechanism | None = None,
        predict_from: str = "reports",
        share_evidence: bool = True,
    ) -> None:
        self.scheme = scheme
        self.label_mechanism = label_mechanism
        self.predict_from = predict_from
        self.share_evidence = share_evidence

    def fit(self, X: UserArray, y: UserArray) -> Self:
        """Fit the model to reports of the features, and to labels or their reports.

        Parameters
        ----------
        X : array of shape (n, columns), or frame
            The reports: an array in the scheme's order, or a frame with the scheme's columns.
        y : array-like of shape (n,)
            The labels, or their reports if there is a `label_mechanism`.

        Returns
        -------
        self
        """
        if self.predict_from not in ("reports", "true_values"):
            raise InputError(
                t"{Parameter('predict_from')} must be 'reports' or 'true_values'; got {self.predict_from!r}."
            )
        scheme, label_mechanism = Scheme.of(self.scheme), self._resolve_label_mechanism(y)
        reports, labels = list(scheme.encode_reports(X).values()), label_mechanism.encode_reports(y, name="y")
        if len(labels) != len(reports[0]) or not len(labels):
            raise InputError(
                t"{Parameter('y')} must have one label per row of a non-empty X; got {len(labels):,} labels "
                t"for {len(reports[0]):,} rows."
            )
        validate_scheme_reports(scheme, dict(zip(scheme, reports, strict=True)))
        model = NaiveBayes(
            list(scheme.values()),
            reports,
            label_mechanism,
            labels,
            predicts_from_true_values=self.predict_from == "true_values",
            share_evidence=self.share_evidence,
        )
        # scikit-learn's metrics assume that the columns of predict_proba are in sorted order.
        self._class_order = np.argsort(to_value_array(label_mechanism.values))
        self._feature_encoder = (
            scheme.encode_values if self.predict_from == "true_values" else scheme.encode_reports
        )
        self.model_, self.n_features_in_ = model, len(scheme)
        self.classes_ = to_value_array(label_mechanism.values)[self._class_order]
        self.class_prior_ = model.class_prior[self._class_order]
        self.feature_probabilities_ = {
            name: conditionals[self._class_order]
            for name, conditionals in zip(scheme, model.class_conditionals, strict=True)
        }
        self.feature_weights_ = dict(zip(scheme, model.weights.tolist(), strict=True))
        return self

    def _resolve_label_mechanism(self, y: UserArray) -> Mechanism:
        """Return the labels' mechanism, which is noiseless for true labels."""
        if self.label_mechanism is not None:
            if not isinstance(self.label_mechanism, Mechanism):
                raise InputError(
                    t"{Parameter('label_mechanism')} must be a Mechanism; got "
                    t"{type(self.label_mechanism).__name__}."
                )
            classes = list(self.label_mechanism.values)
        elif has_randomized_suffix(str(getattr(y, "name", ""))):
            raise InputError(
                t"{y.name!r} contains randomized reports. Pass their mechanism as "
                t"{Parameter('label_mechanism')}."
            )
        else:
            classes = [value for value in factorize_column(y, "y").values if value is not None]
            has_fractions = any(isinstance(value, float) and not value.is_integer() for value in classes)
            if len(classes) > MAX_DOMAIN_SIZE or has_fractions:
                raise InputError(
                    t"{Parameter('y')} must contain classes, but appears continuous, with {len(classes):,} "
                    t"distinct values. Group it into bands first."
                )
        label_types = {None if value is None else isinstance(value, str) for value in classes}
        if len(classes) < 2 or len(label_types) > 1:
            raise InputError(
                t"{Parameter('y')} must have at least two classes, either all strings or all numbers; got "
                t"{format_values(classes)}."
            )
        return self.label_mechanism or RandomizedResponse(classes, _NOISELESS_EPSILON)

    def predict_proba(self, X: UserArray) -> FloatArray:
        """Predict the probability of each class.

        Parameters
        ----------
        X : array of shape (n, columns), or frame
            Reports, or true values if `predict_from` says so.

        Returns
        -------
        ndarray of shape (n, classes)
            The columns are in the order of `classes_`.
        """
        check_is_fitted(self)
        return self.model_.predict_probabilities(list(self._feature_encoder(X).values())).take(
            self._class_order, axis=1
        )

    def predict(self, X: UserArray) -> NDArray[np.generic]:
        """Predict the most probable class.

        Parameters
        ----------
        X : array of shape (n, columns), or frame
            Reports, or true values if `predict_from` says so.

        Returns
        -------
        ndarray of shape (n,)
            One of `classes_` for each row.
        """
        class_indices = self.predict_proba(X).argmax(axis=1)
        classes: NDArray[np.generic] = self.classes_.take(class_indices)
        return classes
