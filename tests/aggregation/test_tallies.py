"""Creation of tallies: score bins, medians, labels and independence of the engine."""

import json
from operator import attrgetter

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import evenhand as eh
from evenhand.dataset.columns import factorize_column
from experiments.populations import simulate_population
from tests.assertions import raises_input_error


@pytest.fixture(scope="module")
def population():
    return simulate_population((2, 3), size=20_000)


def make_tally(rows, **options):
    return eh.Tally.of("score", "label", sensitive_features=["a0", "a1"], data=rows, **options)


def assert_tallies_equal(first, second):
    assert (first.attributes, first.bins.grid, first.rows) == (
        second.attributes,
        second.bins.grid,
        second.rows,
    )
    np.testing.assert_array_equal(first.bins.edges, second.bins.edges)
    for name in [
        "cells",
        "sums.count",
        "sums.sample_size",
        "sums.weight",
        "sums.squared_weight",
        "bins.min_scores",
        "bins.max_scores",
    ]:
        np.testing.assert_allclose(attrgetter(name)(first), attrgetter(name)(second), rtol=1e-12)


@pytest.mark.parametrize("digits", [1, 3, 15])
@pytest.mark.parametrize(
    "convert",
    [
        pl.DataFrame.reverse,
        pl.DataFrame.lazy,
        pl.DataFrame.to_pandas,
        pl.DataFrame.to_arrow,
        lambda f: duckdb.from_arrow(f.to_arrow()),
    ],
    ids=["reversed", "lazy", "pandas", "arrow", "duckdb"],
)
def test_tally_is_independent_of_row_order_and_engine(population, convert, digits):
    rows = population.with_columns(pl.col("score").round(digits))
    assert_tallies_equal(
        make_tally(convert(rows), sample_weight="weight"), make_tally(rows, sample_weight="weight")
    )


@pytest.mark.slow
@pytest.mark.parametrize("size", [300, 20_000])
def test_stored_batches_add_up_to_the_full_tally(population, tmp_path, size):
    rows = population[:size]
    first, second = rows.filter(pl.col("a1") > 0), rows.filter(pl.col("a1") == 0)
    make_tally(first, sample_weight="weight").save(tmp_path / "first.json")
    earlier = eh.Tally.load(tmp_path / "first.json")
    total = sum([earlier, make_tally(second.lazy(), sample_weight="weight", like=earlier)])
    assert_tallies_equal(total, make_tally(rows, sample_weight="weight", like=earlier))

    policy = eh.fit_policy(total, confidence=None, max_gap=0.1)
    decision = policy.predict(rows["score"], sensitive_features=rows)
    accuracy = np.average(decision == rows["label"].to_numpy(), weights=rows["weight"])
    assert policy.summary["after"]["accuracy"] == pytest.approx(accuracy)


def test_incompatible_tallies_cannot_be_added(population):
    earlier = make_tally(population[:9000])
    with raises_input_error("like"):
        earlier + make_tally(population[9000:])
    with raises_input_error("sample_weight"):
        earlier + make_tally(population[9000:], like=earlier, sample_weight="weight")


def test_newer_format_is_rejected(tmp_path):
    (tmp_path / "tally.json").write_text(json.dumps({"format": 7, "kind": "tally"}))
    with raises_input_error(None, 7):
        eh.Tally.load(tmp_path / "tally.json")


@given(st.lists(st.floats(-1e300, 1e300) | st.floats(0, 1), min_size=1, max_size=40))
def test_few_distinct_scores_get_one_bin_each(scores):
    tally = eh.Tally.of(scores, sensitive_features=[0] * len(scores))
    values, counts = np.unique(scores, return_counts=True)
    occupied = tally.sums.count[0, :, 0] > 0
    assert (
        tally.bins.min_scores[occupied].tolist()
        == tally.bins.max_scores[occupied].tolist()
        == values.tolist()
    )
    assert tally.sums.count[0, occupied, 0].tolist() == counts.tolist()


@pytest.mark.parametrize(
    "transform",
    [
        lambda u: u,
        lambda u: u**200,
        lambda u: 0.5 + u / 1e4,
        lambda u: 1e9 + u,
        lambda u: np.append(u, [-1e9, 1e9]),
    ],
)
def test_score_bins_follow_the_distribution(transform):
    scores = transform(np.random.default_rng(0).uniform(0.05, 1, 50_000))
    tally = eh.Tally.of(scores, sensitive_features=np.zeros(len(scores), int))
    occupied = tally.sums.count[0, :, 0] > 0
    assert tally.sums.count.max() < len(scores) / 500
    assert (tally.bins.max_scores[occupied][:-1] < tally.bins.min_scores[occupied][1:]).all()


@given(
    st.lists(
        st.tuples(st.floats(0.3, 0.3001) | st.sampled_from([0.1, 0.7]), st.integers(1, 4)),
        min_size=1,
        max_size=20,
    )
)
def test_median_threshold_is_exact(rows):
    scores, counts = map(np.array, zip(*rows, strict=True))
    tally = eh.Tally.of_decisions(
        scores, sensitive_features=[0] * len(rows), counts=counts, threshold="median"
    )
    median = np.median(np.repeat(scores, counts))
    assert tally.bins.threshold == median
    assert tally.sums.count[0, 1].sum() == counts[scores > median].sum()


def test_float32_score_at_the_threshold_is_selected():
    tally = eh.Tally.of_decisions(np.float32([0.7, 0.6999999]), sensitive_features=[0, 0], threshold=0.7)
    assert tally.sums.count[0, :, 0].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (["a", None, 1, float("nan")], ["a", None, 1, None]),
        (np.array([1.5, np.nan, 1.5]), [1.5, None, 1.5]),
        (np.array(["b"] * 3001 + ["a"]), ["b"] * 3001 + ["a"]),
        (np.array(["b", "a", "a"] * 1000 + ["a", pd.NA], dtype=object), ["b", "a", "a"] * 1000 + ["a", None]),
        (np.array([np.nan, 2.0, 2.0] * 1000), [None, 2, 2] * 1000),
        (pl.Series(["b", "a", "a"] * 1000), ["b", "a", "a"] * 1000),
        (np.array([2**63 + 1, 0], dtype=np.uint64), [2**63 + 1, 0]),
        (np.array([-128, 127], dtype=np.int8), [-128, 127]),
        (np.ma.array([1, 2], mask=[False, True]), [1, None]),
        (pd.Series(["a", pd.NA], dtype="string"), ["a", None]),
        (pd.Series([True, None], dtype="boolean"), [True, None]),
        (pd.Series([3, None], dtype="Int64"), [3, None]),
        (pd.cut(pd.Series([5, 50, 500]), [0, 10, 100]), ["(0, 10]", "(10, 100]", None]),
        (pl.Series(["a", None], dtype=pl.Categorical), ["a", None]),
        (pl.Series([7, None]), [7, None]),
    ],
)
def test_factorization_is_the_same_for_every_library(column, expected):
    factor = factorize_column(column, "group")
    assert [factor.values[code] for code in factor.codes] == expected


@pytest.mark.parametrize(
    ("decisions", "outcomes", "pos_label", "expected"),
    [
        (["Yes", "no", "no"], [True, True, False], None, [[1, 1], [0, 1]]),
        ([1, 1, 1], [1, 0, 0], 0, [[1, 2], [0, 0]]),
        ([1, 0, 0], ["high", "high", "low"], "high", [[1, 1], [0, 1]]),
        (["low"] * 3, ["high", "high", "low"], "high", [[1, 2], [0, 0]]),
    ],
)
def test_one_pos_label_applies_to_decisions_and_outcomes(decisions, outcomes, pos_label, expected):
    tally = eh.Tally.of_decisions(decisions, outcomes, sensitive_features=[0] * 3, pos_label=pos_label)
    assert tally.sums.count[0].tolist() == expected


@pytest.mark.parametrize(
    ("outcomes", "pos_label"), [(["good", "bad"], "hire"), ([1, 2], None), ([0, 1], "hier")]
)
def test_ambiguous_pos_label_is_rejected(outcomes, pos_label):
    with raises_input_error("pos_label"):
        eh.Tally.of_decisions(["hire", "no"], outcomes, sensitive_features=[0, 0], pos_label=pos_label)
