"""The sequential test of each limit, from a monitor's batches to its alarm."""

import math
from dataclasses import replace

import numpy as np
from scipy.special import chdtrc

from evenhand.aggregation.cell_statistics import CellStatistics
from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray, divide_or_nan, sum_by_index
from evenhand.monitoring.batch_statistics import OUTCOMES
from evenhand.monitoring.context import MonitorContext, sum_by_group
from evenhand.monitoring.e_process import BinomialCounts, compute_e_process, compute_mixture_weights
from evenhand.monitoring.results import MonitoredLimit
from evenhand.stats.intervals import compute_effective_sample_size
from evenhand.stats.limits import Limit
from evenhand.stats.metrics import Metric, MissingOutcomeAssumption

# An undersized group's mixture weight relative to another group's. At 1, many undersized groups would delay
# an alarm on the large ones. At 0, they would not be monitored.
_UNDERSIZED_GROUP_WEIGHT = 0.1
_HOMOGENEITY_SIGNIFICANCE_LEVEL = 0.001
_RELATIVE_TOLERANCE = 1e-9


def run_sequential_tests(context: MonitorContext) -> list[MonitoredLimit]:
    """Test each of `context.limits`. They divide the probability of a false alarm equally.

    An atypical batch on new dates may be a change within its period or a part that only matters in the
    period's total, so a limit without an alarm is tested again with such batches pooled.
    """
    masks = {name: _classify_groups_by_batch(context, name) for name in context.groupings}
    is_atypical = {name: _find_atypical_batches(context, name) for name in context.groupings}
    has_late_rows = np.array([batch.has_late_rows for batch in context.statistics.batches])
    results = []
    for limit, metric in context.limits:
        is_pooled = is_atypical[limit.name]
        # Atypical late rows show that the earlier part was not a random sample, as when approvals come first.
        completes_sample = is_pooled & has_late_rows
        result = _run_sequential_test(context, limit, metric, *masks[limit.name], completes_sample)
        if result.alarm is None and (is_pooled & ~has_late_rows).any():
            # A batch such as one group's late refusals changes its period's gap, but has no gap of its own.
            result = _run_sequential_test(context, limit, metric, *masks[limit.name], is_pooled)
        results.append(result)
    return results


def run_per_person_tests(context: MonitorContext) -> list[MonitoredLimit] | None:
    """Test each limit with every person counted once. Return None if no person has several rows."""
    totals = context.period_totals
    if np.allclose(totals.sums.sample_size, totals.sums.count):
        return None
    # A person's later rows change the weight of the earlier ones, so only period totals are meaningful.
    statistics = replace(totals, sums=totals.sums.weight_by_person())
    return run_sequential_tests(replace(context, statistics=statistics))


def _find_atypical_batches(context: MonitorContext, name: str) -> BoolArray:
    """Return the batches that are not a random sample of their period, by Pearson's chi-squared test.

    Each is compared with the period's earlier batches in its people by group and decision. If either has a
    single group, it has no gap of its own, and the batch is atypical whatever its size.
    """
    sample_sizes = sum_by_group(context.statistics.sums.sample_size.sum(axis=3), context.groupings[name])
    period_sizes: dict[int, FloatArray] = {}
    is_atypical = np.zeros(len(sample_sizes), dtype=bool)
    for index, period_index in enumerate(context.statistics.period_indices.tolist()):
        sizes, earlier_sizes = sample_sizes[index].ravel(), period_sizes.get(period_index)
        period_sizes[period_index] = sizes if earlier_sizes is None else earlier_sizes + sizes
        if earlier_sizes is None:
            continue
        table = np.maximum([earlier_sizes, sizes], 0)
        group_counts = table.reshape(2, -1, 2).any(axis=2).sum(axis=1)
        table = table[:, table.any(axis=0)]
        if group_counts.min() == 1:
            is_atypical[index] = True
        elif group_counts.all():
            expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / table.sum()
            statistic = ((table - expected) ** 2 / expected).sum()
            is_atypical[index] = chdtrc(table.shape[1] - 1, statistic) < _HOMOGENEITY_SIGNIFICANCE_LEVEL
    return is_atypical


def _classify_groups_by_batch(context: MonitorContext, name: str) -> tuple[BoolArray, BoolArray]:
    """Return the undersized and the excluded groups after each batch, which later rows never change."""
    sums, grouping = context.statistics.sums, context.groupings[name]
    is_known = np.isin(np.arange(len(context.statistics.cells)), grouping.cells)
    counts, weights = (
        np.cumsum(values.sum(axis=(2, 3)) * is_known, axis=0) for values in (sums.count, sums.weight)
    )
    group_sets = [context.build_group_set(name, *sizes) for sizes in zip(counts, weights, strict=True)]
    is_excluded = np.array([groups.is_excluded for groups in group_sets])
    return ~np.array([groups.is_eligible for groups in group_sets]) & ~is_excluded, is_excluded


def _run_sequential_test(
    context: MonitorContext,
    limit: Limit,
    metric: Metric,
    is_undersized: BoolArray,
    is_excluded: BoolArray,
    is_pooled: BoolArray,
) -> MonitoredLimit:
    """Test one limit. A batch in `is_pooled` is tested together with its period's earlier batches."""
    grouping, period_indices = context.groupings[limit.name], context.statistics.period_indices
    sums = context.statistics.sums.map_arrays(lambda values: sum_by_group(values, grouping))
    rate = metric.to_complement() if limit.uses_complement else metric
    assumptions: list[MissingOutcomeAssumption] = (
        ["omit", "omit"] if context.options.missing_outcomes == "random" else ["lowest", "highest"]
    )
    first_batches = np.unique(period_indices, return_index=True)[1]
    binomial_sums = [_to_binomial_sums(sums, rate, assumption) for assumption in assumptions]
    target_batches = _map_revised_batches(binomial_sums, period_indices, first_batches, is_pooled)
    lower_counts, upper_counts = (_to_effective_counts(item, target_batches) for item in binomial_sums)

    has_appeared = np.cumsum(sums.count.sum(axis=(2, 3)), axis=0) > 0
    group_weights = np.where(is_undersized, _UNDERSIZED_GROUP_WEIGHT, 1.0) * (has_appeared & ~is_excluded)
    # Batches that are tested together have the groups that are known after the last of them.
    last_batches = np.arange(len(target_batches))
    np.maximum.at(last_batches, target_batches, np.arange(len(target_batches)))
    group_weights = group_weights[last_batches]
    mixture_weights = compute_mixture_weights(np.isin(np.arange(len(period_indices)), first_batches))
    reference = grouping.find_reference_index(context.references) if limit.kind == "ratio" else None
    e_process = compute_e_process(
        limit, lower_counts, upper_counts, mixture_weights, group_weights, reference
    )

    latest_periods = np.maximum.accumulate(period_indices)  # a late batch counts in the latest period so far
    log_threshold = math.log(len(context.limits) / (1 - context.options.confidence))
    evidence, alarm_batch = _summarize_evidence(e_process.log_e_value - log_threshold, latest_periods)

    names = grouping.format_labels()
    lowest, highest = (rate.get_binomial_indicators(OUTCOMES, bound) for bound in ("lowest", "highest"))
    depends_on_outcome = (lowest != highest).any(axis=2)
    has_rate = (lower_counts.sample_size + upper_counts.sample_size > 0) & (group_weights > 0)
    has_outcomes = not metric.needs_outcomes or context.tally.labelled
    return MonitoredLimit(
        attribute=limit.name,
        kind="max_gap" if limit.kind == "gap" else "min_ratio",
        measure=metric.name,
        limit=limit.value,
        uses_complement=limit.uses_complement,
        reference=None if reference is None else names[reference],
        alarm=None if alarm_batch is None else context.period_labels[latest_periods[alarm_batch]],
        high_group=None if alarm_batch is None else names[e_process.high_group[alarm_batch]],
        low_group=None if alarm_batch is None else names[e_process.low_group[alarm_batch]],
        evidence=evidence.tolist(),
        is_compared=has_outcomes and bool((has_rate.sum(axis=1) > 1).any()),
        missing_outcome_count=round((sums.count * depends_on_outcome).sum()),
        undersized_groups=[names[index] for index in np.flatnonzero(is_undersized[-1])],
        excluded_groups=[names[index] for index in np.flatnonzero(is_excluded[-1])],
    )


def _summarize_evidence(log_evidence: FloatArray, latest_periods: IntArray) -> tuple[FloatArray, int | None]:
    """Return the evidence after each period, and the first batch whose `log_evidence` reaches 0, if any."""
    batch_counts = np.searchsorted(latest_periods, np.arange(latest_periods[-1] + 1), side="right")
    evidence = np.append(0.0, np.exp(np.minimum(log_evidence, 0)))[batch_counts]
    alarm_batch: int | None = next(iter(np.flatnonzero(log_evidence >= 0).tolist()), None)
    if alarm_batch is not None:
        evidence[latest_periods[alarm_batch]] = 1.0  # even if the period's later batches reduced it
    return evidence, alarm_batch


def _to_binomial_sums(
    sums: CellStatistics, metric: Metric, assumption: MissingOutcomeAssumption
) -> CellStatistics:
    """Return the failures and the successes of `metric`, with shape (batches, groups, 2)."""
    indicators = metric.get_binomial_indicators(OUTCOMES, assumption)
    return sums.map_arrays(lambda values: np.tensordot(values, indicators, 2))


def _map_revised_batches(
    binomial_sums: list[CellStatistics],
    period_indices: IntArray,
    first_batches: IntArray,
    is_pooled: BoolArray,
) -> IntArray:
    """Return the index at which each batch enters the e-process: its own, unless its period was revised.

    A batch that has negative counts or is in `is_pooled` is not a new sample. Its period's batches up to
    that one are then tested together, at the index of the period's first batch.
    """
    batch_indices = np.arange(len(period_indices))
    is_revision = is_pooled.copy()
    for sums in binomial_sums:
        for values in (sums.count, sums.weight, sums.squared_weight):
            is_revision |= values.min(axis=(1, 2)) < -_RELATIVE_TOLERANCE * np.abs(values).max()
    last_revisions = np.full(len(first_batches), -1)
    np.maximum.at(last_revisions, period_indices[is_revision], batch_indices[is_revision])
    is_superseded = batch_indices <= last_revisions[period_indices]
    return np.where(is_superseded, first_batches[period_indices], batch_indices)


def _to_effective_counts(binomial_sums: CellStatistics, target_batches: IntArray) -> BinomialCounts:
    """Sum into `target_batches`, and scale weighted or repeated rows to their effective sample size."""
    sums = binomial_sums.map_arrays(lambda values: sum_by_index(target_batches, values, len(target_batches)))
    if sums.are_binomial_counts:
        return BinomialCounts(sums.count[..., 0], sums.count[..., 1])
    has_rows = (sums.count > 0).any(axis=2, keepdims=True)
    weight, squared = (
        np.maximum(values * has_rows, 0).reshape(-1, 2) for values in (sums.weight, sums.squared_weight)
    )
    proportions = divide_or_nan(weight, weight.sum(axis=1, keepdims=True))
    sample_sizes = compute_effective_sample_size(weight, squared)
    counts: FloatArray = np.nan_to_num(proportions * sample_sizes[:, None]).reshape(sums.count.shape)
    return BinomialCounts(counts[..., 0], counts[..., 1])
