"""Numbers with a unit and a confidence interval, formatted identically in every output."""

import math
from dataclasses import dataclass, replace
from typing import Protocol, Self

_MAX_EXTRA_DIGITS = 3


@dataclass(frozen=True)
class Unit:
    """How to format a number.

    Attributes
    ----------
    digits : int
        The number of decimals, after multiplying by `scale`.
    prefix, suffix : str
        Printed directly before and after the number.
    name : str
        Printed after the number in sentences. A table states it in the column header instead.
    is_signed : bool
        Whether positive numbers get a plus sign.
    boundary : float or None
        A value, such as a limit, onto which no other value may be rounded. Decimals are added as needed.
    minimum : float or None
        Smaller values are printed as "<minimum".
    """

    digits: int = 0
    scale: float = 1
    prefix: str = ""
    suffix: str = ""
    name: str = ""
    is_signed: bool = False
    boundary: float | None = None
    minimum: float | None = None

    @classmethod
    def from_magnitude(cls, magnitude: float, significant_digits: int = 4) -> Self:
        """Create a unit with enough decimals to show `significant_digits` of a typical value."""
        exponent = math.floor(math.log10(abs(magnitude))) if 0 < abs(magnitude) < math.inf else 0
        return cls(digits=max(0, significant_digits - 1 - exponent))

    def with_boundary(self, boundary: float) -> Self:
        """Return this unit with another `boundary`."""
        return replace(self, boundary=boundary)

    def get_digits(self, value: float) -> int:
        """Return the number of decimals with which `value` is printed."""
        # A value that is a whole rounding step from the boundary needs no comparison of rounded values.
        if self.boundary is None or not 1e-12 < abs(value - self.boundary) < 10**-self.digits / self.scale:
            return self.digits
        for digits in range(self.digits, self.digits + _MAX_EXTRA_DIGITS):
            if round(value * self.scale, digits) != round(self.boundary * self.scale, digits):
                return digits
        return self.digits + _MAX_EXTRA_DIGITS

    def format_number(self, value: float) -> str:
        """Format `value` without the unit's `prefix` and `name`."""
        if self.minimum is not None and value < self.minimum:
            return f"<{self.format_number(self.minimum)}"
        sign = "+" if self.is_signed and value else ""
        return f"{value * self.scale:{sign}z,.{self.get_digits(value)}f}{self.suffix}"


COUNT = Unit()
DECIMAL = Unit(digits=3)
PERCENT = Unit(digits=1, scale=100, suffix="%", boundary=0)
POINTS = Unit(digits=1, scale=100, name="percentage points")
RATIO = Unit(digits=3, boundary=0.8)
P_VALUE = Unit(digits=3, boundary=0.05, minimum=0.001)


class IntervalEstimate(Protocol):
    """A point estimate with the bounds of its confidence interval."""

    @property
    def value(self) -> float | None: ...
    @property
    def low(self) -> float | None: ...
    @property
    def high(self) -> float | None: ...


@dataclass(frozen=True)
class Quantity:
    """One number of a document. Findings and charts reuse the instances in its tables.

    In a template string, the format specification selects what is printed: the value by default, `ci` for the
    value with its confidence interval, and `abs` or `abs ci` to print a negative estimate as its magnitude.

    Attributes
    ----------
    value, low, high : float or None
        The estimate and its confidence bounds. None is undefined or unbounded.
    remark : str
        A few words that a table prints beside the value, so that no meaning depends on color.

    Examples
    --------
    >>> f"{Quantity(-0.159, POINTS, -0.17, -0.148):abs ci}"
    '15.9 percentage points (95% CI 14.8 to 17.0)'
    """

    value: float | None
    unit: Unit
    low: float | None = None
    high: float | None = None
    confidence: float = 0.95
    remark: str = ""
    is_suppressed: bool = False

    @classmethod
    def from_estimate(
        cls, estimate: IntervalEstimate, unit: Unit, confidence: float, remark: str = ""
    ) -> Self:
        """Create a quantity from an estimate whose interval has the level `confidence`."""
        return cls(estimate.value, unit, estimate.low, estimate.high, confidence, remark)

    @property
    def has_interval(self) -> bool:
        """Whether there is at least one confidence bound."""
        return self.low is not None or self.high is not None

    @property
    def confidence_label(self) -> str:
        """The confidence level as a percentage."""
        return f"{self.confidence * 100:.6g}%"

    def format_value(self) -> str:
        """Format the point estimate for a table."""
        if self.value is None:
            return "suppressed" if self.is_suppressed else "n/a"
        return self.unit.prefix + self.unit.format_number(self.value)

    def format_interval(self) -> str:
        """Format the confidence interval, or return an empty string if there is none."""
        low = None if self.low is None else self.unit.format_number(self.low)
        high = None if self.high is None else self.unit.format_number(self.high)
        if low and high:
            return f"{low} to {high}"
        return f"{low} or more" if low else f"{high} or less" if high else ""

    def to_magnitude(self) -> Self:
        """Return the quantity without a sign. A negative estimate is negated together with its interval."""
        unit = replace(self.unit, is_signed=False)
        if self.value is None or self.value >= 0:
            return replace(self, unit=unit)
        low, high = (None if end is None else -end for end in (self.high, self.low))
        return replace(self, value=-self.value, unit=unit, low=low, high=high)

    def __format__(self, format_spec: str) -> str:
        options = format_spec.split()
        quantity = self.to_magnitude() if "abs" in options else self
        name = f" {self.unit.name}" if self.unit.name else ""
        interval = f"{self.confidence_label} CI {quantity.format_interval()}"
        if self.value is None:
            return f"not estimable ({interval}{name})" if self.has_interval else quantity.format_value()
        text = quantity.format_value() + name
        return f"{text} ({interval})" if "ci" in options and self.has_interval else text


SUPPRESSED = Quantity(None, COUNT, is_suppressed=True)
