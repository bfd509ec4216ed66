"""The weighted, linear and corrected estimates, against their formulas and against a known truth."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import evenhand as eh
from evenhand.privacy import RandomizedResponse
from experiments import probabilities as simulated
from experiments.probabilities import COLUMNS, GROUPS, LENDERS, MISCALIBRATED

NAMES = list(COLUMNS["race"].values())


@pytest.fixture(scope="module")
def loans():
    """A sample in which every row has its true `race`."""
    population = LENDERS["group effect only"].simulate_population(np.random.default_rng(0), 100_000)
    return simulated.draw_sample(population, 8_000, np.random.default_rng(1), known_fraction=1.0)


def audit_proxies(rows, column="approved", **options):
    return eh.audit(column, data=rows, group_probabilities=COLUMNS, **options).to_dict()


def compute_expected_estimates(rows, column):
    probabilities, values = rows[NAMES].to_numpy(), rows[column].to_numpy().astype(float)
    return np.linalg.lstsq(probabilities, values, rcond=None)[
        0
    ], probabilities.T @ values / probabilities.sum(axis=0)


def get_both_estimates(table, key, labels=GROUPS):
    return [[table["groups"][label][key][which] for label in labels] for which in ("value", "weighted")]


@pytest.mark.parametrize(
    ("column", "kind", "key"), [("approved", "decision", "selection_rate"), ("price", "amount", "mean")]
)
def test_every_table_matches_the_formulas_on_the_rows(loans, column, kind, key):
    result = audit_proxies(loans, column, kind=kind, sensitive_features="sex", control_features="tier")
    tolerance = {"atol": 5e-4 * loans[column].std()}
    np.testing.assert_allclose(
        get_both_estimates(result["attributes"]["race"], key),
        compute_expected_estimates(loans, column),
        **tolerance,
    )
    women = get_both_estimates(result["attributes"]["sex x race"], key, [f"F x {group}" for group in GROUPS])
    np.testing.assert_allclose(women, compute_expected_estimates(loans.filter(sex="F"), column), **tolerance)
    tiers = [loans.filter(tier=tier) for tier in range(3)]
    mixed = sum(len(tier) / len(loans) * np.array(compute_expected_estimates(tier, column)) for tier in tiers)
    np.testing.assert_allclose(
        get_both_estimates(result["attributes"]["race"]["within_strata"], key), mixed, **tolerance
    )
    assert "weighted" not in result["attributes"]["sex"]["groups"]["F"][key]


def test_an_error_rate_is_the_ratio_of_two_estimates(loans):
    rows = loans.with_columns(hit=pl.col("approved") & pl.col("repaid"))
    expected = np.divide(compute_expected_estimates(rows, "hit"), compute_expected_estimates(rows, "repaid"))
    table = audit_proxies(rows, y_true="repaid")["attributes"]["race"]
    np.testing.assert_allclose(get_both_estimates(table, "true_positive_rate"), expected, atol=3e-4)


def test_missing_outcomes_widen_both_estimates(loans):
    rows = loans.with_columns(repaid=pl.when("approved").then("repaid"))
    rate = audit_proxies(rows, y_true="repaid")["attributes"]["race"]["groups"]["Black"]["true_positive_rate"]
    assert (rate["value"], rate["weighted"], rate["high"]) == (None, None, 1)
    assert rate["low"] < loans.filter("repaid", race="Black")["approved"].mean()


def test_counts_weights_and_repeats_have_their_usual_meaning(loans):
    rows = loans[:2000].with_row_index("id")
    once = audit_proxies(rows)["attributes"]["race"]["groups"]["Black"]["selection_rate"]
    thrice = pl.concat([rows] * 3)
    same_people = [
        audit_proxies(thrice, person="id"),
        audit_proxies(rows.with_columns(w=3.0), sample_weight="w"),
    ]
    for result in same_people:
        assert result["attributes"]["race"]["groups"]["Black"]["selection_rate"] == pytest.approx(once)
    counted, repeated = audit_proxies(rows.with_columns(n=3), counts="n"), audit_proxies(thrice)
    rates = [item["attributes"]["race"]["groups"]["Black"]["selection_rate"] for item in (counted, repeated)]
    assert rates[0] == pytest.approx(rates[1])
    assert rates[0]["low"] > once["low"]


def test_compas_surname_estimates_are_reproduced(data_dir):
    people = pl.read_csv(data_dir / "compas" / "compas_surname_probabilities.csv")
    columns = {"race": {group: f"p_{group.lower()}" for group in GROUPS}}
    report = eh.audit("high_risk", kind="amount", data=people, group_probabilities=columns, reference="White")
    groups, rates = (
        report.to_dict()["attributes"]["race"]["groups"],
        simulated.compute_group_means(people, "high_risk"),
    )
    black, hispanic = groups["Black"]["difference"], groups["Hispanic"]["difference"]
    result = [
        *(rates["black"] - rates["white"], black["weighted"], black["value"]),
        *(rates["hispanic"] - rates["white"], hispanic["weighted"], hispanic["value"]),
    ]
    assert np.round(result, 3).tolist() == [0.233, 0.058, 0.211, -0.045, -0.109, -0.110]
    # The variance is taken about each group's mean, which is a little more than about the fitted plane.
    assert 0.058 <= black["high"] - black["value"] <= 0.061
    assert 0.041 <= hispanic["value"] - hispanic["low"] <= 0.042
    assert simulated.is_covered(black, 0.233)
    assert not simulated.is_covered(hispanic, -0.045)


@pytest.mark.slow
def test_a_tenth_of_the_true_groups_covers_the_compas_gaps(data_dir):
    assert min(simulated.measure_compas_coverage(0.1, 40, np.random.default_rng(0))) >= 0.85


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lender", "known"), [*((item, None) for item in LENDERS.values()), (MISCALIBRATED, 0.05)]
)
def test_intervals_cover_the_truth(lender, known):
    rng = np.random.default_rng(0)
    covered, probabilities = simulated.measure_coverage(
        lender.simulate_population(rng, 200_000), 6_000, 20, rng, known
    )
    assert np.mean(list(covered.values())) >= 0.92
    assert min(covered.values()) >= 0.8
    assert probabilities >= 0.75


@pytest.mark.slow
def test_miscalibrated_probabilities_are_biased_alone_but_narrow_corrected_intervals():
    rng = np.random.default_rng(0)
    population = MISCALIBRATED.simulate_population(rng, 200_000)
    assert min(simulated.measure_coverage(population, 50_000, 3, rng)[0].values()) == 0
    assert simulated.measure_width_ratio(population, 20_000, 5, rng, 0.05) < 1


def test_complete_true_groups_give_the_observed_rates(loans):
    result = audit_proxies(loans, sensitive_features="race")
    rates = {
        name: group["selection_rate"]["value"]
        for name, group in result["attributes"]["race"]["groups"].items()
    }
    assert rates == pytest.approx(simulated.compute_group_means(loans, "approved"))
    check = result["probabilities"]["race"]["groups"]["Black"]["calibration"]
    assert check["mean_probability"] == pytest.approx(loans["p_Black"].mean())
    assert check["share"]["value"] == pytest.approx((loans["race"] == "Black").mean())


def test_a_limit_must_hold_under_both_estimates(loans):
    ratio = audit_proxies(loans, reference="White")["attributes"]["race"]["lowest_impact_ratio"]
    assert ratio["low"] < ratio["value"] < ratio["weighted"] < ratio["high"]
    limits = [ratio["low"] - 0.01, (ratio["value"] + ratio["weighted"]) / 2, ratio["high"] + 0.01]
    reports = [
        eh.audit(
            "approved",
            data=loans,
            group_probabilities=COLUMNS,
            reference="White",
            min_ratio=limit,
            accept_proxy_assumptions=True,
        )
        for limit in limits
    ]
    assert [item.to_dict()["limits"][0]["verdict"] for item in reports] == ["within", "undecided", "over"]


@pytest.mark.parametrize("spread", [0, 0.003])
def test_uninformative_probabilities_pass_no_limit(loans, spread):
    """The weighted rates are then equal, whatever the true ones are."""
    black = 0.3 + spread * np.random.default_rng(0).normal(size=len(loans))
    probabilities = {"race": {"Black": black, "White": 1 - black}}
    report = eh.audit(
        loans["approved"], group_probabilities=probabilities, max_gap=0.2, accept_proxy_assumptions=True
    )
    rate = report.to_dict()["attributes"]["race"]["groups"]["Black"]["selection_rate"]
    assert (report.passed, rate["value"], rate["low"], rate["high"]) == (False, None, 0, 1)
    assert (
        eh.audit(
            loans["price"],
            kind="amount",
            group_probabilities=probabilities,
            max_gap=1,
            accept_proxy_assumptions=True,
        ).passed
        is False
    )


def test_classes_and_randomized_attributes_cross_with_probabilities(loans):
    proportions = audit_proxies(loans, "tier", kind="class")["attributes"]["race"]["groups"]["Black"][
        "classes"
    ]["0"]
    linear, weighted = compute_expected_estimates(loans.with_columns(lowest=pl.col("tier") == 0), "lowest")
    assert (proportions["value"], proportions["weighted"]) == pytest.approx(
        (linear[1], weighted[1]), abs=3e-4
    )
    mechanism = RandomizedResponse(["F", "M"], 3)
    rows = loans.with_columns(sex=pl.Series(mechanism.randomize(loans["sex"], rng=np.random.default_rng(0))))
    crossed = audit_proxies(rows, sensitive_features="sex", scheme={"sex": mechanism})["attributes"][
        "sex x race"
    ]
    assert simulated.is_covered(
        crossed["groups"]["F x Black"]["selection_rate"],
        loans.filter(race="Black", sex="F")["approved"].mean(),
    )


@pytest.mark.slow
@given(st.integers(0, 10_000), st.integers(2, 5), st.integers(1, 300), st.sampled_from([0.05, 1, 50]))
def test_every_interval_contains_both_estimates_in_any_row_order(seed, groups, rows, concentration):
    rng = np.random.default_rng(seed)
    probabilities, decided = (
        rng.dirichlet([concentration] * groups, rows) + 1e-6,
        rng.random(rows) < rng.random(),
    )
    table, reversed_table = (
        eh.audit(decided[::step], group_probabilities={"g": probabilities[::step]}).to_dict()["attributes"][
            "g"
        ]
        for step in (1, -1)
    )
    for name, group in table["groups"].items():
        rate = group["selection_rate"]
        assert rate == pytest.approx(reversed_table["groups"][name]["selection_rate"], abs=1e-6)
        assert all(
            0 <= rate["low"] <= rate[key] <= rate["high"] <= 1
            for key in ("value", "weighted")
            if rate[key] is not None
        )
