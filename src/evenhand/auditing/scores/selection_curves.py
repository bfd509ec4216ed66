"""Each group's selection rate at every cutoff, and the largest gap among them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray
from evenhand.stats.bias_bounds import BiasBounds
from evenhand.stats.estimates import Estimate, EstimateArray
from evenhand.stats.intervals import compute_critical_z


@dataclass(frozen=True)
class SelectionCurves:
    """The proportion at or above each step (groups x steps), and each group's effective sample size."""

    rates: FloatArray
    effective_sample_size: FloatArray

    @property
    def has_estimate(self) -> BoolArray:
        """The groups that have a curve."""
        return ~np.isnan(self.effective_sample_size)

    @cached_property
    def _ks_distances(self) -> FloatArray:
        """The Kolmogorov-Smirnov distance of each pair of groups."""
        return np.array([np.abs(self.rates - group_rates).max(axis=1) for group_rates in self.rates])

    def _compute_margins(self, group_indices: IntArray, tail: float) -> tuple[FloatArray, FloatArray]:
        """Return each pair's lower margin, uniform over cutoffs, and its upper margin at one cutoff.

        The first is Smirnov's bound, sqrt(ln(2 / a) / 2 (1/m + 1/n)), with a Bonferroni-corrected level a.
        The second is the normal margin at the maximum variance of a rate.
        """
        scale = np.sqrt(
            1 / self.effective_sample_size[group_indices, None]
            + 1 / self.effective_sample_size[group_indices]
        )
        pair_count = len(group_indices) * (len(group_indices) - 1) / 2
        return np.sqrt(np.log(2 * pair_count / tail) / 2) * scale, compute_critical_z(tail) / 2 * scale

    def estimate_disparity(self, group_mask: BoolArray, tail: float) -> Estimate:
        """Estimate the largest gap. The true one is at a fixed cutoff, so its upper bound is pointwise."""
        group_indices = np.flatnonzero(self.has_estimate & group_mask)
        if len(group_indices) < 2:
            return Estimate(None, None, None)
        distance = self._ks_distances[np.ix_(group_indices, group_indices)]
        (lower_margin, upper_margin) = self._compute_margins(group_indices, tail)
        high = (distance + upper_margin)[~np.eye(len(group_indices), dtype=bool)].max()
        return EstimateArray.from_bounds(
            distance.max(), max((distance - lower_margin).max(), 0), min(high, 1)
        ).to_single_estimate()

    def compute_best_bound(self, group_mask: BoolArray, tail: float, bias: BiasBounds) -> float | None:
        """Return the lower bound of the largest gap, allowing for `bias` (groups x steps)."""
        group_indices = np.flatnonzero(self.has_estimate & group_mask)
        if len(group_indices) < 2:
            return None
        lowest_rates: FloatArray = (self.rates - bias.below)[group_indices]
        highest_rates: FloatArray = (self.rates + bias.above)[group_indices]
        bounds = np.array([(group_rates - highest_rates).max(axis=1) for group_rates in lowest_rates])
        bounds -= self._compute_margins(group_indices, tail)[0]
        return max(float(bounds.max()), 0.0)

    def compute_worst_bound(
        self, group_mask: BoolArray, tail: float, bias: BiasBounds | None
    ) -> float | None:
        """Return the upper bound of the largest gap, allowing for `bias` (groups x steps)."""
        group_indices = np.flatnonzero(self.has_estimate & group_mask)
        if bias is None or len(group_indices) < 2:
            return self.estimate_disparity(group_mask, tail).high
        highest_rates = np.minimum(self.rates + bias.above, 1)[group_indices]
        lowest_rates = np.maximum(self.rates - bias.below, 0)[group_indices]
        bounds = np.array([(group_rates - lowest_rates).max(axis=1) for group_rates in highest_rates])
        bounds += self._compute_margins(group_indices, tail)[1]
        np.fill_diagonal(bounds, 0)
        return min(float(bounds.max()), 1.0)

    def estimate_gaps_at_steps(self, steps: IntArray, group_mask: BoolArray, tail: float) -> EstimateArray:
        """Estimate the gap at each of `steps`, with a confidence band that is uniform over cutoffs."""
        group_indices = np.flatnonzero(self.has_estimate & group_mask)
        if len(group_indices) < 2:
            return EstimateArray(*np.full((3, len(steps)), np.nan))
        rates = self.rates[np.ix_(group_indices, steps)]
        half_width = self._compute_margins(group_indices, 2 * tail)[0]
        differences = np.abs(rates[:, None] - rates)[~np.eye(len(group_indices), dtype=bool)]
        half_width = half_width[~np.eye(len(group_indices), dtype=bool)][:, None]
        low, high = (differences - half_width).max(axis=0), (differences + half_width).max(axis=0)
        return EstimateArray.from_bounds(differences.max(axis=0), np.maximum(low, 0), np.minimum(high, 1))

    def select_reported_steps(self, step_weights: FloatArray, group_mask: BoolArray) -> IntArray:
        """Return the step at each percentile of `step_weights`, and that of the largest gap."""
        cdf = np.cumsum(step_weights) / step_weights.sum()
        steps = np.searchsorted(cdf, np.arange(100) / 100, side="right")
        if len(occupied := np.flatnonzero(step_weights)) <= 100:
            return occupied
        included_rates = self.rates[self.has_estimate & group_mask]
        return np.union1d(
            steps, [np.ptp(included_rates, axis=0).argmax()] if len(included_rates) else steps
        ).astype(np.intp)
