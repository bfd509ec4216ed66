"""`report_pay_gap` and `plan_raises`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from evenhand.dataset.arrays import IntArray, UserArray, UserFrame
from evenhand.dataset.columns import to_named_columns
from evenhand.dataset.options import DatasetOptions
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.options import build_options
from evenhand.pay.compared_groups import select_comparison, select_reference
from evenhand.pay.gap_report import PayGapReport
from evenhand.pay.gap_result import compute_pay_gap_result
from evenhand.pay.payroll import Payroll
from evenhand.report.result import ReportOptions
from evenhand.stats.estimates import Estimate
from evenhand.stats.validation import validate_choice, validate_number
lazy from evenhand.pay.pay_regression import PayRegression
lazy from evenhand.pay.raise_options import RaiseOptions
lazy from evenhand.pay.raise_plan import RaisePlan
lazy from evenhand.pay.raise_solution import MAX_GROUPS, solve_raises


def report_pay_gap(
    pay: UserArray,
    *,
    sensitive_features: UserArray,
    standard: Literal["uk", "eu"],
    reference: object = None,
    comparison: object = None,
    variable_pay: UserArray = None,
    hours: UserArray = None,
    full_pay: UserArray = None,
    category: UserArray = None,
    adjust: UserArray = None,
    functional_form: Literal["flexible", "linear"] = "flexible",
    confidence: float = 0.95,
    person: UserArray = None,
    data: UserFrame = None,
    unknown: object = None,
    keep_groups: object = None,
    merge: Mapping[str, Mapping[Any, object]] | None = None,
    missing_values: Mapping[str, Sequence[float]] | None = None,
    keep_values: Mapping[str, Sequence[float]] | None = None,
    title: str | None = None,
    min_cell: int = 5,
) -> PayGapReport:
    """Compute the gender pay gap figures that employers report in the UK or the EU.

    Parameters
    ----------
    pay : array-like or column name
        Each employee's gross pay. For the UK, it is the pay period's ordinary pay plus its prorated bonus
        pay. For the EU, it is the basic pay, and the report also gives it with `variable_pay` added.
    sensitive_features : array-like or column name
        Each employee's sex.
    standard : {"uk", "eu"}
        The definitions to apply: those of SI 2017/172, or of Directive (EU) 2023/970.
    reference, comparison : group, optional
        The men and the women. Gaps are fractions of the reference group's pay. The defaults are the groups
        with English labels such as M and Female. Other groups are counted, and are in no figure.
    variable_pay : array-like or column name, optional
        The year's bonus pay (UK), or complementary and variable components (EU). Missing means none.
    hours : array-like or column name, optional
        The hours, or the fraction of full time, by which pay is divided. By default it is not divided.
    full_pay : array-like or column name, optional
        For the UK, false for an employee whose pay was reduced by leave. They count only for bonus pay.
    category : array-like or column name, optional
        Each employee's category of workers. For the EU, a mean gap of 5% or more in one is flagged.
    adjust : array-like, column names, or a dict or frame of several, optional
        Legitimate factors. They add an adjusted gap in `pay`, overall and in each category.
    functional_form : {"flexible", "linear"}, default "flexible"
        Whether a numeric factor may have a curved effect.
    confidence : float, default 0.95
        The level of the adjusted gaps' intervals.
    person : array-like or column name, optional
        An id. One that occurs twice is an error.
    data : pandas, Polars, Arrow, DuckDB or Spark frame, optional
        The frame that contains the columns, which are then given by name.
    unknown, keep_groups : list, optional
        Values to add to, and to remove from, the default nonresponse values such as "Unknown".
    merge : dict, optional
        By column, groups or categories to join under a new name, as in `{"sex": {"F": ["F", "Female"]}}`.
    missing_values, keep_values : dict, optional
        By numeric column, the numbers that mean "missing", and those that look like such codes but are real.
    title : str, optional
        The report's heading.
    min_cell : int, default 5
        HTML reports and workbooks suppress the results of fewer people than this.

    Returns
    -------
    PayGapReport

    See Also
    --------
    plan_raises : Propose raises that reduce an adjusted gap.

    Examples
    --------
    >>> report = report_pay_gap([18, 18, 19, 21], sensitive_features=["F", "F", "M", "M"], standard="uk")
    >>> report.to_dict()["mean_gap"]
    0.1
    """
    arguments = locals()
    report_options = build_options(ReportOptions, arguments)
    validate_choice("standard", standard, ["uk", "eu"])
    validate_choice("functional_form", functional_form, ["flexible", "linear"])
    validate_number("confidence", confidence, 0.5, 0.999999, "from 0.5 to 0.999999, such as 0.95")
    if full_pay is not None and standard != "uk":
        raise InputError(t"{Parameter('full_pay')} applies only to {Parameter('standard', 'uk')}. Omit it.")
    if category is not None and data is None:
        category = to_named_columns(category, "category")
    columns = replace(build_options(DatasetOptions, arguments), control_features=category)
    payroll = Payroll.load(columns, pay, hours, variable_pay, full_pay)
    reference_index = select_reference(payroll, reference)
    groups = reference_index, select_comparison(payroll, reference_index, comparison)
    for group in groups:
        payroll.require_pay(group)
    if adjust is None:
        return PayGapReport(
            compute_pay_gap_result(payroll, groups, standard, None, [], confidence), report_options
        )

    regression = PayRegression.from_payroll(payroll, adjust, functional_form, log=True)

    def adjust_gap(rows: IntArray) -> Estimate | None:
        return regression.select_rows(rows).estimate_gap(*groups, tail=(1 - confidence) / 2)

    factors = [profile.name for profile in regression.profiles]
    result = compute_pay_gap_result(payroll, groups, standard, adjust_gap, factors, confidence)
    return PayGapReport(result, report_options)


def plan_raises(
    pay: UserArray,
    *,
    sensitive_features: UserArray,
    adjust: UserArray,
    reference: object = None,
    target_gap: float | str | None = None,
    budget: float | None = None,
    max_raise: float | None = None,
    strategy: Literal["furthest_below", "least_cost"] = "furthest_below",
    log: bool = True,
    functional_form: Literal["flexible", "linear"] = "flexible",
    hours: UserArray = None,
    person: UserArray = None,
    data: UserFrame = None,
    unknown: object = None,
    keep_groups: object = None,
    bands: Mapping[str, Sequence[float]] | None = None,
    merge: Mapping[str, Mapping[Any, object]] | None = None,
    missing_values: Mapping[str, Sequence[float]] | None = None,
    keep_values: Mapping[str, Sequence[float]] | None = None,
    title: str | None = None,
    min_cell: int = 5,
) -> RaisePlan:
    """Propose raises that bring each group's adjusted pay gap to a target, or as far as a budget allows.

    Nobody's pay falls, and no raise passes the pay that is expected for a member of the reference group.

    Parameters
    ----------
    pay : array-like or column name
        Each employee's pay.
    sensitive_features : array-like or column name
        Each employee's group, under one attribute.
    adjust : array-like, column names, or a dict or frame of several
        The legitimate factors that determine the expected pay.
    reference : group, optional
        The group whose pay the others are raised towards. The default is one labeled as men, such as M.
    target_gap : float or str, optional
        The largest adjusted gap that may remain, as a fraction such as 0.02. Without `log` it is in the units
        of pay, and "2%" is relative to the reference group's mean.
    budget : float, optional
        The largest sum of the raises. Without `target_gap`, the gaps are reduced as far as it allows.
    max_raise : float, optional
        The largest raise, as a fraction of the employee's pay. By default only the expected pay limits it.
    strategy : {"furthest_below", "least_cost"}, default "furthest_below"
        Whether to raise first those who are furthest below their expected pay, or to minimize the cost.
    log : bool, default True
        Whether the regression is of the logarithm of pay, so that gaps are fractions.
    functional_form : {"flexible", "linear"}, default "flexible"
        Whether a numeric factor may have a curved effect.
    hours : array-like or column name, optional
        The hours, or the fraction of full time, by which pay is divided. Raises stay in the units of `pay`.
    person : array-like or column name, optional
        An id. One that occurs twice is an error.
    data : pandas, Polars, Arrow, DuckDB or Spark frame, optional
        The frame that contains the columns, which are then given by name.
    unknown, keep_groups : list, optional
        Values to add to, and to remove from, the default nonresponse values such as "Unknown".
    bands, merge : dict, optional
        By attribute, the edges at which to cut its numbers, and groups to join under a new name.
    missing_values, keep_values : dict, optional
        By numeric column, the numbers that mean "missing", and those that look like such codes but are real.
    title : str, optional
        The report's heading.
    min_cell : int, default 5
        HTML reports and workbooks suppress the results of fewer people than this.

    Returns
    -------
    RaisePlan

    Raises
    ------
    InfeasibleError
        If `target_gap` is not attainable. Its `closest` is the smallest target that is.

    See Also
    --------
    audit : With `kind="amount"` and the same `adjust` and `log`, measure the gap in the new pay.

    Examples
    --------
    >>> staff = {"sensitive_features": ["F", "M", "F", "M"], "adjust": {"job": ["a", "a", "b", "b"]}}
    >>> plan_raises([90, 100, 180, 200], **staff, target_gap=0.05).to_frame()["new_pay"].round(2).to_list()
    [95.0, 100.0, 190.0, 200.0]
    """
    arguments = locals()
    report_options, options = build_options(ReportOptions, arguments), build_options(RaiseOptions, arguments)
    validate_choice("functional_form", functional_form, ["flexible", "linear"])
    payroll = Payroll.load(build_options(DatasetOptions, arguments), pay, hours)
    if (group_count := len(payroll.labels)) > MAX_GROUPS:
        raise InputError(
            t"{Parameter('sensitive_features')} has {group_count:,} groups, and at most {MAX_GROUPS} are "
            t"supported. Combine some with {Parameter('merge')} or {Parameter('bands')}."
        )
    reference_index = select_reference(payroll, reference)
    payroll.require_pay(reference_index)
    regression = PayRegression.from_payroll(payroll, adjust, functional_form, log=log)
    return RaisePlan(solve_raises(payroll, regression, reference_index, options), report_options)
