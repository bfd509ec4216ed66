"""Point estimates with their confidence intervals."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType
from numpy.typing import ArrayLike

from evenhand.dataset.arrays import FloatArray


class Estimate(msgspec.Struct, frozen=True, gc=False):
    """One value and its confidence interval. What is undefined or unbounded is None.

    From group probabilities alone, `value` is the linear estimate, `weighted` is the probability-weighted
    one, and the interval covers those of both.
    """

    value: float | None
    low: float | None
    high: float | None
    weighted: float | UnsetType | None = UNSET

    def to_columns(self, name: str) -> dict[str, float | None]:
        """Return the fields as columns of a flat table, with the prefix `name`."""
        cells = {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}
        return cells if self.weighted is UNSET else cells | {f"{name}_weighted": self.weighted}


@dataclass(frozen=True)
class EstimateArray:
    """A value and a confidence interval for each group. NaN means undefined."""

    value: FloatArray
    low: FloatArray
    high: FloatArray
    weighted: FloatArray | None = None

    @classmethod
    def from_bounds(
        cls, value: ArrayLike, low: ArrayLike, high: ArrayLike, weighted: ArrayLike | None = None
    ) -> EstimateArray:
        """Create estimates whose intervals are widened, if necessary, to contain `value`."""
        values, lows, highs = np.atleast_1d(value, low, high)
        lows, highs = np.where(values < lows, values, lows), np.where(values > highs, values, highs)
        return cls(values, lows, highs, None if weighted is None else np.atleast_1d(weighted))

    @classmethod
    def from_undefined(cls, size: int) -> EstimateArray:
        """Create `size` estimates that have neither a value nor an interval."""
        return cls(*np.full((3, size), np.nan))

    def widen_to_cover(self, other: EstimateArray) -> EstimateArray:
        """Widen the intervals to cover `other`, the further variants, whose last is the weighted one."""
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return EstimateArray(self.value, low, high, other.value if other.weighted is None else other.weighted)

    @property
    def arrays(self) -> tuple[FloatArray, ...]:
        """The fields that are not None."""
        return self.value, self.low, self.high, *([] if self.weighted is None else [self.weighted])

    def apply_transform(self, increasing_function: Callable[[FloatArray], FloatArray]) -> EstimateArray:
        """Apply `increasing_function` to the values and the bounds."""
        with np.errstate(over="ignore"):  # an undersized group's bound may overflow
            return EstimateArray(*map(increasing_function, self.arrays))

    def scale_values(self, factor: FloatArray) -> EstimateArray:
        """Multiply the values and the bounds by the non-negative `factor`."""
        return EstimateArray(*(array * factor for array in self.arrays))

    def to_list(self) -> list[Estimate]:
        """Convert to one `Estimate` for each group."""
        return list(map(Estimate, *map(to_optional_floats, self.arrays), strict=False))

    def to_single_estimate(self) -> Estimate:
        """Convert an array of length 1 to an `Estimate`."""
        value, low, high, *weighted = (
            number if math.isfinite(number := array.item()) else None for array in self.arrays
        )
        return Estimate(value, low, high, *weighted)


def to_optional_floats(values: FloatArray) -> list[float | None]:
    """Convert NaN and infinity, which JSON cannot represent, to None."""
    numbers: list[float | None] = np.where(np.isfinite(values), values, np.array(None)).tolist()
    return numbers
