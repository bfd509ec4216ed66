"""The methods "offsets" and "quantiles": optimality, coverage, small groups and output formats."""

import json
import sqlite3

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.special import softmax
from scipy.stats import norm

import evenhand as eh
from experiments.classes_and_scores import compute_max_gap
from experiments.linear_programs import maximize_expected_accuracy, minimize_squared_displacement
from tests.assertions import raises_input_error

TIERS = ["low", "mid", "it's high"]
parametrize_methods = pytest.mark.parametrize("method", ["offsets", "quantiles"])


def make_rows(method, rows, seed=0, shares=(0.5, 0.5)):
    """Return scores or probabilities that increase with the group code, and the groups."""
    rng = np.random.default_rng(seed)
    code = rng.choice(len(shares), rows, p=shares)
    score = rng.normal(0.7 * code, 1)
    if method == "offsets":
        score = softmax(np.outer(score, [-1, 0, 1]) + rng.normal(0, 0.7, (rows, 3)), axis=1)
    return score, np.array(list("abcdef"))[code]


def fit_method(method, scores, group, **options):
    return eh.fit_policy(scores, method=method, sensitive_features=group, **options)


@pytest.mark.parametrize("seed", range(8))
def test_offsets_come_within_a_rounding_of_the_linear_program(seed):
    probabilities, group = make_rows("offsets", 300, seed, [(0.5, 0.5), (0.3, 0.3, 0.4)][seed % 2])
    predictions = fit_method("offsets", probabilities, group, confidence=None).predict(
        probabilities, sensitive_features=group
    )
    accuracy = probabilities[np.arange(300), predictions].mean()
    two_people = 2 / np.unique(group, return_counts=True)[1].min()
    assert compute_max_gap(predictions, group) <= 0.05 + 1e-9
    assert accuracy <= maximize_expected_accuracy(probabilities, [group], 0.05) + 1e-9
    assert accuracy >= maximize_expected_accuracy(probabilities, [group], 0.05 - two_people)


def test_offsets_for_two_attributes_reach_the_linear_program():
    probabilities, group = make_rows("offsets", 1000)
    other = np.where(probabilities[:, 1] + np.random.default_rng(1).normal(0, 0.3, 1000) > 0.3, "x", "y")
    groups = {"one": group, "other": other}
    policy = fit_method("offsets", probabilities, groups, confidence=None, intersections=False)
    predictions = policy.predict(probabilities, sensitive_features=groups)
    assert max(compute_max_gap(predictions, group), compute_max_gap(predictions, other)) <= 0.05 + 1e-9
    best = maximize_expected_accuracy(probabilities, [group, other], 0.05)
    assert probabilities[np.arange(1000), predictions].mean() == pytest.approx(best, abs=0.002)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_quantiles_come_within_a_rounding_of_the_linear_program(seed):
    scores, group = make_rows("quantiles", 120, seed, [(0.5, 0.5), (0.3, 0.3, 0.4)][seed % 2])
    new = fit_method("quantiles", scores, group, confidence=None, max_gap=0.1).predict(
        scores, sensitive_features=group
    )
    grid, one_person = (
        np.linspace(scores.min(), scores.max(), 60),
        1 / np.unique(group, return_counts=True)[1].min(),
    )
    assert compute_max_gap(new, group) <= 0.1 + 1e-9
    squared_change = np.mean((new - scores) ** 2)
    assert (
        squared_change >= minimize_squared_displacement(scores, [group], 0.1, grid) - (grid[1] - grid[0]) ** 2
    )
    assert squared_change <= minimize_squared_displacement(scores, [group], 0.1 - one_person, grid)


@pytest.mark.slow
def test_certified_quantiles_hold_at_every_threshold_of_a_known_population():
    cuts, old, broken, certified = np.linspace(-4, 5, 400), np.linspace(-7.5, 8, 3000), 0, 0
    for seed in range(60):
        policy = fit_method("quantiles", *make_rows("quantiles", 6000, seed))
        new = [policy.predict(old, sensitive_features=np.full(len(old), group)) for group in "ab"]
        a, b = (norm.cdf(np.interp(cuts, item, old), mean) for item, mean in zip(new, (0, 0.7), strict=True))
        certified += policy.certified
        broken += policy.certified and np.abs(a - b).max() > 0.05
    assert certified >= 54
    assert broken <= 3


@pytest.mark.slow
def test_certified_offsets_hold_in_the_population():
    (all_rows, group), broken, certified = make_rows("offsets", 100_000), 0, 0
    group = (group == "b").astype(int)
    for seed in range(40):
        sampled = np.random.default_rng(seed).integers(100_000, size=6000)
        policy = fit_method("offsets", all_rows[sampled], group[sampled])
        certified += policy.certified
        broken += (
            policy.certified
            and compute_max_gap(policy.predict(all_rows, sensitive_features=group), group) > 0.05
        )
    assert certified >= 36
    assert broken <= 2


@parametrize_methods
def test_the_certificate_gives_the_gap_of_the_predictions(method):
    scores, group = make_rows(method, 12_000, shares=(0.4, 0.3, 0.3))
    policy = fit_method(method, scores, group, max_gap=0.08)
    gap = compute_max_gap(policy.predict(scores, sensitive_features=group), group)
    assert policy.certified
    assert policy.certificate["group"].value == pytest.approx(gap)
    assert policy.to_json() == fit_method(method, scores, group, max_gap=0.08).to_json()


@parametrize_methods
def test_a_model_within_the_limit_is_unchanged(method):
    scores, group = make_rows(method, 3000)
    policy = fit_method(method, scores, group, max_gap=0.6)
    unrepaired = scores if method == "quantiles" else scores.argmax(axis=1)
    assert policy.certified
    assert (policy.predict(scores, sensitive_features=group) == unrepaired).all()


@pytest.mark.slow
@parametrize_methods
def test_small_rounding_violations_are_repaired(method):
    """Rounding to whole people leaves some of these fits over the limit by far less than one person."""
    for seed in range(60):
        scores, group = make_rows(method, 2000, seed)
        assert fit_method(method, scores, group, confidence=None).certificate["group"].is_satisfied_in_sample


@parametrize_methods
def test_each_attribute_keeps_its_own_limit_beside_a_undersized_cell(method):
    scores, group = make_rows(method, 16_000)
    site = np.where(np.arange(16_000) % 2 == 0, "north", "south")
    # Site "east" is nearly all of one group, so its other cell is tiny.
    site[:6000][(group[:6000] == "a") | (np.arange(6000) < 20)] = "east"
    groups = {"group": group, "site": site}
    policy = fit_method(method, scores, groups, max_gap={"group": 0.05, "site": 0.1})
    predictions = policy.predict(scores, sensitive_features=groups)
    assert policy.certified
    for name, column in groups.items():
        assert policy.certificate[name].value == pytest.approx(compute_max_gap(predictions, column))
    assert policy.rule.cells[1, 0] in (
        policy.rule.cells[0, 0],
        policy.rule.cells[1, 1],
        policy.rule.cells[1, 2],
    )


def test_a_tight_limit_gets_more_knots():
    scores, group = make_rows("quantiles", 10_000)
    policy = fit_method("quantiles", scores, group, max_gap=0.002, confidence=None)
    assert compute_max_gap(policy.predict(scores, sensitive_features=group), group) <= 0.002


def test_new_scores_keep_their_order_within_a_group():
    policy = fit_method("quantiles", *make_rows("quantiles", 5000))
    knots = np.array(policy.rule.cells[0,].input_knots)
    old = np.sort(np.r_[np.linspace(-50, 50, 5000), knots, np.nextafter(knots, -np.inf)])
    assert (np.diff(policy.predict(old, sensitive_features=["a"] * len(old))) >= 0).all()


@parametrize_methods
def test_an_undersized_group_is_reported_and_affects_no_other(method):
    scores, group = make_rows(method, 8000)
    more = np.concatenate([scores, scores[np.argsort(scores.reshape(8000, -1)[:, 0])[:6]]])
    with_tiny = np.append(group, ["z"] * 6)
    policy, without = fit_method(method, more, with_tiny), fit_method(method, scores, group)
    assert not policy.certified
    assert (policy.certificate["group"].tiny, policy.certificate["group"].covered) == (("z",), ("a", "b"))
    assert policy.rule.cells[2,] == policy.rule.default
    assert policy.predict(scores, sensitive_features=group) == pytest.approx(
        without.predict(scores, sensitive_features=group)
    )
    assert fit_method(method, more, with_tiny, exclude_small=True).certified


@parametrize_methods
def test_a_small_group_is_constrained_and_the_large_ones_are_certified(method):
    scores, group = make_rows(method, 12_000, shares=(0.49, 0.49, 0.02))
    finding = fit_method(method, scores, group).certificate["group"]
    assert (finding.certified, finding.is_satisfied_in_sample, set(finding.covered)) == (
        False,
        True,
        {"a", "b"},
    )
    assert [short.group for short in finding.short_groups] == ["c"]


@parametrize_methods
def test_nonresponse_values_are_constrained_as_one_group(method):
    scores, group = make_rows(method, 15_000, shares=(0.3, 0.3, 0.2, 0.2))
    output = np.where(group == "c", "Prefer not to say", np.where(group == "d", None, group))
    policy = fit_method(method, scores, output, max_gap=0.08)
    # These rows score far higher than the others, so the true groups' rates are not identified.
    assert [blocker.cause for blocker in policy.certificate["group"].blockers] == ["unknown_groups"]
    assert (
        compute_max_gap(policy.predict(scores, sensitive_features=output), np.where(group == "d", "c", group))
        < 0.08
    )


@parametrize_methods
def test_repeating_people_adds_no_evidence_and_counts_are_rows(method):
    scores, group = make_rows(method, 600)
    repeated_indices = np.tile(np.arange(600), 20)
    assert not fit_method(
        method, scores[repeated_indices], group[repeated_indices], person=repeated_indices
    ).certified
    counted = fit_method(method, scores, group, counts=np.full(600, 20))
    assert counted.certified
    assert counted.certificate["group"].bound == pytest.approx(
        fit_method(method, scores[repeated_indices], group[repeated_indices]).certificate["group"].bound,
        abs=0.002,
    )


@parametrize_methods
def test_limits_apply_to_weighted_rates_within_strata(method):
    scores, group = make_rows(method, 4000)
    weight = np.where((group == "a") & (scores.reshape(4000, -1)[:, -1] > 0.4), 3, 1)
    site = np.arange(4000) % 2
    policy = fit_method(method, scores, group, sample_weight=weight, control_features=site, confidence=None)
    predictions = policy.predict(scores, sensitive_features=group, control_features=site)
    for stratum in (0, 1):
        rows = np.repeat(np.arange(4000), weight * (site == stratum))
        assert 0.03 < compute_max_gap(predictions[rows], group[rows]) <= 0.05 + 1e-9


@parametrize_methods
def test_ties_that_cannot_be_split_are_explained(method):
    scores = np.repeat([0.1, 0.9, 0.1, 0.9], [700, 300, 300, 700])
    scores = scores if method == "quantiles" else np.column_stack([scores, 1 - scores])
    with pytest.raises(eh.InfeasibleError, match=r"70\.0%"):
        fit_method(method, scores, np.repeat(["a", "b"], 1000))


def test_a_tie_common_to_the_groups_is_unchanged():
    scores, group = make_rows("quantiles", 10_000)
    claims = np.where(np.arange(10_000) % 3 == 0, 0, np.exp(scores))
    policy = fit_method("quantiles", claims, group)
    assert policy.certified
    assert policy.predict([0, 0], sensitive_features=["a", "b"]).tolist() == [0, 0]
    assert "cannot be split" in policy.notes[0]


@parametrize_methods
def test_rows_without_a_score_are_skipped_and_those_without_an_outcome_count(method):
    scores, group = make_rows(method, 3000)
    y = np.arange(3000.0) % 3
    y[:1000], scores[-10:] = np.nan, np.nan
    policy = fit_method(method, scores, group, y=y)
    predictions = policy.predict(scores[1000:-10], sensitive_features=group[1000:-10])
    expected = np.mean(
        predictions == y[1000:-10] if method == "offsets" else (predictions - y[1000:-10]) ** 2
    )
    assert [policy.summary[key] for key in ("rows", "skipped_rows", "missing_outcomes")] == [2990, 10, 1000]
    assert policy.summary["after"] == pytest.approx(expected)


@parametrize_methods
@pytest.mark.parametrize(
    "option",
    [
        {"min_ratio": 0.8},
        {"constraints": "equalized_odds"},
        {"lottery": True},
        {"level_up": True},
        {"threshold": 0},
        {"selection_rate": 0.2},
        {"max_selection_rate": 0.2},
        {"adverse": True},
        {"objective": "balanced_accuracy"},
        {"false_positive_cost": 2},
        {"pos_label": 1},
        {"curve": True},
        {"features": np.zeros(100)},
        {"weights": np.ones(3)},
        {"missing_outcomes": "random"},
        {"theta": 0.6},
    ],
    ids=lambda option: next(iter(option)),
)
def test_options_for_binary_decisions_are_rejected(method, option):
    with raises_input_error(next(iter(option)), method):
        fit_method(method, *make_rows(method, 100), **option)


def test_classes_must_fit_the_columns_and_the_outcomes():
    probabilities, group = make_rows("offsets", 300)
    with raises_input_error("classes", 3):
        fit_method("offsets", probabilities, group, classes=["a", "b"])
    with raises_input_error("classes", "'top'"):
        fit_method("offsets", probabilities, group, classes=TIERS, y=["top"] * 300)
    with raises_input_error(None, "probabilities"):
        fit_method("offsets", 3 * probabilities, group)
    with raises_input_error("classes", "quantiles"):
        fit_method("quantiles", probabilities[:, 0], group, classes=TIERS)
    assert fit_method("offsets", probabilities, group, y=["z", "x", "y"] * 100).rule.classes == (
        "x",
        "y",
        "z",
    )


@pytest.fixture(scope="module", params=["offsets", "quantiles"])
def deployed(request):
    """Return a policy, a frame whose first row has no score, and the others' scores."""
    scores, group = make_rows(request.param, 2000)
    frame = pl.DataFrame(scores, orient="row" if scores.ndim > 1 else "col")
    names, frame = frame.columns, frame.with_columns(sex=pl.Series(group))
    classes = {"classes": TIERS} if request.param == "offsets" else {}
    missing = frame.head(1).with_columns(column_0=pl.lit(None, pl.Float64))
    frame = pl.concat([missing, frame])
    return fit_method(request.param, names, "sex", data=frame, max_gap=0.1, **classes), frame, scores


def test_every_engine_gives_the_same_values_and_reasons(deployed):
    policy, frame, scores = deployed
    values = [None, *policy.predict(scores, sensitive_features=frame["sex"][1:]).tolist()]
    reasons = policy.explain(scores, sensitive_features=frame["sex"][1:])
    results = [
        policy.apply(frame),
        policy.apply(frame.lazy()).collect(),
        pl.from_arrow(policy.apply(frame.to_arrow())),
        pl.from_pandas(policy.apply(pd.DataFrame(frame.to_dict(as_series=False)))),
        policy.apply(duckdb.from_arrow(frame.to_arrow())).pl(),
    ]
    alone = policy.decide(frame.row(1, named=True))
    assert (alone.decision, alone.reason) == (values[1], reasons[0])
    for result in results:
        assert result["decision"].to_list() == values
        assert result["reason"].to_list() == ["No decision. The score is missing or unusable.", *reasons]
    database = sqlite3.connect(":memory:")
    database.execute(f"CREATE TABLE people ({', '.join(frame.columns)})")
    database.executemany(f"INSERT INTO people VALUES ({', '.join('?' * frame.width)})", frame.rows())
    assert [value for (value,) in database.execute(f"SELECT {policy.to_sql('sqlite')} FROM people")] == values
    database.close()


def test_a_saved_policy_round_trips_and_an_edit_invalidates_it(deployed, tmp_path):
    policy = deployed[0]
    policy.save(tmp_path / "policy.json")
    assert eh.Policy.load(tmp_path / "policy.json") == policy
    saved = json.loads(policy.to_json())
    numbers = saved["rule"]["cells"][0]["offsets" if policy.method == "offsets" else "new"]
    numbers[0] -= 0.1
    edited = eh.Policy.from_dict(saved)
    assert policy.certified and edited.certificate.lapsed and not edited.summary
    numbers.pop()
    with pytest.raises(eh.InputError, match=r"damaged.*\$\.rule\.cells\[0\]"):
        eh.Policy.from_dict(saved)


def test_an_unseen_group_is_rejected(deployed):
    policy, _, scores = deployed
    with raises_input_error(None, "sex", "'q'"):
        policy.predict(scores[:1], sensitive_features=["q"])


def test_the_commands_fit_apply_and_export(deployed, cli, tmp_path):
    policy, frame, _ = deployed
    people_file, saved, out = tmp_path / "people.csv", tmp_path / "policy.json", tmp_path / "out.csv"
    labels = [" LOW", "mid", ""] if policy.method == "offsets" else ["1.5", "2", ""]
    frame.with_columns(y=pl.Series(labels * 667)).write_csv(people_file)
    flags = [part for name in policy.members for part in ("--score", name)]
    flags += ["--classes", ",".join(TIERS)] if policy.method == "offsets" else []
    command = ["fit", people_file, "--method", policy.method, *flags, "--group", "sex", "--label", "y"]
    code, stdout, error = cli(*command, "--max-gap", "0.1", "-o", saved)
    assert code == 0, error
    assert eh.Policy.load(saved).summary["missing_outcomes"] == 667
    assert "Certified" in stdout
    assert cli("apply", saved, people_file, "-o", out)[0] == 0
    assert pl.read_csv(out)["decision"].to_list() == policy.apply(frame)["decision"].to_list()
    sql = cli("export", saved, "--to", "sql")[1]
    assert (
        duckdb.from_arrow(frame.to_arrow())
        .project(f"{sql} AS d")
        .pl()["d"]
        .equals(pl.read_csv(out)["decision"])
    )


def test_probabilities_that_do_not_sum_to_one_are_rejected():
    probabilities, group = make_rows("offsets", 300)
    probabilities[17] = 0
    with raises_input_error(None, 17):
        fit_method("offsets", probabilities, group)


def test_probabilities_stay_probabilities_beyond_the_fitting_scores():
    rng = np.random.default_rng(0)
    group = rng.integers(2, size=4000)
    policy = eh.fit_policy(
        rng.uniform(0.1, 0.5, 4000) + 0.4 * group, sensitive_features=group, method="quantiles"
    )
    for group_code in (0, 1):
        new = policy.predict(np.linspace(0, 1, 201), sensitive_features=[group_code] * 201)
        assert (new[0], new[-1]) == (0, 1)
        assert (np.diff(new) >= 0).all()


def test_columns_in_another_order_than_their_classes_are_rejected():
    rng = np.random.default_rng(0)
    names, chances = ["low", "mid", "high"], rng.dirichlet([1, 1, 1], 2000)
    y = [rng.choice(names, p=row) for row in chances]
    options = {"sensitive_features": np.arange(2000) % 2, "method": "offsets"}
    with raises_input_error("classes", "'low', 'mid', 'high'"):
        eh.fit_policy(chances, y, **options)
    with raises_input_error("classes"):
        eh.fit_policy(dict(zip(names, chances.T, strict=True)), classes=names[::-1], **options)
    assert set(
        eh.fit_policy(chances, y, classes=names, **options).predict(chances, sensitive_features=[0] * 2000)
    ) == set(names)


def test_a_sentinel_outcome_of_quantiles_is_an_error_that_missing_values_resolves():
    scores, group = make_rows("quantiles", 2000)
    rows = pl.DataFrame({"score": scores, "sex": group, "pay": np.where(np.arange(2000) < 100, 9999, scores)})
    with raises_input_error("missing_values", "pay", 9999):
        fit_method("quantiles", "score", "sex", y="pay", data=rows)
    policy = fit_method("quantiles", "score", "sex", y="pay", data=rows, missing_values={"pay": [9999]})
    assert (policy.summary["missing_outcomes"], policy.summary["before"]) == (100, 0)


def test_an_unnamed_score_array_is_called_score_in_keep_values():
    scores, group = make_rows("quantiles", 2000)
    scores[:100] = 9999
    policy = fit_method("quantiles", scores, group, keep_values={"score": [9999]}, max_gap=0.1)
    assert policy.score_range[1] == 9999
