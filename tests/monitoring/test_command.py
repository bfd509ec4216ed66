import json
from pathlib import Path

import polars as pl
import pytest

import evenhand as eh
from tests.monitoring.helpers import IS_FEMALE, MONTH

STATE_PATH = Path("state.json")
FIRST_RUN_FLAGS = ("--group", "sex", "--every", "month", "--max-gap", "5%")


@pytest.fixture
def send_rows(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_command(rows, *flags, **csv_options):
        rows.write_csv("rows.csv", **csv_options)
        return cli(
            "monitor", "rows.csv", "--time", "day", "--decision", "decision", "--state", STATE_PATH, *flags
        )

    return run_command


def test_command_resumes_and_exits_with_1_on_an_alarm(rows, send_rows):
    rows = rows.with_columns(pl.col("sex").replace("F", "<b>F</b>"))
    early_rows, late_rows = rows.filter(MONTH < 4), rows.filter(MONTH >= 4)
    assert (
        send_rows(early_rows, *FIRST_RUN_FLAGS, "--score", "score", date_format="%d/%m/%Y", separator=";")[0]
        == 0
    )
    saved_state = STATE_PATH.read_text()
    assert send_rows(late_rows, "--max-gap", "0.5")[0] == 2
    assert STATE_PATH.read_text() == saved_state
    exit_code, output, _ = send_rows(
        late_rows, "--score", "score", "--format", "json", "--report", "report.html"
    )
    assert (exit_code, json.loads(output)["alarm"]) == (1, "2024-04")
    html = Path("report.html").read_text()
    assert "Mean score by" in html
    assert "<b>F" not in html
    result = eh.Watch.load(STATE_PATH)
    assert result.alarm == "2024-04"
    assert (len(result.build_document().charts), len(result.plot().axes)) == (4, 1)


def test_ambiguous_rows_name_both_flags(rows, send_rows):
    january = rows.filter(MONTH == 1)
    send_rows(january.gather_every(2), *FIRST_RUN_FLAGS)
    exit_code, _, message = send_rows(january.gather_every(2, offset=1))
    assert exit_code == 2
    assert "--append" in message
    assert "--replace" in message
    assert send_rows(january.gather_every(2, offset=1), "--append")[0] == 0
    exit_code, _, message = send_rows(january.gather_every(2, offset=1), "--append")
    assert (exit_code, "--on-duplicate skip" in " ".join(message.split())) == (2, True)
    assert send_rows(january.gather_every(2, offset=1), "--append", "--on-duplicate", "skip")[0] == 0
    assert eh.Watch.load(STATE_PATH).to_dict()["rows"] == [len(january)]


def test_filter_is_a_stored_setting(rows, send_rows):
    send_rows(rows.filter(MONTH == 1), *FIRST_RUN_FLAGS, "--where", "race=A")
    assert send_rows(rows.filter(MONTH == 2))[0] == 0
    exit_code, _, message = send_rows(rows.filter(MONTH == 3), "--where", "race=B")
    assert exit_code == 2
    assert "--where" in message
    assert eh.Watch.load(STATE_PATH).to_dict()["rows"] == [
        len(rows.filter(month == MONTH, race="A")) for month in (1, 2)
    ]


def test_filter_cannot_be_added_later(rows, send_rows):
    send_rows(rows.filter(MONTH == 1), *FIRST_RUN_FLAGS)
    assert send_rows(rows.filter(MONTH == 2), "--where", "race=A")[0] == 2


@pytest.mark.parametrize("flags", [(), ("--where", "race!=Test"), ("--where", "race=A")])
def test_header_only_file_leaves_the_state_unchanged(rows, send_rows, flags):
    assert send_rows(rows.clear(), *FIRST_RUN_FLAGS, *flags)[0] == 0
    assert not STATE_PATH.exists()
    assert send_rows(rows.filter(MONTH == 1), *FIRST_RUN_FLAGS, *flags)[0] == 0
    saved_state = STATE_PATH.read_text()
    exit_code, output, _ = send_rows(rows.clear(), *flags)
    assert (exit_code, STATE_PATH.read_text()) == (0, saved_state)
    assert "no rows" in output
    assert send_rows(rows, *flags)[0] == 1
    assert send_rows(rows.clear(), *flags)[0] == 1


@pytest.mark.parametrize(("column", "is_blank"), [("sex", True), ("decision", True), ("decision", IS_FEMALE)])
def test_unmonitored_latest_period_exits_with_1(rows, send_rows, column, is_blank):
    send_rows(rows.filter(MONTH == 1), *FIRST_RUN_FLAGS)
    exit_code, output, _ = send_rows(
        rows.filter(MONTH == 2).with_columns(pl.when(is_blank).then(None).otherwise(column).alias(column))
    )
    assert exit_code == 1
    assert "2024-02, could not be monitored" in " ".join(output.split())
    assert send_rows(rows.filter(MONTH == 2), "--replace")[0] == 0


def test_months_in_excel_format_are_read(rows, send_rows):
    assert (
        send_rows(rows.filter(MONTH < 3), "--group", "sex", "--max-gap", "0.05", date_format="%b-%y")[0] == 0
    )
    assert eh.Watch.load(STATE_PATH).periods == ["2024-01", "2024-02"]


def test_stored_filter_accepts_an_explicit_exclusion_of_blanks(rows, send_rows):
    send_rows(rows.filter(MONTH == 1), *FIRST_RUN_FLAGS, "--where", "race=A")
    rows = rows.with_columns(pl.when(pl.col("race") != "C").then("race"))
    exit_code, _, message = send_rows(rows.filter(MONTH == 2))
    assert exit_code == 2
    assert "--where" in message
    assert "race!=" in message
    assert send_rows(rows.filter(MONTH == 2), "--where", "race=A", "--where", "race!=")[0] == 0
    assert send_rows(rows.filter(MONTH == 3))[0] == 0
