"""Rates of binary decisions, with their ratios, gaps and significance tests."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Self

import msgspec
import numpy as np

from evenhand.aggregation.bin_types import DecisionBins
from evenhand.aggregation.cell_statistics import UNKNOWN
from evenhand.aggregation.tallies import Tally
from evenhand.auditing import significance
from evenhand.auditing.estimator_factory import make_rate_estimator
from evenhand.auditing.impact_ratios import estimate_impact_ratios, select_ratio_reference
from evenhand.auditing.mantel_haenszel import compute_mantel_haenszel, estimate_stratified_shortfall
from evenhand.auditing.metric_estimator import (
    Columns,
    GroupSizes,
    LimitedStatistic,
    Measurements,
    MetricEstimator,
    ResultFields,
    round_nonzero_counts,
    round_to_integers,
    select_reference,
    transpose_estimates,
)
from evenhand.auditing.observed import ObservedRateEstimator
from evenhand.auditing.options import AuditOptions
from evenhand.dataset.arrays import FloatArray, IntArray, divide_or_nan
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.group_encoding import MAX_GROUPS
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.stats import disparities
from evenhand.stats.bounds import RateBounds
from evenhand.stats.estimates import Estimate, EstimateArray, to_optional_floats
from evenhand.stats.group_set import GroupSet
from evenhand.stats.grouping import Grouping, Strata
from evenhand.stats.limits import Limit
from evenhand.stats.membership.randomized import RandomizedMembership
from evenhand.stats.metrics import METRICS, SELECTION_RATE, Metric
from evenhand.stats.missing_at_random import is_missing_at_random_plausible, validate_missing_at_random
from evenhand.stats.row_accounting import RowAccounting, compute_rate_accounting
from evenhand.stats.verdict import RateDisparity

MAX_INFERRED_GROUPS = 1_000
MAX_JOINT_REPORTS = 1_000_000

_ADVERSE_RATIO_FUNCTIONS: dict[str, Callable[[RateBounds, int, float], EstimateArray]] = {
    "relative_risk": disparities.estimate_ratios,
    "odds_ratio": disparities.estimate_odds_ratios,
}


class DecisionEstimator(MetricEstimator):
    """The selection rate and, with true outcomes, every other rate in `METRICS`."""

    max_groups = MAX_GROUPS

    def __init__(self, tally: Tally, options: AuditOptions, dataset: Dataset | None) -> None:
        super().__init__(tally.merge_nonresponse_groups()[0], options, dataset)
        tally = self.tally
        if options.needs_outcomes and not tally.labelled:
            raise InputError(
                t"{Parameter('constraints', options.constraints)} requires true outcomes. "
                t"Add {Parameter('y_true')}."
            )
        if options.are_outcomes_missing_at_random:
            validate_missing_at_random(tally.sums.sample_size.sum(axis=0), tally.outcomes)
        assert isinstance(tally.bins, DecisionBins)
        self._bins = tally.bins
        self._metrics = [metric for metric in METRICS.values() if tally.labelled or not metric.needs_outcomes]
        self._get_rate_estimator = lru_cache(2)(
            partial(make_rate_estimator, tally, missing_at_random=options.are_outcomes_missing_at_random)
        )
        # A table's limits reuse its rates.
        self._get_rates = lru_cache(2 * len(METRICS))(self._estimate_rates)

    def weight_by_person(self) -> Self:
        return type(self)(self.tally.weight_by_person(), self.options, self.dataset)

    def get_result_fields(self) -> ResultFields:
        fields: ResultFields = {"threshold": self._bins.threshold, "median": self._bins.at_median}
        if self.tally.labelled and UNKNOWN in self.tally.outcomes:
            fields["outcomes_could_be_random"] = is_missing_at_random_plausible(self.tally, self.memberships)
        return fields

    def get_empty_table_fields(self) -> ResultFields:
        return {"lowest_impact_ratio": Estimate(None, None, None)}

    def describe_size_excess(self, grouping: Grouping) -> str | None:
        if grouping.inferred_memberships and grouping.group_count > MAX_INFERRED_GROUPS:
            return f"has {grouping.group_count:,} groups, and an audit infers at most {MAX_INFERRED_GROUPS:,}"
        report_counts = [
            int(membership.code.max()) + 1
            for membership, *_ in grouping.memberships_by_source
            if isinstance(membership, RandomizedMembership)
        ]
        if math.prod(report_counts) > MAX_JOINT_REPORTS:
            return f"has more than {MAX_JOINT_REPORTS:,} combinations of randomized values"
        return super().describe_size_excess(grouping)

    def compute_group_sizes(self, grouping: Grouping) -> GroupSizes:
        estimator = self._get_rate_estimator(grouping)
        return GroupSizes(estimator.row_counts, estimator.sample_sizes, estimator.weight)

    def summarize_population(self, grouping: Grouping) -> ResultFields:
        estimator = self._get_rate_estimator(grouping)
        rates = {
            m.name: estimator.estimate_rates(m).compute_estimates(self.options.tail) for m in self._metrics
        }
        denominators = self._compute_denominators(grouping)
        fields: ResultFields = {
            "rates": transpose_estimates(rates, 1)[0],
            "denominators": {name: float(sizes[0]) for name, sizes in denominators.items()},
        }
        if self.tally.labelled:
            fields["missing_outcomes"] = round_nonzero_counts(estimator.missing_outcome_counts)[0]
        return fields

    def measure_groups(self, groups: GroupSet) -> Measurements:
        measurements = self._compare_rates(groups, None)
        comparisons = self._compare_with_others(groups, measurements.reference)
        measurements.columns.update(comparisons)
        if self.options.adverse and (largest := select_reference(groups)) != measurements.reference:
            rates = self._get_rates(groups, SELECTION_RATE, None)[0].exclude_groups(groups.is_excluded)
            for name, estimate_ratios in _ADVERSE_RATIO_FUNCTIONS.items():
                measurements.columns[f"{name}_to_largest"] = estimate_ratios(
                    rates, largest, self.options.tail
                ).to_list()
            measurements.fields["largest_group"] = groups.names[largest]
        return measurements

    def measure_within_strata(self, groups: GroupSet, strata: Strata) -> Measurements:
        measurements = self._compare_rates(groups, strata)
        return replace(
            measurements,
            columns=measurements.columns | self._test_within_strata(groups, measurements.reference, strata),
            fields=measurements.fields
            | {"compared_fraction": self._get_rates(groups, SELECTION_RATE, strata)[1]},
        )

    def build_statistics(
        self, groups: GroupSet, limit: Limit, strata: Strata | None
    ) -> dict[str, LimitedStatistic]:
        rates_by_name = {metric.name: self._get_rates(groups, metric, strata) for metric in limit.metrics}
        return {
            name: LimitedStatistic(RateDisparity(rates, limit, groups.named_reference), shared_fraction)
            for name, (rates, shared_fraction) in rates_by_name.items()
        }

    def compute_accounting(
        self, groups: GroupSet, name: str, strata: Strata | None, cells: IntArray | None = None
    ) -> RowAccounting:
        return compute_rate_accounting(
            self.tally, groups, METRICS[name], self.options, strata=strata, cells=cells
        )

    def _estimate_rates(
        self, groups: GroupSet, metric: Metric, strata: Strata | None
    ) -> tuple[RateBounds, float]:
        """Return the rates, and the fraction of the people in strata that the groups share."""
        estimator = self._get_rate_estimator(groups.grouping)
        if strata is None:
            return estimator.estimate_rates(metric), 1.0
        return estimator.estimate_standardized_rates(metric, strata, groups.is_undersized)

    def _compute_denominators(self, grouping: Grouping) -> dict[str, FloatArray]:
        estimator = self._get_rate_estimator(grouping)
        return {metric.name: estimator.count_denominators(metric) for metric in self._metrics}

    def _compare_rates(self, groups: GroupSet, strata: Strata | None) -> Measurements:
        options, tail = self.options, self.options.tail
        rates_by_name = {metric.name: self._get_rates(groups, metric, strata)[0] for metric in self._metrics}
        estimates_by_name = {name: rates.compute_estimates(tail) for name, rates in rates_by_name.items()}
        selection_rates = rates_by_name[SELECTION_RATE.name].exclude_groups(groups.is_excluded)
        favorable_rates = options.to_favorable_rates(rates_by_name[SELECTION_RATE.name])
        reference = select_ratio_reference(favorable_rates, groups)
        ratios = pairwise_ratios = estimate_impact_ratios(favorable_rates, groups, tail)
        if reference is not None and groups.named_reference is None:
            pairwise_ratios = disparities.estimate_ratios(
                options.to_favorable_rates(selection_rates), reference, tail
            )
        is_below = disparities.is_below_four_fifths(favorable_rates, reference)
        columns: Columns = {
            "rates": transpose_estimates(estimates_by_name, len(groups)),
            "impact_ratio": ratios.to_list(),
            "pairwise_ratio": pairwise_ratios.to_list(),
            "below_four_fifths": np.where(np.isnan(ratios.value), np.array(None), is_below).tolist(),
        }
        if self.tally.labelled:
            missing_counts = self._get_rate_estimator(groups.grouping).missing_outcome_counts
            columns["missing_outcomes"] = round_nonzero_counts(missing_counts)
        if self._bins.at_median:
            columns["scoring_rate"] = estimates_by_name[SELECTION_RATE.name].to_list()
        if options.adverse:
            columns["favourable_rate"] = favorable_rates.compute_estimates(tail).to_list()
            columns |= _compare_adverse_rates(selection_rates, groups, reference, tail)
        estimate_gap = partial(disparities.estimate_gap, tail=tail)
        estimate_ratio = partial(disparities.estimate_min_ratio, reference=groups.named_reference, tail=tail)
        return Measurements(
            columns,
            {
                name: _compare_eligible_groups(estimate_gap, rates, groups)
                for name, rates in rates_by_name.items()
            },
            reference,
            self._compute_denominators(groups.grouping),
            {"lowest_impact_ratio": _compare_eligible_groups(estimate_ratio, favorable_rates, groups)},
        )

    def _compare_with_others(self, groups: GroupSet, reference: int | None) -> Columns:
        """Compare each group with all the others and, if groups are observed, test it against `reference`."""
        estimator, options = self._get_rate_estimator(groups.grouping), self.options
        favorable_rates = options.to_favorable_rates(self._get_rates(groups, SELECTION_RATE, None)[0])
        rest_rates, correlations = estimator.estimate_rest_rates()
        differences = disparities.estimate_rate_difference(
            options.to_favorable_rates(rest_rates), favorable_rates, correlations, options.tail
        )
        columns: Columns = {"discrimination": differences.to_list()}
        if not isinstance(estimator, ObservedRateEstimator):
            return columns

        # The overall rate minus a group's is that difference times the other groups' share of the weight.
        rest_proportions = 1 - divide_or_nan(estimator.weight, estimator.weight.sum())
        z = p_value = fisher_p_value = np.full(len(groups), np.nan)
        if reference is not None:
            z, p_value = significance.compute_z_test(
                favorable_rates.value, estimator.compute_effective_sample_sizes(), reference
            )
            if estimator.sums.are_binomial_counts:
                fisher_p_value = significance.compute_fisher_p_values(
                    favorable_rates.successes, estimator.row_counts, reference
                )
        nan_at_reference = np.where(np.arange(len(groups)) == reference, np.nan, 1.0)
        columns |= {
            "selected": round_to_integers(estimator.selection_sums.count[:, 1]),
            "shortfall": differences.scale_values(estimator.row_counts * rest_proportions).to_list(),
            "z": to_optional_floats(z * nan_at_reference),
            "z_p_value": to_optional_floats(p_value * nan_at_reference),
            "fisher_p_value": to_optional_floats(fisher_p_value * nan_at_reference),
        }
        if estimator.sums.has_repeated_persons and not estimator.sums.is_weighted:
            per_person_rates = estimator.compute_per_person_rates()
            columns["selection_rate_per_person"] = per_person_rates.compute_estimates(options.tail).to_list()
        if self.tally.sums.score is not None:
            columns["standardized_mean_difference"] = self._compare_mean_scores(
                estimator, reference
            ).to_list()
        return columns

    def _test_within_strata(self, groups: GroupSet, reference: int | None, strata: Strata) -> Columns:
        """Compute each group's shortfall, and its test against `reference`, in the strata that it shares."""
        estimator, tail = self._get_rate_estimator(groups.grouping), self.options.tail
        if not isinstance(estimator, ObservedRateEstimator):
            return {}
        favorable_metric = SELECTION_RATE.to_complement() if self.options.adverse else SELECTION_RATE
        stratum_sums = estimator.aggregate_by_stratum(
            favorable_metric.get_binomial_indicators(estimator.outcomes, "omit"), strata
        )
        odds_ratio = EstimateArray.from_undefined(len(groups))
        statistic = p_value = odds_ratio.value
        if reference is not None:
            statistic, p_value, odds_ratio = compute_mantel_haenszel(stratum_sums, reference, tail)
        return {
            "shortfall": estimate_stratified_shortfall(stratum_sums, tail).to_list(),
            "mantel_haenszel": to_optional_floats(statistic),
            "mantel_haenszel_p_value": to_optional_floats(p_value),
            "common_odds_ratio": odds_ratio.to_list(),
        }

    def _compare_mean_scores(self, estimator: ObservedRateEstimator, reference: int | None) -> EstimateArray:
        """Estimate the standardized mean difference between each group's scores and the reference's."""
        undefined = EstimateArray.from_undefined(len(estimator.row_counts))
        if reference is None:
            return undefined
        total_sums, group_sums = (
            self.tally.sums.map_arrays(np.sum),
            estimator.group_sums.sum_over("bin", "outcome"),
        )
        moments = np.array([total_sums.score, total_sums.score_squared], dtype=float)
        standard_deviation = significance.compute_score_standard_deviation(
            float(total_sums.weight), float(total_sums.count), moments
        )
        differences = significance.estimate_standardized_mean_difference(
            group_sums.weight,
            group_sums.sample_size
            if total_sums.is_weighted
            else group_sums.weight**2 / group_sums.squared_weight,
            np.array([group_sums.score, group_sums.score_squared], dtype=float).T,
            standard_deviation,
            reference,
            self.options.tail,
        )
        # The variance of a weighted mean needs sums that the tally does not store.
        return replace(undefined, value=differences.value) if total_sums.is_weighted else differences


def _compare_eligible_groups(
    compare: Callable[[RateBounds], EstimateArray], rates: RateBounds, groups: GroupSet
) -> Estimate:
    """Apply `compare` to the eligible groups. If they are too few, the others give an interval only."""
    estimate = compare(rates.exclude_groups(~groups.is_eligible)).to_single_estimate()
    if estimate.low is not None or (groups.is_eligible | groups.is_excluded).all():
        return estimate
    estimate = compare(rates.exclude_groups(groups.is_excluded)).to_single_estimate()
    return msgspec.structs.replace(estimate, value=None)


def _compare_adverse_rates(
    rates: RateBounds, groups: GroupSet, reference: int | None, tail: float
) -> Columns:
    """Estimate each group's relative risk and odds ratio of the adverse decision."""
    # The lowest of several risks may be so by chance, so the lower bounds have a Bonferroni correction.
    comparison_count = 1 if groups.named_reference is not None else max(1, int(groups.is_eligible.sum()) - 1)

    columns: Columns = {}
    for name, estimate_ratios in _ADVERSE_RATIO_FUNCTIONS.items():
        ratios = EstimateArray.from_undefined(len(groups))
        if reference is not None:
            low = estimate_ratios(rates, reference, tail / comparison_count).low
            ratios = replace(estimate_ratios(rates, reference, tail), low=low)
        columns[name] = ratios.to_list()
    return columns
