"""The rows without a prediction, by cell. A limit must also hold for what their predictions could be."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
lazy from scipy.spatial import KDTree

from evenhand.aggregation.cell_statistics import NEGATIVE, POSITIVE, UNKNOWN, CellStatistics
from evenhand.dataset.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    factorize_combinations,
    split_indices_by_code,
)
from evenhand.dataset.attribute import Attribute
from evenhand.dataset.columns import Factor, factorize_column
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.encoded_rows import EncodedRows
from evenhand.dataset.encoding import MISSING_OUTCOME_CODE, encode_attribute
from evenhand.dataset.probability_profiles import ProbabilityProfiles, compute_box_probabilities
from evenhand.dataset.roles import Role
from evenhand.dataset.scalars import Value

# The last axis of every array of missing predictions. A row of unknown outcome may be in either other class.
MISSING_OUTCOME_CLASSES = (NEGATIVE, POSITIVE, UNKNOWN)

# By attribute and group, the number of rows without a prediction.
type MissingPredictionCounts = Mapping[str, Mapping[str, int]]


@dataclass(frozen=True)
class MissingSums:
    """The rows without a prediction, arranged for one comparison of groups.

    Each row is in exactly one of the three sums, whose last axis is `MISSING_OUTCOME_CLASSES`.

    Attributes
    ----------
    by_cell : CellStatistics of shape (cells, 3)
        Each row is in a cell of the tally that has its groups under the compared attributes, so only sums
        over whole groups are meaningful. For probabilities, it is the cell with the nearest profile.
    unassigned : CellStatistics of shape (3,)
        The rows that could be in any group.
    unobserved : CellStatistics of shape (3,)
        The rows of the `unobserved_groups`.
    unobserved_groups : list of tuple
        The groups that occur only in rows without a prediction, as one value for each compared attribute.
    """

    by_cell: CellStatistics
    unassigned: CellStatistics
    unobserved: CellStatistics
    unobserved_groups: list[tuple[Value, ...]]

    def __post_init__(self) -> None:
        object.__setattr__(self, "by_cell", self.by_cell.with_axes(("cell", "outcome")))

    @property
    def total(self) -> CellStatistics:
        """The sums of all the rows, of shape (3,)."""
        return self.by_cell.sum_over("cell") + self.unassigned + self.unobserved


@dataclass(frozen=True, eq=False)
class MissingPredictions:
    """Sums of the rows without a prediction, by combination of groups and by outcome class.

    The combinations are stored by value, so they stay valid when a tally is regrouped or added to another.

    Attributes
    ----------
    columns : tuple of Factor
        For each attribute and control, the group of each combination.
    sums : CellStatistics of shape (combinations, 3)
    probabilities : dict
        By index of a probabilistic attribute, an array of shape (values of its factor, true groups).
    unlocated : CellStatistics of shape (3,)
        The rows of tallies that were stored without their combinations.
    unlocated_counts : dict
        By attribute and group, how many of the `unlocated` rows it has, where that was stored.
    """

    columns: tuple[Factor, ...]
    sums: CellStatistics
    probabilities: Mapping[int, FloatArray] = field(default_factory=dict)
    unlocated: CellStatistics = field(default_factory=lambda: CellStatistics.from_counts(np.zeros(3)))
    unlocated_counts: MissingPredictionCounts = field(default_factory=dict)

    @classmethod
    def from_rows(
        cls,
        dataset: Dataset,
        missing_rows: EncodedRows,
        attributes: Sequence[Attribute],
        outcome_codes: IntArray | None = None,
    ) -> Self:
        """Sum `missing_rows`. `attributes` are those of the rows with a prediction, controls included."""
        factors, probabilities = [], {}
        for index, column in enumerate(dataset.get_columns(Role.ATTRIBUTE, Role.CONTROL)):
            if isinstance(profiles := attributes[index], ProbabilityProfiles):
                probabilities[index] = compute_box_probabilities(column, missing_rows, profiles)
                factors.append(missing_rows.factors[column])
                continue
            attribute, codes = encode_attribute(dataset, column, missing_rows)
            groups = [None if attribute.is_nonresponse(group) else group for group in attribute.groups]
            factors.append(Factor(groups, codes))
        combinations, indices = factorize_combinations(
            [factor.codes for factor in factors], len(missing_rows)
        )
        flat_indices = 3 * indices + (MISSING_OUTCOME_CODE if outcome_codes is None else outcome_codes)
        sums = CellStatistics.from_terms(
            missing_rows.weight_terms, flat_indices, {"cell": len(combinations), "outcome": 3}
        )
        columns = (
            Factor(factor.values, codes) for factor, codes in zip(factors, combinations.T, strict=True)
        )
        return cls(tuple(columns), sums, probabilities)

    @classmethod
    def from_marginals(
        cls, column_count: int, row_count: float, counts: MissingPredictionCounts, observed: CellStatistics
    ) -> Self:
        """Bound the rows of a tally that stores only their `row_count` and perhaps `counts` by group.

        Their weights were not stored, so each row gets the largest mean weight of any entry of `observed`.
        """
        total = max([row_count, *(sum(group_counts.values()) for group_counts in counts.values())])
        unlocated_count = np.array([0.0, 0.0, total])
        arrays = {"count": unlocated_count}
        if observed.is_weighted:
            mean_weights = observed.weight / np.maximum(observed.count, 1)
            weight = float(mean_weights.max())
            arrays |= {"weight": unlocated_count * weight, "squared_weight": unlocated_count * weight**2}
        no_values = Factor([], np.empty(0, dtype=np.intp))
        no_sums = CellStatistics.from_counts(np.zeros((0, 3)))
        return cls((no_values,) * column_count, no_sums, {}, CellStatistics.from_arrays(arrays), counts)

    def __add__(self, other: Self) -> Self:
        assert not self.probabilities and not other.probabilities, "Profiles differ between tallies."
        factors = [
            factorize_column(np.array([*first.to_list(), *second.to_list()], dtype=object), "a group")
            for first, second in zip(self.columns, other.columns, strict=True)
        ]
        sums = self.sums.combine(other.sums, lambda first, second: np.concatenate([first, second]))
        if len(sums.count):
            combinations, indices = factorize_combinations([item.codes for item in factors], len(sums.count))
            sums = sums.sum_by_index(indices, len(combinations))
            factors = [
                Factor(item.values, codes) for item, codes in zip(factors, combinations.T, strict=True)
            ]
        counts = merge_missing_counts(self.unlocated_counts, other.unlocated_counts)
        return type(self)(tuple(factors), sums, {}, self.unlocated + other.unlocated, counts)

    def weight_by_person(self) -> Self:
        """Divide each row's weight by the number of its person's rows that have a prediction."""
        return replace(self, sums=self.sums.weight_by_person(), unlocated=self.unlocated.weight_by_person())

    def count_by_group(self, attributes: Sequence[Attribute]) -> dict[str, dict[str, int]]:
        """Count the rows by known group of each observed attribute, under the names in `attributes`."""
        counts: dict[str, dict[str, int]] = {}
        row_counts = self.sums.count.sum(axis=1)
        for attribute, factor in zip(attributes, self.columns, strict=False):
            if attribute.randomized or isinstance(attribute, ProbabilityProfiles):
                continue
            for value, count in zip(factor.values, np.bincount(factor.codes, row_counts), strict=False):
                if count and value is not None:
                    index = attribute.find_group_index(value, folded=attribute.folded)
                    name = str(value if index is None else attribute.groups[index])
                    counts.setdefault(attribute.name, {})[name] = round(count)
        return merge_missing_counts(counts, self.unlocated_counts)

    def assign_to_cells(
        self,
        columns: Sequence[Attribute],
        cells: IntArray,
        attribute_indices: Sequence[int],
        control_indices: Sequence[int],
        candidate_cells: IntArray,
    ) -> MissingSums:
        """Assign each row to one of the `candidate_cells` with the same groups and stratum.

        `columns` and `cells` are the tally's. Rows in strata that have no candidate cell are omitted.
        """
        combination_count, unassigned_index = len(self.sums.count), len(cells)
        unobserved_index, omitted_index = unassigned_index + 1, unassigned_index + 2
        targets = np.full(combination_count, unassigned_index)
        unobserved_groups: dict[tuple[Value, ...], None] = {}
        if combination_count:
            candidates = cells[candidate_cells]
            matches = self._match_cells(columns, candidates, [*attribute_indices, *control_indices])
            is_in_stratum = self._match_cells(columns, candidates, control_indices) >= 0
            is_known = self._find_known_groups(columns, attribute_indices)
            # Randomized reports and probabilities do not identify a group, so none of theirs is unobserved.
            if not any(_is_inferred(columns[index]) for index in attribute_indices):
                targets[is_known] = unobserved_index
            is_matched = is_known & (matches >= 0)
            targets[is_matched] = candidate_cells[matches[is_matched]]
            targets[~is_in_stratum] = omitted_index
            for row in np.flatnonzero((targets == unobserved_index) & self.sums.count.any(axis=1)):
                factors = [self.columns[index] for index in attribute_indices]
                unobserved_groups[tuple(factor.values[factor.codes[row]] for factor in factors)] = None
        sums = self.sums.sum_by_index(targets, omitted_index + 1)

        if self.unlocated.count.any():
            fractions = np.zeros(omitted_index + 1)
            if len(attribute_indices) == 1 and not control_indices:
                attribute, cell_groups = columns[attribute_indices[0]], cells[:, attribute_indices[0]]
                cell_by_name = {str(attribute.groups[cell_groups[cell]]): cell for cell in candidate_cells}
                for name, count in self.unlocated_counts.get(attribute.name, {}).items():
                    fractions[cell_by_name.get(name, unobserved_index)] += count / self.unlocated.count.sum()
                    unobserved_groups |= {} if name in cell_by_name else {(name,): None}
            fractions[unassigned_index] = max(0.0, round(1 - fractions.sum(), 12))
            sums += self.unlocated.map_arrays(lambda totals: np.outer(fractions, totals))
        return MissingSums(
            sums.select(slice(len(cells))),
            sums.select(unassigned_index),
            sums.select(unobserved_index),
            list(unobserved_groups),
        )

    def _encode_groups(self, attribute: Attribute, column_index: int) -> IntArray:
        """Return each combination's group index. Values that `attribute` lacks get an index after its own."""
        factor = self.columns[column_index]
        indices = [
            attribute.find_group_or_missing_index(value, folded=attribute.folded) for value in factor.values
        ]
        unseen_index = len(attribute.groups)
        return np.array([unseen_index if index is None else index for index in indices])[factor.codes]

    def _find_known_groups(self, columns: Sequence[Attribute], attribute_indices: Sequence[int]) -> BoolArray:
        """Return a mask of the combinations that have a value under each of the attributes."""
        is_known = np.ones(len(self.sums.count), dtype=bool)
        for index in attribute_indices:
            factor = self.columns[index]
            if index in self.probabilities:
                has_value = np.asarray(self.probabilities[index].any(axis=1))
            else:
                has_value = np.array([not columns[index].is_nonresponse(value) for value in factor.values])
            is_known &= has_value[factor.codes]
        return is_known

    def _match_cells(
        self, columns: Sequence[Attribute], cells: IntArray, column_indices: Sequence[int]
    ) -> IntArray:
        """Return for each combination a row of `cells` that agrees in these columns, or -1 if none does."""
        stacked_codes = [
            np.concatenate([cells[:, index], self._encode_groups(columns[index], index)])
            for index in column_indices
            if index not in self.probabilities
        ]
        unique_keys, keys = factorize_combinations(stacked_codes, len(cells) + len(self.sums.count))
        cell_keys, missing_keys = keys[: len(cells)], keys[len(cells) :]
        profile_columns = {
            index: column
            for index in column_indices
            if isinstance(column := columns[index], ProbabilityProfiles)
        }
        if not profile_columns:
            cell_by_key = np.full(len(unique_keys), -1)
            cell_by_key[cell_keys] = np.arange(len(cells))
            return np.asarray(cell_by_key[missing_keys])

        cell_points = np.hstack([item.probabilities[cells[:, i]] for i, item in profile_columns.items()])
        missing_points = np.hstack([self.probabilities[i][self.columns[i].codes] for i in profile_columns])
        has_estimate = np.logical_and.reduce(
            [profiles.has_estimate[cells[:, index]] for index, profiles in profile_columns.items()]
        )
        matches = np.full(len(missing_keys), -1)
        for cell_rows, rows in zip(
            split_indices_by_code(cell_keys), split_indices_by_code(missing_keys), strict=False
        ):
            usable_rows = cell_rows[has_estimate[cell_rows]]
            if len(usable_rows) and len(rows):
                matches[rows] = usable_rows[KDTree(cell_points[usable_rows]).query(missing_points[rows])[1]]
        return matches


def _is_inferred(attribute: Attribute) -> bool:
    return attribute.randomized or isinstance(attribute, ProbabilityProfiles)


class PredictionCoverage(NamedTuple):
    """One group's numbers of rows with and without a prediction."""

    group: str
    observed_count: float
    missing_count: float

    @property
    def total_count(self) -> float:
        """The number of all the group's rows."""
        return self.observed_count + self.missing_count


def merge_missing_counts(
    first: MissingPredictionCounts, second: MissingPredictionCounts
) -> dict[str, dict[str, int]]:
    """Add the counts of each attribute and group."""
    merged_counts: dict[str, dict[str, int]] = {}
    for name, groups in [*first.items(), *second.items()]:
        for group, count in groups.items():
            merged_counts.setdefault(name, {})[group] = merged_counts.get(name, {}).get(group, 0) + count
    return merged_counts


def compute_prediction_coverage(
    missing_counts: MissingPredictionCounts,
    attributes: Sequence[Attribute],
    cells: IntArray,
    cell_counts: FloatArray,
) -> dict[str, list[PredictionCoverage]]:
    """Return every group's coverage, for each attribute that has rows without a prediction."""
    coverage = {}
    for attribute, group_indices in zip(attributes, cells.T, strict=False):
        if missing_by_group := missing_counts.get(attribute.name):
            group_sizes = np.bincount(group_indices, cell_counts, len(attribute.groups)).tolist()
            observed_by_group = {
                str(name): size
                for name, size in zip(attribute.groups, group_sizes, strict=True)
                if not attribute.is_nonresponse(name)
            }
            coverage[attribute.name] = [
                PredictionCoverage(name, observed_by_group.get(name, 0), missing_by_group.get(name, 0))
                for name in {**observed_by_group, **missing_by_group}
            ]
    return coverage
