"""The partition of a tally's cells into the groups of one or several attributes, and into strata."""

import math
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from evenhand.dataset.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    compact_codes,
    compute_rowwise_kronecker,
    divide_or_nan,
    factorize_combinations,
    split_indices_by_code,
    sum_by_index,
)
from evenhand.dataset.attribute import Attribute
from evenhand.dataset.scalars import Value
from evenhand.stats.group_sizes import MIN_SAMPLE_SIZE, has_min_fraction, is_undersized
from evenhand.stats.membership.base import Membership
from evenhand.stats.membership.probabilistic import ProbabilisticMembership

_REJECTION_Z_SCORE = 4  # standard errors


class Grouping:
    """A group-by over the cells of a tally, in which a cell may belong to several groups in part.

    The observed attributes assign each cell to one *block*, as the keys of a group-by do. If all attributes
    are observed, each block is a group. Inferred attributes (randomized, or given as probabilities) split
    each block into one group for each combination of their true values, and a cell counts in those groups by
    its `weights`. For example, an observed sex and probabilities of three races give 2 blocks of 3 groups.

    Parameters
    ----------
    memberships : sequence of Membership
        One attribute, or the several of an intersection.
    cells : int array of shape (cells,)
        The indices in the tally of the cells to group. Every attribute must be known in each.

    Attributes
    ----------
    block_index : int array of shape (cells,)
        Each cell's block. The groups of block b start at the index b * `groups_per_block`.
    groups_per_block, group_count : int
    inferred_memberships : list of Membership
        The memberships that have weights, in the order in which their groups are crossed.
    memberships_by_source : list of list of Membership
        The same, grouped by the column from which they are inferred.
    """

    def __init__(self, memberships: Sequence[Membership], cells: IntArray) -> None:
        self.memberships, self.cells = tuple(memberships), cells
        self._observed_memberships = [membership for membership in memberships if membership.weights is None]
        self.memberships_by_source = _group_inferred_by_source(memberships)
        self.inferred_memberships = [*chain.from_iterable(self.memberships_by_source)]

        observed_codes = [membership.code[cells] for membership in self._observed_memberships]
        self._block_codes, self.block_index = factorize_combinations(observed_codes, len(cells))
        self.groups_per_block = math.prod(len(membership.groups) for membership in self.inferred_memberships)
        self.group_count = len(self._block_codes) * self.groups_per_block

    @classmethod
    def from_known_cells(cls, memberships: Sequence[Membership], cells: IntArray) -> Grouping | None:
        """Group those of `cells` in which every attribute is known, or return None if there are none."""
        is_known = np.logical_and.reduce([membership.is_known[cells] for membership in memberships])
        return cls(memberships, cells[is_known]) if is_known.any() else None

    @cached_property
    def weights(self) -> FloatArray:
        """The membership weights, cells x `groups_per_block`. Those of independent sources multiply."""
        source_weights = [
            first.compute_joint_weights(others, self.cells) for first, *others in self.memberships_by_source
        ]
        return compute_rowwise_kronecker(source_weights, len(self.cells))

    @property
    def has_estimator_variants(self) -> bool:
        """Whether some attribute is given by probabilities alone."""
        return any(membership.has_estimator_variants for membership in self.inferred_memberships)

    @property
    def is_probabilistic(self) -> bool:
        """Whether some attribute is given by probabilities, with or without true groups."""
        return any(
            isinstance(membership, ProbabilisticMembership) for membership in self.inferred_memberships
        )

    @property
    def column_indices(self) -> list[int]:
        """The columns of the tally's cells that define the groups."""
        return [column for membership in self.memberships for column in membership.column_indices]

    @cached_property
    def block_cell_indices(self) -> list[IntArray]:
        """For each block, the indices of its cells in `cells`."""
        return split_indices_by_code(self.block_index)

    def compute_variant_weights(
        self, weight: FloatArray, squared_weight: FloatArray, strata: Strata | None = None
    ) -> list[FloatArray]:
        """Return the membership weights of each estimator variant.

        Only probabilities without true groups have several: the linear ones, and then the weighted one.
        `weight` and `squared_weight` are the sums of the grouping's cells.

        The first linear variant regresses each partition, a block in one of the `strata`, separately. That is
        unbiased for partitions that depend on the area, such as branches. A partition that depends on the
        group, such as a credit tier, miscalibrates its rows' probabilities and needs the pooled regression,
        which is therefore the second variant. Within-area memberships have only the first.
        """
        if not self.has_estimator_variants:
            return [self.weights]
        partitions = self._partition_cells(strata)
        local_weights = np.empty_like(self.weights)
        for partition in partitions:
            local_weights[partition] = self._compute_linear_weights(self.cells[partition], weight[partition])
        if any(membership.is_within_area for membership in self.inferred_memberships):
            return [local_weights]

        is_local_same_as_pooled = len(partitions) == 1 and all(
            membership.is_nearly_full_sample(self.cells) for membership in self.inferred_memberships
        )
        if is_local_same_as_pooled:
            return [local_weights, self.weights]

        pooled_weights = self._compute_linear_weights(self.cells, None)
        is_pooled_refuted = any(
            _has_negative_group_size(pooled_weights[partition], weight[partition], squared_weight[partition])
            for partition in partitions
        )
        if is_pooled_refuted:
            return [local_weights, self.weights]
        return [local_weights, pooled_weights, self.weights]

    def _partition_cells(self, strata: Strata | None) -> list[IntArray]:
        """Return the indices in `cells` of each block, or of each block in each of the `strata`."""
        if strata is None:
            return self.block_cell_indices
        _, partition_index = compact_codes(self.block_index * len(strata) + strata.index[self.cells])
        return split_indices_by_code(partition_index)

    def _compute_linear_weights(self, cells: IntArray, weight: FloatArray | None) -> FloatArray:
        source_weights = [
            first.compute_linear_weights(cells, weight)
            if first.has_estimator_variants
            else first.compute_joint_weights(others, cells)
            for first, *others in self.memberships_by_source
        ]
        return compute_rowwise_kronecker(source_weights, len(cells))

    def sum_by_group(self, cell_values: FloatArray, weights: FloatArray | None = None) -> FloatArray:
        """Sum `cell_values`, which cover `cells`, by group. The default `weights` are the grouping's."""
        if not self.inferred_memberships:
            return sum_by_index(self.block_index, cell_values, self.group_count)
        weights = self.weights if weights is None else weights
        if len(self.block_cell_indices) == 1:
            return np.tensordot(weights.T, cell_values, 1)
        return np.concatenate(
            [np.tensordot(weights[cells].T, cell_values[cells], 1) for cells in self.block_cell_indices]
        )

    @cached_property
    def codes(self) -> IntArray:
        """Each group's index under each attribute, groups x attributes."""
        if not self.inferred_memberships:
            return self._block_codes
        shape = [len(membership.groups) for membership in self.inferred_memberships]
        inferred_codes = np.indices(shape).reshape(len(shape), -1).T
        combined_codes = np.hstack(
            [
                np.repeat(self._block_codes, self.groups_per_block, axis=0),
                np.tile(inferred_codes, (len(self._block_codes), 1)),
            ]
        )
        column_memberships = self._observed_memberships + self.inferred_memberships
        return combined_codes[:, [column_memberships.index(membership) for membership in self.memberships]]

    @cached_property
    def is_unknown(self) -> BoolArray:
        """The groups in which some attribute is unknown. They exist only after `with_unknown_group`."""
        is_unknown = np.zeros(self.group_count, dtype=bool)
        for membership, codes in zip(self.memberships, self.codes.T, strict=True):
            if None in membership.groups:
                is_unknown |= codes == membership.groups.index(None)
        return is_unknown

    def format_labels(self, unknown_label: str = "unknown") -> list[str]:
        """Return each group's unique name. `unknown_label` names the unknown group, if there is one."""
        return format_intersection_labels(self.decode_labels(unknown_label))

    def decode_labels(self, unknown_label: str = "unknown") -> list[tuple[str, ...]]:
        """Return each group's label under each attribute."""
        return _decode_labels(
            [membership.groups for membership in self.memberships], self.codes, unknown_label
        )

    def build_membership_matrix(self, weights: FloatArray | None = None) -> FloatArray:
        """Return each cell's weight in each group. `weights` may be one of `compute_variant_weights`."""
        membership_matrix = np.zeros((len(self.cells), len(self._block_codes), self.groups_per_block))
        membership_matrix[np.arange(len(self.cells)), self.block_index] = (
            self.weights if weights is None else weights
        )
        return membership_matrix.reshape(len(self.cells), self.group_count)

    def compute_max_sample_sizes(self, sample_sizes: FloatArray) -> FloatArray:
        """Compute each group's size from the `sample_sizes` of all the tally's cells.

        It is an upper bound for randomized attributes, and the expectation for probabilities.
        """
        proportions = [
            membership.compute_max_proportions(self.cells) for membership in self.inferred_memberships
        ]
        joint_proportions = compute_rowwise_kronecker(proportions, len(self.cells))
        return np.maximum(self.sum_by_group(sample_sizes[self.cells], joint_proportions), 0)

    def find_undersized_groups(self, sample_sizes: FloatArray, total_count: float) -> BoolArray:
        """Return a mask of the undersized groups. Probabilistic ones count by their effective sample size."""
        max_sample_sizes = self.compute_max_sample_sizes(sample_sizes)
        if not self.is_probabilistic:
            return is_undersized(max_sample_sizes, total_count)
        is_imprecise = self.compute_effective_sample_sizes(sample_sizes) < MIN_SAMPLE_SIZE
        return np.asarray(is_imprecise & ~has_min_fraction(max_sample_sizes, total_count))

    def compute_effective_sample_sizes(self, sample_sizes: FloatArray) -> FloatArray:
        """Compute the number of people of known group who would give each rate as precisely (Kish)."""
        cell_sizes = sample_sizes[self.cells]
        weights = self.compute_variant_weights(cell_sizes, cell_sizes)[0]
        weight_sums: FloatArray = np.maximum(self.sum_by_group(cell_sizes, weights), 0)
        squared_weight_sums = self.sum_by_group(cell_sizes, weights**2)
        return np.nan_to_num(divide_or_nan(weight_sums**2, squared_weight_sums)).round(6)

    def find_reference_index(self, references: Mapping[str, int]) -> int | None:
        """Return the named reference group. An intersection has one only if each of its attributes does."""
        if not all(membership.name in references for membership in self.memberships):
            return None
        reference_codes = [references[membership.name] for membership in self.memberships]
        matches = np.flatnonzero((self.codes == reference_codes).all(axis=1))
        return int(matches[0]) if len(matches) else None


@dataclass(frozen=True, eq=False)
class Strata:
    """The combinations of control values that occur, and each cell's. No controls give one stratum."""

    controls: tuple[Attribute, ...]
    codes: IntArray
    index: IntArray

    @classmethod
    def from_controls(cls, controls: Sequence[Attribute], cells: IntArray) -> Strata:
        """Create the strata from the last columns of `cells`, which are those of `controls`."""
        columns = list(cells.T[cells.shape[1] - len(controls) :])
        return cls(tuple(controls), *factorize_combinations(columns, len(cells)))

    def __len__(self) -> int:
        return len(self.codes)

    @cached_property
    def cells(self) -> list[IntArray]:
        """The cells of each stratum."""
        return split_indices_by_code(self.index)

    @cached_property
    def labels(self) -> list[tuple[str, ...]]:
        """Each stratum's value under each control."""
        return self.format_labels("(unknown)")

    @cached_property
    def names(self) -> list[str]:
        """Each stratum's unique name, which is its key in JSON."""
        return format_intersection_labels(self.labels)

    def format_labels(self, unknown_label: str) -> list[tuple[str, ...]]:
        """Return each stratum's value under each control, with `unknown_label` for a null."""
        return _decode_labels([control.groups for control in self.controls], self.codes, unknown_label)


def find_group_indices(grouping: Grouping, other: Grouping) -> IntArray:
    """Return the index in `other` of each group of `grouping`, or -1 where `other` lacks it."""
    index_by_codes = {tuple(codes): index for index, codes in enumerate(other.codes.tolist())}
    return np.array([index_by_codes.get(tuple(codes), -1) for codes in grouping.codes.tolist()])


def format_group_labels(values: Sequence[Value], unknown_label: str) -> list[str]:
    """Return a unique label for each of `values`, with `unknown_label` for None."""
    return _deduplicate_labels([unknown_label if value is None else str(value) for value in values], values)


def format_intersection_labels(rows: Sequence[tuple[str, ...]]) -> list[str]:
    """Join each of `rows` into a unique name."""
    return _deduplicate_labels([" x ".join(row) for row in rows], rows)


def _group_inferred_by_source(memberships: Sequence[Membership]) -> list[list[Membership]]:
    memberships_by_source: dict[str, list[Membership]] = {}
    for membership in memberships:
        if membership.weights is not None:
            memberships_by_source.setdefault(membership.source, []).append(membership)
    return list(memberships_by_source.values())


def _has_negative_group_size(
    membership_weights: FloatArray, weight: FloatArray, squared_weight: FloatArray
) -> bool:
    """Return whether `membership_weights` estimate the size of some group as significantly negative."""
    standard_errors: FloatArray = np.sqrt(squared_weight @ membership_weights**2)
    z_scores = divide_or_nan(weight @ membership_weights, standard_errors)
    return bool((z_scores < -_REJECTION_Z_SCORE).any())


def _decode_labels(
    categories: Sequence[Sequence[Value]], codes: IntArray, unknown_label: str
) -> list[tuple[str, ...]]:
    """Convert each row of `codes`, which has an index into each of `categories`, to labels."""
    labels = [format_group_labels(values, unknown_label) for values in categories]
    return [tuple(map(operator.getitem, labels, row, strict=True)) for row in codes.tolist()]


def _deduplicate_labels(labels: list[str], values: Sequence[object]) -> list[str]:
    """Replace equal labels of different values, such as 1 and "1", with their `repr`."""
    label_counts = Counter(labels)
    return [
        label if label_counts[label] == 1 else repr(value)
        for label, value in zip(labels, values, strict=True)
    ]
