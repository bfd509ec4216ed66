"""Cell suppression: which subpopulations a published report must not describe.

The people in a small group of one attribute are also in the groups of every other. So a report is computed
with their results masked as missing (`select_masked_groups`), unless they are too many to omit or the
analysis needs them. Then they are suppressed instead, as are the small cells of intersections and strata.

Primary suppression hides each subpopulation of fewer than `min_cell` people. A total and its parts form an
equation from which one hidden part follows by subtraction, so complementary suppression hides further
subpopulations until no equation reveals a protected one. A total's unlisted remainder, such as the people of
unknown group, is protected too. The choice depends on sample sizes only, never on results.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Self

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray, sum_by_index
from evenhand.messages import Text
from evenhand.report.quantities import SUPPRESSED, Quantity

# A conjunction of (axis, value) conditions, such as {("sex", "F"), ("period", "2025-01")}.
type Subpopulation = frozenset[tuple[Hashable, Hashable]]
type Equation = list[Subpopulation]  # a total, followed by its parts

TOTAL: Subpopulation = frozenset()
DEFAULT_MIN_CELL = 5
# A published median needs this multiple of `min_cell` people, since it is close to one person's amount.
MIN_MEDIAN_MULTIPLE = 4
# Masking more of the sample than this, beyond `min_cell` people, would distort the published estimates.
_MAX_MASKED_FRACTION = 0.01


def select_masked_groups[Label](
    sizes: Mapping[str, Mapping[Label, float]], sample_size: float, min_cell: int
) -> dict[str, list[Label]]:
    """Return by attribute the groups whose results a published analysis must treat as missing.

    `sizes` has the number of people in each group of each observed attribute, including the unknown group.
    The result is empty if those groups are too large a part of `sample_size`.
    """
    groups = {
        name: labels
        for name, group_sizes in sizes.items()
        if (labels := [label for label, size in group_sizes.items() if 0 < round(size, 6) < min_cell])
    }
    masked_size = sum(sizes[name][label] for name, labels in groups.items() for label in labels)
    is_negligible = masked_size < min(min_cell + _MAX_MASKED_FRACTION * sample_size, sample_size / 10)
    return groups if is_negligible else {}


def find_suppressed_cells(
    sample_sizes: FloatArray, partitions: Sequence[IntArray], min_cell: int
) -> BoolArray:
    """Return the cells to remove before a report is computed, so that no group has too few people.

    The last axis of `sample_sizes` is the cells, and any other, such as periods, is treated separately. Each
    of `partitions` has every cell's group. Removing one small group can make a group of another one small.
    """
    is_removed, previous_count = np.zeros(sample_sizes.shape, dtype=bool), -1
    while (removed_count := int(is_removed.sum())) > previous_count:
        previous_count = removed_count
        for groups in partitions:
            group_sizes = sum_by_index(groups, (sample_sizes * ~is_removed).T, int(groups.max()) + 1)
            is_removed |= (group_sizes[groups].T.round(6) < min_cell) & (sample_sizes > 0)
    return is_removed


def describe_masking(min_cell: int) -> str:
    """Return the explanation for readers of a report that `select_masked_groups` applies to."""
    return f"People in a group of fewer than {min_cell} are suppressed, and are in no result of this report."


@dataclass(frozen=True)
class Suppression:
    """The subpopulations whose results a document omits. The default instance suppresses nothing.

    Pass every cell through `redact`, and derive findings, charts and sort orders from the redacted cells.
    """

    min_cell: int = 0
    suppressed: frozenset[Subpopulation] = frozenset()

    @classmethod
    def from_sizes(
        cls,
        sizes: Mapping[Subpopulation, float],
        min_cell: int,
        *,
        unpublished: Collection[Subpopulation] = (),
        required: Collection[Subpopulation] = (),
        get_priority: Callable[[Subpopulation], int] = lambda _: 0,
    ) -> Self:
        """Choose the subpopulations to suppress.

        Parameters
        ----------
        sizes : mapping
            The number of people in each subpopulation of the report, including `TOTAL`.
        min_cell : int
            The smallest number of people whose results may be published.
        unpublished : collection, default=()
            The keys of `sizes` whose results the report never shows, such as the people of unknown group.
        required : collection, default=()
            The keys to protect whatever their size.
        get_priority : callable, optional
            Among the candidates for complementary suppression, lower priorities are hidden first. Ties go to
            the total, then to the most detailed table, then to the smallest subpopulation.
        """
        never_shown = set(unpublished)
        protected = {key for key, size in sizes.items() if 0 < round(size, 6) < min_cell}
        protected = (protected | (set(required) & sizes.keys())) - never_shown
        equations, remainders = _build_equations(sizes)
        # A remainder of less than one person is the rounding error of estimated sizes.
        small_remainders = {key for key, size in remainders.items() if 1 <= size < min_cell}
        if not protected and not small_remainders:
            return cls(min_cell)
        indices = {key: index for index, key in enumerate(sizes)}

        def get_cost(key: Subpopulation) -> tuple[float, ...]:
            return get_priority(key), key != TOTAL, -len(key), round(sizes[key], 6), indices[key]

        solver = _SubtractionSolver(
            equations, {**sizes, **remainders}, protected | small_remainders, min_cell
        )
        suppressed = set(protected)
        while complements := solver.find_complements(suppressed | never_shown | remainders.keys(), get_cost):
            suppressed |= complements
        return cls(min_cell, frozenset(suppressed))

    def is_suppressed(self, *keys: Subpopulation, sample_size: float | None = None) -> bool:
        """Return whether a statistic of `keys`, with `sample_size` people in its denominator, is hidden."""
        is_small = sample_size is not None and round(sample_size, 6) < self.min_cell
        return is_small or not self.suppressed.isdisjoint(keys)

    def redact[T](self, cell: T, *keys: Subpopulation, sample_size: float | None = None) -> T | Quantity:
        """Return `cell`, or `SUPPRESSED` if it is computed from any suppressed subpopulation in `keys`."""
        return SUPPRESSED if self.is_suppressed(*keys, sample_size=sample_size) else cell

    @property
    def note(self) -> Text:
        """The explanation for readers, or an empty string if no subpopulation is suppressed."""
        if not self.suppressed:
            return ""
        return (
            f"Results for fewer than {self.min_cell} people are suppressed, as are other results from which "
            "they could be calculated by subtraction."
        )


class _SubtractionSolver:
    """Simulates a reader who repeatedly solves any equation that has exactly one unknown."""

    def __init__(
        self,
        equations: list[Equation],
        sizes: Mapping[Subpopulation, float],
        protected: set[Subpopulation],
        min_cell: int,
    ) -> None:
        self._equations, self._sizes, self._protected, self._min_cell = equations, sizes, protected, min_cell
        self._equations_by_key: defaultdict[Subpopulation, list[Equation]] = defaultdict(list)
        for equation in equations:
            for key in equation:
                self._equations_by_key[key].append(equation)

    def find_complements(
        self, hidden: set[Subpopulation], get_cost: Callable[[Subpopulation], tuple[float, ...]]
    ) -> set[Subpopulation]:
        """Return the cheapest published key to hide from each derivation that reveals a protected key."""
        pending, complements = list(self._equations), set[Subpopulation]()
        # For each hidden key that the reader has solved for, the published keys that were needed.
        derivations: dict[Subpopulation, set[Subpopulation]] = {}
        while pending:
            equation = pending.pop()
            unknowns = [key for key in equation if key in hidden]
            is_disclosure = self._is_disclosure(equation, unknowns)
            if not is_disclosure and len(unknowns) != 1:
                continue
            inputs = set().union(*(derivations.get(key, {key}) for key in equation if key not in hidden))
            if not is_disclosure:
                derivations[unknowns[0]] = inputs
                hidden.remove(unknowns[0])
                pending += self._equations_by_key[unknowns[0]]
            elif inputs.isdisjoint(complements):
                complements.add(complement := min(inputs, key=get_cost))
                hidden.add(complement)
        return complements

    def _is_disclosure(self, equation: Equation, unknowns: list[Subpopulation]) -> bool:
        """Return whether `equation` gives a protected key, alone or in a sum of too few people."""
        if self._protected.isdisjoint(unknowns):
            return False
        if len(unknowns) == 1:
            return True
        return equation[0] not in unknowns and sum(self._sizes[key] for key in unknowns) < self._min_cell


def _build_equations(
    sizes: Mapping[Subpopulation, float],
) -> tuple[list[Equation], dict[Subpopulation, float]]:
    """Return each way in which subpopulations sum to another, and the sizes of the unlisted remainders."""
    keys_by_axes: defaultdict[frozenset[Hashable], list[Subpopulation]] = defaultdict(list)
    for key, size in sizes.items():
        if size > 0:
            keys_by_axes[frozenset(axis for axis, _ in key)].append(key)
    equations, remainders = [], dict[Subpopulation, float]()
    for coarse_axes, fine_axes in permutations(keys_by_axes, 2):
        if not coarse_axes < fine_axes:
            continue
        parts_by_total: defaultdict[Subpopulation, list[Subpopulation]] = defaultdict(list)
        for key in keys_by_axes[fine_axes]:
            parts_by_total[frozenset(item for item in key if item[0] in coarse_axes)].append(key)
        for total, parts in parts_by_total.items():
            if total not in sizes:
                continue
            if (remainder_size := round(sizes[total] - sum(sizes[key] for key in parts), 6)) > 0:
                parts.append(total | {(fine_axes, None)})
                remainders[parts[-1]] = remainder_size
            equations.append([total, *parts])
    return equations, remainders
