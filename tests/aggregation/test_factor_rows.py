"""`FactorRows` gives the same rows from every source, and they add up to its tally."""

from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from evenhand.aggregation import factor_rows
from evenhand.aggregation.binning import build_decision_grid
from evenhand.aggregation.factor_rows import FactorRows
from evenhand.dataset import clusters
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.engines import batching, sampling, streaming
from evenhand.dataset.options import DatasetOptions
from evenhand.io.file_table import FileTable
from tests.assertions import raises_input_error
from tests.engine_fixtures import engine, spark  # noqa: F401

ROW_COUNT = 600
FACTORS = ["income", "ltv", "job", "hired", "applied", "fico"]
PROBABILITIES = {"race": {"A": "p", "B": "q"}}
# By name, the prediction's column, the threshold, whether the response is a decision, and other options.
CASES = {
    "decisions": ("approved", None, True, {"pos_label": "yes", "control_features": "region"}),
    "threshold": ("score", 0.4, True, {"counts": "count", "sample_weight": "weight"}),
    "amounts": ("score", None, False, {"person": "person", "sample_weight": "weight"}),
    "bands": ("score", None, False, {"sensitive_features": ["sex", "age"], "bands": {"age": [40]}}),
    "probabilities": ("approved", None, True, {"group_probabilities": PROBABILITIES, "geography": "branch"}),
}


@pytest.fixture(scope="module")
def loans():
    rng = np.random.default_rng(0)

    def draw_values(*values):
        return [values[index] for index in rng.integers(len(values), size=ROW_COUNT)]

    probabilities = rng.random(ROW_COUNT).round(3)
    return pl.DataFrame(
        {
            "sex": draw_values("F", "M", "M", "Unknown", None),
            "region": draw_values("north", "south"),
            "age": rng.integers(20, 70, ROW_COUNT),
            "approved": draw_values("yes", "yes", "no", "no", None, "Unknown"),
            "score": draw_values(None, *rng.random(20)),
            "count": rng.integers(0, 4, ROW_COUNT),
            "weight": rng.uniform(1, 2, ROW_COUNT),
            "person": draw_values(None, *range(200)),
            "branch": draw_values(*(f"b{index}" for index in range(12))),
            "p": probabilities,
            "q": 1 - probabilities,
            "income": rng.lognormal(10, 1, ROW_COUNT),
            "ltv": draw_values(*["Exempt", None] * 5, *(f"{percent}%" for percent in range(20, 98))),
            "job": draw_values("clerk", "nurse", "pilot", None),
            "hired": draw_values(None, *(date(2010, 1, 1) + timedelta(days) for days in range(0, 900, 9))),
            "applied": draw_values(*(datetime(2024, 1, 1) + timedelta(hours=hours) for hours in range(99))),
            "fico": draw_values(None, 9999, *range(600, 700)),
        }
    )


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    """Make the sample span several chunks, batches and partitions, and overflow into a file."""
    monkeypatch.setattr(streaming, "MAX_CHUNK_SIZE", 170)
    monkeypatch.setattr(batching, "MAX_ROWS_PER_ID_PARTITION", 400)
    for name, value in {"BATCH_SIZE": 100, "_MAX_MEMORY_BYTES": 9_000, "_MAX_RAW_MEMORY_BYTES": 1}.items():
        monkeypatch.setattr(factor_rows, name, value)


def read_rows(data, case="decisions", transform=lambda dataset: dataset):
    column, threshold, is_decision, options = CASES[case]
    defaults = {"sensitive_features": "sex", "missing_values": {"fico": 9999}, "adjust": FACTORS}
    dataset = Dataset.from_predictions(
        column, None, DatasetOptions(**defaults | options, data=data), are_scores=column == "score"
    )
    dataset = transform(dataset).with_factors(FACTORS, "branch")
    grid = None if threshold is None else build_decision_grid(dataset, threshold, at_median=False)
    return FactorRows(dataset, grid, is_decision=is_decision)


def list_arrays(batch):
    sums = batch.sums.to_arrays()
    arrays = [batch.cells, batch.response, batch.clusters, *batch.numbers, *batch.levels]
    return [array for array in arrays if array is not None] + [sums[name] for name in sorted(sums)]


def assert_equal_rows(actual, expected, source_indices=None, *, compares_cells=True):
    """Compare the profiles and the rows. `source_indices` are those of `actual` in `expected`."""
    for profile, expected_profile in zip(actual.factors, expected.factors, strict=True):
        np.testing.assert_equal(vars(profile), vars(expected_profile))
    (batch, indices), (expected_batch, expected_indices) = actual.collect(), expected.collect()
    indices = indices if source_indices is None else source_indices[indices]
    order = np.argsort(indices)
    assert_array_equal(indices[order], expected_indices)
    pairs = list(zip(list_arrays(batch.select_rows(order)), list_arrays(expected_batch), strict=True))
    for array, expected_array in pairs[not compares_cells :]:
        assert_allclose(array, expected_array, rtol=1e-12)
    for name, totals in actual.aggregator.tally.cell_totals.to_arrays().items():
        assert_allclose(np.bincount(batch.cells, getattr(batch.sums, name)), totals)


@pytest.mark.parametrize("case", CASES)
def test_every_engine_gives_the_same_rows(engine, loans, case):  # noqa: F811
    native, source_indices = engine.load_frame_with_order(loans)
    # The numbering of probability profiles follows an engine's order of groups.
    assert_equal_rows(
        read_rows(native, case),
        read_rows(loans, case),
        source_indices,
        compares_cells=case != "probabilities",
    )


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("case", ["decisions", "threshold", "amounts", "bands"])
def test_a_file_gives_the_same_rows(loans, tmp_path, suffix, case):
    getattr(loans, f"write_{suffix}")(path := tmp_path / f"loans.{suffix}")
    assert_equal_rows(read_rows(FileTable.open(path, ["sex"]), case), read_rows(loans, case))


@pytest.mark.parametrize("is_lazy", [False, True])
def test_the_row_order_has_no_effect(loans, is_lazy):
    order = np.random.default_rng(1).permutation(ROW_COUNT)
    assert_equal_rows(read_rows(loans[order].lazy() if is_lazy else loans[order]), read_rows(loans), order)


def test_weights_by_person_are_equal_in_an_engine(loans):
    rows, expected = (read_rows(data, "amounts", Dataset.weight_by_person) for data in (loans.lazy(), loans))
    assert_equal_rows(rows, expected)


def test_categorical_keys_and_factors_are_streamed(loans):
    frame = loans.with_columns(pl.col("sex", "job", "ltv").cast(pl.Categorical))
    rows = read_rows(frame.lazy())
    assert_equal_rows(rows, read_rows(frame))
    assert "20%" in rows.factors[1].levels


@pytest.mark.parametrize("is_lazy", [False, True])
def test_batches_are_bounded_repeatable_and_complete(loans, is_lazy):
    rows = read_rows(loans.lazy() if is_lazy else loans)
    decided = loans.with_row_index().filter(pl.col("approved").is_in(["yes", "no"]))
    assert_array_equal(rows.collect()[1], decided["index"])
    for first, second in zip(rows, rows, strict=True):
        assert 0 < len(first) <= 100
        assert_array_equal(first.numbers[0], second.numbers[0])
    assert_array_equal(np.concatenate([batch.numbers[0] for batch in rows]), decided["income"])
    assert_array_equal(np.concatenate([batch.response for batch in rows]), decided["approved"] == "yes")
    assert rows.cluster_count == 12


@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_masked_group_contributes_nothing(loans, is_lazy):
    def replace_for_women(name, value):
        return pl.when(pl.col("sex") == "F").then(pl.lit(value)).otherwise(name).alias(name)

    changed = loans.with_columns(
        replace_for_women(*item)
        for item in {"ltv": "8O", "job": "x", "income": np.inf, "branch": None}.items()
    )
    rows, expected = (
        read_rows(
            frame.lazy() if is_lazy else frame, transform=lambda item: item.mask_results({"sex": ["F"]})
        )
        for frame in (changed, loans)
    )
    assert_equal_rows(rows, expected)


def test_a_source_that_changes_is_rejected(loans, monkeypatch):
    iter_row_chunks = streaming.iter_row_chunks
    monkeypatch.setattr(
        "evenhand.dataset.engines.lazy_frame.iter_row_chunks",
        lambda *arguments, **options: list(iter_row_chunks(*arguments, **options))[1:],
    )
    with raises_input_error("data", "changed while"):
        read_rows(loans.lazy())


def test_collecting_too_many_streamed_rows_is_rejected(loans, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_LOADED_ROWS", 10)
    with raises_input_error("data", "at most 10"):
        read_rows(loans.lazy()).collect()


def test_a_missing_cluster_is_rejected(loans):
    with raises_input_error("cluster", "'branch'", "missing"):
        read_rows(loans.with_columns(pl.col("branch").replace("b3", None)))


def test_too_many_clusters_are_rejected(loans, monkeypatch):
    monkeypatch.setattr(clusters, "MAX_CLUSTERS", 11)
    with raises_input_error("person", "branch has more than 11"):
        read_rows(loans.lazy())


def test_a_file_names_the_line_of_a_typo(loans, tmp_path):
    loans = loans.with_columns(approved=pl.lit("yes"), ltv=loans["ltv"].clone().scatter(500, "8O%"))
    loans.write_csv(tmp_path / "loans.csv")
    with raises_input_error(None, "line 502, column 'ltv'", "'8O%' is not a number"):
        read_rows(FileTable.open(tmp_path / "loans.csv", ["sex"]))


def test_a_factor_may_have_the_default_name_of_an_unnamed_prediction():
    options = DatasetOptions(sensitive_features=["F", "M"])
    dataset = Dataset.from_predictions([1.0, 2.0], None, options, are_scores=True)
    assert (
        FactorRows(dataset.with_factors({"score": [5, 6]}), None, is_decision=False).factors[0].name
        == "score"
    )
    named_dataset = Dataset.from_predictions(pl.Series("score", [1.0, 2.0]), None, options, are_scores=True)
    with raises_input_error("adjust", "score is a sensitive attribute or the prediction"):
        named_dataset.with_factors({"score": [5, 6]})
