"""Files stored by release 0.2.0 load without loss and give the same results.

Commit 2756040 wrote `0.2.0/` from seeded synthetic data; never regenerate or edit it. The policies were
fitted on 12,000 rows from the distribution of `people.csv`. The tallies and `monitors/weighted.json` count
its first 200 rows. `expected/` holds that commit's results, without prose (`notes` and `omitted`).

These tests use only the names that the release's user docs show.
"""

import hashlib
import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.privacy import Scheme, SubsetResponse, reconstruct

RELEASE_DIRECTORY = Path(__file__).parent / "0.2.0"
ROWS = pl.read_csv(RELEASE_DIRECTORY / "people.csv")

POLICY_NAMES = [
    "adverse",
    "bands",
    "ensemble",
    "from_file",
    "lottery",
    "offsets",
    "quantiles",
    "reject_option",
    "scorecard",
    "scorecard_banded",
    "scorecard_level_up",
    "scorecard_probabilities",
    "scorecard_randomized",
    "small_group",
    "strata",
    "thresholds",
    "two_attributes",
]
TALLY_NAMES = ["decisions", "decisions_weighted", "scores", "scores_unlabelled", "scores_weighted"]
MONITOR_NAMES = ["counts", "weighted"]


def get_path(directory, name):
    return RELEASE_DIRECTORY / directory / f"{name}.json"


def read_json(directory, name):
    return json.loads(get_path(directory, name).read_text())


def load_policy(name):
    return eh.Policy.load(get_path("policies", name))


def assert_contains(actual, expected, tolerance=1e-9, path="$"):
    """Assert that `actual` has every key and value of `expected`, with floats within a relative `tolerance`.

    Additional keys are allowed.
    """
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path}.{key}"
            assert_contains(actual[key], value, tolerance, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, tolerance, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=tolerance, abs=tolerance / 1000), path
    else:
        assert actual == expected, path


def get_attributes(instance, expected):
    """Return the attributes of `instance` that `expected` has as keys."""
    return {name: getattr(instance, name) for name in expected}


@pytest.mark.parametrize(
    "actual",
    [{}, {"rates": []}, {"rates": [{}]}, {"rates": [{"low": 0.2501}]}, {"rates": [{"low": None}]}],
)
def test_lost_key_or_changed_value_is_detected(actual):
    with pytest.raises(AssertionError):
        assert_contains(actual, {"rates": [{"low": 0.25}]})


@pytest.mark.parametrize(
    ("stored_class", "directory", "name"),
    [
        *((eh.Policy, "policies", name) for name in POLICY_NAMES),
        *((eh.Tally, "tallies", name) for name in [*TALLY_NAMES, "reports"]),
        *((eh.Watch, "monitors", name) for name in MONITOR_NAMES),
    ],
)
def test_load_then_save_preserves_every_key_and_value(stored_class, directory, name, tmp_path):
    stored_class.load(get_path(directory, name)).save(tmp_path / "saved.json")
    saved, stored = json.loads((tmp_path / "saved.json").read_text()), read_json(directory, name)
    assert saved.pop("format") >= stored.pop("format")
    assert_contains(saved, stored, tolerance=0)


@pytest.mark.parametrize("name", POLICY_NAMES)
def test_policy_gives_same_decisions(name, cli, tmp_path):
    policy, expected = load_policy(name), read_json("expected", f"policy_{name}")
    assert (policy.method, list(policy.columns)) == (expected["method"], expected["columns"])
    assert policy.apply(ROWS)["decision"].to_list() == expected["decisions"]

    for row, decision in zip(ROWS.head(20).to_dicts(), expected["decisions"], strict=False):
        if decision is not None:  # `decide` raises an error for a missing score.
            assert policy.decide(row).decision == decision

    output_path = tmp_path / "decisions.csv"
    assert (
        cli("apply", get_path("policies", name), RELEASE_DIRECTORY / "people.csv", "-o", output_path)[0] == 0
    )
    assert pl.read_csv(output_path)["decision"].to_list() == expected["decisions"]


@pytest.mark.parametrize("name", POLICY_NAMES)
def test_policy_keeps_digest_and_certificate(name):
    policy, expected = load_policy(name), read_json("expected", f"policy_{name}")
    assert policy.to_dict()["digest"] == expected["digest"]
    assert not policy.certificate.lapsed
    assert (policy.certified, policy.certificate.unit) == (expected["certified"], expected["unit"])
    for attribute, expected_fields in expected["findings"].items():
        fields = get_attributes(policy.certificate[attribute], expected_fields)
        fields["short_groups"] = [
            get_attributes(group, ["group", "rows", "rows_needed"]) for group in fields["short_groups"]
        ]
        assert_contains(fields, expected_fields, tolerance=0, path=attribute)


@pytest.mark.parametrize("name", POLICY_NAMES)
def test_digest_detects_edited_policy(name):
    stored = read_json("policies", name)
    stored["score"]["columns"][0] = "edited"
    policy = eh.Policy.from_dict(stored)
    assert policy.certificate.lapsed
    assert not policy.certified


def is_sql_corrected(name, dialect):
    """Return whether 0.3.0 corrects this SQL. The next test checks that its decisions are unchanged."""
    has_new_null_guard = name in ("offsets", "quantiles")  # for scores that are codes for missing values
    has_new_cast = (name, dialect) == ("scorecard_banded", "postgresql")  # `0.1e0` is `numeric` there
    return has_new_null_guard or has_new_cast


@pytest.mark.parametrize("name", POLICY_NAMES)
def test_policy_exports_same_sql(name):
    policy = load_policy(name)
    for dialect, expected_sql in read_json("sql", name).items():
        # 0.3.0 adds explicit checks for NaN, which DuckDB otherwise misses in Parquet files.
        sql = re.sub(r"NOT \(NOT \(ISFINITE.*\n *AND |WHEN NOT \(ISFINITE.*\n *", "", policy.to_sql(dialect))
        assert (sql != expected_sql) == is_sql_corrected(name, dialect), dialect


@pytest.mark.parametrize("name", POLICY_NAMES)
def test_exported_sql_gives_same_decisions(name):
    policy, expected = load_policy(name), read_json("expected", f"policy_{name}")["decisions"]
    with duckdb.connect() as connection:
        connection.register("people", ROWS.to_arrow())
        records = connection.execute(f"SELECT {policy.to_sql('duckdb')} FROM people").fetchall()
    assert [decision for (decision,) in records] == expected

    if name != "lottery":  # SQLite has no MD5.
        with closing(sqlite3.connect(":memory:")) as connection:
            ROWS.to_pandas().to_sql("people", connection)
            records = connection.execute(f"SELECT {policy.to_sql('sqlite')} FROM people").fetchall()
        assert [decision for (decision,) in records] == expected


def test_lottery_gives_same_draws():
    policy, expected = load_policy("lottery"), read_json("expected", "lottery_draws")
    decisions = {
        key: policy.decide(expected["person"] | {"id": key}).decision for key in expected["decisions"]
    }
    assert decisions == expected["decisions"]

    salt = read_json("policies", "lottery")["lottery"]["salt"]
    for person_id in (f"b{index}" for index in range(60)):
        draw = int(hashlib.md5((salt + person_id).encode()).hexdigest()[:8], 16) / 2**32
        assert decisions[person_id] == (draw < expected["probability"])


@pytest.mark.parametrize("name", TALLY_NAMES)
def test_tally_gives_same_results_alone_and_merged(name):
    stored, expected = eh.Tally.load(get_path("tallies", name)), read_json("expected", f"tally_{name}")
    has_scores = expected["constructor"] == "of"
    if has_scores:
        later = eh.Tally.of(**expected["arguments"], data=ROWS[200:], like=stored)
    else:
        later = eh.Tally.of_decisions(**expected["arguments"], data=ROWS[200:])

    for key, tally in {"stored": stored, "merged": stored + later}.items():
        report = eh.audit(tally, max_gap=0.3, threshold=0.5 if has_scores else None)
        assert_contains(report.to_dict(), expected[f"{key}_audit"], path=key)
        if has_scores:
            policy = eh.fit_policy(tally, max_gap=0.1, confidence=None)
            assert policy.apply(ROWS)["decision"].to_list() == expected[f"{key}_decisions"]


@pytest.mark.parametrize("name", MONITOR_NAMES)
def test_monitor_resumes_with_same_results(name):
    path, expected = get_path("monitors", name), read_json("expected", f"monitor_{name}")
    stored = eh.Watch.load(path).to_dict()
    if name == "weighted":
        # Release 0.2.0 listed no period whose missing outcomes could conceal an exceeded limit.
        for limit in (*expected["stored"]["limits"], *expected["resumed"]["limits"]):
            assert limit.pop("unwatched") == []
        for limit in stored["limits"]:
            assert set(limit["unwatched_causes"]) == {"missing_outcomes"}
    # `sent` describes the last run, and is not part of the state.
    assert_contains(stored, {key: value for key, value in expected["stored"].items() if key != "sent"})

    later_rows = pl.read_csv(RELEASE_DIRECTORY / expected["file"])[expected["first_row"] :]
    resumed = eh.monitor(**expected["arguments"], resume=path, data=later_rows)
    assert resumed.alarm == expected["resumed"]["alarm"]
    assert_contains(resumed.to_dict(), expected["resumed"])
    assert_contains(resumed.to_frame()["evidence"].to_list(), expected["evidence"])


def test_subset_scheme_keeps_report_probabilities():
    scheme, expected = Scheme.load(RELEASE_DIRECTORY / "scheme.toml"), read_json("expected", "scheme")
    mechanism = scheme["sex_race"]
    assert isinstance(mechanism, SubsetResponse)
    assert scheme.epsilon == pytest.approx(expected["epsilon"], rel=1e-12)
    assert (list(mechanism.values), list(mechanism.reports)) == (expected["values"], expected["reports"])
    np.testing.assert_array_equal(mechanism.table, expected["table"])


def test_subset_reports_give_same_reconstruction():
    scheme, expected = Scheme.load(RELEASE_DIRECTORY / "scheme.toml"), read_json("expected", "scheme")
    counts = pl.read_csv(RELEASE_DIRECTORY / "reports.csv")
    reports = np.repeat(counts["sex_race_randomized"].to_numpy(), counts["count"])
    result = reconstruct(reports, scheme["sex_race"])
    for name in ("probabilities", "low", "high"):
        np.testing.assert_allclose(getattr(result, name), expected[name], atol=1e-4, err_msg=name)


def test_subset_reports_and_their_tally_give_same_audit():
    scheme, expected = Scheme.load(RELEASE_DIRECTORY / "scheme.toml"), read_json("expected", "scheme")
    counts = pl.read_csv(RELEASE_DIRECTORY / "reports.csv")
    for report in (
        eh.audit("approved", sensitive_features=["sex", "race"], counts="count", scheme=scheme, data=counts),
        eh.audit(eh.Tally.load(get_path("tallies", "reports")), scheme=scheme),
    ):
        # Maximum likelihood is iterative, so its estimates have a wider tolerance than counts.
        assert_contains(report.to_dict(), expected["audit"], tolerance=1e-3)
