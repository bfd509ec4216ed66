"""Parsing of formatted numbers such as 0,85, 85% and $1,234.50. The format is inferred per column."""

from collections.abc import Callable

import polars as pl

from evenhand.errors import InputError
from evenhand.io.value_normalization import NULL_STRINGS

_CURRENCY_SYMBOLS = "$€£¥₹"
_CURRENCY_PATTERN = f"[{_CURRENCY_SYMBOLS}]"
_COMMON_NULL_STRINGS = [*NULL_STRINGS, *map(str.upper, NULL_STRINGS)]
# 1,234 and 1.234, in which the separator may be for thousands or decimals.
AMBIGUOUS_SEPARATOR_PATTERN = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"


class MixedCurrencyError(InputError):
    """A numeric column contains amounts in different currencies."""


def cast_to_float(cell: pl.Expr) -> pl.Expr:
    """Cast strings to floats. Collection fails if any cell is a formatted number or text."""
    return cell.replace("", None).cast(pl.Float64)


def infer_number_parser(
    cells: pl.LazyFrame, locate_row: Callable[[int], str], uses_decimal_comma: bool
) -> pl.Expr:
    """Scan the single column of `cells`, and return the expression that parses its numbers."""
    cell = pl.col(cells.collect_schema().names()[0]).cast(pl.String)
    unformatted_value = (
        cell.str.strip_chars().str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    )
    if _is_unformatted(
        cells.select(text=cell.str.strip_chars(), value=unformatted_value), uses_decimal_comma
    ):
        return unformatted_value
    return infer_formatted_number_parser(cells, locate_row, uses_decimal_comma)


def find_first_format_rows(cells: pl.LazyFrame, uses_decimal_comma: bool) -> dict[str, int]:
    """Return the index of the first cell in each format. Those cells alone determine the column's parser."""
    cell = pl.col(cells.collect_schema().names()[0]).cast(pl.String)
    text, stripped_text, is_percent = pl.col("text"), pl.col("stripped"), pl.col("percent")
    parses_with_point, parses_with_comma = pl.col("point").is_not_null(), pl.col("comma").is_not_null()
    is_ambiguous = stripped_text.str.contains(AMBIGUOUS_SEPARATOR_PATTERN)
    # One pass finds the first row of each format. Some pairs of formats are inconsistent.
    format_predicates = {
        "invalid": ~parses_with_point & ~parses_with_comma,
        "point": parses_with_point & ~parses_with_comma,
        "comma": parses_with_comma & ~parses_with_point,
        "ambiguous": is_ambiguous
        & (stripped_text.str.contains(",", literal=True) & ~text.str.contains("[$£¥₹]") | uses_decimal_comma),
        "percent": is_percent,
        "large": ~is_percent & (pl.coalesce("point", "comma").abs() > 1),
        **{symbol: text.str.contains(symbol, literal=True) for symbol in _CURRENCY_SYMBOLS},
    }
    first_row_or_null = (
        cells.select(text=cell)
        .with_row_index("row")
        .filter(~text.str.strip_chars().str.to_lowercase().is_in(NULL_STRINGS))
        .with_columns(stripped=_strip_number_formatting(text), percent=_is_percent(text))
        .with_columns(
            point=_parse_number(stripped_text, is_percent, "."),
            comma=_parse_number(stripped_text, is_percent, ","),
        )
        .select(
            **{
                name: pl.when(number_format).then("row").min()
                for name, number_format in format_predicates.items()
            }
        )
        .collect(engine="streaming")
        .row(0, named=True)
    )
    return {number_format: row for number_format, row in first_row_or_null.items() if row is not None}


def infer_formatted_number_parser(
    cells: pl.LazyFrame, locate_row: Callable[[int], str], uses_decimal_comma: bool
) -> pl.Expr:
    """Do the same as `infer_number_parser`, without the fast path for cells that have no formatting."""
    cell = pl.col(cells.collect_schema().names()[0]).cast(pl.String)
    first_rows = find_first_format_rows(cells, uses_decimal_comma)

    def make_error(
        number_format: str,
        message_template: str,
        conflicting_format: str | None = None,
        error_class: type[InputError] = InputError,
    ) -> InputError:
        def quote_first_cell(number_format: str) -> str:
            return repr(cells.select(cell).slice(first_rows[number_format], 1).collect().item()[:60])

        conflicting_cell = (
            f" {quote_first_cell(conflicting_format)} ({locate_row(first_rows[conflicting_format])})"
            if conflicting_format
            else ""
        )
        return error_class(
            t"{locate_row(first_rows[number_format])}: "
            t"{quote_first_cell(number_format)} {message_template.format(conflicting_cell)}"
        )

    if "invalid" in first_rows:
        raise make_error("invalid", "is not a number. Correct it, or leave the cell blank if it is unknown.")
    symbols = sorted(first_rows.keys() & set(_CURRENCY_SYMBOLS), key=first_rows.__getitem__)
    if len(symbols) > 1:
        raise make_error(
            symbols[1],
            "and{} are in different currencies. Convert the column to one currency, or analyze each "
            "currency's rows separately.",
            symbols[0],
            MixedCurrencyError,
        )
    if "point" in first_rows and "comma" in first_rows:
        earlier, later = sorted(("point", "comma"), key=first_rows.__getitem__)
        raise make_error(later, "and{} use different decimal marks. Use one format in the column.", earlier)
    if "ambiguous" in first_rows and not {"point", "comma"} & first_rows.keys():
        raise make_error(
            "ambiguous",
            "may have a decimal mark or a thousands separator, and no other cell of the column resolves it. "
            "Save the column without thousands separators, or with more or fewer than three decimals.",
        )
    if "percent" in first_rows and "large" in first_rows:
        raise make_error("large", "has no percent sign, unlike{}. Use one format in the column.", "percent")
    return _parse_number(
        _strip_number_formatting(cell), _is_percent(cell), "," if "comma" in first_rows else "."
    )


def _is_unformatted(cells: pl.LazyFrame, uses_decimal_comma: bool) -> bool:
    """Check whether the cells have only digits and one decimal mark, which allows the fast path."""
    text = pl.col("text")
    has_point, has_comma = text.str.contains(".", literal=True), text.str.contains(",", literal=True)
    column_flags = (
        cells.select(
            other=(pl.col("value").is_null() & ~text.is_in(_COMMON_NULL_STRINGS)).any(),
            point=has_point.any(),
            comma=has_comma.any(),
            unambiguous_decimal=(
                (has_point | has_comma) & ~text.str.contains(AMBIGUOUS_SEPARATOR_PATTERN)
            ).any(),
        )
        .collect(engine="streaming")
        .row(0, named=True)
    )
    if column_flags["other"] or (column_flags["point"] and column_flags["comma"]):
        return False
    may_mark_thousands = column_flags["comma"] or (column_flags["point"] and uses_decimal_comma)
    return bool(column_flags["unambiguous_decimal"] or not may_mark_thousands)


def _is_percent(text: pl.Expr) -> pl.Expr:
    return text.str.contains(r"%\s*\)?\s*$")


def _strip_number_formatting(text: pl.Expr) -> pl.Expr:
    """Remove spreadsheet formatting, keeping the sign, digits and separators."""
    return (
        text.str.strip_chars()
        .str.replace(r"""^="(.*)"$|^'(.*)$""", "${1}${2}")
        .str.replace(r"^\((.*)\)$|^(.*\d)-$", "-${1}${2}")
        .str.replace("\u2212", "-", literal=True)
        .str.replace(rf"^([+-]?){_CURRENCY_PATTERN}\s*", "${1}")
        .str.replace(rf"\s*(?:%|{_CURRENCY_PATTERN})$", "")
    )


def _parse_number(stripped_text: pl.Expr, is_percent: pl.Expr, decimal_mark: str) -> pl.Expr:
    """Parse numbers that use `decimal_mark`. Cells that are invalid with that mark become null."""
    thousands_pattern = rf"[{',' if decimal_mark == '.' else '.'}\s'\u2019]"
    integer_pattern = rf"\d*|[1-9]\d{{0,2}}(?:{thousands_pattern}\d{{2,3}})*{thousands_pattern}\d{{3}}"
    is_parsable = stripped_text.str.contains(
        rf"(?i)^[+-]?(?:(?:{integer_pattern})(?:[{decimal_mark}]\d*)?(?:e[+-]?\d+)?|inf|infinity)$"
    )
    digits = stripped_text.str.replace_all(thousands_pattern, "").str.replace(",", ".", literal=True)
    # An exponent gives exactly the float 0.57, whereas dividing 57 by 100 may round differently.
    digits = pl.when(is_percent).then(digits + "e-2").otherwise(digits)
    return pl.when(is_parsable).then(digits.cast(pl.Float64, strict=False))
