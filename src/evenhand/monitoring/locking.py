"""An exclusive lock on a state file, which the operating system releases if its process ends."""

from collections.abc import Generator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

lazy import filelock

from evenhand.errors import InputError

_TIMEOUT_SECONDS = 600


@contextmanager
def lock_state_file(path: str | PathLike[str], timeout: float = _TIMEOUT_SECONDS) -> Generator[None]:
    """Hold the lock of `path` inside the block, after waiting for at most `timeout` seconds.

    The lock is on a separate, empty file, because saving replaces the state file. Any user may open it.
    """
    target = Path(path).resolve()
    try:
        directory = target.parent.resolve(strict=True)  # filelock would create a misspelled directory
        lock = filelock.FileLock(directory / f".{target.name}.lock", timeout, mode=0o666).acquire()
    except TimeoutError:
        raise InputError(
            t"Another run has locked {path} for {timeout:g} seconds. Repeat this run after it ends.",
            parameter="state",
        ) from None
    except OSError as error:
        raise InputError(
            t"Cannot lock {path}: {error.strerror}. Its directory must exist and be writable.",
            parameter="state",
        ) from None
    with lock:
        yield
