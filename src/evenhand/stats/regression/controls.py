"""A tally's controls as the first factors of a regression."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from evenhand.aggregation.factor_rows import RowBatch
from evenhand.aggregation.tallies import Tally
from evenhand.dataset.factors import FactorProfile
from evenhand.stats.grouping import format_group_labels


@dataclass(frozen=True)
class RowsWithControls:
    """The `batches`, each with the controls of `tally`."""

    batches: Iterable[RowBatch]
    tally: Tally

    def __iter__(self) -> Iterator[RowBatch]:
        control_codes = self.tally.cells.T[len(self.tally.attributes) :]
        for batch in self.batches:
            levels = [codes[batch.cells] for codes in control_codes]
            yield replace(
                batch, numbers=[*[None] * len(levels), *batch.numbers], levels=[*levels, *batch.levels]
            )


def profile_controls(tally: Tally) -> Iterator[FactorProfile]:
    """Describe each control as a categorical factor."""
    for control, codes in zip(tally.controls, tally.cells.T[len(tally.attributes) :], strict=True):
        labels = format_group_labels(control.groups, "")
        levels = [
            None if group is None else label for group, label in zip(control.groups, labels, strict=True)
        ]
        counts = np.bincount(codes, tally.cell_totals.count, len(labels)).astype(float)
        yield FactorProfile.from_levels(control.name, levels, counts)
