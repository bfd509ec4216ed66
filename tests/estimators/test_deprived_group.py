import pickle

import numpy as np
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

import evenhand as eh
from tests.assertions import raises_input_error

ESTIMATOR_FACTORIES = {
    "fitted theta": lambda **options: eh.RejectOptionClassifier(LogisticRegression(), **options),
    "given theta": lambda **options: eh.RejectOptionClassifier(LogisticRegression(), theta=0.7, **options),
    "ensemble": lambda **options: eh.DiscriminationAwareEnsemble(
        [LinearSVC(), DecisionTreeClassifier(max_depth=4)], **options
    ),
}
parametrize_estimators = pytest.mark.parametrize(
    "make_estimator", ESTIMATOR_FACTORIES.values(), ids=ESTIMATOR_FACTORIES
)


def apply_paper_rule(model, X, mask):
    if hasattr(model, "theta_"):
        return eh.reject_option(model.model_scores(X), mask, model.theta_, weights=model.weights_)
    return eh.ensemble_vote(model.votes(X), mask)


def test_fitted_theta_satisfies_limit_on_new_data(training_sample, population, compute_gap):
    model = eh.RejectOptionClassifier(LogisticRegression(), deprived="F", max_gap=0.05)
    model.fit(training_sample.X, training_sample.y, sensitive_features=training_sample.sex)
    assert model.policy_.certified
    assert compute_gap(model.estimators_[0].predict(population.X), population.sex == "F") > 0.15
    assert (
        abs(
            compute_gap(model.predict(population.X, sensitive_features=population.sex), population.sex == "F")
        )
        <= 0.05
    )


@parametrize_estimators
@pytest.mark.parametrize(
    ("deprived", "condition"),
    [
        ({"sex": "F"}, "sex == 'F'"),
        ({"race": ["B", "C"]}, "race != 'A'"),
        ({"sex": "F", "race": ["B", "C"]}, "sex == 'F' and race != 'A'"),
    ],
)
def test_deprived_group_from_fit_or_predict_follows_rule(
    make_estimator, deprived, condition, training_sample, small_sample
):
    mask = small_sample.both.eval(condition).to_numpy()
    model = make_estimator(deprived=deprived).fit(
        training_sample.X, training_sample.y, sensitive_features=training_sample.both
    )
    assert (
        model.predict(small_sample.X, sensitive_features=small_sample.both)
        == apply_paper_rule(model, small_sample.X, mask)
    ).all()

    model = make_estimator(deprived={"sex": "F"}).fit(
        training_sample.X, training_sample.y, sensitive_features=training_sample.both
    )
    expected = apply_paper_rule(model, small_sample.X, mask)
    assert (
        model.predict(small_sample.X, sensitive_features=small_sample.both, deprived=deprived) == expected
    ).all()
    assert (model.predict(small_sample.X, deprived=mask) == expected).all()
    assert (
        model.set_params(deprived=deprived).predict(small_sample.X, sensitive_features=small_sample.both)
        == expected
    ).all()


@parametrize_estimators
def test_unfitted_attribute_can_define_deprived_group(make_estimator, training_sample, small_sample):
    model = make_estimator(deprived="F").fit(
        training_sample.X, training_sample.y, sensitive_features=training_sample.sex
    )
    decisions = model.predict(small_sample.X, sensitive_features=small_sample.race, deprived=["B", "C"])
    assert (decisions == apply_paper_rule(model, small_sample.X, small_sample.race != "A")).all()
    with pytest.warns(UserWarning, match="No row has the deprived value 'b'"):
        model.predict(small_sample.X, sensitive_features=small_sample.race, deprived="b")


@parametrize_estimators
def test_mask_is_accepted_in_three_arguments(make_estimator, training_sample, small_sample):
    mask, test_mask = training_sample.sex == "F", small_sample.sex == "F"
    by_value = make_estimator(deprived="F").fit(
        training_sample.X, training_sample.y, sensitive_features=training_sample.sex
    )
    expected = by_value.predict(small_sample.X, sensitive_features=small_sample.sex)
    for model in (
        make_estimator().fit(training_sample.X, training_sample.y, deprived=mask),
        make_estimator().fit(training_sample.X, training_sample.y, sensitive_features=mask),
        make_estimator(deprived=mask).fit(training_sample.X, training_sample.y),
    ):
        assert (model.predict(small_sample.X, deprived=test_mask) == expected).all()
        assert (model.predict(small_sample.X, sensitive_features=test_mask) == expected).all()
        with raises_input_error("sensitive_features"):
            model.predict(training_sample.X)


@parametrize_estimators
def test_decision_is_independent_of_batch(make_estimator, training_sample, small_sample):
    model = pickle.loads(
        pickle.dumps(
            make_estimator(deprived="F").fit(
                training_sample.X, training_sample.y, sensitive_features=training_sample.sex
            )
        )
    )
    batch = model.predict(small_sample.X, sensitive_features=small_sample.sex)
    for row in np.flatnonzero(batch != model.estimators_[0].predict(small_sample.X))[:4]:
        X, sex = small_sample.X.iloc[[row]], small_sample.sex[[row]]
        assert model.predict(X, sensitive_features=sex) == batch[row]
        assert model.predict(X, sensitive_features=sex, deprived="F") == batch[row]
        assert model.predict(X, deprived=sex == "F") == batch[row]
        assert model.predict(X, sensitive_features=sex, deprived=sex == "F") == batch[row]


@parametrize_estimators
def test_misspelled_groups_are_rejected(make_estimator, training_sample, small_sample):
    model = make_estimator(deprived="F").fit(
        training_sample.X, training_sample.y, sensitive_features=training_sample.sex
    )
    with raises_input_error(None, "'f'"):
        model.predict(small_sample.X, sensitive_features=small_sample.sex, deprived="f")
    for deprived in (None, "F"):
        with raises_input_error(None, "'f'"):
            model.predict(
                small_sample.X, sensitive_features=np.char.lower(small_sample.sex), deprived=deprived
            )
    with raises_input_error("deprived"):
        make_estimator().fit(training_sample.X, training_sample.y, sensitive_features=training_sample.sex)


@parametrize_estimators
def test_adverse_class_reverses_rule(make_estimator, training_sample, small_sample):
    risk = np.where(training_sample.y == 1, "repaid", "default")
    adverse = make_estimator(deprived="F", pos_label="default", adverse=True).fit(
        training_sample.X, risk, sensitive_features=training_sample.sex
    )
    favorable = make_estimator(deprived="F", pos_label="repaid").fit(
        training_sample.X, risk, sensitive_features=training_sample.sex
    )
    expected = favorable.predict(small_sample.X, sensitive_features=small_sample.sex)
    assert (adverse.predict(small_sample.X, sensitive_features=small_sample.sex) == expected).all()
    assert (adverse.predict(small_sample.X, deprived=small_sample.sex == "F") == expected).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["given theta", "ensemble"])
def test_specified_rule_needs_groups_only_to_predict(kind, training_sample, small_sample):
    model = ESTIMATOR_FACTORIES[kind](deprived="F").fit(training_sample.X, training_sample.y)
    assert (
        model.predict(small_sample.X, sensitive_features=small_sample.sex)
        == apply_paper_rule(model, small_sample.X, small_sample.sex == "F")
    ).all()
    with pytest.warns(UserWarning, match="unrepaired"):
        model.predict(small_sample.X)


def test_theta_changes_without_refitting(training_sample, small_sample):
    model = ESTIMATOR_FACTORIES["fitted theta"](deprived="F").fit(
        training_sample.X, training_sample.y, sensitive_features=training_sample.sex
    )
    scores = model.model_scores(small_sample.X)
    model.set_params(theta=0.9)
    assert (
        model.predict(small_sample.X, sensitive_features=small_sample.sex)
        == eh.reject_option(scores, small_sample.sex == "F", 0.9)
    ).all()
    assert (model.critical_region(small_sample.X) == (np.maximum(scores, 1 - scores) <= 0.9)).all()


def test_probabilities_are_averaged(training_sample, small_sample):
    members = [
        LogisticRegression().fit(training_sample.X, training_sample.y),
        GaussianNB().fit(training_sample.X, training_sample.y),
    ]
    model = eh.RejectOptionClassifier(members, theta=0.7, deprived="F", weights=[3, 1])
    model.fit(training_sample.X, training_sample.y, sensitive_features=training_sample.sex)
    mean = (
        0.75 * members[0].predict_proba(small_sample.X)[:, 1]
        + 0.25 * members[1].predict_proba(small_sample.X)[:, 1]
    )
    expected = np.where(small_sample.sex == "F", mean >= 0.3, mean > 0.7)
    assert (model.predict(small_sample.X, sensitive_features=small_sample.sex) == expected).all()


@pytest.mark.parametrize("theta", [None, 0.7])
def test_accuracy_weights_use_validation_rows(theta, training_sample, population):
    members = [("linear", LogisticRegression()), ("memory", DecisionTreeClassifier())]
    model = eh.RejectOptionClassifier(members, theta=theta, deprived="F", weights="accuracy", max_gap=None)
    model.fit(training_sample.X, training_sample.y, sensitive_features=training_sample.sex)
    accuracies = np.array([member.score(population.X, population.y) for member in model.estimators_])
    assert model.weights_ == pytest.approx(accuracies / accuracies.sum(), abs=0.01)
    assert model.policy_.score_columns == ("linear", "memory")


def test_classifier_without_probabilities_is_rejected(small_sample):
    with raises_input_error("estimator", "CalibratedClassifierCV"):
        eh.RejectOptionClassifier(LinearSVC(), deprived="F").fit(
            small_sample.X, small_sample.y, sensitive_features=small_sample.sex
        )
    model = eh.RejectOptionClassifier(CalibratedClassifierCV(LinearSVC()), deprived="F")
    assert 0.5 < model.fit(small_sample.X, small_sample.y, sensitive_features=small_sample.sex).theta_ < 1


def test_members_are_selected_only_with_a_limit(training_sample, population, compute_gap):
    candidates = [RidgeClassifier(), GaussianNB(), KNeighborsClassifier(15), KNeighborsClassifier(1)]
    model = eh.DiscriminationAwareEnsemble(candidates, deprived="F")
    model.fit(training_sample.X, training_sample.y, sensitive_features=training_sample.sex)
    assert model.members_ == [
        "ridgeclassifier",
        "gaussiannb",
        "kneighborsclassifier_1",
        "kneighborsclassifier_2",
    ]
    assert model.estimators_[3].n_samples_fit_ == len(training_sample.y)
    X, sex = population.X[:8000], population.sex[:8000]
    votes, of_all = model.votes(X), model.disagreement(X)
    assert of_all == np.mean(votes.min(axis=1) != votes.max(axis=1))

    model.set_params(max_gap=0.15).fit(
        training_sample.X, training_sample.y, sensitive_features=training_sample.sex
    )
    assert model.policy_.certified
    assert 2 <= len(model.members_) < 4
    assert model.disagreement(X) < of_all
    assert abs(compute_gap(model.predict(X, sensitive_features=sex), sex == "F")) <= 0.15


def test_ensemble_requires_two_uniquely_named_members(small_sample):
    with raises_input_error("estimators"):
        eh.DiscriminationAwareEnsemble([GaussianNB()]).fit(small_sample.X, small_sample.y)
    with raises_input_error("estimators", "'a'"):
        eh.DiscriminationAwareEnsemble([("a", GaussianNB()), ("a", LinearSVC())]).fit(
            small_sample.X, small_sample.y
        )


def test_frozen_member_is_not_trained(training_sample, small_sample):
    trained = LogisticRegression().fit(small_sample.X, small_sample.y)
    model = eh.RejectOptionClassifier([FrozenEstimator(trained), GaussianNB()], deprived="F")
    model.fit(training_sample.X, training_sample.y, sensitive_features=training_sample.sex)
    assert model.named_estimators_["logisticregression"].estimator is trained
    assert model.estimators_[1].class_count_.sum() + model.policy_.summary["rows"] == len(training_sample.y)
