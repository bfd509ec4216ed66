"""Checks of a scorecard's features: copies of a sensitive attribute are rejected, and proxies reported."""

from collections.abc import Mapping, Sequence

import numpy as np

from evenhand.dataset.arrays import FloatArray, IntArray, find_bin_indices
from evenhand.dataset.columns import Factor
from evenhand.dataset.probability_profiles import ProbabilityProfiles
from evenhand.dataset.proxies import (
    STRONG_PROXY_THRESHOLD,
    build_contingency_table,
    compute_proxy_strength,
    is_near_copy,
)
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.mitigation.scorecard.training_records import Levels, ScorecardRecords
from evenhand.policy.limit_findings import StrongProxy
from evenhand.stats.membership.base import Membership

_MIN_ROWS_FOR_LEAKAGE_CHECK = 20  # with fewer rows of an outcome, a feature can match it by chance
_POINT_BIN_COUNT = 20


def validate_no_leaked_features(records: ScorecardRecords, levels: Mapping[str, Levels]) -> None:
    """Reject a feature that is a near copy of a sensitive attribute or of the outcome."""
    tally = records.tally
    groups = {
        attribute.name: Factor(list(attribute.groups), tally.cells[records.cell, column])
        for column, attribute in enumerate(tally.attributes)
        if not isinstance(attribute, ProbabilityProfiles)
    }
    outcomes = Factor([outcome.value for outcome in tally.outcomes], records.outcome)
    for name, compact_levels in levels.items():
        level = compact_levels.astype(np.intp)
        for attribute, group in groups.items():
            if is_near_copy(build_contingency_table(level, group, records.count)):
                raise InputError(
                    t"The feature {name} identifies one group of {attribute} almost exactly, so it is a copy "
                    t"of that sensitive attribute. Remove it from {Parameter('features')}. To decide by "
                    t"group, set {Parameter('method', 'thresholds')}."
                )
        if _is_outcome_copy(build_contingency_table(level, outcomes, records.count)):
            raise InputError(
                t"The feature {name} is the outcome, which is unknown at decision time. Remove it from "
                t"{Parameter('features')}."
            )


def find_strong_proxies(
    records: ScorecardRecords,
    memberships: Sequence[Membership],
    levels: Mapping[str, Levels],
    points: FloatArray,
) -> tuple[StrongProxy, ...]:
    """Find the features that predict an attribute, or else test their combined `points`."""
    ranks = np.linspace(0, len(points) - 1, _POINT_BIN_COUNT + 1).astype(np.intp)
    point_bins = find_bin_indices(points, np.unique(np.sort(points)[ranks]))
    proxies = []
    for membership in memberships:
        groups = Factor([None, *range(membership.code.max() + 1)], (membership.code + 1)[records.cell])
        strengths = {
            name: _measure_proxy_strength(records, membership, groups, level)
            for name, level in levels.items()
        }
        feature_proxies = [
            StrongProxy(membership.name, (name,), strength)
            for name, strength in strengths.items()
            if strength >= STRONG_PROXY_THRESHOLD
        ]
        proxies += feature_proxies
        if not feature_proxies:
            strength = _measure_proxy_strength(records, membership, groups, point_bins)
            if strength >= STRONG_PROXY_THRESHOLD:
                proxies.append(StrongProxy(membership.name, tuple(levels), strength))
    return tuple(proxies)


def _measure_proxy_strength(
    records: ScorecardRecords, membership: Membership, groups: Factor, level: Levels | IntArray
) -> float:
    table = build_contingency_table(level.astype(np.intp), groups, records.count)
    if membership.weights is not None:
        table = np.maximum(table @ membership.weights[: table.shape[1]], 0)
    return compute_proxy_strength(table)


def _is_outcome_copy(table: FloatArray) -> bool:
    """Return whether some level has exactly the rows of one outcome. `table` is levels x outcomes."""
    is_nonzero = table > 0
    is_exclusive = is_nonzero & (is_nonzero.sum(axis=0) == 1) & (is_nonzero.sum(axis=1, keepdims=True) == 1)
    return int(is_nonzero.sum()) > 1 and bool((table[is_exclusive] >= _MIN_ROWS_FOR_LEAKAGE_CHECK).any())
