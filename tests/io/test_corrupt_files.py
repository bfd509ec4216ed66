"""A corrupt file is rejected, or else all its rows are used."""

import gzip
import io
import json
import subprocess
import sys
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import xlsxwriter

from evenhand.cli.main import main
from evenhand.errors import InputError
from evenhand.io.file_table import FileTable
from tests.assertions import raises_input_error
from tests.markers import mark_slow_except

ROW_COUNT = 1200
TRIAL_COUNT = 12
SCHEME = 'format = 1\n[sex]\nmechanism = "randomized_response"\nvalues = ["F", "M"]\nepsilon = 1\n'
RULES = '[[class]]\nname = "a"\nwhen = { sex = "F" }\n[[class]]\nname = "b"\nwhen = { sex = "M" }\n'
SCORE_FLAGS = "--score score --label label --group sex"
COMMANDS = {
    "audit": f"audit FILE {SCORE_FLAGS} --threshold 0.5 --format json",
    "fit": f"fit FILE {SCORE_FLAGS} --max-gap 0.3 -o out.json",
    "apply": "apply policy.json FILE -o out.csv",
    "randomize": "randomize FILE --scheme scheme.toml --keep id -o out.parquet",
    "reconstruct": "reconstruct FILE --scheme scheme.toml --format json",
    "classify": "classify FILE --scheme scheme.toml --rules rules.toml -o out.csv",
}


def make_applicants(rows):
    rng = np.random.default_rng(0)
    scores = rng.random(rows).round(3)
    labels = (rng.random(rows) < scores).astype(int)
    return pl.DataFrame(
        {"id": range(rows), "sex": rng.choice(["F", "M"], rows), "score": scores, "label": labels}
    )


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory, frame = tmp_path_factory.mktemp("damage"), make_applicants(ROW_COUNT)
    frame.write_parquet(directory / "zstd.parquet", row_group_size=300)
    frame.write_parquet(directory / "plain.parquet", row_group_size=300, compression="uncompressed")
    (directory / "rows.csv.gz").write_bytes(gzip.compress(frame.write_csv().encode(), mtime=0))
    with xlsxwriter.Workbook(directory / "rows.xlsx") as excel_file:
        excel_file.set_properties(
            {"created": datetime(2024, 1, 1)}
        )  # so that the bytes are the same each time
        frame.write_excel(excel_file)
    (directory / "scheme.toml").write_text(SCHEME)
    (directory / "rules.toml").write_text(RULES)
    assert (
        main(
            [
                "fit",
                str(directory / "zstd.parquet"),
                *SCORE_FLAGS.split(),
                "-o",
                str(directory / "policy.json"),
            ]
        )
        < 2
    )
    return directory


def corrupt_content(content, rng):
    """Zero, overwrite or delete a byte range. Half of the ranges are near the end, in the file's index."""
    size = int(rng.choice([1, 4, 64, 4096]))
    start = int(rng.integers(rng.choice([0, max(0, len(content) - 2000)]), len(content)))
    patch = [bytes(size), rng.bytes(size), b""][rng.integers(3)]
    return content[:start] + patch[: len(content) - start] + content[start + size :]


def count_reported_rows(command, out):
    if command == "audit":
        return json.loads(out)["people"] + json.loads(out)["skipped_rows"]
    if command == "fit":
        summary = json.loads(Path("out.json").read_text())["summary"]
        return summary["rows"] + summary["skipped_rows"]
    if command == "reconstruct":
        [actual] = json.loads(out)["distributions"]
        return actual["rows"] + actual["skipped_rows"]
    return (
        pl.read_parquet("out.parquet")
        if command == "randomize"
        else pl.read_csv("out.csv", infer_schema=False)
    ).height


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # damage can make a score 1e300
@pytest.mark.parametrize("name", ["zstd.parquet", "plain.parquet", "rows.csv.gz", "rows.xlsx"])
@pytest.mark.parametrize("command", mark_slow_except(COMMANDS, "apply", "reconstruct"))
def test_no_command_succeeds_with_missing_rows(command, name, directory, cli, monkeypatch):
    monkeypatch.chdir(directory)
    rng, original = np.random.default_rng(list(f"{command} {name}".encode())), Path(name).read_bytes()
    rejected = []
    for content in [original, *(corrupt_content(original, rng) for _ in range(TRIAL_COUNT))]:
        for output in directory.glob("out.*"):
            output.unlink()
        Path("FILE").unlink(missing_ok=True)  # the last reader may still have it mapped
        Path("FILE").write_bytes(content)
        code, out, _ = cli(*COMMANDS[command].split())
        rejected.append(code == 2)
        if code == 2:
            assert (out, list(directory.glob("out.*"))) == ("", [])
        else:
            assert count_reported_rows(command, out) == ROW_COUNT
    assert any(rejected) and not rejected[0]


@pytest.mark.slow
def test_reader_panic_is_reported_as_one_error(directory, tmp_path, capfd):
    path, output = tmp_path / "zeroed.parquet", tmp_path / "out.csv"
    make_applicants(200_000).write_parquet(path)
    content = path.read_bytes()
    for offset in range(1000, len(content) - 9000, 3000):
        path.unlink()  # a reader that panicked may still have it mapped, and would crash if it shrank
        path.write_bytes(content[:offset] + bytes(4096) + content[offset + 4096 :])
        with suppress(InputError):
            list(FileTable.open(path, ["sex"]).iter_batches())
        if "panicked" in capfd.readouterr().err:
            break
    else:
        pytest.skip("this Polars does not panic on a zeroed page")
    command = [sys.executable, "-m", "evenhand", "apply", directory / "policy.json", path, "-o", output]
    process = subprocess.run(command, capture_output=True, text=True)
    [message] = process.stderr.splitlines()
    assert (process.returncode, output.exists()) == (2, False)
    assert message.startswith("Error: Cannot read")


def test_reader_that_ends_early_raises(directory, monkeypatch):
    table = FileTable.open(directory / "zstd.parquet", ["sex"])
    monkeypatch.setattr(pl.LazyFrame, "collect_batches", lambda *_, **__: iter(()))
    with raises_input_error(None, "1,200", " 0"):
        list(table.iter_batches())


@pytest.mark.slow
def test_corrupt_footer_gives_exact_count_or_error(write_file):
    original = io.BytesIO()
    make_applicants(ROW_COUNT).select("sex").write_parquet(
        original, row_group_size=600, compression="uncompressed"
    )
    content, errors = original.getvalue(), []
    footer = int.from_bytes(content[-8:-4], "little") + 8
    for offset in range(len(content) - footer, len(content)):
        path = write_file(content[:offset] + bytes([content[offset] ^ 16]) + content[offset + 1 :])
        try:
            counts = FileTable.open(path, ["sex"]).run_query(
                lambda f: f.group_by("sex").len().collect(), texts=["sex"]
            )
        except InputError as error:
            errors.append(str(error))
        else:
            assert counts["len"].sum() == ROW_COUNT
    assert any("should have 1,200 rows" in error for error in errors)


@pytest.mark.parametrize("rows", [0, 2])
def test_row_count_check_preserves_types_and_empty_files(rows, tmp_path):
    frame = pl.DataFrame({"position": [[1], None], "is_marker": [{"a": 1}] * 2, "none": None, "sex": "F"})
    frame = frame.cast({"sex": pl.Categorical}).head(rows)
    frame.write_parquet(tmp_path / "rows.parquet")
    assert pl.concat(
        original for original, _ in FileTable.open(tmp_path / "rows.parquet", ["sex"]).iter_batches()
    ).equals(frame)
