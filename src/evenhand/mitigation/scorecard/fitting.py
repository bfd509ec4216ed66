"""Fitting a scorecard: directions are learned on one sample, and their coefficients certified on another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import msgspec
import numpy as np

from evenhand.aggregation.tallies import Tally
from evenhand.dataset.arrays import BoolArray, FloatArray
from evenhand.dataset.bands import to_float32_threshold
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.roles import Role
from evenhand.dataset.score_grid import validate_threshold
from evenhand.errors import InfeasibleError, InputError
from evenhand.messages import Parameter
from evenhand.mitigation.fit_summary import summarize_fit
from evenhand.mitigation.margin_search import fit_and_certify
from evenhand.mitigation.method_spec import DECISION_OPTIONS, MethodSpec
from evenhand.mitigation.options import MitigationOptions
from evenhand.mitigation.outcome_imputation import get_imputed_classes
from evenhand.mitigation.policy_builder import build_policy, infer_score_domain
from evenhand.mitigation.problem_definition import MitigationProblem, resolve_fit_memberships
from evenhand.mitigation.score_tally import require_baseline_threshold
from evenhand.mitigation.scorecard.feature_binning import (
    MAX_LEVELS,
    bin_features,
    describe_undeclared_sentinels,
)
from evenhand.mitigation.scorecard.feature_trends import compute_feature_trends
from evenhand.mitigation.scorecard.group_probability_checks import validate_group_probabilities
from evenhand.mitigation.scorecard.group_regression import Directions, fit_directions
from evenhand.mitigation.scorecard.monotonicity import MonotoneConstraint, build_monotone_constraints
from evenhand.mitigation.scorecard.proxy_checks import find_strong_proxies, validate_no_leaked_features
from evenhand.mitigation.scorecard.sampling import (
    MAX_TRAINING_ROWS,
    ScorecardSample,
    compute_training_fraction,
)
from evenhand.mitigation.scorecard.score_transforms import build_log_transforms, fit_score_calibration
from evenhand.mitigation.scorecard.scorecard_search import ScorecardSearch, ScorecardSolution
from evenhand.mitigation.scorecard.training_records import ScorecardRecords
from evenhand.mitigation.small_group_relaxation import build_relaxed_constraints
from evenhand.mitigation.utility_benchmark import UtilityBenchmark
from evenhand.policy.policy import Policy
from evenhand.policy.rules.scorecard import ScorecardRule
from evenhand.stats.group_sizes import is_undersized
from evenhand.stats.membership.base import Membership
from evenhand.stats.membership.randomized import RandomizedMembership

_MIN_ROWS = 100
# With fewer rows for each level, the points overfit, and the gap on their training rows is too small. The
# threshold is then chosen on other rows even if no certificate is requested.
_MIN_ROWS_PER_LEVEL_FOR_REUSE = 250
_MAX_GROUP_RATES = 500
# The kernel bandwidth of each refit around the threshold, in standard deviations of the score. A narrower one
# has less bias for the rows whose decisions change, and more variance. It was tuned on samples of UCI Adult.
_KERNEL_BANDWIDTHS = (0.5, 0.3, 0.3)
# Fractions of the net utility. A nonlinear score transform triples the training time and lengthens the
# scorecard, so it is tried only if the limits are costly, and kept only if it improves utility by this much.
_SUFFICIENT_UTILITY_FRACTION, _MIN_TRANSFORM_IMPROVEMENT = 0.75, 0.01


def fit_scorecard(dataset: Dataset, options: MitigationOptions) -> Policy:
    """Fit a scorecard on the rows of `dataset`, or on a sample of a large file or lazy frame."""
    records = ScorecardRecords.from_dataset(dataset, dataset.load_rows(sample=True))
    return fit_scorecard_policy(dataset, records, options)


def fit_scorecard_policy(
    dataset: Dataset, records: ScorecardRecords, options: MitigationOptions, *, has_holdout: bool = False
) -> Policy:
    """Fit a scorecard on `records`, which are some or all of the rows of `dataset`.

    `has_holdout` means that the caller evaluates the policy on other rows.
    """
    if (row_count := records.count.sum()) < _MIN_ROWS:
        raise InputError(
            f"A scorecard needs at least {_MIN_ROWS} rows; got {row_count:.0f}.", parameter="scores"
        )
    binned = bin_features(records, dataset.get_columns(Role.FEATURE), options.monotone or {})
    features, levels = binned.features, binned.levels
    levels_by_name = dict(zip(records.features, levels, strict=True))
    validate_no_leaked_features(records, levels_by_name)
    memberships = resolve_fit_memberships(records.tally, options, dataset)
    validate_group_probabilities(records, memberships, levels_by_name)

    are_probabilities = records.score.min() >= 0 and records.score.max() <= 1
    default_threshold = 0.5 if are_probabilities else None
    threshold = default_threshold if options.threshold is None else validate_threshold(options.threshold)
    baseline_threshold = None if threshold is None else min(threshold, to_float32_threshold(threshold))

    def select_baseline(sample: ScorecardSample) -> BoolArray:
        return sample.score >= require_baseline_threshold(baseline_threshold)

    def build_problem(*samples: ScorecardSample) -> MitigationProblem:
        return MitigationProblem(
            records.tally,
            options,
            memberships,
            get_imputed_classes(records.tally.outcomes),
            _sum_selected(samples, lambda sample: np.ones(len(sample.score))),
            _sum_selected(samples, lambda sample: sample.squared_weight_ratio),
            baseline_selected=None if baseline_threshold is None else _sum_selected(samples, select_baseline),
            has_accuracy=records.tally.labelled or bool(are_probabilities),
        )

    full_sample = ScorecardSample.from_records(records, levels, options)
    is_isolated = _mask_isolated_cells(records.tally, memberships, options)
    may_overfit = not has_holdout and row_count < _MIN_ROWS_PER_LEVEL_FOR_REUSE * binned.level_count
    is_split = options.confidence is not None or bool(may_overfit)
    training_sample, certification_sample = _split_sample(
        full_sample.select_cells(~is_isolated), is_disjoint=is_split
    )
    level_up_override = (
        (require_baseline_threshold(baseline_threshold), int(not options.adverse))
        if options.level_up
        else None
    )
    training_problem = build_problem(training_sample)
    score_transform = fit_score_calibration(training_sample, training_problem.is_positive)
    base_rule = ScorecardRule(
        tuple(features), 0.0, level_up_override, score_transform, has_decisive_reasons=True
    )
    monotone_constraints = build_monotone_constraints(features, binned.signs)
    direction_fit = _fit_directions_and_transform(
        training_sample, training_problem, base_rule, monotone_constraints
    )

    search = ScorecardSearch(
        certification_sample,
        build_problem(certification_sample),
        direction_fit.base_rule,
        direction_fit.directions,
        monotone_constraints,
    )
    fit_result = fit_and_certify(search)
    rule = fit_result.solution.parameters.rule
    summary_samples, summary_problem = [certification_sample], search.problem
    if is_isolated.any():
        summary_samples.append(full_sample.select_cells(is_isolated))
        summary_problem = build_problem(*summary_samples)
        solution = _evaluate_solution(fit_result.solution, summary_samples)
        unconstrained = fit_result.unconstrained and _evaluate_solution(
            fit_result.unconstrained, summary_samples
        )
        summary_result = replace(fit_result, solution=solution, unconstrained=unconstrained)
    else:
        summary_result = fit_result
    retained_weight = None
    if baseline_threshold is not None:
        retained_weight = _sum_selected(
            summary_samples, lambda sample: select_baseline(sample) & _compute_decisions(rule, sample)
        )
    summary = summarize_fit(summary_problem, summary_result, threshold, retained_weight)
    certification_fraction = float(
        sum(sample.count.sum() for sample in summary_samples) / records.count.sum()
    )

    before = None if baseline_threshold is None else np.concatenate([*map(select_baseline, summary_samples)])
    after = np.concatenate([_compute_decisions(rule, sample) for sample in summary_samples])
    trends = compute_feature_trends(rule.features, binned.kinds, summary_samples, before, after)
    notes = describe_undeclared_sentinels(records, dataset.get_columns(Role.FEATURE))
    if is_split:
        notes.append(
            f"The points were fitted on {1 - certification_fraction:.0%} of the rows; all rates are from the "
            f"other {certification_fraction:.0%}."
        )
    if randomized_attributes := [item.name for item in memberships if isinstance(item, RandomizedMembership)]:
        notes.append(
            f"The policy was fitted from randomized reports of {' and '.join(randomized_attributes)}; the "
            f"limits apply to the true groups."
        )
    if scored_features := [feature for feature in rule.features if any(feature.points)]:
        scored_levels = {feature.name: levels_by_name[feature.name] for feature in scored_features}
        points = sum(np.take(feature.points, scored_levels[feature.name]) for feature in scored_features)
        proxies = find_strong_proxies(records, memberships, scored_levels, np.asarray(points))
        fit_result = replace(fit_result, certificate=replace(fit_result.certificate, proxies=proxies))

    return build_policy(
        "scorecard",
        rule,
        search,
        fit_result,
        msgspec.structs.replace(summary, sample_fraction=certification_fraction, features=trends),
        score_columns=(dataset.get_columns(Role.SCORE)[0].name,),
        notes=notes,
        score_domain=infer_score_domain(records.score),
    )


def _mask_isolated_cells(
    tally: Tally, memberships: Sequence[Membership], options: MitigationOptions
) -> BoolArray:
    """Return the cells that are in no constraint and not in the objective, and so must not affect the rule.

    They are in an undersized group under every attribute. Under a budget their selections still count.
    """
    sample_size = tally.cell_sample_sizes
    has_budget = options.selection_rate is not None or options.max_selection_rate is not None
    is_isolated = np.full(len(sample_size), not has_budget)
    for membership in memberships:
        codes = membership.code + 1
        is_small = is_undersized(np.bincount(codes, sample_size), sample_size.sum())
        is_isolated &= is_small[codes] & membership.is_known & (membership.weights is None)
    return is_isolated & bool(sample_size @ is_isolated <= sample_size.sum() / 2)


def _sum_selected(
    samples: Sequence[ScorecardSample], select_rows: Callable[[ScorecardSample], BoolArray | FloatArray]
) -> FloatArray:
    return np.asarray(sum(sample.sum_selected(select_rows(sample).astype(float)) for sample in samples))


def _compute_decisions(rule: ScorecardRule, sample: ScorecardSample) -> BoolArray:
    return rule.compute_total_points(sample.score, sample.levels) >= rule.threshold


def _evaluate_solution(solution: ScorecardSolution, samples: Sequence[ScorecardSample]) -> ScorecardSolution:
    """Return `solution` with the weight that its rule selects in `samples`."""
    return replace(
        solution, selected=_sum_selected(samples, partial(_compute_decisions, solution.parameters.rule))
    )


def _split_sample(sample: ScorecardSample, *, is_disjoint: bool) -> tuple[ScorecardSample, ScorecardSample]:
    """Return the training sample, and the sample on which coefficients are optimized and certified."""
    row_count = sample.count.sum()
    if is_disjoint:
        return sample.split_by_person(compute_training_fraction(row_count))
    return (
        sample.split_by_person(MAX_TRAINING_ROWS / row_count)[0] if row_count > MAX_TRAINING_ROWS else sample
    ), sample


@dataclass(frozen=True)
class _DirectionFit:
    """A rule with zero points, its directions, and the last search and solution on the training sample."""

    base_rule: ScorecardRule
    directions: Directions
    search: ScorecardSearch
    solution: ScorecardSolution | None


def _fit_directions_and_transform(
    sample: ScorecardSample,
    problem: MitigationProblem,
    base_rule: ScorecardRule,
    monotone_constraints: Sequence[MonotoneConstraint],
) -> _DirectionFit:
    """Fit the directions on the score, or on a transform of it if that is clearly better."""
    level_counts = [len(feature.points) for feature in base_rule.features]
    rate_count = sum(len(spec.qualified_names) for spec in problem.constraint_specs)
    if sum(level_counts) > MAX_LEVELS or rate_count > _MAX_GROUP_RATES:
        raise InputError(
            t"A scorecard supports at most {MAX_LEVELS:,} feature levels and {_MAX_GROUP_RATES} group "
            t"rates; got {sum(level_counts):,} and {rate_count:,}. Use fewer {Parameter('features')}, groups "
            t"or strata."
        )
    if problem.fixed_selection_rate is not None:
        # Training needs only the neighborhood of the threshold, not the exact selection rate.
        problem.selection_rate_range = (
            problem.fixed_selection_rate - 0.01,
            problem.fixed_selection_rate + 0.01,
        )
    zero_distances = np.zeros(len(sample.score))
    initial_directions = fit_directions(
        sample, level_counts, problem.constraint_specs, zero_distances, problem.counts.weight
    )
    linear_fit = _refit_directions(sample, problem, base_rule, initial_directions, monotone_constraints)
    if problem.fixed_selection_rate is not None:
        return linear_fit  # a transform is binned, and its ties would make a fixed rate unattainable
    try:
        benchmark = UtilityBenchmark(linear_fit.search)
    except InfeasibleError:
        return linear_fit  # the certification sample determines whether the problem is infeasible

    def compute_utility_fraction(direction_fit: _DirectionFit) -> float:
        return (
            benchmark.compute_net_utility(direction_fit.solution)
            / benchmark.compute_net_utility(benchmark.unconstrained)
            if direction_fit.solution
            else 0.0
        )

    if compute_utility_fraction(linear_fit) >= _SUFFICIENT_UTILITY_FRACTION:
        return linear_fit
    transformed_fits = [
        _refit_directions(
            sample,
            problem,
            replace(base_rule, score_points=transform),
            initial_directions,
            monotone_constraints,
        )
        for transform in build_log_transforms(sample, base_rule)
    ]
    best_fit = max(transformed_fits, key=compute_utility_fraction, default=linear_fit)
    return (
        best_fit
        if compute_utility_fraction(best_fit)
        > compute_utility_fraction(linear_fit) + _MIN_TRANSFORM_IMPROVEMENT
        else linear_fit
    )


def _refit_directions(
    sample: ScorecardSample,
    problem: MitigationProblem,
    base_rule: ScorecardRule,
    free_directions: Directions,
    monotone_constraints: Sequence[MonotoneConstraint],
) -> _DirectionFit:
    """Refit the directions repeatedly, with kernel weights around the previous fit's threshold."""
    directions = free_directions
    for bandwidth in _KERNEL_BANDWIDTHS:
        search = ScorecardSearch(sample, problem, base_rule, directions, monotone_constraints)
        if not (solution := search.find_best(build_relaxed_constraints(search))):
            break
        threshold_distance = (
            (solution.parameters.total_scores - solution.parameters.rule.threshold)
            / (bandwidth * search.scale)
        ).clip(-1e3, 1e3)
        free_points = free_directions.points @ solution.parameters.coefficients
        free_directions = fit_directions(
            sample, directions.level_counts, problem.constraint_specs, threshold_distance, solution.selected
        )
        directions = free_directions.pool_levels(free_points, monotone_constraints)
    return _DirectionFit(base_rule, directions, search, solution)


METHOD = MethodSpec(
    fit_scorecard,
    DECISION_OPTIONS
    | {
        "group_probabilities",
        "features",
        "monotone",
        "scheme",
        "threshold",
        "level_up",
        "selection_rate",
        "indicators",
    },
)
