"""Inference from extreme reports, where every sampling weight is rounded up to 1."""

import hashlib

import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax

import evenhand as eh
from evenhand.privacy import GaussianNoise, LaplaceNoise, RandomizedResponse, UniformNoise, reconstruct

WELL_SEPARATED_NOISE = GaussianNoise([0, 20], sigma=1)
TAIL_REPORTS = [
    (WELL_SEPARATED_NOISE, 27.9),
    (WELL_SEPARATED_NOISE, 12.1),
    (LaplaceNoise([0, 100], scale=1), 64),
]


def sample_reports(mechanism, first_count, second_count):
    return mechanism.randomize(
        np.repeat(mechanism.values, [first_count, second_count]), rng=np.random.default_rng(0)
    )


@pytest.mark.parametrize("estimator_class", [eh.GlobalDecisionClassifier, eh.StepClassClassifier])
@pytest.mark.parametrize(("mechanism", "report"), TAIL_REPORTS)
def test_tail_report_gets_class_of_nearest_value(estimator_class, mechanism, report):
    model = estimator_class({"x": mechanism}, rule=np.ravel).fit(sample_reports(mechanism, 990, 10))
    assert model.predict([report]).tolist() == [mechanism.values[1]]
    assert model.class_probabilities([report])[0] == pytest.approx([0, 1], abs=1e-6)


@pytest.mark.parametrize(("mechanism", "report"), TAIL_REPORTS)
def test_naive_bayes_assigns_tail_report_to_nearest_value(mechanism, report):
    model = eh.RandomizedNaiveBayes({"x": mechanism}).fit(
        sample_reports(mechanism, 900, 100), [0] * 900 + [1] * 100
    )
    assert model.predict_proba([report])[0] == pytest.approx(model.predict_proba([mechanism.values[1]])[0])


@pytest.mark.parametrize(("mechanism", "report"), TAIL_REPORTS)
def test_reconstruction_assigns_tail_report_to_nearest_value(mechanism, report):
    result = reconstruct([*sample_reports(mechanism, 99, 0), report], mechanism)
    assert result.probabilities == pytest.approx([0.99, 0.01], abs=1e-6)


@pytest.mark.parametrize(
    ("sigma", "prior"), [(1, [0.9, 0.09, 0.01]), (10, [0.6, 0.3, 0.1]), (0.05, [0, 1, 1])]
)
def test_accepted_reports_get_exact_gaussian_posterior(sigma, prior):
    mechanism = GaussianNoise([0, 1, 2], sigma=sigma)
    model = eh.GlobalDecisionClassifier({"x": mechanism}, rule=np.ravel, prior=prior).fit([1])
    accepted_count = 0
    for report in np.linspace(-10 * sigma, 2 + 10 * sigma, 201):
        try:
            result = model.predict_proba([report])[0]
        except eh.InputError:
            continue
        with np.errstate(divide="ignore"):
            exact = softmax(np.log(prior) + stats.norm.logpdf(report, [0, 1, 2], sigma))
        assert result == pytest.approx(exact, abs=0.015)  # the grid moves a report by up to half a step
        accepted_count += 1
    assert accepted_count > 100


@pytest.mark.parametrize(
    ("mechanism", "digest"),
    [
        (RandomizedResponse(range(4), epsilon=40), "a79437851170"),
        (GaussianNoise([0, 1, 20], sigma=1), "1dd3157d0391"),
        (LaplaceNoise([0, 0.7, 100], scale=1), "6bc780e87d12"),
        (UniformNoise(range(4), low=0, high=2.5), "64300b9af0f2"),
    ],
)
def test_sampling_weights_match_first_release(mechanism, digest):
    # The last bits of exp and of the normal tail depend on the platform, so only small weights are exact.
    weights = np.where(
        mechanism.weights < 1000, mechanism.weights, np.rint(np.log(mechanism.weights + 1)) + 1000
    )
    assert hashlib.sha256(weights.astype("<i8").tobytes()).hexdigest()[:12] == digest
