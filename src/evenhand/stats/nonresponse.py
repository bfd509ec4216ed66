"""The test of whether the rows of unknown group or stratum differ from the other rows."""

from typing import NamedTuple, Self

import numpy as np

from evenhand.dataset.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    divide_or_nan,
)
from evenhand.stats.intervals import compute_critical_z

_NONRESPONSE_SIGNIFICANCE_LEVEL = 0.01
# Thousands of cutoffs are so correlated that they amount to about this many independent tests.
_MAX_INDEPENDENT_TESTS = 20


class SampleSummary(NamedTuple):
    """The weight, the effective sample size, the mean and the variance of some rows' values."""

    weight: FloatArray
    sample_size: FloatArray
    mean: FloatArray
    variance: FloatArray

    @classmethod
    def from_sums(
        cls, weight: FloatArray, squared_weight: FloatArray, total: FloatArray, total_of_squares: FloatArray
    ) -> Self:
        """Summarize weighted sums. The mean and the variance of no rows are 0."""
        mean, mean_square = (np.nan_to_num(divide_or_nan(sums, weight)) for sums in (total, total_of_squares))
        sample_size = np.nan_to_num(divide_or_nan(weight**2, squared_weight))
        return cls(weight, sample_size, mean, np.maximum(mean_square - mean**2, 0))


class Nonresponse(NamedTuple):
    """The rows with an unknown group or stratum, against the known rows of each of several samples.

    `weight` and `fraction` are the unknown rows', and `difference` is their mean minus the known rows'.
    """

    weight: FloatArray
    fraction: FloatArray
    difference: FloatArray
    pooled_variance: FloatArray
    standard_error: FloatArray
    is_significant: BoolArray

    @classmethod
    def from_summaries(cls, known: SampleSummary, unknown: SampleSummary) -> Self:
        """Apply a two-sample z test, with a Bonferroni correction for the samples and statistics."""
        fraction = np.nan_to_num(divide_or_nan(unknown.weight, known.weight + unknown.weight))
        known_fraction = 1 - fraction
        difference = (unknown.mean - known.mean) * (fraction * known_fraction > 0)
        within_variance = known_fraction * known.variance + fraction * unknown.variance
        pooled_variance = within_variance + fraction * known_fraction * difference**2
        inverse_size = 1 / np.maximum(known.sample_size, 1) + 1 / np.maximum(unknown.sample_size, 1)
        standard_error: FloatArray = np.sqrt(pooled_variance * inverse_size)
        margin: FloatArray = compute_nonresponse_z(*difference.shape) * standard_error
        is_significant: BoolArray = np.abs(difference) > margin + 1e-12
        return cls(unknown.weight, fraction, difference, pooled_variance, standard_error, is_significant)

    def select_samples(self, indices: IntArray) -> Self:
        """Return the comparisons of the samples at `indices`."""
        return self._replace(**{name: array[indices] for name, array in self._asdict().items()})

    @property
    def proportional_shifts(self) -> FloatArray:
        """The mean of all the rows minus that of the known rows."""
        return self.fraction * self.difference


def compute_nonresponse_z(sample_count: int, statistic_count: int) -> float:
    test_count = sample_count * min(statistic_count, _MAX_INDEPENDENT_TESTS)
    return float(compute_critical_z(_NONRESPONSE_SIGNIFICANCE_LEVEL / 2 / test_count))
