"""Each applicant's qualifications, as a model of the decisions values them."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri

from evenhand.aggregation.factor_rows import BATCH_SIZE, RowBatch
from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.stats.regression.model import RegressionModel, fit_logistic
from evenhand.stats.regression.sample import GroupAssignment, RegressionData, RegressionSample
from evenhand.stats.regression.specification import Specification

# Two different levels, or a level and a number, are as far apart as this many standard deviations.
_LEVEL_DISTANCE = 2.0
# From this correlation of a factor's contribution with its rank, the factor is treated as monotonic. Sampling
# error in a spline would otherwise make some lower credit scores count as better.
_MIN_MONOTONIC_CORRELATION = 0.7
_DECIMALS = 9  # Rounding makes the log-odds of applicants with equal factors equal.


@dataclass(frozen=True)
class FactorScale:
    """One factor's values for each applicant, on the scales on which applicants are compared.

    Attributes
    ----------
    importance : float
        The standard deviation of `contributions`.
    contributions : float array
        The factor's part of the log-odds.
    normal_scores : float array
        The standard normal quantile of a number's midrank, and 0 for a level.
    levels : int array or None
        As in `FactorCodes`.
    direction : int
        1 if higher numbers are better, -1 if lower ones are, and 0 if the factor is not monotonic.
    """

    importance: float
    contributions: FloatArray
    normal_scores: FloatArray
    levels: IntArray | None
    direction: int

    @classmethod
    def from_contributions(
        cls, contributions: FloatArray, numbers: FloatArray | None, levels: IntArray | None
    ) -> FactorScale:
        """Create the scale of a factor with these `numbers` and `levels`."""
        normal_scores, direction = np.zeros(len(contributions)), 0
        if numbers is not None:
            is_number = ~np.isnan(numbers)
            _, indices, counts = np.unique(numbers[is_number], return_inverse=True, return_counts=True)
            midranks: FloatArray = counts.cumsum() - counts / 2
            normal_scores[is_number] = ndtri(midranks / len(indices))[indices]
            covariances = np.cov(normal_scores[is_number], contributions[is_number], ddof=0)
            if covariances[0, 1] ** 2 > _MIN_MONOTONIC_CORRELATION**2 * covariances.diagonal().prod():
                direction = int(np.sign(covariances[0, 1]))
        return cls(float(contributions.std()), contributions, normal_scores, levels, direction)

    def compute_squared_distances(self, rows: IntArray, case: int) -> FloatArray:
        """Compute this factor's part of the squared distance of each of `rows` from the row `case`."""
        differences: FloatArray = self.normal_scores[rows] - self.normal_scores[case]
        if self.levels is not None:
            differences = np.where(self.levels[rows] == self.levels[case], differences, _LEVEL_DISTANCE)
        return (self.importance * differences) ** 2

    def find_better_rows(self, rows: IntArray, case: int) -> BoolArray:
        """Return a mask of the `rows` that are better on this factor than the row `case`."""
        if not self.direction or (self.levels is not None and self.levels[case] >= 0):
            return np.asarray(self.contributions[rows] > self.contributions[case])
        differences: FloatArray = self.normal_scores[rows] - self.normal_scores[case]
        is_better: BoolArray = self.direction * differences > 0
        if self.levels is None:
            return is_better
        return np.where(self.levels[rows] < 0, is_better, self.contributions[rows] > self.contributions[case])


@dataclass(frozen=True)
class Qualifications:
    """Each applicant's `log_odds` of approval as a member of the reference group, and each factor's scale."""

    log_odds: FloatArray
    scales: list[FactorScale]

    @classmethod
    def from_model(cls, model: RegressionModel, batch: RowBatch, reference: int) -> Qualifications:
        """Evaluate `model` for the rows of `batch`."""
        batches = split_batch(batch)
        contributions = np.concatenate([model.compute_contributions(rows) for rows in batches]).round(
            _DECIMALS
        )
        return cls(
            np.concatenate([model.predict(rows, reference) for rows in batches]).round(_DECIMALS),
            [
                FactorScale.from_contributions(np.ascontiguousarray(column), numbers, levels)
                for column, numbers, levels in zip(contributions.T, batch.numbers, batch.levels, strict=True)
            ],
        )


def split_batch(batch: RowBatch) -> list[RowBatch]:
    """Split `batch` into views of at most `BATCH_SIZE` rows."""
    return [batch.select_rows(slice(start, start + BATCH_SIZE)) for start in range(0, len(batch), BATCH_SIZE)]


def fit_approval_model(
    data: RegressionData, specification: Specification, assignment: GroupAssignment
) -> RegressionModel:
    """Fit the decisions on the factors and the groups, so that no factor absorbs a difference in treatment.

    The model has no link: its log-odds must be a sum over the factors, and a link would fit the overrides.
    """
    design, initial = replace(specification.design, link=None), specification.initial
    model = fit_logistic(
        RegressionSample(data, design, assignment),
        initial=None if initial is None else initial[: len(design.terms)],
    )
    if not model.inverse.any():
        raise InputError(t"The model of approval did not converge. Use fewer {Parameter('factors')}.")
    return model
