"""El-Zeweidy's classifiers for randomized records, as scikit-learn estimators."""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from evenhand.dataset.arrays import FloatArray, UserArray
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.privacy.classifiers.decisions import (
    FittedRule,
    ReportIndices,
    fit_global_decision,
    fit_nearest_record,
    fit_step_class,
)
from evenhand.privacy.classifiers.rules import RuleSource, RuleTable, tabulate_rule
from evenhand.privacy.mechanisms.mechanism import Mechanism
from evenhand.privacy.mechanisms.scheme import Scheme

_MAX_PROBE_ROWS = 100_000  # used to identify the columns that a rule function reads


class _RuleClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    def __init__(
        self, scheme: Mapping[str, Mechanism], rule: RuleSource, *, rule_columns: Sequence[str] | None = None
    ) -> None:
        self.scheme = scheme
        self.rule = rule
        self.rule_columns = rule_columns

    def fit(self, X: UserArray, y: UserArray = None) -> Self:
        """Estimate the distribution of the true records from reports.

        Parameters
        ----------
        X : array of shape (n, columns), or frame
            The reports: an array in the scheme's order, or a frame with the scheme's columns.
        y : None
            Ignored, since the rule defines the classes.

        Returns
        -------
        self
        """
        scheme = Scheme.of(self.scheme)
        reports = scheme.encode_reports(X)
        sample_records = {
            name: scheme[name].nearest_value_indices[index[:_MAX_PROBE_ROWS]]
            for name, index in reports.items()
        }
        rule = tabulate_rule(self.rule, scheme, self.rule_columns or (), sample_records)
        self.model_ = self._fit_rule(scheme, rule, reports)
        self.classes_, self.rule_columns_, self.n_features_in_ = rule.classes, rule.columns, len(scheme)
        self.prior_, self.prior_columns_ = self.model_.prior, self.model_.columns
        return self

    def _fit_rule(self, scheme: Scheme, rule: RuleTable, reports: ReportIndices) -> FittedRule:
        raise NotImplementedError

    def predict(self, X: UserArray) -> NDArray[np.generic]:
        """Estimate the class of each row's true record.

        Parameters
        ----------
        X : array of shape (n, columns), or frame
            The reports: an array in the scheme's order, or a frame with the scheme's columns.

        Returns
        -------
        ndarray of shape (n,)
            One of `classes_` for each row.
        """
        check_is_fitted(self)
        class_indices = self.model_.predict_class_indices(self.model_.scheme.encode_reports(X))
        return np.asarray(self.classes_.take(class_indices))

    def class_probabilities(self, X: UserArray) -> FloatArray:
        """Compute the posterior probability of each class under `prior_`.

        Parameters
        ----------
        X : array of shape (n, columns), or frame
            The reports: an array in the scheme's order, or a frame with the scheme's columns.

        Returns
        -------
        ndarray of shape (n, classes)
            The columns are in the order of `classes_`.
        """
        check_is_fitted(self)
        return self.model_.predict_probabilities(self.model_.scheme.encode_reports(X))


class StepClassClassifier(_RuleClassifier):
    """Classifier that estimates each attribute independently, and applies the rule to the estimates.

    The estimated record's class need not be the most probable class, so there is no `predict_proba`.
    `class_probabilities` returns probabilities that assume independent attributes.

    Parameters
    ----------
    scheme : mapping of column names to mechanisms
        The mechanisms that randomized the reports. `X` is an (n, d) array in this order, or a data frame with
        these columns.
    rule : callable or path
        A function from an (m, d) array of true records to m classes, or a rules file.
    rule_columns : list of str, optional
        The columns that the function reads. With more than 2 million possible records, they are required,
        because sampling could miss a column that affects very few records.

    Attributes
    ----------
    classes_ : ndarray
        The classes that the rule gives, sorted.
    rule_columns_ : list of str
        The columns on which the class depends.
    prior_ : ndarray
        The distribution of the true records, with one axis for each of `prior_columns_`.
    prior_columns_ : list of str
        The columns whose reports are used.

    See Also
    --------
    GlobalDecisionClassifier : Takes the most probable class, and is usually more accurate.

    Examples
    --------
    >>> from evenhand.privacy import GaussianNoise
    >>> scheme = {"x": GaussianNoise([0, 1, 2], sigma=0.3)}
    >>> reports = [[-0.2], [0.1], [0.9], [1.2], [1.9], [2.3]]
    >>> StepClassClassifier(scheme, rule=lambda records: records[:, 0] > 1).fit(reports).predict(reports)
    array([False, False, False, False,  True,  True])
    """

    def _fit_rule(self, scheme: Scheme, rule: RuleTable, reports: ReportIndices) -> FittedRule:
        return fit_step_class(scheme, rule, [reports])


class GlobalDecisionClassifier(_RuleClassifier):
    """Classifier that makes one decision from the whole record.

    Parameters
    ----------
    scheme : mapping of column names to mechanisms
        The mechanisms that randomized the reports. `X` is an (n, d) array in this order, or a data frame with
        these columns.
    rule : callable or path
        A function from an (m, d) array of true records to m classes, or a rules file.
    decision : {"posterior", "nearest"}, default="posterior"
        Whether to predict the most probable class or, as in the paper, that of the nearest record.
    prior : array with one axis for each of the scheme's columns, optional
        The distribution of the true records, for "posterior". By default it is estimated from the reports.
    rule_columns : list of str, optional
        The columns that the function reads. With more than 2 million possible records, they are required,
        because sampling could miss a column that affects very few records.

    Attributes
    ----------
    classes_ : ndarray
        The classes that the rule gives, sorted.
    rule_columns_ : list of str
        The columns on which the class depends.
    prior_ : ndarray
        The distribution of the true records, with one axis for each of `prior_columns_`.
    prior_columns_ : list of str
        The columns whose reports are used.

    See Also
    --------
    StepClassClassifier : Estimates each attribute independently.
    RandomizedNaiveBayes : Learns the classes from labels instead of a rule.

    Examples
    --------
    >>> from evenhand.privacy import GaussianNoise
    >>> scheme = {"x": GaussianNoise([0, 1], sigma=1)}
    >>> model = GlobalDecisionClassifier(scheme, rule=lambda records: records[:, 0], prior=[0.8, 0.2])
    >>> model.fit([[0.0]]).predict([[1.8], [2.0]]).tolist()
    [0, 1]
    """

    def __init__(
        self,
        scheme: Mapping[str, Mechanism],
        rule: RuleSource,
        *,
        decision: str = "posterior",
        prior: ArrayLike | None = None,
        rule_columns: Sequence[str] | None = None,
    ) -> None:
        super().__init__(scheme, rule, rule_columns=rule_columns)
        self.decision = decision
        self.prior = prior

    def _fit_rule(self, scheme: Scheme, rule: RuleTable, reports: ReportIndices) -> FittedRule:
        if self.decision == "posterior":
            return fit_global_decision(scheme, rule, [reports], self.prior)
        if self.decision != "nearest":
            raise InputError(
                t"{Parameter('decision')} must be 'posterior' or 'nearest'; got {self.decision!r}."
            )
        if self.prior is not None:
            raise InputError(
                t"{Parameter('prior')} has no effect with {Parameter('decision', 'nearest')}. Omit it, or "
                t"use {Parameter('decision', 'posterior')}."
            )
        return fit_nearest_record(scheme, rule)

    @available_if(lambda self: self.decision == "posterior")  # type: ignore[untyped-decorator]
    def predict_proba(self, X: UserArray) -> NDArray[np.float64]:
        """Predict class probabilities, which equal `class_probabilities`.

        Parameters
        ----------
        X : array-like or frame of shape (n_samples, n_columns)
            The randomized records.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Each record's probability of each class, in the order of `classes_`.
        """
        return self.class_probabilities(X)
