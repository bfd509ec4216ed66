"""The left join, by id, of a table with a second file of sensitive attributes."""

from collections.abc import Collection, Mapping

import polars as pl
lazy import narwhals.stable.v2 as nw

from evenhand.errors import InputError
from evenhand.io.absent_people import AbsentPeople
from evenhand.io.id_normalization import MAX_EXACT_FLOAT32, MAX_EXACT_FLOAT64, normalize_id_column
from evenhand.io.raw_table import UNMATCHED_COLUMN, RawTable, get_column_key
from evenhand.messages import Parameter


def join_by_id(
    left: RawTable,
    left_id_index: int,
    shadowed_indices: Collection[int],
    right: RawTable,
    right_id_index: int,
    right_indices: list[int],
) -> tuple[RawTable, int]:
    """Join the `right_indices` columns of `right` to `left`, and count the unmatched rows.

    The `shadowed_indices` columns of `left` lose their names, so that lookups resolve to `right`.
    """
    added_columns = {
        get_column_key(output_index): pl.col(get_column_key(source_index))
        for output_index, source_index in enumerate(right_indices, len(left.column_names))
    }
    _validate_id_precision(left, left_id_index)
    _validate_id_precision(right, right_id_index)
    lookup = (
        _add_normalized_id(right.scan_rows(()), right_id_index)
        .select("id", **added_columns)
        .with_row_index("row")
        .drop_nulls("id")
        .collect(engine="streaming")
    )
    duplicates = lookup.filter(~pl.col("id").is_first_distinct())
    if duplicates.height:
        duplicate_row, duplicate_id = duplicates.row(0)[:2]
        first_row = lookup.filter(id=duplicate_id)["row"][0]
        raise InputError(
            t"{right.locate_row(duplicate_row)}: "
            t"the {right.column_names[right_id_index]} {duplicate_id!r} is repeated (it is first at "
            t"{right.locate_row(first_row)}). Keep one row for each person."
        )

    def join_frames(numeric_keys: Collection[str]) -> pl.LazyFrame:
        frame = _add_normalized_id(left.scan_rows(numeric_keys), left_id_index)
        return frame.join(lookup.lazy(), on="id", how="left", maintain_order="left")

    def scan_rows(numeric_keys: Collection[str]) -> pl.LazyFrame:
        non_id_keys = set(numeric_keys) - {get_column_key(left_id_index)}
        return (
            join_frames(non_id_keys)
            .with_columns(pl.col("row").is_null().alias(UNMATCHED_COLUMN))
            .drop("id", "row")
        )

    row_count, unmatched_count = (
        join_frames(()).select(pl.len(), pl.col("row").null_count()).collect(engine="streaming").row(0)
    )
    if row_count and unmatched_count == row_count:
        raise InputError(
            t"No {left.column_names[left_id_index]} is in both files: "
            t"see {left.locate_row(0)}, and {Parameter('groups_file')}. Check "
            t"that {Parameter('on')} names the id column, and that both files format it identically."
        )
    names = ["" if index in shadowed_indices else name for index, name in enumerate(left.column_names)]
    names += [right.column_names[index] for index in right_indices]
    return RawTable(
        names, scan_rows, left.locate_row, left.height, left.uses_decimal_comma or right.uses_decimal_comma
    ), unmatched_count


def count_absent_people(
    left: RawTable, left_id_index: int, right: RawTable, right_id_index: int, columns: Mapping[str, int]
) -> AbsentPeople:
    """Count the ids of `right` that `left` lacks, by `columns`, which maps names to indices in `right`."""
    keys = {name: get_column_key(index) for name, index in columns.items()}
    left_ids = _add_normalized_id(left.scan_rows(()), left_id_index).select("id", present=True).unique("id")
    people = (
        _add_normalized_id(right.scan_rows(()), right_id_index)
        .select("id", *set(keys.values()))
        .drop_nulls("id")
        .join(left_ids, on="id", how="left")
        .collect(engine="streaming")
    )
    return AbsentPeople.from_frame(people, people["present"].is_null(), keys)


def _add_normalized_id(frame: pl.LazyFrame, column_index: int) -> pl.LazyFrame:
    """Add the column `id`, with the normalized ids of the column at `column_index`."""
    narwhals_frame, column = nw.from_native(frame), get_column_key(column_index)
    normalized_id = normalize_id_column(
        nw.col(column), narwhals_frame.collect_schema()[column], from_file=True
    )
    return narwhals_frame.with_columns(id=normalized_id).to_native()


def _validate_id_precision(table: RawTable, column_index: int) -> None:
    """Reject ids whose format could match a row to another person's attributes."""
    frame = table.scan_rows(()).select(id=get_column_key(column_index)).with_row_index("row")
    dtype, ids = frame.collect_schema()["id"], pl.col("id")
    if dtype.is_float():
        is_ambiguous = ids.fill_nan(None).abs() >= (
            MAX_EXACT_FLOAT32 if dtype == pl.Float32 else MAX_EXACT_FLOAT64
        )
        reason = "is stored as a float, and may have lost its last digits"
    elif dtype == pl.String:
        # Beside 1.001, the id 1.000 is a thousand and not one.
        has_digit_grouping = ids.str.contains(r"^[1-9]\d{0,2}\.\d{3}$")
        is_round_thousand = ids.str.ends_with(".000")
        is_ambiguous = (
            has_digit_grouping
            & is_round_thousand
            & ((has_digit_grouping & ~is_round_thousand).any() | table.uses_decimal_comma)
        )
        frame, reason = frame.filter(has_digit_grouping), "seems to have a thousands separator"
    else:
        return
    ambiguous_rows = frame.filter(is_ambiguous).head(1).collect(engine="streaming")
    if ambiguous_rows.height:
        row_index, raw_id = ambiguous_rows.row(0)
        raise InputError(
            t"{table.locate_row(row_index)}: the {table.column_names[column_index]} {raw_id!r} {reason}, "
            t"so it could match another "
            t"person. Export the ids as plain text."
        )
