"""Every database and frame library gives a person the class, or the new score, that Python does."""

from functools import cache

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from tests.markers import mark_slow

CLASSES = {"text": ["low", "it's mid", "high"], "whole": [-1, 0, 7], "fractions": [0.1, 1.0, 2.5]}


@cache
def fit_case(case):
    """Return a policy, and rows with ties, knots, extrapolated scores, nulls and nonresponse."""
    rng, size = np.random.default_rng(0), 3000
    sex = rng.choice(["F", "M", "Prefer not to say"], size, p=[0.45, 0.45, 0.1])
    level = rng.beta(2 + (sex == "M"), 3)
    frame = pl.DataFrame({"sex": sex, "age": rng.integers(18, 70, size), "pay": 90_000 * level - 5_000})
    frame = frame.with_columns(a=(1 - level) ** 2, b=2 * level * (1 - level), c=level**2)
    options = {
        "sensitive_features": ["sex", "age"],
        "bands": {"age": [40]},
        "data": frame,
        "confidence": None,
    }
    if case in CLASSES:
        policy = eh.fit_policy(list("abc"), method="offsets", classes=CLASSES[case], **options)
        edges = pl.DataFrame(
            {"a": [0.5, 0.0, 1.0, None], "b": [0.5, 0.5, 0.0, 0.5], "c": [0.0, 0.5, 0.0, 0.5]}
        )
    else:
        policy = eh.fit_policy(
            "pay", method="quantiles", max_gap=0.05 if case == "score" else 0.01, **options
        )
        knots = next(iter(policy.rule.cells.values())).input_knots[::40]
        edges = pl.DataFrame({"pay": [*knots, -1e9, 0.0, 1e12, None]})
    edges = edges.join(pl.DataFrame({"sex": ["F", "M", None], "age": [39, 40, 25]}), how="cross")
    return policy, pl.concat([frame.head(200), edges], how="diagonal")


@pytest.mark.parametrize("case", mark_slow([*CLASSES, "score", "fine score"], "score", "fine score"))
def test_sql_gives_identical_values(database, case):
    policy, rows = fit_case(case)
    actual = database.evaluate_sql(policy.to_sql(database.name), rows)
    assert actual == policy.apply(rows)["decision"].to_list()


@pytest.mark.parametrize("case", ["text", "score"])
def test_engines_give_identical_values_and_reasons(engine, case):
    policy, rows = fit_case(case)
    rows = rows.with_columns(row_index=pl.int_range(len(rows)))
    actual, expected = (
        engine.collect_frame(policy.apply(engine.load_frame(rows))).sort("row_index"),
        policy.apply(rows),
    )
    for column in ("decision", "reason"):
        assert actual[column].to_list() == expected[column].to_list()
