"""The options of a scan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral

from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.stats.metrics import METRICS, Metric
from evenhand.stats.validation import validate_choice, validate_number
from evenhand.subgroups.search import MAX_CONDITIONS

MAX_SUBGROUPS = 20
_ACCURACY = METRICS["accuracy"]
ERROR_RATE = Metric("error_rate", _ACCURACY.denominator - _ACCURACY.numerator, _ACCURACY.denominator)
SCANNED_METRICS = {"error_rate": ERROR_RATE} | {
    name: METRICS[name] for name in ("false_positive_rate", "false_negative_rate", "selection_rate")
}


@dataclass(frozen=True, kw_only=True)
class ScanOptions:
    """The arguments of `scan_subgroups` that are not about columns, which it documents."""

    metric: str | None
    threshold: float | None
    max_conditions: int
    max_subgroups: int
    confidence: float
    reference: object
    indicators: Mapping[str, Sequence[str]] | None
    adverse: bool
    missing_outcomes: str
    min_cell: int

    def __post_init__(self) -> None:
        validate_choice("missing_outcomes", self.missing_outcomes, ["unknown", "random"])
        validate_choice("adverse", self.adverse, [False, True])
        validate_number(
            "confidence", self.confidence, 0.5, 1 - 1e-9, "at least 0.5 and below 1, such as 0.95"
        )
        for name, limit in (("max_conditions", MAX_CONDITIONS), ("max_subgroups", MAX_SUBGROUPS)):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= limit:
                raise InputError(t"{Parameter(name)} must be an integer from 1 to {limit}; got {value!r}.")

    @property
    def tail(self) -> float:
        """The probability with which one end of an interval may fail."""
        return (1 - self.confidence) / 2

    def resolve_metric(self, *, has_outcomes: bool) -> Metric:
        """Return the requested rate. The default is the error rate, or else the selection rate."""
        default_name = "error_rate" if has_outcomes else "selection_rate"
        name = default_name if self.metric is None else str(self.metric).replace("-", "_")
        validate_choice("metric", name, list(SCANNED_METRICS))
        metric = SCANNED_METRICS[name]
        if metric.needs_outcomes and not has_outcomes:
            raise InputError(
                t"{Parameter('metric', self.metric)} needs the true outcomes. Set {Parameter('y_true')}."
            )
        return metric
