"""A certificate as findings, tables and text."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Protocol

from evenhand.aggregation.cell_statistics import SamplingUnit
from evenhand.messages import (
    Parameter,
    Text,
    format_count,
    format_percentage_points,
    format_text,
    join_series,
    join_text,
)
from evenhand.policy.limit_findings import (
    LimitFinding,
    ShortGroup,
    StrongProxy,
    format_rate_names,
    is_limit_exceeded,
)
from evenhand.report.charts import IntervalChart, IntervalRow, ReferenceLine
from evenhand.report.document import Block, Cell, Finding, Severity, Table
from evenhand.report.quantities import PERCENT, POINTS, RATIO, SUPPRESSED, Quantity
from evenhand.stats.assumptions import (
    LINEAR_ASSUMPTION,
    UNKNOWN_GROUP_ASSUMPTION,
    UNKNOWN_GROUP_CLAUSE,
    WEIGHTED_ASSUMPTION,
    ProxyEstimator,
    list_stated_assumptions,
)
from evenhand.stats.blocker_messages import describe_blocker, get_remedy

_MAX_LISTED_GROUPS = 10
_MIN_COVERAGE_FOR_MERGING = 0.9
_SUPPRESSED_UNKNOWN_GROUP_ASSUMPTION = f"This result may assume that {UNKNOWN_GROUP_CLAUSE}."
_MEASURE_SCOPES = {"any_cutoff": " at every threshold", "class_share": " in every class"}
_SAMPLING_ASSUMPTIONS: dict[str, Text] = {
    "row": t"Each row is assumed to be a different person. If people repeat, identify them with "
    t"{Parameter('person')}.",
    "person": "Rates are proportions of rows. Confidence bounds count rows with the same id as one person.",
    "person in a batch": "Nobody is assumed to be in more than one of the tallies that were added.",
}


class CertificateView(Protocol):
    """The fields of `Certificate`, which imports this module to describe itself."""

    @property
    def confidence(self) -> float | None: ...
    @property
    def findings(self) -> tuple[LimitFinding, ...]: ...
    @property
    def unit(self) -> SamplingUnit: ...
    @property
    def lapsed(self) -> bool: ...
    @property
    def outcomes_missing_at_random(self) -> bool: ...
    @property
    def probabilities(self) -> Mapping[str, ProxyEstimator]: ...
    @property
    def assumptions(self) -> Mapping[str, str | bool]: ...
    @property
    def proxies(self) -> tuple[StrongProxy, ...]: ...


@dataclass(frozen=True)
class LimitRow:
    """One limit of a certificate, with the quantities that a report may quote.

    Attributes
    ----------
    is_suppressed : bool
        Whether a group that the limit compares is suppressed.
    is_unknown_group_suppressed : bool
        Whether people of unknown group are suppressed. The bound depends on their results in any case.
    """

    finding: LimitFinding
    confidence: float | None
    is_suppressed: bool = False
    is_unknown_group_suppressed: bool = False

    @property
    def value(self) -> Quantity:
        """The gap or the ratio in the development sample."""
        return self.to_quantity(self.finding.value if self.finding.measured else None)

    @property
    def bound(self) -> Quantity:
        """The confidence bound in the population. A vacuous bound is undefined."""
        finding = self.finding
        if self.is_unknown_group_suppressed and finding.bound is not None:
            return SUPPRESSED
        is_vacuous = finding.bound == (1 if finding.kind == "gap" else 0) and not finding.certified
        return self.to_quantity(None if is_vacuous else finding.bound)

    @property
    def is_violated(self) -> bool:
        """Whether the report shows that the limit is not met in the development sample."""
        finding = self.finding
        return finding.measured and not (self.is_suppressed or finding.is_satisfied_in_sample)

    @property
    def status(self) -> str:
        """The conclusion in a few words."""
        finding = self.finding
        if finding.certified:
            return "Certified"
        if self.is_violated:
            return "Not shown to be met" if finding.missing_outcomes else "Not met"
        if not finding.measured:
            return "Not measured"
        if finding.bound is not None:
            return "Not certified"
        return "Suppressed" if self.is_suppressed else "Met in the development sample"

    def to_quantity(self, value: float | None) -> Quantity:
        """Convert a gap or a ratio of this limit's groups, unless they are suppressed."""
        unit = POINTS if self.finding.kind == "gap" else RATIO
        return SUPPRESSED if self.is_suppressed else Quantity(value, unit.with_boundary(self.finding.limit))


def describe_attribute(finding: LimitFinding) -> Text:
    """Return the attribute's name, or a phrase such as "combinations of sex and race"."""
    if len(finding.components) < 2:
        return t"{finding.attribute}"
    return t"combinations of {join_series(finding.components)}"


def describe_limit(finding: LimitFinding) -> Text:
    """Return a phrase such as "selection rate gap of at most 5 percentage points"."""
    return t"{_describe_statistic(finding)} of {_describe_requirement(finding)}"


def build_verdict(row: LimitRow, certificate: CertificateView | None = None) -> Finding:
    """State whether one limit holds. If it does not, state why; if it does, state the assumptions made."""
    finding = row.finding
    severity: Severity = "favorable" if finding.certified else "inconclusive"
    if is_limit_exceeded(finding) and not row.is_suppressed:
        severity = "adverse"
    status = "not certified" if row.status == "Suppressed" else row.status.lower()
    headline = t"The limit on {describe_attribute(finding)} is {status}."
    requirement = t"The {_describe_statistic(finding)} must be {_describe_requirement(finding)}."
    body = [requirement, *_iter_statistics(row), *_iter_causes(row)]
    body.append(_describe_unknown_group_rule(row, certificate.assumptions if certificate else {}))
    if certificate and (finding.certified or finding.covered):
        body.append(describe_stated_assumptions(certificate))
    return Finding(severity, headline, join_text(body), join_text(_iter_missing_data_notes(finding)))


def build_verdicts(certificate: CertificateView, rows: Sequence[LimitRow]) -> list[Finding]:
    """State the conclusion on each limit. One that needs no certificate is listed only if it is violated."""
    if certificate.lapsed:
        body = "The edited rule's gaps and accuracy are unknown, so this report shows neither."
        return [Finding("adverse", "The certificate has lapsed.", body)]
    return [build_verdict(row, certificate) for row in rows if row.finding.required or row.is_violated]


def build_coverage_findings(rows: Sequence[LimitRow]) -> list[Finding]:
    """Name the groups that the limits do not cover, in at most one finding."""
    sentences = [sentence for row in rows if row.finding.required for sentence in _iter_uncovered_groups(row)]
    details = [
        sentence for row in rows if not row.finding.required for sentence in _iter_uncovered_groups(row)
    ]
    if not sentences and not details:
        return []
    headline = "The limits do not cover every group."
    if not sentences:
        return [
            Finding("info", "The limits do not cover every intersection of groups.", "", join_text(details))
        ]
    return [Finding("inconclusive", headline, join_text(sentences), join_text(details))]


def build_proxy_findings(proxies: Sequence[StrongProxy]) -> list[Finding]:
    """Name the strong proxies, in at most one finding."""
    if not proxies:
        return []
    attributes = join_series(dict.fromkeys(proxy.attribute for proxy in proxies))
    sentences = [
        t"The {'feature' if len(proxy.features) == 1 else 'sum of the points for'} "
        t"{join_series(t'"{name}"' for name in proxy.features)} predicts {proxy.attribute} with a balanced "
        t"accuracy of {Quantity(proxy.strength, PERCENT)}."
        for proxy in proxies
    ]
    body = join_text([*sentences, "Random guessing gives 50%."])
    return [Finding("adverse", t"The rule uses a strong proxy for {attributes}.", body)]


def build_proxy_blocks(proxies: Sequence[StrongProxy]) -> list[Block]:
    """Tabulate the strong proxies."""
    rows: list[list[Cell]] = [
        [proxy.attribute, _describe_features(proxy), Quantity(proxy.strength, PERCENT)] for proxy in proxies
    ]
    headers = ["Attribute", "Proxy", "Balanced accuracy"]
    note = "The balanced accuracy shows how well the proxy alone separates one group from the others."
    return [Table("Strong proxies", headers, rows, note, label_column_count=2)] if rows else []


def list_remedies(certificate: CertificateView, rows: Sequence[LimitRow]) -> list[Text]:
    """List what the user can do about each limit that is not certified, without repeats."""
    if certificate.lapsed:
        return ["Fit the policy again to get a new certificate."]
    remedies = [remedy for row in rows for remedy in _iter_remedies(row, certificate.assumptions)]
    if certificate.probabilities and any(row.finding.tiny or row.finding.short_groups for row in rows):
        remedies.append(
            t"A group given as probabilities may have a very small effective sample size. Use "
            t"{Parameter('merge')} to combine it with a group that the probabilities identify well."
        )
    return list({format_text(remedy): remedy for remedy in remedies}.values())


def describe_stated_assumptions(certificate: CertificateView) -> Text:
    """Return one sentence on the assumptions that the user stated, or an empty string."""
    names = [
        *(["missing_outcomes"] if certificate.outcomes_missing_at_random else []),
        *certificate.assumptions,
    ]
    return t"As requested, it is assumed that {list_stated_assumptions(names)}." if names else ""


def list_assumptions(certificate: CertificateView) -> list[Text]:
    """List what the certificate assumes about the rows."""
    if certificate.lapsed:
        return []
    assumptions = [describe_stated_assumptions(certificate)]
    if any(finding.certified or finding.covered for finding in certificate.findings):
        assumptions.insert(0, _SAMPLING_ASSUMPTIONS[certificate.unit])
    for name, estimator in certificate.probabilities.items():
        if estimator == "corrected":
            assumptions.append(
                t"The probabilities of {name} are corrected with self-reported groups, which are assumed to "
                t"be from a random sample."
            )
        else:
            assumptions.append(
                t"The probabilities of {name} are assumed to be calibrated, and one of two assumptions to "
                t"hold for this policy's decisions. Weighted: {WEIGHTED_ASSUMPTION}. Linear: "
                t"{LINEAR_ASSUMPTION}. If neither holds, only self-reported groups for a random sample can "
                t"show the gap."
            )
    return [assumption for assumption in assumptions if assumption]


def build_limit_blocks(rows: Sequence[LimitRow], gaps_before: dict[str, float]) -> list[Block]:
    """Tabulate and plot each limit. `gaps_before` has the current model's gap by attribute, if known."""
    table_rows: list[list[Cell]] = [
        [
            describe_attribute(row.finding),
            describe_limit(row.finding),
            *([row.to_quantity(gaps_before.get(row.finding.attribute))] if gaps_before else []),
            row.value,
            row.bound,
            row.status,
            _format_coverage(row.finding) if row.finding.covered else None,
        ]
        for row in rows
    ]
    headers = ["Attribute", "Limit", *(["Current model"] if gaps_before else []), "This policy"]
    headers += ["Confidence bound", "Status", "People covered by the certificate"]
    notes = ["Gaps are in percentage points. If a limit covers several rates or strata, the worst is shown."]
    if not all(row.finding.required for row in rows):
        notes.append("Certification was not requested for intersections of attributes.")
    return [Table("", headers, table_rows, " ".join(notes), label_column_count=2), *_iter_limit_charts(rows)]


def format_limit_text(finding: LimitFinding) -> str:
    """Format one limit's verdict, uncovered groups and remedies as a paragraph."""
    row = LimitRow(finding, None)
    remedies = _iter_remedies(row, {})
    return format_text(join_text([build_verdict(row).text, *_iter_uncovered_groups(row), *remedies]))


def list_certificate_details(certificate: CertificateView) -> list[Text]:
    """List a paragraph for each limit, then the proxies, the assumptions and the remedies."""
    rows = (
        []
        if certificate.lapsed
        else [LimitRow(item, certificate.confidence) for item in certificate.findings]
    )
    return [
        *(join_text([build_verdict(row).text, *_iter_uncovered_groups(row)]) for row in rows),
        *(finding.text for finding in build_proxy_findings(certificate.proxies)),
        *list_assumptions(certificate),
        *list_remedies(certificate, rows),
    ]


def _describe_statistic(finding: LimitFinding) -> Text:
    measures = tuple("selection_rate" if name == "any_cutoff" else name for name in finding.measures)
    rates = format_rate_names(measures, flipped=finding.flipped)
    reference = "" if finding.reference is None else t" against {finding.reference}"
    return t"{rates} {finding.kind}{reference}"


def _describe_features(proxy: StrongProxy) -> Text:
    names = join_series(proxy.features)
    return names if len(proxy.features) == 1 else t"the combined points for {names}"


def _describe_requirement(finding: LimitFinding) -> str:
    scope = "".join(_MEASURE_SCOPES.get(name, "") for name in finding.measures)
    if finding.kind == "ratio":
        return f"at least {finding.limit:g}{scope}"
    return f"at most {format_percentage_points(finding.limit)}{scope}"


def _format_coverage(finding: LimitFinding) -> str:
    """Round down, so that a coverage below 1 is never printed as 100%."""
    return f"{math.floor(1000 * (finding.covered_share or 0) + 1e-9) / 1000:.1%}"


def _format_group(finding: LimitFinding, name: str) -> str:
    """Write an intersection's stored name, such as "Male x Black", as the tables do."""
    has_only_separators = name.count(" x ") == len(finding.components) - 1
    return name.replace(" x ", " / ") if has_only_separators else name


def _join_groups(finding: LimitFinding, names: Sequence[str]) -> Text:
    return join_series([_format_group(finding, name) for name in names], _MAX_LISTED_GROUPS)


def _iter_statistics(row: LimitRow) -> Iterator[Text]:
    finding = row.finding
    if not finding.measured:
        yield "No two groups have enough rows and outcomes to be compared."
    elif not row.is_suppressed:
        worst_case = " at worst" if finding.missing_outcomes else ""
        yield t"In the development sample, it is {row.value}{worst_case}."
        if row.bound.value is not None:
            level = f"With {100 * row.confidence:g}% confidence" if row.confidence else "At the stated level"
            comparison = "at most" if finding.kind == "gap" else "at least"
            yield t"{level}, it is {comparison} {row.bound} in the population."
    if finding.covered and not finding.certified:
        yield (
            t"The limit is certified only among {_join_groups(finding, finding.covered)} "
            t"({_format_coverage(finding)} of the people)."
        )


def _describe_unknown_group_rule(row: LimitRow, assumptions: Mapping[str, object]) -> str:
    finding = row.finding
    if not finding.certified or assumptions.get("missing_groups") == "random":
        return ""
    # Whether the verdict needs the assumption depends on the suppressed results.
    if row.bound.is_suppressed and finding.unknown_share:
        return _SUPPRESSED_UNKNOWN_GROUP_ASSUMPTION
    return UNKNOWN_GROUP_ASSUMPTION if finding.relies_on_unknown_group_rule else ""


def _iter_causes(row: LimitRow) -> Iterator[Text]:
    finding = row.finding
    if finding.certified:
        return
    causes = {blocker.cause for blocker in finding.blockers}
    for blocker in finding.blockers:
        if blocker.cause != "sampling_error" or not row.is_violated:
            yield describe_blocker(blocker)
    if finding.mostly_absent:
        yield t"Most rows of {_join_groups(finding, finding.mostly_absent)} have no score."
    if finding.too_few_compared and "low_coverage" not in causes:
        yield "Fewer than half of the people are in known groups that can be compared."


def _iter_uncovered_groups(row: LimitRow) -> Iterator[Text]:
    finding = row.finding
    prefix = t"For {describe_attribute(finding)}, "
    # Which groups are relaxed, and how many rows they need, depend on their results.
    if finding.let_go and not row.is_suppressed:
        yield (
            t"{prefix}these small groups are not constrained, and do not meet the limit: "
            t"{_join_groups(finding, finding.let_go)}."
        )
    undersized_groups = [
        t"{_format_group(finding, group.group)}{'' if row.is_suppressed else _describe_shortfall(group)}"
        for group in finding.short_groups
        if group.group not in finding.tiny
    ]
    if undersized_groups:
        names = join_series(undersized_groups, _MAX_LISTED_GROUPS)
        yield t"{prefix}these groups have too few rows to be certified: {names}."
    if finding.tiny and finding.required:
        yield (
            t"{prefix}these groups have fewer than 50 people, and are not constrained: "
            t"{_join_groups(finding, finding.tiny)}."
        )
    if finding.excluded and finding.required:
        yield (
            t"{prefix}these groups are under 2% of the people, and were excluded on request: "
            t"{_join_groups(finding, finding.excluded)}."
        )
    if finding.unknown_share and not finding.unknown_limited and finding.required:
        yield t"{prefix}the people of unknown group ({_format_unknown_share(finding)}) are not covered."


def _describe_shortfall(group: ShortGroup) -> str:
    required = "more" if group.rows_needed is None else f"about {group.rows_needed:,}"
    return f" ({format_count(group.rows, 'row')}; {required} needed)"


def _format_unknown_share(finding: LimitFinding) -> str:
    return f"{finding.unknown_share:.1%}" if finding.unknown_share >= 0.0005 else "under 0.1%"


def _iter_missing_data_notes(finding: LimitFinding) -> Iterator[Text]:
    if finding.missing_outcomes and finding.required:
        sample_size = format_count(finding.missing_outcomes, "person", "people")
        yield f"These values allow for any outcomes of the {sample_size} whose outcome is missing."
    if finding.unknown_share and finding.unknown_limited and finding.required:
        yield f"The people of unknown group ({_format_unknown_share(finding)}) count as one more group."


def _iter_remedies(row: LimitRow, assumptions: Mapping[str, object]) -> Iterator[Text]:
    finding = row.finding
    if finding.certified or not finding.required:
        return
    has_small_groups = bool(finding.tiny or finding.short_groups)
    can_merge = (
        has_small_groups
        and not finding.excluded
        and (finding.covered_share or 0) >= _MIN_COVERAGE_FOR_MERGING
    )
    yield from (
        get_remedy(item, assumptions)
        for item in finding.blockers
        if not (can_merge and item.cause == "sampling_error")
    )
    if finding.mostly_absent:
        yield "Supply the missing scores, or omit the rows that are not meant to have one."
    if finding.missing_outcomes:
        yield t"If the rows with outcomes are a random sample, set {Parameter('missing_outcomes', 'random')}."
    if has_small_groups:
        if can_merge:
            yield (
                t"Collect more rows for the small groups, combine them with {Parameter('merge')}, or exclude "
                t"them with {Parameter('exclude_small', True)}."
            )
        elif not finding.blockers:
            yield "Collect more rows for the small groups, or set a wider limit."
    elif finding.bound is None and finding.measured:
        yield t"To certify the limits for new data, fit again with {Parameter('confidence')}."
    elif row.is_violated or not finding.blockers:
        yield "Collect more data, or set a wider limit, and fit again."


def _iter_limit_charts(rows: Sequence[LimitRow]) -> Iterator[IntervalChart]:
    def get_key(row: LimitRow) -> tuple[str, float]:
        return row.finding.kind, row.finding.limit

    plotted_rows = sorted((row for row in rows if row.value.value is not None), key=get_key)
    for (kind, limit), same_limit_rows in groupby(plotted_rows, get_key):
        chart_rows = [
            IntervalRow(t"{describe_attribute(row.finding)}, {name}", quantity)
            for row in same_limit_rows
            for name, quantity in (("development sample", row.value), ("confidence bound", row.bound))
            if quantity.value is not None
        ]
        title = "Gaps and their limit, in percentage points" if kind == "gap" else "Ratios and their limit"
        yield IntervalChart(title, chart_rows, ReferenceLine(limit, "the limit"))
