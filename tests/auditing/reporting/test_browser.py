"""An audit's page as a browser draws it: on a laptop, on a phone and in print."""

import re

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.messages import format_note
from tests.auditing.reporting.helpers import AUDIT_ARGUMENTS, audit_counts, make_sample

pytestmark = pytest.mark.services

LAPTOP = {"width": 1366, "height": 768}
PHONE = {"width": 390, "height": 800}
PRINTABLE_AREA = {
    "width": 673,
    "height": 935,
}  # the width of A4 and the height of US Letter, inside the margins
LONG_NAMES = ["American Indian or Alaska Native (not Hispanic or Latino)", "White", "<img src=x>" + "w" * 40]


@pytest.fixture
def page(browser):
    with browser.new_context(offline=True, viewport=LAPTOP) as context:
        yield context.new_page()


def audit_sample(kind):
    people = make_sample().with_columns(race=pl.Series(np.resize(LONG_NAMES, 1200)))
    return eh.audit(**AUDIT_ARGUMENTS[kind], sensitive_features=["sex", "race", "region"], data=people)


def get_summary_bottom(page):
    box = page.locator("#summary").bounding_box()
    return box["y"] + box["height"]


def get_right_edge(page):
    return max(
        page.locator("td, th[scope=row], figure").evaluate_all(
            "items => items.map(item => item.getBoundingClientRect().right)"
        )
    )


@pytest.mark.parametrize("kind", AUDIT_ARGUMENTS)
def test_the_summary_fits_one_screen_and_one_printed_page_and_nothing_is_cut_off(page, kind):
    page.set_content(audit_sample(kind).to_html(source={"SHA-256": "0" * 64}))
    assert get_summary_bottom(page) <= LAPTOP["height"]
    page.set_viewport_size(PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    assert get_right_edge(page) <= PHONE["width"]
    page.emulate_media(media="print")
    page.set_viewport_size(PRINTABLE_AREA)
    assert get_summary_bottom(page) <= PRINTABLE_AREA["height"]
    assert get_right_edge(page) <= PRINTABLE_AREA["width"] + 1


def test_a_printed_page_contains_every_finding_and_row(page):
    report = audit_counts({f"group {index}": (20 + index, 100) for index in range(45)}, max_gap=0.1)
    page.set_content(report.to_html())
    page.emulate_media(media="print")
    text, document = " ".join(page.inner_text("body").split()), report.build_document()
    assert all(format_note(finding.text) in text for finding in document.findings)
    assert page.locator("tbody tr:visible").count() == sum(len(table.rows) for table in document.tables)
    assert all(heading in text for heading in ("Date:", "Contents", "Method", "Glossary"))


def test_the_page_needs_no_network_and_its_contents_link_to_its_sections(page, tmp_path):
    audit_sample("funnel").to_html(tmp_path / "audit.html")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "audit.html").as_uri())
    assert len(requests) == 1 and page.locator("img, script").count() == 0
    for link in page.locator("nav a").all():
        assert page.inner_text(f"{link.get_attribute('href')} h2") == link.inner_text()


def test_a_funnel_prints_on_few_pages(page):
    people = make_sample().with_columns(interview=pl.col("score") >= 0.4)
    stages = ["screen", "interview", "decision"]
    page.set_content(
        eh.audit(
            stages=stages, sensitive_features=["sex", "region"], control_features="site", data=people
        ).to_html()
    )
    assert len(re.findall(rb"/Type /Page\b", page.pdf(format="A4"))) <= 15


def test_a_low_ratio_is_drawn_at_its_value_and_flagged_in_words(page):
    page.set_content(audit_counts({"a": (200, 1000), "b": (300, 1000), "c": (500, 1000)}).to_html())
    figure = page.locator("figure", has_text="Impact ratio").first
    axis = figure.locator(".ticks.x").bounding_box()
    axis_maximum = float(figure.locator(".ticks.x span").last.inner_text())
    boxes = [marker.bounding_box() for marker in figure.locator("path").all()]
    positions = [(box["x"] + box["width"] / 2 - axis["x"]) / axis["width"] * axis_maximum for box in boxes]
    assert positions == pytest.approx([0.4, 0.6, 1], abs=0.01)
    assert figure.locator(".remark").all_inner_texts() == ["below 0.8"] * 2


def test_right_to_left_names_are_drawn_whole_and_in_order(page):
    names = ["בני 40-62", "ערבים", "دروز", "نوبة"]
    counts = dict(zip(names, [(100, 1000), (600, 1000), (200, 1000), (300, 1000)], strict=True))
    page.set_content(audit_counts(counts).to_html())
    page.add_style_tag(content="body { max-width: none } .finding { white-space: nowrap }")
    elements = page.locator("#summary .finding bdi").all()
    assert [
        item.inner_text() for item in sorted(elements, key=lambda item: item.bounding_box()["x"])
    ] == names
    # Inside the first name, the letters are on the right, so the digits that follow them are on the left.
    letter_x, digit_x = elements[0].evaluate(
        """item => [0, 4].map(index => {
            const range = document.createRange();
            range.setStart(item.firstChild, index);
            range.setEnd(item.firstChild, index + 1);
            return range.getBoundingClientRect().x;
        })"""
    )
    assert digit_x < letter_x
