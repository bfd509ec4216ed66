"""The effective sample sizes of group probabilities, and their calibration against true groups."""

from collections.abc import Sequence

import numpy as np
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from evenhand.auditing.metric_estimator import round_to_integers
from evenhand.auditing.results import ProxyCalibrationBin, ProxyGroupSummary, ProxySummary
from evenhand.dataset.arrays import FloatArray, divide_or_nan, sum_by_index
from evenhand.stats.grouping import Grouping
from evenhand.stats.intervals import compute_clopper_pearson_bounds
from evenhand.stats.membership.base import Membership
from evenhand.stats.membership.probabilistic import ProbabilisticMembership

_CALIBRATION_BIN_EDGES = (0.0, 0.05, 0.2, 0.5, 0.8, 0.95, 1.0)
_MIN_CALIBRATION_BIN_SIZE = 10  # a smaller bin is uninformative, and could disclose a person's group


def summarize_proxies(
    memberships: Sequence[Membership], cell_sizes: FloatArray, tail: float
) -> dict[str, ProxySummary] | UnsetType:
    """Summarize each attribute that is given as probabilities."""
    return {
        m.name: _summarize_proxy(m, cell_sizes, tail)
        for m in memberships
        if isinstance(m, ProbabilisticMembership)
    } or UNSET


def _summarize_proxy(
    membership: ProbabilisticMembership, cell_sizes: FloatArray, tail: float
) -> ProxySummary:
    grouping = Grouping([membership], np.flatnonzero(membership.is_known))
    expected_sizes = round_to_integers(grouping.compute_max_sample_sizes(cell_sizes))
    effective_sizes = round_to_integers(grouping.compute_effective_sample_sizes(cell_sizes))
    groups = list(map(ProxyGroupSummary, expected_sizes, effective_sizes, strict=True))
    profiles, has_true_group = membership.profiles, membership.has_true_group
    is_validation_cell = has_true_group & profiles.has_estimate[membership.code]
    if profiles.known is not None and is_validation_cell.any():
        profile = membership.code[is_validation_cell]
        for index, group in enumerate(groups):
            probabilities = profiles.probabilities[profile, index]
            is_member = profiles.known[profile] == index
            counts = cell_sizes[is_validation_cell, None] * np.column_stack([~is_member, is_member])
            overall_bins = _compute_calibration_bins((0.0, 1.0), probabilities, counts, tail)
            groups[index] = replace(
                group,
                calibration=overall_bins[0] if overall_bins else UNSET,
                calibration_curve=_compute_calibration_bins(
                    _CALIBRATION_BIN_EDGES, probabilities, counts, tail
                ),
            )
    return ProxySummary(
        estimator=membership.estimator,
        known=round(float(cell_sizes @ has_true_group)),
        groups=dict(zip(grouping.format_labels(), groups, strict=True)),
    )


def _compute_calibration_bins(
    edges: Sequence[float], probabilities: FloatArray, binomial_counts: FloatArray, tail: float
) -> list[ProxyCalibrationBin]:
    """Compute the calibration in each bin. `binomial_counts` is cells x (non-members, members)."""
    bin_index, bin_count = np.searchsorted(edges[1:-1], probabilities + 1e-9), len(edges) - 1
    counts_by_bin = sum_by_index(bin_index, binomial_counts, bin_count)
    bin_sizes = counts_by_bin.sum(axis=1)
    mean_probability = divide_or_nan(
        np.bincount(bin_index, probabilities * binomial_counts.sum(axis=1), bin_count), bin_sizes
    )
    observed_proportions = compute_clopper_pearson_bounds(counts_by_bin).compute_estimates(tail).to_list()
    return [
        ProxyCalibrationBin(
            (edges[index], edges[index + 1]),
            round(bin_sizes[index]),
            float(mean_probability[index]),
            observed_proportions[index],
        )
        for index in np.flatnonzero(bin_sizes >= _MIN_CALIBRATION_BIN_SIZE).tolist()
    ]
