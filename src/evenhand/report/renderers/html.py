"""Render a document as one HTML file that needs no network and no JavaScript."""

import re
import unicodedata
from collections.abc import Mapping
from functools import cache
from itertools import groupby

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from evenhand.messages import (
    Text,
    format_as_setting,
    format_part,
    format_text,
    iter_parts,
    use_parameter_formatter,
)
from evenhand.report.charts import SERIES_COLORS, IntervalChart, Scale, Series
from evenhand.report.document import PLACEHOLDER, SEVERITY_LABELS, Cell, Document, Table
from evenhand.report.layout import build_metadata, build_sections
from evenhand.report.quantities import Quantity

_MARKER_PATHS = (
    "M-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0",
    "M0-5.5 5.5 0 0 5.5-5.5 0z",
    "M-3.5-3.5h7v7h-7z",
    "M0-5 5 4H-5z",
    "M0 5 5-4H-5z",
    "M-1.5-5h3v3.5H5v3H1.5V5h-3V1.5H-5v-3h3.5z",
    "M-5 0 4-5V5z",
    "M5 0-4-5V5z",
)
_SPECIAL_CHARACTERS = re.compile("[&<>\"']")


def render_html(document: Document, source: Mapping[str, str], settings: str) -> str:
    """Render `document` with the input's provenance in `source` and the command's TOML in `settings`."""
    with use_parameter_formatter(format_as_setting):
        return (
            _create_environment()
            .get_template("report.html")
            .render(
                document=document,
                metadata=build_metadata(document, source),
                sections=build_sections(document, source, settings),
            )
        )


def render_iframe(html: str, title: str) -> str:
    """Embed `html` in a frame, so that its styles and those of a notebook do not affect each other."""
    style = "width:100%;height:44rem;border:1px solid #d5d9df;resize:vertical"
    return f'<iframe sandbox title="{escape(title)}" style="{style}" srcdoc="{escape(html)}"></iframe>'


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("evenhand.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"plain": format_text, "path": _render_path}
    environment.filters["markup"] = lambda text: Markup(_render_text(text))
    environment.filters["type_name"] = lambda block: type(block).__name__
    environment.filters |= {"rows": _render_rows, "column_class": _get_column_class}
    environment.filters["interval_rows"] = _render_interval_rows
    environment.globals |= {
        "render_marker": lambda *arguments: Markup(_render_marker(*arguments)),
        "severity_labels": SEVERITY_LABELS,
        "placeholder": PLACEHOLDER,
        "colors": SERIES_COLORS,
    }
    return environment


def _escape_html(text: str) -> str:
    """Escape `text`. Most cells need no escaping, and are not converted to `Markup`, which is slow."""
    return str(escape(text)) if _SPECIAL_CHARACTERS.search(text) else text


def _render_text(text: Text) -> str:
    """Escape `text`, and isolate each value that contains right-to-left letters.

    Without isolation, the Unicode bidirectional algorithm (UAX 9) lets such a value reorder its neighbors.
    """
    if (formatted_text := format_text(text)).isascii():
        return _escape_html(formatted_text)
    parts = map(format_part, iter_parts(text))
    return "".join(
        f"<bdi>{_escape_html(part)}</bdi>" if _is_right_to_left(part) else _escape_html(part)
        for part in parts
    )


def _get_column_class(table: Table, index: int) -> str:
    return "number" if table.is_numeric_column(index) else "text"


def _render_rows(table: Table) -> Markup:
    """Render a table's body. A macro call for each cell would dominate the time for large tables."""
    tags = []
    for index, header in enumerate(table.headers):
        css_class = _get_column_class(table, index)
        if index < table.label_column_count:
            tags.append((f'<th scope="row" class="{css_class}">', "</th>"))
        else:
            label = _escape_html(format_text(header))
            tags.append((f'<td class="{css_class}" data-label="{label}">', "</td>"))
    rows = (
        "".join([f"{start}{_render_cell(cell)}{end}" for (start, end), cell in zip(tags, row, strict=True)])
        for row in table.rows
    )
    return Markup("\n".join(f"<tr>{row}</tr>" for row in rows))


def _render_cell(cell: Cell) -> str:
    if not isinstance(cell, Quantity):
        return _render_text(cell) if cell else ""
    html = _escape_html(cell.format_value())
    if cell.has_interval:
        html += f' <span class="interval">{_escape_html(cell.format_interval())}</span>'
    return html + _render_remark(cell)


def _render_remark(quantity: Quantity) -> str:
    return f' <span class="remark">{_escape_html(quantity.remark)}</span>' if quantity.remark else ""


def _render_marker(x: float, y: float, index: int, scale: float = 1) -> str:
    path = _MARKER_PATHS[index % len(_MARKER_PATHS)]
    return f'<svg x="{x}%" y="{y}%"><path d="{path}" transform="scale({scale})"/></svg>'


def _render_interval_rows(chart: IntervalChart, scale: Scale, background: Markup) -> Markup:
    """Render each row's label, its marks in front of `background`, and its value."""
    lines = []
    for label, quantity in chart.rows:
        style_index, marks = int(bool(quantity.remark)), str(background)
        if quantity.has_interval:
            low, high = map(scale.to_percent, scale.clip_interval(quantity))
            marks += f'<line class="bar" x1="{low}%" x2="{high}%" y1="50%" y2="50%"/>'
        if quantity.value is not None:
            marks += _render_marker(scale.to_percent(quantity.value), 50, style_index)
        lines += [
            f"<span>{_render_text(label)}</span>",
            f'<svg aria-hidden="true" color="{SERIES_COLORS[style_index]}">{marks}</svg>',
            f'<span class="number">{_escape_html(quantity.format_value())}{_render_remark(quantity)}</span>',
        ]
    return Markup("\n".join(lines))


def _is_right_to_left(text: str) -> bool:
    return not text.isascii() and any(unicodedata.bidirectional(letter) in ("R", "AL") for letter in text)


def _render_path(series: Series, x_scale: Scale, y_scale: Scale) -> str:
    """Return the SVG path of a line, in percent of the plot area."""
    coordinates = (
        None if y.value is None else f"{x_scale.to_percent(x)} {100 - y_scale.to_percent(y.value):g}"
        for x, y in series.points
    )
    segments = (points for has_value, points in groupby(coordinates, bool) if has_value)
    return "".join("M" + "L".join(map(str, points)) for points in segments)
