"""The aggregator for rows in memory."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from evenhand.dataset.arrays import FloatArray, IntArray, UserArray
from evenhand.dataset.bands import find_band_indices
from evenhand.dataset.columns import (
    Factor,
    FloatFactor,
    factorize_column,
    has_float_dtype,
    to_float_array,
    validate_alignment,
)
from evenhand.dataset.encoded_rows import (
    EncodedRows,
    TermBuilder,
    compute_band_representatives,
    compute_score_terms,
    compute_weight_powers,
    compute_weight_terms,
    compute_weighted_sum,
    filter_valid_rows,
    make_infinite_score_error,
)
from evenhand.dataset.engines.masking import RESULT_ROLES, find_masked_rows, mask_factor
from evenhand.dataset.engines.numeric_columns import ArrayNumericColumn
from evenhand.dataset.operands import RowOperands, compute_product, iter_array_terms
from evenhand.dataset.probabilities import ProbabilityScale, ProbabilitySums, RowProbabilities
from evenhand.dataset.roles import KEY_ROLES, WEIGHT_ROLES, Column, Role
from evenhand.dataset.score_grid import ScoreGrid
from evenhand.dataset.sentinels import validate_no_sentinels
lazy from evenhand.dataset.ids import encode_person_ids


class InMemoryAggregator:
    """An `Aggregator` whose entries are single rows. `values` contains each column's values."""

    def __init__(
        self,
        values: Mapping[Column, UserArray],
        score_weights: Sequence[float],
        *,
        from_file: bool,
        weight_by_person: bool = False,
    ) -> None:
        arrays = {
            column: read_numbers(source, column)
            for column, source in values.items()
            if column.role in (Role.SCORE, Role.QUANTITY)
        }
        validate_alignment(_index_by_unique_name(values))
        self._float32_columns = {column for column, array in arrays.items() if array.itemsize == 4}
        numbers = {column: array.astype(np.float64, copy=False) for column, array in arrays.items()}
        scores = {column: array for column, array in numbers.items() if column.role is Role.SCORE}
        self.is_float32 = len(scores) == 1 and scores.keys() <= self._float32_columns
        for column in scores if len(scores) > 1 else ():  # Infinities of opposite signs would sum to null.
            if np.isinf(scores[column]).any():
                raise make_infinite_score_error(f"A value in the column {column.name!r}")
        score = compute_weighted_sum(list(scores.values()), score_weights) if scores else None

        source_by_role = {column.role: source for column, source in values.items()}
        count = _coerce_weights(source_by_role.get(Role.COUNT), "counts", require_integer=True)
        unit_weight = _coerce_weights(source_by_role.get(Role.WEIGHT), "sample_weight", require_integer=False)
        ids = source_by_role.get(Role.PERSON)
        keys = {column: source for column, source in values.items() if column.role in KEY_ROLES}
        probabilities = {}
        for column in [column for column in keys if column.probability_spec]:
            keys[column], probabilities[column] = _encode_probabilities(column, values, count)
        rows = EncodedRows(
            factors={column: _encode_key_column(column, source) for column, source in keys.items()},
            terms=compute_weight_terms(count, unit_weight),
            min_scores=score,
            max_scores=score,
            person=None if ids is None else encode_person_ids(ids, "person", from_file=from_file),
            probabilities=probabilities,
            numbers=numbers,
        )
        rows = filter_valid_rows(_mask_results(rows, from_file), from_file=from_file).with_repeat_counts()
        if "sample_size" not in rows.terms:
            rows = replace(rows, person=None)
        elif weight_by_person:
            rows = rows.weight_by_person()
            unit_weight = None
        if unit_weight is not None and rows.selected_indices is not None:
            unit_weight = unit_weight[rows.selected_indices]
        self._rows, self.input_values = rows, values
        self._unit_weight = rows.terms.get("weight") if unit_weight is None else unit_weight
        for column in numbers:
            validate_no_sentinels(column, self.get_numeric_column(column))
        for column in [column for column in values if column.role in WEIGHT_ROLES]:
            weights = to_float_array(values[column], column.name)
            validate_no_sentinels(
                column, ArrayNumericColumn(weights.astype(float, copy=False), weights.itemsize == 4)
            )

    def aggregate_rows(self, grid: ScoreGrid | None, *, score_sums: bool = False) -> EncodedRows:
        rows = self._rows
        if grid is None or rows.min_scores is None:
            return rows
        sums = compute_score_terms(rows.min_scores, rows.weight) if score_sums else {}
        return replace(rows, terms=rows.terms | sums, key=grid.compute_array_keys(rows.min_scores))

    def aggregate_with_terms(
        self, grid: ScoreGrid | None, terms: TermBuilder
    ) -> tuple[EncodedRows, Iterator[tuple[str, FloatArray]]]:
        rows = self.aggregate_rows(grid)
        quantities = [values for column, values in rows.numbers.items() if column.role is Role.QUANTITY]
        missing_masks = [np.isnan(quantity) for quantity in quantities]
        filled = [
            np.where(mask, 0.0, values) if mask.any() else values
            for values, mask in zip(quantities, missing_masks, strict=True)
        ]
        repeats = 1 / rows.terms["sample_size"] if "sample_size" in rows.terms else None
        weights = compute_weight_powers(rows.count, self._unit_weight, repeats)
        observed_indicators = [(~is_missing).astype(float) for is_missing in missing_masks]
        operands = RowOperands(rows.min_scores, tuple(filled), tuple(observed_indicators), weights)
        return rows, iter_array_terms(terms(operands))

    def exceeds_distinct_scores(self, count: int) -> bool:
        scores = self._rows.min_scores
        return scores is not None and len(scores) > count and len(np.unique(scores[: 2 * count])) > count

    def get_numeric_column(self, column: Column) -> ArrayNumericColumn:
        return ArrayNumericColumn(self._rows.numbers[column], column in self._float32_columns)


def _mask_results(rows: EncodedRows, from_file: bool) -> EncodedRows:
    """Replace the results of the rows in each attribute's `masked_groups` with nulls."""
    masks = [
        find_masked_rows(column, factor, from_file=from_file)
        for column, factor in rows.factors.items()
        if column.masked_groups
    ]
    if not masks:
        return rows
    is_masked = np.logical_or.reduce(masks)
    factors = {
        column: mask_factor(factor, is_masked) if column.role in RESULT_ROLES else factor
        for column, factor in rows.factors.items()
    }
    numbers = {column: np.where(is_masked, np.nan, values) for column, values in rows.numbers.items()}
    score = None if rows.min_scores is None else np.where(is_masked, np.nan, rows.min_scores)
    return replace(rows, factors=factors, numbers=numbers, min_scores=score, max_scores=score)


def read_numbers(source: UserArray, column: Column) -> NDArray[np.floating]:
    """Convert `source` to floats, with NaN for nulls and for the declared sentinel values of `column`."""
    values = to_float_array(source, _get_display_name(column))
    if not column.sentinel_values:
        return values
    return np.where(np.isin(values, np.array(column.sentinel_values, dtype=values.dtype)), np.nan, values)


def _index_by_unique_name(values: Mapping[Column, UserArray]) -> dict[str, UserArray]:
    values_by_name: dict[str, UserArray] = {}
    for column, column_values in values.items():
        name = _get_display_name(column)
        values_by_name[f"{name} ({column.role.value}, {column.name})" if name in values_by_name else name] = (
            column_values
        )
    return values_by_name


def _encode_key_column(column: Column, values: UserArray) -> Factor:
    if column.role is Role.FEATURE and has_float_dtype(values):
        return FloatFactor(to_float_array(values, column.name))
    if not column.bands or np.asarray(values).dtype.kind not in "fiu":
        return factorize_column(values, column.name)
    numeric_values = to_float_array(values, column.name)
    validate_no_sentinels(
        column,
        ArrayNumericColumn(
            read_numbers(numeric_values, column).astype(float, copy=False), numeric_values.itemsize == 4
        ),
    )
    representatives, codes = compute_band_representatives(column)
    band_indices = find_band_indices(numeric_values.astype(float, copy=False), column.bands)
    for index, code in enumerate(codes, len(representatives)):
        band_indices[numeric_values == numeric_values.dtype.type(code)] = index
    band_indices[np.isnan(numeric_values)] = len(representatives) + len(codes)
    typed_codes = [int(code) if code.is_integer() else code for code in codes]
    return Factor([*representatives, *typed_codes, None], band_indices).select_rows(
        np.arange(len(band_indices))
    )


def _encode_probabilities(
    attribute: Column, values: Mapping[Column, UserArray], count: FloatArray | None
) -> tuple[IntArray, ProbabilitySums]:
    """Return each row's grid code and its probabilities."""
    assert attribute.probability_spec is not None
    arrays = [
        to_float_array(values[column], column.name).astype(float, copy=False)
        for column in attribute.probability_spec.columns
    ]
    null_masks = [np.isnan(array) for array in arrays]
    filled = [
        np.where(is_null, 0.0, array) if is_null.any() else array
        for array, is_null in zip(arrays, null_masks, strict=True)
    ]
    row = RowProbabilities(filled, np.sum(null_masks, axis=0, dtype=np.int8), np.where, np.floor)
    with np.errstate(invalid="ignore"):  # Infinite values are rejected next.
        max_terms, sum_terms = row.build_summary_terms()
    maxima = {name: array.max(initial=0) for name, array in max_terms.items()}
    scale = ProbabilityScale.from_summary(
        attribute, maxima | {name: array.sum() for name, array in sum_terms.items()}
    )
    grid_code, probabilities = scale.quantize_probabilities(row)
    return grid_code.astype(np.intp), ProbabilitySums(
        scale, [compute_product(probability, count) for probability in probabilities]
    )


def _coerce_weights(column: UserArray, name: str, *, require_integer: bool) -> FloatArray | None:
    """Convert counts or weights to floats, with NaN for invalid values."""
    if column is None:
        return None
    weights = to_float_array(column, name).astype(np.float64)
    is_valid = np.isfinite(weights) & (weights >= 0)
    return np.where(
        is_valid & (weights == np.floor(weights)) if require_integer else is_valid, weights, np.nan
    )


def _get_display_name(column: Column) -> str:
    return "scores" if column.role is Role.SCORE and column.name == "score" else column.name
