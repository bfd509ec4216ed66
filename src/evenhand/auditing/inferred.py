"""Rates of inferred groups, from each cell's membership weight in each group."""

from dataclasses import replace
from functools import cache, partial

import numpy as np

from evenhand.aggregation.tallies import Tally
from evenhand.auditing.rate_estimator import RateEstimator, compute_binomial_counts
from evenhand.dataset.arrays import BoolArray, FloatArray, divide_or_nan
from evenhand.stats.bounds import DEFAULT_TAIL_PROBABILITY, RateBounds
from evenhand.stats.grouping import Grouping, Strata
from evenhand.stats.intervals import compute_fieller_interval
from evenhand.stats.metrics import SELECTION_RATE
from evenhand.stats.standardization import standardize_variant_weights


class InferredRateEstimator(RateEstimator):
    """Rates as ratios of weighted sums. `joint_weights` is groups x decision x outcome class."""

    def __init__(self, tally: Tally, grouping: Grouping, *, missing_at_random: bool) -> None:
        super().__init__(tally, grouping, missing_at_random=missing_at_random)
        by_cell = [values.sum(axis=(1, 2)) for values in (self.sums.weight, self.sums.squared_weight)]
        self._get_variant_weights = cache(partial(grouping.compute_variant_weights, by_cell[0], by_cell[1]))
        self._variant_weights = self._get_variant_weights(None)
        self.joint_weights = self._aggregate_by_group(self.sums.weight)
        counts = self._aggregate_by_group(self.sums.count) if self.sums.is_weighted else self.joint_weights
        sample_sizes = (
            self._aggregate_by_group(self.sums.sample_size) if self.sums.has_repeated_persons else counts
        )
        self.row_counts, self.sample_sizes, self.weight = (
            np.maximum(values.sum(axis=(1, 2)), 0) for values in (counts, sample_sizes, self.joint_weights)
        )
        self.missing_outcome_counts = np.maximum(self._sum_missing_outcomes(sample_sizes), 0)

    def _aggregate_by_group(self, cell_sums: FloatArray) -> FloatArray:
        """Convert sums by cell, decision and outcome class to sums by group."""
        return self.grouping.sum_by_group(cell_sums)

    def _estimate_binomial_counts(self, indicators: FloatArray) -> FloatArray | None:
        """Return a better estimate of the failures and successes than the weighted sums, if there is one."""
        return None

    def _compute_rates(self, indicators: FloatArray) -> RateBounds:
        return self._compute_variant_rates(
            self._variant_weights, indicators, self._estimate_binomial_counts(indicators)
        )

    def _compute_standardized_rates(
        self, indicators: FloatArray, strata: Strata, is_undersized: BoolArray
    ) -> tuple[RateBounds, float]:
        weight, squared_weight = (values.sum(axis=1) for values in self._compute_binomial_sums(indicators))
        variant_weights, compared_proportion = standardize_variant_weights(
            self.grouping, self._get_variant_weights(strata), weight, squared_weight, strata, is_undersized
        )
        return self._compute_variant_rates(variant_weights, indicators, None), compared_proportion

    def _compute_binomial_sums(self, indicators: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the weights and the squared weights of the failures and successes, each cells x 2."""
        return compute_binomial_counts(self.sums.weight, indicators), compute_binomial_counts(
            self.sums.squared_weight, indicators
        )

    def _compute_variant_rates(
        self, variant_weights: list[FloatArray], indicators: FloatArray, estimate: FloatArray | None
    ) -> RateBounds:
        weight, squared_weight = self._compute_binomial_sums(indicators)
        return RateBounds.from_variants(
            [
                self._compute_weighted_rates(membership_weights, weight, squared_weight, estimate)
                for membership_weights in variant_weights
            ]
        )

    def _compute_weighted_rates(
        self,
        membership_weights: FloatArray,
        weight: FloatArray,
        squared_weight: FloatArray,
        estimate: FloatArray | None,
    ) -> RateBounds:
        unbiased = self.grouping.sum_by_group(weight, membership_weights)
        products = self._compute_weight_products(membership_weights, squared_weight)
        estimate = np.maximum(unbiased, 0) if estimate is None else estimate
        rates = _compute_fieller_bounds(
            estimate,
            unbiased,
            products.diagonal(axis1=1, axis2=2).T,
            self._compute_max_squared_weights(membership_weights),
        )
        covariance = _compute_covariance(products, rates.lower_bound[:, None], rates.lower_bound)
        standard_error = np.sqrt(covariance.diagonal()) * rates.has_estimate
        return replace(
            rates, correlation=_compute_correlation(covariance, np.outer(standard_error, standard_error))
        )

    def _compute_weight_products(
        self, membership_weights: FloatArray, squared_weight: FloatArray
    ) -> FloatArray:
        """Sum the products of each pair of membership weights, as (failure, success) x groups x groups."""
        width = self.grouping.groups_per_block
        products = np.zeros((2, self.grouping.group_count, self.grouping.group_count))
        for block, cells in enumerate(self.grouping.block_cell_indices):
            block_slice, block_weights = slice(block * width, (block + 1) * width), membership_weights[cells]
            products[:, block_slice, block_slice] = [
                block_weights.T @ (block_weights * squared_weights[:, None])
                for squared_weights in squared_weight[cells].T
            ]
        return products

    def _compute_max_squared_weights(self, membership_weights: FloatArray) -> FloatArray:
        """Return the largest squared weight that a person may have in each group."""
        mean_square = self.sums.squared_weight.sum() / self.sums.sample_size.sum()
        by_block = [
            np.abs(membership_weights[cells].T, order="C").max(axis=1) ** 2
            for cells in self.grouping.block_cell_indices
        ]
        return np.asarray(np.maximum(np.concatenate(by_block), 1) * mean_square)

    def estimate_rest_rates(self) -> tuple[RateBounds, list[FloatArray | float]]:
        indicators = SELECTION_RATE.get_binomial_indicators(self.outcomes, "omit")
        pairs = zip(self._variant_weights, self._compute_rates(indicators).estimator_variants, strict=True)
        rest_rates, correlations = zip(
            *(
                self._compute_variant_rest_rates(weights, group_rates, indicators)
                for weights, group_rates in pairs
            ),
            strict=True,
        )
        return RateBounds.from_variants(list(rest_rates)), list(correlations)

    def _compute_variant_rest_rates(
        self, membership_weights: FloatArray, group_rates: RateBounds, indicators: FloatArray
    ) -> tuple[RateBounds, FloatArray]:
        weight, squared_weight = self._compute_binomial_sums(indicators)
        unbiased = self.grouping.sum_by_group(weight, membership_weights)
        products = self._compute_weight_products(membership_weights, squared_weight)
        estimate = (
            unbiased
            if (refined_estimate := self._estimate_binomial_counts(indicators)) is None
            else refined_estimate
        )
        # Sums of the products of a person's weight in a group with itself and with all groups' weights.
        group_products, total_products = products.diagonal(axis1=1, axis2=2), products.sum(axis=2)
        rest_products = np.maximum(
            total_products.sum(axis=1, keepdims=True) - 2 * total_products + group_products, 0
        )
        rest_rates = _compute_fieller_bounds(
            np.maximum(estimate.sum(axis=0) - estimate, 0),
            unbiased.sum(axis=0) - unbiased,
            rest_products.T,
            self._compute_max_squared_weights(
                membership_weights.sum(axis=1, keepdims=True) - membership_weights
            ),
        )
        variances = _compute_covariance(
            group_products, group_rates.lower_bound, group_rates.lower_bound
        ) * _compute_covariance(rest_products, rest_rates.lower_bound, rest_rates.lower_bound)
        covariance = _compute_covariance(
            total_products - group_products, group_rates.lower_bound, rest_rates.lower_bound
        )
        return rest_rates, _compute_correlation(
            covariance, np.sqrt(variances) * group_rates.has_estimate * rest_rates.has_estimate
        )


def _compute_fieller_bounds(
    estimate: FloatArray, unbiased: FloatArray, squared_weight: FloatArray, max_squared_weight: FloatArray
) -> RateBounds:
    """Compute rates with Fieller's bounds. One whose interval is from 0 to 1 has no point estimate."""
    low, high = compute_fieller_interval(
        unbiased, squared_weight, max_squared_weight, DEFAULT_TAIL_PROBABILITY
    )
    is_informative = ((low > 0) | (high < 1)) & (estimate.sum(axis=1) > 0)
    failures, successes = (estimate * is_informative[:, None]).T
    point_estimate = np.where(is_informative, divide_or_nan(successes, successes + failures), 0.5)

    @cache
    def compute_interval(tail: float) -> tuple[FloatArray, FloatArray]:
        low, high = compute_fieller_interval(unbiased, squared_weight, max_squared_weight, tail)
        return np.where(is_informative, np.minimum(low, point_estimate), 0.0), np.where(
            is_informative, np.maximum(high, point_estimate), 1.0
        )

    return RateBounds(failures, successes, point_estimate, point_estimate, compute_interval)


def _compute_covariance(products: FloatArray, first_rate: FloatArray, second_rate: FloatArray) -> FloatArray:
    """Compute the covariance of two rates' linearized errors: -rate for a failure, 1 - rate for a success."""
    return np.asarray(
        products[0] * first_rate * second_rate + products[1] * (1 - first_rate) * (1 - second_rate)
    )


def _compute_correlation(covariance: FloatArray, deviations: FloatArray) -> FloatArray:
    return np.clip(np.nan_to_num(divide_or_nan(covariance, deviations)), -1, 1)
