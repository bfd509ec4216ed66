"""A dataset's single rows with their cells and factors, in batches that can be read any number of times."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evenhand.aggregation.cell_aggregator import COARSEST_GRID, CellAggregator
from evenhand.aggregation.cell_statistics import CellStatistics
from evenhand.dataset.arrays import FloatArray, IntArray, UserArray
from evenhand.dataset.clusters import ClusterEncoder
from evenhand.dataset.columns import select_column_rows
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.encoding import encode_labels
from evenhand.dataset.engines.in_memory import InMemoryAggregator
from evenhand.dataset.factor_values import FactorChunk, FactorKind, read_factor_values
from evenhand.dataset.factors import ChunkStore, FactorCodes, FactorProfile, encode_factor_chunks
from evenhand.dataset.roles import Column, Role
from evenhand.dataset.score_grid import ScoreGrid
from evenhand.errors import InputError
from evenhand.messages import Parameter
lazy from evenhand.dataset.engines.lazy_frame import LazyFrameAggregator
lazy from evenhand.dataset.engines.sampling import validate_loaded_row_count
lazy from evenhand.dataset.engines.streaming import StreamedRows
lazy from evenhand.io.spool import Spool

BATCH_SIZE = 1 << 15
# Beyond these sizes, the encoded rows and the raw factors that are being typed move to temporary files.
_MAX_MEMORY_BYTES, _MAX_RAW_MEMORY_BYTES = 32 << 20, 32 << 20


@dataclass(frozen=True)
class RowBatch:
    """Single rows that have a prediction. The arrays may be views of the input, and must not be modified.

    Attributes
    ----------
    cells : int array
        Each row's cell in the tally of the `CellAggregator`.
    response : float array
        The amount or score, or the decision as 0 or 1.
    sums : CellStatistics
        Each row's count, sample size, weight and squared weight.
    numbers, levels : list
        By factor, the arrays that `FactorCodes` describes.
    clusters : int array or None
        Each row's cluster, from 0 to `cluster_count` - 1.
    """

    cells: IntArray
    response: FloatArray
    sums: CellStatistics
    numbers: list[FloatArray | None]
    levels: list[IntArray | None]
    clusters: IntArray | None

    def __len__(self) -> int:
        return len(self.cells)

    def select_rows(self, rows: slice | IntArray) -> RowBatch:
        """Return the selected rows."""
        return RowBatch(
            self.cells[rows],
            self.response[rows],
            self.sums.select(rows),
            [None if numbers is None else numbers[rows] for numbers in self.numbers],
            [None if levels is None else levels[rows] for levels in self.levels],
            None if self.clusters is None else self.clusters[rows],
        )


class _RowChunk(NamedTuple):
    """Consecutive rows without their factors. `indices` are their indices in the input."""

    indices: IntArray
    cells: IntArray
    response: FloatArray
    weight_terms: dict[str, FloatArray]
    provisional_clusters: IntArray | None = None


# Rows, and their raw values in each factor and cluster column.
type _RawChunks = Iterable[tuple[_RowChunk, Mapping[Column, UserArray]]]


class FactorRows:
    """The rows of a dataset from `Dataset.with_factors`. Iterating yields batches of at most `BATCH_SIZE`.

    A file or lazy frame is read once into a spool, so memory does not grow with its rows. With `is_decision`,
    the response is the decision, which `grid` derives from the scores if there are any.

    Attributes
    ----------
    aggregator : CellAggregator
        The cells, which are combinations of the attributes and controls only.
    factors : list of FactorProfile
    cluster_count : int
        0 without clusters.
    """

    def __init__(self, dataset: Dataset, grid: ScoreGrid | None, *, is_decision: bool) -> None:
        reader = dataset.aggregator
        self._is_streamed = not isinstance(reader, InMemoryAggregator)
        if grid is None and self._is_streamed and dataset.get_columns(Role.SCORE):
            grid = COARSEST_GRID
        entries = reader.aggregate_rows(grid)
        self.aggregator, self._row_count = CellAggregator(dataset, entries), entries.input_row_count
        cells, decisions = self.aggregator.get_cell_indices(entries), None
        if is_decision:
            decisions = encode_labels(dataset, entries).decision if entries.key is None else entries.key
        if isinstance(reader, InMemoryAggregator):
            response = entries.min_scores if decisions is None else decisions.astype(np.float64)
            assert response is not None
            chunk = _RowChunk(entries.source_indices, cells, response, entries.weight_terms)
            self._encode_chunks(dataset, [(chunk, reader.input_values)], entries.selected_indices)
        else:
            assert isinstance(reader, LazyFrameAggregator)
            reader.stream_rows(
                entries,
                grid,
                lambda chunks: self._encode_chunks(dataset, _assign_cells(chunks, cells, decisions)),
            )

    def __iter__(self) -> Iterator[RowBatch]:
        for chunk, _ in self._iter_chunks():
            for start in range(0, len(chunk), BATCH_SIZE):
                yield chunk.select_rows(slice(start, start + BATCH_SIZE))

    def collect(self) -> tuple[RowBatch, IntArray]:
        """Return all the rows as one batch, and their indices in the input, which are increasing."""
        if self._is_streamed:
            validate_loaded_row_count(self._row_count)
        batches, index_chunks = zip(*self._iter_chunks(), strict=True)
        if len(batches) == 1:
            return batches[0], index_chunks[0]
        sums = [batch.sums.to_arrays() for batch in batches]
        batch = RowBatch(
            np.concatenate([batch.cells for batch in batches]),
            np.concatenate([batch.response for batch in batches]),
            CellStatistics.from_arrays(
                {name: np.concatenate([arrays[name] for arrays in sums]) for name in sums[0]}
            ),
            [
                _concatenate_arrays(arrays)
                for arrays in zip(*(batch.numbers for batch in batches), strict=True)
            ],
            [
                _concatenate_arrays(arrays)
                for arrays in zip(*(batch.levels for batch in batches), strict=True)
            ],
            _concatenate_arrays([batch.clusters for batch in batches]),
        )
        indices: IntArray = np.concatenate(index_chunks)
        if (np.diff(indices) > 0).all():
            return batch, indices
        order = np.argsort(indices)  # A long frame with person ids is read in partitions.
        return batch.select_rows(order), indices[order]

    def _encode_chunks(self, dataset: Dataset, chunks: _RawChunks, selection: IntArray | None = None) -> None:
        """Store `chunks`, and then type each factor. `selection` selects the rows among the raw values."""
        store: ChunkStore = Spool(_MAX_MEMORY_BYTES).store_items if self._is_streamed else list
        store_raw: ChunkStore = Spool(_MAX_RAW_MEMORY_BYTES).store_items if self._is_streamed else list
        source, kinds = dataset.factor_source, dict[Column, FactorKind]()
        raw_chunks = {column: store_raw(list[FactorChunk]()) for column in dataset.get_columns(Role.FACTOR)}
        encoders = {
            column: ClusterEncoder(column.name, source) for column in dataset.get_columns(Role.CLUSTER)
        }
        self._chunks = store(list[_RowChunk]())
        for chunk, values in chunks:
            for column, factor_chunks in raw_chunks.items():
                kinds[column], raw_values = read_factor_values(values[column], column.name)
                raw_values = raw_values if selection is None else raw_values[selection]
                factor_chunks.append(FactorChunk(raw_values, chunk.weight_terms.get("count"), chunk.indices))
            clusters = None
            for column, encoder in encoders.items():
                ids = values[column] if selection is None else select_column_rows(values[column], selection)
                clusters = encoder.encode_chunk(ids, chunk.indices)
            self._chunks.append(chunk._replace(provisional_clusters=clusters))
        self._encoded_factors = [
            encode_factor_chunks(column, kinds[column], factor_chunks, source, store)
            for column, factor_chunks in raw_chunks.items()
        ]
        self.factors: list[FactorProfile] = [factor.profile for factor in self._encoded_factors]
        if names := [item.name for item in self.factors if item.levels == (None,) and not len(item.values)]:
            raise InputError(
                t"{names[0]} is missing in every analyzed row. Check the column, or remove it from "
                t"{Parameter(dataset.factor_parameter)}."
            )
        self._cluster_codes = next((item.compute_final_codes() for item in encoders.values()), np.arange(0))
        self.cluster_count = len(self._cluster_codes)

    def _iter_chunks(self) -> Iterator[tuple[RowBatch, IntArray]]:
        factor_iterators = list(map(iter, self._encoded_factors))
        for indices, cells, response, weight_terms, clusters in self._chunks:
            codes: list[FactorCodes] = list(map(next, factor_iterators))
            batch = RowBatch(
                cells,
                response,
                CellStatistics.from_arrays({"count": np.ones(len(cells))} | weight_terms),
                [item.numbers for item in codes],
                [item.levels for item in codes],
                None if clusters is None else self._cluster_codes[clusters],
            )
            yield batch, indices


def _assign_cells(chunks: Iterable[StreamedRows], cells: IntArray, decisions: IntArray | None) -> _RawChunks:
    """Give each streamed row the cell, and the decision if there are any, of its entry."""
    for chunk in chunks:
        response = chunk.scores if decisions is None else decisions[chunk.entries].astype(np.float64)
        assert response is not None
        yield _RowChunk(chunk.indices, cells[chunk.entries], response, chunk.weight_terms), chunk.values


def _concatenate_arrays[T: np.generic](arrays: Sequence[NDArray[T] | None]) -> NDArray[T] | None:
    present_arrays = [array for array in arrays if array is not None]
    return np.concatenate(present_arrays) if present_arrays else None
