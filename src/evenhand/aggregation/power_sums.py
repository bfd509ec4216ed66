"""The power sums that determine a weighted mean, its variance and its skewness."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import comb

import numpy as np

from evenhand.dataset.arrays import FloatArray, IntArray, divide_or_nan, sum_by_index
from evenhand.dataset.operands import Operand, compute_product


def iter_power_terms(
    name: str, value: Operand | None, weights: tuple[Operand | None, ...], mask: Operand | None
) -> Iterator[tuple[str, Operand | None]]:
    """Yield a row's terms in the `PowerSums` of `value`. Rows in which `mask` is 0 contribute nothing."""
    for order, weight in enumerate(weights, 1):
        term = compute_product(mask, weight)
        for power in range((order if len(weights) > 1 else 3) + 1):
            term = compute_product(term, value) if power else term
            yield f"{name}_{order}_{power}", term


@dataclass(frozen=True)
class PowerSums:
    """`sums[:, k - 1, p]` is the sum of weight^k value^p, for k from 1 to 3 and p from 0 to k."""

    sums: FloatArray

    @classmethod
    def from_named_sums(cls, name: str, sums: Mapping[str, FloatArray]) -> PowerSums:
        """Create the array from the sums of the terms of `iter_power_terms`."""
        power_sums = np.zeros((len(sums[f"{name}_1_0"]), 3, 4))
        for order in (1, 2, 3):
            stored_order = order if f"{name}_{order}_0" in sums else 1
            for power in range(order + 1):
                power_sums[:, order - 1, power] = sums[f"{name}_{stored_order}_{power}"]
        return cls(power_sums)

    @property
    def weight_sum(self) -> FloatArray:
        return self.sums[:, 0, 0]

    @property
    def squared_weight_sum(self) -> FloatArray:
        return self.sums[:, 1, 0]

    @property
    def cubed_weight_sum(self) -> FloatArray:
        return self.sums[:, 2, 0]

    @property
    def mean(self) -> FloatArray:
        return divide_or_nan(self.sums[:, 0, 1], self.weight_sum)

    def select_entries(self, indices: IntArray) -> PowerSums:
        return PowerSums(self.sums[indices])

    def aggregate_by(self, index: IntArray, size: int) -> PowerSums:
        """Sum the entries that have the same `index`."""
        return PowerSums(sum_by_index(index, self.sums, size))

    def shift_values(self, offset: FloatArray | float) -> PowerSums:
        """Return the sums for value + `offset`, by the binomial theorem."""
        shifted_sums = np.zeros_like(self.sums)
        for order in range(3):
            for power in range(order + 2):
                shifted_sums[:, order, power] = sum(
                    comb(power, lower_power)
                    * self.sums[:, order, lower_power]
                    * offset ** (power - lower_power)
                    for lower_power in range(power + 1)
                )
        return PowerSums(shifted_sums)

    def compute_central_sums(self) -> tuple[FloatArray, FloatArray]:
        """Return the sums of the squares and of the cubes of weight * (value - mean)."""
        centered_sums = self.shift_values(-np.nan_to_num(self.mean)).sums
        # For constant values the centered sum is rounding error, which must not count as variance.
        has_variance = centered_sums[:, 1, 2] > 1e-13 * self.sums[:, 1, 2]
        return centered_sums[:, 1, 2] * has_variance, centered_sums[:, 2, 3] * has_variance
