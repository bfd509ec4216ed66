"""The evidence on an audit's limits, collected from its estimators and passed to `evaluate_limit`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np
from msgspec import UNSET

from evenhand.auditing.metric_estimator import MetricEstimator
from evenhand.auditing.results import LimitResult
from evenhand.dataset.arrays import IntArray
from evenhand.messages import Parameter, format_note
from evenhand.stats.bias_bounds import BiasBounds
from evenhand.stats.group_set import GroupSet
from evenhand.stats.grouping import Grouping, Strata
from evenhand.stats.limits import Limit, LimitOptions
from evenhand.stats.missing_at_random import are_missing_predictions_informative
from evenhand.stats.missing_prediction_bias import format_unobserved_groups, sum_missing_predictions
from evenhand.stats.row_accounting import RowAccounting
from evenhand.stats.verdict import (
    AlternativeName,
    Blocker,
    BlockerCause,
    Disparity,
    Evidence,
    evaluate_limit,
    find_concealing_causes,
    is_limit_exceeded,
    select_biases,
)
lazy from evenhand.auditing.adjustment.estimator import AdjustmentEstimator

# Fewer missing predictions than this are not examined in a single stratum, as they occur by chance.
_MIN_CONCEALING_SIZE = 5


class _Stratum(NamedTuple):
    """A stratum's name, all its cells, and the grouping of those of known group."""

    name: str
    cells: IntArray
    grouping: Grouping


@dataclass
class LimitChecker:
    """Evaluates the limits of one audit.

    Attributes
    ----------
    adjustment : AdjustmentEstimator or None
        If given, the limits apply to its adjusted gap.
    strata : Strata or None
        None if there are no controls.
    notes : list of str
        The assumptions that a pass relies on or that the data contradict, for the tables checked so far.
    """

    estimator: MetricEstimator
    adjustment: AdjustmentEstimator | None
    strata: Strata | None
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.estimator.options.limited_error:  # the factors adjust the amounts, not their errors
            self.adjustment = None

    def check_limit(self, limit: Limit, groups: GroupSet) -> Iterator[LimitResult]:
        """Yield the result for each statistic that `limit` constrains."""
        options, is_stratified = self.estimator.options, self.strata is not None and self.adjustment is None
        get_alternative_evidence = cache(partial(self._collect_alternative_evidence, limit, groups))
        for name, (disparity, accounting) in self._collect_evidence(limit, groups).items():
            self._record_contradictions(limit, groups, accounting)
            evaluate = partial(evaluate_limit, limit, disparity, groups, accounting, options, options.tail)
            # Opposite gaps in different strata cancel in the average, so each stratum is checked as well.
            exceeding_strata, inconclusive_strata = None, list[str]()
            if is_stratified:
                exceeding_strata = self._find_exceeding_strata(limit, groups, name)
                if exceeding_strata and "missing_predictions" in select_biases(accounting, options):
                    inconclusive_strata = exceeding_strata
                    exceeding_strata = self._find_exceeding_strata(limit, groups, name, despite_missing=True)
            status = evaluate(exceeding_strata=exceeding_strata or ())
            # The alternatives are costly to estimate, and matter only if the interval is inside the limit.
            alternatives: dict[AlternativeName, Evidence] = {}
            if status.verdict != "over" and all(item.cause != "sampling_error" for item in status.blockers):
                alternatives = {key: evidence[name] for key, evidence in get_alternative_evidence().items()}
                status = evaluate(alternatives=alternatives) if alternatives else status
            if inconclusive_strata and status.verdict != "over":
                if all(item.cause != "missing_predictions" for item in status.blockers):
                    blocker = Blocker("missing_predictions", groups=tuple(inconclusive_strata))
                    status = evaluate(alternatives=alternatives, other_blockers=[blocker])
            elif status.verdict == "within" and self.strata is not None:
                # A pooled regression cannot tell whether the factors explain one stratum's gap.
                if not is_stratified and (
                    exceeding_strata := self._find_exceeding_strata(limit, groups, None)
                ):
                    blockers = [Blocker("unadjusted_strata", groups=tuple(exceeding_strata))]
                else:
                    statistic = name if is_stratified else None
                    blockers = self._find_stratum_blockers(limit, groups, statistic, accounting, alternatives)
                status = evaluate(other_blockers=blockers) if blockers else status
            if status.verdict == "within" and "missing_predictions" in select_biases(accounting, options):
                self._add_note(self.estimator.missing_prediction_note)
            yield LimitResult(
                attribute=limit.name,
                within_strata=is_stratified,
                kind="max_gap" if limit.kind == "gap" else "min_ratio",
                measure=name,
                limit=limit.value,
                relative=options.has_relative_gap,
                value=status.estimate.value,
                low=status.estimate.low,
                high=status.estimate.high,
                weighted=status.estimate.weighted,
                verdict=status.verdict,
                definition=limit,
                is_exceeded_overall=status.is_exceeded_overall,
                relies_on_unknown_group_rule=status.relies_on_unknown_group_rule or UNSET,
                blockers=list(status.blockers),
                subset=status.subset,
                unmeasured=groups.select_names(~disparity.has_estimate & ~groups.is_excluded),
                undersized_groups=groups.select_names(~groups.is_eligible & ~groups.is_excluded),
                compared_fraction=status.compared_fraction,
                mostly_missing_groups=self._list_mostly_missing_groups(limit, groups, accounting) or UNSET,
                exceeding_strata=UNSET if exceeding_strata is None else exceeding_strata,
            )

    @cached_property
    def _per_person_checker(self) -> LimitChecker | None:
        if not self.estimator.tally.sums.has_repeated_persons:
            return None
        adjustment = self.adjustment and self.adjustment.weight_by_person()
        return LimitChecker(self.estimator.weight_by_person(), adjustment, self.strata)

    def _collect_evidence(
        self, limit: Limit, groups: GroupSet, *, at_overall_mix: bool = False
    ) -> dict[str, Evidence]:
        estimator, evidence = self.estimator, dict[str, Evidence]()
        for name, (disparity, fraction) in estimator.build_statistics(groups, limit, self.strata).items():
            accounting = estimator.compute_accounting(groups, name, self.strata)
            if self.adjustment is None:
                evidence[name] = disparity, replace(accounting, shared_strata_fraction=fraction)
            else:
                evidence["adjusted"] = self.adjustment.adjust_evidence(
                    groups, accounting, at_overall_mix=at_overall_mix
                )
        return {
            name: (estimator.convert_to_limit_units(disparity, groups), accounting)
            for name, (disparity, accounting) in evidence.items()
        }

    def _collect_alternative_evidence(
        self, limit: Limit, groups: GroupSet
    ) -> dict[AlternativeName, dict[str, Evidence]]:
        evidence: dict[AlternativeName, dict[str, Evidence]] = {}
        if self.adjustment is not None:
            evidence["overall_mix"] = self._collect_evidence(limit, groups, at_overall_mix=True)
        if (checker := self._per_person_checker) is not None:
            evidence["per_person"] = checker._collect_evidence(limit, checker.estimator.match_groups(groups))
        if groups.within_area is not None:
            evidence["within_area"] = self._collect_evidence(limit, groups.within_area)
        return evidence

    def _find_stratum_blockers(
        self,
        limit: Limit,
        groups: GroupSet,
        name: str | None,
        accounting: RowAccounting,
        alternatives: Mapping[AlternativeName, Evidence],
    ) -> list[Blocker]:
        """Return why some stratum may exceed `limit`, although none is shown to exceed it per row."""
        if (checker := self._per_person_checker) is None:
            return self._find_concealed_strata(limit, groups, name, accounting)
        person_groups = checker.estimator.match_groups(groups)
        if checker._find_exceeding_strata(limit, person_groups, name):
            return [Blocker("per_person")]
        blockers = self._find_concealed_strata(limit, groups, name, accounting)
        return blockers or checker._find_concealed_strata(
            limit, person_groups, name, alternatives["per_person"][1]
        )

    def _find_exceeding_strata(
        self, limit: Limit, groups: GroupSet, name: str | None, *, despite_missing: bool = False
    ) -> list[str]:
        """Return the strata in which the statistic `name`, or any for None, is shown to exceed `limit`.

        The significance level has a Bonferroni correction for the number of strata compared. With
        `despite_missing`, the excess must hold whatever the stratum's missing predictions are.
        """
        strata = [stratum for stratum in self._list_strata(groups) if stratum.grouping.group_count > 1]
        exceeding_strata = []
        for stratum in strata:
            stratum_groups, disparities = self._measure_stratum(limit, groups, stratum, name)
            tail = self.estimator.options.tail / len(strata)
            for key, disparity in disparities.items():
                is_exceeded = is_limit_exceeded(limit, disparity, stratum_groups, tail)
                if is_exceeded and despite_missing:
                    accounting = self.estimator.compute_accounting(stratum_groups, key, None, stratum.cells)
                    bias = accounting.missing_predictions
                    is_exceeded = is_limit_exceeded(limit, disparity, stratum_groups, tail, bias)
                if is_exceeded:
                    exceeding_strata.append(stratum.name)
                    break
        return exceeding_strata

    def _find_concealed_strata(
        self, limit: Limit, groups: GroupSet, name: str | None, accounting: RowAccounting
    ) -> list[Blocker]:
        """Return by cause the strata whose excluded rows could conceal that they exceed `limit`.

        `accounting` is the whole sample's. Unknown groups and strata count only if it shows that they are not
        random, since in one of many strata they would often have a large effect by chance.
        """
        estimator, options = self.estimator, self.estimator.options
        causes = _select_informative_biases(accounting, options).keys()
        if not causes:
            return []
        tally, strata = estimator.tally, self._list_strata(groups)
        tail = options.tail / max(1, sum(stratum.grouping.group_count > 1 for stratum in strata))
        missing = tally.sum_missing_predictions([], np.arange(len(tally.cells)))
        names_by_cause: defaultdict[BlockerCause, dict[str, None]] = defaultdict(dict)
        for stratum in strata:
            missing_size = (
                missing.by_cell.sample_size[stratum.cells].sum() + missing.unassigned.sample_size.sum()
            )
            if causes == {"missing_predictions"} and missing_size < _MIN_CONCEALING_SIZE:
                continue
            stratum_groups, disparities = self._measure_stratum(limit, groups, stratum, name)
            stratum_causes: list[BlockerCause] = []
            if "missing_predictions" in causes and self._has_unobserved_group(groups, stratum):
                stratum_causes.append("missing_predictions")
            for key, disparity in disparities.items():
                stratum_accounting = estimator.compute_accounting(stratum_groups, key, None, stratum.cells)
                biases = _select_informative_biases(stratum_accounting, options)
                biases = {cause: bias for cause, bias in biases.items() if cause in causes}
                if len(stratum_groups) > 1:
                    stratum_causes += find_concealing_causes(limit, disparity, stratum_groups, biases, tail)
                elif "unknown_groups" in biases:  # those rows may be all of another group
                    stratum_causes.append("unknown_groups")
            for cause in stratum_causes:
                names_by_cause[cause][stratum.name] = None
        return [Blocker(cause, groups=tuple(names)) for cause, names in names_by_cause.items()]

    def _has_unobserved_group(self, groups: GroupSet, stratum: _Stratum) -> bool:
        """Return whether `stratum` has enough people to compare in groups that have no prediction there."""
        missing = sum_missing_predictions(self.estimator.tally, stratum.grouping, stratum.cells)
        names = set(format_unobserved_groups(missing)) & set(groups.select_names(~groups.is_excluded))
        return bool(names) and bool(missing.unobserved.sample_size.sum() >= _MIN_CONCEALING_SIZE)

    def _list_strata(self, groups: GroupSet) -> list[_Stratum]:
        assert self.strata is not None
        return [
            _Stratum(name, cells, grouping)
            for name, cells in zip(self.strata.names, self.strata.cells, strict=True)
            if (grouping := Grouping.from_known_cells(groups.grouping.memberships, cells)) is not None
        ]

    def _measure_stratum(
        self, limit: Limit, groups: GroupSet, stratum: _Stratum, name: str | None
    ) -> tuple[GroupSet, dict[str, Disparity]]:
        """Return the part of `groups` in `stratum`, and its statistic `name`, or all statistics for None."""
        estimator, grouping = self.estimator, stratum.grouping
        excluded_codes = _to_code_tuples(groups.grouping.codes[groups.is_excluded])
        is_excluded = [codes in excluded_codes for codes in map(tuple, grouping.codes.tolist())]
        stratum_groups = replace(
            estimator.build_group_set(grouping, grouping.cells), is_excluded=np.array(is_excluded)
        )
        lacks_reference = groups.named_reference is not None and stratum_groups.named_reference is None
        if limit.kind == "ratio" and lacks_reference:
            return stratum_groups, {}
        return stratum_groups, {
            key: estimator.convert_to_limit_units(statistic.disparity, stratum_groups)
            for key, statistic in estimator.build_statistics(stratum_groups, limit, None).items()
            if name in (None, key)
        }

    def _list_mostly_missing_groups(
        self, limit: Limit, groups: GroupSet, accounting: RowAccounting
    ) -> list[str]:
        if accounting.missing_predictions is None:
            return []
        grouping, row_counts = groups.grouping, self.estimator.compute_group_sizes(groups.grouping).row_counts
        missing_counts = sum_missing_predictions(self.estimator.tally, grouping).by_cell.count.sum(axis=1)
        is_mostly_missing = grouping.sum_by_group(missing_counts[grouping.cells]) > row_counts
        names = [*groups.select_names(is_mostly_missing & ~groups.is_excluded), *accounting.unobserved_groups]
        return [f"{limit.name} {name}" for name in names]

    def _record_contradictions(self, limit: Limit, groups: GroupSet, accounting: RowAccounting) -> None:
        options, contradictions = self.estimator.options, {}
        if options.missing_groups == "random" and accounting.is_nonresponse_informative:
            contradictions["missing_groups"] = t"the results of the people of unknown {limit.name}"
        elif options.missing_groups == "random" and accounting.are_unknown_strata_informative:
            contradictions["missing_groups"] = t"the results of the people of unknown stratum"
        if options.missing_predictions == "random" and are_missing_predictions_informative(
            self.estimator.tally, groups.grouping
        ):
            contradictions["missing_predictions"] = t"the true outcomes of the rows without a result"
        for parameter, subject in contradictions.items():
            note = format_note(
                t"The data contradict {Parameter(parameter)}: {subject} differ significantly from the "
                t"others, so they are not a random sample. The verdicts still rely on that assumption."
            )
            self._add_note(note)

    def _add_note(self, note: str | None) -> None:
        if note is not None and note not in self.notes:
            self.notes.append(note)


def _to_code_tuples(codes: IntArray) -> set[tuple[int, ...]]:
    return set(map(tuple, codes.tolist()))


def _select_informative_biases(
    accounting: RowAccounting, options: LimitOptions
) -> dict[BlockerCause, BiasBounds]:
    """Return the biases that a limit must survive, except those of nonresponse that appears random."""
    biases = select_biases(accounting, options)
    if not accounting.is_nonresponse_informative:
        biases.pop("unknown_groups", None)
    if not accounting.are_unknown_strata_informative:
        biases.pop("unknown_strata", None)
    return biases
