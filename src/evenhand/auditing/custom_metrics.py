"""Any function of `(y_true, y_pred)` in each group, with a bootstrap interval.

Equal rows are aggregated, and their counts are resampled. A function that takes `sample_weight` then receives
only the distinct pairs of outcome and prediction, however many rows there are.
"""

import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, SupportsFloat

import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import ndtr, stdtrit

from evenhand.aggregation.binning import bin_by_decision
from evenhand.aggregation.cell_aggregator import CellAggregator
from evenhand.auditing.classes import read_classes
from evenhand.auditing.metric_estimator import (
    Measurements,
    SupplementaryEstimator,
    mask_for_missing_outcomes,
    transpose_estimates,
)
from evenhand.auditing.options import AuditOptions
from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray, compact_codes, factorize_combinations
from evenhand.dataset.columns import coerce_to_floats
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.encoded_rows import EncodedRows
from evenhand.dataset.encoding import MISSING_OUTCOME_CODE, encode_labels
from evenhand.dataset.roles import Role
from evenhand.dataset.score_grid import EXACT_GRID
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.stats.estimates import EstimateArray
from evenhand.stats.group_set import GroupSet
from evenhand.stats.metrics import METRICS

# The resamples beyond each end of an interval, which gives 399 in total at 95%. Each costs one call.
_RESAMPLES_PER_TAIL = 10
_MAX_RESAMPLES = 10_000
# The bootstrap is unreliable for smaller samples, which get no interval.
MIN_BOOTSTRAP_SAMPLE_SIZE = 30

type MetricFunction = Callable[..., SupportsFloat]


@dataclass(frozen=True)
class _WeightedPairs:
    """The distinct pairs of outcome and prediction in one group, with their weights."""

    y_true: NDArray[np.generic]
    y_pred: NDArray[np.generic]
    weight: FloatArray
    squared_weight: FloatArray


def _validate_metrics(metrics: object) -> dict[str, MetricFunction]:
    if not isinstance(metrics, Mapping) or not metrics or not all(map(callable, metrics.values())):
        raise InputError(
            t"{Parameter('metrics')} must be a non-empty dict of functions of (y_true, y_pred); "
            t"got {metrics!r}."
        )
    return {str(name): function for name, function in metrics.items()}


class CustomMetricEstimator(SupplementaryEstimator):
    """The user's `metrics`. They receive decisions and binary outcomes as 0 and 1, and other values as is."""

    def __init__(self, dataset: Dataset, options: AuditOptions, metrics: object) -> None:
        self._metrics = _validate_metrics(metrics)
        if true_amounts := dataset.get_columns(Role.QUANTITY):
            # As an outcome, the column is a key, so an engine returns each distinct pair once.
            outcome_column = replace(true_amounts[0], role=Role.OUTCOME)
            other_columns = [column for column in dataset.columns if column.role is not Role.QUANTITY]
            dataset = replace(dataset, columns=(*other_columns, outcome_column))
        self._rows, self._y_true, self._y_pred, self._has_outcome = _read_outcomes_and_predictions(
            dataset, options
        )
        aggregator = CellAggregator(dataset, self._rows)
        super().__init__(aggregator.tally, options, dataset)
        self._cell = aggregator.get_cell_indices(self._rows)
        for name, function in self._metrics.items():
            if self.tally.sums.is_weighted and not _supports_sample_weight(function):
                raise InputError(
                    t"The function {name!r} in {Parameter('metrics')} cannot use survey weights. Add a "
                    t"sample_weight parameter to it."
                )

    def measure_groups(self, groups: GroupSet, reference: int) -> Measurements:
        grouping, group_of_cell = groups.grouping, np.full(len(self.tally.cells), -1)
        group_of_cell[grouping.cells] = grouping.block_index
        group, entry_sizes = group_of_cell[self._cell], self._rows.terms.get("sample_size", self._rows.count)
        pairs = [
            self._aggregate_pairs(np.flatnonzero((group == index) & self._has_outcome))
            for index in range(len(groups))
        ]
        missing_sizes = ~self._has_outcome * (1.0 if entry_sizes is None else entry_sizes)
        missing_counts = np.bincount(group + 1, missing_sizes, len(groups) + 1)[1:].astype(float)
        estimates_by_metric = {}
        for name, function in self._metrics.items():
            bounds = np.array([self._bootstrap_metric(name, function, group_pairs) for group_pairs in pairs])
            estimates = EstimateArray.from_bounds(*bounds.T)
            if not self.options.are_outcomes_missing_at_random:
                estimates = mask_for_missing_outcomes(estimates, missing_counts, groups.sample_sizes)
            estimates_by_metric[name] = estimates
        # A name that a built-in rate has too keeps that rate's denominator, which is never larger.
        names = [name for name in self._metrics if name not in METRICS or self.options.kind != "decision"]
        return Measurements(
            {"metrics": transpose_estimates(estimates_by_metric, len(groups))},
            denominators=dict.fromkeys(names, groups.sample_sizes - missing_counts),
        )

    def _aggregate_pairs(self, entries: IntArray) -> _WeightedPairs:
        weight = np.ones(len(self._rows)) if self._rows.weight is None else self._rows.weight
        entries = entries[weight[entries] > 0]
        if not len(entries):
            return _WeightedPairs(*np.zeros((4, 0)))
        # The pairs are sorted, so that a seed gives the same interval for any order of the rows.
        true_codes, true_index = compact_codes(self._y_true.codes[entries])
        predicted_codes, predicted_index = compact_codes(self._y_pred.codes[entries])
        distinct, pair = factorize_combinations([true_index, predicted_index], len(entries))
        true_pair_codes: IntArray = true_codes[distinct[:, 0]]
        predicted_pair_codes: IntArray = predicted_codes[distinct[:, 1]]
        y_true, y_pred = self._y_true.values[true_pair_codes], self._y_pred.values[predicted_pair_codes]
        squared_weight = self._rows.terms.get("squared_weight", weight)
        return _WeightedPairs(
            y_true,
            y_pred,
            *(np.bincount(pair, sums[entries]).astype(float) for sums in (weight, squared_weight)),
        )

    def _bootstrap_metric(
        self, name: str, function: MetricFunction, pairs: _WeightedPairs
    ) -> tuple[float, float, float]:
        """Return the value and Hesterberg's (2015) expanded percentile interval.

        A pair with weight w and squared weight q is resampled as w^2 / q independent people of weight q / w.
        There is no interval if the resamples are constant or many are undefined.
        """
        if not len(pairs.weight):
            return math.nan, math.nan, math.nan
        supports_weights = _supports_sample_weight(function)

        def evaluate_metric(weight: FloatArray) -> float:
            if supports_weights:
                is_sampled = weight > 0
                return float(
                    function(
                        pairs.y_true[is_sampled], pairs.y_pred[is_sampled], sample_weight=weight[is_sampled]
                    )
                )
            repeat_counts = np.round(weight).astype(np.intp)
            return float(
                function(np.repeat(pairs.y_true, repeat_counts), np.repeat(pairs.y_pred, repeat_counts))
            )

        def evaluate_if_defined(weight: FloatArray) -> float:
            try:
                return evaluate_metric(weight)
            except ValueError, ZeroDivisionError:  # such as an AUC with a single outcome
                return math.nan

        try:
            value = (
                evaluate_if_defined(pairs.weight)
                if _has_single_outcome(pairs)
                else evaluate_metric(pairs.weight)
            )
        except (TypeError, ValueError) as error:
            raise InputError(
                t"The function {name!r} in {Parameter('metrics')} must take (y_true, y_pred) and return one "
                t"number, but it failed: {error}"
            ) from error
        unit_weight = pairs.squared_weight / pairs.weight
        effective_counts = pairs.weight / unit_weight
        effective_sample_size, tail = round(effective_counts.sum()), self.options.tail
        if effective_sample_size < MIN_BOOTSTRAP_SAMPLE_SIZE or math.isnan(value):
            return value, math.nan, math.nan
        rng = np.random.default_rng(int(self.options.random_state))
        resample_count = min(round(_RESAMPLES_PER_TAIL / tail), _MAX_RESAMPLES) - 1
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # warnings about resamples are not actionable
            values = np.array(
                [
                    evaluate_if_defined(
                        rng.multinomial(effective_sample_size, effective_counts / effective_counts.sum())
                        * unit_weight
                    )
                    for _ in range(resample_count)
                ]
            )
        values = values[np.isfinite(values)]
        if len(values) < (1 - tail) * resample_count or np.ptp(values) < 1e-12:
            return value, math.nan, math.nan
        expanded_tail = float(
            ndtr(
                math.sqrt(effective_sample_size / (effective_sample_size - 1))
                * stdtrit(effective_sample_size - 1, tail)
            )
        )
        low, high = np.quantile(values, [expanded_tail, 1 - expanded_tail], method="weibull")
        return value, low, high


class _EncodedColumn(NamedTuple):
    """A column's sorted distinct values, and each entry's index in them."""

    values: NDArray[np.generic]
    codes: IntArray


def _has_single_outcome(pairs: _WeightedPairs) -> bool:
    return len(set(pairs.y_true.tolist())) < 2


def _supports_sample_weight(function: MetricFunction) -> bool:
    try:
        return "sample_weight" in inspect.signature(function).parameters
    except ValueError:  # some built-in functions have no signature
        return False


def _read_outcomes_and_predictions(
    dataset: Dataset, options: AuditOptions
) -> tuple[EncodedRows, _EncodedColumn, _EncodedColumn, BoolArray]:
    """Return the rows, their outcomes and predictions, and a mask of those that have an outcome."""
    if not dataset.get_columns(Role.OUTCOME):
        raise InputError(t"{Parameter('metrics')} requires true outcomes. Add {Parameter('y_true')}.")
    kind = options.kind
    if kind == "class":
        rows = dataset.aggregator.aggregate_rows(None)
        classes, predicted, true = read_classes(dataset, rows)
        assert true is not None
        return (
            rows,
            _EncodedColumn(np.array(classes), true),
            _EncodedColumn(np.array(classes), predicted),
            true >= 0,
        )
    binned = bin_by_decision(dataset, options.threshold) if kind == "decision" else None
    rows = binned.rows if binned else dataset.aggregator.aggregate_rows(EXACT_GRID)
    if kind == "amount":
        (column,) = dataset.get_columns(Role.OUTCOME)
        outcomes = coerce_to_floats(rows.factors[column], "y_true")
        outcomes = np.where(np.isin(outcomes, column.sentinel_values), np.nan, outcomes)
        assert rows.min_scores is not None
        return (
            rows,
            _EncodedColumn(*compact_codes(outcomes)),
            _EncodedColumn(*compact_codes(rows.min_scores)),
            ~np.isnan(outcomes),
        )
    labels = encode_labels(dataset, rows)
    predictions: FloatArray | IntArray | None = rows.min_scores
    if binned is not None:
        predictions = labels.decision if binned.bin_indices is None else binned.bin_indices
    assert labels.outcome is not None and predictions is not None
    return (
        rows,
        _EncodedColumn(np.arange(3), labels.outcome),
        _EncodedColumn(*compact_codes(predictions)),
        labels.outcome != MISSING_OUTCOME_CODE,
    )
