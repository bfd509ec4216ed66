"""Compute the sample size that each randomization mechanism requires, for docs/simulations.md.

Usage: python -m experiments.subsets
"""

import math
from itertools import combinations

import numpy as np

from evenhand.privacy import RandomizedResponse, SubsetResponse


def compute_variance_inflation(table):
    """Return the sample size for one group's rate, relative to true groups, if the groups are equal in size.

    It is the mean square of a group's minimum-variance unbiased weight, divided by that of its indicator.
    """
    information = (table / table.mean(axis=0)) @ table.T
    return np.linalg.inv(information).trace()


def make_subset_selection_table(count, epsilon):
    """Return the transition matrix of subset selection (Ye and Barg 2018), at its optimal subset size."""
    optimal_size = count / (math.exp(epsilon) + 1)
    tables = []
    for size in {max(1, math.floor(optimal_size)), math.ceil(optimal_size)}:
        members = np.array([np.isin(range(count), subset) for subset in combinations(range(count), size)]).T
        odds = np.where(members, math.exp(epsilon), 1)
        tables.append(odds / odds.sum(axis=1, keepdims=True))
    return min(tables, key=compute_variance_inflation)


def main():
    print(
        "| Values | Epsilon | Sex and race separate | Randomized response | `SubsetResponse` | All subsets |"
    )
    print("|--:|--:|--:|--:|--:|--:|")
    for count, epsilon in ((9, 1), (18, 1), (9, 2), (18, 2)):
        tables = [
            mechanism_type(range(count), epsilon).table
            for mechanism_type in (RandomizedResponse, SubsetResponse)
        ]
        cells = [
            f"{compute_variance_inflation(table):,.1f}"
            for table in (*tables, make_subset_selection_table(count, epsilon))
        ]
        independent_table = np.kron(
            *(RandomizedResponse(range(value_count), epsilon / 2).table for value_count in (2, 9))
        )
        cells.insert(0, f"{compute_variance_inflation(independent_table):,.0f}" if count == 18 else "")
        print(f"| {count} | {epsilon} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
