"""The inputs and the output of a rule's SQL generation."""

from collections.abc import Mapping
from dataclasses import dataclass

from evenhand.policy.sql.dialects import Dialect


@dataclass(frozen=True)
class SqlContext:
    """A dialect, and the expressions for a rule's inputs.

    Attributes
    ----------
    dialect : Dialect
    columns : mapping
        The table's quoted name for each of the rule's columns.
    score : str
        The score as a double.
    lottery_hash : str
        The person's lottery draw as an integer. It is empty without a lottery.
    members : tuple of str
        Each of the score's columns as a double.
    """

    dialect: Dialect
    columns: Mapping[str, str]
    score: str
    lottery_hash: str
    members: tuple[str, ...]

    def build_failure_reason(self, name: str, message: str) -> str:
        """Build the reason for a null decision: `message`, then the value of the column `name`."""
        value = self.dialect.as_text(self.columns[name])
        return f"{self.dialect.quote_string(f'No decision. {message}')} || {value} || '.'"


@dataclass(frozen=True)
class Guard:
    """A `condition` that a row must satisfy to get a decision, and the reason given if it does not."""

    condition: str
    failure_reason: str


@dataclass(frozen=True)
class RuleSql:
    """A rule as expressions.

    Attributes
    ----------
    decision : str
        0 or 1, or a class or a new score, for a row that passes the guards.
    explanation : list of str
        The string expressions whose concatenation follows the verdict in a reason.
    guards : list of Guard
    """

    decision: str
    explanation: list[str]
    guards: list[Guard]
