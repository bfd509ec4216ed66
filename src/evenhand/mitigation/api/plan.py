"""`plan`: the required sample size or epsilon, before data collection."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from evenhand.dataset.arrays import FloatArray, UserArray
from evenhand.dataset.columns import to_float_array
from evenhand.errors import InfeasibleError, InputError, format_values
from evenhand.messages import Parameter
from evenhand.mitigation.reporting.plan import Plan
from evenhand.mitigation.sample_size_planning import (
    MAX_PLANNED_ROWS,
    PlanningGoal,
    build_candidate_mechanisms,
    find_min_sufficient,
)
from evenhand.privacy.mechanisms.mechanism import Mechanism, RandomizedResponse
from evenhand.stats.validation import validate_number

_MAX_GROUPS = 200
_EPSILON_RANGE = 0.01, 20.0


def plan(
    *,
    precision: float | None = None,
    max_gap: float | None = None,
    shares: Sequence[float] | Mapping[Any, Any] | None = None,
    selection_rate: float | Sequence[float] = 0.5,
    epsilon: float | None = None,
    mechanism: Mechanism | None = None,
    rows: int | None = None,
    blind: bool = False,
    confidence: float = 0.95,
) -> Plan:
    """Compute the rows needed to measure a gap or certify a limit, or the smallest epsilon for `rows`.

    Parameters
    ----------
    precision : float
        The margin of error with which to measure the gap. Specify this or `max_gap`.
    max_gap : float
        The limit that `fit_policy` is to certify in about nine fits out of ten.
    shares : list or dict of float, optional
        Each group's population proportion. The default is two equal groups. For the intersections of
        independent attributes, specify each one's: `{"sex": [...], "race": [...]}`.
    selection_rate : float, or one for each group
        The fraction selected. The default, 0.5, needs the most rows. For a true positive rate, give that
        rate and read the answer as a number of positives.
    epsilon : float, optional
        The groups will be collected by randomized response at this epsilon. The plan's `designs` compare
        that with the other mechanisms at the same epsilon.
    mechanism : Mechanism, optional
        The mechanism, instead of `epsilon`. `shares` then follow its values' order, or are a dict.
    rows : int, optional
        The available rows. The answer is then the smallest epsilon of randomized response.
    blind : bool
        Whether the policy is a scorecard, which is certified on a holdout. Randomized groups imply it.
    confidence : float, default=0.95
        The level of the interval or of the certificate.

    Returns
    -------
    Plan
        The `rows` and the `epsilon` that go together.

    See Also
    --------
    fit_policy : Fit and certify a policy once the rows are there.

    Examples
    --------
    >>> plan(precision=0.02).rows
    9597
    """
    target = precision if max_gap is None else max_gap
    if target is None or (precision is not None and max_gap is not None):
        raise InputError(
            t"Specify either {Parameter('precision')} to measure a gap, or {Parameter('max_gap')} to certify "
            t"a limit."
        )
    if sum(argument is not None for argument in (epsilon, mechanism, rows)) > 1:
        raise InputError(
            t"Specify at most one of {Parameter('epsilon')}, {Parameter('mechanism')} and "
            t"{Parameter('rows')}."
        )
    validate_number(
        "precision" if max_gap is None else "max_gap", target, 1e-9, 1, "above 0 and at most 1, such as 0.05"
    )
    validate_number("confidence", confidence, 0.5, 1 - 1e-9, "from 0.5 to under 1, such as 0.95")
    if mechanism is not None and not isinstance(mechanism, Mechanism):
        raise InputError(
            t"{Parameter('mechanism')} must be one attribute's mechanism, such as scheme['sex']."
        )
    proportions, shape = _compute_cell_proportions(shares, mechanism)
    rates = to_float_array(np.atleast_1d(selection_rate), "selection_rate").astype(float)
    if len(rates) not in (1, len(proportions)) or not ((rates > 0) & (rates < 1)).all():
        raise InputError(
            t"{Parameter('selection_rate')} must be between 0 and 1, as one number or one for each group; "
            t"got {selection_rate!r}."
        )
    # A repaired policy selects all groups at about the same rate.
    rates = (
        np.broadcast_to(rates, proportions.shape)
        if max_gap is None
        else np.full(len(proportions), (rates * proportions).sum())
    )
    goal = PlanningGoal(proportions, rates, target, max_gap is not None, blind, confidence)

    rows_by_design = {}
    if epsilon is not None:
        required_by_design = {
            name: find_min_sufficient(
                goal.make_sample_size_predicate(candidate_mechanism), 1, MAX_PLANNED_ROWS
            )
            for name, candidate_mechanism in build_candidate_mechanisms(epsilon, shape).items()
        }
        rows_by_design = {
            name: math.ceil(required_rows)
            for name, required_rows in required_by_design.items()
            if required_rows
        }
    if rows is None:
        mechanism = mechanism if epsilon is None else RandomizedResponse(range(len(proportions)), epsilon)
        if (
            required_rows := find_min_sufficient(
                goal.make_sample_size_predicate(mechanism), 1, MAX_PLANNED_ROWS
            )
        ) is None:
            raise InfeasibleError(
                t"The goal needs over a trillion rows. Raise {Parameter('epsilon')} or the target, or merge "
                t"small groups."
            )
        rows = math.ceil(required_rows)
        epsilon = mechanism.epsilon if mechanism and math.isfinite(mechanism.epsilon) else None
    else:
        epsilon = _find_min_epsilon(goal, rows)
    is_randomized = mechanism is not None or epsilon is not None
    return Plan(
        int(rows),
        epsilon,
        is_randomized,
        precision,
        max_gap,
        confidence,
        proportions.tolist(),
        rates.tolist(),
        rows_by_design,
    )


def _compute_cell_proportions(shares: UserArray, mechanism: Mechanism | None) -> tuple[FloatArray, list[int]]:
    """Return the proportion of each group or intersection, and each attribute's number of groups."""
    if not isinstance(shares, Mapping) or not any(
        np.ndim(attribute_shares) or isinstance(attribute_shares, Mapping)
        for attribute_shares in shares.values()
    ):
        proportions = _parse_proportions(shares, mechanism)
        return proportions, [len(proportions)]
    attribute_mechanisms = mechanism.parts if mechanism else {}
    if mechanism and shares.keys() != attribute_mechanisms.keys():
        raise InputError(
            t"By attribute, {Parameter('shares')} must name the mechanism's columns "
            t"({format_values(attribute_mechanisms) or 'it has one'}). Otherwise specify one list."
        )
    by_attribute = [
        _parse_proportions(shares[name], attribute_mechanisms.get(name))
        for name in attribute_mechanisms or shares
    ]
    shape = [len(attribute_shares) for attribute_shares in by_attribute]
    if math.prod(shape) > _MAX_GROUPS:
        raise InputError(
            t"{Parameter('shares')} has {math.prod(shape):,} intersections, and the maximum is "
            t"{_MAX_GROUPS}. Merge small groups."
        )
    return reduce(np.multiply.outer, by_attribute).ravel(), shape


def _parse_proportions(shares: UserArray, mechanism: Mechanism | None) -> FloatArray:
    if hasattr(shares, "keys"):
        shares = [shares.get(value) for value in (mechanism.values if mechanism else shares.keys())]
    group_count = len(mechanism.values) if mechanism else 2
    proportions = (
        np.full(group_count, 1 / group_count)
        if shares is None
        else to_float_array(shares, "shares").astype(float)
    )
    if (
        not 2 <= len(proportions) <= _MAX_GROUPS
        or (mechanism and len(proportions) != group_count)
        or not (proportions > 0).all()
    ):
        expected = (
            f"each of the mechanism's {group_count} values"
            if mechanism
            else f"each of 2 to {_MAX_GROUPS} groups"
        )
        raise InputError(t"{Parameter('shares')} must have a positive number for {expected}.")
    if not abs(proportions.sum() - 1) <= 0.02:
        raise InputError(
            t"{Parameter('shares')} must sum to 1; got {proportions.sum():g}. Include every group."
        )
    return np.asarray(proportions / proportions.sum())


def _find_min_epsilon(goal: PlanningGoal, row_count: int) -> float:
    validate_number("rows", row_count, 1, MAX_PLANNED_ROWS, "a number of rows, 1 or more")

    def make_predicate(epsilon: float) -> Callable[[float], bool]:
        return goal.make_sample_size_predicate(
            RandomizedResponse(range(len(goal.group_proportions)), epsilon)
        )

    if (
        epsilon := find_min_sufficient(lambda epsilon: make_predicate(epsilon)(row_count), *_EPSILON_RANGE)
    ) is None:
        required_rows = math.ceil(
            find_min_sufficient(make_predicate(_EPSILON_RANGE[1]), 1, MAX_PLANNED_ROWS) or MAX_PLANNED_ROWS
        )
        raise InfeasibleError(
            t"{row_count:,} rows are too few at any epsilon; about {required_rows:,} are needed even without "
            t"privacy. Increase {Parameter('rows')}, or loosen the target."
        )
    return math.ceil(epsilon * 100) / 100
