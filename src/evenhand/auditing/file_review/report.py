"""The result of a comparative file review. It is row-level, so it has no page."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, overload

import polars as pl
lazy import pandas as pd

from evenhand.io.writers import FilePath, write_table
from evenhand.messages import format_count
from evenhand.report.records import Backend, Records


@dataclass(frozen=True)
class GroupCounts:
    """One group's numbers of rows.

    Attributes
    ----------
    approved, denied, missing_decision : int
        The rows with each decision, and those that were excluded because they have none.
    overlapping : int
        The denials for which some approved applicant of the reference group was no better qualified.
    cases : int
        The denials that are listed.
    """

    approved: int = 0
    denied: int = 0
    missing_decision: int = 0
    overlapping: int = 0
    cases: int = 0


@dataclass(frozen=True)
class AttributeCounts:
    """An attribute's `reference` group, its `groups`, and the rows that are excluded as of unknown group."""

    reference: str
    groups: dict[str, GroupCounts]
    unknown_group: int


@dataclass(frozen=True, eq=False, repr=False)
class MatchedPairs:
    """Denied applicants, each beside similar approved applicants of the reference group.

    The pairs identify individuals, so they are available only from `to_frame` and `save`. Printing the result
    shows counts.

    Attributes
    ----------
    counts : dict
        By attribute, its `reference`, its number of rows of `unknown_group`, and its `groups`. Each group has
        the counts `approved`, `denied`, `missing_decision`, `overlapping` and `cases`.
    rows : int
        The number of input rows.
    negative_values : list of str
        The decisions that count as not positive, if there are several.
    adverse : bool
        Whether the positive decision is the denial, so that `negative_values` count as approvals.

    See Also
    --------
    evenhand.match_pairs : Creates this result.
    """

    counts: dict[str, AttributeCounts]
    rows: int
    negative_values: list[str]
    adverse: bool
    _pairs: pl.DataFrame

    @overload
    def to_frame(self, backend: Literal["polars"] = "polars") -> pl.DataFrame: ...

    @overload
    def to_frame(self, backend: Literal["pandas"]) -> pd.DataFrame: ...

    def to_frame(self, backend: Backend = "polars") -> pl.DataFrame | pd.DataFrame:
        """Return one row for each pair, with each attribute's most surprising denials first.

        Parameters
        ----------
        backend : {"polars", "pandas"}, default="polars"
            The library whose data frame is returned.

        Returns
        -------
        polars.DataFrame or pandas.DataFrame
            `row` and `comparator_row` are 0-based indices in the input. A case that has no comparator has one
            row, whose comparator columns are null.
        """
        if backend == "polars":
            return self._pairs.clone()
        column_types = {
            name: python_type if (python_type := dtype.to_python()) in (int, float, bool) else str
            for name, dtype in self._pairs.schema.items()
        }
        return Records(self._pairs.cast(pl.Schema(column_types)).to_dicts(), column_types).to_frame(backend)

    def save(self, path: FilePath, *, inputs: Iterable[FilePath] = ()) -> None:
        """Write the rows of `to_frame` to a file.

        Parameters
        ----------
        path : str or path
            A .csv, .tsv, .xlsx or .parquet file.
        inputs : iterable of str or path, default=()
            The input files. The output overwrites none of them, and gets no wider permissions.
        """
        write_table([self._pairs], path, inputs=inputs, kind="worksheet")

    def __repr__(self) -> str:
        lines = [f"Comparative file review of {format_count(self.rows, 'row')}"]
        for name, attribute in self.counts.items():
            lines += ["", f"By {name}, compared with {attribute.reference}:"]
            for group, counts in attribute.groups.items():
                lines.append(
                    f"  {group}: {_describe_counts(counts, is_reference=group == attribute.reference)}"
                )
            if attribute.unknown_group:
                excluded = format_count(attribute.unknown_group, "row")
                lines.append(f"  Excluded because {name} is unknown: {excluded}.")
        if self.negative_values:
            meaning = "approvals" if self.adverse else "denials"
            lines += [
                "",
                f"These decisions all count as {meaning}: {', '.join(self.negative_values)}. "
                "Exclude the rows of any that is not one, such as a withdrawal.",
            ]
        return "\n".join([*lines, "", _LEGEND])


_LEGEND = """\
A denial overlaps if an approved applicant of the reference group was no better qualified on the factors.
A pair is a reason to read both files. It neither shows discrimination nor rules it out."""


def _describe_counts(counts: GroupCounts, *, is_reference: bool) -> str:
    text = f"{counts.approved:,} approved, {counts.denied:,} denied"
    if not is_reference:
        text += f", {counts.overlapping:,} overlapping, {counts.cases:,} listed"
    if counts.missing_decision:
        text += f"; {counts.missing_decision:,} excluded because the decision is missing"
    return text + "."
