"""Scheme files: one TOML table per column, with the name and arguments of its mechanism."""

import inspect
from collections.abc import Callable, Iterable

from evenhand.dataset.declared_values import validate_declared_values
from evenhand.dataset.randomized_names import validate_distinct_names
from evenhand.errors import InputError, format_values
from evenhand.privacy.mechanisms.accounting import format_privacy_guarantee
from evenhand.privacy.mechanisms.mechanism import (
    MISSING_VALUE,
    Mechanism,
    RandomizedResponse,
    compute_composed_epsilon,
    validate_finite,
    validate_positive,
)
from evenhand.privacy.mechanisms.noise import GaussianNoise, LaplaceNoise, UniformNoise
from evenhand.privacy.mechanisms.subsets import SubsetResponse
from evenhand.privacy.settings import Settings, validate_setting_keys

# At epsilon 5, an observer who must choose between two values is right 99.3% of the time.
MAX_EPSILON_PER_COLUMN = 5
MAX_EPSILON_PER_RECORD = 10
_MAX_DELTA = 1e-5  # a large delta must not let weak noise satisfy the budget
_ROUNDING_TOLERANCE = 1e-9

_MECHANISM_CLASSES: dict[str, Callable[..., Mechanism]] = {
    "randomized_response": RandomizedResponse,
    "subset_response": SubsetResponse,
    "gaussian": GaussianNoise,
    "laplace": LaplaceNoise,
    "uniform": UniformNoise,
}


def parse_mechanisms(settings: Settings) -> dict[str, Mechanism]:
    """Build each column's mechanism from a parsed file, and enforce the privacy budget."""
    tables = {name: table for name, table in settings.items() if isinstance(table, dict)}
    validate_setting_keys(settings.keys() - tables.keys(), ["weak_noise"], "outside a column's [table]")
    if not tables:
        raise InputError(
            "The file declares no column. Add a table such as [sex] with mechanism, values and epsilon.",
            parameter="scheme",
        )
    validate_distinct_names(tables)
    mechanisms = {}
    for name, table in tables.items():
        try:
            mechanisms[name] = _parse_mechanism(table)
        except InputError as error:
            raise error.with_prefix(f"[{name}]: ") from None

    budgeted_columns = [name for name, table in tables.items() if table.get("weak_noise") is not True]
    if budgeted_columns and settings.get("weak_noise") is not True:
        for name in budgeted_columns:
            _validate_privacy_budget(f"[{name}]", [mechanisms[name]], MAX_EPSILON_PER_COLUMN)
        _validate_privacy_budget(
            "A whole record", [mechanisms[name] for name in budgeted_columns], MAX_EPSILON_PER_RECORD
        )
    return mechanisms


def _parse_mechanism(table: Settings) -> Mechanism:
    mechanism_class = _MECHANISM_CLASSES.get(str(table.get("mechanism")).removesuffix("_noise"))
    if mechanism_class is None:
        raise InputError(
            t"mechanism must be one of {format_values(_MECHANISM_CLASSES)}; got {table.get('mechanism')!r}.",
            parameter="mechanism",
        )
    arguments = {key: value for key, value in table.items() if key not in ("mechanism", "weak_noise")}
    parameters = inspect.signature(mechanism_class).parameters
    validate_setting_keys(arguments, list(parameters), f"for {table['mechanism']}")
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in arguments:
            raise InputError(t"The setting {key} is required. Add a line '{key} = ...'.", parameter=key)

    values = arguments["values"]
    values_by_column = values if isinstance(values, dict) else {}
    is_multi_column = any(
        isinstance(column_values, list | dict) for column_values in values_by_column.values()
    )
    if is_multi_column and mechanism_class is not SubsetResponse:
        raise InputError(
            "Only subset_response accepts several columns. Use it, or one table per column.",
            parameter="values",
        )
    arguments["values"] = (
        {name: _parse_values(column_values) for name, column_values in values_by_column.items()}
        if is_multi_column
        else _parse_values(values)
    )
    mechanism = mechanism_class(**arguments)
    for component in (*mechanism.parts.values(), mechanism):
        validate_declared_values(component.values, MISSING_VALUE)
    return mechanism


def _parse_values(values: object) -> object:
    if isinstance(values, list) and any(isinstance(value, list | dict) for value in values):
        raise InputError("values must be a flat list of strings or numbers.", parameter="values")
    return _parse_value_range(values) if isinstance(values, dict) else values


def _parse_value_range(range_settings: Settings) -> Iterable[float]:
    """Generate the values of a range such as { min = 17, max = 90 } lazily, as it may be huge."""
    validate_setting_keys(range_settings, ["min", "max", "step"], "in values")
    start, step = range_settings.get("min"), range_settings.get("step", 1)
    span = validate_finite("max", range_settings.get("max")) - validate_finite("min", start)
    step_count = int(min(span / validate_positive("step", step), 1e9) + _ROUNDING_TOLERANCE)
    assert isinstance(start, int | float) and isinstance(step, int | float)  # Integers must stay integers.
    return (round(start + index * step, 12) for index in range(step_count + 1))


def _validate_privacy_budget(subject: str, mechanisms: list[Mechanism], max_epsilon: float) -> None:
    delta = min(max(mechanism.delta for mechanism in mechanisms), _MAX_DELTA)
    if (epsilon := compute_composed_epsilon(mechanisms, delta)) > max_epsilon + _ROUNDING_TOLERANCE:
        raise InputError(
            t"{subject} has {format_privacy_guarantee(epsilon, delta)}, and an epsilon above {max_epsilon} "
            t"gives little protection. Use stronger noise, or accept that with weak_noise = true on the "
            t"first line of the file.",
            parameter="weak_noise",
        )
