"""Conversion of one value, such as a group or a label, to the same Python type from any library."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np

from evenhand.errors import InputError
from evenhand.io.timestamps import format_timestamp

type Value = str | int | float | bool | None


def to_scalar(value: object) -> Value:
    """Convert `value` to a JSON scalar. Every library's missing value becomes None.

    Examples
    --------
    >>> [to_scalar(value) for value in [np.float32(0.1), np.datetime64("2024-01-01", "ns"), np.nan]]
    [0.1, '2024-01-01', None]
    """
    if isinstance(value, np.generic):
        value = _convert_numpy_scalar(value)
    if isinstance(value, Decimal):
        value = int(value) if value.is_finite() and value == int(value) else float(value)
    if isinstance(value, float):
        return None if value != value else value
    if value is None or type(value) is str or type(value) is int or type(value) is bool:
        return value
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, datetime):
        return format_timestamp(value)
    if isinstance(value, timedelta):
        return timedelta.__str__(value)  # pandas formats its subclass differently.
    return _decode_bytes(value) if isinstance(value, bytes) else str(value)


def _convert_numpy_scalar(value: np.generic) -> object:
    if isinstance(value, np.floating):
        return float(str(value))  # The float32 that prints as 0.1 is the group 0.1.
    if isinstance(value, np.datetime64 | np.timedelta64):
        return value.astype(f"{value.dtype.kind}8[us]").item()  # Finer units would give an integer.
    return value.item()


def _decode_bytes(value: bytes) -> str:
    """Decode UTF-8 text, or a UUID, which some Parquet and Arrow readers return as 16 bytes."""
    if len(value) == 16 and not (value.isascii() and value.decode().isprintable()):
        return str(UUID(bytes=value))
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise InputError(f"{value[:20]!r} is neither UTF-8 text nor a UUID. Convert it to text.") from None


def as_list(values: object) -> list[Any]:
    """Convert None to an empty list, a scalar to a list of length 1, and an iterable to a list."""
    if values is None:
        return []
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str | bytes) else [values]
