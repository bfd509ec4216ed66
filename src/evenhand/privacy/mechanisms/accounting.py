"""Privacy accounting: epsilon and delta, computed from the tables that reports are sampled from.

The privacy loss of a report r, for true values a and b, is L = log(P(r | a) / P(r | b)). A mechanism is
(epsilon, delta)-private if E[max(0, 1 - exp(epsilon - L))] <= delta, with r drawn under a, for all a and b.
The losses of independent reports add up, so their distributions are convolved.
"""

import math
from collections.abc import Sequence

import numpy as np

from evenhand.dataset.arrays import FloatArray
from evenhand.errors import InputError
from evenhand.messages import Parameter

_LOSS_GRID_SIZE = 8192  # a larger grid gives a tighter epsilon and a slower convolution


def compute_pure_epsilon(table: FloatArray) -> float:
    """Return the maximum log-likelihood ratio of any report between two true values."""
    max_probabilities, min_probabilities = table.max(axis=0), table.min(axis=0)
    support_mask = max_probabilities > 0
    if not min_probabilities[support_mask].all():
        return math.inf
    return float(np.log(max_probabilities[support_mask] / min_probabilities[support_mask]).max())


def compute_approximate_epsilon(worst_case_pairs: Sequence[FloatArray], delta: float) -> float:
    """Return the minimum epsilon at `delta` for one report from each mechanism.

    Each pair contains the table rows of a mechanism's two most distinguishable values. Mechanisms are
    composed by convolving their privacy loss distributions, rounded up, so the result is conservative.
    """
    if not isinstance(delta, int | float | np.floating) or not 0 <= delta < 1:
        raise InputError(
            t"{Parameter('delta')} must be at least 0 and less than 1, such as 1e-6; got {delta!r}."
        )
    losses = [
        [_compute_privacy_loss_distribution(*pair), _compute_privacy_loss_distribution(*pair[::-1])]
        for pair in worst_case_pairs
    ]
    if len(losses) == 1:
        return max(_find_min_epsilon(loss, mass, delta) for loss, mass in losses[0])
    max_losses = [max(_get_max_finite_loss(loss) for loss, _ in loss_pair) for loss_pair in losses]
    step = sum(max_losses) / _LOSS_GRID_SIZE
    total_mass, finite_loss_probability = np.ones(1), 1.0
    for loss_pair, max_loss in zip(losses, max_losses, strict=True):
        grid_half_width = math.ceil(max_loss / step)
        # `tail_probabilities` bounds the upper tail of the loss for either ordering of the pair.
        tail_probabilities = np.maximum(
            *(_compute_tail_probabilities(loss / step, mass, grid_half_width) for loss, mass in loss_pair)
        )
        total_mass = np.convolve(total_mass, -np.diff(tail_probabilities))
        finite_loss_probability *= 1 - tail_probabilities[-1]
    total_loss = (np.arange(len(total_mass)) - len(total_mass) // 2) * step
    return _find_min_epsilon(
        np.append(total_loss, math.inf), np.append(total_mass, 1 - finite_loss_probability), delta
    )


def _get_max_finite_loss(loss: FloatArray) -> float:
    finite_loss: FloatArray = loss[np.isfinite(loss)]
    return float(np.abs(finite_loss).max(initial=1e-9))


def _compute_privacy_loss_distribution(
    true_probabilities: FloatArray, alternative_probabilities: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the loss and the probability of each report in the true value's support."""
    support_mask = true_probabilities > 0
    with np.errstate(divide="ignore"):
        return np.log(
            true_probabilities[support_mask] / alternative_probabilities[support_mask]
        ), true_probabilities[support_mask]


def _compute_tail_probabilities(loss: FloatArray, mass: FloatArray, grid_half_width: int) -> FloatArray:
    """Return P(loss >= x) for each integer x within `grid_half_width` of 0, and for infinity."""
    bin_indices = (
        np.where(
            np.isfinite(loss), np.clip(np.ceil(loss), -grid_half_width, grid_half_width), grid_half_width + 1
        )
        + grid_half_width
    )
    return (
        np.bincount(bin_indices.astype(np.intp), mass, 2 * grid_half_width + 2)[::-1]
        .cumsum()[::-1]
        .astype(float)
    )


def _find_min_epsilon(loss: FloatArray, mass: FloatArray, delta: float) -> float:
    """Find by bisection the minimum epsilon at which the loss distribution satisfies `delta`."""
    infinite_mask = np.isinf(loss)
    remaining_delta = delta - mass[infinite_mask].sum()
    if remaining_delta < 0:
        return math.inf
    loss, mass = loss[~infinite_mask], mass[~infinite_mask]
    low, high = 0.0, float(loss[mass > 0].max(initial=0))
    for _ in range(60):
        midpoint = (low + high) / 2
        required_delta = mass @ -np.expm1(np.minimum(midpoint - loss, 0))
        if required_delta <= remaining_delta:
            high = midpoint
        else:
            low = midpoint
    return high


def format_privacy_guarantee(epsilon: float, delta: float) -> str:
    """Format `epsilon`, rounded up, with its `delta`."""
    if math.isinf(epsilon):
        return "no finite epsilon"
    epsilon_text = f"epsilon {math.ceil(epsilon * 1000 - 1e-6) / 1000:g}"
    return f"{epsilon_text} with delta {delta:g}" if delta else epsilon_text
