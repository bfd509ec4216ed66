"""Confidence bounds and margins for one rate in each group. See docs/certificate.md."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray, divide_or_nan
from evenhand.mitigation.constraint_specs import CellCounts, RateConstraintSpec
from evenhand.policy.limit_findings import ShortGroup
from evenhand.stats.bounds import RateBounds
from evenhand.stats.disparities import (
    compute_difference_margin,
    compute_gap_upper_bound,
    compute_min_ratio_lower_bound,
)
from evenhand.stats.intervals import compute_critical_z, compute_effective_sample_size, compute_wilson_margins

MIN_EFFECTIVE_SAMPLE_SIZE = 30  # for the normal approximation
# A threshold that is optimized on n rows biases their count by the order of n^(1/3). A larger coefficient
# costs accuracy, and a smaller one loses coverage: see experiments/certificate.py.
SELECTION_BIAS_COEFFICIENT = 0.25
# Fractions of the slack. The remainder lets the search find an attainable threshold.
_MAX_MARGIN_FRACTION = 0.45
_MAX_PARTIAL_MARGIN_FRACTION = 0.4
_SAMPLE_SIZE_FACTORS = np.geomspace(1, 1e9, 501)  # the grid for a group's required sample size

type Margins = tuple[FloatArray, FloatArray]  # above and below each rate


@dataclass(frozen=True)
class ErrorBudget:
    """A certificate's error probability, divided evenly among `hypothesis_count` tests (Bonferroni).

    If `confidence` is None, there is no claim about the population, and only missing outcomes need a margin.
    """

    confidence: float | None
    hypothesis_count: int = 1

    def compute_tail_probability(self, group_count: int, *, against_reference: bool) -> float:
        """Return the error probability allotted to one ordered pair of groups."""
        if self.confidence is None:
            return 0.5
        pair_count = max(1, group_count - 1) if against_reference else max(2, group_count * (group_count - 1))
        return (1 - self.confidence) / (self.hypothesis_count * pair_count)


@dataclass(frozen=True, eq=False)
class PolicyRates:
    """One rate in each group of `spec` under one policy, with its sampling error and its biases.

    In every method, `group_mask` selects the groups that the claim is about.

    Attributes
    ----------
    rates : float array
        The point estimates, which the search constrains.
    min_rates, max_rates : float array
        The identification interval: the extremes over the missing outcomes and the excluded rows.
    min_rate_effective_size, max_rate_effective_size : float array
        The effective sample sizes of those extremes.
    selection_bias : float array
        A bound on the bias from optimizing on the same rows, and from `spec.omitted_weights`.
    correlation : float array of shape (groups, groups), or None
        The correlation of the sampling errors, for groups that are not observed.
    """

    spec: RateConstraintSpec
    error_budget: ErrorBudget
    rates: FloatArray
    min_rates: FloatArray
    max_rates: FloatArray
    min_rate_effective_size: FloatArray
    max_rate_effective_size: FloatArray
    selection_bias: FloatArray
    correlation: FloatArray | None

    @classmethod
    def from_selection(
        cls,
        spec: RateConstraintSpec,
        counts: CellCounts,
        selected: FloatArray,
        selected_squared_weight: FloatArray,
        error_budget: ErrorBudget,
        pool_of_cell: IntArray | None = None,
    ) -> PolicyRates:
        """Estimate the rates from the weight and the squared weight selected, each cells x outcomes."""
        cells, membership_matrix = spec.cells, spec.membership_matrix

        def sum_binomial_weights(coefficients: FloatArray) -> tuple[FloatArray, FloatArray]:
            """Return the weight and the squared weight of the failures and the successes, cells x 2."""
            increments = coefficients[1] - coefficients[0]
            weight = counts.weight[cells] @ coefficients[0] + selected[cells] @ increments
            squares = counts.squared_weight[cells] @ coefficients[0]
            return weight, np.maximum(squares + selected_squared_weight[cells] @ increments, 0)

        def compute_rates_and_sizes(weight: FloatArray, squares: FloatArray) -> tuple[FloatArray, FloatArray]:
            weight, squares = membership_matrix.T @ weight, (membership_matrix**2).T @ squares
            # An empty denominator gets a size that is below every minimum.
            sizes = np.fmax(compute_effective_sample_size(weight, squares), 1e-9)
            return divide_or_nan(weight[:, 1], weight.sum(axis=1)), sizes

        weight, squares = sum_binomial_weights(spec.rate_coefficients)
        rates, sizes = min_rates, min_rate_sizes = max_rates, max_rate_sizes = compute_rates_and_sizes(
            weight, squares
        )
        if spec.extreme_coefficients:
            (min_rates, min_rate_sizes), (max_rates, max_rate_sizes) = (
                compute_rates_and_sizes(*sum_binomial_weights(coefficients))
                for coefficients in spec.extreme_coefficients
            )

        correlation = None
        if spec.is_inferred:
            covariance = (membership_matrix.T * squares.sum(axis=1)) @ membership_matrix
            standard_deviation = np.sqrt(np.maximum(covariance.diagonal(), 1e-150))
            correlation = covariance / np.outer(standard_deviation, standard_deviation)
            selection_bias = _compute_selection_bias(sizes)
        else:
            pools = None if pool_of_cell is None else pool_of_cell[cells]
            selection_bias = _compute_group_selection_bias(
                weight.sum(axis=1), squares.sum(axis=1), membership_matrix, pools
            )
        if spec.omitted_weights is not None:
            # Whatever their decisions are, they shift a rate by at most their fraction of its denominator.
            denominators = weight.sum(axis=1) @ membership_matrix + spec.omitted_weights
            selection_bias = selection_bias + spec.omitted_weights / np.maximum(denominators, 1e-300)
        return cls(
            spec,
            error_budget,
            np.where(np.isnan(rates), 0.5, rates),
            np.where(np.isnan(min_rates), 0, min_rates),
            np.where(np.isnan(max_rates), 1, max_rates),
            min_rate_sizes,
            max_rate_sizes,
            selection_bias * (error_budget.confidence is not None),
            correlation,
        )

    def widen_bounds(self, below: FloatArray, above: FloatArray) -> Self:
        """Return the same rates with an identification interval that is wider by `below` and `above`."""
        return replace(self, min_rates=self.min_rates - below, max_rates=self.max_rates + above)

    @cached_property
    def effective_sample_size(self) -> FloatArray:
        """The smaller effective sample size of the identification interval's two ends."""
        return np.minimum(self.min_rate_effective_size, self.max_rate_effective_size)

    def compute_half_widths(self, group_mask: BoolArray) -> tuple[FloatArray, FloatArray]:
        """Return the lower and the upper half-width of each rate's confidence interval."""
        if (tail := self.compute_tail_probability(group_mask)) not in self._half_widths_by_tail:
            self._half_widths_by_tail[tail] = self._compute_half_widths_at_tail(tail)
        return self._half_widths_by_tail[tail]

    @cached_property
    def _half_widths_by_tail(self) -> dict[float, tuple[FloatArray, FloatArray]]:
        return {}

    def compute_tail_probability(self, group_mask: BoolArray) -> float:
        """Return the error probability allotted to one ordered pair among `group_mask`."""
        return self.error_budget.compute_tail_probability(
            int(group_mask.sum()), against_reference=self.spec.reference is not None
        )

    def _compute_half_widths_at_tail(self, tail: float) -> tuple[FloatArray, FloatArray]:
        z = compute_critical_z(tail)
        lower, upper = compute_wilson_margins(self.min_rates.clip(0, 1), self.min_rate_effective_size, z)
        if self.spec.extreme_coefficients or (self.max_rates != self.min_rates).any():
            upper = compute_wilson_margins(self.max_rates.clip(0, 1), self.max_rate_effective_size, z)[1]
        return lower, upper

    def compute_bound(self, group_mask: BoolArray, *, in_sample: bool = False) -> float:
        """Return the upper bound of the gap or the lower bound of the ratio.

        With `in_sample`, the bound is for the fitting rows, and ignores sampling error and selection bias.
        """
        spec, is_gap = self.spec, self.spec.limit.kind == "gap"
        if np.count_nonzero(group_mask) < 2:
            return 0.0 if is_gap else 1.0
        tail = 0.5 if in_sample else self.compute_tail_probability(group_mask)
        zeros: FloatArray = np.zeros(len(self.rates))
        lower_half_width, upper_half_width = (
            (zeros, zeros) if in_sample else self.compute_half_widths(group_mask)
        )
        bias = 0 if in_sample else self.selection_bias
        min_rates, max_rates = self.min_rates - bias, self.max_rates + bias
        bounds = RateBounds(
            1 - self.rates,
            self.rates,
            min_rates,
            max_rates,
            lambda _: (min_rates - lower_half_width, max_rates + upper_half_width),
            self.correlation,
        ).exclude_groups(~group_mask)
        if is_gap:
            return min(1.0, max(0.0, compute_gap_upper_bound(bounds, tail)))
        is_compared = group_mask & (np.arange(len(min_rates)) != spec.reference)
        if (min_rates <= lower_half_width)[is_compared].any():
            are_all_rates_zero = in_sample and not max_rates[group_mask].any()
            return 1.0 if are_all_rates_zero else 0.0
        ratio = compute_min_ratio_lower_bound(bounds, spec.reference, tail)
        return ratio if ratio < 1 or (spec.reference is not None and math.isfinite(ratio)) else 1.0

    def compute_excesses(self, allowance: float) -> FloatArray:
        """Return, groups x groups, how far the first group's rate exceeds what `allowance` permits."""
        if self.spec.limit.kind == "gap":
            return np.asarray(self.rates[:, None] - allowance - self.rates)
        return np.asarray(self.rates[:, None] * (1 - allowance) - self.rates)

    def has_min_sample_size(self, group_mask: BoolArray) -> bool:
        """Return whether every group is large enough for the normal approximation."""
        return self.error_budget.confidence is None or bool(
            (self.effective_sample_size[group_mask] >= MIN_EFFECTIVE_SAMPLE_SIZE).all()
        )

    def compute_slack(self, allowance: float | None = None) -> float:
        """Return the width of the constraint's window at these rates."""
        spec = self.spec
        allowance = spec.limit.tolerance if allowance is None else allowance
        upper_bound = self.rates.max(initial=0) if spec.reference is None else self.rates[spec.reference]
        return allowance * (1.0 if spec.limit.kind == "gap" else float(upper_bound))

    def compute_pairwise_error(self, half_width: FloatArray) -> FloatArray:
        """Return the half-width of each difference, groups x groups, from those of its two rates."""
        pairwise_error = compute_difference_margin(
            half_width[:, None], half_width, 0 if self.correlation is None else self.correlation
        )
        np.fill_diagonal(pairwise_error, 0)
        return pairwise_error

    def compute_margins(self, group_mask: BoolArray, *, two_sided: bool = False) -> Margins:
        """Return margins above and below each rate, such that any two cover their difference's error."""
        lower_half_width, upper_half_width = self.compute_half_widths(group_mask)
        sampling_error = np.zeros(len(self.rates))
        if (reference := self.spec.reference) is not None:
            # Raising another group's rate costs the reference nothing, so that group takes the whole error.
            correlation = 0 if self.correlation is None else self.correlation[reference]
            sampling_error = compute_difference_margin(
                lower_half_width, self.spec.limit.value * upper_half_width[reference], correlation
            )
            sampling_error[reference] = 0
        elif np.count_nonzero(group_mask) > 1:
            if two_sided:
                half_width = np.maximum(upper_half_width, lower_half_width)
            else:
                midrange = (self.rates[group_mask].max() + self.rates[group_mask].min()) / 2
                half_width = np.where(self.rates >= midrange, upper_half_width, lower_half_width) + 1e-12
            sampling_error[group_mask] = self._allocate_pairwise_error(half_width, group_mask)
        error = sampling_error + self.selection_bias
        return error + (self.max_rates - self.rates), error + (self.rates - self.min_rates)

    def compute_relative_margins(self, primary: Self, group_mask: BoolArray, *, two_sided: bool) -> Margins:
        """Return margins around the rates of `primary` that keep these alternative rates within the limit.

        A gap is invariant under a common shift and a ratio under a common factor, so those are removed first.
        One window around `primary` then constrains both sets of rates.
        """
        scale = 1.0
        if self.spec.limit.kind == "ratio":
            scale = max(self.rates[group_mask].sum(), 1e-9) / max(primary.rates[group_mask].sum(), 1e-9)
        offsets = self.rates / scale - primary.rates
        if self.spec.limit.kind == "gap":
            offsets -= (offsets[group_mask].max() + offsets[group_mask].min()) / 2
        above, below = self.compute_margins(group_mask, two_sided=two_sided)
        return above / scale + offsets, below / scale - offsets

    def _allocate_pairwise_error(self, half_width: FloatArray, group_mask: BoolArray) -> FloatArray:
        """Divide each pair's sampling error between its two groups.

        A group starts with its part of the error against the most precise other group, in proportion to
        their variances. So small groups, whose thresholds cost least to move, take most. Whatever exceeds
        the window is assigned to the more precise groups.
        """
        pairwise_error = self.compute_pairwise_error(half_width)[np.ix_(group_mask, group_mask)]
        variance = half_width[group_mask] ** 2
        groups, error_order = np.arange(len(variance)), np.argsort(-half_width[group_mask], kind="stable")
        paired_group = np.where(groups == error_order[-1], error_order[-2], error_order[-1])
        variance_fraction = variance / np.maximum(variance + variance[paired_group], 1e-300)
        biases = self.selection_bias + (self.max_rates - self.min_rates) / 2
        max_margins = _MAX_MARGIN_FRACTION * self.compute_slack() - biases[group_mask]
        margins: FloatArray = np.minimum(
            pairwise_error[groups, paired_group] * variance_fraction, max_margins
        )
        for rank, group in enumerate(error_order[1:], start=1):
            previous_groups = error_order[:rank]
            uncovered_errors = pairwise_error[group, previous_groups] - margins[previous_groups]
            margins[group] = max(margins[group], uncovered_errors.max())
        return margins

    def compute_margin_ratio(self, group_mask: BoolArray, margins: Margins) -> float:
        """Return the largest of `margins` over the slack. At 1 or more, certification is infeasible."""
        upper_margin, lower_margin = margins
        if (reference := self.spec.reference) is None:
            return float((upper_margin + lower_margin)[group_mask].max() / max(self.compute_slack(), 1e-300))
        min_allowed_rate = self.spec.limit.value * (self.rates[reference] + upper_margin[reference])
        return float(lower_margin[group_mask].max() / max(1 - min_allowed_rate, 1e-300))

    @cached_property
    def total_error(self) -> FloatArray:
        """Each rate's larger half-width plus its selection bias."""
        return np.asarray(np.maximum(*self.compute_half_widths(~self.spec.excluded)) + self.selection_bias)

    def compute_partial_margins(self) -> FloatArray:
        """Return margins that are capped to fit in the window, for groups that cannot be certified."""
        margins = (self.total_error - self.selection_bias) / math.sqrt(2) + self.selection_bias
        return np.minimum(margins, _MAX_PARTIAL_MARGIN_FRACTION * self.compute_slack())

    def mask_undersized_groups(self, allowance: float | None = None) -> BoolArray:
        """Return the groups whose `total_error` exceeds half of the slack."""
        is_imprecise = self.total_error > self.compute_slack(allowance) / 2
        return is_imprecise | (self.effective_sample_size < MIN_EFFECTIVE_SAMPLE_SIZE)

    def list_undersized_groups(self, group_mask: BoolArray) -> list[ShortGroup]:
        """List the undersized groups in `group_mask`, each with the sample size that it needs."""
        spec, slack, factors = self.spec, self.compute_slack(), _SAMPLE_SIZE_FACTORS
        if (self.max_rates - self.min_rates).max(initial=0) >= slack:
            return []  # more rows would not narrow the identification interval
        sampling_error, undersized_groups = self.total_error - self.selection_bias, []
        for group in np.flatnonzero(self.mask_undersized_groups() & group_mask):
            errors = sampling_error[group] / np.sqrt(factors)
            errors += self.selection_bias[group] * factors ** (-2 / 3)
            is_sufficient = errors <= slack / 2
            is_sufficient &= self.effective_sample_size[group] * factors >= MIN_EFFECTIVE_SAMPLE_SIZE
            sample_size = spec.sample_size[group]
            required_size = _round_up_sample_size(sample_size * factors[is_sufficient.argmax()])
            undersized_groups.append(
                ShortGroup(
                    spec.qualified_names[group],
                    round(sample_size),
                    required_size if is_sufficient.any() else None,
                )
            )
        return undersized_groups


def _compute_selection_bias(effective_sample_size: FloatArray) -> FloatArray:
    return np.asarray(SELECTION_BIAS_COEFFICIENT * effective_sample_size ** (-2 / 3))


def _compute_group_selection_bias(
    weight: FloatArray, squared_weight: FloatArray, membership_matrix: FloatArray, pools: IntArray | None
) -> FloatArray:
    """Return each group's weighted mean of the biases of its thresholds, which are optimized separately."""
    threshold_weight, threshold_squares = weight, squared_weight
    if pools is not None:
        pool_group_index = pools * membership_matrix.shape[1] + membership_matrix.argmax(axis=1)
        threshold_weight, threshold_squares = (
            np.bincount(pool_group_index, sums)[pool_group_index] for sums in (weight, squared_weight)
        )
    kish_size = np.maximum(threshold_weight**2 / np.maximum(threshold_squares, 1e-300), 1)
    weighted_biases = (weight * _compute_selection_bias(kish_size)) @ membership_matrix
    return np.asarray(weighted_biases / np.maximum(weight @ membership_matrix, 1e-300))


def _round_up_sample_size(row_count: float) -> int:
    """Round `row_count` up to two significant digits."""
    unit = 10 ** max(0, math.floor(math.log10(max(row_count, 1))) - 1)
    return int(math.ceil(row_count / unit) * unit)
