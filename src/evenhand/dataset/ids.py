"""Encoding of id columns, by the rule of `io/id_normalization.py` under which 007, 7 and 7.0 are equal."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import narwhals.stable.v2 as nw

from evenhand.dataset.arrays import IntArray, UserArray
from evenhand.dataset.columns import Factor, find_unique_values
from evenhand.dataset.scalars import Value, to_scalar
from evenhand.io.id_normalization import (
    MAX_EXACT_FLOAT32,
    MAX_EXACT_FLOAT64,
    mask_null_ids,
    normalize_id,
    normalize_id_column,
)

__all__ = ["encode_person_ids", "factorize_ids", "normalize_id_column"]

# For fewer ids, a Python loop is faster than importing Polars.
_MIN_VECTORIZED_IDS = 5_000


def factorize_ids(column: UserArray, name: str) -> Factor:
    """Encode a column of ids as the distinct normalized ids and each row's index.

    Parameters
    ----------
    column : array-like
        Integers, text or UUIDs, in a list or any library's column.
    name : str
        The column's name in error messages.

    Returns
    -------
    Factor
        Each id is listed once, as text, with None for null. A float that is not an exactly representable
        integer stays a float: it distinguishes rows, but its original spelling is unknown.

    See Also
    --------
    normalize_id_column : The equivalent for a column in a query engine.

    Examples
    --------
    >>> ids = factorize_ids(["007", 7.0, None, "A1"], "id")
    >>> ids.values, ids.codes
    (['7', None, 'A1'], array([0, 0, 1, 2]))
    """
    return _build_id_factor(*find_unique_values(column, name))


def _build_id_factor(values: Iterable[object], codes: NDArray[np.integer]) -> Factor:
    if isinstance(values, np.ndarray) and values.dtype.kind in "iuf":
        return Factor(_format_numeric_ids(values), codes.astype(np.intp, copy=False))
    raw_ids = list(values)
    if len(raw_ids) >= _MIN_VECTORIZED_IDS and set(map(type, raw_ids)) <= {str, type(None)}:
        ids = _normalize_text_ids(raw_ids)
        if ids == raw_ids:
            return Factor(ids, codes.astype(np.intp, copy=False))
    else:
        ids = [_normalize_id_value(value) for value in raw_ids]
    index_by_id = {person: index for index, person in enumerate(dict.fromkeys(ids))}
    return Factor(list(index_by_id), np.fromiter(map(index_by_id.__getitem__, ids), np.intp, len(ids))[codes])


def encode_person_ids(column: UserArray, name: str, *, from_file: bool) -> IntArray:
    """Return each row's person code. Each row without an id is a separate person."""
    values, codes = find_unique_values(mask_null_ids(column) if from_file else column, name)
    if isinstance(values, np.ndarray) and values.dtype.kind in "iu":
        return codes.astype(np.intp, copy=False)  # Integers need no normalization.
    factor = _build_id_factor(values, codes)
    person, is_missing = factor.codes, factor.get_missing_mask()
    return (
        person
        if is_missing is None
        else np.where(is_missing, len(factor.values) + np.cumsum(is_missing), person)
    )


def _format_numeric_ids(numbers: NDArray[Any]) -> list[Value]:
    """Format distinct numbers as ids, in the same order."""
    if numbers.dtype.kind != "f":
        return list(map(str, numbers.tolist()))
    is_exact = _is_exact_integer(numbers)
    ids = _format_numeric_ids(np.where(is_exact, numbers, 0).astype(np.int64))
    for index in np.flatnonzero(~is_exact):
        ids[index] = to_scalar(numbers[index])
    return ids


def _is_exact_integer(floats: Any) -> Any:
    """Return whether a float, or each float of an array, is an integer that cannot have been rounded."""
    limit = MAX_EXACT_FLOAT32 if getattr(floats, "itemsize", 8) < 8 else MAX_EXACT_FLOAT64
    return (np.abs(floats) < np.float64(limit)) & (np.floor(floats) == floats)


def _normalize_text_ids(texts: list[object]) -> list[Value]:
    frame = nw.from_dict({"id": texts}, schema={"id": nw.String()}, backend="polars")
    return list(frame.select(id=normalize_id_column(nw.col("id"), nw.String()))["id"].to_list())


def _normalize_id_value(value: object) -> Value:
    if isinstance(value, (float, np.floating)):
        return str(int(value)) if _is_exact_integer(value) else to_scalar(value)
    scalar = to_scalar(value)
    if isinstance(scalar, str):
        return normalize_id(scalar)
    return str(scalar).lower() if isinstance(scalar, int) else scalar
