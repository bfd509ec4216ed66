"""The best offsets under given constraints, and the class rates that they give."""

from functools import cached_property

import numpy as np

from evenhand.dataset.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    compact_codes,
    divide_or_nan,
    sum_by_index,
)
from evenhand.mitigation.confidence_margins import ErrorBudget, PolicyRates
from evenhand.mitigation.constraint_specs import CellCounts, RateConstraintSpec
from evenhand.mitigation.offsets.dual_solver import DualProblem
from evenhand.mitigation.options import MitigationOptions
from evenhand.mitigation.policy_search import Solution
from evenhand.mitigation.rate_constraint import RateConstraint
from evenhand.mitigation.selection_sums import BAND_COUNT, SelectionSums
from evenhand.mitigation.values.fitting_rows import FittingRows
from evenhand.mitigation.values.value_search import (
    ValueFit,
    ValueSearch,
    ValueSolution,
    compute_window_half_widths,
)
from evenhand.policy.rules.offsets import ClassName, OffsetRule

_DECIMALS = 5  # of an offset, which is finer than the dual solver's tolerance


class OffsetSearch(ValueSearch):
    """The search over offsets. Its objective is the expected accuracy under the model's probabilities."""

    measure_names = ("class_share",)

    def __init__(self, rows: FittingRows, options: MitigationOptions, classes: tuple[ClassName, ...]) -> None:
        super().__init__(rows, options, rows.scores @ np.arange(len(classes)))
        self._classes = classes
        # The error budget is divided among the classes. Two classes have the same gap.
        self.hypothesis_count = len(classes) if len(classes) > 2 else 1
        self._max_probability = rows.scores.max(axis=1)
        self._unconstrained_utility = float(
            self.row_objective_weight @ self._max_probability
            - (self.row_objective_weight @ rows.scores).max()
        )
        self._duals: dict[int, tuple[DualProblem, IntArray]] = {}
        self._previous_multipliers: dict[int, FloatArray] = {}

    def solve_relaxation(self, constraints: list[RateConstraint]) -> ValueSolution:
        offsets = np.zeros((self.rows.cell_count, len(self._classes)))
        fitted_cells = self.fitted_cells
        for stratum in sorted({constraint.spec.stratum for constraint in constraints}):
            in_stratum = self.problem.strata.index == stratum
            if (cells := in_stratum & fitted_cells).any():
                stratum_constraints = [
                    constraint for constraint in constraints if constraint.spec.stratum == stratum
                ]
                offsets[cells] = self._solve_stratum(stratum, cells, stratum_constraints)
                offsets[in_stratum & ~cells] = self._compute_mean_offsets(offsets, cells)
        return self._evaluate_offsets(
            _round_offsets(offsets), _round_offsets(self._compute_mean_offsets(offsets, fitted_cells))
        )

    def _compute_mean_offsets(self, offsets: FloatArray, cells: BoolArray) -> FloatArray:
        """Return the weighted mean of the offsets of `cells`."""
        weight = self.rows.sum_by_cell(self.row_objective_weight) * cells
        return np.nan_to_num(divide_or_nan(weight @ offsets, weight.sum()))

    def _solve_stratum(self, stratum: int, cells: BoolArray, constraints: list[RateConstraint]) -> FloatArray:
        if stratum not in self._duals:
            self._duals[stratum] = self._build_dual_problem(
                cells, [constraint.spec for constraint in constraints]
            )
        dual, pool = self._duals[stratum]
        class_ones = np.ones(len(self._classes))
        widths = np.vstack(
            [compute_window_half_widths(constraint).T * class_ones for constraint in constraints]
        )
        self._previous_multipliers[stratum] = dual.solve_multipliers(
            widths, self._previous_multipliers.get(stratum)
        )
        return np.asarray((dual.membership_matrix @ self._previous_multipliers[stratum])[pool])

    def _build_dual_problem(
        self, cells: BoolArray, specs: list[RateConstraintSpec]
    ) -> tuple[DualProblem, IntArray]:
        """Return the problem of one stratum's `cells`, and each cell's pool in it."""
        rows, (pools, pool) = self.rows, compact_codes(self.cell_pool[cells])
        row_indices = np.flatnonzero(cells[rows.cell] & (self.row_objective_weight > 0))
        row_pool = np.searchsorted(pools, self.cell_pool[rows.cell[row_indices]])
        row_indices = row_indices[np.argsort(row_pool, kind="stable")]
        starts = np.append(0, np.bincount(row_pool).cumsum())

        weight, pool_memberships = rows.sum_by_cell(self.row_objective_weight)[cells, None], []
        for spec in specs:
            membership_matrix = np.zeros((rows.cell_count, len(spec.qualified_names)))
            membership_matrix[spec.cells] = spec.membership_matrix
            pool_memberships.append(
                sum_by_index(pool, membership_matrix[cells] * weight, len(pools))
                / sum_by_index(pool, weight, len(pools))
            )
        spec_of_group = np.repeat(
            np.arange(len(pool_memberships)),
            [membership_matrix.shape[1] for membership_matrix in pool_memberships],
        )
        probabilities = np.ascontiguousarray(rows.scores[row_indices].T)
        return DualProblem(
            probabilities,
            self.row_objective_weight[row_indices] / weight.sum(),
            starts,
            np.hstack(pool_memberships),
            spec_of_group,
        ), pool

    def _evaluate_offsets(self, offsets: FloatArray, default: FloatArray) -> ValueSolution:
        rows, tally = self.rows, self.rows.tally
        predicted_classes = (rows.scores + offsets[rows.cell]).argmax(axis=1)
        flat_index = rows.cell * len(self._classes) + predicted_classes
        weight, squared_weight = (
            np.bincount(flat_index, weight_sums, offsets.size).reshape(offsets.shape).astype(float)
            for weight_sums in rows.get_weights(per_person=False)
        )
        loss = rows.sum_by_cell(
            self.row_objective_weight
            * (self._max_probability - rows.scores[np.arange(len(predicted_classes)), predicted_classes])
        )

        def build_rule() -> OffsetRule:
            cells = self.map_cells_to_parameters(list(map(tuple, offsets.tolist())))
            return OffsetRule(
                (*tally.attributes, *tally.controls), cells, tuple(default.tolist()), self._classes
            )

        utility = self._unconstrained_utility - float(loss.sum())
        return Solution(weight, squared_weight, utility, ValueFit(build_rule, predicted_classes, loss))

    def compute_rates(
        self,
        spec: RateConstraintSpec,
        solution: ValueSolution,
        error_budget: ErrorBudget,
        *,
        per_person: bool,
    ) -> list[PolicyRates]:
        counts, selected, squared_weight = self.problem.counts, solution.selected, solution.squared_weight
        if per_person:
            selected, squared_weight = (
                sums.sum(axis=(2, 3)).T for sums in self._sum_by_class(solution, per_person=True)
            )
            totals = (sums.sum(axis=1, keepdims=True) for sums in (selected, squared_weight))
            counts = CellCounts(counts.outcomes, counts.sample_size, *totals)
        return [
            PolicyRates.from_selection(
                spec,
                counts,
                selected[:, [index]],
                squared_weight[:, [index]],
                error_budget,
                self.pool_of_cell,
            )
            for index in range(len(self._classes))
        ]

    def compute_rate_differences(self, spec: RateConstraintSpec, solution: ValueSolution) -> FloatArray:
        rates = solution.selected[spec.cells].T @ spec.membership_matrix / spec.weight[:, 0]
        return np.asarray(rates[:, :, None] - rates[:, None, :])

    def sum_selection(self, solution: ValueSolution, *, per_person: bool) -> list[SelectionSums]:
        weight, squared_weight = self._sum_by_class(solution, per_person=per_person)
        totals = weight.sum(axis=0), squared_weight.sum(axis=0)
        return [SelectionSums(*totals, *selected) for selected in zip(weight, squared_weight, strict=True)]

    def _sum_by_class(self, solution: ValueSolution, *, per_person: bool) -> list[FloatArray]:
        classes = solution.parameters.values.astype(np.intp, copy=False)
        return self.rows.sum_by_level(self._bands, classes, len(self._classes), per_person=per_person)

    @cached_property
    def _bands(self) -> IntArray:
        """Each row's band, from its most probable class and the quantile of that class's probability."""
        level_count = max(2, BAND_COUNT // len(self._classes))
        edges = np.quantile(self._max_probability, np.linspace(0, 1, level_count + 1)[1:-1])
        return self.rows.scores.argmax(axis=1) * level_count + np.searchsorted(edges, self._max_probability)

    def compute_tie_keys(self) -> FloatArray:
        # Different rows almost never share this linear hash, and numbers sort faster than rows.
        return np.asarray((self.rows.scores * np.sqrt(np.arange(len(self._classes)) + np.pi)).sum(axis=1))


def _round_offsets(offsets: FloatArray) -> FloatArray:
    return np.asarray(offsets.round(_DECIMALS) + 0.0)  # adding 0 turns -0.0 into 0.0
