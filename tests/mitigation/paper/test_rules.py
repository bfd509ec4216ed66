from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import evenhand as eh
from tests.assertions import raises_input_error

THOUSANDTHS = np.arange(1001)


@pytest.mark.parametrize("theta_type", [float, np.float32])
@pytest.mark.parametrize("score_type", [np.float32, np.float64])
def test_the_band_is_closed_at_both_ends_and_no_wider(score_type, theta_type):
    scores = (THOUSANDTHS / 1000).astype(score_type)
    for edge in range(500, 1001):
        theta, inside = theta_type(edge / 1000), np.maximum(THOUSANDTHS, 1000 - THOUSANDTHS) <= edge
        assert (eh.critical_region(scores, theta) == inside).all()
        assert (eh.reject_option(scores, np.ones(1001, bool), theta) == (inside | (THOUSANDTHS > 500))).all()
        assert (
            eh.reject_option(scores, np.zeros(1001, bool), theta) == (~inside & (THOUSANDTHS > 500))
        ).all()


@pytest.mark.parametrize("score_type", [np.float32, np.float64])
@pytest.mark.parametrize("neighbours", [3, 7, 9, 10, 11])
def test_the_band_is_closed_on_nearest_neighbor_fractions(score_type, neighbours):
    votes = np.tile(np.arange(neighbours + 1), 2)
    scores, deprived = votes.astype(score_type) / score_type(neighbours), np.arange(len(votes)) <= neighbours
    for edge in range((neighbours + 1) // 2, neighbours + 1):
        expected = np.where(deprived, votes >= neighbours - edge, votes > edge)
        options = {"deprived": deprived, "theta": edge / neighbours}
        assert (eh.reject_option(scores, **options) == expected).all()
        policy = eh.fit_policy(scores, scores > 0.5, method="reject_option", **options)
        assert (policy.predict(scores, deprived=deprived) == expected).all()


@pytest.mark.parametrize("score_type", [np.float32, np.float64])
@pytest.mark.parametrize("models", [2, 3, 4])
def test_the_band_is_closed_for_a_mean_of_several_models(score_type, models):
    tenths = np.indices([11] * models).reshape(models, -1).T
    tenths = tenths[tenths[:, 0] >= tenths[:, 1]]
    scores, total = (tenths / 10).astype(score_type), tenths.sum(axis=1)
    for edge in range(5, 11):
        inside = np.maximum(total, 10 * models - total) <= edge * models
        assert (eh.critical_region(scores, edge / 10) == inside).all()
        for deprived in (total >= 0, total < 0):
            expected = np.where(inside, deprived, total > 5 * models)
            assert (eh.reject_option(scores, deprived, edge / 10) == expected).all()
        deprived = np.arange(len(total)) % 2 == 0
        policy = eh.fit_policy(
            scores, total > 5 * models, method="reject_option", deprived=deprived, theta=edge / 10
        )
        decisions = policy.predict(scores, deprived=deprived)
        assert (decisions == np.where(inside, deprived, total > 5 * models)).all()


def test_a_score_just_outside_the_band_is_outside():
    assert not eh.critical_region([0.3 - 1e-12, 0.7 + 1e-12], 0.7).any()
    assert not eh.critical_region(np.float32([0.299999, 0.700001]), 0.7).any()


@given(edge=st.integers(500, 999), deprived=st.booleans())
def test_the_rule_has_the_least_expected_loss_under_the_loss_matrices(edge, deprived):
    p, theta = THOUSANDTHS / 1000, edge / 1000
    loss = np.column_stack([1 - p, p]) @ eh.loss_matrices(theta)["deprived" if deprived else "favoured"]
    tied = np.isclose(loss[:, 0], loss[:, 1], rtol=1e-9)
    assert THOUSANDTHS[tied].tolist() == [1000 - edge if deprived else edge]
    expected = np.where(tied, deprived, loss.argmin(axis=1))
    assert (eh.reject_option(p, np.full(1001, deprived), theta) == expected).all()


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20)), min_size=1), st.integers(1, 9))
def test_the_critical_region_is_where_the_group_decides(twentieths, weight):
    twentieths = [*twentieths, (0, 0)]
    scores, all_rows, weights = np.array(twentieths) / 20, np.ones(len(twentieths), bool), [weight, 2]
    means = [Fraction(weight * a + 2 * b, 20 * (weight + 2)) for a, b in twentieths]
    expected = [max(p, 1 - p) <= Fraction(7, 10) for p in means]
    assert eh.critical_region(scores, 0.7, weights=weights).tolist() == expected
    promoted, demoted = (
        eh.reject_option(scores, side, 0.7, weights=weights) for side in (all_rows, ~all_rows)
    )
    assert (promoted > demoted).tolist() == expected


def test_the_ensemble_follows_agreement_and_otherwise_the_group():
    votes = [[0, 0, 0], [1, 1, 1], [0, 0, 1], [1, 1, 0]]
    assert eh.ensemble_vote(votes, [True] * 4).tolist() == [0, 1, 1, 1]
    assert eh.ensemble_vote(votes, [False] * 4).tolist() == [0, 1, 0, 0]
    assert eh.disagreement(votes) == 0.5


@pytest.mark.parametrize("column", [list, np.array, pd.Series, pl.Series])
def test_the_rules_take_any_librarys_columns(column):
    scores, deprived = column([0.3, 0.7, 0.9, 0.1]), column([True, False, False, True])
    assert eh.reject_option(scores, deprived, 0.7).tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: eh.reject_option([0.4], [True], 0.3), "from 0.5 to 1"),
        (lambda: eh.reject_option([0.4], [True], float("nan")), "from 0.5 to 1"),
        (lambda: eh.reject_option([0.4], [True], True), "from 0.5 to 1"),
        (lambda: eh.reject_option([40, 70], [True, False], 0.7), "probabilities"),
        (lambda: eh.reject_option([0.4, np.nan], [True, False], 0.7), "missing"),
        (lambda: eh.reject_option([0.4, 0.6], ["F", "M"], 0.7), "true or false"),
        (lambda: eh.reject_option([0.4, 0.6], [True, None], 0.7), "true or false"),
        (lambda: eh.reject_option([0.4, 0.6], [True], 0.7), "differ in length"),
        (lambda: eh.reject_option([[0.4, 0.6], [0.9, 0.1]], [True, False], 0.7), "both classes"),
        (lambda: eh.critical_region([[0.4, 0.5]], 0.7, weights=[1]), "weights"),
        (lambda: eh.critical_region({"a": [0.4, 0.5], "b": [0.4]}, 0.7), "differ in length"),
        (lambda: eh.critical_region(None, 0.7), "no columns"),
        (lambda: eh.disagreement({"a": [0, 1], "b": [1]}), "differ in length"),
        (lambda: eh.ensemble_vote([[0.4, 1]], [True]), "0 or 1"),
        (lambda: eh.ensemble_vote([0, 1], [True, False]), "votes"),
    ],
)
def test_invalid_input_is_rejected_with_its_cause(call, message):
    with raises_input_error(None, message):
        call()


def test_a_mask_in_another_pandas_order_is_rejected():
    frame = pd.DataFrame({"a": [0, 1, 1], "b": [1, 1, 0], "deprived": [True, False, False]})
    with pytest.raises(eh.InputError, match="different orders"):
        eh.reject_option(frame["a"] / 2, frame["deprived"][::-1], 0.7)
    with pytest.raises(eh.InputError, match="different orders"):
        eh.ensemble_vote(frame[["a", "b"]], frame["deprived"][::-1])
