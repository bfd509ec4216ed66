"""Measures of how well a column predicts the groups: as a near copy, or as a strong proxy."""

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray
from evenhand.dataset.columns import Factor

# A column with many values can identify a smaller group by chance.
_MIN_SAMPLE_SIZE = 20
# Typos and stale records make a copy inexact. The best ordinary feature in UCI Adult, relationship for sex,
# has an error rate above 60%.
_COPY_MAX_ERROR_RATE = 0.05
# The balanced accuracy halfway between chance and an exact copy.
STRONG_PROXY_THRESHOLD = 0.75


def build_contingency_table(
    levels: IntArray, groups: Factor, sample_sizes: FloatArray | None = None
) -> FloatArray:
    """Count the people by level of a column (rows) and known group (columns)."""
    group_count = len(groups.values)
    table = np.bincount(
        levels * group_count + groups.codes, sample_sizes, (int(levels.max(initial=0)) + 1) * group_count
    )
    return table.reshape(-1, group_count)[:, [value is not None for value in groups.values]].astype(float)


def is_near_copy(table: FloatArray) -> bool:
    """Return whether some levels contain nearly all of one group and almost no other people.

    `table` has the shape (levels, groups). Each person is classified by the other people in their level
    (leave-one-out), so a column of ids is not a copy.
    """
    group_counts, rest_counts = _split_one_vs_rest(table)
    misclassified = np.where(group_counts - 1 > rest_counts, 0, group_counts) + np.where(
        rest_counts - 1 > group_counts, 0, rest_counts
    )
    minority_size = np.minimum(group_counts.sum(axis=0), rest_counts.sum(axis=0))
    return bool(
        (misclassified.sum(axis=0) <= _COPY_MAX_ERROR_RATE * minority_size)[_find_large_groups(table)].any()
    )


def compute_proxy_strength(table: FloatArray) -> float:
    """Return the highest leave-one-out balanced accuracy with which the levels identify one group."""
    group_counts, rest_counts = (counts[:, _find_large_groups(table)] for counts in _split_one_vs_rest(table))
    group_sizes, rest_sizes = group_counts.sum(axis=0), rest_counts.sum(axis=0)
    sensitivity = (
        np.where((group_counts - 1) / group_sizes > rest_counts / rest_sizes, group_counts, 0).sum(axis=0)
        / group_sizes
    )
    specificity = (
        np.where((rest_counts - 1) / rest_sizes > group_counts / group_sizes, rest_counts, 0).sum(axis=0)
        / rest_sizes
    )
    return float(((sensitivity + specificity) / 2).max(initial=0.5))


def _split_one_vs_rest(table: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the counts inside and outside each group, by level."""
    return table, table.sum(axis=1, keepdims=True) - table


def _find_large_groups(table: FloatArray) -> BoolArray:
    sizes = table.sum(axis=0)
    return np.asarray(np.minimum(sizes, sizes.sum() - sizes) >= _MIN_SAMPLE_SIZE)
