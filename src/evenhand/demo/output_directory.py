"""The demo's output directory. A manifest of checksums identifies the files that a rerun may overwrite."""

import json
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path

from evenhand.errors import InputError
from evenhand.io.json_reader import read_versioned_json
from evenhand.io.writers import validate_output_path, write_text
from evenhand.messages import Parameter

MANIFEST_FILE_NAME = ".evenhand-demo.json"
_MANIFEST_VERSION, _MANIFEST_KIND = 1, "record of demo files"


def write_demo_files(directory: Path, files: Mapping[str, str]) -> None:
    """Write all `files`, or none if one would overwrite a file that is not in the manifest."""
    if directory.exists() and not directory.is_dir():
        raise InputError(t"{directory} is a file. Set {Parameter('out')} to a directory.")
    manifest: dict[str, list[str]] = {}
    if (directory / MANIFEST_FILE_NAME).exists():
        manifest = read_versioned_json(
            directory / MANIFEST_FILE_NAME,
            _MANIFEST_KIND,
            {_MANIFEST_VERSION: dict},
            lambda document: dict(document["files"]),
        )
    directory.mkdir(parents=True, exist_ok=True)
    existing_checksums = {}
    for name in (*files, MANIFEST_FILE_NAME):
        path = directory / name
        validate_output_path(path)
        if path.is_file():
            existing_checksums[name] = sha256(path.read_bytes()).hexdigest()
        if path.is_symlink() or (
            name in files
            and name in existing_checksums
            and existing_checksums[name] not in manifest.get(name, ())
        ):
            raise InputError(
                t"{path} was modified or was not written by the demo, and would be overwritten. Move it, or "
                t"set {Parameter('out')} to another directory."
            )
    # The old checksums stay listed, so that an interrupted run can be repeated.
    for name, text in files.items():
        new_checksum = sha256(text.encode()).hexdigest()
        manifest[name] = sorted({new_checksum, existing_checksums.get(name, new_checksum)})
    write_text(
        json.dumps({"format": _MANIFEST_VERSION, "kind": _MANIFEST_KIND, "files": manifest}, indent=1),
        directory / MANIFEST_FILE_NAME,
    )
    for name, text in files.items():
        write_text(text, directory / name)
