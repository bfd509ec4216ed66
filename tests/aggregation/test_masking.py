"""Masking a group's results is the same as reading its rows with null results."""

import datetime

import duckdb
import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evenhand as eh
from evenhand.aggregation.binning import bin_by_decision, bin_by_score
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.options import DatasetOptions
from evenhand.io.file_table import FileTable
from tests.assertions import raises_input_error

SCHEMA = {
    "race": pl.String,
    "age": pl.Float64,
    "job": pl.String,
    "weight": pl.Float64,
    "person": pl.Int64,
    "score": pl.Float64,
    "good": pl.Boolean,
}
ROW = st.tuples(
    st.sampled_from(["A", "B", "C", "Unknown", None]),
    st.sampled_from([20.0, 45.0, 70.0, None]),
    st.sampled_from(["clerk", "driver"]),
    st.sampled_from([0.5, 1.0, 4.0]),
    st.integers(0, 5),
    st.sampled_from([0.125, 0.25, 0.5, 0.75, None]),
    st.sampled_from([True, False, None]),
)
UNMASKED_ROWS = [("A", 20.0, "clerk", 1.0, 8, 0.25, False), ("A", 45.0, "clerk", 1.0, 9, 0.75, True)]
FRAMES = st.lists(ROW, max_size=25).map(lambda rows: pl.DataFrame(UNMASKED_ROWS + rows, SCHEMA, orient="row"))
MASKED_GROUPS = {"race": ["B", None], "age": ["62 and over"]}
IS_MASKED = ~pl.col("race").is_in(["A", "C"]).fill_null(False) | (pl.col("age") >= 62).fill_null(False)
OPTIONS = {
    "sensitive_features": ["race", "age"],
    "control_features": "job",
    "bands": {"age": [40, 62]},
    "sample_weight": "weight",
}


def replace_results_with_nulls(frame):
    return frame.with_columns(pl.when(~IS_MASKED).then(name) for name in ("score", "good"))


def describe_tally(tally):
    def list_sums(sums):
        return {name: array.round(12).tolist() for name, array in sums.to_arrays().items()}

    missing = tally.resolve_missing_predictions()
    missing_sums = {}
    for index, groups in enumerate(zip(*(factor.to_list() for factor in missing.columns), strict=True)):
        sums = np.array(
            [missing.sums.count[index], missing.sums.weight[index], missing.sums.squared_weight[index]]
        )
        missing_sums[groups] = missing_sums.get(groups, 0) + sums
    return {
        "columns": (tally.attributes, tally.controls, tally.cells.tolist(), tally.outcomes),
        "bins": {name: np.asarray(value).tolist() for name, value in vars(tally.bins).items()},
        "sums": list_sums(tally.sums),
        "rows": (tally.rows, tally.skipped_rows, tally.missing_counts),
        "missing": {groups: sums.round(12).tolist() for groups, sums in missing_sums.items()},
    }


@given(FRAMES, st.sampled_from([eh.Tally.of, eh.Tally.of_decisions]))
@settings(max_examples=40, deadline=None)
def test_masked_tally_equals_tally_of_null_results(frame, create_tally):
    arguments = {"threshold": 0.5, **OPTIONS}
    masked = create_tally("score", "good", data=frame, **arguments).mask_results(MASKED_GROUPS)
    expected = create_tally("score", "good", data=replace_results_with_nulls(frame), **arguments)
    assert describe_tally(masked) == describe_tally(expected)


@given(FRAMES)
@settings(max_examples=20, deadline=None)
def test_masked_tally_with_person_ids_does_not_depend_on_masked_results(frame):
    changed_frame = frame.with_columns(
        pl.when(IS_MASKED).then(0.875 - pl.col("score")).otherwise("score"),
        pl.when(IS_MASKED).then(True).otherwise("good").alias("good"),
    )
    first, second = (
        eh.Tally.of("score", "good", data=rows, person="person", **OPTIONS).mask_results(MASKED_GROUPS)
        for rows in (frame, changed_frame)
    )
    assert describe_tally(first) == describe_tally(second)


@pytest.mark.slow
@pytest.mark.parametrize(
    "convert", [lambda frame: frame, pl.DataFrame.lazy, duckdb.from_arrow], ids=["memory", "polars", "duckdb"]
)
@given(FRAMES, st.sampled_from([(bin_by_decision, "median"), (bin_by_score, 0.5)]))
@settings(max_examples=10, deadline=None)
def test_masked_dataset_equals_dataset_of_null_results(convert, frame, binning):
    def describe_dataset(rows, groups):
        options = DatasetOptions(data=convert(rows), person="person", **OPTIONS)
        dataset = Dataset.from_predictions("score", "good", options, are_scores=True).mask_results(groups)
        bin_rows, threshold = binning
        return describe_tally(eh.Tally.from_binned_rows(dataset, bin_rows(dataset, threshold)))

    assert describe_dataset(frame, MASKED_GROUPS) == describe_dataset(replace_results_with_nulls(frame), {})


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    "values",
    [
        pl.Series([1, 2]),
        pl.Series([0.1, 0.2], dtype=pl.Float32),
        pl.Series([False, True]),
        pl.Series(["a", "b"], dtype=pl.Enum(["a", "b"])),
        pl.Series([datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)]),
        pl.Series([10**18, 10**18 + 1001]).cast(pl.Datetime("ns")),
        pl.Series([datetime.timedelta(1), datetime.timedelta(2)]),
    ],
    ids=lambda values: str(values.dtype),
)
def test_group_of_any_dtype_is_masked_by_its_name(values, lazy):
    frame = pl.DataFrame({"group": values.gather([0, 0, 1]), "approved": [0, 1, 1]})
    options = DatasetOptions(sensitive_features="group", data=frame.lazy() if lazy else frame)
    dataset = Dataset.from_predictions("approved", None, options, are_scores=False)
    name = str(eh.Tally.from_binned_rows(dataset, bin_by_decision(dataset)).attributes[0].groups[1])
    masked = dataset.mask_results({"group": [name]})
    assert eh.Tally.from_binned_rows(masked, bin_by_decision(masked)).missing_counts == {"group": {name: 1}}


def test_every_spelling_of_a_masked_group_in_a_file_is_masked(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("race,approved\nA,1\nA,0\nB,1\n b,0\nNA,1\nUnknown,0\n")
    options = DatasetOptions(sensitive_features="race", data=FileTable.open(path, ["race", "approved"]))
    dataset = Dataset.from_predictions("approved", None, options, are_scores=False)
    masked = dataset.mask_results({"race": ["B", None]})
    for rows in (masked.aggregator.aggregate_rows(None), masked.load_rows()):
        assert (rows.input_row_count, rows.missing_prediction_count) == (2, 4)


def test_masking_rejects_other_attributes_and_all_groups():
    tally = eh.Tally.of_decisions([0, 1], sensitive_features={"sex": ["F", "M"]})
    with raises_input_error("groups"):
        tally.mask_results({"race": ["A"]})
    with pytest.raises(eh.InputError, match="no rows"):
        tally.mask_results({"sex": ["F", "M"]})
