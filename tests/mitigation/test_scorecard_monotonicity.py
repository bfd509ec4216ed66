"""Monotone points: the projections, the `monotone` option, and numbers that are category codes."""

import numpy as np
import polars as pl
import pytest
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression

import evenhand as eh
from evenhand.demo import lender
from evenhand.mitigation.scorecard.monotonicity import MonotoneConstraint, pool_by_feature, pool_jointly
from experiments.monotone_scorecards import ACS_FEATURES, evaluate_on_split
from tests.assertions import raises_input_error

CONSTRAINTS = [MonotoneConstraint(0, 5, 1), MonotoneConstraint(6, 10, -1)]  # levels 5, 10 and 11 are free


def project_with_slsqp(points, hessian):
    steps = np.vstack(
        [item.sign * np.diff(np.eye(12)[item.start : item.stop], axis=0) for item in CONSTRAINTS]
    )
    return minimize(
        lambda x: ((x - points) @ hessian @ (x - points) / 2, hessian @ (x - points)),
        np.zeros(12),
        jac=True,
        method="SLSQP",
        constraints={"type": "ineq", "fun": lambda x: steps @ x, "jac": lambda _: steps},
        options={"ftol": 1e-13, "maxiter": 500},
    ).x


@pytest.mark.parametrize("seed", range(20))
def test_projections_match_a_general_solver(seed):
    rng = np.random.default_rng(seed)
    directions, coefficients, design = rng.normal(size=(12, 3)), rng.normal(size=3), rng.normal(size=(20, 12))
    points, hessian, weights = directions @ coefficients, design.T @ design, rng.uniform(0.1, 1, 12)
    eigenvalues, eigenvectors = np.linalg.eigh(hessian)
    joint = pool_jointly(directions, points, eigenvectors, eigenvalues, CONSTRAINTS)
    np.testing.assert_allclose(joint @ coefficients, project_with_slsqp(points, hessian), atol=1e-5)
    separate = pool_by_feature(directions, points, weights, CONSTRAINTS)
    np.testing.assert_allclose(
        separate @ coefficients, project_with_slsqp(points, np.diag(weights)), atol=1e-5
    )


@pytest.fixture(scope="module")
def people():
    """Men work more hours, are more often of middle age, and more often have no recorded tenure."""
    rng, size = np.random.default_rng(0), 8_000
    is_male = rng.random(size) < 0.5
    score = 1 / (1 + np.exp(-rng.normal(is_male - 0.5, 1.5)))
    return pl.DataFrame(
        {
            "score": score,
            "y": rng.random(size) < score,
            "sex": np.where(is_male, "M", "F"),
            "hours": rng.normal(32 + 8 * is_male, 6).round(),
            "age": rng.normal(45, np.where(is_male, 5, 12)),
            "tenure": np.where(rng.random(size) < 0.1 + 0.4 * is_male, np.nan, rng.normal(-1.0 * is_male)),
            "sector": rng.choice(["care", "trades"], size),
        }
    )


def fit_scorecard(rows, features=("hours", "age", "tenure"), max_gap=0.1, **options):
    return eh.fit_policy(
        "score", "y", sensitive_features="sex", features=list(features), data=rows, max_gap=max_gap, **options
    )


def get_step_signs(policy):
    """Return by feature the signs of the steps between its ordered levels."""
    return {item.name: set(np.sign(np.diff(item.points[:-1]))) - {0} for item in policy.rule.features}


def test_points_are_monotone_by_default_and_missing_values_keep_their_own(people):
    policy = fit_scorecard(people)
    signs, tenure_points = get_step_signs(policy), policy.rule.features[2].points
    assert policy.certified
    assert (signs["hours"], signs["tenure"], len(signs["age"])) == ({-1}, {1}, 1)
    assert tenure_points[-1] < min(tenure_points[:-1])


def test_monotone_fixes_a_direction_or_frees_a_feature(people):
    policy = fit_scorecard(people, monotone={"hours": "increasing", "age": None, "tenure": "increasing"})
    signs = get_step_signs(policy)
    assert policy.certified
    assert signs["hours"] <= {1}
    assert (signs["age"], signs["tenure"]) == ({-1, 1}, {1})


def test_a_direction_that_prevents_the_repair_is_infeasible(people):
    with pytest.raises(eh.InfeasibleError, match="monotone"):
        fit_scorecard(people, ["hours"], max_gap=0.01, monotone={"hours": "increasing"})


@pytest.mark.parametrize(
    ("monotone", "text"),
    [({"hour": None}, "hour"), ({"hours": "up"}, "up"), (True, "True"), ({"sector": "increasing"}, "sector")],
)
def test_invalid_directions_are_rejected(people, monotone, text):
    with raises_input_error("monotone", text):
        fit_scorecard(people, ["hours", "sector"], monotone=monotone)


def test_monotone_without_a_scorecard_is_rejected(people):
    options = {"sensitive_features": "sex", "monotone": {"hours": None}}
    with raises_input_error("monotone"):
        eh.fit_policy("score", "y", data=people, **options)
    with raises_input_error("monotone"):
        eh.compare(["score", "hours"], "y", data=people, **options)
    with raises_input_error("monotone"):
        eh.FairClassifier(LogisticRegression(), **options).fit(people["sex", "hours"], people["y"])


def test_the_command_fits_the_same_rule(people, cli, tmp_path):
    people.write_parquet(path := tmp_path / "people.parquet")
    arguments = ["fit", path, "--score", "score", "--label", "y", "--group", "sex", "--max-gap", "0.1"]
    arguments += ["--feature", "hours", "--feature", "age", "-o", tmp_path / "policy.json"]
    exit_code, _, stderr = cli(*arguments, "--monotone", "age=up")
    assert (exit_code, "age=up" in stderr, (tmp_path / "policy.json").exists()) == (2, True, False)
    assert cli(*arguments, "--monotone", "age=none", "--monotone", "hours=decreasing")[0] == 0
    expected = fit_scorecard(people, ["hours", "age"], monotone={"age": None, "hours": "decreasing"})
    assert eh.Policy.load(tmp_path / "policy.json").rule == expected.rule


@pytest.mark.slow
def test_compare_passes_the_directions_to_each_scorecard(people, cli, tmp_path):
    people.write_parquet(path := tmp_path / "people.parquet")
    options = {"sensitive_features": "sex", "features": ["hours", "age"], "data": people}
    policies = eh.compare(["score"], "y", monotone={"age": None}, **options).policies
    assert policies
    for policy in policies.values():
        assert get_step_signs(policy) == {"hours": {-1}, "age": {-1, 1}}
    arguments = ["--score", "score", "--label", "y", "--group", "sex", "--feature", "hours"]
    assert "income" in cli("compare", path, *arguments, "--monotone", "income=none")[2]


@pytest.mark.parametrize("key", ["age", 3])
def test_the_estimator_takes_column_names_or_indices(people, key):
    model = eh.FairClassifier(
        LogisticRegression(),
        sensitive_features="sex",
        features=["hours", "age"],
        max_gap=0.15,
        monotone={key: None},
    ).fit(people["sex", "score", "hours", "age"], people["y"])
    assert get_step_signs(model.policy_) == {"hours": {-1}, "age": {-1, 1}}


@pytest.mark.slow
@pytest.mark.parametrize("attribute", ["sex", "race"])
def test_the_simulated_lender_gets_monotone_points(attribute):
    rows = lender.simulate_applications(40_000, np.random.default_rng(0))
    rows = lender.score_applications(lender.train_model(rows[:5000]), rows[5000:])
    features = ["income", "years_employed", "debt_ratio", "hours_per_week"]
    policy = eh.fit_policy(
        "score", "repaid", sensitive_features=attribute, features=features, data=rows, min_ratio=0.9
    )
    signs = get_step_signs(policy)
    assert any(signs.values())
    assert all(len(feature_signs) <= 1 for feature_signs in signs.values())


@pytest.mark.slow
def test_a_wide_table_with_several_groups_gets_monotone_points():
    rng = np.random.default_rng(0)
    group = rng.choice(3, 10_000)
    X = {f"x{j}": rng.normal((group == j % 3) * 1.5 / (1 + j) ** 0.5, 1) for j in range(40)}
    score = 1 / (1 + np.exp(-rng.normal(0.5 - group / 2, 1.5)))
    policy = eh.fit_policy(
        score, rng.random(10_000) < score, sensitive_features=group, features=X, max_gap=0.1
    )
    assert policy.certified
    assert all(len(signs) <= 1 for signs in get_step_signs(policy).values())


@pytest.mark.slow
def test_acs_occupations_stay_free_unless_given_a_direction(acs):
    options = {
        "sensitive_features": "SEX",
        "features": ["AGEP", "OCCP", "WKHP"],
        "data": acs[:50_000],
        "max_gap": 0.1,
    }
    policy = eh.fit_policy("score", "PINCP", **options)
    assert [len(signs) for signs in get_step_signs(policy).values()] == [1, 2, 1]
    assert len(policy.rule.features[1].points) == 301
    assert "are treated as category codes" in eh.policy_report(policy)
    ordered = eh.fit_policy("score", "PINCP", monotone={"OCCP": "decreasing"}, **options)
    assert get_step_signs(ordered)["OCCP"] <= {-1}


@pytest.mark.slow
def test_an_uncertified_acs_scorecard_is_near_its_limit_on_new_rows(acs):
    options = {"features": ACS_FEATURES, "max_gap": 0.02, "confidence": None}
    population = acs.rename({"PINCP": "label"})
    gaps = [evaluate_on_split(population, "SEX", 20_000, seed, **options)[1] for seed in range(6)]
    assert np.mean(gaps) == pytest.approx(0.02, abs=0.008)


def test_an_undeclared_sentinel_gets_a_note(people):
    rows = people.with_columns(hours=pl.when(pl.col("hours") == 30).then(-999).otherwise("hours"))
    assert "hours contains -999" in fit_scorecard(rows).notes[0]
    for parameter in ("missing_values", "keep_values"):
        assert "-999" not in " ".join(fit_scorecard(rows, **{parameter: {"hours": [-999]}}).notes)
