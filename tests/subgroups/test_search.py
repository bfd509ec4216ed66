"""The search and the split, on binned arrays."""

from itertools import combinations, product

import numpy as np
import pytest

from evenhand.aggregation.cell_statistics import CellStatistics
from evenhand.subgroups.candidates import RateObjective
from evenhand.subgroups.sample import SEARCH_FRACTION, BinnedSample
from evenhand.subgroups.search import BeamSearch, BinLayout, compute_mask


def make_sample(codes, counts=None):
    zeros = np.zeros(codes.shape[1], dtype=np.intp)
    sums = CellStatistics.from_counts(np.ones(len(zeros)) if counts is None else counts)
    return BinnedSample(codes.astype(np.uint16), zeros, zeros, zeros, sums)


@pytest.mark.parametrize("seed", range(5))
def test_the_search_matches_brute_force(seed):
    rng = np.random.default_rng(seed)
    sample = make_sample(rng.integers(0, 4, (4, 3_000)))
    is_planted = (sample.codes[1] >= 2) & (sample.codes[3] == seed % 4)
    objective = RateObjective(sample, rng.random(3_000) < 0.2 + 0.3 * is_planted, 10)
    ranges = [(low, high) for low, high in combinations(range(5), 2) if high - low < 4]
    masks = [[(codes >= low) & (codes < high) for low, high in ranges] for codes in sample.codes]
    pairs = np.array([a & b for first, second in combinations(masks, 2) for a, b in product(first, second)])
    expected_mask = pairs[objective.compute_scores(objective.terms @ pairs.T).argmax()]

    best = BeamSearch(sample.codes, [BinLayout(4, 0)] * 4).find_best(objective, 2)

    assert (compute_mask(sample.codes, best.conditions) == expected_mask).all()


def test_a_person_is_in_only_one_sample():
    persons = np.random.default_rng(0).integers(0, 500, 2_000)
    first, second = make_sample(persons[None]).split_by_person(persons)
    assert not set(first.codes[0]) & set(second.codes[0])
    assert first.sums.count.sum() + second.sums.count.sum() == 2_000


def test_the_people_of_one_row_are_split():
    first, second = make_sample(np.array([[0, 1]]), np.array([9_000.0, 3_000.0])).split_by_person(None)
    assert sorted(first.sums.count + second.sums.count) == [3_000, 9_000]
    assert first.sums.count / (first.sums.count + second.sums.count) == pytest.approx(
        SEARCH_FRACTION, abs=0.03
    )
