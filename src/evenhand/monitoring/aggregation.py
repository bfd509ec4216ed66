"""Summing one run's rows by period and cell, and by date for the checksums."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from evenhand.aggregation.bin_types import DecisionBins
from evenhand.aggregation.binning import BinnedRows, bin_by_decision
from evenhand.aggregation.cell_statistics import CellStatistics
from evenhand.aggregation.tallies import Tally
from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray, compact_codes, cross_codes
from evenhand.dataset.attribute import Attribute
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.encoded_rows import EncodedRows, NoRowsError
from evenhand.dataset.encoding import EncodedLabels, encode_cells, encode_labels, normalize_missing_outcomes
from evenhand.dataset.periods import EncodedPeriods, parse_periods
from evenhand.dataset.roles import Column, Role
from evenhand.dataset.scalars import Value
from evenhand.dataset.score_grid import ScoreGrid
from evenhand.errors import InputError
from evenhand.io.date_parsing import MICROSECONDS_PER_DAY, DateOrder
from evenhand.messages import Parameter
from evenhand.monitoring.batch_statistics import OUTCOMES, Batch, BatchStatistics, align_cells
from evenhand.monitoring.date_ranges import DateRange, build_date_range, compute_checksum_terms
from evenhand.monitoring.settings import MonitorSettings
from evenhand.monitoring.updates import RunStatistics

# The statistics are dense. At this many periods times cells, each array takes 100 MB.
_MAX_PERIOD_CELLS = 2_000_000
_NO_STORED_RANGE = -1


@dataclass(frozen=True)
class AggregatedRun:
    """A run's sums, and what was inferred while reading its rows.

    Attributes
    ----------
    negative_values : dict
        By column, the values that count as negative, if there are several.
    negative_labels : dict or None
        By role, every value that the monitor has counted as negative beside a `pos_label`.
    """

    statistics: RunStatistics
    date_order: DateOrder | None
    negative_values: dict[str, list[str]]
    negative_labels: dict[str, list[Value]] | None


@dataclass(frozen=True)
class _RangeIndex:
    """The date ranges of a run: its days, split at the boundaries of the stored ranges.

    `range_indices` maps each distinct date to its range. The other arrays have one entry for each range.
    """

    range_indices: IntArray
    period_indices: IntArray
    stored_indices: IntArray
    start_timestamps: IntArray
    end_timestamps: IntArray


@dataclass(frozen=True)
class _EntrySums:
    """Sums for each pair of a date range and a cell that occurs. `pairs` has their two indices."""

    attributes: tuple[Attribute, ...]
    cells: IntArray
    pairs: IntArray
    sums: CellStatistics
    scores: FloatArray
    missing_predictions: FloatArray


def aggregate_run(
    dataset: Dataset,
    settings: MonitorSettings,
    scores: Column | None,
    stored_ranges: Mapping[float, Sequence[DateRange]],
) -> AggregatedRun:
    """Sum the rows of `dataset`. `scores` accompany its decisions, and contribute only their means."""
    decided, missing_rows, scored = _read_rows(dataset, settings, scores)
    (period_column,) = dataset.get_columns(Role.PERIOD)
    parts = [None if decided is None else decided.rows, missing_rows, None if scored is None else scored.rows]
    factors = [rows.factors[period_column] for rows in parts if rows]
    values = [value for factor in factors for value in factor.values]
    periods = parse_periods(period_column.name, values, settings.every, settings.date_order)
    ranges = _index_date_ranges(periods, stored_ranges)
    part_offsets = np.cumsum([len(factor.values) for factor in factors])
    range_indices = np.split(ranges.range_indices, part_offsets[:-1])
    entries: list[_EntrySums] = []
    negative_values: dict[str, list[str]] = {}
    negative_labels = settings.negative_labels
    if decided is not None:
        labels, negative_labels = _encode_run_labels(dataset, decided.rows, settings)
        negative_values = labels.negative_values
        entries.append(_sum_decisions(dataset, decided, labels, range_indices.pop(0)))
    if missing_rows:
        entries.append(_sum_missing_predictions(dataset, missing_rows, range_indices.pop(0)))
    if scored is not None:
        # Only the scores are used, so all the rows get the same decision.
        labels = EncodedLabels(np.zeros(len(scored.rows), dtype=np.intp), None, {})
        scored_entries = _sum_decisions(dataset, scored, labels, range_indices.pop(0))
        entries.append(replace(scored_entries, sums=scored_entries.sums.map_arrays(np.zeros_like)))
    is_new = ranges.stored_indices == _NO_STORED_RANGE
    all_rows = _sum_by_period(entries, periods, ranges, np.ones(len(is_new), dtype=bool))
    new_rows = all_rows if is_new.all() else _sum_by_period(entries, periods, ranges, is_new)
    statistics = RunStatistics(all_rows, new_rows, _build_date_ranges(entries, ranges, len(periods.periods)))
    return AggregatedRun(statistics, periods.date_order, negative_values, negative_labels)


def _read_rows(
    dataset: Dataset, settings: MonitorSettings, scores: Column | None
) -> tuple[BinnedRows | None, EncodedRows | None, BinnedRows | None]:
    """Return the rows with a decision, those without, and those with a score if only some have one."""
    scored = None
    if scores is not None:
        with suppress(NoRowsError):
            aggregator = dataset.with_scores([scores], [1.0]).aggregator
            rows = aggregator.aggregate_rows(ScoreGrid(cuts=(0.0,)), score_sums=True)
            scored = BinnedRows(rows, DecisionBins(), None)
    if scored is not None and not scored.rows.missing_rows:
        return scored, None, None
    try:
        # A decision without a score, such as a manual one, must still count in the gaps.
        decided = bin_by_decision(dataset, settings.threshold)
    except NoRowsError as error:
        if not error.missing_rows:
            raise
        return None, error.missing_rows, None
    return decided, decided.rows.missing_rows, scored


def _index_date_ranges(
    periods: EncodedPeriods, stored_ranges: Mapping[float, Sequence[DateRange]]
) -> _RangeIndex:
    starts, ends = periods.timestamps, periods.end_timestamps
    has_times = (starts % MICROSECONDS_PER_DAY).any()
    inclusive_ends = ends if has_times else ends + MICROSECONDS_PER_DAY - 1
    # For each date, the first stored range that does not end before it, and whether the two overlap.
    next_indices, is_stored = np.zeros(len(starts), dtype=np.intp), np.zeros(len(starts), dtype=np.intp)
    order = np.argsort(periods.period_indices, kind="stable")
    boundaries = np.cumsum(np.bincount(periods.period_indices))[:-1]
    for period, indices in zip(periods.periods, np.split(order, boundaries), strict=True):
        if period_ranges := stored_ranges.get(period.rank):
            stored_starts, stored_ends = np.array([item.interval for item in period_ranges]).T
            next_indices[indices] = np.searchsorted(stored_ends, starts[indices])
            next_starts = np.append(stored_starts, np.iinfo(np.int64).max)[next_indices[indices]]
            is_stored[indices] = next_starts <= inclusive_ends[indices]
    codes = [
        periods.period_indices,
        compact_codes(starts // MICROSECONDS_PER_DAY)[1],
        next_indices,
        is_stored,
    ]
    keys, range_indices = cross_codes(codes, [int(values.max()) + 1 for values in codes])
    range_starts, range_ends = _compute_extremes(range_indices, len(keys), starts, ends)
    stored_indices = np.where(keys[:, 3], keys[:, 2], _NO_STORED_RANGE)
    return _RangeIndex(range_indices, keys[:, 0], stored_indices, range_starts, range_ends)


def _compute_extremes(
    indices: IntArray, length: int, starts: IntArray, ends: IntArray
) -> tuple[IntArray, IntArray]:
    """Return the minimum of `starts` and the maximum of `ends` for each index."""
    minima, maxima = np.full(length, starts.max()), np.full(length, ends.min())
    np.minimum.at(minima, indices, starts)
    np.maximum.at(maxima, indices, ends)
    return minima, maxima


def _encode_pairs(
    dataset: Dataset, rows: EncodedRows, range_indices: IntArray
) -> tuple[list[Attribute], IntArray, IntArray, IntArray]:
    """Return the attributes, the cells, the pairs of a range and a cell, and each row's pair."""
    attributes, cells, cell_indices = encode_cells(dataset, rows)
    row_ranges = range_indices[rows.factors[dataset.get_columns(Role.PERIOD)[0]].codes]
    pairs, pair_indices = cross_codes([row_ranges, cell_indices], [int(range_indices.max()) + 1, len(cells)])
    return attributes, cells, pairs, pair_indices


def _sum_decisions(
    dataset: Dataset, binned: BinnedRows, labels: EncodedLabels, range_indices: IntArray
) -> _EntrySums:
    attributes, cells, pairs, pair_indices = _encode_pairs(dataset, binned.rows, range_indices)
    binned = replace(binned, rows=replace(binned.rows, missing_rows=None))
    tally = Tally.from_cells(dataset, binned, labels, attributes, pairs, pair_indices)
    outcome_indices = [OUTCOMES.index(outcome) for outcome in tally.outcomes]

    def pad_outcomes(values: FloatArray) -> FloatArray:
        padded = np.zeros((len(pairs), 2, len(OUTCOMES)))
        padded[:, :, outcome_indices] = values
        return padded

    scores = zeros = np.zeros((len(pairs), 2))
    if tally.sums.score is not None:
        scores = np.column_stack([tally.cell_totals.weight, tally.sums.score.sum(axis=(1, 2))])
    stored_sums = CellStatistics(
        tally.sums.count, tally.sums.sample_size, tally.sums.weight, tally.sums.squared_weight
    )
    sums = stored_sums.map_arrays(pad_outcomes)
    return _EntrySums(tuple(attributes), cells, pairs, sums, scores, zeros)


def _sum_missing_predictions(dataset: Dataset, rows: EncodedRows, range_indices: IntArray) -> _EntrySums:
    attributes, cells, pairs, pair_indices = _encode_pairs(dataset, rows, range_indices)
    amounts = (None if values is None else np.nan_to_num(values) for values in (rows.count, rows.weight))
    missing = np.column_stack([np.bincount(pair_indices, values) for values in amounts]).astype(float)
    names = ["count", "weight", "squared_weight"] if dataset.get_columns(Role.WEIGHT) else ["count"]
    sums = CellStatistics.from_arrays({name: np.zeros((len(pairs), 2, len(OUTCOMES))) for name in names})
    return _EntrySums(tuple(attributes), cells, pairs, sums, np.zeros((len(pairs), 2)), missing)


def _sum_by_period(
    entries: Sequence[_EntrySums], periods: EncodedPeriods, ranges: _RangeIndex, range_mask: BoolArray
) -> BatchStatistics:
    """Sum the entries of the ranges in `range_mask` into one batch for each period."""
    period_count = len(periods.periods)
    starts, ends = _compute_extremes(
        ranges.period_indices, period_count, ranges.start_timestamps, ranges.end_timestamps
    )
    batches = tuple(map(Batch, periods.periods, starts.tolist(), ends.tolist(), strict=True))

    def to_dense(part: _EntrySums) -> BatchStatistics:
        if period_count * len(part.cells) > _MAX_PERIOD_CELLS:
            raise InputError(
                t"{period_count:,} periods times {len(part.cells):,} combinations of groups exceed the "
                t"maximum of {_MAX_PERIOD_CELLS:,}. Use longer periods with {Parameter('every')}, or combine "
                t"small groups with {Parameter('merge')}."
            )
        is_selected = range_mask[part.pairs[:, 0]]
        range_indices, cell_indices = part.pairs[is_selected].T

        def sum_entries(values: FloatArray) -> FloatArray:
            dense = np.zeros((period_count, len(part.cells), *values.shape[1:]))
            np.add.at(dense, (ranges.period_indices[range_indices], cell_indices), values[is_selected])
            return dense

        sparse = BatchStatistics(
            part.attributes, part.cells, batches, part.sums, part.scores, part.missing_predictions
        )
        return sparse.map_arrays(sum_entries)

    total, *others = map(to_dense, entries)
    for other in others:
        total, other = align_cells(total, other)
        # Only the first part has decisions.
        total = replace(
            total,
            scores=total.scores + other.scores,
            missing_predictions=total.missing_predictions + other.missing_predictions,
        )
    return total


def _build_date_ranges(
    entries: Sequence[_EntrySums], ranges: _RangeIndex, period_count: int
) -> list[dict[int | None, list[DateRange]]]:
    term_sums = np.zeros((len(ranges.period_indices), 3), dtype=np.int64)
    for part in entries:
        terms = compute_checksum_terms(
            part.attributes, part.cells, part.pairs[:, 1], part.sums.count, part.missing_predictions[:, 0]
        )
        np.add.at(term_sums, part.pairs[:, 0], terms)
    date_ranges: list[dict[int | None, list[DateRange]]] = [{} for _ in range(period_count)]
    columns = ranges.period_indices, ranges.stored_indices, ranges.start_timestamps, ranges.end_timestamps
    for (period_index, stored_index, start, end), sums in zip(
        np.column_stack(columns).tolist(), term_sums.tolist(), strict=True
    ):
        key = None if stored_index == _NO_STORED_RANGE else stored_index
        date_ranges[period_index].setdefault(key, []).append(build_date_range(start, end, sums))
    return date_ranges


def _encode_run_labels(
    dataset: Dataset, rows: EncodedRows, settings: MonitorSettings
) -> tuple[EncodedLabels, dict[str, list[Value]] | None]:
    """Return the rows' labels, and every value that the monitor has now counted as negative.

    A column without `pos_label` is an error, since the label may be misspelled. A small run can lack it
    legitimately, so the column is accepted if earlier runs counted all of its values as negative.
    """
    if settings.pos_label is None:
        return encode_labels(dataset, rows), None
    negative_labels, factors = dict(settings.negative_labels or {}), dict(rows.factors)
    columns = {
        column.role.name.lower(): column for column in dataset.get_columns(Role.DECISION, Role.OUTCOME)
    }
    for role, column in columns.items():
        factor = factors[column]
        values = normalize_missing_outcomes(factor, settings.pos_label)
        if settings.negative_labels is not None and set(values) <= {None, *negative_labels.get(role, [])}:
            factors[column] = factor.with_values([*factor.values, *settings.pos_label])
    labels = encode_labels(dataset, replace(rows, factors=factors))
    for role, column in columns.items():
        label, factor = labels.decision if column.role is Role.DECISION else labels.outcome, factors[column]
        negative_codes = np.flatnonzero(np.bincount(factor.codes[label == 0]))
        observed_negatives = [factor.values[code] for code in negative_codes]
        negative_labels[role] = list(dict.fromkeys([*negative_labels.get(role, []), *observed_negatives]))
    return labels, negative_labels
