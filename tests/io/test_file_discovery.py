from datetime import date

import polars as pl
import pytest

from evenhand.io.file_table import FileTable
from tests.assertions import raises_input_error


@pytest.fixture
def write_partition(tmp_path):
    """Write one row of Parquet under the temporary directory."""

    def write_row(name, **cells):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        pl.DataFrame([cells or {"score": 1}]).write_parquet(tmp_path / name)

    return write_row


def read_table(path):
    return pl.concat(all_columns for all_columns, _ in FileTable.open(path, ["score"]).iter_batches()).rows()


@pytest.mark.parametrize("relative_path", ["", "day=1", "**/*.parquet", "..", "day=1/*"])
@pytest.mark.parametrize(
    ("log", "kind"),
    [
        ("_delta_log/0.json", "Delta"),
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("_spark_metadata/0", "Spark stream"),
    ],
)
def test_table_with_transaction_log_is_rejected(log, kind, relative_path, write_partition, tmp_path):
    write_partition("table/day=1/removed.parquet")
    write_partition("table/day=1/current.parquet")
    (tmp_path / "table" / log).parent.mkdir()
    (tmp_path / "table" / log).touch()
    with raises_input_error(None, kind):
        read_table(tmp_path / "table" / relative_path)
    assert read_table(tmp_path / "table/day=1/current.parquet") == [(1,)]


@pytest.mark.parametrize("relative_path", ["", "*/*.parquet", "**/*.parquet"])
def test_only_directories_below_root_are_partitions(relative_path, write_partition, tmp_path):
    write_partition("score=2/run=7/zip=02134/a.parquet", score=0.1)
    write_partition("score=2/run=7/zip=10001/a.parquet", score=0.9)
    write_partition("score=2/run=7/_temporary/a.parquet", score=0.5)
    assert read_table(tmp_path / "score=2/run=7" / relative_path) == [(0.1, "02134"), (0.9, "10001")]


@pytest.mark.parametrize(
    ("written", "values"),
    [
        (["1.1", "1.10"], ["1.1", "1.10"]),
        (["1", "__HIVE_DEFAULT_PARTITION__"], [1, None]),
        (["2024-01-01", "2024-01-02"], [date(2024, 1, 1), date(2024, 1, 2)]),
        (["a%2Fb", "c=d"], ["a/b", "c=d"]),
    ],
)
def test_partition_values_round_trip(written, values, write_partition, tmp_path):
    for text in written:
        write_partition(f"_key={text}/a.parquet")
    assert read_table(tmp_path) == [(1, value) for value in values]


def test_stored_column_overrides_partition(write_partition, tmp_path):
    write_partition("score=2/a.parquet", score=0.1)
    assert read_table(tmp_path) == [(0.1,)]


def test_inconsistent_columns_are_rejected(write_partition, tmp_path):
    write_partition("one/sex=F/a.parquet")
    write_partition("one/b.parquet")
    with raises_input_error(None, "b.parquet", "sex="):
        read_table(tmp_path / "one")
    write_partition("two/sex=F/a.parquet")
    write_partition("two/sex=M/a.parquet", score=1, more=2)
    with raises_input_error(None, tmp_path):
        read_table(tmp_path / "two")


def test_skipped_files_produce_a_warning(write_partition, tmp_path):
    write_partition("table/part-0")
    write_partition("elsewhere/part-1")
    (tmp_path / "table/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "table/late.csv").write_text("score\n1\n")
    assert read_table(tmp_path / "table") == [(1,), (1,)]
    assert "late.csv" in FileTable.open(tmp_path / "table", ["score"]).warnings[0]

    corrupt_path = tmp_path / "table/part-0"
    corrupt_path.write_bytes(bytes(4) + corrupt_path.read_bytes()[4:])
    with raises_input_error(None, "part-0"):
        read_table(tmp_path / "table")
