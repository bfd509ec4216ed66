"""`evenhand audit`."""

import csv
import hashlib
import io
import json
import re
import subprocess
import sys
import zipfile
from html.parser import HTMLParser

import numpy as np
import polars as pl
import pytest

import evenhand as eh

SPECIAL_NAMES = [
    "<script>alert(1)</script>",
    "=1+1",
    'O\'Neil "Jr"',
    "[bold red]x[/]",
    "$10k-$20k",
    "{{ 7*7 }}",
    "a\x1b[2Jb",
]
SCORE_FLAGS = ["--group", "sex", "--group", "origin", "--score", "score"]
DECISION_FLAGS = ["--group", "sex", "--decision", "hired"]


@pytest.fixture
def people():
    rng = np.random.default_rng(0)
    return pl.DataFrame(
        {
            "id": np.arange(300),
            "sex": rng.choice(["weiblich", "männlich", None], 300).tolist(),
            "origin": rng.choice(["Köln", "Düsseldorf", "Gießen"], 300, p=[0.5, 0.49, 0.01]).tolist(),
            "score": rng.random(300).round(3),
            "hired": rng.integers(0, 2, 300),
            "years": rng.integers(0, 30, 300),
            "pay": rng.normal(50_000, 4_000, 300).round(),
        }
    )


@pytest.fixture
def csv_path(people, tmp_path):
    people.write_csv(tmp_path / "people.csv")
    return tmp_path / "people.csv"


@pytest.fixture
def run_json(cli):
    def run_command(*arguments):
        exit_code, stdout, stderr = cli("audit", *arguments, "--format", "json")
        assert exit_code == 0, stderr
        return json.loads(stdout)

    return run_command


def flatten_json(value, path=()):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for name, item in items for key, leaf in flatten_json(item, (*path, name)).items()}


def write_german_csv(frame, path):
    text = frame.write_csv(separator=";", decimal_comma=True, line_terminator="\r\n")
    path.write_bytes(f"Bewerbungen 2026;;;;;;\r\n{text}".encode("cp1252"))


ENCODING_FLAGS = {"german.csv": ["--encoding", "cp1252"], "unicode.txt": ["--encoding", "utf-16"]}
WRITERS = {
    "german.csv": write_german_csv,
    "unicode.txt": lambda frame, path: path.write_bytes(frame.write_csv(separator="\t").encode("utf-16")),
    "workbook.xlsx": pl.DataFrame.write_excel,
    "table.parquet": pl.DataFrame.write_parquet,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_file_format_gives_the_same_audit(run_json, people, tmp_path, name):
    WRITERS[name](people, tmp_path / name)
    actual = run_json(
        tmp_path / name, *SCORE_FLAGS, "--threshold", 0.5, "--label", "hired", *ENCODING_FLAGS.get(name, ())
    )
    expected = eh.audit(
        "score", threshold=0.5, y_true="hired", sensitive_features=["sex", "origin"], data=people
    )
    assert flatten_json(actual) == pytest.approx(flatten_json(expected.to_dict()))


def test_rows_that_the_groups_file_lacks_are_of_unknown_group(cli, run_json, people, tmp_path):
    people.select("id", "hired").write_csv(tmp_path / "decisions.csv")
    people.select("id", "origin")[10:].reverse().write_csv(tmp_path / "groups.csv")
    arguments = [tmp_path / "decisions.csv", "--group", "origin", "--decision", "hired"]
    arguments += ["--groups-file", tmp_path / "groups.csv", "--on", "id"]
    expected = eh.audit("hired", sensitive_features="origin", data=people[10:]).to_dict()["attributes"][
        "origin"
    ]
    assert run_json(*arguments)["attributes"]["origin"] == expected | {"unknown": 10}
    assert re.search(r"\b10\b", cli("audit", *arguments)[2])
    pl.concat([people, people[:1]]).select("id", "origin").write_csv(tmp_path / "groups.csv")
    assert cli("audit", *arguments)[0] == 2


def test_the_local_law_tables_use_the_median_by_default(cli, run_json, people, csv_path):
    arguments = [csv_path, *SCORE_FLAGS, "--standard", "ll144"]
    rate = run_json(*arguments)["attributes"]["sex"]["groups"]["weiblich"]["scoring_rate"]["value"]
    assert rate == (people.filter(sex="weiblich")["score"] > people["score"].median()).mean()
    text = " ".join(cli("audit", *arguments, "--exclude-small")[1].split())
    assert "Intersectional categories: sex and origin" in text and "Scoring rate" in text
    assert f"who are in no row: {people['sex'].null_count()}." in text
    assert "Excluded from the impact ratios: Gießen" in text
    assert "complian" not in text.lower()
    assert "Excluded from the impact ratios: No category" in cli("audit", *arguments)[1]


def test_the_command_names_the_flags_of_missing_facts(cli, csv_path, tmp_path):
    command = [
        "audit",
        csv_path,
        *SCORE_FLAGS,
        "--standard",
        "ll144",
        "--exclude-small",
        "--report",
        tmp_path / "audit.html",
    ]
    fields = {"audit-date": "2026-03-31", "distribution-date": "2025-01-15", "tool": "Screener 2"}
    fields |= {"auditor": "The auditor", "data-source": "Our records", "data-explanation": "All of 2025"}
    fields |= {"exclusion-reason": "Too few to compare"}
    stderr = cli(*command)[2]
    assert all(f"--{flag}" in stderr for flag in fields)
    stderr = cli(*command, *(f"--{flag}={fact}" for flag, fact in fields.items()), "--title", "Our <audit>")[
        2
    ]
    page = (tmp_path / "audit.html").read_text().partition("Categories: ")[0]
    assert "NOT SUPPLIED" not in page and "placeholders" not in stderr
    assert all(fact in page for fact in [*fields.values(), "Our &lt;audit&gt;"])


def test_each_attribute_can_have_its_own_limit(cli, csv_path):
    flags = ["--threshold", 0.5, "--max-gap", 0.9, "--max-gap", "sex=0.01", "--format", "json"]
    limits = json.loads(cli("audit", csv_path, *SCORE_FLAGS, *flags)[1])["limits"]
    assert {limit["attribute"]: limit["limit"] for limit in limits} == {"sex": 0.01, "origin": 0.9}


def test_the_exit_code_is_1_unless_the_limit_is_shown_to_hold(cli, csv_path):
    command = "audit", csv_path, "--group", "sex", "--amount", "pay", "--max-gap"
    assert [cli(*command, limit)[0] for limit in (5_000, 10)] == [0, 1]


@pytest.mark.parametrize(
    ("flags", "key"),
    [
        ("--amount pay --adjust years --adjust origin --log", "adjusted_difference"),
        ("--score score --label hired", "auc"),
        ("--class origin", "classes"),
        ("--decision hired --adjust years", "adjusted_difference"),
    ],
)
def test_every_kind_of_audit_has_every_format(cli, run_json, csv_path, tmp_path, flags, key):
    arguments = [csv_path, "--group", "sex", *flags.split()]
    result = run_json(*arguments, "--report", tmp_path / "audit.html", "--title", "Staff in May")
    assert key in result["attributes"]["sex"]["groups"]["weiblich"]
    page = (tmp_path / "audit.html").read_text(encoding="utf-8")
    assert "Staff in May" in page and ("only as legitimate" in page) == (key == "adjusted_difference")
    stdout = cli("audit", *arguments, "--format", "csv", "--report", tmp_path / "audit.xlsx")[1]
    assert key in stdout.splitlines()[0] and zipfile.is_zipfile(tmp_path / "audit.xlsx")
    assert "Findings" in cli("audit", *arguments)[1]


def test_compas_fits_one_screen_and_a_flag_prints_the_rest(cli, data_dir):
    command = ["audit", data_dir / "compas" / "compas.csv", "--score", "decile_score", "--threshold", 5]
    command += ["--adverse", "--label", "two_year_recid", "--group", "race", "--group", "sex"]
    summary, full_text = cli(*command)[1], cli(*command, "--all-tables")[1]
    assert len(summary.splitlines()) <= 40
    assert max(map(len, summary.splitlines())) <= 110
    assert "higher for African-American" in " ".join(summary.split("\n- ")[1].split())
    assert "Fisher" in full_text and "Error rates by race and sex" in full_text


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_names_stay_text_in_every_format(cli, run_json, tmp_path):
    name = "=<b>g</b>"
    pl.DataFrame({name: SPECIAL_NAMES * 2, "hired": [1] * 8 + [0] * 6, "site": ["=1+1"] * 14}).write_csv(
        tmp_path / "people.csv"
    )
    arguments = [tmp_path / "people.csv", "--group", name, "--decision", "hired", "--control", "site"]
    assert set(run_json(*arguments)["attributes"][name]["groups"]) == set(SPECIAL_NAMES)
    stdout = cli("audit", *arguments, "--report", tmp_path / "audit.html")[1]
    assert all(text.replace("\x1b", "\\x1b") in stdout for text in SPECIAL_NAMES)
    assert "\x1b" not in stdout
    page = ParsedPage((tmp_path / "audit.html").read_text())
    assert set(SPECIAL_NAMES) <= set(page.texts)
    assert not {"script", "b"} & page.tags
    rows = list(csv.DictReader(io.StringIO(cli("audit", *arguments, "--format", "csv")[1])))
    assert {row["group"] for row in rows if row["kind"] == "group"} == {*SPECIAL_NAMES, "'=1+1"} - {"=1+1"}
    assert not any(cell.startswith("=") for row in rows for cell in row.values())


def test_csv_has_the_numbers_of_json(cli, run_json, csv_path):
    sex = run_json(csv_path, *DECISION_FLAGS)["attributes"]["sex"]
    rows = pl.read_csv(io.StringIO(cli("audit", csv_path, *DECISION_FLAGS, "--format", "csv")[1]))
    assert (
        rows.filter(group="weiblich")["impact_ratio_low"].item()
        == sex["groups"]["weiblich"]["impact_ratio"]["low"]
    )
    assert rows.filter(kind="gap")["selection_rate"].item() == sex["gaps"]["selection_rate"]["value"]
    assert rows.filter(kind="unknown")["n"].item() == sex["unknown"]


def test_the_page_is_reproducible_and_has_the_checksum_and_the_settings(cli, csv_path, tmp_path):
    pages = []
    for _ in range(2):
        cli("audit", csv_path, *DECISION_FLAGS, "--report", tmp_path / "audit.html")
        pages.append((tmp_path / "audit.html").read_text())
        (tmp_path / "audit.html").unlink()
    assert pages[0] == pages[1]
    indices = [
        pages[0].index(f"{title}</h2>")
        for title in ("Summary", "Contents", "By sex", "Method", "Input", "Glossary")
    ]
    assert indices == sorted(indices)
    assert hashlib.sha256(csv_path.read_bytes()).hexdigest() in pages[0] and "[audit]" in pages[0]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--group sex", "--decision"),
        ("--group sex --decision hired --score score", "--score"),
        ("--group sex --score score --amount score", "--amount"),
        ("--group sex --decision hired --threshold 0.5", "--threshold"),
        ("--group sex --amount pay --threshold 0.5", "--threshold"),
        ("--group sex --stage hired --score score", "--stage"),
        ("--group sex --score score --threshold high", "'high'"),
        ("--group sex --decision score", "score"),
        ("--group sexx --decision hired", "'sex'"),
        ("--group sex --decision hired --max-gap five", "'five'"),
        ("--group sex --decision hired --max-gap 0.1 --max-gap 0.2", "--max-gap"),
        ("--group sex --decision hired --min-cell=-1", "--min-cell"),
        ("--group sex --decision hired --auditor Somebody", "--standard ll144"),
        ("--group sex --decision hired --standard ll144 --audit-date 3/4/26", "--audit-date"),
    ],
)
def test_invalid_flags_exit_with_2_and_write_nothing(cli, csv_path, tmp_path, flags, expected):
    exit_code, stdout, stderr = cli("audit", csv_path, *flags.split(), "--report", tmp_path / "audit.html")
    assert (exit_code, stdout, (tmp_path / "audit.html").exists()) == (2, "", False)
    assert expected in stderr


def test_a_mistyped_number_in_a_factor_is_an_error(cli, csv_path):
    csv_path.write_text(csv_path.read_text() + "300,weiblich,Köln,0.5,1,1O,50000\n")
    exit_code, _, stderr = cli("audit", csv_path, "--group", "sex", "--amount", "pay", "--adjust", "years")
    assert exit_code == 2 and "1O" in stderr


@pytest.mark.parametrize("name", ["table.parquet", "workbook.xlsx"])
def test_the_report_never_replaces_the_input(cli, people, tmp_path, name):
    WRITERS[name](people, tmp_path / name)
    content = (tmp_path / name).read_bytes()
    assert cli("audit", tmp_path / name, *DECISION_FLAGS, "--report", tmp_path / name)[0] == 2
    assert (tmp_path / name).read_bytes() == content


def test_a_plain_audit_imports_no_slow_library(csv_path):
    script = f"""
import sys
from evenhand.cli.main import main
main(["audit", {str(csv_path)!r}, "--group", "sex", "--decision", "hired"])
slow_modules = {{"scipy.stats", "scipy.optimize", "sklearn", "matplotlib", "jinja2"}}
sys.exit(sorted(slow_modules & set(sys.modules)) or 0)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
