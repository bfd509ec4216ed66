"""scikit-learn's own checks of an estimator, without groups and through a real repair."""

from hashlib import md5

import pytest
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import parametrize_with_checks

import evenhand as eh

pytestmark = pytest.mark.filterwarnings("ignore:.*no sensitive_features")


class SyntheticGroupsMixin:
    """A mixin that hashes a column of random numbers into two groups, with the second class positive.

    Everything else is unchanged: the column is hidden from the model, and a policy is fitted and applied.
    """

    def _resolve_argument(self, X, argument, value):
        columns = super()._resolve_argument(X, argument, value)
        if argument != "sensitive_features":
            return columns
        [(name, column)] = columns.items()

        def hash_to_groups(salt):
            return ["AB"[md5(f"{salt} {float(value):.3f}".encode()).digest()[0] % 2] for value in column]

        if not self.__sklearn_is_fitted__():  # a column of two or three values must still give both groups
            self._salt = next((salt for salt in range(20) if len(set(hash_to_groups(salt))) == 2), 0)
        return {name: hash_to_groups(self._salt)}

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = True  # the model has lost one of the two features
        return tags

    def _resolve_positive_class(self, *, required):
        return super()._resolve_positive_class(required=False)

    def _build_policy(self, data, deprived):
        policy = super()._build_policy(data, deprived)
        assert policy.reads_attributes
        return policy


class Fair(SyntheticGroupsMixin, eh.FairClassifier):
    pass


class RejectOption(SyntheticGroupsMixin, eh.RejectOptionClassifier):
    pass


class Ensemble(SyntheticGroupsMixin, eh.DiscriminationAwareEnsemble):
    pass


WITHOUT_GROUPS = [
    eh.RejectOptionClassifier(LogisticRegression()),
    eh.RejectOptionClassifier([LogisticRegression(), GaussianNB()], theta=0.7, deprived="Female"),
    eh.DiscriminationAwareEnsemble([RidgeClassifier(), DecisionTreeClassifier(), LogisticRegression()]),
    eh.FairClassifier(LogisticRegression()),
    eh.FairClassifier(RidgeClassifier(), blind=True),
]
WITH_GROUPS = [
    Fair(LogisticRegression(), sensitive_features=-1, selection_rate=0.5, max_gap=0.5, confidence=None),
    Fair(LogisticRegression(), sensitive_features=-1, method="reject_option", deprived="A", theta=0.6),
    RejectOption(LogisticRegression(), sensitive_features=-1, deprived="A", theta=0.6),
    Ensemble([RidgeClassifier(), LogisticRegression()], sensitive_features=-1, deprived="A"),
]


def get_expected_failures(estimator):
    if not isinstance(estimator, Fair):
        return {}
    reason = "a weighted row is on one side of the split, and its copies are on both"
    return {f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in ("dense", "sparse")}


def run_check(estimator, check, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")  # or one check is skipped
    try:
        check(estimator)
    except Exception as error:
        searches = isinstance(estimator, Fair) and estimator.theta is None
        if searches and isinstance(error.__cause__ or error, eh.InfeasibleError):
            pytest.xfail("this check's outcomes are noise, on which a search for thresholds is rejected")
        raise


@pytest.mark.slow
@parametrize_with_checks(WITH_GROUPS, expected_failed_checks=get_expected_failures)
def test_scikit_learn_conventions_with_groups(estimator, check, monkeypatch):
    run_check(estimator, check, monkeypatch)


@pytest.mark.slow
@parametrize_with_checks(WITHOUT_GROUPS)
def test_scikit_learn_conventions_without_groups(estimator, check, monkeypatch):
    run_check(estimator, check, monkeypatch)
