"""The finding and the table row of each limit."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from evenhand.auditing.reporting.columns import Gap, format_header
from evenhand.auditing.reporting.findings import MISSING_ERRORS_EXPLANATION, MISSING_OUTCOMES_STEP
from evenhand.auditing.reporting.group_tables import AttributeView
from evenhand.auditing.reporting.topics.decisions import IMPACT_RATIO
from evenhand.auditing.results import LimitResult
from evenhand.messages import Parameter, Text, format_text, join_series, join_text
from evenhand.report.document import Cell, Finding
from evenhand.report.quantities import PERCENT, RATIO, SUPPRESSED, Quantity
from evenhand.stats.assumptions import UNKNOWN_GROUP_ASSUMPTION
from evenhand.stats.blocker_messages import describe_blocker, get_remedy
from evenhand.stats.estimates import Estimate
from evenhand.stats.verdict import Blocker

LIMIT_HEADERS = ("Attribute", "Statistic", "Estimate", "Limit", "Verdict")
_VERDICT_LABELS = {"within": "met", "over": "exceeded", "undecided": "inconclusive", None: "suppressed"}
_MIN_UNREMARKED_COVERAGE = 0.99
_SMALL_GROUP_REMEDY = (
    t"Combine the smallest groups with {Parameter('merge')}, or exclude those under 2% with "
    t"{Parameter('exclude_small', True)}."
)


class LimitView:
    """One limit as a report shows it. The verdict is None if it depends on suppressed results."""

    def __init__(self, limit: LimitResult, view: AttributeView, gaps: Mapping[str, Gap]) -> None:
        self._limit, self._view, self._gap = limit, view, gaps[limit.measure]
        self._table = view.primary if limit.within_strata else view.unadjusted
        unit = RATIO if limit.kind == "min_ratio" else PERCENT if limit.relative else self._gap.unit
        self._unit = unit.with_boundary(limit.limit)
        self._strata = [name for name in limit.exceeding_strata or () if self._is_stratum_published(name)]
        small_rows = self._table.get_protected_rows(uses_outcomes=self._gap.uses_outcomes)
        limited_names = {row.key_name for row in small_rows if not row.is_excluded}
        self._covers_small_group = bool(limited_names)
        self._estimate_uses_small_group = limit.subset == "all" and not limited_names.isdisjoint(
            view.attribute.groups
        )
        self.verdict = limit.verdict if self._is_verdict_published() else None
        self._estimate = self._redact_estimate()

    def _is_verdict_published(self) -> bool:
        """Return whether the verdict would be the same whatever the suppressed results are."""
        limit, view = self._limit, self._view
        if limit.exceeding_strata and not self._strata and not limit.is_exceeded_overall:
            return False  # only suppressed strata exceed the limit
        causes = {blocker.cause for blocker in limit.blockers}
        if "missing_predictions" in causes and view.redaction.masked_row_count == view.result.skipped_rows:
            return False  # only the masked people's results are missing
        if not self._covers_small_group:
            return True
        # A limit that the other groups exceed is exceeded whatever the small groups' results are.
        uses_small_group = self._estimate_uses_small_group or self._table.has_protected_eligible_group(
            uses_outcomes=self._gap.uses_outcomes
        )
        return limit.verdict == "over" and (bool(self._strata) or not uses_small_group)

    @property
    def next_steps(self) -> list[Text]:
        """What would resolve the verdict."""
        if self.verdict is None:
            return [_SMALL_GROUP_REMEDY]
        remedies = [self._get_remedy(blocker) for blocker in self._limit.blockers]
        return list({format_text(remedy): remedy for remedy in remedies}.values())

    def build_finding(self) -> Finding:
        """State the verdict, the estimate against the limit, and what blocks a conclusion."""
        limit, subject = self._limit, self._view.subject
        name = f" {self._unit.name}" if self._unit.name else ""
        requirement = f"{self._format_limit()}{name}"
        if self._estimate.is_suppressed:
            comparison = t"The {self._statistic_name} is suppressed; it must be {requirement}."
        else:
            estimate = self._describe_estimate()
            comparison = t"The {self._statistic_name}{self._subset} is {estimate}; it must be {requirement}."
        if self.verdict is None:
            body = t"{comparison} The verdict also depends on the results of too few people to publish."
            detail = t"The terminal output and the JSON contain it. {_SMALL_GROUP_REMEDY}"
            return Finding(
                "inconclusive", t"The verdict on the limit for {subject} is suppressed.", body, detail
            )
        if self.verdict == "within":
            coverage = self._describe_coverage() if self._table.is_stratified else ""
            assumption = UNKNOWN_GROUP_ASSUMPTION if limit.relies_on_unknown_group_rule else ""
            return Finding(
                "favorable", t"The limit for {subject} is met.", join_text([comparison, coverage, assumption])
            )
        if self.verdict == "over":
            strata: Text = t" in {join_series(self._iter_strata(), 3)}" if self._strata else ""
            if strata:
                comparison = t"The limit applies in each stratum as well as overall. {comparison}"
            return Finding("adverse", t"The limit for {subject} is exceeded{strata}.", comparison)
        explanation = join_text([comparison, *map(self._describe_blocker, limit.blockers)])
        return Finding(
            "inconclusive",
            t"The limit for {subject} is not shown to be met.",
            explanation,
            join_text(self.next_steps),
        )

    def build_rows(self) -> Iterator[list[Cell]]:
        """Yield the row of the limit, and one for each stratum that exceeds it."""
        header, limit_text = format_header(self._statistic_name, self._unit), self._format_limit()
        verdict = _VERDICT_LABELS[self.verdict]
        if self.verdict == "over" and self._strata and not self._limit.is_exceeded_overall:
            verdict = "exceeded in a stratum"
        yield [self._view.subject, header, self._estimate, limit_text, verdict]
        for name in self._strata:
            if (estimate := self._get_stratum_estimate(name)) is not None:
                subject = t"{self._view.subject} in {self._view.format_stratum_name(name)}"
                yield [
                    subject,
                    format_header(self._gap.name, estimate.unit) if self._limit.kind == "max_gap" else header,
                    estimate,
                    limit_text,
                    "exceeded",
                ]

    @property
    def _statistic_name(self) -> Text:
        limit, name = self._limit, self._gap.name
        if limit.kind == "min_ratio" and limit.measure == "selection_rate":
            return "lowest stratified impact ratio" if limit.within_strata else "lowest impact ratio"
        if limit.kind == "min_ratio":
            complement = (
                "one minus the " if self._view.result.adverse and limit.measure != "precision" else ""
            )
            name = f"lowest ratio of {complement}{limit.measure.replace('_', ' ')}"
        elif limit.relative:
            name = t"{name} (as a share of the reference group's mean)"
        return t"stratified {name}" if limit.within_strata else name

    @property
    def _subset(self) -> str:
        if self._limit.subset == "large" and self.verdict is not None:
            return " among groups of 5% or more"
        if self._covers_small_group or self._limit.subset == "not tiny":
            return " without the small groups"
        return " without the excluded groups" if any(row.is_excluded for row in self._table.rows) else ""

    def _describe_estimate(self) -> Text:
        """Quote a ratio with only its decisive bound, since findings give the same group's interval."""
        estimate = self._estimate
        side, bound = (
            ("upper", estimate.high)
            if self.verdict == "over" and not self._strata
            else ("lower", estimate.low)
        )
        if self._limit.kind == "max_gap" or estimate.value is None or bound is None:
            return t"{estimate:ci}"
        rows = self._table.get_values(IMPACT_RATIO) if self._limit.measure == "selection_rate" else {}
        row = next((row for row, ratio in rows.items() if math.isclose(ratio, estimate.value)), None)
        details: list[Text] = [row.name] if row and row is not self._table.reference else []
        # With more groups, the bound is that of the lowest ratio, which need not be this group's.
        subject = " for the lowest ratio" if len(rows) > 2 else ""
        details.append(f"{side} confidence bound{subject} {self._unit.format_number(bound)}")
        return t"{estimate} ({join_text(details, '; ')})"

    def _describe_coverage(self) -> Text:
        """Return a sentence on the people whom a stratified comparison omits, unless they are very few."""
        if (fraction := self._table.compared_fraction) > _MIN_UNREMARKED_COVERAGE:
            return ""
        sizes = {
            name: self._view.result.strata[name].sample_size
            for name, table in self._view.strata.items()
            if len(table.rows) == 1
        }
        names = map(self._view.format_stratum_name, sorted(sizes, key=sizes.__getitem__, reverse=True))
        examples = t" Only one group occurs in {join_series(names, 3)}." if sizes else ""
        return t"This covers the {fraction:.0%} of people who are in strata that the groups share.{examples}"

    def _format_limit(self) -> str:
        side = "at most" if self._limit.kind == "max_gap" else "at least"
        return f"{side} {self._limit.limit * self._unit.scale:,.10g}{self._unit.suffix}"

    def _redact_estimate(self) -> Quantity:
        limit, table = self._limit, self._table
        if limit.within_strata and not table.is_stratified:
            return SUPPRESSED
        if self.verdict is not None and not self._estimate_uses_small_group:
            estimate = Estimate(limit.value, limit.low, limit.high)
            uses_outcomes = self._gap.uses_outcomes
            if limit.subset == "large" and self._table.has_protected_eligible_group(
                uses_outcomes=uses_outcomes
            ):
                return SUPPRESSED
            return table.redact_gap(estimate, self._unit, uses_outcomes=uses_outcomes)
        if limit.kind == "min_ratio":
            return table.get_lowest_ratio(self._unit) if limit.measure == "selection_rate" else SUPPRESSED
        return (
            SUPPRESSED if limit.relative else table.get_gap(replace(self._gap, unit=self._unit)) or SUPPRESSED
        )

    def _is_stratum_published(self, name: str) -> bool:
        """Return whether the stratum `name` exceeds the limit whatever its protected groups' results are."""
        if (table := self._view.strata.get(name)) is None:
            return not self._view.result.strata  # too many strata are not listed at all
        if not table.get_protected_rows(uses_outcomes=self._gap.uses_outcomes):
            return True
        # A stratum's gap is published in the units of the amount, which a relative limit does not have.
        estimate = None if self._limit.relative else self._get_stratum_estimate(name)
        return estimate is not None and self._limit.definition.is_exceeded_by(estimate.low, estimate.high)

    def _get_stratum_estimate(self, name: str) -> Quantity | None:
        if (table := self._view.strata.get(name)) is None:
            return None
        if self._limit.kind == "max_gap":
            estimate = table.get_gap(self._gap)
        else:
            estimate = table.get_lowest_ratio(self._unit) if self._limit.measure == "selection_rate" else None
        return estimate if estimate and estimate.value is not None else None

    def _iter_strata(self) -> Iterator[Text]:
        kind = "gap" if self._limit.kind == "max_gap" else "ratio"
        for name in self._strata:
            estimate = self._get_stratum_estimate(name)
            yield join_text([self._view.format_stratum_name(name), estimate and t"({kind} {estimate})"])

    def _is_blocked_by_missing_outcomes(self, blocker: Blocker) -> bool:
        """Return whether missing outcomes, and not the sample size, leave the limit undecided."""
        is_unidentified = self._limit.value is None and self._limit.low is not None
        result = self._view.result
        if result.kind == "amount":
            # The missing outcomes of inferred groups are not counted.
            counts = (row.group.missing_outcomes for row in self._table.shown_rows if row.group)
            is_unidentified = self._limit.high is None and any(count != 0 for count in counts)
        return (
            blocker.cause == "sampling_error"
            and is_unidentified
            and self._gap.uses_outcomes
            and not result.outcomes_missing_at_random
        )

    def _has_conflicting_estimates(self, blocker: Blocker) -> bool:
        """Return whether the linear and the weighted estimate lie on opposite sides of the limit."""
        limit = self._limit
        if blocker.cause != "sampling_error" or limit.value is None or not isinstance(limit.weighted, float):
            return False
        return (limit.value - limit.limit) * (limit.weighted - limit.limit) < 0

    def _describe_blocker(self, blocker: Blocker) -> Text:
        if self._is_blocked_by_missing_outcomes(blocker):
            is_amount = self._view.result.kind == "amount"
            return MISSING_ERRORS_EXPLANATION if is_amount else "Too many outcomes are missing to decide."
        if self._has_conflicting_estimates(blocker):
            return "The result depends on which assumption about the probabilities is true."
        if blocker.cause == "unadjusted_strata" and self._strata:
            return t"Before adjustment, the limit is exceeded in {join_series(self._iter_strata(), 3)}."
        if blocker.cause == "sampling_error" and self._limit.undersized_groups:
            names = join_series(
                row.name for name in self._limit.undersized_groups if (row := self._table.find_row(name))
            )
            return (
                t"The confidence interval extends beyond the limit, which also covers the small groups: "
                t"{names}."
            )
        return describe_blocker(blocker)

    def _get_remedy(self, blocker: Blocker) -> Text:
        if self._is_blocked_by_missing_outcomes(blocker):
            if self._view.result.outcomes_could_be_random is False:
                return "Collect the missing outcomes, which are missing unevenly by decision or by group."
            return MISSING_OUTCOMES_STEP
        if self._has_conflicting_estimates(blocker):
            return self._get_proxy_remedy()
        if (
            blocker.cause == "sampling_error"
            and self._limit.undersized_groups
            and not self._view.result.exclude_small
        ):
            return _SMALL_GROUP_REMEDY
        return get_remedy(blocker)

    def _get_proxy_remedy(self) -> Text:
        if "accept_proxy_assumptions" in self._view.result.assumptions:
            return "Supply self-reported groups for a random sample. More rows may not decide the limit."
        return get_remedy(Blocker("proxy_assumptions"))
