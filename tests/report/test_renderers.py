import re

import fastexcel
import pytest

from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.report.charts import Axis, IntervalChart, IntervalRow, Point, ReferenceLine, Series, XYChart
from evenhand.report.document import Document, Finding, Section, Table
from evenhand.report.quantities import COUNT, PERCENT, POINTS, RATIO, SUPPRESSED, Quantity
from evenhand.report.renderers.figure import render_figure
from evenhand.report.renderers.html import render_html
from evenhand.report.renderers.text import render_summary, render_text
from evenhand.report.renderers.workbook import render_workbook


def make_document(label="Female"):
    ratio = Quantity(0.7754, RATIO, 0.76, 0.79, remark="below 0.8")
    rows = [[label, Quantity(1200, COUNT), ratio], ["X", Quantity(1, COUNT), SUPPRESSED]]
    table = Table("By sex", ["Group", "People", "Impact ratio"], rows)
    line = ReferenceLine(0.8, "four-fifths")
    series = Series(label, [Point(0, ratio), Point(1, SUPPRESSED), Point(2, ratio)])
    charts = [
        IntervalChart("Impact ratio", [IntervalRow(row[0], row[2]) for row in rows], line),
        XYChart(
            "By month", Axis("Month", categories=["Jan", "Feb", "Mar"]), Axis("Ratio", RATIO), [series], line
        ),
    ]
    return Document(
        title="Audit",
        findings=[Finding("adverse", t"{label} has adverse impact.", t"The impact ratio is {ratio:ci}.")],
        next_steps=[t"Set {Parameter('missing_groups', 'random')}."],
        summary=[table],
        sections=[Section("Charts", charts)],
        sign_off_roles=["Reviewer"],
    )


@pytest.mark.parametrize(
    ("quantity", "expected"),
    [
        (Quantity(0.79996, RATIO), "0.79996"),
        (Quantity(0.8, RATIO), "0.800"),
        (Quantity(0.0003, PERCENT), "0.03%"),
        (Quantity(-0.159, POINTS, -0.17, 0.01), "15.9 percentage points (95% CI -1.0 to 17.0)"),
        (Quantity(None, PERCENT, 0.1, 0.9), "not estimable (95% CI 10.0% to 90.0%)"),
    ],
)
def test_rounding_never_crosses_a_boundary_or_drops_an_interval(quantity, expected):
    assert f"{quantity:abs ci}" == expected


def test_each_format_renders_parameters_in_its_own_syntax():
    document = make_document()
    assert "missing_groups='random'" in render_summary(document)
    assert "missing_groups" not in render_html(document, {}, "")


def test_a_page_has_its_metadata_and_defines_only_the_terms_it_uses():
    html = render_html(make_document(), {"SHA-256": "abc123"}, "")
    for expected in ("Input checksum: abc123", "Version: evenhand", "<dt>Impact ratio</dt>", "Sign-off"):
        assert expected in html
    assert "Epsilon" not in html


def test_results_checksum_depends_only_on_printed_values():
    def compute_checksum(cell, title="Audit"):
        document = Document(title=title, summary=[Table("By sex", ["Group", "Rate"], [["F", cell]])])
        (checksum,) = re.findall(r"Results checksum: ([0-9a-f]{64})", render_html(document, {}, ""))
        cells = fastexcel.read_excel(render_workbook(document, {}, "")).load_sheet("Summary").to_polars()
        assert any(checksum in row for row in cells.rows())
        return checksum

    expected = compute_checksum(Quantity(0.25, PERCENT))
    assert compute_checksum(Quantity(0.25001, PERCENT), "Another title") == expected
    assert compute_checksum(Quantity(0.251, PERCENT)) != expected
    assert "Results checksum" not in render_html(make_document(), {"SHA-256": "abc123"}, "")


def test_summary_counts_the_omitted_findings_that_need_attention():
    verdicts = [Finding(severity, "Verdict.") for severity in ("favorable", "adverse", "adverse", "adverse")]
    html = render_html(Document(title="Audit", verdicts=verdicts), {}, "")
    assert "lists 2 more (1 needing attention)." in html


def test_user_text_stays_text():
    document = make_document("<script>\x1b=1+1")
    assert "<script>" not in render_html(document, {}, "")
    assert "\x1b" not in render_text(document)


def test_a_whole_right_to_left_value_is_isolated():
    assert "<strong><bdi>בני 40-62</bdi> has" in render_html(make_document("בני 40-62"), {}, "")


def test_a_workbook_has_typed_cells():
    workbook = fastexcel.read_excel(render_workbook(make_document("=1+1"), {}, ""))
    rows = workbook.load_sheet("Summary", header_row=None).to_polars().rows()
    assert next(row for row in rows if row[0] == "=1+1")[1:6] == (
        "1200",
        "0.775",
        "0.76",
        "0.79",
        "below 0.8",
    )


def test_text_that_a_workbook_would_truncate_is_an_error():
    with pytest.raises(InputError, match="32,767"):
        render_workbook(make_document("x" * 40_000), {}, "")


def test_a_figure_lists_every_series_verbatim():
    figure = render_figure(make_document("_other $1-$2").charts)
    figure.draw_without_rendering()
    assert [text.get_text() for text in figure.axes[1].get_legend().texts] == ["_other $1-$2"]
