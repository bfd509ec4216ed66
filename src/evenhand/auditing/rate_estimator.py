"""Each group's rates, from a tally of decisions and a grouping of its cells."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from evenhand.aggregation.cell_statistics import UNKNOWN
from evenhand.aggregation.tallies import Tally
from evenhand.dataset.arrays import BoolArray, FloatArray
from evenhand.stats.bounds import RateBounds, compute_manski_bounds
from evenhand.stats.grouping import Grouping, Strata
from evenhand.stats.metrics import Metric


class RateEstimator(ABC):
    """The rates of one grouping. Each subclass implements one kind of membership.

    Parameters named `indicators` are results of `Metric.get_binomial_indicators`.

    Attributes
    ----------
    sums : CellStatistics
        The sums of the grouping's cells, as cells x decision x outcome class.
    row_counts, sample_sizes, weight : float array
        Each group's rows, people and survey weight.
    missing_outcome_counts : float array
        The number of each group's people who have no outcome.
    """

    row_counts: FloatArray
    sample_sizes: FloatArray
    weight: FloatArray
    missing_outcome_counts: FloatArray

    def __init__(self, tally: Tally, grouping: Grouping, *, missing_at_random: bool) -> None:
        self.grouping, self.outcomes = grouping, tally.outcomes
        self.sums = tally.sums.select(grouping.cells)
        self._should_bound_missing = UNKNOWN in tally.outcomes and not missing_at_random

    def estimate_rates(self, metric: Metric) -> RateBounds:
        """Estimate `metric` in each group."""
        return self._bound_missing_outcomes(metric, self._compute_rates)

    def estimate_standardized_rates(
        self, metric: Metric, strata: Strata, is_undersized: BoolArray
    ) -> tuple[RateBounds, float]:
        """Return the directly standardized rates, and the fraction of the people in the common strata."""
        compared_proportions = []

        def compute_rates(indicators: FloatArray) -> RateBounds:
            standardized_rates, proportion = self._compute_standardized_rates(
                indicators, strata, is_undersized
            )
            compared_proportions.append(proportion)
            return standardized_rates

        return self._bound_missing_outcomes(metric, compute_rates), max(compared_proportions)

    def count_denominators(self, metric: Metric) -> FloatArray:
        """Count each group's people who are known to be in the denominator of `metric`."""
        counts = compute_binomial_counts(
            self.sums.sample_size, metric.get_binomial_indicators(self.outcomes, "omit")
        )
        return np.maximum(self.grouping.sum_by_group(counts.sum(axis=1)), 0)

    def _bound_missing_outcomes(
        self, metric: Metric, compute_rates: Callable[[FloatArray], RateBounds]
    ) -> RateBounds:
        complete_case_rates = compute_rates(metric.get_binomial_indicators(self.outcomes, "omit"))
        if not (self._should_bound_missing and metric.needs_outcomes):
            return complete_case_rates
        lower_indicators = metric.get_binomial_indicators(self.outcomes, "lowest")
        upper_indicators = metric.get_binomial_indicators(self.outcomes, "highest")
        return compute_manski_bounds(
            complete_case_rates, compute_rates(lower_indicators), compute_rates(upper_indicators)
        )

    def _sum_missing_outcomes(self, group_sums: FloatArray) -> FloatArray:
        """Sum the unknown outcome class of `group_sums` (groups x decision x outcome class)."""
        is_unknown = np.array([outcome == UNKNOWN for outcome in self.outcomes], dtype=float)
        return np.asarray(group_sums.sum(axis=1) @ is_unknown)

    @abstractmethod
    def estimate_rest_rates(self) -> tuple[RateBounds, list[FloatArray | float]]:
        """Return the selection rate of all other groups, and by variant its correlation with the group's."""

    @abstractmethod
    def _compute_rates(self, indicators: FloatArray) -> RateBounds: ...

    @abstractmethod
    def _compute_standardized_rates(
        self, indicators: FloatArray, strata: Strata, is_undersized: BoolArray
    ) -> tuple[RateBounds, float]: ...


def compute_binomial_counts(sums: FloatArray, indicators: FloatArray) -> FloatArray:
    """Convert `sums` (n x decision x outcome class) to failures and successes (n x 2)."""
    return sums.reshape(len(sums), -1) @ indicators.reshape(-1, 2)
