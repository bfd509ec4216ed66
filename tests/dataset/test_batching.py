"""Sums of a file or a lazy Polars frame are reproducible at any size."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from evenhand.dataset.dataset import Dataset
from evenhand.dataset.engines import batching
from evenhand.dataset.options import DatasetOptions
from evenhand.dataset.score_grid import ScoreGrid


@pytest.mark.parametrize("row_count", [0, 1, 20_000])
def test_ordered_aggregation_equals_that_of_polars(monkeypatch, row_count):
    monkeypatch.setattr(batching, "_ORDERED_BATCH_SIZE", 1_500)
    rng = np.random.default_rng(0)
    frame = pl.LazyFrame(
        {
            "text": pl.Series(["a", "b", None]).gather(rng.integers(0, 3, row_count)),
            "flag": pl.Series([True, False, None]).gather(rng.integers(0, 3, row_count)),
            "first": pl.Series([0.0, -0.0, 1.0, 2.0, np.nan, None]).gather(rng.integers(0, 6, row_count)),
            "second": rng.integers(0, 200, row_count).astype(float),
            "sum": pl.Series([0.1, 2.5, None]).gather(rng.integers(0, 3, row_count)),
            "min": rng.random(row_count),
            "max": rng.random(row_count),
        }
    )
    keys, reductions = ["text", "flag", "first", "second"], {name: name for name in ("sum", "min", "max")}
    expected = frame.group_by(keys).agg(pl.sum("sum"), pl.min("min"), pl.max("max"), size=pl.len())
    aggregated = batching.aggregate_in_row_order(frame, keys, reductions)
    assert_frame_equal(aggregated.sort(keys), expected.collect().sort(keys), check_dtypes=False)


@pytest.mark.slow
@pytest.mark.parametrize("sample_weight", [None, "weight"])
def test_sums_of_a_long_file_are_identical_between_runs(tmp_path, sample_weight):
    rng, path = np.random.default_rng(0), tmp_path / "pay.csv"
    columns = {name: rng.lognormal(size=600_000) for name in ("pay", "weight")}
    pl.DataFrame(columns | {"sex": rng.integers(0, 2, 600_000)}).write_csv(path)

    def compute_sums(frame):
        options = DatasetOptions(sensitive_features="sex", sample_weight=sample_weight, data=frame)
        aggregator = Dataset.from_predictions("pay", None, options, are_scores=True).aggregator
        _, terms = aggregator.aggregate_with_terms(ScoreGrid(cuts=(0.0,)), lambda row: [("pay", row.score)])
        binned_rows = aggregator.aggregate_rows(ScoreGrid((0.0, 1.0)))
        return dict(terms)["pay"].tolist(), binned_rows.weight.tolist(), binned_rows.min_scores.tolist()

    frames = [pl.scan_csv(path), pl.scan_csv(path), pl.read_csv(path).rechunk().lazy()]
    first, *others = map(compute_sums, frames)
    assert all(sums == first for sums in others)


def test_ordered_aggregation_raises_the_error_of_a_reader(tmp_path, monkeypatch):
    monkeypatch.setattr(batching, "_ORDERED_BATCH_SIZE", 10_000)
    path = tmp_path / "pay.csv"
    path.write_text("key,pay\n" + "1,1.5\n" * 200_000 + "1,text\n")
    with pytest.raises(pl.exceptions.ComputeError):
        batching.aggregate_in_row_order(pl.scan_csv(path), ["key"], {"pay": "sum"})
