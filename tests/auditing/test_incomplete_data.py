"""Audits of tables with missing outcomes, undersized groups and repeated people."""

import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import evenhand as eh
from experiments.real_tables import MISSINGNESS_PATTERNS, measure_coverage
from tests.assertions import raises_input_error
from tests.auditing.helpers import audit_counts, flatten_json

LENDER_CSV = "race,approved,repaid,n\nW,1,1,700\nW,1,0,100\nW,0,,200\nB,1,1,260\nB,1,0,40\nB,0,,700\n"


def test_rows_without_an_outcome_count_in_selection_rates(cli, tmp_path):
    (tmp_path / "in.csv").write_text(LENDER_CSV)
    columns = ["--group", "race", "--decision", "approved", "--label", "repaid", "--count", "n"]
    exit_code, stdout, _ = cli("audit", tmp_path / "in.csv", *columns, "--min-ratio", 0.8, "--format", "json")
    assert exit_code == 1
    result = json.loads(stdout)
    assert (result["limits"][0]["value"], result["missing_outcomes"]) == (0.375, 900)


def test_missing_outcomes_give_a_point_estimate_only_if_stated_to_be_random():
    def audit_group(**options):
        rows = {"y_true": [1, 1, None, None] * 2, "sensitive_features": {"g": list("aaaabbbb")}}
        report = eh.audit([1, 0, 1, 0] * 2, counts=[3000, 1000, 3000, 1000] * 2, **rows, **options)
        return report.to_dict()["attributes"]["g"]["groups"]["a"]

    unknown, assumed_random = (
        audit_group()["true_positive_rate"],
        audit_group(missing_outcomes="random")["true_positive_rate"],
    )
    assert audit_group()["missing_outcomes"] == 4000
    assert unknown["value"] is None
    assert (unknown["low"], unknown["high"]) == pytest.approx((3000 / 5000, 6000 / 7000), abs=0.015)
    assert assumed_random["value"] == 0.75
    assert assumed_random["high"] - assumed_random["low"] < 0.03


@pytest.mark.slow
@given(seed=st.integers(0, 10**6), hidden=st.floats(0, 0.9))
def test_an_interval_contains_the_rate_of_the_complete_outcomes(seed, hidden):
    rng = np.random.default_rng(seed)
    decision, outcome, group = rng.integers(2, size=(3, 120))
    known = np.where(rng.random(120) < hidden * (outcome == decision), np.nan, outcome)
    full, partial = (
        eh.audit(decision, y_true=y, sensitive_features={"g": group}).to_dict()["attributes"]["g"]
        for y in (outcome, known)
    )
    pairs = [
        (full["gaps"], partial["gaps"]),
        *zip(full["groups"].values(), partial["groups"].values(), strict=True),
    ]
    for true, bounded in pairs:
        assert bounded["selection_rate"] == true["selection_rate"]
        for name in ("true_positive_rate", "false_positive_rate", "precision", "accuracy"):
            assert bounded[name]["low"] - 1e-12 <= true[name]["value"] <= bounded[name]["high"] + 1e-12


@pytest.mark.slow
@pytest.mark.parametrize("way", MISSINGNESS_PATTERNS)
def test_error_rates_are_covered_under_every_missingness_mechanism(adult, way):
    # Of 200 audits at a true 95%, fewer than 180 cover once in 850 times.
    assert min(measure_coverage(adult, MISSINGNESS_PATTERNS[way], 3000, 200).values()) >= 0.9


def test_an_undersized_group_neither_determines_nor_hides_the_gap():
    report = audit_counts({"max_gap": 0.05}, F=(188, 400), M=(251, 399), X=(1, 1)).to_dict()
    sexes, (limit,) = report["attributes"]["g"], report["limits"]
    assert sexes["gaps"]["selection_rate"]["value"] == pytest.approx(251 / 399 - 188 / 400)
    assert (sexes["reference"], sexes["groups"]["X"]["tiny"]) == ("M", True)
    assert (limit["verdict"], limit["tiny"]) == ("over", ["X"])


def test_an_undersized_group_blocks_a_pass_unless_it_is_excluded():
    groups = {"F": (4950, 10_000), "M": (5000, 10_000), "X": (1, 2)}
    assert audit_counts({"max_gap": 0.05}, **groups).passed is False
    assert audit_counts({"max_gap": 0.05, "exclude_small": True}, **groups).passed is True


def test_an_undersized_group_can_exceed_the_limit():
    report = audit_counts({"max_gap": 0.1}, F=(4950, 10_000), M=(5000, 10_000), X=(0, 45))
    assert report.to_dict()["limits"][0]["verdict"] == "over"


@given(st.lists(st.tuples(st.floats(0, 1), st.integers(1, 45)), min_size=1, max_size=12))
def test_undersized_groups_never_hide_an_exceeded_limit(undersized_groups):
    def get_verdict(groups):
        counts = [
            item for selected_count, people in groups for item in (selected_count, people - selected_count)
        ]
        names = np.repeat(np.arange(len(groups)), 2)
        report = eh.audit([1, 0] * len(groups), sensitive_features=names, counts=counts, max_gap=0.05)
        return report.to_dict()["limits"][0]["verdict"]

    large = [(915, 2000), (1080, 2000)]
    assert get_verdict(large) == "over"
    assert (
        get_verdict(large + [(round(rate * people), people) for rate, people in undersized_groups]) == "over"
    )


def test_a_comparison_of_under_half_of_the_people_is_undecided():
    unknown = eh.audit(
        [1, 0] * 3,
        sensitive_features={"race": ["W", "W", "B", "B", None, None]},
        counts=[4000, 6000, 4000, 6000, 90_000, 90_000],
        max_gap=0.05,
    )
    segregated = eh.audit(
        [1, 0] * 4,
        sensitive_features={"sex": list("FFMMFFMM")},
        control_features={"job": list("aaaabbcc")},
        counts=[5000, 5000, 5000, 5000, 9000, 81_000, 81_000, 9000],
        max_gap=0.05,
    )
    for report in (unknown, segregated):
        (limit,) = report.to_dict()["limits"]
        assert (report.passed, limit["verdict"]) == (False, "undecided")
        assert limit["share_compared"] == pytest.approx(0.1)


def test_repeating_every_person_changes_no_interval_if_ids_are_given():
    rng = np.random.default_rng(0)
    people = pl.DataFrame(rng.integers(2, size=(400, 3)), schema=["d", "y", "g"]).with_row_index("id")

    def compute_intervals(table, **options):
        report = eh.audit("d", y_true="y", sensitive_features="g", data=table, **options)
        result = flatten_json(report.to_dict()["attributes"]["g"])
        return {
            path: value
            for path, value in result.items()
            if path[-1] in ("low", "high") and not {"shortfall", "selection_rate_per_person"} & set(path)
        }

    assert compute_intervals(pl.concat([people] * 10), person="id") == pytest.approx(
        compute_intervals(people)
    )
    assert compute_intervals(pl.concat([people] * 10)) != pytest.approx(compute_intervals(people))


def test_an_interval_is_exact_for_a_thousand_in_two_hundred_million():
    rate = audit_counts(a=(1000, 200_000_000), b=(5, 10)).to_dict()["attributes"]["g"]["groups"]["a"]
    assert rate["selection_rate"]["low"] * 200_000_000 == pytest.approx(939, abs=0.5)


def test_outcomes_of_the_approved_only_are_not_a_random_sample():
    rows = {"y_true": [1, 0, None] * 2, "sensitive_features": list("WWWBBB")}
    with raises_input_error("missing_outcomes", "100.0%"):
        eh.audit([1, 1, 0] * 2, counts=[700, 100, 200, 260, 40, 700], missing_outcomes="random", **rows)


def test_a_missing_outcome_in_one_of_a_persons_rows_is_counted():
    rows = {"y_true": [1, None, 1, 1, 0, 1], "person": [1, 1, 1, 2, 3, 4]}
    assert (
        eh.audit([1, 0, 1, 1, 0, 1], sensitive_features=list("FFFMMM"), **rows).to_dict()["missing_outcomes"]
        == 1
    )
