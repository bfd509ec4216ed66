"""The area under each group's ROC curve, from its sums by score step and outcome."""

import numpy as np

from evenhand.dataset.arrays import FloatArray, divide_or_nan
from evenhand.stats.bounds import RateBounds, compute_manski_bounds
from evenhand.stats.intervals import compute_clopper_pearson_bounds, compute_kish_size

# With this many people in the rarer outcome, the empirical and the model variance have equal weight. A
# smaller value would narrow the intervals of small groups; see experiments/amounts_coverage.py.
_VARIANCE_SHRINKAGE_SIZE = 20


def estimate_auc(weight: FloatArray, squared_weight: FloatArray, missing_weight: FloatArray) -> RateBounds:
    """Estimate the probability that a positive has a higher score than a negative, with ties counted half.

    `weight` and `squared_weight` are groups x steps x (negative, positive), and `missing_weight` is the
    weight of the rows of unknown outcome. The variance is that of DeLong, DeLong and Clarke-Pearson (1988).
    It is converted to an effective sample size, so that the interval stays between 0 and 1.
    """
    totals = weight.sum(axis=1)
    proportion = divide_or_nan(weight, totals[:, None])
    midrank_cdf = np.cumsum(proportion, axis=1) - proportion / 2
    # The placement values: the proportion of positives above a negative, and of negatives below a positive.
    placement = np.stack([1 - midrank_cdf[..., 1], midrank_cdf[..., 0]], axis=-1)
    value = np.clip((proportion[..., 1] * placement[..., 1]).sum(axis=1), 0, 1)
    sizes = compute_kish_size(totals, squared_weight.sum(axis=1))
    placement_variance = divide_or_nan(
        (squared_weight * (placement - value[:, None, None]) ** 2).sum(axis=1), totals**2
    )
    variance = (placement_variance * divide_or_nan(sizes, sizes - 1)).sum(axis=1)
    # A small sample's variance may be low by chance, so it is shrunk upwards to that of Hanley and McNeil's
    # (1982) model, in Newcombe's (2006) symmetric form.
    minority_size = sizes.min(axis=1)
    shape = (1 - value) / (2 - value) + value / (1 + value)
    model_size = divide_or_nan(sizes.prod(axis=1), 1 + (sizes.mean(axis=1) - 1) * shape)
    empirical_weight = minority_size / (minority_size + _VARIANCE_SHRINKAGE_SIZE)
    inverse_empirical_size = np.nan_to_num(divide_or_nan(variance, value * (1 - value)))
    effective_sample_size = divide_or_nan(
        1,
        np.maximum(
            inverse_empirical_size,
            empirical_weight * inverse_empirical_size + (1 - empirical_weight) / model_size,
        ),
    )
    # For an AUC of 0 or 1, use the effective sample size of the rarer outcome.
    effective_sample_size = np.where(value * (1 - value) > 1e-12, effective_sample_size, minority_size)

    def compute_bounds(area: FloatArray) -> RateBounds:
        return compute_clopper_pearson_bounds(
            np.nan_to_num(np.column_stack([1 - area, area])), effective_sample_size
        )

    complete_case_bounds = compute_bounds(value)
    if not missing_weight.any():
        return complete_case_bounds
    # A pair with a missing outcome may be concordant or discordant. Such pairs are most numerous when the two
    # outcomes have weights as equal as possible.
    total_weight = totals.sum(axis=1) + missing_weight
    positives = np.clip(total_weight / 2, totals[:, 1], totals[:, 1] + missing_weight)
    observed_pair_proportion = np.nan_to_num(
        divide_or_nan(totals.prod(axis=1), positives * (total_weight - positives))
    )
    return compute_manski_bounds(
        complete_case_bounds,
        compute_bounds(value * observed_pair_proportion),
        compute_bounds(1 - (1 - value) * observed_pair_proportion),
    )
