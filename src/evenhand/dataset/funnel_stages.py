"""Parsing of a funnel: which rows were assessed at each stage, and which passed it."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from evenhand.dataset.arrays import BoolArray, IntArray, UserArray
from evenhand.dataset.columns import get_column_name
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.encoded_rows import EncodedRows
from evenhand.dataset.engines.masking import find_masked_rows
from evenhand.dataset.group_encoding import (
    GroupOptions,
    normalize_responses,
    resolve_missing_decision_keys,
    validate_merge,
)
from evenhand.dataset.labels import compute_positive_masks, list_multiple_negatives
from evenhand.dataset.nonresponse import normalize_response
from evenhand.dataset.options import DatasetOptions
from evenhand.dataset.roles import Column, Role
from evenhand.dataset.scalars import Value, as_list, to_scalar
from evenhand.errors import InputError, format_values
from evenhand.io.date_parsing import are_calendar_days
from evenhand.io.value_normalization import normalize_value
from evenhand.messages import Parameter

_DATE_PATTERN = re.compile(r"\s*(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3\d\d(\d\d)?)([ T].*)?")
# A zero day or month, a year up to 1900 or from 2200, or the Unix epoch.
_SENTINEL_DATE_PATTERN = re.compile(
    r"^\s*00?[-/.]|[-/.]00?[-/.]|(^|[\s/.-])(0\d{3}|1[0-8]\d\d|1900|2[2-9]\d\d|[3-9]\d{3})([-/.]\d\d?[-/.]|$|\s)"
    r"|1970-01-01|^\s*0?1[-/.]0?1[-/.]1970"
)


# Values of a furthest-stage column that cannot mean that any stage was passed.
_INITIAL_STATUSES = frozenset(
    {"applied", "applicant", "application", "new", "submitted", "received", "none", "no", "false"}
)
_SENTINEL_YEAR_PATTERN = re.compile(r"\b(0\d{3}|1[0-8]\d\d|1900|2[2-9]\d\d|[3-9]\d{3})\b")
# The date parser rejects implausible years, but a date with one must be recognized in order to be reported.
_TEXT_DATE_PATTERN = re.compile(r"(\d\d?\W+[a-z]{3,9}|[a-z]{3,9}\W+\d\d?)\W+\d{4}( .*)?", re.IGNORECASE)
_EPOCH_PATTERN = re.compile(r"(0?1\W+jan\w*|jan\w*\W+0?1)\W+1970", re.IGNORECASE)


@dataclass(frozen=True)
class Stage:
    """One stage of a funnel, or the whole funnel, as masks over its rows.

    Attributes
    ----------
    assessed, passed : bool array
        The rows that reached the stage and have a decision at it, and those that passed it.
    pending : bool array
        The rows that reached the stage and have no decision at it.
    """

    assessed: BoolArray
    passed: BoolArray
    pending: BoolArray


@dataclass(frozen=True)
class Funnel:
    """A funnel's rows and stages. `notes` describe how the stages were interpreted."""

    rows: EncodedRows
    stages: dict[str, Stage]
    overall_stage: Stage
    notes: list[str]
    negative_values: dict[str, list[str]]

    def select_stage_rows(self, stage: Stage) -> EncodedRows:
        """Return the rows that were assessed at `stage`, with the pending ones as missing predictions.

        A row whose furthest stage is null is a missing prediction at every stage. A person's repeats are
        counted among the assessed rows only.
        """
        rows = self.rows.select_rows(stage.assessed)
        if stage.pending.any():
            pending_rows = self.rows.select_rows(stage.pending)
            assert rows.missing_rows is None, "Only stage columns have pending rows, and they skip no row."
            rows = replace(
                rows, missing_rows=pending_rows, missing_prediction_count=pending_rows.input_row_count
            )
        return rows.with_repeat_counts()


def build_funnel_dataset(furthest_stage: UserArray, stages: object, options: DatasetOptions) -> Dataset:
    """Create the dataset of a `furthest_stage` column or, if that is None, of one column for each stage.

    `options.merge` may assign the values of `furthest_stage` to stages, and `options.unknown` lists the
    values of a stage column that are read as blank.
    """
    missing_keys = resolve_missing_decision_keys(options.unknown, options.keep_groups, options.pos_label)
    unknown = (*missing_keys, *normalize_responses(options.unknown))
    if furthest_stage is None:
        if options.data is not None:
            _validate_distinct_stages(list(map(str, as_list(stages))))
        # In the role of outcomes, the columns may be null without their rows being excluded.
        dataset = Dataset.from_options(stages, Role.OUTCOME, None, options)
        role, stage_options = Role.OUTCOME, GroupOptions(unknown=unknown)
    else:
        name, merge = get_column_name(furthest_stage) or "y_pred", {}
        if isinstance(options.merge, Mapping) and name in options.merge:
            merge = validate_merge(name, options.merge[name])
            options = replace(
                options, merge={key: item for key, item in options.merge.items() if key != name}
            )
        dataset = Dataset.from_options(furthest_stage, Role.DECISION, None, options)
        listed_keys = normalize_responses([*as_list(stages), *merge, *chain(*merge.values())])
        unknown = tuple(key for key in missing_keys if key not in listed_keys)
        role, stage_options = Role.DECISION, GroupOptions(merge=merge, unknown=unknown)
    stage_columns = [replace(column, options=stage_options) for column in dataset.get_columns(role)]
    return dataset.with_columns(stage_columns, dropped_roles=[role])


def _validate_distinct_stages(keys: Sequence[Hashable]) -> None:
    if duplicates := [key for key in keys if keys.count(key) > 1]:
        raise InputError(
            t"{duplicates[0]!r} is given twice in {Parameter('stages')}. List each once, in order."
        )


def build_funnel(dataset: Dataset, stages: object) -> Funnel:
    """Trace the rows of a dataset from `build_funnel_dataset` through `stages`."""
    rows = _load_funnel_rows(dataset)
    parse_stages = _parse_furthest_stage if dataset.get_columns(Role.DECISION) else _parse_stage_columns
    passed, failed, notes, negative_values = parse_stages(dataset, rows, stages)
    if len(passed) < 2:
        raise InputError(
            t"{Parameter('stages')} must list at least two stages; got {len(passed)}. Audit a single column "
            t"as {Parameter('y_pred')}."
        )

    names, stage_by_name = list(passed), {}
    implicit_stages: list[str] = []
    # The blank stages of a masked group are unknown decisions, not rejections.
    is_masked = np.zeros(len(rows), dtype=bool)
    for column in dataset.get_columns(Role.ATTRIBUTE):
        if column.masked_groups:
            is_masked |= find_masked_rows(column, rows.factors[column], from_file=dataset.from_file)
    reached, stopped = ~is_masked, np.zeros(len(rows), dtype=bool)
    for stage_index, name in enumerate(names):
        passed_later = np.zeros(len(rows), dtype=bool)
        for later_name in names[stage_index + 1 :]:
            passed_later |= passed[later_name]
        is_null = ~passed[name] & ~failed.get(name, np.False_)
        bypassed = is_null & passed_later
        # If no row that reached the stage has a negative value, null is the negative value.
        rejected = reached & failed.get(name, np.False_)
        if not rejected.any():
            rejected = reached & is_null & ~passed_later
            implicit_stages += [name] if rejected.any() and dataset.get_columns(Role.OUTCOME) else []
        _validate_stage_order(name, rows, passed[name], rejected & passed_later, bypassed)
        if bypassed.any():
            notes.append(
                f"Rows that are blank in {name} but passed a later stage are left out of {name} alone: "
                f"{_count_input_rows(rows, bypassed):,}."
            )
        assessed = passed[name] | rejected
        if not assessed.any():
            raise InputError(
                t"No row has a decision at the stage {name}. Remove it from {Parameter('stages')}."
            )
        stage_by_name[name] = Stage(assessed, passed[name], (reached & ~assessed & ~bypassed) | is_masked)
        reached, stopped = passed[name] | bypassed, stopped | rejected

    if implicit_stages:
        notes.insert(
            0,
            f"A blank counts as not passed in {', '.join(implicit_stages)}, where no row that reached the "
            f"stage says no.",
        )
    has_final_decision = stopped | passed[names[-1]] | failed.get(names[-1], np.False_)
    return Funnel(
        rows,
        stage_by_name,
        Stage(has_final_decision, passed[names[-1]], ~has_final_decision),
        notes,
        negative_values,
    )


# By stage, the masks of passes and of explicit failures; then the notes and the multiple negative values.
type _ParsedStages = tuple[dict[str, BoolArray], dict[str, BoolArray], list[str], dict[str, list[str]]]


def _parse_stage_columns(dataset: Dataset, rows: EncodedRows, _: object) -> _ParsedStages:
    """Parse one column for each stage, which contains decisions or the dates on which it was passed."""
    factors = {column.name: rows.factors[column] for column in dataset.get_columns(Role.OUTCOME)}
    values = {
        column.name: [
            None if _is_blank(value, column, dataset) else value for value in factors[column.name].values
        ]
        for column in dataset.get_columns(Role.OUTCOME)
    }
    decisions = {
        name: column_values for name, column_values in values.items() if not _are_dates(column_values)
    }
    for name in values.keys() - decisions.keys():
        _validate_no_sentinel_dates(name, values[name])
    positive_masks = compute_positive_masks(decisions, dataset.pos_label, dataset.normalize_value)
    passed, failed, negative_values = {}, {}, {}
    for name, factor in factors.items():
        is_non_null = np.array([value is not None for value in values[name]])
        is_pass = positive_masks.get(name, is_non_null) & is_non_null
        is_fail = is_non_null & ~is_pass
        passed[name] = is_pass[factor.codes]
        if is_fail.any():
            failed[name] = is_fail[factor.codes]
        if negatives := list_multiple_negatives(values[name], is_fail, dataset.normalize_value):
            negative_values[name] = negatives
    return passed, failed, [], negative_values


def _is_blank(value: Value, column: Column, dataset: Dataset) -> bool:
    key = dataset.normalize_value(value)
    return key is None or key in column.sentinel_values or normalize_response(value) in column.options.unknown


def _parse_furthest_stage(dataset: Dataset, rows: EncodedRows, stages: object) -> _ParsedStages:
    """Parse one column that names the furthest stage that each row attained."""
    if dataset.pos_label is not None:
        raise InputError(
            t"{Parameter('pos_label')} has no effect, since {Parameter('stages')} names the positive "
            t"values. Omit it."
        )
    (column,) = dataset.get_columns(Role.DECISION)
    factor, names = rows.factors[column], [to_scalar(stage) for stage in as_list(stages)]
    attained_counts = _count_attained_stages(dataset, column, factor.values, names)
    row_counts = attained_counts[factor.codes]
    passed = {str(name): row_counts > stage_index for stage_index, name in enumerate(names)}
    initial_values = sorted({str(factor.values[index]) for index in np.flatnonzero(attained_counts == 0)})
    note = (
        f"These values count as not having passed the first stage: {format_values(initial_values, 12)} "
        f"({_count_input_rows(rows, row_counts == 0):,} rows)."
    )
    return passed, {}, [note] if initial_values else [], {}


def _count_attained_stages(
    dataset: Dataset, column: Column, values: list[Value], names: list[Value]
) -> IntArray:
    """Return the number of stages that each of `values` has passed. An ambiguous value is an error."""
    normalize = dataset.normalize_value
    stage_keys = [normalize(name) for name in names]
    _validate_distinct_stages(stage_keys)
    merged_keys = {
        normalize(member): normalize(name)
        for name, members in column.options.merge.items()
        for member in (name, *members)
    }
    keys = [merged_keys.get(key, key) for key in map(normalize, values)]
    declared_keys = {*stage_keys, *merged_keys.values()}
    ambiguous_values = [
        value
        for value, key in zip(values, keys, strict=True)
        if key not in declared_keys and not _is_initial_status(value, names)
    ]
    column_name = get_column_name(column.source) or "y_pred"
    if ambiguous_values:
        ambiguous_values.sort(key=str)
        passed_example = Parameter("merge", {column_name: {names[0]: ambiguous_values[:1]}})
        initial_example = Parameter("merge", {column_name: {"Applied": ambiguous_values[:1]}})
        raise InputError(
            t"{column_name} contains {format_values(ambiguous_values)}, which {Parameter('stages')} does "
            t"not list. Add each as a stage, or assign it to the last stage that those rows attained, as in "
            t"{passed_example}. For rows that attained none, use any other name, as in {initial_example}."
        )
    if stage_keys[-1] not in keys:
        raise InputError(
            t"No row attained the last of {Parameter('stages')}, {names[-1]!r}: {column_name} contains "
            t"{format_values(sorted(values, key=str))}. Correct that stage or omit it."
        )
    return np.array([stage_keys.index(key) + 1 if key in stage_keys else 0 for key in keys])


def _is_initial_status(value: Value, names: list[Value]) -> bool:
    """Return whether `value` evidently precedes the stages in `names`."""
    key, *stage_keys = map(normalize_value, [value, *names])
    stage_numbers = [number for number in stage_keys if isinstance(number, int | float)]
    if isinstance(key, int | float) and len(stage_numbers) == len(names):
        return stage_numbers == sorted(stage_numbers) and key < stage_numbers[0]
    return key in _INITIAL_STATUSES and key not in stage_keys


def _are_dates(values: list[Value]) -> bool:
    texts = (str(value).strip() for value in values if value is not None)
    other_texts = [
        text
        for text in texts
        if not (
            _DATE_PATTERN.fullmatch(text) or (_TEXT_DATE_PATTERN.fullmatch(text) and _is_sentinel_date(text))
        )
    ]
    return not other_texts or are_calendar_days(other_texts)


def _is_sentinel_date(text: str) -> bool:
    if _DATE_PATTERN.fullmatch(text):
        return bool(_SENTINEL_DATE_PATTERN.search(re.split("[ T]", text.strip())[0]))
    date_text = re.split(r"[ T]\d\d?:", text)[0]
    return bool(_SENTINEL_YEAR_PATTERN.search(date_text) or _EPOCH_PATTERN.search(date_text))


def _validate_no_sentinel_dates(name: str, dates: list[Value]) -> None:
    """Raise an error for a date that databases use for "never", since any date counts as a pass."""
    if sentinel_dates := [date for date in dates if date is not None and _is_sentinel_date(str(date))]:
        raise InputError(
            t"{name} contains {format_values(sentinel_dates, 3)}, which seems to stand for no date but "
            t"would count as passing that stage. To read it as blank, set "
            t"{Parameter('unknown', sentinel_dates[:3])}."
        )


def _validate_stage_order(
    name: str, rows: EncodedRows, passed: BoolArray, contradicted: BoolArray, bypassed: BoolArray
) -> None:
    if contradicted.any():
        raise InputError(
            t"{_count_input_rows(rows, contradicted):,} rows fail the stage {name} but pass a later one. "
            t"List {Parameter('stages')} in order, and leave a stage blank for the rows that bypassed it."
        )
    if _count_input_rows(rows, bypassed) > _count_input_rows(rows, passed):
        raise InputError(
            t"More rows bypass the stage {name} than pass it. List {Parameter('stages')} in order, or omit "
            t"that stage."
        )


def _load_funnel_rows(dataset: Dataset) -> EncodedRows:
    """Load an engine's sums or, with person ids, single rows, since each stage counts its own repeats."""
    if not dataset.get_columns(Role.PERSON):
        return dataset.aggregator.aggregate_rows(None)
    rows = dataset.build_row_level_aggregator().aggregate_rows(None)
    without_ids = replace(dataset, columns=tuple(c for c in dataset.columns if c.role is not Role.PERSON))
    if (
        dataset.data is not None
        and (total := without_ids.aggregator.aggregate_rows(None).input_row_count) != rows.input_row_count
    ):
        raise InputError(
            t"A funnel with {Parameter('person')} is loaded into memory, and {total:,} rows are too many "
            t"for a file or a lazy frame. Audit a subset of the rows, or pass an in-memory frame as "
            t"{Parameter('data')}."
        )
    return rows


def _count_input_rows(rows: EncodedRows, mask: BoolArray) -> int:
    return int(np.count_nonzero(mask) if rows.size is None else rows.size[mask].sum())
