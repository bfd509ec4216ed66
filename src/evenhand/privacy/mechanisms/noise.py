"""Mechanisms that add noise to a number, and report the sum on a fixed grid."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np
lazy import narwhals.stable.v2 as nw
lazy from scipy.special import log_ndtr, ndtr

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray, UserArray
from evenhand.dataset.columns import Factor, to_float_array
from evenhand.dataset.declared_values import parse_factor_values
from evenhand.dataset.scalars import Value
from evenhand.errors import InputError
from evenhand.messages import Parameter, join_series
from evenhand.privacy.mechanisms.mechanism import (
    MISSING_REPORT_INDEX,
    Mechanism,
    validate_domain,
    validate_finite,
    validate_positive,
)

MAX_GRID_SIZE = 5_000  # a finer grid enlarges every table and adds negligible information
DEFAULT_DELTA = 1e-6
_MIN_STEPS_PER_HALF_WIDTH = 64  # of the default grid, on each side of a value
_NEGLIGIBLE_PROBABILITY = 2.0**-60  # a report below this under every value is never sampled
# A likelihood below this fraction of the maximum is treated as 0. Products of smaller values would be
# subnormal numbers, which are many times slower.
MIN_LIKELIHOOD_RATIO = 1e-60
_IMPOSSIBLE_REPORT_INDEX = -2  # the column index of a report outside the support


class AdditiveNoise(Mechanism):
    """Base class of mechanisms that add symmetric noise and round the sum to a grid.

    Attributes
    ----------
    step : float
        The grid spacing. By default it is the spacing of the values divided by a power of 5, small relative
        to the noise. Reports are then short decimals, and none is halfway between two values.
    """

    def __init__(
        self,
        values: tuple[Value, ...],
        settings: dict[str, float],
        *,
        survival_function: Callable[[FloatArray], FloatArray],
        half_width: float,
        max_deviation: float,
        step: float | None,
        mean: float = 0.0,
        min_probability: float = 0.0,
        epsilon: float = math.inf,
        delta: float = 0.0,
    ) -> None:
        """Build the grid and the probability of each grid point.

        `survival_function` returns the probability that the noise exceeds `mean` by more than a distance. The
        grid covers noise within `half_width` of the mean, and its end points absorb the tails. A report
        beyond `max_deviation` is an error. `min_probability` is a floor for every possible report.
        """
        points = np.array(values, dtype=float)
        self._centers = centers = points + mean
        self.step = _choose_grid_step(points, half_width, step)
        self._valid_range = (
            centers.min() - max_deviation - self.step,
            centers.max() + max_deviation + self.step,
        )

        # Grid points are counted in steps from the lowest value.
        grid_bounds = np.array([centers.min() - half_width, centers.max() + half_width]) - points.min()
        first_step, last_step = np.floor(grid_bounds / self.step + 0.5)
        grid = points.min() + self.step * np.arange(first_step, last_step + 1)
        reports = np.round(grid, 9 - math.floor(math.log10(self.step))) + 0.0  # adding 0.0 turns -0.0 to 0.0

        # Values that are an integer number of steps apart then have identical rows, shifted.
        integer_steps, fractional_steps = np.divmod(np.round((points - points.min()) / self.step, 9), 1)
        self._shifts: IntArray = integer_steps.astype(np.intp)
        edges_in_steps = (
            np.arange(first_step, last_step + 2)
            - integer_steps[:, None]
            - 0.5
            - fractional_steps.round(9)[:, None]
        )
        exact_probabilities = _compute_bin_probabilities(edges_in_steps * self.step - mean, survival_function)
        exact_probabilities[:, exact_probabilities.max(axis=0) <= _NEGLIGIBLE_PROBABILITY] = 0
        sampling_probabilities = np.where(
            exact_probabilities.any(axis=0), np.maximum(exact_probabilities, min_probability), 0
        )

        super().__init__(
            values,
            reports,
            sampling_probabilities,
            settings | {"step": self.step},
            epsilon=epsilon,
            delta=delta,
        )
        self._unrounded_likelihood = np.where(
            exact_probabilities >= MIN_LIKELIHOOD_RATIO * exact_probabilities.max(axis=0),
            exact_probabilities,
            0,
        )
        self._unrounded_likelihood.flags.writeable = False
        self._support_index_map = _build_support_index_map(self.table.max(axis=0) > 0)

    @property
    def likelihood(self) -> FloatArray:
        """The probabilities before quantization.

        In an extreme tail every weight is rounded up to 1, so `table` would make a report there
        uninformative, although it is the strongest evidence for the nearest value.
        """
        return self._unrounded_likelihood

    def _locate_reports(self, reports: UserArray, name: str) -> IntArray:
        if isinstance(reports, Factor):
            return self._locate_reports(parse_factor_values(reports), name).take(reports.codes)
        numeric_reports = to_float_array(reports, name).astype(np.float64, copy=False)
        coordinates = self.to_grid_coordinates(numeric_reports)
        min_coordinate, max_coordinate = coordinates.min(initial=0), coordinates.max(initial=0)
        if not (min_coordinate >= 0 and max_coordinate < len(self.reports)):
            self._validate_in_support(
                name,
                numeric_reports,
                (numeric_reports < self._valid_range[0]) | (numeric_reports > self._valid_range[1]),
            )
            coordinates = np.nan_to_num(coordinates.clip(0, len(self.reports) - 1), nan=MISSING_REPORT_INDEX)
        report_indices: IntArray = coordinates.astype(np.intp)
        if self._support_index_map is not None:
            report_indices = self._support_index_map.take(report_indices)
            self._validate_in_support(name, numeric_reports, report_indices == _IMPOSSIBLE_REPORT_INDEX)
        return report_indices

    def to_grid_coordinates[T: (FloatArray, nw.Expr)](self, reports: T) -> T:
        """Convert reports to real-valued grid coordinates.

        Parameters
        ----------
        reports : ndarray or narwhals expression
            The reported numbers.

        Returns
        -------
        ndarray or narwhals expression
            Coordinates whose floors are the reports' column indices in `table`.
        """
        coordinates = reports - float(self.reports[0] - self.step / 2)
        coordinates *= 1 / self.step
        return coordinates

    def _validate_in_support(self, name: str, reports: FloatArray, invalid_mask: BoolArray) -> None:
        if invalid_mask.any():
            raise InputError(
                t"{name}: {reports[invalid_mask.argmax()]:g} is too far from every value to be a report of "
                t"{self!r}. Check that {Parameter('scheme')} is the one that randomized the data."
            )

    @cached_property
    def nearest_value_indices(self) -> IntArray:
        """The index of the value nearest to each report, net of the noise's mean."""
        value_indices: IntArray = np.abs(self.reports.astype(float) - self._centers[:, None]).argmin(axis=0)
        return value_indices

    @property
    def row_shifts(self) -> IntArray:
        return self._shifts

    @property
    def worst_case_pair(self) -> FloatArray:
        # The noise has a monotone likelihood ratio, so the extreme values are the most distinguishable.
        return self.table[[self._centers.argmin(), self._centers.argmax()]]


class GaussianNoise(AdditiveNoise):
    """Mechanism that adds Gaussian noise. Specify one of `epsilon`, `sigma` and `ratio_db`.

    Parameters
    ----------
    values : iterable of numbers
        The possible true values.
    epsilon : float, optional
        The privacy loss at `delta`, to which the minimum noise is calibrated. Smaller is more private.
    delta : float, default=1e-6
        The failure probability of the guarantee.
    sigma : float, optional
        The noise's standard deviation.
    ratio_db : float, optional
        El-Zeweidy's signal-to-noise ratio R = 10 log10(E[A^2] / E[Y^2]), for the value A and the noise Y. It
        is not a measure of privacy.
    prior : sequence of float, optional
        The values' probabilities, for E[A^2]. By default they are equal.
    step : float, optional
        The spacing of the reports. The default divides that of the values, and is small versus the noise.

    See Also
    --------
    LaplaceNoise : Has a pure epsilon, and needs less noise for one column.

    Examples
    --------
    >>> round(GaussianNoise([0, 1], epsilon=1).sigma, 2)
    4.22
    """

    def __init__(
        self,
        values: Iterable[float],
        *,
        epsilon: float | None = None,
        delta: float = DEFAULT_DELTA,
        sigma: float | None = None,
        ratio_db: float | None = None,
        prior: Sequence[float] | None = None,
        step: float | None = None,
    ) -> None:
        domain, points = _validate_numeric_domain(values)
        _require_one_noise_parameter(epsilon=epsilon, sigma=sigma, ratio_db=ratio_db)
        if validate_positive("delta", delta) >= 1 or delta < 1e-12:
            raise InputError(
                t"{Parameter('delta')} must be at least 1e-12 and less than 1, such as 1e-6; got {delta!r}."
            )
        if epsilon is not None:
            sigma = float(np.ptp(points)) * _calibrate_gaussian_sigma(
                validate_positive("epsilon", epsilon), delta
            )
        elif ratio_db is not None:
            sigma = _compute_noise_rms(points, ratio_db, prior)
        self.sigma = validate_positive("sigma", sigma)
        # so that no report excludes a value
        super().__init__(
            domain,
            {"sigma": self.sigma},
            survival_function=lambda distance: ndtr(-distance / self.sigma),
            half_width=8 * self.sigma,
            # The likelihood ratio grows without bound, so an end point cannot represent the tail.
            max_deviation=8 * self.sigma,
            step=step,
            min_probability=_NEGLIGIBLE_PROBABILITY,
            delta=delta,
        )


class LaplaceNoise(AdditiveNoise):
    """Mechanism that adds Laplace noise. Specify exactly one of `epsilon`, `scale` and `ratio_db`.

    Parameters
    ----------
    values : iterable of numbers
        The possible true values.
    epsilon : float, optional
        The pure privacy loss, which must be positive. Smaller is more private.
    scale : float, optional
        The mean absolute noise, which is the range of the values divided by epsilon.
    ratio_db : float, optional
        El-Zeweidy's signal-to-noise ratio R = 10 log10(E[A^2] / E[Y^2]), for the value A and the noise Y. It
        is not a measure of privacy.
    prior : sequence of float, optional
        The values' probabilities, for E[A^2]. By default they are equal.
    step : float, optional
        The spacing of the reports. The default divides that of the values, and is small versus the noise.

    See Also
    --------
    RandomizedResponse : For categories.

    Examples
    --------
    >>> LaplaceNoise(range(18, 91), epsilon=4).scale
    18.0
    """

    def __init__(
        self,
        values: Iterable[float],
        epsilon: float | None = None,
        *,
        scale: float | None = None,
        ratio_db: float | None = None,
        prior: Sequence[float] | None = None,
        step: float | None = None,
    ) -> None:
        domain, points = _validate_numeric_domain(values)
        _require_one_noise_parameter(epsilon=epsilon, scale=scale, ratio_db=ratio_db)
        sensitivity = float(np.ptp(points))
        if epsilon is not None:
            scale = sensitivity / validate_positive("epsilon", epsilon)
        elif ratio_db is not None:
            scale = _compute_noise_rms(points, ratio_db, prior) / math.sqrt(2)
        self.scale = validate_positive("scale", scale)
        super().__init__(
            domain,
            {"scale": self.scale},
            survival_function=lambda distance: np.exp(-distance / self.scale) / 2,
            half_width=10 * self.scale,
            # Outside the range of the values the likelihood ratio is constant, so an end point represents the
            # tail.
            max_deviation=40 * self.scale,
            step=step,
            epsilon=float(epsilon or sensitivity / self.scale),
        )


class UniformNoise(AdditiveNoise):
    """Mechanism that adds uniform noise. Some reports exclude values, so epsilon is infinite.

    Parameters
    ----------
    values : iterable of numbers
        The possible true values.
    low, high : float, optional
        The bounds of the noise. Specify both, or `ratio_db`.
    centred : bool, default=True
        With `ratio_db`, whether the noise lies around 0 or, as in El-Zeweidy's paper, from 0 upward.
    ratio_db : float, optional
        El-Zeweidy's signal-to-noise ratio R = 10 log10(E[A^2] / E[Y^2]), for the value A and the noise Y. It
        is not a measure of privacy.
    prior : sequence of float, optional
        The values' probabilities, for E[A^2]. By default they are equal.
    step : float, optional
        The spacing of the reports. The default divides that of the values, and is small versus the noise.

    See Also
    --------
    LaplaceNoise : Gives a guarantee.

    Examples
    --------
    >>> UniformNoise(range(6), low=-2, high=2).epsilon
    inf
    """

    def __init__(
        self,
        values: Iterable[float],
        *,
        low: float | None = None,
        high: float | None = None,
        ratio_db: float | None = None,
        centred: bool = True,
        prior: Sequence[float] | None = None,
        step: float | None = None,
    ) -> None:
        domain, points = _validate_numeric_domain(values)
        _require_one_noise_parameter(low=high if low is None else low, ratio_db=ratio_db)
        if not isinstance(centred, bool):
            raise InputError(t"{Parameter('centred')} must be true or false; got {centred!r}.")
        if ratio_db is not None:
            high = math.sqrt(3) * _compute_noise_rms(points, ratio_db, prior)
            low = -high if centred else 0.0
        self.low, self.high = validate_finite("low", low), validate_finite("high", high)
        if self.high <= self.low:
            raise InputError(t"{Parameter('high', high)} must be greater than {Parameter('low', low)}.")
        half_width = (self.high - self.low) / 2
        super().__init__(
            domain,
            {"low": self.low, "high": self.high},
            survival_function=lambda distance: np.maximum(1 - distance / half_width, 0) / 2,
            half_width=half_width,
            max_deviation=half_width,
            step=step,
            mean=self.low + half_width,
            delta=DEFAULT_DELTA,
        )


def _compute_bin_probabilities(
    edges: FloatArray, survival_function: Callable[[FloatArray], FloatArray]
) -> FloatArray:
    """Return the probability of zero-centered noise between adjacent edges. The outer bins are open."""
    edges[:, 0], edges[:, -1] = -math.inf, math.inf
    # Each tail is computed from its own side, to avoid cancellation.
    tail_probabilities = survival_function(np.abs(edges))
    spans_zero = (edges[:, :-1] < 0) & (edges[:, 1:] >= 0)
    return np.where(
        spans_zero,
        1 - tail_probabilities[:, :-1] - tail_probabilities[:, 1:],
        np.abs(np.diff(tail_probabilities)),
    )


def _build_support_index_map(support_mask: BoolArray) -> IntArray | None:
    """Map each grid index to itself, or to an adjacent index in the support, to allow for rounding."""
    if support_mask.all():
        return None
    indices, padded = np.arange(len(support_mask)), np.pad(support_mask, 1)
    index_map = np.select(
        [support_mask, padded[:-2], padded[2:]], [indices, indices - 1, indices + 1], _IMPOSSIBLE_REPORT_INDEX
    )
    return np.append(index_map, MISSING_REPORT_INDEX)


def _validate_numeric_domain(values: Iterable[float]) -> tuple[tuple[Value, ...], FloatArray]:
    domain = validate_domain(values)
    if not all(isinstance(value, int | float) and math.isfinite(value) for value in domain):
        raise InputError(
            t"{Parameter('values')} must be finite numbers for additive noise. For other values, use "
            t"randomized response."
        )
    return domain, np.array(domain, dtype=float)


def _require_one_noise_parameter(**parameters: float | None) -> None:
    if sum(value is not None for value in parameters.values()) != 1:
        names = join_series(map(Parameter, parameters))
        raise InputError(t"Specify exactly one of {names}.")


def _compute_noise_rms(points: FloatArray, ratio_db: float, prior: Sequence[float] | None) -> float:
    """Return the root mean square of the noise at the signal-to-noise ratio `ratio_db`."""
    prior_weights = np.ones(len(points)) if prior is None else to_float_array(prior, "prior")
    if (
        len(prior_weights) != len(points)
        or not (prior_weights >= 0).all()
        or not 0 < prior_weights.sum() < math.inf
    ):
        raise InputError(
            t"{Parameter('prior')} must contain a non-negative probability for each of the {len(points)} "
            t"values."
        )
    if abs(validate_finite("ratio_db", ratio_db)) > 100:
        raise InputError(t"{Parameter('ratio_db')} must be from -100 to 100; got {ratio_db!r}.")
    return math.sqrt(np.average(points**2, weights=prior_weights) / 10 ** (ratio_db / 10))


def _calibrate_gaussian_sigma(epsilon: float, delta: float) -> float:
    """Find the minimum sigma for sensitivity 1, by bisection on the exact delta.

    That is delta = Phi(1 / (2 sigma) - epsilon sigma) - exp(epsilon) Phi(-1 / (2 sigma) - epsilon sigma),
    the analytic Gaussian mechanism of Balle and Wang (2018).
    """
    target_delta = delta * (1 - 1e-6) - 1e-13  # the margin covers quantization
    low, high = 1e-9, 1e12
    for _ in range(80):
        sigma = math.sqrt(low * high)
        upper_z, lower_z = 0.5 / sigma - epsilon * sigma, -0.5 / sigma - epsilon * sigma
        achieved_delta = ndtr(upper_z) - math.exp(min(epsilon + log_ndtr(lower_z), 0))
        low, high = (low, sigma) if achieved_delta <= target_delta else (sigma, high)
    return high


def _choose_grid_step(points: FloatArray, half_width: float, requested_step: float | None) -> float:
    """Return `requested_step`, or else the minimum spacing of `points` divided by a power of 5."""
    span = float(np.ptp(points)) + 2 * half_width
    if not 1e-100 < span < 1e100:
        raise InputError(
            t"The range of {Parameter('values')} plus the noise must be from 1e-100 to 1e100; got {span:g}. "
            t"Rescale them."
        )
    if requested_step is not None:
        if span / validate_positive("step", requested_step) > MAX_GRID_SIZE:
            raise InputError(
                t"{Parameter('step', requested_step)} gives more than {MAX_GRID_SIZE:,} possible reports. "
                t"Increase it."
            )
        return float(requested_step)
    spacing = float(f"{np.diff(np.sort(points)).min():.12g}")
    target_exponent = max(0, math.ceil(math.log(spacing / (half_width / _MIN_STEPS_PER_HALF_WIDTH), 5)))
    max_exponent = math.floor(math.log(spacing / (span / MAX_GRID_SIZE), 5))
    return spacing / 5.0 ** min(target_exponent, max_exponent)
