"""Policies of every kind, each with rows at its boundaries."""

import math
from dataclasses import replace
from itertools import product

import numpy as np
import polars as pl

from evenhand.dataset.attribute import Attribute
from evenhand.policy.certificate import Certificate
from evenhand.policy.policy import Policy
from evenhand.policy.rules.decision_theory import compute_critical_bounds
from evenhand.policy.rules.scorecard import CategoricalFeature, NumericFeature, ScorecardRule
from evenhand.policy.rules.thresholds import Threshold, ThresholdRule

NAN, INF = math.nan, math.inf
SPECIAL_STRINGS = [
    "O'Brien",
    'say "x"',
    "back\\",
    "\\'; --",
    "${spark.app.name}",
    "50%s {0}",
    "a\n  b",
    "é中",
    "",
    " F",
]


def make_attribute(name, *groups):
    return Attribute(name, groups, ((),) * len(groups))


def make_threshold_policy(attributes, thresholds, default=0.5, method="thresholds", **fields):
    cells = {
        cell: threshold if isinstance(threshold, Threshold) else Threshold((threshold,))
        for cell, threshold in thresholds.items()
    }
    return Policy(
        method, ThresholdRule(tuple(attributes), cells, Threshold((default,))), Certificate(None), **fields
    )


def list_neighbors(*thresholds, dtype=np.float64):
    """Return each threshold, and the adjacent float on either side."""
    thresholds = np.array(thresholds, dtype=dtype)
    return np.concatenate(
        [np.nextafter(thresholds, dtype(-INF)), thresholds, np.nextafter(thresholds, dtype(INF))]
    ).tolist()


def make_cross_product(columns, **types):
    rows = list(product(*columns.values()))
    return pl.DataFrame(
        rows, schema=list(columns), schema_overrides=types, orient="row", infer_schema_length=None
    )


BY_SEX = make_threshold_policy([make_attribute("sex", "F", "M")], {(0,): 0.3, (1,): 0.7})
LOTTERY = make_threshold_policy(
    [make_attribute("sex", "F", "M")],
    {(0,): Threshold((-INF, 0.4, 0.8), (0.2, 0.5, 1.0)), (1,): Threshold((0.6, INF), (0.5, 1.0))},
    salt="s'\\1",
)
BY_AGE = make_threshold_policy(
    [
        Attribute(
            "age",
            ("under 40", "40 to under 62", "62 and over", None),
            ((),) * 4,
            bands=(40.0, 62.0),
            unknown=("prefer not to say", 999),
        )
    ],
    {(0,): 0.2, (1,): 0.4, (2,): 0.6, (3,): 0.8},
)
SCORECARD = Policy(
    "scorecard",
    ScorecardRule(
        (
            NumericFeature("hours", (0.1, 40.0), (0.1, -0.2, 0.0, 0.3)),
            CategoricalFeature(make_attribute("job", "clerk", "O'x", None), (0.2, -0.1, 0.1, 0.0)),
            NumericFeature("tenure", (), (0.0, 0.1)),
        ),
        0.6,
    ),
    Certificate(None),
)


def _make_many_cells_case():
    rng = np.random.default_rng(0)
    thresholds = rng.random(1000) * 10.0 ** rng.integers(-30, 30, 1000)
    thresholds[::2] = rng.random(500).round(7)
    cells = list(product(range(10), range(20), range(5)))
    attributes = [
        make_attribute("a", *"abcdefghij"),
        make_attribute("b", *range(20)),
        make_attribute("c", *"vwxyz"),
    ]
    rows = [
        (score, *(attribute.groups[index] for attribute, index in zip(attributes, cell, strict=True)))
        for cell, threshold in zip(cells, thresholds, strict=True)
        for score in list_neighbors(threshold)
    ]
    frame = pl.DataFrame(rows, schema=["score", "a", "b", "c"], orient="row")
    return make_threshold_policy(attributes, dict(zip(cells, thresholds.tolist(), strict=True))), frame


def _make_lottery_case(ids, **types):
    return LOTTERY, make_cross_product(
        {"score": [0.1, 0.4, 0.6, 0.8, None], "sex": ["F", "M"], "id": [*ids, None]}, **types
    )


_SPECIAL_NAME = "a.b \"c\" `d` 'e' \\"
_LOW, _HIGH = compute_critical_bounds(0.7, single_precision=True)
_SEXES = ["F", "M", None]

CASES = {
    "at the threshold": (
        BY_SEX,
        make_cross_product({"score": [*list_neighbors(0.3, 0.5, 0.7), None, NAN, INF, -INF], "sex": _SEXES}),
    ),
    "float32": (
        BY_SEX,
        make_cross_product(
            {"score": [*list_neighbors(0.3, 0.7, dtype=np.float32), NAN], "sex": _SEXES}, score=pl.Float32
        ),
    ),
    "integer scores, all or none": (
        make_threshold_policy(
            [make_attribute("g", 1, 2, 3, None)], {(0,): INF, (1,): -INF, (2,): -5.0, (3,): 7.0}
        ),
        make_cross_product({"score": [-6, -5, 6, 7, None], "g": [1.0, 2.0, 3.0, NAN, None]}),
    ),
    "fractions and booleans as groups": (
        make_threshold_policy(
            [make_attribute("g", 0.1, 2.0), make_attribute("b", False, True)], {(0, 1): 0.2, (1, 0): 0.8}
        ),
        make_cross_product({"score": [0.1, 0.3, 0.6, 0.9], "g": [0.1, 2.0, NAN], "b": [True, False]}),
    ),
    "spellings": (
        make_threshold_policy(
            [Attribute("sex", ("F", "M", None), (("f ",), (), ("NA",)), True)], {(0,): 0.2, (2,): 0.8}
        ),
        make_cross_product({"score": [0.1, 0.3, 0.6, 0.9], "sex": ["f ", "NA", *_SEXES]}),
    ),
    "codes from a file, as text": (
        make_threshold_policy(
            [Attribute("g", (1, 2, None), (("1", "1.0"), ("2",), ("?",)), True)], {(0,): 0.2, (2,): 0.8}
        ),
        make_cross_product({"score": [0.1, 0.3, 0.6, 0.9], "g": ["1", "1.0", "2", "?"]}),
    ),
    "codes from a file, as numbers": (
        make_threshold_policy(
            [Attribute("g", (1, 2, None), (("1", "1.0"), ("2",), ("?",)), True)], {(0,): 0.2, (2,): 0.8}
        ),
        make_cross_product({"score": [0.1, 0.3, 0.6, 0.9], "g": [1, 2, None]}),
    ),
    "quotes and backslashes": (
        make_threshold_policy(
            [make_attribute(_SPECIAL_NAME, *SPECIAL_STRINGS)],
            {(i,): i / 10 for i in range(10)},
            score_columns=("select {}",),
        ),
        make_cross_product({"select {}": [i / 10 for i in range(10)], _SPECIAL_NAME: SPECIAL_STRINGS}),
    ),
    "reject option of two models": (
        make_threshold_policy(
            [make_attribute("sex", "F", "M")],
            {(0,): _LOW},
            _HIGH,
            "reject_option",
            score_columns=("p", "q"),
            score_weights=(1 / 3, 2 / 3),
        ),
        make_cross_product(
            {
                "p": [*list_neighbors(0.3, _LOW, _HIGH), None],
                "q": list_neighbors(0.3, _LOW, _HIGH),
                "sex": _SEXES,
            }
        ),
    ),
    "ensemble": (
        make_threshold_policy(
            [make_attribute("sex", "F", "M")],
            {(0,): 0.5},
            1.5,
            "ensemble",
            score_columns=("lr", "left_out", "nb"),
            score_weights=(1.0, 0.0, 1.0),
        ),
        make_cross_product({"lr": [0, 1, None], "nb": [0, 1], "sex": _SEXES}),
    ),
    "scorecard": (
        SCORECARD,
        make_cross_product(
            {
                "score": [*list_neighbors(0.1, 0.2, 0.3, 0.4, 0.6), NAN],
                "hours": [*list_neighbors(0.1, 40), NAN, None, INF],
                "job": ["clerk", "O'x", "new", None],
                "tenure": [1, None],
            }
        ),
    ),
    "scorecard on a scale, with ranked reasons": (
        Policy(
            "scorecard",
            replace(
                SCORECARD.rule,
                score_points=NumericFeature("the score", (0.3, 0.6), (0, 0.4, 1, 0)),
                unfavorable_decision=0,
            ),
            Certificate(None),
        ),
        make_cross_product(
            {
                "score": [*list_neighbors(0.3, 0.6), NAN],
                "hours": [0, 39, 40, None],
                "job": ["clerk", "O'x", "new", None],
                "tenure": [1, None],
            }
        ),
    ),
    "scorecard with decisive reasons": (
        Policy(
            "scorecard",
            replace(SCORECARD.rule, protected_baseline=(0.7, 1), has_decisive_reasons=True),
            Certificate(None),
        ),
        make_cross_product(
            {
                "score": [*list_neighbors(0.1, 0.3, 0.5, 0.6, 0.7), 0.65, NAN],
                "hours": [0, 39, 40, None],
                "job": ["clerk", "O'x", "new", None],
                "tenure": [1, None],
            }
        ),
    ),
    "bands": (
        BY_AGE,
        make_cross_product(
            {"score": [0.3, 0.5, 0.7, 0.9], "age": [*list_neighbors(40, 62), 999, NAN, None, INF]}
        ),
    ),
    "1,000 cells": _make_many_cells_case(),
    "lottery, integer ids": _make_lottery_case([*range(-3, 30), 2**40]),
    "lottery, float ids": _make_lottery_case([*map(float, range(12345678, 12345700)), 7.0, NAN]),
    "lottery, text ids": _make_lottery_case(
        [*SPECIAL_STRINGS, *(f"00{n}" for n in range(9)), *(f"{n}.0 " for n in range(9))]
    ),
}
