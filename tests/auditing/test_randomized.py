"""Audits of true groups from randomized reports."""

import math

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import evenhand as eh
from evenhand.privacy import GaussianNoise, LaplaceNoise, RandomizedResponse, UniformNoise
from experiments.audit_coverage import is_covered
from experiments.audit_randomized import count_decisions, simulate_audits
from tests.assertions import raises_input_error
from tests.auditing.helpers import get_table, get_values, run_audit_command

SEX = RandomizedResponse(["Female", "Male"], epsilon=math.log(3))
TRIAL_COUNT = 150
MIN_COVERAGE = stats.binom.ppf(1e-4, TRIAL_COUNT, 0.95) / TRIAL_COUNT


def get_selection_rates(table):
    return get_values(table, "selection_rate")


@pytest.mark.slow
def test_the_adult_sex_gap_is_unbiased_covered_and_efficient(adult):
    sexes, people = count_decisions(adult, "sex")
    proportions, truth, mean, width = simulate_audits(
        people, RandomizedResponse(sexes, 1), 400, np.random.default_rng(1)
    )
    assert (truth, mean) == pytest.approx((0.176, 0.176), abs=0.003)
    assert min(proportions.values()) >= stats.binom.ppf(1e-4, 400, 0.95) / 400
    assert width <= 1.3


@pytest.mark.slow
@pytest.mark.parametrize("mechanism", [GaussianNoise([0, 1], sigma=1), UniformNoise([0, 1], low=0, high=3)])
def test_coverage_holds_under_additive_noise(adult, mechanism):
    proportions, truth, mean, _ = simulate_audits(
        count_decisions(adult, "sex")[1], mechanism, TRIAL_COUNT, np.random.default_rng(1)
    )
    assert min(proportions.values()) >= MIN_COVERAGE
    assert mean == pytest.approx(truth, abs=0.003)


@pytest.mark.slow
def test_coverage_holds_for_nine_races(acs):
    races, people = count_decisions(acs, "RAC1P")
    assert (
        min(
            simulate_audits(people, RandomizedResponse(races, 2), TRIAL_COUNT, np.random.default_rng(1))[
                0
            ].values()
        )
        >= MIN_COVERAGE
    )


@pytest.mark.slow
def test_coverage_holds_for_intersections_errors_strata_and_weights():
    rng, covered = np.random.default_rng(1), []
    scheme = {"sex": RandomizedResponse([0, 1], 2), "age": RandomizedResponse([0, 1], 2)}
    for _ in range(TRIAL_COUNT):
        sex, age, town, outcome = rng.integers(0, 2, (4, 4000))
        job = rng.random(4000) < 0.3 + 0.4 * sex
        decisions = rng.random(4000) < 0.1 + 0.1 * sex + 0.2 * age + 0.2 * job + 0.2 * outcome
        groups = {"sex": scheme["sex"].randomize(sex, rng=rng), "town": town}
        groups["age"] = scheme["age"].randomize(age, rng=rng)
        result = eh.audit(
            decisions,
            y_true=outcome,
            sensitive_features=groups,
            scheme=scheme,
            sample_weight=rng.uniform(1, 3, 4000),
        ).to_dict()["attributes"]
        within = eh.audit(
            decisions, sensitive_features={"sex": groups["sex"]}, scheme=scheme, control_features=job
        )
        covered.append(
            [
                is_covered(result["sex x town x age"]["groups"]["1 x 0 x 0"]["selection_rate"], 0.44),
                is_covered(result["sex x age"]["gaps"]["selection_rate"], 0.38),
                is_covered(result["sex"]["groups"]["0"]["true_positive_rate"], 0.46),
                is_covered(result["sex"]["groups"]["0"]["discrimination"], 0.18),
                is_covered(get_table(within)["within_strata"]["gaps"]["selection_rate"], 0.1),
            ]
        )
    assert np.mean(covered, axis=0).min() >= MIN_COVERAGE


def test_expected_report_counts_recover_the_true_rates():
    # 8,000 women, of whom 1,600 are selected, and 8,000 men, of whom 4,800 are; 25% are flipped.
    reports = {"sex": ["Female", "Male"] * 2}
    result = get_table(
        eh.audit(
            [1, 1, 0, 0], sensitive_features=reports, counts=[2400, 4000, 5600, 4000], scheme={"sex": SEX}
        )
    )
    assert get_selection_rates(result) == pytest.approx({"Female": 0.2, "Male": 0.6})
    assert result["groups"]["Female"]["n"] == 8000
    assert not {"z", "fisher_p_value", "shortfall", "selected"} & set(result["groups"]["Female"])


def test_the_estimate_is_the_maximum_likelihood_one_not_a_clipped_inverse():
    scheme = {"g": RandomizedResponse(list("abc"), math.log(2))}
    report = eh.audit([1] * 3, sensitive_features={"g": list("abc")}, counts=[170, 119, 51], scheme=scheme)
    assert [group["n"] for group in get_table(report, "g")["groups"].values()] == [260, 80, 0]


def test_too_few_reports_leave_the_limit_undecided():
    report = eh.audit(
        [1, 0, 1, 1] * 3, sensitive_features=["Female", "Male"] * 6, scheme={"sex": SEX}, max_gap=0.9
    )
    assert report.to_dict()["limits"][0]["verdict"] == "undecided"
    assert report.passed is False


def test_a_group_that_was_never_reported_has_no_rate():
    scheme = {"sex": RandomizedResponse(["Female", "Male", "X"], 20)}
    result = get_table(
        eh.audit([1, 0, 1, 1] * 100, sensitive_features=["Female", "Male"] * 200, scheme=scheme)
    )
    assert get_selection_rates(result) == pytest.approx({"Female": 1, "Male": 0.5, "X": None})
    assert result["groups"]["Female"]["selection_rate"]["low"] < 0.99
    assert result["gaps"]["selection_rate"]["high"] > 0.99


def test_null_reports_and_a_nonresponse_value_are_unknown():
    scheme = {"sex": RandomizedResponse(["F", "M", "missing"], math.log(2))}
    reports = {"sex": ["F", "M", "missing", None]}
    result = get_table(
        eh.audit([1] * 4, sensitive_features=reports, counts=[3500, 3500, 3000, 7], scheme=scheme)
    )
    assert ({name: group["n"] for name, group in result["groups"].items()}, result["unknown"]) == (
        {"F": 4000, "M": 4000},
        2007,
    )


def test_continuous_noisy_values_are_rounded_to_the_grid():
    rng = np.random.default_rng(0)
    sex = rng.integers(0, 2, 50_000)
    noisy, decisions = sex + rng.laplace(0, 0.5, len(sex)), rng.random(len(sex)) < 0.2 + 0.3 * sex
    report = eh.audit(
        decisions, sensitive_features={"sex": noisy}, scheme={"sex": LaplaceNoise([0, 1], scale=0.5)}
    )
    assert get_selection_rates(get_table(report)) == pytest.approx({"0": 0.2, "1": 0.5}, abs=0.015)


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ({"sensitive_features": {"sex_randomized": ["Male"]}}, "scheme"),
        ({"sensitive_features": {"Sex Randomized": ["Male"]}}, "scheme"),
        ({"sensitive_features": pd.Series(["Male"], name="Sex_Randomized")}, "scheme"),
        ({"sensitive_features": {"sex": pl.Series("sex_randomized", ["Male"])}}, "scheme"),
        ({"sensitive_features": {"gender": ["Male"]}, "scheme": {"sex": SEX}}, "'sex'"),
        ({"sensitive_features": {"sex": ["M"]}, "scheme": {"sex": SEX}}, "'M'"),
        (
            {"sensitive_features": ["a"], "control_features": {"sex_randomized": ["Male"]}},
            "sex_randomized",
        ),
        (
            {"sensitive_features": ["Male"], "counts": [5000], "scheme": {"sex": SEX}},
            "sex",
        ),
    ],
)
def test_reports_that_do_not_match_a_scheme_are_rejected(arguments, expected_text):
    with raises_input_error(None, expected_text):
        eh.audit([1], **arguments)


@pytest.mark.parametrize("column", ["sex_randomized", "Sex_Randomized", "sex"])
def test_the_command_finds_the_randomized_column(cli, tmp_path, column):
    (tmp_path / "in.csv").write_text(
        f"{column},ok,n\nFemale,1,2400\nmale,1,4000\nFEMALE,0,5600\nMale,0,4000\n"
    )
    (tmp_path / "s.toml").write_text(
        f'[sex]\nmechanism = "randomized_response"\nvalues = ["Female", "Male"]\nepsilon = {math.log(3)}\n'
    )
    command = [tmp_path / "in.csv", "--group", "sex", "--decision", "ok", "--count", "n"]
    result = run_audit_command(cli, *command, "--scheme", tmp_path / "s.toml")["attributes"]["sex"]
    assert get_selection_rates(result) == pytest.approx({"Female": 0.2, "Male": 0.6})
    exit_code, _, stderr = cli("audit", *command)
    assert (exit_code, "--scheme" in stderr) == ((0, False) if column == "sex" else (2, True))


def test_a_randomized_column_is_found_by_the_attribute_name():
    frame = pl.DataFrame(
        {"sex_randomized": ["Female", "Male"] * 2, "ok": [1, 1, 0, 0], "n": [2400, 4000, 5600, 4000]}
    )
    arguments = {"sensitive_features": ["sex"], "counts": "n", "data": frame}
    assert get_selection_rates(get_table(eh.audit("ok", **arguments, scheme={"sex": SEX})))[
        "Male"
    ] == pytest.approx(0.6)
    with raises_input_error("scheme"):
        eh.audit("ok", **arguments)
