"""The findings and the tables of a regression adjustment."""

import json

import numpy as np
import polars as pl
import pytest
from msgspec.structs import replace
from scipy.special import expit

import evenhand as eh
from evenhand.messages import format_text
from evenhand.report.quantities import SUPPRESSED
from evenhand.stats.estimates import Estimate
from experiments import regression
from tests.assertions import assert_consistent_document
from tests.auditing.reporting.helpers import extract_text, find_table, read_sheet


def make_loans(minority_log_odds=0.0, minority_fico=-60, row_count=4000):
    rng = np.random.default_rng(0)
    is_minority = rng.random(row_count) < 0.3
    fico = rng.normal(700 + minority_fico * is_minority, 50).round()
    approved = rng.random(row_count) < expit((fico - 660) / 30 + minority_log_odds * is_minority)
    columns = {"race": np.where(is_minority, "Black", "White"), "fico": fico, "approved": approved}
    columns |= {"denied": ~approved, "branch": rng.integers(0, 30, row_count)}
    return pl.DataFrame(columns | {"purpose": rng.choice(["purchase", "refinance"], row_count, p=[0.6, 0.4])})


def audit_loans(loans, column="approved", **options):
    return eh.audit(
        column, data=loans, **{"sensitive_features": "race", "adjust": ["fico", "purpose"]} | options
    )


def get_first_finding(report):
    document = report.build_document()
    assert_consistent_document(document)
    return document.findings[0]


@pytest.mark.parametrize(
    ("column", "phrase"),
    [("approved", "selection rate is {} lower"), ("denied", "adverse decision rate is {} higher")],
)
def test_a_disadvantage_is_quoted_with_its_odds_ratio_and_p_value(column, phrase):
    report = audit_loans(make_loans(-0.8), column, adverse=column == "denied")
    finding, cells = (
        get_first_finding(report),
        find_table(report.build_document(), "Adjusted differences by race")["Black"],
    )
    assert finding.severity == "adverse"
    assert phrase.format(f"{cells['Adjusted difference (points)']:abs}") + " for Black" in str(finding)
    assert f"odds ratio is {cells['Adjusted odds ratio']:ci}" in str(finding)
    assert "(p-value <0.001)" in str(finding) and "explains most is fico" in str(finding)


def test_a_finding_says_when_the_odds_ratio_and_the_difference_disagree():
    report = audit_loans(make_loans(-0.8))
    groups = report._result.attributes["race"].groups
    groups["Black"] = replace(groups["Black"], adjusted_difference=Estimate(-0.02, -0.05, 0.01))
    finding = get_first_finding(report)
    assert finding.severity == "adverse" and "selection rate is lower for Black" in format_text(
        finding.headline
    )
    assert "although the confidence interval of the difference does not show it" in str(finding)


def test_a_difference_that_the_factors_explain_is_no_accusation():
    report = audit_loans(make_loans())
    headline = format_text(get_first_finding(report).headline)
    assert headline.endswith("leaves no significant disadvantage for Black against White.")
    assert all(finding.severity != "adverse" for finding in report.build_document().findings)
    summary = " ".join(report.summary().split())
    assert "adverse impact" not in summary and "is below four-fifths" in summary


@pytest.mark.parametrize(("minority_fico", "phrase"), [(35, "lower for Black"), (60, "higher for White")])
def test_a_disadvantage_that_better_factors_conceal_needs_attention(minority_fico, phrase):
    options = {"reference": "White"} if "Black" in phrase else {}
    finding = get_first_finding(audit_loans(make_loans(-1, minority_fico), **options))
    assert finding.severity == "adverse" and phrase in format_text(finding.headline)


@pytest.mark.parametrize("case", ["Probabilities, decisions; true gap", "Probabilities, prices; true gap"])
def test_probabilities_give_one_figure_to_quote(case):
    report = regression.audit_sample(regression.CASES[case](np.random.default_rng(0), row_count=10_000))
    finding, difference = get_first_finding(report), regression.get_minority(report)["adjusted_difference"]
    values = [quantity.value for quantity in finding.quantities]
    assert (
        finding.severity == "adverse"
        and difference["value"] in values
        and difference["weighted"] not in values
    )
    cells = find_table(report.build_document(), "Precision and sensitivity of the estimates by group")[
        "minority"
    ]
    assert list(cells.values())[-1].value == difference["weighted"]


@pytest.mark.parametrize(
    ("engineer_factor", "clerk_factor", "is_reported"), [(0.85, 1, True), (0.9, 0.9, False)]
)
def test_the_overall_mix_is_a_finding_only_if_it_differs(engineer_factor, clerk_factor, is_reported):
    rng = np.random.default_rng(0)
    is_engineer = rng.random(4000) < 0.5
    is_female = rng.random(4000) < np.where(is_engineer, 0.06, 0.5)
    pay = rng.lognormal(10.5, 0.15, 4000) * np.where(is_engineer, engineer_factor, clerk_factor) ** is_female
    options = {"sensitive_features": {"sex": np.where(is_female, "F", "M")}, "adjust": {"job": is_engineer}}
    report = eh.audit(pay, kind="amount", log=True, max_gap=0.05, **options)
    finding = get_first_finding(report)
    assert finding.severity == "adverse" and ("at the overall mix of job" in str(finding)) == is_reported
    assert (
        "Difference at the overall mix"
        in find_table(report.build_document(), "Adjusted differences by sex")["F"]
    )


def test_every_coefficient_is_on_the_page_in_the_workbook_and_in_the_text(tmp_path):
    report = audit_loans(make_loans(-0.5), functional_form="linear")
    summary = report.to_dict()["attributes"]["race"]["regression"]
    expected = [coefficient["value"] for coefficient in summary["coefficients"]]
    sheet = read_sheet(report, tmp_path, "Coefficients")
    assert sheet["Coefficient"].drop_nulls().to_list() == pytest.approx(expected)
    assert sheet["Term"].to_list()[1:] == [
        "White (reference)",
        "Black",
        "slope",
        "purchase (baseline)",
        "refinance",
    ]
    for text in (extract_text(report.to_html()), report.to_text()):
        assert f"{summary['auc']:.3f}" in text and f"{expected[1]:+.3f}" in text


@pytest.mark.parametrize("person_count", [1, 4])
def test_the_term_and_the_label_of_a_few_people_are_suppressed(person_count, tmp_path):
    loans = make_loans()
    loans = pl.concat([loans, loans.head(person_count).with_columns(purpose=pl.lit("yacht"))])
    report = audit_loans(loans)
    assert "yacht" in report.to_json() and "yacht" in report.to_text()
    assert (
        "yacht" not in report.to_html()
        and "yacht" not in read_sheet(report, tmp_path, "Coefficients")["Term"]
    )
    rows = find_table(report.build_document(), "Regression coefficients by race")
    assert rows["purpose / 1 rare category"]["Coefficient"].is_suppressed


@pytest.mark.parametrize("rare_value", [1, 0])
def test_a_factor_that_one_person_has_is_in_no_published_term(rare_value):
    loans = make_loans(row_count=500).with_columns(flag=(pl.int_range(pl.len()) > 0).cast(int) ^ rare_value)
    document = audit_loans(
        loans, "fico", kind="amount", adjust=["flag", "purpose", "branch"]
    ).build_document()
    rows = find_table(document, "Regression coefficients by race").values()
    suppressed = [format_text(row["Variable"]) for row in rows if row["Coefficient"] is SUPPRESSED]
    assert suppressed[:2] == ["Intercept", "flag"]
    portions = find_table(document, "Explained portions by race")["Black"]
    assert [portions[f"Explained by {name}"].is_suppressed for name in ("flag", "purpose", "branch")] == [
        True,
        False,
        True,
    ]


def test_the_ends_of_a_small_segment_are_not_shown():
    report = audit_loans(make_loans(), adjust="fico", min_cell=200)
    _, _, first, second, *_ = report.to_dict()["attributes"]["race"]["regression"]["coefficients"]
    assert first["people"] < 200 <= second["people"]
    rows = find_table(report.build_document(), "Regression coefficients by race")
    slopes = [cells for cells in rows.values() if format_text(cells["Variable"]) == "fico"]
    assert [cells["Coefficient"].value for cells in slopes[:2]] == [None, pytest.approx(second["value"])]
    assert not any(first["term"].split()[-1] in label for label in rows)


def test_the_command_has_the_form_and_the_clusters(cli, tmp_path):
    (loans := make_loans()).write_csv(tmp_path / "loans.csv")
    flags = "--group race --decision approved --adjust fico --functional-form linear --cluster branch"
    _, stdout, _ = cli("audit", tmp_path / "loans.csv", *flags.split(), "--format", "json")
    expected = audit_loans(loans, adjust="fico", functional_form="linear", cluster="branch").to_dict()
    actual_table, expected_table = (result["attributes"]["race"] for result in (json.loads(stdout), expected))
    assert actual_table["regression"]["clusters"] == 30
    odds_ratios = [
        table["groups"]["Black"]["adjusted_odds_ratio"] for table in (actual_table, expected_table)
    ]
    assert odds_ratios[0] == pytest.approx(odds_ratios[1])
