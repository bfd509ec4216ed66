"""The wording of each assumption, for reports and certificates."""

from collections.abc import Iterable
from typing import Literal

from evenhand.messages import Text, join_series

type ProxyEstimator = Literal["linear and weighted", "corrected"]

WEIGHTED_ASSUMPTION = "among people with the same probabilities, the group makes no difference"
LINEAR_ASSUMPTION = "within a group, the names and areas behind the probabilities make no difference"

# For a verdict with `relies_on_unknown_group_rule`.
UNKNOWN_GROUP_CLAUSE = (
    "the people of unknown group are not divided among the groups in the least favorable way"
)
UNKNOWN_GROUP_ASSUMPTION = f"This result assumes that {UNKNOWN_GROUP_CLAUSE}."

_STATED_ASSUMPTIONS = {
    "missing_outcomes": "the rows with outcomes are a random sample",
    "missing_predictions": "results are missing at random within each group",
    "missing_groups": "people of unknown group or stratum are a random sample",
    "accept_proxy_assumptions": "the assumptions behind the group probabilities hold",
    "disjoint_batches": "nobody is in more than one of the added tallies",
}


def list_stated_assumptions(names: Iterable[str]) -> Text:
    """Join one clause for each assumption in `names`, or return an empty string if there is none."""
    # A stored policy may name an assumption that a later release added.
    clauses = [_STATED_ASSUMPTIONS.get(name, name.replace("_", " ")) for name in dict.fromkeys(names)]
    return join_series(clauses, len(clauses))
