from itertools import product

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from evenhand.report.quantities import SUPPRESSED
from evenhand.report.suppression import TOTAL, Suppression


def make_key(**conditions):
    return frozenset(conditions.items())


def build_sizes(table):
    sizes = {TOTAL: table.sum()}
    sizes |= {make_key(row=index): size for index, size in enumerate(table.sum(axis=1))}
    sizes |= {make_key(column=index): size for index, size in enumerate(table.sum(axis=0))}
    return sizes | {make_key(row=row, column=column): size for (row, column), size in np.ndenumerate(table)}


def test_the_total_is_the_complement_of_a_single_small_group():
    sizes = {TOTAL: 202, make_key(sex="F"): 100, make_key(sex="M"): 101, make_key(sex="X"): 1}
    suppression = Suppression.from_sizes(sizes, 5)
    assert suppression.suppressed == {TOTAL, make_key(sex="X")}
    assert suppression.redact("0.5", make_key(sex="F")) == "0.5"
    assert suppression.redact("0.5", make_key(sex="F"), make_key(sex="X")) is SUPPRESSED
    assert suppression.redact("0.5", make_key(sex="F"), sample_size=4) is SUPPRESSED


def test_enough_people_of_unknown_group_make_a_complement_unnecessary():
    sizes = {TOTAL: 250, make_key(sex="F"): 100, make_key(sex="M"): 101, make_key(sex="X"): 1}
    assert Suppression.from_sizes(sizes, 5).suppressed == {make_key(sex="X")}


def test_zero_min_cell_suppresses_nothing():
    assert not Suppression.from_sizes(build_sizes(np.ones((2, 2))), 0).suppressed


@given(st.lists(st.sampled_from([1, 3, 20, 50, 400]), min_size=6, max_size=6))
def test_no_small_cell_is_a_linear_combination_of_published_sums(cell_sizes):
    sizes = build_sizes(np.reshape(cell_sizes, (2, 3)))
    suppressed = Suppression.from_sizes(sizes, 5).suppressed
    cells = [make_key(row=row, column=column) for row, column in product(range(2), range(3))]
    vectors = {key: [float(key <= cell) for cell in cells] for key in sizes}
    published = [[0.0] * len(cells), *(vector for key, vector in vectors.items() if key not in suppressed)]
    for key in (key for key, size in sizes.items() if size < 5):
        assert np.linalg.matrix_rank([*published, vectors[key]]) > np.linalg.matrix_rank(published)
