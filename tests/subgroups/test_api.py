"""`scan_subgroups` and its report."""

from itertools import permutations

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evenhand as eh
from tests.assertions import assert_consistent_document, raises_input_error

FEATURES = ["age", "income", "job", "region"]
PLANTED_DESCRIPTION = "age is 50 or more and region is east"
ROW_INDEX = pl.int_range(pl.len())


def scan_errors(frame, **options):
    return eh.scan_subgroups("decision", "outcome", **{"features": FEATURES, "data": frame} | options)


def scan_gaps(frame, **options):
    return eh.scan_subgroups("decision", features=FEATURES, sensitive_features="sex", data=frame, **options)


def plant_selection_rates(people, woman_rate, planted_woman_rate):
    """Select half of the men."""
    rates = np.where(
        people["sex"] == "M", 0.5, np.where(people["is_planted"], planted_woman_rate, woman_rate)
    )
    return people.with_columns(decision=np.random.default_rng(1).random(len(people)) < rates)


def test_a_planted_subgroup_is_listed_once(people):
    scan = scan_errors(people)
    (subgroup,) = scan.subgroups
    assert (subgroup.description, subgroup.size) == (PLANTED_DESCRIPTION, people["is_planted"].sum())
    assert subgroup.difference.low < 0.5 < subgroup.difference.high
    assert PLANTED_DESCRIPTION in scan.summary()
    assert scan.to_frame()["description"].to_list() == [PLANTED_DESCRIPTION]
    assert_consistent_document(scan.build_document())


def test_separate_subgroups_are_both_listed(people):
    is_second = (pl.col("job") == "a") & (pl.col("age") < 40)
    frame = people.with_columns(decision=pl.when(is_second).then(1 - pl.col("outcome")).otherwise("decision"))
    descriptions = {item.description for item in scan_errors(frame).subgroups}
    assert descriptions == {PLANTED_DESCRIPTION, "age is under 40 and job is a"}


def test_a_scan_without_findings_states_its_power(people):
    scan = scan_errors(people, features=["job", "income"])
    assert scan.subgroups == []
    assert "would probably have found an effect of" in scan.findings()[0]
    effects = [item.effect for item in scan.baselines[0].detectable_effects]
    assert effects == sorted(effects, reverse=True)
    assert scan.to_frame().is_empty()
    assert_consistent_document(scan.build_document())


@pytest.mark.parametrize("row_count", [1, 2, 30])
def test_a_tiny_sample_is_inconclusive(people, row_count):
    scan = scan_errors(people.head(row_count))
    assert "could not have found even a large effect" in scan.findings()[0]
    assert (scan.baselines[0].overall.value is None) == (row_count < 5)


def test_constant_features_and_a_perfect_model_give_no_finding(people):
    assert (
        scan_errors(people.with_columns(a=1, b=None, c=pl.lit("x")), features=["a", "b", "c"]).subgroups == []
    )
    assert scan_errors(people.with_columns(decision="outcome")).subgroups == []


def test_unsearchable_features_are_named_and_claim_no_power(people):
    frame = people.with_columns(constant=1, name=pl.format("name {}x", ROW_INDEX))
    findings = scan_errors(frame, features=["constant", "name"]).findings()
    assert "could not have found even a large effect" in findings[0]
    assert "little use of constant and name" in findings[1]


def test_errors_near_the_threshold_are_no_finding(people):
    scores, features = people["tenure"].to_numpy(), people.select("tenure", "age")
    outcomes = np.random.default_rng(1).random(len(people)) < scores
    assert eh.scan_subgroups(scores >= 0.5, outcomes, features=features).subgroups
    assert eh.scan_subgroups(scores, outcomes, features=features, threshold=0.5).subgroups == []


def test_a_gap_is_found_although_it_is_zero_overall(people):
    scan = scan_gaps(plant_selection_rates(people, 0.595, 0.0))
    assert scan.baselines[0].overall.low < 0 < scan.baselines[0].overall.high
    first = scan.subgroups[0]
    assert (first.description, first.group, first.comparison_group) == (PLANTED_DESCRIPTION, "F", "M")
    assert_consistent_document(scan.build_document())


@pytest.mark.parametrize("planted_woman_rate", [0.2, 0.5])
def test_a_gap_that_is_uniform_or_only_closes_is_no_finding_against_men(people, planted_woman_rate):
    subgroups = scan_gaps(plant_selection_rates(people, 0.2, planted_woman_rate)).subgroups
    assert {item.group for item in subgroups} <= ({"F"} if planted_woman_rate == 0.5 else set())


def test_adverse_decisions_disadvantage_the_other_group(people):
    frame = plant_selection_rates(people, 0.5, 0.0)
    assert scan_gaps(frame, adverse=True).subgroups[0].group == "M"


def test_several_groups_are_compared_with_the_rest_or_the_reference(people):
    frame = plant_selection_rates(people, 0.5, 0.0).with_columns(
        sex=pl.when((pl.col("sex") == "M") & (ROW_INDEX % 2 == 0)).then(pl.lit("X")).otherwise("sex")
    )
    assert scan_gaps(frame).subgroups[0].comparison_group == "all other groups"
    assert scan_gaps(frame, reference="M").subgroups[0].comparison_group == "M"


@pytest.mark.parametrize("metric", ["false_positive_rate", "false_negative_rate"])
def test_one_kind_of_error_can_be_scanned(people, metric):
    frame = people.with_columns(decision=pl.col("decision") | pl.col("outcome"))
    assert bool(scan_errors(frame, metric=metric).subgroups) == (metric == "false_positive_rate")


@pytest.mark.slow
@settings(max_examples=4, deadline=None, derandomize=True)
@given(seed=st.integers(0, 1000), has_persons=st.booleans())
def test_the_order_of_rows_and_features_has_no_effect(people, seed, has_persons):
    frame = people.head(2_000).with_columns(id=ROW_INDEX // 2)
    options = {"person": "id"} if has_persons else {}
    shuffled = frame.sample(fraction=1, shuffle=True, seed=seed).with_columns(id=5_000 - pl.col("id"))
    assert (
        scan_errors(shuffled, features=FEATURES[::-1], **options).to_dict()
        == scan_errors(frame, **options).to_dict()
    )


def test_counts_equal_repeated_rows(people):
    options = {"features": ["age", "region"]}
    counted = people.group_by("age", "region", "decision", "outcome").len()
    assert scan_errors(counted, counts="len", **options).subgroups == scan_errors(people, **options).subgroups


def test_repeated_rows_of_a_person_add_no_precision(people):
    frame = people.with_columns(id=ROW_INDEX)
    single, repeated = (scan_errors(pl.concat([frame] * count), person="id").subgroups[0] for count in (1, 4))
    widths = [item.difference.high - item.difference.low for item in (single, repeated)]
    assert widths[1] == pytest.approx(widths[0], rel=0.2)


def test_weights_define_the_rates(people):
    frame = people.with_columns(weight=1 + 2 * (pl.col("decision") != pl.col("outcome")))
    rate = scan_errors(frame, sample_weight="weight").subgroups[0].rate
    assert 0.7 < rate.low < 1.8 / 2.2 < rate.high


def test_a_lazy_frame_gives_the_same_result(people):
    assert scan_errors(people.lazy()).to_dict() == scan_errors(people).to_dict()


def test_missing_outcomes_block_a_finding_unless_they_are_random(people):
    frame = people.with_columns(outcome=pl.when(ROW_INDEX % 2 == 0).then("outcome"))
    scan = scan_errors(frame)
    assert (scan.subgroups, scan.to_dict()["missing_outcome_count"]) == ([], 3_000)
    assert "Missing outcomes leave 1 candidate unconfirmed" in scan.summary()
    assert_consistent_document(scan.build_document())
    assert scan_errors(frame, missing_outcomes="random").subgroups


def test_a_strong_effect_is_confirmed_whatever_the_missing_outcomes_are(people):
    scan = scan_errors(people.with_columns(outcome=pl.when(ROW_INDEX % 7 > 0).then("outcome")))
    assert 0 < scan.subgroups[0].difference.low < 0.5 * 6 / 7 - 1 / 7
    assert_consistent_document(scan.build_document())


def test_outcomes_of_only_the_selected_are_not_random(people):
    frame = people.with_columns(outcome=pl.when(pl.col("decision") == 1).then("outcome"))
    with raises_input_error("missing_outcomes"):
        scan_errors(frame, missing_outcomes="random")


def test_excluded_rows_are_counted_by_group(people):
    frame = people.with_columns(
        decision=pl.when(ROW_INDEX >= 30).then("decision"),
        outcome=pl.when(~ROW_INDEX.is_between(100, 119)).then("outcome"),
        sex=pl.when(ROW_INDEX < 5_990).then("sex"),
    )
    scan = scan_errors(frame, sensitive_features="sex")
    result = scan.to_dict()
    assert (result["rows"], result["skipped_rows"], result["unknown_group_counts"]) == (
        5_970,
        30,
        {"sex": 10},
    )
    assert any("unknown group: 10 for sex" in finding for finding in scan.findings()[:3])
    assert result["missing_prediction_counts"] == {"sex": dict(people[:30]["sex"].value_counts().rows())}
    assert result["missing_outcome_counts"] == {"sex": dict(people[100:120]["sex"].value_counts().rows())}
    assert_consistent_document(scan.build_document())


@pytest.mark.parametrize("group", ["X", None])
def test_the_page_does_not_depend_on_a_suppressed_person(people, group):
    def render_page(decision):
        frame = plant_selection_rates(people, 0.5, 0.0)
        frame[0, "sex"], frame[0, "decision"] = group, decision
        return scan_gaps(frame).to_html()

    assert render_page(True) == render_page(False)


@pytest.mark.parametrize("min_cell", [5, 150])
def test_no_subgroup_or_difference_has_fewer_people_than_min_cell(people, min_cell):
    rates = 0.05 + 0.3 * people["is_planted"] + 0.5 * (people["job"] == "a") + 0.1 * (people["age"] > 30)
    is_error = np.random.default_rng(1).random(len(people)) < rates.to_numpy()
    scan = scan_errors(people.with_columns(decision=is_error, outcome=0), min_cell=min_cell)
    masks = [item.get_mask(people) for item in scan.subgroups]
    assert len(masks) > 1
    assert min(mask.sum() for mask in masks) >= min_cell
    assert not any(0 < (first & ~second).sum() < min_cell for first, second in permutations(masks, 2))


@pytest.mark.parametrize(
    ("options", "parameter"),
    [
        ({"features": []}, "features"),
        ({"features": [f"x{index}" for index in range(201)]}, "features"),
        ({"features": ["age", "outcome"]}, "features"),
        ({"metric": "auc"}, "metric"),
        ({"max_conditions": 4}, "max_conditions"),
        ({"max_subgroups": 1.5}, "max_subgroups"),
        ({"confidence": 95}, "confidence"),
        ({"missing_outcomes": "drop"}, "missing_outcomes"),
        ({"min_cell": -1}, "min_cell"),
        ({"threshold": 2}, "threshold"),
        ({"reference": "M"}, "reference"),
        ({"sensitive_features": "age", "features": ["job"]}, "bands"),
        ({"sensitive_features": "sex", "min_cell": 4_000}, "sensitive_features"),
    ],
)
def test_invalid_options_are_rejected(people, options, parameter):
    with raises_input_error(parameter):
        scan_errors(people, **options)


def test_an_error_rate_needs_outcomes(people):
    with raises_input_error("y_true"):
        scan_gaps(people, metric="error_rate")
    with raises_input_error("y_true"):
        scan_errors(people.with_columns(outcome=None))
