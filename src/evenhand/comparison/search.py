"""The search for an alternative: fitting scorecards, and evaluating every candidate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from evenhand.aggregation.cell_statistics import UNKNOWN, CellStatistics
from evenhand.aggregation.tallies import Tally
from evenhand.comparison.evaluator import (
    CandidateEvaluator,
    CompareOptions,
    list_compared_attributes,
    partition_cells,
    partition_derivable_cells,
)
from evenhand.comparison.paired_tally import EvaluationRows
from evenhand.comparison.ranked_scores import RankedScores
from evenhand.comparison.results import CandidateResult, ComparisonResult, ScorecardTrial
from evenhand.dataset.encoded_rows import EncodedRows
from evenhand.dataset.engines.sampling import MAX_SAMPLED_ROWS
from evenhand.dataset.model_scores import ModelScores, MultiModelDataset
from evenhand.dataset.roles import Role
from evenhand.errors import InfeasibleError, InputError
from evenhand.messages import Parameter, format_count, format_note
from evenhand.mitigation.options import MitigationOptions, MonotoneDirections
from evenhand.mitigation.outcome_imputation import validate_score_direction
from evenhand.mitigation.policy_builder import add_missing_scores
from evenhand.mitigation.scorecard.fitting import fit_scorecard_policy
from evenhand.mitigation.scorecard.holdout import compute_total_scores, split_rows
from evenhand.mitigation.scorecard.training_records import ScorecardRecords
from evenhand.policy.policy import Policy
from evenhand.policy.rules.scorecard import ScorecardRule
from evenhand.privacy.mechanisms.scheme import Scheme
from evenhand.report.suppression import DEFAULT_MIN_CELL, find_suppressed_cells
from evenhand.stats.grouping_notes import build_grouping_notes
from evenhand.stats.membership.base import Membership
from evenhand.stats.membership.factory import build_memberships
from evenhand.stats.membership.probabilistic import get_proxy_estimators
from evenhand.stats.membership.randomized import RandomizedMembership
from evenhand.stats.missing_at_random import validate_missing_at_random

# Each scorecard's limit as a fraction of the baseline's gaps. More scorecards would come closer to the
# tolerance, but would widen every confidence interval.
_GAP_FRACTIONS = (0.85, 0.7, 0.55, 0.4, 0.2)
_MIN_SCORECARD_LIMIT = 0.02  # a tighter limit would mostly fit noise
_MIN_SCORECARD_SAMPLE_SIZE = 500


@dataclass(frozen=True)
class FittedScorecards:
    """The attempted scorecards by name, and the rows that were held out to evaluate them."""

    trials: dict[str, ScorecardTrial] = field(default_factory=dict)
    policies: dict[str, Policy] = field(default_factory=dict)
    holdout_rows: EncodedRows | None = None


@dataclass(frozen=True)
class CandidateSearch:
    """The inputs of one comparison.

    `threshold` is the baseline's, and `candidate_thresholds` has those that the user set for other models.
    """

    dataset: MultiModelDataset
    models: ModelScores
    options: CompareOptions
    threshold: float
    candidate_thresholds: Mapping[str, float]
    scheme: Scheme | None
    indicators: Mapping[str, Sequence[str]] | None
    monotone: MonotoneDirections | None = None

    @cached_property
    def rows(self) -> EncodedRows:
        """The rows that every model has scored."""
        return self.models.aggregate_rows(None)

    def validate_outcomes(self, records: ScorecardRecords) -> None:
        """Check that accuracy can be estimated, and that the baseline's scores have the right direction."""
        outcomes = records.tally.outcomes
        if not records.tally.sums.count[..., :2].sum(axis=(0, 1)).all():
            raise InputError(
                t"Accuracy needs both positive and negative outcomes, but {Parameter('y')} has only one "
                t"class. Check it and {Parameter('pos_label')}."
            )
        # Against an inverted baseline, any noise would be a better model.
        sizes = records.count * (records.tally.cell_sample_sizes.sum() / records.count.sum())
        ranked_scores = self._rank_scores(self.rows)
        negatives, positives, _ = ranked_scores[0].sum_by_bin(sizes, records.outcome).T
        try:
            validate_score_direction(negatives, positives)
        except InfeasibleError as error:
            raise InputError(error.message, parameter="scores") from None
        if self.options.missing_outcomes == "random":
            for scores in ranked_scores:
                validate_missing_at_random(scores.sum_by_bin(sizes, records.outcome), outcomes)

    def fit_scorecards(self) -> FittedScorecards:
        """Fit a scorecard to each limit, from the development sample alone."""
        if not self.dataset.get_columns(Role.FEATURE):
            return FittedScorecards()
        # Reports publish the rules, which must not depend on the results of suppressed people.
        rows = self.remove_small_groups(self.rows, DEFAULT_MIN_CELL)
        records = ScorecardRecords.from_dataset(self.dataset, rows) if len(rows) else None
        if records is None or records.tally.cell_sample_sizes.sum() < _MIN_SCORECARD_SAMPLE_SIZE:
            raise InputError(
                t"Scorecards need at least {_MIN_SCORECARD_SAMPLE_SIZE} people, for a development sample and "
                t"a held-out sample. Provide more rows, or omit {Parameter('features')}."
            )
        development_rows, holdout_rows = split_rows(rows, records)
        records = ScorecardRecords.from_dataset(self.dataset, development_rows)
        single_attributes = replace(self, options=replace(self.options, intersections=False))
        gaps = single_attributes._create_evaluator(development_rows, records).compute_baseline_gaps()
        scorecards = FittedScorecards(holdout_rows=holdout_rows)
        for fraction in _GAP_FRACTIONS:
            if (name := f"scorecard {fraction:.0%}") in self.models.scores:
                raise InputError(
                    t"{name!r} is reserved for a scorecard. Rename that model in {Parameter('scores')}."
                )
            limits = {key: round(max(fraction * gap, _MIN_SCORECARD_LIMIT), 3) for key, gap in gaps.items()}
            try:
                scorecards.policies[name] = policy = self._fit_scorecard(records, limits)
            except InfeasibleError as error:
                scorecards.trials[name] = ScorecardTrial(limits, fraction, failure=format_note(error.message))
            else:
                scorecards.trials[name] = ScorecardTrial(
                    limits, fraction, policy.rule.format_sentences(), list(policy.notes)
                )
        return scorecards

    def evaluate_candidates(
        self, rows: EncodedRows, records: ScorecardRecords, scorecards: FittedScorecards
    ) -> ComparisonResult:
        """Evaluate the models on `rows`, whose encoding is `records`, and the scorecards on theirs."""
        options, tally = self.options, records.tally
        baseline_column, *candidate_columns = self.dataset.get_columns(Role.SCORE)
        evaluator = self._create_evaluator(rows, records)
        candidates = {
            column.name: evaluator.evaluate_candidate(scores, self.candidate_thresholds.get(column.name))
            for column, scores in zip(candidate_columns, self._rank_scores(rows)[1:], strict=True)
        }
        if scorecards.holdout_rows is not None:
            holdout_records = ScorecardRecords.from_dataset(self.dataset, scorecards.holdout_rows)
            holdout_evaluator = self._create_evaluator(scorecards.holdout_rows, holdout_records)
            for name, policy in scorecards.policies.items():
                assert isinstance(policy.rule, ScorecardRule)
                candidates[name] = holdout_evaluator.evaluate_candidate(
                    RankedScores(compute_total_scores(policy.rule, holdout_records))
                )
        metric_names = [metric.name for metric in options.metrics]
        memberships = self._build_memberships(tally)
        alternatives = [name for name, candidate in candidates.items() if candidate.verdict == "alternative"]
        is_selected = records.score >= self.models.resolve_threshold(self.threshold)
        missing_outcome_sizes = tally.sums.sample_size[
            ..., [outcome == UNKNOWN for outcome in tally.outcomes]
        ]
        return ComparisonResult(
            baseline_name=baseline_column.name,
            threshold=self.threshold,
            alternatives=sorted(
                alternatives, key=lambda name: _get_best_bound(candidates[name], metric_names)
            ),
            tolerance=float(options.tolerance),
            confidence=float(options.confidence),
            metric_names=metric_names,
            adverse=bool(options.adverse),
            assumptions=options.stated_assumptions,
            sample_size=round(tally.cell_sample_sizes.sum()),
            row_count=tally.rows,
            missing_prediction_count=tally.skipped_rows,
            selection_rate=float(np.average(is_selected, weights=rows.weight)),
            auc=evaluator.baseline_auc,
            missing_outcome_count=int(np.ceil(missing_outcome_sizes.sum().round(6))),
            outcomes_missing_at_random=options.missing_outcomes == "random",
            candidates=candidates,
            scorecards=scorecards.trials,
            randomized_attributes=[
                item.name for item in memberships if isinstance(item, RandomizedMembership)
            ],
            proxy_estimators=get_proxy_estimators(memberships),
            negative_values=tally.negative_values,
            nonresponse_counts=tally.nonresponse_counts,
            notes=[*build_grouping_notes(tally, memberships), *self._describe_rows()],
        )

    def remove_small_groups(self, rows: EncodedRows, min_cell: int) -> EncodedRows:
        """Drop the observed groups of fewer than `min_cell` people. If there are none, return `rows`.

        The people of unknown group count as one more group, which is the total minus the known groups.
        """
        tally, cell_indices = Tally.from_rows(self.dataset, rows)
        attributes = list_compared_attributes(
            self._build_memberships(tally), intersections=self.options.intersections
        )
        partitions = [partition_cells(memberships) for memberships in attributes.values()]
        partitions += partition_derivable_cells(
            self._build_memberships(tally), tally.cell_sample_sizes, min_cell
        )
        is_removed = find_suppressed_cells(tally.cell_sample_sizes, partitions, min_cell)
        return rows.select_rows(~is_removed[cell_indices]) if is_removed.any() else rows

    @cached_property
    def _ranked_scores(self) -> list[RankedScores]:
        return [RankedScores(scores) for scores in self.models.scores.values()]

    def _rank_scores(self, rows: EncodedRows) -> list[RankedScores]:
        """Return each model's scores in `rows`. Those of all the rows are cached."""
        if rows is self.rows:
            return self._ranked_scores
        return [RankedScores(rows.numbers[column]) for column in self.dataset.get_columns(Role.SCORE)]

    def _build_memberships(self, tally: Tally) -> list[Membership]:
        return build_memberships(
            tally,
            scheme=self.scheme,
            dataset=self.dataset,
            indicators=self.indicators,
            excluded_names=self.options.named_attributes,
        )

    def _create_evaluator(self, rows: EncodedRows, records: ScorecardRecords) -> CandidateEvaluator:
        sums = CellStatistics.from_arrays({"count": records.count, **rows.terms})
        is_selected = records.score >= self.models.resolve_threshold(self.threshold)
        return CandidateEvaluator(
            EvaluationRows(records.tally, records.cell, records.outcome, sums, is_selected),
            self._rank_scores(rows)[0],
            self._build_memberships(records.tally),
            self.options,
            len(self.models.scores) - 1 + len(_GAP_FRACTIONS) * bool(records.features),
        )

    def _fit_scorecard(self, records: ScorecardRecords, limits: dict[str, float]) -> Policy:
        options = self.options
        fit_options = MitigationOptions(
            max_gap=limits,
            constraints=options.constraints,
            intersections=False,
            exclude_small=options.exclude_small,
            missing_outcomes=options.missing_outcomes,
            missing_predictions=options.missing_predictions,
            missing_groups=options.missing_groups,
            accept_proxy_assumptions=options.accept_proxy_assumptions,
            adverse=options.adverse,
            confidence=None,
            selection_rate="today",
            threshold=self.threshold,
            scheme=self.scheme,
            indicators=self.indicators,
            monotone=self.monotone,
        )
        policy = fit_scorecard_policy(self.dataset, records, fit_options, has_holdout=True)
        return add_missing_scores(policy, self.dataset)

    def _describe_rows(self) -> list[str]:
        notes, missing_count = [], self.rows.missing_prediction_count
        if self.models.unscored_counts:
            counts = ", ".join(
                f"{name} lacks {count:,}" for name, count in self.models.unscored_counts.items()
            )
            notes.append(
                f"Every model excludes {format_count(missing_count, 'row')} with a missing score: {counts}."
            )
        if (
            self.dataset.data is not None
            and abs((len(self.rows) + missing_count) / MAX_SAMPLED_ROWS - 1) < 0.01
        ):
            notes.append(
                f"A file or lazy frame of over {MAX_SAMPLED_ROWS:,} rows is sampled to about that size."
            )
        return notes


def _get_best_bound(candidate: CandidateResult, metric_names: list[str]) -> float:
    """Return the lowest upper confidence bound among the changes in the constrained gaps."""
    changes = [item.gaps[name].change for item in candidate.attributes.values() for name in metric_names]
    return min(change.high for change in changes if change.high is not None)
