"""Differences between the groups' mean amounts, in the units that reports and limits use."""

from dataclasses import dataclass

import numpy as np

from evenhand.dataset.arrays import BoolArray, divide_or_nan
from evenhand.stats.bias_bounds import BiasBounds
from evenhand.stats.estimates import Estimate, EstimateArray
from evenhand.stats.means import MeanEstimates, estimate_max_difference
from evenhand.stats.verdict import Disparity


@dataclass(frozen=True)
class MeanDisparity:
    """The highest mean minus the lowest. With `log`, it is a fraction of the highest geometric mean."""

    pairwise_differences: MeanEstimates
    log: bool = False

    @property
    def has_estimate(self) -> BoolArray:
        """The groups that have a mean."""
        return ~np.isnan(np.diag(self.pairwise_differences.value))

    def estimate_disparity(self, group_mask: BoolArray, tail: float) -> Estimate:
        """Estimate the gap among `group_mask`."""
        estimates = estimate_max_difference(self.pairwise_differences, ~group_mask, tail)
        if self.log:
            estimates = estimates.apply_transform(lambda value: -np.expm1(-value))
        return estimates.to_single_estimate()

    def compute_best_bound(self, group_mask: BoolArray, tail: float, bias: BiasBounds) -> float | None:
        """Return the lower bound of the gap, allowing for `bias`."""
        differences = self.pairwise_differences.shift_values(-(bias.below[:, None] + bias.above))
        return MeanDisparity(differences, self.log).estimate_disparity(group_mask, tail).low

    def compute_worst_bound(
        self, group_mask: BoolArray, tail: float, bias: BiasBounds | None
    ) -> float | None:
        """Return the upper bound of the gap, allowing for `bias`."""
        differences = self.pairwise_differences
        if bias is not None:
            differences = differences.shift_values(bias.above[:, None] + bias.below)
        return MeanDisparity(differences, self.log).estimate_disparity(group_mask, tail).high

    def estimate_differences(self, reference: int, tail: float) -> EstimateArray:
        """Estimate each mean minus the reference group's. With `log`, it is a fraction of the latter."""
        estimates = self.pairwise_differences[:, reference].compute_estimates(tail)
        estimates.low[reference] = estimates.high[reference] = estimates.value[reference]
        return estimates.apply_transform(np.expm1) if self.log else estimates


@dataclass(frozen=True)
class RelativeDisparity:
    """A gap divided by the reference group's mean. Each bound is divided by the mean's opposite bound."""

    gap: Disparity
    means: EstimateArray
    reference: int

    @property
    def has_estimate(self) -> BoolArray:
        """The groups that have a mean."""
        return self.gap.has_estimate

    def estimate_disparity(self, group_mask: BoolArray, tail: float) -> Estimate:
        """Estimate the relative gap among `group_mask`."""
        gap, means = self.gap.estimate_disparity(group_mask, tail), self.means
        numerators = np.array([gap.value, gap.low, gap.high], dtype=float)
        denominators = np.array([means.value, means.high, means.low])[:, self.reference]
        return EstimateArray.from_bounds(*divide_or_nan(numerators, denominators)).to_single_estimate()

    def compute_best_bound(self, group_mask: BoolArray, tail: float, bias: BiasBounds) -> float | None:
        """Return the lower bound of the relative gap, allowing for `bias`."""
        gap = self.gap.compute_best_bound(group_mask, tail, bias)
        mean = float(self.means.high[self.reference] + bias.above[self.reference])
        return gap / mean if gap is not None and mean > 0 else None

    def compute_worst_bound(
        self, group_mask: BoolArray, tail: float, bias: BiasBounds | None
    ) -> float | None:
        """Return the upper bound of the relative gap, allowing for `bias`."""
        gap = self.gap.compute_worst_bound(group_mask, tail, bias)
        mean = float(self.means.low[self.reference] - (0 if bias is None else bias.below[self.reference]))
        return gap / mean if gap is not None and mean > 0 else None
