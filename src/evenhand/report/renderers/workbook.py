"""Render a document as an Excel workbook. Quantities are numbers, and text is never a formula."""

import io
import math
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache

from xlsxwriter import Workbook
from xlsxwriter.format import Format
from xlsxwriter.worksheet import Worksheet

from evenhand.errors import InputError
from evenhand.messages import Text, format_as_setting, format_text, join_text, use_parameter_formatter
from evenhand.report.document import (
    PLACEHOLDER,
    SEVERITY_LABELS,
    Block,
    Cell,
    CodeBlock,
    DefinitionList,
    Document,
    Finding,
    Paragraph,
    Section,
    Table,
    iter_nested_blocks,
)
from evenhand.report.layout import build_metadata, build_sections
from evenhand.report.quantities import Quantity

# Excel's limits.
_MAX_ROW_COUNT = 1_048_576
_MAX_COLUMN_COUNT = 16_384
_MAX_CELL_LENGTH = 32_767
_MAX_SHEET_NAME_LENGTH = 31

# Widths in characters.
_LABEL_WIDTH = 32
_VALUE_WIDTH = 16
_TEXT_COLUMN_COUNT = 6  # running text spans this many columns of _VALUE_WIDTH
_LINE_HEIGHT = 15


def render_workbook(document: Document, source: Mapping[str, str], settings: str) -> bytes:
    """Render the summary, each data table and each section on a sheet of its own."""
    buffer = io.BytesIO()
    with Workbook(buffer, {"in_memory": True}) as workbook, use_parameter_formatter(format_as_setting):
        workbook.set_properties({"created": datetime(2000, 1, 1)})  # equal documents give equal bytes
        writer = _WorkbookWriter(workbook)
        writer.write_sheet("Summary", _build_summary(document, source))
        for table in document.data_tables:
            writer.write_data_sheet(table)
        for section in build_sections(document, source, settings):
            writer.write_sheet(section.title, section.blocks)
    return buffer.getvalue()


def _build_summary(document: Document, source: Mapping[str, str]) -> list[Block]:
    next_steps = [Section("Next steps", [Paragraph(step) for step in document.next_steps])]
    return [
        Section(
            document.title, [Paragraph(document.subtitle), DefinitionList(build_metadata(document, source))]
        ),
        *document.summary_findings,
        *(next_steps if document.next_steps else []),
        *document.summary,
        Paragraph(document.suppression_note),
    ]


class _WorkbookWriter:
    """Appends blocks to the current sheet."""

    def __init__(self, workbook: Workbook) -> None:
        self._workbook = workbook
        self._get_format = cache(lambda **properties: workbook.add_format(properties))
        self._sheet: Worksheet
        self._row_index = 0

    def write_sheet(self, title: Text, blocks: Sequence[Block]) -> None:
        """Write `blocks` one below the other, rounded as in the HTML report."""
        self._add_sheet(title)
        for block in iter_nested_blocks(blocks):
            match block:
                case Section():
                    self._write_heading(block.title)
                case Finding():
                    self._write_item(SEVERITY_LABELS[block.severity], block.text)
                case Paragraph(text) | CodeBlock(text):
                    self._write_item("", text)
                case DefinitionList(items):
                    for name, value in items.items():
                        self._write_item(name, PLACEHOLDER if value is None else value)
                case Table():
                    self._write_heading(block.title)
                    self._write_table(block, is_rounded=True)
                    self._write_item("", block.note)

    def write_data_sheet(self, table: Table) -> None:
        """Write one unrounded table with a filter and a frozen header."""
        self._add_sheet(table.title)
        column_count = self._write_table(table, is_rounded=False)
        self._sheet.freeze_panes(1, table.label_column_count)
        self._sheet.autofilter(0, 0, len(table.rows), column_count - 1)

    def _add_sheet(self, title: Text) -> None:
        name = re.sub(r"[\[\]:*?/\\'\x00-\x1f]", " ", format_text(title))[:_MAX_SHEET_NAME_LENGTH].strip()
        existing_names = [sheet.name.casefold() for sheet in self._workbook.worksheets()]
        if not name or name.casefold() in existing_names:
            suffix = f" ({len(existing_names) + 1})"
            name = name[: _MAX_SHEET_NAME_LENGTH - len(suffix)] + suffix
        self._sheet, self._row_index = self._workbook.add_worksheet(name), 0
        self._sheet.set_column(0, 0, _LABEL_WIDTH)
        self._sheet.set_column(1, 255, _VALUE_WIDTH)
        self._sheet.set_landscape()
        self._sheet.fit_to_pages(1, 0)

    def _write_heading(self, title: Text) -> None:
        self._row_index += self._row_index > 0
        self._write_string(0, title, self._get_format(bold=True, font_size=12))
        self._row_index += 1

    def _write_item(self, name: str, text: Text) -> None:
        if not (string := format_text(text)):
            return
        text_format = self._get_format(text_wrap=True, valign="top")
        self._write_string(0, name, self._get_format(bold=True, text_wrap=True, valign="top"))
        self._sheet.merge_range(self._row_index, 1, self._row_index, _TEXT_COLUMN_COUNT, "", text_format)
        self._write_string(1, string, text_format)
        # Excel does not fit the height of merged cells.
        line_count = sum(len(line) // (_TEXT_COLUMN_COUNT * _VALUE_WIDTH) + 1 for line in string.splitlines())
        self._sheet.set_row(self._row_index, _LINE_HEIGHT * max(line_count, len(name) // _LABEL_WIDTH + 1))
        self._row_index += 1

    def _write_table(self, table: Table, *, is_rounded: bool) -> int:
        """Write the header and the rows, and return the number of columns."""
        columns = [
            column
            for index, header in enumerate(table.headers)
            for column in _split_column(header, [row[index] for row in table.rows])
        ]
        if self._row_index + len(table.rows) >= _MAX_ROW_COUNT or len(columns) > _MAX_COLUMN_COUNT:
            raise InputError(t"The table {table.title} exceeds an Excel sheet. Write CSV or JSON instead.")
        for column_index, (header, _) in enumerate(columns):
            self._write_string(column_index, header, self._get_format(bold=True, text_wrap=True, bottom=1))
        for row in zip(*(cells for _, cells in columns), strict=True):
            self._row_index += 1
            for column_index, cell in enumerate(row):
                self._write_cell(column_index, cell, is_rounded=is_rounded)
        self._row_index += 1
        return len(columns)

    def _write_cell(self, column_index: int, cell: Cell, *, is_rounded: bool) -> None:
        if not isinstance(cell, Quantity):
            self._write_string(column_index, cell or "")
        elif cell.is_suppressed:
            self._write_string(column_index, cell.format_value())
        elif cell.value is not None and math.isfinite(cell.value):
            unit, digits = cell.unit, cell.unit.get_digits(cell.value)
            is_percentage = unit.suffix == "%"
            value = round(cell.value * unit.scale, digits) if is_rounded else cell.value * unit.scale
            suffix = "%" if is_percentage else unit.suffix and f'"{unit.suffix}"'
            number_format = (
                f"{unit.prefix and f'"{unit.prefix}"'}#,##0{'.' * (digits > 0)}{'0' * digits}{suffix}"
            )
            value = value / 100 if is_percentage else value
            self._sheet.write_number(
                self._row_index, column_index, value, self._get_format(num_format=number_format)
            )

    def _write_string(self, column_index: int, text: Text, cell_format: Format | None = None) -> None:
        if len(string := format_text(text)) > _MAX_CELL_LENGTH:
            raise InputError(
                f"The text that starts with {string[:40]!r} has {len(string):,} characters, and an Excel "
                f"cell holds at most {_MAX_CELL_LENGTH:,}. Shorten it, or write an HTML report instead."
            )
        if string:
            self._sheet.write_string(self._row_index, column_index, string, cell_format)


def _split_column(header: Text, cells: list[Cell]) -> list[tuple[Text, Sequence[Cell]]]:
    """Return the column, followed by columns for its confidence bounds and remarks if it has any."""
    quantities = [cell if isinstance(cell, Quantity) else None for cell in cells]
    columns: list[tuple[Text, Sequence[Cell]]] = [(header, cells)]
    if example := next((item for item in quantities if item and item.has_interval), None):
        level = f"{example.confidence_label} CI"
        columns += [
            (t"{header}, {level} low", [item and Quantity(item.low, item.unit) for item in quantities]),
            (t"{header}, {level} high", [item and Quantity(item.high, item.unit) for item in quantities]),
        ]
    if any(item and item.remark for item in quantities):
        columns.append((join_text([header, "remark"], ", "), [item and item.remark for item in quantities]))
    return columns
