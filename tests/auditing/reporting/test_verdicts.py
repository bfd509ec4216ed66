"""An undecided limit names its blocker and its remedy, and every page accounts for the excluded rows."""

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.messages import format_note, format_text
from evenhand.stats.blocker_messages import describe_blocker, get_remedy
from evenhand.stats.verdict import Blocker
from tests.assertions import assert_consistent_document
from tests.auditing.reporting.helpers import AUDIT_ARGUMENTS, audit_counts, extract_text, make_sample


def make_incomplete_decisions():
    """Return equal rates in two groups, and 1,500 further women without a decision."""
    return {
        "y_pred": [1, 0, 1, 0, None],
        "sensitive_features": {"sex": ["F", "F", "M", "M", "F"]},
        "counts": [5000, 5000, 5000, 5000, 1500],
        "max_gap": 0.05,
    }


@pytest.mark.parametrize(
    ("selected", "severity"), [(5000, "favorable"), (4500, "inconclusive"), (3000, "adverse")]
)
def test_a_verdict_states_the_estimate_and_the_limit(selected, severity):
    (verdict,) = (
        audit_counts({"a": (5000, 10_000), "b": (selected, 10_000)}, max_gap=0.05).build_document().verdicts
    )
    assert verdict.severity == severity
    assert verdict.quantities[0].value == pytest.approx(0.5 - selected / 10_000)
    assert "at most 5 percentage points" in str(verdict)


def test_an_undecided_limit_gives_its_blocker_and_its_remedy():
    report, blocker = eh.audit(**make_incomplete_decisions()), Blocker("missing_predictions")
    assert format_text(describe_blocker(blocker)) in report.verdicts()[0]
    assert format_text(get_remedy(blocker)) in report.verdicts()[0]
    summary = extract_text(report.to_html().partition("<nav")[0])
    assert format_note(describe_blocker(blocker)) in summary and format_note(get_remedy(blocker)) in summary
    assert_consistent_document(report.build_document())


def test_a_stated_assumption_is_in_every_output():
    report = eh.audit(**make_incomplete_decisions(), missing_predictions="random")
    assert report.passed
    for text in (report.summary(), report.to_text(), extract_text(report.to_html().partition("<nav")[0])):
        assert "Assumed: results are missing at random" in " ".join(text.split())


@pytest.mark.parametrize("kind", AUDIT_ARGUMENTS)
def test_every_page_counts_the_excluded_rows_by_group(kind):
    index, result_columns = pl.int_range(pl.len()), pl.col("screen", "decision", "score", "pay", "grade")
    people = make_sample().with_columns(
        pl.when(index >= 30).then(result_columns).name.keep(), sex=pl.when(index < 1180).then("sex")
    )
    document = eh.audit(**AUDIT_ARGUMENTS[kind], sensitive_features="sex", data=people).build_document()
    (table,) = next(section.blocks for section in document.sections if section.title == "Excluded rows")
    counts = [[format_text(row[1]), row[2].value, row[3].value] for row in table.rows[-3:]]
    assert counts == [["F", 470, 30], ["M", 680, 0], ["Unknown (in no comparison)", 20, 0]]
    assert "Excluded: 30 rows without" in format_text(document.subtitle)


@pytest.mark.parametrize(
    ("is_missing", "is_suggested"),
    [
        (lambda decisions, groups, draws: draws < 0.6, True),
        (lambda decisions, groups, draws: ~decisions, False),
        (lambda decisions, groups, draws: (groups == 0) | (draws < 0.3), False),
        (lambda decisions, groups, draws: draws < np.where(groups == 0, 0.9, 0.4), False),
    ],
)
def test_random_outcomes_are_suggested_only_if_the_rows_allow_it(is_missing, is_suggested):
    rng = np.random.default_rng(0)
    decisions, groups, draws = rng.random(3000) < 0.5, rng.integers(0, 3, 3000), rng.random(3000)
    outcomes = np.where(is_missing(decisions, groups, draws), np.nan, rng.integers(0, 2, 3000))
    report = eh.audit(
        decisions, y_true=outcomes, sensitive_features=groups, max_gap=0.1, constraints="equal_opportunity"
    )
    assert "Too many outcomes are missing" in report.verdicts()[0]
    assert ("missing_outcomes='random'" in report.verdicts()[0]) == is_suggested


def test_a_stratified_pass_names_the_strata_that_it_omits():
    report = eh.audit(
        [1, 0] * 4,
        sensitive_features={"sex": list("FFMMFFMM")},
        control_features={"title": ["Clerk I"] * 2 + ["Clerk 1"] * 2 + ["Analyst"] * 4},
        counts=[200, 800, 1800, 1200, 1800, 1200, 1800, 1200],
        max_gap=0.05,
    )
    (verdict,) = report.verdicts()
    assert report.passed and "the 60% of people" in verdict and "title Clerk 1 and title Clerk I" in verdict
