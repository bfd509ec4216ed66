"""Notes on how the columns were encoded as groups."""

from collections.abc import Iterator, Sequence

from evenhand.aggregation.tallies import Tally
from evenhand.dataset.attribute import Attribute
from evenhand.dataset.probabilities import REMAINDER_GROUP
from evenhand.dataset.probability_profiles import ProbabilityProfiles
from evenhand.messages import Parameter, Text, format_note
from evenhand.stats.membership.base import Membership
from evenhand.stats.missing_predictions import build_missing_prediction_notes

_MAX_NUMERIC_GROUPS = 20  # a column with more distinct numbers is probably a measurement


def build_grouping_notes(tally: Tally, memberships: Sequence[Membership]) -> list[str]:
    """Return a sentence on each encoding that a user may not expect."""
    columns = (*tally.attributes, *tally.controls)
    column_names = {column.name for column in columns}
    notes: list[Text] = [
        t"Columns of 0 and 1 were read as one attribute, {membership.name}, with the groups "
        t"{', '.join(str(group) for group in membership.groups if group is not None)}. To keep them "
        t"separate, set {Parameter('indicators', 'none')}."
        for membership in memberships
        if membership.name not in column_names
    ]
    for column in columns:
        if isinstance(column, ProbabilityProfiles):
            notes += _iter_probability_notes(column)
        else:
            notes += _iter_numeric_group_notes(column)
    return [*map(format_note, notes), *build_missing_prediction_notes(tally.prediction_coverage)]


def _iter_probability_notes(profiles: ProbabilityProfiles) -> Iterator[Text]:
    if profiles.scale.expected_total != 1:
        yield f"The probabilities of {profiles.name} were read as percentages."
    if profiles.scale.has_remainder:
        zero_meaning = (
            "belongs entirely to that group" if profiles.scale.zeros_are_remainder else "has no estimate"
        )
        yield (
            f"The probabilities of {profiles.name} sum to less than 1, and the remainder counts as "
            f"{REMAINDER_GROUP}. A row of zeros {zero_meaning}."
        )


def _iter_numeric_group_notes(column: Attribute) -> Iterator[Text]:
    numbers = sorted(group for group in column.groups if isinstance(group, int | float))
    if len(numbers) <= _MAX_NUMERIC_GROUPS or column.randomized:
        return
    lower_tercile, upper_tercile = (numbers[len(numbers) * index // 3] for index in (1, 2))
    note = (
        t"{column.name} has {len(numbers):,} distinct numbers, and each is a separate group. Combine them "
        t"with {Parameter('bands')}, for example at {lower_tercile:g} and {upper_tercile:g}."
    )
    if 0 <= numbers[0] <= numbers[-1] <= 1:
        note += t" If they are probabilities of a group, use {Parameter('group_probabilities')}."
    yield note
