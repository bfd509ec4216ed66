"""Differences and ratios between groups, with intervals recovered from each group's own bounds.

Bounds on two rates are combined by the method of variance estimates recovery (Newcombe 1998; Donner and Zou
2012). The highest and the lowest of many groups are selected from the data, which exaggerates their
difference. So the bound that demonstrates a disparity has a Bonferroni correction for all pairs. The bound
that demonstrates its absence needs none: it fails only if that of the truly extreme pair does.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray, divide_or_nan
from evenhand.stats.bounds import RateBounds
from evenhand.stats.estimates import EstimateArray

type Operand = FloatArray | float
type LowerBoundFunction = Callable[[FloatArray, FloatArray, FloatArray, FloatArray, Operand], FloatArray]

_MAX_EXHAUSTIVE_GROUPS = 32  # up to this, evaluating every pair is faster than pruning
_UNDEFINED_ESTIMATE = EstimateArray.from_bounds(np.nan, np.nan, np.nan)


def compute_difference_margin(a_margin: Operand, b_margin: Operand, correlation: Operand) -> FloatArray:
    """Compute the margin of a - b from those of a and b: sqrt(a^2 + b^2 - 2 r a b)."""
    squared_margin = a_margin**2 + b_margin**2 - 2 * correlation * a_margin * b_margin
    variance: FloatArray = np.maximum(squared_margin, 0)
    return np.sqrt(variance)


def compute_difference_lower_bound(
    a: Operand, a_lower_margin: Operand, b: Operand, b_upper_margin: Operand, correlation: Operand
) -> FloatArray:
    """Compute a lower bound on a - b from the lower margin of a and the upper margin of b."""
    return np.asarray(
        np.maximum(a - b - compute_difference_margin(a_lower_margin, b_upper_margin, correlation), -1)
    )


def compute_ratio_lower_bound(
    a: Operand, a_lower_margin: Operand, b: Operand, b_upper_margin: Operand, correlation: Operand
) -> FloatArray:
    """Compute a lower bound on a / b: the t at which the lower bound on a - t b is 0.

    With l the lower margin of a and u the upper margin of b, it is the smaller root of
    (b^2 - u^2) t^2 - 2 (a b - r l u) t + (a^2 - l^2).
    """
    constant: Operand = a**2 - a_lower_margin**2
    leading_coefficient: Operand = b**2 - b_upper_margin**2
    covariance: Operand = correlation * a_lower_margin * b_upper_margin
    cross_term: Operand = a * b - covariance
    discriminant: Operand = cross_term**2 - constant * leading_coefficient
    clipped_discriminant: FloatArray = np.maximum(discriminant, 0)
    root: FloatArray = np.sqrt(clipped_discriminant)
    a_may_be_zero = (constant == 0) & ~np.isnan(b)
    return np.where(a_may_be_zero, 0.0, divide_or_nan(constant, cross_term + root))


def compute_gap_upper_bound(rates: RateBounds, tail: float) -> float:
    """Compute an upper bound on the highest rate minus the lowest."""
    return -_compute_extreme_lower_bound(compute_difference_lower_bound, rates, tail, -1)


def compute_min_ratio_lower_bound(rates: RateBounds, reference: int | None, tail: float) -> float:
    """Compute a lower bound on the lowest rate over the highest, or over that of `reference`."""
    if reference is None:
        return _compute_extreme_lower_bound(compute_ratio_lower_bound, rates, tail, -1)
    lower_bounds = _compute_pairwise_lower_bounds(
        compute_ratio_lower_bound, rates, tail, np.arange(len(rates.lower_bound)), np.array([reference])
    )
    return float(np.fmin.reduce(lower_bounds[:, 0]))


def estimate_gap(rates: RateBounds, tail: float, *, gap_count: int = 1) -> EstimateArray:
    """Estimate the highest rate minus the lowest. The lower bound allows for selecting among `gap_count`."""
    if not _count_pairs(rates):
        return _UNDEFINED_ESTIMATE
    bonferroni_tail = tail / gap_count / _count_pairs(rates)
    low = _compute_extreme_lower_bound(compute_difference_lower_bound, rates, bonferroni_tail, 1)
    is_unidentified = rates.is_nonempty & ~rates.has_estimate & ~rates.is_partially_identified
    high = 1.0 if is_unidentified.any() else compute_gap_upper_bound(rates, tail)
    value, *variant_values = (
        np.ptp(variant.value[variant.has_estimate]) if _has_point_estimate(variant) else np.nan
        for variant in rates.estimator_variants
    )
    return EstimateArray.from_bounds(value, max(low, 0.0), high, *variant_values[-1:])


def estimate_rate_difference(
    first: RateBounds, second: RateBounds, correlations: Sequence[Operand], tail: float
) -> EstimateArray:
    """Estimate each group's `first` rate minus its `second`. `correlations` has one entry a variant."""

    def compute_lower_bound(a: RateBounds, b: RateBounds) -> FloatArray:
        lower_margin = a.lower_bound - a.compute_interval(tail)[0]
        upper_margin = b.compute_interval(tail)[1] - b.upper_bound
        return compute_difference_lower_bound(
            a.lower_bound, lower_margin, b.upper_bound, upper_margin, correlations[0]
        )

    estimates = EstimateArray.from_bounds(
        first.value - second.value, compute_lower_bound(first, second), -compute_lower_bound(second, first)
    )
    if first.next_variant and second.next_variant:
        return estimates.widen_to_cover(
            estimate_rate_difference(first.next_variant, second.next_variant, correlations[1:], tail)
        )
    return estimates


def find_highest_rate_group(rates: RateBounds) -> int | None:
    """Return the index of the group with the highest rate. Ties go to the largest group."""
    if not rates.has_estimate.any():
        return None
    is_highest = rates.value == np.fmax.reduce(rates.value)
    return int(np.argmax(np.where(is_highest, rates.successes + rates.failures, -1)))


def estimate_ratios(
    rates: RateBounds, reference: int | None, tail: float, *, candidate_count: int = 1
) -> EstimateArray:
    """Estimate each group's rate over that of `reference`, or over the highest if that is None.

    If `reference` was selected as the highest of `candidate_count` rates, it may be so by chance, and the
    upper bounds have a Bonferroni correction.
    """
    all_groups = np.arange(len(rates.lower_bound))
    if not _count_pairs(rates):
        return EstimateArray(*np.full((3 + bool(rates.next_variant), len(all_groups)), np.nan))
    if reference is not None:
        low = _compute_pairwise_lower_bounds(
            compute_ratio_lower_bound, rates, tail, all_groups, np.array([reference])
        )[:, 0]
        high = _compute_reciprocal(
            _compute_pairwise_lower_bounds(
                compute_ratio_lower_bound, rates, tail / candidate_count, np.array([reference]), all_groups
            )[0]
        )
        value, *variant_values = (
            _compute_rate_ratios(variant, reference) for variant in rates.estimator_variants
        )
        low[reference] = high[reference] = value[reference]
        return EstimateArray.from_bounds(value, low, high, *variant_values[-1:])

    candidates = _find_pareto_candidates(rates, rates.upper_bound, rates.compute_interval(tail)[1], 1)
    low = np.fmin.reduce(
        _compute_pairwise_lower_bounds(compute_ratio_lower_bound, rates, tail, all_groups, candidates), axis=1
    )
    bonferroni_tail = tail / (_count_groups(rates) - 1)
    candidates = _find_pareto_candidates(
        rates, rates.lower_bound, rates.compute_interval(bonferroni_tail)[0], 1
    )
    high = _compute_reciprocal(
        np.fmax.reduce(
            _compute_pairwise_lower_bounds(
                compute_ratio_lower_bound, rates, bonferroni_tail, candidates, all_groups
            ),
            axis=0,
        )
    )
    value, *variant_values = (
        np.minimum(
            _compute_rate_ratios(
                variant, find_highest_rate_group(variant) if _has_point_estimate(variant) else None
            ),
            1,
        )
        for variant in rates.estimator_variants
    )
    return EstimateArray.from_bounds(value, np.minimum(low, 1), np.minimum(high, 1), *variant_values[-1:])


def estimate_odds_ratios(rates: RateBounds, reference: int, tail: float) -> EstimateArray:
    """Estimate each group's odds over the reference group's, from the rates' bounds on the logit scale."""
    correlation = 0 if rates.correlation is None else rates.correlation[:, reference]
    # A rate of 0 or 1 has infinite log odds. Its margin on the open side is then infinite or undefined.
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        value, low, high = map(_compute_logit, (rates.value, *rates.compute_interval(tail)))
        lower_margin, upper_margin, log_ratio = value - low, high - value, value - value[reference]
        lower_bound = log_ratio - compute_difference_margin(
            lower_margin, upper_margin[reference], correlation
        )
        upper_bound = log_ratio + compute_difference_margin(
            upper_margin, lower_margin[reference], correlation
        )
        lower_bound = np.where(np.isnan(lower_bound), low - high[reference], lower_bound)
        upper_bound = np.where(np.isnan(upper_bound), high - low[reference], upper_bound)
        lower_bound[reference] = upper_bound[reference] = log_ratio[reference]
        estimates = EstimateArray.from_bounds(np.exp(log_ratio), np.exp(lower_bound), np.exp(upper_bound))
    if rates.next_variant is None:
        return estimates
    return estimates.widen_to_cover(estimate_odds_ratios(rates.next_variant, reference, tail))


def estimate_min_ratio(rates: RateBounds, reference: int | None, tail: float) -> EstimateArray:
    """Estimate the lowest rate over the highest, or the other groups' lowest over that of `reference`."""
    if not _count_pairs(rates):
        return _UNDEFINED_ESTIMATE
    low = compute_min_ratio_lower_bound(rates, reference, tail)
    is_non_reference = np.arange(len(rates.lower_bound)) != reference
    if reference is None:
        high = 1 / max(
            1, _compute_extreme_lower_bound(compute_ratio_lower_bound, rates, tail / _count_pairs(rates), 1)
        )
    else:
        ratios = estimate_ratios(rates, reference, tail / (_count_groups(rates) - 1))
        high = float(np.fmin.reduce(ratios.high[is_non_reference]))

    def compute_min_ratio(variant: RateBounds) -> float:
        rate_ratios = _compute_rate_ratios(
            variant, find_highest_rate_group(variant) if reference is None else reference
        )[is_non_reference]
        return float(np.fmin.reduce(rate_ratios)) if _has_point_estimate(variant) else np.nan

    value, *variant_values = map(compute_min_ratio, rates.estimator_variants)
    return EstimateArray.from_bounds(value, low, high, *variant_values[-1:])


def is_below_four_fifths(rates: RateBounds, reference: int | None) -> BoolArray:
    """Return whether each rate is under 4/5 of the reference's. Integer counts are compared exactly."""
    rate_ratios = _compute_rate_ratios(rates, reference)
    is_below = rate_ratios < 0.8
    for group in np.flatnonzero(np.abs(rate_ratios - 0.8) < 1e-12):
        counts = [
            float(group_counts[index])
            for index in (group, reference)
            for group_counts in (rates.successes, rates.failures)
        ]
        successes, failures, reference_successes, reference_failures = map(Fraction, counts)
        # Sums of weights are this close to 4/5 only through rounding error.
        are_integers = all(count.is_integer() for count in counts)
        is_below[group] = are_integers and 5 * successes * (
            reference_successes + reference_failures
        ) < 4 * reference_successes * (successes + failures)
    return is_below


def _count_groups(rates: RateBounds) -> int:
    return int(np.count_nonzero(rates.is_nonempty))


def _count_pairs(rates: RateBounds) -> int:
    return math.comb(_count_groups(rates), 2)


def _has_point_estimate(rates: RateBounds) -> bool:
    """Return whether two groups have point estimates and none is only partially identified."""
    return int(rates.has_estimate.sum()) > 1 and not rates.is_partially_identified.any()


def _compute_logit(rate: FloatArray) -> FloatArray:
    return np.asarray(np.log(rate) - np.log1p(-rate))


def _compute_reciprocal(values: FloatArray) -> FloatArray:
    return np.where(values == 0, np.inf, divide_or_nan(1, values))


def _compute_rate_ratios(rates: RateBounds, reference: int | None) -> FloatArray:
    """Compute the ratios with a single division, so that 4/6 over 5/6 is exactly 0.8."""
    if reference is None:
        return np.full(len(rates.successes), np.nan)
    total = rates.successes + rates.failures
    return divide_or_nan(rates.successes * total[reference], rates.successes[reference] * total)


def _compute_pairwise_lower_bounds(
    bound_function: LowerBoundFunction, rates: RateBounds, tail: float, first: IntArray, second: IntArray
) -> FloatArray:
    """Compute the bound for each of `first` against each of `second`, with NaN for equal indices."""
    low, high = rates.compute_interval(tail)
    a, b = rates.lower_bound[first, None], rates.upper_bound[second]
    correlation = 0 if rates.correlation is None else rates.correlation[np.ix_(first, second)]
    lower_bounds = bound_function(a, a - low[first, None], b, high[second] - b, correlation)
    if rates.next_variant:
        # Take the minimum for each pair, so that variants which order a pair differently show no gap.
        lower_bounds = np.minimum(
            lower_bounds,
            _compute_pairwise_lower_bounds(bound_function, rates.next_variant, tail, first, second),
        )
    return np.where(first[:, None] == second, np.nan, lower_bounds)


def _find_pareto_candidates(rates: RateBounds, rate: FloatArray, bound: FloatArray, sign: int) -> IntArray:
    """Return the first two Pareto layers by `rate` and `bound`, which contain an extreme pair."""
    (groups,) = rates.is_nonempty.nonzero()
    if len(groups) <= _MAX_EXHAUSTIVE_GROUPS or rates.correlation is not None:
        return groups
    groups = groups[np.lexsort((-sign * bound[groups], -sign * rate[groups]))]
    pareto_layers = []
    for _ in range(2):
        running_max = np.maximum.accumulate(sign * bound[groups])
        is_nondominated = np.diff(running_max, prepend=-np.inf) > 0
        pareto_layers.append(groups[is_nondominated])
        groups = groups[~is_nondominated]
    return np.concatenate(pareto_layers)


def _compute_extreme_lower_bound(
    bound_function: LowerBoundFunction, rates: RateBounds, tail: float, sign: int
) -> float:
    """Compute the largest (`sign` 1) or smallest (`sign` -1) lower bound over all ordered pairs."""
    low, high = rates.compute_interval(tail)
    first = _find_pareto_candidates(rates, rates.lower_bound, low, sign)
    second = _find_pareto_candidates(rates, rates.upper_bound, high, -sign)
    return float(
        sign
        * np.fmax.reduce(
            sign * _compute_pairwise_lower_bounds(bound_function, rates, tail, first, second), axis=None
        )
    )
