"""The interface through which a kind of audit supplies the content of its report."""

from collections.abc import Iterable, Mapping, Sequence

from evenhand.auditing.reporting.columns import Column, Gap, TableSpec
from evenhand.auditing.reporting.findings import RankedFinding
from evenhand.auditing.reporting.group_tables import AttributeView
from evenhand.auditing.results import AuditResult
from evenhand.messages import Text
from evenhand.report.document import Block


class Topic:
    """One family of statistics. Every method has an empty default.

    The report builds the tables, charts, data sheets and verdicts from the declared columns and gaps, and
    applies suppression. A topic must read group statistics through a `GroupTable`, never from `result`.
    """

    def __init__(self, result: AuditResult) -> None:
        self.result = result

    def get_tables(self, view: AttributeView) -> Sequence[TableSpec]:
        """Return the tables of the whole sample. The first topic's first table is also shown by stratum."""
        return ()

    def get_stratified_tables(self, view: AttributeView) -> Sequence[TableSpec]:
        """Return the tables of the comparison within strata."""
        return ()

    def get_summary_columns(self, view: AttributeView) -> Sequence[Column]:
        """Return the few columns of the summary."""
        return ()

    def get_gaps(self) -> Sequence[Gap]:
        """Return the gaps, to which limits can refer."""
        return ()

    def build_findings(self, view: AttributeView) -> Iterable[RankedFinding]:
        """Return the conclusions on one attribute."""
        return ()

    def build_blocks(self, view: AttributeView) -> Iterable[Block]:
        """Return the tables and charts whose rows are not groups."""
        return ()

    def describe_method(self) -> Mapping[str, Text]:
        """Return the definitions and methods, by heading."""
        return {}
