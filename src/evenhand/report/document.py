"""The format-independent content of a report. Each module of `renderers` writes it in one format."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from evenhand.messages import Text, format_text, iter_values, join_text
from evenhand.report.charts import Chart, IntervalChart, XYChart
from evenhand.report.quantities import Quantity

type Cell = Text | Quantity | None
type Severity = Literal["adverse", "inconclusive", "favorable", "info"]

SEVERITY_LABELS: Mapping[Severity, str] = {
    "adverse": "Needs attention",
    "inconclusive": "Inconclusive",
    "favorable": "No issue found",
    "info": "Note",
}
_SUMMARY_VERDICT_COUNT = 2
_SUMMARY_FINDING_COUNT = 3


@dataclass(frozen=True)
class Finding:
    """A conclusion in whole sentences. A summary shows `headline` and `body`, and omits `detail`."""

    severity: Severity
    headline: Text
    body: Text = ""
    detail: Text = ""

    @property
    def text(self) -> Text:
        """The headline, the body and the detail."""
        return join_text([self.headline, self.body, self.detail])

    @property
    def quantities(self) -> list[Quantity]:
        """The quantities that the finding quotes."""
        return [value for value in iter_values(self.text) if isinstance(value, Quantity)]

    def __str__(self) -> str:
        return format_text(self.text)


@dataclass(frozen=True)
class Table:
    """Rows of cells. The first `label_column_count` columns identify the row."""

    title: Text
    headers: Sequence[Text]
    rows: Sequence[Sequence[Cell]]
    note: Text = ""
    label_column_count: int = 1

    @property
    def quantities(self) -> list[Quantity]:
        """The numeric cells."""
        return [cell for row in self.rows for cell in row if isinstance(cell, Quantity)]

    @property
    def interval_label(self) -> str:
        """The name of the table's intervals, or an empty string if it has none."""
        labels = (
            f"{item.confidence_label} confidence interval" for item in self.quantities if item.has_interval
        )
        return next(labels, "")

    def is_numeric_column(self, index: int) -> bool:
        """Return whether the column at `index` contains a quantity."""
        return any(isinstance(row[index], Quantity) for row in self.rows)


@dataclass(frozen=True)
class Paragraph:
    """Running text."""

    text: Text


@dataclass(frozen=True)
class DefinitionList:
    """Named values. One that is None is printed as a placeholder that the author must complete."""

    items: Mapping[str, Text | None]


@dataclass(frozen=True)
class CodeBlock:
    """Preformatted text, such as a settings file."""

    code: str


@dataclass(frozen=True)
class Section:
    """Blocks under a heading. Top-level sections are listed in the contents."""

    title: Text
    blocks: Sequence[Block]


type Block = Finding | Table | Chart | Paragraph | DefinitionList | CodeBlock | Section

PLACEHOLDER = "[NOT SUPPLIED: fill in before publishing]"


@dataclass(frozen=True, kw_only=True)
class Document:
    """A report: a summary that stands alone, then detail, method, input and glossary.

    Attributes
    ----------
    subtitle : Text
        One sentence on what was analyzed.
    verdicts : sequence of Finding
        One for each limit. Those that are not met are shown first.
    findings : sequence of Finding
        The other conclusions, most important first. The summary shows the first few.
    summary : sequence of Block
        The one table or chart, or few, that the summary and the terminal's first screen show.
    terminal_summary : sequence of Block
        What the terminal shows instead of `summary`, if not empty.
    next_steps : sequence of Text
        What the reader should do.
    suppression_note : Text
        `Suppression.note`.
    method, inputs : mapping
        The methods and assumptions, and the row accounting, each by topic.
    data_tables : sequence of Table
        Tables for further analysis. A workbook has each on its own sheet, named by its title, unrounded.
    sign_off_roles : sequence of str
        Who must sign the report.
    glossary : mapping
        Definitions that replace the shared glossary's.
    suppressed_settings : sequence of str
        The command's settings that would reveal a suppressed result.
    """

    title: Text
    subtitle: Text = ""
    verdicts: Sequence[Finding] = ()
    findings: Sequence[Finding] = ()
    summary: Sequence[Block] = ()
    terminal_summary: Sequence[Block] = ()
    next_steps: Sequence[Text] = ()
    suppression_note: Text = ""
    sections: Sequence[Section] = ()
    method: Mapping[str, Text] = field(default_factory=dict)
    inputs: Mapping[str, Text] = field(default_factory=dict)
    data_tables: Sequence[Table] = ()
    sign_off_roles: Sequence[str] = ()
    glossary: Mapping[str, str] = field(default_factory=dict)
    suppressed_settings: Sequence[str] = ()

    @property
    def sorted_verdicts(self) -> list[Finding]:
        """The verdicts, most severe first."""
        return sorted(self.verdicts, key=lambda verdict: list(SEVERITY_LABELS).index(verdict.severity))

    @property
    def all_findings(self) -> list[Finding]:
        """The verdicts, then the other findings."""
        return [*self.sorted_verdicts, *self.findings]

    @property
    def summary_findings(self) -> list[Finding]:
        """The leading verdicts and findings."""
        return [*self.sorted_verdicts[:_SUMMARY_VERDICT_COUNT], *self.findings[:_SUMMARY_FINDING_COUNT]]

    @property
    def tables(self) -> list[Table]:
        """The tables of the summary and the sections."""
        return [block for block in self.iter_blocks() if isinstance(block, Table)]

    @property
    def charts(self) -> list[Chart]:
        """The charts of the summary and the sections."""
        return [block for block in self.iter_blocks() if isinstance(block, IntervalChart | XYChart)]

    def iter_blocks(self) -> Iterator[Block]:
        """Yield every block of the summary and the sections, depth first."""
        return iter_nested_blocks([*self.summary, *self.sections])


def iter_nested_blocks(blocks: Sequence[Block]) -> Iterator[Block]:
    """Yield `blocks`, each section followed by its content."""
    for block in blocks:
        yield block
        if isinstance(block, Section):
            yield from iter_nested_blocks(block.blocks)
