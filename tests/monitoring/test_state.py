import json
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import evenhand as eh
from evenhand.monitoring.locking import lock_state_file
from tests.assertions import raises_input_error
from tests.monitoring.helpers import MONTH, get_statistics, run_monitor

RELEASE_DIRECTORY = Path(__file__).parents[1] / "released" / "0.2.0"


@pytest.mark.parametrize(
    ("change", "expected_text"),
    [
        ({"format": 3}, "format 3"),
        ({"kind": "policy"}, "watch"),
        ({"cells": [[7], [0]]}, "cells"),
        ({"date_ranges": []}, "date_ranges"),
    ],
)
def test_foreign_or_damaged_state_is_rejected(rows, change, expected_text, tmp_path):
    (path := tmp_path / "state.json").write_text(
        json.dumps(json.loads(run_monitor(rows).state.to_json()) | change)
    )
    with raises_input_error(None, path, expected_text):
        run_monitor(rows, resume=path)


def test_format_1_state_recognizes_repeated_rows():
    path = RELEASE_DIRECTORY / "monitors" / "weighted.json"
    rows = pl.read_csv(RELEASE_DIRECTORY / "people.csv")
    options = {"period": "month", "y_true": "partial_repaid", "sample_weight": "weight", "person": "person"}
    result = eh.monitor("approved", data=rows, resume=path, **options).to_dict()
    assert result["rows"] == [50] * 8
    assert [item["arrival"] for item in result["sent"]] == ["unchanged"] * 4 + ["new"] * 4
    with raises_input_error("append", "2025-04"):
        eh.monitor("approved", data=rows[160:200], resume=path, **options)


def test_format_1_batches_that_span_many_days_are_extended(rows, tmp_path):
    first_run = run_monitor(rows[:10_000])
    stored = json.loads(first_run.state.to_json()) | {"format": 1}
    del stored["date_ranges"], stored["settings"]["filtered_by"]
    (path := tmp_path / "state.json").write_text(json.dumps(stored))
    assert get_statistics(run_monitor(rows, resume=path)) == get_statistics(
        run_monitor(rows, resume=first_run)
    )
    assert run_monitor(rows, resume=path, filtered_by="site=N").state.settings.filtered_by == ["site=N"]


def test_save_does_not_overwrite_another_run(rows, tmp_path):
    run_monitor(rows.filter(MONTH == 1)).save(path := tmp_path / "state.json")
    first, second = (run_monitor(rows.filter(month == MONTH), resume=path) for month in (2, 3))
    successor = run_monitor(rows.filter(MONTH == 4), resume=first)
    first.save(path)
    with raises_input_error("resume", path):
        second.save(path)
    successor.save(path)
    successor.save(path)
    assert eh.Watch.load(path).periods == ["2024-01", "2024-02", "2024-04"]


def test_lock_is_exclusive(tmp_path):
    path = tmp_path / "state.json"
    with lock_state_file(path), raises_input_error("state", path), lock_state_file(path, timeout=0.1):
        pass
    with lock_state_file(path, timeout=0):
        pass
    with raises_input_error("state", "missing"), lock_state_file(tmp_path / "missing" / "state.json"):
        pass


@pytest.mark.slow
def test_concurrent_commands_all_count(rows, tmp_path):
    flags = "--time day --decision decision --group sex --every month --max-gap 0.05 --state state.json"
    for month in (1, 2, 4):
        rows.filter(month == MONTH).write_csv(tmp_path / f"{month}.csv")
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "evenhand", "monitor", f"{month}.csv", *flags.split()],
            cwd=tmp_path,
            stdout=subprocess.DEVNULL,
        )
        for month in (1, 2, 4)
    ]
    assert {process.wait() for process in processes} <= {0, 1}
    result = eh.Watch.load(tmp_path / "state.json")
    assert result.periods == ["2024-01", "2024-02", "2024-04"]
    assert result.alarm is not None
