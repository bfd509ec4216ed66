import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from evenhand.stats.regression.matrix import ModelMatrix


@given(seed=st.integers(0, 1000), row_count=st.integers(1, 12), dense_width=st.integers(0, 3))
def test_products_equal_those_of_the_dense_matrix(seed, row_count, dense_width):
    rng = np.random.default_rng(seed)
    # A row may have several entries in one column, which are added.
    indices, values = rng.integers(0, 4, (row_count, 3)), rng.normal(size=(row_count, 3))
    matrix = ModelMatrix(indices, values, 4, rng.normal(size=(row_count, dense_width)))
    expected = np.hstack([(np.eye(4)[indices] * values[..., None]).sum(axis=1), matrix.dense])
    weights, square = rng.normal(size=row_count), rng.normal(size=(matrix.width, matrix.width))
    square += square.T
    assert np.allclose(matrix.multiply(square), expected @ square)
    assert np.allclose(matrix.sum_columns(weights), weights @ expected)
    assert np.allclose(matrix.compute_gram_matrix(weights), expected.T * weights @ expected)
    assert np.allclose(matrix.compute_quadratic_forms(square), np.diag(expected @ square @ expected.T))
