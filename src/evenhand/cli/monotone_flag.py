"""The `--monotone` option of `fit` and `compare`."""

from evenhand.errors import InputError
lazy from evenhand.mitigation.options import MonotoneDirections

_DIRECTIONS: MonotoneDirections = {"increasing": "increasing", "decreasing": "decreasing", "none": None}


def parse_monotone(option_values: list[str] | None) -> MonotoneDirections | None:
    """Parse repeated option values such as `income=increasing`."""
    directions = {}
    for text in option_values or ():
        name, _, direction = (part.strip() for part in text.rpartition("="))
        if not name or direction.lower() not in _DIRECTIONS:
            raise InputError(
                t"--monotone takes a feature and increasing, decreasing or none, as in income=increasing; "
                t"got {text!r}.",
                parameter="monotone",
            )
        if name in directions:
            raise InputError(t"--monotone is set twice for {name}. Keep one.", parameter="monotone")
        directions[name] = _DIRECTIONS[direction.lower()]
    return directions or None
