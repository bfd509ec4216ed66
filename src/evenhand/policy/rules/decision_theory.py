"""The decision rules of Kamiran, Karim and Zhang (2012), on arrays."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from evenhand.dataset.arrays import BoolArray, FloatArray, UserArray
from evenhand.dataset.columns import factorize_column, to_float_array, to_named_columns, validate_alignment
from evenhand.dataset.encoded_rows import compute_weighted_sum
from evenhand.dataset.scalars import to_scalar
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter

_FLOAT64_EPSILON = float(np.finfo(float).eps)
PROBABILITY_TOLERANCE = 1e-9  # the rounding error allowed outside [0, 1]
FLOAT32_ROUNDING_ERROR = 2.0**-25  # the maximum for a probability, or for a mean of several


def reject_option(
    scores: UserArray, deprived: UserArray, theta: float, *, weights: UserArray = None
) -> NDArray[np.int64]:
    """Decide by the reject option: in the critical region the deprived get 1 and the others 0.

    Parameters
    ----------
    scores : array of shape (n,) or (n, K)
        Probabilities of the favorable class, from one classifier or from K.
    deprived : boolean array of shape (n,)
        Whether each row is in the deprived group.
    theta : float
        From 0.5 to 1. The critical region is where `max(p, 1 - p) <= theta`.
    weights : array of shape (K,), optional
        Each classifier's weight in the mean `p`, such as its accuracy. The default is equal weights.

    Returns
    -------
    ndarray of int
        The decisions. Outside the critical region, 1 is given if p > 0.5.

    See Also
    --------
    fit_policy : With `method="reject_option"`, chooses theta and certifies the result.

    Examples
    --------
    >>> reject_option([0.3, 0.7, 0.9], [True, False, False], theta=0.7)
    array([1, 0, 1])
    """
    probability, (low, high) = _compute_probability_and_bounds(scores, theta, weights)
    mask = to_deprived_mask(deprived, scores if hasattr(scores, "iloc") else probability)
    return (probability >= np.where(mask, low, high)).astype(np.int64)


def critical_region(scores: UserArray, theta: float, *, weights: UserArray = None) -> BoolArray:
    """Find the rows that are uncertain enough to reject, or to send for review.

    Parameters
    ----------
    scores : array of shape (n,) or (n, K)
        Probabilities of the favorable class, from one classifier or from K.
    theta : float
        From 0.5 to 1. The critical region is where `max(p, 1 - p) <= theta`.
    weights : array of shape (K,), optional
        Each classifier's weight in the mean `p`, such as its accuracy. The default is equal weights.

    Returns
    -------
    ndarray of bool
        Whether each row is in the critical region.

    See Also
    --------
    reject_option : Decides those rows by group.

    Examples
    --------
    >>> critical_region([0.3, 0.7, 0.9], theta=0.7).tolist()
    [True, True, False]
    """
    probability, (low, high) = _compute_probability_and_bounds(scores, theta, weights)
    return (probability >= low) & (probability < high)


def loss_matrices(theta: float) -> dict[str, FloatArray]:
    """Return the loss matrices under which the reject option is optimal (Table II of the paper).

    Parameters
    ----------
    theta : float
        From 0.5 to 1. The critical region is where `max(p, 1 - p) <= theta`.

    Returns
    -------
    dict of ndarray
        A matrix for "deprived" and one for "favoured", each indexed by [true class, decision].

    See Also
    --------
    reject_option : The rule that these losses lead to.

    Examples
    --------
    >>> loss_matrices(0.75)["deprived"].tolist()
    [[0.0, 1.0], [3.0, 0.0]]
    """
    theta = validate_theta(theta)
    odds = theta / (1 - theta) if theta < 1 else math.inf
    return {"deprived": np.array([[0, 1], [odds, 0]]), "favoured": np.array([[0, odds], [1, 0]])}


def ensemble_vote(votes: UserArray, deprived: UserArray) -> NDArray[np.int64]:
    """Decide by the Discrimination-Aware Ensemble.

    Parameters
    ----------
    votes : array of shape (n, K)
        Each of the K members' votes, as 0 or 1.
    deprived : boolean array of shape (n,)
        Whether each row is in the deprived group.

    Returns
    -------
    ndarray of int
        The members' label where they agree; otherwise 1 for the deprived and 0 for the others.

    See Also
    --------
    disagreement : The share of the rows that are decided by group.

    Examples
    --------
    >>> ensemble_vote([[1, 0], [1, 0], [1, 1]], [True, False, False])
    array([1, 0, 1])
    """
    positive_votes, member_count = _count_positive_votes(votes)
    mask = to_deprived_mask(deprived, votes if hasattr(votes, "iloc") else positive_votes)
    return np.where(mask, positive_votes > 0, positive_votes == member_count).astype(np.int64)


def disagreement(votes: UserArray) -> float:
    """Measure how often an ensemble's members disagree.

    Parameters
    ----------
    votes : array of shape (n, K)
        Each of the K members' votes, as 0 or 1.

    Returns
    -------
    float
        The share of the rows on which the votes are not all the same.

    See Also
    --------
    ensemble_vote : Decides those rows by group.

    Examples
    --------
    >>> disagreement([[1, 0], [1, 1]])
    0.5
    """
    positive_votes, member_count = _count_positive_votes(votes)
    if not len(positive_votes):
        raise InputError(t"{Parameter('votes')} has no rows, so the disagreement is undefined.")
    return float(np.mean((positive_votes > 0) & (positive_votes < member_count)))


def compute_critical_bounds(theta: float, *, single_precision: bool) -> tuple[float, float]:
    """Return (low, high) such that the critical region is `low <= p < high`, allowing for rounding."""
    tolerance = _FLOAT64_EPSILON + FLOAT32_ROUNDING_ERROR * single_precision
    endpoints = [1 - theta - tolerance, theta + tolerance]
    if single_precision:
        float32_endpoints = np.array([1 - theta, theta], dtype=np.float32)
        endpoints += [float(endpoint) for endpoint in float32_endpoints] + [
            float(str(endpoint)) for endpoint in float32_endpoints
        ]
    return min(endpoints), math.nextafter(max(endpoints), math.inf)


def validate_theta(theta: object) -> float:
    """Return `theta` as a float, or raise an error unless it is from 0.5 to 1."""
    value = to_scalar(theta)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0.5 <= value <= 1:
        raise InputError(t"{Parameter('theta')} must be a number from 0.5 to 1; got {theta!r}.")
    return float(value)


def normalize_classifier_weights(weights: UserArray, classifier_count: int) -> tuple[float, ...]:
    """Scale `weights` to sum to 1. None gives equal weights."""
    raw_weights = (
        np.ones(classifier_count) if weights is None else to_float_array(weights, "weights").astype(float)
    )
    if len(raw_weights) != classifier_count or not (
        np.isfinite(raw_weights).all() and (raw_weights >= 0).all() and raw_weights.any()
    ):
        raise InputError(
            t"{Parameter('weights')} must have one non-negative number for each of the {classifier_count} "
            t"classifiers, not all 0; got {format_values(raw_weights.tolist())}."
        )
    return tuple((raw_weights / raw_weights.sum()).tolist())


def check_probabilities(min_score: float, max_score: float, method_name: str) -> None:
    """Raise an error that names `method_name` unless the scores are from 0 to 1."""
    if not (min_score >= -PROBABILITY_TOLERANCE and max_score <= 1 + PROBABILITY_TOLERANCE):
        problem = (
            "some are missing" if math.isnan(min_score) else f"these run from {min_score:g} to {max_score:g}"
        )
        raise InputError(
            t"{method_name} needs scores that are probabilities, from 0 to 1, but {problem}. Use the "
            t"model's predicted probabilities.",
            parameter="scores",
        )


def validate_not_complementary(score_columns: Sequence[NDArray[np.floating]]) -> None:
    """Reject two columns that sum to 1: they are one classifier's, and their mean is always 0.5."""
    if (
        len(score_columns) == 2
        and len(score_columns[0]) > 1
        and np.allclose(score_columns[0] + score_columns[1], 1, rtol=0, atol=1e-6)
    ):
        raise InputError(
            "The two columns of scores add up to 1, so they are both classes of one classifier. Pass only "
            "the positive class's column.",
            parameter="scores",
        )


def check_votes(votes: NDArray[np.floating]) -> None:
    """Raise an error unless every vote is 0 or 1."""
    if (invalid_votes := votes[(votes != 0) & (votes != 1)]).size:
        raise InputError(
            t"Votes must be 0 or 1; got {format_values(np.unique(invalid_votes).tolist(), 3)}.",
            parameter="scores",
        )


def to_deprived_mask(deprived: UserArray, rows: UserArray = None) -> BoolArray:
    """Convert `deprived` to a boolean array, and check that it is aligned with `rows`."""
    factor = factorize_column(deprived, "deprived")
    validate_alignment({"scores": rows, "deprived": deprived})
    if invalid_values := [value for value in factor.values if value not in (0, 1)]:
        raise InputError(
            t"{Parameter('deprived')} must be true or false in every row; got "
            t"{format_values(invalid_values, 3)}."
        )
    mask: BoolArray = np.array(factor.values, dtype=bool)[factor.codes]
    return mask


def _read_classifier_columns(data: UserArray, argument: str) -> list[NDArray[np.floating]]:
    """Return one float array for each classifier in `data`."""
    columns = to_named_columns(data, argument)
    if not columns:
        raise InputError(t"{Parameter(argument)} has no columns. Provide one for each classifier.")
    arrays = [to_float_array(column, argument) for column in columns.values()]
    validate_alignment(columns)
    return arrays


def _compute_probability_and_bounds(
    scores: UserArray, theta: float, weights: UserArray
) -> tuple[FloatArray, tuple[float, float]]:
    score_columns = _read_classifier_columns(scores, "scores")
    for column in score_columns:
        low, high = float(column.min(initial=0.5)), float(column.max(initial=0.5))
        check_probabilities(low, high, "The reject option")
    validate_not_complementary(score_columns)
    normalized_weights = normalize_classifier_weights(weights, len(score_columns))
    probability = compute_weighted_sum(
        [column.astype(float, copy=False) for column in score_columns], normalized_weights
    )
    return probability, compute_critical_bounds(
        validate_theta(theta), single_precision=any(column.itemsize == 4 for column in score_columns)
    )


def _count_positive_votes(votes: UserArray) -> tuple[FloatArray, int]:
    members = _read_classifier_columns(votes, "votes")
    if len(members) < 2:
        raise InputError(
            t"{Parameter('votes')} must have a column for each of at least 2 members; got {len(members)}."
        )
    for member in members:
        check_votes(member)
    return np.sum(members, axis=0, dtype=float), len(members)
