"""The strategies that bound memory for very long tables give the ordinary results."""

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.auditing import resolution
from evenhand.auditing.amounts import distribution
from evenhand.dataset.engines import batching
from evenhand.errors import InputError
from tests.assertions import raises_input_error


@pytest.fixture(scope="module")
def people():
    rng, size = np.random.default_rng(0), 60_000
    score = rng.random(size)
    return pl.DataFrame(
        {
            "race": rng.choice(list("abc"), size),
            "shop": rng.integers(0, 40, size),
            "desk": rng.integers(0, 60, size),
            "score": [None, *score[1:].tolist()],
            "good": rng.random(size) < score,
            "pay": rng.lognormal(10, 0.5, size),
            "w": rng.random(size),
        }
    )


def audit_scores(data, **options):
    return eh.audit("score", y_true="good", kind="score", sensitive_features="race", data=data, **options)


@pytest.mark.slow
def test_the_sum_of_batches_equals_the_whole(people, monkeypatch):
    expected, batched = audit_scores(people.lazy()).to_frame(), []
    aggregate_in_batches = batching.aggregate_in_batches
    monkeypatch.setattr(batching, "MAX_UNBATCHED_ROWS", 1000)
    monkeypatch.setattr(batching, "_BATCH_SIZE", 7000)
    monkeypatch.setattr(
        batching,
        "aggregate_in_batches",
        lambda *arguments: batched.append(1) or aggregate_in_batches(*arguments),
    )
    result = audit_scores(people.lazy()).to_frame()
    assert batched
    for statistic in ("n", "auc", "auc_low", "calibration"):
        assert result[statistic].to_list() == pytest.approx(expected[statistic].to_list(), rel=1e-9)


def test_batches_that_end_early_are_an_error():
    frame = pl.LazyFrame({"key": [1, 2], "size": [1, 1]})
    with pytest.raises(InputError, match="damaged"):
        batching.aggregate_in_batches(frame, 3, ["key"], {"size": "sum"})


@pytest.mark.slow
def test_wider_bins_change_the_statistics_little(people, monkeypatch):
    monkeypatch.setattr(resolution, "MAX_FINE_BIN_ROWS", 1000)
    monkeypatch.setattr(distribution, "MAX_EXACT_ROWS", 1000)
    result, expected = (
        audit_scores(data, control_features="shop").to_frame() for data in (people.lazy(), people)
    )
    for statistic in ("auc", "calibration"):
        assert result[statistic].to_list() == pytest.approx(expected[statistic].to_list(), abs=1e-4)
    pay = eh.audit(
        "pay", kind="amount", sensitive_features="race", control_features="shop", data=people.lazy()
    )
    exact = people.group_by("race").agg(pl.median("pay")).sort("race")["pay"]
    assert pay.to_frame()["median"].to_list() == pytest.approx(exact.to_list(), rel=1e-3)


def test_too_many_cells_are_rejected_before_the_scores_are_binned(people, monkeypatch):
    monkeypatch.setattr(resolution, "MAX_FINE_BIN_ROWS", 1000)
    monkeypatch.delattr("evenhand.aggregation.binning.choose_bin_edges")
    with raises_input_error("merge", "2,048"):
        audit_scores(people.lazy(), control_features=["shop", "desk"])


@pytest.mark.parametrize(
    "ids", [pl.col("desk") * 40 + pl.col("shop"), pl.when(pl.col("desk") < 30).then(pl.format("p{}", "shop"))]
)
def test_repeated_people_are_counted_equally_in_partitions(people, monkeypatch, ids):
    rows = people.with_columns(id=ids)
    options = {"threshold": 0.5, "y_true": "good", "sensitive_features": "race", "person": "id"}
    expected = eh.audit("score", data=rows, **options).to_frame()
    monkeypatch.setattr(batching, "MAX_ROWS_PER_ID_PARTITION", 25_000)
    result = eh.audit("score", data=rows.lazy(), **options).to_frame()
    for statistic in ("n", "people", "selection_rate_low", "true_positive_rate_high"):
        assert result[statistic].to_list() == pytest.approx(expected[statistic].to_list(), rel=1e-9)


def test_a_fit_that_loads_its_rows_rejects_too_many(people, monkeypatch):
    monkeypatch.setattr("evenhand.dataset.engines.sampling.MAX_LOADED_ROWS", 50_000)
    with raises_input_error(None, "50,000", "60,000"):
        eh.fit_policy("pay", method="quantiles", sensitive_features="race", data=people.lazy())


@pytest.mark.slow
@pytest.mark.parametrize("copy_count", [1, 5])
def test_repeated_audits_of_a_file_are_identical(cli, people, tmp_path, copy_count):
    pl.concat([people.select("race", "pay", "w")] * copy_count).write_csv(tmp_path / "pay.csv")
    arguments = ["audit", tmp_path / "pay.csv", "--amount", "pay", "--group", "race", "--adjust", "w"]
    (exit_code, stdout, _), *repeats = (cli(*arguments, "--format", "csv") for _ in range(3))
    assert exit_code == 0
    assert [repeat[1] for repeat in repeats] == [stdout] * 2
