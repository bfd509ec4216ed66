"""The base class of rules whose output is a class or a score instead of a binary decision."""

import numpy as np

from evenhand.dataset.arrays import IntArray
from evenhand.policy.rules.base import LotteryDraw, RuleOutput
from evenhand.policy.rules.cells import CellRule


class ValueRule[Setting](CellRule[Setting]):
    """A rule without a lottery, whose `evaluate_rows` returns the final values."""

    def resolve_decisions(self, output: RuleOutput, draw: LotteryDraw) -> tuple[RuleOutput, IntArray]:
        return output, np.empty(0, dtype=np.intp)
