"""Conditions on raw columns, and the masks that they select."""

from datetime import date, timedelta

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest

import evenhand as eh
from tests.assertions import raises_input_error

INDICES = np.arange(1_200) % 60
IS_PLANTED = INDICES >= 45


def scan_column(column, is_error=IS_PLANTED, **options):
    return eh.scan_subgroups(is_error, np.zeros(len(is_error), int), features={"x": column}, **options)


def make_column(planted_value, get_other_value=int):
    return [planted_value if index >= 45 else get_other_value(index) for index in INDICES.tolist()]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (INDICES, "x is 45 or more"),
        (-INDICES, "x is under -44"),
        ((INDICES + 30) % 60, "x is 15 to under 30"),
        ((INDICES + 25).astype(np.float32) / np.float32(100), "x is 0.7 or more"),
        (np.where(IS_PLANTED, np.nan, INDICES), "x is missing"),
        (np.where(IS_PLANTED, INDICES, np.nan), "x is not missing"),
        (IS_PLANTED.astype(int), "x is 1"),
        (INDICES.astype("m8[D]"), "x is 45 days or more"),
        (pd.Series(INDICES.astype("M8[D]")).dt.tz_localize("Etc/GMT+8"), "x is 1970-02-15 UTC or later"),
        (INDICES >= 45, "x is True"),
        (make_column("Exempt"), "x is Exempt"),
        (make_column(None, lambda index: "abc"[index % 3]), "x is missing"),
        (["abcdefghijkl"[index // 5] for index in INDICES], "x is j, k or l"),
        (pd.Categorical(INDICES // 15), "x is 3"),
        ([f"{index}%" for index in INDICES], "x is 0.45 or more"),
        ([date(2024, 1, 1) + timedelta(days=int(index)) for index in INDICES], "x is 2024-02-15 or later"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_condition_is_readable_and_exact(column, expected):
    scan = scan_column(column)
    (subgroup,) = scan.subgroups
    assert (subgroup.description, subgroup.size) == (expected, IS_PLANTED.sum())
    assert (subgroup.get_mask({"x": column}) == IS_PLANTED).all()
    assert [subgroup.get_mask({"x": column[index : index + 1]}).item() for index in (0, 59)] == [False, True]
    assert expected in scan.to_json()


def test_a_declared_sentinel_is_missing():
    (subgroup,) = scan_column(make_column(9999), missing_values={"x": [9999]}).subgroups
    assert subgroup.description == "x is missing"
    assert subgroup.get_mask({"x": [9999, None, 3]}).tolist() == [True, True, False]


def test_words_and_missing_values_are_in_no_range():
    (subgroup,) = scan_column(["Exempt" if index == 0 else index for index in INDICES.tolist()]).subgroups
    column = ["Exempt", "Exempt", "Unseen", "Unseen", None, "50", "7"]
    assert subgroup.get_mask({"x": column}).tolist() == [False] * 5 + [True, False]


@pytest.mark.parametrize(
    "convert",
    [
        pl.DataFrame.lazy,
        pl.DataFrame.to_arrow,
        pl.DataFrame.to_pandas,
        lambda frame: frame.to_pandas().convert_dtypes(),
        lambda frame: frame.to_dict(as_series=False),
        lambda frame: duckdb.from_arrow(frame.to_arrow()),
    ],
)
def test_the_mask_is_the_same_from_any_frame(people, convert):
    expected = (people["income"].is_null() & (people["age"] >= 40) & (people["region"] != "north")).to_numpy()
    features = people.select("age", "income", "region")
    subgroup = eh.scan_subgroups(expected, np.zeros(len(people), int), features=features).subgroups[0]
    assert (subgroup.get_mask(convert(features)) == expected).all()


def test_the_mask_needs_the_features():
    with raises_input_error("features", "'x'"):
        scan_column(INDICES).subgroups[0].get_mask({"y": [1]})


def test_no_edge_is_one_persons_value():
    values = np.random.default_rng(0).lognormal(10, 1, 2_000)
    subgroups = scan_column(values, values > 41_234.5).subgroups
    edges = {edge for item in subgroups for edge in (item.conditions[0].low, item.conditions[0].high) if edge}
    assert edges
    assert all(edge % 100 == 0 for edge in edges)


def test_a_rare_level_is_never_named():
    column = [
        f"name {chr(0x4E00 + index)}" if planted else "common" for index, planted in enumerate(IS_PLANTED)
    ]
    assert [item.description for item in scan_column(column).subgroups] == ["x is not common"]
