"""Regression estimates of group means from group probabilities, written as weights on the rows."""

import numpy as np

from evenhand.dataset.arrays import FloatArray, IntArray, compact_codes, split_indices_by_code


def compute_linear_weights(probabilities: FloatArray, gram_matrix: FloatArray) -> FloatArray:
    """Return the weights (rows x groups) whose weighted means are the linear estimates.

    Least squares gives the group means as M^-1 sum(w p y), where `gram_matrix` is M = sum(w p p'). So a row
    has the weights p' M^-1, here multiplied by each group's size. A group that the probabilities do not
    identify has zero weights, and so no estimate.
    """
    scale = np.sqrt(np.maximum(gram_matrix.diagonal(), 1e-300))
    scaled_gram = gram_matrix / np.outer(scale, scale)
    inverse = np.linalg.pinv(scaled_gram, rcond=1e-9, hermitian=True)
    residuals = np.abs(inverse @ scaled_gram - np.eye(len(scale)))
    is_identifiable = residuals.max(axis=0) < 1e-5
    inverse_scale = np.where(gram_matrix.diagonal() > 0, 1 / scale, 0)
    column_scale = inverse_scale * is_identifiable * gram_matrix.sum(axis=0)
    return np.asarray(probabilities @ (inverse * np.outer(inverse_scale, column_scale)))


def compute_within_area_weights(probabilities: FloatArray, bands: IntArray, weight: FloatArray) -> FloatArray:
    """Return the weights (rows x groups) of the within-area estimate.

    The outcome is regressed on `probabilities` separately in each of the `bands` of similar areas, and each
    group's estimates are averaged by its expected size in each band. Unlike the pooled regression, this is
    unbiased when the outcome depends on the area as well as on the group. Where a band does not identify a
    group, that group is weighted by its probabilities there. A group that is identified for less than half
    of its expected size has zero weights, and so no estimate.
    """
    weights = np.empty_like(probabilities)
    identified_sizes = np.zeros(probabilities.shape[1])
    for rows in split_indices_by_code(compact_codes(bands)[1]):
        band_probabilities = probabilities[rows]
        gram_matrix = (band_probabilities.T * weight[rows]) @ band_probabilities
        band_weights = compute_linear_weights(band_probabilities, gram_matrix)
        is_identified = band_weights.any(axis=0)
        weights[rows] = np.where(is_identified, band_weights, band_probabilities)
        identified_sizes += is_identified * gram_matrix.sum(axis=0)
    return np.asarray(weights * (2 * identified_sizes >= weight @ probabilities))
