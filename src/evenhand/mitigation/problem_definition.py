"""The optimization problem that every method solves: its constraints, objective and budget."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from evenhand.aggregation.cell_statistics import OutcomeClass
from evenhand.aggregation.tallies import Tally
from evenhand.dataset.arrays import BoolArray, FloatArray
from evenhand.dataset.dataset import Dataset
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.mitigation.constraint_specs import CellCounts, RateConstraintSpec, build_constraint_specs
from evenhand.mitigation.options import MitigationOptions
from evenhand.mitigation.outcome_imputation import validate_both_classes_present
from evenhand.mitigation.rate_constraint import UNCONSTRAINED_MARGIN, RateConstraint
from evenhand.stats.group_set import GroupSet
from evenhand.stats.group_sizes import is_undersized
from evenhand.stats.grouping import Grouping, Strata
from evenhand.stats.limits import Limit
from evenhand.stats.membership.base import Membership
from evenhand.stats.membership.factory import build_memberships
from evenhand.stats.reference_groups import resolve_reference_groups
from evenhand.stats.unknown_strata import find_unknown_strata

# Reports suppress the results of a group below this size by default. Inside the deprived group or its
# complement, such groups are left out of the rate unless they exceed this fraction of its people.
_MIN_DISCLOSED_GROUP_SIZE, _MAX_OMITTED_FRACTION = 5, 0.005


def resolve_fit_memberships(
    tally: Tally, options: MitigationOptions, dataset: Dataset | None = None
) -> list[Membership]:
    """Build each attribute's membership from the options of a fit."""
    return build_memberships(
        tally,
        scheme=options.scheme,
        dataset=dataset,
        indicators=options.indicators,
        excluded_names=options.named_attributes,
    )


class MitigationProblem:
    """One fit's groups, constraints and objective.

    Parameters
    ----------
    tally : Tally
        The sums of all the fitting rows.
    outcomes, weight, squared_weight
        The outcome classes, and the sums by cell and class of the rows on which the policy is optimized.
    baseline_selected : float array, optional
        The weight that the current threshold selects, in the same shape.
    binary_membership : Membership, optional
        The two groups to compare, instead of each attribute's groups.
    has_limits : bool
        False if no limit applies.
    has_accuracy : bool
        False if the imputed outcomes only rank the rows, and are not probabilities.
    has_binary_objective : bool
        False if the search computes the utility itself, as for classes and scores.

    Attributes
    ----------
    constrained_memberships : list of Membership
        The memberships whose groups are limited. Enough people of unknown group form a group too.
    has_unknown_control : bool array
        The cells in which some control is null or a nonresponse value.
    objective_weight : float array
        1 for the cells in the objective. Undersized groups are left out, so that they affect no other group.
    selection_rate_range : (float, float)
        The minimum and the maximum fraction of the weight that may be selected.
    """

    def __init__(
        self,
        tally: Tally,
        options: MitigationOptions,
        memberships: Sequence[Membership],
        outcomes: tuple[OutcomeClass, ...],
        weight: FloatArray,
        squared_weight: FloatArray,
        *,
        baseline_selected: FloatArray | None = None,
        binary_membership: Membership | None = None,
        has_limits: bool = True,
        has_accuracy: bool = True,
        has_binary_objective: bool = True,
    ) -> None:
        self.tally, self.options, self.memberships = tally, options, memberships
        self.baseline_selected, self.has_accuracy = baseline_selected, has_accuracy
        self.has_binary_objective, self._binary_membership = has_binary_objective, binary_membership
        sample_size = tally.cell_sample_sizes
        self.counts = CellCounts(outcomes, sample_size, weight, squared_weight)
        self.strata = Strata.from_controls(tally.controls, tally.cells)
        self.has_unknown_control = find_unknown_strata(tally)
        self.constrained_memberships = (
            [binary_membership]
            if binary_membership
            else [membership.with_unknown_group(sample_size) for membership in memberships]
        )
        self.limits = (
            options.build_limits([membership.name for membership in self.constrained_memberships])
            if has_limits
            else []
        )

        references = resolve_reference_groups(options.reference, memberships)
        self._references = references = (
            _resolve_binary_reference(references, memberships, binary_membership)
            if binary_membership
            else references
        )
        is_omitted = self._mask_omitted_cells()
        # A group that has no row in a holdout sample must still be reported, so all the rows count here.
        cell_mask = np.asarray(tally.sums.weight.any(axis=(1, 2))) & ~is_omitted
        self.constraint_specs = [
            self._add_omitted_weights(spec, is_omitted)
            for limit in self.limits
            for spec in build_constraint_specs(
                self.counts, self.constrained_memberships, self.strata, limit, references, options, cell_mask
            )
        ]
        self.is_positive = np.array([outcome.value == 1 for outcome in outcomes])
        self.unit_utilities = self._compute_unit_utilities() if has_binary_objective else np.zeros(1)
        self.objective_weight = self._compute_objective_weight()
        self.fixed_selection_rate = self._resolve_fixed_selection_rate()
        self._tie_shortfall = 0.0
        self.selection_rate_range = next(self.iter_selection_rate_ranges())

    def _mask_omitted_cells(self) -> BoolArray:
        """Return the cells of suppressed groups whose results must not enter the binary groups' rates."""
        sample_size, binary_membership = self.counts.sample_size, self._binary_membership
        is_omitted = np.zeros(len(sample_size), dtype=bool)
        if binary_membership is None or self.options.confidence is None:
            return is_omitted
        for codes in (membership.code + 1 for membership in self.memberships):
            is_omitted |= np.bincount(codes, sample_size)[codes] < _MIN_DISCLOSED_GROUP_SIZE
        codes = self.strata.index * 3 + binary_membership.code + 1
        omitted_sizes, sizes = np.bincount(codes, sample_size * is_omitted), np.bincount(codes, sample_size)
        is_negligible = omitted_sizes <= _MAX_OMITTED_FRACTION * sizes
        return np.asarray(is_omitted & is_negligible[codes] & binary_membership.is_known)

    def _add_omitted_weights(self, spec: RateConstraintSpec, is_omitted: BoolArray) -> RateConstraintSpec:
        if self._binary_membership is None or not is_omitted.any():
            return spec
        cells = np.flatnonzero(is_omitted & (self.strata.index == spec.stratum))
        weights = np.bincount(self._binary_membership.code[cells], self.counts.weight[cells].sum(axis=1), 2)
        group_codes = spec.groups.grouping.codes[spec.is_included, 0]
        return replace(spec, omitted_weights=weights[group_codes].astype(float))

    def build_overall_groups(self, limit: Limit, *, includes_unknown: bool) -> GroupSet | None:
        """Return the groups of `limit` over all strata. An audit's do not include the unknown groups."""
        memberships = (
            self.constrained_memberships if includes_unknown or self._binary_membership else self.memberships
        )
        grouping = Grouping.from_known_cells(
            [memberships[index] for index in limit.attribute_indices], np.arange(len(self.tally.cells))
        )
        if grouping is None:
            return None
        return self.counts.build_group_set(
            grouping, self._references, exclude_small=self.options.exclude_small
        )

    def get_attribute_names(self, limit: Limit) -> tuple[str, ...]:
        """Return the names of the attributes that define the groups of `limit`."""
        if self._binary_membership:
            return tuple(
                self.tally.attributes[index].name for index in self._binary_membership.column_indices
            )
        return tuple(self.memberships[index].name for index in limit.attribute_indices)

    @property
    def has_budget(self) -> bool:
        """Whether the overall selection rate is constrained."""
        return self.selection_rate_range != (0, 1)

    def compute_utility(self, selected: FloatArray) -> FloatArray:
        """Return the objective minus that of selecting nobody, from `selected`, (..., cells, outcomes)."""
        return np.asarray(selected @ self.unit_utilities @ self.objective_weight)

    def build_nominal_constraints(self, min_allowance: float = 0.0) -> list[RateConstraint]:
        """Build the constraints without margins, each with an allowance of at least `min_allowance`."""
        return [
            RateConstraint.from_spec(spec, max(spec.limit.tolerance, min_allowance)).with_margins(
                UNCONSTRAINED_MARGIN, UNCONSTRAINED_MARGIN, spec.excluded
            )
            for spec in self.constraint_specs
            if spec.is_measurable
        ]

    def adjust_for_ties(self, weight_by_step: FloatArray) -> None:
        """Keep low scores from filling a fixed selection rate. `weight_by_step` is steps x outcomes.

        If a tie straddles the rate, only arbitrary thresholds attain it exactly, such as all of a small
        group. So the rate may fall short by the tie's size, and each selection is charged a shadow price
        between the utilities of the tie and of the next lower score. Selecting from below the tie is then a
        loss.
        """
        assert self.fixed_selection_rate is not None
        weight_by_step = weight_by_step[weight_by_step.sum(axis=1) > 0][::-1]
        step_proportions = weight_by_step.sum(axis=1) / weight_by_step.sum()
        tie_index = min(
            int(np.searchsorted(step_proportions.cumsum(), self.fixed_selection_rate - 1e-12)),
            len(step_proportions) - 1,
        )
        self._tie_shortfall = float(step_proportions[tie_index])
        boundary_steps = weight_by_step[tie_index : tie_index + 2]
        shadow_price = np.mean(
            boundary_steps @ self.unit_utilities / np.maximum(boundary_steps.sum(axis=1), 1e-300)
        )
        # Even where outcomes are not monotone in the score, selecting down to the tie must have positive
        # utility.
        cumulative_above_tie = np.cumsum(weight_by_step[:tie_index][::-1], axis=0)
        shadow_price = (cumulative_above_tie @ self.unit_utilities / cumulative_above_tie.sum(axis=1)).min(
            initial=shadow_price
        )
        self.unit_utilities = self.unit_utilities - shadow_price
        self.selection_rate_range = next(self.iter_selection_rate_ranges())

    def iter_selection_rate_ranges(self, max_shortfall: float = np.inf) -> Iterator[tuple[float, float]]:
        """Yield the requested range, and for a fixed rate then wider ones up to `max_shortfall` below it."""
        if self.fixed_selection_rate is None:
            budget = 1.0 if self.options.max_selection_rate is None else self.options.max_selection_rate
            yield (1 - budget, 1.0) if self.options.adverse else (0.0, budget)
            return
        half_row_fraction = 0.5 / float(self.tally.sums.count.sum())
        shortfall = max(half_row_fraction, self._tie_shortfall - half_row_fraction)
        while shortfall < 4:
            yield (
                max(self.fixed_selection_rate - shortfall, 0.0),
                self.fixed_selection_rate + half_row_fraction,
            )
            if shortfall >= max_shortfall:
                return
            growth_factor = 4 if shortfall < 0.005 else 2  # finer steps once the shortfall is noticeable
            shortfall = min(shortfall * growth_factor, max_shortfall)

    def _resolve_fixed_selection_rate(self) -> float | None:
        requested_rate = self.options.selection_rate
        if not isinstance(requested_rate, str):
            return None if requested_rate is None else float(requested_rate)
        if self.baseline_selected is None:
            raise InputError(
                t"{Parameter('selection_rate', 'today')} needs the current threshold, and the scores are not "
                t"probabilities. Specify {Parameter('threshold')}."
            )
        return float(self.baseline_selected.sum() / self.counts.weight.sum())

    def _compute_unit_utilities(self) -> FloatArray:
        """Return the change in the objective from selecting unit weight of each outcome class."""
        options, weight_by_outcome = self.options, self.counts.weight.sum(axis=0)
        totals = np.array(
            [weight_by_outcome[~self.is_positive].sum(), weight_by_outcome[self.is_positive].sum()]
        )
        validate_both_classes_present(*totals)
        costs = np.array([-options.false_positive_cost, options.false_negative_cost], dtype=float)
        costs /= np.abs(costs).mean()
        utilities = costs / (2 * totals if options.objective == "balanced_accuracy" else totals.sum())
        return np.asarray(utilities[self.is_positive.astype(np.intp)])

    def _compute_objective_weight(self) -> FloatArray:
        sample_size = self.counts.sample_size
        in_objective = np.ones(len(sample_size), dtype=bool)
        for membership in self.memberships:
            if membership.weights is None:
                membership_with_unknown = membership.with_unknown_group(sample_size)
                group_sizes = np.bincount(membership_with_unknown.code + 1, sample_size)
                in_objective &= (
                    membership_with_unknown.is_known
                    & ~is_undersized(group_sizes, sample_size.sum())[membership_with_unknown.code + 1]
                )
        # If most people are in undersized groups, the objective must include them.
        return (
            in_objective.astype(float)
            if sample_size @ in_objective >= sample_size.sum() / 2
            else np.ones(len(sample_size))
        )


def _resolve_binary_reference(
    references: dict[str, int], memberships: Sequence[Membership], binary_membership: Membership
) -> dict[str, int]:
    """Convert a named reference group to the one of the two groups that contains it."""
    if not references:
        return {}
    in_reference = np.logical_and.reduce(
        [item.code == references[item.name] for item in memberships if item.name in references]
    )
    reference_codes = np.unique(binary_membership.code[in_reference & binary_membership.is_known])
    if len(reference_codes) != 1:
        raise InputError(
            t"The {Parameter('reference')} group must be wholly inside or wholly outside the "
            t"{Parameter('deprived')} group."
        )
    return {binary_membership.name: int(reference_codes[0])}
