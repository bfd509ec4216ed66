"""The arguments about columns that `audit`, `fit_policy`, `compare`, `monitor` and the tallies share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from evenhand.dataset.arrays import UserArray, UserFrame
from evenhand.dataset.roles import Randomizer


@dataclass(frozen=True, eq=False, kw_only=True)
class DatasetOptions:
    """The columns of a dataset other than its predictions and outcomes, and how their values are read.

    Create it with `build_options(DatasetOptions, locals())`. `Dataset.from_options` validates it.

    Attributes
    ----------
    sensitive_features : array-like, column names, or a dict or frame of several
        Each row's group under each sensitive attribute.
    group_probabilities : dict
        By attribute and group, the column of membership probabilities.
    geography : array-like or column name
        The area from which each row's `group_probabilities` were estimated.
    control_features : array-like, column names, or a dict or frame of several
        The strata within which groups are compared.
    features : array-like, column names, or a dict or frame of several
        The columns that a scorecard may read.
    adjust : array-like, column names, or a dict or frame of several
        The factors of a regression. They are read only after `Dataset.with_factors`.
    cluster : array-like or column name
        The id of the unit, such as a branch, within which a regression's errors may be correlated.
    counts, sample_weight, person : array-like or column name
        Each row's number of people, survey weight and person id.
    pos_label : value or list of values
        The positive values of the decisions and outcomes.
    unknown, keep_groups : list
        Values to add to, and to remove from, the default nonresponse values.
    bands, merge : dict
        By attribute or control, the edges of its bands, and the groups to combine under a new name.
    missing_values, keep_values : dict
        By numeric column, the sentinel values to read as null, and the suspicious values that are real.
    scheme : Scheme
        The mechanisms of the randomized attributes.
    data : frame or FileTable
        The table that contains the columns, which are then given by name.
    """

    sensitive_features: UserArray = None
    group_probabilities: object = None
    geography: UserArray = None
    control_features: UserArray = None
    features: UserArray = None
    adjust: UserArray = None
    cluster: UserArray = None
    counts: UserArray = None
    sample_weight: UserArray = None
    person: UserArray = None
    pos_label: object = None
    unknown: object = None
    keep_groups: object = None
    bands: Mapping[str, Sequence[float]] | None = None
    merge: Mapping[str, Mapping[Any, object]] | None = None
    missing_values: object = None
    keep_values: object = None
    scheme: Mapping[str, Randomizer] | None = None
    data: UserFrame = None

    def list_provided_names(self) -> list[str]:
        """Return the names of the options that are not None."""
        return [field.name for field in fields(self) if getattr(self, field.name) is not None]
