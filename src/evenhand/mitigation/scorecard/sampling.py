"""The samples on which a scorecard is trained and certified."""

from dataclasses import dataclass, replace
from functools import cached_property
from zlib import crc32

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray
from evenhand.mitigation.options import MitigationOptions
from evenhand.mitigation.outcome_imputation import estimate_positive_probability, impute_outcomes
from evenhand.mitigation.scorecard.training_records import Levels, ScorecardRecords
from evenhand.stats.missing_at_random import validate_missing_at_random

# Training rows cannot be used for the certificate, so a larger fraction gives better points but wider
# margins. Beyond 100,000 rows the points hardly improve.
_TRAINING_FRACTION = 0.4
MAX_TRAINING_ROWS = 100_000


def compute_training_fraction(row_count: float) -> float:
    """Return the fraction of `row_count` rows that is used for training."""
    return min(_TRAINING_FRACTION, MAX_TRAINING_ROWS / row_count)


def sample_counts(count: FloatArray, person: IntArray | None, probability: float, seed: int) -> FloatArray:
    """Draw each person with `probability`, together with all their rows, and return the drawn counts."""
    sampled_counts = np.random.default_rng(seed).binomial(count.astype(np.int64), probability).astype(float)
    if person is None:
        return sampled_counts
    _, first_row, inverse = np.unique(person, return_index=True, return_inverse=True)
    return np.asarray(sampled_counts[first_row][inverse])


def _sort_and_mark_duplicates(
    score: FloatArray, tiebreak_columns: list[NDArray[np.number]]
) -> tuple[IntArray, BoolArray]:
    """Return the order by `score` and the other columns, and which sorted rows repeat the previous one.

    Only rows with tied scores need the slow lexicographic sort.
    """
    order = np.argsort(score)
    is_duplicate = np.append(False, np.diff(score[order]) == 0)
    tied = np.flatnonzero(is_duplicate | np.append(is_duplicate[1:], False))
    rows: IntArray = np.sort(order[tied])
    keys: list[NDArray[np.number]] = [column[rows] for column in (*tiebreak_columns, score)]
    tie_order: IntArray = np.lexsort(keys)
    rows = rows[tie_order]
    order[tied] = rows
    for column in tiebreak_columns:
        is_duplicate[tied[1:]] &= np.diff(column[rows]) == 0
    return order, is_duplicate


@dataclass(frozen=True)
class ScorecardSample:
    """Distinct rows in a canonical order.

    Attributes
    ----------
    outcome : float array of shape (rows, outcomes)
        Each row's fraction in each outcome class. A missing outcome is split by its imputed probability.
    levels : list of int array
        For each feature, each row's level.
    count, survey_weight, person
        As in `ScorecardRecords`.
    """

    cell_count: int
    cell: IntArray
    score: FloatArray
    outcome: FloatArray
    levels: list[Levels]
    count: FloatArray
    survey_weight: FloatArray
    person: IntArray | None

    @classmethod
    def from_records(
        cls, records: ScorecardRecords, levels: list[Levels], options: MitigationOptions
    ) -> ScorecardSample:
        """Merge identical rows and sort them, so that the result is independent of the input order."""
        order, is_duplicate = _sort_and_mark_duplicates(
            records.score, [records.survey_weight, records.outcome, *levels, records.cell]
        )
        starts = np.flatnonzero(~is_duplicate) if records.person is None else np.arange(len(order))
        first_indices = order[starts]
        score = records.score[first_indices]
        survey_weight = records.survey_weight[first_indices]
        count = np.add.reduceat(records.count[order], starts)

        outcomes = records.tally.outcomes
        outcome = records.outcome[first_indices]
        is_new_score = np.append(True, np.diff(score) > 0)
        score_index = np.cumsum(is_new_score) - 1

        def sum_by_score(weight_sums: FloatArray) -> FloatArray:
            flat_index, size = score_index * len(outcomes) + outcome, (score_index[-1] + 1) * len(outcomes)
            return np.asarray(np.bincount(flat_index, weight_sums, size), float).reshape(-1, len(outcomes))

        if options.assumes_missing_at_random:
            sample_size = count * (records.tally.sums.sample_size.sum() / count.sum())
            validate_missing_at_random(sum_by_score(sample_size), outcomes)
        weight = count * survey_weight * (records.tally.sums.sample_size.sum() / (count @ survey_weight))
        positive_probability = estimate_positive_probability(
            score[is_new_score], sum_by_score(weight), outcomes, options
        )[score_index]
        return cls(
            cell_count=len(records.tally.cells),
            cell=records.cell[first_indices],
            score=score,
            outcome=impute_outcomes(
                outcomes, np.eye(len(outcomes)).take(outcome, axis=0), positive_probability
            ),
            levels=[level[first_indices] for level in levels],
            count=count,
            survey_weight=survey_weight,
            person=None if records.person is None else records.person[first_indices],
        )

    def split_by_person(self, probability: float) -> tuple[ScorecardSample, ScorecardSample]:
        """Assign each person, with all their rows, to the first sample with `probability`."""
        first_counts = sample_counts(self.count, self.person, probability, self._seed)
        return self._with_counts(first_counts), self._with_counts(self.count - first_counts)

    def select_cells(self, cell_mask: BoolArray) -> ScorecardSample:
        """Return the rows of the cells in `cell_mask`."""
        return self if cell_mask.all() else self._with_counts(self.count * cell_mask[self.cell])

    def draw_subsample(self, row_count: int) -> ScorecardSample:
        """Draw about `row_count` rows, with inverse probability weights.

        Cells are allocated rows in proportion to the square root of their size. That is between equal
        allocation, which is best for the groups' rates, and proportional allocation, which is best for the
        utility.
        """
        if len(self.score) <= 1.5 * row_count:
            return self
        sizes, weights = np.bincount(self.cell), np.bincount(self.cell, self.weight)
        allocation = row_count * np.sqrt(sizes) / np.sqrt(sizes).sum()
        weighted_probability = np.minimum(self.weight * (allocation / (weights + 1e-300))[self.cell], 1)
        inclusion_probability = np.where((allocation >= sizes)[self.cell], 1, weighted_probability)
        is_sampled = (
            np.random.default_rng(self._seed).random(len(inclusion_probability)) < inclusion_probability
        )
        return self._with_counts(
            np.divide(
                self.count, inclusion_probability, out=np.zeros(len(inclusion_probability)), where=is_sampled
            )
        )

    @cached_property
    def _seed(self) -> int:
        """A hash of the rows. A constant seed would draw the same score ranks from every sample."""
        return crc32(self.count.tobytes(), crc32(self.score.tobytes()))

    def build_design_matrix(self, level_counts: list[int]) -> sparse.csr_array:
        """Return the one-hot encoding, rows x levels. `level_counts` has each feature's number of levels."""
        columns = np.column_stack(self.levels) + np.cumsum([0, *level_counts[:-1]], dtype=np.int32)
        starts = len(level_counts) * np.arange(len(columns) + 1, dtype=np.int32)
        return sparse.csr_array(
            (np.ones(columns.size), columns.ravel(), starts), (len(columns), sum(level_counts))
        )

    def _with_counts(self, count: FloatArray) -> ScorecardSample:
        rows = np.flatnonzero(count)
        return replace(
            self,
            cell=self.cell[rows],
            score=self.score[rows],
            outcome=self.outcome[rows],
            levels=[level[rows] for level in self.levels],
            count=count[rows],
            survey_weight=self.survey_weight[rows],
            person=None if self.person is None else self.person[rows],
        )

    @cached_property
    def weight(self) -> FloatArray:
        """Each row's total weight."""
        return self.count * self.survey_weight

    @cached_property
    def repeat_counts(self) -> FloatArray:
        """The number of rows of each row's person."""
        if self.person is None:
            return np.ones(len(self.score))
        return np.bincount(self.person)[self.person].astype(float)

    @cached_property
    def squared_weight_ratio(self) -> FloatArray:
        """Each row's squared weight, as a tally defines it, divided by its weight."""
        return self.survey_weight if self.person is None else self.survey_weight * self.repeat_counts

    @cached_property
    def _aggregation_matrix(self) -> sparse.csc_array:
        """Each row's weight in each (cell, outcome) pair, as a sparse matrix with a column for each row."""
        row_count, outcome_count = self.outcome.shape
        flat_indices = (outcome_count * self.cell[:, None] + np.arange(outcome_count)).ravel()
        entries = (
            (self.weight[:, None] * self.outcome).ravel(),
            flat_indices,
            outcome_count * np.arange(row_count + 1),
        )
        matrix = sparse.csc_array(entries, (outcome_count * self.cell_count, row_count))
        matrix.eliminate_zeros()
        return matrix

    @cached_property
    def _row_of_entry(self) -> IntArray:
        return np.repeat(np.arange(len(self.score)), np.diff(self._aggregation_matrix.indptr))

    def sum_selected(self, decisions: FloatArray) -> FloatArray:
        """Return the weight selected, cells x outcomes, from each row's decision or selection probability."""
        return np.asarray(self._aggregation_matrix @ decisions).reshape(self.cell_count, -1)

    def sum_by_step(self, step: IntArray, step_count: int) -> tuple[FloatArray, FloatArray]:
        """Return the weight and the squared weight, steps x cells x outcomes, from each row's `step`."""
        matrix, rows = self._aggregation_matrix, self._row_of_entry
        flat_index, size = step[rows] * matrix.shape[0] + matrix.indices, step_count * matrix.shape[0]
        weight = squared_weight = np.asarray(np.bincount(flat_index, matrix.data, size), float)
        if (self.squared_weight_ratio != 1).any():
            squared_weight = np.asarray(
                np.bincount(flat_index, matrix.data * self.squared_weight_ratio[rows], size), float
            )
        return weight.reshape(step_count, self.cell_count, -1), squared_weight.reshape(
            step_count, self.cell_count, -1
        )

    def compute_selection_gradients(self, derivatives: FloatArray, basis: FloatArray) -> FloatArray:
        """Return the derivative of `sum_selected` along each column of `basis`, by the chain rule."""
        matrix = self._aggregation_matrix
        entries = matrix.data * derivatives[self._row_of_entry], matrix.indices, matrix.indptr
        return np.asarray(sparse.csc_array(entries, matrix.shape) @ basis).T.reshape(
            basis.shape[1], self.cell_count, -1
        )
