"""The result of `monitor`: its alarm, its state and its report."""

import hashlib
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self, override

import msgspec
lazy from matplotlib import pyplot
lazy from matplotlib.figure import Figure

from evenhand.errors import InputError
from evenhand.messages import Parameter, Text, format_count, format_text, join_series
from evenhand.monitoring.analysis import MonitorAnalysis
from evenhand.monitoring.coverage import evaluate_latest_period
from evenhand.monitoring.locking import lock_state_file
from evenhand.monitoring.state import MonitorState
from evenhand.monitoring.updates import PeriodLabel, PeriodUpdate, UpdateStatus
from evenhand.report.document import Document
from evenhand.report.records import Record, Records
from evenhand.report.result import ReportOptions, Result
from evenhand.report.suppression import DEFAULT_MIN_CELL
lazy from evenhand.io.writers import FilePath, write_text
lazy from evenhand.monitoring.reporting.document import build_monitor_document
lazy from evenhand.monitoring.reporting.tables import MonitorTables
lazy from evenhand.report.renderers.figure import draw_chart

_DESCRIPTIONS_BY_STATUS: Mapping[UpdateStatus, str] = {
    "new": "New periods",
    "extended": "Periods to which rows were added",
    "revised": "Periods whose decisions, outcomes or weights were revised",
    "unchanged": "Periods that were sent again and not counted twice",
    "already counted": "Periods of which a part was sent again and not counted twice",
}
_DEFAULT_OPTIONS = ReportOptions()


class Watch(Result):
    """The results of a monitor so far. Print it, save it, or pass it to the next run as `resume`.

    Parameters
    ----------
    state : MonitorState
        The settings and the sums. Use `evenhand.monitor` or `Watch.load` to create an instance.
    updates : sequence of PeriodUpdate, default=()
        What the latest run did to each of its periods.
    notes : sequence of str or Template, default=()
        Sentences on the latest run's rows.
    options : ReportOptions, optional
        The report's title and suppression threshold.
    predecessor : Watch, optional
        The result that the latest run continued.

    See Also
    --------
    monitor : Start or continue a monitor.

    Examples
    --------
    >>> import evenhand as eh
    >>> sex, month = ["F", "M"] * 200, [1] * 200 + [2] * 200
    >>> watch = eh.monitor([1, 1, 0, 0] * 100, period=month, sensitive_features=sex, max_gap=0.05)
    >>> watch.periods, watch.alarm is None
    ([1, 2], True)
    """

    def __init__(
        self,
        state: MonitorState,
        updates: Sequence[PeriodUpdate] = (),
        notes: Sequence[Text] = (),
        options: ReportOptions = _DEFAULT_OPTIONS,
        predecessor: Watch | None = None,
    ) -> None:
        self._analysis, self._updates, self._options = MonitorAnalysis(state), list(updates), options
        self._notes = [format_text(note) for note in notes]
        # The checksum of each state file when this result or a predecessor last read or wrote it.
        self._file_checksums: ChainMap[Path, str | None] = (
            ChainMap() if predecessor is None else predecessor._file_checksums.new_child()
        )

    @property
    @override
    def kind(self) -> str:
        """The kind of result, which is "monitor"."""
        return "monitor"

    @property
    def alarm(self) -> PeriodLabel | None:
        """The first period by which a limit is shown to be exceeded, or None. A period can be numbered 0."""
        return self._analysis.alarm

    @property
    def unmonitored(self) -> bool:
        """Whether the latest rows could hide an exceeded limit, or one is exceeded only per person."""
        is_compared = all(result.is_compared for result in self._analysis.limits)
        return not is_compared or any(period is not None for period in self._analysis.unresolved_periods)

    @property
    def periods(self) -> list[PeriodLabel]:
        """The periods so far, in chronological order."""
        return list(self._analysis.context.period_labels)

    @property
    def state(self) -> MonitorState:
        """The settings and the sums, which `save` writes."""
        return self._analysis.state

    def remarks(self) -> list[str]:
        """Describe what the latest run did with its periods and its rows.

        Returns
        -------
        list of str
        """
        sentences = []
        for status, description in _DESCRIPTIONS_BY_STATUS.items():
            if labels := [str(update.period) for update in self._updates if update.status == status]:
                sentences.append(format_text(t"{description}: {join_series(labels)}."))
        sentences += [
            f"The period {update.period} now has {format_count(-update.row_count_change, 'fewer row')}."
            for update in self._updates
            if update.row_count_change < 0
        ]
        return [*sentences, *self._notes]

    def save(self, path: FilePath) -> None:
        """Write the state as JSON, from which this release and later ones can resume.

        Parameters
        ----------
        path : str or path
            The file to write. It contains settings, sums and checksums, and no rows or ids.

        Raises
        ------
        InputError
            If this result continues the state at `path`, and another run has changed that file since.
        """
        resolved_path = Path(path).resolve()
        with lock_state_file(path):
            checksum = _compute_file_checksum(resolved_path)
            if checksum not in (None, self._file_checksums.get(resolved_path, checksum)):
                raise InputError(
                    t"Another run has changed {path} since this one read it, and saving would discard that "
                    t"run's rows. Repeat this run with {Parameter('resume', str(path))}."
                )
            write_text(self.state.to_json(), path, kind="json")
            self._file_checksums[resolved_path] = _compute_file_checksum(resolved_path)

    @classmethod
    def load(cls, path: FilePath, *, title: str | None = None, min_cell: int = DEFAULT_MIN_CELL) -> Self:
        """Read a saved state.

        Parameters
        ----------
        path : str or path
            The file that `save` wrote.
        title : str, optional
            The heading of the report.
        min_cell : int, default=5
            Reports suppress a group's results in a period in which it has fewer people than this.

        Returns
        -------
        Watch
        """
        # The checksum comes first, so that a concurrent change makes a later `save` fail.
        checksum = _compute_file_checksum(resolved_path := Path(path).resolve())
        result = cls(MonitorState.load(path), options=ReportOptions(title, min_cell))
        result._file_checksums[resolved_path] = checksum
        return result

    def plot(self) -> Figure:
        """Plot each limit's gap or ratio over time.

        Returns
        -------
        matplotlib.figure.Figure
            One panel for each limit and rate.
        """
        tables = MonitorTables(self._analysis, self._options.min_cell)
        limit_count = len(self._analysis.limits)
        figure = pyplot.figure(figsize=(6.4, 3.2 * limit_count), layout="constrained")
        for index in range(limit_count):
            draw_chart(tables.build_limit_chart(index), figure.add_subplot(limit_count, 1, index + 1))
        return figure

    @override
    def build_document(self, *, suppress: bool = True) -> Document:
        options = self._options if suppress else replace(self._options, min_cell=0)
        # The subtitle already names the periods of a first run.
        is_first_run = [update.status for update in self._updates] == ["new"] * len(self.periods)
        return build_monitor_document(
            self._analysis, self._notes if is_first_run else self.remarks(), options
        )

    @override
    def _serialize_fields(self) -> Mapping[str, object]:
        analysis, context, settings = self._analysis, self._analysis.context, self.state.settings
        limits = []
        for index, result in enumerate(analysis.limits):
            status = evaluate_latest_period(context, *context.limits[index])
            limits.append(
                msgspec.to_builtins(result)
                | {
                    "estimates": analysis.history.estimates[index],
                    "unwatched": [item.period for item in analysis.unmonitored_periods[index]],
                    "unwatched_causes": [item.cause for item in analysis.unmonitored_periods[index]],
                    "per_person_alarm": analysis.per_person_alarms[index],
                    "latest_verdict": status.verdict,
                    "blockers": list(status.blockers),
                    "relies_on_unknown_group_rule": status.relies_on_unknown_group_rule,
                }
            )
        fields = {
            "format": 1,
            "alarm": self.alarm,
            "unmonitored": self.unmonitored,
            "confidence": settings.confidence,
            "assumptions": context.options.stated_assumptions,
            "periods": self.periods,
            "rows": analysis.history.row_counts,
            "skipped_rows": [
                round(count) for count in context.period_totals.missing_predictions[..., 0].sum(axis=1)
            ],
            "limits": limits,
            "attributes": analysis.history.attributes,
            "unknown": context.unknown_counts,
            "sent": [{"period": update.period, "arrival": update.status} for update in self._updates],
        }
        builtins: dict[str, object] = msgspec.to_builtins(fields)
        return builtins

    @override
    def _build_records(self) -> Records:
        history, labels = self._analysis.history, self.periods
        rows: list[Record] = [
            {
                "attribute": result.attribute,
                "kind": result.kind,
                "measure": result.measure,
                "limit": result.limit,
                "period": label,
                "rows": row_count,
                "value": item.value,
                "low": item.low,
                "high": item.high,
                "evidence": evidence,
                "alarm": label == result.alarm,
            }
            for result, estimates in zip(self._analysis.limits, history.estimates, strict=True)
            for label, row_count, item, evidence in zip(
                labels, history.row_counts, estimates, result.evidence, strict=True
            )
        ]
        label_types = {type(label) for label in labels}
        columns: dict[str, type] = {"attribute": str, "kind": str, "measure": str, "limit": float}
        columns |= {"period": float if float in label_types else label_types.pop(), "rows": int}
        columns |= {"value": float, "low": float, "high": float, "evidence": float, "alarm": bool}
        return Records(rows, columns)


def _compute_file_checksum(path: Path) -> str | None:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return None
