"""The interface through which the auditor measures each kind of prediction."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np

from evenhand.aggregation.tallies import Tally
from evenhand.auditing.options import AuditOptions
from evenhand.dataset.arrays import FloatArray, IntArray
from evenhand.dataset.dataset import Dataset
from evenhand.stats.estimates import Estimate, EstimateArray
from evenhand.stats.group_set import GroupSet
from evenhand.stats.grouping import Grouping, Strata
from evenhand.stats.limits import Limit
from evenhand.stats.membership.factory import build_memberships
from evenhand.stats.reference_groups import resolve_reference_groups
from evenhand.stats.row_accounting import RowAccounting
from evenhand.stats.verdict import Disparity

type ResultFields = dict[str, object]
type Columns = dict[str, Sequence[object]]


@dataclass(frozen=True)
class Measurements:
    """What one estimator contributes to one table of groups.

    Attributes
    ----------
    columns : dict
        By field of `GroupResult`, a value for each group.
    gaps : dict
        By statistic, the gap among the eligible groups.
    reference : int or None
        The index of the group to which differences and ratios refer.
    denominators : dict
        By metric, the number of each group's people from whom it is computed.
    fields : dict
        Further fields of `GroupComparison`.
    """

    columns: Columns
    gaps: dict[str, Estimate] = field(default_factory=dict)
    reference: int | None = None
    denominators: dict[str, FloatArray] = field(default_factory=dict)
    fields: ResultFields = field(default_factory=dict)


class GroupSizes(NamedTuple):
    """Each group's rows, people and survey weight. They are estimates for inferred groups."""

    row_counts: FloatArray
    sample_sizes: FloatArray
    weights: FloatArray


class LimitedStatistic(NamedTuple):
    """A disparity that a limit constrains, and the fraction of the people in strata that the groups share."""

    disparity: Disparity
    shared_strata_fraction: float = 1.0


class BaseEstimator:
    """Sums by cell, and the cells' memberships in the groups. An audit of a stored tally has no `dataset`."""

    def __init__(self, tally: Tally, options: AuditOptions, dataset: Dataset | None) -> None:
        self.tally, self.options, self.dataset = tally, options, dataset
        self.memberships = build_memberships(
            tally,
            scheme=options.scheme,
            dataset=dataset,
            indicators=options.indicators,
            excluded_names=options.named_attributes,
        )
        self._references = resolve_reference_groups(options.reference, self.memberships)

    def get_result_fields(self) -> ResultFields:
        """Return the fields of `AuditResult` that only this estimator knows."""
        return {}

    def match_groups(self, groups: GroupSet) -> GroupSet:
        """Return the same `groups`, which another estimator formed, among this estimator's cells."""
        membership_by_name = {membership.name: membership for membership in self.memberships}
        memberships = [
            membership_by_name[item.name].to_within_area()
            if item.is_within_area
            else membership_by_name[item.name]
            for item in groups.grouping.memberships
        ]
        grouping = Grouping.from_known_cells(memberships, np.arange(len(self.tally.cells)))
        assert grouping is not None and grouping.format_labels() == groups.names
        return replace(groups, grouping=grouping)


class MetricEstimator(BaseEstimator, ABC):
    """The statistics of one kind of prediction.

    The auditor forms the groups, intersections and strata, evaluates the limits, and builds the result. A
    subclass only measures the groups that it is given.
    """

    max_groups: ClassVar[int]
    # What a limit that is met assumes about missing predictions, if they have no fixed range.
    missing_prediction_note: str | None = None
    notes: Sequence[str] = ()

    @abstractmethod
    def measure_groups(self, groups: GroupSet) -> Measurements:
        """Measure `groups` in the whole sample or in one stratum."""

    @abstractmethod
    def measure_within_strata(self, groups: GroupSet, strata: Strata) -> Measurements:
        """Measure `groups` at the same distribution of `strata`, and set the field `compared_fraction`."""

    @abstractmethod
    def build_statistics(
        self, groups: GroupSet, limit: Limit, strata: Strata | None
    ) -> dict[str, LimitedStatistic]:
        """Return by name each statistic that `limit` constrains, standardized over `strata` if given."""

    @abstractmethod
    def compute_accounting(
        self, groups: GroupSet, name: str, strata: Strata | None, cells: IntArray | None = None
    ) -> RowAccounting:
        """Bound the effect on the statistic `name` of the excluded rows, in `cells` or overall."""

    @abstractmethod
    def weight_by_person(self) -> Self:
        """Return the estimator in which each person has the same total weight."""

    def convert_to_limit_units(self, disparity: Disparity, groups: GroupSet) -> Disparity:
        """Express `disparity`, which may be a supplementary estimator's, in the units of the limit."""
        return disparity

    def summarize_population(self, grouping: Grouping) -> ResultFields:
        """Return further fields of `PopulationResult`. `grouping` has all its people in one group."""
        return {}

    def get_empty_table_fields(self) -> ResultFields:
        """Return further fields of a `GroupComparison` that has no groups."""
        return {}

    def describe_size_excess(self, grouping: Grouping) -> str | None:
        """Return a clause on why `grouping` is too large to measure, or None if it is not."""
        if grouping.group_count <= self.max_groups:
            return None
        return f"has {grouping.group_count:,} groups, and this audit compares at most {self.max_groups:,}"

    def compute_group_sizes(self, grouping: Grouping) -> GroupSizes:
        """Compute or estimate the size of each group."""
        sums = self.tally.sums
        row_counts, sample_sizes, weights = (
            np.maximum(grouping.sum_by_group(array[grouping.cells].sum(axis=(1, 2))), 0)
            for array in (sums.count, sums.sample_size, sums.weight)
        )
        return GroupSizes(row_counts, sample_sizes.round(6), weights)  # fractions of people sum inexactly

    def build_group_set(self, grouping: Grouping, cells: IntArray) -> GroupSet:
        """Classify the groups of `grouping`. `cells` are the population's, including the unknown group's."""
        sizes, cell_sample_sizes = self.compute_group_sizes(grouping), self.tally.cell_sample_sizes
        return GroupSet.from_grouping(
            grouping,
            sizes.sample_sizes,
            sizes.weights,
            cell_sample_sizes=cell_sample_sizes,
            total_sample_size=float(cell_sample_sizes[cells].sum()),
            references=self._references,
            exclude_small=bool(self.options.exclude_small),
            keeps_undersized=self.options.standard is not None,
        )


class SupplementaryEstimator(BaseEstimator, ABC):
    """Further statistics for the tables of the whole sample. Its cells may be finer than the audit's."""

    @abstractmethod
    def measure_groups(self, groups: GroupSet, reference: int) -> Measurements:
        """Measure `groups`, which `match_groups` returned, against the group with the index `reference`."""


def select_reference(groups: GroupSet) -> int:
    """Return the named reference group, or else the largest."""
    if groups.named_reference is not None:
        return groups.named_reference
    return int(np.argmax(np.round(groups.sample_sizes, 6) * (groups.weights > 0)))


def mask_for_missing_outcomes(
    estimates: EstimateArray, missing_counts: FloatArray, sample_sizes: FloatArray
) -> EstimateArray:
    """Remove what missing outcomes leave undefined, for a statistic that one outcome can move without bound.

    A group that lacks any outcome has no interval. It has no value either if the missing fraction exceeds
    1 / sqrt(n), the order of the sampling error.
    """
    exceeds_sampling_error = missing_counts > np.sqrt(sample_sizes)
    low, high = (np.where(missing_counts > 1e-9, np.nan, bound) for bound in (estimates.low, estimates.high))
    weighted = (
        None if estimates.weighted is None else np.where(exceeds_sampling_error, np.nan, estimates.weighted)
    )
    return EstimateArray(np.where(exceeds_sampling_error, np.nan, estimates.value), low, high, weighted)


def transpose_columns[T](columns: Mapping[str, Sequence[T]], group_count: int) -> list[dict[str, T]]:
    """Convert a list of the groups' values for each name to a dictionary for each group."""
    return [{name: values[group] for name, values in columns.items()} for group in range(group_count)]


def transpose_estimates(by_name: Mapping[str, EstimateArray], group_count: int) -> list[dict[str, Estimate]]:
    """Convert the groups' estimates for each name to a dictionary for each group."""
    return transpose_columns({name: estimates.to_list() for name, estimates in by_name.items()}, group_count)


def round_nonzero_counts(counts: FloatArray) -> list[int]:
    """Round `counts`, but no positive one to 0, as one of a person's rows is a fraction of a person."""
    return round_to_integers(np.where(counts > 1e-6, np.maximum(counts, 1), 0))


def round_to_integers(values: FloatArray) -> list[int]:
    """Round `values` to Python integers."""
    rounded: list[int] = np.rint(values).astype(np.int64).tolist()
    return rounded
