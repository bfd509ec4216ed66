"""The `apply` and `export` commands."""

import polars as pl
import pytest

from tests.policy.cases import (
    BY_AGE,
    BY_SEX,
    CASES,
    LOTTERY,
    SCORECARD,
    make_attribute,
    make_threshold_policy,
)


@pytest.fixture
def run_apply(cli, tmp_path):
    """Return a function that applies a policy to CSV text, giving (exit code, output, stderr)."""

    def run_command(policy, content, *options):
        policy.save(tmp_path / "policy.json")
        (tmp_path / "in.csv").write_text(content, encoding="utf-8")
        output = tmp_path / "out.csv"
        exit_code, _, stderr = cli(
            "apply", tmp_path / "policy.json", tmp_path / "in.csv", "-o", output, *options
        )
        return exit_code, pl.read_csv(output, infer_schema=False) if output.exists() else None, stderr

    return run_command


def test_output_keeps_every_cell_and_matches_spellings(run_apply):
    exit_code, output, stderr = run_apply(
        BY_SEX, "Mai\nID;Sex;Score\n007;f ;0,30\n;;\nä;M;0,3\n=1;NA;0,5\n4;F;\n"
    )
    assert (exit_code, output.columns) == (0, ["ID", "Sex", "Score", "decision", "reason"])
    assert output.drop("reason").rows() == [
        ("007", "f ", "0,30", "1"),
        ("ä", "M", "0,3", "0"),
        ("=1", "NA", "0,5", "1"),
        ("4", "F", None, None),
    ]
    assert "score is missing" in output["reason"][3]
    assert "Rows with no sex: 1." in stderr
    assert "Rows left without a decision, each with its reason: 1." in stderr


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("case", sorted(set(CASES) - {"float32"}))
def test_command_matches_python(case, suffix, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("evenhand.io.column_reader.CELLS_PER_BATCH", 1)
    policy, rows = CASES[case]
    rows = rows.with_columns(row_index=pl.int_range(len(rows)))
    policy.save(tmp_path / "policy.json")
    getattr(rows, f"write_{suffix}")(tmp_path / f"in.{suffix}")
    assert (
        cli("apply", tmp_path / "policy.json", tmp_path / f"in.{suffix}", "-o", tmp_path / "out.parquet")[0]
        == 0
    )
    actual = pl.read_parquet(tmp_path / "out.parquet").select("decision", "reason")
    assert actual.rows() == policy.apply(rows).select("decision", "reason").rows()


def test_unseen_group_in_a_late_batch_writes_nothing(run_apply, monkeypatch):
    monkeypatch.setattr("evenhand.io.column_reader.CELLS_PER_BATCH", 1)
    exit_code, output, stderr = run_apply(BY_SEX, "sex,score\n" + "F,1\n" * 2500 + "X,1\n")
    assert (exit_code, output) == (2, None)
    assert all(text in stderr for text in ("line 2502", "sex", "'X'"))


def test_ambiguous_spelling_is_rejected(run_apply):
    policy = make_threshold_policy([make_attribute("g", "A", "NA", "a")], {(0,): 0.1, (1,): 0.1, (2,): 0.9})
    assert run_apply(policy, "g,score\nA ,0.3\n")[0] == 2
    assert run_apply(policy, "g,score\nA,0.3\na,0.3\nNA,0.3\n")[1]["decision"].to_list() == ["1", "0", "1"]


def test_scorecard_normalizes_features_and_counts_unseen_values(run_apply):
    _, output, stderr = run_apply(SCORECARD, "score,hours,job,tenure\n0.5,40,CLERK,1\n0.5,40,pilot,1\n")
    assert output["decision"].to_list() == ["1", "0"]
    assert "job the policy has not seen, scored as 'other': 1." in stderr


def test_missing_id_gets_no_decision(run_apply):
    assert "lottery" in run_apply(LOTTERY, "score,sex\n0.6,M\n")[2]
    _, output, _ = run_apply(LOTTERY, "score,sex,person\n0.6,M,NA\n0.1,M,\n", "--id", "person")
    assert output["decision"].to_list() == [None, "0"]


def test_existing_column_is_not_overwritten(run_apply):
    content = "gender,score,decision\nF,0.5,no\n"
    exit_code, output, stderr = run_apply(BY_SEX, content, "--column", "sex=gender")
    assert (exit_code, output) == (2, None)
    assert "--prefix" in stderr
    _, output, _ = run_apply(BY_SEX, content, "--column", "sex=gender", "--prefix", "fair_")
    assert output.select("decision", "fair_decision").row(0) == ("no", "1")


def test_groups_file_is_used_and_not_copied(run_apply, tmp_path):
    (tmp_path / "people.csv").write_text("id,sex\n2,M\n1,F\n")
    options = "--groups-file", tmp_path / "people.csv", "--on", "id"
    _, output, _ = run_apply(BY_SEX, "id,score,sex\n1,0.5,x\n2,0.5,y\n", *options)
    assert output.drop("reason").rows() == [("1", "x", "1"), ("2", "y", "0")]


def test_export_prints_sql(cli, tmp_path):
    LOTTERY.save(path := tmp_path / "policy.json")
    assert cli("export", path, "--to", "sql", "--dialect", "spark") == (0, LOTTERY.to_sql("spark") + "\n", "")
    exit_code, output, stderr = cli("export", path, "--to", "sql", "--dialect", "sqlite")
    assert (exit_code, output) == (2, "")
    assert "lottery" in stderr


def test_export_prints_javascript(cli, tmp_path):
    from evenhand.privacy import Scheme

    path = tmp_path / "scheme.toml"
    path.write_text('[sex]\nmechanism = "randomized_response"\nvalues = ["F", "M"]\nepsilon = 1.0\n')
    exit_code, output, _ = cli("export", path, "--to", "js")
    assert (exit_code, output.strip()) == (0, Scheme.load(path).to_js().strip())


def test_reasons_conceal_groups_from_a_groups_file(run_apply, tmp_path):
    (tmp_path / "people.csv").write_text("id,sex\n1,F\n2,M\n3,F\n4,M\n")
    options = "--groups-file", tmp_path / "people.csv", "--on", "id"
    content = "id,score,ticket\n1,0.9,\n2,0.01,\n3,,\n4,0.7,\n"
    _, output, stderr = run_apply(BY_SEX, content, *options)
    no_score = "No decision. The score is missing or unusable."
    assert output["reason"].to_list() == ["Selected.", "Not selected.", no_score, "Selected."]
    assert "4 rows, 2 selected, 1 not selected" in stderr
    assert "--reveal-groups" in stderr
    assert run_apply(LOTTERY, content, *options, "--id", "ticket")[1]["reason"][3] == "No decision."
    assert "sex F" in run_apply(BY_SEX, content, *options, "--reveal-groups")[1]["reason"][0]
    assert run_apply(BY_SEX, "sex,score\nF,1\n", "--reveal-groups")[0] == 2


def test_reasons_conceal_features_from_a_groups_file(run_apply, tmp_path):
    (tmp_path / "people.csv").write_text("id,job\n1,clerk\n")
    options = "--groups-file", tmp_path / "people.csv", "--on", "id"
    _, output, _ = run_apply(SCORECARD, "id,score,hours,tenure\n1,0.5,40,1\n", *options)
    assert output.row(0)[-2:] == ("1", "Selected.")


def test_ambiguous_ids_are_not_joined(run_apply, cli, tmp_path):
    (tmp_path / "people.csv").write_text("id,sex\n1,F\n1000,M\n1001,M\n")
    options = "--groups-file", tmp_path / "people.csv", "--on", "id"
    exit_code, output, stderr = run_apply(BY_SEX, "id,score\n1.000,0.5\n1.001,0.5\n", *options)
    assert (exit_code, output) == (2, None)
    assert "thousands separator" in stderr
    pl.DataFrame({"id": [1.0, 1e17], "sex": "F"}).write_parquet(tmp_path / "people.parquet")
    options = "--groups-file", tmp_path / "people.parquet", "--on", "id"
    assert "lost its last digits" in run_apply(BY_SEX, "id,score\n1,0.5\n", *options)[2]


def test_bands_accept_numbers_and_nonresponse(run_apply):
    ages = ["39,5", "40", "999", "Prefer not to say", "NA"]
    _, output, stderr = run_apply(BY_AGE, "age;score\n" + "".join(f"{age};0,5\n" for age in ages))
    groups = [reason.split(":")[0].split(" age ")[1] for reason in output["reason"]]
    assert groups == ["under 40", "40 to under 62", "unknown", "unknown", "unknown"]
    assert "Rows with no age: 3." in stderr
    exit_code, _, stderr = run_apply(BY_AGE, "age,score\n41,0.5\nforty,0.5\n")
    assert exit_code == 2
    assert "line 3" in stderr


def test_bands_parse_numbers_like_scores(run_apply):
    _, output, _ = run_apply(BY_AGE, 'age,score\n"$1,200.50",0.5\n$39,0.5\n999,0.7\n')
    assert output["decision"].to_list() == ["0", "1", "0"]
    exit_code, _, stderr = run_apply(BY_AGE, "age;score\n1.200;0,5\nPrefer not to say;0,5\n")
    assert exit_code == 2
    assert "line 2, column 'age': '1.200' may have" in stderr


def test_letter_f_does_not_match_code_0(run_apply):
    policy = make_threshold_policy([make_attribute("sex", 0, 1)], {(0,): 0.2, (1,): 0.8})
    assert run_apply(policy, "sex,score\nF,0.5\n")[0] == 2
    assert run_apply(policy, "sex,score\nfalse,0.5\n1.0,0.5\n")[1]["decision"].to_list() == ["1", "0"]
