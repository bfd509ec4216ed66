"""Writing of rows to one Excel sheet. Text is never a formula."""

import math
from collections.abc import Iterable
from datetime import datetime
from typing import BinaryIO

import polars as pl
from xlsxwriter import Workbook

from evenhand.errors import InputError

_MAX_ROW_COUNT, _MAX_COLUMN_COUNT, _MAX_CELL_LENGTH = 1_048_575, 16_384, 32_767
_MAX_EXACT_INTEGER = 10**15 - 1  # Excel keeps 15 significant digits.
_MIN_COLUMN_WIDTH = 12


def write_worksheet(batches: Iterable[pl.DataFrame], file: BinaryIO) -> None:
    """Write `batches` as a workbook of one sheet, with a frozen header and a filter."""
    rows = _concatenate_batches(batches)
    with Workbook(file, {"in_memory": True}) as workbook:
        workbook.set_properties({"created": datetime(2000, 1, 1)})  # Equal rows give equal bytes.
        sheet = workbook.add_worksheet("Rows")
        header_format = workbook.add_format({"bold": True, "bottom": 1})
        date_format = workbook.add_format({"num_format": "yyyy-mm-dd"})
        for column_index, column in enumerate(rows):
            sheet.set_column(column_index, column_index, max(_MIN_COLUMN_WIDTH, len(column.name) + 4))
            sheet.write_string(0, column_index, column.name, header_format)
            for row_index, value in enumerate(column.to_list(), 1):
                if value is None or (isinstance(value, float) and math.isnan(value)):
                    continue
                if isinstance(value, bool):
                    sheet.write_boolean(row_index, column_index, value)
                elif column.dtype.is_numeric() and math.fabs(value) <= _MAX_EXACT_INTEGER:
                    sheet.write_number(row_index, column_index, float(value))
                elif column.dtype == pl.Date and value.year >= 1900:
                    sheet.write_datetime(row_index, column_index, value, date_format)
                else:
                    sheet.write_string(
                        row_index, column_index, _validate_cell_length(column.name, str(value))
                    )
        sheet.freeze_panes(1, 0)
        sheet.autofilter(0, 0, rows.height, max(rows.width - 1, 0))


def _concatenate_batches(batches: Iterable[pl.DataFrame]) -> pl.DataFrame:
    frames, row_count = [], 0
    for batch in batches:
        frames.append(batch)
        row_count += batch.height
        if row_count > _MAX_ROW_COUNT or batch.width > _MAX_COLUMN_COUNT:
            raise InputError(
                t"An Excel sheet holds at most {_MAX_ROW_COUNT:,} rows and {_MAX_COLUMN_COUNT:,} columns. "
                t"Write a .csv or .parquet file instead."
            )
    return pl.concat(frames) if frames else pl.DataFrame()


def _validate_cell_length(name: str, text: str) -> str:
    if len(text) > _MAX_CELL_LENGTH:
        raise InputError(
            t"A value of {name} has {len(text):,} characters, and an Excel cell holds at most "
            t"{_MAX_CELL_LENGTH:,}. Write a .csv or .parquet file instead."
        )
    return text
