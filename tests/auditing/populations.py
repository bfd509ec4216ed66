"""Populations with a known disparity, as tables of row types whose counts are sampled."""

import itertools

import numpy as np
import polars as pl

SAMPLE_SIZE = 20_000
MINORITY_FRACTION = 0.2
MAJORITY_RATE = 0.6
PROBABILITIES = {"race": {"minority": "p_minority", "majority": "p_majority"}}


def make_population(minority_rate, get_missing_rate=lambda *_: 0, get_unknown_rate=lambda *_: 0):
    """Return the row types. The two functions take `is_minority` and `is_selected`."""
    rows = []
    for is_minority, is_selected, is_missing, is_unknown in itertools.product([True, False], repeat=4):
        events = [
            (is_minority, MINORITY_FRACTION),
            (is_selected, minority_rate if is_minority else MAJORITY_RATE),
            (is_missing, get_missing_rate(is_minority, is_selected)),
            (is_unknown, get_unknown_rate(is_minority, is_selected)),
        ]
        rows.append(
            {
                "race": None if is_unknown else "minority" if is_minority else "majority",
                "selected": None if is_missing else int(is_selected),
                "probability": float(np.prod([rate if occurs else 1 - rate for occurs, rate in events])),
            }
        )
    return pl.DataFrame(rows).filter(pl.col("probability") > 0)


def target_rejected_minority(rate, other_rate=0.0):
    return lambda is_minority, is_selected: rate if is_minority and not is_selected else other_rate


def compute_hiding_rate(minority_rate):
    """Return the fraction of the rejected minority whose removal equalizes the selection rates."""
    return 1 - minority_rate * (1 - MAJORITY_RATE) / (MAJORITY_RATE * (1 - minority_rate))


def make_proxy_population(true_gap):
    """Return row types in which a bonus by area cancels a penalty by race in both proxy estimates."""
    area_fractions = np.linspace(0.02, 0.62, 16) ** 1.5 + 0.02
    surname_likelihoods = {
        True: np.array([0.03, 0.07, 0.15, 0.25, 0.5]),
        False: np.array([0.6, 0.25, 0.1, 0.04, 0.01]),
    }
    area, surname, is_minority = np.indices((len(area_fractions), 5, 2)).reshape(3, -1)
    prior = area_fractions[area]
    minority_mass = prior * surname_likelihoods[True][surname]
    majority_mass = (1 - prior) * surname_likelihoods[False][surname]
    posterior = minority_mass / (minority_mass + majority_mass)
    mass = np.where(is_minority, minority_mass, majority_mass) / len(area_fractions)
    mean = mass @ prior
    area_variance, proxy_variance = mass @ (prior - mean) ** 2, mass @ (posterior - mean) ** 2
    penalty = true_gap / (1 - proxy_variance / (mean * (1 - mean)))
    bonus = penalty * proxy_variance / area_variance
    rate = MAJORITY_RATE - penalty * (is_minority - mean) + bonus * (prior - mean)
    assert 0 < rate.min() <= rate.max() < 1
    columns = {"area": area, "is_minority": is_minority, "p_minority": posterior, "p_majority": 1 - posterior}
    return pl.concat(
        pl.DataFrame(columns | {"selected": selected, "probability": mass * (rate if selected else 1 - rate)})
        for selected in (0, 1)
    )


def sample_counts(population, rng, sample_size=SAMPLE_SIZE):
    return population.with_columns(n=rng.multinomial(sample_size, population["probability"].to_numpy()))


def round_expected_counts(population, sample_size=SAMPLE_SIZE):
    return population.with_columns(n=(pl.col("probability") * sample_size).round().cast(int))


def expand_counts(table):
    return table[np.repeat(np.arange(len(table)), table["n"])].drop("n", "probability")


def sample_reapplications(minority_rate, mean_repeats, rng):
    """Return rows with ids, in which the rejected majority is rejected a Poisson number of further times."""
    is_minority = rng.random(SAMPLE_SIZE) < MINORITY_FRACTION
    is_selected = rng.random(SAMPLE_SIZE) < np.where(is_minority, minority_rate, MAJORITY_RATE)
    repeats = 1 + rng.poisson(mean_repeats, SAMPLE_SIZE) * (~is_minority & ~is_selected)
    ids = np.repeat(np.arange(SAMPLE_SIZE), repeats)
    return pl.DataFrame({"id": ids, "race": is_minority[ids], "selected": is_selected[ids].astype(int)})
