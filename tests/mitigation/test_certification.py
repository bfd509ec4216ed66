"""The certificate's guarantee, by simulation against known populations. The full table is an experiment."""

import numpy as np
import polars as pl
import pytest
from scipy.stats import binom

import evenhand as eh
from evenhand.mitigation import confidence_margins
from experiments.populations import ADULT_FEATURES, Trials, simulate_population

FIT_COUNT = 400
MAX_VIOLATION_RATE = 0.05


def test_the_simulation_has_power_against_a_failure_rate_of_nine_percent():
    assert binom.cdf(MAX_VIOLATION_RATE * FIT_COUNT, FIT_COUNT, 0.09) < 0.005


@pytest.mark.slow
def test_the_selection_bias_term_is_needed_with_many_thresholds(monkeypatch):
    # Each of a group's thirty thresholds biases its rate. Biases add linearly, unlike sampling errors.
    options = {"max_gap": {"a0": 0.08, "a1": 1}, "constraints": "true_positive_rate_parity"}
    options |= {"intersections": False, "lottery": True}
    trials = Trials(simulate_population((2, 30), size=40_000), ["a0", "a1"], 20_000, options)
    proportions = trials.run_fits(100)
    assert proportions["certified"] >= 0.9
    assert proportions["false certificate"] <= MAX_VIOLATION_RATE
    monkeypatch.setattr(confidence_margins, "SELECTION_BIAS_COEFFICIENT", 0)
    assert trials.run_fits(40)["false certificate"] > 2 * MAX_VIOLATION_RATE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("groups", "tied", "rows", "options"),
    [
        ((2,), False, 500, {"max_gap": 0.15}),
        ((2,), False, 4000, {"max_gap": 0.07, "constraints": "true_positive_rate_parity"}),
        ((2,), False, 4000, {"max_gap": 0.07, "constraints": "false_positive_rate_parity"}),
        ((2,), False, 2000, {"max_gap": 0.12, "constraints": "equalized_odds", "lottery": True}),
        ((2,), False, 20_000, {"max_gap": 0.045, "constraints": "predictive_parity"}),
        ((2,), False, 4000, {"min_ratio": 0.8}),
        ((2,), False, 4000, {"max_gap": 0.09, "sample_weight": "weight"}),
        ((2,), False, 4000, {"max_gap": 0.07, "method": "reject_option", "deprived": 1}),
        ((2,), True, 4000, {"max_gap": 0.08}),
        ((8,), False, 4000, {"max_gap": 0.15}),
        ((2, 2), True, 4000, {"max_gap": 0.12, "intersections": False, "lottery": True}),
    ],
)
def test_certified_policies_rarely_violate_their_limit(groups, tied, rows, options):
    population = simulate_population(groups, tied=tied, size=30_000)
    proportions = Trials(population, [f"a{i}" for i in range(len(groups))], rows, options).run_fits(FIT_COUNT)
    assert proportions["certified"] >= 0.8
    assert proportions["false certificate"] <= MAX_VIOLATION_RATE


@pytest.mark.slow
def test_adult_margins_prevent_violations_at_little_cost(adult):
    proportions = Trials(adult, ["sex"], 4000, {"max_gap": 0.05}).run_fits(FIT_COUNT)
    assert proportions["certified"] >= 0.9
    assert proportions["false certificate"] <= MAX_VIOLATION_RATE
    assert proportions["accuracy"] >= 0.855
    assert (
        Trials(adult, ["sex"], 4000, {"max_gap": 0.05, "confidence": None}).run_fits(FIT_COUNT)["violation"]
        > 0.3
    )


@pytest.mark.slow
def test_a_scorecard_from_reports_holds_for_the_true_groups(adult):
    proportions = Trials(
        adult, ["sex"], len(adult), {"max_gap": 0.05, "features": ADULT_FEATURES}, epsilon=1
    ).run_fits(20)
    assert proportions["certified"] >= 0.9
    assert proportions["violation"] <= binom.ppf(0.99, 20, 0.05) / 20
    assert proportions["accuracy"] >= 0.852


def test_acs_certifies_sex_and_names_the_small_races(acs):
    policy = eh.fit_policy("score", "PINCP", sensitive_features=["SEX", "RAC1P"], max_gap=0.03, data=acs)
    sex, race = policy.certificate["SEX"], policy.certificate["RAC1P"]
    assert (sex.certified, race.certified, policy.certified) == (True, False, False)
    assert race.value <= 0.03
    assert [short.rows for short in race.short_groups[:3]] == [177, 415, 585]
    assert all(short.rows < short.rows_needed for short in race.short_groups)


def test_the_reported_sample_size_suffices_for_a_certificate():
    people = simulate_population((3,), size=60_000)

    def run_fit(rows):
        return eh.fit_policy("score", "label", sensitive_features="a0", data=rows)

    few = run_fit(people[:900])
    growth = max(short.rows_needed / short.rows for short in few.certificate["a0"].short_groups)
    assert not few.certified
    assert few.certificate["a0"].value <= 0.05
    assert run_fit(people[: int(900 * growth)]).certified
    assert not run_fit(people[: int(900 * growth / 4)]).certified


def test_margins_that_cost_over_half_the_utility_are_not_applied():
    # Only A's high scorers have positive utility, and their rate is almost at the limit above B's.
    counts = [100, 900, 1000]
    policy = eh.fit_policy(
        [0.9, 0.1, 0.1], [1, 0, 0], sensitive_features=list("AAB"), counts=counts, max_gap=0.11
    )
    assert not policy.certified
    assert policy.predict([0.9, 0.1], sensitive_features=["A", "A"]).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("data", "label", "groups"),
    [
        ("adult", "label", ["sex"]),
        ("adult", "label", ["sex", "race"]),
        ("acs", "PINCP", ["RAC1P"]),
        ("acs", "PINCP", ["SEX", "RAC1P"]),
    ],
)
def test_real_data_comes_within_a_tenth_of_a_point_of_the_linear_bound(request, data, label, groups):
    rows = request.getfixturevalue(data)
    fixed, sampled = (
        eh.fit_policy("score", label, sensitive_features=groups, data=rows, confidence=None, lottery=lottery)
        for lottery in (False, True)
    )
    decision = fixed.predict(rows["score"], sensitive_features=rows)
    assert 0 <= sampled.summary["after"]["accuracy"] - np.mean(decision == rows[label].to_numpy()) < 0.001
    for group in groups:
        assert (
            np.ptp(rows.with_columns(d=decision).group_by(group).agg(pl.mean("d"))["d"].to_numpy())
            <= 0.05 + 1e-12
        )


def test_compas_deciles_are_infeasible_below_the_closest_limit(data_dir):

    compas = pl.read_csv(data_dir / "compas" / "compas.csv")

    def run_fit(**options):
        return eh.fit_policy(
            "decile_score",
            "two_year_recid",
            sensitive_features="race",
            data=compas,
            confidence=None,
            **options,
        )

    with pytest.raises(eh.InfeasibleError, match="lottery") as error:
        run_fit(max_gap=0.01)
    assert run_fit(max_gap=error.value.closest).certificate["race"].value <= error.value.closest
    with pytest.raises(eh.InfeasibleError):
        run_fit(max_gap=error.value.closest - 0.001)


def test_a_stratum_of_undersized_groups_does_not_make_the_fit_infeasible(adult):
    options = {"sensitive_features": ["sex", "race"], "control_features": "education", "confidence": None}
    policy = eh.fit_policy("score", "label", data=adult, **options)
    assert max(finding.value for finding in policy.certificate.values()) <= 0.05
    assert policy.summary["after"]["accuracy"] > 0.85


@pytest.mark.slow
def test_groups_that_are_all_too_small_to_certify_still_get_a_margin():
    options = {"max_gap": 0.15, "constraints": "true_positive_rate_parity"}
    proportions = Trials(simulate_population((8,), size=50_000), ["a0"], 4000, options).run_fits(100)
    assert proportions["certified"] == 0
    assert proportions["violation"] <= 0.25  # with no margin, over four in five are
