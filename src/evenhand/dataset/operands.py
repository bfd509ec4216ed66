"""Columns of numbers as arrays or as an engine's expressions, so that one formula serves both."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import overload

import numpy as np
lazy import narwhals.stable.v2 as nw

from evenhand.dataset.arrays import FloatArray

type Operand = FloatArray | nw.Expr
# A row's term in a sum. None represents 1, which only `CellAggregator.sum_terms_by_cell` accepts.
type Term = Operand | None


@dataclass(frozen=True)
class RowOperands:
    """A row's numbers, which are either all arrays or all expressions.

    Attributes
    ----------
    optional_score
        None for a dataset of decisions.
    quantities, observed_indicators
        Each quantity column with 0 for null, and an indicator that is 1 where it is not null.
    weights
        The multipliers of a term in the sums for a mean, its variance and its skewness. If all three are
        equal, there is only one. None represents 1.
    """

    optional_score: Operand | None
    quantities: tuple[Operand, ...]
    observed_indicators: tuple[Operand, ...]
    weights: tuple[Operand | None, ...]

    @property
    def score(self) -> Operand:
        """The score or amount, in a dataset that has one."""
        assert self.optional_score is not None
        return self.optional_score

    @staticmethod
    def log(value: Operand) -> Operand:
        """Compute the natural logarithm."""
        return np.log(value) if isinstance(value, np.ndarray) else value.log()

    @staticmethod
    def absolute(value: Operand) -> Operand:
        """Compute the absolute value."""
        return np.abs(value) if isinstance(value, np.ndarray) else value.abs()


def require_array(operand: object) -> FloatArray:
    """Return a term that was computed from arrays."""
    assert isinstance(operand, np.ndarray)
    return operand


def iter_array_terms(terms: Iterable[tuple[str, Term]]) -> Iterator[tuple[str, FloatArray]]:
    """Yield `terms`, which were computed from arrays."""
    return ((name, require_array(term)) for name, term in terms)


def require_expression(operand: object) -> nw.Expr:
    """Return a term that was computed from expressions."""
    assert isinstance(operand, nw.Expr)
    return operand


@overload
def compute_product[T: (FloatArray, nw.Expr, Operand)](  # type: ignore[overload-overlap]
    first: T, /, *factors: T | None
) -> T: ...
@overload
def compute_product[T: (FloatArray, nw.Expr, Operand)](  # type: ignore[overload-overlap]
    first: T | None, second: T, /, *factors: T | None
) -> T: ...
@overload
def compute_product[T: (FloatArray, nw.Expr, Operand)](*factors: T | None) -> T | None: ...
def compute_product(*factors: Operand | None) -> Operand | None:
    """Multiply the factors that are not None. Return None if all are."""
    product: Operand | None = None
    for factor in factors:
        if factor is not None:
            product = factor if product is None else product * factor
    return product
