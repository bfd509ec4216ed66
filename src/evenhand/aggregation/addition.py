"""Addition of the tallies of two batches of rows."""

from dataclasses import replace

import numpy as np

from evenhand.aggregation.base_tally import BaseTally
from evenhand.aggregation.cell_statistics import (
    NEGATIVE,
    POSITIVE,
    UNKNOWN,
    CellStatistics,
    OutcomeClass,
)
from evenhand.aggregation.missing_predictions import (
    merge_missing_counts,
)
from evenhand.dataset.arrays import IntArray, factorize_combinations
from evenhand.dataset.attribute import Attribute
from evenhand.dataset.group_encoding import merge_attributes
from evenhand.dataset.randomized_names import add_randomized_suffix
from evenhand.errors import InputError
from evenhand.messages import Parameter


def add_tallies[T: BaseTally](first: T, second: T) -> T:
    """Return the tally of the rows of both."""
    bins = first.bins.merge_bins(second.bins)
    _validate_compatible_tallies(first, second)
    outcomes = tuple(
        outcome for outcome in (NEGATIVE, POSITIVE, UNKNOWN) if outcome in first.outcomes + second.outcomes
    )
    stacked_sums = _concatenate_statistics(first, second, outcomes)
    columns, codes = zip(
        *(_merge_attribute_groups(first, second, index) for index in range(first.cells.shape[1])), strict=True
    )
    cells, cell_indices = factorize_combinations(list(codes), len(stacked_sums.count))
    missing = None
    if first.skipped_rows or second.skipped_rows:
        missing = first.resolve_missing_predictions() + second.resolve_missing_predictions()
    return replace(
        first,
        attributes=columns[: len(first.attributes)],
        controls=columns[len(first.attributes) :],
        cells=cells,
        bins=bins,
        outcomes=outcomes,
        sums=stacked_sums.sum_by_index(cell_indices, len(cells)),
        labelled=first.labelled or second.labelled,
        rows=first.rows + second.rows,
        skipped_rows=first.skipped_rows + second.skipped_rows,
        missing_counts=merge_missing_counts(first.missing_counts, second.missing_counts),
        missing_predictions=missing,
        unit="row" if "row" in (first.unit, second.unit) else "person in a batch",
        has_disjoint_batches=False,
        negative_values={
            name: sorted({*first.negative_values.get(name, ()), *second.negative_values.get(name, ())})
            for name in first.negative_values | second.negative_values
        },
    )


def _validate_compatible_tallies(first: BaseTally, second: BaseTally) -> None:
    first_settings, second_settings = (
        {
            "sensitive_features": [
                add_randomized_suffix(attribute.name) if attribute.randomized else attribute.name
                for attribute in tally.attributes
            ],
            "control_features": [control.name for control in tally.controls],
            "bands": [column.bands for column in (*tally.attributes, *tally.controls)],
            "sample_weight": "weighted" if tally.sums.is_weighted else "unweighted",
        }
        for tally in (first, second)
    )
    for parameter in first_settings:
        if first_settings[parameter] != second_settings[parameter]:
            raise InputError(
                t"The tallies differ in {Parameter(parameter)} ({first_settings[parameter]} and "
                t"{second_settings[parameter]}) and cannot be added. Create every batch with the same "
                t"arguments."
            )


def _concatenate_statistics(
    first: BaseTally, second: BaseTally, outcomes: tuple[OutcomeClass, ...]
) -> CellStatistics:
    """Concatenate the cells of both tallies, with the outcome axis expanded to `outcomes`."""

    def expand_outcome_axis(tally: BaseTally) -> CellStatistics:
        indicators = np.array(
            [[source == outcome for outcome in outcomes] for source in tally.outcomes], float
        )
        return tally.sums.map_arrays(lambda array: array @ indicators)

    return expand_outcome_axis(first).combine(expand_outcome_axis(second), lambda *pair: np.concatenate(pair))


def _merge_attribute_groups(
    first: BaseTally, second: BaseTally, column_index: int
) -> tuple[Attribute, IntArray]:
    """Return one attribute with the groups of both tallies, and the group index of each of their cells."""
    first_attribute, second_attribute = (
        (*tally.attributes, *tally.controls)[column_index] for tally in (first, second)
    )
    group_indices = np.concatenate(
        [first.cells[:, column_index], second.cells[:, column_index] + len(first_attribute.groups)]
    )
    counts = np.concatenate([tally.cell_totals.count for tally in (first, second)])
    attribute, index_map = merge_attributes(
        first_attribute, second_attribute, np.bincount(group_indices, counts).tolist()
    )
    return attribute, index_map[group_indices]
