"""The smallest squared change of the scores that brings several distributions into one band.

The groups' rates at every threshold are within a limit of each other exactly if each group's distribution
function is within h_g of a common one, where the h_g of any two add up to the limit. If Z is the common
quantile function, the group's new quantile at the level u must then lie between Z(u - h_g) and Z(u + h_g),
and the nearest such is its old one, Q_g(u), clipped to them. So the squared change that Z(v) = z causes is

    sum_g W_g [ (z - Q_g(v + h_g))+^2 + (Q_g(v - h_g) - z)+^2 ],

which is minimized at each level v on its own. With every h_g = 0, Z is the Wasserstein barycenter: the
weighted mean of the groups' quantiles.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray
from evenhand.policy.rules.quantiles import ScoreMap

# Linear interpolation can misplace the rows in a segment, so each has at most a tenth of the limit. More
# segments would lengthen the policy file and the SQL.
_SEGMENTS_PER_LIMIT, _MIN_SEGMENTS, _MAX_SEGMENTS = 10, 200, 2000
_LEVELS_PER_SEGMENT = 5  # at which the common quantile function is found


def choose_segment_count(limit: float) -> int:
    """Return the number of linear segments that a map needs for `limit`."""
    return min(max(round(_SEGMENTS_PER_LIMIT / max(limit, 1e-9)), _MIN_SEGMENTS), _MAX_SEGMENTS)


@dataclass(frozen=True)
class EmpiricalDistribution:
    """Distinct increasing `scores`. `cdf[i]` is the fraction below `scores[i]`, and `cdf` ends with 1."""

    scores: FloatArray
    cdf: FloatArray
    weight: float
    _knots_by_segment_count: dict[int, IntArray] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_sorted_scores(cls, scores: FloatArray, weight: FloatArray) -> EmpiricalDistribution:
        """Create the distribution of sorted `scores` with positive weights."""
        is_boundary, cumulative_weight = np.ones(len(scores) + 1, dtype=bool), np.zeros(len(scores) + 1)
        is_boundary[1:-1] = scores[1:] != scores[:-1]
        weight.cumsum(out=cumulative_weight[1:])
        total_weight = float(cumulative_weight[-1])
        return cls(scores[is_boundary[:-1]], cumulative_weight[is_boundary] / total_weight, total_weight)

    def find_quantile_indices(self, levels: FloatArray) -> IntArray:
        """Return the indices in `scores` of the quantiles at `levels`."""
        return np.searchsorted(self.cdf[1:-1], levels, side="right")

    def compute_quantiles(self, levels: FloatArray) -> FloatArray:
        """Return the quantiles at `levels`."""
        return self.scores[self.find_quantile_indices(levels)]

    def select_knots(self, segment_count: int) -> IntArray:
        """Return the indices of the scores at evenly spaced levels, or of all scores if there are few."""
        if segment_count not in self._knots_by_segment_count:
            self._knots_by_segment_count[segment_count] = self._find_knots(segment_count)
        return self._knots_by_segment_count[segment_count]

    def _find_knots(self, segment_count: int) -> IntArray:
        if len(self.scores) <= segment_count + 1:
            return np.arange(len(self.scores))
        indices = self.find_quantile_indices(np.linspace(0, 1, segment_count + 1))
        is_distinct: BoolArray = np.diff(indices, prepend=-1) > 0  # the indices are sorted already
        return indices[is_distinct]

    def compute_one_sided_ks(self, other: EmpiricalDistribution) -> float:
        """Return the most by which this selection rate exceeds that of `other` at any threshold."""
        return float((other.cdf[np.searchsorted(other.scores, self.scores)] - self.cdf[:-1]).max())


def transport_into_band(
    groups: Sequence[EmpiricalDistribution], half_widths: FloatArray, segment_count: int
) -> list[ScoreMap]:
    """Return each group's map from old scores to new ones."""
    level_count = _LEVELS_PER_SEGMENT * segment_count
    # The common quantiles are accurate to half a level, and each row spans an interval of levels.
    half_widths = np.maximum(half_widths - 0.5 / level_count, 0)
    half_min_masses = np.array([np.diff(group.cdf).min() / 2 for group in groups])
    quantiles = _compute_barycenter_quantiles(
        groups, np.maximum(half_widths - half_min_masses, 0), level_count
    )
    # The infinite ends represent the levels outside [0, 1], which constrain nothing.
    barycenter: FloatArray = np.concatenate([[-np.inf], quantiles, [np.inf]])

    def evaluate_barycenter(levels: FloatArray) -> FloatArray:
        indices: IntArray = np.floor(levels * level_count).astype(np.intp) + 1
        return np.asarray(barycenter.take(indices, mode="clip"))

    maps = []
    for group, half_width in zip(groups, half_widths, strict=True):
        knots = group.select_knots(segment_count)
        old_scores, start_levels, end_levels = group.scores[knots], group.cdf[knots], group.cdf[knots + 1]
        # A tie spans many levels but gets one new score. If none is feasible for all, its midpoint is used.
        mid_levels = (start_levels + end_levels) / 2
        slack = np.maximum(half_width - (end_levels - start_levels) / 2, 0)
        mid_levels = np.minimum(mid_levels, 1 - 1e-12)
        new_scores = np.clip(
            old_scores, evaluate_barycenter(mid_levels - slack), evaluate_barycenter(mid_levels + slack)
        )
        maps.append(ScoreMap.from_knots(old_scores, np.maximum.accumulate(new_scores)))
    return maps


def fit_quantile_map(
    source: EmpiricalDistribution, target: EmpiricalDistribution, segment_count: int
) -> ScoreMap:
    """Return the monotone map from the distribution `source` to `target`."""
    knots = source.select_knots(segment_count)
    mid_levels = (source.cdf[knots] + source.cdf[knots + 1]) / 2
    return ScoreMap.from_knots(source.scores[knots], target.compute_quantiles(mid_levels))


def _compute_barycenter_quantiles(
    groups: Sequence[EmpiricalDistribution], half_widths: FloatArray, level_count: int
) -> FloatArray:
    levels = (np.arange(level_count) + 0.5) / level_count
    min_score, max_score = min(g.scores[0] for g in groups), max(g.scores[-1] for g in groups)
    pairs = list(zip(groups, half_widths, strict=True))
    lower_bounds = np.array(
        [np.where(levels < h, min_score, g.compute_quantiles(levels - h)) for g, h in pairs]
    )
    upper_bounds = np.array(
        [np.where(levels + h > 1, max_score, g.compute_quantiles(levels + h)) for g, h in pairs]
    )
    # Where the bounds overlap, no score needs to change, and their midpoint is most robust to rounding.
    max_lower_bound, min_upper_bound = lower_bounds.max(axis=0), upper_bounds.min(axis=0)
    midpoints: FloatArray = max_lower_bound / 2 + min_upper_bound / 2
    weight = np.array([group.weight for group in groups])
    roots = _minimize_squared_change(lower_bounds, upper_bounds, weight / weight.sum())
    quantiles: FloatArray = np.where(max_lower_bound <= min_upper_bound, midpoints, roots)
    return np.asarray(np.maximum.accumulate(quantiles))


def _minimize_squared_change(
    lower_bounds: FloatArray, upper_bounds: FloatArray, weight: FloatArray
) -> FloatArray:
    """Return the optimum at each level where the groups' bounds, groups x levels, do not all overlap."""
    if len(weight) == 2:  # the optimum is the weighted mean of the two bounds that face each other
        is_higher: BoolArray = lower_bounds > upper_bounds[::-1]
        return np.asarray(weight @ np.where(is_higher, lower_bounds, upper_bounds))
    level_count = lower_bounds.shape[1]

    def compute_gradient(z: FloatArray) -> FloatArray:
        """Return half the derivative of the squared change, which is increasing and piecewise linear."""
        clipped: FloatArray = np.minimum(np.maximum(z, lower_bounds), upper_bounds)  # faster than np.clip
        return np.asarray(weight @ (z - clipped))

    # Bisect for the two adjacent bounds between which the gradient changes sign.
    bounds, level_indices = np.sort(np.vstack([lower_bounds, upper_bounds]), axis=0), np.arange(level_count)
    low, high = np.zeros(level_count, dtype=np.intp), np.full(level_count, len(bounds) - 1)
    for _ in range((len(bounds) - 1).bit_length()):
        middle = (low + high) // 2
        is_decreasing = compute_gradient(bounds[middle, level_indices]) < 0
        low, high = np.where(is_decreasing, middle, low), np.where(is_decreasing, high, middle)
    left, right = bounds[low, level_indices], bounds[high, level_indices]
    left_gradient, right_gradient = compute_gradient(left), compute_gradient(right)
    interpolation_fraction = right_gradient / np.where(
        right_gradient > left_gradient, right_gradient - left_gradient, 1
    )
    return np.asarray(right - interpolation_fraction * (right - left))
