"""How far the rows that an analysis cannot use could move each group's mean or rate.

Estimates use the complete rows only. A limit must also hold after each group's estimate is shifted by these
bounds, unless the user states that the excluded rows are a random sample.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import numpy as np

from evenhand.aggregation.cell_statistics import CellStatistics
from evenhand.aggregation.missing_predictions import MISSING_OUTCOME_CLASSES, MissingSums
from evenhand.aggregation.tallies import Tally
from evenhand.dataset.arrays import (
    IntArray,
)
from evenhand.stats.bias_bounds import BiasBounds, ValueSums
from evenhand.stats.group_set import GroupSet
from evenhand.stats.group_stratum_pairs import iter_variant_pairs
from evenhand.stats.grouping import Strata
from evenhand.stats.limits import LimitOptions
from evenhand.stats.metrics import Metric, MissingOutcomeAssumption
from evenhand.stats.missing_prediction_bias import (
    bound_missing_predictions,
    bound_omitted_strata,
    find_unobserved_groups,
    sum_missing_predictions,
)
from evenhand.stats.unknown_groups import (
    bound_unknown_groups,
    bound_unreported_group,
    bound_worst_assignment,
    compute_unknown_weights,
    find_underreported_groups,
)
from evenhand.stats.unknown_strata import find_unknown_strata, iter_unknown_stratum_biases


@dataclass(frozen=True)
class RowAccounting:
    """The rows that are missing from one comparison of groups.

    Attributes
    ----------
    missing_predictions, unknown_groups : BiasBounds or None
        The possible effect of the rows without a prediction, and of those without a group. None if there
        are no such rows.
    unobserved_groups : sequence of str
        The groups that occur only in rows without a prediction, or are excluded as small only because of
        such rows.
    underreported_groups : sequence of str
        The groups that may be excluded as small only because some of their members are of unknown group.
    unreported_group : BiasBounds or None
        The shift from each group to the rows of unknown group, which may be a group of their own.
    shared_strata_fraction : float
        For a stratified comparison, the fraction of the people who are in strata that the groups share.
    is_nonresponse_informative : bool
        Whether the rows of unknown group differ significantly from the others.
    unknown_strata : BiasBounds or None
        The possible effect of the rows with a null control. None if there are no such rows.
    are_unknown_strata_informative : bool
        Whether those rows differ significantly from the other rows of their group.
    worst_case_unknown_groups : BiasBounds or None
        The effect of the worst assignment of the rows of unknown group. It never blocks a limit. If it is
        None and `unknown_groups` is not, every pass is recorded as relying on the unknown-group rule.
    may_have_overlapping_batches : bool
        Whether a person may be counted in several of the tallies that were added up.
    """

    missing_predictions: BiasBounds | None = None
    unknown_groups: BiasBounds | None = None
    unobserved_groups: Sequence[str] = ()
    shared_strata_fraction: float = 1.0
    is_nonresponse_informative: bool = False
    unknown_strata: BiasBounds | None = None
    are_unknown_strata_informative: bool = False
    underreported_groups: Sequence[str] = ()
    unreported_group: BiasBounds | None = None
    worst_case_unknown_groups: BiasBounds | None = None
    may_have_overlapping_batches: bool = False

    def widen_to_cover(self, other: Self) -> Self:
        """Return the accounting whose bounds contain those of both."""
        return replace(
            self,
            missing_predictions=_combine_biases([self.missing_predictions, other.missing_predictions]),
            unknown_groups=_combine_biases([self.unknown_groups, other.unknown_groups]),
            is_nonresponse_informative=self.is_nonresponse_informative or other.is_nonresponse_informative,
            underreported_groups=list(
                dict.fromkeys([*self.underreported_groups, *other.underreported_groups])
            ),
            unreported_group=_combine_biases([self.unreported_group, other.unreported_group]),
            worst_case_unknown_groups=_combine_biases(
                [self.worst_case_unknown_groups, other.worst_case_unknown_groups]
            ),
            unknown_strata=_combine_biases([self.unknown_strata, other.unknown_strata]),
            are_unknown_strata_informative=self.are_unknown_strata_informative
            or other.are_unknown_strata_informative,
        )


def compute_rate_accounting(
    tally: Tally,
    groups: GroupSet,
    metric: Metric,
    options: LimitOptions,
    *,
    sums: CellStatistics | None = None,
    strata: Strata | None = None,
    cells: IntArray | None = None,
) -> RowAccounting:
    """Bound the effect on each group's `metric` of the rows without a prediction or a group.

    Parameters
    ----------
    tally : Tally
        The tally whose cells `groups` partitions.
    groups : GroupSet
    metric : Metric
    options : LimitOptions
    sums : CellStatistics, optional
        The sums by cell, decision and outcome class of `tally`. The default is `tally.sums`.
    strata : Strata, optional
        The strata over which the rates are standardized.
    cells : int array, optional
        The population's cells, including those of unknown group. The default is all.

    Returns
    -------
    RowAccounting
    """
    sums = tally.sums if sums is None else sums
    has_missing_outcomes = metric.needs_outcomes and not all(outcome.is_known for outcome in tally.outcomes)
    assumptions: list[MissingOutcomeAssumption] = ["omit"]
    # A missing prediction lowers the rate if it can make its row a failure, and raises it as a success.
    can_fail = metric.get_binomial_indicators(MISSING_OUTCOME_CLASSES, "lowest")[..., 0].max(axis=0)
    can_succeed = metric.get_binomial_indicators(MISSING_OUTCOME_CLASSES, "highest")[..., 1].max(axis=0)
    labeled_fraction = 1.0
    if has_missing_outcomes and options.missing_outcomes == "random":
        is_labeled = np.array([outcome.is_known for outcome in tally.outcomes])
        labeled_fraction = float(sums.weight[..., is_labeled].sum() / sums.weight.sum()) or 1.0
    elif has_missing_outcomes:
        assumptions = ["lowest", "highest"]

    def compute_accounting(assumption: MissingOutcomeAssumption) -> RowAccounting:
        indicators = metric.get_binomial_indicators(tally.outcomes, assumption).reshape(-1, 2)
        weight, squared_weight = (
            array.reshape(len(array), -1) @ indicators for array in (sums.weight, sums.squared_weight)
        )
        values = ValueSums(
            weight.sum(axis=1),
            squared_weight.sum(axis=1),
            weight[:, 1],
            missing_multipliers=(can_fail * labeled_fraction, can_succeed * labeled_fraction),
        )
        return compute_row_accounting(tally, groups, values, options, strata=strata, cells=cells)

    return reduce(RowAccounting.widen_to_cover, map(compute_accounting, assumptions))


def compute_row_accounting(
    tally: Tally,
    groups: GroupSet,
    values: ValueSums,
    options: LimitOptions,
    *,
    strata: Strata | None = None,
    cells: IntArray | None = None,
) -> RowAccounting:
    """Bound the effect on each group's mean of `values` of the rows without a prediction, group or stratum.

    With `strata`, the bounds hold both for the pooled means and for the standardized ones, since a few rows
    of a stratum in which a group is rare can have a large standard weight. `cells` are the population's
    cells, including those of unknown group; the default is all.
    """
    grouping = groups.grouping
    population = np.arange(len(tally.cells)) if cells is None else cells
    unknown_weights = compute_unknown_weights(grouping, tally, population)
    has_unknown_strata = (strata is not None or cells is not None) and find_unknown_strata(tally).any()
    if not tally.skipped_rows and not unknown_weights.any() and not has_unknown_strata:
        return RowAccounting(may_have_overlapping_batches=tally.may_have_overlapping_batches)

    def iter_accountings(stratification: Strata | None, missing: MissingSums) -> Iterator[RowAccounting]:
        for pairs in iter_variant_pairs(tally, groups, values, stratification):
            if missing.total.count.any():
                bias = bound_missing_predictions(pairs, values, missing)
                if stratification is not None and not grouping.inferred_memberships:
                    bias += bound_omitted_strata(tally, pairs, values, missing)
                yield RowAccounting(bias)
            if unknown_weights.any():
                bias, is_informative = bound_unknown_groups(pairs, values, unknown_weights)
                yield RowAccounting(
                    unknown_groups=bias,
                    is_nonresponse_informative=is_informative,
                    worst_case_unknown_groups=bound_worst_assignment(pairs, values, unknown_weights),
                )

    pooled_missing = sum_missing_predictions(tally, grouping, cells)
    accountings = list(iter_accountings(None, pooled_missing))
    if strata is not None and len(strata) > 1:
        accountings += iter_accountings(strata, sum_missing_predictions(tally, grouping, population))
    if has_unknown_strata:
        accountings += [
            RowAccounting(unknown_strata=bias, are_unknown_strata_informative=is_informative)
            for bias, is_informative in iter_unknown_stratum_biases(tally, groups, values, strata)
        ]
    if cells is None and any(item.is_nonresponse_informative for item in accountings):
        accountings.append(
            RowAccounting(
                underreported_groups=find_underreported_groups(tally, groups, values, unknown_weights),
                unreported_group=bound_unreported_group(
                    tally, groups, values, unknown_weights, strata, options
                ),
            )
        )
    accounting = RowAccounting(
        unobserved_groups=find_unobserved_groups(groups, pooled_missing, options),
        may_have_overlapping_batches=tally.may_have_overlapping_batches,
    )
    accounting = reduce(RowAccounting.widen_to_cover, accountings, accounting)
    if values.total.ndim > 1:
        return accounting

    def select_statistic(bias: BiasBounds | None) -> BiasBounds | None:
        return None if bias is None else bias.select_statistic(0)

    return replace(
        accounting,
        missing_predictions=select_statistic(accounting.missing_predictions),
        unknown_groups=select_statistic(accounting.unknown_groups),
        worst_case_unknown_groups=select_statistic(accounting.worst_case_unknown_groups),
        unknown_strata=select_statistic(accounting.unknown_strata),
        unreported_group=select_statistic(accounting.unreported_group),
    )


def _combine_biases(biases: Sequence[BiasBounds | None]) -> BiasBounds | None:
    defined_biases = [bias for bias in biases if bias is not None]
    return reduce(BiasBounds.widen_to_cover, defined_biases) if defined_biases else None
