"""Text that keeps its values and parameter names as data until an interface renders it.

A message is a string or a template string (PEP 750). The Python API renders a `Parameter` as a keyword
argument, the command line as a flag, and a report by its plain name.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from string.templatelib import Interpolation, Template, convert

type Text = str | Template
type ParameterFormatter = Callable[[Parameter], str]

NO_VALUE = sentinel("NO_VALUE")


@dataclass(frozen=True)
class Parameter:
    """A keyword parameter of the public API, optionally with a value to suggest.

    Examples
    --------
    >>> format_text(t"Set {Parameter('max_gap', 0.05)}, or omit {Parameter('constraints')}.")
    'Set max_gap=0.05, or omit constraints.'
    """

    name: str
    value: object = NO_VALUE


def format_as_keyword(parameter: Parameter) -> str:
    """Format `parameter` as in a Python call."""
    return parameter.name if parameter.value is NO_VALUE else f"{parameter.name}={parameter.value!r}"


def format_as_setting(parameter: Parameter) -> str:
    """Format `parameter` for readers of a report, who use neither Python nor the command line."""
    setting = f'the "{parameter.name.replace("_", " ")}" setting'
    return f'{setting} to "{parameter.value}"' if isinstance(parameter.value, str) else setting


_parameter_formatter: ContextVar[ParameterFormatter] = ContextVar("formatter", default=format_as_keyword)


@contextmanager
def use_parameter_formatter(formatter: ParameterFormatter) -> Generator[None]:
    """Render every `Parameter` with `formatter` inside the block."""
    with _parameter_formatter.set(formatter):
        yield


def iter_parts(text: Text) -> Iterator[str | Interpolation[object]]:
    """Yield the literal strings and the interpolations of `text`, with nested templates flattened."""
    for part in [text] if isinstance(text, str) else text:
        if isinstance(part, Interpolation) and isinstance(part.value, Template):
            yield from iter_parts(part.value)
        else:
            yield part


def iter_values(text: Text) -> Iterator[object]:
    """Yield the interpolated values of `text`."""
    return (part.value for part in iter_parts(text) if isinstance(part, Interpolation))


def format_part(part: str | Interpolation[object]) -> str:
    """Format one item of `iter_parts`."""
    if isinstance(part, str):
        return part
    if isinstance(part.value, Parameter):
        return _parameter_formatter.get()(part.value)
    return format(convert(part.value, part.conversion), part.format_spec)


def format_text(text: Text) -> str:
    """Render `text` as a plain string."""
    return text if isinstance(text, str) else "".join(map(format_part, iter_parts(text)))


def format_note(text: Text) -> str:
    """Render `text` for storage in a result, where it must read correctly in every interface."""
    with use_parameter_formatter(format_as_setting):
        return format_text(text)


def join_text(items: Iterable[object], separator: str = " ") -> Text:
    """Join the items that are neither None nor an empty string. Each stays a separate value."""
    values = [Interpolation(item) for item in items if item is not None and item != ""]
    return Template(*[part for value in values for part in (separator, value)][1:]) if values else ""


def join_series(items: Iterable[object], max_count: int = 5, conjunction: str = "and") -> Text:
    """Join `items` as "A, B and C", replacing those beyond `max_count` with their number."""
    values = list(items)
    if len(values) > max_count:
        values[max_count - 1 :] = [f"{len(values) - max_count + 1:,} more"]
    if len(values) < 2:
        return join_text(values)
    return t"{join_text(values[:-1], ', ')} {conjunction} {values[-1]}"


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """Format `count` with its noun, as in "1 row" or "2,000 rows"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_percentage_points(fraction: float) -> str:
    """Format a requested gap without rounding it to a fixed number of decimals.

    Examples
    --------
    >>> format_percentage_points(0.01), format_percentage_points(0.025)
    ('1 percentage point', '2.5 percentage points')
    """
    points = f"{100 * fraction:g}"
    return f"{points} percentage point{'' if points == '1' else 's'}"


def capitalize_first(text: str) -> str:
    """Convert the first character to upper case, and leave the others unchanged."""
    return text[:1].upper() + text[1:]
