"""Mechanisms as tables of the probability of each report given each true value."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from itertools import product
from numbers import Real
from types import MappingProxyType

import numpy as np

from evenhand.dataset.arrays import FloatArray, IntArray, UserArray, ValueArray
from evenhand.dataset.columns import Factor, factorize_column
from evenhand.dataset.declared_values import NULL_CODE, UNDECLARED_CODE, match_declared_values
from evenhand.dataset.scalars import Value, to_scalar
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter
from evenhand.privacy.mechanisms.accounting import (
    compute_approximate_epsilon,
    compute_pure_epsilon,
    format_privacy_guarantee,
)
from evenhand.privacy.mechanisms.sampling import TOTAL_WEIGHT, quantize_probabilities, sample_report_indices

MAX_DOMAIN_SIZE = 2_000  # reconstruction solves linear systems of this size
MISSING_VALUE = "missing"  # if declared, nonresponse is randomized like any other value
MISSING_REPORT_INDEX = NULL_CODE  # the column index of a missing report


class Mechanism:
    """Base class of the mechanisms that randomize one attribute.

    Parameters
    ----------
    values : tuple
        The true values, as returned by `validate_domain`.
    reports : ndarray
        The possible reports.
    probabilities : ndarray of shape (values, reports)
        The probability of each report given each true value, which is quantized to `weights`.
    settings : dict of float
        The arguments that, together with `values`, identify the mechanism.
    epsilon : float, default=inf
        The pure epsilon that quantization must preserve.
    delta : float, default=0
        The delta at which to state the guarantee.

    Attributes
    ----------
    values : tuple
        The declared true values.
    reports : ndarray
        The possible reports.
    weights : ndarray of int, shape (values, reports)
        The sampling weights. Each row sums to 2**52.
    table : ndarray of float, shape (values, reports)
        `weights` as probabilities.
    epsilon : float
        The pure epsilon of that table. It may be infinite.
    delta : float
        The delta at which `describe` states the guarantee; 0 for a mechanism designed for a pure epsilon.

    See Also
    --------
    RandomizedResponse : For categories.
    LaplaceNoise, GaussianNoise, UniformNoise : For ordered numbers.
    SubsetResponse : For many categories, or several columns at once.
    Scheme : A mechanism for each of several columns.
    """

    # For a joint mechanism, the mechanism of each input column. `values` are their combinations.
    parts: Mapping[str, Mechanism] = MappingProxyType({})

    def __init__(
        self,
        values: tuple[Value, ...],
        reports: ValueArray,
        probabilities: FloatArray,
        settings: dict[str, float],
        *,
        epsilon: float = math.inf,
        delta: float = 0.0,
    ) -> None:
        self.values, self.reports, self.delta, self._settings = values, reports, delta, settings
        self.weights = quantize_probabilities(probabilities, epsilon)
        self.table: FloatArray = self.weights / TOTAL_WEIGHT
        table_epsilon = compute_pure_epsilon(self.table)
        # Report the requested epsilon if quantization lowered it only negligibly.
        self.epsilon = epsilon if epsilon - 1e-9 <= table_epsilon <= epsilon else table_epsilon
        for array in (self.reports, self.weights, self.table):
            array.flags.writeable = False

    def randomize(self, values: UserArray, *, rng: np.random.Generator | None = None) -> UserArray:
        """Sample one report for each true value, using the operating system's random bytes.

        Parameters
        ----------
        values : array-like, or one value
            The true values. An undeclared value is an error, as is a null unless None or "missing" is
            declared.
        rng : numpy.random.Generator, optional
            For simulations only, as a seeded generator gives no privacy.

        Returns
        -------
        ndarray, or one report
            The reports, in the order of the values.
        """
        if values is None or np.isscalar(values):
            return to_scalar(self.randomize([values], rng=rng)[0])
        return self.sample_reports(self.encode_values(values), rng)

    def combine_value_indices(self, indices_by_component: Mapping[str, IntArray]) -> IntArray:
        """Convert the value indices of `parts` to row indices of the table.

        Parameters
        ----------
        indices_by_component : mapping of str to ndarray
            For each of `parts`, the index of each person's value among its declared values.

        Returns
        -------
        ndarray of int
            The table's row for each person.
        """
        shape = [len(component.values) for component in self.parts.values()]
        return np.asarray(np.ravel_multi_index([indices_by_component[name] for name in self.parts], shape))

    def get_component_values(self, name: str) -> tuple[Value, ...]:
        """Return the value of one of `parts` in each combination.

        Parameters
        ----------
        name : str
            A key of `parts`.

        Returns
        -------
        tuple
            Its value in each of the table's rows.
        """
        axis = list(self.parts).index(name)
        return tuple(
            values[axis] for values in product(*(component.values for component in self.parts.values()))
        )

    def sample_reports(self, value_indices: IntArray, rng: np.random.Generator | None = None) -> ValueArray:
        """Sample one report from each of the given rows of the table.

        Parameters
        ----------
        value_indices : ndarray of int
            Each true value's index in `values`, as returned by `encode_values`.
        rng : numpy.random.Generator, default=None
            A generator, for simulations. With None, the draws come from the operating system.

        Returns
        -------
        ndarray
            The reports, in the order of `value_indices`.
        """
        return np.asarray(self.reports.take(sample_report_indices(self.weights, value_indices, rng)))

    def encode_values(
        self,
        values: UserArray,
        *,
        name: str = "values",
        format_location: Callable[[int], str] = "index {:,}".format,
    ) -> IntArray:
        """Convert true values to row indices of the table. Errors give the location, never the value.

        Parameters
        ----------
        values : array-like
            The true values, which are validated as in `randomize`.
        name : str, default="values"
            The column's name, for errors.
        format_location : callable, optional
            Formats a row index for errors. The default gives "index 12".

        Returns
        -------
        ndarray of int
            The table's row for each value.
        """
        factor = factorize_column(values, name)
        level_indices = self._match_declared_values(factor, self.missing_value_index)
        value_indices = level_indices.take(factor.codes)
        if (level_indices < 0).any() and (invalid_indices := np.flatnonzero(value_indices < 0)).size:
            first_invalid_index = int(invalid_indices[0])
            location = f"{name}, {format_location(first_invalid_index)}"
            if value_indices[first_invalid_index] == MISSING_REPORT_INDEX:
                raise InputError(
                    t"{location}: the value is missing. Declare {MISSING_VALUE!r} as a value of randomized "
                    t"response, or remove such rows.",
                    parameter="values",
                )
            raise InputError(
                t"{location}: the value is not among the declared values ({format_values(self.values)}). "
                t"Declare or correct it.",
                parameter="values",
            )
        return value_indices

    def encode_reports(
        self, reports: UserArray, *, allow_missing: bool = False, name: str = "reports"
    ) -> IntArray:
        """Convert reports to column indices of the table. An impossible report is an error.

        Parameters
        ----------
        reports : array-like
            The reports. Real numbers that were randomized elsewhere are rounded to the nearest grid point.
        allow_missing : bool, default=False
            Whether to return -1 for a missing report instead of raising an error.
        name : str, default="reports"
            The column's name, for errors.

        Returns
        -------
        ndarray of int
            The table's column for each report.
        """
        report_indices = self._locate_reports(reports, name)
        if not allow_missing and report_indices.min(initial=0) < 0:
            raise InputError(
                t"{name}: the report at index {report_indices.argmin():,} is missing. Remove that row.",
                parameter="reports",
            )
        return report_indices

    def _locate_reports(self, reports: UserArray, name: str) -> IntArray:
        factor = factorize_column(reports, name)
        # The value "missing" is reported as that string, so null is a valid report only if None is declared.
        level_indices = self._match_declared_values(
            factor, self.missing_value_index if None in self.values else None
        )
        if invalid_reports := [
            factor.values[code] for code in np.flatnonzero(level_indices == UNDECLARED_CODE)
        ]:
            raise InputError(
                t"{name}: {format_values(invalid_reports, 3)} is not a valid report; the declared values "
                t"are {format_values(self.values)}. Check that {Parameter('scheme')} is the one that "
                t"randomized the data."
            )
        return level_indices.take(factor.codes)

    def _match_declared_values(self, factor: Factor, missing_value_index: int | None) -> IntArray:
        level_indices = match_declared_values(factor, self.values)
        if missing_value_index is not None:
            level_indices[level_indices == NULL_CODE] = missing_value_index
        return level_indices

    @property
    def missing_value_index(self) -> int | None:
        """The index of the value that represents nonresponse, or None if none is declared."""
        return next(
            (self.values.index(value) for value in (None, MISSING_VALUE) if value in self.values), None
        )

    @property
    def nearest_value_indices(self) -> IntArray:
        """The index of the nearest true value, for each possible report."""
        return np.arange(len(self.values))

    @property
    def row_shifts(self) -> IntArray:
        """The number of columns by which each row of the table approximately shifts a common pattern."""
        return np.arange(len(self.values))

    @property
    def worst_case_pair(self) -> FloatArray:
        """The rows of the two most distinguishable true values."""
        return self.table[:2]

    @property
    def likelihood(self) -> FloatArray:
        """The table used for inference. Unlike `table`, it retains the precision of extreme tails."""
        return self.table

    @cached_property
    def likelihood_with_missing(self) -> FloatArray:
        """`likelihood` with a final column of ones, so that the missing index -1 is uninformative."""
        return np.column_stack([self.likelihood, np.ones(len(self.values))])

    def epsilon_at(self, delta: float) -> float:
        """Compute the minimum epsilon for which the mechanism is (epsilon, delta)-locally private.

        Parameters
        ----------
        delta : float
            The failure probability of the guarantee, at least 0 and less than 1.

        Returns
        -------
        float
            It may be infinite.
        """
        return compute_composed_epsilon([self], delta)

    @property
    def adversary_accuracy(self) -> float:
        """The probability that an observer infers the true value from a report, under a uniform prior."""
        # The Bayes-optimal guess is the maximum-likelihood value.
        return float(self.table.max(axis=0).sum() / len(self.values))

    def describe(self) -> str:
        """Describe the guarantee and an observer's accuracy in plain language.

        Returns
        -------
        str
            A few sentences that are suitable for respondents.
        """
        description = (
            f"{format_privacy_guarantee(self.epsilon_at(self.delta), self.delta)}. "
            f"Among {len(self.values):,} "
            f"equally common values, an observer who sees a report "
            f"guesses right {self.adversary_accuracy:.1%} of "
            f"the time ({1 / len(self.values):.1%} without it)."
        )
        if len(self.values) > 2:
            pairwise_accuracy = self.worst_case_pair.max(axis=0).sum() / 2
            description += (
                f" One who has narrowed it to two values is right up to {pairwise_accuracy:.1%} of the time."
            )
        identifying_mask = np.count_nonzero(self.table, axis=0) == 1
        if disclosure_probability := self.table[:, identifying_mask].sum(axis=1).max():
            description += (
                f" Up to {disclosure_probability:.1%} of the reports of a value identify it with certainty."
            )
        return description

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._get_equality_key() == other._get_equality_key()

    def __hash__(self) -> int:
        return hash(self._get_equality_key())

    def _get_equality_key(self) -> tuple[object, ...]:
        return type(self), self.values, *self._settings.items()

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value:g}" for name, value in self._settings.items())
        return f"{type(self).__name__}([{format_values(self.values)}], {settings})"


class RandomizedResponse(Mechanism):
    """Mechanism that reports the true value exp(epsilon) times as often as each other value.

    For k values, the true value is reported with probability exp(epsilon) / (exp(epsilon) + k - 1). This is
    Warner's randomized response, generalized to k values.

    Parameters
    ----------
    values : iterable
        The possible true values. Include "missing" or None to randomize nonresponse too.
    epsilon : float
        The privacy loss, which must be positive. A smaller value is more private, and requires a larger
        sample for the same precision.

    See Also
    --------
    LaplaceNoise : Better for ordered numbers.

    Examples
    --------
    >>> RandomizedResponse(["Female", "Male"], epsilon=math.log(3)).table.round(2).tolist()
    [[0.75, 0.25], [0.25, 0.75]]
    """

    def __init__(self, values: Iterable[object], epsilon: float) -> None:
        domain, epsilon = validate_domain(values), validate_positive("epsilon", epsilon)
        odds = np.where(np.eye(len(domain), dtype=bool), 1.0, math.exp(-epsilon))
        super().__init__(
            domain, to_value_array(domain), odds / odds[0].sum(), {"epsilon": epsilon}, epsilon=epsilon
        )


def compute_composed_epsilon(mechanisms: Collection[Mechanism], delta: float) -> float:
    """Return the epsilon at `delta` of one report from each mechanism. Pure epsilons are additive."""
    pure_epsilon_sum = math.fsum(mechanism.epsilon for mechanism in mechanisms)
    if not delta:
        return pure_epsilon_sum
    return min(
        pure_epsilon_sum,
        compute_approximate_epsilon([mechanism.worst_case_pair for mechanism in mechanisms], delta),
    )


def validate_domain(values: Iterable[object]) -> tuple[Value, ...]:
    """Validate the possible true values of a mechanism, and return them as a tuple."""
    if isinstance(values, str | set | frozenset | dict) or not isinstance(values, Iterable):
        raise InputError(
            t"{Parameter('values')} must list every possible value in a fixed order, such as ['Female', "
            t"'Male']; got {type(values).__name__}."
        )
    domain = tuple(to_scalar(value) for value, _ in zip(values, range(MAX_DOMAIN_SIZE + 1), strict=False))
    if not 2 <= len(domain) <= MAX_DOMAIN_SIZE:
        raise InputError(
            t"{Parameter('values')} must contain from 2 to {MAX_DOMAIN_SIZE:,} values. Group a larger "
            t"domain into bands."
        )
    if len(set(domain)) < len(domain):
        raise InputError(
            t"{Parameter('values')} contains duplicates. List each possible value once, instead of the "
            t"data's column."
        )
    return domain


def to_value_array(values: tuple[Value, ...]) -> ValueArray:
    """Convert `values` to an array whose dtype preserves each of them."""
    value_types = {type(value) for value in values}
    return np.array(values, dtype=None if len(value_types) == 1 or value_types == {int, float} else object)


def validate_finite(name: str, number: object) -> float:
    """Validate that parameter `name` is a finite number, and return it as a float."""
    if isinstance(number, bool) or not isinstance(number, Real) or not math.isfinite(number):
        raise InputError(t"{Parameter(name)} must be a finite number; got {number!r}.")
    return float(number)


def validate_positive(name: str, number: object) -> float:
    """Validate that parameter `name` is a positive finite number, and return it as a float."""
    if (value := validate_finite(name, number)) <= 0:
        raise InputError(t"{Parameter(name)} must be positive; got {number!r}.")
    return value
