"""The description of a regression that an examiner checks: its factors, its coefficients and its fit."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from msgspec import UNSET
from scipy.special import stdtr

from evenhand.auditing.metric_estimator import round_to_integers
from evenhand.auditing.results import Coefficient, FactorSummary, RegressionSummary
from evenhand.auditing.scores.auc import estimate_auc
from evenhand.dataset.arrays import FloatArray, divide_or_nan
from evenhand.stats.estimates import to_optional_floats
from evenhand.stats.group_set import GroupSet
from evenhand.stats.regression.adjustment import AmountAdjustment, DecisionAdjustment
from evenhand.stats.regression.design import Design, FactorTerms
from evenhand.stats.regression.inference import compute_difference_variances
from evenhand.stats.regression.sample import RegressionSample

type Adjustment = AmountAdjustment | DecisionAdjustment


def summarize_factor(factor: FactorTerms, collinear_counts: dict[str, int]) -> FactorSummary:
    """Describe how `factor` enters the regressions."""
    profile = factor.profile
    has_null = None in profile.levels
    missing = round(float(profile.level_counts[-1])) if has_null else 0
    if factor.spline is not None:
        text_levels = [level for level in profile.levels if level is not None]
        return FactorSummary(
            kind="numeric",
            segments=len(factor.spline),
            levels=2 if len(profile.values) == 2 else UNSET,
            text_levels=text_levels or UNSET,
            missing=missing,
            redundant=collinear_counts,
        )
    return FactorSummary(
        kind="categorical",
        baseline=factor.category_labels[int(factor.category_terms.argmin())],
        levels=len(factor.category_terms) - has_null,
        pooled_levels=factor.pooled_count,
        missing=missing,
        redundant=collinear_counts,
    )


def compute_group_standard_errors(adjustment: Adjustment, reference: int) -> FloatArray:
    """Compute the textbook standard error of each group's coefficient minus that of `reference`."""
    group_count = adjustment.model.sample.group_count
    covariance = adjustment.inference.covariance[:group_count, :group_count]
    variances: FloatArray = compute_difference_variances(covariance)[reference]
    return np.where(adjustment.model.is_estimable[reference], np.sqrt(variances), np.nan)


def summarize_regression(
    adjustment: Adjustment,
    groups: GroupSet,
    reference: int,
    group_p_values: Sequence[float | None],
    functional_form: str,
) -> RegressionSummary:
    """List the coefficients against `reference`, with the sample size and the fit."""
    model, sample = adjustment.model, adjustment.model.sample
    differences: FloatArray = model.group_coefficients - model.group_coefficients[reference]
    group_columns = (
        round_to_integers(groups.sample_sizes),
        to_optional_floats(np.where(model.is_estimable[reference], differences, np.nan)),
        to_optional_floats(compute_group_standard_errors(adjustment, reference)),
        group_p_values,
    )
    group_coefficients = [
        Coefficient("group", groups.table_name, name, size, value, standard_error, p_value)
        for name, size, value, standard_error, p_value in zip(groups.names, *group_columns, strict=True)
        if name != groups.names[reference]
    ]
    intercept, *coefficients = _list_term_coefficients(adjustment, reference)
    names: list[str | None] = [*(factor.profile.name for factor in sample.design.factors), None]
    coefficients.sort(key=lambda coefficient: names.index(coefficient.factor))
    (fit,) = to_optional_floats(_compute_fit(adjustment))
    return RegressionSummary(
        model="logistic" if model.is_logistic else "least squares",
        functional_form=functional_form,
        is_penalized=model.is_penalized,
        rows=round(sample.row_count),
        clusters=sample.data.cluster_count or UNSET,
        r_squared=UNSET if model.is_logistic else fit,
        auc=fit if model.is_logistic else UNSET,
        coefficients=[intercept, *group_coefficients, *coefficients],
    )


def _compute_fit(adjustment: Adjustment) -> FloatArray:
    """Compute the AUC or R squared, as an array of one element."""
    if isinstance(adjustment, DecisionAdjustment):
        weights = adjustment.histogram[None]
        return estimate_auc(weights, weights, np.zeros(1)).value
    power_sums = np.zeros(3)
    for block in adjustment.model.sample:
        power_sums += block.sums.weight @ np.vander(block.response, 3, increasing=True)
    total_sum_of_squares: FloatArray = power_sums[2:] - power_sums[1] ** 2 / power_sums[0]
    return 1 - divide_or_nan(adjustment.inference.residual_sum_of_squares, total_sum_of_squares)


def _list_term_coefficients(adjustment: Adjustment, reference: int) -> list[Coefficient]:
    """Convert the terms' coefficients to the factors' units. The intercept is the reference group's."""
    model, group_count = adjustment.model, adjustment.model.sample.group_count
    design, covariance = model.sample.design, adjustment.inference.covariance
    widths = np.array([term.width for term in design.terms])
    values: FloatArray = model.factor_coefficients / widths
    variances: FloatArray = np.diag(covariance)[group_count:] / widths**2
    gradient: FloatArray = np.append(np.arange(group_count) == reference, _evaluate_terms_at_zero(design))
    values[0] = gradient @ model.coefficients + model.sample.data.center
    variances[0] = gradient @ covariance @ gradient
    is_defined = model.is_independent[group_count:] & model.is_estimable[reference, reference]
    values, standard_errors = np.where(is_defined, [values, np.sqrt(np.maximum(variances, 0))], np.nan)
    statistics = divide_or_nan(np.abs(values), standard_errors)
    p_values: FloatArray = 2 * stdtr(adjustment.inference.degrees_of_freedom, -statistics)
    columns = map(to_optional_floats, (values, standard_errors, p_values))
    return [
        Coefficient(term.kind, term.factor, term.label, size, *fields)
        for term, size, *fields in zip(design.terms, _count_people(model.sample), *columns, strict=True)
    ]


def _count_people(sample: RegressionSample) -> list[int]:
    """Count the fitted people in each category, and in each segment apart from its lower end."""
    terms = sample.design.terms
    sizes = np.zeros(len(terms))
    for block in sample:
        sizes += replace(block.features, dense=np.sign(block.features.dense).clip(0)).sum_columns(
            block.sums.sample_size
        )
    for index, (term, next_term) in enumerate(pairwise(terms)):
        if term.kind in ("segment", "link") and next_term[:2] == term[:2]:
            sizes[index] -= sizes[index + 1]  # those people are beyond this segment
    return round_to_integers(sizes)


def _evaluate_terms_at_zero(design: Design) -> FloatArray:
    """Return the columns for every baseline category, with each first segment extended to the number 0."""
    return np.array([1.0, *(-term.origin / term.width for term in design.terms[1:])])
