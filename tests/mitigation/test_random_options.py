"""Under random options and data, a fit either raises an error or matches its certificate."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evenhand as eh

OPTIONS = {
    "constraints": st.sampled_from(["equal_opportunity", "false_positive_rate_parity", "equalized_odds"]),
    "max_gap": st.sampled_from([0, 0.1, 0.4, 1]),
    "min_ratio": st.sampled_from([0, 0.3, 0.8, 1]),
    "confidence": st.sampled_from([None, 0.5, 0.999]),
    "intersections": st.booleans(),
    "objective": st.just("balanced_accuracy"),
    "max_selection_rate": st.sampled_from([0.3, 1]),
    "adverse": st.booleans(),
}
METHODS = ["thresholds", "lottery", "level_up", "reject_option", "ensemble", "scorecard"]


@pytest.mark.slow
@settings(max_examples=120)
@given(
    seed=st.integers(0, 10**6),
    rows=st.sampled_from([4, 12, 120, 500]),
    digits=st.sampled_from([0, 1, 6]),
    method=st.sampled_from(METHODS),
    extras=st.sets(st.sampled_from(["second", "unknowns", "strata", "weights", "counts"])),
    terms=st.fixed_dictionaries({}, optional=OPTIONS),
)
def test_a_fit_raises_an_error_or_matches_its_certificate(seed, rows, digits, method, extras, terms):
    rng = np.random.default_rng(seed)
    group = rng.choice(3, rows, p=[0.55, 0.42, 0.03])
    probability = rng.beta(1 + (group == 0), 1.5)
    y, scores = rng.random(rows) < probability, probability.round(digits)
    groups = {"a": np.where(rng.random(rows) < 0.15 * ("unknowns" in extras), None, group)}
    if "second" in extras:
        groups["b"] = rng.integers(2, size=rows)
    columns = {
        "sensitive_features": groups,
        "control_features": rng.integers(2, size=rows) if "strata" in extras else None,
    }
    amounts = {
        name: rng.integers(4, size=rows)
        for name, extra in (("sample_weight", "weights"), ("counts", "counts"))
        if extra in extras
    }
    options = {method: True} if method in ("lottery", "level_up") else {"method": method}
    if method in ("reject_option", "ensemble"):
        options["deprived"] = {"a": 1}
    if method == "ensemble":
        scores = probability[:, None] > [0.3, 0.5, 0.7]
    if method == "scorecard":
        columns["features"] = {"proxy": group + rng.normal(size=rows)}
    try:
        policy = eh.fit_policy(scores, y, **columns, **amounts, **options, **terms)
    except eh.EvenhandError as error:
        assert len(str(error)) > 40
        return

    assert eh.Policy.from_dict(json.loads(policy.to_json())) == policy
    for finding in policy.certificate.values():
        side = 1 if finding.kind == "gap" else -1
        assert (side * finding.value <= side * finding.limit + 1e-9) != bool(finding.let_go)
        assert not (finding.let_go and (finding.certified or policy.certificate.confidence is None))
        assert finding.bound is None or side * finding.value <= side * finding.bound + 1e-9
    # At these sizes, a scorecard's summary describes its holdout. The next test covers a larger sample.
    if not policy.has_lottery and method != "scorecard":
        weight = np.prod([np.ones(rows), *amounts.values()], axis=0)
        kept = weight > 0
        kept_columns = {
            role: c if c is None else {n: v[kept] for n, v in c.items()} if isinstance(c, dict) else c[kept]
            for role, c in columns.items()
        }
        accuracy = np.average(policy.predict(scores[kept], **kept_columns) == y[kept], weights=weight[kept])
        assert accuracy == pytest.approx(policy.summary["after"]["accuracy"])


@pytest.mark.parametrize("constraints", ["demographic_parity", "equalized_odds"])
def test_a_large_uncertified_scorecard_reports_its_accuracy_on_all_rows(constraints):
    rng = np.random.default_rng(0)
    group, weight = rng.integers(2, size=10_000), rng.integers(1, 4, size=10_000)
    scores = rng.beta(1 + group, 1.5)
    y, features = rng.random(len(group)) < scores, {"proxy": group + rng.normal(size=len(group))}
    options = {"constraints": constraints, "max_gap": 0.1, "confidence": None, "sample_weight": weight}
    policy = eh.fit_policy(scores, y, sensitive_features=group, features=features, **options)
    accuracy = np.average(policy.predict(scores, features=features) == y, weights=weight)
    assert accuracy == pytest.approx(policy.summary["after"]["accuracy"])
