"""Redacted tables of groups. Findings, charts and sheets read an audit's statistics only through these."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec import UNSET

from evenhand.auditing.reporting.columns import Column, Gap, Statistic
from evenhand.auditing.reporting.redaction import Redaction, get_group_key
from evenhand.auditing.results import AttributeResult, AuditResult, GroupComparison, GroupResult
from evenhand.dataset.indicators import MULTIPLE_SELECTED_LABEL, NONE_SELECTED_LABEL
from evenhand.messages import Text, join_series, join_text
from evenhand.report.quantities import COUNT, SUPPRESSED, Quantity, Unit
from evenhand.report.suppression import TOTAL, Subpopulation
from evenhand.stats.estimates import Estimate

START_TO_END = "start to end"

_CODE_PATTERN = re.compile(r"-?\d+(\.\d+)?|true|false|yes|no", re.IGNORECASE)
_INTEGRAL_FLOAT_PATTERN = re.compile(r"(-?\d+)\.0")
# A group of fewer than `min_cell` people has 5% of a sample only if that is under 20 times `min_cell`.
_ELIGIBLE_SAMPLE_FACTOR = 20
# Sums are centered on the overall mean, so their last bits depend on the suppressed rows.
_ROUNDING_FORMAT = ".10g"


def format_group_name(attributes: Sequence[str], labels: Sequence[str]) -> Text:
    """Name a group, as in "Female / Asian". Codes are shown with their columns, as in "SEX 1, RAC1P 0"."""

    def format_label(attribute: str, label: str) -> Text:
        if label in (NONE_SELECTED_LABEL, MULTIPLE_SELECTED_LABEL):
            return t'"{label}"'  # without quotes, it would read as part of the sentence
        match = _INTEGRAL_FLOAT_PATTERN.fullmatch(label)
        return t"{attribute} {match[1] if match else label}" if _CODE_PATTERN.fullmatch(label) else t"{label}"

    separator = ", " if all(map(_CODE_PATTERN.fullmatch, labels)) else " / "
    return join_text(map(format_label, attributes, labels, strict=True), separator)


@dataclass(frozen=True, eq=False)
class GroupRow:
    """One group of a `GroupTable`. `group` is None if its results are suppressed."""

    key_name: str
    name: Text
    key: Subpopulation
    group: GroupResult | None
    is_excluded: bool

    @property
    def is_eligible(self) -> bool:
        """Whether the group is shown and takes part in gaps."""
        return self.group is not None and self.group.is_eligible

    @property
    def sample_size(self) -> float:
        """The number of people, or 0 if it is suppressed."""
        return self.group.sample_size if self.group else 0


class GroupTable:
    """One comparison of groups, from which the suppressed results cannot be read."""

    def __init__(
        self,
        view: AttributeView,
        attribute: AttributeResult,
        comparison: GroupComparison,
        stratum: str | None,
    ) -> None:
        self._comparison, self._redaction = comparison, view.redaction
        self._confidence = view.result.confidence
        self.is_stratified = comparison is attribute.within_strata
        keys = {
            name: get_group_key(view.result, attribute, group) for name, group in comparison.groups.items()
        }
        suppressed_rows = view.redaction.rows.get((stratum, view.name), {})
        self.shown_rows = [
            GroupRow(
                name, format_group_name(attribute.of, group.labels), keys[name], group, bool(group.excluded)
            )
            for name, group in comparison.groups.items()
            if name not in suppressed_rows
        ]
        self.rows = self.shown_rows + [
            GroupRow(name, format_group_name(attribute.of, row.labels), row.key, None, row.is_excluded)
            for name, row in sorted(suppressed_rows.items())
        ]
        self._keys = frozenset(row.key for row in self.rows)
        # The weights of the strata for an error rate count the outcomes of every group.
        self._has_secret_weights = self.is_stratified and not self._keys.isdisjoint(view.redaction.protected)
        self._drops_last_digits = view.has_protected_group
        self._eligible_keys = {keys[name] for name, group in comparison.groups.items() if group.is_eligible}
        inherited_keys = self._keys & view.redaction.inherited
        shown_size = sum(row.sample_size for row in self.shown_rows)
        if view.result.standard or shown_size < _ELIGIBLE_SAMPLE_FACTOR * view.redaction.results.min_cell:
            # Whether anybody in these groups reaches this stage must not change what is shown.
            self._eligible_keys |= {
                row.key for row in self.rows if row.key in inherited_keys and not row.is_excluded
            }
        if sum(row.is_eligible for row in self.shown_rows) < 2:
            self._eligible_keys |= self._keys  # the gap's interval then comes from all groups

        self.is_reference_named = comparison.reference_named
        is_reference_fixed = comparison.reference_named or view.result.kind != "decision"
        self._uses_pairwise_values = not is_reference_fixed and self.has_suppressed_eligible_group()
        self.is_reference_suppressed = comparison.reference in suppressed_rows or not (
            is_reference_fixed or self._eligible_keys.isdisjoint(view.redaction.protected)
        )
        has_reference = comparison.reference is not None and not self.is_reference_suppressed
        self.reference = self.find_row(comparison.reference or "") if has_reference else None

    @property
    def largest_row(self) -> GroupRow | None:
        """The largest group, if adverse decisions are also compared with it and it is published."""
        row = self.find_row(self._comparison.largest_group or "") if self._comparison.largest_group else None
        return row if row and row.group and self.reference else None

    @property
    def compared_fraction(self) -> float:
        """The fraction of the people who are in the strata that the groups share."""
        return 1.0 if self._comparison.compared_fraction is UNSET else self._comparison.compared_fraction

    def select_columns(self, columns: Sequence[Column]) -> list[Column]:
        """Return those of `columns` that this comparison computes."""
        group = next(iter(self._comparison.groups.values()), None)
        return [column for column in columns if group and column.get_value(group) is not UNSET]

    def has_suppressed_eligible_group(self, *, uses_outcomes: bool = False) -> bool:
        """Return whether the gaps depend on a suppressed group."""
        suppressed = self._redaction.get_suppression(uses_outcomes=uses_outcomes).suppressed
        return not suppressed.isdisjoint(self._eligible_keys) or (uses_outcomes and self._has_secret_weights)

    def has_protected_eligible_group(self, *, uses_outcomes: bool) -> bool:
        """Return whether the gaps depend on the results of fewer than `min_cell` people."""
        return not self._redaction.get_protected(uses_outcomes=uses_outcomes).isdisjoint(self._eligible_keys)

    def get_protected_rows(self, *, uses_outcomes: bool) -> list[GroupRow]:
        """Return the groups that have fewer than `min_cell` people behind a statistic."""
        protected = self._redaction.get_protected(uses_outcomes=uses_outcomes)
        return [row for row in self.rows if row.key in protected]

    def is_shown(self, row: GroupRow, *, uses_outcomes: bool) -> bool:
        """Return whether the statistics of `row` itself may be published."""
        suppression = self._redaction.get_suppression(uses_outcomes=uses_outcomes)
        return not (row.key in suppression.suppressed or (uses_outcomes and self._has_secret_weights))

    def get_cell(self, row: GroupRow, column: Column) -> Quantity:
        """Return one group's statistic, or `SUPPRESSED`."""
        group = row.group
        if group is None or not self.is_shown(row, uses_outcomes=column.uses_outcomes):
            return SUPPRESSED
        if column.scope == "reference" and self.is_reference_suppressed:
            return SUPPRESSED
        if column.scope == "table" and len(self.shown_rows) < len(self.rows):
            return SUPPRESSED
        if column.get_denominator and self._redaction.results.is_suppressed(
            sample_size=column.get_denominator(group)
        ):
            return SUPPRESSED
        get_value = (self._uses_pairwise_values and column.get_pairwise_value) or column.get_value
        if column.scope == "reference" and row is self.reference:
            return Quantity(self.to_quantity(get_value(group), column.unit).value, column.unit)
        return self.to_quantity(
            get_value(group), column.unit, column.get_remark(group) if column.get_remark else ""
        )

    def get_gap(self, gap: Gap) -> Quantity | None:
        """Return the gap among the eligible groups, or None if the table does not measure it."""
        if gap.key not in self._comparison.gaps:
            return None
        return self.redact_gap(self._comparison.gaps[gap.key], gap.unit, uses_outcomes=gap.uses_outcomes)

    def redact_gap(self, statistic: Statistic, unit: Unit, *, uses_outcomes: bool = False) -> Quantity:
        """Return a statistic of all the eligible groups together, or `SUPPRESSED`."""
        is_suppressed = self.has_suppressed_eligible_group(uses_outcomes=uses_outcomes)
        return SUPPRESSED if is_suppressed else self.to_quantity(statistic, unit)

    def get_lowest_ratio(self, unit: Unit) -> Quantity:
        """Return the lowest impact ratio among the eligible groups."""
        return self.redact_gap(self._comparison.lowest_impact_ratio, unit)

    def get_values(self, column: Column, rows: Sequence[GroupRow] | None = None) -> dict[GroupRow, float]:
        """Return the published values of `rows`, by default the eligible ones, in ascending order."""
        rows = [row for row in self.shown_rows if row.is_eligible] if rows is None else rows
        values = {row: value for row in rows if (value := self.get_cell(row, column).value) is not None}
        return {row: values[row] for row in sorted(values, key=values.__getitem__)}

    def find_row(self, key_name: str) -> GroupRow | None:
        """Return the row of the group that JSON calls `key_name`."""
        return self._rows_by_name.get(key_name)

    def to_quantity(self, statistic: Statistic, unit: Unit, remark: str = "") -> Quantity:
        """Convert `statistic`, which the caller has checked for suppression."""
        if isinstance(statistic, Estimate):
            value, low, high = statistic.value, statistic.low, statistic.high
        else:
            value, low, high = None if statistic is UNSET else statistic, None, None
        if self._drops_last_digits:
            value, low, high = (
                number and float(format(number, _ROUNDING_FORMAT)) for number in (value, low, high)
            )
        return Quantity(value, unit, low, high, self._confidence, remark)

    @cached_property
    def _rows_by_name(self) -> dict[str, GroupRow]:
        return {row.key_name: row for row in self.rows}


class AttributeView:
    """The redacted tables of one attribute or intersection, in one stage or in the whole audit."""

    def __init__(self, name: str, result: AuditResult, redaction: Redaction, stage: str | None) -> None:
        self.name, self.result, self.redaction, self.stage = name, result, redaction, stage
        self.attribute = result.attributes[name]
        self.is_intersection = len(self.attribute.of) > 1
        # Only a group of a single attribute, or its unknown group, can be absent from every published number.
        self.has_protected_group = (
            any(len(key) == 1 for key in redaction.protected_outcomes)
            or TOTAL in redaction.inherited
            or any(
                0 < attribute.unknown < redaction.results.min_cell for attribute in result.attributes.values()
            )
        )
        self.label = join_series(self.attribute.of, len(self.attribute.of))

    @cached_property
    def unadjusted(self) -> GroupTable:
        """The comparison of the whole sample."""
        return GroupTable(self, self.attribute, self.attribute, None)

    @cached_property
    def stratified(self) -> GroupTable | None:
        """The comparison within strata, unless it reveals a small stratum or who passed an earlier stage."""
        protected_rows = self.unadjusted.get_protected_rows(uses_outcomes=False)
        has_secret_sizes = self.stage is not None and any(
            row.key in self.redaction.inherited for row in protected_rows
        )
        if (
            self.attribute.within_strata is UNSET
            or has_secret_sizes
            or self.name in self.redaction.solvable_attributes
        ):
            return None
        return GroupTable(self, self.attribute, self.attribute.within_strata, None)

    @cached_property
    def within_area(self) -> GroupTable | None:
        """The estimates from group probabilities within similar areas."""
        comparison = self.attribute.within_area
        return None if comparison is UNSET else GroupTable(self, self.attribute, comparison, None)

    @property
    def primary(self) -> GroupTable:
        """The comparison on which findings lead."""
        return self.stratified or self.unadjusted

    @cached_property
    def strata(self) -> dict[str, GroupTable]:
        """The comparison in each stratum that has a published group."""
        attributes = {name: stratum.attributes[self.name] for name, stratum in self.result.strata.items()}
        tables = {
            name: GroupTable(self, attribute, attribute, name) for name, attribute in attributes.items()
        }
        return {name: table for name, table in tables.items() if table.shown_rows}

    @property
    def stage_phrase(self) -> Text:
        """The words that follow an attribute to identify the part of a funnel."""
        if self.stage is not None:
            return t" at the {self.stage} stage"
        return f" from {START_TO_END}" if self.result.stages else ""

    @property
    def subject(self) -> Text:
        """The attribute and the stage."""
        return t"{self.label}{self.stage_phrase}"

    @property
    def controls(self) -> Text:
        """The names of the columns that define the strata."""
        return join_series(self.result.controls)

    def format_stratum_name(self, stratum: str) -> Text:
        """Name a stratum with its columns, as in "Grade 10"."""
        labels = (self.result.strata[stratum].labels if stratum in self.result.strata else None) or ()
        if len(labels) != len(self.result.controls):
            return t"{self.controls} {stratum}"
        names = (
            format_group_name([control], [label]) if _CODE_PATTERN.fullmatch(label) else t"{control} {label}"
            for control, label in zip(self.result.controls, labels, strict=True)
        )
        return join_text(names, ", ")

    def redact_total_count(self, count: int) -> Quantity:
        """Return a count of rows of any group, unless it shows who passed an earlier stage."""
        return SUPPRESSED if TOTAL in self.redaction.inherited else Quantity(count, COUNT)

    def redact_overall_rate(self, metric: str, unit: Unit, *, uses_outcomes: bool = False) -> Quantity:
        """Return the rate of the whole sample."""
        quantity = self.unadjusted.to_quantity(self.result.rates.get(metric), unit)
        suppression = self.redaction.get_suppression(uses_outcomes=uses_outcomes)
        return suppression.redact(quantity, TOTAL, sample_size=self.result.denominators.get(metric))
