"""What each blocker of a limit means and how to resolve it, worded once for every report."""

from collections.abc import Mapping

from evenhand.messages import Parameter, Text, join_series
from evenhand.stats.verdict import Blocker, BlockerCause

_EXPLANATIONS: Mapping[BlockerCause, str] = {
    "sampling_error": "The confidence interval extends beyond the limit.",
    "missing_predictions": "The limit could be exceeded once the rows without a result are counted.",
    "unknown_groups": "The limit could be exceeded once the people of unknown group are counted.",
    "unknown_strata": "The limit could be exceeded once the people of unknown stratum are counted in theirs.",
    "underreported_groups": "A group that is excluded as small could reach 2% once the people of unknown "
    "group are counted.",
    "unmeasured_groups": "There is no estimate for",
    "low_coverage": "Fewer than half of the people are in the comparison.",
    "proxy_assumptions": "The estimate relies on assumptions about the group probabilities that the "
    "data cannot verify.",
    "per_person": "The limit is not shown to hold when each person counts once, however many rows they have.",
    "within_area": "The limit is not shown to hold when groups are compared within each area.",
    "overall_mix": "The limit is not shown to hold for the gap at the overall mix of factors.",
    "unadjusted_strata": "Before adjustment, the limit is exceeded in",
    "overlapping_batches": "A person who is in several of the added tallies would count as several people.",
}

_REMEDIES: Mapping[BlockerCause, Text] = {
    "sampling_error": "Collect more data, or merge the smallest groups, and repeat the analysis.",
    "missing_predictions": t"Supply the missing results. If those rows are a random sample, set "
    t"{Parameter('missing_predictions', 'random')}.",
    "unknown_groups": t"Collect the missing groups. If those people are a random sample, set "
    t"{Parameter('missing_groups', 'random')}.",
    "unknown_strata": t"Fill in the unknown controls, or give them another label if they are a stratum. If "
    t"those people are a random sample, set {Parameter('missing_groups', 'random')}.",
    "underreported_groups": t"Collect the missing groups, or omit {Parameter('exclude_small')}. If those "
    t"people are a random sample, set {Parameter('missing_groups', 'random')}.",
    "unmeasured_groups": "Collect results for the groups that have no estimate, or merge them with others.",
    "low_coverage": "Collect more people's groups, or use coarser strata.",
    "proxy_assumptions": t"Supply self-reported groups for a random sample. To rely on the assumptions "
    t"instead, set {Parameter('accept_proxy_assumptions', True)}.",
    "per_person": "Check whether one group reapplies more often, and review each person's final result.",
    "within_area": "Review the results within areas, or supply self-reported groups for a random sample.",
    "overall_mix": "Review the categories, such as jobs, in which one group is rare, or collect more data.",
    "unadjusted_strata": "Audit each of those strata separately, with the same adjustment.",
    "overlapping_batches": "Create one tally of all the rows. If nobody is in more than one of them, call "
    "assume_disjoint_batches on their sum.",
}
# Only a policy is blocked by people of unknown group who are stated to be a random sample.
_UNKNOWN_GROUP_POLICY_REMEDY = (
    "Collect the missing groups, since the policy treats those people alike whatever their true group is, or "
    "loosen the limit."
)


def describe_blocker(blocker: Blocker) -> Text:
    """Return one sentence on why the limit is not shown to hold."""
    explanation = _EXPLANATIONS[blocker.cause]
    return t"{explanation} {join_series(blocker.groups)}." if not explanation.endswith(".") else explanation


def get_remedy(blocker: Blocker, assumptions: Mapping[str, object] = frozendict()) -> Text:
    """Return what the user can do to resolve `blocker`, other than stating one of `assumptions`."""
    if blocker.cause == "unknown_groups" and assumptions.get("missing_groups") == "random":
        return _UNKNOWN_GROUP_POLICY_REMEDY
    return _REMEDIES[blocker.cause]
