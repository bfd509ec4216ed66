import duckdb
import numpy as np
import pandas as pd
import pytest

import evenhand as eh
from evenhand.privacy import (
    GaussianNoise,
    LaplaceNoise,
    RandomizedResponse,
    Scheme,
    UniformNoise,
    reconstruct,
)
from evenhand.privacy.reconstruction.goodness_of_fit import validate_report_counts
from tests.assertions import raises_input_error

SEX = RandomizedResponse(["Female", "Male"], epsilon=1)
SCHEME = Scheme({"sex": SEX, "age": LaplaceNoise(range(18, 91), epsilon=4)})
PEOPLE = pd.DataFrame({"id": [7, 5, 9], "sex": ["Female", "Male", "Male"], "age": [20, 30, 40]})


@pytest.mark.parametrize(
    ("mechanism", "values"),
    [
        (SEX, ["Female"] * 4750 + ["Male"] * 250),
        (LaplaceNoise(range(6), epsilon=1), list(range(6)) * 800),
        (SCHEME["age"], list(range(18, 91)) * 30),
        (GaussianNoise(range(18, 91), epsilon=1), list(range(18, 91)) * 30),
    ],
)
def test_true_values_are_rejected_as_reports(mechanism, values):
    scheme, X = {"x": mechanism}, {"x": values}
    for attempt in (
        lambda: reconstruct(values, mechanism),
        lambda: eh.GlobalDecisionClassifier(scheme, rule=lambda r: r[:, 0]).fit(X),
        lambda: eh.StepClassClassifier(scheme, rule=lambda r: r[:, 0]).fit(X),
        lambda: eh.RandomizedNaiveBayes(scheme).fit(X, np.arange(len(values)) % 2),
    ):
        with raises_input_error("scheme"):
            attempt()


@pytest.mark.parametrize(
    "mechanism",
    [SEX, SCHEME["age"], GaussianNoise(range(30), sigma=9), UniformNoise(range(6), low=-1, high=3)],
)
def test_valid_reports_of_constant_value_are_accepted(mechanism):
    rng = np.random.default_rng(0)
    for sample_size in (1, 30, 1000, 10**9):
        for row in rng.integers(len(mechanism.values), size=25):
            validate_report_counts(
                "x", mechanism, rng.multinomial(sample_size, mechanism.table[row]).astype(float)
            )


@pytest.mark.parametrize(("women", "men"), [(100, 0), (95, 5), (3750, 1250)])
def test_unlikely_reports_give_nondegenerate_intervals(women, men):
    result = reconstruct(["Female"] * women + ["Male"] * men, SEX)
    assert result.probabilities[1] == 0 and result.high[1] > 0.02 and result.low[0] < 0.98


@pytest.mark.parametrize("index", ["sex", "age", ["id", "sex"], PEOPLE["age"].to_numpy()])
def test_index_of_true_values_is_dropped(index):
    assert SCHEME.randomize(PEOPLE.set_index(index, drop=False)).index.tolist() == [0, 1, 2]


def test_row_number_index_is_preserved():
    for frame in (PEOPLE.set_index("id"), PEOPLE[::-1], pd.concat([PEOPLE, PEOPLE])):
        assert SCHEME.randomize(frame).index.equals(frame.index)


def test_lazy_relation_is_rejected():
    with raises_input_error("records"):
        SCHEME.randomize(duckdb.from_df(PEOPLE))


def test_object_dtype_error_suggests_conversion():
    model = eh.GlobalDecisionClassifier(SCHEME, rule=lambda r: np.log(r[:, 1]) > 3.6)
    with raises_input_error("rule", "astype(float)"):
        model.fit(PEOPLE)
    model.set_params(rule=lambda r: np.log(r[:, 1].astype(float)) > 3.6)
    assert model.fit(PEOPLE).rule_columns_ == ["age"]


def test_continuous_labels_are_rejected():
    with raises_input_error("y", "continuous"):
        eh.RandomizedNaiveBayes(SCHEME).fit(PEOPLE, [0.1, 0.5, 0.7])
