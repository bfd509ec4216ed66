"""The result of `scan_subgroups`."""

from collections.abc import Mapping
from typing import override

import msgspec
lazy from matplotlib.axes import Axes

from evenhand.errors import InputError
from evenhand.report.document import Document
from evenhand.report.records import Record, Records
from evenhand.report.result import ReportOptions, Result
from evenhand.subgroups.results import Baseline, ScanMetadata, Subgroup
lazy from evenhand.report.renderers.figure import draw_chart
lazy from evenhand.subgroups.document import ScanDocumentBuilder

_ESTIMATE_NAMES = "rate", "comparison_rate", "difference", "difference_elsewhere"
_FIELD_TYPES: Mapping[str, type] = {
    "description": str,
    "size": int,
    "fraction": float,
    **dict.fromkeys(["attribute", "group", "comparison_group"], str),
}


class SubgroupScan(Result):
    """The results of `scan_subgroups`. Print it, or display it in a notebook.

    Parameters
    ----------
    subgroups : list of Subgroup
        The confirmed subgroups. Use `evenhand.scan_subgroups` to create an instance.
    baselines : list of Baseline
        The overall results.
    metadata : ScanMetadata
        The settings and the row accounting.
    options : ReportOptions
        The report's title and suppression threshold.

    Attributes
    ----------
    subgroups : list of Subgroup
        The confirmed subgroups, strongest first. Each has `conditions`, `description`, `size`, `rate`,
        `comparison_rate`, `difference` and `get_mask`.
    baselines : list of Baseline
        The `overall` rate, or each comparison's overall difference, and its `detectable_effects`.

    See Also
    --------
    scan_subgroups : Create the report.
    """

    def __init__(
        self,
        subgroups: list[Subgroup],
        baselines: list[Baseline],
        metadata: ScanMetadata,
        options: ReportOptions,
    ) -> None:
        self.subgroups, self.baselines, self._metadata, self._options = (
            subgroups,
            baselines,
            metadata,
            options,
        )

    @property
    @override
    def kind(self) -> str:
        """The kind of result, which is "subgroup_scan"."""
        return "subgroup_scan"

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot each subgroup's difference with its confidence interval.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw in. By default a new pyplot figure is created.

        Returns
        -------
        matplotlib.axes.Axes
        """
        if not self.subgroups:
            raise InputError(
                "No subgroup was confirmed, so there is nothing to plot. Print the scan instead."
            )
        return draw_chart(self.build_document().charts[0], ax)

    @override
    def build_document(self, *, suppress: bool = True) -> Document:
        # The scan itself lists nothing that a report would have to suppress.
        return ScanDocumentBuilder(
            self.subgroups, self.baselines, self._metadata, self._options
        ).build_document()

    @override
    def _serialize_fields(self) -> Mapping[str, object]:
        return {
            "format": 1,
            "subgroups": [subgroup.to_dict() for subgroup in self.subgroups],
            "baselines": msgspec.to_builtins(self.baselines),
            **msgspec.to_builtins(self._metadata),
        }

    @override
    def _build_records(self) -> Records:
        rows: list[Record] = []
        for subgroup in self.subgroups:
            row = {name: getattr(subgroup, name) for name in _FIELD_TYPES}
            for name in _ESTIMATE_NAMES:
                if (estimate := getattr(subgroup, name)) is not None:
                    row |= estimate.to_columns(name)
            rows.append(row)
        estimate_types = {
            name + suffix: float for name in _ESTIMATE_NAMES for suffix in ("", "_low", "_high")
        }
        return Records(rows, {**_FIELD_TYPES, **estimate_types})
