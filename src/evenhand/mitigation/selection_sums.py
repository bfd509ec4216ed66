"""A policy's decisions, summed by cell, score band and outcome. Row accounting needs that detail."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from evenhand.aggregation.tallies import Tally
from evenhand.dataset.arrays import FloatArray, IntArray

BAND_COUNT = 20


@dataclass(frozen=True, eq=False)
class SelectionSums:
    """The weight and the squared weight of all rows and of the selected rows, cells x bands x outcomes.

    The bands are such that rows in one band would mostly get the same decision if they were in the same cell.
    """

    weight: FloatArray
    squared_weight: FloatArray
    selected: FloatArray
    selected_squared_weight: FloatArray


def compute_binomial_sums(coefficients: FloatArray, weight: FloatArray, selected: FloatArray) -> FloatArray:
    """Replace the last axis, the outcomes, with the failures and successes that `coefficients` define."""
    unselected_counts = (weight - selected) @ coefficients[0]
    return np.asarray(unselected_counts + selected @ coefficients[1])


def sum_by_cutoff(weight: FloatArray) -> FloatArray:
    """Sum `weight`, (..., bands, outcomes), up to each band: over all outcomes, and within each."""
    cumulative = weight.cumsum(axis=-2)
    return np.hstack([cumulative.sum(axis=-1), cumulative.reshape(len(weight), -1)])


def assign_quantile_bands(weight: FloatArray, band_count: int = BAND_COUNT) -> IntArray:
    """Assign consecutive entries with these weights to at most `band_count` bands of about equal weight."""
    ranks = (np.cumsum(weight) - weight / 2) / weight.sum()
    return np.minimum(ranks * band_count, band_count - 1).astype(np.intp)


class BinnedSums:
    """The sums of `tally`, for policies that decide by cell and bin.

    `impute_outcomes` converts the outcome axis of the tally's sums to the problem's outcome classes.
    """

    def __init__(self, tally: Tally, impute_outcomes: Callable[[FloatArray], FloatArray]) -> None:
        self._tally, self._impute_outcomes = tally, impute_outcomes
        self._get_totals = cache(self._compute_totals)

    def _compute_totals(self, per_person: bool) -> tuple[IntArray, list[FloatArray], list[FloatArray]]:
        """Return each band's first bin, and the weight and the squared weight by bin and by band."""
        sums = (self._tally.weight_by_person() if per_person else self._tally).sums
        bands = assign_quantile_bands(sums.weight.sum(axis=(0, 2)))
        band_starts = np.flatnonzero(np.diff(bands, prepend=-1))
        by_bin = [self._impute_outcomes(sums.weight)]
        by_bin += [] if sums.squared_weight is sums.weight else [self._impute_outcomes(sums.squared_weight)]
        return band_starts, by_bin, [np.add.reduceat(array, band_starts, axis=1) for array in by_bin]

    def sum_selection(self, probabilities: FloatArray, *, per_person: bool) -> SelectionSums:
        """Sum the rows, given the selection probability of each cell and bin."""
        band_starts, by_bin, totals = self._get_totals(per_person)
        selected = [
            np.add.reduceat(array * probabilities[:, :, None], band_starts, axis=1) for array in by_bin
        ]
        return SelectionSums(totals[0], totals[-1], selected[0], selected[-1])
