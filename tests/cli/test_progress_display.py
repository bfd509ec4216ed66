"""Commands show their progress on a terminal, and nowhere else."""

import os
import re
import subprocess
import sys

import polars as pl
import pytest

from evenhand.cli.progress_display import format_status
from evenhand.io.file_table import FileTable
from evenhand.progress import ProgressTask, collect_tasks, progress

# `evenhand plan` is replaced by a task that blocks on standard input, so that no test depends on timing.
BLOCKING_COMMAND = """
import sys
from evenhand.cli import main, plan, progress_display
from evenhand.cli.command import Command
from evenhand.errors import InputError
from evenhand.progress import progress

def wait_for_input(ending: str, name: str, /):
    with progress(name), progress("counting", total=200) as task:
        task.done = 50
        sys.stdin.readline()
        if ending == "error":
            raise InputError("Bad input.")
        if ending == "interrupt":
            raise KeyboardInterrupt
        if ending == "result":
            print("The result.")

plan.plan, progress_display.DISPLAY_DELAY_SECONDS = Command(wait_for_input), 0
sys.exit(main.main(["plan", *sys.argv[1:]]))
"""
COLUMNS = 60


def run_on_terminal(ending, name="Reading a.csv", stdout=None):
    """Run the command on a pseudo-terminal, and return its output, the piped output and the exit code."""
    pty, termios = pytest.importorskip("pty"), pytest.importorskip("termios")
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, COLUMNS))
    command = [sys.executable, "-c", BLOCKING_COMMAND, ending, name]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": str(COLUMNS)}
    with (
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=stdout or terminal, stderr=terminal, env=environment
        ) as child,
        os.fdopen(screen, "rb", 0) as reader,
    ):
        os.close(terminal)
        terminal_output = b""
        while b"25%" not in terminal_output:
            terminal_output += reader.read(4096)
        piped, _ = child.communicate(b"\n")
        try:
            while chunk := reader.read(4096):
                terminal_output += chunk
        except OSError:  # Linux raises EIO once the terminal is closed
            pass
    return terminal_output.decode(), piped, child.returncode


def render_screen(terminal_output):
    """Emulate a terminal's carriage return, line feed, cursor-up and erase-line controls."""
    lines, row_index, column_index = [""], 0, 0
    for token in re.findall(r"\x1b\[[\d;?]*\w|.", terminal_output, re.DOTALL):
        if token == "\r":
            column_index = 0
        elif token == "\n":
            row_index += 1
            lines.append("")
        elif token == "\x1b[1A":
            row_index -= 1
        elif token == "\x1b[2K":
            lines[row_index] = ""
        elif len(token) == 1:
            line = lines[row_index].ljust(column_index)
            lines[row_index] = line[:column_index] + token + line[column_index + 1 :]
            column_index += 1
    assert not any(lines[row_index + 1 :])
    return "\n".join(lines[: row_index + 1])


@pytest.mark.parametrize(
    ("ending", "expected_screen", "code"),
    [
        ("result", "The result.\n", 0),
        ("error", "Error: Bad input.\n", 2),
        ("interrupt", "", 130),
        ("nothing", "", 0),
    ],
)
def test_terminal_shows_task_and_retains_only_output(ending, expected_screen, code):
    terminal_output, _, exit_code = run_on_terminal(ending)
    assert re.search("Reading a.csv: counting.*25%", terminal_output)
    assert (render_screen(terminal_output), exit_code) == (expected_screen, code)


def test_piped_result_contains_no_progress():
    terminal_output, piped, _ = run_on_terminal("result", stdout=subprocess.PIPE)
    assert (render_screen(terminal_output), piped) == ("", b"The result.\n")


def test_task_name_cannot_wrap_or_inject_escape_codes():
    terminal_output, _, _ = run_on_terminal("nothing", name="\x1b[2J\n" + "long" * 50)
    assert "\x1b[2J" not in terminal_output
    screen = render_screen(terminal_output[: terminal_output.index("25%")])
    assert "long" in screen and "\n" not in screen and len(screen) < COLUMNS


def test_no_progress_without_terminal():
    command = [sys.executable, "-c", BLOCKING_COMMAND, "result", "Reading"]
    process = subprocess.run(command, input=b"\n", capture_output=True, check=True)
    assert (process.stdout, process.stderr) == (b"The result.\n", b"")


def test_task_without_total_shows_count_or_time():
    assert format_status([ProgressTask("Running")], 61.5) == ("Running", "1:01")
    tasks = [
        ProgressTask("Fitting"),
        ProgressTask("opening"),
        ProgressTask("optimizing", unit="steps", done=1200),
    ]
    assert format_status(tasks, 3) == ("Fitting: optimizing", "1,200 steps 0:03")


def test_batches_update_progress(tmp_path):
    pl.DataFrame({"x": range(600_000)}).write_parquet(tmp_path / "rows.parquet")
    with collect_tasks() as tasks:
        batches = FileTable.open(tmp_path / "rows.parquet", ["x"]).iter_batches()
        snapshots = [(tasks[-1].done, tasks[-1].total) for _ in batches]
        assert tasks == []
    assert snapshots[0][0] < 600_000 and snapshots[-1] == (600_000, 600_000)


def test_library_prints_no_progress(capfd):
    with progress("Counting", 10) as task:
        task.done = 5
    assert capfd.readouterr() == ("", "")
