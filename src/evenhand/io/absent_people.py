"""The people who are in a groups file but have no row in the file that it is joined to."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Self

import polars as pl

from evenhand.io.value_normalization import normalize_value

_UNKNOWN_GROUP_LABEL = "unknown"


@dataclass(frozen=True)
class AbsentPeople:
    """Counts of the people whose id is only in the groups file.

    Attributes
    ----------
    count, listed_count : int
        The absent people, and all the people in the groups file.
    group_counts : mapping
        By column and value, the same two counts. Values are not banded or merged.
    """

    count: int = 0
    listed_count: int = 0
    group_counts: Mapping[str, Mapping[str, tuple[int, int]]] = field(default_factory=dict)

    @classmethod
    def from_frame(cls, people: pl.DataFrame, is_absent: pl.Series, columns: Mapping[str, str]) -> Self:
        """Count `people` by each of `columns`, which maps a name to a column of `people`."""
        if not is_absent.any():
            return cls(0, people.height)
        group_counts = {name: _count_by_group(people[key], is_absent) for name, key in columns.items()}
        return cls(int(is_absent.sum()), people.height, group_counts)

    def to_counts(self) -> dict[str, dict[str, int]]:
        """Return the number of absent people by column and value."""
        return {
            name: {group: absent_count for group, (absent_count, _) in counts.items()}
            for name, counts in self.group_counts.items()
        }


def _count_by_group(values: pl.Series, is_absent: pl.Series) -> dict[str, tuple[int, int]]:
    """Count the absent and all people under each value's most common spelling, the most absent first."""
    frame = pl.DataFrame({"value": values.cast(pl.String), "absent": is_absent})
    totals = frame.group_by("value").agg(pl.col("absent").sum(), pl.len())
    labels: dict[Hashable, str] = {None: _UNKNOWN_GROUP_LABEL}
    absent_counts, sizes = Counter[str](), Counter[str]()
    for value, absent_count, size in totals.sort("len", "value", descending=True).iter_rows():
        label = labels.setdefault(normalize_value(value), str(value).strip())
        absent_counts[label] += absent_count
        sizes[label] += size
    return {label: (count, sizes[label]) for label, count in absent_counts.most_common()}
