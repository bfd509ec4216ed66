"""The selection rates along a scorecard's features, on the policy's page."""

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.messages import format_text
from tests.policy.reports import build_document, find_table, read_page


@pytest.fixture(scope="module")
def applicants():
    """The score rises slightly with income, which is also a strong proxy for the favored group."""
    rng, size = np.random.default_rng(0), 20_000
    is_male = rng.random(size) < 0.5
    income, skill = rng.normal(2.0 * is_male - 1), rng.normal(size=size)
    score = 1 / (1 + np.exp(-rng.normal(0.6 * is_male - 0.3 + skill)))
    columns = {"score": score, "y": rng.random(size) < score, "income": income, "skill": skill}
    return pl.DataFrame(columns | {"sex": np.where(is_male, "M", "F"), "weight": rng.uniform(1, 2, size)})


def fit_scorecard(rows, max_gap=0.02, **options):
    options = {"features": ["income", "skill"], "confidence": None, "max_gap": max_gap} | options
    return eh.fit_policy("score", "y", sensitive_features="sex", data=rows, **options)


def test_the_table_has_the_weighted_rates_of_each_level(applicants):
    policy = eh.Policy.from_dict(fit_scorecard(applicants, sample_weight="weight").to_dict())
    level, weight = (
        policy.rule.features[0].assign_levels(applicants["income"]),
        applicants["weight"].to_numpy(),
    )
    decisions = (
        applicants["score"].to_numpy() >= 0.5,
        policy.predict(applicants["score"], features=applicants),
    )
    expected = [
        np.bincount(level),
        *(np.bincount(level, weight * d) / np.bincount(level, weight) for d in decisions),
    ]
    table = find_table(build_document(policy), "Selection rate by income")
    np.testing.assert_allclose(
        [[cell.value for cell in row[1:]] for row in table.rows], np.transpose(expected)
    )


@pytest.mark.parametrize(("max_gap", "expected"), [(0.02, ["income."]), (0.15, [])])
def test_a_finding_names_only_a_reversed_trend(applicants, max_gap, expected):
    headlines = [
        format_text(item.headline) for item in build_document(fit_scorecard(applicants, max_gap)).findings
    ]
    prefix = "The policy reverses the trend along "
    assert [text.removeprefix(prefix) for text in headlines if text.startswith(prefix)] == expected


def test_a_small_level_is_suppressed_with_a_complement(applicants):
    rows = applicants.with_columns(income=pl.when(pl.int_range(pl.len()) >= 3).then("income"))
    table = find_table(build_document(fit_scorecard(rows)), "Selection rate by income")
    assert table.rows[-1][:2] == ["missing", "fewer than 5"]
    assert table.rows[-1][2].is_suppressed
    assert [sum(row[column].is_suppressed for row in table.rows) for column in (2, 3)] == [2, 2]


def test_the_page_does_not_depend_on_a_suppressed_person(applicants):
    pages = [
        read_page(
            fit_scorecard(pl.concat([applicants, applicants[:1].with_columns(sex=pl.lit("X"), score=score)]))
        )
        for score in (0.1, 0.9)
    ]
    assert "Selection rate by income" in pages[0]
    assert pages[0] == pages[1]


def test_without_a_current_threshold_only_the_policy_has_rates(applicants):
    policy = fit_scorecard(applicants.with_columns(pl.col("score") * 800))
    assert find_table(build_document(policy), "Selection rate by income").headers[2:] == ["This policy"]
