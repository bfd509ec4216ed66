"""Decide for a single record, with the same procedure as for a batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from evenhand.errors import InputError, format_values
from evenhand.policy.procedure import DecisionProcedure
from evenhand.policy.rules.reasons import MISSING_ID_REASON, MISSING_SCORE_REASON


@dataclass(frozen=True)
class Decision:
    """A policy's decision for one person, with its reason.

    It has no truth value, because `if policy.decide(person):` would otherwise select everybody.

    Attributes
    ----------
    decision : int, or a class or a score
        0 or 1, where 1 is the positive outcome; or what the methods "offsets" and "quantiles" give.
    reason : str
        The decision in words, then the person's groups and threshold, or their scorecard points.

    See Also
    --------
    Policy.decide : Returns a `Decision`.

    Examples
    --------
    >>> Decision(1, "Selected.").decision
    1
    """

    decision: Any
    reason: str

    def __bool__(self) -> bool:
        raise TypeError("A Decision has no truth value. Test its `decision` attribute, which is 0 or 1.")


def decide_record(
    procedure: DecisionProcedure, record: Mapping[str, object], names: Mapping[str, str]
) -> Decision:
    """Evaluate `record` as a batch of one row. `names` maps each input column to its key in `record`."""
    if not hasattr(record, "keys"):
        raise InputError(
            t"person must be a mapping with the keys {format_values(names.values())}; got a "
            t"{type(record).__name__}. For several people, use predict or apply.",
            parameter="person",
        )
    if missing_keys := [key for key in names.values() if key not in record]:
        raise InputError(
            t"person lacks the keys {format_values(missing_keys)}. Add them, with None for a missing value.",
            parameter="person",
        )
    columns = {name: [_validate_scalar(record[key], key)] for name, key in names.items()}
    score = procedure.score.combine_columns(columns, allow_missing=True)
    if np.isnan(score).any():
        raise InputError(t"{MISSING_SCORE_REASON} {procedure.score.requirement}", parameter="person")
    result = procedure.evaluate_rows(score, columns, columns.get(procedure.id_column))
    if len(result.missing_id_rows):
        raise InputError(t"{MISSING_ID_REASON} Provide {names[procedure.id_column]}.", parameter="person")
    phrases = [result.get_verdict_phrase(), *result.get_explanation_phrases()]
    return Decision(result.decisions[0].item(), "".join(texts[codes[0]] for texts, codes in phrases))


def _validate_scalar(value: object, key: str) -> object:
    if hasattr(value, "__len__") and not isinstance(value, str | bytes):
        raise InputError(
            t"{key} must be a scalar; got a {type(value).__name__}. For several people, use predict "
            t"or apply.",
            parameter="person",
        )
    return value
