"""The single rows on which a scorecard is fitted. A tally has no features."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from evenhand.aggregation.tallies import Tally
from evenhand.dataset.arrays import FloatArray, IntArray
from evenhand.dataset.columns import Factor
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.encoded_rows import EncodedRows
from evenhand.dataset.encoding import encode_labels
from evenhand.dataset.roles import Role

# The search's time grows with the cells. This many profiles keep 95% of the group probabilities' variance.
_MAX_PROFILES = 400
type Levels = NDArray[np.integer]  # each row's level of a feature, in narrow integers to save memory


@dataclass(frozen=True)
class ScorecardRecords:
    """One entry for each row, and the tally of all rows.

    Attributes
    ----------
    outcome : int array
        An index into `tally.outcomes`.
    count, survey_weight : float array
        The number of people that the row represents, and the survey weight of each.
    person : int array or None
        Each row's person code. None if no person has several rows.
    """

    tally: Tally
    cell: IntArray
    score: FloatArray
    outcome: IntArray
    count: FloatArray
    survey_weight: FloatArray
    person: IntArray | None
    features: dict[str, Factor]

    @cached_property
    def clipped_score(self) -> FloatArray:
        """The score scaled from 0 to 1 between its 2nd and 98th percentiles, so that no outlier dominates."""
        low, high = np.quantile(self.score, [0.02, 0.98], weights=self.count, method="inverted_cdf")
        return np.asarray((self.score.clip(low, high) - low) / ((high - low) or 1))

    @classmethod
    def from_dataset(cls, dataset: Dataset, rows: EncodedRows) -> ScorecardRecords:
        """Create the records from some or all single `rows` of `dataset`."""
        assert rows.min_scores is not None
        labels = encode_labels(dataset, rows)
        tally, cell = Tally.from_rows(dataset, rows, labels, max_profiles=_MAX_PROFILES)
        zeros, ones = np.zeros(len(rows), dtype=np.intp), np.ones(len(rows))
        count = ones if rows.count is None else rows.count
        return cls(
            tally=tally,
            cell=cell,
            score=rows.min_scores,
            outcome=zeros if labels.outcome is None else labels.outcome,
            count=count,
            survey_weight=rows.terms["weight"] / count if "weight" in rows.terms else ones,
            person=rows.person,
            features={column.name: rows.factors[column] for column in dataset.get_columns(Role.FEATURE)},
        )
