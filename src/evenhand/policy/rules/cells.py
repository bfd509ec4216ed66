"""The base class of rules with one setting for each cell of groups, and cell lookup in Python and SQL."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from evenhand.dataset.arrays import IntArray, cross_codes
from evenhand.dataset.attribute import Attribute
from evenhand.dataset.scalars import Value
from evenhand.errors import format_values
from evenhand.policy.rules.base import Rule, require_condition
from evenhand.policy.sql.context import Guard, RuleSql, SqlContext
from evenhand.policy.sql.groups import SqlGroupMatcher

type Cell = tuple[int, ...]  # a group index for each attribute


@dataclass(frozen=True)
class CellRule[Setting](Rule):
    """A setting, such as a threshold, for each combination of groups.

    Attributes
    ----------
    attributes : tuple of Attribute
        The sensitive attributes, then the controls. An unseen value is an error.
    cells : mapping
        The setting for each tuple of group indices.
    default
        The setting for an unlisted combination of known groups, and for a null unseen during fitting.
    """

    attributes: tuple[Attribute, ...]
    cells: Mapping[Cell, Setting]
    default: Setting

    reads_attributes: ClassVar[bool] = True

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(attribute.name for attribute in self.attributes)

    @property
    def categorical_attributes(self) -> tuple[Attribute, ...]:
        return self.attributes

    def get_columns_by_argument(self, controls: int) -> dict[str, tuple[str, ...]]:
        split = len(self.attributes) - controls
        return {"sensitive_features": self.columns[:split], "control_features": self.columns[split:]}

    def locate_cells(self, columns: Mapping[str, object]) -> tuple[list[Cell], IntArray]:
        """Return the distinct cells in `columns`, and each row's index among them."""
        matches = [attribute.match_column(columns[attribute.name]) for attribute in self.attributes]
        positions = [
            attribute.require_group_indices(match)
            for attribute, match in zip(self.attributes, matches, strict=True)
        ]
        combinations, row_cell = cross_codes(
            [match.codes for match in matches], [len(match.values) for match in matches]
        )
        cells = [
            tuple(group_indices[code] for group_indices, code in zip(positions, codes, strict=True))
            for codes in combinations.tolist()
        ]
        return cells, row_cell

    def describe_setting(self, setting: Setting) -> str:
        """Describe `setting` for a reason."""
        return str(setting)

    def format_sentences(self) -> list[str]:
        lines = map(self._describe_cell, self.cells)
        return [
            *lines,
            f"Everyone else whose groups are known or left blank: {self.describe_setting(self.default)}.",
        ]

    def get_cell_labels(self, cell: Cell) -> list[str]:
        """Return a label such as "sex F" for each attribute of `cell`."""
        return [labels[group] for labels, group in zip(self._group_labels, cell, strict=True)]

    def format_cell_name(self, cell: Cell) -> str:
        return ", ".join(self.get_cell_labels(cell))

    def get_cell_groups(self, cell: Cell) -> list[Value]:
        """Return the group values of `cell`, as they are serialized."""
        return [attribute.groups[position] for attribute, position in zip(self.attributes, cell, strict=True)]

    def _describe_cell(self, cell: Cell) -> str:
        return f"{self.format_cell_name(cell)}: {self.describe_setting(self.cells.get(cell, self.default))}."

    @cached_property
    def _group_labels(self) -> list[list[str]]:
        """For each attribute, a label for each group and a final one for an unseen null."""
        return [
            [
                f"{attribute.name} {'unknown' if group is None else group}"
                for group in (*attribute.groups, None)
            ]
            for attribute in self.attributes
        ]

    def _build_rule_sql(self, context: SqlContext, build_decision: Callable[[Setting], str]) -> RuleSql:
        """Build the rule's expressions. `build_decision` builds the decision under one setting."""
        dialect, quote_string = context.dialect, context.dialect.quote_string
        matchers = [
            SqlGroupMatcher(attribute, dialect, context.columns[attribute.name])
            for attribute in self.attributes
        ]
        guards, explanation = [], []
        for index, attribute in enumerate(self.attributes):
            failure_reason = context.build_failure_reason(
                attribute.name, f"The policy has not seen {attribute.name} = "
            )
            guards.append(Guard(matchers[index].build_known_condition(), failure_reason))
            labels = [quote_string(f", {label}" if index else label) for label in self._group_labels[index]]
            explanation.append(matchers[index].build_group_case(labels, labels[attribute.missing_index]))
        explanation.append(
            self._build_cell_case(
                matchers, lambda setting: quote_string(f": {self.describe_setting(setting)}.")
            )
        )
        return RuleSql(self._build_cell_case(matchers, build_decision), explanation, guards)

    def _build_cell_case(
        self, matchers: Sequence[SqlGroupMatcher], build_result: Callable[[Setting], str]
    ) -> str:
        """Build nested CASE expressions, one level for each attribute."""
        default = build_result(self.default)

        def build_nested_case(cells: list[Cell], depth: int) -> str:
            if depth == len(self.attributes):
                return build_result(self.cells[cells[0]])
            cells_by_group: dict[int, list[Cell]] = {}
            for cell in cells:
                cells_by_group.setdefault(cell[depth], []).append(cell)
            attribute = self.attributes[depth]
            results = [default] * (len(attribute.groups) + 1)
            for group, group_cells in cells_by_group.items():
                results[group] = build_nested_case(group_cells, depth + 1)
            # After the guard, any unmatched value is nonresponse, so only the guard lists those values.
            return matchers[depth].build_group_case(results, results[attribute.missing_index])

        return build_nested_case(list(self.cells), 0)


def deserialize_cells[Setting](
    attributes: Sequence[Attribute], stored: Iterable[tuple[list[Value], Setting]]
) -> dict[Cell, Setting]:
    """Convert the `stored` (group values, setting) pairs to settings by cell."""
    require_condition(bool(attributes), "`$.rule.attributes` is empty")
    cells: dict[Cell, Setting] = {}
    for index, (groups, setting) in enumerate(stored):
        location = f"{format_values(groups)} at `$.rule.cells[{index}].groups`"
        pairs = list(zip(attributes, groups, strict=False))
        cell = tuple(
            attribute.index_by_value[group] for attribute, group in pairs if group in attribute.index_by_value
        )
        is_valid = len(cell) == len(attributes) == len(groups)
        require_condition(is_valid, f"{location} must be one known group of each attribute")
        require_condition(cell not in cells, f"{location} is listed twice")
        cells[cell] = setting
    return cells
