from itertools import combinations

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evenhand as eh
from tests.assertions import raises_input_error

cases = given(
    seed=st.integers(0, 2**32),
    rows=st.integers(8, 80),
    limit=st.sampled_from([0.0, 0.03, 0.1, 0.25, 0.5]),
    constraints=st.sampled_from(["demographic_parity", "true_positive_rate_parity"]),
    adverse=st.booleans(),
    weighted=st.booleans(),
)


def make_small_population(rng, rows, adverse, weighted):
    deprived = np.append([True, True, False, False], rng.random(rows - 4) < 0.5)
    probability = rng.beta(np.where(deprived != adverse, 1.0, 2.0), 1.5)
    y = np.append([0, 1, 0, 1], rng.random(rows - 4) < probability[4:])
    return probability, y, deprived, rng.integers(1, 5, rows).astype(float) if weighted else np.ones(rows)


def check_against_every_candidate(run_fit, candidates, y, deprived, weights, limit, constraints):
    """Check that the fit gives the most accurate feasible candidate, or raises if its utility is too low."""

    def compute_accuracy(decisions):
        return np.average(decisions == y, weights=weights)

    def is_within_limit(decisions):
        row_mask = (y == 1) | (constraints == "demographic_parity")
        a, b = (
            np.average(decisions[r], weights=weights[r]) for r in (row_mask & deprived, row_mask & ~deprived)
        )
        return abs(a - b) <= limit + 1e-12

    constant = max(compute_accuracy(0), compute_accuracy(1))
    attainable = max(map(compute_accuracy, candidates)) - constant
    best = max(
        (compute_accuracy(decisions) for decisions in candidates if is_within_limit(decisions)), default=0
    )
    if attainable < 1e-9 or best - constant < 0.1 * attainable - 1e-9:
        with pytest.raises(eh.InfeasibleError):
            run_fit()
    else:
        decisions = run_fit()
        assert is_within_limit(decisions)
        assert compute_accuracy(decisions) == pytest.approx(best)


@pytest.mark.slow
@settings(max_examples=200)
@cases
def test_the_fitted_theta_is_the_best_of_all(seed, rows, limit, constraints, adverse, weighted):
    rng = np.random.default_rng(seed)
    probability, y, deprived, weights = make_small_population(rng, rows, adverse, weighted)
    step_count, promoted = rng.choice([4, 7, 10, 100, 1000]), deprived != adverse
    level = np.round(probability * step_count)
    scores = (level / step_count).astype(rng.choice([np.float32, np.float64]))
    edges = np.unique(
        [step_count / 2, *level[level > step_count / 2], *(step_count - level[level < step_count / 2])]
    )
    candidates = [np.where(promoted, level >= step_count - edge, level > edge) for edge in edges]

    def run_fit():
        options = {"constraints": constraints, "max_gap": limit, "adverse": adverse, "sample_weight": weights}
        policy = eh.fit_policy(
            scores, y, method="reject_option", deprived=deprived, confidence=None, **options
        )
        decisions = policy.predict(scores, deprived=deprived)
        assert (decisions == eh.reject_option(scores, promoted, policy.theta)).all()
        return decisions

    check_against_every_candidate(run_fit, candidates, y, deprived, weights, limit, constraints)


@pytest.mark.slow
@settings(max_examples=200)
@cases
def test_the_chosen_members_are_the_best_of_all_sets(seed, rows, limit, constraints, adverse, weighted):
    rng = np.random.default_rng(seed)
    probability, y, deprived, weights = make_small_population(rng, rows, adverse, weighted)
    votes = {name: rng.normal(probability, 0.2) > 0.5 for name in "abcde"[: rng.integers(2, 6)]}

    def compute_votes(members):
        return eh.ensemble_vote({name: votes[name] for name in members}, deprived != adverse)

    def run_fit():
        options = {"constraints": constraints, "max_gap": limit, "adverse": adverse, "sample_weight": weights}
        policy = eh.fit_policy(votes, y, method="ensemble", deprived=deprived, confidence=None, **options)
        decisions = policy.predict(votes, deprived=deprived)
        assert (decisions == compute_votes(policy.members)).all()
        return decisions

    candidates = [compute_votes(members) for size in range(2, 6) for members in combinations(votes, size)]
    check_against_every_candidate(run_fit, candidates, y, deprived, weights, limit, constraints)


@pytest.fixture(scope="module")
def people():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"sex": rng.choice(["F", "M"], 3000), "race": rng.choice(["A", "B", "C"], 3000)})
    frame["code"] = frame["race"].map({"B": 0, "C": 1, "A": 2})
    frame["score"] = rng.beta(1.2 + 0.4 * (frame["sex"] == "M") + 0.4 * (frame["race"] == "A"), 1.5)
    noise = {"a": 0.02, "b": 0.05, "c": 0.1, "d": 0.2}  # so that the sets of members span a range of gaps
    votes = {name: (rng.normal(frame["score"], sd) > 0.5).astype(int) for name, sd in noise.items()}
    return frame.assign(
        y=(rng.random(3000) < frame["score"]).astype(int), female=frame["sex"] == "F", **votes
    )


SCORES = {"reject_option": ["score"], "ensemble": ["a", "b", "c", "d"]}
both_methods = pytest.mark.parametrize("method", SCORES)


def predict_with_mask(people, method, mask):
    scores = people[SCORES[method]]
    policy = eh.fit_policy(scores, people["y"], method=method, deprived=mask, max_gap=0.1, confidence=None)
    return policy.predict(scores, deprived=mask)


@both_methods
@pytest.mark.parametrize(
    ("attributes", "deprived", "condition"),
    [
        (["sex"], "F", "sex == 'F'"),
        (["sex"], np.str_("F"), "sex == 'F'"),
        (["sex"], ["F"], "sex == 'F'"),
        (["race"], ["B", "C"], "race != 'A'"),
        (["race"], ("B", "C"), "race != 'A'"),
        (["race"], {"B", "C"}, "race != 'A'"),
        (["race"], np.array(["B", "C"]), "race != 'A'"),
        (["code"], 0, "race == 'B'"),
        (["code"], [0, 1], "race != 'A'"),
        (["code"], np.array([0, 1]), "race != 'A'"),
        (["code"], range(2), "race != 'A'"),
        (["female"], True, "female"),
        (["female"], None, "female"),
        (["sex", "race"], {"sex": "F"}, "female"),
        (["sex", "race"], {"race": ["B", "C"], "sex": "F"}, "female and race != 'A'"),
    ],
)
def test_every_way_to_name_the_group_equals_its_mask(method, attributes, deprived, condition, people):
    expected = predict_with_mask(people, method, people.eval(condition).to_numpy())
    scores, groups = people[SCORES[method]], people[attributes]
    options = {"method": method, "deprived": deprived, "max_gap": 0.1, "confidence": None}
    for policy in (
        eh.fit_policy(scores, people["y"], sensitive_features=groups, **options),
        eh.fit_policy(
            SCORES[method], "y", sensitive_features=attributes, data=pl.from_pandas(people), **options
        ),
    ):
        loaded = eh.Policy.from_dict(policy.to_dict())
        assert (loaded.predict(scores, sensitive_features=groups) == expected).all()


@both_methods
@pytest.mark.parametrize(
    "form",
    [
        list,
        np.ndarray.tolist,
        tuple,
        pd.Series,
        pl.Series,
        lambda mask: pd.Series(mask, dtype="boolean"),
        lambda mask: mask.astype(int),
        lambda mask: mask.astype(float),
        lambda mask: mask[:, None],
    ],
)
def test_a_mask_may_have_any_array_type(method, form, people):
    mask = people["female"].to_numpy()
    assert (predict_with_mask(people, method, form(mask)) == predict_with_mask(people, method, mask)).all()


def test_a_policy_fitted_with_a_mask_takes_another(people):
    policy = eh.fit_policy(people["score"], people["y"], method="reject_option", deprived=people["female"])
    other = people["race"] == "B"
    expected = eh.reject_option(people["score"], other, policy.theta)
    assert (policy.predict(people["score"], deprived=other) == expected).all()


@both_methods
@pytest.mark.parametrize(
    ("attributes", "deprived", "message"),
    [
        (["sex"], None, "'F', 'M'"),
        (["sex"], "Female", "'Female' is not in sex"),
        (["sex"], ["F", "M"], "Everybody"),
        (["sex"], [], "Nobody"),
        (["sex"], {"race": "B"}, "the attributes are 'sex'"),
        (["sex", "race"], "F", "deprived"),
        (["sex"], [["F"]], "is not in sex"),
        (["sex"], [True, False] * 1500, "sensitive_features"),
        (None, [None, *[True, False] * 1499, True], "true or false in every row"),
        (None, pd.Series([None, *[True, False] * 1499, True], dtype="boolean"), "true or false in every row"),
        (None, [True, False] * 100, "differ in length"),
    ],
)
def test_an_invalid_deprived_group_is_rejected(method, attributes, deprived, message, people):
    groups = attributes and people[attributes]
    with raises_input_error(None, message):
        eh.fit_policy(
            people[SCORES[method]], people["y"], sensitive_features=groups, method=method, deprived=deprived
        )


@both_methods
@pytest.mark.parametrize(
    "limit", [{"max_gap": 0.1}, {"min_ratio": 0.75}, {"constraints": "equal_opportunity", "max_gap": 0.1}]
)
def test_an_adverse_outcome_is_the_mirror_image(method, limit, people):
    scores, options = people[SCORES[method]], {"method": method, "deprived": people["female"], **limit}
    favorable = eh.fit_policy(scores, people["y"], **options)
    adverse = eh.fit_policy(1 - scores, 1 - people["y"], adverse=True, **options)
    flagged = adverse.predict(1 - scores, deprived=people["female"])
    assert (flagged == 1 - favorable.predict(scores, deprived=people["female"])).all()
    assert adverse.certified == favorable.certified


def test_accuracy_weights_are_proportional_to_each_models_accuracy(people):
    scores = pd.DataFrame({"good": people["score"], "poor": np.linspace(0, 1, 3000)})
    policy = eh.fit_policy(
        scores, people["y"], method="reject_option", deprived=people["female"], weights="accuracy", theta=0.6
    )
    right = (scores > 0.5).eq(people["y"], axis=0).mean().to_numpy()
    assert policy.score_weights == pytest.approx(right / right.sum())
    expected = eh.reject_option(scores, people["female"], 0.6, weights=right)
    assert (policy.predict(scores, deprived=people["female"]) == expected).all()
