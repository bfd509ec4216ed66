"""Direct standardization: the common distribution of strata at which groups are compared."""

from typing import NamedTuple, Self

import numpy as np

from evenhand.dataset.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    compact_codes,
    divide_or_nan,
    sum_by_index,
)
from evenhand.stats.group_set import GroupSet
from evenhand.stats.grouping import Grouping, Strata

# A group that is absent from most strata must not remove them from the other groups' comparison.
_MIN_RETAINED_COVERAGE = 0.75
# An inferred group is present in a stratum if its size is this many standard errors. Dividing by a noisier
# size would bias the rates, and a higher threshold would omit more strata.
_MIN_SIGNAL_TO_NOISE = 4


class Stratification(NamedTuple):
    """The (group, stratum) pairs of observed groups: each cell's pair, and each pair's group and weight."""

    pair_index: IntArray
    group: IntArray
    standard_weights: FloatArray
    compared_proportion: float

    @classmethod
    def from_groups(cls, groups: GroupSet, strata: Strata, cell_weight: FloatArray) -> Self:
        """Cross `groups` with `strata`. `cell_weight` covers every cell of the tally."""
        grouping = groups.grouping
        pair_keys, index = compact_codes(grouping.block_index * len(strata) + strata.index[grouping.cells])
        group, stratum = np.divmod(pair_keys, len(strata))
        weight = np.bincount(index, cell_weight[grouping.cells]).astype(float)
        return cls(index, group, *compute_standard_weights(group, stratum, weight, ~groups.is_eligible))


def compute_standard_weights(
    group: IntArray, stratum: IntArray, size: FloatArray, is_undersized: BoolArray
) -> tuple[FloatArray, float]:
    """Return each (group, stratum) pair's weight, and the fraction of the people in the common strata.

    `group`, `stratum` and `size` list the pairs, sorted by group. Only strata that contain every compared
    group count, each in proportion to its size. Groups are added in descending order of size. One that would
    shrink the first two groups' common strata by more than a quarter is not compared, and has zero weights.
    An undersized group is added only if it does not shrink them.
    """
    size = np.maximum(size, 0)
    stratum_sizes = np.bincount(stratum, size)
    group_sizes = np.bincount(group, size)
    starts = np.searchsorted(group, np.arange(len(group_sizes) + 1))
    is_compared = np.zeros(len(group_sizes), dtype=bool)
    is_common_stratum, min_covered_size = stratum_sizes > 0, 0.0
    for candidate_group in np.argsort(-group_sizes, kind="stable"):
        group_slice = slice(starts[candidate_group], starts[candidate_group + 1])
        shared_strata = stratum[group_slice][
            (size[group_slice] > 0) & is_common_stratum[stratum[group_slice]]
        ]
        covered_size = stratum_sizes[shared_strata].sum()
        covers_all_strata = len(shared_strata) == np.count_nonzero(is_common_stratum)
        if (
            covered_size > 0
            and covered_size >= min_covered_size
            and (covers_all_strata or not is_undersized[candidate_group] or is_compared.sum() < 2)
        ):
            min_covered_size = min_covered_size or _MIN_RETAINED_COVERAGE * covered_size * is_compared.any()
            is_compared[candidate_group] = True
            is_common_stratum = np.zeros_like(is_common_stratum)
            is_common_stratum[shared_strata] = True
    if is_compared.sum() < 2:
        return np.zeros(len(group)), 0.0
    stratum_weights = divide_or_nan(stratum_sizes * is_common_stratum, stratum_sizes[is_common_stratum].sum())
    return stratum_weights[stratum] * is_compared[group], float(
        stratum_sizes[is_common_stratum].sum() / stratum_sizes.sum()
    )


def standardize_variant_weights(
    grouping: Grouping,
    variant_weights: list[FloatArray],
    weight: FloatArray,
    squared_weight: FloatArray,
    strata: Strata,
    is_undersized: BoolArray,
) -> tuple[list[FloatArray], float]:
    """Rescale each variant's membership weights, so that all inferred groups have the same strata.

    `weight` and `squared_weight` are the sums of the grouping's cells. The fraction of the people who are
    compared is returned too.
    """
    # A pair is one group in one stratum.
    group = grouping.block_index[:, None] * grouping.groups_per_block + np.arange(grouping.groups_per_block)
    pair_keys, pair_index = compact_codes((group * len(strata) + strata.index[grouping.cells, None]).ravel())
    sizes = [
        sum_by_index(pair_index, (membership_weights * weight[:, None]).ravel(), len(pair_keys))
        for membership_weights in variant_weights
    ]
    standard_errors = [
        np.sqrt(
            sum_by_index(
                pair_index, (membership_weights**2 * squared_weight[:, None]).ravel(), len(pair_keys)
            )
        )
        for membership_weights in variant_weights
    ]
    is_detectable = (np.array(sizes) >= _MIN_SIGNAL_TO_NOISE * np.array(standard_errors)) & (
        np.array(sizes) > 0
    )
    is_present = is_detectable[0] & is_detectable[-1]
    (pair_group, pair_stratum) = np.divmod(pair_keys, len(strata))
    present_proportion = sizes[-1] @ is_present / sizes[-1].sum() if is_present.any() else 0.0
    standard_weights, common_proportion = compute_standard_weights(
        pair_group, pair_stratum, sizes[-1] * is_present, is_undersized
    )
    pair_index = pair_index.reshape(group.shape)
    largest_group = int(np.argmax(weight @ variant_weights[-1]))
    uniform_weights = divide_or_nan(1, np.bincount(pair_index[:, 0], weight)[pair_index[:, 0]])

    def rescale_weights(weights: FloatArray, size: FloatArray, detectable: BoolArray) -> FloatArray:
        normalized_weights = np.nan_to_num(divide_or_nan(weights, size[pair_index]))
        # Where only this variant cannot detect a group, its difference from the largest group (or from the
        # whole stratum) is imputed from its other strata.
        fallback_weights = np.where(
            detectable[pair_index[:, largest_group]], normalized_weights[:, largest_group], uniform_weights
        )
        renormalized_weights = divide_or_nan(
            standard_weights * detectable, np.bincount(pair_group, standard_weights * detectable)[pair_group]
        )
        combined_weights = (
            normalized_weights * renormalized_weights[pair_index]
            + fallback_weights[:, None] * (standard_weights - renormalized_weights)[pair_index]
        )
        return np.asarray(np.nan_to_num(combined_weights) * weight.sum())

    return list(map(rescale_weights, variant_weights, sizes, is_detectable, strict=False)), min(
        1.0, common_proportion * float(present_proportion)
    )
