"""Encoding of a column's values as groups: spellings, bands, merges, order and nonresponse."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from evenhand.dataset.arrays import IntArray, compact_codes
from evenhand.dataset.attribute import Attribute
from evenhand.dataset.bands import find_band_indices, format_band_names
from evenhand.dataset.columns import Factor
from evenhand.dataset.labels import FALSE_TOKENS, TRUE_TOKENS
from evenhand.dataset.nonresponse import DEFAULT_NONRESPONSE_VALUES, REJECTION_VALUES, normalize_response
from evenhand.dataset.scalars import Value, as_list, to_scalar
from evenhand.errors import InputError, format_values
from evenhand.io.timestamps import format_timestamp, from_nanoseconds, parse_timestamp
from evenhand.io.value_normalization import find_ambiguous_decimals, normalize_value
from evenhand.messages import Parameter

MAX_GROUPS = 10_000
_NANOSECONDS_PER_HOUR = 3_600 * 10**9


@dataclass(frozen=True)
class GroupOptions:
    """The user's options for one attribute's groups. By default, each distinct value is a group.

    Attributes
    ----------
    bands : tuple of float
        The increasing edges of the bands.
    merge : dict
        By name of a new group, the values that it combines.
    unknown, keep_groups : tuple
        The nonresponse values, and the values to keep as groups, normalized by `normalize_response`.
    """

    bands: tuple[float, ...] = ()
    merge: Mapping[Value, tuple[Value, ...]] = field(default_factory=dict)
    unknown: tuple[Value, ...] = ()
    keep_groups: tuple[Value, ...] = ()


def validate_bands(name: str, edges: object) -> tuple[float, ...]:
    """Convert `edges` to a tuple of increasing floats, or raise an error."""
    values = [to_scalar(edge) for edge in as_list(edges)]
    numbers = [float(edge) for edge in values if isinstance(edge, int | float) and math.isfinite(edge)]
    if not values or len(numbers) < len(values) or sorted(set(numbers)) != numbers:
        raise InputError(
            t"{Parameter('bands')} for {name} must be increasing numbers, as in "
            t"{Parameter('bands', {name: [40, 62]})}; got {edges!r}."
        )
    return tuple(numbers)


def validate_merge(name: str, merge: object) -> dict[Value, tuple[Value, ...]]:
    """Convert `merge` to a dict of disjoint tuples of values, or raise an error."""
    if not isinstance(merge, Mapping):
        raise InputError(
            t"{Parameter('merge')} must name each new group of {name}, as in "
            t"{Parameter('merge', {name: {'Other': ['A', 'B']}})}; got {merge!r}."
        )
    values_by_group = {
        to_scalar(group): tuple(map(to_scalar, as_list(members))) for group, members in merge.items()
    }
    all_values = [value for group, members in values_by_group.items() for value in {group, *members}]
    if duplicates := [value for value in all_values if all_values.count(value) > 1]:
        raise InputError(
            t"{Parameter('merge')} puts {duplicates[0]!r} into two groups of {name}. List it under one."
        )
    if None in all_values:
        raise InputError(
            t"{Parameter('merge')} cannot include a missing value of {name}. List nonresponse values in "
            t"{Parameter('unknown')}."
        )
    return values_by_group


def normalize_responses(responses: object) -> tuple[Value, ...]:
    """Apply `normalize_response` to one value or to several."""
    return tuple(normalize_response(to_scalar(value)) for value in as_list(responses))


def resolve_nonresponse_keys(unknown: object, keep_groups: object) -> tuple[Value, ...]:
    """Return the default nonresponse values and `unknown`, except for `keep_groups`."""
    user_keys, keep_keys = normalize_responses(unknown), normalize_responses(keep_groups)
    if conflicts := [value for value in user_keys if value in keep_keys]:
        raise InputError(
            t"{conflicts[0]!r} is in both {Parameter('unknown')} and {Parameter('keep_groups')}. Remove it "
            t"from one."
        )
    return tuple(
        key
        for key in dict.fromkeys([*DEFAULT_NONRESPONSE_VALUES, *user_keys])
        if key not in (*keep_keys, None)
    )


def resolve_missing_decision_keys(
    unknown: object, keep_groups: object, pos_label: object
) -> tuple[Value, ...]:
    """Return the text values that mean that a decision is missing.

    `unknown` also lists the codes of attributes, so its numbers and booleans do not apply: 3 may mean both an
    unknown sex and a denied loan.
    """
    default_keys = [key for key in DEFAULT_NONRESPONSE_VALUES if key not in REJECTION_VALUES]
    kept_keys = {
        *normalize_responses(keep_groups),
        *normalize_responses(pos_label),
        *TRUE_TOKENS,
        *FALSE_TOKENS,
    }
    return tuple(
        key
        for key in (*default_keys, *normalize_responses(unknown))
        if isinstance(key, str) and key not in kept_keys
    )


def encode_groups(
    name: str,
    values: Sequence[Value],
    value_counts: Iterable[float],
    *,
    folded: bool,
    options: GroupOptions | None = None,
    order: Sequence[Value] = (),
) -> tuple[Attribute, IntArray]:
    """Create the attribute that has these `values` and counts, and return each value's group index.

    Nonresponse values remain groups so that tallies can be added. `merge_nonresponse_groups` combines them.
    """
    options = options or GroupOptions()
    if options.bands:
        values = [_get_band_name(name, value, options, folded) for value in values]
        order = format_band_names(options.bands)
    if folded:
        _validate_keep_groups(name, values, options.keep_groups)
        _validate_disjoint_merge(name, options.merge)
    else:
        _validate_merge_spellings(name, values, options.merge)

    def get_key(value: Value) -> Hashable:
        return normalize_value(value) if folded else value

    merged_name_by_key = {
        get_key(member): merged_name
        for merged_name, members in options.merge.items()
        for member in (merged_name, *members)
    }
    keys = [get_key(merged_name_by_key.get(key, value)) for value in values for key in [get_key(value)]]
    spelling_counts: dict[Hashable, dict[Value, float]] = {}
    for key, value, count in zip(keys, values, value_counts, strict=True):
        counts = spelling_counts.setdefault(key, {})
        counts[value] = counts.get(value, 0.0) + count
    validate_group_count(name, len(spelling_counts))
    if folded:
        _validate_decimal_spellings(name, spelling_counts, merged_name_by_key)

    label_by_key = {
        key: None if key is None else _find_mode(counts) for key, counts in spelling_counts.items()
    }
    for merged_name, members in options.merge.items():
        if get_key(merged_name) in label_by_key:
            label_by_key[get_key(merged_name)] = merged_name
            # A merged value that does not occur here must still match its group when a policy is applied.
            spelling_counts[get_key(merged_name)] |= dict.fromkeys(members, 0.0)
    if folded:
        label_by_key = _infer_label_types(label_by_key)
    label_by_key = _convert_integral_floats(label_by_key)

    order = list(dict.fromkeys(merged_name_by_key.get(get_key(value), value) for value in order))
    rank_by_key = {get_key(value): rank for rank, value in enumerate(order)}
    sorted_keys = sorted(
        label_by_key,
        key=lambda key: (key is None, rank_by_key.get(key, len(order)), _get_sort_key(label_by_key[key])),
    )
    index_by_key = {key: index for index, key in enumerate(sorted_keys)}
    merged_keys = {normalize_response(value) for value in options.merge}
    attribute = Attribute(
        name,
        groups=tuple(label_by_key[key] for key in sorted_keys),
        spellings=tuple(
            tuple(sorted(set(spelling_counts[key]) - {label_by_key[key]}, key=_get_sort_key))
            for key in sorted_keys
        ),
        folded=folded,
        bands=options.bands,
        unknown=tuple(key for key in options.unknown if key not in merged_keys),
        order=tuple(order),
    )
    return attribute, np.array([index_by_key[key] for key in keys], dtype=np.intp)


def encode_factor_groups(
    name: str, factor: Factor, value_counts: Iterable[float]
) -> tuple[Attribute, IntArray]:
    """Call `encode_groups` for the distinct values of `factor`, without options."""
    return encode_groups(name, factor.values, value_counts, folded=factor.from_file)


def merge_nonresponse_groups(attribute: Attribute) -> tuple[Attribute, IntArray]:
    """Combine all nonresponse values into the last group, None, and return each group's new index."""
    nonresponse_flags = [attribute.is_nonresponse(group) for group in attribute.groups]
    if sum(nonresponse_flags) == (None in attribute.groups):
        return attribute, np.arange(len(nonresponse_flags))
    pairs = list(zip(attribute.groups, attribute.spellings, strict=True))
    response_pairs = [
        pair for pair, is_nonresponse in zip(pairs, nonresponse_flags, strict=True) if not is_nonresponse
    ]
    nonresponse_spellings = tuple(
        value
        for (group, aliases), is_nonresponse in zip(pairs, nonresponse_flags, strict=True)
        for value in (group, *aliases)
        if is_nonresponse and value is not None
    )
    groups, spellings = zip(*response_pairs, (None, nonresponse_spellings), strict=True)
    new_indices = compact_codes(
        np.where(nonresponse_flags, len(nonresponse_flags), np.arange(len(nonresponse_flags)))
    )[1]
    return replace(attribute, groups=groups, spellings=spellings), new_indices


def merge_attributes(
    first: Attribute, second: Attribute, sample_sizes: Sequence[float]
) -> tuple[Attribute, IntArray]:
    """Combine the groups of two batches, and return the new index of each of their groups in turn."""
    first, second = _migrate_timestamp_groups(first, second), _migrate_timestamp_groups(second, first)
    values = [*first.groups, *second.groups]
    all_aliases = [
        value for attribute in (first, second) for spellings in attribute.spellings for value in spellings
    ]
    # If either batch keeps a nonresponse value as a group, as release 0.1.0 always did, so does the sum.
    keep_keys = {
        normalize_response(g)
        for attribute in (first, second)
        for g in attribute.groups
        if not attribute.is_nonresponse(g)
    }
    merged, new_indices = encode_groups(
        first.name,
        values,
        sample_sizes,
        folded=first.folded or second.folded,
        order=_merge_orders(first.order, second.order),
    )
    spellings: list[set[Value]] = [set(aliases) for aliases in merged.spellings]
    for group_index, aliases in zip(new_indices, (*first.spellings, *second.spellings), strict=True):
        spellings[group_index] |= set(aliases) - {merged.groups[group_index]}
    all_values = [*merged.groups, *(value for aliases in spellings for value in aliases)]
    if conflicts := [value for value in set(all_aliases) if all_values.count(value) > 1]:
        raise InputError(
            t"The tallies put {format_values(conflicts, 3)} of {first.name} into different groups and "
            t"cannot be added. Create every batch with the same {Parameter('merge')}."
        )
    merged = replace(
        merged,
        spellings=tuple(tuple(sorted(aliases, key=_get_sort_key)) for aliases in spellings),
        bands=first.bands,
        unknown=tuple(key for key in dict.fromkeys(first.unknown + second.unknown) if key not in keep_keys),
        randomized=first.randomized,
    )
    return merged, new_indices


def align_group_spellings(attribute: Attribute, previous: Attribute) -> Attribute:
    """Rename each group to the group of `previous` that differs from it only in case or spacing.

    Spellings that either attribute distinguishes remain distinct.
    """

    def index_by_spelling(groups: Sequence[Value]) -> dict[Hashable, Value]:
        keys = {group: normalize_value(group) for group in groups if isinstance(group, str)}
        all_keys = list(keys.values())
        return {
            key: group for group, key in keys.items() if isinstance(key, str) and all_keys.count(key) == 1
        }

    previous_groups = index_by_spelling(previous.groups)
    names = {
        group: previous_groups.get(key, group) for key, group in index_by_spelling(attribute.groups).items()
    }
    return replace(attribute, groups=tuple(names.get(group, group) for group in attribute.groups))


def _migrate_timestamp_groups(attribute: Attribute, other: Attribute) -> Attribute:
    """Rename timestamp groups to the current format, if `other` has differently named timestamps.

    Release 0.1.0 named a timestamp as its library printed it, or by its nanoseconds since the epoch.
    """
    groups, other_groups = (
        [group for group in source.groups if group is not None] for source in (attribute, other)
    )
    if not any(map(parse_timestamp, other_groups)) or set(groups) == set(other_groups):
        return attribute
    # Smaller integers are codes, not timestamps in the first hour of 1970.
    in_nanoseconds = any(
        type(group) is int and _NANOSECONDS_PER_HOUR < abs(group) < 2**63 for group in groups
    )

    def rename_group(group: Value) -> Value:
        timestamp = (
            from_nanoseconds(group) if in_nanoseconds and type(group) is int else parse_timestamp(group)
        )
        return format_timestamp(timestamp) if timestamp else group

    return replace(attribute, groups=tuple(map(rename_group, attribute.groups)))


def _merge_orders(first: Sequence[Value], second: Sequence[Value]) -> list[Value]:
    """Insert each value that only `second` has into `first`, after its predecessor in `second`."""
    order, insert_index = list(first), 0
    for value in second:
        if value not in order:
            order.insert(insert_index, value)
        insert_index = order.index(value) + 1
    return order


def validate_group_count(name: str, count: int) -> None:
    """Raise an error if a column has too many distinct values to define groups."""
    if count > MAX_GROUPS:
        raise InputError(
            t"{name} has more than {MAX_GROUPS:,} distinct values, so it looks like an id or a measurement. "
            t"Name a column of groups, or discretize it with {Parameter('bands')}. Pass a group's "
            t"probability in {Parameter('group_probabilities')}."
        )


def _validate_decimal_spellings(
    name: str, spelling_counts: Mapping[Hashable, Mapping[Value, float]], merged: Mapping[Hashable, Value]
) -> None:
    """Reject spellings such as 1.1 and 1.10, which are one number but may be two grades."""
    for key, counts in spelling_counts.items():
        if key not in merged and (ambiguous_pair := find_ambiguous_decimals(counts)):
            raise InputError(
                t"{name} contains both {ambiguous_pair[0]!r} and {ambiguous_pair[1]!r}, which are one "
                t"number but may be two groups. If they are one group, list them in {Parameter('merge')}. "
                t"Otherwise, prefix such codes with a letter."
            )


def _validate_keep_groups(name: str, values: Sequence[Value], keep_keys: Sequence[Value]) -> None:
    """Reject a kept group such as NA (Native American), which every file reader treats as null."""
    null_keys = [key for key in keep_keys if key is not None and normalize_value(key) is None]
    if null_values := [value for value in values if null_keys and normalize_response(value) in null_keys]:
        raise InputError(
            t"{Parameter('keep_groups')} cannot keep {null_values[0]!r} as a group of {name}, because in a "
            t"file it means a blank cell. Rename that group in the file."
        )


def _validate_disjoint_merge(name: str, merge: Mapping[Value, Sequence[Value]]) -> None:
    """Reject a merge that puts two spellings of a file's value into different groups."""
    group_by_key: dict[Hashable, Value] = {}
    for merged_name, members in merge.items():
        for value in (merged_name, *members):
            if group_by_key.setdefault(normalize_value(value), merged_name) != merged_name:
                raise InputError(
                    t"{Parameter('merge')} puts {value!r} into two groups of {name}. List it under one."
                )


def _validate_merge_spellings(
    name: str, values: Sequence[Value], merge: Mapping[Value, Sequence[Value]]
) -> None:
    """Reject a merged value that only nearly matches, such as "3" for 3. An absent value is allowed."""
    observed_values = set(values)
    unobserved_by_key = {
        normalize_value(member): member
        for members in merge.values()
        for member in members
        if member not in observed_values
    }
    if not unobserved_by_key:
        return
    for value in observed_values - {
        None,
        *merge,
        *(member for members in merge.values() for member in members),
    }:
        if (key := normalize_value(value)) in unobserved_by_key:
            raise InputError(
                t"{Parameter('merge')} names {unobserved_by_key[key]!r}, but {name} contains {value!r}. Use "
                t"the column's spelling and type."
            )


def _get_band_name(name: str, value: Value, options: GroupOptions, folded: bool) -> Value:
    key = normalize_response(value)
    if value is None or key in options.unknown or (isinstance(key, str) and key in options.keep_groups):
        return value
    # A single "Prefer not to say" makes every reader type the whole column as text.
    number = normalize_value(value) if folded or isinstance(value, str) else value
    if number is None and folded:
        return value
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise InputError(
            t"{name} has {Parameter('bands')}, but contains {value!r}. Write it as a plain number, or list "
            t"it in {Parameter('unknown')} if it is a nonresponse value, or in {Parameter('keep_groups')} "
            t"if it is a group."
        )
    return format_band_names(options.bands)[find_band_indices(number, options.bands)]


def _get_sort_key(value: Value) -> tuple[int, str | float]:
    return (2, 0) if value is None else (1, value) if isinstance(value, str) else (0, value)


def _find_mode(counts: dict[Value, float]) -> Value:
    return min(counts, key=lambda value: (-counts[value], _get_sort_key(value)))


def _infer_label_types(label_by_key: dict[Hashable, Value]) -> dict[Hashable, Value]:
    """Convert a file's labels to numbers if all are plain numbers, as a frame or a database would."""
    trimmed = {key: value.strip() if isinstance(value, str) else value for key, value in label_by_key.items()}
    typed = dict(trimmed)
    for key, value in trimmed.items():
        if isinstance(value, str):
            if not isinstance(key, int | float):
                return trimmed
            round_trip_numbers = [number for number in (key, float(key)) if str(number) == value]
            if not round_trip_numbers:
                return trimmed
            typed[key] = round_trip_numbers[0]
    return typed


def _convert_integral_floats(label_by_key: dict[Hashable, Value]) -> dict[Hashable, Value]:
    """Label the codes 1.0 and 2.0 as 1 and 2, since one null makes pandas store integer codes as floats."""
    floats = [label for label in label_by_key.values() if isinstance(label, float)]
    if not all(label.is_integer() and abs(label) < 2**53 for label in floats):
        return label_by_key
    return {key: int(label) if isinstance(label, float) else label for key, label in label_by_key.items()}


def validate_non_null_spellings(name: str, declared: Sequence[Value]) -> None:
    """Reject a declared value that a file reads as null."""
    if null_values := [value for value in declared if value is not None and normalize_value(value) is None]:
        raise InputError(
            t"{Parameter('scheme')} declares {null_values[0]!r} for {name}, which in a file means a blank "
            t"cell. Rename that value in both the scheme and the file."
        )
