"""Fitting offsets: resolving the class names, and encoding the outcomes as classes."""

from collections.abc import Sequence

import numpy as np
lazy from scipy.optimize import linear_sum_assignment

from evenhand.dataset.arrays import FloatArray, sum_by_index
from evenhand.dataset.columns import Factor
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.declared_values import NULL_CODE, UNDECLARED_CODE, match_declared_values
from evenhand.dataset.encoding import normalize_missing_outcomes
from evenhand.dataset.roles import Role
from evenhand.dataset.scalars import Value, as_list, to_scalar
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter
from evenhand.mitigation.method_spec import COMMON_OPTIONS, MethodSpec
from evenhand.mitigation.offsets.offset_search import OffsetSearch
from evenhand.mitigation.options import MitigationOptions
from evenhand.mitigation.values.fitting import fit_value_policy
from evenhand.mitigation.values.fitting_rows import FittingRows
from evenhand.policy.policy import Policy
from evenhand.policy.rules.offsets import ClassName, are_valid_classes
from evenhand.policy.score import Score

# This is the best of many assignments, so the critical value is higher than for a single test.
_MISMATCH_Z_SCORE = 6.0


def fit_offsets(dataset: Dataset, options: MitigationOptions) -> Policy:
    """Fit the offsets that maximize the expected accuracy while limiting the gap in each class's rate."""
    if len(dataset.get_columns(Role.SCORE)) < 2:
        raise InputError(
            t"The method 'offsets' needs a column of probabilities for each class as {Parameter('scores')}. "
            t"For one score, use 'thresholds' or 'quantiles'."
        )
    rows = FittingRows.from_dataset(dataset)
    score = Score(rows.score_names, (1.0,) * len(rows.score_names), "offsets")
    score.combine_columns(dict(zip(rows.score_names, rows.scores.T, strict=True)))  # validates the rows
    outcomes = next((rows.encoded.factors[column] for column in dataset.get_columns(Role.OUTCOME)), None)
    class_names, true_classes = _resolve_classes(options.classes, rows.score_names, outcomes), None
    if outcomes is not None:
        true_classes = _encode_outcomes(outcomes, class_names)
        _validate_column_order(rows.scores, true_classes, class_names)
    search = OffsetSearch(rows, options, class_names)
    return fit_value_policy("offsets", search, true_classes, list(map(str, class_names)))


def _resolve_classes(
    user_classes: Sequence[object] | None, columns: tuple[str, ...], outcomes: Factor | None
) -> tuple[ClassName, ...]:
    """Return the first that applies of `user_classes`, column names, sorted outcomes and indices."""
    names: list[Value] = list(range(len(columns)))
    if user_classes is not None:
        names = [to_scalar(name) for name in as_list(user_classes)]
        if set(map(str, names)) == set(columns) and tuple(map(str, names)) != columns:
            raise InputError(
                t"The columns are {format_values(columns)}, but {Parameter('classes')} lists them in another "
                t"order. Use the same order, or omit {Parameter('classes')}."
            )
    elif columns != tuple(f"score_{index}" for index in names):
        names = list(columns)
    elif outcomes is not None:
        observed_classes = [
            value for value in normalize_missing_outcomes(outcomes, None) if value is not None
        ]
        if len(observed_classes) == len(columns) and are_valid_classes(observed_classes):
            observed_classes.sort()
            names = [*observed_classes]
    if any(isinstance(name, float) for name in names) and all(type(name) in (int, float) for name in names):
        names = [float(name) for name in names if name is not None]
    if len(names) != len(columns) or not are_valid_classes(names):
        raise InputError(
            t"{Parameter('classes')} must name the {len(columns)} columns of probabilities in order, with "
            t"distinct values of one type; got {format_values(names)}."
        )
    return tuple(name for name in names if name is not None)


def _validate_column_order(
    probabilities: FloatArray, true_classes: FloatArray, classes: tuple[ClassName, ...]
) -> None:
    """Raise an error if the columns match other classes significantly better than their own.

    A class's column should be above its mean among that class's rows. The assignment that maximizes this
    covariance is compared with the given one by a paired test.
    """
    is_labeled = ~np.isnan(true_classes)
    if is_labeled.sum() < 2:
        return
    label = true_classes[is_labeled].astype(np.intp)
    centered = probabilities[is_labeled] - probabilities[is_labeled].mean(axis=0)
    best_assignment = linear_sum_assignment(sum_by_index(label, centered, len(classes)), maximize=True)[1]
    row_indices = np.arange(len(label))
    improvement = centered[row_indices, best_assignment[label]] - centered[row_indices, label]
    if improvement.sum() > _MISMATCH_Z_SCORE * np.sqrt((improvement**2).sum()):
        inferred_order = [classes[index] for index in np.argsort(best_assignment)]
        raise InputError(
            t"The columns of probabilities are read as {format_values(classes)}, but the outcomes match "
            t"{format_values(inferred_order)}. List them in order with {Parameter('classes')}."
        )


def _encode_outcomes(outcomes: Factor, classes: tuple[ClassName, ...]) -> FloatArray:
    """Return each row's class index, or NaN if its outcome is missing."""
    values = normalize_missing_outcomes(outcomes, list(classes))
    class_indices = match_declared_values(outcomes.with_values(values), classes)
    if unexpected_values := [values[index] for index in np.flatnonzero(class_indices == UNDECLARED_CODE)]:
        raise InputError(
            t"The outcomes contain {format_values(unexpected_values)}, but the classes are "
            t"{format_values(classes)}. List each column's class in order with {Parameter('classes')}."
        )
    encoded = np.where(class_indices == NULL_CODE, np.nan, class_indices)
    return np.asarray(encoded[outcomes.codes])


METHOD = MethodSpec(fit_offsets, COMMON_OPTIONS | {"classes", "indicators"}, accepts_multiple_columns=True)
