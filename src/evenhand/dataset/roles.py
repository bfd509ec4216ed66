"""A column and its role."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Protocol

from evenhand.dataset.arrays import IntArray, UserArray
from evenhand.dataset.group_encoding import GroupOptions
from evenhand.dataset.nonresponse import normalize_response
from evenhand.dataset.scalars import Value
from evenhand.io.value_normalization import normalize_value


class Role(Enum):
    """The role of a column. The value is its description in error messages."""

    ATTRIBUTE = "a sensitive attribute"
    CONTROL = "a control"
    DECISION = "a decision"
    VOTE = "a vote"
    OUTCOME = "an outcome"
    FEATURE = "a feature"
    PERIOD = "a date or period"
    SCORE = "a score"
    QUANTITY = "a quantity"  # A true amount.
    FACTOR = "a factor"  # Only `FactorRows` reads this role and the next.
    CLUSTER = "a cluster"
    ROW_ID = "a row's id"  # It is only copied to row-level output.
    PROBABILITY = "a group's probability"
    TRUE_GROUP = "a true group"  # Known for a sample of the rows with probabilities.
    COUNT = "a count"
    WEIGHT = "a weight"
    PERSON = "an id"
    GEOGRAPHY = "an area"


# Rows with equal values in these roles can be summed.
KEY_ROLES = (
    Role.ATTRIBUTE,
    Role.CONTROL,
    Role.DECISION,
    Role.VOTE,
    Role.OUTCOME,
    Role.FEATURE,
    Role.TRUE_GROUP,
    Role.PERIOD,
    Role.GEOGRAPHY,
)
NUMERIC_ROLES = (Role.SCORE, Role.QUANTITY, Role.PROBABILITY, Role.COUNT, Role.WEIGHT)
WEIGHT_ROLES = (Role.COUNT, Role.WEIGHT)
# A row that is null in one of these roles has no prediction.
PREDICTION_ROLES = (Role.DECISION, Role.VOTE)


class Randomizer(Protocol):
    """The interface of a mechanism that a dataset needs: its possible reports, and their encoding."""

    reports: Any

    def encode_reports(self, reports: UserArray, *, allow_missing: bool, name: str) -> IntArray: ...


@dataclass(frozen=True)
class GroupProbabilitySpec:
    """An attribute's groups, the probability column of each, and its column of true groups if any."""

    groups: tuple[str, ...]
    columns: tuple[Column, ...]
    true_group_column: Column | None


@dataclass(frozen=True, eq=False)
class Column:
    """One column of a dataset.

    Attributes
    ----------
    name : str
        Its name in results and messages.
    source : object
        Its values, or its name in the dataset's frame or file.
    options : GroupOptions
        For an attribute or a control, how its values form groups.
    randomized : bool
        Whether it contains randomized reports. `mechanism` produced them, if that is known.
    sentinel_values, keep_values : tuple of float
        In a numeric column, the values that are read as null, and the suspicious values that are real.
    probability_spec : GroupProbabilitySpec or None
        For an attribute that is given as probabilities. `source` is then its first probability column.
    masked_groups : tuple
        For an observed attribute, the groups whose results are read as null. See `Dataset.mask_results`.
    """

    role: Role
    name: str
    source: UserArray
    options: GroupOptions = field(default_factory=GroupOptions)
    randomized: bool = False
    mechanism: Randomizer | None = None
    sentinel_values: tuple[float, ...] = ()
    keep_values: tuple[float, ...] = ()
    probability_spec: GroupProbabilitySpec | None = None
    masked_groups: tuple[Value, ...] = ()

    @property
    def bands(self) -> tuple[float, ...]:
        """The edges to apply during aggregation. A randomized attribute's edges apply to its true values."""
        return () if self.randomized or self.probability_spec else self.options.bands

    @property
    def accepts_sentinel_values(self) -> bool:
        """Whether `missing_values` and `keep_values` may name the column."""
        roles = (Role.SCORE, Role.QUANTITY, Role.DECISION, Role.OUTCOME, Role.FEATURE, Role.FACTOR)
        return self.role in (*roles, *WEIGHT_ROLES) or bool(self.bands)

    def is_missing_prediction(self, value: Value, *, from_file: bool) -> bool:
        """Return whether a decision or vote is null, a declared sentinel, or text such as "Unknown"."""
        key = normalize_value(value) if from_file else value
        is_nonresponse = isinstance(value, str) and normalize_response(value) in self.options.unknown
        return key is None or is_nonresponse or key in self.sentinel_values

    @property
    def requires_low_cardinality(self) -> bool:
        """Whether each distinct value is a group, so that too many can be rejected before aggregation."""
        is_regrouped = self.randomized or self.probability_spec or self.options.bands or self.options.merge
        return self.role in (Role.ATTRIBUTE, Role.CONTROL, Role.TRUE_GROUP) and not is_regrouped
