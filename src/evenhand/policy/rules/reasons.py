"""The reason for each decision, assembled from shared phrases without a loop over rows."""

from collections.abc import Callable, Sequence

import numpy as np
lazy import polars as pl

from evenhand.dataset.arrays import IntArray

type Phrase = tuple[Sequence[str], IntArray]  # the distinct texts, and each row's index among them
type LazyPhrases = Callable[[], list[Phrase]]  # called only if reasons are requested

VERDICTS = ("Not selected. ", "Selected. ")
NO_DECISION_REASON = "No decision."
MISSING_SCORE_REASON = "No decision. The score is missing or unusable."
MISSING_ID_REASON = "No decision. The lottery needs an id."

# Up to this many combinations, joining the phrases in Python is faster than concatenating each row.
_MAX_PHRASE_COMBINATIONS = 4096


def join_phrases(phrases: Sequence[Phrase]) -> pl.Series:
    """Concatenate each row's phrases. Phrases with few combinations are joined before expansion."""
    merged = [phrases[0]]
    for texts, codes in phrases[1:]:
        previous_texts, previous_codes = merged[-1]
        if len(previous_texts) * len(texts) <= min(_MAX_PHRASE_COMBINATIONS, len(codes)):
            joined = [prefix + suffix for prefix in previous_texts for suffix in texts]
            merged[-1] = joined, previous_codes * len(texts) + codes
        else:
            merged.append((texts, codes))
    phrase_columns = [
        pl.Series(texts, dtype=pl.String).gather(codes.astype(np.uint32)) for texts, codes in merged
    ]
    return (
        phrase_columns[0]
        if len(phrase_columns) == 1
        else pl.select(pl.concat_str(phrase_columns)).to_series()
    )
