"""Conversion of some groups of a tally to rows without a prediction or an outcome."""

from dataclasses import replace

import msgspec
import numpy as np

from evenhand.aggregation.base_tally import BaseTally
from evenhand.aggregation.bin_types import ScoreBins
from evenhand.aggregation.cell_statistics import TALLY_AXES, UNKNOWN, CellStatistics
from evenhand.aggregation.missing_predictions import MISSING_OUTCOME_CLASSES, MissingPredictions
from evenhand.aggregation.score_binning import compute_distinct_score_edges, compute_score_ranges
from evenhand.dataset.arrays import BoolArray, FloatArray, compact_codes, sum_by_index
from evenhand.dataset.attribute import Attribute
from evenhand.dataset.columns import Factor
from evenhand.dataset.encoded_rows import NoRowsError
from evenhand.dataset.engines.masking import GroupsByAttribute, find_masked_groups, validate_masked_attributes
from evenhand.dataset.score_grid import EXACT_GRID


def mask_tally_results[T: BaseTally](tally: T, groups: GroupsByAttribute) -> T:
    """Implement `Tally.mask_results`."""
    validate_masked_attributes(groups, [item.name for item in tally.attributes if not item.randomized])
    if not any(groups.values()):
        return tally
    columns = (*tally.attributes, *tally.controls)
    cell_factors = tuple(
        Factor([None if column.is_nonresponse(group) else group for group in column.groups], codes)
        for column, codes in zip(columns, tally.cells.T, strict=True)
    )
    is_masked = _find_masked_entries(tally.attributes, cell_factors, groups)
    if is_masked.all():
        raise NoRowsError("There are no rows to count: the results of every group are masked.")

    cell_sums = replace(tally.cell_totals, score=None, score_squared=None).select(is_masked)
    missing = tally.resolve_missing_predictions() + MissingPredictions(
        tuple(factor.select_rows(is_masked) for factor in cell_factors),
        cell_sums.map_arrays(_assign_to_unknown_outcome),
    )
    is_masked_entry = _find_masked_entries(tally.attributes, missing.columns, groups)[:, None]
    missing_sums = missing.sums.map_arrays(
        lambda array: np.where(is_masked_entry, _assign_to_unknown_outcome(array.sum(axis=1)), array)
    )
    missing = replace(missing, sums=missing_sums)

    sums = tally.sums.select(~is_masked)
    outcome_counts = sums.sum_over("cell", "bin").count
    outcome_indices = [
        index for index, outcome in enumerate(tally.outcomes) if outcome != UNKNOWN or outcome_counts[index]
    ]
    sums, bins = sums.map_arrays(lambda array: array[:, :, outcome_indices], TALLY_AXES), tally.bins
    if isinstance(bins, ScoreBins) and bins.grid.window == EXACT_GRID.window:
        sums, bins = _rebuild_distinct_score_bins(sums, bins)

    kept_columns, kept_codes = [], []
    for column, codes in zip(columns, tally.cells[~is_masked].T, strict=True):
        group_indices, compacted_codes = compact_codes(codes)
        kept_columns.append(
            msgspec.structs.replace(
                column,
                groups=tuple(column.groups[index] for index in group_indices),
                spellings=tuple(column.spellings[index] for index in group_indices),
            )
        )
        kept_codes.append(compacted_codes)
    attributes = tuple(kept_columns[: len(tally.attributes)])
    return replace(
        tally,
        attributes=attributes,
        controls=tuple(kept_columns[len(attributes) :]),
        cells=np.column_stack(kept_codes),
        bins=bins,
        outcomes=tuple(tally.outcomes[index] for index in outcome_indices),
        sums=sums,
        # With `counts`, a group's number of input rows depends on its results, so the counts replace it.
        rows=round(sums.count.sum()),
        skipped_rows=round(missing.sums.count.sum() + missing.unlocated.count.sum()),
        negative_values={},  # One of these values may occur only in a masked group.
        missing_counts=missing.count_by_group(attributes),
        missing_predictions=missing,
    )


def _find_masked_entries(
    attributes: tuple[Attribute, ...], factors: tuple[Factor, ...], groups: GroupsByAttribute
) -> BoolArray:
    """Return a mask of the entries of `factors` that are in one of `groups`."""
    is_masked = np.zeros(len(factors[0].codes), dtype=bool)
    for attribute, factor in zip(attributes, factors, strict=False):
        values = tuple(factor.values)
        value_attribute = msgspec.structs.replace(attribute, groups=values, spellings=((),) * len(values))
        is_masked |= find_masked_groups(value_attribute, groups.get(attribute.name, ()))[factor.codes]
    return is_masked


def _assign_to_unknown_outcome(totals: FloatArray) -> FloatArray:
    return np.outer(totals, [outcome == UNKNOWN for outcome in MISSING_OUTCOME_CLASSES])


def _rebuild_distinct_score_bins(sums: CellStatistics, bins: ScoreBins) -> tuple[CellStatistics, ScoreBins]:
    """Derive the bins again from the scores that remain in `sums`, if each bin has only one score."""
    is_occupied = sums.sum_over("cell", "outcome").count > 0
    scores = bins.min_scores[is_occupied]
    if (scores != bins.max_scores[is_occupied]).any():
        return sums, bins
    edges = compute_distinct_score_edges(scores, bins.grid.cuts)
    bin_indices, bin_count = np.searchsorted(edges, scores, side="right"), len(edges) + 1
    min_scores, max_scores = compute_score_ranges(bin_indices, bin_count, scores, scores)

    def sum_into_bins(array: FloatArray) -> FloatArray:
        by_bin = array.swapaxes(0, 1)[is_occupied]
        return np.ascontiguousarray(sum_by_index(bin_indices, by_bin, bin_count).swapaxes(0, 1))

    new_bins = replace(bins, edges=edges, min_scores=min_scores, max_scores=max_scores)
    return sums.map_arrays(sum_into_bins), new_bins
