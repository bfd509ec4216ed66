"""Fitting a Discrimination-Aware Ensemble (Kamiran, Karim and Zhang 2012) by enumerating member sets."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

from evenhand.aggregation.bin_types import VotePatternBins
from evenhand.aggregation.binning import bin_by_votes
from evenhand.aggregation.cell_statistics import CellStatistics
from evenhand.aggregation.tallies import Tally
from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray, compact_codes, sum_by_index
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.roles import Role
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter
from evenhand.mitigation.deprived_group import DeprivedGroup
from evenhand.mitigation.fit_summary import summarize_fit
from evenhand.mitigation.margin_search import certify_fixed_policy, fit_and_certify
from evenhand.mitigation.method_spec import DECISION_OPTIONS, MethodSpec
from evenhand.mitigation.options import MitigationOptions
from evenhand.mitigation.outcome_imputation import (
    estimate_positive_probability,
    get_imputed_classes,
    impute_outcomes,
)
from evenhand.mitigation.policy_builder import build_policy
from evenhand.mitigation.policy_search import CandidateTable, EnumeratedSearch
from evenhand.mitigation.problem_definition import MitigationProblem, resolve_fit_memberships
from evenhand.mitigation.score_tally import compute_normalized_weights
from evenhand.mitigation.selection_sums import BinnedSums
from evenhand.policy.policy import Policy
from evenhand.stats.missing_at_random import validate_missing_at_random

MAX_CANDIDATES = 16
_MAX_TABLE_SIZE = 1 << 24


def fit_ensemble(dataset: Dataset, options: MitigationOptions) -> Policy:
    """Choose the members, or certify those in `options`."""
    if len(dataset.get_columns(Role.VOTE)) < 2 or not dataset.get_columns(Role.OUTCOME):
        raise InputError(
            t"An ensemble needs {Parameter('y')}, and two or more columns of votes as {Parameter('scores')}."
        )
    options = replace(options, indicators={})
    tally = Tally.from_binned_rows(dataset, bin_by_votes(dataset)).merge_nonresponse_groups()[0]
    assert isinstance(tally.bins, VotePatternBins)
    names, votes, impute = tally.bins.names, tally.bins.votes, _fit_outcome_imputer(tally, options)
    sums, binned_sums = tally.sums.map_arrays(impute), BinnedSums(tally, impute)
    deprived_group = DeprivedGroup.from_argument(options.deprived, tally.attributes)
    is_promoted = deprived_group.mask_cells(tally.cells) != options.adverse
    has_limits = options.members is None or options.has_limit

    def sum_selected(is_selected: BoolArray, weight_sums: FloatArray) -> FloatArray:
        """Sum `weight_sums` by cell and outcome, over the vote patterns that are selected in each cell."""
        selected_weights: FloatArray = weight_sums * is_selected[..., None]
        totals: FloatArray = selected_weights.sum(axis=1)
        return totals

    def compute_decisions(member_indicator: IntArray) -> BoolArray:
        positive_votes: IntArray = votes @ member_indicator
        is_unanimous: BoolArray = positive_votes == member_indicator.sum()
        has_positive_vote: BoolArray = positive_votes > 0
        decisions: BoolArray = np.where(is_promoted[:, None], has_positive_vote, is_unanimous)
        return decisions

    majority_decisions = 2 * votes.sum(axis=1) > len(names)
    problem = MitigationProblem(
        tally,
        options,
        resolve_fit_memberships(tally, options),
        get_imputed_classes(tally.outcomes),
        sums.weight.sum(axis=1),
        sums.squared_weight.sum(axis=1),
        baseline_selected=sum_selected(majority_decisions, sums.weight),
        binary_membership=deprived_group.build_binary_membership(tally.cells),
        has_limits=has_limits,
    )
    if options.members is None:
        indicators, table = _tabulate_subsets(problem, votes, sums, is_promoted)
        search = EnumeratedSearch(table, binned_sums, lambda index: compute_decisions(indicators[index]))
        search.hypothesis_count = len(indicators)
        search.infeasibility_hint = (
            t"More members, members that disagree more, or {Parameter('method', 'thresholds')} may help."
        )
        fit_result = fit_and_certify(search)
        member_indicator = indicators[fit_result.solution.parameters]
    else:
        if len(set(options.members)) < 2 or any(member_name not in names for member_name in options.members):
            raise InputError(
                t"{Parameter('members')} must be two or more of {format_values(names)}; got "
                t"{format_values(options.members)}."
            )
        member_indicator = np.isin(names, options.members).astype(np.intp)
        selected, squared_weight = (
            sum_selected(compute_decisions(member_indicator), weight_sums)
            for weight_sums in (sums.weight, sums.squared_weight)
        )
        table = CandidateTable(problem, selected[None], squared_weight[None])
        search = EnumeratedSearch(table, binned_sums, lambda _: compute_decisions(member_indicator))
        fit_result = certify_fixed_policy(search, Parameter("members"))

    positive_votes, member_count = votes @ member_indicator, int(member_indicator.sum())
    pattern_weights = problem.objective_weight @ sums.weight.sum(axis=2)
    is_split = (positive_votes > 0) & (positive_votes < member_count)
    disagreement = float(pattern_weights[is_split].sum() / pattern_weights.sum())
    summary = summarize_fit(
        problem,
        fit_result,
        None,
        sum_selected(majority_decisions & compute_decisions(member_indicator), sums.weight),
    )
    note = (
        f"The members are {', '.join(np.array(names)[member_indicator == 1])}, "
        f"and the score is their votes for 1. "
        f"Where they disagree ({disagreement:.1%} of the fitting rows), "
        f"the deprived group ({deprived_group}) gets the "
        "favorable decision and everyone else does not."
    )
    return build_policy(
        "ensemble",
        deprived_group.build_rule(0.5, member_count - 0.5, adverse=options.adverse),
        search,
        fit_result,
        msgspec.structs.replace(summary, disagreement=disagreement),
        score_columns=names,
        score_weights=tuple(member_indicator.astype(float).tolist()),
        notes=(note, deprived_group.describe_scope()) if has_limits else (note,),
    )


def _fit_outcome_imputer(tally: Tally, options: MitigationOptions) -> Callable[[FloatArray], FloatArray]:
    """Return a function that imputes missing outcomes, with the number of positive votes as the score."""
    assert isinstance(tally.bins, VotePatternBins)
    positive_votes, index = compact_codes(tally.bins.votes.sum(axis=1))
    if options.assumes_missing_at_random:
        validate_missing_at_random(
            sum_by_index(index, tally.sums.sample_size.sum(axis=0), len(positive_votes)), tally.outcomes
        )
    weight = sum_by_index(index, compute_normalized_weights(tally), len(positive_votes))
    ranks = positive_votes + 2.0  # above 1, so that they are not taken for probabilities
    positive_probability = estimate_positive_probability(ranks, weight, tally.outcomes, options)[index]
    return partial(impute_outcomes, tally.outcomes, positive_probability=positive_probability)


def _tabulate_subsets(
    problem: MitigationProblem, votes: IntArray, sums: CellStatistics, is_promoted: BoolArray
) -> tuple[IntArray, CandidateTable]:
    """Return the member indicators of every set of two or more classifiers, and the sets' table."""
    classifier_count = votes.shape[1]
    if classifier_count > MAX_CANDIDATES or len(is_promoted) << classifier_count > _MAX_TABLE_SIZE:
        raise InputError(
            t"Members are chosen among at most {MAX_CANDIDATES} classifiers (fewer with over 256 cells); got "
            t"{classifier_count}. Pass fewer {Parameter('scores')}, or specify {Parameter('members')}."
        )
    masks = np.arange(1 << classifier_count)
    subsets = np.flatnonzero(masks & (masks - 1))  # clearing the lowest bit leaves another
    patterns = votes @ (1 << np.arange(classifier_count))
    selected, squared_weight = (
        _sum_selected_by_subset(weight_sums, patterns, is_promoted, classifier_count)[subsets]
        for weight_sums in (sums.weight, sums.squared_weight)
    )
    return subsets[:, None] >> np.arange(classifier_count) & 1, CandidateTable(
        problem, selected, squared_weight
    )


def _sum_selected_by_subset(
    weight_sums: FloatArray, patterns: IntArray, is_promoted: BoolArray, classifier_count: int
) -> FloatArray:
    """Sum, sets x cells x outcomes, the weight with any positive vote (promoted cells) or only those."""
    cell_count, _, outcome_count = weight_sums.shape
    by_pattern = np.zeros((cell_count, 1 << classifier_count, outcome_count))
    by_pattern[:, patterns] = weight_sums
    # Reversing the patterns swaps the votes, so "all vote 0" is found as "all vote 1" is.
    unanimous = np.where(is_promoted[:, None, None], by_pattern[:, ::-1], by_pattern)
    # A set is unanimous on every pattern that includes it: a sum over supersets, one member at a time.
    for member_index in range(classifier_count):
        halves = unanimous.reshape(cell_count, -1, 2, 1 << member_index, outcome_count)
        halves[:, :, 0] += halves[:, :, 1]
    selected = np.where(is_promoted[:, None, None], unanimous[:, :1] - unanimous, unanimous)
    return np.ascontiguousarray(selected.transpose(1, 0, 2))


METHOD = MethodSpec(
    fit_ensemble,
    DECISION_OPTIONS | {"deprived", "members"},
    prediction_role=Role.VOTE,
    accepts_multiple_columns=True,
)
