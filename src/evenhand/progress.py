"""Progress tracking for long operations. Nothing here prints; the command line displays the tasks."""

from collections.abc import Generator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(eq=False)
class ProgressTask:
    """An operation that increments `done`, either toward `total` or as a count of `unit`."""

    name: str
    total: int | None = None
    unit: str = ""
    done: int = 0


_active_tasks: ContextVar[list[ProgressTask] | None] = ContextVar("active_tasks", default=None)


@contextmanager
def progress(name: str, total: int | None = None, unit: str = "") -> Generator[ProgressTask]:
    """Register the block as a task with the enclosing `collect_tasks`, if there is one."""
    # The list is captured here, since a Polars thread may finalize a generator that contains the block.
    task, active_tasks = ProgressTask(name, total, unit), _active_tasks.get()
    active_tasks = [] if active_tasks is None else active_tasks
    active_tasks.append(task)
    try:
        yield task
    finally:
        active_tasks.remove(task)


@contextmanager
def collect_tasks() -> Generator[list[ProgressTask]]:
    """Yield the live list of the block's active tasks, outermost first. Any thread may read it."""
    active_tasks: list[ProgressTask] = []
    with _active_tasks.set(active_tasks):
        yield active_tasks
