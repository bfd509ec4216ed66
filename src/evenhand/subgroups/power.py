"""The size of the effect that a scan finds with a probability of 80%, by a normal approximation."""

import math
from collections.abc import Sequence

import numpy as np

from evenhand.dataset.arrays import FloatArray
from evenhand.stats.intervals import compute_critical_z, compute_kish_size
from evenhand.subgroups.contrast import Contrast
from evenhand.subgroups.results import DetectableEffect
from evenhand.subgroups.sample import SEARCH_FRACTION, BinnedSample
from evenhand.subgroups.search import BinLayout

POWER = 0.8
SUBGROUP_FRACTIONS = 0.01, 0.03, 0.1, 0.3
_EFFECTS = np.arange(1, 10_001) / 10_000
# The expected size must exceed the smallest eligible one by this factor, since it varies between samples.
_SIZE_MARGIN = 2
_SEARCH_LOSS = 0.7  # in standard errors, since the search is not exhaustive and its edges are not exact
_CONFIRMATION_FAILURE_RATE = 0.05


def compute_detectable_effects(
    contrast: Contrast,
    search_sample: BinnedSample,
    layouts: Sequence[BinLayout],
    *,
    tail: float,
    min_size: float,
    bounds_missing_outcomes: bool,
) -> list[DetectableEffect]:
    """Return the smallest detectable effect in a subgroup of two conditions, for each of a few sizes.

    The subgroup must outscore the best of the k^2 / 2 pairs of bins under noise, which is at most about
    sqrt(2 ln(k^2 / 2)) standard errors, and then be confirmed. experiments/subgroups.py checks the result.
    """
    rates, sums = contrast.estimate_overall_rates(search_sample, bounds_missing_outcomes=False)
    sizes = compute_kish_size(sums.weight.sum(axis=1), sums.squared_weight.sum(axis=1))
    base_rates = rates.value if contrast.sign > 0 else 1 - rates.value
    bounds = contrast.estimate_overall_rates(search_sample, bounds_missing_outcomes=bounds_missing_outcomes)[
        0
    ]
    unidentified_width = float((bounds.upper_bound - bounds.lower_bound).max())
    bin_count = sum(layout.bin_count for layout in layouts)
    search_z = math.sqrt(2 * math.log(bin_count**2 / 2 + 1)) + compute_critical_z(1 - POWER) + _SEARCH_LOSS
    confirmation_z = compute_critical_z(tail) + compute_critical_z(_CONFIRMATION_FAILURE_RATE)
    z = max(search_z, confirmation_z * math.sqrt(SEARCH_FRACTION / (1 - SEARCH_FRACTION)))
    # The effect is measured from the comparison group's rate if the group is favored overall.
    subgroup_rates: FloatArray = base_rates.max() + _EFFECTS
    binomial_variances = np.maximum(subgroup_rates * (1 - subgroup_rates), 0)
    base_variances = base_rates * (1 - base_rates)
    # Missing outcomes shrink the effect that is shown, and each compared difference loses their width.
    shown_effects = _EFFECTS * (1 - unidentified_width) - contrast.arm_count * unidentified_width

    def compute_effect(fraction: float) -> float | None:
        if not (fraction * sizes >= _SIZE_MARGIN * min_size).all():
            return None
        inside_variances = np.maximum(binomial_variances, base_variances[0]) / sizes[0]
        inside_variances += (base_variances[1:] / sizes[1:]).sum()
        variances = inside_variances / fraction + (base_variances / sizes).sum() / (1 - fraction)
        is_detectable = (shown_effects >= z * np.sqrt(variances)) & (subgroup_rates <= 1)
        return float(_EFFECTS[is_detectable.argmax()]) if is_detectable.any() else None

    return [DetectableEffect(fraction, compute_effect(fraction)) for fraction in SUBGROUP_FRACTIONS]
