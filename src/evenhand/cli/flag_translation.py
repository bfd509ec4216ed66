"""Rendering of API parameters as the running command's flags: `--positive` for `pos_label`."""

import shlex
from collections.abc import Collection, Iterable, Mapping

from evenhand.messages import NO_VALUE, Parameter

_PREDICTION_FLAGS = ("--decision", "--score", "--amount", "--class")
# The candidate flags of each parameter whose flag is not its own name with hyphens.
_FLAGS_BY_PARAMETER = {
    "bands": ("--band",),
    "columns": ("--column",),
    "control_features": ("--control",),
    "counts": ("--count",),
    "factors": ("--factor",),
    "features": ("--feature",),
    "group_probabilities": ("--probability",),
    "id_column": ("--id",),
    "ids": ("--id",),
    "keep_groups": ("--keep-group",),
    "keep_values": ("--keep-value",),
    "mechanism": ("--scheme",),
    "members": ("--member",),
    "missing_values": ("--missing-value",),
    "period": ("--time",),
    "pos_label": ("--positive",),
    "resume": ("--state",),
    "sample_weight": ("--weight",),
    "scores": ("--score",),
    "sensitive_features": ("--group",),
    "shares": ("--share", "--attribute"),
    "stages": ("--stage",),
    "votes": ("--score",),
    "weights": ("--model-weights",),
    "y": ("--label",),
    "y_pred": _PREDICTION_FLAGS,
    "y_true": ("--label",),
}
_AUDIT_FLAGS_BY_KIND = {flag.removeprefix("--"): flag for flag in _PREDICTION_FLAGS}
# Flags whose values are identifiers, which the command line spells with hyphens.
_IDENTIFIER_FLAGS = ("--constraints", "--method", "--objective")
# Flags that take a sequence as one comma-separated value. Other flags are repeated.
_COMMA_SEPARATED_FLAGS = ("--classes", "--model-weights")


def format_as_flag(parameter: Parameter, flags: Collection[str], provided_flags: Collection[str] = ()) -> str:
    """Format `parameter` and its value in command-line syntax.

    Parameters
    ----------
    parameter : Parameter
        The API parameter. If the command has no flag for it, it is formatted as its name in words.
    flags : collection of str
        The command's flags.
    provided_flags : collection of str, default=()
        The flags that the user provided, which take precedence if a parameter has several.

    Returns
    -------
    str

    Examples
    --------
    >>> format_as_flag(Parameter("missing_values", {"score": [9999.0]}), ["--missing-value"])
    '--missing-value score=9999'
    """
    name, value = parameter.name, parameter.value
    if name == "kind" and (kind_flag := _AUDIT_FLAGS_BY_KIND.get(str(value), "")) in flags:
        return kind_flag
    candidates = [
        flag for flag in (*_FLAGS_BY_PARAMETER.get(name, ()), "--" + name.replace("_", "-")) if flag in flags
    ]
    if not candidates:
        label = name.replace("_", " ")
        return label if value is NO_VALUE else f"{label} {_format_value(value)}"
    flag = next((flag for flag in candidates if flag in provided_flags), candidates[0])
    if value is NO_VALUE or value is True:
        return flag
    if value is False:
        return flag.replace("--", "--no-", 1)
    if value is None or value == {}:
        return f"{flag} none" if flag in ("--confidence", "--indicators") else f"no {flag}"
    return " ".join(f"{flag} {shlex.quote(argument)}" for argument in _format_arguments(flag, value))


def _format_arguments(flag: str, value: object) -> list[str]:
    """Return one argument for each repetition of `flag` that `value` requires."""
    if isinstance(value, Mapping):
        return [argument for key, item in value.items() for argument in _format_assignments(str(key), item)]
    if flag in _IDENTIFIER_FLAGS:
        return [str(value).replace("_", "-")]
    if isinstance(value, list | tuple) and flag not in _COMMA_SEPARATED_FLAGS:
        return [_format_value(item) for item in value]
    return [_format_value(value)]


def _format_assignments(key: str, value: object) -> Iterable[str]:
    if isinstance(value, Mapping):
        return [f"{key}:{inner_key}={_format_value(item)}" for inner_key, item in value.items()]
    return [f"{key}={_format_value(value)}"]


def _format_value(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(f'"{item}"' if "," in item else item for item in map(_format_value, value))
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
