import duckdb
import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

import evenhand as eh
from evenhand.privacy import RandomizedResponse
from evenhand.stats.assumptions import WEIGHTED_ASSUMPTION
from experiments.comparison import has_false_discovery, is_change_covered
from experiments.populations import ADULT_FEATURES, simulate_population
from experiments.probabilities import COLUMNS, LENDERS
from tests.assertions import raises_input_error
from tests.comparison.helpers import compute_width, evaluate_candidate, get_parity_gap, run_comparison


def test_alternative_narrows_a_gap_within_the_tolerance_and_widens_none(sample):
    result = run_comparison(sample, "fairer", "trade", "costly", "same", groups=["a0", "a1"])
    assert result.alternatives == ["fairer"]
    assert {name: item["verdict"] for name, item in result.to_dict()["candidates"].items()} == {
        "fairer": "alternative",
        "trade": "widens_a_gap",
        "costly": "too_costly",
        "same": "no_gap_narrowed",
    }


@pytest.mark.parametrize("options", [{}, {"adverse": True}, {"reference": 1}, {"sample_weight": "weight"}])
def test_statistics_equal_those_of_an_audit_at_the_matched_threshold(sample, options):
    actual = evaluate_candidate(sample, **options)
    if "sample_weight" not in options:
        assert actual["gain"] == pytest.approx(actual["lose"])
    for model, score, threshold in (("today", "score", 0.5), ("candidate", "fairer", actual["threshold"])):
        audit = eh.audit(
            score, y_true="label", sensitive_features="a0", threshold=threshold, data=sample, **options
        )
        audited, changes = audit.to_dict()["attributes"]["a0"], actual["attributes"]["a0"]
        tolerance = 1e-3 if "sample_weight" in options else 1e-12  # with weights, the last person is split
        assert actual["accuracy"][model] == pytest.approx(audit.to_dict()["accuracy"]["value"], abs=tolerance)
        assert changes["lowest_impact_ratio"][model] == pytest.approx(
            audited["lowest_impact_ratio"]["value"], abs=tolerance
        )
        for rate, gap in changes["gaps"].items():
            assert gap[model] == pytest.approx(audited["gaps"][rate]["value"], abs=tolerance)


@pytest.mark.parametrize(("adverse", "gains"), [(False, "F"), (True, "M")])
def test_ties_are_split_and_gains_refer_to_the_favorable_decision(adverse, gains):
    models = {"today": [0.1, 0.1, 0.9, 0.9], "flat": [7, 7, 7, 7]}
    result = eh.compare(models, [0, 1, 0, 1], sensitive_features={"sex": list("FFMM")}, adverse=adverse)
    actual = result.to_dict()["candidates"]["flat"]
    assert (actual["share_at_threshold"], actual["people_at_threshold"]) == (0.5, 4)
    assert {name: (g["gain"], g["lose"]) for name, g in actual["attributes"]["sex"]["groups"].items()} == {
        name: (1, 0) if name == gains else (0, 1) for name in "FM"
    }
    assert result.alternatives == []


@pytest.mark.slow
def test_equivalent_candidates_are_rarely_alternatives():
    rng = np.random.default_rng(0)
    assert np.mean([has_false_discovery(rng, rows=1000) for _ in range(40)]) <= 0.05


@pytest.mark.slow
def test_interval_covers_the_true_change():
    rng = np.random.default_rng(0)
    assert np.mean([is_change_covered(rng, rows=2000) for _ in range(150)]) >= 0.93


def test_counts_increase_the_sample_size_but_duplicates_do_not(sample):
    rows = sample[:4000].with_row_index("id").with_columns(n=3)
    tripled, single_width = pl.concat([rows] * 3), compute_width(get_parity_gap(evaluate_candidate(rows)))
    assert compute_width(get_parity_gap(evaluate_candidate(tripled, person="id"))) == pytest.approx(
        single_width, rel=0.1
    )
    assert compute_width(get_parity_gap(evaluate_candidate(rows, counts="n"))) == pytest.approx(
        compute_width(get_parity_gap(evaluate_candidate(tripled))), rel=0.1
    )
    assert compute_width(get_parity_gap(evaluate_candidate(tripled))) < 0.7 * single_width


def test_missing_outcomes_widen_the_accuracy_interval_but_not_that_of_parity(sample):
    accepted = sample.with_columns(label=pl.when(pl.col("score") >= 0.5).then("label"))
    complete, actual = evaluate_candidate(sample), evaluate_candidate(accepted)
    assert get_parity_gap(actual)["change"] == pytest.approx(get_parity_gap(complete)["change"])
    assert actual["verdict"] == "cost_undecided"
    for get_change in (
        lambda c: c["accuracy"],
        lambda c: c["attributes"]["a0"]["gaps"]["true_positive_rate"],
    ):
        assert get_change(actual)["change"]["value"] is None
        assert (
            get_change(actual)["change"]["low"]
            < get_change(complete)["change"]["value"]
            < get_change(actual)["change"]["high"]
        )
    with raises_input_error("missing_outcomes"):
        evaluate_candidate(accepted, missing_outcomes="random")


def test_outcomes_for_a_random_half_are_enough(sample):
    half = sample.with_columns(label=pl.when(pl.int_range(pl.len()) % 2 == 0).then("label"))
    assert evaluate_candidate(half, missing_outcomes="random")["verdict"] == "alternative"


def test_randomized_reports_give_the_change_in_the_true_gap(sample):
    scheme = {"a0": RandomizedResponse([0, 1], 1.5)}
    reports = sample.with_columns(a0=scheme["a0"].randomize(sample["a0"], rng=np.random.default_rng(0)))
    truth, actual = (
        get_parity_gap(evaluate_candidate(sample)),
        get_parity_gap(evaluate_candidate(reports, scheme=scheme)),
    )
    assert actual["change"]["low"] < truth["change"]["value"] < actual["change"]["high"] < 0
    assert compute_width(actual) > compute_width(truth)


def test_undersized_groups_and_nonresponses_are_listed_but_set_no_gap(sample):
    row = pl.int_range(pl.len())
    group = pl.when(row < 3).then(pl.lit("rare")).when(row < 300).then(pl.lit("Prefer not to say"))
    result = run_comparison(sample.with_columns(a0=group.otherwise(pl.col("a0").cast(str))), "fairer")
    assert result.alternatives == ["fairer"]
    assert "rare (a0)" in " ".join(result.to_text().split())
    assert result.to_dict()["candidates"]["fairer"]["attributes"]["a0"]["unknown"] == 297


def test_row_with_one_missing_score_is_excluded_for_every_model(sample):
    incomplete_rows = sample.with_columns(same=pl.when(pl.int_range(pl.len()) >= 100).then("same"))
    actual, expected = (
        run_comparison(rows, "fairer", "same", missing_predictions="random").to_dict()
        for rows in (incomplete_rows, sample[100:])
    )
    assert actual["candidates"] == expected["candidates"]
    assert "same lacks 100" in actual["notes"][0]
    with raises_input_error("scores", "same"):
        run_comparison(
            sample.with_columns(same=pl.when(pl.col("score") < 0.9).then("same")), "fairer", "same"
        )


@pytest.mark.slow
def test_results_do_not_depend_on_engine_or_row_order(sample):
    rows = sample[:3000]
    expected, *others = (
        run_comparison(item, "fairer", features=["proxy0"]).to_dict()
        for item in (rows, rows.reverse(), rows.lazy(), rows.to_pandas(), duckdb.from_arrow(rows.to_arrow()))
    )
    assert all(other == expected for other in others)


def test_scorecards_are_evaluated_on_held_out_people():
    # Features of pure noise can close a gap only on the rows that they were fitted to.
    rows, rng = simulate_population(size=1500), np.random.default_rng(0)
    rows = rows.with_row_index("id").with_columns(**{f"x{k}": rng.normal(size=1500) for k in range(20)})
    result = run_comparison(
        pl.concat([rows] * 2), features=[f"x{k}" for k in range(20)], person="id", tolerance=0.5
    )
    actual = result.to_dict()["candidates"]["scorecard 85%"]
    assert 800 < actual["people"] < 1000
    assert actual["verdict"] == "no_gap_narrowed"


@pytest.mark.slow
def test_on_adult_a_scorecard_removes_a_third_of_the_gap_within_a_point(adult):
    result = run_comparison(adult, groups=["sex"], features=ADULT_FEATURES)
    best = result.alternatives[0]
    gap = result.to_dict()["candidates"][best]["attributes"]["sex"]["gaps"]["selection_rate"]
    assert gap["candidate"] < 2 / 3 * gap["today"]
    decided = eh.Policy.from_dict(result.policies[best].to_dict()).predict(adult["score"], features=adult)
    assert decided.mean() == pytest.approx((adult["score"] >= 0.5).mean(), abs=0.005)


@pytest.mark.parametrize(
    ("models", "options", "parameter", "value"),
    [
        (["score"], {}, "features", ""),
        (["same", "score"], {}, "threshold", "same"),
        (["score", "same"], {"threshold": 57}, "threshold", 57),
        (["score", "fairer"], {"threshold": {"fairer": 57}}, "threshold", "fairer"),
        (["score", "same"], {"threshold": {"other": 0.5}}, "threshold", "other"),
        (["score", "same"], {"tolerance": 1}, "tolerance", ""),
        (["score", "empty"], {}, "scores", "empty"),
        (["score", "infinite"], {}, None, "infinite"),
        (["inverted", "score"], {}, "scores", ""),
        (["score", "same"], {"y": None}, "y", ""),
        (["score", "same"], {"y": "one"}, "y", ""),
        (["score", "same"], {"sensitive_features": "one"}, "sensitive_features", "one"),
        (["score"], {"features": ["a0"]}, None, "a0"),
    ],
)
def test_invalid_input_is_rejected(sample, models, options, parameter, value):
    rows = sample.with_columns(empty=np.nan, infinite=np.inf, one=1, inverted=1 - pl.col("score"))
    with raises_input_error(parameter, value):
        eh.compare(models, **{"y": "label", "sensitive_features": "a0", "data": rows} | options)


@pytest.mark.parametrize("form", ["decisions", "thresholds"])
def test_models_are_compared_at_their_own_thresholds(sample, form):
    rows = sample.with_columns(
        old=(pl.col("score") >= 0.8).cast(int), new=(pl.col("fairer") >= 0.5).cast(int)
    )
    models, options = ["old", "new"], {}
    if form == "thresholds":
        models, options = ["score", "fairer"], {"threshold": {"score": 0.8, "fairer": 0.5}}
    result = eh.compare(models, "label", sensitive_features="a0", data=rows, **options).to_dict()
    actual = result["candidates"][models[1]]
    old_accuracy, new_accuracy = ((rows[name] == rows["label"]).mean() for name in ("old", "new"))
    assert actual["accuracy"]["change"]["value"] == pytest.approx(new_accuracy - old_accuracy)
    assert actual["selection_rate"] == pytest.approx(
        {"today": rows["old"].mean(), "candidate": rows["new"].mean()}
    )
    # With fixed thresholds, the interval is that of a difference between paired proportions.
    differences = (rows["new"] == rows["label"]).cast(int) - (rows["old"] == rows["label"]).cast(int)
    assert compute_width(actual["accuracy"]) == pytest.approx(
        2 * 1.96 * differences.std() / len(rows) ** 0.5, rel=0.01
    )


def test_auc_equals_that_of_scikit_learn(sample):
    rows = sample.with_columns(pl.col("costly").round(1))
    auc = evaluate_candidate(rows, "costly", sample_weight="weight")["auc"]
    expected = [
        roc_auc_score(rows["label"], rows[name], sample_weight=rows["weight"]) for name in ("score", "costly")
    ]
    assert [auc["today"], auc["candidate"]] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("column", "assumption", "cause"),
    [("score", "missing_predictions", "missing_predictions"), ("a0", "missing_groups", "unknown_groups")],
)
def test_incomplete_rows_block_an_alternative_unless_stated_to_be_random(sample, column, assumption, cause):
    is_blank = (pl.col("score") < 0.3) & (pl.int_range(pl.len()) % 3 == 0)
    rows = sample.with_columns(pl.when(~is_blank).then(column))
    result = run_comparison(rows, "fairer")
    assert result.alternatives == []
    assert [item["cause"] for item in result.to_dict()["candidates"]["fairer"]["blockers"]] == [cause]
    stated = run_comparison(rows, "fairer", **{assumption: "random"})
    assert (stated.alternatives, stated.to_dict()["assumptions"]) == (["fairer"], {assumption: "random"})


def compare_with_unlabeled_rows(unlabeled_count, unlabeled_rates):
    """The candidate raises the selection rate of B from 40% to the 50% of A."""
    percentiles = np.arange(100)
    rates = {"A": (50, 50), "B": (40, 50), None: unlabeled_rates}
    old, new = (np.concatenate([percentiles < pair[index] for pair in rates.values()]) for index in (0, 1))
    return eh.compare(
        {"old": old.astype(int), "new": new.astype(int)},
        new,
        sensitive_features=[group for group in rates for _ in percentiles],
        counts=np.repeat([200, 200, unlabeled_count // 100], 100),
    )


def test_wholly_unlabeled_small_group_blocks_an_alternative():
    actual = compare_with_unlabeled_rows(400, (45, 10)).to_dict()["candidates"]["new"]
    assert (actual["verdict"], actual["blockers"][0]["cause"]) == ("no_gap_narrowed", "unknown_groups")


@pytest.mark.parametrize(("unlabeled_count", "expected"), [(100, False), (8000, True)])
def test_reliance_on_the_unknown_group_rule_is_reported(unlabeled_count, expected):
    result = compare_with_unlabeled_rows(unlabeled_count, (45, 50))
    assert result.alternatives == ["new"]
    assert result.to_dict()["candidates"]["new"]["relies_on_unknown_group_rule"] == expected
    assert ("unknown group" in result.verdicts()[0]) == expected


def test_gap_must_narrow_per_person():
    """The candidate selects 100 women who apply 30 times each, and rejects 300 women who apply once."""
    rows = pl.DataFrame(
        [(f"frequent {index % 100}", "F", 0, 1) for index in range(3000)]
        + [(f"F {index}", "F", 1, int(index >= 300)) for index in range(1000)]
        + [(f"M {index}", "M", 1, 1) for index in range(4000)]
        + [(f"rejected {sex} {index}", sex, 0, 0) for sex in "FM" for index in range(1000)],
        schema=["id", "sex", "old", "new"],
        orient="row",
    ).with_columns(label=pl.col("old") | pl.col("new"))
    arguments = {"y": "label", "sensitive_features": "sex", "data": rows}
    assert eh.compare(["old", "new"], **arguments).alternatives == ["new"]
    actual = eh.compare(["old", "new"], person="id", **arguments).to_dict()["candidates"]["new"]
    assert (actual["verdict"], actual["blockers"][0]["cause"]) == ("no_gap_narrowed", "per_person")


def test_probabilities_need_accepted_assumptions_and_both_estimates():
    rng = np.random.default_rng(0)
    rows = next(iter(LENDERS.values())).simulate_population(rng, 40_000)
    rows = rows.with_columns(
        fairer=(pl.col("score") / (1 - pl.col("score"))).log() - 0.15 * pl.col("income"),
        similar=pl.col("score") + rng.normal(0, 0.02, len(rows)),
    )
    arguments = {
        "scores": ["score", "fairer", "similar"],
        "y": "repaid",
        "data": rows,
        "group_probabilities": COLUMNS,
    }
    blocked = eh.compare(**arguments).to_dict()
    assert blocked["alternatives"] == []
    assert blocked["candidates"]["fairer"]["blockers"] == [{"cause": "proxy_assumptions"}]
    result = eh.compare(**arguments, accept_proxy_assumptions=True)
    assert result.alternatives == ["fairer"]
    change = result.to_dict()["candidates"]["fairer"]["attributes"]["race"]["gaps"]["selection_rate"][
        "change"
    ]
    assert change["low"] < change["value"] < change["weighted"] < change["high"] < 0
    assert WEIGHTED_ASSUMPTION in " ".join(result.to_text().split())


def test_gap_must_narrow_within_areas():
    """The candidate favors areas with many people of group B, but within each area it penalizes B."""
    rng, size = np.random.default_rng(0), 60_000
    area = rng.integers(40, size=size)
    is_b = rng.random(size) < (area_share := 0.1 + 0.8 * area / 39)
    odds = area_share / (1 - area_share) * np.exp(rng.normal(np.where(is_b, 1, -1), 2**0.5))
    merit = rng.normal(size=size) - 1.5 * is_b
    models = {"old": merit, "new": merit - 0.6 * is_b + 2 * area_share}
    arguments = {
        "y": merit + rng.normal(size=size) > -0.75,
        "group_probabilities": {"race": {"A": 1 / (1 + odds), "B": odds / (1 + odds)}},
        "threshold": -0.75,
        "tolerance": 0.5,
        "accept_proxy_assumptions": True,
    }
    assert eh.compare(models, **arguments).alternatives == ["new"]
    actual = eh.compare(models, geography=area, **arguments).to_dict()["candidates"]["new"]
    assert actual["attributes"]["race"]["within_area_gaps"]["selection_rate"]["change"]["high"] > 0
    assert (actual["verdict"], actual["blockers"][0]["cause"]) == ("no_gap_narrowed", "within_area")
