"""The contrasts between groups that a scan for gaps searches, and its row accounting by group."""

from collections.abc import Mapping, Sequence

import numpy as np

from evenhand.aggregation.tallies import Tally
from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.encoded_rows import EncodedRows
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.report.suppression import select_masked_groups
from evenhand.stats.group_set import GroupSet
from evenhand.stats.grouping import Grouping
from evenhand.stats.membership.base import UNKNOWN_CODE
from evenhand.stats.membership.factory import build_memberships
from evenhand.stats.metrics import Metric
from evenhand.stats.reference_groups import resolve_reference_groups
from evenhand.subgroups.contrast import EXCLUDED, Contrast

MAX_CONTRASTS = 50
OTHER_GROUPS_LABEL = "all other groups"


class ScannedGroups:
    """The groups of each attribute of `dataset`.

    Attributes
    ----------
    tally : Tally
    cell_indices : int array
        Each row's cell in `tally`.
    is_masked : bool array
        The cells of the groups that are too small for any published result to depend on them.
    """

    def __init__(
        self,
        dataset: Dataset,
        rows: EncodedRows,
        reference: object,
        indicators: Mapping[str, Sequence[str]] | None,
        min_cell: int,
    ) -> None:
        self.tally, self.cell_indices = Tally.from_rows(dataset, rows)
        memberships = build_memberships(self.tally, dataset=dataset, indicators=indicators)
        references, totals = resolve_reference_groups(reference, memberships), self.tally.cell_totals
        self._min_cell = min_cell
        self._group_sets: dict[str, GroupSet] = {}
        self._codes: dict[str, IntArray] = {}
        for membership in memberships:
            grouping = Grouping([membership], np.flatnonzero(membership.is_known))
            self._group_sets[membership.name] = GroupSet.from_grouping(
                grouping,
                grouping.sum_by_group(totals.sample_size[grouping.cells]).round(6),
                grouping.sum_by_group(totals.weight[grouping.cells]),
                cell_sample_sizes=totals.sample_size,
                total_sample_size=float(totals.sample_size.sum()),
                references=references,
                exclude_small=False,
            )
            self._codes[membership.name] = np.full(len(self.tally.cells), UNKNOWN_CODE)
            self._codes[membership.name][grouping.cells] = grouping.block_index
        sizes = {
            name: dict(
                enumerate(np.bincount(codes - UNKNOWN_CODE, totals.sample_size).tolist(), UNKNOWN_CODE)
            )
            for name, codes in self._codes.items()
        }
        self.is_masked: BoolArray = np.zeros(len(self.tally.cells), dtype=bool)
        for name, masked_codes in select_masked_groups(sizes, totals.sample_size.sum(), min_cell).items():
            self.is_masked |= np.isin(self._codes[name], masked_codes)

    def list_contrasts(self, metric: Metric, sign: int) -> list[Contrast]:
        """Compare each group with the reference in both directions, or else with all the other groups."""
        contrasts: list[Contrast] = []
        for name, groups in self._group_sets.items():
            codes, compared = self._codes[name], np.flatnonzero(self._select_compared(groups)).tolist()
            reference = groups.named_reference
            if reference is not None and reference not in compared:
                raise InputError(
                    t"The {Parameter('reference')} group of {name} has fewer than {self._min_cell} people. "
                    t"Name a larger group."
                )
            if reference is None and len(compared) == 2:
                reference = compared[0]
            pairs: list[tuple[int, int | None]] = [
                (group, reference) for group in compared if group != reference
            ]
            pairs += [] if reference is None else [(reference, group) for group, _ in pairs]
            if len(contrasts) + len(pairs) > MAX_CONTRASTS:
                raise InputError(
                    t"A scan makes at most {MAX_CONTRASTS} comparisons between groups, and {name} has "
                    t"{len(compared):,} groups. Combine them with {Parameter('merge')} or "
                    t"{Parameter('bands')}."
                )
            for group, other in pairs if len(compared) > 1 else ():
                is_other = codes != UNKNOWN_CODE if other is None else codes == other
                arms = np.where(codes == group, 0, np.where(is_other, 1, EXCLUDED))
                label = OTHER_GROUPS_LABEL if other is None else groups.names[other]
                contrasts.append(Contrast(metric, sign, arms, name, groups.names[group], label))
        if not contrasts:
            raise InputError(
                t"No attribute in {Parameter('sensitive_features')} has two groups that are large enough to "
                t"compare. Combine small groups with {Parameter('merge')} or {Parameter('bands')}."
            )
        return contrasts

    def list_uncompared_groups(self) -> dict[str, list[str]]:
        """Return, by attribute, the groups that are too small to be searched for."""
        return {
            name: names
            for name, groups in self._group_sets.items()
            if (names := groups.select_names(~self._select_compared(groups)))
        }

    def count_unknown_rows(self) -> dict[str, int]:
        """Return, by attribute, the number of rows of unknown group."""
        counts = self.tally.cell_totals.count
        return {
            name: count
            for name, codes in self._codes.items()
            if (count := int(counts[codes == UNKNOWN_CODE].sum()))
        }

    def count_by_group(self, row_counts: FloatArray) -> dict[str, dict[str, int]]:
        """Sum each row's count by attribute and known group, and omit the zeros."""
        cell_counts = np.bincount(self.cell_indices, row_counts, len(self.tally.cells))
        counts_by_attribute = {}
        for name, groups in self._group_sets.items():
            sums = groups.grouping.sum_by_group(cell_counts[groups.grouping.cells]).tolist()
            if counts := {
                group: int(count) for group, count in zip(groups.names, sums, strict=True) if count
            }:
                counts_by_attribute[name] = counts
        return counts_by_attribute

    def _select_compared(self, groups: GroupSet) -> BoolArray:
        return groups.is_eligible & (groups.sample_sizes >= self._min_cell)
