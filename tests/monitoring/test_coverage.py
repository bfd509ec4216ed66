import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.stats.assumptions import UNKNOWN_GROUP_ASSUMPTION
from tests.monitoring.helpers import IS_FEMALE, MONTH, run_in_sequence, run_monitor

IS_MARCH = MONTH == 3
IS_REFUSED = pl.col("decision") == 0


def make_blank(rows, column, condition):
    """Return the three fair months, with `column` null in the rows of March that meet `condition`."""
    return rows.filter(MONTH <= 3).with_columns(pl.when(~(IS_MARCH & condition)).then(column))


@pytest.mark.parametrize(
    "limit", [{"max_gap": 0.05}, {"min_ratio": 0.9}, {"min_ratio": 0.9, "adverse": True}]
)
@pytest.mark.parametrize(
    ("column", "condition", "cause"),
    [
        ("sex", pl.lit(True), "low_coverage"),
        ("decision", pl.lit(True), "low_coverage"),
        ("sex", IS_FEMALE, "unmeasured_groups"),
        ("decision", IS_FEMALE, "unmeasured_groups"),
        ("decision", IS_FEMALE & IS_REFUSED & (pl.col("id") % 9 > 0), "missing_predictions"),
        ("decision", IS_FEMALE & (pl.col("id") % 30 > 0), "missing_predictions"),
        ("sex", IS_FEMALE & IS_REFUSED & (pl.col("id") % 2 > 0), "unknown_groups"),
    ],
)
def test_latest_period_with_blanks_is_unmonitored(rows, column, condition, cause, limit):
    rows = make_blank(rows, column, condition)
    for result in (
        run_monitor(rows, **limit),
        run_in_sequence([rows.filter(~IS_MARCH), rows.filter(IS_MARCH)], **limit),
    ):
        summary = result.to_dict()["limits"][0]
        assert result.unmonitored
        assert (summary["unwatched"], summary["unwatched_causes"]) == (["2024-03"], [cause])
        assert summary["latest_verdict"] != "within"
        assert "could not be monitored" in result.verdicts()[0]


@pytest.mark.parametrize(
    ("column", "assumption"), [("decision", "missing_predictions"), ("sex", "missing_groups")]
)
def test_stated_assumption_is_applied_and_recorded(rows, column, assumption):
    rows = make_blank(rows, column, IS_REFUSED & (pl.col("id") % 3 == 0))
    previous = run_monitor(rows)
    assert previous.unmonitored
    result = run_monitor(rows, resume=previous, **{assumption: "random"})
    assert not result.unmonitored
    assert run_monitor(rows, resume=result).to_dict()["assumptions"] == {assumption: "random"}
    assert "Stated assumptions" in result.build_document().method


def test_assumption_does_not_cover_a_group_without_any_decision(rows):
    assert run_monitor(make_blank(rows, "decision", IS_FEMALE), missing_predictions="random").unmonitored


def test_one_of_several_groups_losing_its_label_is_unmonitored(rows):
    rows = make_blank(rows, "race", pl.col("race") == "B").filter(pl.col("race").ne_missing("C"))
    rows = rows.with_columns(
        race=pl.when(pl.col("race") == "A", IS_FEMALE).then(pl.lit("D")).otherwise("race")
    )
    assert run_monitor(rows, sensitive_features="race").unmonitored


def test_wholly_unlabeled_small_group_is_unmonitored():
    """2% of the rows have no group, and are selected at 20% instead of 50%."""
    columns = {"sensitive_features": ["A", "A", "B", "B", None, None], "period": [1] * 6, "max_gap": 0.1}
    columns["counts"] = [4900] * 4 + [320, 80]
    result = eh.monitor([0, 1] * 3, **columns)
    limit = result.to_dict()["limits"][0]
    assert (result.unmonitored, limit["latest_verdict"]) == (True, "undecided")
    assert [item["cause"] for item in limit["blockers"]] == ["unknown_groups"]
    assert not eh.monitor([0, 1] * 3, missing_groups="random", **columns).unmonitored


@pytest.mark.parametrize(("unknown_count", "expected"), [(10, False), (2000, True)])
def test_reliance_on_the_unknown_group_rule_is_reported(unknown_count, expected):
    columns = {"sensitive_features": ["A", "A", "B", "B", None, None], "period": [1] * 6, "max_gap": 0.1}
    result = eh.monitor([0, 1] * 3, counts=[4900] * 4 + [unknown_count] * 2, **columns)
    assert result.to_dict()["limits"][0]["relies_on_unknown_group_rule"] == expected
    assert (UNKNOWN_GROUP_ASSUMPTION in str(result.build_document().verdicts[0])) == expected


@pytest.mark.parametrize("decision", [pl.lit(0), pl.lit(1), (pl.col("id") % 500 > 0).cast(int)])
def test_decisions_that_become_constant_are_unmonitored(rows, decision):
    result = run_monitor(rows.with_columns(decision=pl.when(MONTH > 1).then(decision).otherwise("decision")))
    assert (result.alarm, result.unmonitored) == (None, True)
    assert result.to_dict()["limits"][0]["unwatched_causes"] == ["constant_decisions"] * 5
    assert "are the same" in result.verdicts()[0]


def test_constant_decisions_of_a_few_rows_are_plausible(rows):
    few_rows = rows.filter(MONTH == 2, ~IS_REFUSED).head(10)
    assert not run_monitor(pl.concat([rows.filter(MONTH == 1), few_rows])).unmonitored


def test_period_in_which_one_group_has_the_rate_is_unmonitored(rows):
    rows = rows.filter(MONTH <= 3, ~(IS_MARCH & IS_FEMALE & (pl.col("label") == 1)))
    assert run_monitor(rows, y_true="label", constraints="equal_opportunity").unmonitored


def test_short_periods_are_checked_together(rows):
    is_small_group = pl.col("id") % 25 == 0
    rows = rows.filter(MONTH <= 2).with_columns(
        pl.when(~is_small_group).then("decision"),
        sex=pl.when(is_small_group).then(pl.lit("X")).otherwise("sex"),
    )
    assert run_monitor(rows, every="day").unmonitored


def test_earlier_unmonitored_period_is_reported_but_does_not_fail_the_run(rows):
    rows = rows.filter(MONTH <= 3).with_columns(pl.when(MONTH != 2).then("sex"))
    result = run_monitor(rows)
    assert not result.unmonitored
    assert "2024-02" in result.verdicts()[0]
    assert result.build_document().verdicts[0].severity == "inconclusive"


def test_missing_decisions_are_counted_by_group_and_survive_saving(rows, tmp_path):
    result = run_monitor(make_blank(rows, "decision", IS_FEMALE & IS_REFUSED))
    assert "18% of F, 0% of M" in " ".join(result.remarks())
    result.save(tmp_path / "state.json")
    loaded = eh.Watch.load(tmp_path / "state.json")
    assert loaded.unmonitored
    expected_count = len(rows.filter(IS_MARCH, IS_FEMALE, IS_REFUSED))
    assert loaded.to_dict()["attributes"]["sex"]["F"]["skipped_rows"] == [0, 0, expected_count]


def test_few_random_blanks_rarely_make_a_period_unmonitored():
    """Each of 200 periods has 2,000 rows, with 1% of decisions and 10% of groups missing at random."""
    rng, size = np.random.default_rng(0), 400_000
    decisions = np.where(rng.random(size) < 0.01, np.nan, rng.random(size) < 0.6)
    groups = rng.choice(["A", "B", "Unknown"], size, p=[0.72, 0.18, 0.1])
    result = eh.monitor(decisions, period=np.arange(size) // 2000, sensitive_features=groups, max_gap=0.05)
    assert len(result.to_dict()["limits"][0]["unwatched"]) <= 10


@pytest.mark.parametrize("is_respelled", [pl.lit(True), pl.col("id") % 200 > 0])
def test_respelled_reference_is_unmonitored(rows, is_respelled):
    is_changed = IS_MARCH & ~IS_FEMALE & is_respelled
    rows = rows.filter(MONTH <= 3).with_columns(sex=pl.when(is_changed).then(pl.lit("Man")).otherwise("sex"))
    result = run_monitor(rows, min_ratio=0.8, reference="M")
    assert result.unmonitored
    assert result.to_dict()["limits"][0]["unwatched"] == ["2024-03"]
    assert not run_monitor(rows, max_gap=0.05, reference="M").unmonitored


@pytest.mark.parametrize("weights", [{}, {"sample_weight": "weight"}])
def test_limit_exceeded_only_per_person_fails_the_run(rows, weights, tmp_path):
    """Rejected men reapply, which reduces their selection rate per row from 0.5 to women's 0.29."""
    rows = rows.filter(MONTH >= 4)
    rejected = rows.filter(~IS_FEMALE, IS_REFUSED)
    rows = pl.concat([rows, rejected, rejected.gather_every(2)])
    runs = [rows.filter(MONTH == 4), rows]
    run_in_sequence(runs, person="id", **weights).save(tmp_path / "state.json")
    result = eh.Watch.load(tmp_path / "state.json")
    assert (result.alarm, result.unmonitored) == (None, True)
    assert result.to_dict()["limits"][0]["per_person_alarm"] == "2024-04"
    assert result.build_document().verdicts[0].severity == "adverse"


def test_fair_reapplications_are_monitored(rows):
    rows = rows.filter(MONTH <= 3)
    result = run_monitor(pl.concat([rows, rows.filter(IS_REFUSED)]), person="id")
    assert (result.alarm, result.unmonitored) == (None, False)


@pytest.mark.parametrize("limit", [{"max_gap": 0.05}, {"min_ratio": 0.9}])
@pytest.mark.parametrize(
    ("condition", "assumption", "expected_causes"),
    [
        (pl.lit(True), "unknown", ["missing_outcomes"]),
        (pl.lit(True), "random", ["missing_outcomes"]),
        (IS_FEMALE & IS_REFUSED, "unknown", ["missing_outcomes"]),
        (pl.col("id") % 2 == 0, "unknown", ["missing_outcomes"]),
        (pl.col("id") % 2 == 0, "random", []),
        (pl.col("id") % 100 == 0, "unknown", []),
    ],
)
def test_missing_outcomes_under_an_error_rate_limit(rows, condition, assumption, expected_causes, limit):
    rows, options = make_blank(rows, "label", condition), {"y_true": "label", "missing_outcomes": assumption}
    result = run_monitor(rows, constraints="equal_opportunity", **options, **limit)
    assert result.to_dict()["limits"][0]["unwatched_causes"] == expected_causes
    assert result.unmonitored == ("could not be monitored" in result.summary()) == bool(expected_causes)
    assert not run_monitor(rows, **options, **limit).unmonitored


def test_few_rows_in_a_new_period_do_not_clear_the_status(rows):
    blank_rows = make_blank(rows, "decision", IS_FEMALE & IS_REFUSED)
    result = run_monitor(pl.concat([blank_rows, rows.filter(MONTH == 4).head(20)]))
    assert result.to_dict()["limits"][0]["unwatched"] == ["2024-03"]
    assert result.unmonitored
    assert "2024-03" in result.verdicts()[0]
