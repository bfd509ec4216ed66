"""The fields of a tally, and the views of them that do not depend on its bins."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from evenhand.aggregation.bin_types import Bins
from evenhand.aggregation.cell_statistics import (
    TALLY_AXES,
    CellStatistics,
    OutcomeClass,
    SamplingUnit,
)
from evenhand.aggregation.missing_predictions import (
    MissingPredictions,
    MissingSums,
    PredictionCoverage,
    compute_prediction_coverage,
)
from evenhand.dataset.arrays import FloatArray, IntArray, factorize_combinations
from evenhand.dataset.attribute import Attribute
from evenhand.dataset.group_encoding import merge_nonresponse_groups


@dataclass(frozen=True, eq=False)
class BaseTally:
    """The fields of `Tally`, which documents them. Addition, masking and serialization operate on these."""

    attributes: tuple[Attribute, ...]
    controls: tuple[Attribute, ...]
    cells: IntArray
    bins: Bins
    outcomes: tuple[OutcomeClass, ...]
    sums: CellStatistics
    labelled: bool
    rows: int
    skipped_rows: int = 0
    unit: SamplingUnit = "row"
    negative_values: dict[str, list[str]] = field(default_factory=dict)
    nonresponse_counts: dict[str, dict[str, int]] = field(default_factory=dict)
    missing_counts: dict[str, dict[str, int]] = field(default_factory=dict)
    missing_predictions: MissingPredictions | None = None
    has_disjoint_batches: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "sums", self.sums.with_axes(TALLY_AXES))

    @cached_property
    def cell_totals(self) -> CellStatistics:
        """The sums of each cell."""
        return self.sums.sum_over("bin", "outcome")

    @property
    def cell_sample_sizes(self) -> FloatArray:
        """The number of people in each cell."""
        return self.cell_totals.sample_size

    @property
    def prediction_coverage(self) -> dict[str, list[PredictionCoverage]]:
        """By attribute that has missing predictions, each group's rows with and without a prediction."""
        if not self.missing_counts:
            return {}
        return compute_prediction_coverage(
            self.missing_counts, self.attributes, self.cells, self.cell_totals.count
        )

    def sum_missing_predictions(
        self, attribute_indices: Sequence[int], cells: IntArray | None = None
    ) -> MissingSums:
        """Sum the rows without a prediction, for a comparison of the groups of some attributes.

        Parameters
        ----------
        attribute_indices : sequence of int
            The indices in `attributes` of the attribute, or of the attributes of an intersection.
        cells : int array, optional
            The cells of one or more whole strata. Only the rows of those strata are summed, each in a cell
            of its own stratum. By default, all the rows are summed and strata are ignored.

        Returns
        -------
        MissingSums

        Examples
        --------
        >>> from evenhand import Tally
        >>> tally = Tally.of_decisions([1, None, 0, None], sensitive_features=["F", "F", "M", "X"])
        >>> missing = tally.sum_missing_predictions([0])
        >>> missing.by_cell.count.sum(axis=1).tolist(), missing.unobserved_groups
        ([1.0, 0.0], [('X',)])
        """
        columns = (*self.attributes, *self.controls)
        control_indices = range(len(self.attributes), len(self.attributes) if cells is None else len(columns))
        candidate_cells = np.arange(len(self.cells)) if cells is None else cells
        return self.resolve_missing_predictions().assign_to_cells(
            columns, self.cells, attribute_indices, control_indices, candidate_cells
        )

    def resolve_missing_predictions(self) -> MissingPredictions:
        """Return `missing_predictions`, or a bound from the totals if the tally was stored without it.

        Returns
        -------
        MissingPredictions
        """
        if self.missing_predictions is not None:
            return self.missing_predictions
        mean_count = max(1.0, self.sums.count.sum() / max(self.rows, 1))
        return MissingPredictions.from_marginals(
            self.cells.shape[1], self.skipped_rows * mean_count, self.missing_counts, self.sums
        )

    def weight_by_person(self) -> Self:
        """Divide each row's weight by its person's number of rows, so that rates are means over people.

        Returns
        -------
        Tally
            A tally with the same cells. It is this one if no person has several rows.
        """
        if not self.sums.has_repeated_persons:
            return self
        missing = self.resolve_missing_predictions().weight_by_person() if self.skipped_rows else None
        return replace(self, sums=self.sums.weight_by_person(), missing_predictions=missing)

    @property
    def may_have_overlapping_batches(self) -> bool:
        """Whether one person could be in several added tallies, and so be counted as several people."""
        return self.unit == "person in a batch" and not self.has_disjoint_batches

    def assume_disjoint_batches(self) -> Self:
        """State that no `person` id is in more than one of the tallies that were added.

        Tallies store no ids, so this cannot be checked. Without it, no limit is met on a sum of tallies that
        were created with `person`. Adding another tally withdraws the statement.

        Returns
        -------
        Tally
        """
        return replace(self, has_disjoint_batches=self.unit == "person in a batch")

    def merge_nonresponse_groups(self) -> tuple[Self, IntArray]:
        """Return the tally with all nonresponse values in one group, and each cell's index in it."""
        columns = (*self.attributes, *self.controls)
        merged_columns, cells, cell_indices = merge_nonresponse_cells(columns, self.cells)
        nonresponse_counts = {}
        for attribute, merged, group_indices in zip(columns, merged_columns, self.cells.T, strict=True):
            if merged is not attribute:
                group_sizes = np.bincount(group_indices, self.cell_sample_sizes).round().astype(int).tolist()
                nonresponse_counts[attribute.name] = {
                    str(response): size
                    for response, size in zip(attribute.groups, group_sizes, strict=True)
                    if response is not None and attribute.is_nonresponse(response)
                }
        if not nonresponse_counts:
            return self, cell_indices
        merged_tally = replace(
            self,
            attributes=merged_columns[: len(self.attributes)],
            controls=merged_columns[len(self.attributes) :],
            cells=cells,
            sums=self.sums.sum_by_index(cell_indices, len(cells)),
            nonresponse_counts=nonresponse_counts,
        )
        return merged_tally, cell_indices


def merge_nonresponse_cells(
    columns: Sequence[Attribute], cells: IntArray
) -> tuple[tuple[Attribute, ...], IntArray, IntArray]:
    """Merge each column's nonresponse groups. Return the columns, the new cells and each old cell's index."""
    merged_columns, index_maps = zip(*map(merge_nonresponse_groups, columns), strict=True)
    if all(merged is column for merged, column in zip(merged_columns, columns, strict=True)):
        return merged_columns, cells, np.arange(len(cells))
    codes = [index_map[group_indices] for index_map, group_indices in zip(index_maps, cells.T, strict=True)]
    return merged_columns, *factorize_combinations(codes, len(cells))
