"""A monitoring report's tables and charts, computed without the rows of suppressed groups."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from evenhand.comparison.evaluator import partition_cells, partition_derivable_cells
from evenhand.dataset.arrays import FloatArray
from evenhand.messages import Text, capitalize_first, format_percentage_points, join_text
from evenhand.monitoring.analysis import MonitorAnalysis
from evenhand.monitoring.context import sum_by_group
from evenhand.monitoring.coverage import evaluate_latest_period
from evenhand.monitoring.diagnosis import Diagnosis, WindowSummary, diagnose_alarm
from evenhand.monitoring.history import compute_denominators, compute_history
from evenhand.monitoring.results import MonitoredLimit
from evenhand.report.charts import SERIES_COLORS, Axis, Point, ReferenceLine, Series, XYChart
from evenhand.report.document import Cell, Table
from evenhand.report.quantities import COUNT, PERCENT, POINTS, RATIO, SUPPRESSED, Quantity, Unit
from evenhand.report.suppression import Subpopulation, Suppression, find_suppressed_cells
from evenhand.stats.metrics import METRICS

_EVIDENCE = Unit(scale=100, suffix="%", boundary=1)
_RELATIVE_RISK = Unit(digits=2)
_DISPARITY_COLUMN, _EVIDENCE_COLUMN = 2, 3
_SHARE_NAME, _SCORE_NAME = "share of rows", "mean score"


@dataclass(frozen=True)
class WindowCells:
    """The published cells of a `WindowSummary`."""

    label: Text
    rates: list[Quantity]
    proportions: list[Quantity]
    mean_scores: list[Quantity]
    disparity: Quantity
    relative_risk: Quantity


@dataclass(frozen=True)
class AlarmCells:
    """The published description of an alarm. In every list, the disadvantaged group is first."""

    groups: list[str]
    before: WindowCells | None
    after: WindowCells
    diagnosis: Diagnosis
    is_higher: bool  # whether the disadvantaged group has the higher rate


class MonitorTables:
    """The cells of one report.

    A group with fewer than `min_cell` people in a period is removed from that period before anything is
    estimated, so no published statistic depends on its results. The evidence cannot be recomputed without
    changing the alarm, so it is suppressed from the first such period on.
    """

    def __init__(self, analysis: MonitorAnalysis, min_cell: int) -> None:
        self.analysis, self.context = analysis, analysis.context
        self.period_labels = [str(label) for label in self.context.period_labels]
        totals = self.context.period_totals
        sizes = totals.sums.sample_size.sum(axis=(2, 3)).round(6)
        partitions = [partition_cells(item.memberships) for item in self.context.groupings.values()]
        self._is_removed = is_removed = np.zeros(sizes.shape, dtype=bool)
        for index in np.flatnonzero(((sizes > 0) & (sizes < min_cell)).any(axis=1)):
            differences = partition_derivable_cells(self.context.memberships, sizes[index], min_cell)
            is_removed[index] = find_suppressed_cells(sizes[index], partitions + differences, min_cell)
        self.suppression = Suppression(min_cell, frozenset(self._list_emptied_groups(sizes)))
        self.suppressed_count = round(totals.sums.count[is_removed].sum())
        self._totals, self._history = totals, analysis.history
        if is_removed.any():
            # Transposing aligns the mask with the first two axes of arrays of any rank.
            published = totals.map_arrays(lambda values: (values.T * ~is_removed.T).T)
            self._totals = replace(published, missing_predictions=totals.missing_predictions)
            self._history = compute_history(self.context, self._totals)
        score_sums = np.abs(self._totals.scores).sum(axis=(0, 1))
        self._has_scores = bool(score_sums[0] > 0)
        self._score_unit = Unit.from_magnitude(score_sums[1] / score_sums[0] if self._has_scores else 1, 3)

    def get_rate_name(self, metric_name: str) -> str:
        """Return the readers' name of a metric."""
        is_adverse = metric_name == "selection_rate" and self.context.options.adverse
        return "adverse decision rate" if is_adverse else metric_name.replace("_", " ")

    def describe_statistic(self, result: MonitoredLimit) -> Text:
        """Return the name of what `result` limits, as in "selection rate gap by sex"."""
        rate_name = self.get_rate_name(result.measure)
        if result.kind == "max_gap":
            name = f"{rate_name} gap"
        elif result.measure == "selection_rate":
            name = "impact ratio"
        else:
            name = f"ratio of one minus the {rate_name}" if result.uses_complement else f"{rate_name} ratio"
        reference = "" if result.reference is None else t"against {result.reference}"
        return join_text([t"{name} by {result.attribute}", reference])

    @cached_property
    def limit_tables(self) -> list[Table]:
        """For each limit, its gap or ratio in every period."""
        return [self._build_limit_table(index) for index in range(len(self.analysis.limits))]

    @cached_property
    def alarms(self) -> list[AlarmCells | None]:
        """For each limit, the description of its alarm."""
        return [self._build_alarm_cells(index) for index in range(len(self.analysis.limits))]

    def get_latest_disparity(self, index: int) -> Quantity:
        """Return the latest period's gap or ratio for the limit at `index`."""
        cell = self.limit_tables[index].rows[-1][_DISPARITY_COLUMN]
        assert isinstance(cell, Quantity)
        return cell

    def relies_on_unknown_group_rule(self, index: int) -> bool:
        """Return whether the latest period meets the limit at `index` only under that rule."""
        if not any(self.context.unknown_counts.values()) or not self._totals.sums.count[-1].any():
            return False
        context = replace(self.context, statistics=self._totals)
        return evaluate_latest_period(context, *context.limits[index]).relies_on_unknown_group_rule

    def build_limit_chart(self, index: int) -> XYChart:
        """Plot the gap or the ratio of the limit at `index` over time."""
        result, table = self.analysis.limits[index], self.limit_tables[index]
        cells = [row[_DISPARITY_COLUMN] for row in table.rows]
        points = [Point(x, cell) for x, cell in enumerate(cells) if isinstance(cell, Quantity)]
        is_gap, unit = result.kind == "max_gap", _get_unit(result)
        alarm_line = None
        if result.alarm is not None:
            alarm_line = ReferenceLine(self.context.period_labels.index(result.alarm), "the alarm")
        return XYChart(
            t"The {self.describe_statistic(result)} in each period",
            Axis("Period", categories=self.period_labels),
            Axis(table.headers[_DISPARITY_COLUMN], unit, includes_zero=is_gap),
            [Series(get_disparity_name(result).capitalize(), points)],
            ReferenceLine(result.limit, describe_limit(result)),
            alarm_line,
        )

    def build_alarm_table(self, index: int) -> Table | None:
        """Tabulate the two groups of an alarm, before and after its change point."""
        result, alarm = self.analysis.limits[index], self.alarms[index]
        if alarm is None:
            return None
        windows = [window for window in (alarm.before, alarm.after) if window is not None]
        rate_name = capitalize_first(self.get_rate_name(result.measure))
        rows: list[list[Cell]] = [
            [t"{rate_name}, {group}", *(window.rates[member] for window in windows)]
            for member, group in enumerate(alarm.groups)
        ]
        rows.append([self.limit_tables[index].headers[_DISPARITY_COLUMN], *(w.disparity for w in windows)])
        if alarm.is_higher and result.measure == "selection_rate":
            rows.append(["Relative risk", *(window.relative_risk for window in windows)])
        for member, group in enumerate(alarm.groups):
            rows.append([t"Share of rows, {group}", *(window.proportions[member] for window in windows)])
        for member, group in enumerate(alarm.groups if self._has_scores else []):
            rows.append([t"Mean score, {group}", *(window.mean_scores[member] for window in windows)])
        return Table(
            t"The groups behind the alarm on the {self.describe_statistic(result)}",
            ["Measure", *(window.label for window in windows)],
            rows,
            "The alarm's periods are those in which the limit is exceeded most clearly, so they can "
            "overstate the usual disparity.",
        )

    def build_group_blocks(self, attribute: str) -> list[XYChart | Table]:
        """Plot and tabulate each group's rates, share of the rows and mean score in every period."""
        columns = self._build_group_columns(attribute)
        groups = self.analysis.history.attributes[attribute]
        has_missing = any(any(group.missing_prediction_counts) for group in groups.values())
        rows: list[list[Cell]] = [
            [
                period,
                label,
                Quantity(group.row_counts[index], COUNT),
                *[Quantity(group.missing_prediction_counts[index], COUNT)] * has_missing,
                *(cells[label][index] for cells in columns.values()),
            ]
            for index, period in enumerate(self.period_labels)
            for label, group in groups.items()
            if group.row_counts[index] or group.missing_prediction_counts[index]
        ]
        headers = [
            "Period",
            "Group",
            "Rows",
            *["Rows without a decision"] * has_missing,
            *map(capitalize_first, columns),
        ]
        alarmed = [
            label
            for result in self.analysis.limits
            if result.attribute == attribute and result.alarm is not None
            for label in (result.low_group, result.high_group)
            if label is not None
        ]
        by_size = sorted(groups, key=lambda label: -sum(groups[label].row_counts))
        plotted = list(dict.fromkeys([*alarmed, *by_size]))[: len(SERIES_COLORS)]

        def build_series(label: str, cells: list[Quantity]) -> Series:
            counts = groups[label].row_counts
            return Series(label, [Point(x, cell) for x, cell in enumerate(cells) if counts[x]])

        charts = [
            XYChart(
                t"{capitalize_first(name)} by {attribute}",
                Axis("Period", categories=self.period_labels),
                Axis(capitalize_first(name), self._score_unit if name == _SCORE_NAME else PERCENT),
                [build_series(label, cells[label]) for label in plotted],
                note=""
                if len(plotted) == len(groups)
                else f"The chart shows {len(plotted)} of the {len(groups)} groups; the table has all.",
            )
            for name, cells in columns.items()
        ]
        return [*charts, Table(t"Every period by {attribute}", headers, rows, label_column_count=2)]

    def _list_emptied_groups(self, sizes: FloatArray) -> list[Subpopulation]:
        """Return the groups that lose all their people in a period, given `sizes` by period and cell."""
        keys: list[Subpopulation] = []
        for name, grouping in self.context.groupings.items():
            before, after = (
                sum_by_group(values, grouping) > 0 for values in (sizes, sizes * ~self._is_removed)
            )
            labels = grouping.format_labels()
            keys += [
                _make_key(index, name, labels[group])
                for index, group in np.argwhere(before & ~after).tolist()
            ]
        return keys

    def _build_limit_table(self, limit_index: int) -> Table:
        result, unit = self.analysis.limits[limit_index], _get_unit(self.analysis.limits[limit_index])
        unmonitored = {
            item.period: ["exceeded per person" if item.cause == "per_person" else "not monitored"]
            for item in self.analysis.unmonitored_periods[limit_index]
        }
        has_removed_rows = self._is_removed[:, self.context.groupings[result.attribute].cells].any(axis=1)
        # A late batch counts in a later period, never in an earlier one.
        is_evidence_suppressed = np.logical_or.accumulate(has_removed_rows)
        rows: list[list[Cell]] = []
        for index, label in enumerate(self.context.period_labels):
            estimate = self._history.estimates[limit_index][index]
            disparity = self.suppression.redact(
                Quantity.from_estimate(estimate, unit, self.context.options.confidence),
                sample_size=self._history.min_denominators[limit_index][index],
            )
            statuses = ["alarm"] * (label == result.alarm) + unmonitored.get(label, [])
            rows.append(
                [
                    self.period_labels[index],
                    Quantity(self.analysis.history.row_counts[index], COUNT),
                    SUPPRESSED if estimate.low is None and has_removed_rows[index] else disparity,
                    SUPPRESSED
                    if is_evidence_suppressed[index]
                    else Quantity(result.evidence[index], _EVIDENCE),
                    capitalize_first(", ".join(statuses)),
                ]
            )
        disparity_header = get_disparity_name(result).capitalize() + " (percentage points)" * (
            result.kind == "max_gap"
        )
        headers = ["Period", "Rows", disparity_header, "Evidence (alarm at 100%)", "Status"]
        if is_evidence_suppressed.all():
            del headers[_EVIDENCE_COLUMN]
            for row in rows:
                del row[_EVIDENCE_COLUMN]
        return Table(t"The {self.describe_statistic(result)}, by period", headers, rows)

    def _build_alarm_cells(self, index: int) -> AlarmCells | None:
        result, (limit, metric) = self.analysis.limits[index], self.context.limits[index]
        if result.alarm is None or result.high_group is None or result.low_group is None:
            return None
        names = [result.high_group, result.low_group]
        labels = self.context.groupings[limit.name].format_labels()
        pair, alarm_index = list(map(labels.index, names)), self.context.period_labels.index(result.alarm)
        diagnosis = diagnose_alarm(self.context, self._totals, limit, metric, pair, alarm_index)
        is_higher = self.context.options.adverse and metric.has_fixed_denominator
        members = [0, 1] if is_higher and not limit.uses_complement else [1, 0]

        def build_cells(window: WindowSummary) -> WindowCells:
            first, last = (self.period_labels[window.periods[end]] for end in (0, -1))
            rates = [
                self.suppression.redact(
                    Quantity(window.rates[member], PERCENT), sample_size=window.denominators[member]
                )
                for member in members
            ]
            disparity = Quantity.from_estimate(
                window.disparity, _get_unit(result), self.context.options.confidence
            )
            first_rate, second_rate = (rate.value for rate in rates)
            relative_risk = first_rate / second_rate if first_rate is not None and second_rate else None
            return WindowCells(
                first if first == last else t"{first} to {last}",
                rates,
                [Quantity(window.proportions[member], PERCENT) for member in members],
                [Quantity(window.mean_scores[member], self._score_unit) for member in members],
                self.suppression.redact(disparity, sample_size=min(window.denominators)),
                Quantity(relative_risk, _RELATIVE_RISK),
            )

        before = None if diagnosis.before is None else build_cells(diagnosis.before)
        return AlarmCells(
            [names[member] for member in members], before, build_cells(diagnosis.after), diagnosis, is_higher
        )

    def _build_group_columns(self, attribute: str) -> dict[str, dict[str, list[Quantity]]]:
        """Return the cells by statistic, group and period."""
        columns: dict[str, dict[str, list[Quantity]]] = {}
        grouping, groups = self.context.groupings[attribute], self._history.attributes[attribute]
        denominators = {
            name: compute_denominators(self._totals.sums.sample_size, grouping, METRICS[name]).T.tolist()
            for name in next(iter(groups.values())).rates
        }
        for group_index, (label, group) in enumerate(groups.items()):
            keys = [_make_key(index, attribute, label) for index in range(len(self.period_labels))]
            series = {
                self.get_rate_name(name): (values, PERCENT, denominators[name][group_index])
                for name, values in group.rates.items()
            }
            series[_SHARE_NAME] = group.proportions, PERCENT, group.sample_sizes
            if self._has_scores:
                series[_SCORE_NAME] = group.mean_scores, self._score_unit, group.sample_sizes
            for name, (values, unit, sizes) in series.items():
                columns.setdefault(name, {})[label] = [
                    self.suppression.redact(
                        Quantity(value if size else None, unit), key, sample_size=size or None
                    )
                    for value, key, size in zip(values, keys, sizes, strict=True)
                ]
        return columns


def get_disparity_name(result: MonitoredLimit) -> str:
    """Return the short name of what `result` limits."""
    if result.kind == "max_gap":
        return "gap"
    return "impact ratio" if result.measure == "selection_rate" else "ratio"


def describe_limit(result: MonitoredLimit) -> str:
    """Return a phrase such as "the limit of 5 percentage points"."""
    value = format_percentage_points(result.limit) if result.kind == "max_gap" else f"{result.limit:g}"
    return f"the limit of {value}"


def _get_unit(result: MonitoredLimit) -> Unit:
    return (POINTS if result.kind == "max_gap" else RATIO).with_boundary(result.limit)


def _make_key(period_index: int, attribute: str, group: str) -> Subpopulation:
    # The axis of periods is None, which no attribute can be named.
    return frozenset({(None, period_index), (attribute, group)})
