"""Inference of whether a factor's text denotes numbers, dates or categories, and its parsing."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from evenhand.dataset.arrays import FloatArray, IntArray
from evenhand.dataset.factor_values import FactorChunk, FactorKind, FactorSource
from evenhand.dataset.frames import to_float64_array
from evenhand.dataset.roles import Column
from evenhand.errors import InputError, format_values
from evenhand.io.date_parsing import MICROSECONDS_PER_DAY, MONTH_PATTERN, parse_dates
from evenhand.io.number_parsing import find_first_format_rows, infer_formatted_number_parser
from evenhand.io.value_normalization import FORMATTED_NUMBER_REGEX, normalize_value

MAX_LEVELS = 100_000
MAX_TEXT_LEVELS = 20  # The distinct values that may be levels in a column of numbers or dates.
# With more distinct numbers or dates than this, a column is never categorical.
_MAX_NUMERIC_CATEGORIES = 50

_NUMBER_PATTERN = rf'^(?:=")?{FORMATTED_NUMBER_REGEX.pattern}"?$'
_DATE_PATTERN = (
    r"(?i)^(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(?:\d\d)?|(?:19|20)\d\d[-/](?:0[1-9]|1[0-2])"
    r"|(?:[a-z]{3,9},? )?(?:\d{1,4}(?:st|nd|rd|th)?\W*)?"
    rf"(?:{MONTH_PATTERN})\W*(?:\d\d?\w*\W+)?\d{{2,4}})$"
)
_CLOCK_PATTERN = r"[ Tt,]+\d\d?:\d\d.*$"
# Digits with letters that resemble digits, as in 7O0.
_LOOKALIKE_PATTERN = re.compile(r"[\d.,]*\d[\d.,]*[OoIl][\d.,OoIl]*|[Ool]\d[\d.,]*")
# A bound or a range, such as >60%, 10+, 30-35 or "over 60", is a level and not a typo.
_RANGE_PATTERN = re.compile(r"[<>\u2264\u2265]|\+$|\d\W*[-\u2013]\W*\d|\bto\b|[^\W\d]{3}")
_UNIT_PATTERN = re.compile(
    r"[$€£¥₹+-]*\d[\d.,]*\s*([^\d.,\s]\D*)|(USD|EUR|GBP|CAD|AUD|CHF|JPY|INR)\s*[\d.,]+"
)

_TEXT, _STRIPPED_TEXT = pl.col("text"), pl.col("text").str.strip_chars()
_UNFORMATTED_NUMBER = _STRIPPED_TEXT.cast(pl.Float64, strict=False).fill_nan(None)
_DATE_TEXT = _STRIPPED_TEXT.str.replace(_CLOCK_PATTERN, "")

type _NumberParser = Callable[[pl.Series], FloatArray]


@dataclass(frozen=True)
class TextParser:
    """The interpretation of a column of text.

    Attributes
    ----------
    labels : tuple of str
        The sorted levels. The missing value has the next index.
    index_by_text : dict
        The index in `labels` of each spelling.
    parse_numbers : callable or None
        Converts text to numbers or days, with NaN for null. None for a categorical column.
    """

    labels: tuple[str, ...]
    index_by_text: Mapping[str, int]
    parse_numbers: _NumberParser | None = None
    is_date: bool = False

    def parse_chunk(self, chunk: FactorChunk) -> tuple[FloatArray | None, IntArray | None]:
        """Return the numbers and the level indices. A row without a level has the missing value's index."""
        texts = pl.Series("text", chunk.values)
        if self.parse_numbers is not None and not self.labels:
            return self.parse_numbers(texts), None
        indices = texts.replace_strict(
            pl.Series(list(self.index_by_text), dtype=pl.String),
            pl.Series(list(self.index_by_text.values()), dtype=pl.Int64),
            default=len(self.labels),
            return_dtype=pl.Int64,
        )
        return self.parse_numbers(texts) if self.parse_numbers else None, indices.to_numpy()


@dataclass
class _TextSummary:
    """A column's rows by type of text. A level is any text that is neither a number nor a date."""

    number_count: float = 0.0
    date_count: float = 0.0
    has_formatted_numbers: bool = False
    numbers: set[float | str] = field(default_factory=set)  # Up to a few more than the limit for categories.
    dates: set[str] = field(default_factory=set)  # Without the time of day.
    level_counts: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    first_level_rows: dict[str, int] = field(default_factory=dict)

    def add_chunk(self, chunk: FactorChunk) -> None:
        """Classify and count the rows of `chunk`."""
        rows = _to_frame(chunk).with_columns(number=_UNFORMATTED_NUMBER)
        self._add_numbers(rows.filter(pl.col("number").is_not_null()), "number")
        texts = _count_texts(rows.filter(pl.col("number").is_null()))
        is_date = texts.select(_DATE_TEXT.str.contains(_DATE_PATTERN)).to_series()
        dates, texts = texts.filter(is_date), texts.filter(~is_date)
        self.date_count += float(dates["count"].sum())
        self.dates.update(dates.select(_DATE_TEXT.unique()).to_series())
        is_number = texts["text"].str.contains(_NUMBER_PATTERN)
        self._add_numbers(texts.filter(is_number), "text")
        self.has_formatted_numbers |= is_number.any()
        for level, count, row in texts.filter(~is_number).iter_rows():
            self.level_counts[level] += count
            self.first_level_rows[level] = min(row, self.first_level_rows.get(level, row))

    def _add_numbers(self, rows: pl.DataFrame, name: str) -> None:
        self.number_count += float(rows["count"].sum())
        if len(self.numbers) <= _MAX_NUMERIC_CATEGORIES:
            self.numbers.update(rows[name].unique().head(_MAX_NUMERIC_CATEGORIES + 1))


def infer_text_parser(
    column: Column, chunks: Iterable[FactorChunk], source: FactorSource, known_kind: FactorKind | None
) -> TextParser:
    """Infer the type of a column of text from all its `chunks`, unless it has a `known_kind`."""
    if known_kind == "category":
        return _build_category_parser(column, chunks, source)
    summary = _TextSummary()
    for chunk in chunks:
        summary.add_chunk(chunk)
        _validate_level_count(column.name, max(len(summary.level_counts), len(summary.dates)))
    _validate_no_units(column.name, summary.level_counts)
    if not (summary.numbers or summary.dates or known_kind):
        return TextParser(*_merge_spellings(column, summary.level_counts, source))
    level_counts = {
        level: count for level, count in summary.level_counts.items() if normalize_value(level) is not None
    }
    labels, index_by_text = _merge_spellings(column, level_counts, source)
    is_date = summary.date_count > summary.number_count or len(summary.dates) > _MAX_NUMERIC_CATEGORIES
    has_many_values = max(len(summary.dates), len(summary.numbers)) > _MAX_NUMERIC_CATEGORIES
    if known_kind:
        is_date, has_many_values = known_kind == "date", True
    typos = [level for level in level_counts if _is_possible_typo(level, is_date=is_date)]
    if not has_many_values:
        is_minority = max(summary.number_count, summary.date_count) <= sum(level_counts.values())
        has_codes = any(is_date or not _LOOKALIKE_PATTERN.fullmatch(level.strip()) for level in typos)
        if is_minority or has_codes or len(labels) > MAX_TEXT_LEVELS or (summary.numbers and summary.dates):
            return _build_category_parser(column, chunks, source)
    noun = "date" if is_date else "number"
    if len(labels) > MAX_TEXT_LEVELS:
        raise InputError(
            t"{column.name} mixes {noun}s with {len(labels):,} other distinct values, such as "
            t"{format_values(labels, 5)}, and at most {MAX_TEXT_LEVELS} can be levels beside {noun}s. "
            t"Correct them or make them blank. If they are codes, prefix each with a letter."
        )
    if typos:
        row, level = min((summary.first_level_rows[level], level) for level in typos)
        raise _make_typo_error(source.locate_cell(column.name, row), level, noun)
    if other_values := summary.numbers if is_date else summary.dates:
        raise _make_typo_error(column.name, min(map(str, other_values)), noun)
    if not is_date:
        is_unformatted = not summary.has_formatted_numbers and not source.uses_decimal_comma
        parse_numbers = (
            _parse_unformatted_numbers if is_unformatted else _infer_number_parser(column, chunks, source)
        )
        return TextParser(labels, index_by_text, parse_numbers)
    try:
        return TextParser(labels, index_by_text, _infer_date_parser(column, summary.dates), is_date=True)
    except InputError:
        if has_many_values:
            raise
        return _build_category_parser(column, chunks, source)


def _validate_no_units(name: str, texts: Iterable[str]) -> None:
    """Reject many distinct numbers with one unit, such as "64.5 yrs", which would each be a category."""
    texts_by_unit = defaultdict(list)
    for text in texts:
        if unit_match := _UNIT_PATTERN.fullmatch(text.strip()):
            texts_by_unit[(unit_match[1] or unit_match[2]).casefold()].append(text)
    for unit, unit_texts in sorted(texts_by_unit.items()):
        if len(unit_texts) > _MAX_NUMERIC_CATEGORIES:
            raise InputError(
                t"{name} contains {len(unit_texts):,} distinct numbers with the unit {unit!r}, such as "
                t"{min(unit_texts)!r}, so each would be a category. Remove the unit. If they are codes, "
                t"prefix each with a letter."
            )


def _is_possible_typo(level: str, *, is_date: bool) -> bool:
    return any(map(str.isdigit, level)) and (is_date or not _RANGE_PATTERN.search(level.strip()))


def _make_typo_error(location: str, text: str, noun: str) -> InputError:
    return InputError(
        t"{location}: {text[:60]!r} is not a {noun}, unlike the column's other values. Correct it, or leave "
        t"the cell blank if it is unknown."
    )


def _to_frame(chunk: FactorChunk) -> pl.DataFrame:
    counts = np.ones(len(chunk.rows)) if chunk.counts is None else chunk.counts
    return pl.DataFrame({"text": chunk.values, "count": counts, "row": chunk.rows})


def _count_texts(rows: pl.DataFrame) -> pl.DataFrame:
    """Return each distinct non-null `text` with its total `count` and its first `row`."""
    return rows.group_by("text").agg(pl.col("count").sum(), pl.col("row").min()).drop_nulls("text")


def _validate_level_count(name: str, level_count: int) -> None:
    if level_count > MAX_LEVELS:
        raise InputError(
            t"{name} has more than {MAX_LEVELS:,} distinct values that are not numbers, so it looks like an "
            t"id. Remove it from the factors, or replace it with broader categories."
        )


def _build_category_parser(column: Column, chunks: Iterable[FactorChunk], source: FactorSource) -> TextParser:
    text_counts: dict[str, float] = defaultdict(float)
    for chunk in chunks:
        for text, count, _ in _count_texts(_to_frame(chunk)).iter_rows():
            text_counts[text] += count
        _validate_level_count(column.name, len(text_counts))
    return TextParser(*_merge_spellings(column, text_counts, source))


def _merge_spellings(
    column: Column, text_counts: Mapping[str, float], source: FactorSource
) -> tuple[tuple[str, ...], dict[str, int]]:
    """Return the sorted labels, and the index of each text that is not missing.

    A file's level is labelled with its most frequent spelling.
    """
    spellings: dict[Hashable, dict[str, float]] = defaultdict(dict)
    for text, count in text_counts.items():
        key = normalize_value(text) if source.from_file or column.sentinel_values else text
        if key not in column.sentinel_values and (key is not None or not source.from_file):
            spellings[_get_level_key(text, source.from_file)][text] = count
    label_by_text: dict[str, str] = {}
    for counts in spellings.values():
        label = min((-count, text) for text, count in counts.items())[1]
        label_by_text |= dict.fromkeys(counts, label.strip() if source.from_file else label)
    index_by_label = {label: index for index, label in enumerate(sorted(set(label_by_text.values())))}
    return tuple(index_by_label), {text: index_by_label[label] for text, label in label_by_text.items()}


def _get_level_key(text: str, from_file: bool) -> Hashable:
    key = normalize_value(text) if from_file else text
    return text if isinstance(key, float) else key  # 1.1 and 1.10 are one number, but may be two grades.


def _parse_unformatted_numbers(texts: pl.Series) -> FloatArray:
    return to_float64_array(texts.to_frame().select(_UNFORMATTED_NUMBER).to_series())


def _infer_number_parser(
    column: Column, chunks: Iterable[FactorChunk], source: FactorSource
) -> _NumberParser:
    """Infer the column's number format from each chunk's first cell of each format."""
    is_number = _UNFORMATTED_NUMBER.is_not_null() | _TEXT.str.contains(_NUMBER_PATTERN)
    chunk_examples = []
    for chunk in chunks:
        texts = _count_texts(_to_frame(chunk)).filter(is_number).sort("row")
        first_rows = find_first_format_rows(texts.lazy().select("text"), source.uses_decimal_comma)
        chunk_examples.append(texts.filter(pl.int_range(pl.len()).is_in(list(first_rows.values()))))
    examples = pl.concat(chunk_examples).sort("row")
    number = infer_formatted_number_parser(
        examples.lazy().select("text"),
        lambda index: source.locate_cell(column.name, examples["row"][index]),
        source.uses_decimal_comma,
    )

    def parse_distinct_texts(texts: pl.DataFrame) -> FloatArray:
        return to_float64_array(texts.lazy().select(number).collect().to_series())

    return lambda texts: _map_distinct_texts(texts, is_number, parse_distinct_texts)


def _infer_date_parser(column: Column, dates: set[str]) -> _NumberParser:
    """Infer the order of day, month and year from all the distinct `dates`."""
    date_order = parse_dates(column.name, sorted(dates), None, None).date_order

    def parse_distinct_texts(texts: pl.DataFrame) -> FloatArray:
        timestamps = parse_dates(column.name, texts["text"].to_list(), date_order, None).timestamps
        return timestamps / MICROSECONDS_PER_DAY

    is_date = _DATE_TEXT.str.contains(_DATE_PATTERN)
    return lambda texts: _map_distinct_texts(texts, is_date, parse_distinct_texts)


def _map_distinct_texts(
    texts: pl.Series, is_parsable: pl.Expr, parse_texts: Callable[[pl.DataFrame], FloatArray]
) -> FloatArray:
    """Parse each distinct text that `is_parsable` once. The other rows are NaN."""
    distinct_texts = texts.unique().to_frame().filter(is_parsable)
    if distinct_texts.is_empty():
        return np.full(len(texts), np.nan)
    numbers = pl.Series(parse_texts(distinct_texts))
    return to_float64_array(texts.replace_strict(distinct_texts["text"], numbers, default=None))
