import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.privacy import Scheme, reconstruct
from evenhand.privacy.reconstruction.report_file import ReportFile
from tests.assertions import raises_input_error

SCHEME = """
[sex]
mechanism = "randomized_response"
values = ["Female", "Male", "missing"]
epsilon = 2.0

[band]
mechanism = "laplace"
values = { min = 0, max = 3 }
epsilon = 5.0
"""
RULES = """
[[class]]
name = "=low"
when = { band = { max = 1 } }

[[class]]
name = "high"
when = { band = [2, 3] }
"""
RANDOMIZE = ("randomize", "true.csv", "--scheme", "scheme.toml", "-o", "out.csv")
CLASSIFY = ("classify", "reports.csv", "--scheme", "scheme.toml", "--rules", "rules.toml")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scheme.toml").write_text(SCHEME)
    Path("rules.toml").write_text(RULES)


@pytest.fixture
def reports():
    rng = np.random.default_rng(0)
    true_values = pl.DataFrame(
        {"sex": rng.choice(["Female", "Male"], 3000, p=[0.3, 0.7]), "band": rng.integers(0, 4, 3000)}
    )
    frame = Scheme.load("scheme.toml").randomize(true_values, rng=rng).with_columns(id=pl.lit("007"))
    frame.write_csv("reports.csv")
    return frame


def test_randomize_writes_only_reports_and_kept_columns(cli):
    rows = (f"Ann;{n:03};female ;3,0\nBo;{n + 1:03};;0\n" for n in range(7, 6007, 2))
    Path("true.csv").write_text("name;ID;Sex;band\n" + "".join(rows))
    exit_code, stdout, stderr = cli(*RANDOMIZE, "--keep", "id")
    written = pl.read_csv("out.csv", schema_overrides={"ID": pl.String})
    assert (exit_code, stdout, written.columns) == (0, "", ["ID", "sex_randomized", "band_randomized"])
    assert written["ID"][:2].to_list() == ["007", "008"]
    assert (written["sex_randomized"][::2] == "Female").mean() == pytest.approx(0.787, abs=0.05)
    assert (written["sex_randomized"][1::2] == "missing").mean() == pytest.approx(0.787, abs=0.05)
    assert written["band_randomized"][::2].mean() == pytest.approx(3, abs=0.1)
    assert "A whole record: epsilon 7." in stderr and "not covered by epsilon: ID" in stderr


@pytest.mark.parametrize("keep", ["sex", "SEX ", "sex_randomized", "sex_2", "sex.1", "level"])
def test_randomize_rejects_keeping_a_scheme_column(cli, keep):
    Path("true.csv").write_text(
        "sex,band,sex,sex_randomized,sex.1,level\nMale,1,Male,Male,MALE,1.0\nFemale,2,Female,Male,,2\n"
    )
    assert cli(*RANDOMIZE, "--keep", keep)[0] == 2
    assert not Path("out.csv").exists()


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("sex,band\nMale,1\nSecret,2\n", "line 3"),
        ("sex,band\nMale,1\nMale,Secret\n", "line 3"),
        ("sex,band\nMale,1\nMale,\n", "is missing"),
        ("sex,band\nMale,1\nSecret's,2,3\n", "line 3"),
        ("Secret,1\nSecret,2\n", "no column 'sex'"),
        ("sex,Secretband\nMale,2\n", "no column 'band'"),
        ("a,b\nSecret,1\nSecret,2\nsex,band\n", "line 4"),
        ("sex,band\nSecret,2,3\n", "line 2"),
    ],
)
def test_randomize_rejects_invalid_rows_without_printing_cells(cli, text, expected_text):
    Path("true.csv").write_text(text)
    exit_code, stdout, stderr = cli(*RANDOMIZE)
    assert exit_code == 2 and expected_text in stderr and "Secret" not in stdout + stderr
    assert not Path("out.csv").exists()


@pytest.mark.parametrize("blank", ["", '""'])
def test_randomize_rejects_ambiguous_blank_rows(cli, blank):
    Path("scheme.toml").write_text(SCHEME.partition("[band]")[0])
    Path("true.csv").write_text(f"sex\nMale\n{blank}\nFemale\n")
    exit_code, _, stderr = cli(*RANDOMIZE)
    assert exit_code == 2 and "line 3 is blank" in stderr
    Path("true.csv").write_text(f"id,sex\n1,Male\n{blank}\n2,\n")
    assert cli(*RANDOMIZE)[0] == 0 and pl.read_csv("out.csv").height == 2


def test_randomize_parses_formatted_numbers(cli):
    Path("scheme.toml").write_text(
        'weak_noise = true\n[pay]\nmechanism = "randomized_response"\nvalues = [0, 30000]\nepsilon = 40'
    )
    Path("true.csv").write_text('id,pay\n1,"$30,000"\n2,$0\n')
    assert cli(*RANDOMIZE)[0] == 0
    assert pl.read_csv("out.csv")["pay_randomized"].to_list() == [30_000, 0]


def test_scheme_file_rejects_null_spellings():
    Path("scheme.toml").write_text(SCHEME.replace("missing", "NA"))
    with raises_input_error(None, "'NA'"):
        Scheme.load("scheme.toml")


@pytest.mark.parametrize(
    "command", [(*CLASSIFY, "-o", "out.csv"), ("reconstruct", "reports.csv", "--scheme", "scheme.toml")]
)
@pytest.mark.parametrize(
    ("rows", "expected_text"),
    [
        ("Male,1\nMale,2\nMale,999\nMale,1\n", "line 4, column 'band': 999"),
        ("Male,1\nX,2\nY,1\n", "line 3, column 'sex': 'X'"),
        ("Male,1\nFemale,2\n" * 2000, "Column 'sex'"),
    ],
    ids=["far", "undeclared", "true values"],
)
def test_invalid_reports_are_rejected(cli, command, rows, expected_text):
    Path("reports.csv").write_text("sex,band\n" + rows)
    exit_code, _, stderr = cli(*command)
    assert exit_code == 2 and expected_text in stderr


def test_randomize_never_overwrites_input(cli):
    Path("true.csv").write_text("sex,band\nMale,1\n")
    assert cli(*RANDOMIZE[:-1], "true.csv")[0] == 2
    assert Path("true.csv").read_text() == "sex,band\nMale,1\n"


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_special_values_round_trip(cli, name):
    values = '["None", "a,\\"b", 1, 2.5, "missing"]'
    Path("scheme.toml").write_text(
        f'weak_noise = true\n[v]\nmechanism = "randomized_response"\nvalues = {values}\nepsilon = 40'
    )
    Path("true.csv").write_text('id,v\n1,None\n2,"a,""b"\n3,1.0\n4,2.50E+00\n5,\n')
    assert cli(*RANDOMIZE[:-1], name)[0] == 0
    result = json.loads(cli("reconstruct", name, "--scheme", "scheme.toml", "--format", "json")[1])
    assert [cell["share"]["value"] for cell in result["distributions"][0]["cells"]] == pytest.approx(
        [0.2] * 5
    )


def test_reconstruct_matches_python_api(cli, reports):
    exit_code, stdout, _ = cli(
        "reconstruct", "reports.csv", "--scheme", "scheme.toml", "--joint", "--format", "json"
    )
    scheme, result = Scheme.load("scheme.toml"), json.loads(stdout)["distributions"]
    assert exit_code == 0
    assert result == [
        reconstruct(reports, scheme.select_columns(names)).to_dict() for names in (["sex"], ["band"], scheme)
    ]
    assert result[0]["cells"][0]["share"]["value"] == pytest.approx(0.3, abs=0.04)


def test_reconstruct_counts_missing_reports(cli):
    Path("reports.csv").write_text("id,Sex\n1,MALE\n2,\n3,female\n4,NA\n")
    exit_code, stdout, _ = cli("reconstruct", "reports.csv", "--scheme", "scheme.toml", "--column", "sex")
    assert exit_code == 0 and "2 reports (2 missing)" in stdout and "too strong" in stdout


def test_html_and_csv_escape_user_text(cli):
    Path("scheme.toml").write_text(
        '["<i>"]\nmechanism = "randomized_response"\nvalues = ["<script>", "=$1-$2"]\nepsilon = 1\n'
        '[age]\nmechanism = "laplace"\nvalues = { min = 18, max = 42 }\nepsilon = 5'
    )
    Path("reports.csv").write_text("<i>,age\n<script>,20.5\n=$1-$2,33\n")
    exit_code, stdout, _ = cli(
        "reconstruct", "reports.csv", "--scheme", "scheme.toml", "--format", "csv", "--report", "r.html"
    )
    page = Path("r.html").read_text()
    assert exit_code == 0 and "\n'=$1-$2,,0.5," in stdout
    assert "<script>" not in page and "<i>" not in page and page.count("<figure") == 2
    assert "=$1-$2" in page and "Estimate" in page and "18 to 19" in page


@pytest.mark.parametrize(
    ("method", "estimator_class", "options"),
    [
        ("global-decision", eh.GlobalDecisionClassifier, {}),
        ("nearest-record", eh.GlobalDecisionClassifier, {"decision": "nearest"}),
        ("step-class", eh.StepClassClassifier, {}),
    ],
)
def test_classify_matches_python_api(cli, reports, method, estimator_class, options):
    assert cli(*CLASSIFY, "--method", method, "--probabilities", "-o", "out.parquet")[0] == 0
    written, model = (
        pl.read_parquet("out.parquet"),
        estimator_class(Scheme.load("scheme.toml"), "rules.toml", **options),
    )
    assert written["class"].to_list() == model.fit(reports).predict(reports).tolist()
    assert written["probability_high"].to_numpy() == pytest.approx(
        model.class_probabilities(reports)[:, 1], abs=1e-6
    )
    assert (
        written.filter(pl.col("class") == "high")
        .select(pl.col("probability") == pl.col("probability_high"))
        .min()
        .item()
    )
    assert written["id"].unique().to_list() == ["007"]


@pytest.mark.parametrize("method", ["global-decision", "step-class"])
def test_classify_matches_when_spooled_to_disk(cli, reports, method, monkeypatch):
    last_is_null = pl.when(pl.int_range(pl.len()) < pl.len() - 1).then("sex_randomized")
    reports.with_columns(last_is_null).write_csv("reports.csv")
    cli(*CLASSIFY, "--method", method, "-o", "whole.csv")
    monkeypatch.setattr("evenhand.io.column_reader.CELLS_PER_BATCH", 1)
    monkeypatch.setattr("evenhand.privacy.classifiers.classify_file._MAX_IN_MEMORY_BYTES", 1)
    cli(*CLASSIFY, "--method", method, "-o", "batches.csv")
    assert Path("batches.csv").read_text() == Path("whole.csv").read_text()


def test_classify_retains_and_counts_incomplete_rows(cli):
    Path("reports.csv").write_text("sex,band\nMale,0.1\nMale,-1\nFemale,\n")
    exit_code, _, stderr = cli(*CLASSIFY, "-o", "out.csv")
    assert exit_code == 0 and "from what they have: 1" in stderr
    assert pl.read_csv("out.csv")["class"].to_list() == ["'=low"] * 3


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("sex,band,Class\nMale,1,x\n", "'Class'"),
        ("sex,band\nMale,9999\n", "9999"),
        ("sex,band\nX,1\n", "'X'"),
        ("sex,band\n", "no rows"),
        ("sex,band\nMale,\n", "'band'"),
    ],
)
def test_classify_rejects_invalid_files_without_output(cli, text, expected_text):
    Path("reports.csv").write_text(text)
    exit_code, _, stderr = cli(*CLASSIFY, "-o", "out.csv")
    assert exit_code == 2 and expected_text in stderr and not Path("out.csv").exists()


def test_shares_are_labeled_as_estimates(cli, reports):
    exit_code, stdout, _ = cli("reconstruct", "reports.csv", "--scheme", "scheme.toml", "--report", "r.html")
    assert exit_code == 0
    for text in (stdout, Path("r.html").read_text()):
        assert "Estimated share" in text and "true share" not in text.lower()


@pytest.mark.parametrize(
    "command", [(*CLASSIFY, "-o", "out.csv"), ("reconstruct", "reports.csv", "--scheme", "scheme.toml")]
)
def test_ambiguous_blank_row_is_reported(cli, command):
    Path("reports.csv").write_text("sex,band\nMale,1\n,\nFemale,2\n")
    exit_code, _, stderr = cli(*command)
    assert exit_code == 0 and "the first at reports.csv, line 3" in stderr


def test_classify_rejects_file_modified_between_passes(cli, reports, monkeypatch):
    iter_batches = ReportFile.iter_batches

    def iter_batches_then_truncate(source):
        yield from iter_batches(source)
        reports.head(2000).write_parquet("reports.parquet")

    reports.write_parquet("reports.parquet")
    monkeypatch.setattr(ReportFile, "iter_batches", iter_batches_then_truncate)
    exit_code, _, stderr = cli("classify", "reports.parquet", *CLASSIFY[2:], "-o", "out.csv")
    assert exit_code == 2 and "reports.parquet" in stderr and not Path("out.csv").exists()


@pytest.mark.parametrize(
    ("rows", "expected_text"), [(0, "no rows"), (21, "'sex' has no answer in any of its 21")]
)
def test_randomize_rejects_empty_file_or_column(cli, rows, expected_text):
    Path("true.csv").write_text("sex,band\n" + ",1\n" * rows)
    exit_code, _, stderr = cli(*RANDOMIZE)
    assert exit_code == 2 and expected_text in stderr and not Path("out.csv").exists()


@pytest.mark.parametrize("command", ["randomize", "reconstruct", "classify"])
def test_corrupt_parquet_is_rejected_without_output(cli, command):
    rng, scheme = np.random.default_rng(0), Scheme.load("scheme.toml")
    frame = pl.DataFrame(
        {"sex": rng.choice(["Female", "Male"], 200_000), "band": rng.integers(0, 4, 200_000)}
    )
    frame = frame if command == "randomize" else scheme.randomize(frame, rng=rng)
    frame.write_parquet("in.parquet", row_group_size=50_000)
    content = bytearray(Path("in.parquet").read_bytes())
    content[4:4100] = bytes(4096)
    Path("in.parquet").write_bytes(content)
    options = {"randomize": ["-o", "out.csv"], "classify": ["--rules", "rules.toml", "-o", "out.csv"]}
    exit_code, stdout, stderr = cli(
        command, "in.parquet", "--scheme", "scheme.toml", *options.get(command, [])
    )
    assert (exit_code, stdout) == (2, "") and "in.parquet" in stderr and not Path("out.csv").exists()


def test_reconstruct_rejects_row_count_mismatch(reports):
    source = ReportFile("reports.csv", Scheme.load("scheme.toml"))
    reports.head(2000).write_csv("reports.csv")
    with raises_input_error(None, "3,000"):
        source.count_distinct_reports(["sex"])


@pytest.mark.parametrize(
    "command", [(*CLASSIFY, "-o", "out.csv"), ("reconstruct", "reports.csv", "--scheme", "scheme.toml")]
)
def test_row_of_units_is_rejected(cli, command):
    rows = "".join(f"{sex},{index % 4},{index}\n" for index, sex in enumerate(["Male", "Female"] * 10))
    Path("reports.csv").write_text("sex,band,pay\n,,USD\n" + rows)
    exit_code, stdout, stderr = cli(*command)
    assert (exit_code, stdout, Path("out.csv").exists()) == (2, "", False)
    assert "line 2" in stderr and "--no-totals-check" in stderr
    assert cli(*command, "--no-totals-check")[0] == 0


def test_reconstruct_writes_workbook_and_reports_missing_rows_with_csv(cli):
    Path("reports.csv").write_text("sex,band\nMale,1\nFemale,\nMale,2\n")
    options = ("--scheme", "scheme.toml", "--format", "csv", "--report", "shares.xlsx")
    exit_code, stdout, stderr = cli("reconstruct", "reports.csv", *options)
    assert (exit_code, stdout.splitlines()[0]) == (0, "sex,band,share,low,high")
    assert "band is missing: 1" in stderr
    assert Path("shares.xlsx").read_bytes().startswith(b"PK")
