import math
import pickle
import tracemalloc
from functools import reduce

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone

from evenhand import GlobalDecisionClassifier, InputError, StepClassClassifier
from evenhand.privacy import GaussianNoise, LaplaceNoise, RandomizedResponse, Scheme, UniformNoise
from experiments.privacy_domain import SIZES, classify_records, make_joint_prior, make_paper_scheme
from experiments.privacy_paper import simulate_reports
from tests.assertions import raises_input_error

# Accuracy in percent at -10, 0, 10 and 20 dB from an independent script, the mean of ten seeds.
NEAREST = {
    ("a", "Gaussian"): (18.8, 35.2, 70.1, 97.4),
    ("b", "Gaussian"): (29.2, 64.7, 92.2, 100),
    ("c", "Gaussian"): (18.9, 35.7, 70.3, 97.4),
    ("a", "uniform"): (17.0, 29.9, 66.3, 99.2),
    ("b", "uniform"): (24.6, 61.0, 89.7, 100),
    ("c", "uniform"): (17.0, 30.3, 66.4, 99.2),
}
STEP_CLASS_UNDER_B = {"Gaussian": (68.1, 74.6, 92.8, 100), "uniform": (71.7, 77.8, 93.1, 100)}
BAYES_ACCURACY_AT_0_AND_10 = {
    ("a", "Gaussian"): (38.9, 70.1),
    ("b", "Gaussian"): (75.4, 92.8),
    ("c", "Gaussian"): (56.9, 82.8),
    ("a", "uniform"): (40.0, 66.3),
    ("b", "uniform"): (77.8, 93.1),
    ("c", "uniform"): (63.0, 85.2),
}
TABLE_2_AS_PRINTED = [
    "A3 = { max = 2 }, A4 = { max = 2 }, A5 = { max = 3 }",
    "A3 = { max = 2 }, A4 = { below = 2 }, A5 = { above = 3 }",
    "A3 = { max = 2 }, A4 = { min = 2 }, A5 = { max = 3 }",
    "A3 = { max = 2 }, A4 = { min = 2 }, A5 = { min = 3 }",
    "A3 = { above = 2 }, A4 = { below = 2 }, A5 = { max = 3 }",
    "A3 = { max = 2 }, A4 = { below = 2 }, A5 = { above = 3 }",
    "A3 = { above = 2 }, A4 = { min = 2 }, A5 = { max = 3 }",
    "A3 = { above = 2 }, A4 = { min = 2 }, A5 = { above = 3 }",
]
PAPER = make_paper_scheme(make_joint_prior("a"), "Gaussian", 40)
DOMAIN = np.indices(SIZES).reshape(5, -1).T


def compute_accuracy(estimator_class, prior, noise, ratio, seed=0, **options):
    _, scheme, records, reports = simulate_reports(prior, noise, ratio, seed)
    return 100 * np.mean(
        estimator_class(scheme, classify_records, **options).fit(reports).predict(reports)
        == classify_records(records)
    )


def write_rules_file(directory, conditions):
    entries = (f'[[class]]\nname = "C{n}"\nwhen = {{ {when} }}\n' for n, when in enumerate(conditions, 1))
    (directory / "rules.toml").write_text("".join(entries))
    return directory / "rules.toml"


@pytest.mark.slow
@pytest.mark.parametrize(("prior", "noise"), NEAREST)
def test_nearest_record_matches_reference_accuracy(prior, noise):
    result = [
        compute_accuracy(GlobalDecisionClassifier, prior, noise, r, decision="nearest")
        for r in (-10, 0, 10, 20)
    ]
    assert result == pytest.approx(NEAREST[prior, noise], abs=0.6)


@pytest.mark.slow
@pytest.mark.parametrize("noise", STEP_CLASS_UNDER_B)
def test_step_class_matches_reference_accuracy(noise):
    def compute_mean_accuracy(
        ratio,
    ):  # under strong noise one seed can be 3 points off, so take ten, as the reference does
        return np.mean(
            [
                compute_accuracy(StepClassClassifier, "b", noise, ratio, s)
                for s in range(1 if ratio > 0 else 10)
            ]
        )

    assert [compute_mean_accuracy(ratio) for ratio in (-10, 0, 10, 20)] == pytest.approx(
        STEP_CLASS_UNDER_B[noise], abs=0.6
    )


@pytest.mark.slow
@pytest.mark.parametrize(("prior", "noise"), BAYES_ACCURACY_AT_0_AND_10)
def test_default_decision_approaches_bayes_accuracy(prior, noise):
    for ratio, bayes_optimum, allowed in zip(
        (0, 10), BAYES_ACCURACY_AT_0_AND_10[prior, noise], (2.5, 0.5), strict=True
    ):
        assert compute_accuracy(GlobalDecisionClassifier, prior, noise, ratio) > bayes_optimum - allowed


def test_binary_domain_is_split_at_bayes_threshold():
    threshold = 0.5 + math.log(0.8 / 0.2)
    scheme, rng = {"A": GaussianNoise([0, 1], sigma=1)}, np.random.default_rng(0)
    true_values = (rng.random(200_000) < 0.2).astype(int)
    reports = true_values + rng.normal(size=len(true_values))
    for model in (GlobalDecisionClassifier(scheme, np.ravel), StepClassClassifier(scheme, np.ravel)):
        assert model.fit(reports).predict([threshold - 0.05, threshold + 0.05]).tolist() == [0, 1]
        assert model.score(reports, true_values) == pytest.approx(0.814, abs=0.003)


@given(
    seed=st.integers(0, 10**6),
    rows=st.sampled_from([1, 40]),
    input_axes=st.sets(st.integers(0, 3), min_size=1),
)
def test_posterior_matches_brute_force_sum(seed, rows, input_axes):
    rng = np.random.default_rng(seed)
    candidates = [RandomizedResponse(range(3), 1), RandomizedResponse(range(2), 2), LaplaceNoise(range(4), 2)]
    mechanisms = [[*candidates, UniformNoise(range(2), low=0, high=2)][i] for i in rng.integers(0, 4, 4)]
    scheme, shape = Scheme(dict(zip("abcd", mechanisms, strict=True))), [len(m.values) for m in mechanisms]
    labels = np.broadcast_to(
        rng.integers(0, 3, [k if i in input_axes else 1 for i, k in enumerate(shape)]), shape
    )
    prior = rng.dirichlet(np.ones(labels.size)).reshape(shape)
    reports = scheme.randomize(rng.integers(0, shape, (rows, 4)), rng=rng).astype(float)
    reports[rng.random(reports.shape) < 0.1] = np.nan
    model = GlobalDecisionClassifier(scheme, lambda records: labels[tuple(records.T)], prior=prior).fit(
        reports
    )
    for row, result in zip(reports, model.predict_proba(reports), strict=True):
        parts = [
            np.ones(len(m.values)) if np.isnan(z) else m.table[:, m.encode_reports([z])[0]]
            for m, z in zip(mechanisms, row, strict=True)
        ]
        joint = prior * reduce(np.multiply.outer, parts)
        assert result == pytest.approx(
            [joint[labels == c].sum() / joint.sum() for c in model.classes_], abs=1e-9
        )


def test_class_is_independent_of_batch_and_order():
    scheme, rng = Scheme({n: RandomizedResponse(range(3), 1) for n in "abc"}), np.random.default_rng(0)
    reports = rng.integers(0, 3, (500, 3))
    for prior in (None, np.ones((3, 3, 3))):
        model = GlobalDecisionClassifier(scheme, lambda x: np.sign(x[:, 0] - x[:, 1]), prior=prior)
        batch_classes = model.fit(reports).predict(reports)
        assert batch_classes[:50].tolist() == [model.predict([row])[0] for row in reports[:50]]
        assert (clone(model).fit(reports[::-1]).predict(reports) == batch_classes).all()
        assert (model.classes_[model.predict_proba(reports).argmax(axis=1)] == batch_classes).all()


def test_nearest_record_subtracts_noise_mean():
    _, scheme, _, reports = simulate_reports("a", "uniform", 5, 0, centred=False)
    centred = reports[:2000] - [noise.high / 2 for noise in scheme.values()]
    closest = DOMAIN[np.square(centred[:, None] - DOMAIN).sum(axis=2).argmin(axis=1)]
    model = GlobalDecisionClassifier(scheme, classify_records, decision="nearest").fit(reports)
    assert (
        np.mean(model.predict(reports[:2000]) == classify_records(closest)) > 0.995
    )  # the grid moves a boundary a little


@pytest.mark.parametrize("estimator_class", [GlobalDecisionClassifier, StepClassClassifier])
def test_sparse_rule_on_large_domain_is_not_enumerated(estimator_class):
    rng, scheme = (
        np.random.default_rng(0),
        Scheme({f"x{i}": RandomizedResponse(range(4), 2) for i in range(30)}),
    )
    records = rng.integers(0, 4, (5000, 30))
    records[:, 20] = records[:, 7]
    reports = scheme.randomize(records, rng=rng)
    model = estimator_class(scheme, lambda x: (x[:, 7] > 1) + ((x[:, 3] == 3) & (x[:, 29] == 2)))
    with raises_input_error("rule_columns", "'x3', 'x7', 'x29'"):
        model.fit(reports)
    model.set_params(rule_columns=["x7"]).fit(reports)
    assert model.rule_columns_ == ["x3", "x7", "x29"]
    uses_proxy = estimator_class is GlobalDecisionClassifier
    assert ("x20" in model.prior_columns_) == uses_proxy and len(model.prior_columns_) <= 5
    relevant = [3, 7, 20, 29]
    true_prior = np.ones((4, 4, 4, 4)) * (np.eye(4)[:, :, None] if uses_proxy else 1)
    bayes_optimum = GlobalDecisionClassifier(
        scheme.select_columns(f"x{i}" for i in relevant),
        lambda x: (x[:, 1] > 1) + ((x[:, 0] == 3) & (x[:, 3] == 2)),
        prior=true_prior,
    )
    best = bayes_optimum.fit(reports[:, relevant]).score(reports[:, relevant], model.rule(records))
    assert model.score(reports, model.rule(records)) > best - (0.01 if uses_proxy else 0.05)


def test_memory_is_less_than_rows_times_records():
    _, scheme, _, reports = simulate_reports("c", "Gaussian", 10, 0)
    tracemalloc.start()
    GlobalDecisionClassifier(scheme, classify_records).fit(reports).predict(reports)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(reports) * 720 * 8 / 20


def test_string_values_survive_frames_and_pickling(tmp_path):
    scheme = {"sex": RandomizedResponse(["F", "M"], 9), "age": GaussianNoise([20, 40], sigma=1)}
    reports = pd.DataFrame({"age_randomized": [19.2, 41.0, 20.5], "id": 1, "sex_randomized": ["F", "F", "M"]})
    model = StepClassClassifier(scheme, lambda x: np.where((x[:, 0] == "F") & (x[:, 1] < 30), "C1", "C2"))
    assert model.fit(reports).predict(reports).tolist() == ["C1", "C2", "C2"]
    assert model.class_probabilities(reports)[:, 0] == pytest.approx([1, 0, 0], abs=0.01)
    path = write_rules_file(tmp_path, ['sex = "F"', 'sex = ["M"]'])
    restored = pickle.loads(pickle.dumps(GlobalDecisionClassifier(scheme, path).fit(reports)))
    assert restored.predict(reports).tolist() == ["C1", "C1", "C2"]


def test_corrected_table_2_file_matches_rule(tmp_path):
    conditions = [
        f"A3 = {a3}, A4 = {a4}, A5 = {a5}"
        for a3 in ("{ max = 2 }", "3")
        for a4 in ("[0, 1]", "{ min = 2 }")
        for a5 in ("{ below = 4 }", "{ above = 3 }")
    ]
    model = StepClassClassifier(PAPER, write_rules_file(tmp_path, conditions)).fit(DOMAIN)
    assert model.predict(DOMAIN).tolist() == [f"C{number}" for number in classify_records(DOMAIN)]


def test_printed_table_2_is_rejected_with_examples(tmp_path):
    with pytest.raises(InputError) as error:
        StepClassClassifier(PAPER, write_rules_file(tmp_path, TABLE_2_AS_PRINTED)).fit(DOMAIN)
    assert "(A3 = 0, A4 = 0, A5 = 4), which matches 'C2', 'C6'" in str(error.value)
    assert "4 match no entry, such as (A3 = 3, A4 = 0, A5 = 4)" in str(error.value)


@pytest.mark.parametrize(
    ("condition", "expected_text"),
    [
        ("A9 = 1", "'A9'"),
        ("A1 = \"__import__('os')\"", "'A1'"),
        ("A1 = { maximum = 1 }", "'maximum'"),
        ('A1 = { max = "1" }', "'1'"),
        ("A1 = { min = 7 }", "'A1'"),
    ],
)
def test_invalid_condition_is_rejected(tmp_path, condition, expected_text):
    with raises_input_error(None, expected_text):
        StepClassClassifier(PAPER, write_rules_file(tmp_path, [condition])).fit(DOMAIN)


@pytest.mark.parametrize(
    ("options", "parameter", "expected_text"),
    [
        ({"rule": lambda x: np.where(x[:, 0] == 1, np.nan, 1)}, "rule", "(A1 = 1"),
        ({"rule": lambda x: x[0]}, "rule", "720"),
        ({"rule": 3}, "rule", "int"),
        ({"rule": classify_records, "decision": "best"}, "decision", "'best'"),
        ({"rule": classify_records, "prior": [0.5, 0.5]}, "prior", "(2,)"),
    ],
)
def test_invalid_arguments_are_rejected(options, parameter, expected_text):
    with raises_input_error(parameter, expected_text):
        GlobalDecisionClassifier(PAPER, **options).fit(DOMAIN)
