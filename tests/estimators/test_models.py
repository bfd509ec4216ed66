"""The interface between the fair estimators and the models that they wrap."""

import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import AdaBoostClassifier, RandomForestClassifier, StackingClassifier, VotingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, TunedThresholdClassifierCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC

import evenhand as eh
from tests.assertions import raises_input_error
from tests.markers import mark_slow


class UndeclaredThreshold(LogisticRegression):
    def predict(self, X):
        return (self.predict_proba(X)[:, 1] > 0.27).astype(int)


class KnockOutRule(LogisticRegression):
    def predict(self, X):
        return super().predict(X) * (X["noise"] < 1)


def with_scaler(model):
    return make_pipeline(StandardScaler(), model)


def make_fixed_threshold(**options):
    return FixedThresholdClassifier(LogisticRegression(), **options)


THRESHOLDED_MODELS = {
    "tuned": TunedThresholdClassifierCV(LogisticRegression(), scoring="f1", cv=2),
    "fixed": make_fixed_threshold(threshold=0.3),
    "fixed for the other class": make_fixed_threshold(threshold=0.3, pos_label=0),
    "fixed on the decision function": make_fixed_threshold(
        threshold=-0.8, response_method="decision_function"
    ),
    "in a pipeline": with_scaler(make_fixed_threshold(threshold=0.7)),
    "in a search": GridSearchCV(
        with_scaler(make_fixed_threshold()), {"fixedthresholdclassifier__threshold": [0.2, 0.3]}, cv=2
    ),
    "undeclared": UndeclaredThreshold(),
    "with ties at a half": RandomForestClassifier(4, random_state=0),
}
if "probability" in SVC().get_params():
    THRESHOLDED_MODELS["an SVM's probabilities"] = with_scaler(
        SVC(probability=True, class_weight={0: 1, 1: 3})
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("adverse", mark_slow([False, True], True))
@pytest.mark.parametrize("model", THRESHOLDED_MODELS.values(), ids=THRESHOLDED_MODELS)
def test_baseline_matches_model_predict(model, adverse, training_sample, small_sample):
    trained = model.fit(small_sample.X, small_sample.y)
    X, y, sex = training_sample.X[:4000], training_sample.y[:4000], training_sample.sex[:4000]
    fair = eh.FairClassifier(FrozenEstimator(trained), level_up=True, adverse=adverse, max_gap=0.15)
    before = fair.fit(X, y, sensitive_features=sex).policy_.summary["before"]
    assert before["selection_rate"] == pytest.approx(trained.predict(X).mean(), abs=1e-12)
    assert before["accuracy"] == pytest.approx(trained.score(X, y), abs=1e-12)
    baseline_favorable = trained.predict(training_sample.X) != adverse
    assert (
        fair.predict(training_sample.X, sensitive_features=training_sample.sex)[baseline_favorable] != adverse
    ).all()


@pytest.mark.parametrize("blind", mark_slow([False, True], True))
@pytest.mark.parametrize("pos_label", [0, 1])
def test_tuned_threshold_is_baseline_for_either_class(blind, pos_label, training_sample, population):
    fair = eh.FairClassifier(
        THRESHOLDED_MODELS["tuned"], level_up=True, blind=blind, pos_label=pos_label, max_gap=0.1
    )
    fair.fit(training_sample.X, training_sample.y, sensitive_features=training_sample.sex)
    baseline_positive = fair.estimator_.predict(population.X) == pos_label
    assert (
        fair.predict(population.X, sensitive_features=population.sex)[baseline_positive] == pos_label
    ).all()
    tuned = fair.estimator_.best_threshold_
    assert fair.policy_.summary["threshold"] == pytest.approx(tuned if pos_label else 1 - tuned)


def test_reject_option_baseline_matches_model_predict(training_sample, small_sample):
    trained = make_fixed_threshold(threshold=0.3).fit(small_sample.X, small_sample.y)
    model = eh.RejectOptionClassifier(FrozenEstimator(trained), deprived="F")
    before = model.fit(
        training_sample.X, training_sample.y, sensitive_features=training_sample.sex
    ).policy_.summary["before"]
    assert before["selection_rate"] == pytest.approx(trained.predict(training_sample.X).mean())
    with pytest.warns(UserWarning, match="no sensitive_features"):
        assert (
            model.fit(training_sample.X, training_sample.y).predict(small_sample.X)
            == trained.predict(small_sample.X)
        ).all()


def test_level_up_requires_threshold_baseline(small_sample):
    model = eh.FairClassifier(KnockOutRule(), level_up=True, max_gap=0.2)
    with raises_input_error("threshold"):
        model.fit(small_sample.X, small_sample.y, sensitive_features=small_sample.sex)
    with pytest.warns(UserWarning, match="baseline metrics"):
        model.set_params(level_up=False).fit(
            small_sample.X, small_sample.y, sensitive_features=small_sample.sex
        )
    model.set_params(level_up=True, threshold=0.4).fit(
        small_sample.X, small_sample.y, sensitive_features=small_sample.sex
    )
    assert model.policy_.summary["threshold"] == 0.4


@pytest.mark.parametrize(
    "column",
    [
        lambda values: pd.Series(values).values,
        lambda values: pd.array(values, dtype="string[python]"),
        lambda values: pd.array(values, dtype=pd.ArrowDtype(pa.string())),
        pd.Index,
        pa.array,
        lambda values: pa.chunked_array([values]),
        pl.Series,
    ],
)
def test_columns_accept_extension_arrays(column, small_sample):
    def predict_decisions(convert):
        y = convert(np.where(small_sample.y, "yes", "no").tolist())
        columns = {
            "sensitive_features": convert(small_sample.sex.tolist()),
            "control_features": convert(small_sample.race.tolist()),
        }
        model = eh.FairClassifier(GaussianNB(), max_gap=0.3)
        model.fit(small_sample.X, y, sample_weight=pd.array(small_sample.y + 1, dtype="Int64"), **columns)
        return model.predict(small_sample.X, **columns).tolist()

    assert predict_decisions(column) == predict_decisions(np.array)


class Booster(LogisticRegression):
    def fit(self, X, y, sample_weight=None, **arguments):
        self.rows_, self.arguments_ = X.index, arguments
        return super().fit(X, y, sample_weight)


@pytest.mark.parametrize("weighted", [False, True])
def test_fit_params_reach_model(weighted, training_sample, small_sample):
    shared_params = {
        "eval_set": [(training_sample.X, training_sample.y)],
        "callbacks": [print],
        "metric": "auc",
        "rounds": np.int64(3),
    }
    by_row = {"margin": pd.array(small_sample.X.index, dtype="Int64"), "tags": list(small_sample.X.index)}
    model = eh.FairClassifier(Booster())
    weights = small_sample.y + 1 if weighted else None
    model.fit(
        small_sample.X,
        small_sample.y,
        sensitive_features=small_sample.sex,
        sample_weight=weights,
        **shared_params,
        **by_row,
    )
    received = model.estimator_.arguments_
    assert all(received[name] is value for name, value in shared_params.items())
    assert list(received["margin"]) == received["tags"] == list(model.estimator_.rows_)


@pytest.mark.parametrize("wrap", [lambda model: model, with_scaler])
@pytest.mark.parametrize(
    "make_estimator", [eh.FairClassifier, lambda m: eh.RejectOptionClassifier(m, deprived="F")]
)
def test_stacking_probabilities_are_detected_after_fit(make_estimator, wrap, training_sample):
    stack = StackingClassifier([("bayes", GaussianNB()), ("linear", LogisticRegression())], cv=2)
    model = make_estimator(wrap(stack)).fit(
        training_sample.X, training_sample.y, sensitive_features=training_sample.sex
    )
    assert model.policy_.certified
    assert (
        model.model_scores(training_sample.X) == model.estimators_[0].predict_proba(training_sample.X)[:, 1]
    ).all()


def test_model_without_scores_is_rejected(small_sample):
    hard_vote = VotingClassifier([("bayes", GaussianNB()), ("svm", LinearSVC())])
    with raises_input_error("estimator"):
        eh.FairClassifier(hard_vote).fit(small_sample.X, small_sample.y, sensitive_features=small_sample.sex)


def make_soft_vote(*members):
    return VotingClassifier([(f"m{index}", member) for index, member in enumerate(members)], voting="soft")


WRAPPERS = {
    "search": GridSearchCV(LogisticRegression(), {"tol": [1e-3, 1e-4]}, cv=2),
    "search of a pipeline": GridSearchCV(
        with_scaler(GaussianNB()), {"gaussiannb__var_smoothing": [1e-9]}, cv=2
    ),
    "vote": make_soft_vote(LogisticRegression(), AdaBoostClassifier(n_estimators=3)),
    "vote in a pipeline": with_scaler(make_soft_vote(LogisticRegression(), GaussianNB())),
    "vote of pipelines": make_soft_vote(with_scaler(LogisticRegression()), with_scaler(GaussianNB())),
    "stack": StackingClassifier([("bayes", GaussianNB())], cv=2),
    "stack of pipelines": StackingClassifier([("bayes", with_scaler(GaussianNB()))], cv=2),
    "tuned": TunedThresholdClassifierCV(with_scaler(LogisticRegression()), cv=2),
    "search of a threshold": GridSearchCV(
        make_fixed_threshold(), {"threshold": [0.4, 0.5]}, cv=2, scoring="f1"
    ),
    "calibrated pipeline": CalibratedClassifierCV(with_scaler(LinearSVC()), cv=2),
    "one against the rest": OneVsRestClassifier(LogisticRegression()),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("wrapper", WRAPPERS.values(), ids=WRAPPERS)
def test_weights_reach_nested_classifiers(wrapper, small_sample):
    model = eh.FairClassifier(wrapper, max_gap=0.3, confidence=None)
    model.fit(
        small_sample.X,
        small_sample.y,
        sensitive_features=small_sample.sex,
        sample_weight=np.where(small_sample.y == 1, 6.0, 1.0),
    )
    assert small_sample.y.mean() < 0.55
    assert model.estimator_.predict_proba(small_sample.X)[:, 1].mean() > 0.68


def test_unweighted_member_does_not_block_weights(small_sample):
    model = eh.FairClassifier(
        make_soft_vote(GaussianNB(), KNeighborsClassifier(31)), max_gap=0.3, confidence=None
    )
    with pytest.warns(UserWarning, match="KNeighborsClassifier takes no sample_weight"):
        model.fit(
            small_sample.X,
            small_sample.y,
            sensitive_features=small_sample.sex,
            sample_weight=np.where(small_sample.y == 1, 6.0, 1.0),
        )
    assert model.estimator_.estimators_[0].class_prior_[1] > 0.8


@pytest.mark.parametrize(
    "model",
    [
        eh.FairClassifier(GaussianNB()),
        eh.FairClassifier(GaussianNB(), blind=True, max_gap=0.1),
        eh.RejectOptionClassifier(GaussianNB(), deprived=2000),
        eh.DiscriminationAwareEnsemble([GaussianNB(), LinearSVC()], deprived=2000),
    ],
)
def test_pickle_stores_policy_as_json(model, training_sample):
    codes = np.where(training_sample.sex == "F", 1000, 2000)
    overrides = {"deprived": 1000} if model.deprived else {}
    model.fit(training_sample.X, training_sample.y, sensitive_features=codes, **overrides)
    stored = pickle.dumps(model)
    assert stored.count(b"evenhand.") == 1  # the estimator's own class
    with warnings.catch_warnings(action="error"):
        loaded = pickle.loads(stored)
    assert loaded.policy_.to_json() == model.policy_.to_json()
    expected = model.predict(training_sample.X, sensitive_features=codes)
    assert (loaded.predict(training_sample.X, sensitive_features=codes) == expected).all()
