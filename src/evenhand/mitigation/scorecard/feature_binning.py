"""Binning ordinary features into the levels of a scorecard."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray
from evenhand.dataset.columns import Factor, FloatFactor
from evenhand.dataset.engines.numeric_columns import ChunkedNumericColumn
from evenhand.dataset.group_encoding import encode_factor_groups
from evenhand.dataset.roles import Column
from evenhand.dataset.sentinels import detect_sentinel_values
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter, format_note, join_series
from evenhand.mitigation.options import MonotoneDirections
from evenhand.mitigation.scorecard.code_detection import MIN_CATEGORY_SIZE, are_category_codes
from evenhand.mitigation.scorecard.training_records import Levels, ScorecardRecords
from evenhand.mitigation.threshold_rounding import choose_threshold_between
from evenhand.policy.rules.scorecard import CategoricalFeature, Feature, NumericFeature
from evenhand.policy.summary import PointShape

type FeatureKind = PointShape | Literal["monotone"]  # "monotone" leaves the direction to the fit

MAX_FEATURES = 200
MAX_LEVELS = 3_000
# More levels would predict the groups better, but make the scorecard too long to review.
_BIN_COUNT = 12
# The most levels of a category. The first limit that keeps the total within `MAX_LEVELS` applies.
_CATEGORY_LIMITS = (300, 100)
# With enough rows, a frequent number, such as 40 hours, gets its own bin.
_MIN_ROWS_FOR_VALUE_BINS, _MIN_VALUE_FREQUENCY = 100_000, 0.005
_SIGNS = {"increasing": 1, "decreasing": -1, "monotone": 0}


@dataclass(frozen=True)
class BinnedFeatures:
    """The features with zero points, each row's level of each, and each one's kind by name."""

    features: list[Feature]
    levels: list[Levels]
    kinds: dict[str, FeatureKind]

    @property
    def level_count(self) -> int:
        """The number of levels of all the features."""
        return sum(len(feature.points) for feature in self.features)

    @property
    def signs(self) -> dict[str, int]:
        """By monotone feature, the `sign` of its `MonotoneConstraint`."""
        return {name: _SIGNS[kind] for name, kind in self.kinds.items() if kind in _SIGNS}


def bin_features(
    records: ScorecardRecords, columns: Sequence[Column], monotone: MonotoneDirections
) -> BinnedFeatures:
    """Bin each of `columns`. Groups and outcomes are not used."""
    if not 0 < len(records.features) <= MAX_FEATURES:
        raise InputError(
            t"A scorecard needs 1 to {MAX_FEATURES} {Parameter('features')}; got {len(records.features)}."
        )
    if unexpected_names := [name for name in monotone if name not in records.features]:
        raise InputError(
            t"{Parameter('monotone')} names {format_values(unexpected_names)}, but the features are "
            t"{format_values(records.features)}. Correct the name, or add it to {Parameter('features')}."
        )
    for max_categories in _CATEGORY_LIMITS:
        binned = BinnedFeatures([], [], {})
        for column in columns:
            feature, level, kind = _bin_feature(column, records, monotone, max_categories)
            binned.features.append(feature)
            binned.levels.append(level.astype(np.int16))
            binned.kinds[column.name] = kind
        if binned.level_count <= MAX_LEVELS:
            break
    return binned


def describe_undeclared_sentinels(records: ScorecardRecords, columns: Sequence[Column]) -> list[str]:
    """Return a note for each numeric feature with an evident sentinel value, which is binned as a number."""
    return [
        format_note(
            t"{column.name} contains {join_series(f'{value:.15g}' for value in sentinels)}, which is scored "
            t"as a real number. If it means missing, declare it in {Parameter('missing_values')}."
        )
        for column in columns
        if (sentinels := _find_sentinels(column, _extract_numbers(records.features[column.name])))
    ]


def _find_sentinels(column: Column, numbers: NDArray[np.floating] | None) -> list[float]:
    if numbers is None:
        return []
    is_valid = np.isfinite(numbers) & ~np.isin(numbers, np.array(column.sentinel_values, dtype=numbers.dtype))
    chunks = [np.asarray(numbers[is_valid], dtype=float)]
    values = ChunkedNumericColumn(lambda: chunks, numbers.dtype == np.float32)
    return list(detect_sentinel_values(values, column.keep_values)) if is_valid.any() else []


def _extract_numbers(factor: Factor) -> NDArray[np.floating] | None:
    """Return each row's number, or None if the feature is categorical."""
    if isinstance(factor, FloatFactor):
        return factor.numbers
    if set(map(type, factor.values)) <= {int, float, type(None)}:
        numbers: FloatArray = np.array(factor.values, dtype=float)[factor.codes]
        return numbers
    return None


def _bin_feature(
    column: Column, records: ScorecardRecords, monotone: MonotoneDirections, max_categories: int
) -> tuple[Feature, IntArray, FeatureKind]:
    name, factor = column.name, records.features[column.name]
    if (numbers := _extract_numbers(factor)) is not None:
        return _bin_numeric_feature(column, numbers, records, monotone, max_categories)
    if column.sentinel_values:
        raise InputError(t"{Parameter('missing_values')} names {name}, which is not numeric. Remove it.")
    if direction := monotone.get(name):
        raise InputError(
            t"{Parameter('monotone')} makes {name} {direction}, but its values are not all numbers: "
            t"{format_values(factor.values, 3)}. Convert it to numbers, or omit its direction."
        )
    value_counts = np.bincount(factor.codes, records.count, len(factor.values)).astype(float)
    feature = _bin_categorical_feature(name, factor, value_counts, max_categories)
    levels = feature.assign_levels(Factor(factor.values, np.arange(len(value_counts))))
    return feature, levels[factor.codes], "categories"


def _count_values(
    numbers: NDArray[np.floating], count: FloatArray
) -> tuple[NDArray[np.floating], FloatArray]:
    """Return the sorted distinct `numbers`, and the total `count` of each."""
    if (count == 1).all():  # a plain sort suffices, and is several times as fast
        values, row_counts = np.unique(numbers, return_counts=True)
        return values, row_counts.astype(float)
    values, inverse = np.unique(numbers, return_inverse=True)
    return values, np.bincount(inverse, count).astype(float)


def _bin_numeric_feature(
    column: Column,
    numbers: NDArray[np.floating],
    records: ScorecardRecords,
    monotone: MonotoneDirections,
    max_categories: int,
) -> tuple[NumericFeature, IntArray, FeatureKind]:
    """Create quantile bins of each row's `numbers`, or a bin for each common category code.

    An undeclared sentinel value is no error here: it falls in an outer bin, as a top-coded value should.
    """
    values, value_counts = _count_values(numbers, records.count)
    sentinel_values = np.array(column.sentinel_values, dtype=numbers.dtype)
    is_valid = np.isfinite(values) & ~np.isin(values, sentinel_values)
    values, value_counts = values[is_valid], value_counts[is_valid]

    kind: FeatureKind = monotone.get(column.name) or ("free" if column.name in monotone else "monotone")
    if kind in ("free", "monotone") and are_category_codes(values, value_counts, numbers, records):
        kind, is_bin_end = "codes", _find_code_bin_ends(value_counts, max_categories)
    else:
        is_bin_end = _find_quantile_bin_ends(value_counts)
    boundary_pairs = [(values[index], values[index + 1]) for index in np.flatnonzero(is_bin_end)]
    edges = tuple(choose_threshold_between(float(lower), float(upper)) for lower, upper in boundary_pairs)
    feature = NumericFeature(column.name, edges, (0.0,) * (len(edges) + 2), column.sentinel_values)
    return feature, feature.assign_levels(numbers), kind


def _find_quantile_bin_ends(value_counts: FloatArray) -> BoolArray:
    """Return whether a bin ends after each value but the last."""
    if len(value_counts) <= _BIN_COUNT:
        return np.ones(max(len(value_counts) - 1, 0), dtype=bool)
    midranks: FloatArray = np.cumsum(value_counts) - value_counts / 2
    is_bin_end: BoolArray = np.diff(np.floor(midranks * (_BIN_COUNT / value_counts.sum()))) > 0
    if value_counts.sum() >= _MIN_ROWS_FOR_VALUE_BINS:
        is_frequent = value_counts >= _MIN_VALUE_FREQUENCY * value_counts.sum()
        is_bin_end |= is_frequent[:-1] | is_frequent[1:]
    return is_bin_end


def _find_code_bin_ends(value_counts: FloatArray, max_categories: int) -> BoolArray:
    """Start a bin at each common code. A rare code shares the bin of the preceding one."""
    is_bin_end = np.zeros(len(value_counts) - 1, dtype=bool)
    is_bin_end[_select_common_indices(value_counts, max_categories)[1:] - 1] = True
    return is_bin_end


def _select_common_indices(sizes: FloatArray, max_categories: int) -> IntArray:
    """Return the sorted indices of the categories that get their own level."""
    largest_indices = np.argsort(-sizes, kind="stable")[:max_categories]
    return np.sort(largest_indices[sizes[largest_indices] >= MIN_CATEGORY_SIZE])


def _bin_categorical_feature(
    name: str, factor: Factor, value_counts: FloatArray, max_categories: int
) -> CategoricalFeature:
    all_categories, group = encode_factor_groups(name, factor, value_counts)
    kept_indices = _select_common_indices(np.bincount(group, value_counts).astype(float), max_categories)
    attribute = replace(
        all_categories,
        groups=tuple(all_categories.groups[index] for index in kept_indices),
        spellings=tuple(all_categories.spellings[index] for index in kept_indices),
    )
    return CategoricalFeature(attribute, (0.0,) * (len(kept_indices) + 1))
