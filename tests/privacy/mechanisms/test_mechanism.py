import copy
import math
import os
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from evenhand import InputError
from evenhand.privacy import GaussianNoise, LaplaceNoise, RandomizedResponse, Scheme, UniformNoise
from evenhand.privacy.mechanisms.sampling import TOTAL_WEIGHT
from tests.assertions import raises_input_error

MECHANISMS = [
    RandomizedResponse(range(4), epsilon=1),
    LaplaceNoise(range(4), epsilon=2),
    GaussianNoise([0, 0.7, 3, 1], sigma=0.8),
    UniformNoise(range(4), low=0, high=2.5),
]


def test_epsilon_ln_3_reports_true_value_with_probability_three_quarters():
    mechanism = RandomizedResponse(["F", "M"], epsilon=math.log(3))
    assert mechanism.table == pytest.approx(np.array([[0.75, 0.25], [0.25, 0.75]]), abs=1e-12)
    assert np.mean(mechanism.randomize(["F"] * 100_000) == "F") == pytest.approx(0.75, abs=0.01)
    assert "75.0%" in mechanism.describe()


def test_long_values_are_not_truncated():
    mechanism = RandomizedResponse(["male", "female"], epsilon=0.1)
    assert set(mechanism.randomize(np.array(["male"] * 200))) == {"male", "female"}
    assert mechanism.randomize("male") in ("male", "female")


@pytest.mark.parametrize("mechanism", [RandomizedResponse(range(3), 1), LaplaceNoise(range(3), 1)])
@pytest.mark.parametrize("value", [1.5, math.nan, None, "1", 777])
def test_undeclared_value_is_rejected_without_disclosure(mechanism, value):
    with raises_input_error("values", "index 2") as error:
        mechanism.randomize([0, 1, value])
    assert "1.5" not in str(error.value) and "777" not in str(error.value)


@pytest.mark.parametrize("missing", ["missing", None])
@pytest.mark.parametrize(
    "column", [[math.nan], pd.Series([None], dtype="Int64"), pl.Series([None], dtype=int)]
)
def test_declared_missing_value_is_randomized(missing, column):
    mechanism = RandomizedResponse([0, 1, missing], epsilon=1)
    assert mechanism.encode_values(column).tolist() == [2]
    assert set(mechanism.randomize([math.nan] * 500)) == {0, 1, missing}
    with pytest.raises(InputError):
        mechanism.randomize([1.5])


def test_copies_and_reseeded_runs_draw_independent_noise():
    mechanism, zeros = RandomizedResponse([0, 1], epsilon=0.1), np.zeros(200, dtype=int)
    draws = set()
    for mechanism_copy in (
        mechanism,
        mechanism,
        copy.deepcopy(mechanism),
        pickle.loads(pickle.dumps(mechanism)),
    ):
        np.random.seed(0)  # noqa: NPY002
        draws.add(mechanism_copy.randomize(zeros).tobytes())
        assert mechanism_copy == mechanism
    assert len(draws) == 4


def test_forked_process_draws_independent_noise():
    script = (
        "import os; from evenhand.privacy import RandomizedResponse\n"
        "m = RandomizedResponse([0, 1], 0.1); m.randomize([0]); child = os.fork()\n"
        "os.write(1, bytes((m.randomize([0] * 200) + 48).tolist()) + b' '); child and os.wait()"
    )
    parent, child = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, check=True
    ).stdout.split()
    assert parent != child


def test_only_a_generator_makes_draws_reproducible():
    first, second = (MECHANISMS[1].randomize([0] * 50, rng=np.random.default_rng(1)) for _ in range(2))
    assert first.tolist() == second.tolist()
    with raises_input_error("rng"):
        MECHANISMS[1].randomize([0], rng=42)


@pytest.mark.parametrize("mechanism_class", [RandomizedResponse, LaplaceNoise, GaussianNoise])
def test_epsilon_must_be_positive_and_does_not_overflow(mechanism_class):
    for epsilon in (-1, 0, math.nan, math.inf, "1", True):
        with raises_input_error("epsilon"):
            mechanism_class(range(3), epsilon=epsilon)
    mechanism = mechanism_class(range(3), epsilon=710)
    assert 30 < mechanism.epsilon <= 710
    assert np.isfinite(mechanism.randomize([0, 1, 2])).all()


@pytest.mark.parametrize(
    ("build", "parameter"),
    [
        (lambda: RandomizedResponse(["a"], 1), "values"),
        (lambda: RandomizedResponse(range(10**12), 1), "values"),
        (lambda: RandomizedResponse(["a", "b", "a"], 1), "values"),
        (lambda: RandomizedResponse({"a", "b"}, 1), "values"),
        (lambda: GaussianNoise(["a", "b"], sigma=1), "values"),
        (lambda: GaussianNoise([0, 1], sigma=1, epsilon=1), "sigma"),
        (lambda: GaussianNoise([0, 1], sigma=1, step=1e-6), "step"),
        (lambda: GaussianNoise([0, 1], epsilon=1, delta=0), "delta"),
        (lambda: UniformNoise([0, 1], low=1, high=-1), "high"),
        (lambda: UniformNoise([0, 1], low=1), "high"),
        (lambda: LaplaceNoise([0, 1], scale=1e300), "values"),
    ],
)
def test_invalid_parameters_are_rejected(build, parameter):
    with raises_input_error(parameter):
        build()


@pytest.mark.parametrize("mechanism", MECHANISMS)
@pytest.mark.parametrize("batch", [50, 100_000])
def test_report_frequencies_match_table(mechanism, batch):
    rng, rows = np.random.default_rng(0), np.arange(batch) % 2 * 3
    draws = [mechanism.randomize(np.take(mechanism.values, rows), rng=rng) for _ in range(100_000 // batch)]
    columns = mechanism.encode_reports(np.concatenate(draws))
    assert (mechanism.reports[columns] == np.concatenate(draws)).all()
    for row, drawn in ((0, columns[::2]), (3, columns[1::2])):
        observed = np.bincount(drawn, minlength=len(mechanism.reports)) / len(drawn)
        assert np.abs((observed - mechanism.table[row]).cumsum()).max() < 1.95 / math.sqrt(len(drawn))


@pytest.mark.parametrize("rows", [1, 100_000])
def test_rarest_report_can_be_sampled(rows, monkeypatch):
    mechanism = RandomizedResponse([0, 1], epsilon=30)
    monkeypatch.setattr(os, "urandom", lambda size: b"\xff" * size)
    assert mechanism.randomize([0] * rows).all()
    monkeypatch.setattr(os, "urandom", bytes)
    assert not mechanism.randomize([1] * rows).any()


@given(
    mechanism_class=st.sampled_from([RandomizedResponse, LaplaceNoise]),
    values=st.lists(st.integers(-400, 400).map(lambda n: n / 4), min_size=2, max_size=8, unique=True),
    epsilon=st.floats(0.01, 20),
)
def test_table_satisfies_requested_epsilon(mechanism_class, values, epsilon):
    mechanism = mechanism_class(values, epsilon=epsilon)
    assert (mechanism.weights.sum(axis=1) == TOTAL_WEIGHT).all()
    max_log_ratio = np.log(mechanism.weights[:, None] / mechanism.weights).max()
    assert max_log_ratio <= epsilon + 1e-12
    assert mechanism.epsilon == pytest.approx(max_log_ratio, abs=1e-8)


@pytest.mark.parametrize("mechanism", [*MECHANISMS[:3], UniformNoise(range(4), low=-200, high=200)])
def test_epsilon_at_delta_is_tight_for_every_pair(mechanism):
    def compute_max_delta(epsilon):
        return np.maximum(mechanism.table[:, None] - math.exp(epsilon) * mechanism.table, 0).sum(axis=2).max()

    epsilon = mechanism.epsilon_at(delta=0.01)
    assert compute_max_delta(epsilon) <= 0.01 + 1e-12
    assert epsilon < 1e-9 or compute_max_delta(epsilon - 1e-6) > 0.01


def test_gaussian_noise_is_minimal_for_epsilon():
    assert 0.99 < GaussianNoise(range(6), epsilon=1, delta=1e-6).epsilon_at(delta=1e-6) <= 1


def test_gaussian_composition_matches_exact_formula():
    scheme = Scheme({name: GaussianNoise([0, 1], sigma=4) for name in "abcd"})
    epsilon = scheme.epsilon_at(1e-6)
    exact_delta = stats.norm.cdf(0.25 - 2 * epsilon) - math.exp(epsilon) * stats.norm.cdf(-0.25 - 2 * epsilon)
    assert 0.9e-6 < exact_delta < 1.02e-6


def test_noise_of_the_paper_has_large_epsilon():
    scheme = Scheme({f"A{k}": GaussianNoise(range(k + 1), ratio_db=10) for k in range(1, 6)})
    assert scheme.epsilon_at(1e-5) == pytest.approx(108, abs=1.5)
    uniform = UniformNoise([0, 1], ratio_db=10)
    assert uniform.epsilon == uniform.epsilon_at(1e-5) == math.inf
    assert "100.0% of the reports of a value identify it" in uniform.describe()


@pytest.mark.parametrize(
    ("mechanism_class", "options"),
    [(GaussianNoise, {}), (LaplaceNoise, {}), (UniformNoise, {}), (UniformNoise, {"centred": False})],
)
def test_ratio_db_sets_noise_power(mechanism_class, options):
    mechanism = mechanism_class([0, 2], ratio_db=10, prior=[0.25, 0.75], **options)
    assert mechanism.table[0] @ mechanism.reports**2 == pytest.approx(0.3, rel=0.01)
    assert mechanism.table[0] @ mechanism.reports == pytest.approx(0.474 if options else 0, abs=0.005)


def test_external_reports_are_rounded_to_grid():
    mechanism = GaussianNoise(range(3), sigma=1)
    real = np.random.default_rng(0).normal(1, 1, 1000)
    assert np.abs(mechanism.reports[mechanism.encode_reports(real)] - real).max() <= mechanism.step / 2
    edges = UniformNoise([0, 1], low=-0.1, high=0.1, step=0.2)
    assert edges.nearest_value_indices[edges.encode_reports([-0.1, 0.1, 0.9, 1.1])].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("mechanism", "report"),
    [
        (MECHANISMS[0], 9),
        (MECHANISMS[1], math.inf),
        (MECHANISMS[2], 9999),
        (MECHANISMS[3], -1),
        (UniformNoise([0, 9], low=0, high=1), 5),
    ],
)
def test_impossible_report_is_rejected(mechanism, report):
    with raises_input_error("scheme"):
        mechanism.encode_reports([0, report])
    with raises_input_error("reports", "index 1"):
        mechanism.encode_reports([0, None])
    assert mechanism.encode_reports([0, None], allow_missing=True)[1] == -1
