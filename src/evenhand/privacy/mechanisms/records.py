"""Conversion of records: a data frame, a dict of columns, or an array with one row per person."""

from collections.abc import Mapping, Sequence

import numpy as np
lazy import narwhals.stable.v2 as nw
lazy import polars as pl

from evenhand.dataset.arrays import IntArray, UserArray, UserFrame, ValueArray
from evenhand.dataset.columns import validate_alignment
from evenhand.dataset.randomized_names import add_randomized_suffix
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter
from evenhand.privacy.mechanisms.mechanism import Mechanism
lazy from evenhand.dataset.leakage import LeakageDetector


def get_column_names(rows: UserArray) -> list[object] | None:
    """Return the column names of a dict or data frame, or None for an array."""
    if isinstance(rows, Mapping):
        return list(rows)
    if hasattr(rows, "column_names"):
        return list(rows.column_names)
    if hasattr(rows, "collect_schema"):
        return list(rows.collect_schema().names())
    return list(rows.columns) if hasattr(rows, "columns") else None


def locate_report_columns(names: Sequence[str], available_columns: Sequence[object]) -> dict[str, str]:
    """Map each name to its column of reports: the suffixed name if present, else the name."""
    headers = {
        name: add_randomized_suffix(name) if add_randomized_suffix(name) in available_columns else name
        for name in names
    }
    for name in names:
        if headers[name] not in available_columns:
            raise InputError(
                t"The scheme requires a column {add_randomized_suffix(name)!r} or {name!r}; the columns are "
                t"{format_values(available_columns, 30)}.",
                parameter="scheme",
            )
    return headers


def split_columns(rows: UserArray, names: Sequence[str], *, true_values: bool) -> dict[str, UserArray]:
    """Return the columns of reports or true values by name. An array must be in `names` order."""
    available_columns = get_column_names(rows)
    if available_columns is None:
        return _split_array_columns(rows, names)
    if not isinstance(rows, Mapping) and _is_lazy(rows):
        raise InputError(
            "Lazy frames are not supported here. Collect the frame first.",
            parameter="records" if true_values else "reports",
        )
    if true_values:
        columns = {name: _get_true_value_column(rows, name, available_columns) for name in names}
    else:
        columns = {
            name: rows[header] for name, header in locate_report_columns(names, available_columns).items()
        }
    validate_alignment(columns)
    return columns


def _get_true_value_column(rows: UserArray, name: str, available_columns: list[object]) -> UserArray:
    """Return one column. Errors are logged, so they omit values and headers, which may be data."""
    if name not in available_columns:
        raise InputError(
            t"The scheme requires a column {name!r}. Provide the true values under that name.",
            parameter="records",
        )
    if isinstance(rows[name], str):
        raise InputError(
            t"Column {name!r} must contain one value per row. For a single row, use lists of length 1.",
            parameter="records",
        )
    return rows[name]


def _split_array_columns(rows: UserArray, names: Sequence[str]) -> dict[str, UserArray]:
    matrix: ValueArray = np.array(rows, dtype=object) if isinstance(rows, list | tuple) else np.asarray(rows)
    if matrix.ndim == 1 and len(names) == 1:
        matrix = matrix[:, None]
    if matrix.shape[1:] != (len(names),):
        raise InputError(
            t"Expected one row per person and the scheme's {len(names)} columns ({format_values(names)}); "
            t"got shape {matrix.shape}. Pass such an array, or a data frame with those columns.",
            parameter="scheme",
        )
    return dict(zip(names, matrix.T, strict=True))


def _is_lazy(frame: UserFrame) -> bool:
    return not hasattr(frame, "__len__") or isinstance(nw.from_native(frame, pass_through=True), nw.LazyFrame)


def stack_columns(columns: list[ValueArray]) -> ValueArray:
    """Stack `columns` into a matrix without converting numbers to strings."""
    dtype_kinds = {column.dtype.kind for column in columns}
    has_compatible_dtypes = len(dtype_kinds) == 1 or dtype_kinds <= set("iuf")
    return np.array([column if has_compatible_dtypes else column.astype(object) for column in columns]).T


def build_report_frame(
    reports: dict[str, ValueArray],
    records: UserArray,
    mechanisms: Mapping[str, Mechanism],
    value_indices: Mapping[str, IntArray],
) -> UserFrame:
    """Return `reports` in the data frame type of `records`.

    A pandas index of row numbers or ids is preserved for alignment. Any other index is dropped, because it
    could contain the true values.
    """
    frame = nw.from_native(records, eager_only=True)
    report_frame = nw.from_dict(reports, backend=frame.implementation).to_native()
    index = nw.maybe_get_index(frame)
    if index is None or index.dtype.kind not in "iu" or (index.name and not index.is_unique):
        return report_frame
    if any(records[name].astype(object).eq(index).all() for name in mechanisms):
        return report_frame
    if index.name or not (index.is_unique or _is_concatenated_range_index(index)):
        _validate_index_not_disclosive(index, mechanisms, value_indices)
    report_frame.index = index
    return report_frame


def _is_concatenated_range_index(index: UserArray) -> bool:
    """Return whether `index` is a concatenation of ranges, excluding 0/1 codes."""
    index_values = np.asarray(index)
    return bool(index_values.max() > 1 and ((np.diff(index_values) == 1) | (index_values[1:] == 0)).all())


def _validate_index_not_disclosive(
    index: UserArray, mechanisms: Mapping[str, Mechanism], value_indices: Mapping[str, IntArray]
) -> None:
    """Reject an id-like index that copies a true value. Dropping it would silently misalign rows."""
    index_values = pl.Series(np.asarray(index))
    for name, mechanism in mechanisms.items():
        detector = LeakageDetector(mechanism.values, mechanism.missing_value_index)
        detector.add_batch(index_values, value_indices[name])
        if detector.is_copy():
            raise InputError(
                t"The index of {Parameter('records')} discloses the true values of {name!r}. Call "
                t".reset_index(drop=True) on the data frame first."
            )
