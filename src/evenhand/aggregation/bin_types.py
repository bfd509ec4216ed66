"""The types of a tally's bin axis: decisions, score intervals, vote patterns or a single bin."""

from dataclasses import dataclass, replace

import numpy as np

from evenhand.dataset.arrays import FloatArray, IntArray
from evenhand.dataset.score_grid import ScoreGrid
from evenhand.errors import InputError
from evenhand.messages import Parameter


@dataclass(frozen=True)
class DecisionBins:
    """Two bins: not selected and selected.

    If they were computed from scores, `threshold` is the cutoff. With `at_median`, it is the median score,
    and only scores strictly above it are selected.
    """

    threshold: float | None = None
    at_median: bool = False

    def __len__(self) -> int:
        return 2

    def merge_bins(self, other: Bins) -> DecisionBins:
        """Return the bins of the sum of two tallies."""
        if not isinstance(other, DecisionBins):
            raise _make_edge_mismatch_error()
        if self.at_median or other.at_median:
            raise InputError(
                t"Tallies with {Parameter('threshold', 'median')} cannot be added, because a batch's median "
                t"is not that of all the rows. Pass a number, or aggregate all the rows at once."
            )
        _validate_same_threshold(self.threshold, other.threshold)
        return self


@dataclass(frozen=True, eq=False)
class ScoreBins:
    """Score intervals. A score's bin index is the number of `edges` that its key on `grid` reaches.

    Attributes
    ----------
    min_scores, max_scores : float array
        The range of the observed scores in each bin, or (inf, -inf) for an empty bin.
    threshold : float or None
        The baseline threshold, if one was given. No bin spans it, or 0.5 if it is None.
    name : str
        The name of the score column.
    """

    grid: ScoreGrid
    edges: FloatArray
    min_scores: FloatArray
    max_scores: FloatArray
    threshold: float | None = None
    name: str = "score"

    def __len__(self) -> int:
        return len(self.edges) + 1

    @property
    def score_range(self) -> tuple[float, float]:
        return float(self.min_scores.min()), float(self.max_scores.max())

    def find_first_selected_bin(self, threshold: float) -> int:
        """Return the first bin with a score of at least `threshold`, or the number of bins if none has."""
        is_selected = self.max_scores >= threshold
        return int(is_selected.argmax()) if is_selected.any() else len(is_selected)

    def merge_bins(self, other: Bins) -> ScoreBins:
        """Return the bins of the sum of two tallies."""
        if not isinstance(other, ScoreBins) or self.grid != other.grid:
            raise _make_edge_mismatch_error()
        if not np.array_equal(self.edges, other.edges):
            raise _make_edge_mismatch_error()
        _validate_same_threshold(self.threshold, other.threshold)
        min_scores = np.minimum(self.min_scores, other.min_scores)
        max_scores = np.maximum(self.max_scores, other.max_scores)
        return replace(self, min_scores=min_scores, max_scores=max_scores)


@dataclass(frozen=True, eq=False)
class VotePatternBins:
    """One bin for each observed combination of votes. `votes` has the shape (patterns, classifiers)."""

    names: tuple[str, ...]
    votes: IntArray

    def __len__(self) -> int:
        return len(self.votes)

    def merge_bins(self, other: Bins) -> VotePatternBins:
        raise InputError("Tallies of votes cannot be added. Aggregate all the rows at once.")


@dataclass(frozen=True)
class SingleBin:
    """One bin for every prediction, where a method needs only the sums by cell and outcome."""

    def __len__(self) -> int:
        return 1

    def merge_bins(self, other: Bins) -> SingleBin:
        """Return the bins of the sum of two tallies."""
        if other != self:
            raise _make_edge_mismatch_error()
        return self


type Bins = DecisionBins | ScoreBins | VotePatternBins | SingleBin


def _make_edge_mismatch_error() -> InputError:
    return InputError(
        "The tallies have different score bins and cannot be added. Create each later batch with "
        "Tally.of(..., like=earlier).",
        parameter="like",
    )


def _validate_same_threshold(first: float | None, second: float | None) -> None:
    if first != second:
        raise InputError(
            t"The tallies differ in {Parameter('threshold')} ({first} and {second}) and cannot be added. "
            t"Create every batch with the same arguments."
        )
