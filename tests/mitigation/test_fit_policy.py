"""`fit_policy` on minimal inputs, each representing one class of errors."""

import numpy as np
import pandas as pd
import pytest

import evenhand as eh
from tests.assertions import raises_input_error

SCORES, Y, SEX = [0.4, 0.1, 0.9, 0.6], [1, 0, 1, 0], ["F", "F", "M", "M"]


def fit_small_policy(scores=SCORES, y=Y, groups=SEX, **options):
    return eh.fit_policy(scores, y, sensitive_features=groups, **{"confidence": None, **options})


def test_an_unseen_group_is_named():
    with pytest.raises(eh.InputError, match="'X'"):
        fit_small_policy().predict([0.5, 0.5], sensitive_features=["F", "X"])


def test_groups_keep_their_type():
    with pytest.raises(eh.InputError, match="'0'"):
        fit_small_policy(groups=[0, 0, 1, 1]).predict([0.5, 0.5], sensitive_features=["0", "1"])


def test_outcomes_in_words_need_the_positive_one_named():
    labels = ["hire", "no", "hire", "no"]
    with raises_input_error("pos_label", "'hire', 'no'"):
        fit_small_policy(y=labels)
    assert fit_small_policy(y=labels, pos_label="hire").predict(SCORES, sensitive_features=SEX).tolist() == Y


@pytest.mark.parametrize(
    ("middle", "options", "selected"),
    [
        (0.3, {}, 0),
        (0.3, {"false_negative_cost": 5}, 1),
        (0.5, {"sample_weight": [1, 10, 1, 1, 1] * 2}, 1),
        (0.5, {"counts": [1, 10, 1, 1, 1] * 2}, 1),
    ],
)
def test_costs_and_weights_move_tied_scores_together(middle, options, selected):
    scores, groups = [0.9, middle, middle, middle, 0.1] * 2, list("AAAAABBBBB")
    policy = fit_small_policy(scores, [1, 1, 0, 0, 0] * 2, groups, **options)
    assert policy.predict(scores, sensitive_features=groups).tolist() == [1, *[selected] * 3, 0] * 2


def test_limits_hold_within_strata_not_across_them():
    scores, y, sex = [0.9] * 6 + [0.1] * 6, [1] * 6 + [0] * 6, list("MMMMFFMMFFFF")
    level = ["high"] * 6 + ["low"] * 6
    policy = fit_small_policy(scores, y, sex, control_features=level, max_gap=0)
    assert policy.predict(scores, sensitive_features=sex, control_features=level).tolist() == y
    with pytest.raises(eh.InfeasibleError):
        fit_small_policy(scores, y, sex, max_gap=0)


def test_a_cell_of_one_row_gets_a_finite_threshold():
    scores, y = [0.9, 0.1, 0.9, 0.1, 0.9, 0.1, 0.2], [1, 0, 1, 0, 1, 0, 0]
    groups = {"sex": list("FFMMMMF"), "race": list("WWWWBBB")}
    policy = fit_small_policy(scores, y, groups, max_gap=0.2)
    assert policy.predict(scores, sensitive_features=groups).tolist() == y
    # One correctly rejected row must not make the cell's threshold infinite.
    assert policy.predict([0.95], sensitive_features={"sex": ["F"], "race": ["B"]}).tolist() == [1]


def test_tied_scores_need_the_lottery():
    scores, y, groups = [0.9] * 3 + [0.1] * 3 + [0.6] * 6, [1, 1, 1, 0, 0, 0] * 2, list("AAAAAABBBBBB")
    with pytest.raises(eh.InfeasibleError, match="lottery") as error:
        fit_small_policy(scores, y, groups)
    assert error.value.closest == 0.5

    policy = fit_small_policy(scores, y, groups, lottery=True)
    ids = np.arange(20_000)
    batch = policy.predict(np.full(len(ids), 0.6), sensitive_features=["B"] * len(ids), ids=ids)
    assert batch.mean() == pytest.approx(0.5, abs=0.015)
    assert [policy.predict([0.6], sensitive_features=["B"], ids=[i])[0] for i in range(30)] == batch[
        :30
    ].tolist()
    with pytest.raises(eh.InputError, match="ids"):
        policy.predict(scores, sensitive_features=groups)


def test_a_lottery_is_not_used_where_it_gains_nothing():
    assert fit_small_policy(lottery=True).predict(SCORES, sensitive_features=SEX).tolist() == Y


def test_float32_scores_decide_as_float64_ones_do():
    rng = np.random.default_rng(0)
    groups, scores = rng.integers(2, size=3000), rng.integers(1000, size=3000) / 1000
    y = rng.random(3000) < scores * (0.6 + 0.4 * groups)
    every, every_group = np.tile(np.arange(10_001) / 10_000, 2), np.repeat([0, 1], 10_001)
    expected = fit_small_policy(scores, y, groups).predict(scores, sensitive_features=groups)
    for policy in (
        fit_small_policy(scores, y, groups),
        fit_small_policy(scores.astype(np.float32), y, groups),
    ):
        assert (policy.predict(scores.astype(np.float32), sensitive_features=groups) == expected).all()
        wide, narrow = (
            policy.predict(every.astype(t), sensitive_features=every_group) for t in (float, np.float32)
        )
        assert (wide == narrow).all()


def test_a_model_without_net_utility_is_infeasible():
    scores, y = np.tile(np.linspace(0, 1, 50), 2), np.tile(np.arange(50) == 40, 2)
    with pytest.raises(eh.InfeasibleError, match="balanced_accuracy"):
        fit_small_policy(scores, y, np.repeat([0, 1], 50))
    assert (
        fit_small_policy(scores, y, np.repeat([0, 1], 50), objective="balanced_accuracy").summary["after"][
            "balanced_accuracy"
        ]
        > 0.9
    )


def test_a_group_with_no_positives_has_no_true_positive_rate_to_certify():
    scores, y = np.tile([0.9, 0.1], 300), np.tile([1, 0], 300) * np.repeat([1, 1, 0], 200)
    policy = fit_small_policy(
        scores, y, np.repeat(list("ABC"), 200), constraints="equal_opportunity", confidence=0.95
    )
    assert not policy.certified
    assert "C" in [short.group for short in policy.certificate["group"].short_groups]


@pytest.mark.parametrize(
    ("options", "parameter", "value"),
    [
        ({"max_gap": 5}, "max_gap", 5),
        ({"max_gap": float("nan")}, "max_gap", "nan"),
        ({"max_gap": {"race": 0.1}}, "max_gap", "'race'"),
        ({"min_ratio": "0.8"}, "min_ratio", "'0.8'"),
        ({"confidence": 95}, "confidence", 95),
        ({"constraints": "parity"}, "constraints", "demographic_parity"),
        ({"false_negative_cost": -1}, "false_negative_cost", -1),
        ({"missing_predictions": "rare"}, "missing_predictions", "'rare'"),
        ({"theta": 0.7}, "theta", "reject_option"),
        ({"scheme": {}}, "features", "scorecard"),
        ({"y": [1, 1, 1, 1]}, "pos_label", "positive"),
        ({"y": [1, 0, 1]}, None, "length"),
        ({"y": SCORES}, None, "scores"),
        ({"y": None, "scores": [1, 2, 3, 4]}, None, "probabilities"),
        ({"y": None, "constraints": "equalized_odds"}, "y", "equalized_odds"),
        ({"scores": [1, 2, 3, 4], "level_up": True}, "threshold", "level_up"),
        ({"scores": [0.1, np.inf, 0.2, 0.3]}, None, "infinite"),
        ({"scores": np.ones((4, 2)) / 2}, None, "predict_proba"),
        ({"scores": list("abcd")}, None, "numbers"),
        ({"scores": [], "y": [], "groups": []}, None, "no rows"),
        ({"groups": ["F"] * 4}, "sensitive_features", "'F'"),
        ({"groups": None}, "sensitive_features", "sensitive_features"),
        ({"groups": {"sex_randomized": SEX}}, "scheme", "sex"),
        ({"groups": {"sex": SEX, "race": SEX}, "max_gap": {"sex": 0.1}}, "max_gap", "'race'"),
        ({"sample_weight": [1, -1, 1, 1]}, "sample_weight", "sample_weight"),
        ({"counts": [1, 1.5, 1, 1]}, "counts", "counts"),
        ({"scores": pd.Series(SCORES), "y": pd.Series(Y)[::-1]}, None, "order"),
    ],
)
def test_invalid_input_names_its_parameter_and_value(options, parameter, value):
    with raises_input_error(parameter, value):
        fit_small_policy(**options)


def test_too_many_cells_are_rejected():
    with raises_input_error("merge", "1,000"):
        fit_small_policy(np.linspace(0, 1, 2000), np.arange(2000) % 2, np.arange(2000))


@pytest.mark.parametrize("wrap", [lambda column: column, lambda column: {"group": column}])
def test_randomized_reports_are_rejected_at_prediction(wrap):
    with pytest.raises(eh.InputError, match="randomized"):
        fit_small_policy().predict(SCORES, sensitive_features=wrap(pd.Series(SEX, name="sex_randomized")))


@pytest.mark.parametrize("role", ["sensitive_features", "control_features"])
def test_randomized_reports_are_rejected_in_a_tally(role):
    columns = {"sensitive_features": {"race": SEX}, role: {"sex": pd.Series(SEX, name="sex_randomized")}}
    with pytest.raises(eh.InputError, match="randomized"):
        eh.fit_policy(eh.Tally.of(SCORES, Y, **columns))
    with pytest.raises(eh.InputError, match="randomized"):
        eh.audit(eh.Tally.of_decisions(Y, **columns))


def test_a_policy_from_a_tally_reads_the_column_that_was_counted():
    rows = pd.DataFrame({"chance": SCORES, "score": 700, "y": Y, "sex": SEX})
    policy = eh.fit_policy(eh.Tally.of("chance", "y", sensitive_features="sex", data=rows))
    assert policy.apply(rows)["decision"].tolist() == Y


def test_both_classes_of_one_model_are_not_two_models():
    rows = pd.DataFrame({"yes": SCORES, "no": 1 - np.array(SCORES), "y": Y, "sex": SEX})
    with pytest.raises(eh.InputError, match="both classes"):
        fit_small_policy(
            ["no", "yes"], "y", "sex", data=rows, method="reject_option", deprived="F", theta=0.7
        )


def test_the_certificate_records_its_scope():
    policy = fit_small_policy([*SCORES, 0.5], [*Y, 1], [*SEX, None], adverse=True, min_ratio=0.8)
    finding = policy.certificate["group"]
    assert (finding.flipped, finding.unknown_limited, finding.unknown_share) == (True, False, 0.2)
    other = fit_small_policy(
        groups={"sex": SEX, "race": list("ABAB")}, method="reject_option", deprived={"sex": "F"}
    )
    assert "no limit on race" in " ".join(repr(other).split())
