"""Attributes that are one-hot encoded as indicator columns, as by `get_dummies`.

As separate attributes, such columns compare each group with all other rows, which hides the gap between any
two groups.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import combinations, takewhile

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray, divide_or_nan
from evenhand.dataset.attribute import Attribute
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.encoding import encode_cells
from evenhand.dataset.group_encoding import encode_groups
from evenhand.dataset.labels import FALSE_TOKENS, TRUE_TOKENS
from evenhand.dataset.nonresponse import normalize_response
from evenhand.dataset.probability_profiles import ProbabilityProfiles
from evenhand.dataset.roles import Role
from evenhand.dataset.scalars import Value, as_list
from evenhand.errors import InputError, format_values
from evenhand.io.value_normalization import normalize_value
from evenhand.messages import Parameter

NONE_SELECTED_LABEL, MULTIPLE_SELECTED_LABEL = "none of these", "several of these"

# Two independent flags with this expected overlap are disjoint with probability below 1%.
_MIN_EXPECTED_OVERLAP = 5
# Some people select several options, but far fewer than if the columns were independent.
_MAX_PAIR_OVERLAP_RATIO = 0.2
# If the columns encode one attribute, at least this fraction of the people have exactly one 1.
_MIN_ONE_HOT_FRACTION = 0.8
# Three or more exclusive columns that cover this fraction are one attribute without its first group.
_MIN_DROP_FIRST_FRACTION = 0.5
# One such column may overlap the others by more than `_MAX_PAIR_OVERLAP_RATIO`, but less than by chance.
_MAX_COLUMN_OVERLAP_RATIO = 0.8
_NULL_INDICATOR = -1
# The suffixes that pandas and Polars give the indicator of a missing value.
_MISSING_VALUE_LABELS = ("nan", "null", "<na>")


def resolve_indicator_sets(
    attributes: Sequence[Attribute],
    cells: IntArray,
    sample_sizes: FloatArray,
    user_sets: object,
    excluded_names: Collection[str] = (),
) -> dict[str, list[int]]:
    """Return the column indices of each set of indicators, by the name of the attribute that it encodes.

    `user_sets` gives the sets by column name. If it is None, they are detected as binary columns that are
    nearly mutually exclusive, except for `excluded_names`, which have limits of their own.
    """
    if user_sets is None and len(attributes) < 2:
        return {}
    indicators = {
        column_index: indicator_by_group[cells[:, column_index]]
        for column_index, attribute in enumerate(attributes)
        if not isinstance(attribute, ProbabilityProfiles)
        and (indicator_by_group := _encode_indicator(attribute)) is not None
    }
    names = [attribute.name for attribute in attributes]
    if user_sets is not None:
        return _validate_indicator_sets(user_sets, names, indicators)
    # A checkbox is either checked or blank, so null means 0 in a column that has no 0.
    indicators = {
        column_index: indicator if (indicator == 0).any() else np.maximum(indicator, 0)
        for column_index, indicator in indicators.items()
        if names[column_index] not in excluded_names
    }

    def are_exclusive(first: int, second: int) -> bool:
        complete_counts = sample_sizes * (
            (indicators[first] != _NULL_INDICATOR) & (indicators[second] != _NULL_INDICATOR)
        )
        first_counts = complete_counts * (indicators[first] == 1)
        second_counts = complete_counts * (indicators[second] == 1)
        expected_overlap = first_counts.sum() * second_counts.sum() / max(complete_counts.sum(), 1)
        observed_overlap = first_counts @ (indicators[second] == 1)
        if _find_common_prefix([names[first], names[second]]) and observed_overlap == 0:
            return True
        return bool(
            expected_overlap >= _MIN_EXPECTED_OVERLAP
            and observed_overlap <= _MAX_PAIR_OVERLAP_RATIO * expected_overlap
        )

    def are_disjoint(first: int, second: int) -> bool:
        return not ((indicators[first] == 1) & (indicators[second] == 1)).any()

    sets = _find_one_hot_sets_by_prefix(names, indicators, sample_sizes)
    assigned_indices = {column_index for column_indices in sets for column_index in column_indices}
    # The most frequent columns come first, so that a rare one is tested against one with enough overlap.
    for column_index in sorted(
        indicators, key=lambda column_index: -sample_sizes @ (indicators[column_index] == 1)
    ):
        if column_index in assigned_indices:
            continue
        for column_indices in sets:
            is_compatible = all(
                are_exclusive(column_index, other) or are_disjoint(column_index, other)
                for other in column_indices[1:]
            )
            if are_exclusive(column_index, column_indices[0]) and is_compatible:
                column_indices.append(column_index)
                break
        else:
            sets.append([column_index])
    multi_column_sets = [sorted(column_indices) for column_indices in sets if len(column_indices) > 1]
    for column_indices in multi_column_sets:
        indicator_counts = np.sum([indicators[index] == 1 for index in column_indices], axis=0)
        is_answered = np.any([indicators[index] != _NULL_INDICATOR for index in column_indices], axis=0)
        one_hot_fraction = float(sample_sizes @ (indicator_counts == 1) / (sample_sizes @ is_answered))
        _validate_unambiguous_set([names[column_index] for column_index in column_indices], one_hot_fraction)
    return {
        _derive_attribute_name(
            [names[column_index] for column_index in column_indices], names
        ): column_indices
        for column_indices in multi_column_sets
    }


def _validate_unambiguous_set(names: list[str], one_hot_fraction: float) -> None:
    """Raise an error if only their exclusivity suggests that the columns encode one attribute.

    Separate attributes, such as pregnancy and an age over 62, can be mutually exclusive too.
    """
    has_shared_prefix = any(_find_common_prefix(pair) for pair in combinations(names, 2))
    min_fraction = _MIN_ONE_HOT_FRACTION if len(names) == 2 else _MIN_DROP_FIRST_FRACTION
    if not has_shared_prefix and one_hot_fraction < min_fraction:
        raise InputError(
            t"The columns {format_values(names)} are rarely or never 1 in the same row, so they may be "
            t"separate attributes or the groups of one. To audit them separately, set "
            t"{Parameter('indicators', {})}. To compare them with each other, set "
            t"{Parameter('indicators', {'group': names})}."
        )


def _find_one_hot_sets_by_prefix(
    names: Sequence[str], indicators: Mapping[int, IntArray], sample_sizes: FloatArray
) -> list[list[int]]:
    """Find sets of columns with a common prefix in which most people have exactly one 1.

    Half of a small group may also select a second option, so a pairwise test would exclude its column.
    """
    indices_by_prefix: dict[str, list[int]] = {}
    for column_index in indicators:
        if prefix_match := re.match(r"[^_=:]+[_=:]", names[column_index]):
            indices_by_prefix.setdefault(_find_common_prefix([prefix_match[0]]), []).append(column_index)
    sets = []
    for prefix, column_indices in indices_by_prefix.items():
        while prefix and len(column_indices) > 1:
            indicator_matrix = np.column_stack(
                [indicators[column_index] == 1 for column_index in column_indices]
            )
            overlap = _compute_overlap_ratios(indicator_matrix, sample_sizes)
            if overlap.max() > _MAX_COLUMN_OVERLAP_RATIO:
                del column_indices[int(overlap.argmax())]
                continue
            if (
                sample_sizes @ (indicator_matrix.sum(axis=1) == 1)
                >= _MIN_ONE_HOT_FRACTION * sample_sizes.sum()
            ):
                sets.append(column_indices)
            break
    return sets


def _compute_overlap_ratios(indicator_matrix: BoolArray, sample_sizes: FloatArray) -> FloatArray:
    """Return each column's overlap with the other columns, divided by that expected under independence."""
    has_other_indicator = indicator_matrix.sum(axis=1, keepdims=True) > indicator_matrix
    expected_overlap = (
        (sample_sizes @ indicator_matrix) * (sample_sizes @ has_other_indicator) / sample_sizes.sum()
    )
    return np.nan_to_num(
        divide_or_nan(sample_sizes @ (indicator_matrix & has_other_indicator), expected_overlap)
    )


def merge_indicator_columns(
    name: str, columns: Sequence[Attribute], cells: IntArray
) -> tuple[Attribute, IntArray]:
    """Return the attribute that `columns` encode and each cell's group. `cells` has a column for each."""
    encodings = [encoding for encoding in map(_encode_indicator, columns) if encoding is not None]
    assert len(encodings) == len(columns)
    indicator_matrix = np.column_stack(
        [encoding[cells[:, index]] for index, encoding in enumerate(encodings)]
    )
    prefix = _find_common_prefix([column.name for column in columns])
    labels: list[Value] = [column.name.removeprefix(prefix) or column.name for column in columns]
    unknown = (*columns[0].unknown, *_MISSING_VALUE_LABELS)
    is_response = np.array([normalize_response(label) not in unknown for label in labels])

    def decode_group(row: IntArray) -> Value:
        active_indices = np.flatnonzero((row == 1) & is_response)
        if len(active_indices):
            return labels[active_indices[0]] if len(active_indices) == 1 else MULTIPLE_SELECTED_LABEL
        is_nonresponse = (row == 1).any() or (row == _NULL_INDICATOR).all()
        return None if is_nonresponse else NONE_SELECTED_LABEL

    values = [decode_group(row) for row in indicator_matrix]
    order = [*labels, MULTIPLE_SELECTED_LABEL, NONE_SELECTED_LABEL]
    return encode_groups(name, values, np.ones(len(values)), folded=False, order=order)


def detect_indicator_sets(dataset: Dataset, excluded_names: Collection[str]) -> dict[str, list[str]]:
    """Return the column names in each set of indicators, without creating a tally."""
    rows = dataset.aggregator.aggregate_rows(None)
    columns, cells, cell_index = encode_cells(dataset, rows)
    attributes = columns[: len(dataset.get_columns(Role.ATTRIBUTE))]
    sets = resolve_indicator_sets(
        attributes, cells, np.bincount(cell_index, rows.count).astype(float), None, excluded_names
    )
    return {
        name: [attributes[column_index].name for column_index in column_indices]
        for name, column_indices in sets.items()
    }


def _encode_indicator(attribute: Attribute) -> IntArray | None:
    """Return 1, 0 or `_NULL_INDICATOR` for each group, or None if `attribute` is not binary."""
    keys = [normalize_value(group) for group in attribute.groups]
    # Without "T", "F" means female far more often than false.
    is_possible_sex_code = "f" in keys and "t" not in keys
    if (
        attribute.randomized
        or is_possible_sex_code
        or any(key not in (*TRUE_TOKENS, *FALSE_TOKENS, None) for key in keys)
    ):
        return None
    return np.array([_NULL_INDICATOR if key is None else key in TRUE_TOKENS for key in keys], dtype=np.intp)


def _find_common_prefix(names: Sequence[str]) -> str:
    """Return the common prefix of `names`, up to and including a separator, such as `race_`."""
    common_characters = takewhile(lambda letters: len(set(letters)) == 1, zip(*names, strict=False))
    prefix = "".join(letters[0] for letters in common_characters)
    # A space is a separator only if there is no other, as in race_Asian Indian and race_Asian Other.
    match = re.match(r".+[_=:] *", prefix) or re.match(r".+ ", prefix)
    return match[0] if match and match[0].rstrip("_=: ").casefold() not in ("is", "has", "group") else ""


def _derive_attribute_name(column_names: Sequence[str], existing_names: Collection[str]) -> str:
    prefix = _find_common_prefix(column_names).rstrip("_=: ")
    return prefix if prefix and prefix not in existing_names else "/".join(column_names)


def _validate_indicator_sets(
    user_sets: object, names: list[str], indicators: Mapping[int, IntArray]
) -> dict[str, list[int]]:
    if not isinstance(user_sets, Mapping):
        raise InputError(
            t"{Parameter('indicators')} must be a dict of column names by attribute, as in "
            t"{Parameter('indicators', {'race': ['black', 'white']})}; got {user_sets!r}."
        )
    index_by_name = {names[column_index]: column_index for column_index in indicators}
    requested_columns = [column for columns in user_sets.values() for column in as_list(columns)]
    if invalid_columns := [
        column
        for column in requested_columns
        if column not in index_by_name or requested_columns.count(column) > 1
    ]:
        raise InputError(
            t"{Parameter('indicators')} names {invalid_columns[0]!r}. Each column must be listed once, and "
            t"be a binary sensitive attribute; those are {format_values(index_by_name) or 'none'}."
        )
    if conflicting_names := [name for name in user_sets if name in names and name not in requested_columns]:
        raise InputError(
            t"There is already an attribute {conflicting_names[0]!r}. Use another name in "
            t"{Parameter('indicators')}."
        )
    return {
        str(name): [index_by_name[column] for column in as_list(columns)]
        for name, columns in user_sets.items()
    }
