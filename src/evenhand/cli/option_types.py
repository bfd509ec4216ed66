"""Shared option types and value parsers."""

import re
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from evenhand.errors import InputError

type RepeatedOption = Annotated[list[str] | None, Parameter(negative=())]
type RequiredRepeatedOption = Annotated[list[str], Parameter(negative=())]
type Flag = Annotated[bool, Parameter(show_default=False)]  # --no-NAME overrides a settings file
type OutputOption = Annotated[Path, Parameter(name=["--output", "-o"])]


def parse_number(flag: str, text: str, expected: str) -> float:
    """Parse a number such as 0.57, 0,57 or 57%. `expected` describes valid values in the error."""
    try:
        digits = text.strip() if re.search(r"[1-9]\d*,\d{3}\b", text) else text.strip().replace(",", ".")
        return float(digits[:-1] + "e-2" if digits.endswith("%") else digits)
    except ValueError:
        raise InputError(t"{flag} must be {expected}; got {text!r}.") from None


def parse_threshold(text: str) -> float | Literal["median"]:
    """Parse the value of `--threshold`."""
    if text.lower() == "median":
        return "median"
    return parse_number("--threshold", text, "a number such as 0.5, or `median`")


def parse_numbers_by_column(flag: str, option_values: list[str] | None) -> dict[str, list[float]]:
    """Parse repeated option values such as `pay=-1,9999999`."""
    values_by_column: dict[str, list[float]] = {}
    for text in option_values or ():
        name, _, number_list = text.rpartition("=")
        if not name.strip() or re.search(r",0\d\d|^-?9+(,999){2,}$|^-?9,999$", number_list):
            raise InputError(
                t"{flag} takes a column and its numbers, with no thousands separators, as in pay=-1,9999999; "
                t"got {text!r}."
            )
        numbers = [
            parse_number(flag, number_text, "numbers, as in pay=-1,9999999")
            for number_text in number_list.split(",")
        ]
        values_by_column.setdefault(name.strip(), []).extend(numbers)
    return values_by_column
