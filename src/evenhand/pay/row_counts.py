"""The accounting of a payroll's rows: who is in the figures, and why the others are not."""

from collections.abc import Mapping

import numpy as np
from msgspec import Struct, field

from evenhand.dataset.arrays import BoolArray
from evenhand.messages import Text, format_count, join_series
from evenhand.pay.payroll import PLAUSIBLE_PAY_RATIOS, Payroll
from evenhand.report.document import Finding


class RowCounts(Struct, frozen=True):
    """Numbers of rows. Field names are JSON keys, and each dictionary omits the groups with none.

    Attributes
    ----------
    groups, unknown : dict and int
        The rows of each known group, and those of unknown group. They sum to `rows`.
    reduced_pay, missing_pay : dict
        The rows that are excluded from the figures on pay for leave, and for missing pay or hours.
    missing_variable_pay : dict
        The rows whose variable pay is missing, and counts as none.
    missing_category : dict
        The rows without a category of workers, which form a category of their own.
    outlying_pay : dict
        The rows whose pay is implausibly far from the median. They are not excluded.
    """

    attribute: str
    rows: int
    filtered_row_count: int = field(name="left_out_rows")
    groups: dict[str, int]
    unknown: int
    reduced_pay: dict[str, int]
    missing_pay: dict[str, int]
    missing_variable_pay: dict[str, int]
    missing_category: dict[str, int]
    outlying_pay: dict[str, int]
    has_hours: bool
    has_ids: bool

    @classmethod
    def from_payroll(cls, payroll: Payroll) -> RowCounts:
        """Count the rows of `payroll`."""

        def count_rows(mask: BoolArray | slice) -> dict[str, int]:
            counts = payroll.count_by_group(mask).tolist()
            return {label: count for label, count in zip(payroll.labels, counts, strict=True) if count}

        return cls(
            payroll.membership.name,
            len(payroll),
            payroll.dataset.filtered_row_count,
            count_rows(slice(None)),
            int((payroll.groups < 0).sum()),
            count_rows(~payroll.is_full_pay),
            count_rows(payroll.is_full_pay & ~payroll.has_pay),
            {} if payroll.variable_pay is None else count_rows(np.isnan(payroll.variable_pay)),
            count_rows(~payroll.has_category),
            count_rows(payroll.find_outliers()),
            payroll.has_hours,
            payroll.has_ids,
        )

    def build_findings(self) -> list[Finding]:
        """Report the excluded and the suspect rows, which could change the results."""
        findings = []
        if self.outlying_pay:
            (low, high), counts = PLAUSIBLE_PAY_RATIOS, format_counts(self.outlying_pay)
            findings.append(
                Finding(
                    "inconclusive",
                    "Some pay may be for another period or in another unit, which would distort the gaps.",
                    t"It is under {low:.0%} of the median, or over {high} times the median, for {counts}.",
                )
            )
        if self.missing_pay:
            findings.append(
                Finding(
                    "inconclusive",
                    "The figures are incomplete.",
                    t"They exclude those with missing pay or hours: {format_counts(self.missing_pay)}.",
                )
            )
        if self.unknown:
            count = format_count(self.unknown, "employee")
            findings.append(Finding("inconclusive", t"The gaps exclude {count} of unknown {self.attribute}."))
        if self.missing_category:
            counts = format_counts(self.missing_category)
            findings.append(Finding("inconclusive", t"Some employees have no category of workers: {counts}."))
        return findings

    def describe_rows(self) -> dict[str, Text]:
        """Return the entries of a document's section on the input."""
        counts_by_topic = {
            "Employees": self.groups,
            "Excluded from pay figures because of leave": self.reduced_pay,
            "Excluded because pay or hours are missing": self.missing_pay,
            "Variable pay is missing, and counts as none": self.missing_variable_pay,
            "The category is missing": self.missing_category,
        }
        return {
            **{topic: format_counts(counts) for topic, counts in counts_by_topic.items() if counts},
            "Unknown group": f"{self.unknown:,}",
            "Duplicates": "No id occurs twice."
            if self.has_ids
            else "Not checked, because no ids were given. Each row counts as one employee.",
        }


def format_counts(counts: Mapping[str, int]) -> Text:
    """Format `counts` by group, as in "3 in F and 1 in M"."""
    return join_series([t"{count:,} in {label}" for label, count in counts.items()], max_count=12)
