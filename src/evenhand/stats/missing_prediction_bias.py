"""How far the rows without a prediction could move each group's mean or rate."""

from collections import Counter
from dataclasses import replace

import numpy as np

from evenhand.aggregation.missing_predictions import MissingSums
from evenhand.aggregation.tallies import Tally
from evenhand.dataset.arrays import (
    FloatArray,
    IntArray,
    divide_or_nan,
)
from evenhand.dataset.scalars import Value
from evenhand.stats.bias_bounds import BiasBounds, ValueSums
from evenhand.stats.group_set import GroupSet
from evenhand.stats.group_sizes import is_under_two_percent
from evenhand.stats.group_stratum_pairs import GroupStratumPairs
from evenhand.stats.grouping import Grouping, format_intersection_labels
from evenhand.stats.limits import LimitOptions
from evenhand.stats.nonresponse import Nonresponse, SampleSummary


def sum_missing_predictions(tally: Tally, grouping: Grouping, cells: IntArray | None = None) -> MissingSums:
    """Sum the rows without a prediction. Those in cells outside `grouping` count as unassigned."""
    missing = tally.sum_missing_predictions(grouping.column_indices, cells)
    is_outside = np.ones(len(tally.cells), dtype=bool)
    is_outside[grouping.cells] = False
    return replace(
        missing,
        by_cell=missing.by_cell.map_arrays(lambda array: array * ~is_outside[:, None]),
        unassigned=missing.unassigned + missing.by_cell.select(is_outside).sum_over("cell"),
    )


def format_unobserved_groups(missing: MissingSums) -> list[str]:
    """Return the names of the groups that occur only in rows without a prediction."""
    return format_intersection_labels([tuple(map(str, values)) for values in missing.unobserved_groups])


def count_unobserved_groups(tally: Tally, grouping: Grouping, missing: MissingSums) -> dict[str, int]:
    """Count by name the rows of those groups. `missing` must cover the whole sample."""
    counts: Counter[tuple[Value, ...]] = Counter()
    if (rows := tally.missing_predictions) is not None and missing.unobserved_groups:
        values = zip(*(rows.columns[index].to_list() for index in grouping.column_indices), strict=True)
        for key, count in zip(values, rows.sums.count.sum(axis=1).tolist(), strict=True):
            counts[key] += round(count)
    # A stored tally may have counts by single attribute only.
    marginal_counts = tally.missing_counts.get(grouping.memberships[0].name, {})
    names = format_unobserved_groups(missing)
    return {
        name: marginal_counts.get(name, counts[key]) if len(key) == 1 else counts[key]
        for name, key in zip(names, missing.unobserved_groups, strict=True)
    }


def find_unobserved_groups(groups: GroupSet, missing: MissingSums, options: LimitOptions) -> list[str]:
    """Return the groups that a limit covers, but that missing predictions keep out of the comparison."""
    if not missing.total.count.any():
        return []
    grouping = groups.grouping
    missing_sizes, missing_weights = (
        np.maximum(grouping.sum_by_group(array.sum(axis=1)[grouping.cells]), 0)
        for array in (missing.by_cell.sample_size, missing.by_cell.weight)
    )
    # The last entry is all the unobserved groups together.
    is_small = options.exclude_small & is_under_two_percent(
        np.append(groups.sample_sizes + missing_sizes, missing.unobserved.sample_size.sum()),
        np.append(groups.weights + missing_weights, missing.unobserved.weight.sum()),
    )
    names = groups.select_names(groups.is_excluded & ~is_small[:-1])
    return names if is_small[-1] else [*names, *format_unobserved_groups(missing)]


def compute_missing_prediction_bias(
    means: FloatArray,
    weights: FloatArray,
    sample_sizes: FloatArray,
    missing_weights: FloatArray,
    value_range: tuple[float, float] = (0.0, 1.0),
) -> BiasBounds:
    """Bound each group's mean over all its rows, whatever the missing values are (Manski 1989).

    If a fraction m of a group's weight is missing, its mean is between (1 - m) mean + m low and
    (1 - m) mean + m high, where (low, high) is `value_range`. As m is itself estimated, it is raised by one
    standard error. `weights` and `sample_sizes` are those of the rows behind `means`.
    """
    fraction = np.nan_to_num(divide_or_nan(missing_weights, weights + missing_weights))
    fraction = np.minimum(fraction + (1 - fraction) * np.sqrt(fraction / np.maximum(sample_sizes, 1)), 1)
    low, high = value_range
    below, above = (np.nan_to_num(distance, nan=high - low) for distance in (means - low, high - means))
    return BiasBounds(fraction * np.maximum(below, 0), fraction * np.maximum(above, 0))


def bound_missing_predictions(
    pairs: GroupStratumPairs, values: ValueSums, missing: MissingSums
) -> BiasBounds:
    """Apply `compute_missing_prediction_bias` to the standardized fraction of missing rows."""
    weights = np.maximum(pairs.sum_by_pair(values.weight), 0)
    means = np.clip(divide_or_nan(pairs.sum_by_pair(values.total), weights), *values.value_range)
    squared_weights = pairs.sum_by_group(pairs.sum_by_pair(values.squared_weight, power=2))
    sample_sizes = np.nan_to_num(divide_or_nan(pairs.sum_by_group(weights) ** 2, squared_weights))

    mean_range = values.missing_mean_range or values.value_range

    def compute_bias(multipliers: FloatArray, undefined_mean: float) -> BiasBounds:
        missing_weights = np.maximum(pairs.sum_by_pair(missing.by_cell.weight @ multipliers), 0)
        if pairs.grouping.inferred_memberships:  # the groups of those rows are estimated too
            variances = pairs.sum_by_pair(missing.by_cell.squared_weight @ multipliers**2, power=2)
            missing_weights += np.sqrt(variances)
        missing_weights += (missing.unassigned.weight @ multipliers) * pairs.standard_weights[:, None]
        pair_fractions = np.nan_to_num(divide_or_nan(missing_weights, weights + missing_weights))
        fractions = pairs.standardize_by_group(pair_fractions)
        totals = pairs.standardize_by_group(pair_fractions * np.nan_to_num(means, nan=undefined_mean))
        return compute_missing_prediction_bias(
            divide_or_nan(totals, fractions), 1 - fractions, sample_sizes, fractions, mean_range
        )

    (lowering, raising), (low, high) = values.missing_multipliers, mean_range
    return BiasBounds(compute_bias(lowering, high).below, compute_bias(raising, low).above)


def bound_omitted_strata(
    tally: Tally, pairs: GroupStratumPairs, values: ValueSums, missing: MissingSums
) -> BiasBounds:
    """Bound the effect of the strata that are not compared only because predictions are missing.

    Standardization omits a stratum in which a compared group has no prediction. If the stratum has enough
    rows without a prediction to supply its absent groups, all of its results count as missing. `missing` must
    be matched to the cells by stratum.
    """
    weights: FloatArray = np.maximum(pairs.sum_by_pair(values.weight), 0)
    is_compared = pairs.sum_by_group(pairs.standard_weights) > 0
    is_present = (weights[:, 0] > 0) & is_compared[pairs.group]
    stratum_count = int(pairs.cell_strata.max()) + 1
    absent_group_counts = is_compared.sum() - np.bincount(pairs.stratum, is_present, stratum_count)

    all_missing = tally.sum_missing_predictions([], np.arange(len(tally.cells)))
    cell_counts: FloatArray = (all_missing.by_cell.count - missing.by_cell.count).sum(axis=1)
    unmatched_counts = np.bincount(pairs.cell_strata, cell_counts) + all_missing.unassigned.count.sum()
    is_omitted = (absent_group_counts > 0) & (unmatched_counts >= absent_group_counts)

    multipliers: FloatArray = np.maximum(*values.missing_multipliers)
    observed_weights = np.bincount(pairs.stratum, weights[:, 0], stratum_count)
    missing_weights = np.bincount(pairs.cell_strata, all_missing.by_cell.weight @ multipliers)
    # The rows of strata that have no prediction at all are in no cell.
    unlisted_weight = (
        tally.sum_missing_predictions([]).total.weight - all_missing.total.weight
    ) @ multipliers
    omitted_weight = (observed_weights + missing_weights) @ is_omitted + max(unlisted_weight, 0)
    compared_weight = observed_weights @ (absent_group_counts == 0)
    fraction = omitted_weight / (omitted_weight + compared_weight or 1)

    means = pairs.standardize_by_group(np.nan_to_num(divide_or_nan(pairs.sum_by_pair(values.total), weights)))
    low, high = values.missing_mean_range or values.value_range
    return BiasBounds(fraction * np.maximum(means - low, 0), fraction * np.maximum(high - means, 0))


def estimate_common_missing_fraction(tally: Tally, grouping: Grouping, missing: MissingSums) -> float | None:
    """Return the missing fraction of the weight, or None if it differs significantly by group."""
    observed_sums = tally.sums.select(grouping.cells).sum_over("bin", "outcome")
    missing_sums = missing.by_cell.select(grouping.cells).sum_over("outcome")
    all_sums = observed_sums + missing_sums
    # The summarized value is the indicator of a missing prediction.
    group_sums = [
        grouping.sum_by_group(cell_values)[:, None]
        for cell_values in (
            all_sums.weight,
            all_sums.squared_weight,
            missing_sums.weight,
            missing_sums.weight,
        )
    ]
    comparison = Nonresponse.from_summaries(
        SampleSummary.from_sums(*(sums.sum() - sums for sums in group_sums)),
        SampleSummary.from_sums(*group_sums),
    )
    if comparison.is_significant.any():
        return None
    return float(divide_or_nan(missing_sums.weight.sum(), all_sums.weight.sum()))
