"""Membership in true groups, from randomized reports of them.

Each person's weight in a group has expectation 1 in their true group and 0 in the others. Weighted sums are
then unbiased, and their variance includes both sampling and randomization. (Posterior probabilities given the
report would be biased, and understate gaps.)
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from evenhand.dataset.arrays import (
    FloatArray,
    IntArray,
    compute_rowwise_kronecker,
    divide_or_nan,
    sum_by_index,
)
from evenhand.dataset.attribute import Attribute
from evenhand.dataset.group_encoding import (
    GroupOptions,
    encode_groups,
    merge_nonresponse_groups,
    validate_non_null_spellings,
)
from evenhand.errors import InputError
from evenhand.privacy.mechanisms.mechanism import Mechanism
from evenhand.privacy.reconstruction.goodness_of_fit import validate_report_counts
from evenhand.privacy.reconstruction.likelihood import maximum_likelihood
from evenhand.stats.group_sizes import MIN_SAMPLE_SIZE
from evenhand.stats.membership.base import UNKNOWN_CODE, Membership


@dataclass(frozen=True, eq=False, kw_only=True)
class RandomizedMembership(Membership):
    """A membership whose `code` is the index of a report among those that occur.

    Attributes
    ----------
    transition_matrix : float array of shape (true values, reports)
        The probability of each report.
    inverse_matrix : float array of shape (true values, reports)
        A report's unbiased weight in each true value.
    group_matrix : float array of shape (true values, groups)
        1 where a value belongs to a group. A nonresponse value belongs to none.
    scheme_key : str
        The scheme's name for the report, which may encode other attributes too.
    """

    mechanism: Mechanism
    transition_matrix: FloatArray
    inverse_matrix: FloatArray
    group_matrix: FloatArray
    scheme_key: str

    @classmethod
    def from_mechanism(
        cls,
        randomized_attribute: Attribute,
        value_indices: IntArray,
        sample_sizes: FloatArray,
        mechanism: Mechanism,
        options: GroupOptions,
        entry: tuple[str, str | None] | None = None,
    ) -> RandomizedMembership:
        """Create the membership from each cell's index in `randomized_attribute.groups` and its sample size.

        `entry` is the attribute's result of `find_scheme_entry`.
        """
        name, (scheme_key, component) = randomized_attribute.name, entry or (randomized_attribute.name, None)
        values = mechanism.values if component is None else mechanism.parts[component].values
        if randomized_attribute.folded:
            validate_non_null_spellings(name, values)
        output_indices = mechanism.encode_reports(
            randomized_attribute.to_factor(), allow_missing=True, name=name
        )[value_indices]
        counts = sum_by_index(output_indices + 1, sample_sizes, mechanism.table.shape[1] + 1)[1:]
        inverse = _compute_unbiased_weights(mechanism.table, counts)
        validate_report_counts(name, mechanism, counts)

        declared, group = encode_groups(
            name, values, np.ones(len(values)), folded=False, options=options, order=values
        )
        attribute, merged_indices = merge_nonresponse_groups(declared)
        groups = tuple(group for group in attribute.groups if group is not None)
        group_matrix = (merged_indices[group][:, None] == np.arange(len(groups))).astype(float)
        if component is not None:
            group_matrix = group_matrix[
                [values.index(value) for value in mechanism.get_component_values(component)]
            ]
        observed_outputs = np.unique(output_indices[output_indices >= 0])
        return cls(
            attribute=attribute,
            groups=groups,
            code=np.where(
                output_indices < 0, UNKNOWN_CODE, np.searchsorted(observed_outputs, output_indices)
            ),
            weights=inverse[:, observed_outputs].T @ group_matrix,
            mechanism=mechanism,
            transition_matrix=mechanism.table[:, observed_outputs],
            inverse_matrix=inverse[:, observed_outputs],
            group_matrix=group_matrix,
            scheme_key=scheme_key,
        )

    @property
    def source(self) -> str:
        return self.scheme_key

    def build_joint_group_matrix(self, others: Sequence[RandomizedMembership]) -> FloatArray:
        """Build the matrix of true values x intersections, for attributes that share one report."""
        return compute_rowwise_kronecker(
            [membership.group_matrix for membership in (self, *others)], len(self.group_matrix)
        )

    def compute_joint_weights(self, others: Sequence[Membership], cells: IntArray) -> FloatArray:
        """Cross the true values, as the weights of attributes that share a report are not independent."""
        if not others:
            return super().compute_joint_weights(others, cells)
        source_memberships = [self, *(other for other in others if isinstance(other, RandomizedMembership))]
        if any((other.code[cells] != self.code[cells]).any() for other in others):
            raise InputError(
                t"{self.name} and {others[0].name} were randomized jointly, but their columns differ. Pass "
                t"the column {self.scheme_key} for both.",
                parameter="sensitive_features",
            )
        # A missing report is one more true value, which belongs to the unknown groups only.
        value_count, output_count = self.inverse_matrix.shape
        inverse = np.block(
            [
                [self.inverse_matrix, np.zeros((value_count, 1))],
                [np.zeros((1, output_count)), np.ones((1, 1))],
            ]
        )
        joint_group_matrix = compute_rowwise_kronecker(
            [membership._build_group_matrix_with_unknown() for membership in source_memberships],
            value_count + 1,
        )
        weights = (inverse.T @ joint_group_matrix)[self.code[cells]]
        return np.asarray(
            weights.reshape(len(cells), *(len(membership.groups) for membership in source_memberships))
        )

    def _build_group_matrix_with_unknown(self) -> FloatArray:
        padded_matrix = np.vstack([self.group_matrix, np.zeros(self.group_matrix.shape[1])])
        return (
            np.column_stack([padded_matrix, 1 - padded_matrix.sum(axis=1)])
            if None in self.groups
            else padded_matrix
        )

    def count_unknown(self, sample_sizes: FloatArray) -> float:
        """Count the people without a report or with a nonresponse value, if their number is significant."""
        return (
            float(sample_sizes @ self._compute_unknown_weights()[self.code])
            if self._has_unknown_group(sample_sizes)
            else 0.0
        )

    def with_unknown_group(
        self, sample_sizes: FloatArray, min_sample_size: float = MIN_SAMPLE_SIZE
    ) -> Membership:
        assert self.weights is not None
        if not self._has_unknown_group(sample_sizes):
            return self
        known_weights = np.vstack([self.weights, np.zeros(len(self.groups))])
        return replace(
            self,
            groups=(*self.groups, None),
            code=np.where(self.is_known, self.code, len(self.weights)),
            weights=np.column_stack([known_weights, self._compute_unknown_weights()]),
        )

    def _compute_unknown_weights(self) -> FloatArray:
        """Return the weight in no known group for each report, and last for a missing report."""
        assert self.weights is not None
        return np.append(1 - self.weights.sum(axis=1), 1)

    def _has_unknown_group(self, sample_sizes: FloatArray) -> bool:
        weights = self._compute_unknown_weights()[self.code]
        return bool(
            (sample_sizes @ weights) ** 2 >= MIN_SAMPLE_SIZE * max(float(sample_sizes @ weights**2), 1)
        )


def _compute_unbiased_weights(transition_matrix: FloatArray, counts: FloatArray) -> FloatArray:
    """Compute the unbiased weights that have the least variance at about these `counts` of reports.

    They are the pseudo-inverse of `transition_matrix`, with each report scaled by the inverse square root of
    its probability.
    """
    proportions = np.full(len(transition_matrix), 1 / len(transition_matrix))
    if transition_matrix.shape[1] > len(transition_matrix) and counts.any():
        proportions = (
            0.99 * maximum_likelihood(transition_matrix, counts, 1e-6).probabilities + 0.01 * proportions
        )
    scale = np.nan_to_num(divide_or_nan(1, np.sqrt(proportions @ transition_matrix)))
    left, singular, right = np.linalg.svd(transition_matrix * scale, full_matrices=False)
    # Singular values are not truncated: unidentifiable values must get large weights and wide intervals.
    return np.asarray((left / np.maximum(singular, 1e-18)) @ right * scale)
