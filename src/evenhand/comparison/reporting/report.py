"""The result of `compare`."""

from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import replace
from typing import override

import msgspec
from msgspec.structs import replace as replace_fields
lazy from matplotlib.axes import Axes

from evenhand.comparison.results import Change, ComparisonResult
from evenhand.comparison.search import CandidateSearch, FittedScorecards
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter, format_count
from evenhand.mitigation.scorecard.training_records import ScorecardRecords
from evenhand.report.document import Document
from evenhand.report.records import Record, Records
from evenhand.report.result import ReportOptions, Result
from evenhand.report.suppression import Suppression
lazy from evenhand.comparison.reporting.document import build_comparison_document, build_suppressed_document
lazy from evenhand.comparison.reporting.tables import ComparisonTables
lazy from evenhand.io.writers import FilePath
lazy from evenhand.report.renderers.figure import draw_chart

_RECORD_COLUMNS: Mapping[str, type] = {
    **dict.fromkeys(["model", "verdict", "attribute", "measure"], str),
    **dict.fromkeys(["today", "candidate", "change", "low", "high"], float),
}


class ComparisonReport(Result):
    """The results of `compare`. Print it, or display it in a notebook.

    Parameters
    ----------
    result : ComparisonResult
        The statistics. Use `evenhand.compare` to create an instance.
    search : CandidateSearch
        The rows, from which a report is recomputed if it must suppress a group.
    scorecards : FittedScorecards
        The scorecards that were attempted.
    options : ReportOptions
        The report's title and suppression threshold.

    Attributes
    ----------
    alternatives : list of str
        The candidates that are shown to narrow a gap within the tolerance, and not shown to widen another.
        The one that is shown to narrow a gap most is first.
    policies : dict
        Each scorecard as an uncertified `Policy`, by name. Its threshold selects as many of the development
        sample as the current model does.

    See Also
    --------
    compare : Create the report.

    Examples
    --------
    >>> import evenhand as eh
    >>> models = {"today": [0.4, 0.1, 0.9, 0.6] * 100, "new": [0.8, 0.1, 0.9, 0.3] * 100}
    >>> report = eh.compare(models, [1, 0] * 200, sensitive_features={"sex": ["F", "F", "M", "M"] * 100})
    >>> report.to_frame().select("measure", "today", "candidate").rows()[:2]
    [('accuracy', 0.5, 1.0), ('selection_rate_gap', 1.0, 0.0)]
    """

    def __init__(
        self,
        result: ComparisonResult,
        search: CandidateSearch,
        scorecards: FittedScorecards,
        options: ReportOptions,
    ) -> None:
        self._result, self._search, self._scorecards, self._options = result, search, scorecards, options
        self.alternatives, self.policies = list(result.alternatives), dict(scorecards.policies)

    @property
    @override
    def kind(self) -> str:
        """The kind of result, which is "comparison"."""
        return "comparison"

    def plot(self, ax: Axes | None = None, *, attribute: str | None = None) -> Axes:
        """Plot each candidate's change in accuracy against its change in the first constrained gap.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw in. By default a new pyplot figure is created.
        attribute : str, optional
            The attribute whose gap is drawn. The default is the first.

        Returns
        -------
        matplotlib.axes.Axes
        """
        tables = self._build_tables(self._options.min_cell)[0]
        gaps = [] if tables is None else tables.constrained_gaps
        if tables is None or not (matches := [gap for gap in gaps if attribute in (None, gap[0])]):
            raise InputError(
                t"There is no gap to plot for {Parameter('attribute', attribute)}. The attributes with "
                t"results are {format_values(dict(gaps)) or 'none'}."
            )
        return draw_chart(tables.build_chart(*matches[0]), ax)

    @override
    def to_html(
        self,
        path: FilePath | None = None,
        *,
        source: Mapping[str, str] | None = None,
        settings: str = "",
        inputs: Iterable[FilePath] = (),
        min_cell: int | None = None,
    ) -> str:
        """Return the record of the search as one HTML page that needs no network and no JavaScript.

        Parameters
        ----------
        path : str or path, optional
            A file to which the page is also written, atomically.
        source : mapping of str to str, optional
            The provenance of the input, such as its file name and its checksum under the key "SHA-256".
        settings : str, default=""
            The TOML with which `--config` repeats the report.
        inputs : iterable of str or path, default=()
            The input files. The output overwrites none of them, and gets no wider permissions.
        min_cell : int, optional
            Overrides the `min_cell` that was passed to `compare`.

        Returns
        -------
        str
        """
        report = copy(self)
        report._options = self._options if min_cell is None else replace(self._options, min_cell=min_cell)
        return Result.to_html(report, path, source=source, settings=settings, inputs=inputs)

    @override
    def build_document(self, *, suppress: bool = True) -> Document:
        tables, note = self._build_tables(self._options.min_cell if suppress else 0)
        if tables is None:
            return build_suppressed_document(self._options.title, note)
        return build_comparison_document(tables, self._options.title, note)

    def _build_tables(self, min_cell: int) -> tuple[ComparisonTables | None, str]:
        """Return the publishable tables, if there are any, and the note on suppression.

        One person's score moves every candidate's matched threshold, and so every statistic. Hiding cells is
        therefore not enough, and the comparison is repeated without the small groups. Only the list of
        alternatives is that of all the rows, since a record of the search must not omit or invent one.
        """
        search, scorecards, result, note = self._search, self._scorecards, self._result, ""
        if min_cell > 1:
            rows, holdout_rows = search.remove_small_groups(search.rows, min_cell), scorecards.holdout_rows
            holdout_rows = holdout_rows and search.remove_small_groups(holdout_rows, min_cell)
            if rows is not search.rows or holdout_rows is not scorecards.holdout_rows:
                note = (
                    f"Groups of fewer than {min_cell} people are suppressed. The numbers shown exclude those "
                    f"{format_count(search.rows.input_row_count - rows.input_row_count, 'row')}, but the "
                    "list of alternatives uses all rows."
                )
                if not len(rows) or (holdout_rows is not None and not len(holdout_rows)):
                    return None, note
                try:
                    records = ScorecardRecords.from_dataset(search.dataset, rows)
                    result = search.evaluate_candidates(
                        rows, records, replace(scorecards, holdout_rows=holdout_rows)
                    )
                except InputError:  # fewer than two groups remain, or the reference group does not
                    return None, note
                result = _copy_alternatives(self._result, result)
        return ComparisonTables(result, scorecards.policies, Suppression(min_cell)), note

    @override
    def _serialize_fields(self) -> Mapping[str, object]:
        fields: dict[str, object] = msgspec.to_builtins(self._result)
        return fields

    @override
    def _build_records(self) -> Records:
        rows: list[Record] = []
        for name, candidate in self._result.candidates.items():
            measures: list[tuple[str | None, str, Change]] = [(None, "accuracy", candidate.accuracy)]
            for attribute, changes in candidate.attributes.items():
                measures += [(attribute, f"{metric}_gap", gap) for metric, gap in changes.gaps.items()]
                measures.append((attribute, "lowest_impact_ratio", changes.lowest_impact_ratio))
            for key, measure, item in measures:
                values = item.baseline, item.candidate, item.change.value, item.change.low, item.change.high
                rows.append(
                    dict(zip(_RECORD_COLUMNS, (name, candidate.verdict, key, measure, *values), strict=True))
                )
        return Records(rows, _RECORD_COLUMNS, ["model"])


def _copy_alternatives(source: ComparisonResult, target: ComparisonResult) -> ComparisonResult:
    """Return `target` with the verdict of `source` for each candidate that only one calls an alternative."""
    candidates = dict(target.candidates)
    for name in set(source.alternatives) ^ set(target.alternatives):
        item = source.candidates[name]
        candidates[name] = replace_fields(
            candidates[name],
            verdict=item.verdict,
            blockers=item.blockers,
            narrowed_attributes=item.narrowed_attributes,
            relies_on_unknown_group_rule=item.relies_on_unknown_group_rule,
        )
    names = dict.fromkeys([*target.alternatives, *source.alternatives])
    return replace_fields(
        target, candidates=candidates, alternatives=[name for name in names if name in source.alternatives]
    )
