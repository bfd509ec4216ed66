import csv
import io

import polars as pl
import pytest

from evenhand.errors import InputError
from evenhand.io.file_table import FileTable
from evenhand.io.writers import escape_formula, write_table, write_text
from tests.assertions import raises_input_error

BATCH = pl.DataFrame({"name": ['a,"b"\n', "007"], "note": ["=1", None]})
NAMES = ["out.csv", "out.tsv", "out.csv.gz", "out.parquet"]


@pytest.mark.parametrize("name", NAMES)
def test_batches_round_trip(name, tmp_path):
    write_table([BATCH, BATCH], tmp_path / name, inputs=[])
    batches = FileTable.open(tmp_path / name, ["name"]).iter_batches()
    assert pl.concat(all_columns for all_columns, _ in batches).rows() == BATCH.rows() * 2


@pytest.mark.parametrize("name", NAMES)
def test_failed_write_preserves_existing_file(name, write_file, tmp_path):
    def iter_batches():
        yield BATCH
        raise InputError("a bad row")

    path = write_file("earlier", name)
    with pytest.raises(InputError, match=r"^a bad row$"):
        write_table(iter_batches(), path, inputs=[])
    assert path.read_text() == "earlier"
    assert list(tmp_path.iterdir()) == [path]


def test_input_is_not_overwritten_through_symlink(write_file, tmp_path):
    source = write_file("rows")
    (tmp_path / "link.csv").symlink_to(source)
    with raises_input_error(None, "link.csv"):
        write_text("new", tmp_path / "link.csv", inputs=[source])
    assert source.read_text() == "rows"


@pytest.mark.parametrize("name", [".", "no/out", "x" * 300])
def test_unwritable_path_is_rejected(name, tmp_path):
    with raises_input_error(None, tmp_path / name):
        write_text("new", tmp_path / name)


def test_existing_permissions_are_preserved(write_file):
    path = write_file("earlier")
    path.chmod(0o600)
    write_text("new", path)
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o600)


def test_formulas_are_escaped():
    assert [escape_formula(text) for text in ["=1+1", " @a", "F", ""]] == ["'=1+1", "' @a", "F", ""]


@pytest.mark.parametrize(
    ("kind", "accepted", "rejected"),
    [
        (
            "table",
            "x x.txt x.CSV x.tsv.gz x.gz x.pq gap-0.05",
            "x.feather x.csv.zip x.parquet.gz x.xlsx x.7z",
        ),
        ("page", "x x.html x.htm", "x.pdf x.html.gz x.csv"),
        ("report", "x x.html x.xlsx", "x.pdf x.xls"),
        ("json", "x x.json", "x.pkl x.yaml x.json.gz"),
        ("sql", "x x.sql", "x.js"),
        ("javascript", "x x.js x.mjs", "x.sql"),
    ],
)
def test_suffix_must_match_format(kind, accepted, rejected, tmp_path):
    for name in rejected.split():
        with pytest.raises(InputError, match="suffix"):
            write_text("new", tmp_path / name, kind=kind)
    for name in accepted.split():
        write_text("new", tmp_path / name, kind=kind)
    assert {path.name for path in tmp_path.iterdir()} == set(accepted.split())


def test_line_break_in_group_name_is_quoted(cli, write_file):
    path = write_file('sex,hired\n"a\r=1+1",1\nF,0\n')
    code, out, _ = cli("audit", path, "--group=sex", "--decision=hired", "--format=csv")
    rows = list(csv.DictReader(io.StringIO(out, newline="")))
    assert code == 0
    assert {row["group"] for row in rows if row["kind"] == "group"} == {"a\r=1+1", "F"}


def test_null_in_single_column_remains_a_row(tmp_path):
    write_table([pl.DataFrame({"sex": ["F", None, "M"]})], tmp_path / "out.csv", inputs=[])
    assert FileTable.open(tmp_path / "out.csv", ["sex"]).height == 3


def test_incomplete_parquet_write_leaves_no_file(monkeypatch, tmp_path):
    sink = pl.LazyFrame.sink_parquet
    monkeypatch.setattr(pl.LazyFrame, "sink_parquet", lambda _, file, **__: sink(BATCH.lazy(), file))
    with pytest.raises(InputError, match="only the first 2 rows"):
        write_table([BATCH, BATCH], tmp_path / "out.parquet", inputs=[])
    assert not list(tmp_path.iterdir())
