"""A policy's statistics as quantities, with small groups suppressed. Reports use no other numbers."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

from msgspec import UNSET

from evenhand.messages import Text, join_series, join_text
from evenhand.policy.limit_findings import LimitFinding
from evenhand.policy.reporting.units import get_imputed_unit
from evenhand.policy.summary import (
    FitSettings,
    GroupChange,
    PolicySummary,
    compute_gap,
    select_comparable_groups,
)
from evenhand.report.quantities import COUNT, PERCENT, POINTS, SUPPRESSED, Quantity, Unit
from evenhand.report.suppression import TOTAL, Subpopulation, Suppression
from evenhand.stats.limits import enumerate_attribute_combinations

type Stage = Literal["before", "after"]

_UNKNOWN_LABEL = "unknown"


@dataclass(frozen=True)
class GroupRow:
    """One group of an attribute or of an intersection, with its suppression key."""

    change: GroupChange
    key: Subpopulation
    is_comparable: bool

    def is_unknown(self, finding: LimitFinding) -> bool:
        """Return whether the group under any of the attributes of `finding` is unknown."""
        if self.change.is_unknown is not UNSET:
            return self.change.is_unknown
        # Files up to release 0.2.0 have only labels, and a real group can also be labeled "unknown".
        return bool(finding.unknown_share) and any(group == _UNKNOWN_LABEL for _, group in self.key)

    @property
    def label(self) -> Text:
        """The group's name, in which each attribute's part is a separate value."""
        return join_text(self.change.parts or [self.change.group], " / ")


@dataclass(frozen=True)
class RedactedSummary:
    """The cells of a policy's tables.

    Attributes
    ----------
    groups : dict
        The rows of each attribute, and then of each intersection.
    suppression : Suppression
        For statistics of the policy's output.
    outcome_suppression : Suppression
        For statistics that depend on outcomes. It also hides each group in which one of them has too small a
        denominator, since the others would reveal that one.
    """

    summary: PolicySummary
    groups: dict[str, list[GroupRow]]
    suppression: Suppression
    outcome_suppression: Suppression

    @classmethod
    def from_summary(cls, summary: PolicySummary, min_cell: int) -> Self:
        """Choose the suppressed groups of `summary`. A `min_cell` of 0 suppresses nothing."""
        groups = dict(_iter_group_rows(summary))
        # A scorecard's statistics are from the held-out fraction of each group.
        fraction = summary.sample_fraction
        sizes = {row.key: row.change.rows * fraction for rows in groups.values() for row in rows}
        sizes[TOTAL] = max((sum(sizes[row.key] for row in rows) for rows in groups.values()), default=0)

        def is_small(size: float) -> bool:
            return size > 0 and Suppression(min_cell).is_suppressed(sample_size=size)

        # The overall statistics include every group's results, so they are omitted if one group is small.
        marginal_sizes = {key: size for key, size in sizes.items() if len(key) < 2}
        unpublished = {TOTAL} if any(map(is_small, marginal_sizes.values())) else set[Subpopulation]()

        def select_keys(
            table_sizes: Mapping[Subpopulation, float], required: Collection[Subpopulation] = ()
        ) -> frozenset[Subpopulation]:
            suppression = Suppression.from_sizes(
                table_sizes,
                min_cell,
                unpublished=unpublished,
                required=required,
                get_priority=lambda key: -len(key),  # the most detailed cells are the first complements
            )
            return suppression.suppressed | unpublished

        sparse_keys = [
            row.key
            for name in summary.attributes
            for row in groups[name]
            for denominators in (row.change.before_sizes or {}, row.change.after_sizes or {})
            if any(is_small(size * fraction) for size in denominators.values())
        ]
        keys = select_keys(sizes)
        # Intersections have no outcome statistics, so they are not part of these equations.
        outcome_keys = keys | select_keys(marginal_sizes, sparse_keys)
        return cls(summary, groups, Suppression(min_cell, keys), Suppression(min_cell, outcome_keys))

    @property
    def settings(self) -> FitSettings:
        """The settings of the fit, or the defaults if the policy does not record them."""
        return self.summary.settings or FitSettings()

    @property
    def stages(self) -> list[Stage]:
        """The stages for which groups have statistics."""
        has_baseline = any(row.change.before for rows in self.groups.values() for row in rows[:1])
        return ["before", "after"] if has_baseline else ["after"]

    @cached_property
    def statistic_names(self) -> list[str]:
        """The metrics, the classes, or "mean"."""
        first_groups = (groups[0] for groups in self.summary.attributes.values() if groups)
        return list(dict.fromkeys(name for group in first_groups for name in group.after))

    def get_title(self, name: str) -> Text:
        """Return the name of an attribute, or a phrase such as "sex and race" for an intersection."""
        components = {attribute for row in self.groups[name][:1] for attribute, _ in row.key}
        return join_series([item for item in self.summary.attributes if item in components] or [name])

    def needs_outcomes(self, name: str) -> bool:
        """Return whether the group statistic `name` depends on outcomes."""
        return self.summary.output == "decision" and name != "selection_rate"

    def get_imputed_fraction(self, name: str) -> float:
        """Return the fraction of imputed outcomes in the group statistic `name`."""
        is_imputed = self.needs_outcomes(name) and self.settings.missing_outcomes != "random"
        return self.summary.imputed_outcome_proportion if is_imputed else 0.0

    def get_size(self, row: GroupRow) -> Quantity | str:
        """Return the number of people in `row`, or a bound if it is small."""
        if self.suppression.is_suppressed(sample_size=row.change.rows):
            return f"fewer than {self.suppression.min_cell:,}"
        return Quantity(row.change.rows, COUNT)

    def get_statistic(self, row: GroupRow, name: str, stage: Stage) -> Quantity:
        """Return the statistic `name` of one group."""
        statistics = (row.change.before if stage == "before" else row.change.after) or {}
        unit = self._mean_unit if self.summary.output == "score" else PERCENT
        quantity = Quantity(statistics.get(name), get_imputed_unit(unit, self.get_imputed_fraction(name)))
        return self._redact_group(quantity, row, needs_outcomes=self.needs_outcomes(name))

    def get_change(self, row: GroupRow, name: str) -> Quantity:
        """Return the proportion of one group that has the change `name`, such as "gained"."""
        quantity = Quantity((row.change.changed or {}).get(name), PERCENT)
        return self._redact_group(quantity, row, needs_outcomes=False)

    def get_gap(self, attribute: str, name: str, stage: Stage) -> Quantity:
        """Return the gap in the statistic `name`, among the comparable groups that are not suppressed."""
        cells = [self.get_statistic(row, name, stage) for row in self.groups[attribute] if row.is_comparable]
        gap = compute_gap(cell.value for cell in cells)
        is_partial = any(cell.is_suppressed for cell in cells)
        if gap is None and is_partial:
            return SUPPRESSED
        unit = self._mean_unit if self.summary.output == "score" else POINTS
        unit = get_imputed_unit(unit, self.get_imputed_fraction(name))
        return Quantity(gap, unit, remark="among the groups shown" if is_partial else "")

    def redact_total(self, quantity: Quantity, *, needs_outcomes: bool = False) -> Quantity:
        """Return a `quantity` that is computed from all rows, unless it must be suppressed."""
        return (self.outcome_suppression if needs_outcomes else self.suppression).redact(quantity, TOTAL)

    def is_limit_suppressed(self, finding: LimitFinding) -> bool:
        """Return whether the gap or the ratio of `finding` may be computed from a suppressed group.

        A group counts unless the finding says that it is omitted. The reject option, for example, pools even
        the smallest groups with others.
        """
        omitted_names = {*finding.tiny, *finding.excluded}
        keys = [
            row.key
            for row in self.groups.get(finding.attribute, ())
            if row.change.group not in omitted_names
            and (finding.unknown_limited or not row.is_unknown(finding))
        ]
        return self._get_suppression(finding).is_suppressed(*keys)

    def is_unknown_group_suppressed(self, finding: LimitFinding) -> bool:
        """Return whether any people of unknown group, whose results widen the bound, are suppressed."""
        keys = [row.key for row in self.groups.get(finding.attribute, ()) if row.is_unknown(finding)]
        return self._get_suppression(finding).is_suppressed(*keys)

    def _get_suppression(self, finding: LimitFinding) -> Suppression:
        needs_outcomes = any(map(self.needs_outcomes, finding.measures))
        return self.outcome_suppression if needs_outcomes else self.suppression

    def _redact_group(self, quantity: Quantity, row: GroupRow, *, needs_outcomes: bool) -> Quantity:
        suppression = self.outcome_suppression if needs_outcomes else self.suppression
        sample_size = row.change.rows * self.summary.sample_fraction
        return suppression.redact(quantity, row.key, sample_size=sample_size)

    @cached_property
    def _mean_unit(self) -> Unit:
        rows = (row for rows in self.groups.values() for row in rows)
        means = (row.change.after["mean"] for row in rows if not self.suppression.is_suppressed(row.key))
        return Unit.from_magnitude(max((abs(mean or 0) for mean in means), default=1))


def _iter_group_rows(summary: PolicySummary) -> Iterator[tuple[str, list[GroupRow]]]:
    def build_rows(attributes: Iterable[str], groups: list[GroupChange]) -> list[GroupRow]:
        comparable_names = {group.group for group in select_comparable_groups(groups)}
        return [
            GroupRow(
                group,
                frozenset(zip(attributes, group.parts or [group.group], strict=True)),
                group.group in comparable_names,
            )
            for group in groups
        ]

    for name, groups in summary.attributes.items():
        yield name, build_rows([name], groups)
    if not summary.intersections:
        return
    inferred = summary.settings.inferred if summary.settings else ()
    observed = [name for name in summary.attributes if name not in inferred]
    for name, indices in enumerate_attribute_combinations(observed).items():
        if len(indices) > 1 and name in summary.intersections:
            yield name, build_rows([observed[index] for index in indices], summary.intersections[name])
