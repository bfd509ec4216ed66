"""Tests of whether the row order, or the kept columns in combination, disclose the true values.

`evenhand.dataset.leakage` tests each kept column alone, on every row. The tests here use a uniform sample.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
import polars as pl

from evenhand.dataset.arrays import FloatArray, IntArray, compact_codes
from evenhand.dataset.proxies import STRONG_PROXY_THRESHOLD, compute_proxy_strength, is_near_copy
from evenhand.privacy.mechanisms.mechanism import Mechanism
from evenhand.privacy.mechanisms.noise import AdditiveNoise
from evenhand.privacy.mechanisms.row_order import RunsTest

_SAMPLE_SIZE = 20_000
_MAX_LEVEL_COUNT = 32  # a column with more distinct values is binned before it is crossed
_QUANTILE_BIN_COUNT = 16
_MAX_CROSSED_COLUMNS = 4
_MAX_CANDIDATE_COLUMNS = 20  # all their pairs are tested
# A crossing with small cells, and several per true value, identifies people instead of predicting values.
_MIN_ROWS_PER_LEVEL = 20
_MAX_LEVELS_PER_VALUE = 3
_COPY_MIN_R_SQUARED = 0.95
_MIN_ROWS_PER_COEFFICIENT = 10
# A level determines a value if this fraction of its rows has it, and at most that fraction of all rows does.
_MIN_LEVEL_PURITY, _MAX_BASE_RATE = 0.99, 0.9
_SIGNIFICANCE_LEVEL = 1e-6  # for all the levels of one column


@dataclass(frozen=True)
class Disclosure:
    """Kept columns that determine `sensitive_column` in all or some rows (`is_copy`), or are its proxy."""

    kept_columns: tuple[str, ...]
    sensitive_column: str
    is_copy: bool


class KeptColumnSample:
    """A uniform sample of the kept columns and the true values. Call `add_batch`, then `find_disclosures`."""

    def __init__(self, mechanisms: Mapping[str, Mechanism], total_row_count: int) -> None:
        self._mechanisms = mechanisms
        # The seed is fixed so that a file always gets the same result. It has no effect on the reports.
        sample_size = min(total_row_count, _SAMPLE_SIZE)
        self._row_indices = np.sort(np.random.default_rng(0).choice(total_row_count, sample_size, False))
        self._row_offset = 0
        self._frames: list[pl.DataFrame] = []
        self._value_indices: dict[str, list[IntArray]] = {name: [] for name in mechanisms}

    def add_batch(self, kept_columns: pl.DataFrame, value_indices: Mapping[str, IntArray]) -> None:
        """Retain the sampled rows of the next batch."""
        start, stop = self._row_indices.searchsorted([self._row_offset, self._row_offset + len(kept_columns)])
        batch_indices = self._row_indices[start:stop] - self._row_offset
        self._row_offset += len(kept_columns)
        self._frames.append(kept_columns[batch_indices])
        for name, batches in self._value_indices.items():
            batches.append(value_indices[name][batch_indices])

    def find_disclosures(self) -> list[Disclosure]:
        """Return the strongest disclosure of each sensitive column that has one."""
        disclosures = []
        for name, mechanism in self._mechanisms.items():
            codes = np.concatenate(self._value_indices[name])
            copy_columns = self._find_sorting_column(codes) or self._find_linear_copy(codes, mechanism)
            if copy_columns:
                disclosures.append(Disclosure(copy_columns, name, is_copy=True))
                continue
            crossing = self._find_crossing(name, codes)
            if not (crossing and crossing.is_copy) and (partial_copy := self._find_partial_copy(codes)):
                disclosures.append(Disclosure(partial_copy, name, is_copy=True))
            elif crossing:
                disclosures.append(crossing)
        return disclosures

    @cached_property
    def _columns(self) -> dict[str, pl.Series]:
        """The scalar kept columns, with numbers and ISO dates parsed."""
        frame = pl.concat(self._frames)
        scalar_columns = (column for column in frame if not column.dtype.is_nested())
        return {column.name: _parse_numbers(column) for column in scalar_columns}

    def _find_sorting_column(self, codes: IntArray) -> tuple[str, ...]:
        """Find an id whose sort order groups equal true values, which shuffling the rows would not hide."""
        for name, column in self._columns.items():
            if _MAX_LEVELS_PER_VALUE * len(np.unique(codes)) < column.n_unique() == len(column):
                runs_test = RunsTest(int(codes.max()) + 1)
                runs_test.add_batch(codes[column.arg_sort().to_numpy()])
                if runs_test.is_sorted():
                    return (name,)
        return ()

    def _find_linear_copy(self, codes: IntArray, mechanism: Mechanism) -> tuple[str, ...]:
        """Find numeric columns of which the true value is a linear function, such as age at hire + tenure."""
        columns = {name: column for name, column in self._columns.items() if column.dtype == pl.Float64}
        if len(columns) < 2:
            return ()
        if all(isinstance(value, int | float) for value in mechanism.values):
            targets = np.array(mechanism.values, dtype=float)[codes, None]
        else:
            frequent_codes = np.argsort(-np.bincount(codes), kind="stable")[:_MAX_LEVEL_COUNT]
            targets = (codes[:, None] == frequent_codes).astype(float)
            counts = targets.sum(axis=0)
            targets = targets[:, np.minimum(counts, len(codes) - counts) >= _MIN_ROWS_PER_LEVEL]
        predictors = {name: column.to_numpy() for name, column in columns.items()}
        # Regression uses complete rows, so columns with many nulls are excluded.
        predictors = {
            name: values for name, values in predictors.items() if np.isfinite(values).mean() >= 0.5
        }
        if not _is_linear_copy(list(predictors.values()), targets):
            return ()
        for name in list(predictors):  # backward elimination, so that the error names only relevant columns
            if _is_linear_copy([values for other, values in predictors.items() if other != name], targets):
                del predictors[name]
        return tuple(predictors)

    @cached_property
    def _levels(self) -> dict[str, IntArray]:
        return {name: _discretize_column(column) for name, column in self._columns.items()}

    def _find_partial_copy(self, codes: IntArray) -> tuple[str, ...]:
        """Find a column with a level that determines the true value, as "Wife" does sex."""
        codes = compact_codes(codes)[1]
        return next(
            ((name,) for name in self._levels if _has_pure_level(self._cross_tabulate([name], codes))), ()
        )

    def _find_crossing(self, sensitive_column: str, codes: IntArray) -> Disclosure | None:
        """Test all pairs of columns, then extend the most predictive combination by forward selection."""
        codes = compact_codes(codes)[1]
        if len(self._levels) < 2 or not codes.any():
            return None
        candidates = sorted(
            self._levels, key=lambda name: -_compute_purity(self._cross_tabulate([name], codes))
        )[:_MAX_CANDIDATE_COLUMNS]
        # As for single columns, an ordinal value has no categorical proxy: most columns single out some age.
        is_ordinal = isinstance(self._mechanisms[sensitive_column], AdditiveNoise)
        proxy = None
        column_sets: list[tuple[str, ...]] = list(combinations(candidates, 2))
        for _ in range(1, _MAX_CROSSED_COLUMNS):
            purities = {}
            for names in column_sets:
                table = self._cross_tabulate(names, codes)
                if len(table) > max(_MAX_LEVELS_PER_VALUE * table.shape[1], len(codes) / _MIN_ROWS_PER_LEVEL):
                    continue
                if is_near_copy(table):
                    return Disclosure(names, sensitive_column, is_copy=True)
                if not (proxy or is_ordinal) and compute_proxy_strength(table) >= STRONG_PROXY_THRESHOLD:
                    proxy = Disclosure(names, sensitive_column, is_copy=False)
                purities[names] = _compute_purity(table)
            if not purities:
                break
            best_names = max(purities, key=purities.__getitem__)
            column_sets = [(*best_names, name) for name in candidates if name not in best_names]
        return proxy

    def _cross_tabulate(self, names: Sequence[str], codes: IntArray) -> FloatArray:
        """Count the rows by observed combination of `names` and by true value."""
        levels = np.zeros(len(codes), dtype=np.intp)
        for name in names:
            levels = compact_codes(levels * (_MAX_LEVEL_COUNT + 1) + self._levels[name])[1]
        level_count, value_count = int(levels.max()) + 1, int(codes.max()) + 1
        counts = np.bincount(levels * value_count + codes, minlength=level_count * value_count)
        return counts.reshape(level_count, value_count).astype(float)


def _parse_numbers(column: pl.Series) -> pl.Series:
    """Convert a column of mostly numbers or dates to floats, and any other column to strings."""
    if column.dtype == pl.Binary:
        return column.bin.encode("hex")
    if column.dtype.is_numeric() or column.dtype.is_temporal() or column.dtype == pl.Boolean:
        return (column.to_physical() if column.dtype.is_temporal() else column).cast(pl.Float64)
    text = column.cast(pl.String).str.strip_chars()
    dates = text.str.to_date("%Y-%m-%d", strict=False, exact=False).to_physical()
    for numbers in (text.cast(pl.Float64, strict=False), dates.cast(pl.Float64)):
        if numbers.count() > text.count() / 2:
            return numbers
    return text


def _discretize_column(column: pl.Series) -> IntArray:
    """Encode at most `_MAX_LEVEL_COUNT` + 1 levels: distinct values, quantile bins or frequent values."""
    ranks = column.rank("dense").fill_null(0).to_numpy().astype(np.intp)
    if ranks.max() <= _MAX_LEVEL_COUNT:
        return ranks
    if column.dtype == pl.Float64:
        quantile_bins = (column.rank("min").cast(pl.Int64) - 1) * _QUANTILE_BIN_COUNT // column.count() + 1
        return quantile_bins.fill_null(0).to_numpy().astype(np.intp)
    frequency_ranks = np.argsort(np.argsort(-np.bincount(ranks), kind="stable"))
    levels: IntArray = np.minimum(frequency_ranks[ranks], _MAX_LEVEL_COUNT)
    return levels


def _compute_purity(table: FloatArray) -> float:
    """Return the number of rows whose true value another random row of their level is expected to match."""
    level_sizes = table.sum(axis=1)
    matching_pairs = (table * (table - 1)).sum(axis=1)
    return float((matching_pairs / np.maximum(level_sizes - 1, 1)).sum())


def _has_pure_level(table: FloatArray) -> bool:
    """Return whether nearly all the rows of a level have one value, significantly by Chernoff's bound."""
    level_sizes, base_rates = table.sum(axis=1), table.sum(axis=0) / table.sum()
    for level, value in np.argwhere(table >= _MIN_LEVEL_PURITY * level_sizes[:, None]):
        size, base_rate = level_sizes[level], base_rates[value]
        if size < _MIN_ROWS_PER_LEVEL or base_rate > _MAX_BASE_RATE:
            continue
        purity = table[level, value] / size
        pairs = (purity, base_rate), (1 - purity, 1 - base_rate)
        divergence = sum(observed * math.log(observed / expected) for observed, expected in pairs if observed)
        if size * divergence > math.log(table.size / _SIGNIFICANCE_LEVEL):
            return True
    return False


def _is_linear_copy(predictors: Sequence[FloatArray], targets: FloatArray) -> bool:
    """Return whether least squares on `predictors` has the adjusted R-squared of a copy for any target."""
    if not predictors:
        return False
    design = np.column_stack(predictors)
    complete_mask = np.isfinite(design).all(axis=1)
    design, targets = design[complete_mask], targets[complete_mask]
    row_count, coefficient_count = len(design), len(predictors) + 1
    if row_count < _MIN_ROWS_PER_COEFFICIENT * coefficient_count:
        return False
    design, targets = design - design.mean(axis=0), targets - targets.mean(axis=0)
    design /= np.maximum(np.abs(design).max(axis=0), 1e-300)
    residuals = targets - design @ np.linalg.lstsq(design, targets)[0]
    residual_variance = np.square(residuals).sum(axis=0) / (row_count - coefficient_count)
    total_variance = np.square(targets).sum(axis=0) / (row_count - 1)
    return bool((residual_variance < (1 - _COPY_MIN_R_SQUARED) * total_variance).any())
