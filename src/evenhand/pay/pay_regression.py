"""The regression of an adjusted audit, applied to a payroll's rates of pay or to some of its rows."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from evenhand.aggregation.factor_rows import FactorRows, RowBatch
from evenhand.dataset.arrays import FloatArray, IntArray, UserArray
from evenhand.dataset.factors import FactorProfile
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.pay.payroll import Payroll
from evenhand.stats.estimates import Estimate
from evenhand.stats.regression.design import Design, FunctionalForm
from evenhand.stats.regression.inference import Estimand, estimate_sampling_errors
from evenhand.stats.regression.model import RegressionModel, fit_least_squares
from evenhand.stats.regression.sample import GroupAssignment, RegressionData, RegressionSample
from evenhand.stats.regression.specification import choose_specification


@dataclass(frozen=True, eq=False)
class PayRegression:
    """The rows that have a rate of pay, with their factors.

    Attributes
    ----------
    batch : RowBatch
        Its response is the rate of pay. Its cell is the group's index plus 1, or 0 for an unknown group.
    rows : int array
        Each row's index in the payroll, in increasing order.
    """

    batch: RowBatch
    rows: IntArray
    profiles: list[FactorProfile]
    group_count: int
    log: bool
    functional_form: FunctionalForm

    @classmethod
    def from_payroll(
        cls, payroll: Payroll, adjust: UserArray, functional_form: FunctionalForm, *, log: bool
    ) -> Self:
        """Read the factors `adjust` of the rows that count in the figures on pay."""
        factor_rows = FactorRows(payroll.dataset.with_factors(adjust), None, is_decision=False)
        if not factor_rows.factors:
            raise InputError(t"{Parameter('adjust')} is empty. Give the factors that should determine pay.")
        batch, rows = factor_rows.collect()
        batch = replace(batch, response=payroll.to_rates(payroll.pay)[rows], cells=payroll.groups[rows] + 1)
        regression = cls(batch, rows, factor_rows.factors, len(payroll.labels), log, functional_form)
        return (
            regression
            if payroll.has_pay[rows].all()
            else regression.select_rows(np.flatnonzero(payroll.has_pay))
        )

    def select_rows(self, rows: IntArray) -> Self:
        """Keep those of the payroll's `rows` that have a rate, and profile the factors among them alone."""
        indices = np.minimum(np.searchsorted(self.rows, rows), len(self.rows) - 1)
        indices = indices[self.rows[indices] == rows]
        batch = self.batch.select_rows(indices)
        profiles, numbers, levels = zip(
            *map(_restrict_factor, self.profiles, batch.numbers, batch.levels, strict=True), strict=True
        )
        batch = replace(batch, numbers=list(numbers), levels=list(levels))
        return replace(self, batch=batch, rows=self.rows[indices], profiles=list(profiles))

    def choose_design(self, rates: FloatArray | None = None) -> Design:
        """Choose the terms as an audit would, if it were of the payroll's `rates`."""
        batch = self.batch if rates is None else replace(self.batch, response=rates[self.rows])
        return choose_specification(self._build_data(batch), self.functional_form).design

    def fit_model(self, design: Design) -> RegressionModel:
        """Fit the rows of known group."""
        groups = np.arange(-1, self.group_count)[:, None]
        assignment = GroupAssignment(
            self.group_count, groups[:, 0] >= 0, np.maximum(groups, 0), np.ones(groups.shape)
        )
        return fit_least_squares(RegressionSample(self._build_data(self.batch), design, assignment))

    def estimate_gap(self, reference: int, group: int, tail: float) -> Estimate | None:
        """Estimate the fraction by which `group` is paid less, or return None if that is not estimable."""
        assert self.log
        model = self.fit_model(self.choose_design())
        has_residuals = np.count_nonzero(self.batch.cells) > model.is_independent.sum()
        if not (model.is_estimable[group, reference] and has_residuals):
            return None
        (differences,) = estimate_sampling_errors(model, [Estimand.from_coefficients(model)]).differences
        estimates = differences[reference, group : group + 1].compute_estimates(tail)
        return estimates.apply_transform(lambda values: -np.expm1(-values)).to_single_estimate()

    def _build_data(self, batch: RowBatch) -> RegressionData:
        center = float((np.log(batch.response) if self.log else batch.response).mean())
        return RegressionData([batch], self.profiles, log=self.log, center=center)


def _restrict_factor(
    profile: FactorProfile, numbers: FloatArray | None, levels: IntArray | None
) -> tuple[FactorProfile, FloatArray | None, IntArray | None]:
    """Remove from `profile` the values and levels that these rows lack, and renumber the `levels`."""
    if numbers is not None:
        bins = np.searchsorted(profile.values, numbers[~np.isnan(numbers)], side="right") - 1
        occupied_bins, counts = np.unique(np.maximum(bins, 0), return_counts=True)
        profile = replace(profile, values=profile.values[occupied_bins], value_counts=counts.astype(float))
    if levels is not None:
        codes, counts = np.unique(levels[levels >= 0], return_counts=True)
        labels = tuple(profile.levels[code] for code in codes)
        profile = replace(profile, levels=labels, level_counts=counts.astype(float))
        levels = np.where(levels >= 0, np.searchsorted(codes, levels), -1)
    return profile, numbers if len(profile.values) else None, levels if profile.levels else None
