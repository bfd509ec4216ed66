"""The joint sums of the baseline's and a candidate's decisions."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from evenhand.aggregation.cell_statistics import CellStatistics
from evenhand.aggregation.tallies import Tally
from evenhand.comparison.ranked_scores import RankedScores
from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray, compact_codes

type Model = Literal["baseline", "candidate"]
MODELS: tuple[Model, Model] = ("baseline", "candidate")

_AT_THRESHOLD = 1  # the side of a score that equals the threshold; 0 is below it, and 2 above


@dataclass(frozen=True)
class EvaluationRows:
    """The rows on which candidates are evaluated.

    `cell` and `outcome` are indices in their `tally`, `sums` has each row's terms, and `baseline` is true
    for the rows that the current model selects.
    """

    tally: Tally
    cell: IntArray
    outcome: IntArray
    sums: CellStatistics
    baseline: BoolArray


@dataclass(frozen=True)
class PairedTally:
    """Sums by entry: a combination of a cell, an outcome, the baseline's decision and the candidate's.

    Attributes
    ----------
    baseline, candidate : float array
        Each entry's probability of selection. Rows tied at a matched threshold share the remaining
        selections equally, so that the result does not depend on the order of the rows.
    marginal_weights : float array
        Each entry's proportion of the rows near a matched threshold. All are 0 for a fixed threshold.
    """

    cell: IntArray
    outcome: IntArray
    baseline: FloatArray
    candidate: FloatArray
    sums: CellStatistics
    marginal_weights: FloatArray
    threshold: float
    tie_probability: float
    tie_count: float

    @classmethod
    def from_scores(cls, rows: EvaluationRows, scores: RankedScores, threshold: float | None = None) -> Self:
        """Select the `scores` at or above `threshold`, or by default as many as the baseline selects."""
        weight = rows.sums.weight
        if threshold is None:
            threshold, tie_probability, is_marginal = _match_threshold(scores, weight, rows.baseline)
        else:
            tie_probability, is_marginal = 1.0, np.zeros(len(weight), dtype=bool)
        side = (scores.values >= threshold).astype(np.int8) + (scores.values > threshold)
        shape = len(rows.tally.cells), len(rows.tally.outcomes), 2, 3
        flat_indices = np.ravel_multi_index((rows.cell, rows.outcome, rows.baseline, side), shape)
        entry_keys, entry_indices = compact_codes(flat_indices)
        cell, outcome, baseline, entry_side = np.unravel_index(entry_keys, shape)
        marginal_weight = np.bincount(entry_indices, weight * is_marginal)
        return cls(
            cell=cell,
            outcome=outcome,
            baseline=baseline.astype(float),
            candidate=np.array([0, tie_probability, 1])[entry_side],
            sums=rows.sums.map_arrays(lambda values: np.bincount(entry_indices, values).astype(float)),
            marginal_weights=marginal_weight / (marginal_weight.sum() or 1),
            threshold=threshold,
            tie_probability=tie_probability,
            tie_count=float(rows.sums.sample_size[side == _AT_THRESHOLD].sum()),
        )

    def get_selection_probabilities(self, model: Model) -> FloatArray:
        """Return each entry's probability of selection under `model`."""
        return self.baseline if model == "baseline" else self.candidate

    def sum_by_decision(self, model: Model, tally: Tally) -> CellStatistics:
        """Return the sums by cell, decision of `model` and outcome class, in the shape of `tally.sums`."""
        probabilities = self.get_selection_probabilities(model)
        decision_weights = np.column_stack([1 - probabilities, probabilities])

        def sum_entries(values: FloatArray) -> FloatArray:
            sums = np.zeros((len(tally.cells), len(tally.outcomes), 2))
            np.add.at(sums, (self.cell, self.outcome), values[:, None] * decision_weights)
            return sums.swapaxes(1, 2)

        return self.sums.map_arrays(sum_entries)

    def compute_threshold_influence(self, effect: FloatArray) -> FloatArray:
        """Return each entry's influence on some statistics through the estimated threshold.

        `effect` (entries x statistics) is the effect of selecting one more person of an entry. A person whom
        only the candidate selects displaces a marginal person, since the number of selections is fixed.
        """
        return -np.outer(self.candidate - self.baseline, self.marginal_weights @ effect)


def _match_threshold(
    ranked_scores: RankedScores, weight: FloatArray, baseline: BoolArray
) -> tuple[float, float, BoolArray]:
    """Return the threshold and tie probability that select the baseline's weight, and the rows near them."""
    scores, descending_order = ranked_scores.values, ranked_scores.ascending_order[::-1]
    selected_weight, last_rank = float((weight * baseline).sum()), len(scores) - 1
    cumulative_weight = np.cumsum(weight[descending_order])
    rank = min(int(np.searchsorted(cumulative_weight, selected_weight * (1 - 1e-12))), last_rank)
    threshold = float(scores[descending_order[rank]])
    is_tied, weight_above = scores == threshold, (weight * (scores > threshold)).sum()
    tied_weight, remaining_weight = weight[is_tied].sum(), selected_weight - weight_above
    tie_probability = (
        min(max(round(float(remaining_weight / tied_weight), 9), 0.0), 1.0) if tied_weight else 0.0
    )
    # The nearest n^(2/3) rows: as n grows, the window has more rows and a narrower range of scores.
    half_width = round(len(scores) ** (2 / 3) / 2)
    if np.count_nonzero(is_tied) > half_width:
        return threshold, tie_probability, is_tied
    window_max, window_min = scores[
        descending_order[[max(rank - half_width, 0), min(rank + half_width, last_rank)]]
    ]
    return threshold, tie_probability, (scores <= window_max) & (scores >= window_min)
