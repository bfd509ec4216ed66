import json
import re
import shlex
import shutil
from contextlib import chdir, redirect_stdout
from hashlib import sha256
from io import StringIO

import duckdb
import polars as pl
import pytest

from evenhand import InputError
from evenhand.cli.main import main
from evenhand.demo import output_directory
from evenhand.demo.output_directory import MANIFEST_FILE_NAME, write_demo_files
from tests.assertions import raises_input_error


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    working_directory = tmp_path_factory.mktemp("home")
    with chdir(working_directory), redirect_stdout(StringIO()) as output:
        assert main(["demo"]) == 0
    return working_directory / "evenhand-demo", output.getvalue()


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def compute_gap(rows, decision, group):
    rates = (
        rows.filter(pl.col(group) != "Prefer not to say")
        .group_by(group)
        .agg(pl.col(decision).mean())[decision]
    )
    return rates.max() - rates.min()


def test_printed_gaps_match_files_and_policies_are_certified(first_run):
    directory, output = first_run
    before, after = (pl.read_csv(directory / name) for name in ("applications.csv", "decisions.csv"))
    scorecard_rows = pl.read_csv(directory / "scorecard_decisions.csv").join(
        after.select("id", "sex"), on="id"
    )
    gaps = [compute_gap(before, "approved", "sex"), compute_gap(before, "approved", "race")]
    gaps += [compute_gap(after, "decision", "sex"), compute_gap(after, "decision", "race")]
    assert re.findall(r"gap +(0\.\d+) \(", output)[:4] == [f"{value:.3f}" for value in gaps]
    assert f"the gap is {compute_gap(scorecard_rows, 'decision', 'sex'):.3f}" in output
    assert min(gaps[:2]) > 0.05 >= max(*gaps[2:], compute_gap(scorecard_rows, "decision", "sex"))
    assert output.count("Certified:") == 2
    assert not set(before["id"]) & set(after["id"])


@pytest.mark.parametrize(
    ("name", "decision"),
    [
        ("applications.csv", "approved"),
        ("new_applications.csv", "approved"),
        ("randomized.csv", "approved"),
        ("new_randomized.csv", "approved"),
        ("decisions.csv", "decision"),
        ("scorecard_decisions.csv", "decision"),
    ],
)
def test_outcomes_exist_only_for_approved_applicants(name, decision, first_run):
    rows = pl.read_csv(first_run[0] / name)
    assert rows["repaid"].is_not_null().to_list() == (rows[decision] == 1).to_list()


def test_output_counts_declined_nonresponse_and_small_group(first_run):
    directory, output = first_run
    rows = pl.read_csv(directory / "applications.csv")
    declined_count, nonresponse_rate = (
        (rows["approved"] == 0).sum(),
        (rows["race"] == "Prefer not to say").mean(),
    )
    widowed_count = (rows["marital_status"] == "Widowed").sum()
    assert (
        f"{rows['repaid'].mean():.1%} of approved applicants repaid. The {declined_count:,} declined"
        in output
    )
    assert f'{nonresponse_rate:.0%} gave "Prefer not to say"' in output
    assert 0 < widowed_count < 0.02 * len(rows)
    assert f"among Divorced, Married, Single: {1 - widowed_count / len(rows):.1%} of the people" in output
    assert f"Widowed has {widowed_count} rows and needs about" in output


def test_output_fits_one_screen_and_is_labeled_as_simulated(first_run):
    directory, output = first_run
    assert len(output.splitlines()) <= 40
    assert "SIMULATED" in output.splitlines()[0]
    assert all("(simulated)" in report.read_text() for report in directory.glob("*.html"))
    documented_files = set(
        re.findall(r"\w+\.(?:csv|html|json|sql|toml)", (directory / "README.txt").read_text())
    )
    assert documented_files - {"mine.json", "mine.csv"} == set(read_directory(directory)) - {
        "README.txt",
        MANIFEST_FILE_NAME,
    }


@pytest.mark.parametrize(
    ("report", "input_file"),
    [
        ("audit_after.html", "decisions.csv"),
        ("policy.html", "applications.csv"),
        ("monitoring.html", "next_year_decisions.csv"),
    ],
)
def test_report_states_the_checksum_of_its_input(report, input_file, first_run):
    directory, _ = first_run
    checksum = sha256((directory / input_file).read_bytes()).hexdigest()
    assert checksum in (directory / report).read_text(encoding="utf-8")


def test_alarm_occurs_in_first_month_of_drift(first_run):
    directory, output = first_run
    year = pl.read_csv(directory / "next_year_decisions.csv")
    before, after = year.filter(pl.col("date") < "2025-09"), year.filter(pl.col("date") >= "2025-09")
    assert compute_gap(before, "decision", "sex") < 0.05 < 0.1 < compute_gap(after, "decision", "sex")
    assert "sex gap   ALARM in 2025-09" in output
    assert "race gap  no alarm" in output
    assert output.splitlines()[-1].startswith("  evenhand monitor")


def test_randomized_files_contain_no_true_attribute(first_run):
    directory, _ = first_run
    for name in ("randomized.csv", "new_randomized.csv", "scorecard_decisions.csv"):
        assert not {"sex", "race", "marital_status"} & set(pl.read_csv(directory / name, n_rows=1).columns)
    assert "sex" not in (directory / "scorecard.sql").read_text()


@pytest.mark.parametrize(
    ("policy", "rows", "decisions_file"),
    [
        ("policy", "new_applications.csv", "decisions.csv"),
        ("scorecard", "new_randomized.csv", "scorecard_decisions.csv"),
    ],
)
def test_saved_policies_and_sql_reproduce_decisions(policy, rows, decisions_file, first_run, cli, tmp_path):
    directory, _ = first_run
    expected = pl.read_csv(directory / decisions_file)["decision"].to_list()
    assert cli("apply", directory / f"{policy}.json", directory / rows, "-o", tmp_path / "out.csv")[0] == 0
    assert pl.read_csv(tmp_path / "out.csv")["decision"].to_list() == expected
    sql_decisions = (
        duckdb.read_csv(str(directory / rows)).select((directory / f"{policy}.sql").read_text()).fetchall()
    )
    assert [decision for (decision,) in sql_decisions] == expected


@pytest.mark.slow
def test_printed_commands_succeed_and_rerun_preserves_their_output(first_run, cli, tmp_path, monkeypatch):
    directory, output = first_run
    copy = shutil.copytree(directory, tmp_path / "my demo")
    commands = [shlex.split(line)[1:] for line in output.splitlines() if line.startswith("  evenhand ")]
    assert len(commands) >= 5
    monkeypatch.chdir(copy)
    for command in commands:
        code, _, error = cli(*command)
        assert code == (1 if command[0] == "monitor" else 0), (command, error)
    expected = read_directory(copy)
    (copy / "policy.json").unlink()
    code, second_output, _ = cli("demo", "--out", copy)
    assert code == 0
    assert read_directory(copy) == expected
    assert ["cd", str(copy)] in [
        shlex.split(line) for line in second_output.splitlines() if line.startswith("  cd ")
    ]


FILES = {"first.csv": "a\n", "second.csv": "b\n"}


@pytest.mark.parametrize("ran_before", [False, True])
def test_foreign_file_prevents_all_writes(ran_before, tmp_path):
    if ran_before:
        write_demo_files(tmp_path, FILES)
    (tmp_path / "second.csv").write_text("my work")
    expected = read_directory(tmp_path)
    with pytest.raises(InputError, match=r"second\.csv .* would be overwritten"):
        write_demo_files(tmp_path, dict.fromkeys(FILES, "newer"))
    assert read_directory(tmp_path) == expected


def test_symlink_directory_and_foreign_manifest_are_not_overwritten(tmp_path):
    for name, create_entry in {
        "second.csv": lambda path: path.symlink_to(tmp_path / "elsewhere.csv"),
        "first.csv": lambda path: path.mkdir(),
        MANIFEST_FILE_NAME: lambda path: path.write_text(json.dumps({"my": "settings"})),
    }.items():
        directory = tmp_path / f"with {name}"
        directory.mkdir()
        create_entry(directory / name)
        with pytest.raises(InputError, match=re.escape(name)):
            write_demo_files(directory, FILES)
        assert [path.name for path in directory.iterdir()] == [name]
    (tmp_path / "file").write_text("text")
    with raises_input_error("out"):
        write_demo_files(tmp_path / "file", FILES)


def test_interrupted_run_can_be_repeated(tmp_path, monkeypatch):
    write_demo_files(tmp_path, FILES)
    write_text = output_directory.write_text

    def write_until_interrupt(text, path):
        if path.name == "second.csv":
            raise KeyboardInterrupt
        write_text(text, path)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(output_directory, "write_text", write_until_interrupt)
        write_demo_files(tmp_path, dict.fromkeys(FILES, "newer"))
    write_demo_files(tmp_path, dict.fromkeys(FILES, "newest"))
    assert [(tmp_path / name).read_text() for name in FILES] == ["newest", "newest"]
