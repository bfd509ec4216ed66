"""The verdicts on limits of decisions."""

import json

import pytest

import evenhand as eh
from tests.assertions import raises_input_error
from tests.auditing.helpers import audit_counts

UNEQUAL_COUNTS, SIMILAR_COUNTS, SMALL_COUNTS = (
    {"a": (3000, 10_000), "b": (5000, 10_000)},
    {"a": (4950, 10_000), "b": (5000, 10_000)},
    {"a": (5, 10), "b": (5, 10)},
)


def get_verdicts(report):
    return {limit["attribute"]: limit["verdict"] for limit in report.to_dict()["limits"]}


@pytest.mark.parametrize("limit", [("--max-gap", 0.05), ("--min-ratio", 0.8)])
@pytest.mark.parametrize(
    ("groups", "expected", "verdict"),
    [(UNEQUAL_COUNTS, 1, "over"), (SIMILAR_COUNTS, 0, "within"), (SMALL_COUNTS, 1, "undecided")],
)
def test_the_exit_code_is_zero_only_within_the_limit(cli, tmp_path, limit, groups, expected, verdict):
    rows = [
        f"{name},1,{successes}\n{name},0,{size - successes}\n" for name, (successes, size) in groups.items()
    ]
    (tmp_path / "in.csv").write_text("g,hired,n\n" + "".join(rows))
    command = ["audit", tmp_path / "in.csv", "--group", "g", "--decision", "hired", "--count", "n", *limit]
    assert cli(*command)[0] == expected
    exit_code, stdout, _ = cli(*command, "--format", "json")
    assert (exit_code, json.loads(stdout)["limits"][0]["verdict"]) == (expected, verdict)


def test_passed_is_none_without_a_limit():
    assert audit_counts(**UNEQUAL_COUNTS).passed is None


def test_a_single_group_leaves_the_limit_undecided():
    assert get_verdicts(audit_counts({"max_gap": 0.5}, a=(500, 1000))) == {"g": "undecided"}


def test_a_ratio_limit_uses_the_favorable_rate_and_the_named_reference():
    low_rate_counts = {"a": (200, 10_000), "b": (600, 10_000)}
    assert audit_counts({"min_ratio": 0.8}, **low_rate_counts).passed is False
    assert audit_counts({"min_ratio": 0.8, "adverse": True}, **low_rate_counts).passed is True
    assert audit_counts({"min_ratio": 0.8, "reference": "a"}, **low_rate_counts).passed is True


def test_intersections_are_limited_on_request():
    arguments = {"sensitive_features": {"s": list("FFMM"), "r": list("ABAB")}, "counts": [10_000] * 4}
    assert eh.audit([1, 0, 0, 1], **arguments, max_gap=0.05).passed is True
    assert (
        get_verdicts(eh.audit([1, 0, 0, 1], **arguments, max_gap=0.05, intersections=True))["s x r"] == "over"
    )
    assert get_verdicts(eh.audit([1, 0, 0, 1], **arguments, max_gap={"s x r": 0.05})) == {"s x r": "over"}


def test_a_group_without_the_limited_rate_leaves_the_limit_undecided():
    report = eh.audit(
        [1, 1, 0],
        y_true=[1, 1, 0],
        sensitive_features={"g": list("abc")},
        counts=[1000] * 3,
        max_gap=0.05,
        constraints="equal_opportunity",
    )
    assert get_verdicts(report) == {"g": "undecided"}
    assert report.to_dict()["limits"][0]["unmeasured"] == ["c"]


def test_equal_opportunity_under_an_adverse_outcome_limits_false_positives():
    rows = {"y_true": [1, 1, 0, 0], "sensitive_features": list("abab"), "counts": [1000] * 4}
    limit = {"max_gap": 0.05, "constraints": "equal_opportunity"}
    assert eh.audit([1, 1, 1, 0], **rows, **limit).passed is True
    assert eh.audit([1, 1, 1, 0], **rows, **limit, adverse=True).passed is False


def test_with_controls_the_limit_applies_to_the_stratified_comparison():
    rows = {"sensitive_features": list("MFMF"), "counts": [4000, 2000, 2000, 4000], "max_gap": 0.05}
    assert eh.audit([1, 1, 0, 0], **rows).passed is False
    assert eh.audit([1, 1, 0, 0], **rows, control_features=[1, 1, 2, 2]).passed is True


@pytest.mark.parametrize("limit", [{"max_gap": 0.05}, {"min_ratio": 0.8}])
def test_opposite_gaps_in_two_strata_do_not_cancel(limit):
    rows = {"sensitive_features": list("MFMF"), "control_features": list("AABB"), "counts": [4000] * 4}
    report = eh.audit([1, 0, 0, 1], **rows, **limit)
    assert get_verdicts(report) == {"group": "over"}
    assert report.to_dict()["limits"][0]["strata_over"] == ["A", "B"]


@pytest.mark.parametrize(
    ("options", "parameter"),
    [
        ({"max_gap": 5}, "max_gap"),
        ({"min_ratio": float("nan")}, "min_ratio"),
        ({"max_gap": {}}, "max_gap"),
        ({"max_gap": {"sex": 0.1}}, "max_gap"),
        ({"max_gap": 0.1, "constraints": "equalized_odds"}, "y_true"),
        ({"max_gap": 0.1, "constraints": "parity"}, "constraints"),
        ({"intersections": True}, "intersections"),
    ],
)
def test_invalid_limits_are_rejected(options, parameter):
    with raises_input_error(parameter):
        audit_counts(options, **SMALL_COUNTS)


@pytest.mark.parametrize("adverse", [False, True])
@pytest.mark.parametrize(
    ("true_positives_in_b", "verdict"), [(7900, "within"), (7500, "undecided"), (6000, "over")]
)
def test_predictive_parity_compares_precision(true_positives_in_b, verdict, adverse):
    # Only the selected have outcomes, which is all that precision needs.
    report = eh.audit(
        [1, 1, 0] * 2,
        y_true=[1, 0, None] * 2,
        sensitive_features={"g": list("aaabbb")},
        counts=[8000, 2000, 500, true_positives_in_b, 10_000 - true_positives_in_b, 30_000],
        constraints="predictive_parity",
        min_ratio=0.9375,
        adverse=adverse,
    )
    (limit,) = report.to_dict()["limits"]
    assert (limit["measure"], limit["verdict"]) == ("precision", verdict)
    assert limit["value"] == pytest.approx(true_positives_in_b / 8000)
