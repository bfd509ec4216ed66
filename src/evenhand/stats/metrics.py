"""The rates that can be measured and limited, each as a numerator over a denominator."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import numpy as np

from evenhand.aggregation.cell_statistics import OutcomeClass
from evenhand.dataset.arrays import FloatArray
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter

# The cells of the confusion matrix, as (decision, outcome).
TRUE_NEGATIVE, FALSE_NEGATIVE, FALSE_POSITIVE, TRUE_POSITIVE = (0, 0), (0, 1), (1, 0), (1, 1)
type ConfusionCells = frozenset[tuple[int, int]]

# The treatment of a missing outcome: impute the value that minimizes or maximizes the rate, omit the row, or
# use a fit's estimate from the score.
type MissingOutcomeAssumption = Literal["lowest", "highest", "omit", "estimate"]

_FAILURE, _EXCLUDED, _SUCCESS = -1, 0, 1


@dataclass(frozen=True)
class Metric:
    """The proportion of the people in `denominator` who are also in `numerator`."""

    name: str
    numerator: ConfusionCells
    denominator: ConfusionCells

    @property
    def needs_outcomes(self) -> bool:
        """Whether the rate depends on true outcomes."""
        return any(
            self._classify_cell(decision, 0) != self._classify_cell(decision, 1) for decision in (0, 1)
        )

    @property
    def has_fixed_denominator(self) -> bool:
        """Whether the denominator is independent of the decisions, unlike that of precision."""
        return all(
            ((0, outcome) in self.denominator) == ((1, outcome) in self.denominator) for outcome in (0, 1)
        )

    def to_complement(self) -> Metric:
        """Return one minus this rate."""
        return replace(self, numerator=self.denominator - self.numerator)

    def get_binomial_indicators(
        self, outcomes: tuple[OutcomeClass, ...], assumption: MissingOutcomeAssumption
    ) -> FloatArray:
        """Return the indicators of a failure and of a success, as decision x outcome class x 2."""
        return _build_binomial_indicators(self, outcomes, assumption)

    def _classify_cell(self, decision: int, outcome: int) -> int:
        cell = decision, outcome
        return _SUCCESS if cell in self.numerator else _FAILURE if cell in self.denominator else _EXCLUDED


@cache
def _build_binomial_indicators(
    metric: Metric, outcomes: tuple[OutcomeClass, ...], assumption: MissingOutcomeAssumption
) -> FloatArray:
    def classify_outcome(decision: int, outcome: OutcomeClass) -> int:
        possible_classes = [metric._classify_cell(decision, value) for value in (0, 1)]
        if outcome.value is not None and (outcome.is_known or assumption == "estimate"):
            return possible_classes[outcome.value]
        if assumption == "highest":
            return max(possible_classes)
        # A failure lowers any rate and a success raises it, so each row's extreme is independent.
        return min(possible_classes) if assumption == "lowest" or not metric.needs_outcomes else _EXCLUDED

    table = np.array([[classify_outcome(decision, outcome) for outcome in outcomes] for decision in (0, 1)])
    return np.stack([table == _FAILURE, table == _SUCCESS], axis=-1).astype(float)


def _make_metric(name: str, numerator: set[tuple[int, int]], denominator: set[tuple[int, int]]) -> Metric:
    return Metric(name, frozenset(numerator), frozenset(denominator))


_POSITIVES, _NEGATIVES = {TRUE_POSITIVE, FALSE_NEGATIVE}, {FALSE_POSITIVE, TRUE_NEGATIVE}
_SELECTED, _ALL_CELLS = {TRUE_POSITIVE, FALSE_POSITIVE}, _POSITIVES | _NEGATIVES

# An audit reports each of these, in this order.
METRICS = {
    metric.name: metric
    for metric in (
        _make_metric("selection_rate", _SELECTED, _ALL_CELLS),
        _make_metric("true_positive_rate", {TRUE_POSITIVE}, _POSITIVES),
        _make_metric("false_positive_rate", {FALSE_POSITIVE}, _NEGATIVES),
        _make_metric("false_negative_rate", {FALSE_NEGATIVE}, _POSITIVES),
        _make_metric("precision", {TRUE_POSITIVE}, _SELECTED),
        _make_metric("accuracy", {TRUE_POSITIVE, TRUE_NEGATIVE}, _ALL_CELLS),
        _make_metric("base_rate", _POSITIVES, _ALL_CELLS),
    )
}
SELECTION_RATE = METRICS["selection_rate"]

# The values of `constraints`, and the metrics that each limits, in audits and in fits.
METRIC_NAMES_BY_CONSTRAINT = {
    "demographic_parity": ("selection_rate",),
    "true_positive_rate_parity": ("true_positive_rate",),
    "equal_opportunity": ("true_positive_rate",),
    "false_positive_rate_parity": ("false_positive_rate",),
    "equalized_odds": ("true_positive_rate", "false_positive_rate"),
    "predictive_parity": ("precision",),
}


def get_constrained_metrics(constraints: str, *, adverse: bool) -> tuple[Metric, ...]:
    """Return the rates that `constraints` limits."""
    name = str(constraints).replace("-", "_")
    if name not in METRIC_NAMES_BY_CONSTRAINT:
        raise InputError(
            t"{Parameter('constraints')} must be one of {format_values(METRIC_NAMES_BY_CONSTRAINT)}; "
            t"got {constraints!r}."
        )
    if adverse and name == "equal_opportunity":
        # If the positive value is adverse, the negatives are those who merit the favorable decision.
        name = "false_positive_rate_parity"
    return tuple(METRICS[metric] for metric in METRIC_NAMES_BY_CONSTRAINT[name])
