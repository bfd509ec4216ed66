"""Maximum-likelihood estimation of the distribution of true values from report counts.

A distribution p gives the report probabilities q = p @ table. With s the observed proportions, the mean
log-likelihood is sum(s log q), and its gradient is g = table @ (s / q). The EM step is p * g. By concavity
the log-likelihood is within log(max g) of its maximum, which gives the stopping rule.

Every function takes one table per axis of the counts. Columns are randomized independently, so the joint
table is their Kronecker product, which is applied one axis at a time and never formed.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
lazy from scipy.linalg import cholesky, solve_triangular
lazy from scipy.optimize import nnls

from evenhand.dataset.arrays import FloatArray
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.progress import progress

DEFAULT_TOLERANCE = 1e-9
_MAX_NEWTON_CELLS = 1_000  # Newton's method takes few steps, but each is cubic in the cell count
_MAX_NEWTON_STEPS = 200
# The maximum of steps times cells, which bounds the running time on large domains.
_EM_OPERATION_BUDGET = 1e9
_MIN_EM_STEPS, _MAX_EM_STEPS = 100, 20_000
# Moving an estimate by one standard error changes the total log-likelihood by 0.5. EM can plateau
# temporarily, so it continues until the gain is a fifth of that.
_NEGLIGIBLE_GAIN = 0.1
# EM's gain is evaluated at steps 8, 10, 12, 14, 16, 20 and so on.
_FIRST_CHECKPOINT, _CHECKPOINTS_PER_DOUBLING = 8, 4
_PROBABILITY_FLOOR = 1e-100  # replaces 0, which is a fixed point of EM


class MaximumLikelihoodResult(NamedTuple):
    """A distribution, and an upper bound on the optimality gap of its mean log-likelihood."""

    probabilities: FloatArray
    gap: float


class EMIterate(NamedTuple):
    """One EM iterate: a distribution, its optimality gap and its report probabilities."""

    probabilities: FloatArray
    gap: float
    report_probabilities: FloatArray


def apply_kronecker_product(matrices: Sequence[FloatArray], tensor: FloatArray) -> FloatArray:
    """Multiply each axis of `tensor` by its matrix, of shape (the axis's length, its new length)."""
    for matrix in matrices:
        tensor = tensor.reshape(len(matrix), -1).T @ matrix
    return tensor.reshape([matrix.shape[1] for matrix in matrices])


def maximum_likelihood(
    table: FloatArray | Sequence[FloatArray], counts: FloatArray, tolerance: float = DEFAULT_TOLERANCE
) -> MaximumLikelihoodResult:
    """Maximize sum(counts * log(p @ table)) over distributions p.

    Parameters
    ----------
    table : ndarray of shape (true values, reports), or a list with one for each axis of `counts`
        The probability of each report given each true value.
    counts : ndarray
        The frequency of each report, which need not be an integer.
    tolerance : float, default=1e-9
        Stop once the mean log-likelihood of a report is provably within this of its maximum.

    Returns
    -------
    MaximumLikelihoodResult
        `probabilities` has one axis per table. `gap` exceeds `tolerance` only if the iteration limit was
        reached.

    See Also
    --------
    reconstruct : Estimate from raw reports, with confidence intervals.

    Examples
    --------
    >>> table = np.array([[0.75, 0.25], [0.25, 0.75]])
    >>> maximum_likelihood(table, np.array([40, 60])).probabilities.round(3).tolist()
    [0.3, 0.7]
    """
    counts = np.asarray(counts, dtype=float)
    is_one_table = counts.ndim == 1 and np.ndim(table) == 2
    tables = [np.asarray(axis_table, dtype=float) for axis_table in ([table] if is_one_table else table)]
    if counts.shape != (expected_shape := tuple(axis_table.shape[1] for axis_table in tables)):
        raise InputError(
            t"{Parameter('counts')} must have one entry per possible report, with shape {expected_shape}; "
            t"got {counts.shape}."
        )
    if not (counts >= 0).all() or not 0 < counts.sum() < math.inf:
        raise InputError(t"{Parameter('counts')} must be non-negative and finite, with a positive sum.")
    initial_distribution, observed_proportions = _initialize_uniform(tables, counts), counts / counts.sum()
    if _should_use_newton(tables):
        return _maximize_with_newton(tables, observed_proportions, initial_distribution, tolerance)
    max_steps = int(
        np.clip(
            _EM_OPERATION_BUDGET / max(counts.size, initial_distribution.size), _MIN_EM_STEPS, _MAX_EM_STEPS
        )
    )
    for step, iterate in enumerate(
        _track_progress(iter_em_steps(tables, observed_proportions, initial_distribution))
    ):
        if iterate.gap <= tolerance or step == max_steps:
            break
    return MaximumLikelihoodResult(iterate.probabilities, iterate.gap)


def maximize_to_statistical_precision(
    tables: Sequence[FloatArray], counts: FloatArray
) -> tuple[MaximumLikelihoodResult, bool]:
    """Maximize the likelihood to statistical precision, and return whether that converged.

    In a large joint distribution, cells with a negligible expected count keep the optimality gap wide for
    thousands of steps. EM therefore stops when the second half of its steps has a negligible gain that is
    also far below the preceding quarter's. The second condition is needed under strong noise, where useful
    steps have small gains too.
    """
    if _should_use_newton(tables):
        maximum = maximum_likelihood(tables, counts)
        return maximum, maximum.gap <= DEFAULT_TOLERANCE
    initial_distribution, nonzero_indices = _initialize_uniform(tables, counts), np.flatnonzero(counts)
    nonzero_counts, log_likelihoods = counts.take(nonzero_indices), []
    has_converged, next_checkpoint = False, _FIRST_CHECKPOINT
    for step, iterate in enumerate(
        _track_progress(iter_em_steps(tables, counts / counts.sum(), initial_distribution))
    ):
        if step == next_checkpoint:
            next_checkpoint += (1 << (step.bit_length() - 1)) // _CHECKPOINTS_PER_DOUBLING
            log_likelihoods.append(
                nonzero_counts @ np.log(iterate.report_probabilities.take(nonzero_indices))
            )
            # The gains of the last two doublings of the step count.
            gains = np.diff(log_likelihoods[::-_CHECKPOINTS_PER_DOUBLING][:3][::-1])
            has_converged = len(gains) == 2 and abs(gains[1]) <= min(gains[0] / 3, _NEGLIGIBLE_GAIN)
        has_converged = has_converged or iterate.gap <= DEFAULT_TOLERANCE
        if has_converged or step == _MAX_EM_STEPS:
            break
    return MaximumLikelihoodResult(iterate.probabilities, iterate.gap), bool(has_converged)


def _should_use_newton(tables: Sequence[FloatArray]) -> bool:
    return len(tables) == 1 or math.prod(map(len, tables)) <= _MAX_NEWTON_CELLS


def _initialize_uniform(tables: Sequence[FloatArray], counts: FloatArray) -> FloatArray:
    """Return the uniform distribution, under which every possible report has positive probability."""
    shape = tuple(map(len, tables))
    uniform_distribution = np.full(shape, 1 / math.prod(shape))
    if counts[apply_kronecker_product(tables, uniform_distribution) == 0].any():
        raise InputError(
            t"{Parameter('counts')} includes a report that is impossible under every true value. Check the "
            t"scheme."
        )
    return uniform_distribution


def _track_progress(iterates: Iterator[EMIterate]) -> Iterator[EMIterate]:
    with progress("maximizing the likelihood", unit="steps") as progress_task:
        for iterate in iterates:
            yield iterate
            progress_task.done += 1


def _compute_expected_and_gradient(
    tables: Sequence[FloatArray], observed_proportions: FloatArray, p: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the report probabilities q and the gradient g at the distribution `p`."""
    expected = apply_kronecker_product(tables, p)
    np.maximum(expected, _PROBABILITY_FLOOR, out=expected)
    return expected, apply_kronecker_product([table.T for table in tables], observed_proportions / expected)


def iter_em_steps(
    tables: Sequence[FloatArray], observed_proportions: FloatArray, initial_distribution: FloatArray
) -> Iterator[EMIterate]:
    """Yield accelerated EM iterates. Step t is equivalent to about t^2 / 8 plain EM steps.

    Nesterov momentum is applied to log p, and is restarted whenever it opposes the gradient.
    """
    p = previous = initial_distribution
    steps_since_restart = 0
    while True:
        report_probabilities, gradient = _compute_expected_and_gradient(tables, observed_proportions, p)
        yield EMIterate(p, max(0.0, math.log(gradient.max())), report_probabilities)
        # The arrays can have millions of cells, so they are updated in place.
        current = p * gradient
        np.maximum(current, _PROBABILITY_FLOOR, out=current)
        gradient -= 1
        should_restart = np.vdot(gradient, current - previous) < 0
        steps_since_restart = 0 if should_restart else steps_since_restart + 1
        momentum = max(steps_since_restart - 1, 0) / (steps_since_restart + 2)
        p = current / previous
        np.clip(p, 0.1, 10, out=p)
        p **= momentum
        p *= current
        p /= p.sum()
        np.maximum(p, _PROBABILITY_FLOOR, out=p)
        previous = current


def compute_weighted_gram_matrix(tables: Sequence[FloatArray], weights: FloatArray) -> FloatArray:
    """Compute table @ diag(weights) @ table.T for the joint table, with flattened cells."""
    # The longest axis is multiplied directly, since its row products might not fit in memory.
    longest_axis = int(np.argmax([len(table) for table in tables]))
    other_tables = [table for axis, table in enumerate(tables) if axis != longest_axis]
    row_products = [(table[:, None] * table).reshape(-1, table.shape[1]).T for table in other_tables]
    contracted = np.moveaxis(weights, longest_axis, -1)
    for matrix in row_products:
        contracted = contracted.reshape(len(matrix), -1).T @ matrix
    table = tables[longest_axis]
    blocks = np.array([(table * w) @ table.T for w in contracted.reshape(table.shape[1], -1).T])
    blocks = blocks.reshape([len(t) for t in (*other_tables, table) for _ in range(2)])
    # Each table now has two adjacent axes, the longest table last. Move all row axes before the column axes.
    row_axes = list(range(0, 2 * len(other_tables), 2))
    row_axes.insert(longest_axis, 2 * len(other_tables))
    column_axes = [axis + 1 for axis in row_axes]
    cell_count = math.prod(len(table) for table in tables)
    return blocks.transpose([*row_axes, *column_axes]).reshape(cell_count, cell_count)


def _maximize_with_newton(
    tables: Sequence[FloatArray], observed_proportions: FloatArray, p: FloatArray, tolerance: float
) -> MaximumLikelihoodResult:
    """Apply Newton's method to the log-likelihood minus sum(p), whose maximizer over p >= 0 sums to 1."""
    observed_mask = observed_proportions > 0
    for _ in range(_MAX_NEWTON_STEPS):
        # An initial EM step restores the probability of rare reports and normalizes p.
        p = p * _compute_expected_and_gradient(tables, observed_proportions, p)[1]
        expected, gradient = _compute_expected_and_gradient(tables, observed_proportions, p)
        result = MaximumLikelihoodResult(p, max(0.0, math.log(gradient.max())))
        if result.gap <= tolerance:
            break
        hessian = compute_weighted_gram_matrix(tables, observed_proportions / expected**2)
        direction = _solve_nonnegative_newton_step(hessian, gradient.ravel() - 1, p.ravel()).reshape(p.shape)
        relative_change = apply_kronecker_product(tables, direction)[observed_mask] / expected[observed_mask]
        slope = float(np.vdot(gradient - 1, direction))
        step_length = _find_armijo_step_length(
            observed_proportions[observed_mask], relative_change, float(direction.sum()), slope
        )
        p = np.maximum(p + step_length * direction, 0)
    return result


def _find_armijo_step_length(
    observed_proportions: FloatArray, relative_change: FloatArray, added_mass: float, slope: float
) -> float:
    """Halve the step length until the gain is a quarter of its linear prediction (Armijo's rule)."""
    # No report probability may fall by more than 90% in one step.
    step_length = min(1.0, 0.9 / max(-float(relative_change.min()), _PROBABILITY_FLOOR))
    while step_length > 1e-9:
        gain = observed_proportions @ np.log1p(step_length * relative_change)
        if gain >= step_length * (added_mass + slope / 4):
            break
        step_length /= 2
    return step_length


def _solve_nonnegative_newton_step(hessian: FloatArray, gradient: FloatArray, p: FloatArray) -> FloatArray:
    """Return the step that maximizes the quadratic model subject to p >= 0."""
    scale = np.sqrt(np.maximum(hessian.diagonal(), 1e-6))
    # The ridge leaves p unchanged in unidentifiable directions.
    scaled_hessian = hessian / scale / scale[:, None] + 1e-11 * np.eye(len(p))
    unconstrained_step: FloatArray = np.linalg.solve(scaled_hessian, gradient / scale) / scale
    if (p + unconstrained_step >= 0).all():
        return unconstrained_step
    # With H = R'R, the model's maximizer over x >= 0 minimizes |R x - (R p + inv(R') gradient)|.
    cholesky_factor = cholesky(scaled_hessian)
    target = cholesky_factor @ (p * scale) + solve_triangular(cholesky_factor, gradient / scale, trans="T")
    constrained_step: FloatArray = nnls(cholesky_factor, target, maxiter=50 * len(p))[0] / scale - p
    # A small step loses precision by cancellation. One refinement on the free variables restores it.
    free_mask = p + constrained_step > 0
    residual_gradient = gradient / scale - scaled_hessian @ (constrained_step * scale)
    refined_step = constrained_step.copy()
    refined_step[free_mask] += (
        np.linalg.solve(scaled_hessian[np.ix_(free_mask, free_mask)], residual_gradient[free_mask])
        / scale[free_mask]
    )
    return refined_step if (p + refined_step >= 0).all() else constrained_step
