"""The input of every aggregation: single rows, or an engine's sums of rows with equal keys."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
lazy import narwhals.stable.v2 as nw
lazy import polars as pl

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray
from evenhand.dataset.bands import compute_band_thresholds
from evenhand.dataset.columns import Factor, factorize_cells
from evenhand.dataset.operands import Operand, RowOperands, Term, compute_product
from evenhand.dataset.probabilities import ProbabilitySums
from evenhand.dataset.roles import PREDICTION_ROLES, Column, Role
from evenhand.dataset.score_grid import ScoreGrid
from evenhand.errors import InputError
from evenhand.messages import Parameter, Text

# For each term of `compute_weight_terms`, the power of the survey weight in it.
_WEIGHT_POWERS = {
    "count": 0,
    "sample_size": 0,
    "weight": 1,
    "squared_weight": 2,
    "person_weight": 1,
    "person_squared_weight": 2,
}


class InvalidNumberError(InputError):
    """A score, count or weight is invalid. `role` identifies the column, so that a file can name the line."""

    def __init__(self, message: Text, role: Role = Role.SCORE, *, parameter: str | None = None) -> None:
        super().__init__(message, parameter=parameter)
        self.role = role


class NoRowsError(InputError):
    """No row has a prediction. `missing_rows` holds the rows without one, or is None for an empty input."""

    def __init__(self, message: Text, missing_rows: EncodedRows | None = None) -> None:
        super().__init__(message)
        self.missing_rows = missing_rows


def make_infinite_score_error(name: str = "A score") -> InvalidNumberError:
    """Create the error for an infinite score."""
    return InvalidNumberError(f"{name} is infinite. Replace it with a finite number or a missing value.")


@dataclass(frozen=True)
class EncodedRows:
    """Parallel columns, with one entry for each input row or for each sum of similar rows.

    Attributes
    ----------
    factors : dict
        The values of each column that is not numeric.
    terms : dict
        Each entry's terms, as named by `compute_weight_terms`. An omitted term has its default.
    min_scores, max_scores, key : array or None
        The minimum and the maximum of each entry's scores, and their key on a `ScoreGrid`.
    size : array or None
        The number of input rows in each entry. None if the entries are single rows.
    person : array or None
        For single rows, each row's person code. None if no person has several rows.
    missing_prediction_count : int
        The number of input rows that were excluded because they have no prediction.
    missing_rows : EncodedRows or None
        Those rows. `select_rows` keeps all of them.
    probabilities : dict
        The sums of each probabilistic attribute, whose factor contains each entry's grid code.
    numbers : dict
        For single rows, each score and quantity column, with NaN for null.
    selected_indices : array or None
        The `source_indices`, or None if no row was excluded.
    engine_keys : polars.DataFrame or None
        For an engine's sums, the keys that it grouped by, with a row for each of the unfiltered entries.
    """

    factors: dict[Column, Factor]
    terms: dict[str, FloatArray]
    min_scores: FloatArray | None = None
    max_scores: FloatArray | None = None
    key: NDArray[Any] | None = None
    size: FloatArray | None = None
    person: IntArray | None = None
    missing_prediction_count: int = 0
    missing_rows: EncodedRows | None = None
    probabilities: dict[Column, ProbabilitySums] = field(default_factory=dict)
    numbers: dict[Column, FloatArray] = field(default_factory=dict)
    selected_indices: IntArray | None = None
    engine_keys: pl.DataFrame | None = None

    def __len__(self) -> int:
        return len(next(chain((factor.codes for factor in self.factors.values()), self.numbers.values())))

    @property
    def input_row_count(self) -> int:
        """The number of input rows that the entries represent."""
        return len(self) if self.size is None else int(self.size.sum())

    @property
    def count(self) -> FloatArray | None:
        return self.terms.get("count")

    @property
    def weight(self) -> FloatArray | None:
        return self.terms.get("weight", self.count)

    def compute_probability_gram(self, attribute: Column) -> FloatArray:
        """Compute the weighted Gram matrix of the probabilities of `attribute`."""
        return self.probabilities[attribute].compute_gram_matrix(
            self.factors[attribute], self.count, self.weight
        )

    @property
    def weight_terms(self) -> dict[str, FloatArray]:
        """The `terms` that do not depend on the prediction."""
        return {name: term for name, term in self.terms.items() if name in _WEIGHT_POWERS}

    @property
    def source_indices(self) -> IntArray:
        """For single rows, each row's index in the input."""
        return np.arange(len(self)) if self.selected_indices is None else self.selected_indices

    def select_rows(self, mask: BoolArray | IntArray) -> EncodedRows:
        """Return the entries that `mask` selects."""
        arrays = {name: getattr(self, name) for name in ("min_scores", "key", "size", "person")}
        selected = {name: array[mask] for name, array in arrays.items() if array is not None}
        if self.max_scores is not None:
            selected["max_scores"] = (
                selected["min_scores"] if self.max_scores is self.min_scores else self.max_scores[mask]
            )
        return replace(
            self,
            factors={column: factor.select_rows(mask) for column, factor in self.factors.items()},
            terms={name: term[mask] for name, term in self.terms.items()},
            probabilities={column: sums.select_rows(mask) for column, sums in self.probabilities.items()},
            numbers={
                column: selected["min_scores"] if values is self.min_scores else values[mask]
                for column, values in self.numbers.items()
            },
            selected_indices=self.source_indices[mask],
            **selected,
        )

    def with_repeat_counts(self) -> EncodedRows:
        """Recompute the terms of single rows from each person's number of rows with a prediction."""
        if self.person is None:
            return self
        repeats_by_person = np.bincount(self.person).astype(float)
        has_repeats = repeats_by_person.max() > 1

        def recompute_terms(rows: EncodedRows) -> EncodedRows:
            assert rows.person is not None
            padded_repeats = np.append(repeats_by_person, 0)
            repeats = np.maximum(padded_repeats.take(rows.person, mode="clip"), 1) if has_repeats else None
            return replace(rows, terms=compute_weight_terms(None, rows.terms.get("weight"), repeats))

        missing_rows = None if self.missing_rows is None else recompute_terms(self.missing_rows)
        return replace(recompute_terms(self), missing_rows=missing_rows)

    def weight_by_person(self) -> EncodedRows:
        """Divide each row's weight by its person's number of rows."""
        if "sample_size" not in self.terms:
            return self
        sample_size = self.terms["sample_size"]
        weight, squared_weight = (
            self.terms.get(name, sample_size) for name in ("person_weight", "person_squared_weight")
        )
        terms = {
            "weight": weight,
            "squared_weight": squared_weight,
            "person_weight": weight,
            "person_squared_weight": squared_weight,
        }
        missing_rows = None if self.missing_rows is None else self.missing_rows.weight_by_person()
        return replace(self, terms=self.terms | terms, missing_rows=missing_rows)


# A function that yields each row's named terms in additional sums.
type TermBuilder = Callable[[RowOperands], Iterable[tuple[str, Term]]]


class NumericColumn(Protocol):
    """The non-null values of a numeric column. Arguments are rounded to the column's precision."""

    def compute_min_max(self, exclude: Sequence[float] = ()) -> tuple[float, float]:
        """Return the minimum and maximum of the values not in `exclude`, or NaN if there are none."""

    def count_in_ranges(self, ranges: Sequence[tuple[float, float]]) -> list[int]:
        """Count the rows in each closed interval."""


class Aggregator(Protocol):
    """A reader of rows that are in memory or in a query engine."""

    is_float32: bool

    def aggregate_rows(self, grid: ScoreGrid | None, *, score_sums: bool = False) -> EncodedRows:
        """Return the rows that have a prediction, keyed by `grid`. Rows with equal keys may be summed."""

    def aggregate_with_terms(
        self, grid: ScoreGrid | None, terms: TermBuilder
    ) -> tuple[EncodedRows, Iterator[tuple[str, FloatArray]]]:
        """Return `aggregate_rows` and each entry's `terms`, which are yielded one by one to save memory."""

    def exceeds_distinct_scores(self, count: int) -> bool:
        """Return whether the first rows have more than `count` distinct scores. False is inconclusive."""

    def get_numeric_column(self, column: Column) -> NumericColumn:
        """Return the values of a score or quantity column."""


def compute_weight_terms[T: (FloatArray, nw.Expr)](
    count: T | None = None, unit_weight: T | None = None, repeats: T | None = None
) -> dict[str, T]:
    """Compute a row's terms in `CellStatistics`, from arrays or from an engine's expressions.

    A row represents `count` people, each with the survey weight `unit_weight`, and its person has `repeats`
    rows. Terms that equal their default are omitted: 1 for `count`, and `count` for the next three.

    A person's m rows may be perfectly correlated. By the Cauchy-Schwarz inequality, the variance of their sum
    is at most m times the sum of their variances, so `squared_weight` is multiplied by m.
    """
    weight = compute_product(count, unit_weight)
    terms: dict[str, T | None] = {
        "count": count,
        "sample_size": None if repeats is None else 1 / repeats,
        "weight": None if unit_weight is None else weight,
        "squared_weight": None
        if unit_weight is None and repeats is None
        else compute_product(weight, unit_weight, repeats),
    }
    if weight is not None and unit_weight is not None and repeats is not None:
        terms |= {"person_weight": weight / repeats, "person_squared_weight": weight * unit_weight / repeats}
    return {name: term for name, term in terms.items() if term is not None}


def compute_weight_powers[T: (FloatArray, nw.Expr)](
    count: T | None, unit_weight: T | None, repeats: T | None
) -> tuple[T | None, ...]:
    """Compute `RowOperands.weights`. The square and the cube are inflated for a person's repeats."""
    if unit_weight is None and repeats is None:
        return (count,)
    terms = compute_weight_terms(count, unit_weight, repeats)
    return (
        terms.get("weight", count),
        terms["squared_weight"],
        compute_product(terms["squared_weight"], unit_weight, repeats),
    )


def compute_score_terms[T: (FloatArray, nw.Expr)](score: T, weight: T | None) -> dict[str, T]:
    """Compute a row's terms in the sums for the mean and the variance of the scores."""
    return {"score": compute_product(score, weight), "score_squared": compute_product(score, weight, score)}


def compute_weighted_sum[T: (FloatArray, nw.Expr, Operand)](
    columns: Sequence[T], weights: Sequence[float]
) -> T:
    """Sum arrays or expressions from left to right, so that every engine rounds identically."""
    terms = [
        column if weight == 1 else column * weight for column, weight in zip(columns, weights, strict=True)
    ]
    total = terms[0]
    for term in terms[1:]:
        total = total + term
    return total


def compute_band_representatives(column: Column) -> tuple[list[float], list[float]]:
    """Return one representative number for each band, and the numeric nonresponse codes.

    The representatives are adjacent to the edges, so none equals a nonresponse code such as 99.
    """
    lowest_representative = math.nextafter(compute_band_thresholds(column.bands)[0], -math.inf)
    representatives = [lowest_representative, *(math.nextafter(edge, math.inf) for edge in column.bands)]
    return representatives, [float(code) for code in column.options.unknown if isinstance(code, int | float)]


def filter_valid_rows(rows: EncodedRows, *, from_file: bool) -> EncodedRows:
    """Validate counts and weights, drop rows with a count of 0, and separate those without a prediction."""
    if from_file:
        factors = {column: factorize_cells(factor, column.name) for column, factor in rows.factors.items()}
        rows = replace(rows, factors=factors)
    missing_masks = _find_missing_predictions(rows)
    is_missing = np.logical_or.reduce(missing_masks) if missing_masks else None
    valid_rows = rows if is_missing is None else rows.select_rows(~is_missing)
    missing_count = rows.input_row_count - valid_rows.input_row_count
    if valid_rows.count is not None:
        if np.isnan(valid_rows.count).any():
            raise InvalidNumberError(
                t"{Parameter('counts')} must contain non-negative integers and no missing values. "
                t"Pass survey weights as {Parameter('sample_weight')}.",
                Role.COUNT,
            )
        if not valid_rows.count.all():
            valid_rows = valid_rows.select_rows(valid_rows.count > 0)
    if not len(valid_rows):
        reason = f": all {missing_count:,} lack a score, a decision or a vote" if missing_count else ""
        raise NoRowsError(
            f"There are no rows to count{reason}. Check the data and the column names.",
            None
            if is_missing is None or not missing_count
            else _impute_weight_terms(rows.select_rows(is_missing), 1.0),
        )
    weight = valid_rows.terms.get("weight")
    if weight is not None and not (np.isfinite(weight).all() and weight.any()):
        raise InvalidNumberError(
            t"{Parameter('sample_weight')} must contain finite, non-negative numbers and no missing values, "
            t"and at least one must be positive.",
            Role.WEIGHT,
        )
    if is_missing is None:
        return valid_rows
    valid_count = len(valid_rows) if valid_rows.count is None else valid_rows.count.sum()
    mean_weight = 1.0 if weight is None else float(weight.sum() / valid_count)
    missing_rows = _impute_weight_terms(rows.select_rows(is_missing), mean_weight)
    return replace(valid_rows, missing_prediction_count=missing_count, missing_rows=missing_rows)


def _impute_weight_terms(missing_rows: EncodedRows, mean_weight: float) -> EncodedRows:
    """Give a row that lacks a valid count or weight a count of 1, or a weight of `mean_weight`."""
    terms = missing_rows.weight_terms
    count = np.ones(len(missing_rows)) if missing_rows.size is None else missing_rows.size
    if "count" in terms:
        count = terms["count"] = np.where(np.isnan(terms["count"]), count, terms["count"])
    if "weight" in terms:
        is_valid = np.isfinite(terms["weight"])
        for name in [name for name in terms if _WEIGHT_POWERS[name]]:
            multiplier = terms["sample_size"] if name.startswith("person") else count
            terms[name] = np.where(is_valid, terms[name], multiplier * mean_weight ** _WEIGHT_POWERS[name])
    return replace(missing_rows, terms=terms)


def _find_missing_predictions(rows: EncodedRows) -> list[BoolArray]:
    missing_masks = []
    for column, factor in rows.factors.items():
        if column.role in PREDICTION_ROLES:
            is_null = np.array(
                [column.is_missing_prediction(value, from_file=factor.from_file) for value in factor.values],
                dtype=bool,
            )
            missing_masks += [is_null[factor.codes]] if is_null.any() else []
    min_scores, max_scores = rows.min_scores, rows.max_scores
    if min_scores is None or max_scores is None:
        return missing_masks
    if not np.isfinite([min_scores.min(initial=0), max_scores.max(initial=0)]).all():
        if np.isinf(min_scores).any() or np.isinf(max_scores).any():
            raise make_infinite_score_error()
        missing_masks.append(np.isnan(min_scores))
    return missing_masks
