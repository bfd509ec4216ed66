"""Notes on the rows without a prediction."""

from collections.abc import Mapping

from evenhand.aggregation.missing_predictions import PredictionCoverage
from evenhand.stats.group_sizes import is_undersized

_MIN_MISSING_RATE_GAP = 0.1  # between the groups' proportions of rows without a prediction
_MAX_LISTED_GROUPS = 3


def build_missing_prediction_notes(counts_by_attribute: Mapping[str, list[PredictionCoverage]]) -> list[str]:
    """Return a sentence on each attribute whose groups lack predictions at clearly different rates."""
    notes = []
    for name, groups in counts_by_attribute.items():
        total_count = sum(group.total_count for group in groups)
        eligible_groups = sorted(
            (g for g in groups if g.total_count and not is_undersized(g.total_count, total_count)),
            key=lambda g: -g.missing_count / g.total_count,
        )
        if (
            eligible_groups
            and eligible_groups[0].missing_count / eligible_groups[0].total_count
            - eligible_groups[-1].missing_count / eligible_groups[-1].total_count
            >= _MIN_MISSING_RATE_GAP
        ):
            listed_groups = [*eligible_groups[:-1][:_MAX_LISTED_GROUPS], eligible_groups[-1]]
            rate_summary = ", ".join(
                f"{group.missing_count / group.total_count:.0%} of {group.group}" for group in listed_groups
            )
            notes.append(
                f"The proportion of rows without a result differs by {name}: {rate_summary}. That can hide "
                "a gap."
            )
    return notes
