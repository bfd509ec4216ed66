"""Sums by (group, stratum) pair, from which the bias of a standardized mean is bounded."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from evenhand.aggregation.tallies import Tally
from evenhand.dataset.arrays import (
    FloatArray,
    IntArray,
    compact_codes,
    sum_by_index,
)
from evenhand.stats.bias_bounds import ValueSums
from evenhand.stats.group_set import GroupSet
from evenhand.stats.grouping import Grouping, Strata
from evenhand.stats.standardization import compute_standard_weights


@dataclass(frozen=True)
class GroupStratumPairs:
    """The (group, stratum) pairs of one estimator. A pooled comparison has a single stratum.

    A block is a combination of the observed attributes and the stratum, and has a pair for each column of
    `membership_weights`. Every sum is two-dimensional, with a column for each statistic.
    """

    grouping: Grouping
    membership_weights: FloatArray
    cell_strata: IntArray
    block_index: IntArray
    group: IntArray
    stratum: IntArray
    standard_weights: FloatArray

    @classmethod
    def from_strata(
        cls, groups: GroupSet, membership_weights: FloatArray, cell_weight: FloatArray, cell_strata: IntArray
    ) -> Self:
        grouping, stratum_count = groups.grouping, int(cell_strata.max()) + 1
        width = grouping.groups_per_block
        keys, block_index = compact_codes(grouping.block_index * stratum_count + cell_strata[grouping.cells])
        group = ((keys // stratum_count)[:, None] * width + np.arange(width)).ravel()
        stratum = np.repeat(keys % stratum_count, width)
        pairs = cls(
            grouping, membership_weights, cell_strata, block_index, group, stratum, np.ones(len(group))
        )
        if stratum_count > 1:
            order, sizes = np.argsort(group, kind="stable"), pairs.sum_by_pair(cell_weight)[:, 0]
            pairs.standard_weights[order] = compute_standard_weights(
                group[order], stratum[order], sizes[order], groups.is_undersized
            )[0]
        return pairs

    def sum_by_pair(self, cell_values: FloatArray, power: int = 1) -> FloatArray:
        """Sum `cell_values`, multiplied by the membership weights raised to `power`."""
        selected = cell_values.reshape(len(cell_values), 1, -1)[self.grouping.cells]
        if self.grouping.inferred_memberships:
            selected = selected * self.membership_weights[:, :, None] ** power
        block_count = len(self.group) // self.grouping.groups_per_block
        return sum_by_index(self.block_index, selected, block_count).reshape(len(self.group), -1)

    def sum_by_stratum(self, cell_values: FloatArray, cell_weights: FloatArray) -> FloatArray:
        """Sum `cell_values`, multiplied by `cell_weights`, over all cells of each stratum."""
        weighted = cell_values.reshape(len(cell_values), -1) * cell_weights[:, None]
        return sum_by_index(self.cell_strata, weighted, int(self.cell_strata.max()) + 1)

    def sum_by_group(self, pair_values: FloatArray) -> FloatArray:
        """Sum `pair_values` over each group's strata."""
        return sum_by_index(self.group, pair_values, self.grouping.group_count)

    def standardize_by_group(self, pair_values: FloatArray) -> FloatArray:
        """Average `pair_values` over each group's strata with the standard weights."""
        return self.sum_by_group(pair_values * self.standard_weights[:, None])


def iter_variant_pairs(
    tally: Tally, groups: GroupSet, values: ValueSums, strata: Strata | None
) -> Iterator[GroupStratumPairs]:
    """Yield the pairs under each estimator variant."""
    cells, memberships = groups.grouping.cells, groups.grouping.memberships
    groupings = [groups.grouping]
    if any(membership.to_uncorrected() is not membership for membership in memberships):
        # A missing row is assigned to a cell by its probabilities, so that cell's true group is not its own.
        groupings = [
            Grouping([membership.to_uncorrected() for membership in memberships], cells),
            Grouping([membership.to_recalibrated() for membership in memberships], cells),
        ]
    weight, squared_weight = (
        array[cells].sum(axis=(1, 2)) for array in (tally.sums.weight, tally.sums.squared_weight)
    )
    cell_strata = np.zeros(len(tally.cells), np.intp) if strata is None else strata.index
    for grouping in groupings:
        for membership_weights in grouping.compute_variant_weights(weight, squared_weight, strata):
            yield GroupStratumPairs.from_strata(groups, membership_weights, values.weight, cell_strata)
