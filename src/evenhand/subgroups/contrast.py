"""What a scan compares: one rate in a subgroup and elsewhere, or two groups' gap there and elsewhere."""

from dataclasses import dataclass

import numpy as np

from evenhand.aggregation.cell_statistics import NEGATIVE, POSITIVE, UNKNOWN, CellStatistics
from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray, compact_codes, divide_or_nan
from evenhand.stats.bounds import RateBounds, compute_manski_bounds
from evenhand.stats.disparities import compute_difference_lower_bound, estimate_rate_difference
from evenhand.stats.estimates import Estimate
from evenhand.stats.intervals import compute_clopper_pearson_bounds, compute_effective_sample_size
from evenhand.stats.metrics import Metric, MissingOutcomeAssumption
from evenhand.subgroups.sample import BinnedSample

OUTCOME_CLASSES = NEGATIVE, POSITIVE, UNKNOWN
EXCLUDED = -1


@dataclass(frozen=True)
class ContrastEstimates:
    """The rates of a contrast in one subgroup, with intervals that each fail with at most `tail` at each end.

    Attributes
    ----------
    rate, comparison_rate, difference : Estimate
        The subgroup's rate and that of everyone else, or the two groups' rates in the subgroup.
    difference_elsewhere : Estimate or None
        The difference between the two groups outside the subgroup.
    is_significant : bool
        Whether `difference` exceeds zero, and `difference_elsewhere` if there is one.
    min_sample_size : float
        The number of people in the smallest denominator.
    """

    rate: Estimate
    comparison_rate: Estimate
    difference: Estimate
    difference_elsewhere: Estimate | None
    is_significant: bool
    min_sample_size: float


@dataclass(frozen=True, eq=False)
class Contrast:
    """A one-sided comparison of `metric`, which is unfavorable when it is high unless `sign` is -1.

    An arm is one of the two compared groups.

    Attributes
    ----------
    cell_arms : int array
        For each cell of the tally, 0 in `group`, 1 in `comparison_group`, or `EXCLUDED`.
    attribute, group, comparison_group : str or None
        None in a scan without groups, where every cell is on arm 0.
    """

    metric: Metric
    sign: int
    cell_arms: IntArray
    attribute: str | None = None
    group: str | None = None
    comparison_group: str | None = None

    @property
    def arm_count(self) -> int:
        return 1 if self.attribute is None else 2

    def classify_entries(
        self, sample: BinnedSample, assumption: MissingOutcomeAssumption = "omit"
    ) -> IntArray:
        """Return twice each entry's arm, plus 1 for a success. It is `EXCLUDED` outside the denominators."""
        indicators = self.metric.get_binomial_indicators(OUTCOME_CLASSES, assumption).reshape(-1, 2)
        is_counted = indicators.any(axis=1) & (self.cell_arms[:, None] != EXCLUDED)
        table = np.where(is_counted, 2 * self.cell_arms[:, None] + indicators.argmax(axis=1), EXCLUDED)
        return np.asarray(table[sample.cells, sample.classes], dtype=np.intp)

    def estimate_rates(
        self, sample: BinnedSample, mask: BoolArray, strata: IntArray, *, bounds_missing_outcomes: bool
    ) -> tuple[RateBounds, FloatArray]:
        """Return the rate and the sample size of each arm within `mask`, and then of each arm outside it.

        Every rate is standardized to the distribution of `strata` within `mask`. A stratum in which one of
        the rates has no people is omitted.
        """
        stratum_values, strata = compact_codes(strata)
        shape = len(stratum_values), 2 * self.arm_count, 2
        offsets = (2 * strata + ~mask) * (2 * self.arm_count)

        def estimate_under(assumption: MissingOutcomeAssumption) -> tuple[RateBounds, FloatArray]:
            classes, size = self.classify_entries(sample, assumption), int(np.prod(shape))
            indices = np.where(classes == EXCLUDED, size, offsets + classes)
            sums = sample.sums.map_arrays(lambda terms: np.bincount(indices, terms, size + 1)[:size])
            return _standardize_rates(sums.map_arrays(lambda values: values.reshape(shape)))

        rates, sample_sizes = estimate_under("omit")
        if bounds_missing_outcomes:
            rates = compute_manski_bounds(rates, estimate_under("lowest")[0], estimate_under("highest")[0])
        return rates, sample_sizes

    def estimate_subgroup(
        self,
        sample: BinnedSample,
        mask: BoolArray,
        strata: IntArray,
        tail: float,
        *,
        bounds_missing_outcomes: bool,
    ) -> ContrastEstimates:
        """Estimate and test the contrast in the subgroup `mask`."""
        rates, sizes = self.estimate_rates(
            sample, mask, strata, bounds_missing_outcomes=bounds_missing_outcomes
        )
        first, second = _select_rates(rates, slice(0, None, 2)), _select_rates(rates, slice(1, None, 2))
        differences = estimate_rate_difference(first, second, [0], tail).to_list()
        worse, better = (first, second) if self.sign > 0 else (second, first)
        is_significant = _is_excess_significant(worse, better, tail)
        rate, comparison_rate, *_ = rates.compute_estimates(tail).to_list()
        elsewhere = differences[1] if self.arm_count == 2 else None
        return ContrastEstimates(
            rate, comparison_rate, differences[0], elsewhere, is_significant, float(sizes.min())
        )

    def estimate_overall(
        self, sample: BinnedSample, tail: float, *, bounds_missing_outcomes: bool
    ) -> tuple[Estimate, float]:
        """Return the rate or the groups' difference in all of `sample`, and its smallest denominator."""
        rates, sums = self.estimate_overall_rates(sample, bounds_missing_outcomes=bounds_missing_outcomes)
        first, second = _select_rates(rates, slice(0, 1)), _select_rates(rates, slice(1, 2))
        estimates = (
            first.compute_estimates(tail)
            if self.arm_count == 1
            else estimate_rate_difference(first, second, [0], tail)
        )
        return estimates.to_single_estimate(), float(sums.sample_size.sum(axis=1).min())

    def estimate_overall_rates(
        self, sample: BinnedSample, *, bounds_missing_outcomes: bool
    ) -> tuple[RateBounds, CellStatistics]:
        """Return each arm's rate, and its sums of failures and successes among the known outcomes."""

        def sum_under(assumption: MissingOutcomeAssumption) -> CellStatistics:
            indices, size = self.classify_entries(sample, assumption) - EXCLUDED, 2 * self.arm_count + 1
            return sample.sums.map_arrays(lambda terms: np.bincount(indices, terms, size)[1:].reshape(-1, 2))

        sums = sum_under("omit")
        rates = _compute_rate_bounds(sums)
        if bounds_missing_outcomes:
            lowest, highest = (_compute_rate_bounds(sum_under(case)) for case in ("lowest", "highest"))
            rates = compute_manski_bounds(rates, lowest, highest)
        return rates, sums


def _standardize_rates(sums: CellStatistics) -> tuple[RateBounds, FloatArray]:
    """Reduce sums by stratum, rate and success to rates with the strata of the first half of the rates."""
    if len(sums.weight) == 1:
        return _compute_rate_bounds(sums.select(0)), sums.sample_size[0].sum(axis=1)
    weight = sums.weight.sum(axis=2)
    standard_weight = weight[:, : weight.shape[1] // 2].sum(axis=1) * (weight > 0).all(axis=1)
    scale = np.nan_to_num(divide_or_nan(standard_weight[:, None], weight))[:, :, None]
    sample_size = (sums.sample_size * (scale > 0)).sum(axis=0)
    standardized = CellStatistics(
        sample_size,
        sample_size,
        (sums.weight * scale).sum(axis=0),
        (sums.squared_weight * scale**2).sum(axis=0),
    )
    return _compute_rate_bounds(standardized), sample_size.sum(axis=1)


def _compute_rate_bounds(sums: CellStatistics) -> RateBounds:
    if sums.are_binomial_counts:
        return compute_clopper_pearson_bounds(sums.weight)
    sample_size = compute_effective_sample_size(sums.weight, sums.squared_weight, sums.sample_size)
    return compute_clopper_pearson_bounds(sums.weight, sample_size)


def _select_rates(rates: RateBounds, index: slice) -> RateBounds:
    def compute_interval(tail: float) -> tuple[FloatArray, FloatArray]:
        low, high = rates.compute_interval(tail)
        return low[index], high[index]

    return RateBounds(
        rates.failures[index],
        rates.successes[index],
        rates.lower_bound[index],
        rates.upper_bound[index],
        compute_interval,
    )


def _is_excess_significant(worse: RateBounds, better: RateBounds, tail: float) -> bool:
    """Return whether the first of the differences `worse` - `better` exceeds zero, and the second if any."""
    differences = estimate_rate_difference(worse, better, [0], tail)
    low, high = differences.low[0], differences.high[-1]
    if len(differences.low) == 1 or not low > 0:
        return bool(low > 0)
    inside, outside = (
        worse.lower_bound[0] - better.upper_bound[0],
        worse.upper_bound[1] - better.lower_bound[1],
    )
    return bool(compute_difference_lower_bound(inside, inside - low, outside, high - outside, 0) > 0)
