"""Encoding of a dataset's raw values as groups, cells, decisions and outcomes."""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
lazy import narwhals.stable.v2 as nw

from evenhand.dataset.arrays import IntArray, UserArray, cross_codes
from evenhand.dataset.attribute import Attribute
from evenhand.dataset.columns import Factor, factorize_column, get_ordered_categories
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.encoded_rows import EncodedRows
from evenhand.dataset.engines.numeric_columns import ArrayNumericColumn
from evenhand.dataset.group_encoding import encode_groups
from evenhand.dataset.labels import compute_positive_masks, list_multiple_negatives
from evenhand.dataset.nonresponse import normalize_response
from evenhand.dataset.probability_profiles import MAX_PROFILES, encode_profiles
from evenhand.dataset.roles import Column, Role
from evenhand.dataset.scalars import Value, as_list, to_scalar
from evenhand.dataset.sentinels import validate_no_sentinels
from evenhand.errors import InputError, format_values
from evenhand.io.value_normalization import normalize_value

MISSING_OUTCOME_CODE = 2  # A negative outcome is 0, and a positive one is 1.
_MISSING_OUTCOME_TOKENS = ("", "?", "n/a", "unknown", "not known", "missing")


@dataclass(frozen=True)
class EncodedLabels:
    """Each row's decision and outcome as a code, if the dataset has them.

    `negative_values` lists, by column, the values that count as negative, if there are several.
    """

    decision: IntArray | None
    outcome: IntArray | None
    negative_values: dict[str, list[str]]


def encode_cells(
    dataset: Dataset, rows: EncodedRows, max_profiles: int = MAX_PROFILES
) -> tuple[list[Attribute], IntArray, IntArray]:
    """Return the attributes and controls, the combinations of groups that occur, and each entry's index."""
    for column in dataset.get_columns(Role.ATTRIBUTE, Role.CONTROL):
        if column.bands and any(isinstance(value, str) for value in rows.factors[column].values):
            _validate_banded_text(column, rows.factors[column], rows)
    encoded_columns = [
        encode_profiles(dataset, column, rows, max_profiles)
        if column.probability_spec
        else encode_attribute(dataset, column, rows)
        for column in dataset.get_columns(Role.ATTRIBUTE, Role.CONTROL)
    ]
    attributes = [attribute for attribute, _ in encoded_columns]
    group_counts = [len(attribute.groups) for attribute in attributes]
    return attributes, *cross_codes([codes for _, codes in encoded_columns], group_counts)


def encode_attribute(dataset: Dataset, column: Column, rows: EncodedRows) -> tuple[Attribute, IntArray]:
    """Return the groups of an observed or randomized attribute or of a control, and each entry's index."""
    factor = rows.factors[column]
    if column.mechanism is not None:
        factor = _encode_randomized_values(factor, column)
    # Only a file's groups have several spellings, of which the most frequent is the label.
    value_counts = np.bincount(factor.codes, rows.count) if dataset.from_file else np.ones(len(factor.values))
    attribute, group_indices = encode_groups(
        column.name,
        factor.values,
        value_counts,
        folded=dataset.from_file,
        options=None if column.randomized else column.options,
        order=_get_category_order(dataset, column),
    )
    is_identity = (group_indices == np.arange(len(group_indices))).all()
    codes = factor.codes if is_identity else group_indices[factor.codes]
    return replace(attribute, randomized=column.randomized), codes


def _validate_banded_text(column: Column, factor: Factor, rows: EncodedRows) -> None:
    """Check a banded text column for sentinel values. The engines check the numeric columns."""
    keys = map(normalize_value, factor.values)
    numbers = np.array([key if isinstance(key, int | float) else np.nan for key in keys], dtype=float)
    row_counts = np.bincount(factor.codes, rows.size).astype(float)
    validate_no_sentinels(column, ArrayNumericColumn(numbers, False, row_counts))


def encode_missing_row_outcomes(
    dataset: Dataset, rows: EncodedRows, labels: EncodedLabels
) -> IntArray | None:
    """Return the outcome codes of `rows.missing_rows`. A value that no other row has counts as unknown."""
    if labels.outcome is None or rows.missing_rows is None or not dataset.get_columns(Role.OUTCOME):
        return None
    (column,) = dataset.get_columns(Role.OUTCOME)
    factor, missing_factor = rows.factors[column], rows.missing_rows.factors[column]
    value_codes = np.full(len(factor.values), MISSING_OUTCOME_CODE)
    value_codes[factor.codes] = labels.outcome
    code_by_key = dict(zip(map(dataset.normalize_value, factor.values), value_codes.tolist(), strict=True))
    keys = map(dataset.normalize_value, missing_factor.values)
    return np.array([code_by_key.get(key, MISSING_OUTCOME_CODE) for key in keys])[missing_factor.codes]


def encode_labels(dataset: Dataset, rows: EncodedRows) -> EncodedLabels:
    """Encode the decisions and the outcomes according to `dataset.pos_label`."""
    columns = dataset.get_columns(Role.DECISION, Role.OUTCOME)
    values = {column.name: _get_label_values(dataset, column, rows.factors[column]) for column in columns}
    positive_masks = compute_positive_masks(values, dataset.pos_label, dataset.normalize_value)
    labels, negative_values = {}, {}
    for column in columns:
        is_missing = np.array([value is None for value in values[column.name]])
        label_codes = np.where(is_missing, MISSING_OUTCOME_CODE, positive_masks[column.name])
        codes = rows.factors[column].codes
        labels[column.role] = codes if label_codes.tolist() == [0, 1] else label_codes[codes]
        if negatives := list_multiple_negatives(
            values[column.name], label_codes == 0, dataset.normalize_value
        ):
            negative_values[column.name] = negatives
    return EncodedLabels(labels.get(Role.DECISION), labels.get(Role.OUTCOME), negative_values)


def encode_votes(dataset: Dataset, rows: EncodedRows) -> list[IntArray]:
    """Encode each column of votes as 0 and 1."""
    votes = []
    for column in dataset.get_columns(Role.VOTE):
        factor = rows.factors[column]
        values = factor.keys
        if invalid_values := [value for value in values if value not in (0, 1)]:
            raise InputError(
                t"Votes must be 0 or 1, but {column.name} contains {format_values(invalid_values, 3)}. "
                t"Apply a threshold to the scores first.",
                parameter="scores",
            )
        votes.append(np.array([value == 1 for value in values], dtype=np.intp)[factor.codes])
    return votes


def _get_label_values(dataset: Dataset, column: Column, factor: Factor) -> list[Value]:
    """Return the distinct values of `column`, with None for each that denotes a missing outcome."""
    if column.role is Role.DECISION:
        return factor.values
    values = [
        None if dataset.normalize_value(value) in column.sentinel_values else value for value in factor.values
    ]
    return normalize_missing_outcomes(factor.with_values(values), dataset.pos_label)


def normalize_missing_outcomes(outcomes: Factor, pos_label: object) -> list[Value]:
    """Return the values with None for nulls, and for tokens such as "unknown" that are not in `pos_label`."""
    positive_keys = [normalize_response(value) for value in as_list(pos_label)]
    missing_tokens = [token for token in _MISSING_OUTCOME_TOKENS if token not in positive_keys]

    return [
        None
        if key is None or (isinstance(value, str) and normalize_response(value) in missing_tokens)
        else value
        for value, key in zip(outcomes.values, outcomes.keys, strict=True)
    ]


def _encode_randomized_values(factor: Factor, column: Column) -> Factor:
    """Round noisy numbers to the mechanism's output grid, which has few enough points to be groups."""
    assert column.mechanism is not None
    non_null_indices = [index for index, key in enumerate(factor.keys) if key is not None]
    reports = Factor(
        [factor.values[index] for index in non_null_indices],
        np.arange(len(non_null_indices)),
        factor.from_file,
    )
    output_indices = column.mechanism.encode_reports(reports, allow_missing=True, name=column.name)
    randomized_values = np.full(len(factor.values), None, dtype=object)
    randomized_values[non_null_indices] = column.mechanism.reports[output_indices].tolist()
    merged = factorize_column(randomized_values, column.name)
    return Factor(merged.values, merged.codes[factor.codes])


def _get_category_order(dataset: Dataset, column: Column) -> list[Value]:
    """Return the categories of an ordered categorical or Enum column."""
    if column.randomized:
        return []
    return [to_scalar(category) for category in get_ordered_categories(_get_typed_column(dataset, column))]


def _get_typed_column(dataset: Dataset, column: Column) -> UserArray:
    """Return the column itself, or an empty column of its dtype if it is in a file or a lazy frame."""
    if dataset.data is None:
        return column.source
    if dataset.from_file:
        empty_frame = dataset.data.run_query(lambda rows: rows.clear().collect(), texts=[column.source])
        return empty_frame.to_series()

    frame = nw.from_native(dataset.data)
    if isinstance(frame, nw.DataFrame):
        return frame.get_column(column.source).to_native()
    dtype = frame.collect_schema()[column.source]
    return nw.new_series("", [], dtype, backend="polars").to_native() if dtype == nw.Enum else None
