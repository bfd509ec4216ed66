"""Optimizing the coefficients of a scorecard's directions, and its threshold."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from evenhand.dataset.arrays import FloatArray
from evenhand.messages import Parameter, Text, join_text
from evenhand.mitigation.policy_search import CandidateTable, PolicySearch, Solution, is_feasible
from evenhand.mitigation.problem_definition import MitigationProblem
from evenhand.mitigation.rate_constraint import RateConstraint
from evenhand.mitigation.scorecard.group_regression import Directions
from evenhand.mitigation.scorecard.monotonicity import MonotoneConstraint, pool_by_feature
from evenhand.mitigation.scorecard.sampling import ScorecardSample
from evenhand.mitigation.selection_sums import SelectionSums
from evenhand.mitigation.threshold_rounding import choose_threshold_between
from evenhand.policy.rules.scorecard import ScorecardRule

# The scale of the sigmoid that replaces the step function in each iteration, in standard deviations of the
# score. A wide one finds the neighborhood of the optimum, and a narrow one approximates the decisions.
_TEMPERATURES = (0.15, 0.05, 0.05, 0.05, 0.05, 0.05, 0.05)
_MAX_COEFFICIENT = 20.0  # standard deviations of the score; beyond it, the score would be irrelevant
# The solver uses a subsample of this size with an additive correction. Its time is proportional to this.
_SUBSAMPLE_SIZE = 50_000
_MAX_THRESHOLDS = 2048
_MAX_TABLE_SIZE = 1 << 20  # thresholds times cells
# Selecting few people closes any gap without the features, so the shortfall from a fixed selection rate is
# bounded by a fraction of that rate. The absolute tolerance covers the spacing of the candidate thresholds.
_MAX_SHORTFALL_FRACTION, _SHORTFALL_TOLERANCE = 0.1, 0.001


@dataclass(frozen=True)
class EvaluatedScorecard:
    """A rule, each row's total score under it, and the coefficients of its directions."""

    rule: ScorecardRule
    total_scores: FloatArray
    coefficients: FloatArray


type ScorecardSolution = Solution[EvaluatedScorecard]


class _DecisionFunction:
    """Each row's signed distance from the threshold, as a linear function of the parameters."""

    def __init__(
        self, sample: ScorecardSample, base_rule: ScorecardRule, directions: FloatArray, scale: float
    ) -> None:
        self.sample, self.directions = sample, directions
        self._base_scores = base_rule.compute_total_points(sample.score, sample.levels) / scale
        starts = np.cumsum([len(feature.points) for feature in base_rule.features])[:-1]
        by_feature = zip(np.split(directions, starts), sample.levels, strict=True)
        projections = sum(feature_directions.take(level, axis=0) for feature_directions, level in by_feature)
        self.basis = np.column_stack([projections, -np.ones(len(sample.score))])

    def compute_values(self, parameters: FloatArray) -> FloatArray:
        return np.asarray(self._base_scores + self.basis @ parameters)


class ScorecardSearch(PolicySearch[EvaluatedScorecard]):
    """A search that optimizes a smoothed problem, and verifies each solution on the exact decisions.

    The parameters are the directions' coefficients and then the threshold, all in units of `scale`. The
    points are the isotonic regression of that combination, which is piecewise linear in the coefficients. So
    each iteration optimizes on the linear piece of the previous one.
    """

    infeasibility_hint: Text = (
        "Features that are more informative about the groups, or whose points need not be monotone, would "
        "allow a tighter limit."
    )

    def __init__(
        self,
        sample: ScorecardSample,
        problem: MitigationProblem,
        base_rule: ScorecardRule,
        directions: Directions,
        monotone_constraints: Sequence[MonotoneConstraint],
    ) -> None:
        super().__init__(problem)
        if (fixed_rate := problem.fixed_selection_rate) is not None:
            self.max_selection_shortfall = max(_MAX_SHORTFALL_FRACTION * fixed_rate, _SHORTFALL_TOLERANCE)
            rate_hint = (
                t"The features cannot close the gap while selecting {fixed_rate:.1%}, as "
                t"{Parameter('selection_rate', problem.options.selection_rate)} requires. Loosen the limit, "
                t"or change {Parameter('selection_rate')}."
            )
            self.infeasibility_hint = join_text([rate_hint, self.infeasibility_hint])
        self._monotone_constraints = monotone_constraints
        self._sample, self._base_rule, self._directions = sample, base_rule, directions
        base_scores = base_rule.compute_base_points(sample.score)
        self._central_score_range = np.quantile(base_scores, [0.02, 0.98])
        mean = np.average(base_scores, weights=sample.weight)
        self.scale = math.sqrt(np.average((base_scores - mean) ** 2, weights=sample.weight)) or 1.0
        subsample = sample.draw_subsample(_SUBSAMPLE_SIZE)
        self._initial_function = _DecisionFunction(subsample, base_rule, directions.points, self.scale)
        self._zero_point_search = self._build_threshold_search(
            self._evaluate_scorecard(directions.points, np.zeros(directions.points.shape[1])), None
        )

    def sum_selection(self, solution: ScorecardSolution, *, per_person: bool) -> list[SelectionSums]:
        """Use the two decisions as bands, since a scorecard's decision does not depend on the group."""
        sample, scorecard = self._sample, solution.parameters
        is_selected = scorecard.total_scores >= scorecard.rule.threshold
        multipliers = 1 / sample.repeat_counts if per_person else np.ones(len(is_selected))
        weight, squared_weight = (
            np.stack([sample.sum_selected(factors * mask) for mask in (~is_selected, is_selected)], axis=1)
            for factors in (multipliers, multipliers**2 * sample.squared_weight_ratio)
        )
        decisions = np.array([[0.0], [1.0]])
        return [SelectionSums(weight, squared_weight, weight * decisions, squared_weight * decisions)]

    def is_exact(self, constraints: list[RateConstraint]) -> bool:
        return False

    def find_best(self, constraints: list[RateConstraint]) -> ScorecardSolution | None:
        unconstrained = self._zero_point_search.find_best([])
        if unconstrained is None or is_feasible(self.problem, unconstrained.selected, constraints):
            return unconstrained
        solutions = [self._zero_point_search.find_best(constraints)]
        threshold = np.clip(unconstrained.parameters.rule.threshold, *self._central_score_range)
        parameters = np.append(np.zeros(self._directions.points.shape[1]), threshold / self.scale)
        correction = np.zeros_like(unconstrained.selected)
        function, monotone_constraints = self._initial_function, self._monotone_constraints
        for attempt, temperature in enumerate(_TEMPERATURES):
            # Each time that the exact decisions are infeasible, the next attempt uses a smaller allowance.
            allowance_factor = 1 - 0.01 * max(0, attempt - 2) ** 2
            tightened_constraints = [
                replace(constraint, allowance=constraint.allowance * allowance_factor)
                for constraint in constraints
            ]
            parameters, has_converged = self._solve_smoothed_problem(
                function, parameters, tightened_constraints, temperature, correction
            )
            coefficients, threshold = parameters[:-1], parameters[-1] * self.scale
            points, weights = self._directions.points @ coefficients, self._directions.level_weights
            # A sign is resolved once, so that the iterations cannot alternate between the two.
            monotone_constraints = [item.resolve_sign(points, weights) for item in monotone_constraints]
            directions = pool_by_feature(self._directions.points, points, weights, monotone_constraints)
            if not np.allclose(directions, function.directions):
                function = _DecisionFunction(function.sample, self._base_rule, directions, self.scale)
            scorecard = self._evaluate_scorecard(directions, coefficients)
            exact_selected = self._sample.sum_selected((scorecard.total_scores >= threshold).astype(float))
            correction = exact_selected - function.sample.sum_selected(
                expit(function.compute_values(parameters) / _TEMPERATURES[1])
            )
            if attempt:
                solutions.append(self._build_threshold_search(scorecard, threshold).find_best(constraints))
                if (solutions[-1] and attempt > 1) or (not has_converged and attempt > 2):
                    break
        return max(filter(None, solutions), key=lambda solution: solution.utility, default=None)

    def _solve_smoothed_problem(
        self,
        function: _DecisionFunction,
        initial_parameters: FloatArray,
        constraints: list[RateConstraint],
        temperature: float,
        correction: FloatArray,
    ) -> tuple[FloatArray, bool]:
        """Optimize the smoothed decisions by SLSQP. Each constraint adds its window's bounds as variables.

        `correction` is the exact selection minus the smoothed one, at the previous parameters.
        """
        problem = self.problem
        sample = function.sample
        parameter_count = len(initial_parameters)
        total_weight = problem.counts.weight.sum()
        evaluation_cache: dict[bytes, tuple[FloatArray, FloatArray]] = {}

        def compute_smoothed_selection(variables: FloatArray) -> tuple[FloatArray, FloatArray]:
            """Return the weight selected and its gradients, cached for the solver's repeated calls."""
            if (key := variables[:parameter_count].tobytes()) not in evaluation_cache:
                evaluation_cache.clear()
                probability = expit(function.compute_values(variables[:parameter_count]) / temperature)
                evaluation_cache[key] = (
                    sample.sum_selected(probability),
                    sample.compute_selection_gradients(
                        probability * (1 - probability) / temperature, function.basis
                    ),
                )
            return evaluation_cache[key]

        def compute_loss(variables: FloatArray) -> tuple[float, FloatArray]:
            selected, gradients = compute_smoothed_selection(variables)
            return -float(problem.compute_utility(selected)), -np.append(
                problem.compute_utility(gradients), np.zeros(2 * len(constraints))
            )

        def compute_slack(variables: FloatArray) -> FloatArray:
            selected = compute_smoothed_selection(variables)[0] + correction
            selection_rate, (min_rate, max_rate) = selected.sum() / total_weight, problem.selection_rate_range
            blocks = [
                np.array([selection_rate - min_rate, max_rate - selection_rate]) + (not problem.has_budget)
            ]
            for constraint, (lower_bound, upper_bound) in zip(
                constraints, variables[parameter_count:].reshape(-1, 2), strict=True
            ):
                rates = np.nan_to_num(constraint.spec.compute_rates(selected))
                window_slack = np.array([lower_bound - constraint.compute_lower_bound(upper_bound)])
                blocks += [
                    upper_bound - rates - constraint.upper_margin,
                    rates - constraint.lower_margin - lower_bound,
                    window_slack,
                ]
            return np.concatenate(blocks)

        def compute_slack_jacobian(variables: FloatArray) -> FloatArray:
            (selected, gradients), identity = compute_smoothed_selection(variables), np.eye(len(variables))
            selection_rate = gradients.sum(axis=(1, 2)) / total_weight @ identity[:parameter_count]
            blocks = [selection_rate, -selection_rate]
            for index, constraint in enumerate(constraints):
                spec = constraint.spec
                (lower_bound, upper_bound) = identity[
                    parameter_count + 2 * index : parameter_count + 2 * index + 2
                ]
                group_gradients = spec.membership_matrix.T @ gradients[:, spec.cells]
                rates = (group_gradients * spec.compute_rate_gradients(selected + 1e-9 * total_weight)).sum(
                    axis=2
                ).T @ identity[:parameter_count]
                blocks += [
                    upper_bound - rates,
                    rates - lower_bound,
                    lower_bound - constraint.slope * upper_bound,
                ]
            return np.vstack(blocks)

        mean_rates = [
            np.nan_to_num(item.spec.compute_rates(compute_smoothed_selection(initial_parameters)[0])).mean()
            for item in constraints
        ]
        with warnings.catch_warnings():
            # SLSQP can exceed a bound by a rounding error; it then clips the step and warns.
            warnings.filterwarnings("ignore", "Values in x were outside bounds", RuntimeWarning)
            result = minimize(
                compute_loss,
                np.append(initial_parameters, np.repeat(mean_rates, 2)),
                jac=True,
                method="SLSQP",
                bounds=[(-_MAX_COEFFICIENT, _MAX_COEFFICIENT)] * (parameter_count - 1)
                + [(None, None)] * (1 + 2 * len(constraints)),
                constraints={"type": "ineq", "fun": compute_slack, "jac": compute_slack_jacobian},
                options={"maxiter": 60, "ftol": 1e-7},
            )
        return (
            (result.x[:parameter_count], result.success)
            if np.isfinite(result.x).all()
            else (initial_parameters, False)
        )

    def _evaluate_scorecard(self, directions: FloatArray, coefficients: FloatArray) -> EvaluatedScorecard:
        """Round the points to five significant digits of `scale`, and compute each row's total."""
        decimals = 4 - math.floor(math.log10(self.scale))
        # Unlike a matrix product, this sum gives identical rows identical results, which keeps ties exact.
        unrounded: FloatArray = (directions * coefficients).sum(axis=1) * self.scale
        rounded = np.round(unrounded, decimals) + 0.0
        by_feature = np.split(rounded, np.cumsum(self._directions.level_counts)[:-1])
        features = tuple(
            replace(feature, points=tuple(points.tolist()))
            for feature, points in zip(self._base_rule.features, by_feature, strict=True)
        )
        rule = replace(self._base_rule, features=features)
        total_scores = rule.compute_total_points(self._sample.score, self._sample.levels)
        return EvaluatedScorecard(rule, total_scores, coefficients)

    def _build_threshold_search(
        self, scorecard: EvaluatedScorecard, target_threshold: float | None
    ) -> _ScorecardThresholdSearch:
        return _ScorecardThresholdSearch(self.problem, self._sample, scorecard, target_threshold, self.scale)


class _ScorecardThresholdSearch:
    """The thresholds for fixed points: those nearest to `target_threshold`, or else an even grid."""

    def __init__(
        self,
        problem: MitigationProblem,
        sample: ScorecardSample,
        scorecard: EvaluatedScorecard,
        target_threshold: float | None,
        scale: float,
    ) -> None:
        self._scorecard = scorecard
        self._unique_totals = np.unique(scorecard.total_scores[np.isfinite(scorecard.total_scores)])
        if not len(self._unique_totals):
            self._unique_totals = np.zeros(1)  # every row keeps its current decision
        # Totals that differ only by rounding are never separated, so that all engines agree.
        threshold_indices = 1 + np.flatnonzero(
            np.diff(self._unique_totals) > 3e-7 * np.abs(self._unique_totals[1:]) + 1e-9 * scale
        )
        max_thresholds = max(16, min(_MAX_THRESHOLDS, _MAX_TABLE_SIZE // sample.cell_count))
        if target_threshold is None:
            threshold_indices = threshold_indices[:: 1 + len(threshold_indices) // max_thresholds]
        else:
            target_index = int(np.searchsorted(self._unique_totals[threshold_indices], target_threshold))
            threshold_indices = threshold_indices[
                max(0, target_index - max_thresholds // 8) : target_index + max_thresholds // 8
            ]
        self._threshold_indices = np.append(threshold_indices, len(self._unique_totals))
        row_steps = np.searchsorted(
            self._unique_totals[threshold_indices], scorecard.total_scores, side="right"
        ) + (scorecard.total_scores == np.inf)
        step_sums = sample.sum_by_step(row_steps, len(threshold_indices) + 2)
        selected, squared_weight = (sums[:0:-1].cumsum(axis=0)[::-1] for sums in step_sums)

        # Selecting nobody satisfies every limit, so it must not count as a solution near the target.
        candidate_slice = slice(None if target_threshold is None or not len(threshold_indices) else -1)
        self._table = CandidateTable(problem, selected[candidate_slice], squared_weight[candidate_slice])

    def find_best(self, constraints: list[RateConstraint]) -> ScorecardSolution | None:
        if not (solution := self._table.find_best(constraints)):
            return None
        threshold_index, totals = self._threshold_indices[solution.parameters], self._unique_totals
        upper = totals[threshold_index] if threshold_index < len(totals) else 2 * abs(totals[-1]) + 1
        rule = replace(
            self._scorecard.rule,
            threshold=_perturb_threshold(
                choose_threshold_between(float(totals[threshold_index - 1]), float(upper)), upper
            ),
        )
        scorecard = replace(self._scorecard, rule=rule)
        return Solution(solution.selected, solution.squared_weight, solution.utility, scorecard)


def _perturb_threshold(threshold: float, upper: float) -> float:
    """Add a small offset, since sums of rounded scores and points could equal a rounded threshold."""
    decimals = 6 - math.floor(math.log10(abs(threshold) or 1))
    perturbed = round(threshold + 5 * 10.0**-decimals, decimals)
    return perturbed if threshold < perturbed < upper else threshold
