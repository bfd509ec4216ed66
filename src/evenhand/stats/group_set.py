"""The groups of one table: their labels, their sizes, the reference, and which of them set a gap."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray
from evenhand.stats.group_sizes import has_min_fraction, is_under_two_percent
from evenhand.stats.grouping import Grouping, format_intersection_labels
from evenhand.stats.membership.factory import to_within_area


@dataclass(frozen=True, eq=False)
class GroupSet:
    """The groups of one attribute or intersection, in the whole sample or in one stratum.

    Attributes
    ----------
    sample_sizes, weights : float array
        Each group's people and survey weight.
    total_sample_size : float
        The people in the sample or stratum, including those of unknown group.
    is_undersized : bool array
        The groups that are too small to determine a gap or the default reference.
    is_excluded : bool array
        The groups that `exclude_small` removes from ratios and limits.
    named_reference : int or None
        The index of the reference group that the user named. It is never excluded.
    keeps_undersized : bool
        Whether undersized groups are eligible, as under Local Law 144, which has its own rule for them.
    """

    grouping: Grouping
    sample_sizes: FloatArray
    weights: FloatArray
    total_sample_size: float
    is_undersized: BoolArray
    is_excluded: BoolArray
    named_reference: int | None
    keeps_undersized: bool = False

    @classmethod
    def from_grouping(
        cls,
        grouping: Grouping,
        sample_sizes: FloatArray,
        weights: FloatArray,
        *,
        cell_sample_sizes: FloatArray,
        total_sample_size: float,
        references: Mapping[str, int],
        exclude_small: bool,
        keeps_undersized: bool = False,
    ) -> Self:
        """Classify the groups of `grouping`. `cell_sample_sizes` covers every cell of the tally."""
        named_reference = grouping.find_reference_index(references)
        is_excluded = np.zeros(len(sample_sizes), dtype=bool)
        if exclude_small and weights.any():
            is_excluded = is_under_two_percent(sample_sizes, weights, ~grouping.is_unknown)
        if named_reference is not None:
            is_excluded[named_reference] = False
        is_undersized = grouping.find_undersized_groups(cell_sample_sizes, total_sample_size)
        return cls(
            grouping,
            sample_sizes,
            weights,
            total_sample_size,
            is_undersized,
            is_excluded,
            named_reference,
            keeps_undersized,
        )

    def __len__(self) -> int:
        return len(self.sample_sizes)

    @property
    def table_name(self) -> str:
        """The name of the attribute or intersection."""
        return format_intersection_labels([tuple(item.name for item in self.grouping.memberships)])[0]

    @cached_property
    def names(self) -> list[str]:
        """Each group's unique name, which is its key in JSON."""
        return self.grouping.format_labels()

    @cached_property
    def labels(self) -> list[tuple[str, ...]]:
        """Each group's value under each attribute. Use these instead of parsing `names`."""
        return self.grouping.decode_labels()

    @property
    def is_unknown(self) -> BoolArray:
        """The groups in which some attribute is unknown."""
        return self.grouping.is_unknown

    @cached_property
    def is_named_reference(self) -> BoolArray:
        """A mask of the named reference group."""
        return np.asarray(np.arange(len(self)) == self.named_reference)

    @cached_property
    def is_eligible(self) -> BoolArray:
        """The groups that determine gaps and the default reference. If all are undersized, all do."""
        is_sized = ~self.is_undersized | self.is_undersized.all() | self.is_named_reference
        return (is_sized | self.keeps_undersized) & ~self.is_excluded

    @cached_property
    def is_large(self) -> BoolArray:
        """The groups with at least 5% of the people of known group, and the named reference."""
        is_large = has_min_fraction(self.sample_sizes, self.sample_sizes.sum()) | self.is_named_reference
        return is_large & ~self.is_excluded

    @cached_property
    def within_area(self) -> Self | None:
        """The same groups under the within-area estimator, or None if no attribute has a geography."""
        if (memberships := to_within_area(self.grouping.memberships)) is None:
            return None
        return replace(self, grouping=Grouping(memberships, self.grouping.cells))

    def select_names(self, mask: BoolArray) -> list[str]:
        """Return the names of the groups in `mask`."""
        return [self.names[index] for index in np.flatnonzero(mask)]
