"""The search for the approved applicants who are nearest to a denied one, and no better qualified."""

import math
from typing import NamedTuple

import numpy as np

from evenhand.auditing.file_review.qualifications import Qualifications
from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray

# This many candidates with the nearest log-odds give a bound on the distance, which prunes the others.
_PILOT_SIZE = 2_000


class Comparators(NamedTuple):
    """Some rows and their distances from a case, in order of preference."""

    rows: IntArray
    distances: FloatArray


class ComparatorPool:
    """The rows that are `is_eligible` as comparators, for the cases in the same one of `strata`."""

    def __init__(self, qualifications: Qualifications, is_eligible: BoolArray, strata: IntArray) -> None:
        self._log_odds, self._strata = qualifications.log_odds, strata
        self._scales = sorted(qualifications.scales, key=lambda scale: -scale.importance)
        rows = np.flatnonzero(is_eligible)
        self._rows = rows[np.lexsort((self._log_odds[rows], strata[rows]))]
        self._sorted_log_odds = self._log_odds[self._rows]
        self._stratum_starts = np.searchsorted(strata[self._rows], np.arange(strata.max() + 2))

    def find_matchable_rows(self) -> BoolArray:
        """Return a mask of all the rows that have at least one possible comparator."""
        starts, ends = self._stratum_starts[:-1], self._stratum_starts[1:]
        min_log_odds = np.where(starts < ends, np.append(self._sorted_log_odds, np.inf)[starts], np.inf)
        return np.asarray(self._log_odds >= min_log_odds[self._strata])

    def find_comparators(self, case: int, count: int) -> Comparators:
        """Find the `count` nearest rows whose log-odds are at most those of the row `case`.

        The rows that are no better on any factor come before all the others. Ties go to the earlier row.
        """
        start, end = self._stratum_starts[self._strata[case] :][:2]
        end = start + np.searchsorted(self._sorted_log_odds[start:end], self._log_odds[case], side="right")
        candidates = self._rows[start:end]
        preferred = self._find_nearest(candidates, case, count, allows_better=False)
        if len(preferred.rows) == count:
            return preferred
        other_candidates = candidates[~np.isin(candidates, preferred.rows)]
        others = self._find_nearest(other_candidates, case, count - len(preferred.rows), allows_better=True)
        return Comparators(*map(np.append, preferred, others, strict=True))

    def _find_nearest(self, rows: IntArray, case: int, count: int, *, allows_better: bool) -> Comparators:
        max_squared_distance = math.inf
        if len(rows) > _PILOT_SIZE:
            pilot = self._find_nearest(rows[-_PILOT_SIZE:], case, count, allows_better=allows_better)
            if len(pilot.rows) == count:
                max_squared_distance = float(pilot.distances[-1]) ** 2 * (1 + 1e-9)
        squared_distances = np.zeros(len(rows))
        for scale in self._scales:
            squared_distances += scale.compute_squared_distances(rows, case)
            is_near = squared_distances <= max_squared_distance
            rows, squared_distances = rows[is_near], squared_distances[is_near]
            if not allows_better:
                is_kept = ~scale.find_better_rows(rows, case)
                rows, squared_distances = rows[is_kept], squared_distances[is_kept]
        order = np.lexsort((rows, squared_distances))[:count]
        return Comparators(rows[order], np.sqrt(squared_distances[order]))
