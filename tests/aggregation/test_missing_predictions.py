"""Rows without a prediction are kept by cell, and block a limit that they could break."""

import json
from collections import Counter

import duckdb
import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.aggregation.binning import bin_by_decision
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.options import DatasetOptions
from tests.assertions import raises_input_error


@pytest.fixture(scope="module")
def applicants():
    rng = np.random.default_rng(0)
    score = rng.random(12_000)
    return pl.DataFrame(
        {
            "race": rng.choice(["A", "B", "C"], 12_000),
            "job": rng.choice(["clerk", "driver"], 12_000),
            "month": rng.integers(1, 4, 12_000),
            "score": score,
            "good": rng.random(12_000) < score,
            "draw": rng.random(12_000),
        }
    )


def drop_scores(applicants, fraction):
    return applicants.with_columns(
        pl.when((pl.col("race") != "B") | (pl.col("draw") >= fraction)).then("score")
    )


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"threshold": 0.5}, {"kind": "amount"}, {"kind": "score"}, {"kind": "amount", "adjust": "job"}],
)
@pytest.mark.parametrize(("fraction", "passed"), [(0.15, True), (0.8, False), (1, False)])
def test_limit_is_blocked_by_a_group_with_many_missing_predictions(
    applicants, lazy, options, fraction, passed
):
    rows = drop_scores(applicants, fraction)
    report = eh.audit(
        "score", data=rows.lazy() if lazy else rows, sensitive_features="race", max_gap=0.2, **options
    )
    assert report.passed is passed
    assert report.to_dict()["limits"][0].get("mostly_absent") == (None if passed else ["race B"])
    skipped = rows.filter(race="B")["score"].is_null().mean()
    assert f"by race: {skipped:.0%} of B" in " ".join(report.findings())


@pytest.mark.parametrize(
    "options", [{"y": "good"}, {"method": "quantiles"}, {"y": "good", "features": "draw"}]
)
def test_fit_is_not_certified_if_a_group_has_no_scores(applicants, options):
    arguments = {"sensitive_features": "race", "max_gap": 0.2, **options}
    assert eh.fit_policy("score", data=applicants, **arguments).certified
    policy = eh.fit_policy("score", data=drop_scores(applicants, 1), **arguments)
    assert not policy.certified
    assert "Most rows of race B have no score" in repr(policy)


def test_missing_counts_survive_addition_and_storage(applicants, tmp_path):
    rows = drop_scores(applicants, 1)
    halves = [
        eh.Tally.of_decisions("score", threshold=0.5, data=half, sensitive_features="race")
        for half in (rows[:6000], rows[6000:])
    ]
    (halves[0] + halves[1]).save(tmp_path / "tally.json")
    tally = eh.Tally.load(tmp_path / "tally.json")
    assert tally.missing_counts == {"race": {"B": len(applicants.filter(race="B"))}}
    assert eh.audit(tally, max_gap=0.2).passed is False


def test_missing_predictions_of_unknown_group_block_a_limit_only_if_many(applicants):
    extra_rows = applicants[:3000].with_columns(race=pl.lit("Unknown"), score=pl.lit(None, pl.Float64))
    arguments = {"threshold": 0.5, "sensitive_features": "race", "max_gap": 0.2}
    assert eh.audit("score", data=pl.concat([applicants, extra_rows[:100]]), **arguments).passed
    rows = pl.concat([applicants, extra_rows])
    assert eh.audit("score", data=rows, **arguments).passed is False
    assert eh.audit("score", data=rows, missing_predictions="random", **arguments).passed
    unobserved_group = extra_rows[:10].with_columns(race=pl.lit("X"))
    assert eh.audit("score", data=pl.concat([applicants, unobserved_group]), **arguments).passed is False


def test_adjustment_does_not_pass_opposite_gaps_in_strata(applicants):
    pay = pl.col("score") + 0.5 * ((pl.col("race") == "B") == (pl.col("job") == "clerk"))
    options = {
        "kind": "amount",
        "sensitive_features": "race",
        "control_features": "job",
        "adjust": "draw",
        "max_gap": 0.1,
    }
    assert eh.audit("score", data=applicants, **options).passed
    report = eh.audit("pay", data=applicants.with_columns(pay=pay), **options)
    assert report.passed is False
    assert report.to_dict()["limits"][0]["strata_over"] == ["clerk", "driver"]


ENGINES = {
    "memory": pl.DataFrame.clone,
    "lazy": pl.DataFrame.lazy,
    "duckdb": lambda frame: duckdb.from_arrow(frame.to_arrow()),
}
ROWS = pl.DataFrame(
    [
        ("F", "A", "clerk", 0.9, 1, 1.0),
        ("F", "B", "clerk", 0.2, 0, 1.0),
        ("M", "A", "clerk", 0.7, 1, 1.0),
        ("M", "A", "driver", 0.1, 0, 1.0),
        ("F", "A", "clerk", None, 1, 2.0),
        ("F", "A", "driver", None, 0, 3.0),
        ("M", "B", "clerk", None, None, 5.0),
        ("X", "A", "clerk", None, 1, 7.0),
        ("Unknown", "A", "clerk", None, 0, 11.0),
    ],
    schema=["sex", "race", "job", "score", "good", "weight"],
    orient="row",
)
COLUMNS = {"sensitive_features": ["sex", "race"], "control_features": "job", "sample_weight": "weight"}


def sum_missing_weights(tally, attribute_indices, cells=None):
    """Return the missing weight by group, and of the unassigned and the unobserved rows."""
    missing = tally.sum_missing_predictions(attribute_indices, cells)
    weights = Counter()
    for codes, weight in zip(tally.cells, missing.by_cell.weight.sum(axis=1), strict=True):
        weights[" ".join(tally.attributes[index].groups[codes[index]] for index in attribute_indices)] += (
            weight
        )
    return dict(+weights), missing.unassigned.weight.sum(), missing.unobserved.weight.sum()


def assert_expected_sums(tally):
    assert sum_missing_weights(tally, [0]) == ({"F": 5, "M": 5}, 11, 7)
    assert sum_missing_weights(tally, [1]) == ({"A": 23, "B": 5}, 0, 0)
    assert sum_missing_weights(tally, [0, 1]) == ({"F A": 5}, 11, 12)
    assert set(tally.sum_missing_predictions([0, 1]).unobserved_groups) == {("M", "B"), ("X", "A")}
    assert tally.sum_missing_predictions([0]).total.weight.tolist() == [14, 9, 5]
    clerk_cells = np.flatnonzero(tally.cells[:, 2] == tally.controls[0].groups.index("clerk"))
    assert sum_missing_weights(tally, [0], clerk_cells) == ({"F": 2, "M": 5}, 11, 7)


@pytest.mark.parametrize("engine", ENGINES)
def test_missing_predictions_are_summed_by_group_stratum_and_outcome(engine):
    assert_expected_sums(
        eh.Tally.of_decisions("score", "good", threshold=0.5, data=ENGINES[engine](ROWS), **COLUMNS)
    )


def test_missing_sums_survive_addition_storage_thresholding_and_regrouping(tmp_path):
    reference = eh.Tally.of("score", "good", data=ROWS, **COLUMNS)
    first, second = (
        eh.Tally.of("score", "good", data=ROWS[rows], like=reference, **COLUMNS)
        for rows in ([0, 3, 4, 6], [1, 2, 5, 7, 8])
    )
    first.save(tmp_path / "first.json")
    (eh.Tally.load(tmp_path / "first.json") + second).save(tmp_path / "sum.json")
    assert_expected_sums(eh.Tally.load(tmp_path / "sum.json").cut(0.5).merge_nonresponse_groups()[0])


def save_and_edit(tally, path, edit):
    tally.save(path)
    stored = json.loads(path.read_text())
    edit(stored)
    path.write_text(json.dumps(stored))
    return eh.Tally.load(path)


def test_tally_stored_without_cells_gets_conservative_bounds(tmp_path):
    tally = eh.Tally.of_decisions("score", threshold=0.5, sensitive_features=["sex", "race"], data=ROWS)
    marginals = save_and_edit(
        tally, tmp_path / "tally.json", lambda stored: stored.pop("missing_predictions")
    )
    assert sum_missing_weights(marginals, [0]) == ({"F": 2, "M": 1}, pytest.approx(1), 1)
    assert sum_missing_weights(marginals, [0, 1]) == ({}, 5, 0)
    assert sum_missing_weights(marginals + tally, [0, 1]) == ({"F A": 2}, 6, 2)
    total = save_and_edit(marginals, tmp_path / "tally.json", lambda stored: stored.pop("absent"))
    assert sum_missing_weights(total, [0]) == ({}, 5, 0)


@pytest.mark.parametrize(
    "edit",
    [
        lambda missing: missing["columns"].pop(),
        lambda missing: missing["columns"][0].pop(),
        lambda missing: missing["sums"].clear(),
        lambda missing: missing["unlocated"].update(count=[0, 0, -1]),
    ],
)
def test_inconsistent_stored_missing_predictions_are_rejected(tmp_path, edit):
    tally = eh.Tally.of_decisions("score", threshold=0.5, data=ROWS, **COLUMNS)
    with raises_input_error(None, "missing_predictions"):
        save_and_edit(tally, tmp_path / "tally.json", lambda stored: edit(stored["missing_predictions"]))


@pytest.mark.parametrize("engine", ENGINES)
def test_missing_prediction_without_a_weight_gets_the_mean_weight(engine):
    rows = pl.DataFrame({"sex": list("FMF"), "hired": [1, 0, None], "weight": [2.0, 4.0, None]})
    tally = eh.Tally.of_decisions(
        "hired", sensitive_features="sex", sample_weight="weight", data=ENGINES[engine](rows)
    )
    assert sum_missing_weights(tally, [0]) == ({"F": 3}, 0, 0)


@pytest.mark.parametrize("engine", ENGINES)
def test_missing_predictions_keep_their_group_probabilities(engine):
    rng = np.random.default_rng(0)
    probability = rng.random(3000)
    is_missing = rng.random(3000) < 0.3 * probability
    rows = pl.DataFrame({"p": probability, "hired": np.where(is_missing, np.nan, rng.integers(0, 2, 3000))})
    options = DatasetOptions(group_probabilities={"race": {"B": "p"}}, data=ENGINES[engine](rows))
    dataset = Dataset.from_predictions("hired", None, options, are_scores=False)
    tally = eh.Tally.from_binned_rows(dataset, bin_by_decision(dataset))
    cell_counts = tally.sum_missing_predictions([0]).by_cell.count.sum(axis=1)
    assert cell_counts.sum() == is_missing.sum()
    expected = probability[is_missing].sum()
    assert cell_counts @ tally.attributes[0].probabilities[tally.cells[:, 0], 0] == pytest.approx(
        expected, rel=0.005
    )


def test_missing_predictions_keep_their_randomized_reports():
    tally = eh.Tally.of_decisions(
        [1, 0, None, None, None], sensitive_features={"sex_randomized": list("FMFFX")}
    )
    assert sum_missing_weights(tally, [0]) == ({"F": 2}, 1, 0)
