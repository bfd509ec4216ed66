"""Results as data frames and plots."""

import matplotlib
import polars as pl
import pytest
from matplotlib.figure import Figure

import evenhand as eh
from evenhand.privacy import RandomizedResponse, reconstruct
from evenhand.report.records import Records
from tests.assertions import raises_input_error
from tests.report.applicants import make_applicants

COLUMNS = {"age": str, "people": int, "rate": float, "tiny": bool}
ROWS = [{"age": "under 40", "people": 3, "rate": None}, {"age": "40 and over", "rate": 1, "tiny": True}]


def test_categories_sort_in_order_of_first_appearance():
    records = Records(ROWS, COLUMNS, ["age"])
    assert records.to_frame("polars").sort("age").rows() == [
        ("under 40", 3, None, None),
        ("40 and over", None, 1.0, True),
    ]
    assert records.to_frame("pandas").sort_values("age")["age"].tolist() == ["under 40", "40 and over"]


@pytest.mark.parametrize("backend", ["polars", "pandas"])
def test_a_frame_without_rows_keeps_its_columns_and_types(backend):
    empty, full = (Records(rows, COLUMNS).to_frame(backend) for rows in ([], ROWS))
    assert list(empty.columns) == list(COLUMNS)
    assert list(empty.dtypes) == list(full.dtypes)


def test_an_unknown_backend_is_an_error():
    with raises_input_error("backend", "'arrow'"):
        Records(ROWS, COLUMNS).to_frame("arrow")


@pytest.mark.parametrize("backend", ["polars", "pandas"])
def test_a_frontier_and_a_certificate_convert_to_frames(backend):
    arguments = {"sensitive_features": ["sex", "region"], "data": make_applicants()}
    frontier = eh.frontier("score", "y", limits=[0.02, 0.1], **arguments)
    frame = frontier.to_frame(backend)
    assert list(frame["method"]) == ["thresholds"] * 2 + ["reject_option"] * len(frontier.reject_option)
    assert list(frame["gap"]) == [point["gap"] for point in frontier.points + frontier.reject_option]
    certificate = eh.fit_policy("score", "y", max_gap=0.1, **arguments).certificate
    frame = certificate.to_frame(backend)
    assert list(frame["attribute"]) == ["sex", "region", "sex x region"]
    assert list(frame["certified"]) == [finding.certified for finding in certificate.findings]


def test_a_reconstruction_keeps_the_declared_order_and_its_numbers():
    scheme = {"low": RandomizedResponse(["z", "a"], epsilon=2), "n": RandomizedResponse([2, 10], epsilon=2)}
    result = reconstruct(pl.DataFrame({"low": ["z", "a", "a"] * 40, "n": [2, 10] * 60}), scheme)
    frame = result.to_frame().sort("low_value", "n")
    assert frame.select("low_value", "n").rows() == [("z", 2), ("z", 10), ("a", 2), ("a", 10)]
    assert frame["share"].to_list() == result.probabilities.ravel().tolist()
    assert frame["low"].to_list() == result.low.ravel().tolist()


def test_plot_returns_the_figure_that_it_draws_in():
    matplotlib.use("agg")
    reconstruction = reconstruct(["a"] * 40 + ["b"] * 60, RandomizedResponse(["a", "b"], epsilon=1))
    frontier = eh.frontier("score", "y", sensitive_features="sex", data=make_applicants())
    for result in (reconstruction, frontier):
        assert result.plot().axes[0].lines
        figure = Figure()
        assert result.plot(figure.subplots()) is figure
