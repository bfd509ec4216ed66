"""The auditor: every attribute, intersection and stratum of one kind of prediction, as one result."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import UNSET
from msgspec.structs import asdict

from evenhand.auditing.limits import LimitChecker
from evenhand.auditing.metric_estimator import (
    Columns,
    Measurements,
    MetricEstimator,
    SupplementaryEstimator,
    round_to_integers,
    select_reference,
    transpose_columns,
)
from evenhand.auditing.proxy_diagnostics import summarize_proxies
from evenhand.auditing.results import (
    AttributeResult,
    AuditResult,
    GroupComparison,
    GroupResult,
    LimitResult,
    PopulationResult,
    PrivacySummary,
)
from evenhand.dataset.arrays import IntArray
from evenhand.dataset.columns import get_column_name
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.roles import Role
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.report.suppression import TOTAL, Subpopulation
from evenhand.stats.estimates import Estimate
from evenhand.stats.group_set import GroupSet
from evenhand.stats.grouping import Grouping, Strata
from evenhand.stats.grouping_notes import build_grouping_notes
from evenhand.stats.limits import Limit, enumerate_attribute_combinations
from evenhand.stats.membership.base import Membership
from evenhand.stats.membership.randomized import RandomizedMembership
from evenhand.stats.missing_prediction_bias import count_unobserved_groups, sum_missing_predictions
lazy from evenhand.auditing.adjustment.estimator import AdjustmentEstimator

MAX_LISTED_STRATA = 200
MAX_SUPPLEMENTED_GROUPS = 500  # a regression compares every pair of groups


class Auditor:
    """Measures and checks the groups of `estimator`.

    Parameters
    ----------
    estimator : MetricEstimator
    supplements : sequence of SupplementaryEstimator, default=()
        They add columns to the tables of the whole sample.
    limited_adjustment : AdjustmentEstimator, optional
        The one of `supplements` to whose adjusted gap the limits apply.
    """

    def __init__(
        self,
        estimator: MetricEstimator,
        supplements: Sequence[SupplementaryEstimator] = (),
        limited_adjustment: AdjustmentEstimator | None = None,
    ) -> None:
        self._estimator, self._supplements = estimator, supplements
        self._tally, self._options = estimator.tally, estimator.options
        self._all_cells = np.arange(len(self._tally.cells))
        controls = self._tally.controls
        self._strata = Strata.from_controls(controls, self._tally.cells) if controls else None
        self._limit_checker = LimitChecker(estimator, limited_adjustment, self._strata)
        self._omissions: list[str] = []

    def compute_result(self) -> AuditResult:
        """Run the audit."""
        all_memberships = self._estimator.memberships
        names = [membership.name for membership in all_memberships]
        all_limits = self._options.build_limits(names)
        attributes, memberships_by_table, limit_results = {}, {}, list[LimitResult]()
        for name, attribute_indices in enumerate_attribute_combinations(names).items():
            memberships = [all_memberships[index] for index in attribute_indices]
            limits = [limit for limit in all_limits if limit.name == name]
            grouping = Grouping.from_known_cells(memberships, self._all_cells)
            if not self._is_measurable(name, grouping, limits):
                continue
            groups = None if grouping is None else self._estimator.build_group_set(grouping, self._all_cells)
            attributes[name] = self._build_attribute_result(name, memberships, groups, self._all_cells, TOTAL)
            memberships_by_table[name] = memberships
            for limit in limits:
                assert groups is not None
                limit_results += self._limit_checker.check_limit(limit, groups)
        population = self._summarize_population(self._all_cells, TOTAL, attributes)
        return self._build_result(population, self._audit_strata(memberships_by_table), limit_results)

    def _is_measurable(self, name: str, grouping: Grouping | None, limits: Sequence[Limit]) -> bool:
        """Return whether to report the table `name`. Only an intersection without limits may be omitted."""
        if grouping is None:
            if limits:
                raise InputError(
                    t"No row has a known {name}, so no limit on it can be checked.",
                    parameter="sensitive_features",
                )
            return True
        if (excess := self._estimator.describe_size_excess(grouping)) is None:
            return True
        if limits or len(grouping.memberships) == 1:
            raise _make_size_error(name, excess)
        self._omissions.append(f"{name} {excess}. It is omitted.")
        return False

    def _audit_strata(
        self, memberships_by_table: Mapping[str, Sequence[Membership]]
    ) -> dict[str, PopulationResult]:
        if (strata := self._strata) is None:
            return {}
        if len(strata) > MAX_LISTED_STRATA:
            self._omissions.append(
                f"The {len(strata):,} strata are used, but only up to {MAX_LISTED_STRATA} are listed."
            )
            return {}
        results, control_names = {}, [control.name for control in strata.controls]
        for stratum_name, labels, cells in zip(strata.names, strata.labels, strata.cells, strict=True):
            key, attributes = frozenset(zip(control_names, labels, strict=True)), {}
            for name, memberships in memberships_by_table.items():
                grouping = Grouping.from_known_cells(memberships, cells)
                groups = None if grouping is None else self._estimator.build_group_set(grouping, cells)
                attributes[name] = self._build_attribute_result(name, memberships, groups, cells, key)
            results[stratum_name] = self._summarize_population(cells, key, attributes, labels=labels)
        return results

    def _summarize_population(
        self, cells: IntArray, key: Subpopulation, attributes: dict[str, AttributeResult], **fields: Any
    ) -> PopulationResult:
        sample_size = float(self._tally.cell_sample_sizes[cells].sum())
        fields |= self._estimator.summarize_population(Grouping([], cells))
        return PopulationResult(
            subpopulation=key,
            sample_size=sample_size,
            person_count=round(sample_size),
            attributes=attributes,
            **fields,
        )

    def _build_attribute_result(
        self,
        name: str,
        memberships: Sequence[Membership],
        groups: GroupSet | None,
        cells: IntArray,
        population_key: Subpopulation,
    ) -> AttributeResult:
        """Measure the table `name` among `cells`. `groups` is None if none of them has a known group."""
        estimator, is_whole_sample = self._estimator, population_key == TOTAL
        people = round(float(self._tally.cell_sample_sizes[cells].sum()))
        # Nonresponse may be hidden behind randomized values too, so the unknown are counted as a remainder.
        known_people = 0 if groups is None else round(float(groups.sample_sizes.sum()))
        fields: dict[str, Any] = {
            "of": [membership.name for membership in memberships],
            "reconstructed": any(membership.weights is not None for membership in memberships),
            "unknown": max(people - known_people, 0),
        }
        if groups is None:
            fields |= estimator.get_empty_table_fields()
            return AttributeResult(**fields)

        columns = self._describe_groups(groups, population_key)
        if self._tally.skipped_rows:
            grouping = groups.grouping
            missing = sum_missing_predictions(self._tally, grouping, None if is_whole_sample else cells)
            missing_counts = grouping.sum_by_group(missing.by_cell.count.sum(axis=1)[grouping.cells])
            columns["missing_predictions"] = round_to_integers(np.maximum(missing_counts, 0))
            fields["unknown_missing_predictions"] = round(float(missing.unassigned.count.sum()))
            if is_whole_sample:
                fields["unobserved_groups"] = count_unobserved_groups(self._tally, grouping, missing)
        measurements = [estimator.measure_groups(groups)]
        if is_whole_sample:
            measurements += self._measure_supplements(name, groups, measurements[0].reference)
            if self._strata is not None:
                standardized = estimator.measure_within_strata(groups, self._strata)
                fields["within_strata"] = _build_comparison(groups, columns, [standardized])
            if groups.within_area is not None:
                within_area = estimator.measure_groups(groups.within_area)
                fields["within_area"] = _build_comparison(groups, columns, [within_area])
        return AttributeResult(**fields, **asdict(_build_comparison(groups, columns, measurements)))

    def _describe_groups(self, groups: GroupSet, population_key: Subpopulation) -> Columns:
        """Return the columns of `GroupResult` that every kind of audit has."""
        observed_attributes = [
            (index, membership.name)
            for index, membership in enumerate(groups.grouping.memberships)
            if membership.weights is None
        ]
        columns: Columns = {
            "labels": groups.labels,
            "subpopulation": [
                population_key.union([(name, labels[index]) for index, name in observed_attributes])
                for labels in groups.labels
            ],
            "sample_size": groups.sample_sizes.tolist(),
            "is_eligible": groups.is_eligible.tolist(),
            "n": round_to_integers(self._estimator.compute_group_sizes(groups.grouping).row_counts),
            "is_undersized": groups.is_undersized.tolist(),
        }
        # The JSON of decisions has these two keys only where they apply.
        if self._options.kind != "decision" or self._tally.sums.has_repeated_persons:
            columns["person_count"] = round_to_integers(groups.sample_sizes)
        if self._options.kind != "decision" or self._options.exclude_small:
            columns["excluded"] = groups.is_excluded.tolist()
        return columns

    def _measure_supplements(self, name: str, groups: GroupSet, reference: int | None) -> list[Measurements]:
        if self._supplements and len(groups) > MAX_SUPPLEMENTED_GROUPS:
            excess = (
                f"has {len(groups):,} groups, and adjustment and custom metrics compare at most "
                f"{MAX_SUPPLEMENTED_GROUPS}"
            )
            if len(groups.grouping.memberships) == 1:
                raise _make_size_error(name, excess)
            self._omissions.append(f"{name} {excess}. They are omitted for it.")
            return []
        reference = select_reference(groups) if reference is None else reference
        return [
            supplement.measure_groups(supplement.match_groups(groups), reference)
            for supplement in self._supplements
        ]

    def _build_result(
        self, population: PopulationResult, strata: dict[str, PopulationResult], limits: list[LimitResult]
    ) -> AuditResult:
        estimator, tally, options = self._estimator, self._tally, self._options
        fields: dict[str, Any] = asdict(population) | _describe_dataset(estimator.dataset, options.kind)
        for source in (estimator, *self._supplements):
            fields |= source.get_result_fields()
        return AuditResult(
            **fields,
            kind=options.kind,
            subpopulation_sizes=_collect_subpopulation_sizes([population, *strata.values()]),
            rows=tally.rows,
            skipped_rows=tally.skipped_rows,
            confidence=float(options.confidence),
            adverse=bool(options.adverse),
            log=bool(options.log),
            weighted=tally.sums.is_weighted,
            unit=tally.unit,
            has_repeated_persons=tally.sums.has_repeated_persons,
            assumptions=options.stated_assumptions
            | ({"disjoint_batches": True} if tally.has_disjoint_batches else {}),
            outcomes_missing_at_random=options.are_outcomes_missing_at_random,
            standard=options.standard,
            exclude_small=bool(options.exclude_small),
            controls=[control.name for control in tally.controls],
            randomized={
                membership.name: _summarize_privacy(membership)
                for membership in estimator.memberships
                if isinstance(membership, RandomizedMembership)
            },
            probabilities=summarize_proxies(estimator.memberships, tally.cell_sample_sizes, options.tail),
            passed=combine_verdicts(limits),
            limits=limits,
            strata=strata,
            negative_values=tally.negative_values,
            nonresponse_counts=tally.nonresponse_counts,
            notes=[
                *self._limit_checker.notes,
                *build_grouping_notes(tally, estimator.memberships),
                *estimator.notes,
            ],
            omitted=self._omissions,
        )


def combine_verdicts(limits: Sequence[LimitResult]) -> bool | None:
    """Return whether every limit is shown to hold, or None if there are no limits."""
    return all(limit.verdict == "within" for limit in limits) if limits else None


def _build_comparison(
    groups: GroupSet, common_columns: Columns, measurements: Sequence[Measurements]
) -> GroupComparison:
    """Combine `measurements`, of which the first sets the reference, with the groups in their sort order."""
    columns: dict[str, Sequence[Any]] = dict(common_columns)
    fields: dict[str, Any] = {}
    denominators: dict[str, list[float]] = {}
    gaps: dict[str, Estimate] = {}
    reference = measurements[0].reference
    for measurement in measurements:
        columns |= measurement.columns
        fields |= measurement.fields
        gaps |= measurement.gaps
        denominators |= {name: sizes.tolist() for name, sizes in measurement.denominators.items()}
    columns["denominators"] = transpose_columns(denominators, len(groups))
    rows, order = transpose_columns(columns, len(groups)), np.lexsort(groups.grouping.codes.T[::-1])
    return GroupComparison(
        reference=None if reference is None else groups.names[reference],
        reference_named=groups.named_reference is not None,
        groups={groups.names[index]: GroupResult(**rows[index]) for index in order.tolist()},
        gaps=gaps,
        **fields,
    )


def _collect_subpopulation_sizes(populations: Sequence[PopulationResult]) -> dict[Subpopulation, float]:
    """Return the people under each key. Inferred groups share a key, so their sizes are added."""
    sizes = {population.subpopulation: population.sample_size for population in populations}
    tables = [table for population in populations for table in population.attributes.values()]
    for table in sorted(tables, key=lambda table: table.reconstructed):
        table_sizes: defaultdict[Subpopulation, float] = defaultdict(float)
        for group in table.groups.values():
            table_sizes[group.subpopulation] += group.sample_size
        sizes |= {key: size for key, size in table_sizes.items() if key not in sizes}
    return sizes


def _describe_dataset(dataset: Dataset | None, kind: str) -> dict[str, object]:
    if dataset is None:
        return {"column": kind}
    sources = [column.source for column in dataset.get_columns(Role.SCORE, Role.DECISION)]
    areas = [column.source for column in dataset.get_columns(Role.GEOGRAPHY)]
    return {
        "column": sources[0] if sources and isinstance(sources[0], str) else kind,
        "geography": (get_column_name(areas[0]) or "geography") if areas else UNSET,
        "filtered_row_count": dataset.filtered_row_count,
        "missing_values": {name: list(values) for name, values in dataset.sentinels.missing_values.items()},
    }


def _summarize_privacy(membership: RandomizedMembership) -> PrivacySummary:
    mechanism = membership.mechanism
    epsilon = mechanism.epsilon_at(mechanism.delta)
    return PrivacySummary(
        type(mechanism).__name__, epsilon if math.isfinite(epsilon) else None, mechanism.delta
    )


def _make_size_error(name: str, excess: str) -> InputError:
    return InputError(t"{name} {excess}. Combine groups with {Parameter('merge')} or {Parameter('bands')}.")
