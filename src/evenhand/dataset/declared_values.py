"""Matching of values to a domain that is declared in advance, such as a mechanism's."""

import re
from collections.abc import Sequence

import numpy as np

from evenhand.dataset.arrays import IntArray
from evenhand.dataset.attribute import Attribute
from evenhand.dataset.columns import Factor
from evenhand.dataset.scalars import Value
from evenhand.errors import InputError, format_values
from evenhand.io.value_normalization import normalize_value

NULL_CODE = -1
UNDECLARED_CODE = -2
_SCIENTIFIC_NOTATION_PATTERN = re.compile(
    r"[+-]?\d(\.\d+)?e[+-]\d{1,3}", re.ASCII
)  # As spreadsheets and Python write numbers.


def match_declared_values(factor: Factor, declared: Sequence[Value]) -> IntArray:
    """Return each distinct value's index in `declared`, or `NULL_CODE` or `UNDECLARED_CODE`.

    As for groups, Python values must match exactly, and a file's values match in any spelling.

    Examples
    --------
    >>> cells = Factor(["male ", "NA", "2.5E+00", "X"], np.arange(4), from_file=True)
    >>> match_declared_values(cells, ["Female", "Male", 2.5]).tolist()
    [1, -1, 2, -2]
    """
    attribute = Attribute("", tuple(declared), ((),) * len(declared))

    def find_index(value: Value) -> int:
        index = attribute.find_group_index(value, folded=factor.from_file)
        if index is None and factor.from_file:
            value = parse_cell(value)
            index = attribute.find_group_index(value)
        if index is None:
            return NULL_CODE if value is None else UNDECLARED_CODE
        return index

    return np.array([find_index(value) for value in factor.values], dtype=np.intp)


def parse_factor_values(factor: Factor) -> list[Value]:
    """Return the distinct values of `factor`, with a file's numeric text parsed."""
    return list(map(parse_cell, factor.values)) if factor.from_file else factor.values


def parse_cell(cell: Value) -> Value:
    """Parse a file's text as None if it is blank, or as a number if it is one. Other text is unchanged."""
    if not isinstance(cell, str):
        return cell
    key = normalize_value(cell)
    if isinstance(key, str):
        return float(key) if _SCIENTIFIC_NOTATION_PATTERN.fullmatch(key) else cell
    return key  # type: ignore[return-value]


def validate_declared_values(declared: Sequence[Value], missing_label: str) -> None:
    """Raise an error for values that a file cannot distinguish from each other or from a blank cell.

    `missing_label` is the value to suggest for a missing answer.
    """
    spellings = [normalize_value(value) for value in declared]
    if None in spellings:
        raise InputError(
            t"{declared[spellings.index(None)]!r} means a blank cell in a file. Rename that value, or "
            t"declare {missing_label!r} for nonresponse.",
            parameter="values",
        )
    if len(set(spellings)) < len(spellings):
        raise InputError(
            t"Two of the values {format_values(declared)} differ only in a way that files do not preserve, "
            t"like case. Rename one.",
            parameter="values",
        )
