"""Console output. Results go to standard output, and messages to standard error."""

import faulthandler
import os
import re
import sys
import tempfile
from collections.abc import Generator
from contextlib import contextmanager
from typing import TextIO

from evenhand.errors import EvenhandError

_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_text(text: str, stream: TextIO | None = None) -> None:
    """Print plain text, escaping any control characters that came from a user's file."""
    print(
        _CONTROL_CHARACTER_PATTERN.sub(lambda control_match: repr(control_match[0])[1:-1], text), file=stream
    )


def print_message(text: str) -> None:
    """Print plain text on standard error."""
    print_text(text, sys.stderr)


@contextmanager
def buffer_native_stderr() -> Generator[None]:
    """Buffer the standard error of native libraries, and discard it if the block raises `EvenhandError`.

    Polars prints a Rust panic, which may quote cells, before it raises the error that a command reports.
    """
    original_stderr = sys.__stderr__
    if original_stderr is None or original_stderr is not sys.stderr or faulthandler.is_enabled():
        yield  # the caller has redirected standard error or installed a fault handler
        return
    descriptor = original_stderr.fileno()
    with (
        tempfile.TemporaryFile() as buffer_file,
        os.fdopen(os.dup(descriptor), "w", 1, original_stderr.encoding, "backslashreplace") as console,
    ):
        os.dup2(buffer_file.fileno(), descriptor)
        sys.stderr = console
        faulthandler.enable(console)  # otherwise a crash would print nothing
        try:
            yield
        except EvenhandError:
            buffer_file.truncate(0)
            raise
        finally:
            faulthandler.disable()
            os.dup2(console.fileno(), descriptor)
            sys.stderr = original_stderr
            buffer_file.seek(0)
            original_stderr.write(buffer_file.read().decode(errors="replace"))
