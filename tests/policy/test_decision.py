"""`Policy.decide` on a single record."""

import pytest

from evenhand.errors import InputError
from tests.assertions import raises_input_error
from tests.policy.cases import BY_SEX, CASES, LOTTERY


@pytest.mark.parametrize("case", CASES)
def test_single_record_matches_batch(case):
    policy, rows = CASES[case]
    applied = policy.apply(rows)["decision", "reason"]
    for person, (decision, reason) in zip(rows.iter_rows(named=True), applied.iter_rows(), strict=True):
        if decision is None:
            with pytest.raises(InputError):
                policy.decide(person)
        else:
            result = policy.decide(person)
            assert (result.decision, result.reason) == (decision, reason)


def test_keys_can_be_renamed_and_extra_keys_are_ignored():
    result = BY_SEX.decide({"p": 0.3, "gender": "F", "jobs": ["a"]}, score="p", sex="gender")
    assert (result.decision, type(result.decision)) == (1, int)


def test_decision_has_no_truth_value():
    with pytest.raises(TypeError, match="truth value"):
        bool(BY_SEX.decide({"score": 0.0, "sex": "F"}))


@pytest.mark.parametrize(
    ("policy", "person", "value"),
    [
        (BY_SEX, {"score": 0.5}, "'sex'"),
        (BY_SEX, {"score": 0.5, "sex": "X"}, "'X'"),
        (BY_SEX, {"score": "0.5", "sex": "F"}, "score"),
        (BY_SEX, {"score": None, "sex": "F"}, "score"),
        (BY_SEX, {"score": [0.5], "sex": ["F"]}, "score"),
        (BY_SEX, [0.5, "F"], "list"),
        (LOTTERY, {"score": 0.6, "sex": "M", "id": None}, "id"),
    ],
)
def test_invalid_record_is_rejected(policy, person, value):
    with raises_input_error(None, value):
        policy.decide(person)
