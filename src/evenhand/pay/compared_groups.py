"""The choice of the two groups that a statutory pay gap compares."""

from collections.abc import Collection

from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter
from evenhand.pay.payroll import Payroll
from evenhand.stats.reference_groups import resolve_reference_groups

MALE_LABELS = frozenset({"m", "male", "males", "man", "men"})
FEMALE_LABELS = frozenset({"f", "female", "females", "w", "woman", "women"})
_MAX_SEX_COUNT = 3


def select_reference(payroll: Payroll, reference: object) -> int:
    """Return the index of the group `reference`, which by default is the one labeled as men."""
    if len(payroll.labels) < 2:
        raise InputError(
            t"{Parameter('sensitive_features')} must have at least two groups; got "
            t"{format_values(payroll.labels)}. Check the column and any row filter."
        )
    male_index = _find_labeled_group(payroll, MALE_LABELS)
    if references := resolve_reference_groups(reference, [payroll.membership]):
        return references[payroll.membership.name]
    if male_index is None or _is_ambiguous_initial(payroll, male_index):
        raise InputError(
            t"Set {Parameter('reference')} to the group whose pay the others are compared with, such as the "
            t"men. The groups are {format_values(payroll.labels)}."
        )
    return male_index


def select_comparison(payroll: Payroll, reference: int, comparison: object) -> int:
    """Return the index of the group `comparison`. The default is the women, or the only other group."""
    female_index = _find_labeled_group(payroll, FEMALE_LABELS)
    candidates = [index for index in range(len(payroll.labels)) if index != reference]
    if comparison is not None:
        index = payroll.membership.attribute.find_group_index(str(comparison), folded=True)
    else:
        index = candidates[0] if len(candidates) == 1 else female_index
    if index is None or index not in candidates:
        raise InputError(
            t"Set {Parameter('comparison')} to the group that is compared with "
            t"{payroll.labels[reference]!r}, such as the women. The other groups are "
            t"{format_values(payroll.labels[candidate] for candidate in candidates)}."
        )
    return index


def _is_ambiguous_initial(payroll: Payroll, index: int) -> bool:
    """Return whether a group M could be other than the men, as for Spanish "mujer" or for a mixed race."""
    is_sex = _find_labeled_group(payroll, FEMALE_LABELS) is not None and len(payroll.labels) <= _MAX_SEX_COUNT
    return len(payroll.labels[index].strip()) == 1 and not is_sex


def _find_labeled_group(payroll: Payroll, spellings: Collection[str]) -> int | None:
    """Return the group that has one of `spellings`. Several would split one sex, and are an error."""
    labels = [label for label in payroll.labels if label.strip().casefold() in spellings]
    if len(labels) > 1:
        merge = Parameter("merge", {payroll.membership.name: {labels[0]: labels}})
        raise InputError(t"{format_values(labels)} appear to be spellings of one group. Set {merge}.")
    return payroll.labels.index(labels[0]) if labels else None
