"""Additional sums by cell, such as those of amounts and of their powers."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from evenhand.aggregation.base_tally import merge_nonresponse_cells
from evenhand.aggregation.bin_types import DecisionBins
from evenhand.aggregation.cell_statistics import CellStatistics, OutcomeClass
from evenhand.aggregation.tallies import Tally
from evenhand.dataset.arrays import FloatArray, IntArray
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.encoded_rows import EncodedRows, TermBuilder
from evenhand.dataset.encoding import encode_cells
from evenhand.dataset.operands import RowOperands, Term
from evenhand.dataset.roles import Role
from evenhand.dataset.score_grid import ScoreGrid
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter

# The cheapest grid that separates the rows with a score from those without one.
COARSEST_GRID = ScoreGrid(cuts=(0.0,))


class CellAggregator:
    """Repeated aggregation of a dataset's rows into the same cells.

    Attributes
    ----------
    tally : Tally
        The cells and their sample sizes, as returned by `Tally.from_rows`.
    """

    def __init__(self, dataset: Dataset, rows: EncodedRows) -> None:
        self.dataset, self._uses_engine = dataset, rows.size is not None
        self.tally, cell_indices = Tally.from_rows(dataset, rows)
        self._cached_assignment = rows.factors, cell_indices

    def __len__(self) -> int:
        return len(self.tally.cells)

    def get_cell_indices(self, rows: EncodedRows) -> IntArray:
        """Return each entry's cell index in `tally`."""
        if rows.factors is self._cached_assignment[0]:
            return self._cached_assignment[1]
        columns, cells, cell_indices = encode_cells(self.dataset, rows)
        _, merged_cells, merged_indices = merge_nonresponse_cells(columns, cells)
        if not np.array_equal(merged_cells, self.tally.cells):
            raise InputError(
                t"{Parameter('data')} changed while it was being read. Use a copy that does not change."
            )
        return merged_indices[cell_indices]

    def compute_statistics(
        self, rows: EncodedRows, within_cell_indices: IntArray, shape: tuple[int, int]
    ) -> CellStatistics:
        """Sum `rows` by cell, bin and outcome, given each entry's flat index in `shape`, (bins, outcomes)."""
        flat_indices = self.get_cell_indices(rows) * math.prod(shape) + within_cell_indices
        return CellStatistics.from_terms(
            rows.terms, flat_indices, {"cell": len(self), "bin": shape[0], "outcome": shape[1]}
        )

    def sum_terms_by_cell(self, terms: TermBuilder) -> dict[str, FloatArray]:
        """Sum each term by cell. A term that is None counts 1 per row."""
        grid = COARSEST_GRID if self._uses_engine and self.dataset.get_columns(Role.SCORE) else None
        constant_terms = []

        def iter_variable_terms(row: RowOperands) -> Iterator[tuple[str, Term]]:
            for name, term in terms(row):
                if term is None:
                    constant_terms.append(name)
                else:
                    yield name, term

        rows, term_values = self.dataset.aggregator.aggregate_with_terms(grid, iter_variable_terms)
        sums = self.sum_terms_by_index(self.get_cell_indices(rows), term_values, len(self))
        return sums | dict.fromkeys(constant_terms, self.tally.cell_totals.count)

    def sum_terms_by_index(
        self, flat_indices: IntArray, term_values: Iterable[tuple[str, FloatArray]], size: int
    ) -> dict[str, FloatArray]:
        """Sum each term by `flat_indices` into an array of length `size`."""
        with np.errstate(over="ignore", invalid="ignore"):
            sums = {name: np.bincount(flat_indices, term, size).astype(float) for name, term in term_values}
        if not all(np.isfinite(total).all() for total in sums.values()):
            names = [column.name for column in self.dataset.get_columns(Role.SCORE, Role.QUANTITY)]
            raise InputError(
                t"A value in {format_values(names)} is infinite, or too large to be summed. Correct it, or "
                t"make it blank."
            )
        return sums

    def build_tally(
        self, sums: CellStatistics, outcomes: tuple[OutcomeClass, ...], *, labelled: bool
    ) -> Tally:
        """Create a tally of decisions with the same cells."""
        return replace(self.tally, bins=DecisionBins(), sums=sums, outcomes=outcomes, labelled=labelled)
