"""The candidate subgroups of a contrast: each is the best one after adjusting for those before it."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray, divide_or_nan
from evenhand.subgroups.contrast import EXCLUDED, Contrast
from evenhand.subgroups.sample import BinnedSample
from evenhand.subgroups.search import BeamSearch, BinCodes, BinLayout, Conjunction, compute_mask

# A candidate with a lower score is no stronger than the best of pure noise often is, and ends the search.
MIN_CONTINUATION_SCORE = 3.0
# Higher scores grow logarithmically, so that a further condition must add about a tenth to strong evidence.
_MAX_LINEAR_SCORE = 25.0
_MAX_NARROWING_STEPS = 4
# Equal weights for the strata are optimal for an equal change in log odds, and inverse variances for an equal
# change in the rate. Adding this to each variance is a compromise.
_VARIANCE_OFFSET = 0.1


class Candidate(NamedTuple):
    """A subgroup to test."""

    contrast: Contrast
    conjunction: Conjunction


def _subtract_means(residuals: FloatArray, weights: FloatArray, codes: IntArray) -> FloatArray:
    means = np.nan_to_num(divide_or_nan(np.bincount(codes, weights * residuals), np.bincount(codes, weights)))
    return np.asarray(residuals - means[codes])


def _compute_scores(excess: FloatArray, variance: FloatArray, is_eligible: BoolArray) -> FloatArray:
    """Return z^2 / 2, with the sign of `excess`, and compressed above `_MAX_LINEAR_SCORE`."""
    scores = np.full(len(excess), -np.inf)
    np.divide(excess * np.abs(excess), 2 * variance, out=scores, where=is_eligible & (variance > 0))
    high_indices = np.flatnonzero(scores > _MAX_LINEAR_SCORE)
    scores[high_indices] = _MAX_LINEAR_SCORE * (1 + np.log(scores[high_indices] / _MAX_LINEAR_SCORE))
    return scores


class RateObjective:
    """The score test of a subgroup's rate against the rates of its strata, plus `margin`."""

    margin = 0.0

    def __init__(self, sample: BinnedSample, is_unfavorable: BoolArray, min_size: float) -> None:
        sums, self._strata, self._min_size = sample.sums, sample.strata, min_size
        self._residuals = _subtract_means(is_unfavorable.astype(float), sums.weight, sample.strata)
        # Each stratum's rate is shrunk by one success and one failure, so that no variance is zero.
        sizes = np.bincount(sample.strata, sums.sample_size)[sample.strata]
        rates = ((is_unfavorable - self._residuals) * sizes + 1) / (sizes + 2)
        variances = rates * (1 - rates)
        # The weights are scaled to sum to the effective sample size.
        precisions = 1 / (variances + _VARIANCE_OFFSET)
        precisions *= (sums.weight * precisions).sum() / (sums.squared_weight * precisions**2).sum()
        self._weights, squared_weights = sums.weight * precisions, sums.squared_weight * precisions**2
        self.terms = np.array([self._weights * self._residuals, squared_weights * variances, self._weights])
        self._totals = self.terms.sum(axis=1)

    def compute_scores(self, sums: FloatArray) -> FloatArray:
        excess, variance, size = sums
        variance = variance * (1 - variance / self._totals[1])
        if self.margin:
            excess = excess - self.margin * size
            variance += self.margin * (1 - self.margin) * size
        is_eligible = (size >= self._min_size) & (size <= self._totals[2] - self._min_size)
        # The second term allows for the skewness of a few errors, as in Bernstein's inequality.
        return _compute_scores(excess, variance + np.abs(excess) / 6, is_eligible)

    def compute_effect(self, mask: BoolArray) -> float:
        """Return the mean residual of the subgroup `mask`."""
        return float(self.terms[0, mask].sum() / self._weights[mask].sum())

    def adjust_for(self, mask: BoolArray) -> None:
        """Remove the effect of the subgroup `mask` from the residuals."""
        for codes in (mask.astype(np.intp), self._strata):
            self._residuals = _subtract_means(self._residuals, self._weights, codes)
        self.terms[0] = self._weights * self._residuals


class GapObjective:
    """The score test of a subgroup's gap against the larger of zero and the overall gap, plus `margin`."""

    margin = 0.0

    def __init__(
        self, sample: BinnedSample, is_unfavorable: BoolArray, arms: IntArray, min_size: float
    ) -> None:
        self._weights, self._arms, self._min_size = sample.sums.weight, arms, min_size
        self._responses = is_unfavorable.astype(float)
        self._residuals = _subtract_means(self._responses, self._weights, arms)
        self._is_unexplained = np.ones(len(arms), dtype=bool)
        # Each arm's weights are scaled to sum to its effective sample size.
        scales = np.bincount(arms, self._weights) / np.bincount(arms, sample.sums.squared_weight)
        sizes = self._weights * scales[arms]
        self._arm_sizes = np.array([sizes * (arms == 0), sizes * (arms == 1)])
        self.terms = np.vstack([self._arm_sizes, self._arm_sizes * self._residuals, sizes * self._responses])
        self._totals = self._arm_sizes.sum(axis=1, keepdims=True)
        self._update_offset()

    def compute_scores(self, sums: FloatArray) -> FloatArray:
        sizes, other_sizes = sums[:2], self._totals - sums[:2]
        is_eligible = (np.minimum(sizes, other_sizes) >= self._min_size).all(axis=0)
        inverse_sizes = 1 / np.maximum(sizes, 1)
        means = sums[2:4] * inverse_sizes
        pooled_rate = (sums[4] + 2) / (sizes.sum(axis=0) + 4)
        relative_variances = inverse_sizes - 1 / self._totals
        variance = pooled_rate * (1 - pooled_rate) * relative_variances.sum(axis=0)
        return _compute_scores(means[0] - means[1] + (self._offset - self.margin), variance, is_eligible)

    def compute_effect(self, mask: BoolArray) -> float:
        """Return the gap in the residuals of the subgroup `mask`."""
        sums = self.terms[:4, mask].sum(axis=1)
        return float(sums[2] / sums[0] - sums[3] / sums[1] + self._offset)

    def adjust_for(self, mask: BoolArray) -> None:
        """Remove the gap in the subgroup `mask` from the residuals."""
        self._residuals = _subtract_means(self._residuals, self._weights, 2 * self._arms + mask)
        self.terms[2:4] = self._arm_sizes * self._residuals
        self._is_unexplained &= ~mask
        self._update_offset()

    def _update_offset(self) -> None:
        """Require a subgroup to reach a gap of zero first, if the group is favored elsewhere."""
        sizes = self._arm_sizes * self._is_unexplained
        first_rate, second_rate = divide_or_nan((sizes * self._responses).sum(axis=1), sizes.sum(axis=1))
        self._offset = float(np.fmin(first_rate - second_rate, 0))


def _find_larger_effect(
    search: BeamSearch,
    objective: RateObjective | GapObjective,
    codes: BinCodes,
    best: Conjunction,
    max_conditions: int,
) -> Conjunction:
    """Move from the most significant subgroup to a nearby one with a significantly larger effect.

    The most significant is often a broad one, which would explain and so hide the subgroup with the
    largest effect. The result keeps the score of `best`, which orders the candidates.
    """

    def refine_beyond(margin: float) -> Conjunction | None:
        objective.margin = margin
        refined = search.refine_conjunction(objective, best._replace(score=-math.inf), max_conditions)
        return (
            best._replace(conditions=refined.conditions) if refined.score >= MIN_CONTINUATION_SCORE else None
        )

    exceeded_effect = 0.0
    for _ in range(_MAX_NARROWING_STEPS if best.score > _MAX_LINEAR_SCORE / 2 else 0):
        effect = objective.compute_effect(compute_mask(codes, best.conditions))
        if (narrowed := refine_beyond(effect)) is None:
            # A last half step removes the rows that only the lower margin made worth including.
            if exceeded_effect:
                best = refine_beyond((exceeded_effect + effect) / 2) or best
            break
        best, exceeded_effect = narrowed, effect
    objective.margin = 0.0
    return best


def iter_candidates(
    contrast: Contrast,
    sample: BinnedSample,
    layouts: Sequence[BinLayout],
    max_conditions: int,
    min_size: float,
) -> Iterator[Candidate]:
    """Yield candidates, up to and including the first with a low score. Only known outcomes count."""
    classes = contrast.classify_entries(sample)
    indices = np.flatnonzero((classes != EXCLUDED) & (sample.sums.weight > 0))
    sample, (arms, successes) = sample.select_entries(indices), np.divmod(classes[indices], 2)
    is_unfavorable = successes == (contrast.sign > 0)
    if np.bincount(arms, sample.sums.sample_size, contrast.arm_count).min() < 2 * min_size:
        return
    objective = (
        RateObjective(sample, is_unfavorable, min_size)
        if contrast.arm_count == 1
        else GapObjective(sample, is_unfavorable, arms, min_size)
    )
    search = BeamSearch(sample.codes, layouts)
    while (conjunction := search.find_best(objective, max_conditions)) is not None:
        conjunction = _find_larger_effect(search, objective, sample.codes, conjunction, max_conditions)
        yield Candidate(contrast, conjunction)
        if conjunction.score < MIN_CONTINUATION_SCORE:
            return
        objective.adjust_for(compute_mask(sample.codes, conjunction.conditions))
