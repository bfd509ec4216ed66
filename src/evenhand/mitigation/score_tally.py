"""A tally of scores, prepared for the methods that search over thresholds."""

from functools import partial

import numpy as np

from evenhand.aggregation.bin_types import ScoreBins
from evenhand.aggregation.binning import bin_by_score
from evenhand.aggregation.tallies import Tally
from evenhand.dataset.arrays import FloatArray
from evenhand.dataset.dataset import Dataset
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.mitigation.options import MitigationOptions
from evenhand.mitigation.outcome_imputation import (
    estimate_positive_probability,
    get_imputed_classes,
    impute_outcomes,
)
from evenhand.mitigation.problem_definition import MitigationProblem, resolve_fit_memberships
from evenhand.mitigation.selection_sums import BinnedSums
from evenhand.stats.membership.base import Membership
from evenhand.stats.missing_at_random import validate_missing_at_random


class ScoredTally:
    """A tally of scores, with nonresponse values merged and missing outcomes imputed.

    Attributes
    ----------
    weight, squared_weight : float array of shape (cells, steps, outcomes)
    occupied : bool array of shape (cells, steps)
    baseline_step : int or None
        The lowest step that the current threshold selects, if that threshold is known.
    """

    def __init__(self, tally: Tally, options: MitigationOptions) -> None:
        if not isinstance(tally.bins, ScoreBins):
            raise InputError(t"{Parameter('scores')} is a tally of decisions. Use Tally.of to count scores.")
        self.steps, self.options = tally.bins, options
        self.tally = tally = tally.merge_nonresponse_groups()[0]
        if options.assumes_missing_at_random:
            validate_missing_at_random(tally.sums.sample_size.sum(axis=0), tally.outcomes)
        self.occupied = tally.sums.count @ np.ones(len(tally.outcomes)) > 0

        is_step_occupied, positive_probability = self.occupied.any(axis=0), np.zeros(len(self.steps))
        midpoints = self.steps.min_scores[is_step_occupied] / 2 + self.steps.max_scores[is_step_occupied] / 2
        positive_probability[is_step_occupied] = estimate_positive_probability(
            midpoints, compute_normalized_weights(tally)[is_step_occupied], tally.outcomes, options
        )
        impute = partial(impute_outcomes, tally.outcomes, positive_probability=positive_probability)
        self.binned_sums, self.outcomes = BinnedSums(tally, impute), get_imputed_classes(tally.outcomes)
        self.weight = self.squared_weight = impute(tally.sums.weight)
        if tally.sums.squared_weight is not tally.sums.weight:
            self.squared_weight = impute(tally.sums.squared_weight)

        min_score, max_score = self.steps.score_range
        self.are_probabilities = min_score >= -1e-9 and max_score <= 1 + 1e-9
        self.threshold = (
            0.5 if self.steps.threshold is None and self.are_probabilities else self.steps.threshold
        )
        self.baseline_threshold = self.steps.grid.cuts[0]
        self.baseline_step = (
            None if self.threshold is None else self.steps.find_first_selected_bin(self.baseline_threshold)
        )

    @classmethod
    def from_data(cls, rows: Dataset | Tally, options: MitigationOptions) -> ScoredTally:
        """Aggregate `rows`, unless they are a tally already."""
        if isinstance(rows, Tally):
            return cls(rows, options)
        # An exact selection rate is attainable only if each distinct score has its own step.
        binned = bin_by_score(rows, options.threshold, high_resolution=options.selection_rate is not None)
        return cls(Tally.from_binned_rows(rows, binned), options)

    @property
    def baseline_selected(self) -> FloatArray | None:
        """The weight that the current threshold selects, cells x outcomes."""
        return None if self.baseline_step is None else _sum_over_steps(self.weight[:, self.baseline_step :])

    def build_problem(
        self, binary_membership: Membership | None = None, *, has_limits: bool = True
    ) -> MitigationProblem:
        """Build the problem on these sums. The parameters are those of `MitigationProblem`."""
        return MitigationProblem(
            self.tally,
            self.options,
            resolve_fit_memberships(self.tally, self.options),
            self.outcomes,
            _sum_over_steps(self.weight),
            _sum_over_steps(self.squared_weight),
            baseline_selected=self.baseline_selected,
            binary_membership=binary_membership,
            has_limits=has_limits,
            has_accuracy=self.tally.labelled or self.are_probabilities,
        )


def compute_normalized_weights(tally: Tally) -> FloatArray:
    """Return the weights by bin and outcome, scaled to sum to the sample size."""
    weight = tally.sums.weight.sum(axis=0)
    return np.asarray(weight * (tally.sums.sample_size.sum() / weight.sum()))


def require_baseline_threshold[T](baseline: T | None) -> T:
    """Return `baseline`, which `level_up` needs, or raise an error if it is None."""
    if baseline is None:
        raise InputError(
            t"{Parameter('level_up')} needs the current threshold, and the scores are not probabilities. "
            t"Specify {Parameter('threshold')}."
        )
    return baseline


def _sum_over_steps(weight_sums: FloatArray) -> FloatArray:
    return np.asarray(
        np.ones(weight_sums.shape[1]) @ weight_sums
    )  # much faster than summing over a middle axis
