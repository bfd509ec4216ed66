"""Validation of single arguments."""

from collections.abc import Sequence

from evenhand.dataset.scalars import to_scalar
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter


def validate_choice(name: str, value: object, allowed: Sequence[object]) -> None:
    """Raise an `InputError` unless `value` is in `allowed`, and is None or has the type of its last item."""
    if not isinstance(to_scalar(value), type(allowed[-1]) | None) or value not in allowed:
        raise InputError(t"{Parameter(name)} must be one of {format_values(allowed)}; got {value!r}.")


def validate_number(name: str, value: object, low: float, high: float, expected: str) -> None:
    """Raise an `InputError` that describes the range as `expected`, unless `low` <= `value` <= `high`."""
    number = to_scalar(value)
    if isinstance(number, bool) or not isinstance(number, int | float) or not low <= number <= high:
        raise InputError(t"{Parameter(name)} must be {expected}; got {value!r}.")
