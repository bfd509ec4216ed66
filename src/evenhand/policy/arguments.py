"""Match the arguments of `predict` to a policy's input columns."""

from collections.abc import Sequence

from evenhand.dataset.columns import get_column_name, to_named_columns
from evenhand.dataset.randomized_columns import validate_not_randomized
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter

# The name of an unnamed column, by the parameter that contains it.
_DEFAULT_NAMES = {
    "scores": "score",
    "sensitive_features": "group",
    "control_features": "stratum",
    "features": "feature",
}


def select_columns(data: object, names: Sequence[str], argument: str) -> dict[str, object]:
    """Return the columns `names` of the parameter `argument`. Unnamed columns are matched by position."""
    if not names:
        return {}
    if data is None:
        raise InputError(t"This policy needs {format_values(names)}. Pass {Parameter(argument)}.")
    default_name = _DEFAULT_NAMES[argument]
    columns = to_named_columns(data, default_name)
    selected_columns = {name: columns[name] for name in names if name in columns} or columns
    validate_not_randomized(
        [*selected_columns, *map(get_column_name, selected_columns.values())],
        "an input to a decision",
    )
    if all(name in columns for name in names):
        return {name: columns[name] for name in names}
    is_unnamed = all(name.partition("_")[0] == default_name for name in columns)
    if len(columns) == len(names) and (is_unnamed or list(names) == [default_name]):
        return dict(zip(names, columns.values(), strict=True))
    raise InputError(
        t"This policy needs {format_values(names)}, but {Parameter(argument)} has "
        t"{format_values(columns)}. Rename the columns to match."
    )
