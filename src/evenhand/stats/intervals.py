"""Confidence bounds on one rate, from counts, weighted counts or randomized reports.

Arrays of binomial counts are groups x 2: the failures, then the successes. SciPy is imported lazily, as a fit
needs only Wilson's interval.
"""

from functools import cache
from statistics import NormalDist

import numpy as np
lazy from scipy.special import betainc, betaincinv

from evenhand.dataset.arrays import BoolArray, FloatArray, divide_or_nan
from evenhand.stats.bounds import RateBounds

# With this many people in the rarer outcome, the linearized variance and the prior have equal weight. A
# smaller value would narrow the intervals of small weighted groups; see experiments/audit_coverage.py.
_VARIANCE_PRIOR_SAMPLE_SIZE = 10
_MIN_DEDUPLICATED_GROUPS = 32


def compute_critical_z(tail: float) -> float:
    """Return the value that a standard normal variable exceeds with probability `tail`."""
    return -NormalDist().inv_cdf(tail)


def compute_clopper_pearson_bounds(
    binomial_counts: FloatArray, sample_size: FloatArray | None = None
) -> RateBounds:
    """Compute exact binomial bounds (Clopper and Pearson 1934), at the effective `sample_size` if given.

    The lower bound is the `tail` quantile of Beta(successes, failures + 1), and the upper bound is symmetric
    to it.
    """
    failures, successes = binomial_counts.T
    rate = divide_or_nan(successes, successes + failures)
    # Thousands of small groups have few distinct pairs of counts, and the beta quantile is slow. Each pair is
    # encoded as a complex number for np.unique.
    pairs = successes + 1j * failures if sample_size is None else sample_size * (rate + 1j * (1 - rate))
    unique_pairs, index = pairs, np.arange(len(pairs))
    if len(pairs) >= _MIN_DEDUPLICATED_GROUPS:
        unique_pairs, index = np.unique(pairs, return_inverse=True)
    # Row 0 gives the lower bound of the rate, and row 1 that of its complement.
    counts = np.array([unique_pairs.real, unique_pairs.imag])

    @cache
    def compute_interval(tail: float) -> tuple[FloatArray, FloatArray]:
        lower_bounds = np.where(counts > 0, _compute_beta_quantile(counts, counts[::-1] + 1, tail), 0.0)
        return np.minimum(lower_bounds[0, index], rate), np.maximum(1 - lower_bounds[1, index], rate)

    return RateBounds(failures, successes, rate, rate, compute_interval)


def _compute_beta_quantile(a: FloatArray, b: FloatArray, tail: float) -> FloatArray:
    """Invert the beta CDF, by bisection where SciPy is inaccurate, as for 1,000 in 200 million."""
    quantile = betaincinv(a, b, tail)
    if (is_inaccurate := (a > 0) & (np.abs(betainc(a, b, quantile) - tail) > 0.01 * tail)).any():
        low, high = np.zeros(is_inaccurate.sum()), np.ones(is_inaccurate.sum())
        for _ in range(100):
            middle = (low + high) / 2
            is_below = betainc(a[is_inaccurate], b[is_inaccurate], middle) < tail
            low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
        quantile[is_inaccurate] = low
    return np.asarray(quantile)


def compute_wilson_margins(
    rate: FloatArray | float, sample_size: FloatArray | float, z: float
) -> tuple[FloatArray, FloatArray]:
    """Compute the lower and upper margins of Wilson's (1927) interval.

    With k = z^2 / n, the interval is (p + k/2 ± sqrt(k p (1 - p) + k^2 / 4)) / (1 + k).
    """
    shrinkage = z * z / sample_size
    center = (rate + shrinkage / 2) / (1 + shrinkage)
    half_width = np.sqrt(shrinkage * rate * (1 - rate) + shrinkage**2 / 4) / (1 + shrinkage)
    return np.maximum(rate - center + half_width, 0), np.maximum(center + half_width - rate, 0)


def compute_kish_size(weight: FloatArray, squared_weight: FloatArray) -> FloatArray:
    """Compute Kish's (1965) effective sample size, sum(w)^2 / sum(w^2)."""
    return divide_or_nan(weight**2, squared_weight)


def compute_effective_sample_size(
    weight: FloatArray,
    squared_weight: FloatArray,
    sample_sizes: FloatArray | None = None,
    is_pooled: BoolArray | bool = True,
) -> FloatArray:
    """Compute the size of a simple random sample whose rate has the same variance.

    The linearized variance of a weighted rate p is sum(w^2 (y - p)^2) / sum(w)^2, and the size is p (1 - p)
    over that. With few successes or failures that variance is unreliable, and is raised towards the one
    implied by Kish's (1965) size. Without `sample_sizes`, the result never exceeds Kish's size.
    Only the groups in `is_pooled` contribute to the design effect that the others borrow.
    """
    total = weight.sum(axis=1)
    rate = divide_or_nan(weight[:, 1], total).clip(0, 1)
    variance = divide_or_nan(
        squared_weight[:, 1] * (1 - rate) ** 2 + squared_weight[:, 0] * rate**2, total**2
    )
    # The following three arrays are reciprocals of sample sizes.
    linearized_inverse_size = np.where(
        rate * (1 - rate) > 1e-12, divide_or_nan(variance, rate * (1 - rate)), 0
    )
    conservative_inverse_size = divide_or_nan(squared_weight.sum(axis=1), total**2)
    if sample_sizes is not None:
        group_sizes = sample_sizes.sum(axis=1)
        mean_weight = divide_or_nan(total, group_sizes * is_pooled)[:, None]
        # The design effect of failures and of successes over all groups, for groups with few of either.
        design_effect = divide_or_nan(
            np.nansum(divide_or_nan(squared_weight, mean_weight**2), axis=0),
            np.nansum(divide_or_nan(weight, mean_weight), axis=0),
        )
        conservative_inverse_size = np.fmax(
            conservative_inverse_size,
            divide_or_nan(design_effect[sample_sizes.argmin(axis=1)], group_sizes),
        )
        minority_count = np.where(linearized_inverse_size > 0, sample_sizes.min(axis=1), 0)
        credibility = minority_count / (minority_count + _VARIANCE_PRIOR_SAMPLE_SIZE)
        conservative_inverse_size = (
            credibility * linearized_inverse_size + (1 - credibility) * conservative_inverse_size
        )
    return divide_or_nan(1, np.maximum(linearized_inverse_size, conservative_inverse_size))


def compute_fieller_interval(
    unbiased_counts: FloatArray, squared_weight: FloatArray, max_squared_weight: FloatArray, tail: float
) -> tuple[FloatArray, FloatArray]:
    """Compute Fieller's (1954) bounds on a proportion whose counts are sums of possibly negative weights.

    With s successes and f failures, they enclose each rate p for which
    (s - p (s + f))^2 <= z^2 (p^2 var(f) + (1 - p)^2 var(s)), a quadratic a p^2 - 2 b p + c <= 0.
    They are 0 and 1 if the total is not significantly positive. `squared_weight` estimates the variances. z^2
    pseudo-observations of `max_squared_weight` are added to each, so that a zero count has a positive
    variance.
    """
    z_squared = compute_critical_z(tail) ** 2
    total = unbiased_counts.sum(axis=1)
    successes = np.clip(unbiased_counts[:, 1], 0, np.maximum(total, 0))
    failure_squared_margin, success_squared_margin = (
        z_squared * (squared_weight + z_squared * max_squared_weight[:, None]).T
    )
    a = np.where(total > 0, total**2 - failure_squared_margin - success_squared_margin, 0)
    b = successes * total - success_squared_margin
    c = successes**2 - success_squared_margin
    root = np.sqrt(np.maximum(b**2 - a * c, 0))
    low = np.nan_to_num(divide_or_nan(b - root, a), nan=0.0)
    high = np.nan_to_num(divide_or_nan(b + root, a), nan=1.0)
    return np.clip(low, 0, 1), np.clip(high, 0, 1)
