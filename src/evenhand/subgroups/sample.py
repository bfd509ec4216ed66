"""Binned rows, and their split into a search sample and a confirmation sample."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from evenhand.aggregation.cell_statistics import CellStatistics
from evenhand.dataset.arrays import FloatArray, IntArray, compact_codes
from evenhand.subgroups.search import BinCodes

# Finding a subgroup among thousands takes more evidence than confirming one of a few.
SEARCH_FRACTION = 2 / 3
# Beyond this many people, the search gains little, and the others all go to the confirmation sample.
MAX_SEARCH_SAMPLE_SIZE = 500_000
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class BinnedSample:
    """Parallel columns, with an entry for each row or for each sum of identical rows.

    Attributes
    ----------
    codes : int array of shape (features, entries)
        The bin of each feature.
    cells, strata : int array
        The cell of the tally, and the bin of the score, which is 0 if scores are not controlled for.
    classes : int array
        The decision times 3, plus the outcome's code.
    """

    codes: BinCodes
    cells: IntArray
    strata: IntArray
    classes: IntArray
    sums: CellStatistics

    def select_entries(self, indices: IntArray) -> Self:
        """Return the entries at `indices`."""
        return type(self)(
            self.codes.take(indices, axis=1),
            self.cells[indices],
            self.strata[indices],
            self.classes[indices],
            self.sums.select(indices),
        )

    def split_by_person(self, persons: IntArray | None) -> tuple[Self, Self]:
        """Assign each person at random to the search sample or to the confirmation sample.

        The people are sorted by a hash of their data first, so the result depends on neither the order of the
        rows nor the ids, and a row with a count is split as that many rows are.
        """
        hashes, rng = self._compute_hashes(), np.random.default_rng(0)
        probability = min(SEARCH_FRACTION, MAX_SEARCH_SAMPLE_SIZE / self.sums.sample_size.sum())
        if persons is None:
            order = np.argsort(hashes)
            is_first = np.append(True, np.diff(hashes[order]) != 0)
            starts = np.flatnonzero(is_first)
            sums = self.sums.map_arrays(lambda terms: np.add.reduceat(terms[order], starts))
            merged = replace(self.select_entries(order[starts]), sums=sums)
            search_counts = rng.binomial(sums.count.astype(np.int64), probability)
            return merged._select_counts(search_counts.astype(float)), merged._select_counts(
                sums.count - search_counts
            )
        ids, persons = compact_codes(persons)
        person_hashes = np.zeros(len(ids), dtype=np.uint64)
        np.add.at(person_hashes, persons, hashes)
        is_searched = np.empty(len(ids), dtype=bool)
        is_searched[np.argsort(person_hashes)] = rng.random(len(ids)) < probability
        order = np.argsort(hashes)
        mask = is_searched[persons[order]]
        return self.select_entries(order[mask]), self.select_entries(order[~mask])

    def _select_counts(self, counts: FloatArray) -> Self:
        indices = np.flatnonzero(counts)
        sample, kept_counts = self.select_entries(indices), counts[indices]
        return replace(
            sample, sums=sample.sums.map_arrays(lambda sums: sums / sample.sums.count * kept_counts)
        )

    def _compute_hashes(self) -> NDArray[np.uint64]:
        # Single precision removes the rounding error of multiplying a weight by a count.
        unit_terms = [
            (terms / self.sums.count).astype(np.float32).view(np.uint32)
            for terms in (self.sums.weight, self.sums.sample_size)
        ]
        hashes = np.zeros(len(self.cells), dtype=np.uint64)
        for column in (*self.codes, self.cells, self.strata, self.classes, *unit_terms):
            hashes += column.astype(np.uint64) + np.uint64(1)
            hashes *= _MULTIPLIER
            hashes ^= hashes >> np.uint64(29)
        return hashes
