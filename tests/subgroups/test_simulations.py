"""The scan's error rate and power. experiments/subgroups.py measures them more precisely."""

import numpy as np
import polars as pl
import pytest
from scipy.stats import binom

import evenhand as eh
from experiments.subgroups import (
    MIN_JACCARD_INDEX,
    NULL_SETTINGS,
    compute_best_jaccard,
    load_acs,
    scan_detectable_effect,
    scan_null_sample,
    scan_planted_errors,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", NULL_SETTINGS)
def test_null_samples_seldom_have_a_finding(name):
    rng, sample_count = np.random.default_rng(0), 40
    finding_count = sum(
        bool(scan_null_sample(rng, **NULL_SETTINGS[name]).subgroups) for _ in range(sample_count)
    )
    assert finding_count <= binom.ppf(0.999, sample_count, 0.025)


@pytest.mark.usefixtures("data_dir")
@pytest.mark.parametrize(("has_real_errors", "power"), [(False, 0.85), (True, 0.8)])
def test_ten_points_more_errors_in_three_percent_are_found(has_real_errors, power):
    rng, acs, sample_count = np.random.default_rng(0), load_acs(), 20
    scans = (scan_planted_errors(rng, acs, has_real_errors=has_real_errors) for _ in range(sample_count))
    assert sum(compute_best_jaccard(*item) >= MIN_JACCARD_INDEX for item in scans) >= power * sample_count


@pytest.mark.parametrize("has_groups", [False, True])
def test_the_stated_detectable_effect_is_found(has_groups):
    rng, sample_count = np.random.default_rng(0), 25
    scans = (scan_detectable_effect(rng, 6_000, 2, has_groups=has_groups)[:3] for _ in range(sample_count))
    found_count = sum(compute_best_jaccard(*item) >= MIN_JACCARD_INDEX for item in scans)
    assert found_count >= binom.ppf(0.05, sample_count, 0.8)


def test_refusals_among_women_professionals_over_45_are_named(data_dir):
    frame = pl.read_csv(data_dir / "adult/adult_scored.csv.gz")
    is_planted = (frame["occupation"] == "Prof-specialty") & (frame["age"] > 45)
    decisions = (frame["score"] >= 0.5) & ~(is_planted & (frame["sex"] == "Female"))
    features = frame.select("age", "workclass", "education", "occupation", "hours_per_week", "race")
    first = eh.scan_subgroups(decisions, features=features, sensitive_features=frame["sex"]).subgroups[0]
    mask = first.get_mask(frame)
    assert first.group == "Female"
    assert (mask & is_planted.to_numpy()).sum() > 0.8 * (mask | is_planted.to_numpy()).sum()
