"""The terms by which factors enter a regression: indicators of categories, and linear splines."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple, Self

import numpy as np

from evenhand.aggregation.factor_rows import RowBatch
from evenhand.dataset.arrays import FloatArray, IntArray
from evenhand.dataset.factors import FactorProfile
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.stats.regression.matrix import ModelMatrix

type FunctionalForm = Literal["flexible", "linear"]

# Each term is a column of a dense linear system, whose cost is cubic in their number.
MAX_LEVELS, MAX_TERMS = 1_000, 3_000
_MAX_CODE_COUNT, _MIN_ROWS_PER_CODE = 12, 5
_MAX_SEGMENTS, _MIN_ROWS_PER_SEGMENT = 12, 10


class Term(NamedTuple):
    """One column of a design.

    Attributes
    ----------
    factor : str or None
        None for the intercept and for the segments of the link.
    width, origin : float
        A segment's column is its factor minus `origin`, over `width`. Only a first segment has an `origin`.
    """

    kind: Literal["intercept", "category", "segment", "link"]
    factor: str | None
    label: str
    width: float = 1.0
    origin: float = 0.0


@dataclass(frozen=True)
class Spline:
    """A linear spline, with one column for each segment that rises from 0 to 1 along it.

    `knots` include both ends. The outer segments extend beyond them, so two knots give a straight line.
    """

    knots: FloatArray

    @classmethod
    def from_histogram(cls, values: FloatArray, counts: FloatArray, segment_count: int) -> Self:
        """Place the knots at quantiles that are denser in the tails, where the groups overlap least.

        A value that is more frequent than a segment, such as a balance of zero, gets its own level.
        """
        indices = [0, len(values) - 1]
        if segment_count > 1:
            max_count = counts.sum() / segment_count
            cumulative_counts: FloatArray = np.minimum(counts, max_count).cumsum()
            angles: FloatArray = np.linspace(0, np.pi, segment_count + 1)[1:-1]
            fractions: FloatArray = (1 - np.cos(angles)) / 2
            indices += np.searchsorted(cumulative_counts, fractions * cumulative_counts[-1]).tolist()
            frequent_indices: list[int] = np.flatnonzero(counts > max_count).tolist()
            indices += [index + step for index in frequent_indices for step in (-1, 0, 1)]
        knots: FloatArray = np.unique(values.take(indices, mode="clip"))
        # Reports show the inner knots, so they are round numbers instead of single people's values.
        distances: FloatArray = np.diff(knots)
        units: FloatArray = 10 ** np.floor(np.log10(np.minimum(distances[:-1], distances[1:]) / 2))
        is_frequent = np.isin(knots[1:-1], values[counts > counts.sum() / segment_count])
        knots[1:-1] = np.where(is_frequent, knots[1:-1], np.round(knots[1:-1] / units) * units)
        knots = knots if len(knots) > 1 else np.append(knots, knots[0] + 1 + abs(knots[0]))
        return cls(knots)

    def __len__(self) -> int:
        return len(self.knots) - 1

    def fill_columns(self, numbers: FloatArray, output: FloatArray) -> None:
        """Write the columns to the rows of `output`. They are 0 where `numbers` is NaN."""
        np.subtract(np.where(np.isnan(numbers), self.knots[0], numbers), self.knots[:-1, None], out=output)
        output /= np.diff(self.knots)[:, None]
        np.maximum(output[1:], 0, out=output[1:])
        np.minimum(output[:-1], 1, out=output[:-1])

    def list_terms(self, factor: str | None, knot_labels: Sequence[str]) -> list[Term]:
        """Name the segments from the labels of the inner knots. An end would be one person's value."""
        labels = ["slope"]
        if knot_labels:
            inner_labels = (f"slope from {low} to {high}" for low, high in pairwise(knot_labels))
            labels = [f"slope up to {knot_labels[0]}", *inner_labels, f"slope above {knot_labels[-1]}"]
        widths = np.diff(self.knots).tolist()
        first, *others = (
            Term("link" if factor is None else "segment", factor, *fields)
            for fields in zip(labels, widths, strict=True)
        )
        return [first._replace(origin=float(self.knots[0])), *others]


@dataclass(frozen=True)
class FactorTerms:
    """How one factor enters a regression.

    Without a `spline`, each of its numbers is a category, before those of `profile.levels`.

    Attributes
    ----------
    category_terms : int array
        Each category's term, or -1 for the baseline. The rarest beyond `MAX_LEVELS` share the last term.
    """

    profile: FactorProfile
    spline: Spline | None
    category_terms: IntArray

    @classmethod
    def from_profile(cls, profile: FactorProfile, segment_count: int | None) -> Self:
        """Create a spline of about `segment_count` segments or, for None, categories only."""
        if segment_count is not None and len(profile.values):
            spline = Spline.from_histogram(profile.values, profile.value_counts, segment_count)
            return cls(profile, spline, np.arange(len(profile.levels)))
        counts: FloatArray = np.concatenate([profile.value_counts, profile.level_counts])
        order: IntArray = np.argsort(-counts, kind="stable")
        # The terms keep the order of the categories, and the most frequent one is the baseline.
        unpooled_indices: IntArray = np.sort(order[1 : MAX_LEVELS - (len(order) > MAX_LEVELS)])
        category_terms = np.full(len(counts), len(unpooled_indices))
        category_terms[unpooled_indices] = np.arange(len(unpooled_indices))
        category_terms[order[0]] = -1
        return cls(profile, None, category_terms)

    @property
    def indicator_count(self) -> int:
        """The number of indicator terms."""
        return int(self.category_terms.max(initial=-1)) + 1

    @property
    def pooled_count(self) -> int:
        """The number of categories that share a term."""
        return len(self.category_terms) - MAX_LEVELS + 1 if len(self.category_terms) > MAX_LEVELS else 0

    @cached_property
    def category_labels(self) -> list[str]:
        """The name of each category."""
        numbers = self.profile.values.tolist() if self.spline is None else []
        levels = ("(missing)" if level is None else level for level in self.profile.levels)
        return [*map(self.profile.format_number, numbers), *levels]

    def encode_categories(self, numbers: FloatArray | None, levels: IntArray | None) -> IntArray:
        """Return each row's indicator term, or -1 if it has none."""
        categories = levels
        if self.spline is None and numbers is not None:
            categories = np.searchsorted(self.profile.values, numbers)
            if levels is not None:
                categories = np.where(levels < 0, categories, levels + len(self.profile.values))
        assert categories is not None
        terms: IntArray = np.append(self.category_terms, -1)[categories]
        return terms

    def list_indicator_terms(self) -> list[Term]:
        """Name the indicator terms."""
        labels = dict(zip(self.category_terms.tolist(), self.category_labels, strict=True))
        if self.pooled_count:
            labels[self.indicator_count - 1] = f"({self.pooled_count:,} rarest values)"
        return [Term("category", self.profile.name, labels[index]) for index in range(self.indicator_count)]


@dataclass(frozen=True)
class Link:
    """A spline of the factors' combined score, which corrects the shape of the logistic curve."""

    coefficients: FloatArray
    spline: Spline


@dataclass(frozen=True, eq=False)
class Design:
    """The columns of a regression other than the groups: the intercept, indicators, splines and any link."""

    factors: tuple[FactorTerms, ...]
    link: Link | None = None

    @classmethod
    def from_profiles(
        cls, profiles: Sequence[FactorProfile], form: FunctionalForm, code_names: Collection[str] = ()
    ) -> Self:
        """Create the design in which the numbers of `code_names`, and few distinct ones, are categories.

        The number of segments grows as the fourth root of the sample size, so that a spline's approximation
        error stays below the sampling error.
        """
        numeric_count = max(1, sum(len(profile.values) > 2 for profile in profiles))

        def count_segments(profile: FactorProfile) -> int | None:
            value_count, size = len(profile.values), float(profile.value_counts.sum())
            if form == "linear" or value_count <= 2:
                return 1
            if profile.name in code_names or value_count <= min(_MAX_CODE_COUNT, size / _MIN_ROWS_PER_CODE):
                return None
            affordable_count = size // (_MIN_ROWS_PER_SEGMENT * numeric_count)
            return max(1, round(min(size**0.25, affordable_count, _MAX_SEGMENTS)))

        design = cls(
            tuple(FactorTerms.from_profile(profile, count_segments(profile)) for profile in profiles)
        )
        if len(design.terms) > MAX_TERMS:
            raise InputError(
                t"The factors in {Parameter('adjust')} need {len(design.terms):,} coefficients, and at most "
                t"{MAX_TERMS:,} are supported. Use fewer factors, or coarser categories."
            )
        return design

    @cached_property
    def terms(self) -> list[Term]:
        """The columns, in order."""
        terms = [Term("intercept", None, "intercept")]
        terms += [term for factor in self.factors for term in factor.list_indicator_terms()]
        for factor in self.factors:
            if (spline := factor.spline) is not None:
                knot_labels = list(map(factor.profile.format_number, spline.knots[1:-1].tolist()))
                terms += spline.list_terms(factor.profile.name, knot_labels)
        if self.link is not None:
            spline = self.link.spline
            terms += spline.list_terms(None, [f"{knot:g}" for knot in spline.knots[1:-1]])
        return terms

    @cached_property
    def factor_indicators(self) -> FloatArray:
        """A matrix of terms by factors, which is 1 where the term belongs to the factor."""
        names = [factor.profile.name for factor in self.factors]
        return np.array([[term.factor == name for name in names] for term in self.terms], dtype=float)

    @cached_property
    def without_link(self) -> Design:
        """The design of the factors' own terms."""
        return self if self.link is None else Design(self.factors)

    def build_matrix(self, batch: RowBatch, rows: IntArray | slice = slice(None)) -> ModelMatrix:
        """Build the columns of the `rows` of `batch`."""
        row_count = len(batch.cells[rows])
        splines = [factor.spline for factor in self.factors] + [self.link and self.link.spline]
        dense = np.empty((sum(len(spline) for spline in splines if spline), row_count))
        indices, sparse_width, dense_width = [np.zeros(row_count, dtype=np.intp)], 1, 0
        for factor, all_numbers, levels in zip(self.factors, batch.numbers, batch.levels, strict=True):
            numbers = None if all_numbers is None else all_numbers[rows]
            if factor.indicator_count:
                terms = factor.encode_categories(numbers, None if levels is None else levels[rows])
                indices.append(np.where(terms < 0, 0, terms + sparse_width))
                sparse_width += factor.indicator_count
            if factor.spline is not None and numbers is not None:
                factor.spline.fill_columns(numbers, dense[dense_width : dense_width + len(factor.spline)])
                dense_width += len(factor.spline)
        index_matrix: IntArray = np.column_stack(indices)
        values: FloatArray = (index_matrix > 0).astype(float)
        values[:, 0] = 1
        if self.link is not None:
            matrix = ModelMatrix(index_matrix, values, sparse_width, dense[:dense_width].T)
            self.link.spline.fill_columns(matrix.multiply(self.link.coefficients), dense[dense_width:])
        return ModelMatrix(index_matrix, values, sparse_width, np.ascontiguousarray(dense.T))
