"""Findings lead with what matters, in the readers' terms, and agree with the tables."""

import re

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import evenhand as eh
from evenhand.messages import format_text
from tests.assertions import assert_consistent_document
from tests.auditing.reporting.helpers import (
    AUDIT_ARGUMENTS,
    PROBABILITIES,
    SCHEME,
    audit_counts,
    extract_text,
    find_table,
    make_people,
    make_sample,
)


@pytest.mark.parametrize("kind", AUDIT_ARGUMENTS)
def test_every_kind_of_audit_has_a_consistent_document(kind):
    report = eh.audit(**AUDIT_ARGUMENTS[kind], sensitive_features=["sex", "region"], data=make_sample())
    document = report.build_document()
    assert_consistent_document(document)
    assert document.findings[0].quantities
    assert "confidence interval" in extract_text(report.to_html())
    assert report.findings() == list(map(str, document.all_findings))


@pytest.mark.slow
@given(
    kind=st.sampled_from([kind for kind in AUDIT_ARGUMENTS if kind != "custom metrics"]),
    sizes=st.lists(st.sampled_from([1, 3, 6, 20, 60, 300]), min_size=1, max_size=4),
    attributes=st.sampled_from([["sex"], ["sex", "region"]]),
    has_reference=st.booleans(),
    exclude_small=st.booleans(),
    min_cell=st.sampled_from([0, 5, 30]),
    seed=st.integers(0, 1000),
)
def test_findings_and_charts_quote_only_numbers_from_tables(
    kind, sizes, attributes, has_reference, exclude_small, min_cell, seed
):
    rng, sizes = np.random.default_rng(seed), [40, *sizes]
    scores = rng.uniform(0.001, 0.999, sum(sizes)) ** np.repeat(rng.uniform(0.5, 2, len(sizes)), sizes)
    scores[:3] = 0.1, 0.4, 0.9  # every stage and class then occurs
    people = make_people(np.repeat(list("abcde")[: len(sizes)], sizes), scores, seed)
    options = {
        "reference": "a" if has_reference else None,
        "exclude_small": exclude_small,
        "min_cell": min_cell,
    }
    report = eh.audit(**AUDIT_ARGUMENTS[kind], **options, sensitive_features=attributes, data=people)
    assert_consistent_document(report.build_document())
    assert "None" not in report.summary()


def test_a_finding_names_the_groups_the_size_and_the_significance():
    (finding,) = audit_counts({"Men": (708, 1000), "Women": (549, 1000)}).findings()
    for expected in (
        "lower for Women than for Men: 54.9% against 70.8%",
        "impact ratio is 0.775 (95% CI",
        "adverse impact",
        "is statistically significant (p-value <0.001)",
    ):
        assert expected in finding


def test_a_low_ratio_that_is_not_significant_is_not_called_adverse_impact():
    (finding,) = audit_counts({"a": (10, 20), "b": (7, 20)}).build_document().findings
    assert finding.severity == "inconclusive"
    assert "not statistically significant" in str(finding) and "adverse impact" not in str(finding)


def test_the_clearest_disparity_leads_and_the_others_are_named():
    (finding,) = (
        audit_counts({"top": (500, 1000), "clear": (200, 1000), "other": (300, 1000), "unclear": (42, 100)})
        .build_document()
        .findings
    )
    assert "for clear than for top" in format_text(finding.headline)
    assert "other (0.600)" in format_text(finding.body) and "unclear" not in format_text(finding.body)
    assert "unclear (0.840)" in format_text(finding.detail)


def test_a_small_group_with_adverse_impact_is_a_finding():
    findings = audit_counts({"a": (500, 1000), "b": (490, 1000), "c": (2, 40)}).build_document().findings
    assert findings[0].severity == "adverse" and "c is a small group of 40 people" in str(findings[0])


def test_adverse_decisions_lead_with_the_relative_risk_and_the_odds_ratio(data_dir):
    loans = pl.read_csv(data_dir / "hmda" / "hmda.csv.gz", infer_schema_length=None)
    for reference in ("white", None):
        arguments = {"sensitive_features": ["black", "asian", "white"], "reference": reference, "data": loans}
        finding = eh.audit("high_priced", adverse=True, **arguments).build_document().findings[0]
        assert "higher for black than for white" in format_text(finding.headline)
        assert re.search(r"relative risk is 2.35 .* odds ratio is 2.72 ", format_text(finding.body))


@pytest.mark.parametrize(("column", "kind"), [("approved", "decision"), ("price", "amount")])
def test_probabilities_give_one_figure_against_the_named_reference(column, kind):
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet([0.5, 0.2, 0.2], 20_000)
    race = (rng.random((20_000, 1)) > probabilities.cumsum(axis=1)).sum(axis=1)
    values = {
        "approved": rng.random(20_000) < np.array([0.7, 0.45, 0.8])[race],
        "price": rng.normal(np.array([5, 5.6, 4.8])[race], 0.5),
    }
    columns = dict(zip(["White", "Black", "Asian"], probabilities.T, strict=True))
    report = eh.audit(values[column], kind=kind, group_probabilities={"race": columns}, reference="White")
    document = report.build_document()
    assert_consistent_document(document)
    finding = document.findings[0]
    assert "for Black than for White" in format_text(finding.headline)
    expected = report.to_dict()["attributes"]["race"]["groups"]["Black"][
        "impact_ratio" if kind == "decision" else "difference"
    ]
    quoted = {(item.value, item.low) for item in finding.quantities if item.value == expected["value"]}
    assert quoted == {(expected["value"], expected["low"])} and str(finding).count("95% CI") == 1
    assert "weighted" not in report.summary().lower()
    assert "the group makes no difference" in extract_text(report.to_html())


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"sensitive_features": ["sex", "region"], "scheme": SCHEME}, "estimated from randomized reports"),
        ({"sensitive_features": "sex", "group_probabilities": PROBABILITIES}, "estimated from probabilities"),
    ],
)
def test_inferred_groups_are_called_estimates(arguments, expected):
    report = eh.audit("decision", data=make_sample(), min_ratio=0.8, **arguments)
    assert_consistent_document(report.build_document())
    for text in (" ".join(report.summary().split()), extract_text(report.to_html())):
        assert expected in text


@pytest.fixture(scope="module")
def staff():
    """Staff among whom women are paid 4% less, and a group of 43 is paid 28% less, for the same grade."""
    rng = np.random.default_rng(0)
    race = np.repeat(["White", "Black", "Pacific"], [2000, 957, 43])
    sex, grade = rng.choice(["F", "M"], 3000), rng.choice([9, 10, 11], 3000)
    pay = 50_000 * 1.2 ** (grade - 9) * rng.lognormal(0, 0.1, 3000)
    return pl.DataFrame(
        {
            "sex": sex,
            "race": race,
            "Grade": grade,
            "base": pay,
            "pay": pay * 0.96 ** (sex == "F") * 0.72 ** (race == "Pacific"),
        }
    )


def test_a_small_underpaid_group_leads_whatever_the_order_of_the_attributes(staff):
    arguments = {"kind": "amount", "log": True, "adjust": "Grade", "reference": ["M", "White"], "data": staff}
    documents = [
        eh.audit("pay", sensitive_features=names, **arguments).build_document()
        for names in (["sex", "race"], ["race", "sex"])
    ]
    for document in documents:
        first, second = document.findings[:2]
        assert "lower for Pacific than for White, after controlling for Grade" in str(
            first
        ) and "43 people" in str(first)
        assert first.quantities[0].value == pytest.approx(-0.28, abs=0.03)
        assert "lower for F than for M" in str(second) and "unadjusted difference" in str(second)
        assert "larger disparities before smaller" in document.method["Order of findings"]
    chart = next(
        chart for chart in document.charts if format_text(chart.title) == "Adjusted difference by race"
    )
    remarks = {format_text(row.label): row.quantity.remark for row in chart.rows}
    assert remarks == {"Black": "", "Pacific": "significant", "White": ""}
    assert (
        find_table(document, "Adjusted differences by race")["Pacific (small group)"][
            "Adjusted difference"
        ].remark
        == "significant"
    )


def test_pay_by_strata_names_the_stratum_with_its_gap(staff):
    staff = staff.with_columns(pay=pl.col("base") - 9000 * (pl.col("sex").eq("F") & pl.col("Grade").eq(10)))
    report = eh.audit(
        "pay", kind="amount", sensitive_features="sex", control_features="Grade", max_gap=5000, data=staff
    )
    gap = report.to_dict()["strata"]["10"]["attributes"]["sex"]["gaps"]["mean"]["value"]
    assert f"exceeded in Grade 10 (gap {gap:,.0f})" in report.verdicts()[0]
    assert (
        find_table(report.build_document(), "Each Grade by sex")["Grade 10 / F"]["Gap in the stratum"].value
        == gap
    )


@pytest.mark.parametrize(
    ("argument", "expected"),
    [("adjust", "controlling for Dept leaves no significant"), ("control_features", "stratifying reverses")],
)
def test_the_first_finding_says_that_departments_explain_the_berkeley_gap(data_dir, argument, expected):
    admissions = pl.read_csv(data_dir / "berkeley" / "UCBAdmissions.csv")
    report = eh.audit(
        "Admit",
        pos_label="Admitted",
        sensitive_features="Gender",
        counts="Freq",
        data=admissions,
        **{argument: "Dept"},
    )
    finding = report.build_document().findings[0]
    assert finding.severity != "adverse"
    assert all(text in str(finding) for text in (expected, "30.4%", "44.5%"))


def test_excluded_groups_are_in_no_gap_and_there_is_one_shortfall():
    counts = {"a": (3000, 5000), "b": (2000, 5000)}
    report = audit_counts(counts | {"c": (1, 100)}, exclude_small=True)
    document = report.build_document()
    gap = (
        next(section for section in document.sections if section.title == "Gaps between groups")
        .blocks[0]
        .quantities[0]
    )
    expected = audit_counts(counts).to_dict()["attributes"]["group"]["gaps"]["selection_rate"]
    assert (gap.value, gap.low, gap.high) == pytest.approx(tuple(expected.values()))
    shortfall = report.to_dict()["attributes"]["group"]["groups"]["b"]["shortfall"]["value"]
    assert find_table(document, "Further statistics by group")["b"]["Shortfall"].value == shortfall
    assert "1,000" not in extract_text(report.to_html())  # the shortfall at the reference group's rate


def test_single_attributes_lead_among_five_group_columns(adult):
    names = ["sex", "race", "relationship", "workclass", "marital_status"]
    names = [next(column for column in adult.columns if column.replace("-", "_") == name) for name in names]
    report = eh.audit("score", threshold=0.5, sensitive_features=names, data=adult.head(8000))
    subjects = [re.match(r"By ([^,]*),", finding)[1] for finding in report.findings()[:5]]
    assert sorted(subjects) == sorted(names)
    assert " x " not in report.summary() and len(report.summary().splitlines()) <= 50


def test_a_funnel_has_one_summary_table_and_a_section_for_each_stage():
    people = make_sample().with_columns(interview=pl.col("score") >= 0.4)
    stages = ["screen", "interview", "decision"]
    document = eh.audit(
        stages=stages, sensitive_features=["sex", "region"], control_features="site", data=people
    ).build_document()
    (table,) = document.summary
    assert list(map(format_text, table.headers[3:])) == [*stages, "Start to end"]
    titles = [format_text(section.title) for section in document.sections]
    assert titles[:5] == ["All stages", "Start to end", *(f"Stage: {stage}" for stage in stages)]
    assert len(document.tables) <= 30


def test_float_codes_are_named_with_their_column(acs):
    report = eh.audit("score", threshold=0.5, sensitive_features=["SEX", "RAC1P"], data=acs)
    assert report.findings()[0].startswith("By RAC1P")
    text = extract_text(report.to_html())
    assert "SEX 1, RAC1P 0" in text and not re.search(r"SEX \d\.0|\d\.0 x", text)
    assert "SEX 2, RAC1P 0" in [
        label.get_text() for label in report.plot("SEX x RAC1P").axes[0].get_yticklabels()
    ]


def test_unequal_mean_absolute_errors_are_a_finding():
    rng, sex = np.random.default_rng(0), np.repeat(["F", "M"], 1000)
    outcomes = np.tile(rng.normal(50, 10, 1000), 2)
    errors = np.tile(rng.normal(0, 1, 1000), 2) * np.where(sex == "F", 8, 3)
    report = eh.audit(outcomes + errors, y_true=outcomes, kind="amount", sensitive_features={"sex": sex})
    finding = report.build_document().findings[0]
    assert finding.severity == "adverse" and "mean absolute error is higher for F than for M" in str(finding)
    assert [item.value for item in finding.quantities[:2]] == pytest.approx([6.4, 2.4], rel=0.05)


def test_uneven_repeats_are_the_first_finding(adult):
    people = adult.with_row_index("id")
    declined_men = people.filter(pl.col("score") < 0.5, sex="Male")
    arguments = {"threshold": 0.5, "sensitive_features": "sex", "person": "id"}
    finding = eh.audit("score", data=pl.concat([people, declined_men, declined_men]), **arguments).findings()[
        0
    ]
    assert "repeat unevenly" in finding and "8.3% for Female to 25.8% for Male" in finding
    assert "unevenly" not in eh.audit("score", data=pl.concat([people] * 2), **arguments).to_text()


def test_the_summary_omits_a_column_that_is_undefined_for_every_group():
    sexes = {"sex": ["F"] * 120 + ["M"] * 120}
    report = eh.audit([1, 1, 0, 0] * 60, y_true=[1, 0, None, None] * 60, sensitive_features=sexes)
    (table,) = report.build_document().summary
    headers = " ".join(map(format_text, table.headers)).lower()
    assert "selection rate" in headers and "false positive rate" not in headers
