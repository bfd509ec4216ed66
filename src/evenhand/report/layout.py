"""The sections that every published report has, whatever its kind and format."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from hashlib import sha256

from evenhand.messages import Text, format_text
from evenhand.report.document import (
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
)
from evenhand.report.glossary import select_glossary
from evenhand.report.quantities import Quantity
from evenhand.version import __version__

CHECKSUM_KEY = "SHA-256"
_GLOSSARY_ROW_COUNT = 20  # the rows of each table that are searched for terms
_SETTINGS_INSTRUCTIONS = (
    "To repeat this report, save these lines as settings.toml beside the files that they name, and run the "
    "command in the first line."
)
_RESULTS_CHECKSUM_LABEL = "Results checksum"
_RESULTS_CHECKSUM_NOTE = (
    "No input file was named, so the checksum at the top identifies the counts and estimates that this "
    "report prints. It is not a checksum of the individual rows."
)


def build_metadata(document: Document, source: Mapping[str, str]) -> dict[str, str]:
    """Return the date, the version and the checksum that head a report."""
    metadata = {"Date": date.today().isoformat(), "Version": f"evenhand {__version__}"}
    if CHECKSUM_KEY in source:
        return metadata | {"Input checksum": source[CHECKSUM_KEY]}
    return metadata | {_RESULTS_CHECKSUM_LABEL: compute_results_checksum(document)}


def compute_results_checksum(document: Document) -> str:
    """Return the SHA-256 of the subtitle, the row accounting and the tables of `document`, as printed.

    Suppressed and unrounded values are omitted, since a reader could recover them by hashing each candidate.
    """
    rows: list[Sequence[Cell]] = [[document.subtitle, *document.inputs.values()]]
    rows += [row for table in document.tables for row in (table.headers, *table.rows)]
    content = [list(map(_format_cell, row)) for row in rows]
    return sha256(json.dumps(content).encode()).hexdigest()


def build_sections(document: Document, source: Mapping[str, str], settings: str) -> list[Section]:
    """Return everything that follows the summary, in order."""
    findings = document.all_findings
    is_summary_complete = len(findings) == len(document.summary_findings) and not any(
        finding.detail for finding in findings
    )
    inputs: dict[str, Text] = {**source, **document.inputs}
    if CHECKSUM_KEY not in source:
        inputs[_RESULTS_CHECKSUM_LABEL] = _RESULTS_CHECKSUM_NOTE
    for name in document.suppressed_settings:
        settings = re.sub(rf"(?m)^{re.escape(name)} = .*", f"# {name} is suppressed", settings)
    sections = [
        Section("All findings", [] if is_summary_complete else findings),
        *document.sections,
        Section("Method", [DefinitionList(document.method)] if document.method else []),
        Section("Input", [DefinitionList(inputs)]),
        Section("Settings", [Paragraph(_SETTINGS_INSTRUCTIONS), CodeBlock(settings)] if settings else []),
    ]
    glossary = select_glossary(" | ".join(map(format_text, set(_iter_document_text(document)))))
    glossary = {term: document.glossary.get(term, definition) for term, definition in glossary.items()}
    sections.append(Section("Glossary", [DefinitionList(glossary)] if glossary else []))
    if document.sign_off_roles:
        rows = [[role, None, None, None] for role in document.sign_off_roles]
        sections.append(Section("Sign-off", [Table("", ["Role", "Name", "Signature", "Date"], rows)]))
    return [section for section in sections if section.blocks]


def _format_cell(cell: Cell) -> str:
    return cell.format_value() if isinstance(cell, Quantity) else format_text(cell or "")


def _get_cell_text(cell: Cell) -> Text | None:
    if not isinstance(cell, Quantity):
        return cell
    return cell.format_value() if cell.is_suppressed else cell.remark


def _iter_document_text(document: Document) -> Iterator[Text]:
    """Yield the text in which a glossary term can occur."""
    yield from (document.title, document.subtitle, document.suppression_note, *document.next_steps)
    yield "checksum"  # in the metadata of every report
    blocks: list[Block] = [*document.all_findings, *document.iter_blocks()]
    blocks += [DefinitionList(document.method), DefinitionList(document.inputs)]
    for block in blocks:
        yield from _iter_block_text(block)


def _iter_block_text(block: Block) -> Iterator[Text]:
    match block:
        case Finding():
            yield from (SEVERITY_LABELS[block.severity], block.headline, block.body, block.detail)
        case Table():
            yield from (block.title, block.note, block.interval_label, *block.headers)
            for row in block.rows[:_GLOSSARY_ROW_COUNT]:
                yield from filter(None, map(_get_cell_text, row))
        case DefinitionList(items):
            yield from filter(None, (*items, *items.values()))
        case Section(text) | Paragraph(text) | CodeBlock(text):
            yield text
        case _:
            yield from (block.title, block.note)
