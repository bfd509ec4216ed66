"""Gaps, findings and limits for a regression model's mean error and mean absolute error."""

import json

import duckdb
import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.privacy import RandomizedResponse
from tests.assertions import assert_consistent_document, raises_input_error
from tests.auditing.helpers import get_table

STANDARD_DEVIATION_PER_MAE = np.sqrt(np.pi / 2)
ERROR_NAMES = ["mean_error", "mean_absolute_error"]


def make_predictions(female_mae=2.4, female_bias=0.0, row_count=6000, seed=0):
    rng = np.random.default_rng(seed)
    is_female, predicted = rng.random(row_count) < 0.3, rng.normal(50, 10, row_count)
    errors = rng.normal(
        female_bias * is_female, np.where(is_female, female_mae, 2.4) * STANDARD_DEVIATION_PER_MAE
    )
    return pl.DataFrame(
        {
            "sex": np.where(is_female, "F", "M"),
            "predicted": predicted,
            "actual": predicted - errors,
            "site": rng.choice(["a", "b"], row_count),
            "draw": rng.random(row_count),
        }
    )


def audit_errors(data, constraints="mean_absolute_error", **options):
    defaults = {"y_true": "actual", "kind": "amount", "sensitive_features": "sex", "max_gap": 1}
    return eh.audit("predicted", data=data, constraints=constraints, **defaults | options)


def get_limit(report):
    (limit,) = report.to_dict()["limits"]
    return limit


def get_causes(report):
    return [blocker["cause"] for blocker in get_limit(report)["blockers"]]


def set_null(frame, column, condition):
    return frame.with_columns(pl.when(~condition).then(pl.col(column)).alias(column))


IS_FEMALE, ABSOLUTE_ERROR = pl.col("sex") == "F", (pl.col("predicted") - pl.col("actual")).abs()


def test_unequal_absolute_errors_are_a_finding_by_default():
    report = audit_errors(make_predictions(6.4), "demographic_parity", max_gap=None)
    assert "mean absolute error is higher for F than for M: 6." in report.findings()[0]
    assert_consistent_document(report.build_document())


@pytest.mark.parametrize(
    "options", [{}, {"log": True}, {"adjust": "draw"}, {"control_features": "site"}], ids=str
)
@pytest.mark.parametrize(
    ("constraints", "population", "verdict", "expected_gap"),
    [
        ("mean_absolute_error", {"female_mae": 6.4}, "over", 4),
        ("mean-absolute-error", {}, "within", 0),
        ("mean_error", {"female_mae": 6.4}, "within", 0),
        ("mean_error", {"female_bias": -3}, "over", 3),
    ],
)
def test_the_limit_applies_to_the_named_error(constraints, population, verdict, expected_gap, options):
    report = audit_errors(make_predictions(**population), constraints, max_gap=2, **options)
    limit, table = get_limit(report), get_table(report)
    assert (limit["measure"], limit["verdict"]) == (constraints.replace("-", "_"), verdict)
    assert limit["value"] == pytest.approx(expected_gap, abs=0.6)  # three standard errors
    assert limit["high"] == table.get("within_strata", table)["gaps"][limit["measure"]]["high"]
    assert_consistent_document(report.build_document())


def test_opposite_errors_in_strata_do_not_pass():
    shift = pl.when(pl.col("site") == "a").then(3).otherwise(-3) * IS_FEMALE
    frame = make_predictions().with_columns(pl.col("actual") + shift)
    assert audit_errors(frame, "mean_error").passed
    assert get_limit(audit_errors(frame, "mean_error", control_features="site"))["strata_over"] == ["a", "b"]


def test_weights_apply_to_the_gap():
    frame = make_predictions(4).with_columns(weight=1 + ABSOLUTE_ERROR)
    means = frame.group_by("sex").agg(mean=ABSOLUTE_ERROR.dot("weight") / pl.col("weight").sum())["mean"]
    assert get_limit(audit_errors(frame, sample_weight="weight"))["value"] == pytest.approx(
        np.ptp(means.to_numpy())
    )


def test_repeated_small_errors_do_not_conceal_the_gap_between_people():
    people = make_predictions(4).with_row_index("id")
    frame = pl.concat([people, *[people.filter(IS_FEMALE, ABSOLUTE_ERROR < 2)] * 3])
    assert audit_errors(frame).passed
    assert get_causes(audit_errors(frame, person="id")) == ["per_person"]


@pytest.mark.parametrize(
    ("column", "cause", "assumption"),
    [
        ("predicted", "missing_predictions", "missing_predictions"),
        ("actual", "sampling_error", "missing_outcomes"),
        ("sex", "unknown_groups", "missing_groups"),
    ],
)
def test_excluding_the_largest_errors_does_not_pass(column, cause, assumption):
    frame = set_null(make_predictions(4), column, IS_FEMALE & (ABSOLUTE_ERROR > 6))
    report = audit_errors(frame)
    assert get_causes(report) == [cause] and assumption in report.verdicts()[0]
    assert audit_errors(frame, **{assumption: "random"}).passed
    assert_consistent_document(report.build_document())


def test_a_few_missing_predictions_pass_on_every_engine():
    frame = set_null(make_predictions(), "predicted", pl.col("draw") < 0.01)
    sources = frame, frame.lazy(), duckdb.from_arrow(frame.to_arrow())
    reports = [audit_errors(data) for data in sources]
    assert all(report.passed for report in reports)
    assert "missing errors are no more extreme" in " ".join(reports[0].findings())
    limit = get_limit(reports[0])["high"] + 0.01
    bounds = [get_limit(audit_errors(data, max_gap=limit))["blockers"][0]["bound"] for data in sources]
    assert bounds == pytest.approx([bounds[0]] * 3)


@pytest.mark.parametrize("constraints", ERROR_NAMES)
def test_a_small_group_that_sampled_no_large_error_does_not_pass(constraints):
    # At a claim rate of 6%, a sixth of the samples of 30 people have no claim, although the true gap is 245.
    rng, is_minority = np.random.default_rng(0), np.arange(2030) < 30
    claims = rng.lognormal(8, 1, 2030) * (rng.random(2030) < 0.01) * ~is_minority
    options = {"kind": "amount", "constraints": constraints, "max_gap": 150}
    assert not eh.audit(
        rng.normal(50, 3, 2030), y_true=claims, sensitive_features=is_minority, **options
    ).passed


def test_missing_outcomes_are_a_finding():
    frame = set_null(make_predictions(6.4), "actual", pl.col("draw") < 0.005)
    report = audit_errors(frame, "demographic_parity", max_gap=None)
    assert "missing outcomes prevent a test of the gap in mean absolute error" in " ".join(report.findings())
    assert_consistent_document(report.build_document())


def test_a_missing_outcome_of_unknown_group_does_not_pass():
    is_excluded = pl.col("draw") < 0.05
    report = audit_errors(set_null(set_null(make_predictions(), "actual", is_excluded), "sex", is_excluded))
    assert json.loads(report.to_json())["limits"][0]["blockers"] == [
        {"cause": "unknown_groups", "bound": None, "groups": []}
    ]


@pytest.mark.parametrize("missing_outcomes", ["unknown", "random"])
@pytest.mark.parametrize("control", [None, "site"])
def test_a_group_without_outcomes_does_not_pass(missing_outcomes, control):
    frame = set_null(make_predictions(), "actual", IS_FEMALE)
    assert audit_errors(frame, missing_outcomes=missing_outcomes, control_features=control).passed is False


def test_outcomes_that_depend_on_the_prediction_are_not_a_random_sample():
    frame = set_null(make_predictions(), "actual", pl.col("predicted") < 45)
    with raises_input_error("missing_outcomes", "lower predictions"):
        audit_errors(frame, missing_outcomes="random")


@pytest.mark.parametrize(("female_mae", "verdict"), [(2.4, "within"), (6.4, "over")])
def test_inferred_groups_have_verdicts(female_mae, verdict):
    frame = make_predictions(female_mae)
    is_reported_female = IS_FEMALE ^ (pl.col("draw") < 0.05)
    frame = frame.with_columns(
        sex=pl.when(is_reported_female).then(pl.lit("F")).otherwise(pl.lit("M")),
        p_female=pl.when(is_reported_female).then(0.89).otherwise(0.022),
    )
    scheme = {"sex": RandomizedResponse(["F", "M"], np.log(19))}
    assert get_limit(audit_errors(frame, scheme=scheme))["verdict"] == verdict
    options = {"sensitive_features": None, "group_probabilities": {"sex": {"F": "p_female"}}}
    assert audit_errors(frame, **options).passed is False
    assert get_limit(audit_errors(frame, accept_proxy_assumptions=True, **options))["verdict"] == verdict


@pytest.mark.parametrize(
    ("options", "parameter"),
    [
        ({"y_true": None}, "y_true"),
        ({"max_gap": None}, "max_gap"),
        ({"max_gap": "5%"}, "max_gap"),
        ({"kind": "score"}, "kind"),
        ({"kind": "decision", "threshold": 50}, "kind"),
        ({"constraints": "equalized_odds"}, "constraints"),
    ],
)
def test_invalid_arguments_name_their_parameter(options, parameter):
    with raises_input_error(parameter):
        audit_errors(make_predictions(row_count=100), **options)


def test_the_command_gives_the_same_verdict(cli, tmp_path):
    frame = make_predictions(6.4)
    frame.write_csv(tmp_path / "rows.csv")
    flags = "--group sex --amount predicted --label actual --constraints mean-absolute-error --max-gap 1"
    exit_code, stdout, _ = cli("audit", tmp_path / "rows.csv", *flags.split(), "--format", "json")
    assert exit_code == 1
    assert json.loads(stdout)["limits"][0]["low"] == pytest.approx(get_limit(audit_errors(frame))["low"])


@pytest.mark.slow
@pytest.mark.parametrize("constraints", ERROR_NAMES)
def test_at_most_5_percent_pass_at_the_limit(constraints):
    rng, row_count, trial_count = np.random.default_rng(0), 1000, 400
    is_minority = np.arange(row_count) < 200
    pass_count = 0
    for _ in range(trial_count):
        # The minority's limited error exceeds the others' by exactly 1.
        errors = rng.lognormal(-0.5, 1, row_count) * (1 + is_minority)
        errors *= rng.choice([-1, 1], row_count) if constraints == "mean_absolute_error" else 1
        options = {"kind": "amount", "constraints": constraints, "max_gap": 1}
        report = eh.audit(errors, y_true=np.zeros(row_count), sensitive_features=is_minority, **options)
        pass_count += report.passed
    assert pass_count <= 0.05 * trial_count
