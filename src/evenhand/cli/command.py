"""Declaration of a command: its help groups, its examples and the shared flags that it does not support."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, get_type_hints

from cyclopts import Group, Parameter

# Help lists a command's ungrouped options first, then these groups in the order of their sort keys.
GROUPS_HELP = Group("Groups", sort_key=10)
LIMITS_HELP = Group("Limits", sort_key=20)
OUTPUT_HELP = Group("Output", sort_key=30)
ROWS_HELP = Group("Rows and outcomes", sort_key=40)
GROUP_DEFINITIONS_HELP = Group("Group definitions", sort_key=60)
INDIRECT_GROUPS_HELP = Group("Groups that are estimated, randomized or in a second file", sort_key=70)
MISSING_DATA_HELP = Group("Missing data", sort_key=80)
INPUT_HELP = Group("Input files and settings", sort_key=90)
_COMMAND_GROUP_SORT_KEY = 50

_CONFIG_ANNOTATION = Annotated[
    Path | None,
    Parameter(
        help="A TOML file with these options in a table named after the command. Flags override it.",
        allow_config=False,
        group=INPUT_HELP,
    ),
]


def create_help_group(title: str) -> Group:
    """Create a help group for a command's less common options, listed after the most used shared groups."""
    return Group(title, sort_key=_COMMAND_GROUP_SORT_KEY)


@dataclass(frozen=True)
class Command:
    """A command's function, with the metadata that its signature cannot express."""

    function: Callable[..., int]
    examples: Sequence[str] = ()
    unsupported_flags: Collection[str] = ()

    def build_entry_point(self) -> Callable[..., int]:
        """Wrap `function` for cyclopts, adding `--config` and hiding `unsupported_flags`."""

        @functools.wraps(self.function)
        def run_command(*files: object, config: Path | None = None, **options: object) -> int:
            return self.function(*files, **options)

        signature = inspect.signature(self.function)
        parameters = [
            parameter.replace(annotation=_hide_fields(parameter.annotation, self.unsupported_flags))
            for parameter in signature.parameters.values()
        ]
        parameters.append(
            inspect.Parameter(
                "config", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_CONFIG_ANNOTATION
            )
        )
        run_command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run_command

    def format_examples(self) -> str:
        """Format the closing section of the help. Lines are not wrapped, so that they can be copied."""
        return "\n".join(["Examples:", *(f"  {example}" for example in self.examples)])


def define_command(
    *, examples: Sequence[str], unsupported_flags: Collection[str] = ()
) -> Callable[[Callable[..., int]], Command]:
    """Return the decorator of a command's function.

    Parameters
    ----------
    examples : sequence of str
        Complete command lines, which end the help.
    unsupported_flags : collection of str, default=()
        Shared flags, such as "--control", that the help omits and the command rejects.

    Returns
    -------
    callable
    """
    return lambda function: Command(function, examples, unsupported_flags)


def _hide_fields(annotation: object, flags: Collection[str]) -> object:
    """Derive a flag class in which `flags` are hidden from the help. Other annotations are unchanged."""
    if not (isinstance(annotation, type) and dataclasses.is_dataclass(annotation)):
        return annotation
    field_types = get_type_hints(annotation, include_extras=True)
    hidden_fields = [
        (field.name, Annotated[field_types[field.name], Parameter(show=False)], field.default)
        for field in dataclasses.fields(annotation)
        if "--" + field.name.replace("_", "-") in flags
    ]
    if not hidden_fields:
        return annotation
    return dataclasses.make_dataclass(
        annotation.__name__,
        hidden_fields,
        bases=(annotation,),
        namespace={"__doc__": annotation.__doc__},
        frozen=True,
        kw_only=True,
    )
