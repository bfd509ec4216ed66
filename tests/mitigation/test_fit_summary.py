"""A fit's summary, its warnings about the input, and its report of the columns that it uses."""

import numpy as np
import polars as pl
import pytest

import evenhand as eh


def make_people(size=5000):
    random = np.random.default_rng(0)
    male, white = random.random((2, size)) < 0.5
    score = 1 / (1 + np.exp(-random.normal(0.5 * male + 0.5 * white - 0.5, 1.5)))
    return pl.DataFrame(
        {
            "score": score,
            "outcome": np.where(random.random(size) < score, "repaid", "default"),
            "sex": np.where(male, "M", "F"),
            "race": np.where(white, "W", "B"),
            "title": np.where(male != (np.arange(size) == 0), "Mr", "Ms"),
            "trade": np.where(male != (random.random(size) < 0.12), "builder", "nurse"),
            "hours": random.normal(40 + 5 * male, 5),
            **{f"vote{k}": (score + random.normal(0, 0.2, size) > 0.5).astype(int) for k in range(3)},
        }
    )


PEOPLE = make_people()


@pytest.fixture
def run_fit(cli, tmp_path):
    def run_command(*flags, people=PEOPLE):
        people.write_csv(tmp_path / "people.csv")
        reference = ["--score", "score", "--label", "outcome", "--positive", "repaid", "--confidence", "none"]
        code, out, err = cli(
            "fit", tmp_path / "people.csv", *reference, *flags, "-o", tmp_path / "policy.json"
        )
        return code, " ".join((out + err).split())

    return run_command


@pytest.mark.parametrize("method", [[], ["--feature", "hours"]])
def test_a_mistyped_outcome_is_named(run_fit, method):
    mistyped = PEOPLE.with_columns(PEOPLE["outcome"].clone().scatter(7, "repiad"))
    code, message = run_fit("--group", "sex", *method, people=mistyped)
    assert code == 0
    assert "repiad" in message


def test_an_ensemble_counts_rows_and_not_their_people_where_votes_are_missing():
    people = PEOPLE.with_columns(PEOPLE["vote0"].clone().scatter(range(100), None), n=30)
    policy = eh.fit_policy(
        ["vote0", "vote1", "vote2"],
        "outcome",
        data=people,
        pos_label="repaid",
        sensitive_features="sex",
        counts="n",
        method="ensemble",
        deprived="F",
        max_gap=0.2,
    )
    assert (policy.summary["rows"], policy.summary["skipped_rows"]) == (4900, 100)


def test_a_feature_that_is_sex_in_all_but_one_row_is_rejected(run_fit, tmp_path):
    code, message = run_fit("--group", "sex", "--feature", "title")
    assert code == 2
    assert all(name in message for name in ("title", "sex", "--feature"))
    assert not (tmp_path / "policy.json").exists()


def test_a_scorecard_by_race_reports_that_it_uses_sex(run_fit):
    code, message = run_fit("--group", "race", "--feature", "sex", "--max-gap", "0.2")
    assert code == 0
    assert "does not use race" in message
    assert "the score and sex" in message


def test_a_strong_proxy_is_named_and_a_weak_one_is_not(run_fit, tmp_path):
    output = run_fit("--group", "sex", "--feature", "trade")[1]
    assert all(text in output for text in ("strong proxy", "trade"))
    (proxy,) = eh.Policy.load(tmp_path / "policy.json").certificate.proxies
    assert (proxy.attribute, proxy.features) == ("sex", ("trade",))
    assert proxy.strength == pytest.approx(0.88, abs=0.005)
    code, message = run_fit("--group", "sex", "--feature", "hours")
    assert code == 0
    assert "strong proxy" not in message


def test_adult_relationship_is_a_strong_proxy_for_sex(adult):
    policy = eh.fit_policy(
        "score", "label", sensitive_features="sex", features=["relationship", "age"], data=adult
    )
    assert [(proxy.attribute, proxy.features) for proxy in policy.certificate.proxies] == [
        ("sex", ("relationship",))
    ]


def test_the_summary_has_every_metric_gap_before_and_after(adult):
    policy = eh.fit_policy("score", "label", sensitive_features="sex", data=adult)
    decisions = {
        "before": adult["score"] >= 0.5,
        "after": policy.predict(adult["score"], sensitive_features=adult),
    }
    metric_gaps = policy.summary["metric_gaps"]["sex"]
    assert len(metric_gaps) == 6
    for stage, decision in decisions.items():
        audit = eh.audit(decision, y_true=adult["label"], sensitive_features=adult.select("sex"))
        expected_gaps = audit.to_dict()["attributes"]["sex"]["gaps"]
        for name, gaps in metric_gaps.items():
            assert gaps[stage] == pytest.approx(expected_gaps[name]["value"])


def test_an_attribute_name_is_not_parsed_as_an_intersection():
    rows = PEOPLE.rename({"sex": "sex x age"})
    policy = eh.fit_policy(
        "score", sensitive_features="sex x age", features=["hours"], data=rows, max_gap=0.1
    )
    assert policy.certificate["sex x age"].components == ("sex x age",)
    assert "sex or age" not in " ".join(repr(policy).split())
