"""The arguments of `plan_raises` other than its columns."""

import math
import sys
from dataclasses import dataclass
from typing import get_args

from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.pay.allocation import Strategy
from evenhand.stats.limits import parse_percentage
from evenhand.stats.validation import validate_choice, validate_number


@dataclass(frozen=True)
class RaiseOptions:
    """The validated goal and constraints of a plan."""

    target_gap: float | str | None
    budget: float | None
    max_raise: float | None
    strategy: Strategy
    log: bool

    def __post_init__(self) -> None:
        validate_choice("strategy", self.strategy, get_args(Strategy.__value__))
        validate_choice("log", self.log, [True, False])
        if self.target_gap is None and self.budget is None:
            raise InputError(t"Set {Parameter('target_gap')}, {Parameter('budget')} or both.")
        if self.budget is not None:
            validate_number("budget", self.budget, 0, sys.float_info.max, "a non-negative amount of pay")
        if self.max_raise is not None:
            validate_number("max_raise", self.max_raise, 0, 1, "a fraction of pay from 0 to 1, such as 0.1")
        if self.target_gap is not None:
            fraction = parse_percentage(self.target_gap)
            high, expected = sys.float_info.max, "a non-negative amount, or a percentage such as 2%"
            if self.log or fraction is not None:
                high, expected = math.nextafter(1, 0), "a fraction from 0 to under 1, such as 0.02 for 2%"
            validate_number(
                "target_gap", self.target_gap if fraction is None else fraction, 0, high, expected
            )

    def resolve_target(self, reference_mean: float) -> float | None:
        """Return `target_gap` as a fraction if `log`, and otherwise in the units of the rates of pay."""
        if (fraction := parse_percentage(self.target_gap)) is not None:
            return fraction if self.log else fraction * reference_mean
        return None if self.target_gap is None else float(self.target_gap)

    def to_model_scale(self, gap: float) -> float:
        """Convert a reported gap to a difference in the regression's response."""
        return -math.log1p(-gap) if self.log else gap

    def to_reported_gap(self, difference: float) -> float:
        """Convert a difference in the regression's response to a reported gap."""
        return -math.expm1(-difference) if self.log else float(difference)
