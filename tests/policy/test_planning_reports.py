"""The outputs of `Frontier` and `Plan`."""

import json
import re

import pytest

import evenhand as eh
from tests.assertions import assert_consistent_document


def compute_frontier(people, y, **options):
    return eh.frontier("score", y, sensitive_features="sex", data=people, limits=[0.05], **options)


def test_frontier_marks_estimates(people):
    frontier = compute_frontier(people, "observed", constraints="equal_opportunity")
    assert re.search(r"5\.0 +about \d+ +\d+\.\d% +about \d+%", repr(frontier))
    assert frontier.to_dict()["estimated_share"] == pytest.approx(people["observed"].is_null().mean())
    assert "Estimated true positive rate gap" in frontier.to_html()
    assert not compute_frontier(people, "observed").gap_is_estimated
    assert "estimated" not in repr(compute_frontier(people, "y", constraints="equal_opportunity")).lower()


def test_frontier_outputs_agree(people):
    frontier = compute_frontier(people, "y")
    assert_consistent_document(frontier.build_document())
    assert json.loads(frontier.to_json())["kind"] == "frontier"
    assert f"{frontier.points[0]['accuracy']:.2%}" in frontier.findings()[0]
    assert len(frontier.to_csv().splitlines()) == 1 + len(frontier.points) + len(frontier.reject_option)


@pytest.mark.parametrize(
    "options", [{"precision": 0.02}, {"precision": 0.05, "epsilon": 1, "shares": [1 / 9] * 9}]
)
def test_plan_outputs_agree(options):
    plan = eh.plan(**options)
    assert_consistent_document(plan.build_document())
    assert json.loads(plan.to_json())["kind"] == "plan"
    assert plan.to_frame()["rows"][0] == plan.rows
    assert all(f"{rows:,}" in repr(plan) for rows in [plan.rows, *plan.designs.values()])
