"""The interface of every kind of membership."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray
from evenhand.dataset.attribute import Attribute
from evenhand.dataset.scalars import Value
from evenhand.stats.group_sizes import MIN_SAMPLE_SIZE

UNKNOWN_CODE = -1


@dataclass(frozen=True, eq=False)
class Membership:
    """One attribute's groups, and each cell's membership in them. This class implements observed groups.

    Attributes
    ----------
    attribute : Attribute
        The true groups, with their spellings.
    groups : tuple
        The groups that are compared. They include None, the unknown group, only after `with_unknown_group`.
    code : int array
        Each cell's group index, or `UNKNOWN_CODE`. For inferred groups, it is the cell's row of `weights`.
    weights : float array of shape (codes, groups), or None
        For inferred groups, a person's weight in each. Its expectation is 1 in the person's true group and 0
        in the others, so weighted sums are unbiased.
    column_indices : tuple of int
        The columns of the tally's cells that define the attribute. Indicators have several.
    is_within_area : bool
        Whether the linear weights are those of the within-area estimate.
    """

    attribute: Attribute
    groups: tuple[Value, ...]
    code: IntArray
    weights: FloatArray | None = None
    column_indices: tuple[int, ...] = ()
    is_within_area: bool = False

    @classmethod
    def from_observed(cls, attribute: Attribute, group_indices: IntArray) -> Membership:
        """Create the membership from each cell's index in `attribute.groups`."""
        groups = tuple(group for group in attribute.groups if group is not None)
        return cls(attribute, groups, np.where(group_indices < len(groups), group_indices, UNKNOWN_CODE))

    @property
    def name(self) -> str:
        """The attribute's name."""
        return self.attribute.name

    @property
    def is_known(self) -> BoolArray:
        """The cells that have information about their groups."""
        return np.not_equal(self.code, UNKNOWN_CODE)

    @property
    def is_in_unknown_group(self) -> BoolArray:
        """The cells in the group that `with_unknown_group` added."""
        unknown_code = len(self.groups) - 1 if self.weights is None else len(self.weights) - 1
        return np.asarray((self.code == unknown_code) & (None in self.groups))

    @property
    def source(self) -> str:
        """The column from which the weights are inferred. Different sources are independent."""
        return self.name

    def compute_joint_weights(self, others: Sequence[Membership], cells: IntArray) -> FloatArray:
        """Return the weights (cells x groups x ...), crossed with `others` that have the same `source`."""
        assert self.weights is not None
        assert not others
        return np.asarray(self.weights[self.code[cells]])

    @property
    def has_estimator_variants(self) -> bool:
        """Whether `weights` and `compute_linear_weights` are unbiased under different assumptions."""
        return False

    def compute_linear_weights(self, cells: IntArray, weight: FloatArray | None) -> FloatArray:
        """Return the weights of a regression on `cells` with `weight`, or on the whole sample for None."""
        raise NotImplementedError

    def to_uncorrected(self) -> Membership:
        """Return the membership that ignores any true groups given beside probabilities."""
        return self

    def to_recalibrated(self) -> Membership:
        """Return the membership that uses any true groups only to correct the probabilities of all rows."""
        return self

    def to_within_area(self) -> Membership:
        """Return the membership whose only estimator is the within-area one, or this one if it has none."""
        return self

    def is_nearly_full_sample(self, cells: IntArray) -> bool:
        """Return whether a regression on `cells` is practically that on the whole sample."""
        return True

    def compute_max_proportions(self, cells: IntArray) -> FloatArray:
        """Return the proportions (cells x groups) by which undersized groups are identified."""
        return np.ones((len(cells), len(self.groups)))

    def count_unknown(self, sample_sizes: FloatArray) -> float:
        """Count the people of unknown group, given each cell's `sample_sizes`."""
        return float(sample_sizes[~self.is_known].sum())

    def with_unknown_group(
        self, sample_sizes: FloatArray, min_sample_size: float = MIN_SAMPLE_SIZE
    ) -> Membership:
        """Add a group for the people of unknown group, if there are at least `min_sample_size`."""
        if round(self.count_unknown(sample_sizes), 6) < min_sample_size:
            return self
        return replace(
            self, groups=(*self.groups, None), code=np.where(self.is_known, self.code, len(self.groups))
        )
