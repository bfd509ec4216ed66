"""The aggregator for rows in a query engine. narwhals expressions sum them, and only sums are collected."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Protocol

import narwhals.stable.v2 as nw
import numpy as np
import polars as pl

from evenhand.dataset.arrays import FloatArray
from evenhand.dataset.bands import compute_band_thresholds
from evenhand.dataset.columns import factorize_column
from evenhand.dataset.encoded_rows import (
    EncodedRows,
    InvalidNumberError,
    TermBuilder,
    compute_band_representatives,
    compute_score_terms,
    compute_weight_powers,
    compute_weight_terms,
    compute_weighted_sum,
    filter_valid_rows,
)
from evenhand.dataset.engines import batching
from evenhand.dataset.engines.masking import RESULT_ROLES, find_masked_rows
from evenhand.dataset.engines.numeric_columns import (
    LazyNumericColumn,
    replace_with_null,
    round_to_precision,
)
from evenhand.dataset.engines.streaming import StreamedRows, add_row_ids, iter_row_chunks, match_row_chunks
from evenhand.dataset.frames import Frame, collect_to_polars, select_aliased_columns, to_float64_array
from evenhand.dataset.group_encoding import MAX_GROUPS, validate_group_count
from evenhand.dataset.ids import normalize_id_column
from evenhand.dataset.operands import RowOperands, compute_product, iter_array_terms, require_expression
from evenhand.dataset.probabilities import ProbabilityScale, ProbabilitySums, RowProbabilities
from evenhand.dataset.roles import KEY_ROLES, NUMERIC_ROLES, PREDICTION_ROLES, WEIGHT_ROLES, Column, Role
from evenhand.dataset.score_grid import LOG_OF_OFFSET, LOG_OFFSET, ScoreGrid
from evenhand.dataset.sentinels import validate_no_sentinels
from evenhand.errors import InputError


class QueryRunner(Protocol):
    """A function that applies a query to a frame."""

    def __call__[T](self, query: Callable[[Frame], T], /) -> T: ...


_EXTRA_TERM_PREFIX = "extra_"  # The prefix of the sums that a `TermBuilder` requests.
# Two groups by two outcomes have few enough bins for any number of rows, so the rows need not be counted.
_MAX_UNBATCHED_COMBINATIONS = 4


class LazyFrameAggregator:
    """An `Aggregator` for a lazy frame, or for a file that Polars scans.

    `run_query(query)` applies a query to the frame and returns its result. `format_row_location(row)`, which
    only a file has, returns a row's line for error messages.
    """

    def __init__(
        self,
        columns: Sequence[Column],
        score_weights: Sequence[float],
        run_query: QueryRunner,
        format_row_location: Callable[[int], str] | None = None,
        *,
        weight_by_person: bool = False,
    ) -> None:
        self._weight_by_person = weight_by_person
        self._score_weights = score_weights
        self._format_row_location = format_row_location
        self._from_file = format_row_location is not None
        # Inside the engine, columns have aliases that need no quoting.
        self._aliases = {column: f"c{index}" for index, column in enumerate(columns)}
        self._key_aliases = {
            column: name for column, name in self._aliases.items() if column.role in KEY_ROLES
        }
        self._run_source_query, self._masked_results = run_query, dict[str, nw.Expr]()
        schema = self._run_query(self._validate_schema)
        self._float32_aliases = {name for name, dtype in schema.items() if dtype == nw.Float32}
        self._banded_columns = [
            column for column, name in self._key_aliases.items() if column.bands and schema[name].is_numeric()
        ]
        self.is_float32 = [name in self._float32_aliases for name in self._get_aliases(Role.SCORE)] == [True]
        if masks := [self._build_mask_expression(item, schema) for item in columns if item.masked_groups]:
            is_kept = ~nw.any_horizontal(*masks, ignore_nulls=True)
            self._masked_results = {
                name: nw.when(is_kept).then(nw.col(name)) for name in self._get_aliases(*RESULT_ROLES)
            }
        self._scales = {
            column: self._infer_probability_scale(column) for column in columns if column.probability_spec
        }
        self._aggregate_cached = cache(self._compute_encoded_rows)
        self._unvalidated_columns = [item for item in columns if item.role in (Role.SCORE, Role.QUANTITY)]
        self._weight_columns = [item for item in columns if item.role in WEIGHT_ROLES]
        self._unvalidated_columns += [*self._banded_columns, *self._weight_columns]

    def aggregate_rows(self, grid: ScoreGrid | None, *, score_sums: bool = False) -> EncodedRows:
        return self._aggregate_cached(grid, score_sums)

    def aggregate_with_terms(
        self, grid: ScoreGrid | None, terms: TermBuilder
    ) -> tuple[EncodedRows, Iterator[tuple[str, FloatArray]]]:
        rows = self._compute_encoded_rows(grid, False, terms)
        extra_names = [name for name in rows.terms if name.startswith(_EXTRA_TERM_PREFIX)]
        return rows, iter(
            [(name.removeprefix(_EXTRA_TERM_PREFIX), rows.terms.pop(name)) for name in extra_names]
        )

    def stream_rows(
        self, entries: EncodedRows, grid: ScoreGrid | None, consume: Callable[[Iterator[StreamedRows]], None]
    ) -> None:
        """Pass to `consume` the single rows that `entries` are the sums of, with their factors and clusters.

        `entries` is the result of `aggregate_rows(grid)`. If a file's query is retried, so is `consume`.
        """
        expressions = {name: nw.col(name) for name in self._key_aliases.values()}
        expressions |= {
            self._aliases[item]: self._build_band_expression(item) for item in self._banded_columns
        }
        for column, scale in self._scales.items():
            grid_code, _ = scale.quantize_probabilities(self._build_probability_expressions(column))
            expressions[self._aliases[column]] = grid_code.cast(nw.Int64)
        if grid:
            score = expressions["score"] = self._build_score_expression()
            expressions["key"] = grid.compute_key(score, _compute_signed_log, nw.Expr.floor)
        for name, role in (("count", Role.COUNT), ("unit_weight", Role.WEIGHT)):
            if (expression := self._build_role_expression(role)) is not None:
                expressions[name] = expression
        has_repeats = "sample_size" in entries.terms
        aliases = {
            item: name for item, name in self._aliases.items() if item.role in (Role.FACTOR, Role.CLUSTER)
        }

        def iter_chunks(source: Frame) -> Iterator[pl.DataFrame]:
            frame = add_row_ids(source)
            for partition in self._iter_partitions_with_repeats(frame) if has_repeats else [frame]:
                selected = partition.select(
                    "row", *aliases.values(), *["repeats"] * has_repeats, **expressions
                )
                yield from iter_row_chunks(selected, may_be_reordered=has_repeats)

        self._run_query(
            lambda frame: consume(
                match_row_chunks(
                    iter_chunks(frame), entries, aliases, weight_by_person=self._weight_by_person
                )
            )
        )

    def exceeds_distinct_scores(self, count: int) -> bool:
        distinct_count = self._run_query(
            lambda frame: collect_to_polars(
                frame.head(2 * count).select(self._build_score_expression().n_unique())
            )
        )
        return bool((distinct_count.item() or 0) > count + 1)

    def get_numeric_column(self, column: Column) -> LazyNumericColumn:
        def reduce_terms(terms: list[nw.Expr], reductions: list[str]) -> tuple[float | None, ...]:
            named_terms = {f"term{index}": term for index, term in enumerate(terms)}
            aggregations = [
                getattr(nw.col(name), reduction)()
                for name, reduction in zip(named_terms, reductions, strict=True)
            ]
            # As in memory, rows without a score are ignored.
            has_score = (
                ~self._build_score_expression().is_null()
                if self._get_aliases(Role.SCORE)
                else ~value.is_null()
            )
            return self._run_query(
                lambda frame: collect_to_polars(
                    frame.filter(has_score).select(**named_terms).select(aggregations)
                )
            ).row(0)

        value = self._build_float_expression(column).fill_nan(None)
        return LazyNumericColumn(value, self._aliases[column] in self._float32_aliases, reduce_terms)

    def _run_query[T](self, query: Callable[[Frame], T]) -> T:
        """Apply `query` to the columns under their aliases, with masked results as nulls."""

        def prepare_frame(source: Frame) -> Frame:
            frame = select_aliased_columns(
                source, {name: item.source for item, name in self._aliases.items()}
            )
            return frame.with_columns(**self._masked_results) if self._masked_results else frame

        return self._run_source_query(lambda source: query(prepare_frame(source)))

    def _build_mask_expression(self, column: Column, schema: Mapping[str, nw.dtypes.DType]) -> nw.Expr:
        """Return whether a row's group is in `column.masked_groups`."""
        name, is_banded = self._aliases[column], column in self._banded_columns
        value = self._build_band_expression(column) if is_banded else nw.col(name)
        # Python rounds some values, such as timestamps, so rows are matched by the engine's own text.
        key = value if schema[name] in (nw.Binary, nw.Duration) else value.cast(nw.String)
        distinct = self._run_query(
            lambda frame: collect_to_polars(frame.select(value=value, key=key).unique())
        )
        factor = factorize_column(distinct["value"], column.name)
        masked_keys = distinct["key"].filter(find_masked_rows(column, factor, from_file=self._from_file))
        conditions = [key.is_null() if masked_keys.has_nulls() else nw.lit(False)]
        if non_null_keys := masked_keys.drop_nulls().to_list():
            conditions.append(key.is_in(non_null_keys).fill_null(False))
        return nw.any_horizontal(*conditions, ignore_nulls=True)

    def _build_float_expression(self, column: Column) -> nw.Expr:
        name = self._aliases[column]
        sentinel_values = round_to_precision(column.sentinel_values, is_float32=name in self._float32_aliases)
        return replace_with_null(nw.col(name).cast(nw.Float64), sentinel_values)

    def _get_aliases(self, *roles: Role) -> list[str]:
        return [name for column, name in self._aliases.items() if column.role in roles]

    def _build_role_expression(self, role: Role) -> nw.Expr | None:
        return next((nw.col(name).cast(nw.Float64) for name in self._get_aliases(role)), None)

    def _build_score_expression(self) -> nw.Expr:
        score_columns = [
            self._build_float_expression(column) for column in self._aliases if column.role is Role.SCORE
        ]
        return compute_weighted_sum(score_columns, self._score_weights).fill_nan(None)

    def _validate_schema(self, frame: Frame) -> Mapping[str, nw.dtypes.DType]:
        """Reject non-numeric dtypes in numeric roles, and ids as groups, before reading all the rows."""
        schema = frame.collect_schema()
        for column, name in self._aliases.items():
            if column.role in NUMERIC_ROLES and not schema[name].is_numeric() and schema[name] != nw.Boolean:
                raise InputError(
                    f"{column.source} must contain numbers; got the dtype {schema[name]}. Cast it first."
                )
        first_rows = frame.head(2 * MAX_GROUPS)
        distinct_counts = collect_to_polars(
            first_rows.select(nw.col(*self._key_aliases.values()).n_unique())
        ).row(0)
        for column, count in zip(self._key_aliases, distinct_counts, strict=True):
            if column.requires_low_cardinality:
                validate_group_count(column.name, count or 0)  # DuckDB gives null for no rows.
        return schema

    def _build_probability_expressions(self, attribute: Column) -> RowProbabilities:
        assert attribute.probability_spec is not None
        expressions = [
            nw.col(self._aliases[c]).cast(nw.Float64).fill_nan(None)
            for c in attribute.probability_spec.columns
        ]
        null_count = nw.sum_horizontal(
            *(_to_failure_indicator(~expression.is_null()) for expression in expressions)
        )
        return RowProbabilities(
            [expression.fill_null(0.0) for expression in expressions],
            null_count,
            _select_where,
            _floor_to_float,
        )

    def _infer_probability_scale(self, attribute: Column) -> ProbabilityScale:
        """Infer the scale in a separate pass, since whether 0.9 is 90% or 0.9% depends on all the rows."""
        max_terms, sum_terms = self._build_probability_expressions(attribute).build_summary_terms()
        totals = [nw.col(*max_terms).max(), nw.col(*sum_terms).sum()]
        summary = self._run_query(
            lambda frame: collect_to_polars(frame.select(**max_terms, **sum_terms).select(totals))
        )
        return ProbabilityScale.from_summary(
            attribute, {name: float(value or 0) for name, value in summary.row(0, named=True).items()}
        )

    def _compute_encoded_rows(
        self, grid: ScoreGrid | None, score_sums: bool, extra_terms: TermBuilder | None = None
    ) -> EncodedRows:
        def aggregate_partitions(frame: Frame) -> pl.DataFrame:
            return pl.concat(
                [
                    self._run_aggregation(partition, grid, score_sums, extra_terms)
                    for partition in self._iter_partitions_with_repeats(frame)
                ]
            )

        aggregated = self._run_query(aggregate_partitions)
        if "repeats" in aggregated.columns:
            aggregated = _add_sample_size(aggregated)
        factors = {
            column: factorize_column(aggregated[name], column.name)
            for column, name in self._key_aliases.items()
        }
        terms = {
            name: to_float64_array(aggregated[name])
            for name in aggregated.columns
            if name not in self._key_aliases.values()
        }
        for name in ("count", "weight"):
            if f"bad_{name}" in terms:
                terms[name] = np.where(terms.pop(f"bad_{name}") > 0, np.nan, terms[name])
        value_ranges = {
            column: (
                float(np.fmin.reduce(terms.pop(f"min_{self._aliases[column]}"), initial=np.nan)),
                float(np.fmax.reduce(terms.pop(f"max_{self._aliases[column]}"), initial=np.nan)),
            )
            for column in (*self._banded_columns, *self._weight_columns)
        }
        min_scores, max_scores, keys = (terms.pop(name, None) for name in ("min_scores", "max_scores", "key"))
        size = terms.pop("size")
        probabilities = {
            column: ProbabilitySums(
                scale,
                [terms.pop(name) for name in list(terms) if name.startswith(f"{self._aliases[column]}_")],
            )
            for column, scale in self._scales.items()
        }
        terms.setdefault("count", size)
        try:
            rows = filter_valid_rows(
                EncodedRows(
                    factors,
                    terms,
                    min_scores,
                    max_scores,
                    keys,
                    size,
                    probabilities=probabilities,
                    engine_keys=aggregated.select(*self._key_aliases.values(), *(["key"] if grid else [])),
                ),
                from_file=self._from_file,
            )
        except InvalidNumberError as error:
            raise error.with_prefix(self._locate_invalid_number(error.role)) from None
        self._validate_no_sentinels(rows, value_ranges)
        if "sample_size" in rows.terms and np.array_equal(rows.terms["sample_size"], rows.terms["count"]):
            # No person has several rows, so the terms that depend on the repeats have their defaults.
            for terms in [rows.terms, *([rows.missing_rows.terms] if rows.missing_rows else [])]:
                for name in ("sample_size", "person_weight", "person_squared_weight"):
                    terms.pop(name, None)
        if self._weight_by_person:
            rows = rows.weight_by_person()
        if grid and not grid.window and rows.key is not None:
            return replace(rows, key=rows.key.astype(np.intp))
        return rows

    def _validate_no_sentinels(
        self, rows: EncodedRows, value_ranges: dict[Column, tuple[float, float]]
    ) -> None:
        """Check each numeric column once. A range that the aggregation has computed saves a pass."""
        for column in self._unvalidated_columns:
            value_range = value_ranges.get(column)
            is_only_score = self._get_aliases(Role.SCORE) == [self._aliases[column]]
            if is_only_score and rows.min_scores is not None and rows.max_scores is not None:
                value_range = float(rows.min_scores.min()), float(rows.max_scores.max())
            validate_no_sentinels(column, self.get_numeric_column(column), value_range)
        self._unvalidated_columns = []

    def _run_aggregation(
        self, frame: Frame, grid: ScoreGrid | None, score_sums: bool, extra_terms: TermBuilder | None
    ) -> pl.DataFrame:
        count, unit_weight = self._build_role_expression(Role.COUNT), self._build_role_expression(Role.WEIGHT)
        repeats = nw.col("repeats") if self._get_aliases(Role.PERSON) else None
        if count is not None:
            frame = frame.filter((count != 0) | count.is_null())
        terms = compute_weight_terms(count, unit_weight, repeats)
        terms.pop("sample_size", None)  # See `_add_sample_size`.
        weight = terms.get("weight", count)
        if self._weight_by_person and repeats is not None:
            weight = unit_weight = compute_product(unit_weight, 1 / repeats)
        if grid and score_sums:
            terms |= compute_score_terms(nw.col("score_value"), weight)
        batch_terms: batching.BatchTerms | None = None
        operand_columns: dict[str, nw.Expr] = {}
        if extra_terms is not None:
            operands = self._build_row_operands(compute_weight_powers(count, unit_weight, repeats))
            if frame.implementation.is_polars():
                batch_terms, operand_columns = _defer_terms_to_numpy(extra_terms, operands)
            else:
                terms |= {
                    _EXTRA_TERM_PREFIX + name: require_expression(term)
                    for name, term in extra_terms(operands)
                }
        for name, role in (("count", Role.COUNT), ("weight", Role.WEIGHT)):
            if self._get_aliases(role):
                terms[f"bad_{name}"] = _to_failure_indicator(self._build_validity_expression(role))

        for column, scale in self._scales.items():
            name = self._aliases[column]
            (grid_code, probabilities) = scale.quantize_probabilities(
                self._build_probability_expressions(column)
            )
            frame = frame.with_columns(grid_code.cast(nw.Int64).alias(name))
            terms |= {
                f"{name}_{index}": compute_product(probability, count)
                for index, probability in enumerate(probabilities)
            }

        keys, reductions = list(self._key_aliases.values()), dict.fromkeys(terms, "sum")
        # Sums of integers, such as counts and repeats, are exact in any order.
        has_float_sums = unit_weight is not None or bool(self._scales or extra_terms or (grid and score_sums))
        for column in self._banded_columns:
            name = self._aliases[column]
            frame = frame.with_columns(
                self._build_float_expression(column).fill_nan(None).alias(f"min_{name}")
            )
            frame = frame.with_columns(self._build_band_expression(column).alias(name))
            terms[f"max_{name}"] = nw.col(f"min_{name}")
            reductions |= {f"min_{name}": "min", f"max_{name}": "max"}
        for column in self._weight_columns:
            for reduction in ("min", "max"):
                terms[f"{reduction}_{self._aliases[column]}"] = self._build_float_expression(column)
                reductions[f"{reduction}_{self._aliases[column]}"] = reduction
        is_ordered = has_float_sums and frame.implementation.is_polars()
        rows_to_batch = self._count_rows_to_batch(frame) if grid and grid.anchors and not is_ordered else None
        if repeats is not None:
            keys.append("repeats")
        if grid:
            score = nw.col("score_value")
            frame = frame.with_columns(score_value=self._build_score_expression())
            frame = frame.with_columns(key=grid.compute_key(score, _compute_signed_log, nw.Expr.floor))
            keys.append("key")
            terms |= {"min_scores": score, "max_scores": score}
            reductions |= {"min_scores": "min", "max_scores": "max"}
        if terms or operand_columns:
            frame = frame.with_columns(**terms, **operand_columns)
        if is_ordered:
            return batching.aggregate_in_row_order(frame.to_native(), keys, reductions, batch_terms)
        if rows_to_batch:
            frame_with_size = frame.with_columns(size=nw.lit(1, nw.Int64)).to_native()
            aggregated = batching.aggregate_in_batches(
                frame_with_size, rows_to_batch, keys, reductions | {"size": "sum"}
            )
        else:
            aggregations = (getattr(nw.col(name), reduction)() for name, reduction in reductions.items())
            aggregated = collect_to_polars(frame.group_by(keys).agg(*aggregations, size=nw.len()))
        # Callers add functions of the groups' scores, and the order of the groups varies between runs.
        return batching.sort_by_key_hash(aggregated, keys) if grid else aggregated

    def _count_rows_to_batch(self, frame: Frame) -> int | None:
        """Return the row count of a Polars frame that is too long for a single group-by, or None."""
        if not frame.implementation.is_polars() or self._get_aliases(Role.PERSON):  # Already partitioned.
            return None
        first_rows = frame.select(*self._key_aliases.values()).head(2 * MAX_GROUPS)
        if len(collect_to_polars(first_rows.unique())) <= _MAX_UNBATCHED_COMBINATIONS:
            return None
        row_count = int(collect_to_polars(frame.select(nw.len())).item())
        return row_count if row_count > batching.MAX_UNBATCHED_ROWS else None

    def _build_row_operands(self, weights: tuple[nw.Expr | None, ...]) -> RowOperands:
        expressions = [
            self._build_float_expression(column).fill_nan(None)
            for column in self._aliases
            if column.role is Role.QUANTITY
        ]
        return RowOperands(
            optional_score=nw.col("score_value") if self._get_aliases(Role.SCORE) else None,
            quantities=tuple(quantity.fill_null(0.0) for quantity in expressions),
            observed_indicators=tuple((~quantity.is_null()).cast(nw.Float64) for quantity in expressions),
            weights=weights,
        )

    def _build_band_expression(self, column: Column) -> nw.Expr:
        """Replace each number with its band's representative. Text is banded after aggregation."""
        value = nw.col(self._aliases[column]).cast(nw.Float64).fill_nan(None)
        representatives, codes = compute_band_representatives(column)
        thresholds = compute_band_thresholds(column.bands)

        # A binary search, because a chain of hundreds of conditions overflows the stack.
        def search_bands(first: int, last: int) -> nw.Expr:
            if first == last:
                return nw.lit(representatives[first], nw.Float64)
            middle = (first + last) // 2
            upper_bands, lower_bands = search_bands(middle + 1, last), search_bands(first, middle)
            return nw.when(value >= thresholds[middle]).then(upper_bands).otherwise(lower_bands)

        banded: nw.Expr = nw.when(~value.is_null()).then(search_bands(0, len(thresholds)))
        rounded_codes = round_to_precision(codes, is_float32=self._aliases[column] in self._float32_aliases)
        for code, rounded_code in zip(codes, rounded_codes, strict=True):
            banded = nw.when(value == rounded_code).then(code).otherwise(banded)
        return banded

    def _iter_partitions_with_repeats(self, frame: Frame) -> Iterator[Frame]:
        """Yield the rows, with each person's number of rows with a prediction as `repeats` if there are ids.

        Each row without an id is a separate person. Polars would buffer all the rows, so it gets partitions.
        """
        if not self._get_aliases(Role.PERSON):
            yield frame
            return
        (name,) = self._get_aliases(Role.PERSON)
        person, dtype = nw.col(name), frame.collect_schema()[name]
        if dtype != nw.Binary:  # A binary UUID from Parquet has only one spelling.
            person = normalize_id_column(person, dtype, from_file=self._from_file)
        prediction_checks = [
            self._build_prediction_check(frame, column)
            for column in self._aliases
            if column.role in PREDICTION_ROLES
        ]
        prediction_checks += (
            [~self._build_score_expression().is_null()] if self._get_aliases(Role.SCORE) else []
        )
        has_prediction = nw.all_horizontal(*prediction_checks, ignore_nulls=True)
        frame = frame.with_columns(person=person, counted=nw.when(has_prediction).then(1.0).otherwise(0.0))
        row_count = (
            collect_to_polars(frame.select(nw.len())).item() if frame.implementation.is_polars() else 0
        )
        partition_count = row_count // batching.MAX_ROWS_PER_ID_PARTITION + 1
        is_singleton = nw.col("person").is_null() | (nw.col("repeats") == 0)
        for index in range(partition_count):
            partition = (
                frame
                if partition_count == 1
                else nw.from_native(
                    batching.select_person_partition(frame.to_native(), index, partition_count)
                )
            )
            partition = partition.with_columns(repeats=nw.col("counted").sum().over("person"))
            yield partition.with_columns(repeats=nw.when(is_singleton).then(1.0).otherwise(nw.col("repeats")))

    def _build_prediction_check(self, frame: Frame, column: Column) -> nw.Expr:
        """Build the predicate for the rows that have a decision or vote in `column`."""
        name = self._aliases[column]
        values, dtype = nw.col(name), frame.collect_schema()[name]
        if dtype.is_numeric():
            return ~replace_with_null(
                values.cast(nw.Float64).fill_nan(None), column.sentinel_values
            ).is_null()
        if not isinstance(dtype, nw.String | nw.Categorical | nw.Enum):
            return ~values.is_null()
        texts = collect_to_polars(frame.select(name).unique())[name].to_list()
        predictions = [
            text for text in texts if not column.is_missing_prediction(text, from_file=self._from_file)
        ]
        return values.cast(nw.String).is_in(predictions).fill_null(False)

    def _build_validity_expression(self, role: Role) -> nw.Expr:
        amount = self._build_role_expression(role)
        if role is Role.SCORE or amount is None:
            return self._build_score_expression().is_finite() | self._build_score_expression().is_null()
        return amount.is_finite() & (amount == amount.abs().floor() if role is Role.COUNT else amount >= 0)

    def _locate_invalid_number(self, role: Role) -> str:
        """Return the line and column of a file's first invalid number, as a prefix for the error."""
        if self._format_row_location is None:
            return ""

        def find_first_invalid_row(frame: Frame) -> pl.DataFrame:
            indexed_frame = nw.from_native(frame.to_native().with_row_index("row"))
            return collect_to_polars(
                indexed_frame.filter(
                    _to_failure_indicator(self._build_validity_expression(role)) == 1
                ).select(nw.col("row").min())
            )

        row = self._run_query(find_first_invalid_row).item()
        name = next(column.source for column in self._aliases if column.role is role)
        return "" if row is None else f"{self._format_row_location(row)}, column {name!r}: "


def _defer_terms_to_numpy(
    terms: TermBuilder, operands: RowOperands
) -> tuple[batching.BatchTerms, dict[str, nw.Expr]]:
    """Return `terms` as a function of a batch of rows, and the columns that the batch needs."""
    expressions = [
        operands.optional_score,
        *operands.quantities,
        *operands.observed_indicators,
        *operands.weights,
    ]
    columns = {
        f"operand{index}": require_expression(item)
        for index, item in enumerate(expressions)
        if item is not None
    }

    def build_terms(batch: pl.DataFrame) -> Iterator[tuple[str, FloatArray]]:
        arrays = iter([to_float64_array(batch[name]) for name in columns])
        array_operands = RowOperands(
            optional_score=None if operands.optional_score is None else next(arrays),
            quantities=tuple(next(arrays) for _ in operands.quantities),
            observed_indicators=tuple(next(arrays) for _ in operands.observed_indicators),
            weights=tuple(None if weight is None else next(arrays) for weight in operands.weights),
        )
        return ((_EXTRA_TERM_PREFIX + name, term) for name, term in iter_array_terms(terms(array_operands)))

    return batching.BatchTerms(list(columns), build_terms), columns


def _add_sample_size(aggregated: pl.DataFrame) -> pl.DataFrame:
    """Replace the key `repeats` with the term `sample_size`.

    An engine's order of summation varies between runs, which would change the last digits of a sum of
    fractions. So the engine counts rows, and the counts are divided and sorted here.
    """
    aggregated = aggregated.sort("repeats", "size", maintain_order=True)
    row_terms = compute_weight_terms(repeats=to_float64_array(aggregated["repeats"]))
    sample_size = pl.Series(row_terms["sample_size"] * to_float64_array(aggregated["size"]))
    return aggregated.drop("repeats").with_columns(sample_size=sample_size)


def _to_failure_indicator(condition: nw.Expr) -> nw.Expr:
    return nw.when(condition).then(0).otherwise(1)


def _select_where(condition: nw.Expr, then: nw.Expr | float, otherwise: nw.Expr | float) -> nw.Expr:
    return nw.when(condition).then(then).otherwise(otherwise).cast(nw.Float64)


def _floor_to_float(value: nw.Expr) -> nw.Expr:
    return value.floor().cast(nw.Float64)  # Spark's floor returns an integer.


def _compute_signed_log(distance: nw.Expr) -> nw.Expr:
    return ((distance.abs() + LOG_OFFSET).log() - LOG_OF_OFFSET) * nw.when(distance < 0).then(-1.0).otherwise(
        1.0
    )
