"""A factor's column is typed as numbers, dates or levels."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from evenhand.dataset import factor_text, factors
from evenhand.dataset.factor_values import FactorChunk, FactorSource
from evenhand.dataset.factors import encode_factor_chunks, encode_factor_column
from evenhand.dataset.roles import Column, Role
from tests.assertions import raises_input_error

FILE = FactorSource(from_file=True)
MANY_NUMBERS = [str(number) for number in range(600, 700)]
MANY_DATES = [str(date(2020, 1, 1) + timedelta(days)) for days in range(100)]


def decode_rows(values, column="x", **options):
    """Return each row's number or level."""
    profile, (numbers, levels) = encode_factor_column(values, column, **options)
    if levels is None:
        return numbers.tolist()
    return [numbers[row] if level < 0 else profile.levels[level] for row, level in enumerate(levels)]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 2.5, None], [1, 2.5, None]),
        (pd.Series([1, None], dtype="Int64"), [1, None]),
        (pl.Series([Decimal("1.5"), None]), [1.5, None]),
        (pa.array([1, None]), [1, None]),
        (np.array([1, 36], dtype="m8[h]") * 12, [0.5, 18]),
        ([" 1", "2e3", "NA", "", "nan"], [1, 2000, None, None, None]),
        (["$1,200.50", "($30)", "$4"], [1200.5, -30, 4]),
        (["1.200,5", "3,25"], [1200.5, 3.25]),
        (["80%", "Exempt", "57%", ">99%", "1%"], [0.8, "Exempt", 0.57, ">99%", 0.01]),
        ([80.5, "Exempt", 95], [80.5, "Exempt", 95]),
        ([True, False, None], ["True", "False", None]),
        (pd.Series([10, 20, None], dtype="category"), ["10", "20", None]),
        (pl.Series(["10", "20"], dtype=pl.Categorical), ["10", "20"]),
        (pa.array([10, 20]).dictionary_encode(), ["10", "20"]),
        (["a", "A", "NA", "1"], ["a", "A", "NA", "1"]),
        (["1", "2", "3", "3A"], ["1", "2", "3", "3A"]),
        (["1.2.10", "1.3.11"], ["1.2.10", "1.3.11"]),
        (["May", "June"], ["May", "June"]),
        ([None, None], [None, None]),
    ],
)
def test_values_are_typed(values, expected):
    assert decode_rows(values) == expected


@pytest.mark.parametrize(
    "values",
    [
        [date(1970, 1, 14), None],
        ["1970-01-14", None],
        ["14/01/1970", "n/a"],
        ["Jan 14, 1970", None],
        ["14-Jan-1970 00:00", None],
        np.array(["1970-01-14", "NaT"], dtype="M8[D]"),
        pd.Series([datetime(1970, 1, 14), None]),
        pd.Series([datetime(1970, 1, 14, tzinfo=UTC), None]).dt.tz_convert("Asia/Tokyo"),
        pl.Series([datetime(1970, 1, 14, tzinfo=UTC), None]).dt.convert_time_zone("Asia/Tokyo"),
    ],
)
def test_dates_are_days(values):
    profile, _ = encode_factor_column(values, "hired")
    assert (decode_rows(values), profile.is_date, profile.format_number(13)) == (
        [13, None],
        True,
        "1970-01-14",
    )


def test_words_are_levels_at_any_frequency_beside_many_numbers():
    profile, _ = encode_factor_column([*MANY_NUMBERS, *["Exempt"] * 900, "exempt ", "NA"], "ltv", source=FILE)
    assert (len(profile.values), profile.levels) == (100, ("Exempt", None))
    assert profile.level_counts.tolist() == [901, 1]


def test_a_files_spellings_are_merged_except_for_decimal_codes():
    rows = decode_rows(["Nurse", "nurse ", "Nurse", "NA", "1.1", "1.10"], source=FILE)
    assert rows == ["Nurse", "Nurse", "Nurse", None, "1.1", "1.10"]


@pytest.mark.parametrize(
    ("values", "excerpts"),
    [
        ([*MANY_NUMBERS, "7O0"], ["index 100", "'7O0' is not a number"]),
        ([*MANY_NUMBERS, "70x"], ["index 100", "'70x' is not a number"]),
        ([*MANY_NUMBERS, "7..5"], ["index 100", "'7..5' is not a number"]),
        (["1", "2", "1O"], ["index 2", "'1O' is not a number"]),
        ([*MANY_NUMBERS, "2020-01-01"], ["'2020-01-01' is not a number"]),
        ([*MANY_NUMBERS, *"abcdefghijklmnopqrstu"], ["21 other distinct values", "'a'"]),
        ([f"{number}.5 yrs" for number in range(60)], ["60 distinct numbers with the unit 'yrs'"]),
        ([f"USD {number}" for number in range(60)], ["Remove the unit"]),
        (["$1", "$2", "€3"], ["different currencies"]),
        ([1.0, np.inf], ["index 1", "infinite"]),
        ([*MANY_DATES, "2020-1-"], ["'2020-1-' is not a date"]),
        ([*MANY_DATES, "9999-12-31"], ["9999-12-31"]),
        (pl.Series([date(2020, 1, 1), date(9999, 12, 31)]), ["index 1", "outside the years"]),
    ],
)
def test_invalid_values_are_rejected(values, excerpts):
    with raises_input_error(None, "x", *excerpts):
        encode_factor_column(values, "x")


def test_an_ambiguous_date_order_is_rejected_without_naming_another_functions_parameter():
    with raises_input_error(None, "could be") as error:
        encode_factor_column([f"{day}/{month}/2020" for day in range(1, 13) for month in range(1, 13)], "x")
    assert not error.value.parameters


def test_an_id_is_rejected(monkeypatch):
    monkeypatch.setattr(factor_text, "MAX_LEVELS", 2)
    with raises_input_error(None, "name has more than 2 distinct"):
        encode_factor_column(list("abc"), "name")


@pytest.mark.parametrize("convert", [str, int, np.float32])
def test_sentinels_must_be_declared(convert):
    values = np.array([convert(text) for text in [*MANY_NUMBERS, "9999"]])
    with raises_input_error("missing_values", "fico contains 9999"):
        encode_factor_column(values, "fico")
    assert decode_rows(values, Column(Role.FACTOR, "fico", None, sentinel_values=(9999.0,)))[-1] is None
    assert decode_rows(values, Column(Role.FACTOR, "fico", None, keep_values=(9999.0,)))[-1] == 9999


def test_only_the_selected_rows_are_counted():
    profile, _ = encode_factor_column(
        ["1", "1O", "2", "x", "1"], "x", rows=np.array([0, 2, 3, 4]), counts=np.array([1.0, 2, 3, 4])
    )
    assert (profile.value_counts.tolist(), profile.level_counts.tolist()) == ([5, 2], [3])


@given(st.lists(st.floats(-90, 90, width=32), min_size=1, max_size=60), st.integers(1, 9))
def test_the_histogram_has_the_fewest_truncated_bits_for_any_chunks(numbers, chunk_size):
    values = np.array(numbers) + 1000
    chunks = [
        FactorChunk(values[rows], None, rows)
        for rows in np.split(np.arange(len(values)), range(chunk_size, len(values), chunk_size))
    ]
    column = Column(Role.FACTOR, "x", None, keep_values=(997.0, 998.0, 999.0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(factors, "MAX_PROFILE_VALUES", 8)
        profile = encode_factor_chunks(column, "number", chunks, FactorSource(), list).profile
    histograms = (np.unique(values.view(int) >> bits << bits, return_counts=True) for bits in range(64))
    bits, counts = next(histogram for histogram in histograms if len(histogram[0]) <= 8)
    assert_array_equal(profile.values, bits.view(float))
    assert_array_equal(profile.value_counts, counts)
    assert profile.is_exact == (len(set(values)) <= 8)
