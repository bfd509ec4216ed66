"""Each group's rate of a favorable result, relative to the reference group's."""

import numpy as np

from evenhand.stats import disparities
from evenhand.stats.bounds import RateBounds
from evenhand.stats.estimates import EstimateArray
from evenhand.stats.group_set import GroupSet


def select_ratio_reference(rates: RateBounds, groups: GroupSet) -> int | None:
    """Return the named reference group, or else the eligible group with the highest rate, if any."""
    if groups.named_reference is not None:
        return groups.named_reference
    return disparities.find_highest_rate_group(rates.exclude_groups(~groups.is_eligible))


def estimate_impact_ratios(rates: RateBounds, groups: GroupSet, tail: float) -> EstimateArray:
    """Estimate the ratios. An undersized group has the same reference as the others, and may exceed it."""
    ratios = disparities.estimate_ratios(
        rates.exclude_groups(~groups.is_eligible), groups.named_reference, tail
    )
    if (groups.is_eligible | groups.is_excluded).all():
        return ratios
    if (reference := select_ratio_reference(rates, groups)) is None:
        return ratios
    candidate_count = 1 if groups.named_reference is not None else max(1, int(groups.is_eligible.sum()))
    pairwise_ratios = disparities.estimate_ratios(
        rates.exclude_groups(groups.is_excluded), reference, tail, candidate_count=candidate_count
    )
    is_pairwise = ~groups.is_eligible | np.isnan(ratios.value)
    array_pairs = zip(pairwise_ratios.arrays, ratios.arrays, strict=True)
    return EstimateArray(*(np.where(is_pairwise, *pair) for pair in array_pairs))
