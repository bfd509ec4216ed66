"""Map a policy's input and output columns to those of a frame, file or database table."""

from collections.abc import Iterable, Mapping

from evenhand.dataset.randomized_columns import has_randomized_suffix
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter
from evenhand.policy.procedure import DecisionProcedure


def resolve_column_names(procedure: DecisionProcedure, column_overrides: Mapping[str, str]) -> dict[str, str]:
    """Return the table's name for each input column of `procedure`.

    In `column_overrides`, `score` is an alias of a single score column, and `ids` of the lottery's id column.
    """
    names = {name: name for name in procedure.columns}
    aliases = {"ids": procedure.id_column} if procedure.rule.has_lottery else {}
    if len(procedure.score.members) == 1:
        aliases |= dict.fromkeys(("score", "scores"), *procedure.score.members)
    for name, column in column_overrides.items():
        if name not in names and name not in aliases:
            raise InputError(
                t"Cannot rename {name!r}: this policy's input columns are {format_values(names, 30)}.",
                parameter=name,
            )
        if not isinstance(column, str):
            raise InputError(t"{name} must be a column name; got a {type(column).__name__}.", parameter=name)
        if has_randomized_suffix(column):
            raise InputError(
                t"{column} contains randomized reports, which must not determine a decision. Fit a "
                t"scorecard, which uses no sensitive attribute.",
                parameter=name,
            )
        names[name if name in names else aliases[name]] = column
    return names


def get_output_column_names(existing_columns: Iterable[object], prefix: str) -> tuple[str, str]:
    """Return the names of the decision and reason columns. Collisions are case-insensitive, as in SQL."""
    output_names = f"{prefix}decision", f"{prefix}reason"
    for name in existing_columns:
        if str(name).strip().casefold() in map(str.casefold, output_names):
            raise InputError(
                t"The column {name!r} already exists and will not be overwritten. Set "
                t"{Parameter('prefix', 'fair_')} to rename the output columns."
            )
    return output_names


def make_missing_id_error(name: str) -> InputError:
    """Create the error for a table without the lottery's id column `name`."""
    return InputError(
        t"This policy's lottery needs each person's id, but there is no column {name!r}. "
        t"Name the id column with {Parameter('ids')}."
    )
