"""Naming of randomized columns. Reports resemble true values, so the name `sex_randomized` marks them."""

from collections.abc import Iterable, Mapping

lazy import narwhals.stable.v2 as nw

from evenhand.dataset.arrays import UserFrame
from evenhand.dataset.columns import is_table
from evenhand.errors import InputError, format_values
from evenhand.io.value_normalization import normalize_text
from evenhand.messages import Parameter

SUFFIX = "_randomized"


def has_randomized_suffix(name: str) -> bool:
    """Return whether `name` ends with the suffix, in any letter case or as in `Sex Randomized`."""
    return name.strip().lower().replace(" ", "_").endswith(SUFFIX)


def strip_randomized_suffix(name: str) -> str:
    """Remove the suffix that `has_randomized_suffix` detects, if there is one."""
    return name.strip()[: -len(SUFFIX)] if has_randomized_suffix(name) else name


def is_same_attribute(first: str, second: str) -> bool:
    """Return whether two names are equal apart from letter case, spacing and the suffix."""
    return normalize_text(strip_randomized_suffix(first)) == normalize_text(strip_randomized_suffix(second))


def find_scheme_entry(name: str, scheme: Mapping[str, object] | None) -> tuple[str, str | None] | None:
    """Return the key of an attribute in `scheme`, and its component if that key is a joint mechanism."""
    if not scheme or name in scheme:
        return (name, None) if scheme else None
    for key, mechanism in scheme.items():
        for component in (None, *getattr(mechanism, "parts", ())):
            if is_same_attribute(component or key, name):
                return key, component
    return None


def find_mechanism[M](name: str, scheme: Mapping[str, M] | None) -> M | None:
    """Return the mechanism of an attribute in `scheme`, or None."""
    entry = find_scheme_entry(name, scheme)
    return scheme[entry[0]] if scheme and entry else None


def resolve_mechanisms[M](
    is_randomized_by_name: Mapping[str, bool], scheme: Mapping[str, M] | None
) -> dict[str, M]:
    """Return the mechanism of each randomized attribute.

    Reports that `scheme` does not describe are an error, and so is a scheme that describes none of the
    attributes. In both cases, reports would be treated as true values.
    """
    mechanisms = {}
    for name, is_randomized in is_randomized_by_name.items():
        if (mechanism := find_mechanism(name, scheme)) is not None:
            mechanisms[name] = mechanism
        elif is_randomized:
            raise InputError(
                t"{name}{SUFFIX} contains randomized reports, and treating them as true values would hide "
                t"most of a gap. Pass the {Parameter('scheme')} that describes {name}."
            )
    if scheme is not None and not mechanisms:
        raise InputError(
            t"{Parameter('scheme')} describes {format_values(scheme)}, but the sensitive attributes are "
            t"{format_values(is_randomized_by_name)}. Give the randomized attribute the name that it has in "
            t"the scheme."
        )
    return mechanisms


def validate_not_randomized(
    names: Iterable[str], role: str, scheme: Mapping[str, object] | None = None
) -> None:
    """Reject randomized reports in a `role` that needs true values, such as "a control"."""
    if randomized_names := [
        name for name in names if has_randomized_suffix(name) or find_mechanism(name, scheme) is not None
    ]:
        raise InputError(
            t"{randomized_names[0]} contains randomized reports, so it cannot be {role}: only group "
            t"statistics can be estimated from them. Omit it, or give the true values."
        )


def list_column_candidates(name: str, scheme: Mapping[str, object] | None) -> tuple[str, ...]:
    """Return the names of the columns that may contain an attribute, in order of preference."""
    if has_randomized_suffix(name):
        return (name,)
    if (entry := find_scheme_entry(name, scheme)) is None:
        # The suffixed name is a candidate even without a scheme, so that the error names the right cause.
        return name, name + SUFFIX
    key, component = entry
    column = name if component is None else key
    return column + SUFFIX, column


def find_attribute_column(name: str, data: UserFrame, scheme: Mapping[str, object] | None) -> str:
    """Return the column of a frame or file that contains an attribute, or its plain name if none does."""
    candidates = list_column_candidates(name, scheme)
    fallback = min(candidates, key=len)
    if is_table(data):
        return next((candidate for candidate in candidates if data.has_column(candidate)), fallback)
    frame = nw.from_native(data, pass_through=True)
    column_names = frame.collect_schema().names() if isinstance(frame, nw.DataFrame | nw.LazyFrame) else []
    return next((candidate for candidate in candidates if candidate in column_names), fallback)
