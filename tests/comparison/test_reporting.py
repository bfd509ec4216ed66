import json

import fastexcel
import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure

import evenhand as eh
from evenhand.messages import format_text
from tests.assertions import assert_consistent_document
from tests.comparison.helpers import get_parity_gap, run_comparison


@pytest.mark.parametrize(
    "options",
    [
        {"features": ["proxy0"]},
        {"adverse": True, "groups": ["a0", "a1"], "intersections": True},
        {"constraints": "equalized_odds", "threshold": {"costly": 0.6}},
    ],
)
@pytest.mark.parametrize("blank_column", ["weight", "label", "score"])
def test_findings_and_charts_quote_only_table_values(sample, options, blank_column):
    rows = sample[:6000].with_columns(pl.when(pl.int_range(pl.len()) % 3 > 0).then(blank_column))
    assert_consistent_document(run_comparison(rows, "fairer", "costly", "same", **options).build_document())


def test_report_has_auc_rules_and_sign_off(sample):
    result = run_comparison(sample[:6000], "fairer", features=["proxy0"])
    document = result.build_document()
    tables = {format_text(table.title): table for table in document.tables}
    rules = tables["Each model's rule"]
    expected = [
        result.to_dict()["auc"],
        *(item["auc"]["candidate"] for item in result.to_dict()["candidates"].values()),
    ]
    assert [row[rules.headers.index("AUC")].value for row in rules.rows] == expected
    assert tables["Scorecard points"].rows[0][0] == "proxy0"
    assert document.sign_off_roles
    assert "<details" not in result.to_html()


@pytest.mark.parametrize(
    "options", [{}, {"features": ["proxy0"]}, {"groups": ["a1", "a0"], "intersections": True}]
)
def test_reports_do_not_depend_on_a_suppressed_result(sample, options, tmp_path):
    rows, outputs = sample[:3000].with_columns(pl.col("a0").cast(str)), []
    for score in (0.1, 0.9):
        person = rows.head(1).with_columns(a0=pl.lit("X"), score=score, fairer=1 - score, label=round(score))
        result = run_comparison(pl.concat([rows, person], how="vertical_relaxed"), "fairer", **options)
        result.to_excel(path := tmp_path / "report.xlsx")
        workbook = fastexcel.read_excel(path)
        sheets = [
            workbook.load_sheet(name, header_row=None, dtypes="string").to_polars().rows()
            for name in workbook.sheet_names
        ]
        outputs.append((result.to_html(), sheets, result.to_html(min_cell=0)))
    assert outputs[0][:2] == outputs[1][:2]
    assert outputs[0][2] != outputs[1][2]


@pytest.mark.parametrize(
    "groups",
    [
        ["F"] * 100 + ["M"] * 101 + ["X"],
        ["F"] * 201 + ["X"],
        ["F"] * 100 + ["M"] * 101 + [None],
        ["F"] * 100 + ["M"] * 101 + ["Prefer not to say"],
        {"sex": ["F"] * 100 + ["M"] * 101 + ["F"], "race": ["A", "B"] * 90 + [None] * 22},
    ],
)
def test_total_does_not_reveal_the_only_person_of_a_group(groups):
    rng = np.random.default_rng(0)
    baseline, candidate, outcomes = rng.random(201), rng.random(202), rng.random(202)

    def render_report(score):
        scores = np.append(baseline, score)
        return eh.compare(
            {"old": scores, "new": candidate},
            scores > outcomes,
            sensitive_features=groups,
            intersections=isinstance(groups, dict),
        ).to_html()

    assert render_report(0.01) == render_report(0.99)
    assert "suppressed" in render_report(0.01)


def test_total_does_not_reveal_the_only_person_without_probabilities():
    rng = np.random.default_rng(0)
    baseline, candidate, outcomes = rng.random(1000), rng.random(1001), rng.random(1001)
    probabilities = np.append(rng.beta(0.3, 0.3, 1000), np.nan)

    def render_report(score):
        scores = np.append(baseline, score)
        return eh.compare(
            {"old": scores, "new": candidate},
            scores > outcomes,
            group_probabilities={"race": {"A": probabilities, "B": 1 - probabilities}},
        ).to_html()

    assert render_report(0.01) == render_report(0.99)
    assert "suppressed" in render_report(0.01)


def test_suppression_does_not_hide_an_alternative():
    """The candidate loses accuracy on A and B, and regains it on the suppressed group X."""
    columns = {"sensitive_features": list("AABBBXX"), "counts": [500, 500, 300, 200, 500, 150, 150]}
    models = {"old": [1, 0, 1, 0, 0, 0, 1], "new": [1, 0, 1, 1, 0, 1, 0]}
    outcomes = [1, 0, 1, 0, 0, 1, 0]
    result = eh.compare(models, outcomes, min_cell=400, **columns)
    without_x = {name: values[:5] for name, values in (models | columns).items()}
    assert not eh.compare(
        {name: without_x.pop(name) for name in models}, outcomes[:5], **without_x
    ).alternatives
    assert result.alternatives == ["new"]
    assert str(result.build_document().verdicts[0]) == result.verdicts()[0]


def test_gap_with_a_small_denominator_is_suppressed():
    decisions = [1] + [0] * 29 + [1, 0] * 15
    result = eh.compare(
        {"old": decisions, "new": decisions}, [1, 0] * 30, sensitive_features=["F"] * 30 + ["M"] * 30
    )
    cells = {format_text(row[0]): row[1] for table in result.build_document().tables for row in table.rows}
    assert cells["Precision gap by group"].is_suppressed
    assert not cells["Selection rate gap by group"].is_suppressed


def test_command_writes_the_report(sample, cli, tmp_path):
    rows = sample[:6000].rename({"fairer": "<b>"})
    rows.write_csv(path := tmp_path / "rows.csv")
    flags = "--score score --score <b> --score same --label label --group a0 --feature proxy0 --format json"
    exit_code, output, _ = cli(
        "compare", path, *flags.split(), "--report", tmp_path / "report.html", "--title", "Q3 search"
    )
    expected = run_comparison(rows, "<b>", "same", features=["proxy0"])
    html = (tmp_path / "report.html").read_text()
    assert (exit_code, json.loads(output)["alternatives"]) == (0, expected.alternatives)
    assert "<b>" in expected.alternatives
    assert "<b>" not in html
    for text in ("Q3 search", "&lt;b&gt;", "Who receives", "scorecard 70%", "<svg", "[compare]"):
        assert text in html
    assert cli("compare", path, *flags.split(), "--control", "a1")[0] == 2


def test_command_takes_a_threshold_for_each_model(sample, cli, tmp_path):
    sample[:2000].write_csv(path := tmp_path / "rows.csv")
    flags = "--score score --score same --label label --group a0 --format json --threshold 0.6 --threshold"
    result = json.loads(cli("compare", path, *flags.split(), "same=400")[1])
    assert (result["threshold"], result["candidates"]["same"]["threshold"]) == (0.6, 400)
    assert cli("compare", path, *flags.split(), "400")[0] == 2


def test_frame_and_plot_show_every_candidate(sample):
    result = run_comparison(sample, "fairer", "costly")
    gaps = result.to_frame().filter(measure="selection_rate_gap")
    assert gaps["change"][0] == get_parity_gap(result.to_dict()["candidates"]["fairer"])["change"]["value"]
    legend = result.plot(Figure().subplots()).get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["fairer", "costly"]
