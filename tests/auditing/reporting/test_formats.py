"""The frames, CSV, workbooks and plots of an audit, and the Local Law 144 summary."""

import io
import zipfile

import fastexcel
import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.messages import format_text
from tests.assertions import raises_input_error
from tests.auditing.reporting.helpers import (
    AUDIT_ARGUMENTS,
    audit_counts,
    find_table,
    make_sample,
    read_sheet,
)


@pytest.fixture(scope="module")
def age_report():
    rng = np.random.default_rng(0)
    ages = rng.integers(18, 80, 900)
    return eh.audit(rng.random(900) < ages / 100, sensitive_features={"age": ages}, bands={"age": [40, 62]})


def test_a_frame_keeps_the_order_of_the_groups(age_report):
    groups = age_report.to_dict()["attributes"]["age"]["groups"]
    assert list(groups) == ["under 40", "40 to under 62", "62 and over"]
    assert age_report.to_frame().reverse().sort("group")["n"].to_list() == [
        group["n"] for group in groups.values()
    ]
    frame = age_report.to_frame(backend="pandas")[::-1].sort_values("group")
    assert list(frame["impact_ratio_low"]) == [group["impact_ratio"]["low"] for group in groups.values()]


def test_a_plot_draws_each_rate_and_ratio_at_its_value(age_report):
    frame = age_report.to_frame()
    for axes, column in zip(age_report.plot().axes, ["selection_rate", "impact_ratio"], strict=True):
        assert [line.get_xdata()[0] for line in axes.lines[:3]] == pytest.approx(frame[column].to_list())
    with raises_input_error("attribute", "'age'", "'sex'"):
        age_report.plot("sex")
    with raises_input_error("min_cell"):
        audit_counts({"a": (1, 2), "b": (1, 3)}).plot()


def test_a_plot_distinguishes_long_names_with_the_same_prefix():
    names = [
        f"American Indian or Alaska Native, not Hispanic or Latino, {end} tribe" for end in ("no", "one")
    ]
    axes = audit_counts(dict.fromkeys(names, (20, 100))).plot().axes[0]
    assert [label.get_text().replace("\n", " ") for label in axes.get_yticklabels()] == names


def test_a_frame_has_the_adjusted_and_explained_columns():
    people = make_sample()
    frame = eh.audit("pay", kind="amount", sensitive_features="sex", data=people, adjust="tenure").to_frame()
    women, men = frame.filter(group="F"), frame.filter(group="M")
    assert women["mean"].item() == pytest.approx(people.filter(sex="F")["pay"].mean())
    assert women["explained_tenure_low"].item() < women["explained_tenure"].item()
    assert men["explained_tenure_low"].item() == men["explained_tenure"].item() == 0
    frame = eh.audit("decision", sensitive_features="sex", data=people, adjust="tenure").to_frame()
    assert {"selection_rate", "adjusted_difference_high"} <= set(frame.columns)


@pytest.mark.parametrize("kind", AUDIT_ARGUMENTS)
def test_csv_and_workbook_have_every_group_and_limit(kind, tmp_path):
    report = eh.audit(**AUDIT_ARGUMENTS[kind], sensitive_features="sex", data=make_sample())
    limit_count = len(report.to_dict()["limits"])
    rows = pl.read_csv(io.StringIO(report.to_csv()), infer_schema_length=None)
    assert rows.filter(kind="group")["n"].to_list()[:2] == [500, 700]
    assert rows["kind"].is_in(["max_gap", "min_ratio"]).sum() == limit_count
    assert read_sheet(report, tmp_path, "Groups")["Count"].to_list()[-2:] == [500, 700]
    sheet_names = set(fastexcel.read_excel(tmp_path / "audit.xlsx").sheet_names)
    assert {"Summary", "Gaps", "Method"} <= sheet_names
    assert ("Limits" in sheet_names) == bool(limit_count)
    assert ("Strata" in sheet_names) == ("control_features" in AUDIT_ARGUMENTS[kind])


def test_a_workbook_has_unrounded_numbers_and_no_formula(tmp_path):
    report = audit_counts({"=1+1": (30, 70), "007": (50, 90)}, title="Hiring")
    groups, expected = read_sheet(report, tmp_path, "Groups"), report.to_frame()
    assert groups["Group"].to_list() == expected["group"].to_list()
    assert groups["Selection rate, 95% CI low"].to_list() == pytest.approx(
        expected["selection_rate_low"].to_list()
    )
    assert groups["Impact ratio"].to_list() == pytest.approx(expected["impact_ratio"].to_list())
    with zipfile.ZipFile(tmp_path / "audit.xlsx") as workbook:
        assert not any(b"<f>" in workbook.read(name) for name in workbook.namelist())
        assert b"Hiring" in workbook.read("xl/sharedStrings.xml")


def test_a_notebook_gets_the_page_in_a_frame(age_report):
    assert age_report._repr_html_().startswith("<iframe sandbox")


def test_the_local_law_summary_lists_its_missing_facts_and_has_a_sign_off_block():
    counts = {"a": (500, 1000), "b": (400, 1000), "rare": (5, 20)}
    report = audit_counts(counts, standard="ll144", exclude_small=True, disclosure={"tool": "Screener 2"})
    assert report.blanks() == [
        "audit_date",
        "distribution_date",
        "auditor",
        "data_source",
        "data_explanation",
        "exclusion_reason",
    ]
    page = report.to_html()
    assert page.count("NOT SUPPLIED") == 6 and "Sign-off" in page and "no pass mark" in page
    (fields,) = report.build_document().sections[0].blocks[0].blocks
    assert format_text(fields.items["Tool"]) == "Screener 2"
    assert format_text(fields.items["Excluded from the impact ratios"]) == "rare (20 applicants)"
    rare = find_table(report.build_document(), "Categories: group")["rare"]
    assert (rare["Selection rate"].value, rare["Impact ratio"]) == (0.25, "excluded")
    assert "exclusion_reason" not in audit_counts(counts, standard="ll144").blanks()
    assert audit_counts(counts).blanks() == []


def test_the_local_law_tables_of_classes_have_a_ratio_for_each_class():
    people = make_sample()
    report = eh.audit("grade", kind="class", standard="ll144", sensitive_features="sex", data=people)
    rates = [people.filter(sex=sex)["grade"].eq("A").mean() for sex in "FM"]
    women = find_table(report.build_document(), "Categories: sex, class A")["F"]
    assert [women["Selection rate"].value, women["Impact ratio"].value] == pytest.approx(
        [rates[0], rates[0] / rates[1]]
    )


@pytest.mark.parametrize(
    ("disclosure", "standard", "value"),
    [
        ("text", "ll144", "'text'"),
        ({"date": "x"}, "ll144", "'date'"),
        ({"audit_date": "3/4/26"}, "ll144", "3/4/26"),
        ({"tool": "x"}, None, "tool"),
    ],
)
def test_an_invalid_disclosure_is_an_error(disclosure, standard, value):
    with raises_input_error("disclosure", value):
        audit_counts({"a": (1, 2), "b": (1, 2)}, disclosure=disclosure, standard=standard)
