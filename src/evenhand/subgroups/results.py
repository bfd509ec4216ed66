"""The results of a scan, which are also its JSON."""

from dataclasses import dataclass, fields

import msgspec
import numpy as np

from evenhand.dataset.arrays import BoolArray, UserFrame
from evenhand.dataset.columns import validate_alignment
from evenhand.stats.estimates import Estimate
from evenhand.subgroups.conditions import Condition, get_feature_columns


@dataclass(frozen=True, kw_only=True)
class Subgroup:
    """A confirmed subgroup. Its estimates are from the confirmation sample.

    Attributes
    ----------
    conditions : tuple of Condition
        One to three conditions, all of which a row must meet.
    size, fraction : int, float
        The number and the fraction of all the rows with a prediction that meet them, times `counts`.
    attribute, group, comparison_group : str or None
        In a scan for gaps, the group that fares worse in this subgroup, and the one that it is compared with.
    rate, comparison_rate, difference : Estimate
        The subgroup's rate, that of everyone else (at the same scores), and the first minus the second. In a
        scan for gaps, they are the rates of `group` and `comparison_group` within the subgroup.
    difference_elsewhere : Estimate or None
        In a scan for gaps, the difference between the two groups outside the subgroup.
    """

    conditions: tuple[Condition, ...]
    size: int
    fraction: float
    attribute: str | None
    group: str | None
    comparison_group: str | None
    rate: Estimate
    comparison_rate: Estimate
    difference: Estimate
    difference_elsewhere: Estimate | None

    @property
    def description(self) -> str:
        """The conditions in words."""
        return " and ".join(map(str, self.conditions))

    def get_mask(self, features: UserFrame) -> BoolArray:
        """Select the subgroup's rows.

        Parameters
        ----------
        features : frame, dict or matrix
            Any rows, with the columns that the conditions name.

        Returns
        -------
        numpy.ndarray of bool
            Whether each row meets all the conditions.
        """
        columns = get_feature_columns(features, [condition.feature for condition in self.conditions])
        validate_alignment(columns)
        masks = [condition.evaluate_column(columns[condition.feature]) for condition in self.conditions]
        return np.asarray(np.logical_and.reduce(masks))

    def to_dict(self) -> dict[str, object]:
        """Return the description and the attributes as JSON values."""
        values = {item.name: msgspec.to_builtins(getattr(self, item.name)) for item in fields(self)[1:]}
        conditions = [condition.to_dict() for condition in self.conditions]
        return {"description": self.description, "conditions": conditions, **values}


class DetectableEffect(msgspec.Struct, frozen=True):
    """The effect that a subgroup with `fraction` of the people needs to be found. None if none is enough."""

    fraction: float
    effect: float | None


class Baseline(msgspec.Struct, frozen=True):
    """The rate among everyone, or the difference between two groups, and the scan's power there."""

    attribute: str | None
    group: str | None
    comparison_group: str | None
    overall: Estimate
    detectable_effects: list[DetectableEffect]


class ScanMetadata(msgspec.Struct, frozen=True, kw_only=True):
    """The settings and the row accounting of a scan.

    Attributes
    ----------
    unsearchable_features : list of str
        The features that are constant, or whose levels are mostly too rare to name.
    blocked_count, suppressed_count : int
        The significant candidates that are not listed because of missing outcomes, and of `min_cell`.
    missing_prediction_counts, missing_outcome_counts : dict
        By attribute and group, the rows without a prediction, and those without an outcome.
    masked_count : int
        The rows that are not analyzed because their group has fewer than `min_cell` people.
    """

    metric: str
    features: list[str]
    unsearchable_features: list[str]
    threshold: float | None
    controls_for_score: bool
    adverse: bool
    confidence: float
    max_conditions: int
    max_subgroups: int
    missing_outcomes: str
    row_count: int = msgspec.field(name="rows")
    sample_size: int = msgspec.field(name="people")
    search_sample_size: int
    confirmation_sample_size: int
    candidate_count: int
    blocked_count: int
    suppressed_count: int
    missing_prediction_count: int = msgspec.field(name="skipped_rows")
    missing_prediction_counts: dict[str, dict[str, int]]
    missing_outcome_count: int
    missing_outcome_counts: dict[str, dict[str, int]]
    unknown_group_counts: dict[str, int]
    masked_count: int
    uncompared_groups: dict[str, list[str]]
    negative_values: dict[str, list[str]]
