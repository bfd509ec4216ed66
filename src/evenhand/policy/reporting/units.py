"""The precision with which statistics are reported, given the fraction of outcomes that is imputed."""

from collections.abc import Sequence
from dataclasses import replace

from evenhand.messages import Text
from evenhand.report.charts import Axis, Series
from evenhand.report.quantities import PERCENT, Unit

ACCURACY = replace(PERCENT, digits=2)
# If every imputed outcome were wrong, an accuracy would be off by their fraction. So a decimal is reported
# only while that fraction is of about its size.
_MAX_FRACTION_FOR_TWO_DECIMALS, _MAX_FRACTION_FOR_ONE_DECIMAL = 0.001, 0.01
_MIN_AXIS_STEPS = 3  # of the last reported digit


def get_imputed_unit(unit: Unit, imputed_fraction: float) -> Unit:
    """Return the percentage `unit`, marked as approximate and with fewer decimals if outcomes are imputed."""
    if not imputed_fraction:
        return unit
    digits = (imputed_fraction <= _MAX_FRACTION_FOR_TWO_DECIMALS) + (
        imputed_fraction <= _MAX_FRACTION_FOR_ONE_DECIMAL
    )
    return replace(unit, digits=min(unit.digits, digits), prefix="about ", boundary=None)


def build_objective_axis(label: str, series: Sequence[Series], imputed_fraction: float) -> Axis:
    """Create the axis for `series`. It starts at zero if its ticks would be finer than imputation allows."""
    values = [point.y.value for item in series for point in item.points if point.y.value is not None]
    unit = get_imputed_unit(ACCURACY, imputed_fraction)
    min_range = _MIN_AXIS_STEPS * 10.0**-unit.digits / unit.scale
    is_too_fine = bool(imputed_fraction and values) and max(values) - min(values) < min_range
    return Axis(label, ACCURACY, includes_zero=is_too_fine)


def describe_imputation(statistics: str, imputed_fraction: float) -> Text:
    """Return the warning that the named `statistics` depend on imputed outcomes."""
    error = ", and may be off by many points" if imputed_fraction > _MAX_FRACTION_FOR_ONE_DECIMAL else ""
    return (
        t"Outcomes are estimated from the scores for {PERCENT.format_number(imputed_fraction)} of the "
        t"people, so the figures for {statistics} are estimates{error}."
    )
