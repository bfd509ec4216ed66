"""The rates that one constraint limits in each group, and the scenarios under which they must hold.

A binary policy has one rate a group, and a multiclass policy one for each class. A bound on the vector is the
worst of its components' bounds. Arrays of margins are (groups,) for one component, and otherwise
(components, groups).
"""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray
from evenhand.mitigation.confidence_margins import Margins, PolicyRates
from evenhand.mitigation.constraint_specs import RateConstraintSpec
from evenhand.policy.limit_findings import ShortGroup
from evenhand.stats.bias_bounds import BiasBounds
from evenhand.stats.estimates import Estimate
from evenhand.stats.limits import LimitOptions
from evenhand.stats.row_accounting import RowAccounting
from evenhand.stats.verdict import AlternativeName, BlockerCause, select_biases


@dataclass(frozen=True, eq=False)
class RateVector:
    """One or more rates in each group of a constraint, under one policy.

    It is a `Disparity`, whose masks cover all of `spec.groups`. The other methods' masks cover only the
    groups that the constraint includes.
    """

    components: Sequence[PolicyRates]
    _bound_cache: dict[bytes, float] = field(default_factory=dict, init=False)

    @property
    def spec(self) -> RateConstraintSpec:
        """The constraint's groups and limit."""
        return self.components[0].spec

    def widen_bounds(self, bias: BiasBounds | None) -> RateVector:
        """Return the rates with `bias`, which is groups x components, added to their bounds."""
        if bias is None:
            return self
        return RateVector(
            list(map(PolicyRates.widen_bounds, self.components, bias.below.T, bias.above.T, strict=True))
        )

    @cached_property
    def in_sample_value(self) -> float:
        """The worst gap or ratio on the fitting rows, among the groups that are not excluded."""
        group_mask = ~self.spec.excluded
        return self.spec.select_worst(
            rates.compute_bound(group_mask, in_sample=True) for rates in self.components
        )

    def compute_bound(self, group_mask: BoolArray) -> float:
        """Return the worst confidence bound, which is vacuous if a group is too small to have one."""
        if (key := group_mask.tobytes()) not in self._bound_cache:
            is_vacuous = np.count_nonzero(group_mask) > 1 and not self.has_min_sample_size(group_mask)
            self._bound_cache[key] = (
                float(self.spec.limit.kind == "gap")
                if is_vacuous
                else self.spec.select_worst(rates.compute_bound(group_mask) for rates in self.components)
            )
        return self._bound_cache[key]

    def has_min_sample_size(self, group_mask: BoolArray) -> bool:
        """Return whether every group is large enough for the normal approximation."""
        return all(rates.has_min_sample_size(group_mask) for rates in self.components)

    @cached_property
    def total_error(self) -> FloatArray:
        """Each group's largest sum of a half-width and a selection bias."""
        return reduce(np.maximum, (rates.total_error for rates in self.components))

    def compute_excesses(self, allowance: float) -> FloatArray:
        """Return, components x groups x groups, how far the first group's rate exceeds `allowance`."""
        return np.array([rates.compute_excesses(allowance) for rates in self.components])

    def compute_partial_margins(self) -> FloatArray:
        """Return margins that are capped to fit in the window."""
        return _stack_components(rates.compute_partial_margins() for rates in self.components)

    def mask_undersized_groups(self, allowance: float | None = None) -> BoolArray:
        """Return the groups in which some rate's error exceeds half of the slack."""
        return reduce(operator.or_, (rates.mask_undersized_groups(allowance) for rates in self.components))

    def list_undersized_groups(self, group_mask: BoolArray) -> list[ShortGroup]:
        """List the undersized groups in `group_mask`, by the component with the largest error."""
        return max(self.components, key=lambda rates: rates.total_error.sum()).list_undersized_groups(
            group_mask
        )

    @property
    def has_estimate(self) -> BoolArray:
        """The groups of `spec.groups` that the constraint includes."""
        return self.spec.is_included

    def estimate_disparity(self, group_mask: BoolArray, tail: float) -> Estimate:
        """Return the in-sample value without an interval: a certificate never claims a violation."""
        return Estimate(self.in_sample_value, None, None)

    def compute_best_bound(self, group_mask: BoolArray, tail: float, bias: BiasBounds) -> float | None:
        """Return no bound, since a certificate never claims a violation."""
        return None

    def compute_worst_bound(self, group_mask: BoolArray, tail: float, bias: BiasBounds | None) -> float:
        """Return the bound under `bias`. The components' error budget already determines `tail`."""
        return self.widen_bounds(bias).compute_bound(group_mask[self.spec.is_included])


@dataclass(frozen=True, eq=False)
class RateScenarios:
    """Every estimate of one constraint's rates under which its limit must hold.

    Attributes
    ----------
    rates, accounting
        The estimate that the search constrains, and the possible effect of the rows that it excludes.
    alternatives : mapping
        The same pair under per-person weights, and for the within-area estimate.
    options : LimitOptions
        The stated assumptions, which rule out some biases.
    """

    rates: RateVector
    accounting: RowAccounting
    alternatives: Mapping[AlternativeName, tuple[RateVector, RowAccounting]]
    options: LimitOptions

    @cached_property
    def _widened_rates(self) -> list[RateVector]:
        widened_rates = []
        for rates, accounting in [(self.rates, self.accounting), *self.alternatives.values()]:
            biases = select_biases(accounting, self.options).values()
            widened_rates.append(rates.widen_bounds(reduce(operator.add, biases) if biases else None))
        return widened_rates

    @property
    def has_adjustments(self) -> bool:
        """Whether anything besides the error of `rates` enters the bound."""
        return self._widened_rates != [self.rates]

    def remove_adjustments(self) -> RateScenarios:
        """Return the scenario in which the complete rows are representative."""
        return RateScenarios(self.rates, RowAccounting(), {}, self.options)

    def list_decisive_biases(self) -> list[BlockerCause]:
        """List the biases that could violate the limit even without any sampling error."""
        return [
            cause
            for cause, bias in select_biases(self.accounting, self.options).items()
            if not self.rates.spec.limit.is_satisfied_by(self.rates.widen_bounds(bias).in_sample_value)
        ]

    def compute_bound(self, group_mask: BoolArray) -> float:
        """Return the worst confidence bound over all scenarios."""
        return self.rates.spec.select_worst(rates.compute_bound(group_mask) for rates in self._widened_rates)

    def is_within_limit(self, group_mask: BoolArray) -> bool:
        """Return whether the bound satisfies the limit. This guides the search, and is no verdict."""
        limit = self.rates.spec.limit
        return int(np.count_nonzero(group_mask)) < 2 or (
            self.rates.has_min_sample_size(group_mask)
            and all(limit.is_satisfied_by(rates.compute_bound(group_mask)) for rates in self._widened_rates)
        )

    def compute_margins(self, group_mask: BoolArray, *, two_sided: bool = False) -> Margins:
        """Return margins around `rates` that cover every scenario."""
        upper_margins, lower_margins = zip(*self._iter_margins(group_mask, two_sided=two_sided), strict=True)
        return _stack_components(upper_margins), _stack_components(lower_margins)

    def compute_margin_ratio(self, group_mask: BoolArray) -> float:
        """Return the largest margin, divided by the slack. At 1 or more, certification is infeasible."""
        if np.count_nonzero(group_mask) < 2:
            return 0.0
        if not all(rates.has_min_sample_size(group_mask) for rates in self._widened_rates):
            return np.inf
        margins = self._iter_margins(group_mask, two_sided=False)
        return max(
            rates.compute_margin_ratio(group_mask, component_margins)
            for rates, component_margins in zip(self.rates.components, margins, strict=True)
        )

    def _iter_margins(self, group_mask: BoolArray, *, two_sided: bool) -> Iterable[Margins]:
        for primary, *alternatives in zip(*(rates.components for rates in self._widened_rates), strict=True):
            upper_margin, lower_margin = primary.compute_margins(group_mask, two_sided=two_sided)
            for alternative in alternatives:
                above, below = alternative.compute_relative_margins(primary, group_mask, two_sided=two_sided)
                upper_margin, lower_margin = np.maximum(upper_margin, above), np.maximum(lower_margin, below)
            yield upper_margin, lower_margin


def _stack_components(arrays: Iterable[FloatArray]) -> FloatArray:
    first, *others = arrays
    return np.array([first, *others]) if others else first
