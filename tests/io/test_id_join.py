import polars as pl
import pytest

from evenhand.io.file_table import FileTable
from tests.assertions import raises_input_error

DECISIONS = "id,race,score,sex\n3,B,0.3,old\n007,W,0.7,old\n9,W,0.9,old\n,B,0.1,old\n3,B,50%,old\n"


def open_joined(write_file, sensitive_table, groups=("sex", "race"), on="id"):
    groups_path = write_file(sensitive_table, "people.csv")
    return FileTable.open_with_groups(
        write_file(DECISIONS), ["score"], groups, groups_file=groups_path, on=on
    )


def test_join_preserves_order_and_counts_unmatched_rows(write_file):
    table = open_joined(write_file, "Sex;ID\nF;7.0\nM;3\nF;\nM;\nF;100\n")
    rows = table.run_query(pl.LazyFrame.collect, numbers=["score"], texts=["sex", "race"]).rows()
    assert rows == [(0.3, "M", "B"), (0.7, "F", "W"), (0.9, None, "W"), (0.1, None, "B"), (0.5, "M", "B")]
    assert table.unmatched_row_count == 2
    assert [path.name for path in table.paths] == ["data.csv", "people.csv"]


def test_other_columns_prefer_primary_file(write_file):
    sensitive_table = write_file("id,sex,dept,score\n3,F,A,9\n7,M,B,9\n", "people.csv")
    table = FileTable.open_with_groups(
        write_file(DECISIONS), ["score", "dept"], ["sex"], groups_file=sensitive_table, on="id"
    )
    rows = table.run_query(pl.LazyFrame.collect, numbers=["score"], texts=["dept"]).rows()
    assert rows[:3] == [(0.3, "A"), (0.7, "B"), (0.9, None)]


def test_numeric_ids_match_text_ids(write_file, tmp_path):
    pl.DataFrame({"id": [3.0, 7.0], "sex": [1, 2]}).write_parquet(tmp_path / "people.parquet")
    table = FileTable.open_with_groups(
        write_file(DECISIONS), ["id"], ["sex"], groups_file=tmp_path / "people.parquet", on="id"
    )
    assert table.run_query(pl.LazyFrame.collect, texts=["sex"])["sex"].to_list() == [1, 2, None, None, 1]


@pytest.mark.parametrize(
    ("sensitive_table", "parameter", "expected_texts"),
    [
        ("id,sex\n3,F\n7,F\n3,M\n", None, ["people.csv, line 4", "'3'", "line 2"]),
        ("id,sex\nA3,F\n", "on", []),
        ("id,sexe\n3,F\n", None, ["people.csv", "'sex'", "'sexe'?"]),
    ],
)
def test_invalid_groups_file_is_rejected(sensitive_table, parameter, expected_texts, write_file):
    with raises_input_error(parameter, *expected_texts):
        open_joined(write_file, sensitive_table)


def test_groups_file_requires_id_column(write_file):
    with raises_input_error("on"):
        open_joined(write_file, "id,sex\n3,F\n", on=None)
