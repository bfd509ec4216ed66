"""The named sums of a tally, and its outcome classes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray, sum_by_index

type Axis = Literal["cell", "bin", "outcome"]

TALLY_AXES: tuple[Axis, ...] = ("cell", "bin", "outcome")

# The keys in tally and monitor files that differ from the names of the sums.
_STORED_NAMES = {
    "sample_size": "people",
    "squared_weight": "squared",
    "person_squared_weight": "person_squared",
}
_OPTIONAL_NAMES = (
    "sample_size",
    "weight",
    "squared_weight",
    "score",
    "score_squared",
    "person_weight",
    "person_squared_weight",
)

# The unit that is assumed to be an independent draw from the population.
type SamplingUnit = Literal["row", "person", "person in a batch"]


class OutcomeClass(NamedTuple):
    """An outcome class.

    `value` is 0 for negative, 1 for positive and None for unknown. A fit divides the unknown outcomes between
    two classes that have `is_estimated` set: likely negative and likely positive.
    """

    value: int | None
    is_estimated: bool = False

    @property
    def is_known(self) -> bool:
        return self.value is not None and not self.is_estimated


NEGATIVE, POSITIVE, UNKNOWN = OutcomeClass(0), OutcomeClass(1), OutcomeClass(None)
LIKELY_NEGATIVE, LIKELY_POSITIVE = OutcomeClass(0, is_estimated=True), OutcomeClass(1, is_estimated=True)


@dataclass(frozen=True)
class CellStatistics:
    """Named sums of rows, as arrays of one shape with named axes.

    Sums that are equal by definition are the same array object, which is computed once.

    Attributes
    ----------
    count
        The number of rows, with each repeated by its count.
    sample_size
        The same, except that each of a person's m rows counts 1 / m.
    weight, squared_weight
        The survey weights w, and m w^2. These two determine the variance of a rate.
    score, score_squared
        The weighted sums of the score and of its square, or None if they were not computed.
    person_weight, person_squared_weight
        The sums of w / m and of w^2 / m, if there are both survey weights and person ids.
    axes
        The name of each axis. It is empty after `map_arrays` until `with_axes` names them again. A "cell" may
        be a union of a tally's cells, such as a group.
    """

    count: FloatArray
    sample_size: FloatArray
    weight: FloatArray
    squared_weight: FloatArray
    score: FloatArray | None = None
    score_squared: FloatArray | None = None
    person_weight: FloatArray | None = None
    person_squared_weight: FloatArray | None = None
    axes: tuple[Axis, ...] = ()

    @classmethod
    def from_counts(cls, count: FloatArray) -> CellStatistics:
        """Create the sums of unweighted, independent rows."""
        return cls(count, count, count, count)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, FloatArray], axes: tuple[Axis, ...] = ()) -> CellStatistics:
        """Create the sums from `count` and from those that differ from it."""
        return cls(
            **dict.fromkeys(("sample_size", "weight", "squared_weight"), arrays["count"]) | dict(arrays),
            axes=axes,
        )

    @classmethod
    def from_stored_arrays(cls, arrays: Mapping[str, FloatArray]) -> CellStatistics:
        """Create the sums from the result of `to_stored_arrays`."""
        name_by_key = {key: name for name, key in _STORED_NAMES.items()}
        return cls.from_arrays({name_by_key.get(key, key): array for key, array in arrays.items()})

    @classmethod
    def from_terms(
        cls, terms: Mapping[str, FloatArray], flat_indices: IntArray, axis_sizes: Mapping[Axis, int]
    ) -> CellStatistics:
        """Add each row's `terms` to its index in the flattened axes. The default `count` is 1 per row."""
        shape = tuple(axis_sizes.values())
        size = math.prod(shape)
        return cls.from_arrays(
            {
                name: np.bincount(flat_indices, term, size).astype(float, copy=False).reshape(shape)
                for name, term in {"count": None, **terms}.items()
            },
            tuple(axis_sizes),
        )

    def to_arrays(self) -> dict[str, FloatArray]:
        """Return the argument of `from_arrays`."""
        arrays = {"count": self.count}
        for name in _OPTIONAL_NAMES:
            if (array := getattr(self, name)) is not None and array is not self.count:
                arrays[name] = array
        return arrays

    def to_stored_arrays(self) -> dict[str, FloatArray]:
        """Return `to_arrays` under the keys that files use."""
        return {_STORED_NAMES.get(name, name): array for name, array in self.to_arrays().items()}

    def with_axes(self, axes: tuple[Axis, ...]) -> CellStatistics:
        """Name the axes."""
        assert len(axes) == self.count.ndim, f"{axes} do not name the axes of the shape {self.count.shape}."
        return self if axes == self.axes else replace(self, axes=axes)

    def map_arrays(
        self, transform: Callable[[FloatArray], FloatArray], axes: tuple[Axis, ...] = ()
    ) -> CellStatistics:
        """Apply `transform` to each array. `axes` names the axes of its results."""
        return CellStatistics.from_arrays(
            {name: transform(array) for name, array in self.to_arrays().items()}, axes
        )

    def select(self, index: int | slice | IntArray | BoolArray) -> CellStatistics:
        """Index the first axis."""
        return self.map_arrays(lambda array: array[index], self.axes[isinstance(index, int) :])

    def sum_over(self, *axes: Axis) -> CellStatistics:
        """Sum over `axes`."""
        axis_indices = tuple(map(self.axes.index, axes))
        remaining_axes = tuple(axis for axis in self.axes if axis not in axes)
        return self.map_arrays(lambda array: array.sum(axis=axis_indices), remaining_axes)

    def sum_by_index(self, indices: IntArray, size: int) -> CellStatistics:
        """Sum the entries of the first axis that have the same one of `size` indices."""
        return self.map_arrays(lambda array: sum_by_index(indices, array, size), self.axes)

    def combine(
        self, other: CellStatistics, operation: Callable[[FloatArray, FloatArray], FloatArray]
    ) -> CellStatistics:
        """Apply `operation` to each pair of sums. Score sums are kept only if both operands have them."""
        names = self.to_arrays() | other.to_arrays()
        first, second = self, other
        if "person_weight" in names or ("weight" in names and "sample_size" in names):
            first, second = self._with_person_sums(), other._with_person_sums()
            names |= {"person_weight": self.count, "person_squared_weight": self.count}
        pairs = {name: (getattr(first, name), getattr(second, name)) for name in names}
        return CellStatistics.from_arrays(
            {
                name: operation(*pair)
                for name, pair in pairs.items()
                if all(item is not None for item in pair)
            },
            self.axes or other.axes,
        )

    def __add__(self, other: CellStatistics) -> CellStatistics:
        return self.combine(other, np.add)

    def weight_by_person(self) -> CellStatistics:
        """Divide each row's weight by its person's number of rows. The score sums are dropped."""
        if not self.has_repeated_persons:
            return self
        sums = self._with_person_sums()
        assert sums.person_weight is not None and sums.person_squared_weight is not None
        return replace(
            sums,
            weight=sums.person_weight,
            squared_weight=sums.person_squared_weight,
            score=None,
            score_squared=None,
        )

    def _with_person_sums(self) -> CellStatistics:
        if self.person_weight is not None:
            return self
        if not self.has_repeated_persons:
            return replace(self, person_weight=self.weight, person_squared_weight=self.squared_weight)
        if not self.is_weighted:
            return replace(self, person_weight=self.sample_size, person_squared_weight=self.sample_size)
        # Release 0.2.0 did not store these sums, so each entry's mean of 1 / m replaces each row's.
        inverse_repeats = self.sample_size / np.maximum(self.count, 1)
        return replace(
            self,
            person_weight=self.weight * inverse_repeats,
            person_squared_weight=self.squared_weight * inverse_repeats**2,
        )

    @property
    def is_weighted(self) -> bool:
        """Whether there are survey weights."""
        return self.weight is not self.count

    @property
    def has_repeated_persons(self) -> bool:
        """Whether some person has several rows."""
        return self.sample_size is not self.count

    @property
    def are_binomial_counts(self) -> bool:
        """Whether every row is one independent person, so that exact binomial methods apply."""
        return not self.is_weighted and not self.has_repeated_persons
