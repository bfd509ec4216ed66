"""A tabu search (Glover) for one candidate in each pool, with an adaptive penalty for each limit.

With a hundred pools and dozens of limits, an integer program takes seconds to find a feasible solution. But
each pool is then a small part of every rate, so the rounded relaxation is a few moves from a good one.
"""

from dataclasses import dataclass

import numpy as np

from evenhand.dataset.arrays import FloatArray, IntArray
from evenhand.mitigation.rate_constraint import TOLERANCE

_MAX_STALLED_ITERATIONS = 150  # without improvement; each iteration is a pass over all candidates
_TABU_TENURE = 3  # the iterations for which a pool may not return to its previous candidate
_INITIAL_PENALTY = 0.02  # per unit of violation; low, so that the search starts at high utilities
# At a local optimum, the violated limits' penalties grow. The others decay, faster if none is violated.
_PENALTY_GROWTH, _PENALTY_DECAY, _FEASIBLE_PENALTY_DECAY = 1.3, 0.99, 0.8


@dataclass(frozen=True)
class ViolationFunction:
    """A limit's violation: the maximum of some linear functions plus the maximum of some others.

    Each function is its entry of `offsets`, plus the sum of its row of `coefficients` at the chosen
    candidates. The first `split_index` rows form the first maximum.
    """

    coefficients: FloatArray
    offsets: FloatArray
    split_index: int


def run_tabu_search(
    limits: list[ViolationFunction], utilities: FloatArray, pool: IntArray, initial_indices: IntArray
) -> IntArray | None:
    """Return each pool's candidate in the best feasible solution visited, or None if there was none.

    `utilities` and `pool` are by candidate, ordered by pool. `initial_indices` has one candidate for each
    pool.
    """
    state = _SearchState(limits, utilities, pool, initial_indices)
    penalties = np.full(len(limits), _INITIAL_PENALTY)
    removal_iteration = np.full(len(utilities), -_TABU_TENURE)
    best_indices, best_utility, iteration, stop_iteration = None, -np.inf, 0, 2 * _MAX_STALLED_ITERATIONS
    while iteration < stop_iteration:
        violations, utility = state.compute_move_violations(), state.compute_move_utilities()
        is_violated = violations > TOLERANCE / 2
        feasible_utility = np.where(is_violated.any(axis=0), -np.inf, utility)
        if feasible_utility.max() > best_utility + TOLERANCE:
            candidate = int(feasible_utility.argmax())
            best_indices = state.candidate_indices.copy()
            best_utility = utility[candidate]
            stop_iteration = iteration + _MAX_STALLED_ITERATIONS
            best_indices[pool[candidate]] = candidate

        penalized_utility, current_index = utility - penalties @ violations, state.candidate_indices[0]
        current_penalized_utility = penalized_utility[current_index]
        is_currently_violated = is_violated[:, current_index]
        penalized_utility[state.candidate_indices] = penalized_utility[
            removal_iteration > iteration - _TABU_TENURE
        ] = -np.inf
        candidate = int(penalized_utility.argmax())
        if penalized_utility[candidate] <= current_penalized_utility + TOLERANCE:
            penalties *= np.where(
                is_currently_violated,
                _PENALTY_GROWTH,
                _PENALTY_DECAY if is_currently_violated.any() else _FEASIBLE_PENALTY_DECAY,
            )
        moved_pool = int(pool[candidate])
        removed_candidate = int(state.candidate_indices[moved_pool])
        removal_iteration[removed_candidate] = iteration
        state.apply_move(candidate)
        iteration += 1
    return best_indices


class _SearchState:
    """The current candidates, and the change in every sum under each move. Row 0 is the utility."""

    def __init__(
        self,
        limits: list[ViolationFunction],
        utilities: FloatArray,
        pool: IntArray,
        initial_indices: IntArray,
    ) -> None:
        self.candidate_indices, self._pool = initial_indices.copy(), pool
        coefficients = np.vstack([utilities, *(limit.coefficients for limit in limits)])
        self._sums = coefficients[:, initial_indices].sum(axis=1) + np.concatenate(
            [[0], *(limit.offsets for limit in limits)]
        )
        self._move_deltas = coefficients - coefficients[:, initial_indices[pool]]
        ends = np.cumsum([1, *(len(limit.coefficients) for limit in limits)]).tolist()
        self._row_slices = [
            (slice(first, first + limit.split_index), slice(first + limit.split_index, end))
            for limit, first, end in zip(limits, ends, ends[1:], strict=False)
        ]

    def compute_move_utilities(self) -> FloatArray:
        """Return the utility after each move."""
        return np.asarray(self._sums[0] + self._move_deltas[0])

    def compute_move_violations(self) -> FloatArray:
        """Return each limit's violation after each move, limits x candidates."""
        sums = self._move_deltas + self._sums[:, None]
        violations = np.array(
            [
                sums[upper_rows].max(axis=0) + sums[lower_rows].max(axis=0)
                for upper_rows, lower_rows in self._row_slices
            ]
        )
        return violations.clip(min=0)

    def apply_move(self, candidate: int) -> None:
        """Make `candidate` the choice of its pool."""
        pool, delta = self._pool[candidate], self._move_deltas[:, [candidate]]
        self._sums += delta[:, 0]
        self._move_deltas[:, slice(*self._pool.searchsorted([pool, pool + 1]))] -= delta
        self.candidate_indices[pool] = candidate
