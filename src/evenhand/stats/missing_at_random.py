"""Tests of the assumption that outcomes or predictions are missing at random."""

from collections.abc import Sequence

import numpy as np

from evenhand.aggregation.cell_statistics import UNKNOWN, OutcomeClass
from evenhand.aggregation.tallies import Tally
from evenhand.dataset.arrays import FloatArray, divide_or_nan, sum_by_index
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.stats.group_sizes import MIN_SAMPLE_SIZE
from evenhand.stats.grouping import Grouping
from evenhand.stats.membership.base import Membership

# A random sample exceeds this z-score at any of the deciles with probability under 1 in 100,000.
_MAX_Z_SCORE = 5.0
_MAX_TESTED_GROUPS = 20  # the largest; smaller ones have little power, and there may be thousands
_DECILES = np.linspace(0.1, 0.9, 9)


def validate_missing_at_random(sample_sizes: FloatArray, outcomes: tuple[OutcomeClass, ...]) -> None:
    """Raise an `InputError` if having an outcome is associated with the score or the decision.

    `sample_sizes` is bins x outcomes. At each decile, the proportions without an outcome on its two sides are
    compared by the two-proportion test: z = (p1 - p2) / sqrt(p (1 - p) (1 / n1 + 1 / n2)).
    """
    if UNKNOWN not in outcomes:
        return
    cumulative_count = np.cumsum(sample_sizes.sum(axis=1))
    cumulative_missing = np.cumsum(sample_sizes[:, outcomes.index(UNKNOWN)])
    total_count, missing_count = cumulative_count[-1], cumulative_missing[-1]
    decile_bins = np.searchsorted(cumulative_count, _DECILES * total_count)
    # Ties may put a decile inside a bin, so both edges of that bin are tested.
    split_indices = np.union1d(decile_bins, np.maximum(decile_bins - 1, 0))
    split_indices = split_indices[
        (cumulative_count[split_indices] > 0) & (cumulative_count[split_indices] < total_count)
    ]
    if not len(split_indices) or not 0 < missing_count < total_count:
        return
    count_below = cumulative_count[split_indices]
    count_above = total_count - cumulative_count[split_indices]
    missing_rate = missing_count / total_count
    rate_below = cumulative_missing[split_indices] / count_below
    rate_above = (missing_count - cumulative_missing[split_indices]) / count_above
    z_scores = np.abs(rate_below - rate_above) / np.sqrt(
        missing_rate * (1 - missing_rate) * (1 / count_below + 1 / count_above)
    )
    if z_scores[max_index := z_scores.argmax()] > _MAX_Z_SCORE:
        raise InputError(
            t"The rows with outcomes are not a random sample: outcomes are missing for "
            t"{rate_below[max_index]:.1%} of the rows with lower scores or decisions, and for "
            t"{rate_above[max_index]:.1%} of the others. Omit {Parameter('missing_outcomes', 'random')}."
        )


def is_missing_at_random_plausible(tally: Tally, memberships: Sequence[Membership]) -> bool:
    """Return False if a decision or a group has no outcomes, or lacks them significantly more often."""
    by_cell = tally.sums.sample_size.sum(axis=1)
    contingency_tables = [tally.sums.sample_size.sum(axis=0)]
    for membership in memberships:
        if membership.weights is None:
            is_known = membership.is_known
            contingency_tables.append(
                sum_by_index(membership.code[is_known], by_cell[is_known], len(membership.groups))
            )
    return not any(_is_missing_at_random_rejected(counts, tally) for counts in contingency_tables)


def _is_missing_at_random_rejected(counts: FloatArray, tally: Tally) -> bool:
    """Test each of the largest rows of `counts` (levels x outcome classes) against the rest."""
    sizes = counts.sum(axis=1)
    labeled_counts = np.delete(counts, tally.outcomes.index(UNKNOWN), axis=1).sum(axis=1)
    if ((sizes > 0) & (labeled_counts == 0)).any():
        return True
    try:
        for group_counts in counts[np.argsort(-sizes)[:_MAX_TESTED_GROUPS]]:
            validate_missing_at_random(
                np.stack([group_counts, counts.sum(axis=0) - group_counts]), tally.outcomes
            )
    except InputError:
        return True
    return False


def are_missing_predictions_informative(tally: Tally, grouping: Grouping) -> bool:
    """Return whether, within some group, the rows without a prediction have different true outcomes."""
    if not tally.skipped_rows or not tally.labelled or grouping.inferred_memberships:
        return False
    missing = tally.sum_missing_predictions(grouping.column_indices).by_cell.sample_size[:, :2]
    observed = tally.sums.sample_size.sum(axis=1)[:, :2]
    missing, observed = (grouping.sum_by_group(counts[grouping.cells]) for counts in (missing, observed))
    missing_size, observed_size = missing.sum(axis=1), observed.sum(axis=1)
    pooled_rate = divide_or_nan(missing[:, 1] + observed[:, 1], missing_size + observed_size)
    difference = divide_or_nan(missing[:, 1], missing_size) - divide_or_nan(observed[:, 1], observed_size)
    inverse_size = divide_or_nan(1, missing_size) + divide_or_nan(1, observed_size)
    is_significant = difference**2 > _MAX_Z_SCORE**2 * pooled_rate * (1 - pooled_rate) * inverse_size
    return bool((is_significant & (missing_size >= MIN_SAMPLE_SIZE)).any())
