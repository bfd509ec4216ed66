"""The xlsx reader, which loads only the sheet that contains the requested columns."""

import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

import fastexcel
import polars as pl

from evenhand.errors import InputError
from evenhand.io.excel_xml import SheetXml, WorkbookXml
from evenhand.io.header_detection import (
    MAX_TITLE_ROWS,
    ColumnSelector,
    Header,
    find_column_indices,
    find_header,
)
from evenhand.io.raw_table import TAIL_ROW_COUNT, RawTable, get_column_key, is_blank
from evenhand.messages import format_count

# A corrupt zip directory can be reported as encryption, an unknown compression method or a missing name.
_READ_ERRORS = (
    fastexcel.FastExcelError,
    BadZipFile,
    zlib.error,
    ParseError,
    EOFError,
    KeyError,
    RuntimeError,
    ValueError,
)


def read_workbook(path: Path, columns: Sequence[ColumnSelector]) -> RawTable:
    """Read the rows under the header that contains `columns`, as strings."""
    try:
        workbook_xml = WorkbookXml(path.read_bytes())
        sheet = _find_sheet(path, workbook_xml, columns)
        sheet_xml = workbook_xml.get_sheet(sheet)
        if outlying_cells := sheet_xml.find_outlying_cells():
            raise InputError(
                t"{path}, sheet {sheet!r} extends to cell {' and '.join(outlying_cells)}, and is too large "
                t"to load. Delete the cells outside the table, or save the table as CSV."
            )
        workbook = fastexcel.read_excel(workbook_xml.build_workbook([sheet]))
        text_sheet = _load_sheet(workbook, sheet, "string")
        text_frame = _to_keyed_frame(text_sheet)
        header_index, names = find_header(enumerate(_get_leading_rows(text_frame)), columns, str(path))
        float_frame = _to_keyed_frame(_load_sheet(workbook, sheet, "float"))
        uncalculated_cells = list(sheet_xml.iter_uncalculated_cells())
    except InputError:
        raise
    except _READ_ERRORS as error:
        cause = str(error).partition("\n")[0] or "it is truncated"
        raise InputError(
            t"{path} cannot be read as a workbook ({cause}). Save it again as xlsx, without a password, or "
            t"as CSV."
        ) from None

    def format_location(line: int) -> str:
        return f"{path}, sheet {sheet!r}, row {line}"

    header_line = header_index + 1
    leading_rows = _get_leading_rows(text_frame, header_index + MAX_TITLE_ROWS)
    header = Header(leading_rows, header_index, columns, format_location(header_line))
    rows = text_frame.select(
        _restore_precision(pl.col(name), float_frame[name]).alias(name) for name in text_frame.columns
    )
    rows = rows.with_row_index("line", offset=1).slice(header_line)
    blank_mask = pl.all_horizontal(is_blank(pl.exclude("line")))
    first_blank_line = rows.filter(blank_mask)["line"].first()
    rows = _drop_repeated_headers(rows.filter(~blank_mask), header, format_location)

    # fastexcel omits leading empty columns, so frame indices differ from the sheet's column indices.
    frame_index_by_sheet_column = {
        column.absolute_index: frame_index for frame_index, column in enumerate(text_sheet.selected_columns)
    }
    requested_keys = [get_column_key(find_column_indices(names, selector)[0]) for selector in columns]
    rows = _fill_merged_cells(
        rows,
        _find_merge_start_rows(rows["line"], sheet_xml, frame_index_by_sheet_column),
        requested_keys,
        format_location,
    )

    uncalculated_data_cells = [
        (frame_index_by_sheet_column[column], line)
        for column, line in uncalculated_cells
        if line > header_line and column in frame_index_by_sheet_column
    ]
    column_errors = _build_uncalculated_errors(uncalculated_data_cells, names, format_location)
    warnings = []
    if hidden_row_count := len(set(sheet_xml.iter_hidden_rows()).intersection(rows["line"])):
        warnings.append(
            f"{path} has {format_count(hidden_row_count, 'hidden or filtered row')}. Such rows are included; "
            "to exclude them, delete them or copy the visible rows to a new workbook."
        )
    return RawTable(
        names,
        lambda numeric_keys: rows.lazy().drop("line"),
        lambda row_index: format_location(rows["line"][row_index]),
        rows.height,
        last_rows=rows.drop("line").tail(TAIL_ROW_COUNT).rows(),
        first_blank_row_location=format_location(first_blank_line)
        if isinstance(first_blank_line, int)
        else None,
        warnings=warnings,
        column_errors=column_errors,
    )


def _to_keyed_frame(sheet: fastexcel.ExcelSheet) -> pl.DataFrame:
    frame = sheet.to_polars()
    frame.columns = [get_column_key(index) for index in range(frame.width)]
    return frame


def _load_sheet(workbook: fastexcel.ExcelReader, name: str, dtype: fastexcel.DType) -> fastexcel.ExcelSheet:
    return workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes=dtype)


def _build_uncalculated_errors(
    cells: Sequence[tuple[int, int]], names: Sequence[str], format_location: Callable[[int], str]
) -> dict[int, str]:
    """Return, by column index, the error for the first of the (column index, line) `cells` in that column."""
    return {
        column_index: f"{format_location(line)}, column {names[column_index]!r}: this formula was never "
        "calculated, so the file lacks its value. Open the workbook, recalculate all of it and save it, or "
        "write values in place of formulas."
        for column_index, line in reversed(cells)
    }


def _find_sheet(path: Path, workbook_xml: WorkbookXml, columns: Sequence[ColumnSelector]) -> str:
    """Return the name of the only visible sheet that has `columns`, loading only each one's leading rows."""
    sheet_names = workbook_xml.visible_sheet_names
    if len(sheet_names) == 1:
        return sheet_names[0]
    workbook = fastexcel.read_excel(workbook_xml.build_workbook(sheet_names, MAX_TITLE_ROWS))
    leading_rows = [
        (name, cells)
        for name in sheet_names
        for cells in _get_leading_rows(_to_keyed_frame(_load_sheet(workbook, name, "string")))
    ]
    sheet, _ = find_header(leading_rows, columns, str(path))
    for other_sheet, cells in leading_rows:
        if other_sheet != sheet and all(find_column_indices(cells, selector) for selector in columns):
            raise InputError(
                t"{path} has these columns on sheet {sheet!r} and on sheet {other_sheet!r}. Put the rows to "
                t"use on one sheet and hide the other, or save that sheet as CSV."
            )
    return sheet


def _get_leading_rows(frame: pl.DataFrame, max_row_count: int = MAX_TITLE_ROWS) -> list[list[str]]:
    return [[cell or "" for cell in row] for row in frame.head(max_row_count).iter_rows()]


def _restore_precision(text: pl.Expr, number: pl.Series) -> pl.Expr:
    """Restore the digits that fastexcel rounds in strings, which could move a score across a threshold."""
    is_rounded = text.cast(pl.Float64, strict=False) != pl.lit(number)
    return pl.when(is_rounded).then(pl.lit(number.cast(pl.String))).otherwise(text)


def _drop_repeated_headers(
    rows: pl.DataFrame, header: Header, format_location: Callable[[int], str]
) -> pl.DataFrame:
    repeated_lines = [line for line, *cells in rows.fill_null("").iter_rows() if header.matches_row(cells)]
    if repeated_lines:
        header.validate_repeated_header(format_location(repeated_lines[0]))
    return rows.filter(~pl.col("line").is_in(repeated_lines))


def _find_merge_start_rows(
    lines: pl.Series, sheet_xml: SheetXml, frame_index_by_sheet_column: dict[int, int]
) -> dict[str, pl.Series]:
    """Return, for each column with merged cells, the first row number of each row's merged range."""
    start_lines: dict[str, dict[int, int]] = {}
    for column, first_line, last_line in sheet_xml.iter_merged_ranges():
        if column in frame_index_by_sheet_column and len(lines) and lines[0] <= first_line < last_line:
            merged_lines = range(first_line, min(last_line, lines[-1]) + 1)
            start_lines.setdefault(get_column_key(frame_index_by_sheet_column[column]), {}).update(
                dict.fromkeys(merged_lines, first_line)
            )
    return {
        name: lines.replace(start_by_line) for name, start_by_line in start_lines.items() if start_by_line
    }


def _fill_merged_cells(
    rows: pl.DataFrame,
    start_lines: dict[str, pl.Series],
    requested_keys: list[str],
    format_location: Callable[[int], str],
) -> pl.DataFrame:
    if requested_keys and start_lines.keys() >= set(requested_keys):
        continuation_rows = rows.filter(*(start_lines[name] < rows["line"] for name in requested_keys))
        if continuation_rows.height:
            raise InputError(
                t"{format_location(continuation_rows['line'][0])}: "
                t"its cells are merged with those above, so it may be one person "
                t"or two. Unmerge them, and give each person one row."
            )
    return rows.with_columns(
        pl.col(name).first().over(pl.lit(start_line)) for name, start_line in start_lines.items()
    )
