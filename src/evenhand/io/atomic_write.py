"""Atomic file writes, with permissions no wider than those of the input files."""

import os
import shutil
import signal
import stat
import tempfile
import threading
from collections.abc import Generator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_TERMINATION_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def open_atomically(target: Path, inputs: Sequence[Path]) -> Generator[BinaryIO]:
    """Yield a file that replaces `target` if the block completes.

    Until then the file is anonymous, so no partial output remains if the process is killed.
    """
    mode = 0o666 & _compute_permission_mask(inputs, target, group_id=None)
    anonymous_file = _open_anonymous_file(target.parent, mode)
    with anonymous_file or tempfile.TemporaryFile(dir=target.parent) as file:
        yield file
        file.flush()
        temporary_path = target.with_name(f".evenhand-{os.urandom(6).hex()}.partial")
        with _defer_termination_signals():
            try:
                if anonymous_file:
                    _restrict_permissions(file, target, inputs)
                    # os.link follows the symlink only with `src_dir_fd`, which an absolute path ignores.
                    os.link(f"/proc/self/fd/{file.fileno()}", temporary_path, src_dir_fd=file.fileno())
                else:
                    with open(
                        temporary_path, "xb", opener=lambda path, flags: os.open(path, flags, mode)
                    ) as named_file:
                        _restrict_permissions(named_file, target, inputs)
                        file.seek(0)
                        shutil.copyfileobj(file, named_file)
                temporary_path.replace(target)
            finally:
                temporary_path.unlink(missing_ok=True)


def _open_anonymous_file(directory: Path, mode: int) -> BinaryIO | None:
    """Open a linkable `O_TMPFILE` file, which avoids a copy. Return None where it is unsupported."""
    if hasattr(os, "O_TMPFILE") and Path("/proc/self/fd").is_dir():
        with suppress(OSError):
            return os.fdopen(os.open(directory, os.O_TMPFILE | os.O_RDWR, mode), "w+b")
    return None


def _restrict_permissions(file: BinaryIO, target: Path, inputs: Sequence[Path]) -> None:
    """Set the mode of `file` to that of `target`, without the permissions that any input denies."""
    file_stat = os.fstat(file.fileno())
    reference_stat = target.stat() if target.exists() else file_stat
    mode = stat.S_IMODE(reference_stat.st_mode) & _compute_permission_mask(inputs, target, file_stat.st_gid)
    if mode != stat.S_IMODE(file_stat.st_mode):
        os.fchmod(file.fileno(), mode)


def _compute_permission_mask(inputs: Sequence[Path], target: Path, group_id: int | None) -> int:
    """Return the mode bits allowed for a `target` of `group_id`, excluding users who cannot read `inputs`."""
    permission_mask = 0o777
    files = {path.resolve() for path in inputs if path.exists()}
    # A directory that also contains `target` protects both.
    directories = {directory for path in files for directory in path.parents} - set(target.resolve().parents)
    for path in files | directories:
        if _has_access_control_list(path):
            return stat.S_IRWXU  # The mode does not show who has access.
        group_bit, other_bit = (stat.S_IRGRP, stat.S_IROTH) if path in files else (stat.S_IXGRP, stat.S_IXOTH)
        path_stat = path.stat()
        if not path_stat.st_mode & other_bit:
            permission_mask &= ~stat.S_IRWXO
        if not path_stat.st_mode & (group_bit if group_id in (None, path_stat.st_gid) else other_bit):
            permission_mask &= ~stat.S_IRWXG
    return permission_mask


def _has_access_control_list(path: Path) -> bool:
    """Check for a POSIX access control list. Python can read one only on Linux."""
    with suppress(OSError):
        return hasattr(os, "listxattr") and "system.posix_acl_access" in os.listxattr(path)
    return False


@contextmanager
def _defer_termination_signals() -> Generator[None]:
    """Defer SIGTERM and SIGHUP until the block exits. This has no effect outside the main thread."""
    pending_signals: list[int] = []
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in _TERMINATION_SIGNALS:
            if signal.getsignal(signal_number) == signal.SIG_DFL:
                previous_handlers[signal_number] = signal.signal(
                    signal_number, lambda signal_number, _: pending_signals.append(signal_number)
                )
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
        for signal_number in pending_signals:
            signal.raise_signal(signal_number)
