"""Assembling the document of any audit from its topics."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate

from evenhand.auditing.reporting import accounting, blocks, disclosure
from evenhand.auditing.reporting.data_tables import LazyTables, build_data_tables
from evenhand.auditing.reporting.findings import FINDING_ORDER, sort_findings
from evenhand.auditing.reporting.group_tables import AttributeView
from evenhand.auditing.reporting.overview import Detail, build_overview
from evenhand.auditing.reporting.redaction import Redaction, get_stage_results, plan_redactions
from evenhand.auditing.reporting.topics.adjustment import build_factor_caveats
from evenhand.auditing.reporting.topics.selection import select_topics
from evenhand.auditing.reporting.verdicts import LIMIT_HEADERS, LimitView
from evenhand.auditing.results import AuditResult
from evenhand.messages import Text, format_text, join_series, join_text
from evenhand.report.charts import Chart, IntervalChart, XYChart
from evenhand.report.document import Block, Document, Finding, Section, Table
from evenhand.report.suppression import describe_masking

_TITLES = {
    "decision": "Audit of decisions",
    "amount": "Audit of amounts",
    "score": "Audit of scores",
    "class": "Audit of classes",
}
_MAX_NEXT_STEP_COUNT = 2
_TERMINAL_ROW_COUNT = 12
_TERMINAL_FINDINGS_LENGTH = 1100  # in characters; further findings are shown as headlines
_MAX_FUNNEL_ROW_COUNT = 50
_SUMMARY_ROW_COUNT = 14


class DocumentBuilder:
    """The content of one audit's report, without the results of groups of fewer than `min_cell` people.

    `masking` lists the groups that `result` already omits.
    """

    def __init__(
        self,
        result: AuditResult,
        title: str | None,
        min_cell: int,
        fields: Mapping[str, str],
        masking: Redaction,
    ) -> None:
        self._result, self._disclosure_fields = result, fields
        default_title = "Audit of a funnel" if result.stages else _TITLES[result.kind]
        self.title = title or (
            "Summary of a bias audit under Local Law 144" if result.standard else default_title
        )
        self._redactions = plan_redactions(result, min_cell, masking)
        self._views = [
            AttributeView(name, stage_result, self._redactions[stage], stage)
            for stage, stage_result in get_stage_results(result).items()
            for name in stage_result.attributes
        ]
        self._overall_views = [view for view in self._views if view.stage is None]
        self._topics = select_topics(result, self._overall_views)
        self._gaps = [gap for topic in self._topics for gap in topic.get_gaps()]

    def build_verdicts(self) -> list[Finding]:
        """Build the conclusion on each limit."""
        return [limit.build_finding() for limit in self._limits]

    def build_conclusions(self) -> Document:
        """Build the verdicts, the findings and the next steps, without any table."""
        result = self._result
        ranked_findings = sort_findings(
            [
                (view, finding)
                for view in self._views
                for topic in self._topics
                for finding in topic.build_findings(view)
            ]
        )
        limit_steps = [step for limit in self._limits for step in limit.next_steps]
        finding_steps = [step for item in ranked_findings for step in item.next_steps]
        steps = [*limit_steps[:1], *finding_steps[:1], *limit_steps, *finding_steps]
        return Document(
            title=self.title,
            subtitle=accounting.describe_scope(result, self._views),
            verdicts=self.build_verdicts(),
            findings=[
                *(item.finding for item in ranked_findings),
                *build_factor_caveats(result),
                *accounting.build_caveats(result),
            ],
            next_steps=list({format_text(step): step for step in steps}.values())[:_MAX_NEXT_STEP_COUNT],
            suppression_note=self._describe_suppression(),
        )

    def build_terminal_summary(self) -> Document:
        """Build what one screen of a terminal shows."""
        document = self.build_conclusions()
        summary: list[Block]
        if self._result.standard:
            summary = [self._build_disclosure_fields(), *self._required_tables[0]]
        else:
            detail: Detail = "remarks" if self._result.stages else "intervals"
            summary = [build_overview(self._views, self._topics, _TERMINAL_ROW_COUNT, detail=detail)]
        # A terminal prints each verdict with its remedies.
        remedies = {format_text(step) for limit in self._limits for step in limit.next_steps}
        next_steps = [step for step in document.next_steps if format_text(step) not in remedies]
        return replace(
            document, findings=_shorten_findings(document.findings), summary=summary, next_steps=next_steps
        )

    def build_report(self) -> Document:
        """Build the whole report."""
        result, document = self._result, self.build_conclusions()
        overview = build_overview(self._views, self._topics, _SUMMARY_ROW_COUNT, detail=None)
        method = disclosure.describe_standard(result) if result.standard else {}
        for topic in self._topics:
            method |= topic.describe_method()
        return replace(
            document,
            summary=[overview] if overview.rows else [],
            sections=list(self._iter_sections()),
            method=method | {"Order of findings": FINDING_ORDER} | accounting.describe_design(result),
            inputs=accounting.describe_inputs(result),
            data_tables=LazyTables(self._build_data_tables),
            sign_off_roles=disclosure.SIGN_OFF_ROLES if result.standard else (),
        )

    def build_charts(self, attribute: str | None) -> list[Chart]:
        """Build the charts of `attribute`, or of every single attribute, at each stage."""
        charts: list[Chart] = []
        for view in self._views:
            if view.name == attribute or (attribute is None and not view.is_intersection):
                for table, spec in blocks.iter_table_specs(view, self._topics):
                    charts += blocks.build_charts(view, table, spec.charted)
                topic_blocks = (block for topic in self._topics for block in topic.build_blocks(view))
                charts += [block for block in topic_blocks if isinstance(block, IntervalChart | XYChart)]
        return charts

    @property
    def has_small_groups(self) -> bool:
        """Whether a group of the whole sample has fewer than `min_cell` people."""
        return any(view.unadjusted.get_protected_rows(uses_outcomes=False) for view in self._views)

    @cached_property
    def _limits(self) -> list[LimitView]:
        views = {(view.stage, view.name): view for view in self._views}
        gaps = {gap.key: gap for gap in self._gaps}
        return [
            LimitView(limit, views[limit.stage or None, limit.attribute], gaps)
            for limit in self._result.limits
        ]

    @cached_property
    def _required_tables(self) -> tuple[list[Table], Table]:
        return disclosure.build_required_tables(self._result)

    def _build_limit_table(self) -> Table:
        rows = [row for limit in self._limits for row in limit.build_rows()]
        return Table("Limits", LIMIT_HEADERS, rows, label_column_count=2)

    def _build_data_tables(self) -> list[Table]:
        tables = [self._required_tables[1]] if self._result.standard else []
        tables += build_data_tables(self._views, self._topics)
        return [*tables, self._build_limit_table()] if self._limits else tables

    def _build_disclosure_fields(self) -> Section:
        return Section("The audit", [disclosure.build_field_list(self._result, self._disclosure_fields)])

    def _describe_suppression(self) -> Text:
        note = next(filter(None, (redaction.outcomes.note for redaction in self._redactions.values())), "")
        if (redaction := self._views[0].redaction).masked_row_count:
            note = join_text([describe_masking(redaction.results.min_cell), note])
        if names := sorted(
            set[str]().union(*(item.solvable_attributes for item in self._redactions.values()))
        ):
            note = (
                t"{note} That includes the stratified comparison by {join_series(names)}, so the results "
                t"shown for it are not stratified."
            )
        exception = (
            "The exception is the tables that Local Law 144 requires: they give every category's rate, so "
            "the decisions of a very small category can be read from them."
        )
        return join_text([note, exception]) if self._result.standard and self.has_small_groups else note

    def _iter_sections(self) -> Iterator[Section]:
        def build_blocks(views: Sequence[AttributeView]) -> list[Block]:
            return [block for view in views for block in blocks.build_attribute_blocks(view, self._topics)]

        if self._result.standard:
            yield Section(
                "Results that the law requires", [self._build_disclosure_fields(), *self._required_tables[0]]
            )
        if self._limits:
            yield Section("Verdicts on limits", [replace(self._build_limit_table(), title="")])
        if self._result.stages:
            overview = build_overview(self._views, self._topics, _MAX_FUNNEL_ROW_COUNT, detail="remarks")
            yield Section("All stages", [overview])
            for stage in [None, *self._result.stages]:
                title = "Start to end" if stage is None else t"Stage: {stage}"
                yield Section(
                    title,
                    build_blocks(
                        [view for view in self._views if view.stage == stage and not view.is_intersection]
                    ),
                )
        else:
            yield from (
                Section(t"By {view.label}", build_blocks([view]))
                for view in self._views
                if not view.is_intersection
            )
        yield Section("Intersections", build_blocks([view for view in self._views if view.is_intersection]))
        stratified_views = [view for view in self._overall_views if not view.is_intersection and view.strata]
        yield Section(
            "Each stratum", [blocks.build_strata_table(view, self._topics[0]) for view in stratified_views]
        )
        gap_table = blocks.build_gap_table(self._views, self._gaps)
        yield Section("Gaps between groups", [replace(gap_table, title="")] if gap_table.rows else [])
        yield Section("Excluded rows", [accounting.describe_exclusions(self._views)])


def _shorten_findings(findings: Sequence[Finding]) -> list[Finding]:
    """Reduce the findings that do not fit on a terminal's screen to their headlines."""
    lengths = accumulate(len(format_text(t"{finding.headline} {finding.body}")) for finding in findings)
    return [
        finding if index == 0 or length <= _TERMINAL_FINDINGS_LENGTH else replace(finding, body="")
        for index, (finding, length) in enumerate(zip(findings, lengths, strict=True))
    ]
