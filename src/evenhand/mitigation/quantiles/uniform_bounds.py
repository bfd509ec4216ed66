"""A bound on the gap between groups at all thresholds simultaneously."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray
from evenhand.mitigation.confidence_margins import Margins, PolicyRates


@dataclass(frozen=True, eq=False)
class AllThresholdRates(PolicyRates):
    """The groups' selection rates at all thresholds. The inherited rates are 0.5, where the variance peaks.

    A group's rate exceeds the population's by more than sqrt(ln(1 / a) / 2n) at some threshold with
    probability at most a (Dvoretzky, Kiefer and Wolfowitz; Massart's constant). That holds under any
    increasing map of the scores, however it was chosen. Two groups' half-widths add in quadrature, which
    gives Smirnov's asymptotic two-sample bound.

    Attributes
    ----------
    rate_differences : float array of shape (groups, groups)
        The most by which the first group's in-sample rate exceeds the second's.
    """

    rate_differences: FloatArray

    def _compute_half_widths_at_tail(self, tail: float) -> tuple[FloatArray, FloatArray]:
        half_width = np.sqrt(math.log(1 / tail) / (2 * self.effective_sample_size)) * (
            self.error_budget.confidence is not None
        )
        return half_width, half_width

    def compute_relative_margins(self, primary: Self, group_mask: BoolArray, *, two_sided: bool) -> Margins:
        """Add to each margin half of the most by which the group's gaps exceed those of `primary`."""
        gaps, primary_gaps = (
            np.maximum(rates.rate_differences, rates.rate_differences.T) for rates in (self, primary)
        )
        offsets = (gaps - primary_gaps)[:, group_mask].max(axis=1, initial=0) / 2
        above, below = self.compute_margins(group_mask, two_sided=two_sided)
        return above + offsets, below + offsets

    def compute_excesses(self, allowance: float) -> FloatArray:
        return self.rate_differences - allowance

    def compute_bound(self, group_mask: BoolArray, *, in_sample: bool = False) -> float:
        gaps = self.rate_differences + (self.max_rates - self.rates)[:, None] + (self.rates - self.min_rates)
        if not in_sample:
            gaps += self.compute_pairwise_error(self.compute_half_widths(group_mask)[0])
            gaps += self.selection_bias[:, None] + self.selection_bias
        np.fill_diagonal(gaps, 0)
        return min(1.0, float(gaps[np.ix_(group_mask, group_mask)].max(initial=0)))


def compute_min_effective_size(weight: FloatArray, squared_weight: FloatArray) -> float:
    """Return the n for which 1 / 4n is the weighted rate's largest variance over all thresholds.

    The rows are sorted by score. Kish's size alone is too large if the heavy rows are at one end. At a
    threshold with the fraction F below it, the variance is (S_below (1 - F)^2 + S_above F^2) / W^2, where S
    sums the squared weights.
    """
    total, squares_below = weight.sum(), squared_weight.cumsum()
    cdf, total_squares = weight.cumsum() / total, squares_below[-1]
    variance = squares_below * (1 - cdf) ** 2 + (total_squares - squares_below) * cdf**2
    return float(total**2 / max(total_squares, 4 * variance.max()))
