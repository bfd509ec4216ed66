"""The CSV and TSV reader. Polars scans a well-formed file in place, and any other from a normalized copy."""

import csv
import io
import re
import tempfile
import weakref
from bisect import bisect_right
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import polars as pl

from evenhand.errors import InputError
from evenhand.io.csv_validation import count_character, count_well_formed_rows
from evenhand.io.header_detection import MAX_TITLE_ROWS, ColumnSelector, Header, find_header
from evenhand.io.raw_table import TAIL_ROW_COUNT, RawTable, get_column_key
from evenhand.io.text_decoding import make_decode_error, open_as_utf8
from evenhand.messages import Parameter
from evenhand.progress import ProgressTask, progress

# A single-column file gets the first separator, so that its decimal commas are not split.
SEPARATORS = {"\t": "a tab", ";": "a semicolon", ",": "a comma", "|": "a vertical bar"}
MAX_CELL_LENGTH = 1 << 24
# Bytes validated at a time. Each block costs a Polars call, but one malformed row slows its entire block.
BLOCK_SIZE = 1 << 22
_MAX_LINES_PER_CELL = 1000  # beyond this, the strict parser handles an unbalanced quote
_HEADER_SEARCH_BYTES = 1 << 20
_BYTE_ORDER_MARK = "\ufeff"


class _HeaderCandidate(NamedTuple):
    """A separator, and the range of 0-based lines that a header spans with it."""

    separator: str
    start: int
    stop: int


class _BlockStart(NamedTuple):
    row_index: int
    byte_offset: int


def read_delimited(path: Path, columns: Sequence[ColumnSelector], encoding: str | None) -> RawTable:
    """Read the rows under the header that contains `columns`, validating each row's cell count."""
    file = _DelimitedFile(path, columns, encoding)
    return RawTable(
        file.column_names,
        file.scan_rows,
        file.locate_row,
        file.height,
        uses_decimal_comma=file.uses_decimal_comma,
        last_rows=file.get_last_rows(),
        first_blank_row_location=file.first_blank_row_location,
    )


class _DelimitedFile:
    def __init__(self, path: Path, columns: Sequence[ColumnSelector], encoding: str | None) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_LENGTH))
        self.path, self.height = path, 0
        self.first_blank_row_location: str | None = None
        self._utf8_file = self._register_finalizer(open_as_utf8(path, encoding))
        self._normalized_file: BinaryIO | None = None
        self._block_starts: list[_BlockStart] = []
        self._last_blocks = deque[bytes](maxlen=2)
        self._header_may_repeat = False
        data_offset = self._read_header(columns)
        with progress("checking the rows", self._utf8_file.seek(0, io.SEEK_END)) as task:
            self._validate_rows(data_offset, task)

    def scan_rows(self, numeric_keys: Collection[str]) -> pl.LazyFrame:
        keys = map(get_column_key, range(len(self.column_names)))
        schema = {name: pl.Float64 if name in numeric_keys else pl.String for name in keys}
        if not self.height:
            return pl.LazyFrame(schema=schema)
        source = self._normalized_file or self._utf8_file
        source.seek(0)
        is_original = source.name == str(self.path)
        return pl.scan_csv(
            self.path.resolve() if is_original else source,
            has_header=False,
            separator=self._separator,
            skip_lines=self._skip_line_count,
            schema=schema,
            glob=False,
        )

    def locate_row(self, row_index: int) -> str:
        block_index = (
            bisect_right(self._block_starts, row_index, key=lambda block_start: block_start.row_index) - 1
        )
        block_start = self._block_starts[block_index]
        block_size = (
            self._block_starts[block_index + 1].byte_offset - block_start.byte_offset
            if block_index + 1 < len(self._block_starts)
            else -1
        )
        self._utf8_file.seek(block_start.byte_offset)
        line_index, _ = next(
            islice(
                self._parse_rows_strictly(self._utf8_file.read(block_size), block_start.byte_offset),
                row_index - block_start.row_index,
                None,
            )
        )
        return self._format_line_location(block_start.byte_offset, line_index)

    def get_last_rows(self) -> list[list[str]]:
        lines = b"".join(self._last_blocks).rstrip(b"\r\n").rsplit(b"\n", TAIL_ROW_COUNT)[-TAIL_ROW_COUNT:]
        return [self._split_line(line.decode()) for line in lines if line]

    def _register_finalizer(self, file: BinaryIO) -> BinaryIO:
        weakref.finalize(self, file.close)
        return file

    def _read_header(self, columns: Sequence[ColumnSelector]) -> int:
        """Detect the header and the separator, and return the byte offset of the first data row."""
        raw_lines = list(islice(io.BytesIO(self._utf8_file.read(_HEADER_SEARCH_BYTES)), 2 * MAX_TITLE_ROWS))
        lines = [line.decode(errors="replace").lstrip(_BYTE_ORDER_MARK) for line in raw_lines]
        if lines and "\0" in lines[0]:
            raise InputError(
                t"{self.path} is not a plain-text table. Provide a CSV, TSV, Parquet or xlsx file. If it "
                t"is UTF-16 without a byte order mark, set {Parameter('encoding', 'utf-16-le')}."
            )
        candidate, self.column_names = find_header(
            _iter_header_candidates(lines[:MAX_TITLE_ROWS]), columns, str(self.path)
        )
        self._separator, self._skip_line_count = candidate.separator, candidate.stop
        leading_rows = [
            *map(self._split_line, lines[: candidate.start]),
            self.column_names,
            *map(self._split_line, lines[candidate.stop :]),
        ]
        self._header = Header(
            leading_rows, candidate.start, columns, f"{self.path}, line {candidate.start + 1}"
        )
        self._skip_initial_space = f"{self._separator} " in lines[candidate.start]
        self._min_cell_count = max(index for index, name in enumerate(self.column_names) if name.strip()) + 1
        has_decimal_comma = any(re.search(r"\d,\d", line) for line in lines[candidate.start + 1 :])
        self.uses_decimal_comma = self._separator == ";" or (self._separator != "," and has_decimal_comma)
        return sum(map(len, raw_lines[: candidate.stop]))

    def _split_line(self, line: str) -> list[str]:
        """Split one line into cells, for heuristics only: a quoted cell may continue on the next line."""
        return next(csv.reader([line.replace("\r", "")], delimiter=self._separator))

    def _validate_rows(self, offset: int, task: ProgressTask) -> None:
        """Validate the rows from `offset`, creating the normalized copy at the first malformed block."""
        self._utf8_file.seek(offset)
        while block := self._read_block():
            # A disk or copy failure leaves a run of null bytes, which can merge two rows.
            if b"\0" in block and b"\0\0" in block:
                location = self._format_line_location(offset, block.count(b"\n", 0, block.index(b"\0\0")))
                raise InputError(
                    t"{location} has null bytes, so the file is corrupt. Copy or export it again."
                )
            row_count = count_well_formed_rows(block, self._separator, self.column_names)
            if row_count is None:
                block, row_count = self._normalize_block(block, offset)
                if self._normalized_file is None:
                    self._normalized_file = self._register_finalizer(tempfile.TemporaryFile())  # noqa: SIM115
                    self._normalized_file.writelines(self._iter_blocks_before(offset))
            if self._normalized_file:
                self._normalized_file.write(block)
            if block:
                self._last_blocks.append(block)
            self._block_starts.append(_BlockStart(self.height, offset))
            self.height, offset = self.height + row_count, self._utf8_file.tell()
            task.done = offset

    def _read_block(self) -> bytes:
        """Read a block of complete lines, extended to the end of any open quoted cell."""
        chunks = [self._utf8_file.read(BLOCK_SIZE), self._utf8_file.readline()]
        quote_count = sum(count_character(chunk, '"') for chunk in chunks if b'"' in chunk)
        while quote_count % 2 and len(chunks) < _MAX_LINES_PER_CELL and (line := self._utf8_file.readline()):
            chunks.append(line)
            quote_count += line.count(b'"')
        return b"".join(chunks)

    def _normalize_block(self, block: bytes, offset: int) -> tuple[bytes, int]:
        """Return `block` as well-formed CSV, and its row count."""
        buffer, row_count = io.StringIO(), 0
        writer = csv.writer(buffer, delimiter=self._separator)
        for _, cells in self._parse_rows_strictly(block, offset):
            writer.writerow(cells)
            row_count += 1
        return buffer.getvalue().encode(), row_count

    def _parse_rows_strictly(self, block: bytes, offset: int) -> Iterator[tuple[int, list[str]]]:
        """Yield each row's line index in `block` and its cells. An open last row is read to its end."""
        lines = io.BytesIO(block).readlines()
        reader = csv.reader(
            map(bytes.decode, chain(lines, self._utf8_file)),
            delimiter=self._separator,
            skipinitialspace=self._skip_initial_space,
            strict=True,
        )
        column_count = len(self.column_names)
        while (line_index := reader.line_num) < len(lines):
            try:
                cells = next(reader)
            except UnicodeDecodeError as error:
                raise make_decode_error(
                    self.path, self._get_line_number(offset) + reader.line_num, "utf-8", error
                ) from None
            except csv.Error:
                raise InputError(
                    t"{self._format_line_location(offset, line_index)}: "
                    t"this row cannot be split into cells. Look for a "
                    t"quote that is not closed or has text after it, or a truncated file."
                ) from None
            if not "".join(cells).strip():
                if not self.first_blank_row_location and max(len(cells), 1) >= self._min_cell_count:
                    self.first_blank_row_location = self._format_line_location(offset, line_index)
            elif self._header.matches_row(cells):
                if not self._header_may_repeat:
                    self._header.validate_repeated_header(self._format_line_location(offset, line_index))
                self._header_may_repeat = True
            elif len(cells) == column_count:
                yield line_index, cells
            elif len(cells) < self._min_cell_count or "".join(cells[column_count:]).strip():
                raise self._make_ragged_row_error(self._format_line_location(offset, line_index), cells)
            else:
                yield line_index, cells[:column_count] + [""] * (column_count - len(cells))

    def _make_ragged_row_error(self, location: str, cells: list[str]) -> InputError:
        if len(cells) < self._min_cell_count:
            hint = (
                f"It ends before the column {self.column_names[len(cells)]!r}. "
                f"If the file is truncated, export it "
                "again; if this is a note, remove it."
            )
        else:
            hint = f"Put quotes around any cell that contains {SEPARATORS[self._separator]}."
        return InputError(
            t"{location}: the header has {len(self.column_names)} cells, but this row has "
            t"{len(cells)} (it starts with {cells[0][:40]!r}). {hint}"
        )

    def _iter_blocks_before(self, offset: int) -> Iterator[bytes]:
        """Yield the bytes before `offset` in blocks, then restore the file position."""
        original_offset = self._utf8_file.tell()
        self._utf8_file.seek(0)
        for start in range(0, offset, BLOCK_SIZE):
            yield self._utf8_file.read(min(BLOCK_SIZE, offset - start))
        self._utf8_file.seek(original_offset)

    def _get_line_number(self, offset: int) -> int:
        return 1 + sum(count_character(block, "\n") for block in self._iter_blocks_before(offset))

    def _format_line_location(self, offset: int, line_offset: int) -> str:
        return f"{self.path}, line {self._get_line_number(offset) + line_offset}"


def _iter_header_candidates(lines: list[str]) -> Iterator[tuple[_HeaderCandidate, list[str]]]:
    """Yield each line's cells under each separator, in descending order of cell count."""
    for start_line in range(len(lines)):
        candidates = []
        for separator in SEPARATORS:
            reader = csv.reader(lines[start_line:], delimiter=separator, skipinitialspace=True)
            try:
                cells = next(reader)
            except csv.Error:
                continue
            candidates.append((_HeaderCandidate(separator, start_line, start_line + reader.line_num), cells))
        yield from sorted(candidates, key=lambda candidate: -len(candidate[1]))
