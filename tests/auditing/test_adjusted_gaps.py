"""Adjusted differences where a straight line, or an ordinary interval, gives the wrong conclusion."""

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf

import evenhand as eh
from evenhand.demo import lender
from experiments import regression
from tests.auditing.helpers import get_table


def assert_covers(estimate, expected, max_width):
    assert estimate["low"] <= expected <= estimate["high"]
    assert estimate["high"] - estimate["low"] < max_width


def audit_minority(y_pred, is_minority, factors, **options):
    sample = regression.Sample(y_pred, regression.make_group_options(is_minority) | {"adjust": factors}, 0)
    return regression.audit_sample(sample, **options)


def get_adjusted_difference(report):
    return regression.get_minority(report)["adjusted_difference"]


def test_logistic_approval_has_no_adjusted_difference():
    sample = regression.CASES["Logistic; no gap"](np.random.default_rng(0), row_count=20_000)
    report = regression.audit_sample(sample, adjust={"fico": sample.options["adjust"]["fico"]})
    assert_covers(get_adjusted_difference(report), 0, 0.03)


def test_the_factors_that_determine_the_demo_decisions_leave_no_significant_difference():
    rng = np.random.default_rng(0)
    model = lender.train_model(lender.simulate_applications(5_000, rng))
    rows = lender.score_applications(model, lender.simulate_applications(20_000, rng))
    factors = list(lender.MODEL_FEATURES)
    report = eh.audit("approved", sensitive_features="race", reference="White", adjust=factors, data=rows)
    assert_covers(get_table(report)["groups"]["Black"]["adjusted_difference"], 0, 0.02)


def test_concave_pay_shows_its_true_gap():
    sample = regression.CASES["Concave pay; true gap"](np.random.default_rng(0), row_count=10_000)
    report = regression.audit_sample(sample, max_gap=0.05)
    assert_covers(get_adjusted_difference(report), -0.07, 0.02)
    assert report.to_dict()["limits"][0]["verdict"] == "over"
    assert get_adjusted_difference(regression.audit_sample(sample, functional_form="linear"))["low"] > -0.05


def test_age_explains_most_of_the_income_gap_of_the_never_married(data_dir):
    rows = pl.read_csv(data_dir / "gss" / "gss_wages.csv.gz").drop_nulls(["realrinc", "age", "maritalcat"])
    is_never_married = (rows["maritalcat"] == "Never Married").to_numpy()
    report = audit_minority(rows["realrinc"], is_never_married, {"age": rows["age"]}, kind="amount", log=True)
    assert_covers(get_adjusted_difference(report), -0.068, 0.06)


def test_a_word_in_a_numeric_factor_is_its_own_level():
    rng = np.random.default_rng(0)
    is_minority = regression.draw_minority(rng, 5_000)
    loan_to_value, is_exempt = rng.normal(75 + 8 * is_minority, 10).round(3), rng.random(5_000) < 0.03
    rates = 3 + np.where(is_exempt, 2, loan_to_value / 30) + rng.normal(0, 0.2, 5_000)
    factors = {"ltv": np.where(is_exempt, "Exempt", loan_to_value.astype(str))}
    assert_covers(
        get_adjusted_difference(audit_minority(rates, is_minority, factors, kind="amount")), 0, 0.04
    )


def test_a_date_enters_as_a_number():
    rng = np.random.default_rng(0)
    is_minority = regression.draw_minority(rng, 5_000)
    days = rng.integers(0, np.where(is_minority, 5_000, 10_000))
    hire_dates = pl.Series(np.datetime64("2026-01-01") - days.astype("timedelta64[D]"))
    pay = 50_000 + 3 * days + rng.normal(0, 3_000, 5_000)
    report = audit_minority(pay, is_minority, {"hired": hire_dates}, kind="amount")
    assert_covers(get_adjusted_difference(report), 0, 500)


@pytest.mark.parametrize("job_count", [3, 40])
def test_job_codes_enter_as_categories(job_count):
    rng = np.random.default_rng(0)
    job = rng.integers(0, job_count, 5_000)
    is_minority = rng.random(5_000) < np.where(job % 2, 0.15, 0.6)
    pay = 50_000 + 30_000 * (job % 2) + rng.normal(0, 3_000, 5_000)
    report = audit_minority(pay, is_minority, {"job": 10 + 10 * job}, kind="amount")
    assert_covers(get_adjusted_difference(report), 0, 500)


def test_a_gap_in_a_job_with_few_of_the_group_does_not_pass():
    rng = np.random.default_rng(0)
    is_engineer = rng.random(6_000) < 0.5
    is_minority = rng.random(6_000) < np.where(is_engineer, 0.06, 0.5)
    pay = rng.lognormal(10.5 + 0.4 * is_engineer, 0.15) * np.where(is_engineer & is_minority, 0.85, 1)
    factors = {"job": np.where(is_engineer, "engineer", "clerk")}
    report = audit_minority(pay, is_minority, factors, kind="amount", log=True, max_gap=0.05)
    assert get_adjusted_difference(report)["low"] > -0.05
    assert report.passed is False


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        "Logistic; true gap",
        "Kinked; no gap",
        "One cutoff; no gap",
        "Two cutoffs, 5% overrides; no gap",
        "Convex pay; true gap",
        "Thin overlap; no gap",
        "20 clusters, pay; no gap",
        "Probabilities, prices; true gap",
    ],
)
def test_intervals_cover(case):
    # Of 60 trials at 95%, fewer than 52 cover the truth with probability 1 in 350.
    assert regression.summarize_trials(regression.CASES[case], 60).coverage >= 52 / 60


@pytest.fixture(scope="module")
def applications():
    rng = np.random.default_rng(0)
    group = rng.choice(["majority", "minority", "other"], 3_000, p=[0.5, 0.3, 0.2])
    factors = regression.draw_credit_factors(rng, group == "minority")
    purpose = rng.choice(["cash", "purchase", "refinance"], 3_000, p=[0.5, 0.3, 0.2])
    quality = (
        (factors["fico"] - 650) / 40
        - factors["dti"] / 30
        + (purpose == "purchase")
        - 0.3 * (group == "minority")
    )
    columns = {"approved": (rng.logistic(quality) > 0).astype(int), "rate": rng.normal(7 - quality / 4)}
    return pl.DataFrame({"group": group, "purpose": purpose, **factors, **columns})


def audit_linear_form(applications, column, kind):
    options = {"adjust": ["fico", "dti", "purpose"], "functional_form": "linear", "reference": "majority"}
    return eh.audit(column, kind=kind, sensitive_features="group", data=applications, **options)


def assert_same_coefficients(report, fit):
    expected = pl.DataFrame({"value": fit.params, "standard_error": fit.bse}).sort("value")
    actual = pl.DataFrame(get_table(report)["regression"]["coefficients"]).sort("value")
    np.testing.assert_allclose(actual.select(expected.columns), expected, rtol=1e-5)


def test_the_linear_form_matches_logit(applications):
    report, frame = audit_linear_form(applications, "approved", "decision"), applications.to_pandas()
    fit = smf.logit("approved ~ group + fico + dti + purpose", frame).fit(disp=False)
    minority, term = regression.get_minority(report), "group[T.minority]"
    odds_ratio = minority["adjusted_odds_ratio"]
    assert odds_ratio["value"] == pytest.approx(np.exp(fit.params[term]))
    expected_bounds = np.exp(fit.conf_int().loc[term].to_numpy())
    assert [odds_ratio["low"], odds_ratio["high"]] == pytest.approx(expected_bounds, rel=0.005)
    assert minority["adjusted_p_value"] == pytest.approx(fit.pvalues[term], rel=0.1)
    rates = [fit.predict(frame.assign(group=group)).mean() for group in ("minority", "majority")]
    assert minority["adjusted_difference"]["value"] == pytest.approx(rates[0] - rates[1])
    assert_same_coefficients(report, fit)


def test_the_marginal_effect_of_two_groups_matches_logit(applications):
    rows = applications.filter(pl.col("group") != "other")
    fit = smf.logit("approved ~ group + fico + dti + purpose", rows.to_pandas()).fit(
        cov_type="HC0", disp=False
    )
    effects = fit.get_margeff(dummy=True)
    minority = regression.get_minority(audit_linear_form(rows, "approved", "decision"))
    assert minority["adjusted_difference"]["value"] == pytest.approx(effects.margeff[0])
    bounds = [minority["adjusted_difference"][side] for side in ("low", "high")]
    assert bounds == pytest.approx(effects.conf_int()[0], abs=0.1 * effects.margeff_se[0])


def test_the_linear_form_matches_ols(applications):
    report = audit_linear_form(applications, "rate", "amount")
    fit = smf.ols("rate ~ group + fico + dti + purpose", applications.to_pandas()).fit(cov_type="HC1")
    minority, term = regression.get_minority(report), "group[T.minority]"
    assert_same_coefficients(report, fit)
    assert get_table(report)["regression"]["r_squared"] == pytest.approx(fit.rsquared)
    assert minority["adjusted_difference"]["value"] == pytest.approx(fit.params[term])
    assert minority["adjusted_standard_error"] == pytest.approx(fit.bse[term])
    assert minority["adjusted_p_value"] == pytest.approx(fit.pvalues[term], rel=0.1)


@pytest.mark.parametrize("seed", range(4))
def test_a_link_that_is_collinear_with_one_factor_leaves_the_difference_estimable(seed):
    rng = np.random.default_rng(seed)
    is_minority = rng.random(4_000) < 0.3
    fico = rng.normal(np.where(is_minority, 660, 720), 55).round()
    approved = (fico >= 660) ^ (rng.random(len(fico)) < 0.02)
    difference = get_adjusted_difference(audit_minority(approved, is_minority, {"fico": fico}))
    assert abs(difference["value"]) < 0.03


def make_underpaid_employees():
    rng = np.random.default_rng(0)
    sex = rng.choice(["F", "M"], 600)
    pay = (50_000 * np.where(sex == "F", 0.88, 1) * rng.lognormal(0, 0.1, len(sex))).round()
    return pl.DataFrame({"sex": sex, "job": rng.choice(["a", "b"], len(sex)), "pay": pay})


def audit_pay(rows, **options):
    return eh.audit("pay", sensitive_features="sex", kind="amount", log=True, data=rows, **options)


def test_a_factor_that_is_the_amount_in_another_unit_is_rejected():
    rows = make_underpaid_employees().with_columns(monthly=(pl.col("pay") / 12).round())
    with pytest.raises(eh.InputError, match="'monthly' is proportional to the amount"):
        audit_pay(rows, adjust=["job", "monthly"], max_gap=0.03)


def test_a_factor_that_is_derived_from_the_amount_is_reported():
    rows = make_underpaid_employees().with_columns(last_year=pl.col("pay") - 3_000)
    assert "reproduce pay almost exactly" in " ".join(str(audit_pay(rows, adjust="last_year")).split())
    assert "almost exactly" not in " ".join(str(audit_pay(rows, adjust="job")).split())


def test_a_difference_between_two_clusters_is_untestable_instead_of_insignificant():
    rows = make_underpaid_employees().with_columns(site="sex")
    text = " ".join(str(audit_pay(rows, adjust="job", cluster="site")).split())
    assert "cannot be tested" in text
    assert "no significant" not in text


def test_factors_that_distinguish_only_one_person_are_rejected():
    rows = make_underpaid_employees().with_columns(is_director=pl.int_range(pl.len()) == 0)
    with pytest.raises(eh.InputError, match="the same in all rows but 1"):
        audit_pay(rows, adjust="is_director")
    assert get_table(audit_pay(rows, adjust="is_director", min_cell=0))["regression"]["rows"] == len(rows)
