"""A monitor's state file: its settings, sums and checksums. It contains no rows or ids."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Literal, Self

import msgspec
import numpy as np

from evenhand.aggregation.cell_statistics import CellStatistics
from evenhand.dataset.arrays import FloatArray
from evenhand.dataset.attribute import Attribute
from evenhand.dataset.periods import Period
from evenhand.io.json_reader import read_versioned_json
from evenhand.monitoring.batch_statistics import OUTCOMES, Batch, BatchStatistics
from evenhand.monitoring.date_ranges import (
    DateRange,
    build_date_range,
    compute_checksum_terms,
    merge_overlapping_ranges,
)
from evenhand.monitoring.settings import MonitorSettings

# Format 2 adds the rows without a decision, which release 0.2.0 would ignore, and the date ranges.
FORMAT_VERSION = 2


class StoredBatch(msgspec.Struct, omit_defaults=True):
    """One batch, with each array of `BatchStatistics` flattened. An empty list stands for zeros."""

    period: str | int | float
    rank: float
    timestamps: tuple[int, int] = msgspec.field(name="dates")
    sums: dict[str, list[float]]
    scores: list[float] = []
    missing_predictions: list[float] = []
    run_checksum: str | None = None
    has_late_rows: bool = False


class StoredMonitorState(msgspec.Struct):
    """The schema of formats 1 and 2. `date_ranges` pairs each period's rank with its ranges."""

    format: int
    kind: Literal["watch"]
    settings: MonitorSettings
    attributes: tuple[Attribute, ...]
    cells: list[list[int]]
    period_kind: str = msgspec.field(name="periods")
    batches: list[StoredBatch]
    date_ranges: list[tuple[float, list[DateRange]]] | None = None


@dataclass(frozen=True)
class MonitorState:
    """Everything that a later run needs. `date_ranges` has disjoint, sorted ranges by period rank."""

    settings: MonitorSettings
    batch_statistics: BatchStatistics
    date_ranges: Mapping[float, Sequence[DateRange]]

    def to_json(self) -> str:
        """Serialize the state."""
        statistics = self.batch_statistics
        arrays = statistics.sums.to_stored_arrays()

        def to_sparse_list(values: FloatArray) -> list[float]:
            return _to_compact_list(values) if values.any() else []

        batches = [
            StoredBatch(
                batch.period.label,
                batch.period.rank,
                (batch.start_timestamp, batch.end_timestamp),
                {name: _to_compact_list(values[index]) for name, values in arrays.items()},
                to_sparse_list(statistics.scores[index]),
                to_sparse_list(statistics.missing_predictions[index]),
                batch.run_checksum,
                batch.has_late_rows,
            )
            for index, batch in enumerate(statistics.batches)
        ]
        stored = StoredMonitorState(
            FORMAT_VERSION,
            "watch",
            self.settings,
            statistics.attributes,
            statistics.cells.tolist(),
            statistics.periods[0].kind,
            batches,
            [(period.rank, list(self.date_ranges[period.rank])) for period in statistics.periods],
        )
        return msgspec.json.encode(stored).decode() + "\n"

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Read a state file of this or an earlier release."""
        schemas = dict.fromkeys((1, FORMAT_VERSION), StoredMonitorState)
        return read_versioned_json(path, "watch", schemas, cls._from_stored)

    @classmethod
    def _from_stored(cls, stored: StoredMonitorState) -> Self:
        group_counts = [len(attribute.groups) for attribute in stored.attributes]
        cells = np.array(stored.cells, dtype=np.intp).reshape(len(stored.cells), len(group_counts))
        if not cells.size or not stored.batches or (cells < 0).any() or (cells >= group_counts).any():
            raise ValueError("`batches` must not be empty, and `cells` must index the groups of `attributes`")
        shape, zeros = (len(stored.batches), len(cells), 2), [0.0] * 2 * len(cells)
        arrays = {
            name: np.array([batch.sums[name] for batch in stored.batches]).reshape(*shape, len(OUTCOMES))
            for name in stored.batches[0].sums
        }
        if not arrays.keys() <= {"count", "people", "weight", "squared"}:
            raise ValueError(f"`sums` has unexpected keys among {list(arrays)}")
        scores = np.array([batch.scores or zeros for batch in stored.batches]).reshape(shape)
        missing = np.array([batch.missing_predictions or zeros for batch in stored.batches]).reshape(shape)
        batches = tuple(
            Batch(
                Period(batch.rank, batch.period, stored.period_kind),
                *batch.timestamps,
                batch.run_checksum,
                batch.has_late_rows,
            )
            for batch in stored.batches
        )
        statistics = BatchStatistics(
            stored.attributes, cells, batches, CellStatistics.from_stored_arrays(arrays), scores, missing
        )
        is_finite = all(np.isfinite(values).all() for values in (*arrays.values(), scores, missing))
        if not is_finite or statistics.sum_by_period(statistics.sums.count).min() < 0:
            raise ValueError("each period's sums must be finite, and its counts non-negative")
        stored.settings.to_audit_options()
        date_ranges = (
            _derive_date_ranges(statistics) if stored.date_ranges is None else dict(stored.date_ranges)
        )
        if date_ranges.keys() != {period.rank for period in statistics.periods}:
            raise ValueError("`date_ranges` must have the periods of `batches`")
        return cls(stored.settings, statistics, date_ranges)


def _derive_date_ranges(statistics: BatchStatistics) -> dict[float, list[DateRange]]:
    """Compute the ranges of a format 1 state, in which a batch is the finest unit of time."""
    cell_indices, date_ranges = np.arange(len(statistics.cells)), defaultdict(list)
    terms = compute_checksum_terms(
        statistics.attributes,
        statistics.cells,
        np.tile(cell_indices, len(statistics.batches)),
        statistics.sums.count.reshape(-1, 2, len(OUTCOMES)),
        statistics.missing_predictions[..., 0].ravel(),
    )
    term_sums = terms.reshape(len(statistics.batches), len(cell_indices), -1).sum(axis=1)
    for batch, sums in zip(statistics.batches, term_sums.tolist(), strict=True):
        date_ranges[batch.period.rank].append(
            build_date_range(batch.start_timestamp, batch.end_timestamp, sums)
        )
    return {rank: merge_overlapping_ranges(ranges) for rank, ranges in date_ranges.items()}


def _to_compact_list(values: FloatArray) -> list[float]:
    """Flatten `values`, with integers written without a decimal point, which nearly halves the file."""
    return [int(value) if value.is_integer() else value for value in values.ravel().tolist()]
