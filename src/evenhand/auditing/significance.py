"""Comparisons with the reference group: the z-test, Fisher's test and the standardized mean difference."""

import numpy as np
from scipy.special import gammaln, ndtr, stdtrit

from evenhand.dataset.arrays import FloatArray, divide_or_nan
from evenhand.stats.estimates import EstimateArray

MAX_FISHER_SAMPLE_SIZE = 1e9  # beyond this, log-factorials are too imprecise to rank tables

_LOG_MIN_FLOAT = -745
_MIN_SIZE_FOR_GROUP_VARIANCE = 30


def compute_z_test(
    rate: FloatArray, sample_size: FloatArray, reference: int
) -> tuple[FloatArray, FloatArray]:
    """Return the pooled two-sample statistic and its two-sided p-value.

    z = (p - p_ref) / sqrt(q (1 - q) (1/n + 1/n_ref)), where q is the pooled rate of the two groups.
    """
    pooled_rate = divide_or_nan(
        rate * sample_size + rate[reference] * sample_size[reference], sample_size + sample_size[reference]
    )
    variance = (
        pooled_rate
        * (1 - pooled_rate)
        * (divide_or_nan(1, sample_size) + divide_or_nan(1, sample_size[reference]))
    )
    z = divide_or_nan(rate - rate[reference], np.sqrt(np.maximum(variance, 0)))
    return z, 2 * ndtr(-np.abs(z))


def compute_fisher_p_values(successes: FloatArray, sample_size: FloatArray, reference: int) -> FloatArray:
    """Compute the probability, given the margins, of a table no more probable than the observed one."""
    if sample_size.sum() > MAX_FISHER_SAMPLE_SIZE:
        return np.full(len(successes), np.nan)
    distinct, index = np.unique(successes + 1j * sample_size, return_inverse=True)
    group_successes, group_size, reference_size = distinct.real, distinct.imag, sample_size[reference]
    total_count, total_successes = group_size + reference_size, group_successes + successes[reference]
    log_normalizer = _compute_log_binomial(total_count, total_successes)

    def compute_log_probability(count: FloatArray, table: slice | np.ndarray) -> FloatArray:
        return np.asarray(
            _compute_log_binomial(group_size[table], count)
            + _compute_log_binomial(reference_size, total_successes[table] - count)
            - log_normalizer[table]
        )

    observed_log_probability = compute_log_probability(group_successes, slice(None))
    mean = group_size * total_successes / total_count
    standard_deviation = np.sqrt(mean * (1 - total_successes / total_count) * reference_size / total_count)
    # More extreme tables have negligible probability, so the cost is not linear in the counts.
    half_width = np.where(
        observed_log_probability < _LOG_MIN_FLOAT,
        0,
        2 * np.abs(group_successes - mean) + 9 * standard_deviation + 20,
    )
    min_count: FloatArray = np.maximum(total_successes - reference_size, 0)
    max_count: FloatArray = np.minimum(group_size, total_successes)
    first: FloatArray = np.ceil(mean - half_width).clip(min=min_count)
    last: FloatArray = np.floor(mean + half_width).clip(max=max_count)
    lengths = np.maximum(last - first + 1, 0).astype(np.intp)
    table = np.repeat(np.arange(len(group_successes)), lengths)
    log_probabilities = compute_log_probability(
        np.arange(len(table)) + (first - np.cumsum(lengths) + lengths)[table], table
    )
    tolerance = 1e-9 + 1e-14 * total_count
    is_as_extreme = log_probabilities <= (observed_log_probability + tolerance)[table]
    probabilities: FloatArray = np.exp(log_probabilities[is_as_extreme])
    p_values = np.bincount(table[is_as_extreme], probabilities, len(group_successes))
    return np.asarray(p_values[index].clip(max=1.0), dtype=float)


def _compute_log_binomial(n: FloatArray, k: FloatArray) -> FloatArray:
    return np.asarray(gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1))


def compute_score_standard_deviation(weight: float, sample_size: float, moments: FloatArray) -> float:
    """Compute the standard deviation of all scores from `moments`, their weighted sum and sum of squares."""
    mean, mean_square = moments / weight
    variance = mean_square - mean**2
    if sample_size < 2 or variance <= 1e-14 * mean_square:
        return np.nan
    return float(np.sqrt(variance * sample_size / (sample_size - 1)))


def estimate_standardized_mean_difference(
    weight: FloatArray,
    sample_size: FloatArray,
    moments: FloatArray,
    standard_deviation: float,
    reference: int,
    tail: float,
) -> EstimateArray:
    """Estimate each mean score minus the reference's, over `standard_deviation`, with Welch's interval.

    A small group's variance is unreliable, so it is at least the overall variance.
    """
    mean = divide_or_nan(moments[:, 0], weight)
    variance = (
        divide_or_nan((divide_or_nan(moments[:, 1], weight) - mean**2) * sample_size, sample_size - 1)
        / standard_deviation**2
    )
    variance = np.where(
        sample_size < _MIN_SIZE_FOR_GROUP_VARIANCE, np.fmax(variance, 1), np.maximum(variance, 0)
    )
    value = (mean - mean[reference]) / standard_deviation
    standard_error = np.sqrt(
        divide_or_nan(variance, sample_size)
        + divide_or_nan(variance, sample_size)[reference]
        + value**2 / (2 * sample_size.sum())
    )
    smaller_size: FloatArray = np.minimum(sample_size, sample_size[reference])
    degrees_of_freedom = smaller_size.clip(min=_MIN_SIZE_FOR_GROUP_VARIANCE) - 1
    margin = -stdtrit(degrees_of_freedom, tail) * standard_error
    margin[reference] = 0
    # Engines sum in no fixed order, so the last digits are rounded for reproducibility.
    return EstimateArray(*np.round([value, value - margin, value + margin], 10) + 0.0)
