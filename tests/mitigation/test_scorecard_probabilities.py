"""Scorecards that are fitted from group probabilities."""

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.stats.assumptions import LINEAR_ASSUMPTION, WEIGHTED_ASSUMPTION
from experiments import probabilities as simulated
from experiments.probabilities import COLUMNS, FEATURES, LENDERS
from tests.assertions import raises_input_error


@pytest.fixture(scope="module")
def population():
    return LENDERS["group effect only"].simulate_population(np.random.default_rng(0), 100_000)


@pytest.fixture(scope="module")
def loans(population):
    return simulated.draw_sample(population, 8_000, np.random.default_rng(1), known_fraction=1.0)


def fit_scorecard(rows, features=FEATURES, **options):
    return eh.fit_policy(
        "score", "repaid", data=rows, group_probabilities=COLUMNS, features=features, **options
    )


@pytest.mark.slow
@pytest.mark.parametrize("lender", LENDERS.values())
def test_a_certified_scorecard_holds_by_true_group(lender):
    rng = np.random.default_rng(0)
    population = lender.simulate_population(rng, 100_000)
    baseline = simulated.compute_group_means(population, "approved")
    assert baseline["Black"] / baseline["White"] < 0.76
    certified, broken, _ = simulated.evaluate_scorecards(
        population, 30_000, 3, rng, min_ratio=0.8, accept_proxy_assumptions=True
    )
    assert (certified, broken) == (1, 0)


@pytest.mark.slow
def test_the_certificate_names_both_assumptions_and_an_audit_agrees(population, tmp_path):
    rows = population[:40_000]
    unaccepted = fit_scorecard(rows, min_ratio=0.8, reference="White").certificate["race"]
    assert [blocker.cause for blocker in unaccepted.blockers] == ["proxy_assumptions"]
    assert (unaccepted.certified, unaccepted.covered) == (False, ())
    policy = fit_scorecard(rows, min_ratio=0.8, reference="White", accept_proxy_assumptions=True)
    assert policy.certified
    policy.save(tmp_path / "policy.json")
    loaded = eh.Policy.load(tmp_path / "policy.json")
    assert loaded.certificate.probabilities == {"race": "linear and weighted"}
    assert loaded.certificate["race"].covered_share == pytest.approx(1)
    assert loaded.certificate.assumptions == {"accept_proxy_assumptions": True}
    details = " ".join(repr(loaded.certificate).split())
    assert WEIGHTED_ASSUMPTION in details
    assert LINEAR_ASSUMPTION in details
    decided = loaded.apply(rows.select("score", *FEATURES))["decision"]
    predictions = {"data": rows.with_columns(decided), "group_probabilities": COLUMNS}
    assert eh.audit(
        "decision", min_ratio=0.8, reference="White", accept_proxy_assumptions=True, **predictions
    ).passed
    assert "p_Black" not in loaded.to_sql()


def test_true_groups_for_a_sample_replace_the_assumptions(population):
    rows = simulated.draw_sample(population, 50_000, np.random.default_rng(0), known_fraction=0.2)
    policy = fit_scorecard(rows, sensitive_features="race", min_ratio=0.8)
    assert (policy.certified, policy.certificate.probabilities) == (True, {"race": "corrected"})
    by_score = population[:5000].with_columns(race=pl.when((pl.col("score") - 0.6).abs() < 0.05).then("race"))
    with raises_input_error("sensitive_features", "random sample"):
        fit_scorecard(by_score, sensitive_features="race")


def test_uninformative_probabilities_certify_nothing(loans):
    predictions = {"race": {"Black": np.full(len(loans), 0.3), "White": np.full(len(loans), 0.7)}}
    policy = eh.fit_policy(
        loans["score"],
        loans["repaid"],
        group_probabilities=predictions,
        features=loans[FEATURES],
        accept_proxy_assumptions=True,
    )
    assert not policy.certified
    assert policy.certificate["race"].covered == ()


@pytest.mark.parametrize(
    "copy",
    [
        pl.col("p_Black"),
        (pl.col("p_Other") * 100).round(),
        (pl.col("p_Black") + 1e-6).log(),
        1 - pl.col("p_White"),
        pl.col("p_Black") > 0.5,
        pl.col("p_Black").rank() // 801,
        pl.col("p_Black") + pl.col("p_Hispanic"),
        pl.when(pl.col("debt") < -2).then(-1).otherwise("p_Black"),
        pl.concat_list(*COLUMNS["race"].values()).list.arg_max().cast(pl.String),
    ],
)
def test_a_transform_of_the_probabilities_is_rejected_as_a_feature(loans, copy):
    with raises_input_error("features", "index", "race"):
        fit_scorecard(loans.with_columns(index=copy), ["income", "index"], keep_values={"index": [-1]})


def test_a_weakly_identified_group_has_no_statistics_in_the_summary(loans):
    small_probability = np.random.default_rng(0).uniform(0.01, 0.03, len(loans))
    rows = loans.with_columns(
        pl.col("^p_.*$") * (1 - pl.lit(pl.Series(small_probability))), sliver=small_probability
    )
    columns = {"race": COLUMNS["race"] | {"Several": "sliver"}}
    policy = eh.fit_policy(
        "score",
        "repaid",
        data=rows,
        group_probabilities=columns,
        features=FEATURES,
        min_ratio=0.8,
        accept_proxy_assumptions=True,
    )
    rates = {item["group"]: item["after"]["selection_rate"] for item in policy.summary["attributes"]["race"]}
    assert (policy.certified, rates["Several"], rates["Black"] > 0) == (False, None, True)
    assert "Several" in policy.certificate["race"].tiny
    assert "Several" in eh.policy_report(policy)


def test_probabilities_cannot_enter_a_decision(loans):
    with raises_input_error(None, "p_Black"):
        fit_scorecard(loans, ["income", "p_Black"])
    for options in ({"features": None}, {"method": "quantiles"}):
        with raises_input_error("group_probabilities", "scorecard"):
            fit_scorecard(loans, **options)
