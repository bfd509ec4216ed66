"""Regularized estimates for large ordinal domains and joint priors, where maximum likelihood overfits."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import islice

import numpy as np

from evenhand.dataset.arrays import FloatArray, IntArray
from evenhand.privacy.mechanisms.mechanism import Mechanism
from evenhand.privacy.mechanisms.noise import AdditiveNoise
from evenhand.privacy.reconstruction.counts import ReportCounts
from evenhand.privacy.reconstruction.likelihood import apply_kronecker_product, iter_em_steps

# Smoothing removes spurious spikes but blurs real ones, which small domains are more likely to have.
# experiments/privacy_adult.py measures the improvement for ages.
MIN_SMOOTHED_DOMAIN_SIZE = 16
_MAX_PENALIZED_DOMAIN_SIZE = 300  # each step of the penalized fit is cubic in the domain size
_FOLD_COUNT = 3  # each cross-validation fold is one more EM run
_MAX_EM_STEPS = 400
_MIN_RELATIVE_IMPROVEMENT = 1e-4  # as a fraction of the total improvement so far
# The validation likelihood is flat near its maximum, so it is evaluated every 10% more steps.
_CHECKPOINT_INTERVAL_DIVISOR = 10
_PENALTY_WEIGHTS = 10 ** np.arange(7, -3, -0.5)  # from nearly log-linear to nearly unpenalized


def has_large_ordinal_domain(mechanism: Mechanism) -> bool:
    """Return whether the column of `mechanism` is smoothed by default."""
    return isinstance(mechanism, AdditiveNoise) and len(mechanism.values) >= MIN_SMOOTHED_DOMAIN_SIZE


def estimate_smoothed_distribution(mechanism: Mechanism, report_counts: ReportCounts) -> FloatArray:
    """Estimate one column's distribution, assuming that adjacent values have similar probabilities."""
    domain_size = len(mechanism.values)
    if not 3 <= domain_size <= _MAX_PENALIZED_DOMAIN_SIZE:
        return _run_em_with_early_stopping(report_counts, np.full(domain_size, 1 / domain_size))
    is_numeric = all(isinstance(value, int | float) for value in mechanism.values)
    order = np.argsort(np.array(mechanism.values)) if is_numeric else np.arange(domain_size)
    return _maximize_penalized_likelihood(report_counts.tables[0], report_counts.counts, order)


def estimate_regularized_joint(mechanisms: Sequence[Mechanism], report_counts: ReportCounts) -> FloatArray:
    """Estimate a joint distribution, shrunk toward independence by cross-validated early stopping.

    Every record has positive probability, so the result can be a prior for new reports.
    """
    marginals = []
    for axis, mechanism in enumerate(mechanisms):
        marginal_counts, domain_size = report_counts.to_marginal([axis]), len(mechanism.values)
        if has_large_ordinal_domain(mechanism):
            marginal = estimate_smoothed_distribution(mechanism, marginal_counts)
        else:
            marginal = _run_em_with_early_stopping(marginal_counts, np.full(domain_size, 1 / domain_size))
        marginals.append(add_uniform_pseudocount(marginal, report_counts.counts.sum()))
    independent_joint = reduce(np.multiply.outer, marginals)
    if len(mechanisms) == 1:
        return independent_joint
    return add_uniform_pseudocount(
        _run_em_with_early_stopping(report_counts, independent_joint), report_counts.counts.sum()
    )


def add_uniform_pseudocount(distribution: FloatArray, sample_size: float) -> FloatArray:
    """Add one observation, distributed uniformly over the domain, to `distribution`."""
    return (sample_size * distribution + 1 / distribution.size) / (sample_size + 1)


def _run_em_with_early_stopping(report_counts: ReportCounts, initial_distribution: FloatArray) -> FloatArray:
    """Run EM from `initial_distribution` for a cross-validated number of steps."""
    tables, counts = report_counts
    step_count = (
        _tune_em_step_count(report_counts, initial_distribution) if counts.sum() >= 10 * _FOLD_COUNT else 1
    )
    iterates = iter_em_steps(tables, counts / counts.sum(), initial_distribution)
    return next(islice(iterates, step_count, None)).probabilities


def _tune_em_step_count(report_counts: ReportCounts, initial_distribution: FloatArray) -> int:
    """Return the number of EM steps that maximizes the validation likelihood."""
    tables, counts = report_counts
    # Splitting the counts, with a fixed seed, keeps the result independent of the order of the rows.
    rng, unassigned, folds = np.random.default_rng(0), counts.astype(np.int64), []
    for remaining_folds in range(_FOLD_COUNT, 0, -1):
        validation_counts = rng.binomial(unassigned, 1 / remaining_folds)
        unassigned = unassigned - validation_counts
        training, nonzero_indices = counts - validation_counts, np.flatnonzero(validation_counts)
        folds.append(
            (
                nonzero_indices,
                validation_counts.take(nonzero_indices),
                iter_em_steps(tables, training / training.sum(), initial_distribution),
            )
        )

    sample_size = counts.sum()
    uniform_report_probabilities = apply_kronecker_product(
        tables, np.full(initial_distribution.shape, 1 / initial_distribution.size)
    )
    log_likelihoods: dict[int, float] = {}
    last_improvement_step = next_checkpoint = 0
    for step, fold_iterates in enumerate(zip(*(iterates for _, _, iterates in folds), strict=True)):
        if step == next_checkpoint:
            next_checkpoint += 1 + step // _CHECKPOINT_INTERVAL_DIVISOR
            # These probabilities are proportional to those of `add_uniform_pseudocount`.
            log_likelihoods[step] = sum(
                validation_counts
                @ np.log(
                    sample_size * iterate.report_probabilities.take(nonzero_indices)
                    + uniform_report_probabilities.take(nonzero_indices)
                )
                for (nonzero_indices, validation_counts, _), iterate in zip(folds, fold_iterates, strict=True)
            )
            total_improvement = log_likelihoods[last_improvement_step] - log_likelihoods[0]
            if (
                log_likelihoods[step] - log_likelihoods[last_improvement_step]
                > _MIN_RELATIVE_IMPROVEMENT * total_improvement
            ):
                last_improvement_step = step
        # Continue well beyond the best step so far.
        if next_checkpoint >= min(_MAX_EM_STEPS, 2 * last_improvement_step + 20):
            break
    return max(log_likelihoods, key=log_likelihoods.__getitem__)


def _maximize_penalized_likelihood(table: FloatArray, counts: FloatArray, order: IntArray) -> FloatArray:
    """Maximize sum(counts log(p @ table)) - n sum(p) - weight |D log p|^2 / 2, for second differences D.

    The second term makes p sum to 1. Each maximum is found by Fisher scoring, from that of the last weight.
    The selected weight has the highest marginal likelihood, whose log is by Laplace's approximation the
    maximum plus ((k - 2) log(weight) - log det(information)) / 2, for k values.
    """
    domain_size, sample_size = len(table), counts.sum()
    second_differences = np.diff(np.eye(domain_size)[order], 2, axis=0)
    penalty_matrix = second_differences.T @ second_differences
    ridge = 1e-3 * np.eye(domain_size)  # regularizes values with zero probability
    log_probabilities, candidates = np.full(domain_size, -math.log(domain_size)), []

    def evaluate_objective(log_probabilities: FloatArray, penalty_weight: float) -> float:
        p = np.exp(log_probabilities)
        log_likelihood = counts @ np.log(p @ table + 1e-300) - sample_size * p.sum()
        return float(
            log_likelihood - penalty_weight * np.square(second_differences @ log_probabilities).sum() / 2
        )

    for penalty_weight in _PENALTY_WEIGHTS:
        for _ in range(50):
            p = np.exp(log_probabilities)
            expected, joint = p @ table + 1e-300, table * p[:, None]
            gradient = (
                joint @ (counts / expected)
                - sample_size * p
                - penalty_weight * penalty_matrix @ log_probabilities
            )
            information = sample_size * (joint / expected) @ joint.T + penalty_weight * penalty_matrix + ridge
            direction = np.linalg.solve(information, gradient)
            current_objective = evaluate_objective(log_probabilities, penalty_weight)
            if gradient @ direction < 1e-3:  # twice the remaining improvement
                break
            # limits the change of each log-probability to 2
            step_length = 2 / max(2, np.abs(direction).max())
            while (
                step_length > 1e-6
                and evaluate_objective(log_probabilities + step_length * direction, penalty_weight)
                < current_objective
            ):
                step_length /= 2
            log_probabilities = log_probabilities + step_length * direction
        log_determinant = np.linalg.slogdet(information)[1]
        log_marginal_likelihood = (
            current_objective + ((domain_size - 2) * math.log(penalty_weight) - log_determinant) / 2
        )
        candidates.append((log_marginal_likelihood, p / p.sum()))
    best_distribution: FloatArray = max(candidates, key=lambda candidate: candidate[0])[1]
    return best_distribution
