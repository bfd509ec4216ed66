"""From a payroll and its regression to each employee's raise."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray
from evenhand.errors import InfeasibleError, InputError
from evenhand.messages import Parameter
from evenhand.pay.allocation import AllocationProblem
from evenhand.pay.gaps import GroupPair
from evenhand.pay.pay_regression import PayRegression
from evenhand.pay.payroll import Payroll, reject_rows
from evenhand.pay.raise_options import RaiseOptions
from evenhand.pay.raise_result import CurvePoint, GroupGaps, GroupRaises, RaiseSummary
from evenhand.pay.row_counts import RowCounts
from evenhand.stats.estimates import to_optional_floats
from evenhand.stats.group_sizes import is_undersized
from evenhand.stats.regression.design import Design

MAX_GROUPS = 50
_CURVE_POINT_COUNT = 11
_MAX_PLAUSIBLE_PAY_MULTIPLE = 5
_MIN_RELATIVE_VALUE = 1e-9  # Smaller shortfalls and influences are rounding errors.


@dataclass(frozen=True, eq=False)
class RaiseSolution:
    """A regression's gaps, and the raises that reduce them.

    Attributes
    ----------
    is_targeted : bool array of shape (groups,)
    gaps : float array of shape (groups,)
        On the regression's scale, and NaN where not estimable.
    influence : float array of shape (groups, candidates)
    expected_pay : float array of shape (rows,)
        NaN for the rows outside the regression.
    candidates : int array
        The rows of the employees in `problem`.
    """

    payroll: Payroll
    options: RaiseOptions
    reference: int
    factors: list[str]
    is_targeted: BoolArray
    gaps: FloatArray
    influence: FloatArray
    expected_pay: FloatArray
    candidates: IntArray
    problem: AllocationProblem

    @classmethod
    def from_design(
        cls,
        payroll: Payroll,
        regression: PayRegression,
        design: Design,
        reference: int,
        options: RaiseOptions,
    ) -> Self:
        """Fit `design`, and find the employees whose raise would reduce their group's gap."""
        model, is_targeted = regression.fit_model(design), _select_targeted_groups(payroll, reference)
        is_estimable = model.is_estimable[reference]
        for group in np.flatnonzero(is_targeted & ~is_estimable):
            raise InputError(
                t"The gap of {payroll.labels[group]!r} is not estimable, because the factors determine "
                t"who is in that group. Use fewer or coarser factors in "
                t"{Parameter('adjust')}."
            )
        coefficients = model.group_coefficients
        gaps = np.where(is_estimable, coefficients[reference] - coefficients, np.nan)

        is_known = regression.batch.cells > 0
        rows, predictions = regression.rows[is_known], model.predict(regression.batch, reference)[is_known]
        groups, pay, hours = payroll.groups[rows], payroll.pay[rows], payroll.hours[rows]
        expected_pay = np.full(len(payroll), np.nan)
        expected_pay[rows] = hours * (np.exp(predictions) if options.log else predictions)
        relative_shortfalls: FloatArray = expected_pay[rows] / pay - 1
        influences = model.compute_influences(reference)
        member_influences = influences[np.arange(len(rows)), groups]
        is_candidate = is_targeted[groups] & (relative_shortfalls > _MIN_RELATIVE_VALUE)
        is_candidate &= member_influences > _MIN_RELATIVE_VALUE * member_influences.max()

        def to_changes(fractions: FloatArray) -> FloatArray:
            return np.log1p(fractions) if options.log else fractions * (pay / hours)[is_candidate]

        fractions, influence = relative_shortfalls[is_candidate], influences[is_candidate].T
        problem = AllocationProblem(
            gaps[is_targeted],
            influence[is_targeted],
            np.searchsorted(np.flatnonzero(is_targeted), groups[is_candidate]),
            to_changes(fractions),
            to_changes(fractions if options.max_raise is None else np.minimum(fractions, options.max_raise)),
            (pay if options.log else hours)[is_candidate],
            options.log,
            options.strategy,
        )
        factors, candidates = [profile.name for profile in regression.profiles], rows[is_candidate]
        return cls(
            payroll,
            options,
            reference,
            factors,
            is_targeted,
            gaps,
            influence,
            expected_pay,
            candidates,
            problem,
        )

    @cached_property
    def target_gap(self) -> float | None:
        """The requested gap, as a number."""
        rates = self.payroll.to_rates(self.payroll.pay)
        return self.options.resolve_target(float(np.nanmean(rates[self.payroll.groups == self.reference])))

    @cached_property
    def changes(self) -> FloatArray:
        """Each candidate's change. Reading it raises an `InfeasibleError` if the target is not attainable."""
        problem, options = self.problem, self.options
        budget = np.inf if options.budget is None else options.budget
        if self.target_gap is None:
            target = problem.find_closest_target(budget, is_relaxed=True)
        else:
            target = options.to_model_scale(self.target_gap)
        changes = problem.solve_for_target(target, is_relaxed=self.target_gap is None)
        cost = np.inf if changes is None else problem.compute_costs(changes).sum()
        if changes is not None and cost <= budget:
            return changes
        closest = options.to_reported_gap(problem.find_closest_target(budget))
        cause = t"that costs {cost:,.2f}, which exceeds {Parameter('budget', options.budget)}"
        if changes is None:
            cap = (
                "" if options.max_raise is None else t" or exceed {Parameter('max_raise', options.max_raise)}"
            )
            cause = t"no raise may pass an employee's expected pay{cap}"
        rounded_up = float(np.ceil(closest * 1e4) / 1e4)
        raise InfeasibleError(
            t"{Parameter('target_gap', options.target_gap)} is not attainable: {cause}. The closest "
            t"attainable target is {Parameter('target_gap', rounded_up)}.",
            closest,
        )

    @cached_property
    def raise_amounts(self) -> FloatArray:
        """Each row's raise, in the units of its pay."""
        amounts = np.zeros(len(self.payroll))
        amounts[self.candidates] = self.problem.compute_costs(self.changes)
        return amounts

    @cached_property
    def new_pay(self) -> FloatArray:
        """Each row's pay after its raise. Rounding errors never carry it past the expected pay."""
        pay = self.payroll.pay
        return np.minimum(pay + self.raise_amounts, np.fmax(pay, self.expected_pay))

    def compute_curve(self) -> list[CurvePoint]:
        """Compute the cost of evenly spaced targets, from the present gap to the smallest attainable one."""
        problem, points = self.problem, []
        start = float(problem.gaps.max())
        targets = np.linspace(start, min(max(problem.attainable_gaps.max(), 0), start), _CURVE_POINT_COUNT)
        for target in dict.fromkeys(targets.tolist()):
            if (changes := problem.solve_for_target(target)) is not None:
                cost, count = float(problem.compute_costs(changes).sum()), int(np.count_nonzero(changes))
                points.append(CurvePoint(self.options.to_reported_gap(target), cost, count))
        return points

    def summarize_plan(self) -> RaiseSummary:
        """Compute the totals, and each group's gaps before and after."""
        payroll, options, amounts = self.payroll, self.options, self.raise_amounts
        reductions: FloatArray = self.influence @ self.changes
        gaps_by_stage = self.gaps, self.gaps - reductions
        rates_by_stage = payroll.to_rates(payroll.pay), payroll.to_rates(self.new_pay)
        reference_rows = np.flatnonzero(payroll.groups == self.reference)
        groups, uniform_cost = {}, 0.0
        for group, label in enumerate(payroll.labels):
            if group == self.reference:
                continue
            rows = np.flatnonzero(payroll.has_pay & (payroll.groups == group))
            pair, stages = GroupPair({payroll.labels[self.reference]: reference_rows, label: rows}), []
            for gaps, rates in zip(gaps_by_stage, rates_by_stage, strict=True):
                gap, unadjusted = to_optional_floats(gaps)[group], pair.compute_gaps(rates)
                adjusted_gap = None if gap is None else options.to_reported_gap(gap)
                stages.append(GroupGaps(adjusted_gap, unadjusted.mean_gap, unadjusted.median_gap))
            count, cost = int(np.count_nonzero(amounts[rows])), float(amounts[rows].sum())
            groups[label] = GroupRaises(len(rows), bool(self.is_targeted[group]), count, cost, *stages)
            if count:
                unit_cost = np.expm1(reductions[group]) if options.log else reductions[group]
                uniform_cost += float(unit_cost * (payroll.pay if options.log else payroll.hours)[rows].sum())
        gap_before, gap_after = (
            options.to_reported_gap(gaps[self.is_targeted].max()) for gaps in gaps_by_stage
        )
        return RaiseSummary(
            reference=payroll.labels[self.reference],
            factors=self.factors,
            log=bool(options.log),
            strategy=options.strategy,
            target_gap=self.target_gap,
            budget=None if options.budget is None else float(options.budget),
            max_raise=None if options.max_raise is None else float(options.max_raise),
            gap_before=gap_before,
            gap_after=gap_after,
            raise_count=int(np.count_nonzero(amounts)),
            cost=float(amounts.sum()),
            uniform_cost=uniform_cost,
            total_pay=float(np.nansum(payroll.pay)),
            groups=groups,
            employees=RowCounts.from_payroll(payroll),
        )


def solve_raises(
    payroll: Payroll, regression: PayRegression, reference: int, options: RaiseOptions
) -> RaiseSolution:
    """Plan the raises under the design that an audit of the new pay will choose.

    A flexible design depends on the response, so raises can change it. The plan is then repeated once.
    """
    design = regression.choose_design()
    for _ in range(2):
        solution = RaiseSolution.from_design(payroll, regression, design, reference, options)
        reject_rows(
            payroll.dataset,
            solution.new_pay > _MAX_PLAUSIBLE_PAY_MULTIPLE * payroll.pay,
            t"the plan would multiply {Parameter('pay')} by more than {_MAX_PLAUSIBLE_PAY_MULTIPLE}",
            t"Check that all pay is for the same period, add {Parameter('hours')}, or set "
            t"{Parameter('max_raise')}.",
        )
        previous_design, design = design, regression.choose_design(payroll.to_rates(solution.new_pay))
        if design.terms == previous_design.terms:
            return solution
    raise InputError(
        t"The raises change whether an integer factor in {Parameter('adjust')} is read as a number or as "
        t"categories. Convert codes to text, or set {Parameter('functional_form', 'linear')}."
    )


def _select_targeted_groups(payroll: Payroll, reference: int) -> BoolArray:
    """Return the other groups that have pay, without the undersized ones unless all are."""
    sizes = payroll.count_by_group(payroll.has_pay).astype(float)
    is_other: BoolArray = (np.arange(len(sizes)) != reference) & (sizes > 0)
    if not is_other.any():
        raise InputError(
            t"No employee outside the reference group has a valid {Parameter('pay')} and hours, so there is "
            t"no gap. Check for missing values."
        )
    is_large_enough = is_other & ~is_undersized(sizes, int(payroll.has_pay.sum()))
    return is_large_enough if is_large_enough.any() else is_other
