"""The steps of a scan: split the people, search one sample, and confirm on the other."""

from itertools import islice

import numpy as np

from evenhand.dataset.arrays import IntArray
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.encoding import MISSING_OUTCOME_CODE
from evenhand.dataset.roles import Role
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.progress import progress
from evenhand.stats.estimates import Estimate
from evenhand.stats.missing_at_random import validate_missing_at_random
from evenhand.subgroups.candidates import (
    MIN_CONTINUATION_SCORE,
    Candidate,
    iter_candidates,
)
from evenhand.subgroups.confirmation import Confirmation, ConfirmedCandidate
from evenhand.subgroups.contrast import OUTCOME_CLASSES, Contrast
from evenhand.subgroups.groups import ScannedGroups
from evenhand.subgroups.loading import LoadedRows
from evenhand.subgroups.options import ERROR_RATE, ScanOptions
from evenhand.subgroups.power import compute_detectable_effects
from evenhand.subgroups.results import Baseline, DetectableEffect, ScanMetadata, Subgroup
from evenhand.subgroups.sample import BinnedSample

# Testing more of the candidates below `MIN_CONTINUATION_SCORE` would only widen the intervals.
_MAX_WEAK_CANDIDATES = 3
_MIN_SEARCH_SAMPLE_SIZE = 10


class Scanner:
    """A dataset's rows, split into a search sample and a confirmation sample."""

    def __init__(self, dataset: Dataset, options: ScanOptions) -> None:
        self._options = options
        self._metric = metric = options.resolve_metric(has_outcomes=bool(dataset.get_columns(Role.OUTCOME)))
        has_groups = bool(dataset.get_columns(Role.ATTRIBUTE))
        if options.reference is not None and not has_groups:
            raise InputError(t"{Parameter('reference')} needs groups. Set {Parameter('sensitive_features')}.")
        self._loaded = loaded = LoadedRows.from_dataset(dataset, options)
        self._layouts = [feature.layout for feature in loaded.features]
        self._unsearchable_features = loaded.list_unsearchable_features()
        # The search sample is twice as large as the confirmation sample, to which `min_cell` applies.
        self._min_size = max(2 * options.min_cell, _MIN_SEARCH_SAMPLE_SIZE)

        sign = 1 if metric.needs_outcomes or options.adverse else -1
        zeros: IntArray = np.zeros(len(loaded.rows), dtype=np.intp)
        self._groups, cells, analyzed_indices = None, zeros, np.arange(len(zeros))
        self._contrasts = [Contrast(metric, sign, zeros[:1])]
        if has_groups:
            groups = ScannedGroups(
                dataset, loaded.rows, options.reference, options.indicators, options.min_cell
            )
            self._groups, self._contrasts = groups, groups.list_contrasts(metric, sign)
            cells, analyzed_indices = (
                groups.cell_indices,
                np.flatnonzero(~groups.is_masked[groups.cell_indices]),
            )

        self._controls_for_score = metric is ERROR_RATE and options.threshold is not None and not has_groups
        strata = loaded.stratify_by_score() if self._controls_for_score else zeros
        self._all_rows = BinnedSample(loaded.codes, cells, strata, loaded.classes, loaded.sums)
        self._analyzed_rows = self._all_rows.select_entries(analyzed_indices)
        self._is_outcome_missing = (
            loaded.classes % len(OUTCOME_CLASSES) == MISSING_OUTCOME_CODE
        ) & metric.needs_outcomes
        self._validate_outcomes()
        has_missing_outcomes = bool(self._is_outcome_missing[analyzed_indices].any())
        self._bounds_missing_outcomes = has_missing_outcomes and options.missing_outcomes == "unknown"
        persons = None if loaded.rows.person is None else loaded.rows.person[analyzed_indices]
        self._search_sample, self._confirmation_sample = self._analyzed_rows.split_by_person(persons)

    def run_scan(self) -> tuple[list[Subgroup], list[Baseline], ScanMetadata]:
        """Return the confirmed subgroups, the overall results, and the row accounting."""
        options, candidates = self._options, self._find_candidates()
        confirmation = Confirmation(
            candidates,
            self._all_rows,
            self._confirmation_sample,
            tail=options.tail,
            min_cell=options.min_cell,
            bounds_missing_outcomes=self._bounds_missing_outcomes,
        )
        subgroups = [self._build_subgroup(item) for item in confirmation.listed[: options.max_subgroups]]
        tail = options.tail / max(len(candidates), 1)
        baselines = [self._build_baseline(contrast, tail) for contrast in self._contrasts]
        return subgroups, baselines, self._build_metadata(len(candidates), confirmation)

    def _validate_outcomes(self) -> None:
        if self._is_outcome_missing.all():
            raise InputError(
                t"{Parameter('y_true')} is missing in every row that has a prediction. Check it."
            )
        if self._is_outcome_missing.any() and self._options.missing_outcomes == "random":
            loaded, class_count = self._loaded, len(OUTCOME_CLASSES)
            strata = loaded.stratify_by_score()
            indices = strata * class_count + loaded.classes % class_count
            sizes = np.bincount(indices, loaded.sums.sample_size, class_count * (int(strata.max()) + 1))
            validate_missing_at_random(sizes.reshape(-1, class_count).astype(float), OUTCOME_CLASSES)

    def _find_candidates(self) -> list[Candidate]:
        options, candidates = self._options, list[Candidate]()
        with progress("Searching for subgroups", len(self._contrasts)) as task:
            for contrast in self._contrasts:
                iterator = iter_candidates(
                    contrast, self._search_sample, self._layouts, options.max_conditions, self._min_size
                )
                candidates += islice(iterator, options.max_subgroups)
                task.done += 1
        candidates.sort(key=lambda item: -item.conjunction.score)
        strong_count = sum(item.conjunction.score >= MIN_CONTINUATION_SCORE for item in candidates)
        return candidates[: min(strong_count + _MAX_WEAK_CANDIDATES, 2 * options.max_subgroups)]

    def _build_subgroup(self, item: ConfirmedCandidate) -> Subgroup:
        (contrast, conjunction), estimates, counts = item.candidate, item.estimates, self._all_rows.sums.count
        selections = sorted(conjunction.conditions, key=lambda selection: selection.feature)
        size = counts[item.mask].sum()
        return Subgroup(
            conditions=tuple(self._loaded.features[s.feature].build_condition(s) for s in selections),
            size=int(size),
            fraction=float(size / counts.sum()),
            attribute=contrast.attribute,
            group=contrast.group,
            comparison_group=contrast.comparison_group,
            rate=estimates.rate,
            comparison_rate=estimates.comparison_rate,
            difference=estimates.difference,
            difference_elsewhere=estimates.difference_elsewhere,
        )

    def _build_baseline(self, contrast: Contrast, corrected_tail: float) -> Baseline:
        bounds_missing_outcomes = self._bounds_missing_outcomes
        overall, min_sample_size = contrast.estimate_overall(
            self._analyzed_rows, self._options.tail, bounds_missing_outcomes=bounds_missing_outcomes
        )
        if round(min_sample_size, 6) < self._options.min_cell:
            overall = Estimate(None, None, None)
        effects = compute_detectable_effects(
            contrast,
            self._search_sample,
            self._layouts,
            tail=corrected_tail,
            min_size=self._min_size,
            bounds_missing_outcomes=bounds_missing_outcomes,
        )
        if len(self._unsearchable_features) == len(self._layouts):
            effects = [DetectableEffect(item.fraction, None) for item in effects]
        return Baseline(contrast.attribute, contrast.group, contrast.comparison_group, overall, effects)

    def _build_metadata(self, candidate_count: int, confirmation: Confirmation) -> ScanMetadata:
        options, loaded, groups = self._options, self._loaded, self._groups
        unlabeled_counts = loaded.sums.count * self._is_outcome_missing
        return ScanMetadata(
            metric=self._metric.name,
            features=[feature.profile.name for feature in loaded.features],
            unsearchable_features=self._unsearchable_features,
            threshold=None if options.threshold is None else float(options.threshold),
            controls_for_score=self._controls_for_score,
            adverse=bool(options.adverse),
            confidence=float(options.confidence),
            max_conditions=int(options.max_conditions),
            max_subgroups=int(options.max_subgroups),
            missing_outcomes=options.missing_outcomes,
            row_count=len(loaded.rows),
            sample_size=round(loaded.sums.sample_size.sum()),
            search_sample_size=round(self._search_sample.sums.sample_size.sum()),
            confirmation_sample_size=round(self._confirmation_sample.sums.sample_size.sum()),
            candidate_count=candidate_count,
            blocked_count=confirmation.blocked_count,
            suppressed_count=confirmation.suppressed_count,
            missing_prediction_count=loaded.rows.missing_prediction_count,
            missing_prediction_counts=groups.tally.missing_counts if groups else {},
            missing_outcome_count=int(unlabeled_counts.sum()),
            missing_outcome_counts=groups.count_by_group(unlabeled_counts) if groups else {},
            unknown_group_counts=groups.count_unknown_rows() if groups else {},
            masked_count=int(loaded.sums.count.sum() - self._analyzed_rows.sums.count.sum()),
            uncompared_groups=groups.list_uncompared_groups() if groups else {},
            negative_values=loaded.labels.negative_values,
        )
