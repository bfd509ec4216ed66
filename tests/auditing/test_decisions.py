"""Rates, ratios, gaps and significance tests of decisions."""

import json

import numpy as np
import pytest
from scipy import stats

import evenhand as eh
from evenhand.auditing.significance import compute_fisher_p_values
from tests.assertions import raises_input_error
from tests.auditing.helpers import audit_counts, get_table, get_values


def test_text_decisions_require_pos_label():
    arguments = {"y_pred": ["hire", "hire", "no", "no"], "sensitive_features": {"sex": list("MMFF")}}
    with raises_input_error("pos_label", "hire"):
        eh.audit(**arguments)
    assert get_table(eh.audit(**arguments, pos_label="hire"), "sex")["gaps"]["selection_rate"]["value"] == 1


def test_a_null_group_is_counted_as_unknown():
    sex = get_table(eh.audit([1, 0, 1, 1, 0], sensitive_features={"sex": ["F", "F", "M", "M", None]}), "sex")
    assert get_values(sex, "selection_rate") == get_values(sex, "impact_ratio") == {"F": 0.5, "M": 1}
    assert sex["unknown"] == 1


def test_rows_without_a_decision_are_skipped_and_counted():
    report = eh.audit([1, None, 0, np.nan], sensitive_features=list("aabb"))
    assert (report.to_dict()["rows"], report.to_dict()["skipped_rows"]) == (2, 2)


def test_ratios_are_against_the_highest_group():
    result = get_table(audit_counts(a=(5, 10), b=(8, 10), c=(2, 10)))
    assert get_values(result, "impact_ratio") == {"a": 0.625, "b": 1, "c": 0.25}
    assert result["lowest_impact_ratio"]["value"] == 0.25


def test_ratios_to_a_named_reference_may_exceed_one():
    result = get_table(audit_counts({"reference": "a"}, a=(5, 10), b=(8, 10), c=(2, 10)))
    assert get_values(result, "impact_ratio") == {"a": 1, "b": 1.6, "c": 0.4}
    with raises_input_error("reference", "'z'", "'a', 'b'"):
        audit_counts({"reference": "z"}, a=(5, 10), b=(8, 10))


def test_an_intersection_uses_the_references_of_its_attributes():
    groups = {"sex": list("FFMMFFMM"), "race": list("AAAABBBB")}
    report = eh.audit([1, 1, 1, 0, 1, 0, 1, 0], sensitive_features=groups, reference=["M", "race=B"])
    assert get_table(report, "sex x race")["reference"] == "M x B"
    assert get_values(get_table(report, "sex x race"), "impact_ratio")["F x A"] == 2


@pytest.mark.parametrize("size", [6, 25, 35, 10**9 + 7])
def test_exactly_four_fifths_is_not_below_it(size):
    group = get_table(audit_counts(a=(4, size), b=(5, size)))["groups"]["a"]
    assert (group["impact_ratio"]["value"], group["below_four_fifths"]) == (0.8, False)


def test_a_ratio_just_under_four_fifths_is_below_it_and_is_not_rounded_up():
    report = audit_counts(a=(4 * 10**13 - 1, 10**14), b=(5 * 10**13, 10**14))
    assert get_table(report)["groups"]["a"]["below_four_fifths"]
    assert "0.799" in str(audit_counts(a=(39_999, 100_000), b=(50_000, 100_000)))


def test_one_selected_person_gets_a_wide_interval():
    result = get_table(audit_counts(a=(10, 20), b=(1, 1)))
    assert result["groups"]["b"]["selection_rate"] == pytest.approx({"value": 1, "low": 0.025, "high": 1})
    assert result["groups"]["b"]["impact_ratio"]["low"] < 0.1
    assert result["gaps"]["selection_rate"]["low"] == 0


def test_a_rate_with_an_empty_denominator_is_undefined():
    result = get_table(eh.audit([1, 0, 0, 0], y_true=[1, 0, 0, 0], sensitive_features={"g": list("AABB")}))
    assert get_values(result, "true_positive_rate") == {"A": 1, "B": None}
    assert result["gaps"]["true_positive_rate"]["value"] is None


def test_the_ratio_is_undefined_if_no_one_is_selected():
    report = audit_counts(a=(0, 10), b=(0, 10))
    assert get_values(get_table(report), "impact_ratio") == {"a": None, "b": None}


def test_the_z_test_and_fishers_test_are_both_reported():
    group = get_table(audit_counts(a=(3, 12), b=(10, 15)))["groups"]["a"]
    assert group["impact_ratio"]["value"] == 0.375
    assert [group[key] for key in ("z", "z_p_value", "fisher_p_value")] == pytest.approx(
        [-2.153, 0.031, 0.054], abs=5e-4
    )
    assert group["shortfall"]["value"] == pytest.approx(12 * 13 / 27 - 3)
    assert group["discrimination"]["value"] == pytest.approx(10 / 15 - 3 / 12)


@pytest.mark.parametrize("max_size", [4, 30, 3000, 300_000])
def test_fishers_test_agrees_with_scipy(max_size):
    rng = np.random.default_rng(max_size)
    for rate in (0.001, 0.1, 0.5, 0.97):
        size = rng.integers(1, max_size, 12)
        successes = rng.binomial(size, np.minimum(rate * rng.uniform(0.9, 1.1, 12), 1))
        tables = [
            [[h, n - h], [successes[0], size[0] - successes[0]]] for h, n in zip(successes, size, strict=True)
        ]
        expected = [stats.fisher_exact(counts).pvalue for counts in tables]
        assert compute_fisher_p_values(successes * 1.0, size * 1.0, 0) == pytest.approx(
            expected, rel=1e-6, abs=1e-290
        )


def test_an_adverse_decision_keeps_its_rates_and_reverses_the_comparisons():
    result = get_table(audit_counts({"adverse": True}, a=(6, 10), b=(2, 10)))
    assert get_values(result, "selection_rate") == {"a": 0.6, "b": 0.2}
    assert get_values(result, "impact_ratio") == {"a": 0.5, "b": 1}
    assert get_values(result, "discrimination") == pytest.approx({"a": 0.4, "b": -0.4})
    assert get_values(result, "shortfall") == pytest.approx({"a": 2, "b": -2})
    assert result["groups"]["a"]["z"] < 0


def test_mean_scores_are_standardized_by_the_overall_deviation():
    scores = np.array([1.0, 2, 3, 4, 6, 8, 9])
    result = get_table(eh.audit(scores, threshold=4, sensitive_features={"g": list("aaabbbb")}))
    expected = (2 - 6.75) / scores.std(ddof=1)
    assert get_values(result, "standardized_mean_difference") == pytest.approx({"a": expected, "b": 0})


def test_the_scoring_rate_counts_scores_strictly_above_the_median():
    report = eh.audit([1, 2, 2, 2, 3], threshold="median", sensitive_features={"g": list("aabbb")})
    assert get_values(get_table(report), "scoring_rate") == {"a": 0, "b": 1 / 3}


def test_a_gap_that_strata_explain_is_zero_within_them():
    sex, stratum = list("MMMMFFMMFFFF"), ["high"] * 6 + ["low"] * 6
    report = eh.audit([1] * 6 + [0] * 6, sensitive_features={"g": sex}, control_features={"s": stratum})
    assert get_table(report)["gaps"]["selection_rate"]["value"] == pytest.approx(1 / 3)
    assert get_table(report)["within_strata"]["gaps"]["selection_rate"]["value"] == pytest.approx(0)
    assert get_values(report.to_dict()["strata"]["high"]["attributes"]["g"], "selection_rate") == {
        "F": 1,
        "M": 1,
    }


def test_groups_that_share_no_stratum_are_not_compared_within_strata():
    report = eh.audit(
        [1, 1, 0, 0], sensitive_features={"g": list("aabb")}, control_features=[1, 1, 2, 2], max_gap=1
    )
    assert get_table(report)["within_strata"]["gaps"]["selection_rate"]["value"] is None
    assert report.passed is False


def test_a_group_in_one_stratum_does_not_shrink_the_common_strata():
    groups, strata = list("ababababc"), [0, 0, 1, 1, 2, 2, 3, 3, 0]
    report = eh.audit([1, 1, 1, 0, 1, 0, 0, 0, 1], sensitive_features={"g": groups}, control_features=strata)
    within = get_table(report)["within_strata"]
    assert get_values(within, "selection_rate") == pytest.approx({"a": 7 / 9, "b": 3 / 9, "c": None})
    assert within["share_compared"] == 1


def test_excluded_groups_keep_their_rate_but_have_no_ratio():
    groups = {"a": (245, 490), "b": (196, 491), "tiny": (19, 19)}
    result = get_table(audit_counts({"exclude_small": True}, **groups))
    assert (result["reference"], result["groups"]["tiny"]["excluded"]) == ("a", True)
    assert (get_values(result, "selection_rate")["tiny"], get_values(result, "impact_ratio")["tiny"]) == (
        1,
        None,
    )
    law = {"standard": "ll144"}
    assert get_table(audit_counts(law, **groups))["reference"] == "tiny"
    exactly = get_table(audit_counts(law | {"exclude_small": True}, a=(1, 98), two_percent=(2, 2)))
    assert exactly["reference"] == "two_percent"


def test_groups_with_equal_labels_stay_separate():
    assert get_values(get_table(eh.audit([1, 0], sensitive_features={"g": [1, "1"]})), "selection_rate") == {
        "1": 1,
        "'1'": 0,
    }


def test_three_attributes_give_each_pair_and_the_triple():
    report = eh.audit([1, 0], sensitive_features={"a": [0, 1], "b": [0, None], "c": [None, 1]})
    assert list(report.to_dict()["attributes"]) == ["a", "b", "c", "a x b", "a x c", "b x c", "a x b x c"]
    assert (get_table(report, "b x c")["unknown"], get_table(report, "b x c")["groups"]) == (2, {})


def test_an_intersection_with_too_many_groups_is_omitted():
    rows = np.arange(10_201)
    report = eh.audit(rows % 2, sensitive_features={"a": rows % 101, "b": rows // 101})
    assert list(report.to_dict()["attributes"]) == ["a", "b"]
    assert "a x b has 10,201 groups" in report.to_dict()["omitted"][0]


@pytest.mark.parametrize(
    ("options", "parameter"),
    [
        ({"confidence": 95}, "confidence"),
        ({"standard": "eeoc"}, "standard"),
        ({"standard": "ll144", "reference": "a"}, "reference"),
        ({"standard": "ll144", "sample_weight": [1, 2]}, "sample_weight"),
        ({"reference": {"sex": "a"}}, "reference"),
        ({"reference": ["a", "b"]}, "reference"),
        ({"sensitive_features": {"g": [None, None]}}, "sensitive_features"),
        ({"sensitive_features": None}, "sensitive_features"),
    ],
)
def test_invalid_arguments_are_rejected(options, parameter):
    with raises_input_error(parameter):
        eh.audit([1, 0], **{"sensitive_features": {"g": ["a", "b"]}} | options)


def test_a_tally_is_audited_only_if_it_is_of_decisions():
    scores = eh.Tally.of([0.2, 0.9], [0, 1], sensitive_features=["a", "b"])
    with raises_input_error("threshold"):
        eh.audit(scores)
    with raises_input_error("y_true"):
        eh.audit(eh.Tally.of_decisions([0, 1], sensitive_features=["a", "b"]), y_true=[0, 1])


def test_mutating_to_dict_does_not_change_the_report():
    report = audit_counts(a=(1, 2), b=(1, 3))
    report.to_dict()["attributes"].clear()
    assert json.loads(report.to_json())["attributes"]


def test_excluded_groups_are_in_no_gap():
    groups = {"a": (5000, 10_000), "b": (4000, 10_000)}
    expected = get_table(audit_counts(**groups))["gaps"]
    assert get_table(audit_counts({"exclude_small": True}, **groups, c=(10, 100)))["gaps"] == expected


def test_adverse_decisions_have_a_relative_risk_and_an_odds_ratio():
    groups = {"a": (300, 1000), "b": (1000, 10_000), "c": (50, 1000)}
    group = get_table(audit_counts({"adverse": True, "reference": "b"}, **groups))["groups"]["a"]
    risk, odds = stats.contingency.relative_risk(300, 1000, 1000, 10_000), 300 * 9000 / (700 * 1000)
    error_factor = np.exp(1.96 * np.sqrt(1 / 300 + 1 / 700 + 1 / 1000 + 1 / 9000))
    assert list(group["relative_risk"].values()) == pytest.approx([3, *risk.confidence_interval()], rel=0.01)
    expected_odds = [odds, odds / error_factor, odds * error_factor]
    assert list(group["odds_ratio"].values()) == pytest.approx(expected_odds, rel=0.01)
    default = get_table(audit_counts({"adverse": True}, **groups))
    assert (default["reference"], default["largest_group"]) == ("c", "b")
    assert default["groups"]["a"]["odds_ratio_to_largest"] == group["odds_ratio"]


def test_an_odds_ratio_of_zero_has_a_finite_upper_bound():
    table = get_table(audit_counts({"adverse": True, "reference": "b"}, a=(0, 50), b=(30, 100)))
    odds_ratio = table["groups"]["a"]["odds_ratio"]
    assert odds_ratio["value"] == odds_ratio["low"] == 0 < odds_ratio["high"] < 1
