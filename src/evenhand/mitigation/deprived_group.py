"""The two groups that the reject option and the ensemble compare: the deprived, and everyone else."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from evenhand.dataset.arrays import BoolArray, IntArray, UserArray
from evenhand.dataset.attribute import Attribute
from evenhand.dataset.options import DatasetOptions
from evenhand.dataset.scalars import Value, to_scalar
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter
from evenhand.policy.rules.decision_theory import to_deprived_mask
from evenhand.policy.rules.thresholds import Threshold, ThresholdRule
from evenhand.stats.membership.base import Membership

_MAX_INSPECTED_ROWS = 64


def is_row_mask(deprived: UserArray) -> bool:
    """Return whether `deprived` is a boolean mask of the rows, as opposed to a list of values."""
    if not isinstance(deprived, list | tuple):
        if not hasattr(deprived, "dtype") or not np.ndim(deprived):
            return False
        deprived = np.asarray(deprived)[:_MAX_INSPECTED_ROWS].ravel().tolist()
    values = [to_scalar(value) for value in deprived[:_MAX_INSPECTED_ROWS]]
    # [0, 1] can be two values of a coded attribute, but a list of values has no duplicates.
    is_per_row = len(values) > len(set(values)) or {type(value) for value in values} == {bool}
    return len(values) > 1 and is_per_row and set(values) <= {0, 1, None}


def convert_mask_to_attribute(deprived: object, columns: DatasetOptions) -> tuple[object, DatasetOptions]:
    """If `deprived` is a row mask, make it the only attribute, with True as the deprived value."""
    if not is_row_mask(deprived):
        return deprived, columns
    if columns.data is not None:
        raise InputError(
            t"With {Parameter('data')}, a mask must be a column. Name it in "
            t"{Parameter('sensitive_features')}, and set {Parameter('deprived', True)}."
        )
    mask = to_deprived_mask(deprived)
    if columns.sensitive_features is not None:
        raise InputError(
            t"With a mask as {Parameter('deprived')}, the policy reads that mask. Omit "
            t"{Parameter('sensitive_features')}."
        )
    return True, replace(columns, sensitive_features={"deprived": mask})


def parse_deprived_values(deprived: UserArray, attribute_names: Sequence[str]) -> dict[str, list[Value]]:
    """Return the deprived values of each attribute. A deprived person matches all these attributes."""
    if not isinstance(deprived, Mapping):
        if len(attribute_names) > 1:
            raise InputError(
                t"With several attributes, {Parameter('deprived')} must name its attribute, such as "
                t"{attribute_names[0]!r}."
            )
        deprived = {attribute_names[0]: deprived}
    if not deprived or any(name not in attribute_names for name in deprived):
        raise InputError(
            t"{Parameter('deprived')} refers to {format_values(deprived) or 'nothing'}, but the attributes "
            t"are {format_values(attribute_names)}."
        )
    values_by_attribute = {
        name: list(value) if np.ndim(value) or isinstance(value, set | frozenset) else [value]
        for name, value in deprived.items()
    }
    return {name: [to_scalar(value) for value in values] for name, values in values_by_attribute.items()}


@dataclass(frozen=True)
class DeprivedGroup:
    """The deprived group. `groups` maps an attribute's column index to its deprived group indices."""

    attributes: tuple[Attribute, ...]
    groups: dict[int, list[int]]

    @classmethod
    def from_argument(cls, deprived: UserArray, attributes: tuple[Attribute, ...]) -> DeprivedGroup:
        """Resolve the `deprived` argument against the groups of `attributes`."""
        names = [attribute.name for attribute in attributes]
        if deprived is None:
            if len(attributes) > 1 or not all(isinstance(group, bool) for group in attributes[0].groups):
                raise InputError(
                    t"Specify the deprived group with {Parameter('deprived')}. The values of {names[0]} are "
                    t"{format_values(attributes[0].groups)}."
                )
            deprived = True
        groups = {}
        for name, values in parse_deprived_values(deprived, names).items():
            attribute = attributes[names.index(name)]
            group_indices = [attribute.find_group_index(value, folded=attribute.folded) for value in values]
            if None in group_indices:
                raise InputError(
                    t"The {Parameter('deprived')} value {values[group_indices.index(None)]!r} is not in "
                    t"{name}, whose values are {format_values(attribute.groups)}."
                )
            groups[names.index(name)] = sorted(
                {group_index for group_index in group_indices if group_index is not None}
            )
        return cls(attributes, groups)

    def __str__(self) -> str:
        return " and ".join(
            f"{self.attributes[column].name} "
            f"{' or '.join(str(self.attributes[column].groups[index]) for index in groups)}"
            for column, groups in self.groups.items()
        )

    @property
    def name(self) -> str:
        """The names of the defining attributes, joined as for an intersection."""
        return " x ".join(self.attributes[column].name for column in self.groups)

    def mask_cells(self, cells: IntArray) -> BoolArray:
        """Return a mask of the deprived `cells`, which must be neither none nor all."""
        is_deprived: BoolArray = np.logical_and.reduce(
            [np.isin(cells[:, column], groups) for column, groups in self.groups.items()]
        )
        if is_deprived.all() or not is_deprived.any():
            subject = "Everybody" if is_deprived.all() else "Nobody"
            raise InputError(
                t"{subject} is in the {Parameter('deprived')} group ({self}), so there is no comparison "
                t"group."
            )
        return is_deprived

    def build_binary_membership(self, cells: IntArray) -> Membership:
        """Return the two groups. A person whose missing value leaves the group open is in neither."""
        is_deprived = self.mask_cells(cells)
        is_possibly_deprived = np.logical_and.reduce(
            [
                np.isin(cells[:, column], [*groups, self.attributes[column].index_by_value.get(None, -1)])
                for column, groups in self.groups.items()
            ]
        )
        attribute = Attribute(self.name, ("everyone else", str(self), None), ((), (), ()))
        codes = np.where(is_possibly_deprived & ~is_deprived, 2, is_deprived)
        return replace(Membership.from_observed(attribute, codes), column_indices=tuple(self.groups))

    def build_rule(self, low_threshold: float, high_threshold: float, *, adverse: bool) -> ThresholdRule:
        """Build the rule that gives the deprived group `low_threshold`, or the high one if `adverse`."""
        deprived_threshold, default_threshold = (
            Threshold((threshold,))
            for threshold in ((high_threshold, low_threshold) if adverse else (low_threshold, high_threshold))
        )
        attributes = tuple(self.attributes[column] for column in self.groups)
        return ThresholdRule(
            attributes, dict.fromkeys(product(*self.groups.values()), deprived_threshold), default_threshold
        )

    def describe_scope(self) -> str:
        """Return a note on which groups the limits compare."""
        text = (
            f"Limits compare the deprived group ({self}) with everyone else, not each group with each other."
        )
        unconstrained_attributes = [
            attribute.name for column, attribute in enumerate(self.attributes) if column not in self.groups
        ]
        return (
            f"{text} There is no limit on {' or '.join(unconstrained_attributes)}."
            if unconstrained_attributes
            else text
        )
