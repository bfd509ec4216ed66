"""Detection of rows of units, totals and averages, which would be counted as people."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import polars as pl

from evenhand.errors import InputError, format_values
from evenhand.io.header_detection import NUMERIC_CELL_REGEX
from evenhand.io.raw_table import TAIL_ROW_COUNT, RawTable, get_column_key, is_blank, is_string_dtype
from evenhand.io.value_normalization import normalize_text, normalize_value
from evenhand.messages import Parameter

type _CellKind = Literal["data", "unit", "new category", "free text"]
_MEAN_RELATIVE_TOLERANCE = 0.01  # allows for the rounding of a displayed average
_UNITS_SAMPLE_ROW_COUNT, _MIN_LONG_SAMPLE_ROW_COUNT = 200, 20
_MAX_UNITS_ROW_COUNT = 3  # Survey exports have up to three rows of labels under the header.
_MIN_ROWS_PER_CATEGORY = 5
_TOTAL_PATTERN = r"(grand |sub-?)?totals?"
_SUM_PATTERN = r"all|overall|sum|summe|gesamt|gesamtergebnis|insgesamt"
_AVERAGE_PATTERN = r"average|avg|mean|median|count|mittelwert|durchschnitt"
# "Total", "Mean:", "Total (4)"
_EXACT_LABEL_REGEX = re.compile(rf"({_TOTAL_PATTERN}|{_SUM_PATTERN}|{_AVERAGE_PATTERN})[\W\d]*")
# "Total applicants", but also "Total Rewards Manager"
_PREFIX_LABEL_REGEX = re.compile(rf"({_TOTAL_PATTERN}|average)\b.*")
# "(years)", "[m/f]", or the dash of a column that has no unit
_ANNOTATION_REGEX = re.compile(r"\(.*\)|\[.*\]|[-\u2013\u2014]+")
_SUBTOTAL_LABEL_REGEX = re.compile(rf"{_TOTAL_PATTERN}\b.*|({_SUM_PATTERN})[\W\d]*|all .*")


@dataclass(frozen=True)
class _TotalLabel:
    row_index: int
    column_index: int
    text: str


def validate_no_units_row(table: RawTable) -> None:
    """Raise an InputError if one of the first rows appears to contain units rather than data."""
    if not table.last_rows:
        return
    sample = table.scan_rows(()).head(_UNITS_SAMPLE_ROW_COUNT).collect()
    columns = [column.to_list() for column in sample.iter_columns()]
    # A short table cannot show which values of a text column are unusual, nor where its data starts.
    is_long = sample.height >= _MIN_LONG_SAMPLE_ROW_COUNT
    leading_count = _MAX_UNITS_ROW_COUNT if is_long else 1
    for row_index in range(leading_count):
        cells = {index: column[row_index] for index, column in enumerate(columns)}
        texts = {index: cell.strip() for index, cell in cells.items() if normalize_value(cell) is not None}
        if any(map(NUMERIC_CELL_REGEX.fullmatch, texts.values())):
            continue
        kinds = Counter[_CellKind]()
        for index, text in texts.items():
            kinds[_classify_cell(text, columns[index][leading_count:])] += 1
            if kinds["data"]:
                break
        if not is_long:
            is_units_row = set(kinds) == {"unit"}
        else:
            # One odd cell below the first row, or one new category, is more likely a rare answer.
            is_units_row = kinds["unit"] + kinds["new category"] > 1 or (kinds["unit"] > 0 and row_index == 0)
        if is_units_row and not kinds["data"]:
            raise InputError(
                t"{table.locate_row(row_index)}: this row contains only "
                t"{format_values(dict.fromkeys(text[:60] for text in texts.values()))}, so it appears to be "
                t"a row of units, which would be counted as a person. Remove it; if it is a person, set "
                t"{Parameter('totals_check', False)}."
            )


def _classify_cell(text: str, later_cells: Sequence[str | None]) -> _CellKind:
    """Classify a cell that is not a number by comparison with the cells below it."""
    keys = {cell: normalize_value(cell) for cell in set(later_cells)}
    values = [cell.strip() for cell in later_cells if cell and keys[cell] is not None]
    if normalize_value(text) in keys.values():
        return "data"
    if _ANNOTATION_REGEX.fullmatch(text) or (values and all(map(NUMERIC_CELL_REGEX.fullmatch, values))):
        return "unit"
    return "new category" if 0 < len(set(values)) * _MIN_ROWS_PER_CATEGORY <= len(values) else "free text"


def validate_no_total_rows(table: RawTable, column_indices: Sequence[int]) -> None:
    """Raise an InputError at the first row that looks like a total or an average.

    A Parquet table is searched only for subtotals, and only in the columns at `column_indices`.
    """
    if label := _find_trailing_total(table) or _find_subtotal(table, column_indices):
        raise InputError(
            t"{table.locate_row(label.row_index)}: "
            t"{label.text!r} marks what looks like a row of totals or averages, "
            t"which would be counted as people. Remove all such rows; if it is a person, set "
            t"{Parameter('totals_check', False)}."
        )


def _find_trailing_total(table: RawTable) -> _TotalLabel | None:
    """Find the first trailing row that starts with a label such as Total that no earlier row has."""
    labels: list[_TotalLabel] = []
    for row_index, cells in zip(reversed(range(table.height)), reversed(table.last_rows), strict=False):
        column_index, text = next(
            ((index, cell) for index, cell in enumerate(cells) if cell and cell.strip()), (0, "")
        )
        normalized_text = normalize_text(text)
        if column_index >= len(table.column_names) or not (
            _EXACT_LABEL_REGEX.fullmatch(normalized_text) or _PREFIX_LABEL_REGEX.fullmatch(normalized_text)
        ):
            break
        labels.append(_TotalLabel(row_index, column_index, text))
    if len(labels) == TAIL_ROW_COUNT:
        return None
    for label in reversed(labels[: max(1, table.height // 2)]):
        preceding_cells = table.scan_rows(()).head(label.row_index).select(get_column_key(label.column_index))
        is_first_occurrence = preceding_cells.filter(pl.first() == label.text).head(1).collect().is_empty()
        if is_first_occurrence and (
            _EXACT_LABEL_REGEX.fullmatch(normalize_text(label.text))
            or _is_aggregate_row(table, label.row_index)
        ):
            return label
    return None


def _is_aggregate_row(table: RawTable, row_index: int) -> bool:
    """Check whether a row has a column's only blank, or the sum or mean of the preceding rows."""
    rows = table.scan_rows(()).head(row_index + 1)
    for column in map(get_column_key, range(len(table.column_names))):
        blank_mask, number = is_blank(pl.col(column)), _parse_number(pl.col(column))
        row_value, preceding_values = number.last(), number.head(row_index)
        has_missing_cell = blank_mask.last() & ~blank_mask.head(row_index).any()
        is_sum = row_value.is_close(preceding_values.sum()) & (row_value > preceding_values.max())
        is_mean = (
            row_value.is_close(preceding_values.mean(), rel_tol=_MEAN_RELATIVE_TOLERANCE)
            & ~(preceding_values == row_value).any()
        )
        if rows.select(has_missing_cell | is_sum | is_mean).collect().item():
            return True
    return False


def _find_subtotal(table: RawTable, column_indices: Sequence[int]) -> _TotalLabel | None:
    """Find the first of the rows labeled as totals whose numbers sum to those of the other rows."""
    frame = table.scan_rows(())
    schema = frame.collect_schema()
    if table.last_rows:
        column_indices = range(len(table.column_names))
    dtypes = {index: schema[get_column_key(index)] for index in column_indices}
    text_indices = [index for index, dtype in dtypes.items() if is_string_dtype(dtype)]
    if not text_indices:
        return None
    texts = frame.select(map(get_column_key, text_indices))
    last_rows = table.last_rows or texts.slice(max(table.height - TAIL_ROW_COUNT, 0)).collect().rows()
    rows = [*texts.head(TAIL_ROW_COUNT).collect().rows(), *last_rows]
    numbers = [
        _parse_number(pl.col(get_column_key(index)).cast(pl.String))
        for index, dtype in dtypes.items()
        if dtype.is_numeric() or index in text_indices
    ]
    for column_index, text in dict.fromkeys(
        pair for row in rows for pair in zip(text_indices, row, strict=False)
    ):
        if text and _SUBTOTAL_LABEL_REGEX.fullmatch(normalize_text(text)):
            is_labeled = pl.col(get_column_key(column_index)).cast(pl.String).eq_missing(text)
            if _has_matching_sums(frame.select(*numbers, is_labeled=is_labeled)):
                labeled_rows = frame.with_row_index("row").filter(is_labeled).select("row").head(1)
                return _TotalLabel(labeled_rows.collect(engine="streaming").item(), column_index, text)
    return None


def _has_matching_sums(numbers: pl.LazyFrame) -> bool:
    """Check whether the `is_labeled` rows are a minority with the same sum as the others in some column."""
    totals = (
        numbers.group_by("is_labeled")
        .agg(pl.all().sum().name.prefix("sum_"), pl.all().max().name.prefix("max_"), row_count=pl.len())
        .sort("is_labeled")
        .collect(engine="streaming")
    )
    if totals.height < 2:
        return False
    others, labeled = totals.iter_rows(named=True)
    return labeled["row_count"] < others["row_count"] and any(
        (labeled[f"max_{key}"] or 0) > 1 and math.isclose(labeled[f"sum_{key}"], others[f"sum_{key}"])
        for key in numbers.drop("is_labeled").collect_schema()
    )


def _parse_number(cell: pl.Expr) -> pl.Expr:
    return cell.str.replace_all(r"[,\s]", "").cast(pl.Float64, strict=False)
