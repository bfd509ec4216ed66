"""Collecting a public function's arguments into the option classes that several functions share."""

from collections.abc import Callable, Mapping
from functools import cache
from inspect import signature


def build_options[T](option_class: Callable[..., T], arguments: Mapping[str, object]) -> T:
    """Create `option_class` from those of `arguments` that it takes. The others keep their defaults.

    Examples
    --------
    >>> from evenhand.report.result import ReportOptions
    >>> build_options(ReportOptions, {"min_cell": 10, "max_gap": 0.05})
    ReportOptions(title=None, min_cell=10)
    """
    return option_class(
        **{name: arguments[name] for name in _get_parameter_names(option_class) if name in arguments}
    )


@cache
def _get_parameter_names(option_class: Callable[..., object]) -> tuple[str, ...]:
    return tuple(signature(option_class).parameters)
