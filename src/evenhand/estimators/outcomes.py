"""Conversion of `y` to class labels, with missing outcomes or several positive values."""

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import column_or_1d

from evenhand.dataset.arrays import BoolArray, UserArray
from evenhand.dataset.columns import Factor, factorize_column
from evenhand.dataset.encoding import normalize_missing_outcomes
from evenhand.dataset.scalars import as_list, to_scalar
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter


def parse_labels(y: UserArray, classes: UserArray) -> tuple[NDArray[np.generic], BoolArray]:
    """Return the labels and the mask of labeled rows. Unlabeled rows contain an arbitrary label.

    As in `fit_policy`, a string such as "unknown" is a missing outcome unless it is in `classes`.
    """
    labels: NDArray[np.generic] = column_or_1d(y, warn=True)
    all_labeled_mask = np.ones(len(labels), dtype=bool)
    if labels.dtype.kind in "biu":
        return labels, all_labeled_mask
    factor = factorize_column(y, "y")
    values = normalize_missing_outcomes(factor, classes)
    if (missing_mask := Factor(values, factor.codes).get_missing_mask()) is None:
        return labels, all_labeled_mask
    if missing_mask.all():
        raise InputError(
            t"Every value of {Parameter('y')} is missing (NaN); a classifier requires labeled rows."
        )
    # Rebuild the array from the values, since a null converts integers to floats and booleans to objects.
    fill_value = values[factor.codes[missing_mask.argmin()]]
    return np.array([fill_value if value is None else value for value in values])[factor.codes], ~missing_mask


def validate_positive_values(labels: NDArray[np.generic], pos_label: object) -> None:
    """Reject a value of `pos_label` that does not occur, since a typo would mislabel rows as negative."""
    observed_labels = factorize_column(labels, "y").values
    if unobserved_labels := [
        value for value in as_list(pos_label) if to_scalar(value) not in observed_labels
    ]:
        raise InputError(
            t"{Parameter('pos_label')} lists {format_values(unobserved_labels)}, but y contains "
            t"{format_values(observed_labels)}. Correct or remove that value."
        )


def is_label_list(pos_label: object) -> bool:
    """Return whether `pos_label` is a collection, instead of one value or None."""
    return isinstance(pos_label, set | frozenset) or np.asarray(pos_label, dtype=object).ndim > 0


def to_class_labels(labels: NDArray[np.generic], pos_label: object) -> NDArray[np.generic]:
    """Convert labels to those of `predict`: if `pos_label` is a list, True for its values."""
    if not is_label_list(pos_label):
        return labels
    positive_values = [to_scalar(value) for value in as_list(pos_label)]
    factor = factorize_column(labels, "y")
    is_positive = np.array([value in positive_values for value in factor.values], dtype=bool)
    return np.asarray(is_positive[factor.codes])
