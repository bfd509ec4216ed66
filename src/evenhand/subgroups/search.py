"""Beam search for the conjunction of conditions on binned features that has the highest score.

A subgroup's score is z^2 / 2, which approximates its log likelihood ratio, minus a penalty for each condition
that grows with the number of conditions that it was chosen from. The search proves nothing, and its results
are tested on other people.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray

type BinCodes = NDArray[np.uint16]  # features x rows

MAX_CONDITIONS = 3
_BEAM_WIDTH = 12
_REFINED_COUNT = 2
_MAX_REFINEMENT_PASSES = 3
# The beam tries two-sided ranges on this grid only. Refinement tries every range.
_RANGE_GRID_SIZE = 12
_MAX_LEVELS_PER_CONDITION = 4
# A feature's levels are divided among this many families, so that the beam can hold several of them.
_LEVEL_FAMILY_COUNT = 3
# The effective numbers of independent thresholds and ranges of a numeric feature.
_THRESHOLD_CHOICES, _RANGE_CHOICES = 8, 60
# A weight of 1 would be a Bonferroni correction, which is too strict for overlapping subgroups.
_PENALTY_WEIGHT = 0.7


class BinLayout(NamedTuple):
    """A feature's bins: `interval_count` ordered intervals, `level_count` levels, and one for the rest."""

    interval_count: int
    level_count: int

    @property
    def bin_count(self) -> int:
        return self.interval_count + self.level_count + 1


class BinCondition(NamedTuple):
    """The rows whose bin of `feature` is in `bins`, or is not if `is_negated`."""

    feature: int
    bins: Sequence[int]
    is_negated: bool
    penalty: float


class Conjunction(NamedTuple):
    """Conditions on distinct features, with the penalized score of the rows that meet all of them."""

    score: float
    conditions: tuple[BinCondition, ...]


class Objective(Protocol):
    """A test statistic of the sums of `terms` (terms x rows) over a subgroup."""

    terms: FloatArray

    def compute_scores(self, sums: FloatArray) -> FloatArray:
        """Return the score of each column of `sums`, or negative infinity if it is not eligible."""


def compute_mask(codes: BinCodes, conditions: Iterable[BinCondition]) -> BoolArray:
    """Return the rows that meet all of `conditions`."""
    mask = np.ones(codes.shape[1], dtype=bool)
    for feature, bins, is_negated, _ in conditions:
        is_in_bins = (
            (codes[feature] >= bins.start) & (codes[feature] < bins.stop)
            if isinstance(bins, range)
            else np.isin(codes[feature], bins)
        )
        mask &= ~is_in_bins if is_negated else is_in_bins
    return mask


@dataclass(frozen=True)
class _Family:
    """Similar conditions on one feature, each of which selects the bins from a start to before a stop."""

    feature: int
    ranges: list[tuple[int, int]]
    choice_count: int
    is_negated: bool = False


def _list_families(feature: int, layout: BinLayout) -> list[_Family]:
    interval_count, level_count = layout
    edges = range(1, interval_count)
    grid = edges[:: max(1, math.ceil(len(edges) / _RANGE_GRID_SIZE))]
    two_sided = {(start, stop) for start in grid for stop in grid if start < stop}
    two_sided |= {(start, start + 1) for start in edges[:-1]}
    levels = [(index, index + 1) for index in range(interval_count, interval_count + level_count)]
    threshold_choices = min(_THRESHOLD_CHOICES, interval_count)
    families = [
        _Family(feature, [(0, stop) for stop in edges], threshold_choices),
        _Family(feature, [(start, interval_count) for start in edges], threshold_choices),
        _Family(feature, sorted(two_sided), min(_RANGE_CHOICES, interval_count + len(two_sided))),
        *(
            _Family(feature, levels[first::_LEVEL_FAMILY_COUNT], level_count)
            for first in range(_LEVEL_FAMILY_COUNT)
        ),
        _Family(feature, levels, level_count + 1, is_negated=True),
    ]
    return [family for family in families if family.ranges]


class BeamSearch:
    """The search over one sample's `codes`. Its time is linear in the rows and in the features."""

    def __init__(self, codes: BinCodes, layouts: Sequence[BinLayout]) -> None:
        self._codes, self._layouts = codes, layouts
        self._offsets = np.cumsum([0, *(layout.bin_count for layout in layouts)])
        families = [family for item in enumerate(layouts) for family in _list_families(*item)]
        sizes = [len(family.ranges) for family in families]
        self._families, self._family_starts = families, np.cumsum([0, *sizes])
        self._family_features = np.array([family.feature for family in families], dtype=np.intp)
        ranges = np.array([item for family in families for item in family.ranges], dtype=np.intp)
        self._starts, self._stops = ranges.reshape(-1, 2).T + self._offsets[self._family_features].repeat(
            sizes
        )
        self._negated_indices = np.flatnonzero(np.repeat([family.is_negated for family in families], sizes))
        self._penalties = np.array([self._compute_penalty(family.choice_count) for family in families])

    def find_best(self, objective: Objective, max_conditions: int) -> Conjunction | None:
        """Return the best conjunction that the search finds, or None if no subgroup is eligible."""
        beam: dict[frozenset[int], Conjunction] = {frozenset(): Conjunction(0.0, ())}
        finalists: list[Conjunction] = []
        for _ in range(max_conditions if self._families else 0):
            # The key is the set of families, so that the beam does not fill with variants of one subgroup.
            children: dict[frozenset[int], Conjunction] = {}
            for key, parent in beam.items():
                sums = self._compute_cumulative_sums(objective, parent.conditions)
                for family, child in self._extend_conjunction(
                    objective, parent.conditions, sums, _BEAM_WIDTH
                ):
                    if (child_key := key | {family}) not in children or child.score > children[
                        child_key
                    ].score:
                        children[child_key] = child
            beam = dict(sorted(children.items(), key=lambda item: -item[1].score)[:_BEAM_WIDTH])
            finalists += beam.values()
        finalists.sort(key=lambda item: -item.score)
        refined = [
            self.refine_conjunction(objective, item, max_conditions) for item in finalists[:_REFINED_COUNT]
        ]
        return max(refined, key=lambda item: item.score, default=None)

    def _compute_penalty(self, choice_count: float) -> float:
        return _PENALTY_WEIGHT * math.log(len(self._layouts) * max(choice_count, 2))

    def _compute_cumulative_sums(
        self, objective: Objective, conditions: Sequence[BinCondition]
    ) -> FloatArray:
        """Sum the terms of the rows that meet `conditions` by bin, and accumulate them over all the bins."""
        rows = np.flatnonzero(compute_mask(self._codes, conditions))
        terms = objective.terms.take(rows, axis=1)
        histogram = np.zeros((len(terms), self._offsets[-1] + 1))
        for feature_codes, start, stop in zip(self._codes, self._offsets, self._offsets[1:], strict=False):
            bin_indices: IntArray = feature_codes.take(rows).astype(np.intp)
            for sums, term in zip(histogram, terms, strict=True):
                sums[start + 1 : stop + 1] = np.bincount(bin_indices, term, stop - start)
        return histogram.cumsum(axis=1)

    def _extend_conjunction(
        self, objective: Objective, conditions: tuple[BinCondition, ...], cumulative: FloatArray, count: int
    ) -> list[tuple[int, Conjunction]]:
        """Return the `count` best families, each with `conditions` and its own best condition."""
        sums = cumulative.take(self._stops, axis=1) - cumulative.take(self._starts, axis=1)
        sums[:, self._negated_indices] = (
            cumulative[:, self._offsets[1], None] - sums[:, self._negated_indices]
        )
        scores = objective.compute_scores(sums)
        family_scores = np.maximum.reduceat(scores, self._family_starts[:-1]) - self._penalties
        for condition in conditions:
            family_scores[self._family_features == condition.feature] = -np.inf
            family_scores -= condition.penalty
        extensions = []
        for index in np.argsort(-family_scores, kind="stable")[:count].tolist():
            if np.isfinite(family_scores[index]):
                family = self._families[index]
                best = scores[self._family_starts[index] : self._family_starts[index + 1]].argmax()
                added = BinCondition(
                    family.feature, range(*family.ranges[best]), family.is_negated, self._penalties[index]
                )
                extensions.append((index, Conjunction(float(family_scores[index]), (*conditions, added))))
        return extensions

    def refine_conjunction(self, objective: Objective, best: Conjunction, max_conditions: int) -> Conjunction:
        """Replace, remove or add one condition at a time, while that raises the score."""
        for _ in range(_MAX_REFINEMENT_PASSES):
            initial = best
            for feature in [*(condition.feature for condition in initial.conditions), None]:
                others = tuple(condition for condition in best.conditions if condition.feature != feature)
                if len(others) == max_conditions:
                    continue
                cumulative = self._compute_cumulative_sums(objective, others)
                alternatives = [
                    item for _, item in self._extend_conjunction(objective, others, cumulative, 1)
                ]
                penalty = sum(condition.penalty for condition in others)
                if others:
                    score = objective.compute_scores(cumulative[:, self._offsets[1], None]).item()
                    alternatives.append(Conjunction(score - penalty, others))
                if feature is not None:
                    alternatives += [
                        Conjunction(score - penalty - condition.penalty, (*others, condition))
                        for score, condition in self._list_exhaustive_alternatives(
                            objective, feature, cumulative
                        )
                    ]
                # The tolerance keeps rounding errors from counting as improvements.
                best = max([best, *alternatives], key=lambda item: item.score + 1e-6 * (item is best))
            if best is initial:
                break
        return best

    def _list_exhaustive_alternatives(
        self, objective: Objective, feature: int, cumulative: FloatArray
    ) -> list[tuple[float, BinCondition]]:
        """Return the best two-sided range of `feature` and its best sets of levels, with their raw scores."""
        interval_count, level_count = self._layouts[feature]
        cumulative = cumulative[:, self._offsets[feature] : self._offsets[feature + 1]]
        alternatives = []
        if interval_count > _RANGE_GRID_SIZE + 1:
            starts, stops = np.add(np.triu_indices(interval_count - 1, 1), 1)
            scores = objective.compute_scores(
                cumulative.take(stops, axis=1) - cumulative.take(starts, axis=1)
            )
            bins = range(starts[scores.argmax()], stops[scores.argmax()])
            penalty = self._compute_penalty(_RANGE_CHOICES)
            alternatives.append((float(scores.max()), BinCondition(feature, bins, False, penalty)))
        level_sums, selected_levels = np.diff(cumulative[:, interval_count:]), list[int]()
        for size in range(1, min(_MAX_LEVELS_PER_CONDITION, level_count - 1) + 1):
            scores = objective.compute_scores(
                level_sums + level_sums[:, selected_levels].sum(axis=1, keepdims=True)
            )
            scores[selected_levels] = -np.inf
            if not np.isfinite(scores.max()):
                break
            selected_levels.append(int(scores.argmax()))
            levels = sorted(interval_count + level for level in selected_levels)
            penalty = size * self._compute_penalty(level_count)
            alternatives.append((float(scores.max()), BinCondition(feature, levels, False, penalty)))
        return alternatives
