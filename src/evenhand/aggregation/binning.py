"""Assignment of each row's prediction to a bin."""

import math
from dataclasses import dataclass

import numpy as np

from evenhand.aggregation.bin_types import Bins, DecisionBins, ScoreBins, VotePatternBins
from evenhand.aggregation.score_binning import (
    FineBins,
    choose_bin_edges,
    compute_score_ranges,
    compute_weighted_median,
)
from evenhand.dataset.arrays import IntArray, cross_codes
from evenhand.dataset.bands import to_float32_threshold
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.encoded_rows import EncodedRows
from evenhand.dataset.encoding import encode_votes
from evenhand.dataset.roles import Role
from evenhand.dataset.score_grid import ScoreGrid, validate_threshold
from evenhand.errors import InputError
from evenhand.messages import Parameter


@dataclass(frozen=True)
class BinnedRows:
    """Rows with their bins. `bin_indices` is None if each row's bin is its own decision."""

    rows: EncodedRows
    bins: Bins
    bin_indices: IntArray | None


def bin_by_decision(dataset: Dataset, threshold: object = None) -> BinnedRows:
    """Bin by decision, or by whether the score reaches `threshold`, which may be "median"."""
    aggregator = dataset.aggregator
    if threshold is None:
        return BinnedRows(aggregator.aggregate_rows(None), DecisionBins(), None)
    if at_median := threshold == "median":
        threshold = compute_weighted_median(aggregator)
    threshold = validate_threshold(threshold)
    rows = aggregator.aggregate_rows(
        build_decision_grid(dataset, threshold, at_median=at_median), score_sums=True
    )
    assert rows.max_scores is not None and rows.min_scores is not None
    if threshold > 1 >= rows.max_scores.max() and (rows.min_scores % 1).any():
        raise InputError(
            t"{Parameter('threshold')} is {threshold:g}, but no score is above 1 (57% is read as 0.57). "
            t"Give the threshold on the same scale."
        )
    return BinnedRows(rows, DecisionBins(threshold, at_median), rows.key)


def build_decision_grid(dataset: Dataset, threshold: float, *, at_median: bool) -> ScoreGrid:
    """Create the grid whose key is the decision: at least `threshold`, or strictly above the median."""
    return ScoreGrid(
        cuts=(
            math.nextafter(threshold, math.inf) if at_median else _resolve_threshold(threshold, dataset)[1],
        )
    )


def bin_by_score(
    dataset: Dataset,
    threshold: float | None,
    *,
    reference_bins: Bins | None = None,
    cuts: tuple[float, ...] = (),
    high_resolution: bool = False,
    symmetric: bool = False,
    widening: int = 1,
) -> BinnedRows:
    """Bin by score intervals with edges at `threshold` and `cuts`, or by `reference_bins`."""
    if reference_bins is None:
        user_threshold, effective_threshold = _resolve_threshold(
            0.5 if threshold is None else threshold, dataset
        )
        baseline_threshold = None if threshold is None else user_threshold
        grid, edges, fine_bins = choose_bin_edges(
            dataset.aggregator,
            (effective_threshold, *cuts),
            high_resolution=high_resolution,
            symmetric=symmetric,
            widening=widening,
        )
    elif isinstance(reference_bins, ScoreBins) and threshold in (None, reference_bins.threshold):
        grid, edges, baseline_threshold = reference_bins.grid, reference_bins.edges, reference_bins.threshold
        fine_bins = FineBins.from_grid(dataset.aggregator, grid)
    else:
        raise InputError(
            t"{Parameter('like')} must be a tally of scores that Tally.of created with the same "
            t"{Parameter('threshold')}."
        )
    bin_indices = np.searchsorted(edges, fine_bins.keys, side="right")
    min_scores, max_scores = compute_score_ranges(
        bin_indices, len(edges) + 1, fine_bins.min_scores, fine_bins.max_scores
    )
    score_bins = ScoreBins(
        grid, edges, min_scores, max_scores, baseline_threshold, dataset.get_columns(Role.SCORE)[0].name
    )
    return BinnedRows(fine_bins.rows, score_bins, fine_bins.broadcast_to_rows(bin_indices))


def bin_by_votes(dataset: Dataset) -> BinnedRows:
    """Bin by the combination of the classifiers' votes."""
    rows = dataset.aggregator.aggregate_rows(None)
    votes = encode_votes(dataset, rows)
    patterns, bin_indices = cross_codes(votes, [2] * len(votes))
    names = tuple(column.name for column in dataset.get_columns(Role.VOTE))
    return BinnedRows(rows, VotePatternBins(names, patterns), bin_indices)


def _resolve_threshold(threshold: object, dataset: Dataset) -> tuple[float, float]:
    """Return the validated threshold, and the value to compare with scores converted to float64."""
    user_threshold = validate_threshold(threshold)
    return user_threshold, to_float32_threshold(
        user_threshold
    ) if dataset.aggregator.is_float32 else user_threshold
