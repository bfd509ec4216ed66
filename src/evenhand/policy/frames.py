"""Apply a policy to a data frame: as SQL on DuckDB and Spark, and with NumPy on the others."""

from collections.abc import Callable, Mapping
from types import ModuleType

import narwhals.stable.v2 as nw
import numpy as np
import polars as pl

from evenhand.dataset.arrays import UserFrame
from evenhand.dataset.frames import to_narwhals_frame
from evenhand.errors import InputError
from evenhand.policy.column_names import get_output_column_names, make_missing_id_error, resolve_column_names
from evenhand.policy.procedure import DecisionProcedure
from evenhand.policy.rules.reasons import (
    MISSING_ID_REASON,
    MISSING_SCORE_REASON,
    NO_DECISION_REASON,
    join_phrases,
)
from evenhand.policy.sql.dialects import DIALECTS

_DECISION_TYPES: dict[type, pl.DataType] = {
    int: pl.Int64(),
    float: pl.Float64(),
    str: pl.String(),
    bool: pl.Boolean(),
}


def apply_to_frame(
    procedure: DecisionProcedure, frame: UserFrame, column_overrides: Mapping[str, str], prefix: str
) -> UserFrame:
    """Return `frame` with the decision and reason columns appended. See `Policy.apply`."""
    names = resolve_column_names(procedure, column_overrides)
    wrapped = to_narwhals_frame(frame, [])
    frame_columns = {str(name): name for name in wrapped.collect_schema().names()}
    if procedure.rule.has_lottery and names[procedure.id_column] not in frame_columns:
        raise make_missing_id_error(names[procedure.id_column])
    to_narwhals_frame(frame, [frame_columns.get(name, name) for name in names.values()])
    decision, reason = get_output_column_names(frame_columns, prefix)
    engine, native = wrapped.implementation, wrapped.to_native()

    def compute_output_columns(rows: UserFrame) -> pl.DataFrame:
        result = decide_columns(
            procedure, {name: rows[frame_columns[frame_name]] for name, frame_name in names.items()}
        )
        return result.rename({"decision": decision, "reason": reason})

    if engine.is_duckdb() or engine.is_spark_like():
        result = _apply_with_sql(procedure, native, engine.is_duckdb(), names, decision, reason)
    elif isinstance(native, pl.LazyFrame):
        input_indices = [list(frame_columns).index(name) for name in dict.fromkeys(names.values())]
        types = {decision: _DECISION_TYPES[procedure.rule.value_type], reason: pl.String()}
        result = _apply_to_lazy_polars(native, input_indices, compute_output_columns, types)
    elif engine.is_polars():
        result = native.hstack(compute_output_columns(native))
    elif engine.is_pyarrow():
        result = native
        for column in compute_output_columns(native):
            result = result.append_column(column.name, column.to_arrow())
    elif engine.is_pandas():
        result = _append_pandas_columns(
            nw.get_native_namespace(wrapped), native, compute_output_columns(native)
        )
    else:
        raise InputError(
            t"frame must be a pandas, Polars, Arrow, DuckDB or Spark frame; got {engine}.", parameter="frame"
        )
    return result if frame is native else nw.from_native(result)


def decide_columns(
    procedure: DecisionProcedure,
    columns: Mapping[str, object],
    *,
    conceal_groups: bool = False,
) -> pl.DataFrame:
    """Compute the decision and reason columns. A row without a valid score gets a null decision.

    With `conceal_groups`, a reason contains nothing beyond the decision itself.
    """
    score = procedure.score.combine_columns(columns, allow_missing=True)
    result = procedure.evaluate_rows(score, columns, columns.get(procedure.id_column))
    verdicts, verdict_codes = procedure.rule.build_verdict_phrase(
        score, result.decisions, conceal_groups=conceal_groups
    )
    if conceal_groups:
        reasons = join_phrases([([verdict.strip() for verdict in verdicts], verdict_codes)])
    else:
        reasons = join_phrases([(verdicts, verdict_codes), *result.get_explanation_phrases()])
    decisions = pl.Series(result.decisions, dtype=_DECISION_TYPES[procedure.rule.value_type])
    is_missing_score = np.isnan(score) if score.ndim == 1 else np.isnan(score).any(axis=1)
    # Only some groups have a lottery, so mentioning it would identify the group.
    missing_id_reason = NO_DECISION_REASON if conceal_groups else MISSING_ID_REASON
    for rows, reason in (
        (result.missing_id_rows, missing_id_reason),
        (np.flatnonzero(is_missing_score), MISSING_SCORE_REASON),
    ):
        if len(rows):
            decisions, reasons = decisions.scatter(rows, None), reasons.scatter(rows, reason)
    return pl.DataFrame({"decision": decisions, "reason": reasons})


def _apply_with_sql(
    procedure: DecisionProcedure,
    frame: UserFrame,
    is_duckdb: bool,
    names: dict[str, str],
    decision: str,
    reason: str,
) -> UserFrame:
    dialect = DIALECTS["duckdb" if is_duckdb else "spark"]
    expressions = {
        decision: procedure.build_decision_sql(dialect, names),
        reason: procedure.build_reason_sql(dialect, names, decision),
    }
    for name, sql in expressions.items():
        column = f"{sql} AS {dialect.quote_identifier(name)}"
        frame = frame.project(f"*, {column}") if is_duckdb else frame.selectExpr("*", column)
    return frame


def _apply_to_lazy_polars(
    frame: pl.LazyFrame,
    input_indices: list[int],
    compute_output_columns: Callable[[pl.DataFrame], pl.DataFrame],
    types: dict[str, pl.DataType],
) -> pl.LazyFrame:
    """Append the output lazily. Inputs are selected by index, as Polars treats some names as patterns."""
    decision = next(iter(types))
    output_struct = pl.struct(pl.nth(input_indices)).map_batches(
        lambda rows: compute_output_columns(rows.struct.unnest()).to_struct(),
        return_dtype=pl.Struct(types),
        is_elementwise=True,
    )
    return frame.with_columns(output_struct.alias(decision)).unnest(decision)


def _append_pandas_columns(pandas: ModuleType, frame: UserFrame, output_columns: pl.DataFrame) -> UserFrame:
    """Append `output_columns` through NumPy, since the conversion in Polars requires pyarrow."""
    decision, reason = output_columns.get_columns()
    if decision.dtype.is_integer():
        decisions = pandas.arrays.IntegerArray(
            decision.fill_null(0).to_numpy(writable=True), decision.is_null().to_numpy(writable=True)
        )
    else:
        decisions = decision.to_numpy(writable=True)
    texts = reason.unique()
    codes = reason.cast(pl.Enum(texts)).to_physical().to_numpy()
    reasons = pandas.Index(texts.to_list()).array.take(codes)
    return frame.assign(**{decision.name: decisions, reason.name: reasons})
