"""A result whose JSON also describes the command's input files."""

from collections.abc import Mapping
from typing import override

from evenhand.report.document import Document
from evenhand.report.records import Records
from evenhand.report.result import Result


class ExtendedResult(Result):
    """`result`, with the additional JSON keys `fields`."""

    def __init__(self, result: Result, fields: Mapping[str, object]) -> None:
        self._result, self._fields = result, fields

    @property
    @override
    def kind(self) -> str:
        """The kind of the wrapped result."""
        return self._result.kind

    @override
    def build_document(self, *, suppress: bool = True) -> Document:
        return self._result.build_document(suppress=suppress)

    @override
    def _serialize_fields(self) -> Mapping[str, object]:
        return {**self._result.to_dict(), **self._fields}

    @override
    def _build_records(self) -> Records:
        return self._result._build_records()
