"""Workbook metadata and preprocessing that fastexcel does not provide. The format is ECMA-376, part 1."""

import io
import re
from collections.abc import Iterable, Iterator
from xml.etree import ElementTree
from zipfile import ZipFile

from evenhand.io.excel_times import convert_times_to_text, find_time_formats

_OPENING_TAG_PATTERN = r"<(?:\w+:)?"  # an opening tag, with any namespace prefix
_TRUE_ATTRIBUTE_PATTERN = r"""=["'](?:1|true)["']"""
_ERROR_CELL_REGEX = re.compile(rf"""({_OPENING_TAG_PATTERN}c\s[^>]*?\bt=)["']e["']""".encode())
_MERGED_RANGE_REGEX = re.compile(r'mergeCell\s+ref="([A-Z]+)(\d+):[A-Z]+(\d+)"')
_ROW_REGEX = re.compile(rf"{_OPENING_TAG_PATTERN}row\b([^>]*)>")
_ROW_BYTES_REGEX = re.compile(_ROW_REGEX.pattern.encode())
_SHEET_DATA_END_REGEX = re.compile(rb"</(?:\w+:)?sheetData>")
# The reference of a non-empty cell to the right of column Z.
_WIDE_CELL_REGEX = re.compile(r"""r=["']([A-Z]{2,3})(\d+)["'][^>]*(?<!/)>""")
_CELL_REFERENCE_REGEX = re.compile(r"""\br=["']([A-Z]+)(\d+)""")
# fastexcel allocates 32 bytes for every cell of the bounding rectangle, and aborts if that fails.
_MAX_EMPTY_CELL_COUNT = 50_000_000
_FORMULA_CELL_REGEX = re.compile(
    rf"{_OPENING_TAG_PATTERN}c\b(?P<cell>[^>]*)>\s*{_OPENING_TAG_PATTERN}f\b(?P<formula>[^>]*?)(?:/>|>[^<]*</[^>]*>)\s*"
    rf"(?:{_OPENING_TAG_PATTERN}(?:v|is)\b[^>]*>\s*(?:{_OPENING_TAG_PATTERN}t\b[^>]*>)?(?P<value>[^<]*))?"
)


class WorkbookXml:
    """The parts of an xlsx file. All are read, so corruption in any of them fails its checksum."""

    def __init__(self, content: bytes) -> None:
        with ZipFile(io.BytesIO(content)) as archive:
            self._parts = {name: archive.read(name) for name in archive.namelist()}
        workbook = ElementTree.fromstring(self._parts["xl/workbook.xml"])
        relationships = ElementTree.fromstring(self._parts["xl/_rels/workbook.xml.rels"])
        targets = {entry.get("Id"): entry.attrib["Target"] for entry in relationships}
        self._part_names_by_sheet: dict[str, str] = {}
        self.visible_sheet_names: list[str] = []
        for entry in workbook.iterfind(".//{*}sheet"):
            target = targets[next((value for key, value in entry.items() if key.endswith("}id")), None)]
            self._part_names_by_sheet[entry.attrib["name"]] = "xl/" + target.lstrip("/").removeprefix("xl/")
            if entry.get("state", "visible") == "visible":
                self.visible_sheet_names.append(entry.attrib["name"])
        # Libraries that write formulas but cannot calculate them request a recalculation on load.
        self._needs_recalculation = any(
            entry.get("fullCalcOnLoad") in ("1", "true") for entry in workbook.iterfind("{*}calcPr")
        )

    def build_workbook(self, sheet_names: Iterable[str], max_row_count: int | None = None) -> bytes:
        """Build an xlsx file with only these sheets' cells, optionally truncated to `max_row_count` rows.

        Error cells and times become strings. fastexcel would return null for `#DIV/0!`, fail on newer errors
        such as `#SPILL!`, and convert the time 09:30 to a timestamp in 1899.
        """
        sheet_parts = set(self._part_names_by_sheet.values())
        parts = {name: part for name, part in self._parts.items() if name not in sheet_parts}
        time_formats = find_time_formats(self._parts.get("xl/styles.xml"))
        for sheet_name in sheet_names:
            part_name = self._part_names_by_sheet[sheet_name]
            xml = self._parts[part_name]
            if max_row_count is not None:
                xml = _truncate_rows(xml, max_row_count)
            if b't="e"' in xml or b"t='e'" in xml:
                xml = _ERROR_CELL_REGEX.sub(rb'\1"str"', xml)
            parts[part_name] = convert_times_to_text(xml, time_formats)
        content = io.BytesIO()
        with ZipFile(content, "w") as archive:
            for name, part in parts.items():
                archive.writestr(name, part)
        return content.getvalue()

    def get_sheet(self, name: str) -> SheetXml:
        """Return the worksheet called `name`."""
        xml = self._parts[self._part_names_by_sheet[name]].decode(errors="replace")
        return SheetXml(xml, needs_recalculation=self._needs_recalculation)


class SheetXml:
    """One worksheet. Column indices start at 0, and row numbers at 1."""

    def __init__(self, xml: str, *, needs_recalculation: bool) -> None:
        self._xml, self._needs_recalculation = xml, needs_recalculation

    def find_outlying_cells(self) -> list[str]:
        """Return the rightmost and the last cell if their bounding rectangle is too sparse to load."""
        wide_cells = dict[str, str](_WIDE_CELL_REGEX.findall(self._xml))
        if not wide_cells:
            return []
        last_letters = max(wide_cells, key=_to_column_index)
        last_cell_end = max(self._xml.rfind("</c>"), self._xml.rfind(":c>"))
        last_cell_start = max(self._xml.rfind(tag, 0, last_cell_end) for tag in ("<c ", ":c "))
        last_cell = _CELL_REFERENCE_REGEX.search(self._xml, last_cell_start)
        if last_cell is None:
            return []
        area = (_to_column_index(last_letters) + 1) * int(last_cell[2])
        if area - self._xml.count("c>") <= _MAX_EMPTY_CELL_COUNT:
            return []
        return list(dict.fromkeys([last_letters + wide_cells[last_letters], last_cell[1] + last_cell[2]]))

    def iter_merged_ranges(self) -> Iterator[tuple[int, int, int]]:
        """Yield the first column index, first row number and last row number of each merged range."""
        for letters, first_row, last_row in _MERGED_RANGE_REGEX.findall(self._xml):
            yield _to_column_index(letters), int(first_row), int(last_row)

    def iter_hidden_rows(self) -> Iterator[int]:
        """Yield the numbers of the rows hidden by a filter, a collapsed outline or the user."""
        row_number = 0
        for attributes in _ROW_REGEX.findall(self._xml) if "hidden=" in self._xml else ():
            row_number = int(_get_xml_attribute(attributes, "r") or row_number + 1)
            if re.search(rf"\bhidden{_TRUE_ATTRIBUTE_PATTERN}", attributes):
                yield row_number

    def iter_uncalculated_cells(self) -> Iterator[tuple[int, int]]:
        """Yield the column index and row number of each formula with no result or a default result of 0."""
        for cell_match in (
            _FORMULA_CELL_REGEX.finditer(self._xml) if re.search(r"[<:]f[\s>/]", self._xml) else ()
        ):
            value = cell_match["value"]
            is_text_result = _get_xml_attribute(cell_match["cell"], "t") in ("str", "inlineStr")
            if self._needs_recalculation:
                has_result = value not in (None, "", "0")
            else:
                has_result = bool(value) or is_text_result
            if not has_result:
                # An array formula is stored in its first cell, and applies to a range.
                cell_range = _get_xml_attribute(cell_match["formula"], "ref") or _get_xml_attribute(
                    cell_match["cell"], "r"
                )
                corners = re.findall(r"([A-Z]+)\$?(\d+)", cell_range)
                if not corners:
                    raise ValueError("a formula was never calculated")
                (left, _), (right, _) = corners[0], corners[-1]
                for column in range(_to_column_index(left), _to_column_index(right) + 1):
                    yield from ((column, int(row_number)) for _, row_number in corners)


def _truncate_rows(xml: bytes, max_row_count: int) -> bytes:
    """Remove the rows of a worksheet whose number exceeds `max_row_count`."""
    row_number = 0
    for row_match in _ROW_BYTES_REGEX.finditer(xml):
        row_number = int(_get_xml_attribute(row_match[1].decode(), "r") or row_number + 1)
        if row_number > max_row_count and (end_match := _SHEET_DATA_END_REGEX.search(xml, row_match.end())):
            return xml[: row_match.start()] + xml[end_match.start() :]
    return xml


def _get_xml_attribute(attributes: str, name: str) -> str:
    attribute_match = re.search(rf"""\b{name}=["']([^"']*)""", attributes)
    return attribute_match[1] if attribute_match else ""


def _to_column_index(letters: str) -> int:
    """Convert column letters to an index: A is 0, Z is 25 and AA is 26."""
    number = 0
    for letter in letters:
        number = 26 * number + ord(letter) - ord("A") + 1
    return number - 1
