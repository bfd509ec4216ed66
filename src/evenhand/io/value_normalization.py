"""Normalization of the different spellings of a cell value."""

import re
import unicodedata
from collections.abc import Hashable, Iterable

from evenhand.io.timestamps import format_timestamp, parse_timestamp

NULL_STRINGS = frozenset({"", "na", "n/a", "#n/a", "<na>", "?", "nan", "null"})

# 1,234 stays text: a single cell cannot show whether its comma separates thousands or decimals.
_NUMBER_PATTERN = re.compile(r"(?![+-]?[1-9]\d{0,2},\d{3}$)([+-]?\d{1,100})(?:[.,](\d+))?", re.ASCII)
# Programs write the sign of an exponent. Without one, 1E2 may be a code.
_SCIENTIFIC_NOTATION_PATTERN = re.compile(r"-?\d(\.\d+)?e[+-]\d\d?", re.ASCII)
# A number in any format that `number_parsing` reads, such as (1,234.50), 85% or $12.
FORMATTED_NUMBER_REGEX = re.compile(
    r"[\s(]*[+\u2212-]?[$€£¥₹]?[\d.,\s'\u2019]*\d[.,]?([eE][+-]?\d+)?\s*[%$€£¥₹]?[\s)-]*"
)
_INVISIBLE_CHARACTERS = dict.fromkeys(map(ord, "\0\ufeff\u200b\u200e\u200f\u2060"))


def normalize_text(text: str) -> str:
    """Normalize case, whitespace and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text.translate(_INVISIBLE_CHARACTERS)).casefold().split())


def strip_and_casefold(text: str) -> str:
    """Casefold `text` and remove spaces and quotes. It is fast enough for entire blocks of a file."""
    return text.casefold().replace(" ", "").replace("\xa0", "").replace('"', "").replace("\ufeff", "")


def normalize_value(value: object) -> Hashable | None:
    """Return the key that all spellings of `value` share, or None if it is missing.

    Examples
    --------
    >>> [normalize_value(cell) for cell in ["Female", "female ", "1.0", 1, True, "N/A"]]
    ['female', 'female', 1, 1, 'true', None]
    """
    if value is None:
        return None
    if isinstance(value, float):
        return None if value != value else int(value) if value.is_integer() else value
    text = normalize_text(str(value)).removesuffix(".")
    if number_match := _NUMBER_PATTERN.fullmatch(text):
        integer_part, fraction = number_match.groups("")
        return float(f"{integer_part}.{fraction}") if fraction.strip("0") else int(integer_part)
    if _SCIENTIFIC_NOTATION_PATTERN.fullmatch(text):
        return normalize_value(float(text))
    if timestamp := parse_timestamp(text):
        return format_timestamp(timestamp)
    return None if text in NULL_STRINGS else text


def find_ambiguous_decimals(raw_values: Iterable[object]) -> tuple[str, str] | None:
    """Find two spellings of one number that differ in their decimal digits.

    1.1 and 1.10 are equal as numbers but distinct as grade codes, and a file does not indicate which applies.

    Examples
    --------
    >>> tuple(map(find_ambiguous_decimals, [["1.1", "1.10"], ["1.1", "1,1"], ["1.0", "1.00"]]))
    (('1.1', '1.10'), None, None)
    """
    texts = sorted(text.strip() for text in raw_values if isinstance(text, str))
    text_by_fraction = {re.split("[.,]", text)[-1]: text for text in texts}
    if len(text_by_fraction) < 2 or not isinstance(normalize_value(texts[0]), float):
        return None
    first, *_, last = text_by_fraction.values()
    return first, last
