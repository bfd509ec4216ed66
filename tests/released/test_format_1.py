"""Files that were stored with release 0.1.0 load without loss.

The files in `0.1.0/` were written by commit c40f9e0 from the simulated `people.csv`, and `expected.json`
has that commit's results. Never edit or regenerate them.
"""

import io
import json
import sqlite3
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.privacy import Scheme

FIXTURE_DIRECTORY = Path(__file__).parent / "0.1.0"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
APPLICANTS = pl.read_csv(FIXTURE_DIRECTORY / "people.csv", schema_overrides={"id": pl.String})


def join_digits(decisions):
    return "".join(map(str, decisions))


def assert_contains(actual, stored, path="$"):
    """Assert that `actual` has every value of `stored`. Later releases may add keys."""
    if isinstance(stored, dict):
        for key in stored.keys() - {"format"}:
            assert key in actual, f"{path}.{key}"
            assert_contains(actual[key], stored[key], f"{path}.{key}")
    elif isinstance(stored, list):
        assert len(actual) == len(stored), path
        for index, (new, old) in enumerate(zip(actual, stored, strict=True)):
            assert_contains(new, old, f"{path}[{index}]")
    else:
        assert actual == (pytest.approx(stored, abs=1e-9) if isinstance(stored, float) else stored), path


@pytest.mark.parametrize("name", EXPECTED["policies"])
def test_a_policy_decides_as_it_did(name, cli, tmp_path):
    path, expected = FIXTURE_DIRECTORY / f"policy_{name}.json", EXPECTED["policies"][name]
    policy = eh.Policy.load(path)
    assert policy.certified == expected["certified"]
    assert join_digits(policy.apply(APPLICANTS)["decision"]) == expected["decisions"]
    sql_result = policy.apply(duckdb.from_arrow(APPLICANTS.to_arrow())).pl()
    assert join_digits(sql_result["decision"]) == expected["decisions"]
    assert cli("apply", path, FIXTURE_DIRECTORY / "people.csv", "-o", tmp_path / "out.csv")[0] == 0
    assert join_digits(pl.read_csv(tmp_path / "out.csv")["decision"]) == expected["decisions"]
    if name != "lottery":
        database = sqlite3.connect(":memory:")
        APPLICANTS.to_pandas().to_sql("people", database)
        rows = database.execute(f"SELECT {policy.to_sql('sqlite')} FROM people").fetchall()
        assert join_digits(decision for (decision,) in rows) == expected["decisions"]


@pytest.mark.parametrize("name", EXPECTED["policies"])
def test_a_policy_loses_nothing_when_it_is_saved_again(name, tmp_path):
    path = FIXTURE_DIRECTORY / f"policy_{name}.json"
    eh.Policy.load(path).save(tmp_path / "again.json")
    reloaded = eh.Policy.load(tmp_path / "again.json")
    assert_contains(reloaded.to_dict(), json.loads(path.read_text()))
    assert str(reloaded).startswith("Policy by")
    assert "Decision policy" in eh.policy_report(reloaded)


def fit_and_decide(tally):
    return join_digits(eh.fit_policy(tally, max_gap=0.2, confidence=None).apply(APPLICANTS)["decision"])


def test_a_tally_of_scores_fits_and_adds_as_it_did():
    earlier = eh.Tally.load(FIXTURE_DIRECTORY / "tally_scores.json")
    later = eh.Tally.of(
        "score",
        "repaid",
        sensitive_features=["sex", "race"],
        sample_weight="weight",
        data=APPLICANTS[200:],
        like=earlier,
    )
    assert fit_and_decide(earlier) == EXPECTED["tally_scores"]["alone"]
    assert fit_and_decide(earlier + later) == EXPECTED["tally_scores"]["added"]
    assert (
        fit_and_decide(eh.Tally.load(FIXTURE_DIRECTORY / "tally_unlabelled.json"))
        == EXPECTED["tally_unlabelled"]
    )


def test_a_tally_of_decisions_gives_the_same_audit_and_keeps_its_group_called_unknown():
    earlier = eh.Tally.load(FIXTURE_DIRECTORY / "tally_decisions.json")
    assert_contains(
        eh.audit(earlier, max_gap=0.3).to_dict(), json.loads((FIXTURE_DIRECTORY / "audit.json").read_text())
    )
    later = eh.Tally.of_decisions(
        "score",
        "repaid",
        sensitive_features="race",
        control_features="branch",
        threshold=0.5,
        data=APPLICANTS[200:],
    )
    for total in (earlier + later, later + earlier):
        groups = eh.audit(total).to_dict()["attributes"]["race"]["groups"]
        counts = {name: [group["n"], group["selected"]] for name, group in groups.items()}
        assert counts == EXPECTED["tally_decisions_added"]


def test_a_tally_of_reports_still_needs_its_scheme():
    tally = eh.Tally.load(FIXTURE_DIRECTORY / "tally_reports.json")
    audited = eh.audit(tally, scheme=Scheme.load(FIXTURE_DIRECTORY / "scheme.toml")).to_dict()
    assert_contains(audited["attributes"]["sex"]["gaps"]["selection_rate"], EXPECTED["tally_reports_gap"])
    with pytest.raises(eh.InputError, match="randomized"):
        eh.audit(tally)


def test_reports_give_the_same_shares_and_classes(cli, tmp_path):
    reports, scheme = FIXTURE_DIRECTORY / "reports.csv", ("--scheme", FIXTURE_DIRECTORY / "scheme.toml")
    shares = pl.read_csv(io.StringIO(cli("reconstruct", reports, *scheme, "--format", "csv")[1]))
    stored = pl.read_csv(FIXTURE_DIRECTORY / "shares.csv")
    np.testing.assert_allclose(shares["share", "low", "high"], stored["share", "low", "high"], atol=1e-4)

    output = tmp_path / "classes.csv"
    assert (
        cli("classify", reports, *scheme, "--rules", FIXTURE_DIRECTORY / "rules.toml", "-o", output)[0] == 0
    )
    names = ["younger", "older woman", "older man"]
    assert join_digits(map(names.index, pl.read_csv(output)["class"])) == EXPECTED["classes"]
