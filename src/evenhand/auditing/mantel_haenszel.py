"""Stratified tests and shortfalls: sums of the comparisons within each stratum."""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc

from evenhand.aggregation.cell_statistics import CellStatistics
from evenhand.dataset.arrays import FloatArray, IntArray, divide_or_nan, sum_by_index
from evenhand.stats.estimates import EstimateArray
from evenhand.stats.intervals import compute_critical_z, compute_effective_sample_size


@dataclass(frozen=True)
class GroupStratumSums:
    """The (group, stratum) pairs that occur. `sums` is pairs x (unfavorable, favorable)."""

    group: IntArray
    stratum: IntArray
    sums: CellStatistics

    def sum_by_group(self, values: FloatArray) -> FloatArray:
        """Sum `values` over each group's strata, treating NaN as 0."""
        return np.bincount(self.group, np.nan_to_num(values)).astype(float)

    def sum_within_stratum(self, included: FloatArray) -> CellStatistics:
        """Return for each pair the sums of the `included` pairs of its stratum."""
        stratum_count = int(self.stratum.max()) + 1
        return self.sums.map_arrays(
            lambda values: sum_by_index(self.stratum, values * included[:, None], stratum_count)[self.stratum]
        )


def compute_mantel_haenszel(
    stratum_sums: GroupStratumSums, reference: int, tail: float
) -> tuple[FloatArray, FloatArray, EstimateArray]:
    """Return each group's statistic, p-value and common odds ratio against `reference`.

    Mantel and Haenszel (1959). In a stratum of size N, the group has a favorable and b unfavorable decisions,
    and the reference has c and d. The statistic is (|D| - 1/2)^2 / V, where D = sum (ad - bc) / N. With w =
    (a + b)(c + d) / N and q the pooled rate of the two groups, V = sum w^2 q (1 - q) (1/n + 1/n_ref) N / (N -
    1). This form of the hypergeometric variance accepts the effective sample sizes n of weighted or repeated
    rows. The odds ratio is sum(ad / N) / sum(bc / N), with the variance of Robins, Breslow and Greenland
    (1986) for its logarithm.
    """
    group_sums = stratum_sums.sums
    reference_sums = stratum_sums.sum_within_stratum((stratum_sums.group == reference).astype(float))
    (b, a), (d, c) = group_sums.weight.T, reference_sums.weight.T
    total, row_count = a + b + c + d, (group_sums.count + reference_sums.count).sum(axis=1)
    concordant, discordant = divide_or_nan(a * d, total), divide_or_nan(b * c, total)
    pooled_rate, pair_weight = divide_or_nan(a + c, total), divide_or_nan((a + b) * (c + d), total)
    variance_factor = (
        pair_weight**2 * pooled_rate * (1 - pooled_rate) * divide_or_nan(row_count, row_count - 1)
    )
    variance = stratum_sums.sum_by_group(
        variance_factor
        * (
            divide_or_nan(1, _compute_effective_sample_size(group_sums))
            + divide_or_nan(1, _compute_effective_sample_size(reference_sums))
        )
    )
    variance[reference] = np.nan

    r, s = stratum_sums.sum_by_group(concordant), stratum_sums.sum_by_group(discordant)
    absolute_deviation = np.abs(r - s)
    # The continuity correction is half of one person's weight, which is 1 for unweighted rows.
    continuity_correction = (
        divide_or_nan(
            stratum_sums.sum_by_group(group_sums.squared_weight.sum(axis=1)), stratum_sums.sum_by_group(a + b)
        )
        / 2
    )
    absolute_deviation = np.where(
        absolute_deviation >= continuity_correction,
        absolute_deviation - continuity_correction,
        absolute_deviation,
    )
    statistic = divide_or_nan(absolute_deviation**2, variance)

    p, q = divide_or_nan(a + d, total), divide_or_nan(b + c, total)
    log_variance = (
        divide_or_nan(stratum_sums.sum_by_group(p * concordant), 2 * r**2)
        + divide_or_nan(stratum_sums.sum_by_group(p * discordant + q * concordant), 2 * r * s)
        + divide_or_nan(stratum_sums.sum_by_group(q * discordant), 2 * s**2)
    )
    design_effect = divide_or_nan(
        variance,
        stratum_sums.sum_by_group(variance_factor * (divide_or_nan(1, a + b) + divide_or_nan(1, c + d))),
    )
    with np.errstate(over="ignore"):
        error_factor = np.exp(compute_critical_z(tail) * np.sqrt(log_variance * design_effect))
    odds_ratio = np.where(np.isnan(statistic), np.nan, divide_or_nan(r, s))
    low = np.where(odds_ratio == 0, 0.0, odds_ratio / error_factor)
    return statistic, chdtrc(1, statistic), EstimateArray(odds_ratio, low, odds_ratio * error_factor)


def estimate_stratified_shortfall(stratum_sums: GroupStratumSums, tail: float) -> EstimateArray:
    """Estimate the favorable decisions expected at each stratum's rate, minus those received.

    That is sum w (p_others - p), with w = n n_others / N. The interval sums the variances of those
    differences, with one success and one failure added to each rate (Agresti and Caffo 2000).
    """
    group_sums = stratum_sums.sums
    total_sums = stratum_sums.sum_within_stratum(np.ones(len(stratum_sums.group))).to_arrays()
    rest_sums = CellStatistics.from_arrays(
        {name: np.maximum(total_sums[name] - sums, 0) for name, sums in group_sums.to_arrays().items()}
    )
    group_weight, rest_weight = group_sums.weight.sum(axis=1), rest_sums.weight.sum(axis=1)
    pair_weight = divide_or_nan(group_weight * rest_weight, group_weight + rest_weight)
    shortfall = stratum_sums.sum_by_group(
        pair_weight * (_compute_rate(rest_sums) - _compute_rate(group_sums))
    )
    variance = stratum_sums.sum_by_group(
        pair_weight**2 * (_compute_rate_variance(rest_sums) + _compute_rate_variance(group_sums))
    )
    shortfall[variance == 0] = np.nan  # the group shares no stratum with another
    margin = compute_critical_z(tail) * np.sqrt(variance)
    rows_per_weight = divide_or_nan(
        stratum_sums.sum_by_group(group_sums.count.sum(axis=1)), stratum_sums.sum_by_group(group_weight)
    )
    return EstimateArray(shortfall, shortfall - margin, shortfall + margin).scale_values(rows_per_weight)


def _compute_rate(binomial_sums: CellStatistics) -> FloatArray:
    return divide_or_nan(binomial_sums.weight[:, 1], binomial_sums.weight.sum(axis=1))


def _compute_effective_sample_size(binomial_sums: CellStatistics) -> FloatArray:
    if binomial_sums.are_binomial_counts:
        return np.asarray(binomial_sums.count.sum(axis=1))
    return compute_effective_sample_size(binomial_sums.weight, binomial_sums.squared_weight)


def _compute_rate_variance(binomial_sums: CellStatistics) -> FloatArray:
    effective_sample_size = _compute_effective_sample_size(binomial_sums)
    smoothed_rate = (_compute_rate(binomial_sums) * effective_sample_size + 1) / (effective_sample_size + 2)
    return divide_or_nan(smoothed_rate * (1 - smoothed_rate), effective_sample_size)
