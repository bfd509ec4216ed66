"""The sums of all the rows that a monitor has counted, by batch in order of arrival.

A batch is what one run added to one period. The e-process follows this order instead of the calendar, so
that a later run only extends the process of an earlier one.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from evenhand.aggregation.bin_types import DecisionBins
from evenhand.aggregation.cell_statistics import NEGATIVE, POSITIVE, UNKNOWN, CellStatistics
from evenhand.aggregation.missing_predictions import MISSING_OUTCOME_CLASSES, MissingPredictions
from evenhand.aggregation.tallies import Tally
from evenhand.dataset.arrays import FloatArray, IntArray, sum_by_index
from evenhand.dataset.attribute import Attribute
from evenhand.dataset.columns import Factor
from evenhand.dataset.group_encoding import align_group_spellings, merge_attributes
from evenhand.dataset.periods import Period
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter
from evenhand.monitoring.date_ranges import to_interval

OUTCOMES = (NEGATIVE, POSITIVE, UNKNOWN)


@dataclass(frozen=True)
class Batch:
    """Rows of one period, dated from `start_timestamp` to `end_timestamp`, in microseconds since 1970.

    Attributes
    ----------
    run_checksum : str or None
        The checksum of the whole run, if it was appended. It identifies a retry.
    has_late_rows : bool
        Whether the caller added these rows on dates that were already counted, which were thus incomplete.
    """

    period: Period
    start_timestamp: int
    end_timestamp: int
    run_checksum: str | None = None
    has_late_rows: bool = False

    @property
    def interval(self) -> tuple[int, int]:
        """The first and the last microsecond that the batch covers."""
        return to_interval(self.start_timestamp, self.end_timestamp)


@dataclass(frozen=True, eq=False)
class BatchStatistics:
    """Sums by batch and cell. A batch that revises earlier ones has some negative sums.

    Attributes
    ----------
    attributes, cells
        As in a tally.
    sums : CellStatistics
        Arrays of shape (batches, cells, decisions, outcome classes).
    scores : float array of shape (batches, cells, 2)
        The weight of the rows that have a score, and the weighted sum of their scores.
    missing_predictions : float array of shape (batches, cells, 2)
        The count and the weight of the rows without a decision.
    """

    attributes: tuple[Attribute, ...]
    cells: IntArray
    batches: tuple[Batch, ...]
    sums: CellStatistics
    scores: FloatArray
    missing_predictions: FloatArray

    @cached_property
    def periods(self) -> list[Period]:
        """The distinct periods in chronological order."""
        period_by_rank = {batch.period.rank: batch.period for batch in reversed(self.batches)}
        return [period_by_rank[rank] for rank in sorted(period_by_rank)]

    @cached_property
    def period_indices(self) -> IntArray:
        """Each batch's index in `periods`."""
        ranks = [period.rank for period in self.periods]
        return np.searchsorted(ranks, [batch.period.rank for batch in self.batches])

    @cached_property
    def batch_counts(self) -> FloatArray:
        """The rows by batch and cell, with or without a decision."""
        return np.asarray(self.sums.count.sum(axis=(2, 3)) + self.missing_predictions[..., 0])

    def sum_by_period(self, values: FloatArray) -> FloatArray:
        """Sum `values`, whose first axis is the batches, by period."""
        return sum_by_index(self.period_indices, values, len(self.periods))

    def map_arrays(self, transform: Callable[[FloatArray], FloatArray]) -> Self:
        """Apply `transform` to every array."""
        return replace(
            self,
            sums=self.sums.map_arrays(transform),
            scores=transform(self.scores),
            missing_predictions=transform(self.missing_predictions),
        )

    def with_arrays(self, batches: tuple[Batch, ...], arrays: Mapping[str, FloatArray]) -> Self:
        """Return statistics of the same cells with other `batches`. `arrays` has the fields of `sums` too."""
        sums = dict(arrays)
        scores, missing_predictions = sums.pop("scores"), sums.pop("missing_predictions")
        return type(self)(
            self.attributes,
            self.cells,
            batches,
            CellStatistics.from_arrays(sums),
            scores,
            missing_predictions,
        )

    def merge_period_batches(self) -> Self:
        """Return statistics with one batch for each period, in chronological order."""
        totals = replace(
            self.map_arrays(self.sum_by_period), batches=tuple(Batch(p, 0, 0) for p in self.periods)
        )
        # Revisions can leave rounding errors below zero.
        return replace(
            totals,
            sums=totals.sums.map_arrays(lambda values: np.maximum(values, 0)),
            missing_predictions=np.maximum(totals.missing_predictions, 0),
        )

    def to_tally(self, batch_indices: slice = slice(None)) -> Tally:
        """Return the tally of the batches in `batch_indices`."""
        sums = self.sums.map_arrays(lambda values: values[batch_indices].sum(axis=0))
        has_outcomes, row_count = bool(sums.count[..., :2].any()), round(sums.count.sum())
        return Tally(self.attributes, (), self.cells, DecisionBins(), OUTCOMES, sums, has_outcomes, row_count)

    def to_missing_predictions(self, batch_index: int) -> MissingPredictions:
        """Return one batch's rows without a decision. Their outcomes are not stored, so they are unknown."""
        is_unknown = np.array([outcome == UNKNOWN for outcome in MISSING_OUTCOME_CLASSES])
        has_rows = self.missing_predictions[batch_index, :, 0] > 0
        counts, weights = (
            np.outer(values, is_unknown) for values in self.missing_predictions[batch_index, has_rows].T
        )
        sums = CellStatistics(counts, counts, weights, weights**2 / np.maximum(counts, 1))
        columns = (
            Factor([None if attribute.is_nonresponse(group) else group for group in attribute.groups], codes)
            for attribute, codes in zip(self.attributes, self.cells[has_rows].T, strict=True)
        )
        return MissingPredictions(tuple(columns), sums)

    def remap_cells(self, attributes: tuple[Attribute, ...], cells: IntArray, cell_mapping: IntArray) -> Self:
        """Sum the cells into `cells`, given the new index of each in `cell_mapping`."""

        def remap_values(values: FloatArray) -> FloatArray:
            return sum_by_index(cell_mapping, values.swapaxes(0, 1), len(cells)).swapaxes(0, 1)

        return replace(self.map_arrays(remap_values), attributes=attributes, cells=cells)


def align_cells(first: BatchStatistics, second: BatchStatistics) -> tuple[BatchStatistics, BatchStatistics]:
    """Return both statistics on the union of their cells."""
    first_names, second_names = (
        [item.name for item in statistics.attributes] for statistics in (first, second)
    )
    if sorted(first_names) != sorted(second_names):
        raise InputError(
            t"The monitor's attributes are {format_values(first_names)}, but this run has "
            t"{format_values(second_names)}. Use the same {Parameter('sensitive_features')} in every run, or "
            t"start a new monitor."
        )
    counts = np.concatenate([statistics.batch_counts.sum(axis=0) for statistics in (first, second)])
    attributes, codes = [], []
    for column, first_attribute in enumerate(first.attributes):
        second_column = second_names.index(first_attribute.name)
        second_groups = second.cells[:, second_column] + len(first_attribute.groups)
        groups = np.concatenate([first.cells[:, column], second_groups])
        second_attribute = align_group_spellings(second.attributes[second_column], first_attribute)
        attribute, group_mapping = merge_attributes(
            first_attribute, second_attribute, np.bincount(groups, counts).tolist()
        )
        attributes.append(attribute)
        codes.append(group_mapping[groups])
    cells, cell_mapping = np.unique(np.column_stack(codes), axis=0, return_inverse=True)
    first_mapping, second_mapping = np.split(cell_mapping.ravel(), [len(first.cells)])
    return (
        first.remap_cells(tuple(attributes), cells, first_mapping),
        second.remap_cells(tuple(attributes), cells, second_mapping),
    )
