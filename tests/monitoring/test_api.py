import duckdb
import polars as pl
import pytest

import evenhand as eh
from tests.assertions import raises_input_error
from tests.monitoring.helpers import IS_FEMALE, MONTH, get_statistics, run_in_sequence, run_monitor


def get_alarm_pair(result):
    limit = result.to_dict()["limits"][0]
    return limit["low_group"], limit["high_group"]


def test_alarm_identifies_period_and_groups(rows):
    result = run_monitor(rows)
    assert result.alarm == "2024-04"
    assert get_alarm_pair(result) == ("F", "M")
    assert run_monitor(rows.filter(MONTH < 4)).alarm is None
    assert result.to_frame().filter("alarm")["period"].to_list() == ["2024-04"]


@pytest.mark.parametrize(
    "options",
    [
        {"max_gap": 0.05, "sample_weight": "weight"},
        {"min_ratio": 0.8, "adverse": True},
        {"min_ratio": 0.8, "sensitive_features": "race", "reference": "B", "exclude_small": True},
        {"max_gap": 0.05, "y_true": "label", "constraints": "equalized_odds"},
        {
            "max_gap": 0.05,
            "sensitive_features": ["sex", "age"],
            "bands": {"age": [40]},
            "intersections": True,
        },
        {"max_gap": 0.05, "sensitive_features": "race", "merge": {"race": {"Other": ["B", "C"]}}},
    ],
)
def test_period_estimates_and_verdicts_equal_those_of_an_audit(rows, options, tmp_path):
    options, path = {"sensitive_features": "sex"} | options, tmp_path / "state.json"
    run_monitor(rows.filter(MONTH < 5), **options).save(path)
    limits = run_monitor(rows.filter(MONTH == 5), resume=path, **options).to_dict()["limits"]
    audit_limits = eh.audit("decision", data=rows.filter(MONTH == 5), **options).to_dict()["limits"]
    for limit, expected in zip(limits, audit_limits, strict=True):
        assert limit["estimates"][-1] == pytest.approx(
            {key: expected[key] for key in ("value", "low", "high")}
        )
        assert limit["latest_verdict"] == expected["verdict"]


def test_ratio_uses_the_reference_and_the_favorable_decision(rows):
    assert run_monitor(rows, min_ratio=0.8).alarm == "2024-04"
    assert run_monitor(rows, min_ratio=0.8, reference="M").alarm == "2024-04"
    assert run_monitor(rows, min_ratio=0.8, reference="F").alarm is None
    assert get_alarm_pair(run_monitor(rows, min_ratio=0.8, adverse=True)) == ("M", "F")


def test_bare_array_is_the_only_attribute_of_the_policy(rows):
    policy = eh.fit_policy("score", "label", sensitive_features="sex", data=rows, max_gap=0.05)
    columns = {"period": rows["day"], "sensitive_features": rows["sex"].to_list()}
    result = eh.monitor(rows["decision"], every="month", policy=policy, **columns)
    assert get_statistics(result) == get_statistics(run_monitor(rows))


def test_policy_that_returns_scores_is_rejected(rows):
    policy = eh.fit_policy("score", method="quantiles", sensitive_features="sex", data=rows, max_gap=0.1)
    with raises_input_error("policy", "quantiles"):
        run_monitor(rows, policy=policy)


def test_stratified_scorecard_is_rejected(rows):
    options = {"features": ["weight"], "sensitive_features": "sex", "control_features": "race"}
    policy = eh.fit_policy("score", "label", data=rows, max_gap=0.2, confidence=None, **options)
    with raises_input_error("policy", "within strata"):
        run_monitor(rows, policy=policy)


def test_scorecard_requires_its_bands_again(rows):
    groups = {"sensitive_features": "age", "bands": {"age": [40]}}
    policy = eh.fit_policy("score", "label", features=["weight"], data=rows, max_gap=0.1, **groups)
    with raises_input_error("bands", "under 40"):
        run_monitor(rows, policy=policy, sensitive_features="age")
    expected = get_statistics(run_monitor(rows, max_gap=0.1, **groups))
    assert get_statistics(run_monitor(rows, policy=policy, **groups)) == expected


def test_scorecard_keeps_a_certified_nonresponse_group(rows):
    groups = {"sensitive_features": "race", "keep_groups": ["Prefer not to say"]}
    policy = eh.fit_policy("score", "label", features=["weight"], data=rows, max_gap=0.3, **groups)
    result = run_monitor(rows, policy=policy, sensitive_features="race")
    assert "Prefer not to say" in result.to_dict()["attributes"]["race"]


def test_policy_supplies_its_indicator_columns(rows):
    indicators = {f"band_{index}": (pl.col("id") % 3 == index).cast(int) for index in range(3)}
    rows = rows.with_columns(**indicators)
    policy = eh.fit_policy("score", "label", sensitive_features=list(indicators), data=rows, max_gap=0.1)
    result = eh.monitor("decision", period="day", every="month", policy=policy, data=rows)
    assert list(result.to_dict()["attributes"]) == ["band"]


def test_policy_supplies_limits_and_group_definitions(rows):
    options = {
        "sensitive_features": ["race", "age"],
        "min_ratio": {"race": 0.8},
        "max_gap": {"age": 0.1},
        "reference": {"race": "A"},
        "bands": {"age": [40]},
        "merge": {"race": {"Other": ["B", "C"]}},
        "keep_groups": ["Prefer not to say"],
    }
    policy = eh.fit_policy("score", "label", data=rows, **options)
    result = eh.monitor("decision", period="day", every="month", policy=policy, data=rows)
    assert get_statistics(result) == get_statistics(run_monitor(rows, **options))


@pytest.mark.parametrize(("assumption", "alarm"), [("unknown", "2024-04"), ("random", "2024-06")])
def test_late_outcomes_raise_the_alarm_on_arrival(rows, assumption, alarm):
    """Unknown outcomes revise their own period. Random ones are new evidence when they arrive."""
    options = {"y_true": "label", "constraints": "equal_opportunity", "missing_outcomes": assumption}
    pending_rows = rows.with_columns(pl.when(MONTH < 4).then("label"))
    assert run_monitor(pending_rows, **options).alarm is None
    assert run_monitor(rows.with_columns(label=pl.lit(None, pl.Int64)), **options).alarm is None
    assert run_monitor(rows, **options).alarm == "2024-04"
    assert run_in_sequence([pending_rows, rows], **options).alarm == alarm


def test_unevenly_missing_outcomes_raise_no_alarm(rows):
    is_missing = IS_FEMALE & (pl.col("label") == 1) & (pl.col("id") % 4 > 0)
    fair_rows = rows.filter(MONTH < 4).with_columns(pl.when(~is_missing).then("label"))
    options = {"y_true": "label", "constraints": "predictive_parity"}
    assert run_monitor(fair_rows.drop_nulls(), **options).alarm is not None
    result = run_monitor(fair_rows, **options)
    assert result.alarm is None
    assert result.build_document().verdicts[0].severity == "inconclusive"


@pytest.mark.parametrize(("group", "alarm"), [("Another", "2024-03"), ("Declined to answer", None)])
def test_new_group_is_monitored_unless_it_is_a_nonresponse(rows, group, alarm):
    is_recoded = (MONTH == 3) & (pl.col("id") % 20 == 0)
    recoded_rows = rows.filter(MONTH < 4).with_columns(
        sex=pl.when(is_recoded).then(pl.lit(group)).otherwise("sex"),
        decision=pl.col("decision") * ~is_recoded,
    )
    options = {"unknown": ["Declined to answer"]}
    result = run_in_sequence(recoded_rows.with_columns(month=MONTH).partition_by("month"), **options)
    assert result.alarm == alarm
    assert get_statistics(result) == get_statistics(run_monitor(recoded_rows, **options))


def test_duplicates_of_a_person_add_no_evidence(rows):
    sample = rows.filter(pl.col("id") % 40 == 0)
    evidence = run_monitor(pl.concat([sample] * 10), person="id").to_frame()["evidence"]
    assert evidence.to_list() == pytest.approx(run_monitor(sample).to_frame()["evidence"].to_list())


def test_lazy_frames_arrays_and_counts_agree(rows):
    rows = rows.with_columns(pl.when(pl.col("id") % 97 > 0).then("decision"))
    expected = run_monitor(rows)
    arrays = {"period": rows["day"].to_numpy(), "sensitive_features": rows["sex"]}
    results = [
        *map(run_monitor, [rows.lazy(), rows.to_pandas(), duckdb.from_arrow(rows.to_arrow())]),
        run_monitor(rows.group_by("day", "sex", "decision").len(), counts="len"),
        eh.monitor(rows["decision"].to_list(), every="month", max_gap=0.05, **arrays),
    ]
    for result in results:
        assert get_statistics(result) == get_statistics(expected)
        assert result.state.date_ranges == expected.state.date_ranges


def test_decision_without_a_score_counts_in_the_gap_but_not_in_the_mean(rows):
    partly_scored = rows.with_columns(pl.when(pl.col("id") % 3 > 0, MONTH > 1).then("score"))
    result = run_monitor(partly_scored.lazy(), scores="score").to_dict()
    assert result["limits"] == run_monitor(rows).to_dict()["limits"]
    means = partly_scored.filter(sex="F").group_by(MONTH, maintain_order=True).agg(pl.mean("score"))["score"]
    assert result["attributes"]["sex"]["F"]["mean_score"] == pytest.approx(means.to_list())


def test_sentinel_among_accompanying_scores_is_resolved_by_a_stored_setting(rows):
    rows = rows.with_columns(score=pl.when(pl.col("id") % 100 == 0).then(9999).otherwise("score"))
    with raises_input_error("missing_values", "9999"):
        run_monitor(rows, scores="score")
    result = run_monitor(rows.filter(MONTH == 1), scores="score", missing_values={"score": [9999]})
    result = run_monitor(rows.filter(MONTH == 2), scores="score", resume=result)
    result = run_monitor(rows.filter(MONTH == 3), resume=result)
    means = result.to_dict()["attributes"]["sex"]["M"]["mean_score"]
    assert means == [pytest.approx(0.5, abs=0.03), pytest.approx(0.5, abs=0.03), None]


@pytest.mark.parametrize(
    ("options", "parameter", "value"),
    [
        ({"max_gap": 0.1}, "max_gap", 0.05),
        ({"every": "week"}, "every", "month"),
        ({"sensitive_features": "race"}, "sensitive_features", "sex"),
        ({"sample_weight": "weight"}, "sample_weight", ""),
        ({"control_features": "race"}, "control_features", ""),
        ({"scheme": {"sex": eh.privacy.RandomizedResponse(["F", "M"], 1)}}, "scheme", ""),
        ({"sensitive_features": {"sex_randomized": "sex"}}, "sensitive_features", "randomized"),
        ({"policy": 3}, "policy", "policy_"),
        ({"replace": "no"}, "replace", "no"),
        ({"replace": True, "append": True}, "append", ""),
        ({"threshold": "median"}, "threshold", "median"),
        ({"filtered_by": "site=N"}, "filtered_by", "site=N"),
    ],
)
def test_invalid_argument_is_rejected(rows, options, parameter, value):
    previous = run_monitor(rows)
    with raises_input_error(parameter, value):
        run_monitor(rows, resume=previous, **options)


def test_group_spelled_differently_stays_one_group(rows):
    respelled_rows = rows.with_columns(pl.col("sex").replace("F", "f "))
    result = run_in_sequence([rows.filter(MONTH <= 3), respelled_rows.filter(MONTH >= 3)])
    assert get_statistics(result) == get_statistics(run_monitor(rows))


def test_later_run_may_lack_the_positive_label_but_not_rename_it(rows, tmp_path):
    rows = rows.with_columns(pl.col("decision").replace_strict({0: "denied", 1: "approved"}))
    run_monitor(rows.filter(MONTH == 1), pos_label="approved").save(path := tmp_path / "state.json")
    result = run_monitor(rows.filter(MONTH == 2, decision="denied"), resume=path)
    assert result.to_dict()["attributes"]["sex"]["F"]["rates"]["selection_rate"][1] == 0
    renamed_rows = rows.filter(MONTH == 2).with_columns(pl.col("decision").replace("approved", "granted"))
    with raises_input_error(None, "approved", "decision"):
        run_monitor(renamed_rows, resume=path)


def test_policy_attribute_may_be_named_like_an_intersection(rows):
    rows = rows.rename({"sex": "sex x gender"})
    options = {"features": ["weight"], "sensitive_features": "sex x gender", "max_gap": 0.1}
    policy = eh.fit_policy("score", "label", data=rows, **options)
    result = eh.monitor("decision", period="day", every="month", policy=policy, data=rows)
    assert list(result.to_dict()["attributes"]) == ["sex x gender"]
