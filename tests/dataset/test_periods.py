from datetime import date, datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest

import evenhand as eh
from evenhand.dataset.columns import factorize_cells
from evenhand.dataset.periods import convert_dates_to_days
from tests.assertions import raises_input_error


def list_periods(values, **options):
    size = len(values)
    return eh.monitor(
        [1] * size, period=values, sensitive_features=["F"] * size, max_gap=0.1, **options
    ).periods


@pytest.mark.parametrize(
    "date_format",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %B %Y", "%d-%b-%y"),
        *("%b %d, %Y", "%A, %B %d, %Y", "%m/%d/%y", "%m/%d/%Y %I:%M %p", "%d.%m.%Y %H:%M:%S", "%d%b%Y"),
        *(
            "%Y-%m-%dT%H:%M:%SZ",
            "%Y-%m-%d %H:%M:%S.%f UTC",
            "%Y-%m",
            "%m/%Y",
            "%B %Y",
            "%Y%m",
            "%Y.%m",
            "%b-%y",
        ),
    ],
)
def test_common_date_formats_are_parsed(date_format):
    timestamps = [datetime(2024, 10, 3, 23, 30), datetime(2023, 12, 31), datetime(2024, 2, 1, 12)]
    texts = [timestamp.strftime(date_format) for timestamp in timestamps]
    assert list_periods(texts, every="month") == ["2023-12", "2024-02", "2024-10"]


@pytest.mark.parametrize("column", [list, pl.Series, pd.to_datetime, lambda days: np.array(days, "M8[ns]")])
@pytest.mark.parametrize(
    ("every", "expected"),
    [
        (None, ["2024-03-31", "2024-12-30"]),
        ("week", ["2024-W13", "2025-W01"]),
        ("quarter", ["2024-Q1", "2024-Q4"]),
        ("year", ["2024"]),
    ],
)
def test_typed_dates_are_assigned_to_periods(column, every, expected):
    assert list_periods(column([date(2024, 12, 30), date(2024, 3, 31)]), every=every) == expected


@pytest.mark.parametrize(
    "labels",
    [[0, 2, 10], ["week 2", "week 10"], ["Dec 2023", "Feb 2024"], ["2023-Q4", "2024-Q1"], ["2024-W09"]],
)
def test_named_periods_are_sorted_chronologically(labels):
    expected = ["2023-12", "2024-02"] if "Dec 2023" in labels else labels
    assert list_periods(labels[::-1]) == expected


@pytest.mark.parametrize(
    ("values", "every", "parameter", "expected_text"),
    [
        (["01/02/2024", "03/04/2024"], "month", "date_order", "2024-02-01 (dmy) or 2024-01-02 (mdy)"),
        (["Jan-25", "Jan-26", "Jan-27"], "month", "date_order", "Jan-25"),
        (["13/02/2024", "02/13/2024"], "month", "period", "/2024"),
        (["2024-02-30"], "month", "period", "2024-02-30"),
        (["9999-12-31"], "month", "period", "9999-12-31"),
        ([float("inf")], None, "period", "inf"),
        ([2024.1], "month", "period", "2024.1"),
        (["2024-01-01 25:00"], "day", "period", "25:00"),
        (["2024-Q5"], "quarter", "period", "Q5"),
        ([45321], "month", "period", "45321"),
        (["January", "March"], None, "period", "January"),
        (["2024-01-01", None], "month", "period", "blank"),
        (["2024-01"], "week", "every", "month"),
        (["2024-01-01 09:00", "2024-01-01 10:00"], None, "every", "day"),
        (["2024-01-01"], "fortnight", "every", "fortnight"),
    ],
)
def test_invalid_or_ambiguous_dates_are_rejected(values, every, parameter, expected_text):
    with raises_input_error(parameter, expected_text):
        list_periods(values, every=every)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2024-03-31 18:00", "2024-03-31 18:00"),
        ("2024-03-31T23:30:00-08:00", "2024-04-01 07:30"),
        ("Sun, 31 Mar 2024 12:15 AM GMT", "2024-03-31 00:15"),
        ("March 31st, 2024", "2024-03-31"),
        ("31MAR2024:06:00:00", "2024-03-31 06:00"),
        ("Sept 2024", "2024-09-01"),
        ("3Q2024", "2024-07-01"),
        ("2024-W13", "2024-03-25"),
        (20240331.0, "2024-03-31"),
    ],
)
def test_dates_are_converted_to_days(text, expected):
    dates = factorize_cells([text, "NA", text], "hired")
    expected_days = (datetime.fromisoformat(expected) - datetime(1970, 1, 1)).total_seconds() / 86_400
    days = convert_dates_to_days("hired", dates, parameter="adjust")
    np.testing.assert_allclose(days, [expected_days, np.nan, expected_days], rtol=1e-12)


def test_single_digit_is_not_a_year():
    assert list_periods(["13/1/24", "5/1/24"]) == ["2024-01-05", "2024-01-13"]


def test_date_order_confirms_two_digit_years():
    assert list_periods(["Jan-25", "Jan-26"], date_order="mdy") == ["2025-01", "2026-01"]


def test_date_order_can_be_set_and_is_stored():
    assert list_periods(["01/02/2024"], every="month", date_order="mdy") == ["2024-01"]
    first = eh.monitor([1], period=["31/01/2024"], sensitive_features=["F"], every="month", max_gap=0.1)
    assert list_periods(["01/02/2024"], resume=first) == ["2024-01", "2024-02"]
