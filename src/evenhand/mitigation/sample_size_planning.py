"""Required sample sizes, from the certificate's bounds at the expected counts."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from evenhand.aggregation.cell_statistics import UNKNOWN
from evenhand.dataset.arrays import FloatArray
from evenhand.dataset.attribute import Attribute
from evenhand.dataset.group_encoding import GroupOptions
from evenhand.mitigation.confidence_margins import ErrorBudget, PolicyRates
from evenhand.mitigation.constraint_specs import CellCounts, build_constraint_specs
from evenhand.mitigation.options import MitigationOptions
from evenhand.mitigation.scorecard.sampling import compute_training_fraction
from evenhand.privacy.mechanisms.mechanism import Mechanism, RandomizedResponse
from evenhand.privacy.mechanisms.subsets import SubsetResponse
from evenhand.stats.grouping import Strata
from evenhand.stats.membership.base import Membership
from evenhand.stats.membership.randomized import RandomizedMembership

MAX_PLANNED_ROWS = 1e12
# The largest ratio of the bound to the limit at which nine fits in ten certify: see experiments/planning.py.
_MAX_MARGIN_RATIO = 0.9


@dataclass(frozen=True)
class PlanningGoal:
    """A margin of error of `target` for a gap, or with `requires_certificate` a limit of `target`."""

    group_proportions: FloatArray
    rates: FloatArray
    target: float
    requires_certificate: bool
    is_blind: bool
    confidence: float

    def make_sample_size_predicate(self, mechanism: Mechanism | None) -> Callable[[float], bool]:
        """Return a test of whether a number of rows meets the goal."""
        # There is one cell for each group, or for each possible report.
        transition_matrix = mechanism.table if mechanism else np.eye(len(self.group_proportions))
        cell_proportions, selected_proportions = (
            (proportions @ transition_matrix)[:, None]
            for proportions in (self.group_proportions, self.group_proportions * self.rates)
        )
        cells = np.arange(transition_matrix.shape[1])
        values = tuple(mechanism.reports.tolist() if mechanism else cells.tolist())
        attribute = Attribute("group", values, ((),) * len(values))
        membership = Membership.from_observed(attribute, cells)
        if mechanism:
            membership = RandomizedMembership.from_mechanism(
                attribute, cells, MAX_PLANNED_ROWS * cell_proportions[:, 0], mechanism, GroupOptions()
            )
        options, strata = MitigationOptions(max_gap=self.target), Strata.from_controls((), cells[:, None])
        (limit,) = options.build_limits(["group"])

        def is_sufficient(row_count: float) -> bool:
            certification_fraction = (
                1 - compute_training_fraction(row_count)
                if self.requires_certificate and (self.is_blind or mechanism)
                else 1
            )
            weight = certification_fraction * row_count * cell_proportions
            selected_weight = certification_fraction * row_count * selected_proportions
            counts = CellCounts((UNKNOWN,), row_count * cell_proportions[:, 0], weight, weight)
            (spec,) = build_constraint_specs(
                counts, [membership], strata, limit, {}, options, cell_proportions[:, 0] > 0
            )
            if spec.omitted_groups:
                return False
            rates = PolicyRates.from_selection(
                spec, counts, selected_weight, selected_weight, ErrorBudget(self.confidence)
            )
            group_mask = ~spec.excluded
            if not rates.has_min_sample_size(group_mask):
                return False
            if self.requires_certificate:
                return rates.compute_bound(group_mask) <= _MAX_MARGIN_RATIO * self.target
            return bool(
                rates.compute_pairwise_error(np.add(*rates.compute_half_widths(group_mask)) / 2).max()
                <= self.target
            )

        return is_sufficient


def build_candidate_mechanisms(epsilon: float, shape: list[int]) -> dict[str, Mechanism]:
    """Build the mechanisms with this `epsilon` for attributes with `shape` groups, simplest first."""
    cells = range(math.prod(shape))
    mechanisms: dict[str, Mechanism] = {
        "randomized_response": RandomizedResponse(cells, epsilon),
        "subset_response": SubsetResponse(cells, epsilon),
    }
    if len(shape) > 1:
        # Independent reports have the Kronecker product of their tables.
        tables = [RandomizedResponse(range(group_count), epsilon / len(shape)).table for group_count in shape]
        table = reduce(lambda first, second: np.kron(first, second).astype(float), tables)
        mechanisms["apart"] = Mechanism(tuple(cells), np.array(cells), table, {}, epsilon=epsilon)
    return mechanisms


def find_min_sufficient(is_sufficient: Callable[[float], bool], low: float, high: float) -> float | None:
    """Bisect for the smallest sufficient value from `low` to `high`, to a relative error of 1e-4."""
    if not is_sufficient(high):
        return None
    while high > low * 1.0001:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if is_sufficient(middle) else (middle, high)
    return high
