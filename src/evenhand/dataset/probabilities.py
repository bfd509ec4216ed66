"""Validation of group probability columns, and their quantization to a grid.

Rows in one grid box are summed and represented by their mean, which is called a profile. So a table of any
length reduces to a bounded number of sums, by one formula on every engine.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray, UserArray, UserFrame
from evenhand.dataset.columns import Factor, resolve_column_sources
from evenhand.dataset.roles import Column, Role
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter

MAX_PROBABILISTIC_GROUPS = 12
REMAINDER_GROUP = "Other"  # The group of the probability that the columns do not account for.
_CATCH_ALL_PATTERN = re.compile(r"(all[ _]|p_|prob_)?others?([ _](race|group)s?)?", re.IGNORECASE)
# More boxes approximate the rows more closely, and take more memory. Six groups get 30 steps each.
_MAX_GRID_CELLS, _MAX_GRID_STEPS = 325_000, 200
# Rounding keeps a row's total in this range. Outside it, a group is missing or two groups overlap.
_MIN_ROW_TOTAL, _MAX_ROW_TOTAL = 0.95, 1.1
# If a smaller fraction of the rows sum to less than 1, they are invalid rows and no column is missing.
_MIN_REMAINDER_ROW_FRACTION = 0.002
# If this fraction of the rows sum to more than 2, the columns are percentages.
_MIN_PERCENT_ROW_FRACTION = 0.1
_MIN_DENSITY_RATIO_AT_ONE = 3
_ROW_TOTAL_THRESHOLDS = (
    -1,
    0,
    0.05,
    0.5,
    _MIN_ROW_TOTAL,
    _MAX_ROW_TOTAL,
    2,
    5,
    100 * _MIN_ROW_TOTAL,
    100 * _MAX_ROW_TOTAL,
)
_USAGE_EXAMPLE = Parameter("group_probabilities", {"race": {"White": "p_white", "Black": "p_black"}})


def build_probability_columns(attribute: str, probabilities: UserArray, data: UserFrame) -> dict[str, Column]:
    """Create the columns that `group_probabilities` gives for one attribute, by group."""
    is_one_column = (
        isinstance(probabilities, str)
        or getattr(probabilities, "ndim", len(getattr(probabilities, "shape", "  "))) == 1
    )
    is_one_list = isinstance(probabilities, list | tuple) and not all(
        isinstance(v, str | list | tuple) for v in probabilities
    )
    if (
        is_one_column
        or is_one_list
        or not (sources := resolve_column_sources(probabilities, data, attribute))
    ):
        raise InputError(
            t"{Parameter('group_probabilities')} must name the attribute and then each of its groups, as in "
            t"{_USAGE_EXAMPLE}."
        )
    if len(sources) > MAX_PROBABILISTIC_GROUPS:
        raise InputError(
            t"{Parameter('group_probabilities')} has {len(sources)} groups of {attribute}, and at most "
            t"{MAX_PROBABILISTIC_GROUPS} are supported. Omit the smallest, which then count as Other."
        )
    source_names = [source for source in sources.values() if isinstance(source, str)]
    if len(set(source_names)) < len(source_names) or len(set(map(id, sources.values()))) < len(sources):
        raise InputError(
            t"{Parameter('group_probabilities')} gives two groups of {attribute} the same column. Give each "
            t"its own."
        )
    return {
        group: Column(
            Role.PROBABILITY, source if isinstance(source, str) else f"the probability of {group}", source
        )
        for group, source in sources.items()
    }


def validate_group_probabilities(group_probabilities: object) -> Mapping[object, UserArray]:
    if not isinstance(group_probabilities, Mapping | None):
        raise InputError(
            t"{Parameter('group_probabilities')} must be a dict by attribute, as in {_USAGE_EXAMPLE}."
        )
    return group_probabilities or {}


class RowProbabilities(NamedTuple):
    """One attribute's columns, as arrays or as an engine's expressions, so that one formula serves both.

    Attributes
    ----------
    values, null_count
        Each column with 0 for null, and each row's number of nulls.
    where, floor
        `where(condition, a, b)` and `floor(x)`, for this type of operand.
    """

    values: list[Any]
    null_count: Any
    where: Callable[[Any, Any, Any], Any]
    floor: Callable[[Any], Any]

    @property
    def total(self) -> Any:
        return sum(self.values[1:], self.values[0])

    def build_summary_terms(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the terms whose maxima, and those whose sums, `ProbabilityScale.from_summary` needs."""
        total, is_complete = self.total, self.null_count == 0
        max_terms = {f"high_{index}": value for index, value in enumerate(self.values)}
        max_terms |= {f"low_{index}": value * -1 for index, value in enumerate(self.values)}
        count_terms = {
            _get_count_term_name(threshold): self.where(is_complete & (total > threshold), 1.0, 0.0)
            for threshold in _ROW_TOTAL_THRESHOLDS
        }
        return max_terms | {"total": total}, count_terms


@dataclass(frozen=True)
class ProbabilityScale:
    """The interpretation of one attribute's probability columns.

    Attributes
    ----------
    expected_total : int
        1, or 100 for percentages.
    has_remainder : bool
        Whether the difference between a row's total and `expected_total` is one more group's probability.
    zeros_are_remainder : bool
        Whether a row of zeros belongs to that group. Some tools also write zeros for an unmatched row.
    steps : int
        The number of grid steps for each probability.
    """

    expected_total: int
    has_remainder: bool
    zeros_are_remainder: bool
    steps: int

    @classmethod
    def from_summary(cls, attribute: Column, summary: Mapping[str, float]) -> ProbabilityScale:
        """Infer and validate the scale from the aggregates of `RowProbabilities.build_summary_terms`."""
        assert attribute.probability_spec is not None
        names = [column.name for column in attribute.probability_spec.columns]
        for index, name in enumerate(names):
            if summary[f"low_{index}"] > 1e-9 or math.isinf(summary[f"high_{index}"]):
                value = -summary[f"low_{index}"] if summary[f"low_{index}"] > 1e-9 else math.inf
                raise InputError(
                    t"{name} contains {value:g}, which is not a probability. Leave the cell blank if there "
                    t"is no estimate.",
                    parameter="group_probabilities",
                )

        def count_rows_between(low: float, high: float | None = None) -> float:
            return summary[_get_count_term_name(low)] - (
                0 if high is None else summary[_get_count_term_name(high)]
            )

        maxima = [summary[f"high_{index}"] for index in range(len(names))]
        expected_total = (
            100
            if count_rows_between(2) > _MIN_PERCENT_ROW_FRACTION * count_rows_between(0) and max(maxima) > 1
            else 1
        )
        if summary["total"] > _MAX_ROW_TOTAL * expected_total:
            raise InputError(
                t"{format_values(names, 12)} sum to as much as {summary['total']:g}, and to more than "
                t"{_MAX_ROW_TOTAL * expected_total:g} in "
                t"{max(count_rows_between(_MAX_ROW_TOTAL * expected_total), 1):,.0f} of the rows, but the "
                t"groups of {attribute.name} must be mutually exclusive. Give columns that sum to 1 or to "
                t"100, and leave them blank if there is no estimate.",
                parameter="group_probabilities",
            )
        has_remainder = count_rows_between(
            0, _MIN_ROW_TOTAL * expected_total
        ) > _MIN_REMAINDER_ROW_FRACTION * count_rows_between(0)
        fraction_columns = [name for name, high in zip(names, maxima, strict=True) if 0 < high <= 1]
        # The density of percentages is continuous at 1, whereas that of fractions drops.
        has_drop_at_one = (
            count_rows_between(0.5, _MAX_ROW_TOTAL)
            > _MIN_DENSITY_RATIO_AT_ONE * count_rows_between(_MAX_ROW_TOTAL, 2) + 10
        )
        if expected_total == 100 and has_remainder and (fraction_columns or has_drop_at_one):
            raise InputError(
                t"The probabilities of {attribute.name} seem to be percentages, except for "
                t"{format_values(fraction_columns) or 'some rows'}. Write them all as fractions of 1, and "
                t"replace any code for no estimate, such as 99, with a blank.",
                parameter="group_probabilities",
            )
        catch_all_groups = [
            group
            for group in attribute.probability_spec.groups
            if _CATCH_ALL_PATTERN.fullmatch(group.strip())
        ]
        merged_values = [
            value for name, values in attribute.options.merge.items() for value in (name, *values)
        ]
        if has_remainder and catch_all_groups and REMAINDER_GROUP not in merged_values:
            merge = {attribute.name: {REMAINDER_GROUP: catch_all_groups}}
            raise InputError(
                t"{Parameter('group_probabilities')} for {attribute.name} include {catch_all_groups[0]!r}, "
                t"so they must sum to {expected_total}, but their sum is below "
                t"{_MIN_ROW_TOTAL * expected_total:g} in "
                t"{count_rows_between(0, _MIN_ROW_TOTAL * expected_total):,.0f} rows. Add the missing "
                t"group's column, or normalize each row. If the remainder belongs to "
                t"{catch_all_groups[0]!r}, set {Parameter('merge', merge)}."
            )
        # True zeros occur together with many totals near zero.
        zeros_are_remainder = len(names) == 1 or 4 * count_rows_between(
            0, 0.05 * expected_total
        ) > count_rows_between(-1, 0)
        return cls(
            expected_total,
            bool(has_remainder),
            bool(has_remainder and zeros_are_remainder),
            _choose_grid_steps(len(names)),
        )

    def quantize_probabilities(self, row: RowProbabilities) -> tuple[Any, list[Any]]:
        """Return a row's grid code and its normalized probabilities. Both are 0 without an estimate.

        The code is negative if one group has probability 1, since such rows may be true groups that were
        filled in.
        """
        total = row.total
        has_estimate, divisor = total >= _MIN_ROW_TOTAL * self.expected_total, total
        if self.has_remainder:
            has_estimate = has_estimate | (
                (row.null_count == 0) & (total > (-1 if self.zeros_are_remainder else 0))
            )
            divisor = row.where(total > self.expected_total, total, self.expected_total)
        normalizer = row.where(has_estimate, 1.0, 0.0) / row.where(has_estimate, divisor, 1.0)
        probabilities = [value * normalizer for value in row.values]
        grid_code: Any = 0.0
        is_certain = total == 0
        for probability in probabilities:
            grid_code = row.floor(probability * self.steps + 0.5) + grid_code * float(self.steps + 1)
            is_certain = is_certain | (probability > 1 - 1e-12)
        return row.where(has_estimate, (grid_code + 1) * row.where(is_certain, -1.0, 1.0), 0.0), probabilities


class ProbabilitySums(NamedTuple):
    """For each probability column, each entry's probability times its count."""

    scale: ProbabilityScale
    sums: Sequence[FloatArray]

    def select_rows(self, mask: BoolArray | IntArray) -> ProbabilitySums:
        return self._replace(sums=[column_sums[mask] for column_sums in self.sums])

    def compute_gram_matrix(
        self, grid_codes: Factor, count: FloatArray | None, weight: FloatArray | None
    ) -> FloatArray:
        """Sum weight * p p' over the entries, where the last element of p is the remainder."""
        means: FloatArray = np.column_stack(self.sums)
        if count is not None:
            divisors: FloatArray = np.maximum(count, 1)
            means = means / divisors[:, None]
        means = np.nan_to_num(means)
        has_estimate: BoolArray = np.array(grid_codes.values)[grid_codes.codes] != 0
        remainders: FloatArray = has_estimate - means.sum(axis=1)
        probabilities: FloatArray = np.column_stack([means, remainders])
        weighted: FloatArray = probabilities.T if weight is None else probabilities.T * np.nan_to_num(weight)
        return np.asarray(weighted @ probabilities)


def _get_count_term_name(threshold: float) -> str:
    """Name the count of rows whose total exceeds `threshold`. Spark does not allow a dot in it."""
    return f"over_{_ROW_TOTAL_THRESHOLDS.index(threshold)}"


def _choose_grid_steps(group_count: int) -> int:
    """Return the finest feasible grid. The simplex has C(steps + groups - 1, groups - 1) boxes."""
    feasible_steps = (
        n
        for n in range(_MAX_GRID_STEPS, 0, -1)
        if math.comb(n + group_count - 1, group_count - 1) <= _MAX_GRID_CELLS
    )
    return next(feasible_steps)
