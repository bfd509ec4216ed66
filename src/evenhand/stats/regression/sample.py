"""The rows of one regression, in blocks of bounded size."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from evenhand.aggregation.cell_statistics import CellStatistics
from evenhand.aggregation.factor_rows import RowBatch
from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray
from evenhand.dataset.factors import FactorProfile
from evenhand.stats.grouping import Grouping
from evenhand.stats.regression.design import Design
from evenhand.stats.regression.matrix import ModelMatrix, build_sparse_rows

_MAX_BLOCK_VALUES = 1 << 20  # rows times columns
_MAX_CACHED_VALUES = 32_000_000  # 256 MB; the blocks of a larger sample are rebuilt in each pass


@dataclass(frozen=True)
class RegressionData:
    """Rows that can be read repeatedly, and the scale of their response.

    Attributes
    ----------
    is_binary : bool
        Whether the response is a decision.
    log, center
        The model is of the response, or its logarithm, minus `center`.
    is_weighted_by_person : bool
        Whether each row's weight is divided by its person's number of rows.
    """

    batches: Iterable[RowBatch]
    profiles: Sequence[FactorProfile]
    is_binary: bool = False
    log: bool = False
    center: float = 0.0
    cluster_count: int = 0
    is_weighted_by_person: bool = False
    cached_features: dict[Hashable, list[ModelMatrix]] = field(default_factory=dict, init=False, repr=False)

    def scale_response(self, response: FloatArray) -> FloatArray:
        """Convert `response` to the scale of the model."""
        return (np.log(response) if self.log else response) - self.center


@dataclass(frozen=True)
class GroupAssignment:
    """Each cell's groups. A row counts once in each of its cell's groups, with that membership weight.

    The weights of inferred groups are unbiased for any sum over a group, so they also give a regression's
    estimating equations. They can be negative.

    Attributes
    ----------
    indices, weights : arrays of shape (cells, groups of a cell)
    are_regressors : bool
        Whether the weights are instead the groups' columns, as in a regression on probabilities.
    """

    group_count: int
    is_known: BoolArray
    indices: IntArray
    weights: FloatArray
    are_regressors: bool = False

    @classmethod
    def from_grouping(cls, grouping: Grouping, cell_count: int, weights: FloatArray | None = None) -> Self:
        """Assign `cell_count` cells. `weights` may be one of `grouping.compute_variant_weights`."""
        width = grouping.groups_per_block
        is_known = np.zeros(cell_count, dtype=bool)
        indices, cell_weights = np.zeros((cell_count, width), dtype=np.intp), np.zeros((cell_count, width))
        is_known[grouping.cells] = True
        indices[grouping.cells] = grouping.block_index[:, None] * width + np.arange(width)
        cell_weights[grouping.cells] = grouping.weights if weights is None else weights
        return cls(grouping.group_count, is_known, indices, cell_weights)


@dataclass(frozen=True)
class Block:
    """Some `rows` of `batch`, all of known group. `groups` and `memberships` are rows x groups of a row."""

    batch: RowBatch
    rows: IntArray
    features: ModelMatrix
    response: FloatArray
    sums: CellStatistics
    cells: IntArray
    clusters: IntArray | None
    group_count: int
    groups: IntArray
    memberships: FloatArray
    are_regressors: bool

    def compute_predictors(self, coefficients: FloatArray) -> FloatArray:
        """Compute the linear predictor for each of `groups`."""
        group_parts: FloatArray = coefficients[self.groups]
        if self.are_regressors:
            group_parts[:] = (group_parts * self.memberships).sum(axis=1, keepdims=True)
        return group_parts + self.features.multiply(coefficients[self.group_count :])[:, None]

    def compute_group_products(self, weights: FloatArray) -> FloatArray:
        """Compute the groups' block of a Gram matrix. `weights` include the memberships."""
        if not self.are_regressors:
            return np.diag(self.sum_by_group(weights))
        products: FloatArray = (
            self.to_sparse_by_group(weights).T @ self.to_sparse_by_group(self.memberships)
        ).toarray()
        return products

    def to_sparse_by_group(self, values: FloatArray) -> csr_array:
        """Convert values for each of `groups` to a sparse array of rows x all groups."""
        return build_sparse_rows(self.groups, values, self.group_count)

    def sum_by_group(self, values: FloatArray) -> FloatArray:
        """Sum values for each of `groups` by group."""
        return np.bincount(self.groups.ravel(), values.ravel(), self.group_count).astype(float)

    def build_scores(self, multipliers: FloatArray) -> ModelMatrix:
        """Sum over each row's groups the columns of the group and of the factors, times `multipliers`."""
        values: FloatArray = self.memberships * multipliers
        return self.features.scale_rows(values.sum(axis=1)).prepend_columns(
            self.groups, values, self.group_count
        )


class RegressionSample:
    """The rows of `data` that have a group in `assignment`. Without one, all the rows are one group."""

    def __init__(
        self, data: RegressionData, design: Design, assignment: GroupAssignment | None = None
    ) -> None:
        self.data, self.design, self._assignment = data, design, assignment
        self.group_count = 1 if assignment is None else assignment.group_count
        self.are_regressors = assignment is not None and assignment.are_regressors
        dense_width = sum(len(factor.spline or ()) for factor in design.factors)
        self._row_width = dense_width + 2 * len(design.factors) + 2
        self._block_size = max(256, _MAX_BLOCK_VALUES // max(self._row_width, self.group_count, 32))
        self._is_known = None if assignment is None or assignment.is_known.all() else assignment.is_known

    def __iter__(self) -> Iterator[Block]:
        cached_features = self._get_cached_features()
        for index, (batch, rows) in enumerate(self._iter_row_ranges()):
            features = cached_features[index] if cached_features else self.design.build_matrix(batch, rows)
            yield self._build_block(batch, rows, features)

    def compute_group_gram_matrices(self, get_weights: Callable[[Block], FloatArray]) -> FloatArray:
        """Sum the factors' x x' over each group, with a weight for each of a block's `groups`."""
        width = len(self.design.terms)
        gram_matrices = np.zeros((self.group_count, width, width))
        for block in self:
            weights = block.to_sparse_by_group(get_weights(block)).tocsc()
            for group in np.flatnonzero(np.diff(weights.indptr)):
                entries = slice(weights.indptr[group], weights.indptr[group + 1])
                features = block.features.select_rows(weights.indices[entries])
                gram_matrices[group] += features.compute_gram_matrix(weights.data[entries])
        return gram_matrices

    @cached_property
    def row_count(self) -> float:
        """The number of rows, each repeated by its count."""
        is_known = self._is_known
        return sum(
            float(batch.sums.count.sum() if is_known is None else batch.sums.count @ is_known[batch.cells])
            for batch in self.data.batches
        )

    @cached_property
    def _stored_row_count(self) -> float:
        """An upper bound on the number of rows that needs no pass."""
        profile = self.data.profiles[0]
        return float(profile.value_counts.sum() + profile.level_counts.sum())

    def _iter_row_ranges(self) -> Iterator[tuple[RowBatch, IntArray]]:
        for batch in self.data.batches:
            rows = np.arange(len(batch))
            rows = rows if self._is_known is None else rows[self._is_known[batch.cells]]
            for start in range(0, len(rows), self._block_size):
                yield batch, rows[start : start + self._block_size]

    def _get_cached_features(self) -> list[ModelMatrix] | None:
        """Return each block's factor columns if the sample is small. Later passes and fits reuse them."""
        if self._stored_row_count * self._row_width > _MAX_CACHED_VALUES:
            return None
        key = self.design, self._block_size, None if self._is_known is None else self._is_known.tobytes()
        cache = self.data.cached_features
        if key not in cache:
            cache.clear()
            cache[key] = [self.design.build_matrix(batch, rows) for batch, rows in self._iter_row_ranges()]
        return cache[key]

    def _build_block(self, batch: RowBatch, rows: IntArray, features: ModelMatrix) -> Block:
        data, cells, sums = self.data, batch.cells[rows], batch.sums.select(rows)
        groups, memberships = np.zeros((len(rows), 1), dtype=np.intp), np.ones((len(rows), 1))
        if self._assignment is not None:
            groups, memberships = self._assignment.indices[cells], self._assignment.weights[cells]
        return Block(
            batch,
            rows,
            features,
            data.scale_response(batch.response[rows]),
            sums.weight_by_person() if data.is_weighted_by_person else sums,
            cells,
            None if batch.clusters is None else batch.clusters[rows],
            self.group_count,
            groups,
            memberships,
            self.are_regressors,
        )
