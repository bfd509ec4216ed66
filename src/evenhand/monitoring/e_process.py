"""A mixture e-process: a sequential test of a limit that stays valid when it is read after every batch.

For two groups, the null hypothesis is `slope * p_high - p_low <= intercept`. For a gap, the slope is 1 and
the intercept is the limit. For a ratio, the slope is the limit and the intercept is 0. Take any null rates
(c_high, c_low) on that boundary and any betting fraction s, chosen without this batch's successes. Each of
the batch's n_high rows, with x = 1 for a success, multiplies an e-value by
`1 + s * slope * (x - c_high) / n_high`, and each of its n_low rows by `1 - s * (x - c_low) / n_low`. Since
1 + y <= exp(y), the product's expectation is at most

    exp(s * (slope * p_high - p_low - intercept)),

which is at most 1 under the null hypothesis, whatever the batch's rates and sample sizes are. The mixture
over all pairs of groups, effect sizes and starting periods has weights that sum to at most 1. It is thus a
nonnegative supermartingale, and by Ville's inequality it reaches 1 / alpha with probability at most alpha.
"""

from dataclasses import dataclass

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray
from evenhand.stats.limits import Limit

# The alternatives, as excesses over the limit in standard deviations of one row. An e-value grows for any
# excess above half its own. More alternatives would dilute the weight of each.
_EFFECT_SIZES = np.array([1 / 128, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2])
# One row reduces an e-value by at most this fraction. Near 1, a single row could reduce it to zero.
_MAX_LOSS_PER_ROW = 0.75
# The null rates are estimated from this many earlier batches. Fewer add noise, and more lag seasonal changes.
_LOOKBACK_BATCHES = 30
# The null rates stay this fraction of their range away from its ends, where the variance would be zero.
_BOUNDARY_MARGIN = 1e-4
# The extra mixture weight of the first period, since a model often exceeds its limit from the start.
_FIRST_PERIOD_WEIGHT = 0.2
# Half of the remaining weight is on this many periods. More would favor a late drift over an early one.
_MEDIAN_START_PERIOD = 50


@dataclass(frozen=True)
class BinomialCounts:
    """Independent failures and successes of one rate, as arrays of shape (batches, groups)."""

    failures: FloatArray
    successes: FloatArray

    @property
    def sample_size(self) -> FloatArray:
        """The number of trials."""
        return np.asarray(self.failures + self.successes)

    def estimate_lagged_rate(self) -> FloatArray:
        """Estimate each group's rate from the preceding batches, with Laplace smoothing."""
        successes, sample_size = map(_sum_lookback_window, (self.successes, self.sample_size))
        rates: FloatArray = (successes + 1) / (sample_size + 2)
        return rates


@dataclass(frozen=True)
class EProcess:
    """The log e-value after each batch, and the pair of groups that contributes most to it."""

    log_e_value: FloatArray
    high_group: IntArray
    low_group: IntArray


def compute_mixture_weights(is_period_start: BoolArray) -> FloatArray:
    """Return the weight of the e-values that start at each batch. Over all periods, the sum is 1."""
    period = np.cumsum(is_period_start) - 1
    decay_weights = _MEDIAN_START_PERIOD / (
        (_MEDIAN_START_PERIOD + period) * (_MEDIAN_START_PERIOD + period + 1)
    )
    weights: FloatArray = np.where(
        is_period_start,
        _FIRST_PERIOD_WEIGHT * (period == 0) + (1 - _FIRST_PERIOD_WEIGHT) * decay_weights,
        0.0,
    )
    return weights


def compute_e_process(
    limit: Limit,
    lower_counts: BinomialCounts,
    upper_counts: BinomialCounts,
    mixture_weights: FloatArray,
    group_weights: FloatArray,
    reference: int | None,
) -> EProcess:
    """Compute the mixture e-process over every ordered pair of groups.

    Parameters
    ----------
    limit : Limit
        The null hypothesis.
    lower_counts, upper_counts : BinomialCounts
        The counts with the missing outcomes that minimize and that maximize each rate. The higher group of
        a pair uses the former, and the lower group the latter.
    mixture_weights : float array of shape (batches,)
        The weight of the e-values that start at each batch.
    group_weights : float array of shape (batches, groups)
        A pair's part of the mixture weight is proportional to the product of its groups' weights. A group
        of weight 0 is not compared in that batch.
    reference : int or None
        The only group to test as the higher one, if any.
    """
    batch_count, group_count = group_weights.shape
    log_e_value, max_log_e_value = np.full(batch_count, -np.inf), np.full(batch_count, -np.inf)
    best_high, best_low = np.zeros(batch_count, dtype=np.intp), np.zeros(batch_count, dtype=np.intp)
    if limit.tolerance >= 1:
        return EProcess(log_e_value, best_high, best_low)  # no rates can exceed this limit

    high_groups = list(range(group_count)) if reference is None else [reference]
    total_pair_weight = (group_weights * (group_weights.sum(axis=1, keepdims=True) - group_weights))[
        :, high_groups
    ].sum(axis=1)
    weight_per_pair = (
        mixture_weights / np.where(total_pair_weight > 0, total_pair_weight, np.inf) / len(_EFFECT_SIZES)
    )
    high_rates, low_rates = lower_counts.estimate_lagged_rate(), upper_counts.estimate_lagged_rate()
    for high in high_groups:
        pair_weights = group_weights[:, [high]] * group_weights * (np.arange(group_count) != high)
        high_counts = BinomialCounts(lower_counts.failures[:, [high]], lower_counts.successes[:, [high]])
        log_increments = _compute_log_increments(
            limit, high_counts, upper_counts, high_rates[:, [high]], low_rates
        ) * (pair_weights > 0)
        with np.errstate(divide="ignore"):
            log_initial_weights = np.log(weight_per_pair[:, None] * pair_weights)
        log_pair_e_values = np.logaddexp.reduce(
            _accumulate_log_e_values(log_initial_weights, log_increments), axis=0
        )
        log_e_value = np.logaddexp(log_e_value, np.logaddexp.reduce(log_pair_e_values, axis=1))
        is_new_max = log_pair_e_values.max(axis=1) > max_log_e_value
        max_log_e_value = np.maximum(max_log_e_value, log_pair_e_values.max(axis=1))
        best_high[is_new_max], best_low[is_new_max] = high, log_pair_e_values.argmax(axis=1)[is_new_max]
    return EProcess(log_e_value, best_high, best_low)


def _compute_log_increments(
    limit: Limit, high: BinomialCounts, low: BinomialCounts, high_rate: FloatArray, low_rate: FloatArray
) -> FloatArray:
    """Return each batch's log e-value, with shape (effect sizes, batches, low groups)."""
    slope, intercept = (1.0, limit.value) if limit.kind == "gap" else (limit.value, 0.0)
    both_present = (high.sample_size > 0) & (low.sample_size > 0)
    n_high, n_low = np.where(both_present, high.sample_size, 1), np.where(both_present, low.sample_size, 1)

    # Project the lagged rates onto the null boundary. The smaller group's rate moves more.
    excess = slope * high_rate - low_rate - intercept
    projected_rate = high_rate - excess * (slope / n_high) / (slope**2 / n_high + 1 / n_low)
    margin = _BOUNDARY_MARGIN * (1 - intercept)
    null_high_rate = np.clip(projected_rate, intercept + margin, 1 - margin)
    null_low_rate = slope * null_high_rate - intercept

    # The growth-optimal betting fraction is about the excess divided by the variance of its estimate.
    variance = (
        slope**2 * null_high_rate * (1 - null_high_rate) / n_high
        + null_low_rate * (1 - null_low_rate) / n_low
    )
    row_deviation = np.sqrt(variance / (1 / n_high + 1 / n_low))
    max_betting_fraction = _MAX_LOSS_PER_ROW * np.minimum(
        n_high / (slope * null_high_rate), n_low / (1 - null_low_rate)
    )
    betting_fraction = (
        np.minimum(_EFFECT_SIZES[:, None, None] * row_deviation / variance, max_betting_fraction)
        * both_present
    )

    high_fraction, low_fraction = betting_fraction * slope / n_high, betting_fraction / n_low
    high_log_increment = high.successes * np.log1p(
        high_fraction * (1 - null_high_rate)
    ) + high.failures * np.log1p(-high_fraction * null_high_rate)
    low_log_increment = low.successes * np.log1p(
        -low_fraction * (1 - null_low_rate)
    ) + low.failures * np.log1p(low_fraction * null_low_rate)
    return np.asarray(high_log_increment + low_log_increment)


def _accumulate_log_e_values(log_initial_weights: FloatArray, log_increments: FloatArray) -> FloatArray:
    """Solve e[t] = (e[t - 1] + initial_weight[t]) * increment[t] in logarithms, without a loop."""
    cumulative_increments = np.cumsum(log_increments, axis=1)
    return np.asarray(
        cumulative_increments
        + np.logaddexp.accumulate(log_initial_weights - (cumulative_increments - log_increments), axis=1)
    )


def _sum_lookback_window(values: FloatArray) -> FloatArray:
    """Sum `values` over the `_LOOKBACK_BATCHES` batches before each batch."""
    lagged_cumsum: FloatArray = np.cumsum(values, axis=0) - values
    window_starts: IntArray = np.maximum(np.arange(len(values)) - _LOOKBACK_BATCHES, 0)
    window_sums: FloatArray = np.maximum(lagged_cumsum - lagged_cumsum[window_starts], 0)
    return window_sums
