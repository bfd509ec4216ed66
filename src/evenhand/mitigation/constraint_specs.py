"""The sets of group rates that each limit constrains."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from evenhand.aggregation.cell_statistics import OutcomeClass
from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray, divide_or_nan
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter
from evenhand.mitigation.options import MitigationOptions
from evenhand.stats.group_set import GroupSet
from evenhand.stats.group_sizes import MIN_SAMPLE_SIZE
from evenhand.stats.grouping import Grouping, Strata, find_group_indices
from evenhand.stats.limits import Limit
from evenhand.stats.membership.base import Membership
from evenhand.stats.membership.factory import to_within_area
from evenhand.stats.metrics import Metric, MissingOutcomeAssumption


@dataclass(frozen=True)
class CellCounts:
    """The sums of the fitting rows by cell.

    `weight` and `squared_weight` are cells x outcomes. `sample_size` counts all the rows of each cell, even
    where the weights are those of a holdout sample.
    """

    outcomes: tuple[OutcomeClass, ...]
    sample_size: FloatArray
    weight: FloatArray
    squared_weight: FloatArray

    def compute_estimator_variants(self, grouping: Grouping) -> list[FloatArray]:
        """Return the cells' weights in the groups of `grouping`, under each estimator."""
        return grouping.compute_variant_weights(
            self.weight[grouping.cells].sum(axis=1), self.squared_weight[grouping.cells].sum(axis=1)
        )

    def build_group_set(
        self, grouping: Grouping, references: Mapping[str, int], *, exclude_small: bool
    ) -> GroupSet:
        """Classify the groups of `grouping`, relative to the whole sample."""
        return GroupSet.from_grouping(
            grouping,
            grouping.sum_by_group(self.sample_size[grouping.cells]),
            grouping.sum_by_group(self.weight[grouping.cells].sum(axis=1)),
            cell_sample_sizes=self.sample_size,
            total_sample_size=float(self.sample_size.sum()),
            references=references,
            exclude_small=exclude_small,
        )


@dataclass(frozen=True)
class OmittedGroup:
    """A group that cannot be compared. If it `is_required`, the limit cannot be certified."""

    name: str
    sample_size: int
    is_undersized: bool
    is_excluded: bool
    is_required: bool


@dataclass(frozen=True, eq=False)
class RateConstraintSpec:
    """One metric over one limit's groups, in one stratum, under one estimator of membership.

    Attributes
    ----------
    metric : Metric
        Complemented if the limit `uses_complement`.
    cells, membership_matrix
        The cells that take part, and each one's weight in each group: 0 or 1, unless `is_inferred`.
    estimator_variant_count : int
        The number of estimators, which is two or three for group probabilities without true groups.
    sample_size, weight, squared_weight
        The sums by group; the last two also by outcome.
    rate_coefficients
        The `Metric.get_binomial_indicators` of the rate that the search constrains.
    extreme_coefficients
        If missing outcomes leave the rate partially identified, those of its minimum and its maximum.
    reference : int or None
        The group that a ratio is relative to.
    excluded, unknown : bool array
        The groups that `exclude_small` excludes, and those of people whose group is unknown.
    groups, is_included
        All the stratum's groups, and the mask of those to which the other attributes refer.
    unknown_weights : float array or None
        For every cell of the tally, its weight among the stratum's people of unknown group, if there are any.
    omitted_weights : float array or None
        For each group, the weight of its members who are left out of its rate, and bounded instead.
    """

    limit: Limit
    metric: Metric
    stratum: int
    stratum_suffix: str
    group_names: list[str]
    cells: IntArray
    membership_matrix: FloatArray
    is_inferred: bool
    estimator_variant_count: int
    sample_size: FloatArray
    weight: FloatArray
    squared_weight: FloatArray
    rate_coefficients: FloatArray
    extreme_coefficients: tuple[FloatArray, FloatArray] | None
    reference: int | None
    excluded: BoolArray
    unknown: BoolArray
    omitted_groups: list[OmittedGroup]
    groups: GroupSet
    is_included: BoolArray
    unknown_weights: FloatArray | None
    omitted_weights: FloatArray | None = None

    @property
    def is_measurable(self) -> bool:
        """Whether there are two groups to compare."""
        return bool(np.count_nonzero(~self.excluded) > 1)

    @cached_property
    def size_order(self) -> IntArray:
        """The groups that are not excluded: the reference, and then by decreasing sample size."""
        sample_size = np.where(np.arange(len(self.sample_size)) == self.reference, np.inf, self.sample_size)
        order = np.argsort(-sample_size, kind="stable")
        return order[~self.excluded[order]]

    def mask_largest_groups(self, group_count: int) -> BoolArray:
        """Return a mask of the first `group_count` groups of `size_order`."""
        group_mask = np.zeros(len(self.sample_size), dtype=bool)
        group_mask[self.size_order[:group_count]] = True
        return group_mask

    def select_worst(self, disparities: Iterable[float]) -> float:
        """Return the largest gap or the smallest ratio."""
        return max(disparities) if self.limit.kind == "gap" else min(disparities)

    def select_compared_groups(self) -> GroupSet:
        """Return `groups` with those that are not included marked as excluded, and left out of the total."""
        is_excluded = self.groups.is_excluded | ~self.is_included
        return replace(self.groups, is_excluded=is_excluded, total_sample_size=float(self.sample_size.sum()))

    @cached_property
    def qualified_names(self) -> list[str]:
        """Each group's name, followed by its stratum's `stratum_suffix`."""
        return [name + self.stratum_suffix for name in self.group_names]

    @cached_property
    def numerator_increments(self) -> FloatArray:
        """The change in the rate's numerator from selecting unit weight of each outcome."""
        return np.asarray(self.rate_coefficients[1, :, 1] - self.rate_coefficients[0, :, 1])

    @cached_property
    def denominator_increments(self) -> FloatArray:
        """The change in the rate's denominator from selecting unit weight of each outcome."""
        return np.asarray(self.rate_coefficients[1].sum(axis=1) - self.rate_coefficients[0].sum(axis=1))

    @cached_property
    def is_linear(self) -> bool:
        """Whether the denominator is independent of the decisions."""
        return not self.denominator_increments.any()

    @cached_property
    def direction(self) -> int:
        """The sign of the rate's change as more is selected, or 0 if it is not monotone."""
        is_increasing = (self.numerator_increments > 0).any()
        is_decreasing = (self.numerator_increments < 0).any()
        return int(is_increasing) - int(is_decreasing) if self.is_linear else 0

    @cached_property
    def _zero_selection_totals(self) -> tuple[FloatArray, FloatArray]:
        binomial_counts = self.weight @ self.rate_coefficients[0]
        return binomial_counts[:, 1], binomial_counts.sum(axis=1)

    def compute_rates(self, selected: FloatArray) -> FloatArray:
        """Convert the weight selected, (..., cells, outcomes), to rates, (..., groups), or NaN."""
        selected_in_cells = selected[..., self.cells, :]
        (numerator, denominator) = self._zero_selection_totals
        numerator = numerator + selected_in_cells @ self.numerator_increments @ self.membership_matrix
        return (
            numerator / denominator
            if self.is_linear
            else divide_or_nan(
                numerator,
                denominator + selected_in_cells @ self.denominator_increments @ self.membership_matrix,
            )
        )

    def compute_group_rates(self, group: int, selected: FloatArray) -> FloatArray:
        """Return one group's rate for each of the selections `selected`, (selections, outcomes)."""
        numerator, denominator = (totals[group] for totals in self._zero_selection_totals)
        numerator = numerator + selected @ self.numerator_increments
        return (
            numerator / denominator
            if self.is_linear
            else divide_or_nan(numerator, denominator + selected @ self.denominator_increments)
        )

    def compute_rate_gradients(self, selected: FloatArray) -> FloatArray:
        """Return each rate's derivative with respect to the weight selected, groups x outcomes.

        By the quotient rule, d rate = (d numerator - rate * d denominator) / denominator.
        """
        denominator = (
            self._zero_selection_totals[1]
            + selected[self.cells] @ self.denominator_increments @ self.membership_matrix
        )
        return np.asarray(
            (self.numerator_increments - self.compute_rates(selected)[:, None] * self.denominator_increments)
            / denominator[:, None]
        )


def build_constraint_specs(
    counts: CellCounts,
    memberships: Sequence[Membership],
    strata: Strata,
    limit: Limit,
    references: Mapping[str, int],
    options: MitigationOptions,
    cell_mask: BoolArray,
) -> list[RateConstraintSpec]:
    """Build a spec for each stratum, estimator and metric of `limit`, over the cells in `cell_mask`."""
    limit_memberships = [memberships[attribute_index] for attribute_index in limit.attribute_indices]
    overall_grouping = Grouping.from_known_cells(limit_memberships, np.flatnonzero(cell_mask))
    if overall_grouping is None:
        return []
    overall_groups = counts.build_group_set(overall_grouping, references, exclude_small=options.exclude_small)
    reference = overall_groups.named_reference if limit.kind == "ratio" else None

    specs = []
    for stratum, (cells, values) in enumerate(
        zip(strata.cells, strata.format_labels("unknown"), strict=True)
    ):
        stratum_cells, groups = cells[cell_mask[cells]], overall_groups
        if strata.controls:
            if (grouping := Grouping.from_known_cells(limit_memberships, stratum_cells)) is None:
                continue
            # `exclude_small` is decided on all strata together.
            groups = replace(
                counts.build_group_set(grouping, references, exclude_small=False),
                is_excluded=overall_groups.is_excluded[find_group_indices(grouping, overall_grouping)],
            )
        stratum_label = ", ".join(
            f"{control.name} {value}" for control, value in zip(strata.controls, values, strict=True)
        )
        suffix = f" in {stratum_label}" if stratum_label else ""
        # From probabilities alone, the limit must hold under each estimator.
        estimator_variants = counts.compute_estimator_variants(groups.grouping)
        for weights in estimator_variants:
            sums = _StratumSums(counts, stratum_cells, groups, weights, len(estimator_variants), suffix)
            specs += [
                sums.build_spec(limit, metric, stratum, options, has_reference=reference is not None)
                for metric in limit.metrics
            ]
    if len(limit_memberships) > 1:
        return specs
    if all(len(spec.group_names) + len(spec.omitted_groups) < 2 for spec in specs):
        stratum_clause = " within any one stratum" if strata.controls else ""
        raise InputError(
            f"{limit.name} has no two groups to compare{stratum_clause}; its values are "
            f"{format_values(limit_memberships[0].attribute.groups)}. Check the column.",
            parameter="sensitive_features",
        )
    if reference is not None and all(spec.reference is None for spec in specs):
        raise InputError(
            t"The reference group {overall_grouping.format_labels()[reference]} of {limit.name} has too few "
            t"people. Set {Parameter('reference')} to a larger group."
        )
    return specs


def build_within_area_spec(spec: RateConstraintSpec, counts: CellCounts) -> RateConstraintSpec | None:
    """Return `spec` with the weights of the within-area estimate, or None if there is no `geography`."""
    if not (memberships := to_within_area(spec.groups.grouping.memberships)):
        return None
    grouping = Grouping(memberships, spec.groups.grouping.cells)
    weights = counts.compute_estimator_variants(grouping)[0]
    membership_matrix = grouping.build_membership_matrix(weights)[:, spec.is_included]
    return replace(spec, cells=grouping.cells, membership_matrix=membership_matrix)


class _StratumSums:
    """The sums of one stratum's `groups` under one estimator, including groups that cannot be compared."""

    def __init__(
        self,
        counts: CellCounts,
        stratum_cells: IntArray,
        groups: GroupSet,
        weights: FloatArray,
        estimator_variant_count: int,
        stratum_suffix: str,
    ) -> None:
        self.groups, self.outcomes, grouping = groups, counts.outcomes, groups.grouping
        self.stratum_suffix, self.estimator_variant_count = stratum_suffix, estimator_variant_count
        self.membership_matrix = grouping.build_membership_matrix(weights)
        self.weight = self.membership_matrix.T @ counts.weight[grouping.cells]
        self.squared_weight = (self.membership_matrix**2).T @ counts.squared_weight[grouping.cells]
        self.unknown_weights = None
        if groups.is_unknown.any() or len(grouping.cells) < len(stratum_cells):
            self.unknown_weights = np.zeros(len(counts.sample_size))
            self.unknown_weights[stratum_cells] = 1
            self.unknown_weights[grouping.cells] = self.membership_matrix[:, groups.is_unknown].sum(axis=1)

    def build_spec(
        self, limit: Limit, metric: Metric, stratum: int, options: MitigationOptions, *, has_reference: bool
    ) -> RateConstraintSpec:
        """Build one metric's spec. With `has_reference`, the limit has a reference, perhaps absent here."""
        groups, reference = self.groups, self.groups.named_reference if has_reference else None
        metric = metric.to_complement() if limit.uses_complement else metric
        is_missing_at_random = options.missing_outcomes == "random"
        search_assumption: MissingOutcomeAssumption = "omit" if is_missing_at_random else "estimate"
        rate_coefficients = metric.get_binomial_indicators(self.outcomes, search_assumption)
        is_partially_identified = (
            metric.needs_outcomes and not is_missing_at_random and not all(o.is_known for o in self.outcomes)
        )

        in_denominator = rate_coefficients.sum(axis=2).max(axis=0)
        weight, squared_weight = self.weight @ in_denominator, self.squared_weight @ in_denominator
        is_below_min_size = groups.sample_sizes.round(6) < MIN_SAMPLE_SIZE
        is_included = (
            (weight > 0) & ~groups.is_undersized & ~(is_below_min_size & (len(limit.attribute_indices) > 1))
        )
        if groups.grouping.inferred_memberships:
            is_included &= (
                weight**2 >= MIN_SAMPLE_SIZE * squared_weight
            )  # otherwise even its size is not identified
        if has_reference and (reference is None or not is_included[reference]):
            is_included[:], reference = False, None
        # A few people of unknown group enter the row accounting, and are not required as a group.
        is_required = ~groups.is_excluded & ~(groups.is_unknown & is_below_min_size) & (len(is_included) > 1)
        cell_mask = self.membership_matrix[:, is_included].any(axis=1)
        return RateConstraintSpec(
            limit=limit,
            metric=metric,
            stratum=stratum,
            stratum_suffix=self.stratum_suffix,
            group_names=[groups.names[group] for group in np.flatnonzero(is_included)],
            cells=groups.grouping.cells[cell_mask],
            membership_matrix=self.membership_matrix[cell_mask][:, is_included],
            is_inferred=bool(groups.grouping.inferred_memberships),
            estimator_variant_count=self.estimator_variant_count,
            sample_size=groups.sample_sizes[is_included],
            weight=self.weight[is_included],
            squared_weight=self.squared_weight[is_included],
            rate_coefficients=rate_coefficients,
            extreme_coefficients=(
                metric.get_binomial_indicators(self.outcomes, "lowest"),
                metric.get_binomial_indicators(self.outcomes, "highest"),
            )
            if is_partially_identified
            else None,
            reference=None if reference is None else int(is_included[:reference].sum()),
            excluded=groups.is_excluded[is_included],
            unknown=groups.is_unknown[is_included],
            omitted_groups=[
                OmittedGroup(
                    groups.names[group] + self.stratum_suffix,
                    max(0, round(groups.sample_sizes[group])),
                    bool(groups.is_undersized[group]),
                    bool(groups.is_excluded[group]),
                    bool(is_required[group]),
                )
                for group in np.flatnonzero(~is_included)
            ],
            groups=groups,
            is_included=is_included,
            unknown_weights=self.unknown_weights,
        )
