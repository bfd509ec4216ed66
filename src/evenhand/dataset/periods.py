"""Conversion of a column of dates or period names to ordered periods, or to numbers."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from typing import NamedTuple

import numpy as np

from evenhand.dataset.arrays import FloatArray, IntArray, compact_codes
from evenhand.dataset.columns import Factor
from evenhand.dataset.scalars import Value
from evenhand.errors import InputError
from evenhand.io.date_parsing import (
    FREQUENCIES,
    MICROSECONDS_PER_DAY,
    MONTH_PATTERN,
    DateOrder,
    Frequency,
    parse_dates,
)
from evenhand.io.value_normalization import normalize_value
from evenhand.messages import Parameter

_NUMBERED_PERIOD_PATTERN = re.compile(r"(\D*?)(\d+)(\D*)")
_MONTH_NAME_PATTERN = re.compile(rf"(?<![a-z])(?:{MONTH_PATTERN})(?![a-z])")
_EPOCH = date(1970, 1, 1)


class Period(NamedTuple):
    """A period. `rank` orders those of one `kind`: the first day's ordinal, or the number in a name."""

    rank: float
    label: str | int | float
    kind: str


@dataclass(frozen=True)
class EncodedPeriods:
    """A column's distinct values, assigned to periods.

    Attributes
    ----------
    periods : list of Period
        In chronological order.
    period_indices : int array
        Each value's index in `periods`.
    timestamps, end_timestamps : int array
        Each value in microseconds since 1970, or 0 for a numbered period. The two differ only for a value
        such as "2024-03", where they are its first and its last day.
    date_order : str or None
        The order of day, month and year, if it was given or could be inferred.
    """

    periods: list[Period]
    period_indices: IntArray
    timestamps: IntArray
    end_timestamps: IntArray
    date_order: DateOrder | None = None


def convert_dates_to_days(
    name: str, dates: Factor, date_order: DateOrder | None = None, *, parameter: str
) -> FloatArray:
    """Return each row's date in days since 1970, or NaN if it is missing. Errors name `parameter`.

    Examples
    --------
    >>> dates = Factor(["2 Jan 1970", None, "1970-01-03 12:00"], np.array([0, 1, 2, 0]))
    >>> convert_dates_to_days("hired", dates, parameter="adjust").tolist()
    [1.0, nan, 2.5, 1.0]
    """
    known_indices = [index for index, key in enumerate(dates.keys) if key is not None]
    parsed = parse_dates(name, [dates.values[index] for index in known_indices], date_order, parameter)
    days = np.full(len(dates.values), np.nan)
    days[known_indices] = parsed.timestamps / MICROSECONDS_PER_DAY
    row_days: FloatArray = days[dates.codes]
    return row_days


def parse_periods(
    name: str, values: Sequence[Value], every: Frequency | None, date_order: DateOrder | None
) -> EncodedPeriods:
    """Assign the distinct `values` of the column `name` to periods. Without `every`, each is a period.

    Examples
    --------
    >>> encoded = parse_periods("date", ["13/02/2024", "5 Jan 2024", "2024-02-01 09:30"], "month", None)
    >>> [period.label for period in encoded.periods], encoded.period_indices.tolist(), encoded.date_order
    (['2024-01', '2024-02'], [1, 0, 1], 'dmy')
    """
    if every is None and (numbered_periods := _parse_numbered_periods(values)) is not None:
        return numbered_periods
    dates = parse_dates(name, values, date_order, "period")
    timestamps, resolution = dates.timestamps, dates.resolution
    days, day_indices = compact_codes(timestamps // MICROSECONDS_PER_DAY)
    if every is None and len(days) < len(np.unique(timestamps)):
        raise InputError(
            t"{name} contains times of day. Set the length of a period, as in {Parameter('every', 'day')}."
        )
    every = every or resolution
    # A week can overlap two months, so no longer period contains it.
    if FREQUENCIES.index(resolution) > FREQUENCIES.index(every) or (resolution == "week" and every != "week"):
        raise InputError(
            t"{name} contains whole {resolution}s, which cannot be assigned to {every}s. Provide dates, or "
            t"set {Parameter('every', resolution)}."
        )
    period_by_day = [
        _get_containing_period(_EPOCH + timedelta(days=number), every) for number in days.tolist()
    ]
    periods, period_indices = _sort_periods(period_by_day)
    return EncodedPeriods(
        periods, period_indices[day_indices], timestamps, dates.end_timestamps, dates.date_order
    )


def _sort_periods(periods: list[Period]) -> tuple[list[Period], IntArray]:
    by_rank = {period.rank: period for period in periods}
    index_by_rank = {rank: index for index, rank in enumerate(sorted(by_rank))}
    return [by_rank[rank] for rank in index_by_rank], np.array(
        [index_by_rank[period.rank] for period in periods]
    )


def _get_containing_period(day: date, every: Frequency) -> Period:
    year, week, weekday = day.isocalendar()
    quarter = (day.month - 1) // 3
    start, label = {
        "day": (day, day.isoformat()),
        "week": (day - timedelta(days=weekday - 1), f"{year}-W{week:02}"),
        "month": (day.replace(day=1), f"{day:%Y-%m}"),
        "quarter": (date(day.year, 3 * quarter + 1, 1), f"{day.year}-Q{quarter + 1}"),
        "year": (date(day.year, 1, 1), str(day.year)),
    }[every]
    return Period(start.toordinal(), label, f"{every}s")


def _parse_numbered_periods(values: Sequence[Value]) -> EncodedPeriods | None:
    """Parse periods such as 7 or "week 7", or return None unless all `values` have one such form."""
    periods = []
    for value in values:
        key = normalize_value(value)
        if isinstance(key, int | float) and math.isfinite(key) and not isinstance(value, bool):
            if isinstance(value, str) and key != int(key):
                return None  # as text, 2024.10 is October and 1.2024 is January
            periods.append(Period(key, int(key) if key == int(key) else key, "numbers"))
        elif (match := _NUMBERED_PERIOD_PATTERN.fullmatch(str(key))) and not _MONTH_NAME_PATTERN.search(
            str(key)
        ):
            periods.append(Period(int(match[2]), str(value).strip(), f"names like '{match[1]}1{match[3]}'"))
        else:
            return None
    if len({period.kind for period in periods}) > 1:
        return None
    timestamps = np.zeros(len(periods), dtype=np.intp)
    return EncodedPeriods(*_sort_periods(periods), timestamps, timestamps)
