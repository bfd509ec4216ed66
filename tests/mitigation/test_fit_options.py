"""The guarantee of each option of `fit_policy`, checked on the policy's actual decisions."""

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from experiments.populations import simulate_population


@pytest.fixture(scope="module")
def people():
    return simulate_population((2, 3), size=12_000)


def fit_and_predict(rows, groups=("a0",), **options):
    policy = eh.fit_policy("score", "label", sensitive_features=list(groups), data=rows, **options)
    return policy, rows.with_columns(decision=policy.predict(rows["score"], sensitive_features=rows))


def compute_rates(decided, *groups):
    return decided.group_by(groups).agg(pl.col("decision").mean()).sort(groups)["decision"].to_numpy()


def test_each_attribute_has_its_own_limit_and_cells_the_loosest(people):
    policy, decided = fit_and_predict(people, ["a0", "a1"], max_gap={"a0": 0.02, "a1": 0.06}, confidence=None)
    for groups, limit in ((["a0"], 0.02), (["a1"], 0.06), (["a0", "a1"], 0.06)):
        assert np.ptp(compute_rates(decided, *groups)) == pytest.approx(
            policy.certificate[" x ".join(groups)].value
        )
        assert np.ptp(compute_rates(decided, *groups)) <= limit
    _, unconstrained = fit_and_predict(
        people, ["a0", "a1"], max_gap={"a0": 0.02, "a1": 0.06}, confidence=None, intersections=False
    )
    assert np.ptp(compute_rates(unconstrained, "a0", "a1")) > 0.06


def test_intersections_are_certified_only_on_request(people):
    assert fit_and_predict(people, ["a0", "a1"], max_gap=0.1)[0].certificate["a0 x a1"].bound is None
    finding = fit_and_predict(people, ["a0", "a1"], max_gap=0.1, intersections=True)[0].certificate["a0 x a1"]
    assert finding.certified
    assert finding.value < finding.bound <= 0.1


def test_a_gap_and_a_ratio_both_hold(people):
    policy, decided = fit_and_predict(people, max_gap=0.1, min_ratio=0.9)
    assert list(policy.certificate) == ["a0", "a0 (ratio)"]
    assert policy.certified
    assert compute_rates(decided, "a0").min() / compute_rates(decided, "a0").max() > 0.9


@pytest.mark.parametrize("adverse", [False, True])
def test_level_up_keeps_favorable_decisions_on_new_rows(people, adverse):
    policy, _ = fit_and_predict(people, level_up=True, threshold=0.6, adverse=adverse)
    scores, groups = np.tile(np.linspace(0, 1, 1001), 3), np.repeat(np.array([0, 1, None]), 1001)
    change = policy.predict(scores, sensitive_features=groups) - (scores >= 0.6)
    assert set(change) == ({0, -1} if adverse else {0, 1})
    assert policy.summary["lost"] == 0 < policy.summary["gained"]


@pytest.mark.parametrize("adverse", [False, True])
def test_the_budget_counts_favorable_decisions(people, adverse):
    _, decided = fit_and_predict(people, max_selection_rate=0.2, adverse=adverse)
    assert 0.19 < (decided["decision"] != adverse).mean() <= 0.2


def test_a_budget_below_the_current_rate_conflicts_with_level_up(people):
    with pytest.raises(eh.InfeasibleError, match="level_up"):
        fit_and_predict(people, max_selection_rate=0.1, level_up=True)


@pytest.mark.parametrize("options", [{"constraints": "equal_opportunity"}, {"min_ratio": 0.9}])
def test_an_adverse_outcome_is_symmetric_to_a_favorable_one(people, options):
    mirrored = people.with_columns(score=1 - pl.col("score"), label=1 - pl.col("label"))
    favorable = fit_and_predict(people[:4000], confidence=None, **options)[1]
    adverse = fit_and_predict(mirrored[:4000], confidence=None, adverse=True, **options)[1]
    assert (favorable["decision"] == favorable["label"]).sum() == (
        adverse["decision"] == adverse["label"]
    ).sum()
    assert compute_rates(favorable, "a0") == pytest.approx(1 - compute_rates(adverse, "a0"), abs=0.002)


@pytest.mark.slow
@pytest.mark.parametrize(
    "rescale",
    [
        lambda s: 300 + 550 * s,
        lambda s: 1e6 + s,
        lambda s: np.log(s / (1 - s)),
        lambda s: s**150,
        lambda s: 1 - (1 - s) ** 8,
    ],
    ids=["points", "offset", "log-odds", "crowded at 0", "crowded at 1"],
)
def test_the_scale_of_scores_hardly_matters(people, rescale):
    rescaled = people.with_columns(score=rescale(people["score"].to_numpy()))
    (_, reference), (policy, decided) = (
        fit_and_predict(people, confidence=None),
        fit_and_predict(rescaled, confidence=None),
    )
    accuracy = (decided["decision"] == decided["label"]).mean()
    assert accuracy == pytest.approx((reference["decision"] == reference["label"]).mean(), abs=0.001)
    assert accuracy == pytest.approx(policy.summary["after"]["accuracy"])
    assert np.ptp(compute_rates(decided, "a0")) <= 0.05


def test_without_outcomes_scores_are_read_as_probabilities(people):
    policy = eh.fit_policy(people["score"], sensitive_features=people["a0"])
    decision = policy.predict(people["score"], sensitive_features=people["a0"])
    assert policy.certified
    assert (
        np.mean(decision == people["label"].to_numpy())
        > fit_and_predict(people)[0].summary["after"]["accuracy"] - 0.005
    )


def test_counts_and_row_order_change_nothing(people):
    rows = people[:6000].with_columns(count=np.arange(6000) % 3)
    repeated = rows[np.repeat(np.arange(6000), rows["count"])].sample(fraction=1, shuffle=True, seed=0)
    first, second = fit_and_predict(rows, counts="count")[0], fit_and_predict(repeated)[0]
    assert (first.rule, first.certificate) == (second.rule, second.certificate)


def test_many_unknowns_are_one_more_limited_group(people):
    rows = people.with_columns(a0=pl.when(pl.col("a1") < 2).then("a0"))
    policy, decided = fit_and_predict(rows)
    assert len(compute_rates(decided, "a0")) == 3
    assert np.ptp(compute_rates(decided, "a0")) <= 0.05
    assert policy.certificate["a0"].unknown_share == pytest.approx((people["a1"] == 2).mean())


@pytest.mark.parametrize("unknowns", [0, 7])
def test_few_unknowns_get_the_threshold_of_the_overall_rate(people, unknowns):
    policy, decided = fit_and_predict(
        people.with_columns(a0=pl.when(pl.int_range(pl.len()) >= unknowns).then("a0"))
    )
    as_unknown = policy.predict(people["score"], sensitive_features=[None] * len(people))
    assert policy.certified
    assert as_unknown.mean() == pytest.approx(decided["decision"].mean(), abs=0.001)


def test_rows_without_a_score_are_skipped_and_those_without_an_outcome_are_not():
    policy = eh.fit_policy(
        [0.4, 0.1, 0.9, 0.6, None, 0.5], [1, 0, 1, 0, 1, None], sensitive_features=list("FFMMFM"), max_gap=0.2
    )
    assert [policy.summary[key] for key in ("rows", "skipped_rows", "missing_outcomes")] == [5, 1, 1]


def test_the_frontier_gives_the_fitted_policies(people):
    curve = eh.frontier("score", "label", sensitive_features="a0", data=people, limits=[0.1, 0.02])
    fitted = [
        fit_and_predict(people, max_gap=limit, confidence=None)[0].summary["after"]["accuracy"]
        for limit in (0.02, 0.1)
    ]
    assert [point["accuracy"] for point in curve.points] == pytest.approx(fitted)
    for point in curve.reject_option[::20]:
        decision = eh.reject_option(people["score"], people["a0"] == 1, point["theta"])
        assert point["gap"] == pytest.approx(
            np.ptp(compute_rates(people.with_columns(decision=decision), "a0")), abs=0.002
        )
    assert "reject option" in curve._repr_html_().lower()
