"""Fits on tables with missing outcomes, undersized groups and repeated people, and with various limits."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evenhand as eh
from experiments.populations import Trials, add_votes, simulate_population
from experiments.real_tables import make_row_repeater, mask_95_percent_of_outcomes, mask_declined_outcomes
from tests.assertions import raises_input_error

GAP = {"max_gap": 0.05}
METHODS = {
    "thresholds": ("score", {}),
    "scorecard": ("score", {"features": ["proxy0"]}),
    "reject_option": ("score", {"method": "reject_option", "deprived": 1}),
    "ensemble": ([f"v{k}" for k in range(5)], {"method": "ensemble", "deprived": 1}),
}


@pytest.fixture(scope="module")
def people():
    return add_votes(simulate_population(size=30_000))


def predict_decisions(policy, rows, scores="score"):
    return policy.predict(rows[scores], sensitive_features=rows, features=rows, ids=np.arange(len(rows)))


@pytest.mark.slow
def test_outcomes_of_only_the_approved_cost_adult_little_accuracy(adult):
    full = Trials(adult, ["sex"], 20_000, GAP).run_fits(100)
    partial = Trials(adult, ["sex"], 20_000, GAP, transform_sample=mask_declined_outcomes).run_fits(100)
    assert partial["certified"] >= 0.9
    assert partial["false certificate"] <= 0.05
    assert partial["accuracy"] >= full["accuracy"] - 0.002


@pytest.mark.slow
def test_unlabeled_rows_tighten_a_certificate(adult):
    shares = Trials(adult, ["sex"], 40_000, GAP, transform_sample=mask_95_percent_of_outcomes).run_fits(100)
    assert shares["certified"] >= 0.9
    assert shares["false certificate"] <= 0.05
    assert shares["accuracy"] >= 0.858


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["accuracy", "balanced_accuracy"])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_holds_parity_among_those_without_an_outcome_too(people, method, objective):
    scores, options = METHODS[method]
    options = {"max_gap": 0.1, "objective": objective, **options}
    shares = Trials(
        people, ["a0"], 4000, options, scores=scores, transform_sample=mask_declined_outcomes
    ).run_fits(200)
    assert shares["certified"] >= 0.9
    assert shares["false certificate"] <= 0.05


def test_an_error_rate_is_not_certified_on_imputed_outcomes(adult):
    options = {"sensitive_features": "sex", "constraints": "equal_opportunity"}
    policy = eh.fit_policy("score", "label", data=mask_declined_outcomes(adult, None), **options)
    assert not policy.certified
    assert policy.certificate["sex"].missing_outcomes == (adult["score"] < 0.35).sum()


@pytest.mark.slow
def test_outcomes_missing_at_random_certify_an_error_rate(adult):
    options = {"max_gap": 0.15, "constraints": "true_positive_rate_parity", "missing_outcomes": "random"}
    shares = Trials(adult, ["sex"], 60_000, options, transform_sample=mask_95_percent_of_outcomes).run_fits(
        60
    )
    assert shares["certified"] >= 0.8
    assert shares["false certificate"] <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize("times", [3, 10])
@pytest.mark.parametrize("method", METHODS)
def test_repeated_people_are_counted_once(people, method, times):
    scores, options = METHODS[method]
    options = {"max_gap": 0.15, "person": "person", **options}
    shares = Trials(
        people, ["a0"], 1500, options, scores=scores, transform_sample=make_row_repeater(times)
    ).run_fits(60)
    assert shares["certified"] >= 0.9
    assert shares["false certificate"] <= 0.05


def test_a_certificate_records_its_sampling_unit(people):
    def build_certificate(**options):
        rows = people.with_row_index("id")
        return eh.fit_policy("score", "label", sensitive_features="a0", data=rows, **options).certificate

    assert (build_certificate().unit, build_certificate(person="id").unit) == ("row", "person")
    assert repr(build_certificate()) != repr(build_certificate(person="id"))


@pytest.mark.parametrize("method", METHODS)
def test_one_mistyped_group_changes_few_other_decisions(people, method):
    scores, options = METHODS[method]
    mistyped = people.with_columns(a0=people["a0"].clone().scatter(5, 9))
    # A scorecard's split is seeded by the rows that affect its rule, and the mistyped row is not one of them.
    reference_rows = people.filter(pl.int_range(pl.len()) != 5) if method == "scorecard" else people
    clean, dirty = (
        eh.fit_policy(scores, "label", sensitive_features="a0", data=rows, max_gap=0.1, **options)
        for rows in (reference_rows, mistyped)
    )
    assert (
        np.mean(predict_decisions(clean, people, scores) != predict_decisions(dirty, people, scores)) < 0.005
    )


def test_a_certificate_names_the_groups_that_it_covers(adult):
    mistyped = adult.with_columns(sex=adult["sex"].clone().scatter(5, "X"))
    policy = eh.fit_policy("score", "label", sensitive_features="sex", data=mistyped)
    finding = policy.certificate["sex"]
    assert not policy.certified
    assert (set(finding.covered), finding.tiny) == ({"Female", "Male"}, ("X",))
    assert finding.covered_share == pytest.approx(1 - 1 / len(adult))
    assert policy.summary["after"]["accuracy"] > 0.86
    assert eh.fit_policy(
        "score", "label", sensitive_features="sex", data=mistyped, exclude_small=True
    ).certified


@pytest.mark.slow
def test_acs_is_certified_against_its_largest_race(acs):
    options = {"min_ratio": 0.8, "reference": 0}
    shares = Trials(acs.rename({"PINCP": "label"}), ["RAC1P"], 150_000, options).run_fits(20)
    assert shares["certified"] >= 0.9
    assert shares["false certificate"] <= 0.05
    assert shares["accuracy"] >= 0.8


@pytest.mark.slow
def test_small_races_do_not_cost_acs_its_accuracy(acs):
    def run_fit(groups, **options):
        return eh.fit_policy("score", "PINCP", sensitive_features=groups, data=acs, **options)

    excluding = run_fit("RAC1P", exclude_small=True)
    assert excluding.certified
    assert excluding.summary["after"]["accuracy"] >= 0.8
    assert run_fit(["SEX", "RAC1P"], constraints="equalized_odds").summary["after"]["accuracy"] >= 0.77

    scorecard = run_fit("RAC1P", features=acs.drop("score", "PINCP", "RAC1P", "SEX").columns)
    assert np.mean(predict_decisions(scorecard, acs) == acs["PINCP"].to_numpy()) >= 0.78
    assert {short.rows for short in scorecard.certificate["RAC1P"].short_groups} >= {177, 415, 585}


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("features", [None, ["proxy0"]])
def test_a_fixed_selection_rate_is_met(people, labelled, features):
    options = {"sensitive_features": "a0", "selection_rate": 0.1, "features": features}
    policy = eh.fit_policy("score", "label" if labelled else None, data=people, **options)
    decision, group = predict_decisions(policy, people), people["a0"].to_numpy()
    assert decision.mean() == pytest.approx(0.1, abs=0.005 if features else 0.001)
    assert abs(decision[group == 0].mean() - decision[group == 1].mean()) <= 0.05


def test_a_shortlist_is_optimal():
    rng = np.random.default_rng(0)
    group = np.arange(200) % 2
    scores = rng.normal(50 + 10 * group, 10)
    policy = eh.fit_policy(
        scores, sensitive_features=group, selection_rate=0.1, min_ratio=0.8, confidence=None
    )
    decision = policy.predict(scores, sensitive_features=group)
    assert np.bincount(group, decision).tolist() == [9, 11]


def test_the_current_selection_rate_can_be_kept(people):
    policy = eh.fit_policy("score", "label", sensitive_features="a0", data=people, selection_rate="today")
    assert predict_decisions(policy, people).mean() == pytest.approx(
        (people["score"] >= 0.5).mean(), abs=0.001
    )


def test_the_summary_separates_threshold_tuning_from_the_limit(adult):
    summary = eh.fit_policy("score", "label", sensitive_features="sex", data=adult, threshold=0.35).summary
    baseline, unconstrained, policy = (
        summary[name]["accuracy"] for name in ("before", "without_limits", "after")
    )
    assert baseline < policy < unconstrained
    assert unconstrained == pytest.approx(0.8735, abs=0.001)


@pytest.mark.parametrize("method", ["thresholds", "scorecard", "reject_option"])
def test_inverted_scores_are_rejected(people, method):
    inverted = people.with_columns(score=1 - pl.col("score"))
    with pytest.raises(eh.InfeasibleError) as error:
        eh.fit_policy("score", "label", sensitive_features="a0", data=inverted, **METHODS[method][1])
    assert error.value.parameters == ("scores", "pos_label")


def test_both_kinds_of_limit_cover_intersections():
    rows = simulate_population((2, 3), size=40_000)
    limits = {"sensitive_features": ["a0", "a1"], "min_ratio": 0.8, "max_gap": 0.2, "intersections": True}
    policy = eh.fit_policy("score", "label", data=rows, **limits)
    rates = rows.with_columns(d=predict_decisions(policy, rows)).group_by("a0", "a1").agg(pl.mean("d"))["d"]
    assert policy.certified
    assert rates.min() / rates.max() >= 0.8


@pytest.mark.slow
@settings(max_examples=200)
@given(
    seed=st.integers(0, 10**6),
    rows=st.sampled_from([300, 3000, 12_000]),
    shares=st.sampled_from([(5, 5), (60, 37, 3), (700, 295, 4, 1), (40, 30, 20, 10)]),
    attributes=st.sampled_from([["a"], ["a"], ["a", "b"]]),
    limits=st.sampled_from(
        [
            {"max_gap": 0.1},
            {"min_ratio": 0.7},
            {"max_gap": 0.2, "min_ratio": 0.6},
            {"min_ratio": 0.8, "reference": {"a": 0}},
        ]
    ),
    constraints=st.sampled_from(
        ["demographic_parity", "equal_opportunity", "equalized_odds", "predictive_parity"]
    ),
    terms=st.fixed_dictionaries(
        {},
        optional={
            "adverse": st.just(True),
            "exclude_small": st.just(True),
            "intersections": st.booleans(),
            "sample_weight": st.just("weight"),
            "control_features": st.just("stratum"),
            "person": st.just("id"),
        },
    ),
    blank=st.sampled_from([0, 0, 0.01, 0.3]),
)
def test_an_audit_never_finds_a_certified_limit_over(
    seed, rows, shares, attributes, limits, constraints, terms, blank
):
    rng = np.random.default_rng(seed)
    a, b = rng.choice(len(shares), rows, p=np.divide(shares, sum(shares))), rng.integers(2, size=rows)
    score = 1 / (1 + np.exp(-rng.normal(0.8 - 0.6 * a - 0.7 * b, 1.5)))
    table = pl.DataFrame(
        {
            "a": np.where(rng.random(rows) < 0.03, np.nan, a),
            "b": b,
            "score": score,
            "label": np.where(rng.random(rows) < blank * (1 - score), np.nan, rng.random(rows) < score),
            "weight": rng.uniform(0.5, 2, rows),
            "stratum": rng.integers(2, size=rows),
            "id": rng.integers(2 * rows, size=rows),
        }
    )
    options = {"sensitive_features": attributes, "constraints": constraints, **limits, **terms}
    try:
        policy = eh.fit_policy("score", "label", data=table, **options)
    except eh.InfeasibleError:
        return
    decision = policy.predict(table["score"], sensitive_features=table, control_features=table)
    report = eh.audit("d", y_true="label", data=table.with_columns(d=decision), **options)
    certified = {
        (result.attribute, result.kind) for result in policy.certificate.findings if result.certified
    }
    for limit in report.to_dict()["limits"]:
        if policy.certified or (limit["attribute"], limit["kind"].split("_")[1]) in certified:
            assert limit["verdict"] != "over"


@pytest.mark.parametrize("method", METHODS)
def test_outcomes_missing_by_score_are_not_accepted_as_random(people, method):
    scores, options = METHODS[method]
    options = {"constraints": "equal_opportunity", "max_gap": 0.2, "missing_outcomes": "random", **options}

    def run_fit(rows):
        return eh.fit_policy(scores, "label", sensitive_features="a0", data=rows, **options)

    with raises_input_error("missing_outcomes"):
        run_fit(mask_declined_outcomes(people, None))
    sampled = run_fit(mask_95_percent_of_outcomes(people, np.random.default_rng(0)))
    assert eh.Policy.from_dict(sampled.to_dict()).certificate.outcomes_missing_at_random


@pytest.mark.slow
def test_predictive_parity_is_certified_from_the_outcomes_of_the_approved():
    def mask_declined_outcomes(sample, rng):
        return sample.with_columns(label=pl.when(pl.col("score") >= 0.5).then("label"))

    options = {"constraints": "predictive_parity", "max_gap": 0.04}
    shares = Trials(
        simulate_population(size=30_000), ["a0"], 40_000, options, transform_sample=mask_declined_outcomes
    ).run_fits(100)
    assert shares["certified"] >= 0.9
    assert shares["false certificate"] <= 0.05


def test_a_reference_without_a_ratio_is_rejected(people):
    with raises_input_error("min_ratio"):
        eh.fit_policy("score", "label", sensitive_features="a0", data=people, reference=0)


def test_a_fixed_rate_of_tied_scores_is_not_filled_with_a_small_group(adult):
    rows = adult.with_columns(pl.col("score").round(1))
    limit = {"min_ratio": 0.8, "reference": "White"}
    policy = eh.fit_policy(
        "score", "label", sensitive_features="race", data=rows, selection_rate=0.2, **limit
    )
    rates = rows.with_columns(d=predict_decisions(policy, rows)).group_by("race").agg(pl.mean("d"))["d"]
    assert rates.max() < 0.35
    assert 0.18 < policy.summary["after"]["selection_rate"] <= 0.2


def test_asking_for_more_of_tied_scores_never_selects_fewer(adult):
    rows = adult.with_columns(pl.col("score").round(1))
    policies = [
        eh.fit_policy("score", "label", sensitive_features="race", data=rows, selection_rate=share)
        for share in (0.1, 0.2, 0.25, 0.3, 0.4)
    ]
    selected = [policy.summary["after"]["selection_rate"] for policy in policies]
    assert selected == sorted(selected)


@pytest.mark.parametrize(("attribute", "rows"), [("sex", 20_000), ("race", 48_842)])
def test_a_undersized_cell_in_a_stratum_that_selects_nobody_still_has_a_threshold(adult, attribute, rows):
    table = adult[:rows]
    policy = eh.fit_policy(
        "score", "label", sensitive_features=attribute, control_features="education", data=table
    )
    cells = table.select(attribute, "education").unique()
    for score, decision in ((0.0, 0), (1.0, 1)):
        result = policy.predict(np.full(len(cells), score), sensitive_features=cells, control_features=cells)
        assert (result == decision).all()


def test_a_large_group_with_few_rows_in_a_survey_is_not_excluded(adult):
    black = adult.filter(race="Black")
    survey = pl.concat(
        [adult.filter(race="White").with_columns(w=1.0), black[:600].with_columns(w=len(black) / 600)]
    )
    options = {"sensitive_features": "race", "sample_weight": "w", "exclude_small": True, "data": survey}
    assert (
        eh.audit("score", threshold=0.5, max_gap=0.05, **options).to_dict()["limits"][0]["verdict"] == "over"
    )
    assert eh.fit_policy("score", "label", max_gap=0.1, **options).certificate["race"].excluded == ()


def test_a_rate_that_one_of_two_groups_lacks_is_not_called_equal(people):
    rows = people.with_columns(a0=np.arange(len(people)) % 2)
    rows = rows.with_columns(label=pl.when(pl.col("a0") == 0).then("label"))
    options = {"constraints": "equal_opportunity", "missing_outcomes": "random"}
    finding = eh.fit_policy("score", "label", sensitive_features="a0", data=rows, **options).certificate["a0"]
    assert not finding.certified
    assert (finding.measured, finding.blockers[0].cause) == (False, "unmeasured_groups")


def test_a_tie_of_positive_outcomes_causes_a_bounded_shortfall():
    # The tie at 0.5 does better than the scores above it, and only one group has it.
    rng = np.random.default_rng(0)
    group = np.arange(10_000) % 2
    scores = np.where((group == 0) & (rng.random(10_000) < 0.24), 0.5, rng.beta(2, 4, 10_000))
    y = rng.random(10_000) < np.where(np.abs(scores - 0.5) < 0.01, 0.95, scores)
    for share in (0.18, 0.2, 0.22, 0.25):
        policy = eh.fit_policy(scores, y, sensitive_features=group, selection_rate=share)
        assert share - 0.12 < policy.summary["after"]["selection_rate"] <= share + 1e-4


@pytest.mark.parametrize("share", [0.19, 0.2, 0.21, 0.22])
def test_a_shortfall_due_to_a_tie_is_not_infeasible(share):
    rng = np.random.default_rng(2)
    group = np.arange(10_000) % 2
    scores = np.where((group == 0) & (rng.random(10_000) < 0.4), 0.5, rng.beta(2, 4, 10_000))
    y = rng.random(10_000) < np.where(np.abs(scores - 0.5) < 0.01, 0.5, scores)
    policy = eh.fit_policy(scores, y, sensitive_features=group, selection_rate=share)
    selected = policy.predict(scores, sensitive_features=group) == 1
    assert 0.1 < selected.mean() <= share and y[selected].mean() > 0.55
