"""Replacement of the results of some groups with nulls, before anything is computed from them."""

from collections.abc import Collection, Mapping

import numpy as np

from evenhand.dataset.arrays import BoolArray
from evenhand.dataset.attribute import Attribute
from evenhand.dataset.columns import Factor
from evenhand.dataset.group_encoding import encode_groups
from evenhand.dataset.roles import Column, Role
from evenhand.dataset.scalars import Value
from evenhand.errors import InputError, format_values

# By attribute name, some of its groups or their names as text. None is the unknown group.
type GroupsByAttribute = Mapping[str, Collection[Value]]

RESULT_ROLES = (Role.DECISION, Role.VOTE, Role.SCORE, Role.QUANTITY, Role.OUTCOME)


def validate_masked_attributes(groups: GroupsByAttribute, observed_names: Collection[str]) -> None:
    """Raise an error if `groups` names an attribute whose rows do not identify their groups."""
    if unexpected_names := [name for name in groups if name not in observed_names]:
        raise InputError(
            t"Only the groups of an observed attribute can be masked; got {format_values(unexpected_names)}.",
            parameter="groups",
        )


def find_masked_groups(attribute: Attribute, masked_groups: Collection[Value]) -> BoolArray:
    """Return a mask of the groups of `attribute` that `masked_groups` contains in any spelling."""
    indices = {attribute.find_group_index(group, folded=attribute.folded) for group in masked_groups}
    return np.array(
        [
            index in indices
            or str(group) in masked_groups
            or (None in masked_groups and attribute.is_nonresponse(group))
            for index, group in enumerate(attribute.groups)
        ],
        dtype=bool,
    )


def find_masked_rows(column: Column, factor: Factor, *, from_file: bool) -> BoolArray:
    """Return a mask of the rows of `factor` whose group is in `column.masked_groups`."""
    attribute, group_indices = encode_groups(
        column.name, factor.values, np.ones(len(factor.values)), folded=from_file, options=column.options
    )
    return find_masked_groups(attribute, column.masked_groups)[group_indices][factor.codes]


def mask_factor(factor: Factor, is_masked: BoolArray) -> Factor:
    """Return `factor` with null in the rows of `is_masked`."""
    values = factor.values if None in factor.values else [*factor.values, None]
    return Factor(values, np.where(is_masked, values.index(None), factor.codes)).select_rows(
        np.arange(len(is_masked))
    )
