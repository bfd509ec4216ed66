"""The base class that gives every result the same output methods."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, overload

lazy import pandas as pd
lazy import polars as pl

from evenhand.errors import InputError
from evenhand.messages import Parameter, format_text
from evenhand.report.document import Document
from evenhand.report.records import Backend, Records
from evenhand.report.suppression import DEFAULT_MIN_CELL
lazy from evenhand.io.writers import FilePath, write_bytes, write_text
lazy from evenhand.report.renderers.html import render_html, render_iframe
lazy from evenhand.report.renderers.text import render_summary, render_text
lazy from evenhand.report.renderers.workbook import render_workbook


@dataclass(frozen=True)
class ReportOptions:
    """The arguments that change how a result is presented, and none of its numbers."""

    title: str | None = None
    min_cell: int = DEFAULT_MIN_CELL

    def __post_init__(self) -> None:
        min_cell: object = self.min_cell
        if isinstance(min_cell, bool) or not isinstance(min_cell, Integral) or self.min_cell < 0:
            raise InputError(t"{Parameter('min_cell')} must be a non-negative integer; got {min_cell!r}.")


class Result(ABC):
    """The result of an analysis. Print it, or display it in a notebook.

    HTML reports, workbooks and plots are meant for circulation, and suppress results for fewer than
    `min_cell` people. Text, JSON, CSV and data frames contain every number.
    """

    @property
    @abstractmethod
    def kind(self) -> str:
        """The kind of result, which is also the `kind` key of its JSON."""

    @abstractmethod
    def build_document(self, *, suppress: bool = True) -> Document:
        """Build the content of the report.

        Parameters
        ----------
        suppress : bool, default=True
            Whether to suppress the results of small groups.

        Returns
        -------
        Document
        """

    @abstractmethod
    def _serialize_fields(self) -> Mapping[str, object]:
        """Return every JSON key except `kind`."""

    @abstractmethod
    def _build_records(self) -> Records:
        """Return the rows of `to_frame`."""

    def findings(self) -> list[str]:
        """List the conclusions.

        Returns
        -------
        list of str
            The verdicts on limits, then the other findings in order of importance.
        """
        return [str(finding) for finding in self.build_document(suppress=False).all_findings]

    def verdicts(self) -> list[str]:
        """List the conclusion on each limit.

        Returns
        -------
        list of str
            Empty if there are no limits.
        """
        return [str(verdict) for verdict in self.build_document(suppress=False).verdicts]

    def summary(self) -> str:
        """Return one screen of text, which is also what `print` shows.

        Returns
        -------
        str
            The leading findings, the main table and the verdicts.
        """
        return render_summary(self.build_document(suppress=False))

    def to_text(self, max_rows: int | None = None) -> str:
        """Return every table and finding as text.

        Parameters
        ----------
        max_rows : int, optional
            The number of rows to show of each table. By default all are shown.

        Returns
        -------
        str
        """
        return render_text(self.build_document(suppress=False), max_rows)

    def to_dict(self) -> dict[str, Any]:
        """Return every number, in a new dictionary that JSON can represent.

        Returns
        -------
        dict
            Undefined values are None.
        """
        return {"kind": self.kind, **self._serialize_fields()}

    def to_json(self) -> str:
        """Return `to_dict` as JSON.

        Returns
        -------
        str
        """
        return json.dumps(self.to_dict(), indent=2, allow_nan=False) + "\n"

    def to_csv(self) -> str:
        """Return the main table as CSV in which no value can run as a formula.

        Returns
        -------
        str
        """
        return self._build_records().to_csv()

    @overload
    def to_frame(self, backend: Literal["polars"] = "polars") -> pl.DataFrame: ...

    @overload
    def to_frame(self, backend: Literal["pandas"]) -> pd.DataFrame: ...

    def to_frame(self, backend: Backend = "polars") -> pl.DataFrame | pd.DataFrame:
        """Return the main table as a data frame.

        Parameters
        ----------
        backend : {"polars", "pandas"}, default="polars"
            The library whose data frame is returned.

        Returns
        -------
        polars.DataFrame or pandas.DataFrame
            Each estimate has three columns, such as `gap`, `gap_low` and `gap_high`.
        """
        return self._build_records().to_frame(backend)

    def to_html(
        self,
        path: FilePath | None = None,
        *,
        source: Mapping[str, str] | None = None,
        settings: str = "",
        inputs: Iterable[FilePath] = (),
    ) -> str:
        """Return the report as one HTML page that needs no network and no JavaScript.

        Parameters
        ----------
        path : str or path, optional
            A file to which the page is also written, atomically.
        source : mapping of str to str, optional
            The provenance of the input, such as its file name and its checksum under the key "SHA-256".
            Without that key, the page has a checksum of the results that it prints.
        settings : str, default=""
            The TOML with which `--config` repeats the report.
        inputs : iterable of str or path, default=()
            The input files. The output overwrites none of them, and gets no wider permissions.

        Returns
        -------
        str
        """
        html = render_html(self.build_document(), source or {}, settings)
        if path is not None:
            write_text(html, path, inputs=inputs, kind="page")
        return html

    def to_excel(
        self,
        path: FilePath,
        *,
        source: Mapping[str, str] | None = None,
        settings: str = "",
        inputs: Iterable[FilePath] = (),
    ) -> None:
        """Write the report as an Excel workbook.

        Parameters
        ----------
        path : str or path
            The `.xlsx` file, which is written atomically.
        source : mapping of str to str, optional
            The provenance of the input, such as its file name and its checksum under the key "SHA-256".
        settings : str, default=""
            The TOML with which `--config` repeats the report.
        inputs : iterable of str or path, default=()
            The input files. The output overwrites none of them, and gets no wider permissions.
        """
        if Path(path).suffix.lower() != ".xlsx":
            raise InputError(t"Cannot write {path}: a workbook's name must end in .xlsx.", parameter="path")
        write_bytes(render_workbook(self.build_document(), source or {}, settings), path, inputs=inputs)

    def __repr__(self) -> str:
        return self.summary().rstrip()

    def _repr_html_(self) -> str:
        document = self.build_document()
        return render_iframe(render_html(document, {}, ""), format_text(document.title))
