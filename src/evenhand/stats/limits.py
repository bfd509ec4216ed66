"""Limits on the differences between groups. An audit checks them and a fit certifies them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from itertools import combinations
from numbers import Real
from typing import Literal

from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter
from evenhand.stats.grouping import format_intersection_labels
from evenhand.stats.metrics import Metric, get_constrained_metrics
from evenhand.stats.validation import validate_choice

type LimitKind = Literal["gap", "ratio"]
ARGUMENT_BY_LIMIT_KIND: dict[LimitKind, str] = {"gap": "max_gap", "ratio": "min_ratio"}

# A limit is not shown to hold by a comparison of fewer than this fraction of the people.
MIN_COMPARED_FRACTION = 0.5


@dataclass(frozen=True)
class Limit:
    """A gap or a ratio over the groups of one attribute, or over the intersection of several.

    Attributes
    ----------
    name : str
        The attribute's name, or several joined by " x ".
    attribute_indices : tuple of int
        The indices of those attributes.
    kind : {"gap", "ratio"}
        Highest rate minus lowest at most `value`; or lowest over highest, or over the reference group's,
        at least `value`.
    metrics : tuple of Metric
        The rates that it applies to. With `uses_complement`, it applies to one minus each.
    required : bool
        False for intersections that a fit constrains on its development sample, and does not certify.
    """

    name: str
    attribute_indices: tuple[int, ...]
    kind: LimitKind
    value: float
    metrics: tuple[Metric, ...]
    uses_complement: bool = False
    required: bool = True

    @property
    def tolerance(self) -> float:
        """How far the lowest rate may be below the highest, absolutely or as a fraction of it."""
        return self.value if self.kind == "gap" else 1 - self.value

    def is_satisfied_by(self, statistic: float) -> bool:
        """Return whether the gap or ratio `statistic` is inside the limit."""
        return statistic <= self.value if self.kind == "gap" else statistic >= self.value

    def is_exceeded_by(self, low: float | None, high: float | None) -> bool:
        """Return whether the confidence interval from `low` to `high` lies entirely outside the limit."""
        best_bound = low if self.kind == "gap" else high
        return best_bound is not None and not self.is_satisfied_by(best_bound)


@dataclass(frozen=True)
class LimitOptions:
    """The arguments that say what is limited, among which groups, and under which assumptions."""

    max_gap: float | Mapping[str, float] | None = None
    min_ratio: float | Mapping[str, float] | None = None
    constraints: str = "demographic_parity"
    intersections: bool | None = None
    reference: object = None
    exclude_small: bool = False
    missing_outcomes: str = "unknown"
    missing_predictions: str = "unknown"
    missing_groups: str = "unknown"
    accept_proxy_assumptions: bool = False
    adverse: bool = False

    def __post_init__(self) -> None:
        validate_choice("adverse", self.adverse, [True, False])
        validate_choice("exclude_small", self.exclude_small, [True, False])
        validate_choice("intersections", self.intersections, [None, True, False])
        validate_choice("accept_proxy_assumptions", self.accept_proxy_assumptions, [True, False])
        for name in ("missing_outcomes", "missing_predictions", "missing_groups"):
            validate_choice(name, getattr(self, name), ["unknown", "random"])
        _ = self.metrics  # validates `constraints`
        for name in ARGUMENT_BY_LIMIT_KIND.values():
            object.__setattr__(self, name, self._parse_limit_argument(name, getattr(self, name)))

    def _parse_limit_argument(self, name: str, argument: object) -> float | dict[str, float] | None:
        if not isinstance(argument, Mapping):
            return None if argument is None else self._parse_limit_value(name, argument)
        if not argument:
            raise InputError(t"{Parameter(name)} is empty. Specify a number, or a number for each attribute.")
        return {key: self._parse_limit_value(name, value) for key, value in argument.items()}

    def _parse_limit_value(self, name: str, value: object) -> float:
        """Validate one limit, and convert a percentage such as "5%" to a fraction."""
        fraction = parse_percentage(value)
        number = value if fraction is None else fraction
        if isinstance(number, bool) or not isinstance(number, Real) or not 0 <= float(number) <= 1:
            raise InputError(t"{Parameter(name)} must be from 0 to 1; got {value!r}. For 5%, specify 0.05.")
        return float(number)

    @property
    def stated_assumptions(self) -> dict[str, str | bool]:
        """The assumptions that differ from their defaults, by parameter name, for the `assumptions` key."""
        names = ("missing_outcomes", "missing_predictions", "missing_groups")
        assumptions: dict[str, str | bool] = {
            name: "random" for name in names if getattr(self, name) == "random"
        }
        return assumptions | ({"accept_proxy_assumptions": True} if self.accept_proxy_assumptions else {})

    @property
    def metrics(self) -> tuple[Metric, ...]:
        """The rates that the limits apply to."""
        return get_constrained_metrics(self.constraints, adverse=self.adverse)

    @property
    def needs_outcomes(self) -> bool:
        """Whether any of `metrics` depends on true outcomes."""
        return any(metric.needs_outcomes for metric in self.metrics)

    @property
    def has_limit(self) -> bool:
        """Whether a gap or a ratio is limited."""
        return self.max_gap is not None or self.min_ratio is not None

    @property
    def named_attributes(self) -> set[str]:
        """The attributes that a limit or a reference group refers to by name."""
        option_values = (self.max_gap, self.min_ratio, self.reference)
        return {
            name
            for option_value in option_values
            if isinstance(option_value, Mapping)
            for name in option_value
        }

    def build_limits(self, attributes: Sequence[str]) -> list[Limit]:
        """Build the limits of each attribute, then those of the intersections.

        An intersection has the limit that names it, or else the loosest of its attributes' limits. The latter
        is required if `intersections` is True, enforced but not certified if it is None, and absent if it is
        False.
        """
        indices_by_name = enumerate_attribute_combinations(attributes)
        values_by_kind: dict[LimitKind, Mapping[str, float]] = {
            "gap": _resolve_limit_values("max_gap", self.max_gap, attributes, indices_by_name),
            "ratio": _resolve_limit_values("min_ratio", self.min_ratio, attributes, indices_by_name),
        }
        # A ratio compares rates of the favorable decision, which precision is not.
        complements_ratio = bool(self.adverse) and all(
            metric.has_fixed_denominator for metric in self.metrics
        )
        limits = []
        for name, attribute_indices in indices_by_name.items():
            explicit = {kind: values[name] for kind, values in values_by_kind.items() if name in values}
            inherited = (
                self._derive_intersection_limits(
                    [attributes[attribute_index] for attribute_index in attribute_indices], values_by_kind
                )
                if attribute_indices[1:]
                else {}
            )
            for kind in ARGUMENT_BY_LIMIT_KIND:
                if (value := explicit.get(kind, inherited.get(kind))) is not None:
                    uses_complement = complements_ratio and kind == "ratio"
                    required = kind in explicit or bool(self.intersections)
                    limits.append(
                        Limit(
                            name,
                            attribute_indices,
                            kind,
                            float(value),
                            self.metrics,
                            uses_complement,
                            required,
                        )
                    )
        return limits

    def _derive_intersection_limits(
        self, attribute_names: list[str], values_by_kind: Mapping[LimitKind, Mapping[str, float]]
    ) -> dict[LimitKind, float]:
        if self.intersections is not None and not self.intersections:
            return {}
        attribute_limits = {
            kind: [values[name] for name in attribute_names if name in values]
            for kind, values in values_by_kind.items()
        }
        loosest = {
            kind: max(values) if kind == "gap" else min(values)
            for kind, values in attribute_limits.items()
            if values
        }
        if self.intersections:
            return loosest
        # These limits were not requested, so one attribute's kind of limit is not imposed on the other.
        common_kinds = [
            kind for kind in loosest if len(attribute_limits[kind]) == len(attribute_names)
        ] or list(loosest)[:1]
        return {kind: loosest[kind] for kind in common_kinds}


def enumerate_attribute_combinations(attributes: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """Return by name the indices of each attribute, of each pair, and of all together."""
    sizes = sorted({1, 2, len(attributes)})
    index_combinations = [indices for size in sizes for indices in combinations(range(len(attributes)), size)]
    names = format_intersection_labels(
        [tuple(attributes[attribute_index] for attribute_index in indices) for indices in index_combinations]
    )
    return dict(zip(names, index_combinations, strict=True))


def _resolve_limit_values(
    parameter: str,
    limit_values: float | Mapping[str, float] | None,
    attributes: Sequence[str],
    valid_names: Collection[str],
) -> Mapping[str, float]:
    if not isinstance(limit_values, Mapping):
        return {} if limit_values is None else dict.fromkeys(attributes, limit_values)
    if unexpected_names := [name for name in limit_values if name not in valid_names]:
        raise InputError(
            t"A limit refers to {format_values(unexpected_names)}, "
            t"but the attributes are {format_values(valid_names)}.",
            parameter=parameter,
        )
    return limit_values


def parse_percentage(value: object) -> float | None:
    """Return the fraction for a string such as "5%", and None for any other value."""
    if not isinstance(value, str) or not value.rstrip().endswith("%"):
        return None
    try:
        return float(Decimal(value.rstrip().removesuffix("%").replace(",", ".")) / 100)
    except InvalidOperation:
        return None
