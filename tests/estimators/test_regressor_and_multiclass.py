"""`FairClassifier` with three or more classes, and `FairRegressor`."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn import config_context
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import evenhand as eh
from experiments.classes_and_scores import compute_max_gap
from tests.assertions import raises_input_error

TIERS = np.array(["low", "mid", "high"])


def sample_workers(rows, seed=0):
    rng = np.random.default_rng(seed)
    sex = rng.choice(["F", "M"], rows)
    skill = rng.normal(0.7 * (sex == "M"))
    pay = rng.normal(skill, 0.5)
    return pd.DataFrame({"skill": skill, "sex": sex}), pay, TIERS[np.digitize(pay, [-0.3, 0.9])]


def test_regressor_satisfies_limit_on_new_data():
    (X, pay, _), (new, new_pay, _) = sample_workers(30_000), sample_workers(50_000, 1)
    pay[::10] = np.nan
    model = eh.FairRegressor(make_pipeline(StandardScaler(), LinearRegression()), sensitive_features="sex")
    model = pickle.loads(pickle.dumps(model.fit(X, pay, sample_weight=1 + np.arange(30_000) % 2)))
    assert model.policy_.certified
    assert model.policy_.summary["rows"] == 3000 + round(0.3 * 27_000)
    assert (
        compute_max_gap(model.predict(new), new["sex"].to_numpy())
        < 0.05
        < compute_max_gap(model.model_scores(new), new["sex"].to_numpy())
    )
    assert model.score(new, new_pay) > 0.7


def test_multiclass_policy_satisfies_limit_on_new_data():
    (X, _, tier), (new, _, new_tier) = sample_workers(30_000), sample_workers(50_000, 1)
    tier = np.where(np.arange(30_000) % 10, tier, None)
    model = pickle.loads(
        pickle.dumps(eh.FairClassifier(LogisticRegression(), sensitive_features="sex").fit(X, tier))
    )
    predictions = model.predict(new)
    assert (model.policy_.method, model.policy_.certified) == ("offsets", True)
    assert compute_max_gap(np.searchsorted(model.classes_, predictions), new["sex"].to_numpy()) < 0.05
    assert model.score(new, new_tier) == np.mean(predictions == new_tier) > 0.65
    assert (
        model.policy_.predict(model.model_scores(new), sensitive_features=new["sex"]) == predictions
    ).all()


def test_groups_passed_to_fit_are_required_to_predict():
    X, pay, tier = sample_workers(2000)
    frozen = FrozenEstimator(LinearRegression().fit(X[["skill"]], pay))
    for model, y in ((eh.FairRegressor(frozen), pay), (eh.FairClassifier(LogisticRegression()), tier)):
        model.fit(X[["skill"]], y, sensitive_features=X["sex"])
        assert len(model.predict(X[["skill"]], sensitive_features=X["sex"])) == 2000
        with raises_input_error("sensitive_features"):
            model.predict(X[["skill"]])


def test_cross_validation_scores_regressor():
    X, pay, _ = sample_workers(3000)
    model = eh.FairRegressor(LinearRegression(), sensitive_features="sex")
    assert cross_val_score(model, X, pay, cv=2, scoring="r2").min() > 0.6
    with config_context(enable_metadata_routing=True):
        routed = cross_val_score(
            eh.FairRegressor(LinearRegression()),
            X[["skill"]],
            pay,
            cv=2,
            scoring=eh.make_scorer("r2"),
            params={"sensitive_features": X["sex"]},
        )
    assert routed == pytest.approx(cross_val_score(model, X, pay, cv=2, scoring="r2"))


@pytest.mark.parametrize(
    "option", [{"min_ratio": 0.8}, {"blind": True}, {"method": "thresholds"}, {"pos_label": "low"}]
)
def test_multiclass_rejects_binary_parameters(option):
    X, _, tier = sample_workers(300)
    with raises_input_error(next(iter(option))):
        eh.FairClassifier(LogisticRegression(), sensitive_features="sex", **option).fit(X, tier)


def test_wrong_estimator_type_is_rejected():
    X, pay, tier = sample_workers(300)
    with raises_input_error("estimator", "predict_proba"):
        eh.FairClassifier(RidgeClassifier(), sensitive_features="sex").fit(X, tier)
    with raises_input_error("estimator", "FairClassifier"):
        eh.FairRegressor(LogisticRegression(), sensitive_features="sex").fit(X, pay)


@pytest.mark.filterwarnings("ignore:.*no sensitive_features")
@parametrize_with_checks([eh.FairRegressor(LinearRegression())])
def test_scikit_learn_conventions(estimator, check, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")  # or one check is skipped
    check(estimator)
