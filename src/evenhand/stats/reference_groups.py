"""The reference groups that a user names."""

from collections.abc import Mapping, Sequence

from evenhand.dataset.randomized_columns import is_same_attribute
from evenhand.dataset.scalars import Value, as_list, to_scalar
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter
from evenhand.stats.membership.base import Membership


def resolve_reference_groups(reference: object, memberships: Sequence[Membership]) -> dict[str, int]:
    """Return each attribute's reference index, from a value, several values or a mapping by attribute."""
    membership_by_name = {membership.name: membership for membership in memberships}
    if isinstance(reference, Mapping):
        if unexpected_names := [name for name in reference if name not in membership_by_name]:
            raise InputError(
                t"{Parameter('reference')} refers to {unexpected_names[0]!r}, "
                t"but the attributes are {format_values(membership_by_name)}."
            )
        requests = [([membership_by_name[name]], value) for name, value in reference.items()]
    else:
        requests = [(list(memberships), value) for value in as_list(reference)]
    references: dict[str, int] = {}
    for candidates, value in requests:
        for name, group_index in _find_reference_indices(to_scalar(value), candidates).items():
            if references.setdefault(name, group_index) != group_index:
                raise InputError(
                    t"{Parameter('reference')} specifies two groups of {name}. Specify one, as {name}=GROUP."
                )
    return references


def _find_reference_indices(value: Value, memberships: list[Membership]) -> dict[str, int]:
    groups_by_attribute = {m.name: [group for group in m.groups if group is not None] for m in memberships}
    if index_by_attribute := {
        name: groups.index(value) for name, groups in groups_by_attribute.items() if value in groups
    }:
        return index_by_attribute
    # On the command line every value is text, and `race=White` specifies the attribute.
    name, _, group_label = str(value).partition("=")
    for membership in memberships:
        requested_group = group_label if group_label and is_same_attribute(name, membership.name) else value
        group_index = membership.attribute.find_group_index(requested_group, folded=True)
        if group_index is not None and group_index < len(groups_by_attribute[membership.name]):
            index_by_attribute[membership.name] = group_index
    if not index_by_attribute:
        groups = "; ".join(
            f"{name} has {format_values(groups)}" for name, groups in groups_by_attribute.items()
        )
        raise InputError(
            t"The {Parameter('reference')} group {value!r} was not found: {groups}. Specify one of those."
        )
    return index_by_attribute
