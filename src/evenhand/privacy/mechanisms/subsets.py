"""Subset selection, for attributes with many values and for several attributes randomized jointly."""

import math
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import product

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray, UserArray
from evenhand.dataset.columns import factorize_column
from evenhand.dataset.declared_values import UNDECLARED_CODE, match_declared_values
from evenhand.dataset.scalars import Value
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter
from evenhand.privacy.mechanisms.mechanism import MISSING_VALUE, Mechanism, validate_domain, validate_positive

MAX_SUBSET_DOMAIN_SIZE = 200  # a report contains about a quarter of the values at epsilon 1

# These constants and the search below are part of the stored format, since reports name the resulting
# subsets. With four base blocks, the required sample size is within a few percent of that of all subsets
# (experiments/subsets.py).
_BASE_BLOCK_COUNT, _SEARCH_PASS_COUNT = 4, 3


class SubsetResponse(Mechanism):
    """Mechanism that reports a subset, exp(epsilon) times as likely if it has the true value.

    For k values, a subset has k / (exp(epsilon) + 1) members, as in subset selection (Ye and Barg 2018),
    which minimizes the required sample size. Only the cyclic shifts of four subsets are used, so there are at
    most 4 k possible reports. With one member per subset, this is randomized response.

    Parameters
    ----------
    values : iterable, or dict of iterables
        The possible true values. Include "missing" or None to randomize nonresponse too. A dict randomizes
        several columns jointly, and the values are then their combinations.
    epsilon : float
        The privacy loss of the whole report. It must be positive.

    Attributes
    ----------
    parts : dict of Mechanism
        If `values` is a dict, the mechanism that declares each column's values.

    See Also
    --------
    RandomizedResponse : Equally efficient for up to about five values at epsilon 1.
    evenhand.plan : The sample size that each design requires.

    Examples
    --------
    >>> both = SubsetResponse({"sex": ["F", "M"], "race": ["A", "B", "W"]}, epsilon=1)
    >>> both.values[:2], str(both.reports[0])
    (('F x A', 'F x B'), '[F x B|M x A]')
    """

    def __init__(self, values: Iterable[object] | Mapping[str, Iterable[object]], epsilon: float) -> None:
        epsilon = validate_positive("epsilon", epsilon)
        if isinstance(values, Mapping):
            self.parts = _build_component_mechanisms(values, epsilon)
            combinations = product(*(component.values for component in self.parts.values()))
            values = (" x ".join(map(_format_value, combination)) for combination in combinations)
        domain = validate_domain(values)
        if len(domain) > MAX_SUBSET_DOMAIN_SIZE:
            raise InputError(
                t"{Parameter('values')} has {len(domain):,} values or combinations; the maximum is "
                t"{MAX_SUBSET_DOMAIN_SIZE}. Merge rare values, or randomize a column separately."
            )
        subset_size = max(1, round(len(domain) / (math.exp(min(epsilon, 100)) + 1)))
        self._membership_matrix, self._representative_indices, multiplicities = _build_subset_family(
            len(domain), subset_size
        )
        names = np.array([_format_value(value) for value in domain])
        reports = np.array([f"[{'|'.join(names[subset])}]" for subset in self._membership_matrix.T])
        if len(set(reports.tolist())) < len(reports):
            raise InputError(
                t"Two subsets of {Parameter('values')} have the same text. Rename the values that contain "
                t"'|'."
            )
        odds = np.where(self._membership_matrix, 1.0, math.exp(-epsilon)) * multiplicities
        probabilities = odds / odds.sum(axis=1, keepdims=True)
        super().__init__(domain, reports, probabilities, {"epsilon": epsilon}, epsilon=epsilon)

    def _locate_reports(self, reports: UserArray, name: str) -> IntArray:
        factor = factorize_column(reports, name)
        level_indices = match_declared_values(factor, self.reports.tolist())
        if invalid_reports := [
            factor.values[code] for code in np.flatnonzero(level_indices == UNDECLARED_CODE)
        ]:
            raise InputError(
                t"{name}: {format_values(invalid_reports, 1)} is not a valid report; expected a subset such "
                t"as {self.reports[0]}. Check that {Parameter('scheme')} is the one that randomized the "
                t"data."
            )
        return level_indices.take(factor.codes)

    @property
    def nearest_value_indices(self) -> IntArray:
        """One member's index per report, chosen so that values are represented equally."""
        return self._representative_indices

    @property
    def worst_case_pair(self) -> FloatArray:
        """The rows of the two most distinguishable values. By cyclic symmetry, one is row 0."""
        farthest_index = np.abs(self.table - self.table[0]).sum(axis=1).argmax()
        return self.table[[0, farthest_index]]

    def _get_equality_key(self) -> tuple[object, ...]:
        return *super()._get_equality_key(), *(
            (name, component.values) for name, component in self.parts.items()
        )


def _build_component_mechanisms(
    values: Mapping[str, Iterable[object]], epsilon: float
) -> dict[str, Mechanism]:
    if len(values) < 2 or any(
        not isinstance(name, str) or isinstance(values[name], Mapping) for name in values
    ):
        raise InputError(
            t"{Parameter('values')} must be a list, or a dict that maps two or more column names to lists; "
            t"got the keys {format_values(values)}."
        )
    return {name: SubsetResponse(column_values, epsilon) for name, column_values in values.items()}


def _format_value(value: Value) -> str:
    return MISSING_VALUE if value is None else str(value)


@cache
def _build_subset_family(domain_size: int, subset_size: int) -> tuple[BoolArray, IntArray, FloatArray]:
    """Return the values x subsets membership matrix, and each subset's representative and multiplicity."""
    base_blocks = _search_difference_family(domain_size, subset_size)
    representatives_by_subset: dict[frozenset[int], list[int]] = {}
    for block, shift in product(base_blocks, range(domain_size)):
        rotated = [(member + shift) % domain_size for member in block]
        representatives_by_subset.setdefault(frozenset(rotated), []).append(rotated[0])
    membership_matrix = np.array(
        [[value in subset for subset in representatives_by_subset] for value in range(domain_size)]
    )
    representatives, multiplicities = zip(
        *(
            (subset_representatives[0], len(subset_representatives))
            for subset_representatives in representatives_by_subset.values()
        ),
        strict=True,
    )
    return membership_matrix, np.array(representatives, dtype=np.intp), np.array(multiplicities, dtype=float)


def _search_difference_family(domain_size: int, subset_size: int) -> list[list[int]]:
    """Find base blocks modulo `domain_size` in which all differences are about equally frequent.

    Over all cyclic shifts of such a near difference family, every pair of values shares a report about
    equally often. Coordinate descent moves each member to the residue that minimizes the sum of squared
    difference counts. Integer arithmetic makes the result platform-independent.
    """
    base_blocks = [list(range(subset_size)) for _ in range(_BASE_BLOCK_COUNT)]
    candidates = np.arange(domain_size)

    def count_differences(members: list[int]) -> IntArray:
        """Return the residues x differences counts that a new member would add, in both directions."""
        added_counts = np.zeros((domain_size, domain_size), dtype=np.intp)
        for member in members:
            added_counts[candidates, (candidates - member) % domain_size] += 1
            added_counts[candidates, (member - candidates) % domain_size] += 1
        return added_counts

    # Each pair is counted from both members, so halve the sum.
    difference_counts = sum(count_differences(block)[block].sum(axis=0) for block in base_blocks) // 2
    for _, block, index in product(range(_SEARCH_PASS_COUNT), base_blocks, range(subset_size)):
        other_members = block[:index] + block[index + 1 :]
        added_counts = count_differences(other_members)
        remaining_counts = difference_counts - added_counts[block[index]]
        imbalance = ((remaining_counts + added_counts)[:, 1:] ** 2).sum(axis=1)
        imbalance[other_members] = np.iinfo(np.intp).max
        block[index] = int(imbalance.argmin())
        difference_counts = remaining_counts + added_counts[block[index]]
    return base_blocks
