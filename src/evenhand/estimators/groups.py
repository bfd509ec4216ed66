"""The groups that a policy derives from columns, after bands, merges and nonresponse values."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from evenhand.dataset.arrays import IntArray, UserArray
from evenhand.dataset.attribute import Attribute
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.encoding import encode_cells
from evenhand.dataset.group_encoding import merge_nonresponse_groups
from evenhand.dataset.options import DatasetOptions
from evenhand.dataset.roles import Role

GROUP_OPTIONS = ("unknown", "keep_groups", "bands", "merge", "missing_values", "keep_values")


class GroupedColumn(NamedTuple):
    """An attribute or a control, with each row's group index."""

    attribute: Attribute
    group_indices: IntArray


def encode_group_columns(
    groups: dict[str, UserArray], controls: dict[str, UserArray], **options: Any
) -> list[GroupedColumn]:
    """Encode the attributes and then the controls. `options` are the `GROUP_OPTIONS`."""
    for option in ("missing_values", "keep_values"):  # which may also name scores and outcomes
        if isinstance(options[option], Mapping):
            options[option] = {
                name: values for name, values in options[option].items() if name in groups | controls
            }
    dataset_options = DatasetOptions(sensitive_features=groups, control_features=controls, **options)
    dataset = Dataset.from_options(None, Role.SCORE, None, dataset_options, requires_scheme=False)
    attributes, cells, cell_indices = encode_cells(dataset, dataset.aggregator.aggregate_rows(None))
    merged_attributes = map(merge_nonresponse_groups, attributes)
    return [
        GroupedColumn(attribute, group_index_map[cells[:, column_index]][cell_indices])
        for column_index, (attribute, group_index_map) in enumerate(merged_attributes)
    ]
