"""A test of whether the order of the rows discloses their true values."""

from string.templatelib import Template

import numpy as np

from evenhand.dataset.arrays import IntArray
from evenhand.errors import InputError
from evenhand.messages import Parameter

# A sequence is sorted if its value changes this many times less often than in a random order.
_SORTED_TRANSITION_RATIO = 4
_MIN_EXPECTED_TRANSITIONS = 20  # with fewer, a random order could appear sorted

# It is partly sorted if this fraction of its blocks is constant, beyond those of a random order.
_BLOCK_SIZE, _MIN_CONSTANT_BLOCK_FRACTION = 16, 0.01
# A Poisson count exceeds mean + 6 sqrt(mean) + 4 with a probability below 1e-7.
_POISSON_Z_SCORE, _POISSON_OFFSET = 6, 4


class RunsTest:
    """A streaming runs test of whether equal values are adjacent, in all the rows or in some."""

    def __init__(self, domain_size: int) -> None:
        self.counts, self._constant_block_counts = np.zeros(domain_size), np.zeros(domain_size)
        self._transition_count = self._block_count = 0

    def add_batch(self, value_indices: IntArray) -> None:
        """Count the values of consecutive rows, the transitions between them and the constant blocks."""
        self.counts += np.bincount(value_indices, minlength=len(self.counts))
        is_transition = np.zeros(len(value_indices), dtype=bool)
        np.not_equal(value_indices[1:], value_indices[:-1], out=is_transition[1:])
        self._transition_count += int(np.count_nonzero(is_transition))

        block_count = len(value_indices) // _BLOCK_SIZE
        blocks = is_transition[: block_count * _BLOCK_SIZE].reshape(block_count, _BLOCK_SIZE)
        constant_block_starts = _BLOCK_SIZE * np.flatnonzero(~blocks[:, 1:].any(axis=1))
        block_values = value_indices[constant_block_starts]
        self._constant_block_counts += np.bincount(block_values, minlength=len(self.counts))
        self._block_count += block_count

    def is_sorted(self) -> bool:
        """Compare the transitions and the constant blocks with those that shuffled rows would have."""
        row_count = self.counts.sum()
        proportions = self.counts / max(row_count, 1)
        expected_transitions = row_count - self.counts @ proportions
        if expected_transitions >= max(
            _MIN_EXPECTED_TRANSITIONS, _SORTED_TRANSITION_RATIO * self._transition_count
        ):
            return True
        expected_blocks = self._block_count * proportions**_BLOCK_SIZE
        excess_blocks = self._constant_block_counts - expected_blocks
        margin = _POISSON_Z_SCORE * np.sqrt(expected_blocks) + _POISSON_OFFSET
        significant_excess = excess_blocks[excess_blocks > margin].sum()
        return bool(significant_excess > _MIN_CONSTANT_BLOCK_FRACTION * self._block_count)


def describe_sorted_rows(name: str) -> Template:
    """Describe the disclosure of the column `name` by the row order."""
    return t"Rows with the same {name!r} are adjacent, so the row order discloses its true values."


def validate_row_order(name: str, value_indices: IntArray, domain_size: int) -> None:
    """Raise an error if the order of in-memory rows discloses the column `name`."""
    runs_test = RunsTest(domain_size)
    runs_test.add_batch(value_indices)
    if runs_test.is_sorted():
        raise InputError(
            t"{describe_sorted_rows(name)} Shuffle the rows first, or accept this with "
            t"{Parameter('accept_disclosure', True)}."
        )
