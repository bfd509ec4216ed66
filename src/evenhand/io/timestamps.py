"""Normalization of dates and times across units, time zones and notations."""

import re
from datetime import UTC, datetime, timedelta

_ISO_8601_PATTERN = re.compile(
    r"\d{4}-\d\d-\d\d([ t]\d\d:\d\d(:\d\d([.]\d+)?)?(z|[+-]\d\d(:?\d\d)?)?)?", re.A | re.I
)
_EPOCH = datetime(1970, 1, 1)


def format_timestamp(timestamp: datetime) -> str:
    """Format a timestamp in UTC to the microsecond, and midnight as a date. Naive values are not shifted.

    Examples
    --------
    >>> texts = ["2024-01-01T00:00", "2024-01-01 09:30+01:00"]
    >>> [format_timestamp(datetime.fromisoformat(text)) for text in texts]
    ['2024-01-01', '2024-01-01 08:30:00']
    """
    if timestamp.tzinfo is not None:
        timestamp = timestamp.astimezone(UTC).replace(tzinfo=None)
    return datetime.isoformat(timestamp, " ").removesuffix(" 00:00:00")


def parse_timestamp(value: object) -> datetime | None:
    """Parse an ISO 8601 date or timestamp, or return None for any other value."""
    if not isinstance(value, str) or not _ISO_8601_PATTERN.fullmatch(value):
        return None
    try:
        return datetime.fromisoformat(format_timestamp(datetime.fromisoformat(value.upper())))
    except ValueError, OverflowError:  # a code such as 1234-56-78
        return None


def to_nanoseconds(timestamp: datetime) -> int:
    """Convert to nanoseconds since 1970, which release 0.1.0 used as labels of datetime64[ns] groups."""
    return (timestamp - _EPOCH) // timedelta(microseconds=1) * 1000


def from_nanoseconds(nanoseconds: int) -> datetime:
    """Convert nanoseconds since 1970 to a timestamp."""
    return _EPOCH + timedelta(microseconds=nanoseconds // 1000)
