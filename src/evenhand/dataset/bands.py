"""Discretization of numbers into bands, such as ages under 40, 40 to under 62, and 62 and over."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from evenhand.dataset.arrays import IntArray


def format_band_names(edges: Sequence[float]) -> list[str]:
    """Return the name of each band, in increasing order.

    Examples
    --------
    >>> format_band_names([40, 62])
    ['under 40', '40 to under 62', '62 and over']
    """
    edge_labels = [f"{edge:.15g}" for edge in edges]
    inner_names = [f"{low} to under {high}" for low, high in pairwise(edge_labels)]
    return [f"under {edge_labels[0]}", *inner_names, f"{edge_labels[-1]} and over"]


def compute_band_thresholds(edges: Sequence[float]) -> list[float]:
    """Return the float64 thresholds for `edges`, chosen so that the float32 0.7 reaches the edge 0.7."""
    return [min(edge, to_float32_threshold(edge)) for edge in edges]


def find_band_indices(numbers: Any, edges: Sequence[float]) -> IntArray:
    """Return each number's band index, which is the number of `edges` that it reaches."""
    return np.asarray(np.searchsorted(compute_band_thresholds(edges), numbers, side="right"))


def to_float32_threshold(threshold: float) -> float:
    """Return the float64 threshold that selects the float32 values that print as `threshold` or more."""
    with np.errstate(over="ignore"):
        nearest = np.float32(threshold)
    if not np.isfinite(nearest):
        return threshold
    if float(str(nearest)) >= threshold:
        return min(threshold, float(nearest))
    return max(threshold, math.nextafter(float(nearest), math.inf))
