"""A payroll's rows in memory, validated once for pay gap reports and raises."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from evenhand.aggregation.cell_aggregator import CellAggregator
from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray, UserArray
from evenhand.dataset.attribute import Attribute
from evenhand.dataset.columns import get_column_name
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.encoded_rows import EncodedRows
from evenhand.dataset.encoding import MISSING_OUTCOME_CODE, encode_labels
from evenhand.dataset.options import DatasetOptions
from evenhand.dataset.roles import Column, Role
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter, Text, format_count
from evenhand.stats.grouping import Strata, format_group_labels
from evenhand.stats.membership.base import Membership
from evenhand.stats.membership.factory import build_memberships
from evenhand.stats.unknown_strata import find_unknown_strata

# Beyond these multiples of the median, pay is often for another period, such as an hour among salaries.
PLAUSIBLE_PAY_RATIOS = (0.1, 200)


@dataclass(frozen=True, eq=False)
class Payroll:
    """One entry for each input row, in order.

    Attributes
    ----------
    dataset : Dataset
        The attribute, with the pay as its score. Add factors to it for a regression.
    groups : int array
        Each row's index in `labels`, or -1 if its group is unknown.
    pay, hours : float array
        NaN where missing. Without a column of hours, they are all 1.
    variable_pay : float array or None
        NaN where missing.
    is_full_pay : bool array
        False for the employees whose pay was reduced because of leave.
    categories : int array
        Each row's index in `category_names`, which is empty without a column of categories.
    category_column : str or None
        The name of that column.
    has_category : bool array
        False where that column is missing.
    has_hours, has_ids : bool
        Whether there is a column of hours, and whether ids were checked for duplicates.
    """

    dataset: Dataset
    membership: Membership
    groups: IntArray
    pay: FloatArray
    hours: FloatArray
    variable_pay: FloatArray | None
    is_full_pay: BoolArray
    categories: IntArray
    category_names: list[str]
    category_column: str | None
    has_category: BoolArray
    has_hours: bool
    has_ids: bool

    @classmethod
    def load(
        cls,
        options: DatasetOptions,
        pay: UserArray,
        hours: UserArray = None,
        variable_pay: UserArray = None,
        full_pay: UserArray = None,
    ) -> Self:
        """Read and validate the columns. The controls of `options` are the categories of workers."""
        if pay is None:
            raise InputError(t"{Parameter('pay')} is required. Pass each employee's gross pay.")
        columns = {
            name: Column(Role.QUANTITY, get_column_name(source) or name, source)
            for name, source in {"pay": pay, "hours": hours, "variable_pay": variable_pay}.items()
            if source is not None
        }
        dataset = Dataset.from_options(None, Role.VOTE, full_pay, options, outcome_name="full_pay")
        if (attribute_count := len(dataset.get_columns(Role.ATTRIBUTE))) != 1:
            raise InputError(
                t"{Parameter('sensitive_features')} must be one column; got {attribute_count}. Analyze them "
                t"separately, or combine them in one column."
            )
        dataset = dataset.with_columns(list(columns.values()))
        rows = dataset.load_rows()
        numbers = {
            name: rows.numbers[column]
            for name, column in zip(columns, dataset.get_columns(Role.QUANTITY), strict=True)
        }
        _validate_unique_ids(dataset, rows)
        is_full_pay = _read_full_pay(dataset, rows)
        for name, values in numbers.items():
            _validate_amounts(dataset, name, columns[name].name, values, is_full_pay)

        aggregator = CellAggregator(dataset, rows)
        tally, cells = aggregator.tally, aggregator.get_cell_indices(rows)
        (membership,) = build_memberships(tally, dataset=dataset, indicators={})
        strata = Strata.from_controls(tally.controls, tally.cells)
        _validate_category_spellings(tally.controls)
        dropped_roles = (Role.CONTROL, Role.OUTCOME, Role.QUANTITY, Role.PERSON)
        return cls(
            dataset.with_columns([replace(columns["pay"], role=Role.SCORE)], dropped_roles),
            membership,
            membership.code[cells],
            numbers["pay"],
            numbers.get("hours", np.ones(len(rows))),
            numbers.get("variable_pay"),
            is_full_pay,
            strata.index[cells],
            strata.names if tally.controls else [],
            " x ".join(control.name for control in tally.controls) or None,
            ~find_unknown_strata(tally)[cells],
            has_hours=hours is not None,
            has_ids=options.person is not None,
        )

    def __len__(self) -> int:
        return len(self.pay)

    @cached_property
    def labels(self) -> list[str]:
        """The names of the known groups."""
        return format_group_labels(self.membership.groups, "unknown")

    @cached_property
    def has_pay(self) -> BoolArray:
        """The rows that count in the figures on pay."""
        return np.asarray(self.is_full_pay & ~np.isnan(self.pay) & ~np.isnan(self.hours))

    def to_rates(self, amounts: FloatArray) -> FloatArray:
        """Divide `amounts` by the hours. The result is NaN outside `has_pay`."""
        return np.asarray(amounts / np.where(self.has_pay, self.hours, np.nan))

    def find_outliers(self) -> BoolArray:
        """Return a mask of the rows whose rate of pay is outside `PLAUSIBLE_PAY_RATIOS`."""
        rates = self.to_rates(self.pay)
        low, high = np.median(rates[self.has_pay]) * np.array(PLAUSIBLE_PAY_RATIOS)
        return np.asarray((rates < low) | (rates > high))

    def require_pay(self, group: int) -> None:
        """Raise an `InputError` if no employee in `group` counts in the figures on pay."""
        if not self.count_by_group(self.has_pay)[group]:
            raise InputError(
                t"No employee in the group {self.labels[group]!r} has a valid {Parameter('pay')} and "
                t"hours, so there is no gap. Check for missing values."
            )

    def count_by_group(self, mask: BoolArray | slice = slice(None)) -> IntArray:
        """Count the rows in `mask` of each known group."""
        return np.bincount(self.groups[mask] + 1, minlength=len(self.labels) + 1)[1:]


def reject_rows(dataset: Dataset, mask: BoolArray, problem: Text, remedy: Text) -> None:
    """Raise an `InputError` that counts the rows in `mask` and locates the first, if there are any."""
    if mask.any():
        count, location = (
            format_count(int(mask.sum()), "row"),
            dataset.factor_source.locate_row(int(mask.argmax())),
        )
        raise InputError(t"{location}: {problem} ({count} in all). {remedy}")


def _validate_unique_ids(dataset: Dataset, rows: EncodedRows) -> None:
    if rows.person is not None:
        reject_rows(
            dataset,
            np.bincount(rows.person)[rows.person] > 1,
            t"{Parameter('person')} has an id that is not unique",
            "Each employee counts once, so combine their pay and hours in one row.",
        )


def _validate_category_spellings(controls: Sequence[Attribute]) -> None:
    """Reject categories that a file would merge, since splitting a category can conceal its gap."""
    for control in controls:
        labels_by_key: dict[str, list[str]] = {}
        for label in control.groups:
            if isinstance(label, str):
                labels_by_key.setdefault(" ".join(label.casefold().split()), []).append(label)
        if labels := next((labels for labels in labels_by_key.values() if len(labels) > 1), None):
            merge = Parameter("merge", {control.name: {labels[0]: labels}})
            raise InputError(
                t"{Parameter('category')} has {format_values(labels)}, which differ only in case or spacing. "
                t"Set {merge}, or rename them if they are different categories."
            )


def _read_full_pay(dataset: Dataset, rows: EncodedRows) -> BoolArray:
    if not dataset.get_columns(Role.OUTCOME):
        return np.ones(len(rows), dtype=bool)
    remedy = "It must be 1 or 0, true or false, or yes or no."
    try:
        codes = encode_labels(dataset, rows).outcome
    except InputError as error:
        raise InputError(t"{Parameter('full_pay')} has other values than yes and no. {remedy}") from error
    assert codes is not None
    reject_rows(dataset, codes == MISSING_OUTCOME_CODE, t"{Parameter('full_pay')} is missing", remedy)
    return np.equal(codes, 1)


def _validate_amounts(
    dataset: Dataset, parameter: str, name: str, values: FloatArray, is_full_pay: BoolArray
) -> None:
    subject = t"{name} ({Parameter(parameter)})"
    if parameter == "variable_pay":
        remedy = "Give the gross amount that was paid, with 0 for none."
        reject_rows(dataset, (values < 0) | np.isinf(values), t"{subject} is negative or infinite", remedy)
        return
    is_invalid = is_full_pay & ((values <= 0) | np.isinf(values))
    value = values[is_invalid.argmax()].item()
    declaration = Parameter("missing_values", {name: [value]})
    reject_rows(
        dataset,
        is_invalid,
        t"{subject} must be positive and finite, but has values such as {value:g}",
        t"Correct those rows. To exclude and count them, set {declaration}."
        if np.isfinite(value)
        else "Correct those rows.",
    )
