"""Fitting a threshold for each group, and converting the solution to a rule."""

import math
from dataclasses import replace

import numpy as np

from evenhand.aggregation.tallies import Tally
from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray
from evenhand.dataset.dataset import Dataset
from evenhand.mitigation.certification import Certifier
from evenhand.mitigation.fit_summary import summarize_fit
from evenhand.mitigation.margin_search import FitResult, fit_and_certify
from evenhand.mitigation.method_spec import DECISION_OPTIONS, MethodSpec
from evenhand.mitigation.options import MitigationOptions
from evenhand.mitigation.policy_builder import build_policy, infer_score_domain
from evenhand.mitigation.score_tally import ScoredTally
from evenhand.mitigation.threshold_rounding import choose_threshold_between
from evenhand.mitigation.thresholds.threshold_candidates import ThresholdCandidates
from evenhand.mitigation.thresholds.threshold_search import (
    CandidateSelection,
    ThresholdSearch,
    ThresholdSolution,
)
from evenhand.policy.policy import Policy
from evenhand.policy.rules.thresholds import Threshold, ThresholdRule
from evenhand.progress import progress


def fit_thresholds(rows: Dataset | Tally, options: MitigationOptions) -> Policy:
    """Fit and certify the thresholds of highest utility."""
    scored_tally = ScoredTally.from_data(rows, options)
    tally, search = scored_tally.tally, ThresholdSearch(scored_tally)
    with progress("searching for thresholds"):
        fit_result = fit_and_certify(search)
    default_threshold = _compute_pooled_threshold(
        scored_tally, ~search.pools.unconstrained_cells, fit_result.solution
    )[1]
    fit_result, unconstrained_thresholds = _assign_unconstrained_cells(
        scored_tally, search, fit_result, default_threshold
    )

    candidates, (candidate_indices, mixture_weights) = search.candidates, fit_result.solution.parameters
    pool_thresholds = []
    for pool in range(len(candidates.pool_starts) - 1):
        pool_positions = np.flatnonzero(candidates.pool[candidate_indices] == pool)[::-1]
        thresholds = [
            _compute_threshold_value(scored_tally, candidates, candidate_index, default_threshold)
            for candidate_index in candidate_indices[pool_positions].tolist()
        ]
        pool_thresholds.append(
            Threshold(tuple(thresholds), (*np.cumsum(mixture_weights[pool_positions])[:-1].tolist(), 1.0))
        )
    cell_thresholds = {
        tuple(groups): Threshold((unconstrained_thresholds[cell],))
        if cell in unconstrained_thresholds
        else pool_thresholds[pool]
        for cell, (groups, pool) in enumerate(
            zip(tally.cells.tolist(), search.pools.pool_of_cell.tolist(), strict=True)
        )
    }

    retained_weight = None
    if scored_tally.baseline_step is not None:
        baseline_indices = candidates.find_at_step(scored_tally.baseline_step)
        pools: IntArray = candidates.pool[candidate_indices]
        pool_baselines: IntArray = baseline_indices[pools]
        retained_indices: IntArray = np.minimum(candidate_indices, pool_baselines)
        retained_weight = candidates.sum_by_cell(retained_indices, mixture_weights)[0]
    score_bounds = np.append(scored_tally.steps.min_scores, scored_tally.steps.max_scores)
    return build_policy(
        "thresholds",
        ThresholdRule((*tally.attributes, *tally.controls), cell_thresholds, Threshold((default_threshold,))),
        search,
        fit_result,
        summarize_fit(search.problem, fit_result, scored_tally.threshold, retained_weight),
        score_columns=(scored_tally.steps.name,),
        control_count=len(tally.controls),
        score_domain=infer_score_domain(score_bounds),
    )


def _assign_unconstrained_cells(
    scored_tally: ScoredTally,
    search: ThresholdSearch,
    fit_result: FitResult[CandidateSelection],
    default_threshold: float,
) -> tuple[FitResult[CandidateSelection], dict[int, float]]:
    """Give each unconstrained cell the pooled threshold of its stratum, or else of all cells."""
    is_unconstrained, stratum = search.pools.unconstrained_cells, search.problem.strata.index
    thresholds: dict[int, float] = {}
    for stratum_index in np.unique(stratum[is_unconstrained]):
        peer_cells = ~is_unconstrained & (stratum == stratum_index)
        step, threshold = _compute_pooled_threshold(
            scored_tally,
            peer_cells if peer_cells.any() else ~is_unconstrained,
            fit_result.solution,
            default_threshold,
        )
        cells = np.flatnonzero(is_unconstrained & (stratum == stratum_index))
        search.freeze_thresholds(cells, step)
        thresholds |= dict.fromkeys(cells.tolist(), threshold)
    if not thresholds:
        return fit_result, thresholds
    if search.problem.has_budget:
        return fit_and_certify(search), thresholds  # their selections count against the budget

    def apply_fixed_thresholds(solution: ThresholdSolution | None) -> ThresholdSolution | None:
        if solution is None:
            return None
        candidate_indices, mixture_weights = solution.parameters
        pool = search.candidates.pool[candidate_indices]
        return search.evaluate_candidates(
            candidate_indices.clip(search.ranges.first[pool], search.ranges.last[pool]), [], mixture_weights
        )

    solution = apply_fixed_thresholds(fit_result.solution)
    assert solution is not None
    certificate = fit_result.certificate
    has_unknown_groups = any(spec.unknown_weights is not None for spec in search.problem.constraint_specs)
    if has_unknown_groups or search.problem.has_unknown_control.any():
        # The decisions in these cells enter the row accounting, which so far used an approximation of them.
        certificate = Certifier(search).build_certificate(solution, fit_result.constraints_with_margins)
        if fit_result.certificate.certified and not certificate.certified:
            return fit_and_certify(search), thresholds
    unconstrained = apply_fixed_thresholds(fit_result.unconstrained)
    return replace(
        fit_result, solution=solution, certificate=certificate, unconstrained=unconstrained
    ), thresholds


def _compute_pooled_threshold(
    scored_tally: ScoredTally,
    cells: BoolArray,
    solution: ThresholdSolution,
    default_threshold: float | None = None,
) -> tuple[int, float]:
    """Return the step and the value of the one threshold that selects as many in `cells` as `solution`.

    If that is not unique, as when nobody is selected, it is the nearest to `default_threshold`.
    """
    pooled: FloatArray = (scored_tally.weight if cells.all() else scored_tally.weight[cells]).sum(
        axis=0, keepdims=True
    )
    single_pool: IntArray = np.zeros(1, dtype=np.intp)
    pooled_candidates = ThresholdCandidates.from_histograms(
        scored_tally.occupied.any(axis=0, keepdims=True), pooled, pooled, single_pool
    )
    selection_error = np.abs(pooled_candidates.selected.sum(axis=1) - solution.selected[cells].sum())
    best_steps = pooled_candidates.step[selection_error == selection_error.min()]
    step = int(best_steps[0])
    if default_threshold is not None:
        step = int(
            best_steps[
                np.abs(best_steps - scored_tally.steps.find_first_selected_bin(default_threshold)).argmin()
            ]
        )
    if scored_tally.options.level_up and scored_tally.baseline_step is not None:
        step = (
            max(step, scored_tally.baseline_step)
            if scored_tally.options.adverse
            else min(step, scored_tally.baseline_step)
        )
    return step, _compute_threshold_value(
        scored_tally, pooled_candidates, int(pooled_candidates.find_at_step(step)[0]), None
    )


def _compute_threshold_value(
    scored_tally: ScoredTally,
    candidates: ThresholdCandidates,
    candidate_index: int,
    default_threshold: float | None,
) -> float:
    """Return a number between the pool's highest unselected score and its lowest selected one.

    If all of a pool's rows get one decision, they do not determine its threshold. It is then
    `default_threshold` if that gives the same decisions, and otherwise the nearest value that does.
    """
    pool = candidates.pool[candidate_index]
    step_minima = scored_tally.steps.min_scores
    step_maxima = scored_tally.steps.max_scores
    selects_none = candidate_index == candidates.pool_starts[pool]
    selects_all = candidate_index + 1 == candidates.pool_starts[pool + 1]
    upper = math.inf if selects_none else float(step_minima[candidates.step[candidate_index]])
    lower = -math.inf if selects_all else float(step_maxima[candidates.step[candidate_index + 1]])
    if (selects_none or selects_all) and default_threshold is not None and lower < default_threshold <= upper:
        threshold = default_threshold
    else:
        if selects_none:
            upper = float(step_minima[step_minima > lower].min(initial=math.inf))
        elif selects_all:
            lower = float(step_maxima[step_maxima < upper].max(initial=-math.inf))
        infinite_bounds = [bound for bound in (upper, lower) if math.isinf(bound)]
        threshold = infinite_bounds[0] if infinite_bounds else choose_threshold_between(lower, upper)
    if scored_tally.options.level_up:
        threshold = (
            max(threshold, scored_tally.baseline_threshold)
            if scored_tally.options.adverse
            else min(threshold, scored_tally.baseline_threshold)
        )
    return float(threshold)


METHOD = MethodSpec(
    fit_thresholds,
    DECISION_OPTIONS | {"level_up", "lottery", "threshold", "selection_rate", "indicators"},
    fit_tally=fit_thresholds,
)
