"""Accounting for each period's rows without a decision, a group or an outcome: what they could conceal."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from evenhand.aggregation.tallies import Tally
from evenhand.dataset.arrays import BoolArray, FloatArray, divide_or_nan
from evenhand.monitoring.batch_statistics import OUTCOMES
from evenhand.monitoring.context import MonitorContext, sum_by_group
from evenhand.monitoring.history import compute_denominators, estimate_rates
from evenhand.monitoring.results import UnmonitoredCause, UnmonitoredPeriod
from evenhand.stats.bias_bounds import BiasBounds
from evenhand.stats.group_set import GroupSet
from evenhand.stats.limits import MIN_COMPARED_FRACTION, Limit
from evenhand.stats.metrics import Metric, MissingOutcomeAssumption
from evenhand.stats.row_accounting import RowAccounting, compute_rate_accounting
from evenhand.stats.verdict import (
    AlternativeName,
    Disparity,
    LimitStatus,
    RateDisparity,
    evaluate_limit,
    select_biases,
)

# A group's absence from a period is not plausibly chance if its usual proportion predicts this many rows.
_MIN_EXPECTED_COUNT = 20
# The named reference counts as absent below this fraction of its expected rows, as when most are respelled.
_MIN_REFERENCE_FRACTION = 0.1
# A decision counts as absent below this fraction of its expected rows, as when the scores are rescaled.
_MIN_DECISION_FRACTION = 0.05
# A latest period with fewer rows is also checked together with the preceding ones, up to this many rows.
_MIN_POOLED_ROWS = 2000
# An unmonitored period determines the status until this fraction of its row count is monitored after it.
_MIN_SUBSEQUENT_FRACTION = 0.5


def find_unmonitored_periods(
    context: MonitorContext, limit: Limit, metric: Metric
) -> list[UnmonitoredPeriod]:
    """Return the periods in which `limit` could be exceeded without adding to the evidence."""
    totals = context.period_totals
    group_counts = sum_by_group(totals.sums.count.sum(axis=(2, 3)), context.groupings[limit.name])
    has_few_groups = np.count_nonzero(group_counts, axis=1) < 2
    is_incomplete = group_counts.sum(axis=1) < totals.batch_counts.sum(axis=1)
    is_candidate = has_few_groups | is_incomplete | _find_periods_without_reference(context, limit)
    if metric.needs_outcomes:
        is_candidate |= _count_missing_outcomes(totals.sums.count, metric).any(axis=1)
        denominators = compute_denominators(totals.sums.count, context.groupings[limit.name], metric)
        is_candidate |= np.count_nonzero(denominators, axis=1) < 2
    periods = {
        index: UnmonitoredPeriod(context.period_labels[index], "constant_decisions")
        for index in _find_constant_periods(context)
    }
    for index in np.flatnonzero(is_candidate).tolist():
        if (period := _PeriodAccounting(context, limit, metric, index).check_coverage()) is not None:
            periods[index] = period
    latest = len(context.period_labels) - 1
    if latest not in periods and (period := _check_recent_periods(context, limit, metric, is_candidate)):
        periods[latest] = period
    return [periods[index] for index in sorted(periods)]


def find_unresolved_period(
    context: MonitorContext, periods: Sequence[UnmonitoredPeriod]
) -> UnmonitoredPeriod | None:
    """Return the latest of `periods` that too few monitored rows have followed, if any."""
    period_by_label, monitored_count = {item.period: item for item in periods}, 0.0
    row_counts = context.period_totals.batch_counts.sum(axis=1).tolist()
    for label, row_count in zip(context.period_labels[::-1], row_counts[::-1], strict=True):
        if label not in period_by_label:
            monitored_count += row_count
        elif monitored_count <= _MIN_SUBSEQUENT_FRACTION * row_count:
            return period_by_label[label]
    return None


def evaluate_latest_period(context: MonitorContext, limit: Limit, metric: Metric) -> LimitStatus:
    """Decide whether the latest period alone shows that `limit` holds, as an audit does."""
    return _PeriodAccounting(context, limit, metric, len(context.period_labels) - 1).evaluate_limit()


def _check_recent_periods(
    context: MonitorContext, limit: Limit, metric: Metric, is_incomplete: BoolArray
) -> UnmonitoredPeriod | None:
    """Check the latest periods as one, since a short period has too few rows to show what is missing."""
    totals = context.period_totals
    recent_counts = np.cumsum(totals.batch_counts.sum(axis=1)[::-1])
    length = min(int(np.searchsorted(recent_counts, _MIN_POOLED_ROWS)) + 1, len(recent_counts))
    # If the later half is complete, the cause has been fixed.
    if length == 1 or not is_incomplete[-((length + 1) // 2) :].any():
        return None
    pooled = totals.map_arrays(lambda values: values[-length:].sum(axis=0, keepdims=True))
    pooled_context = replace(context, statistics=replace(pooled, batches=totals.batches[-1:]))
    return _PeriodAccounting(pooled_context, limit, metric, 0).check_coverage()


def _find_constant_periods(context: MonitorContext) -> list[int]:
    """Return the periods in which a decision all but vanishes that was common in the earlier other ones."""
    indices, earlier_sizes = list[int](), np.zeros(2)
    for index, sizes in enumerate(context.period_totals.sums.sample_size.sum(axis=(1, 3))):
        expected_sizes = earlier_sizes * (sizes.sum() / max(earlier_sizes.sum(), 1))
        if (
            (expected_sizes >= _MIN_EXPECTED_COUNT) & (sizes < _MIN_DECISION_FRACTION * expected_sizes)
        ).any():
            indices.append(index)
        else:
            earlier_sizes += sizes
    return indices


def _find_periods_without_reference(context: MonitorContext, limit: Limit) -> BoolArray:
    """Return a mask of the periods in which a ratio's named reference has no or almost no decisions."""
    grouping = context.groupings[limit.name]
    reference = grouping.find_reference_index(context.references)
    if limit.kind == "gap" or reference is None:
        return np.zeros(len(context.period_labels), dtype=bool)
    counts = sum_by_group(context.period_totals.sums.count.sum(axis=(2, 3)), grouping)
    reference_counts, period_counts = counts[:, reference], counts.sum(axis=1)
    expected_counts = period_counts * (reference_counts.sum() / max(period_counts.sum(), 1))
    is_rare = reference_counts < _MIN_REFERENCE_FRACTION * expected_counts
    is_rare &= expected_counts >= _MIN_EXPECTED_COUNT
    return np.asarray(is_rare | (reference_counts == 0))


def _count_missing_outcomes(counts: FloatArray, metric: Metric) -> FloatArray:
    """Sum the last two axes of `counts` over the rows whose missing outcome could change `metric`."""
    lowest, highest = (metric.get_binomial_indicators(OUTCOMES, bound) for bound in ("lowest", "highest"))
    depends_on_outcome = (lowest != highest).any(axis=2)
    return np.asarray(counts[..., depends_on_outcome].sum(axis=-1))


@dataclass(frozen=True)
class _PeriodAccounting:
    """One limit on one rate in the period at `index`."""

    context: MonitorContext
    limit: Limit
    metric: Metric
    index: int

    @cached_property
    def tally(self) -> Tally:
        totals = self.context.period_totals
        tally = totals.to_tally(slice(self.index, self.index + 1))
        if not (missing_count := round(totals.missing_predictions[self.index, :, 0].sum())):
            return tally
        missing = totals.to_missing_predictions(self.index)
        return replace(tally, skipped_rows=missing_count, missing_predictions=missing)

    @cached_property
    def groups(self) -> GroupSet:
        """The groups, classified by all their rows, so that missing decisions make none undersized."""
        missing_counts, missing_weights = self.context.period_totals.missing_predictions[self.index].T
        cell_weights = self.tally.cell_totals.weight + missing_weights
        groups = self.context.build_group_set(
            self.limit.name, self.tally.cell_sample_sizes + missing_counts, cell_weights
        )
        return replace(groups, is_excluded=groups.is_excluded | (groups.sample_sizes == 0))

    @cached_property
    def disparity(self) -> RateDisparity:
        return self._estimate_disparity(self.tally)

    def evaluate_limit(self) -> LimitStatus:
        options, accounting, sums = self.context.options, self._accounting, self.tally.sums
        alternatives: dict[AlternativeName, tuple[Disparity, RowAccounting]] = {}
        period = self.check_coverage()
        blockers = [] if period is None or period.blocker is None else [period.blocker]
        if sums.has_repeated_persons:
            per_person_tally = replace(self.tally, sums=sums.weight_by_person())
            alternatives["per_person"] = self._estimate_disparity(per_person_tally), accounting
        status = evaluate_limit(
            self.limit,
            self.disparity,
            self.groups,
            accounting,
            options,
            options.tail,
            alternatives=alternatives,
            other_blockers=blockers,
        )
        return replace(status, blockers=tuple({item.cause: item for item in status.blockers}.values()))

    def check_coverage(self) -> UnmonitoredPeriod | None:
        """Return why the period is unmonitored, or None if it is monitored."""
        grouping, groups, label = self.groups.grouping, self.groups, self.context.period_labels[self.index]
        group_counts = grouping.sum_by_group(self.tally.cell_totals.count[grouping.cells])
        total_count = self.context.period_totals.batch_counts[self.index].sum()
        if group_counts.sum() < MIN_COMPARED_FRACTION * total_count:
            return UnmonitoredPeriod(label, "low_coverage")
        all_counts = grouping.sum_by_group(self.context.tally.cell_totals.count[grouping.cells])
        expected_counts = all_counts / all_counts.sum() * group_counts.sum()
        unknown_count = self.tally.sums.count.sum() - group_counts.sum()
        # A usually large group may seem small or absent only because its rows have lost their group.
        may_be_unlabeled = (expected_counts >= _MIN_EXPECTED_COUNT) & (unknown_count >= expected_counts / 2)
        is_required = groups.is_eligible | (may_be_unlabeled & (groups.sample_sizes < expected_counts / 2))
        is_absent = group_counts == 0
        if _find_periods_without_reference(self.context, self.limit)[self.index]:
            reference_names = tuple(groups.select_names(groups.is_named_reference))
            return UnmonitoredPeriod(label, "unmeasured_groups", reference_names)
        if np.count_nonzero(group_counts) < 2 or (is_required & is_absent).any():
            is_named = is_required & is_absent if (is_required & is_absent).any() else is_absent
            return UnmonitoredPeriod(label, "unmeasured_groups", tuple(groups.select_names(is_named)))
        group_mask = is_required if is_required.sum() > 1 else ~is_absent
        if (self._lacks_outcomes & group_mask).any():
            return UnmonitoredPeriod(label, "missing_outcomes")
        if np.count_nonzero(np.isfinite(self._compute_rates("omit"))) < 2:
            return UnmonitoredPeriod(label, "unmeasured_groups")
        cause = self._find_concealing_bias(group_mask)
        return None if cause is None else UnmonitoredPeriod(label, cause)

    @cached_property
    def _group_weights(self) -> FloatArray:
        """The weights by group, decision and outcome class."""
        return np.asarray(sum_by_group(self.tally.sums.weight[None], self.groups.grouping)[0])

    @cached_property
    def _lacks_outcomes(self) -> BoolArray:
        """The groups that have no rate because their outcomes are missing."""
        has_missing = _count_missing_outcomes(self._group_weights, self.metric) > 0
        return np.asarray(has_missing & np.isnan(self._compute_rates("omit")))

    def _compute_rates(self, assumption: MissingOutcomeAssumption) -> FloatArray:
        sums = np.tensordot(self._group_weights, self.metric.get_binomial_indicators(OUTCOMES, assumption), 2)
        return divide_or_nan(sums[:, 1], sums.sum(axis=1))

    def _bound_missing_outcomes(self) -> BiasBounds | None:
        """Return how far the missing outcomes could move each rate, unless they are stated to be random."""
        has_missing = _count_missing_outcomes(self._group_weights, self.metric).any()
        if not has_missing or self.context.options.missing_outcomes == "random":
            return None
        rates = self._compute_rates("omit")
        below, above = rates - self._compute_rates("lowest"), self._compute_rates("highest") - rates
        return BiasBounds(np.nan_to_num(below), np.nan_to_num(above))

    def _find_concealing_bias(self, group_mask: BoolArray) -> UnmonitoredCause | None:
        """Return the cause of a bias that could conceal a significant excess over the limit.

        That is a bias which is larger than the limit allows by itself, or which would move the confidence
        bound of the disparity from inside the limit to outside it.
        """
        options, limit = self.context.options, self.limit
        biases: dict[UnmonitoredCause, BiasBounds] = {}
        biases.update(select_biases(self._accounting, options).items())
        if (outcome_bias := self._bound_missing_outcomes()) is not None:
            biases["missing_outcomes"] = outcome_bias
        if not self._accounting.is_nonresponse_informative:
            biases.pop("unknown_groups", None)  # in one period, it would often be large by chance
        unreported = self._accounting.unreported_group
        if unreported is not None and options.missing_groups != "random":
            biases["unknown_groups"] = max(
                biases.get("unknown_groups", unreported),
                unreported,
                key=lambda bias: bias.compute_max_gap_shift(group_mask),
            )
        if not biases:
            return None

        # A ratio moves by about the shift in the gap divided by its denominator.
        rates = self.disparity.rates.to_complement() if limit.uses_complement else self.disparity.rates
        denominator_mask = (
            group_mask if self.groups.named_reference is None else self.groups.is_named_reference
        )
        values = rates.value
        if outcome_bias is not None:  # partially identified rates may have no point estimate
            values = self._compute_rates("omit")
            values = 1 - values if limit.uses_complement else values
        scale = 1.0 if limit.kind == "gap" else float(np.nan_to_num(values[denominator_mask]).max()) or 1.0

        def compute_shift(bias: BiasBounds) -> float:
            return bias.compute_max_gap_shift(group_mask) / scale

        estimate = self.disparity.estimate_disparity(group_mask, options.tail)
        shown_disparity = estimate.low or 0 if limit.kind == "gap" else max(1 - (estimate.high or 1), 0)
        shift = compute_shift(reduce(operator.add, biases.values()))
        # `estimate` already assumes the most favorable missing outcomes, so their shift applies twice.
        worst_disparity = (
            shown_disparity + shift + (0 if outcome_bias is None else compute_shift(outcome_bias))
        )
        if shift <= limit.tolerance and not shown_disparity <= limit.tolerance < worst_disparity:
            return None
        return max(biases, key=lambda cause: compute_shift(biases[cause]))

    def _estimate_disparity(self, tally: Tally) -> RateDisparity:
        rates = estimate_rates(self.context, tally, self.limit.name, self.metric)
        return RateDisparity(rates, self.limit, self.groups.named_reference)

    @cached_property
    def _accounting(self) -> RowAccounting:
        return compute_rate_accounting(self.tally, self.groups, self.metric, self.context.options)
