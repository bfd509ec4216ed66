"""Validation of a scorecard's inputs when its groups are given as probabilities."""

from collections.abc import Mapping, Sequence

import numpy as np

from evenhand.dataset.arrays import FloatArray, IntArray, compact_codes, factorize_combinations, sum_by_index
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.mitigation.scorecard.training_records import Levels, ScorecardRecords
from evenhand.stats.membership.base import Membership
from evenhand.stats.membership.probabilistic import ProbabilisticMembership

_MAX_INSPECTED_ROWS = 20_000
# An indicator of a probability above 0.5 explains about 85% of its variance.
# Ordinary features explain far less.
_COPY_R_SQUARED_THRESHOLD = 0.7
_MIN_DEGREES_OF_FREEDOM = 50
_GRID_SIZE = 20


def validate_group_probabilities(
    records: ScorecardRecords, memberships: Sequence[Membership], levels: Mapping[str, Levels]
) -> None:
    """Reject a feature that copies the probabilities, and true groups that are known by score."""
    for membership in memberships:
        if not isinstance(membership, ProbabilisticMembership):
            continue
        profiles = membership.profiles
        rows = np.flatnonzero(membership.is_known[records.cell])
        rows = rows[profiles.has_estimate[membership.code[records.cell[rows]]]]
        rows = rows[:: len(rows) // _MAX_INSPECTED_ROWS + 1]
        profile = membership.code[records.cell[rows]]
        probabilities = profiles.probabilities[profile]
        if profiles.area_bands is not None:
            # These profiles are also split by area, and so would determine any feature of the area.
            grid_points = np.rint(probabilities * _GRID_SIZE).astype(np.intp)
            profile = factorize_combinations(list(grid_points.T), len(rows))[1]
        for name, level in levels.items():
            if _is_probability_copy(level[rows].astype(np.intp), profile, probabilities):
                raise InputError(
                    t"The feature {name} is almost a copy of the probabilities of {membership.name}, so a "
                    t"rule that uses it is not blind. Remove it from {Parameter('features')}."
                )
        if membership.is_corrected:
            quintile = np.searchsorted(np.quantile(records.score, [0.2, 0.4, 0.6, 0.8]), records.score)
            scale_factor = records.tally.cell_sample_sizes.sum() / records.count.sum()
            stacked_counts = np.column_stack(
                [records.count, records.count * membership.has_true_group[records.cell]]
            )
            sample_size, labeled_size = sum_by_index(quintile, stacked_counts * scale_factor, 5).T
            membership.validate_random_sample(sample_size, labeled_size, "their scores")
        else:
            weights = records.count * records.survey_weight
            score_sums = np.bincount(records.cell, weights * records.score, len(membership.code)).astype(
                float
            )
            membership.validate_not_overwritten(
                membership.cell_weight, score_sums, float(records.score.std()), "their scores"
            )


def _is_probability_copy(level: IntArray, profile: IntArray, probabilities: FloatArray) -> bool:
    """Return whether a feature's levels almost determine one of the probabilities, or the reverse."""
    level = compact_codes(level)[1]
    numeric_levels = np.column_stack([level, level == np.bincount(level).argmax()]).astype(float)
    return (
        max(_compute_max_r_squared(level, probabilities), _compute_max_r_squared(profile, numeric_levels))
        > _COPY_R_SQUARED_THRESHOLD
    )


def _compute_max_r_squared(index: IntArray, columns: FloatArray) -> float:
    """Return the largest adjusted R squared of any of `columns` on the categories `index`."""
    categories, index = compact_codes(index)
    if len(index) < len(categories) + _MIN_DEGREES_OF_FREEDOM:
        return 0.0
    means = sum_by_index(index, columns, len(categories)) / np.bincount(index)[:, None]
    residual_variance = ((columns - means[index]) ** 2).sum(axis=0) / (len(index) - len(categories))
    return float((1 - (residual_variance + 1e-12) / (columns.var(axis=0) + 1e-12)).max())
