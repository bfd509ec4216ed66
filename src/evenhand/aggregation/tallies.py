"""The tally: sums by cell, prediction bin and outcome class. Later steps do not read the rows."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, Literal

import msgspec
import numpy as np

from evenhand.aggregation.addition import add_tallies
from evenhand.aggregation.base_tally import BaseTally
from evenhand.aggregation.bin_types import DecisionBins, ScoreBins, SingleBin
from evenhand.aggregation.binning import BinnedRows, bin_by_decision, bin_by_score
from evenhand.aggregation.cell_statistics import (
    NEGATIVE,
    POSITIVE,
    UNKNOWN,
    CellStatistics,
    OutcomeClass,
)
from evenhand.aggregation.masking import mask_tally_results
from evenhand.aggregation.missing_predictions import (
    MissingPredictions,
)
from evenhand.aggregation.serialization import (
    StoredTally,
    read_tally,
)
from evenhand.dataset.arrays import IntArray, UserArray, UserFrame
from evenhand.dataset.attribute import Attribute
from evenhand.dataset.bands import to_float32_threshold
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.encoded_rows import EncodedRows
from evenhand.dataset.encoding import (
    MISSING_OUTCOME_CODE,
    EncodedLabels,
    encode_cells,
    encode_labels,
    encode_missing_row_outcomes,
)
from evenhand.dataset.engines.masking import GroupsByAttribute
from evenhand.dataset.options import DatasetOptions
from evenhand.dataset.probability_profiles import MAX_PROFILES
from evenhand.dataset.randomized_columns import validate_not_randomized
from evenhand.dataset.randomized_names import add_randomized_suffix
from evenhand.dataset.roles import Role
from evenhand.dataset.score_grid import validate_threshold
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.options import build_options
lazy from evenhand.io.writers import write_text

MAX_CELLS = 1_000  # For a fit, which has thousands of bins in each cell.


class Tally(BaseTally):
    """Sums by cell, prediction bin and outcome class. Tallies of batches add up to that of all their rows.

    Create one with `Tally.of` (scores, for `fit_policy`) or `Tally.of_decisions` (for `audit`).

    Attributes
    ----------
    attributes, controls : tuple of Attribute
        The columns that define the groups and the strata.
    cells : int array of shape (cells, attributes + controls)
        The combinations of groups that occur, as indices in each attribute's `groups`.
    bins : DecisionBins, ScoreBins, VotePatternBins or SingleBin
        The bins of the second axis.
    outcomes : tuple of OutcomeClass
        The classes of the third axis: negative and positive if outcomes were given, and unknown if any row
        has none.
    sums : CellStatistics
        Arrays with the axes "cell", "bin" and "outcome".
    labelled : bool
        Whether a column of outcomes was given.
    rows, skipped_rows : int
        The numbers of input rows with and without a prediction.
    unit : {"row", "person", "person in a batch"}
        The independent sampling unit, which is the row unless `person` was given.
    negative_values : dict
        By column, the values that count as negative, if there are several.
    nonresponse_counts : dict
        After `merge_nonresponse_groups`, the sample size of each nonresponse value, by attribute.
    missing_counts : dict
        By attribute and group, the number of rows without a prediction.
    missing_predictions : MissingPredictions or None
        The same rows by cell. Read them with `sum_missing_predictions`.
    has_disjoint_batches : bool
        Whether the user stated, with `assume_disjoint_batches`, that nobody is in several added tallies.

    See Also
    --------
    evenhand.audit, evenhand.fit_policy : Accept a tally instead of rows.

    Examples
    --------
    >>> monday = Tally.of_decisions([1, 0, 1], sensitive_features={"sex": ["F", "F", "M"]})
    >>> tuesday = Tally.of_decisions([0, 1], sensitive_features={"sex": ["M", "M"]})
    >>> monday + tuesday
    <Tally of 5 rows by sex: 2 cells, 2 bins>
    """

    @classmethod
    def of(
        cls,
        scores: UserArray,
        y: UserArray = None,
        *,
        sensitive_features: UserArray,
        control_features: UserArray = None,
        counts: UserArray = None,
        sample_weight: UserArray = None,
        person: UserArray = None,
        pos_label: object = None,
        unknown: object = None,
        keep_groups: object = None,
        bands: Mapping[str, Sequence[float]] | None = None,
        merge: Mapping[str, Mapping[Any, object]] | None = None,
        missing_values: Mapping[str, float | Sequence[float]] | None = None,
        keep_values: Mapping[str, float | Sequence[float]] | None = None,
        threshold: float | None = None,
        data: UserFrame = None,
        like: Tally | None = None,
    ) -> Tally:
        """Aggregate scores, for `fit_policy` and `frontier`.

        Parameters
        ----------
        scores : array-like or column name
            A model's scores. Higher means more likely positive.
        y : array-like or column name, optional
            The true outcomes, of which some may be missing.
        sensitive_features : array-like, column names, or a dict or frame of several
            Each person's group under each sensitive attribute.
        control_features : array-like, column names, or a dict or frame of several, optional
            Legitimate strata, such as the department applied to, within which groups are compared.
        counts : array-like or column name, optional
            The number of people that each row represents. The default is 1.
        sample_weight : array-like or column name, optional
            Each person's survey weight. By default, all weights are equal.
        person : array-like or column name, optional
            An id. Rows that share it count as one person in intervals and certificates. By default, each row
            is assumed to be a different person.
        pos_label : value or list of values, optional
            The positive values of the decisions and outcomes. 0/1, true/false and yes/no need none.
        unknown : list, optional
            Nonresponse values of an attribute, in addition to the default ones such as "Unknown".
        keep_groups : list, optional
            Default nonresponse values to treat as groups.
        bands : dict, optional
            By attribute or control, the edges at which to discretize it, as in `{"age": [40, 62]}`.
        merge : dict, optional
            By attribute or control, groups to combine under a new name, as in
            `{"race": {"Other": ["A", "B"]}}`.
        missing_values : dict, optional
            By numeric column, the sentinel values to read as missing, as in `{"score": [9999]}`.
        keep_values : dict, optional
            By numeric column, the values that look like sentinels but are real.
        threshold : float, optional
            The current model's threshold. The default is 0.5 where the scores are probabilities.
        data : pandas, Polars, Arrow, DuckDB or Spark frame, optional
            The frame that contains the columns, which are then given by name.
        like : Tally, optional
            An earlier tally whose score bins to use, so that the two can be added.

        Returns
        -------
        Tally
        """
        options = build_options(DatasetOptions, locals())
        dataset = Dataset.from_options(scores, Role.SCORE, y, options, requires_scheme=False)
        dataset.require_one_score()
        return cls.from_binned_rows(
            dataset, bin_by_score(dataset, threshold, reference_bins=like.bins if like else None)
        )

    @classmethod
    def of_decisions(
        cls,
        y_pred: UserArray,
        y_true: UserArray = None,
        *,
        sensitive_features: UserArray,
        control_features: UserArray = None,
        counts: UserArray = None,
        sample_weight: UserArray = None,
        person: UserArray = None,
        pos_label: object = None,
        unknown: object = None,
        keep_groups: object = None,
        bands: Mapping[str, Sequence[float]] | None = None,
        merge: Mapping[str, Mapping[Any, object]] | None = None,
        missing_values: Mapping[str, float | Sequence[float]] | None = None,
        keep_values: Mapping[str, float | Sequence[float]] | None = None,
        threshold: float | Literal["median"] | None = None,
        data: UserFrame = None,
    ) -> Tally:
        """Aggregate decisions, for `audit`.

        Parameters
        ----------
        y_pred : array-like or column name
            The decisions, or with `threshold` the scores.
        y_true : array-like or column name, optional
            The true outcomes, of which some may be missing.
        sensitive_features : array-like, column names, or a dict or frame of several
            Each person's group under each sensitive attribute.
        control_features : array-like, column names, or a dict or frame of several, optional
            Legitimate strata, such as the department applied to, within which groups are compared.
        counts : array-like or column name, optional
            The number of people that each row represents. The default is 1.
        sample_weight : array-like or column name, optional
            Each person's survey weight. By default, all weights are equal.
        person : array-like or column name, optional
            An id. Rows that share it count as one person in intervals and certificates. By default, each row
            is assumed to be a different person.
        pos_label : value or list of values, optional
            The positive values of the decisions and outcomes. 0/1, true/false and yes/no need none.
        unknown : list, optional
            Nonresponse values of an attribute, in addition to the default ones such as "Unknown".
        keep_groups : list, optional
            Default nonresponse values to treat as groups.
        bands : dict, optional
            By attribute or control, the edges at which to discretize it, as in `{"age": [40, 62]}`.
        merge : dict, optional
            By attribute or control, groups to combine under a new name, as in
            `{"race": {"Other": ["A", "B"]}}`.
        missing_values : dict, optional
            By numeric column, the sentinel values to read as missing, as in `{"score": [9999]}`.
        keep_values : dict, optional
            By numeric column, the values that look like sentinels but are real.
        threshold : float or "median", optional
            Select the scores at or above this number, or those strictly above the median of all.
        data : pandas, Polars, Arrow, DuckDB or Spark frame, optional
            The frame that contains the columns, which are then given by name.

        Returns
        -------
        Tally
        """
        options = build_options(DatasetOptions, locals())
        dataset = Dataset.from_predictions(
            y_pred, y_true, options, are_scores=threshold is not None, requires_scheme=False
        )
        return cls.from_binned_rows(dataset, bin_by_decision(dataset, threshold))

    @classmethod
    def from_binned_rows(cls, dataset: Dataset, binned_rows: BinnedRows) -> Tally:
        """Sum a dataset's rows, whose predictions are already binned."""
        labels = encode_labels(dataset, binned_rows.rows)
        return cls.from_cells(dataset, binned_rows, labels, *encode_cells(dataset, binned_rows.rows))

    @classmethod
    def from_rows(
        cls,
        dataset: Dataset,
        rows: EncodedRows,
        labels: EncodedLabels | None = None,
        *,
        max_profiles: int = MAX_PROFILES,
    ) -> tuple[Tally, IntArray]:
        """Count `rows` by cell, for a method that keeps their predictions itself.

        Returns
        -------
        tally : Tally
            The sums with nonresponse groups merged, by outcome if `labels` are given, in a `SingleBin`.
        cell_indices : int array
            Each entry's cell in `tally`.
        """
        columns, cells, cell_indices = encode_cells(dataset, rows, max_profiles)
        binned_rows = BinnedRows(rows, SingleBin(), np.zeros(len(rows), dtype=np.intp))
        labels = labels or EncodedLabels(None, None, {})
        tally = cls.from_cells(dataset, binned_rows, labels, columns, cells, cell_indices)
        merged_tally, merged_indices = tally.merge_nonresponse_groups()
        return merged_tally, cell_indices if merged_tally is tally else merged_indices[cell_indices]

    @classmethod
    def from_cells(
        cls,
        dataset: Dataset,
        binned_rows: BinnedRows,
        labels: EncodedLabels,
        columns: list[Attribute],
        cells: IntArray,
        cell_indices: IntArray,
    ) -> Tally:
        """Sum rows whose labels and cells are already encoded. `columns` are the attributes and controls."""
        rows, bins = binned_rows.rows, binned_rows.bins
        if not isinstance(bins, DecisionBins | SingleBin):
            validate_cell_count(columns, len(cells))
        outcomes: tuple[OutcomeClass, ...] = (UNKNOWN,)
        bin_indices = labels.decision if binned_rows.bin_indices is None else binned_rows.bin_indices
        assert bin_indices is not None
        flat_indices = cell_indices * len(bins)
        flat_indices += bin_indices
        if labels.outcome is not None:
            has_missing_outcomes = labels.outcome.max() == MISSING_OUTCOME_CODE
            outcomes = (NEGATIVE, POSITIVE, UNKNOWN) if has_missing_outcomes else (NEGATIVE, POSITIVE)
            flat_indices *= len(outcomes)
            flat_indices += labels.outcome

        missing = None
        if rows.missing_rows is not None:
            outcome_codes = encode_missing_row_outcomes(dataset, rows, labels)
            missing = MissingPredictions.from_rows(dataset, rows.missing_rows, columns, outcome_codes)
        attribute_count = len(dataset.get_columns(Role.ATTRIBUTE))
        return cls(
            attributes=tuple(columns[:attribute_count]),
            controls=tuple(columns[attribute_count:]),
            cells=cells,
            bins=bins,
            outcomes=outcomes,
            sums=CellStatistics.from_terms(
                rows.terms, flat_indices, {"cell": len(cells), "bin": len(bins), "outcome": len(outcomes)}
            ),
            labelled=labels.outcome is not None,
            rows=rows.input_row_count,
            skipped_rows=rows.missing_prediction_count,
            unit="person" if dataset.get_columns(Role.PERSON) else "row",
            negative_values=labels.negative_values,
            missing_counts={} if missing is None else missing.count_by_group(columns[:attribute_count]),
            missing_predictions=missing,
        )

    def mask_results(self, groups: GroupsByAttribute) -> Tally:
        """Convert the rows of some groups to rows without a prediction or an outcome.

        The sums of the new tally do not depend on those rows' results. A median threshold, and the edges and
        ranges of bins that contain several distinct scores, cannot be derived again and are kept.

        Parameters
        ----------
        groups : dict
            By name of an observed attribute, the groups to mask. None is the unknown group.

        Returns
        -------
        Tally
        """
        return mask_tally_results(self, groups)

    def validate_options(self, options: DatasetOptions, factory_name: str, **arguments: object) -> Tally:
        """Reject the `options` and `arguments` that only `factory_name` could use, and return the tally."""
        names = [
            *options.list_provided_names(),
            *(key for key, value in arguments.items() if value is not None),
        ]
        if unusable_names := [name for name in names if name != "scheme"]:
            raise InputError(
                t"{Parameter(unusable_names[0])} has no effect on a tally, whose rows are aggregated. "
                t"Pass it to {factory_name}."
            )
        control_names = [
            add_randomized_suffix(control.name) if control.randomized else control.name
            for control in self.controls
        ]
        validate_not_randomized(control_names, Role.CONTROL.value, options.scheme)
        return self

    def cut(self, threshold: float) -> Tally:
        """Convert a tally of scores to the tally of the decisions at a threshold.

        Parameters
        ----------
        threshold : float
            Scores at or above it are selected. It must lie between two of the tally's bins, as the
            `threshold` passed to `Tally.of` always does.

        Returns
        -------
        Tally
            A tally of decisions, for `audit`.
        """
        score_bins, threshold = self.bins, validate_threshold(threshold)
        if not isinstance(score_bins, ScoreBins):
            raise InputError(
                t"{Parameter('threshold')} has no effect, because the tally already contains decisions. "
                t"Omit it."
            )
        effective_threshold = to_float32_threshold(threshold)
        effective_threshold = (
            effective_threshold if effective_threshold in score_bins.grid.cuts else threshold
        )
        first_selected = score_bins.find_first_selected_bin(effective_threshold)
        if first_selected < len(score_bins) and score_bins.min_scores[first_selected] < effective_threshold:
            raise InputError(
                t"The tally has one bin for the scores from {score_bins.min_scores[first_selected]:g} to "
                t"{score_bins.max_scores[first_selected]:g}. Pass {Parameter('threshold', threshold)} to "
                t"Tally.of."
            )
        sums = self.sums.map_arrays(
            lambda array: np.stack(
                [array[:, :first_selected].sum(axis=1), array[:, first_selected:].sum(axis=1)], axis=1
            )
        )
        return replace(self, bins=DecisionBins(threshold), sums=sums)

    def __add__(self, other: Tally) -> Tally:
        return add_tallies(self, other) if isinstance(other, Tally) else NotImplemented

    def __radd__(self, start: int) -> Tally:
        return self if start == 0 else NotImplemented  # The start value of `sum`.

    def __repr__(self) -> str:
        names = ", ".join(attribute.name for attribute in self.attributes)
        return f"<Tally of {self.rows:,} rows by {names}: {len(self.cells):,} cells, {len(self.bins):,} bins>"

    def save(self, path: str | PathLike[str]) -> None:
        """Write the tally as JSON, which every later release can read.

        Parameters
        ----------
        path : str or path
            The file to write.
        """
        write_text(json.dumps(msgspec.to_builtins(StoredTally.from_tally(self))), path)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Tally:
        """Read a tally that `save` wrote, in this release or an earlier one.

        Parameters
        ----------
        path : str or path
            The JSON file.

        Returns
        -------
        Tally
        """
        return read_tally(path, cls)


def validate_cell_count(columns: Sequence[Attribute], cell_count: int) -> None:
    """Raise an error if the attributes and controls in `columns` form too many cells for a fit."""
    if cell_count > MAX_CELLS:
        raise InputError(
            t"{' x '.join(column.name for column in columns)} has {cell_count:,} combinations, and a fit "
            t"accepts at most {MAX_CELLS:,}. Use fewer attributes or controls, combine small groups with "
            t"{Parameter('merge')}, or discretize numbers with {Parameter('bands')}."
        )
