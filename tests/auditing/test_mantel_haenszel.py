"""Stratified tests, odds ratios and shortfalls."""

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from tests.auditing.helpers import run_audit_command

BERKELEY = ["--decision", "Admit", "--positive", "Admitted", "--group", "Gender", "--count", "Freq"]


def get_stratified_groups(report):
    return report.to_dict()["attributes"]["g"]["within_strata"]["groups"]


def test_berkeley_matches_the_mantel_haenszel_test_in_r(cli, data_dir):
    command = [data_dir / "berkeley" / "UCBAdmissions.csv", *BERKELEY, "--control", "Dept"]
    gender = run_audit_command(cli, *command)["attributes"]["Gender"]
    women, men = gender["within_strata"]["groups"].values()
    assert men["mantel_haenszel"] == pytest.approx(1.4269, abs=5e-5)
    assert men["mantel_haenszel_p_value"] == pytest.approx(0.2323, abs=5e-5)
    assert men["common_odds_ratio"]["value"] == pytest.approx(0.9046968, abs=5e-8)
    assert women["shortfall"]["value"] == pytest.approx(-15.4, abs=0.05)
    assert women["shortfall"]["low"] < 0 < women["shortfall"]["high"]
    assert gender["groups"]["Female"]["shortfall"]["value"] == pytest.approx(154.5, abs=0.05)


def test_one_stratum_gives_the_crude_odds_ratio_and_woolfs_interval():
    table = {"sensitive_features": {"g": list("aabb")}, "control_features": ["s"] * 4}
    odds = get_stratified_groups(eh.audit([1, 0, 1, 0], counts=[10, 30, 25, 35], **table))["a"][
        "common_odds_ratio"
    ]
    value, error_factor = 10 * 35 / (30 * 25), np.exp(1.959964 * np.sqrt(1 / 10 + 1 / 30 + 1 / 25 + 1 / 35))
    assert list(odds.values()) == pytest.approx([value, value / error_factor, value * error_factor])
    adverse = eh.audit([0, 1, 0, 1], counts=[10, 30, 25, 35], adverse=True, **table)
    assert get_stratified_groups(adverse)["a"]["common_odds_ratio"] == pytest.approx(odds)


def make_confounded_rows(rng, size):
    stratum = rng.integers(0, 6, size)
    group = np.where(rng.random(size) < 0.15 + 0.14 * stratum, "a", "b")
    people = {"d": rng.random(size) < 0.1 + 0.13 * stratum, "g": group, "s": stratum}
    return pl.DataFrame(people | {"w": rng.lognormal(0, 0.7, size)}).with_row_index("id")


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"sample_weight": "w"}])
def test_the_type_one_error_rate_is_nominal_under_confounding(options):
    rng, rejected, missed = np.random.default_rng(0), 0, 0
    for _ in range(100):
        columns = {"sensitive_features": "g", "control_features": "s", "data": make_confounded_rows(rng, 600)}
        result = get_stratified_groups(eh.audit("d", reference="b", **columns, **options))["a"]
        rejected += result["mantel_haenszel_p_value"] < 0.05
        missed += not result["shortfall"]["low"] < 0 < result["shortfall"]["high"]
    assert max(rejected, missed) <= 11  # exceeded with probability under 0.005 at a true rate of 5%


def test_repeating_people_adds_no_evidence():
    people = make_confounded_rows(np.random.default_rng(0), 2000)
    columns = {"sensitive_features": "g", "control_features": "s", "reference": "b", "person": "id"}
    once, often = (
        get_stratified_groups(eh.audit("d", data=pl.concat([people] * n), **columns))["a"] for n in (1, 5)
    )
    assert often["mantel_haenszel"] == pytest.approx(once["mantel_haenszel"], rel=0.01)
    assert often["common_odds_ratio"] == pytest.approx(once["common_odds_ratio"])
