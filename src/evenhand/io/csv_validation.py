"""Validation of a CSV block before Polars scans it in place.

A query parses only the columns that it selects, so Polars ignores an extra separator or quote in the others.
Every cell is therefore parsed once here. A block that fails is passed to the standard library's strict
parser, which is much slower, and which normalizes it or reports the invalid line.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl

from evenhand.io.raw_table import get_column_key
from evenhand.io.value_normalization import strip_and_casefold

_PADDING_PATTERN = '[\\s"\\x1c-\\x1f\ufeff]*'


def count_well_formed_rows(block: bytes, separator: str, names: Sequence[str]) -> int | None:
    """Count the rows, or return None if one is ragged, blank, misquoted or a repeated header.

    `block` starts at a row boundary, and `names` is the header.
    """
    schema = dict.fromkeys(map(get_column_key, range(len(names))), pl.String)
    # Polars inspects the first bytes for a byte order mark and compression, so a header is prepended.
    text = b"".join([separator.join(schema).encode(), b"\n", block, b"" if block.endswith(b"\n") else b"\n"])
    try:
        rows = pl.read_csv(text, separator=separator, schema=schema, truncate_ragged_lines=False)
    except pl.exceptions.PolarsError:  # a long row, an open quote, or bytes that are not UTF-8
        return None
    if (
        _has_misplaced_quote(text, separator)
        or _has_short_row(rows, block, separator)
        or _has_blank_row_or_header(rows, names)
    ):
        return None
    return rows.height


def count_character(block: bytes, character: str) -> int:
    """Count the occurrences of an ASCII character, several times faster than `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord(character)))


def _has_misplaced_quote(text: bytes, separator: str) -> bool:
    """Check for a quote inside a cell. Polars accepts one, so a pair of them could merge rows."""
    if b'"' not in text:
        return False
    # By RFC 4180, section 2, quotes open and close in turn, at a cell's edge or beside another quote.
    characters = np.frombuffer(text, np.uint8)
    quote_offsets = np.flatnonzero(characters == ord('"'))
    before_opening, after_closing = characters[quote_offsets[0::2] - 1], characters[quote_offsets[1::2] + 1]
    boundary_bytes = f'{separator}\n"'.encode()
    return bool(
        len(quote_offsets) % 2
        or before_opening.tobytes().translate(None, delete=boundary_bytes)
        or after_closing.tobytes().translate(None, delete=boundary_bytes + b"\r")
    )


def _has_short_row(rows: pl.DataFrame, block: bytes, separator: str) -> bool:
    """Check for a row that Polars padded with nulls, by counting separators. No row is too long."""
    if not rows[:, -1].has_nulls():
        return False
    expected_separator_count = rows.height * (rows.width - 1)
    if b'"' in block:
        expected_separator_count += sum(
            rows.select(pl.all().str.count_matches(separator, literal=True).sum()).row(0)
        )
    return count_character(block, separator) != expected_separator_count


def _has_blank_row_or_header(rows: pl.DataFrame, names: Sequence[str]) -> bool:
    """Check for a row in which each cell is blank or its column's name, ignoring case and spacing."""
    for column, name in zip(rows.columns, names, strict=True):
        spellings = (
            _PADDING_PATTERN.join(map(pl.escape_regex, form))
            for form in (strip_and_casefold(name), "".join(name.split()))
        )
        pattern = f"(?i)^{_PADDING_PATTERN}(?:{'|'.join(spellings)})?{_PADDING_PATTERN}$"
        rows = rows.filter(rows[column].str.contains(pattern).fill_null(True))
        if rows.is_empty():
            return False
    return True
