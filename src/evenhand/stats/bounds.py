"""Bounds on one rate in each group, from which intervals and certificates are computed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray, divide_or_nan
from evenhand.stats.estimates import EstimateArray

# That of a 95% interval, for choices that must not depend on the confidence level.
DEFAULT_TAIL_PROBABILITY = 0.025


@dataclass(frozen=True)
class RateBounds:
    """One rate in each group, with what is needed to compare the groups.

    Attributes
    ----------
    failures, successes : float array
        The counts whose proportion is the estimate. Both are 0 where there is no point estimate.
    lower_bound, upper_bound : float array
        The identification region: where the rate lies apart from sampling error. They are equal unless
        outcomes are missing or a policy was selected on these rows. They are NaN only for an empty group. A
        group that randomization leaves unidentified has 0.5, with the interval from 0 to 1.
    compute_interval : callable
        Given a tail probability, returns lower and upper bounds that each fail with at most that probability.
    correlation : float array or None
        The correlations of the groups' errors, if they are not independent.
    next_variant : RateBounds or None
        From group probabilities alone, the same rates under the next of `Grouping.compute_variant_weights`. A
        bound on a comparison must hold under every variant.
    """

    failures: FloatArray
    successes: FloatArray
    lower_bound: FloatArray
    upper_bound: FloatArray
    compute_interval: Callable[[float], tuple[FloatArray, FloatArray]]
    correlation: FloatArray | None = None
    next_variant: RateBounds | None = None

    @classmethod
    def from_variants(cls, variants: list[RateBounds]) -> RateBounds:
        """Chain the bounds of several estimator variants."""
        return (
            replace(variants[0], next_variant=cls.from_variants(variants[1:]))
            if variants[1:]
            else variants[0]
        )

    @property
    def estimator_variants(self) -> list[RateBounds]:
        """These bounds, followed by those of each further variant."""
        return [self] if self.next_variant is None else [self, *self.next_variant.estimator_variants]

    @cached_property
    def value(self) -> FloatArray:
        """Each group's point estimate, or NaN."""
        return divide_or_nan(self.successes, self.successes + self.failures)

    @cached_property
    def has_estimate(self) -> BoolArray:
        """The groups that have a point estimate."""
        return ~np.isnan(self.value)

    @cached_property
    def is_nonempty(self) -> BoolArray:
        """The groups whose denominator may contain people."""
        return ~np.isnan(self.lower_bound)

    @cached_property
    def is_partially_identified(self) -> BoolArray:
        """The groups for which missing outcomes leave an interval but no point estimate."""
        return ~self.has_estimate & (self.upper_bound > self.lower_bound)

    def compute_estimates(self, tail: float) -> EstimateArray:
        """Return the point estimates, with intervals that cover those of every variant."""
        estimates = EstimateArray.from_bounds(self.value, *self.compute_interval(tail))
        return (
            estimates
            if self.next_variant is None
            else estimates.widen_to_cover(self.next_variant.compute_estimates(tail))
        )

    def to_complement(self) -> RateBounds:
        """Return the bounds of one minus the rate."""

        def compute_interval(tail: float) -> tuple[FloatArray, FloatArray]:
            low, high = self.compute_interval(tail)
            return 1 - high, 1 - low

        next_variant = self.next_variant and self.next_variant.to_complement()
        return RateBounds(
            self.successes,
            self.failures,
            1 - self.upper_bound,
            1 - self.lower_bound,
            compute_interval,
            self.correlation,
            next_variant,
        )

    def widen_bounds(self, below: FloatArray, above: FloatArray) -> RateBounds:
        """Return bounds that also allow each rate to be biased by up to `below` or `above`."""

        def shift_bounds(low: FloatArray, high: FloatArray) -> tuple[FloatArray, FloatArray]:
            return np.maximum(low - below, 0), np.minimum(high + above, 1)

        lower_bound, upper_bound = shift_bounds(self.lower_bound, self.upper_bound)
        return replace(
            self,
            lower_bound=lower_bound,
            upper_bound=upper_bound,
            compute_interval=lambda tail: shift_bounds(*self.compute_interval(tail)),
            next_variant=self.next_variant and self.next_variant.widen_bounds(below, above),
        )

    def exclude_groups(self, group_mask: BoolArray) -> RateBounds:
        """Return the bounds in which the groups of `group_mask` are empty."""
        if not group_mask.any():
            return self
        nan_offset, is_included = np.where(group_mask, np.nan, 0.0), ~group_mask

        def compute_interval(tail: float) -> tuple[FloatArray, FloatArray]:
            low, high = self.compute_interval(tail)
            return low + nan_offset, high + nan_offset

        return RateBounds(
            self.failures * is_included,
            self.successes * is_included,
            self.lower_bound + nan_offset,
            self.upper_bound + nan_offset,
            compute_interval,
            self.correlation,
            self.next_variant and self.next_variant.exclude_groups(group_mask),
        )


def compute_manski_bounds(
    complete_case: RateBounds, lowest_case: RateBounds, highest_case: RateBounds
) -> RateBounds:
    """Compute bounds that hold whatever the missing outcomes are (Manski 1989).

    `complete_case` is the rate among the rows with an outcome. The other two are the rates if every missing
    outcome minimized or maximized it. The point estimate is kept only where the identification region is no
    wider than the sampling error.
    """
    is_nonempty = lowest_case.is_nonempty | highest_case.is_nonempty
    lower_bound = np.where(
        is_nonempty, np.where(lowest_case.has_estimate, lowest_case.lower_bound, 0), np.nan
    )
    upper_bound = np.where(
        is_nonempty, np.where(highest_case.has_estimate, highest_case.upper_bound, 1), np.nan
    )

    def compute_interval(tail: float) -> tuple[FloatArray, FloatArray]:
        low = np.where(lowest_case.has_estimate, lowest_case.compute_interval(tail)[0], lower_bound)
        return low, np.where(highest_case.has_estimate, highest_case.compute_interval(tail)[1], upper_bound)

    low, high = compute_interval(DEFAULT_TAIL_PROBABILITY)
    identification_width = upper_bound - lower_bound
    sampling_width = high - low - identification_width
    has_point_estimate = identification_width <= sampling_width
    next_variant = None
    if complete_case.next_variant and lowest_case.next_variant and highest_case.next_variant:
        next_variant = compute_manski_bounds(
            complete_case.next_variant, lowest_case.next_variant, highest_case.next_variant
        )
    return RateBounds(
        complete_case.failures * has_point_estimate,
        complete_case.successes * has_point_estimate,
        lower_bound,
        upper_bound,
        compute_interval,
        complete_case.correlation,
        next_variant,
    )
