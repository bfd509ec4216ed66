"""Membership in unobserved groups, from each person's probabilities. See docs/probabilities.md.

Probabilities alone have two estimators, each unbiased under its own assumption. The *weighted* one counts a
person in each group by their probability. The *linear* one regresses on the probabilities (Elzayn et al. 2023
bound the truth by the two). True groups for a random sample give weights that are unbiased without either
assumption.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray, sum_by_index
from evenhand.dataset.probability_profiles import UNOBSERVED_GROUP_CODE, ProbabilityProfiles
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.stats.assumptions import ProxyEstimator
from evenhand.stats.group_sizes import MIN_SAMPLE_SIZE
from evenhand.stats.linear_weights import compute_linear_weights, compute_within_area_weights
from evenhand.stats.membership.base import UNKNOWN_CODE, Membership

# The ridge penalty on the correction of the probabilities, in people for each group.
_PRIOR_SAMPLE_SIZE = 1.0
# A random sample exceeds this z-score in any of 100 levels with probability 1 in 10,000.
MAX_Z_SCORE = 4.9
_MIN_FULL_SAMPLE_FRACTION = 0.99
_MIN_CERTAIN_FRACTION = 0.02
_MIN_OVERWRITE_EFFECT_SIZE = 0.25  # in standard deviations: about 12 points of a rate
_MIN_EXPECTED_COUNT = 10  # for the normal approximation to a count


@dataclass(frozen=True, eq=False, kw_only=True)
class ProbabilisticMembership(Membership):
    """A membership whose `code` is a profile. Unless `is_corrected`, `weights` are the probabilities."""

    profiles: ProbabilityProfiles
    is_corrected: bool
    cell_weight: FloatArray
    sample_size: float

    @classmethod
    def from_profiles(
        cls,
        profiles: ProbabilityProfiles,
        profile_indices: IntArray,
        sample_sizes: FloatArray,
        weight: FloatArray,
    ) -> ProbabilisticMembership:
        """Create the membership from each cell's profile index, sample size and weight."""
        weights, code = profiles.probabilities, profile_indices
        if profiles.known is None:
            code = np.where(profiles.has_estimate[profile_indices], profile_indices, UNKNOWN_CODE)
        else:
            profile_sums = (
                sum_by_index(profile_indices, cell_values, len(weights))
                for cell_values in (sample_sizes, weight)
            )
            weights = _compute_corrected_weights(profiles, *profile_sums)
        return cls(
            attribute=profiles.true_groups,
            groups=profiles.true_groups.groups,
            code=code,
            weights=weights,
            profiles=profiles,
            cell_weight=weight,
            sample_size=float(sample_sizes.sum()),
            is_corrected=profiles.known is not None,
        )

    @property
    def has_estimator_variants(self) -> bool:
        return not self.is_corrected

    @property
    def estimator(self) -> ProxyEstimator:
        """The name of the estimator in results."""
        return "corrected" if self.is_corrected else "linear and weighted"

    @property
    def has_true_group(self) -> BoolArray:
        """The cells whose true group is known."""
        true_group_codes = self.profiles.known
        return (
            np.zeros(len(self.code), dtype=bool)
            if true_group_codes is None
            else true_group_codes[self.code] != UNOBSERVED_GROUP_CODE
        )

    def compute_max_proportions(self, cells: IntArray) -> FloatArray:
        return self.compute_joint_weights([], cells)

    def is_nearly_full_sample(self, cells: IntArray) -> bool:
        total_weight = self.cell_weight @ self.is_known + self.profiles.skipped_products.sum()
        return bool(self.cell_weight[cells].sum() >= _MIN_FULL_SAMPLE_FRACTION * total_weight)

    @cached_property
    def _full_sample_gram(self) -> FloatArray:
        """The Gram matrix including the rows without a prediction, whose groups may differ."""
        probabilities = self.compute_joint_weights([], np.flatnonzero(self.is_known))
        excluded_gram = self.profiles.skipped_products
        gram = (probabilities.T * self.cell_weight[self.is_known]) @ probabilities
        return np.asarray(gram + np.pad(excluded_gram, (0, len(gram) - len(excluded_gram))))

    def compute_linear_weights(self, cells: IntArray, weight: FloatArray | None) -> FloatArray:
        probabilities = self.compute_joint_weights([], cells)
        if self.is_within_area and self.profiles.area_bands is not None:
            # The group of unknown people, if there is one, has the code after the last profile.
            bands = np.append(self.profiles.area_bands, -1)[self.code[cells]]
            return compute_within_area_weights(
                probabilities, bands, self.cell_weight[cells] if weight is None else weight
            )
        gram = self._full_sample_gram if weight is None else (probabilities.T * weight) @ probabilities
        return compute_linear_weights(probabilities, gram)

    def to_uncorrected(self) -> Membership:
        if not self.is_corrected:
            return self
        return replace(self, is_corrected=False, weights=self.profiles.probabilities)

    def to_recalibrated(self) -> Membership:
        """Multiply the probabilities by the inverse of their confusion matrix, as in adjusted count methods.

        That matrix has each true group's mean probabilities. The weights are unbiased, however miscalibrated
        the probabilities are, for rows whose selection depends on their group but not on their probabilities.
        """
        if self.profiles.known is None:
            return self
        probabilities = self.profiles.probabilities
        identity = np.eye(probabilities.shape[1])
        profile_weights = np.bincount(self.code, self.cell_weight, len(probabilities))
        profile_weights = profile_weights * self.sample_size / self.cell_weight.sum()
        true_indicators = self.profiles.known[:, None] == np.arange(len(identity))
        confusion: FloatArray = (true_indicators.T * profile_weights) @ probabilities
        confusion += _PRIOR_SAMPLE_SIZE * identity  # for a group without labeled rows
        confusion /= confusion.sum(axis=1, keepdims=True)
        return replace(self, weights=probabilities @ np.linalg.pinv(confusion))

    def to_within_area(self) -> Membership:
        if self.is_corrected or self.profiles.area_bands is None:
            return self
        return replace(self, is_within_area=True)

    def with_unknown_group(
        self, sample_sizes: FloatArray, min_sample_size: float = MIN_SAMPLE_SIZE
    ) -> Membership:
        assert self.weights is not None
        if round(self.count_unknown(sample_sizes), 6) < min_sample_size:
            return self
        weights = np.pad(self.weights, (0, 1))
        weights[-1, -1] = 1
        code = np.where(self.is_known, self.code, len(self.weights))
        return replace(self, groups=(*self.groups, None), code=code, weights=weights)

    def validate_random_sample(
        self, sample_sizes: FloatArray, labeled_counts: FloatArray, covariate_name: str
    ) -> None:
        """Raise an `InputError` if true groups are known significantly more often at some level.

        `sample_sizes` and `labeled_counts` are by level of a covariate. In a random sample, each of
        `labeled_counts` is hypergeometric.
        """
        labeled_fraction = labeled_counts.sum() / sample_sizes.sum()
        size_fractions = sample_sizes / sample_sizes.sum()
        variance = sample_sizes * (1 - size_fractions) * labeled_fraction * (1 - labeled_fraction)
        z_scores = np.abs(labeled_counts - labeled_fraction * sample_sizes) / np.sqrt(
            np.maximum(variance, _MIN_EXPECTED_COUNT)
        )
        if z_scores[max_index := z_scores.argmax()] > MAX_Z_SCORE:
            remaining_fraction = (labeled_counts.sum() - labeled_counts[max_index]) / (
                sample_sizes.sum() - sample_sizes[max_index]
            )
            raise self.make_nonrandom_sample_error(
                f"it is known for {labeled_counts[max_index] / sample_sizes[max_index]:.1%} "
                f"of some people and {remaining_fraction:.1%} of the "
                f"others, who differ in {covariate_name}"
            )

    def validate_not_overwritten(
        self, weight: FloatArray, total: FloatArray, standard_deviation: float, response_name: str
    ) -> None:
        """Raise an `InputError` if true groups replaced the probabilities of some rows, such as the approved.

        Certainty then predicts the response beyond the probabilities, and both estimators are biased.
        `weight` and `total` are each cell's weight and its sum of the response.
        """
        cells = np.flatnonzero(self.is_known)
        probabilities, weight = self.compute_joint_weights([], cells), weight[cells]
        certainty_indicator = self.profiles.certain[self.code[cells]].astype(float)
        # A few certain rows can hide little, and heavy-tailed amounts may make them differ by chance.
        if (
            self.is_corrected
            or certainty_indicator @ weight
            < max(_MIN_CERTAIN_FRACTION, MIN_SAMPLE_SIZE / self.sample_size) * weight.sum()
        ):
            return
        # The coefficient of the certainty indicator, controlling for the probabilities (Frisch-Waugh).
        weighted = probabilities.T * weight
        residuals = (
            certainty_indicator
            - probabilities
            @ np.linalg.lstsq(weighted @ probabilities, weighted @ certainty_indicator, rcond=None)[0]
        )
        residual_sum_of_squares = max(float(weight @ residuals**2), 1e-300)
        effect = abs(residuals @ total[cells]) / residual_sum_of_squares
        effective_sample_size = residual_sum_of_squares * self.sample_size / weight.sum()
        if (
            effect
            > standard_deviation
            * max(_MIN_OVERWRITE_EFFECT_SIZE, MAX_Z_SCORE / np.sqrt(effective_sample_size))
            > 0
        ):
            raise InputError(
                t"The rows whose probabilities of {self.name} are exactly 0 and 1 differ from the others in "
                t"{response_name}, as when true groups are filled in for approved applicants only. That "
                t"would hide much of a gap. Pass {Parameter('group_probabilities')} as they were computed."
            )

    def make_nonrandom_sample_error(self, evidence: str) -> InputError:
        """Create the error for true groups that, by `evidence`, are not from a random sample."""
        return InputError(
            t"The rows with a known {self.name} are not a random sample: {evidence}. They cannot correct "
            t"the probabilities. Remove that column from {Parameter('sensitive_features')}."
        )


def get_proxy_estimators(memberships: Sequence[Membership]) -> dict[str, ProxyEstimator]:
    """Return the estimator of each attribute that is given as probabilities."""
    return {
        membership.name: membership.estimator
        for membership in memberships
        if isinstance(membership, ProbabilisticMembership)
    }


def _compute_corrected_weights(
    profiles: ProbabilityProfiles, sample_sizes: FloatArray, weight: FloatArray
) -> FloatArray:
    """Compute the weights of the difference estimator (Cassel, Särndal and Wretman 1976).

    They are q + labeled (true - q) / labeled fraction. Over the random sample, their expectation is 1 in a
    person's true group and 0 in the others, for any q. The variance falls as q approaches the truth, so q is
    the regression of the true groups on the probabilities. Rows without probabilities get the proportions
    among their labeled rows.
    """
    assert profiles.known is not None
    is_known, probabilities = profiles.known != UNOBSERVED_GROUP_CODE, profiles.probabilities
    labeled_count, labeled_weight = sample_sizes @ is_known, weight @ is_known
    if round(labeled_count, 6) < min(MIN_SAMPLE_SIZE, round(sample_sizes.sum(), 6)) or not labeled_weight:
        raise InputError(
            t"{profiles.name} is known for only {labeled_count:.0f} people, and correcting the probabilities "
            t"requires a random sample of at least {MIN_SAMPLE_SIZE}. Remove that column from "
            t"{Parameter('sensitive_features')}."
        )
    true_indicators = profiles.known[:, None] == np.arange(probabilities.shape[1])
    design = np.column_stack([probabilities, ~profiles.has_estimate])
    weighted: FloatArray = design.T * (weight * is_known * labeled_count / labeled_weight)
    penalty: FloatArray = _PRIOR_SAMPLE_SIZE * np.eye(design.shape[1])
    fitted = probabilities + design @ np.linalg.solve(
        weighted @ design + penalty, weighted @ (true_indicators - probabilities)
    )
    return np.asarray(fitted + is_known[:, None] * (true_indicators - fitted) * weight.sum() / labeled_weight)
