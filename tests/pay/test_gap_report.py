import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import evenhand as eh
from tests.assertions import assert_consistent_document, raises_input_error

SEXES = ["F", "F", "M", "M"]


def compute_figures(pay, sexes=SEXES, standard="uk", **options):
    return eh.report_pay_gap(pay, sensitive_features={"sex": sexes}, standard=standard, **options).to_dict()


def report_staff(data, standard="eu", **options):
    options = {"variable_pay": "bonus", "category": "job"} | options
    return eh.report_pay_gap("pay", sensitive_features="sex", standard=standard, data=data, **options)


def get_category_rows(report):
    (table,) = [table for table in report.build_document().tables if table.headers[0] == "Category"]
    return {row[0]: row[3:] for row in table.rows}


@pytest.mark.slow
def test_montgomery_matches_the_reference_figures(montgomery):
    report = eh.report_pay_gap(
        "Base_Salary",
        sensitive_features="Gender",
        variable_pay="Overtime_Pay",
        category="Grade",
        standard="eu",
        data=montgomery,
    )
    figures = report.to_dict()
    assert (figures["mean_gap"], figures["median_gap"]) == pytest.approx((0.0511, 0.0530), abs=5e-5)
    assert figures["averages"]["F"] == pytest.approx(
        {"n": 3987, "mean": 87_940.26, "median": 85_179.49}, abs=0.01
    )
    assert figures["variable_pay"]["share_receiving"] == {"M": 4124 / 5687, "F": 1485 / 3987}
    rows, grade_sizes = get_category_rows(report), dict(montgomery["Grade"].value_counts().rows())
    small_grades = [grade for grade, size in grade_sizes.items() if size == 1]
    assert small_grades
    assert all(cell.is_suppressed for grade in small_grades for cell in rows[grade])
    assert_consistent_document(report.build_document())


def test_bonus_gaps_are_among_recipients_and_include_employees_on_leave():
    figures = compute_figures(
        [200, 0, 400, 400, 600, 800],
        ["F", "F", "F", "M", "M", "M"],
        hours=[20, 0, 40, 40, 30, 40],
        full_pay=["yes", "no", "yes", "yes", "yes", "yes"],
        variable_pay=[100, 300, None, 0, 0, 400],
    )
    assert (figures["mean_gap"], figures["median_gap"]) == pytest.approx((0.4, 0.5))
    assert figures["variable_pay"]["mean_gap"] == 0.5
    assert figures["variable_pay"]["share_receiving"] == {"M": 1 / 3, "F": 2 / 3}
    assert (figures["employees"]["reduced_pay"], figures["total_pay"]) == ({"F": 1}, None)


def test_a_group_without_bonuses_has_no_bonus_gap():
    assert compute_figures([1, 2, 3, 4], variable_pay=[0, 0, 5, 0])["variable_pay"]["mean_gap"] is None


def test_ties_are_divided_in_proportion_despite_rounding_errors():
    hours = np.array([0.1] * 24 + [0.3] * 8)
    figures = compute_figures(10.1 * hours, ["F"] * 24 + ["M"] * 8, hours=hours)
    assert figures["quartiles"] == [{"M": 0.25, "F": 0.75}] * 4


@given(st.lists(st.tuples(st.integers(10, 14), st.sampled_from("FM")), max_size=40))
def test_quartile_counts_are_nearest_to_the_average_over_orders_of_ties(rows):
    pay, sexes = map(np.array, zip(*rows, (11, "F"), (12, "M"), strict=True))
    bands = compute_figures(pay, sexes)["quartile_counts"]
    sizes = [band["F"] + band["M"] for band in bands]
    assert sum(sizes) == len(pay)
    assert max(sizes) - min(sizes) <= 1
    assert min(min(band.values()) for band in bands) >= 0
    expected_counts = np.cumsum([(sexes[pay == value] == "F").mean() for value in np.sort(pay)])
    counts = np.cumsum([band["F"] for band in bands])
    assert np.abs(counts - expected_counts[np.cumsum(sizes) - 1]).max() <= 0.5 + 1e-9


@pytest.mark.parametrize(("pay", "expected"), [(1.9, True), (2.1, True), (1.9001, False), (2.0999, False)])
def test_the_threshold_is_inclusive_in_both_directions(pay, expected):
    figures = compute_figures([pay, 5, 2, 2], standard="eu", category=["a", "b", "a", "a"])
    assert [item["exceeds_threshold"] for item in figures["categories"].values()] == [expected, None]


def test_a_gap_that_is_only_in_total_pay_is_flagged():
    report = report_staff(
        pl.DataFrame({"sex": SEXES * 5, "pay": 90, "bonus": [0, 0, 10, 10] * 5, "job": "a"})
    )
    category = report.to_dict()["categories"]["a"]
    assert (category["exceeds_threshold"], category["total_pay"]["exceeds_threshold"]) == (False, True)
    assert "In total pay: job a (10.0%)" in report.findings()[0]


@pytest.mark.parametrize(
    ("extra_rows", "severity"),
    [
        ([], "favorable"),
        ([("F", None, 1, "a")], "inconclusive"),
        ([(sex, 90, 1, None) for sex in SEXES * 3], "inconclusive"),
        ([("F", 1, 1, "a"), ("M", 1, 1, "a")], "inconclusive"),
        ([(None, 10, 1, "a")], "inconclusive"),
        ([("F", 10, 1, "b"), ("M", 90, 1, "b")], "inconclusive"),
    ],
)
def test_a_page_is_favorable_only_if_it_covers_everyone(extra_rows, severity):
    rows = [(sex, 90, 1, "a") for sex in SEXES * 5] + extra_rows
    report = report_staff(pl.DataFrame(rows, ["sex", "pay", "bonus", "job"], orient="row"))
    assert report.build_document().findings[0].severity == severity


def test_other_and_unknown_groups_are_counted_and_in_no_figure():
    sexes = [*SEXES, "X", "X", "X", "Prefer not to say", None, "F"]
    figures = compute_figures([10, 20, 30, 40, 1, 2, 3, 4, 5, None], sexes)
    expected = compute_figures([10, 20, 30, 40])
    employees = figures.pop("employees")
    assert figures == {key: expected[key] for key in figures}
    assert employees["groups"] == {"F": 3, "M": 2, "X": 3}
    assert (employees["unknown"], employees["missing_pay"]) == (2, {"F": 1})


@pytest.mark.parametrize(
    ("options", "parameter", "message"),
    [
        ({"pay": [10, 0, 30, 40]}, "pay", "index 1"),
        ({"pay": [10, -250, 30, 40]}, "missing_values", "-250"),
        ({"pay": [10, np.inf, 30, 40]}, "pay", "finite"),
        ({"pay": [10, 9999999, 30, 40]}, "missing_values", "9999999"),
        ({"pay": [None, None, 30, 40]}, "pay", "'F'"),
        ({"hours": [1, 0, 1, 1]}, "hours", "positive"),
        ({"variable_pay": [0, -20, 5, 5]}, "variable_pay", "negative"),
        ({"person": ["7", "8", "007", "9"]}, "person", "2 rows"),
        ({"full_pay": [1, None, 1, 1]}, "full_pay", "missing"),
        ({"full_pay": ["sick", "full", "full", "full"]}, "full_pay", "yes or no"),
        ({"full_pay": [1, 1, 1, 1], "standard": "eu"}, "full_pay", "uk"),
        ({"category": ["Clerk", "clerk ", "a", "a"]}, "merge", "'clerk '"),
        ({"standard": "us"}, "standard", "'us'"),
        ({"sexes": ["F", "Female", "M", "M"]}, "merge", "'Female'"),
        ({"sexes": ["M"] * 4}, "sensitive_features", "two groups"),
        ({"sexes": ["H", "H", "M", "M"]}, "reference", "'H', 'M'"),
        ({"sexes": [1, 1, 2, 2]}, "reference", "'1', '2'"),
        ({"sexes": [1, 2, 3, 3], "reference": 3}, "comparison", "'1', '2'"),
        ({"comparison": "M"}, "comparison", "'F'"),
    ],
)
def test_invalid_input_is_an_error(options, parameter, message):
    with raises_input_error(parameter, message):
        compute_figures(**{"pay": [10, 20, 30, 40]} | options)


def test_merged_spellings_are_one_category():
    merge = {"category": {"A": ["A", "a "]}}
    assert list(compute_figures([1, 2, 3, 4], category=["A", "a "] * 2, merge=merge)["categories"]) == ["A"]


def test_declared_zeros_are_excluded_and_coded_groups_are_selected():
    options = {"reference": 3, "comparison": 2, "missing_values": {"pay": [0]}}
    figures = compute_figures([5, 0, 30, 40], [1, 2, 2, 3], **options)
    assert (figures["mean_gap"], figures["employees"]["missing_pay"]) == (0.25, {"2": 1})


def test_a_small_category_and_a_complement_are_suppressed_but_stay_in_the_totals(staff):
    directors = staff.head(2).with_columns(sex=pl.Series(["F", "M"]), job=pl.lit("director"))
    report = report_staff(pl.concat([staff, directors]), adjust="years")
    rows = get_category_rows(report)
    assert all(cell.is_suppressed for cell in rows["director"])
    assert sum(cells[0].is_suppressed for cells in rows.values()) > 1
    assert not any(cell.is_suppressed for cell in report.build_document().summary[0].quantities)
    assert report.to_dict()["categories"]["director"]["mean_gap"] is not None
    assert_consistent_document(report.build_document())


def test_a_page_does_not_depend_on_how_pay_is_divided_between_suppressed_categories(staff):
    def render_page(pay):
        extra = staff.head(4).with_columns(
            sex=pl.Series(SEXES),
            job=pl.Series(["x", "y", "x", "y"]),
            pay=pl.Series(pay),
            bonus=pl.lit(0, pl.Int64),
        )
        return report_staff(pl.concat([staff, extra])).to_html()

    assert render_page([2e4, 9e4, 2e4, 9e4]) == render_page([9e4, 2e4, 2e4, 9e4])


def test_the_only_bonus_in_a_group_cannot_be_derived(staff):
    def render_page(amount):
        bonus = pl.when(pl.col("sex") == "M").then("bonus").otherwise(0)
        extra = staff.filter(sex="F").head(1).with_columns(bonus=pl.lit(amount, pl.Int64))
        return report_staff(pl.concat([staff.with_columns(bonus=bonus), extra])).to_html()

    assert render_page(300) == render_page(301)


def test_adjusted_gaps_equal_those_of_audits(staff):
    figures = report_staff(staff, adjust=["job", "years"]).to_dict()
    for data, actual in ((staff, figures), (staff.filter(job="clerk"), figures["categories"]["clerk"])):
        audit = eh.audit(
            "pay",
            sensitive_features="sex",
            kind="amount",
            log=True,
            reference="M",
            adjust=["job", "years"],
            data=data,
        )
        difference = audit.to_dict()["attributes"]["sex"]["groups"]["F"]["adjusted_difference"]
        expected = {"value": -difference["value"], "low": -difference["high"], "high": -difference["low"]}
        assert actual["adjusted_gap"] == pytest.approx(expected)


def test_the_command_and_every_kind_of_frame_agree(staff, staff_file, cli, tmp_path):
    flags = [
        "--standard",
        "eu",
        "--group",
        "sex",
        "--pay",
        "pay",
        "--variable-pay",
        "bonus",
        "--category",
        "job",
    ]
    flags += ["--hours", "fte", "--person", "id", "--format", "json", "--report", tmp_path / "gap.xlsx"]
    exit_code, stdout, _ = cli("pay-gap", staff_file, *flags)
    assert exit_code == 0
    for data in (staff, staff.lazy(), staff.to_pandas(), staff.reverse()):
        assert report_staff(data, hours="fte", person="id").to_dict() == json.loads(stdout)
    frame = report_staff(staff, hours="fte").to_frame()
    assert frame.filter(measure="mean_gap")["value"][0] == json.loads(stdout)["mean_gap"]


def test_the_command_locates_an_invalid_row_and_writes_nothing(cli, tmp_path):
    (tmp_path / "staff.csv").write_text("site,sex,pay\nb,F,0\na,F,10\na,M,0\n")
    flags = ["--standard", "uk", "--group", "sex", "--pay", "pay", "--where", "site=a"]
    exit_code, _, stderr = cli("pay-gap", tmp_path / "staff.csv", *flags, "--report", tmp_path / "gap.html")
    assert exit_code == 2
    assert "line 4" in stderr
    assert "--missing-value pay=0" in " ".join(stderr.split())
    assert not (tmp_path / "gap.html").exists()
