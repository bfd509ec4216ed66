"""Fitting by least squares, or by Newton's method for the logistic likelihood."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.special import expit

from evenhand.aggregation.factor_rows import RowBatch
from evenhand.dataset.arrays import BoolArray, FloatArray
from evenhand.stats.regression.sample import Block, RegressionSample
from evenhand.stats.regression.solver import LeastSquaresSolver

# The standard deviation of the normal prior on the log-odds of a category, or on their change along a
# segment. It keeps a separated fit finite, and hardly moves any other.
_PRIOR_SCALE = 10.0
_MAX_ITERATIONS, _MAX_STEP_HALVINGS = 60, 12
_CONVERGED_DECREMENT = 1e-6  # the squared length of Newton's step, in standard errors
_MAX_UNSEPARATED_VARIANCE = 100.0  # of a group's log-odds ratio


@dataclass(frozen=True)
class RegressionModel:
    """A fit of `sample`. Its columns are the groups, and then `sample.design.terms`.

    The largest group's coefficient is 0, as is that of each column that is collinear with earlier ones.

    Attributes
    ----------
    inverse : float array
        The generalized inverse of the information matrix, which includes the priors if `is_penalized`.
    gram_matrix : float array
        The weighted sums of the products of the columns.
    is_independent : bool array
        The columns that are not collinear.
    is_estimable : bool array of shape (groups, groups)
        The pairs of groups whose difference the data determine.
    """

    sample: RegressionSample
    is_logistic: bool
    is_penalized: bool
    coefficients: FloatArray
    inverse: FloatArray
    gram_matrix: FloatArray
    is_independent: BoolArray
    is_estimable: BoolArray

    @property
    def row_weight(self) -> float:
        """The mean weight of a row."""
        return _compute_row_weight(self.sample, self.gram_matrix)

    @property
    def group_coefficients(self) -> FloatArray:
        """The coefficients of the groups."""
        return self.coefficients[: self.sample.group_count]

    @property
    def factor_coefficients(self) -> FloatArray:
        """The coefficients of the design's terms."""
        return self.coefficients[self.sample.group_count :]

    def compute_residuals(self, block: Block) -> tuple[FloatArray, FloatArray]:
        """Return the residual, and the variance function, for each of `block.groups`."""
        predictors = block.compute_predictors(self.coefficients)
        if not self.is_logistic:
            return block.response[:, None] - predictors, np.ones_like(predictors)
        probabilities: FloatArray = expit(predictors)
        return block.response[:, None] - probabilities, probabilities * (1 - probabilities)

    def predict(self, batch: RowBatch, group: int = 0) -> FloatArray:
        """Predict each row's amount, log amount or log-odds, as if it were in `group`."""
        predictors = self.sample.design.build_matrix(batch).multiply(self.factor_coefficients)
        return predictors + float(self.coefficients[group]) + self.sample.data.center

    def compute_contributions(self, batch: RowBatch) -> FloatArray:
        """Split the predictions by factor, without the constant and the link, as rows x factors."""
        design = self.sample.design
        return design.build_matrix(batch).multiply(
            design.factor_indicators * self.factor_coefficients[:, None]
        )

    def compute_influences(self, reference: int) -> FloatArray:
        """Compute the derivative of each group's least squares difference from `reference` in each response.

        The result has a row for each row of known group, in order, and a column for each group.
        """
        directions = self.inverse[:, : self.sample.group_count] - self.inverse[:, [reference]]
        return np.concatenate(
            [block.build_scores(block.sums.weight[:, None]).multiply(directions) for block in self.sample]
        )


class _Objective(NamedTuple):
    """A log-likelihood with its gradient and its negated Hessian."""

    value: float
    score: FloatArray
    information: FloatArray


def fit_least_squares(sample: RegressionSample) -> RegressionModel:
    """Fit the response of `sample` by weighted least squares."""
    coefficients = np.zeros(sample.group_count + len(sample.design.terms))
    _, score, gram_matrix = _evaluate_likelihood(sample, coefficients, is_logistic=False)
    solver, is_estimable = _analyze_columns(gram_matrix, sample.group_count)
    return RegressionModel(
        sample=sample,
        is_logistic=False,
        is_penalized=False,
        coefficients=solver.inverse @ score,
        inverse=solver.inverse,
        gram_matrix=gram_matrix,
        is_independent=solver.is_independent,
        is_estimable=is_estimable,
    )


def fit_logistic(
    sample: RegressionSample, *, is_penalized: bool = True, initial: FloatArray | None = None
) -> RegressionModel:
    """Fit the decisions of `sample`, starting from the coefficients `initial` of the design's terms.

    The priors are normal for the factors, and log-F(1, 1) for the groups (Greenland and Mansournia 2015),
    which keeps a group with no approval significant. Without `is_penalized`, they are used only if the
    maximum likelihood estimate of a group's coefficient does not exist. If neither fit converges, as can
    happen with negative weights, no difference is estimable.
    """
    group_count = sample.group_count
    coefficients = np.zeros(group_count + len(sample.design.terms))
    likelihood = _evaluate_likelihood(sample, coefficients, is_logistic=True)
    gram_matrix = 4 * likelihood.information
    solver, is_estimable = _analyze_columns(gram_matrix, group_count)
    # A prior counts as a fixed number of rows, whatever the scale of the survey weights is.
    row_weight = _compute_row_weight(sample, gram_matrix)
    if initial is not None:
        all_coefficients: FloatArray = np.append(coefficients[:group_count], initial)
        coefficients = solver.inverse @ (gram_matrix @ all_coefficients)  # moves the collinear ones to 0
        likelihood = _evaluate_likelihood(sample, coefficients, is_logistic=True)

    inverse = np.zeros_like(gram_matrix)
    for has_priors in [True] if is_penalized else [False, True]:
        optimizer = _NewtonOptimizer(sample, solver.is_independent, row_weight, has_priors)
        if (solution := optimizer.maximize(coefficients, likelihood)) is None:
            continue
        max_variance = np.diag(solution[1])[:group_count].max() * row_weight
        if has_priors or max_variance < _MAX_UNSEPARATED_VARIANCE:
            coefficients, inverse = solution
            break
    else:
        is_estimable = np.zeros_like(is_estimable)
    return RegressionModel(
        sample=sample,
        is_logistic=True,
        is_penalized=has_priors,
        coefficients=coefficients,
        inverse=inverse,
        gram_matrix=gram_matrix,
        is_independent=solver.is_independent,
        is_estimable=is_estimable,
    )


@dataclass(frozen=True)
class _NewtonOptimizer:
    """Newton's method with step halving, on the `is_independent` columns."""

    sample: RegressionSample
    is_independent: BoolArray
    row_weight: float
    has_priors: bool

    def maximize(
        self, coefficients: FloatArray, likelihood: _Objective
    ) -> tuple[FloatArray, FloatArray] | None:
        """Return the maximum and the inverse information there. `likelihood` is that of `coefficients`."""
        block = np.ix_(self.is_independent, self.is_independent)
        objective = self._add_priors(coefficients, likelihood)
        for _ in range(_MAX_ITERATIONS):
            try:
                factorization = linalg.cho_factor(objective.information[block])
            except linalg.LinAlgError:
                return None
            step = np.zeros_like(coefficients)
            step[self.is_independent] = linalg.cho_solve(factorization, objective.score[self.is_independent])
            if step @ objective.score < _CONVERGED_DECREMENT * self.row_weight:
                inverse = np.zeros_like(objective.information)
                inverse[block] = linalg.cho_solve(factorization, np.eye(len(factorization[0])))
                return coefficients + step, inverse
            for _ in range(_MAX_STEP_HALVINGS):
                candidate: FloatArray = coefficients + step
                likelihood = _evaluate_likelihood(self.sample, candidate, is_logistic=True)
                if (next_objective := self._add_priors(candidate, likelihood)).value >= objective.value:
                    break
                step /= 2
            else:
                return None
            coefficients, objective = candidate, next_objective
        return None

    def _add_priors(self, coefficients: FloatArray, likelihood: _Objective) -> _Objective:
        if not self.has_priors:
            return likelihood
        group_count = self.sample.group_count
        log_odds = coefficients[:group_count]
        probabilities: FloatArray = expit(log_odds)
        precisions = np.full(len(coefficients), _PRIOR_SCALE**-2)
        precisions[: group_count + 1] = 0  # the groups and the intercept
        score: FloatArray = -precisions * coefficients
        group_densities: FloatArray = log_odds / 2 - np.logaddexp(0, log_odds)
        value = float(score @ coefficients) / 2 + float(group_densities.sum())
        score[:group_count], precisions[:group_count] = (
            0.5 - probabilities,
            probabilities * (1 - probabilities),
        )
        return _Objective(
            likelihood.value + self.row_weight * value,
            likelihood.score + self.row_weight * score,
            likelihood.information + np.diag(self.row_weight * precisions),
        )


def _compute_row_weight(sample: RegressionSample, gram_matrix: FloatArray) -> float:
    return float(gram_matrix[sample.group_count, sample.group_count]) / sample.row_count


def _evaluate_likelihood(
    sample: RegressionSample, coefficients: FloatArray, *, is_logistic: bool
) -> _Objective:
    """Sum the objective in one pass. The value of a least squares objective is not needed, and is 0."""
    value, group_count = 0.0, sample.group_count
    score, information = np.zeros(len(coefficients)), np.zeros((len(coefficients), len(coefficients)))
    for block in sample:
        weights: FloatArray = block.memberships * block.sums.weight[:, None]
        means, curvatures = block.compute_predictors(coefficients), weights
        if is_logistic:
            signs: FloatArray = 1 - 2 * block.response[:, None]
            value -= float(np.vdot(weights, np.logaddexp(0, signs * means)))
            means = expit(means)
            curvatures = weights * means * (1 - means)
        residuals: FloatArray = weights * (block.response[:, None] - means)
        score[:group_count] += block.sum_by_group(residuals)
        score[group_count:] += block.features.sum_columns(residuals.sum(axis=1))
        information[:group_count, :group_count] += block.compute_group_products(curvatures)
        information[:group_count, group_count:] += block.features.sum_by_index(
            block.to_sparse_by_group(curvatures)
        )
        information[group_count:, group_count:] += block.features.compute_gram_matrix(curvatures.sum(axis=1))
    information[group_count:, :group_count] = information[:group_count, group_count:].T
    return _Objective(value, score, information)


def _analyze_columns(gram_matrix: FloatArray, group_count: int) -> tuple[LeastSquaresSolver, BoolArray]:
    """Find the collinear columns, and the pairs of groups whose difference is estimable."""
    group_weights: FloatArray = gram_matrix[:group_count, group_count]
    # The groups come last, so that a factor is reported as collinear only with other factors.
    order = np.concatenate(
        [np.arange(group_count, len(gram_matrix)), np.argsort(group_weights, kind="stable")]
    )
    solver = LeastSquaresSolver.from_gram_matrix(gram_matrix, order)
    has_weight: BoolArray = np.outer(group_weights > 0, group_weights > 0)
    return solver, solver.find_estimable_contrasts(np.arange(group_count)) & has_weight
