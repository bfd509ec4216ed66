"""The document, charts and output formats of a reconstruction."""

import json

import numpy as np
import pytest
from matplotlib.figure import Figure

from evenhand.messages import format_text
from evenhand.privacy import LaplaceNoise, RandomizedResponse, Scheme, SubsetResponse, reconstruct
from evenhand.report.reconstruction import plot_reconstruction
from tests.assertions import assert_consistent_document, raises_input_error

SCHEME = Scheme(
    {
        "group": RandomizedResponse(["a", "b", "_other"], epsilon=2),
        "age": LaplaceNoise(range(18, 91), epsilon=3),
        "children": LaplaceNoise([3, 0, 1, 2], epsilon=4),
        "region": SubsetResponse(range(40), epsilon=1),
    }
)


@pytest.fixture(scope="module")
def reports():
    rng = np.random.default_rng(0)
    true_values = {name: rng.choice(mechanism.values, 3000) for name, mechanism in SCHEME.items()}
    return SCHEME.randomize(true_values, rng=rng)


@pytest.mark.parametrize("names", [["group"], ["age"], ["children"], ["region"], ["group", "children"]])
def test_findings_and_charts_match_tables(reports, names):
    result = reconstruct(reports, SCHEME.select_columns(names))
    assert_consistent_document(result.build_document())
    assert json.loads(result.to_json())["kind"] == "reconstruction"
    assert result.to_frame()["share"].to_list() == result.probabilities.ravel().tolist()


def test_value_with_leading_underscore_is_labeled(reports):
    result = reconstruct(reports, SCHEME.select_columns(["group"]))
    axes = plot_reconstruction(result, Figure().subplots())
    assert "_other" in [label.get_text() for label in axes.get_yticklabels()]
    assert "_other" in result.to_html().partition("<figure>")[2].partition("</figure>")[0]


def test_age_axis_covers_possible_values_and_note_explains_other_reports(reports):
    result = reconstruct(reports, SCHEME.select_columns(["age"]))
    [chart] = result.build_document().charts
    ages = reports["age_randomized"]
    outside_share = np.mean((ages < 17.5) | (ages >= 90.5))
    assert ages.min() < -75 and ages.max() > 160
    assert 0 <= chart.x_scale.low <= 18 and 90 <= chart.x_scale.high <= 100
    assert result.plot(Figure().subplots()).axes[0].get_xlim() == (chart.x_scale.low, chart.x_scale.high)
    assert f"{outside_share:.1%}" in format_text(chart.note)
    estimate_total, reported_total = (
        sum(point.y.value for point in series.points) for series in chart.series
    )
    assert (estimate_total, reported_total) == pytest.approx((1, 1 - outside_share))


def test_subset_reports_are_not_plotted_as_values(reports):
    result = reconstruct(reports, SCHEME.select_columns(["region"]))
    assert all(quantity.has_interval for quantity in result.build_chart().quantities)


def test_true_shares_follow_declared_order(reports):
    result = reconstruct(reports, SCHEME.select_columns(["children"]))
    points = result.build_chart([0.4, 0.1, 0.2, 0.3]).series[-1].points
    assert [(point.x, point.y.value) for point in points] == [(0, 0.1), (1, 0.2), (2, 0.3), (3, 0.4)]
    with raises_input_error("truth"):
        plot_reconstruction(result, Figure().subplots(), truth=[1.0])
