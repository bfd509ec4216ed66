"""`evaluate_limit`, with the `GroupSet` and the `RowAccounting` that it takes."""

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.stats.bias_bounds import BiasBounds
from evenhand.stats.group_set import GroupSet
from evenhand.stats.grouping import Grouping
from evenhand.stats.intervals import compute_clopper_pearson_bounds
from evenhand.stats.limits import LimitOptions
from evenhand.stats.membership.factory import build_memberships
from evenhand.stats.missing_prediction_bias import compute_missing_prediction_bias
from evenhand.stats.row_accounting import RowAccounting
from evenhand.stats.verdict import Blocker, RateDisparity, evaluate_limit, is_limit_exceeded
from tests.assertions import raises_input_error

TAIL = 0.025
GAP_OPTIONS = LimitOptions(max_gap=0.05)
FAIR_COUNTS = [(5000, 10_000), (5000, 10_000)]


def make_groups(sizes, references=None, *, exclude_small=False, unknown_size=0, **options):
    tally = eh.Tally.of_decisions(
        [1] * len(sizes), sensitive_features=list("abcd"[: len(sizes)]), counts=sizes
    )
    sizes = tally.cell_sample_sizes
    return GroupSet.from_grouping(
        Grouping(build_memberships(tally), np.arange(len(sizes))),
        sizes,
        sizes,
        cell_sample_sizes=sizes,
        total_sample_size=sizes.sum() + unknown_size,
        references=references or {},
        exclude_small=exclude_small,
        **options,
    )


def make_disparity(counts, options=GAP_OPTIONS):
    rates = compute_clopper_pearson_bounds(np.array([(size - count, count) for count, size in counts], float))
    return RateDisparity(rates, options.build_limits(["group"])[0], None)


def evaluate_counts(counts, accounting=None, options=GAP_OPTIONS, unknown_size=0, **keywords):
    disparity = make_disparity(counts, options)
    groups = make_groups([size for _, size in counts], unknown_size=unknown_size)
    return evaluate_limit(
        disparity.limit, disparity, groups, accounting or RowAccounting(), options, TAIL, **keywords
    )


def list_causes(status):
    return [blocker.cause for blocker in status.blockers]


def make_bias(below, above=0.0):
    return BiasBounds(np.array([below, 0.0]), np.array([above, 0.0]))


@pytest.mark.parametrize(
    ("successes", "verdict", "causes"),
    [(5000, "within", []), (4500, "undecided", ["sampling_error"]), (4000, "over", [])],
)
def test_the_verdict_follows_the_confidence_interval(successes, verdict, causes):
    counts = [(successes, 10_000), (5000, 10_000)]
    status, disparity = evaluate_counts(counts), make_disparity(counts)
    assert (status.verdict, list_causes(status)) == (verdict, causes)
    assert is_limit_exceeded(disparity.limit, disparity, make_groups([10_000] * 2), TAIL) == (
        verdict == "over"
    )


def test_overlapping_batches_block_a_limit():
    status = evaluate_counts(FAIR_COUNTS, RowAccounting(may_have_overlapping_batches=True))
    assert list_causes(status) == ["overlapping_batches"]


@pytest.mark.parametrize(("missing_groups", "causes"), [("unknown", ["unknown_groups"]), ("random", [])])
def test_the_rows_of_unknown_group_must_be_within_the_limit_as_one_group(missing_groups, causes):
    accounting = RowAccounting(make_bias(0), make_bias(0), unreported_group=make_bias(0.1))
    options = LimitOptions(max_gap=0.05, missing_groups=missing_groups)
    assert list_causes(evaluate_counts(FAIR_COUNTS, accounting, options)) == causes


def test_a_limit_exceeded_only_in_a_stratum_is_not_exceeded_overall():
    status = evaluate_counts(FAIR_COUNTS, exceeding_strata=["north"])
    assert (status.verdict, status.is_exceeded_overall) == ("over", False)
    assert evaluate_counts([(4000, 10_000), (5000, 10_000)]).is_exceeded_overall


@pytest.mark.parametrize(
    ("unknown_count", "missing_groups", "expected"),
    [(0, "unknown", None), (50, "unknown", None), (1000, "unknown", True), (1000, "random", None)],
)
def test_a_pass_records_that_it_relies_on_the_unknown_group_rule(unknown_count, missing_groups, expected):
    report = eh.audit(
        [0, 1] * 3,
        sensitive_features=["a", "a", "b", "b", None, None],
        counts=[5000] * 4 + [unknown_count] * 2,
        max_gap=0.05,
        missing_groups=missing_groups,
    )
    (limit,) = report.to_dict()["limits"]
    assert (limit["verdict"], limit.get("relies_on_unknown_group_rule")) == ("within", expected)


@pytest.mark.parametrize(
    ("missing_bias", "unknown_bias", "causes"),
    [
        (0.01, 0.01, []),
        (0.04, 0.001, ["missing_predictions"]),
        (0.001, 0.04, ["unknown_groups"]),
        (0.02, 0.02, ["missing_predictions", "unknown_groups"]),
    ],
)
def test_biases_are_added_and_the_sufficient_ones_are_named(missing_bias, unknown_bias, causes):
    status = evaluate_counts(FAIR_COUNTS, RowAccounting(make_bias(missing_bias), make_bias(unknown_bias)))
    assert (list_causes(status), status.estimate.value) == (causes, 0)


def test_a_stated_assumption_removes_only_its_own_bias():
    options = LimitOptions(max_gap=0.05, missing_predictions="random")
    status = evaluate_counts(FAIR_COUNTS, RowAccounting(make_bias(0.1), make_bias(0.1)), options)
    assert list_causes(status) == ["unknown_groups"]


def test_an_adverse_ratio_applies_the_bias_before_taking_the_complement():
    counts, options = [(3000, 10_000), (2000, 10_000)], LimitOptions(min_ratio=0.8, adverse=True)
    assert evaluate_counts(counts, RowAccounting(make_bias(0.1)), options).verdict == "within"
    assert evaluate_counts(counts, RowAccounting(make_bias(0, 0.1)), options).verdict == "undecided"


@pytest.mark.parametrize("third_group", [(2000, 10_000), (0, 0)], ids=["exceeded", "unmeasured"])
def test_an_alternative_must_show_the_limit_for_every_group(third_group):
    alternatives = {"per_person": (make_disparity([*FAIR_COUNTS, third_group]), RowAccounting())}
    assert list_causes(evaluate_counts([(5000, 10_000)] * 3, alternatives=alternatives)) == ["per_person"]


def test_low_coverage_unobserved_groups_and_strata_prevent_a_pass():
    assert list_causes(evaluate_counts(FAIR_COUNTS, unknown_size=20_001)) == ["low_coverage"]
    assert list_causes(evaluate_counts(FAIR_COUNTS, RowAccounting(shared_strata_fraction=0.4))) == [
        "low_coverage"
    ]
    status = evaluate_counts(FAIR_COUNTS, RowAccounting(unobserved_groups=["x"]))
    assert status.blockers == (Blocker("unmeasured_groups", groups=("x",)),)
    assert evaluate_counts(FAIR_COUNTS, exceeding_strata=["north"]).verdict == "over"


def test_small_groups_are_ineligible_or_excluded_unless_they_are_the_reference():
    sizes = [10_000, 400, 100, 10]
    assert make_groups(sizes).is_eligible.tolist() == [True, True, True, False]
    assert make_groups(sizes).is_large.tolist() == [True, False, False, False]
    assert make_groups(sizes, keeps_undersized=True).is_eligible.all()
    groups = make_groups(sizes, {"group": 3}, exclude_small=True)
    assert (groups.select_names(groups.is_excluded), groups.is_eligible[3]) == (["c"], True)


def test_missing_prediction_bounds_contain_both_extremes():
    bias = compute_missing_prediction_bias(*(np.array([value]) for value in (0.6, 9e7, 9e7, 1e7)))
    assert (bias.below[0], bias.above[0]) == pytest.approx((0.06, 0.04), abs=1e-4)


@pytest.mark.parametrize(("text", "expected"), [("5%", 0.05), (" 0,7 % ", 0.007), ({"g": "10%"}, {"g": 0.1})])
def test_a_percentage_is_a_fraction(text, expected):
    assert LimitOptions(max_gap=text).max_gap == expected


@pytest.mark.parametrize("text", ["5", "%", "five%", "150%", "-1%", "nan%"])
def test_other_text_is_not_a_limit(text):
    with raises_input_error("max_gap", repr(text)):
        LimitOptions(max_gap=text)


@pytest.mark.parametrize(("missing_groups", "is_blocked"), [("unknown", True), ("random", False)])
def test_a_wholly_unlabeled_group_blocks_audits_comparisons_and_monitors(missing_groups, is_blocked):
    """The candidate closes the gap between a and b, but selects only 20% of the unlabeled 2%."""
    data = {
        "group": ["a", "a", "b", "b", "b", None, None, None],
        "baseline": [0, 1, 0, 0, 1, 0, 1, 1],
        "candidate": [0, 1, 0, 1, 1, 0, 0, 1],
        "outcome": [0, 1, 0, 1, 1, 0, 1, 1],
        "month": [1] * 8,
        "n": [8000, 12_000, 8000, 2400, 9600, 368, 272, 160],
    }
    options = {"sensitive_features": "group", "counts": "n", "missing_groups": missing_groups}
    options["data"] = pl.DataFrame(data)
    results = [
        eh.audit("candidate", max_gap=0.05, **options),
        eh.compare(["baseline", "candidate"], "outcome", **options),
        eh.monitor("candidate", period="month", max_gap=0.05, **options),
    ]
    assert ["'cause': 'unknown_groups'" in str(result.to_dict()) for result in results] == [is_blocked] * 3
