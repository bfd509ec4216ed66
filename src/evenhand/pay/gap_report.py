"""The result of `report_pay_gap`."""

from collections.abc import Iterator, Mapping
from typing import override

import msgspec

from evenhand.pay.gap_document import GapDocumentBuilder
from evenhand.pay.gap_result import CategoryGaps, FlaggedGaps, PayGapResult, RankedGaps
from evenhand.report.document import Document
from evenhand.report.records import Record, Records
from evenhand.report.result import ReportOptions, Result

_COLUMNS: dict[str, type] = {
    "category": str,
    "measure": str,
    "group": str,
    "value": float,
    "value_low": float,
    "value_high": float,
    "exceeds_threshold": bool,
}


class PayGapReport(Result):
    """An employer's statutory pay gap figures. Print it, or display it in a notebook.

    HTML reports and workbooks suppress results for fewer than `min_cell` people. Text, JSON, CSV and data
    frames contain every number. `to_frame` has one row for each figure.

    Parameters
    ----------
    result : PayGapResult
        The figures, as `evenhand.report_pay_gap` computes them.
    options : ReportOptions
        The title, and the smallest number of people whose results are published.

    See Also
    --------
    report_pay_gap : Create a report.
    """

    def __init__(self, result: PayGapResult, options: ReportOptions) -> None:
        self._result, self._options = result, options

    @property
    @override
    def kind(self) -> str:
        """The kind of result, which is "pay_gap"."""
        return "pay_gap"

    @override
    def build_document(self, *, suppress: bool = True) -> Document:
        min_cell = self._options.min_cell if suppress else 0
        return GapDocumentBuilder(self._result, self._options.title, min_cell).build_document()

    @override
    def _serialize_fields(self) -> Mapping[str, object]:
        return {"format": 1, **msgspec.to_builtins(self._result)}

    @override
    def _build_records(self) -> Records:
        result = self._result
        rows = list(_iter_records(result))
        for name, category in result.categories.items():
            rows += [{"category": name, **record} for record in _iter_records(category)]
        return Records(rows, _COLUMNS)


def _iter_records(statistics: PayGapResult | CategoryGaps) -> Iterator[Record]:
    gaps_by_prefix = {
        "": statistics,
        "total_pay_": statistics.total_pay,
        "variable_pay_": statistics.variable_pay,
    }
    for prefix, gaps in gaps_by_prefix.items():
        if gaps is None:
            continue
        exceeds_threshold = gaps.exceeds_threshold if isinstance(gaps, FlaggedGaps) else None
        yield {"measure": f"{prefix}mean_gap", "value": gaps.mean_gap, "exceeds_threshold": exceeds_threshold}
        yield {"measure": f"{prefix}median_gap", "value": gaps.median_gap}
        for number, proportions in enumerate(gaps.quartiles if isinstance(gaps, RankedGaps) else (), 1):
            for label, proportion in proportions.items():
                yield {"measure": f"{prefix}quartile_{number}_share", "group": label, "value": proportion}
    if statistics.variable_pay is not None:
        for label, proportion in statistics.variable_pay.share_receiving.items():
            yield {"measure": "share_receiving", "group": label, "value": proportion}
    if (gap := statistics.adjusted_gap) is not None:
        yield {"measure": "adjusted_gap", "value": gap.value, "value_low": gap.low, "value_high": gap.high}
