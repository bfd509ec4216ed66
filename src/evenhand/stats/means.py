"""Means of amounts and their differences, with intervals that allow for skewness.

Pay and prices have a heavy upper tail. A small sample usually lacks it, and then underestimates both the mean
and the variance, so Student's interval fails on that side. That side is extended here by the expansion of
Hall's (1992) transformation of the t statistic.
"""

from dataclasses import dataclass, replace

import numpy as np
lazy from scipy.special import stdtr, stdtrit

from evenhand.aggregation.power_sums import PowerSums
from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray, divide_or_nan
from evenhand.stats.bounds import DEFAULT_TAIL_PROBABILITY
from evenhand.stats.estimates import EstimateArray
from evenhand.stats.group_sizes import MIN_SAMPLE_SIZE, select_poolable
from evenhand.stats.grouping import Grouping
from evenhand.stats.intervals import compute_critical_z

# A small sample may have a low variance by chance, so each variance has a floor: the pooled variance,
# weighted as a prior with these degrees of freedom. See experiments/amounts_coverage.py.
_PRIOR_DEGREES_OF_FREEDOM = 4
_MAX_TAIL_WEIGHT = 4  # bounds the effect of one outlier on the other groups
# Below this skewness an estimate keeps Student's interval, and from twice this it gets the full correction.
# By Cochran's rule, Student's interval is valid up to 0.2.
_NEGLIGIBLE_SKEWNESS = 0.1
# A group with this sample size, this variance ratio to the pooled variance and this skewness is not pooled.
# Otherwise one outlier would widen every group's interval. Looser thresholds would include groups whose
# sample merely lacks its tail; see experiments/amounts_coverage.py.
_MIN_UNPOOLED_SAMPLE_SIZE, _MIN_UNPOOLED_VARIANCE_RATIO, _MAX_UNPOOLED_SKEWNESS = 15, 100, 0.5
_MIN_DEGREES_OF_FREEDOM = 0.9  # one person, or two of very unequal weight, give no variance


type _Index = BoolArray | IntArray | tuple[slice | int | None, ...]


@dataclass(frozen=True)
class MeanEstimates:
    """An array of estimates, each with its variance and degrees of freedom.

    `upper_skewness` and `lower_skewness` are the skewness to allow for on each side. A mean has one of them.
    A difference has both, as either group's tail may be absent from the sample. From group probabilities
    alone, `next_variant` has the estimates under the next of `Grouping.compute_variant_weights`.
    """

    value: FloatArray
    variance: FloatArray
    degrees_of_freedom: FloatArray
    upper_skewness: FloatArray
    lower_skewness: FloatArray
    next_variant: MeanEstimates | None = None

    @classmethod
    def from_skewness(
        cls, value: FloatArray, variance: FloatArray, degrees_of_freedom: FloatArray, skewness: FloatArray
    ) -> MeanEstimates:
        """Create estimates from a signed `skewness`."""
        finite_skewness = np.nan_to_num(skewness)
        return cls(
            value,
            variance,
            degrees_of_freedom,
            np.clip(finite_skewness, 0, 1),
            np.clip(-finite_skewness, 0, 1),
        )

    @classmethod
    def from_moments(cls, moments: PowerSums, is_pooled: BoolArray | None = None) -> MeanEstimates:
        """Estimate each entry's weighted mean.

        Small entries borrow the variance and the skewness of the entries in `is_pooled`, which by default are
        those of `select_poolable`.
        """
        second_moment, third_moment = moments.compute_central_sums()
        weight, squared_weight = moments.weight_sum, moments.squared_weight_sum
        effective_sample_size = divide_or_nan(weight**2, squared_weight)  # Kish's
        degrees_of_freedom = np.maximum(effective_sample_size - 1, 0)
        unpooled_variance = np.nan_to_num(
            divide_or_nan(second_moment * effective_sample_size, weight**2 * degrees_of_freedom)
        )
        is_pooled = select_poolable(effective_sample_size) if is_pooled is None else is_pooled
        pooled_variance = compute_pooled_variance(moments.select_entries(np.flatnonzero(is_pooled)))
        unpooled_skewness = np.nan_to_num(divide_or_nan(third_moment, second_moment**1.5))
        is_stable = (effective_sample_size >= _MIN_UNPOOLED_SAMPLE_SIZE) & (
            np.abs(unpooled_skewness) < _MAX_UNPOOLED_SKEWNESS
        )
        is_unpooled = (
            is_stable
            & (unpooled_variance > 0)
            & (unpooled_variance * effective_sample_size * _MIN_UNPOOLED_VARIANCE_RATIO < pooled_variance)
        )
        pooled_skewness = divide_or_nan(
            third_moment[is_pooled].sum() / max(moments.cubed_weight_sum[is_pooled].sum(), 1e-300),
            pooled_variance**1.5,
        )
        prior_skewness = np.nan_to_num(
            pooled_skewness * divide_or_nan(moments.cubed_weight_sum, squared_weight**1.5)
        )
        floor = compute_variance_floor(
            pooled_variance / effective_sample_size, degrees_of_freedom, prior_skewness
        )
        variance = np.where(is_unpooled, unpooled_variance, np.maximum(unpooled_variance, floor))
        skewness = np.where(
            ~is_unpooled & (np.abs(prior_skewness) > np.abs(unpooled_skewness)),
            prior_skewness,
            unpooled_skewness,
        )
        return cls.from_skewness(moments.mean, variance, degrees_of_freedom, skewness)

    @classmethod
    def from_variants(cls, variants: list[MeanEstimates]) -> MeanEstimates:
        """Chain the estimates of several estimator variants."""
        return (
            replace(variants[0], next_variant=cls.from_variants(variants[1:]))
            if variants[1:]
            else variants[0]
        )

    @property
    def last_variant(self) -> MeanEstimates:
        """The last variant, which is the weighted one for group probabilities."""
        return self.next_variant.last_variant if self.next_variant else self

    def __getitem__(self, index: _Index) -> MeanEstimates:
        arrays = self.value, self.variance, self.degrees_of_freedom, self.upper_skewness, self.lower_skewness
        value, variance, degrees_of_freedom, upper_skewness, lower_skewness = (
            array[index] for array in arrays
        )
        return MeanEstimates(
            value,
            variance,
            degrees_of_freedom,
            upper_skewness,
            lower_skewness,
            self.next_variant and self.next_variant[index],
        )

    def shift_values(self, offset: FloatArray) -> MeanEstimates:
        """Add `offset` to the values of every estimator variant."""
        next_variant = self.next_variant and self.next_variant.shift_values(offset)
        return replace(self, value=self.value + offset, next_variant=next_variant)

    def combine_by_group(self, group_index: IntArray, weights: FloatArray, group_count: int) -> MeanEstimates:
        """Compute each group's weighted sum of independent entries. A group without weight has no value."""

        def sum_by_group(terms: FloatArray) -> FloatArray:
            return np.bincount(group_index[weights > 0], terms[weights > 0], group_count).astype(float)

        variance = sum_by_group(weights**2 * self.variance)
        # Satterthwaite's (1946) degrees of freedom. An entry of one person has the pooled variance.
        satterthwaite_denominator = sum_by_group(
            (weights**2 * self.variance) ** 2 / np.maximum(self.degrees_of_freedom, 1)
        )
        third_moment = sum_by_group(
            weights**3 * (self.upper_skewness - self.lower_skewness) * self.variance**1.5
        )
        return MeanEstimates.from_skewness(
            np.where(sum_by_group(weights) > 0, sum_by_group(weights * self.value), np.nan),
            variance,
            np.where(
                satterthwaite_denominator > 0,
                divide_or_nan(variance**2, satterthwaite_denominator),
                sum_by_group(self.degrees_of_freedom),
            ),
            divide_or_nan(third_moment, variance**1.5),
        )

    def compute_pairwise_differences(self, covariance: FloatArray | float = 0) -> MeanEstimates:
        """Compute each row's mean minus each column's, with Welch's (1947) degrees of freedom."""
        first, second = self[:, None], self[None, :]
        variance_sum = first.variance + second.variance
        welch_denominator = divide_or_nan(first.variance**2, first.degrees_of_freedom) + divide_or_nan(
            second.variance**2, second.degrees_of_freedom
        )
        min_degrees_of_freedom = np.minimum(first.degrees_of_freedom, second.degrees_of_freedom)
        variance_fraction = np.nan_to_num(divide_or_nan(first.variance, variance_sum))
        return MeanEstimates(
            first.value - second.value,
            np.maximum(variance_sum - 2 * covariance, 0),
            np.where(
                (welch_denominator > 0) & (min_degrees_of_freedom >= _MIN_DEGREES_OF_FREEDOM),
                divide_or_nan(variance_sum**2, welch_denominator),
                min_degrees_of_freedom,
            ),
            variance_fraction * first.upper_skewness + (1 - variance_fraction) * second.lower_skewness,
            variance_fraction * first.lower_skewness + (1 - variance_fraction) * second.upper_skewness,
        )

    def compute_estimates(self, tail: float) -> EstimateArray:
        """Compute the confidence intervals.

        With skewness s, the margin on the skewed side is t + s (2 z^2 + 1) / 6 + s^2 5 z (4 z^2 - 1) / 72
        standard errors.
        """
        z, standard_error = compute_critical_z(tail), np.sqrt(self.variance)
        # A zero variance is trusted only in a large sample.
        min_degrees_of_freedom = np.where(standard_error > 0, _MIN_DEGREES_OF_FREEDOM, MIN_SAMPLE_SIZE)
        t = -stdtrit(
            np.where(self.degrees_of_freedom >= min_degrees_of_freedom, self.degrees_of_freedom, np.nan), tail
        )

        def compute_margin(skewness: FloatArray) -> FloatArray:
            skewness_correction = skewness * (2 * z**2 + 1) / 6 + skewness**2 * 5 * z * (4 * z**2 - 1) / 72
            return np.asarray(
                (t + skewness_correction * np.clip(skewness / _NEGLIGIBLE_SKEWNESS - 1, 0, 1))
                * standard_error
            )

        estimates = EstimateArray.from_bounds(
            self.value,
            self.value - compute_margin(self.lower_skewness),
            self.value + compute_margin(self.upper_skewness),
        )
        return (
            estimates
            if self.next_variant is None
            else estimates.widen_to_cover(self.next_variant.compute_estimates(tail))
        )

    def compute_p_values(self, tail: float) -> FloatArray:
        """Test that each value is 0. A p-value is below twice `tail` exactly if the interval excludes 0."""
        estimates = replace(self, next_variant=None).compute_estimates(tail)
        margins: FloatArray = np.where(
            self.value > 0, self.value - estimates.low, estimates.high - self.value
        )
        critical_values: FloatArray = -stdtrit(self.degrees_of_freedom, tail)
        statistics = divide_or_nan(critical_values * np.abs(self.value), margins)
        p_values: FloatArray = 2 * stdtr(self.degrees_of_freedom, -statistics)
        p_values = np.where(margins == 0, self.value == 0, p_values)
        if self.next_variant is None:
            return p_values
        # The interval covers those of all the variants, so they must agree on the sign.
        is_consistent = np.sign(self.value) == np.sign(self.next_variant.value)
        return np.maximum(np.maximum(p_values, self.next_variant.compute_p_values(tail)), ~is_consistent)


def compute_pooled_variance(moments: PowerSums) -> FloatArray:
    """Compute the variance of one value about its entry's mean, pooled over the entries."""
    mean_correction = np.nan_to_num(divide_or_nan(moments.squared_weight_sum, moments.weight_sum) ** 2)
    residual_weight = (moments.squared_weight_sum - mean_correction).sum()
    return divide_or_nan(
        moments.compute_central_sums()[0].sum(),
        residual_weight * (residual_weight > 1e-9 * moments.squared_weight_sum.sum()),
    )


def compute_variance_floor(
    pooled_variance: FloatArray, degrees_of_freedom: FloatArray, pooled_skewness: FloatArray
) -> FloatArray:
    """Compute the minimum of an estimate's variance from its variance and skewness under pooled moments.

    If a few values are far from the rest, as with claims that are mostly zero, a sample with skewness s
    expects 1 / s^2 of them. If it probably has none, its floor reaches or exceeds the pooled variance.
    """
    prior_weight: FloatArray = _PRIOR_DEGREES_OF_FREEDOM / (_PRIOR_DEGREES_OF_FREEDOM + degrees_of_freedom)
    tail_weight: FloatArray = np.minimum(np.nan_to_num(pooled_skewness) ** 2 / 3, _MAX_TAIL_WEIGHT)
    return pooled_variance * np.maximum(prior_weight, tail_weight)


def estimate_inferred_group_means(
    cell_moments: PowerSums, grouping: Grouping, weights: FloatArray
) -> tuple[MeanEstimates, FloatArray]:
    """Estimate the means and their covariance under one variant. `cell_moments` cover `grouping.cells`."""
    block_results = [
        _estimate_block_means(cell_moments.select_entries(block), weights[block])
        for block in grouping.block_cell_indices
    ]
    covariance = np.zeros((grouping.group_count, grouping.group_count))
    for start, (_, block_covariance) in zip(
        range(0, grouping.group_count, grouping.groups_per_block), block_results, strict=True
    ):
        covariance[start : start + grouping.groups_per_block, start : start + grouping.groups_per_block] = (
            block_covariance
        )
    value, variance, degrees_of_freedom, skewness = np.hstack([statistics for statistics, _ in block_results])
    return MeanEstimates.from_skewness(value, variance, degrees_of_freedom, skewness), covariance


def _estimate_block_means(
    cell_moments: PowerSums, membership_weights: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return each group's mean, variance, degrees of freedom and skewness, and the means' covariance.

    `membership_weights` (cells x groups) are unbiased weights m. A mean is sum(m w y) / sum(m w), and its
    variance is that of the linearized terms m w (y - mean). As in Fieller's interval, the variance diverges
    as the group's size becomes insignificant.
    """
    weight = membership_weights.T @ cell_moments.weight_sum
    fieller_g = compute_critical_z(DEFAULT_TAIL_PROBABILITY) ** 2 * divide_or_nan(
        membership_weights.T**2 @ cell_moments.squared_weight_sum, weight**2
    )
    fieller_factor = np.where(fieller_g < 1, 1 - fieller_g, np.nan)
    value = np.where(
        fieller_g < 1, divide_or_nan(membership_weights.T @ cell_moments.sums[:, 0, 1], weight), np.nan
    )
    constant_term, linear_term, quadratic_term = (
        membership_weights.T @ (membership_weights * cell_moments.sums[:, 1, power, None])
        for power in range(3)
    )
    scale = divide_or_nan(1, weight * fieller_factor)
    covariance = (
        quadratic_term - linear_term * (value[:, None] + value) + constant_term * np.outer(value, value)
    ) * np.outer(scale, scale)
    cubic_sums = (membership_weights**2 * membership_weights).T @ cell_moments.sums[:, 2]
    third_moment = (
        cubic_sums[:, 3]
        - 3 * value * cubic_sums[:, 2]
        + 3 * value**2 * cubic_sums[:, 1]
        - value**3 * cubic_sums[:, 0]
    )
    degrees_of_freedom = divide_or_nan(weight**2, np.diag(constant_term)) - 1
    variance = np.maximum(np.diag(covariance), 0)
    return np.array(
        [value, variance, degrees_of_freedom, divide_or_nan(third_moment * scale**3, variance**1.5)]
    ), covariance


def estimate_max_difference(differences: MeanEstimates, is_excluded: BoolArray, tail: float) -> EstimateArray:
    """Estimate the highest mean minus the lowest. The lower bound has a Bonferroni correction."""
    is_included = ~is_excluded & ~np.isnan(np.diag(differences.value))
    group_count = int(is_included.sum())
    if group_count < 2:
        return EstimateArray.from_bounds(np.nan, np.nan, np.nan)
    included_differences = differences[
        np.outer(is_included, is_included) & ~np.eye(len(is_included), dtype=bool)
    ]
    low = np.fmax.reduce(
        included_differences.compute_estimates(tail / (group_count * (group_count - 1) / 2)).low, initial=0
    )
    return EstimateArray.from_bounds(
        included_differences.value.max(),
        low,
        included_differences.compute_estimates(tail).high.max(),
        None if differences.next_variant is None else included_differences.last_variant.value.max(),
    )
