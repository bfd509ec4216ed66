"""Lists whose items are kept in an anonymous temporary file once they exceed a memory budget."""

import io
import pickle
import weakref
from collections.abc import Iterable, Iterator
from tempfile import SpooledTemporaryFile, gettempdir
from threading import Lock

from evenhand.errors import InputError


class Spool:
    """The storage that several lists share. It is deleted with the last of them."""

    def __init__(self, max_memory_bytes: int) -> None:
        self._file = SpooledTemporaryFile(max_memory_bytes)  # noqa: SIM115
        self._lock = Lock()
        weakref.finalize(self, self._file.close)

    def store_items[T](self, items: Iterable[T] = ()) -> SpooledList[T]:
        """Create a list of `items` in this spool."""
        stored_items = SpooledList[T](self)
        for item in items:
            stored_items.append(item)
        return stored_items

    def write_item(self, item: object) -> int:
        """Append `item`, and return its offset."""
        with self._lock:
            try:
                offset = self._file.seek(0, io.SEEK_END)
                pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
                self._file.flush()
            except OSError as error:
                raise InputError(
                    t"Cannot write a temporary file in {gettempdir()}: {error.strerror or error}. Free some "
                    t"space there, or set the environment variable TMPDIR to another directory."
                ) from None
            return offset

    def read_item(self, offset: int) -> object:
        """Read the item at `offset`. Only `write_item` can have written it, so unpickling is safe."""
        with self._lock:
            self._file.seek(offset)
            return pickle.load(self._file)


class SpooledList[T]:
    """An append-only list in a `Spool`, which can be iterated any number of times."""

    def __init__(self, spool: Spool) -> None:
        self._spool, self._offsets = spool, list[int]()

    def append(self, item: T) -> None:
        """Add a copy of `item`."""
        self._offsets.append(self._spool.write_item(item))

    def __iter__(self) -> Iterator[T]:
        return map(self._spool.read_item, self._offsets)  # type: ignore[arg-type]
