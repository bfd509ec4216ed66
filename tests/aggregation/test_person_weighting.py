"""Per-person weighting equals weighting each row by 1 / its person's number of rows."""

import duckdb
import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.aggregation.binning import bin_by_decision
from evenhand.aggregation.cell_aggregator import CellAggregator
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.options import DatasetOptions
from evenhand.dataset.score_grid import ScoreGrid

ENGINES = [pl.DataFrame.clone, pl.DataFrame.lazy, lambda frame: duckdb.from_arrow(frame.to_arrow())]


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    ids = rng.integers(0, 150, 400)
    score = np.where(rng.random(400) < 0.1, np.nan, rng.random(400))
    frame = pl.DataFrame({"id": ids, "sex": ids % 2, "score": score, "weight": rng.random(400) + 0.5})
    repeats = pl.col("score").is_not_nan().sum().over("id").clip(1)
    return frame.with_columns(repeats=repeats, one=1.0)


def sum_by_sex(rows, expression):
    return rows.group_by("sex").agg(total=expression.sum()).sort("sex")["total"].to_numpy()


@pytest.mark.parametrize("weight", [None, "weight"])
@pytest.mark.parametrize("convert", ENGINES, ids=["memory", "lazy", "duckdb"])
def test_tally_and_dataset_are_weighted_by_person(rows, convert, weight, tmp_path):
    options = DatasetOptions(sensitive_features="sex", person="id", sample_weight=weight, data=convert(rows))
    dataset = Dataset.from_predictions("score", None, options, are_scores=True)
    eh.Tally.from_binned_rows(dataset, bin_by_decision(dataset, 0.5)).save(tmp_path / "tally.json")
    weighted = dataset.weight_by_person()
    row_weight = pl.col(weight or "one") / pl.col("repeats")
    scored, unscored = rows.filter(pl.col("score").is_not_nan()), rows.filter(pl.col("score").is_nan())
    for tally in (
        eh.Tally.load(tmp_path / "tally.json").weight_by_person(),
        eh.Tally.from_binned_rows(weighted, bin_by_decision(weighted, 0.5)),
    ):
        selected_weight = sum_by_sex(scored, row_weight * (pl.col("score") >= 0.5))
        np.testing.assert_allclose(tally.sums.weight[:, 1, 0], selected_weight)
        np.testing.assert_allclose(
            tally.cell_totals.squared_weight, sum_by_sex(scored, row_weight**2 * pl.col("repeats"))
        )
        np.testing.assert_allclose(
            tally.sum_missing_predictions([0]).by_cell.weight.sum(axis=1), sum_by_sex(unscored, row_weight)
        )
    aggregator = CellAggregator(weighted, weighted.aggregator.aggregate_rows(ScoreGrid(cuts=(0.0,))))
    totals = aggregator.sum_terms_by_cell(lambda row: [("total", row.score * row.weights[0])])
    np.testing.assert_allclose(totals["total"], sum_by_sex(scored, row_weight * pl.col("score")))


def test_person_sums_survive_adding_a_batch_without_repeats():
    arguments = {"sensitive_features": ["F"] * 3, "sample_weight": [2.0, 4.0, 5.0]}
    repeated = eh.Tally.of_decisions([1, 0, 1], person=[1, 1, 2], **arguments)
    distinct = eh.Tally.of_decisions([1, 0, 0], person=[3, 4, 5], **arguments)
    assert distinct.weight_by_person() is distinct
    assert (distinct + repeated).weight_by_person().sums.weight.ravel().tolist() == [11, 8]
