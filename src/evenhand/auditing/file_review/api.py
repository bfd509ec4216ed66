"""`match_pairs`."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, Literal

import numpy as np
import polars as pl

from evenhand.aggregation.bin_types import DecisionBins
from evenhand.aggregation.binning import bin_by_decision, build_decision_grid
from evenhand.aggregation.factor_rows import FactorRows
from evenhand.aggregation.tallies import Tally
from evenhand.auditing.file_review.report import MatchedPairs
from evenhand.auditing.file_review.review import FileReview, add_input_columns
from evenhand.dataset.arrays import UserArray, UserFrame
from evenhand.dataset.columns import resolve_column_sources
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.encoding import encode_labels
from evenhand.dataset.options import DatasetOptions
from evenhand.dataset.roles import Column, Role
from evenhand.dataset.score_grid import ScoreGrid
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.options import build_options
from evenhand.stats.group_set import GroupSet
from evenhand.stats.grouping import Grouping
from evenhand.stats.membership.base import Membership
from evenhand.stats.membership.factory import build_memberships
from evenhand.stats.reference_groups import resolve_reference_groups
from evenhand.stats.validation import validate_choice

MAX_CASES, MAX_COMPARATORS, MAX_GROUPS = 10_000, 100, 100


def match_pairs(
    y_pred: UserArray,
    *,
    sensitive_features: UserArray,
    factors: UserArray,
    reference: object = None,
    cases: int = 50,
    comparators: int = 3,
    control_features: UserArray = None,
    ids: UserArray = None,
    person: UserArray = None,
    threshold: float | Literal["median"] | None = None,
    pos_label: object = None,
    adverse: bool = False,
    unknown: object = None,
    keep_groups: object = None,
    bands: Mapping[str, Sequence[float]] | None = None,
    merge: Mapping[str, Mapping[Any, object]] | None = None,
    indicators: Mapping[str, Sequence[str]] | None = None,
    missing_values: Mapping[str, float | Sequence[float]] | None = None,
    keep_values: Mapping[str, float | Sequence[float]] | None = None,
    data: UserFrame = None,
) -> MatchedPairs:
    """List each group's most surprising denials, beside similar approved applicants of the reference group.

    A logistic regression on `factors` gives each applicant's probability of approval as a member of the
    reference group. The cases are the denials with the highest probability. A case's comparators are the
    nearest approved applicants of the reference group whose probability is no higher.

    Parameters
    ----------
    y_pred : array-like or column name
        The decisions, or with `threshold` the scores.
    sensitive_features : array-like, column names, or a dict or frame of several
        Each applicant's observed group under each sensitive attribute. Each attribute is reviewed separately.
    factors : array-like, column names, or a dict or frame of several
        The legitimate factors of the decisions: numbers, dates or categories.
    reference : value, list or dict, optional
        The group of the comparators, for each attribute. The default is the largest group.
    cases : int, default=50
        The number of denials to list for each other group, up to 10,000.
    comparators : int, default=3
        The number of approved applicants to list for each case, up to 100.
    control_features : array-like, column names, or a dict or frame of several, optional
        Strata, such as the loan product, that a comparator must share with its case.
    ids : array-like or column name, optional
        Each application's id, which is copied to the output as `id`.
    person : array-like or column name, optional
        Each applicant's id, which is copied to the output as `person`. Every row is a separate application.
    threshold : float or "median", optional
        Read the scores at or above this number, or strictly above the median, as the positive decision.
    pos_label : value or list of values, optional
        The positive values of the decisions. 0/1, true/false and yes/no need none.
    adverse : bool, default=False
        Whether the positive decision is the denial.
    unknown : list, optional
        Nonresponse values of an attribute, in addition to the default ones such as "Unknown". Text also marks
        a missing decision.
    keep_groups : list, optional
        Default nonresponse values to treat as groups.
    bands : dict, optional
        By attribute or control, the edges at which to discretize it, as in `{"age": [62]}`.
    merge : dict, optional
        By attribute or control, groups to combine under a new name, as in `{"race": {"Other": ["A", "B"]}}`.
    indicators : dict, optional
        By attribute, the columns of 0 and 1 that encode it. By default, such sets are detected.
    missing_values : dict, optional
        By numeric column, the sentinel values to read as missing, as in `{"fico": [9999]}`.
    keep_values : dict, optional
        By numeric column, the values that look like sentinels but are real.
    data : pandas, Polars, Arrow, DuckDB or Spark frame, optional
        The frame that contains the columns, which are then given by name. They are loaded into memory, and a
        lazy frame may have at most 10 million rows.

    Returns
    -------
    MatchedPairs

    See Also
    --------
    evenhand.audit : With `adjust`, tests whether the groups' decisions differ after the same factors.

    Examples
    --------
    >>> fico = [600, 620, 640, 660, 680, 700, 720, 740] * 2
    >>> approved = [0, 0, 0, 1, 1, 1, 1, 1] + [0, 0, 0, 1, 1, 0, 1, 1]
    >>> race = ["White"] * 8 + ["Black"] * 8
    >>> pairs = match_pairs(approved, sensitive_features=race, factors={"fico": fico}, reference="White")
    >>> pairs.to_frame().select("row", "fico", "comparator_row", "comparator_fico").head(2).rows()
    [(13, 700, 5, 700), (13, 700, 4, 680)]
    """
    options = build_options(DatasetOptions, locals() | {"person": None})
    _validate_count("cases", cases, MAX_CASES)
    _validate_count("comparators", comparators, MAX_COMPARATORS)
    validate_choice("adverse", adverse, (True, False))
    dataset = Dataset.from_predictions(
        y_pred, None, options, are_scores=threshold is not None, requires_scheme=False
    ).with_factors(factors, parameter="factors")
    _validate_columns(dataset)
    id_columns = [
        Column(Role.ROW_ID, name, source)
        for name, values in (("id", ids), ("person", person))
        for source in resolve_column_sources(values, data, name).values()
    ]
    dataset = dataset.with_columns(id_columns).load_into_memory()
    rows = FactorRows(dataset, _build_grid(dataset, threshold), is_decision=True)
    tally = rows.aggregator.tally
    memberships = build_memberships(tally, dataset=dataset, indicators=indicators)
    references = resolve_reference_groups(reference, memberships)
    group_sets = [_build_group_set(tally, membership, references) for membership in memberships]
    review = FileReview(rows, adverse=adverse)
    tables, counts = zip(*(review.match_groups(item, cases, comparators) for item in group_sets), strict=True)
    negative_values = encode_labels(dataset, dataset.aggregator.aggregate_rows(None)).negative_values
    return MatchedPairs(
        {groups.table_name: item for groups, item in zip(group_sets, counts, strict=True)},
        tally.rows + tally.skipped_rows,
        next(iter(negative_values.values()), []),
        bool(adverse),
        add_input_columns(pl.concat(tables), dataset),
    )


def _validate_count(name: str, count: object, max_count: int) -> None:
    if isinstance(count, bool) or not isinstance(count, Integral) or not 1 <= int(count) <= max_count:
        raise InputError(t"{Parameter(name)} must be an integer from 1 to {max_count:,}; got {count!r}.")


def _validate_columns(dataset: Dataset) -> None:
    if not dataset.get_columns(Role.FACTOR):
        raise InputError(
            t"{Parameter('factors')} must include at least one factor of the decisions that is not a "
            t"control, such as the credit score."
        )
    if names := [column.name for column in dataset.get_columns(Role.ATTRIBUTE) if column.randomized]:
        raise InputError(
            t"{names[0]} contains randomized reports, which do not identify an applicant's group. Pass "
            t"observed groups in {Parameter('sensitive_features')}."
        )


def _build_grid(dataset: Dataset, threshold: object) -> ScoreGrid | None:
    bins = bin_by_decision(dataset, threshold).bins
    assert isinstance(bins, DecisionBins)
    if bins.threshold is None:
        return None
    return build_decision_grid(dataset, bins.threshold, at_median=bins.at_median)


def _build_group_set(tally: Tally, membership: Membership, references: Mapping[str, int]) -> GroupSet:
    grouping = Grouping.from_known_cells([membership], np.arange(len(tally.cells)))
    assert grouping is not None
    if not 2 <= grouping.group_count <= MAX_GROUPS:
        raise InputError(
            t"A file review needs from 2 to {MAX_GROUPS} groups with decisions, and {membership.name} has "
            t"{grouping.group_count:,}. Check {Parameter('sensitive_features')}, or regroup it with "
            t"{Parameter('merge')} or {Parameter('bands')}."
        )
    sample_sizes = grouping.sum_by_group(tally.cell_sample_sizes[grouping.cells])
    return GroupSet.from_grouping(
        grouping,
        sample_sizes,
        sample_sizes,
        cell_sample_sizes=tally.cell_sample_sizes,
        total_sample_size=tally.rows,
        references=references,
        exclude_small=False,
    )
