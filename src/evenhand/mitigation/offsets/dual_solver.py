"""The offsets that keep class rates inside their windows at the least loss of expected accuracy.

The linear program gives each row i a fraction x_ik of each class k, maximizes sum w_i p_ik x_ik, and keeps
group g's rate of class k within h_gk of a center that the groups of a constraint have in common. Its dual has
one multiplier m_gk for each group and class:

    minimize   sum_i w_i max_k (p_ik + offset_ik)  +  sum_gk W_g h_gk |m_gk|
    such that  sum_g W_g m_gk = 0 in each constraint,

where W_g is the group's weight, and a row's offset is the sum of its groups' multipliers. With the maximum
smoothed to T log sum exp(. / T), and |m| to sqrt(m^2 + d^2), Newton's method solves it in a few passes over
the rows. T is then lowered step by step.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from evenhand.dataset.arrays import FloatArray, IntArray

# Smoothing costs at most T log K of accuracy. At a lower final T too few rows near a boundary would have a
# gradient, and larger steps between temperatures would need more Newton iterations.
_TEMPERATURES = (0.05, 0.01, 0.002, 0.0004)
_SMOOTHING_RATIO = 0.02  # d, as a fraction of T
_MAX_NEWTON_STEPS, _MAX_BACKTRACKING_STEPS = 40, 30
_RIDGE = 1e-7  # keeps the system regular where no row is near a boundary
_MAX_STEP_SIZE = 0.5  # probabilities differ by 1 at most


@dataclass(frozen=True)
class DualProblem:
    """One stratum's problem. All weights are fractions of the stratum's total.

    Attributes
    ----------
    probabilities, weight
        Classes x rows, and by row. The rows are sorted by pool.
    pool_starts
        Each pool's first row, followed by the number of rows.
    membership_matrix
        Pools x groups: the fraction of the pool that is in the group.
    spec_of_group
        The index of each group's constraint.
    """

    probabilities: FloatArray
    weight: FloatArray
    pool_starts: IntArray
    membership_matrix: FloatArray
    spec_of_group: IntArray

    def solve_multipliers(self, half_widths: FloatArray, warm_start: FloatArray | None = None) -> FloatArray:
        """Return the multipliers, groups x classes. `warm_start` is the solution of a similar problem."""
        group_weight = np.add.reduceat(self.weight, self.pool_starts[:-1]) @ self.membership_matrix
        multipliers = np.zeros_like(half_widths) if warm_start is None else warm_start
        # Row c of this, times the multipliers of one class, must stay 0.
        equality_matrix = (np.unique(self.spec_of_group)[:, None] == self.spec_of_group) * group_weight
        equality_matrix = np.kron(equality_matrix[equality_matrix.any(axis=1)], np.eye(half_widths.shape[1]))
        for temperature in _TEMPERATURES if warm_start is None else _TEMPERATURES[-2:]:
            multipliers = self._run_newton(
                multipliers, group_weight[:, None] * half_widths, equality_matrix, temperature
            )
        return multipliers

    def _run_newton(
        self, multipliers: FloatArray, penalty: FloatArray, equality_matrix: FloatArray, temperature: float
    ) -> FloatArray:
        smoothing = _SMOOTHING_RATIO * temperature

        def evaluate_objective(point: FloatArray) -> tuple[float, FloatArray]:
            value, assignments = self._compute_softmax(point, temperature)
            return value + float((penalty * np.hypot(point, smoothing)).sum()), assignments

        value, assignments = evaluate_objective(multipliers)
        # The derivative of |m| is a separate variable, which keeps steps from overshooting at m = 0
        # (the primal-dual Newton method of Chan, Golub and Mulet).
        sign = multipliers / np.hypot(multipliers, smoothing)
        size = multipliers.size
        kkt_matrix = np.zeros((size + len(equality_matrix),) * 2)
        kkt_matrix[size:, :size], kkt_matrix[:size, size:] = equality_matrix, equality_matrix.T
        right_side, diagonal = np.zeros(len(kkt_matrix)), np.diag_indices(size)
        for _ in range(_MAX_NEWTON_STEPS):
            smoothed_abs = np.hypot(multipliers, smoothing)
            curvature = (1 - sign * multipliers / smoothed_abs) / smoothed_abs
            gradient, hessian = self._compute_derivatives(assignments, temperature)
            gradient = (gradient + penalty * multipliers / smoothed_abs).ravel()
            hessian[diagonal] += (penalty * curvature).ravel() + _RIDGE
            kkt_matrix[:size, :size], right_side[:size] = hessian, -gradient
            step = np.linalg.solve(kkt_matrix, right_side)[:size]
            predicted_decrease = -float(gradient @ step)
            if predicted_decrease < 1e-5 * temperature:
                break
            step = step.reshape(multipliers.shape)
            step_size = min(1.0, _MAX_STEP_SIZE / np.abs(step).max())
            for _ in range(_MAX_BACKTRACKING_STEPS):
                new_value, new_assignments = evaluate_objective(multipliers + step_size * step)
                if new_value <= value - 0.01 * step_size * predicted_decrease:
                    break
                step_size /= 2
            else:
                break
            sign = np.clip(multipliers / smoothed_abs + curvature * step_size * step, -1, 1)
            multipliers, value, assignments = multipliers + step_size * step, new_value, new_assignments
        return multipliers

    def _compute_softmax(self, multipliers: FloatArray, temperature: float) -> tuple[float, FloatArray]:
        """Return the weighted sum of the smoothed maxima, and each row's fraction in each class."""
        adjusted_scores = (
            np.repeat((self.membership_matrix @ multipliers).T, np.diff(self.pool_starts), axis=1)
            + self.probabilities
        )
        max_scores = adjusted_scores.max(axis=0)
        # The floor avoids denormal numbers, which are slow.
        exponentials = np.exp(np.maximum((adjusted_scores - max_scores) / temperature, -40))
        total = exponentials.sum(axis=0)
        return float((self.weight * (max_scores + temperature * np.log(total))).sum()), exponentials / total

    def _compute_derivatives(
        self, assignments: FloatArray, temperature: float
    ) -> tuple[FloatArray, FloatArray]:
        """Return the first term's gradient and Hessian. For one row they are s and (diag s - s s') / T."""
        weighted = assignments * self.weight
        (group_count, class_count) = (self.membership_matrix.shape[1], len(assignments))
        pool_class_weight = np.add.reduceat(weighted, self.pool_starts[:-1], axis=1).T
        pool_hessians = [
            np.diag(total) - weighted[:, start:stop] @ assignments[:, start:stop].T
            for total, (start, stop) in zip(pool_class_weight, pairwise(self.pool_starts), strict=True)
        ]
        weighted_hessians = (
            self.membership_matrix[:, :, None, None] * np.array(pool_hessians)[:, None] / temperature
        )
        hessian = np.tensordot(self.membership_matrix, weighted_hessians, axes=(0, 0)).transpose(0, 2, 1, 3)
        return self.membership_matrix.T @ pool_class_weight, hessian.reshape(
            group_count * class_count, group_count * class_count
        )
