import math

import duckdb
import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from evenhand.privacy import (
    GaussianNoise,
    LaplaceNoise,
    RandomizedResponse,
    Scheme,
    UniformNoise,
    maximum_likelihood,
    reconstruct,
)
from evenhand.privacy.reconstruction import likelihood
from evenhand.privacy.reconstruction.likelihood import apply_kronecker_product, compute_weighted_gram_matrix
from experiments.privacy_adult import compute_age_distances
from experiments.privacy_coverage import DISTRIBUTIONS, MECHANISMS, measure_coverage
from experiments.privacy_domain import draw_records
from tests.assertions import raises_input_error
from tests.engine_fixtures import spark  # noqa: F401


def test_estimate_is_maximum_likelihood_not_clipped_inverse():
    result = reconstruct([0] * 50 + [1] * 35 + [2] * 15, RandomizedResponse(range(3), math.log(2)))
    assert result.probabilities == pytest.approx([13 / 17, 4 / 17, 0], abs=1e-7)
    assert result.converged and not result.smoothed


@given(seed=st.integers(0, 10**6), values=st.integers(2, 5), reports=st.integers(2, 7))
def test_likelihood_is_at_least_that_of_generic_optimizer(seed, values, reports):
    rng = np.random.default_rng(seed)
    table, counts = (
        rng.dirichlet(np.full(reports, 0.7), values),
        rng.integers(0, 30, reports) + np.eye(reports)[0],
    )

    def compute_loss(p):
        return -counts @ np.log(p @ table / p.sum()) / counts.sum()

    reference_solution = minimize(compute_loss, np.ones(values), bounds=[(1e-12, None)] * values)
    result = maximum_likelihood(table, counts)
    assert result.gap <= 1e-9
    assert compute_loss(result.probabilities) <= reference_solution.fun + 1e-9


def test_axis_tables_match_kronecker_product():
    rng = np.random.default_rng(0)
    tables = [rng.dirichlet(np.ones(m), k) for k, m in ((2, 4), (4, 5), (3, 3))]
    counts, joint_table = rng.integers(0, 50, (4, 5, 3)), np.kron(np.kron(*tables[:2]), tables[2])
    assert compute_weighted_gram_matrix(tables, counts) == pytest.approx(
        (joint_table * counts.ravel()) @ joint_table.T
    )
    by_axis, joint_result = (
        maximum_likelihood(tables, counts),
        maximum_likelihood(joint_table, counts.ravel()),
    )
    assert by_axis.probabilities.ravel() @ joint_table == pytest.approx(
        joint_result.probabilities @ joint_table, abs=1e-6
    )


@pytest.mark.parametrize("ratio_db", [-20, -10, 0, 30])
@pytest.mark.parametrize("mechanism_class", [GaussianNoise, UniformNoise, LaplaceNoise])
def test_tolerance_is_reached_at_any_noise_level(mechanism_class, ratio_db):
    rng, mechanism = np.random.default_rng(0), mechanism_class(range(6), ratio_db=ratio_db)
    reports = mechanism.randomize(rng.choice(6, 20_000, p=DISTRIBUTIONS["halving"]), rng=rng)
    likelihood = mechanism.table[:, mechanism.encode_reports(reports)]
    slopes = (likelihood / (reconstruct(reports, mechanism).probabilities @ likelihood)).mean(axis=1)
    assert slopes.max() < 1 + 2e-9


def test_external_real_valued_reports_are_reconstructed():
    rng = np.random.default_rng(0)
    reports = rng.choice(6, 100_000, p=DISTRIBUTIONS["halving"]) + rng.uniform(0, 3, 100_000)
    result = reconstruct(reports, UniformNoise(range(6), low=0, high=3))
    assert result.probabilities == pytest.approx(DISTRIBUTIONS["halving"], abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("truth", DISTRIBUTIONS)
@pytest.mark.parametrize("mechanism", list(MECHANISMS)[:2])
def test_intervals_have_nominal_coverage_for_sparse_distributions(mechanism, truth):
    coverages, width = measure_coverage(MECHANISMS[mechanism], DISTRIBUTIONS[truth], 10_000, 200)
    assert coverages.mean() > 0.93 and coverages.min() > 0.9
    assert width < 0.25


def test_intervals_match_wald_for_large_sample():
    result = reconstruct([0] * 6000 + [1] * 4000, RandomizedResponse([0, 1], math.log(3)))
    margin = 1.96 * math.sqrt(0.6 * 0.4 / 10_000) / 0.5
    assert (result.low[0], result.high[0]) == pytest.approx((0.7 - margin, 0.7 + margin), abs=5e-4)


def test_intervals_are_wide_under_strong_noise():
    mechanism = GaussianNoise(range(6), epsilon=0.5)
    result = reconstruct(mechanism.randomize(np.arange(300) % 6, rng=np.random.default_rng(0)), mechanism)
    assert (result.high - result.low).min() > 0.6


def test_unobserved_value_has_positive_upper_bound():
    result = reconstruct(["a"] * 20, RandomizedResponse(["a", "b"], 30))
    assert 0.15 < result.high[1] < 0.25 and 0.75 < result.low[0] < 0.85


@pytest.mark.parametrize("shape", [(2, 3), (12, 12), (11, 10, 10)])
def test_joint_distribution_recovers_dependence(shape):
    rng = np.random.default_rng(0)
    truth = 1 + 5.0 * (np.indices(shape)[0] == np.indices(shape)[1])
    truth /= truth.sum()
    scheme = Scheme({f"x{axis}": RandomizedResponse(range(size), 3) for axis, size in enumerate(shape)})
    result = reconstruct(scheme.randomize(draw_records(truth, 400_000, rng), rng=rng), scheme)
    assert result.converged
    assert np.abs(result.probabilities - truth).sum() / 2 < 0.08
    assert np.mean((result.low <= truth) & (truth <= result.high)) >= (0.9 if truth.size > 10 else 0.8)
    assert np.median((result.high - result.low) / truth) < 1
    corner = result.share({"x1": 0, "x0": [0, 1]})
    assert corner == pytest.approx([truth[:2, 0].sum()] * 3, abs=0.008)


def sample_large_joint(epsilon, concentration):
    rng = np.random.default_rng(0)
    truth = rng.dirichlet(np.full(6**4, concentration)).reshape([6] * 4)
    scheme = Scheme({f"x{axis}": RandomizedResponse(range(6), epsilon) for axis in range(4)})
    return truth, scheme, scheme.randomize(draw_records(truth, 20_000, rng), rng=rng)


@pytest.mark.slow
@pytest.mark.parametrize("concentration", [0.01, 5])
@pytest.mark.parametrize("epsilon", [0.1, 1, 3])
def test_large_joint_stops_at_statistical_precision(epsilon, concentration):
    truth, scheme, reports = sample_large_joint(epsilon, concentration)
    result, strict = reconstruct(reports, scheme), reconstruct(reports, scheme, tolerance=1e-9)
    tables, counts = result.report_counts
    report_probabilities = [
        apply_kronecker_product(tables, result.probabilities) for result in (strict, result)
    ]
    assert result.converged and result.gap >= strict.gap
    assert np.vdot(counts, np.log(report_probabilities[0] / report_probabilities[1])) < 0.5
    distances = [np.abs(result.probabilities - truth).sum() / 2 for result in (strict, result)]
    assert distances[1] <= distances[0] + 0.002


def test_iteration_limit_is_reported(monkeypatch):
    _, scheme, reports = sample_large_joint(1, 0.01)
    monkeypatch.setattr(likelihood, "_MAX_EM_STEPS", 40)
    result = reconstruct(reports, scheme)
    assert (
        not result.converged
        and result.build_document().findings[0].severity == "inconclusive"
        and "not converge" in result.summary()
    )


def test_adult_ages_are_recovered_from_wide_noise(adult):
    as_reported, unsmoothed, default = np.transpose(
        [compute_age_distances(adult["age"].to_numpy(), s) for s in range(3)]
    )
    assert as_reported.min() > 0.25 and unsmoothed.min() > 0.04
    assert default.max() < 0.04


@pytest.mark.slow
def test_smoothing_preserves_identifiable_spike(adult):
    hours, mechanism = adult["hours_per_week"], GaussianNoise(range(99, 0, -1), sigma=0.5)
    result = reconstruct(mechanism.randomize(hours, rng=np.random.default_rng(0)), mechanism)
    assert result.smoothed
    assert result.share(40).value == pytest.approx((hours == 40).mean(), abs=0.01)


@pytest.fixture(scope="module")
def survey():
    """Real-valued reports, some missing, in enough columns that they have to be pooled."""
    rng, rows = np.random.default_rng(0), 3000
    scheme = Scheme(
        {
            "a.b": RandomizedResponse(["F", "M"], 1),
            "x": GaussianNoise(range(3), sigma=0.5),
            "y": LaplaceNoise(range(2), scale=0.5),
            "z": UniformNoise([0, 5], low=0, high=1),
        }
    )
    columns = {
        "a.b_randomized": rng.choice(np.array(["F", "M", None]), rows, p=[0.4, 0.55, 0.05]).tolist(),
        "x": np.where(np.arange(rows) < 7, np.nan, rng.integers(0, 3, rows) + rng.normal(0, 0.5, rows)),
        "y": [None, 9.0, *rng.laplace(1, 0.5, rows - 2)],
        "z": 5 * rng.integers(0, 2, rows) + rng.random(rows),
    }
    return scheme, pl.DataFrame(columns)


def assert_engine_matches_memory(survey, convert):
    scheme, frame = survey
    for names in (["a.b"], ["x"], list(scheme)):
        expected, result = (
            reconstruct(frame, scheme.select_columns(names)),
            reconstruct(names, scheme, data=convert(frame)),
        )
        assert (result.rows, result.skipped_rows) == (expected.rows, expected.skipped_rows)
        assert result.rows + result.skipped_rows == len(frame) and result.skipped_rows >= 7
        assert (result.report_counts.counts == expected.report_counts.counts).all()
    for report in (3.0, 1e30, -math.inf):
        with raises_input_error("scheme", "z: "):
            reconstruct(scheme=scheme, data=convert(frame.head(20).with_columns(z=report)))


@pytest.mark.parametrize(
    "convert",
    [
        pl.DataFrame.lazy,
        pl.DataFrame.to_pandas,
        pl.DataFrame.to_arrow,
        lambda f: duckdb.from_arrow(f.to_arrow()),
    ],
)
def test_engines_match_in_memory_result(survey, convert):
    assert_engine_matches_memory(survey, convert)


@pytest.mark.services
def test_spark_matches_in_memory_result(survey, spark):  # noqa: F811
    assert_engine_matches_memory(survey, lambda frame: spark.createDataFrame(frame.to_arrow()))


@pytest.mark.parametrize(
    ("arguments", "options", "parameter"),
    [
        (([], MECHANISMS["Laplace, epsilon 2"]), {}, "reports"),
        (([1], MECHANISMS["Laplace, epsilon 2"]), {"confidence": 95}, "confidence"),
        (([[0, 1]], {"a": RandomizedResponse([0, 1], 1)}), {}, "scheme"),
        (
            ([[0] * 24], {f"x{i}": RandomizedResponse([0, 1], 1) for i in range(24)}),
            {},
            "scheme",
        ),
        (("sex", RandomizedResponse([0, 1], 1)), {"data": pl.LazyFrame({"age": [1]})}, "scheme"),
    ],
)
def test_invalid_input_is_rejected(arguments, options, parameter):
    with raises_input_error(parameter):
        reconstruct(*arguments, **options)


@pytest.mark.parametrize("seed", range(10))
def test_tolerance_is_reached_with_many_empty_cells(seed):
    rng = np.random.default_rng(seed)
    scheme = Scheme({"a": RandomizedResponse(range(17), 65), "b": LaplaceNoise(range(3), scale=3.5)})
    records = draw_records(np.outer(*(rng.dirichlet(np.full(k, 0.2)) for k in (17, 3))), 3000, rng)
    assert reconstruct(scheme.randomize(records, rng=rng), scheme).converged


def test_band_of_large_domain_has_narrow_interval():
    rng, mechanism = np.random.default_rng(0), GaussianNoise(range(150), sigma=10)
    result = reconstruct(mechanism.randomize(rng.binomial(149, 0.2, 20_000), rng=rng), mechanism)
    assert result.share(range(75, 150)).high < 0.02
