"""A monitor's state resolved into limits and groups, which all its analyses share."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from evenhand.aggregation.tallies import Tally
from evenhand.auditing.options import AuditOptions
from evenhand.dataset.arrays import FloatArray, sum_by_index
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.monitoring.batch_statistics import OUTCOMES, BatchStatistics
from evenhand.monitoring.state import MonitorState
from evenhand.monitoring.updates import PeriodLabel
from evenhand.stats.group_set import GroupSet
from evenhand.stats.group_sizes import is_undersized
from evenhand.stats.grouping import Grouping
from evenhand.stats.limits import Limit
from evenhand.stats.membership.base import Membership
from evenhand.stats.membership.factory import build_memberships
from evenhand.stats.metrics import Metric
from evenhand.stats.missing_at_random import validate_missing_at_random
from evenhand.stats.reference_groups import resolve_reference_groups

MAX_MONITORED_GROUPS = 200  # every pair is tested, so the time is quadratic in the number of groups


@dataclass(frozen=True)
class MonitorContext:
    """The limits and the groups of a monitor.

    Attributes
    ----------
    statistics, tally
        The stored sums and their total, with each attribute's nonresponse values merged.
    limits : list of tuple
        Each limit with each rate that it constrains.
    groupings : dict
        By the name of a limit's attribute or intersection.
    """

    options: AuditOptions
    statistics: BatchStatistics
    tally: Tally
    memberships: list[Membership]
    limits: list[tuple[Limit, Metric]]
    groupings: Mapping[str, Grouping]
    references: Mapping[str, int]

    @classmethod
    def from_state(cls, state: MonitorState) -> Self:
        """Resolve the limits of `state`, and validate them against its groups."""
        options = state.settings.to_audit_options()
        tally, cell_mapping = state.batch_statistics.to_tally().merge_nonresponse_groups()
        statistics = state.batch_statistics.remap_cells(tally.attributes, tally.cells, cell_mapping)
        if options.missing_outcomes == "random":
            # Each period separately, since recent periods lack outcomes whatever their decisions were.
            for counts in statistics.sum_by_period(statistics.sums.sample_size).sum(axis=1):
                validate_missing_at_random(np.maximum(counts, 0), OUTCOMES)
        memberships = build_memberships(
            tally, indicators=state.settings.indicators, excluded_names=options.named_attributes
        )
        limits = options.build_limits([membership.name for membership in memberships])
        return cls(
            options,
            statistics,
            tally,
            memberships,
            [(limit, metric) for limit in limits for metric in limit.metrics],
            {limit.name: _build_grouping(limit, memberships, len(tally.cells)) for limit in limits},
            resolve_reference_groups(options.reference, memberships),
        )

    @cached_property
    def period_labels(self) -> list[PeriodLabel]:
        """The periods' labels in chronological order."""
        return [period.label for period in self.statistics.periods]

    @cached_property
    def period_totals(self) -> BatchStatistics:
        """The sums with one batch for each period."""
        return self.statistics.merge_period_batches()

    @property
    def unknown_counts(self) -> dict[str, int]:
        """By attribute, the number of rows with a decision whose group is unknown."""
        counts = self.tally.cell_totals.count
        return {membership.name: round(membership.count_unknown(counts)) for membership in self.memberships}

    def build_group_set(self, name: str, cell_sizes: FloatArray, cell_weights: FloatArray) -> GroupSet:
        """Classify the groups of the attribute `name`, given every cell's sample size and weight."""
        grouping = self.groupings[name]
        sample_sizes, weights = (
            np.bincount(grouping.block_index, values[grouping.cells]).astype(float)
            for values in (cell_sizes, cell_weights)
        )
        total_size, reference = float(cell_sizes.sum()), self._reference_indices[name]
        if self.options.exclude_small:
            return GroupSet.from_grouping(
                grouping,
                sample_sizes,
                weights,
                cell_sample_sizes=cell_sizes,
                total_sample_size=total_size,
                references=self.references,
                exclude_small=True,
            )
        # This runs for every batch and period, and observed groups need no estimate of their size.
        is_small, is_excluded = is_undersized(sample_sizes, total_size), np.zeros(len(weights), dtype=bool)
        return GroupSet(grouping, sample_sizes, weights, total_size, is_small, is_excluded, reference)

    @cached_property
    def _reference_indices(self) -> dict[str, int | None]:
        return {name: item.find_reference_index(self.references) for name, item in self.groupings.items()}


def sum_by_group(values: FloatArray, grouping: Grouping) -> FloatArray:
    """Sum `values`, whose second axis is the cells, by group."""
    by_cell = values.swapaxes(0, 1)[grouping.cells]
    return sum_by_index(grouping.block_index, by_cell, grouping.group_count).swapaxes(0, 1)


def _build_grouping(limit: Limit, memberships: list[Membership], cell_count: int) -> Grouping:
    limit_memberships = [memberships[index] for index in limit.attribute_indices]
    grouping = Grouping.from_known_cells(limit_memberships, np.arange(cell_count))
    if grouping is None:
        raise InputError(
            t"{limit.name} is unknown in every row, so there are no groups to compare. Check "
            t"{Parameter('sensitive_features')}."
        )
    if grouping.group_count > MAX_MONITORED_GROUPS:
        raise InputError(
            t"{limit.name} has {grouping.group_count:,} groups, and a monitor compares at most "
            t"{MAX_MONITORED_GROUPS}. Combine groups with {Parameter('merge')} or {Parameter('bands')}."
        )
    return grouping
