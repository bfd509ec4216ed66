"""Interpretation of blanks, furthest-stage values and dates in a funnel."""

import json
import shlex

import polars as pl
import pytest

import evenhand as eh
from evenhand.dataset.funnel_stages import build_funnel, build_funnel_dataset
from evenhand.dataset.options import DatasetOptions
from tests.assertions import raises_input_error

STAGES = ["screen", "offer"]


def make_funnel(row_counts):
    rows = [row for row, count in row_counts.items() for _ in range(count)]
    return pl.DataFrame(rows, schema=["sex", *STAGES], orient="row")


def get_stage_counts(result):
    """Return each stage's numbers of assessed and of passed rows."""
    groups = [stage["attributes"]["sex"]["groups"].values() for stage in result["stages"].values()]
    return [(sum(row["n"] for row in rows), sum(row["selected"] for row in rows)) for rows in groups]


BLANK_OFFERS = {
    ("F", "yes", "yes"): 100,
    ("F", "yes", None): 400,
    ("M", "yes", "yes"): 400,
    ("M", "yes", None): 100,
    ("F", "no", None): 50,
    ("M", "no", None): 50,
}


def test_negative_value_in_a_row_that_did_not_reach_the_stage_does_not_change_blanks():
    rows = make_funnel(BLANK_OFFERS | {("M", "no", "no"): 1})
    report = eh.audit(stages=STAGES, sensitive_features="sex", data=rows, min_ratio=0.8)
    offer = report.to_dict()["stages"]["offer"]["attributes"]["sex"]
    assert offer["lowest_impact_ratio"]["value"] == pytest.approx(0.25)
    assert report.passed is False


def test_pending_rows_block_a_limit():
    rows = make_funnel(BLANK_OFFERS | {("M", "yes", "no"): 1, ("F", "no", None): 1, ("M", "no", None): 1})
    report = eh.audit(stages=STAGES, sensitive_features="sex", data=rows, min_ratio=0.8)
    assert report.to_dict()["stages"]["offer"]["skipped_rows"] == 500
    assert report.passed is False


def audit_statuses(statuses, stages, **arguments):
    rows = pl.DataFrame({"status": statuses, "sex": "F"})
    return eh.audit("status", stages=stages, sensitive_features="sex", data=rows, **arguments).to_dict()


@pytest.mark.parametrize("status", ["Offer", "Interview declined", "intervew", "Rejected"])
def test_unlisted_status_is_rejected_until_it_is_assigned(status):
    statuses, stages = ["Applied", "Interview", status, "Hired"], ["Interview", "Hired"]
    with raises_input_error("merge", status):
        audit_statuses(statuses, stages)
    interviewed = audit_statuses(statuses, stages, merge={"status": {"Interview": [status]}})
    assert get_stage_counts(interviewed) == [(4, 3), (3, 1)]
    not_interviewed = audit_statuses(statuses, stages, merge={"status": {"Applied": [status]}})
    assert get_stage_counts(not_interviewed) == [(4, 2), (2, 1)]


def test_command_suggests_the_merge_that_assigns_a_status(cli, tmp_path):
    pl.DataFrame({"status": ["Applied", "interview", "Offer", "Hired"], "sex": "F"}).write_csv(
        tmp_path / "rows.csv"
    )
    flags = shlex.split("--decision status --group sex --stage Interview --stage Hired --format json")
    exit_code, _, message = cli("audit", tmp_path / "rows.csv", *flags)
    assert exit_code == 2
    assert "--merge status:Interview=Offer" in " ".join(message.split())
    _, output, _ = cli("audit", tmp_path / "rows.csv", *flags, "--merge", "status:Interview=Offer")
    assert get_stage_counts(json.loads(output)) == [(4, 3), (3, 1)]


def test_stage_at_which_no_row_stopped_is_read():
    result = audit_statuses(["Applied", "Interview", "Hired"], ["Interview", "Offer", "Hired"])
    assert get_stage_counts(result) == [(3, 2), (2, 1), (1, 1)]


def test_numbered_status_below_the_first_stage_needs_no_assignment():
    assert get_stage_counts(audit_statuses([1, 2, 4], [2, 4])) == [(3, 2), (2, 1)]
    with raises_input_error("merge", 3):
        audit_statuses([1, 2, 3, 4], [2, 4])


@pytest.mark.parametrize("sentinel_date", ["1 Jan 1900", "Jan 1, 1970", "9999-12-31"])
def test_dates_are_passes_except_for_a_sentinel_date(sentinel_date):
    rows = make_funnel(
        {("F", "5 Jan 2025", "7 Feb 2025"): 2, ("F", "6 Jan 2025", sentinel_date): 1, ("F", None, None): 1}
    )
    arguments = {"stages": STAGES, "sensitive_features": "sex", "data": rows}
    with raises_input_error("unknown", "offer", sentinel_date):
        eh.audit(**arguments)
    assert get_stage_counts(eh.audit(unknown=[sentinel_date], **arguments).to_dict()) == [(4, 3), (3, 2)]


@pytest.mark.parametrize("convert_frame", [pl.DataFrame, pl.LazyFrame])
def test_masked_groups_are_pending_at_every_stage(convert_frame):
    rows = make_funnel(
        {("F", "yes", "yes"): 4, ("F", "no", None): 2, ("X", "yes", "no"): 1, ("X", "no", None): 2}
    )
    options = DatasetOptions(sensitive_features="sex", data=convert_frame(rows))
    funnel = build_funnel(build_funnel_dataset(None, STAGES, options).mask_results({"sex": ["X"]}), STAGES)
    stage_rows = map(funnel.select_stage_rows, [*funnel.stages.values(), funnel.overall_stage])
    counts = [(rows.input_row_count, rows.missing_prediction_count) for rows in stage_rows]
    assert counts == [(6, 3), (4, 3), (6, 3)]
    assert funnel.notes == []
