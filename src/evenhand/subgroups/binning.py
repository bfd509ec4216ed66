"""Bins of a typed feature, whose edges and labels do not disclose any one person's value."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from evenhand.dataset.arrays import FloatArray, find_bin_indices
from evenhand.dataset.bands import compute_band_thresholds
from evenhand.dataset.factors import FactorCodes, FactorProfile
from evenhand.subgroups.conditions import Condition, FeatureFormat, Number, to_date
from evenhand.subgroups.search import BinCondition, BinLayout

MAX_NAMED_LEVELS = 1_000
_QUANTILE_COUNT = 64
# Up to this many distinct numbers each get a bin. Of more, only those with this fraction of the people do.
_MAX_DISCRETE_VALUES, _MIN_FREQUENT_FRACTION = 128, 0.02
_MIN_SHARED_COUNT = 5  # even if `min_cell` is lower


@dataclass(frozen=True, eq=False)
class FeatureBins:
    """The intervals between `edges`, the levels at `level_indices`, and one bin for the rare levels."""

    profile: FactorProfile
    feature_format: FeatureFormat
    edges: list[float]
    level_indices: list[int]

    @classmethod
    def from_profile(
        cls, profile: FactorProfile, feature_format: FeatureFormat, min_cell: int
    ) -> FeatureBins:
        """Choose the bins. An edge is a round number or a value that at least `min_cell` people share."""
        min_count, counts = max(min_cell, _MIN_SHARED_COUNT), profile.level_counts.round(6)
        frequent_levels = np.argsort(-counts, kind="stable")[:MAX_NAMED_LEVELS]
        level_indices = sorted(frequent_levels[counts[frequent_levels] >= min_count].tolist())
        edges = _choose_edges(profile, min_count) if len(profile.values) else []
        return cls(profile, feature_format, edges, level_indices)

    @property
    def layout(self) -> BinLayout:
        return BinLayout(len(self.edges) + 1 if len(self.profile.values) else 0, len(self.level_indices))

    def assign_bins(self, codes: FactorCodes) -> NDArray[np.uint16]:
        """Return each row's bin."""
        layout = self.layout
        bin_by_level = np.full(len(self.profile.levels) + 1, layout.bin_count - 1)
        bin_by_level[self.level_indices] = layout.interval_count + np.arange(layout.level_count)
        if codes.numbers is None:
            assert codes.levels is not None
            return np.asarray(bin_by_level[codes.levels], dtype=np.uint16)
        bins = find_bin_indices(codes.numbers, compute_band_thresholds(self.edges))
        if codes.levels is not None:
            bins = np.where(codes.levels < 0, bins, bin_by_level[codes.levels])
        return bins.astype(np.uint16)

    def build_condition(self, selection: BinCondition) -> Condition:
        """Express a condition on the bins in the feature's own values."""
        profile, interval_count = self.profile, self.layout.interval_count
        condition = Condition(
            profile.name, is_negated=selection.is_negated, feature_format=self.feature_format
        )
        first, last = selection.bins[0], selection.bins[-1]
        if first >= interval_count:
            levels = (profile.levels[self.level_indices[index - interval_count]] for index in selection.bins)
            return replace(condition, values=tuple(levels))
        bins = find_bin_indices(profile.values, compute_band_thresholds(self.edges))
        values = profile.values[(bins >= first) & (bins <= last)].tolist()
        if profile.is_exact and len(values) == 1 and values[0].is_integer() and abs(values[0]) < 2**24:
            return replace(condition, values=(self._to_number(values[0]),))
        low = self._to_number(self.edges[first - 1]) if first else None
        high = self._to_number(self.edges[last]) if last < len(self.edges) else None
        return replace(condition, low=low, high=high)

    def _to_number(self, value: float) -> Number:
        return to_date(value) if self.profile.is_date else value


def _choose_edges(profile: FactorProfile, min_count: int) -> list[float]:
    values, counts = profile.values, profile.value_counts.round(6)
    total_count = counts.sum()
    quantile_count = int(min(_QUANTILE_COUNT, total_count // (2 * min_count)))
    targets = np.arange(1, quantile_count) / max(quantile_count, 1) * total_count
    quantiles = np.unique(values[np.searchsorted(counts.cumsum().round(6), targets.round(6))]).tolist()
    choose_edge = _find_round_date if profile.is_date else _find_round_number
    edges = {choose_edge(low, high) for low, high in pairwise(quantiles)}
    is_frequent = counts >= max(min_count, _MIN_FREQUENT_FRACTION * total_count)
    # The edge after a frequent value, such as 0, separates it from the rare values above it.
    for index in np.flatnonzero(is_frequent[:-1]).tolist():
        end = np.searchsorted(counts[index + 1 :].cumsum().round(6), min_count) + index + 1
        if end < len(values):
            edges.add(choose_edge(float(values[index]), float(values[end])))
    if profile.is_exact:
        shared_values: FloatArray = values[
            counts >= min_count if len(values) <= _MAX_DISCRETE_VALUES else is_frequent
        ]
        edges.update(
            math.floor(v) if profile.is_date else _to_shortest_decimal(v) for v in shared_values.tolist()
        )
    sorted_edges = sorted({float(edge) + 0.0 for edge in edges if edge > values[0]})
    if not profile.is_exact:
        return sorted_edges
    # Of several edges between two adjacent values, the last is that value itself if it is shared.
    indices = np.searchsorted(values, compute_band_thresholds(sorted_edges)).tolist()
    return [edge for index, edge in dict(zip(indices, sorted_edges, strict=True)).items() if index]


def _to_shortest_decimal(value: float) -> float:
    """Return the shortest decimal of a value that may have been widened from single precision."""
    is_single = abs(value) < 2**24 and float(np.float32(value)) == value
    return float(str(np.float32(value))) if is_single else value


def _find_round_number(low: float, high: float) -> float:
    """Return a number with the fewest digits that is above `low` and at most `high`."""
    if low < 0 <= high:
        return 0.0
    first_exponent = math.floor(math.log10(max(abs(low), abs(high))))
    for exponent in range(first_exponent, max(first_exponent - 16, -300), -1):
        for step in (5, 1):
            multiple = math.floor(low / (step * 10.0**exponent))
            for candidate in (float(f"{(multiple + offset) * step}e{exponent}") for offset in (1, 2)):
                if low < candidate <= high:
                    return candidate
    return high


def _find_round_date(low: float, high: float) -> float:
    """Return the start of a year, or else of a month, that is above `low`, or else a day in between."""
    day = np.datetime64(math.floor(high), "D")
    starts = (float(day.astype(unit).astype("M8[D]").astype(np.int64)) for unit in ("M8[Y]", "M8[M]"))
    return next((start for start in starts if start > low), float(math.floor((low + high + 1) / 2)))
