"""Ids, missing outcomes and derived groups give the same tally and the same decisions on every engine."""

from datetime import date
from decimal import Decimal
from functools import cache
from uuid import UUID

import duckdb
import numpy as np
import polars as pl
import pytest

import evenhand as eh

# The first person is in both groups, and has a third row that lacks a decision. Two rows have no id.
IDS = {
    "whole": [1, 1, 2, None, None, 1],
    "long": [2**62 + step for step in (0, 0, 1, 2, 3, 0)],
    "float": [1.0, 1.0, 2.5, float("nan"), None, 1.0],
    "text": ["007", "7 ", "a", " ", None, "7.0"],
    "decimal": [Decimal("1.0"), Decimal("1.0"), Decimal("2.5"), None, None, Decimal("1.0")],
    "date": [date(2024, 1, day) if day else None for day in (1, 1, 2, 0, 0, 1)],
    "uuid": [UUID(int=number).bytes if number else None for number in (1, 1, 2, 0, 0, 1)],
    "category": pl.Series(["x", "x", "y", None, None, "x"], dtype=pl.Categorical),
}


def test_person_counts_match_for_every_id_type(engine):
    rows = {"sex": ["F", "M", "F", "M", "M", "F"], "hired": [1, 1, 0, 0, 1, None]}
    native_frame = engine.load_frame(pl.DataFrame(rows | IDS))
    for person in IDS:
        tally = eh.Tally.of_decisions("hired", sensitive_features="sex", person=person, data=native_frame)
        assert tally.sums.sample_size[..., 0].tolist() == [[1, 0.5], [1, 1.5]], person
        assert tally.sums.squared_weight[..., 0].tolist() == [[1, 2], [1, 3]], person
        assert (tally.rows, tally.skipped_rows) == (5, 1)


def test_missing_outcome_counts_match(engine):
    outcomes = {
        "float": [1.0, 0.0, float("nan"), None],
        "boolean": [True, False, None, None],
        "text": ["yes", "no", "", "Unknown"],
    }
    native_frame = engine.load_frame(
        pl.DataFrame({"sex": ["F", "M", "F", "M"], "hired": [1, 1, 0, 0], **outcomes})
    )
    for outcome in outcomes:
        tally = eh.Tally.of_decisions("hired", outcome, sensitive_features="sex", data=native_frame)
        assert tally.sums.count.tolist() == [[[0, 0, 1], [0, 1, 0]], [[0, 0, 1], [1, 0, 0]]], outcome


def test_float32_edges_and_codes_are_banded_as_printed(engine):
    ratio = pl.Series([0.69, 0.7, 99.9, float("nan"), None], dtype=pl.Float32)
    native_frame = engine.load_frame(pl.DataFrame({"ratio": ratio, "hired": [0, 1, 0, 1, 0]}))
    report = eh.audit(
        "hired", sensitive_features="ratio", bands={"ratio": [0.7]}, unknown=[99.9], data=native_frame
    )
    actual = report.to_dict()["attributes"]["ratio"]
    assert {group: row["n"] for group, row in actual["groups"].items()} == {"under 0.7": 1, "0.7 and over": 1}
    assert actual["unknown"] == 3


def test_database_enum_keeps_its_order():
    levels = "level::ENUM('low', 'mid', 'high') AS level"
    rows = duckdb.sql(
        f"SELECT {levels}, hired FROM (VALUES ('high', 1), ('low', 0), ('mid', 1)) t(level, hired)"
    )
    tally = eh.Tally.of_decisions("hired", sensitive_features="level", data=rows)
    assert tally.attributes[0].groups == ("low", "mid", "high")


def _make_people(size=3000):
    rng = np.random.default_rng(0)
    race = rng.choice(["W", "B", "A", "Unknown", "Declined"], size, p=[0.4, 0.3, 0.1, 0.1, 0.1])
    age = rng.choice([25, 39.5, 40, 61, 62, 80, 999, np.nan], size)
    score = 1 / (1 + np.exp(-rng.normal(0.5 * (race == "W") + 0.4 * (age < 40), 1.5)))
    outcome = np.where(rng.random(size) < score, rng.choice(["paid", "early"], size), "default")
    return pl.DataFrame(
        {
            "id": rng.integers(0, size // 2, size),
            "race": race,
            "age": pl.Series(age).fill_nan(None),
            "stated_age": np.where(age < 999, age.astype(str), np.where(age == 999, "Refused", "Unknown")),
            "score": score,
            "outcome": pl.Series(outcome).scatter(np.flatnonzero(score < 0.1), None),
            "savings": (race == "W") + (age < 40) + rng.normal(size=size),
            **{f"vote{k}": (score + rng.normal(0, 0.2, size) > 0.5).astype(int) for k in range(3)},
        }
    )


PEOPLE = _make_people()
# By column: the arguments, the flags that say the same, the deprived group, and each row's true group.
DERIVED_GROUPS = {
    "age": (
        {"bands": {"age": [40, 62]}, "unknown": [999]},
        ["--band", "age=40,62", "--unknown", "999"],
        "62 and over",
        {25.0: "under 40", 39.5: "under 40", 40: "40 to under 62", 61: "40 to under 62"}
        | {62: "62 and over", 80: "62 and over"},
    ),
    "stated_age": (
        {"bands": {"stated_age": [40]}, "keep_groups": ["Refused"]},
        ["--band", "stated_age=40", "--keep-group", "Refused"],
        "40 and over",
        {"25.0": "under 40", "39.5": "under 40", "Refused": "Refused!"}
        | dict.fromkeys(["40.0", "61.0", "62.0", "80.0"], "40 and over"),
    ),
    "race": (
        {"merge": {"race": {"Other": ["A", "Unknown"]}}},
        ["--merge", "Other=A,Unknown"],
        "B",
        {"W": "W", "B": "B", "A": "Other", "Unknown": "Other"},
    ),
}
METHODS = ["thresholds", "reject_option", "ensemble", "scorecard"]
CASES = [("age", method) for method in METHODS] + [("stated_age", "thresholds"), ("race", "thresholds")]
parametrize_cases = pytest.mark.parametrize(("column", "method"), CASES)


def get_score_columns(method):
    return ["vote0", "vote1", "vote2"] if method == "ensemble" else ["score"]


def fit_policy(data, column, method, group_options):
    deprived = {"deprived": DERIVED_GROUPS[column][2]}
    method_options = {"thresholds": {}, "scorecard": {"features": ["savings"]}}.get(method, deprived)
    common_options = {"pos_label": ["paid", "early"], "person": "id", "max_gap": 0.05, "confidence": None}
    if method == "ensemble":
        common_options["max_gap"] = 0.2  # three members give only coarse steps
    return eh.fit_policy(
        get_score_columns(method),
        "outcome",
        data=data,
        sensitive_features=column,
        method=method,
        **group_options,
        **method_options,
        **common_options,
    )


@cache
def compute_expected_decisions(column, method):
    """Return the decisions of a policy that was fitted on groups recoded beforehand."""
    groups = DERIVED_GROUPS[column][3]
    in_order = pl.Enum(list(dict.fromkeys(groups.values())))
    recoded = PEOPLE.with_columns(pl.col(column).replace_strict(groups, default=None).cast(in_order))
    return fit_policy(recoded, column, method, {}).apply(recoded)["decision"].to_list()


@pytest.mark.slow
@parametrize_cases
def test_derived_groups_match_recoded_groups_on_every_engine(engine, column, method):
    native_frame = engine.load_frame(PEOPLE.with_row_index("row_index").cast({"row_index": pl.Int64}))
    policy = fit_policy(native_frame, column, method, DERIVED_GROUPS[column][0])
    result = engine.collect_frame(eh.Policy.from_dict(policy.to_dict()).apply(native_frame)).sort("row_index")
    assert result["decision"].to_list() == compute_expected_decisions(column, method)


@parametrize_cases
def test_derived_groups_match_in_sql(database, column, method):
    policy = fit_policy(PEOPLE, column, method, DERIVED_GROUPS[column][0])
    assert (
        database.evaluate_sql(policy.to_sql(database.name), PEOPLE[:200])
        == compute_expected_decisions(column, method)[:200]
    )


@pytest.mark.slow
@parametrize_cases
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_derived_groups_match_from_a_file(cli, tmp_path, suffix, column, method):
    rows, policy, result = tmp_path / f"people.{suffix}", tmp_path / "policy.json", tmp_path / "out.parquet"
    getattr(PEOPLE, f"write_{suffix}")(rows)
    _, group_options, deprived, _ = DERIVED_GROUPS[column]
    method_options = {"thresholds": [], "scorecard": ["--feature", "savings"]}.get(
        method, ["--deprived", deprived]
    )
    method_options += ["--max-gap", 0.2 if method == "ensemble" else 0.05]
    method_options += [flag for score in get_score_columns(method) for flag in ("--score", score)]
    common_options = ["--label", "outcome", "--positive", "paid", "--positive", "early", "--person", "id"]
    flags = [
        "--group",
        column,
        "--method",
        method,
        "--confidence",
        "none",
        *group_options,
        *method_options,
        *common_options,
    ]
    assert cli("fit", rows, *flags, "-o", policy)[0] == 0
    assert cli("apply", policy, rows, "-o", result)[0] == 0
    assert pl.read_parquet(result)["decision"].to_list() == compute_expected_decisions(column, method)


def test_audit_with_ids_is_exactly_invariant_to_row_order():
    def run_audit(seed):
        rows = PEOPLE.sample(fraction=1, shuffle=True, seed=seed).lazy()
        return eh.audit("vote0", sensitive_features="race", person="id", data=rows).to_json()

    assert run_audit(0) == run_audit(1) == run_audit(2)
