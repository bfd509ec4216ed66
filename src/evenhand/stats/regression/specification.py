"""The choice of a flexible design, by tests of lack of fit in a regression on the factors alone."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from evenhand.dataset.arrays import FloatArray, IntArray
from evenhand.stats.regression.design import MAX_LEVELS, Design, FactorTerms, FunctionalForm, Link, Spline
from evenhand.stats.regression.model import RegressionModel, fit_least_squares, fit_logistic
from evenhand.stats.regression.sample import RegressionData, RegressionSample

_MIN_ROWS_PER_TESTED_CODE = 4
# Integers are codes only if their spline fits far worse than chance allows. A link costs few terms, and is
# added on weaker evidence.
_CODE_SIGNIFICANCE_LEVEL, _MIN_CODE_OVERDISPERSION, _LINK_SIGNIFICANCE_LEVEL = 1e-4, 2, 0.01
_LOG_ODDS_GRID: FloatArray = np.linspace(-10, 10, 81)
_LINK_SEGMENT_COUNT = 8
# A factor with at least this many values is a copy of the response if its multiple misses by this fraction
# of the response's variance or less, as after rounding.
_MIN_COPY_VALUE_COUNT, _MAX_COPY_ERROR = 13, 1e-4


class Specification(NamedTuple):
    """A design, and for decisions the coefficients of its terms from which a fit may start."""

    design: Design
    initial: FloatArray | None = None


def choose_specification(data: RegressionData, form: FunctionalForm) -> Specification:
    """Choose the terms of the factors. The groups are not used, so every table gets the same terms.

    In the flexible form, an integer factor becomes categorical if its spline does not fit, as with job codes.
    For decisions, a link is added if the logistic curve does not fit, as under a cutoff with overrides.
    """
    design = Design.from_profiles(data.profiles, form)
    candidates = [index for index, factor in enumerate(design.factors) if _may_contain_codes(factor)]
    if form == "linear" or not (candidates or data.is_binary):
        return Specification(design)
    model = fit_factors(data, design)
    value_sums, link_sums = _sum_residuals(model, candidates)
    if code_names := [
        data.profiles[index].name for index, sums in value_sums.items() if sums.indicates_codes
    ]:
        design = Design.from_profiles(data.profiles, form, code_names)
        if data.is_binary:
            model = fit_factors(data, design)
            link_sums = _sum_residuals(model, [])[1]
    if not data.is_binary:
        return Specification(design)
    if link_sums.test_fit()[1] > _LINK_SIGNIFICANCE_LEVEL:
        return Specification(design, model.factor_coefficients)
    is_occupied = link_sums.counts > 0
    spline = Spline.from_histogram(
        _LOG_ODDS_GRID[is_occupied], link_sums.counts[is_occupied], _LINK_SEGMENT_COUNT
    )
    linked_design = replace(design, link=Link(model.factor_coefficients, spline))
    return Specification(linked_design, np.pad(model.factor_coefficients, (0, len(spline))))


def fit_factors(data: RegressionData, design: Design) -> RegressionModel:
    """Fit the response of all the rows on the factors, without groups."""
    sample = RegressionSample(data, design)
    return fit_logistic(sample) if data.is_binary else fit_least_squares(sample)


def find_proportional_factor(data: RegressionData) -> str | None:
    """Return the name of a factor that is the response in another unit, such as monthly and annual pay."""
    profiles = data.profiles
    candidates = [index for index, item in enumerate(profiles) if len(item.values) >= _MIN_COPY_VALUE_COUNT]
    for batch in data.batches if candidates else ():
        candidates = [index for index in candidates if _is_proportional(batch.numbers[index], batch.response)]
        if not candidates:
            break
    return profiles[candidates[0]].name if candidates else None


def _is_proportional(numbers: FloatArray | None, response: FloatArray) -> bool:
    assert numbers is not None
    is_present = ~np.isnan(numbers)
    if not is_present.any():
        return True
    residual_sums = np.linalg.lstsq(numbers[is_present, None], response[is_present])[1]
    max_residual_sum = _MAX_COPY_ERROR * float(response[is_present].var()) * is_present.sum()
    return bool(numbers[is_present].any() and residual_sums.sum() <= max_residual_sum)


def _may_contain_codes(factor: FactorTerms) -> bool:
    profile = factor.profile
    max_count = min(MAX_LEVELS - len(profile.levels), profile.value_counts.sum() / _MIN_ROWS_PER_TESTED_CODE)
    if factor.spline is None or not len(factor.spline) + 1 < len(profile.values) <= max_count:
        return False
    return profile.is_exact and not profile.is_date and bool((profile.values % 1 == 0).all())


class _ResidualSums:
    """By bin, the rows, the sum of their residuals, and its observed and its expected variance."""

    def __init__(self, bin_count: int) -> None:
        self._sums = np.zeros((4, bin_count))

    @property
    def counts(self) -> FloatArray:
        """The number of rows in each bin."""
        counts: FloatArray = self._sums[0]
        return counts

    @property
    def indicates_codes(self) -> bool:
        """Whether the bins' residuals are much too large for a smooth curve."""
        overdispersion, p_value = self.test_fit()
        return overdispersion > _MIN_CODE_OVERDISPERSION and p_value < _CODE_SIGNIFICANCE_LEVEL

    def add_rows(self, bins: IntArray, terms: FloatArray) -> None:
        """Add `terms`, of shape (4, rows). Rows beyond the last bin are ignored."""
        for sums, values in zip(self._sums, terms, strict=True):
            sums += np.bincount(bins, values, len(sums))[: len(sums)]

    def test_fit(self) -> tuple[float, float]:
        """Return the mean squared z-score of the bins, and the p-value of their sum."""
        variances: FloatArray = self._sums[2:].max(axis=0)
        squared_z_scores: FloatArray = self._sums[1, variances > 0] ** 2 / variances[variances > 0]
        statistic, bin_count = float(squared_z_scores.sum()), max(1, len(squared_z_scores))
        return statistic / bin_count, float(chdtrc(bin_count, statistic))


def _sum_residuals(
    model: RegressionModel, factor_indices: list[int]
) -> tuple[dict[int, _ResidualSums], _ResidualSums]:
    """Sum the residuals by each value of the factors at `factor_indices`, and by the fitted log-odds."""
    profiles = model.sample.data.profiles
    value_sums = {index: _ResidualSums(len(profiles[index].values)) for index in factor_indices}
    link_sums = _ResidualSums(len(_LOG_ODDS_GRID))
    for block in model.sample:
        residuals, variances = (values[:, 0] for values in model.compute_residuals(block))
        sums = block.sums
        observed_variances = sums.squared_weight * residuals**2
        expected_variances = sums.squared_weight * variances * model.is_logistic
        terms = np.array([sums.count, sums.weight * residuals, observed_variances, expected_variances])
        for index, factor_sums in value_sums.items():
            numbers = block.batch.numbers[index]
            assert numbers is not None
            factor_sums.add_rows(np.searchsorted(profiles[index].values, numbers[block.rows]), terms)
        if model.is_logistic:
            log_odds = block.features.multiply(model.factor_coefficients)
            link_sums.add_rows(np.searchsorted(_LOG_ODDS_GRID[:-1], log_odds), terms)
    return value_sums, link_sums
