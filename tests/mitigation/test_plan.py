import json

import numpy as np
import pytest

import evenhand as eh
from evenhand.privacy import LaplaceNoise, RandomizedResponse
from experiments.populations import Trials


@pytest.mark.parametrize("mechanism", [None, RandomizedResponse([0, 1], 1), LaplaceNoise([0, 1], epsilon=2)])
def test_the_planned_rows_give_the_precision(mechanism):
    proportions, rates, rng = [0.3, 0.7], np.array([0.1, 0.3]), np.random.default_rng(0)
    rows = eh.plan(precision=0.03, shares=proportions, selection_rate=rates, mechanism=mechanism).rows
    group = rng.choice(2, rows, p=proportions)
    reports, scheme = (
        (mechanism.randomize(group, rng=rng), {"sex": mechanism}) if mechanism else (group, None)
    )
    report = eh.audit(rng.random(rows) < rates[group], sensitive_features={"sex": reports}, scheme=scheme)
    gap = report.to_dict()["attributes"]["sex"]["gaps"]["selection_rate"]
    assert (gap["high"] - gap["low"]) / 2 == pytest.approx(0.03, rel=0.1)


@pytest.mark.slow
def test_the_planned_sample_size_is_sufficient_and_nearly_minimal(adult):
    rows = eh.plan(max_gap=0.05, shares=[0.33, 0.67], selection_rate=0.16).rows
    more, fewer = (
        Trials(adult, ["sex"], int(rows * f), {"max_gap": 0.05}).run_fits(60)["certified"] for f in (1.2, 0.8)
    )
    assert fewer < 0.9 <= more


def test_rows_and_epsilon_are_inverses():
    rows = eh.plan(max_gap=0.05, shares=[0.2, 0.3, 0.5], epsilon=1.5).rows
    assert eh.plan(max_gap=0.05, shares=[0.2, 0.3, 0.5], rows=rows).epsilon == pytest.approx(1.5, abs=0.011)
    with pytest.raises(eh.InfeasibleError, match="too few at any epsilon"):
        eh.plan(max_gap=0.05, rows=100)


def test_the_command_gives_the_same_plan(cli):
    code, out, _ = cli(
        "plan", "--max-gap", 0.05, "--epsilon", 1, "--share", 0.3, "--share", 0.7, "--format", "json"
    )
    assert (code, json.loads(out)) == (0, eh.plan(max_gap=0.05, epsilon=1, shares=[0.3, 0.7]).to_dict())


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "--precision 0.1 --max-gap 0.1",
        "--precision 0",
        "--precision 0.1 --share 30 70",
        "--precision 0.1 --epsilon 1 --rows 9",
        "--precision 0.1 --epsilon 0",
        "--precision 0.1 --selection-rate 1",
    ],
)
def test_invalid_plan_arguments_are_rejected(cli, arguments):
    code, out, err = cli("plan", *arguments.split())
    assert (code, out, err[:6]) == (2, "", "Error:")
