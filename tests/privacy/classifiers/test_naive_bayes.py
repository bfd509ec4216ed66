import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import cross_val_score
from sklearn.naive_bayes import CategoricalNB

import evenhand as eh
from evenhand.privacy import LaplaceNoise, RandomizedResponse, Scheme
from experiments.privacy_adult import encode_features, evaluate_naive_bayes
from tests.assertions import raises_input_error

SHARES = np.array([[0.7, 0.2, 0.1], [0.2, 0.2, 0.6], [0.1, 0.8, 0.1]])


def sample_independent_features(rows, rng):
    y = rng.choice(3, rows, p=[0.5, 0.3, 0.2])
    return (rng.random((rows, 2, 1)) > SHARES.cumsum(axis=1)[y, None]).sum(axis=2), y


@pytest.mark.slow
@pytest.mark.parametrize("epsilon", [1, 2, 3])
def test_reconstruction_outperforms_naive_use_of_reports_on_adult(adult, epsilon):
    scores = evaluate_naive_bayes(adult, epsilon, seed=0)
    for source in ("true_values", "reports")[
        : 1 if epsilon == 1 else 2
    ]:  # at 1, reports alone tell too little
        (accuracy, loss), (naive_accuracy, naive_loss) = (
            scores[source, "corrected"],
            scores[source, "uncorrected"],
        )
        assert accuracy > naive_accuracy and loss < naive_loss


def test_noiseless_unweighted_model_matches_categorical_nb():
    X, y = sample_independent_features(2000, np.random.default_rng(0))
    scheme = {name: RandomizedResponse(range(3), 40) for name in "ab"}
    model = eh.RandomizedNaiveBayes(scheme, share_evidence=False).fit(X, y)
    assert model.predict_proba(X) == pytest.approx(CategoricalNB().fit(X, y).predict_proba(X), abs=1e-3)


def test_distributions_are_recovered_from_randomized_features_and_labels():
    rng = np.random.default_rng(0)
    X, y = sample_independent_features(200_000, rng)
    scheme = Scheme({"a": RandomizedResponse(range(3), 1.5), "b": LaplaceNoise(range(3), 3)})
    label = RandomizedResponse(["z", "y", "x"], 1.5)
    model = eh.RandomizedNaiveBayes(scheme, label_mechanism=label)
    model.fit(scheme.randomize(X, rng=rng), label.randomize(np.take(label.values, y), rng=rng))
    assert model.classes_.tolist() == ["x", "y", "z"]
    assert model.class_prior_ == pytest.approx([0.2, 0.3, 0.5], abs=0.01)
    for name in scheme:
        assert model.feature_probabilities_[name] == pytest.approx(SHARES[::-1], abs=0.04)
        assert model.feature_weights_[name] == pytest.approx(1, abs=0.03)


def test_duplicate_features_share_their_weight():
    rng, scheme = np.random.default_rng(0), Scheme({name: RandomizedResponse(range(3), 2) for name in "abc"})
    X, y = sample_independent_features(50_000, rng)
    model = eh.RandomizedNaiveBayes(scheme, predict_from="true_values")
    weights = model.fit(scheme.randomize(X[:, [0, 0, 1]], rng=rng), y).feature_weights_
    assert (weights["a"] + weights["b"], weights["c"]) == pytest.approx((1, 1), abs=0.05)


def test_missing_report_is_uninformative():
    X, y = sample_independent_features(1000, np.random.default_rng(0))
    scheme = {name: RandomizedResponse(range(3), 3) for name in "ab"}
    incomplete_features = np.where(np.arange(2000).reshape(-1, 2) % 7, X, np.nan)
    model = eh.RandomizedNaiveBayes(scheme).fit(incomplete_features, y)
    assert model.predict_proba([[None, None]])[0] == pytest.approx(model.class_prior_)
    assert cross_val_score(model, incomplete_features, y, cv=3).min() > 0.6


def test_fair_classifier_accepts_its_probabilities(adult):
    (names, true_values), y, sex = encode_features(adult), adult["label"].to_numpy(), adult["sex"].to_numpy()
    kept = [name for name in names if name not in ("sex", "race")]
    scheme = Scheme(
        {n: RandomizedResponse(range(k + 1), 4) for n, k in zip(kept, true_values.max(0), strict=False)}
    )
    reports = scheme.randomize(true_values[:, : len(kept)], rng=np.random.default_rng(0))
    fair = eh.FairClassifier(eh.RandomizedNaiveBayes(scheme), max_gap=0.05, random_state=0)
    fair.fit(reports[:32_561], y[:32_561], sensitive_features=sex[:32_561])
    decisions, women = (
        fair.predict(reports[32_561:], sensitive_features=sex[32_561:]),
        sex[32_561:] == "Female",
    )
    assert abs(decisions[women].mean() - decisions[~women].mean()) < 0.06
    assert np.mean(decisions == y[32_561:]) > 0.78


@pytest.mark.parametrize(
    ("y", "parameter"),
    [
        ([1, 1, 1], "y"),
        ([0, 1], "y"),
        ([0, 1, None], "reports"),
        (pd.Series([0, 1, 0], name="paid_randomized"), "label_mechanism"),
    ],
)
def test_invalid_labels_are_rejected(y, parameter):
    with raises_input_error(parameter):
        eh.RandomizedNaiveBayes({"a": RandomizedResponse([0, 1], 1)}).fit([[0], [1], [0]], y)
