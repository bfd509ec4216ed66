"""The exceptions that evenhand raises."""

from collections.abc import Iterable
from string.templatelib import Interpolation, Template
from typing import Self

from evenhand.messages import Parameter, Text, format_part, format_text, iter_parts, iter_values


class EvenhandError(ValueError):
    """Base class of every error that evenhand raises deliberately.

    Parameters
    ----------
    message : str or Template
        The cause and the remedy. Each interface renders a `Parameter` in it with its own syntax.
    parameter : str, optional
        The name of the parameter at fault. The default is the first `Parameter` in `message`.

    Attributes
    ----------
    parameter : str or None
        The name of the parameter at fault.
    parameters : tuple of str
        That name, and those of the other parameters that the message mentions.
    message : Template
        The message with its parameters still unformatted.
    """

    def __init__(self, message: Text, *, parameter: str | None = None) -> None:
        super().__init__(format_text(message))
        # Other values are formatted now, so that the exception holds no reference to the caller's data.
        self.message = Template(*(_format_unless_parameter(part) for part in iter_parts(message)))
        names = [value.name for value in iter_values(message) if isinstance(value, Parameter)]
        self.parameters = tuple(dict.fromkeys([parameter, *names] if parameter else names))
        self.parameter = next(iter(self.parameters), None)

    def with_prefix(self, prefix: str) -> Self:
        """Prepend context to the message.

        Parameters
        ----------
        prefix : str
            The context, such as a file name and a line number.

        Returns
        -------
        EvenhandError
            This exception.
        """
        self.message = Template(prefix, *self.message)
        self.args = (format_text(self.message),)
        return self


class InputError(EvenhandError):
    """An argument or a file is invalid.

    Parameters
    ----------
    message : str or Template
        The cause and the remedy.
    parameter : str, optional
        The name of the parameter at fault. The default is the first `Parameter` in `message`.
    """


class InfeasibleError(EvenhandError):
    """No useful policy satisfies the limits.

    Parameters
    ----------
    message : str or Template
        The cause and the remedy.
    closest : float or None, default=None
        The tightest attainable limit that the search found, as a gap or a ratio like the requested one.
    parameter : str, optional
        The name of the parameter at fault. The default is the first `Parameter` in `message`.
    """

    def __init__(self, message: Text, closest: float | None = None, *, parameter: str | None = None) -> None:
        super().__init__(message, parameter=parameter)
        self.closest = closest


def format_values(values: Iterable[object], max_count: int = 10) -> str:
    """Format up to `max_count` values for an error message, followed by the number of the others."""
    formatted_values = [repr(value) for value in values]
    omitted_count = len(formatted_values) - max_count
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(formatted_values[:max_count]) + suffix


def _format_unless_parameter(part: str | Interpolation[object]) -> str | Interpolation[object]:
    return (
        part if isinstance(part, Interpolation) and isinstance(part.value, Parameter) else format_part(part)
    )
