"""Evaluating one candidate against the baseline: every change, and the verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np
lazy from scipy.sparse.csgraph import connected_components

from evenhand.comparison import changes
from evenhand.comparison.changes import PairedRates
from evenhand.comparison.paired_tally import MODELS, EvaluationRows, PairedTally
from evenhand.comparison.ranked_scores import RankedScores
from evenhand.comparison.results import (
    AttributeChange,
    CandidateResult,
    CandidateVerdict,
    Change,
    DecisionSource,
    GroupChange,
    ModelValues,
)
from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray, cross_codes
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.stats.bias_bounds import BiasBounds
from evenhand.stats.estimates import Estimate, to_optional_floats
from evenhand.stats.group_set import GroupSet
from evenhand.stats.grouping import Grouping
from evenhand.stats.limits import Limit, LimitOptions, enumerate_attribute_combinations
from evenhand.stats.membership.base import Membership
from evenhand.stats.metrics import METRICS, SELECTION_RATE, Metric
from evenhand.stats.reference_groups import resolve_reference_groups
from evenhand.stats.row_accounting import RowAccounting, compute_rate_accounting
from evenhand.stats.validation import validate_number
from evenhand.stats.verdict import AlternativeName, Blocker, Disparity, LimitStatus, evaluate_limit

MAX_COMPARED_GROUPS = 200  # the time is quadratic in the number of groups
# No model changes the base rate, and the false negative rate has the same gap as the true positive rate.
_REPORTED_METRICS = [
    metric for name, metric in METRICS.items() if name not in ("base_rate", "false_negative_rate")
]


@dataclass(frozen=True)
class CompareOptions(LimitOptions):
    """The arguments of `compare` that do not describe columns."""

    tolerance: float = 0.01
    confidence: float = 0.95

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_number("tolerance", self.tolerance, 0, 0.5, "from 0 to 0.5, such as 0.01 for one point")
        validate_number("confidence", self.confidence, 0.5, 0.999999, "from 0.5 to 0.999999, such as 0.95")


@dataclass(frozen=True)
class _AttributeGroups:
    """The groups of one attribute or intersection.

    `membership_weights` has a matrix of cells x groups for each estimator variant, as has
    `within_area_weights` if there is a geography.
    """

    groups: GroupSet
    membership_weights: list[FloatArray]
    within_area_weights: list[FloatArray] | None


@dataclass(frozen=True)
class _GapChange:
    """The change in a gap as a `Disparity`, so that narrowing is a limit of zero on it.

    The groups are fixed in advance, and a bias has one entry: that of the change itself.
    """

    change: Change
    has_estimate: BoolArray

    def estimate_disparity(self, group_mask: BoolArray, tail: float) -> Estimate:
        return self.change.change

    def compute_best_bound(self, group_mask: BoolArray, tail: float, bias: BiasBounds) -> float | None:
        low = self.change.change.low
        return None if low is None else low - float(bias.below[0])

    def compute_worst_bound(
        self, group_mask: BoolArray, tail: float, bias: BiasBounds | None
    ) -> float | None:
        high = self.change.change.high
        return high if high is None or bias is None else high + float(bias.above[0])


def list_compared_attributes(
    memberships: Sequence[Membership], *, intersections: bool | None
) -> dict[str, list[Membership]]:
    """Return the memberships of each attribute, and optionally of each intersection, by name."""
    combinations = enumerate_attribute_combinations([membership.name for membership in memberships])
    return {
        name: [memberships[index] for index in indices]
        for name, indices in combinations.items()
        if len(indices) == 1 or intersections
    }


def partition_cells(memberships: Sequence[Membership]) -> IntArray:
    """Return each cell's group in the intersection of `memberships`, with unknown as one more value.

    An inferred attribute has no observed groups, so it is only known or unknown.
    """
    codes = [item.code + 1 if item.weights is None else item.is_known.astype(np.intp) for item in memberships]
    return cross_codes(codes, [int(values.max()) + 1 for values in codes])[1]


def partition_derivable_cells(
    memberships: Sequence[Membership], sample_sizes: FloatArray, min_cell: int
) -> list[IntArray]:
    """Return partitions whose groups follow by subtracting the groups of one attribute from another's.

    Two attributes' groups are the nodes of a graph, whose edges are their intersections of at least
    `min_cell` people. The smaller intersections that leave a component sum to such a difference.
    """
    partitions = []
    for first, second in combinations([partition_cells([item]) for item in memberships], 2):
        nodes = np.array([first, second + first.max() + 1])
        sizes = np.zeros((nodes.max() + 1, nodes.max() + 1))
        np.add.at(sizes, (nodes[0], nodes[1]), sample_sizes)
        components = connected_components(sizes.round(6) >= min_cell, directed=False)[1][nodes]
        partitions += [np.where(components[0] == components[1], 0, ends + 1) for ends in components]
    return partitions


class CandidateEvaluator:
    """Evaluates candidates on one set of rows.

    The error probability 1 - `confidence` is divided equally among the `candidate_count` candidates, and for
    gaps also among the constrained ones (Bonferroni), with half for each confidence bound. A candidate is
    wrongly named an alternative only if a gap's upper bound or the accuracy's lower bound fails.
    """

    def __init__(
        self,
        rows: EvaluationRows,
        baseline_scores: RankedScores,
        memberships: Sequence[Membership],
        options: CompareOptions,
        candidate_count: int,
    ) -> None:
        self._rows, self._baseline_scores, self._options = rows, baseline_scores, options
        self._missing_at_random = options.missing_outcomes == "random"
        self._references = resolve_reference_groups(options.reference, memberships)
        self._attributes = {
            name: self._build_attribute_groups(name, items)
            for name, items in list_compared_attributes(
                memberships, intersections=options.intersections
            ).items()
        }
        self._accuracy_tail = (1 - options.confidence) / 2 / candidate_count
        self._gap_tail = self._accuracy_tail / (len(self._attributes) * len(options.metrics))

    def evaluate_candidate(self, scores: RankedScores, threshold: float | None = None) -> CandidateResult:
        """Evaluate `scores` at `threshold`. By default decisions are kept, and other scores are matched."""
        source: DecisionSource = "matched_threshold" if threshold is None else "own_threshold"
        if threshold is None and scores.is_binary:
            source, threshold = "given_decisions", 1.0
        options, paired = self._options, PairedTally.from_scores(self._rows, scores, threshold)
        accuracy = changes.estimate_accuracy_change(
            paired, self._rows.tally.outcomes, self._accuracy_tail, missing_at_random=self._missing_at_random
        )
        attributes = {name: self._compare_attribute(item, paired) for name, item in self._attributes.items()}
        narrowed, widened, statuses = [], [], list[LimitStatus]()
        for name, attribute in attributes.items():
            gaps = {metric: attribute.gaps[metric.name] for metric in options.metrics}
            gap_statuses = [
                self._evaluate_narrowing(name, attribute, paired, metric)
                for metric, gap in gaps.items()
                if gap.is_significant_decrease
            ]
            if any(status.verdict == "within" for status in gap_statuses):
                narrowed.append(name)
            statuses += gap_statuses
            has_lower_ratio = SELECTION_RATE in gaps and attribute.lowest_impact_ratio.is_significant_decrease
            if has_lower_ratio or any(gap.is_significant_increase for gap in gaps.values()):
                widened.append(name)
        verdict = self._determine_verdict(narrowed, widened, accuracy.change)
        blockers = [item for status in statuses for item in status.blockers if verdict == "no_gap_narrowed"]
        if verdict == "alternative" and not self._is_accuracy_robust(accuracy.change):
            verdict, blockers = "cost_undecided", [Blocker("missing_predictions")]
        gains, losses = self._compute_gains_and_losses(paired)
        selection_rates = (paired.get_selection_probabilities(model) for model in MODELS)
        return CandidateResult(
            verdict=verdict,
            narrowed_attributes=narrowed,
            widened_attributes=widened,
            blockers=list({blocker.cause: blocker for blocker in blockers}.values()),
            relies_on_unknown_group_rule=verdict == "alternative"
            and all(item.relies_on_unknown_group_rule for item in statuses if item.verdict == "within"),
            sample_size=round(paired.sums.sample_size.sum()),
            decision_source=source,
            threshold=paired.threshold,
            tie_probability=paired.tie_probability,
            tie_count=paired.tie_count,
            gain_count=float(gains.sum()),
            loss_count=float(losses.sum()),
            selection_rate=ModelValues(
                *(float(np.average(item, weights=paired.sums.weight)) for item in selection_rates)
            ),
            auc=ModelValues(self.baseline_auc, self._compute_auc(scores)),
            accuracy=accuracy,
            attributes=attributes,
        )

    def compute_baseline_gaps(self) -> dict[str, float]:
        """Return the baseline's largest constrained gap for each attribute, from the complete cases."""
        paired = PairedTally.from_scores(self._rows, RankedScores(self._rows.baseline.astype(float)), 1.0)
        gaps = dict.fromkeys(self._attributes, 0.0)
        for name, attribute in self._attributes.items():
            for metric in self._options.metrics:
                for variant in self._build_paired_rates(attribute.membership_weights, paired, metric):
                    rates = variant.get_rates("baseline")
                    if len(compared_rates := rates[attribute.groups.is_eligible & np.isfinite(rates)]):
                        gaps[name] = max(gaps[name], float(np.ptp(compared_rates)))
        return gaps

    @cached_property
    def baseline_auc(self) -> float | None:
        """The AUC of the current model."""
        return self._compute_auc(self._baseline_scores)

    def _compute_auc(self, scores: RankedScores) -> float | None:
        return scores.compute_auc(self._rows.sums.weight, self._rows.outcome)

    def _build_attribute_groups(self, name: str, memberships: list[Membership]) -> _AttributeGroups:
        tally = self._rows.tally
        cell_sizes = tally.cell_sample_sizes
        grouping = Grouping.from_known_cells(memberships, np.arange(len(cell_sizes)))
        if grouping is None or grouping.group_count < 2:
            raise InputError(
                t"{name} has fewer than two groups, so it has no gap. Remove it from "
                t"{Parameter('sensitive_features')}."
            )
        if grouping.group_count > MAX_COMPARED_GROUPS:
            raise InputError(
                t"{name} has {grouping.group_count:,} groups, and models are compared on at most "
                t"{MAX_COMPARED_GROUPS}. Combine groups with {Parameter('merge')} or {Parameter('bands')}."
            )
        membership_weights = self._compute_membership_weights(grouping)
        groups = GroupSet.from_grouping(
            grouping,
            np.maximum(cell_sizes @ membership_weights[-1], 0),
            tally.cell_totals.weight @ membership_weights[-1],
            cell_sample_sizes=cell_sizes,
            total_sample_size=float(cell_sizes.sum()),
            references=self._references,
            exclude_small=self._options.exclude_small,
        )
        within_area_weights = None
        if groups.within_area is not None:
            within_area_weights = self._compute_membership_weights(groups.within_area.grouping)
        return _AttributeGroups(groups, membership_weights, within_area_weights)

    def _compute_membership_weights(self, grouping: Grouping) -> list[FloatArray]:
        sums = self._rows.tally.sums.select(grouping.cells).sum_over("bin", "outcome")
        variants = grouping.compute_variant_weights(sums.weight, sums.squared_weight)
        matrices = np.zeros((len(variants), len(self._rows.tally.cells), grouping.group_count))
        matrices[:, grouping.cells] = [grouping.build_membership_matrix(weights) for weights in variants]
        return list(matrices)

    def _evaluate_narrowing(
        self, name: str, attribute_change: AttributeChange, paired: PairedTally, metric: Metric
    ) -> LimitStatus:
        """Decide whether a significant decrease in a gap holds for everyone."""
        attribute, tally, options = self._attributes[name], self._rows.tally, self._options
        groups = attribute.groups
        rates = self._build_paired_rates(attribute.membership_weights[:1], paired, metric)[0]
        has_estimate = rates.has_rate | ~groups.is_eligible
        baseline, candidate = (
            compute_rate_accounting(tally, groups, metric, options, sums=paired.sum_by_decision(model, tally))
            for model in MODELS
        )

        def bound_change(*biases: BiasBounds | None) -> BiasBounds | None:
            """The candidate's gap may be larger than estimated while the baseline's is smaller."""
            shifts = [bias.compute_max_gap_shift(groups.is_eligible) for bias in biases if bias is not None]
            return BiasBounds(np.array([sum(shifts)]), np.array([sum(shifts)])) if shifts else None

        accounting = replace(
            candidate,
            missing_predictions=bound_change(baseline.missing_predictions, candidate.missing_predictions),
            unknown_groups=bound_change(baseline.unknown_groups, candidate.unknown_groups),
            worst_case_unknown_groups=bound_change(
                baseline.worst_case_unknown_groups, candidate.worst_case_unknown_groups
            ),
            # A further group can only widen the baseline's gap.
            unreported_group=bound_change(candidate.unreported_group),
        )
        alternatives: dict[AlternativeName, tuple[Disparity, RowAccounting]] = {}
        if paired.sums.has_repeated_persons:
            per_person = replace(paired, sums=paired.sums.weight_by_person())
            variants = self._build_paired_rates(attribute.membership_weights, per_person, metric)
            alternatives["per_person"] = (
                _GapChange(self._estimate_gap_change(groups, variants), has_estimate),
                accounting,
            )
        if attribute.within_area_weights is not None:
            rates = self._build_paired_rates(attribute.within_area_weights[:1], paired, metric)[0]
            change = _GapChange(
                attribute_change.within_area_gaps[metric.name], rates.has_rate | ~groups.is_eligible
            )
            alternatives["within_area"] = change, accounting
        return evaluate_limit(
            Limit(name, (), "gap", 0.0, (metric,)),
            _GapChange(attribute_change.gaps[metric.name], has_estimate),
            groups,
            accounting,
            options,
            self._gap_tail,
            alternatives=alternatives,
        )

    def _determine_verdict(
        self, narrowed: list[str], widened: list[str], accuracy: Estimate
    ) -> CandidateVerdict:
        if widened:
            return "widens_a_gap"
        if not narrowed:
            return "no_gap_narrowed"
        if accuracy.low is not None and accuracy.low >= -self._options.tolerance:
            return "alternative"
        if accuracy.high is not None and accuracy.high < -self._options.tolerance:
            return "too_costly"
        return "cost_undecided"

    def _is_accuracy_robust(self, accuracy: Estimate) -> bool:
        """Return whether the loss is tolerable even if only the baseline is right on every unscored row."""
        tally = self._rows.tally
        if tally.missing_predictions is None or self._options.missing_predictions == "random":
            return True
        missing_weight = float(tally.missing_predictions.sums.weight.sum())
        fraction = missing_weight / (missing_weight + float(tally.sums.weight.sum()))
        return (
            accuracy.low is not None and accuracy.low * (1 - fraction) - fraction >= -self._options.tolerance
        )

    def _build_paired_rates(
        self, membership_weights: list[FloatArray], paired: PairedTally, metric: Metric
    ) -> list[PairedRates]:
        """Return the rates under each estimator variant."""
        outcomes = self._rows.tally.outcomes
        return [
            PairedRates(
                paired, weights[paired.cell], metric, outcomes, missing_at_random=self._missing_at_random
            )
            for weights in membership_weights
        ]

    def _compare_attribute(self, attribute: _AttributeGroups, paired: PairedTally) -> AttributeChange:
        groups, gaps, min_denominators, within_area_gaps = attribute.groups, {}, {}, {}
        for metric in _REPORTED_METRICS:
            variants = self._build_paired_rates(attribute.membership_weights, paired, metric)
            gaps[metric.name] = self._estimate_gap_change(groups, variants)
            min_denominators[metric.name] = variants[-1].compute_min_denominator(groups.is_eligible)
            if attribute.within_area_weights is not None and metric in self._options.metrics:
                variants = self._build_paired_rates(attribute.within_area_weights, paired, metric)
                within_area_gaps[metric.name] = self._estimate_gap_change(groups, variants)
        favorable_metric = SELECTION_RATE.to_complement() if self._options.adverse else SELECTION_RATE
        variants = self._build_paired_rates(attribute.membership_weights, paired, favorable_metric)
        entry_weights = attribute.membership_weights[0][paired.cell]
        columns = zip(
            groups.sample_sizes.tolist(),
            groups.is_eligible.tolist(),
            *(to_optional_floats(variants[0].get_rates(model)) for model in MODELS),
            *(
                np.maximum(counts @ entry_weights, 0).tolist()
                for counts in self._compute_gains_and_losses(paired)
            ),
            strict=True,
        )
        return AttributeChange(
            gaps=gaps,
            lowest_impact_ratio=_combine_variant_changes(
                [self._estimate_min_ratio_change(groups, rates) for rates in variants]
            ),
            groups={name: GroupChange(*values) for name, values in zip(groups.names, columns, strict=True)},
            unknown_count=max(0, round(paired.sums.sample_size.sum() - groups.sample_sizes.sum())),
            within_area_gaps=within_area_gaps,
            min_denominators=min_denominators,
        )

    def _estimate_gap_change(self, groups: GroupSet, variants: list[PairedRates]) -> Change:
        variant_changes = []
        for rates in variants:
            high, low = _enumerate_ordered_pairs(groups.is_eligible & rates.has_rate)
            variant_changes.append(
                rates.estimate_max_disparity_change(changes.compute_difference, high, low, self._gap_tail)
            )
        return _combine_variant_changes(variant_changes)

    def _estimate_min_ratio_change(self, groups: GroupSet, rates: PairedRates) -> Change:
        high, low = _enumerate_ordered_pairs(groups.is_eligible & rates.has_rate)
        disparity: changes.DisparityFunction = changes.compute_symmetric_ratio_shortfall
        if groups.named_reference is not None:
            is_reference_pair = high == groups.named_reference
            high, low = high[is_reference_pair], low[is_reference_pair]
            disparity = changes.compute_reference_ratio_shortfall
        shortfall = rates.estimate_max_disparity_change(disparity, high, low, self._gap_tail)

        def subtract_optional(minuend: int, subtrahend: float | None) -> float | None:
            return None if subtrahend is None else minuend - subtrahend

        change = shortfall.change
        return Change(
            subtract_optional(1, shortfall.baseline),
            subtract_optional(1, shortfall.candidate),
            Estimate(*(subtract_optional(0, value) for value in (change.value, change.high, change.low))),
        )

    def _compute_gains_and_losses(self, paired: PairedTally) -> tuple[FloatArray, FloatArray]:
        """Return by entry the people who gain the favorable decision, and those who lose it."""
        sign = -1 if self._options.adverse else 1
        net_gain = sign * paired.sums.sample_size * (paired.candidate - paired.baseline)
        return np.maximum(net_gain, 0), np.maximum(-net_gain, 0)


def _combine_variant_changes(variant_changes: list[Change]) -> Change:
    """Return the first variant's change, with an interval that covers those of all the variants."""
    if len(variant_changes) == 1:
        return variant_changes[0]
    lows, highs = np.array([[item.change.low, item.change.high] for item in variant_changes], dtype=float).T
    low, high = to_optional_floats(np.array([lows.min(), highs.max()]))
    linear, weighted = variant_changes[0], variant_changes[-1]
    return Change(
        linear.baseline, linear.candidate, Estimate(linear.change.value, low, high, weighted.change.value)
    )


def _enumerate_ordered_pairs(group_mask: BoolArray) -> tuple[IntArray, IntArray]:
    first, second = np.nonzero(np.outer(group_mask, group_mask) & ~np.eye(len(group_mask), dtype=bool))
    return first, second
