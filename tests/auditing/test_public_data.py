"""Published results on public data sets."""

import pytest

from tests.auditing.helpers import get_values, run_audit_command


def get_attribute_values(result, attribute, measure):
    return get_values(result["attributes"][attribute], measure)


def test_compas_error_rates_match_propublica(cli, data_dir):
    flags = ["--group", "race", "--score", "decile_score", "--threshold", 5, "--label", "two_year_recid"]
    result = run_audit_command(cli, data_dir / "compas" / "compas.csv", *flags, "--adverse")
    published = {"false_positive_rate": (44.85, 23.45), "false_negative_rate": (27.99, 47.72)}
    for measure, expected in published.items():
        rates = get_attribute_values(result, "race", measure)
        assert tuple(round(100 * rates[race], 2) for race in ("African-American", "Caucasian")) == expected


def test_ricci_impact_ratios_match_the_published_ones(cli, data_dir):
    result = run_audit_command(
        cli, data_dir / "ricci" / "ricci.csv", "--group", "Race", "--score", "Combine", "--threshold", 70
    )
    assert get_attribute_values(result, "Race", "impact_ratio") == pytest.approx(
        {"B": 0.553, "H": 0.433, "W": 1}, abs=5e-4
    )


def test_the_berkeley_gap_reverses_within_departments(cli, data_dir):
    command = [data_dir / "berkeley" / "UCBAdmissions.csv", "--group", "Gender", "--decision", "Admit"]
    command += ["--positive", "Admitted", "--count", "Freq", "--control", "Dept"]
    result = run_audit_command(cli, *command)
    assert get_attribute_values(result, "Gender", "selection_rate") == {
        "Female": 557 / 1835,
        "Male": 1198 / 2691,
    }
    within = result["attributes"]["Gender"]["within_strata"]["groups"]
    assert [within[sex]["selection_rate"]["value"] for sex in ("Male", "Female")] == pytest.approx(
        [0.387, 0.430], abs=5e-4
    )


def test_hmda_counts_unknown_groups_and_treats_a_high_price_as_adverse(cli, data_dir):
    result = run_audit_command(
        cli, data_dir / "hmda" / "hmda.csv.gz", "--group", "black", "--decision", "high_priced", "--adverse"
    )
    black = result["attributes"]["black"]
    others, group = black["groups"].values()
    assert group["favourable_rate"]["value"] == 8501 / 10852
    assert group["impact_ratio"]["value"] == pytest.approx(8501 / 10852 / others["favourable_rate"]["value"])
    assert black["unknown"] == 160_338 - others["n"] - 10_852 > 0


def test_the_bank_file_needs_no_flags(cli, data_dir):
    result = run_audit_command(cli, data_dir / "bank" / "bank.csv", "--group", "marital", "--decision", "y")
    assert result["selection_rate"]["value"] == 521 / 4521
    assert list(result["attributes"]["marital"]["groups"]) == ["divorced", "married", "single"]
