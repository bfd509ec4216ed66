"""Reason codes: the features whose points count most toward a decision, in order.

A fit centers each feature's points on the people near the threshold, so a level's contribution is its
distance from 0 in the direction of the decision.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray
from evenhand.policy.rules.features import Feature
from evenhand.policy.rules.reasons import Phrase
from evenhand.policy.sql.dialects import Dialect, build_case

_RANK_PREFIXES = (" Costliest: ", " Second: ", " Third: ", " Fourth: ")
_DECISIVE_PREFIXES = (" Main feature: ", *_RANK_PREFIXES[1:])
_TOTAL_VARIABLE, _RANKS_VARIABLE = "evenhand_total", "evenhand_ranks"


@dataclass(frozen=True)
class ReasonCodes:
    """The levels whose points count toward `decision`, by decreasing contribution. Ties are in feature order.

    `ranks` has each level's 1-based index in `texts`, by feature. Any other level has `len(texts) +
    1`. `points` has the points of each of `texts`.
    """

    texts: list[str]
    ranks: list[IntArray]
    points: list[float]
    decision: int

    @classmethod
    def from_features(cls, features: Sequence[Feature], decision: int) -> ReasonCodes | None:
        """Rank the levels of `features`, or return None if none counts toward `decision`."""
        entries = [
            (f"{feature.name} {level}", points)
            for feature in features
            for level, points in zip(feature.get_level_names(), feature.points, strict=True)
        ]
        contributions = np.array([points if decision else -points for _, points in entries])
        contribution_order = np.argsort(-contributions, kind="stable")[: np.count_nonzero(contributions > 0)]
        if not len(contribution_order):
            return None
        rank = np.full(len(entries), len(contribution_order) + 1)
        rank[contribution_order] = 1 + np.arange(len(contribution_order))
        texts = [
            f"{name} ({points:+g})." for name, points in (entries[index] for index in contribution_order)
        ]
        ranks = np.split(rank, np.cumsum([len(feature.points) for feature in features])[:-1])
        return cls(texts, ranks, [entries[index][1] for index in contribution_order], decision)

    def _sort_row_ranks(self, levels: list[IntArray], row_mask: BoolArray) -> IntArray:
        """Return rows x features, in increasing order. Rows outside `row_mask` have no ranked level."""
        row_ranks = np.column_stack([ranks[level] for ranks, level in zip(self.ranks, levels, strict=True)])
        row_ranks[~row_mask] = len(self.texts) + 1
        row_ranks.sort(axis=1)
        return row_ranks

    def build_phrases(self, levels: list[IntArray], is_declined: BoolArray) -> list[Phrase]:
        """Build the reason codes of release 0.2.0, which rank every loss of each declined row."""
        row_ranks = self._sort_row_ranks(levels, is_declined)
        return [
            ([*(prefix + text for text in self.texts), ""], rank - 1)
            for prefix, rank in zip(_RANK_PREFIXES, row_ranks.T, strict=False)
        ]

    def to_sql(self, ranks: Sequence[str], dialect: Dialect) -> str:
        """Build the SQL equivalent of `build_phrases`, from an expression for each feature's rank."""
        texts = [*map(dialect.quote_string, self.texts)]
        sentences = [
            f"COALESCE({dialect.quote_string(prefix)} || "
            f"{dialect.select_text_at_rank(texts, ranks, rank)}, '')"
            for rank, prefix in enumerate(_RANK_PREFIXES[: len(ranks)], 1)
        ]
        return " || ".join(sentences)

    def build_decisive_phrases(
        self, levels: list[IntArray], row_mask: BoolArray, total: FloatArray, threshold: float
    ) -> list[Phrase]:
        """Name the features that changed the decision of the rows in `row_mask`, largest first.

        These are the features without whose points the `total` would give the other decision. If no single
        one does, they are the fewest that do so together.
        """
        phrases: list[Phrase] = []
        remaining_total, points_by_rank = total, np.array([*self.points, 0.0])
        for prefix, rank in zip(_DECISIVE_PREFIXES, self._sort_row_ranks(levels, row_mask).T, strict=False):
            points = points_by_rank[rank - 1]
            is_decisive: BoolArray = (total - points >= threshold) != self.decision
            is_needed: BoolArray = (remaining_total >= threshold) == self.decision
            texts = [*(prefix + text for text in self.texts), ""]
            phrases.append((texts, np.where(is_decisive | is_needed, rank - 1, len(self.texts))))
            remaining_total = remaining_total - points
        return phrases

    def build_decisive_sql(self, ranks: Sequence[str], total: str, threshold: float, dialect: Dialect) -> str:
        """Build the SQL equivalent of `build_decisive_phrases`, for a row in its `row_mask`."""
        texts, numbers = [*map(dialect.quote_string, self.texts)], [*map(dialect.format_number, self.points)]
        sentences, remaining_total = [], _TOTAL_VARIABLE
        for position, prefix in enumerate(_DECISIVE_PREFIXES[: len(ranks)], 1):
            rank = dialect.get_element(_RANKS_VARIABLE, str(position))
            points = dialect.select_item(numbers, rank)
            without_feature = dialect.build_threshold_indicator(f"{_TOTAL_VARIABLE} - {points}", threshold)
            without_previous = dialect.build_threshold_indicator(remaining_total, threshold)
            condition = f"{without_feature} <> {self.decision} OR {without_previous} = {self.decision}"
            sentence = f"{dialect.quote_string(prefix)} || {dialect.select_item(texts, rank)}"
            sentences.append(f"COALESCE({build_case([(condition, sentence)])}, '')")
            remaining_total += f" - {points}"
        body = dialect.bind_variable(_TOTAL_VARIABLE, total, " || ".join(sentences))
        return dialect.bind_variable(_RANKS_VARIABLE, dialect.build_sorted_array(ranks), body)
