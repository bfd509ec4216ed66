"""The constraint that a search satisfies: all the groups' rates lie in one window."""

from dataclasses import dataclass, replace

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray
from evenhand.mitigation.constraint_specs import RateConstraintSpec

TOLERANCE = 1e-12  # rates that differ by exactly the limit satisfy it despite rounding
UNCONSTRAINED_MARGIN = -2.0  # allows any rate


@dataclass(frozen=True)
class RateConstraint:
    """For some window [L, U], every group has rate + `upper_margin` <= U and rate - `lower_margin` >= L.

    `allowance` is U - L for a gap, and (U - L) / U for a ratio. A negative margin lets a group lie outside
    the window. With a reference group, only that group is bounded by U, and only the others by L. Margins
    are (groups,), or (components, groups) for a policy with several rates in each group.
    """

    spec: RateConstraintSpec
    allowance: float
    upper_margin: FloatArray
    lower_margin: FloatArray

    @classmethod
    def from_spec(cls, spec: RateConstraintSpec, allowance: float | None = None) -> RateConstraint:
        """Create the constraint without margins. `allowance` defaults to the limit's."""
        zeros = np.zeros(len(spec.group_names))
        allowance = spec.limit.tolerance if allowance is None else allowance
        return cls(spec, allowance, zeros, zeros).with_margins(zeros, zeros)

    def with_margins(
        self,
        upper_margin: FloatArray | float,
        lower_margin: FloatArray | float,
        group_mask: BoolArray | bool = True,
    ) -> RateConstraint:
        """Return the constraint with new margins for the groups in `group_mask`."""
        upper = np.where(group_mask, upper_margin, self.upper_margin)
        lower = np.where(group_mask, lower_margin, self.lower_margin)
        if (reference := self.spec.reference) is not None:
            is_reference = np.arange(len(upper)) == reference
            upper = np.where(is_reference, upper, UNCONSTRAINED_MARGIN)
            lower = np.where(is_reference, UNCONSTRAINED_MARGIN, lower)
        return replace(self, upper_margin=upper, lower_margin=lower)

    @property
    def is_gap(self) -> bool:
        """Whether the limit is on a gap, as opposed to a ratio."""
        return self.spec.limit.kind == "gap"

    @property
    def relaxed_mask(self) -> BoolArray:
        """The groups that may lie outside the window."""
        return np.asarray(np.atleast_2d(np.maximum(self.upper_margin, self.lower_margin)).max(axis=0) < 0)

    @property
    def slope(self) -> float:
        """The derivative of the window's lower bound with respect to its upper bound."""
        return 1.0 if self.is_gap else 1 - self.allowance

    def compute_lower_bound[T: (float, FloatArray)](self, upper_bound: T) -> T:
        """Return the lower bound of the window that has `upper_bound`."""
        return upper_bound - self.allowance if self.is_gap else upper_bound * (1 - self.allowance)

    def compute_required_allowance(self, rates: FloatArray) -> FloatArray:
        """Return the smallest allowance that `rates`, of shape (..., groups), satisfy."""
        upper_bound = (rates + self.upper_margin).max(axis=-1)
        width = upper_bound - (rates - self.lower_margin).min(axis=-1)
        return np.asarray(width if self.is_gap else width / np.maximum(upper_bound, 1e-300))

    def is_satisfied(self, rates: FloatArray) -> BoolArray:
        """Return whether `rates`, of shape (..., groups), satisfy the constraint."""
        return self.compute_required_allowance(rates) <= self.allowance + TOLERANCE
