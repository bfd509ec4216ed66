"""Render a document as plain text for a terminal."""

import re
import textwrap
from collections.abc import Iterable, Sequence

lazy from rich.cells import cell_len

from evenhand.messages import Text, format_count, format_text, join_text
from evenhand.report.document import (
    PLACEHOLDER,
    Block,
    Cell,
    CodeBlock,
    DefinitionList,
    Document,
    Finding,
    Paragraph,
    Section,
    Table,
)
from evenhand.report.quantities import Quantity

LINE_WIDTH = 110
_SUMMARY_FINDING_COUNT = 5
_MIN_HEADER_WIDTH = 12
_COLUMN_SEPARATOR = "  "
_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def render_summary(document: Document) -> str:
    """Render the leading findings and the summary blocks. Verdicts come last, where a log ends."""
    findings: list[Text] = [
        join_text([item.headline, item.body]) for item in document.findings[:_SUMMARY_FINDING_COUNT]
    ]
    if omitted_count := len(document.findings) - len(findings):
        findings.append(f"The full report has {format_count(omitted_count, 'more finding')}.")
    return _join_paragraphs(
        [
            _render_heading(document),
            _render_list("Findings", findings),
            *(_render_block(block, None) for block in document.terminal_summary or document.summary),
            _render_list("Next steps", document.next_steps),
            _render_list("Verdicts", [verdict.text for verdict in document.sorted_verdicts]),
        ]
    )


def render_text(document: Document, max_rows: int | None = None) -> str:
    """Render every table, truncated to `max_rows`, then the method and every finding."""
    method = [t"{topic}: {text}" for topic, text in {**document.method, **document.inputs}.items()]
    return _join_paragraphs(
        [
            _render_heading(document),
            *(_render_block(block, max_rows) for block in [*document.summary, *document.sections]),
            wrap_text(document.suppression_note),
            _render_list("Method", method),
            _render_list("Findings", [finding.text for finding in document.findings]),
            _render_list("Next steps", document.next_steps),
            _render_list("Verdicts", [verdict.text for verdict in document.sorted_verdicts]),
        ]
    )


def render_table(table: Table, max_rows: int | None = None) -> str:
    """Render aligned columns. To fit the width, wrap the headers, and then put intervals below values."""
    rows = table.rows[:max_rows]
    formatted_columns = [[_format_cell(row[index]) for row in rows] for index in range(len(table.headers))]
    for wraps_headers, is_stacked in ((False, False), (True, False), (True, True)):
        columns = [_arrange_column(cells, is_stacked=is_stacked) for cells in formatted_columns]
        headers = [
            _wrap_header(header, cells, wraps_headers)
            for header, cells in zip(table.headers, columns, strict=True)
        ]
        widths = [
            max(map(_measure_width, header + cells), default=0)
            for header, cells in zip(headers, columns, strict=True)
        ]
        if sum(widths) + len(_COLUMN_SEPARATOR) * (len(widths) - 1) <= LINE_WIDTH:
            break
    lines = _join_columns(table, headers, columns)
    if omitted_count := len(table.rows) - len(rows):
        lines.append(f"({format_count(omitted_count, 'more row')})")
    title = join_text([table.title, table.interval_label and f"({table.interval_label}s in parentheses)"])
    return "\n".join(filter(None, [wrap_text(title), *lines, wrap_text(table.note)]))


def wrap_text(text: Text, prefix: str = "") -> str:
    """Wrap `text` at `LINE_WIDTH`, with a hanging indent as wide as `prefix`."""
    indent = " " * len(prefix)
    return textwrap.fill(
        _escape_text(text),
        LINE_WIDTH,
        initial_indent=prefix,
        subsequent_indent=indent,
        break_on_hyphens=False,
    )


def _escape_text(text: Text) -> str:
    """Format `text` with control characters as escape sequences, so that a terminal does not execute them."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], format_text(text))


def _render_heading(document: Document) -> str:
    return wrap_text(join_text([document.title, document.subtitle], ": "))


def _render_list(title: str, items: Sequence[Text]) -> str:
    return "\n".join([title, *(wrap_text(item, "- ") for item in items)]) if items else ""


def _join_paragraphs(paragraphs: Iterable[str]) -> str:
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _render_block(block: Block, max_rows: int | None) -> str:
    match block:
        case Section(title, blocks):
            content = _join_paragraphs(_render_block(child, max_rows) for child in blocks).rstrip()
            return content and f"{wrap_text(title, '== ')}\n\n{content}"
        case Table():
            return render_table(block, max_rows)
        case Finding():
            return wrap_text(block.text, "- ")
        case Paragraph(text):
            return wrap_text(text)
        case DefinitionList(items):
            lines = (t"{name}: {PLACEHOLDER if text is None else text}" for name, text in items.items())
            return "\n".join(wrap_text(line, "- ") for line in lines)
        case CodeBlock(code):
            return "\n".join(map(_escape_text, code.splitlines()))
        case _:
            return ""  # The numbers of a chart are also in a table.


def _format_cell(cell: Cell) -> tuple[str, str]:
    """Return a cell's value, and its interval and remark."""
    if not isinstance(cell, Quantity):
        return _escape_text(cell or ""), ""
    interval = cell.format_interval()
    return cell.format_value(), f"({interval}) {cell.remark}".rstrip() if interval else cell.remark


def _arrange_column(cells: list[tuple[str, str]], *, is_stacked: bool) -> list[str]:
    """Put each cell's annotation below its value, or beside it."""
    if is_stacked:
        return [line for lines in cells for line in lines]
    values, annotations = [value for value, _ in cells], [annotation for _, annotation in cells]
    if not any(annotations):
        return values
    pairs = zip(_pad_cells(values, align_right=True), _pad_cells(annotations, align_right=False), strict=True)
    return [" ".join(pair) for pair in pairs]


def _wrap_header(header: Text, cells: list[str], fits_cells: bool) -> list[str]:
    width = max([_MIN_HEADER_WIDTH, *map(len, cells)]) if fits_cells else LINE_WIDTH
    return textwrap.wrap(_escape_text(header), width, break_long_words=False)


def _join_columns(table: Table, headers: list[list[str]], columns: list[list[str]]) -> list[str]:
    header_height = max(map(len, headers))
    padded_columns = [
        _pad_cells(
            [""] * (header_height - len(header)) + header + cells, align_right=table.is_numeric_column(index)
        )
        for index, (header, cells) in enumerate(zip(headers, columns, strict=True))
    ]
    lines = [_COLUMN_SEPARATOR.join(cells) for cells in zip(*padded_columns, strict=True)]
    lines.insert(header_height, "-" * _measure_width(lines[0]))
    return [line.rstrip() for line in lines if line.strip()]


def _measure_width(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)


def _pad_cells(cells: list[str], *, align_right: bool) -> list[str]:
    widths = list(map(_measure_width, cells))
    max_width = max(widths, default=0)
    paddings = zip(cells, (" " * (max_width - width) for width in widths), strict=True)
    return [padding + cell if align_right else cell + padding for cell, padding in paddings]
