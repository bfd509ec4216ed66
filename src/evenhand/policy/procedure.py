"""The part of a policy that determines decisions: its score, its rule and its lottery."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from evenhand.dataset.arrays import FloatArray, IntArray
from evenhand.policy.rules.base import RuleOutput
from evenhand.policy.rules.lottery import compute_lottery_draws
from evenhand.policy.rules.offsets import OffsetRule
from evenhand.policy.rules.quantiles import QuantileRule
from evenhand.policy.rules.reasons import (
    MISSING_ID_REASON,
    MISSING_SCORE_REASON,
    LazyPhrases,
    Phrase,
)
from evenhand.policy.rules.scorecard import ScorecardRule
from evenhand.policy.rules.thresholds import ThresholdRule
from evenhand.policy.score import Score
from evenhand.policy.sql.context import SqlContext
from evenhand.policy.sql.dialects import INDENT, LINE_BREAK, Dialect, build_case

type AnyRule = ThresholdRule | ScorecardRule | OffsetRule | QuantileRule


class DecisionBatch(NamedTuple):
    """Each row's decision, the lottery rows without an id, and the lazily built parts of the reasons."""

    decisions: RuleOutput
    missing_id_rows: IntArray
    get_explanation_phrases: LazyPhrases
    get_verdict_phrase: Callable[[], Phrase]


@dataclass(frozen=True)
class DecisionProcedure:
    """The single implementation of a decision, shared by arrays, frames, files and SQL."""

    score: Score
    rule: AnyRule
    id_column: str
    salt: str

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of all input columns."""
        ids = [self.id_column] if self.rule.has_lottery else []
        return tuple(dict.fromkeys([*self.score.members, *self.rule.columns, *ids]))

    def evaluate_rows(self, score: FloatArray, columns: Mapping[str, object], ids: object) -> DecisionBatch:
        """Apply the rule, and resolve fractional selection probabilities by lottery."""
        output, get_explanation_phrases = self.rule.evaluate_rows(score, columns)
        draw = partial(compute_lottery_draws, ids, salt=self.salt)
        decisions, missing_id_rows = self.rule.resolve_decisions(output, draw)
        get_verdict_phrase = partial(self.rule.build_verdict_phrase, score, decisions)
        return DecisionBatch(decisions, missing_id_rows, get_explanation_phrases, get_verdict_phrase)

    def build_decision_sql(self, dialect: Dialect, names: Mapping[str, str]) -> str:
        """Build the decision expression. `names` maps each input column to the table's name for it."""
        score_conditions, context = self._build_sql_context(dialect, names)
        rule_sql = self.rule.to_sql(context)
        conditions = f"{LINE_BREAK}{INDENT}AND ".join(
            [*score_conditions, *(guard.condition for guard in rule_sql.guards)]
        )
        return build_case([(conditions, rule_sql.decision)]).replace(LINE_BREAK, "\n")

    def build_reason_sql(self, dialect: Dialect, names: Mapping[str, str], decision_column: str) -> str:
        """Build the expression for the text of `Policy.explain`, given the decision's column."""
        score_conditions, context = self._build_sql_context(dialect, names)
        rule_sql = self.rule.to_sql(context)
        quote_string, decision = dialect.quote_string, dialect.quote_identifier(decision_column)
        verdict = self.rule.build_verdict_sql(context, decision)
        branches = [
            (f"{decision} IS NOT NULL", f"CONCAT({', '.join([verdict, *rule_sql.explanation])})"),
            (f"({' AND '.join(score_conditions)}) IS NOT TRUE", quote_string(MISSING_SCORE_REASON)),
            *((f"{guard.condition} IS NOT TRUE", guard.failure_reason) for guard in rule_sql.guards),
        ]
        return build_case(branches, quote_string(MISSING_ID_REASON)).replace(LINE_BREAK, " ")

    def _build_sql_context(self, dialect: Dialect, names: Mapping[str, str]) -> tuple[list[str], SqlContext]:
        columns = {name: dialect.quote_identifier(table_name) for name, table_name in names.items()}
        score, score_conditions = self.score.to_sql(dialect, columns)
        hash_value = (
            dialect.build_lottery_hash(self.salt, columns[self.id_column]) if self.rule.has_lottery else ""
        )
        members = tuple(dialect.as_float(columns[name]) for name in self.score.members)
        return score_conditions, SqlContext(dialect, columns, score, hash_value, members)
