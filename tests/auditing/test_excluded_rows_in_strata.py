"""Stratified limits under null controls, and under excluded rows that are concentrated in one stratum."""

import numpy as np
import polars as pl
import pytest

import evenhand as eh

ROW_COUNT = 20_000
IS_REJECTED_MINORITY = (pl.col("race") == "B") & (pl.col("selected") == 0)
IS_SMALL_DEPARTMENT = pl.col("department") == "small"


def make_applicants(large_rate, small_rate, seed=0):
    """Sample applicants with these minority rates in the two departments. The majority's rate is 0.6."""
    rng = np.random.default_rng(seed)
    is_minority, is_small = rng.random(ROW_COUNT) < 0.2, rng.random(ROW_COUNT) < 0.15
    rates = np.where(is_minority, np.where(is_small, small_rate, large_rate), 0.6)
    return pl.DataFrame(
        {
            "race": np.where(is_minority, "B", "W"),
            "department": np.where(is_small, "small", "large"),
            "office": rng.integers(0, 30, ROW_COUNT),
            "selected": (rng.random(ROW_COUNT) < rates).astype(int),
            "draw": rng.random(ROW_COUNT),
        }
    )


def replace_values(data, column, condition, value=None):
    return data.with_columns(pl.when(condition).then(pl.lit(value)).otherwise(column).alias(column))


def audit_applicants(data, **options):
    options = {"control_features": "department"} | options
    return eh.audit("selected", sensitive_features="race", data=data, **options)


def list_causes(result):
    return [blocker["cause"] for limit in result.to_dict()["limits"] for blocker in limit["blockers"]]


@pytest.mark.parametrize("limit", [{"max_gap": 0.05}, {"min_ratio": 0.9}], ids=str)
@pytest.mark.parametrize("value", [None, "Unknown"])
@pytest.mark.parametrize("majority_fraction", [0, 0.02])
def test_null_controls_of_the_rejected_minority_block_a_pass(limit, value, majority_fraction):
    fraction = pl.when(pl.col("race") == "B").then(0.34).otherwise(majority_fraction)
    is_null = (pl.col("selected") == 0) & (pl.col("draw") < fraction)
    data = replace_values(make_applicants(0.5, 0.5), "department", is_null, value)
    result = audit_applicants(data, **limit)
    assert list_causes(result) == ["unknown_strata"]
    assert "unknown stratum" in " ".join(result.to_text().split())
    assumed = audit_applicants(data, missing_groups="random", **limit)
    assert assumed.passed
    assert any("unknown stratum" in note for note in assumed.to_dict()["notes"])


@pytest.mark.parametrize(
    "options",
    [
        {"max_gap": 0.1},
        {"min_ratio": 0.8},
        *({"max_gap": 0.1, "kind": kind} for kind in ("amount", "score", "class")),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("column", "cause"),
    [("selected", "missing_predictions"), ("race", "unknown_groups"), ("department", "unknown_strata")],
)
def test_excluded_rows_do_not_conceal_the_gap_of_one_stratum(options, column, cause):
    is_null = IS_SMALL_DEPARTMENT & IS_REJECTED_MINORITY & (pl.col("draw") < 0.65)
    data = replace_values(make_applicants(0.6, 0.3), column, is_null)
    assert list_causes(audit_applicants(data, **options)) == [cause]


@pytest.mark.parametrize(
    "options",
    [
        {"max_gap": 0.05},
        {"min_ratio": 0.9},
        {"max_gap": "8%", "kind": "amount"},
        *({"max_gap": 0.05, "kind": kind} for kind in ("amount", "score", "class")),
    ],
    ids=str,
)
@pytest.mark.parametrize("control", [None, "department"])
def test_a_limit_is_exceeded_only_if_missing_predictions_cannot_explain_the_gap(options, control):
    options = options | {"control_features": control}
    is_null = IS_REJECTED_MINORITY & (pl.col("draw") < 0.8) & (IS_SMALL_DEPARTMENT if control else True)
    fair = replace_values(make_applicants(0.6, 0.6), "selected", is_null)
    (limit,) = audit_applicants(fair, **options).to_dict()["limits"]
    assert limit["verdict"] == "undecided"
    assert "missing_predictions" in [blocker["cause"] for blocker in limit["blockers"]]
    (limit,) = audit_applicants(fair, missing_predictions="random", **options).to_dict()["limits"]
    assert limit["verdict"] == "over"

    unfair = make_applicants(0.6 if control else 0.3, 0.3)
    unfair = replace_values(unfair, "selected", pl.col("draw") < 0.01)
    assert audit_applicants(unfair, **options).to_dict()["limits"][0]["verdict"] == "over"


def test_a_group_without_predictions_in_one_stratum_blocks_a_pass():
    is_null = IS_SMALL_DEPARTMENT & (pl.col("race") == "B")
    data = replace_values(make_applicants(0.6, 0.1), "selected", is_null)
    (blocker,) = audit_applicants(data, max_gap=0.2).to_dict()["limits"][0]["blockers"]
    assert (blocker["cause"], list(blocker["groups"])) == ("missing_predictions", ["small"])


@pytest.mark.parametrize("kind", ["decision", "amount", "score", "class"])
def test_a_stratum_that_is_omitted_for_a_few_missing_predictions_blocks_a_pass(kind):
    """Three rejections would put a fifth of the people in the comparison, with a gap of 0.6."""
    data = pl.DataFrame(
        [
            *(("large", race, *entry) for race in "BW" for entry in [(0, 8000), (1, 12_000)]),
            *(("small", "W", *entry) for entry in [(0, 4000), (1, 6000)]),
            ("small", "B", None, 3),
        ],
        schema=["department", "race", "selected", "n"],
        orient="row",
    )
    options = {"kind": kind, "counts": "n", "max_gap": 0.05}
    assert list_causes(audit_applicants(data, **options)) == ["missing_predictions"]
    assert audit_applicants(data.drop_nulls(), **options).passed


def test_missing_predictions_do_not_conceal_a_gap_per_person_in_one_stratum():
    """In the small department, reapplications dilute the minority's missing results to 2% of its rows."""
    entries = [  # department, race, decision, people, rows of each
        *(("large", race, decision, 10_000, 1) for race in "BW" for decision in (0, 1)),
        *(("small", "W", decision, 1000, 1) for decision in (0, 1)),
        *(("small", "B", decision, 200, 30) for decision in (0, 1)),
        ("small", "B", None, 250, 1),
    ]
    people = [entry for entry in entries for _ in range(entry[3])]
    data = pl.DataFrame(
        [(index, *entry[:3]) for index, entry in enumerate(people) for _ in range(entry[4])],
        schema={"id": pl.Int64, "department": pl.String, "race": pl.String, "selected": pl.Int64},
        orient="row",
    )
    (limit,) = audit_applicants(data, person="id", max_gap=0.07).to_dict()["limits"]
    assert [(item["cause"], list(item["groups"])) for item in limit["blockers"]] == [
        ("missing_predictions", ["small"])
    ]
    assert audit_applicants(data.drop_nulls(), person="id", max_gap=0.07).passed


@pytest.mark.parametrize("limit", [{"max_gap": 0.05}, {"min_ratio": 0.8}], ids=str)
@pytest.mark.parametrize("control", ["department", "office"])
@pytest.mark.parametrize(("column", "fraction"), [("selected", 0.01), ("race", 0.1), ("control", 0.1)])
@pytest.mark.parametrize("trial_count", [1, pytest.param(20, marks=pytest.mark.slow)])
def test_a_fair_model_passes_with_rows_excluded_at_random(limit, control, column, fraction, trial_count):
    column = control if column == "control" else column
    samples = (
        replace_values(make_applicants(0.6, 0.6, seed), column, pl.col("draw") < fraction)
        for seed in range(trial_count)
    )
    passes = [audit_applicants(data, control_features=control, **limit).passed for data in samples]
    assert np.mean(passes) >= 0.9
