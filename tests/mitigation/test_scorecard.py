import duckdb
import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.privacy import GaussianNoise, RandomizedResponse
from experiments.populations import simulate_population
from tests.assertions import raises_input_error


@pytest.fixture(scope="module")
def people():
    rows = simulate_population((2, 3), size=40_000)
    rng = np.random.default_rng(3)
    evidence = rng.normal(2.0 * rows["a0"].to_numpy() - 1, 1)
    return rows.with_columns(
        chance=1 / (1 + np.exp(-2 * evidence)),
        job=pl.when(pl.Series(rng.random(len(rows)) < 0.9)).then(pl.format("job {}", "proxy1")),
        gappy=pl.when(pl.Series(evidence < 0)).then(pl.Series(rng.random(len(rows)))),
        noise=rng.integers(3, size=len(rows)),
    )


def fit_scorecard(rows, features, groups=("a0",), **options):
    return eh.fit_policy(
        "score", "label", sensitive_features=list(groups), features=features, data=rows, **options
    )


def compute_gap(policy, rows, group="a0", among=True):
    decided = rows.with_columns(decision=policy.predict(rows["score"], features=rows)).filter(among)
    return np.ptp(decided.group_by(group).agg(pl.mean("decision"))["decision"].to_numpy())


@pytest.mark.parametrize("feature", ["chance", "gappy", "proxy0"])
def test_probabilities_missing_values_and_codes_all_close_the_gap(people, feature):
    policy = fit_scorecard(people, [feature], confidence=None)
    assert 0.045 < compute_gap(policy, people) <= 0.05
    assert compute_gap(policy, people) == pytest.approx(policy.certificate["a0"].value)
    assert not policy.reads_attributes


def test_it_comes_close_to_the_best_rule_on_one_binary_feature(people):
    rows = people[:3000]
    sides = [rows.filter(pl.col("proxy0") == side).sort("score", descending=True) for side in (0, 1)]
    gap_coefficients = 1 / (rows["a0"] == 0).sum(), -1 / (rows["a0"] == 1).sum()
    gains, gaps = (
        np.add.outer(*(np.cumsum(np.append(0, amount(side))) for side in sides))
        for amount in (lambda side: 2 * side["label"] - 1, lambda side: np.take(gap_coefficients, side["a0"]))
    )
    decision = fit_scorecard(rows, ["proxy0"], confidence=None).predict(rows["score"], features=rows)
    assert decision @ (2 * rows["label"].to_numpy() - 1) >= gains[np.abs(gaps) <= 0.05].max() - 0.005 * len(
        rows
    )


def test_several_attributes_and_many_groups(people):
    policy = fit_scorecard(people, ["chance", "job"], ["a0", "a1"], max_gap=0.1)
    assert policy.certified
    assert max(compute_gap(policy, people, "a0"), compute_gap(policy, people, "a1")) <= 0.1


@pytest.mark.parametrize(
    ("constraints", "outcomes"), [("equal_opportunity", [1]), ("equalized_odds", [0, 1])]
)
def test_error_rates_are_constrained(people, constraints, outcomes):
    policy = fit_scorecard(people, ["chance", "proxy0"], constraints=constraints, confidence=None)
    assert (
        0.04
        < max(compute_gap(policy, people, among=pl.col("label") == outcome) for outcome in outcomes)
        <= 0.05
    )


def test_an_adverse_ratio_and_a_budget_use_the_favorable_side(people):
    policy = fit_scorecard(
        people, ["chance"], min_ratio=0.8, max_selection_rate=0.3, adverse=True, confidence=None
    )
    favored = 1 - policy.predict(people["score"], features=people)
    rates = np.bincount(people["a0"], favored) / np.bincount(people["a0"])
    assert 0.28 < favored.mean() <= 0.3
    assert rates.min() / rates.max() >= 0.8


@pytest.mark.parametrize("mechanism", [RandomizedResponse([0, 1], 1.5), GaussianNoise([0, 1], sigma=0.7)])
def test_reports_limit_the_true_gap(people, mechanism):
    reports = people.with_columns(
        a0_randomized=mechanism.randomize(people["a0"], rng=np.random.default_rng(0))
    ).drop("a0")
    policy = fit_scorecard(reports, ["chance"], scheme={"a0": mechanism}, max_gap=0.08)
    assert policy.certified
    assert 0.02 < compute_gap(policy, people) <= 0.08


def test_row_order_counts_and_lazy_frames_give_the_same_fit(people):
    rows = people[:6000].with_columns(count=1 + np.arange(6000) % 2)
    repeated = rows[np.repeat(np.arange(6000), rows["count"])].reverse()
    first, second = (
        fit_scorecard(rows, ["chance", "job"], counts="count"),
        fit_scorecard(repeated.lazy(), ["chance", "job"]),
    )
    assert (first.rule, first.certificate) == (second.rule, second.certificate)


def test_a_saved_scorecard_round_trips_and_gives_reasons(people, tmp_path):
    policy = fit_scorecard(people[:8000], ["chance", "job"])
    policy.save(tmp_path / "policy.json")
    loaded = eh.Policy.load(tmp_path / "policy.json")
    assert loaded == policy
    (reason,) = loaded.explain([0.99], features={"chance": [None], "job": ["job 1"]})
    assert reason.startswith("Selected")
    assert "job" not in reason
    assert any("job 1" in text for text in loaded.explain(people["score"], features=people))


def test_uninformative_features_report_the_closest_limit(people):
    with pytest.raises(eh.InfeasibleError, match="Features") as error:
        fit_scorecard(
            people[:8000].with_columns(pl.col("score").round(1)), ["noise"], max_gap=0.01, confidence=None
        )
    assert 0.01 < error.value.closest < 0.35


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        ("a0", "sensitive"),
        ("A0", "sensitive"),
        ("renamed", "sensitive"),
        ("a1_randomized", "randomized"),
        ("label", "outcome"),
    ],
)
def test_a_sensitive_column_is_rejected_as_a_feature(people, feature, message):
    rows = people.with_columns(A0="noise", renamed=pl.format("sex {}", "a0"), a1_randomized="a1")
    with raises_input_error(None, feature, message):
        fit_scorecard(rows, ["chance", feature])


def evaluate_in_duckdb(policy, rows):
    return duckdb.from_arrow(rows.to_arrow()).select(policy.to_sql("duckdb")).fetchnumpy().popitem()[1]


@pytest.mark.parametrize("adverse", [False, True])
def test_level_up_keeps_favorable_decisions_in_python_and_sql(people, adverse):
    policy = fit_scorecard(
        people[:9000], ["chance"], level_up=True, threshold=0.6, adverse=adverse, max_gap=0.1
    )
    policy = eh.Policy.from_dict(policy.to_dict())
    decision = policy.predict(people["score"], features=people)
    assert set(decision - (people["score"] >= 0.6).to_numpy()) == ({0, -1} if adverse else {0, 1})
    assert policy.certified
    assert compute_gap(policy, people) <= 0.1
    assert (evaluate_in_duckdb(policy, people) == decision).all()


def test_a_category_in_another_case_keeps_its_points(people):
    policy = fit_scorecard(people[:9000], ["job"], ["a1"], max_gap=0.1)
    upper_case = people.with_columns(pl.col("job").str.to_uppercase() + " ")
    decision = policy.predict(people["score"], features=people)
    assert (policy.predict(people["score"], features=upper_case) == decision).all()
    assert (evaluate_in_duckdb(policy, upper_case) == decision).all()


@pytest.mark.slow
def test_the_certified_gap_is_not_biased_by_how_rows_are_split(people):
    rng = np.random.default_rng(0)
    policies = [
        fit_scorecard(people[rng.integers(len(people), size=4000)], ["proxy0"], max_gap=0.08)
        for _ in range(60)
    ]
    errors = [compute_gap(policy, people) - policy.certificate["a0"].value for policy in policies]
    assert abs(np.mean(errors)) < 3 * np.std(errors) / np.sqrt(len(errors))


@pytest.mark.slow
@pytest.mark.parametrize(
    "rescale",
    [
        lambda s: s / (1 - s),
        lambda s: s**40,
        lambda s: np.append(999_999, 300 + 550 * s[1:]),
        lambda s: 1e6 + s,
    ],
    ids=["odds", "crowded", "outlier", "offset"],
)
def test_the_scale_of_scores_hardly_matters(people, rescale):
    rows = people[:15_000]
    rescaled = rows.with_columns(score=rescale(rows["score"].to_numpy()))
    options = {"confidence": None, "keep_values": {"score": [999_999]}}
    reference, policy = (
        eh.Policy.from_dict(fit_scorecard(r, ["chance"], **options).to_dict()) for r in (rows, rescaled)
    )
    decision = policy.predict(rescaled["score"], features=rows)
    assert np.mean(decision == rows["label"].to_numpy()) > reference.summary["after"]["accuracy"] - 0.005
    assert compute_gap(policy, rescaled) <= 0.05
    applied = policy.apply(duckdb.from_arrow(rescaled.to_arrow())).pl()
    assert applied["decision"].to_list() == decision.tolist()
    assert applied["reason"].to_list() == policy.explain(rescaled["score"], features=rows)


@pytest.mark.parametrize("fitted", [("No", "Yes"), ("F", "T"), (False, True), ("False", "True")])
@pytest.mark.parametrize("applied", [("no", "yes"), (False, True), (0, 1), (0.0, 1.0)])
def test_a_boolean_feature_matches_in_every_representation(people, fitted, applied):
    first, second = (
        people[:3000].with_columns(flag=np.array(labels)[people["proxy0"][:3000]])
        for labels in (fitted, applied)
    )
    policy = fit_scorecard(first, ["flag"], confidence=None)
    decision = policy.predict(first["score"], features=first)
    assert (policy.predict(first["score"], features=second) == decision).all()
    assert (evaluate_in_duckdb(policy, second) == decision).all()


def test_a_blind_classifier_rejects_a_dummy_of_the_group(people):
    from sklearn.linear_model import LogisticRegression

    X = people[:2000].select("chance", "score", second=pl.col("a0") == 1)
    with raises_input_error(None, "second"):
        eh.FairClassifier(LogisticRegression(), blind=True, features=["chance"]).fit(
            X, people["label"][:2000], sensitive_features=people["a0"][:2000]
        )


@pytest.mark.parametrize("score", [0.1, 0.5, 0.9])
def test_one_person_of_a_third_group_is_reported_and_does_not_affect_the_rule(people, score):
    rows = people[:6000]
    extra_row = rows[:1].with_columns(a0=pl.lit(9, rows["a0"].dtype), score=score)
    policy = fit_scorecard(pl.concat([rows, extra_row]), ["proxy0"], max_gap=0.1)
    assert (policy.certified, policy.certificate["a0"].tiny) == (False, ("9",))
    assert policy.rule == fit_scorecard(rows, ["proxy0"], max_gap=0.1).rule
