"""Text such as "Unknown" in a column of decisions is a missing prediction."""

import json

import duckdb
import polars as pl
import pytest

import evenhand as eh
from tests.assertions import raises_input_error

ENGINES = {
    "memory": pl.DataFrame,
    "lazy": pl.LazyFrame,
    "duckdb": lambda frame: duckdb.from_arrow(frame.to_arrow()),
}


def make_rows(last_decision, decisions=("Approved", "Denied")):
    columns = {"sex": ["F", "M"] * 4, "id": [1, 2, 3, 4, 5, 6, 1, 2]}
    return pl.DataFrame({**columns, "decision": [*sorted(decisions * 3), last_decision, last_decision]})


def audit_decisions(data, **options):
    return eh.audit("decision", sensitive_features="sex", data=data, **options).to_dict()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("decisions", "value", "options"),
    [
        (("Approved", "Denied"), "Not available", {"pos_label": "Denied"}),
        ((0, 1), 9, {"missing_values": {"decision": [9]}}),
    ],
)
def test_missing_decision_equals_null_on_every_engine(engine, decisions, value, options):
    result = audit_decisions(ENGINES[engine](make_rows(value, decisions)), person="id", **options)
    expected = audit_decisions(make_rows(None, decisions), person="id", **options)
    assert (result["skipped_rows"], result["attributes"]) == (2, expected["attributes"])


@pytest.mark.parametrize(
    ("value", "options", "missing_count"),
    [
        ("Unknown", {"kind": "class"}, 2),
        ("Unknown", {"kind": "class", "keep_groups": ["unknown"]}, 0),
        ("Unknown", {"pos_label": ["Approved", "Unknown"]}, 0),
        ("Pending", {"pos_label": "Approved", "unknown": ["pending"]}, 2),
        ("", {"pos_label": "Approved"}, 2),
        (" ", {"pos_label": "Approved"}, 2),
        ("Declined", {"pos_label": "Approved"}, 0),
        ("3", {"pos_label": "Approved", "unknown": [3]}, 0),
    ],
)
def test_options_define_the_missing_decisions(value, options, missing_count):
    assert audit_decisions(make_rows(value), **options)["skipped_rows"] == missing_count


def test_unknown_decisions_in_a_file_block_a_limit(cli, tmp_path):
    decisions = ["Denied"] * 300 + ["Unknown"] * 300 + ["Approved"] * 400
    decisions += ["Denied"] * 300 + ["Approved"] * 700
    pl.DataFrame({"sex": ["F"] * 1000 + ["M"] * 1000, "decision": decisions}).write_csv(
        path := tmp_path / "rows.csv"
    )
    flags = "--group", "sex", "--decision", "decision", "--positive", "Denied", "--max-gap", "0.1"
    result = json.loads(cli("audit", path, *flags, "--format", "json")[1])
    assert (result["skipped_rows"], result["passed"]) == (300, False)


def test_unknown_furthest_stage_is_missing():
    result = audit_decisions(make_rows("Unknown", ("Screen", "Offer")), stages=["Screen", "Offer"])
    assert result["skipped_rows"] == 2


def test_other_spelling_of_the_positive_value_is_rejected():
    with raises_input_error("pos_label", "'denied '"):
        audit_decisions(make_rows("denied "), pos_label="Denied")
