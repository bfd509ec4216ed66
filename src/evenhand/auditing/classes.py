"""Each group's rate of each class, and each class's recall.

One class against the rest is a binary decision, so its rates and intervals are those of decisions.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np

from evenhand.aggregation.cell_aggregator import CellAggregator
from evenhand.aggregation.cell_statistics import NEGATIVE, POSITIVE, UNKNOWN
from evenhand.aggregation.tallies import Tally
from evenhand.auditing.estimator_factory import make_rate_estimator
from evenhand.auditing.impact_ratios import estimate_impact_ratios, select_ratio_reference
from evenhand.auditing.metric_estimator import (
    LimitedStatistic,
    Measurements,
    MetricEstimator,
    round_nonzero_counts,
    round_to_integers,
    select_reference,
    transpose_columns,
    transpose_estimates,
)
from evenhand.auditing.observed import ObservedRateEstimator
from evenhand.auditing.options import AuditOptions
from evenhand.auditing.rate_estimator import RateEstimator
from evenhand.dataset.arrays import BoolArray, IntArray
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.encoded_rows import EncodedRows
from evenhand.dataset.encoding import normalize_missing_outcomes
from evenhand.dataset.group_encoding import encode_factor_groups
from evenhand.dataset.roles import Role
from evenhand.dataset.scalars import Value
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter
from evenhand.stats import disparities
from evenhand.stats.bias_bounds import BiasBounds, ValueSums
from evenhand.stats.bounds import RateBounds
from evenhand.stats.estimates import Estimate, EstimateArray
from evenhand.stats.group_set import GroupSet
from evenhand.stats.grouping import Grouping, Strata, format_group_labels
from evenhand.stats.limits import Limit
from evenhand.stats.membership.probabilistic import ProbabilisticMembership
from evenhand.stats.metrics import METRICS, SELECTION_RATE, Metric
from evenhand.stats.row_accounting import RowAccounting, compute_row_accounting

MAX_CLASSES = 100


def read_classes(dataset: Dataset, rows: EncodedRows) -> tuple[list[Value], IntArray, IntArray | None]:
    """Return the classes, and each entry's predicted and true class index. A missing true class is -1."""
    (predicted,) = [rows.factors[column] for column in dataset.get_columns(Role.DECISION)]
    outcomes = next((rows.factors[column] for column in dataset.get_columns(Role.OUTCOME)), None)
    # A token for a missing outcome, such as "unknown", is a class if it is still among the predictions.
    true_values = normalize_missing_outcomes(outcomes, predicted.values) if outcomes else []
    values = [*predicted.values, *true_values]
    if max(len(predicted.values), len(true_values)) > 10 * MAX_CLASSES or any(
        isinstance(v, float) and not v.is_integer() for v in values
    ):
        raise InputError(
            t"These values look like amounts or scores, not classes. Set {Parameter('kind', 'amount')} or "
            t"{Parameter('kind', 'score')}."
        )
    class_attribute, class_indices = encode_factor_groups(
        "The class", predicted.with_values(values), np.ones(len(values))
    )
    classes: list[Value] = [value for value in class_attribute.groups if value is not None]
    if len(classes) > MAX_CLASSES:
        raise InputError(
            t"There are {len(classes):,} classes, and an audit takes at most {MAX_CLASSES}. Combine the rare "
            t"ones, or set {Parameter('kind', 'amount')} or {Parameter('kind', 'score')}."
        )
    predicted_indices, true_indices = np.split(
        np.where(class_indices < len(classes), class_indices, -1), [len(predicted.values)]
    )
    if (true_indices >= 0).any() and not np.isin(true_indices, predicted_indices).any():
        raise InputError(
            t"No class in {Parameter('y_true')} ({format_values(true_values)}) is among the predicted ones "
            t"({format_values(predicted.values)}). Use the same labels in both columns."
        )
    return classes, predicted_indices[predicted.codes], true_indices[outcomes.codes] if outcomes else None


_RECALL = METRICS["true_positive_rate"]


@dataclass(frozen=True)
class _ClassDisparity:
    """The largest gap in the rate of any class."""

    rates_by_class: list[RateBounds]

    @property
    def has_estimate(self) -> BoolArray:
        return self.rates_by_class[0].has_estimate

    def estimate_disparity(self, group_mask: BoolArray, tail: float) -> Estimate:
        # The class with the largest gap is selected from the data, so the lower bound has a Bonferroni
        # correction.
        gaps = [
            disparities.estimate_gap(
                rates.exclude_groups(~group_mask), tail, gap_count=len(self.rates_by_class)
            )
            for rates in self.rates_by_class
        ]
        weighted = [gap.weighted for gap in gaps if gap.weighted is not None]
        return EstimateArray.from_bounds(
            np.max([gap.value for gap in gaps]),
            np.max([gap.low for gap in gaps]),
            np.max([gap.high for gap in gaps]),
            np.max(weighted) if weighted else None,
        ).to_single_estimate()

    def compute_best_bound(self, group_mask: BoolArray, tail: float, bias: BiasBounds) -> float | None:
        return self._widen_bounds(bias).estimate_disparity(group_mask, tail).low

    def compute_worst_bound(
        self, group_mask: BoolArray, tail: float, bias: BiasBounds | None
    ) -> float | None:
        return (self if bias is None else self._widen_bounds(bias)).estimate_disparity(group_mask, tail).high

    def _widen_bounds(self, bias: BiasBounds) -> _ClassDisparity:
        return _ClassDisparity(
            [
                rates.widen_bounds(bias.below[:, index], bias.above[:, index])
                for index, rates in enumerate(self.rates_by_class)
            ]
        )


class ClassEstimator(MetricEstimator):
    """Each group's rate of each class and, with true classes, each class's recall."""

    max_groups = 1_000

    def __init__(self, dataset: Dataset, options: AuditOptions) -> None:
        rows = dataset.aggregator.aggregate_rows(None)
        self._aggregator = aggregator = CellAggregator(dataset, rows)
        classes, predicted, true = read_classes(dataset, rows)
        super().__init__(aggregator.tally, options, dataset)
        self._has_outcomes = true is not None
        self._tallies: dict[str, Tally] = {}
        for index, label in enumerate(format_group_labels(classes, "")):
            outcomes, outcome = [UNKNOWN], np.zeros(len(rows), dtype=np.intp)
            if true is not None:
                outcomes = [NEGATIVE, POSITIVE, UNKNOWN] if (true < 0).any() else [NEGATIVE, POSITIVE]
                outcome = np.where(true < 0, 2, true == index)
            sums = aggregator.compute_statistics(
                rows, (predicted == index) * len(outcomes) + outcome, (2, len(outcomes))
            )
            self._tallies[label] = aggregator.build_tally(
                sums, outcomes=tuple(outcomes), labelled=self._has_outcomes
            )
        self._get_rate_estimators = lru_cache(2)(self._make_rate_estimators)
        for membership in self.memberships:
            if isinstance(membership, ProbabilisticMembership):
                self._validate_true_groups(membership)

    def weight_by_person(self) -> Self:
        return type(self)(self._aggregator.dataset.weight_by_person(), self.options)

    def measure_groups(self, groups: GroupSet) -> Measurements:
        measurements = self._compare_rates(groups, None)
        estimators = self._get_rate_estimators(groups.grouping)
        if self._has_outcomes:
            missing_counts = next(iter(estimators.values())).missing_outcome_counts
            measurements.columns["missing_outcomes"] = round_nonzero_counts(missing_counts)
        counts = {
            label: round_to_integers(estimator.selection_sums.count[:, 1])
            for label, estimator in estimators.items()
            if isinstance(estimator, ObservedRateEstimator)
        }
        if counts:
            measurements.columns["class_counts"] = transpose_columns(counts, len(groups))
        return measurements

    def measure_within_strata(self, groups: GroupSet, strata: Strata) -> Measurements:
        measurements = self._compare_rates(groups, strata)
        measurements.fields["compared_fraction"] = self._compute_shared_fraction(groups, strata)
        return measurements

    def build_statistics(
        self, groups: GroupSet, limit: Limit, strata: Strata | None
    ) -> dict[str, LimitedStatistic]:
        disparity = _ClassDisparity(list(self._estimate_rates(groups, SELECTION_RATE, strata).values()))
        return {"class_share": LimitedStatistic(disparity, self._compute_shared_fraction(groups, strata))}

    def compute_accounting(
        self, groups: GroupSet, name: str, strata: Strata | None, cells: IntArray | None = None
    ) -> RowAccounting:
        cell_sums = self.tally.sums.sum_over("bin", "outcome")
        totals = np.column_stack([tally.sums.weight[:, 1].sum(axis=1) for tally in self._tallies.values()])
        values = ValueSums(cell_sums.weight, cell_sums.squared_weight, totals)
        return compute_row_accounting(self.tally, groups, values, self.options, strata=strata, cells=cells)

    def _make_rate_estimators(self, grouping: Grouping) -> dict[str, RateEstimator]:
        is_random = self.options.are_outcomes_missing_at_random
        return {
            label: make_rate_estimator(tally, grouping, missing_at_random=is_random)
            for label, tally in self._tallies.items()
        }

    def _estimate_rates(
        self, groups: GroupSet, metric: Metric, strata: Strata | None
    ) -> dict[str, RateBounds]:
        return {
            label: estimator.estimate_rates(metric)
            if strata is None
            else estimator.estimate_standardized_rates(metric, strata, ~groups.is_eligible)[0]
            for label, estimator in self._get_rate_estimators(groups.grouping).items()
        }

    def _compute_shared_fraction(self, groups: GroupSet, strata: Strata | None) -> float:
        if strata is None:
            return 1.0
        estimator = next(iter(self._get_rate_estimators(groups.grouping).values()))
        return estimator.estimate_standardized_rates(SELECTION_RATE, strata, ~groups.is_eligible)[1]

    def _compare_rates(self, groups: GroupSet, strata: Strata | None) -> Measurements:
        tail, rates_by_class = self.options.tail, self._estimate_rates(groups, SELECTION_RATE, strata)
        estimates = {
            "classes": {label: rates.compute_estimates(tail) for label, rates in rates_by_class.items()},
            "class_impact_ratios": {
                label: estimate_impact_ratios(rates, groups, tail) for label, rates in rates_by_class.items()
            },
        }
        denominators = {}
        if self._has_outcomes:
            recalls = self._estimate_rates(groups, _RECALL, strata)
            estimates["recall"] = {label: rates.compute_estimates(tail) for label, rates in recalls.items()}
            denominators = {
                f"recall_{label}": estimator.count_denominators(_RECALL)
                for label, estimator in self._get_rate_estimators(groups.grouping).items()
            }
        references = {label: select_ratio_reference(rates, groups) for label, rates in rates_by_class.items()}
        reference_names = {
            label: None if index is None else groups.names[index] for label, index in references.items()
        }
        gap = _ClassDisparity(list(rates_by_class.values())).estimate_disparity(groups.is_eligible, tail)
        return Measurements(
            {name: transpose_estimates(by_class, len(groups)) for name, by_class in estimates.items()},
            {"class_share": gap},
            select_reference(groups),
            denominators,
            {"class_references": reference_names},
        )

    def _validate_true_groups(self, membership: ProbabilisticMembership) -> None:
        """Raise an `InputError` if having a true group is associated with the class."""
        counts = np.column_stack(
            [tally.sums.sample_size[:, 1].sum(axis=1) for tally in self._tallies.values()]
        )
        if membership.is_corrected:
            membership.validate_random_sample(
                counts.sum(axis=0), membership.has_true_group @ counts, "their classes"
            )
        for class_counts in counts.T:
            proportion = class_counts.sum() / counts.sum()
            membership.validate_not_overwritten(
                counts.sum(axis=1), class_counts, np.sqrt(proportion * (1 - proportion)), "their classes"
            )
