"""`evenhand scan`."""

import json

import polars as pl
import pytest

import evenhand as eh

FEATURE_FLAGS = "--feature", "age", "--feature", "region"


@pytest.fixture
def frame(applicants):
    """The applicants, with the outcomes reversed for older women in the north."""
    is_planted = (pl.col("age") >= 50) & (pl.col("region") == "north") & (pl.col("sex") == "F")
    return applicants.with_columns(y=pl.when(is_planted).then(1 - pl.col("y")).otherwise("y"))


@pytest.fixture
def file(frame, tmp_path):
    frame.write_csv(tmp_path / "rows.csv")
    return tmp_path / "rows.csv"


@pytest.mark.parametrize("group", [None, "sex"])
def test_the_command_and_python_agree(cli, frame, file, group):
    flags = ["--score", "score", "--threshold", 0.5, "--label", "y", *(["--group", group] if group else [])]
    exit_code, stdout, _ = cli("scan", file, *flags, *FEATURE_FLAGS, "--format", "json")
    expected = eh.scan_subgroups(
        "score", "y", threshold=0.5, features=["age", "region"], sensitive_features=group, data=frame
    )
    assert expected.subgroups
    assert (exit_code, json.loads(stdout)) == (0, expected.to_dict())


@pytest.mark.parametrize("name", ["scan.html", "scan.xlsx"])
def test_a_report_is_written(cli, file, tmp_path, name):
    assert cli("scan", file, "--decision", "y", *FEATURE_FLAGS, "--report", tmp_path / name)[0] == 0
    assert (tmp_path / name).stat().st_size


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], "--decision"),
        (["--score", "score"], "--threshold"),
        (["--decision", "y", "--metric", "error-rate"], "--label"),
        (["--decision", "y", "--max-conditions", 4], "--max-conditions"),
        (["--decision", "y", "--control", "sex"], "--control"),
        (["--decision", "y", "--merge", "Other=a,b"], "--group"),
    ],
)
def test_nothing_is_written_on_error(cli, file, tmp_path, flags, expected):
    exit_code, stdout, stderr = cli("scan", file, *flags, *FEATURE_FLAGS, "--report", tmp_path / "scan.html")
    assert (exit_code, stdout) == (2, "")
    assert expected in stderr
    assert not (tmp_path / "scan.html").exists()
