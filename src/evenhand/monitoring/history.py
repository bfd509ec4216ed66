"""The statistics of each period alone, as an audit of that period would estimate them."""

import numpy as np

from evenhand.aggregation.tallies import Tally
from evenhand.auditing.observed import ObservedRateEstimator
from evenhand.dataset.arrays import FloatArray, divide_or_nan
from evenhand.monitoring.batch_statistics import OUTCOMES, BatchStatistics
from evenhand.monitoring.context import MonitorContext, sum_by_group
from evenhand.monitoring.results import GroupHistory, History
from evenhand.stats.bounds import RateBounds
from evenhand.stats.estimates import Estimate, to_optional_floats
from evenhand.stats.grouping import Grouping
from evenhand.stats.intervals import compute_clopper_pearson_bounds
from evenhand.stats.metrics import SELECTION_RATE, Metric
from evenhand.stats.verdict import RateDisparity

_RELATIVE_TOLERANCE = 1e-9


def estimate_rates(context: MonitorContext, tally: Tally, name: str, metric: Metric) -> RateBounds:
    """Estimate `metric` in each group of the attribute `name`."""
    missing_at_random = context.options.missing_outcomes == "random"
    estimator = ObservedRateEstimator(tally, context.groupings[name], missing_at_random=missing_at_random)
    return estimator.estimate_rates(metric)


def compute_denominators(sample_sizes: FloatArray, grouping: Grouping, metric: Metric) -> FloatArray:
    """Return the people in the denominator of `metric`, by batch and group, from their sums by cell."""
    in_denominator = metric.get_binomial_indicators(OUTCOMES, "omit").sum(axis=2)
    return sum_by_group(np.tensordot(sample_sizes, in_denominator, 2), grouping)


def compute_mean_scores(scores: FloatArray, weights: FloatArray) -> FloatArray:
    """Return the means from sums like `BatchStatistics.scores`, of rows whose total weight is `weights`."""
    scored_weights = np.where(scores[..., 0] > _RELATIVE_TOLERANCE * weights, scores[..., 0], 0)
    return divide_or_nan(scores[..., 1], scored_weights)


def compute_history(context: MonitorContext, totals: BatchStatistics) -> History:
    """Estimate each limit's disparity and each group's rates. `totals` has one batch for each period."""
    metrics = {metric.name: metric for metric in (SELECTION_RATE, *context.options.metrics)}
    estimates: list[list[Estimate]] = [[] for _ in context.limits]
    cell_sizes, cell_weights = (
        values.sum(axis=(2, 3)) for values in (totals.sums.sample_size, totals.sums.weight)
    )
    attributes, eligibility = {}, {}
    for name, grouping in context.groupings.items():
        rates = {
            key: _estimate_period_rates(context, totals, name, metric) for key, metric in metrics.items()
        }
        masks = []
        for index in range(len(totals.batches)):
            groups = context.build_group_set(name, cell_sizes[index], cell_weights[index])
            masks.append(groups.is_eligible)
            for series, (limit, metric) in zip(estimates, context.limits, strict=True):
                if limit.name == name:
                    disparity = RateDisparity(rates[metric.name][index], limit, groups.named_reference)
                    series.append(disparity.estimate_disparity(groups.is_eligible, context.options.tail))
        attributes[name] = _build_group_histories(totals, grouping, rates)
        eligibility[name] = np.array(masks)
    min_denominators = []
    for limit, metric in context.limits:
        sizes = compute_denominators(totals.sums.sample_size, context.groupings[limit.name], metric)
        is_compared = eligibility[limit.name] & (sizes > 0)
        min_denominators.append(sizes.min(axis=1, where=is_compared, initial=np.inf).tolist())
    return History(
        _to_integers(totals.sums.count.sum(axis=(1, 2, 3))), estimates, min_denominators, attributes
    )


def _estimate_period_rates(
    context: MonitorContext, totals: BatchStatistics, name: str, metric: Metric
) -> list[RateBounds]:
    if totals.sums.are_binomial_counts and not metric.needs_outcomes:
        # Binomial counts need no estimator, which takes most of the time to construct for each period.
        counts = np.tensordot(totals.sums.count, metric.get_binomial_indicators(OUTCOMES, "omit"), 2)
        return [
            compute_clopper_pearson_bounds(item) for item in sum_by_group(counts, context.groupings[name])
        ]
    tallies = (totals.to_tally(slice(index, index + 1)) for index in range(len(totals.batches)))
    return [estimate_rates(context, tally, name, metric) for tally in tallies]


def _build_group_histories(
    totals: BatchStatistics, grouping: Grouping, rate_series: dict[str, list[RateBounds]]
) -> dict[str, GroupHistory]:
    by_group = totals.map_arrays(lambda values: sum_by_group(values, grouping))
    counts, sample_sizes, weights = (
        values.sum(axis=(2, 3))
        for values in (by_group.sums.count, by_group.sums.sample_size, by_group.sums.weight)
    )
    proportions = divide_or_nan(weights, totals.sums.weight.sum(axis=(1, 2, 3))[:, None])
    mean_scores = compute_mean_scores(by_group.scores, weights)
    rates = {name: np.array([item.value for item in series]) for name, series in rate_series.items()}
    return {
        label: GroupHistory(
            row_counts=_to_integers(counts[:, index]),
            sample_sizes=_to_integers(np.ceil(sample_sizes[:, index].round(6))),
            proportions=to_optional_floats(proportions[:, index]),
            mean_scores=to_optional_floats(mean_scores[:, index]),
            missing_prediction_counts=_to_integers(by_group.missing_predictions[:, index, 0]),
            rates={name: to_optional_floats(values[:, index]) for name, values in rates.items()},
        )
        for index, label in enumerate(grouping.format_labels())
    }


def _to_integers(values: FloatArray) -> list[int]:
    integers: list[int] = values.round().astype(int).tolist()
    return integers
