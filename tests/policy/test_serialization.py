"""Policy files: an invalid edit is rejected with its JSON path, and a valid one voids the certificate."""

import json
import pickle
import re
from dataclasses import replace
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.errors import InputError
from evenhand.policy.policy import Policy
from evenhand.policy.rules.thresholds import Threshold
from tests.policy.cases import BY_AGE, BY_SEX, LOTTERY, NAN, SCORECARD, make_attribute, make_threshold_policy

RELEASE_DIRECTORY = Path(__file__).parents[1] / "released" / "0.1.0"


@pytest.fixture(scope="module")
def certified_policy():
    rng = np.random.default_rng(0)
    sex = rng.choice([1.0, 2.0], 5000)
    score = rng.beta(1 + sex, 2.5)
    policy = eh.fit_policy(score, rng.random(5000) < score, sensitive_features={"sex": sex}, max_gap=0.1)
    assert policy.certified
    return policy


@pytest.fixture
def load_edited(tmp_path):
    def load_policy(policy, keys, value):
        saved = policy.to_dict()
        reduce(getitem, keys[:-1], saved)[keys[-1]] = value
        (tmp_path / "policy.json").write_text(json.dumps(saved))
        return Policy.load(tmp_path / "policy.json")

    return load_policy


@pytest.mark.parametrize(
    ("policy", "keys", "value", "message"),
    [
        (LOTTERY, ["score", "weights"], [None], "$.score.weights[0]"),
        (LOTTERY, ["score", "weights"], [1, 1], "weight"),
        (LOTTERY, ["method"], "Ensemble", "method"),
        (LOTTERY, ["controls"], 1, "$.controls"),
        (LOTTERY, ["rule", "kind"], "tree", "$.rule.kind"),
        (LOTTERY, ["rule", "attributes", 0, "name"], None, "Expected `str`"),
        (LOTTERY, ["rule", "attributes", 0, "spellings"], [], "spellings"),
        (LOTTERY, ["rule", "default", "thresholds"], [NAN], "non-decreasing"),
        (LOTTERY, ["rule", "cells", 1, "thresholds"], [0.9, 0.1], "at `$.rule.cells[1]`"),
        (LOTTERY, ["rule", "cells", 1, "chances"], [50, 100], "from 0 to 1"),
        (LOTTERY, ["rule", "cells", 1, "groups"], ["X"], "$.rule.cells[1].groups"),
        (LOTTERY, ["rule", "cells", 1, "groups"], ["F"], "listed twice"),
        (BY_AGE, ["rule", "attributes", 0, "bands"], [62, 40], "bands of age"),
        (SCORECARD, ["rule", "features", 0, "edges"], [40, 1], "edges of hours"),
        (SCORECARD, ["rule", "features", 1, "points"], [0.1], "each level of job"),
        (SCORECARD, ["rule", "features", 1, "edges"], [0.1], "edges, or groups"),
    ],
)
def test_invalid_edit_is_rejected(policy, keys, value, message, load_edited):
    with pytest.raises(InputError, match=re.escape(message)):
        load_edited(policy, keys, value)


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        (["rule", "cells", 0, "thresholds"], [0.99]),
        (["rule", "cells"], []),
        (["rule", "default", "thresholds"], ["inf"]),
        (["rule", "attributes", 0, "spellings"], [[3], []]),
        (["rule", "attributes", 0, "unknown"], [7]),
        (["score", "weights"], [2]),
        (["adverse"], True),
        (["digest"], None),
    ],
)
def test_edit_permanently_invalidates_certificate(keys, value, certified_policy, load_edited, database):
    edited_policy = load_edited(certified_policy, keys, value)
    for policy in (edited_policy, Policy.from_dict(edited_policy.to_dict())):
        assert (policy.certified, policy.certificate.lapsed, policy.summary) == (False, True, {})
        assert "lapsed" in str(policy)
        assert "Certified" not in str(policy)
        assert not policy.to_dict()["certificate"]["certified"]
    rows = pl.DataFrame({"score": [0.0, 1.0], "sex": 1.0})
    assert edited_policy.apply(rows)["decision"].to_list() == [0, 1]
    assert database.evaluate_sql(edited_policy.to_sql(database.name), rows) == [0, 1]


def test_edited_policy_decides_as_edited_and_commands_warn(certified_policy, load_edited, cli, tmp_path):
    policy = load_edited(certified_policy, ["rule", "cells", 0, "thresholds"], [0.99])
    assert policy.predict([0.98, 0.99], sensitive_features=[1, 1]).tolist() == [0, 1]
    (tmp_path / "in.csv").write_text("score,sex\n0.5,1\n")
    assert (
        "lapsed" in cli("apply", tmp_path / "policy.json", tmp_path / "in.csv", "-o", tmp_path / "o.csv")[2]
    )
    assert "lapsed" in cli("export", tmp_path / "policy.json", "--to", "sql")[2]


def test_missing_digest_invalidates_certificate(certified_policy):
    saved = certified_policy.to_dict()
    del saved["digest"]
    assert (saved["format"], Policy.from_dict(saved).certified) == (2, False)


def test_reformatting_keeps_certificate(certified_policy, tmp_path):
    text = json.dumps(certified_policy.to_dict() | {"notes": ["Approved."]}, sort_keys=True, indent=8)
    assert "1.0" in text
    (tmp_path / "policy.json").write_text(re.sub(r"(\d)\.0(?=[,\s])", r"\1", text), encoding="utf-8-sig")
    loaded = Policy.load(tmp_path / "policy.json")
    assert (loaded.certified, loaded.summary) == (True, certified_policy.summary)


def test_replacing_rule_invalidates_certificate(certified_policy):
    assert not replace(
        certified_policy, rule=replace(certified_policy.rule, default=Threshold((0.0,)))
    ).certified
    assert replace(certified_policy, rule=replace(certified_policy.rule), notes=("Approved.",)).certified
    assert pickle.loads(pickle.dumps(certified_policy)).certified


def test_changing_salt_invalidates_certificate():
    assert replace(LOTTERY, salt="other").certificate.lapsed


def test_digests_match_release():
    """A change here would make every saved certificate lapse, or change the lottery draws."""
    assert BY_SEX.digest == "d1248b153ec9e57946cd93fa20493d16ae99b503ba16aae5cfacaaba5434cae5"
    released = Policy.load(RELEASE_DIRECTORY / "policy_lottery.json")
    assert released.rule.digest == released.salt


def test_infinite_group_cannot_be_saved():
    with pytest.raises(InputError, match="infinite"):
        make_threshold_policy([make_attribute("g", 1.0, float("inf"))], {}).to_json()


def test_policy_names_used_and_unused_attributes():
    assert BY_SEX.describe_attribute_use() == "The rule uses each person's sex."
    scorecard = Policy.load(RELEASE_DIRECTORY / "policy_scorecard_banded.json")
    sentence = "The rule does not use sex. It uses the score and job."
    assert sentence in " ".join(str(scorecard).split())
    assert replace(scorecard, score_weights=(2.0,)).describe_attribute_use() == sentence
    saved = scorecard.to_dict()
    saved["rule"]["features"][0]["name"] = "sex"
    assert Policy.from_dict(saved).describe_attribute_use() == "The rule uses the score and sex."
