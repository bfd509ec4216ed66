"""Identification of the positive values of decisions and outcomes."""

from collections.abc import Callable, Hashable, Mapping
from difflib import get_close_matches

import numpy as np

from evenhand.dataset.arrays import BoolArray
from evenhand.dataset.scalars import Value, as_list, to_scalar
from evenhand.errors import InputError, format_values
from evenhand.io.value_normalization import normalize_value
from evenhand.messages import Parameter

type Normalizer = Callable[[Value], Hashable]
# Spellings of booleans that programs and databases convert into one another.
TRUE_TOKENS: tuple[Hashable, ...] = ("true", "t", "yes", "y", 1)
FALSE_TOKENS: tuple[Hashable, ...] = ("false", "f", "no", "n", 0)

_MAX_LISTED_VALUES = 20
# The difflib ratio from which two words are treated as a typo. It is 0.89 for "ofer" and "offer", and 0.86
# for "grade a" and "grade b".
TYPO_SIMILARITY_THRESHOLD = 0.87


def compute_positive_masks(
    columns: Mapping[str, list[Value]], pos_label: object, normalize: Normalizer = lambda value: value
) -> dict[str, BoolArray]:
    """Return, for each column, a mask of its distinct values that are positive.

    One `pos_label`, which may be a list, applies to all the columns. A column of 0/1, true/false or yes/no
    needs none. Values are equal if `normalize` gives them the same key.
    """
    positive_labels = [to_scalar(value) for value in as_list(pos_label)]
    positive_keys = {normalize(value) for value in positive_labels}
    keys = {name: [normalize(value) for value in values] for name, values in columns.items()}
    observed_keys = {name: set(values) - {None} for name, values in keys.items()}
    label_vocabulary = set().union(*(values for values in observed_keys.values() if positive_keys & values))
    polarities = {_parse_boolean(key) for key in positive_keys}
    polarity = next(iter(polarities)) if len(polarities) == 1 else None

    def format_column_values(name: str) -> str:
        return format_values(
            sorted({value for value in columns[name] if normalize(value) is not None}, key=str)
        )

    masks = {}
    for name, values in observed_keys.items():
        if any(isinstance(value, float) and not value.is_integer() for value in values):
            raise InputError(
                t"{name} contains fractions ({format_column_values(name)}), which look like scores instead "
                t"of decisions or outcomes. To audit scores, pass them as the score with a "
                t"{Parameter('threshold')}."
            )
        is_boolean = all(_parse_boolean(value) is not None for value in values)
        is_label_in_other_column = label_vocabulary and not positive_keys & values
        if is_boolean and (not positive_labels or polarity is not None or is_label_in_other_column):
            masks[name] = np.array(
                [_parse_boolean(key) is (polarity is not False) for key in keys[name]], dtype=bool
            )
        elif not positive_labels:
            raise InputError(
                t"The positive value of {name} is ambiguous: it contains {format_column_values(name)}. Set "
                t"{Parameter('pos_label')}."
            )
        elif values <= label_vocabulary:
            _validate_no_positive_synonyms(name, positive_keys, values)
            _validate_positive_spelling(name, positive_keys - label_vocabulary, values - positive_keys)
            masks[name] = np.array([key in positive_keys for key in keys[name]], dtype=bool)
        else:
            raise InputError(
                t"The positive value {format_values(positive_labels)} is not in {name}, which contains "
                t"{format_column_values(name)}. Set {Parameter('pos_label')} to one of those, or encode the "
                t"column as 0 and 1."
            )
    return masks


def list_multiple_negatives(
    values: list[Value], negative_mask: BoolArray, normalize: Normalizer
) -> list[str]:
    """Return the values that count as negative if there are several, since one may be a typo."""
    negative_values = sorted(
        (value for value, is_negative in zip(values, negative_mask, strict=True) if is_negative), key=str
    )
    label_by_key = {normalize(value): str(value) for value in negative_values}
    if len(label_by_key) < 2 or set(label_by_key) <= {*TRUE_TOKENS} or set(label_by_key) <= {*FALSE_TOKENS}:
        return []
    return sorted(label_by_key.values())[:_MAX_LISTED_VALUES]


def _parse_boolean(value: Hashable) -> bool | None:
    """Parse a boolean token. Single letters are ambiguous: N may mean "new", and F "funded"."""
    token = value
    if isinstance(value, str):
        token = int(value) if value in ("0", "1") else value.casefold()
    if isinstance(token, str) and len(token) == 1:
        return None
    return True if token in TRUE_TOKENS else False if token in FALSE_TOKENS else None


def _validate_no_positive_synonyms(name: str, positive_keys: set[Hashable], values: set[Hashable]) -> None:
    """Reject a synonym or another spelling of a positive value, which would count as negative."""
    for positive in positive_keys:
        key = normalize_value(positive)
        tokens = next((tokens for tokens in (TRUE_TOKENS, FALSE_TOKENS) if key in tokens), (key,))
        if synonyms := [value for value in values - positive_keys if normalize_value(value) in tokens]:
            raise InputError(
                t"{name} contains both {positive!r} and {format_values(synonyms)}, which seem to mean the "
                t"same. List all of them in {Parameter('pos_label')}, or use one spelling in the column."
            )


def _validate_positive_spelling(
    name: str, unobserved_positives: set[Hashable], negatives: set[Hashable]
) -> None:
    """Reject a positive value that does not occur but resembles one that does."""
    negative_by_key = {str(normalize_value(value)): value for value in negatives}
    for positive in unobserved_positives:
        if close_matches := get_close_matches(
            str(normalize_value(positive)), negative_by_key, n=1, cutoff=TYPO_SIMILARITY_THRESHOLD
        ):
            raise InputError(
                t"The positive value {positive!r} is not in {name}, but "
                t"{negative_by_key[close_matches[0]]!r} is, and would count as negative. Correct that value "
                t"in {Parameter('pos_label')}, or remove it."
            )
