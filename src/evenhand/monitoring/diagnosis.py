"""Describing an alarm: when the disparity began, and what changed for its two groups at that time."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from evenhand.dataset.arrays import FloatArray, divide_or_nan
from evenhand.monitoring.batch_statistics import OUTCOMES, BatchStatistics
from evenhand.monitoring.context import MonitorContext, sum_by_group
from evenhand.monitoring.history import compute_denominators, compute_mean_scores, estimate_rates
from evenhand.stats.estimates import Estimate, to_optional_floats
from evenhand.stats.limits import Limit
from evenhand.stats.metrics import Metric
from evenhand.stats.missing_prediction_bias import compute_missing_prediction_bias
from evenhand.stats.verdict import RateDisparity

type LikelyCause = Literal[
    "missing_predictions", "no_baseline", "scores", "population", "decision_rule", "unknown"
]

_MIN_Z_SCORE = 3  # of a change that is reported as a cause
_MIN_RELATIVE_CHANGE = 0.1  # in a group's proportion of the rows


@dataclass(frozen=True)
class WindowSummary:
    """The alarm's two groups over consecutive periods. Each list has the higher group, then the lower."""

    periods: range
    rates: list[float | None]
    denominators: list[float]
    proportions: list[float | None]
    mean_scores: list[float | None]
    missing_counts: list[float]
    disparity: Estimate


@dataclass(frozen=True)
class Diagnosis:
    """The periods before an alarm's estimated change point, if any, and those from it to the alarm."""

    before: WindowSummary | None
    after: WindowSummary
    cause: LikelyCause


def diagnose_alarm(
    context: MonitorContext,
    totals: BatchStatistics,
    limit: Limit,
    metric: Metric,
    pair: list[int],
    alarm_index: int,
) -> Diagnosis:
    """Compare `pair`, the indices of the higher and the lower group, before and after the change point."""
    grouping = context.groupings[limit.name]
    by_group = totals.map_arrays(lambda values: sum_by_group(values, grouping)[:, pair])
    weights = by_group.sums.weight.sum(axis=(2, 3))
    total_weights = totals.sums.weight.sum(axis=(1, 2, 3))
    denominators = compute_denominators(totals.sums.sample_size, grouping, metric)[:, pair]

    def summarize_window(start: int, stop: int) -> WindowSummary:
        window = slice(start, stop)
        rates = estimate_rates(context, totals.to_tally(window), limit.name, metric)
        is_in_pair = np.isin(np.arange(grouping.group_count), pair)
        window_weights = weights[window].sum(axis=0)
        # The pair was selected from all the pairs, so the bound that shows its disparity is corrected.
        pair_count = max(math.comb(int(rates.is_nonempty.sum()), 2), 1)
        uncorrected, corrected = (
            RateDisparity(rates, limit, None).estimate_disparity(is_in_pair, context.options.tail / count)
            for count in (1, pair_count)
        )
        lower, upper = (corrected, uncorrected) if limit.kind == "gap" else (uncorrected, corrected)
        return WindowSummary(
            range(start, stop),
            to_optional_floats(rates.value[pair]),
            denominators[window].sum(axis=0).tolist(),
            to_optional_floats(divide_or_nan(window_weights, total_weights[window].sum())),
            to_optional_floats(compute_mean_scores(by_group.scores[window].sum(axis=0), window_weights)),
            by_group.missing_predictions[window, :, 0].sum(axis=0).tolist(),
            Estimate(uncorrected.value, lower.low, upper.high),
        )

    start = _find_change_point(by_group.sums.weight[: alarm_index + 1], limit, metric)
    after = summarize_window(start, alarm_index + 1)
    before = summarize_window(0, start) if start else None
    if _could_missing_decisions_explain(context, totals, limit, metric, pair, slice(start, alarm_index + 1)):
        return Diagnosis(before, after, "missing_predictions")
    if before is None:
        return Diagnosis(None, after, "no_baseline")
    has_score_shift = _test_score_shift(compute_mean_scores(by_group.scores, weights), before, after)
    cause: LikelyCause = "unknown" if has_score_shift is None or metric.needs_outcomes else "decision_rule"
    if has_score_shift:
        cause = "scores"
    elif _has_population_shift(totals.sums.sample_size.sum(axis=(1, 2, 3)), before, after):
        cause = "population"
    return Diagnosis(before, after, cause)


def _could_missing_decisions_explain(
    context: MonitorContext,
    totals: BatchStatistics,
    limit: Limit,
    metric: Metric,
    pair: list[int],
    window: slice,
) -> bool:
    """Return whether the rows without a decision are why `pair` appears to exceed `limit` in `window`."""
    grouping, tail = context.groupings[limit.name], context.options.tail
    missing_weights = sum_by_group(totals.missing_predictions[window, :, 1], grouping).sum(axis=0)
    if context.options.missing_predictions == "random" or not missing_weights[pair].any():
        return False
    rates = estimate_rates(context, totals.to_tally(window), limit.name, metric)
    weights, sample_sizes = (
        compute_denominators(values[window], grouping, metric).sum(axis=0)
        for values in (totals.sums.weight, totals.sums.sample_size)
    )
    bias = compute_missing_prediction_bias(rates.value, weights, sample_sizes, missing_weights)
    disparity, is_in_pair = RateDisparity(rates, limit, None), np.isin(np.arange(grouping.group_count), pair)
    estimate, best_bound = (
        disparity.estimate_disparity(is_in_pair, tail),
        disparity.compute_best_bound(is_in_pair, tail, bias),
    )
    # If the window alone does not show an excess, only a large bias is reported as the cause.
    is_material = (
        limit.is_exceeded_by(estimate.low, estimate.high)
        or bias.compute_max_gap_shift(is_in_pair) > limit.tolerance
    )
    return is_material and best_bound is not None and limit.is_satisfied_by(best_bound)


def _find_change_point(pair_weights: FloatArray, limit: Limit, metric: Metric) -> int:
    """Return the period from which the pooled excess over `limit` has the largest z-score."""
    rate = metric.to_complement() if limit.uses_complement else metric
    binomial_sums = np.tensordot(pair_weights, rate.get_binomial_indicators(OUTCOMES, "omit"), 2)
    window_sums = np.cumsum(binomial_sums[::-1], axis=0)[::-1]
    window_weights = window_sums.sum(axis=2)
    high_rates, low_rates = divide_or_nan(window_sums[..., 1], window_weights).T
    slope, intercept = (1.0, limit.value) if limit.kind == "gap" else (limit.value, 0.0)
    standard_errors = np.sqrt(divide_or_nan(1, window_weights).sum(axis=1))
    z_scores = (slope * high_rates - low_rates - intercept) / standard_errors
    return int(np.nan_to_num(z_scores, nan=-np.inf).argmax())


def _test_score_shift(mean_scores: FloatArray, before: WindowSummary, after: WindowSummary) -> bool | None:
    """Test whether either group's mean score changed, against its variation between periods.

    Return None if there are no scores, or too few periods to estimate that variation.
    """
    windows = [mean_scores[window.periods] for window in (before, after)]
    windows = [values[np.isfinite(values).all(axis=1)] for values in windows]
    degrees_of_freedom = sum(map(len, windows)) - 2
    if degrees_of_freedom < 2 or not all(map(len, windows)):
        return None
    squared_deviations = np.concatenate([(values - values.mean(axis=0)) ** 2 for values in windows])
    variances = squared_deviations.sum(axis=0) / degrees_of_freedom * sum(1 / len(item) for item in windows)
    changes = windows[1].mean(axis=0) - windows[0].mean(axis=0)
    # The pooled variance is a floor, since a few periods can be alike by chance.
    return bool((changes**2 > _MIN_Z_SCORE**2 * np.maximum(variances, variances.mean())).any())


def _has_population_shift(sample_sizes: FloatArray, before: WindowSummary, after: WindowSummary) -> bool:
    earlier, later = (np.array(window.proportions, dtype=float) for window in (before, after))
    inverse_size = sum(1 / max(sample_sizes[window.periods].sum(), 1) for window in (before, after))
    changes, means = np.abs(later - earlier), (later + earlier) / 2
    is_significant = changes**2 > _MIN_Z_SCORE**2 * means * (1 - means) * inverse_size
    return bool((is_significant & (changes > _MIN_RELATIVE_CHANGE * earlier)).any())
