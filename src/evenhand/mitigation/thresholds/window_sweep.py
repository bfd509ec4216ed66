"""The exact optimum for one constraint, where each group has one threshold.

The window is the interval, as wide as the constraint allows, that must contain every group's rate.
"""

import numpy as np

from evenhand.dataset.arrays import FloatArray, IntArray
from evenhand.mitigation.rate_constraint import TOLERANCE, RateConstraint

# Above this many candidates per group, a first pass over every sixteenth one is faster overall.
_MIN_CANDIDATES_FOR_PRUNING = 1500
_STRIDE = 16


def sweep_window(
    constraint: RateConstraint, rates: list[FloatArray], utilities: list[FloatArray]
) -> list[int] | None:
    """Return each group's optimal candidate, from their increasing `rates`, or None if none is feasible."""
    spans = [slice(0, len(utility)) for utility in utilities]
    if sum(map(len, utilities)) > _MIN_CANDIDATES_FOR_PRUNING * len(utilities):
        # A solution on a subset bounds the optimum, which prunes the candidates of lower utility.
        coarse_indices = _sweep_all_candidates(
            constraint, [rate[::_STRIDE] for rate in rates], [utility[::_STRIDE] for utility in utilities]
        )
        if coarse_indices is not None:
            max_utilities = [utility.max() for utility in utilities]
            optimality_gap = sum(max_utilities) - sum(
                utility[_STRIDE * index] for utility, index in zip(utilities, coarse_indices, strict=True)
            )
            unpruned = [
                np.flatnonzero(utility >= max_utility - optimality_gap - TOLERANCE)
                for utility, max_utility in zip(utilities, max_utilities, strict=True)
            ]
            spans = [slice(int(candidates[0]), int(candidates[-1]) + 1) for candidates in unpruned]
    candidate_indices = _sweep_all_candidates(
        constraint,
        *(
            [values[span] for values, span in zip(arrays, spans, strict=True)]
            for arrays in (rates, utilities)
        ),
    )
    return (
        None
        if candidate_indices is None
        else [span.start + index for span, index in zip(spans, candidate_indices, strict=True)]
    )


def _sweep_all_candidates(
    constraint: RateConstraint, rates: list[FloatArray], utilities: list[FloatArray]
) -> list[int] | None:
    """Find the optimum with a sweep line over the window's lower bound.

    A candidate is feasible from when the window's upper bound reaches it until the lower bound passes it. So
    each group's maximum utility is a step function of the lower bound, and one pass over all the groups'
    sorted steps finds the highest sum.
    """
    entry_points = [
        constraint.compute_lower_bound(rate + margin) - TOLERANCE / 2
        for rate, margin in zip(rates, constraint.upper_margin, strict=True)
    ]
    exit_points = [
        rate - margin + TOLERANCE / 4 for rate, margin in zip(rates, constraint.lower_margin, strict=True)
    ]
    first, last = max(points[0] for points in entry_points), min(points[-1] for points in exit_points)
    if first >= last:
        return None
    infeasible_utility = -4.0 * (
        1 + sum(max(utility.max(), -utility.min()) for utility in utilities)
    )  # the utility of a window that contains no candidate
    event_positions, changes = [], []
    for entries, exits, utility in zip(entry_points, exit_points, utilities, strict=True):
        events = np.concatenate([entries, exits])
        order = events.argsort(kind="stable")
        # After each event, the candidates in the window are those that have entered but not yet exited.
        entered_count = (order < len(utility)).astype(np.intp).cumsum()
        best_utilities = _compute_range_maxima(
            utility, np.arange(1, len(order) + 1) - entered_count, entered_count, infeasible_utility
        )
        change = best_utilities.copy()
        change[1:] -= best_utilities[:-1]
        changed = np.flatnonzero(change)
        changed_events: IntArray = order[changed]
        event_positions.append(events[changed_events])
        changes.append(change[changed])
    positions = np.concatenate([*event_positions, [first]])
    order = positions.argsort(kind="stable")
    positions = positions[order]
    total = np.cumsum(np.concatenate([*changes, [0.0]])[order])
    # Among events at one position, only the last has a complete total.
    total[:-1][positions[1:] == positions[:-1]] = -np.inf
    total[positions < first] = -np.inf
    lower_bound = positions[total.argmax()]

    candidate_indices = []
    for entries, exits, utility in zip(entry_points, exit_points, utilities, strict=True):
        start, stop = exits.searchsorted(lower_bound, "right"), entries.searchsorted(lower_bound, "right")
        if start >= stop:
            return None
        candidate_indices.append(int(start + utility[start:stop].argmax()))
    return candidate_indices


def _compute_range_maxima(
    values: FloatArray, starts: IntArray, stops: IntArray, empty_value: float
) -> FloatArray:
    """Return max(values[start:stop]) for each pair, using a sparse table."""
    lengths = stops - starts
    level = np.frexp(np.maximum(lengths, 1))[1] - 1
    width = len(values) + 1
    table = np.zeros((int(level.max()) + 1, width))
    table[0, :-1] = values
    for row in range(1, len(table)):
        half = 1 << (row - 1)
        np.maximum(table[row - 1, :-half], table[row - 1, half:], out=table[row, :-half])
    flat, offset = table.ravel(), level * width
    maxima = np.maximum(flat[offset + starts], flat[offset + stops - (1 << level)])
    maxima[lengths <= 0] = empty_value
    return maxima
