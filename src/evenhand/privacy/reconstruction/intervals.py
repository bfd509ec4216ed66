"""Nonparametric confidence intervals for the proportions of true values.

Each bound assigns a score to every report and bounds the mean score. Profile likelihood intervals would be
narrower, but their coverage can fall below 50% if many values have zero probability.
experiments/privacy_coverage.py measures the coverage.
"""

import math
from abc import ABC, abstractmethod
from statistics import NormalDist

import numpy as np
lazy from scipy.optimize import brentq, nnls

from evenhand.dataset.arrays import BoolArray, FloatArray
from evenhand.privacy.reconstruction.counts import ReportCounts
from evenhand.privacy.reconstruction.likelihood import apply_kronecker_product, compute_weighted_gram_matrix

# Constrained intervals are narrower, but each bound solves several least-squares problems over all cells.
_MAX_CONSTRAINED_CELLS = 128
_MAX_CONSTRAINED_CELLS_PER_QUERY = 400


def make_interval_estimator(
    report_counts: ReportCounts, estimate: FloatArray, confidence: float, *, for_all_cells: bool
) -> ScoreIntervals:
    """Select the narrowest method whose cost is acceptable for the number of cells and queries."""
    max_cells = _MAX_CONSTRAINED_CELLS if for_all_cells else _MAX_CONSTRAINED_CELLS_PER_QUERY
    return (ConstrainedIntervals if estimate.size <= max_cells else UnbiasedIntervals)(
        report_counts, estimate, confidence
    )


class ScoreIntervals(ABC):
    """Confidence intervals derived from the mean of a score function of the reports."""

    def __init__(self, report_counts: ReportCounts, estimate: FloatArray, confidence: float) -> None:
        self._tables, self._sample_size = report_counts.tables, report_counts.counts.sum()
        self._observed = report_counts.counts / self._sample_size
        self._z = NormalDist().inv_cdf((1 + confidence) / 2)
        # Mixing in 10% of the uniform distribution gives every possible report a positive probability.
        self._expected = apply_kronecker_product(self._tables, 0.9 * estimate + 0.1 / estimate.size)

    @abstractmethod
    def compute_interval(self, cell_mask: BoolArray) -> tuple[float, float]:
        """Return the confidence interval of the total proportion in `cell_mask`."""

    def compute_cell_intervals(self) -> tuple[FloatArray, FloatArray]:
        """Return the lower and upper confidence bounds of every cell."""
        shape = [len(table) for table in self._tables]
        bounds = np.array(
            [self.compute_interval(cell.reshape(shape)) for cell in np.eye(math.prod(shape), dtype=bool)]
        )
        return bounds[:, 0].reshape(shape), bounds[:, 1].reshape(shape)

    def _compute_wilson_margin(self, variance: FloatArray, variance_slope: FloatArray) -> FloatArray:
        """Return Wilson's margin, which allows for rare high scores that were not observed.

        Raising the mean by m raises the variance v to about v + m s, where s is `variance_slope`. The margin
        is the m that solves m^2 = z^2 (v + m s) / n.
        """
        shift = self._z**2 * variance_slope / (2 * self._sample_size)
        squared_wald_margin = self._z**2 * np.maximum(variance, 0) / self._sample_size
        margin: FloatArray = shift + np.sqrt(squared_wald_margin + shift**2)
        return margin

    def _compute_mean_upper_bound(self, score: FloatArray, min_mean: float) -> float:
        """Return an upper confidence bound on the mean score, with the sample mean clipped at `min_mean`."""
        mean = np.vdot(score, self._observed)
        positive_deviations = np.maximum(score - mean, 0)
        variance_slope = np.vdot(positive_deviations**3, self._expected) / max(
            np.vdot(positive_deviations**2, self._expected), 1e-300
        )
        variance = np.vdot((score - mean) ** 2, self._observed)
        return float(
            max(mean, min_mean)
            + self._compute_wilson_margin(np.asarray(variance), np.asarray(variance_slope))
        )


class ConstrainedIntervals(ScoreIntervals):
    """Intervals that use non-negativity, and so remain informative under strong noise.

    If a score has a mean of at least A in the selected cells and at least B elsewhere, their proportion is at
    most (mean - B) / (A - B). This is valid for any score. The score used is optimal for a pilot estimate,
    which is mixed equally with the uniform distribution so that it does not overfit.
    """

    def __init__(self, report_counts: ReportCounts, estimate: FloatArray, confidence: float) -> None:
        super().__init__(report_counts, estimate, confidence)
        self._pilot_estimate = (estimate.ravel() + 1 / estimate.size) / 2
        self._precision = _compute_safe_reciprocal(self._expected)
        information = self._sample_size * compute_weighted_gram_matrix(self._tables, self._precision)
        eigenvalues, eigenvectors = np.linalg.eigh(information)
        # |design @ (p - pilot)| is the distance of p from the pilot estimate in standard errors. Equality
        # constraints are rows with a large weight; the first is that the proportions sum to 1.
        self._equality_weight = 1e3 * math.sqrt(eigenvalues.max())
        sqrt_information = np.sqrt(np.maximum(eigenvalues, 0))[:, None] * eigenvectors.T
        self._design = np.vstack([sqrt_information, np.full(estimate.size, self._equality_weight)])

    def compute_interval(self, cell_mask: BoolArray) -> tuple[float, float]:
        if cell_mask.all() or not cell_mask.any():
            return float(cell_mask.any()), float(cell_mask.any())
        return 1 - self._compute_upper_bound(~cell_mask), self._compute_upper_bound(cell_mask)

    def _compute_upper_bound(self, cell_mask: BoolArray) -> float:
        """Return the upper bound from the score that best separates the pilot from its alternative."""
        direction = (self._find_extreme_alternative(cell_mask.ravel()) - self._pilot_estimate).reshape(
            cell_mask.shape
        )
        score = apply_kronecker_product(self._tables, direction) * self._precision
        means = apply_kronecker_product([table.T for table in self._tables], score)
        min_mean_inside, min_mean_outside = means[cell_mask].min(), means[~cell_mask].min()
        if min_mean_inside - min_mean_outside <= 1e-9 * np.abs(score).max():
            return 1.0
        mean_upper_bound = self._compute_mean_upper_bound(score, min_mean_outside)
        return float(
            np.clip((mean_upper_bound - min_mean_outside) / (min_mean_inside - min_mean_outside), 0, 1)
        )

    def _find_extreme_alternative(self, cell_mask: BoolArray) -> FloatArray:
        """Maximize the mass in `cell_mask` within z standard errors of the pilot estimate."""
        design = np.vstack([self._design, self._equality_weight * cell_mask])
        pilot_mass = self._pilot_estimate[cell_mask].sum()
        target = design @ self._pilot_estimate

        def fit_alternative(added_mass: float) -> tuple[FloatArray, float]:
            target[-1] = self._equality_weight * (pilot_mass + added_mass)
            alternative, distance = nnls(design, target, maxiter=100 * len(cell_mask))
            return alternative, float(distance) - self._z

        alternative, excess_distance = fit_alternative(1 - pilot_mass)
        if excess_distance <= 0:
            return alternative
        return fit_alternative(
            brentq(lambda added_mass: fit_alternative(added_mass)[1], 0, 1 - pilot_mass, rtol=0.01)
        )[0]


class UnbiasedIntervals(ScoreIntervals):
    """Intervals from unbiased scores, obtained by inverting each column's table."""

    def __init__(self, report_counts: ReportCounts, estimate: FloatArray, confidence: float) -> None:
        super().__init__(report_counts, estimate, confidence)
        self._inverses, self._is_invertible = [], True
        for axis, table in enumerate(self._tables):
            # Weighted least squares gives the right inverse with minimum variance.
            report_probabilities = ReportCounts(self._tables, self._expected).to_marginal([axis]).counts
            sqrt_weights = np.sqrt(_compute_safe_reciprocal(report_probabilities))
            inverse = sqrt_weights[:, None] * np.linalg.pinv(table * sqrt_weights, rcond=1e-12)
            self._is_invertible &= np.allclose(table @ inverse, np.eye(len(table)), atol=1e-6)
            self._inverses.append(inverse)

    def compute_interval(self, cell_mask: BoolArray) -> tuple[float, float]:
        if not self._is_invertible:
            return 0.0, 1.0
        score = apply_kronecker_product([inverse.T for inverse in self._inverses], cell_mask.astype(float))
        low, high = np.clip(
            [-self._compute_mean_upper_bound(-score, -1), self._compute_mean_upper_bound(score, 0)], 0, 1
        ).tolist()
        return low, high

    def compute_cell_intervals(self) -> tuple[FloatArray, FloatArray]:
        def compute_moment(power: int, proportions: FloatArray) -> FloatArray:
            return apply_kronecker_product([inverse**power for inverse in self._inverses], proportions)

        mean = compute_moment(1, self._observed)
        if not self._is_invertible:
            return np.zeros_like(mean), np.ones_like(mean)
        # Clipping the mean to [0, 1] only widens the interval.
        mean = mean.clip(0, 1)
        variance = compute_moment(2, self._observed) - mean**2
        variance_slope = compute_moment(3, self._expected) / compute_moment(2, self._expected)
        low = mean - self._compute_wilson_margin(variance, np.maximum(-variance_slope, mean))
        high = mean + self._compute_wilson_margin(variance, np.maximum(variance_slope, 1 - mean))
        return low.clip(min=0), high.clip(max=1)


def _compute_safe_reciprocal(probabilities: FloatArray) -> FloatArray:
    inverse: FloatArray = np.divide(
        1, probabilities, out=np.zeros_like(probabilities), where=probabilities > 0
    )
    return inverse
