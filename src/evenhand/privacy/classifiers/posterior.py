"""Exact posterior class probabilities given a record's reports: equation 15 of El-Zeweidy's paper.

P(class | reports) is proportional to the sum, over the class's records a, of prior(a) prod_j P(r_j | a_j).
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from evenhand.dataset.arrays import FloatArray, IntArray, compact_codes
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.privacy.mechanisms.mechanism import Mechanism
from evenhand.privacy.mechanisms.noise import MIN_LIKELIHOOD_RATIO

_BLOCK_ELEMENT_COUNT = 1 << 17  # small enough for a working array to fit in the CPU cache
_MIN_BLOCK_ROWS = 16
_MATMUL_SPEEDUP = 12  # of matrix multiplication over elementwise multiplication
# Likelihoods are relative to the maximum. Above this normalizer, those truncated to 0 cannot affect a
# probability.
_MIN_NORMALIZER = 1e20 * MIN_LIKELIHOOD_RATIO


class Posterior:
    """The sum of prior times likelihood over each class, computed without a rows x records array.

    The likelihood factorizes over the columns, which are split into a left and a right set. One matrix
    product sums over the left set, for each pair of a class and a combination of the right set.
    """

    def __init__(
        self, mechanisms: Sequence[Mechanism], prior: FloatArray, labels: IntArray, class_count: int
    ) -> None:
        """Factorize `prior`. `labels` has the same axes, with length 1 for columns that the rule ignores."""
        # Columns that the rule does not read go to the left, where the matrix product sums them out.
        self._axis_order = sorted(
            range(prior.ndim), key=lambda axis: (labels.shape[axis] > 1, prior.shape[axis])
        )
        likelihoods = [mechanisms[axis].likelihood_with_missing for axis in self._axis_order]
        self._likelihoods = [table / np.maximum(table.max(axis=0), 1e-300) for table in likelihoods]
        prior = prior.transpose(self._axis_order)
        labels = np.broadcast_to(labels.transpose(self._axis_order), prior.shape)

        def find_class_pairs(split_axis: int) -> tuple[IntArray, IntArray]:
            """Return the distinct (class, right combination) pairs, and each record's pair index."""
            right_size = math.prod(prior.shape[split_axis:])
            return compact_codes(
                (labels.reshape(-1, right_size) * right_size + np.arange(right_size)).ravel()
            )

        def estimate_cost(split_axis: int) -> float:
            """Estimate the number of multiplications per row of reports."""
            left_size, pairs = math.prod(prior.shape[:split_axis]), len(find_class_pairs(split_axis)[0])
            likelihood_products = left_size + prior.size / left_size
            matrix_product = pairs * left_size / _MATMUL_SPEEDUP
            return likelihood_products + matrix_product + 3 * pairs

        self._split_axis = min(range(prior.ndim + 1), key=estimate_cost)
        pairs, pair_indices = find_class_pairs(self._split_axis)
        left_size = math.prod(prior.shape[: self._split_axis])
        self._prior_matrix = np.zeros((len(pairs), left_size))
        self._prior_matrix[pair_indices, np.arange(left_size).repeat(prior.size // left_size)] = prior.ravel()
        pair_class, self._right_indices = np.divmod(pairs, prior.size // left_size)
        class_boundaries = pair_class.searchsorted(np.arange(class_count + 1)).tolist()
        self._class_slices = [slice(*span) for span in pairwise(class_boundaries)]
        self._block_row_count = max(_MIN_BLOCK_ROWS, _BLOCK_ELEMENT_COUNT // max(self._prior_matrix.shape))

    def __call__(self, indices: Sequence[IntArray]) -> FloatArray:
        """Return probabilities with shape (rows, classes), given each column's report indices."""
        indices = [indices[axis] for axis in self._axis_order]
        report_domain_sizes = [table.shape[1] for table in self._likelihoods]
        if math.prod(report_domain_sizes) > len(indices[0]):
            return self._compute_row_probabilities(indices)
        # There are fewer combinations of reports than rows, so evaluate each combination once.
        cells, cell_indices = compact_codes(
            np.ravel_multi_index(tuple(indices), report_domain_sizes, mode="wrap")
        )
        return self._compute_row_probabilities(np.unravel_index(cells, report_domain_sizes))[cell_indices]

    def _compute_row_probabilities(self, indices: Sequence[IntArray]) -> FloatArray:
        probabilities = np.empty((len(indices[0]), len(self._class_slices)))
        for start in range(0, len(probabilities), self._block_row_count):
            block = slice(start, start + self._block_row_count)
            factors = [
                table.take(index[block], axis=1, mode="wrap")
                for table, index in zip(self._likelihoods, indices, strict=True)
            ]
            row_count = factors[0].shape[1]
            left_sums = self._prior_matrix @ _compute_joint_likelihoods(
                factors[: self._split_axis], row_count
            )
            right_likelihoods = _compute_joint_likelihoods(factors[self._split_axis :], row_count)[
                self._right_indices
            ]
            class_sums = np.empty((len(self._class_slices), row_count))
            for class_slice, out in zip(self._class_slices, class_sums, strict=True):
                np.einsum("pr,pr->r", left_sums[class_slice], right_likelihoods[class_slice], out=out)
            normalizer = class_sums.sum(axis=0)
            if normalizer.min() < _MIN_NORMALIZER:
                raise InputError(
                    t"Some reports are possible only for records with zero probability in "
                    t"{Parameter('prior')}. Correct it, or omit it so that it is estimated."
                )
            # Rounding preserves ties regardless of the summation order within a batch.
            class_sums *= 1e12 / normalizer
            np.divide(np.rint(class_sums, out=class_sums).T, 1e12, out=probabilities[block])
        return probabilities


def _compute_joint_likelihoods(factors: Sequence[FloatArray], row_count: int) -> FloatArray:
    """Return each row's likelihood for every combination of the values in `factors`."""
    product = factors[0] if factors else np.ones((1, row_count))
    for factor in factors[1:]:
        product = (product[:, None] * factor).reshape(-1, row_count)
    return product
