"""Decompression and transcoding of a text file to the UTF-8 that Polars streams."""

import codecs
import gzip
import tempfile
import zlib
from collections.abc import Iterator
from functools import partial
from io import BufferedIOBase, IncrementalNewlineDecoder
from pathlib import Path
from typing import BinaryIO

from evenhand.errors import InputError
from evenhand.messages import Parameter

BLOCK_SIZE = 1 << 17  # bytes decoded at a time; larger blocks cause page faults that double the cost
_GZIP_MAGIC = b"\x1f\x8b"
# Polars decompresses a file that starts with one of these zlib headers, although they are valid text.
_ZLIB_HEADERS = (b"x\x01", b"x^", b"x\xda")


def open_as_utf8(path: Path, encoding: str | None) -> BinaryIO:
    """Open `path` if Polars can scan it directly, or else a decompressed UTF-8 copy. The caller closes it.

    The default `encoding` is UTF-8. The copy is anonymous, so it is removed even if the process is killed.
    """
    with path.open("rb") as file:
        leading_bytes = file.read(2)
    is_gzipped = leading_bytes == _GZIP_MAGIC
    try:
        with gzip.open(path) if is_gzipped else path.open("rb") as file:
            codec = _resolve_codec(encoding or "utf-8")
            first_block = next(_iter_decoded_blocks(file, codec, path), "")
            # Classic Mac OS ends lines with a carriage return alone.
            has_cr_newlines = first_block.count("\r") > 2 * first_block.count("\n")
            if codec == "utf-8" and not (is_gzipped or has_cr_newlines or leading_bytes in _ZLIB_HEADERS):
                return path.open("rb")
            file.seek(0)
            newline_decoder = IncrementalNewlineDecoder(None, translate=has_cr_newlines)
            decoded_file = tempfile.TemporaryFile()  # noqa: SIM115
            decoded_file.write(codecs.BOM_UTF8)  # so that the copy never starts with a zlib header
            decoded_file.writelines(
                newline_decoder.decode(text).encode() for text in _iter_decoded_blocks(file, codec, path)
            )
            decoded_file.seek(0)
            return decoded_file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(t"{path} is truncated or corrupt ({error}). Copy or export it again.") from None
    except UnicodeError as error:
        raise InputError(
            t"{path} is not {encoding} text ({error}). Change {Parameter('encoding')}."
        ) from None


def make_decode_error(path: Path, first_line: int, codec: str, error: UnicodeDecodeError) -> InputError:
    """Create the error for invalid bytes in a block that starts at `first_line`."""
    line_number = first_line + error.object[: error.start].count(b"\n")
    return InputError(
        t"{path}, line {line_number}: this is not {codec} text. "
        t"Save the file as UTF-8, or specify its encoding: {Parameter('encoding', 'cp1252')} for CSV from "
        t"Excel on Windows, or {Parameter('encoding', 'utf-16')} for its Unicode text. If the file is not "
        t"text, provide a CSV, TSV, Parquet or xlsx file."
    )


def _resolve_codec(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except LookupError, ValueError:
        raise InputError(
            t"{Parameter('encoding')} must be an encoding such as utf-8, utf-16 or cp1252; got {encoding!r}."
        ) from None
    return codecs.lookup(encoding).name


def _iter_decoded_blocks(file: BufferedIOBase, codec: str, path: Path) -> Iterator[str]:
    line_number = 1
    try:
        for text in codecs.iterdecode(iter(partial(file.read, BLOCK_SIZE), b""), codec):
            line_number += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        raise make_decode_error(path, line_number, codec, error) from None
