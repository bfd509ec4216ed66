"""The arguments of `audit` other than its columns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from evenhand.auditing.results import AuditKind
from evenhand.dataset.scalars import to_scalar
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.privacy.mechanisms.mechanism import Mechanism
from evenhand.stats.bounds import RateBounds
from evenhand.stats.limits import LimitOptions, parse_percentage
from evenhand.stats.metrics import Metric
from evenhand.stats.validation import validate_choice, validate_number

# The values of `constraints` that limit a regression model's errors.
ERROR_NAMES = ("mean_error", "mean_absolute_error")


@dataclass(frozen=True)
class AuditOptions(LimitOptions):
    """The validated options of every kind of audit.

    Attributes
    ----------
    has_relative_gap : bool
        Whether `max_gap` was given in percent for amounts, and is a fraction of the reference group's mean.
    """

    confidence: float = 0.95
    standard: str | None = None
    kind: AuditKind = "decision"
    log: bool = False
    functional_form: Literal["flexible", "linear"] = "flexible"
    threshold: float | Literal["median"] | None = None
    scheme: Mapping[str, Mechanism] | None = None
    indicators: Mapping[str, Sequence[str]] | None = None
    random_state: int = 0
    has_relative_gap: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        validate_choice("kind", self.kind, ["decision", "amount", "score", "class"])
        validate_choice("log", self.log, [True, False])
        validate_choice("functional_form", self.functional_form, ["flexible", "linear"])
        validate_choice("standard", self.standard, [None, "ll144"])
        validate_number("confidence", self.confidence, 0.5, 0.999999, "from 0.5 to 0.999999, such as 0.95")
        validate_number("random_state", self.random_state, 0, 2**63, "a non-negative integer")
        self._validate_kind_options()
        object.__setattr__(self, "has_relative_gap", self._has_amount_units and self._is_gap_in_percent())
        if self.has_relative_gap and self.limited_error:
            raise InputError(
                t"{Parameter('max_gap')} for {self.limited_error} must be in the units of the amount; got "
                t"{self.max_gap!r}. Specify a number without a percent sign."
            )
        super().__post_init__()
        if not self.has_limit and (self.intersections or self.needs_outcomes):
            raise InputError(
                t"{Parameter('intersections' if self.intersections else 'constraints')} requires a limit. "
                t"Add {Parameter('max_gap')} or {Parameter('min_ratio')}."
            )
        if self.standard and self.reference is not None:
            raise InputError(
                t"Local Law 144 compares each category with the highest. Omit {Parameter('reference')}."
            )

    @property
    def tail(self) -> float:
        """The probability with which each end of a confidence interval may fail."""
        return (1 - self.confidence) / 2

    @property
    def are_outcomes_missing_at_random(self) -> bool:
        """Whether the user states that the rows with outcomes are a random sample."""
        return self.missing_outcomes == "random"

    @property
    def limited_error(self) -> str | None:
        """The one of `ERROR_NAMES` that `constraints` names, if any."""
        name = str(self.constraints).replace("-", "_")
        return name if name in ERROR_NAMES else None

    @property
    def metrics(self) -> tuple[Metric, ...]:
        """The rates that the limits apply to. A limit on a regression model's errors has none."""
        return () if self.limited_error else super().metrics

    @property
    def needs_outcomes(self) -> bool:
        """Whether the limited statistics depend on true outcomes."""
        return self.limited_error is not None or super().needs_outcomes

    def to_favorable_rates(self, rates: RateBounds) -> RateBounds:
        """Convert selection rates to the rates of the favorable decision."""
        return rates.to_complement() if self.adverse else rates

    @property
    def _has_amount_units(self) -> bool:
        return self.kind == "amount" and (not self.log or self.limited_error is not None)

    def _validate_kind_options(self) -> None:
        kind = Parameter("kind", self.kind)
        if self.log and self.kind != "amount":
            raise InputError(t"{Parameter('log')} applies to amounts. Set {Parameter('kind', 'amount')}.")
        if self.limited_error and self.kind != "amount":
            raise InputError(
                t"{Parameter('constraints', self.limited_error)} applies only to an audit of amounts, with "
                t"{Parameter('kind', 'amount')}. For decisions, limit a rate such as equalized_odds."
            )
        if self.kind == "decision":
            return
        if self.min_ratio is not None:
            raise InputError(
                t"{Parameter('min_ratio')} applies to rates of decisions, not to {kind}. Use "
                t"{Parameter('max_gap')}; with {Parameter('log')}, a gap of 0.2 in amounts is a ratio of 0.8."
            )
        if self.kind == "amount":
            constraints = str(self.constraints).replace("-", "_")
            validate_choice("constraints", constraints, ["demographic_parity", *ERROR_NAMES])
        is_set_by_name = {
            "constraints": self.kind != "amount"
            and str(self.constraints).replace("-", "_") != "demographic_parity",
            "adverse": self.adverse,
            "threshold": self.threshold is not None,
            "standard": self.standard and self.kind != "class",
        }
        if names := [name for name, is_set in is_set_by_name.items() if is_set]:
            raise InputError(t"{Parameter(names[0])} applies to decisions, not to {kind}. Omit one of them.")

    def _is_gap_in_percent(self) -> bool:
        values = self.max_gap.values() if isinstance(self.max_gap, Mapping) else [self.max_gap]
        is_percentage = {parse_percentage(value) is not None for value in values}
        if len(is_percentage) > 1:
            raise InputError(
                t"{Parameter('max_gap')} mixes percentages and amounts: {self.max_gap!r}. Use one of the two."
            )
        return any(is_percentage)

    def _parse_limit_value(self, name: str, value: object) -> float:
        if not self._has_amount_units or self.has_relative_gap:
            return super()._parse_limit_value(name, value)
        number = to_scalar(value)
        if isinstance(number, bool) or not isinstance(number, int | float) or not 0 <= number < math.inf:
            raise InputError(
                t"{Parameter(name)} must be a non-negative amount, or a percentage such as 5%; got {value!r}."
            )
        return float(number)
