"""The running command's arguments: read from `--config FILE.toml`, and serialized for its report."""

import shlex
from collections.abc import Collection, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from cyclopts import App, Argument, ArgumentCollection, CycloptsError
from cyclopts.config import Toml
lazy import tomli_w

from evenhand.cli.flag_translation import format_as_flag
from evenhand.errors import InputError
from evenhand.messages import Parameter


@dataclass
class Invocation:
    """One run of a command. `arguments` is empty until cyclopts has parsed the command line."""

    command_name: str
    command_names: Collection[str]
    unsupported_flags: Collection[str]
    arguments: Sequence[Argument] = ()

    def complete_arguments(self, app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
        """Add the options of `--config` that no flag provided, and reject unsupported flags.

        This is cyclopts' `config` hook.
        """
        self.arguments = arguments
        for token in arguments["--config"].tokens[:1]:
            self._load_config(Path(token.value))(app, commands, arguments)
        for argument in arguments:
            if argument.tokens and argument.name in self.unsupported_flags:
                raise InputError(t"`evenhand {self.command_name}` does not support {argument.name}. Omit it.")

    def format_parameter(self, parameter: Parameter) -> str:
        """Format `parameter` as a flag of this command."""
        flags = {name for argument in self.arguments for name in argument.names}
        provided_flags = {argument.name for argument in self.arguments if argument.tokens}
        return format_as_flag(parameter, flags.difference(self.unsupported_flags), provided_flags)

    def _load_config(self, path: Path) -> Toml:
        if not path.is_file():
            raise InputError(t"There is no file {path}. Check the path after --config.")
        source = Toml(path, source=str(path))
        try:
            tables = source.config
        except CycloptsError as error:
            raise InputError(t"Cannot read {path} ({error}). Correct it, or save it as UTF-8.") from None
        # cyclopts ignores such keys, and an ignored limit would exit with 0.
        if unexpected_keys := [key for key in tables if key not in self.command_names]:
            raise InputError(
                t"{path} has {unexpected_keys[0]!r} outside any command's table. "
                t"Put options under the line [{self.command_name}]."
            )
        if self.command_name not in tables:
            raise InputError(
                t"{path} has no table [{self.command_name}]. Put this command's options under that line."
            )
        return source


current_invocation: ContextVar[Invocation | None] = ContextVar("current_invocation", default=None)


def serialize_current_options() -> str:
    """Return the TOML with which `--config` repeats the running command.

    It contains the options provided by flag or by file. Paths are reduced to file names, because reports
    are circulated and directory names can be confidential.

    Returns
    -------
    str
        A comment with the command line, then one table named after the command. It is empty if no
        command is running.
    """
    if (invocation := current_invocation.get()) is None:
        return ""
    values = {
        argument.name: _strip_directories(argument.value)
        for argument in invocation.arguments
        if argument.tokens and not argument.children and argument.name != "--config"
    }
    files = [str(value) for name, value in values.items() if not name.startswith("--")]
    options = {name.removeprefix("--"): value for name, value in values.items() if name.startswith("--")}
    command_line = shlex.join(["evenhand", invocation.command_name, *files, "--config", "settings.toml"])
    comment = "".join(char if char.isprintable() else repr(char)[1:-1] for char in command_line)
    return f"# {comment}\n{tomli_w.dumps({invocation.command_name: options})}"


def _strip_directories(value: object) -> object:
    if isinstance(value, list | tuple) and len(value) == 1:
        return _strip_directories(value[0])  # a repeatable option also accepts a scalar
    if isinstance(value, list | tuple):
        return [_strip_directories(item) for item in value]
    return value.name if isinstance(value, Path) else value
