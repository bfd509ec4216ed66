"""Imputing missing outcomes from the score, for a fit's objective but never for its bounds."""

import math
from statistics import NormalDist

import numpy as np

from evenhand.aggregation.cell_statistics import LIKELY_NEGATIVE, LIKELY_POSITIVE, UNKNOWN, OutcomeClass
from evenhand.dataset.arrays import FloatArray
from evenhand.errors import InfeasibleError, InputError
from evenhand.messages import Parameter
from evenhand.mitigation.options import MitigationOptions
from evenhand.policy.rules.decision_theory import check_probabilities

# Log-odds extrapolate better than ranks to scores without outcomes. So ranks are used only if they improve
# the log-likelihood of the known outcomes by this much.
_MIN_LOG_LIKELIHOOD_IMPROVEMENT = 5.0
_MAX_FIT_POINTS = 20_000
_MAX_NEWTON_STEPS = 50
_MAX_INTERPOLATION_KNOTS = 4096
# Uninformative scores have an AUC this many standard errors below 0.5 in one of 30,000 fits.
_INVERTED_AUC_Z_SCORE = 4.0


def impute_outcomes(
    outcomes: tuple[OutcomeClass, ...], weight_sums: FloatArray, positive_probability: FloatArray
) -> FloatArray:
    """Split the last, unknown class of `weight_sums`, (..., scores, classes), by `positive_probability`."""
    if UNKNOWN not in outcomes:
        return weight_sums
    return np.concatenate(
        [
            weight_sums[..., :-1],
            weight_sums[..., -1:] * np.column_stack([1 - positive_probability, positive_probability]),
        ],
        axis=-1,
    )


def get_imputed_classes(outcomes: tuple[OutcomeClass, ...]) -> tuple[OutcomeClass, ...]:
    """Return the classes along the last axis of the result of `impute_outcomes`."""
    return (*outcomes[:-1], LIKELY_NEGATIVE, LIKELY_POSITIVE) if UNKNOWN in outcomes else outcomes


def estimate_positive_probability(
    score: FloatArray, weight: FloatArray, outcomes: tuple[OutcomeClass, ...], options: MitigationOptions
) -> FloatArray:
    """Validate the outcomes, and estimate P(positive) at each sorted score. `weight` is scores x classes."""
    min_score, max_score = float(score[0]), float(score[-1])
    are_probabilities = min_score >= -1e-9 and max_score <= 1 + 1e-9
    if outcomes == (UNKNOWN,):
        if options.needs_outcomes:
            raise InputError(
                t"{Parameter('constraints', options.constraints)} needs outcomes. Specify {Parameter('y')}, "
                t"or use 'demographic_parity'."
            )
        if options.selection_rate is not None and not are_probabilities:
            # With the number selected fixed, any linear scale of the score gives the same policy.
            return (score / 2 - min_score / 2) / (max_score / 2 - min_score / 2 or 1)
        check_probabilities(min_score, max_score, "Fitting without outcomes or a fixed selection rate")
        return np.clip(score, 0, 1)

    negatives, positives = weight[:, 0], weight[:, 1]
    validate_both_classes_present(negatives.sum(), positives.sum())
    validate_score_direction(negatives, positives)
    if UNKNOWN not in outcomes:
        return np.zeros(len(score))
    rank_probability, rank_log_likelihood = _fit_platt_scaling(
        _compute_normal_scores(weight.sum(axis=1)), negatives, positives
    )
    if are_probabilities:
        clipped = np.clip(score, 1e-6, 1 - 1e-6)
        logit_probability, logit_log_likelihood = _fit_platt_scaling(
            np.log(clipped / (1 - clipped)), negatives, positives
        )
        return (
            rank_probability
            if rank_log_likelihood > logit_log_likelihood + _MIN_LOG_LIKELIHOOD_IMPROVEMENT
            else logit_probability
        )
    return rank_probability


def validate_both_classes_present(negatives: float, positives: float) -> None:
    """Raise an error unless both outcome classes have positive weight."""
    if not negatives and not positives:
        raise InputError(t"Every outcome is missing. Check the column, or omit {Parameter('y')}.")
    if not negatives or not positives:
        raise InputError(
            t"Every outcome is {'negative' if negatives else 'positive'}, so no policy is better than a "
            t"constant decision. Check {Parameter('y')} and {Parameter('pos_label')}."
        )


def validate_score_direction(negatives: FloatArray, positives: FloatArray) -> None:
    """Raise an error if the AUC is significantly below 0.5, by the Mann-Whitney test."""
    negative_count, positive_count = negatives.sum(), positives.sum()
    auc = float(positives @ (np.cumsum(negatives) - negatives / 2) / (negative_count * positive_count))
    standard_error = math.sqrt((negative_count + positive_count + 1) / (12 * negative_count * positive_count))
    if auc < 0.5 - _INVERTED_AUC_Z_SCORE * standard_error:
        raise InfeasibleError(
            t"The {Parameter('scores')} are inverted: positives have the lower score {1 - auc:.0%} of the "
            t"time. From predict_proba, pass the positive class's column, [:, 1]. Otherwise check "
            t"{Parameter('pos_label')}, or negate the scores."
        )


def _compute_normal_scores(weight: FloatArray) -> FloatArray:
    """Return the normal quantile of each score's weighted rank."""
    rank = np.clip((np.cumsum(weight) - weight / 2) / weight.sum(), 1e-9, 1 - 1e-9)
    knots = np.unique(rank[np.linspace(0, len(rank) - 1, _MAX_INTERPOLATION_KNOTS).astype(np.intp)])
    return np.asarray(np.interp(rank, knots, list(map(NormalDist().inv_cdf, knots.tolist()))))


def _fit_platt_scaling(
    x: FloatArray, negatives: FloatArray, positives: FloatArray
) -> tuple[FloatArray, float]:
    """Fit 1 / (1 + exp(-a - b x)) (Platt scaling), and return the probabilities and the log-posterior.

    A standard normal prior around a = 0 and b = 1 regularizes few or separable outcomes.
    """
    # Adjacent scores are pooled, which suffices to fit two coefficients.
    starts = np.arange(0, len(x), len(x) // _MAX_FIT_POINTS + 1)
    negatives, positives = np.add.reduceat(negatives, starts), np.add.reduceat(positives, starts)
    bin_means = np.add.reduceat(x, starts) / np.diff(starts, append=len(x))
    design, prior = np.column_stack([np.ones(len(starts)), bin_means]), np.array([0.0, 1.0])

    def compute_log_posterior(coefficients: FloatArray) -> float:
        log_odds = design @ coefficients
        log_loss = positives @ np.logaddexp(0, -log_odds) + negatives @ np.logaddexp(0, log_odds)
        return float(-log_loss - np.sum((coefficients - prior) ** 2) / 2)

    def predict_probabilities(coefficients: FloatArray, inputs: FloatArray = bin_means) -> FloatArray:
        return np.asarray(np.exp(-np.logaddexp(0, -coefficients[0] - coefficients[1] * inputs)))

    coefficients = prior
    for _ in range(_MAX_NEWTON_STEPS):
        probability, labeled_weight = predict_probabilities(coefficients), negatives + positives
        gradient = design.T @ (positives - labeled_weight * probability) - (coefficients - prior)
        hessian = (design.T * labeled_weight * probability * (1 - probability)) @ design + np.eye(2)
        step, previous_log_posterior = np.linalg.solve(hessian, gradient), compute_log_posterior(coefficients)
        while (
            compute_log_posterior(coefficients + step) < previous_log_posterior and np.abs(step).max() > 1e-9
        ):
            step /= 2
        coefficients = coefficients + step
        if np.abs(step).max() < 1e-8:
            break
    return predict_probabilities(coefficients, x), compute_log_posterior(coefficients)
