"""The parameters that the estimators forward to `fit_policy`."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.naive_bayes import GaussianNB

import evenhand as eh
from tests.assertions import raises_input_error

ESTIMATORS = [
    eh.FairClassifier(LogisticRegression()),
    eh.FairClassifier(LogisticRegression(), method="offsets"),
    eh.RejectOptionClassifier(LogisticRegression(), deprived="F"),
    eh.DiscriminationAwareEnsemble([LogisticRegression(), GaussianNB()], deprived="F"),
    eh.FairRegressor(LinearRegression()),
]


@pytest.mark.parametrize("parameter", ["missing_predictions", "missing_groups"])
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_assumptions_reach_fit_policy(estimator, parameter, small_sample):
    X, y, sex = small_sample.X, small_sample.y, small_sample.sex
    model = clone(estimator).set_params(**{parameter: "random"}).fit(X, y, sensitive_features=sex)
    assert f'"{parameter}":"random"' in "".join(model.policy_.to_json().split())
    with raises_input_error(parameter):
        model.set_params(**{parameter: "ignore"}).fit(X, y, sensitive_features=sex)


@pytest.mark.parametrize("assumption", ["unknown", "random"])
def test_informative_nonresponse_is_treated_as_in_fit_policy(assumption, training_sample):
    X, y = training_sample.X, training_sample.y
    model = LogisticRegression().fit(X, y)
    scores = model.predict_proba(X)[:, 1]
    is_unknown = (training_sample.sex == "F") & (scores < 0.3) & (np.arange(len(y)) % 3 == 0)
    sex = np.where(is_unknown, None, training_sample.sex)
    classifier = eh.FairClassifier(FrozenEstimator(model), missing_groups=assumption)
    expected = eh.fit_policy(scores, y, sensitive_features=sex, missing_groups=assumption)
    assert classifier.fit(X, y, sensitive_features=sex).policy_.to_dict() == expected.to_dict()


@pytest.mark.parametrize("estimator", [ESTIMATORS[0], ESTIMATORS[-1]])
def test_sentinel_in_banded_attribute_requires_declaration(estimator, small_sample):
    X, y = small_sample.X, small_sample.y
    age = np.random.default_rng(0).integers(18, 70, len(y)).astype(float)
    age[::50] = 999
    model = clone(estimator).set_params(bands={"age": [40]}, max_gap=0.2)
    with raises_input_error("missing_values", 999):
        model.fit(X, y, sensitive_features={"age": age})
    expected = clone(model).fit(X, y, sensitive_features={"age": np.where(age == 999, np.nan, age)})
    model.set_params(missing_values={"age": [999]}).fit(X, y, sensitive_features={"age": age})
    predictions = model.predict(X, sensitive_features={"age": age})
    null_age = np.where(age == 999, np.nan, age)
    assert predictions == pytest.approx(expected.predict(X, sensitive_features={"age": null_age}))


def test_regressor_does_not_train_on_declared_missing_targets(small_sample):
    X, sex = small_sample.X, small_sample.sex
    is_missing = np.arange(len(X)) % 10 == 0
    model = eh.FairRegressor(LinearRegression(), missing_values={"y": [9999]})
    model.fit(X, np.where(is_missing, 9999, 2 * X["skill"]), sensitive_features=sex)
    assert model.estimator_.coef_ == pytest.approx([2, 0, 0], abs=1e-9)
