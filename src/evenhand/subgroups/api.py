"""`scan_subgroups`: find the subgroups in which errors or gaps concentrate."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from evenhand.dataset.arrays import UserArray, UserFrame
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.options import DatasetOptions
from evenhand.options import build_options
from evenhand.report.result import ReportOptions
from evenhand.subgroups.loading import add_features
from evenhand.subgroups.options import ScanOptions
from evenhand.subgroups.report import SubgroupScan
from evenhand.subgroups.scanner import Scanner


def scan_subgroups(
    y_pred: UserArray,
    y_true: UserArray = None,
    *,
    features: UserArray,
    sensitive_features: UserArray = None,
    threshold: float | None = None,
    metric: str | None = None,
    max_conditions: int = 3,
    max_subgroups: int = 8,
    reference: object = None,
    confidence: float = 0.95,
    adverse: bool = False,
    missing_outcomes: Literal["unknown", "random"] = "unknown",
    pos_label: object = None,
    counts: UserArray = None,
    sample_weight: UserArray = None,
    person: UserArray = None,
    unknown: object = None,
    keep_groups: object = None,
    bands: Mapping[str, Sequence[float]] | None = None,
    merge: Mapping[str, Mapping[Any, object]] | None = None,
    indicators: Mapping[str, Sequence[str]] | None = None,
    missing_values: Mapping[str, Sequence[float]] | None = None,
    keep_values: Mapping[str, Sequence[float]] | None = None,
    title: str | None = None,
    min_cell: int = 5,
    data: UserFrame = None,
) -> SubgroupScan:
    """Find the subgroups in which errors concentrate, or in which the gap between groups is largest.

    Subgroups are searched for among two thirds of the people and tested on the others. Only the confirmed
    ones are listed.

    Parameters
    ----------
    y_pred : array-like or column name
        The decisions, or with `threshold` the scores, for people on whom the model was not trained.
    y_true : array-like or column name, optional
        The true outcomes, of which some may be missing.
    features : frame, dict, matrix or column names
        Up to 200 raw columns of numbers, dates or categories, by which subgroups are described. They may have
        missing values, and need not be the model's own features.
    sensitive_features : array-like, column names, or a dict or frame of several, optional
        Each row's groups. The scan then finds subgroups in which a group's disadvantage exceeds both zero and
        its disadvantage elsewhere.
    threshold : float, optional
        Scores at or above it are selected. Without groups, a subgroup's error rate is then compared with that
        of other people at the same scores.
    metric : {"error_rate", "false_positive_rate", "false_negative_rate", "selection_rate"}, optional
        The rate to scan. The default is the error rate, or without `y_true` the selection rate.
    max_conditions : int, default=3
        The largest number of conditions that describe a subgroup, from 1 to 3.
    max_subgroups : int, default=8
        The largest number of subgroups to list, from 1 to 20.
    reference : a group, a list of groups or a dict by attribute, optional
        The group with which each other one is compared. By default each is compared with all the others.
    confidence : float, default=0.95
        The minimum probability that no subgroup is wrongly listed, and that a scan's intervals for the
        differences all hold.
    adverse : bool, default=False
        Whether selection is unfavorable, so that a high selection rate is searched for instead of a low one.
    missing_outcomes : {"unknown", "random"}, default="unknown"
        By default a subgroup must be confirmed whatever the missing outcomes are. "random" states that the
        rows with outcomes are a random sample.
    pos_label : value or list of values, optional
        The positive values of the decisions and outcomes. 0/1, true/false and yes/no need none.
    counts : array-like or column name, optional
        The number of people that each row represents. The default is 1.
    sample_weight : array-like or column name, optional
        Each person's survey weight. By default all are equal.
    person : array-like or column name, optional
        An id. Rows that share it count as one person, and are all searched or all used for confirmation.
    unknown : list, optional
        Nonresponse values of an attribute, in addition to the default ones such as "Unknown".
    keep_groups : list, optional
        Default nonresponse values to treat as groups.
    bands : dict, optional
        By attribute, the edges at which to bin its numbers, as in `{"age": [40, 62]}`.
    merge : dict, optional
        By attribute, groups to combine under a new name, as in `{"race": {"Other": ["A", "B"]}}`.
    indicators : dict, optional
        Columns of 0 and 1 that encode one attribute, as in `{"race": ["black", "asian"]}`. By default such
        sets are detected, which `{}` disables.
    missing_values : dict, optional
        By numeric column, the sentinel values to read as missing, as in `{"income": [-1]}`.
    keep_values : dict, optional
        By numeric column, the values that look like sentinels but are real.
    title : str, optional
        The heading of the report.
    min_cell : int, default=5
        No listed rate, and no difference between two listed subgroups, has fewer people than this.
    data : pandas, Polars, Arrow, DuckDB or Spark frame, optional
        The frame that contains the columns, which are then given by name. A lazy frame is loaded into memory,
        and may have at most ten million rows.

    Returns
    -------
    SubgroupScan
        Its `subgroups` are the confirmed ones, strongest first.

    See Also
    --------
    audit : Measure the gaps between groups that are known in advance.

    Examples
    --------
    >>> age = list(range(20, 70)) * 40
    >>> y_true, y_pred = [1] * len(age), [int(years < 60) for years in age]
    >>> scan_subgroups(y_pred, y_true, features={"age": age}).subgroups[0].description
    'age is 60 or more'
    """
    report_options, options = build_options(ReportOptions, locals()), build_options(ScanOptions, locals())
    dataset_options = build_options(DatasetOptions, locals() | {"features": None})
    dataset = Dataset.from_predictions(
        y_pred, y_true, dataset_options, are_scores=threshold is not None, requires_groups=False
    )
    return SubgroupScan(*Scanner(add_features(dataset, features), options).run_scan(), report_options)
