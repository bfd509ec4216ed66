"""Nonresponse, bands, merges, order and positive values, from Python and from files."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import evenhand as eh
from tests.assertions import raises_input_error

AGES = {"age": [40, 62]}


def get_group_sizes(audit, name):
    """Return each group's row count in display order, and the size of the unknown group."""
    attribute = audit["attributes"][name]
    return [(group, row["n"]) for group, row in attribute["groups"].items()], attribute["unknown"]


def audit_values(name, values, **arguments):
    report = eh.audit(np.arange(len(values)) % 2, sensitive_features={name: values}, **arguments)
    return get_group_sizes(report.to_dict(), name)


@pytest.fixture(params=["csv", "parquet", "xlsx"])
def audit_file(request, cli, tmp_path):
    """Return a function that audits a column in a file, and returns the JSON or the error message."""

    def audit_column(name, values, *flags, **other_columns):
        frame = pl.DataFrame({name: values, "hired": np.arange(len(values)) % 2, **other_columns})
        path = tmp_path / f"people.{request.param}"
        {"csv": frame.write_csv, "parquet": frame.write_parquet, "xlsx": frame.write_excel}[request.param](
            path
        )
        code, out, err = cli(
            "audit", path, "--decision", "hired", "--group", name, "--format", "json", *flags
        )
        return err if code == 2 else json.loads(out)

    return audit_column


RACES = ["Black", "Black", "White", "Decline to self-identify", "Unknown", "PREFER NOT TO SAY.", "ZZ", None]


def test_nonresponse_is_unknown_in_ll144_tables(audit_file):
    audit = audit_file("race", RACES, "--standard", "ll144")
    assert get_group_sizes(audit, "race") == ([("Black", 2), ("White", 1), ("ZZ", 1)], 4)
    assert audit["attributes"]["race"]["reference"] == "Black"
    assert audit["unknown_answers"] == {
        "race": {"Decline to self-identify": 1, "PREFER NOT TO SAY.": 1, "Unknown": 1}
    }


def test_nonresponse_values_can_be_added_or_kept(audit_file):
    expected = ([("Black", 2), ("Unknown", 1), ("White", 1)], 4)
    assert audit_values("race", RACES, unknown=["zz"], keep_groups="unknown") == expected
    assert (
        get_group_sizes(audit_file("race", RACES, "--unknown", "zz", "--keep-group", "unknown"), "race")
        == expected
    )


def test_keeping_a_group_that_a_file_reads_as_null_is_rejected(audit_file):
    assert audit_values("race", ["NA", "W"]) == ([("NA", 1), ("W", 1)], 0)
    message = audit_file("race", ["NA", "W"], "--keep-group", "NA")
    assert "'NA'" in message
    assert "--keep-group" in message


def test_edge_belongs_to_the_upper_band(audit_file):
    ages = [62.0, 61.9, 40.0, 39.999, None, 999.0]
    expected = ([("under 40", 1), ("40 to under 62", 2), ("62 and over", 1)], 2)
    assert (
        get_group_sizes(audit_file("age", ages, "--band", "age=40,62", "--unknown", "999"), "age") == expected
    )
    for column in (ages, np.array(ages, dtype=float), pd.array(ages, dtype="Float64")):
        assert audit_values("age", column, bands=AGES, unknown=[999]) == expected


def test_numeric_text_beside_nonresponse_is_banded(audit_file):
    ages, groups = ["39", "70", "Unknown", "Refused"], [("under 40", 1), ("62 and over", 1)]
    assert audit_values("age", pd.Series(ages), bands=AGES) == (groups, 2)
    kept_result = ([*groups, ("Refused", 1)], 1)
    assert audit_values("age", ages, bands=AGES, keep_groups=["Refused"]) == kept_result
    assert (
        get_group_sizes(audit_file("age", ages, "--band", "age=40,62", "--keep-group", "Refused"), "age")
        == kept_result
    )


@pytest.mark.parametrize("ages", [["39", "forty"], [True, False]])
def test_non_numeric_value_is_not_banded(audit_file, ages):
    assert "--band" in audit_file("age", ages, "--band", "age=40")
    with raises_input_error("bands", "age"):
        audit_values("age", ages, bands=AGES)


def test_many_distinct_numbers_get_a_note_about_bands():
    ages = np.arange(20, 80)
    (note,) = eh.audit(ages % 2, sensitive_features={"age": ages}).to_dict()["notes"]
    assert all(text in note for text in ("bands", "40", "60"))
    assert not eh.audit(ages % 2, sensitive_features={"age": ages}, bands=AGES).to_dict()["notes"]


def test_codes_and_bands_are_merged(audit_file):
    expected = ([("1", 1), ("Other", 2)], 0)
    assert audit_values("race", [1, 3, 4], merge={"race": {"Other": [3, 4, 5]}}) == expected
    assert get_group_sizes(audit_file("race", [1, 3, 4], "--merge", "race:Other=3,4,5"), "race") == expected
    older = {"age": {"older": ["40 to under 62", "62 and over"]}}
    assert audit_values("age", [70, 50, 30], bands=AGES, merge=older) == ([("under 40", 1), ("older", 2)], 0)


@pytest.mark.parametrize(("values", "merged_value"), [([1, 3], "3"), (["White", "Inuit"], "inuit")])
def test_merge_with_a_near_match_is_rejected(values, merged_value):
    with raises_input_error("merge", repr(merged_value), "race"):
        audit_values("race", values, merge={"race": {"Other": [merged_value]}})


def test_two_spellings_cannot_merge_into_different_groups(audit_file):
    assert "--merge" in audit_file("race", ["A", "B", "C"], "--merge", "X=A,B", "--merge", "Y=a,C")


def test_ambiguous_decimal_spellings_are_rejected(audit_file):
    grades = ["1.1", "1.10", "1.2"]
    assert audit_values("grade", grades) == ([("1.1", 1), ("1.10", 1), ("1.2", 1)], 0)
    assert "'1.10'" in audit_file("grade", grades)
    merged = audit_file("grade", grades, "--merge", "grade:low=1.1,1.10")
    assert dict(get_group_sizes(merged, "grade")[0]) == {"low": 2, "1.2": 1}
    assert "'1.10'" in audit_file("sex", ["F", "M", "F"], "--where", "grade=1.1", grade=grades)
    kept_result = audit_file("sex", ["F", "M", "F"], "--where", "grade=1.2", grade=grades)
    assert (kept_result["rows"], kept_result["left_out_rows"]) == (1, 2)


def test_filter_applies_to_a_banded_column(audit_file):
    audit = audit_file("age", [30, 50, 17, 17], "--band", "age=40", "--where", "age!=17")
    assert get_group_sizes(audit, "age") == ([("under 40", 1), ("40 and over", 1)], 0)
    assert audit["left_out_rows"] == 2


def test_ordered_categories_keep_their_order_in_every_library(cli, tmp_path):
    levels = pl.Series("level", ["high", "low", "mid"], dtype=pl.Enum(["low", "mid", "high", "top"]))
    expected = ([("low", 1), ("mid", 1), ("high", 1)], 0)
    in_pandas = pd.Series(pd.Categorical(levels.to_list(), levels.dtype.categories.to_list(), ordered=True))
    in_arrow = pa.array(in_pandas)
    for column in (levels, in_pandas, in_arrow, pd.Series(pd.arrays.ArrowExtensionArray(in_arrow))):
        assert audit_values("level", column) == expected
    path = tmp_path / "people.parquet"
    pl.DataFrame({"level": levels, "hired": [0, 1, 1]}).write_parquet(path)
    out = cli("audit", path, "--decision", "hired", "--group", "level", "--format", "json")[1]
    assert get_group_sizes(json.loads(out), "level") == expected


def test_several_positive_values_are_accepted_and_a_typo_is_rejected():
    def get_selection_rate(positive):
        stages = ["hired", "offer", "rejected", "rejected"]
        report = eh.audit(stages, sensitive_features=["F", "M", "F", "M"], pos_label=positive)
        return report.to_dict()["selection_rate"]["value"]

    assert get_selection_rate(["hired", "offer"]) == get_selection_rate(["hired", "offer", "promoted"]) == 0.5
    with raises_input_error("pos_label", "'ofer'", "'offer'"):
        get_selection_rate(["hired", "ofer"])


def test_rows_without_an_outcome_count_in_selection_rates(cli, tmp_path):
    path = tmp_path / "counts.csv"
    path.write_text("race,approved,repaid,n\nW,1,1,700\nW,1,0,100\nW,0,,200\nB,1,1,260\nB,1,0,40\nB,0,,700\n")
    flags = "--decision approved --label repaid --group race --count n --min-ratio 0.8 --format json"
    code, out, _ = cli("audit", path, *flags.split())
    audit = json.loads(out)
    race = audit["attributes"]["race"]
    assert (code, audit["people"], audit["missing_outcomes"], audit["skipped_rows"]) == (1, 2000, 900, 0)
    assert race["lowest_impact_ratio"]["value"] == pytest.approx(0.375)
    assert {group: row["missing_outcomes"] for group, row in race["groups"].items()} == {"B": 700, "W": 200}


@pytest.mark.parametrize(
    "nonresponse",
    [
        "Race Not Available",
        "Free Form Text Only",
        "Not applicable",
        "Information not provided by applicant in mail, Internet, or telephone application",
        "I do not want to answer",
    ],
)
def test_hmda_and_eeo_nonresponse_is_never_the_reference(nonresponse):
    race = np.repeat(["White", "Black", nonresponse], 100)
    approved = np.concatenate([np.arange(100) < count for count in (80, 70, 92)])
    attribute = eh.audit(approved, sensitive_features={"race": race}).to_dict()["attributes"]["race"]
    assert (attribute["reference"], attribute["unknown"]) == ("White", 100)
    assert attribute["lowest_impact_ratio"]["value"] == pytest.approx(0.875)


def test_integral_float_codes_are_labelled_as_integers(audit_file):
    codes, expected = [1.0, 2.0, 2.0, None], ([("1", 1), ("2", 2)], 1)
    assert (
        audit_values("sex", pd.Series(codes)) == get_group_sizes(audit_file("sex", codes), "sex") == expected
    )
    assert audit_values("grade", [1.0, 1.5]) == ([("1.0", 1), ("1.5", 1)], 0)


def test_policy_with_float_group_labels_still_matches():
    scores, codes = np.linspace(0, 1, 400), np.repeat([1.0, 2.0], 200)
    policy = eh.fit_policy(scores, sensitive_features={"sex": codes}, max_gap=0.1, confidence=None)
    stored = json.dumps(policy.to_dict())
    assert '"groups": [1, 2]' in stored
    float_policy = eh.Policy.from_dict(json.loads(stored.replace('"groups": [1, 2]', '"groups": [1.0, 2.0]')))
    expected = policy.predict(scores, sensitive_features=codes)
    for column in (codes, codes.astype(int)):
        np.testing.assert_array_equal(float_policy.predict(scores, sensitive_features=column), expected)
