"""Edge cases of aggregation inside a query engine."""

import duckdb
import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.encoded_rows import NoRowsError
from evenhand.dataset.options import DatasetOptions
from evenhand.dataset.roles import Role
from tests.assertions import raises_input_error

CONVERTERS = {
    "eager": pl.DataFrame.clone,
    "lazy": pl.DataFrame.lazy,
    "duckdb": lambda frame: duckdb.from_arrow(frame.to_arrow()),
}


@pytest.fixture(params=CONVERTERS)
def convert(request):
    return CONVERTERS[request.param]


@pytest.mark.parametrize("create_tally", [eh.Tally.of, eh.Tally.of_decisions])
def test_empty_frame_is_rejected(convert, create_tally):
    with pytest.raises(NoRowsError):
        create_tally(
            "score",
            sensitive_features="sex",
            data=convert(pl.DataFrame({"score": [1.0], "sex": "F"}).clear()),
        )


@pytest.mark.slow
def test_hundreds_of_bands_are_supported(convert):
    rows = pl.DataFrame({"income": [*np.arange(0, 301, 0.5).tolist(), None], "hired": 1})
    tally = eh.Tally.of_decisions(
        "hired", sensitive_features="income", bands={"income": range(1, 301)}, data=convert(rows)
    )
    assert tally.cell_sample_sizes.tolist() == [2] * 301 + [1]


@pytest.mark.parametrize("name", ["*", "^sex$"])
def test_column_name_is_not_a_pattern(convert, name):
    rows = pl.DataFrame({"sex": list("XXX"), name: list("FMM"), "hired": [1, 0, 1]})
    tally = eh.Tally.of_decisions("hired", sensitive_features=name, data=convert(rows))
    assert (tally.attributes[0].groups, tally.cell_sample_sizes.tolist()) == (("F", "M"), [1, 2])


def test_missing_column_error_lists_the_columns(convert):
    with raises_input_error("data", "'sexx'", "'sex'", "'hired'"):
        eh.Tally.of_decisions(
            "hired", sensitive_features="sexx", data=convert(pl.DataFrame({"sex": ["F"], "hired": 1}))
        )


def test_float_sums_of_a_csv_file_are_added_in_row_order(tmp_path):
    rng = np.random.default_rng(0)
    rows = pl.DataFrame(
        {"sex": rng.integers(0, 2, 150_000), "hired": 1, "weight": rng.lognormal(0, 3, 150_000)}
    )
    rows.write_csv(tmp_path / "rows.csv")
    data = pl.scan_csv(tmp_path / "rows.csv")
    tally = eh.Tally.of_decisions("hired", sensitive_features="sex", sample_weight="weight", data=data)
    batch_sums = [np.bincount(batch["sex"], batch["weight"]) for batch in rows.iter_slices(1 << 17)]
    assert tally.sums.weight[:, 1, 0].tolist() == sum(batch_sums).tolist()


def test_single_rows_keep_each_score_and_their_source_index(convert):
    rows = pl.DataFrame(
        {"first": [0.1, None, 0.3, 0.4], "second": [0.5, 0.6, 9999, 0.8], "sex": list("FFMM")}
    )
    options = DatasetOptions(sensitive_features="sex", missing_values={"second": [9999]}, data=convert(rows))
    dataset = Dataset.from_options(["first", "second"], Role.SCORE, None, options)
    loaded = dataset.load_rows()
    assert loaded.source_indices.tolist() == [0, 3]
    assert [loaded.numbers[column].tolist() for column in dataset.get_columns(Role.SCORE)] == [
        [0.1, 0.4],
        [0.5, 0.8],
    ]
    assert loaded.missing_rows.source_indices.tolist() == [1, 2]
