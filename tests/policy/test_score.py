"""Invalid scores get no decision, in Python, on the command line and in SQL."""

from dataclasses import replace
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.policy.certificate import Certificate
from evenhand.policy.rules.scorecard import NumericFeature, ScorecardRule
from tests.assertions import raises_input_error
from tests.policy.cases import make_attribute, make_threshold_policy

POLICY_DIRECTORY = Path(__file__).parents[1] / "released" / "0.2.0" / "policies"
OFFSETS, QUANTILES = (eh.Policy.load(POLICY_DIRECTORY / f"{name}.json") for name in ("offsets", "quantiles"))
CREDIT = make_threshold_policy(
    [make_attribute("sex", "F", "M")], {(0,): 680, (1,): 700}, score_range=(300, 850), missing_scores=(0,)
)
# Releases 0.1.0 and 0.2.0 stored no range.
CREDIT_WITHOUT_RANGE = replace(CREDIT, score_range=None, missing_scores=())
# Each case is a policy, the values of its score columns in a valid row, and those in an invalid row.
CASES = {
    "zero probabilities": (OFFSETS, [0.2, 0.3, 0.5], [0.0, 0.0, 0.0]),
    "probabilities over 1": (OFFSETS, [0.33, 0.33, 0.33], [1.0, 1.0, 1.0]),
    "sentinel amount": (QUANTILES, [2_500_000.0], [9_999_999.0]),
    "negative sentinel": (QUANTILES, [0.0], [-1.0]),
    "sentinel score": (CREDIT, [860.0], [9999.0]),
    "isolated sentinel score": (CREDIT, [888.0], [999.0]),
    "sentinel score without a range": (CREDIT_WITHOUT_RANGE, [860.0], [9999.0]),
    "sentinel score of a scorecard without a range": (
        eh.Policy("scorecard", ScorecardRule((), 700.0), Certificate(None)),
        [860.0],
        [9999.0],
    ),
    "declared missing score": (CREDIT, [290.0], [0.0]),
}
parametrize_cases = pytest.mark.parametrize("case", CASES)


def build_case(case):
    policy, *scores = CASES[case]
    rows = pl.DataFrame(scores, schema=policy.members, orient="row").with_columns(sex=pl.lit("F"))
    return eh.Policy.from_dict(policy.to_dict()), rows


@parametrize_cases
def test_predict_and_decide_reject_invalid_score(case):
    policy, rows = build_case(case)
    with raises_input_error("scores", "position 1"):
        policy.predict(rows.drop("sex"), sensitive_features=rows["sex"])
    with raises_input_error("person"):
        policy.decide(rows.row(1, named=True))


@parametrize_cases
def test_command_gives_invalid_score_no_decision(case, cli, tmp_path):
    policy, rows = build_case(case)
    policy.save(tmp_path / "policy.json")
    rows.write_csv(tmp_path / "in.csv")
    assert cli("apply", tmp_path / "policy.json", tmp_path / "in.csv", "-o", tmp_path / "out.csv")[0] == 0
    assert pl.read_csv(tmp_path / "out.csv")["decision"].is_null().to_list() == [False, True]


@parametrize_cases
def test_sql_gives_invalid_score_no_decision(case, database):
    policy, rows = build_case(case)
    expected = policy.apply(rows)["decision"]
    assert expected.is_null().to_list() == [False, True]
    assert database.evaluate_sql(policy.to_sql(database.name), rows) == expected.to_list()


def test_fitted_policy_records_its_score_range(people):
    rows = people.with_columns(score=(300 + 550 * pl.col("score")).round())
    policy = eh.fit_policy("score", "y", sensitive_features="sex", data=rows)
    decisions = policy.apply(pl.DataFrame({"score": [900.0, 9999.0], "sex": "F"}))["decision"]
    assert decisions.to_list() == [1, None]


def test_scorecard_points_are_summed_as_doubles_in_sql(database):
    rule = ScorecardRule(
        (NumericFeature("hours", (), (0.7, 0.0)),),
        0.8,
        score_points=NumericFeature("score", (1,), (0.1, 0.2, 0)),
    )
    policy = eh.Policy("scorecard", rule, Certificate(None))
    rows = pl.DataFrame({"score": [0.0, 2.0], "hours": 40.0})
    assert policy.apply(rows)["decision"].to_list() == [0, 1]  # 0.1 + 0.7 < 0.8
    assert database.evaluate_sql(policy.to_sql(database.name), rows) == [0, 1]


@pytest.mark.parametrize("policy", [OFFSETS, QUANTILES, CREDIT], ids=lambda policy: policy.method)
def test_groups_file_output_does_not_reveal_groups(policy, cli, tmp_path):
    scores = {"offsets": [0.2, 0.3, 0.5], "quantiles": [40_000.0], "thresholds": [800.0]}[policy.method]
    rows = pl.DataFrame([scores] * 2, schema=policy.members, orient="row").with_columns(id=np.arange(2))
    rows.write_csv(tmp_path / "in.csv")
    (tmp_path / "groups.csv").write_text("id,sex\n0,F\n1,M\n")
    policy.save(tmp_path / "policy.json")
    command = ["apply", tmp_path / "policy.json", tmp_path / "in.csv", "-o", tmp_path / "out.csv"]
    command += ["--groups-file", tmp_path / "groups.csv", "--on", "id"]
    exit_code, _, stderr = cli(*command)
    output = pl.read_csv(tmp_path / "out.csv")
    assert (exit_code, output.columns) == (0, ["id", "decision", "reason"])
    assert output["reason"].n_unique() == 1
    assert all(name in stderr for name in policy.members)
    assert cli(*command, "--reveal-groups")[0] == 0
    assert pl.read_csv(tmp_path / "out.csv").columns == [*rows.columns, "decision", "reason"]


def test_reason_quotes_no_individual_score(people):
    rows = people.with_columns(score=pl.Series(np.random.default_rng(0).uniform(20_000, 90_000, len(people))))
    rows = rows.with_columns(pl.col("score") + 9000 * (pl.col("sex") == "M"))
    policy = eh.fit_policy("score", sensitive_features="sex", method="quantiles", data=rows)
    (reason,) = policy.explain([50_000], sensitive_features=["F"])
    examples = [int(pair.split()[-1]) for pair in reason.split(" to ")[:-1]]
    assert examples
    assert all(example % 1000 == 0 for example in examples)


@pytest.mark.parametrize("sentinel", [999, -1])
def test_a_sentinel_in_a_batch_is_an_error_until_the_policy_has_a_range(sentinel):
    rows = pl.DataFrame({"score": [*range(300, 851), *[sentinel] * 10], "sex": "F"})
    with raises_input_error("score_range", sentinel):
        CREDIT_WITHOUT_RANGE.apply(rows)
    decisions = replace(CREDIT_WITHOUT_RANGE, score_range=(300, 850)).apply(rows)["decision"]
    assert decisions.is_null().equals(rows["score"] == sentinel)


@pytest.mark.parametrize(
    ("policy", "scores"),
    [
        (CREDIT, [0.4]),
        (CREDIT, np.linspace(0.01, 1, 200)),
        (CREDIT, np.linspace(2, 90, 200)),
        (CREDIT_WITHOUT_RANGE, np.linspace(0.01, 1, 200)),
    ],
    ids=["one probability", "probabilities", "percentages", "probabilities without a range"],
)
def test_scores_on_another_scale_are_an_error_unless_the_range_includes_them(policy, scores):
    rows = pl.DataFrame({"score": scores}).with_columns(sex=pl.lit("F"))
    with raises_input_error("scores", "score_range"):
        policy.apply(rows)
    assert (replace(policy, score_range=(0, 850)).apply(rows)["decision"] == 0).all()


def test_sql_gives_no_decision_to_a_probability_far_below_the_fitted_range():
    rows = duckdb.sql("SELECT UNNEST([0.4, 290]) AS score, 'F' AS sex")
    assert CREDIT.apply(rows).pl()["decision"].to_list() == [None, 0]
