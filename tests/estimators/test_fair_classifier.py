import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

import evenhand as eh
from evenhand.privacy import RandomizedResponse, Scheme
from tests.assertions import raises_input_error


class Recorder(LogisticRegression):
    def fit(self, X, y, sample_weight=None):
        self.trained_on_, self.scored_ = [*getattr(self, "trained_on_", []), set(X.index)], set()
        self.weights_ = sample_weight
        return super().fit(X, y, sample_weight)

    def predict_proba(self, X):
        self.scored_ |= set(X.index)
        return super().predict_proba(X)


def test_model_is_trained_once_without_validation_rows(training_sample):
    model = eh.FairClassifier(Recorder()).fit(
        training_sample.X, training_sample.y, sensitive_features=training_sample.sex
    )
    (trained_on,), scored = model.estimator_.trained_on_, model.estimator_.scored_
    assert not trained_on & scored
    assert trained_on | scored == set(training_sample.X.index)
    assert model.policy_.summary["rows"] == len(scored) == 3600


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"constraints": "equal_opportunity", "max_gap": {"sex": 0.03, "race": 0.1}, "intersections": False},
        {"min_ratio": 0.8, "false_negative_cost": 3, "max_selection_rate": 0.4, "confidence": None},
        {"level_up": True, "threshold": 0.6, "objective": "balanced_accuracy", "adverse": True},
        {"method": "reject_option", "deprived": {"sex": "F"}},
    ],
)
def test_frozen_model_matches_fit_policy(options, training_sample, small_sample):
    trained = LogisticRegression().fit(small_sample.X, small_sample.y)
    weights = np.random.default_rng(0).uniform(0.5, 2, len(training_sample.y))
    columns = {"sensitive_features": training_sample.both, "sample_weight": weights}
    model = eh.FairClassifier(FrozenEstimator(trained), **options).fit(
        training_sample.X, training_sample.y, **columns
    )
    policy = eh.fit_policy(
        trained.predict_proba(training_sample.X)[:, 1], training_sample.y, **columns, **options
    )
    assert model.policy_.to_dict() == policy.to_dict()
    expected = policy.predict(model.model_scores(small_sample.X), sensitive_features=small_sample.both)
    assert (model.predict(small_sample.X, sensitive_features=small_sample.both) == expected).all()


def test_fit_is_reproducible_with_unseeded_model(small_sample):
    def fit_policy_dict(**options):
        model = eh.FairClassifier(make_pipeline(RandomForestClassifier(8, min_samples_leaf=9)), **options)
        return model.fit(
            small_sample.X, small_sample.y, sensitive_features=small_sample.sex
        ).policy_.to_dict()

    assert fit_policy_dict() == fit_policy_dict() != fit_policy_dict(random_state=1)


@pytest.mark.parametrize("estimator", [LogisticRegression(), LinearSVC()])
@pytest.mark.parametrize(("good", "bad"), [("hire", "pass"), ("repaid", "default"), (1, -1), (1, 2)])
def test_arbitrary_labels_require_pos_label(estimator, good, bad, training_sample, small_sample):
    options = {"min_ratio": 0.9, "level_up": True, "validation_fraction": 0.5}
    y = np.where(training_sample.y == 1, good, bad)
    with raises_input_error("pos_label"):
        eh.FairClassifier(estimator).fit(training_sample.X, y, sensitive_features=training_sample.sex)
    model = eh.FairClassifier(estimator, pos_label=good, **options).fit(
        training_sample.X, y, sensitive_features=training_sample.sex
    )
    reference_model = eh.FairClassifier(estimator, **options).fit(
        training_sample.X, training_sample.y, sensitive_features=training_sample.sex
    )
    decisions = model.predict(small_sample.X, sensitive_features=small_sample.sex)
    assert (
        (decisions == good) == reference_model.predict(small_sample.X, sensitive_features=small_sample.sex)
    ).all()
    assert (decisions[model.estimator_.predict(small_sample.X) == good] == good).all()


def test_frozen_model_with_other_labels_is_rejected(small_sample):
    frozen = FrozenEstimator(LogisticRegression().fit(small_sample.X, small_sample.y + 1))
    with raises_input_error("y", "1, 2", "0, 1"):
        eh.FairClassifier(frozen).fit(small_sample.X, small_sample.y, sensitive_features=small_sample.sex)


def test_groups_are_required_in_both_fit_and_predict(small_sample):
    with raises_input_error("sensitive_features"):
        eh.FairClassifier(GaussianNB()).fit(
            small_sample.X, small_sample.y, sensitive_features=small_sample.sex
        ).predict(small_sample.X)
    with pytest.warns(UserWarning, match="no sensitive_features"):
        model = eh.FairClassifier(GaussianNB()).fit(small_sample.X, small_sample.y)
    with raises_input_error("sensitive_features"):
        model.predict(small_sample.X, sensitive_features=small_sample.sex)


def test_failed_fit_leaves_no_stale_policy(small_sample):
    model = eh.FairClassifier(GaussianNB()).fit(
        small_sample.X, small_sample.y, sensitive_features=small_sample.sex
    )
    with raises_input_error(None, "'age'"):
        model.set_params(max_gap={"age": 0.1}).fit(
            small_sample.X, 1 - small_sample.y, sensitive_features=small_sample.sex
        )
    with pytest.raises(NotFittedError):
        model.predict(small_sample.X, sensitive_features=small_sample.sex)


def test_singleton_group_is_in_validation_set_for_any_seed(small_sample):
    sex = np.where(np.arange(len(small_sample.y)) == 7, "X", small_sample.sex)
    for seed in range(5):
        model = eh.RejectOptionClassifier(GaussianNB(), deprived="F", random_state=seed)
        assert (
            len(
                model.fit(small_sample.X, small_sample.y, sensitive_features=sex).predict(
                    small_sample.X, sensitive_features=sex
                )
            )
            == 1500
        )


def test_misaligned_pandas_index_is_rejected(small_sample):
    shuffled = small_sample.both.sample(frac=1, random_state=0)
    with raises_input_error(None, "order"):
        eh.FairClassifier(GaussianNB()).fit(small_sample.X, small_sample.y, sensitive_features=shuffled)
    model = eh.FairClassifier(GaussianNB()).fit(
        small_sample.X, small_sample.y, sensitive_features=small_sample.both["sex"]
    )
    with raises_input_error(None, "order"):
        model.predict(small_sample.X, sensitive_features={"sex": shuffled["sex"]})


@pytest.mark.parametrize("column", [list, tuple, pd.Series, pd.Categorical, pl.Series, lambda a: {"sex": a}])
def test_groups_accept_any_column_type(column, small_sample):
    def predict_decisions(sex):
        model = eh.FairClassifier(GaussianNB()).fit(small_sample.X, small_sample.y, sensitive_features=sex)
        return model.predict(small_sample.X, sensitive_features=sex)

    assert (predict_decisions(column(small_sample.sex.tolist())) == predict_decisions(small_sample.sex)).all()


def test_weights_reach_model_inside_pipeline(small_sample):
    weights = np.arange(1.0, len(small_sample.y) + 1)
    inner = make_pipeline(StandardScaler().set_output(transform="pandas"), Recorder())
    model = eh.FairClassifier(inner).fit(
        small_sample.X, small_sample.y, sensitive_features=small_sample.sex, sample_weight=weights
    )
    recorder = model.estimator_[-1]
    assert recorder.weights_.tolist() == [row + 1 for row in sorted(recorder.trained_on_[0])]
    with pytest.warns(UserWarning, match="takes no sample_weight"):
        eh.FairClassifier(KNeighborsClassifier(51), max_gap=0.2).fit(
            small_sample.X, small_sample.y, sensitive_features=small_sample.sex, sample_weight=weights
        )


def test_counts_are_split_by_person(training_sample):
    table = pd.DataFrame(
        {"skill": training_sample.X["skill"].round(1), "sex": training_sample.sex, "y": training_sample.y}
    )
    table = table.value_counts().reset_index()
    model = eh.FairClassifier(GaussianNB())
    model.fit(table[["skill"]], table["y"], sensitive_features=table["sex"], counts=table["count"])
    validation_size = sum(group["rows"] for group in model.policy_.summary["attributes"]["sex"])
    assert validation_size == pytest.approx(3600, abs=200)
    assert validation_size + model.estimator_.class_count_.sum() == len(training_sample.y)


def test_strata_and_lottery_ids_reach_policy(training_sample, small_sample):
    coarse = (training_sample.X[["skill"]] > 0).astype(int)
    model = eh.FairClassifier(LogisticRegression(), lottery=True, max_gap=0.02, confidence=None)
    model.fit(
        coarse,
        training_sample.y,
        sensitive_features=training_sample.sex,
        control_features=training_sample.race,
    )
    columns = {"sensitive_features": training_sample.sex, "control_features": training_sample.race}
    with raises_input_error(None, "ids"):
        model.predict(coarse, **columns)
    decisions = pd.Series(model.predict(coarse, ids=np.arange(len(training_sample.y)), **columns))
    rates = decisions.groupby([training_sample.race, training_sample.sex]).mean().unstack()
    assert (rates["M"] - rates["F"]).abs().max() < 0.08


@pytest.mark.parametrize("convert", [lambda X: X, np.asarray, pl.from_pandas, sparse.csr_array])
def test_blind_classifier_satisfies_limit_without_groups(convert, training_sample, population, compute_gap):
    model = eh.FairClassifier(LogisticRegression(), blind=True, max_gap=0.08, validation_fraction=0.7)
    model.fit(convert(training_sample.X), training_sample.y, sensitive_features=training_sample.sex)
    assert model.policy_.certified
    assert not model.policy_.reads_attributes
    assert abs(compute_gap(model.predict(convert(population.X)), population.sex == "F")) <= 0.08


def test_scorecard_reads_selected_features(training_sample):
    for features in (["hours"], [1], "hours"):
        model = eh.FairClassifier(LinearSVC(), blind=True, features=features)
        assert model.fit(
            training_sample.X, training_sample.y, sensitive_features=training_sample.sex
        ).policy_.columns == ("score", "hours")
    with raises_input_error("features", "'age'"):
        model.set_params(features=["age"]).fit(
            training_sample.X, training_sample.y, sensitive_features=training_sample.sex
        )


@pytest.mark.parametrize("name", ["sex", "Sex", "sex_randomized"])
def test_blind_classifier_rejects_attribute_in_x(name, small_sample):
    model = eh.FairClassifier(GaussianNB(), blind=True, features=["hours"])
    with raises_input_error("blind", repr(name)):
        model.fit(
            small_sample.X.assign(**{name: small_sample.sex == "F"}),
            small_sample.y,
            sensitive_features={"sex": small_sample.sex},
        )


def test_randomized_groups_require_blind_classifier(training_sample, population, compute_gap):
    scheme = {"sex": RandomizedResponse(["F", "M"], epsilon=2.0)}
    reports = pd.Series(
        scheme["sex"].randomize(population.sex, rng=np.random.default_rng(0)), name="sex_randomized"
    )
    model = eh.FairClassifier(LogisticRegression(), scheme=scheme, max_gap=0.06)
    with raises_input_error("blind"):
        model.fit(population.X, population.y, sensitive_features=reports)
    with raises_input_error(None, "randomized"):
        eh.FairClassifier(LogisticRegression()).fit(population.X, population.y, sensitive_features=reports)
    model.set_params(blind=True).fit(population.X, population.y, sensitive_features=reports)
    assert model.policy_.certified
    assert abs(compute_gap(model.predict(training_sample.X), training_sample.sex == "F")) <= 0.06


def test_each_classifier_wraps_randomized_naive_bayes(training_sample, population, compute_gap):
    scheme = Scheme({name: RandomizedResponse(range(8), epsilon=3.0) for name in training_sample.X})
    rng = np.random.default_rng(0)
    X, X_test = (
        scheme.randomize(np.floor(people.X * 1.5 + 4).clip(0, 7).astype(int), rng=rng)
        for people in (training_sample, population)
    )
    bayes = eh.RandomizedNaiveBayes(scheme)
    before = compute_gap(
        eh.RandomizedNaiveBayes(scheme).fit(X, training_sample.y).predict(X_test), population.sex == "F"
    )
    assert before > 0.15
    for model in (
        eh.FairClassifier(bayes, max_gap=0.1),
        eh.RejectOptionClassifier(bayes, deprived="F", max_gap=0.1),
        eh.DiscriminationAwareEnsemble([bayes, DecisionTreeClassifier()], deprived="F"),
    ):
        decisions = model.fit(X, training_sample.y, sensitive_features=training_sample.sex).predict(
            X_test, sensitive_features=population.sex
        )
        assert abs(compute_gap(decisions, population.sex == "F")) < (0.1 if model.max_gap else before)
