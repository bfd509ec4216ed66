"""Groups, strata and ids as columns of X."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict, cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import evenhand as eh
from tests.assertions import raises_input_error

MODELS = {
    "thresholds": eh.FairClassifier(LogisticRegression(), max_gap=0.2),
    "blind": eh.FairClassifier(LogisticRegression(), blind=True, max_gap=0.25),
    "reject option": eh.RejectOptionClassifier(LogisticRegression(), deprived="F", max_gap=0.2),
    "ensemble": eh.DiscriminationAwareEnsemble([LogisticRegression(), GaussianNB()], deprived="F"),
}
parametrize_estimators = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


def clone_with_group_columns(model, columns="sex"):
    return clone(model).set_params(sensitive_features=columns)


@pytest.fixture(scope="module")
def X(small_sample):
    return small_sample.X.assign(sex=small_sample.sex)[["skill", "sex", "hours", "noise"]]


@parametrize_estimators
def test_group_column_matches_group_argument_and_is_hidden_from_models(model, X, small_sample):
    result = clone_with_group_columns(model).fit(X, small_sample.y)
    expected = clone(model).fit(small_sample.X, small_sample.y, sensitive_features=X["sex"])
    decisions = expected.predict(small_sample.X, sensitive_features=small_sample.sex)
    assert result.policy_.to_dict() == expected.policy_.to_dict()
    assert (result.predict(X) == decisions).all()
    assert (pickle.loads(pickle.dumps(result)).predict(X) == decisions).all()
    assert [list(estimator.feature_names_in_) for estimator in result.estimators_[:1]] == [
        list(small_sample.X)
    ]
    assert (list(result.feature_names_in_), result.n_features_in_) == (list(X), 4)
    for method in ("model_scores", "critical_region", "votes", "disagreement"):
        if hasattr(model, method):
            assert np.array_equal(getattr(result, method)(X), getattr(expected, method)(small_sample.X))


def to_numeric_array(X):
    return X.assign(sex=1.0 * (X["sex"] == "M")).to_numpy()


@pytest.mark.parametrize(
    ("convert", "column"),
    [
        (pl.from_pandas, "sex"),
        (lambda X: pa.Table.from_pandas(X), ["sex"]),
        (lambda X: X.astype({"sex": "category"}), 1),
        (lambda X: X.to_numpy(), 1),
        (lambda X: X.to_numpy().tolist(), -3),
        (lambda X: pd.DataFrame(to_numeric_array(X)), 1),
        (lambda X: sparse.csr_array(to_numeric_array(X)), [1]),
    ],
)
def test_all_input_formats_give_same_decisions(convert, column, X, small_sample):
    expected = clone_with_group_columns(MODELS["thresholds"]).fit(X, small_sample.y).predict(X)
    assert (
        clone_with_group_columns(MODELS["thresholds"], column)
        .fit(convert(X), small_sample.y)
        .predict(convert(X))
        == expected
    ).all()


@pytest.mark.slow
@parametrize_estimators
def test_model_selection_needs_no_routing(model, X, small_sample):
    scale = make_column_transformer(
        (StandardScaler(), list(small_sample.X)), remainder="passthrough", verbose_feature_names_out=False
    )
    pipeline, folds = (
        make_pipeline(scale.set_output(transform="pandas"), clone_with_group_columns(model)),
        KFold(2),
    )
    is_correct = cross_val_predict(pipeline, X, small_sample.y, cv=folds) == small_sample.y
    scores = cross_val_score(pipeline, X, small_sample.y, cv=folds, scoring="accuracy")
    assert scores.tolist() == [is_correct[:750].mean(), is_correct[750:].mean()]
    search = GridSearchCV(clone_with_group_columns(model), {"random_state": [0]}, cv=folds, scoring="f1").fit(
        X, small_sample.y
    )
    assert (search.predict(X) == clone_with_group_columns(model).fit(X, small_sample.y).predict(X)).all()


def test_blind_classifier_predicts_without_group_column(X, small_sample):
    model = clone_with_group_columns(MODELS["blind"]).set_params(features=[2]).fit(X, small_sample.y)
    assert model.policy_.rule.columns == ("hours",)
    assert (model.predict(small_sample.X) == model.predict(X)).all()


def test_strata_and_lottery_ids_are_read_from_x(training_sample):
    X = training_sample.X.round().assign(
        sex=training_sample.sex, job=np.arange(12_000) % 2, id=np.arange(12_000)
    )[["skill", "sex", "job", "id"]]
    model = eh.FairClassifier(
        LogisticRegression(), sensitive_features="sex", control_features="job", lottery=True
    ).fit(X, training_sample.y)
    assert list(model.estimator_.feature_names_in_) == ["skill", "job"]
    assert model.policy_.columns == ("score", "sex", "job", "id")
    assert (model.predict(X) == model.policy_.apply(X.assign(score=model.model_scores(X)))["decision"]).all()


def test_frozen_model_must_not_require_group_column(X, small_sample):
    drops = make_pipeline(make_column_transformer(("passthrough", ["skill"])), GaussianNB()).fit(
        X, small_sample.y
    )
    assert eh.FairClassifier(FrozenEstimator(drops), sensitive_features="sex").fit(X, small_sample.y).policy_
    numeric = X.assign(sex=X["sex"] == "M")
    reads = FrozenEstimator(GaussianNB().fit(numeric, small_sample.y))
    with raises_input_error("sensitive_features", "'sex'"):
        eh.FairClassifier(reads, sensitive_features="sex").fit(numeric, small_sample.y)


def test_unresolvable_columns_are_rejected(X, small_sample):
    model = MODELS["thresholds"]
    for columns, table, parameter, expected_text in [
        ("gender", X, "sensitive_features", "'gender'"),
        (4, X, "sensitive_features", "4"),
        ("sex", X.to_numpy(), "sensitive_features", "'sex'"),
        (small_sample.sex, X, "sensitive_features", "fit"),
        ([], X, "sensitive_features", "[]"),
        ("sex", X[["sex"]], "X", "'sex'"),
    ]:
        with raises_input_error(parameter, expected_text):
            clone_with_group_columns(model, columns).fit(table, small_sample.y)
    fitted = clone_with_group_columns(model).fit(X, small_sample.y)
    with raises_input_error("X", "'sex'"):
        fitted.predict(small_sample.X)
    with raises_input_error("X", "4 features"):
        fitted.predict(small_sample.X.to_numpy())
    with raises_input_error("sensitive_features"):
        fitted.predict(X, sensitive_features=small_sample.sex)
