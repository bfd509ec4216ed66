"""The exact statistics of a pay gap report. They describe all the employees, so they have no intervals."""

from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from evenhand.dataset.arrays import FloatArray, IntArray

# Quotients such as pay over hours differ in their last bits where they are mathematically equal.
RELATIVE_TOLERANCE = 1e-12
GLOSSARY = {"Gap": "The reference group's pay minus the other group's, as a percentage of the former."}


class Average(Struct, frozen=True):
    """The number of a group's amounts, and their mean and median, which are None if there are none."""

    n: int
    mean: float | None
    median: float | None

    @classmethod
    def from_amounts(cls, amounts: FloatArray) -> Average:
        """Summarize the `amounts` that are not NaN."""
        values = np.sort(amounts[~np.isnan(amounts)])  # The sum is then independent of row order.
        if not (count := len(values)):
            return cls(0, None, None)
        return cls(count, float(values.mean()), float(values[(count - 1) // 2] + values[count // 2]) / 2)


class Gaps(Struct, frozen=True):
    """The mean and median gaps in one kind of pay, as fractions of the reference group's."""

    mean_gap: float | None
    median_gap: float | None
    averages: dict[str, Average]

    @property
    def min_count(self) -> int:
        """The number of amounts in the smaller group."""
        return min(average.n for average in self.averages.values())


def compute_gap(reference: float | None, other: float | None) -> float | None:
    """Return the fraction by which `other` is below `reference`, or None if either is undefined."""
    return None if reference is None or other is None else (reference - other) / reference


@dataclass(frozen=True)
class GroupPair:
    """The row indices of the reference group and of the group that is compared with it, by label."""

    rows: dict[str, IntArray]

    def compute_gaps(self, amounts: FloatArray) -> Gaps:
        """Compare the groups' `amounts`, omitting NaN."""
        averages = {label: Average.from_amounts(amounts[rows]) for label, rows in self.rows.items()}
        reference, other = averages.values()
        return Gaps(
            compute_gap(reference.mean, other.mean), compute_gap(reference.median, other.median), averages
        )

    def count_by_quartile(self, amounts: FloatArray) -> list[dict[str, int]]:
        """Count each group's employees in each quartile band of `amounts`, lowest first, omitting NaN.

        The bands' sizes differ by at most one. Employees who are tied at a band's edge are divided between
        the bands in the groups' proportions, to the nearest whole person.
        """
        reference, other = (amounts[rows[~np.isnan(amounts[rows])]] for rows in self.rows.values())
        ranked = np.sort(np.concatenate([reference, other]))

        def count_reference_below(rank: int) -> int:
            """Count the reference group's employees among the `rank` lowest paid."""
            low, high = ranked[rank - 1] * (1 + RELATIVE_TOLERANCE * np.array([-1, 1]))
            start, end = map(int, np.searchsorted(ranked, [low, high]))
            below_count, through_count = (int((reference < bound).sum()) for bound in (low, high))
            tied_count, tied_reference_count = end - start, through_count - below_count
            return below_count + (2 * tied_reference_count * (rank - start) + tied_count) // (2 * tied_count)

        edges = [(len(ranked) * index + 3) // 4 for index in range(1, 5)]
        sizes = np.diff([0, *edges]).tolist()
        reference_counts = np.diff([0, *map(count_reference_below, edges)]).tolist()
        return [
            dict(zip(self.rows, (count, size - count), strict=True))
            for count, size in zip(reference_counts, sizes, strict=True)
        ]
