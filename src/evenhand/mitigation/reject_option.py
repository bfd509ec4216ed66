"""Fitting the reject option (Kamiran, Karim and Zhang 2012) by enumerating every distinct theta."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Protocol, runtime_checkable

import numpy as np

from evenhand.aggregation.bin_types import ScoreBins
from evenhand.aggregation.binning import bin_by_decision, bin_by_score
from evenhand.aggregation.tallies import Tally
from evenhand.dataset.arrays import BoolArray
from evenhand.dataset.columns import to_float_array
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.roles import Column, Role
from evenhand.errors import InputError
from evenhand.messages import Parameter, Text, join_text
from evenhand.mitigation.deprived_group import DeprivedGroup
from evenhand.mitigation.fit_summary import summarize_fit
from evenhand.mitigation.margin_search import certify_fixed_policy, fit_and_certify
from evenhand.mitigation.method_spec import DECISION_OPTIONS, MethodSpec
from evenhand.mitigation.options import MitigationOptions
from evenhand.mitigation.policy_builder import build_policy
from evenhand.mitigation.policy_search import CandidateTable, EnumeratedSearch
from evenhand.mitigation.score_tally import ScoredTally
from evenhand.mitigation.theta_path import ThetaPath, compute_discrimination
from evenhand.policy.policy import Policy
from evenhand.policy.rules.decision_theory import (
    check_probabilities,
    compute_critical_bounds,
    normalize_classifier_weights,
    validate_not_complementary,
    validate_theta,
)


@runtime_checkable
class _KeyedWeights(Protocol):
    """A mapping or a pandas Series."""

    def keys(self) -> Iterable[object]: ...
    def __getitem__(self, name: str, /) -> object: ...


def fit_reject_option(dataset: Dataset, options: MitigationOptions) -> Policy:
    """Fit theta, or certify the one in `options`."""
    dataset = _average_scores(dataset, options.weights)
    theta = None if options.theta is None else validate_theta(options.theta)
    # The steps must have edges at the ends of a given theta's critical region, or else be symmetric about
    # 0.5.
    thresholds = (
        (math.nextafter(0.5, 1),) if theta is None else compute_critical_bounds(theta, single_precision=True)
    )
    binned = bin_by_score(dataset, options.threshold, cuts=thresholds, symmetric=theta is None)
    options = replace(options, indicators={})
    scored_tally = ScoredTally(Tally.from_binned_rows(dataset, binned), options)
    check_probabilities(*scored_tally.steps.score_range, "The reject option")

    cells = scored_tally.tally.cells
    deprived_group = DeprivedGroup.from_argument(options.deprived, scored_tally.tally.attributes)
    is_promoted = deprived_group.mask_cells(cells) != options.adverse
    has_limits = theta is None or options.has_limit
    problem = scored_tally.build_problem(deprived_group.build_binary_membership(cells), has_limits=has_limits)
    if theta is None:
        path = ThetaPath(scored_tally, is_promoted)
        selected = path.sum_selected(scored_tally.weight, path.is_attainable)
        squared_weight = (
            selected
            if scored_tally.squared_weight is scored_tally.weight
            else path.sum_selected(scored_tally.squared_weight, path.is_attainable)
        )
        table, points = CandidateTable(problem, selected, squared_weight), np.flatnonzero(path.is_attainable)
        search = EnumeratedSearch(
            table, scored_tally.binned_sums, lambda index: path.compute_decisions(int(points[index]))
        )
        search.infeasibility_hint = _build_infeasibility_hint(table, is_promoted != options.adverse)
        fit_result = fit_and_certify(search)
        theta = path.choose_theta(int(points[fit_result.solution.parameters]))
        low_threshold, high_threshold = compute_critical_bounds(theta, single_precision=False)
    else:
        low_threshold, high_threshold = compute_critical_bounds(theta, single_precision=True)
        is_selected = (
            scored_tally.steps.max_scores >= np.where(is_promoted, low_threshold, high_threshold)[:, None]
        )
        selected, squared_weight = (
            np.einsum("cs,csy->cy", is_selected, sums)[None]
            for sums in (scored_tally.weight, scored_tally.squared_weight)
        )
        table = CandidateTable(problem, selected, squared_weight)
        search = EnumeratedSearch(table, scored_tally.binned_sums, lambda _: is_selected)
        fit_result = certify_fixed_policy(search, Parameter("theta", theta))

    assert problem.baseline_selected is not None
    decision_text = "is not selected" if options.adverse else "is selected"
    note = (
        f"With theta {theta!r}: for scores from {1 - theta:.15g} to {theta!r}, "
        f"the deprived group ({deprived_group}) "
        f"{decision_text}, and everyone else gets the other decision."
    )
    return build_policy(
        "reject_option",
        deprived_group.build_rule(low_threshold, high_threshold, adverse=options.adverse),
        search,
        fit_result,
        summarize_fit(
            problem,
            fit_result,
            scored_tally.threshold,
            np.minimum(problem.baseline_selected, fit_result.solution.selected),
        ),
        score_columns=tuple(column.name for column in dataset.get_columns(Role.SCORE)),
        score_weights=dataset.score_weights,
        theta=theta,
        notes=(note, deprived_group.describe_scope()) if has_limits else (note,),
    )


def _average_scores(dataset: Dataset, weights: object) -> Dataset:
    """Return `dataset` with the weighted mean of the models' probabilities as its score."""
    scores = dataset.get_columns(Role.SCORE)
    if len(scores) == 2 and dataset.data is None:
        validate_not_complementary([to_float_array(column.source, "scores") for column in scores])
    elif len(scores) == 2:
        mean_score_bins = bin_by_score(dataset.with_scores(scores, (0.5, 0.5)), None).bins
        assert isinstance(mean_score_bins, ScoreBins)
        validate_not_complementary([np.array(mean_score_bins.score_range)] * 2)
    names = [column.name for column in scores]
    if isinstance(weights, _KeyedWeights) and set(weights.keys()) == set(names):
        weights = [weights[name] for name in names]
    if isinstance(weights, str):
        if weights != "accuracy" or not dataset.get_columns(Role.OUTCOME):
            raise InputError(
                t"{Parameter('weights')} must be one number for each model, or 'accuracy' together with "
                t"{Parameter('y')}; got {weights!r}."
            )
        weights = [_compute_accuracy(dataset, column) for column in scores]
    return dataset.with_scores(scores, normalize_classifier_weights(weights, len(scores)))


def _compute_accuracy(dataset: Dataset, score: Column) -> float:
    """Return one model's accuracy at a threshold of 0.5, among the rows with an outcome."""
    single_model_dataset = dataset.with_scores([score], [1.0])
    confusion = Tally.from_binned_rows(
        single_model_dataset, bin_by_decision(single_model_dataset, 0.5)
    ).sums.weight.sum(axis=0)[:, :2]
    return float(np.trace(confusion) / max(confusion.sum(), 1e-300))


def _build_infeasibility_hint(table: CandidateTable, is_deprived: BoolArray) -> Text:
    weight, adverse = table.problem.counts.weight, table.problem.options.adverse
    signed_gaps = compute_discrimination(table.selected, weight, is_deprived, adverse=adverse)
    if signed_gaps[0] < 0:
        return (
            t"The deprived group is already ahead by {-signed_gaps[0]:.3f}, and a larger theta increases "
            t"that. Check {Parameter('deprived')}."
        )
    sign_change_index, discontinuity_note = int((signed_gaps < 0).argmax()), ""
    before, after = signed_gaps[sign_change_index - 1], signed_gaps[sign_change_index]
    if sign_change_index and before - after > 0.01:
        discontinuity_note = (
            f"As theta grows, tied scores make the gap jump from {before:+.3f} to {after:+.3f}."
        )
    remedy = t"Averaging several models, or {Parameter('method', 'thresholds')}, gives finer control."
    return join_text([discontinuity_note, remedy])


METHOD = MethodSpec(
    fit_reject_option,
    DECISION_OPTIONS | {"deprived", "theta", "weights", "threshold"},
    accepts_multiple_columns=True,
)
