"""Projections of a scorecard's points onto those that are monotone in each constrained feature."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.optimize import isotonic_regression, nnls

from evenhand.dataset.arrays import FloatArray
from evenhand.policy.rules.features import Feature

_MIN_LEVEL_WEIGHT = 1e-12  # a level without training rows takes its neighbor's points


@dataclass(frozen=True)
class MonotoneConstraint:
    """An order on the points from index `start` to `stop`, which exclude the level for missing values.

    `sign` is 1 for increasing, -1 for decreasing, and 0 for whichever fits better.
    """

    start: int
    stop: int
    sign: int

    def resolve_sign(self, points: FloatArray, weights: FloatArray) -> Self:
        """Replace a `sign` of 0 with the one whose isotonic regression is nearer to `points`."""
        if self.sign:
            return self
        values, weights = self._select_levels(points, weights)
        increasing_error, decreasing_error = (
            weights @ (isotonic_regression(values, weights=weights, increasing=flag).x - values) ** 2
            for flag in (True, False)
        )
        return replace(self, sign=1 if increasing_error <= decreasing_error else -1)

    def _select_levels(self, points: FloatArray, weights: FloatArray) -> tuple[FloatArray, FloatArray]:
        return points[self.start : self.stop], weights[self.start : self.stop] + _MIN_LEVEL_WEIGHT

    def pool_violators(self, directions: FloatArray, points: FloatArray, weights: FloatArray) -> FloatArray:
        """Return this feature's rows of `directions`, averaged over each isotonic block of `points`."""
        values, weights = self._select_levels(points, weights)
        fit = isotonic_regression(values, weights=weights, increasing=self.sign > 0)
        weighted_rows: FloatArray = weights[:, None] * directions[self.start : self.stop]
        block_means: FloatArray = np.add.reduceat(weighted_rows, fit.blocks[:-1]) / fit.weights[:, None]
        return np.repeat(block_means, np.diff(fit.blocks), axis=0)


def build_monotone_constraints(
    features: Sequence[Feature], signs: Mapping[str, int]
) -> list[MonotoneConstraint]:
    """Return a constraint for each feature in `signs` that has at least two ordered levels."""
    starts = np.cumsum([0, *(len(feature.points) for feature in features)]).tolist()
    return [
        MonotoneConstraint(start, start + len(feature.points) - 1, signs[feature.name])
        for feature, start in zip(features, starts, strict=False)
        if feature.name in signs and len(feature.points) > 2
    ]


def pool_by_feature(
    directions: FloatArray, points: FloatArray, weights: FloatArray, constraints: Sequence[MonotoneConstraint]
) -> FloatArray:
    """Apply to each column of `directions` the averaging that makes `points` monotone in each feature."""
    pooled = directions.copy()
    for constraint in constraints:
        pooled[constraint.start : constraint.stop] = constraint.pool_violators(directions, points, weights)
    return pooled


def pool_jointly(
    directions: FloatArray,
    points: FloatArray,
    eigenvectors: FloatArray,
    eigenvalues: FloatArray,
    constraints: Sequence[MonotoneConstraint],
) -> FloatArray:
    """Apply to each column of `directions` the linear map that projects `points` onto the monotone cone.

    The projection minimizes (x - points)' H (x - points), where H has the positive `eigenvalues`. With a
    ridge regression's Hessian as H, x is the constrained regression, in which correlated features compensate
    for a flattened one. Its dual is a non-negative least squares problem, with a multiplier for each step.
    """
    steps: FloatArray = np.vstack(
        [item.sign * np.diff(eigenvectors[item.start : item.stop], axis=0) for item in constraints]
    )
    scales = np.sqrt(eigenvalues)
    normals: FloatArray = (steps / scales).T
    whitening: FloatArray = (eigenvectors * scales).T
    multipliers, _ = nnls(normals, -whitening @ points, maxiter=30 * len(steps))
    active_normals: FloatArray = normals[:, multipliers > 0]
    whitened: FloatArray = whitening @ directions
    residuals: FloatArray = whitened - active_normals @ np.linalg.lstsq(active_normals, whitened)[0]
    return np.asarray((eigenvectors / scales) @ residuals)
