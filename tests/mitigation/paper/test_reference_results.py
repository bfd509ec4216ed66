"""The expected values come from an independent script, run on the same saved probabilities."""

import numpy as np
import pytest

import evenhand as eh
from experiments.fairness_baselines import compute_reweighing_weights, massage_labels

ALL = ["LR", "NB", "KNN", "TREE"]
# Accuracy and discrimination in percent at theta 0.5, 0.7 and 0.9, then the theta of zero discrimination.
REJECT_OPTION = [
    ("adult", ["LR"], [(85.27, 18.09), (83.73, 2.69), (77.70, -18.88)], 0.731),
    ("adult", ALL, [(85.46, 17.53), (84.22, 3.14), (77.27, -19.83)], 0.738),
    ("communities", ["LR"], [(84.20, 46.76), (81.49, 25.59), (71.26, -8.17)], 0.869),
    ("communities", ALL, [(82.80, 40.66), (78.49, 18.11), (68.66, -14.55)], 0.844),
]
# Disagreement, accuracy and discrimination in percent.
ENSEMBLE = [
    ("adult", ["LR", "NB"], (7.95, 84.29, 9.51)),
    ("adult", ALL, (19.37, 82.91, 0.92)),
    ("communities", ["LR", "NB"], (17.20, 79.04, 22.18)),
    ("communities", ALL, (27.63, 77.13, 11.79)),
]


def extract_columns(rows, models):
    return rows.select(models).to_numpy(), rows["y"].to_numpy(), rows["deprived"].to_numpy()


@pytest.mark.parametrize(("data", "models", "expected", "zero"), REJECT_OPTION)
def test_the_reject_option_table(data, models, expected, zero, saved, discrimination):
    scores, y, deprived = extract_columns(saved[data], models)
    for theta, statistics in zip((0.5, 0.7, 0.9), expected, strict=True):
        decisions = eh.reject_option(scores, deprived, theta)
        result = 100 * np.mean(decisions == y), 100 * discrimination(decisions, deprived)
        assert result == pytest.approx(statistics, abs=0.01)
        policy = eh.fit_policy(scores, y, method="reject_option", deprived=deprived, theta=theta)
        assert (policy.predict(scores, deprived=deprived) == decisions).all()
        assert 100 * policy.summary["after"]["accuracy"] == pytest.approx(statistics[0], abs=0.01)
    below, above = (eh.reject_option(scores, deprived, zero + step) for step in (-0.001, 0.001))
    assert discrimination(below, deprived) > 0 > discrimination(above, deprived)
    policy = eh.fit_policy(
        scores, y, method="reject_option", deprived=deprived, max_gap=0.001, confidence=None
    )
    assert policy.theta == pytest.approx(zero, abs=0.01)


@pytest.mark.parametrize(("data", "models", "expected"), ENSEMBLE)
def test_the_ensemble_table(data, models, expected, saved, discrimination):
    scores, y, deprived = extract_columns(saved[data], models)
    votes = scores > 0.5
    decisions = eh.ensemble_vote(votes, deprived)
    result = eh.disagreement(votes), np.mean(decisions == y), discrimination(decisions, deprived)
    assert 100 * np.array(result) == pytest.approx(expected, abs=0.01)
    named = dict(zip(models, votes.T, strict=True))
    policy = eh.fit_policy(named, y, method="ensemble", deprived=deprived, members=models)
    assert (policy.predict(named, deprived=deprived) == decisions).all()
    assert policy.summary["disagreement"] == pytest.approx(result[0])


@pytest.mark.parametrize("confidence", [None, 0.95])
def test_the_jump_of_seven_neighbors_is_reported(confidence, saved):
    scores, y, deprived = extract_columns(saved["adult"], ["KNN"])
    with pytest.raises(eh.InfeasibleError, match=r"jump from \+0\.073 to -0\.077") as caught:
        eh.fit_policy(
            scores, y, method="reject_option", deprived=deprived, max_gap=0.05, confidence=confidence
        )
    assert caught.value.closest == pytest.approx(0.073, abs=0.0015)


@pytest.mark.parametrize("data", ["adult", "communities"])
@pytest.mark.parametrize("model", ALL)
def test_a_fitted_theta_meets_its_limit_on_both_sides_or_is_rejected(data, model, saved, discrimination):
    scores, y, deprived = extract_columns(saved[data], [model])
    fitted = 0
    for limit in (0.01, 0.05, 0.075, 0.2, 0.4):
        try:
            policy = eh.fit_policy(scores, y, method="reject_option", deprived=deprived, max_gap=limit)
        except eh.InfeasibleError:
            continue
        fitted += 1
        assert abs(discrimination(policy.predict(scores, deprived=deprived), deprived)) <= limit
    assert fitted


def test_a_given_theta_that_reverses_the_discrimination_is_rejected(saved):
    scores, y, deprived = extract_columns(saved["adult"], ["LR"])
    with pytest.raises(eh.InfeasibleError, match=r"18\.9|0\.1888"):
        eh.fit_policy(scores, y, method="reject_option", deprived=deprived, theta=0.9, max_gap=0.05)


def test_naming_the_favored_group_as_deprived_is_reported(saved):
    scores, y, deprived = extract_columns(saved["adult"], ["LR"])
    with pytest.raises(eh.InfeasibleError, match=r"already ahead by 0\.181"):
        eh.fit_policy(scores, y, method="reject_option", deprived=~deprived)


def test_the_baselines_remove_the_discrimination_from_the_labels(saved, discrimination):
    scores, y, deprived = extract_columns(saved["adult"], ["LR"])
    rank = scores[:, 0]
    changed = massage_labels(y, deprived, rank)
    assert abs(discrimination(changed, deprived)) < 1 / deprived.sum()
    assert changed.sum() == y.sum()
    assert rank[changed > y].min() >= rank[deprived & (changed == 0)].max()
    assert rank[changed < y].max() <= rank[~deprived & (changed == 1)].min()
    weights = compute_reweighing_weights(y, deprived)
    for side in (deprived, ~deprived):
        assert np.average(y[side], weights=weights[side]) == pytest.approx(y.mean())
