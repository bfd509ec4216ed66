"""Pages as a browser draws them: on a phone, in print, in dark colors, and with right-to-left names."""

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.privacy import RandomizedResponse, reconstruct
from tests.report.applicants import make_applicants

pytestmark = pytest.mark.services

HEBREW_NAME, ARABIC_NAME = "יוצאי אתיופיה", "عرب سوريون"
LONG_NAMES = [
    f"American Indian or Alaska Native, with {end} tribe specified in the survey" for end in ("a", "no")
]
KINDS = ["policy", "audit", "reconstruction", "frontier", "amounts"]


@pytest.fixture(scope="module")
def pages():
    people = make_applicants().with_columns(
        pl.col("sex").replace({"F": HEBREW_NAME, "M": ARABIC_NAME}),
        pl.col("region").replace(["north", "south"], LONG_NAMES),
        pay=pl.col("score") * 2e6,
    )
    arguments = {"sensitive_features": ["sex", "region"], "data": people}
    values = [*LONG_NAMES, *(f"value {index}" for index in range(40))]
    return {
        "policy": eh.policy_report(eh.fit_policy("score", "y", max_gap=0.1, curve=True, **arguments)),
        "audit": eh.audit("score", y_true="y", threshold=0.5, **arguments).to_html(),
        "reconstruction": reconstruct(
            np.repeat(values + LONG_NAMES, 50), RandomizedResponse(values, epsilon=3)
        ).to_html(),
        "frontier": eh.frontier("score", "y", sensitive_features="sex", data=people).to_html(),
        "plan": eh.plan(precision=0.05, epsilon=1, shares=[1 / 20] * 20).to_html(),
        "amounts": eh.audit("pay", kind="amount", **arguments).to_html(),
    }


@pytest.fixture(scope="module")
def open_page(browser):
    """Return a function that loads HTML into one tab, since starting a tab takes most of a test's time."""
    page = browser.new_page()

    def load_html(html, width=390, *, media="screen", forced_colors="none", color_scheme="light"):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(media=media, forced_colors=forced_colors, color_scheme=color_scheme)
        page.set_content(html)
        return page

    yield load_html
    page.close()


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_is_outside_a_phones_screen(open_page, pages, kind):
    script = "items => items.map(item => item.getBoundingClientRect().right)"
    assert max(open_page(pages[kind]).eval_on_selector_all("td, figure, pre", script)) <= 390


@pytest.mark.parametrize("kind", [*KINDS, "plan"])
@pytest.mark.parametrize(
    ("media", "width", "max_height"),
    [
        ("screen", 1366, 768),
        ("print", 672, 935),
    ],  # the width of A4 and the height of Letter, inside the margins
)
def test_summary_fits_one_screen_and_one_printed_page(open_page, pages, kind, media, width, max_height):
    page = open_page(pages[kind], width, media=media)
    assert page.eval_on_selector("#summary", "item => item.getBoundingClientRect().bottom") <= max_height


@pytest.mark.parametrize("kind", KINDS)
def test_axis_labels_are_inside_their_chart_and_do_not_overlap_on_a_phone(open_page, pages, kind):
    script = """axes => axes.map(axis => {
        const labels = [...axis.children].filter(label => label.checkVisibility());
        const boxes = labels.map(label => label.getBoundingClientRect());
        const chart = axis.closest("figure").getBoundingClientRect();
        return boxes.every((box, index) => box.left >= chart.left && box.right <= chart.right
            && (!index || box.left >= boxes[index - 1].right || box.bottom <= boxes[index - 1].top));
    })"""
    assert set(open_page(pages[kind]).eval_on_selector_all(".ticks", script)) == {True}


@pytest.mark.parametrize("kind", KINDS)
def test_every_row_is_printed(open_page, pages, kind):
    page = open_page(pages[kind], 672, media="print")  # A4 inside its margins
    script = "cells => cells.map(cell => cell.checkVisibility() && cell.getBoundingClientRect().right <= 673)"
    assert set(page.eval_on_selector_all("td", script)) == {True}


@pytest.mark.parametrize("kind", KINDS)
def test_chart_text_is_light_under_forced_dark_colors(open_page, pages, kind):
    page = open_page(pages[kind], forced_colors="active", color_scheme="dark")
    script = "labels => labels.map(label => getComputedStyle(label).color)"
    assert set(page.eval_on_selector_all("figure span", script)) == {"rgb(255, 255, 255)"}


@pytest.mark.parametrize("kind", ["policy", "audit"])
def test_text_outside_names_runs_from_left_to_right(open_page, pages, kind):
    page = open_page(pages[kind], 6000)
    page.add_style_tag(content="body { max-width: none } .finding { white-space: nowrap }")
    positions_by_finding = page.eval_on_selector_all(
        "#summary .finding",
        """findings => findings.map(finding => {
            const walker = document.createTreeWalker(finding, NodeFilter.SHOW_TEXT), positions = [];
            while (walker.nextNode()) for (const match of walker.currentNode.data.matchAll(/[!-~]/g)) {
                const range = document.createRange();
                range.setStart(walker.currentNode, match.index);
                range.setEnd(walker.currentNode, match.index + 1);
                positions.push(range.getBoundingClientRect().left);
            }
            return positions;
        })""",
    )
    assert HEBREW_NAME in "".join(page.locator("#summary .finding").all_inner_texts())
    for positions in positions_by_finding:
        assert positions == sorted(positions)
