"""Naive Bayes trained on reports, with reconstructed class-conditional distributions.

log P(class | x) = log P(class) + sum_j weight_j log P(x_j | class) + constant. A feature's *evidence* is its
unweighted term. experiments/privacy_adult.py measures the benefit of the weights.
"""

from collections.abc import Sequence

import numpy as np
lazy from scipy.optimize import nnls

from evenhand.dataset.arrays import FloatArray, IntArray
from evenhand.privacy.mechanisms.mechanism import Mechanism
from evenhand.privacy.reconstruction.counts import ReportCounts, count_reports
from evenhand.privacy.reconstruction.likelihood import maximum_likelihood
from evenhand.privacy.reconstruction.smoothing import (
    add_uniform_pseudocount,
    estimate_regularized_joint,
    has_large_ordinal_domain,
)

# Above this number of classes times values, exact maximum likelihood is slow and overfits.
_MAX_EXACT_MLE_CELLS = 1_000
_CORRELATION_PRIOR_SCALE = 0.3  # an estimate whose standard error is this large is halved
_MIN_EIGENVALUE = 0.05  # a noisy correlation matrix may be indefinite; this bounds the weights
_BATCH_SIZE = 1 << 16


class NaiveBayes:
    """The model, fitted on the report indices of features and labels.

    Attributes
    ----------
    class_prior : ndarray of shape (classes,)
    class_conditionals : list of ndarray of shape (classes, values)
        For each feature, the distribution of its true value in each class.
    weights : ndarray of shape (features,)
        The multiplier of each feature's evidence.
    """

    def __init__(
        self,
        mechanisms: Sequence[Mechanism],
        reports: Sequence[IntArray],
        label_mechanism: Mechanism,
        labels: IntArray,
        *,
        predicts_from_true_values: bool,
        share_evidence: bool,
    ) -> None:
        label_counts = count_reports([label_mechanism], [labels])
        self.class_prior = add_uniform_pseudocount(
            maximum_likelihood(*label_counts).probabilities, len(labels)
        )
        self.class_conditionals = [
            _estimate_class_conditionals(
                label_mechanism, mechanism, count_reports([label_mechanism, mechanism], [labels, index])
            )
            for mechanism, index in zip(mechanisms, reports, strict=True)
        ]
        # The input is a true value or a report. The last column represents a missing report.
        self._log_likelihood_ratios, surrogates, evidence_variances = [], [], []
        for mechanism, conditionals in zip(mechanisms, self.class_conditionals, strict=True):
            input_probabilities = (
                conditionals if predicts_from_true_values else conditionals @ mechanism.likelihood
            )
            log_probabilities = np.log(np.maximum(input_probabilities, 1e-300))
            evidence = log_probabilities - log_probabilities.mean(axis=0)
            self._log_likelihood_ratios.append(
                np.column_stack([evidence, np.zeros(len(input_probabilities))])
            )
            evidence_variances.append(_EvidenceVariance(self.class_prior, input_probabilities, evidence))
            surrogates.append(
                evidence_variances[-1].compute_surrogate(
                    mechanism.likelihood if predicts_from_true_values else None
                )
            )
        self.weights = (
            _fit_feature_weights(evidence_variances, surrogates, reports)
            if share_evidence
            else np.ones(len(evidence_variances))
        )

    def predict_probabilities(self, feature_indices: Sequence[IntArray]) -> FloatArray:
        """Return the class probabilities, with shape (rows, classes)."""
        log_posterior = np.tile(np.log(self.class_prior), (len(feature_indices[0]), 1))
        for weight, evidence, index in zip(
            self.weights, self._log_likelihood_ratios, feature_indices, strict=True
        ):
            log_posterior += (weight * evidence.T).take(index, axis=0)
        posterior: FloatArray = np.exp(log_posterior - log_posterior.max(axis=1, keepdims=True))
        posterior /= posterior.sum(axis=1, keepdims=True)
        return posterior


def _estimate_class_conditionals(
    label_mechanism: Mechanism, mechanism: Mechanism, report_counts: ReportCounts
) -> FloatArray:
    class_count, value_count = len(label_mechanism.values), len(mechanism.values)
    if has_large_ordinal_domain(mechanism) or class_count * value_count > _MAX_EXACT_MLE_CELLS:
        joint = estimate_regularized_joint([label_mechanism, mechanism], report_counts)
    else:
        # Laplace smoothing: one noiseless pseudo-observation of each class and value.
        table = np.hstack([np.kron(*report_counts.tables), np.eye(class_count * value_count)])
        counts = np.append(report_counts.counts, np.ones(class_count * value_count))
        joint = maximum_likelihood(table, counts).probabilities.reshape(class_count, value_count)
    conditionals: FloatArray = joint / joint.sum(axis=1, keepdims=True)
    return conditionals


class _EvidenceVariance:
    """The between-class and within-class variance of one feature's evidence under the model."""

    def __init__(
        self, class_prior: FloatArray, input_probabilities: FloatArray, evidence: FloatArray
    ) -> None:
        self._marginal = class_prior @ input_probabilities
        self._centered_evidence = evidence - (evidence @ self._marginal)[:, None]
        self.between_class_deviations = (
            self._centered_evidence @ input_probabilities.T * np.sqrt(class_prior)
        ).ravel()
        self._total_variance = float((self._centered_evidence**2 @ self._marginal).sum())
        self.within_class_variance = max(
            self._total_variance - float(self.between_class_deviations @ self.between_class_deviations), 1e-12
        )

    def compute_surrogate(self, likelihood: FloatArray | None) -> tuple[FloatArray, float]:
        """Return a surrogate for each report that has the evidence's covariances, and its variance.

        The surrogate is the expected evidence given the report, corrected for attenuation by randomization.
        """
        if likelihood is None:
            return self._centered_evidence, self._total_variance
        report_probabilities = self._marginal @ likelihood
        expected_evidence = (
            (self._centered_evidence * self._marginal) @ likelihood / np.maximum(report_probabilities, 1e-300)
        )
        reliability = max(float((expected_evidence**2 @ report_probabilities).sum()), 1e-24) / max(
            self._total_variance, 1e-12
        )
        return expected_evidence / reliability, self._total_variance / reliability


def _fit_feature_weights(
    evidence_variances: list[_EvidenceVariance],
    surrogates: list[tuple[FloatArray, float]],
    reports: Sequence[IntArray],
) -> FloatArray:
    """Fit Fisher's discriminant to the evidence. Independent features get 1, and duplicates 1/2 each.

    The weights w >= 0 solve S w = v by least squares, where S is the within-class covariance of the evidence
    and v is its diagonal. Each correlation is shrunk according to its sampling variance.
    """
    cross_products, pair_counts = _sum_cross_products([table for table, _ in surrogates], reports)
    between_class_deviations = np.array(
        [evidence_variance.between_class_deviations for evidence_variance in evidence_variances]
    )
    standard_deviations = np.sqrt(
        [evidence_variance.within_class_variance for evidence_variance in evidence_variances]
    )
    covariance_within = cross_products / pair_counts - between_class_deviations @ between_class_deviations.T
    correlation = covariance_within / np.outer(standard_deviations, standard_deviations)

    relative_variances = np.array([variance for _, variance in surrogates]) / standard_deviations**2
    sampling_variance = np.outer(relative_variances, relative_variances) / pair_counts
    correlation /= 1 + sampling_variance / _CORRELATION_PRIOR_SCALE**2
    np.fill_diagonal(correlation, 1)

    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    sqrt_eigenvalues = np.sqrt(np.maximum(eigenvalues, _MIN_EIGENVALUE))
    scaled_weights: FloatArray = nnls(
        sqrt_eigenvalues[:, None] * eigenvectors.T, eigenvectors.T @ standard_deviations / sqrt_eigenvalues
    )[0]
    return np.minimum(scaled_weights / standard_deviations, 1)


def _sum_cross_products(
    tables: list[FloatArray], reports: Sequence[IntArray]
) -> tuple[FloatArray, FloatArray]:
    """Return the sum of surrogate products and the complete row count for each pair of features."""
    tables = [np.column_stack([table, np.zeros(len(table))]) for table in tables]  # a missing report adds 0
    cross_products, pair_counts = np.zeros((2, len(tables), len(tables)))
    for start in range(0, len(reports[0]), _BATCH_SIZE):
        batch = [index[start : start + _BATCH_SIZE] for index in reports]
        stacked = np.array([table[:, index].ravel() for table, index in zip(tables, batch, strict=True)])
        has_report = (np.array(batch) >= 0).astype(float)
        cross_products += stacked @ stacked.T
        pair_counts += has_report @ has_report.T
    return cross_products, np.maximum(pair_counts, 1)
