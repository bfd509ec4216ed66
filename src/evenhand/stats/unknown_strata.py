"""How far the rows with an unknown control could move each group's mean or rate."""

from collections.abc import Iterator

import numpy as np

from evenhand.aggregation.tallies import Tally
from evenhand.dataset.arrays import (
    BoolArray,
    FloatArray,
    divide_or_nan,
)
from evenhand.dataset.nonresponse import DEFAULT_NONRESPONSE_VALUES, normalize_response
from evenhand.stats.bias_bounds import BiasBounds, ValueSums
from evenhand.stats.group_set import GroupSet
from evenhand.stats.group_stratum_pairs import iter_variant_pairs
from evenhand.stats.grouping import Grouping, Strata, find_group_indices
from evenhand.stats.nonresponse import Nonresponse, SampleSummary


def find_unknown_strata(tally: Tally) -> BoolArray:
    """Return a mask of the cells in which some control is null or a nonresponse value."""
    is_unknown: BoolArray = np.zeros(len(tally.cells), dtype=bool)
    for control, codes in zip(tally.controls, tally.cells.T[len(tally.attributes) :], strict=True):
        # A control that is not banded has no list of its own, because its values are never merged.
        keys = {None, *(control.unknown or DEFAULT_NONRESPONSE_VALUES)}
        is_nonresponse = [normalize_response(value) in keys for value in control.groups]
        is_unknown |= np.array(is_nonresponse, dtype=bool)[codes]
    return is_unknown


def iter_unknown_stratum_biases(
    tally: Tally, groups: GroupSet, values: ValueSums, strata: Strata | None
) -> Iterator[tuple[BiasBounds, bool]]:
    """Yield by estimator variant the effect of returning the rows with a null control to their strata.

    Each bias comes with whether those rows differ significantly from the other rows of their group.

    Estimates treat those rows as strata of their own, which removes any disparity that made the control null.
    A mean standardized over `strata` may instead be that of the known strata, shifted as far as those rows
    shift the group's pooled mean. Without `strata`, `groups` are those of a single stratum, which may have
    all of a group's unknown rows if they differ significantly from its others.
    """
    is_unknown = find_unknown_strata(tally)
    if strata is None and is_unknown[groups.grouping.cells].any():
        return
    nonresponse = _compare_unknown_strata(tally, groups.grouping, values)
    for pairs in iter_variant_pairs(tally, groups, values, strata):
        weights: FloatArray = np.maximum(pairs.sum_by_pair(values.weight), 0)
        if strata is None:
            fractions = divide_or_nan(nonresponse.weight, nonresponse.weight + weights)
            shifts: FloatArray = fractions * nonresponse.difference * nonresponse.is_significant
        else:
            means: FloatArray = divide_or_nan(pairs.sum_by_pair(values.total), weights)
            means = np.nan_to_num(np.clip(means, *values.value_range))
            is_known_pair = np.isin(pairs.stratum, strata.index[~is_unknown])[:, None]
            known_means, estimates = (
                divide_or_nan(pairs.standardize_by_group(means * mask), pairs.standardize_by_group(mask))
                for mask in (np.sign(weights) * is_known_pair, np.sign(weights))
            )
            shifts = nonresponse.proportional_shifts + np.nan_to_num(known_means - estimates)
        yield BiasBounds.from_shifts(shifts), bool(nonresponse.is_significant.any())


def _compare_unknown_strata(tally: Tally, grouping: Grouping, values: ValueSums) -> Nonresponse:
    """Compare the rows with and without a null control, in the whole sample, for each group of `grouping`."""
    whole = Grouping.from_known_cells(grouping.memberships, np.arange(len(tally.cells)))
    assert whole is not None
    sums = tally.sums.select(whole.cells).sum_over("bin", "outcome")
    membership_weights = whole.compute_variant_weights(sums.weight, sums.squared_weight)[0]
    indices = find_group_indices(grouping, whole)

    def summarize_cells(mask: BoolArray) -> SampleSummary:
        def sum_by_group(cell_values: FloatArray, power: int = 1) -> FloatArray:
            masked: FloatArray = cell_values.reshape(len(mask), -1) * mask[:, None]
            return whole.sum_by_group(masked[whole.cells], membership_weights**power)[indices]

        return SampleSummary.from_sums(
            np.maximum(sum_by_group(values.weight), 0),
            sum_by_group(values.squared_weight, power=2),
            sum_by_group(values.total),
            sum_by_group(values.total if values.total_of_squares is None else values.total_of_squares),
        )

    is_unknown = find_unknown_strata(tally)
    return Nonresponse.from_summaries(summarize_cells(~is_unknown), summarize_cells(is_unknown))
