"""The transient progress bar that a command shows on a terminal."""

import sys
import threading
import time
from collections.abc import Generator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import TextIO, cast

lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TextColumn
lazy from rich.table import Column

from evenhand.progress import ProgressTask, collect_tasks

DISPLAY_DELAY_SECONDS = 1.0  # a command that exits or prints sooner shows no bar, and does not import rich
_REFRESH_INTERVAL_SECONDS = 0.1
_BAR_WIDTH = 10


@contextmanager
def display_progress(default_description: str) -> Generator[None]:
    """Show the block's tasks on standard error, if it is a terminal, and erase them afterward."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield
        return
    with collect_tasks() as tasks:
        thread = _DisplayThread(sys.stderr, default_description, tasks)
        stdout, stderr = (cast(TextIO, _StreamProxy(stream, thread)) for stream in (sys.stdout, sys.stderr))
        thread.start()
        try:
            with redirect_stdout(stdout), redirect_stderr(stderr):
                yield
        finally:
            thread.stop_event.set()
            thread.join()


def format_status(tasks: Sequence[ProgressTask], elapsed_seconds: float) -> tuple[str, str]:
    """Format the names of the outermost and innermost tasks, and the latter's progress and the time."""
    description = ": ".join(task.name for task in (tasks[0], *tasks[1:][-1:]))
    minutes, seconds = divmod(int(elapsed_seconds), 60)
    status, task = f"{minutes}:{seconds:02}", tasks[-1]
    if task.total:
        status = f"{min(100, 100 * task.done // task.total)}% {status}"
    elif task.unit:
        status = f"{task.done:,} {task.unit} {status}"
    return "".join(character if character.isprintable() else "?" for character in description), status


class _DisplayThread(threading.Thread):
    """The thread that refreshes the bar until `stop_event` is set, and hides it while a command prints."""

    def __init__(self, terminal: TextIO, default_description: str, tasks: list[ProgressTask]) -> None:
        super().__init__(daemon=True)
        self._terminal, self._default_task, self._tasks = terminal, ProgressTask(default_description), tasks
        self.stop_event, self._lock = threading.Event(), threading.RLock()
        self._start_time = self._last_output_time = time.monotonic()
        self._has_partial_line = False
        self._bar: Progress | None = None

    def run(self) -> None:
        with suppress(OSError):  # the command continues if the terminal is closed
            while not self.stop_event.wait(_REFRESH_INTERVAL_SECONDS):
                with self._lock:
                    idle_seconds = time.monotonic() - self._last_output_time
                    if idle_seconds >= DISPLAY_DELAY_SECONDS and not self._has_partial_line:
                        self._refresh_bar()
            with self._lock:
                self._hide_bar()

    def write_output(self, stream: TextIO, text: str) -> int:
        """Hide the bar, then write the command's output to `stream`."""
        with self._lock:
            self._hide_bar()
            character_count = stream.write(text)
            self._last_output_time = time.monotonic()
            if text and stream.isatty():
                self._has_partial_line = not text.endswith("\n")
            return character_count

    def _refresh_bar(self) -> None:
        self._bar = self._bar or _start_bar(self._terminal)
        tasks = self._tasks.copy() or [self._default_task]
        description, status = format_status(tasks, time.monotonic() - self._start_time)
        [bar_task] = self._bar.tasks
        bar_task.total = tasks[-1].total or None  # Progress.update cannot reset it to None
        self._bar.update(
            bar_task.id, description=description, completed=tasks[-1].done, status=status, refresh=True
        )

    def _hide_bar(self) -> None:
        if self._bar is not None and self._bar.live.is_started:
            self._bar.stop()
        self._bar = None


def _start_bar(terminal: TextIO) -> Progress:
    console = Console(file=terminal)
    # Only the description is truncated on a narrow terminal.
    description_column = Column(no_wrap=True, overflow="crop", max_width=max(1, console.width - 35))
    bar = Progress(
        TextColumn("{task.description}", markup=False, table_column=description_column),
        BarColumn(_BAR_WIDTH),
        TextColumn("{task.fields[status]}", markup=False),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,  # rich would send a piped result to the terminal
        redirect_stderr=False,
        disable=not console.is_interactive,
    )
    bar.add_task("", status="")
    bar.start()
    console.show_cursor()  # a killed process could not restore it
    return bar


class _StreamProxy:
    """A stream that hides the bar before each write."""

    def __init__(self, stream: TextIO, thread: _DisplayThread) -> None:
        self._stream, self._thread = stream, thread

    def write(self, text: str) -> int:
        return self._thread.write_output(self._stream, text)

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)
