"""A model matrix whose indicator columns are stored sparsely, with the products that a regression needs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from evenhand.dataset.arrays import FloatArray, IntArray


@dataclass(frozen=True)
class ModelMatrix:
    """Rows of `sparse_width` sparse columns, followed by dense ones.

    Attributes
    ----------
    indices, values : arrays of shape (rows, entries)
        The column and the value of each row's sparse entries.
    dense : float array of shape (rows, dense columns)
    """

    indices: IntArray
    values: FloatArray
    sparse_width: int
    dense: FloatArray

    @property
    def width(self) -> int:
        """The number of columns."""
        return self.sparse_width + int(self.dense.shape[1])

    @cached_property
    def sparse(self) -> csr_array:
        """The sparse columns."""
        return build_sparse_rows(self.indices, self.values, self.sparse_width)

    def select_rows(self, rows: IntArray) -> Self:
        """Return the rows at the indices `rows`."""
        return type(self)(self.indices[rows], self.values[rows], self.sparse_width, self.dense[rows])

    def scale_rows(self, factors: FloatArray) -> Self:
        """Multiply each row by its factor."""
        column = factors[:, None]
        return type(self)(self.indices, self.values * column, self.sparse_width, self.dense * column)

    def prepend_columns(self, indices: IntArray, values: FloatArray, width: int) -> Self:
        """Insert `width` sparse columns before the others."""
        all_indices: IntArray = np.hstack([indices, self.indices + width])
        return type(self)(
            all_indices, np.hstack([values, self.values]), self.sparse_width + width, self.dense
        )

    def multiply(self, coefficients: FloatArray) -> FloatArray:
        """Compute X b, for a vector or a matrix b."""
        product: FloatArray = self.sparse @ coefficients[: self.sparse_width]
        product += self.dense @ coefficients[self.sparse_width :]
        return product

    def sum_columns(self, weights: FloatArray) -> FloatArray:
        """Compute W' X, for a vector or a matrix W with one row for each row of X."""
        sparse_sums: FloatArray = self.sparse.T @ weights
        return np.concatenate([sparse_sums.T, weights.T @ self.dense], axis=-1)

    def sum_by_index(self, weights: csr_array) -> FloatArray:
        """Compute W' X for a sparse matrix W."""
        return np.hstack([(weights.T @ self.sparse).toarray(), weights.T @ self.dense])

    def compute_gram_matrix(self, weights: FloatArray) -> FloatArray:
        """Compute X' diag(weights) X."""
        width, gram_matrix = self.sparse_width, np.empty((self.width, self.width))
        weighted_sparse = build_sparse_rows(self.indices, self.values * weights[:, None], width)
        gram_matrix[:width] = self.sum_by_index(weighted_sparse)
        gram_matrix[width:, :width] = gram_matrix[:width, width:].T
        if (weights >= 0).all():  # NumPy computes the product of an array with itself in half the time
            scaled: FloatArray = self.dense * np.sqrt(weights)[:, None]
            gram_matrix[width:, width:] = scaled.T @ scaled
        else:
            gram_matrix[width:, width:] = (self.dense.T * weights) @ self.dense
        return gram_matrix

    def compute_quadratic_forms(self, matrix: FloatArray) -> FloatArray:
        """Compute x' A x for each row x, where A is the symmetric `matrix`."""
        width = self.sparse_width
        products: FloatArray = self.dense @ matrix[width:, width:]
        products += self.sparse @ (2 * matrix[:width, width:])
        forms: FloatArray = np.einsum("ij,ij->i", products, self.dense)
        for columns, values in zip(self.indices.T, self.values.T, strict=True):
            entries: FloatArray = matrix[columns[:, None], self.indices]
            forms += values * np.einsum("ij,ij->i", entries, self.values)
        return forms


def build_sparse_rows(indices: IntArray, values: FloatArray, width: int) -> csr_array:
    """Build the sparse array of `width` columns that has each row's `values` at its `indices`."""
    row_count, entry_count = indices.shape
    row_starts = np.arange(row_count + 1) * entry_count
    return csr_array((values.ravel(), indices.ravel(), row_starts), shape=(row_count, width))
