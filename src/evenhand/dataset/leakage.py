"""Detection of a pass-through column that discloses a sensitive column.

`proxies.py` evaluates a contingency table of levels by groups. This module builds such tables from raw
values, batch by batch, and adds tests for copies of ordered values and for copies in small samples.
"""

import math
import re
from collections.abc import Hashable, Sequence
from functools import cached_property

import numpy as np
import polars as pl

from evenhand.dataset.arrays import FloatArray, IntArray, sum_by_index
from evenhand.dataset.declared_values import parse_cell
from evenhand.dataset.proxies import STRONG_PROXY_THRESHOLD, compute_proxy_strength, is_near_copy
from evenhand.dataset.scalars import Value
from evenhand.io.value_normalization import normalize_value

# Counting more distinct values would measure a proxy more precisely, and cost time and memory.
_MAX_DISTINCT_VALUES = 4_000
# A column with fewer rows per level than this, and several levels per sensitive value, is a person id. That
# it determines the value discloses nothing. With more rows, the repeated reports disclose it.
_MAX_ROWS_PER_ID = 20
_MIN_ID_LEVELS_PER_VALUE = 3
# The fraction of an ordered value's variance that a copy explains, and that a strong proxy explains.
_COPY_MIN_R_SQUARED = 0.95
_PROXY_MIN_R_SQUARED = 0.5
# The maximum probability that an independent column of a small file is classified as a copy.
_SIGNIFICANCE_LEVEL = 0.01
_MIN_DEGREES_OF_FREEDOM = 8
_MAX_BINS = 100

_FOUR_DIGIT_YEAR_PATTERN = re.compile(r"(?<!\d)(?:18|19|20)\d\d(?!\d)")
_TWO_DIGIT_YEAR_PATTERN = re.compile(r"\s*\d\d?[-/. ]\w+[-/. ](\d\d)\s*")  # 31/12/85, 31-Dec-85


class LeakageDetector:
    """A measure of what one pass-through column discloses about one sensitive column.

    Call `add_batch` for all the rows, and then `is_copy` or `is_strong_proxy`.

    Parameters
    ----------
    values : sequence
        The domain of the sensitive column.
    missing_index : int, optional
        The index in `values` of the value that denotes nonresponse.

    Examples
    --------
    >>> detector = LeakageDetector(["F", "M"])
    >>> detector.add_batch(pl.Series([2, 1, 1, 2]), np.array([0, 1, 1, 0]))
    >>> detector.is_copy()
    True
    """

    def __init__(self, values: Sequence[Value], missing_index: int | None = None) -> None:
        self._sensitive_values, self._missing_index, self._row_count = values, missing_index, 0
        self._numeric_values = np.array(
            [v if type(v) in (int, float) else math.nan for v in values], dtype=float
        )
        self._counts: pl.DataFrame | None = None
        self._frequent_values: pl.Series | None = None
        self._sampling_modulus = 1

    def add_batch(self, column: pl.Series, sensitive_codes: IntArray) -> None:
        """Count a batch of the pass-through `column` against the codes of the sensitive values.

        In a high-cardinality column, the frequent values are counted, and the others are sampled by hash so
        that the sample covers the whole file.
        """
        self._row_count += len(column)
        if column.dtype.is_nested() or column.dtype == pl.Binary:
            column = (
                column.hash().cast(pl.String) + "#"
            )  # Distinct, but parsed neither as words nor as numbers.
        batch = pl.DataFrame({"cell": column, "sensitive_code": sensitive_codes})
        sample_counts = batch["cell"].gather_every(1 + len(column) // _MAX_DISTINCT_VALUES).value_counts()
        frequent_values = sample_counts.filter(pl.col("count") >= _MAX_ROWS_PER_ID)["cell"]
        self._frequent_values = (
            frequent_values
            if self._frequent_values is None
            else self._frequent_values.append(frequent_values).unique()
        )

        previous_counts = [] if self._counts is None else [self._counts]
        batch = self._sample_rows(batch)
        distinct_count = (
            pl.concat([rows["cell"] for rows in (batch, *previous_counts)]).approx_n_unique() or 0
        )
        if (excess_ratio := (float(distinct_count) - len(self._frequent_values)) / _MAX_DISTINCT_VALUES) > 1:  # type: ignore[arg-type]
            self._sampling_modulus <<= math.ceil(math.log2(excess_ratio))
            batch = self._sample_rows(batch)
            previous_counts = [self._sample_rows(rows) for rows in previous_counts]
        batch_counts = batch.lazy().group_by("cell", "sensitive_code").agg(rows=pl.len().cast(pl.Int64))
        combined_counts = pl.concat([batch_counts, *(rows.lazy() for rows in previous_counts)])
        self._counts = combined_counts.group_by("cell", "sensitive_code").sum().collect(engine="streaming")

    def _sample_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        if self._sampling_modulus == 1 or self._frequent_values is None:
            return rows
        cell = pl.col("cell")
        is_sampled = cell.hash() % self._sampling_modulus == 0
        if len(self._frequent_values):
            is_sampled |= cell.is_in(self._frequent_values.implode())
        return rows.filter(is_sampled | cell.is_null())

    def is_copy(self) -> bool:
        """Return whether the column is a recoding of the sensitive one in all or nearly all rows."""
        if self._matches_value_prefixes() or self._is_birth_year() or self._is_rank_correlated():
            return True
        return any(
            is_near_copy(table)
            or _is_small_sample_copy(table)
            or _compute_adjusted_r_squared(table, self._numeric_values) >= _COPY_MIN_R_SQUARED
            for table in self._build_contingency_tables(include_binned=not self._is_serial_number())
            if not _is_identifier(table)
        )

    def is_strong_proxy(self, *, ordered: bool) -> bool:
        """Return whether the column strongly predicts the sensitive one.

        If that is `ordered`, only the explained variance counts, because nearly every column identifies some
        single age, as education does the youngest.
        """
        return any(
            (not ordered and compute_proxy_strength(table) >= STRONG_PROXY_THRESHOLD)
            or _compute_adjusted_r_squared(table, self._numeric_values) >= _PROXY_MIN_R_SQUARED
            for table in self._build_contingency_tables(include_binned=True)
        )

    @cached_property
    def _level_table(self) -> tuple[list[Hashable], FloatArray]:
        """The column's levels, starting with None, and their row counts by sensitive value."""
        if self._counts is None:
            return [None], np.zeros((1, len(self._sensitive_values)))
        raw_values = self._counts["cell"].to_list()
        level_by_value = {raw_value: normalize_value(parse_cell(raw_value)) for raw_value in set(raw_values)}
        index_by_level = {
            level: index for index, level in enumerate(dict.fromkeys([None, *level_by_value.values()]))
        }
        table = np.zeros((len(index_by_level), len(self._sensitive_values)))
        levels = np.array(
            [index_by_level[level_by_value[raw_value]] for raw_value in raw_values], dtype=np.intp
        )
        np.add.at(table, (levels, self._counts["sensitive_code"].to_numpy()), self._counts["rows"].to_numpy())
        return list(index_by_level), table

    @cached_property
    def _complete_case_table(self) -> tuple[list[Hashable], FloatArray]:
        """`_level_table` for the rows in which neither column is null."""
        levels, table = self._level_table
        table = table * (np.arange(len(self._sensitive_values)) != self._missing_index)
        level_indices = [index for index in np.flatnonzero(table.any(axis=1)) if levels[index] is not None]
        return [levels[index] for index in level_indices], table[level_indices]

    @cached_property
    def _numeric_table(self) -> tuple[FloatArray, FloatArray]:
        """The sorted numbers or years in the column, and their row counts by sensitive value."""
        levels, table = self._complete_case_table
        numbers = np.array([_parse_number_or_year(level) for level in levels], dtype=float)
        is_numeric = np.isfinite(numbers)
        if table[is_numeric].sum() <= table.sum() / 2:
            return numbers[:0], table[:0]
        unique_numbers, inverse = np.unique(numbers[is_numeric], return_inverse=True)
        return unique_numbers, sum_by_index(inverse, table[is_numeric], len(unique_numbers))

    def _is_serial_number(self) -> bool:
        """Return whether the column is a serial number, which discloses no more than the row order does."""
        numbers, table = self._numeric_table
        is_unique = table.sum() == len(numbers) > 0
        return bool(is_unique and (numbers % 1 == 0).all() and np.ptp(numbers) < 2 * self._row_count)

    def _build_contingency_tables(self, *, include_binned: bool) -> list[FloatArray]:
        """Build tables with null as a level, without nulls, and optionally with binned numbers."""
        tables = [self._level_table[1], self._complete_case_table[1]]
        numbers, table = self._numeric_table
        if include_binned and len(numbers):
            row_counts = table.sum(axis=1)
            bin_count = int(np.clip(row_counts.sum() // (2 * _MAX_ROWS_PER_ID), 1, _MAX_BINS))
            tables.append(
                sum_by_index((_compute_midranks(row_counts) * bin_count).astype(np.intp), table, bin_count)
            )
        return [table[table.any(axis=1)] for table in tables if table.any()]

    def _matches_value_prefixes(self) -> bool:
        """Return whether each value equals or abbreviates its row's sensitive value, as F does Female."""
        levels, table = self._complete_case_table
        values = [normalize_value(value) for value in self._sensitive_values]
        pairs = zip(*np.nonzero(table), strict=True)
        return bool(levels) and all(
            _is_prefix_match(levels[level], values[sensitive_code]) for level, sensitive_code in pairs
        )

    def _is_birth_year(self) -> bool:
        """Return whether year plus age is constant to within 1, which two rows can show."""
        numbers, table = self._numeric_table
        level, sensitive_code = np.nonzero(table)
        years, ages = numbers[level], self._numeric_values[sensitive_code]
        return bool(len(years) and years.min() >= 1800 and np.ptp(ages) > 2 and np.ptp(years + ages) <= 1)

    def _is_rank_correlated(self) -> bool:
        """Return whether the squared Spearman correlation exceeds that required of a copy."""
        order = np.argsort(self._numeric_values)[: np.isfinite(self._numeric_values).sum()]
        table = self._numeric_table[1][:, order]
        if table.sum() < _MIN_DEGREES_OF_FREEDOM or self._is_serial_number():
            return False
        level_counts, value_counts = table.sum(axis=1), table.sum(axis=0)
        level_rank, value_rank = _compute_midranks(level_counts) - 0.5, _compute_midranks(value_counts) - 0.5
        covariance = level_rank @ table @ value_rank
        variances = (level_counts @ level_rank**2) * (value_counts @ value_rank**2)
        return bool(covariance**2 > _COPY_MIN_R_SQUARED * variances > 0)


def _compute_midranks(counts: FloatArray) -> FloatArray:
    """Return the midranks, scaled to [0, 1], of sorted values with these `counts`."""
    ranks: FloatArray = (counts.cumsum() - counts / 2) / counts.sum()
    return ranks


def _is_prefix_match(first: Hashable, second: Hashable) -> bool:
    if isinstance(first, str) and isinstance(second, str):
        return first.startswith(second) or second.startswith(first)
    return first == second


def _parse_number_or_year(level: Hashable) -> float:
    if isinstance(level, int | float):
        return float(level)
    if year := _FOUR_DIGIT_YEAR_PATTERN.search(str(level)):
        return float(year[0])
    if year := _TWO_DIGIT_YEAR_PATTERN.fullmatch(str(level)):
        return float(year[1]) + (1900 if int(year[1]) >= 30 else 2000)
    return math.nan


def _is_identifier(table: FloatArray) -> bool:
    level_count, value_count = len(table), np.count_nonzero(table.any(axis=0))
    return bool(
        level_count > _MIN_ID_LEVELS_PER_VALUE * value_count and table.sum() < _MAX_ROWS_PER_ID * level_count
    )


def _compute_adjusted_r_squared(table: FloatArray, numbers: FloatArray) -> float:
    """Compute the adjusted R-squared of `numbers` on the levels: 1 - (within / (n - k)) / (total / (n - 1)).

    `within` and `total` are the sums of squares about the level means and the overall mean, for n rows in k
    levels. The result is 0 if the values are not numeric or the sample is too small.
    """
    is_numeric = np.isfinite(numbers)
    table, numbers = table[:, is_numeric], numbers[is_numeric]
    table = table[table.any(axis=1)]
    row_counts = table.sum(axis=1)
    if (
        row_counts.sum() - len(row_counts) < _MIN_DEGREES_OF_FREEDOM
        or np.count_nonzero(table.any(axis=0)) < 3
    ):
        return 0.0
    deviations = numbers - np.average(numbers, weights=table.sum(axis=0))
    total_sum_of_squares = table.sum(axis=0) @ deviations**2
    within_sum_of_squares = total_sum_of_squares - ((table @ deviations) ** 2 / row_counts).sum()
    return float(
        1
        - (within_sum_of_squares / (row_counts.sum() - len(row_counts)))
        / (total_sum_of_squares / (row_counts.sum() - 1))
    )


def _is_small_sample_copy(table: FloatArray) -> bool:
    """Return whether the levels map one to one to the values, or identify one value significantly well.

    Suppose that j of k levels contain the m rows of one value among n rows, with s mismatches, where s is 0
    or 1. Under a random permutation, the probability of that is at most C(k, j) C(n, s) / C(n, m).
    """
    table = table[:, table.any(axis=0)]
    (level_count, value_count), row_count = table.shape, int(table.sum())
    if row_count > level_count == value_count == np.count_nonzero(table) > 1:
        return True
    other_counts = table.sum(axis=1, keepdims=True) - table
    mismatch_counts, member_counts = np.minimum(table, other_counts).sum(axis=0), table.sum(axis=0)
    minority_counts = np.minimum(member_counts, row_count - member_counts)
    majority_level_counts = (table > other_counts).sum(axis=0)
    for value in np.flatnonzero((mismatch_counts <= 1) & (5 * mismatch_counts < minority_counts)):
        log_match_count = _compute_log_binomial(
            level_count, majority_level_counts[value]
        ) + _compute_log_binomial(row_count, mismatch_counts[value])
        if log_match_count - _compute_log_binomial(row_count, member_counts[value]) <= math.log(
            _SIGNIFICANCE_LEVEL / value_count
        ):
            return True
    return False


def _compute_log_binomial(n: float, k: float) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
