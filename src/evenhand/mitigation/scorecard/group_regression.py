"""A scorecard's directions: regressions of group membership on the features.

The optimal rule under a limit shifts each score by a weighted sum of the probabilities, given the features,
of counting toward each group's rate. That is the loss of Table II in Kamiran, Karim and Zhang (2012),
averaged over the unobserved group.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from evenhand.dataset.arrays import FloatArray
from evenhand.mitigation.constraint_specs import RateConstraintSpec
from evenhand.mitigation.scorecard.monotonicity import MonotoneConstraint, pool_jointly
from evenhand.mitigation.scorecard.ridge import LevelRegression, PrincipalAxes
from evenhand.mitigation.scorecard.sampling import ScorecardSample

_MAX_DIRECTIONS = 24  # each is a variable of the solver, whose time grows with their square


@dataclass(frozen=True)
class Directions:
    """Patterns of points, of which a scorecard is a linear combination.

    Attributes
    ----------
    points : float array of shape (levels, directions)
    level_counts : list of int
        Each feature's number of levels.
    level_weights : float array
        Each level's proportion of the training rows near the threshold.
    hessian : PrincipalAxes or None
        That of the ridge regressions, including the penalty. None if the table is too wide to compute it.
    """

    points: FloatArray
    level_counts: list[int]
    level_weights: FloatArray
    hessian: PrincipalAxes | None = None

    def center_points(self) -> Self:
        """Make each feature's points average 0, so that an unseen level gets the average."""
        weights = self.level_weights[:, None]
        feature_means = np.add.reduceat(weights * self.points, np.cumsum([0, *self.level_counts[:-1]]))
        centered_points: FloatArray = self.points - np.repeat(feature_means, self.level_counts, axis=0)
        return replace(self, points=np.where(weights > 0, centered_points, 0))

    def pool_levels(self, target_points: FloatArray, constraints: Sequence[MonotoneConstraint]) -> Self:
        """Refit with equal points for the levels that the monotone fit nearest to `target_points` ties."""
        if self.hessian is None or not constraints or not target_points.any():
            return self
        scales = np.sqrt(self.level_weights)
        coefficients = np.linalg.lstsq(scales[:, None] * self.points, scales * target_points)[0]
        points: FloatArray = self.points @ coefficients
        constraints = [constraint.resolve_sign(points, self.level_weights) for constraint in constraints]
        pooled_points = pool_jointly(
            self.points, points, self.hessian.eigenvectors, self.hessian.eigenvalues, constraints
        )
        return replace(self, points=pooled_points).center_points()


def fit_directions(
    sample: ScorecardSample,
    level_counts: list[int],
    specs: list[RateConstraintSpec],
    threshold_distance: FloatArray,
    selected: FloatArray,
) -> Directions:
    """Fit directions whose points each have mean 0 and variance 1 near the threshold.

    `threshold_distance` is each row's signed distance from the threshold. Only the decisions near it change,
    so those rows get the most weight, and the regressions include a linear trend in it. `selected` is the
    weight that the current rule selects, by cell and outcome.
    """
    kernel_weight = 1 / (1 + threshold_distance**2) ** 2
    weight = sample.weight * kernel_weight
    weight *= (
        weight.sum() / (weight * sample.squared_weight_ratio * kernel_weight).sum()
    )  # to sum to the effective sample size
    regression = LevelRegression(sample, level_counts, weight, threshold_distance)
    # A larger group's regression matters more.
    targets = [
        regression.compute_moments(influence * group_proportion**0.5)
        for spec in specs
        for influence, group_proportion in _iter_rate_influences(spec, sample, selected)
    ]
    if not targets:
        return Directions(np.zeros((sum(level_counts), 0)), level_counts, regression.level_proportions)
    axes = regression.compute_principal_axes(np.column_stack([moments for moments, _ in targets]))
    coefficients = np.column_stack([regression.solve_coefficients(axes, *target) for target in targets])

    # The groups' regressions are highly correlated. Their principal components are the directions.
    eigenvalues, eigenvectors = np.linalg.eigh(
        coefficients.T @ (axes.eigenvalues[:, None] * coefficients) / regression.effective_sample_size
    )
    kept_indices = np.flatnonzero(eigenvalues > 1e-4 * eigenvalues.max(initial=0) + 1e-300)[::-1][
        :_MAX_DIRECTIONS
    ]
    points = (
        axes.eigenvectors
        @ coefficients
        @ (eigenvectors[:, kept_indices] / np.sqrt(eigenvalues[kept_indices]))
    )
    hessian = None
    if regression.uses_dense_solver:
        penalty = np.median([regression.select_penalty(axes, *target) for target in targets])
        hessian = replace(axes, eigenvalues=axes.eigenvalues + penalty)
    return Directions(points, level_counts, regression.level_proportions, hessian).center_points()


def _iter_rate_influences(
    spec: RateConstraintSpec, sample: ScorecardSample, selected: FloatArray
) -> Iterator[tuple[FloatArray, float]]:
    """Yield each row's influence on a group's rate minus the overall rate, and the group's proportion."""
    gradients = spec.compute_rate_gradients(
        selected if spec.is_linear else selected + 1e-6 * sample.weight.mean()
    )
    denominators = spec.weight @ spec.rate_coefficients.sum(axis=2).max(axis=0)
    group_proportions = denominators / denominators.sum()
    overall_influence = spec.membership_matrix @ (group_proportions[:, None] * gradients)
    for group, proportion in enumerate(group_proportions):
        cell_influence = np.zeros((sample.cell_count, gradients.shape[1]))
        cell_influence[spec.cells] = (
            np.outer(spec.membership_matrix[:, group], gradients[group]) - overall_influence
        )
        yield np.einsum("ro,ro->r", cell_influence[sample.cell], sample.outcome), float(proportion)
