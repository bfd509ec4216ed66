"""Least squares from a Gram matrix that may be rank-deficient."""

from dataclasses import dataclass

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray

# A column is collinear if earlier ones leave less than this fraction of its sum of squares unexplained.
_COLLINEARITY_TOLERANCE = 1e-10


@dataclass(frozen=True)
class LeastSquaresSolver:
    """A generalized inverse of a Gram matrix.

    Attributes
    ----------
    is_independent : bool array
        The columns that are linearly independent of earlier ones. The others get the coefficient 0.
    null_space : float array of shape (columns, collinear columns)
        The directions in which the coefficients can change without changing the fit.
    """

    inverse: FloatArray
    is_independent: BoolArray
    null_space: FloatArray

    @classmethod
    def from_gram_matrix(cls, gram_matrix: FloatArray, order: IntArray) -> LeastSquaresSolver:
        """Invert `gram_matrix` without the columns that are collinear with earlier ones in `order`."""
        size = len(gram_matrix)
        scale = np.sqrt(np.where(np.diag(gram_matrix) > 0, np.diag(gram_matrix), 1))
        scaled = gram_matrix / np.outer(scale, scale)
        # Its rows are orthonormal combinations of the independent columns, from Gram-Schmidt.
        basis, is_independent, rank = np.zeros((size, size)), np.zeros(size, dtype=bool), 0
        null_directions = []
        for column in order:
            projections: FloatArray = basis[:rank] @ scaled[column]
            direction: FloatArray = -projections @ basis[:rank]
            direction[column] = 1
            residual = float(scaled[column, column] - projections @ projections)
            # The rounding error of the residual grows with the coefficients of the earlier columns.
            if residual > _COLLINEARITY_TOLERANCE * float(direction @ direction):
                basis[rank], is_independent[column] = direction / np.sqrt(residual), True
                rank += 1
            else:
                null_directions.append(direction * scale[column] / scale)
        basis /= scale
        return cls(basis.T @ basis, is_independent, np.reshape(null_directions, (-1, size)).T)

    def find_estimable_contrasts(self, columns: IntArray) -> BoolArray:
        """Return for each pair of `columns` whether the difference of their coefficients is estimable."""
        null_directions = self.null_space[columns]
        null_directions = null_directions[:, np.ptp(null_directions, axis=0) > 1e-6]
        return np.array(
            [(np.abs(null_directions - direction) <= 1e-6).all(axis=1) for direction in null_directions]
        )
