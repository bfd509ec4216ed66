"""The validated options of a fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Literal

from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter
from evenhand.privacy.mechanisms.mechanism import Mechanism
from evenhand.stats.limits import Limit, LimitOptions
from evenhand.stats.validation import validate_choice, validate_number

DEFAULT_MAX_GAP = 0.05

type MonotoneDirections = Mapping[str, Literal["increasing", "decreasing"] | None]


@dataclass(frozen=True)
class MitigationOptions(LimitOptions):
    """The arguments of `fit_policy` other than columns. Each `MethodSpec` lists those that it supports."""

    confidence: float | None = 0.95
    objective: str = "accuracy"
    false_positive_cost: float = 1.0
    false_negative_cost: float = 1.0
    max_selection_rate: float | None = None

    selection_rate: float | Literal["today"] | None = None
    threshold: float | None = None
    level_up: bool = False
    lottery: bool = False
    deprived: object = None
    theta: float | None = None
    weights: object = None
    members: Sequence[str] | None = None
    classes: Sequence[object] | None = None
    monotone: MonotoneDirections | None = None
    scheme: Mapping[str, Mechanism] | None = None
    indicators: Mapping[str, Sequence[str]] | None = None
    id_column: str = "id"
    curve: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_choice("objective", self.objective, ["accuracy", "balanced_accuracy"])
        validate_choice("level_up", self.level_up, [True, False])
        validate_choice("lottery", self.lottery, [True, False])
        validate_monotone(self.monotone)
        if self.confidence is not None:
            expected = "from 0.5 to under 1, such as 0.95, or None"
            validate_number("confidence", self.confidence, 0.5, 1 - 1e-9, expected)
        for name in ("false_positive_cost", "false_negative_cost"):
            validate_number(name, getattr(self, name), 1e-100, 1e100, "a number above 0")
        if self.max_selection_rate is not None:
            validate_number(
                "max_selection_rate", self.max_selection_rate, 1e-100, 1, "a fraction above 0 and at most 1"
            )
        if self.selection_rate is not None and self.selection_rate != "today":
            expected = "a fraction between 0 and 1, or 'today'"
            validate_number("selection_rate", self.selection_rate, 1e-100, 1 - 1e-12, expected)
        if self.reference is not None and self.min_ratio is None:
            raise InputError(
                t"{Parameter('reference')} applies only to a ratio. Specify {Parameter('min_ratio')}, or "
                t"omit {Parameter('reference')}."
            )
        if self.selection_rate is not None and self.max_selection_rate is not None:
            raise InputError(
                t"Specify either {Parameter('selection_rate')} to fix the rate, or "
                t"{Parameter('max_selection_rate')} to cap it, but not both."
            )

    def list_provided_names(self) -> list[str]:
        """Return the names of the options whose values differ from their defaults."""
        return [
            field.name
            for field in fields(self)
            if (value := getattr(self, field.name)) is not field.default
            and (field.default is None or value != field.default)
            # Demographic parity has several spellings.
            and (field.name != "constraints" or self.metrics != MitigationOptions().metrics)
        ]

    @property
    def assumes_missing_at_random(self) -> bool:
        """Whether a limit relies on the assumption that the rows with outcomes are a random sample."""
        return self.missing_outcomes == "random" and self.needs_outcomes

    def build_limits(self, attributes: Sequence[str]) -> list[Limit]:
        """Build the limits as an audit does, but with a default gap, and require one for every attribute."""
        options = self if self.has_limit else replace(self, max_gap=DEFAULT_MAX_GAP)
        limits = LimitOptions.build_limits(options, attributes)
        constrained_indices = {
            attribute_index
            for limit in limits
            if limit.required
            for attribute_index in limit.attribute_indices
        }
        if unconstrained_attributes := [
            name
            for attribute_index, name in enumerate(attributes)
            if attribute_index not in constrained_indices
        ]:
            raise InputError(
                t"{format_values(unconstrained_attributes)} has no limit. Add it to {Parameter('max_gap')} "
                t"or {Parameter('min_ratio')}, or remove it from {Parameter('sensitive_features')}."
            )
        return limits


def validate_monotone(monotone: object) -> None:
    """Check that `monotone` is None, or maps each feature to a direction or to None."""
    if monotone is None:
        return
    if not isinstance(monotone, Mapping):
        raise InputError(
            t"{Parameter('monotone')} must be a dict by feature, as in { ({'income': 'increasing'})!r}; got "
            t"{monotone!r}."
        )
    for name, direction in monotone.items():
        if direction is not None and str(direction) not in ("increasing", "decreasing"):
            raise InputError(
                t"{Parameter('monotone')} must be 'increasing', 'decreasing' or None for {name}; got "
                t"{direction!r}."
            )
