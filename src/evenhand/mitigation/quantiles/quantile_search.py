"""The smallest change of the scores under given constraints, and the gaps that it leaves."""

from dataclasses import replace
from functools import cache, cached_property, lru_cache

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray
from evenhand.mitigation.confidence_margins import ErrorBudget, PolicyRates
from evenhand.mitigation.constraint_specs import RateConstraintSpec
from evenhand.mitigation.options import MitigationOptions
from evenhand.mitigation.policy_search import Solution
from evenhand.mitigation.quantiles.transport import (
    EmpiricalDistribution,
    choose_segment_count,
    fit_quantile_map,
    transport_into_band,
)
from evenhand.mitigation.quantiles.uniform_bounds import AllThresholdRates, compute_min_effective_size
from evenhand.mitigation.rate_constraint import RateConstraint
from evenhand.mitigation.selection_sums import BAND_COUNT, SelectionSums, assign_quantile_bands
from evenhand.mitigation.values.fitting_rows import FittingRows
from evenhand.mitigation.values.value_search import (
    ValueFit,
    ValueSearch,
    ValueSolution,
    compute_window_half_widths,
)
from evenhand.policy.rules.quantiles import QuantileRule, ScoreMap
from evenhand.stats.bias_bounds import BiasBounds


class QuantileSearch(ValueSearch):
    """The search over quantile maps. Its objective is the mean squared change of the scores.

    A group is a mixture of cells, so its distribution is inside a band if each of its cells' is. Every cell
    therefore gets the narrowest window of the groups that contain it.
    """

    measure_names = ("any_cutoff",)

    def __init__(self, rows: FittingRows, options: MitigationOptions) -> None:
        self._scores = scores = rows.scores[:, 0]
        super().__init__(rows, options, scores)
        self._get_group_rows = lru_cache(len(self.problem.constraint_specs))(self._sort_group_rows)
        self._get_median_rates = cache(self._compute_median_rates)
        self._segment_count = choose_segment_count(min(limit.value for limit in self.problem.limits))
        # Probabilities must stay in [0, 1] and prices positive, also outside the range of the fitting scores.
        self._fixed_points = [] if scores.min() < 0 else [0.0, 1.0] if scores.max() <= 1 else [0.0]
        order = np.argsort(scores)
        self._sorted_indices = order[rows.weight[order] > 0]
        self._sorted_cells = rows.cell[self._sorted_indices]
        self._rows_by_cell = [
            self._sorted_indices[self._sorted_cells == cell] for cell in range(rows.cell_count)
        ]
        self._pool_distributions = {
            pool: self._build_distribution(self.cell_pool == pool, scores)
            for pool in np.unique(self.cell_pool[self.fitted_cells]).tolist()
        }
        self._unconstrained_utility = float(
            self.row_objective_weight @ (scores - np.average(scores, weights=self.row_objective_weight)) ** 2
        )

    def solve_relaxation(self, constraints: list[RateConstraint]) -> ValueSolution:
        rows, strata = self.rows, self.problem.strata
        widths = np.ones(self.cell_pool.max() + 1)
        for constraint in constraints:
            spec = constraint.spec
            np.minimum.at(
                widths,
                self.cell_pool[spec.cells],
                spec.membership_matrix @ compute_window_half_widths(constraint)[0],
            )

        maps, values = [ScoreMap()] * rows.cell_count, self._scores.copy()

        def assign_map(cells: BoolArray, score_map: ScoreMap) -> None:
            for cell in np.flatnonzero(cells):
                maps[cell], values[self._rows_by_cell[cell]] = (
                    score_map,
                    score_map(self._scores[self._rows_by_cell[cell]]),
                )

        for stratum in {constraint.spec.stratum for constraint in constraints}:
            in_stratum = strata.index == stratum
            if (cells := in_stratum & self.fitted_cells).any():
                pools = np.unique(self.cell_pool[cells])
                pool_maps = transport_into_band(
                    [self._pool_distributions[pool] for pool in pools.tolist()],
                    widths[pools],
                    self._segment_count,
                )
                for pool, score_map in zip(pools, pool_maps, strict=True):
                    assign_map(
                        cells & (self.cell_pool == pool), score_map.with_fixed_endpoints(self._fixed_points)
                    )
                if (in_stratum & ~cells).any():
                    assign_map(in_stratum & ~cells, self._fit_default_map(cells, values))

        def build_rule() -> QuantileRule:
            is_repaired = constraints and self.fitted_cells.any()
            default = self._fit_default_map(self.fitted_cells, values) if is_repaired else ScoreMap()
            attributes = (*rows.tally.attributes, *rows.tally.controls)
            return QuantileRule(attributes, self.map_cells_to_parameters(maps), default)

        loss = rows.sum_by_cell(self.row_objective_weight * (values - self._scores) ** 2)
        totals = rows.sum_by_cell(rows.weight * values)[:, None]
        utility = self._unconstrained_utility - float(loss.sum())
        return Solution(
            totals, self.problem.counts.squared_weight, utility, ValueFit(build_rule, values, loss)
        )

    def _fit_default_map(self, cells: BoolArray, values: FloatArray) -> ScoreMap:
        return fit_quantile_map(
            self._build_distribution(cells, self._scores),
            self._build_distribution(cells, values),
            self._segment_count,
        ).with_fixed_endpoints(self._fixed_points)

    def _build_distribution(self, cells: BoolArray, values: FloatArray) -> EmpiricalDistribution:
        """Return the distribution of `values` over those of `cells` that are in the objective."""
        rows = self._sort_rows(np.flatnonzero(cells & (self.problem.objective_weight > 0)), values)
        return EmpiricalDistribution.from_sorted_scores(values[rows], self.rows.weight[rows])

    def _sort_rows(self, cells: IntArray, values: FloatArray) -> IntArray:
        """Return the rows of `cells` sorted by `values`. Each cell's rows are sorted already."""
        rows = np.concatenate([self._rows_by_cell[cell] for cell in cells])
        return rows[np.argsort(values[rows], kind="stable")]

    def compute_rates(
        self,
        spec: RateConstraintSpec,
        solution: ValueSolution,
        error_budget: ErrorBudget,
        *,
        per_person: bool,
    ) -> list[PolicyRates]:
        weight, squared_weight = self.rows.get_weights(per_person=per_person)
        rows_by_group = self._get_group_rows(spec, solution)
        differences = (
            _compute_ks_matrix(solution.parameters.values, weight, rows_by_group)
            if per_person
            else self.get_rate_differences(spec, solution)[0]
        )
        sizes = np.array(
            [compute_min_effective_size(weight[rows], squared_weight[rows]) for rows in rows_by_group]
        )
        median_rates = self._get_median_rates(spec, error_budget)
        median_rates = replace(median_rates, min_rate_effective_size=sizes, max_rate_effective_size=sizes)
        return [AllThresholdRates(**vars(median_rates), rate_differences=differences)]

    def _compute_median_rates(self, spec: RateConstraintSpec, error_budget: ErrorBudget) -> PolicyRates:
        """Return rates of 0.5, at which the variance is largest."""
        counts = self.problem.counts
        return PolicyRates.from_selection(
            spec, counts, counts.weight / 2, counts.squared_weight / 2, error_budget, self.pool_of_cell
        )

    def compute_rate_differences(self, spec: RateConstraintSpec, solution: ValueSolution) -> FloatArray:
        rows_by_group = self._get_group_rows(spec, solution)
        return _compute_ks_matrix(solution.parameters.values, self.rows.weight, rows_by_group)[None]

    def _sort_group_rows(self, spec: RateConstraintSpec, solution: ValueSolution) -> list[IntArray]:
        values = solution.parameters.values.astype(float, copy=False)
        return [
            self._sort_rows(spec.cells[membership > 0], values) for membership in spec.membership_matrix.T
        ]

    def sum_selection(self, solution: ValueSolution, *, per_person: bool) -> list[SelectionSums]:
        """Sum the decisions at a grid of thresholds, from selecting everybody to selecting nobody."""
        values = solution.parameters.values
        thresholds = np.quantile(values, np.linspace(0, 1, 2 * BAND_COUNT + 1)[:-1])
        levels = np.searchsorted(thresholds, values, side="right") - 1
        weight, squared_weight = (
            sums[::-1].cumsum(axis=0)[::-1]
            for sums in self.rows.sum_by_level(
                self._bands, levels, len(thresholds) + 1, per_person=per_person
            )
        )
        return [
            SelectionSums(weight[0], squared_weight[0], *selected)
            for selected in zip(weight, squared_weight, strict=True)
        ]

    def reduce_bias(self, bias: BiasBounds) -> BiasBounds:
        """Give each group half of the most that its gap to any other group grows, at any threshold."""
        shifts = (bias.above[:, None] + bias.below).max(axis=2)
        np.fill_diagonal(shifts, 0)
        margins = np.maximum(shifts, shifts.T).max(axis=1, keepdims=True) / 2
        return BiasBounds(margins, margins)

    @cached_property
    def _bands(self) -> IntArray:
        """Each row's quantile band of the original score. Tied rows share a band."""
        score_indices = np.unique(self._scores, return_inverse=True)[1]
        return assign_quantile_bands(np.bincount(score_indices, self.rows.weight).astype(float))[
            score_indices
        ]

    def compute_tie_keys(self) -> FloatArray:
        return self._scores


def _compute_ks_matrix(
    values: FloatArray | IntArray, weight: FloatArray, rows_by_group: list[IntArray]
) -> FloatArray:
    """Return, groups x groups, the most by which the first's selection rate exceeds the second's."""
    distributions = [
        EmpiricalDistribution.from_sorted_scores(values[rows].astype(float, copy=False), weight[rows])
        for rows in rows_by_group
    ]
    return np.array(
        [
            [0.0 if first is second else first.compute_one_sided_ks(second) for second in distributions]
            for first in distributions
        ]
    )
