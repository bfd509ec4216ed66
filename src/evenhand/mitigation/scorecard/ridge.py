"""Ridge regressions of several targets on the features' levels, each with its own penalty.

All are solved in the eigenbasis of the levels' covariance, where a penalty only rescales each coefficient.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.linalg import orth

from evenhand.dataset.arrays import FloatArray
from evenhand.mitigation.scorecard.sampling import ScorecardSample

_PENALTIES = np.geomspace(0.3, 1e5, 24)
# The dense covariance takes time quadratic in the features, and its eigenvectors cubic in the levels.
_MAX_DENSE_FEATURES, _MAX_DENSE_LEVELS = 30, 1_000
# Beyond that, a Krylov subspace with this block size is built in this many passes over the rows. Larger
# values approximate the exact regressions better, in proportionally more time.
_MAX_KRYLOV_BLOCK_SIZE, _KRYLOV_ITERATIONS = 24, 20


@dataclass(frozen=True)
class PrincipalAxes:
    """Orthonormal `eigenvectors` (levels x axes), and the weighted sum of squares along each.

    `degrees_of_freedom` are those of the regression at each of the penalties.
    """

    eigenvectors: FloatArray
    eigenvalues: FloatArray
    degrees_of_freedom: FloatArray


class LevelRegression:
    """Weighted regressions on the levels, after a constant and a trend.

    Parameters
    ----------
    level_counts : list of int
        Each feature's number of levels.
    weight : float array
        Each row's weight. The weights sum to the effective sample size.
    trend : float array
        A covariate whose linear effect is partialled out.
    """

    def __init__(
        self, sample: ScorecardSample, level_counts: list[int], weight: FloatArray, trend: FloatArray
    ) -> None:
        self._design = sample.build_design_matrix(level_counts)
        self._weight = weight
        self.effective_sample_size = weight.sum()
        self.uses_dense_solver = (
            len(level_counts) <= _MAX_DENSE_FEATURES and sum(level_counts) <= _MAX_DENSE_LEVELS
        )
        trend = trend - trend @ weight / self.effective_sample_size
        trend /= np.sqrt(trend**2 @ weight) or 1.0
        # The constant and the trend as orthonormal columns, and their products with the levels.
        self._nuisance_basis = np.column_stack(
            [np.full(len(weight), self.effective_sample_size**-0.5), trend]
        )
        self._nuisance_products = self._design.T @ (weight[:, None] * self._nuisance_basis)
        self.level_proportions = self._nuisance_products[:, 0] / self.effective_sample_size**0.5

    def compute_moments(self, target: FloatArray) -> tuple[FloatArray, float]:
        """Return the sufficient statistics of `target`: its products with the levels and with itself."""
        target = target - self._nuisance_basis @ (self._weight * target @ self._nuisance_basis)
        return self._design.T @ (self._weight * target), float(target**2 @ self._weight)

    def compute_principal_axes(self, moments: FloatArray) -> PrincipalAxes:
        """Return the axes to regress along. `moments` is levels x targets, each scaled by its importance."""
        if self.uses_dense_solver:
            gram_matrix = (self._design.T @ (sparse.diags_array(self._weight) @ self._design)).toarray()
            eigenvalues, eigenvectors = np.linalg.eigh(
                gram_matrix - self._nuisance_products @ self._nuisance_products.T
            )
            return PrincipalAxes(
                eigenvectors,
                np.maximum(eigenvalues, 0),
                _compute_degrees_of_freedom(np.maximum(eigenvalues, 0)),
            )
        basis, images = self._build_krylov_basis(moments)
        eigenvalues, ritz_coefficients = np.linalg.eigh(basis.T @ images)
        # These axes depend on the targets, so counting only them would understate the degrees of freedom. The
        # levels are counted as uncorrelated instead, which errs toward more shrinkage.
        return PrincipalAxes(
            basis @ ritz_coefficients,
            np.maximum(eigenvalues, 0),
            _compute_degrees_of_freedom(
                self.effective_sample_size * self.level_proportions * (1 - self.level_proportions)
            ),
        )

    def _build_krylov_basis(self, moments: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return an orthonormal basis of the block Krylov subspace, and its product with the covariance."""
        basis = images = np.zeros((len(moments), 0))
        latest_block = orth(moments, rcond=1e-6)[:, :_MAX_KRYLOV_BLOCK_SIZE]
        for _ in range(_KRYLOV_ITERATIONS):
            block = latest_block / (np.linalg.norm(latest_block, axis=0) + 1e-300)
            for _ in range(2):  # once is not enough in floating point
                block -= basis @ (basis.T @ block)
            directions, singular_values, _ = np.linalg.svd(block, full_matrices=False)
            if not (block := directions[:, singular_values > 1e-6]).size:
                break
            latest_block = self._design.T @ (self._weight[:, None] * (self._design @ block))
            latest_block -= self._nuisance_products @ (self._nuisance_products.T @ block)
            basis, images = np.hstack([basis, block]), np.hstack([images, latest_block])
        return basis, images

    def solve_coefficients(
        self, axes: PrincipalAxes, moments: FloatArray, total_sum_of_squares: float
    ) -> FloatArray:
        """Return one target's coefficients along `axes`, with the penalty from `select_penalty`."""
        penalty = self.select_penalty(axes, moments, total_sum_of_squares)
        return np.asarray(axes.eigenvectors.T @ moments / (axes.eigenvalues + penalty))

    def select_penalty(self, axes: PrincipalAxes, moments: FloatArray, total_sum_of_squares: float) -> float:
        """Choose one target's penalty by generalized cross-validation.

        That penalty minimizes residual / (rows - degrees of freedom)^2 (Golub, Heath and Wahba 1979).
        """
        projections = axes.eigenvectors.T @ moments
        shrinkage = 1 / (axes.eigenvalues + _PENALTIES[:, None])
        residual = total_sum_of_squares - (shrinkage * (2 - axes.eigenvalues * shrinkage)) @ projections**2
        best_index = (
            residual / np.maximum(self.effective_sample_size - axes.degrees_of_freedom, 1e-9) ** 2
        ).argmin()
        return float(_PENALTIES[best_index])


def _compute_degrees_of_freedom(eigenvalues: FloatArray) -> FloatArray:
    return np.asarray((eigenvalues / (eigenvalues + _PENALTIES[:, None])).sum(axis=1))
