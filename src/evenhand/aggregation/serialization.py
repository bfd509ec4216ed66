"""The JSON format of a tally (version 2), and the migration from version 1."""

import math
from os import PathLike
from typing import Literal

import msgspec
import numpy as np

from evenhand.aggregation.base_tally import BaseTally
from evenhand.aggregation.bin_types import Bins, DecisionBins, ScoreBins
from evenhand.aggregation.cell_statistics import CellStatistics, OutcomeClass, SamplingUnit
from evenhand.aggregation.missing_predictions import MissingPredictions
from evenhand.dataset.attribute import Attribute
from evenhand.dataset.columns import factorize_column
from evenhand.dataset.randomized_columns import has_randomized_suffix, strip_randomized_suffix
from evenhand.dataset.scalars import Value
from evenhand.dataset.score_grid import ScoreGrid
from evenhand.errors import InputError
from evenhand.io.json_reader import read_versioned_json

FORMAT_VERSION = 2
type SumName = Literal["count", "people", "weight", "squared", "score", "score_squared"]
# Release 0.2.0 rejects these names under `sums`, so they have a key of their own, which it ignores.
type PersonSumName = Literal["person_weight", "person_squared"]
type AnySumName = Literal["count", "people", "weight", "squared", "person_weight", "person_squared"]


class StoredDecisionBins(msgspec.Struct, tag="decisions", tag_field="kind"):
    threshold: float | None
    at_median: bool


class StoredScoreBins(msgspec.Struct, tag="score_steps", tag_field="kind"):
    """`ScoreBins` as stored. `min_scores` and `max_scores` are null for an empty bin."""

    anchors: tuple[float, ...]
    cuts: tuple[float, ...]
    window: tuple[float, float] | None
    edges: list[float]
    min_scores: list[float | None] = msgspec.field(name="lowest")
    max_scores: list[float | None] = msgspec.field(name="highest")
    threshold: float | None
    name: str


class StoredMissingPredictions(msgspec.Struct):
    """`MissingPredictions`, with `columns` and `sums` listed by combination."""

    columns: list[list[Value]]
    sums: dict[AnySumName, list[tuple[float, float, float]]]
    unlocated: dict[AnySumName, tuple[float, float, float]]
    unlocated_counts: dict[str, dict[str, int]]

    @classmethod
    def from_missing_predictions(cls, missing: MissingPredictions) -> StoredMissingPredictions:
        """Convert the arrays of `missing` to lists."""
        sums, unlocated = (
            {name: array.tolist() for name, array in statistics.to_stored_arrays().items()}
            for statistics in (missing.sums, missing.unlocated)
        )
        columns = [factor.to_list() for factor in missing.columns]
        fields = {"columns": columns, "sums": sums, "unlocated": unlocated}
        return msgspec.convert(fields | {"unlocated_counts": missing.unlocated_counts}, cls)

    def to_missing_predictions(self, column_count: int) -> MissingPredictions:
        """Convert the lists to arrays. Raise a `ValueError` if they are inconsistent."""
        sums = {str(name): np.array(values).reshape(-1, 3) for name, values in self.sums.items()}
        unlocated = {str(name): np.array(values) for name, values in self.unlocated.items()}
        lengths = {*map(len, self.columns), *map(len, sums.values())}
        has_counts = "count" in sums and "count" in unlocated
        if len(self.columns) != column_count or len(lengths) != 1 or not has_counts:
            raise ValueError("missing_predictions needs a group in each column and a count for each entry")
        if not all(
            (np.isfinite(array) & (array >= 0)).all() for array in (*sums.values(), *unlocated.values())
        ):
            raise ValueError("missing_predictions needs finite, non-negative sums")
        return MissingPredictions(
            tuple(factorize_column(np.array(values, dtype=object), "a group") for values in self.columns),
            CellStatistics.from_stored_arrays(sums),
            unlocated=CellStatistics.from_stored_arrays(unlocated),
            unlocated_counts=self.unlocated_counts,
        )


class StoredTally(msgspec.Struct):
    """A tally as stored. `slots` are the flat indices in (cells, bins, outcomes) of the listed `sums`."""

    format: int
    kind: Literal["tally"]
    attributes: tuple[Attribute, ...]
    controls: tuple[Attribute, ...]
    cells: list[list[int]]
    bins: StoredDecisionBins | StoredScoreBins
    outcomes: list[Literal[0, 1] | None]
    slots: list[int]
    sums: dict[SumName, list[float]]
    labelled: bool
    unit: SamplingUnit
    rows: int
    skipped_rows: int
    negative_values: dict[str, list[str]]
    missing_counts: dict[str, dict[str, int]] = msgspec.field(name="absent", default_factory=dict)
    person_sums: dict[PersonSumName, list[float]] = {}
    missing_predictions: StoredMissingPredictions | None = None
    has_disjoint_batches: bool = False

    @classmethod
    def from_tally(cls, tally: BaseTally) -> StoredTally:
        """List the nonzero entries of `tally`."""
        slots, missing = np.flatnonzero(tally.sums.count), tally.missing_predictions
        sums = {name: array.ravel()[slots].tolist() for name, array in tally.sums.to_stored_arrays().items()}
        person_sums = {name: sums.pop(name) for name in list(sums) if name.startswith("person_")}
        return cls(
            format=FORMAT_VERSION,
            kind="tally",
            attributes=tally.attributes,
            controls=tally.controls,
            cells=tally.cells.tolist(),
            bins=_serialize_bins(tally.bins),
            outcomes=msgspec.convert(
                [outcome.value for outcome in tally.outcomes], list[Literal[0, 1] | None]
            ),
            slots=slots.tolist(),
            sums=msgspec.convert(sums, dict[SumName, list[float]]),
            labelled=tally.labelled,
            unit=tally.unit,
            rows=tally.rows,
            skipped_rows=tally.skipped_rows,
            negative_values=tally.negative_values,
            missing_counts=tally.missing_counts,
            person_sums=msgspec.convert(person_sums, dict[PersonSumName, list[float]]),
            has_disjoint_batches=tally.has_disjoint_batches,
            missing_predictions=None
            if missing is None
            else StoredMissingPredictions.from_missing_predictions(missing),
        )

    def deserialize_arrays(self) -> tuple[Bins, CellStatistics]:
        """Return the bins and the sums. Raise a `ValueError` if the fields are inconsistent."""
        bins = _deserialize_bins(self.bins)
        group_counts = [len(attribute.groups) for attribute in (*self.attributes, *self.controls)]
        cells = np.array(self.cells).reshape(len(self.cells), len(group_counts))
        if (
            not len(cells)
            or (cells < 0).any()
            or (cells >= group_counts).any()
            or min(self.slots, default=-1) < 0
        ):
            raise ValueError("the cells do not match the attributes")
        if len(set(self.slots)) < len(self.slots) or len(set(self.outcomes)) < len(self.outcomes):
            raise ValueError("a slot or a class of outcome is listed twice")
        if "count" not in self.sums:
            raise ValueError("the sums lack count")
        if len(self.person_sums) == 1:
            raise ValueError("person_sums needs both person_weight and person_squared")
        arrays = {}
        for name, values in [*self.sums.items(), *self.person_sums.items()]:
            is_valid = np.isfinite(values).all() and (name == "score" or min(values, default=0) >= 0)
            if len(values) != len(self.slots) or not is_valid:
                raise ValueError(f"{name} needs one non-negative sum for each slot")
            arrays[str(name)] = np.zeros((len(cells), len(bins), len(self.outcomes)))
            arrays[name].ravel()[self.slots] = values
        return bins, CellStatistics.from_stored_arrays(arrays)


def read_tally[T: BaseTally](path: str | PathLike[str], tally_class: type[T]) -> T:
    """Read a tally of any format."""

    def build_tally(stored: StoredTally | StoredTallyV1) -> T:
        stored = stored.migrate_to_v2() if isinstance(stored, StoredTallyV1) else stored
        bins, sums = stored.deserialize_arrays()
        missing, column_count = stored.missing_predictions, len(stored.attributes) + len(stored.controls)
        return tally_class(
            attributes=stored.attributes,
            controls=stored.controls,
            cells=np.array(stored.cells, dtype=np.intp),
            bins=bins,
            outcomes=tuple(OutcomeClass(value) for value in stored.outcomes),
            sums=sums,
            labelled=stored.labelled,
            rows=stored.rows,
            skipped_rows=stored.skipped_rows,
            unit=stored.unit,
            negative_values=stored.negative_values,
            missing_counts=stored.missing_counts,
            has_disjoint_batches=stored.has_disjoint_batches,
            missing_predictions=None if missing is None else missing.to_missing_predictions(column_count),
        )

    return read_versioned_json(path, "tally", {1: StoredTallyV1, FORMAT_VERSION: StoredTally}, build_tally)


def _serialize_bins(bins: Bins) -> StoredDecisionBins | StoredScoreBins:
    if isinstance(bins, DecisionBins):
        return StoredDecisionBins(bins.threshold, bins.at_median)
    if not isinstance(bins, ScoreBins):
        raise InputError("Only tallies of scores and of decisions can be saved.")
    min_scores, max_scores = (
        [score if math.isfinite(score) else None for score in scores.tolist()]
        for scores in (bins.min_scores, bins.max_scores)
    )
    grid = bins.grid
    return StoredScoreBins(
        grid.anchors,
        grid.cuts,
        grid.window,
        bins.edges.tolist(),
        min_scores,
        max_scores,
        bins.threshold,
        bins.name,
    )


def _deserialize_bins(stored: StoredDecisionBins | StoredScoreBins) -> Bins:
    if isinstance(stored, StoredDecisionBins):
        return DecisionBins(stored.threshold, stored.at_median)
    if not len(stored.min_scores) == len(stored.max_scores) == len(stored.edges) + 1 or not stored.cuts:
        raise ValueError("each bin needs its lowest and highest score")
    min_scores = np.array([math.inf if score is None else score for score in stored.min_scores])
    max_scores = np.array([-math.inf if score is None else score for score in stored.max_scores])
    grid = ScoreGrid(stored.anchors, stored.cuts, stored.window)
    return ScoreBins(grid, np.array(stored.edges), min_scores, max_scores, stored.threshold, stored.name)


class _StoredScoreBinsV1(msgspec.Struct):
    anchors: tuple[float, ...]
    cuts: tuple[float, ...]
    window: tuple[float, float] | None
    edges: list[float]


class StoredTallyV1(msgspec.Struct):
    """The format of release 0.1.0, which always has two outcome classes and sums scores by cell only."""

    labelled: bool
    weighted: bool
    rows: int
    skipped_rows: int
    threshold: float | None
    at_median: bool
    score_name: str
    negative_values: dict[str, list[str]]
    attributes: tuple[Attribute, ...]
    controls: tuple[Attribute, ...]
    cells: list[list[int]]
    slots: list[int]
    counts: list[float] = msgspec.field(name="people")
    score_moments: list[tuple[float, float]] | None
    score_bins: _StoredScoreBinsV1 | None = msgspec.field(name="steps")
    weight: list[float] = []
    squared_weight: list[float] = msgspec.field(name="squared", default_factory=list)
    min_scores: list[float | None] = msgspec.field(name="lowest", default_factory=list)
    max_scores: list[float | None] = msgspec.field(name="highest", default_factory=list)

    def migrate_to_v2(self) -> StoredTally:
        bins: StoredDecisionBins | StoredScoreBins = StoredDecisionBins(self.threshold, self.at_median)
        if score_bins := self.score_bins:
            grid = score_bins.anchors, score_bins.cuts, score_bins.window
            bins = StoredScoreBins(
                *grid, score_bins.edges, self.min_scores, self.max_scores, self.threshold, self.score_name
            )
        sums: dict[SumName, list[float]] = {"count": self.counts}
        if self.weighted:
            sums |= {"weight": self.weight, "squared": self.squared_weight}
        if self.score_moments is not None:
            # Only a cell's total is ever read, so it is stored in the first of the cell's four slots.
            power_sums = np.zeros((len(self.slots), 2))
            cells, first_slots = np.unique(np.array(self.slots) // 4, return_index=True)
            power_sums[first_slots] = np.array(self.score_moments)[cells]
            sums |= {"score": power_sums[:, 0].tolist(), "score_squared": power_sums[:, 1].tolist()}
        return StoredTally(
            format=FORMAT_VERSION,
            kind="tally",
            attributes=tuple(map(_migrate_randomized_flag, self.attributes)),
            controls=tuple(map(_migrate_randomized_flag, self.controls)),
            cells=self.cells,
            bins=bins,
            # Without outcomes, every row was stored under the first class.
            outcomes=[0, 1] if self.labelled else [None],
            slots=self.slots if self.labelled else [slot // 2 for slot in self.slots],
            sums=sums,
            labelled=self.labelled,
            unit="row",
            rows=self.rows,
            skipped_rows=self.skipped_rows,
            negative_values=self.negative_values,
        )


def _migrate_randomized_flag(attribute: Attribute) -> Attribute:
    """Convert the name suffix, with which format 1 marked a randomized attribute, to the flag."""
    name = attribute.name
    return msgspec.structs.replace(
        attribute, name=strip_randomized_suffix(name), randomized=has_randomized_suffix(name)
    )
