"""The report on a fitted policy, for those who review and approve it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from evenhand.messages import Text, join_series, join_text
from evenhand.policy.reporting import feature_effects, group_effects, limits
from evenhand.policy.reporting.performance import PerformanceView
from evenhand.policy.reporting.policy_view import PolicyView
from evenhand.policy.reporting.redaction import RedactedSummary
from evenhand.policy.reporting.rule_blocks import build_rule_blocks, describe_score
from evenhand.policy.reporting.settings import describe_inputs, describe_method, describe_settings
from evenhand.report.document import Block, DefinitionList, Document, Finding, Paragraph, Section
from evenhand.report.records import Record, Records
from evenhand.report.renderers.text import render_summary
from evenhand.report.result import ReportOptions, Result
from evenhand.report.suppression import TOTAL

DEFAULT_TITLE = "Decision policy"
_SIGN_OFF_ROLES = ("Model owner", "Independent reviewer", "Approver")
# Releases up to 0.2.0 stored a strong proxy as a note instead of in the certificate.
_LEGACY_PROXY_NOTE_PREFIX = "It reads a strong proxy"
# Their notes also named options in parentheses, as in "(lottery=True, --lottery)".
_LEGACY_OPTION_SYNTAX = re.compile(r" \([^()]*--[a-z][^()]*\)")
_RECORD_COLUMNS: dict[str, type] = {
    "attribute": str,
    "group": str,
    "rows": int,
    "statistic": str,
    "before": float,
    "after": float,
}


@dataclass(frozen=True, repr=False)
class PolicyReport(Result):
    """A policy's limits, rule and effect, in every output format.

    Parameters
    ----------
    policy : Policy
        The policy to describe.
    options : ReportOptions, optional
        The title and the suppression threshold.
    """

    policy: PolicyView
    options: ReportOptions = field(default_factory=ReportOptions)

    @property
    def kind(self) -> str:
        """The kind of result, which is "policy_report"."""
        return "policy_report"

    def build_document(self, *, suppress: bool = True) -> Document:
        """Build the content of the report.

        Parameters
        ----------
        suppress : bool, default=True
            Whether to suppress the results of small groups.

        Returns
        -------
        Document
        """
        policy, certificate, summary = self.policy, self.policy.certificate, self.policy.fit_summary
        min_cell = self.options.min_cell if suppress else 0
        cells = None if summary is None else RedactedSummary.from_summary(summary, min_cell)
        rows = [
            limits.LimitRow(
                finding,
                certificate.confidence,
                bool(cells and cells.is_limit_suppressed(finding)),
                bool(cells and cells.is_unknown_group_suppressed(finding)),
            )
            for finding in (() if certificate.lapsed else certificate.findings)
        ]
        gaps_before = (summary.gaps_before if summary else None) or {}
        # Notes are free text, and may quote overall results.
        shows_notes = cells is None or not cells.outcome_suppression.is_suppressed(TOTAL)
        headline = certificate.format_headline(compare_sample=not any(row.is_suppressed for row in rows))
        document = Document(
            title=self.options.title or DEFAULT_TITLE,
            subtitle=join_text([headline, policy.build_attribute_use_text()]),
            verdicts=limits.build_verdicts(certificate, rows),
            findings=[*self._build_proxy_findings(), *limits.build_coverage_findings(rows)],
            next_steps=[*limits.list_remedies(certificate, rows), *self._list_review_steps()],
            sections=[
                Section("Limits", limits.build_limit_blocks(rows, gaps_before) if rows else []),
                Section("Rule", self._build_rule_blocks(shows_notes=shows_notes)),
                Section("Fit settings", [DefinitionList(describe_settings(policy))]),
            ],
            method=describe_method(policy),
            sign_off_roles=_SIGN_OFF_ROLES,
        )
        return self._add_effects(document, cells) if cells else document

    def summary(self) -> str:
        """Return the leading findings, the gaps, the rule and the verdicts, as `print(policy)` shows them.

        Returns
        -------
        str
        """
        document = self.build_document(suppress=False)
        notes = [*limits.list_assumptions(self.policy.certificate)]
        notes += [t"{topic}: {text}" for topic, text in document.inputs.items()]
        blocks = [*document.terminal_summary, *self._build_rule_blocks(shows_notes=True)]
        if notes:
            blocks.append(Section("Input and assumptions", list(map(Paragraph, notes))))
        title = f"Policy by {self.policy.method.replace('_', ' ')}."
        heading = join_text([title, document.subtitle])
        return render_summary(replace(document, title=heading, subtitle="", terminal_summary=blocks))

    def _add_effects(self, document: Document, cells: RedactedSummary) -> Document:
        """Add the findings and the sections that describe the development sample."""
        limit_findings, performance = self.policy.certificate.findings, PerformanceView(cells)
        limited_metrics = [name for finding in limit_findings for name in finding.measures]
        gap_findings = list(group_effects.iter_gap_findings(cells, limited_metrics))
        feature_views = feature_effects.build_feature_views(cells)
        warnings = [
            *document.findings,
            *feature_effects.build_reversal_findings(feature_views),
            *group_effects.build_widening_findings(cells),
            *feature_effects.build_code_findings(feature_views),
        ]
        gap_table = group_effects.build_gap_table(cells, cells.statistic_names)
        summary_names = group_effects.select_summary_statistics(cells, limited_metrics)
        is_abridged = len(summary_names) < len(cells.statistic_names)
        limit_section, *other_sections = document.sections
        return replace(
            document,
            findings=[
                *(finding for finding in warnings if finding.severity != "info"),
                *gap_findings[:1],
                *performance.iter_findings(),
                *gap_findings[1:],
                *(finding for finding in warnings if finding.severity == "info"),
            ],
            summary=[group_effects.build_gap_table(cells, summary_names)] if is_abridged else [gap_table],
            terminal_summary=[gap_table],
            suppression_note=cells.outcome_suppression.note,
            sections=[
                limit_section,
                Section("Gaps in every metric", [gap_table] if is_abridged else []),
                Section("Overall effect", list(performance.iter_blocks())),
                *group_effects.iter_group_sections(cells),
                feature_effects.build_feature_section(feature_views),
                Section("Cost of other limits", list(performance.iter_curve_blocks(limit_findings))),
                *other_sections,
            ],
            inputs=describe_inputs(cells.summary),
        )

    def _build_proxy_findings(self) -> list[Finding]:
        legacy_notes = [note for note in self.policy.notes if note.startswith(_LEGACY_PROXY_NOTE_PREFIX)]
        if legacy_notes and not self.policy.certificate.proxies:
            return [Finding("adverse", "The rule uses a strong proxy.", join_text(legacy_notes))]
        return limits.build_proxy_findings(self.policy.certificate.proxies)

    def _list_review_steps(self) -> list[Text]:
        policy = self.policy
        steps: list[Text] = []
        if policy.reads_attributes:
            steps.append("Obtain legal review before use: the rule treats people differently by group.")
        if proxies := policy.certificate.proxies:
            names = join_series(dict.fromkeys(name for proxy in proxies for name in proxy.features))
            steps.append(t"Obtain legal review of the proxy ({names}), or fit again without it.")
        if policy.certified:
            steps.append("After deployment, monitor the policy's results on new data.")
        return steps

    def _build_rule_blocks(self, *, shows_notes: bool) -> list[Block]:
        policy = self.policy
        introduction = [
            describe_score(policy.procedure.score),
            policy.rule.describe_output(adverse=policy.adverse),
        ]
        notes = [
            _LEGACY_OPTION_SYNTAX.sub("", note)
            for note in policy.notes
            if not note.startswith(_LEGACY_PROXY_NOTE_PREFIX)
        ]
        if notes and not shows_notes:
            notes = ["The notes on the fit are suppressed. The policy file contains them."]
        return [
            Paragraph(join_text(introduction)),
            *build_rule_blocks(policy.rule),
            *limits.build_proxy_blocks(policy.certificate.proxies),
            *map(Paragraph, notes),
            Paragraph(f"Rule checksum: {policy.digest}"),
        ]

    def _serialize_fields(self) -> Mapping[str, object]:
        stored = self.policy.to_dict()
        fields = {
            key: stored[key] for key in ("method", "digest", "reads_attributes", "certificate", "notes")
        }
        return {"format": 1, **fields, "summary": stored["summary"] or stored.get("value_summary")}

    def _build_records(self) -> Records:
        summary = self.policy.fit_summary
        tables = summary.attributes | summary.intersections if summary else {}
        rows: list[Record] = [
            {
                "attribute": attribute,
                "group": group.group,
                "rows": group.rows,
                "statistic": name,
                "before": (group.before or {}).get(name),
                "after": value,
            }
            for attribute, groups in tables.items()
            for group in groups
            for name, value in group.after.items()
        ]
        return Records(rows, _RECORD_COLUMNS, ["attribute", "statistic"])
