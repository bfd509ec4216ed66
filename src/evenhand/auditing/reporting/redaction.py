"""Which groups of an audit a published report suppresses, and why."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from evenhand.auditing.results import AttributeResult, AuditResult, GroupResult
from evenhand.report.suppression import TOTAL, Subpopulation, Suppression

# A table's stratum, which is None for the whole sample, and its attribute.
type TableKey = tuple[str | None, str]

_MIN_SUPPRESSED_STRATA = 3


class SuppressedRow(NamedTuple):
    """The identity of a suppressed group, which later stages of a funnel list even if nobody reaches them."""

    key: Subpopulation
    labels: tuple[str, ...]
    is_excluded: bool


@dataclass(frozen=True)
class Redaction:
    """The suppression of one audit, or of one stage of a funnel. The default suppresses nothing.

    Attributes
    ----------
    results, outcomes : Suppression
        For all statistics, and for those that use true outcomes, whose denominators are smaller.
    protected, protected_outcomes : frozenset
        The suppressed subpopulations that are themselves too small, as opposed to their complements.
    rows : mapping
        The suppressed groups of each table, by name.
    inherited : frozenset
        The subpopulations that an earlier stage suppresses. Their sizes here are their results there.
    solvable_attributes : frozenset
        The attributes whose stratified comparison would reveal a protected stratum of a published group.
    masked_row_count, masked_size : int
        The numbers of rows and of people whose results the audit treats as missing, as their group is too
        small. The rows of a frequency table depend on those results, so only the people may be published.
    """

    results: Suppression = field(default_factory=Suppression)
    outcomes: Suppression = field(default_factory=Suppression)
    protected: frozenset[Subpopulation] = frozenset()
    protected_outcomes: frozenset[Subpopulation] = frozenset()
    rows: Mapping[TableKey, Mapping[str, SuppressedRow]] = field(default_factory=dict)
    inherited: frozenset[Subpopulation] = frozenset()
    solvable_attributes: frozenset[str] = frozenset()
    masked_row_count: int = 0
    masked_size: int = 0

    @classmethod
    def from_masked_groups(cls, complete: AuditResult, masked: AuditResult) -> Redaction:
        """List as suppressed the groups of `complete` that `masked`, the audit without them, lacks."""
        first_complete, first_masked = (
            next(iter(get_stage_results(result).values())) for result in (complete, masked)
        )
        rows: dict[TableKey, dict[str, SuppressedRow]] = {
            (None, name): {
                label: SuppressedRow(group.subpopulation, group.labels, bool(group.excluded))
                for label, group in attribute.groups.items()
                if label not in first_masked.attributes[name].groups
            }
            for name, attribute in first_complete.attributes.items()
            if name in first_masked.attributes
        }
        return cls(
            protected=frozenset(row.key for table_rows in rows.values() for row in table_rows.values()),
            rows=rows,
            masked_row_count=first_masked.skipped_rows - first_complete.skipped_rows,
            masked_size=first_complete.person_count - first_masked.person_count,
        )

    def get_suppression(self, *, uses_outcomes: bool) -> Suppression:
        """Return the suppression that applies to a statistic."""
        return self.outcomes if uses_outcomes else self.results

    def get_protected(self, *, uses_outcomes: bool) -> frozenset[Subpopulation]:
        """Return the subpopulations on whose results a statistic must not depend."""
        return self.protected_outcomes if uses_outcomes else self.protected


def plan_redactions(result: AuditResult, min_cell: int, initial: Redaction) -> dict[str | None, Redaction]:
    """Extend `initial` for each stage in order, and last, under None, for `result` itself."""
    redactions: dict[str | None, Redaction] = {}
    previous = initial
    for stage, stage_result in get_stage_results(result).items():
        previous = _plan_redaction(stage_result, min_cell, previous) if min_cell else previous
        redactions[stage] = previous
    return redactions


def get_stage_results(result: AuditResult) -> dict[str | None, AuditResult]:
    """Return the stages of a funnel in order, and last, under None, `result` itself."""
    return dict([*(result.stages or {}).items(), (None, result)])


def get_group_key(result: AuditResult, attribute: AttributeResult, group: GroupResult) -> Subpopulation:
    """Return the suppression key of `group`. Inferred groups are parts of their observed subpopulation."""
    if not attribute.reconstructed:
        return group.subpopulation
    inferred_names = {*result.randomized, *(result.probabilities or ())}
    conditions = zip(attribute.of, group.labels, strict=True)
    return group.subpopulation | {condition for condition in conditions if condition[0] in inferred_names}


def _iter_tables(result: AuditResult) -> Iterator[tuple[TableKey, AttributeResult]]:
    for stratum, population in [(None, result), *result.strata.items()]:
        for name, attribute in population.attributes.items():
            yield (stratum, name), attribute


def _plan_redaction(result: AuditResult, min_cell: int, previous: Redaction) -> Redaction:
    sizes = {TOTAL: result.sample_size, **result.subpopulation_sizes}
    priorities: dict[Subpopulation, int] = {TOTAL: 0}
    small, small_denominators = set[Subpopulation](), set[Subpopulation]()
    for (stratum, _), attribute in _iter_tables(result):
        has_probabilities = not set(attribute.of).isdisjoint(result.probabilities or ())
        references = attribute.reference, attribute.within_strata and attribute.within_strata.reference
        for name, group in attribute.groups.items():
            key = get_group_key(result, attribute, group)
            if attribute.reconstructed and not has_probabilities:
                # Randomization protects an inferred group, unless its observed subpopulation is small.
                sizes[key] = min(max(group.sample_size, min_cell), sizes[group.subpopulation])
            else:
                sizes[key] = min(group.sample_size, sizes[group.subpopulation])
                if round(min(_iter_joint_denominators(group), default=min_cell), 6) < min_cell:
                    small_denominators.add(key)
            if round(sizes[key], 6) < min_cell:
                small.add(key)
            # Complements are taken from strata first, then from intersections, and from references last.
            table_priority = 0 if stratum is not None else 2 if len(attribute.of) > 1 else 4
            priorities[key] = table_priority + (name in references)

    def suppress_subpopulations(
        required: set[Subpopulation], hidden: frozenset[Subpopulation]
    ) -> Suppression:
        suppression = Suppression.from_sizes(
            sizes,
            min_cell,
            unpublished=hidden | (sizes.keys() - priorities.keys()),
            required=required,
            get_priority=priorities.__getitem__,
        )
        return replace(suppression, suppressed=suppression.suppressed | required | hidden)

    inherited = previous.results.suppressed
    results = suppress_subpopulations(small, inherited)
    complements = set[Subpopulation]()
    for _, keys in _iter_solvable_groups(result, small, results):
        if len(keys) >= _MIN_SUPPRESSED_STRATA:
            keys.sort(key=lambda key: (not results.is_suppressed(key), round(sizes[key], 6)))
            complements.update(keys[:_MIN_SUPPRESSED_STRATA])
    if complements:
        results = suppress_subpopulations(small | complements, inherited)
    outcomes = results
    if not small_denominators <= small:
        outcomes = suppress_subpopulations(
            small_denominators | small, results.suppressed - small_denominators - small
        )

    rows = {table_key: dict(table_rows) for table_key, table_rows in previous.rows.items()}
    for table_key, attribute in _iter_tables(result):
        for name, group in attribute.groups.items():
            if (key := get_group_key(result, attribute, group)) in results.suppressed:
                row = SuppressedRow(key, group.labels, bool(group.excluded))
                rows.setdefault(table_key, {}).setdefault(name, row)
    protected = previous.protected | small
    solvable = frozenset(name for name, _ in _iter_solvable_groups(result, small, results))
    return replace(
        previous,
        results=results,
        outcomes=outcomes,
        protected=protected,
        protected_outcomes=protected | small_denominators,
        rows=rows,
        inherited=inherited,
        solvable_attributes=solvable,
    )


def _iter_solvable_groups(
    result: AuditResult, small: set[Subpopulation], suppression: Suppression
) -> Iterator[tuple[str, list[Subpopulation]]]:
    """Yield the attribute and the strata of each group whose small stratum could be solved for.

    A group's pooled and stratified results are two equations in its strata, so three must be suppressed.
    """
    for name, attribute in result.attributes.items():
        keys_by_group: defaultdict[tuple[str, ...], list[Subpopulation]] = defaultdict(list)
        for stratum in result.strata.values():
            for group in stratum.attributes[name].groups.values():
                keys_by_group[group.labels].append(get_group_key(result, stratum.attributes[name], group))
        for group in attribute.groups.values():
            keys = keys_by_group[group.labels]
            if small.isdisjoint(keys) or suppression.is_suppressed(get_group_key(result, attribute, group)):
                continue
            if sum(map(suppression.is_suppressed, keys)) < _MIN_SUPPRESSED_STRATA:
                yield name, keys


def _iter_joint_denominators(group: GroupResult) -> Iterator[float]:
    """Yield the denominators of the outcome statistics that can be calculated from each other."""
    return (size for metric, size in group.denominators.items() if not metric.startswith("recall_"))
