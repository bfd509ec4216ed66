"""Writes leave no temporary files, and outputs get no wider permissions than the inputs."""

import gzip
import os
import signal
import subprocess
import sys

import polars as pl
import pytest

from evenhand.io import atomic_write
from evenhand.io.writers import write_table, write_text

pytestmark = pytest.mark.skipif(os.name != "posix", reason="signals and modes are POSIX's")

# The process signals itself with both copies of the input open, and half of the output written.
SIGNAL_DURING_WRITE = """
import os, sys
from evenhand.io.writers import write_table
from evenhand.io.file_table import FileTable

def iter_batches():
    for batch, _ in FileTable.open("true.csv.gz", ["sex"]).iter_batches():
        yield batch
        os.kill(os.getpid(), int(sys.argv[1]))

write_table(iter_batches(), "out.csv", inputs=[])
"""

SIGNAL_DURING_COPY = """
import os, shutil, sys
from evenhand.io import atomic_write, writers

def copy_file(source, target):
    os.kill(os.getpid(), int(sys.argv[1]))
    target.write(source.read())

atomic_write._open_anonymous_file, shutil.copyfileobj = lambda *_: None, copy_file
writers.write_text("whole", "out.csv")
"""


def run_until_signal(script, name, directory):
    signal_number = getattr(signal, name)
    process = subprocess.run(
        [sys.executable, "-c", script, str(int(signal_number))],
        cwd=directory,
        env={**os.environ, "TMPDIR": str(directory)},
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # the tests may run under nohup
    )
    assert process.returncode == -signal_number
    return [path.name for path in directory.rglob("*") if path.is_file()]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGKILL"])
def test_signal_leaves_no_copy_or_partial_output(name, write_file, tmp_path):
    write_file(gzip.compress(b"id,sex\n1,F\n\n2,M\n"), "true.csv.gz")
    assert run_until_signal(SIGNAL_DURING_WRITE, name, tmp_path) == ["true.csv.gz"]


def test_signal_is_deferred_while_partial_file_is_linked(tmp_path):
    assert run_until_signal(SIGNAL_DURING_COPY, "SIGTERM", tmp_path) == ["out.csv"]
    assert (tmp_path / "out.csv").read_text() == "whole"


@pytest.fixture(params=["linked", "copied"])
def default_umask(request, monkeypatch):
    if request.param == "copied":
        monkeypatch.setattr(atomic_write, "_open_anonymous_file", lambda *_: None)
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


@pytest.mark.usefixtures("default_umask")
@pytest.mark.parametrize(
    ("modes", "replaced", "expected"),
    [
        ([0o644, 0o600], None, 0o600),
        ([0o640], None, 0o640),
        ([0o444], None, 0o644),
        ([0o600], 0o664, 0o600),
        ([0o644], 0o664, 0o664),
        ([0o644], 0o600, 0o600),
    ],
)
def test_output_permissions_are_no_wider_than_inputs(modes, replaced, expected, write_file, tmp_path):
    inputs = [write_file("rows", f"in{index}") for index in range(len(modes))]
    for path, mode in zip(inputs, modes, strict=True):
        path.chmod(mode)
    if replaced:
        write_file("earlier", "out.parquet").chmod(replaced)
    write_table([pl.DataFrame({"a": [1]})], tmp_path / "out.parquet", inputs=inputs)
    assert (tmp_path / "out.parquet").stat().st_mode & 0o777 == expected
    assert pl.read_parquet(tmp_path / "out.parquet").rows() == [(1,)]


@pytest.mark.usefixtures("default_umask")
def test_group_permissions_require_the_same_group(write_file, tmp_path):
    source = write_file("rows")
    source.chmod(0o640)
    assert (
        atomic_write._compute_permission_mask([source], tmp_path / "out", group_id=source.stat().st_gid + 1)
        == 0o700
    )
    write_text("new", tmp_path / "out", inputs=[source])
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o640


@pytest.mark.usefixtures("default_umask")
@pytest.mark.parametrize(("output_name", "expected"), [("out", 0o600), ("private/out", 0o644)])
def test_output_outside_a_private_input_directory_is_private(output_name, expected, write_file, tmp_path):
    (tmp_path / "private").mkdir(0o700)
    write_text("new", tmp_path / output_name, inputs=[write_file("rows", "private/in")])
    assert (tmp_path / output_name).stat().st_mode & 0o777 == expected


@pytest.mark.usefixtures("default_umask")
def test_output_of_an_input_with_an_access_control_list_is_private(write_file, tmp_path, monkeypatch):
    monkeypatch.setattr("os.listxattr", lambda path: ["system.posix_acl_access"], raising=False)
    write_text("new", tmp_path / "out", inputs=[write_file("rows")])
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o600
