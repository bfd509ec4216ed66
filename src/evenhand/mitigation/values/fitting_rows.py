"""The single rows on which offsets and quantile maps are fitted. A tally's sums do not determine them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from evenhand.aggregation.tallies import Tally, validate_cell_count
from evenhand.dataset.arrays import FloatArray, IntArray
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.encoded_rows import EncodedRows
from evenhand.dataset.roles import Role


@dataclass(frozen=True)
class FittingRows:
    """The rows that have a score.

    Attributes
    ----------
    encoded : EncodedRows
    tally : Tally
        Their sums by cell, with nonresponse values merged.
    scores : float array of shape (rows, score columns)
    cell : int array
        Each row's cell in `tally`.
    """

    encoded: EncodedRows
    tally: Tally
    score_names: tuple[str, ...]
    scores: FloatArray
    cell: IntArray

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> FittingRows:
        """Load all the rows of `dataset` into memory."""
        rows, score_columns = dataset.load_rows(), dataset.get_columns(Role.SCORE)
        tally, cell = Tally.from_rows(dataset, rows)
        validate_cell_count([*tally.attributes, *tally.controls], len(tally.cells))
        scores = np.column_stack([rows.numbers[column] for column in score_columns]).astype(float, copy=False)
        return cls(rows, tally, tuple(column.name for column in score_columns), scores, cell)

    @property
    def cell_count(self) -> int:
        """The number of the tally's cells."""
        return len(self.tally.cells)

    @cached_property
    def _count(self) -> FloatArray:
        return np.ones(len(self.cell)) if self.encoded.count is None else self.encoded.count

    @property
    def sample_size(self) -> FloatArray:
        """Each row's number of people."""
        return self.encoded.terms.get("sample_size", self._count)

    @property
    def weight(self) -> FloatArray:
        """Each row's weight."""
        return self.encoded.terms.get("weight", self._count)

    def get_weights(self, *, per_person: bool) -> tuple[FloatArray, FloatArray]:
        """Return each row's weight and squared weight, with `per_person` divided by its person's rows."""
        weight, squared_weight = self.weight, self.encoded.terms.get("squared_weight", self._count)
        if per_person:  # a person id excludes counts, so `sample_size` is 1 / the person's number of rows
            return weight * self.sample_size, squared_weight * self.sample_size**2
        return weight, squared_weight

    def sum_by_cell(self, values: FloatArray) -> FloatArray:
        """Sum the rows' `values` in each cell."""
        return np.asarray(np.bincount(self.cell, values, self.cell_count))

    def sum_by_level(
        self, bands: IntArray, levels: IntArray, level_count: int, *, per_person: bool
    ) -> list[FloatArray]:
        """Sum the weight and the squared weight by level, cell and band, with one outcome class."""
        shape = level_count, self.cell_count, int(bands.max()) + 1, 1
        flat_indices = (levels * shape[1] + self.cell) * shape[2] + bands
        return [
            np.bincount(flat_indices, values, np.prod(shape)).astype(float).reshape(shape)
            for values in self.get_weights(per_person=per_person)
        ]
