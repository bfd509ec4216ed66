"""The registry of mitigation methods. Each is imported on demand, since some need SciPy's solvers."""

from collections.abc import Collection
from importlib import import_module

from evenhand.errors import InputError
from evenhand.messages import Parameter, join_series
from evenhand.mitigation.method_spec import MethodSpec
from evenhand.stats.validation import validate_choice

# Each of these modules defines a `METHOD`.
METHOD_MODULES = {
    "thresholds": "evenhand.mitigation.thresholds.fitting",
    "reject_option": "evenhand.mitigation.reject_option",
    "ensemble": "evenhand.mitigation.ensemble",
    "scorecard": "evenhand.mitigation.scorecard.fitting",
    "offsets": "evenhand.mitigation.offsets.fitting",
    "quantiles": "evenhand.mitigation.quantiles.fitting",
}


def load_method(name: str, provided_options: Collection[str] = ()) -> MethodSpec:
    """Import the method `name`, and validate that it supports all of `provided_options`."""
    validate_choice("method", name, list(METHOD_MODULES))
    method: MethodSpec = import_module(METHOD_MODULES[name]).METHOD
    for option in provided_options:
        if option not in method.supported_options:
            alternatives = [
                repr(key) for key in METHOD_MODULES if option in load_method(key).supported_options
            ]
            raise InputError(
                t"{Parameter(option)} is not supported by the method {name!r}. Omit it, or set "
                t"{Parameter('method')} to {join_series(alternatives, conjunction='or')}."
            )
    return method
