"""The tests of the candidates on the confirmation sample, and the choice of those to list."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from evenhand.dataset.arrays import BoolArray, compact_codes
from evenhand.subgroups.candidates import Candidate
from evenhand.subgroups.contrast import EXCLUDED, ContrastEstimates
from evenhand.subgroups.sample import BinnedSample
from evenhand.subgroups.search import compute_mask

# Two subgroups are near-duplicates if more than this fraction of the people in either are in both.
MAX_JACCARD_INDEX = 0.6


@dataclass(frozen=True, eq=False)
class ConfirmedCandidate:
    """A candidate, with its rows among all the rows and in the confirmation sample."""

    candidate: Candidate
    estimates: ContrastEstimates
    mask: BoolArray
    confirmation_mask: BoolArray


class Confirmation:
    """The tests of `candidates`, which were chosen without the people in `sample`.

    Each has a Bonferroni-corrected interval, so the intervals also hold for those that are listed.

    Attributes
    ----------
    listed : list of ConfirmedCandidate
    blocked_count : int
        The candidates that are significant among the known outcomes, but not for every missing outcome.
    suppressed_count : int
        The confirmed candidates that differ from a listed one by fewer than `min_cell` people.
    """

    def __init__(
        self,
        candidates: Sequence[Candidate],
        all_rows: BinnedSample,
        sample: BinnedSample,
        *,
        tail: float,
        min_cell: int,
        bounds_missing_outcomes: bool,
    ) -> None:
        self._all_rows, self._sample, self._min_cell = all_rows, sample, min_cell
        self._tail, self._bounds_missing_outcomes = tail / max(len(candidates), 1), bounds_missing_outcomes
        self.listed: list[ConfirmedCandidate] = []
        self.blocked_count = self.suppressed_count = 0
        for candidate in candidates:
            item = self._test_candidate(candidate)
            if item is None or self._is_redundant(item):
                continue
            if any(self._is_disclosive(item, other) for other in self.listed):
                self.suppressed_count += 1
            else:
                self.listed.append(item)
        # A subgroup can also be explained by narrower ones that were found after it.
        for item in self.listed[-2::-1]:
            if self._is_redundant(item):
                self.listed.remove(item)

    def _test_candidate(self, candidate: Candidate) -> ConfirmedCandidate | None:
        sample, (contrast, conjunction) = self._sample, candidate
        mask = compute_mask(sample.codes, conjunction.conditions)
        estimates = contrast.estimate_subgroup(
            sample, mask, sample.strata, self._tail, bounds_missing_outcomes=False
        )
        if round(estimates.min_sample_size, 6) < self._min_cell or not estimates.is_significant:
            return None
        if self._bounds_missing_outcomes:
            estimates = contrast.estimate_subgroup(
                sample, mask, sample.strata, self._tail, bounds_missing_outcomes=True
            )
            if not estimates.is_significant:
                self.blocked_count += 1
                return None
        all_mask = compute_mask(self._all_rows.codes, conjunction.conditions)
        return ConfirmedCandidate(candidate, estimates, all_mask, mask)

    def _is_redundant(self, item: ConfirmedCandidate) -> bool:
        """Return whether `item` nearly duplicates a listed subgroup, or is not significant given them all."""
        contrast, sample, sizes = item.candidate.contrast, self._sample, self._all_rows.sums.sample_size
        others = [
            other for other in self.listed if other.candidate.contrast is contrast and other is not item
        ]
        strata = sample.strata
        for other in others:
            overlap_size = sizes[item.mask & other.mask].sum()
            if overlap_size > MAX_JACCARD_INDEX * sizes[item.mask | other.mask].sum():
                return True
            strata = compact_codes(2 * strata + other.confirmation_mask)[1]
        if not others:
            return False
        return not contrast.estimate_subgroup(
            sample, item.confirmation_mask, strata, self._tail, bounds_missing_outcomes=False
        ).is_significant

    def _is_disclosive(self, first: ConfirmedCandidate, second: ConfirmedCandidate) -> bool:
        """Return whether two subgroups, or the denominators of their rates, differ by only a few people."""
        all_sizes, sizes = self._all_rows.sums.sample_size, self._sample.sums.sample_size
        differences: list[float] = [
            all_sizes[first.mask & ~second.mask].sum(),
            all_sizes[second.mask & ~first.mask].sum(),
        ]
        is_different = first.confirmation_mask != second.confirmation_mask
        for contrast in {first.candidate.contrast, second.candidate.contrast}:
            # The second set is the difference between one subgroup and the complement of the other.
            arms = contrast.classify_entries(self._sample) // 2
            for mask in (is_different, ~is_different):
                is_counted = mask & (arms != EXCLUDED)
                differences += np.bincount(arms[is_counted], sizes[is_counted]).tolist()
        return any(0 < round(size, 6) < self._min_cell for size in differences)
