import json
from hashlib import sha256
from zipfile import ZipFile

import polars as pl
import pytest

from evenhand.cli.read_options import ReadOptions
from evenhand.cli.shared_flags import CommandInput, GroupFlags, LimitFlags, RowFlags

AUDIT_FLAGS = ["--score", "score", "--threshold", "0.5", "--group", "sex"]


def test_optional_flags_are_passed_only_if_provided(applicants_file):
    def build_kwargs(groups, rows):
        return CommandInput(applicants_file, [], groups, rows, ReadOptions()).to_kwargs()

    expected = {
        "geography": "region",
        "accept_proxy_assumptions": True,
        "missing_values": {"score": [-1, 9999]},
        "keep_values": {"age": [99]},
        "missing_predictions": "random",
        "missing_groups": "random",
    }
    groups = GroupFlags(group=["sex"], geography="region", accept_proxy_assumptions=True)
    rows = RowFlags(
        missing_value=["score=-1,9999"],
        keep_value=["age=99"],
        missing_predictions="random",
        missing_groups="random",
    )
    kwargs = build_kwargs(groups, rows)
    assert {name: kwargs[name] for name in expected} == expected
    assert not build_kwargs(GroupFlags(group=["sex"]), RowFlags()).keys() & expected.keys()


def test_gap_in_percent_remains_a_string(applicants_file):
    groups = GroupFlags(group=["sex"])
    command_input = CommandInput(applicants_file, [], groups, RowFlags(), ReadOptions())
    kwargs = LimitFlags(max_gap=["5%"], min_ratio=["80%"]).to_kwargs(groups, command_input)
    assert (kwargs["max_gap"], kwargs["min_ratio"]) == ("5%", 0.8)


def test_where_accepts_comparisons_and_lists(cli, applicants, applicants_file):
    conditions = ["--where", "age>=30", "--where", "age!=31,32", "--where", "region!=Test"]
    code, output, error = cli("audit", applicants_file, *AUDIT_FLAGS, *conditions, "--format", "json")
    expected_count = applicants.filter((pl.col("age") == 30) | (pl.col("age") > 32)).height
    assert (code, json.loads(output)["people"]) == (0, expected_count)
    assert "'Test'" in error


@pytest.mark.parametrize("name", ["report.html", "report.xlsx"])
def test_report_has_checksum_settings_and_input_permissions(name, cli, applicants_file, tmp_path):
    applicants_file.chmod(0o600)
    report = tmp_path / name
    assert cli("audit", applicants_file, *AUDIT_FLAGS, "--report", report)[0] == 0
    if name.endswith(".xlsx"):
        with ZipFile(report) as archive:
            content = b"".join(map(archive.read, archive.namelist()))
    else:
        content = report.read_bytes()
    assert sha256(applicants_file.read_bytes()).hexdigest().encode() in content
    assert b"[audit]" in content
    assert report.stat().st_mode & 0o777 == applicants_file.stat().st_mode & 0o777


def test_report_path_is_validated_before_the_analysis(cli, applicants_file, tmp_path):
    flags = ["--decision", "region", "--group", "sex"]  # the analysis would fail without --positive
    code, output, error = cli("audit", applicants_file, *flags, "--report", tmp_path / "report.pdf")
    assert (code, output) == (2, "")
    assert "report.pdf" in error


def test_default_and_named_limits_accept_missing_values(cli, applicants, tmp_path):
    is_sentinel = pl.int_range(pl.len()) % 20 == 0
    applicants.with_columns(
        pl.when(is_sentinel).then(9999).otherwise(column).alias(column) for column in ("age", "score")
    ).write_csv(tmp_path / "data.csv")
    flags = (
        "--group region --group age --band age=40 --max-gap 0.5 --max-gap sex=0.6 "
        "--missing-value AGE=9999 --missing-value score=9999 --format json"
    )
    code, output, error = cli("audit", tmp_path / "data.csv", *AUDIT_FLAGS, *flags.split())
    assert code == 0, error
    limits = {limit["attribute"]: limit["limit"] for limit in json.loads(output)["limits"]}
    assert limits == {"sex": 0.6, "region": 0.5, "age": 0.5}


@pytest.fixture
def write_joined_files(tmp_path):
    """Return a function that writes 4,000 people, with no decision for those that meet `is_absent`."""

    def write_files(is_absent):
        index = pl.col("id")
        people = pl.DataFrame({"id": range(4000)}).with_columns(
            sex=pl.when(index < 2000).then(pl.lit("F")).otherwise(pl.lit("M")),
            hired=index % 2,
            label=(index % 100 >= 50).cast(pl.Int8),
            score=index % 100 / 100,
            month=1,
        )
        people.select("id", "sex").write_csv(tmp_path / "groups.csv")
        people.filter(~is_absent).drop("sex").write_csv(tmp_path / "rows.csv")
        return tmp_path / "rows.csv", "--groups-file", tmp_path / "groups.csv", "--on", "id", "--group", "sex"

    return write_files


@pytest.mark.parametrize(
    "command",
    [
        "audit --decision hired --max-gap 0.2",
        "monitor --decision hired --time month --max-gap 0.2 --state state.json",
        "fit --score score --label label -o policy.json",
    ],
)
def test_people_absent_from_one_group_require_a_flag(command, cli, write_joined_files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name, *flags = command.split()
    arguments = name, *write_joined_files(pl.col("id") < 100), *flags, "--format", "json"
    code, output, error = cli(*arguments)
    assert (code, output) == (2, "")
    assert "--allow-absent-people" in error
    assert not list(tmp_path.glob("*.json"))
    code, output, error = cli(*arguments, "--allow-absent-people", "--report", "report.html")
    expected = {"count": 100, "groups": {"sex": {"F": 100, "M": 0}}, "allowed": True}
    assert (code, json.loads(output)["absent_people"]) == (0, expected)
    assert "100 of 2,000 (F)" in " ".join(error.split())
    assert "100 of 2,000 (F)" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(("flags", "expected_code"), [(["--max-gap", "0.2"], 2), ([], 0)])
def test_proportional_absence_blocks_only_a_limit(flags, expected_code, cli, write_joined_files):
    code, _, error = cli("audit", *write_joined_files(pl.col("id") % 5 == 0), "--decision", "hired", *flags)
    assert code == expected_code
    assert "800 of 4,000" in " ".join(error.split())


def test_filtered_rows_are_not_absent(cli, write_joined_files):
    flags = "--decision", "hired", "--max-gap", "0.2", "--where", "id>=500", "--format", "json"
    code, output, _ = cli("audit", *write_joined_files(pl.col("id") < 0), *flags)
    assert code == 0
    assert "absent_people" not in json.loads(output)
