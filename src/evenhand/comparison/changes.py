"""Paired confidence intervals for the change in accuracy, in a gap and in a ratio, by the delta method.

A rate R = sum(w s) / sum(w d), with success indicator s and denominator indicator d, has the error sum(w e),
where e = (s - R d) / sum(w d) is a row's influence. Both models are evaluated on the same rows, so the
variance of a change is sum(w^2 (e_candidate - e_baseline)^2), in which most of the error cancels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from evenhand.aggregation.cell_statistics import UNKNOWN, OutcomeClass
from evenhand.comparison.paired_tally import MODELS, Model, PairedTally
from evenhand.comparison.results import Change
from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray, divide_or_nan
from evenhand.stats.estimates import Estimate, EstimateArray, to_optional_floats
from evenhand.stats.intervals import compute_critical_z
from evenhand.stats.metrics import METRICS, Metric, MissingOutcomeAssumption

# With few discordant decisions the variance is underestimated. Each group therefore gets this many extra
# discordant people, one in each direction, as in Bonett and Price's interval for paired proportions.
_DISCORDANT_PSEUDOCOUNT = 2
# Any subset of the pairs gives a valid bound on a model's largest disparity. More are tighter but slower.
_MAX_BOUNDING_PAIRS = 12

# Maps the rates of the higher and the lower group to a disparity and its derivative with respect to each.
type DisparityFunction = Callable[[FloatArray, FloatArray], tuple[FloatArray, FloatArray, FloatArray]]


def compute_difference(high: FloatArray, low: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Compute the gap."""
    return high - low, np.ones(len(high)), -np.ones(len(low))


def compute_reference_ratio_shortfall(
    high: FloatArray, low: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Compute one minus the ratio of `low` to the reference rate `high`."""
    return 1 - divide_or_nan(low, high), divide_or_nan(low, high**2), -divide_or_nan(1, high)


def compute_symmetric_ratio_shortfall(
    high: FloatArray, low: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Compute one minus the ratio of the smaller rate to the larger, negated if `low` is the larger."""
    larger = np.maximum(np.maximum(high, low), 1e-12)
    return (high - low) / larger, low / larger**2, -high / larger**2


@dataclass(frozen=True)
class _LinearizedRates:
    """One model's rate in each group, its influence (entries x groups) and its pseudocount variance."""

    value: FloatArray
    influence: FloatArray
    added_variance: FloatArray


class PairedRates:
    """One rate in each group under both models. `membership_weights` is entries x groups."""

    def __init__(
        self,
        paired_tally: PairedTally,
        membership_weights: FloatArray,
        metric: Metric,
        outcomes: tuple[OutcomeClass, ...],
        *,
        missing_at_random: bool,
    ) -> None:
        self._paired_tally, self._membership_weights = paired_tally, membership_weights
        self._denominator_indicators = metric.get_binomial_indicators(outcomes, "omit").sum(axis=2)
        is_bounded = UNKNOWN in outcomes and metric.needs_outcomes and not missing_at_random
        # These give the estimates, the lower bounds and the upper bounds.
        assumptions: list[MissingOutcomeAssumption] = (
            ["omit", "lowest", "highest"] if is_bounded else ["omit"]
        )
        rates = [
            self._linearize_rates(metric.get_binomial_indicators(outcomes, variant), model)
            for model in MODELS
            for variant in assumptions
        ]
        self._values = np.concatenate([variant.value for variant in rates])
        influences = np.nan_to_num(np.hstack([variant.influence for variant in rates]))
        added_variance = np.nan_to_num(np.concatenate([variant.added_variance for variant in rates]))
        self._covariance = (influences.T * paired_tally.sums.squared_weight) @ influences + np.diag(
            added_variance
        )

        group_count = membership_weights.shape[1]
        starts = group_count * np.array([0, 1, 2] if is_bounded else [0, 0, 0])
        self._starts = {"baseline": starts, "candidate": starts + group_count * len(assumptions)}
        bound_indices = [
            start + np.arange(group_count)
            for model_starts in self._starts.values()
            for start in model_starts[1:]
        ]
        self.has_rate = np.isfinite(self._values[bound_indices]).all(axis=0)

    def get_rates(self, model: Model) -> FloatArray:
        """Return each group's complete-case rate."""
        start = self._starts[model][0]
        return self._values[start : start + len(self.has_rate)]

    def compute_min_denominator(self, group_mask: BoolArray) -> float:
        """Return the minimum nonzero sample size of a denominator among `group_mask`, under either model."""
        paired_tally, sizes = self._paired_tally, []
        if_not_selected, if_selected = self._denominator_indicators[:, paired_tally.outcome]
        for probabilities in (paired_tally.baseline, paired_tally.candidate):
            expected = if_not_selected + probabilities * (if_selected - if_not_selected)
            sizes += ((paired_tally.sums.sample_size * expected) @ self._membership_weights)[
                group_mask
            ].tolist()
        return min((size for size in sizes if size > 0), default=0.0)

    def _linearize_rates(self, indicators: FloatArray, model: Model) -> _LinearizedRates:
        paired_tally, membership_weights = self._paired_tally, self._membership_weights
        selection_probability = paired_tally.get_selection_probabilities(model)
        if_not_selected, if_selected = indicators[:, paired_tally.outcome]
        selection_effect = if_selected - if_not_selected
        expected_counts = if_not_selected + selection_probability[:, None] * selection_effect
        failures, successes = (membership_weights.T @ (paired_tally.sums.weight[:, None] * expected_counts)).T
        denominator = failures + successes
        rate = np.clip(divide_or_nan(successes, denominator), 0, 1)

        def compute_influence(counts: FloatArray) -> FloatArray:
            return divide_or_nan(
                membership_weights * (counts[:, 1:] - counts.sum(axis=1, keepdims=True) * rate), denominator
            )

        if model == "baseline":
            return _LinearizedRates(rate, compute_influence(expected_counts), np.zeros(len(rate)))
        mean_squared_weight = divide_or_nan(
            paired_tally.sums.squared_weight @ membership_weights**2,
            paired_tally.sums.sample_size @ membership_weights,
        )
        return _LinearizedRates(
            rate,
            compute_influence(expected_counts)
            + paired_tally.compute_threshold_influence(compute_influence(selection_effect)),
            divide_or_nan(_DISCORDANT_PSEUDOCOUNT * mean_squared_weight, denominator**2),
        )

    def estimate_max_disparity_change(
        self, disparity: DisparityFunction, high: IntArray, low: IntArray, tail: float
    ) -> Change:
        """Estimate the change in the largest disparity over the pairs of groups (`high`, `low`).

        Each confidence bound fails with probability at most `tail`.
        """
        if not len(high):
            return Change(None, None, Estimate(None, None, None))

        def compute_disparities(model: Model, high_variant: int, low_variant: int) -> _Disparities:
            return evaluate_pairs(self._starts[model][high_variant], self._starts[model][low_variant])

        @cache  # without missing outcomes, the three variants have the same offset
        def evaluate_pairs(high_start: int, low_start: int) -> _Disparities:
            indices = np.column_stack([high_start + high, low_start + low])
            value, *gradients = disparity(*self._values[indices].T)
            return _Disparities(value, indices, np.column_stack(gradients))

        estimate, lower_bound, upper_bound = range(3)
        z = compute_critical_z(tail / len(high))
        lowest, highest = (
            {model: compute_disparities(model, *bounds) for model in MODELS}
            for bounds in ((lower_bound, upper_bound), (upper_bound, lower_bound))
        )
        max_increase = self._bound_max_difference(highest["candidate"], lowest["baseline"], z)
        max_decrease = self._bound_max_difference(highest["baseline"], lowest["candidate"], z)
        baseline, candidate = (compute_disparities(model, estimate, estimate).value.max() for model in MODELS)
        missing_outcome_width = sum(
            highest[model].value.max() - lowest[model].value.max() for model in highest
        )
        return _build_change(baseline, candidate, -max_decrease, max_increase, missing_outcome_width)

    def _bound_max_difference(self, first: _Disparities, second: _Disparities, z: float) -> float:
        """Return an upper confidence bound on max(first) - max(second).

        That difference is the maximum over p of the minimum over q of first[p] - second[q]. Only the bounds
        for the true maximizer p must hold, but for every q, so `z` corrects for the number of pairs once.
        """
        first_variances, second_variances = self._compute_variances(first), self._compute_variances(second)
        bounding_pairs = np.argsort(z * np.sqrt(second_variances) - second.value)[:_MAX_BOUNDING_PAIRS]
        cross_covariance = self._covariance[first.indices[:, :, None, None], second.indices[bounding_pairs]]
        pair_covariance = np.einsum(
            "pi,piqj,qj->pq", first.gradients, cross_covariance, second.gradients[bounding_pairs]
        )
        variance = np.maximum(
            first_variances[:, None] + second_variances[bounding_pairs] - 2 * pair_covariance, 0
        )
        bounds = first.value[:, None] - second.value[bounding_pairs] + z * np.sqrt(variance)
        return float(bounds.min(axis=1).max())

    def _compute_variances(self, disparities: _Disparities) -> FloatArray:
        covariance = self._covariance[disparities.indices[:, :, None], disparities.indices[:, None, :]]
        variances: FloatArray = np.einsum(
            "pi,pij,pj->p", disparities.gradients, covariance, disparities.gradients
        )
        return variances.clip(min=0)


@dataclass(frozen=True)
class _Disparities:
    """For each pair of groups: its disparity, the indices of its two rates, and its gradient."""

    value: FloatArray
    indices: IntArray
    gradients: FloatArray


def estimate_accuracy_change(
    paired_tally: PairedTally, outcomes: tuple[OutcomeClass, ...], tail: float, *, missing_at_random: bool
) -> Change:
    """Estimate the change in accuracy. A missing outcome affects it only where the models disagree."""
    weight, selection_change = paired_tally.sums.weight, paired_tally.candidate - paired_tally.baseline
    correct_if_not_selected, correct_if_selected = METRICS["accuracy"].get_binomial_indicators(
        outcomes, "omit"
    )[:, paired_tally.outcome, 1]
    has_outcome = correct_if_not_selected + correct_if_selected
    gain_from_selecting = correct_if_selected - correct_if_not_selected

    def compute_mean_and_half_width(gain: FloatArray, included: FloatArray) -> tuple[float, float]:
        total_weight = weight @ included
        mean = divide_or_nan(weight @ (selection_change * gain), total_weight)
        influence = (
            selection_change * gain
            - mean * included
            + paired_tally.compute_threshold_influence(gain[:, None])[:, 0]
        )
        added_variance = (
            _DISCORDANT_PSEUDOCOUNT
            * paired_tally.sums.squared_weight.sum()
            / paired_tally.sums.sample_size.sum()
        )
        return float(mean), float(
            divide_or_nan(
                compute_critical_z(tail)
                * np.sqrt(paired_tally.sums.squared_weight @ influence**2 + added_variance),
                total_weight,
            )
        )

    estimate = compute_mean_and_half_width(gain_from_selecting, has_outcome)
    baseline = float(
        divide_or_nan(
            weight @ (correct_if_not_selected + paired_tally.baseline * gain_from_selecting),
            weight @ has_outcome,
        )
    )
    if missing_at_random or has_outcome.all():
        return _build_change(
            baseline, baseline + estimate[0], estimate[0] - estimate[1], estimate[0] + estimate[1], 0
        )
    worst_case_gain = (1 - has_outcome) * (2 * paired_tally.baseline - 1)
    all_included = np.ones(len(has_outcome))
    worst_case = compute_mean_and_half_width(gain_from_selecting + worst_case_gain, all_included)
    best_case = compute_mean_and_half_width(gain_from_selecting - worst_case_gain, all_included)
    low = worst_case[0] - worst_case[1]
    high = best_case[0] + best_case[1]
    missing_outcome_width = best_case[0] - worst_case[0]
    # The rows with an outcome are not representative, so neither model's own accuracy is reported.
    return Change(
        None,
        None,
        _build_change(0, (worst_case[0] + best_case[0]) / 2, low, high, missing_outcome_width).change,
    )


def _build_change(
    baseline: float, candidate: float, low: float, high: float, missing_outcome_width: float
) -> Change:
    """Create a change, with point estimates only if missing outcomes matter less than sampling error."""
    if missing_outcome_width > high - low - missing_outcome_width:
        baseline = candidate = np.nan
    low, high = np.clip([low, high], -1, 1)
    before, after = to_optional_floats(np.array([baseline, candidate]))
    return Change(
        before, after, EstimateArray.from_bounds(candidate - baseline, low, high).to_single_estimate()
    )
