import fastexcel
import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.messages import format_text
from tests.assertions import assert_consistent_document
from tests.monitoring.helpers import IS_FEMALE, MONTH, run_monitor


@pytest.mark.parametrize(
    "options",
    [
        {"scores": "score"},
        {"min_ratio": 0.8, "adverse": True, "sample_weight": "weight"},
        {"y_true": "label", "constraints": "equalized_odds"},
        {"y_true": "label", "constraints": "predictive_parity", "person": "id"},
        {"sensitive_features": ["sex", "race"], "intersections": True, "every": "week"},
        {"every": "day", "min_cell": 100},
    ],
)
def test_findings_and_charts_quote_only_table_values(rows, options):
    rows = rows.with_columns(pl.when((MONTH < 6) | (pl.col("id") % 2 == 0)).then("decision"))
    result = run_monitor(rows, **options)
    for suppress in (True, False):
        assert_consistent_document(result.build_document(suppress=suppress))


def test_alarm_states_the_pair_and_the_size(rows):
    april = rows.filter(MONTH == 4)
    female_rate, male_rate = (april.filter(sex=sex)["decision"].mean() for sex in "FM")
    verdict = run_monitor(rows).build_document().verdicts[0]
    assert "F had a lower selection rate than M" in str(verdict)
    assert [item.value for item in verdict.quantities[:3]] == pytest.approx(
        [female_rate, male_rate, male_rate - female_rate]
    )


@pytest.mark.parametrize("limit", [{"max_gap": 0.05}, {"min_ratio": 0.8}])
def test_adverse_alarm_names_the_group_that_is_flagged_more(rows, limit):
    verdict = run_monitor(rows, adverse=True, **limit).build_document().verdicts[0]
    relative_risk, male_rate, female_rate = (item.value for item in verdict.quantities[:3])
    assert f"M received the adverse decision {relative_risk:.2f} times as often as F" in str(verdict)
    assert relative_risk == pytest.approx(male_rate / female_rate)
    assert relative_risk > 1.5


def test_likely_cause_distinguishes_scores_from_rule_and_population(rows):
    def describe_cause(rows, **options):
        return format_text(run_monitor(rows, **options).build_document().findings[0].headline)

    assert "shift in the scores" in describe_cause(rows, scores="score")
    stable_scores = rows.with_columns(score=np.random.default_rng(0).random(len(rows)))
    assert "decision rule" in describe_cause(stable_scores, scores="score")
    assert "who applies" in describe_cause(rows.filter((MONTH < 4) | IS_FEMALE | (pl.col("id") % 2 == 0)))
    assert "do not identify" in describe_cause(rows)
    assert "from the first period" in describe_cause(rows.filter(MONTH >= 4))


def test_interval_of_the_alarm_pair_allows_for_its_selection(rows):
    rows = rows.filter(MONTH == 1).with_columns(region=pl.col("id") % 9)
    result = run_monitor(
        rows.with_columns(pl.col("decision") * (pl.col("region") > 0)), sensitive_features="region"
    )
    gap_among_all_groups = result.to_dict()["limits"][0]["estimates"][0]
    assert result.build_document().verdicts[0].quantities[2].low <= gap_among_all_groups["low"]


@pytest.mark.parametrize(
    "limit", [{"max_gap": 0.05}, {"min_ratio": 0.9}, {"min_ratio": 0.9, "adverse": True}]
)
def test_missing_decisions_are_named_if_they_could_explain_an_alarm(rows, limit):
    def describe_cause(rows, is_missing):
        result = run_monitor(rows.with_columns(pl.when(~is_missing).then("decision")), **limit)
        return str(result.build_document().findings[0])

    is_refused_woman = IS_FEMALE & (pl.col("decision") == 0)
    assert "Missing decisions" in describe_cause(
        rows.filter(MONTH < 4), is_refused_woman & (pl.col("id") % 2 == 0)
    )
    assert "Missing decisions" not in describe_cause(rows, pl.col("id") % 100 == 0)


def test_smallest_of_nine_groups_is_charted_if_it_alarms(rows):
    region = pl.when(pl.col("id") % 25 == 0).then(pl.lit("Smallest")).otherwise((pl.col("id") % 8).cast(str))
    rows = rows.filter(MONTH < 4).with_columns(region=region)
    rows = rows.with_columns(pl.col("decision") * (pl.col("region") != "Smallest"))
    charts = run_monitor(rows, sensitive_features="region").build_document().charts[1:]
    assert [chart.series[0].label for chart in charts] == ["Smallest", "Smallest"]


@pytest.mark.parametrize(
    "options",
    [{}, {"sensitive_features": ["sex", "race"]}, {"y_true": "label", "constraints": "equalized_odds"}],
)
def test_reports_do_not_depend_on_a_suppressed_result(rows, options, tmp_path):
    outputs = []
    for result in (0, 1):
        person = (
            rows.filter(MONTH == 4)
            .head(1)
            .with_columns(sex=pl.lit("X"), decision=result, label=result, score=float(result))
        )
        watch = run_monitor(pl.concat([rows, person], how="vertical_relaxed"), scores="score", **options)
        watch.to_excel(path := tmp_path / "report.xlsx")
        workbook = fastexcel.read_excel(path)
        sheets = [
            workbook.load_sheet(name, header_row=None, dtypes="string").to_polars().rows()
            for name in workbook.sheet_names
        ]
        outputs.append((watch.to_html(), sheets, watch.to_json()))
    assert outputs[0][:2] == outputs[1][:2]
    assert outputs[0][2] != outputs[1][2]


def test_intersections_do_not_reveal_the_only_person_of_unknown_race(rows):
    rows = rows.filter(MONTH == 1, pl.col("race").is_in(["A", "B"]))

    def render_report(decision):
        person = rows.head(1).with_columns(race=None, decision=decision)
        all_rows = pl.concat([rows, person], how="vertical_relaxed")
        return run_monitor(all_rows, sensitive_features=["sex", "race"], intersections=True).to_html()

    assert render_report(0) == render_report(1)


@pytest.mark.parametrize("groups", [["F", "M"], ["F", "F", "M", "M", None], ["F"] * 6 + ["M", None]])
def test_latest_period_may_be_suppressed(groups):
    all_groups = ["F", "M"] * 50 + [None] + groups
    periods = [1] * 101 + [2] * len(groups)
    result = eh.monitor([1] * len(periods), period=periods, sensitive_features=all_groups, max_gap=0.2)
    assert result.build_document().tables[0].rows[-1][2].is_suppressed


def test_difference_between_two_attributes_does_not_reveal_one_person():
    groups = {"sex": ["F", "M"] * 50 + ["M"], "race": ["B", "A"] * 50 + ["B"]}
    first, second = (
        eh.monitor(
            [1, 1, 0, 0] * 25 + [decision], period=[1] * 101, sensitive_features=groups, max_gap=0.1
        ).to_html()
        for decision in (0, 1)
    )
    assert first == second


def test_gap_of_a_few_people_is_suppressed():
    arguments = {"period": [1] * 8, "sensitive_features": ["F"] + ["M"] * 7, "max_gap": 0.1}
    assert "71.4" in eh.monitor([1] * 3 + [0] * 5, min_cell=1, **arguments).to_html()
    assert "71.4" not in eh.monitor([1] * 3 + [0] * 5, **arguments).to_html()


def test_suppression_counts_people_instead_of_rows():
    arguments = {"period": [1] * 13, "sensitive_features": ["F"] * 6 + ["M"] * 7, "max_gap": 0.1}
    decisions = [1] * 8 + [0] * 5
    assert "71.4" in eh.monitor(decisions, **arguments).to_html()
    assert "71.4" not in eh.monitor(decisions, person=[0] * 6 + list(range(1, 8)), **arguments).to_html()


def test_precision_of_one_selected_person_is_suppressed():
    def render_report(outcome):
        columns = {"period": [1] * 40, "sensitive_features": ["F"] * 20 + ["M"] * 20}
        decisions, outcomes = [1] + [0] * 19 + [1] * 20, [outcome] + [0, 1] * 19 + [0]
        return eh.monitor(
            decisions, y_true=outcomes, constraints="predictive_parity", max_gap=0.1, **columns
        ).to_html()

    assert render_report(0) == render_report(1)


def test_latest_period_beyond_the_limit_is_inconclusive_before_an_alarm():
    columns = {"period": [1] * 4, "sensitive_features": list("FFMM"), "counts": [35, 65, 58, 42]}
    result = eh.monitor([1, 0, 1, 0], max_gap=0.05, **columns)
    assert (result.alarm, result.to_dict()["limits"][0]["latest_verdict"]) == (None, "over")
    assert result.build_document().verdicts[0].severity == "inconclusive"


def test_table_of_periods_is_not_in_the_summary(rows):
    result = run_monitor(rows, max_gap=0.01)
    assert "Evidence" not in result.summary()
    assert "Evidence" in result.to_text()
    assert "1 percentage point." in result.verdicts()[0]
