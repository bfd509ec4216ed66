"""The one rule by which a limit is within, over or undecided, for audits, certificates and monitors."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Literal, Protocol

import msgspec

from evenhand.dataset.arrays import BoolArray
from evenhand.stats import disparities
from evenhand.stats.bias_bounds import BiasBounds
from evenhand.stats.bounds import RateBounds
from evenhand.stats.estimates import Estimate
from evenhand.stats.group_set import GroupSet
from evenhand.stats.limits import MIN_COMPARED_FRACTION, Limit, LimitOptions
from evenhand.stats.row_accounting import RowAccounting

type Verdict = Literal["within", "over", "undecided"]
type GroupSubset = Literal["all", "not tiny", "large"]
type AlternativeName = Literal["per_person", "within_area", "overall_mix"]
type BlockerCause = (
    AlternativeName
    | Literal[
        "sampling_error",
        "missing_predictions",
        "unknown_groups",
        "unknown_strata",
        "underreported_groups",
        "unmeasured_groups",
        "low_coverage",
        "proxy_assumptions",
        "unadjusted_strata",
        "overlapping_batches",
    ]
)


class Blocker(msgspec.Struct, frozen=True, omit_defaults=True):
    """One reason why a limit is not shown to hold.

    Attributes
    ----------
    cause : str
    bound : float or None
        The largest gap or the smallest ratio that is possible once the cause is allowed for.
    groups : tuple of str
        The groups or strata concerned, where the cause is specific to some.
    """

    cause: BlockerCause
    bound: float | None = None
    groups: tuple[str, ...] = ()


class Disparity(Protocol):
    """The gap or the lowest ratio of one statistic, among any subset of the groups."""

    @property
    def has_estimate(self) -> BoolArray:
        """The groups for which the statistic is estimated or at least bounded."""

    def estimate_disparity(self, group_mask: BoolArray, tail: float) -> Estimate:
        """Estimate the disparity among `group_mask`. Each bound fails with probability at most `tail`."""

    def compute_best_bound(self, group_mask: BoolArray, tail: float, bias: BiasBounds) -> float | None:
        """Return the lower bound of the gap, or the upper bound of the ratio, allowing for `bias`."""

    def compute_worst_bound(
        self, group_mask: BoolArray, tail: float, bias: BiasBounds | None
    ) -> float | None:
        """Return the upper bound of the gap, or the lower bound of the ratio, allowing for `bias`."""


type Evidence = tuple[Disparity, RowAccounting]


@dataclass(frozen=True)
class RateDisparity:
    """The disparity that `limit` constrains in `rates`. `reference` is the named reference group."""

    rates: RateBounds
    limit: Limit
    reference: int | None

    @property
    def has_estimate(self) -> BoolArray:
        """The groups whose rate is estimated or at least bounded."""
        return self.rates.has_estimate | self.rates.is_partially_identified

    def estimate_disparity(self, group_mask: BoolArray, tail: float) -> Estimate:
        """Estimate the gap or the lowest ratio among `group_mask`."""
        rates = self.rates.to_complement() if self.limit.uses_complement else self.rates
        rates = rates.exclude_groups(~group_mask)
        if self.limit.kind == "gap":
            return disparities.estimate_gap(rates, tail).to_single_estimate()
        return disparities.estimate_min_ratio(rates, self.reference, tail).to_single_estimate()

    def compute_best_bound(self, group_mask: BoolArray, tail: float, bias: BiasBounds) -> float | None:
        """Return the lower bound of the gap, or the upper bound of the ratio, allowing for `bias`."""
        disparity = replace(self, rates=self.rates.widen_bounds(bias.below, bias.above))
        estimate = disparity.estimate_disparity(group_mask, tail)
        return estimate.low if self.limit.kind == "gap" else estimate.high

    def compute_worst_bound(
        self, group_mask: BoolArray, tail: float, bias: BiasBounds | None
    ) -> float | None:
        """Return the upper bound of the gap, or the lower bound of the ratio, allowing for `bias`."""
        disparity = (
            self if bias is None else replace(self, rates=self.rates.widen_bounds(bias.below, bias.above))
        )
        estimate = disparity.estimate_disparity(group_mask, tail)
        return estimate.high if self.limit.kind == "gap" else estimate.low


@dataclass(frozen=True)
class LimitStatus:
    """The verdict on one limit and one statistic.

    Attributes
    ----------
    estimate : Estimate
        The disparity among the `subset` of the groups that determined the verdict.
    blockers : tuple of Blocker
        Why the verdict is "undecided". Empty for the other verdicts.
    compared_fraction : float
        The fraction of all the people who are in the comparison.
    is_exceeded_overall : bool
        Whether `estimate` shows the limit exceeded. If not, a verdict "over" is due to single strata.
    relies_on_unknown_group_rule : bool
        Whether the verdict is "within" under the bound of `stats.unknown_groups`, but would not be under the
        worst assignment of the rows of unknown group. False if the user stated that they are random.
    """

    verdict: Verdict
    estimate: Estimate
    subset: GroupSubset
    blockers: tuple[Blocker, ...]
    compared_fraction: float
    is_exceeded_overall: bool = False
    relies_on_unknown_group_rule: bool = False


def evaluate_limit(
    limit: Limit,
    disparity: Disparity,
    groups: GroupSet,
    accounting: RowAccounting,
    options: LimitOptions,
    tail: float,
    *,
    alternatives: Mapping[AlternativeName, Evidence] | None = None,
    exceeding_strata: Sequence[str] = (),
    other_blockers: Sequence[Blocker] = (),
) -> LimitStatus:
    """Decide whether the data show that `limit` holds, or that it is exceeded.

    The verdict is "over" if the confidence interval lies outside the limit whatever the missing predictions
    are, or if there are `exceeding_strata`. It is "within" only if there is no blocker: the interval among
    all groups that are not excluded lies inside the limit, also after allowing for the rows in `accounting`
    and under each of the `alternatives`, at least half of the people are compared, and `options` states every
    assumption needed.
    """
    missing_bias = select_biases(accounting, options).get("missing_predictions")
    subset, estimate, is_exceeded = _select_estimate(limit, disparity, groups, tail, missing_bias)
    compared_fraction = min(
        1.0,
        accounting.shared_strata_fraction
        * float(groups.sample_sizes[disparity.has_estimate].sum())
        / groups.total_sample_size,
    )
    if exceeding_strata or is_exceeded:
        return LimitStatus("over", estimate, subset, (), compared_fraction, is_exceeded_overall=is_exceeded)

    if missing_bias is not None and is_limit_exceeded(limit, disparity, groups, tail):
        # The complete rows exceed the limit, but the missing predictions could be the reason.
        bound = disparity.compute_worst_bound(~groups.is_excluded, tail, missing_bias)
        blockers = [Blocker("missing_predictions", bound)]
    else:
        blockers = _find_bound_blockers(limit, disparity, groups, accounting, options, tail)
    for name, (alternative, alternative_accounting) in (alternatives or {}).items():
        if blockers:  # they would block every alternative too
            break
        if (disparity.has_estimate & ~alternative.has_estimate & ~groups.is_excluded).any():
            blockers.append(Blocker(name))
        elif failures := _find_bound_blockers(
            limit, alternative, groups, alternative_accounting, options, tail
        ):
            blockers.append(Blocker(name, failures[0].bound))
    unmeasured = [
        *groups.select_names(~disparity.has_estimate & ~groups.is_excluded),
        *accounting.unobserved_groups,
    ]
    if unmeasured:
        blockers.insert(0, Blocker("unmeasured_groups", groups=tuple(unmeasured)))
    if accounting.underreported_groups and options.missing_groups != "random":
        blockers.append(Blocker("underreported_groups", groups=tuple(accounting.underreported_groups)))
    if compared_fraction < MIN_COMPARED_FRACTION:
        blockers.insert(0, Blocker("low_coverage"))
    if groups.grouping.has_estimator_variants and not options.accept_proxy_assumptions:
        blockers.append(Blocker("proxy_assumptions"))
    if accounting.may_have_overlapping_batches:
        blockers.append(Blocker("overlapping_batches"))
    blockers += other_blockers
    evidence = [(disparity, accounting), *(alternatives or {}).values()]
    if not blockers and options.missing_groups != "random":
        blockers = _find_unreported_group_blockers(limit, evidence, groups, tail)
    if blockers:
        return LimitStatus("undecided", estimate, subset, tuple(blockers), compared_fraction)
    relies_on_rule = options.missing_groups != "random" and any(
        _requires_unknown_group_rule(limit, item, groups, item_accounting, options, tail)
        for item, item_accounting in evidence
    )
    return LimitStatus(
        "within", estimate, subset, (), compared_fraction, relies_on_unknown_group_rule=relies_on_rule
    )


def is_limit_exceeded(
    limit: Limit, disparity: Disparity, groups: GroupSet, tail: float, bias: BiasBounds | None = None
) -> bool:
    """Return whether `limit` is shown to be exceeded despite `bias`, for checking each of many strata."""
    return _select_estimate(limit, disparity, groups, tail, bias)[2]


def find_concealing_causes(
    limit: Limit,
    disparity: Disparity,
    groups: GroupSet,
    biases: Mapping[BlockerCause, BiasBounds],
    tail: float,
) -> list[BlockerCause]:
    """Return the causes without which `is_limit_exceeded` could be true.

    A single stratum need not be shown within `limit`, but excluded rows must not be the reason why it is not
    shown to exceed it. The best bound under a bias is the worst one, less the confidence interval's width.
    """
    sign = 1 if limit.kind == "gap" else -1

    def could_exceed(mask: BoolArray, bias: BiasBounds) -> bool:
        estimate = disparity.estimate_disparity(mask, tail)
        best, worst = (estimate.low, estimate.high)[::sign]
        biased_worst = disparity.compute_worst_bound(mask, tail, bias)
        if estimate.value is None or best is None or worst is None or biased_worst is None:
            return False
        # The best bound is clipped at parity, so the width is at least twice the other margin.
        width = max(abs(worst - best), 2 * abs(worst - estimate.value))
        return not limit.is_satisfied_by(biased_worst - sign * width)

    if biases:
        for mask in (groups.is_eligible, groups.is_large):
            if could_exceed(mask, reduce(operator.add, biases.values())):
                return [cause for cause, bias in biases.items() if could_exceed(mask, bias)] or list(biases)
    return []


def select_biases(accounting: RowAccounting, options: LimitOptions) -> dict[BlockerCause, BiasBounds]:
    """Return the biases that a limit must survive: those that no stated assumption rules out."""
    biases: dict[BlockerCause, BiasBounds] = {}
    if accounting.missing_predictions is not None and options.missing_predictions != "random":
        biases["missing_predictions"] = accounting.missing_predictions
    if accounting.unknown_groups is not None and options.missing_groups != "random":
        biases["unknown_groups"] = accounting.unknown_groups
    if accounting.unknown_strata is not None and options.missing_groups != "random":
        biases["unknown_strata"] = accounting.unknown_strata
    return biases


def _select_estimate(
    limit: Limit, disparity: Disparity, groups: GroupSet, tail: float, bias: BiasBounds | None
) -> tuple[GroupSubset, Estimate, bool]:
    """Return a subset of the groups, its estimate, and whether it shows `limit` exceeded despite `bias`.

    The subset is the eligible groups, unless only another one shows that.
    Each further group widens the bound that demonstrates a disparity, so small groups could hide one. The
    three subsets together give a false "over" with probability at most twice `tail`.
    """

    def is_exceeded(estimate: Estimate, mask: BoolArray, tail: float) -> bool:
        if not limit.is_exceeded_by(estimate.low, estimate.high):
            return False
        if bias is None:
            return True
        bound = disparity.compute_best_bound(mask, tail, bias)
        return bound is not None and not limit.is_satisfied_by(bound)

    masks: dict[GroupSubset, BoolArray] = {"large": groups.is_large, "all": ~groups.is_excluded}
    subset: GroupSubset = "not tiny"
    mask = groups.is_eligible
    if (mask == masks["all"]).all() or (estimate := disparity.estimate_disparity(mask, tail)).low is None:
        subset, mask = "all", masks["all"]
        estimate = disparity.estimate_disparity(mask, tail)
    if is_exceeded(estimate, mask, tail):
        return subset, estimate, True
    for other_subset, other_mask in masks.items():
        if (other_mask != mask).any():
            other_estimate = disparity.estimate_disparity(other_mask, tail / 2)
            if is_exceeded(other_estimate, other_mask, tail / 2):
                return other_subset, other_estimate, True
    return subset, estimate, False


def _find_bound_blockers(
    limit: Limit,
    disparity: Disparity,
    groups: GroupSet,
    accounting: RowAccounting,
    options: LimitOptions,
    tail: float,
) -> list[Blocker]:
    """Return the causes that move the worst confidence bound outside `limit`."""

    def compute_bound(bias: BiasBounds | None) -> float | None:
        return disparity.compute_worst_bound(~groups.is_excluded, tail, bias)

    def is_inside(bound: float | None) -> bool:
        return bound is not None and limit.is_satisfied_by(bound)

    if not is_inside(bound := compute_bound(None)):
        return [Blocker("sampling_error", bound)]
    biases = select_biases(accounting, options)
    if not biases or is_inside(bound := compute_bound(reduce(operator.add, biases.values()))):
        return []
    sufficient_causes = [cause for cause, bias in biases.items() if not is_inside(compute_bound(bias))]
    return [Blocker(cause, bound) for cause in sufficient_causes or biases]


def _find_unreported_group_blockers(
    limit: Limit, evidence: Sequence[Evidence], groups: GroupSet, tail: float
) -> list[Blocker]:
    """Return a blocker if the rows of unknown group, as a group of their own, could exceed `limit`."""
    for disparity, accounting in evidence:
        if accounting.unreported_group is not None:
            bound = disparity.compute_worst_bound(~groups.is_excluded, tail, accounting.unreported_group)
            if bound is None or not limit.is_satisfied_by(bound):
                return [Blocker("unknown_groups", bound)]
    return []


def _requires_unknown_group_rule(
    limit: Limit,
    disparity: Disparity,
    groups: GroupSet,
    accounting: RowAccounting,
    options: LimitOptions,
    tail: float,
) -> bool:
    """Return whether `limit` is not shown to hold under the worst assignment of the rows of unknown group."""
    if accounting.unknown_groups is None:
        return False
    if accounting.worst_case_unknown_groups is None:
        return True
    biases = select_biases(accounting, options) | {"unknown_groups": accounting.worst_case_unknown_groups}
    bound = disparity.compute_worst_bound(~groups.is_excluded, tail, reduce(operator.add, biases.values()))
    return bound is None or not limit.is_satisfied_by(bound)
