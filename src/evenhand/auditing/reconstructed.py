"""Rates of true groups, from randomized reports of them.

The estimates come from the maximum-likelihood joint distribution of true group, decision and outcome. The
intervals come from the unbiased weights of `RandomizedMembership`.
"""

import numpy as np

from evenhand.aggregation.tallies import Tally
from evenhand.auditing.inferred import InferredRateEstimator
from evenhand.auditing.rate_estimator import compute_binomial_counts
from evenhand.dataset.arrays import FloatArray, compact_codes
from evenhand.privacy.reconstruction.likelihood import apply_kronecker_product, maximum_likelihood
from evenhand.stats.grouping import Grouping
from evenhand.stats.membership.randomized import RandomizedMembership


class ReconstructedRateEstimator(InferredRateEstimator):
    """Rates whose `joint_weights` are the maximum-likelihood estimates."""

    def __init__(self, tally: Tally, grouping: Grouping, *, missing_at_random: bool) -> None:
        # One list for each report, which may encode several attributes.
        memberships_by_source = [
            [m for m in source_memberships if isinstance(m, RandomizedMembership)]
            for source_memberships in grouping.memberships_by_source
        ]
        self._randomized_memberships = [first for first, *_ in memberships_by_source]
        self._value_to_group_matrices = [
            first.build_joint_group_matrix(others) for first, *others in memberships_by_source
        ]
        super().__init__(tally, grouping, missing_at_random=missing_at_random)

    def _estimate_binomial_counts(self, indicators: FloatArray) -> FloatArray:
        return compute_binomial_counts(self.joint_weights, indicators)

    def _aggregate_by_group(self, cell_sums: FloatArray) -> FloatArray:
        """Reconstruct the true groups separately for each block, decision and outcome class."""
        randomized, flat_sums = self._randomized_memberships, cell_sums.reshape(len(cell_sums), -1)
        codes = [membership.code[self.grouping.cells] for membership in randomized]
        are_tables_square = all(len(set(membership.mechanism.table.shape)) == 1 for membership in randomized)
        joint = np.zeros(
            (len(self.grouping.block_cell_indices), flat_sums.shape[1], self.grouping.groups_per_block)
        )
        for block, cells in enumerate(self.grouping.block_cell_indices):
            observed_reports, position = zip(*(compact_codes(code[cells]) for code in codes), strict=True)
            tables = [
                m.transition_matrix[:, report_codes]
                for m, report_codes in zip(randomized, observed_reports, strict=True)
            ]
            inverses = [
                m.inverse_matrix[:, report_codes].T
                for m, report_codes in zip(randomized, observed_reports, strict=True)
            ]
            for category, by_cell in enumerate(flat_sums[cells].T):
                if by_cell.any():
                    reported = np.zeros([len(report_codes) for report_codes in observed_reports])
                    np.add.at(reported, position, by_cell)
                    # For a square transition matrix, a non-negative inverse is the maximum-likelihood
                    # estimate.
                    proportions = apply_kronecker_product(inverses, reported) / by_cell.sum()
                    if not are_tables_square or proportions.min() < 0:
                        proportions = maximum_likelihood(tables, reported, 1e-12).probabilities
                    proportions = np.where(proportions > 1e-9, proportions, 0)
                    joint[block, category] = (
                        apply_kronecker_product(self._value_to_group_matrices, proportions).ravel()
                        * by_cell.sum()
                    )
        return joint.transpose(0, 2, 1).reshape(-1, *cell_sums.shape[1:])
