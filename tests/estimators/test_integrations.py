"""The estimators around LightGBM and XGBoost, and inside MLflow."""

import json
import subprocess
import sys
from importlib import import_module

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder

import evenhand as eh

pytestmark = pytest.mark.services


def test_lightgbm_early_stopping_uses_eval_set(training_sample, small_sample):
    lightgbm = import_module("lightgbm")
    model = eh.FairClassifier(lightgbm.LGBMClassifier(n_estimators=500, verbose=-1, n_jobs=1), level_up=True)
    arguments = {
        "eval_X": small_sample.X,
        "eval_y": small_sample.y,
        "callbacks": [lightgbm.early_stopping(3, verbose=False)],
    }
    model.fit(
        training_sample.X,
        training_sample.y,
        sensitive_features=training_sample.sex,
        init_score=np.zeros(len(training_sample.y)),
        **arguments,
    )
    assert 0 < model.estimator_.best_iteration_ < 500
    assert model.policy_.certified


def test_xgboost_early_stopping_preserves_positive_decisions(training_sample, small_sample, population):
    booster = import_module("xgboost").XGBClassifier(n_estimators=500, early_stopping_rounds=3, n_jobs=1)
    model = eh.FairClassifier(booster, level_up=True)
    arguments = {
        "eval_set": [(small_sample.X, small_sample.y)],
        "verbose": False,
        "sample_weight": training_sample.y + 1,
    }
    model.fit(training_sample.X, training_sample.y, sensitive_features=training_sample.sex, **arguments)
    assert 0 < model.estimator_.best_iteration < 499
    assert (
        model.predict(population.X, sensitive_features=population.sex)
        >= model.estimator_.predict(population.X)
    ).all()


@pytest.fixture
def mlflow(tmp_path, monkeypatch):
    """MLflow with a store in a temporary directory, and with its telemetry off before it is imported."""
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("DO_NOT_TRACK", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    monkeypatch.chdir(tmp_path)
    return import_module("mlflow")


def log_model(mlflow, model):
    """Log in the default format, trusting nothing of evenhand's but the estimator's own class."""
    trusted = [f"{type(model).__module__}.{type(model).__name__}"]
    with mlflow.start_run():
        info = mlflow.sklearn.log_model(model, name="model", skops_trusted_types=trusted, pip_requirements=[])
    assert info.flavors["sklearn"]["serialization_format"] == "skops"
    return info.model_uri


@pytest.mark.parametrize(
    "model",
    [
        eh.FairClassifier(LogisticRegression(), max_gap=0.1),
        eh.RejectOptionClassifier([LogisticRegression(), GaussianNB()], deprived={"sex": "F"}),
        eh.DiscriminationAwareEnsemble([LogisticRegression(), GaussianNB()], deprived={"sex": ["F"]}),
    ],
)
def test_mlflow_logs_and_loads_each_classifier(model, mlflow, training_sample, small_sample):
    model.fit(training_sample.X, training_sample.y, sensitive_features=training_sample.both)
    loaded = mlflow.sklearn.load_model(log_model(mlflow, model))
    assert loaded.policy_.to_json() == model.policy_.to_json()
    for overrides in [{}] + [{"deprived": {"race": "B"}}] * bool(model.deprived):
        expected = model.predict(small_sample.X, sensitive_features=small_sample.both, **overrides)
        assert (
            loaded.predict(small_sample.X, sensitive_features=small_sample.both, **overrides) == expected
        ).all()


def test_mlflow_serves_blind_classifier(mlflow, training_sample, small_sample):
    model = eh.FairClassifier(LogisticRegression(), blind=True, max_gap=0.1)
    model.fit(training_sample.X, training_sample.y, sensitive_features=training_sample.sex)
    assert (
        mlflow.pyfunc.load_model(log_model(mlflow, model)).predict(small_sample.X)
        == model.predict(small_sample.X)
    ).all()


CATEGORIES = ["workclass", "education", "marital_status", "occupation", "relationship"]
SERVE = """
import sys, mlflow, numpy, pandas
numpy.save("decisions.npy", mlflow.pyfunc.load_model(sys.argv[1]).predict(pandas.read_parquet("new.parquet")))
"""


def make_lightgbm_with_early_stopping(eval_set):
    lightgbm = import_module("lightgbm")
    booster = lightgbm.LGBMClassifier(n_estimators=500, verbose=-1, n_jobs=1)
    callbacks = [lightgbm.early_stopping(5, verbose=False)]
    return booster, {"eval_X": eval_set[0], "eval_y": eval_set[1], "callbacks": callbacks}


def make_xgboost_with_early_stopping(eval_set):
    options = {"n_estimators": 500, "early_stopping_rounds": 5, "enable_categorical": True, "n_jobs": 1}
    return import_module("xgboost").XGBClassifier(**options), {"eval_set": [eval_set], "verbose": False}


@pytest.mark.parametrize(
    "make_estimator", [make_lightgbm_with_early_stopping, make_xgboost_with_early_stopping]
)
def test_logged_booster_gives_same_decisions_in_new_process(make_estimator, adult, mlflow, compute_gap):
    people = adult.to_pandas().astype(dict.fromkeys(CATEGORIES, "category"))
    X, y = people[["sex", "age", "hours_per_week", *CATEGORIES]], people["label"]
    booster, arguments = make_estimator((X[30_000:35_000], y[30_000:35_000]))
    model = eh.FairClassifier(booster, sensitive_features="sex", max_gap=0.05)
    model.fit(X[:30_000], y[:30_000], sample_weight=people["fnlwgt"][:30_000] / 200_000, **arguments)
    trained = model.estimator_
    assert list(trained.feature_names_in_) == list(X)[1:]
    assert 0 < (getattr(trained, "best_iteration_", None) or trained.best_iteration) < 499
    assert model.policy_.certified

    new = X[35_000:]
    decisions = model.predict(new)
    assert abs(compute_gap(decisions, (new["sex"] == "Female").to_numpy())) <= 0.05
    assert (decisions == y[35_000:]).mean() > 0.8

    skops = import_module("skops.io")
    trusted = skops.get_untrusted_types(data=skops.dumps(model))
    assert [name for name in trusted if "evenhand" in name] == [
        "evenhand.estimators.fair_classifier.FairClassifier"
    ]
    with mlflow.start_run():
        info = mlflow.sklearn.log_model(model, name="model", skops_trusted_types=trusted, pip_requirements=[])
    assert info.flavors["sklearn"]["serialization_format"] == "skops"
    new.to_parquet("new.parquet")
    subprocess.run([sys.executable, "-c", SERVE, info.model_uri], check=True)
    assert (np.load("decisions.npy") == decisions).all()


def test_encoding_pipeline_is_served_from_json(adult, mlflow):
    encode = make_column_transformer(
        (OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1), CATEGORIES),
        remainder="passthrough",
    )
    booster = import_module("lightgbm").LGBMClassifier(n_estimators=20, verbose=-1, n_jobs=1)
    X = adult["sex", "age", *CATEGORIES].drop_nulls().to_pandas()
    y = adult["label", *CATEGORIES].drop_nulls()["label"]
    model = eh.FairClassifier(make_pipeline(encode, booster), sensitive_features="sex").fit(X, y)
    skops = import_module("skops.io")
    trusted = skops.get_untrusted_types(data=skops.dumps(model))
    with mlflow.start_run():
        options = {"skops_trusted_types": trusted, "input_example": X[:5], "pip_requirements": []}
        info = mlflow.sklearn.log_model(model, name="model", **options)
    request = pd.DataFrame(json.loads(X[:200].to_json(orient="records")))
    assert (mlflow.pyfunc.load_model(info.model_uri).predict(request) == model.predict(X[:200])).all()
