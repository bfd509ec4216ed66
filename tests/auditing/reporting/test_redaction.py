"""A circulated report does not depend on, or reveal, the result of a suppressed person."""

import itertools

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.messages import format_text
from tests.auditing.reporting.helpers import (
    AUDIT_ARGUMENTS,
    PROBABILITIES,
    SCHEME,
    audit_counts,
    find_table,
    make_people,
    make_sample,
    read_sheet,
)
from tests.conformance.test_outputs import CHECKSUM


def render_outputs(report, directory):
    """Return the page's lines, the workbook's bytes and the plotted points."""
    report.to_excel(directory / "audit.xlsx")
    points = [line.get_xydata().tolist() for axes in report.plot().axes for line in axes.lines]
    return report.to_html().splitlines(), points, (directory / "audit.xlsx").read_bytes()


def add_person(score):
    return pl.concat([make_sample(), make_people(["X"], np.array([score]))])


def has_overall_rate(report):
    return "were selected" in format_text(report.build_document().subtitle)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["decisions", "outcomes", "funnel", "amounts", "stratified amounts", "scores", "classes"]
)
def test_outputs_are_identical_whatever_the_results_of_four_people(kind, tmp_path):
    outputs = []
    for scores in ([0.1, 0.2, 0.3, 0.95], [0.9, 0.8, 0.6, 0.7]):
        people = pl.concat([make_sample(), make_people(["X"] * 4, np.array(scores))])
        outputs.append(
            render_outputs(eh.audit(**AUDIT_ARGUMENTS[kind], sensitive_features="sex", data=people), tmp_path)
        )
    for first, second in zip(*outputs, strict=True):
        assert first == second


@pytest.mark.parametrize("kind", AUDIT_ARGUMENTS)
def test_outputs_are_identical_whatever_the_result_of_one_person(kind, tmp_path):
    reports = [
        eh.audit(**AUDIT_ARGUMENTS[kind], sensitive_features="sex", data=add_person(score))
        for score in (0.1, 0.9)
    ]
    assert reports[0].to_json() != reports[1].to_json()
    for first, second in zip(*(render_outputs(report, tmp_path) for report in reports), strict=True):
        assert first == second
    assert read_sheet(reports[0], tmp_path, "Groups").filter(Group="X")["Status"].unique().to_list() == [
        "suppressed"
    ]


@pytest.mark.parametrize(
    "arguments",
    [
        {"sensitive_features": ["sex", "region"], "scheme": SCHEME},
        {"sensitive_features": "sex", "group_probabilities": PROBABILITIES},
    ],
    ids=["randomized", "probabilities"],
)
def test_inferred_groups_do_not_depend_on_a_suppressed_result(arguments, tmp_path):
    reports = [eh.audit("decision", data=add_person(score), **arguments) for score in (0.1, 0.9)]
    assert render_outputs(reports[0], tmp_path) == render_outputs(reports[1], tmp_path)
    sheet = read_sheet(reports[0], tmp_path, "Groups")
    assert sheet["Group"].str.contains("X").equals(sheet["Status"].eq_missing("suppressed"))


@pytest.mark.parametrize("seed", range(12))
def test_no_linear_combination_of_published_groups_is_a_small_group(seed, tmp_path):
    rng = np.random.default_rng(seed)
    cells = itertools.product(["F", "M", "X"][: 2 + seed % 2], ["a", "b", "c", None][: 3 + seed % 3], "uv")
    sizes = {cell: int(rng.choice([0, 1, 2, 30, 80], p=[0.1, 0.15, 0.1, 0.3, 0.35])) for cell in cells}
    rows = [cell for cell, size in (sizes | {("F", "a", "u"): 1}).items() for _ in range(size)]
    people = pl.DataFrame(rows, schema=dict.fromkeys(["sex", "race", "site"], pl.String), orient="row")
    people = people.with_columns(decision=rng.random(len(rows)) < 0.4)
    report = eh.audit("decision", sensitive_features=["sex", "race"], control_features="site", data=people)
    sheets = [read_sheet(report, tmp_path, name) for name in ("Groups", "Strata")]
    published_masks, small_masks = [np.ones(len(people))] * has_overall_rate(report), []
    for row in pl.concat(sheets, how="diagonal_relaxed").iter_rows(named=True):
        conditions = dict(zip(row["Attribute"].split(" x "), row["Group"].split(" x "), strict=True))
        conditions |= {"site": row["Stratum"]} if row["Stratum"] else {}
        mask = np.logical_and.reduce(
            [people[name].eq_missing(value).to_numpy() for name, value in conditions.items()]
        )
        published_masks += [mask] * (row["Status"] != "suppressed")
        small_masks += [mask] * int(mask.sum() < 5)
    assert small_masks and len(published_masks) >= 4
    rank = np.linalg.matrix_rank(np.array(published_masks, dtype=float))
    for mask in small_masks:
        assert np.linalg.matrix_rank(np.array([*published_masks, mask], dtype=float)) > rank


def test_two_unmasked_small_groups_protect_each_other_only_if_their_sum_is_large_enough():
    # The small groups are over a tenth of these samples, so they stay in the overall rate.
    assert not has_overall_rate(audit_counts({"a": (5, 10), "b": (4, 10), "c": (0, 1), "d": (0, 2)}))
    assert has_overall_rate(audit_counts({"a": (5, 10), "b": (4, 10), "c": (1, 3), "d": (0, 4)}))


def test_the_overall_rate_omits_the_masked_people():
    report = audit_counts({"a": (50, 100), "b": (40, 100), "c": (1, 1), "d": (2, 2)})
    subtitle = format_text(report.build_document().subtitle)
    assert subtitle.startswith("200 people, of whom 45.0% were") and "3 people in suppressed" in subtitle


@pytest.mark.parametrize("sex", ["X", None])
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.slow] * (kind != "outcomes")) for kind in AUDIT_ARGUMENTS]
)
def test_another_attribute_does_not_depend_on_a_suppressed_result(kind, sex, tmp_path):
    tables = (add_person(score).with_columns(pl.col("sex").replace("X", sex)) for score in (0.1, 0.9))
    reports = [
        eh.audit(**AUDIT_ARGUMENTS[kind], sensitive_features=["sex", "region"], data=table)
        for table in tables
    ]
    for first, second in zip(*(render_outputs(report, tmp_path) for report in reports), strict=True):
        assert first == second


def test_a_median_threshold_does_not_depend_on_a_suppressed_score():
    tables = (pl.concat([make_sample(), make_people(["X"] * 4, np.full(4, score))]) for score in (0.1, 0.9))
    first, second = (
        eh.audit("score", threshold="median", sensitive_features="sex", data=table) for table in tables
    )
    assert first.to_dict()["threshold"] != second.to_dict()["threshold"]
    assert first.to_html() == second.to_html()


def test_a_tally_is_masked_like_its_rows():
    arguments = {"sensitive_features": ["sex", "region"], "data": add_person(0.9)}
    documents = [
        report.build_document()
        for report in (
            eh.audit("decision", **arguments),
            eh.audit(eh.Tally.of_decisions("decision", **arguments)),
        )
    ]
    assert [table.quantities for table in documents[0].tables] == [
        table.quantities for table in documents[1].tables
    ]


def test_a_masked_reference_group_leaves_its_comparisons_suppressed():
    report = audit_counts({"a": (50, 100), "b": (40, 100), "c": (1, 2)}, reference="c")
    groups = find_table(report.build_document(), "Selection rate by group")
    assert all(row["Impact ratio"].is_suppressed for row in groups.values())
    assert not has_overall_rate(report)


def test_no_ratio_is_shown_if_a_suppressed_group_could_be_the_reference(tmp_path):
    reports = [audit_counts({"a": (5, 10), "b": (4, 12), "c": (selected, 4)}) for selected in (0, 3)]
    assert render_outputs(reports[0], tmp_path) == render_outputs(reports[1], tmp_path)
    groups = find_table(reports[0].build_document(), "Selection rate by group")
    assert [row["Selection rate"].value for row in groups.values()] == pytest.approx([0.5, 1 / 3, None])
    assert all(row["Impact ratio"].is_suppressed for row in groups.values())


def test_one_small_group_leaves_another_attribute_its_impact_ratios():
    people = add_person(0.9).with_columns(band=(pl.col("tenure") // 5).cast(pl.String) + " band")
    document = eh.audit("decision", sensitive_features=["sex", "band"], data=people).build_document()
    ratios = [row["Impact ratio"] for row in find_table(document, "Selection rate by band").values()]
    assert sorted(ratio.is_suppressed for ratio in ratios) == [False] * 4


def test_the_few_who_reach_a_stage_are_suppressed_from_start_to_end():
    screen, groups = [1] * 3 + [0] * 97 + ([1] * 50 + [0] * 50) * 2, {"group": np.repeat(list("abc"), 100)}
    pages = []
    for offer in (0, 1):
        stages = {"screen": screen, "offer": [offer] * 3 + [0] * 97 + ([1] * 20 + [0] * 80) * 2}
        pages.append(eh.audit(stages=stages, sensitive_features=groups).to_html())
    assert pages[0] == pages[1]
    assert "at the screen stage, the pass rate is lower for a than for b: 3.0% against 50.0%" in pages[0]


def test_the_outcome_of_a_groups_only_selected_person_is_suppressed(tmp_path):
    outputs = []
    for outcome in (False, True):
        group = make_people(["Z"] * 80, np.full(80, 0.4)).with_columns(
            decision=np.arange(80) == 0, outcome=np.array([outcome] + [True, False] * 39 + [True])
        )
        report = eh.audit(
            "decision", y_true="outcome", sensitive_features="sex", data=pl.concat([make_sample(), group])
        )
        outputs.append(render_outputs(report, tmp_path))
    assert outputs[0] == outputs[1]
    document = report.build_document()
    assert find_table(document, "Error rates by sex")["Z"]["Precision"].is_suppressed
    assert find_table(document, "Selection rate by sex")["Z"]["Selection rate"].value == 1 / 80


def test_the_error_of_a_groups_only_known_outcome_is_suppressed(tmp_path):
    outputs = []
    for true_pay in (20_000.0, 90_000.0):
        group = make_people(["Z"] * 80, np.linspace(0.1, 0.9, 80)).with_columns(
            true_pay=pl.Series([true_pay] + [None] * 79)
        )
        people = pl.concat([make_sample(), group])
        report = eh.audit(
            "pay",
            kind="amount",
            y_true="true_pay",
            missing_outcomes="random",
            sensitive_features="sex",
            data=people,
        )
        outputs.append(render_outputs(report, tmp_path))
    assert outputs[0] == outputs[1]
    assert find_table(report.build_document(), "Prediction errors by sex")["Z"]["Mean error"].is_suppressed


def test_missing_outcomes_do_not_show_who_was_declined():
    tables = (
        add_person(score).with_columns(outcome=pl.when("decision").then("outcome")) for score in (0.1, 0.9)
    )
    first, second = (
        eh.audit("decision", y_true="outcome", sensitive_features="sex", data=table) for table in tables
    )
    assert first.to_html() == second.to_html()


def test_a_class_that_only_a_suppressed_person_has_is_not_named():
    people = add_person(0.9).with_columns(grade=pl.when(sex="X").then(pl.lit("Dismissed")).otherwise("grade"))
    report = eh.audit("grade", kind="class", sensitive_features="sex", data=people)
    assert "Dismissed" in report.to_text() and "Dismissed" not in report.to_html()


def test_a_verdict_that_depends_on_a_suppressed_group_is_not_published():
    reports = [
        audit_counts({"a": (990, 1000), "b": (990, 1000), "c": (selected, 4)}, max_gap=0.1)
        for selected in (0, 4)
    ]
    assert [report.to_dict()["limits"][0]["verdict"] for report in reports] == ["over", "undecided"]
    assert reports[0].to_html() == reports[1].to_html()
    assert "The verdict on the limit for group is suppressed." in reports[0].to_html()


def test_a_stratum_is_not_named_for_the_pay_of_a_few_people():
    for pay in (50_000.0, 500_000.0):
        people = make_people(["F"] * 3 + ["M"] * 40, np.linspace(0.4, 0.6, 43)).with_columns(
            site=pl.lit("annex"), pay=pl.col("pay") + pl.when(sex="F").then(pay).otherwise(0)
        )
        arguments = {"kind": "amount", "control_features": "site", "max_gap": 20_000}
        report = eh.audit(
            "pay", sensitive_features="sex", data=pl.concat([make_sample(), people]), **arguments
        )
        assert "annex" in report.verdicts()[0]
        assert not any("annex" in str(finding) for finding in report.build_document().all_findings)


def test_a_limit_that_other_groups_exceed_is_published():
    report = audit_counts({"a": (900, 1000), "b": (500, 1000), "c": (1, 4)}, max_gap=0.1)
    (verdict,) = report.build_document().verdicts
    assert verdict.severity == "adverse" and verdict.quantities[0].value == pytest.approx(0.4)


def test_only_the_required_tables_show_a_category_of_one_applicant(cli, tmp_path):
    reports = [
        eh.audit(
            "decision", y_true="outcome", sensitive_features="sex", standard="ll144", data=add_person(score)
        )
        for score in (0.1, 0.9)
    ]
    rates = [
        find_table(report.build_document(), "Categories: sex")["X"]["Selection rate"].value
        for report in reports
    ]
    assert rates == [0, 1]
    first, second = (report.to_html().partition("Categories: sex") for report in reports)
    assert CHECKSUM.sub("", first[0]) == CHECKSUM.sub("", second[0])
    assert first[2].partition("</table>")[2] == second[2].partition("</table>")[2]
    assert "can be read from them" in reports[0].to_html()
    assert read_sheet(reports[1], tmp_path, "Local Law 144")["Count"].to_list() == [500, 700, 1]
    assert read_sheet(reports[0], tmp_path, "Groups").equals(read_sheet(reports[1], tmp_path, "Groups"))

    add_person(0.9).write_csv(tmp_path / "people.csv")
    command = [
        "audit",
        tmp_path / "people.csv",
        "--decision",
        "decision",
        "--group",
        "sex",
        "--standard",
        "ll144",
    ]
    assert "fewer than 5 people" in cli(*command, "--report", tmp_path / "audit.html")[2]
    assert "fewer than" not in cli(*command, "--report", tmp_path / "audit.html", "--min-cell", 1)[2]


@pytest.mark.parametrize(("min_cell", "is_suppressed"), [(0, False), (7, False), (8, True)])
def test_min_cell_sets_the_smallest_published_group(min_cell, is_suppressed):
    report = audit_counts({"a": (90, 200), "b": (80, 200), "c": (3, 7)}, min_cell=min_cell)
    assert ("suppressed" in report.to_html()) == is_suppressed
    assert "suppressed" not in report.to_text()


@pytest.mark.parametrize("kind", ["decisions", "outcomes", "funnel", "amounts", "scores", "classes"])
def test_outputs_are_identical_whatever_the_result_of_one_person_of_unknown_group(kind, tmp_path):
    tables = (add_person(score).with_columns(pl.col("sex").replace("X", None)) for score in (0.1, 0.9))
    reports = [eh.audit(**AUDIT_ARGUMENTS[kind], sensitive_features="sex", data=table) for table in tables]
    for first, second in zip(*(render_outputs(report, tmp_path) for report in reports), strict=True):
        assert first == second


@pytest.mark.parametrize("stratum_count", [1, 4])
def test_pooled_and_stratified_rates_do_not_reveal_a_stratum_of_one_person(stratum_count, tmp_path):
    report = eh.audit(
        ([1] * 20 + [0] * 30 + [1] * 25 + [0] * 25) * stratum_count + [1],
        sensitive_features={"sex": (["F"] * 50 + ["M"] * 50) * stratum_count + ["F"]},
        control_features={"site": [*np.repeat(list("abcd")[:stratum_count], 100).tolist(), "solo"]},
    )
    is_omitted = "That includes the stratified comparison" in report.to_html()
    assert is_omitted == (stratum_count == 1)
    if is_omitted:
        assert "40.0%" in report.to_text() and ">40.0%" not in report.to_html()
        assert "stratified by site" not in report.to_html()
    else:
        assert read_sheet(report, tmp_path, "Strata").filter(Group="F", Status="suppressed").height == 2
