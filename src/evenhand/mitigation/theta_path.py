"""The decisions of the reject option as a function of theta."""

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray
from evenhand.mitigation.score_tally import ScoredTally
from evenhand.mitigation.threshold_rounding import choose_threshold_between, is_round_trip_safe
from evenhand.policy.rules.decision_theory import FLOAT32_ROUNDING_ERROR, compute_critical_bounds

_MIN_THETA_GAP = 16 * float(np.finfo(float).eps)  # theta must separate adjacent scores despite rounding


class ThetaPath:
    """The decisions as theta grows from 0.5 to 1, and score steps enter the critical region one by one.

    Point i holds for a theta between `theta_lower_bounds[i]` and `theta_upper_bounds[i]`, and is
    `is_attainable` if there is such a theta.
    """

    def __init__(self, scored_tally: ScoredTally, is_promoted: BoolArray) -> None:
        self._is_promoted = is_promoted
        step_minima, step_maxima = scored_tally.steps.min_scores, scored_tally.steps.max_scores
        self._initial_decisions = np.where(is_promoted[:, None], step_maxima >= 0.5, step_minima > 0.5)
        # Steps below 0.5 enter the region for the promoted cells, and those above it for the others.
        promoted_steps = np.flatnonzero(scored_tally.occupied[is_promoted].any(axis=0) & (step_maxima < 0.5))
        demoted_steps = np.flatnonzero(scored_tally.occupied[~is_promoted].any(axis=0) & (step_minima > 0.5))
        entry_thetas = np.concatenate([1 - step_maxima[promoted_steps[::-1]], step_minima[demoted_steps]])
        completion_thetas = np.concatenate(
            [1 - step_minima[promoted_steps[::-1]], step_maxima[demoted_steps]]
        )
        order = entry_thetas.argsort(kind="stable")
        self._steps = np.concatenate([promoted_steps[::-1], demoted_steps])[order]
        self._becomes_selected = order < len(promoted_steps)
        sorted_thetas: FloatArray = np.append(0.5, completion_thetas[order])
        self.theta_lower_bounds: FloatArray = np.maximum.accumulate(sorted_thetas)
        self.theta_upper_bounds = np.append(entry_thetas[order], np.inf)
        gaps = self.theta_upper_bounds - self.theta_lower_bounds
        self.is_attainable = gaps > _MIN_THETA_GAP
        # In float32, 0.1 and 0.9 are not exactly symmetric, but a theta must include both or neither.
        is_single_precision = (step_minima.astype(np.float32) == step_maxima)[self._steps]
        is_mirrored = (
            is_single_precision[:-1]
            & is_single_precision[1:]
            & (self._becomes_selected[:-1] != self._becomes_selected[1:])
        )
        self.is_attainable[1:-1] &= ~is_mirrored | (gaps[1:-1] > 2 * FLOAT32_ROUNDING_ERROR)

    def sum_selected(self, weight_sums: FloatArray, point_mask: BoolArray) -> FloatArray:
        """Sum `weight_sums`, cells x steps x outcomes, to points x cells x outcomes for `point_mask`."""
        sign = (self._is_promoted[:, None] & self._becomes_selected).astype(float) - (
            ~self._is_promoted[:, None] & ~self._becomes_selected
        )
        increments = np.empty((len(weight_sums), len(self.is_attainable), weight_sums.shape[2]))
        increments[:, 0] = (self._initial_decisions[:, None, :].astype(float) @ weight_sums)[:, 0]
        np.multiply(weight_sums.take(self._steps, axis=1), sign[:, :, None], out=increments[:, 1:])
        return np.ascontiguousarray(increments.cumsum(axis=1).compress(point_mask, axis=1).transpose(1, 0, 2))

    def compute_decisions(self, point_index: int) -> BoolArray:
        """Return the decisions at one point, cells x steps."""
        decisions, steps = self._initial_decisions.copy(), self._steps[:point_index]
        becomes_selected = self._becomes_selected[:point_index]
        decisions[np.ix_(self._is_promoted, steps[becomes_selected])] = True
        decisions[np.ix_(~self._is_promoted, steps[~becomes_selected])] = False
        return decisions

    def choose_theta(self, point_index: int) -> float:
        """Return a theta with few digits for one point."""
        if point_index == 0 or point_index == len(self.is_attainable) - 1:
            return 1.0 if point_index else 0.5

        def is_acceptable(theta: float) -> bool:
            return all(map(is_round_trip_safe, compute_critical_bounds(theta, single_precision=False)))

        return choose_threshold_between(
            float(self.theta_lower_bounds[point_index]),
            float(self.theta_upper_bounds[point_index]),
            is_acceptable,
        )


def compute_discrimination(
    selected: FloatArray, totals: FloatArray, deprived: BoolArray, *, adverse: bool
) -> FloatArray:
    """Return at each point the others' favorable rate minus the deprived group's, as in the paper."""
    signs = np.where(deprived, -1 / totals[deprived].sum(), 1 / totals[~deprived].sum())
    return np.asarray(
        selected.reshape(len(selected), -1) @ np.repeat(-signs if adverse else signs, totals.shape[1])
    )
