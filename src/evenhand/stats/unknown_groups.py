"""How far the rows of unknown group could move each group's mean or rate."""

from typing import NamedTuple

import numpy as np

from evenhand.aggregation.tallies import Tally
from evenhand.dataset.arrays import (
    FloatArray,
    IntArray,
    divide_or_nan,
)
from evenhand.stats.bias_bounds import BiasBounds, ValueSums
from evenhand.stats.group_set import GroupSet
from evenhand.stats.group_sizes import is_under_two_percent, is_undersized
from evenhand.stats.group_stratum_pairs import GroupStratumPairs, iter_variant_pairs
from evenhand.stats.grouping import Grouping, Strata
from evenhand.stats.limits import LimitOptions
from evenhand.stats.nonresponse import Nonresponse, SampleSummary, compute_nonresponse_z


def compute_unknown_weights(grouping: Grouping, tally: Tally, population: IntArray) -> FloatArray:
    """Return each cell's weight in no known group, including nonresponse behind randomized values."""
    weights = np.zeros(len(tally.cells))
    weights[population] = 1
    weights[grouping.cells] = 0
    known_sizes = tally.cell_sample_sizes * (weights == 0)
    if any(membership.count_unknown(known_sizes) for membership in grouping.inferred_memberships):
        weights[grouping.cells] = 1 - grouping.weights.sum(axis=1)
    return weights


class UnknownGroupShifts(NamedTuple):
    """How far the unknown rows may move a group's mean in one stratum. The arrays are samples x statistics.

    Attributes
    ----------
    significant : BiasBounds
        The effect of a statistically significant deviation.
    insignificant : float array
        The signed effect of any other deviation. It may be noise, and so it may cancel between strata.
    """

    significant: BiasBounds
    insignificant: FloatArray


def compute_unknown_group_shifts(
    nonresponse: Nonresponse, known_weight: FloatArray, group_weights: FloatArray, *, is_binary: bool
) -> UnknownGroupShifts:
    """Apply the unknown-group rule. `known_weight` is all the known rows', and `group_weights` each group's.

    Worst-case bounds would let nothing pass, so two weaker allowances are added up. Let U be the weight of
    the unknown rows, and W a group's weight including its proportional part of them.

    1. The unknown rows' whole deviation from the known rows, U (mean_unknown - mean_known), may belong to
       any one group, and then moves its mean by that over W.
    2. If the deviation is statistically significant, nonresponse is not random. The odds that an unknown
       row with a low value, or one with a high value, belongs to the group may then be twice those of the
       known rows. With p the group's share of the known rows, that moves its mean by
       u d (1 - p) / (1 + p), where u is the unknown fraction and d half the mean absolute deviation.
    """
    deviations: FloatArray = nonresponse.weight * nonresponse.difference * (1 - nonresponse.fraction)
    shifts: FloatArray = np.nan_to_num(divide_or_nan(deviations, group_weights))
    significant_shifts: FloatArray = shifts * nonresponse.is_significant

    # Half the mean absolute deviation is the variance for binary values, and at most half the deviation.
    half_deviation = nonresponse.pooled_variance if is_binary else np.sqrt(nonresponse.pooled_variance) / 2
    proportions: FloatArray = np.clip(np.nan_to_num(divide_or_nan(group_weights, known_weight)), 0, 1)
    odds_factors: FloatArray = (1 - proportions) / (1 + proportions)
    allowances: FloatArray = nonresponse.fraction * half_deviation * nonresponse.is_significant * odds_factors
    return UnknownGroupShifts(
        BiasBounds.from_shifts(significant_shifts) + BiasBounds(allowances, allowances),
        shifts - significant_shifts,
    )


def bound_unknown_groups(
    pairs: GroupStratumPairs, values: ValueSums, unknown_weights: FloatArray
) -> tuple[BiasBounds, bool]:
    """Bound each group's mean over all its members, and return whether nonresponse is informative."""
    known, unknown = _summarize_known_and_unknown(pairs, values, unknown_weights)
    nonresponse = Nonresponse.from_summaries(known, unknown)
    significant, insignificant = compute_unknown_group_shifts(
        nonresponse.select_samples(pairs.stratum),
        known.weight[pairs.stratum],
        np.maximum(pairs.sum_by_pair(values.weight), 0),
        is_binary=values.total_of_squares is None,
    )
    bias = BiasBounds(*map(pairs.standardize_by_group, (significant.below, significant.above)))
    bias += BiasBounds.from_shifts(pairs.standardize_by_group(insignificant))
    return bias, bool(nonresponse.is_significant.any())


def bound_worst_assignment(
    pairs: GroupStratumPairs, values: ValueSums, unknown_weights: FloatArray
) -> BiasBounds:
    """Bound each group's mean if it has all the unknown rows with low values, or all those with high values.

    Given their mean, the worst case is that each value is at an end of `value_range`, as a binary one is.
    """
    unknown, (low, high) = _summarize_strata(pairs, values, unknown_weights), values.value_range
    high_fractions: FloatArray = np.clip((unknown.mean - low) / ((high - low) or 1), 0, 1)
    weights: FloatArray = np.maximum(pairs.sum_by_pair(values.weight), 0)
    means: FloatArray = np.clip(divide_or_nan(pairs.sum_by_pair(values.total), weights), low, high)

    def compute_shifts(fractions: FloatArray, distances: FloatArray) -> FloatArray:
        added_weights: FloatArray = (unknown.weight * fractions)[pairs.stratum]
        shifts: FloatArray = divide_or_nan(added_weights * distances, weights + added_weights)
        return pairs.standardize_by_group(np.nan_to_num(shifts))

    return BiasBounds(
        compute_shifts(1 - high_fractions, means - low), compute_shifts(high_fractions, high - means)
    )


def find_underreported_groups(
    tally: Tally, groups: GroupSet, values: ValueSums, unknown_weights: FloatArray
) -> list[str]:
    """Return the groups that may be excluded as small only because their members withheld the group.

    If the unknown rows deviate significantly, at least some of them are not a random sample: as many as would
    cause the deviation if they had the most extreme value. Those may all belong to one excluded group.
    """
    pairs = next(iter_variant_pairs(tally, groups, values, None))
    known, unknown = _summarize_known_and_unknown(pairs, values, unknown_weights)
    nonresponse, (low, high) = Nonresponse.from_summaries(known, unknown), values.value_range
    extreme_differences: FloatArray = np.where(nonresponse.difference < 0, low, high) - known.mean
    fractions: FloatArray = np.nan_to_num(
        divide_or_nan(np.abs(nonresponse.difference), np.abs(extreme_differences))
    )
    fraction = min(1.0, float((fractions * nonresponse.is_significant).max()))
    added_size = fraction * float(unknown_weights @ tally.cell_sample_sizes)
    added_weight = fraction * float(unknown_weights @ tally.cell_totals.weight)
    is_underreported = groups.is_excluded.copy()
    for index in np.flatnonzero(groups.is_excluded):
        is_group = np.arange(len(groups)) == index
        sizes, weights = groups.sample_sizes + added_size * is_group, groups.weights + added_weight * is_group
        is_underreported[index] = fraction > 0 and not is_under_two_percent(sizes, weights)[index]
    return groups.select_names(is_underreported)


def bound_unreported_group(
    tally: Tally,
    groups: GroupSet,
    values: ValueSums,
    unknown_weights: FloatArray,
    strata: Strata | None,
    options: LimitOptions,
) -> BiasBounds | None:
    """Shift each group as far as the unknown rows are shown to differ from the known rows of their strata.

    A group whose members all withhold it occurs only among those rows. The result is None if they are too few
    to determine a gap.
    """
    sizes = np.append(groups.sample_sizes, unknown_weights @ tally.cell_sample_sizes)
    weights = np.append(groups.weights, unknown_weights @ tally.cell_totals.weight)
    is_excluded = options.exclude_small and is_under_two_percent(sizes, weights)[-1]
    if is_excluded or is_undersized(sizes, groups.total_sample_size)[-1]:
        return None
    pairs = next(iter_variant_pairs(tally, groups, values, strata))
    nonresponse = Nonresponse.from_summaries(*_summarize_known_and_unknown(pairs, values, unknown_weights))
    proportions: FloatArray = np.nan_to_num(divide_or_nan(nonresponse.weight, nonresponse.weight.sum()))
    difference: FloatArray = (proportions * nonresponse.difference).sum(axis=0)
    standard_error: FloatArray = np.linalg.norm(proportions * nonresponse.standard_error, axis=0)
    margin: FloatArray = compute_nonresponse_z(1, len(difference)) * standard_error
    shift: FloatArray = difference - np.clip(difference, -margin, margin)
    return BiasBounds.from_shifts(np.tile(shift, (len(groups), 1)))


def _summarize_known_and_unknown(
    pairs: GroupStratumPairs, values: ValueSums, unknown_weights: FloatArray
) -> tuple[SampleSummary, SampleSummary]:
    """Summarize by stratum the rows of known group, and those of unknown group."""
    known_weights = np.zeros(len(unknown_weights))
    known_weights[pairs.grouping.cells] = 1 - unknown_weights[pairs.grouping.cells]
    return _summarize_strata(pairs, values, known_weights), _summarize_strata(pairs, values, unknown_weights)


def _summarize_strata(pairs: GroupStratumPairs, values: ValueSums, cell_weights: FloatArray) -> SampleSummary:
    squares = values.total if values.total_of_squares is None else values.total_of_squares
    return SampleSummary.from_sums(
        np.maximum(pairs.sum_by_stratum(values.weight, cell_weights), 0),
        pairs.sum_by_stratum(values.squared_weight, cell_weights**2),
        pairs.sum_by_stratum(values.total, cell_weights),
        pairs.sum_by_stratum(squares, cell_weights),
    )
