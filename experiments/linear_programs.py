"""The repairs of classes and scores as linear programs with a fractional assignment of each row.

They share no code with evenhand, and are the reference optimum for its tests and benchmarks.
"""

import numpy as np
from scipy import sparse
from scipy.optimize import linprog


def minimize_assignment_cost(cost, events, attributes, limit):
    """Return the minimum mean cost of a fractional assignment of rows to options.

    `cost` is rows x options, and `events` is events x options. For each of `attributes`, every group's rate
    of each event must be within `limit / 2` of a midpoint, which is also a variable.
    """
    (row_count, option_count), event_count = cost.shape, len(events)
    blocks = []
    for index, attribute in enumerate(attributes):
        midpoints = -sparse.eye(event_count, event_count * len(attributes), index * event_count)
        for group in np.unique(attribute):
            membership = sparse.csr_array((attribute == group)[None], dtype=float)
            blocks.append(sparse.hstack([sparse.kron(membership / membership.sum(), events), midpoints]))
    rate_constraints, midpoint_count = sparse.vstack(blocks), event_count * len(attributes)
    sum_constraints = sparse.hstack(
        [
            sparse.kron(sparse.eye(row_count), np.ones((1, option_count))),
            sparse.csr_array((row_count, midpoint_count)),
        ]
    )
    result = linprog(
        np.append(cost.ravel(), np.zeros(midpoint_count)),
        A_ub=sparse.vstack([rate_constraints, -rate_constraints]),
        b_ub=np.full(2 * rate_constraints.shape[0], limit / 2),
        A_eq=sum_constraints,
        b_eq=np.ones(row_count),
    )
    assert result.success, result.message
    return result.fun / row_count


def maximize_expected_accuracy(probabilities, attributes, limit):
    return -minimize_assignment_cost(-probabilities, np.eye(probabilities.shape[1]), attributes, limit)


def minimize_squared_displacement(scores, attributes, limit, grid):
    """Return the minimum mean squared change of `scores`, with the new scores restricted to `grid`."""
    exceedance_events = np.triu(np.ones((len(grid), len(grid))))[1:]
    return minimize_assignment_cost((scores[:, None] - grid) ** 2, exceedance_events, attributes, limit)
