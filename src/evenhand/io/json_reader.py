"""Reading of the versioned JSON files that evenhand writes."""

import json
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec

from evenhand.errors import InputError


def read_versioned_json[T](
    path: str | PathLike[str], kind: str, schemas: Mapping[int, Any], factory: Callable[[Any], T]
) -> T:
    """Read a saved policy or tally.

    Parameters
    ----------
    path : path
        The JSON file.
    kind : str
        The required value of the file's `kind` key.
    schemas : mapping of int to type
        For each value of the key `format` that is supported, the msgspec struct that validates the file.
    factory : callable
        Creates the result from that struct, and raises ValueError if its fields are inconsistent.

    Returns
    -------
    object
        What `factory` returns.

    Raises
    ------
    InputError
        If the file is of another kind or a newer format, or is corrupt. An invalid value is identified by its
        JSON path, such as `$.rule.cells[3].thresholds`.
    """
    try:
        document = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise InputError(t"Cannot read {path}: {error.strerror}. Check the path of the {kind}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(
            t"{path} is not JSON ({error}). Provide a {kind} file that evenhand saved."
        ) from None
    return decode_versioned_json(document, str(path), kind, schemas, factory)


def decode_versioned_json[T](
    document: object, source_name: str, kind: str, schemas: Mapping[int, Any], factory: Callable[[Any], T]
) -> T:
    """Decode a parsed `document` as `read_versioned_json` does. Errors refer to it as `source_name`."""
    fields = document if isinstance(document, dict) else {}
    version = fields.get("format")
    if isinstance(version, int) and version > max(schemas):
        raise InputError(
            t"{source_name} has format {version}, "
            t"and this evenhand reads up to {max(schemas)}. Upgrade evenhand."
        )
    if not isinstance(version, int) or version not in schemas or fields.get("kind") != kind:
        raise InputError(t"{source_name} is not a {kind}. Provide a {kind} file that evenhand saved.")
    try:
        return factory(msgspec.convert(document, schemas[version]))
    except (msgspec.ValidationError, ValueError, LookupError, TypeError) as error:
        raise InputError(
            t"{source_name} is damaged ({error}). Correct that, or save the {kind} again."
        ) from None
