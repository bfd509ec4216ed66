"""The names of a scheme's columns, and of the columns that hold their reports."""

from collections.abc import Collection, Iterable

from evenhand.dataset.randomized_columns import SUFFIX, strip_randomized_suffix
from evenhand.errors import InputError, format_values
from evenhand.io.value_normalization import normalize_text


def add_randomized_suffix(name: str) -> str:
    """Return the name of the column of reports, which marks them as randomized.

    Examples
    --------
    >>> add_randomized_suffix("sex")
    'sex_randomized'
    """
    return name + SUFFIX


def find_matching_name(requested_name: str, names: Collection[str]) -> str | None:
    """Return the one of `names` that equals `requested_name` apart from letter case and the suffix.

    Examples
    --------
    >>> find_matching_name("Sex_Randomized", ["sex", "age"])
    'sex'
    """
    if requested_name in names:
        return requested_name
    normalized_name = normalize_text(strip_randomized_suffix(requested_name))
    return next((name for name in names if normalize_text(name) == normalized_name), None)


def validate_unsuffixed_names(names: Iterable[str]) -> None:
    """Reject a name of a column of true values that has the suffix of reports."""
    for name in names:
        if name.casefold().endswith(SUFFIX):
            raise InputError(f"Name the scheme's column {name!r} without {SUFFIX!r}, which is added.")


def validate_distinct_names(names: Collection[str]) -> None:
    """Reject names that are equal in a file's header."""
    if len(set(map(normalize_text, names))) < len(names):
        raise InputError(
            t"Two of the columns {format_values(names)} differ only in letter case, which files do not "
            t"preserve. Rename one."
        )
