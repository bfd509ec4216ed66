"""The fits and their variances, against dense formulas and general optimizers."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.optimize import minimize
from scipy.special import expit

import evenhand as eh
from evenhand.aggregation.factor_rows import FactorRows
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.options import DatasetOptions
from evenhand.stats.regression import sample
from evenhand.stats.regression.adjustment import AmountAdjustment, DecisionAdjustment
from evenhand.stats.regression.design import Design
from evenhand.stats.regression.sample import GroupAssignment, RegressionData
from evenhand.stats.regression.specification import Specification
from evenhand.stats.regression.standardization import compute_marginal_rates
from tests.assertions import raises_input_error

ROW_COUNT = 300
RNG = np.random.default_rng(0)
GROUP = (RNG.random(ROW_COUNT) < 0.3).astype(int)
FACTORS = {"tenure": RNG.normal(10 - 3 * GROUP, 4), "job": RNG.choice(["a", "b", "c"], ROW_COUNT)}
PAY = FACTORS["tenure"] + (FACTORS["job"] == "b") * (2 - 3 * GROUP) + RNG.normal(0, 1 + GROUP)
APPROVED = (RNG.logistic(size=ROW_COUNT) < PAY / 2 - 5).astype(int)
TWO_GROUPS = GroupAssignment(2, np.ones(2, dtype=bool), np.array([[0], [1]]), np.ones((2, 1)))


def prepare_fit(response, form="linear", cluster=None):
    """Return the data, the specification and the dense columns, of which the last is the group's."""
    is_binary = response is APPROVED
    options = DatasetOptions(sensitive_features=GROUP)
    dataset = Dataset.from_predictions(response, None, options, are_scores=not is_binary)
    rows = FactorRows(dataset.with_factors(FACTORS, cluster), None, is_decision=is_binary)
    design = Design.from_profiles(rows.factors, form)
    columns = design.build_matrix(rows.collect()[0]).multiply(np.eye(len(design.terms)))
    data = RegressionData(rows, rows.factors, is_binary, cluster_count=rows.cluster_count)
    specification = Specification(design, np.zeros(len(design.terms)) if form == "flexible" else None)
    return data, specification, np.column_stack([columns, GROUP])


def audit_group(response, **options):
    options = {"sensitive_features": {"group": GROUP}, "adjust": FACTORS, "reference": 0} | options
    return eh.audit(response, **options).to_dict()["attributes"]["group"]["groups"]["1"]


@pytest.mark.parametrize("form", ["linear", "flexible"])
def test_a_difference_has_the_hc2_variance_and_nearly_bell_and_mccaffreys_degrees_of_freedom(form):
    data, specification, columns = prepare_fit(PAY, form)
    difference = AmountAdjustment.from_data(data, specification, TWO_GROUPS).differences[1, 0]
    expected = sm.OLS(PAY, columns).fit(cov_type="HC2")
    assert (difference.value, difference.variance) == pytest.approx(
        (expected.params[-1], expected.bse[-1] ** 2)
    )
    residual_maker = np.eye(ROW_COUNT) - columns @ np.linalg.pinv(columns)
    scaled = residual_maker * np.linalg.pinv(columns)[-1] / np.sqrt(np.diag(residual_maker))
    eigenvalues = np.linalg.eigvalsh(scaled.T @ scaled)
    assert difference.degrees_of_freedom == pytest.approx(
        eigenvalues.sum() ** 2 / (eigenvalues**2).sum(), rel=0.05
    )


def test_the_clustered_covariance_is_that_of_statsmodels():
    clusters = np.arange(ROW_COUNT) % 17
    data, specification, columns = prepare_fit(PAY, cluster=clusters)
    fit = AmountAdjustment.from_data(data, specification, TWO_GROUPS)
    expected = sm.OLS(PAY, columns).fit(cov_type="cluster", cov_kwds={"groups": clusters})
    assert np.sqrt(np.diag(fit.inference.covariance))[1:] == pytest.approx(np.roll(expected.bse, 1))
    assert fit.differences[1, 0].variance > expected.bse[-1] ** 2
    assert fit.differences[1, 0].degrees_of_freedom <= 16


def test_the_influences_reproduce_the_difference():
    data, specification, _ = prepare_fit(PAY, "flexible")
    fit = AmountAdjustment.from_data(data, specification, TWO_GROUPS)
    assert PAY @ fit.model.compute_influences(0) == pytest.approx(fit.differences.value[:, 0])


def test_the_overall_mix_difference_is_that_of_separate_regressions():
    data, specification, columns = prepare_fit(PAY)
    difference = AmountAdjustment.from_data(data, specification, TWO_GROUPS).overall_mix_differences[1, 0]
    fits = [sm.OLS(PAY[group == GROUP], columns[group == GROUP, :-1]).fit(cov_type="HC2") for group in (0, 1)]
    first, second = (fit.get_prediction(columns[:, :-1].mean(axis=0)) for fit in fits)
    assert difference.value == pytest.approx((second.predicted_mean - first.predicted_mean)[0], abs=0.01)
    # The pooled residuals also contain the variation of the gap between jobs.
    assert 1 <= difference.variance / (first.var_pred_mean + second.var_pred_mean)[0] <= 1.5


def test_the_penalized_logistic_fit_is_the_posterior_mode():
    data, specification, columns = prepare_fit(APPROVED, "flexible")

    def compute_loss(coefficients):
        log_odds, group_coefficient = columns @ coefficients, coefficients[-1]
        loss = np.logaddexp(0, log_odds).sum() - APPROVED @ log_odds + (coefficients[1:-1] ** 2).sum() / 200
        return loss + np.logaddexp(0, group_coefficient) - group_coefficient / 2

    expected = minimize(compute_loss, np.zeros(columns.shape[1]), method="BFGS").x
    fit = DecisionAdjustment.from_data(data, specification, TWO_GROUPS)
    assert fit.model.coefficients[1:] == pytest.approx(np.roll(expected, 1), abs=2e-3)
    factor_parts = columns[:, :-1] @ expected[:-1]
    effect = (expit(factor_parts + expected[-1]) - expit(factor_parts)).mean()
    rates = compute_marginal_rates(fit.model).estimand.values
    assert rates[1] - rates[0] == pytest.approx(effect, abs=1e-4)


@pytest.mark.parametrize("kind", ["decision", "amount"])
class TestInvariance:
    @staticmethod
    def get_numbers(kind, rows=slice(None), **options):
        response = (PAY if kind == "amount" else APPROVED)[rows]
        factors = {name: values[rows] for name, values in FACTORS.items()}
        group = audit_group(
            response, kind=kind, sensitive_features={"group": GROUP[rows]}, adjust=factors, **options
        )
        return [
            *group["adjusted_difference"].values(),
            group["adjusted_p_value"],
            *group["explained"]["tenure"].values(),
        ]

    def test_counts_equal_repeated_rows(self, kind):
        counts = np.arange(ROW_COUNT) % 3 + 1
        expected = self.get_numbers(kind, np.repeat(np.arange(ROW_COUNT), counts))
        assert self.get_numbers(kind, counts=counts) == pytest.approx(expected)

    def test_the_scale_of_the_weights_has_no_effect(self, kind):
        weights = np.linspace(0.5, 2, ROW_COUNT)
        expected = self.get_numbers(kind, sample_weight=weights)
        assert self.get_numbers(kind, sample_weight=weights * 1000) == pytest.approx(expected)

    def test_row_order_and_block_size_have_no_effect(self, kind, monkeypatch):
        expected = self.get_numbers(kind)
        monkeypatch.setattr(sample, "_MAX_BLOCK_VALUES", 1)
        monkeypatch.setattr(sample, "_MAX_CACHED_VALUES", 1)
        assert self.get_numbers(kind, slice(None, None, -1)) == pytest.approx(expected)


@pytest.mark.parametrize("form", ["linear", "flexible"])
def test_a_group_without_any_approval_is_significantly_disadvantaged(form):
    group = audit_group(APPROVED * (1 - GROUP), functional_form=form)
    assert group["adjusted_p_value"] < 0.01
    assert group["adjusted_odds_ratio"]["high"] < 1 and group["adjusted_difference"]["high"] < 0


@pytest.mark.parametrize("form", ["linear", "flexible"])
def test_decisions_that_the_factors_determine_give_no_finding(form):
    group = audit_group((FACTORS["tenure"] > 9).astype(int), functional_form=form)
    assert group["unadjusted_difference"]["high"] < 0 and group["adjusted_p_value"] > 0.05
    assert group["adjusted_difference"]["low"] < 0 < group["adjusted_difference"]["high"]


def audit_prices(rng, group_shift, area_shift):
    """Audit prices with a gap of 0.2, from probabilities. The credit score follows the group or the area."""
    probabilities = rng.beta(0.4, 1.2, 6000)
    is_member = rng.random(6000) < probabilities
    scores = rng.normal(710 - group_shift * is_member - area_shift * probabilities, 55)
    prices = 15 - scores / 100 + 0.2 * is_member + rng.normal(0, 0.5, 6000)
    report = eh.audit(
        prices,
        kind="amount",
        group_probabilities={"race": {"A": 1 - probabilities, "B": probabilities}},
        reference="A",
        adjust={"fico": scores},
        functional_form="linear",
    )
    estimate = report.to_dict()["attributes"]["race"]["groups"]["B"]["adjusted_difference"]
    return estimate, sm.OLS(prices, sm.add_constant(np.column_stack([probabilities, scores]))).fit()


def test_the_estimate_from_probabilities_is_the_regression_on_them():
    estimate, expected = audit_prices(np.random.default_rng(0), 60, 0)
    # The probabilities are rounded to a grid, which moves the estimate by a small part of its error.
    assert estimate["value"] == pytest.approx(expected.params[1], abs=0.02 * expected.bse[1])


@pytest.mark.slow
@pytest.mark.parametrize(("group_shift", "area_shift"), [(90, 0), (0, 60), (0, 150), (40, 40)])
def test_the_interval_from_probabilities_covers_the_gap_whatever_the_factor_follows(group_shift, area_shift):
    rng = np.random.default_rng(0)
    estimates = [audit_prices(rng, group_shift, area_shift)[0] for _ in range(50)]
    assert np.mean([estimate["low"] <= 0.2 <= estimate["high"] for estimate in estimates]) >= 0.92
    assert max(estimate["high"] for estimate in estimates) < 1


def test_amounts_that_the_factors_determine_give_no_finding():
    group = audit_group(30_000 + 1234.5 * FACTORS["tenure"], kind="amount")
    assert group["adjusted_p_value"] > 0.5
    assert -0.01 < group["adjusted_difference"]["low"] < 0 < group["adjusted_difference"]["high"] < 0.01


def test_a_group_in_a_single_cluster_has_no_interval():
    clusters = np.where(GROUP, 0, np.arange(ROW_COUNT) % 10 + 1)
    assert audit_group(PAY, kind="amount", cluster=clusters)["adjusted_difference"]["low"] is None
    with raises_input_error("cluster"):
        audit_group(PAY, kind="amount", cluster=np.zeros(ROW_COUNT))
