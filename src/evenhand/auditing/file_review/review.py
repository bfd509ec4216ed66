"""The selection of each attribute's cases and comparators, and their table."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import expit

from evenhand.aggregation.factor_rows import FactorRows
from evenhand.auditing.file_review.comparators import ComparatorPool
from evenhand.auditing.file_review.qualifications import Qualifications, fit_approval_model, split_batch
from evenhand.auditing.file_review.report import AttributeCounts, GroupCounts
from evenhand.auditing.metric_estimator import select_reference
from evenhand.dataset.arrays import BoolArray, IntArray, split_indices_by_code
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.roles import Role
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.stats.group_set import GroupSet
from evenhand.stats.grouping import Strata
from evenhand.stats.regression.controls import RowsWithControls, profile_controls
from evenhand.stats.regression.sample import GroupAssignment, RegressionData
from evenhand.stats.regression.specification import choose_specification

_PROBABILITY_DECIMALS = 6


class _Pair(NamedTuple):
    """A case and one comparator, as indices among the rows that have a decision."""

    case_number: int
    case: int
    comparator: int | None = None
    distance: float | None = None
    better_factors: str | None = None


class FileReview:
    """The applicants of a dataset that is in memory, and the specification of the model of their approval."""

    def __init__(self, rows: FactorRows, *, adverse: bool) -> None:
        self._tally = tally = rows.aggregator.tally
        batch, self._input_indices = rows.collect()
        self._is_approved: BoolArray = (batch.response == 1) != adverse
        if self._is_approved.all() or not self._is_approved.any():
            raise InputError(
                t"Every row has the same decision, so there is nothing to compare. Check "
                t"{Parameter('y_pred')}, {Parameter('pos_label')} and {Parameter('threshold')}."
            )
        self._strata = Strata.from_controls(tally.controls, tally.cells).index[batch.cells]
        (self._batch,) = RowsWithControls([replace(batch, response=self._is_approved.astype(float))], tally)
        profiles = [*profile_controls(tally), *rows.factors]
        self._data = RegressionData(split_batch(self._batch), profiles, is_binary=True)
        self._specification = choose_specification(self._data, "flexible")

    def match_groups(
        self, groups: GroupSet, case_count: int, comparator_count: int
    ) -> tuple[pl.DataFrame, AttributeCounts]:
        """Return the pairs of one attribute, without the values of the input, and its counts."""
        reference, assignment = (
            select_reference(groups),
            GroupAssignment.from_grouping(groups.grouping, len(self._tally.cells)),
        )
        # The index after the last group is for the rows of unknown group.
        row_groups = np.where(assignment.is_known, assignment.indices[:, 0], len(groups))[self._batch.cells]
        is_eligible = self._is_approved & (row_groups == reference)
        if not is_eligible.any():
            raise InputError(
                t"Nobody in the reference group, {groups.names[reference]}, was approved. Set "
                t"{Parameter('reference')} to another group of {groups.table_name}."
            )
        model = fit_approval_model(self._data, self._specification, assignment)
        qualifications = Qualifications.from_model(model, self._batch, reference)
        pool = ComparatorPool(qualifications, is_eligible, self._strata)
        is_candidate = ~self._is_approved & (row_groups != reference) & (row_groups < len(groups))
        cases = _select_cases(np.flatnonzero(is_candidate), row_groups, qualifications, case_count)
        pairs = []
        for case_number, case in enumerate(cases.tolist(), 1):
            comparators, distances = pool.find_comparators(case, comparator_count)
            better_factors = self._list_better_factors(qualifications, comparators, case)
            matches = zip(comparators.tolist(), distances.tolist(), better_factors, strict=True)
            pairs += [_Pair(case_number, case, *match) for match in matches] or [_Pair(case_number, case)]
        selections: dict[str, BoolArray | IntArray] = {
            "approved": self._is_approved,
            "denied": ~self._is_approved,
            "overlapping": is_candidate & pool.find_matchable_rows(),
            "cases": cases,
        }
        counts = {name: np.bincount(row_groups[rows], None, len(groups)) for name, rows in selections.items()}
        return (
            self._build_table(pairs, groups, row_groups, qualifications),
            self._count_rows(groups, counts),
        )

    def _list_better_factors(self, qualifications: Qualifications, rows: IntArray, case: int) -> list[str]:
        is_better = np.column_stack([scale.find_better_rows(rows, case) for scale in qualifications.scales])
        names = np.array([profile.name for profile in self._data.profiles])
        return [", ".join(names[mask]) for mask in is_better]

    def _build_table(
        self, pairs: list[_Pair], groups: GroupSet, row_groups: IntArray, qualifications: Qualifications
    ) -> pl.DataFrame:
        dtypes = [pl.Int64, pl.Int64, pl.Int64, pl.Float64, pl.String]
        table = pl.DataFrame(pairs, dict(zip(_Pair._fields, dtypes, strict=True)), orient="row")
        cases, comparators = table["case"], table["comparator"]
        indices = pl.Series(self._input_indices, dtype=pl.Int64)
        probabilities = pl.Series(expit(qualifications.log_odds)).round(_PROBABILITY_DECIMALS)
        return table.select(
            attribute=pl.lit(groups.table_name),
            case="case_number",
            group=pl.Series(groups.names).gather(row_groups[cases.to_numpy()]),
            comparator_group=pl.when(comparators.is_not_null()).then(
                pl.lit(groups.names[select_reference(groups)])
            ),
            row=indices.gather(cases),
            comparator_row=indices.gather(comparators),
            approval_probability=probabilities.gather(cases),
            comparator_approval_probability=probabilities.gather(comparators),
            distance=pl.col("distance").round(3),
            better_factors=pl.col("better_factors").replace("", None),
        )

    def _count_rows(self, groups: GroupSet, counts: dict[str, IntArray]) -> AttributeCounts:
        """Assign every input row to a group, or to the rows of unknown group."""
        group_counts = {
            group: GroupCounts(**{name: int(values[index]) for name, values in counts.items()})
            for index, group in enumerate(groups.names)
        }
        for group, count in self._count_missing_decisions(groups).items():
            group_counts[group] = replace(group_counts.get(group, GroupCounts()), missing_decision=count)
        known_count = sum(
            item.approved + item.denied + item.missing_decision for item in group_counts.values()
        )
        unknown_count = self._tally.rows + self._tally.skipped_rows - known_count
        return AttributeCounts(groups.names[select_reference(groups)], group_counts, unknown_count)

    def _count_missing_decisions(self, groups: GroupSet) -> dict[str, int]:
        grouping = groups.grouping
        if len(grouping.column_indices) == 1 or not self._tally.skipped_rows:
            return self._tally.missing_counts.get(groups.table_name, {})
        # The tally counts them by indicator column, and not by the attribute that those encode.
        cell_counts = self._tally.sum_missing_predictions(grouping.column_indices).by_cell.count.sum(axis=1)
        counts = grouping.sum_by_group(cell_counts[grouping.cells])
        return dict(zip(groups.names, map(round, counts.tolist()), strict=True))


def _select_cases(
    denials: IntArray, row_groups: IntArray, qualifications: Qualifications, count: int
) -> IntArray:
    """Return each group's `count` denials with the highest log-odds, all in decreasing order of those."""
    ranked_denials = denials[np.argsort(-qualifications.log_odds[denials], kind="stable")]
    ranks = np.concatenate([indices[:count] for indices in split_indices_by_code(row_groups[ranked_denials])])
    return ranked_denials[np.sort(ranks)]


def add_input_columns(pairs: pl.DataFrame, dataset: Dataset) -> pl.DataFrame:
    """Add both rows' ids after `comparator_row`, and their factors, controls and decisions at the end.

    The row indices of a filtered file become those of the whole file.
    """
    input_rows = pl.concat([pairs["row"], pairs["comparator_row"]])
    unique_rows = input_rows.drop_nulls().unique().sort().to_numpy()
    positions = input_rows.replace_strict(unique_rows, np.arange(len(unique_rows)), default=None)
    names, id_index = list(pairs.columns), pairs.get_column_index("comparator_row") + 1
    default_names = {Role.DECISION: "decision", Role.SCORE: "score"}
    roles = (Role.ROW_ID, Role.FACTOR, Role.CONTROL, *default_names)
    for column in [column for role in roles for column in dataset.get_columns(role)]:
        name = default_names.get(column.role, column.name)
        while {name, f"comparator_{name}"} & set(names):
            name = f"input_{name}"
        values = dataset.select_input_values(column, unique_rows).alias("values").gather(positions)
        new_columns = [values[: pairs.height].alias(name), values[pairs.height :].alias(f"comparator_{name}")]
        pairs = pairs.hstack(new_columns)
        index = id_index if column.role is Role.ROW_ID else len(names)
        names[index:index] = [new_column.name for new_column in new_columns]
        id_index += 2 * (column.role is Role.ROW_ID)
    if dataset.filtered_row_count:
        file_rows = dataset.data.find_unfiltered_rows(unique_rows.tolist())
        pairs = pairs.with_columns(pl.col("row", "comparator_row").replace(unique_rows.tolist(), file_rows))
    return pl.DataFrame([pairs.get_column(name) for name in names])
