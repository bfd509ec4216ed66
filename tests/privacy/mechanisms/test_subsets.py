"""Reports that are subsets, for one column or for several as one answer."""

import json
import math

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.privacy import RandomizedResponse, Scheme, SubsetResponse, reconstruct
from experiments.subsets import compute_variance_inflation, make_subset_selection_table
from tests.assertions import raises_input_error
from tests.markers import mark_slow_except

SEXES, RACES = ["Female", "Male"], ["Asian", "Black", "White", "missing"]
SCHEME = Scheme({"sex_race": SubsetResponse({"sex": SEXES, "race": RACES}, epsilon=1)})
SCHEME_FILE = f"""format = 1
[sex_race]
mechanism = "subset_response"
epsilon = 1
values = {{ sex = {json.dumps(SEXES)}, race = {json.dumps(RACES)} }}
"""


def sample_people(rows, rng):
    """Sample a population in which only Black women are disadvantaged."""
    sex, race = rng.choice(SEXES, rows), rng.choice(RACES, rows, p=[0.2, 0.3, 0.4, 0.1])
    is_disadvantaged = (sex == "Female") & (race == "Black")
    score = 1 / (1 + np.exp(-rng.normal(0.3 - is_disadvantaged, 1.5)))
    return pl.DataFrame(
        {
            "sex": sex,
            "race": race,
            "region": rng.choice(["north", "south"], rows),
            "score": score,
            "label": (rng.random(rows) < score).astype(int),
            "hired": (score >= 0.5).astype(int),
            "proxy": np.where(rng.random(rows) < 0.8, is_disadvantaged, rng.random(rows) < 0.5),
        }
    )


def randomize_groups(table, rng):
    return table.drop("sex", "race").hstack(SCHEME.randomize(table, rng=rng))


def compute_true_rates(table, *names):
    known = table.filter(pl.col("race") != "missing") if "race" in names else table
    return {" x ".join(row[:-1]): row[-1] for row in known.group_by(names).agg(pl.mean("hired")).rows()}


@pytest.mark.parametrize("count", [9, 18])
def test_sample_size_is_within_ten_percent_of_all_subsets(count):
    mechanism = SubsetResponse(range(count), epsilon=1)
    assert len(mechanism.reports) <= 4 * count
    assert compute_variance_inflation(mechanism.table) <= 1.1 * compute_variance_inflation(
        make_subset_selection_table(count, 1)
    )


@pytest.mark.parametrize("epsilon", mark_slow_except([0.1, 0.5, 1, 2, 5], 1))
def test_every_size_has_stated_epsilon_and_competitive_variance(epsilon):
    for count in range(2, 41):
        mechanism = SubsetResponse(range(count), epsilon)
        weights = mechanism.weights
        assert (weights.sum(axis=1) == 2**52).all()
        assert epsilon - 1e-9 < np.log(weights.max(axis=0) / weights.min(axis=0)).max() <= epsilon
        randomized_response_multiple = compute_variance_inflation(
            RandomizedResponse(range(count), epsilon).table
        )
        assert compute_variance_inflation(mechanism.table) <= 1.1 * randomized_response_multiple


def test_worst_case_pair_maximizes_total_variation():
    table = SubsetResponse(range(18), epsilon=1).table
    first, second = SubsetResponse(range(18), epsilon=1).worst_case_pair
    assert np.abs(first - second).sum() == pytest.approx(np.abs(table[:, None] - table).sum(axis=2).max())


def test_subsets_match_stored_format():
    assert SubsetResponse(range(18), epsilon=1).reports[::18].tolist() == [
        "[0|1|3|5|9]",
        "[3|4|9|14|17]",
        "[1|4|6|12|15]",
        "[1|2|3|4|10]",
    ]


def test_report_contains_true_value_at_expected_rate():
    reports = SubsetResponse(list("abcdefghi"), epsilon=1).randomize(["c"] * 50_000)
    assert np.mean(np.char.find(reports, "c") >= 0) == pytest.approx(2 * math.e / (2 * math.e + 7), abs=0.012)


@pytest.mark.slow
def test_intervals_cover_attributes_and_intersections():
    rng = np.random.default_rng(0)
    population, covered = sample_people(200_000, rng), []
    views = [("sex",), ("race",), ("sex", "race"), ("region", "race"), ("sex", "region", "race")]
    truth = {" x ".join(view): compute_true_rates(population, *view) for view in views}
    for _ in range(60):
        sample = randomize_groups(population[rng.integers(len(population), size=40_000)], rng)
        report = eh.audit("hired", sensitive_features=["sex", "region", "race"], scheme=SCHEME, data=sample)
        result = report.to_dict()["attributes"]
        rates = [
            (result[name]["groups"][g]["selection_rate"], true_rate)
            for name in truth
            for g, true_rate in truth[name].items()
        ]
        covered.append([rate["low"] <= true_rate <= rate["high"] for rate, true_rate in rates])
    assert 0.93 <= np.mean(covered) <= 0.98
    assert np.mean(covered, axis=0).min() >= 0.85


def test_other_randomized_attribute_can_separate_components():
    rng = np.random.default_rng(0)
    table = sample_people(600_000, rng)
    scheme = Scheme({**SCHEME, "region": RandomizedResponse(["north", "south"], 3)})
    rows = table.select("hired").hstack(scheme.randomize(table, rng=rng))
    report = eh.audit("hired", sensitive_features=["race", "region", "sex"], scheme=scheme, data=rows)
    result = report.to_dict()["attributes"]["race x region x sex"]["groups"]
    truth = compute_true_rates(table, "race", "region", "sex")
    assert {name: group["selection_rate"]["value"] for name, group in result.items()} == pytest.approx(
        truth, abs=0.05
    )


@pytest.mark.slow
def test_scorecard_from_joint_report_satisfies_true_limits():
    rng = np.random.default_rng(0)
    table = sample_people(400_000, rng)
    options = {"sensitive_features": ["sex", "race"], "features": ["proxy"], "scheme": SCHEME}
    policy = eh.fit_policy(
        "score", "label", data=randomize_groups(table, rng), max_gap=0.2, intersections=True, **options
    )
    decided = table.with_columns(hired=policy.predict(table["score"], features=table))
    assert np.ptp(list(compute_true_rates(table, "sex", "race").values())) > 0.2
    assert policy.certified
    assert np.ptp(list(compute_true_rates(decided, "sex", "race").values())) <= 0.2


def test_lazy_frames_and_stored_tallies_give_same_audit(tmp_path):
    rng = np.random.default_rng(0)
    rows, options = (
        randomize_groups(sample_people(5000, rng), rng),
        {"sensitive_features": ["sex", "race"], "scheme": SCHEME},
    )
    expected = eh.audit("hired", data=rows, **options).to_dict()
    assert eh.audit("hired", data=rows.lazy(), **options).to_dict() == expected
    both = dict.fromkeys(["sex", "race"], "sex_race_randomized")
    eh.Tally.of_decisions("hired", data=rows, sensitive_features=both).save(tmp_path / "tally.json")
    assert eh.audit(eh.Tally.load(tmp_path / "tally.json"), scheme=SCHEME).to_dict() == expected


def test_commands_support_joint_reports(cli, tmp_path):
    table = sample_people(150_000, np.random.default_rng(0))
    table.with_columns(pl.col("race").replace("missing", None)).write_csv(tmp_path / "true.csv")
    (tmp_path / "scheme.toml").write_text(SCHEME_FILE)
    assert Scheme.load(tmp_path / "scheme.toml") == SCHEME
    scheme, output = ("--scheme", tmp_path / "scheme.toml"), tmp_path / "reports.csv"
    exit_code, _, stderr = cli("randomize", tmp_path / "true.csv", *scheme, "--keep", "race", "-o", output)
    assert (exit_code, "--keep race" in stderr, output.exists()) == (2, True, False)
    assert cli("randomize", tmp_path / "true.csv", *scheme, "--keep", "hired", "-o", output)[0] == 0
    assert pl.read_csv(output).columns == ["hired", "sex_race_randomized"]

    groups = ("--group", "sex", "--group", "race")
    exit_code, stdout, stderr = cli(
        "audit", output, "--decision", "hired", *groups, *scheme, "--format", "json"
    )
    assert exit_code == 0, stderr
    result = json.loads(stdout)["attributes"]["sex x race"]["groups"]
    rates = {name: group["selection_rate"]["value"] for name, group in result.items()}
    assert rates == pytest.approx(compute_true_rates(table, "sex", "race"), abs=0.1)  # six standard errors
    exit_code, stdout, stderr = cli("reconstruct", output, *scheme)
    assert (exit_code, "Female x Black" in stdout) == (0, True), stderr


def test_joint_shares_are_reconstructed():
    rng = np.random.default_rng(0)
    result = reconstruct(SCHEME.randomize(sample_people(200_000, rng), rng=rng), SCHEME)
    assert result.probabilities == pytest.approx(np.tile([0.1, 0.15, 0.2, 0.05], 2), abs=0.012)


def test_rules_classify_subset_reports():
    rng = np.random.default_rng(0)
    scheme, values = {"n": SubsetResponse(range(8), 1)}, rng.integers(8, size=20_000)
    reports = Scheme(scheme).randomize({"n": values}, rng=rng)
    model = eh.GlobalDecisionClassifier(scheme, lambda records: records[:, 0] < 4).fit(reports)
    by_class = scheme["n"].table.reshape(2, 4, -1).mean(axis=1)
    best_possible = by_class.max(axis=0).sum() / 2
    assert np.mean(model.predict(reports) == (values < 4)) == pytest.approx(best_possible, abs=0.015)


@pytest.mark.parametrize(
    ("call", "parameter", "expected_text"),
    [
        (lambda: SubsetResponse({"sex": SEXES}, 1), "values", "'sex'"),
        (lambda: SubsetResponse({"a": range(20), "b": range(20)}, 1), "values", "400"),
        (lambda: Scheme({**SCHEME, "sex": RandomizedResponse(SEXES, 1)}), "scheme", "'sex'"),
        (lambda: SCHEME.encode_reports({"sex_race": ["Female x Black"]}), "scheme", "'Female x Black'"),
        (lambda: SCHEME.randomize({"sex": ["Male"], "race": ["secret"]}), "values", "race, index 0"),
        (
            lambda: eh.audit(
                [0, 1],
                sensitive_features={
                    "sex": SCHEME["sex_race"].reports[:2],
                    "race": SCHEME["sex_race"].reports[1::-1],
                },
                scheme=SCHEME,
            ),
            None,
            "differ",
        ),
    ],
)
def test_invalid_arguments_are_rejected(call, parameter, expected_text):
    with raises_input_error(parameter, expected_text):
        call()


@pytest.mark.services
def test_browser_samples_from_same_table(browser):
    script = """async (source) => {
        const m = await import(URL.createObjectURL(new Blob([source], {type: 'text/javascript'})));
        const rows = m.values.sex.flatMap((sex) => m.values.race.map((race) => m.weights("sex_race", {sex,
        race}))); const drawn = Array.from({length: 40000}, () => m.randomize({sex: "Male", race: ""}));
        return JSON.stringify([rows, drawn]); }"""
    with browser.new_context() as context:
        rows, drawn = json.loads(context.new_page().evaluate(script, SCHEME.to_js()))
    mechanism = SCHEME["sex_race"]
    assert rows == mechanism.weights.tolist()
    assert np.log(np.max(rows, axis=0) / np.min(rows, axis=0)).max() == pytest.approx(1, abs=1e-9)
    observed = np.bincount(
        SCHEME.encode_reports(pl.DataFrame(drawn))["sex_race"], minlength=len(mechanism.reports)
    )
    assert np.abs((observed / 40_000 - mechanism.table[-1]).cumsum()).max() < 0.015


def test_plan_selects_smallest_design(cli):
    shares = {"sex": [0.5, 0.5], "race": [1 / 9] * 9}
    plan, true_groups = (
        eh.plan(precision=0.05, shares=shares, epsilon=1),
        eh.plan(precision=0.05, shares=shares),
    )
    multiples = {name: rows / true_groups.rows for name, rows in plan.designs.items()}
    assert plan.cheapest == "subset_response"
    assert multiples["subset_response"] < multiples["randomized_response"] / 1.8 < multiples["apart"] / 18
    assert plan.rows == plan.designs["randomized_response"]
    mechanism = SubsetResponse({"sex": SEXES, "race": range(9)}, 1)
    assert eh.plan(precision=0.05, shares=shares, mechanism=mechanism).rows == plan.designs["subset_response"]
    assert eh.plan(precision=0.05, epsilon=1).cheapest == "randomized_response"

    attributes = ("--attribute", "sex=0.5,0.5", "--attribute", "race=0.6,0.2,0.1,0.1")
    exit_code, output, _ = cli("plan", "--precision", 0.05, "--epsilon", 1, *attributes)
    assert (exit_code, 'cheapest design is "subset response"' in output) == (0, True)
