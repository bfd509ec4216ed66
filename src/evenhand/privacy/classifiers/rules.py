"""Rules that define classes on the true values: a function, or a file of conditions."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike

import numpy as np

from evenhand.dataset.arrays import IntArray, UserArray, ValueArray
from evenhand.dataset.columns import factorize_column
from evenhand.dataset.scalars import Value
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter
from evenhand.privacy.mechanisms.mechanism import Mechanism, to_value_array, validate_finite
from evenhand.privacy.mechanisms.records import stack_columns
from evenhand.privacy.mechanisms.scheme import Scheme
from evenhand.privacy.reconstruction.counts import validate_domain_size
from evenhand.privacy.settings import Settings, read_settings, validate_setting_keys

type RuleSource = Callable[[ValueArray], UserArray] | str | PathLike[str]

_BOUND_OPERATORS = {"min": operator.ge, "max": operator.le, "above": operator.gt, "below": operator.lt}
_MAX_ENUMERATED_RECORDS = 2_000_000  # enumeration is exact; larger domains are probed by sampling
_BATCH_SIZE = 1 << 16
_DOMAIN_SIZE_HINT = "Use fewer columns in the rule, or group their values into bands."


@dataclass(frozen=True)
class RuleTable:
    """A rule's class index for every combination of its input columns, with one axis per column."""

    columns: list[str]
    classes: ValueArray
    labels: IntArray


def tabulate_rule(
    rule: RuleSource,
    scheme: Scheme,
    rule_columns: Sequence[str] = (),
    sample_records: Mapping[str, IntArray] | None = None,
) -> RuleTable:
    """Evaluate a rule, given as a function or a file path, on every combination of its inputs.

    If the domain is too large to enumerate, `rule_columns` must state the columns that a function reads.
    Random records and `sample_records` (value indices) reveal most omitted columns, which are then added.
    """
    if isinstance(rule, str | PathLike):
        return read_settings(rule, "rules", lambda settings: _parse_rule_table(settings, scheme))
    if not callable(rule):
        raise InputError(
            t"{Parameter('rule')} must be a function from an array of true records to classes, or a file "
            t"path; got {type(rule).__name__}."
        )
    _validate_column_names(rule_columns, scheme)
    evaluator, names = _RuleEvaluator(rule, scheme), list(scheme)
    axes = list(range(len(names)))
    if math.prod(evaluator.domain_sizes) > _MAX_ENUMERATED_RECORDS:
        axes = evaluator.find_input_axes({names.index(name) for name in rule_columns}, sample_records)
        if not rule_columns:
            raise InputError(
                t"The scheme has over {_MAX_ENUMERATED_RECORDS:,} possible records, too many to determine "
                t"which columns the rule reads. List all of them in {Parameter('rule_columns')}; a sample of "
                t"records shows {format_values([names[axis] for axis in axes], len(axes))}."
            )
    labels = evaluator.evaluate_all_records(axes)
    # Drop the columns that never affect the class, but retain at least one axis.
    varying_axes = [
        axis_index for axis_index in range(len(axes)) if (labels != labels.take([0], axis=axis_index)).any()
    ] or [0]
    labels = labels[
        tuple(slice(None) if axis_index in varying_axes else 0 for axis_index in range(len(axes)))
    ]
    try:
        classes = sorted(evaluator.class_codes)  # type: ignore[type-var]
    except TypeError:
        raise InputError(
            t"The classes of {Parameter('rule')} mix strings and numbers: "
            t"{format_values(evaluator.class_codes)}."
        ) from None
    rank = np.argsort([evaluator.class_codes[name] for name in classes])
    return RuleTable(
        [names[axes[axis_index]] for axis_index in varying_axes], to_value_array(tuple(classes)), rank[labels]
    )


class _RuleEvaluator:
    """An adapter of the user's function that takes value indices and returns class codes."""

    def __init__(self, rule: Callable[[ValueArray], UserArray], scheme: Scheme) -> None:
        self._rule, self._scheme = rule, scheme
        self._values = [to_value_array(mechanism.values) for mechanism in scheme.values()]
        self.domain_sizes = [len(values) for values in self._values]
        self.class_codes: dict[Value, int] = {}

    def __call__(self, value_indices: IntArray) -> IntArray:
        records = stack_columns([v.take(p) for v, p in zip(self._values, value_indices, strict=True)])
        try:
            labels = self._rule(records)
        except (TypeError, AttributeError) as error:
            if records.dtype != object:
                raise
            raise InputError(
                t"{Parameter('rule')} failed: {error}. The scheme mixes strings and numbers, so the records "
                t"have dtype object. Convert a column before arithmetic, as in records[:, 1].astype(float)."
            ) from error
        if np.shape(labels) not in ((value_indices.shape[1],), (value_indices.shape[1], 1)):
            raise InputError(
                t"{Parameter('rule')} must return one class per record; got shape {np.shape(labels)} for "
                t"{value_indices.shape[1]:,} records."
            )
        factor = factorize_column(labels, "The rule's classes")
        if (missing_mask := factor.get_missing_mask()) is not None:
            example = _format_record(self._scheme, value_indices[:, missing_mask.argmax()])
            raise InputError(
                t"{Parameter('rule')} returned a missing class for {example}. Assign a class to every record."
            )
        codes = np.array([self.class_codes.setdefault(name, len(self.class_codes)) for name in factor.values])
        return codes[factor.codes]

    def evaluate_all_records(self, axes: list[int]) -> IntArray:
        """Return the class of every combination of `axes`, with other columns at their first value."""
        shape = [self.domain_sizes[axis] for axis in axes]
        validate_domain_size(shape, _DOMAIN_SIZE_HINT)
        labels = np.empty(math.prod(shape), dtype=np.intp)
        for start in range(0, len(labels), _BATCH_SIZE):
            cells = np.arange(start, min(start + _BATCH_SIZE, len(labels)))
            value_indices = np.zeros((len(self.domain_sizes), len(cells)), dtype=np.intp)
            value_indices[axes] = np.unravel_index(cells, shape)
            labels[cells] = self(value_indices)
        return labels.reshape(shape)

    def find_input_axes(
        self, input_axes: set[int], sample_records: Mapping[str, IntArray] | None
    ) -> list[int]:
        """Add axes until resetting all other axes changes the class of no probe record."""
        column_count = len(self.domain_sizes)
        for value_indices in self._generate_probe_records(sample_records):
            classes = self(value_indices)
            while True:
                input_mask = np.isin(np.arange(column_count), list(input_axes))[:, None]
                changed_indices = np.flatnonzero(self(value_indices * input_mask) != classes)
                if not changed_indices.size:
                    break
                # Reset that record's other columns cumulatively. The first that changes its class is an
                # input.
                ablated_records = value_indices[:, changed_indices[:1]] * (
                    input_mask | np.tri(column_count, k=-1, dtype=bool)
                )
                influential_axis = int((self(ablated_records) != classes[changed_indices[0]]).argmax())
                if influential_axis in input_axes:
                    raise InputError(
                        t"{Parameter('rule')} returned two different classes for one record. It must depend "
                        t"on the record only."
                    )
                input_axes.add(influential_axis)
                validate_domain_size([self.domain_sizes[axis] for axis in input_axes], _DOMAIN_SIZE_HINT)
        return sorted(input_axes) or [0]

    def _generate_probe_records(self, sample_records: Mapping[str, IntArray] | None) -> Iterator[IntArray]:
        """Yield batches of random records, some skewed jointly high or low to satisfy long conjunctions."""
        rng, sizes = np.random.default_rng(0), np.array(self.domain_sizes)[:, None]
        for log_scale in (0, 2, 0, 2):
            skew_exponents = np.exp(rng.normal(0, log_scale, _BATCH_SIZE))
            fractions = rng.random((len(sizes), _BATCH_SIZE)) ** skew_exponents
            yield np.minimum(fractions * sizes, sizes - 1).astype(np.intp)
        if sample_records:
            yield np.array([sample_records[name] for name in self._scheme])


def _parse_rule_table(settings: Settings, scheme: Scheme) -> RuleTable:
    validate_setting_keys(settings, ["class"], "of a rules file")
    entries = settings.get("class")
    if not isinstance(entries, list) or not entries or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(
            "The file defines no class. Start each entry with [[class]], and set name and when.",
            parameter="rule",
        )
    conditions = []
    for entry_number, entry in enumerate(entries, 1):
        try:
            conditions.append(_parse_class_conditions(entry, scheme))
        except InputError as error:
            raise error.with_prefix(f"[[class]] number {entry_number}: ") from None
    names = [entry["name"] for entry in entries]
    names = names if len(set(map(type, names))) == 1 else [str(name) for name in names]
    classes, codes = np.unique(names, return_inverse=True)

    columns = [
        name for name in scheme if any(name in class_conditions for class_conditions in conditions)
    ] or list(scheme)[:1]
    shape = [len(scheme[name].values) for name in columns]
    validate_domain_size(shape, _DOMAIN_SIZE_HINT)
    labels, match_counts = np.zeros(shape, dtype=np.intp), np.zeros(shape, dtype=np.int32)
    for code, class_conditions in zip(codes, conditions, strict=True):
        cell_selector = np.ix_(
            *(class_conditions.get(name, np.arange(size)) for name, size in zip(columns, shape, strict=True))
        )
        labels[cell_selector] = code
        match_counts[cell_selector] += 1

    errors, rule_mechanisms = [], {name: scheme[name] for name in columns}
    if (overlapping_cells := np.argwhere(match_counts > 1)).size:
        example = dict(zip(columns, overlapping_cells[0], strict=True))
        matched_classes = [
            name
            for name, class_conditions in zip(names, conditions, strict=True)
            if all(example[column] in allowed_indices for column, allowed_indices in class_conditions.items())
        ]
        errors.append(
            f"{len(overlapping_cells):,} match several entries, "
            f"such as {_format_record(rule_mechanisms, overlapping_cells[0])}, "
            f"which matches {format_values(matched_classes)}"
        )
    if (uncovered_cells := np.argwhere(match_counts == 0)).size:
        errors.append(
            f"{len(uncovered_cells):,} match no entry, "
            f"such as {_format_record(rule_mechanisms, uncovered_cells[0])}"
        )
    if errors:
        raise InputError(
            t"Of the {labels.size:,} combinations of {', '.join(columns)}, {'; and '.join(errors)}. Change "
            t"the conditions so that each record matches exactly one entry.",
            parameter="rule",
        )
    return RuleTable(columns, classes, labels)


def _parse_class_conditions(entry: Settings, scheme: Scheme) -> dict[str, IntArray]:
    validate_setting_keys(entry, ["name", "when"], "of a class")
    conditions = entry.get("when")
    if not isinstance(entry.get("name"), str | int) or not isinstance(conditions, dict):
        raise InputError(
            t"An entry requires a name and conditions, such as name = 'C1' and when = "
            t"{{ age = {{ max = 40 }} }}.",
            parameter="rule",
        )
    _validate_column_names(conditions, scheme)
    return {
        name: _find_matching_value_indices(name, condition, scheme[name])
        for name, condition in conditions.items()
    }


def _validate_column_names(names: Iterable[str], scheme: Scheme) -> None:
    if unknown_columns := [name for name in names if name not in scheme]:
        raise InputError(
            t"The scheme has no column {format_values(unknown_columns)}; its columns are "
            t"{format_values(scheme)}.",
            parameter="rule",
        )


def _find_matching_value_indices(name: str, condition: object, mechanism: Mechanism) -> IntArray:
    """Return the indices of the values that satisfy `condition`: a value, a list or bounds."""
    if isinstance(condition, dict):
        validate_setting_keys(condition, list(_BOUND_OPERATORS), f"in the condition on {name}")
        bounds = [(_BOUND_OPERATORS[key], validate_finite(key, bound)) for key, bound in condition.items()]
        match_mask = [
            isinstance(v, int | float) and all(comparator(v, b) for comparator, b in bounds)
            for v in mechanism.values
        ]
    else:
        requested_values = condition if isinstance(condition, list) else [condition]
        if undeclared_values := [value for value in requested_values if value not in mechanism.values]:
            raise InputError(
                t"Column {name!r} has no value {format_values(undeclared_values)}; its values are "
                t"{format_values(mechanism.values)}.",
                parameter="rule",
            )
        match_mask = [value in requested_values for value in mechanism.values]
    if not any(match_mask):
        raise InputError(
            t"No value of {name!r} satisfies {condition}; its values are {format_values(mechanism.values)}.",
            parameter="rule",
        )
    return np.flatnonzero(match_mask)


def _format_record(mechanisms: Mapping[str, Mechanism], value_indices: IntArray) -> str:
    pairs = zip(mechanisms.items(), value_indices, strict=True)
    return (
        "(" + ", ".join(f"{name} = {mechanism.values[index]!r}" for (name, mechanism), index in pairs) + ")"
    )
