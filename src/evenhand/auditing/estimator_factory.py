"""The choice of a grouping's rate estimator."""

from evenhand.aggregation.tallies import Tally
from evenhand.auditing.inferred import InferredRateEstimator
from evenhand.auditing.observed import ObservedRateEstimator
from evenhand.auditing.rate_estimator import RateEstimator
from evenhand.auditing.reconstructed import ReconstructedRateEstimator
from evenhand.stats.grouping import Grouping
from evenhand.stats.membership.randomized import RandomizedMembership


def make_rate_estimator(tally: Tally, grouping: Grouping, *, missing_at_random: bool) -> RateEstimator:
    """Create the estimator for the kinds of membership in `grouping`."""
    if not grouping.inferred_memberships:
        return ObservedRateEstimator(
            tally, grouping, missing_at_random=missing_at_random, pools_small_groups=False
        )
    are_all_randomized = all(
        isinstance(membership, RandomizedMembership) for membership in grouping.inferred_memberships
    )
    estimator_class = ReconstructedRateEstimator if are_all_randomized else InferredRateEstimator
    return estimator_class(tally, grouping, missing_at_random=missing_at_random)
