"""The selection rate along each feature of a scorecard, under the current model and under the policy."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
from msgspec.structs import replace

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray
from evenhand.mitigation.scorecard.feature_binning import FeatureKind
from evenhand.mitigation.scorecard.sampling import ScorecardSample
from evenhand.policy.rules.features import Feature, NumericFeature
from evenhand.policy.summary import FeatureTrend, LevelChange

_MAX_BAND_COUNT = 12


def compute_feature_trends(
    features: Sequence[Feature],
    kinds: Mapping[str, FeatureKind],
    samples: Sequence[ScorecardSample],
    before: BoolArray | None,
    after: BoolArray,
) -> list[FeatureTrend]:
    """Summarize each feature. `before` and `after` are the decisions on the concatenated `samples`."""
    weight = np.concatenate([sample.weight for sample in samples])
    columns = [
        np.concatenate([sample.count / sample.repeat_counts for sample in samples]),
        weight,
        weight * np.concatenate([sample.squared_weight_ratio for sample in samples]),
        weight * (after if before is None else before),
        weight * after,
    ]
    trends = []
    for index, feature in enumerate(features):
        level = np.concatenate([sample.levels[index] for sample in samples], dtype=np.intp)
        sums = np.column_stack([np.bincount(level, column, len(feature.points)) for column in columns])
        kind = kinds[feature.name]
        bands = (
            _merge_adjacent_levels(feature, sums[:, 0])
            if isinstance(feature, NumericFeature) and kind != "codes"
            else _merge_rare_levels(feature, sums[:, 0])
        )
        changes = [
            _build_level_change(label, sums[indices].sum(axis=0))
            for label, indices in bands
            if sums[indices, 1].any()
        ]
        if before is None:
            changes = [replace(change, before=None) for change in changes]
        if kind == "monotone":
            kind = "decreasing" if feature.points[-2] < feature.points[0] else "increasing"
        trends.append(FeatureTrend(feature.name, kind, changes))
    return trends


def _build_level_change(label: str, sums: FloatArray) -> LevelChange:
    size, weight, squared_weight, before, after = sums.tolist()
    return LevelChange(
        label,
        round(size),
        round(weight**2 / squared_weight, 2),
        min(before / weight, 1),
        min(after / weight, 1),
    )


def _merge_adjacent_levels(feature: NumericFeature, sizes: FloatArray) -> list[tuple[str, IntArray]]:
    """Return the name and the levels of each band of similar size, followed by the missing values."""
    ordered_sizes = sizes[:-1]
    starts = np.arange(1, len(ordered_sizes))
    if len(ordered_sizes) > _MAX_BAND_COUNT:
        ranks: FloatArray = (np.cumsum(ordered_sizes) - ordered_sizes / 2) / (ordered_sizes.sum() + 1)
        starts = 1 + np.flatnonzero(np.diff(np.floor(ranks * _MAX_BAND_COUNT)))
    edges = tuple(feature.edges[start - 1] for start in starts.tolist())
    bounds = pairwise([0, *starts.tolist(), len(ordered_sizes), len(sizes)])
    names = NumericFeature(feature.name, edges, ()).get_level_names()
    return [(name, np.arange(start, stop)) for name, (start, stop) in zip(names, bounds, strict=True)]


def _merge_rare_levels(feature: Feature, sizes: FloatArray) -> list[tuple[str, IntArray]]:
    """Return the most common levels, followed by all the others as one."""
    order, names = np.argsort(-sizes, kind="stable"), feature.get_level_names()
    bands = [(names[index], np.array([index])) for index in order[:_MAX_BAND_COUNT].tolist()]
    return [*bands, ("all other values", order[_MAX_BAND_COUNT:])]
