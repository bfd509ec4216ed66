"""Keys that assign scores to fine bins, identically in every engine and for any row order."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import narwhals.stable.v2 as nw

from evenhand.dataset.arrays import FloatArray
from evenhand.dataset.scalars import to_scalar
from evenhand.errors import InputError
from evenhand.messages import Parameter

LOG_OFFSET = 1e-300
_BINS_PER_LOG_UNIT = 2048
_CHUNK_SIZE = 1 << 13  # Fits in the CPU cache.


@dataclass(frozen=True)
class ScoreGrid:
    """A non-decreasing function of the score.

    Attributes
    ----------
    anchors : tuple of float
        A bin's width is proportional to its distance from these. With 0 and 1, a probability's key is its
        scaled log-odds, and any other score's key keeps three to four significant digits.
    cuts : tuple of float
        Scores on different sides of one of these never share a key.
    window : pair of floats, optional
        If given, the key is the score itself, clipped to this range.
    """

    anchors: tuple[float, ...] = ()
    cuts: tuple[float, ...] = ()
    window: tuple[float, float] | None = None

    def compute_key(self, score: Any, signed_log: Callable[[Any], Any], floor: Callable[[Any], Any]) -> Any:
        """Compute the key of an array or expression. `signed_log` is sign(x) ln(1 + |x| / LOG_OFFSET)."""
        if self.window:
            return score.clip(*self.window)
        terms = [signed_log(score - anchor if anchor else score) for anchor in self.anchors]
        key = floor(sum(terms[1:], terms[0]) * self._get_bins_per_log_unit()) if terms else None
        for threshold in self.cuts:
            key = _add_indicator(score * 0 if key is None else key, score >= threshold)
        return key

    def _get_bins_per_log_unit(self) -> int:
        return _BINS_PER_LOG_UNIT

    def compute_array_keys(self, scores: FloatArray) -> NDArray[Any]:
        """Compute the keys of finite in-memory scores. They are integers unless there is a `window`."""
        keys = np.empty(len(scores), dtype=np.float64 if self.window else np.intp)
        for start in range(0, len(scores), _CHUNK_SIZE):
            keys[start : start + _CHUNK_SIZE] = self.compute_key(
                scores[start : start + _CHUNK_SIZE], _compute_signed_log, np.floor
            )
        return keys


@dataclass(frozen=True)
class CoarseScoreGrid(ScoreGrid):
    """A grid with bins `widening` times as wide, so that many cells fit in memory. It is never stored."""

    widening: int = 1

    def _get_bins_per_log_unit(self) -> int:
        return _BINS_PER_LOG_UNIT // self.widening


EXACT_GRID = ScoreGrid(window=(-float(np.finfo(float).max), float(np.finfo(float).max)))
LOG_OF_OFFSET = math.log(LOG_OFFSET)


def _add_indicator(key: Any, indicator: Any) -> Any:
    if isinstance(indicator, np.ndarray):
        key += indicator
        return key
    return key + indicator.cast(nw.Int32)


def _compute_signed_log(distance: FloatArray) -> FloatArray:
    magnitude = np.abs(distance)
    magnitude += LOG_OFFSET
    np.log(magnitude, out=magnitude)
    magnitude -= LOG_OF_OFFSET
    return np.copysign(magnitude, distance, out=magnitude)


def make_constant_decision_error(
    name: str, threshold: float, score_range: tuple[float, float] | None, alternative: str = ""
) -> InputError:
    """Create the error for a `threshold` outside the scores' range, at which every gap would be 0."""
    range_text = "" if score_range is None else ", which range from {:g} to {:g}".format(*score_range)
    return InputError(
        t"{Parameter('threshold')} is {threshold:g}, so everyone gets the same decision from the scores of "
        t"{name}{range_text}. Set it on the scale of those scores{alternative}."
    )


def validate_threshold(threshold: object) -> float:
    """Convert `threshold` to a finite float, or raise an error."""
    number = to_scalar(threshold)
    if not isinstance(number, int | float) or not math.isfinite(number):
        raise InputError(t"{Parameter('threshold')} must be a finite number; got {threshold!r}.")
    return float(number)
