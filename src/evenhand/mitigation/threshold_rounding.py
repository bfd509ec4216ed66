"""Choosing a threshold between two adjacent scores."""

import math
from collections.abc import Callable
from decimal import Decimal

import numpy as np


def is_round_trip_safe(threshold: float) -> bool:
    """Return whether every float32 score is on the same side of `threshold` after a round trip as text."""
    with np.errstate(over="ignore"):
        nearest = np.float32(threshold)
    return (float(nearest) >= threshold) == (float(str(nearest)) >= threshold)


def choose_threshold_between(
    lower: float, upper: float, is_acceptable: Callable[[float], bool] = is_round_trip_safe
) -> float:
    """Return a number with few digits in the middle half of (`lower`, `upper`]."""
    midpoint, half_width = lower / 2 + upper / 2, (upper / 2 - lower / 2) / 2
    if half_width > 0:
        max_exponent = math.floor(math.log10(half_width)) + 1
        for exponent in range(max_exponent, max_exponent - 4, -1):
            nearest = round(Decimal(midpoint).scaleb(-exponent))
            for offset in (0, 1, -1, 2, -2, 3, -3):
                threshold = float(Decimal(nearest + offset).scaleb(exponent))
                if (
                    abs(threshold - midpoint) <= half_width
                    and lower < threshold <= upper
                    and is_acceptable(threshold)
                ):
                    return threshold
    return midpoint if midpoint > lower else upper
