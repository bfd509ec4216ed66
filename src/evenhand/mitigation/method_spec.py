"""The declaration of one mitigation method."""

from collections.abc import Callable
from dataclasses import dataclass

from evenhand.aggregation.tallies import Tally
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.roles import Role
from evenhand.mitigation.options import MitigationOptions
from evenhand.policy.policy import Policy

# The options that every method supports. Any other is rejected unless the method lists it, so that a new
# option cannot be silently ignored.
COMMON_OPTIONS = frozenset(
    {
        "max_gap",
        "confidence",
        "intersections",
        "exclude_small",
        "missing_predictions",
        "missing_groups",
        "accept_proxy_assumptions",
        "id_column",
    }
)
# The options of every method whose policy makes binary decisions.
DECISION_OPTIONS = COMMON_OPTIONS | {
    "min_ratio",
    "reference",
    "constraints",
    "missing_outcomes",
    "adverse",
    "objective",
    "false_positive_cost",
    "false_negative_cost",
    "max_selection_rate",
    "pos_label",
    "curve",
}


@dataclass(frozen=True)
class MethodSpec:
    """One value of the `method` parameter of `fit_policy`.

    Attributes
    ----------
    fit : callable
        The function that fits a policy on a `Dataset`.
    supported_options : frozenset of str
        The parameters that may have a value other than their default.
    prediction_role : Role
        The role of the `scores` argument: scores or votes.
    accepts_multiple_columns : bool
        Whether that argument may have several columns.
    fit_tally : callable or None
        The function that fits a policy on a `Tally`, unless the method needs single rows.
    """

    fit: Callable[[Dataset, MitigationOptions], Policy]
    supported_options: frozenset[str]
    prediction_role: Role = Role.SCORE
    accepts_multiple_columns: bool = False
    fit_tally: Callable[[Tally, MitigationOptions], Policy] | None = None
