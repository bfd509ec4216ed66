"""The result of `plan_raises`."""

from collections.abc import Mapping
from functools import cached_property
from typing import Literal, overload, override

import msgspec
import numpy as np
lazy import pandas as pd
lazy import polars as pl

from evenhand.pay.raise_document import RaiseDocumentBuilder
from evenhand.pay.raise_result import CurvePoint
from evenhand.pay.raise_solution import RaiseSolution
from evenhand.report.document import Document
from evenhand.report.records import Backend, Records
from evenhand.report.result import ReportOptions, Result

ADDED_COLUMNS: dict[str, type] = {
    "expected_pay": float,
    "raise_amount": float,
    "new_pay": float,
    "reason": str,
}
_REASONS = (
    "Raised",
    "Pay or hours are missing",
    "Unknown group",
    "Reference group",
    "Group is too small for a target",
    "At or above expected pay",
    "A raise would not reduce the gap",
    "Eligible, but not needed or not affordable",
)


class RaisePlan(Result):
    """Proposed raises. Print it, or display it in a notebook.

    `to_frame` and `to_csv` have one row for each input row. No other output has an individual's figures.

    Parameters
    ----------
    solution : RaiseSolution
        The raises, as `evenhand.plan_raises` computes them.
    options : ReportOptions
        The title, and the smallest number of people whose results are published.

    See Also
    --------
    plan_raises : Create a plan.
    """

    def __init__(self, solution: RaiseSolution, options: ReportOptions) -> None:
        self._solution, self._options, self._summary = solution, options, solution.summarize_plan()

    @property
    @override
    def kind(self) -> str:
        """The kind of result, which is "raises"."""
        return "raises"

    @property
    def cost(self) -> float:
        """The sum of the raises."""
        return self._summary.cost

    @cached_property
    def _curve(self) -> list[CurvePoint]:
        return self._solution.compute_curve()

    @override
    def build_document(self, *, suppress: bool = True) -> Document:
        min_cell = self._options.min_cell if suppress else 0
        return RaiseDocumentBuilder(
            self._summary, self._curve, self._options.title, min_cell
        ).build_document()

    @override
    def _serialize_fields(self) -> Mapping[str, object]:
        return {
            "format": 1,
            **msgspec.to_builtins(self._summary),
            "curve": list(map(msgspec.to_builtins, self._curve)),
        }

    @overload
    def to_frame(self, backend: Literal["polars"] = "polars") -> pl.DataFrame: ...
    @overload
    def to_frame(self, backend: Literal["pandas"]) -> pd.DataFrame: ...
    @override
    def to_frame(self, backend: Backend = "polars") -> pl.DataFrame | pd.DataFrame:
        """Return one row for each input row, in order.

        Parameters
        ----------
        backend : {"polars", "pandas"}, default="polars"
            The library whose data frame is returned.

        Returns
        -------
        polars.DataFrame or pandas.DataFrame
            `group`, `pay`, `expected_pay`, `raise_amount`, `new_pay` and `reason`.
        """
        return self._build_frame() if backend == "polars" else self._build_records().to_frame(backend)

    @override
    def _build_records(self) -> Records:
        return Records(self._build_frame().to_dicts(), {"group": str, "pay": float, **ADDED_COLUMNS})

    def _build_frame(self) -> pl.DataFrame:
        solution, payroll = self._solution, self._solution.payroll
        is_candidate = np.zeros(len(payroll), dtype=bool)
        is_candidate[solution.candidates] = True
        conditions = [
            solution.raise_amounts > 0,
            ~payroll.has_pay,
            payroll.groups < 0,
            payroll.groups == solution.reference,
            ~solution.is_targeted[payroll.groups],
            solution.expected_pay <= payroll.pay,
            ~is_candidate,
        ]
        reasons = np.select(conditions, list(range(len(conditions))), len(conditions))
        return pl.DataFrame(
            {
                "group": pl.Series([*payroll.labels, None]).gather(payroll.groups),
                "pay": payroll.pay,
                "expected_pay": solution.expected_pay,
                "raise_amount": solution.raise_amounts,
                "new_pay": solution.new_pay,
                "reason": pl.Series(_REASONS).gather(reasons),
            },
            nan_to_null=True,
        )
