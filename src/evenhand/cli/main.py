"""The `evenhand` entry point, which dispatches to a command and converts expected errors to exit codes."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
lazy from difflib import get_close_matches

lazy from cyclopts import App, CycloptsError

from evenhand.version import __version__
lazy from evenhand.cli.command import Command
lazy from evenhand.cli.config import Invocation, current_invocation
lazy from evenhand.cli.console import buffer_native_stderr, print_message
lazy from evenhand.cli.progress_display import display_progress
lazy from evenhand.errors import EvenhandError
lazy from evenhand.messages import format_text, use_parameter_formatter

COMMANDS = {
    "demo": "Run an audit, a repair and a monitor on a simulated lender.",
    "audit": "Measure the gaps between groups in decisions, scores, amounts or classes.",
    "match": "List surprising denials beside similar approved applicants, for file review.",
    "compare": "Search for a less discriminatory alternative to the current model.",
    "fit": "Find a policy that keeps the gaps under a limit, and certify it.",
    "scan": "Find the subgroups in which errors or gaps concentrate.",
    "apply": "Add a policy's decision and reason to every row of a file.",
    "monitor": "Monitor decisions over time, and raise an alarm when a limit is exceeded.",
    "pay-gap": "Compute the pay gap figures that UK and EU employers report.",
    "raises": "Propose raises that reduce an adjusted pay gap.",
    "export": "Print a policy as SQL, or a scheme as JavaScript.",
    "randomize": "Replace sensitive columns with randomized reports.",
    "reconstruct": "Estimate the true distribution from randomized reports.",
    "classify": "Assign randomized records to classes defined on the true values.",
    "plan": "Estimate the rows needed to certify a limit, at a given privacy.",
}

_USAGE_TEMPLATE = """\
Usage: evenhand COMMAND [OPTIONS]

Measure and repair discrimination in any model's decisions.

Commands:
{commands}

`evenhand COMMAND --help` lists a command's options; `evenhand --version` prints the version.
Exit codes: 0 done; 1 done, but a limit is not shown to hold; 2 bad input, nothing written."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code."""
    if argv is None:
        # Garbage collection at exit would take a fifth of a small job's run time.
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal's encoding may lack some characters, but redirected SQL or CSV must preserve them.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    try:
        exit_code = _dispatch_command(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except EvenhandError as error:
        print_message(f"Error: {error}")
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        _discard_output()
        return 141  # 128 + SIGPIPE
    except OSError as error:
        print_message(
            f"Error: {error.strerror or error}" + (f": {error.filename}." if error.filename else ".")
        )
        if error.filename is None and sys.stdout is sys.__stdout__:
            _discard_output()
        return 2
    return exit_code


def _discard_output() -> None:
    """Redirect standard output to the null device, since the flush at exit would fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _dispatch_command(arguments: list[str]) -> int:
    name = arguments[0] if arguments else "--help"
    if name in ("--help", "-h", "help"):
        print(
            _USAGE_TEMPLATE.format(
                commands="\n".join(
                    f"  {command_name:<13}{description}" for command_name, description in COMMANDS.items()
                )
            )
        )
        return 0
    if name == "--version":
        print(__version__)
        return 0
    if name not in COMMANDS:
        suggestion = "".join(
            f"Did you mean {close_match!r}? " for close_match in get_close_matches(name, COMMANDS, n=1)
        )
        raise EvenhandError(
            f"There is no command {name!r}. {suggestion}The commands are {', '.join(COMMANDS)}."
        )

    return _run_command(name, arguments)


def _run_command(name: str, arguments: list[str]) -> int:
    identifier = name.replace("-", "_")
    command: Command = getattr(import_module(f"evenhand.cli.{identifier}"), identifier)
    invocation = Invocation(name, COMMANDS, command.unsupported_flags)
    app = App(
        name="evenhand",
        version=__version__,
        result_action="return_value",
        config=invocation.complete_arguments,
    )
    app.command(command.build_entry_point(), name=name)
    with current_invocation.set(invocation), use_parameter_formatter(invocation.format_parameter):
        try:
            with buffer_native_stderr(), display_progress(f"Running evenhand {name}"):
                exit_code: int | None = app(arguments, print_error=False, exit_on_error=False)
        except CycloptsError as error:
            raise EvenhandError(f"{error}\n`evenhand {name} --help` lists the options.") from None
        except EvenhandError as error:
            # The message is rendered again, since a worker thread does not inherit the formatter.
            raise EvenhandError(format_text(error.message)) from None
    if exit_code is None and not {"--help", "-h"}.isdisjoint(arguments):
        print(command.format_examples())
    return exit_code or 0
