"""Bounds on the bias from excluded rows, and the sums of values from which they are computed."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from evenhand.dataset.arrays import (
    BoolArray,
    FloatArray,
)


@dataclass(frozen=True)
class BiasBounds:
    """How far each group's true value may lie below and above its estimate, apart from sampling error.

    For several statistics, such as the rates of all classes, the arrays are groups x statistics.
    """

    below: FloatArray
    above: FloatArray

    @classmethod
    def from_shifts(cls, shifts: FloatArray) -> Self:
        """Create the bounds between each estimate and itself plus its signed shift. NaN is no shift."""
        defined_shifts: FloatArray = np.nan_to_num(shifts)
        return cls(np.maximum(-defined_shifts, 0), np.maximum(defined_shifts, 0))

    def __add__(self, other: Self) -> Self:
        return type(self)(self.below + other.below, self.above + other.above)

    def widen_to_cover(self, other: Self) -> Self:
        """Return the larger of the two bounds on each side."""
        return type(self)(np.maximum(self.below, other.below), np.maximum(self.above, other.above))

    def select_statistic(self, index: int) -> Self:
        """Return the bounds of one of several statistics."""
        return type(self)(self.below[:, index], self.above[:, index])

    def to_complement(self) -> Self:
        """Return the bounds for one minus the rate."""
        return type(self)(self.above, self.below)

    def compute_max_gap_shift(self, group_mask: BoolArray) -> float:
        """Return the most that the difference between two groups of `group_mask` can grow."""
        shifts = self.above[group_mask, None] + self.below[group_mask]
        np.fill_diagonal(shifts, 0)
        return float(shifts.max(initial=0))


@dataclass(frozen=True)
class ValueSums:
    """The sums by cell of the values whose group means are compared.

    Attributes
    ----------
    weight, squared_weight : float array of shape (cells,)
        The sums of the weights and of their squares, over the rows in the denominator.
    total : float array of shape (cells,) or (cells, statistics)
        The weighted sum of the values.
    total_of_squares : float array or None
        The weighted sum of their squares. None for binary values.
    value_range : (float, float)
        The smallest and the largest value.
    missing_multipliers : (float array, float array)
        By outcome (negative, positive, unknown), the weight with which a row without a prediction enters
        the denominator if it lowers the mean, and if it raises it.
    missing_mean_range : (float, float) or None
        The smallest and the largest mean that a group's missing values may have. None means `value_range`.
    """

    weight: FloatArray
    squared_weight: FloatArray
    total: FloatArray
    total_of_squares: FloatArray | None = None
    value_range: tuple[float, float] = (0.0, 1.0)
    missing_multipliers: tuple[FloatArray, FloatArray] = (np.ones(3), np.ones(3))
    missing_mean_range: tuple[float, float] | None = None
