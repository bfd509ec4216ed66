"""A scorecard's reasons: the features that changed a decision, or in a released policy the points lost."""

from dataclasses import replace
from itertools import combinations

import duckdb
import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.policy.rules.scorecard import NumericFeature, ScorecardRule


def test_a_decline_lists_the_four_most_adverse_features_in_order():
    points = {"a": -0.1, "b": 0.2, "c": -0.3, "d": -0.1, "e": -0.01, "f": -0.2}
    rule = ScorecardRule(
        tuple(NumericFeature(name, (), (p, 0.0)) for name, p in points.items()), 0.0, unfavorable_decision=0
    )
    rows = pl.DataFrame({"score": [0.1, 0.9], **{name: [1, 1] for name in points}})

    def get_reason_suffixes(rule):
        policy = eh.Policy("scorecard", rule, eh.Certificate(None))
        reasons = policy.explain(rows["score"], features=rows)
        assert policy.apply(duckdb.from_arrow(rows.to_arrow())).pl()["reason"].to_list() == reasons
        return [reason.partition("must reach 0.0.")[2] for reason in reasons]

    ranked = (
        " Costliest: c given (-0.3). Second: f given (-0.2). Third: a given (-0.1). Fourth: d given (-0.1)."
    )
    assert get_reason_suffixes(rule) == [ranked, ""]
    assert get_reason_suffixes(replace(rule, unfavorable_decision=1)) == ["", " Costliest: b given (+0.2)."]


def explain_in_python_and_sql(rule, rows):
    policy = eh.Policy.from_dict(eh.Policy("scorecard", rule, eh.Certificate(None)).to_dict())
    reasons = policy.explain(rows["score"], features=rows)
    assert policy.apply(duckdb.from_arrow(rows.to_arrow())).pl()["reason"].to_list() == reasons
    return reasons


def test_a_reason_starts_with_the_score_unless_the_points_changed_the_decision():
    points = {"a": -0.25, "b": 0.125, "c": -0.5}
    features = tuple(NumericFeature(name, (), (value, 0.0)) for name, value in points.items())
    rows = pl.DataFrame({"score": [0.25, 0.75, 1.0], **{name: [1, 1, 1] for name in points}})
    changed = "Not selected. The points changed the decision that the score alone gives."
    changed += " Main feature: c given (-0.5)."
    requirement = " The score plus the points must reach 0.5."
    assert explain_in_python_and_sql(ScorecardRule(features, 0.5, has_decisive_reasons=True), rows) == [
        f"Not selected. The score alone gives this decision.{requirement}",
        f"{changed}{requirement}",
        f"{changed} Second: a given (-0.25).{requirement}",
    ]


@pytest.mark.parametrize("baseline", [None, (0.375, 1), (0.625, 0)])
@pytest.mark.parametrize("seed", range(4))
def test_named_features_match_a_brute_force_search(seed, baseline):
    rng, names = np.random.default_rng(seed), list("abcd")
    points = rng.integers(-8, 9, (4, 4)) / 32  # sums are exact, and often equal the threshold
    features = tuple(
        NumericFeature(name, (1, 2), tuple(row)) for name, row in zip(names, points.tolist(), strict=True)
    )
    levels, scores = rng.integers(3, size=(400, 4)), rng.integers(33, size=400) / 32
    rows = pl.DataFrame({"score": scores, **dict(zip(names, levels.T, strict=True))})
    reasons = explain_in_python_and_sql(
        ScorecardRule(features, 0.5, baseline, has_decisive_reasons=True), rows
    )

    def is_selected(score, row_points, removed=()):
        if baseline and (score >= baseline[0]) == baseline[1]:
            return bool(baseline[1])
        return score + np.delete(row_points, list(removed)).sum() >= 0.5

    for score, row_points, reason in zip(scores, points[np.arange(4), levels], reasons, strict=True):
        named = tuple(index for index, name in enumerate(names) if f": {name} " in reason)
        decision = is_selected(score, row_points)
        if decision == is_selected(score, row_points, range(4)):
            assert (named, reason.split(". ")[1]) == ((), "The score alone gives this decision")
            continue
        subsets = (subset for size in range(1, 5) for subset in combinations(range(4), size))
        reversing = [subset for subset in subsets if is_selected(score, row_points, subset) != decision]
        if len(reversing[0]) == 1:
            assert named == tuple(subset[0] for subset in reversing if len(subset) == 1)
        else:
            assert (named in reversing, len(named)) == (True, len(reversing[0]))


def test_only_a_scorecard_with_decisive_reasons_needs_format_3():
    rule = ScorecardRule((NumericFeature("a", (), (0.1, 0.0)),), 0.5)
    old, new = (
        eh.Policy("scorecard", replace(rule, has_decisive_reasons=flag), eh.Certificate(None)).to_dict()
        for flag in (False, True)
    )
    assert (old["format"], new["format"]) == (2, 3)  # release 0.2.0 rejects a format above 2
    assert "reasons" not in old["rule"]
    assert old["digest"] != new["digest"]
