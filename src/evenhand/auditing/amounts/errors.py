"""A regression model's errors: their terms, their range, and the effect of missing true amounts."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from evenhand.aggregation.cell_aggregator import CellAggregator
from evenhand.aggregation.power_sums import PowerSums, iter_power_terms
from evenhand.dataset.arrays import BoolArray, FloatArray, divide_or_nan
from evenhand.dataset.operands import RowOperands, Term
from evenhand.stats.means import MeanEstimates, compute_pooled_variance

# Multiples of the mean absolute error. A maximum far beyond the last is bounded less tightly.
_THRESHOLD_MULTIPLES = 2.0 ** np.arange(0, 8, 0.5)
# The weight, in people, with which the pooled variance is a floor on a group's.
_PRIOR_SAMPLE_SIZE = 400


def iter_error_terms(row: RowOperands) -> Iterator[tuple[str, Term]]:
    """Yield a row's terms in the power sums of `mean_error` and of `mean_absolute_error`."""
    error = row.score - row.quantities[0]
    for name, term in iter_power_terms("mean_error", error, row.weights, row.observed_indicators[0]):
        yield name, term
        if term is not None and name.endswith(("1", "3")):
            yield name.replace("mean_error", "mean_absolute_error"), row.absolute(term)


def add_even_power_sums(sums: dict[str, FloatArray]) -> dict[str, FloatArray]:
    """Add the absolute error's sums of even powers, which equal those of the error."""
    return {name.replace("mean_error", "mean_absolute_error"): total for name, total in sums.items()} | sums


def bound_max_absolute_error(aggregator: CellAggregator, mean_absolute_error: float) -> float:
    """Return an upper bound on the largest absolute error, from one pass of sums on any engine.

    For every threshold t, the maximum is at most t plus the sum of the excesses over t, with equality if
    exactly one row exceeds t.
    """
    thresholds: list[float] = (mean_absolute_error * _THRESHOLD_MULTIPLES).tolist()

    def iter_excess_terms(row: RowOperands) -> Iterator[tuple[str, Term]]:
        absolute_error = row.absolute(row.score - row.quantities[0]) * row.observed_indicators[0]
        for index, threshold in enumerate(thresholds):
            distance = absolute_error - threshold
            yield f"excess_{index}", (distance + row.absolute(distance)) / 2

    sums = aggregator.sum_terms_by_cell(iter_excess_terms)
    return min(threshold + float(sums[f"excess_{index}"].sum()) for index, threshold in enumerate(thresholds))


def apply_error_variance_floor(means: MeanEstimates, group_moments: PowerSums) -> MeanEstimates:
    """Give a small group nearly the pooled variance, since its sample may lack the rare large errors."""
    sizes = divide_or_nan(group_moments.weight_sum**2, group_moments.squared_weight_sum)
    prior_weights: FloatArray = _PRIOR_SAMPLE_SIZE / (_PRIOR_SAMPLE_SIZE + sizes)
    floors: FloatArray = prior_weights * divide_or_nan(compute_pooled_variance(group_moments), sizes)
    return replace(means, variance=np.fmax(means.variance, floors))


def remove_intervals(differences: MeanEstimates, group_mask: BoolArray) -> MeanEstimates:
    """Remove the confidence interval of each pairwise difference that involves a group of `group_mask`."""
    next_variant = differences.next_variant and remove_intervals(differences.next_variant, group_mask)
    variance: FloatArray = np.where(group_mask[:, None] | group_mask, np.nan, differences.variance)
    return replace(differences, variance=variance, next_variant=next_variant)
