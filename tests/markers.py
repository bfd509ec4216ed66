"""Helpers that mark some of a test's parameters as `slow`."""

import pytest


def mark_slow(values, *slow_values):
    """Return `values` as parameters, with `slow_values` marked `slow`."""
    if unknown_values := [value for value in slow_values if value not in values]:
        raise ValueError(f"`slow_values` must be in `values`; got {unknown_values}.")
    return [pytest.param(value, marks=pytest.mark.slow if value in slow_values else ()) for value in values]


def mark_slow_except(values, *quick_values):
    """Return `values` as parameters, with all but `quick_values` marked `slow`."""
    if unknown_values := [value for value in quick_values if value not in values]:
        raise ValueError(f"`quick_values` must be in `values`; got {unknown_values}.")
    return mark_slow(values, *(value for value in values if value not in quick_values))
