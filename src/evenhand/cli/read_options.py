"""The options of every command that reads a table."""

from dataclasses import dataclass

from cyclopts import Parameter

from evenhand.cli.command import INPUT_HELP


@Parameter(name="*", group=INPUT_HELP)
@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The input options, which a command passes to `FileTable.open` as `**asdict(reading)`.

    Parameters
    ----------
    encoding
        The encoding of CSV files that are not UTF-8, such as cp1252 or utf-16.
    totals_check
        Reject a row that appears to contain totals, averages or units. Turn it off if that row is a person.
    """

    encoding: str | None = None
    totals_check: bool = True


DEFAULT_READ_OPTIONS = ReadOptions()
