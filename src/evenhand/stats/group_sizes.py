"""The thresholds below which a group counts as small."""

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray
from evenhand.report.suppression import DEFAULT_MIN_CELL

# With fewer people, a rate's 95% margin of error can exceed 14 percentage points.
MIN_SAMPLE_SIZE = 50
# In a small sample every group has few people, so a group is undersized only relative to the total.
_MIN_GROUP_FRACTION = 0.05


def is_undersized(sample_sizes: FloatArray | float, total_count: float) -> BoolArray:
    """Return whether each group has under 50 people and under 5% of `total_count`."""
    rounded_sizes = np.round(sample_sizes, 6)  # fractions of people sum inexactly
    return np.asarray(
        (rounded_sizes < MIN_SAMPLE_SIZE) & (rounded_sizes < round(_MIN_GROUP_FRACTION * total_count, 6))
    )


def has_min_fraction(sample_sizes: FloatArray, total_count: float) -> BoolArray:
    """Return whether each group has at least 5% of `total_count`."""
    return sample_sizes >= _MIN_GROUP_FRACTION * total_count


def is_under_two_percent(
    sample_sizes: FloatArray, weight: FloatArray, known_mask: BoolArray | slice = slice(None)
) -> BoolArray:
    """Apply the rule of Local Law 144 behind `exclude_small`: under 2% of the people of known group.

    A survey may have few rows of a large group, so the group's `weight` must be that small too.
    """
    small_masks = [
        np.round(50 * sizes / (sizes[known_mask].sum() or 1), 9) < 1 for sizes in (sample_sizes, weight)
    ]
    return np.asarray(small_masks[0] & small_masks[1])


def select_poolable(sample_sizes: FloatArray) -> BoolArray:
    """Return the groups that enter pooled variances, so that no interval depends on a suppressed group.

    Groups under `DEFAULT_MIN_CELL` are omitted, unless they contain most of the people.
    """
    sizes = np.where(np.isnan(sample_sizes), 0, sample_sizes).round(6)
    is_poolable = sizes >= DEFAULT_MIN_CELL
    return np.asarray(is_poolable | (2 * sizes[is_poolable].sum() < sizes.sum()))
