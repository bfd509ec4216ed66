"""Merging a run into a monitor's state, without losing rows or counting them twice.

The state has no row ids, so it recognizes rows by the checksums of their dates. Rows on other dates are new.
Rows on counted dates are merged only if the checksums show that the run comes from the same data.
"""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import msgspec
import numpy as np

from evenhand.dataset.arrays import FloatArray
from evenhand.errors import InputError
from evenhand.messages import Parameter, format_count
from evenhand.monitoring.batch_statistics import Batch, BatchStatistics, align_cells
from evenhand.monitoring.date_ranges import DateRange, has_overlap, merge_overlapping_ranges, sum_date_ranges
from evenhand.monitoring.settings import MonitorSettings
from evenhand.monitoring.state import MonitorState

type MergeMode = Literal["verify", "append", "replace"]
type DuplicateAction = Literal["error", "skip", "add"]
type UpdateStatus = Literal["new", "extended", "revised", "unchanged", "already counted"]
type PeriodLabel = str | int | float
type NamedArrays = dict[str, FloatArray]

# Fewer rows than this can equal the counts of another source by coincidence.
_MIN_REPEATED_ROWS = 50
_RELATIVE_TOLERANCE = 1e-9
# A shorter interval without rows is never implausible, in days.
_MIN_OUTLIER_DISTANCE = 180
# A longer one is implausible however many rows lie beyond it, in days.
_MAX_PLAUSIBLE_DISTANCE = 5 * 365
_MAX_OUTLIER_FRACTION = 0.01
_DAYS_BY_PERIOD_KIND = {"days": 1, "weeks": 7, "months": 31, "quarters": 92, "years": 366}


@dataclass(frozen=True)
class RunStatistics:
    """One run's sums, with one batch for each period.

    Attributes
    ----------
    all_rows, new_rows : BatchStatistics
        Of all the rows, and of those outside every stored date range. They have the same batches.
    date_ranges : list of dict
        For each batch, its ranges by the index of the period's stored range that contains them. The key
        None has those of `new_rows`.
    """

    all_rows: BatchStatistics
    new_rows: BatchStatistics
    date_ranges: list[dict[int | None, list[DateRange]]]

    def get_date_ranges(self, batch_index: int) -> list[DateRange]:
        """Return all the ranges of one batch."""
        return [item for ranges in self.date_ranges[batch_index].values() for item in ranges]

    def compute_checksum(self) -> str:
        """Hash each period's first and last timestamps and its counts, and the total weight."""
        totals = [sum_date_ranges(self.get_date_ranges(index)) for index in range(len(self.date_ranges))]
        # The totals' own timestamps depend on how the stored ranges split the run.
        periods = [
            (batch.interval, total.row_count, total.decision_checksum, total.outcome_checksum)
            for batch, total in zip(self.all_rows.batches, totals, strict=True)
        ]
        content = msgspec.json.encode([periods, f"{self.all_rows.sums.weight.sum():.6g}"])
        return hashlib.blake2b(content, digest_size=8).hexdigest()


@dataclass(frozen=True)
class PeriodUpdate:
    """What a run did to one period. `row_count_change` counts the rows that have a decision."""

    period: PeriodLabel
    status: UpdateStatus
    row_count_change: int


@dataclass(frozen=True)
class _PeriodOverlap:
    """How a run's rows of one period relate to the stored ones.

    Attributes
    ----------
    batch_indices : list of int
        The stored batches that overlap the run's dates, directly or through one another.
    matches : list of tuple
        Each stored range that contains rows of the run, with the summary of those rows.
    omitted_ranges : list of DateRange
        The other ranges of `batch_indices`.
    outside_ranges : list of DateRange
        The ranges of the period's other batches.
    """

    batch: Batch
    batch_indices: list[int]
    matches: list[tuple[DateRange, DateRange]]
    new_ranges: list[DateRange]
    omitted_ranges: list[DateRange]
    outside_ranges: list[DateRange]

    @property
    def is_identical(self) -> bool:
        return all(stored.has_same_rows(incoming) for stored, incoming in self.matches)

    @property
    def repeated_ranges(self) -> list[DateRange]:
        return [stored for stored, incoming in self.matches if stored.has_same_decisions(incoming)]


def create_state(
    settings: MonitorSettings, run: RunStatistics, mode: MergeMode
) -> tuple[MonitorState, list[PeriodUpdate]]:
    """Return the state after a monitor's first run, and its periods as updates."""
    statistics, date_ranges, updates = run.all_rows, {}, []
    if mode == "append":
        checksum = run.compute_checksum()
        batches = tuple(replace(batch, run_checksum=checksum) for batch in statistics.batches)
        statistics = replace(statistics, batches=batches)
    row_counts = statistics.sums.count.sum(axis=(1, 2, 3)).tolist()
    for index, batch in enumerate(statistics.batches):
        date_ranges[batch.period.rank] = merge_overlapping_ranges(run.get_date_ranges(index))
        updates.append(PeriodUpdate(batch.period.label, "new", round(row_counts[index])))
    return MonitorState(settings, statistics, date_ranges), updates


def merge_run(
    state: MonitorState, run: RunStatistics, mode: MergeMode, on_duplicate: DuplicateAction
) -> tuple[MonitorState, list[PeriodUpdate]]:
    """Return the state after `run`, and what changed in each of its periods.

    Rows that supersede stored batches are entered as the difference from them, in a new batch.
    """
    _validate_compatibility(state.batch_statistics, run.all_rows)
    stored, all_rows = align_cells(state.batch_statistics, run.all_rows)
    new_rows = align_cells(state.batch_statistics, run.new_rows)[1]
    names = list(stored.sums.to_arrays() | all_rows.sums.to_arrays())
    stored_arrays, all_arrays, new_arrays = (
        _copy_arrays(item, names) for item in (stored, all_rows, new_rows)
    )
    overlaps = _find_overlaps(state, run)
    is_same_source = _is_same_source(state, overlaps)
    batches, date_ranges, updates = list(stored.batches), dict(state.date_ranges), []
    added_arrays: list[NamedArrays] = []
    checksum = run.compute_checksum() if mode == "append" else None
    skipped_ranks = set() if checksum is None else _find_retried_periods(stored, checksum, on_duplicate)
    for index, overlap in enumerate(overlaps):
        has_late_rows = mode != "verify" and bool(overlap.matches)
        batch = replace(overlap.batch, run_checksum=checksum, has_late_rows=has_late_rows)
        if (rank := batch.period.rank) in skipped_ranks:
            updates.append(PeriodUpdate(batch.period.label, "unchanged", 0))
            continue
        incoming = {name: values[index] for name, values in all_arrays.items()}
        difference = {
            name: incoming[name] - stored_arrays[name][overlap.batch_indices].sum(axis=0) for name in incoming
        }
        stored_ranges, incoming_ranges = date_ranges.get(rank, []), run.get_date_ranges(index)
        if mode == "verify" and overlap.matches:
            # Appended rows may be from another source, so larger counts do not show that a run has them.
            has_other_source = any(batches[item].run_checksum for item in overlap.batch_indices)
            has_same_counts = len(overlap.repeated_ranges) == len(overlap.matches)
            is_verified = is_same_source and (has_same_counts or not has_other_source)
            _validate_overlap(overlap, incoming, difference, is_same_source=is_verified)
        status: UpdateStatus
        if mode == "append" or not (overlap.batch_indices if mode == "replace" else overlap.matches):
            status, added = "extended" if stored_ranges else "new", incoming
            date_ranges[rank] = merge_overlapping_ranges([*stored_ranges, *incoming_ranges])
        elif mode == "verify" and overlap.omitted_ranges:
            status = "extended" if overlap.new_ranges else "already counted"
            added = {name: values[index] for name, values in new_arrays.items()}
            date_ranges[rank] = merge_overlapping_ranges([*stored_ranges, *overlap.new_ranges])
        else:
            status, added = _classify_difference(difference, incoming), difference
            date_ranges[rank] = merge_overlapping_ranges([*overlap.outside_ranges, *incoming_ranges])
            if status == "unchanged":
                _update_scores_and_sample_sizes(
                    stored_arrays, overlap.batch_indices[-1], difference, incoming
                )
            if status != "unchanged" or overlap.new_ranges or not overlap.is_identical:
                # From now on only the sum of these batches is meaningful, so they share one interval.
                for batch_index in overlap.batch_indices:
                    previous = batches[batch_index]
                    batches[batch_index] = replace(
                        previous,
                        start_timestamp=batch.start_timestamp,
                        end_timestamp=batch.end_timestamp,
                        run_checksum=None if mode == "replace" else previous.run_checksum,
                    )
        is_added = status not in ("unchanged", "already counted")
        if is_added:
            batches.append(batch)
            added_arrays.append(added)
        updates.append(PeriodUpdate(batch.period.label, status, round(added["count"].sum()) * is_added))
    arrays = {
        name: np.concatenate([values, *(added[name][None] for added in added_arrays)])
        for name, values in stored_arrays.items()
    }
    statistics = stored.with_arrays(tuple(batches), arrays)
    return replace(state, batch_statistics=statistics, date_ranges=date_ranges), updates


def validate_all_rows_resent(
    state: MonitorState, run: RunStatistics, mode: MergeMode, *, has_ids: bool
) -> None:
    """Check that `run` includes every stored row, since ids are only comparable within one run."""
    problem = None if has_ids else "has no ids"
    overlaps = {overlap.batch.period.rank: overlap for overlap in _find_overlaps(state, run)}
    for period in state.batch_statistics.periods:
        overlap = overlaps.get(period.rank)
        if (
            overlap is None
            or mode == "append"
            or overlap.outside_ranges
            or (mode == "verify" and overlap.omitted_ranges)
        ):
            problem = problem or f"lacks earlier rows of the period {period.label}"
    if problem:
        raise InputError(
            t"The monitor counts people, and this run {problem}. The state stores no ids, so a returning "
            t"person would count as new evidence and could cause a false alarm. Send all rows so far, with "
            t"{Parameter('person')}. If nobody in the new rows was in an earlier run, set "
            t"{Parameter('new_people', True)}."
        )


def validate_plausible_dates(statistics: BatchStatistics, new_periods: Collection[PeriodLabel]) -> None:
    """Reject a new period that is isolated from the others, as a mistyped year is."""
    periods = statistics.periods
    period_length = _DAYS_BY_PERIOD_KIND.get(periods[0].kind)
    if period_length is None or len(periods) < 2:
        return
    distances = np.diff([period.rank for period in periods])
    cumulative_counts = np.cumsum(statistics.sum_by_period(statistics.batch_counts).sum(axis=1))
    typical_distance = np.median(np.sort(distances)[:-1]) if len(distances) > 1 else period_length
    for index in np.flatnonzero(distances > max(_MIN_OUTLIER_DISTANCE, 3 * typical_distance)).tolist():
        earlier_count = cumulative_counts[index]
        later_count = cumulative_counts[-1] - cumulative_counts[index]
        outlier, neighbor = periods[index : index + 2][:: -1 if later_count <= earlier_count else 1]
        outlier_count = round(min(earlier_count, later_count))
        if distances[index] > _MAX_PLAUSIBLE_DISTANCE:
            is_implausible = outlier.label in new_periods or neighbor.label in new_periods
        else:
            is_rare = outlier_count < _MAX_OUTLIER_FRACTION * cumulative_counts[-1]
            is_implausible = is_rare and outlier.label in new_periods
        if is_implausible:
            raise InputError(
                t"The period {outlier.label} is {distances[index]:,.0f} days from {neighbor.label}, with no "
                t"rows between them and {format_count(outlier_count, 'row')} on its side. A wrong date would "
                t"misdate every later alarm. Correct it, or set {Parameter('keep_dates', True)} if it is "
                t"right."
            )


def _find_retried_periods(stored: BatchStatistics, checksum: str, action: DuplicateAction) -> set[float]:
    """Return the ranks of the periods to skip, because an appended run had the same `checksum`."""
    periods = [batch.period for batch in stored.batches if batch.run_checksum == checksum]
    if periods and action == "error":
        raise InputError(
            t"Rows with the same dates and counts were already appended to the period {periods[0].label}. If "
            t"this run is a retry, set {Parameter('on_duplicate', 'skip')} to count them once. If these are "
            t"other rows, set {Parameter('on_duplicate', 'add')}."
        )
    return {period.rank for period in periods if action == "skip"}


def _copy_arrays(statistics: BatchStatistics, sum_names: Sequence[str]) -> NamedArrays:
    arrays = {name: np.array(getattr(statistics.sums, name)) for name in sum_names}
    return arrays | {
        "scores": statistics.scores.copy(),
        "missing_predictions": statistics.missing_predictions,
    }


def _find_overlaps(state: MonitorState, run: RunStatistics) -> list[_PeriodOverlap]:
    intervals_by_rank: defaultdict[float, dict[int, tuple[int, int]]] = defaultdict(dict)
    for index, batch in enumerate(state.batch_statistics.batches):
        intervals_by_rank[batch.period.rank][index] = batch.interval
    overlaps = []
    for batch, ranges_by_index in zip(run.all_rows.batches, run.date_ranges, strict=True):
        batch_indices, span = _find_connected_intervals(batch.interval, intervals_by_rank[batch.period.rank])
        matches: list[tuple[DateRange, DateRange]] = []
        omitted_ranges: list[DateRange] = []
        outside_ranges: list[DateRange] = []
        for index, stored in enumerate(state.date_ranges.get(batch.period.rank, [])):
            if index in ranges_by_index:
                matches.append((stored, sum_date_ranges(ranges_by_index[index])))
            else:
                (omitted_ranges if has_overlap(span, stored.interval) else outside_ranges).append(stored)
        new_ranges = ranges_by_index.get(None, [])
        overlaps.append(
            _PeriodOverlap(batch, batch_indices, matches, new_ranges, omitted_ranges, outside_ranges)
        )
    return overlaps


def _find_connected_intervals(
    span: tuple[int, int], intervals: Mapping[int, tuple[int, int]]
) -> tuple[list[int], tuple[int, int]]:
    """Return the keys of the `intervals` that overlap `span` transitively, and their union with it."""
    keys: list[int] = []
    while (overlapping := [key for key, item in intervals.items() if has_overlap(span, item)]) != keys:
        keys = overlapping
        starts, ends = zip(span, *(intervals[key] for key in keys), strict=True)
        span = min(starts), max(ends)
    return keys, span


def _is_same_source(state: MonitorState, overlaps: Sequence[_PeriodOverlap]) -> bool:
    """Return whether the run repeats enough stored decisions to come from the same data."""
    repeated_ranges = [item for overlap in overlaps for item in overlap.repeated_ranges]
    if sum(item.row_count for item in repeated_ranges) >= _MIN_REPEATED_ROWS:
        return True
    repeats_everything = len(repeated_ranges) == sum(map(len, state.date_ranges.values()))
    repeats_whole_batches = all(
        overlap.is_identical and not overlap.new_ranges and not overlap.omitted_ranges for overlap in overlaps
    )
    return repeats_everything or repeats_whole_batches


def _validate_overlap(
    overlap: _PeriodOverlap, incoming: NamedArrays, difference: NamedArrays, *, is_same_source: bool
) -> None:
    """Check that the run repeats the stored rows on the dates that it shares, and at most adds to them."""
    if not overlap.omitted_ranges:
        is_consistent = _is_superset(overlap, incoming, difference)
    else:
        # A date that vanishes while another appears may be a correction.
        has_moved_rows = overlap.new_ranges and any(
            has_overlap(overlap.batch.interval, item.interval) for item in overlap.omitted_ranges
        )
        is_consistent = overlap.is_identical and not has_moved_rows
    if is_consistent and is_same_source:
        return
    stored_count = sum(stored.row_count for stored, _ in overlap.matches)
    incoming_count = sum(item.row_count for _, item in overlap.matches)
    replaced_count = stored_count + sum(item.row_count for item in overlap.omitted_ranges)
    raise InputError(
        t"In the period {overlap.batch.period.label}, this run has {format_count(incoming_count, 'row')} on "
        t"dates for which the monitor has counted {stored_count:,}, and the state does not show that they "
        t"repeat or extend those. If all of this run's rows are additional, such as late rows or another "
        t"office's, set {Parameter('append', True)}. If they supersede {format_count(replaced_count, 'row')} "
        t"counted in that period, set {Parameter('replace', True)}."
    )


def _is_superset(overlap: _PeriodOverlap, incoming: NamedArrays, difference: NamedArrays) -> bool:
    """Return whether the run can be the stored rows plus new rows, decisions and outcomes."""
    counts = difference["count"]
    decision_counts = counts.sum(axis=2)
    cell_counts = decision_counts.sum(axis=1) + difference["missing_predictions"][:, 0]
    if min(counts[..., :2].min(), decision_counts.min(), cell_counts.min()) < 0:
        return False
    if "weight" in difference:
        weights, tolerance = difference["weight"].sum(axis=2), _RELATIVE_TOLERANCE * incoming["weight"].max()
        if (weights < -tolerance).any() or (weights[decision_counts == 0] > tolerance).any():
            return False
    return all(old.has_same_decisions(new) or old.row_count < new.row_count for old, new in overlap.matches)


def _classify_difference(difference: NamedArrays, incoming: NamedArrays) -> UpdateStatus:
    decision_counts = difference["count"].sum(axis=2)
    if decision_counts.any():
        return "extended" if (decision_counts >= 0).all() else "revised"
    has_new_weights = "weight" in difference and (
        np.abs(difference["weight"]).max() > _RELATIVE_TOLERANCE * incoming["weight"].max()
    )
    has_changed = (
        difference["count"].any() or difference["missing_predictions"][:, 0].any() or has_new_weights
    )
    return "revised" if has_changed else "unchanged"


def _update_scores_and_sample_sizes(
    stored_arrays: NamedArrays, batch_index: int, difference: NamedArrays, incoming: NamedArrays
) -> None:
    """Record the scores that repeated rows now have, and the effect of later rows of the same people."""
    if incoming["scores"].any():
        stored_arrays["scores"][batch_index] += difference["scores"]
    if "sample_size" in difference and difference["sample_size"].sum() < -1e-6:
        stored_arrays["sample_size"][batch_index] += difference["sample_size"]
        stored_arrays["squared_weight"][batch_index] += difference["squared_weight"]


def _validate_compatibility(stored: BatchStatistics, incoming: BatchStatistics) -> None:
    stored_kind, incoming_kind = stored.batches[0].period.kind, incoming.batches[0].period.kind
    if stored_kind != incoming_kind:
        raise InputError(
            t"The monitor's periods are {stored_kind}, but this run's are {incoming_kind}. Use the same kind "
            t"of {Parameter('period')} in every run, or start a new monitor."
        )
    if stored.sums.is_weighted != incoming.sums.is_weighted:
        raise InputError(
            t"Only some of the monitor's runs have {Parameter('sample_weight')}. Set it in every run or in "
            t"none."
        )
