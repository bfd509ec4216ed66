"""Step-Class and Global-Decision: estimates from reports of the class of the true record."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property, reduce

import numpy as np

from evenhand.dataset.arrays import FloatArray, IntArray, UserArray
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter
from evenhand.privacy.classifiers.posterior import Posterior
from evenhand.privacy.classifiers.rules import RuleTable
from evenhand.privacy.mechanisms.scheme import Scheme
from evenhand.privacy.reconstruction.counts import count_report_batches
from evenhand.privacy.reconstruction.distribution import Reconstruction
from evenhand.privacy.reconstruction.goodness_of_fit import validate_report_counts
from evenhand.privacy.reconstruction.smoothing import add_uniform_pseudocount, estimate_regularized_joint

type ReportIndices = Mapping[str, IntArray]  # as returned by `Scheme.encode_reports`
type Batches = Iterable[ReportIndices]  # must support repeated iteration

# A prior over more columns uses more information, but requires a larger sample and more time.
_MAX_PRIOR_DOMAIN_SIZE = 4_096
_MAX_PRIOR_COUNT_CELLS = 1 << 14  # of the counts from which the prior is estimated
_MIN_DEPENDENCE_Z_SCORE = 4.0  # in standard deviations of a chi-square statistic


class FittedRule:
    """A rule on the true values, with the prior that applies it to reports.

    Parameters
    ----------
    scheme : Scheme
        The scheme that randomized the reports.
    rule : RuleTable
        The class of each true record.
    columns : list of str
        The columns that `prior` covers, among them the rule's.
    prior : ndarray
        The distribution of the true records, with one axis for each of `columns`.
    value_estimates : mapping of str to ndarray, optional
        For each of the rule's columns, the estimated value index of each report, to which the rule is
        applied. By default the most probable class is predicted instead.
    """

    def __init__(
        self,
        scheme: Scheme,
        rule: RuleTable,
        columns: list[str],
        prior: FloatArray,
        value_estimates: Mapping[str, IntArray] | None = None,
    ) -> None:
        self.scheme, self.rule, self.columns = scheme, rule, columns
        self.prior, self.value_estimates = prior, value_estimates

    @cached_property
    def _posterior(self) -> Posterior:
        shape = [len(self.scheme[name].values) if name in self.rule.columns else 1 for name in self.columns]
        mechanisms = [self.scheme[name] for name in self.columns]
        return Posterior(mechanisms, self.prior, self.rule.labels.reshape(shape), len(self.rule.classes))

    def predict_probabilities(self, reports: ReportIndices) -> FloatArray:
        """Return the posterior class probabilities, with shape (rows, classes)."""
        return self._posterior([reports[name] for name in self.columns])

    def predict_class_indices(self, reports: ReportIndices) -> IntArray:
        """Return each row's class as an index into `rule.classes`."""
        if self.value_estimates is None:
            class_indices: IntArray = self.predict_probabilities(reports).argmax(axis=1)
            return class_indices
        cell, stride = np.zeros(len(reports[self.columns[0]]), dtype=np.intp), self.rule.labels.size
        for name, size in zip(self.rule.columns, self.rule.labels.shape, strict=True):
            supports_missing_report = len(self.value_estimates[name]) > len(self.scheme[name].reports)
            if not supports_missing_report and reports[name].min(initial=0) < 0:
                raise InputError(
                    t"A report of {name!r} is missing, so there is no nearest record. Remove the row, or "
                    t"use the default method, which supports missing reports.",
                    parameter="decision",
                )
            stride //= size
            cell += (self.value_estimates[name] * stride).take(reports[name])
        return self.rule.labels.take(cell)


def fit_step_class(scheme: Scheme, rule: RuleTable, batches: Batches) -> FittedRule:
    """Reconstruct each column, and map each report r to the value a that maximizes P(a) P(r | a)."""
    marginals, value_estimates = [], {}
    for name, report_counts in _count_reports_by_column(scheme.select_columns(rule.columns), batches).items():
        reconstruction = Reconstruction(
            scheme.select_columns([name]), [np.arange(len(report_counts)) - 1], report_counts
        )
        marginals.append(add_uniform_pseudocount(reconstruction.probabilities, reconstruction.rows))
        value_estimates[name] = (marginals[-1][:, None] * scheme[name].likelihood_with_missing).argmax(axis=0)
    return FittedRule(scheme, rule, rule.columns, reduce(np.multiply.outer, marginals), value_estimates)


def fit_nearest_record(scheme: Scheme, rule: RuleTable) -> FittedRule:
    """Build the paper's Global-Decision. On a product domain, the nearest record is found by column."""
    uniform_prior = np.full(rule.labels.shape, 1 / rule.labels.size)
    return FittedRule(
        scheme,
        rule,
        rule.columns,
        uniform_prior,
        {name: scheme[name].nearest_value_indices for name in rule.columns},
    )


def fit_global_decision(
    scheme: Scheme, rule: RuleTable, batches: Batches, prior: UserArray = None
) -> FittedRule:
    """Build the maximum a posteriori classifier, under `prior` or a prior estimated from the reports."""
    if prior is not None:
        shape = tuple(len(mechanism.values) for mechanism in scheme.values())
        user_prior = np.asarray(prior, dtype=float)
        if user_prior.shape != shape or not (user_prior >= 0).all() or not 0 < user_prior.sum() < math.inf:
            raise InputError(
                t"{Parameter('prior')} must contain a non-negative probability for each record, with shape "
                t"{shape}; got shape {user_prior.shape}."
            )
        return FittedRule(scheme, rule, list(scheme), user_prior / user_prior.sum())
    column_counts = _count_reports_by_column(scheme, batches)
    if empty_columns := [name for name in rule.columns if not column_counts[name][1:].any()]:
        raise InputError(
            t"No row has a report for {format_values(empty_columns)}, which the rule reads.",
            parameter="reports",
        )
    columns = _select_informative_columns(scheme, rule, batches)
    for name in columns:
        validate_report_counts(name, scheme[name], column_counts[name][1:])
    mechanisms = [scheme[name] for name in columns]
    has_missing_reports = [column_counts[name][0] > 0 for name in columns]
    indices = (([reports[name] for name in columns], None) for reports in batches)
    report_counts = count_report_batches(mechanisms, indices, has_missing_reports, _MAX_PRIOR_COUNT_CELLS)
    return FittedRule(scheme, rule, columns, estimate_regularized_joint(mechanisms, report_counts))


def _count_reports_by_column(scheme: Scheme, batches: Batches) -> dict[str, FloatArray]:
    """Return each column's count of missing reports, followed by the count of each report."""
    column_counts = {name: np.zeros(len(mechanism.reports) + 1) for name, mechanism in scheme.items()}
    for reports in batches:
        for name, counts in column_counts.items():
            counts += np.bincount(reports[name] + 1, minlength=len(counts))
    return column_counts


def _select_informative_columns(scheme: Scheme, rule: RuleTable, batches: Batches) -> list[str]:
    """Return the rule's columns, plus those most dependent on them that fit in the prior."""
    if math.prod(len(mechanism.values) for mechanism in scheme.values()) <= _MAX_PRIOR_DOMAIN_SIZE:
        return list(scheme)
    # Map each report to its nearest value, with one extra level for missing reports.
    nearest = {
        name: np.append(m.nearest_value_indices, len(m.values)).astype(np.int32) for name, m in scheme.items()
    }
    sizes = {name: len(mechanism.values) + 1 for name, mechanism in scheme.items()}
    candidate_columns = [name for name in scheme if name not in rule.columns]
    contingency_tables = {
        (name, rule_column): np.zeros((sizes[name], sizes[rule_column]))
        for name in candidate_columns
        for rule_column in rule.columns
    }
    for reports in batches:
        value_indices = {name: nearest[name][reports[name]] for name in scheme}
        for (name, rule_column), observed in contingency_tables.items():
            observed += np.bincount(
                value_indices[name] * sizes[rule_column] + value_indices[rule_column], minlength=observed.size
            ).reshape(observed.shape)
    dependence_scores = {
        name: max(
            _compute_standardized_chi_square(contingency_tables[name, rule_column])
            for rule_column in rule.columns
        )
        for name in candidate_columns
    }
    selected_columns, domain_size = set(rule.columns), rule.labels.size
    for name in sorted(dependence_scores, key=dependence_scores.__getitem__, reverse=True):
        if (
            dependence_scores[name] > _MIN_DEPENDENCE_Z_SCORE
            and domain_size * len(scheme[name].values) <= _MAX_PRIOR_DOMAIN_SIZE
        ):
            selected_columns.add(name)
            domain_size *= len(scheme[name].values)
    return [name for name in scheme if name in selected_columns]


def _compute_standardized_chi_square(observed: FloatArray) -> float:
    """Return Pearson's chi-square statistic for independence, as a z-score."""
    observed = observed[np.ix_(observed.any(axis=1), observed.any(axis=0))]
    expected = np.outer(observed.sum(axis=1), observed.sum(axis=0) / observed.sum())
    degrees_of_freedom = max(1, (len(observed) - 1) * (observed.shape[1] - 1))
    chi_square = ((observed - expected) ** 2 / expected).sum()
    return float((chi_square - degrees_of_freedom) / math.sqrt(2 * degrees_of_freedom))
