import polars as pl
import pytest

from evenhand.io.file_table import FileTable


@pytest.fixture
def write_file(tmp_path):
    """Write text or bytes to a file, exactly as given."""

    def write_content(content, name="data.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_content


@pytest.fixture
def read_rows():
    """Return a file's rows, text columns first, and check that a query and the batches agree."""

    def read_file(path, numbers=("score",), texts=("sex",), **options):
        requested, column_names = {"numbers": numbers, "texts": texts}, [*texts, *numbers]
        table = FileTable.open(path, column_names, **options)
        queried = table.run_query(lambda frame: frame.select(column_names).collect(), **requested).rows()
        batches = FileTable.open(path, column_names, **options).iter_batches(**requested)
        assert pl.concat(batch for _, batch in batches).select(column_names).rows() == queried
        return queried

    return read_file
