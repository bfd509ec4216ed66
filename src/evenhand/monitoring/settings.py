"""The settings that a monitor stores between runs: its limits, and how it reads rows."""

from collections.abc import Mapping, Sequence
from typing import Self

import msgspec
from msgspec.structs import asdict, fields, replace

from evenhand.auditing.options import AuditOptions
from evenhand.dataset.group_encoding import validate_bands, validate_merge
from evenhand.dataset.scalars import Value, as_list, to_scalar
from evenhand.dataset.score_grid import validate_threshold
from evenhand.errors import InputError, format_values
from evenhand.io.date_parsing import DATE_ORDERS, FREQUENCIES, DateOrder, Frequency
from evenhand.messages import Parameter
from evenhand.options import build_options
from evenhand.stats.limits import LimitOptions
from evenhand.stats.validation import validate_choice
lazy from evenhand.io.row_filters import remove_redundant_conditions

# These describe how one file is written, so a later run may override them.
_OVERRIDABLE_FIELDS = ("date_order", "missing_values", "keep_values")
# These change no count and no alarm, so a later run may set them.
_ASSUMPTION_FIELDS = ("missing_predictions", "missing_groups", "accept_proxy_assumptions")
_DERIVED_FIELDS = ("by_person", "negative_labels", "filtered_by")


class MonitorSettings(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The arguments of `monitor` with the same names, in a form that JSON can represent.

    Attributes
    ----------
    by_person : bool
        Whether any run had ids.
    negative_labels : dict or None
        The decisions and the outcomes that have counted as negative beside a `pos_label`.
    filtered_by : list of str or None
        The conditions that select the rows. None in a state of release 0.2.0, which did not record them.
    """

    max_gap: float | dict[str, float] | None = None
    min_ratio: float | dict[str, float] | None = None
    constraints: str = "demographic_parity"
    intersections: bool = False
    reference: list[Value] | dict[str, Value] | None = None
    exclude_small: bool = False
    missing_outcomes: str = "unknown"
    missing_predictions: str = "unknown"
    missing_groups: str = "unknown"
    accept_proxy_assumptions: bool = False
    adverse: bool = False
    confidence: float = 0.95
    every: Frequency | None = None
    date_order: DateOrder | None = None
    threshold: float | None = None
    pos_label: list[Value] | None = None
    unknown: list[Value] | None = None
    keep_groups: list[Value] | None = None
    bands: dict[str, list[float]] | None = None
    merge: dict[str, list[tuple[Value, list[Value]]]] | None = None
    indicators: dict[str, list[str]] | None = None
    missing_values: list[float] | dict[str, float | list[float]] | None = None
    keep_values: list[float] | dict[str, float | list[float]] | None = None
    by_person: bool = False
    negative_labels: dict[str, list[Value]] | None = msgspec.field(default=None, name="negatives")
    filtered_by: list[str] | None = None

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, object]) -> Self:
        """Create settings from those of a caller's `arguments` that are stored, in any accepted form."""
        for name, choices in (("every", FREQUENCIES), ("date_order", DATE_ORDERS)):
            validate_choice(name, arguments.get(name), [None, *choices])
        user_bands, user_merges, _ = (
            _validate_mapping(name, arguments.get(name)) for name in ("bands", "merge", "indicators")
        )
        values = {
            name: _to_builtin(value)
            for name in cls.__struct_fields__
            if name not in ("bands", "merge", *_DERIVED_FIELDS) and (value := arguments.get(name)) is not None
        }
        for name in ("reference", "pos_label", "unknown", "keep_groups", "missing_values", "keep_values"):
            if name in values and not isinstance(values[name], dict):
                values[name] = as_list(values[name]) or None
        for name in ("missing_values", "keep_values"):
            values[name] = values.get(name) or None
        limits = build_options(LimitOptions, {name: values.get(name) for name in ("max_gap", "min_ratio")})
        values |= {"max_gap": limits.max_gap, "min_ratio": limits.min_ratio}  # "5%" becomes 0.05
        if "threshold" in values:
            values["threshold"] = validate_threshold(values["threshold"])
        if "constraints" in values:
            values["constraints"] = str(values["constraints"]).replace("-", "_")
        merges = {
            name: [(group, list(sources)) for group, sources in validate_merge(name, group_merges).items()]
            for name, group_merges in user_merges.items()
        }
        bands = {name: list(validate_bands(name, edges)) for name, edges in user_bands.items()}
        return replace(cls(bands=bands or None, merge=merges or None), **values)

    def merge_settings(self, other: Self) -> Self:
        """Add the non-default settings of `other`. Only overridable ones and assumptions may differ."""
        updates: dict[str, object] = {}
        for field in fields(self):
            current_value, new_value = getattr(self, field.name), getattr(other, field.name)
            if new_value in (field.default, current_value):
                continue
            if field.name not in (*_OVERRIDABLE_FIELDS, *_ASSUMPTION_FIELDS):
                raise InputError(
                    t"The monitor sets {Parameter(field.name)} to {current_value!r}, but this run has "
                    t"{new_value!r}. Omit it, or start a new monitor."
                )
            updates[field.name] = new_value
        return replace(self, **updates)

    def validate_filter(self, conditions: Sequence[str], parameter: str) -> None:
        """Check that `conditions`, the value of `parameter`, select the same rows as in earlier runs."""
        if self.filtered_by is None or _normalize_filter(conditions) == _normalize_filter(self.filtered_by):
            return
        raise InputError(
            t"The monitor's rows are filtered by {format_values(self.filtered_by) or 'no condition'}, but "
            t"this run's by {format_values(conditions) or 'no condition'}. Use the same "
            t"{Parameter(parameter)} in every run, or start a new monitor for these rows."
        )

    def to_audit_options(self) -> AuditOptions:
        """Return the limits and the assumptions, validated as in an audit."""
        if self.max_gap is None and self.min_ratio is None:
            raise InputError(
                t"There is no limit to monitor. Set {Parameter('max_gap')}, {Parameter('min_ratio')} or "
                t"{Parameter('policy')}, or continue a saved monitor."
            )
        return build_options(AuditOptions, asdict(self))

    def get_dataset_arguments(self) -> dict[str, object]:
        """Return the settings with `merge` in the form that `DatasetOptions` takes."""
        return asdict(self) | {"merge": {name: dict(pairs) for name, pairs in (self.merge or {}).items()}}


def _validate_mapping(parameter: str, argument: object) -> Mapping[str, object]:
    if not isinstance(argument, Mapping | None):
        raise InputError(t"{Parameter(parameter)} must be a dict by attribute; got {argument!r}.")
    return argument or {}


def _normalize_filter(conditions: Sequence[str]) -> set[str]:
    return {"".join(condition.casefold().split()) for condition in remove_redundant_conditions(conditions)}


def _to_builtin(argument: object) -> object:
    if isinstance(argument, Mapping):
        return {str(name): _to_builtin(value) for name, value in argument.items()}
    values = as_list(argument)
    is_scalar = len(values) == 1 and values[0] is argument
    return to_scalar(argument) if is_scalar or argument is None else [to_scalar(value) for value in values]
