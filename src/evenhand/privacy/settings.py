"""Parsing of the TOML files that define schemes and rules."""

import tomllib
from collections.abc import Callable, Iterable
from os import PathLike
from pathlib import Path

from evenhand.errors import InputError, format_values

FORMAT_VERSION = 1

type Settings = dict[str, object]  # a parsed TOML table


def read_settings[T](path: str | PathLike[str], file_kind: str, build: Callable[[Settings], T]) -> T:
    """Parse a TOML file and convert it with `build`. Every error names the file."""
    try:
        settings = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(
            t"Cannot read {path}: {error.strerror}. Check the path of the {file_kind} file.",
            parameter=file_kind,
        ) from None
    except UnicodeDecodeError:
        raise InputError(
            t"{path} is not UTF-8 text, which TOML requires. Save it as UTF-8.", parameter=file_kind
        ) from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            t"{path} is not valid TOML: {error}. Correct the {file_kind} file.", parameter=file_kind
        ) from None
    if (
        not isinstance(settings.get("format", {}), dict)
        and (version := settings.pop("format")) != FORMAT_VERSION
    ):
        remedy = "Upgrade evenhand." if isinstance(version, int) else "Write it as an unquoted integer."
        raise InputError(
            t"{path} has format {version!r}; this version reads format {FORMAT_VERSION}. {remedy}",
            parameter=file_kind,
        )
    try:
        return build(settings)
    except InputError as error:
        raise error.with_prefix(f"{path}: ") from None


def validate_setting_keys(keys: Iterable[str], allowed_keys: list[str], context: str) -> None:
    """Reject keys outside `allowed_keys`, so that a misspelled setting is not ignored."""
    if unknown_keys := sorted(set(keys) - set(allowed_keys)):
        raise InputError(
            t"Unknown setting {format_values(unknown_keys)} {context}. Use {format_values(allowed_keys)}.",
            parameter=unknown_keys[0],
        )
