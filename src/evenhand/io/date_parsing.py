"""Parsing of dates in their common notations, with Polars' `strptime` over a table of formats."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray
lazy import polars as pl

from evenhand.errors import InputError
from evenhand.io.value_normalization import normalize_value
from evenhand.messages import Parameter

type Frequency = Literal["day", "week", "month", "quarter", "year"]
type DateOrder = Literal["dmy", "mdy", "ymd"]
FREQUENCIES: tuple[Frequency, ...] = get_args(Frequency.__value__)
DATE_ORDERS: tuple[DateOrder, ...] = get_args(DateOrder.__value__)
MICROSECONDS_PER_DAY = 86_400 * 10**6
# A month's name, or a prefix of at least three letters.
MONTH_PATTERN = (
    r"(jan)u?a?r?y?|(feb)r?u?a?r?y?|(mar)c?h?|(apr)i?l?|(may)|(jun)e?|(jul)y?|(aug)u?s?t?"
    r"|(sep)t?e?m?b?e?r?|(oct)o?b?e?r?|(nov)e?m?b?e?r?|(dec)e?m?b?e?r?"
)

_ISO_FORMATS = ("%Y-%m-%d", "%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%dT%H:%M:%S%.f")
# These apply after `_tokenize_dates`, which separates all numbers and words by hyphens.
_FORMATS_BY_RESOLUTION: dict[Frequency, tuple[str, ...]] = {
    "day": ("%Y-%m-%d", "%Y-%b-%d", "%d-%b-%Y", "%b-%d-%Y", "%d-%b-%y", "%b-%d-%y"),
    "week": ("%G-w-%V", "w-%V-%G"),
    "month": ("%Y-%m", "%m-%Y", "%Y-m-%m", "m-%m-%Y", "%Y-%b", "%b-%Y", "short-%b-%y"),
    "quarter": ("%Y-q-%b", "q-%b-%Y"),
    "year": ("%Y",),
}
_FORMATS_BY_ORDER: dict[DateOrder, tuple[str, ...]] = {
    "dmy": ("%d-%m-%Y", "%d-%m-%y"),
    "mdy": ("%m-%d-%Y", "%m-%d-%y"),
    "ymd": ("%y-%m-%d",),
}
# The fields that complete an interval's text to its first day, and the interval's length for Polars.
_FIRST_DAY_FIELDS = {"day": "", "week": "-%u", "month": "-%d", "quarter": "-%d", "year": "-%m-%d"}
_DURATIONS = {"day": "1d", "week": "1w", "month": "1mo", "quarter": "1q", "year": "1y"}
# `strptime` accepts fewer digits than these, and would read the 5 of 5/1/24 as a year.
_FIELD_PATTERNS = {"%Y": r"\d{4}", "%G": r"\d{4}", "%y": r"\d\d", "%b": "[a-z]{3}"}
_FIRST_MONTH_BY_QUARTER = {"q-1": "q-jan", "q-2": "q-apr", "q-3": "q-jul", "q-4": "q-oct"}
_CLOCK_FORMATS = ("%H:%M", "%H:%M:%S%.f", "%I:%M%p", "%I:%M:%S%.f%p")
_DATE_TIME_PATTERN = (
    r"^(?<date>.*?)[ t:,]+(?<clock>\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?)"
    r" ?(?:z|utc|gmt|(?<offset>[+-]\d\d(?::?\d\d)?))?$"
)
_SHORT_MONTH_PATTERN = r"^([a-z]{3,9})(?:-| ?')(\d\d)$"  # Excel's mmm-yy
MIN_YEAR, MAX_YEAR = 1901, 2199  # Other years are codes, or sentinel values for a null date.


@dataclass(frozen=True)
class ParsedDates:
    """A column's values as dates.

    Attributes
    ----------
    timestamps, end_timestamps : int array
        Each value in microseconds since 1970, in UTC if it has a time zone. The two differ only for a value
        such as "2024-03", where they are its first and its last day.
    resolution : str
        The longest interval that a value denotes.
    date_order : str or None
        The order of day, month and year, if it was given or could be inferred.
    """

    timestamps: NDArray[np.intp]
    end_timestamps: NDArray[np.intp]
    resolution: Frequency
    date_order: DateOrder | None


def parse_dates(
    name: str, values: Sequence[object], date_order: DateOrder | None, parameter: str | None
) -> ParsedDates:
    """Parse the `values` of the column `name`, which errors attribute to `parameter`.

    Without `date_order`, they must give the same dates under every order that is valid for all of them.
    `parameter` is None if the caller has no `date_order` parameter for errors to suggest.
    """
    texts = _to_text_series(values)
    timestamps = _parse_iso_timestamps(texts)
    if not timestamps.has_nulls():
        microseconds = _to_microseconds(timestamps)
        return ParsedDates(microseconds, microseconds, "day", date_order)

    indices = timestamps.is_null().arg_true()
    candidates = _parse_candidates(texts.gather(indices))
    orders = _find_valid_orders(name, candidates, date_order, parameter)
    if date_order is None:
        _validate_short_months(name, candidates["text"], parameter)
    _validate_unambiguous_order(name, candidates, orders, parameter)

    start, resolution = pl.col(orders[0]), pl.col("resolution")
    end = start.dt.offset_by(resolution.replace_strict(_DURATIONS)).dt.offset_by("-1d")
    resolutions = candidates["resolution"].unique().to_list()
    return ParsedDates(
        _to_microseconds(timestamps.clone().scatter(indices, candidates[orders[0]])),
        _to_microseconds(timestamps.scatter(indices, candidates.select(end).to_series())),
        max(resolutions, key=FREQUENCIES.index),
        orders[0] if len(orders) == 1 else None,
    )


def are_calendar_days(values: Sequence[object]) -> bool:
    """Return whether each of `values` denotes a day under some order of day, month and year.

    Examples
    --------
    >>> are_calendar_days(["5 Jan 2025", "2025-01-05"]), are_calendar_days(["2025-01"])
    (True, False)
    """
    if not all(re.search(r"\d.{3,}\d", str(value)) for value in values):
        return False  # Most columns of labels are rejected here, without importing Polars.
    candidates = _parse_candidates(_to_text_series(values))
    is_day = pl.coalesce(DATE_ORDERS).is_not_null() & (pl.col("resolution") == "day")
    return bool(candidates.select(is_day.all()).item())


def _to_text_series(values: Sequence[object]) -> pl.Series:
    def format_value(value: object) -> str:
        if not isinstance(value, float):
            return "" if value is None else str(value)
        # The float 2024.1 may have been January or October, so it gets a text that no format matches.
        return f"{value:.3f}" if str(value).endswith(".1") else str(value).removesuffix(".0")

    return pl.Series(
        [value if type(value) is str else format_value(value) for value in values], dtype=pl.String
    )


def _to_microseconds(timestamps: pl.Series) -> NDArray[np.intp]:
    return np.asarray(timestamps.to_physical().to_numpy(), dtype=np.intp)


def _parse_iso_timestamps(texts: pl.Series) -> pl.Series:
    """Parse the `texts` that are in the ISO 8601 format of the first. This is the fast path."""
    first_text = texts.first() or ""
    iso_format = _ISO_FORMATS[{" ": 1, "T": 2}.get(str(first_text)[10:11], 0)]
    timestamps = (
        pl.first()
        .str.strip_suffix("Z")
        .str.to_datetime(iso_format, time_unit="us", strict=False, cache=False)
    )
    return texts.to_frame().select(timestamps).select(_mask_invalid_years(pl.first())).to_series()


def _mask_invalid_years(timestamps: pl.Expr) -> pl.Expr:
    is_valid = timestamps.is_between(datetime(MIN_YEAR, 1, 1), datetime(MAX_YEAR + 1, 1, 1), closed="left")
    return pl.when(is_valid).then(timestamps)


def _parse_candidates(texts: pl.Series) -> pl.DataFrame:
    """Return each `text`, its `resolution`, and a column for each order with its timestamp or null."""
    normalized = pl.col("text").str.to_lowercase().str.replace_all(r"\s+", " ").str.strip_chars()
    parts = (
        texts.to_frame("text")
        .with_columns(normalized=normalized)
        .with_columns(parts=pl.col("normalized").str.extract_groups(_DATE_TIME_PATTERN))
        .unnest("parts")
        .with_columns(date=pl.coalesce("date", "normalized"))
    )
    # A million timestamps share a few hundred days.
    dates = parts.select("date").unique()
    dates = dates.hstack(_parse_tokens(dates.select(_tokenize_dates(pl.col("date"))).to_series()))
    clock = pl.format(
        "1970-01-01 {} {}",
        pl.col("clock").fill_null("0:00").str.replace(" ", "", literal=True),
        pl.col("offset").fill_null("+00"),
    )
    time_of_day = pl.coalesce(
        pl.col("clock").str.to_datetime(f"%Y-%m-%d {clock_format} %#z", time_unit="us", strict=False)
        for clock_format in _CLOCK_FORMATS
    )
    return (
        parts.join(dates, on="date", how="left", maintain_order="left")
        .with_columns(clock=clock)
        .with_columns(clock=time_of_day.dt.epoch("us").cast(pl.Duration("us")))
        .select(
            "text",
            "resolution",
            *(_mask_invalid_years(pl.col(order)) + pl.col("clock") for order in DATE_ORDERS),
        )
    )


def _tokenize_dates(dates: pl.Expr) -> pl.Expr:
    """Rewrite lowercase dates as numbers and words between hyphens, with months as three letters."""
    month_groups = "".join(f"${{{index}}}" for index in range(1, 13))
    return (
        dates.str.replace(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? ", "")
        .str.replace(r"^(\d{4})(\d\d)(\d\d)?$", "${1}-${2}-${3}")
        .str.replace(_SHORT_MONTH_PATTERN, "short-${1}-${2}")
        .str.replace_all(r"(\d)(?:st|nd|rd|th)", "${1}-")
        .str.extract_all(r"\d+|\p{L}+")
        .list.join("-")
        .str.replace(rf"\b(?:{MONTH_PATTERN})\b", month_groups)
        .str.replace(r"\b(\d)-q\b", "q-${1}")
        .str.replace(r"\bq-0", "q-")
        .str.replace_many(_FIRST_MONTH_BY_QUARTER)
    )


def _parse_tokens(tokens: pl.Series) -> pl.DataFrame:
    """Return each date's `resolution`, and a column for each order with its first day or null."""

    def parse_formats(formats: Sequence[str], resolution: Frequency) -> pl.Expr:
        fields = _FIRST_DAY_FIELDS[resolution]
        first_days = [pl.lit(None, pl.Datetime("us"))]
        for date_format in formats:
            pattern = re.sub(r"%.", lambda field: _FIELD_PATTERNS.get(field[0], r"\d\d?"), date_format)
            if (is_match := tokens.str.contains(f"^{pattern}$")).any():
                text = pl.when(is_match).then(pl.lit(tokens + "-1" * fields.count("%")))
                first_days.append(
                    text.str.to_date(date_format + fields, strict=False).cast(pl.Datetime("us"))
                )
        return pl.coalesce(first_days)

    first_days = tokens.to_frame().with_columns(
        **{
            resolution: parse_formats(formats, resolution)
            for resolution, formats in _FORMATS_BY_RESOLUTION.items()
        },
        **{order: parse_formats(formats, "day") for order, formats in _FORMATS_BY_ORDER.items()},
    )
    resolutions = [pl.when(pl.col(name).is_not_null()).then(pl.lit(name)) for name in FREQUENCIES]
    return first_days.select(
        *(pl.coalesce(order, *FREQUENCIES) for order in DATE_ORDERS),
        resolution=pl.coalesce(*resolutions, pl.lit("day")),
    )


def _find_valid_orders(
    name: str, candidates: pl.DataFrame, user_order: DateOrder | None, parameter: str | None
) -> list[DateOrder]:
    """Return the orders under which every text is a date, or raise an error if there is none."""
    if (invalid_rows := candidates.filter(pl.coalesce(DATE_ORDERS).is_null())).height:
        text = invalid_rows["text"][0]
        if normalize_value(text) is None:
            raise InputError(
                t"{name} is blank in some rows, so their date is unknown. Fill it in, or filter out "
                t"those rows.",
                parameter=parameter,
            )
        raise InputError(
            t"{name} contains {text!r}, which is not a valid date from {MIN_YEAR} to {MAX_YEAR}. Write "
            t"dates like 2024-03-31; in a spreadsheet, format the cells as dates.",
            parameter=parameter,
        )
    allowed_orders: Sequence[DateOrder] = [user_order] if user_order else DATE_ORDERS
    if orders := [order for order in allowed_orders if not candidates[order].has_nulls()]:
        return orders
    conflict_index = max(candidates[order].is_null().arg_true()[0] for order in allowed_orders)
    expected = t"{Parameter('date_order', user_order)}" if user_order else t"the other dates"
    raise InputError(
        t"{name} contains {candidates['text'][conflict_index]!r}, whose order of day, month and year "
        t"conflicts with {expected}. Use one format for all dates, preferably like 2024-03-31.",
        parameter=parameter,
    )


def _validate_unambiguous_order(
    name: str, candidates: pl.DataFrame, orders: list[DateOrder], parameter: str | None
) -> None:
    is_ambiguous = pl.any_horizontal(pl.col(order) != pl.col(orders[0]) for order in orders)
    if (ambiguous_rows := candidates.filter(is_ambiguous)).height:
        row = ambiguous_rows.row(0, named=True)
        order_by_timestamp = {row[order]: order for order in orders}
        choices = " or ".join(
            f"{timestamp:%Y-%m-%d} ({order})" for timestamp, order in order_by_timestamp.items()
        )
        remedy = t"Set {Parameter('date_order')}, or write" if parameter else t"Write"
        raise InputError(
            t"{name} contains {row['text']!r}, which could be {choices}, and no other date resolves the "
            t"ambiguity. {remedy} dates like 2024-03-31."
        )


def _validate_short_months(name: str, texts: pl.Series, parameter: str | None) -> None:
    """Reject values such as Jan-25 if their numbers vary more than their months, as days of a month do."""
    short_months = texts.filter(texts.str.contains(f"(?i){_SHORT_MONTH_PATTERN}"))
    if short_months.str.tail(2).n_unique() > short_months.str.head(3).str.to_lowercase().n_unique():
        hint = t"If it is the year, set {Parameter('date_order', 'mdy')}. Otherwise write"
        raise InputError(
            t"{name} contains {short_months[0]!r}, whose number could be a day or a year. "
            t"{hint if parameter else 'Write'} dates like 2024-03-31."
        )
